/* Lanes: one thread computes neighbouring points, and moves their elements together. */
#include "backends/codegen/state.h"

/* ---- Merging accesses ---- */

static const gx_dim *without_constant(gx_algebra *algebra, const gx_dim *dim) {
    return gx_dim_sub(algebra, dim, gx_dim_constant(algebra, dim->constant));
}

/* The aligned access of `width` elements round `offsets[wanted]`, and how many of them are used. */
static size_t fill_access(gx_algebra *algebra, const gx_dim *const *offsets, size_t count,
                          size_t wanted, gx_access *access) {
    int64_t width = (int64_t)access->width;
    int64_t position = offsets[wanted]->constant & (width - 1);
    size_t used = 0;
    access->offset = gx_dim_affine(algebra, offsets[wanted], 1, -position);
    for (int64_t element = 0; element < width; element++) {
        const gx_dim *offset = gx_dim_affine(algebra, access->offset, 1, element);
        size_t member = element == position ? wanted : 0;
        while (member < count && offsets[member] != offset)
            member++;
        access->members[element] = member < count ? member : SIZE_MAX;
        used += member < count;
    }
    return used;
}

/* Gaps pay where half of the elements are used, and a narrower access would not hold those. */
static bool is_worth_gaps(const gx_access *access, size_t used) {
    size_t in_first_half = 0;
    for (size_t i = 0; i < access->width / 2; i++)
        in_first_half += access->members[i] != SIZE_MAX;
    return 2 * used >= access->width && in_first_half > 0 && in_first_half < used;
}

gx_access gx_access_find(gx_printer *printer, size_t slot, const gx_dim *const *offsets,
                         size_t count, size_t wanted, bool allows_gaps) {
    gx_algebra *algebra = printer->algebra;
    int64_t alignment = gx_dim_divisor(without_constant(algebra, offsets[wanted]));
    int64_t size_divisor = gx_dim_divisor(printer->kernel->slots[slot].buffer->count);
    size_t widest = printer->dialect->widest_access(printer, slot);
    gx_access access = {.width = widest < GX_MAX_LANES ? widest : GX_MAX_LANES};
    for (; access.width > 1; access.width /= 2) {
        if (alignment % (int64_t)access.width != 0)
            continue;
        size_t used = fill_access(algebra, offsets, count, wanted, &access);
        bool stays_inside = size_divisor % (int64_t)access.width == 0;
        if (used == access.width || (allows_gaps && stays_inside && is_worth_gaps(&access, used)))
            return access;
    }
    return (gx_access){offsets[wanted], 1, {wanted}};
}

/* ---- Expressions at a lane ---- */

gx_vector_axis gx_vector_axis_of(gx_algebra *algebra, gx_axis axis, size_t count) {
    if (count == 1)
        return (gx_vector_axis){axis, axis, 1};
    const gx_dim *groups =
        gx_dim_div(algebra, axis.extent, gx_dim_constant(algebra, (int64_t)count));
    return (gx_vector_axis){axis, gx_axis_new(algebra, groups), count};
}

gx_vector_axis gx_vector_axis_split(gx_algebra *algebra, gx_axis axis, size_t most) {
    int64_t divisor = gx_dim_divisor(axis.extent);
    size_t count = 1;
    while (divisor != 0 && count * 2 <= most && count * 2 <= GX_MAX_LANES &&
           divisor % (int64_t)(count * 2) == 0)
        count *= 2;
    return gx_vector_axis_of(algebra, axis, count);
}

typedef struct lane_view {
    gx_algebra *algebra;
    const gx_vector_axis *lanes;
    size_t lane;
} lane_view;

/* 8 * g + 3 >= 0 becomes g >= 0, so that lanes which must agree have one condition. */
static const gx_expr *reduce_condition(gx_algebra *algebra, const gx_expr *condition) {
    const gx_dim *variable = without_constant(algebra, condition->dim);
    int64_t divisor = gx_dim_divisor(variable);
    if (divisor <= 1)
        return condition;
    const gx_dim *reduced = gx_dim_div(algebra, condition->dim, gx_dim_constant(algebra, divisor));
    return gx_expr_index_less(algebra, gx_dim_constant(algebra, -1), reduced);
}

static const gx_expr *replace_at_lane(void *context, const gx_expr *expr) {
    const lane_view *view = context;
    if (expr->op == GX_EXPR_ARGUMENT)
        return gx_expr_argument(view->algebra, expr->type, view->lane ^ expr->slot);
    if (expr->op == GX_EXPR_NOT_NEGATIVE &&
        gx_dim_uses(view->algebra, expr->dim, view->lanes->group.index))
        return reduce_condition(view->algebra, expr);
    return expr;
}

static const gx_dim *index_at_lane(const lane_view *view) {
    return gx_dim_affine(view->algebra, view->lanes->group.index, (int64_t)view->lanes->count,
                         (int64_t)view->lane);
}

