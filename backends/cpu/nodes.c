#include "backends/cpu/nodes.h"

#include "base/dtype.h"

/* ---- Which way to run ---- */

bool gx_cpu_is_short(const gx_dim *extent) {
    return gx_dim_is_constant(extent, NULL) && extent->constant < GX_CPU_SHORT_RUN;
}

/* Whether `dim` goes up by one with the variable `index`, for long at a time. */
static bool counts_with(const gx_dim *dim, const gx_dim *index) {
    for (size_t i = 0; i < dim->term_count; i++) {
        const gx_atom *atom = dim->terms[i].factors[0];
        if (dim->terms[i].coefficient != 1 || dim->terms[i].factor_count != 1)
            continue;
        if (atom == index->terms[0].factors[0] ||
            (atom->kind == GX_ATOM_MOD && !gx_cpu_is_short(atom->right) &&
             counts_with(atom->left, index)))
            return true;
    }
    return false;
}

typedef struct search {
    gx_algebra *algebra;
    const gx_dim *index;
    const gx_dim *other;
    bool is_found;
} search;

static void look_at_read(void *context, const gx_expr *expr) {
    search *look = context;
    if (expr->op == GX_EXPR_READ && counts_with(expr->dim, look->index) &&
        (!look->other || gx_dim_uses(look->algebra, expr->dim, look->other)))
        look->is_found = true;
}

bool gx_cpu_runs_well(gx_algebra *algebra, const gx_expr *expr, gx_axis axis, const gx_dim *other) {
    search look = {algebra, axis.index, other};
    if (!gx_cpu_is_short(axis.extent))
        gx_expr_visit(algebra, expr, look_at_read, &look);
    return look.is_found;
}

/* ---- Bookkeeping ---- */

/* The same thing is one node where it moves with the lanes, and another where it does not. */
typedef struct key {
    const void *thing;
    const void *lanes;
} key;

static size_t new_variable(gx_cpu_builder *build) {
    return ++build->variable_count % GX_CPU_MOST_VARIABLES;
}

static uint64_t bit_of(size_t variable) {
    return UINT64_C(1) << variable;
}

static gx_cpu_node *new_node(gx_cpu_builder *build, gx_cpu_node_kind kind) {
    gx_cpu_node *node = GX_NEW(build->arena, gx_cpu_node);
    node->kind = kind;
    node->id = build->program->node_count++;
    return node;
}

/* Finds what a node with all its operands depends on, but for the variables that it sets itself. */
static const gx_cpu_node *finish(gx_cpu_builder *build, gx_cpu_node *node, uint64_t bound) {
    gx_cpu_program *program = build->program;
    for (size_t i = 0; i < GX_COUNT(node->operands); i++)
        node->variables |= node->operands[i] ? node->operands[i]->variables & ~bound : 0;
    for (size_t i = 0; i < node->terms.count; i++)
        node->variables |= node->terms.items[i].node->variables;
    while (node->group < program->groups.count &&
           program->groups.items[node->group] != node->variables)
        node->group++;
    if (node->group == program->groups.count)
        GX_PUSH(build->arena, program->groups, node->variables);
    return node;
}

static const gx_cpu_node *recall(const gx_cpu_builder *build, key name) {
    return gx_table_get(&build->known, &name, sizeof(name));
}

static const gx_cpu_node *remember(gx_cpu_builder *build, key name, const gx_cpu_node *node) {
    gx_table_put(&build->known, build->arena, &name, sizeof(name), (void *)node);
    return node;
}

/* ---- Indices ---- */

static const gx_cpu_node *variable_node(gx_cpu_builder *build, const gx_atom *atom,
                                        bool has_lanes) {
    key name = {atom, has_lanes ? atom : NULL};
    if (recall(build, name))
        return recall(build, name);
    gx_cpu_node *node = new_node(build, GX_CPU_VARIABLE);
    node->variable = new_variable(build);
    node->variables = bit_of(node->variable);
    node->constant = has_lanes;
    return remember(build, name, finish(build, node, 0));
}

static const gx_atom *atom_of(const gx_dim *index) {
    return index && index->term_count > 0 ? index->terms[0].factors[0] : NULL;
}

static size_t variable_of(gx_cpu_builder *build, gx_axis axis, bool has_lanes) {
    const gx_atom *atom = atom_of(axis.index);
    return atom ? variable_node(build, atom, has_lanes)->variable : new_variable(build);
}

