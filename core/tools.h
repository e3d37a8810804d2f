/* What `gx` and the tests use beyond the public API. This header is not installed. */
#ifndef GX_CORE_TOOLS_H
#define GX_CORE_TOOLS_H

#include "backends/backend.h"
#include "core/device/statistics.h"

typedef struct gx_tool_options {
    const char *target;        /* such as "sm_90": plan and compile for a GPU that is not there */
    const gx_backend *backend; /* takes the place of the built-in one that has its name */
    const gx_executor *donor;  /* lends its device if its backend asks, and is closed last */
    const gx_table *trial;     /* as in gx_device_options */
    bool keep_values;          /* reuse no memory, so that gx_executor_visit_values() works */
    bool counts_work;          /* give the steps of a plan their `work` */
    bool poison;               /* fill buffers with NaN bits, and check guard bands round them */

    /* If set, takes the place of the model's, and every random node has a seed. */
    _Atomic uint64_t *draw_counts;

    struct gx_kernel_file *collected; /* as in gx_device_options */
} gx_tool_options;

gx_status gx_executor_open_for_tools(const gx_model *model, const gx_options *options,
                                     const gx_tool_options *tools, gx_executor **out,
                                     gx_error *error);

gx_status gx_model_check_for_tools(const gx_model *model, const gx_options *options,
                                   const gx_tool_options *tools, const gx_tensor *const *inputs,
                                   const char *folder, gx_check **out, gx_error *error);

/* Runs the oracle's loops with no planner. `inputs` has a host tensor, or NULL, for each of the
 * model's. The outputs are made in `arena`. Of the options, the threads and the limits count. */
gx_status gx_model_run_oracle(const gx_model *model, const gx_tensor *const *inputs,
                              const gx_options *options, gx_arena *arena, gx_tensor *outputs,
                              gx_error *error);

/* Copies the inputs now bound to the devices that read them; later runs use those copies. */
gx_status gx_executor_keep_inputs_on_device(gx_executor *executor, gx_error *error);

/* Says how long the state in `input` may become, should it grow in place. Otherwise its room is
 * doubled whenever it runs out. */
gx_status gx_executor_reserve_state(gx_executor *executor, const char *input, int64_t length,
                                    gx_error *error);

/* Asks that the state in `input` lie in pinned host memory. It does if it grows in place, on a
 * backend that has such memory. The second gives the bytes of all that do. */
gx_status gx_executor_pin_state(gx_executor *executor, const char *input, gx_error *error);
uint64_t gx_executor_pinned_bytes(const gx_executor *executor);

/* Cuts the state in `input` to `length` along `axis`. That is free for one that grows in place. */
gx_status gx_executor_truncate_state(gx_executor *executor, const char *input, size_t axis,
                                     int64_t length, gx_error *error);

/* The memory that an output's state has, spare room included. */
uint64_t gx_executor_state_bytes(const gx_executor *executor, size_t output);

/* Whether the last run left a fed-back output on a device that need not be waited for. If so, up to
 * two runs may be started ahead, and that output of the older one collected while the other runs.
 * GX_FAULT from either call names no cause and may be either run's, and state has advanced all the
 * same. Catching up waits for all, and drops what was not collected. */
bool gx_executor_can_run_ahead(const gx_executor *executor, size_t output);
gx_status gx_executor_run_ahead(gx_executor *executor, size_t output, gx_error *error);
gx_status gx_executor_collect(gx_executor *executor, void *bytes, gx_error *error);
gx_status gx_executor_catch_up(gx_executor *executor, gx_error *error);

/* Whether general plans serve new sizes while their kernels compile. If so, preparing has the one
 * for the inputs now bound made in the background, and the end of the call waits for it. */
bool gx_executor_uses_general_plans(const gx_executor *executor);
gx_status gx_executor_prepare(gx_executor *executor, gx_error *error);

/* Waits until the background has nothing left to do. */
void gx_executor_await_kernels(gx_executor *executor);

/* Gives a size of 1 general plans of its own, as suits a decoder's batch and its steps. */
void gx_executor_keep_ones(gx_executor *executor);

/* These bracket runs that make one answer. The first answer may wait a while for its own kernels.
 */
void gx_executor_begin_call(gx_executor *executor);
void gx_executor_end_call(gx_executor *executor, gx_status status);

#define GX_MAX_RANGES 32

/* Sizes for which an executor is to plan and compile. */
typedef struct gx_sweep {
    const gx_size_range *ranges; /* no step is 0; errors show those that have a name */
    size_t range_count;
    void *context;

    /* Binds the inputs for a size from each range. No size of an input may fall as those rise. */
    gx_status (*bind)(void *context, const int64_t *sizes, gx_error *error);

    /* Or NULL. Where it is false, it must be so for all greater sizes too. */
    bool (*is_possible)(void *context, const int64_t *sizes);
} gx_sweep;

