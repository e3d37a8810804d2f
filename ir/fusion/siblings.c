/* Gives each product its three loops, and merges the matmuls that multiply one left operand by
 * different weights, such as those for queries, keys and values. */
#include "ir/fusion/passes.h"

#include <string.h>

#define MAX_SIBLINGS 4
#define MAX_CANDIDATES 32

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
        if (role == GX_ROLE_ROW)
            product->row_digits = gx_axes_digits(fusion, axes, count);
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
    return product && !product->matmul.columns_owned && !product->matmul.real_terms &&
           !(product->operand_type == GX_I32 && fusion->policy->byte_panel_columns > 0) &&
           !unit->is_constant && gx_product_weights(fusion, unit) != GX_WEIGHTS_NONE &&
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
    if (!is_ready_by(unit, leader) || !may_merge(fusion, unit) ||
        !has_same_left(fusion, leader, unit))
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

/* Gives `second` the rows and the depth of `first`, and this column. */
static gx_rewrite onto_loops(gx_fusion *fusion, const gx_product *second, const gx_product *first,
                             const gx_dim *column) {
    const gx_dim **from = GX_NEW_ARRAY(fusion->arena, const gx_dim *, GX_MAX_PRIM_RANK + 2);
    const gx_dim **to = GX_NEW_ARRAY(fusion->arena, const gx_dim *, GX_MAX_PRIM_RANK + 2);
    from[0] = second->axes[GX_ROLE_COLUMN].index;
    to[0] = column;
    shared_loops(first, to + 1);
    return (gx_rewrite){shared_loops(second, from + 1) + 1, from, to};
}

/* Moves a member onto the leader's loops, with its columns from `start`. */
static void move_member(gx_fusion *fusion, gx_unit *unit, const gx_product *leader, gx_axis column,
                        const gx_dim *start) {
    gx_algebra *algebra = fusion->algebra;
    gx_axis own = unit->product->axes[GX_ROLE_COLUMN];
    const gx_dim *own_column = gx_dim_sub(algebra, column.index, start);
    const gx_rewrite rewrite = onto_loops(fusion, unit->product, leader, own_column);
    gx_unit_rewrite(fusion, unit, &rewrite);
    unit->product->matmul.columns_owned = gx_expr_index_within(algebra, own_column, own.extent);
}

static void merge(const family *group) {
    gx_fusion *fusion = group->fusion;
    gx_algebra *algebra = fusion->algebra;
    gx_unit *leader = group->members[0];
    const gx_dim *end = gx_dim_constant(algebra, 0);
    for (size_t i = 0; i < group->count; i++)
        end = gx_dim_add(algebra, end, group->members[i]->product->axes[GX_ROLE_COLUMN].extent);
    gx_axis column = gx_axis_new(algebra, end);
    const gx_expr *joined =
        gx_product_weights(fusion, leader) == GX_WEIGHTS_QUANTISED
            ? gx_tables_join(fusion, group->members, group->count, column, false)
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
        leader->product->matmul.may_round_left &= unit->product->matmul.may_round_left;
        if (unit != leader) {
            unit->parts[GX_PART_LEFT] = unit->parts[GX_PART_RIGHT] = NULL;
            unit->siblings.leader = leader;
            group->members[i - 1]->siblings.next = unit;
            gx_unit_absorb(fusion, leader, unit);
        }
    }
    leader->parts[GX_PART_RIGHT] = joined ? joined : right;
}

/* ---- Two matmuls that meet in one map, such as a gate and what it gates ---- */

static bool lies_like(const gx_unit *map, const gx_unit *member) {
    bool alike = map->prim.rank == member->prim.rank && gx_unit_is_optional(member) &&
                 member->consumers.count == 1 && member->consumers.items[0] == map;
    for (size_t i = 0; alike && i < map->prim.rank; i++)
        alike = map->prim.shape[i] == member->prim.shape[i];
    return alike;
}

/* The map that alone loads both members, and each only at its own element; or NULL. */
static gx_unit *find_meeting(const family *group) {
    gx_fusion *fusion = group->fusion;
    gx_unit *const *members = group->members;
    if (!fusion->policy->has_gated_matmul || group->count != 2 || members[0]->consumers.count != 1)
        return NULL;
    const gx_product *first = members[0]->product;
    const gx_product *second = members[1]->product;
    gx_axis column = first->axes[GX_ROLE_COLUMN];
    gx_unit *map = members[0]->consumers.items[0];
    if (map->prim.kind != GX_PRIM_MAP || map->in_place.state || !lies_like(map, members[0]) ||
        !lies_like(map, members[1]) || second->axes[GX_ROLE_COLUMN].extent != column.extent ||
        group->slots + map->sources.count > fusion->policy->max_slots)
        return NULL;
    const gx_rewrite rename = onto_loops(fusion, second, first, column.index);
    for (size_t i = 0; i < map->prim.rank; i++)
        if (gx_dim_rewrite(fusion->algebra, second->place[i], &rename) != first->place[i])
            return NULL;
    gx_survey survey = gx_survey_unit(fusion, map);
    for (size_t i = 0; i < survey.uses.count; i++) {
        gx_unit *source = gx_loaded_unit(survey.uses.items[i].load);
        if ((source == members[0] || source == members[1]) &&
            survey.uses.items[i].load != gx_unit_load(fusion, source, map->prim.index))
            return NULL;
    }
    bool is_plain = survey.folds.count == 0 && !survey.has_loops;
    return is_plain && survey.size <= GX_KERNEL_SIZE_LIMIT / 2 ? map : NULL;
}

