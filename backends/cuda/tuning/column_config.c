/* Chooses the threads of a column reduction: a row kernel whose rows are neighbours in memory. A
 * block is `width` threads across the rows, each with several of them, by a team down them. */
#include "backends/cuda/tuning/choices.h"

enum {
    LEAST_THREADS = 128,
    USUAL_THREADS = 256,
    MOST_RESIDENT_THREADS = 512, /* leaves each 128 registers */
    LEAST_TEAM = 4,
    LEAST_WIDTH = 4,
    LEAST_BLOCK_ROWS = 16,
    BUSY_THREADS_PER_SM = 768,

    /* An open size is taken for the first of these if it is no more, and else for the second. */
    FEW_GROUPS = 1024,
    MANY_GROUPS = 8192,
    SHORT_ROW = 128,
    LONG_ROW = 2048
};

static int64_t estimate(gx_algebra *algebra, const gx_dim *size, int64_t low, int64_t high) {
    if (gx_dim_is_constant(size, NULL))
        return size->constant;
    return gx_dim_is_small(algebra, size, low) ? low : high;
}

/* `length` is 0 where the rows cannot stay in registers. */
static void offer(const gx_cuda_problem *problem, gx_cuda_configs *list, int64_t lanes,
                  int64_t length, int64_t team, int64_t width) {
    gx_cuda_config config = {GX_CUDA_COLUMN, team * width, .row = {team, lanes}};
    if (team < 1 || width < 1 || config.threads % GX_CUDA_WARP != 0 ||
        (team > 1 && width > GX_CUDA_WARP))
        return;
    if (length <= team * GX_CUDA_MOST_ROW_STEPS && config.threads <= MOST_RESIDENT_THREADS)
        config.row.steps = gx_ceil_div(length, team);
    if (team > 1)
        config.shared_bytes =
            (config.threads / GX_CUDA_WARP + 1) * width * lanes * (int64_t)sizeof(uint64_t);
    gx_cuda_offer(problem, list, config);
}

typedef struct neighbour_search {
    gx_algebra *algebra;
    const gx_dim *row;
    int64_t lanes;
    bool is_found;
} neighbour_search;

static void note_neighbour(void *context, const gx_expr *read) {
    neighbour_search *search = context;
    gx_algebra *algebra = search->algebra;
    if (read->op != GX_EXPR_READ)
        return;
    const gx_dim *first = gx_dim_at(algebra, read->dim, search->row, gx_dim_constant(algebra, 0));
    const gx_dim *next =
        gx_dim_at(algebra, read->dim, search->row, gx_dim_constant(algebra, search->lanes));
    search->is_found |= next == gx_dim_affine(algebra, first, 1, search->lanes);
}

/* With no more rows than a thread's lanes, only the members of a team read neighbours. */
static bool has_few_columns(const gx_cuda_problem *problem, int64_t lanes) {
    neighbour_search search = {problem->algebra, problem->kernel->row.index, lanes};
    gx_expr_visit(problem->algebra, problem->kernel->folds[0], note_neighbour, &search);
    return lanes > 1 && !search.is_found;
}

void gx_cuda_offer_column(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    gx_algebra *algebra = problem->algebra;
    const gx_kernel *kernel = problem->kernel;
    const gx_axis *common = gx_cuda_common_axis(kernel);
    int64_t resident =
        common && gx_dim_is_constant(common->extent, NULL) ? common->extent->constant : 0;
    int64_t lanes = gx_cuda_vector_lanes(problem, kernel->folds[0], kernel->row);
    if (resident > 0 && resident <= GX_CUDA_MOST_ROW_STEPS) {
        offer(problem, list, lanes, resident, 1, LEAST_THREADS);
        return;
    }
    int64_t length = estimate(algebra, kernel->folds[0]->axis.extent, SHORT_ROW, LONG_ROW);
    int64_t groups =
        estimate(algebra, gx_dim_div(algebra, kernel->row.extent, gx_dim_constant(algebra, lanes)),
                 FEW_GROUPS, MANY_GROUPS);
    int64_t least_width = gx_max(LEAST_WIDTH, LEAST_BLOCK_ROWS / lanes);
    bool wants_registers = kernel->fold_count > 1 || kernel->stores.count > 0 ||
                           length <= GX_CUDA_WARP * GX_CUDA_MOST_ROW_STEPS;
    int64_t team = LEAST_TEAM;
    while (team * GX_CUDA_MOST_ROW_STEPS < length && team * least_width < GX_CUDA_MOST_THREADS &&
           (wants_registers || groups < problem->gpu->sm_count * BUSY_THREADS_PER_SM / team))
        team *= 2;
    int64_t width = gx_max(gx_min(USUAL_THREADS / team, GX_CUDA_WARP), least_width);
    while (width > least_width && team * width > LEAST_THREADS &&
           groups < problem->gpu->sm_count * width)
        width /= 2;
    if (team * width >= USUAL_THREADS && width > LEAST_WIDTH && has_few_columns(problem, lanes))
        offer(problem, list, lanes, resident, team * 2, width / 2);
    offer(problem, list, lanes, resident, team, width);
    offer(problem, list, lanes, resident, team, width * 2);
    offer(problem, list, lanes, resident, team * 2, width);
    offer(problem, list, lanes, resident, team / 2, width * 2);
}
