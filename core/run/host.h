/* The parts of a run that the host does itself. */
#ifndef GX_CORE_RUN_HOST_H
#define GX_CORE_RUN_HOST_H

#include "core/run/executor.h"

/* Runs a task on the host, from the frame to the frame. */
gx_status gx_task_run(const gx_invocation *call, gx_algebra *algebra, const gx_task *task,
                      gx_error *error);

/* The same for a Loop, Scan or SequenceMap; in control.c. */
gx_status gx_control_run(const gx_invocation *call, gx_algebra *algebra, const gx_task *task,
                         gx_error *error);

/* Computes with the oracle what a stage of an absent device would. */
gx_status gx_stage_emulate(const gx_invocation *call, const gx_stage *stage, gx_error *error);

/* Fills the slot of a result that no task has written there. */
gx_status gx_result_copy(const gx_invocation *call, gx_algebra *algebra, const gx_result *result,
                         gx_error *error);

/* routine.c: runs a task that has a routine, from the frame to the frame. */
gx_status gx_routine_run(const gx_invocation *call, gx_algebra *algebra, const gx_task *task,
                         gx_error *error);

#endif
