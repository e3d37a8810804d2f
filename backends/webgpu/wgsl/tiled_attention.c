/* The tiling of attention with many queries, and what kernels/tiled_attention.wgsl needs of it. */
#include "backends/webgpu/wgsl/attention.h"
#include "backends/webgpu/wgsl/folds.h"
#include "backends/webgpu/wgsl/tiles.h"

#include "base/checked.h"

#include <inttypes.h>

extern const char gx_source_tiled_attention_wgsl[];

enum {
    QUAD = GX_WGSL_QUAD,
    LEAST_TEAM = 32,
    MOST_CHUNK = 32,
    FEW_THREADS = 128,
    MANY_THREADS = 256,
    MANY_QUERIES = 512,
    QUADS_PER_THREAD = 5 /* of workgroup memory: its weights, and a value to fold */
};

static bool fits(const gx_wgsl_target *target, const gx_wgsl_tiling *tiles) {
    int64_t quads = gx_wgsl_tiling_quads(tiles) + QUADS_PER_THREAD * tiles->threads + 2;
    return quads * GX_WGSL_WIDEST_ACCESS + GX_WGSL_SUBGROUP_BYTES <= target->shared_bytes;
}

static gx_wgsl_tiling choose_tiling(gx_wgsl_writer *writer, int64_t team) {
    const gx_kernel *kernel = writer->kernel;
    int64_t depth = gx_wgsl_at_most_extent(kernel->attention.depth.extent, MOST_CHUNK);
    gx_wgsl_tiling tiles = {QUAD * MANY_THREADS / team,
                            QUAD * team,
                            QUAD,
                            QUAD,
                            gx_max(gx_wgsl_power_of_two(depth), QUAD),
                            MANY_THREADS};
    if (gx_wgsl_size_class(writer, kernel->row.extent) < MANY_QUERIES ||
        !fits(writer->target, &tiles)) {
        tiles.rows = QUAD * FEW_THREADS / team;
        tiles.threads = FEW_THREADS;
    }
    while (!fits(writer->target, &tiles))
        tiles.chunk /= 2;
    return tiles;
}

void gx_wgsl_write_tiled_attention(gx_wgsl_writer *writer) {
    gx_algebra *algebra = writer->algebra;
    const gx_kernel *kernel = writer->kernel;
    const gx_attention *attention = &kernel->attention;
    int64_t quads = gx_wgsl_runs_to_cover(writer, kernel->column.extent, QUAD);
    int64_t team = gx_max(quads, LEAST_TEAM);
    gx_wgsl_tiling tiles = choose_tiling(writer, team);
    writer->shader->variant =
        gx_arena_printf(writer->arena, "%" PRId64 "x%" PRId64 " tiles", tiles.rows, tiles.columns);

    const gx_dim *down = gx_wgsl_divide_up(writer, kernel->row.extent, tiles.rows);
    const gx_dim *rounds = gx_wgsl_divide_up(writer, attention->key.extent, tiles.columns);
    gx_wgsl_set_grid(writer, tiles.threads, gx_dim_mul(algebra, kernel->batch.extent, down), 1);
    gx_wgsl_define_size(writer, "tiles_down", down);
    gx_wgsl_define(writer, "CHANNEL_QUADS", quads);
    gx_wgsl_operands operands = {&attention->queries, &attention->keys, attention->key,
                                 attention->depth, GX_F32};
    const gx_dim *turns = gx_wgsl_write_tiles(writer, &tiles, &operands);
    gx_wgsl_write_values(writer);
    gx_wgsl_write_quad_fold(writer, "team_peak", "max(total, other)", team, rounds);
    gx_wgsl_write_quad_fold(writer, "team_sum", "total + other", team, gx_dim_constant(algebra, 1));
    gx_text_append(&writer->text, gx_source_tiled_attention_wgsl);

    gx_wgsl_note_loop(writer, attention->depth.index, gx_dim_mul(algebra, rounds, turns));
    gx_wgsl_note_loop(writer, attention->key.index,
                      gx_dim_affine(algebra, rounds, quads / 2 + 3, 0));
    gx_wgsl_note_stores(writer, team);
}
