/* An executor's second thread, which plans and builds while general plans serve the runs. Only the
 * executor's own thread calls these. */
#ifndef GX_CORE_RUN_BACKGROUND_H
#define GX_CORE_RUN_BACKGROUND_H

#include "core/run/plan_cache.h"

typedef struct gx_background gx_background;

/* Asks for a plan of the main graph for the inputs in the frame. False if that cannot be made in
 * the background. */
bool gx_background_plan(const gx_invocation *call, bool is_general);

/* Asks that a segment be built. False if there is no thread or memory for that. */
bool gx_background_build(gx_executor *executor, gx_segment *segment);

/* The plans that have been finished since the last call, as a list. Those that failed are among
 * them, to be freed, with no segment. */
gx_plan_tree *gx_background_take_plans(gx_executor *executor);

/* Gives up building the plan's segments, or with NULL all work. It waits for a kernel that is being
 * compiled. */
void gx_background_abandon(gx_executor *executor, const gx_plan_tree *tree);

/* Waits until all that was asked for is done. */
void gx_background_finish(gx_executor *executor);

/* After all has been abandoned, and all plans are freed. */
void gx_background_free(gx_executor *executor);

#endif
