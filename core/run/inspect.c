/* Aids to finding wrong kernels: poison with guard bands, and copies of the values of a run. */
#include "core/run/inspect.h"

#include <string.h>

/* ---- Poison ---- */

typedef struct sweep {
    const gx_stage *stage;
    const gx_layout *layout;
    gx_arena *arena;
    gx_status (*visit)(const struct sweep *, const gx_buffer *, gx_span, gx_error *);
} sweep;

static gx_status fill(const sweep *pass, const gx_buffer *buffer, gx_span banded, gx_error *error) {
    (void)buffer;
    gx_device_context *device = pass->stage->device;
    void *bytes = gx_arena_alloc(pass->arena, banded.size, 1);
    memset(bytes, GX_POISON_BYTE, banded.size);
    return device->backend->write(device->handle, banded, bytes, error);
}

static gx_status check(const sweep *pass, const gx_buffer *buffer, gx_span banded,
                       gx_error *error) {
    gx_device_context *device = pass->stage->device;
    uint64_t band_start = pass->layout->extents[buffer->id].size;
    uint64_t skipped = band_start - band_start % device->info->alignment;
    gx_span tail = {banded.block, banded.offset + skipped, banded.size - skipped};
    unsigned char *bytes = gx_arena_alloc(pass->arena, tail.size, 1);
    GX_TRY(device->backend->read(device->handle, tail, bytes, error));
    for (uint64_t index = band_start - skipped; index < tail.size; index++) {
        if (bytes[index] == GX_POISON_BYTE)
            continue;
        gx_fail(error, GX_INTERNAL, "a kernel on %s wrote past the end of a buffer",
                device->backend->name);
        const gx_node *node = buffer->prim ? buffer->prim->node : NULL;
        return node ? gx_node_blame(node, GX_INTERNAL, error) : GX_INTERNAL;
    }
    return GX_OK;
}

static gx_status visit_written(void *context, gx_error *error) {
    const sweep *pass = context;
    const gx_stage *stage = pass->stage;
    for (size_t index = 0; index < stage->schedule.buffer_count; index++) {
        const gx_buffer *buffer = stage->schedule.buffers[index];
        gx_span banded = stage->binding->spans[index];
        banded.size = pass->layout->extents[index].size + GX_GUARD_BAND;
        if ((buffer->role != GX_BUFFER_TEMPORARY && buffer->role != GX_BUFFER_OUTPUT) ||
            !banded.block || banded.size > gx_device_span_limit(stage->device))
            continue;
        gx_arena_reset(pass->arena);
        GX_TRY(pass->visit(pass, buffer, banded, error));
    }
    return GX_OK;
}

gx_status gx_stage_poison(gx_executor *executor, const gx_stage *stage, const gx_layout *layout,
                          gx_error *error) {
    sweep pass = {stage, layout, &executor->planning.scratch, fill};
    return gx_arena_guard(pass.arena, visit_written, &pass, error);
}

gx_status gx_stage_check_bands(gx_executor *executor, const gx_stage *stage,
                               const gx_layout *layout, gx_error *error) {
    sweep pass = {stage, layout, &executor->planning.scratch, check};
    return gx_arena_guard(pass.arena, visit_written, &pass, error);
}

/* ---- Kept values ---- */

typedef struct keeping {
    const gx_invocation *call;
    const gx_stage *stage;
    const gx_task *task;
} keeping;

static void keep(gx_executor *executor, const gx_value *value, gx_tensor tensor) {
    GX_PUSH(&executor->kept_arena, executor->kept, ((gx_kept_value){value, tensor}));
}

static void gather_strided(const gx_tensor *dense, const void *stored, int64_t start,
                           const int64_t *strides) {
    int64_t count = gx_tensor_count(dense);
    for (int64_t position = 0; position < count; position++) {
        int64_t offset = start;
        int64_t rest = position;
        for (size_t axis = dense->rank; axis-- > 0;) {
            offset += rest % dense->shape[axis] * strides[axis];
            rest /= dense->shape[axis];
        }
        gx_element_copy(dense->type, dense->data, position, stored, offset);
    }
}

