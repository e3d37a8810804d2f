/* Operations on the lanes of a tile. */
#include "backends/cpu/simd/transfers.h"
#include "backends/cpu/simd/wide.h"
#include "base/dtype.h"

/* ---- Lane by lane ---- */

/* Goes along one row of an input. One that repeats is read from a vector of copies. */
typedef struct cursor {
    const vector *next;
    int64_t step;
} cursor;

GX_INLINE cursor start_row(gx_cpu_grid grid, int64_t row, vector *copies) {
    const float *first = (const float *)grid.data + row * grid.pitch;
    if (grid.step != 0)
        return (cursor){(const vector *)first, 1};
    *copies = (vector)splat_word(first);
    return (cursor){copies, 0};
}

GX_INLINE vector take(cursor *at) {
    vector value = *at->next;
    at->next += at->step;
    return value;
}

/* `formula` has the first `arity` of `left`, `right` and `third`, as vectors of `type`. */
#define DEFINE_LOOP(name, arity, type, formula)                                                    \
    static void name(const gx_cpu_work *work) {                                                    \
        const gx_cpu_work own = *work;                                                             \
        vector copies[3];                                                                          \
        for (int64_t row = 0; row < own.height; row++) {                                           \
            float *out = (float *)own.out.data + row * own.out.pitch;                              \
            cursor inputs[3] = {0};                                                                \
            for (size_t i = 0; i < (arity); i++)                                                   \
                inputs[i] = start_row(own.in[i], row, &copies[i]);                                 \
            for (int64_t lane = 0; lane < own.length; lane += WIDTH) {                             \
                type left = (type)take(&inputs[0]);                                                \
                type right = (arity) > 1 ? (type)take(&inputs[1]) : left;                          \
                type third = (arity) > 2 ? (type)take(&inputs[2]) : right;                         \
                (void)third;                                                                       \
                *(vector *)(out + lane) = (vector)(formula);                                       \
            }                                                                                      \
        }                                                                                          \
    }

DEFINE_LOOP(add, 2, vector, left + right)
DEFINE_LOOP(subtract, 2, vector, left - right)
DEFINE_LOOP(multiply, 2, vector, (left * right))
DEFINE_LOOP(divide, 2, vector, left / right)
DEFINE_LOOP(least, 2, vector, least_of(left, right))
DEFINE_LOOP(greatest, 2, vector, greatest_of(left, right))
DEFINE_LOOP(negate, 1, vector, -left)
DEFINE_LOOP(absolute, 1, vector, magnitude(left))
DEFINE_LOOP(root, 1, vector, square_root(left))
DEFINE_LOOP(down, 1, vector, round_down(left))
DEFINE_LOOP(up, 1, vector, -round_down(-left))
DEFINE_LOOP(nearest, 1, vector, round_to_even(left))
DEFINE_LOOP(exponential, 1, vector, vector_exp(left))
DEFINE_LOOP(logarithm, 1, vector, vector_log(left))
DEFINE_LOOP(hyperbolic_tangent, 1, vector, vector_tanh(left))
DEFINE_LOOP(error_function, 1, vector, vector_erf(left))
DEFINE_LOOP(sine, 1, vector, vector_sin(left))
DEFINE_LOOP(cosine, 1, vector, vector_cos(left))
DEFINE_LOOP(exponential_less_one, 1, vector, vector_expm1(left))
DEFINE_LOOP(logarithm_of_one_more, 1, vector, vector_log1p(left))
DEFINE_LOOP(arc_tangent, 1, vector, vector_atan(left))
DEFINE_LOOP(arc_sine, 1, vector, vector_asin(left))
DEFINE_LOOP(arc_cosine, 1, vector, vector_acos(left))
DEFINE_LOOP(area_cosine, 1, vector, vector_acosh(left))
DEFINE_LOOP(equal, 2, vector, (left == right) & 1)
DEFINE_LOOP(less, 2, vector, (left < right) & 1)
DEFINE_LOOP(less_or_equal, 2, vector, (left <= right) & 1)
DEFINE_LOOP(test_for_nan, 1, vector, is_nan(left) & 1)
DEFINE_LOOP(multiply_add, 3, vector, (left * right + third))

