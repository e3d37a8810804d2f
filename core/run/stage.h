/* Running a stage on its device. */
#ifndef GX_CORE_RUN_STAGE_H
#define GX_CORE_RUN_STAGE_H

#include "core/plan/layout.h"
#include "core/run/executor.h"

#define GX_REPLAYS_PER_BUCKET 8

/* A stage's layout for one bucket of each symbol, and its replays there. */
typedef struct gx_bucket {
    struct gx_bucket *next; /* less recently used */
    gx_layout layout;
    gx_replay replays[GX_REPLAYS_PER_BUCKET];
} gx_bucket;

/* What ties a stage to memory. It lives in the arena of the stage's plan. */
typedef struct gx_stage_binding {
    gx_bucket *buckets;
    bool has_weights;       /* they are on the device, and have their `spans` */
    bool cannot_record;     /* its device has refused to, so it runs eagerly */
    gx_device_copy *copies; /* for each input or output, in this run */
    bool *is_overrun;       /* for each buffer: some kernel may read past its end */
    size_t *heirs;       /* for each input: the output that may take its block, or 0; may be NULL */
    gx_span *spans;      /* for each buffer */
    gx_launch *launches; /* for each kernel */
    gx_span *launch_spans; /* what the launches point into */
} gx_stage_binding;

/* ---- binding.c ---- */

/* The bucket for the symbols' current values. The first call gives the stage its binding. */
gx_status gx_stage_find_bucket(const gx_invocation *call, gx_stage *stage, gx_bucket **out,
                               gx_error *error);

/* Brings the inputs to the device, makes room there for the outputs, and sets `copies`. */
gx_status gx_stage_bind_ios(const gx_invocation *call, const gx_stage *stage,
                            const gx_layout *layout, gx_error *error);

/* Makes room for the temporaries, and sets their `spans` and those of the inputs and outputs. */
gx_status gx_stage_bind_spans(const gx_stage *stage, const gx_layout *layout, gx_error *error);

/* For memory that many buffers share: names the largest constant or temporary in the error, and
 * returns GX_NO_MEMORY. */
gx_status gx_stage_blame_largest(const gx_stage *stage, const gx_layout *layout, bool is_constant,
                                 gx_error *error);

/* Points launches `first` to `end` - 1 at the `spans`. */
void gx_stage_bind_launches(const gx_stage *stage, const gx_layout *layout, size_t first,
                            size_t end);

/* ---- overwriting.c ---- */

/* For a binding's `heirs`. `arena` is guarded, and is that of the stage's plan. */
size_t *gx_stage_find_heirs(const gx_invocation *call, const gx_stage *stage, gx_arena *arena);

/* Gives the block of an input that has been bound to its heir, if that would fit in it. */
void gx_stage_bequeath(const gx_invocation *call, const gx_stage *stage, const gx_layout *layout,
                       size_t input);

/* ---- weights.c ---- */

/* Uploads and prepares those of the stage's weights that the device lacks, and sets their spans. */
gx_status gx_stage_load_weights(const gx_model *model, const gx_stage *stage,
                                const gx_layout *layout, gx_error *error);

/* ---- launch.c ---- */

gx_status gx_stage_launch(const gx_invocation *call, gx_stage *stage, gx_error *error);

/* Waits for the stage, and says which of its nodes met a bad value, if any did. */
gx_status gx_stage_check_fault(const gx_stage *stage, gx_error *error);

bool gx_stage_is_captured(const gx_executor *executor, const gx_stage *stage);

/* Launches kernels `first` to `end` - 1 on the stage's spans, stopping at one that faults. */
gx_status gx_stage_launch_eagerly(const gx_stage *stage, const gx_layout *layout, size_t first,
                                  size_t end, gx_error *error);

/* ---- offers.c ---- */

bool gx_tensor_is_aligned(const gx_tensor *tensor);

/* Checks and profiles want blocks of their own. */
bool gx_may_work_in_place(const gx_executor *executor);

/* Puts a value that has its shape, and is about to be computed on the host's processor, in the
 * memory that the caller has offered for it, if any. */
bool gx_take_offer(const gx_invocation *call, const gx_segment *segment, const gx_value_info *info,
                   gx_tensor_storage *storage);

/* The caller's memory on the stage's GPU in which to compute an output, or NULL. */
const gx_tensor *gx_offer_on_device(const gx_invocation *call, const gx_stage *stage,
                                    const gx_stage_io *io, const gx_tensor_storage *storage);

/* Copies a result that repeats a value on a GPU straight into the caller's memory, if it can. */
gx_status gx_copy_into_offer(const gx_invocation *call, const gx_result *result, size_t output,
                             bool *is_copied, gx_error *error);

#endif
