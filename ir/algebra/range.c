/* What is certain about a dimension: its interval, proofs of its sign, minima and maxima. */
#include "ir/algebra/internal.h"

/* The most bounds that one proof tries. */
#define PROOF_STEPS 96
#define MAX_POSITIVES 8

static int64_t saturating_add(int64_t left, int64_t right) {
    int64_t sum;
    if (gx_checked_add(left, right, &sum))
        return sum;
    return left < 0 ? INT64_MIN : INT64_MAX;
}

static int64_t saturating_mul(int64_t left, int64_t right) {
    int64_t product;
    if (gx_checked_mul(left, right, &product))
        return product;
    return (left < 0) != (right < 0) ? INT64_MIN : INT64_MAX;
}

/* For an operation that is monotonic in each operand. */
static gx_interval over_corners(int64_t (*apply)(int64_t, int64_t), gx_interval left,
                                gx_interval right) {
    const int64_t corners[] = {apply(left.low, right.low), apply(left.low, right.high),
                               apply(left.high, right.low), apply(left.high, right.high)};
    gx_interval result = {corners[0], corners[0]};
    for (size_t i = 1; i < GX_COUNT(corners); i++)
        result = (gx_interval){gx_min(result.low, corners[i]), gx_max(result.high, corners[i])};
    return result;
}

gx_interval gx_interval_of_atom(gx_atom_kind kind, gx_interval left, gx_interval right) {
    gx_interval divisor = {gx_max(right.low, 1), gx_max(right.high, 1)};
    switch (kind) {
    case GX_ATOM_DIV:
        return over_corners(gx_floor_div, left, divisor);
    case GX_ATOM_MOD:
        return (gx_interval){0, gx_min(divisor.high - 1, left.low >= 0 ? left.high : INT64_MAX)};
    case GX_ATOM_MIN:
        return (gx_interval){gx_min(left.low, right.low), gx_min(left.high, right.high)};
    case GX_ATOM_MAX:
        return (gx_interval){gx_max(left.low, right.low), gx_max(left.high, right.high)};
    default:
        return (gx_interval){0, gx_max(left.high, 1) - 1};
    }
}

gx_interval gx_interval_of_dim(const gx_dim *dim,
                               gx_interval (*of_atom)(const void *context, const gx_atom *atom),
                               const void *context) {
    gx_interval sum = {dim->constant, dim->constant};
    for (size_t i = 0; i < dim->term_count; i++) {
        const gx_term *term = &dim->terms[i];
        gx_interval product = {term->coefficient, term->coefficient};
        for (size_t j = 0; j < term->factor_count; j++)
            product = over_corners(saturating_mul, product, of_atom(context, term->factors[j]));
        sum.low = sum.low == INT64_MIN && i > 0 ? INT64_MIN : saturating_add(sum.low, product.low);
        sum.high =
            sum.high == INT64_MAX && i > 0 ? INT64_MAX : saturating_add(sum.high, product.high);
    }
    return sum;
}

/* ---- Proofs: the latest atom is replaced by its bound, until an interval settles it ---- */

typedef struct prover {
    gx_algebra *algebra;
    int steps_left;
    size_t positive_count;
    const gx_dim *positives[MAX_POSITIVES]; /* extents and divisors whose intervals do not say so */
} prover;

/* `weight` * `atom` + `rest`. */
typedef struct linear {
    const gx_atom *atom;
    const gx_dim *weight;
    const gx_dim *rest;
} linear;

static bool prove(prover *proof, const gx_dim *dim);

static bool prove_at(prover *proof, const linear *form, const gx_dim *bound) {
    gx_algebra *algebra = proof->algebra;
    return prove(proof,
                 gx_poly_add(algebra, gx_dim_mul(algebra, form->weight, bound), form->rest, 1));
}

/* d * (x / d) lies from x - d + 1 to x, and an integer is not negative if d times it is above -d.
 */
static bool prove_by_dividend(prover *proof, const linear *form, bool rises) {
    gx_algebra *algebra = proof->algebra;
    const gx_dim *slack = gx_dim_affine(algebra, form->atom->right, 1, -1);
    const gx_dim *scaled = gx_dim_mul(algebra, form->rest, form->atom->right);
    linear wider = {form->atom, form->weight, gx_poly_add(algebra, scaled, slack, 1)};
    return prove_at(proof, &wider, gx_poly_add(algebra, form->atom->left, slack, rises ? -1 : 0));
}

/* `rises` says whether the weight is never negative, or never positive. */
static bool prove_by_bound(prover *proof, const linear *form, bool rises) {
    gx_algebra *algebra = proof->algebra;
    const gx_atom *atom = form->atom;
    gx_interval range = gx_atom_inside(atom)->range;
    if (atom->kind == GX_ATOM_MIN || atom->kind == GX_ATOM_MAX) {
        if (rises == (atom->kind == GX_ATOM_MIN))
            return prove_at(proof, form, atom->left) && prove_at(proof, form, atom->right);
        return prove_at(proof, form, atom->left) || prove_at(proof, form, atom->right);
    }
    if (rises && range.low > INT32_MIN &&
        prove_at(proof, form, gx_dim_constant(algebra, range.low)))
        return true;
    if (atom->kind == GX_ATOM_DIV)
        return prove_by_dividend(proof, form, rises);
    if (rises || atom->kind == GX_ATOM_SYMBOL)
        return false;
    const gx_dim *limit = atom->kind == GX_ATOM_MOD ? atom->right : atom->left;
    return prove_at(proof, form, gx_dim_affine(algebra, limit, 1, -1));
}