/* A count of 32 or more shifts every bit out. */
GX_INLINE words shifted_left(words value, words count) {
    return value << (count & 31) & (words)(count < 32);
}

GX_INLINE integers shifted_right(integers value, words count) {
    return value >> (integers)((count | (words)(count >= 32)) & 31);
}

DEFINE_LOOP(add_integers, 2, words, left + right)
DEFINE_LOOP(subtract_integers, 2, words, left - right)
DEFINE_LOOP(multiply_integers, 2, words, (left * right))
DEFINE_LOOP(least_integer, 2, integers, choose(left < right, (vector)left, (vector)right))
DEFINE_LOOP(greatest_integer, 2, integers, choose(left > right, (vector)left, (vector)right))
DEFINE_LOOP(negate_integer, 1, words, -left)
DEFINE_LOOP(absolute_integer, 1, words, choose((integers)left < 0, (vector)-left, (vector)left))
DEFINE_LOOP(negate_bool, 1, words, left ^ 1)
DEFINE_LOOP(both, 2, words, (left & right))
DEFINE_LOOP(either, 2, words, left | right)
DEFINE_LOOP(differ, 2, words, left ^ right)
DEFINE_LOOP(invert, 1, words, ~left)
DEFINE_LOOP(shift_left, 2, words, shifted_left(left, right))
DEFINE_LOOP(shift_right, 2, integers, shifted_right(left, (words)right))
DEFINE_LOOP(equal_integers, 2, integers, (left == right) & 1)
DEFINE_LOOP(less_integers, 2, integers, (left < right) & 1)
DEFINE_LOOP(less_or_equal_integers, 2, integers, (left <= right) & 1)
DEFINE_LOOP(same, 1, words, left)
DEFINE_LOOP(select_lanes, 3, vector, choose((integers)left != 0, right, third))
DEFINE_LOOP(wrap, 3, words, ((left & right) ^ third) - third)

/* Beyond int32, and for NaN, the low bits of the saturated int64 are wanted. */
GX_INLINE integers truncated(vector value) {
    integers result = to_integers(value);
    if (any(~(magnitude(value) < 0x1p31F))) {
        float copy[WIDTH];
        *(vector *)copy = value;
        for (int64_t lane = 0; lane < WIDTH; lane++)
            result[lane] = (int32_t)(uint32_t)gx_element_integer(GX_F32, copy, lane);
    }
    return result;
}

DEFINE_LOOP(integer_to_float, 1, integers, to_floats(left))
DEFINE_LOOP(integer_to_bool, 1, integers, (left != 0) & 1)
DEFINE_LOOP(float_to_integer, 1, vector, truncated(left))
DEFINE_LOOP(float_to_bool, 1, vector, (left != 0) & 1)
DEFINE_LOOP(round_to_f16, 1, vector, from_halves(to_halves(left)))
DEFINE_LOOP(round_to_bf16, 1, vector, nearest_bf16(left))

/* ---- Along a row ---- */

GX_INLINE vector combine(gx_expr_op op, vector left, vector right) {
    if (op == GX_EXPR_ADD)
        return left + right;
    return op == GX_EXPR_MIN ? least_of(left, right) : greatest_of(left, right);
}

GX_INLINE vector term_at(const float *values, const float *factors, int64_t number) {
    vector term = ((const vector *)values)[number];
    if (factors)
        term *= ((const vector *)factors)[number];
    return term;
}

