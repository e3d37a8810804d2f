/* Operators that draw random numbers. Each run of a node starts a generator of its own. */
#include "backends/cpu_ref/support.h"

#include <math.h>
#include <string.h>

enum {
    BATCH = 32
};

typedef struct series {
    gx_generator generator;
    double drawn[BATCH];
    size_t count;
} series;

/* In a device form, a node is given its key as the last input. */
static series *generator_for(const gx_ref_call *call) {
    const gx_node *node = call->node;
    series *source = GX_NEW(call->arena, series);
    if (node->domain[0] != '\0')
        memcpy(source->generator.key, call->inputs[node->input_count - 1]->data,
               sizeof source->generator.key);
    else
        gx_generator_start(&source->generator, node, call->draws);
    return source;
}

static double next_uniform(series *source) {
    if (source->count % BATCH == 0)
        gx_generator_draw(&source->generator, source->drawn, BATCH);
    return source->drawn[source->count++ % BATCH];
}

static gx_status run_key(const gx_ref_call *call) {
    gx_generator generator;
    gx_generator_start(&generator, call->node, call->draws);
    memcpy(call->outputs->data, generator.key, sizeof generator.key);
    return GX_OK;
}

static gx_status run_uniform(const gx_ref_call *call) {
    series *source = generator_for(call);
    double low = gx_node_float(call->node, "low", 0);
    double high = gx_node_float(call->node, "high", 1);
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i))
        gx_ref_set_real(call->outputs, i, low + (high - low) * next_uniform(source));
    return GX_OK;
}

/* Box and Muller's transform, which gives two at a time. */
static gx_status run_normal(const gx_ref_call *call) {
    series *source = generator_for(call);
    double mean = gx_node_float(call->node, "mean", 0);
    double scale = gx_node_float(call->node, "scale", 1);
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i += 2) {
        gx_ref_spend(call, 1);
        double radius = scale * sqrt(-2 * log(1 - next_uniform(source)));
        double angle = 2 * M_PI * next_uniform(source);
        gx_ref_set_real(call->outputs, i, mean + radius * cos(angle));
        if (i + 1 < count)
            gx_ref_set_real(call->outputs, i + 1, mean + radius * sin(angle));
    }
    return GX_OK;
}

static gx_status run_bernoulli(const gx_ref_call *call) {
    series *source = generator_for(call);
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i))
        gx_ref_set_integer(call->outputs, i,
                           next_uniform(source) < gx_ref_real(call->inputs[0], i));
    return GX_OK;
}

/* Turns a row of log-probabilities into running totals of probability, not scaled to 1. */
static void accumulate(double *row, int64_t classes) {
    double peak = -INFINITY;
    for (int64_t i = 0; i < classes; i++)
        peak = fmax(peak, row[i]);
    for (int64_t i = 0; i < classes; i++)
        row[i] = (i > 0 ? row[i - 1] : 0) + exp(row[i] - peak);
}

static gx_status run_multinomial(const gx_ref_call *call) {
    series *source = generator_for(call);
    int64_t classes = call->inputs[0]->shape[1];
    double *logits = gx_ref_widen(call, call->inputs[0]);
    for (gx_ref_walk walk = gx_ref_walk_of(call->outputs); !walk.done; gx_ref_walk_next(&walk)) {
        double *totals = logits + walk.at[0] * classes;
        if (walk.at[1] == 0)
            accumulate(totals, classes);
        double draw = next_uniform(source) * totals[classes - 1];
        int64_t chosen = 0;
        while (chosen < classes - 1 && totals[chosen] <= draw)
            chosen++;
        gx_ref_spend(call, chosen);
        gx_ref_set_integer(call->outputs, walk.position, chosen);
    }
    return GX_OK;
}

static gx_status run_dropout(const gx_ref_call *call) {
    const gx_tensor *mask = gx_ref_output(call, 1);
    double ratio = gx_ref_integer_or(call, 2, 0) ? gx_ref_real_or(call, 1, 0.5) : 0;
    series *source = ratio > 0 ? generator_for(call) : NULL;
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
        bool is_kept = !source || next_uniform(source) >= ratio;
        gx_ref_set_real(call->outputs, i,
                        is_kept ? gx_ref_real(call->inputs[0], i) / (1 - ratio) : 0);
        if (mask)
            gx_ref_set_integer(mask, i, is_kept);
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"RandomNormal", run_normal},   {"RandomNormalLike", run_normal},
    {"RandomUniform", run_uniform}, {"RandomUniformLike", run_uniform},
    {"Bernoulli", run_bernoulli},   {"Multinomial", run_multinomial},
    {"Dropout", run_dropout},       {"Key", run_key},
};

const gx_ref_family gx_ref_random = {"", ops, GX_COUNT(ops) - 1};
const gx_ref_family gx_ref_keyed_draws = {"graphexec.auxiliary", ops, GX_COUNT(ops)};
