#include "backends/cpu/nodes.h"

#include "backends/cpu/access.h"
#include "base/dtype.h"

/* The variable of every loop that has one turn at most; nothing depends on it. */
enum {
    IDLE_VARIABLE = GX_CPU_MEMORY + 1
};

/* Rooms are this much larger than they need be, so as not to share sets of the cache. */
enum {
    ROOM_SKEW = 320
};

static const gx_cpu_scope singly = {0};

/* ---- Bookkeeping ---- */

/* The same thing is another node for each way in which it moves. */
typedef struct key {
    const void *thing;
    const gx_dim *sides[2];
} key;

static key key_of(const void *thing, gx_cpu_scope scope) {
    return (key){thing, {scope.sides[0].index, scope.sides[1].index}};
}

static gx_cpu_scope scope_of_dim(gx_cpu_builder *build, const gx_dim *dim, gx_cpu_scope scope) {
    for (size_t side = 0; side < 2; side++)
        if (scope.sides[side].index && !gx_dim_uses(build->algebra, dim, scope.sides[side].index))
            scope.sides[side] = (gx_axis){0};
    return scope;
}

static gx_cpu_scope scope_of_expr(gx_cpu_builder *build, const gx_expr *expr, gx_cpu_scope scope) {
    for (size_t side = 0; side < 2; side++)
        if (scope.sides[side].index && !gx_expr_uses(build->algebra, expr, scope.sides[side].index))
            scope.sides[side] = (gx_axis){0};
    return scope;
}

static uint64_t bit_of(size_t variable) {
    return UINT64_C(1) << variable;
}

static gx_cpu_node *new_node(gx_cpu_builder *build, gx_cpu_node_kind kind, gx_cpu_scope scope) {
    gx_cpu_node *node = GX_NEW(build->arena, gx_cpu_node);
    node->kind = kind;
    node->id = build->program->node_count++;
    for (size_t side = 0; side < 2; side++)
        node->moves[side] = scope.sides[side].index != NULL;
    return node;
}

static void give_room(gx_cpu_builder *build, gx_cpu_node *node, size_t lane_bytes) {
    bool is_large = node->moves[0] || node->moves[1] || node->kind >= GX_CPU_FOLD_ALONE;
    node->room = build->program->room_bytes;
    build->program->room_bytes +=
        is_large ? GX_CPU_TILE * lane_bytes + ROOM_SKEW : GX_CPU_VECTOR * lane_bytes;
}

