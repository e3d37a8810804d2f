/* The memory planner: the size of each buffer of a stage over a bucket of the symbols, and offsets
 * at which temporaries that never live together overlap. */
#include "core/plan/interval_allocator.h"
#include "core/run/executor.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    MOST_LAYOUTS = 128,
    MOST_PACKED_TENANTS = 4096, /* packing takes quadratic time */
    SHORTEST_GROWING_BUCKET = 256
};

typedef struct tenant {
    size_t buffer;
    size_t first_kernel;
    size_t last_kernel;
    uint64_t room; /* 0 until a kernel uses it */
    uint64_t offset;
} tenant;

typedef struct layout_job {
    gx_executor *executor;
    gx_stage *stage;
    const int64_t *symbols;
    gx_layout *layout;
} layout_job;

size_t gx_buffer_bytes(gx_algebra *algebra, const gx_buffer *buffer) {
    size_t bytes = 0;
    return gx_dtype_bytes(buffer->type, gx_dim_value(algebra, buffer->count), &bytes) ? bytes : 0;
}

/* The length of a state that grows in place changes with every run and sizes little else, so its
 * buckets are whole doublings, and a recording serves many runs. */
static void widen_range(const layout_job *job, const gx_growth *growth) {
    const gx_dim *length = growth->old_length;
    if (length->term_count != 1 || length->terms[0].factors[0]->kind != GX_ATOM_SYMBOL)
        return;
    size_t symbol = length->terms[0].factors[0]->symbol;
    int64_t high = SHORTEST_GROWING_BUCKET;
    while (high <= job->symbols[symbol] && high < INT64_MAX / 4)
        high *= 2;
    if (high <= job->symbols[symbol])
        return;
    job->layout->low[symbol] = high > SHORTEST_GROWING_BUCKET ? high / 2 : GX_LEAST_SYMBOL;
    job->layout->high[symbol] = high - 1;
}

static void set_ranges(const layout_job *job, bool is_exact) {
    const gx_segment *segment = job->stage->segment;
    gx_layout *layout = job->layout;
    for (size_t symbol = 0; symbol < segment->symbol_count; symbol++) {
        int64_t value = job->symbols[symbol];
        layout->low[symbol] = is_exact ? value : gx_bucket_low(value);
        layout->high[symbol] = is_exact ? value : gx_bucket_high(value);
    }
    for (size_t index = 0; !is_exact && index < job->stage->input_count; index++)
        if (job->stage->ios.items[index].growth)
            widen_range(job, job->stage->ios.items[index].growth);
}

/* Returns the first buffer that is too large for the device, or NULL. */
static const gx_buffer *measure(const layout_job *job) {
    const gx_schedule *schedule = &job->stage->schedule;
    gx_layout *layout = job->layout;
    for (size_t index = 0; index < schedule->buffer_count; index++) {
        const gx_buffer *buffer = schedule->buffers[index];
        int64_t count = gx_dim_capacity(buffer->count, layout->low, layout->high);
        size_t bytes = 0;
        if (!gx_dtype_bytes(buffer->type, count < 0 ? 0 : count, &bytes) ||
            bytes > gx_device_span_limit(job->stage->device))
            return buffer;
        layout->extents[index] = (gx_extent){0, gx_round_up(bytes, GX_WIDEST_ACCESS)};
    }
    return NULL;
}

static gx_status refuse_size(const gx_device_context *device, const gx_buffer *buffer,
                             gx_error *error) {
    gx_fail(error, GX_NO_MEMORY, "a tensor is above the limit of %" PRIu64 " bytes on %s",
            gx_device_span_limit(device), device->backend->name);
    const gx_node *node = buffer->prim ? buffer->prim->node : NULL;
    return node ? gx_node_blame(node, GX_NO_MEMORY, error) : GX_NO_MEMORY;
}

