/* Building scalar expressions, each of which exists once. */
#include "ir/algebra/internal.h"

#include <math.h>

gx_dtype gx_computing_type(gx_dtype type) {
    if (gx_dtype_is_float(type) && gx_dtype_bits(type) < 32)
        return GX_F32;
    if (gx_dtype_is_integer(type) && gx_dtype_bits(type) < 8)
        return gx_dtype_is_signed(type) ? GX_I8 : GX_U8;
    return type;
}

#define KEY_WORDS (8 + GX_MAX_PRIM_RANK)

static size_t make_key(const gx_expr *expr, uint64_t *key) {
    size_t count = 0;
    key[count++] = (uint64_t)expr->op | (uint64_t)expr->type << 16 | (uint64_t)expr->stored << 32;
    for (size_t i = 0; i < expr->operand_count; i++)
        key[count++] = expr->operands[i]->id;
    if (expr->dim)
        key[count++] = expr->dim->id;
    if (expr->op == GX_EXPR_CONSTANT) {
        key[count++] = (uint64_t)expr->integer;
    } else if (expr->op == GX_EXPR_READ || expr->op == GX_EXPR_ARGUMENT) {
        key[count++] = expr->slot;
    } else if (expr->op == GX_EXPR_FAULT) {
        key[count++] = (uintptr_t)expr->site;
    } else if (expr->op == GX_EXPR_REDUCE) {
        key[count++] = expr->fold;
        key[count++] = expr->axis.index->id;
    } else if (expr->op == GX_EXPR_LOAD) {
        key[count++] = (uintptr_t)expr->prim;
        for (size_t i = 0; i < expr->rank; i++)
            key[count++] = expr->coordinates[i]->id;
    }
    return count * sizeof(*key);
}

static gx_variables free_variables(gx_algebra *algebra, const gx_expr *expr) {
    gx_variables all = expr->dim ? gx_dim_inside(expr->dim)->variables : (gx_variables){0};
    for (size_t i = 0; i < expr->operand_count; i++)
        all = gx_variables_join(algebra, all, gx_expr_variables(expr->operands[i]));
    for (size_t i = 0; expr->op == GX_EXPR_LOAD && i < expr->rank; i++)
        all = gx_variables_join(algebra, all, gx_dim_inside(expr->coordinates[i])->variables);
    if (expr->op == GX_EXPR_REDUCE)
        all = gx_variables_join(algebra, gx_variables_without(algebra, all, expr->axis.index),
                                gx_dim_inside(expr->axis.extent)->variables);
    return all;
}

/* The one expression like `model`, which must have been zeroed before it was filled. */
static const gx_expr *intern(gx_algebra *algebra, const gx_expr *model) {
    uint64_t key[KEY_WORDS];
    size_t key_size = make_key(model, key);
    gx_expr_node *node = gx_table_get(&algebra->exprs, key, key_size);
    if (node)
        return &node->expr;
    node = GX_NEW(algebra->arena, gx_expr_node);
    node->expr = *model;
    node->expr.id = algebra->exprs.count;
    if (model->op == GX_EXPR_LOAD && model->rank > 0)
        node->expr.coordinates = gx_arena_copy(algebra->arena, model->coordinates, model->rank,
                                               sizeof(*model->coordinates));
    node->variables = free_variables(algebra, model);
    gx_table_put(&algebra->exprs, algebra->arena, key, key_size, node);
    return &node->expr;
}

/* ---- Leaves ---- */

const gx_expr *gx_expr_real(gx_algebra *algebra, gx_dtype type, double value) {
    type = gx_computing_type(type);
    if (!gx_dtype_is_float(type)) {
        int64_t element = 0;
        gx_element_set_real(type, &element, 0, value);
        return gx_expr_integer(algebra, type, gx_element_integer(type, &element, 0));
    }
    gx_expr model = {.op = GX_EXPR_CONSTANT, .type = type};
    model.real = type == GX_F32 ? (double)(float)value : value;
    return intern(algebra, &model);
}

static int64_t wrap(gx_dtype type, int64_t value) {
    size_t bits = gx_dtype_bits(type);
    if (type == GX_BOOL)
        return value != 0;
    if (bits == 0 || bits >= 64)
        return value;
    int64_t span = INT64_C(1) << bits;
    int64_t low_bits = gx_floor_mod(value, span);
    return gx_dtype_is_signed(type) && low_bits >= span / 2 ? low_bits - span : low_bits;
}

const gx_expr *gx_expr_integer(gx_algebra *algebra, gx_dtype type, int64_t value) {
    type = gx_computing_type(type);
    if (gx_dtype_is_float(type))
        return gx_expr_real(algebra, type, type == GX_F32 ? (double)(float)value : (double)value);
    gx_expr model = {.op = GX_EXPR_CONSTANT, .type = type};
    model.integer = wrap(type, value);
    return intern(algebra, &model);
}

