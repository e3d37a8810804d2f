#include "backends/cpu/chains.h"

#include "backends/cpu/steps.h"

#include <math.h>

/* A node as one step of a chain. */
typedef struct operation {
    gx_cpu_step_kind kind; /* NONE if it cannot be one */
    size_t count;
    const gx_cpu_node *operands[4]; /* the first is the running value */
    size_t more_uses;               /* of that one, by the nodes that the step stands for */
} operation;

/* What the chain being made knows of a node. */
typedef struct note {
    size_t chain; /* the number of that chain; the rest is stale if it is another's */
    size_t uses;  /* by its members */
    size_t steps; /* that take it */
    bool is_member;
    bool has_term;
    uint8_t term;
    bool is_absorbed; /* by any chain */
} note;

typedef struct joiner {
    gx_arena *arena;
    note *notes;
    size_t chain;
    size_t members;
    size_t loose_ends; /* at least as many as there are inputs */
    gx_cpu_chained *made;
    GX_ARRAY(gx_cpu_step) steps;
    const gx_cpu_node *running;
} joiner;

/* ---- Recognising ---- */

static bool is_number(const gx_expr *expr, double number) {
    return expr->op == GX_EXPR_CONSTANT && expr->real == number;
}

static const gx_expr *operand_if(const gx_expr *expr, gx_expr_op op) {
    return expr && expr->op == op ? expr->operands[0] : NULL;
}

/* (x < 0 ? small : 1) / (small + 1), where small is exp(-|x|). */
static bool is_sigmoid(const gx_expr *quotient) {
    const gx_expr *top = quotient->operands[0];
    const gx_expr *test = operand_if(top, GX_EXPR_SELECT);
    const gx_expr *small = operand_if(quotient->operands[1], GX_EXPR_ADD);
    const gx_expr *x =
        operand_if(operand_if(operand_if(small, GX_EXPR_EXP), GX_EXPR_NEG), GX_EXPR_ABS);
    return x && x == operand_if(test, GX_EXPR_LESS) && is_number(test->operands[1], 0) &&
           top->operands[1] == small && is_number(top->operands[2], 1) &&
           is_number(quotient->operands[1]->operands[1], 1);
}

static bool has_int32_lanes(const gx_cpu_node *node) {
    return !gx_cpu_is_real(node->expr->type) && !gx_cpu_is_wide(node->expr->type);
}

/* Codes are dequantised as they are converted. */
static operation conversion_of(const gx_cpu_node *integer) {
    if (integer->expr->op == GX_EXPR_SUB && integer->expr->type == GX_I32 && integer->users == 1 &&
        integer->operands[0]->group == integer->group)
        return (operation){
            GX_CPU_STEP_FROM_DIFFERENCE, 2, {integer->operands[0], integer->operands[1]}};
    return (operation){GX_CPU_STEP_FROM_INTEGER, 1, {integer}};
}

/* A filter's tap is weight == 0 ? 0 : weight * value, so that it ignores an infinite value. */
static operation tap_of(const gx_cpu_node *choice) {
    const gx_cpu_node *test = choice->operands[0];
    const gx_cpu_node *zero = choice->operands[1];
    const gx_cpu_node *product = choice->operands[2];
    if (test->expr->op != GX_EXPR_EQUAL || !is_number(test->expr->operands[1], 0) ||
        !is_number(zero->expr, 0) || signbit(zero->expr->real) ||
        product->expr->op != GX_EXPR_MUL || product->users > 1)
        return (operation){0};
    const gx_cpu_node *weight = test->operands[0];
    size_t side = product->operands[0] == weight;
    if (product->operands[1 - side] != weight)
        return (operation){0};
    return (operation){GX_CPU_STEP_WEIGH, 2, {product->operands[side], weight}};
}

