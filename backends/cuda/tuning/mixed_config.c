/* Lists the configurations of ../kernels/mixed_gemm.cu, and estimates the time of each. */
#include "backends/cuda/tuning/choices.h"

#include "base/dtype.h"

#include <math.h>

enum {
    GROUP_WARPS = 4,
    STRIP_COLUMNS = 16,
    MOST_COLUMNS = 256, /* of a box of TMA */
    FEW_ROWS = 64,
    MOST_STAGES = 7,
    MOST_TERM_STAGES = 8,
    MOST_LEFT_STAGES = 16,
    SM_REGISTERS = 65536,
    MOST_REGISTERS = 232,
    PRODUCER_REGISTERS = 40,
    SPARE_REGISTERS = 32,   /* for codes and addresses */
    NEIGHBOUR_BYTES = 4096, /* left for a norm to start beside a block that has an SM */
    MANY_LINES = (6 << 20) / GX_CUDA_LINE_BYTES, /* of codes */
    GENERAL_ROWS = 1024,
    BAND_ROWS = 1024
};

/* A block's multiplying warps, and the strips of each. */
typedef struct warp_shape {
    int across;
    int deep;
    int strips;
} warp_shape;

static const warp_shape group_shapes[] = {{4, 1, 1}, {4, 2, 1},  {4, 4, 1},  {8, 1, 1},
                                          {8, 2, 1}, {12, 1, 1}, {16, 1, 1}, {4, 1, 2},
                                          {4, 1, 3}, {8, 1, 2},  {4, 2, 2},  {2, 4, 2}};
static const warp_shape warp_shapes[] = {{2, 2, 1}, {2, 4, 1}, {4, 1, 1}, {4, 2, 1},
                                         {8, 1, 1}, {4, 1, 2}, {8, 1, 2}};
static const int64_t tile_rows[] = {8, 16, 32, 48, 64, 96, 128, 160, 192, 256};
static const int64_t splits[] = {1, 2, 3, 4, 6, 8};

typedef struct search {
    const gx_cuda_problem *problem;
    gx_cuda_gemm_size size;
    gx_cuda_configs *list;
    int64_t k_tile_depth;
    int64_t stage_k_tiles;
    int64_t term_bytes; /* of a column in a stage */
    int64_t lanes;      /* of the epilogue */
} search;

/* ---- Resources ---- */

static int64_t count_strips(const gx_cuda_mixed_config *mixed) {
    return mixed->columns / mixed->warps_across / STRIP_COLUMNS;
}

/* The k-tiles of a block that has the most. */
static int64_t own_k_tiles(const search *state, const gx_cuda_mixed_config *mixed) {
    int64_t stages = gx_ceil_div(state->size.k_tiles, state->stage_k_tiles);
    return gx_min(gx_ceil_div(stages, mixed->split_k) * state->stage_k_tiles, state->size.k_tiles);
}

/* Warps share an SM's four files of registers evenly. */
static int64_t even_registers(int64_t warps, int64_t blocks) {
    return SM_REGISTERS / GX_CUDA_WARP / (gx_ceil_div(warps * blocks, 4) * 4) / 8 * 8;
}

/* Two warps produce, and two more refill scalings. Where that leaves the others too few registers,
 * a whole group of producers gives them what it can spare, and so the block takes all of its share.
 */
static bool share_registers(const search *state, gx_cuda_config *config) {
    gx_cuda_mixed_config *mixed = &config->mixed;
    int64_t warps = mixed->warps_across * mixed->warps_deep;
    int64_t operands = count_strips(mixed) * (config->arithmetic > GX_CUDA_BF16 ? 48 : 16);
    int64_t needed = count_strips(mixed) * mixed->rows / 2 + operands + SPARE_REGISTERS;
    bool refills = mixed->term_stages * state->stage_k_tiles < own_k_tiles(state, mixed);
    int64_t producers = !mixed->tma ? 0 : refills ? GROUP_WARPS : 2;
    int64_t own = gx_min(even_registers(warps + producers, mixed->blocks_per_sm), MOST_REGISTERS);
    mixed->consumer_registers = mixed->producer_registers = 0;
    if (mixed->wgmma && own < needed) {
        producers = GROUP_WARPS;
        own = even_registers(warps + producers, mixed->blocks_per_sm);
        own =
            gx_min((own + (own - PRODUCER_REGISTERS) * producers / warps) / 8 * 8, MOST_REGISTERS);
        mixed->consumer_registers = own;
        mixed->producer_registers = PRODUCER_REGISTERS;
    }
    mixed->runs_together = mixed->rows <= FEW_ROWS && needed + operands <= own ? 2 : 1;
    config->threads = GX_CUDA_WARP * (warps + producers);
    return needed <= own;
}

