#include "ir/draws.h"

#include "base/checked.h"
#include "base/os/entropy.h"
#include "base/table.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

enum {
    SHIFT = 397
};

static bool read_seed(const gx_node *node, uint32_t *out) {
    double real = gx_node_float(node, "seed", NAN);
    *out = (uint32_t)gx_node_int(node, "seed", gx_element_integer(GX_F64, &real, 0));
    return !isnan(real) || gx_node_attribute(node, "seed", GX_ATTRIBUTE_INTS);
}

/* Tells this run's numbers from those of other runs with its seed; 0 for a seeded node's first. */
static uint64_t choose_stream(const gx_node *node, gx_draws draws, bool is_seeded) {
    if (!draws.counts || (!is_seeded && !draws.seeds_every_node && !draws.seed))
        return gx_system_entropy();
    uint64_t count = atomic_fetch_add(&draws.counts[node->id], 1);
    if (is_seeded)
        return count;
    uint64_t stream = count ^ (uint64_t)(node->id + 1) << 32;
    return draws.seed ? gx_hash_integer((gx_hash){draws.seed}, stream).low : stream;
}

void gx_twister_start(gx_twister *twister, const gx_node *node, gx_draws draws) {
    uint32_t *words = twister->words;
    uint64_t stream = choose_stream(node, draws, read_seed(node, &words[0]));
    for (uint32_t i = 1; i < GX_TWISTER_WORDS; i++)
        words[i] = 1812433253U * (words[i - 1] ^ (words[i - 1] >> 30)) + i;
    gx_hash key = gx_hash_integer((gx_hash){0}, stream);
    for (uint32_t i = 0; stream != 0 && i < GX_TWISTER_WORDS; i++)
        words[i] ^= (uint32_t)gx_hash_integer(key, i).low;
    twister->next = GX_COUNT(twister->drawn);
}

static uint32_t twisted(uint32_t own, uint32_t next, uint32_t far) {
    uint32_t joined = (own & 0x80000000U) | (next & 0x7fffffffU);
    return far ^ (joined >> 1) ^ (-(joined & 1) & 0x9908b0dfU);
}

static uint32_t tempered(uint32_t word) {
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c5680U;
    word ^= (word << 15) & 0xefc60000U;
    return word ^ (word >> 18);
}

/* The new words follow the old ones in one series, so the loops are plain enough to vectorise. */
static void twist(gx_twister *twister) {
    uint32_t series[2 * GX_TWISTER_WORDS];
    memcpy(series, twister->words, sizeof twister->words);
    for (size_t i = 0; i < GX_TWISTER_WORDS; i++)
        series[GX_TWISTER_WORDS + i] = twisted(series[i], series[i + 1], series[i + SHIFT]);
    memcpy(twister->words, series + GX_TWISTER_WORDS, sizeof twister->words);
    for (size_t i = 0; i < GX_TWISTER_WORDS; i++)
        series[i] = tempered(twister->words[i]);
    for (size_t i = 0; i < GX_COUNT(twister->drawn); i++)
        twister->drawn[i] =
            (int32_t)(series[2 * i] >> 5) * 0x1p-27 + (int32_t)(series[2 * i + 1] >> 6) * 0x1p-53;
    twister->next = 0;
}

void gx_twister_draw(gx_twister *twister, double *out, size_t count) {
    while (count > 0) {
        if (twister->next == GX_COUNT(twister->drawn))
            twist(twister);
        size_t taken = gx_size_min(count, GX_COUNT(twister->drawn) - twister->next);
        memcpy(out, twister->drawn + twister->next, taken * sizeof *out);
        twister->next += taken;
        out += taken;
        count -= taken;
    }
}
