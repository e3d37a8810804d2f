/* A graph's cache of plans, with the memory that its runs use. */
#ifndef GX_CORE_RUN_PLAN_CACHE_H
#define GX_CORE_RUN_PLAN_CACHE_H

#include "core/plan/context.h"

/* What the body of a Loop, Scan or SequenceMap needs besides. */
typedef struct gx_body_memory {
    gx_frame arguments; /* for each input: its storage, where it has none of the caller's */
    gx_carried carried;
    gx_arena arena; /* for its node's run */
    gx_arena turn_arenas[2];
} gx_body_memory;

typedef struct gx_plan_cache {
    gx_executor *executor;
    const gx_graph *graph;
    gx_plan_tree *trees; /* the most recently used first */
    gx_frame frame;
    gx_body_memory body;
} gx_plan_cache;

/* One run of a graph. The frame has its inputs. */
typedef struct gx_invocation {
    gx_executor *executor;
    gx_plan_cache *plans;
    gx_frame *frame;
    const gx_task *caller; /* of a body */
} gx_invocation;

void gx_plan_cache_init(gx_plan_cache *plans, gx_executor *executor, const gx_graph *graph,
                        size_t capture_count);

/* Both leave a cache that can run again. The first frees the memory, the second the plans too. */
void gx_plan_cache_trim(gx_plan_cache *plans);
void gx_plan_cache_clear(gx_plan_cache *plans);

/* NULL when memory runs out. */
gx_plan_tree *gx_plan_tree_new(const gx_allocator *allocator, gx_hash wiring);

/* Between runs: takes in the plans that the background has finished, and drops what is too much. */
void gx_plan_cache_update(gx_plan_cache *plans);

/* These three are about the first segments of plans, or else those that follow `parent`. A search
 * gives NULL if none of that kind fits. A new segment is not built. If making one fails, its plan
 * is gone. Only a segment that has been chosen may run. */
gx_status gx_plan_cache_search(const gx_invocation *call, const gx_segment *parent, bool is_general,
                               gx_segment **out, gx_error *error);
gx_status gx_plan_cache_add(const gx_invocation *call, gx_segment *parent, bool is_general,
                            gx_segment **out, gx_error *error);
void gx_plan_cache_choose(gx_plan_cache *plans, gx_segment *segment);

/* ---- choice.c ---- */

/* Finds or makes the segment that fits this run: the first, or one that follows `parent`. */
gx_status gx_plan_cache_find(const gx_invocation *call, gx_segment *parent, gx_segment **out,
                             gx_error *error);

#endif
