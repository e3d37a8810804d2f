/* Cooley and Tukey's method with large radices. With a length of r * M, and w as a root of unity:
 *     X[k + r j] = sum over m of w^(r m j) * w^(m k) * (sum over n of w^(M n k) * x[n M + m])
 * So each *pass* is a matmul by the matrix of its radix r, and then a map that multiplies by the
 * twiddle factors w^(m k). A length with a large prime factor goes by Bluestein's convolution. */
#include "ir/ops/fourier.h"

#include "base/checked.h"
#include "ir/ops/product.h"

#include <math.h>

enum {
    USUAL_RADIX = 32,
    LARGEST_RADIX = 256,
    MOST_PASSES = 32
};

typedef struct plan {
    gx_lowering *lowering;
    gx_algebra *algebra;
    gx_dtype type;
    const gx_dim *signals;
    gx_fourier form;
    size_t pass_count;
    int64_t radices[MOST_PASSES];
} plan;

const gx_expr *gx_cosine_of_steps(gx_algebra *algebra, gx_dtype type, const gx_dim *angle,
                                  const gx_dim *length) {
    const gx_dim *period = gx_dim_affine(algebra, length, 4, 0);
    const gx_dim *folded = gx_dim_min(algebra, angle, gx_dim_sub(algebra, period, angle));
    const gx_expr *quarters =
        gx_div(algebra, gx_expr_index(algebra, type, gx_dim_sub(algebra, length, folded)),
               gx_expr_index(algebra, type, length));
    return gx_expr_unary(algebra, GX_EXPR_SIN, gx_affine(algebra, quarters, M_PI_2, 0));
}

/* An imaginary part is a quarter of a turn ahead. */
const gx_dim *gx_angle_between_parts(gx_algebra *algebra, const gx_dim *turn, const gx_dim *length,
                                     bool is_inverse, const gx_dim *from, const gx_dim *to) {
    const gx_dim *quarters = gx_dim_affine(algebra, gx_dim_sub(algebra, from, to), 1, 8);
    const gx_dim *steps =
        gx_dim_affine(algebra, gx_dim_mod(algebra, turn, length), is_inverse ? 4 : -4, 0);
    return gx_dim_mod(algebra, gx_dim_add(algebra, steps, gx_dim_mul(algebra, quarters, length)),
                      gx_dim_affine(algebra, length, 4, 0));
}

/* ---- Short names ---- */

static const gx_dim *size(const plan *fft, int64_t value) {
    return gx_dim_constant(fft->algebra, value);
}

static const gx_dim *upper(const plan *fft, const gx_dim *index, int64_t divisor) {
    return gx_dim_div(fft->algebra, index, size(fft, divisor));
}

static const gx_dim *lower(const plan *fft, const gx_dim *index, int64_t divisor) {
    return gx_dim_mod(fft->algebra, index, size(fft, divisor));
}

static const gx_dim *joined(const plan *fft, const gx_dim *high, int64_t place, const gx_dim *low) {
    return gx_dim_add(fft->algebra, gx_dim_affine(fft->algebra, high, place, 0), low);
}

static const gx_expr *factor(const plan *fft, const gx_dim *turn, int64_t length,
                             const gx_dim *from, const gx_dim *to) {
    const gx_dim *angle = gx_angle_between_parts(fft->algebra, turn, size(fft, length),
                                                 fft->form.is_inverse, from, to);
    return gx_cosine_of_steps(fft->algebra, fft->type, angle, size(fft, length));
}

/* It is worked out once, at set-up. */
static gx_prim *new_table(const plan *fft, size_t rank, const gx_dim *const *shape) {
    gx_prim *table = gx_lower_map(fft->lowering, fft->type, rank, shape);
    table->is_repacked = true;
    return table;
}

/* ---- Passes. Their tensors are [signals, times left, frequencies so far, part and digit]. ---- */

/* Radices near the root that would take the fewest passes. Returns false if one is too large. */
static bool choose_radices(plan *fft) {
    fft->pass_count = 0;
    int64_t rest = fft->form.length;
    do {
        double passes = ceil(log((double)rest) / log(USUAL_RADIX + 0.5));
        double wanted = pow((double)rest, 1 / passes);
        int64_t best = 0;
        for (int64_t radix = 2; radix <= gx_min(rest, LARGEST_RADIX); radix++)
            if (rest % radix == 0 && (best == 0 || (double)(radix * best) <= wanted * wanted + 0.5))
                best = radix;
        if (best == 0)
            return false;
        fft->radices[fft->pass_count++] = best;
        rest /= best;
    } while (rest > 1);
    return true;
}

