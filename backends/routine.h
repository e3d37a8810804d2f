/* A routine is a backend's own code for a whole node, where primitives cannot say what the node
 * does, or say it slowly. It runs between stages, on tensors in the host's memory. */
#ifndef GX_BACKENDS_ROUTINE_H
#define GX_BACKENDS_ROUTINE_H

#include "ir/draws.h"
#include "ir/op.h"

typedef struct gx_device gx_device;

typedef struct gx_routine_setup {
    gx_device *device;
    const gx_node *node;
    const gx_fact *const *inputs; /* only their types may be read */
    uint64_t variant;
    gx_arena *arena;   /* for the tables; guarded */
    gx_arena *scratch; /* guarded */
    gx_error *error;
} gx_routine_setup;

typedef struct gx_routine_call {
    gx_device *device;
    const gx_node *node;
    const void *tables;
    const gx_tensor *const *inputs; /* NULL for one left out; nothing past an end may be read */

    /* One whose shape the rule gave comes with data, to be overwritten whole. One that the rule
     * left open, or that the node leaves out, comes zeroed; an open one is made in `scratch`. */
    gx_tensor *outputs;
    gx_arena *scratch; /* guarded */

    /* Guarded. A first output of strings or containers is made here instead, and is not copied. So
     * it may point only into this arena, the tables and the model. */
    gx_arena *home;

    gx_draws draws;
    gx_error *error;
} gx_routine_call;

typedef struct gx_routine {
    /* Optional. Makes the tables once for each node, types of its inputs and variant. All of the
     * model's executors share them, and only read them. */
    gx_status (*prepare)(const gx_routine_setup *setup, const void **tables);

    /* Not called if every output is known to be empty. Bad data is GX_FAULT. */
    gx_status (*run)(const gx_routine_call *call);
} gx_routine;

typedef struct gx_routine_choice {
    const gx_routine *routine; /* NULL for none */
    uint64_t variant;          /* what else the tables depend on, such as an FFT's length */
} gx_routine_choice;

#endif
