/* Integer expressions, for sizes and for indices alike.
 *
 * A gx_dim is a polynomial over atoms, in one canonical and hash-consed form, so equal addresses
 * mean equal values. Building one simplifies it with the ranges of its atoms; that is what lets a
 * chain of reshapes and transposes collapse to a plain offset. A *size* is a gx_dim whose only
 * variables are symbols. It has a current value, so a question about it is answered from that
 * value and recorded as a guard. */
#ifndef GX_IR_ALGEBRA_DIM_H
#define GX_IR_ALGEBRA_DIM_H

#include "base/table.h"

typedef struct gx_algebra gx_algebra;
typedef struct gx_dim gx_dim;
typedef struct gx_expr gx_expr;

typedef enum gx_atom_kind {
    GX_ATOM_SYMBOL, /* a number that is fixed during a run */
    GX_ATOM_AXIS,   /* a loop's variable, from 0 to `left` - 1 */
    GX_ATOM_DATA,   /* the integer `data`, known to be from 0 to `left` - 1 */
    GX_ATOM_DIV,    /* `left` / `right`, rounded down */
    GX_ATOM_MOD,    /* `left` mod `right`, from 0 to `right` - 1 */
    GX_ATOM_MIN,
    GX_ATOM_MAX
} gx_atom_kind;

typedef struct gx_atom {
    gx_atom_kind kind;
    size_t id; /* in order of creation */
    const gx_dim *left;
    const gx_dim *right;
    const gx_expr *data;
    size_t depth;  /* of the quotients and remainders of loop variables that nest in it */
    size_t symbol; /* symbols are numbered from 0 in order of creation */
} gx_atom;

typedef struct gx_term {
    int64_t coefficient;
    size_t factor_count;
    const gx_atom *const *factors;
} gx_term;

struct gx_dim {
    size_t id; /* in order of creation */
    int64_t constant;
    size_t term_count;
    const gx_term *terms;
    bool is_size;
};

/* A loop: `index` runs from 0 to `extent` - 1. It is the constant 0 where the extent is 0 or 1. */
typedef struct gx_axis {
    const gx_dim *index;
    const gx_dim *extent;
} gx_axis;

/* Holds where the size `dim` is zero, is not zero, or is not negative. */
typedef enum gx_guard_kind {
    GX_GUARD_ZERO,
    GX_GUARD_NOT_ZERO,
    GX_GUARD_NOT_NEGATIVE
} gx_guard_kind;

typedef struct gx_guard {
    gx_guard_kind kind;
    const gx_dim *dim;
} gx_guard;

/* ---- The algebra owns every dimension and expression; it lives in `arena` ---- */

gx_algebra *gx_algebra_new(gx_arena *arena);
gx_arena *gx_algebra_arena(const gx_algebra *algebra);

/* Whether building or evaluating has overflowed or divided by zero since this was last asked. */
bool gx_algebra_take_overflow(gx_algebra *algebra);

/* The current value of each symbol, to read or to set. Making a symbol may move the array. */
int64_t *gx_algebra_symbols(gx_algebra *algebra, size_t *count);

/* Hands over the guards recorded since the last call, each once. */
const gx_guard *gx_algebra_take_guards(gx_algebra *algebra, size_t *count);

/* ---- Building ---- */

const gx_dim *gx_dim_constant(gx_algebra *algebra, int64_t value);

/* A new symbol. Its maker sees to it that no value below `minimum` is ever set. */
const gx_dim *gx_dim_symbol(gx_algebra *algebra, int64_t value, int64_t minimum);

/* A symbol for how many of `among` things the data has picked. It may differ in every run, so it
 * has no say in preferences. */
const gx_dim *gx_dim_count(gx_algebra *algebra, int64_t value, int64_t minimum,
                           const gx_dim *among);
bool gx_dim_has_count(const gx_dim *dim);

/* A new loop variable, unlike any other. */
gx_axis gx_axis_new(gx_algebra *algebra, const gx_dim *extent);

/* The dimension that is just this atom. */
const gx_dim *gx_atom_dim(const gx_atom *atom);

/* An index that comes from data. The caller has clamped it or guards its use by a branch. */
const gx_dim *gx_dim_from_data(gx_algebra *algebra, const gx_expr *value, const gx_dim *extent);

const gx_dim *gx_dim_add(gx_algebra *algebra, const gx_dim *left, const gx_dim *right);
const gx_dim *gx_dim_sub(gx_algebra *algebra, const gx_dim *left, const gx_dim *right);
const gx_dim *gx_dim_mul(gx_algebra *algebra, const gx_dim *left, const gx_dim *right);
const gx_dim *gx_dim_min(gx_algebra *algebra, const gx_dim *left, const gx_dim *right);
const gx_dim *gx_dim_max(gx_algebra *algebra, const gx_dim *left, const gx_dim *right);

