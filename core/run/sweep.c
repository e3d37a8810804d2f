/* Planning for every size in some ranges. A box of sizes is planned at its lowest corner. If that
 * plan's conditions are not sure to hold all over the box, it is cut in two. */
#include "core/run/executor.h"

#include "base/checked.h"
#include "base/os/pages.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum {
    MOST_BOXES = 1 << 22,
    MOST_PLANS = 1 << 13
};

typedef struct box {
    int64_t low[GX_MAX_RANGES];
    int64_t high[GX_MAX_RANGES];
} box;

typedef struct sweeper {
    gx_executor *executor;
    const gx_sweep *sweep;
    gx_coverage *coverage;
    gx_frame frame;
    gx_arena scratch; /* for one box */
    size_t boxes;
    size_t plans;
} sweeper;

gx_status gx_executor_set_zeros(gx_executor *executor, const char *name, gx_dtype type, size_t rank,
                                const int64_t *shape, gx_error *error) {
    size_t bytes = 0;
    GX_TRY(gx_tensor_measure(type, rank, shape, &bytes, error));
    size_t order = 12;
    while (order < GX_COUNT(executor->zeros) && (size_t)1 << order < bytes + GX_READ_SLACK)
        order++;
    if (order < GX_COUNT(executor->zeros) && !executor->zeros[order])
        executor->zeros[order] = gx_pages_new((size_t)1 << order);
    if (order == GX_COUNT(executor->zeros) || !executor->zeros[order])
        return gx_fail(error, GX_NO_MEMORY, "input '%.300s' would take %zu bytes", name, bytes);
    gx_tensor tensor = {type, GX_MEMORY_HOST, rank, shape, executor->zeros[order]};
    return gx_executor_set_input(executor, name, &tensor, error);
}

void gx_executor_free_zeros(gx_executor *executor) {
    for (size_t order = 0; order < GX_COUNT(executor->zeros); order++)
        gx_pages_free(executor->zeros[order], (size_t)1 << order);
}

/* ---- Planning at a point ---- */

static gx_status bind(sweeper *work, const int64_t *sizes, gx_error *error) {
    GX_TRY(work->sweep->bind(work->sweep->context, sizes, error));
    return gx_inputs_lend(work->executor, &work->frame, error);
}

static bool reads_an_input(const gx_condition *condition, size_t input_count) {
    if (condition->kind == GX_CONDITION_ELEMENTS || condition->kind == GX_CONDITION_BYTES)
        return condition->slot < input_count;
    for (size_t index = 0; condition->task && index < condition->task->input_count; index++) {
        const gx_runtime_value *runtime = gx_task_runtime_input(condition->task, index);
        if (runtime && !runtime->producer)
            return true;
    }
    return false;
}

/* Notes what a new plan rests on, and says whether more of it is planned only as it runs. */
static bool survey(const sweeper *work, const gx_segment *segment) {
    gx_coverage *coverage = work->coverage;
    bool goes_on = !segment->results;
    for (size_t index = 0; index < segment->stages.count; index++) {
        const gx_stage *stage = segment->stages.items[index];
        coverage->has_host_stages |= !stage->device;
        for (size_t task = 0; task < stage->tasks.count; task++)
            goes_on |= gx_task_is_control(stage->tasks.items[task]);
    }
    for (size_t index = 0; index < segment->conditions.count; index++)
        coverage->reads_inputs |=
            reads_an_input(&segment->conditions.items[index], work->frame.input_count);
    coverage->depends_on_data |= goes_on;
    return goes_on;
}

static gx_status plan_at(sweeper *work, const int64_t *sizes, gx_segment **out, gx_error *error) {
    gx_executor *executor = work->executor;
    gx_invocation call = {executor, &executor->main, &work->frame};
    uint64_t plans_before = executor->statistics.plans_made;
    GX_TRY(bind(work, sizes, error));
    GX_TRY(gx_plan_cache_find(&call, NULL, out, error));
    if (executor->statistics.plans_made == plans_before)
        return GX_OK;
    work->plans++;
    work->coverage->plans++;
    if (!survey(work, *out))
        return GX_OK;
    const gx_plan *plan = NULL;
    GX_TRY(gx_executor_plan(executor, &plan, error));
    return gx_plan_cache_find(&call, NULL, out, error);
}