static gx_prim *take_first_digit(const plan *fft, gx_prim *signals) {
    int64_t radix = fft->radices[0];
    int64_t times = fft->form.length / radix;
    const gx_dim *shape[] = {fft->signals, size(fft, times), size(fft, 1),
                             gx_dim_affine(fft->algebra, signals->shape[2], radix, 0)};
    gx_prim *map = gx_lower_map(fft->lowering, fft->type, GX_COUNT(shape), shape);
    const gx_dim *at[] = {map->index[0],
                          joined(fft, lower(fft, map->index[3], radix), times, map->index[1]),
                          upper(fft, map->index[3], radix)};
    map->body = gx_expr_load(fft->algebra, signals, at);
    map->is_repacked = true;
    return map;
}

static gx_prim *transform_digit(const plan *fft, gx_prim *digits, int64_t radix, int64_t kept,
                                int64_t parts) {
    gx_algebra *algebra = fft->algebra;
    const gx_dim *shape[] = {digits->shape[0], digits->shape[1], digits->shape[2],
                             size(fft, parts * kept)};
    gx_prim *matrix = new_table(fft, 2, (const gx_dim *[]){digits->shape[3], shape[3]});
    const gx_dim *const *own = matrix->index;
    matrix->body =
        factor(fft, gx_dim_mul(algebra, lower(fft, own[0], radix), lower(fft, own[1], kept)), radix,
               upper(fft, own[0], radix), upper(fft, own[1], kept));
    gx_prim *product = gx_product_begin(fft->lowering, fft->type, GX_COUNT(shape), shape);
    const gx_dim *at[] = {gx_product_depth(fft->lowering, product, digits->shape[3]),
                          product->index[3]};
    gx_product_end(fft->lowering, product,
                   gx_lower_load_along(fft->lowering, digits, product->index, 3, at[0]),
                   gx_expr_load(algebra, matrix, at), fft->type);
    return product;
}

/* Moves the digit just transformed to the frequencies, and the next one of the times to the end. */
static gx_prim *twiddle(const plan *fft, gx_prim *sums, int64_t radix, int64_t next) {
    gx_algebra *algebra = fft->algebra;
    int64_t times = sums->shape[1]->constant / next;
    const gx_dim *entries[] = {size(fft, 2), size(fft, times), size(fft, radix),
                               size(fft, 2 * next)};
    gx_prim *table = new_table(fft, GX_COUNT(entries), entries);
    const gx_dim *time = joined(fft, lower(fft, table->index[3], next), times, table->index[1]);
    table->body = factor(fft, gx_dim_mul(algebra, time, table->index[2]), radix * next * times,
                         table->index[0], upper(fft, table->index[3], next));

    const gx_dim *shape[] = {fft->signals, entries[1],
                             gx_dim_affine(algebra, sums->shape[2], radix, 0), entries[3]};
    gx_prim *map = gx_lower_map(fft->lowering, fft->type, GX_COUNT(shape), shape);
    const gx_dim *const *own = map->index;
    const gx_dim *digit = lower(fft, own[2], radix);
    for (int64_t part = 0; part < 2; part++) {
        const gx_dim *at[] = {own[0], joined(fft, lower(fft, own[3], next), times, own[1]),
                              upper(fft, own[2], radix),
                              joined(fft, size(fft, part), radix, digit)};
        const gx_dim *entry[] = {size(fft, part), own[1], digit, own[3]};
        const gx_expr *term =
            gx_mul(algebra, gx_expr_load(algebra, sums, at), gx_expr_load(algebra, table, entry));
        map->body = part == 0 ? term : gx_add(algebra, map->body, term);
    }
    return map;
}

/* The passes leave the digits of a frequency in reverse. */
static gx_prim *put_in_order(const plan *fft, gx_prim *sums, int64_t kept) {
    const gx_dim *shape[] = {fft->signals, size(fft, fft->form.kept), size(fft, fft->form.parts)};
    gx_prim *map = gx_lower_map(fft->lowering, fft->type, GX_COUNT(shape), shape);
    const gx_dim *reversed = size(fft, 0);
    int64_t place = 1;
    for (size_t pass = 0; pass + 1 < fft->pass_count; place *= fft->radices[pass++]) {
        const gx_dim *digit = lower(fft, upper(fft, map->index[1], place), fft->radices[pass]);
        reversed = joined(fft, reversed, fft->radices[pass], digit);
    }
    const gx_dim *at[] = {map->index[0], size(fft, 0), reversed,
                          joined(fft, map->index[2], kept, upper(fft, map->index[1], place))};
    map->body = gx_expr_load(fft->algebra, sums, at);
    return map;
}