static tenant *find_tenants(const layout_job *job) {
    gx_executor *executor = job->executor;
    const gx_schedule *schedule = &job->stage->schedule;
    tenant *tenants = GX_NEW_ARRAY(&executor->scratch, tenant, schedule->buffer_count);
    bool shares = !executor->keeps_values && !executor->poisons;
    uint64_t band = executor->poisons ? GX_GUARD_BAND : 0;
    for (size_t index = 0; index < schedule->kernel_count; index++) {
        const gx_kernel *kernel = &schedule->kernels[index];
        for (size_t slot = 0; slot < kernel->slot_count; slot++) {
            size_t id = kernel->slots[slot].buffer->id;
            if (kernel->slots[slot].buffer->role != GX_BUFFER_TEMPORARY)
                continue;
            if (tenants[id].room == 0)
                tenants[id] =
                    (tenant){id, index,
                             .room = gx_device_room(job->stage->device,
                                                    job->layout->extents[id].size + band)};
            tenants[id].last_kernel = shares ? index : SIZE_MAX;
        }
    }
    return tenants;
}

static int largest_first(const void *left_item, const void *right_item) {
    const tenant *left = left_item;
    const tenant *right = right_item;
    if (left->room != right->room)
        return left->room > right->room ? -1 : 1;
    return (left->buffer > right->buffer) - (left->buffer < right->buffer);
}

static uint64_t within_one_block(uint64_t offset, uint64_t room, uint64_t limit) {
    return offset % limit + room <= limit ? offset : gx_round_up(offset, limit);
}

/* The first `placed` tenants are in order of offset. The next takes the lowest gap that is free
 * while it lives, and its place in that order. */
static void place_next(tenant *tenants, size_t placed, uint64_t limit) {
    tenant next = tenants[placed];
    for (size_t index = 0; index < placed; index++) {
        const tenant *other = &tenants[index];
        if (other->last_kernel < next.first_kernel || next.last_kernel < other->first_kernel)
            continue;
        if (next.offset + next.room <= other->offset)
            break;
        if (other->offset + other->room > next.offset)
            next.offset = within_one_block(other->offset + other->room, next.room, limit);
    }
    size_t position = placed;
    for (; position > 0 && tenants[position - 1].offset > next.offset; position--)
        tenants[position] = tenants[position - 1];
    tenants[position] = next;
}

static int earliest_first(const void *left_item, const void *right_item) {
    const tenant *left = left_item;
    const tenant *right = right_item;
    if (left->first_kernel != right->first_kernel)
        return left->first_kernel < right->first_kernel ? -1 : 1;
    return largest_first(left, right);
}

/* Quicker than packing, but small tenants never share the room that a large one has left. */
static void assign_region(const layout_job *job, tenant *tenants, size_t count, uint64_t limit) {
    gx_arena *scratch = &job->executor->scratch;
    qsort(tenants, count, sizeof *tenants, earliest_first);
    gx_interval_allocator allocator = gx_interval_new(scratch, job->stage->schedule.kernel_count);
    size_t *numbers = GX_NEW_ARRAY(scratch, size_t, count);
    for (size_t index = 0; index < count; index++)
        numbers[index] = gx_interval_take(&allocator, tenants[index].room,
                                          tenants[index].first_kernel, tenants[index].last_kernel);
    uint64_t *offsets = GX_NEW_ARRAY(scratch, uint64_t, allocator.all.count);
    uint64_t end = 0;
    for (size_t region = 0; region < allocator.all.count; region++) {
        offsets[region] = within_one_block(end, allocator.all.items[region].bytes, limit);
        if (end / limit < GX_MAX_WORKING_BLOCKS) /* more is refused, and the sum could overflow */
            end = offsets[region] + allocator.all.items[region].bytes;
    }
    for (size_t index = 0; index < count; index++)
        tenants[index].offset = offsets[numbers[index]];
}