static gx_status blame_sizes(const gx_sweep *sweep, const int64_t *sizes, gx_status status,
                             gx_error *error) {
    char text[400] = "";
    size_t length = 0;
    for (size_t axis = 0; axis < sweep->range_count && length < sizeof text; axis++)
        if (sweep->ranges[axis].name)
            length +=
                (size_t)snprintf(text + length, sizeof text - length, "%s%s=%" PRId64,
                                 length > 0 ? ", " : "", sweep->ranges[axis].name, sizes[axis]);
    return length > 0 ? gx_error_prefix(error, status, "with %s", text) : status;
}

/* ---- Whether a plan holds all over a box ---- */

/* The plan's symbols at these sizes, or NULL if it does not fit them. */
static gx_status probe(sweeper *work, const gx_segment *segment, const int64_t *sizes,
                       const int64_t **out, gx_error *error) {
    bool fits = false;
    size_t count = 0;
    GX_TRY(bind(work, sizes, error));
    GX_TRY(gx_segment_fits(&work->executor->planning, segment, &work->frame, &fits, error));
    const int64_t *symbols = gx_algebra_symbols(segment->tree->algebra, &count);
    *out = fits ? gx_arena_copy(&work->scratch, symbols, count, sizeof *symbols) : NULL;
    return GX_OK;
}

/* The symbols at a box's lowest and highest corners, and at the other ends of the lowest's edges.
 */
typedef struct corners {
    const int64_t *low;
    const int64_t *high;
    size_t edge_count;
    const int64_t *const *edges;
} corners;

static bool is_linear(const gx_dim *dim) {
    for (size_t index = 0; index < dim->term_count; index++)
        if (dim->terms[index].factor_count > 1 ||
            dim->terms[index].factors[0]->kind != GX_ATOM_SYMBOL)
            return false;
    return true;
}

static bool holds_between(gx_guard_kind kind, int64_t least, int64_t most) {
    if (kind == GX_GUARD_NOT_NEGATIVE)
        return least >= 0;
    return kind == GX_GUARD_ZERO ? least == 0 && most == 0 : least > 0 || most < 0;
}

/* Intervals cannot tell that two symbols rise together, as a length and its sum with another do.
 * So a linear guard is also followed along the edges. */
static bool is_sure(const gx_guard *guard, const corners *at) {
    const gx_dim *dim = guard->dim;
    if (holds_between(guard->kind, gx_dim_least(dim, at->low, at->high),
                      gx_dim_capacity(dim, at->low, at->high)))
        return true;
    if (!is_linear(dim))
        return false;
    int64_t start = gx_dim_least(dim, at->low, at->low);
    int64_t least = start;
    int64_t most = start;
    for (size_t edge = 0; edge < at->edge_count; edge++) {
        int64_t rise = 0;
        if (!gx_checked_add(gx_dim_least(dim, at->edges[edge], at->edges[edge]), -start, &rise) ||
            !gx_checked_add(rise < 0 ? least : most, rise, rise < 0 ? &least : &most))
            return false;
    }
    return holds_between(guard->kind, least, most);
}

static bool are_steady(const gx_dim *const *dims, int64_t count, const corners *at) {
    for (int64_t index = 0; dims && index < count; index++)
        if (gx_dim_least(dims[index], at->low, at->high) !=
            gx_dim_capacity(dims[index], at->low, at->high))
            return false;
    return true;
}

/* A size that the host computes may rise and fall in any way, unless what it reads stays put. */
static bool reads_steady_sizes(const gx_task *task, const corners *at) {
    for (size_t index = 0; index < task->input_count; index++) {
        if (!task->inputs[index])
            continue;
        const gx_fact *fact = &task->inputs[index]->fact;
        int64_t count = 1;
        for (size_t axis = 0; fact->elements && axis < fact->rank; axis++)
            count *= fact->shape[axis]->constant;
        if (!are_steady(fact->shape, (int64_t)fact->rank, at) ||
            !are_steady(fact->elements, count, at))
            return false;
    }
    return true;
}

static bool holds_within(const gx_segment *segment, const corners *at) {
    for (size_t index = 0; at->high && index < segment->conditions.count; index++) {
        const gx_condition *condition = &segment->conditions.items[index];
        if (condition->task && !reads_steady_sizes(condition->task, at))
            return false;
        for (size_t guard = 0; condition->guards && guard < condition->count; guard++)
            if (!is_sure(&condition->guards[guard], at))
                return false;
    }
    return at->high != NULL;
}

static int64_t steps_along(const sweeper *work, const box *sizes, size_t axis) {
    return (sizes->high[axis] - sizes->low[axis]) / work->sweep->ranges[axis].step;
}

