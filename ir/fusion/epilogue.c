/* Lets a product compute the elementwise maps that follow it. They are taken in running order, up
 * to the last point where a single result holds all that the rest of the graph needs. Nothing else
 * then depends on the maps in between, so no cycle can form. */
#include "ir/fusion/codes.h"

#include <string.h>

#define MAX_MEMBERS 48
#define SIBLING_STEPS 6

/* A unit in terms of the product's loops. */
typedef struct member {
    gx_unit *unit;
    const gx_dim *place[GX_MAX_PRIM_RANK];
    const gx_expr *value;
} member;

typedef struct chain {
    gx_fusion *fusion;
    size_t count;
    member members[MAX_MEMBERS];
    bool is_misplaced;    /* a member is loaded at another element than the one at hand */
    size_t absorbed_mark; /* of the units that an epilogue has taken over */
} chain;

static const member *member_of(const chain *grown, const gx_unit *unit) {
    for (size_t i = 0; i < grown->count; i++)
        if (grown->members[i].unit == unit)
            return &grown->members[i];
    return NULL;
}

/* ---- Inverting a load: which element of `unit` reads the member's element at hand ---- */

static bool invert_permutation(gx_fusion *fusion, const gx_unit *unit, const gx_expr *load,
                               const member *source, const gx_dim **place) {
    gx_axis_set unplaced = gx_unit_all_axes(unit);
    for (size_t i = 0; i < load->prim->rank; i++) {
        if (gx_dim_is(load->prim->shape[i], 1))
            continue;
        size_t axis = 0;
        while (axis < unit->prim.rank && unit->prim.index[axis] != load->coordinates[i])
            axis++;
        if (!gx_axis_set_has(unplaced, axis) ||
            !gx_sizes_match(fusion, unit->prim.shape[axis], load->prim->shape[i]))
            return false;
        unplaced &= ~(1U << axis);
        place[axis] = source->place[i];
    }
    return unplaced == 0;
}

static const gx_dim *position_in_order(gx_fusion *fusion, const gx_prim *prim,
                                       const gx_dim *const *coordinates, const size_t *order) {
    const gx_dim *position = gx_dim_constant(fusion->algebra, 0);
    for (size_t i = 0; i < prim->rank; i++)
        position = gx_dim_add(fusion->algebra,
                              gx_dim_mul(fusion->algebra, position, prim->shape[order[i]]),
                              coordinates[order[i]]);
    return position;
}

/* The axis among `axes` that `position` has exactly `stride` times, or the rank. */
static size_t axis_with_stride(gx_fusion *fusion, const gx_unit *unit, gx_axis_set axes,
                               const gx_dim *position, const gx_dim *stride) {
    gx_algebra *algebra = fusion->algebra;
    for (size_t axis = 0; axis < unit->prim.rank; axis++) {
        const gx_dim *index = unit->prim.index[axis];
        if (gx_axis_set_has(axes, axis) &&
            !gx_dim_uses(algebra, gx_dim_sub(algebra, position, gx_dim_mul(algebra, index, stride)),
                         index))
            return axis;
    }
    return unit->prim.rank;
}

/* Works where the member's position, with its axes in `order`, has the unit's axes as digits. */
static bool invert_digits(gx_fusion *fusion, const gx_unit *unit, const gx_expr *load,
                          const member *source, const size_t *order, const gx_dim **place) {
    gx_algebra *algebra = fusion->algebra;
    const gx_dim *wanted = position_in_order(fusion, load->prim, load->coordinates, order);
    const gx_dim *at_hand = position_in_order(fusion, load->prim, source->place, order);
    const gx_dim *stride = gx_dim_constant(algebra, 1);
    for (gx_axis_set unplaced = gx_unit_all_axes(unit); unplaced != 0;) {
        size_t axis = axis_with_stride(fusion, unit, unplaced, wanted, stride);
        if (axis == unit->prim.rank)
            return false;
        const gx_dim *extent = unit->prim.shape[axis];
        unplaced &= ~(1U << axis);
        wanted = gx_dim_sub(algebra, wanted, gx_dim_mul(algebra, unit->prim.index[axis], stride));
        place[axis] = unplaced != 0 ? gx_dim_mod(algebra, at_hand, extent) : at_hand;
        at_hand = gx_dim_div(algebra, at_hand, extent);
        stride = gx_dim_mul(algebra, stride, extent);
    }
    const gx_dim *count = gx_unit_extent(fusion, source->unit, gx_unit_all_axes(source->unit));
    return gx_dim_is(wanted, 0) && gx_sizes_match(fusion, stride, count);
}

