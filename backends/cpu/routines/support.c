/* What routines share: the threads, and the making and reading of tensors. */
#include "backends/cpu/routines/routines.h"

#include <inttypes.h>
#include <string.h>

static gx_cpu_device *device_of(const gx_routine_call *call) {
    return (gx_cpu_device *)call->device;
}

const gx_cpu_path *gx_cpu_path_of(const gx_routine_call *call) {
    return device_of(call)->path;
}

const gx_watch *gx_cpu_watch_of(const gx_routine_call *call) {
    return device_of(call)->watch;
}

gx_status gx_cpu_check_watch(const gx_routine_call *call) {
    return gx_watch_check(device_of(call)->watch, call->error);
}

/* ---- Threads ---- */

typedef struct sharing {
    gx_cpu_items items;
    const gx_watch *watch;
    char *rooms;
} sharing;

static void run_task(void *context, size_t thread, int64_t task) {
    const sharing *shared = context;
    const gx_cpu_items *items = &shared->items;
    if (task > 0 && gx_watch_check(shared->watch, NULL) != GX_OK)
        return;
    int64_t first = task * items->per_task;
    items->work(items->context,
                (gx_cpu_range){first, first + gx_min(items->per_task, items->count - first)},
                shared->rooms + thread * items->room_bytes);
}

gx_status gx_cpu_share(const gx_routine_call *call, gx_cpu_items items) {
    gx_cpu_device *device = device_of(call);
    if (items.count <= 0)
        return GX_OK;
    bool is_shared = items.count > items.per_task;
    items.room_bytes = gx_round_up(items.room_bytes, GX_CPU_CACHE_LINE) + GX_CPU_CACHE_LINE;
    char *rooms = gx_cpu_scratch(call, is_shared ? (int64_t)device->threads : 1, items.room_bytes);
    sharing shared = {items, device->watch, rooms + (-(uintptr_t)rooms & (GX_CPU_CACHE_LINE - 1))};
    if (!is_shared) {
        run_task(&shared, 0, 0);
        return GX_OK;
    }
    gx_cpu_pool_run(device->pool, gx_ceil_div(items.count, items.per_task), run_task, &shared);
    return gx_cpu_check_watch(call);
}

int64_t gx_cpu_items_per_task(int64_t cost) {
    return gx_max(GX_CPU_TASK_COST / gx_max(cost, 1), 1);
}

/* ---- Tensors ---- */

gx_status gx_cpu_make_output(const gx_routine_call *call, size_t output, gx_dtype type, size_t rank,
                             const int64_t *shape) {
    size_t bytes = 0;
    GX_TRY(gx_tensor_measure(type, rank, shape, &bytes, call->error));
    gx_arena *arena = output == 0 && !gx_dtype_is_flat(type) ? call->home : call->scratch;
    unsigned char *data = gx_arena_alloc_bulk(arena, bytes);
    if (bytes > 0)
        data[bytes - 1] = 0; /* packed elements may not fill it */
    call->outputs[output] = (gx_tensor){.type = type,
                                        .rank = rank,
                                        .shape = gx_arena_copy(arena, shape, rank, sizeof *shape),
                                        .data = data};
    return GX_OK;
}

const gx_tensor *gx_cpu_input(const gx_routine_call *call, size_t input) {
    return gx_node_has_input(call->node, input) ? call->inputs[input] : NULL;
}

gx_tensor *gx_cpu_output(const gx_routine_call *call, size_t output) {
    return gx_node_has_output(call->node, output) ? &call->outputs[output] : NULL;
}

void *gx_cpu_scratch(const gx_routine_call *call, int64_t count, size_t size) {
    size_t bytes = 0;
    if (!gx_checked_size_mul((size_t)count, size, &bytes))
        gx_arena_give_up(call->scratch);
    return gx_arena_alloc_bulk(call->scratch, bytes);
}

