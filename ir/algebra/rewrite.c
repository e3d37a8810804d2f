/* Walks over expressions and the indices inside them. Each shared part is met once. */
#include "ir/algebra/internal.h"

typedef struct rewriter {
    gx_algebra *algebra;
    const gx_rewrite *rewrite;
    gx_memo *done;
} rewriter;

static const gx_dim *rewrite_dim(const rewriter *walk, const gx_dim *dim);
static const gx_expr *rewrite_expr(const rewriter *walk, const gx_expr *expr);

static bool replaces_any(const gx_rewrite *rewrite, gx_variables variables) {
    for (size_t i = 0; i < rewrite->count; i++)
        if (rewrite->from[i] != rewrite->to[i] && gx_variables_have(variables, rewrite->from[i]))
            return true;
    return false;
}

static const gx_dim *rebuild_atom(const rewriter *walk, const gx_atom *atom) {
    gx_algebra *algebra = walk->algebra;
    const gx_dim *left = rewrite_dim(walk, atom->left);
    if (atom->kind == GX_ATOM_DATA)
        return gx_dim_from_data(algebra, rewrite_expr(walk, atom->data), left);
    const gx_dim *right = rewrite_dim(walk, atom->right);
    switch (atom->kind) {
    case GX_ATOM_DIV:
        return gx_dim_div(algebra, left, right);
    case GX_ATOM_MOD:
        return gx_dim_mod(algebra, left, right);
    case GX_ATOM_MIN:
        return gx_dim_min(algebra, left, right);
    default:
        return gx_dim_max(algebra, left, right);
    }
}

static bool may_change(const gx_rewrite *rewrite, gx_variables variables, bool has_data) {
    return (has_data && rewrite->replace) || replaces_any(rewrite, variables);
}

static const gx_dim *rewrite_atom(const rewriter *walk, const gx_atom *atom) {
    const gx_atom_node *node = gx_atom_inside(atom);
    if (!may_change(walk->rewrite, node->variables, node->has_data))
        return node->dim;
    for (size_t i = 0; atom->kind == GX_ATOM_AXIS && i < walk->rewrite->count; i++)
        if (walk->rewrite->from[i] == node->dim)
            return walk->rewrite->to[i];
    const gx_dim *result = gx_memo_get(walk->done, atom);
    if (!result) {
        result = rebuild_atom(walk, atom);
        gx_memo_put(walk->algebra, walk->done, atom, result);
    }
    return result;
}

static const gx_dim *rewrite_dim(const rewriter *walk, const gx_dim *dim) {
    gx_algebra *algebra = walk->algebra;
    if (!may_change(walk->rewrite, gx_dim_inside(dim)->variables, gx_dim_inside(dim)->has_data))
        return dim;
    size_t sum = gx_sum_begin(algebra);
    gx_sum_add_term(algebra, (gx_term){dim->constant, 0, NULL});
    for (size_t i = 0; i < dim->term_count; i++) {
        const gx_term *term = &dim->terms[i];
        const gx_dim *product = rewrite_atom(walk, term->factors[0]);
        for (size_t j = 1; j < term->factor_count; j++)
            product = gx_dim_mul(algebra, product, rewrite_atom(walk, term->factors[j]));
        gx_sum_add(algebra, product, term->coefficient);
    }
    return gx_dim_recombine(algebra, gx_sum_end(algebra, sum));
}

static const gx_expr *rebuild_load(const rewriter *walk, const gx_expr *load) {
    const gx_dim *coordinates[GX_MAX_PRIM_RANK];
    for (size_t i = 0; i < load->rank; i++)
        coordinates[i] = rewrite_dim(walk, load->coordinates[i]);
    return gx_expr_load_as(walk->algebra, load->type, load->prim, load->rank, coordinates);
}

