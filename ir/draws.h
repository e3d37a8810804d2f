/* The random numbers of a node's run. Every backend follows this, so that a seed gives the same on
 * all. A run has a *key*, and its draw number i is Threefry-2x32-20 of i under that key. So a
 * device can make any draw on its own: see ir/ops/keyed_draws.c. */
#ifndef GX_IR_DRAWS_H
#define GX_IR_DRAWS_H

#include "ir/graph.h"

#define GX_THREEFRY_ROUNDS 20
#define GX_THREEFRY_PARITY 0x1bd11bdaU
#define GX_THREEFRY_ROTATIONS                                                                      \
    { 13, 15, 26, 6, 17, 29, 16, 24 }
#define GX_TWISTER_WORDS 624

/* Where random operators get their numbers. A node with no seed is seeded by the system. */
typedef struct gx_draws {
    _Atomic uint64_t *counts; /* of each node's runs so far, by id; with NULL, no seed is used */
    bool seeds_every_node;    /* by its id, so that two runs can be compared */
    uint64_t seed;            /* unless 0, does the same, and tells which numbers they get */
} gx_draws;

/* The Mersenne Twister MT19937. */
typedef struct gx_twister {
    uint32_t words[GX_TWISTER_WORDS];
    double drawn[GX_TWISTER_WORDS / 2]; /* from the words */
    size_t next;
} gx_twister;

/* The draws of one run, in order. */
typedef struct gx_generator {
    uint32_t key[2];
    uint64_t next;
    bool uses_twister;
    gx_twister twister;
} gx_generator;

/* ONNX's own tests fix what a seeded Dropout draws first: NumPy's numbers. So it has the Twister,
 * which only the host runs. */
bool gx_draws_as_numpy(const gx_node *node);

/* Starts the generator for one run of a node, and counts that run. */
void gx_generator_start(gx_generator *generator, const gx_node *node, gx_draws draws);

/* Each is at least 0 and below 1, with 53 random bits. */
void gx_generator_draw(gx_generator *generator, double *out, size_t count);

#endif
