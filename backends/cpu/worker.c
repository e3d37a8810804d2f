#include "backends/cpu/worker.h"

#include "base/checked.h"

#include <string.h>

/* A sum of this many floats loses too little to need doubles. */
enum {
    SHORT_SUM = 64
};

static void compute(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out);

static inline gx_cpu_result *evaluate(gx_cpu_worker *worker, const gx_cpu_node *node) {
    gx_cpu_result *result = &worker->results[node->id];
    if (result->version != worker->versions[node->group]) {
        result->standing = result;
        compute(worker, node, result);
        result->version = worker->versions[node->group];
    }
    return result->standing;
}

void gx_cpu_worker_reset(gx_cpu_worker *worker) {
    memset(worker->results, 0, worker->program->node_count * sizeof(gx_cpu_result));
    worker->clock = 1;
    worker->length = 1;
    for (size_t group = 0; group < worker->program->groups.count; group++)
        worker->versions[group] = worker->clock;
}

void gx_cpu_set(gx_cpu_worker *worker, size_t variable, int64_t value) {
    const uint64_t *groups = worker->program->groups.items;
    size_t count = worker->program->groups.count;
    uint64_t clock = ++worker->clock;
    worker->variables[variable] = value;
    for (size_t group = 0; group < count; group++)
        if (groups[group] >> variable & 1)
            worker->versions[group] = clock;
}

void gx_cpu_set_argument(gx_cpu_worker *worker, void *elements, int64_t first_column) {
    worker->argument = elements;
    worker->argument_column = first_column;
    gx_cpu_set(worker, GX_CPU_MEMORY, 0);
}

bool gx_cpu_next_run(gx_cpu_worker *worker, gx_cpu_run *run) {
    if (run->most == 0) {
        run->most = GX_CPU_LANES;
    } else {
        run->start += worker->length;
        run->most =
            gx_min(GX_CPU_LANES, worker->is_cut_by_data ? 2 * worker->length : 4 * run->most);
    }
    if (run->start >= run->end)
        return false;
    worker->is_cut_by_data = false;
    worker->length = gx_min(run->most, run->end - run->start);
    gx_cpu_set(worker, run->variable, run->start);
    return true;
}

/* ---- Indices ---- */

/* Indices in a branch that is taken are in range; elsewhere they only must not trap. */
static int64_t times_plus(int64_t left, int64_t right, int64_t addend) {
    return (int64_t)((uint64_t)left * (uint64_t)right + (uint64_t)addend);
}

/* Cuts the run before the lane at which something that moves by `step` has gone beyond `room`. */
static void keep_within(gx_cpu_worker *worker, uint64_t room, uint64_t step) {
    uint64_t last = step == 1 ? room : room / step;
    if (last < (uint64_t)worker->length)
        worker->length = (int64_t)last + 1;
}

/* Whether an index is at least 0, which then holds or fails for the whole run. */
static bool settle_sign(gx_cpu_worker *worker, int64_t base, int64_t stride) {
    if (base >= 0 && stride < 0)
        keep_within(worker, (uint64_t)base, 0 - (uint64_t)stride);
    else if (base < 0 && stride > 0)
        keep_within(worker, ~(uint64_t)base, (uint64_t)stride);
    return base >= 0;
}

static void add_terms(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    int64_t base = node->constant;
    int64_t stride = 0;
    for (size_t i = 0; i < node->terms.count; i++) {
        const gx_cpu_result *term = evaluate(worker, node->terms.items[i].node);
        base = times_plus(node->terms.items[i].coefficient, term->base, base);
        stride = times_plus(node->terms.items[i].coefficient, term->stride, stride);
    }
    out->base = base;
    out->stride = stride;
}

static void divide(gx_cpu_worker *worker, bool wants_rest, const gx_cpu_result *left,
                   int64_t divisor, gx_cpu_result *out) {
    int64_t whole = left->base / divisor - (left->base % divisor < 0);
    int64_t rest = times_plus(whole, -divisor, left->base);
    int64_t whole_stride = left->stride >= 0 && left->stride < divisor ? 0 : left->stride / divisor;
    int64_t rest_stride = left->stride - whole_stride * divisor;
    if (rest_stride > 0)
        keep_within(worker, (uint64_t)(divisor - 1 - rest), (uint64_t)rest_stride);
    else if (rest_stride < 0)
        keep_within(worker, (uint64_t)rest, (uint64_t)-rest_stride);
    out->base = wants_rest ? rest : whole;
    out->stride = wants_rest ? rest_stride : whole_stride;
}

