/* The planner as its caller sees it: what it is given, and what it is asked. */
#ifndef GX_CORE_PLAN_CONTEXT_H
#define GX_CORE_PLAN_CONTEXT_H

#include "core/plan/plan.h"
#include "core/plan/wiring.h"

/* What all plans of one executor are made from, and what they share. */
typedef struct gx_plan_context {
    const gx_model *model;
    const gx_options *options;
    gx_device_set *devices;
    gx_wiring *wiring;
    const gx_watch *watch;
    bool keeps_values; /* both as in gx_tool_options */
    bool poisons;
    bool guards_hunches; /* a plan then holds only where a new one would be the same */
    bool keeps_ones;     /* a size of 1 is a constant in general plans too */

    gx_draws draws;
    gx_arena scratch; /* for one task on the host, or one layout */
    gx_arena constants;
    gx_table folded; /* the outputs of constant tasks, by identity; in `constants` */
} gx_plan_context;

/* The inputs of a body that are carried from turn to turn without leaving their device. */
typedef struct gx_carried {
    size_t first;
    size_t count;
} gx_carried;

static inline bool gx_is_carried(gx_carried carried, size_t input) {
    return input >= carried.first && input - carried.first < carried.count;
}

/* A graph that is about to run, or to go on. The frame has its inputs, and all computed so far. */
typedef struct gx_plan_request {
    const gx_graph *graph;
    gx_frame *frame;
    const gx_task *caller; /* of a body; NULL for the main graph */
    gx_carried carried;
    bool is_general;
} gx_plan_request;

/* Plans the first segment of `tree`, or one that follows `parent`, for what the frame now holds.
 * Its programs have yet to be built. After a failure the tree can only be freed. */
gx_status gx_segment_plan(gx_plan_context *context, const gx_plan_request *request,
                          gx_plan_tree *tree, gx_segment *parent, gx_segment **out,
                          gx_error *error);

/* Builds its programs. That uses nothing else of its plan, which may run meanwhile. `background` is
 * as in gx_build. */
gx_status gx_segment_build(gx_segment *segment, size_t threads, const gx_watch *background,
                           gx_error *error);

/* About how many seconds that would take on so many threads. */
double gx_segment_estimate_build(const gx_segment *segment, size_t threads);

/* Sets the segment's symbols from the frame, for as long as its conditions hold. */
gx_status gx_segment_fits(gx_plan_context *context, const gx_segment *segment, gx_frame *frame,
                          bool *fits, gx_error *error);

#endif
