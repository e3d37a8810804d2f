/* Chooses the threads of the kernels that work row by row: reductions and norms, scans, sorts and
 * recurrences. */
#include "backends/cuda/tuning/choices.h"

#include "backends/codegen/printer.h"
#include "base/dtype.h"

enum {
    BLOCK_THREADS = 128, /* where several teams share a block */
    USUAL_TEAM = 256,
    LARGEST_RESIDENT_TEAM = 512,
    LARGEST_TEAM = 1024,
    RESIDENT_ELEMENTS = 16, /* for each member */
    ADJACENT_TEAM = 8,
    GROUPS_FOR_A_MEMBER = 16 /* of a row that is not resident, before the team grows */
};

enum {
    LONG_SCAN_THREADS = 512,
    LONGEST_SCAN_BY_THREAD = 16,
    LONGEST_SCAN_BY_WARP = 1024,
    LONGEST_SHORT_SORT = 2 * BLOCK_THREADS,
    RECURRENCE_THREADS = 512
};

/* Enough for 16 bytes of the narrowest tensor, up to 8. */
static size_t most_lanes(const gx_kernel *kernel) {
    if (kernel->rowwise.are_adjacent)
        return 1;
    for (size_t i = 0; i < kernel->slot_count; i++) {
        gx_dtype type = kernel->slots[i].buffer->type;
        if (gx_dtype_bits(type) <= 16 && type != GX_BOOL)
            return 8;
    }
    return 4;
}

const gx_axis *gx_cuda_common_axis(const gx_kernel *kernel) {
    const gx_axis *axis = kernel->stores.count > 0 ? &kernel->column : NULL;
    for (size_t i = 0; i < kernel->fold_count; i++) {
        if (axis && axis->extent != kernel->folds[i]->axis.extent)
            return NULL;
        axis = &kernel->folds[i]->axis;
    }
    return axis;
}

static int64_t team_of_at_least(int64_t members) {
    if (members > GX_CUDA_WARP)
        return gx_ceil_div(members, GX_CUDA_WARP) * GX_CUDA_WARP;
    int64_t team = 1;
    while (team < members)
        team *= 2;
    return team;
}

/* The number of groups, or a bound on it that guards keep; 0 for none. */
static int64_t bound_groups(gx_algebra *algebra, const gx_dim *groups) {
    static const int64_t bounds[] = {128, 1024};
    int64_t count = 0;
    if (gx_dim_is_constant(groups, &count))
        return count;
    for (size_t i = 0; i < GX_COUNT(bounds); i++) {
        if (gx_dim_at_most(algebra, groups, bounds[i]))
            return gx_dim_at_most(algebra, groups, 0) ? 0 : bounds[i];
    }
    return 0;
}

static bool choose_resident(const gx_cuda_problem *problem, gx_cuda_row_config *shape,
                            const gx_vector_axis *lanes) {
    int64_t groups = bound_groups(problem->algebra, lanes->group.extent);
    int64_t most_steps = gx_min(RESIDENT_ELEMENTS / (int64_t)lanes->count, GX_CUDA_MOST_ROW_STEPS);
    if (groups == 0)
        return false;
    int64_t team = groups <= GX_CUDA_MOST_ROW_STEPS ? 1 : ADJACENT_TEAM;
    if (!problem->kernel->rowwise.are_adjacent) {
        bool is_exact = gx_dim_is_constant(lanes->group.extent, NULL);
        int64_t steps = is_exact ? gx_ceil_div(groups, USUAL_TEAM) : 4;
        team = team_of_at_least(gx_ceil_div(groups, gx_min(steps, most_steps)));
    }
    if (team > LARGEST_RESIDENT_TEAM || gx_ceil_div(groups, team) > most_steps)
        return false;
    shape->team = team;
    shape->steps = gx_ceil_div(groups, team);
    return true;
}

