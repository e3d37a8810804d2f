/* Finds the loop for an operation. Those on 64-bit lanes are plain ones, and are here. */
#include "backends/cpu/lanes.h"
#include "base/dtype.h"

/* `formula` has `left` and `right`, of type `from_type`. */
#define DEFINE_LOOP(name, to_type, from_type, formula)                                             \
    static void name(const gx_cpu_work *work) {                                                    \
        typedef to_type to_lane;                                                                   \
        typedef from_type from_lane;                                                               \
        const gx_cpu_work own = *work;                                                             \
        for (int64_t row = 0; row < own.height; row++) {                                           \
            to_lane *out = (to_lane *)own.out.data + row * own.out.pitch;                          \
            const from_lane *lefts = (from_lane *)own.in[0].data + row * own.in[0].pitch;          \
            const from_lane *rights = (from_lane *)own.in[1].data + row * own.in[1].pitch;         \
            for (int64_t lane = 0; lane < own.length; lane++) {                                    \
                from_lane left = lefts[lane * own.in[0].step];                                     \
                from_lane right = rights[lane * own.in[1].step];                                   \
                (void)right;                                                                       \
                out[lane] = (to_lane)(formula);                                                    \
            }                                                                                      \
        }                                                                                          \
    }

DEFINE_LOOP(add, uint64_t, uint64_t, left + right)
DEFINE_LOOP(subtract, uint64_t, uint64_t, left - right)
DEFINE_LOOP(multiply, uint64_t, uint64_t, (left * right))
DEFINE_LOOP(least, int64_t, int64_t, left < right ? left : right)
DEFINE_LOOP(greatest, int64_t, int64_t, left > right ? left : right)
DEFINE_LOOP(equal, int32_t, int64_t, left == right)
DEFINE_LOOP(less, int32_t, int64_t, left < right)
DEFINE_LOOP(less_or_equal, int32_t, int64_t, left <= right)
DEFINE_LOOP(add_doubles, double, double, left + right)
DEFINE_LOOP(subtract_doubles, double, double, left - right)
DEFINE_LOOP(multiply_doubles, double, double, (left * right))
DEFINE_LOOP(divide_doubles, double, double, left / right)
DEFINE_LOOP(negate_bool, int32_t, int32_t, !left)
DEFINE_LOOP(widen_integer, int64_t, int32_t, left)
DEFINE_LOOP(widen_float, double, float, left)
DEFINE_LOOP(narrow_integer, uint32_t, uint64_t, left)
DEFINE_LOOP(narrow_double, float, double, left)
DEFINE_LOOP(long_to_float, float, int64_t, left)
DEFINE_LOOP(long_to_bool, int32_t, int64_t, left != 0)
DEFINE_LOOP(float_to_long, int64_t, float,
            left > -0x1p63F && left < 0x1p63F ? (int64_t)left
                                              : gx_element_integer(GX_F32, &left, 0))

static const gx_cpu_loop long_loops[GX_CPU_OP_COUNT] = {
    [GX_EXPR_ADD] = add,      [GX_EXPR_SUB] = subtract,
    [GX_EXPR_MUL] = multiply, [GX_EXPR_MIN] = least,
    [GX_EXPR_MAX] = greatest, [GX_EXPR_EQUAL] = equal,
    [GX_EXPR_LESS] = less,    [GX_EXPR_LESS_EQUAL] = less_or_equal};

static const gx_cpu_loop double_loops[GX_CPU_OP_COUNT] = {[GX_EXPR_ADD] = add_doubles,
                                                          [GX_EXPR_SUB] = subtract_doubles,
                                                          [GX_EXPR_MUL] = multiply_doubles,
                                                          [GX_EXPR_DIV] = divide_doubles};

static void select_wide(const gx_cpu_work *work) {
    for (int64_t row = 0; row < work->height; row++) {
        for (int64_t lane = 0; lane < work->length; lane++) {
            bool holds = ((int32_t *)work->in[0].data)[gx_cpu_position(work->in[0], row, lane)];
            gx_cpu_grid chosen = work->in[holds ? 1 : 2];
            ((int64_t *)work->out.data)[row * work->out.pitch + lane] =
                ((int64_t *)chosen.data)[gx_cpu_position(chosen, row, lane)];
        }
    }
}

static gx_cpu_loop cast_from_word(const gx_cpu_loops *loops, gx_dtype to) {
    if (gx_cpu_is_wide(to))
        return to == GX_I64 ? widen_integer : NULL;
    if (to == GX_F32)
        return loops->integer_to_float;
    return to == GX_BOOL ? loops->integer_to_bool : loops->integers[GX_EXPR_CAST];
}

static gx_cpu_loop cast_loop(const gx_cpu_loops *loops, gx_dtype to, gx_dtype from) {
    if (from == GX_F32 && gx_cpu_is_wide(to))
        return to == GX_F64 ? widen_float : to == GX_I64 ? float_to_long : NULL;
    if (from == GX_F32)
        return to == GX_BOOL ? loops->float_to_bool : loops->float_to_integer;
    if (!gx_cpu_is_wide(from))
        return cast_from_word(loops, to);
    if (from == GX_F64 && to == GX_F32)
        return narrow_double;
    if (from != GX_I64 || gx_cpu_is_wide(to))
        return NULL;
    return to == GX_F32 ? long_to_float : to == GX_BOOL ? long_to_bool : narrow_integer;
}

