/* Random operators as formulas of their key and each element's position. They make the draws of
 * ir/draws.c, but from those compute in float32 unless their result is float64. */
#include "ir/draws.h"
#include "ir/ops/auxiliary.h"
#include "ir/ops/random.h"
#include "ir/ops/selection.h"

#include <math.h>

/* Multinomial's weights are integers up to this, so that their totals are exact, and a class that
 * has none is never drawn. */
#define GREATEST_WEIGHT 0x1p32

/* A draw's upper and lower 32 bits. */
typedef struct bits {
    const gx_expr *high;
    const gx_expr *low;
} bits;

static const gx_expr *with_word(gx_algebra *algebra, gx_expr_op op, const gx_expr *left,
                                int64_t right) {
    return gx_expr_binary(algebra, op, left, gx_expr_integer(algebra, GX_U32, right));
}

static bits threefry(gx_algebra *algebra, const gx_expr *const *key, bits block) {
    static const int rotations[] = GX_THREEFRY_ROTATIONS;
    const gx_expr *keys[] = {key[0], key[1],
                             with_word(algebra, GX_EXPR_XOR,
                                       gx_expr_binary(algebra, GX_EXPR_XOR, key[0], key[1]),
                                       GX_THREEFRY_PARITY)};
    for (int64_t round = 0;; round++) {
        if (round % 4 == 0) {
            block.high = gx_add(algebra, block.high, keys[round / 4 % 3]);
            block.low =
                gx_add(algebra, block.low,
                       with_word(algebra, GX_EXPR_ADD, keys[(round / 4 + 1) % 3], round / 4));
        }
        if (round == GX_THREEFRY_ROUNDS)
            return block;
        int by = rotations[round % 8];
        const gx_expr *rotated = gx_expr_binary(
            algebra, GX_EXPR_OR, with_word(algebra, GX_EXPR_SHIFT_LEFT, block.low, by),
            with_word(algebra, GX_EXPR_SHIFT_RIGHT, block.low, 32 - by));
        block.high = gx_add(algebra, block.high, block.low);
        block.low = gx_expr_binary(algebra, GX_EXPR_XOR, rotated, block.high);
    }
}

static const gx_dim *position_in(gx_lowering *lowering, const gx_prim *map) {
    return gx_dim_flatten(lowering->algebra, map->index, map->shape, map->rank);
}

static bits draw(gx_lowering *lowering, const gx_dim *number) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *key[2];
    for (int64_t half = 0; half < 2; half++)
        key[half] = gx_lower_load_flat(lowering, lowering->sources[lowering->node->input_count - 1],
                                       gx_dim_constant(algebra, half));
    bool is_short = gx_dim_at_most(algebra, gx_fact_count(algebra, lowering->outputs), INT32_MAX);
    const gx_dim *laps =
        is_short ? gx_dim_constant(algebra, 0)
                 : gx_dim_div(algebra, number, gx_dim_constant(algebra, INT64_C(1) << 32));
    return threefry(
        algebra, key,
        (bits){gx_expr_index(algebra, GX_U32, number), gx_expr_index(algebra, GX_U32, laps)});
}

/* From 0 to below 1, of the upper 53 bits. A small one keeps all its digits in float32 too. */
static const gx_expr *fraction(gx_algebra *algebra, gx_dtype type, bits drawn) {
    const gx_expr *low = with_word(algebra, GX_EXPR_SHIFT_RIGHT, drawn.low, 11);
    const gx_expr *sum =
        gx_add(algebra, gx_affine(algebra, gx_expr_cast(algebra, type, drawn.high), 0x1p-32, 0),
               gx_affine(algebra, gx_expr_cast(algebra, type, low), 0x1p-53, 0));
    return type == GX_F64 ? sum : gx_minimum(algebra, sum, gx_like(algebra, sum, 1 - 0x1p-24));
}

static gx_dtype working_type(const gx_prim *prim) {
    return prim->type == GX_F64 ? GX_F64 : GX_F32;
}

static const gx_expr *uniform_at(gx_lowering *lowering, const gx_prim *map, gx_dtype type) {
    return fraction(lowering->algebra, type, draw(lowering, position_in(lowering, map)));
}

static gx_status lower_uniform(gx_lowering *lowering) {
    gx_prim *result = gx_lower_result(lowering, 0);
    double low = gx_node_float(lowering->node, "low", 0);
    double high = gx_node_float(lowering->node, "high", 1);
    result->body = gx_expr_cast(lowering->algebra, result->type,
                                gx_affine(lowering->algebra,
                                          uniform_at(lowering, result, working_type(result)),
                                          high - low, low));
    return GX_OK;
}

/* log(1 - u), with the digits that rounding u or 1 - u would lose. */
static const gx_expr *log_of_rest(gx_algebra *algebra, gx_dtype type, bits drawn) {
    const gx_expr *own = fraction(algebra, type, drawn);
    const gx_expr *rest =
        fraction(algebra, type, (bits){gx_not(algebra, drawn.high), gx_not(algebra, drawn.low)});
    return gx_expr_select(algebra, gx_less(algebra, own, gx_like(algebra, own, 0.5)),
                          gx_expr_unary(algebra, GX_EXPR_LOG1P, gx_neg(algebra, own)),
                          gx_log(algebra, gx_affine(algebra, rest, 1, 0x1p-53)));
}

/* Box and Muller's transform, which makes two elements from two draws. The angle is taken half a
 * turn back, to where sines are most accurate, and so the radius is negative. */