static bool invert(gx_fusion *fusion, const gx_unit *unit, const gx_expr *load,
                   const member *source, const gx_dim **place) {
    size_t order[GX_MAX_PRIM_RANK];
    for (size_t i = 0; i < unit->prim.rank; i++)
        place[i] = gx_dim_constant(fusion->algebra, 0);
    if (invert_permutation(fusion, unit, load, source, place) ||
        invert_digits(fusion, unit, load, source, source->unit->layout.order, place))
        return true;
    gx_order_for_loops(fusion, load->coordinates, load->prim->rank, unit->prim.index,
                       unit->prim.rank, order);
    return invert_digits(fusion, unit, load, source, order, place);
}

/* ---- Growing ---- */

typedef struct joiner {
    chain *grown;
    const gx_expr *inverted; /* the load that gave the new member its place */
} joiner;

static const gx_expr *use_member(void *context, const gx_expr *expr) {
    const joiner *join = context;
    gx_fusion *fusion = join->grown->fusion;
    const member *source =
        expr->op == GX_EXPR_LOAD ? member_of(join->grown, gx_loaded_unit(expr)) : NULL;
    if (!source)
        return expr;
    const size_t *order = source->unit->layout.order;
    join->grown->is_misplaced |=
        expr != join->inverted && position_in_order(fusion, expr->prim, expr->coordinates, order) !=
                                      position_in_order(fusion, expr->prim, source->place, order);
    return source->value;
}

static bool fits_one_kernel(const chain *grown, const gx_expr *value) {
    gx_fusion *fusion = grown->fusion;
    gx_survey survey = gx_survey_expr(fusion, value);
    size_t slots =
        gx_survey_source_count(fusion, &survey) + grown->members[0].unit->sources.count + 1;
    return survey.size <= GX_KERNEL_SIZE_LIMIT / 2 && survey.depth <= GX_INDEX_DEPTH_LIMIT &&
           slots <= fusion->policy->max_slots;
}

/* Whether `unit` is a matmul of `input` by weights, or follows one within a few maps. */
static bool follows_matmul_of(gx_fusion *fusion, const gx_unit *unit, const gx_unit *input,
                              int steps) {
    if (unit->product)
        return gx_product_can_be_gemv(fusion, unit) &&
               unit->parts[GX_PART_LEFT]->op == GX_EXPR_LOAD &&
               gx_loaded_unit(unit->parts[GX_PART_LEFT]) == input;
    for (size_t i = 0; steps > 0 && unit != input && i < unit->sources.count && i < 2; i++)
        if (follows_matmul_of(fusion, unit->sources.items[i], input, steps - 1))
            return true;
    return false;
}

/* A gate and what it gates are better merged, since a GEMV after them can multiply the two.
 * That holds for any number of rows, so that all plans share one copy of the weights. */
static bool reads_sibling(const chain *grown, const gx_unit *unit) {
    const gx_unit *first = grown->members[0].unit;
    const gx_expr *left = first->parts[GX_PART_LEFT];
    if (left->op != GX_EXPR_LOAD || !gx_product_can_be_gemv(grown->fusion, first))
        return false;
    for (size_t i = 0; i < unit->sources.count; i++)
        if (!member_of(grown, unit->sources.items[i]) &&
            follows_matmul_of(grown->fusion, unit->sources.items[i], gx_loaded_unit(left),
                              SIBLING_STEPS))
            return true;
    return false;
}

