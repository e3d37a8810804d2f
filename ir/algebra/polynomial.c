/* Polynomials in canonical form: sums, products and long division. */
#include "ir/algebra/internal.h"

/* A product of more sizes than this overflows anyway. */
#define MAX_FACTORS 64
#define MAX_DIVISION_STEPS 256

int64_t gx_gcd(int64_t left, int64_t right) {
    uint64_t larger = left < 0 ? 0 - (uint64_t)left : (uint64_t)left;
    uint64_t smaller = right < 0 ? 0 - (uint64_t)right : (uint64_t)right;
    while (smaller != 0) {
        uint64_t rest = larger % smaller;
        larger = smaller;
        smaller = rest;
    }
    return (int64_t)(larger > INT64_MAX ? larger / 2 : larger);
}

int64_t gx_floor_div(int64_t value, int64_t divisor) {
    return value / divisor - (value % divisor < 0);
}

int64_t gx_floor_mod(int64_t value, int64_t divisor) {
    int64_t rest = value % divisor;
    return rest < 0 ? rest + divisor : rest;
}

static int64_t multiply(gx_algebra *algebra, int64_t left, int64_t right) {
    int64_t product;
    algebra->overflowed |= !gx_checked_mul(left, right, &product);
    return product;
}

/* ---- Terms. Equal lists of factors have one address. ---- */

/* Sizes outlive the loops that first need them. Putting them first keeps the order of terms the
 * same in each of several identical layers. */
bool gx_atom_precedes(const gx_atom *left, const gx_atom *right) {
    bool left_is_size = gx_atom_inside(left)->is_size;
    if (left_is_size != gx_atom_inside(right)->is_size)
        return left_is_size;
    return left->id < right->id;
}

gx_term gx_term_make(gx_algebra *algebra, int64_t coefficient, const gx_atom *const *factors,
                     size_t count) {
    if (count == 0)
        return (gx_term){coefficient, 0, NULL};
    size_t size = count * sizeof(*factors);
    void *shared = gx_table_get(&algebra->monomials, factors, size);
    if (!shared) {
        shared = gx_arena_copy(algebra->arena, factors, count, sizeof(*factors));
        gx_table_put(&algebra->monomials, algebra->arena, factors, size, shared);
    }
    return (gx_term){coefficient, count, shared};
}

/* By degree, then by the last factor that differs: multiplying keeps this order. */
static int compare_terms(const void *first, const void *second) {
    const gx_term *left = first;
    const gx_term *right = second;
    if (left->factor_count != right->factor_count)
        return left->factor_count < right->factor_count ? -1 : 1;
    for (size_t i = left->factor_count; i-- > 0;)
        if (left->factors[i] != right->factors[i])
            return gx_atom_precedes(left->factors[i], right->factors[i]) ? -1 : 1;
    return 0;
}

static gx_term term_product(gx_algebra *algebra, gx_term left, gx_term right) {
    const gx_atom *factors[MAX_FACTORS];
    size_t count = left.factor_count + right.factor_count;
    if (count > MAX_FACTORS) {
        algebra->overflowed = true;
        return left;
    }
    for (size_t i = 0, j = 0; i + j < count;) {
        bool from_left =
            j == right.factor_count ||
            (i < left.factor_count && gx_atom_precedes(left.factors[i], right.factors[j]));
        factors[i + j] = from_left ? left.factors[i] : right.factors[j];
        i += from_left;
        j += !from_left;
    }
    return gx_term_make(algebra, multiply(algebra, left.coefficient, right.coefficient), factors,
                        count);
}

static bool term_quotient(gx_algebra *algebra, gx_term term, gx_term divisor, gx_term *out) {
    if (term.coefficient == INT64_MIN || term.coefficient % divisor.coefficient != 0)
        return false;
    const gx_atom *factors[MAX_FACTORS];
    size_t count = 0;
    size_t matched = 0;
    for (size_t i = 0; i < term.factor_count; i++) {
        if (matched < divisor.factor_count && term.factors[i] == divisor.factors[matched])
            matched++;
        else
            factors[count++] = term.factors[i];
    }
    if (matched < divisor.factor_count)
        return false;
    *out = gx_term_make(algebra, term.coefficient / divisor.coefficient, factors, count);
    return true;
}

