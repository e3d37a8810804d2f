/* Chooses a matmul's tile, and how many blocks share its depth, by estimating the time of each. */
#include "backends/cuda/codegen/tuned.h"

#include "base/checked.h"
#include "base/dtype.h"

#include <math.h>

#define LINE_BYTES 128
#define MAX_STAGES 12
#define MANY_LINES 1100 /* for one block to fetch */

typedef struct tile_shape {
    int rows;
    int columns;
    int warps_down;
    int warps_across;
} tile_shape;

/* A way to multiply. The times are in microseconds, fitted to measurements on Hopper. */
typedef struct product_unit {
    const tile_shape *shapes;
    size_t shape_count;
    bool uses_warp_groups;
    double wave;            /* to start and finish the blocks that are resident together */
    double k_tile;          /* for each k-tile of a wave */
    double k_tile_lines;    /* for each k-tile of a block, per 128 lines fetched */
    double k_tile_products; /* for each k-tile of a block, per 4096 sums */
} product_unit;

typedef struct problem {
    int64_t batches;
    int64_t rows;
    int64_t columns;
    int64_t k_tiles;
    bool has_int4_weights;
} problem;

static const tile_shape group_shapes[] = {{64, 32, 4, 1},  {64, 64, 4, 1},  {64, 96, 4, 1},
                                          {64, 128, 4, 1}, {128, 64, 8, 1}, {128, 96, 8, 1},
                                          {128, 128, 8, 1}};

/* The last has too many sums for all but the 16-bit types. */
static const tile_shape warp_shapes[] = {{16, 32, 1, 2}, {32, 32, 2, 2},  {32, 64, 2, 2},
                                         {64, 64, 2, 2}, {128, 64, 2, 2}, {128, 128, 2, 4}};

static const int splits[] = {1, 2, 3, 4, 6, 8};

static const product_unit group_cores = {
    group_shapes, GX_COUNT(group_shapes), true, 0.93, 0.048, 0.121, 0.019};
static const product_unit tensor_cores = {
    warp_shapes, GX_COUNT(warp_shapes), false, 1.0, 0.08, 0.12, 0.14};
static const product_unit slow_cores = {
    warp_shapes, GX_COUNT(warp_shapes) - 1, false, 1.0, 0.3, 0.15, 0.45};

/* Where a matmul is about one wave of tiles, a quarter fewer rows is worth other tiles. */
static int64_t row_class(gx_algebra *algebra, const gx_dim *rows) {
    int64_t bound = gx_cuda_size_class(algebra, rows, 64, 32768);
    bool is_divided = !gx_dim_is_constant(rows, NULL) && bound >= 256 && bound <= 1024;
    return is_divided && gx_dim_at_most(algebra, rows, bound / 4 * 3) ? bound / 4 * 3 : bound;
}

static problem size_problem(const gx_cuda_source *source) {
    gx_algebra *algebra = source->algebra;
    const gx_kernel *kernel = source->kernel;
    int64_t k_tile_depth =
        (int64_t)LINE_BYTES * 8 / (int64_t)gx_dtype_bits(kernel->matmul.operand_type);
    int64_t depth = gx_cuda_size_class(algebra, kernel->matmul.depth.extent, 512, 8192);
    return (problem){gx_cuda_size_class(algebra, kernel->batch.extent, 4, 256),
                     row_class(algebra, kernel->row.extent),
                     gx_cuda_size_class(algebra, kernel->column.extent, 128, 4096),
                     gx_max(1, gx_ceil_div(depth, k_tile_depth))};
}

/* A short float32 sum gains nothing from the tensor cores. */
static gx_cuda_arithmetic choose_arithmetic(const gx_cuda_source *source, const problem *size) {
    gx_cuda_arithmetic arithmetic =
        gx_cuda_arithmetic_for(source->machine, source->kernel->matmul.operand_type);
    return arithmetic == GX_CUDA_SPLIT_F32 && size->k_tiles == 1 ? GX_CUDA_PLAIN_F32 : arithmetic;
}

static const product_unit *choose_unit(const gx_cuda_machine *machine, const problem *size,
                                       gx_cuda_arithmetic arithmetic) {
    if (arithmetic > GX_CUDA_TF32)
        return &slow_cores;
    return machine->arch == 90 && size->rows > 16 ? &group_cores : &tensor_cores;
}

static double count_blocks(const problem *size, const gx_cuda_tiling *tiling) {
    return (double)size->batches * (double)gx_ceil_div(size->rows, tiling->rows) *
           (double)gx_ceil_div(size->columns, tiling->columns) * tiling->split;
}

/* Half of an SM's shared memory lets the next kernel start beside this one and load its weights.
 * A few blocks with much to do take all of it, or two would land on one SM while others stand idle.
 */
static int64_t shared_budget(const gx_cuda_machine *machine, const problem *size,
                             const gx_cuda_tiling *tiling) {
    int64_t all = (int64_t)machine->shared_bytes - 1024;
    int64_t lines = (tiling->rows + tiling->columns) * gx_ceil_div(size->k_tiles, tiling->split);
    bool is_large = tiling->uses_warp_groups &&
                    (tiling->rows * tiling->columns >= 64 * 128 || lines >= MANY_LINES);
    /* Two blocks of the largest tile would have too few registers to decode weights. */
    bool decodes_much = size->has_int4_weights && tiling->rows * tiling->columns >= 128 * 96 &&
                        tiling->uses_warp_groups;
    bool wants_all = tiling->is_streamed || decodes_much ||
                     (is_large && count_blocks(size, tiling) <= machine->sm_count);
    return wants_all ? all : gx_min(all, gx_max(all / 2 - 512, 98 * 1024));
}

