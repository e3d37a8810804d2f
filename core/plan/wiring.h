/* How an executor's outputs are used: which are left out, and which are fed back as state. A plan
 * of the main graph holds only for the wiring that it was made for. */
#ifndef GX_CORE_PLAN_WIRING_H
#define GX_CORE_PLAN_WIRING_H

#include "core/device/tensor_storage.h"

/* An output that is fed back. */
typedef struct gx_state {
    gx_tensor_storage *storage;
    int64_t reserved_length;
    bool is_pinned; /* if it grows in place, it is to do so in host memory */
} gx_state;

typedef struct gx_wiring {
    const gx_model *model;
    bool *is_left_out;  /* for each output */
    gx_state *states;   /* for each output; its storage is NULL unless it is fed back */
    gx_state **sources; /* for each input: the state that is fed back to it, or NULL */
    gx_hash hash;       /* of `is_left_out` and `sources` */

    bool *is_node_needed; /* by id: a wanted output of its graph depends on it */
    bool is_surveyed;     /* that is up to date */
} gx_wiring;

/* Wants every output, and feeds back none. `arena` is guarded. */
void gx_wiring_init(gx_wiring *wiring, const gx_model *model, gx_arena *arena);

/* A copy for planning with, whose states have their room but no memory. `arena` is guarded. */
void gx_wiring_copy(gx_wiring *copy, const gx_wiring *wiring, gx_arena *arena);

void gx_wiring_want(gx_wiring *wiring, size_t output, bool is_wanted);
void gx_wiring_feed_back(gx_wiring *wiring, size_t output, size_t input);

/* Brings `is_node_needed` up to date. */
void gx_wiring_survey(gx_wiring *wiring);

/* Whether a pass through the graph, which may be a body or a branch, has to give this output. */
static inline bool gx_wiring_wants(const gx_wiring *wiring, const gx_graph *graph, size_t output) {
    return graph != wiring->model->graph || !wiring->is_left_out[output];
}

#endif
