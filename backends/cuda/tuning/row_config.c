/* Chooses the threads of the kernels that work row by row: reductions, norms and greedy choices. */
#include "backends/cuda/tuning/choices.h"

#include "backends/codegen/printer.h"
#include "base/dtype.h"

#include <limits.h>

enum {
    BLOCK_THREADS = 128, /* where several teams share a block */
    USUAL_TEAM = 256,
    LARGEST_RESIDENT_TEAM = 512,
    LARGEST_TEAM = 1024,
    RESIDENT_ELEMENTS = 16,      /* for each member */
    MOST_RESIDENT_ELEMENTS = 40, /* where rows are many or long */
    MOST_HELD_BYTES = 256,       /* of what a member reads for its stores, where rows are many */
    LEAST_TEAM = 4,
    SHORT_CHOICE = 512, /* candidates, for which one block will do */

    /* A GPU starts about one block a nanosecond, which then is what many small blocks wait for. */
    MANY_BLOCKS = 2048,
    SMALL_BLOCK = 160,

    GROUPS_FOR_A_MEMBER = 16 /* of a row that is not resident, before the team grows */
};

/* Enough for 16 bytes of the narrowest tensor, up to 8. */
static size_t most_lanes(const gx_kernel *kernel) {
    for (size_t i = 0; i < kernel->slot_count; i++) {
        gx_dtype type = kernel->slots[i].buffer->type;
        if (gx_dtype_bits(type) <= 16 && type != GX_BOOL)
            return 8;
    }
    return 4;
}

typedef struct vector_search {
    const gx_cuda_problem *problem;
    gx_axis axis;
    int64_t lanes;
} vector_search;

static void note_vector(void *context, const gx_expr *read) {
    vector_search *search = context;
    gx_algebra *algebra = search->problem->algebra;
    const gx_kernel *kernel = search->problem->kernel;
    if (read->op != GX_EXPR_READ)
        return;
    for (size_t most = most_lanes(kernel); (int64_t)most > search->lanes; most /= 2) {
        gx_vector_axis lanes = gx_vector_axis_split(algebra, search->axis, most);
        const gx_dim *first = gx_vector_axis_dim(algebra, &lanes, read->dim, 0);
        const gx_dim *last = gx_vector_axis_dim(algebra, &lanes, read->dim, lanes.count - 1);
        int64_t count = (int64_t)lanes.count;
        if (last == gx_dim_affine(algebra, first, 1, count - 1) &&
            gx_dim_divisor(first) % count == 0)
            search->lanes = gx_max(search->lanes, count);
    }
}

int64_t gx_cuda_vector_lanes(const gx_cuda_problem *problem, const gx_expr *fold, gx_axis axis) {
    vector_search search = {problem, axis, 1};
    gx_expr_visit(problem->algebra, fold->operands[0], note_vector, &search);
    return search.lanes;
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
        if (gx_dim_is_small(algebra, groups, bounds[i]))
            return gx_dim_at_most(algebra, groups, 0) ? 0 : bounds[i];
    }
    return 0;
}

/* The team that holds a row in at most `steps` groups each, with the fewest to spare. */
static int64_t snug_team(int64_t groups, int64_t steps) {
    int64_t best = team_of_at_least(groups);
    for (int64_t each = 2; each <= steps; each++) {
        int64_t team = team_of_at_least(gx_ceil_div(groups, each));
        if (team >= LEAST_TEAM &&
            team * gx_ceil_div(groups, team) <= best * gx_ceil_div(groups, best))
            best = team;
    }
    return best;
}

typedef struct read_tally {
    const gx_cuda_problem *problem;
    int64_t bits;
} read_tally;

static void tally_read(void *context, const gx_expr *read) {
    read_tally *tally = context;
    if (read->op == GX_EXPR_READ &&
        gx_dim_uses(tally->problem->algebra, read->dim, tally->problem->kernel->column.index))
        tally->bits += (int64_t)gx_dtype_bits(read->stored);
}

/* The most groups whose reads, which are all made at once, leave room for enough threads. */
static int64_t steps_that_fit(const gx_cuda_problem *problem, int64_t lanes) {
    read_tally tally = {problem};
    for (size_t i = 0; i < problem->kernel->stores.count; i++)
        gx_expr_visit(problem->algebra, problem->kernel->stores.items[i].value, tally_read, &tally);
    return MOST_HELD_BYTES * CHAR_BIT / gx_max(tally.bits * lanes, 1);
}

/* Whether neighbouring rows are stored side by side, so that a warp had best hold many of them. */
static bool stores_across_rows(const gx_cuda_problem *problem) {
    gx_algebra *algebra = problem->algebra;
    const gx_kernel *kernel = problem->kernel;
    if (kernel->stores.count == 0)
        return false;
    const gx_dim *offset = kernel->stores.items[0].offset;
    const gx_dim *first =
        gx_dim_at(algebra, offset, kernel->row.index, gx_dim_constant(algebra, 0));
    return gx_dim_at(algebra, offset, kernel->row.index, gx_dim_constant(algebra, 1)) ==
           gx_dim_affine(algebra, first, 1, 1);
}

/* The bound on an open number of rows is a power of two, where matmuls change too. */
static bool has_many_small_blocks(const gx_cuda_problem *problem, int64_t team) {
    int64_t block_rows = team > GX_CUDA_WARP ? 1 : BLOCK_THREADS / team;
    bool only_reads = problem->kernel->stores.count == 0;
    return (team <= SMALL_BLOCK || (only_reads && team <= USUAL_TEAM)) &&
           gx_dim_is_large(problem->algebra, problem->kernel->row.extent, MANY_BLOCKS * block_rows);
}