/* An axis knows its extent, so a fold whose extent changes needs a new one. */
static const gx_expr *rebuild_reduce(const rewriter *walk, const gx_expr *reduce) {
    gx_algebra *algebra = walk->algebra;
    const gx_expr *operand = reduce->operands[0];
    gx_axis axis = reduce->axis;
    const gx_dim *extent = rewrite_dim(walk, axis.extent);
    if (extent != axis.extent) {
        axis = gx_axis_new(algebra, extent);
        operand = gx_expr_at(algebra, operand, reduce->axis.index, axis.index);
    }
    return gx_expr_reduce(algebra, reduce->fold, axis, rewrite_expr(walk, operand));
}

/* The operation of `expr`, which is no leaf and no fold, on other operands. */
static const gx_expr *with_operands(gx_algebra *algebra, const gx_expr *expr,
                                    const gx_expr *const *operands) {
    switch (expr->op) {
    case GX_EXPR_FAULT:
        return gx_expr_fault(algebra, expr->type, expr->site, operands[0]);
    case GX_EXPR_SELECT:
        return gx_expr_select(algebra, operands[0], operands[1], operands[2]);
    case GX_EXPR_BRANCH:
        return gx_expr_branch(algebra, operands[0], operands[1], operands[2]);
    case GX_EXPR_MULTIPLY_ADD:
        return gx_expr_multiply_add(algebra, operands[0], operands[1], operands[2]);
    case GX_EXPR_CAST:
        return gx_expr_cast(algebra, expr->type, operands[0]);
    case GX_EXPR_BITCAST:
        return gx_expr_bitcast(algebra, expr->type, operands[0]);
    case GX_EXPR_NARROW:
        return gx_expr_narrow(algebra, expr->stored, operands[0]);
    default:
        if (expr->operand_count == 1)
            return gx_expr_unary(algebra, expr->op, operands[0]);
        return gx_expr_binary(algebra, expr->op, operands[0], operands[1]);
    }
}

static const gx_expr *rebuild(const rewriter *walk, const gx_expr *expr) {
    gx_algebra *algebra = walk->algebra;
    switch (expr->op) {
    case GX_EXPR_CONSTANT:
    case GX_EXPR_ARGUMENT:
        return expr;
    case GX_EXPR_INDEX:
        return gx_expr_index(algebra, expr->type, rewrite_dim(walk, expr->dim));
    case GX_EXPR_NOT_NEGATIVE:
        return gx_expr_not_negative(algebra, rewrite_dim(walk, expr->dim));
    case GX_EXPR_READ:
        return gx_expr_read(algebra, expr->stored, expr->slot, rewrite_dim(walk, expr->dim));
    case GX_EXPR_LOAD:
        return rebuild_load(walk, expr);
    case GX_EXPR_REDUCE:
        return rebuild_reduce(walk, expr);
    default:
        break;
    }
    const gx_expr *operands[3] = {rewrite_expr(walk, expr->operands[0])};
    bool chooses = expr->op == GX_EXPR_SELECT || expr->op == GX_EXPR_BRANCH;
    if (chooses && operands[0]->op == GX_EXPR_CONSTANT)
        return rewrite_expr(walk, expr->operands[operands[0]->integer ? 1 : 2]);
    for (size_t i = 1; i < expr->operand_count; i++)
        operands[i] = rewrite_expr(walk, expr->operands[i]);
    return with_operands(algebra, expr, operands);
}

static const gx_expr *rewrite_expr(const rewriter *walk, const gx_expr *expr) {
    const gx_rewrite *rewrite = walk->rewrite;
    if (!may_change(rewrite, gx_expr_variables(expr), true))
        return expr;
    const gx_expr *result = gx_memo_get(walk->done, expr);
    if (result)
        return result;
    result = rebuild(walk, expr);

    /* An operation that has shrunk to one of its parts must not be replaced a second time. */
    if (rewrite->replace && result->op == expr->op)
        result = rewrite->replace(rewrite->context, result);
    gx_memo_put(walk->algebra, walk->done, expr, result);
    return result;
}

