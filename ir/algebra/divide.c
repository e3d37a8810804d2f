/* Quotients and remainders: taking them apart by ranges, and putting them together again. */
#include "ir/algebra/internal.h"

#define MAX_RECOMBINATIONS 64

static const gx_atom *lone_factor(gx_term term, gx_atom_kind kind) {
    bool matches = term.coefficient == 1 && term.factor_count == 1 && term.factors[0]->kind == kind;
    return matches ? term.factors[0] : NULL;
}

/* The atom of that kind which `dim` is, or NULL. */
static const gx_atom *as_atom(const gx_dim *dim, gx_atom_kind kind) {
    return dim->term_count == 1 && dim->constant == 0 ? lone_factor(dim->terms[0], kind) : NULL;
}

/* The last quotient that `dim` adds just once, or NULL. */
static const gx_atom *added_quotient(const gx_dim *dim) {
    for (size_t i = dim->term_count; i-- > 0;) {
        const gx_atom *atom = lone_factor(dim->terms[i], GX_ATOM_DIV);
        if (atom && gx_atom_inside(atom)->is_size == dim->is_size)
            return atom;
    }
    return NULL;
}

static const gx_dim *exact_quotient(gx_algebra *algebra, const gx_dim *dim, const gx_dim *divisor) {
    gx_division division = gx_poly_divide(algebra, dim, divisor);
    return gx_dim_is(division.rest, 0) ? division.quotient : NULL;
}

static bool is_digit(gx_algebra *algebra, const gx_dim *dim, const gx_dim *base) {
    return gx_dim_surely_below(algebra, dim, base, 1) && gx_dim_never_negative(algebra, dim);
}

/* A dividend is `high` * `unit` + `low`, `low` is below `unit`, and the divisor is `units` of it.
 */
typedef struct digits {
    const gx_dim *unit;
    const gx_dim *units;
    const gx_dim *high;
    const gx_dim *low;
} digits;

static bool split_at(gx_algebra *algebra, const gx_dim *dim, const gx_dim *divisor,
                     const gx_dim *unit, digits *out) {
    if (gx_dim_is(unit, 1) || unit == divisor)
        return false;
    const gx_dim *units = exact_quotient(algebra, divisor, unit);
    if (!units)
        return false;
    gx_division division = gx_poly_divide(algebra, dim, unit);
    if (gx_dim_is(division.quotient, 0) || !is_digit(algebra, division.rest, unit))
        return false;
    *out = (digits){unit, units, division.quotient, division.rest};
    return true;
}

/* What divides the divisor and every coefficient that is no smaller than `least`. */
static int64_t common_to_larger_terms(const gx_dim *dim, const gx_dim *divisor, int64_t least) {
    int64_t common = gx_dim_divisor(divisor);
    for (size_t i = 0; i < dim->term_count; i++)
        if (gx_gcd(dim->terms[i].coefficient, 0) >= gx_gcd(least, 0))
            common = gx_gcd(common, dim->terms[i].coefficient);
    return common;
}

/* The size that a term's only factor stays below, where that size is itself a sum. */
static const gx_dim *summed_extent(gx_term term) {
    const gx_atom *atom = term.factors[0];
    if (term.factor_count > 1 || (atom->kind != GX_ATOM_AXIS && atom->kind != GX_ATOM_MOD))
        return NULL;
    const gx_dim *extent = atom->kind == GX_ATOM_AXIS ? atom->left : atom->right;
    return extent->term_count + (extent->constant != 0) > 1 ? extent : NULL;
}

/* Looks for a factor of the divisor below which the low terms of `dim` cannot carry. */
static bool split_digits(gx_algebra *algebra, const gx_dim *dim, const gx_dim *divisor,
                         digits *out) {
    for (size_t i = dim->term_count; i-- > 0;) {
        gx_term term = dim->terms[i];
        const gx_dim *own = gx_poly_common_factor(algebra, term, divisor);
        const gx_dim *shared =
            gx_dim_constant(algebra, common_to_larger_terms(dim, divisor, term.coefficient));
        const gx_dim *extent = summed_extent(term);
        if (split_at(algebra, dim, divisor, own, out) ||
            (shared != own && split_at(algebra, dim, divisor, shared, out)) ||
            (extent && split_at(algebra, dim, divisor, extent, out)))
            return true;
    }
    return false;
}

