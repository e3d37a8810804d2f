/* Operators that draw random numbers. They are drawn in order, a batch at a time, and the threads
 * share only what is then computed from them. So a seed gives the same with any number of threads.
 */
#include "ir/ops/random.h"
#include "backends/cpu/routines/routines.h"
#include "backends/cpu/simd/estimators.h"

#include <math.h>

enum {
    BATCH = 1 << 15,
    PIECE = 1 << 10 /* of a batch, for one task. It fills whole vectors of pairs */
};

typedef struct drawing drawing;

/* Turns the draws for elements `first` on into results. `room` is as long as they are. */
typedef void (*conversion)(const drawing *work, int64_t first, int64_t count, double *draws,
                           double *room);

struct drawing {
    const gx_routine_call *call;
    conversion convert;
    double start; /* the least value, or the mean, or the share that is dropped */
    double scale;
    const double *totals; /* for Multinomial */

    double *draws;
    int64_t first; /* element of the batch */
};

static void convert_piece(void *context, gx_cpu_range items, void *unused) {
    (void)unused;
    const drawing *work = context;
    double room[PIECE];
    int64_t first = work->first + items.first;
    int64_t count = items.end - items.first;
    work->convert(work, first, count, work->draws + items.first, room);
    gx_cpu_narrow(work->draws + items.first, work->call->outputs, first, count);
}

static gx_status draw(drawing work) {
    const gx_routine_call *call = work.call;
    int64_t count = gx_tensor_count(call->outputs);
    gx_generator generator;
    gx_generator_start(&generator, call->node, call->draws);
    work.draws =
        GX_NEW_ARRAY(call->scratch, double, (size_t)gx_min(count, BATCH) + GX_CPU_DOUBLE_SLACK);
    gx_cpu_items items = {0, PIECE, 0, convert_piece, &work};
    for (; work.first < count; work.first += BATCH) {
        items.count = gx_min(count - work.first, BATCH);
        gx_generator_draw(&generator, work.draws, (size_t)gx_cpu_round_up(items.count, 2));
        GX_TRY(gx_cpu_share(call, items));
    }
    return GX_OK;
}

static void stretch(const drawing *work, int64_t first, int64_t count, double *draws,
                    double *room) {
    (void)first;
    (void)room;
    for (int64_t i = 0; i < count; i++)
        draws[i] = work->start + work->scale * draws[i];
}

static gx_status run_uniform(const gx_routine_call *call) {
    double low = gx_node_float(call->node, "low", 0);
    return draw((drawing){call, stretch, low, gx_node_float(call->node, "high", 1) - low});
}

static void spread_normally(const drawing *work, int64_t first, int64_t count, double *draws,
                            double *room) {
    gx_cpu_path_of(work->call)->estimators->make_normal(draws, count);
    stretch(work, first, count, draws, room);
}

static gx_status run_normal(const gx_routine_call *call) {
    return draw((drawing){call, spread_normally, gx_node_float(call->node, "mean", 0),
                          gx_node_float(call->node, "scale", 1)});
}

static void toss(const drawing *work, int64_t first, int64_t count, double *draws, double *room) {
    gx_cpu_widen(work->call->inputs[0], first, count, room);
    for (int64_t i = 0; i < count; i++)
        draws[i] = draws[i] < room[i];
}

static gx_status run_bernoulli(const gx_routine_call *call) {
    return draw((drawing){call, toss});
}

/* ---- Multinomial ---- */

/* Turns rows of log-probabilities into running totals of probability, not scaled to 1. */
static void accumulate(void *context, gx_cpu_range rows, void *room) {
    const drawing *work = context;
    const gx_tensor *logits = work->call->inputs[0];
    int64_t classes = logits->shape[1];
    double *shares = room;
    for (int64_t i = 0; i < GX_CPU_DOUBLE_SLACK; i++)
        shares[classes + i] = 0;
    for (int64_t row = rows.first; row < rows.end; row++) {
        gx_cpu_widen(logits, row * classes, classes, shares);
        double peak = -INFINITY;
        for (int64_t i = 0; i < classes; i++)
            peak = shares[i] > peak ? shares[i] : peak;
        for (int64_t i = 0; i < classes; i++)
            shares[i] -= peak;
        gx_cpu_path_of(work->call)->estimators->exponentiate(shares, classes, 1);
        double total = 0;
        for (int64_t i = 0; i < classes; i++)
            work->draws[row * classes + i] = total += shares[i];
    }
}

/* Each draw takes the first class whose total is above it, which is found by halving. */
static void choose_classes(const drawing *work, int64_t first, int64_t count, double *draws,
                           double *room) {
    (void)room;
    int64_t classes = work->call->inputs[0]->shape[1];
    int64_t samples = work->call->outputs->shape[1];
    for (int64_t i = 0; i < count; i++) {
        const double *totals = work->totals + (first + i) / samples * classes;
        double drawn = draws[i] * totals[classes - 1];
        int64_t chosen = 0;
        for (int64_t left = classes - 1; left > 0; left /= 2) {
            int64_t stride = (left + 1) / 2;
            chosen += stride & -(int64_t)(totals[chosen + stride - 1] <= drawn);
        }
        draws[i] = (double)chosen;
    }
}

static gx_status run_multinomial(const gx_routine_call *call) {
    const gx_tensor *logits = call->inputs[0];
    int64_t classes = logits->shape[1];
    drawing totals = {call, .draws = gx_cpu_scratch(call, gx_tensor_count(logits), sizeof(double))};
    size_t room = (size_t)(classes + GX_CPU_DOUBLE_SLACK) * sizeof(double);
    GX_TRY(gx_cpu_share(call, (gx_cpu_items){logits->shape[0], gx_cpu_items_per_task(8 * classes),
                                             room, accumulate, &totals}));
    return draw((drawing){call, choose_classes, .totals = totals.draws});
}

/* ---- Dropout ---- */

static void drop(const drawing *work, int64_t first, int64_t count, double *draws, double *room) {
    const gx_tensor *mask = gx_cpu_output(work->call, 1);
    gx_cpu_widen(work->call->inputs[0], first, count, room);
    bool *flags = mask ? (bool *)mask->data + first : NULL;
    double ratio = work->start;
    for (int64_t i = 0; i < count; i++) {
        const double choices[] = {0, room[i] / (1 - ratio)}; /* a branch would be mispredicted */
        bool is_kept = draws[i] >= ratio;
        draws[i] = choices[is_kept];
        if (flags)
            flags[i] = is_kept;
    }
}

static gx_status run_dropout(const gx_routine_call *call) {
    const gx_tensor *ratio = gx_cpu_input(call, 1);
    return draw((drawing){call, drop, ratio ? gx_element_real(ratio->type, ratio->data, 0) : 0.5});
}

/* Otherwise the node is lowered to nothing. */
static bool drops_any(const gx_inference *node, uint64_t *variant) {
    *variant = 0;
    return gx_dropped_share(node->algebra, node->node, node->inputs) != 0 &&
           gx_dtype_bits(node->outputs[0].type) >= 8;
}

static const gx_cpu_routine routines[] = {
    {"RandomNormal", {NULL, run_normal}},        {"RandomNormalLike", {NULL, run_normal}},
    {"RandomUniform", {NULL, run_uniform}},      {"RandomUniformLike", {NULL, run_uniform}},
    {"Bernoulli", {NULL, run_bernoulli}},        {"Multinomial", {NULL, run_multinomial}},
    {"Dropout", {NULL, run_dropout}, drops_any},
};

const gx_cpu_routine_family gx_cpu_random = {"", routines, GX_COUNT(routines)};