/* Term number `position`, counting the constant as the first. */
static gx_term term_at(const gx_dim *dim, size_t position) {
    return position == 0 ? (gx_term){dim->constant, 0, NULL} : dim->terms[position - 1];
}

/* ---- Sums ---- */

static gx_interval atom_range(const void *context, const gx_atom *atom) {
    (void)context;
    return gx_atom_inside(atom)->range;
}

/* `terms` are in order, and the first is the constant. */
static const gx_dim *intern(gx_algebra *algebra, const gx_term *terms, size_t count) {
    const void *key = terms;
    size_t key_size = count == 1 ? sizeof(terms->coefficient) : count * sizeof(*terms);
    gx_dim_node *node = gx_table_get(&algebra->dims, key, key_size);
    if (node)
        return &node->dim;
    node = GX_NEW(algebra->arena, gx_dim_node);
    node->dim = (gx_dim){algebra->dims.count, terms->coefficient, count - 1, NULL, true};
    static const gx_term none[1]; /* so that loops may add to the pointer */
    node->dim.terms =
        count > 1 ? gx_arena_copy(algebra->arena, terms + 1, count - 1, sizeof(*terms)) : none;
    for (size_t i = 1; i < count; i++) {
        for (size_t j = 0; j < terms[i].factor_count; j++) {
            const gx_atom_node *factor = gx_atom_inside(terms[i].factors[j]);
            node->dim.is_size &= factor->is_size;
            node->has_data |= factor->has_data;
            node->has_count |= factor->has_count;
            node->variables = gx_variables_join(algebra, node->variables, factor->variables);
        }
    }
    node->range = gx_interval_of_dim(&node->dim, atom_range, NULL);
    gx_table_put(&algebra->dims, algebra->arena, key, key_size, node);
    return &node->dim;
}

size_t gx_sum_begin(const gx_algebra *algebra) {
    return algebra->pending.count;
}

void gx_sum_add_term(gx_algebra *algebra, gx_term term) {
    GX_PUSH(algebra->arena, algebra->pending, term);
}

void gx_sum_add(gx_algebra *algebra, const gx_dim *dim, int64_t scale) {
    for (size_t i = 0; i <= dim->term_count; i++) {
        gx_term term = term_at(dim, i);
        term.coefficient = multiply(algebra, term.coefficient, scale);
        gx_sum_add_term(algebra, term);
    }
}

/* A shell sort, since qsort() may allocate behind the allocator's back. */
static void sort_terms(gx_term *terms, size_t count) {
    for (size_t gap = count / 2; gap > 0; gap = gap == 2 ? 1 : gap * 5 / 11) {
        for (size_t i = gap; i < count; i++) {
            gx_term moved = terms[i];
            size_t at = i;
            for (; at >= gap && compare_terms(&moved, &terms[at - gap]) < 0; at -= gap)
                terms[at] = terms[at - gap];
            terms[at] = moved;
        }
    }
}

const gx_dim *gx_sum_end(gx_algebra *algebra, size_t begun) {
    gx_sum_add_term(algebra, (gx_term){0, 0, NULL});
    gx_term *terms = algebra->pending.items + begun;
    size_t count = algebra->pending.count - begun;
    sort_terms(terms, count);
    size_t kept = 0;
    for (size_t i = 0; i < count;) {
        gx_term sum = terms[i++];
        for (; i < count && terms[i].factors == sum.factors; i++)
            algebra->overflowed |=
                !gx_checked_add(sum.coefficient, terms[i].coefficient, &sum.coefficient);
        if (sum.coefficient != 0 || kept == 0)
            terms[kept++] = sum;
    }
    algebra->pending.count = begun;
    return intern(algebra, terms, kept);
}

