/* The making of one segment. Everything here runs under the guards of the plan's arena and of the
 * planner's scratch. */
#ifndef GX_CORE_PLAN_PLANNER_H
#define GX_CORE_PLAN_PLANNER_H

#include "core/plan/evaluate.h"

/* What became of a work item. */
typedef struct gx_visit {
    gx_work_item item;
    bool is_put_off;
    const gx_value_info *result; /* one of the values that it defined, if that is computed */
} gx_visit;

typedef struct gx_planner {
    gx_plan_context *context;
    const gx_plan_request *request;
    gx_plan_tree *tree;
    gx_segment *segment;
    gx_algebra *algebra;
    gx_arena *arena;  /* the plan's */
    gx_arena scratch; /* gone once the segment is made */
    gx_error *error;

    gx_value_info **values;          /* by id */
    GX_ARRAY(gx_work_item) worklist; /* the next one last */
    GX_ARRAY(gx_visit) visits;       /* in running order */
    bool is_blocked;                 /* the work item at hand needs what this segment computes */
    GX_ARRAY(gx_task *) tasks;
    GX_ARRAY(const gx_growth *) growths; /* those with a symbol of their own */
} gx_planner;

/* ---- walk.c ---- */

/* Turns the parent's remaining work items, or the whole graph, into tasks. It puts off those that
 * need data which this segment computes, and all that depend on them. */
gx_status gx_planner_walk(gx_planner *planner);

/* NULL for a value that is left out or that the walk has not reached. */
gx_value_info *gx_planner_find(gx_planner *planner, const gx_value *value);
void gx_planner_define(gx_planner *planner, const gx_value *value, gx_value_info *info);

/* ---- sizes.c ---- */

/* Defines the graph's inputs from what the frame holds. */
void gx_planner_read_inputs(gx_planner *planner);

/* See to it that a value's fact is not open, or has contents. Either may instead block the work
 * item, and mark the value as needed. */
void gx_planner_need_shape(gx_planner *planner, const gx_value *value);
gx_status gx_planner_need_contents(gx_planner *planner, const gx_value *value);

/* Makes a condition of the guards recorded so far. */
void gx_planner_take_guards(gx_planner *planner);

/* ---- fold.c ---- */

/* Whether a task gives the same in every run of the plan. */
bool gx_task_is_constant(const gx_task *task);

/* Folds a constant task, or defers it if its results are large. */
gx_status gx_planner_add_constant(gx_planner *planner, gx_task *task);

/* Makes a constant's contents readable on the host: folds a deferred value, and fetches external
 * data. Any other value, or NULL, is left alone. */
gx_status gx_planner_force(gx_planner *planner, gx_value_info *info);

/* ---- prune.c ---- */

bool gx_planner_ends_graph(const gx_planner *planner);

/* Keeps the tasks that the results need or, before the graph's end, that the blocked work items
 * need. The others are left to the next segment. Marks the values that outlive this one. */
void gx_planner_prune(gx_planner *planner);

/* ---- placement.c ---- */

/* Whether the node's `device_form` is to take the task's place. */
gx_status gx_planner_weigh_device_form(gx_planner *planner, gx_task *task, bool *out);

/* Gives each task to the first device that accepts it, and groups the tasks into stages. */
gx_status gx_planner_place(gx_planner *planner);

/* ---- routines.c ---- */

/* Sets the task's routine and tables, if the device runs it whole. */
gx_status gx_planner_find_routine(gx_planner *planner, gx_task *task, gx_device_context *device);

/* ---- lowering.c ---- */

/* Offers a task to a device, and sets its reason in `declines` if the device declines. */
gx_status gx_planner_offer(gx_planner *planner, gx_task *task, gx_device_context *device);

/* Lowers, fuses and compiles the stages on devices. If a device declines some tasks after all, it
 * sets their `declines` and `*is_declined`. */
gx_status gx_planner_build_stages(gx_planner *planner, bool *is_declined);

/* ---- growth.c ---- */

/* The room that the state has, or is to get, for this run. */
int64_t gx_growth_capacity(const gx_wiring *wiring, gx_algebra *algebra, const gx_growth *growth);

/* `grown`, the primitive of `info`, appends to `old`. Makes it do so in place, or returns NULL. */
gx_growth *gx_planner_grow_in_place(gx_planner *planner, gx_device_context *device, gx_prim *grown,
                                    const gx_value_info *old, const gx_value_info *info);

/* ---- slots.c ---- */

/* Gives a slot to each runtime value that needs one, and to each result. */
void gx_planner_assign_slots(gx_planner *planner);

#endif
