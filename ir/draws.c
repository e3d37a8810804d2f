#include "ir/draws.h"

#include "base/checked.h"
#include "base/os/entropy.h"
#include "base/table.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

enum {
    SHIFT = 397,
    LANES = 32 /* of Threefry's blocks that are made together, in loops that vectorise */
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

/* ---- Threefry ---- */

static void encrypt_counters(const uint32_t key[2], uint64_t first, double out[LANES]) {
    static const int rotations[] = GX_THREEFRY_ROTATIONS;
    const uint32_t keys[] = {key[0], key[1], key[0] ^ key[1] ^ GX_THREEFRY_PARITY};
    uint32_t left[LANES];
    uint32_t right[LANES];
    for (uint32_t i = 0; i < LANES; i++) {
        uint32_t low = (uint32_t)first + i;
        left[i] = low + keys[0];
        right[i] = (uint32_t)(first >> 32) + (low < i) + keys[1];
    }
    for (uint32_t turn = 1; turn <= GX_THREEFRY_ROUNDS / 4; turn++) {
        const int *by = rotations + (turn - 1) % 2 * 4;
        for (size_t i = 0; i < LANES; i++) {
            uint32_t one = left[i];
            uint32_t other = right[i];
#pragma GCC unroll 4
            for (size_t round = 0; round < 4; round++) {
                one += other;
                other = (other << by[round] | other >> (32 - by[round])) ^ one;
            }
            left[i] = one + keys[turn % 3];
            right[i] = other + keys[(turn + 1) % 3] + turn;
        }
    }
    for (size_t i = 0; i < LANES; i++)
        out[i] = (int32_t)(left[i] >> 1) * 0x1p-31 +
                 (int32_t)((left[i] & 1) << 21 | right[i] >> 11) * 0x1p-53;
}

static void draw_by_key(gx_generator *generator, double *out, size_t count) {
    for (size_t done = 0; done < count; done += LANES) {
        double drawn[LANES];
        encrypt_counters(generator->key, generator->next + done, drawn);
        memcpy(out + done, drawn, gx_size_min(count - done, LANES) * sizeof *out);
    }
    generator->next += count;
}

/* ---- The Twister ---- */

static void start_twister(gx_twister *twister, uint32_t seed, uint64_t stream) {
    uint32_t *words = twister->words;
    words[0] = seed;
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

static void draw_by_twister(gx_twister *twister, double *out, size_t count) {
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

/* ---- Either ---- */

bool gx_draws_as_numpy(const gx_node *node) {
    return gx_node_is(node, "Dropout") && gx_node_has_attribute(node, "seed");
}

void gx_generator_start(gx_generator *generator, const gx_node *node, gx_draws draws) {
    uint32_t seed = 0;
    uint64_t stream = choose_stream(node, draws, read_seed(node, &seed));
    uint64_t mixed = stream == 0 ? 0 : gx_hash_integer((gx_hash){0}, stream).low;
    generator->key[0] = seed ^ (uint32_t)mixed;
    generator->key[1] = (uint32_t)(mixed >> 32);
    generator->next = 0;
    generator->uses_twister = gx_draws_as_numpy(node);
    if (generator->uses_twister)
        start_twister(&generator->twister, seed, stream);
}

void gx_generator_draw(gx_generator *generator, double *out, size_t count) {
    if (generator->uses_twister)
        draw_by_twister(&generator->twister, out, count);
    else
        draw_by_key(generator, out, count);
}
