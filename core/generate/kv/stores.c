/* The nodes that keep one cache in a layout's stores. */
#include "core/generate/kv/rewriter.h"

#include "ir/ops/cache.h"

void gx_write_cache_node(gx_writer *graph, const char *outputs, const gx_op *op,
                         const char *inputs) {
    gx_write_node(graph, outputs, op->name, inputs);
    graph->last->domain = GX_CACHE_DOMAIN;
    graph->last->opset = op->since;
    graph->last->op = op;
}

/* Rows of one kind, and the names of the values that say where they go. */
typedef struct store_kind {
    gx_stores_of_rows *stores;
    const char *slots;
    const char *size;
    bool is_pinned;
} store_kind;

static store_kind kind_of(gx_tier *tier) {
    return (store_kind){&tier->stores, tier->slots_name, tier->size_name};
}

/* A new store that gets the value named `rows`, and then its name. Stores of a kind name their
 * length alike, so that they share a symbol and their kernels. */
static void write_store(gx_writer *graph, store_kind kind, const char *rows, gx_dtype type,
                        int64_t heads, int64_t channels) {
    gx_arena *arena = graph->arena;
    const int64_t empty[] = {heads, 0, channels};
    const int64_t open[] = {heads, -1, channels};
    const char *const dim_names[] = {"", kind.size, ""};
    const char *past = gx_arena_printf(arena, "gx.store%zu", graph->inputs.count);
    const char *next = gx_arena_printf(arena, "next_store%zu", graph->inputs.count);
    gx_write_shaped_input(graph, past, type, GX_COUNT(open), open, dim_names);
    gx_write_cache_node(graph, next, &gx_op_cache_write,
                        gx_arena_printf(arena, "%s %s %s %s", past, rows, kind.slots, kind.size));
    gx_write_output(graph, next, type);
    gx_writer_alias(graph, rows, next);
    gx_cache store = {past, graph->output_ports.items[graph->output_ports.count - 1].name, 1};
    store.is_pinned = kind.is_pinned;
    store.empty = (gx_tensor){.type = type, .rank = GX_COUNT(empty)};
    store.empty.shape = gx_arena_copy(arena, empty, GX_COUNT(empty), sizeof *empty);
    GX_PUSH(arena, *kind.stores, store);
}

/* All layers share a tier's table, and the slots that it gives the new tokens. */
static gx_tier *find_tier(gx_rewriter *work, size_t window, bool is_hot) {
    gx_writer *graph = &work->graph;
    gx_paged_cache *paged = work->paged;
    for (size_t index = 0; index < paged->tiers.count; index++)
        if (paged->tiers.items[index]->window == window &&
            paged->tiers.items[index]->is_hot == is_hot)
            return paged->tiers.items[index];
    gx_tier *tier = GX_NEW(graph->arena, gx_tier);
    *tier =
        (gx_tier){window, is_hot, gx_arena_printf(graph->arena, "gx.table%zu", paged->tiers.count),
                  gx_arena_printf(graph->arena, "gx.size%zu", paged->tiers.count),
                  gx_arena_printf(graph->arena, "slots%zu", paged->tiers.count)};
    GX_PUSH(graph->arena, paged->tiers, tier);
    gx_write_input(graph, tier->table_name, GX_I32);
    gx_write_input(graph, tier->size_name, GX_I64);
    gx_writer_alias(graph, "table", tier->table_name);
    gx_write_cache_node(graph, tier->slots_name, &gx_op_cache_slots, "table gaps past total");
    gx_write_attribute(graph, "page", (int64_t)paged->page);
    gx_write_packed_slots(work, tier);
    return tier;
}

