/* Generates maps and scatters. */
#include "backends/cuda/codegen/generators.h"

#include "base/checked.h"
#include "base/dtype.h"

extern const char gx_source_map_cu[];

enum {
    SECTOR_BITS = 256,
    WIDEST_BAND = 16,
    BAND_OF_TILES = 8
};

/* See group_of() in kernels/map.cu. Any band is correct; the right one is faster. */
static void add_band(gx_cuda_source *source, const gx_cuda_map_reads *reads) {
    const gx_cuda_map_config *config = &source->config->map;
    const gx_dim *one = gx_dim_constant(source->algebra, 1);
    const gx_dim *line =
        reads->distance ? gx_cuda_ceil_div(source, reads->distance, config->lanes) : one;
    int64_t band = line == one ? 1 : SECTOR_BITS / (int64_t)gx_dtype_bits(reads->crossed);
    gx_cuda_define(source, "BAND", config->lines > 1 ? BAND_OF_TILES : gx_min(band, WIDEST_BAND));
    gx_cuda_size_method(source, "line_groups", line);
}

/* A transpose in registers. Each point of the new `column` has the stores of several lines, whose
 * reads are neighbours and so become one. */
static gx_stores stack_lines(gx_cuda_source *source, const gx_dim *distance, gx_axis *column) {
    gx_algebra *algebra = source->algebra;
    const gx_kernel *kernel = source->kernel;
    const gx_dim *old = kernel->column.index;
    int64_t lines = source->config->map.lines;
    *column = gx_axis_new(
        algebra, gx_dim_div(algebra, kernel->column.extent, gx_dim_constant(algebra, lines)));
    GX_ARRAY(gx_store) stores = {0};
    for (int64_t i = 0; i < lines; i++) {
        const gx_dim *line =
            gx_dim_affine(algebra, gx_dim_div(algebra, column->index, distance), lines, i);
        const gx_dim *at = gx_dim_add(algebra, gx_dim_mul(algebra, line, distance),
                                      gx_dim_mod(algebra, column->index, distance));
        for (size_t j = 0; j < kernel->stores.count; j++) {
            gx_store store = kernel->stores.items[j];
            store.offset = gx_dim_at(algebra, store.offset, old, at);
            store.value = gx_expr_at(algebra, store.value, old, at);
            store.condition =
                store.condition ? gx_expr_at(algebra, store.condition, old, at) : NULL;
            GX_PUSH(source->printer->arena, stores, store);
        }
    }
    return (gx_stores){stores.items, stores.count};
}

void gx_cuda_generate_map(gx_cuda_source *source) {
    const gx_cuda_map_config *config = &source->config->map;
    gx_cuda_map_reads reads = gx_cuda_survey_map(source->algebra, source->kernel);
    gx_axis column = source->kernel->column;
    gx_stores stores =
        config->lines > 1 ? stack_lines(source, reads.distance, &column) : source->kernel->stores;
    gx_vector_axis lanes = gx_vector_axis_of(source->algebra, column, (size_t)config->lanes);
    source->printer->overlaps_reads = config->has_loops;
    gx_cuda_define_macro(source, "BLOCKS_PER_SM", config->blocks);
    add_band(source, &reads);
    gx_cuda_size_method(source, "groups", lanes.group.extent);
    gx_cuda_open_method(source, "void store_group(index_t group)");
    gx_printer_bind_index(source->printer, lanes.group.index, "group");
    gx_print_stores(source->printer, &lanes, stores);
    gx_cuda_close_method(source);

    gx_cuda_add_template(source, gx_source_map_cu);
    source->wants_cache = config->wants_cache;
    gx_cuda_cover(source, lanes.group.extent, source->config->threads);
}
