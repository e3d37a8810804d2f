/* What a run does besides for `gx check`, `gx bench` and the tests. */
#ifndef GX_CORE_RUN_INSPECT_H
#define GX_CORE_RUN_INSPECT_H

#include "core/run/stage.h"

/* ---- inspect.c ---- */

/* Before and after a stage's launches. */
gx_status gx_stage_poison(gx_executor *executor, const gx_stage *stage, const gx_layout *layout,
                          gx_error *error);
gx_status gx_stage_check_bands(gx_executor *executor, const gx_stage *stage,
                               const gx_layout *layout, gx_error *error);

/* Keep copies for gx_executor_visit_values(), if it is asked for. */
gx_status gx_stage_keep_values(const gx_invocation *call, const gx_stage *stage, gx_error *error);
gx_status gx_task_keep_values(const gx_invocation *call, const gx_task *task, gx_error *error);
void gx_forget_values(gx_executor *executor);

/* ---- profile.c ---- */

/* Times the stage's launches, which must have been bound to their spans. */
gx_status gx_stage_profile(gx_executor *executor, const gx_stage *stage, gx_error *error);

/* Runs a task on the host, and times it. */
gx_status gx_task_profile(const gx_invocation *call, gx_algebra *algebra, const gx_task *task,
                          gx_error *error);

/* NULL for one that has not been timed. */
const double *gx_step_microseconds(const gx_executor *executor, const void *kernel_or_task);

#endif
