/* Chooses a matmul's tile, and how many blocks share its depth, by estimating the time of each. */
#include "backends/cuda/tuning/choices.h"

#include "base/dtype.h"

#include <math.h>

#define MAX_STAGES 12
#define CONVERTERS 128
#define RESERVED_BYTES_PER_BLOCK 1024
#define FITTED_MMA_OPERATIONS 2048.0
#define GENERAL_ROWS 4096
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
    bool wgmma;
    double wave;            /* to start and finish the blocks that are resident together */
    double k_tile;          /* for each k-tile of a wave */
    double k_tile_lines;    /* for each k-tile of a block, per 128 lines fetched */
    double k_tile_products; /* for each k-tile of a block, per 4096 sums */
} product_unit;

/* The last two have too many sums for split float32. */
static const tile_shape group_shapes[] = {{64, 32, 4, 1},  {64, 64, 4, 1},  {64, 96, 4, 1},
                                          {64, 128, 4, 1}, {128, 64, 8, 1}, {128, 96, 8, 1},
                                          {128, 128, 8, 1}};

/* Sums of 8-bit floats take their registers twice. */
static const tile_shape float8_shapes[] = {{64, 32, 4, 1}, {64, 64, 4, 1}, {64, 96, 4, 1}};

/* The last has too many sums for all but the types of 8 and 16 bits. */
static const tile_shape warp_shapes[] = {{16, 32, 1, 2}, {32, 32, 2, 2},  {32, 64, 2, 2},
                                         {64, 64, 2, 2}, {128, 64, 2, 2}, {128, 128, 2, 4}};

static const int splits[] = {1, 2, 3, 4, 6, 8};

static const product_unit group_cores = {
    group_shapes, GX_COUNT(group_shapes), true, 0.93, 0.048, 0.121, 0.019};
static const product_unit split_group_cores = {
    group_shapes, GX_COUNT(group_shapes) - 2, true, 1.2, 0.1, 0.121, 0.13};
static const product_unit float8_group_cores = {
    float8_shapes, GX_COUNT(float8_shapes), true, 0.93, 0.1, 0.121, 0.025};
static const product_unit tensor_cores = {
    warp_shapes, GX_COUNT(warp_shapes), false, 1.0, 0.08, 0.12, 0.14};
static const product_unit slow_cores = {
    warp_shapes, GX_COUNT(warp_shapes) - 1, false, 1.0, 0.3, 0.15, 0.45};

/* Where a matmul is about one wave of tiles, a quarter fewer rows is worth other tiles. */
static int64_t row_class(gx_algebra *algebra, const gx_dim *rows) {
    if (gx_dim_is_general(algebra, rows) && !gx_dim_is_constant(rows, NULL) &&
        !gx_dim_is_small(algebra, rows, GENERAL_ROWS))
        return GENERAL_ROWS;
    int64_t bound = gx_cuda_size_class(algebra, rows, 64, 32768);
    bool is_divided = !gx_dim_is_constant(rows, NULL) && bound >= 256 && bound <= 1024;
    return is_divided && gx_dim_is_small(algebra, rows, bound / 4 * 3) ? bound / 4 * 3 : bound;
}

static gx_cuda_gemm_size measure(const gx_cuda_problem *problem) {
    gx_algebra *algebra = problem->algebra;
    const gx_kernel *kernel = problem->kernel;
    int64_t k_tile_depth =
        (int64_t)GX_CUDA_LINE_BYTES * 8 / (int64_t)gx_dtype_bits(kernel->matmul.operand_type);
    int64_t depth = gx_cuda_size_class(algebra, kernel->matmul.depth.extent, 512, 8192);
    return (gx_cuda_gemm_size){gx_cuda_size_class(algebra, kernel->batch.extent, 4, 256),
                               row_class(algebra, kernel->row.extent),
                               gx_cuda_size_class(algebra, kernel->column.extent, 128, 4096),
                               gx_max(1, gx_ceil_div(depth, k_tile_depth))};
}

/* A short float32 sum gains nothing from the tensor cores. */
static gx_cuda_arithmetic choose_arithmetic(const gx_cuda_problem *problem,
                                            const gx_cuda_gemm_size *size) {
    gx_cuda_arithmetic arithmetic =
        gx_cuda_arithmetic_for(problem, problem->kernel->matmul.operand_type);
    return arithmetic == GX_CUDA_SPLIT_F32 && size->k_tiles == 1 ? GX_CUDA_PLAIN_F32 : arithmetic;
}