static void combine_indices(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_cpu_result *left = evaluate(worker, node->operands[0]);
    const gx_cpu_result *right = evaluate(worker, node->operands[1]);
    if (node->kind == GX_CPU_LEAST || node->kind == GX_CPU_GREATEST) {
        bool left_leads = settle_sign(worker, times_plus(right->base, -1, left->base),
                                      times_plus(right->stride, -1, left->stride));
        const gx_cpu_result *chosen = left_leads == (node->kind == GX_CPU_GREATEST) ? left : right;
        out->base = chosen->base;
        out->stride = chosen->stride;
        return;
    }
    if (right->stride != 0 && (left->stride != 0 || node->kind != GX_CPU_PRODUCT))
        worker->length = 1;
    if (node->kind != GX_CPU_PRODUCT) {
        divide(worker, node->kind == GX_CPU_REMAINDER, left, gx_max(right->base, 1), out);
        return;
    }
    out->base = times_plus(left->base, right->base, 0);
    out->stride = times_plus(left->base, right->stride, times_plus(left->stride, right->base, 0));
}

/* Cuts the run where integer lanes stop being `stride` apart. */
static void keep_while_even(gx_cpu_worker *worker, const int64_t *lanes, int64_t stride) {
    int64_t lane = 1;
    while (lane < worker->length && lanes[lane] == times_plus(lane, stride, lanes[0]))
        lane++;
    worker->is_cut_by_data = worker->is_cut_by_data || lane < worker->length;
    worker->length = lane;
}

static void index_from_data(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_cpu_result *data = evaluate(worker, node->operands[0]);
    const int64_t *lanes = data->lanes;
    out->base = lanes[0];
    out->stride = 0;
    if (data->copies > 0 || worker->length == 1)
        return;
    out->stride = times_plus(lanes[0], -1, lanes[1]);
    keep_while_even(worker, lanes, out->stride);
}

int64_t gx_cpu_index(gx_cpu_worker *worker, const gx_cpu_node *node) {
    return evaluate(worker, node)->base;
}

/* ---- Values ---- */

static void give_one(gx_cpu_result *out, gx_dtype type, gx_cpu_number value) {
    gx_cpu_set_lane(type, out->room, 0, value);
    out->copies = 1;
}

static void repeat_first(const gx_cpu_worker *worker, gx_dtype type, void *lanes, int64_t count) {
    if (type == GX_F32) {
        worker->simd->fill(lanes, *(const float *)lanes, count);
        return;
    }
    for (int64_t i = 1; i < count; i++)
        memcpy((int64_t *)lanes + i, lanes, sizeof(int64_t));
}

static const void *spread(const gx_cpu_worker *worker, gx_cpu_result *value, gx_dtype type,
                          int64_t count) {
    if (value->copies > 0 && value->copies < count) {
        repeat_first(worker, type, value->room, count);
        value->copies = count;
    }
    return value->lanes;
}

const void *gx_cpu_lanes(gx_cpu_worker *worker, const gx_cpu_node *node) {
    gx_cpu_result *value = evaluate(worker, node);
    return spread(worker, value, node->expr->type, worker->length);
}

/* A condition at the first lane, which then holds or fails for the whole run. */
static bool settle(gx_cpu_worker *worker, const gx_cpu_node *condition) {
    const gx_cpu_result *value = evaluate(worker, condition);
    if (value->copies == 0)
        keep_while_even(worker, value->lanes, 0);
    return *(const int64_t *)value->lanes != 0;
}

static gx_cpu_place place_of(gx_cpu_worker *worker, size_t slot, gx_dtype stored,
                             const gx_cpu_node *offset) {
    const gx_cpu_result *index = evaluate(worker, offset);
    if (slot == worker->program->kernel->slot_count)
        return (gx_cpu_place){worker->argument, stored, index->base - worker->argument_column,
                              index->stride};
    return (gx_cpu_place){gx_cpu_span_bytes(worker->launch->spans[slot]), stored, index->base,
                          index->stride};
}

static void read_elements(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    gx_cpu_place place = place_of(worker, node->expr->slot, node->expr->stored, node->operands[0]);
    out->copies = place.stride == 0;
    out->lanes = gx_cpu_load(worker->simd, place, out->room, out->copies ? 1 : worker->length);
}

