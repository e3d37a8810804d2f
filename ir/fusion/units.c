/* Making, rewriting, measuring and ordering units. */
#include "ir/fusion/units.h"

/* A size that can change is never taken for smaller than this. */
#define LEAST_TYPICAL_SIZE 16

gx_unit *gx_unit_new(gx_fusion *fusion, gx_dtype type, size_t rank, const gx_dim *const *shape) {
    gx_unit *unit = GX_NEW(fusion->arena, gx_unit);
    unit->prim.kind = GX_PRIM_MAP;
    unit->prim.type = unit->layout.stored = type;
    unit->prim.rank = rank;
    for (size_t i = 0; i < rank; i++) {
        unit->prim.shape[i] = shape[i];
        unit->prim.index[i] = gx_axis_new(fusion->algebra, shape[i]).index;
        unit->layout.order[i] = i;
    }
    GX_PUSH(fusion->arena, fusion->units, unit);
    return unit;
}

gx_unit *gx_unit_outline(gx_fusion *fusion, const gx_expr *expr, const gx_axis *axes, size_t count,
                         const gx_expr **load) {
    const gx_dim *shape[GX_MAX_PRIM_RANK] = {0};
    const gx_dim *indices[GX_MAX_PRIM_RANK] = {0};
    for (size_t i = 0; i < count; i++) {
        shape[i] = axes[i].extent;
        indices[i] = axes[i].index;
    }
    gx_unit *unit = gx_unit_new(fusion, expr->type, count, shape);
    const gx_rewrite rename = {.count = count, .from = indices, .to = unit->prim.index};
    unit->parts[GX_PART_BODY] = gx_expr_rewrite(fusion->algebra, expr, &rename);
    *load = gx_unit_load(fusion, unit, indices);
    return unit;
}

size_t gx_unit_axes_in(gx_fusion *fusion, const gx_unit *unit, const gx_expr *expr, gx_axis *out) {
    size_t count = 0;
    for (size_t i = 0; i < unit->prim.rank; i++)
        if (gx_expr_uses(fusion->algebra, expr, unit->prim.index[i]))
            out[count++] = (gx_axis){unit->prim.index[i], unit->prim.shape[i]};
    return count;
}

/* ---- Rewriting ---- */

const gx_expr *gx_unit_load(gx_fusion *fusion, gx_unit *unit, const gx_dim *const *coordinates) {
    return gx_expr_load(fusion->algebra, &unit->prim, coordinates);
}

const gx_expr *gx_expr_at_load(gx_fusion *fusion, const gx_expr *expr, const gx_expr *load) {
    const gx_rewrite rewrite = {
        .count = load->prim->rank, .from = load->prim->index, .to = load->coordinates};
    return gx_expr_rewrite(fusion->algebra, expr, &rewrite);
}

const gx_expr *gx_load_expand(gx_fusion *fusion, const gx_expr *load) {
    return gx_expr_at_load(fusion, gx_loaded_unit(load)->parts[GX_PART_BODY], load);
}

static const gx_expr *swap_pair(void *context, const gx_expr *expr) {
    const gx_expr **pair = context;
    return expr == pair[0] ? pair[1] : expr;
}

const gx_expr *gx_expr_replace(gx_fusion *fusion, const gx_expr *expr, const gx_expr *from,
                               const gx_expr *to) {
    const gx_expr *pair[] = {from, to};
    const gx_rewrite rewrite = {.replace = swap_pair, .context = pair};
    return gx_expr_rewrite(fusion->algebra, expr, &rewrite);
}

void gx_unit_rewrite(gx_fusion *fusion, gx_unit *unit, const gx_rewrite *rewrite) {
    for (size_t i = 0; i < GX_PART_COUNT; i++)
        if (unit->parts[i])
            unit->parts[i] = gx_expr_rewrite(fusion->algebra, unit->parts[i], rewrite);
    for (size_t i = 0; unit->product && i < unit->prim.rank; i++)
        unit->product->place[i] = gx_dim_rewrite(fusion->algebra, unit->product->place[i], rewrite);
    if (unit->product && unit->product->attention.cache_line)
        unit->product->attention.cache_line =
            gx_dim_rewrite(fusion->algebra, unit->product->attention.cache_line, rewrite);
    if (unit->product && unit->product->matmul.real_terms)
        unit->product->matmul.real_terms =
            gx_expr_rewrite(fusion->algebra, unit->product->matmul.real_terms, rewrite);
}