gx_cpu_axis gx_cpu_axis_of(gx_cpu_builder *build, gx_axis axis) {
    gx_cpu_axis result = {variable_of(build, axis, true)};
    result.scalar = variable_of(build, axis, false);
    result.extent = gx_cpu_index_node(build, axis.extent, (gx_axis){0});
    return result;
}

static bool atom_moves(const gx_cpu_builder *build, const gx_atom *atom, gx_axis lanes) {
    if (!atom_of(lanes.index) || atom->kind == GX_ATOM_SYMBOL || atom->kind == GX_ATOM_AXIS)
        return atom == atom_of(lanes.index);
    if (atom->kind == GX_ATOM_DATA)
        return gx_expr_uses(build->algebra, atom->data, lanes.index);
    return gx_dim_uses(build->algebra, atom->left, lanes.index) ||
           gx_dim_uses(build->algebra, atom->right, lanes.index);
}

static const gx_cpu_node *atom_node(gx_cpu_builder *build, const gx_atom *atom, gx_axis lanes) {
    static const gx_cpu_node_kind kinds[] = {
        [GX_ATOM_SYMBOL] = GX_CPU_SYMBOL, [GX_ATOM_DATA] = GX_CPU_FROM_DATA,
        [GX_ATOM_DIV] = GX_CPU_QUOTIENT,  [GX_ATOM_MOD] = GX_CPU_REMAINDER,
        [GX_ATOM_MIN] = GX_CPU_LEAST,     [GX_ATOM_MAX] = GX_CPU_GREATEST};
    bool moves = atom_moves(build, atom, lanes);
    if (atom->kind == GX_ATOM_AXIS)
        return variable_node(build, atom, moves);
    key name = {atom, moves ? lanes.index : NULL};
    if (recall(build, name))
        return recall(build, name);
    gx_cpu_node *node = new_node(build, kinds[atom->kind]);
    if (atom->kind == GX_ATOM_SYMBOL) {
        node->constant = (int64_t)atom->symbol;
    } else if (atom->kind == GX_ATOM_DATA) {
        node->operands[0] = gx_cpu_value_node(build, atom->data, lanes);
    } else {
        node->operands[0] = gx_cpu_index_node(build, atom->left, lanes);
        node->operands[1] = gx_cpu_index_node(build, atom->right, lanes);
    }
    return remember(build, name, finish(build, node, 0));
}

static gx_cpu_term term_of(gx_cpu_builder *build, const gx_term *term, gx_axis lanes, bool *moves) {
    const gx_cpu_node *so_far = atom_node(build, term->factors[0], lanes);
    *moves = atom_moves(build, term->factors[0], lanes);
    for (size_t i = 1; i < term->factor_count; i++) {
        gx_cpu_node *product = new_node(build, GX_CPU_PRODUCT);
        product->operands[0] = so_far;
        product->operands[1] = atom_node(build, term->factors[i], lanes);
        so_far = finish(build, product, 0);
        *moves = *moves || atom_moves(build, term->factors[i], lanes);
    }
    return (gx_cpu_term){term->coefficient, so_far};
}

/* The terms that stay the same from run to run get a node of their own. */
static const gx_cpu_node *sum_node(gx_cpu_builder *build, const gx_dim *dim, gx_axis lanes) {
    gx_cpu_node *moving = new_node(build, GX_CPU_SUM);
    gx_cpu_node *fixed = new_node(build, GX_CPU_SUM);
    moving->constant = dim->constant;
    for (size_t i = 0; i < dim->term_count; i++) {
        bool moves = false;
        gx_cpu_term term = term_of(build, &dim->terms[i], lanes, &moves);
        gx_cpu_node *sum = moves || !lanes.index ? moving : fixed;
        GX_PUSH(build->arena, sum->terms, term);
    }
    if (fixed->terms.count > 0) {
        gx_cpu_term term = {1, finish(build, fixed, 0)};
        GX_PUSH(build->arena, moving->terms, term);
    }
    return finish(build, moving, 0);
}

