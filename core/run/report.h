/* What the parts of a plan's report share. The report's arena is guarded. */
#ifndef GX_CORE_RUN_REPORT_H
#define GX_CORE_RUN_REPORT_H

#include "core/plan/evaluate.h"
#include "core/run/inspect.h"

typedef struct gx_placed_node {
    gx_placement placement;
    bool computes; /* the host's driving of a loop does not count */
    size_t devices_declined;
} gx_placed_node;

struct gx_report {
    gx_arena arena;
    gx_plan plan;
    gx_placed_node *nodes;
    GX_ARRAY(gx_step) steps;
    GX_ARRAY(gx_flow) flows;
    gx_table makers;   /* the steps that write each runtime value, or that drive each loop's task */
    gx_table segments; /* those reported, as a body reaches its own at each turn */
    gx_table weights;  /* those counted */
    gx_table slot_bytes; /* the most that each slot holds */
    uint64_t working_bytes[GX_MAX_DEVICES];
};

/* ---- report.c ---- */

/* Adds a segment that the dry run has reached to the report. */
gx_status gx_report_segment(const gx_invocation *call, const gx_segment *segment, gx_error *error);
void gx_report_free(gx_executor *executor);

/* ---- flows.c ---- */

/* Add what flows into a stage, whose steps begin at `first_step`, or into the graph's outputs. */
void gx_report_stage_flows(const gx_invocation *call, const gx_stage *stage, size_t first_step);
void gx_report_result_flows(const gx_invocation *call, const gx_segment *segment);

/* ---- work.c ---- */

gx_work gx_kernel_work(gx_algebra *algebra, const gx_kernel *kernel, gx_arena *arena);
gx_work gx_task_work(gx_algebra *algebra, const gx_task *task);

#endif