void gx_unit_absorb(gx_fusion *fusion, gx_unit *unit, gx_unit *absorbed) {
    GX_PUSH(fusion->arena, unit->provenance.absorbed, absorbed);
}

void gx_unit_credit(gx_unit *helper, const gx_unit *served) {
    helper->prim.node = served->prim.node;
    helper->prim.id = served->prim.id;
}

/* ---- Axes and sizes ---- */

gx_axis_set gx_unit_all_axes(const gx_unit *unit) {
    gx_axis_set axes = 0;
    for (size_t i = 0; i < unit->prim.rank; i++)
        axes |= (gx_axis_set)!gx_dim_is(unit->prim.shape[i], 1) << i;
    return axes;
}

gx_axis_set gx_unit_axes_of_expr(gx_fusion *fusion, const gx_unit *unit, const gx_expr *expr) {
    gx_axis_set axes = 0;
    for (size_t i = 0; i < unit->prim.rank; i++)
        axes |= (gx_axis_set)gx_expr_uses(fusion->algebra, expr, unit->prim.index[i]) << i;
    return axes;
}

gx_axis_set gx_unit_axes_of_dim(gx_fusion *fusion, const gx_unit *unit, const gx_dim *dim) {
    return gx_unit_axes_of_expr(fusion, unit, gx_expr_index(fusion->algebra, GX_I64, dim));
}

const gx_dim *gx_unit_extent(gx_fusion *fusion, const gx_unit *unit, gx_axis_set axes) {
    const gx_dim *extents[GX_MAX_PRIM_RANK];
    size_t count = 0;
    for (size_t i = 0; i < unit->prim.rank; i++)
        if (gx_axis_set_has(axes, i))
            extents[count++] = unit->prim.shape[i];
    return gx_dim_product(fusion->algebra, extents, count);
}

bool gx_unit_is_empty(const gx_unit *unit) {
    for (size_t i = 0; i < unit->prim.rank; i++)
        if (gx_dim_is(unit->prim.shape[i], 0))
            return true;
    return false;
}

double gx_typical_size(const gx_fusion *fusion, const gx_dim *size) {
    int64_t value = gx_dim_capacity(size, fusion->typical_symbols, fusion->typical_symbols);
    return value > 1 || gx_dim_is_constant(size, NULL) ? (double)value : LEAST_TYPICAL_SIZE;
}

double gx_typical_count(const gx_fusion *fusion, const gx_unit *unit, gx_axis_set axes) {
    double count = 1;
    for (size_t i = 0; i < unit->prim.rank; i++)
        if (gx_axis_set_has(axes, i))
            count *= gx_typical_size(fusion, unit->prim.shape[i]);
    return count;
}

double gx_typical_elements(const gx_fusion *fusion, const gx_unit *unit) {
    return gx_typical_count(fusion, unit, gx_unit_all_axes(unit));
}

bool gx_sizes_match(gx_fusion *fusion, const gx_dim *left, const gx_dim *right) {
    gx_algebra *algebra = fusion->algebra;
    if (left == right)
        return true;
    if (!left->is_size || !right->is_size || left->term_count == 0 || right->term_count == 0 ||
        gx_dim_is_general(algebra, left) || gx_dim_is_general(algebra, right))
        return false;
    if (gx_dim_value(algebra, left) == gx_dim_value(algebra, right))
        return gx_dim_equal(algebra, left, right);
    gx_dim_note_hunch(algebra, GX_HUNCH_UNEQUAL, left, right);
    return false;
}

gx_digits gx_axes_digits(gx_fusion *fusion, const gx_axis *axes, size_t count) {
    const gx_dim **extents = GX_NEW_ARRAY(fusion->arena, const gx_dim *, count);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (!gx_dim_is(axes[i].extent, 1))
            extents[kept++] = axes[i].extent;
    }
    return (gx_digits){kept, extents};
}

gx_axis gx_axes_flatten(gx_fusion *fusion, const gx_axis *axes, size_t count,
                        const gx_dim **coordinates) {
    const gx_dim *extents[GX_MAX_PRIM_RANK] = {0};
    for (size_t i = 0; i < count; i++)
        extents[i] = axes[i].extent;
    gx_axis flat = gx_axis_new(fusion->algebra, gx_dim_product(fusion->algebra, extents, count));
    gx_dim_unflatten(fusion->algebra, flat.index, extents, count, coordinates);
    return flat;
}

/* ---- Ordering ---- */

typedef struct source_finder {
    gx_fusion *fusion;
    gx_unit *unit;
} source_finder;

