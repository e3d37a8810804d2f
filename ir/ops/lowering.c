/* Running a lowering: its constant sources, and whether a device could take the node at all. */
#include "ir/ops/lower.h"

static const gx_expr *size_as_element(gx_algebra *algebra, gx_dtype type, const gx_dim *size) {
    int64_t value = 0;
    if (gx_dim_is_constant(size, &value))
        return gx_expr_integer(algebra, type, value);
    return gx_expr_cast(algebra, type, gx_expr_index(algebra, GX_I64, size));
}

/* Picks among elements `first` to `end` - 1 by halving. */
static const gx_expr *pick_element(gx_algebra *algebra, const gx_fact *fact, const gx_dim *position,
                                   int64_t first, int64_t end) {
    if (end - first == 1)
        return size_as_element(algebra, fact->type, fact->elements[first]);
    int64_t middle = (first + end) / 2;
    const gx_expr *lower = pick_element(algebra, fact, position, first, middle);
    const gx_expr *upper = pick_element(algebra, fact, position, middle, end);
    if (lower == upper)
        return lower;
    const gx_expr *is_lower =
        gx_expr_index_less(algebra, position, gx_dim_constant(algebra, middle));
    return gx_expr_select(algebra, is_lower, lower, upper);
}

gx_prim *gx_prim_of_fact(gx_algebra *algebra, const gx_fact *fact, gx_hash identity) {
    gx_prim *prim = gx_prim_new(algebra, GX_PRIM_MAP, fact->type, fact->rank, fact->shape);
    int64_t count = gx_dim_value(algebra, gx_fact_count(algebra, fact));
    if (fact->data && (count > 1 || !gx_dtype_is_numeric(fact->type))) {
        prim->kind = GX_PRIM_CONSTANT;
        prim->constant = fact->data;
        prim->identity = identity;
    } else if (count == 0) {
        prim->body = gx_expr_identity(algebra, GX_EXPR_ADD, fact->type);
    } else if (fact->data) {
        prim->body = gx_first_element(algebra, fact->data);
    } else {
        const gx_dim *position = gx_dim_flatten(algebra, prim->index, prim->shape, prim->rank);
        prim->body = pick_element(algebra, fact, position, 0, count);
    }
    return prim;
}

static gx_status check_numeric(const gx_lowering *lowering, const gx_fact *fact) {
    if (fact->is_open)
        return gx_lower_decline(lowering, "the shape of its result depends on its data");
    if (!gx_dtype_is_numeric(fact->type))
        return gx_lower_decline(lowering, "values of type %s stay on the host",
                                gx_dtype_name(fact->type));
    return GX_OK;
}

static bool is_empty(gx_algebra *algebra, const gx_fact *fact) {
    for (size_t axis = 0; axis < fact->rank; axis++)
        if (gx_dim_equal_to(algebra, fact->shape[axis], 0))
            return true;
    return false;
}

/* A node whose results are all empty needs no lowering, which may thus divide by their sizes. */
static gx_status lower_results(gx_lowering *lowering) {
    const gx_node *node = lowering->node;
    for (size_t output = 0; output < node->output_count; output++)
        if (node->outputs[output] && !is_empty(lowering->algebra, &lowering->outputs[output]))
            return node->op->lower(lowering);
    for (size_t output = 0; output < node->output_count; output++) {
        if (!node->outputs[output])
            continue;
        gx_prim *nothing = gx_lower_result(lowering, output);
        nothing->body = gx_expr_identity(lowering->algebra, GX_EXPR_ADD, nothing->type);
    }
    return GX_OK;
}

gx_status gx_op_lower(gx_lowering *lowering) {
    const gx_node *node = lowering->node;
    if (!node->op->lower)
        return gx_lower_decline(lowering, "the operator runs only on the host");
    for (size_t input = 0; input < node->input_count; input++)
        if (lowering->inputs[input])
            GX_TRY(check_numeric(lowering, lowering->inputs[input]));
    for (size_t output = 0; output < node->output_count; output++)
        if (node->outputs[output])
            GX_TRY(check_numeric(lowering, &lowering->outputs[output]));

    gx_status status = lower_results(lowering);
    if (gx_algebra_take_overflow(lowering->algebra) && status == GX_OK)
        return gx_lower_decline(lowering, "its indices overflow 64 bits");
    if (status != GX_OK && status != GX_UNSUPPORTED)
        return gx_node_blame(node, status, lowering->error);
    return status;
}