/* The longest of the box's axes among `is_chosen`, or among all if that is NULL; else SIZE_MAX. */
static size_t longest_axis(const sweeper *work, const box *sizes, const bool *is_chosen) {
    size_t longest = SIZE_MAX;
    int64_t most = 0;
    for (size_t axis = 0; axis < work->sweep->range_count; axis++) {
        if ((!is_chosen || is_chosen[axis]) && steps_along(work, sizes, axis) > most) {
            longest = axis;
            most = steps_along(work, sizes, axis);
        }
    }
    return longest;
}

/* The axis along which to cut the box, or SIZE_MAX if the plan of its lowest corner covers it. */
static gx_status choose_cut(sweeper *work, const gx_segment *segment, const box *sizes, size_t *out,
                            gx_error *error) {
    *out = longest_axis(work, sizes, NULL);
    if (*out == SIZE_MAX)
        return GX_OK;
    gx_arena_reset(&work->scratch);
    size_t count = 0;
    const int64_t *symbols = gx_algebra_symbols(segment->tree->algebra, &count);
    const int64_t *edges[GX_MAX_RANGES];
    bool is_unsure[GX_MAX_RANGES] = {0};
    corners all = {gx_arena_copy(&work->scratch, symbols, count, sizeof *symbols), .edges = edges};
    for (size_t axis = 0; axis < work->sweep->range_count; axis++) {
        if (steps_along(work, sizes, axis) == 0)
            continue;
        box end = *sizes;
        end.low[axis] = sizes->high[axis];
        const int64_t **edge = &edges[all.edge_count++];
        GX_TRY(probe(work, segment, end.low, edge, error));
        is_unsure[axis] = !holds_within(segment, &(corners){all.low, *edge, 1, edge});
    }
    size_t unsure = longest_axis(work, sizes, is_unsure);
    if (unsure == SIZE_MAX)
        GX_TRY(probe(work, segment, sizes->high, &all.high, error));
    if (unsure != SIZE_MAX || holds_within(segment, &all))
        *out = unsure;
    return GX_OK;
}

static gx_status cover(sweeper *work, box *sizes, gx_error *error) {
    const gx_sweep *sweep = work->sweep;
    if (sweep->is_possible && !sweep->is_possible(sweep->context, sizes->low))
        return GX_OK;
    GX_TRY(gx_watch_check(&work->executor->watch, error));
    if (++work->boxes > MOST_BOXES || work->plans > MOST_PLANS)
        return gx_fail(error, GX_UNSUPPORTED,
                       "the model's plans change with too many of these sizes to list them all: "
                       "narrow the ranges, or give them a step");
    gx_segment *segment = NULL;
    gx_status status = plan_at(work, sizes->low, &segment, error);
    if (status != GX_OK)
        return blame_sizes(sweep, sizes->low, status, error);
    size_t axis = 0;
    GX_TRY(choose_cut(work, segment, sizes, &axis, error));
    if (axis == SIZE_MAX)
        return GX_OK;
    int64_t low = sizes->low[axis];
    int64_t high = sizes->high[axis];
    int64_t middle = low + steps_along(work, sizes, axis) / 2 * sweep->ranges[axis].step;
    sizes->high[axis] = middle;
    GX_TRY(cover(work, sizes, error));
    sizes->low[axis] = middle + sweep->ranges[axis].step;
    sizes->high[axis] = high;
    GX_TRY(cover(work, sizes, error));
    sizes->low[axis] = low;
    return GX_OK;
}

static gx_status cover_ranges(void *context, gx_error *error) {
    sweeper *work = context;
    box sizes = {0};
    for (size_t axis = 0; axis < work->sweep->range_count; axis++) {
        const gx_size_range *range = &work->sweep->ranges[axis];
        if (range->high < range->low)
            return GX_OK;
        sizes.low[axis] = range->low;
        sizes.high[axis] = range->high - (range->high - range->low) % range->step;
    }
    return cover(work, &sizes, error);
}

gx_status gx_executor_sweep(gx_executor *executor, const gx_sweep *sweep, gx_coverage *coverage,
                            gx_error *error) {
    sweeper work = {executor, sweep, coverage,
                    .frame = {&executor->devices, executor->main.frame.input_count}};
    gx_arena_init(&work.scratch, executor->devices.allocator);
    gx_watch_start(&executor->watch, &executor->options);
    executor->planning.guards_hunches = true;
    gx_status status = gx_arena_guard(&work.scratch, cover_ranges, &work, error);
    gx_frame_clear(&work.frame);
    gx_arena_free(&work.scratch);
    return gx_meter_explain(&executor->meter, status, error);
}
