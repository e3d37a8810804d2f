/* The periods of a map's indices cut its loop into *digits*, which are then dealt out to the two
 * axes. Sizes are judged by their current values, with no guard, since any arrangement is right. */
#include "backends/cpu/arrangement.h"

#include "backends/cpu/access.h"

#include <string.h>

enum {
    MOST_DIGITS = GX_CPU_MOST_PERIODS + 1,
    LEAST_LANES = 5, /* fewer are better as rows */
    SHORT_ROW = 12,
    LONG_ROW = 32,
    LONG_RUN = 128 /* of lanes, in a tile with few rows */
};

typedef uint32_t digit_set;

/* Digits count from the fastest. `stores` have a variable for each. */
typedef struct digits {
    gx_algebra *algebra;
    size_t count;
    gx_axis axes[MOST_DIGITS];
    const gx_dim *places[MOST_DIGITS + 1]; /* the product of the extents before each */
    gx_stores stores;

    /* What visits find. */
    digit_set sought;
    digit_set found;
} digits;

gx_stores gx_cpu_rewrite_stores(gx_algebra *algebra, gx_stores stores, const gx_rewrite *rewrite) {
    gx_store *items = GX_NEW_ARRAY(gx_algebra_arena(algebra), gx_store, stores.count + 1);
    for (size_t i = 0; i < stores.count; i++) {
        const gx_store *old = &stores.items[i];
        items[i] = (gx_store){old->slot, gx_dim_rewrite(algebra, old->offset, rewrite),
                              gx_expr_rewrite(algebra, old->value, rewrite)};
        if (old->condition)
            items[i].condition = gx_expr_rewrite(algebra, old->condition, rewrite);
    }
    return (gx_stores){items, stores.count};
}

gx_stores gx_cpu_unroll(gx_algebra *algebra, gx_stores stores, const gx_dim *index, size_t count) {
    gx_store *items = GX_NEW_ARRAY(gx_algebra_arena(algebra), gx_store, count * stores.count);
    for (size_t turn = 0; turn < count; turn++) {
        const gx_dim *value = gx_dim_constant(algebra, (int64_t)turn);
        gx_stores own = gx_cpu_rewrite_stores(algebra, stores, &(gx_rewrite){1, &index, &value});
        memcpy(items + turn * stores.count, own.items, stores.count * sizeof *items);
    }
    return (gx_stores){items, count * stores.count};
}

gx_cpu_arrangement gx_cpu_split(gx_algebra *algebra, gx_stores stores, gx_axis flat,
                                const gx_dim *period) {
    if (!period)
        return (gx_cpu_arrangement){stores, gx_axis_new(algebra, gx_dim_constant(algebra, 1)),
                                    flat};
    gx_axis row = gx_axis_new(algebra, gx_dim_div(algebra, flat.extent, period));
    gx_axis column = gx_axis_new(algebra, period);
    const gx_dim *position =
        gx_dim_add(algebra, gx_dim_mul(algebra, row.index, period), column.index);
    const gx_rewrite split = {.count = 1, .from = &flat.index, .to = &position};
    return (gx_cpu_arrangement){gx_cpu_rewrite_stores(algebra, stores, &split), row, column,
                                gx_dim_is_constant(period, NULL) && period->constant < LEAST_LANES};
}

/* ---- Digits ---- */

static int64_t place_of(const digits *loop, size_t digit) {
    return gx_dim_value(loop->algebra, loop->places[digit]);
}

static void separate(digits *loop, gx_stores stores, gx_axis flat) {
    gx_algebra *algebra = loop->algebra;
    const gx_dim *position = gx_dim_constant(algebra, 0);
    for (size_t i = 0; i < loop->count; i++) {
        loop->axes[i] =
            gx_axis_new(algebra, gx_dim_div(algebra, loop->places[i + 1], loop->places[i]));
        position = gx_dim_add(algebra, position,
                              gx_dim_mul(algebra, loop->axes[i].index, loop->places[i]));
    }
    loop->stores = gx_cpu_rewrite_stores(algebra, stores, &(gx_rewrite){1, &flat.index, &position});
}

static digit_set digits_in(const digits *loop, const gx_dim *dim) {
    digit_set used = 0;
    for (size_t i = 0; i < loop->count; i++)
        used |= (digit_set)gx_dim_uses(loop->algebra, dim, loop->axes[i].index) << i;
    return used;
}