/* Folds `values`, each times its factor if there are any, into one vector. */
GX_INLINE vector fold_vectors(gx_expr_op op, float identity, const float *values,
                              const float *factors, int64_t count) {
    enum {
        CHAINS = 4
    };
    vector chains[CHAINS] = {splat(identity), splat(identity), splat(identity), splat(identity)};
    int64_t done = 0;
    for (; done + CHAINS <= count / WIDTH; done += CHAINS) {
        UNROLLED
        for (int64_t i = 0; i < CHAINS; i++)
            chains[i] = combine(op, term_at(values, factors, done + i), chains[i]);
    }
    for (; done < count / WIDTH; done++)
        chains[0] = combine(op, chains[0], term_at(values, factors, done));
    if (count % WIDTH != 0) {
        vector last = term_at(values, factors, done);
        chains[1] =
            combine(op, chains[1], choose(first_lanes(count % WIDTH), last, splat(identity)));
    }
    return combine(op, combine(op, chains[0], chains[1]), combine(op, chains[2], chains[3]));
}

GX_INLINE float extreme_lane(gx_expr_op op, vector value) {
    if (any(is_nan(value)))
        return NAN;
    return op == GX_EXPR_MIN ? -greatest_lane(-value) : greatest_lane(value);
}

GX_INLINE void fold_rows(gx_expr_op op, bool has_factors, const gx_cpu_work *work) {
    double *so_far = work->out.data;
    for (int64_t row = 0; row < work->height; row++) {
        const float *values = (const float *)work->in[0].data + row * work->in[0].pitch;
        const float *factors =
            has_factors ? (const float *)work->in[1].data + row * work->in[1].pitch : NULL;
        if (op == GX_EXPR_ADD)
            so_far[row] += add_lanes(fold_vectors(op, 0, values, factors, work->length));
        else
            so_far[row] =
                extreme_lane(op, fold_vectors(op, (float)so_far[row], values, NULL, work->length));
    }
}

static void fold_sum(const gx_cpu_work *work) {
    fold_rows(GX_EXPR_ADD, false, work);
}

static void fold_products(const gx_cpu_work *work) {
    fold_rows(GX_EXPR_ADD, true, work);
}

static void fold_least(const gx_cpu_work *work) {
    fold_rows(GX_EXPR_MIN, false, work);
}

static void fold_greatest(const gx_cpu_work *work) {
    fold_rows(GX_EXPR_MAX, false, work);
}

/* Weights below e^-80 are dropped, or their products would be subnormal. */
GX_INLINE vector weight_of(vector score) {
    const vector negligible = splat(-80);
    return where_less(score, negligible, splat(0), exp_by(true, greater(negligible, score)));
}

/* A score of NaN is passed over by the maximum, and reaches the total through its weight. */
static float soften(gx_cpu_softmax *row, float *weights, const float *scores, int64_t count) {
    const vector *in = (const vector *)scores;
    vector *out = (vector *)weights;
    int64_t last = (count - 1) / WIDTH;
    vector tail = choose(first_lanes(count - last * WIDTH), in[last], splat(-INFINITY));
    vector tops[2] = {splat(row->greatest), greater(tail, splat(row->greatest))};
    for (int64_t i = 0; i + 1 < last; i += 2) {
        tops[0] = greater(in[i], tops[0]);
        tops[1] = greater(in[i + 1], tops[1]);
    }
    if (last % 2 != 0)
        tops[0] = greater(in[last - 1], tops[0]);
    float top = greatest_lane(greater(tops[0], tops[1]));
    float shift = top == -INFINITY ? 0 : top;
    vector total = out[last] = weight_of(tail - shift);
    for (int64_t i = 0; i < last; i++) {
        out[i] = weight_of(in[i] - shift);
        total += out[i];
    }
    float shrink = row->total == 0 ? 1 : weight_of(splat(row->greatest - shift))[0];
    *row = (gx_cpu_softmax){top, row->total * shrink + add_lanes(total)};
    return shrink;
}