const float *gx_cpu_floats(const gx_routine_call *call, const gx_tensor *tensor) {
    if (tensor->type == GX_F32)
        return tensor->data;
    int64_t count = gx_tensor_count(tensor);
    float *floats = gx_cpu_scratch(call, count, sizeof *floats);
    gx_cpu_loop load = tensor->type == GX_F16 || tensor->type == GX_BF16
                           ? gx_cpu_path_of(call)->loops->load[tensor->type]
                           : NULL;
    int64_t whole = load ? count / GX_CPU_VECTOR * GX_CPU_VECTOR : 0;
    if (whole > 0)
        load(&(gx_cpu_work){whole, 1, {floats, 1}, {{tensor->data, 1}}});
    for (int64_t i = whole; i < count; i++)
        floats[i] = (float)gx_element_real(tensor->type, tensor->data, i);
    return floats;
}

void gx_cpu_widen(const gx_tensor *from, int64_t first, int64_t count, double *to) {
    if (from->type == GX_F32)
        for (int64_t i = 0; i < count; i++)
            to[i] = ((const float *)from->data)[first + i];
    else if (from->type == GX_F64)
        for (int64_t i = 0; i < count; i++)
            to[i] = ((const double *)from->data)[first + i];
    else if (from->type == GX_I64)
        for (int64_t i = 0; i < count; i++)
            to[i] = (double)((const int64_t *)from->data)[first + i];
    else
        for (int64_t i = 0; i < count; i++)
            to[i] = gx_element_real(from->type, from->data, first + i);
}

void gx_cpu_narrow(const double *from, const gx_tensor *to, int64_t first, int64_t count) {
    if (to->type == GX_F32)
        for (int64_t i = 0; i < count; i++)
            ((float *)to->data)[first + i] = (float)from[i];
    else
        for (int64_t i = 0; i < count; i++)
            gx_element_set_real(to->type, to->data, first + i, from[i]);
}

static inline void pick(gx_cpu_picking work, gx_cpu_range blocks, size_t size) {
    char *to = (char *)work.to + (size_t)(blocks.first * work.count) * size;
    for (int64_t block = blocks.first; block < blocks.end; block++) {
        const char *from = (const char *)work.from + (size_t)(block * work.length) * size;
        for (int64_t i = 0; i < work.count; i++, to += size)
            memcpy(to, from + (size_t)work.chosen[i] * size, size);
    }
}

/* With a constant size, a copy is one instruction. */
void gx_cpu_pick(const gx_cpu_picking *work, gx_cpu_range blocks) {
    if (work->size == 4)
        pick(*work, blocks, 4);
    else if (work->size == 8)
        pick(*work, blocks, 8);
    else if (work->size == 16)
        pick(*work, blocks, 16);
    else
        pick(*work, blocks, work->size);
}

bool gx_cpu_has_whole_bytes(const gx_inference *node, uint64_t *variant) {
    *variant = 0;
    return gx_dtype_bits(node->inputs[0]->type) >= 8;
}

gx_status gx_cpu_refuse_index(const gx_routine_call *call, int64_t index, int64_t size) {
    return gx_fail(call->error, GX_FAULT,
                   "index %" PRId64 " is out of range for an axis of size %" PRId64, index, size);
}

void gx_cpu_own_strings(const gx_routine_call *call) {
    if (call->outputs->type != GX_STRING)
        return;
    gx_string *strings = call->outputs->data;
    int64_t count = gx_tensor_count(call->outputs);
    size_t total = 0;
    for (int64_t i = 0; i < count; i++)
        if (!gx_checked_size_add(total, strings[i].size, &total))
            gx_arena_give_up(call->home);
    char *next = gx_arena_alloc_bulk(call->home, total);
    for (int64_t i = 0; i < count; i++) {
        if (strings[i].size > 0)
            memcpy(next, strings[i].bytes, strings[i].size);
        strings[i].bytes = next;
        next += strings[i].size;
    }
}