/* One axis for a set of digits, with `fastest` first if it is among them. Sets them in `values`. */
static gx_axis join(const digits *loop, digit_set set, size_t fastest, const gx_dim **values) {
    size_t order[MOST_DIGITS];
    const gx_dim *extents[MOST_DIGITS] = {0};
    const gx_dim *coordinates[MOST_DIGITS];
    size_t count = 0;
    for (size_t i = loop->count; i-- > 0;)
        if ((set >> i & 1) != 0 && i != fastest)
            order[count++] = i;
    if ((set >> fastest & 1) != 0)
        order[count++] = fastest;
    for (size_t i = 0; i < count; i++)
        extents[i] = loop->axes[order[i]].extent;
    gx_axis axis = gx_axis_new(loop->algebra, gx_dim_product(loop->algebra, extents, count));
    gx_dim_unflatten(loop->algebra, axis.index, extents, count, coordinates);
    for (size_t i = 0; i < count; i++)
        values[order[i]] = coordinates[i];
    return axis;
}

/* Each axis gets at least one digit. */
static gx_cpu_arrangement deal(const digits *loop, digit_set columns, size_t fastest_of_rows) {
    const gx_dim *from[MOST_DIGITS];
    const gx_dim *to[MOST_DIGITS];
    for (size_t i = 0; i < loop->count; i++)
        from[i] = loop->axes[i].index;
    gx_axis row = join(loop, ~columns, fastest_of_rows, to);
    gx_axis column = join(loop, columns, 0, to);
    const gx_rewrite rewrite = {loop->count, from, to};
    return (gx_cpu_arrangement){gx_cpu_rewrite_stores(loop->algebra, loop->stores, &rewrite), row,
                                column};
}

/* ---- Gathers ---- */

/* Finds the digits of those indices from data that use a digit which is sought. */
static void look_at_data(void *context, const gx_expr *expr) {
    digits *loop = context;
    for (size_t i = 0; expr->op == GX_EXPR_READ && i < expr->dim->term_count; i++) {
        const gx_term *term = &expr->dim->terms[i];
        for (size_t j = 0; j < term->factor_count; j++) {
            bool is_data = term->factors[j]->kind == GX_ATOM_DATA;
            digit_set used = is_data ? digits_in(loop, gx_atom_dim(term->factors[j])) : 0;
            loop->found |= (used & loop->sought) != 0 ? used : 0;
        }
    }
}

static digit_set digits_of_data(digits *loop, digit_set sought) {
    loop->sought = sought;
    loop->found = 0;
    gx_cpu_visit_stores(loop->algebra, loop->stores, look_at_data, loop);
    return loop->found;
}

/* Where the lanes are gathered, the digits that their indices do not use become the tile's rows, as
 * the channels of a resampled image. The indices are then worked out once for all of those. */
static bool try_sharing_indices(digits *loop, gx_cpu_arrangement *out) {
    digit_set all = (1U << loop->count) - 1;
    digit_set lanes = digits_of_data(loop, 1);
    for (size_t i = 1; lanes != 0 && i < loop->count && place_of(loop, i) < LONG_ROW; i++)
        if ((lanes >> (i - 1) & 1) != 0)
            lanes |= digits_of_data(loop, 1U << i);
    size_t lowest = (size_t)__builtin_ctz(~lanes);
    if (lanes == 0 || lanes == all || place_of(loop, lowest) < SHORT_ROW)
        return false;
    bool is_one_row = lanes >> lowest == 0 && place_of(loop, lowest) <= GX_CPU_TILE;
    *out = deal(loop, is_one_row ? lanes : all & ~lanes, 0);
    out->is_turned = !is_one_row;
    return true;
}

/* ---- Transposes ---- */

static void look_at_strides(void *context, const gx_expr *expr) {
    digits *loop = context;
    if (expr->op != GX_EXPR_READ || !gx_dim_uses(loop->algebra, expr->dim, loop->axes[0].index))
        return;
    for (size_t i = 0; i < loop->count; i++)
        if (gx_cpu_counts_with(expr->dim, loop->axes[i].index))
            loop->found |= 1U << i;
}

/* The digit along which a read has its neighbours goes down the tile. */
static bool try_transposing(digits *loop, gx_cpu_arrangement *out) {
    loop->found = 0;
    gx_cpu_visit_stores(loop->algebra, loop->stores, look_at_strides, loop);
    if (loop->found >> 2 == 0 || (loop->found & 2) != 0)
        return false;
    size_t digit = 2 + (size_t)__builtin_ctz(loop->found >> 2);
    if (gx_dim_value(loop->algebra, loop->axes[digit].extent) < SHORT_ROW)
        return false;
    *out = deal(loop, 1, digit);
    return true;
}

/* ---- Pairs ---- */