const gx_expr *gx_expr_index(gx_algebra *algebra, gx_dtype type, const gx_dim *dim) {
    if (dim->term_count == 0)
        return gx_expr_integer(algebra, type, dim->constant);
    if (type == GX_BOOL)
        return gx_expr_cast(algebra, type, gx_expr_index(algebra, GX_I64, dim));
    const gx_expr model = {.op = GX_EXPR_INDEX, .type = gx_computing_type(type), .dim = dim};
    return intern(algebra, &model);
}

const gx_expr *gx_expr_argument(gx_algebra *algebra, gx_dtype type, size_t slot) {
    const gx_expr model = {.op = GX_EXPR_ARGUMENT, .type = gx_computing_type(type), .slot = slot};
    return intern(algebra, &model);
}

const gx_expr *gx_expr_read(gx_algebra *algebra, gx_dtype stored, size_t slot,
                            const gx_dim *offset) {
    const gx_expr model = {.op = GX_EXPR_READ,
                           .type = gx_computing_type(stored),
                           .dim = offset,
                           .stored = stored,
                           .slot = slot};
    return intern(algebra, &model);
}

const gx_expr *gx_expr_fault(gx_algebra *algebra, gx_dtype type, const gx_fault_site *site,
                             const gx_expr *value) {
    const gx_expr model = {.op = GX_EXPR_FAULT,
                           .type = gx_computing_type(type),
                           .operand_count = 1,
                           .operands = {gx_expr_cast(algebra, GX_I64, value)},
                           .site = site};
    return intern(algebra, &model);
}

const gx_expr *gx_expr_load_as(gx_algebra *algebra, gx_dtype type, gx_prim *prim, size_t rank,
                               const gx_dim *const *coordinates) {
    gx_expr model = {.op = GX_EXPR_LOAD, .type = type};
    model.prim = prim;
    model.rank = rank;
    model.coordinates = rank > 0 ? coordinates : NULL;
    return intern(algebra, &model);
}

/* ---- Conditions on indices ---- */

/* Divides out what the terms share, so that neighbouring elements get the same condition. */
static const gx_dim *in_lowest_terms(gx_algebra *algebra, const gx_dim *dim) {
    int64_t common = 0;
    for (size_t i = 0; i < dim->term_count; i++)
        common = gx_gcd(common, dim->terms[i].coefficient);
    return common > 1 ? gx_dim_div(algebra, dim, gx_dim_constant(algebra, common)) : dim;
}

const gx_expr *gx_expr_not_negative(gx_algebra *algebra, const gx_dim *dim) {
    dim = in_lowest_terms(algebra, dim);
    if (gx_dim_never_negative(algebra, dim))
        return gx_expr_integer(algebra, GX_BOOL, true);
    if (gx_dim_surely_below(algebra, dim, gx_dim_constant(algebra, 0), 1))
        return gx_expr_integer(algebra, GX_BOOL, false);
    const gx_expr model = {.op = GX_EXPR_NOT_NEGATIVE, .type = GX_BOOL, .dim = dim};
    return intern(algebra, &model);
}

const gx_expr *gx_expr_index_less(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    if (gx_dim_surely_below(algebra, left, right, 1))
        return gx_expr_integer(algebra, GX_BOOL, true);
    if (gx_dim_surely_below(algebra, right, left, 0))
        return gx_expr_integer(algebra, GX_BOOL, false);
    return gx_expr_not_negative(algebra,
                                gx_dim_sub(algebra, gx_dim_affine(algebra, right, 1, -1), left));
}

const gx_expr *gx_expr_index_within(gx_algebra *algebra, const gx_dim *index,
                                    const gx_dim *extent) {
    if (gx_dim_is(extent, 0))
        return gx_expr_integer(algebra, GX_BOOL, false);
    const gx_expr *from_start = gx_expr_not_negative(algebra, index);
    const gx_expr *before_end = gx_expr_index_less(algebra, index, extent);
    return gx_expr_binary(algebra, GX_EXPR_AND, from_start, before_end);
}

/* ---- Operations ---- */

static const gx_expr *of_one(gx_algebra *algebra, gx_expr_op op, gx_dtype type,
                             const gx_expr *operand) {
    const gx_expr model = {.op = op, .type = type, .operand_count = 1, .operands = {operand}};
    return intern(algebra, &model);
}

const gx_expr *gx_expr_unary(gx_algebra *algebra, gx_expr_op op, const gx_expr *operand) {
    const gx_expr *simpler = gx_simplify_unary(algebra, op, operand);
    if (simpler)
        return simpler;
    return of_one(algebra, op, op == GX_EXPR_IS_NAN ? GX_BOOL : operand->type, operand);
}

const gx_expr *gx_expr_binary(gx_algebra *algebra, gx_expr_op op, const gx_expr *left,
                              const gx_expr *right) {
    const gx_expr *simpler = gx_simplify_binary(algebra, op, left, right);
    if (simpler)
        return simpler;
    bool compares = op == GX_EXPR_EQUAL || op == GX_EXPR_LESS || op == GX_EXPR_LESS_EQUAL;
    const gx_expr model = {.op = op,
                           .type = compares ? GX_BOOL : left->type,
                           .operand_count = 2,
                           .operands = {left, right}};
    return intern(algebra, &model);
}