static gx_cpu_loop bool_loop(const gx_cpu_loops *loops, gx_expr_op op) {
    if (op == GX_EXPR_NOT)
        return negate_bool;
    bool could_leave_bool = op == GX_EXPR_ADD || op == GX_EXPR_SUB || op == GX_EXPR_SHIFT_LEFT;
    return could_leave_bool ? NULL : loops->integers[op];
}

static gx_cpu_loop find_loop(const gx_cpu_loops *loops, const gx_cpu_operation *operation) {
    gx_expr_op op = operation->op;
    gx_dtype from = operation->from;
    if (op == GX_EXPR_SELECT)
        return gx_cpu_is_wide(from) ? select_wide : loops->select;
    if (op == GX_EXPR_CAST)
        return cast_loop(loops, operation->to, from);
    if (op == GX_EXPR_BITCAST)
        return gx_cpu_is_wide(from) || gx_cpu_is_wide(operation->to) ? NULL : loops->integers[op];
    if (op == GX_EXPR_NARROW && from == GX_F32 && operation->stored == GX_F16)
        return loops->round_to_f16;
    if (op == GX_EXPR_NARROW && from == GX_F32 && operation->stored == GX_BF16)
        return loops->round_to_bf16;
    if (op >= GX_CPU_OP_COUNT)
        return NULL;
    if (gx_cpu_is_wide(from))
        return from == GX_I64 ? long_loops[op] : from == GX_F64 ? double_loops[op] : NULL;
    if (from == GX_F32)
        return loops->floats[op];
    return from == GX_BOOL ? bool_loop(loops, op) : loops->integers[op];
}

gx_cpu_operation gx_cpu_prepare(const gx_cpu_loops *loops, gx_cpu_operation operation) {
    gx_expr_op op = operation.op;
    bool keeps_range = op == GX_EXPR_SELECT || op == GX_EXPR_MIN || op == GX_EXPR_MAX ||
                       op == GX_EXPR_AND || op == GX_EXPR_SHIFT_RIGHT;
    operation.loop = find_loop(loops, &operation);
    if (operation.loop && !keeps_range && gx_dtype_is_integer(operation.to) &&
        gx_dtype_bits(operation.to) < 32)
        operation.wrap = loops->wrap;
    return operation;
}

static gx_cpu_number through_memory(const gx_cpu_operation *operation, gx_cpu_number value) {
    gx_dtype from = operation->from;
    bool narrows = operation->op == GX_EXPR_NARROW;
    gx_dtype put_as = narrows ? operation->stored : from;
    gx_dtype load_as = narrows ? operation->stored : operation->to;
    int64_t memory = 0;
    if (gx_dtype_is_float(put_as) || gx_cpu_is_real(from))
        gx_element_set_real(put_as, &memory, 0, gx_cpu_cast(GX_F64, from, value).real);
    else
        gx_element_set_integer(put_as, &memory, 0, value.integer);
    if (gx_dtype_is_float(load_as))
        return (gx_cpu_number){.real = gx_element_real(load_as, &memory, 0)};
    return (gx_cpu_number){.integer = gx_element_integer(load_as, &memory, 0)};
}

static void operate_on_lane(const gx_cpu_operation *operation, const gx_cpu_work *work, int64_t row,
                            int64_t lane) {
    gx_dtype from = operation->from;
    gx_dtype to = operation->to;
    if (operation->op == GX_EXPR_BITCAST && gx_dtype_bits(to) == 32) {
        from = from == GX_F32 ? GX_I32 : from; /* a NaN would not pass through a double intact */
        to = to == GX_F32 ? GX_I32 : to;
    }
    gx_cpu_number left =
        gx_cpu_lane(from, work->in[0].data, gx_cpu_position(work->in[0], row, lane));
    gx_cpu_number right =
        gx_cpu_lane(from, work->in[1].data, gx_cpu_position(work->in[1], row, lane));
    gx_cpu_number result;
    if (operation->op == GX_EXPR_CAST || from != operation->from || to != operation->to)
        result = gx_cpu_cast(to, from, left);
    else if (operation->op == GX_EXPR_BITCAST || operation->op == GX_EXPR_NARROW)
        result = through_memory(operation, left);
    else
        result = gx_cpu_combine(operation->op, from, left, right);
    gx_cpu_set_lane(to, work->out.data, row * work->out.pitch + lane, result);
}

void gx_cpu_operate(const gx_cpu_operation *operation, const gx_cpu_work *work) {
    if (!operation->loop) {
        for (int64_t row = 0; row < work->height; row++)
            for (int64_t lane = 0; lane < work->length; lane++)
                operate_on_lane(operation, work, row, lane);
        return;
    }
    operation->loop(work);
    if (operation->wrap) {
        uint32_t mask = (UINT32_C(1) << gx_dtype_bits(operation->to)) - 1;
        uint32_t sign = gx_dtype_is_signed(operation->to) ? mask / 2 + 1 : 0;
        operation->wrap(
            &(gx_cpu_work){work->length, work->height, work->out, {work->out, {&mask}, {&sign}}});
    }
}