/* `right` must be positive wherever the result is used. */
const gx_dim *gx_dim_div(gx_algebra *algebra, const gx_dim *left, const gx_dim *right);
const gx_dim *gx_dim_ceil_div(gx_algebra *algebra, const gx_dim *left, const gx_dim *right);
const gx_dim *gx_dim_mod(gx_algebra *algebra, const gx_dim *left, const gx_dim *right);

/* `dim` * `scale` + `offset`. */
const gx_dim *gx_dim_affine(gx_algebra *algebra, const gx_dim *dim, int64_t scale, int64_t offset);
const gx_dim *gx_dim_product(gx_algebra *algebra, const gx_dim *const *dims, size_t count);

/* From coordinates to a row-major position, and back. */
const gx_dim *gx_dim_flatten(gx_algebra *algebra, const gx_dim *const *coordinates,
                             const gx_dim *const *shape, size_t rank);
void gx_dim_unflatten(gx_algebra *algebra, const gx_dim *position, const gx_dim *const *shape,
                      size_t rank, const gx_dim **coordinates);

/* ---- What is certain, for any values; these record no guard ---- */

/* `value` may be NULL. */
bool gx_dim_is_constant(const gx_dim *dim, int64_t *value);
bool gx_dim_is(const gx_dim *dim, int64_t value);
bool gx_dim_never_negative(gx_algebra *algebra, const gx_dim *dim);

/* The greatest constant that divides every term and the constant; 0 for the dimension 0. */
int64_t gx_dim_divisor(const gx_dim *dim);

/* Whether the variable `index` occurs in `dim`, inside data too. False for a constant `index`. */
bool gx_dim_uses(gx_algebra *algebra, const gx_dim *dim, const gx_dim *index);

/* ---- Questions about sizes; each records the guard that keeps its answer true ---- */

bool gx_dim_equal(gx_algebra *algebra, const gx_dim *left, const gx_dim *right);
bool gx_dim_less(gx_algebra *algebra, const gx_dim *left, const gx_dim *right);
bool gx_dim_equal_to(gx_algebra *algebra, const gx_dim *dim, int64_t value);
bool gx_dim_at_most(gx_algebra *algebra, const gx_dim *dim, int64_t value);
bool gx_dim_multiple_of(gx_algebra *algebra, const gx_dim *dim, int64_t divisor);

/* The current value, guarded to stay so: every other value then needs a plan of its own. */
int64_t gx_dim_pin(gx_algebra *algebra, const gx_dim *dim);

/* ---- Preferences: questions whose answers only choose the faster of two ways ---- */

/* In a *general* algebra they record no guard, and are false unless they hold for any values. So
 * the way taken on false must be right for every size. Elsewhere they are guarded like the rest. */
void gx_algebra_set_general(gx_algebra *algebra, bool is_general);
bool gx_algebra_is_general(const gx_algebra *algebra);

/* Whether they treat this size so: any in a general algebra, and elsewhere one with a count. */
bool gx_dim_is_general(const gx_algebra *algebra, const gx_dim *dim);

/* Whether `dim` is at most `bound`, and whether it is above it. */
bool gx_dim_is_small(gx_algebra *algebra, const gx_dim *dim, int64_t bound);
bool gx_dim_is_large(gx_algebra *algebra, const gx_dim *dim, int64_t bound);

/* A *hunch* is a choice that rests on the current values, but is right for any, and so has no
 * guard. Noting it builds nothing. Guarding those noted makes the same choices wherever the guards
 * hold, which compiling ahead of time needs. */
typedef enum gx_hunch_kind {
    GX_HUNCH_UNEQUAL,
    GX_HUNCH_NO_MULTIPLE /* `left` is none of `right`, which is positive */
} gx_hunch_kind;

void gx_dim_note_hunch(gx_algebra *algebra, gx_hunch_kind kind, const gx_dim *left,
                       const gx_dim *right);
void gx_algebra_guard_hunches(gx_algebra *algebra);

/* ---- Evaluating sizes; these allocate nothing and record no guard ---- */

int64_t gx_dim_value(gx_algebra *algebra, const gx_dim *dim);
bool gx_guard_holds(gx_algebra *algebra, const gx_guard *guard);

/* An upper and a lower bound on a size while each symbol k stays from `low[k]` to `high[k]`. */
int64_t gx_dim_capacity(const gx_dim *dim, const int64_t *low, const int64_t *high);
int64_t gx_dim_least(const gx_dim *dim, const int64_t *low, const int64_t *high);

#endif
