/* Finds the loop for an operation, and runs it. */
#include "backends/cpu/lanes.h"
#include "base/dtype.h"

/* The type whose lanes hold those of `type` unchanged, but for uint64. */
static gx_dtype lane_type(gx_dtype type) {
    return gx_cpu_is_real(type) ? type : gx_cpu_is_wide(type) ? GX_I64 : GX_I32;
}

static gx_cpu_loop cast_loop(const gx_cpu_loops *loops, gx_dtype to, gx_dtype from) {
    if (from == GX_U64 && gx_cpu_is_real(to))
        return NULL;
    if (gx_cpu_is_wide(to) || gx_cpu_is_wide(from))
        return loops->wide->casts[to == GX_BOOL ? to : lane_type(to)][lane_type(from)];
    if (from == GX_F32)
        return to == GX_BOOL ? loops->float_to_bool : loops->float_to_integer;
    if (to == GX_F32)
        return loops->integer_to_float;
    return to == GX_BOOL ? loops->integer_to_bool : loops->integers[GX_EXPR_CAST];
}

static gx_cpu_loop bool_loop(const gx_cpu_loops *loops, gx_expr_op op) {
    if (op == GX_EXPR_NOT)
        return loops->negate_bool;
    bool could_leave_bool =
        op == GX_EXPR_ADD || op == GX_EXPR_SUB || op == GX_EXPR_SHIFT_LEFT || op == GX_EXPR_NEG;
    return could_leave_bool ? NULL : loops->integers[op];
}

static bool ignores_sign(gx_expr_op op) {
    return op == GX_EXPR_ADD || op == GX_EXPR_SUB || op == GX_EXPR_MUL || op == GX_EXPR_AND ||
           op == GX_EXPR_OR || op == GX_EXPR_XOR || op == GX_EXPR_NOT || op == GX_EXPR_EQUAL ||
           op == GX_EXPR_SHIFT_LEFT;
}

static gx_cpu_loop find_loop(const gx_cpu_loops *loops, const gx_cpu_operation *operation) {
    const gx_cpu_wide_loops *wide = loops->wide;
    gx_expr_op op = operation->op;
    gx_dtype from = operation->from;
    if (op == GX_EXPR_SELECT)
        return gx_cpu_is_wide(from) ? wide->select : loops->select;
    if (op == GX_EXPR_CAST)
        return cast_loop(loops, operation->to, from);
    if (op == GX_EXPR_BITCAST)
        return gx_cpu_is_wide(from) || gx_cpu_is_wide(operation->to) ? NULL : loops->integers[op];
    if (op == GX_EXPR_NARROW && from == GX_F32 && operation->stored == GX_F16)
        return loops->round_to_f16;
    if (op == GX_EXPR_NARROW && from == GX_F32 && operation->stored == GX_BF16)
        return loops->round_to_bf16;
    if (op >= GX_CPU_OP_COUNT || (from == GX_U64 && !ignores_sign(op)))
        return NULL;
    if (gx_cpu_is_wide(from))
        return from == GX_F64 ? wide->doubles[op] : wide->longs[op];
    if (from == GX_F32)
        return loops->floats[op] ? loops->floats[op] : wide->floats[op];
    if (from == GX_BOOL)
        return bool_loop(loops, op);
    return loops->integers[op] ? loops->integers[op] : wide->integers[op];
}

gx_cpu_operation gx_cpu_prepare(const gx_cpu_loops *loops, gx_cpu_operation operation) {
    gx_expr_op op = operation.op;
    bool keeps_range = op == GX_EXPR_SELECT || op == GX_EXPR_MIN || op == GX_EXPR_MAX ||
                       op == GX_EXPR_AND || op == GX_EXPR_OR || op == GX_EXPR_XOR ||
                       op == GX_EXPR_SHIFT_RIGHT;
    operation.loop = find_loop(loops, &operation);
    operation.keeps_lanes = op == GX_EXPR_CAST && operation.to == GX_I32 &&
                            operation.loop == loops->integers[GX_EXPR_CAST];
    if (!operation.loop || keeps_range || !gx_dtype_is_integer(operation.to))
        return operation;
    if (operation.to == GX_U32)
        operation.wrap = loops->wide->longs[GX_EXPR_AND];
    else if (gx_dtype_bits(operation.to) < 32)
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

static void operate_on_rows(const gx_cpu_operation *operation, const gx_cpu_work *work) {
    if (!operation->loop) {
        for (int64_t row = 0; row < work->height; row++)
            for (int64_t lane = 0; lane < work->length; lane++)
                operate_on_lane(operation, work, row, lane);
        return;
    }
    operation->loop(work);
    if (operation->wrap) {
        int64_t long_mask = (INT64_C(1) << gx_dtype_bits(operation->to)) - 1;
        uint32_t mask = (uint32_t)long_mask;
        uint32_t sign = gx_dtype_is_signed(operation->to) ? mask / 2 + 1 : 0;
        gx_cpu_grid kept = {operation->to == GX_U32 ? (void *)&long_mask : &mask};
        operation->wrap(
            &(gx_cpu_work){work->length, work->height, work->out, {work->out, kept, {&sign}}});
    }
}

static bool continues_row(gx_cpu_grid grid, int64_t length) {
    return grid.pitch == grid.step * length;
}

/* A column is done as one row, and so are rows that follow each other in every grid. */
void gx_cpu_operate(const gx_cpu_operation *operation, const gx_cpu_work *work) {
    bool is_column = work->out.step == 0 && work->out.pitch == 1;
    bool is_joined = work->height > 1 && continues_row(work->out, work->length);
    for (size_t i = 0; i < GX_COUNT(work->in) && is_joined; i++)
        is_joined = continues_row(work->in[i], work->length);
    if (!is_column && !is_joined) {
        operate_on_rows(operation, work);
        return;
    }
    gx_cpu_work row = {work->length * work->height, 1, {work->out.data, 1}};
    for (size_t i = 0; i < GX_COUNT(work->in); i++)
        row.in[i] = (gx_cpu_grid){work->in[i].data, work->in[i].pitch != 0};
    operate_on_rows(operation, &row);
}