static int64_t ring_bytes(const search *state, const gx_cuda_mixed_config *mixed) {
    return mixed->left_stages * mixed->rows * GX_CUDA_LINE_BYTES +
           mixed->columns *
               (mixed->stages * GX_CUDA_LINE_BYTES + mixed->term_stages * state->term_bytes);
}

static bool try_adding(const search *state, gx_cuda_mixed_config *mixed, int64_t room,
                       int64_t *stages, int64_t more, int64_t most) {
    *stages += more;
    bool fits = *stages <= most && ring_bytes(state, mixed) <= room;
    *stages -= fits ? 0 : more;
    return fits;
}

/* Both rings grow to reach about as far ahead, but weights that several tiles read come from the
 * L2 cache, and need less. */
static bool fit_stages(const search *state, gx_cuda_mixed_config *mixed) {
    const gx_cuda_gpu *gpu = state->problem->gpu;
    int64_t room = gx_cuda_shared_share(gpu, mixed->blocks_per_sm) - GX_CUDA_BARRIER_BYTES -
                   (mixed->blocks_per_sm == 1 && gpu->has_dependent_launch ? NEIGHBOUR_BYTES : 0);
    int64_t together = !mixed->tma ? 1 : mixed->rows <= 16 ? 4 : mixed->rows <= 32 ? 2 : 1;
    int64_t slot = gx_max(mixed->warps_deep, gx_min(together, state->stage_k_tiles));
    mixed->slot_k_tiles = slot;
    int64_t k_tiles = own_k_tiles(state, mixed);
    int64_t most_stages = gx_min(gx_ceil_div(k_tiles, state->stage_k_tiles) + !mixed->tma,
                                 state->size.rows > 2 * mixed->rows ? 3 : MOST_STAGES);
    int64_t most_left = gx_min(gx_ceil_div(k_tiles, slot) * slot, MOST_LEFT_STAGES);
    mixed->stages = gx_min(2, most_stages);
    mixed->left_stages = 2 * slot;
    int64_t most_terms = gx_min(gx_ceil_div(k_tiles, state->stage_k_tiles),
                                mixed->rows > FEW_ROWS ? 3 : MOST_TERM_STAGES);
    mixed->term_stages = gx_min(2, most_terms);
    for (bool grows = !gpu->is_turing; grows;) {
        int64_t reach = (mixed->stages - 1) * state->stage_k_tiles;
        int64_t left_limit = mixed->tma ? most_left : gx_min(most_left, reach + slot);
        grows = (4 * mixed->left_stages <= 3 * reach + 4 * slot &&
                 try_adding(state, mixed, room, &mixed->left_stages, slot, left_limit)) ||
                try_adding(state, mixed, room, &mixed->term_stages, 1,
                           gx_min(most_terms, 2 * mixed->stages)) ||
                try_adding(state, mixed, room, &mixed->stages, 1, most_stages) ||
                try_adding(state, mixed, room, &mixed->term_stages, 1, most_terms) ||
                try_adding(state, mixed, room, &mixed->left_stages, slot, left_limit);
    }
    int64_t sum_bytes = gx_ceil_div(mixed->rows, mixed->split_k) * mixed->split_k *
                        mixed->warps_deep * mixed->columns * (int64_t)sizeof(float);
    mixed->barrier_offset = gx_max(ring_bytes(state, mixed), sum_bytes);
    return mixed->barrier_offset <= room &&
           (!mixed->wgmma || mixed->left_stages >= gx_min(3, most_left));
}

/* ---- Time, in nanoseconds, fitted to measurements on Hopper ---- */

static double count_blocks(const search *state, const gx_cuda_mixed_config *mixed) {
    return (double)state->size.batches * (double)gx_ceil_div(state->size.rows, mixed->rows) *
           (double)(gx_ceil_div(state->size.columns, mixed->columns) * mixed->split_k);
}

/* The time of things that go on at once, and hinder each other a little. */
static double overlapped(double first, double second, double third) {
    return pow(pow(first, 4) + pow(second, 4) + pow(third, 4), 0.25);
}

