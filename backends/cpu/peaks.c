/* What the processor could do at best, measured on all threads. */
#include "backends/cpu/device.h"

#include "base/os/clock.h"

#include <math.h>
#include <stdalign.h>
#include <string.h>

enum {
    ROUNDS = 5,
    TILE_DEPTH = 64, /* so that the operands stay in the first cache */
    TILES = 4000,
    COPIED_BYTES = 128 << 20, /* beyond most last caches */
    COPY_PIECES = 128
};

static void multiply_tiles(void *context, size_t thread, int64_t task) {
    (void)thread, (void)task;
    const gx_cpu_products *products = context;
    alignas(GX_CPU_CACHE_LINE) float operands[(TILE_DEPTH + 1) * GX_CPU_WIDEST_PANEL] = {0};
    alignas(GX_CPU_CACHE_LINE) float sums[GX_CPU_TILE_ROWS * GX_CPU_WIDEST_PANEL] = {0};
    const void *rows[GX_CPU_TILE_ROWS];
    for (size_t row = 0; row < GX_COUNT(rows); row++)
        rows[row] = &operands[row * TILE_DEPTH];
    gx_cpu_panel tile = {.rows = GX_CPU_TILE_ROWS,
                         .columns = products->panel_columns,
                         .segments = 1,
                         .depth = TILE_DEPTH,
                         .left = rows,
                         .right = operands,
                         .right_pitch = products->panel_columns,
                         .sums = sums,
                         .sums_pitch = products->panel_columns,
                         .is_start = true};
    for (int count = 0; count < TILES; count++)
        products->floats(&tile);
}

static void copy_piece(void *context, size_t thread, int64_t piece) {
    (void)thread;
    char *from = (char *)context + piece * (COPIED_BYTES / COPY_PIECES);
    memcpy(from + COPIED_BYTES, from, COPIED_BYTES / COPY_PIECES);
}

static double least_seconds(gx_cpu_pool *pool, int64_t count, gx_cpu_task work, void *context) {
    double least = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        double started = gx_now_ms();
        gx_cpu_pool_run(pool, count, work, context);
        least = fmin(least, (gx_now_ms() - started) / 1e3);
    }
    return least;
}

gx_peaks gx_cpu_measure_peaks(gx_device *opened) {
    const gx_cpu_device *device = (const gx_cpu_device *)opened;
    const gx_cpu_products *products = device->path->products;
    int64_t threads = (int64_t)device->threads;
    double columns = (double)(threads * products->panel_columns);
    double rate = 2 * columns * GX_CPU_TILE_ROWS * TILE_DEPTH * TILES /
                  least_seconds(device->pool, threads, multiply_tiles, (void *)products);
    gx_peaks peaks = {.single_operations = rate, .half_operations = rate, .is_measured = true};
    void *memory = gx_allocate(device->allocator, 2, COPIED_BYTES);
    if (memory)
        peaks.bytes =
            2.0 * COPIED_BYTES / least_seconds(device->pool, COPY_PIECES, copy_piece, memory);
    gx_release(device->allocator, memory);
    return peaks;
}