const gx_dim *gx_dim_of_term(gx_algebra *algebra, gx_term term) {
    size_t sum = gx_sum_begin(algebra);
    gx_sum_add_term(algebra, term);
    return gx_sum_end(algebra, sum);
}

const gx_dim *gx_poly_add(gx_algebra *algebra, const gx_dim *left, const gx_dim *right,
                          int64_t scale) {
    size_t sum = gx_sum_begin(algebra);
    gx_sum_add(algebra, left, 1);
    gx_sum_add(algebra, right, scale);
    return gx_sum_end(algebra, sum);
}

/* ---- Division ---- */

static gx_division divide_by_term(gx_algebra *algebra, const gx_dim *dim, gx_term divisor) {
    size_t sum = gx_sum_begin(algebra);
    for (size_t i = 0; i < dim->term_count; i++) {
        gx_term part;
        if (term_quotient(algebra, dim->terms[i], divisor, &part))
            gx_sum_add_term(algebra, part);
    }
    if (divisor.factor_count == 0 && divisor.coefficient > 0)
        gx_sum_add_term(algebra,
                        (gx_term){gx_floor_div(dim->constant, divisor.coefficient), 0, NULL});
    const gx_dim *quotient = gx_sum_end(algebra, sum);
    const gx_dim *whole = gx_dim_mul(algebra, quotient, gx_dim_of_term(algebra, divisor));
    return (gx_division){quotient, gx_poly_add(algebra, dim, whole, -1)};
}

gx_division gx_poly_divide(gx_algebra *algebra, const gx_dim *dim, const gx_dim *divisor) {
    gx_term leading = term_at(divisor, divisor->term_count);
    gx_division result = {gx_dim_constant(algebra, 0), dim};
    if (leading.coefficient == 0)
        return result;
    if (divisor->term_count + (divisor->constant != 0) == 1)
        return divide_by_term(algebra, dim, leading);
    for (size_t step = 0; step < MAX_DIVISION_STEPS; step++) {
        const gx_dim *part = divide_by_term(algebra, result.rest, leading).quotient;
        if (gx_dim_is(part, 0))
            break;
        result.quotient = gx_poly_add(algebra, result.quotient, part, 1);
        result.rest = gx_poly_add(algebra, result.rest, gx_dim_mul(algebra, part, divisor), -1);
    }
    return result;
}

static size_t power_in(gx_term term, const gx_atom *atom) {
    size_t power = 0;
    for (size_t i = 0; i < term.factor_count; i++)
        power += term.factors[i] == atom;
    return power;
}

const gx_dim *gx_poly_common_factor(gx_algebra *algebra, gx_term term, const gx_dim *dim) {
    const gx_atom *factors[MAX_FACTORS];
    size_t count = 0;
    for (size_t i = 0; i < term.factor_count && dim->constant == 0; i++) {
        const gx_atom *atom = term.factors[i];
        size_t taken = power_in((gx_term){1, count, factors}, atom);
        bool divides = gx_atom_inside(atom)->is_size;
        for (size_t j = 0; j < dim->term_count; j++)
            divides &= power_in(dim->terms[j], atom) > taken;
        if (divides)
            factors[count++] = atom;
    }
    int64_t coefficient = gx_gcd(term.coefficient, gx_dim_divisor(dim));
    return gx_dim_of_term(algebra, gx_term_make(algebra, coefficient, factors, count));
}

/* ---- The public arithmetic ---- */

const gx_dim *gx_dim_constant(gx_algebra *algebra, int64_t value) {
    const gx_term term = {value, 0, NULL};
    return intern(algebra, &term, 1);
}

const gx_dim *gx_dim_add(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    return gx_dim_recombine(algebra, gx_poly_add(algebra, left, right, 1));
}