static const gx_atom *latest_atom(const gx_dim *dim) {
    const gx_atom *latest = NULL;
    for (size_t i = 0; i < dim->term_count; i++) {
        const gx_atom *last = dim->terms[i].factors[dim->terms[i].factor_count - 1];
        if (!latest || gx_atom_precedes(latest, last))
            latest = last;
    }
    return latest;
}

/* A loop that runs has a positive extent, and a divisor is positive. */
static void note_positive(prover *proof, const gx_atom *atom) {
    if (gx_atom_inside(atom)->is_size || atom->kind == GX_ATOM_MIN || atom->kind == GX_ATOM_MAX)
        return;
    const gx_dim *positive = atom->right ? atom->right : atom->left;
    if (positive->term_count == 0 || gx_dim_inside(positive)->range.low > 0)
        return;
    for (size_t i = 0; i < proof->positive_count; i++)
        if (proof->positives[i] == positive)
            return;
    if (proof->positive_count < MAX_POSITIVES)
        proof->positives[proof->positive_count++] = positive;
}

static bool prove_by_positive_factor(prover *proof, const gx_dim *dim) {
    for (size_t i = 0; i < proof->positive_count && dim->is_size; i++) {
        gx_division division = gx_poly_divide(proof->algebra, dim, proof->positives[i]);
        if (division.rest != dim && gx_dim_inside(division.rest)->range.low >= 0 &&
            prove(proof, division.quotient))
            return true;
    }
    return false;
}

static bool prove(prover *proof, const gx_dim *dim) {
    gx_algebra *algebra = proof->algebra;
    gx_interval range = gx_dim_inside(dim)->range;
    if (range.low >= 0)
        return true;
    if (range.high < 0 || algebra->overflowed || proof->steps_left-- <= 0)
        return false;
    for (size_t i = 0; i < dim->term_count; i++)
        note_positive(proof, dim->terms[i].factors[dim->terms[i].factor_count - 1]);
    if (prove_by_positive_factor(proof, dim))
        return true;
    const gx_atom *atom = latest_atom(dim);
    gx_division division = gx_poly_divide(algebra, dim, gx_atom_inside(atom)->dim);
    linear form = {atom, division.quotient, division.rest};
    if (prove(proof, form.weight))
        return prove_by_bound(proof, &form, true);
    return prove(proof, gx_dim_affine(algebra, form.weight, -1, 0)) &&
           prove_by_bound(proof, &form, false);
}

bool gx_dim_never_negative(gx_algebra *algebra, const gx_dim *dim) {
    gx_dim_node *node = gx_dim_inside(dim);
    if (node->never_negative == GX_PROOF_UNTRIED) {
        prover proof = {.algebra = algebra, .steps_left = PROOF_STEPS};
        bool attempt = gx_attempt_begin(algebra);
        bool found = prove(&proof, dim);
        found &= gx_attempt_end(algebra, attempt);
        node->never_negative = found ? GX_PROOF_FOUND : GX_PROOF_FAILED;
    }
    return node->never_negative == GX_PROOF_FOUND;
}

bool gx_dim_surely_below(gx_algebra *algebra, const gx_dim *left, const gx_dim *right,
                         int64_t gap) {
    gx_interval lower = gx_dim_inside(left)->range;
    gx_interval upper = gx_dim_inside(right)->range;
    if (lower.high < upper.low || (gap == 0 && lower.high == upper.low))
        return true;
    if (lower.low > upper.high || (gap == 1 && lower.low == upper.high))
        return false;
    bool attempt = gx_attempt_begin(algebra);
    const gx_dim *room = gx_poly_add(algebra, gx_dim_affine(algebra, right, 1, -gap), left, -1);
    return gx_attempt_end(algebra, attempt) && gx_dim_never_negative(algebra, room);
}

static const gx_dim *extreme(gx_algebra *algebra, gx_atom_kind kind, const gx_dim *left,
                             const gx_dim *right) {
    if (gx_dim_surely_below(algebra, left, right, 0))
        return kind == GX_ATOM_MIN ? left : right;
    if (gx_dim_surely_below(algebra, right, left, 0))
        return kind == GX_ATOM_MIN ? right : left;
    bool swaps = left->term_count == 0 ||
                 (right->term_count > 0 && gx_atom_precedes(latest_atom(left), latest_atom(right)));
    return gx_dim_of_atom(algebra, kind, swaps ? right : left, swaps ? left : right, NULL);
}

const gx_dim *gx_dim_min(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    return extreme(algebra, GX_ATOM_MIN, left, right);
}

const gx_dim *gx_dim_max(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    return extreme(algebra, GX_ATOM_MAX, left, right);
}