/* What 16 by 16 weights take of a quarter of an SM. Decoding and products overlap only in part. */
static double fragment_time(const search *state, const gx_cuda_config *config) {
    const gx_cuda_mixed_config *mixed = &config->mixed;
    const gx_cuda_problem *problem = state->problem;
    bool is_shuffled = problem->kernel->matmul.right.quantisation.packing == GX_PACKING_SHUFFLED;
    double decoding = !problem->codes.decodes_in_pairs ? 36 : is_shuffled ? 17 : 24;
    double products = 0.35 * (double)mixed->rows;
    if (!mixed->wgmma) {
        products *=
            3400.0 / problem->gpu->mma_operations * (config->arithmetic <= GX_CUDA_BF16 ? 1 : 4);
        decoding += 4 + (config->arithmetic <= GX_CUDA_BF16 ? 0.2 : 2.5) * (double)mixed->rows /
                            (double)count_strips(mixed);
    }
    return pow(pow(decoding, 1.6) + pow(products, 1.6), 1 / 1.6);
}

/* Blocks that start early go wherever there is room, so some SM gets as many as it holds. */
static double estimate_time(const search *state, const gx_cuda_config *config) {
    const gx_cuda_mixed_config *mixed = &config->mixed;
    const gx_cuda_gpu *gpu = state->problem->gpu;
    double resident = (double)mixed->blocks_per_sm;
    double share = count_blocks(state, mixed) /
                   (double)gx_cuda_usable_sms(gpu, mixed->split_k, mixed->blocks_per_sm);
    double blocks = fmax(ceil(share), gpu->has_dependent_launch && share > 0.5 ? resident : 1);
    double waves = ceil(blocks / resident);
    double k_tiles = (double)own_k_tiles(state, mixed);
    double column_bytes =
        (double)(GX_CUDA_LINE_BYTES + state->term_bytes) / (double)state->stage_k_tiles;
    double fragments = (double)(mixed->columns * state->k_tile_depth) / (4 * 256);
    double loads =
        ((double)mixed->rows * GX_CUDA_LINE_BYTES + (double)mixed->columns * column_bytes) / 75;
    double busy = blocks * k_tiles * overlapped(fragments * fragment_time(state, config), loads, 0);
    double turn =
        60 + 4.4 * (double)count_strips(mixed) * (mixed->wgmma ? 22 : fragment_time(state, config));
    double chain = waves * k_tiles * turn / (double)mixed->warps_deep;
    double bytes = (double)state->size.batches * (double)state->size.columns *
                   (double)state->size.k_tiles * column_bytes;
    double sums = (double)(gx_min(mixed->rows, state->size.rows) * mixed->columns);
    double finish = 300 + 0.05 * sums * (double)mixed->warps_deep +
                    (mixed->split_k > 1 ? 250 + 30 * (double)mixed->split_k + 0.03 * sums : 0);

    /* Blocks that share an SM hide each other's starts while they wait for memory, and less as
     * their rows make them wait for the tensor cores. */
    double starts = resident > 1
                        ? 0.5 * (waves - 1) + (double)mixed->rows / 48 * fmin(busy / 8000, 1)
                        : waves - (mixed->warps_deep == 1 ? 0.3 : 0);
    return overlapped(busy, chain, bytes / 2900) + 1500 + 1800 * starts +
           (resident > 1 ? 0.5 * (waves + 1) : waves) * finish;
}

/* ---- The candidates ---- */