const gx_expr *gx_expr_rewrite(gx_algebra *algebra, const gx_expr *expr,
                               const gx_rewrite *rewrite) {
    const rewriter walk = {algebra, rewrite, gx_memo_open(algebra)};
    const gx_expr *result = rewrite_expr(&walk, expr);
    gx_memo_close(algebra, walk.done);
    return result;
}

const gx_dim *gx_dim_rewrite(gx_algebra *algebra, const gx_dim *dim, const gx_rewrite *rewrite) {
    const rewriter walk = {algebra, rewrite, gx_memo_open(algebra)};
    const gx_dim *result = rewrite_dim(&walk, dim);
    gx_memo_close(algebra, walk.done);
    return result;
}

const gx_expr *gx_expr_at(gx_algebra *algebra, const gx_expr *expr, const gx_dim *from,
                          const gx_dim *to) {
    const gx_rewrite rewrite = {.count = 1, .from = &from, .to = &to};
    return gx_expr_rewrite(algebra, expr, &rewrite);
}

const gx_dim *gx_dim_at(gx_algebra *algebra, const gx_dim *dim, const gx_dim *from,
                        const gx_dim *to) {
    const gx_rewrite rewrite = {.count = 1, .from = &from, .to = &to};
    return gx_dim_rewrite(algebra, dim, &rewrite);
}

const gx_dim *gx_dim_take_stride(gx_algebra *algebra, const gx_dim **dim, const gx_dim *index) {
    const gx_dim *rest = gx_dim_at(algebra, *dim, index, gx_dim_constant(algebra, 0));
    const gx_dim *stride =
        gx_dim_sub(algebra, gx_dim_at(algebra, *dim, index, gx_dim_constant(algebra, 1)), rest);
    if (!stride->is_size || gx_dim_add(algebra, rest, gx_dim_mul(algebra, stride, index)) != *dim)
        return NULL;
    *dim = rest;
    return stride;
}

/* ---- Visiting ---- */

typedef struct visitor {
    gx_algebra *algebra;
    gx_memo *seen;
    void (*visit)(void *context, const gx_expr *expr);
    void *context;
} visitor;

static void visit_expr(const visitor *walk, const gx_expr *expr);

static void visit_dim(const visitor *walk, const gx_dim *dim) {
    if (!dim || !gx_dim_inside(dim)->has_data || !gx_memo_add(walk->algebra, walk->seen, dim))
        return;
    for (size_t i = 0; i < dim->term_count; i++) {
        for (size_t j = 0; j < dim->terms[i].factor_count; j++) {
            const gx_atom *atom = dim->terms[i].factors[j];
            visit_dim(walk, atom->left);
            visit_dim(walk, atom->right);
            if (atom->data)
                visit_expr(walk, atom->data);
        }
    }
}

static void visit_expr(const visitor *walk, const gx_expr *expr) {
    if (!gx_memo_add(walk->algebra, walk->seen, expr))
        return;
    for (size_t i = 0; i < expr->operand_count; i++)
        visit_expr(walk, expr->operands[i]);
    visit_dim(walk, expr->dim);
    for (size_t i = 0; expr->op == GX_EXPR_LOAD && i < expr->rank; i++)
        visit_dim(walk, expr->coordinates[i]);
    if (expr->op == GX_EXPR_REDUCE)
        visit_dim(walk, expr->axis.extent);
    walk->visit(walk->context, expr);
}

void gx_expr_visit(gx_algebra *algebra, const gx_expr *expr,
                   void (*visit)(void *context, const gx_expr *expr), void *context) {
    const visitor walk = {algebra, gx_memo_open(algebra), visit, context};
    visit_expr(&walk, expr);
    gx_memo_close(algebra, walk.seen);
}

void gx_dim_visit(gx_algebra *algebra, const gx_dim *dim,
                  void (*visit)(void *context, const gx_expr *expr), void *context) {
    const visitor walk = {algebra, gx_memo_open(algebra), visit, context};
    visit_dim(&walk, dim);
    gx_memo_close(algebra, walk.seen);
}
