#include "core/plan/layout.h"

#include "base/checked.h"
#include "core/device/buckets.h"
#include "core/plan/interval_allocator.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    MOST_PACKED_TEMPORARIES = 4096, /* packing takes quadratic time */
    SHORTEST_GROWING_BUCKET = 256
};

/* A temporary, and the kernels from its first writer to its last reader. */
typedef struct temporary {
    size_t buffer;
    size_t first_kernel;
    size_t last_kernel;
    uint64_t room; /* 0 until a kernel uses it */
    uint64_t offset;
} temporary;

typedef struct layout_job {
    gx_plan_context *context;
    const gx_stage *stage;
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
    job->layout->low[symbol] =
        high > SHORTEST_GROWING_BUCKET ? high / 2 : gx_min(job->symbols[symbol], GX_LEAST_SYMBOL);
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

gx_status gx_buffer_blame(const gx_buffer *buffer, gx_status status, gx_error *error) {
    const gx_prim *prim = buffer->prim;
    if (prim && prim->node)
        return gx_node_blame(prim->node, status, error);
    if (prim && prim->value)
        return gx_error_prefix(error, status, "value '%.300s'", prim->value->name);
    return status;
}

static gx_status refuse_size(const layout_job *job, const gx_buffer *buffer, gx_error *error) {
    const gx_device_context *device = job->stage->device;
    gx_fail(error, GX_NO_MEMORY,
            "a tensor of %" PRId64 " elements is above the limit of %" PRIu64 " bytes on %s",
            gx_dim_value(job->stage->segment->tree->algebra, buffer->count),
            gx_device_span_limit(device), device->backend->name);
    return gx_buffer_blame(buffer, GX_NO_MEMORY, error);
}

static temporary *find_temporaries(const layout_job *job) {
    gx_plan_context *context = job->context;
    const gx_schedule *schedule = &job->stage->schedule;
    temporary *temporaries = GX_NEW_ARRAY(&context->scratch, temporary, schedule->buffer_count);
    bool shares = !context->keeps_values && !context->poisons;
    uint64_t band = context->poisons ? GX_GUARD_BAND : 0;
    for (size_t index = 0; index < schedule->kernel_count; index++) {
        const gx_kernel *kernel = &schedule->kernels[index];
        for (size_t slot = 0; slot < kernel->slot_count; slot++) {
            size_t id = kernel->slots[slot].buffer->id;
            if (kernel->slots[slot].buffer->role != GX_BUFFER_TEMPORARY)
                continue;
            if (temporaries[id].room == 0)
                temporaries[id] =
                    (temporary){id, index,
                                .room = gx_device_room(job->stage->device,
                                                       job->layout->extents[id].size + band)};
            temporaries[id].last_kernel = shares ? index : SIZE_MAX;
        }
    }
    return temporaries;
}

static int largest_first(const void *left_item, const void *right_item) {
    const temporary *left = left_item;
    const temporary *right = right_item;
    if (left->room != right->room)
        return left->room > right->room ? -1 : 1;
    return (left->buffer > right->buffer) - (left->buffer < right->buffer);
}

static uint64_t within_one_block(uint64_t offset, uint64_t room, uint64_t limit) {
    return offset % limit + room <= limit ? offset : gx_round_up(offset, limit);
}

/* The first `placed` temporaries are in order of offset. The next takes the lowest gap that is free
 * while it lives, and its place in that order. */
static void place_next(temporary *temporaries, size_t placed, uint64_t limit) {
    temporary next = temporaries[placed];
    for (size_t index = 0; index < placed; index++) {
        const temporary *other = &temporaries[index];
        if (other->last_kernel < next.first_kernel || next.last_kernel < other->first_kernel)
            continue;
        if (next.offset + next.room <= other->offset)
            break;
        if (other->offset + other->room > next.offset)
            next.offset = within_one_block(other->offset + other->room, next.room, limit);
    }
    size_t position = placed;
    for (; position > 0 && temporaries[position - 1].offset > next.offset; position--)
        temporaries[position] = temporaries[position - 1];
    temporaries[position] = next;
}

static int earliest_first(const void *left_item, const void *right_item) {
    const temporary *left = left_item;
    const temporary *right = right_item;
    if (left->first_kernel != right->first_kernel)
        return left->first_kernel < right->first_kernel ? -1 : 1;
    return largest_first(left, right);
}

/* Quicker than packing, but small temporaries never share the room that a large one has left. */
static void place_in_regions(const layout_job *job, temporary *temporaries, size_t count,
                             uint64_t limit) {
    gx_arena *scratch = &job->context->scratch;
    qsort(temporaries, count, sizeof *temporaries, earliest_first);
    gx_interval_allocator allocator = gx_interval_new(scratch, job->stage->schedule.kernel_count);
    size_t *numbers = GX_NEW_ARRAY(scratch, size_t, count);
    for (size_t index = 0; index < count; index++)
        numbers[index] =
            gx_interval_take(&allocator, temporaries[index].room, temporaries[index].first_kernel,
                             temporaries[index].last_kernel);
    uint64_t *offsets = GX_NEW_ARRAY(scratch, uint64_t, allocator.all.count);
    uint64_t end = 0;
    for (size_t region = 0; region < allocator.all.count; region++) {
        offsets[region] = within_one_block(end, allocator.all.items[region].bytes, limit);
        if (end / limit < GX_MAX_WORKING_BLOCKS) /* more is refused, and the sum could overflow */
            end = offsets[region] + allocator.all.items[region].bytes;
    }
    for (size_t index = 0; index < count; index++)
        temporaries[index].offset = offsets[numbers[index]];
}

static void place_temporaries(const layout_job *job) {
    size_t count = job->stage->schedule.buffer_count;
    temporary *temporaries = find_temporaries(job);
    qsort(temporaries, count, sizeof *temporaries, largest_first);
    while (count > 0 && temporaries[count - 1].room == 0)
        count--;
    uint64_t limit = gx_device_span_limit(job->stage->device);
    if (count > MOST_PACKED_TEMPORARIES)
        place_in_regions(job, temporaries, count, limit);
    else
        for (size_t placed = 0; placed < count; placed++)
            place_next(temporaries, placed, limit);
    gx_layout *layout = job->layout;
    layout->working_bytes = 0;
    for (size_t index = 0; index < count; index++) {
        const temporary *settled = &temporaries[index];
        layout->extents[settled->buffer].offset = settled->offset;
        if (layout->working_bytes < settled->offset + settled->room)
            layout->working_bytes = settled->offset + settled->room;
    }
}

static gx_status make_layout(void *context, gx_error *error) {
    const layout_job *job = context;
    set_ranges(job, false);
    if (measure(job)) {
        set_ranges(job, true); /* these sizes may fit where their buckets do not */
        const gx_buffer *too_large = measure(job);
        if (too_large)
            return refuse_size(job, too_large, error);
    }
    place_temporaries(job);
    job->layout->is_valid = true;
    return GX_OK;
}

gx_status gx_layout_make(gx_plan_context *context, const gx_stage *stage, gx_layout *layout,
                         gx_error *error) {
    size_t symbol_count = 0;
    const int64_t *symbols = gx_algebra_symbols(stage->segment->tree->algebra, &symbol_count);
    layout_job job = {context, stage, symbols, layout};
    layout->is_valid = false;
    gx_arena_reset(&context->scratch);
    return gx_arena_guard(&context->scratch, make_layout, &job, error);
}

gx_layout gx_layout_new(const gx_stage *stage, gx_arena *arena) {
    gx_layout layout = {0};
    layout.low = GX_NEW_ARRAY(arena, int64_t, stage->segment->symbol_count);
    layout.high = GX_NEW_ARRAY(arena, int64_t, stage->segment->symbol_count);
    layout.extents = GX_NEW_ARRAY(arena, gx_extent, stage->schedule.buffer_count);
    return layout;
}
