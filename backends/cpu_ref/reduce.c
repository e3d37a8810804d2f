/* Reductions, running folds, and operators that rank elements along an axis. */
#include "backends/cpu_ref/support.h"

#include <math.h>

typedef enum reduction {
    SUM,
    MEAN,
    PRODUCT,
    GREATEST,
    LEAST,
    L1,
    SUM_OF_SQUARES,
    L2,
    LOG_SUM,
    LOG_SUM_EXP
} reduction;

static const char *const reduction_names[] = {
    "ReduceSum", "ReduceMean",      "ReduceProd", "ReduceMax",    "ReduceMin",
    "ReduceL1",  "ReduceSumSquare", "ReduceL2",   "ReduceLogSum", "ReduceLogSumExp"};

/* The elements that make one result: those at `first` plus each of the offsets. */
typedef struct group {
    const gx_tensor *data;
    int64_t first;
    const int64_t *offsets;
    int64_t count;
} group;

static double fold_real(reduction how, double so_far, double value) {
    switch (how) {
    case PRODUCT:
        return so_far * value;
    case GREATEST:
        return value > so_far || isnan(value) ? value : so_far;
    case LEAST:
        return value < so_far || isnan(value) ? value : so_far;
    case L1:
        return so_far + fabs(value);
    case SUM_OF_SQUARES:
    case L2:
        return so_far + value * value;
    default:
        return so_far + value;
    }
}

static double fold_reals(reduction how, const group *members) {
    double result = how == PRODUCT;
    if (how == GREATEST || how == LEAST)
        result = how == LEAST ? INFINITY : -INFINITY;
    for (int64_t i = 0; i < members->count; i++)
        result = fold_real(how, result,
                           gx_ref_real(members->data, members->first + members->offsets[i]));
    return result;
}

static double log_sum_exp(const group *members) {
    double peak = fold_reals(GREATEST, members);
    if (!isfinite(peak))
        return peak;
    double sum = 0;
    for (int64_t i = 0; i < members->count; i++)
        sum += exp(gx_ref_real(members->data, members->first + members->offsets[i]) - peak);
    return peak + log(sum);
}

static double real_result(reduction how, const group *members) {
    if (how == LOG_SUM_EXP)
        return log_sum_exp(members);
    double result = fold_reals(how, members);
    if (how == MEAN)
        return result / (double)members->count;
    if (how == L2)
        return sqrt(result);
    return how == LOG_SUM ? log(result) : result;
}

/* For no elements, the other end of the type's range. */
static int64_t integer_extreme(reduction how, const group *members) {
    gx_dtype type = members->data->type;
    if (members->count == 0) {
        double bound = how == LEAST ? gx_dtype_highest(type) : gx_dtype_lowest(type);
        return type == GX_U64 && how == LEAST ? -1 : gx_element_integer(GX_F64, &bound, 0);
    }
    int64_t best = members->first;
    for (int64_t i = 1; i < members->count; i++) {
        int64_t position = members->first + members->offsets[i];
        if (gx_ref_compare(members->data, position, members->data, best) == (how == LEAST ? -1 : 1))
            best = position;
    }
    return gx_ref_integer(members->data, best);
}

static int64_t integer_result(reduction how, const group *members) {
    if (how == GREATEST || how == LEAST)
        return integer_extreme(how, members);
    if (how >= L2) {
        double real = real_result(how, members);
        return gx_element_integer(GX_F64, &real, 0);
    }
    bool is_signed = members->data->type != GX_U64;
    uint64_t result = how == PRODUCT;
    for (int64_t i = 0; i < members->count; i++) {
        uint64_t value =
            (uint64_t)gx_ref_integer(members->data, members->first + members->offsets[i]);
        if (how == L1 && is_signed && (int64_t)value < 0)
            value = 0 - value;
        result = how == PRODUCT ? result * value
                                : result + (how == SUM_OF_SQUARES ? value * value : value);
    }
    if (how != MEAN || members->count == 0)
        return (int64_t)result;
    return is_signed ? (int64_t)result / members->count
                     : (int64_t)(result / (uint64_t)members->count);
}