/* The members' columns take turns, and the map becomes their matmul with both sums at hand. */
static void merge_in_pairs(const family *group, gx_unit *map) {
    gx_fusion *fusion = group->fusion;
    gx_algebra *algebra = fusion->algebra;
    gx_unit *const *members = group->members;
    gx_product *product = members[0]->product;
    const gx_dim *two = gx_dim_constant(algebra, 2);
    gx_axis column =
        gx_axis_new(algebra, gx_dim_mul(algebra, product->axes[GX_ROLE_COLUMN].extent, two));
    const gx_expr *is_even = gx_expr_index_less(algebra, gx_dim_mod(algebra, column.index, two),
                                                gx_dim_constant(algebra, 1));
    const gx_expr *joined = gx_product_weights(fusion, members[0]) == GX_WEIGHTS_QUANTISED
                                ? gx_tables_join(fusion, members, 2, column, true)
                                : NULL;
    for (size_t i = 2; i-- > 0;) {
        const gx_rewrite move = onto_loops(fusion, members[i]->product, product,
                                           gx_dim_div(algebra, column.index, two));
        gx_unit_rewrite(fusion, members[i], &move);
    }
    const gx_rewrite to_place = {map->prim.rank, map->prim.index, product->place};
    const gx_expr *body = gx_expr_rewrite(algebra, map->parts[GX_PART_BODY], &to_place);
    gx_dtype sum_type = gx_sum_type(product->operand_type);
    for (size_t i = 0; i < 2; i++) {
        const gx_expr *own = gx_expr_replace(fusion, members[i]->parts[GX_PART_BODY],
                                             gx_expr_argument(algebra, sum_type, 0),
                                             gx_expr_argument(algebra, sum_type, i));
        body = gx_expr_replace(fusion, body, gx_unit_load(fusion, members[i], product->place), own);
        members[i]->product->matmul.columns_owned = is_even;
        gx_unit_absorb(fusion, map, members[i]);
    }
    product->axes[GX_ROLE_COLUMN] = column;
    product->matmul.is_gated = true;
    map->prim.kind = GX_PRIM_MATMUL;
    map->product = product;
    map->parts[GX_PART_BODY] = body;
    map->parts[GX_PART_IS_NEEDED] = members[0]->parts[GX_PART_IS_NEEDED];
    map->parts[GX_PART_NEEDED_BATCHES] = members[0]->parts[GX_PART_NEEDED_BATCHES];
    map->parts[GX_PART_LEFT] = members[0]->parts[GX_PART_LEFT];
    map->parts[GX_PART_RIGHT] =
        joined ? joined
               : gx_expr_branch(algebra, is_even, members[0]->parts[GX_PART_RIGHT],
                                members[1]->parts[GX_PART_RIGHT]);
}

/* ---- One matmul whose columns are split into a gate and what it gates ---- */

/* The axis of the unit that is the product's column, or the rank. */
static size_t column_axis(const gx_unit *unit) {
    gx_axis column = unit->product->axes[GX_ROLE_COLUMN];
    size_t axis = 0;
    while (axis < unit->prim.rank &&
           (unit->product->place[axis] != column.index || unit->prim.shape[axis] != column.extent))
        axis++;
    return axis;
}

/* Whether `load` is at the map's own element but along `axis`, where only that axis moves it. */
static bool picks_columns(gx_fusion *fusion, const gx_unit *map, const gx_use *use, size_t axis) {
    const gx_expr *load = use->load;
    for (size_t i = 0; i < map->prim.rank; i++)
        if (i != axis && (load->coordinates[i] != map->prim.index[i] ||
                          load->prim->shape[i] != map->prim.shape[i]))
            return false;
    gx_survey survey = gx_survey_expr(fusion, load);
    return !use->is_guarded && !use->along && !survey.has_data && !survey.has_symbols &&
           gx_unit_axes_of_dim(fusion, map, load->coordinates[axis]) == 1U << axis;
}

/* A matmul of only the columns that `load` picks, which the map then loads in its place. */
static gx_unit *split_off(gx_fusion *fusion, gx_unit *map, const gx_expr *load, size_t axis) {
    gx_unit *whole = gx_loaded_unit(load);
    gx_unit *half = gx_unit_new(fusion, whole->prim.type, map->prim.rank, map->prim.shape);
    half->product = gx_arena_copy(fusion->arena, whole->product, 1, sizeof(gx_product));
    memcpy((void *)half->parts, (const void *)whole->parts, sizeof(half->parts));
    gx_axis column = gx_axis_new(fusion->algebra, map->prim.shape[axis]);
    const gx_dim *picked =
        gx_dim_at(fusion->algebra, load->coordinates[axis], map->prim.index[axis], column.index);
    gx_unit_rewrite(fusion, half, &(gx_rewrite){1, &whole->product->place[axis], &picked});
    half->product->axes[GX_ROLE_COLUMN] = column;
    half->product->place[axis] = column.index;
    GX_PUSH(fusion->arena, half->consumers, map);
    gx_unit_absorb(fusion, half, whole);
    map->parts[GX_PART_BODY] = gx_expr_replace(fusion, map->parts[GX_PART_BODY], load,
                                               gx_unit_load(fusion, half, map->prim.index));
    return half;
}

