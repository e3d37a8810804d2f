/* Gives each product its three loops, and merges the matmuls that multiply one left operand by
 * different weights, such as those for queries, keys and values. */
#include "ir/fusion/passes.h"

#define MAX_SIBLINGS 4

/* Neighbouring columns that one thread stores must belong to one sibling. */
#define COLUMN_ALIGNMENT 8

static void flatten_roles(gx_fusion *fusion, gx_unit *unit) {
    gx_product *product = unit->product;
    const gx_dim *from[GX_MAX_PRIM_RANK];
    const gx_dim *to[GX_MAX_PRIM_RANK];
    gx_axis flat[3];
    size_t done = 0;
    for (gx_role role = GX_ROLE_BATCH; role <= GX_ROLE_COLUMN; role++) {
        gx_axis axes[GX_MAX_PRIM_RANK] = {{0}};
        size_t count = 0;
        for (size_t i = 0; i < product->axis_count; i++) {
            if (product->roles[i] == role) {
                from[done + count] = product->axes[i].index;
                axes[count++] = product->axes[i];
            }
        }
        flat[role] = gx_axes_flatten(fusion, axes, count, to + done);
        done += count;
    }
    const gx_rewrite rewrite = {.count = done, .from = from, .to = to};
    gx_unit_rewrite(fusion, unit, &rewrite);
    product->axis_count = GX_COUNT(flat);
    for (gx_role role = GX_ROLE_BATCH; role <= GX_ROLE_COLUMN; role++) {
        product->axes[role] = flat[role];
        product->roles[role] = role;
    }
}

typedef struct family {
    gx_fusion *fusion;
    size_t count;
    gx_unit *members[MAX_SIBLINGS];
    size_t slots;
} family;

static bool may_merge(gx_fusion *fusion, const gx_unit *unit) {
    const gx_product *product = unit->product;
    return product && !product->columns_owned && !unit->is_constant &&
           gx_product_weights(fusion, unit) != GX_WEIGHTS_NONE &&
           gx_dim_is(product->axes[GX_ROLE_BATCH].extent, 1) &&
           product->axes[GX_ROLE_COLUMN].extent->constant % COLUMN_ALIGNMENT == 0;
}

/* The variables that siblings share: the row's, then the depth's. */
static size_t shared_loops(const gx_product *product, const gx_dim **indices) {
    indices[0] = product->axes[GX_ROLE_ROW].index;
    for (size_t i = 0; i < product->depth_count; i++)
        indices[i + 1] = product->depth[i].index;
    return product->depth_count + 1;
}

static bool has_same_left(gx_fusion *fusion, const gx_unit *leader, const gx_unit *unit) {
    const gx_product *first = leader->product;
    const gx_product *second = unit->product;
    bool same = first->operand_type == second->operand_type &&
                first->depth_count == second->depth_count &&
                first->axes[GX_ROLE_ROW].extent == second->axes[GX_ROLE_ROW].extent;
    for (size_t i = 0; same && i < first->depth_count; i++)
        same = first->depth[i].extent == second->depth[i].extent;
    if (!same)
        return false;
    const gx_dim *from[GX_MAX_PRIM_RANK + 1];
    const gx_dim *to[GX_MAX_PRIM_RANK + 1];
    shared_loops(first, to);
    const gx_rewrite rename = {.count = shared_loops(second, from), .from = from, .to = to};
    return gx_expr_rewrite(fusion->algebra, unit->parts[GX_PART_LEFT], &rename) ==
           leader->parts[GX_PART_LEFT];
}

/* The merged kernel runs in the leader's turn. */
static bool is_ready_by(const gx_unit *unit, const gx_unit *leader) {
    for (size_t i = 0; i < unit->sources.count; i++) {
        const gx_unit *source = unit->sources.items[i];
        if (!source->is_constant && source->prim.kind != GX_PRIM_INPUT &&
            source->position >= leader->position)
            return false;
    }
    return true;
}