extern const gx_cpu_wide_loops OF_THIS_PATH(gx_cpu_wide_loops);
extern const gx_cpu_loops OF_THIS_PATH(gx_cpu_loops);
const gx_cpu_loops OF_THIS_PATH(gx_cpu_loops) = {
    .floats = {[GX_EXPR_ADD] = add,
               [GX_EXPR_SUB] = subtract,
               [GX_EXPR_MUL] = multiply,
               [GX_EXPR_DIV] = divide,
               [GX_EXPR_MIN] = least,
               [GX_EXPR_MAX] = greatest,
               [GX_EXPR_NEG] = negate,
               [GX_EXPR_ABS] = absolute,
               [GX_EXPR_SQRT] = root,
               [GX_EXPR_FLOOR] = down,
               [GX_EXPR_CEIL] = up,
               [GX_EXPR_ROUND] = nearest,
               [GX_EXPR_EXP] = exponential,
               [GX_EXPR_LOG] = logarithm,
               [GX_EXPR_TANH] = hyperbolic_tangent,
               [GX_EXPR_ERF] = error_function,
               [GX_EXPR_SIN] = sine,
               [GX_EXPR_COS] = cosine,
               [GX_EXPR_EXPM1] = exponential_less_one,
               [GX_EXPR_LOG1P] = logarithm_of_one_more,
               [GX_EXPR_ATAN] = arc_tangent,
               [GX_EXPR_ASIN] = arc_sine,
               [GX_EXPR_ACOS] = arc_cosine,
               [GX_EXPR_ACOSH] = area_cosine,
               [GX_EXPR_EQUAL] = equal,
               [GX_EXPR_LESS] = less,
               [GX_EXPR_LESS_EQUAL] = less_or_equal,
               [GX_EXPR_IS_NAN] = test_for_nan},
    .integers = {[GX_EXPR_ADD] = add_integers,
                 [GX_EXPR_SUB] = subtract_integers,
                 [GX_EXPR_MUL] = multiply_integers,
                 [GX_EXPR_MIN] = least_integer,
                 [GX_EXPR_MAX] = greatest_integer,
                 [GX_EXPR_NEG] = negate_integer,
                 [GX_EXPR_ABS] = absolute_integer,
                 [GX_EXPR_AND] = both,
                 [GX_EXPR_OR] = either,
                 [GX_EXPR_XOR] = differ,
                 [GX_EXPR_NOT] = invert,
                 [GX_EXPR_SHIFT_LEFT] = shift_left,
                 [GX_EXPR_SHIFT_RIGHT] = shift_right,
                 [GX_EXPR_EQUAL] = equal_integers,
                 [GX_EXPR_LESS] = less_integers,
                 [GX_EXPR_LESS_EQUAL] = less_or_equal_integers,
                 [GX_EXPR_CAST] = same,
                 [GX_EXPR_BITCAST] = same},
    .select = select_lanes,
    .multiply_add = multiply_add,
    .wrap = wrap,
    .negate_bool = negate_bool,
    .integer_to_float = integer_to_float,
    .integer_to_bool = integer_to_bool,
    .float_to_integer = float_to_integer,
    .float_to_bool = float_to_bool,
    .round_to_f16 = round_to_f16,
    .round_to_bf16 = round_to_bf16,
    .load = {[GX_F32] = copy_words,
             [GX_I32] = copy_words,
             [GX_F16] = load_f16,
             [GX_BF16] = load_bf16,
             [GX_F8E4M3FN] = load_e4m3,
             [GX_F8E5M2] = load_e5m2,
             [GX_BOOL] = load_bool,
             [GX_U8] = load_u8,
             [GX_I8] = load_i8,
             [GX_U16] = load_u16,
             [GX_I16] = load_i16},
    .store = {[GX_F32] = copy_words,
              [GX_I32] = copy_words,
              [GX_F16] = store_f16,
              [GX_BF16] = store_bf16,
              [GX_BOOL] = store_8,
              [GX_U8] = store_8,
              [GX_I8] = store_8,
              [GX_U16] = store_16,
              [GX_I16] = store_16},
    .folds = {[GX_EXPR_ADD] = fold_sum, [GX_EXPR_MIN] = fold_least, [GX_EXPR_MAX] = fold_greatest},
    .fold_products = fold_products,
    .soften = soften,
    .wide = &OF_THIS_PATH(gx_cpu_wide_loops),
    .moves = &OF_THIS_PATH(gx_cpu_moves),
};