static bool is_written_by(const gx_unit *unit, const gx_unit *writer) {
    return unit == writer ||
           (unit->in_place.patch ? unit->in_place.patch : unit)->siblings.leader == writer;
}

static void note_source(void *context, const gx_expr *expr) {
    const source_finder *finder = context;
    if (expr->op != GX_EXPR_LOAD || is_written_by(gx_loaded_unit(expr), finder->unit))
        return;
    gx_units *sources = &finder->unit->sources;
    for (size_t i = sources->count; i-- > 0;)
        if (sources->items[i] == gx_loaded_unit(expr))
            return;
    GX_PUSH(finder->fusion->arena, *sources, gx_loaded_unit(expr));
}

/* Siblings run as their leader, which thus needs what any of them loads. */
static void find_sources(gx_fusion *fusion, gx_unit *unit) {
    source_finder finder = {fusion, unit};
    gx_unit *writer = unit->siblings.leader ? unit->siblings.leader : unit->in_place.patch;
    unit->sources.count = 0;
    if (writer) {
        GX_PUSH(fusion->arena, unit->sources, writer);
        return;
    }
    for (const gx_unit *member = unit; member; member = member->siblings.next)
        for (size_t i = 0; i < GX_PART_COUNT; i++)
            if (member->parts[i])
                gx_expr_visit(fusion->algebra, member->parts[i], note_source, &finder);
}

static void mark_live(gx_fusion *fusion, size_t live) {
    gx_units waiting = {0};
    for (size_t i = 0; i < fusion->outputs.count; i++)
        GX_PUSH(fusion->arena, waiting, fusion->outputs.items[i]);
    while (waiting.count > 0) {
        gx_unit *unit = waiting.items[--waiting.count];
        if (unit->mark == live)
            continue;
        unit->mark = live;
        unit->position = 0;
        unit->consumers.count = 0;
        find_sources(fusion, unit);
        for (size_t i = 0; i < unit->sources.count; i++)
            GX_PUSH(fusion->arena, waiting, unit->sources.items[i]);
    }
}

static bool has_constant_extents(const gx_unit *unit) {
    bool constant = true;
    for (size_t i = 0; i < unit->prim.rank; i++)
        constant &= gx_dim_is_constant(unit->prim.shape[i], NULL);
    for (size_t i = 0; unit->product && i < unit->product->depth_count; i++)
        constant &= gx_dim_is_constant(unit->product->depth[i].extent, NULL);
    return constant;
}

static bool is_constant(gx_fusion *fusion, const gx_unit *unit) {
    if (unit->prim.kind == GX_PRIM_CONSTANT)
        return true;
    gx_prim_kind kind = unit->prim.kind;
    if ((kind != GX_PRIM_MAP && kind != GX_PRIM_MATMUL && kind != GX_PRIM_SCAN) ||
        unit->is_output || unit->is_transient || unit->in_place.state || unit->sharing.whole ||
        gx_unit_is_attention(unit) || !has_constant_extents(unit))
        return false;
    for (size_t i = 0; i < unit->sources.count; i++)
        if (!unit->sources.items[i]->is_constant)
            return false;
    gx_survey survey = gx_survey_unit(fusion, unit);
    return gx_survey_is_constant(&survey);
}

static void append_sorted(gx_fusion *fusion, gx_units *sorted, gx_unit *unit) {
    unit->position = sorted->count;
    unit->is_constant = is_constant(fusion, unit);
    GX_PUSH(fusion->arena, *sorted, unit);
    for (size_t i = 0; i < unit->sources.count; i++)
        GX_PUSH(fusion->arena, unit->sources.items[i]->consumers, unit);
}

/* The old order is kept where it can be. A unit on the path counts its sources in `position`. */
void gx_fusion_sort(gx_fusion *fusion) {
    size_t live = ++fusion->mark;
    size_t reached = ++fusion->mark;
    mark_live(fusion, live);
    gx_units sorted = {0};
    gx_units path = {0};
    for (size_t i = 0; i < fusion->units.count; i++) {
        gx_unit *next = fusion->units.items[i];
        do {
            if (next->mark == live) {
                next->mark = reached;
                GX_PUSH(fusion->arena, path, next);
            }
            gx_unit *top = path.count > 0 ? path.items[path.count - 1] : NULL;
            if (top && top->position < top->sources.count)
                next = top->sources.items[top->position++];
            else if (top)
                append_sorted(fusion, &sorted, path.items[--path.count]);
        } while (path.count > 0);
    }
    fusion->units = sorted;
}