static gx_status run_reduce(const gx_ref_call *call) {
    const gx_tensor *data = call->inputs[0];
    reduction how = SUM;
    while (how < LOG_SUM_EXP && !gx_node_is(call->node, reduction_names[how]))
        how++;
    gx_ref_list axes = gx_ref_ints(call, 1, "axes");
    int64_t kept[GX_MAX_RANK] = {0};
    int64_t folded[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < data->rank; axis++) {
        bool is_folded = axes.count == 0 && !gx_node_int(call->node, "noop_with_empty_axes", 0);
        for (size_t i = 0; i < axes.count; i++)
            is_folded = is_folded || gx_ref_axis(axes.items[i], data->rank) == axis;
        kept[axis] = is_folded ? 1 : data->shape[axis];
        folded[axis] = is_folded ? data->shape[axis] : 1;
    }

    int64_t count = gx_tensor_count(data) / gx_tensor_count(call->outputs);
    int64_t *offsets = GX_NEW_ARRAY(call->arena, int64_t, (size_t)count + 1);
    for (gx_ref_walk walk = gx_ref_walk_shape(data->rank, folded); !walk.done;
         gx_ref_walk_next(&walk))
        offsets[walk.position] = gx_ref_position(data, walk.at);
    for (gx_ref_walk walk = gx_ref_walk_shape(data->rank, kept); !walk.done;
         gx_ref_walk_next(&walk)) {
        gx_ref_spend(call, count);
        group members = {data, gx_ref_position(data, walk.at), offsets, count};
        if (gx_dtype_is_float(data->type))
            gx_ref_set_real(call->outputs, walk.position, real_result(how, &members));
        else
            gx_ref_set_integer(call->outputs, walk.position, integer_result(how, &members));
    }
    return GX_OK;
}

/* ---- Along one axis ---- */

/* A tensor as `count` lines of `length` elements, `stride` apart. */
typedef struct lines {
    int64_t count;
    int64_t length;
    int64_t stride;
} lines;

static lines lines_of(const gx_tensor *tensor, int64_t signed_axis) {
    size_t axis = gx_ref_axis(signed_axis, tensor->rank);
    int64_t stride = gx_ref_span(tensor, axis + 1, tensor->rank);
    return (lines){gx_ref_span(tensor, 0, axis) * stride, tensor->shape[axis], stride};
}

static int64_t on_line(lines all, int64_t line, int64_t step) {
    return (line / all.stride * all.length + step) * all.stride + line % all.stride;
}

static gx_status run_arg(const gx_ref_call *call) {
    const gx_tensor *data = call->inputs[0];
    lines all = lines_of(data, gx_node_int(call->node, "axis", 0));
    int better = gx_node_is(call->node, "ArgMax") ? 1 : -1;
    bool takes_last = gx_node_int(call->node, "select_last_index", 0) != 0;
    for (int64_t line = 0; line < all.count; line++) {
        int64_t best = 0;
        for (int64_t step = 1; step < all.length; step = gx_ref_next(call, step)) {
            int64_t own = on_line(all, line, step);
            int64_t rival = on_line(all, line, best);
            bool has_nan = isunordered(gx_ref_real(data, own), gx_ref_real(data, rival));
            int order = gx_ref_compare(data, own, data, rival) * (has_nan ? 1 : better);
            if (order > 0 || (order == 0 && takes_last))
                best = step;
        }
        gx_ref_set_integer(call->outputs, line, best);
    }
    return GX_OK;
}

typedef struct running {
    double real;
    uint64_t integer;
} running;

static running advance(running so_far, bool adds, const gx_tensor *data, int64_t position) {
    double real = gx_ref_real(data, position);
    uint64_t integer = (uint64_t)gx_ref_integer(data, position);
    if (adds)
        return (running){so_far.real + real, so_far.integer + integer};
    return (running){so_far.real * real, so_far.integer * integer};
}