static const product_unit *choose_unit(const gx_cuda_gpu *gpu, const gx_cuda_gemm_size *size,
                                       gx_cuda_arithmetic arithmetic) {
    if (arithmetic == GX_CUDA_SPLIT_F32 && gpu->has_wgmma && size->rows > 16)
        return &split_group_cores;
    if (arithmetic >= GX_CUDA_E4M3)
        return &float8_group_cores;
    if (arithmetic > GX_CUDA_TF32 && arithmetic < GX_CUDA_U8)
        return &slow_cores;
    return gpu->has_wgmma && size->rows > 16 ? &group_cores : &tensor_cores;
}

static double count_blocks(const gx_cuda_gemm_size *size, const gx_cuda_config *config) {
    return (double)size->batches * (double)gx_ceil_div(size->rows, config->gemm.rows) *
           (double)gx_ceil_div(size->columns, config->gemm.columns) * config->gemm.split_k;
}

/* Half of an SM's shared memory lets the next kernel start beside this one and load its weights.
 * A few blocks with much to do take all of it, or two would land on one SM while others stand idle.
 */
static int64_t shared_budget(const gx_cuda_gpu *gpu, const gx_cuda_gemm_size *size,
                             const gx_cuda_config *config) {
    int64_t all = gpu->shared_bytes - 1024;
    int64_t lines = (config->gemm.rows + config->gemm.columns) *
                    gx_ceil_div(size->k_tiles, config->gemm.split_k);
    bool is_large = config->gemm.wgmma &&
                    (config->gemm.rows * config->gemm.columns >= 64 * 128 || lines >= MANY_LINES);
    bool wants_all =
        config->gemm.converters > 0 || (is_large && count_blocks(size, config) <= gpu->sm_count);
    return wants_all ? all : gx_min(all, gx_max(all / 2 - 512, 98 * 1024));
}

/* False where too few stages fit. Turing's copies wait, so it has one stage, and relies on a second
 * block to multiply meanwhile. */
static bool fit_stages(const gx_cuda_gpu *gpu, const gx_cuda_gemm_size *size,
                       gx_cuda_config *config) {
    int64_t k_tile_bytes =
        (config->gemm.rows + (config->gemm.converters > 0 ? 2 : 1) * config->gemm.columns) *
        GX_CUDA_LINE_BYTES;
    int64_t sum_rows = gx_ceil_div(config->gemm.rows, config->gemm.split_k) * config->gemm.split_k;
    int64_t sum_bytes = sum_rows * config->gemm.columns * (int64_t)sizeof(float);
    if (gpu->is_turing) {
        config->gemm.stages = 1;
        config->gemm.barrier_offset = gx_max(k_tile_bytes, sum_bytes);
        return 2 * config->gemm.barrier_offset <= gpu->shared_bytes;
    }
    int64_t beside_ring = config->gemm.split_k > 1 ? sum_bytes : 0;
    int64_t fitting = (shared_budget(gpu, size, config) - beside_ring) / k_tile_bytes;
    fitting = gx_min(fitting, gx_max(3, gx_ceil_div(size->k_tiles, config->gemm.split_k) + 2));
    config->gemm.stages = gx_min(fitting, MAX_STAGES);
    int64_t ring_bytes = config->gemm.stages * k_tile_bytes;
    config->gemm.sums_offset = beside_ring ? ring_bytes : 0;
    config->gemm.barrier_offset = gx_max(ring_bytes + beside_ring, sum_bytes);
    return config->gemm.stages >= 3;
}

static double estimate_time(const gx_cuda_gpu *gpu, const product_unit *unit,
                            const gx_cuda_gemm_size *size, const gx_cuda_config *config) {
    int64_t resident = 2 * config->gemm.barrier_offset > gpu->shared_bytes ? 1 : 2;
    double blocks_per_sm = ceil(count_blocks(size, config) /
                                (double)gx_cuda_usable_sms(gpu, config->gemm.split_k, resident));
    double waves = ceil(blocks_per_sm / (double)resident);
    double k_tiles = (double)gx_ceil_div(size->k_tiles, config->gemm.split_k);
    double lines = (config->gemm.rows + config->gemm.columns) / 128.0;
    double sums = config->gemm.rows * config->gemm.columns / 4096.0;

    double slowness = unit->wgmma ? 1 : FITTED_MMA_OPERATIONS / gpu->mma_operations;
    double k_tile = unit->k_tile_lines * lines + unit->k_tile_products * slowness * sums;
    double block = k_tiles * k_tile + 0.56 * sums;
    double time = waves * (unit->wave + k_tiles * unit->k_tile) + blocks_per_sm * block;
    double sent_sums = sums * (config->gemm.split_k - 1) / config->gemm.split_k;
    if (config->gemm.split_k > 1)
        time +=
            0.45 + blocks_per_sm * (0.12 * sums + 0.5 * sent_sums) + 0.14 * config->gemm.split_k;
    return time;
}

