/* The executor's insides. */
#ifndef GX_CORE_RUN_EXECUTOR_H
#define GX_CORE_RUN_EXECUTOR_H

#include "base/limits/meter.h"
#include "core/run/plan_cache.h"
#include "core/tools.h"

typedef struct gx_report gx_report;

typedef struct gx_input {
    bool is_bound;
    gx_tensor tensor;
    int64_t shape[GX_MAX_RANK];
    gx_tensor_storage *storage;
    bool is_kept;     /* the storage's copies on devices serve every run */
    bool reads_state; /* its source in the wiring has run since the input was last set */
} gx_input;

/* The caller's memory, which one run may compute an output in. */
typedef struct gx_offer_of_memory {
    bool is_for_next_run; /* else it was for the last */
    bool is_repeated;     /* the offer before it had the same address */
    uintptr_t last_address;
    gx_tensor tensor; /* has no data where there is none */
    int64_t shape[GX_MAX_RANK];
} gx_offer_of_memory;

/* Runs that have been started ahead, and where each that is not yet collected has its result. */
typedef struct gx_ahead {
    const gx_device_context *device; /* set while a run is started that is not waited for there */
    size_t started;
    size_t collected;
    gx_span results[GX_EVENTS];
} gx_ahead;

/* A run that was started and is not yet finished. */
typedef struct gx_started {
    gx_device_context *device; /* NULL where there is none */
    const gx_stage *unchecked; /* its last, if that may yet fault */
    void **targets;            /* for each output: where on the host it is to go, or NULL */
} gx_started;

typedef enum gx_plan_kinds {
    GX_PLANS_SPECIALISED,
    GX_PLANS_GENERAL,
    GX_PLANS_BOTH
} gx_plan_kinds;

/* What decides whether a run waits for the compiler. A call is a run, or all those of a decoder's.
 */
typedef struct gx_choice {
    gx_plan_kinds kinds;
    bool is_in_call;       /* that is longer than a run */
    bool is_preparing;     /* general plans are on their way, so runs make none */
    bool has_answered;     /* some call has ended */
    double seconds_waited; /* for the compiler, in this call */
} gx_choice;

typedef struct gx_kept_value {
    const gx_value *value;
    gx_tensor tensor;
} gx_kept_value;

struct gx_executor {
    const gx_model *model;
    gx_options options;
    gx_statistics statistics;
    gx_meter meter; /* of its host memory */
    gx_watch watch;
    gx_arena arena; /* for as long as the executor lives */

    gx_device_options device_options;
    gx_device_set devices;

    gx_wiring wiring;
    gx_plan_context planning;
    gx_choice choice;
    struct gx_background *background; /* NULL until it is needed */
    gx_plan_cache main;
    gx_plan_cache **bodies; /* by the id of their node, whose captures follow their inputs */

    gx_input *inputs;
    gx_tensor_storage **results; /* for each output: that of the last run, if it succeeded */
    gx_offer_of_memory *offers;  /* for each output */
    gx_ahead ahead;
    gx_started started;
    void *zeros[8 * sizeof(size_t) - 1]; /* untouched pages of 2^index bytes, or NULL */

    gx_arena kept_arena;
    GX_ARRAY(gx_kept_value) kept;

    bool is_profiling;
    gx_table launch_times; /* by kernel or task */

    gx_executor *next_idle; /* in its session */
    uint32_t fork_depth;    /* of the process in which a session opened it */

    gx_report *report;
    bool counts_work;
    bool is_dry_run; /* for gx_executor_plan(): runs little, records nothing, and reports */
};

/* ---- executor.c ---- */

/* Calls `visit` on the main graph's plan cache, and on that of each body. */
void gx_executor_visit_plan_caches(gx_executor *executor, void (*visit)(gx_plan_cache *plans));

void gx_executor_forget_results(gx_executor *executor);

/* gx_executor_run(), which leaves a run that has been started to go on. */
gx_status gx_executor_launch(gx_executor *executor, gx_error *error);

/* ---- choice.c ---- */

/* Once the devices are open. */
gx_status gx_choice_init(gx_executor *executor, const gx_tool_options *tools, gx_error *error);
void gx_choice_end_call(gx_executor *executor);

/* ---- inputs.c ---- */

/* The position of the port that has this name. `kind` is "input" or "output", for the error. */
gx_status gx_port_find(const gx_port *ports, size_t count, const char *kind, const char *name,
                       size_t *out, gx_error *error);

/* Lends the inputs now bound to a frame of the main graph. */
gx_status gx_inputs_lend(gx_executor *executor, gx_frame *frame, gx_error *error);

/* The open device that deals in this memory, or NULL. */
gx_device_context *gx_device_for_memory(gx_executor *executor, gx_memory memory);

/* ---- invocation.c ---- */

/* Finds or makes each segment and runs it. The results tell which slots have the outputs. */
gx_status gx_invocation_run(const gx_invocation *call, const gx_result **results, gx_error *error);

/* ---- outputs.c ---- */

/* Copies an output to the host, or else queues its copy on a device. It only checks `into` if that
 * is on the host and `is_later`. */
gx_status gx_output_send(gx_executor *executor, size_t index, const gx_tensor *into, bool is_later,
                         gx_error *error);

/* ---- started.c ---- */

/* Waits for the run that was started, if any, and forgets its outputs. */
void gx_executor_drop_started(gx_executor *executor);

/* ---- sweep.c ---- */

void gx_executor_free_zeros(gx_executor *executor);

/* ---- recovery.c ---- */

/* Opens a new device in the place of each that was lost. */
gx_status gx_executor_recover(gx_executor *executor, gx_error *error);

#endif
