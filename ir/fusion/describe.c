/* What a schedule says about itself: the primitive in each buffer, and the nodes in each kernel. */
#include "ir/algebra/memo.h"
#include "ir/fusion/passes.h"

static gx_buffer_role role_of(const gx_unit *unit) {
    if (unit->is_output)
        return GX_BUFFER_OUTPUT;
    if (unit->prim.kind == GX_PRIM_INPUT)
        return GX_BUFFER_INPUT;
    if (unit->prim.kind == GX_PRIM_CONSTANT)
        return GX_BUFFER_CONSTANT;
    return unit->is_constant ? GX_BUFFER_PREPARED : GX_BUFFER_TEMPORARY;
}

/* The strides with which a view finds its elements in the buffer of `unit`; NULL if it has none. */
static const gx_dim **strides_of_view(gx_fusion *fusion, const gx_unit *unit, const gx_unit *view) {
    gx_algebra *algebra = fusion->algebra;
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    const gx_dim *rest = gx_unit_offset(fusion, unit, view->parts[GX_PART_BODY]->coordinates);
    const gx_dim **strides = GX_NEW_ARRAY(fusion->arena, const gx_dim *, view->prim.rank);
    for (size_t i = 0; i < view->prim.rank; i++) {
        const gx_dim *index = view->prim.index[i];
        const gx_dim *at_first = gx_dim_at(algebra, rest, index, zero);
        strides[i] = gx_dim_sub(
            algebra, gx_dim_at(algebra, rest, index, gx_dim_constant(algebra, 1)), at_first);
        if (!strides[i]->is_size ||
            gx_dim_add(algebra, at_first, gx_dim_mul(algebra, strides[i], index)) != rest)
            return NULL;
        rest = at_first;
    }
    return rest == zero ? strides : NULL;
}

/* A buffer that is a value of the graph can be compared with the oracle's. */
static void prefer_valued_view(gx_fusion *fusion, const gx_unit *unit, gx_buffer *buffer) {
    const gx_unit *view = unit->provenance.valued_view;
    if (buffer->role != GX_BUFFER_TEMPORARY || !view || (buffer->prim && buffer->prim->value))
        return;
    const gx_expr *body = view->parts[GX_PART_BODY];
    if (!body || body->op != GX_EXPR_LOAD || gx_loaded_unit(body) != unit)
        return;
    const gx_dim **strides = strides_of_view(fusion, unit, view);
    if (strides) {
        buffer->prim = view->original;
        buffer->strides = strides;
    }
}

static const gx_buffer_part *list_valued_parts(gx_fusion *fusion, const gx_unit *whole) {
    const gx_buffer_part *first = NULL;
    for (size_t i = 0; i < whole->sharing.parts.count; i++) {
        const gx_unit *unit = whole->sharing.parts.items[i];
        if (!unit->original || !unit->original->value)
            continue;
        const gx_dim **strides = GX_NEW_ARRAY(fusion->arena, const gx_dim *, whole->prim.rank);
        gx_unit_strides(fusion, whole, strides);
        const gx_buffer_part part = {unit->original, strides,
                                     gx_unit_offset(fusion, whole, unit->sharing.start), first};
        first = gx_arena_copy(fusion->arena, &part, 1, sizeof part);
    }
    return first;
}

gx_buffer *gx_unit_make_buffer(gx_fusion *fusion, const gx_unit *unit) {
    gx_buffer *buffer = GX_NEW(fusion->arena, gx_buffer);
    buffer->role = role_of(unit);
    buffer->type = unit->layout.stored;
    buffer->count = gx_unit_extent(fusion, unit, ~unit->layout.dropped);
    buffer->identity = unit->prim.identity;
    buffer->prim = unit->original;
    if (unit->original) {
        const gx_dim **strides = GX_NEW_ARRAY(fusion->arena, const gx_dim *, unit->prim.rank);
        gx_unit_strides(fusion, unit, strides);
        buffer->strides = strides;
    }
    buffer->parts = list_valued_parts(fusion, unit);
    prefer_valued_view(fusion, unit, buffer);
    return buffer;
}

/* Units are found latest first, so few have to move. */
static void sort_latest_first(gx_units units) {
    for (size_t i = 1; i < units.count; i++) {
        gx_unit *moved = units.items[i];
        size_t at = i;
        for (; at > 0 && units.items[at - 1]->prim.id < moved->prim.id; at--)
            units.items[at] = units.items[at - 1];
        units.items[at] = moved;
    }
}

void gx_kernel_list_nodes(gx_fusion *fusion, gx_unit *unit, gx_kernel *kernel) {
    gx_memo *seen = gx_memo_open(fusion->algebra);
    gx_units all = {0};
    GX_PUSH(fusion->arena, all, unit);
    for (size_t i = 0; i < all.count; i++) {
        const gx_units *absorbed = &all.items[i]->provenance.absorbed;
        for (size_t j = 0; j < absorbed->count; j++)
            if (gx_memo_add(fusion->algebra, seen, absorbed->items[j]))
                GX_PUSH(fusion->arena, all, absorbed->items[j]);
    }
    sort_latest_first(all);
    const gx_node **nodes = GX_NEW_ARRAY(fusion->arena, const gx_node *, all.count);
    for (size_t i = all.count; i-- > 0;) {
        const gx_node *node = all.items[i]->prim.node;
        if (node && gx_memo_add(fusion->algebra, seen, node))
            nodes[kernel->node_count++] = node;
    }
    kernel->nodes = nodes;
    gx_memo_close(fusion->algebra, seen);
}