static gx_status lower_normal(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *result = gx_lower_result(lowering, 0);
    gx_dtype type = working_type(result);
    const gx_dim *position = position_in(lowering, result);
    const gx_dim *pair = gx_dim_div(algebra, position, gx_dim_constant(algebra, 2));
    const gx_dim *first = gx_dim_affine(algebra, pair, 2, 0);
    const gx_expr *radius = gx_sqrt(
        algebra, gx_affine(algebra, log_of_rest(algebra, type, draw(lowering, first)), -2, 0));
    const gx_expr *turns =
        fraction(algebra, type, draw(lowering, gx_dim_affine(algebra, pair, 2, 1)));
    const gx_expr *angle = gx_affine(algebra, gx_affine(algebra, turns, 1, -0.5), 2 * M_PI, 0);
    const gx_expr *side = gx_expr_select(algebra, gx_expr_index_less(algebra, first, position),
                                         gx_expr_unary(algebra, GX_EXPR_SIN, angle),
                                         gx_expr_unary(algebra, GX_EXPR_COS, angle));
    result->body = gx_expr_cast(algebra, result->type,
                                gx_affine(algebra, gx_mul(algebra, radius, side),
                                          -gx_node_float(lowering->node, "scale", 1),
                                          gx_node_float(lowering->node, "mean", 0)));
    return GX_OK;
}

static gx_status lower_bernoulli(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *odds = gx_lower_operand(lowering, 0, result);
    result->body = gx_expr_cast(algebra, result->type,
                                gx_less(algebra, uniform_at(lowering, result, odds->type), odds));
    return GX_OK;
}

static gx_prim *total_weights(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *logits = lowering->sources[0];
    gx_prim *peaks = gx_lower_map(lowering, logits->type, 1, logits->shape);
    gx_axis classes = gx_axis_new(algebra, logits->shape[1]);
    peaks->body =
        gx_expr_reduce(algebra, GX_EXPR_MAX, classes,
                       gx_lower_load_along(lowering, logits, peaks->index, 1, classes.index));
    gx_prim *totals = gx_lower_prim(lowering, GX_PRIM_SCAN, GX_I64, 2, logits->shape);
    const gx_expr *share =
        gx_exp(algebra, gx_sub(algebra, gx_expr_load(algebra, logits, totals->index),
                               gx_expr_load(algebra, peaks, totals->index)));
    totals->body = gx_expr_cast(algebra, GX_I64, gx_affine(algebra, share, GREATEST_WEIGHT, 0));
    totals->fold = GX_EXPR_ADD;
    return totals;
}

static gx_status lower_multinomial(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_dtype type = working_type(lowering->sources[0]);
    if (!gx_dim_at_most(algebra, lowering->inputs[0]->shape[1], INT32_MAX))
        return gx_lower_decline(lowering, "its classes are too many to count in 32 bits");
    gx_prim *totals = total_weights(lowering);
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *all = gx_lower_load_along(lowering, totals, result->index, 1,
                                             gx_dim_affine(algebra, totals->shape[1], 1, -1));
    const gx_expr *drawn =
        gx_mul(algebra, uniform_at(lowering, result, type), gx_expr_cast(algebra, type, all));
    drawn =
        gx_minimum(algebra, gx_expr_cast(algebra, GX_I64, drawn), gx_affine(algebra, all, 1, -1));
    result->body = gx_expr_cast(algebra, result->type,
                                gx_lower_search(lowering, totals, result->index, drawn));
    return GX_OK;
}

static gx_status lower_dropout(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    double share = gx_dropped_share(algebra, lowering->node, lowering->inputs);
    gx_prim *mask = gx_lower_result(lowering, 1);
    const gx_expr *drawn = uniform_at(lowering, mask, working_type(lowering->sources[0]));
    mask->body = gx_less_equal(algebra, gx_like(algebra, drawn, share), drawn);
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *value = gx_lower_operand(lowering, 0, result);
    result->body = gx_expr_select(algebra, gx_expr_load(algebra, mask, result->index),
                                  gx_div(algebra, value, gx_like(algebra, value, 1 - share)),
                                  gx_like(algebra, value, 0));
    return GX_OK;
}

static gx_status infer_key(const gx_inference *inference) {
    const gx_dim *words = gx_dim_constant(inference->algebra, 2);
    return gx_rule_output(inference, 0, GX_U32, 1, &words);
}

static const gx_op ops[] = {
    {"Key", 1, {0, 1}, 0, infer_key, NULL, GX_OP_RANDOM | GX_OP_HOST},
    {"RandomUniform", 1, {1, 1}, 0, gx_infer_draws, lower_uniform},
    {"RandomNormal", 1, {1, 1}, 0, gx_infer_draws, lower_normal},
    {"RandomUniformLike", 1, {2, 2}, 0, gx_infer_draws, lower_uniform},
    {"RandomNormalLike", 1, {2, 2}, 0, gx_infer_draws, lower_normal},
    {"Bernoulli", 1, {2, 2}, 0, gx_infer_draws, lower_bernoulli},
    {"Multinomial", 1, {2, 2}, 0, gx_infer_draws, lower_multinomial},
    {"Dropout", 1, {1, 4}, GX_INPUT(1) | GX_INPUT(2), gx_infer_draws, lower_dropout},
};

const gx_op_family gx_ops_keyed_draws = {GX_AUXILIARY_DOMAIN, ops, GX_COUNT(ops)};