static void index_as_value(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_cpu_result *index = evaluate(worker, node->operands[0]);
    gx_dtype type = node->expr->type;
    out->copies = index->stride == 0;
    int64_t count = out->copies ? 1 : worker->length;
    for (int64_t i = 0; i < count; i++)
        gx_cpu_set_lane(
            type, out->room, i,
            gx_cpu_cast(type, GX_I64,
                        (gx_cpu_number){.integer = times_plus(i, index->stride, index->base)}));
}

static void latch_fault(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_kernel *kernel = worker->program->kernel;
    int64_t value = *(const int64_t *)evaluate(worker, node->operands[0])->lanes;
    for (size_t site = 0; site < kernel->site_count && worker->fault.site == 0; site++)
        if (kernel->sites[site] == node->expr->site)
            worker->fault = (gx_fault){worker->launch->first_site + (uint32_t)site, value};
    give_one(out, node->expr->type, (gx_cpu_number){0});
}

static void choose(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_cpu_result *condition = evaluate(worker, node->operands[0]);
    if (node->expr->op == GX_EXPR_BRANCH || condition->copies > 0) {
        out->standing = evaluate(worker, node->operands[settle(worker, node->operands[0]) ? 1 : 2]);
        return;
    }
    const int64_t *conditions = condition->lanes;
    const void *then = gx_cpu_lanes(worker, node->operands[1]);
    const void *otherwise = gx_cpu_lanes(worker, node->operands[2]);
    if (node->expr->type == GX_F32) {
        worker->simd->select(out->room, conditions, then, otherwise, worker->length);
        return;
    }
    for (int64_t i = 0; i < worker->length; i++)
        memcpy((int64_t *)out->room + i, (const int64_t *)(conditions[i] ? then : otherwise) + i,
               sizeof(int64_t));
}

static void operate(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_expr *expr = node->expr;
    gx_dtype type = expr->operands[0]->type;
    gx_cpu_result *left = evaluate(worker, node->operands[0]);
    gx_cpu_result *right = node->operands[1] ? evaluate(worker, node->operands[1]) : left;
    out->copies = left->copies > 0 && right->copies > 0;
    int64_t count = out->copies ? 1 : worker->length;
    if (expr->op == GX_EXPR_CAST || expr->op == GX_EXPR_BITCAST || expr->op == GX_EXPR_NARROW)
        gx_cpu_convert(worker->simd, expr, out->room, left->lanes, count);
    else
        gx_cpu_operate(worker->simd, expr->op, type, out->room, spread(worker, left, type, count),
                       spread(worker, right, type, count), count);
}

static void compute_value(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_expr *expr = node->expr;
    switch (expr->op) {
    case GX_EXPR_CONSTANT:
        give_one(out, expr->type,
                 (gx_cpu_number){.integer = expr->integer}); /* or the real's bits */
        break;
    case GX_EXPR_INDEX:
        index_as_value(worker, node, out);
        break;
    case GX_EXPR_NOT_NEGATIVE: {
        const gx_cpu_result *index = evaluate(worker, node->operands[0]);
        *(int64_t *)out->room = settle_sign(worker, index->base, index->stride);
        out->copies = 1;
        break;
    }
    case GX_EXPR_READ:
        read_elements(worker, node, out);
        break;
    case GX_EXPR_FAULT:
        latch_fault(worker, node, out);
        break;
    case GX_EXPR_SELECT:
    case GX_EXPR_BRANCH:
        choose(worker, node, out);
        break;
    default:
        operate(worker, node, out);
    }
}

/* ---- Folds. Sums of floats are kept in doubles. ---- */

static gx_cpu_number fold_alone(gx_cpu_worker *worker, const gx_cpu_node *node) {
    gx_expr_op fold = node->expr->fold;
    gx_dtype type = node->expr->type;
    int64_t outer_length = worker->length;
    gx_cpu_number so_far = gx_cpu_identity(fold, type);
    gx_cpu_run run = gx_cpu_runs(node->variable, 0, gx_cpu_index(worker, node->operands[1]));
    while (gx_cpu_next_run(worker, &run)) {
        const void *lanes = gx_cpu_lanes(worker, node->operands[0]);
        if (type == GX_F32 && worker->simd->fold(fold, &so_far.real, lanes, worker->length))
            continue;
        for (int64_t i = 0; i < worker->length; i++)
            so_far = gx_cpu_combine(fold, type, so_far, gx_cpu_lane(type, lanes, i));
    }
    worker->length = outer_length;
    return so_far;
}

