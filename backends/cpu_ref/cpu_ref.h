/* The oracle: ONNX nodes as plain loops on host tensors, and the last fallback. It widens to
 * double or a 64-bit integer, computes, and rounds once. It shares the loader and the shape rules
 * with the rest of graphexec, and no formula or index arithmetic. */
#ifndef GX_BACKENDS_CPU_REF_H
#define GX_BACKENDS_CPU_REF_H

#include "base/limits/watch.h"
#include "base/os/threads.h"
#include "ir/draws.h"

typedef struct gx_ref_call {
    const gx_node *node;
    const gx_tensor *const *inputs; /* for each of the node's; NULL for one left out */

    /* For each of the node's. One whose shape the rule gave comes with type, shape and data that
     * the loop must overwrite whole. One that the rule left open, or that the node leaves out,
     * comes zeroed. An open one is made in `arena`, and may share memory with the inputs. */
    gx_tensor *outputs;

    gx_arena *arena; /* guarded; also for scratch. It outlives the outputs */
    size_t threads;  /* for gx_parallel_for() */
    gx_draws draws;
    gx_error *error;
    const gx_watch *watch; /* or NULL */
    int64_t *credit;       /* set by gx_ref_run_node(), for gx_ref_spend() */
    double level_error;    /* see gx_ref_run */
} gx_ref_call;

/* An operator's loop. It reads `node->opset` where versions differ. */
typedef struct gx_ref_op {
    const char *name;
    gx_status (*run)(const gx_ref_call *call);
} gx_ref_op;

/* The operators of one file of this folder. */
typedef struct gx_ref_family {
    const char *domain;
    const gx_ref_op *ops;
    size_t count;
} gx_ref_family;

/* NULL for If, Loop and Scan, which the graph's walker runs. */
const gx_ref_op *gx_ref_find(const gx_node *node);

/* Runs a node whose shape rule has passed. Bad data is GX_FAULT. Errors name the node. */
gx_status gx_ref_run_node(const gx_ref_op *op, const gx_ref_call *call);

typedef struct gx_ref_run {
    const gx_model *model;
    const gx_tensor *const *inputs; /* for each of the graph's; NULL for its default */
    gx_tensor *outputs;             /* for each of the graph's; made in `arena` */
    gx_arena *arena;                /* guarded by the call */
    size_t threads;

    /* Optional. Sees each node once it has run, those in branches of If too, and may overwrite
     * the data of its outputs. */
    gx_status (*observe)(void *context, const gx_ref_call *call);
    void *context;

    /* Optional. A relative error for the floats that an operator on codes computes and quantises
     * again, which `observe` cannot reach. With one, operators also round all that their
     * `accuracy_level` allows. */
    double level_error;

    bool seeds_every_node; /* see gx_draws */

    uint64_t memory_limit; /* these four as in gx_options */
    uint64_t time_limit_ms;
    bool (*should_stop)(void *context);
    void *stop_context;
} gx_ref_run;

/* Runs the whole model as loaded, with no planner. */
gx_status gx_ref_run_model(const gx_ref_run *run, gx_error *error);

#endif