const gx_dim *gx_dim_sub(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    /* The constants are subtracted as they are, since the least one has no negation. */
    gx_term constant = {0, 0, NULL};
    algebra->overflowed |=
        __builtin_sub_overflow(left->constant, right->constant, &constant.coefficient);
    size_t sum = gx_sum_begin(algebra);
    gx_sum_add_term(algebra, constant);
    for (size_t i = 0; i < left->term_count; i++)
        gx_sum_add_term(algebra, left->terms[i]);
    for (size_t i = 0; i < right->term_count; i++) {
        gx_term term = right->terms[i];
        term.coefficient = multiply(algebra, term.coefficient, -1);
        gx_sum_add_term(algebra, term);
    }
    return gx_dim_recombine(algebra, gx_sum_end(algebra, sum));
}

const gx_dim *gx_dim_affine(gx_algebra *algebra, const gx_dim *dim, int64_t scale, int64_t offset) {
    size_t sum = gx_sum_begin(algebra);
    gx_sum_add(algebra, dim, scale);
    gx_sum_add_term(algebra, (gx_term){offset, 0, NULL});
    return gx_sum_end(algebra, sum);
}

const gx_dim *gx_dim_mul(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    if (left->term_count == 0)
        return left->constant == 1 ? right : gx_dim_affine(algebra, right, left->constant, 0);
    if (right->term_count == 0)
        return right->constant == 1 ? left : gx_dim_affine(algebra, left, right->constant, 0);
    size_t sum = gx_sum_begin(algebra);
    for (size_t i = left->constant == 0; i <= left->term_count; i++)
        for (size_t j = right->constant == 0; j <= right->term_count; j++)
            gx_sum_add_term(algebra, term_product(algebra, term_at(left, i), term_at(right, j)));
    return gx_sum_end(algebra, sum);
}

static bool any_is_zero(const gx_dim *const *dims, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (gx_dim_is(dims[i], 0))
            return true;
    return false;
}

const gx_dim *gx_dim_product(gx_algebra *algebra, const gx_dim *const *dims, size_t count) {
    const gx_dim *product = gx_dim_constant(algebra, !any_is_zero(dims, count));
    for (size_t i = 0; i < count; i++)
        product = gx_dim_mul(algebra, product, dims[i]);
    return product;
}

const gx_dim *gx_dim_flatten(gx_algebra *algebra, const gx_dim *const *coordinates,
                             const gx_dim *const *shape, size_t rank) {
    const gx_dim *position = gx_dim_constant(algebra, 0);
    for (size_t i = 0; i < rank; i++)
        position = gx_dim_add(algebra, gx_dim_mul(algebra, position, shape[i]), coordinates[i]);
    return position;
}

void gx_dim_unflatten(gx_algebra *algebra, const gx_dim *position, const gx_dim *const *shape,
                      size_t rank, const gx_dim **coordinates) {
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    bool is_empty = any_is_zero(shape, rank);
    size_t outermost = 0;
    while (outermost < rank && gx_dim_is(shape[outermost], 1))
        outermost++;
    for (size_t i = rank; i-- > 0;) {
        if (is_empty || i < outermost) {
            coordinates[i] = zero;
        } else if (i == outermost) {
            coordinates[i] = position;
        } else {
            coordinates[i] = gx_dim_mod(algebra, position, shape[i]);
            position = gx_dim_div(algebra, position, shape[i]);
        }
    }
}

bool gx_dim_is_constant(const gx_dim *dim, int64_t *value) {
    if (dim->term_count == 0 && value)
        *value = dim->constant;
    return dim->term_count == 0;
}

bool gx_dim_is(const gx_dim *dim, int64_t value) {
    return dim->term_count == 0 && dim->constant == value;
}

int64_t gx_dim_divisor(const gx_dim *dim) {
    int64_t divisor = gx_gcd(dim->constant, 0);
    for (size_t i = 0; i < dim->term_count; i++)
        divisor = gx_gcd(divisor, dim->terms[i].coefficient);
    return divisor;
}
