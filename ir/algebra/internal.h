/* What the files of the algebra share. Nothing outside this folder includes it. */
#ifndef GX_IR_ALGEBRA_INTERNAL_H
#define GX_IR_ALGEBRA_INTERNAL_H

#include "base/checked.h"
#include "ir/algebra/expr.h"
#include "ir/algebra/memo.h"

/* Bounds that hold wherever computing the value does not overflow. */
typedef struct gx_interval {
    int64_t low;
    int64_t high;
} gx_interval;

/* The free loop variables of something, in order of creation. */
typedef struct gx_variables {
    size_t count;
    const gx_atom *const *axes;
} gx_variables;

typedef struct gx_atom_node {
    gx_atom atom;
    gx_algebra *algebra;
    const gx_dim *dim; /* the atom alone */
    gx_interval range;
    gx_variables variables;
    bool is_size;
    bool has_data;
    bool has_count;
    const gx_dim *quotient; /* of a MOD's operands, once it has been needed */
    uint64_t evaluation;    /* the one that `evaluated` belongs to */
    gx_interval evaluated;
} gx_atom_node;

typedef enum gx_proof {
    GX_PROOF_UNTRIED,
    GX_PROOF_FOUND,
    GX_PROOF_FAILED
} gx_proof;

typedef struct gx_dim_node {
    gx_dim dim;
    gx_interval range;
    gx_variables variables;
    bool has_data;
    bool has_count;
    gx_proof never_negative;
} gx_dim_node;

typedef struct gx_expr_node {
    gx_expr expr;
    gx_variables variables;
} gx_expr_node;

struct gx_memo {
    struct gx_memo_entry *entries;
    size_t count;
    size_t capacity;
    uint64_t walk;
    struct gx_memo *next_spare;
};

typedef struct gx_hunch {
    gx_hunch_kind kind;
    const gx_dim *left;
    const gx_dim *right;
} gx_hunch;

struct gx_algebra {
    gx_arena *arena;
    gx_table atoms;
    gx_table monomials;
    gx_table dims;
    gx_table exprs;
    size_t atom_count;
    size_t prim_count;
    bool overflowed;
    bool is_general;
    uint64_t evaluation;
    GX_ARRAY(int64_t) symbols;
    GX_ARRAY(gx_guard) guards;
    gx_table guarded;
    GX_ARRAY(gx_hunch) hunches;
    GX_ARRAY(gx_term) pending; /* the terms of the sums being built, innermost last */
    gx_memo *spare_memos;
};

static inline gx_atom_node *gx_atom_inside(const gx_atom *atom) {
    return (gx_atom_node *)atom;
}

static inline gx_dim_node *gx_dim_inside(const gx_dim *dim) {
    return (gx_dim_node *)dim;
}

static inline gx_variables gx_expr_variables(const gx_expr *expr) {
    return ((const gx_expr_node *)expr)->variables;
}

/* ---- algebra.c ---- */

gx_variables gx_variables_join(gx_algebra *algebra, gx_variables left, gx_variables right);
gx_variables gx_variables_without(gx_algebra *algebra, gx_variables all, const gx_dim *index);
bool gx_variables_have(gx_variables variables, const gx_dim *index);

/* Brackets work whose overflow is no error. The second says whether the work stayed in range. */
bool gx_attempt_begin(gx_algebra *algebra);
bool gx_attempt_end(gx_algebra *algebra, bool begun);

/* The atom with these operands, as it stands. */
const gx_dim *gx_dim_of_atom(gx_algebra *algebra, gx_atom_kind kind, const gx_dim *left,
                             const gx_dim *right, const gx_expr *data);

/* ---- polynomial.c: plain arithmetic, which knows nothing of what the atoms mean ---- */

/* Sums nest. A term with no factors is a constant. */
size_t gx_sum_begin(const gx_algebra *algebra);
void gx_sum_add_term(gx_algebra *algebra, gx_term term);
void gx_sum_add(gx_algebra *algebra, const gx_dim *dim, int64_t scale);
const gx_dim *gx_sum_end(gx_algebra *algebra, size_t begun);

gx_term gx_term_make(gx_algebra *algebra, int64_t coefficient, const gx_atom *const *factors,
                     size_t count);
const gx_dim *gx_dim_of_term(gx_algebra *algebra, gx_term term);

/* `left` + `right` * `scale`. */
const gx_dim *gx_poly_add(gx_algebra *algebra, const gx_dim *left, const gx_dim *right,
                          int64_t scale);

typedef struct gx_division {
    const gx_dim *quotient;
    const gx_dim *rest;
} gx_division;

/* `dim` = quotient * `divisor` + rest, with all that divides evenly in the quotient. */
gx_division gx_poly_divide(gx_algebra *algebra, const gx_dim *dim, const gx_dim *divisor);

/* The greatest product of a constant and size atoms that divides both. */
const gx_dim *gx_poly_common_factor(gx_algebra *algebra, gx_term term, const gx_dim *dim);

bool gx_atom_precedes(const gx_atom *left, const gx_atom *right);
int64_t gx_gcd(int64_t left, int64_t right);

/* For a positive `divisor`. */
int64_t gx_floor_div(int64_t value, int64_t divisor);
int64_t gx_floor_mod(int64_t value, int64_t divisor);

/* ---- divide.c ---- */

/* Joins quotients and remainders that add up to their dividend. */
const gx_dim *gx_dim_recombine(gx_algebra *algebra, const gx_dim *dim);

/* ---- range.c ---- */

gx_interval gx_interval_of_atom(gx_atom_kind kind, gx_interval left, gx_interval right);
gx_interval gx_interval_of_dim(const gx_dim *dim,
                               gx_interval (*of_atom)(const void *context, const gx_atom *atom),
                               const void *context);

/* Whether `left` + `gap` <= `right` for any values; `gap` is 0 or 1. */
bool gx_dim_surely_below(gx_algebra *algebra, const gx_dim *left, const gx_dim *right, int64_t gap);

/* ---- expr.c ---- */
const gx_expr *gx_expr_not_negative(gx_algebra *algebra, const gx_dim *dim);

/* ---- simplify.c: each gives a simpler equal of the operation, or NULL ---- */

const gx_expr *gx_simplify_unary(gx_algebra *algebra, gx_expr_op op, const gx_expr *operand);
const gx_expr *gx_simplify_binary(gx_algebra *algebra, gx_expr_op op, const gx_expr *left,
                                  const gx_expr *right);
const gx_expr *gx_simplify_cast(gx_algebra *algebra, gx_dtype type, const gx_expr *operand);
const gx_expr *gx_simplify_narrow(gx_algebra *algebra, gx_dtype type, const gx_expr *operand);

#endif
