/* Chooses how many neighbouring elements each thread of a map takes. */
#include "backends/cuda/tuning/choices.h"

#include "backends/codegen/printer.h"
#include "base/dtype.h"

enum {
    THREADS = 128,
    STORE_BITS = 128,

    /* A GPU starts about one block a nanosecond, in which it can move more than a small one does.
     */
    LARGE_BLOCK = 256,
    GROUPS_FOR_LARGE_BLOCKS = 1 << 16,

    MASKED_READS_OF_A_WINDOW = 5,
    MOST_LANES_WITH_LOOPS = 8,
    MOST_SUMS = 32, /* that a thread keeps in registers, for all its lanes and stores */

    /* With fewer threads than this the GPU is idle, and lanes would only lengthen each one. */
    FEW_THREADS = 2048,
    FEW_THREADS_WITH_LOOPS = 16384,

    /* From this size on, wide accesses are worth a plan of their own. */
    LARGE_MAP = 1 << 18,

    /* A warp whose threads each read more than this of one tensor uses the cache badly. */
    READ_BITS = 256,
    FEW_BLOCKS = 5,    /* for each SM, which then cannot hide the wait for memory */
    MOST_TILE_SIDE = 8 /* of a transpose */
};

typedef struct loop_signs {
    bool has_loops;
    size_t masked_reads;
} loop_signs;

/* A window counts, also if it is written out. */
static void note_loop(void *context, const gx_expr *expr) {
    loop_signs *signs = context;
    signs->masked_reads += expr->op == GX_EXPR_BRANCH && expr->operands[1]->op == GX_EXPR_READ &&
                           expr->operands[2]->op == GX_EXPR_CONSTANT;
    signs->has_loops |= expr->op == GX_EXPR_REDUCE || expr->op == GX_EXPR_MULTIPLY_ADD ||
                        signs->masked_reads >= MASKED_READS_OF_A_WINDOW;
}

static size_t lanes_to_fill_a_store(const gx_kernel *kernel) {
    size_t lanes = GX_MAX_LANES;
    for (size_t i = 0; i < kernel->stores.count; i++) {
        gx_dtype type = kernel->slots[kernel->stores.items[i].slot].buffer->type;
        while (lanes * gx_dtype_bits(type) > STORE_BITS)
            lanes /= 2;
    }
    return lanes;
}

static size_t most_lanes(const gx_cuda_problem *problem, bool has_loops) {
    const gx_dim *extent = problem->kernel->column.extent;
    if (has_loops && problem->takes_literals) /* each lane would be compiled by itself */
        return 1;
    size_t lanes = lanes_to_fill_a_store(problem->kernel);
    while (has_loops && lanes > 1 &&
           (lanes > MOST_LANES_WITH_LOOPS || lanes * problem->kernel->stores.count > MOST_SUMS))
        lanes /= 2;
    int64_t few = has_loops ? FEW_THREADS_WITH_LOOPS : FEW_THREADS;
    int64_t count = 0;
    if (!gx_dim_is_constant(extent, &count))
        return has_loops && gx_dim_is_small(problem->algebra, extent, 2 * few) ? 1 : lanes;
    while (lanes > 1 && count / (int64_t)lanes < few)
        lanes /= 2;
    return lanes;
}

static size_t choose_lanes(const gx_cuda_problem *problem, bool has_loops) {
    gx_algebra *algebra = problem->algebra;
    gx_axis column = problem->kernel->column;
    size_t most = problem->kernel->kind == GX_KERNEL_MAP ? most_lanes(problem, has_loops) : 1;
    size_t sure = gx_vector_axis_split(algebra, column, most).count;
    bool keeps = sure > 1 || most == 1 || !gx_dim_is_large(algebra, column.extent, LARGE_MAP) ||
                 !gx_dim_multiple_of(algebra, column.extent, (int64_t)most);
    return keeps ? sure : most;
}

static bool is_tiled(const gx_kernel *kernel) {
    return kernel->stores.count > 1 && kernel->stores.items[0].slot == kernel->stores.items[1].slot;
}

/* An open size counts as large where it has been tiled. */
static bool is_large(const gx_cuda_problem *problem) {
    const gx_kernel *kernel = problem->kernel;
    int64_t count = 0;
    if (problem->takes_literals)
        return false;
    return gx_dim_is_constant(kernel->column.extent, &count)
               ? count * (int64_t)kernel->stores.count >= LARGE_MAP
               : is_tiled(kernel);
}

/* Lanes that share no index or access only take a warp's reads further apart. */
static bool has_too_many_lanes(const gx_cuda_problem *problem, const gx_cuda_map_reads *reads,
                               const gx_cuda_map_config *map) {
    const gx_kernel *kernel = problem->kernel;
    int64_t results = map->lanes * (int64_t)kernel->stores.count;
    if (map->lanes * reads->widest_run_bits > READ_BITS ||
        (map->has_loops && map->lanes * reads->stride_bits > STORE_BITS) ||
        (reads->looks_up && map->lanes * reads->stride_bits > READ_BITS) ||
        (is_tiled(kernel) && results > (reads->has_data ? MOST_SUMS / 2 : MOST_SUMS)))
        return true;
    return (map->has_loops || is_tiled(kernel) || kernel->kind == GX_KERNEL_SCATTER) &&
           !gx_cuda_lanes_are_regular(problem->algebra, kernel, map->lanes);
}