static void look_for_condition(void *context, const gx_expr *expr) {
    digits *loop = context;
    if (expr->op == GX_EXPR_NOT_NEGATIVE)
        loop->found |= loop->sought == 0 || digits_in(loop, expr->dim) == loop->sought;
}

/* With no `digit`, of any kind. */
static bool has_condition_on(digits *loop, gx_stores stores, digit_set digit) {
    loop->sought = digit;
    loop->found = 0;
    gx_cpu_visit_stores(loop->algebra, stores, look_for_condition, loop);
    return loop->found != 0;
}

/* Where a digit of two values chooses between formulas, as in RoPE, each value gets stores of its
 * own. They share their loads, and need no blending. */
static bool try_pairing(digits *loop, gx_stores stores, gx_axis flat, gx_cpu_arrangement *out) {
    gx_algebra *algebra = loop->algebra;
    size_t digit = gx_dim_is(loop->places[1], 2) ? 0 : 1;
    if (loop->count < 3 || !gx_dim_is_constant(loop->places[2], NULL) ||
        place_of(loop, digit + 1) != 2 * place_of(loop, digit) ||
        place_of(loop, 2) < 2 * SHORT_ROW || !has_condition_on(loop, stores, 0))
        return false;
    separate(loop, stores, flat);
    if (!has_condition_on(loop, loop->stores, 1U << digit))
        return false;
    loop->stores = gx_cpu_unroll(algebra, loop->stores, loop->axes[digit].index, 2);
    loop->axes[digit].extent = gx_dim_constant(algebra, 1);
    *out = deal(loop, 3, 2);
    return true;
}

/* ---- Choosing ---- */

typedef struct survey {
    gx_algebra *algebra;
    const gx_dim *column;
    bool has_gaps; /* between the neighbouring lanes of some read */
} survey;

static void look_for_gaps(void *context, const gx_expr *expr) {
    survey *look = context;
    look->has_gaps |= expr->op == GX_EXPR_READ && !gx_cpu_counts_with(expr->dim, look->column) &&
                      gx_dim_uses(look->algebra, expr->dim, look->column);
}

static bool has_gaps(gx_algebra *algebra, gx_cpu_arrangement tiles) {
    survey look = {algebra, tiles.column.index};
    gx_cpu_visit_stores(algebra, tiles.stores, look_for_gaps, &look);
    return look.has_gaps;
}

/* Short rows take in more digits, unless that leaves gaps and the next digit is better as lanes. */
static gx_cpu_arrangement lengthen_rows(const digits *loop, gx_stores stores, gx_axis flat,
                                        gx_cpu_arrangement usual) {
    int64_t least = place_of(loop, 1);
    size_t digit = 1;
    while (least < SHORT_ROW && digit + 1 < loop->count && place_of(loop, digit) < LONG_ROW &&
           (digit == 1 || place_of(loop, digit + 1) <= GX_CPU_TILE))
        digit++;
    if (digit == 1)
        return usual;
    gx_cpu_arrangement longer = gx_cpu_split(loop->algebra, stores, flat, loop->places[digit]);
    bool suits_tables = place_of(loop, digit) <= GX_CPU_TILE &&
                        !(usual.is_turned && place_of(loop, 2) / least >= LONG_RUN);
    return suits_tables || !has_gaps(loop->algebra, longer) ? longer : usual;
}

gx_cpu_arrangement gx_cpu_arrange(gx_algebra *algebra, gx_stores stores, gx_axis flat,
                                  gx_cpu_arrangement usual, bool keeps_order) {
    if (usual.column.index == flat.index)
        return usual;
    digits loop = {algebra, .places = {gx_dim_constant(algebra, 1)}};
    loop.count = gx_cpu_periods(algebra, stores, flat, loop.places + 1) + 1;
    loop.places[loop.count] = flat.extent;
    if (loop.count < 2 || place_of(&loop, 1) < 1)
        return usual;
    gx_cpu_arrangement better = usual;
    if (!keeps_order && try_pairing(&loop, stores, flat, &better))
        return better;
    bool is_gapped = has_gaps(algebra, usual);
    if (!is_gapped && !gx_cpu_is_short(usual.column.extent))
        return usual;
    bool may_reorder = is_gapped && !keeps_order;
    if (may_reorder)
        separate(&loop, stores, flat);
    if (may_reorder && try_sharing_indices(&loop, &better))
        return better;
    if (may_reorder && place_of(&loop, 1) >= LEAST_LANES && try_transposing(&loop, &better))
        return better;
    return lengthen_rows(&loop, stores, flat, usual);
}