/* Finds what a node with all its operands depends on, but for the variables that it sets itself. */
static gx_cpu_node *finish(gx_cpu_builder *build, gx_cpu_node *node, uint64_t bound) {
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

static gx_cpu_node *finish_index(gx_cpu_builder *build, gx_cpu_node *node) {
    if (node->moves[0] || node->moves[1])
        give_room(build, node, sizeof(int64_t));
    return finish(build, node, 0);
}

static gx_cpu_node *recall(const gx_cpu_builder *build, key name) {
    return gx_table_get(&build->known, &name, sizeof(name));
}

static gx_cpu_node *remember(gx_cpu_builder *build, key name, gx_cpu_node *node) {
    gx_table_put(&build->known, build->arena, &name, sizeof(name), node);
    return node;
}

/* ---- Indices ---- */

static gx_cpu_node *new_atom(gx_cpu_builder *build, const gx_atom *atom, gx_cpu_scope scope) {
    static const gx_cpu_node_kind kinds[] = {
        [GX_ATOM_SYMBOL] = GX_CPU_SYMBOL,  [GX_ATOM_AXIS] = GX_CPU_VARIABLE,
        [GX_ATOM_DATA] = GX_CPU_FROM_DATA, [GX_ATOM_DIV] = GX_CPU_QUOTIENT,
        [GX_ATOM_MOD] = GX_CPU_REMAINDER,  [GX_ATOM_MIN] = GX_CPU_LEAST,
        [GX_ATOM_MAX] = GX_CPU_GREATEST};
    gx_cpu_node *node = new_node(build, kinds[atom->kind], scope);
    if (atom->kind == GX_ATOM_AXIS) {
        node->variable = (IDLE_VARIABLE + ++build->variable_count) % GX_CPU_MOST_VARIABLES;
        node->variables = bit_of(node->variable);
        return finish(build, node, 0);
    }
    if (atom->kind == GX_ATOM_SYMBOL) {
        node->constant = (int64_t)atom->symbol;
    } else if (atom->kind == GX_ATOM_DATA) {
        node->operands[0] = gx_cpu_value_node(build, atom->data, scope);
    } else {
        node->operands[0] = gx_cpu_index_node(build, atom->left, scope);
        node->operands[1] = gx_cpu_index_node(build, atom->right, scope);
    }
    return finish_index(build, node);
}

static const gx_cpu_node *atom_node(gx_cpu_builder *build, const gx_atom *atom,
                                    gx_cpu_scope scope) {
    scope = scope_of_dim(build, gx_atom_dim(atom), scope);
    const gx_cpu_node *known = recall(build, key_of(atom, scope));
    return known ? known : remember(build, key_of(atom, scope), new_atom(build, atom, scope));
}

static size_t variable_of(gx_cpu_builder *build, gx_axis axis, gx_cpu_way way) {
    gx_cpu_scope scope = singly;
    if (!axis.index || axis.index->term_count == 0)
        return IDLE_VARIABLE;
    if (way != GX_CPU_SINGLY)
        scope.sides[way] = axis;
    return atom_node(build, axis.index->terms[0].factors[0], scope)->variable;
}

gx_cpu_axis gx_cpu_axis_of(gx_cpu_builder *build, gx_axis axis) {
    gx_cpu_axis result = {0};
    for (gx_cpu_way way = GX_CPU_LANES; way <= GX_CPU_SINGLY; way++)
        result.variables[way] = variable_of(build, axis, way);
    if (axis.extent)
        result.extent = gx_cpu_index_node(build, axis.extent, singly);
    return result;
}

static void move_with(gx_cpu_node *node, const gx_cpu_node *operand) {
    for (size_t side = 0; side < 2; side++)
        node->moves[side] |= operand->moves[side];
}

static gx_cpu_term term_of(gx_cpu_builder *build, const gx_term *term, gx_cpu_scope scope) {
    const gx_cpu_node *so_far = atom_node(build, term->factors[0], scope);
    for (size_t i = 1; i < term->factor_count; i++) {
        gx_cpu_node *product = new_node(build, GX_CPU_PRODUCT, singly);
        product->operands[0] = so_far;
        product->operands[1] = atom_node(build, term->factors[i], scope);
        move_with(product, so_far);
        move_with(product, product->operands[1]);
        so_far = finish_index(build, product);
    }
    return (gx_cpu_term){term->coefficient, so_far};
}

const gx_cpu_node *gx_cpu_index_node(gx_cpu_builder *build, const gx_dim *dim, gx_cpu_scope scope) {
    if (dim->constant == 0 && dim->term_count == 1 && dim->terms[0].coefficient == 1 &&
        dim->terms[0].factor_count == 1)
        return atom_node(build, dim->terms[0].factors[0], scope);
    scope = scope_of_dim(build, dim, scope);
    gx_cpu_node *sum = recall(build, key_of(dim, scope));
    if (sum)
        return sum;
    sum = new_node(build, GX_CPU_SUM, scope);
    sum->constant = dim->constant;
    sum->terms.count = dim->term_count;
    sum->terms.items = GX_NEW_ARRAY(build->arena, gx_cpu_term, dim->term_count);
    for (size_t i = 0; i < dim->term_count; i++)
        sum->terms.items[i] = term_of(build, &dim->terms[i], scope);
    return remember(build, key_of(dim, scope), finish_index(build, sum));
}

/* ---- Values ---- */

static gx_cpu_node_kind fold_kind(gx_algebra *algebra, const gx_expr *fold, gx_cpu_scope scope) {
    gx_axis lanes = scope.sides[GX_CPU_LANES];
    const gx_dim *rows = scope.sides[GX_CPU_ROWS].index;
    const gx_expr *operand = fold->operands[0];
    if (!lanes.index)
        return GX_CPU_FOLD_ALONE;
    if (gx_dim_uses(algebra, fold->axis.extent, lanes.index) ||
        (rows && gx_dim_uses(algebra, fold->axis.extent, rows)))
        return GX_CPU_FOLD_EACH;
    bool steps_together = gx_cpu_is_short(fold->axis.extent) ||
                          gx_cpu_runs_well(algebra, operand, lanes, fold->axis.index) ||
                          !gx_cpu_runs_well(algebra, operand, fold->axis, NULL);
    return steps_together ? GX_CPU_FOLD_ACROSS : GX_CPU_FOLD_EACH;
}

/* Notes the axes that a fold of each lane loops over, and returns the variables that it sets. */
static uint64_t take_outer_axes(gx_cpu_builder *build, gx_cpu_node *node, gx_cpu_scope scope) {
    gx_cpu_axis *outer = GX_NEW_ARRAY(build->arena, gx_cpu_axis, 2);
    node->outer = outer;
    for (size_t side = 0; side < 2; side++) {
        outer[side] = gx_cpu_axis_of(build, scope.sides[side]);
        if (node->moves[side])
            node->variables |= bit_of(outer[side].variables[side]);
    }
    return bit_of(outer[GX_CPU_LANES].variables[GX_CPU_ROWS]) |
           bit_of(outer[GX_CPU_ROWS].variables[GX_CPU_SINGLY]);
}

/* Copies of one fold may share a loop variable, so each gets a fresh one here. Its room is followed
 * by a spare one of doubles. */
static gx_cpu_node *new_fold(gx_cpu_builder *build, const gx_expr *fold, gx_cpu_scope scope) {
    gx_cpu_node *node = new_node(build, fold_kind(build->algebra, fold, scope), scope);
    gx_axis own = gx_axis_new(build->algebra, fold->axis.extent);
    const gx_expr *operand =
        gx_expr_at(build->algebra, fold->operands[0], fold->axis.index, own.index);
    bool is_across = node->kind == GX_CPU_FOLD_ACROSS;
    node->expr = fold;
    node->variable = variable_of(build, own, is_across ? GX_CPU_SINGLY : GX_CPU_LANES);
    node->operation =
        gx_cpu_prepare(build->path->loops, (gx_cpu_operation){fold->fold, fold->type, fold->type});
    give_room(build, node, gx_cpu_lane_bytes(fold->type) + sizeof(double));
    uint64_t bound = bit_of(node->variable);
    if (node->kind == GX_CPU_FOLD_EACH) {
        bound |= take_outer_axes(build, node, scope);
        scope.sides[GX_CPU_ROWS] = scope.sides[GX_CPU_LANES];
    }
    if (!is_across)
        scope.sides[GX_CPU_LANES] = own;
    if (fold->fold == GX_EXPR_ADD && fold->type == GX_F32 && operand->op == GX_EXPR_MUL) {
        node->operands[2] = gx_cpu_value_node(build, operand->operands[1], scope);
        operand = operand->operands[0];
    }
    node->operands[0] = gx_cpu_value_node(build, operand, scope);
    node->operands[1] = gx_cpu_index_node(build, own.extent, scope);
    if (own.extent->is_size)
        GX_PUSH(build->arena, build->program->fold_extents, node->operands[1]);
    return finish(build, node, bound);
}

static gx_cpu_node_kind value_kind(gx_expr_op op) {
    switch (op) {
    case GX_EXPR_CONSTANT:
        return GX_CPU_CONSTANT;
    case GX_EXPR_INDEX:
        return GX_CPU_INDEX;
    case GX_EXPR_NOT_NEGATIVE:
        return GX_CPU_SIGN;
    case GX_EXPR_READ:
        return GX_CPU_READ;
    case GX_EXPR_FAULT:
        return GX_CPU_FAULT;
    case GX_EXPR_SELECT:
    case GX_EXPR_BRANCH:
        return GX_CPU_CHOICE;
    default:
        return GX_CPU_OPERATION;
    }
}

static gx_cpu_node *new_value(gx_cpu_builder *build, const gx_expr *expr, gx_cpu_scope scope) {
    const gx_kernel *kernel = build->program->kernel;
    gx_cpu_node *node = new_node(build, value_kind(expr->op), scope);
    node->expr = expr;
    give_room(build, node, gx_cpu_lane_bytes(expr->type));
    for (size_t i = 0; i < expr->operand_count; i++)
        node->operands[i] = gx_cpu_value_node(build, expr->operands[i], scope);
    if (node->kind == GX_CPU_INDEX || node->kind == GX_CPU_SIGN || node->kind == GX_CPU_READ)
        node->operands[0] = gx_cpu_index_node(build, expr->dim, scope);
    if (node->kind == GX_CPU_CONSTANT) /* the integer has a real's bits too */
        gx_cpu_set_lane(expr->type, &node->constant, 0, (gx_cpu_number){.integer = expr->integer});
    if (node->kind == GX_CPU_OPERATION || expr->op == GX_EXPR_SELECT)
        node->operation = gx_cpu_prepare(
            build->path->loops,
            (gx_cpu_operation){expr->op, expr->operands[expr->operand_count - 1]->type, expr->type,
                               expr->stored});
    if (node->kind == GX_CPU_READ &&
        (expr->slot == kernel->slot_count || kernel->slots[expr->slot].is_written))
        node->variables = bit_of(GX_CPU_MEMORY);
    GX_PUSH(build->arena, build->values, node);
    return finish(build, node, 0);
}

const gx_cpu_node *gx_cpu_value_node(gx_cpu_builder *build, const gx_expr *expr,
                                     gx_cpu_scope scope) {
    scope = scope_of_expr(build, expr, scope);
    gx_cpu_node *node = recall(build, key_of(expr, scope));
    if (!node)
        node = remember(build, key_of(expr, scope),
                        (expr->op == GX_EXPR_REDUCE ? new_fold : new_value)(build, expr, scope));
    node->users++;
    return node;
}
