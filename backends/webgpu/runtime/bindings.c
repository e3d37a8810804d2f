/* Checking a launch's bindings, and keeping its bind groups. */
#include "backends/webgpu/runtime/program.h"
#include "base/dtype.h"

#include <inttypes.h>

static const char *role_name(gx_buffer_role role) {
    static const char *const names[] = {
        [GX_BUFFER_INPUT] = "input",
        [GX_BUFFER_CONSTANT] = "constant",
        [GX_BUFFER_PREPARED] = "packed constant",
        [GX_BUFFER_TEMPORARY] = "temporary",
        [GX_BUFFER_OUTPUT] = "output",
    };
    return names[role];
}

static gx_status blame_binding(const gx_webgpu_program *program, size_t range, gx_status status,
                               gx_error *error) {
    const gx_slot *slot = &program->kernel.slots[program->shader.ranges[range].slot];
    const gx_prim *prim = slot->buffer->prim;
    gx_error_prefix(error, status, "binding %zu, the %s %s '%s' (%s)",
                    GX_WGSL_FIRST_RANGE_BINDING + range, slot->is_written ? "written" : "read",
                    role_name(slot->buffer->role), prim && prim->value ? prim->value->name : "",
                    gx_dtype_name(slot->buffer->type));
    return gx_webgpu_blame(program, status, error);
}

/* A count that follows symbols is not known until the kernel runs. */
static gx_status check_room(const gx_webgpu_program *program, size_t slot, gx_span span,
                            gx_error *error) {
    const gx_buffer *buffer = program->kernel.slots[slot].buffer;
    int64_t count = 0;
    size_t bytes = 0;
    if (gx_dim_is_constant(buffer->count, &count) && gx_dtype_bytes(buffer->type, count, &bytes) &&
        bytes > span.size)
        return gx_fail(error, GX_INVALID_ARGUMENT, "it has %" PRIu64 " bytes and needs %zu",
                       span.size, bytes);
    return GX_OK;
}

/* A span may be sized for a bucket that is larger than a binding; the data is not. */
static gx_span range_of(gx_span span, const gx_wgsl_binding_range *range) {
    if (span.size <= range->offset)
        return (gx_span){0};
    uint64_t offset = span.offset + range->offset;
    uint64_t room = gx_webgpu_block_of(span.block)->room - offset;
    uint64_t size = gx_webgpu_round_up(span.size - range->offset, GX_WGSL_WIDEST_ACCESS);
    size = size < room ? size : room;
    return (gx_span){span.block, offset, size < range->limit ? size : range->limit};
}

static gx_status describe_group(const gx_webgpu_device *device, const gx_webgpu_program *program,
                                const gx_launch *launch, gx_webgpu_group *group, gx_error *error) {
    group->first_site = launch->first_site;
    for (size_t i = 0; i < program->shader.range_count; i++) {
        const gx_wgsl_binding_range *range = &program->shader.ranges[i];
        gx_span span = launch->spans[range->slot];
        gx_status status = gx_webgpu_check_span(device, span, error);
        if (status == GX_OK)
            status = check_room(program, range->slot, span, error);
        if (status != GX_OK)
            return blame_binding(program, i, status, error);
        group->bound[i] = range_of(span, range);
    }
    return GX_OK;
}

static gx_status make_launch_buffer(gx_webgpu_device *device, const gx_wgsl_shader *shader,
                                    uint32_t first_site, WGPUBuffer *out, gx_error *error) {
    struct {
        gx_wgsl_launch head;
        uint32_t numbers[GX_WGSL_MAX_SHADER_SYMBOLS + 4];
    } contents = {.head = {.first_site = first_site, .probe_iterations = 2}};
    for (size_t i = 0; i < shader->symbol_count; i++)
        contents.numbers[i] = (uint32_t)shader->symbols[i];
    size_t size = sizeof(contents.head) + (shader->symbol_count / 4 + 1) * 4 * sizeof(uint32_t);

    GX_TRY(gx_webgpu_buffer_new(device, size, WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst,
                                out, error));
    gx_webgpu_enter(device);
    device->wgpu.QueueWriteBuffer(device->queue, *out, 0, &contents, size);
    return gx_webgpu_leave(device, "write a launch's constants", error);
}

static WGPUBindGroupEntry whole_buffer(WGPUBuffer buffer) {
    return (WGPUBindGroupEntry){.buffer = buffer, .size = WGPU_WHOLE_SIZE};
}

static WGPUBindGroupEntry entry_of(const gx_webgpu_device *device, gx_span span) {
    if (span.size == 0)
        return whole_buffer(device->placeholder);
    gx_webgpu_block *block = gx_webgpu_block_of(span.block);
    block->was_bound = true;
    return (WGPUBindGroupEntry){.buffer = block->buffer, .offset = span.offset, .size = span.size};
}

