/* The fast CPU backend: its device, memory and programs. */
#include "backends/cpu/device.h"
#include "backends/cpu/simd/quantized.h"
#include "base/os/pages.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Threads share the pixels of a long fold across memory, in chunks of so many. */
#define PARTIAL_LENGTH 256

/* ---- The device ---- */

static gx_status open_device(const gx_device_options *options, gx_device **out, gx_error *error) {
    const gx_cpu_path *path = NULL;
    GX_TRY(gx_cpu_choose_path(&path, error));
    size_t threads =
        options->threads < GX_CPU_MOST_THREADS ? options->threads : GX_CPU_MOST_THREADS;
    gx_cpu_device *device =
        gx_allocate(options->allocator, 1, sizeof(gx_cpu_device) + threads * sizeof(gx_cpu_seat));
    gx_cpu_pool *pool = device ? gx_cpu_pool_new(options->allocator, threads) : NULL;
    if (!pool) {
        gx_release(options->allocator, device);
        return gx_fail(error, GX_NO_MEMORY, "out of memory for the CPU backend");
    }
    device->allocator = options->allocator;
    device->path = path;
    device->pool = pool;
    device->threads = threads;
    device->watch = options->watch;
    device->info = (gx_device_info){.is_host = true,
                                    .alignment = GX_CPU_CACHE_LINE,
                                    .block_limit = UINT64_C(1) << 46,
                                    .memory_domain = 1,
                                    .fusion = {.has_matmul = true,
                                               .max_attention_width = GX_CPU_WIDEST_HEAD,
                                               .max_slots = 32,
                                               .f32_operand_type = GX_F32,
                                               .packed_tokens = 1,
                                               .partial_length = PARTIAL_LENGTH,
                                               .evaluates_tiles = true,
                                               .widest_layer = INT64_MAX,
                                               .panel_columns = path->products->panel_columns,
                                               .has_byte_products = true,
                                               .byte_panel_columns = path->bytes->panel_columns}};
    (void)snprintf(device->info.description, sizeof(device->info.description), "%s, %zu thread%s",
                   path->name, threads, threads == 1 ? "" : "s");
    *out = (gx_device *)device;
    return GX_OK;
}

static const gx_device_info *device_info(const gx_device *device) {
    return &((const gx_cpu_device *)device)->info;
}

/* ---- Memory ---- */

/* The allocator's own address is kept just before it. */
void *gx_cpu_take_memory(const gx_cpu_device *device, uint64_t size) {
    size_t total = 0;
    if (__builtin_add_overflow(size, GX_CPU_CACHE_LINE + GX_READ_SLACK, &total))
        return NULL;
    char *whole = device->allocator->allocate(device->allocator->context, total);
    if (!whole)
        return NULL;
    gx_ask_for_huge_pages(whole, total);
    char *start = whole + (GX_CPU_CACHE_LINE - (uintptr_t)whole % GX_CPU_CACHE_LINE);
    memcpy(start - sizeof(whole), (const void *)&whole, sizeof(whole));
    return start;
}

void gx_cpu_give_memory(const gx_cpu_device *device, void *start) {
    void *whole = NULL;
    if (start)
        memcpy((void *)&whole, (char *)start - sizeof(whole), sizeof(whole));
    gx_release(device->allocator, whole);
}

static void close_device(gx_device *opened) {
    gx_cpu_device *device = (gx_cpu_device *)opened;
    gx_cpu_pool_free(device->allocator, device->pool);
    if (device->cases)
        gx_case_map_close(device->cases);
    for (size_t thread = 0; thread < device->threads; thread++)
        gx_cpu_give_memory(device, device->seats[thread].memory);
    gx_release(device->allocator, device);
}

static gx_status alloc_block(gx_device *device, uint64_t size, gx_block **out, gx_error *error) {
    *out = gx_cpu_take_memory((gx_cpu_device *)device, size);
    return *out ? GX_OK : gx_fail(error, GX_NO_MEMORY, "out of memory for %" PRIu64 " bytes", size);
}

static void free_block(gx_device *device, gx_block *block) {
    gx_cpu_give_memory((gx_cpu_device *)device, block);
}

static gx_block *borrow_block(const void *bytes) {
    return (gx_block *)bytes;
}

static void *span_address(gx_device *device, gx_span span) {
    (void)device;
    return gx_cpu_span_bytes(span);
}

static bool stays_within(const gx_program *program, size_t slot) {
    uint64_t overrun = ((const gx_cpu_program *)program)->overrun_slots;
    return slot < GX_CPU_COUNTED_SLOTS && (overrun >> slot & 1) == 0;
}

static gx_status move_bytes(void *to, const void *from, uint64_t size) {
    if (size > 0)
        memmove(to, from, size);
    return GX_OK;
}

static gx_status write_span(gx_device *device, gx_span to, const void *bytes, gx_error *error) {
    (void)device;
    (void)error;
    return move_bytes(gx_cpu_span_bytes(to), bytes, to.size);
}

static gx_status read_span(gx_device *device, gx_span from, void *bytes, gx_error *error) {
    (void)device;
    (void)error;
    return move_bytes(bytes, gx_cpu_span_bytes(from), from.size);
}

static gx_status copy_span(gx_device *device, gx_span to, gx_span from, gx_error *error) {
    from.size = from.size < to.size ? from.size : to.size;
    return read_span(device, from, gx_cpu_span_bytes(to), error);
}

/* ---- Programs ---- */

static const char *claim(gx_device *device, const gx_offer *offer) {
    (void)device;
    for (size_t i = 0; i < offer->prim_count; i++)
        if (offer->prims[i]->kind == GX_PRIM_GREEDY)
            return "it has no kernel for a greedy choice";
    return NULL;
}

static gx_status compile(gx_device *opened, gx_algebra *algebra, const gx_kernel *kernels,
                         size_t count, gx_program **programs, size_t *declined, gx_error *error) {
    gx_cpu_device *device = (gx_cpu_device *)opened;
    for (size_t i = 0; i < count; i++) {
        gx_cpu_program *program = NULL;
        *declined = i;
        GX_TRY(gx_cpu_compile(algebra, device->path, &kernels[i], &program, error));
        programs[i] = (gx_program *)program;
    }
    return GX_OK;
}

/* Programs go with their algebra. */
static void release(gx_device *device, gx_program *program) {
    (void)device;
    (void)program;
}

static gx_status wait_for_work(gx_device *opened, gx_fault *fault, gx_error *error) {
    (void)error;
    gx_cpu_device *device = (gx_cpu_device *)opened;
    *fault = device->fault;
    device->fault = (gx_fault){0};
    return GX_OK;
}

const gx_backend gx_cpu_backend = {
    .name = "cpu",
    .open = open_device,
    .close = close_device,
    .info = device_info,
    .find_routine = gx_cpu_find_routine,
    .claim = claim,
    .compile = compile,
    .release = release,
    .peaks = gx_cpu_measure_peaks,
    .alloc = alloc_block,
    .free = free_block,
    .borrow = borrow_block,
    .stays_within = stays_within,
    .address = span_address,
    .write = write_span,
    .read = read_span,
    .copy = copy_span,
    .launch = gx_cpu_launch,
    .wait = wait_for_work,
    .capture = gx_cpu_capture,
    .replay = gx_cpu_replay,
    .discard = gx_cpu_discard,
};