/* The quotient where the range of `dim` settles it, or NULL. */
static const gx_dim *certain_quotient(gx_algebra *algebra, const gx_dim *dim,
                                      const gx_dim *divisor) {
    gx_interval range = gx_dim_inside(dim)->range;
    int64_t constant;
    if (gx_dim_is_constant(divisor, &constant) &&
        gx_floor_div(range.low, constant) == gx_floor_div(range.high, constant))
        return gx_dim_constant(algebra, gx_floor_div(range.low, constant));
    return is_digit(algebra, dim, divisor) ? gx_dim_constant(algebra, 0) : NULL;
}

/* (x / a + rest) / b is (x + a * rest) / (a * b). NULL where that overflows. */
static const gx_dim *merge_quotients(gx_algebra *algebra, const gx_dim *dim, const gx_atom *inner,
                                     const gx_dim *divisor) {
    bool attempt = gx_attempt_begin(algebra);
    const gx_dim *rest = gx_poly_add(algebra, dim, gx_atom_inside(inner)->dim, -1);
    const gx_dim *left =
        gx_poly_add(algebra, inner->left, gx_dim_mul(algebra, rest, inner->right), 1);
    const gx_dim *right = gx_dim_mul(algebra, inner->right, divisor);
    return gx_attempt_end(algebra, attempt) ? gx_dim_div(algebra, left, right) : NULL;
}

/* No term of `dim` is a multiple of the divisor. */
static const gx_dim *divide_rest(gx_algebra *algebra, const gx_dim *dim, const gx_dim *divisor) {
    const gx_dim *result = certain_quotient(algebra, dim, divisor);
    if (result)
        return result;
    digits split;
    if (split_digits(algebra, dim, divisor, &split))
        return gx_dim_div(algebra, split.high, split.units);
    const gx_atom *remainder = as_atom(dim, GX_ATOM_MOD);
    const gx_dim *units = remainder ? exact_quotient(algebra, remainder->right, divisor) : NULL;
    if (units)
        return gx_dim_mod(algebra, gx_dim_div(algebra, remainder->left, divisor), units);
    const gx_atom *inner = added_quotient(dim);
    result = inner ? merge_quotients(algebra, dim, inner, divisor) : NULL;
    return result ? result : gx_dim_of_atom(algebra, GX_ATOM_DIV, dim, divisor, NULL);
}

/* False, and an overflow, for a constant that is not positive. */
static bool can_divide_by(gx_algebra *algebra, const gx_dim *divisor) {
    bool is_bad = divisor->term_count == 0 && divisor->constant <= 0;
    algebra->overflowed |= is_bad;
    return !is_bad;
}

const gx_dim *gx_dim_div(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    if (!can_divide_by(algebra, right) || gx_dim_is(left, 0))
        return gx_dim_constant(algebra, 0);
    if (gx_dim_is(right, 1))
        return left;
    if (left->term_count == 0 && right->term_count == 0)
        return gx_dim_constant(algebra, gx_floor_div(left->constant, right->constant));
    gx_division division = gx_poly_divide(algebra, left, right);
    if (gx_dim_is(division.rest, 0))
        return division.quotient;
    return gx_poly_add(algebra, division.quotient, divide_rest(algebra, division.rest, right), 1);
}

const gx_dim *gx_dim_ceil_div(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    if (left->term_count == 0 && right->term_count == 0 && right->constant > 0)
        return gx_dim_constant(algebra, left->constant / right->constant +
                                            (left->constant % right->constant > 0));
    const gx_dim *below = gx_dim_div(algebra, gx_dim_affine(algebra, left, 1, -1), right);
    const gx_dim *exact = exact_quotient(algebra, left, right);
    return exact ? exact : gx_dim_affine(algebra, below, 1, 1);
}

