/* Chooses the threads of scans and sorts. Fusion has cut long rows into chunks. */
#include "backends/cuda/tuning/choices.h"

#include "backends/codegen/printer.h"
#include "base/dtype.h"

enum {
    BLOCK_THREADS = 128, /* where several teams share a block */
    LARGEST_TEAM = 512,
    MERGE_THREADS = 256,
    USUAL_ITEMS = 16, /* that a thread holds */
    MOST_ITEMS = 32,
    LONGEST_SCAN_BY_WARP = 1024,
    SHORTEST_OPEN_ROW = 128,
    FEW_ROWS = 2048 /* are quickest with many threads each */
};

static int64_t power_of_two_within(int64_t wanted, int64_t least, int64_t most) {
    while (least < wanted && least < most)
        least *= 2;
    return least;
}

/* As many as one access moves, if they divide the row. */
static int64_t count_lanes(const gx_cuda_problem *problem, gx_axis axis, const gx_expr *value) {
    size_t most = gx_dtype_bits(value->type) > 32 ? 2 : 4;
    return (int64_t)gx_vector_axis_split(problem->algebra, axis, most).count;
}

void gx_cuda_offer_scan(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    const gx_kernel *kernel = problem->kernel;
    int64_t length = 0;
    if (!gx_dim_is_constant(kernel->column.extent, &length))
        length = gx_dim_is_small(problem->algebra, kernel->column.extent, LONGEST_SCAN_BY_WARP)
                     ? LONGEST_SCAN_BY_WARP / 2
                     : LARGEST_TEAM * USUAL_ITEMS / 2;
    gx_cuda_row_config shape = {.team = 1, .lanes = 1};
    if (!kernel->scan.are_adjacent) {
        shape.lanes = count_lanes(problem, kernel->column, kernel->scan.value);
        shape.team = length <= LONGEST_SCAN_BY_WARP
                         ? power_of_two_within(length / shape.lanes, 1, GX_CUDA_WARP)
                         : power_of_two_within(length / USUAL_ITEMS, BLOCK_THREADS, LARGEST_TEAM);
    }
    int64_t all_steps = gx_max(gx_ceil_div(length, shape.team * shape.lanes), 1);
    int64_t most_steps = gx_min(USUAL_ITEMS, MOST_ITEMS / shape.lanes);
    shape.steps = gx_ceil_div(all_steps, gx_ceil_div(all_steps, most_steps));
    int64_t threads = gx_max(shape.team, BLOCK_THREADS);
    gx_cuda_offer(problem, list, (gx_cuda_config){GX_CUDA_SCAN, threads, .row = shape});
    shape.steps = gx_min(all_steps, 2 * shape.steps);
    if (kernel->scan.are_adjacent)
        gx_cuda_offer(problem, list, (gx_cuda_config){GX_CUDA_SCAN, threads, .row = shape});
}

void gx_cuda_offer_sort(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    gx_algebra *algebra = problem->algebra;
    const gx_kernel *kernel = problem->kernel;
    const gx_sort *sort = &kernel->sort;
    if (sort->run > 0) {
        gx_cuda_offer(problem, list,
                      (gx_cuda_config){GX_CUDA_MERGE, MERGE_THREADS, .row = {1, 1, 1}});
        return;
    }
    int64_t length =
        gx_cuda_size_class(algebra, sort->among.extent, SHORTEST_OPEN_ROW, GX_SORT_MOST_LENGTH);
    int64_t kept =
        gx_cuda_size_class(algebra, kernel->column.extent, GX_SORT_FEW_KEPT, GX_SORT_MOST_KEPT);
    gx_cuda_config config = {GX_CUDA_SELECT, BLOCK_THREADS,
                             .row.lanes = count_lanes(problem, sort->among, sort->value)};
    gx_cuda_row_config *shape = &config.row;
    int64_t groups = gx_ceil_div(length, shape->lanes);
    bool has_few_rows = gx_dim_is_small(algebra, kernel->row.extent, FEW_ROWS);
    if (kept > GX_SORT_FEW_KEPT || length > GX_SORT_WARP_LENGTH) {
        config.form = GX_CUDA_SORT;
        shape->slots = power_of_two_within(kept, 2, GX_SORT_MOST_KEPT);
        int64_t wanted = gx_max(gx_ceil_div(length, USUAL_ITEMS), shape->slots / 4);
        config.threads = shape->team =
            power_of_two_within(has_few_rows ? 2 * wanted : wanted, GX_CUDA_WARP, LARGEST_TEAM);
    } else if (sort->are_adjacent && length <= MOST_ITEMS) {
        shape->team = 1;
    } else {
        int64_t wanted = has_few_rows ? groups : gx_ceil_div(length, USUAL_ITEMS);
        shape->team = power_of_two_within(wanted, 1, GX_CUDA_WARP);
    }
    shape->steps = gx_max(gx_ceil_div(groups, shape->team), 1);
    gx_cuda_offer(problem, list, config);
}
