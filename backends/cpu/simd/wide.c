#include "backends/cpu/simd/wide.h"

#include "backends/cpu/simd/wide_maths.h"
#include "base/dtype.h"

/* ---- Lane by lane ---- */

/* `formula` has the first `arity` of `left`, `right` and `third`, as vectors of `from_type`. An
 * input that repeats is read from a vector of copies. */
#define DEFINE_LOOP(name, arity, to_type, from_type, formula)                                      \
    static void name(const gx_cpu_work *work) {                                                    \
        typedef to_type to_lane;                                                                   \
        typedef from_type from_lane;                                                               \
        typedef FEW_OF(to_lane) to_vector;                                                         \
        typedef FEW_OF(from_lane) from_vector;                                                     \
        const gx_cpu_work own = *work;                                                             \
        from_vector copies[3];                                                                     \
        for (int64_t row = 0; row < own.height; row++) {                                           \
            to_lane *out = (to_lane *)own.out.data + row * own.out.pitch;                          \
            const from_vector *in[3] = {0};                                                        \
            for (size_t i = 0; i < (arity); i++) {                                                 \
                const from_lane *first = (from_lane *)own.in[i].data + row * own.in[i].pitch;      \
                if (own.in[i].step == 0)                                                           \
                    copies[i] = *first - (from_vector){0};                                         \
                in[i] = own.in[i].step == 0 ? &copies[i] : (const from_vector *)first;             \
            }                                                                                      \
            for (int64_t lane = 0; lane < own.length; lane += WIDE_LANES) {                        \
                from_vector left = *in[0];                                                         \
                from_vector right = (arity) > 1 ? *in[1] : left;                                   \
                from_vector third = (arity) > 2 ? *in[2] : right;                                  \
                (void)third;                                                                       \
                *(to_vector *)(out + lane) = (to_vector)(formula);                                 \
                for (size_t i = 0; i < (arity); i++)                                               \
                    in[i] += own.in[i].step;                                                       \
            }                                                                                      \
        }                                                                                          \
    }

#define TRUTHS(mask) CONVERTED((longs)(mask)&1, few_integers)

/* Toward zero, and 0 for a divisor of 0. A double holds the whole part of a quotient exactly if it
 * holds both operands. */
GX_INLINE longs quotient_of(longs left, longs right) {
    const uint64_t bound = UINT64_C(1) << 52;
    longs is_large = (longs)((((long_words)left + bound) | ((long_words)right + bound)) >> 53 != 0);
    if (!ANY(is_large | (longs)(right == 0)))
        return CONVERTED(CONVERTED(left, doubles) / CONVERTED(right, doubles), longs);
    for (int64_t lane = 0; lane < WIDE_LANES; lane++)
        if (right[lane] == 0 || right[lane] == -1)
            left[lane] = (int64_t)((uint64_t)left[lane] * (uint64_t)right[lane]);
        else
            left[lane] /= right[lane];
    return left;
}

GX_INLINE longs rest_of(longs left, longs right, longs quotient) {
    return (longs)((long_words)left - (long_words)quotient * (long_words)right);
}

GX_INLINE longs remainder_of(longs left, longs right) {
    return rest_of(left, right, quotient_of(left, right)) & (longs)(right != 0);
}

GX_INLINE longs positive(longs divisor) {
    return PICKED(longs, divisor < 1, 1 - (longs){0}, divisor);
}

GX_INLINE longs floor_of(longs left, longs divisor) {
    longs quotient = quotient_of(left, divisor);
    return quotient + (longs)(rest_of(left, divisor, quotient) < 0);
}

/* A divisor of 0 or -1 multiplies instead, which wraps the one quotient that is too large. */
GX_INLINE few_integers integer_quotient(few_integers left, few_integers right) {
    typedef FEW_OF(uint32_t) few_words;
    few_integers multiplies = (right == 0) | (right == -1);
    few_integers divisor = (right & ~multiplies) | (multiplies & 1);
    few_words factor = (few_words)((right & multiplies) | (~multiplies & 1));
    doubles quotient = CONVERTED(left, doubles) / CONVERTED(divisor, doubles);
    return (few_integers)((few_words)CONVERTED(quotient, few_integers) * factor);
}

GX_INLINE few_integers integer_remainder(few_integers left, few_integers right) {
    few_integers leaves_none = (right == 0) | (right == -1);
    few_integers divisor = (right & ~leaves_none) | (leaves_none & 1);
    return left - integer_quotient(left, divisor) * divisor;
}

