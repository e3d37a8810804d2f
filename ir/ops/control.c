/* Operators that hold graphs, and those on optionals. */
#include "ir/ops/families.h"
#include "ir/ops/rules.h"

/* An optional that holds a value is that value; an empty one has the type GX_NONE. */
static gx_status infer_has_element(const gx_inference *inference) {
    return gx_rule_output(inference, 0, GX_BOOL, 0, NULL);
}

static const gx_op ops[] = {
    {"If", 1, {1, 1}, GX_INPUT(0), gx_infer_open, NULL, GX_OP_CONTROL},
    {"Loop", 1, {0, GX_VARIADIC}, 0, gx_infer_open, NULL, GX_OP_CONTROL},
    {"Scan", 8, {0, GX_VARIADIC}, 0, gx_infer_open, NULL, GX_OP_CONTROL},
    {"SequenceMap", 17, {1, GX_VARIADIC}, 0, gx_infer_open, NULL, GX_OP_CONTROL},
    {"Optional", 15, {0, 1}, 0, gx_infer_open, NULL},
    {"OptionalGetElement", 15, {1, 1}, 0, gx_infer_open, NULL},
    {"OptionalHasElement", 15, {0, 1}, 0, infer_has_element, NULL, GX_OP_SHAPE_ONLY},
};

const gx_op_family gx_ops_control = {"", ops, GX_COUNT(ops)};
