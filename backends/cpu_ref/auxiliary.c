/* The operators of ir/ops/auxiliary.h. Their shape rules do all but copy. */
#include "backends/cpu_ref/support.h"

static gx_status run_copy(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    int64_t count = gx_tensor_count(input);
    if (input->type == call->outputs->type) {
        gx_ref_copy(call->outputs, 0, input, 0, count);
        return GX_OK;
    }
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i))
        gx_ref_set_real(call->outputs, i, gx_ref_real(input, i));
    return GX_OK;
}

static const gx_ref_op ops[] = {{"Require", run_copy}, {"Widen", run_copy}};

const gx_ref_family gx_ref_auxiliary = {"graphexec.auxiliary", ops, GX_COUNT(ops)};
