/* The tiling of attention with many queries, and what kernels/tiled_attention.wgsl needs of it. */
#include "backends/webgpu/wgsl/attention.h"
#include "backends/webgpu/wgsl/folds.h"
#include "backends/webgpu/wgsl/tiles.h"

#include "base/checked.h"

#include <inttypes.h>

extern const char gx_source_tiled_attention_wgsl[];

enum {
    QUAD = GX_WGSL_QUAD,
    LEAST_COLUMNS = 32,
    MOST_CHUNK = 16,
    FEW_THREADS = 128,
    MANY_THREADS = 256,
    BUSY_GROUPS = 192, /* that keep a large GPU occupied */
    TYPICAL_BATCHES = 16
};

/* A thread has a quad to fold, and the workgroup the range of its keys. */
static bool fits(const gx_wgsl_target *target, const gx_wgsl_tiling *tiles) {
    return gx_wgsl_tiling_bytes(tiles) + (tiles->threads + 3) * GX_WGSL_WIDEST_ACCESS <=
           target->shared_bytes;
}

/* A tile has as many keys as channels. */
static gx_wgsl_tiling tiling_of(int64_t columns, int64_t block_rows, int64_t block_columns) {
    int64_t across = columns / block_columns;
    int64_t threads = across > 16 ? MANY_THREADS : FEW_THREADS;
    return (gx_wgsl_tiling){
        threads / across * block_rows, columns, block_rows, block_columns, MOST_CHUNK, threads};
}

static gx_wgsl_tiling choose_tiling(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    int64_t columns =
        gx_max(QUAD * gx_wgsl_runs_to_cover(writer, kernel->column.extent, QUAD), LEAST_COLUMNS);
    int64_t rows = gx_wgsl_size_class(writer, kernel->row.extent);
    int64_t batches = TYPICAL_BATCHES;
    gx_dim_is_constant(kernel->batch.extent, &batches);
    gx_wgsl_tiling tiles = tiling_of(columns, columns > 64 ? 2 * QUAD : QUAD, 2 * QUAD);
    if (tiles.rows >= 2 * rows ||
        (double)batches * (double)gx_ceil_div(rows, tiles.rows) < BUSY_GROUPS)
        tiles = tiling_of(columns, QUAD, QUAD);
    if (tiles.block_columns == QUAD)
        tiles.chunk *= 2;

    /* A thread reads at most one block of a chunk's values. */
    while (tiles.chunk * columns > tiles.threads * QUAD * QUAD || !fits(writer->target, &tiles))
        tiles.chunk /= 2;
    return tiles;
}

void gx_wgsl_write_tiled_attention(gx_wgsl_writer *writer) {
    gx_algebra *algebra = writer->algebra;
    const gx_kernel *kernel = writer->kernel;
    const gx_attention *attention = &kernel->attention;
    gx_wgsl_tiling tiles = choose_tiling(writer);
    int64_t team = tiles.columns / tiles.block_columns;
    writer->shader->variant =
        gx_arena_printf(writer->arena, "%" PRId64 "x%" PRId64 " tiles", tiles.rows, tiles.columns);

    const gx_dim *down = gx_wgsl_divide_up(writer, kernel->row.extent, tiles.rows);
    const gx_dim *rounds = gx_wgsl_divide_up(writer, attention->key.extent, tiles.columns);
    gx_wgsl_set_grid(writer, tiles.threads, gx_dim_mul(algebra, kernel->batch.extent, down), 1);
    gx_wgsl_define_size(writer, "tiles_down", down);
    gx_wgsl_operands operands = {&attention->queries, &attention->keys, attention->key,
                                 attention->depth, GX_F32};
    const gx_dim *turns = gx_wgsl_write_tiles(writer, &tiles, &operands);
    gx_wgsl_write_values(writer);
    gx_wgsl_write_quad_fold(writer, "team_peak", "max(total, other)", team,
                            gx_dim_affine(algebra, rounds, 2, 0));
    gx_wgsl_write_quad_fold(writer, "team_sum", "total + other", team, gx_dim_constant(algebra, 2));
    gx_wgsl_write_store_tile(writer, &tiles, GX_F32);
    gx_text_append(&writer->text, gx_source_tiled_attention_wgsl);

    /* A thread scores up to 16 quads in each round. */
    gx_wgsl_note_loop(writer, attention->depth.index, gx_dim_mul(algebra, rounds, turns));
    gx_wgsl_note_loop(writer, attention->key.index,
                      gx_dim_affine(algebra, rounds, tiles.columns / tiles.chunk + 16, 0));
}
