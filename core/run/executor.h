/* The executor's insides, and the parts that run a plan. */
#ifndef GX_CORE_RUN_EXECUTOR_H
#define GX_CORE_RUN_EXECUTOR_H

#include "base/meter.h"
#include "core/plan/plan.h"

typedef struct gx_report gx_report;

typedef struct gx_output {
    gx_tensor_storage *result; /* of the last run, if it succeeded */
    gx_tensor_storage *state;  /* NULL unless it is fed back */
    int64_t reserved_length;
    bool is_pinned; /* a state that grows in place is to do so in host memory */
    bool is_left_out;
} gx_output;

typedef struct gx_input {
    bool is_bound;
    gx_tensor tensor;
    int64_t shape[GX_MAX_RANK];
    gx_tensor_storage *storage;
    bool is_kept;      /* the storage's copies on devices serve every run */
    gx_output *source; /* that is fed back to it */
    bool reads_state;  /* the source has run since the input was last set */
} gx_input;

typedef struct gx_kept_value {
    const gx_value *value;
    gx_tensor tensor;
} gx_kept_value;

/* Runs that have been started ahead, and where each that is not yet collected has its result. */
typedef struct gx_ahead {
    size_t started;
    size_t collected;
    gx_span results[GX_EVENTS];
} gx_ahead;

struct gx_executor {
    const gx_model *model;
    gx_options options;
    bool keeps_values;
    bool poisons;
    bool counts_work;
    gx_statistics statistics;
    uint64_t random;
    gx_device_options device_options;
    gx_device_set devices;

    gx_meter meter; /* of its host memory */
    gx_watch watch;

    gx_arena arena;     /* for as long as the executor lives */
    gx_arena scratch;   /* for one node on the host, or one layout */
    gx_table folded;    /* the outputs of constant tasks, by identity */
    bool *needed_nodes; /* by id: whether an output of its graph depends on it */
    bool is_surveyed;
    gx_plan_cache main;
    gx_plan_cache **bodies; /* by the id of their node, whose captures follow their inputs */
    gx_input *inputs;
    gx_output *outputs;
    gx_hash wiring; /* stands for the outputs that are left out or fed back */

    gx_ahead ahead;

    gx_arena kept_arena;
    GX_ARRAY(gx_kept_value) kept;

    bool is_profiling;
    gx_table launch_times; /* by kernel or task */

    gx_report *report;
    bool is_dry_run; /* for gx_executor_plan(): runs little, records nothing, and reports */
};

/* Whether a pass through the graph has to give this output. */
static inline bool gx_output_is_wanted(const gx_executor *executor, const gx_graph *graph,
                                       size_t output) {
    return graph != executor->model->graph || !executor->outputs[output].is_left_out;
}

/* ---- executor.c ---- */

/* To be called once an output has been fed back, left out or wanted again. */
void gx_executor_rewire(gx_executor *executor);

/* Brings `needed_nodes` up to date. */
void gx_executor_survey(gx_executor *executor);

/* ---- inputs.c ---- */

/* Lends the inputs now bound to a frame of the main graph. */
gx_status gx_inputs_lend(gx_executor *executor, gx_frame *frame, gx_error *error);

/* The open device that deals in this memory, or NULL. */
gx_device_context *gx_device_for_memory(gx_executor *executor, gx_memory memory);

/* ---- limits.c ---- */

/* Before a run or a dry run, and between its steps. */
void gx_limits_begin(gx_executor *executor);
gx_status gx_limits_check(const gx_executor *executor, gx_error *error);

/* ---- recovery.c ---- */

/* Opens a new device in the place of each that was lost. */
gx_status gx_executor_recover(gx_executor *executor, gx_error *error);

/* ---- plan cache.c ---- */

/* One run of a graph. The frame has its inputs. */
typedef struct gx_invocation {
    gx_executor *executor;
    gx_plan_cache *plans;
    gx_frame *frame;
    const gx_task *caller; /* of a body */
} gx_invocation;

/* Finds or makes each segment and runs it. The results tell which slots have the outputs. */
gx_status gx_plan_cache_run(const gx_invocation *call, const gx_result **results, gx_error *error);