/* Makes "cold" what is left of it beside its token's basis row, and names "basis" and its rows. */
static void subtract_basis(gx_rewriter *work, gx_tier *tier, gx_dtype type, int64_t heads,
                           int64_t channels) {
    gx_writer *graph = &work->graph;
    gx_basis *basis = &work->paged->basis;
    if (basis->stores.count == 0) {
        gx_write_input(graph, GX_PAGED_BASIS_ROWS, GX_I32);
        gx_write_input(graph, GX_PAGED_BASIS_WRITES, GX_I32);
        gx_write_input(graph, GX_PAGED_BASIS_SIZE, GX_I64);
    }
    const char *numbers = gx_arena_printf(graph->arena, "%s_basis_rows", tier->slots_name);
    if (!gx_writer_value(graph, numbers)) {
        gx_write_constant(graph, "[1,3]", 1, 2, (int64_t[]){1, 3});
        gx_write_node(graph, numbers, "Unsqueeze", GX_PAGED_BASIS_ROWS " [1,3]");
        write_store(graph, kind_of(tier), numbers, GX_I32, 1, 1);
    }
    gx_writer_alias(graph, "basis_rows", numbers);
    gx_writer_alias(graph, "basis", "cold");
    write_store(graph, (store_kind){&basis->stores, GX_PAGED_BASIS_WRITES, GX_PAGED_BASIS_SIZE},
                "basis", type, heads, channels);
    gx_write_node(graph, "own_basis", "Gather", "basis " GX_PAGED_BASIS_ROWS);
    gx_write_attribute(graph, "axis", 1);
    gx_write_permutation(graph, "own_basis", "own_basis", (int64_t[]){1, 0, 2, 3});
    gx_write_node(graph, "cold", "Sub", "cold own_basis");
}

void gx_write_cached_rows(gx_rewriter *work, const gx_cache_use *use, const char *rows) {
    static const char *const optional[] = {"scales", "hot", "hot_table", "basis", "basis_rows"};
    gx_writer *graph = &work->graph;
    const gx_paged_cache *paged = work->paged;
    const gx_tensor *empty = &use->cache->empty;
    int64_t heads = empty->rank == 4 ? empty->shape[1] : 1;
    int64_t channels = empty->shape[empty->rank - 1];
    gx_cache_layout layout = *paged->layout;
    if (layout.has_hot_tier && use->window > 0 && use->window <= paged->hot)
        layout = (gx_cache_layout){0}; /* nothing that it sees would be cold */
    for (size_t index = 0; index < GX_COUNT(optional); index++)
        gx_writer_name(graph, optional[index], NULL);

    gx_tier *tier = find_tier(work, use->window, false);
    gx_writer_alias(graph, "cold", rows);
    if (layout.has_basis)
        subtract_basis(work, tier, empty->type, heads, channels);
    if (layout.bits > 0) {
        gx_write_cache_node(graph, "cold scales", &gx_op_cache_quantize, "cold");
        gx_write_attribute(graph, "bits", layout.bits);
        write_store(graph, kind_of(tier), "scales", GX_F16, heads, 1);
    }
    store_kind cold = kind_of(tier);
    cold.is_pinned = layout.has_hot_tier && layout.bits == 0;
    if (layout.bits == 4)
        write_store(graph, cold, "cold", GX_U8, heads, channels / 2 + channels % 2);
    else
        write_store(graph, cold, "cold", layout.bits > 0 ? GX_I8 : empty->type, heads, channels);
    if (layout.has_hot_tier) {
        gx_tier *hot = find_tier(work, paged->hot, true);
        gx_writer_alias(graph, "hot", rows);
        gx_writer_alias(graph, "hot_table", hot->table_name);
        write_store(graph, kind_of(hot), "hot", empty->type, heads, channels);
    }
    gx_writer_alias(graph, "table", tier->table_name);
    gx_write_cache_node(graph, rows, &gx_op_cache_read,
                        "cold table gaps past total scales hot hot_table basis basis_rows");
    gx_write_attribute(graph, "page", (int64_t)paged->page);
    gx_write_attribute(graph, "window", (int64_t)use->window);
    gx_write_attribute(graph, "hot", (int64_t)paged->hot);
    gx_write_attribute(graph, "bits", layout.bits);
    if (paged->pack.tile == 0)
        return;
    gx_writer_alias(graph, "table", tier->tile_tables_name);
    gx_write_cache_node(graph, gx_arena_printf(graph->arena, "tile_%s", rows), &gx_op_cache_read,
                        "cold table " GX_TILE_GAPS " tile_past total");
    gx_write_attribute(graph, "page", (int64_t)paged->page);
    gx_write_attribute(graph, "window", (int64_t)use->window);
}