static operation operation_of(const gx_cpu_node *node) {
    static const gx_cpu_step_kind kinds[GX_CPU_OP_COUNT] = {
        [GX_EXPR_ADD] = GX_CPU_STEP_ADD,      [GX_EXPR_SUB] = GX_CPU_STEP_SUBTRACT,
        [GX_EXPR_MUL] = GX_CPU_STEP_MULTIPLY, [GX_EXPR_DIV] = GX_CPU_STEP_DIVIDE,
        [GX_EXPR_MIN] = GX_CPU_STEP_MIN,      [GX_EXPR_MAX] = GX_CPU_STEP_MAX,
        [GX_EXPR_NEG] = GX_CPU_STEP_NEGATE,   [GX_EXPR_ABS] = GX_CPU_STEP_ABS,
        [GX_EXPR_SQRT] = GX_CPU_STEP_SQRT,    [GX_EXPR_FLOOR] = GX_CPU_STEP_FLOOR,
        [GX_EXPR_ROUND] = GX_CPU_STEP_ROUND,  [GX_EXPR_EXP] = GX_CPU_STEP_EXP,
        [GX_EXPR_TANH] = GX_CPU_STEP_TANH,    [GX_EXPR_ERF] = GX_CPU_STEP_ERF};
    const gx_expr *expr = node->expr;
    const gx_cpu_node *const *own = node->operands;
    if (!expr || expr->type != GX_F32 || expr->op >= GX_CPU_OP_COUNT)
        return (operation){0};
    if (expr->op == GX_EXPR_CAST && has_int32_lanes(own[0]))
        return conversion_of(own[0]);
    if (expr->op == GX_EXPR_DIV && is_sigmoid(expr))
        return (operation){GX_CPU_STEP_SIGMOID, 1, {own[0]->operands[0]->operands[0]}, 1};
    for (size_t i = 0; expr->op == GX_EXPR_MUL && i < 2; i++)
        if (own[i]->expr->op == GX_EXPR_DIV && own[i]->users == 1 && is_sigmoid(own[i]->expr) &&
            own[i]->operands[0]->operands[0]->operands[0] == own[1 - i])
            return (operation){GX_CPU_STEP_SILU, 1, {own[1 - i]}, 2};
    if (expr->op == GX_EXPR_SELECT && own[0]->expr->op == GX_EXPR_LESS &&
        own[0]->operands[0]->expr->type == GX_F32 && own[0]->group == node->group)
        return (operation){GX_CPU_STEP_KEEP_IF_LESS,
                           4,
                           {own[1], own[2], own[0]->operands[0], own[0]->operands[1]}};
    if (expr->op == GX_EXPR_SELECT)
        return tap_of(node);
    return (operation){kinds[expr->op], own[1] ? 2 : 1, {own[0], own[1]}};
}

static note *note_of(const joiner *join, const gx_cpu_node *node) {
    note *own = &join->notes[node->id];
    if (own->chain != join->chain)
        *own = (note){join->chain, .is_absorbed = own->is_absorbed};
    return own;
}

/* An operand joins if nothing else needs it, and it changes as often as its user does. */
static void take_in(joiner *join, const gx_cpu_node *node) {
    operation own = operation_of(node);
    note_of(join, node)->is_member = true;
    join->members++;
    join->loose_ends += own.count - 1;
    for (size_t i = 0; i < own.count; i++) {
        const gx_cpu_node *operand = own.operands[i];
        note *known = note_of(join, operand);
        operation next = operation_of(operand);
        known->uses += 1 + own.more_uses;
        known->steps++;
        if (next.kind != GX_CPU_STEP_NONE && !known->is_member && known->uses >= operand->users &&
            operand->group == node->group && join->members < GX_CPU_CHAIN_OPERATIONS &&
            join->loose_ends + next.count - 1 <= GX_CPU_CHAIN_INPUTS) {
            known->is_absorbed = true;
            take_in(join, operand);
        }
    }
}

/* ---- Writing the steps ---- */

static void compute(joiner *join, const gx_cpu_node *node);

static bool is_at_hand(const joiner *join, const gx_cpu_node *node) {
    return !note_of(join, node)->is_member || note_of(join, node)->has_term;
}

static void save(joiner *join, note *known) {
    known->has_term = true;
    known->term = (uint8_t)(GX_CPU_CHAIN_INPUTS + join->made->chain.saved_count++);
    GX_PUSH(join->arena, join->steps, ((gx_cpu_step){GX_CPU_STEP_SAVE, {known->term}}));
}

static uint8_t term_of(joiner *join, const gx_cpu_node *node) {
    note *known = note_of(join, node);
    if (!is_at_hand(join, node))
        compute(join, node);
    if (!is_at_hand(join, node))
        save(join, known);
    if (!known->has_term) {
        known->has_term = true;
        known->term = (uint8_t)join->made->chain.input_count++;
        join->made->inputs[known->term] = node;
    }
    return known->term;
}

/* Makes the running value the operand that would otherwise have to be saved. */
static operation arrange(const joiner *join, operation own) {
    const gx_cpu_node *left = own.operands[0];
    const gx_cpu_node *right = own.operands[1];
    bool prefers_right = is_at_hand(join, right)
                             ? right == join->running && is_at_hand(join, left)
                             : is_at_hand(join, left) || left->users > right->users;
    if (left->kind == GX_CPU_CONSTANT || (prefers_right && right->kind != GX_CPU_CONSTANT)) {
        own.operands[0] = right;
        own.operands[1] = left;
        if (own.kind == GX_CPU_STEP_SUBTRACT)
            own.kind = GX_CPU_STEP_SUBTRACT_FROM;
        else if (own.kind == GX_CPU_STEP_DIVIDE)
            own.kind = GX_CPU_STEP_DIVIDE_INTO;
    }
    return own;
}