static bool passes_fit(const gx_cuda_problem *problem, const gx_cuda_row_config *shape,
                       int64_t team) {
    gx_algebra *algebra = problem->algebra;
    const gx_kernel *kernel = problem->kernel;
    int64_t limit = team * GROUPS_FOR_A_MEMBER * shape->lanes;
    for (size_t i = 0; i < kernel->fold_count; i++) {
        if (!gx_dim_at_most(algebra, kernel->folds[i]->axis.extent, limit))
            return false;
    }
    return kernel->stores.count == 0 || gx_dim_at_most(algebra, kernel->column.extent, limit);
}

static int64_t choose_streaming_team(const gx_cuda_problem *problem,
                                     const gx_cuda_row_config *shape) {
    if (problem->kernel->rowwise.are_adjacent)
        return passes_fit(problem, shape, ADJACENT_TEAM) ? ADJACENT_TEAM
                                                         : LARGEST_TEAM / GX_CUDA_WARP;
    if (passes_fit(problem, shape, GX_CUDA_WARP))
        return GX_CUDA_WARP;
    return passes_fit(problem, shape, USUAL_TEAM) ? USUAL_TEAM : LARGEST_TEAM;
}

static int64_t block_threads(const gx_cuda_problem *problem, const gx_cuda_row_config *shape) {
    if (problem->kernel->rowwise.are_adjacent)
        return gx_max(shape->team * GX_CUDA_WARP, BLOCK_THREADS);
    return shape->team > GX_CUDA_WARP ? shape->team : BLOCK_THREADS;
}

void gx_cuda_offer_row(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    const gx_kernel *kernel = problem->kernel;
    gx_cuda_config config = {GX_CUDA_ROW, .row = {.lanes = (int64_t)most_lanes(kernel)}};
    const gx_axis *axis = gx_cuda_common_axis(kernel);
    gx_vector_axis lanes = {0};
    if (axis)
        lanes = gx_vector_axis_split(problem->algebra, *axis, (size_t)config.row.lanes);
    if (!axis || !choose_resident(problem, &config.row, &lanes))
        config.row.team = choose_streaming_team(problem, &config.row);
    config.threads = block_threads(problem, &config.row);
    if (kernel->rowwise.are_adjacent)
        config.shared_bytes = config.threads * (int64_t)sizeof(uint64_t);
    gx_cuda_offer(problem, list, config);
}

static int64_t scan_team(const gx_cuda_problem *problem) {
    const gx_dim *columns = problem->kernel->column.extent;
    int64_t count = 0;
    if (gx_dim_is_constant(columns, &count) && count <= LONGEST_SCAN_BY_THREAD)
        return 1;
    return gx_dim_at_most(problem->algebra, columns, LONGEST_SCAN_BY_WARP) ? GX_CUDA_WARP
                                                                           : LONG_SCAN_THREADS;
}

void gx_cuda_offer_scan(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    int64_t team = scan_team(problem);
    int64_t threads = team > GX_CUDA_WARP ? team : BLOCK_THREADS;
    gx_cuda_offer(problem, list, (gx_cuda_config){GX_CUDA_SCAN, threads, .row = {team}});
}

void gx_cuda_offer_sort(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    const gx_dim *columns = problem->kernel->column.extent;
    bool is_short = gx_dim_at_most(problem->algebra, columns, LONGEST_SHORT_SORT);
    gx_cuda_offer(problem, list,
                  (gx_cuda_config){GX_CUDA_SORT, is_short ? BLOCK_THREADS : LARGEST_TEAM});
}

void gx_cuda_offer_recurrence(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    int64_t columns = 0;
    if (!gx_dim_is_constant(problem->kernel->column.extent, &columns) ||
        columns > RECURRENCE_THREADS)
        columns = RECURRENCE_THREADS;
    int64_t threads = gx_ceil_div(gx_max(columns, 1), GX_CUDA_WARP) * GX_CUDA_WARP;
    gx_cuda_offer(problem, list, (gx_cuda_config){GX_CUDA_RECURRENCE, threads});
}