static gx_status keep_stored(gx_executor *executor, const gx_stage *stage, const gx_buffer *buffer,
                             const gx_buffer_part *part, gx_error *error) {
    gx_algebra *algebra = stage->segment->tree->algebra;
    const gx_prim *prim = part->prim;
    int64_t shape[GX_MAX_PRIM_RANK] = {0};
    int64_t strides[GX_MAX_PRIM_RANK] = {0};
    for (size_t axis = 0; axis < prim->rank; axis++) {
        shape[axis] = gx_dim_value(algebra, prim->shape[axis]);
        strides[axis] = gx_dim_value(algebra, part->strides[axis]);
    }
    gx_tensor dense;
    GX_TRY(gx_tensor_make(&executor->kept_arena, buffer->type, prim->rank, shape, &dense, error));
    size_t bytes = gx_buffer_bytes(algebra, buffer);
    gx_arena_reset(&executor->planning.scratch);
    void *stored = gx_arena_alloc(&executor->planning.scratch, bytes, 1);
    GX_TRY(
        gx_device_download(stage->device, stage->binding->spans[buffer->id], stored, bytes, error));
    gather_strided(&dense, stored, part->start ? gx_dim_value(algebra, part->start) : 0, strides);
    keep(executor, prim->value, dense);
    return GX_OK;
}

static gx_status keep_runtime_value(const gx_invocation *call, const gx_value_info *info,
                                    gx_error *error) {
    gx_tensor_storage *storage = call->frame->storages[info->runtime->slot];
    GX_TRY(gx_storage_to_host(storage, error));
    keep(call->executor, info->value,
         gx_tensor_clone(&call->executor->kept_arena, &storage->tensor));
    return GX_OK;
}

static bool leaves_stage(const gx_stage *stage, const gx_value *value) {
    for (size_t index = stage->input_count; index < stage->ios.count; index++)
        if (stage->ios.items[index].info->value == value)
            return true;
    return false;
}

static gx_status keep_stage(void *context, gx_error *error) {
    const keeping *kept = context;
    const gx_stage *stage = kept->stage;
    for (size_t index = 0; index < stage->schedule.buffer_count; index++) {
        const gx_buffer *buffer = stage->schedule.buffers[index];
        if (buffer->role == GX_BUFFER_TEMPORARY && buffer->prim && buffer->prim->value &&
            !leaves_stage(stage, buffer->prim->value))
            GX_TRY(keep_stored(kept->call->executor, stage, buffer,
                               &(gx_buffer_part){buffer->prim, buffer->strides}, error));
        for (const gx_buffer_part *part = buffer->parts; part; part = part->next)
            if (!leaves_stage(stage, part->prim->value))
                GX_TRY(keep_stored(kept->call->executor, stage, buffer, part, error));
    }
    for (size_t index = stage->input_count; index < stage->ios.count; index++)
        GX_TRY(keep_runtime_value(kept->call, stage->ios.items[index].info, error));
    return GX_OK;
}

static gx_status keep_task(void *context, gx_error *error) {
    const keeping *kept = context;
    for (size_t output = 0; output < kept->task->node->output_count; output++)
        if (kept->task->outputs[output])
            GX_TRY(keep_runtime_value(kept->call, kept->task->outputs[output], error));
    return GX_OK;
}

/* The values of a body are not kept: each has as many as the loop has turns. */
static gx_status keep_if_asked(keeping kept, gx_guarded work, gx_error *error) {
    gx_executor *executor = kept.call->executor;
    if (!executor->planning.keeps_values || executor->is_dry_run || kept.call->caller)
        return GX_OK;
    return gx_arena_guard_both(&executor->kept_arena, &executor->planning.scratch, work, &kept,
                               error);
}

gx_status gx_stage_keep_values(const gx_invocation *call, const gx_stage *stage, gx_error *error) {
    return keep_if_asked((keeping){call, .stage = stage}, keep_stage, error);
}

gx_status gx_task_keep_values(const gx_invocation *call, const gx_task *task, gx_error *error) {
    return keep_if_asked((keeping){call, .task = task}, keep_task, error);
}

void gx_forget_values(gx_executor *executor) {
    gx_arena_reset(&executor->kept_arena);
    memset(&executor->kept, 0, sizeof executor->kept);
}

gx_status gx_executor_visit_values(gx_executor *executor, gx_value_visitor visit, void *context,
                                   gx_error *error) {
    if (!executor->planning.keeps_values)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the executor was not opened to keep values");
    for (size_t index = 0; index < executor->kept.count; index++) {
        const gx_kept_value *kept = &executor->kept.items[index];
        GX_TRY(visit(context, kept->value, &kept->tensor, error));
    }
    return GX_OK;
}

bool gx_executor_has_narrow_sums(const gx_executor *executor) {
    bool found = false;
    for (size_t i = 0; i < executor->devices.count; i++)
        found |= executor->devices.items[i].info->fusion.has_float8_products;
    return found;
}