static void offer_row(const gx_cuda_problem *problem, gx_cuda_configs *list,
                      gx_cuda_row_config shape) {
    int64_t threads = shape.team > GX_CUDA_WARP ? shape.team : BLOCK_THREADS;
    for (size_t i = 0; i < list->count; i++) {
        if (list->items[i].row.team == shape.team && list->items[i].row.steps == shape.steps)
            return;
    }
    gx_cuda_offer(problem, list, (gx_cuda_config){GX_CUDA_ROW, threads, .row = shape});
}

/* A few rows are quickest with a thread for each group or two, and many with fewer threads. */
static void offer_resident(const gx_cuda_problem *problem, gx_cuda_configs *list, gx_axis axis,
                           int64_t most_lanes) {
    gx_vector_axis lanes = gx_vector_axis_split(problem->algebra, axis, (size_t)most_lanes);
    int64_t groups = bound_groups(problem->algebra, lanes.group.extent);
    if (groups == 0)
        return;
    bool is_exact = gx_dim_is_constant(lanes.group.extent, NULL);
    int64_t usual_steps = gx_min(RESIDENT_ELEMENTS / (int64_t)lanes.count, GX_CUDA_MOST_ROW_STEPS);
    int64_t most_steps =
        gx_min(MOST_RESIDENT_ELEMENTS / (int64_t)lanes.count, GX_CUDA_MOST_ROW_STEPS);
    int64_t steps = gx_min(is_exact ? gx_ceil_div(groups, USUAL_TEAM) : 4, usual_steps);
    int64_t wide = gx_min(team_of_at_least(gx_ceil_div(groups, steps)), LARGEST_RESIDENT_TEAM);
    if (gx_ceil_div(groups, wide) > most_steps)
        return;
    int64_t snug_steps = gx_min(most_steps, steps_that_fit(problem, (int64_t)lanes.count));
    int64_t snug = is_exact ? gx_min(snug_team(groups, snug_steps), wide) : wide;
    bool wants_snug = snug < wide && (stores_across_rows(problem) ||
                                      (groups <= wide && has_many_small_blocks(problem, wide)));
    int64_t teams[] = {wants_snug ? snug : wide, wide, snug,
                       gx_min(snug_team(groups, usual_steps), wide)};
    for (size_t i = 0; i < GX_COUNT(teams); i++)
        offer_row(problem, list,
                  (gx_cuda_row_config){teams[i], most_lanes, gx_ceil_div(groups, teams[i])});
}

static bool passes_fit(const gx_cuda_problem *problem, const gx_cuda_row_config *shape,
                       int64_t team) {
    gx_algebra *algebra = problem->algebra;
    const gx_kernel *kernel = problem->kernel;
    int64_t limit = team * GROUPS_FOR_A_MEMBER * shape->lanes;
    for (size_t i = 0; i < kernel->fold_count; i++) {
        if (gx_dim_is_large(algebra, kernel->folds[i]->axis.extent, limit))
            return false;
    }
    return kernel->stores.count == 0 || !gx_dim_is_large(algebra, kernel->column.extent, limit);
}

static int64_t choose_streaming_team(const gx_cuda_problem *problem,
                                     const gx_cuda_row_config *shape) {
    if (passes_fit(problem, shape, GX_CUDA_WARP) && !gx_algebra_is_general(problem->algebra))
        return GX_CUDA_WARP;
    return passes_fit(problem, shape, USUAL_TEAM) ? USUAL_TEAM : LARGEST_TEAM;
}

void gx_cuda_offer_row(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    const gx_kernel *kernel = problem->kernel;
    if (kernel->rowwise.are_adjacent) {
        gx_cuda_offer_column(problem, list);
        return;
    }
    /* A row that lies in short runs, as a group of channels does, needs lanes that divide them. */
    int64_t lanes = kernel->fold_count > 0
                        ? gx_cuda_vector_lanes(problem, kernel->folds[0], kernel->folds[0]->axis)
                        : 1;
    gx_cuda_row_config streaming = {.lanes = lanes > 1 ? lanes : (int64_t)most_lanes(kernel)};
    const gx_axis *axis = gx_cuda_common_axis(kernel);
    if (axis)
        offer_resident(problem, list, *axis, streaming.lanes);
    if (list->count > 0)
        return;
    streaming.team = choose_streaming_team(problem, &streaming);
    offer_row(problem, list, streaming);
}

/* The length is not asked for if it is open, since it often comes from data. */
void gx_cuda_offer_greedy(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    const gx_kernel *kernel = problem->kernel;
    const gx_cuda_gpu *gpu = problem->gpu;
    int64_t length = 0;
    bool is_short = gx_dim_is_constant(kernel->column.extent, &length) && length <= SHORT_CHOICE;
    for (int64_t blocks = GX_CUDA_LARGEST_CLUSTER; blocks > 1 && gpu->has_clusters && !is_short;
         blocks /= 2) {
        if (!gx_dim_is_small(problem->algebra, kernel->row.extent,
                             gx_cuda_usable_sms(gpu, blocks, 1) / blocks))
            continue;
        gx_cuda_offer(problem, list,
                      (gx_cuda_config){GX_CUDA_GREEDY, LARGEST_TEAM, .greedy = {blocks}});
        break;
    }
    gx_cuda_offer(problem, list, (gx_cuda_config){GX_CUDA_GREEDY, LARGEST_TEAM, .greedy = {1}});
}
