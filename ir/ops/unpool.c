/* MaxUnpool and Col2Im, which put windows back into an image. */
#include "ir/ops/families.h"
#include "ir/ops/window.h"

static gx_status infer_unpool(const gx_inference *inference) {
    const gx_fact *peaks = inference->inputs[0];
    gx_window window;
    gx_sizes sizes;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, 3, GX_MAX_RANK));
    GX_TRY(gx_rule_type_is(inference, 1, GX_I64));
    GX_TRY(gx_rule_shape_is(inference, 1, peaks->rank, peaks->shape));
    GX_TRY(gx_rule_window_transposed(inference, peaks->rank - 2, peaks->shape + 2, NULL, &window));
    GX_TRY(gx_rule_sizes(inference, 2, NULL, &sizes));
    if (!sizes.is_given)
        return gx_rule_image_output(inference, 0, peaks->type, peaks->shape[1], window.rank,
                                    window.image);
    if (sizes.count != peaks->rank)
        return gx_rule_refuse(inference, "output_shape has %zu entries, but must have %zu",
                              sizes.count, peaks->rank);
    return gx_rule_output(inference, 0, peaks->type, sizes.count, sizes.items);
}

/* The indices count in the whole output. */
static gx_status lower_unpool(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    const gx_fact *output = &lowering->outputs[0];
    gx_prim_scatter *scatter = GX_NEW(gx_algebra_arena(algebra), gx_prim_scatter);
    scatter->update_axis = gx_axis_new(algebra, gx_fact_count(algebra, lowering->inputs[0]));
    const gx_dim *peak = scatter->update_axis.index;
    gx_data_index position =
        gx_lower_data_index(lowering, gx_lower_load_flat(lowering, lowering->sources[1], peak),
                            gx_fact_count(algebra, output), false);
    scatter->condition =
        gx_lower_checked(lowering, &position, gx_expr_integer(algebra, GX_BOOL, 1));
    scatter->update = gx_lower_load_flat(lowering, lowering->sources[0], peak);
    gx_dim_unflatten(algebra, position.index, output->shape, output->rank, scatter->target);

    gx_prim *result =
        gx_lower_prim(lowering, GX_PRIM_SCATTER, output->type, output->rank, output->shape);
    result->body = gx_expr_real(algebra, result->type, 0);
    result->scatter = scatter;
    return gx_lower_finish(lowering, 0, result);
}

static gx_status read_blocks(const gx_inference *inference, gx_window *out) {
    gx_sizes image;
    gx_sizes block;
    *out = (gx_window){0};
    GX_TRY(gx_rule_sizes(inference, 1, NULL, &image));
    GX_TRY(gx_rule_sizes(inference, 2, NULL, &block));
    if (image.count != block.count || image.count < 1 || image.count > GX_MAX_RANK - 2)
        return gx_rule_refuse(inference,
                              "image_shape and block_shape must have one length, from 1 to %d",
                              GX_MAX_RANK - 2);
    return gx_rule_window(inference, image.count, image.items, block.items, out);
}

static gx_status infer_col2im(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *columns = inference->inputs[0];
    gx_window window;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMBER));
    GX_TRY(gx_rule_rank(inference, 0, 3, 3));
    GX_TRY(read_blocks(inference, &window));
    const gx_dim *taps = gx_dim_product(algebra, window.kernel, window.rank);
    const gx_dim *channels = gx_dim_div(algebra, columns->shape[1], taps);
    const gx_dim *expected[] = {columns->shape[0], gx_dim_mul(algebra, channels, taps),
                                gx_dim_product(algebra, window.places, window.rank)};
    GX_TRY(gx_rule_shape_is(inference, 0, 3, expected));
    return gx_rule_image_output(inference, 0, columns->type, channels, window.rank, window.image);
}

/* Each pixel sums, over the taps, the one block that reaches it with that tap. */
static gx_status lower_col2im(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    gx_window window;
    GX_TRY(read_blocks(&inference, &window));
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_dim *tap[GX_MAX_RANK];
    const gx_dim *place[GX_MAX_RANK] = {0};
    gx_axis taps = gx_window_taps(algebra, &window, tap);
    const gx_expr *reaches = gx_expr_integer(algebra, GX_BOOL, 1);
    for (size_t axis = 0; axis < window.rank; axis++) {
        const gx_dim *padded = gx_dim_add(algebra, result->index[2 + axis], window.before[axis]);
        const gx_dim *start = gx_dim_sub(
            algebra, padded, gx_dim_affine(algebra, tap[axis], window.dilation[axis], 0));
        reaches = gx_and(algebra, reaches,
                         gx_window_divide(algebra, start, window.stride[axis], window.places[axis],
                                          &place[axis]));
    }
    const gx_dim *at[] = {
        result->index[0],
        gx_dim_add(algebra, gx_dim_mul(algebra, result->index[1], taps.extent), taps.index),
        gx_dim_flatten(algebra, place, window.places, window.rank)};
    const gx_expr *term = gx_expr_load(algebra, lowering->sources[0], at);
    result->body =
        gx_expr_reduce(algebra, GX_EXPR_ADD, taps,
                       gx_expr_branch(algebra, reaches, term, gx_like(algebra, term, 0)));
    return GX_OK;
}

static const gx_op ops[] = {
    {"MaxUnpool", 9, {2, 3}, GX_INPUT(2), infer_unpool, lower_unpool},
    {"Col2Im", 18, {3, 3}, GX_INPUT(1) | GX_INPUT(2), infer_col2im, lower_col2im},
};

const gx_op_family gx_ops_unpool = {"", ops, GX_COUNT(ops)};
