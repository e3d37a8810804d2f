/* The random numbers of a node's run. Every backend takes them from here, so that a seed gives the
 * same on all. */
#ifndef GX_IR_DRAWS_H
#define GX_IR_DRAWS_H

#include "ir/graph.h"

#define GX_TWISTER_WORDS 624

/* Where random operators get their numbers. A node with no seed is seeded by the system. */
typedef struct gx_draws {
    _Atomic uint64_t *counts; /* of each node's runs so far, by id; with NULL, no seed is used */
    bool seeds_every_node;    /* by its id, so that two runs can be compared */
    uint64_t seed;            /* unless 0, does the same, and tells which numbers they get */
} gx_draws;

/* The Mersenne Twister MT19937, which ONNX's reference implementation also draws from. */
typedef struct gx_twister {
    uint32_t words[GX_TWISTER_WORDS];
    double drawn[GX_TWISTER_WORDS / 2]; /* from the words */
    size_t next;
} gx_twister;

/* Starts the generator for one run of a node, and counts that run. */
void gx_twister_start(gx_twister *twister, const gx_node *node, gx_draws draws);

/* Each is at least 0 and below 1, with 53 random bits. */
void gx_twister_draw(gx_twister *twister, double *out, size_t count);

#endif