static void count_threads(const gx_cuda_gpu *gpu, gx_cuda_config *config) {
    gx_cuda_gemm_config *gemm = &config->gemm;
    config->shared_bytes = gemm->barrier_offset + (gpu->is_turing ? 0 : GX_CUDA_BARRIER_BYTES);
    bool two_fit =
        gpu->is_turing || 2 * config->shared_bytes + RESERVED_BYTES_PER_BLOCK <= gpu->shared_bytes;
    int64_t multipliers = GX_CUDA_WARP * gemm->warps_down * gemm->warps_across;

    /* Two blocks of the largest tile leave registers for only two more warps each. */
    int64_t own_producers = two_fit && gemm->rows * gemm->columns >= 128L * 128 ? 64 : 128;
    gemm->blocks_per_sm = two_fit && gemm->converters == 0 ? 2 : 1;
    gemm->producers = gemm->wgmma ? own_producers : multipliers;
    config->threads = multipliers + (gemm->wgmma ? own_producers : 0) + gemm->converters;
}

static void consider(const gx_cuda_problem *problem, const product_unit *unit,
                     const gx_cuda_gemm_size *size, gx_cuda_config config, gx_cuda_configs *list) {
    if (!fit_stages(problem->gpu, size, &config))
        return;
    count_threads(problem->gpu, &config);
    /* Short kernels hide their start behind the one before, and long ones contend for the cache. */
    double time = estimate_time(problem->gpu, unit, size, &config);
    config.microseconds = fmax(0.8 * time, 1.25 * time - 2.2) +
                          0.15e-6 * (double)size->batches * (double)size->columns *
                              (double)size->k_tiles * GX_CUDA_LINE_BYTES;
    gx_cuda_offer(problem, list, config);
}

/* One tile for all shapes, so that they share their sources. It compiles in half the time of those
 * for wgmma, and with a short ring several blocks fit on an SM. */
static void offer_for_literals(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    gx_cuda_gemm_size size = {1, GENERAL_ROWS, 64, .k_tiles = 2};
    gx_cuda_config config = {GX_CUDA_GEMM, .arithmetic = choose_arithmetic(problem, &size),
                             .gemm = {32, 32, 2, 2, .split_k = 1}};
    consider(problem, &tensor_cores, &size, config, list);
}

void gx_cuda_offer_gemm(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    if (problem->takes_literals) {
        offer_for_literals(problem, list);
        return;
    }
    const gx_cuda_gpu *gpu = problem->gpu;
    gx_cuda_gemm_size size = measure(problem);
    gx_cuda_arithmetic arithmetic = choose_arithmetic(problem, &size);
    const product_unit *unit = choose_unit(gpu, &size, arithmetic);
    int64_t most_split = gpu->has_clusters ? gx_min(GX_CUDA_LARGEST_CLUSTER, size.k_tiles) : 1;
    for (size_t i = 0; i < unit->shape_count; i++) {
        const tile_shape *shape = &unit->shapes[i];
        /* Plain multiply-adds pay in full for columns that do not exist. */
        if (arithmetic == GX_CUDA_PLAIN_F32 && shape->columns > unit->shapes[0].columns &&
            shape->columns >= 2 * size.columns)
            continue;
        gx_cuda_config config = {GX_CUDA_GEMM, .arithmetic = arithmetic,
                                 .gemm = {shape->rows, shape->columns, shape->warps_down,
                                          shape->warps_across, unit->wgmma}};
        config.gemm.converters = unit == &split_group_cores ? CONVERTERS : 0;
        for (size_t j = 0; j < GX_COUNT(splits) && splits[j] <= most_split; j++) {
            config.gemm.split_k = splits[j];
            consider(problem, unit, &size, config, list);
        }
    }
    if (unit->wgmma)
        gx_cuda_offer_persistent_gemm(problem, size, arithmetic, list);
}
