#include "ir/ops/scores.h"

#include "ir/ops/statistics.h"

#include <math.h>

gx_prim *gx_lower_table(gx_lowering *lowering, gx_dtype type, int64_t rows, int64_t columns,
                        const void *data) {
    gx_algebra *algebra = lowering->algebra;
    gx_arena *arena = gx_algebra_arena(algebra);
    const int64_t sizes[] = {rows, columns};
    const gx_dim *shape[] = {gx_dim_constant(algebra, rows), gx_dim_constant(algebra, columns)};
    gx_tensor *values = GX_NEW(arena, gx_tensor);
    *values = (gx_tensor){.type = type,
                          .rank = 2,
                          .shape = gx_arena_copy(arena, sizes, 2, sizeof *sizes),
                          .data = (void *)data};
    gx_prim *table = gx_lower_prim(lowering, GX_PRIM_CONSTANT, type, 2, shape);
    gx_hash form = gx_hash_bytes(gx_hash_integer((gx_hash){0}, type), sizes, sizeof sizes);
    table->constant = values;
    table->identity = gx_hash_bytes(form, data, gx_tensor_bytes(values));
    return table;
}

const gx_expr *gx_load_at(gx_algebra *algebra, gx_prim *matrix, const gx_dim *row,
                          const gx_dim *column) {
    return gx_expr_load(algebra, matrix, (const gx_dim *[]){row, column});
}

gx_prim *gx_lower_list(gx_lowering *lowering, gx_list list) {
    return gx_lower_table(lowering, list.type, 1, list.count, list.data);
}

const gx_expr *gx_load_entry(gx_algebra *algebra, gx_prim *list, const gx_dim *index) {
    if (gx_dim_is(list->shape[1], 1))
        return gx_first_element(algebra, list->constant);
    return gx_load_at(algebra, list, gx_dim_constant(algebra, 0), index);
}

gx_status gx_lower_samples(gx_lowering *lowering, const gx_scoring *scoring, gx_prim **out) {
    gx_prim *source = lowering->sources[0];
    if (scoring->transform == GX_TRANSFORM_PROBIT)
        return gx_lower_decline(lowering, "the transform PROBIT is computed on the host");
    if (gx_real_type(source->type) != GX_F32)
        return gx_lower_decline(lowering, "samples of type %s are scored on the host",
                                gx_dtype_name(source->type));
    const gx_dim *shape[] = {lowering->outputs[0].shape[0], source->shape[source->rank - 1]};
    *out = gx_lower_reshape(lowering, source, 2, shape);
    return GX_OK;
}

gx_prim *gx_lower_two_classes(gx_lowering *lowering, gx_prim *score, double total) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *shape[] = {score->shape[0], gx_dim_constant(algebra, 2)};
    gx_prim *both = gx_lower_map(lowering, GX_F32, 2, shape);
    const gx_expr *second = gx_lower_load_broadcast(lowering, score, 2, both->index);
    const gx_expr *is_first =
        gx_expr_index_less(algebra, both->index[1], gx_dim_constant(algebra, 1));
    both->body = gx_expr_select(algebra, is_first,
                                gx_sub(algebra, gx_like(algebra, second, total), second), second);
    return both;
}

/* No score beats a first one that is NaN, and any other NaN beats none. */
static const gx_expr *rank_of(gx_algebra *algebra, gx_prim *scores, const gx_dim *row,
                              const gx_dim *column) {
    const gx_expr *score = gx_load_at(algebra, scores, row, column);
    const gx_expr *is_first = gx_expr_index_less(algebra, column, gx_dim_constant(algebra, 1));
    const gx_expr *of_nan = gx_expr_select(algebra, is_first, gx_like(algebra, score, INFINITY),
                                           gx_like(algebra, score, -INFINITY));
    return gx_expr_select(algebra, gx_expr_unary(algebra, GX_EXPR_IS_NAN, score), of_nan, score);
}

void gx_lower_labels(gx_lowering *lowering, const gx_scoring *scoring, gx_prim *scores) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *labels = gx_lower_list(lowering, scoring->labels);
    gx_prim *peak = gx_lower_map(lowering, GX_F32, 1, scores->shape);
    gx_axis all = gx_axis_new(algebra, scores->shape[1]);
    peak->body = gx_expr_reduce(algebra, GX_EXPR_MAX, all,
                                rank_of(algebra, scores, peak->index[0], all.index));

    gx_prim *best = gx_lower_map(lowering, GX_I32, 1, scores->shape);
    gx_axis again = gx_axis_new(algebra, scores->shape[1]);
    const gx_expr *is_peak =
        gx_equal(algebra, rank_of(algebra, scores, best->index[0], again.index),
                 gx_expr_load(algebra, peak, best->index));
    const gx_expr *place =
        gx_expr_select(algebra, is_peak, gx_expr_index(algebra, GX_I32, again.index),
                       gx_expr_integer(algebra, GX_I32, scoring->labels.count - 1));
    best->body = gx_expr_reduce(algebra, GX_EXPR_MIN, again, place);

    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *chosen = gx_expr_load(algebra, best, result->index);
    result->body =
        gx_load_entry(algebra, labels, gx_dim_from_data(algebra, chosen, labels->shape[1]));
}

void gx_lower_post_transform(gx_lowering *lowering, const gx_scoring *scoring, gx_prim *scores) {
    gx_algebra *algebra = lowering->algebra;
    gx_transform transform = scoring->transform;
    if (!gx_node_has_output(lowering->node, scoring->output))
        return;
    gx_prim *map = gx_lower_map(lowering, GX_F32, 2, scores->shape);
    const gx_expr *score = gx_expr_load(algebra, scores, map->index);
    map->body = transform == GX_TRANSFORM_LOGISTIC ? gx_sigmoid(algebra, score) : score;
    if (transform == GX_TRANSFORM_SOFTMAX_ZERO) {
        const gx_expr *is_zero =
            gx_less_equal(algebra, gx_abs(algebra, score), gx_like(algebra, score, GX_ZERO_SCORE));
        map->body = gx_expr_select(algebra, is_zero, gx_like(algebra, score, -INFINITY), score);
    }
    if (transform == GX_TRANSFORM_SOFTMAX || transform == GX_TRANSFORM_SOFTMAX_ZERO)
        map = gx_lower_softmax(lowering, GX_F32, map, false);
    gx_lower_optional(lowering, scoring->output, map);
}