/* False where too few stages fit. */
static bool fit_stages(const gx_cuda_machine *machine, const problem *size,
                       gx_cuda_tiling *tiling) {
    int64_t k_tile_bytes = (int64_t)(tiling->rows + tiling->columns) * LINE_BYTES;
    int64_t sum_rows = gx_ceil_div(tiling->rows, tiling->split) * tiling->split;
    int64_t sum_bytes = sum_rows * tiling->columns * (int64_t)sizeof(float);
    int64_t beside_ring = tiling->split > 1 || tiling->is_streamed ? sum_bytes : 0;
    int64_t fitting = (shared_budget(machine, size, tiling) - beside_ring) / k_tile_bytes;
    if (!tiling->is_streamed)
        fitting = gx_min(fitting, gx_max(3, gx_ceil_div(size->k_tiles, tiling->split) + 2));
    tiling->stages = (int)gx_min(fitting, MAX_STAGES);
    int64_t ring_bytes = tiling->stages * k_tile_bytes;
    tiling->sums_offset = beside_ring ? (size_t)ring_bytes : 0;
    tiling->shared_bytes = (size_t)gx_max(ring_bytes + beside_ring, sum_bytes);
    return tiling->stages >= 3;
}

/* The least time for a k-tile whose weights the producers decode. */
static double decoding_time(const problem *size, const gx_cuda_tiling *tiling) {
    return size->has_int4_weights ? 0.1 + 0.1 * ceil(tiling->columns / 64.0) : 0;
}

/* The products and the epilogues overlap, so the slower of them sets the pace. */
static double estimate_streaming(const gx_cuda_machine *machine, const problem *size,
                                 const gx_cuda_tiling *tiling) {
    double tiles_per_sm = ceil(count_blocks(size, tiling) / machine->sm_count);
    double sums = tiling->rows * tiling->columns / 4096.0;
    double k_tile = fmax(0.16 + 0.064 * sums, decoding_time(size, tiling));
    double product = (double)size->k_tiles * k_tile + 0.27 * sums;
    double epilogue = 0.9 * sums;
    return (tiles_per_sm - 1) * fmax(product, epilogue) + product + epilogue;
}

static double estimate_time(const gx_cuda_machine *machine, const product_unit *unit,
                            const problem *size, const gx_cuda_tiling *tiling) {
    if (tiling->is_streamed)
        return estimate_streaming(machine, size, tiling);

    /* A cluster must fit in one group of SMs, so large ones leave some SMs unused. */
    int sm_count = tiling->split > 2 ? machine->sm_count * 10 / 11 : machine->sm_count;
    double blocks_per_sm = ceil(count_blocks(size, tiling) / sm_count);
    double waves =
        2 * tiling->shared_bytes > machine->shared_bytes ? blocks_per_sm : ceil(blocks_per_sm / 2);
    double k_tiles = (double)gx_ceil_div(size->k_tiles, tiling->split);
    double lines = (tiling->rows + tiling->columns) / 128.0;
    double sums = tiling->rows * tiling->columns / 4096.0;

    double k_tile = unit->k_tile_lines * lines + unit->k_tile_products * sums;
    double block = k_tiles * fmax(k_tile, decoding_time(size, tiling)) + 0.56 * sums;
    double time = waves * (unit->wave + k_tiles * unit->k_tile) + blocks_per_sm * block;
    double sent_sums = sums * (tiling->split - 1) / tiling->split;
    if (tiling->split > 1)
        time += 0.45 + blocks_per_sm * (0.12 * sums + 0.5 * sent_sums) + 0.14 * tiling->split;
    return time;
}

typedef struct search {
    const gx_cuda_machine *machine;
    const product_unit *unit;
    problem size;
    gx_cuda_tiling best;
    double best_time;
} search;

static void consider(search *state, gx_cuda_tiling tiling) {
    if (!fit_stages(state->machine, &state->size, &tiling))
        return;
    double time = estimate_time(state->machine, state->unit, &state->size, &tiling);
    if (state->best.rows == 0 || time < state->best_time) {
        state->best = tiling;
        state->best_time = time;
    }
}

gx_cuda_tiling gx_cuda_choose_tiling(const gx_cuda_source *source, bool has_int4_weights) {
    search state = {.machine = source->machine, .size = size_problem(source)};
    state.size.has_int4_weights = has_int4_weights;
    gx_cuda_arithmetic arithmetic = choose_arithmetic(source, &state.size);
    state.unit = choose_unit(state.machine, &state.size, arithmetic);
    int64_t most_split =
        state.machine->arch >= 90 ? gx_min(GX_CUDA_LARGEST_CLUSTER, state.size.k_tiles) : 1;
    for (size_t i = 0; i < state.unit->shape_count; i++) {
        const tile_shape *shape = &state.unit->shapes[i];
        gx_cuda_tiling tiling = {shape->rows,         shape->columns, shape->warps_down,
                                 shape->warps_across, arithmetic,     state.unit->uses_warp_groups};
        for (size_t j = 0; j < GX_COUNT(splits) && splits[j] <= most_split; j++) {
            tiling.split = splits[j];
            consider(&state, tiling);
        }
        tiling.split = 1;
        tiling.is_streamed = true;
        if (tiling.uses_warp_groups && count_blocks(&state.size, &tiling) > state.machine->sm_count)
            consider(&state, tiling);
    }
    return state.best;
}