static gx_prim *take_passes(const plan *fft, gx_prim *signals) {
    gx_prim *digits = take_first_digit(fft, signals);
    size_t last = fft->pass_count - 1;
    for (size_t pass = 0; pass < last; pass++) {
        int64_t radix = fft->radices[pass];
        digits = twiddle(fft, transform_digit(fft, digits, radix, radix, 2), radix,
                         fft->radices[pass + 1]);
    }
    int64_t kept = gx_ceil_div(fft->form.kept, fft->form.length / fft->radices[last]);
    return put_in_order(
        fft, transform_digit(fft, digits, fft->radices[last], kept, fft->form.parts), kept);
}

/* ---- Bluestein: with c[n] = w^(n n / 2), X[k] = c[k] * sum over n of x[n] c[n] / c[k - n] ---- */

/* The first `count` of `numbers` times those of one signal of `factors`, and then zeros. */
static gx_prim *multiply(const plan *fft, gx_prim *numbers, gx_prim *factors, int64_t count,
                         int64_t length, int64_t parts) {
    gx_algebra *algebra = fft->algebra;
    const gx_dim *shape[] = {fft->signals, size(fft, length), size(fft, parts)};
    gx_prim *map = gx_lower_map(fft->lowering, fft->type, GX_COUNT(shape), shape);
    const gx_dim *at[] = {size(fft, 0), map->index[1], map->index[2]};
    const gx_expr *product =
        gx_mul(algebra, gx_lower_load_along(fft->lowering, numbers, map->index, 2, at[0]),
               gx_expr_load(algebra, factors, at));
    if (gx_dim_is(numbers->shape[2], 2)) {
        at[2] = gx_dim_affine(algebra, map->index[2], -1, 1);
        const gx_expr *sign =
            gx_expr_index(algebra, fft->type, gx_dim_affine(algebra, map->index[2], 2, -1));
        const gx_expr *imaginary =
            gx_lower_load_along(fft->lowering, numbers, map->index, 2, size(fft, 1));
        product = gx_add(
            algebra, product,
            gx_mul(algebra, imaginary, gx_mul(algebra, sign, gx_expr_load(algebra, factors, at))));
    }
    map->body =
        gx_expr_branch(algebra, gx_expr_index_less(algebra, map->index[1], size(fft, count)),
                       product, gx_like(algebra, product, 0));
    return map;
}

/* c, or for the filter, 1 / c on both sides of 0 and over the length. */
static gx_prim *chirp(const plan *fft, int64_t length, bool is_filter) {
    gx_algebra *algebra = fft->algebra;
    const gx_dim *shape[] = {size(fft, 1), size(fft, length), size(fft, 2)};
    gx_prim *table = new_table(fft, GX_COUNT(shape), shape);
    const gx_dim *time = table->index[1];
    if (is_filter)
        time = gx_dim_min(algebra, time, gx_dim_affine(algebra, time, -1, length));
    const gx_dim *parts[] = {size(fft, 0), table->index[2]};
    table->body = factor(fft, gx_dim_mul(algebra, time, time), 2 * fft->form.length,
                         parts[is_filter], parts[!is_filter]);
    table->body = gx_affine(algebra, table->body, is_filter ? 1 / (double)length : 1, 0);
    return table;
}

static gx_prim *convolve_chirps(const plan *fft, gx_prim *signals) {
    gx_fourier form = fft->form;
    int64_t length = 1;
    while (length < 2 * form.length - 1)
        length *= 2;
    gx_fourier whole = {length, length, 2, false};
    gx_prim *turns = chirp(fft, form.length, false);
    gx_prim *filter = gx_lower_fourier(fft->lowering, chirp(fft, length, true), whole);
    filter->is_repacked = true;
    gx_prim *spectrum = gx_lower_fourier(
        fft->lowering, multiply(fft, signals, turns, form.length, length, 2), whole);
    gx_prim *sums =
        gx_lower_fourier(fft->lowering, multiply(fft, spectrum, filter, length, length, 2),
                         (gx_fourier){length, form.kept, 2, true});
    return multiply(fft, sums, turns, form.kept, form.kept, form.parts);
}

gx_prim *gx_lower_fourier(gx_lowering *lowering, gx_prim *signals, gx_fourier form) {
    plan fft = {lowering, lowering->algebra, gx_computing_type(signals->type), signals->shape[0],
                form};
    return choose_radices(&fft) ? take_passes(&fft, signals) : convolve_chirps(&fft, signals);
}