static gx_status make_group(gx_webgpu_device *device, const gx_webgpu_program *program,
                            WGPUBuffer launch_buffer, gx_webgpu_group *group, gx_error *error) {
    WGPUBindGroupEntry entries[GX_WGSL_FIRST_RANGE_BINDING + GX_WGSL_MAX_STORAGE_BINDINGS];
    entries[GX_WGSL_LAUNCH_BINDING] = whole_buffer(launch_buffer);
    entries[GX_WGSL_SYMBOLS_BINDING] = whole_buffer(device->symbols);
    size_t count = GX_WGSL_FIRST_RANGE_BINDING;
    for (size_t i = 0; i < program->shader.range_count; i++)
        entries[count++] = entry_of(device, group->bound[i]);
    if (program->shader.has_fault_word)
        entries[count++] = whole_buffer(device->fault_word);
    if (program->shader.joining_groups) {
        GX_TRY(gx_webgpu_reserve(device, &device->scratch, GX_WGSL_SCRATCH_BYTES,
                                 WGPUBufferUsage_Storage, error));
        entries[count++] = whole_buffer(device->scratch.buffer);
    }
    for (uint32_t i = 0; i < count; i++)
        entries[i].binding = i;

    WGPUBindGroupDescriptor descriptor = {
        .layout = program->pipeline->layout, .entryCount = count, .entries = entries};
    gx_webgpu_enter(device);
    group->handle = device->wgpu.DeviceCreateBindGroup(device->handle, &descriptor);
    return gx_webgpu_leave(device, "bind its buffers", error);
}

static gx_status add_group(gx_webgpu_device *device, gx_webgpu_program *program,
                           const gx_webgpu_group *wanted, WGPUBindGroup *out, gx_error *error) {
    gx_webgpu_group *group = &program->groups[program->oldest_group];
    program->oldest_group = (program->oldest_group + 1) % GX_WEBGPU_GROUPS_KEPT;
    gx_webgpu_group_drop(device, group);
    *group = *wanted;

    WGPUBuffer launch_buffer = NULL;
    gx_status status =
        make_launch_buffer(device, &program->shader, group->first_site, &launch_buffer, error);
    if (status == GX_OK)
        status = make_group(device, program, launch_buffer, group, error);
    gx_webgpu_buffer_drop(device, &launch_buffer);
    if (status != GX_OK) {
        gx_webgpu_group_drop(device, group);
        return gx_webgpu_blame(program, status, error);
    }
    *out = group->handle;
    return GX_OK;
}

static bool binds_the_same(const gx_webgpu_group *left, const gx_webgpu_group *right,
                           size_t range_count) {
    for (size_t i = 0; i < range_count; i++)
        if (left->bound[i].block != right->bound[i].block ||
            left->bound[i].offset != right->bound[i].offset ||
            left->bound[i].size != right->bound[i].size)
            return false;
    return left->first_site == right->first_site;
}

gx_status gx_webgpu_bind(gx_webgpu_device *device, const gx_launch *launch, WGPUBindGroup *out,
                         gx_error *error) {
    gx_webgpu_program *program = (gx_webgpu_program *)launch->program;
    gx_webgpu_group wanted = {0};
    GX_TRY(describe_group(device, program, launch, &wanted, error));
    for (size_t i = 0; i < GX_WEBGPU_GROUPS_KEPT; i++) {
        const gx_webgpu_group *group = &program->groups[i];
        if (group->handle && binds_the_same(group, &wanted, program->shader.range_count)) {
            *out = group->handle;
            return GX_OK;
        }
    }
    return add_group(device, program, &wanted, out, error);
}

void gx_webgpu_group_drop(gx_webgpu_device *device, gx_webgpu_group *group) {
    if (group->handle)
        device->wgpu.BindGroupRelease(group->handle);
    group->handle = NULL;
}

static bool group_holds(const gx_webgpu_group *group, size_t range_count, const gx_block *block) {
    for (size_t i = 0; group->handle && i < range_count; i++)
        if (group->bound[i].block == block)
            return true;
    return false;
}

void gx_webgpu_unbind(gx_webgpu_device *device, const gx_block *block) {
    if (!((const gx_webgpu_block *)block)->was_bound)
        return;
    gx_mutex_lock(device->shared->lock);
    for (gx_webgpu_program *program = device->programs; program; program = program->next)
        for (size_t i = 0; i < GX_WEBGPU_GROUPS_KEPT; i++)
            if (group_holds(&program->groups[i], program->shader.range_count, block))
                gx_webgpu_group_drop(device, &program->groups[i]);
    gx_mutex_unlock(device->shared->lock);
}
