/* The operators that hold graphs: If, Loop, Scan and SequenceMap, driven on host tensors. */
#ifndef GX_BACKENDS_CPU_REF_CONTROL_H
#define GX_BACKENDS_CPU_REF_CONTROL_H

#include "backends/cpu_ref/cpu_ref.h"

/* Runs a node's graph once, with a tensor for each of its inputs and outputs. The outputs need
 * last only until the next call, and may share memory with the inputs. */
typedef struct gx_ref_body {
    gx_status (*run)(void *context, const gx_graph *graph, const gx_tensor *inputs,
                     gx_tensor *outputs, gx_error *error);
    void *context;

    /* By gx_node_read()'s index: the captures, and any state that the driver is not given. They are
     * for a graph that never runs, and need only types and shapes. */
    const gx_tensor *reads;

    gx_arena *arenas; /* optional: two for the state, so that a later run allocates nothing */
} gx_ref_body;

/* Makes the node's outputs in the call's arena. Errors name the node. */
gx_status gx_ref_run_control(const gx_ref_call *call, const gx_ref_body *body);

#endif