static void consider(const search *state, gx_cuda_config config) {
    gx_cuda_mixed_config *mixed = &config.mixed;
    const gx_cuda_gpu *gpu = state->problem->gpu;
    if ((mixed->wgmma && mixed->warps_across % GROUP_WARPS != 0) ||
        mixed->warps_deep > state->stage_k_tiles ||
        mixed->columns > state->lanes * GX_CUDA_WARP * mixed->warps_across * mixed->warps_deep)
        return;
    mixed->prefetches_at_end =
        mixed->tma && state->size.batches == 1 && state->size.rows <= FEW_ROWS &&
        state->size.columns * state->size.k_tiles / state->stage_k_tiles >= MANY_LINES;
    mixed->band = gx_max(1, gx_min(BAND_ROWS, state->size.rows) / mixed->rows);
    int64_t stages = gx_ceil_div(state->size.k_tiles, state->stage_k_tiles);
    for (size_t i = 0; i < GX_COUNT(splits) && splits[i] <= (gpu->has_clusters ? stages : 1); i++) {
        mixed->split_k = splits[i];
        if (i > 0 && count_blocks(state, mixed) > 3.0 * gpu->sm_count)
            break;
        if (!fit_stages(state, mixed) || !share_registers(state, &config))
            continue;
        config.shared_bytes = mixed->barrier_offset + GX_CUDA_BARRIER_BYTES;
        if (mixed->blocks_per_sm == 1) /* or two would share an SM while others stand idle */
            config.shared_bytes =
                gx_max(config.shared_bytes, gpu->shared_bytes / 2048 * 1024 + 1024);
        config.microseconds = estimate_time(state, &config) / 1000;
        gx_cuda_offer(state->problem, state->list, config);
    }
}

/* Few rows have classes of their own, since the time goes with the rows of a tile. */
static int64_t row_class(gx_algebra *algebra, const gx_dim *rows) {
    if (gx_algebra_is_general(algebra) && !gx_dim_is_constant(rows, NULL))
        return GENERAL_ROWS;
    int64_t bound = gx_cuda_size_class(algebra, rows, 16, 32768);
    bool is_divided = !gx_dim_is_constant(rows, NULL) && bound >= 128 && bound <= 1024;
    return is_divided && gx_dim_is_small(algebra, rows, bound / 4 * 3) ? bound / 4 * 3 : bound;
}

static search measure(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    const gx_kernel *kernel = problem->kernel;
    const gx_matmul *matmul = &kernel->matmul;
    const gx_cuda_codes *codes = &problem->codes;
    int64_t line_bits = (int64_t)GX_CUDA_LINE_BYTES * 8;
    int64_t k_tile_depth = line_bits / (int64_t)gx_dtype_bits(matmul->operand_type);
    int64_t stage_depth = line_bits / codes->bits;
    int64_t blocks = stage_depth / gx_min(matmul->right.quantisation.block, stage_depth);
    gx_cuda_gemm_size size = {gx_cuda_size_class(problem->algebra, kernel->batch.extent, 4, 256),
                              row_class(problem->algebra, kernel->row.extent),
                              kernel->column.extent->constant,
                              gx_ceil_div(matmul->depth.extent->constant, k_tile_depth)};
    return (search){problem,
                    size,
                    list,
                    k_tile_depth,
                    stage_depth / k_tile_depth,
                    blocks * codes->term_bytes,
                    (int64_t)gx_cuda_result_lanes(problem->algebra, kernel)};
}

static void consider_tiles(const search *state, gx_cuda_config config) {
    gx_cuda_mixed_config *mixed = &config.mixed;
    const warp_shape *shapes = mixed->tma ? group_shapes : warp_shapes;
    size_t shape_count = mixed->tma ? GX_COUNT(group_shapes) : GX_COUNT(warp_shapes);
    for (size_t i = 0; i < 2 * shape_count; i++) {
        warp_shape shape = shapes[i / 2];
        mixed->columns = (int64_t)STRIP_COLUMNS * shape.across * shape.strips;
        mixed->warps_across = shape.across;
        mixed->warps_deep = shape.deep;
        mixed->blocks_per_sm = 2 - (int64_t)i % 2;
        consider(state, config);
    }
}

void gx_cuda_offer_mixed_gemm(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    gx_cuda_arithmetic arithmetic =
        gx_cuda_arithmetic_for(problem, problem->kernel->matmul.operand_type);
    if (arithmetic > GX_CUDA_SPLIT_F32)
        return;
    search state = measure(problem, list);
    bool tma = problem->gpu->has_wgmma && problem->codes.pitch > 0 && gx_cuda_maps_left(problem);
    for (size_t i = 0; i < GX_COUNT(tile_rows); i++) {
        if (i > 0 && tile_rows[i - 1] >= state.size.rows)
            break;
        bool wgmma = tma && arithmetic <= GX_CUDA_BF16;
        if (4 * tile_rows[i] >= gx_min(state.size.rows, 128))
            consider_tiles(&state,
                           (gx_cuda_config){GX_CUDA_MIXED_GEMM, .arithmetic = arithmetic,
                                            .mixed = {tile_rows[i], .wgmma = wgmma, .tma = tma}});
    }
}
