/* Running tasks on the host, with the oracle or a plug-in. The planner folds constants and finds
 * sizes this way, and the executor runs its fallbacks. */
#ifndef GX_CORE_PLAN_EVALUATE_H
#define GX_CORE_PLAN_EVALUATE_H

#include "core/plan/context.h"

/* The bytes of a tensor with this fact now; 0 if it is open or too large. */
size_t gx_fact_bytes(gx_algebra *algebra, const gx_fact *fact);

/* Gives the storage the fact's type and current shape. */
gx_status gx_storage_reshape_to_fact(gx_tensor_storage *storage, gx_algebra *algebra,
                                     const gx_fact *fact, gx_error *error);

/* A host tensor with the fact's contents, or with no data if it has none. `arena` is guarded. */
gx_status gx_fact_tensor(gx_algebra *algebra, const gx_fact *fact, gx_arena *arena, gx_tensor *out,
                         gx_error *error);

/* For each of the node's inputs that is computed, its tensor on the host. */
gx_status gx_task_gather(const gx_frame *frame, const gx_task *task, const gx_tensor **inputs,
                         gx_error *error);

/* Gives the inputs that are NULL, but not left out, a tensor made from their fact. */
gx_status gx_task_complete(gx_algebra *algebra, const gx_task *task, const gx_tensor **inputs,
                           gx_arena *arena, gx_error *error);

/* Writes the current values of a fact's `elements` into a host tensor of its type and shape. */
void gx_fact_write_elements(gx_algebra *algebra, const gx_fact *fact, const gx_tensor *tensor);

/* Runs a task. An input that is NULL is taken from its fact, and an output that is zeroed is made
 * in `arena`, which is guarded. */
gx_status gx_task_evaluate(gx_plan_context *context, gx_algebra *algebra, const gx_task *task,
                           const gx_tensor **inputs, gx_tensor *outputs, gx_arena *arena,
                           gx_error *error);

/* Copies a task's outputs to their slots, unless they were made there. */
gx_status gx_task_deliver(const gx_frame *frame, const gx_task *task, const gx_tensor *outputs,
                          gx_error *error);

/* Runs a task that has no body, from the frame to the frame. */
gx_status gx_task_evaluate_in_frame(gx_plan_context *context, gx_algebra *algebra,
                                    const gx_task *task, const gx_frame *frame, gx_error *error);

#endif