static bool try_join(chain *grown, gx_unit *unit) {
    gx_fusion *fusion = grown->fusion;
    if (unit->prim.kind != GX_PRIM_MAP || unit->mark == grown->absorbed_mark ||
        unit->in_place.state || grown->count == MAX_MEMBERS ||
        unit->is_constant != grown->members[0].unit->is_constant)
        return false;
    gx_survey survey = gx_survey_unit(fusion, unit);
    if (survey.has_loops || survey.folds.count > 0 || reads_sibling(grown, unit))
        return false;
    const gx_expr *load = NULL;
    for (size_t i = 0; i < survey.uses.count && !load; i++)
        if (member_of(grown, gx_loaded_unit(survey.uses.items[i].load)))
            load = survey.uses.items[i].load;
    member next = {.unit = unit};
    if (!load || !invert(fusion, unit, load, member_of(grown, gx_loaded_unit(load)), next.place))
        return false;
    gx_rewrite to_loops = {.count = unit->prim.rank, .from = unit->prim.index, .to = next.place};
    joiner join = {grown, gx_expr_rewrite(fusion->algebra, load, &to_loops)};
    to_loops.replace = use_member;
    to_loops.context = &join;
    next.value = gx_expr_rewrite(fusion->algebra, unit->parts[GX_PART_BODY], &to_loops);
    if (grown->is_misplaced || !fits_one_kernel(grown, next.value))
        return false;
    grown->members[grown->count++] = next;
    return true;
}

/* The earliest unit outside the chain that loads one of its first `count` members, or NULL. */
static gx_unit *earliest_outsider(const chain *grown, size_t count) {
    gx_unit *earliest = NULL;
    for (size_t i = 0; i < count; i++) {
        const gx_units *consumers = &grown->members[i].unit->consumers;
        size_t next = 0;
        while (next < consumers->count && member_of(grown, consumers->items[next]))
            next++;
        if (next < consumers->count &&
            (!earliest || consumers->items[next]->position < earliest->position))
            earliest = consumers->items[next];
    }
    return earliest;
}

/* The last of `count` members takes over the work of all. */
static void commit(const chain *grown, size_t count) {
    const member *last = &grown->members[count - 1];
    gx_unit *first = grown->members[0].unit;
    gx_unit *unit = last->unit;
    unit->prim.kind = GX_PRIM_MATMUL;
    unit->product = first->product;
    memcpy(unit->product->place, last->place, sizeof(last->place));
    memcpy(unit->parts, first->parts, sizeof(unit->parts));
    unit->parts[GX_PART_BODY] = last->value;
    for (size_t i = 0; i + 1 < count; i++) {
        grown->members[i].unit->mark = grown->absorbed_mark;
        gx_unit_absorb(grown->fusion, unit, grown->members[i].unit);
    }
}

/* Codes take less memory than what they decode to, and any map can decode them. */
static bool only_decodes(gx_fusion *fusion, const gx_unit *unit) {
    gx_levels levels;
    for (size_t i = 0; i < unit->consumers.count; i++)
        if (unit->consumers.items[i]->product)
            return false;
    return fusion->has_code_products && gx_unit_is_optional(unit) &&
           gx_codes_find(fusion, unit->parts[GX_PART_BODY], &levels) &&
           levels.code->op == GX_EXPR_LOAD;
}

static void grow(chain *grown, gx_unit *unit) {
    grown->members[0] = (member){.unit = unit, .value = unit->parts[GX_PART_BODY]};
    memcpy(grown->members[0].place, unit->product->place, sizeof(unit->product->place));
    grown->count = 1;
    grown->is_misplaced = false;
    size_t closed = 1;
    while (!grown->members[grown->count - 1].unit->is_output) {
        gx_unit *next = earliest_outsider(grown, grown->count);
        if (!next || !try_join(grown, next))
            break;
        if (!earliest_outsider(grown, grown->count - 1) && !only_decodes(grown->fusion, next))
            closed = grown->count;
    }
    if (closed > 1)
        commit(grown, closed);
}

/* Where two products meet in one map, the later takes it: the earlier is in memory by then. */
void gx_fusion_grow_epilogues(gx_fusion *fusion) {
    chain *grown = GX_NEW(fusion->arena, chain);
    grown->fusion = fusion;
    grown->absorbed_mark = ++fusion->mark;
    for (size_t i = fusion->units.count; i-- > 0;)
        if (fusion->units.items[i]->product)
            grow(grown, fusion->units.items[i]);
}