/* It saturates, and NaN gives 0. */
GX_INLINE longs truncated(doubles value) {
    if (!ANY(~(longs)(wide_magnitude(value) < 0x1p63)))
        return CONVERTED(value, longs);
    double copy[WIDE_LANES];
    longs result = {0};
    *(doubles *)copy = value;
    for (int64_t lane = 0; lane < WIDE_LANES; lane++)
        result[lane] = gx_element_integer(GX_F64, copy, lane);
    return result;
}

GX_INLINE long_words shifted_left(long_words value, long_words count) {
    return value << (count & 63) & (long_words)(count < 64);
}

GX_INLINE longs shifted_right(longs value, long_words count) {
    return value >> (longs)((count | (long_words)(count >= 64)) & 63);
}

DEFINE_LOOP(add, 2, uint64_t, uint64_t, left + right)
DEFINE_LOOP(subtract, 2, uint64_t, uint64_t, left - right)
DEFINE_LOOP(multiply, 2, uint64_t, uint64_t, (left * right))
DEFINE_LOOP(multiply_add, 3, uint64_t, uint64_t, (left * right + third))
DEFINE_LOOP(divide, 2, int64_t, int64_t, quotient_of(left, right))
DEFINE_LOOP(rest, 2, int64_t, int64_t, remainder_of(left, right))
DEFINE_LOOP(floor_quotient, 2, int64_t, int64_t, floor_of(left, positive(right)))
DEFINE_LOOP(floor_remainder, 2, int64_t, int64_t,
            rest_of(left, positive(right), floor_of(left, positive(right))))
DEFINE_LOOP(least, 2, int64_t, int64_t, PICKED(longs, left < right, left, right))
DEFINE_LOOP(greatest, 2, int64_t, int64_t, PICKED(longs, left > right, left, right))
DEFINE_LOOP(negate, 1, uint64_t, uint64_t, -left)
DEFINE_LOOP(absolute, 1, uint64_t, uint64_t, PICKED(longs, (longs)left < 0, -left, left))
DEFINE_LOOP(both, 2, uint64_t, uint64_t, (left & right))
DEFINE_LOOP(either, 2, uint64_t, uint64_t, left | right)
DEFINE_LOOP(differ, 2, uint64_t, uint64_t, left ^ right)
DEFINE_LOOP(invert, 1, uint64_t, uint64_t, ~left)
DEFINE_LOOP(same, 1, uint64_t, uint64_t, left)
DEFINE_LOOP(shift_left, 2, uint64_t, uint64_t, shifted_left(left, right))
DEFINE_LOOP(shift_right, 2, int64_t, int64_t, shifted_right(left, (long_words)right))
DEFINE_LOOP(equal, 2, int32_t, int64_t, TRUTHS(left == right))
DEFINE_LOOP(less, 2, int32_t, int64_t, TRUTHS(left < right))
DEFINE_LOOP(less_or_equal, 2, int32_t, int64_t, TRUTHS(left <= right))

DEFINE_LOOP(add_doubles, 2, double, double, left + right)
DEFINE_LOOP(subtract_doubles, 2, double, double, left - right)
DEFINE_LOOP(multiply_doubles, 2, double, double, (left * right))
DEFINE_LOOP(divide_doubles, 2, double, double, left / right)
DEFINE_LOOP(least_double, 2, double, double, wide_least(left, right))
DEFINE_LOOP(greatest_double, 2, double, double, wide_greatest(left, right))
DEFINE_LOOP(negate_double, 1, double, double, -left)
DEFINE_LOOP(absolute_double, 1, double, double, wide_magnitude(left))
DEFINE_LOOP(root, 1, double, double, wide_root(left))
DEFINE_LOOP(down, 1, double, double, wide_floor(left))
DEFINE_LOOP(up, 1, double, double, -wide_floor(-left))
DEFINE_LOOP(exponential, 1, double, double, wide_exp(left))
DEFINE_LOOP(logarithm, 1, double, double, wide_log(left))
DEFINE_LOOP(hyperbolic_tangent, 1, double, double, wide_tanh(left))
DEFINE_LOOP(equal_doubles, 2, int32_t, double, TRUTHS(left == right))
DEFINE_LOOP(less_doubles, 2, int32_t, double, TRUTHS(left < right))
DEFINE_LOOP(less_or_equal_doubles, 2, int32_t, double, TRUTHS(left <= right))
DEFINE_LOOP(test_for_nan, 1, int32_t, double, TRUTHS(wide_is_nan(left)))

