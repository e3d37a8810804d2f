/* Linear attention as one kernel, in place of all that its lowering spelt out. The outputs and the
 * last state are units that could each run alone, and share a kernel where both are wanted. */
#include "ir/fusion/builder.h"

void gx_import_delta_rule(gx_fusion *fusion, gx_unit *unit) {
    const gx_prim_delta_rule *rule = unit->prim.delta_rule;
    int64_t depth = 0;
    if (!gx_dim_is_constant(rule->depth.extent, &depth) || depth == 0 ||
        depth > fusion->policy->max_delta_rule_depth)
        return;
    unit->prim.kind = GX_PRIM_RECURRENCE;
    unit->parts[GX_PART_RULE_QUERY] = rule->query;
    unit->parts[GX_PART_RULE_KEY] = rule->key;
    unit->parts[GX_PART_RULE_VALUE] = rule->value;
    unit->parts[GX_PART_RULE_DECAY] = rule->decay;
    unit->parts[GX_PART_RULE_RATE] = rule->rate;
    unit->parts[GX_PART_RULE_PAST] = rule->past;
    unit->parts[GX_PART_BODY] = gx_expr_argument(fusion->algebra, GX_F32, 0);
}

static bool is_state(const gx_unit *unit) {
    return !unit->prim.delta_rule->query;
}

/* A lowering makes the state right after the outputs. */
static bool is_state_of(const gx_unit *state, const gx_unit *outputs) {
    return is_state(state) && !is_state(outputs) && state->prim.node == outputs->prim.node &&
           state->prim.id > outputs->prim.id && state->prim.id <= outputs->prim.id + 2 &&
           state->prim.delta_rule->head.extent == outputs->prim.delta_rule->head.extent;
}

void gx_fusion_join_delta_rules(gx_fusion *fusion) {
    gx_unit *previous = NULL;
    for (size_t i = 0; i < fusion->units.count; i++) {
        gx_unit *unit = fusion->units.items[i];
        if (!gx_unit_is_delta_rule(unit))
            continue;
        if (previous && is_state_of(unit, previous)) {
            for (gx_part part = GX_PART_RULE_QUERY; part <= GX_PART_RULE_PAST; part++)
                unit->parts[part] = NULL;
            unit->siblings.leader = previous;
            previous->siblings.next = unit;
            gx_unit_absorb(fusion, previous, unit);
        }
        previous = unit;
    }
}

/* Moves a unit onto the kernel's loops. */
static void place(gx_builder *build, gx_unit *unit) {
    gx_algebra *algebra = build->fusion->algebra;
    const gx_kernel *kernel = &build->kernel;
    const gx_prim_delta_rule *rule = unit->prim.delta_rule;
    const gx_dim *from[] = {rule->sample.index, rule->head.index, rule->token.index,
                            rule->depth.index, rule->column.index};
    const gx_dim *to[] = {NULL, NULL, kernel->row.index, kernel->delta_rule.depth.index,
                          kernel->column.index};
    gx_dim_unflatten(algebra, kernel->batch.index,
                     (const gx_dim *[]){rule->sample.extent, rule->head.extent}, 2, to);
    const gx_rewrite rewrite = {GX_COUNT(from), from, to};
    gx_unit_rewrite(build->fusion, unit, &rewrite);
    build->unit = unit;
    for (size_t i = 0; i < unit->prim.rank; i++)
        build->place[i] = gx_dim_rewrite(algebra, unit->prim.index[i], &rewrite);
}

static void add_store(gx_builder *build) {
    gx_unit *unit = build->unit;
    gx_store store = gx_build_store(build, unit, gx_unit_offset(build->fusion, unit, build->place),
                                    unit->parts[GX_PART_BODY]);
    *(is_state(unit) ? &build->kernel.delta_rule.state_stores : &build->kernel.stores) =
        gx_build_one_store(build, store);
}

void gx_emit_delta_rule(gx_emitter *schedule, gx_unit *leader) {
    gx_algebra *algebra = schedule->fusion->algebra;
    const gx_prim_delta_rule *given = leader->prim.delta_rule;
    gx_builder build = gx_build_begin(schedule, leader, GX_KERNEL_DELTA_RULE);
    gx_delta_rule *rule = &build.kernel.delta_rule;
    build.kernel.batch =
        gx_axis_new(algebra, gx_dim_mul(algebra, given->sample.extent, given->head.extent));
    build.kernel.row = gx_axis_new(algebra, given->token.extent);
    build.kernel.column = gx_axis_new(algebra, given->column.extent);
    *rule = (gx_delta_rule){.depth = gx_axis_new(algebra, given->depth.extent)};
    place(&build, leader);
    rule->key = gx_build_expr(&build, leader->parts[GX_PART_RULE_KEY]);
    rule->query = gx_build_expr(&build, leader->parts[GX_PART_RULE_QUERY]);
    rule->value = gx_build_expr(&build, leader->parts[GX_PART_RULE_VALUE]);
    rule->decay = gx_build_expr(&build, leader->parts[GX_PART_RULE_DECAY]);
    rule->rate = gx_build_expr(&build, leader->parts[GX_PART_RULE_RATE]);
    rule->past = gx_build_expr(&build, leader->parts[GX_PART_RULE_PAST]);
    add_store(&build);
    if (leader->siblings.next) {
        place(&build, leader->siblings.next);
        add_store(&build);
    }
    gx_build_finish(&build);
}