/* A later sibling adds its sources and its result, less the left operand and the weights. */
static void try_adopt(family *group, gx_unit *unit) {
    gx_fusion *fusion = group->fusion;
    const gx_unit *leader = group->members[0];
    if (unit->position <= leader->position || !may_merge(fusion, unit) ||
        !is_ready_by(unit, leader) || !has_same_left(fusion, leader, unit))
        return;
    gx_weights kind = gx_product_weights(fusion, leader);
    if (gx_product_weights(fusion, unit) != kind ||
        (kind == GX_WEIGHTS_QUANTISED && !gx_tables_match(fusion, leader, unit)))
        return;
    gx_survey epilogue = gx_survey_expr(fusion, unit->parts[GX_PART_BODY]);
    gx_survey weights = gx_survey_expr(fusion, unit->parts[GX_PART_RIGHT]);
    size_t added = gx_survey_source_count(fusion, &epilogue) + 1;
    if (kind == GX_WEIGHTS_PLAIN && weights.uses.count > added)
        added = weights.uses.count;
    if (group->slots + added > fusion->policy->max_slots)
        return;
    group->slots += added;
    group->members[group->count++] = unit;
}

/* Moves a member onto the leader's loops, with its columns from `start`. */
static void move_member(gx_fusion *fusion, gx_unit *unit, const gx_product *leader, gx_axis column,
                        const gx_dim *start) {
    gx_algebra *algebra = fusion->algebra;
    gx_axis own = unit->product->axes[GX_ROLE_COLUMN];
    const gx_dim *from[GX_MAX_PRIM_RANK + 2] = {own.index};
    const gx_dim *to[GX_MAX_PRIM_RANK + 2] = {gx_dim_sub(algebra, column.index, start)};
    shared_loops(leader, to + 1);
    const gx_rewrite rewrite = {
        .count = shared_loops(unit->product, from + 1) + 1, .from = from, .to = to};
    gx_unit_rewrite(fusion, unit, &rewrite);
    unit->product->columns_owned = gx_expr_index_within(algebra, to[0], own.extent);
}

static void merge(const family *group) {
    gx_fusion *fusion = group->fusion;
    gx_algebra *algebra = fusion->algebra;
    gx_unit *leader = group->members[0];
    const gx_dim *end = gx_dim_constant(algebra, 0);
    for (size_t i = 0; i < group->count; i++)
        end = gx_dim_add(algebra, end, group->members[i]->product->axes[GX_ROLE_COLUMN].extent);
    gx_axis column = gx_axis_new(algebra, end);
    const gx_expr *joined = gx_product_weights(fusion, leader) == GX_WEIGHTS_QUANTISED
                                ? gx_tables_join(fusion, group->members, group->count, column)
                                : NULL;
    const gx_expr *right = NULL;
    for (size_t i = group->count; i-- > 0;) {
        gx_unit *unit = group->members[i];
        const gx_dim *start = gx_dim_sub(algebra, end, unit->product->axes[GX_ROLE_COLUMN].extent);
        move_member(fusion, unit, leader->product, column, start);
        const gx_expr *own = unit->parts[GX_PART_RIGHT];
        right = right ? gx_expr_branch(algebra, gx_expr_index_less(algebra, column.index, end), own,
                                       right)
                      : own;
        end = start;
        unit->product->axes[GX_ROLE_ROW] = leader->product->axes[GX_ROLE_ROW];
        unit->product->axes[GX_ROLE_COLUMN] = column;
        if (unit != leader) {
            unit->parts[GX_PART_LEFT] = unit->parts[GX_PART_RIGHT] = NULL;
            unit->leader = leader;
            group->members[i - 1]->next_sibling = unit;
            gx_unit_absorb(fusion, leader, unit);
        }
    }
    leader->parts[GX_PART_RIGHT] = joined ? joined : right;
}

static void gather_siblings(gx_fusion *fusion, gx_unit *leader) {
    gx_survey left = gx_survey_expr(fusion, leader->parts[GX_PART_LEFT]);
    const gx_use *input = gx_main_use(fusion, &left);
    if (!input)
        return;
    family group = {fusion, 1, {leader}, leader->sources.count + 1};
    const gx_units *others = &gx_loaded_unit(input->load)->consumers;
    for (size_t i = 0; i < others->count && group.count < MAX_SIBLINGS; i++)
        try_adopt(&group, others->items[i]);
    if (group.count > 1)
        merge(&group);
}

void gx_fusion_merge_siblings(gx_fusion *fusion) {
    for (size_t i = 0; i < fusion->units.count; i++)
        if (fusion->units.items[i]->product)
            flatten_roles(fusion, fusion->units.items[i]);
    for (size_t i = 0; i < fusion->units.count; i++)
        if (may_merge(fusion, fusion->units.items[i]))
            gather_siblings(fusion, fusion->units.items[i]);
}