DEFINE_LOOP(raise_floats, 2, float, float, float_power(left, right))
DEFINE_LOOP(rest_of_floats, 2, float, float, float_remainder(left, right))
DEFINE_LOOP(divide_integers, 2, int32_t, int32_t, integer_quotient(left, right))
DEFINE_LOOP(rest_of_integers, 2, int32_t, int32_t, integer_remainder(left, right))

DEFINE_LOOP(integer_to_long, 1, int64_t, int32_t, CONVERTED(left, longs))
DEFINE_LOOP(integer_to_double, 1, double, int32_t, CONVERTED(left, doubles))
DEFINE_LOOP(float_to_long, 1, int64_t, float, truncated(CONVERTED(left, doubles)))
DEFINE_LOOP(float_to_double, 1, double, float, CONVERTED(left, doubles))
DEFINE_LOOP(long_to_bool, 1, int32_t, int64_t, TRUTHS(left != 0))
DEFINE_LOOP(long_to_integer, 1, int32_t, int64_t, CONVERTED(left, few_integers))
DEFINE_LOOP(long_to_float, 1, float, int64_t, CONVERTED(left, few_floats))
DEFINE_LOOP(long_to_double, 1, double, int64_t, CONVERTED(left, doubles))
DEFINE_LOOP(double_to_bool, 1, int32_t, double, TRUTHS(left != 0))
DEFINE_LOOP(double_to_integer, 1, int32_t, double, CONVERTED(truncated(left), few_integers))
DEFINE_LOOP(double_to_long, 1, int64_t, double, truncated(left))
DEFINE_LOOP(double_to_float, 1, float, double, CONVERTED(left, few_floats))

GX_INLINE longs longs_at(gx_cpu_grid grid, int64_t row, int64_t lane) {
    const int64_t *first = (const int64_t *)grid.data + row * grid.pitch;
    if (grid.step == 0)
        return *first - (longs){0};
    return *(const longs *)(first + lane);
}

static void select_lanes(const gx_cpu_work *work) {
    const gx_cpu_work own = *work;
    for (int64_t row = 0; row < own.height; row++) {
        const int32_t *truths = (const int32_t *)own.in[0].data + row * own.in[0].pitch;
        for (int64_t lane = 0; lane < own.length; lane += WIDE_LANES) {
            few_integers holds = *truths - (few_integers){0};
            if (own.in[0].step != 0)
                holds = *(const few_integers *)(truths + lane);
            *(longs *)((int64_t *)own.out.data + row * own.out.pitch + lane) =
                PICKED(longs, CONVERTED(holds, longs) != 0, longs_at(own.in[1], row, lane),
                       longs_at(own.in[2], row, lane));
        }
    }
}

static void count_up(const gx_cpu_work *work, int64_t first, gx_cpu_grid strides) {
    static const uint64_t numbers[GX_CPU_VECTOR / 2] = {0, 1, 2, 3, 4, 5, 6, 7};
    const gx_cpu_work own = *work;
    long_words start = *(const long_words *)numbers * (uint64_t)strides.step + (uint64_t)first;
    for (int64_t row = 0; row < own.height; row++, start += (uint64_t)strides.pitch) {
        long_words next = start;
        for (int64_t lane = 0; lane < own.length; lane += WIDE_LANES) {
            *(long_words *)((int64_t *)own.out.data + row * own.out.pitch + lane) = next;
            next += (uint64_t)strides.step * WIDE_LANES;
        }
    }
}

static int64_t count_equal(const int32_t *lanes, int64_t count, int32_t value) {
    int64_t done = 0;
    while (done < count && !any(*(const integers *)(lanes + done) != value))
        done += WIDTH;
    while (done < count && lanes[done] == value)
        done++;
    return done < count ? done : count;
}

/* ---- Along a row ---- */

