/* Operators that draw random numbers. Each run of a node starts a generator of its own. */
#include "backends/cpu_ref/support.h"

#include "base/os/entropy.h"
#include "base/table.h"

#include <math.h>
#include <stdatomic.h>

/* The Mersenne Twister MT19937, which ONNX's reference implementation also draws from. */
enum {
    TWISTER_WORDS = 624,
    TWISTER_SHIFT = 397
};

typedef struct generator {
    uint32_t words[TWISTER_WORDS];
    size_t next;
} generator;

static bool read_seed(const gx_ref_call *call, uint32_t *out) {
    double real = gx_node_float(call->node, "seed", NAN);
    *out = (uint32_t)gx_node_int(call->node, "seed", gx_element_integer(GX_F64, &real, 0));
    return !isnan(real) || gx_node_attribute(call->node, "seed", GX_ATTRIBUTE_INTS);
}

/* Tells this run's numbers from those of other runs with its seed; 0 for a seeded node's first. */
static uint64_t choose_stream(const gx_ref_call *call, bool is_seeded) {
    gx_ref_draws draws = call->draws;
    if (!draws.counts || (!is_seeded && !draws.seeds_every_node))
        return gx_system_entropy();
    uint64_t count = atomic_fetch_add(&draws.counts[call->node->id], 1);
    return is_seeded ? count : count ^ (uint64_t)(call->node->id + 1) << 32;
}

static generator *generator_for(const gx_ref_call *call) {
    generator *source = GX_NEW(call->arena, generator);
    uint64_t stream = choose_stream(call, read_seed(call, &source->words[0]));
    for (uint32_t i = 1; i < TWISTER_WORDS; i++)
        source->words[i] = 1812433253U * (source->words[i - 1] ^ (source->words[i - 1] >> 30)) + i;
    gx_hash key = gx_hash_integer((gx_hash){0}, stream);
    for (uint32_t i = 0; stream != 0 && i < TWISTER_WORDS; i++)
        source->words[i] ^= (uint32_t)gx_hash_integer(key, i).low;
    return source;
}

static uint32_t next_word(generator *source) {
    size_t own = source->next;
    source->next = (own + 1) % TWISTER_WORDS;
    uint32_t joined =
        (source->words[own] & 0x80000000U) | (source->words[source->next] & 0x7fffffffU);
    uint32_t word = source->words[(own + TWISTER_SHIFT) % TWISTER_WORDS] ^ (joined >> 1);
    if (joined & 1)
        word ^= 0x9908b0dfU;
    source->words[own] = word;
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c5680U;
    word ^= (word << 15) & 0xefc60000U;
    return word ^ (word >> 18);
}

/* At least 0 and below 1, with 53 random bits. */
static double next_uniform(generator *source) {
    uint32_t high = next_word(source) >> 5;
    uint32_t low = next_word(source) >> 6;
    return high * 0x1p-27 + low * 0x1p-53;
}

static gx_status run_uniform(const gx_ref_call *call) {
    generator *source = generator_for(call);
    double low = gx_node_float(call->node, "low", 0);
    double high = gx_node_float(call->node, "high", 1);
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i))
        gx_ref_set_real(call->outputs, i, low + (high - low) * next_uniform(source));
    return GX_OK;
}

/* Box and Muller's transform, which gives two at a time. */
static gx_status run_normal(const gx_ref_call *call) {
    generator *source = generator_for(call);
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
    generator *source = generator_for(call);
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
    generator *source = generator_for(call);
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
    generator *source = ratio > 0 ? generator_for(call) : NULL;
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
    {"Dropout", run_dropout},
};

const gx_ref_family gx_ref_random = {"", ops, GX_COUNT(ops)};