static gx_status run_running(const gx_ref_call *call) {
    const gx_tensor *data = call->inputs[0];
    lines all = lines_of(data, gx_ref_integer(call->inputs[1], 0));
    bool adds = gx_node_is(call->node, "CumSum");
    bool reverses = gx_node_int(call->node, "reverse", 0) != 0;
    bool excludes = gx_node_int(call->node, "exclusive", 0) != 0;
    for (int64_t line = 0; line < all.count; line++) {
        running before = {!adds, !adds};
        for (int64_t step = 0; step < all.length; step = gx_ref_next(call, step)) {
            int64_t position = on_line(all, line, reverses ? all.length - 1 - step : step);
            running after = advance(before, adds, data, position);
            running shown = excludes ? before : after;
            if (gx_dtype_is_float(data->type))
                gx_ref_set_real(call->outputs, position, shown.real);
            else
                gx_ref_set_integer(call->outputs, position, (int64_t)shown.integer);
            before = after;
        }
    }
    return GX_OK;
}

static gx_status run_log_prefix(const gx_ref_call *call) {
    const gx_tensor *data = call->inputs[0];
    lines all = lines_of(data, gx_node_int(call->node, "axis", 0));
    for (int64_t line = 0; line < all.count; line++) {
        double sum = -INFINITY;
        for (int64_t step = 0; step < all.length; step = gx_ref_next(call, step)) {
            double value = gx_ref_real(data, on_line(all, line, step));
            double gap = value == sum ? 0 : fabs(value - sum);
            sum = fmax(sum, value) + log1p(exp(-gap));
            gx_ref_set_real(call->outputs, on_line(all, line, step), sum);
        }
    }
    return GX_OK;
}

typedef struct ranking {
    const gx_tensor *data;
    lines all;
    int64_t line;
    int direction;
} ranking;

static int compare_steps(const void *context, int64_t left, int64_t right) {
    const ranking *order = context;
    return order->direction * gx_ref_compare(order->data, on_line(order->all, order->line, left),
                                             order->data, on_line(order->all, order->line, right));
}

static gx_status run_top_k(const gx_ref_call *call) {
    int64_t axis = gx_node_int(call->node, "axis", -1);
    const gx_tensor *places = gx_ref_output(call, 1);
    lines best = lines_of(call->outputs, axis);
    ranking order = {call->inputs[0], lines_of(call->inputs[0], axis), 0,
                     gx_node_int(call->node, "largest", 1) ? -1 : 1};
    int64_t *steps = GX_NEW_ARRAY(call->arena, int64_t, 2 * (size_t)order.all.length);
    for (; order.line < best.count; order.line++) {
        gx_ref_sort(call, steps, order.all.length, compare_steps, &order);
        for (int64_t rank = 0; rank < best.length; rank = gx_ref_next(call, rank)) {
            int64_t position = on_line(best, order.line, rank);
            gx_ref_copy(call->outputs, position, order.data,
                        on_line(order.all, order.line, steps[rank]), 1);
            if (places)
                gx_ref_set_integer(places, position, steps[rank]);
        }
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"ReduceSum", run_reduce},
    {"ReduceMean", run_reduce},
    {"ReduceProd", run_reduce},
    {"ReduceMax", run_reduce},
    {"ReduceMin", run_reduce},
    {"ReduceL1", run_reduce},
    {"ReduceL2", run_reduce},
    {"ReduceSumSquare", run_reduce},
    {"ReduceLogSum", run_reduce},
    {"ReduceLogSumExp", run_reduce},
    {"ArgMax", run_arg},
    {"ArgMin", run_arg},
    {"CumSum", run_running},
    {"CumProd", run_running},
    {"LogCumSumExp", run_log_prefix},
    {"TopK", run_top_k},
};

const gx_ref_family gx_ref_reduce = {"", ops, GX_COUNT(ops)};