/* What sweeps have found. Each adds to it. */
typedef struct gx_coverage {
    size_t plans;
    bool has_host_stages;
    bool reads_inputs;    /* the contents of some input give sizes */
    bool depends_on_data; /* only a part of some plan follows from the sizes */
} gx_coverage;

/* Makes each plan that a new executor would make for any of these sizes. */
gx_status gx_executor_sweep(gx_executor *executor, const gx_sweep *sweep, gx_coverage *coverage,
                            gx_error *error);

/* Binds zeros, which take no memory however many they are. */
gx_status gx_executor_set_zeros(gx_executor *executor, const char *name, gx_dtype type, size_t rank,
                                const int64_t *shape, gx_error *error);

/* Those that it was opened with, with the defaults filled in. */
const gx_model *gx_executor_model(const gx_executor *executor);
const gx_options *gx_executor_options(const gx_executor *executor);

/* Whether one of its devices sums products of 8-bit floats in less than float32. */
bool gx_executor_has_narrow_sums(const gx_executor *executor);

/* The `ample_rows` of its first device's policy, or 0. */
size_t gx_executor_ample_rows(const gx_executor *executor);

gx_statistics gx_executor_statistics(const gx_executor *executor);

/* The least that a step does: each byte counts once, and only products count as operations. */
typedef struct gx_work {
    uint64_t read_bytes; /* other than weights */
    uint64_t weight_bytes;
    uint64_t written_bytes;
    double operations; /* two for each multiply-add of a matmul or attention */
    gx_dtype operand_type;
} gx_work;

/* One launch of the plan that gx_executor_plan() last gave. */
typedef struct gx_step {
    size_t stage;
    const char *backend;
    const char *kind;   /* "matmul", "map" and so on; "node" on the host */
    const char *config; /* the kernel's tiles and so on, where its backend tells; else NULL */
    bool is_captured;
    size_t node_count;
    const size_t *nodes;        /* positions in the plan's nodes */
    const double *microseconds; /* NULL unless gx_executor_profile() has timed it */
    gx_work work;
    gx_config_choice choice;
} gx_step;

const gx_step *gx_executor_steps(const gx_executor *executor, size_t *count);

/* Stands for an input or output of the graph, where a step's position is expected. */
#define GX_PORT SIZE_MAX

/* A value that one of those steps gives to another. */
typedef struct gx_flow {
    size_t from;
    size_t to;
    const char *name; /* "" for one that only fusion knows */
    uint64_t bytes;
    bool is_copy; /* between two memories, if the graph's inputs and outputs are on the host */
} gx_flow;

const gx_flow *gx_executor_flows(const gx_executor *executor, size_t *count);

/* A run that also times each step, for later plans to show. */
gx_status gx_executor_profile(gx_executor *executor, gx_error *error);

/* Has later executors compile a step's kernel with this choice. */
gx_status gx_executor_record_choice(gx_executor *executor, gx_config_choice choice,
                                    gx_error *error);

/* For a backend's position, as in gx_executor_backend(). It may take a second to measure them. */
gx_peaks gx_executor_peaks(gx_executor *executor, size_t backend);

/* The device of a backend that the executor has opened, or NULL. */
const char *gx_executor_device_name(const gx_executor *executor, const char *backend);

/* Shows each value that the last run left in memory, as a dense host tensor that lasts for the
 * call. Its type may be narrower than the value's own. Needs `keep_values`. */
typedef gx_status (*gx_value_visitor)(void *context, const gx_value *value, const gx_tensor *tensor,
                                      gx_error *error);
gx_status gx_executor_visit_values(gx_executor *executor, gx_value_visitor visit, void *context,
                                   gx_error *error);

gx_status gx_decoder_open_for_tools(const char *path, const gx_decoder_options *options,
                                    const gx_tool_options *tools, gx_decoder **out,
                                    gx_error *error);

/* The model's file in a decoder's folder. `arena` is guarded. */
gx_status gx_decoder_find_model(gx_arena *arena, const char *folder, const char **out,
                                gx_error *error);

/* For its statistics and steps. */
gx_executor *gx_decoder_executor(const gx_decoder *decoder);

/* The memory that its keys, values and states have, spare room included. */
uint64_t gx_decoder_cache_bytes(const gx_decoder *decoder);

bool gx_decoder_is_paged(const gx_decoder *decoder);

/* The plan of the first chunk of the prompts, or of the step after them. It needs no device unless
 * it is profiled, and empties the caches. */
gx_status gx_decoder_plan_afresh(gx_decoder *decoder, const gx_generation *generation,
                                 bool is_prefill, bool is_profiled, const gx_plan **out,
                                 gx_error *error);

/* The plan of the next step, after generating. Timing its launches empties the caches. */
gx_status gx_decoder_plan_step(gx_decoder *decoder, bool is_profiled, const gx_plan **out,
                               gx_error *error);

#endif