static void fold_each(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    for (int64_t lane = 0; lane < worker->length; lane++) {
        gx_cpu_set(worker, node->outer_scalar, worker->variables[node->outer_lanes] + lane);
        gx_cpu_set_lane(node->expr->type, out->room, lane, fold_alone(worker, node));
    }
}

static void fold_across(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    gx_expr_op fold = node->expr->fold;
    gx_dtype type = node->expr->type;
    int64_t extent = gx_cpu_index(worker, node->operands[1]);
    double *sums = NULL;
    if (type == GX_F32 && fold == GX_EXPR_ADD && extent > SHORT_SUM)
        sums = (double *)((float *)out->room + GX_CPU_LANES);
    for (int64_t step = 0; step < extent; step++) {
        gx_cpu_set(worker, node->variable, step);
        const void *lanes = gx_cpu_lanes(worker, node->operands[0]);
        if (step == 0 && sums)
            memset(sums, 0, (size_t)worker->length * sizeof(double));
        if (sums)
            worker->simd->add_to_doubles(sums, lanes, worker->length);
        else if (step == 0)
            memcpy(out->room, lanes, (size_t)worker->length * gx_cpu_lane_bytes(type));
        else
            gx_cpu_operate(worker->simd, fold, type, out->room, out->room, lanes, worker->length);
    }
    for (int64_t i = 0; sums && i < worker->length; i++)
        ((float *)out->room)[i] = (float)sums[i];
    if (extent <= 0)
        give_one(out, type, gx_cpu_identity(fold, type));
}

static void compute(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    if (node->expr) {
        out->room = worker->lanes + node->lanes_offset;
        out->lanes = out->room;
        out->copies = 0;
    }
    switch (node->kind) {
    case GX_CPU_SUM:
        add_terms(worker, node, out);
        break;
    case GX_CPU_SYMBOL:
        out->base =
            ((const int64_t *)gx_cpu_span_bytes(worker->launch->parameters))[node->constant];
        break;
    case GX_CPU_VARIABLE:
        out->base = worker->variables[node->variable];
        out->stride = node->constant;
        break;
    case GX_CPU_FROM_DATA:
        index_from_data(worker, node, out);
        break;
    case GX_CPU_VALUE:
        compute_value(worker, node, out);
        break;
    case GX_CPU_FOLD_ALONE:
        give_one(out, node->expr->type, fold_alone(worker, node));
        break;
    case GX_CPU_FOLD_ACROSS:
        fold_across(worker, node, out);
        break;
    case GX_CPU_FOLD_EACH:
        fold_each(worker, node, out);
        break;
    default:
        combine_indices(worker, node, out);
    }
}

/* ---- Stores ---- */

static void fold_into(const gx_cpu_worker *worker, gx_cpu_place place, gx_dtype type,
                      const void *lanes) {
    for (int64_t i = 0; i < worker->length; i++, place.first += place.stride) {
        gx_cpu_number room;
        gx_cpu_number old = gx_cpu_lane(type, gx_cpu_load(worker->simd, place, &room, 1), 0);
        gx_cpu_set_lane(
            type, &room, 0,
            gx_cpu_combine(worker->program->kernel->fold, type, old, gx_cpu_lane(type, lanes, i)));
        gx_cpu_put(worker->simd, place, &room, 1);
    }
}

/* A later store may cut the run. The next run then repeats part of an earlier one, harmlessly. */
void gx_cpu_store_run(gx_cpu_worker *worker, gx_cpu_stores stores) {
    for (size_t i = 0; i < stores.count; i++) {
        const gx_cpu_store *store = &stores.items[i];
        if (store->condition && !settle(worker, store->condition))
            continue;
        gx_cpu_place place = place_of(worker, store->slot, store->stored, store->offset);
        const void *lanes = gx_cpu_lanes(worker, store->value);
        if (worker->program->kernel->folds_stores)
            fold_into(worker, place, store->value->expr->type, lanes);
        else
            gx_cpu_put(worker->simd, place, lanes, worker->length);
    }
}

void gx_cpu_store_columns(gx_cpu_worker *worker, int64_t first, int64_t end) {
    const gx_cpu_program *program = worker->program;
    for (gx_cpu_run run = gx_cpu_runs(program->column.lanes, first, end);
         gx_cpu_next_run(worker, &run);)
        gx_cpu_store_run(worker, program->stores);
}