const gx_cpu_node *gx_cpu_index_node(gx_cpu_builder *build, const gx_dim *dim, gx_axis lanes) {
    if (lanes.index && !gx_dim_uses(build->algebra, dim, lanes.index))
        lanes = (gx_axis){0};
    if (dim->constant == 0 && dim->term_count == 1 && dim->terms[0].coefficient == 1 &&
        dim->terms[0].factor_count == 1)
        return atom_node(build, dim->terms[0].factors[0], lanes);
    key name = {dim, lanes.index};
    return recall(build, name) ? recall(build, name)
                               : remember(build, name, sum_node(build, dim, lanes));
}

/* ---- Values ---- */

static gx_cpu_node *new_value(gx_cpu_builder *build, gx_cpu_node_kind kind, const gx_expr *expr) {
    gx_cpu_node *node = new_node(build, kind);
    size_t lane_bytes = expr->type == GX_F32 ? sizeof(float) : sizeof(int64_t);
    if (kind == GX_CPU_FOLD_ACROSS)
        lane_bytes += sizeof(double);
    node->expr = expr;
    node->lanes_offset = build->program->lanes_bytes;
    build->program->lanes_bytes += GX_CPU_LANES * lane_bytes;
    return node;
}

static gx_cpu_node_kind fold_kind(gx_algebra *algebra, const gx_expr *fold, gx_axis lanes) {
    if (!lanes.index)
        return GX_CPU_FOLD_ALONE;
    if (gx_dim_uses(algebra, fold->axis.extent, lanes.index))
        return GX_CPU_FOLD_EACH;
    bool steps_together = gx_cpu_is_short(fold->axis.extent) ||
                          gx_cpu_runs_well(algebra, fold->operands[0], lanes, fold->axis.index);
    return steps_together ? GX_CPU_FOLD_ACROSS : GX_CPU_FOLD_EACH;
}

/* Copies of one fold may share a loop variable, so each gets a fresh one here. */
static const gx_cpu_node *fold_node(gx_cpu_builder *build, const gx_expr *fold, gx_axis lanes) {
    gx_cpu_node *node = new_value(build, fold_kind(build->algebra, fold, lanes), fold);
    bool has_runs = node->kind != GX_CPU_FOLD_ACROSS;
    gx_axis own = gx_axis_new(build->algebra, fold->axis.extent);
    const gx_expr *operand =
        gx_expr_at(build->algebra, fold->operands[0], fold->axis.index, own.index);
    node->variable = variable_of(build, own, has_runs);
    node->operands[0] = gx_cpu_value_node(build, operand, has_runs ? own : lanes);
    node->operands[1] = gx_cpu_index_node(build, own.extent, (gx_axis){0});
    if (own.extent->is_size)
        GX_PUSH(build->arena, build->program->fold_extents, node->operands[1]);
    if (node->kind == GX_CPU_FOLD_ALONE)
        return finish(build, node, bit_of(node->variable));
    node->outer_lanes = variable_of(build, lanes, true);
    node->outer_scalar = variable_of(build, lanes, false);
    node->variables = bit_of(node->outer_lanes);
    return finish(build, node, bit_of(node->variable) | bit_of(node->outer_scalar));
}

static const gx_cpu_node *plain_node(gx_cpu_builder *build, const gx_expr *expr, gx_axis lanes) {
    const gx_kernel *kernel = build->program->kernel;
    gx_cpu_node *node = new_value(build, GX_CPU_VALUE, expr);
    for (size_t i = 0; i < expr->operand_count; i++)
        node->operands[i] = gx_cpu_value_node(build, expr->operands[i], lanes);
    if (expr->op == GX_EXPR_INDEX || expr->op == GX_EXPR_NOT_NEGATIVE || expr->op == GX_EXPR_READ)
        node->operands[0] = gx_cpu_index_node(build, expr->dim, lanes);
    if (expr->op == GX_EXPR_READ &&
        (expr->slot == kernel->slot_count || kernel->slots[expr->slot].is_written))
        node->variables = bit_of(GX_CPU_MEMORY);
    return finish(build, node, 0);
}

const gx_cpu_node *gx_cpu_value_node(gx_cpu_builder *build, const gx_expr *expr, gx_axis lanes) {
    if (lanes.index && !gx_expr_uses(build->algebra, expr, lanes.index))
        lanes = (gx_axis){0};
    key name = {expr, lanes.index};
    if (recall(build, name))
        return recall(build, name);
    return remember(build, name,
                    expr->op == GX_EXPR_REDUCE ? fold_node(build, expr, lanes)
                                               : plain_node(build, expr, lanes));
}
