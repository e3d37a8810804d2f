/* Suppress: a sort of each class's scores, and a greedy choice among the boxes in that order. */
#include "ir/ops/auxiliary.h"
#include "ir/ops/selection.h"

#include <math.h>

enum {
    BOXES,
    SCORES,
    MOST,
    OVERLAP,
    LEAST_SCORE
};

/* [sample, class, place], and for boxes their two lower and two upper edges. */
enum {
    RANK = 3,
    EDGES = 4
};

/* A factor that rounding cannot make up for. */
#define SAFELY_BELOW 0.999

static gx_status infer_suppress(const gx_inference *inference) {
    return gx_rule_output(inference, 0, GX_I64, RANK, inference->inputs[SCORES]->shape);
}

static const gx_expr *setting(gx_lowering *lowering, size_t input, gx_dtype type) {
    gx_prim *source = gx_lower_source(lowering, input);
    return gx_expr_cast(lowering->algebra, type,
                        source ? gx_lower_scalar(lowering, source)
                               : gx_expr_integer(lowering->algebra, GX_I32, 0));
}

static const gx_expr *passes(gx_lowering *lowering, const gx_expr *score) {
    if (!gx_lower_source(lowering, LEAST_SCORE))
        return gx_expr_integer(lowering->algebra, GX_BOOL, 1);
    return gx_less(lowering->algebra, setting(lowering, LEAST_SCORE, score->type), score);
}

/* A NaN would come first, but does not pass. */
static gx_prim *sort_scores(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *scores = lowering->sources[SCORES];
    gx_prim *order = gx_lower_prim(lowering, GX_PRIM_SORT, GX_I64, RANK, scores->shape);
    const gx_expr *score = gx_expr_load(algebra, scores, order->index);
    order->body =
        gx_expr_select(algebra, passes(lowering, score), score, gx_like(algebra, score, -INFINITY));
    order->descending = true;
    return order;
}

static const gx_dim *box_at(gx_lowering *lowering, gx_prim *order, const gx_dim *const *at) {
    return gx_dim_from_data(lowering->algebra, gx_expr_load(lowering->algebra, order, at),
                            order->shape[2]);
}

static gx_prim *sort_edges(gx_lowering *lowering, gx_prim *order) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *two = gx_dim_constant(algebra, 2);
    const gx_dim *shape[] = {order->shape[0], order->shape[1], order->shape[2],
                             gx_dim_constant(algebra, EDGES)};
    gx_prim *edges = gx_lower_map(lowering, GX_F32, RANK + 1, shape);
    const gx_dim *at[] = {edges->index[0], box_at(lowering, order, edges->index),
                          gx_dim_mod(algebra, edges->index[RANK], two)};
    const gx_expr *first =
        gx_expr_cast(algebra, GX_F32, gx_expr_load(algebra, lowering->sources[BOXES], at));
    at[2] = gx_dim_add(algebra, at[2], two);
    const gx_expr *second =
        gx_expr_cast(algebra, GX_F32, gx_expr_load(algebra, lowering->sources[BOXES], at));
    const gx_expr *half = gx_affine(algebra, second, 0.5, 0);
    bool has_centers = gx_node_int(lowering->node, "center_point_box", 0) != 0;
    edges->body = gx_expr_select(
        algebra, gx_expr_index_less(algebra, edges->index[RANK], two),
        has_centers ? gx_sub(algebra, first, half) : gx_minimum(algebra, first, second),
        has_centers ? gx_add(algebra, first, half) : gx_maximum(algebra, first, second));
    return edges;
}

static const gx_expr *area_of(gx_algebra *algebra, const gx_expr *const *edges) {
    return gx_mul(algebra, gx_relu(algebra, gx_sub(algebra, edges[2], edges[0])),
                  gx_relu(algebra, gx_sub(algebra, edges[3], edges[1])));
}

/* The union is no less than a box's own area, so most pairs are ruled out with no division. */
static const gx_expr *overlap_too_much(gx_lowering *lowering, gx_prim *edges,
                                       const gx_dim *const *at, const gx_dim *earlier) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *own[EDGES];
    const gx_expr *other[EDGES];
    const gx_expr *both[EDGES];
    for (int64_t edge = 0; edge < EDGES; edge++) {
        const gx_dim *place[] = {at[0], at[1], at[2], gx_dim_constant(algebra, edge)};
        own[edge] = gx_expr_load(algebra, edges, place);
        other[edge] = gx_lower_load_along(lowering, edges, place, 2, earlier);
        both[edge] = (edge < 2 ? gx_maximum : gx_minimum)(algebra, own[edge], other[edge]);
    }
    const gx_expr *shared = area_of(algebra, both);
    const gx_expr *all =
        gx_sub(algebra, gx_add(algebra, area_of(algebra, own), area_of(algebra, other)), shared);
    const gx_expr *most = setting(lowering, OVERLAP, GX_F32);
    const gx_expr *harmless =
        gx_mul(algebra, gx_affine(algebra, gx_relu(algebra, most), SAFELY_BELOW, 0),
               area_of(algebra, own));
    return gx_expr_branch(algebra, gx_less(algebra, harmless, shared),
                          gx_less(algebra, most, gx_div(algebra, shared, all)),
                          gx_expr_integer(algebra, GX_BOOL, 0));
}

static gx_prim *choose_boxes(gx_lowering *lowering, gx_prim *order) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *edges = sort_edges(lowering, order);
    gx_prim *chosen = gx_lower_prim(lowering, GX_PRIM_GREEDY, GX_I32, RANK, order->shape);
    chosen->body =
        passes(lowering, gx_lower_load_along(lowering, lowering->sources[SCORES], chosen->index, 2,
                                             box_at(lowering, order, chosen->index)));
    gx_prim_greedy *greedy = GX_NEW(gx_algebra_arena(algebra), gx_prim_greedy);
    greedy->earlier = gx_axis_new(algebra, order->shape[2]);
    greedy->conflict = overlap_too_much(lowering, edges, chosen->index, greedy->earlier.index);
    const gx_expr *most =
        gx_maximum(algebra, setting(lowering, MOST, GX_I64), gx_expr_integer(algebra, GX_I64, 0));
    greedy->limit =
        gx_expr_cast(algebra, GX_I32,
                     gx_minimum(algebra, most, gx_expr_index(algebra, GX_I64, order->shape[2])));
    chosen->greedy = greedy;
    return chosen;
}

static gx_status lower_suppress(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    if (!gx_dim_at_most(algebra, lowering->outputs[0].shape[2], INT32_MAX))
        return gx_lower_decline(lowering, "its boxes are too many to count in 32 bits");
    gx_prim *order = sort_scores(lowering);
    gx_prim *chosen = choose_boxes(lowering, order);
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *place = gx_expr_load(algebra, chosen, result->index);
    result->body =
        gx_expr_branch(algebra, gx_less(algebra, place, gx_like(algebra, place, 0)),
                       gx_expr_integer(algebra, GX_I64, -1),
                       gx_lower_load_along(lowering, order, result->index, 2,
                                           gx_dim_from_data(algebra, place, order->shape[2])));
    return GX_OK;
}

static const gx_op ops[] = {{"Suppress", 1, {2, 5}, 0, infer_suppress, lower_suppress}};

const gx_op_family gx_ops_suppression = {GX_AUXILIARY_DOMAIN, ops, GX_COUNT(ops)};