void gx_plan_cache_init(gx_executor *executor, gx_plan_cache *plans, const gx_graph *graph,
                        size_t capture_count);

/* Frees the plans and the memory; the plan cache can run again. */
void gx_plan_cache_free(gx_executor *executor, gx_plan_cache *plans);

/* ---- conditions.c ---- */

/* Sets the segment's symbols from the frame, for as long as its conditions hold. */
gx_status gx_segment_fits(const gx_invocation *call, const gx_segment *segment, bool *fits,
                          gx_error *error);

/* ---- planner.c ---- */

/* Plans the first segment of `tree`, or one that follows `parent`, for what the frame now holds.
 * After a failure the tree can only be freed. */
gx_status gx_segment_plan(const gx_invocation *call, gx_plan_tree *tree, gx_segment *parent,
                          gx_segment **out, gx_error *error);

/* ---- host.c ---- */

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

/* Runs a task with the oracle. An input that is NULL is taken from its fact, and an output that is
 * zeroed is made in `arena`, which is guarded. */
gx_status gx_task_evaluate(gx_executor *executor, gx_algebra *algebra, const gx_task *task,
                           const gx_tensor **inputs, gx_tensor *outputs, gx_arena *arena,
                           gx_error *error);

/* Runs a task on the host, from the frame to the frame. */
gx_status gx_task_run(const gx_invocation *call, gx_algebra *algebra, const gx_task *task,
                      gx_error *error);

/* Computes with the oracle what a stage of an absent device would. */
gx_status gx_stage_emulate(const gx_invocation *call, const gx_stage *stage, gx_error *error);

gx_status gx_result_copy(const gx_invocation *call, gx_algebra *algebra, const gx_result *result,
                         gx_error *error);

/* ---- growth.c ---- */

/* The room that the state has, or is to get, for this run. */
int64_t gx_growth_capacity(const gx_executor *executor, gx_algebra *algebra,
                           const gx_growth *growth);

/* ---- control.c ---- */

gx_status gx_control_run(const gx_invocation *call, gx_algebra *algebra, const gx_task *task,
                         gx_error *error);

/* ---- layout.c ---- */

/* The layout for the symbols' current values. */
gx_status gx_stage_layout(gx_executor *executor, gx_stage *stage, gx_layout **out, gx_error *error);

/* The bytes that a buffer's contents fill now; 0 if they are too many. */
size_t gx_buffer_bytes(gx_algebra *algebra, const gx_buffer *buffer);

/* ---- weights.c ---- */

/* Uploads and prepares those of the stage's weights that the device lacks, and sets their spans. */
gx_status gx_stage_load_weights(const gx_model *model, gx_stage *stage, const gx_layout *layout,
                                gx_error *error);

/* ---- launch.c ---- */

gx_status gx_stage_launch(const gx_invocation *call, gx_stage *stage, gx_error *error);
bool gx_stage_is_captured(const gx_executor *executor, const gx_stage *stage);

/* Launches kernels `first` to `end` - 1 on the stage's spans, stopping at one that faults. */
gx_status gx_stage_launch_eagerly(gx_stage *stage, const gx_layout *layout, size_t first,
                                  size_t end, gx_error *error);

/* ---- inspect.c ---- */

#define GX_GUARD_BAND 256
#define GX_POISON_BYTE 0xff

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

/* Times the stage's launches, which must have been aimed at their spans. */
gx_status gx_stage_profile(gx_executor *executor, const gx_stage *stage, gx_error *error);

/* Runs a task on the host, and times it. */
gx_status gx_task_profile(const gx_invocation *call, gx_algebra *algebra, const gx_task *task,
                          gx_error *error);

/* NULL for one that has not been timed. */
const double *gx_step_microseconds(const gx_executor *executor, const void *kernel_or_task);

/* ---- report.c ---- */

/* Adds a segment that the dry run has reached to the report. */
gx_status gx_report_segment(const gx_invocation *call, const gx_segment *segment, gx_error *error);
void gx_report_free(gx_executor *executor);

#endif