/* Chosen weights are not packed anew: each column of `map` reads the one that it stands for. */
static void read_pairs_in_place(gx_fusion *fusion, gx_unit *map, const gx_unit *whole,
                                const gx_dim *const *picked, size_t axis) {
    gx_algebra *algebra = fusion->algebra;
    const gx_dim *two = gx_dim_constant(algebra, 2);
    const gx_dim *column = map->product->axes[GX_ROLE_COLUMN].index;
    const gx_dim *own = gx_dim_add(algebra, picked[0],
                                   gx_dim_mul(algebra, gx_dim_sub(algebra, picked[1], picked[0]),
                                              gx_dim_mod(algebra, column, two)));
    own = gx_dim_at(algebra, own, map->prim.index[axis], gx_dim_div(algebra, column, two));
    map->parts[GX_PART_RIGHT] =
        gx_expr_at(algebra, whole->parts[GX_PART_RIGHT], whole->product->place[axis], own);
}

static bool try_gating_halves(gx_fusion *fusion, gx_unit *unit, bool is_chosen) {
    gx_unit *map = unit->consumers.count == 1 ? unit->consumers.items[0] : NULL;
    size_t axis = column_axis(unit);
    int64_t width = 0;
    if (!map || map->prim.kind != GX_PRIM_MAP || !gx_unit_is_optional(unit) ||
        axis == unit->prim.rank || map->prim.rank != unit->prim.rank ||
        !gx_dim_is_constant(map->prim.shape[axis], &width) || width % COLUMN_ALIGNMENT != 0 ||
        2 * width > unit->prim.shape[axis]->constant ||
        (!is_chosen && gx_product_weights(fusion, unit) != GX_WEIGHTS_PLAIN) ||
        gx_count_loads(fusion, map, unit) != 2)
        return false;
    const gx_expr *body = map->parts[GX_PART_BODY];
    gx_survey survey = gx_survey_unit(fusion, map);
    family halves = {.fusion = fusion, .slots = unit->sources.count + 1};
    const gx_dim *picked[2] = {0};
    for (size_t i = 0; i < survey.uses.count; i++) {
        const gx_use *use = &survey.uses.items[i];
        if (gx_loaded_unit(use->load) != unit || !picks_columns(fusion, map, use, axis))
            continue;
        picked[halves.count] = use->load->coordinates[axis];
        halves.members[halves.count++] = split_off(fusion, map, use->load, axis);
    }
    if (!find_meeting(&halves)) {
        map->parts[GX_PART_BODY] = body;
        return false;
    }
    merge_in_pairs(&halves, map);
    if (is_chosen)
        read_pairs_in_place(fusion, map, unit, picked, axis);
    unit->product->matmul.columns_owned = map->product->matmul.columns_owned;
    return true;
}

/* How many of `units`, which are in order, come no later than `unit`. */
static size_t count_up_to(const gx_units *units, const gx_unit *unit) {
    size_t low = 0;
    for (size_t high = units->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (units->items[middle]->position <= unit->position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void gather_siblings(gx_fusion *fusion, gx_unit *leader) {
    gx_survey left = gx_survey_expr(fusion, leader->parts[GX_PART_LEFT]);
    const gx_use *input = gx_main_use(fusion, &left);
    if (!input)
        return;
    family group = {fusion, 1, {leader}, leader->sources.count + 1};
    const gx_units *others = &gx_loaded_unit(input->load)->consumers;
    size_t first = count_up_to(others, leader);
    size_t end = others->count - first < MAX_CANDIDATES ? others->count : first + MAX_CANDIDATES;
    for (size_t i = first; i < end && group.count < MAX_SIBLINGS; i++)
        try_adopt(&group, others->items[i]);
    gx_unit *meeting = find_meeting(&group);
    if (meeting)
        merge_in_pairs(&group, meeting);
    else if (group.count > 1)
        merge(&group);
}

void gx_fusion_merge_siblings(gx_fusion *fusion) {
    for (size_t i = 0; i < fusion->units.count; i++)
        if (fusion->units.items[i]->product)
            flatten_roles(fusion, fusion->units.items[i]);
    size_t count = fusion->units.count;
    for (size_t i = 0; i < count; i++) {
        gx_unit *unit = fusion->units.items[i];
        if (unit->product && gx_product_chooses_weights(fusion, unit))
            try_gating_halves(fusion, unit, true);
        else if (may_merge(fusion, unit) && !try_gating_halves(fusion, unit, false))
            gather_siblings(fusion, unit);
    }
}