/* Gives a transpose a tile for each thread, where its sizes allow one. */
static void choose_lines(const gx_cuda_problem *problem, const gx_cuda_map_reads *reads,
                         gx_cuda_map_config *map) {
    const gx_dim *count = problem->kernel->column.extent;
    int64_t lanes = gx_min(map->lanes, MOST_TILE_SIDE);
    int64_t lines = gx_min(STORE_BITS / (int64_t)gx_dtype_bits(reads->crossed), MOST_TILE_SIDE);
    const gx_dim *all_lines = gx_dim_div(problem->algebra, count, reads->distance);
    while (gx_dim_divisor(reads->lines) % lines != 0 || gx_dim_divisor(all_lines) % lines != 0)
        lines /= 2;
    if (lines > 1 && gx_dim_divisor(reads->distance) % lanes == 0 &&
        gx_dim_mul(problem->algebra, all_lines, reads->distance) == count &&
        gx_dim_divisor(reads->distance) >= MOST_TILE_SIDE / 2 * lanes) {
        map->lanes = lanes;
        map->lines = lines;
    }
}

/* Fits a large map to its reads, and offers first the blocks that those call for, if any. */
static void suit_reads(const gx_cuda_problem *problem, const loop_signs *signs,
                       gx_cuda_map_config *map, gx_cuda_configs *list) {
    const gx_kernel *kernel = problem->kernel;
    gx_cuda_map_reads reads = gx_cuda_survey_map(problem->algebra, kernel);
    map->wants_cache |= reads.is_scattered || reads.has_data || is_tiled(kernel);
    if (kernel->kind == GX_KERNEL_SCATTER) {
        size_t most = lanes_to_fill_a_store(kernel);
        map->lanes = (int64_t)gx_vector_axis_split(problem->algebra, kernel->column, most).count;
    }
    while (map->lanes > 1 && has_too_many_lanes(problem, &reads, map))
        map->lanes /= 2;
    if (reads.distance && !reads.gathers && !map->has_loops && kernel->stores.count == 1)
        choose_lines(problem, &reads, map);

    int64_t count = INT32_MAX;
    if (gx_dim_is_constant(kernel->column.extent, NULL))
        count = kernel->column.extent->constant;
    int64_t threads_per_sm = gx_ceil_div(count / map->lanes, problem->gpu->sm_count);
    gx_cuda_config first = {GX_CUDA_MAP, THREADS, .map = *map};
    /* Large blocks keep an SM among a few of the planes that a tile looks up, which stay cached. */
    if (reads.looks_up && is_tiled(kernel) && threads_per_sm >= GX_CUDA_MOST_THREADS)
        first.threads = GX_CUDA_MOST_THREADS;
    else if (map->has_loops && signs->masked_reads == 0 && threads_per_sm <= FEW_BLOCKS * THREADS)
        first.map.blocks = gx_ceil_div(threads_per_sm, THREADS);
    else if (!reads.looks_up)
        return;
    gx_cuda_offer(problem, list, first);
}

void gx_cuda_offer_map(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    const gx_kernel *kernel = problem->kernel;
    loop_signs signs = {0};
    gx_kernel_visit(problem->algebra, kernel, note_loop, &signs);
    bool has_loops = signs.has_loops;
    gx_cuda_map_config map = {(int64_t)choose_lanes(problem, has_loops), has_loops, .lines = 1,
                              .wants_cache = has_loops};
    if (is_large(problem))
        suit_reads(problem, &signs, &map, list);
    gx_axis column = kernel->column;
    bool is_light = !has_loops || kernel->stores.count == 1;
    bool has_many =
        is_light && (!gx_dim_is_constant(column.extent, NULL) ||
                     column.extent->constant >= map.lanes * map.lines * GROUPS_FOR_LARGE_BLOCKS);
    const int64_t threads[] = {has_many ? LARGE_BLOCK : THREADS, has_many ? THREADS : LARGE_BLOCK,
                               2 * LARGE_BLOCK};
    for (size_t i = 0; i < GX_COUNT(threads); i++)
        gx_cuda_offer(problem, list, (gx_cuda_config){GX_CUDA_MAP, threads[i], .map = map});
    if (!map.wants_cache || kernel->kind != GX_KERNEL_MAP)
        return;
    size_t most = gx_vector_axis_split(problem->algebra, column, MOST_LANES_WITH_LOOPS).count;
    for (int64_t other = (int64_t)most; other > 0; other /= 2) {
        if (other != map.lanes || map.lines > 1)
            gx_cuda_offer(
                problem, list,
                (gx_cuda_config){GX_CUDA_MAP, THREADS, .map = {other, has_loops, 1, true}});
    }
}
