#include "backends/cpu/nodes.h"

#include "backends/cpu/access.h"
#include "base/checked.h"
#include "base/dtype.h"

/* The variable of every loop that has one turn at most; nothing depends on it. */
enum {
    IDLE_VARIABLE = GX_CPU_MEMORY + 1
};

/* Rooms are this much larger than they need be, so as not to share sets of the cache. */
enum {
    ROOM_SKEW = 320
};

enum {
    MOST_COUNTED = 1024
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
    node->can_stray = node->kind != GX_CPU_FAULT && node->kind < GX_CPU_FOLD_ALONE &&
                      (node->variables & bit_of(GX_CPU_MEMORY)) == 0;
    node->reads = node->kind == GX_CPU_READ;
    for (size_t i = 0; i < GX_COUNT(node->operands) + node->terms.count; i++) {
        const gx_cpu_node *part = i < GX_COUNT(node->operands)
                                      ? node->operands[i]
                                      : node->terms.items[i - GX_COUNT(node->operands)].node;
        node->can_stray &= !part || part->can_stray;
        node->reads = gx_size_min(node->reads + (part ? part->reads : 0), MOST_COUNTED);
    }
    node->can_stray &= node->kind != GX_CPU_FROM_DATA;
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

static bool is_plain(const gx_term *term) {
    for (size_t i = 0; i < term->factor_count; i++)
        if (term->factors[i]->kind != GX_ATOM_AXIS && term->factors[i]->kind != GX_ATOM_SYMBOL)
            return false;
    return true;
}

static const gx_dim *dim_of_term(gx_algebra *algebra, const gx_term *term) {
    const gx_dim *dim = gx_dim_constant(algebra, term->coefficient);
    for (size_t i = 0; i < term->factor_count; i++)
        dim = gx_dim_mul(algebra, dim, gx_atom_dim(term->factors[i]));
    return dim;
}

/* An offset that may need tables is split, so that its lanes and its rows get one each. */
const gx_cpu_node *gx_cpu_offset_node(gx_cpu_builder *build, const gx_dim *dim,
                                      gx_cpu_scope scope) {
    gx_algebra *algebra = build->algebra;
    const gx_dim *lanes = scope.sides[GX_CPU_LANES].index;
    bool is_regular = true;
    for (size_t i = 0; i < dim->term_count; i++)
        is_regular &= is_plain(&dim->terms[i]);
    if (is_regular || !lanes)
        return gx_cpu_index_node(build, dim, scope);
    if (!build->program->fills_tiles) { /* only lanes that take turns, as after a channel shuffle */
        const gx_dim *period =
            gx_cpu_period(algebra, gx_expr_index(algebra, GX_I64, dim), scope.sides[GX_CPU_LANES]);
        if (!period || !gx_dim_is_constant(period, NULL) ||
            period->constant >= GX_CPU_LEAST_SEGMENT)
            return gx_cpu_index_node(build, dim, scope);
    }
    const gx_dim *parts[] = {gx_dim_constant(algebra, 0), gx_dim_constant(algebra, dim->constant)};
    for (size_t i = 0; i < dim->term_count; i++) {
        const gx_dim *term = dim_of_term(algebra, &dim->terms[i]);
        size_t part = !gx_dim_uses(algebra, term, lanes);
        parts[part] = gx_dim_add(algebra, parts[part], term);
    }
    gx_cpu_node *node = new_node(build, GX_CPU_OFFSET, scope_of_dim(build, dim, scope));
    for (size_t part = 0; part < GX_COUNT(parts); part++)
        node->operands[part] = gx_cpu_index_node(build, parts[part], scope);
    return finish(build, node, 0);
}

/* ---- Values ---- */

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

/* `operand` is the product of both factors at `own`, which the node's loop is. */
static uint64_t take_factors(gx_cpu_builder *build, gx_cpu_node *node, const gx_expr *operand,
                             gx_axis own, gx_cpu_scope scope) {
    gx_algebra *algebra = build->algebra;
    gx_axis lanes = scope.sides[GX_CPU_LANES];
    size_t left = gx_expr_uses(algebra, operand->operands[0], lanes.index);
    gx_cpu_scope inner = {{gx_axis_new(algebra, lanes.extent), gx_axis_new(algebra, own.extent)}};
    const gx_dim *from[] = {lanes.index, own.index};
    const gx_dim *to[] = {inner.sides[0].index, inner.sides[1].index};
    const gx_expr *right = gx_expr_rewrite(algebra, operand->operands[1 - left],
                                           &(gx_rewrite){GX_COUNT(from), from, to});
    gx_cpu_axis *axes = GX_NEW_ARRAY(build->arena, gx_cpu_axis, 2);
    uint64_t bound = 0;
    for (gx_cpu_way way = GX_CPU_LANES; way <= GX_CPU_ROWS; way++) {
        axes[way].variables[way] = variable_of(build, inner.sides[way], way);
        bound |= bit_of(axes[way].variables[way]);
    }
    node->outer = axes;
    node->constant = (int64_t)variable_of(build, lanes, GX_CPU_LANES);
    node->variables |= bit_of((size_t)node->constant);
    node->operands[0] = gx_cpu_value_node(build, operand->operands[left],
                                          (gx_cpu_scope){{own, scope.sides[GX_CPU_ROWS]}});
    node->operands[2] = gx_cpu_value_node(build, right, inner);
    build->has_products = true;
    return bound;
}

/* Copies of one fold may share a loop variable, so each gets a fresh one here. Its room is followed
 * by a spare one of doubles. */
static gx_cpu_node *new_fold(gx_cpu_builder *build, const gx_expr *fold, gx_cpu_scope scope) {
    gx_cpu_node_kind kind =
        gx_cpu_fold_kind(build->algebra, fold, scope.sides[GX_CPU_LANES], scope.sides[GX_CPU_ROWS]);
    if (kind > GX_CPU_FOLD_EACH && !build->program->fills_tiles)
        kind = kind == GX_CPU_FOLD_DOWN ? GX_CPU_FOLD_ACROSS : GX_CPU_FOLD_EACH;
    kind = build->whole_row.index ? GX_CPU_FOLD_SHARED : kind;
    gx_cpu_node *node = new_node(build, kind, scope);
    gx_axis own =
        build->whole_row.index ? build->whole_row : gx_axis_new(build->algebra, fold->axis.extent);
    const gx_expr *operand =
        gx_expr_at(build->algebra, fold->operands[0], fold->axis.index, own.index);
    gx_cpu_way way = kind == GX_CPU_FOLD_ACROSS ? GX_CPU_SINGLY
                     : kind == GX_CPU_FOLD_DOWN ? GX_CPU_ROWS
                                                : GX_CPU_LANES;
    size_t lane_bytes = gx_cpu_lane_bytes(fold->type);
    node->expr = fold;
    node->variable = variable_of(build, own, way);
    node->constant = way == GX_CPU_LANES ? gx_cpu_longest_run(build->algebra, operand, own) : 0;
    node->operation =
        gx_cpu_prepare(build->path->loops, (gx_cpu_operation){fold->fold, fold->type, fold->type});
    give_room(build, node, (kind == GX_CPU_FOLD_DOWN ? 2 : 1) * lane_bytes + sizeof(double));
    uint64_t bound = bit_of(node->variable);
    if (kind == GX_CPU_FOLD_EACH || kind == GX_CPU_FOLD_DOWN)
        bound |= take_outer_axes(build, node, scope);
    if (kind == GX_CPU_FOLD_PRODUCT) {
        bound |= take_factors(build, node, operand, own, scope);
    } else {
        if (kind == GX_CPU_FOLD_EACH)
            scope.sides[GX_CPU_ROWS] = scope.sides[GX_CPU_LANES];
        if (way != GX_CPU_SINGLY)
            scope.sides[way] = own;
        build->open_folds += way == GX_CPU_SINGLY;
        if (fold->fold == GX_EXPR_ADD && fold->type == GX_F32 && operand->op == GX_EXPR_MUL) {
            node->operands[2] = gx_cpu_value_node(build, operand->operands[1], scope);
            operand = operand->operands[0];
        }
        node->operands[0] = gx_cpu_value_node(build, operand, scope);
        build->open_folds -= way == GX_CPU_SINGLY;
    }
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

static void describe_read(gx_cpu_builder *build, gx_cpu_node *node, gx_cpu_scope scope) {
    const gx_kernel *kernel = build->program->kernel;
    size_t number = node->expr->slot;
    const gx_slot *slot = number < kernel->slot_count ? &kernel->slots[number] : NULL;
    node->operands[0] = gx_cpu_offset_node(build, node->expr->dim, scope);
    node->is_exposed =
        slot && (slot->buffer->role == GX_BUFFER_INPUT || slot->buffer->role == GX_BUFFER_OUTPUT);
    if (!slot || slot->is_written)
        node->variables = bit_of(GX_CPU_MEMORY);
}

static gx_cpu_node *new_value(gx_cpu_builder *build, const gx_expr *expr, gx_cpu_scope scope) {
    gx_cpu_node *node = new_node(build, value_kind(expr->op), scope);
    node->expr = expr;
    give_room(build, node, gx_cpu_lane_bytes(expr->type));
    for (size_t i = 0; i < expr->operand_count; i++)
        node->operands[i] = gx_cpu_value_node(build, expr->operands[i], scope);
    if (node->kind == GX_CPU_INDEX || node->kind == GX_CPU_SIGN)
        node->operands[0] = gx_cpu_index_node(build, expr->dim, scope);
    if (node->kind == GX_CPU_READ)
        describe_read(build, node, scope);
    if (node->kind == GX_CPU_CONSTANT) /* the integer has a real's bits too */
        gx_cpu_set_lane(expr->type, &node->constant, 0, (gx_cpu_number){.integer = expr->integer});
    node->is_by_index = expr->op == GX_EXPR_AND
                            ? node->operands[0]->is_by_index && node->operands[1]->is_by_index
                            : gx_expr_is_index_condition(expr);
    node->is_in_fold = build->open_folds > 0;
    gx_cpu_operation operation = {GX_EXPR_CAST, GX_I64, expr->type, expr->stored};
    if (node->kind == GX_CPU_OPERATION || node->kind == GX_CPU_CHOICE) {
        operation.op = node->kind == GX_CPU_CHOICE ? GX_EXPR_SELECT : expr->op;
        operation.from = expr->operands[expr->operand_count - 1]->type;
    }
    node->operation = gx_cpu_prepare(build->path->loops, operation);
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
