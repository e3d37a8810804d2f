/* Optionals. One that holds a value is that value; an empty one has the type GX_NONE. */
#include "backends/cpu_ref/support.h"

static bool holds_value(const gx_ref_call *call) {
    const gx_tensor *optional = gx_ref_input(call, 0);
    return optional && optional->type != GX_NONE;
}

static gx_status run_optional(const gx_ref_call *call) {
    if (holds_value(call))
        call->outputs[0] = *call->inputs[0];
    return GX_OK;
}

static gx_status run_get_element(const gx_ref_call *call) {
    if (!holds_value(call))
        return gx_fail(call->error, GX_FAULT, "the optional holds nothing");
    call->outputs[0] = *call->inputs[0];
    return GX_OK;
}

static gx_status run_has_element(const gx_ref_call *call) {
    gx_ref_set_integer(&call->outputs[0], 0, holds_value(call));
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"Optional", run_optional},
    {"OptionalGetElement", run_get_element},
    {"OptionalHasElement", run_has_element},
};

const gx_ref_family gx_ref_optional = {"", ops, GX_COUNT(ops)};