/* `formula` folds vectors `left` and `right` of `wide_type`, to which lanes are widened. */
#define DEFINE_FOLD(name, wide_type, lane_type, identity, formula)                                 \
    typedef FEW_OF(wide_type) name##_vector;                                                       \
    GX_INLINE name##_vector name##_pair(name##_vector left, name##_vector right) {                 \
        return (name##_vector)(formula);                                                           \
    }                                                                                              \
    static void name(const gx_cpu_work *work) {                                                    \
        typedef wide_type wide_lane;                                                               \
        typedef lane_type own_lane;                                                                \
        typedef FEW_OF(wide_lane) wide_vector;                                                     \
        typedef FEW_OF(own_lane) own_vector;                                                       \
        const gx_cpu_work own = *work;                                                             \
        const wide_vector nothing = (wide_lane)(identity) - (wide_vector){0};                      \
        int64_t whole = own.length / WIDE_LANES;                                                   \
        integers is_left_over = first_lanes(own.length % WIDE_LANES * 2);                          \
        for (int64_t row = 0; row < own.height; row++) {                                           \
            const own_vector *in =                                                                 \
                (const own_vector *)((own_lane *)own.in[0].data + row * own.in[0].pitch);          \
            wide_vector chains[2] = {nothing, nothing};                                            \
            chains[0][0] = ((wide_lane *)own.out.data)[row];                                       \
            if (own.length % WIDE_LANES != 0)                                                      \
                chains[1] =                                                                        \
                    PICKED(wide_vector, is_left_over, CONVERTED(in[whole], wide_vector), nothing); \
            for (int64_t i = 0; i < whole; i++) {                                                  \
                wide_vector next = name##_pair(chains[0], CONVERTED(in[i], wide_vector));          \
                chains[0] = chains[1];                                                             \
                chains[1] = next;                                                                  \
            }                                                                                      \
            wide_vector total = name##_pair(chains[0], chains[1]);                                 \
            UNROLLED                                                                               \
            for (int64_t gap = WIDE_LANES / 2; gap > 0; gap /= 2)                                  \
                total = name##_pair(total, (wide_vector)swapped((longs)total, gap));               \
            ((wide_lane *)own.out.data)[row] = total[0];                                           \
        }                                                                                          \
    }

/* Trades the lanes that are `gap` apart. */
GX_INLINE longs swapped(longs value, int64_t gap) {
    longs result = value;
    UNROLLED
    for (int64_t lane = 0; lane < WIDE_LANES; lane++)
        result[lane] = value[lane ^ gap];
    return result;
}

#define SUM ((long_words)left + (long_words)right)
#define LEAST PICKED(longs, left < right, left, right)
#define GREATEST PICKED(longs, left > right, left, right)

DEFINE_FOLD(sum_doubles, double, double, 0, left + right)
DEFINE_FOLD(least_of_doubles, double, double, INFINITY, wide_least(left, right))
DEFINE_FOLD(greatest_of_doubles, double, double, -INFINITY, wide_greatest(left, right))
DEFINE_FOLD(sum_longs, int64_t, int64_t, 0, SUM)
DEFINE_FOLD(least_of_longs, int64_t, int64_t, INT64_MAX, LEAST)
DEFINE_FOLD(greatest_of_longs, int64_t, int64_t, INT64_MIN, GREATEST)
DEFINE_FOLD(sum_integers, int64_t, int32_t, 0, SUM)
DEFINE_FOLD(least_of_integers, int64_t, int32_t, INT64_MAX, LEAST)
DEFINE_FOLD(greatest_of_integers, int64_t, int32_t, INT64_MIN, GREATEST)

/* ---- Products ---- */

enum {
    BLOCK_ROWS = 4,
    BLOCK_VECTORS = WIDTH == 16 ? 4 : 2
};

GX_INLINE void multiply_block(const gx_cpu_panel *panel, int64_t top, int64_t rows, int64_t column,
                              int64_t vectors) {
    doubles sums[BLOCK_ROWS][BLOCK_VECTORS] = {{{0}}};
    const double *right = (const double *)panel->right + column;
    for (int64_t step = 0; step < panel->depth; step++) {
        UNROLLED
        for (int64_t row = 0; row < rows; row++) {
            UNROLLED
            for (int64_t i = 0; i < vectors; i++)
                sums[row][i] += ((const double *)panel->left[top + row])[step] *
                                ((const doubles *)(right + step * panel->right_pitch))[i];
        }
    }
    UNROLLED
    for (int64_t row = 0; row < rows; row++) {
        doubles *out =
            (doubles *)((double *)panel->sums + (top + row) * panel->sums_pitch + column);
        UNROLLED
        for (int64_t i = 0; i < vectors; i++) {
            if (!panel->is_start)
                sums[row][i] += out[i];
            out[i] = sums[row][i];
        }
    }
}

GX_INLINE void multiply_columns(const gx_cpu_panel *panel, int64_t column, int64_t vectors) {
    int64_t top = 0;
    for (; top + BLOCK_ROWS <= panel->rows; top += BLOCK_ROWS)
        multiply_block(panel, top, BLOCK_ROWS, column, vectors);
    for (; top < panel->rows; top++)
        multiply_block(panel, top, 1, column, vectors);
}