const gx_expr *gx_expr_multiply_add(gx_algebra *algebra, const gx_expr *left, const gx_expr *right,
                                    const gx_expr *addend) {
    const gx_expr model = {.op = GX_EXPR_MULTIPLY_ADD,
                           .type = addend->type,
                           .operand_count = 3,
                           .operands = {left, right, addend}};
    return intern(algebra, &model);
}

static const gx_expr *choice(gx_algebra *algebra, gx_expr_op op, const gx_expr *condition,
                             const gx_expr *then, const gx_expr *otherwise) {
    if (condition->op == GX_EXPR_CONSTANT)
        return condition->integer ? then : otherwise;
    if (then == otherwise)
        return then;
    const gx_expr model = {
        .op = op, .type = then->type, .operand_count = 3, .operands = {condition, then, otherwise}};
    return intern(algebra, &model);
}

const gx_expr *gx_expr_select(gx_algebra *algebra, const gx_expr *condition, const gx_expr *then,
                              const gx_expr *otherwise) {
    return choice(algebra, GX_EXPR_SELECT, condition, then, otherwise);
}

const gx_expr *gx_expr_branch(gx_algebra *algebra, const gx_expr *condition, const gx_expr *then,
                              const gx_expr *otherwise) {
    /* Masks within masks become one. A condition on plain indices is safe to compute anywhere. */
    if (then->op == GX_EXPR_BRANCH && then->operands[2] == otherwise &&
        gx_expr_is_index_condition(then->operands[0])) {
        condition = gx_expr_binary(algebra, GX_EXPR_AND, condition, then->operands[0]);
        then = then->operands[1];
    }
    return choice(algebra, GX_EXPR_BRANCH, condition, then, otherwise);
}

bool gx_expr_is_index_condition(const gx_expr *expr) {
    if (expr->op == GX_EXPR_AND)
        return gx_expr_is_index_condition(expr->operands[1]) &&
               gx_expr_is_index_condition(expr->operands[0]);
    return expr->op == GX_EXPR_NOT_NEGATIVE && !gx_dim_inside(expr->dim)->has_data;
}

const gx_expr *gx_expr_cast(gx_algebra *algebra, gx_dtype type, const gx_expr *operand) {
    type = gx_computing_type(type);
    const gx_expr *simpler = gx_simplify_cast(algebra, type, operand);
    return simpler ? simpler : of_one(algebra, GX_EXPR_CAST, type, operand);
}

const gx_expr *gx_expr_narrow(gx_algebra *algebra, gx_dtype type, const gx_expr *operand) {
    operand = gx_expr_cast(algebra, type, operand);
    const gx_expr *simpler = gx_simplify_narrow(algebra, type, operand);
    if (simpler)
        return simpler;
    const gx_expr model = {.op = GX_EXPR_NARROW,
                           .type = operand->type,
                           .operand_count = 1,
                           .operands = {operand},
                           .stored = type};
    return intern(algebra, &model);
}

const gx_expr *gx_expr_bitcast(gx_algebra *algebra, gx_dtype type, const gx_expr *operand) {
    type = gx_computing_type(type);
    return type == operand->type ? operand : of_one(algebra, GX_EXPR_BITCAST, type, operand);
}

const gx_expr *gx_expr_identity(gx_algebra *algebra, gx_expr_op fold, gx_dtype type) {
    type = gx_computing_type(type);
    if (fold != GX_EXPR_MIN && fold != GX_EXPR_MAX)
        return gx_expr_integer(algebra, type, fold == GX_EXPR_AND ? -1 : fold == GX_EXPR_MUL);
    if (gx_dtype_is_float(type))
        return gx_expr_real(algebra, type, fold == GX_EXPR_MIN ? INFINITY : -INFINITY);
    if (!gx_dtype_is_signed(type))
        return gx_expr_integer(algebra, type, fold == GX_EXPR_MIN ? -1 : 0);
    int64_t highest = INT64_MAX >> (64 - gx_dtype_bits(type));
    return gx_expr_integer(algebra, type, fold == GX_EXPR_MIN ? highest : -highest - 1);
}

const gx_expr *gx_expr_reduce(gx_algebra *algebra, gx_expr_op fold, gx_axis axis,
                              const gx_expr *operand) {
    if (gx_dim_is(axis.extent, 0))
        return gx_expr_identity(algebra, fold, operand->type);
    if (gx_dim_is(axis.extent, 1))
        return operand;
    gx_expr model = {
        .op = GX_EXPR_REDUCE, .type = operand->type, .operand_count = 1, .operands = {operand}};
    model.fold = fold;
    model.axis = axis;
    return intern(algebra, &model);
}