static bool take_number(operation own, gx_cpu_step *step) {
    static const gx_cpu_step_kind kinds[GX_CPU_STEP_PLUS] = {
        [GX_CPU_STEP_ADD] = GX_CPU_STEP_PLUS,       [GX_CPU_STEP_SUBTRACT] = GX_CPU_STEP_PLUS,
        [GX_CPU_STEP_MULTIPLY] = GX_CPU_STEP_TIMES, [GX_CPU_STEP_DIVIDE] = GX_CPU_STEP_OVER,
        [GX_CPU_STEP_MIN] = GX_CPU_STEP_AT_MOST,    [GX_CPU_STEP_MAX] = GX_CPU_STEP_AT_LEAST};
    if (kinds[own.kind] == GX_CPU_STEP_NONE || own.operands[1]->kind != GX_CPU_CONSTANT)
        return false;
    float number = (float)own.operands[1]->expr->real;
    if (!isnan(number))
        *step = (gx_cpu_step){(uint8_t)kinds[own.kind],
                              .number = own.kind == GX_CPU_STEP_SUBTRACT ? -number : number};
    return !isnan(number);
}

static void compute(joiner *join, const gx_cpu_node *node) {
    if (node == join->running)
        return;
    gx_cpu_step step = {GX_CPU_STEP_LOAD};
    operation own = operation_of(node);
    if (own.kind == GX_CPU_STEP_NONE || is_at_hand(join, node)) {
        step.terms[0] = term_of(join, node);
    } else {
        bool can_swap = own.kind != GX_CPU_STEP_FROM_DIFFERENCE && own.kind != GX_CPU_STEP_WEIGH;
        own = own.count == 2 && can_swap ? arrange(join, own) : own;
        step.kind = (uint8_t)own.kind;
        own.count -= own.count == 2 && take_number(own, &step);
        for (size_t i = 1; i < own.count; i++)
            step.terms[i - 1] = term_of(join, own.operands[i]);
        compute(join, own.operands[0]);
    }
    GX_PUSH(join->arena, join->steps, step);
    join->running = node;
    if (!is_at_hand(join, node) && note_of(join, node)->steps > 1)
        save(join, note_of(join, node));
}

/* A node that is no operation gives a chain that copies it. */
static const gx_cpu_chained *make_chain(joiner *join, const gx_cpu_node *root) {
    *join = (joiner){join->arena, join->notes, join->chain + 1, .loose_ends = 1,
                     .made = GX_NEW(join->arena, gx_cpu_chained)};
    if (operation_of(root).kind != GX_CPU_STEP_NONE)
        take_in(join, root);
    compute(join, root);
    join->made->chain.steps = join->steps.items;
    join->made->chain.step_count = gx_cpu_join_steps(join->steps.items, join->steps.count);
    return join->made;
}

/* ---- Finishes that need no chain ---- */

static bool is_addend(const gx_cpu_program *program, const gx_cpu_node *node) {
    return node->kind == GX_CPU_READ && node->expr->stored == GX_F32 &&
           !gx_cpu_reads_sums(program, node);
}

/* Takes a bound off a value, if it has one of this kind. */
static float take_bound(const gx_cpu_node **value, gx_expr_op op, float none) {
    const gx_cpu_node *bound = (*value)->operands[1];
    if ((*value)->expr->op != op || bound->kind != GX_CPU_CONSTANT || isnan(bound->expr->real))
        return none;
    *value = (*value)->operands[0];
    return (float)bound->expr->real;
}

static bool find_simple_finish(const gx_cpu_program *program, gx_cpu_store *store) {
    const gx_cpu_node *rest = store->value;
    store->most = take_bound(&rest, GX_EXPR_MIN, INFINITY);
    store->least = take_bound(&rest, GX_EXPR_MAX, -INFINITY);
    for (size_t i = GX_CPU_ADDENDS; i-- > 0 && rest->expr->op == GX_EXPR_ADD;) {
        size_t side = is_addend(program, rest->operands[1]);
        store->addends[i] = rest->operands[side];
        if (!is_addend(program, store->addends[i]))
            return false;
        rest = rest->operands[1 - side];
    }
    return gx_cpu_reads_sums(program, rest);
}

void gx_cpu_join_chains(gx_cpu_builder *build) {
    gx_cpu_program *program = build->program;
    joiner join = {build->arena, GX_NEW_ARRAY(build->arena, note, program->node_count + 1)};
    for (size_t i = build->values.count; i-- > 0;) {
        gx_cpu_node *node = build->values.items[i];
        gx_cpu_step_kind kind = operation_of(node).kind;
        bool moves =
            node->moves[GX_CPU_LANES] || (node->moves[GX_CPU_ROWS] && program->fills_tiles);
        if (kind == GX_CPU_STEP_NONE || !moves || join.notes[node->id].is_absorbed)
            continue;
        node->chained = make_chain(&join, node);
        if (join.members > 1 || kind == GX_CPU_STEP_SIGMOID || kind == GX_CPU_STEP_SILU ||
            kind == GX_CPU_STEP_KEEP_IF_LESS || kind == GX_CPU_STEP_FROM_DIFFERENCE)
            node->kind = GX_CPU_CHAIN;
    }
    for (size_t i = 0; (program->left.value || program->bytes) && i < program->stores.count; i++) {
        gx_cpu_store *store = &program->stores.items[i];
        if (store->stored != GX_F32)
            continue;
        store->finish =
            store->value->chained ? store->value->chained : make_chain(&join, store->value);
        store->is_simple = find_simple_finish(program, store);
    }
}