static void multiply_panel(const gx_cpu_panel *panel) {
    int64_t column = 0;
    for (; column + (BLOCK_VECTORS - 1) * WIDE_LANES < panel->columns;
         column += BLOCK_VECTORS * WIDE_LANES)
        multiply_columns(panel, column, BLOCK_VECTORS);
    for (; column < panel->columns; column += WIDE_LANES)
        multiply_columns(panel, column, 1);
}

extern const gx_cpu_wide_loops OF_THIS_PATH(gx_cpu_wide_loops);
const gx_cpu_wide_loops OF_THIS_PATH(gx_cpu_wide_loops) = {
    .longs = {[GX_EXPR_ADD] = add,
              [GX_EXPR_SUB] = subtract,
              [GX_EXPR_MUL] = multiply,
              [GX_EXPR_DIV] = divide,
              [GX_EXPR_REM] = rest,
              [GX_EXPR_MIN] = least,
              [GX_EXPR_MAX] = greatest,
              [GX_EXPR_NEG] = negate,
              [GX_EXPR_ABS] = absolute,
              [GX_EXPR_AND] = both,
              [GX_EXPR_OR] = either,
              [GX_EXPR_XOR] = differ,
              [GX_EXPR_NOT] = invert,
              [GX_EXPR_SHIFT_LEFT] = shift_left,
              [GX_EXPR_SHIFT_RIGHT] = shift_right,
              [GX_EXPR_EQUAL] = equal,
              [GX_EXPR_LESS] = less,
              [GX_EXPR_LESS_EQUAL] = less_or_equal},
    .doubles = {[GX_EXPR_ADD] = add_doubles,
                [GX_EXPR_SUB] = subtract_doubles,
                [GX_EXPR_MUL] = multiply_doubles,
                [GX_EXPR_DIV] = divide_doubles,
                [GX_EXPR_MIN] = least_double,
                [GX_EXPR_MAX] = greatest_double,
                [GX_EXPR_NEG] = negate_double,
                [GX_EXPR_ABS] = absolute_double,
                [GX_EXPR_SQRT] = root,
                [GX_EXPR_FLOOR] = down,
                [GX_EXPR_CEIL] = up,
                [GX_EXPR_EXP] = exponential,
                [GX_EXPR_LOG] = logarithm,
                [GX_EXPR_TANH] = hyperbolic_tangent,
                [GX_EXPR_EQUAL] = equal_doubles,
                [GX_EXPR_LESS] = less_doubles,
                [GX_EXPR_LESS_EQUAL] = less_or_equal_doubles,
                [GX_EXPR_IS_NAN] = test_for_nan},
    .floats = {[GX_EXPR_POW] = raise_floats, [GX_EXPR_REM] = rest_of_floats},
    .integers = {[GX_EXPR_DIV] = divide_integers, [GX_EXPR_REM] = rest_of_integers},
    .select = select_lanes,
    .casts =
        {[GX_BOOL] = {[GX_I64] = long_to_bool, [GX_F64] = double_to_bool},
         [GX_I32] = {[GX_I64] = long_to_integer, [GX_F64] = double_to_integer},
         [GX_F32] = {[GX_I64] = long_to_float, [GX_F64] = double_to_float},
         [GX_I64] = {[GX_I32] = integer_to_long,
                     [GX_F32] = float_to_long,
                     [GX_I64] = same,
                     [GX_F64] = double_to_long},
         [GX_F64] =
             {[GX_I32] = integer_to_double, [GX_F32] = float_to_double, [GX_I64] = long_to_double}},
    .multiply_add = multiply_add,
    .floor_quotient = floor_quotient,
    .floor_remainder = floor_remainder,
    .count = count_up,
    .count_equal = count_equal,
    .fold_doubles = {[GX_EXPR_ADD] = sum_doubles,
                     [GX_EXPR_MIN] = least_of_doubles,
                     [GX_EXPR_MAX] = greatest_of_doubles},
    .fold_longs = {[GX_EXPR_ADD] = sum_longs,
                   [GX_EXPR_MIN] = least_of_longs,
                   [GX_EXPR_MAX] = greatest_of_longs},
    .fold_integers = {[GX_EXPR_ADD] = sum_integers,
                      [GX_EXPR_MIN] = least_of_integers,
                      [GX_EXPR_MAX] = greatest_of_integers},
    .multiply = multiply_panel,
};