const gx_expr *gx_vector_axis_expr(gx_algebra *algebra, const gx_vector_axis *lanes,
                                   const gx_expr *expr, size_t lane) {
    lane_view view = {algebra, lanes, lane};
    const gx_dim *index = index_at_lane(&view);
    gx_rewrite rewrite = {1, &lanes->axis.index, &index, replace_at_lane, &view};
    return index == lanes->axis.index ? expr : gx_expr_rewrite(algebra, expr, &rewrite);
}

const gx_dim *gx_vector_axis_dim(gx_algebra *algebra, const gx_vector_axis *lanes,
                                 const gx_dim *dim, size_t lane) {
    lane_view view = {algebra, lanes, lane};
    const gx_dim *index = index_at_lane(&view);
    gx_rewrite rewrite = {1, &lanes->axis.index, &index, replace_at_lane, &view};
    return index == lanes->axis.index ? dim : gx_dim_rewrite(algebra, dim, &rewrite);
}

void gx_print_lanes(gx_printer *printer, const gx_vector_axis *lanes, const gx_expr *expr,
                    const char **values) {
    const gx_expr *exprs[GX_MAX_LANES] = {0};
    for (size_t lane = 0; lane < lanes->count; lane++)
        exprs[lane] = gx_vector_axis_expr(printer->algebra, lanes, expr, lane);
    gx_print_exprs(printer, exprs, lanes->count, values);
}

/* ---- Stores ---- */

typedef GX_ARRAY(gx_store) store_list;

/* Takes the stores that have this condition out of `pending`. */
static store_list take_stores(gx_printer *printer, store_list *pending, const gx_expr *condition) {
    store_list taken = {0};
    size_t kept = 0;
    for (size_t i = 0; i < pending->count; i++) {
        if (pending->items[i].condition == condition)
            GX_PUSH(printer->arena, taken, pending->items[i]);
        else
            pending->items[kept++] = pending->items[i];
    }
    pending->count = kept;
    return taken;
}

static const char **print_store_values(gx_printer *printer, store_list stores) {
    gx_expr_list needed = {0};
    for (size_t i = 0; i < stores.count; i++)
        GX_PUSH(printer->arena, needed, stores.items[i].value);
    for (size_t i = 0; i < stores.count; i++)
        gx_list_data(printer, stores.items[i].offset, &needed);
    const char **values = GX_NEW_ARRAY(printer->arena, const char *, needed.count);
    gx_print_exprs(printer, needed.items, needed.count, values);
    return values;
}

static void print_writes(gx_printer *printer, store_list stores, const char **values) {
    const gx_dim **offsets = GX_NEW_ARRAY(printer->arena, const gx_dim *, stores.count);
    for (size_t first = 0; first < stores.count; first++) {
        if (!values[first])
            continue;
        size_t slot = stores.items[first].slot;
        for (size_t i = 0; i < stores.count; i++) {
            bool may_join = i == first || (values[i] && stores.items[i].slot == slot);
            offsets[i] = may_join ? stores.items[i].offset : NULL;
        }
        gx_access access = gx_access_find(printer, slot, offsets, stores.count, first, false);
        const char *elements[GX_MAX_LANES] = {0};
        const gx_expr *written[GX_MAX_LANES] = {0};
        for (size_t i = 0; i < access.width; i++) {
            elements[i] = values[access.members[i]];
            written[i] = stores.items[access.members[i]].value;
            values[access.members[i]] = NULL;
        }
        const char *offset = gx_print_dim(printer, access.offset);
        printer->written = written;
        printer->dialect->write(printer, slot, offset, access.width, elements);
        printer->written = NULL;
    }
}

static store_list stores_at_lanes(gx_printer *printer, const gx_vector_axis *lanes,
                                  gx_stores stores) {
    gx_algebra *algebra = printer->algebra;
    store_list list = {0};
    for (size_t i = 0; i < stores.count; i++) {
        for (size_t lane = 0; lane < lanes->count; lane++) {
            gx_store store = stores.items[i];
            store.offset = gx_vector_axis_dim(algebra, lanes, store.offset, lane);
            store.value = gx_vector_axis_expr(algebra, lanes, store.value, lane);
            if (store.condition)
                store.condition = gx_vector_axis_expr(algebra, lanes, store.condition, lane);
            if (store.condition != gx_expr_integer(algebra, GX_BOOL, false))
                GX_PUSH(printer->arena, list, store);
        }
    }
    return list;
}

void gx_print_stores(gx_printer *printer, const gx_vector_axis *lanes, gx_stores stores) {
    store_list pending = stores_at_lanes(printer, lanes, stores);
    store_list sure = take_stores(printer, &pending, NULL);
    const char **sure_values = print_store_values(printer, sure);
    while (pending.count > 0) {
        const gx_expr *condition = pending.items[0].condition;
        store_list guarded = take_stores(printer, &pending, condition);
        gx_print_open(printer, "if (%s)", gx_print_expr(printer, condition));
        print_writes(printer, guarded, print_store_values(printer, guarded));
        gx_print_close(printer);
    }
    print_writes(printer, sure, sure_values);
}