const gx_dim *gx_dim_mod(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    if (!can_divide_by(algebra, right) || gx_dim_is(right, 1))
        return gx_dim_constant(algebra, 0);
    if (left->term_count == 0 && right->term_count == 0)
        return gx_dim_constant(algebra, gx_floor_mod(left->constant, right->constant));
    const gx_dim *rest = gx_poly_divide(algebra, left, right).rest;
    if (gx_dim_is(rest, 0))
        return rest;
    const gx_dim *quotient = certain_quotient(algebra, rest, right);
    if (quotient)
        return gx_poly_add(algebra, rest, gx_dim_mul(algebra, quotient, right), -1);
    digits split;
    if (split_digits(algebra, rest, right, &split)) {
        const gx_dim *high = gx_dim_mod(algebra, split.high, split.units);
        return gx_poly_add(algebra, gx_dim_mul(algebra, high, split.unit), split.low, 1);
    }
    const gx_atom *inner = as_atom(rest, GX_ATOM_MOD);
    if (inner && exact_quotient(algebra, inner->right, right))
        return gx_dim_mod(algebra, inner->left, right);
    return gx_dim_of_atom(algebra, GX_ATOM_MOD, rest, right, NULL);
}

/* ---- Recombination ---- */

static const gx_dim *weight_of(gx_algebra *algebra, const gx_dim *dim, const gx_atom *atom) {
    return gx_poly_divide(algebra, dim, gx_atom_inside(atom)->dim).quotient;
}

static const gx_dim *quotient_beside(gx_algebra *algebra, const gx_atom *remainder) {
    gx_atom_node *node = gx_atom_inside(remainder);
    if (!node->quotient)
        node->quotient = gx_dim_div(algebra, remainder->left, remainder->right);
    return node->quotient;
}

/* With `low` as x mod a: puts `whole` in the place of `high` * a + `low`, if the atom that `high`
 * adds has that weight in `dim`. Otherwise NULL. */
static const gx_dim *join(gx_algebra *algebra, const gx_dim *dim, const gx_atom *low,
                          const gx_dim *high, const gx_atom *high_atom, const gx_dim *whole) {
    const gx_dim *weight = weight_of(algebra, dim, low);
    if (weight_of(algebra, dim, high_atom) != gx_dim_mul(algebra, weight, low->right))
        return NULL;
    const gx_dim *parts =
        gx_poly_add(algebra, gx_dim_mul(algebra, high, low->right), gx_atom_inside(low)->dim, 1);
    const gx_dim *change = gx_poly_add(algebra, whole, parts, -1);
    return gx_poly_add(algebra, dim, gx_dim_mul(algebra, weight, change), 1);
}

/* (x / a mod b) * a + x mod a is x mod (a * b). */
static const gx_dim *join_remainders(gx_algebra *algebra, const gx_dim *dim, const gx_atom *low) {
    for (size_t i = 0; i < dim->term_count; i++) {
        const gx_atom *high = dim->terms[i].factors[dim->terms[i].factor_count - 1];
        if (high->kind != GX_ATOM_MOD || high == low || !added_quotient(high->left))
            continue;
        const gx_dim *high_dim = gx_atom_inside(high)->dim;
        if (gx_dim_mod(algebra, quotient_beside(algebra, low), high->right) != high_dim)
            continue;
        const gx_dim *period = gx_dim_mul(algebra, low->right, high->right);
        const gx_dim *joined =
            join(algebra, dim, low, high_dim, high, gx_dim_mod(algebra, low->left, period));
        if (joined)
            return joined;
    }
    return NULL;
}

static const gx_dim *recombine_once(gx_algebra *algebra, const gx_dim *dim) {
    for (size_t i = 0; i < dim->term_count; i++) {
        const gx_atom *low = dim->terms[i].factors[dim->terms[i].factor_count - 1];
        if (low->kind != GX_ATOM_MOD)
            continue;
        const gx_dim *quotient = quotient_beside(algebra, low);
        const gx_atom *high = added_quotient(quotient);
        const gx_dim *joined = high ? join(algebra, dim, low, quotient, high, low->left) : NULL;
        if (!joined)
            joined = join_remainders(algebra, dim, low);
        if (joined)
            return joined;
    }
    return NULL;
}

const gx_dim *gx_dim_recombine(gx_algebra *algebra, const gx_dim *dim) {
    for (size_t step = 0; step < MAX_RECOMBINATIONS && dim->term_count > 1; step++) {
        bool attempt = gx_attempt_begin(algebra);
        const gx_dim *joined = recombine_once(algebra, dim);
        if (!gx_attempt_end(algebra, attempt) || !joined)
            break;
        dim = joined;
    }
    return dim;
}