static void place_temporaries(const layout_job *job) {
    size_t count = job->stage->schedule.buffer_count;
    tenant *tenants = find_tenants(job);
    qsort(tenants, count, sizeof *tenants, largest_first);
    while (count > 0 && tenants[count - 1].room == 0)
        count--;
    uint64_t limit = gx_device_span_limit(job->stage->device);
    if (count > MOST_PACKED_TENANTS)
        assign_region(job, tenants, count, limit);
    else
        for (size_t placed = 0; placed < count; placed++)
            place_next(tenants, placed, limit);
    gx_layout *layout = job->layout;
    layout->working_bytes = 0;
    for (size_t index = 0; index < count; index++) {
        const tenant *settled = &tenants[index];
        layout->extents[settled->buffer].offset = settled->offset;
        if (layout->working_bytes < settled->offset + settled->room)
            layout->working_bytes = settled->offset + settled->room;
    }
}

static gx_layout *new_layout(const gx_stage *stage) {
    const gx_segment *segment = stage->segment;
    gx_arena *arena = &segment->tree->arena;
    gx_layout *layout = GX_NEW(arena, gx_layout);
    layout->low = GX_NEW_ARRAY(arena, int64_t, segment->symbol_count);
    layout->high = GX_NEW_ARRAY(arena, int64_t, segment->symbol_count);
    layout->extents = GX_NEW_ARRAY(arena, gx_extent, stage->schedule.buffer_count);
    for (size_t index = 0; index < GX_REPLAYS_PER_LAYOUT; index++)
        layout->replays[index] = (gx_replay){segment->tree, stage->ios.count,
                                             GX_NEW_ARRAY(arena, gx_device_copy, stage->ios.count)};
    return layout;
}

/* Puts a layout that is free to be overwritten first in the list. */
static gx_layout *vacant_layout(gx_stage *stage) {
    gx_layout **last = &stage->layouts;
    size_t count = 1;
    for (; *last && (*last)->next; last = &(*last)->next)
        count++;
    gx_layout *layout = *last;
    if (count < MOST_LAYOUTS) {
        layout = new_layout(stage);
    } else {
        *last = NULL;
        for (size_t index = 0; index < GX_REPLAYS_PER_LAYOUT; index++) {
            gx_device_discard(stage->device, &layout->replays[index]);
            layout->replays[index].last_use = 0;
        }
    }
    layout->is_valid = false;
    layout->next = stage->layouts;
    stage->layouts = layout;
    return layout;
}

static gx_status make_layout(void *context, gx_error *error) {
    layout_job *job = context;
    job->layout = vacant_layout(job->stage);
    set_ranges(job, false);
    if (measure(job)) {
        set_ranges(job, true); /* these sizes may fit where their buckets do not */
        const gx_buffer *too_large = measure(job);
        if (too_large)
            return refuse_size(job->stage->device, too_large, error);
    }
    place_temporaries(job);
    job->layout->is_valid = true;
    return GX_OK;
}

static bool serves(const gx_layout *layout, const gx_segment *segment, const int64_t *symbols) {
    for (size_t index = 0; index < segment->symbols.count; index++) {
        size_t symbol = segment->symbols.items[index];
        if (symbols[symbol] < layout->low[symbol] || symbols[symbol] > layout->high[symbol])
            return false;
    }
    return layout->is_valid;
}

gx_status gx_stage_layout(gx_executor *executor, gx_stage *stage, gx_layout **out,
                          gx_error *error) {
    gx_plan_tree *tree = stage->segment->tree;
    size_t symbol_count = 0;
    const int64_t *symbols = gx_algebra_symbols(tree->algebra, &symbol_count);
    for (gx_layout **link = &stage->layouts; *link; link = &(*link)->next) {
        gx_layout *layout = *link;
        if (!serves(layout, stage->segment, symbols))
            continue;
        *link = layout->next;
        layout->next = stage->layouts;
        stage->layouts = layout;
        *out = layout;
        return GX_OK;
    }
    layout_job job = {executor, stage, symbols};
    gx_arena_reset(&executor->scratch);
    GX_TRY(gx_arena_guard_both(&tree->arena, &executor->scratch, make_layout, &job, error));
    *out = job.layout;
    return GX_OK;
}
