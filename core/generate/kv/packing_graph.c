/* The nodes by which a step takes pieces of prompts along: see packing.h. */
#include "core/generate/kv/rewriter.h"

#include "base/checked.h"

/* A model's other nodes keep its sequences apart, but only GroupQueryAttention is ours to rewrite.
 * Embeddings and Long RoPE have inputs for each sequence, which the packed tokens would lack. */
static bool can_pack(const gx_rewriter *work) {
    const gx_kv_cache *kv = &work->paged->base;
    const gx_kv_model *model = kv->model;
    for (size_t index = 0; index < work->survey->count; index++)
        if (!gx_is_grouped_attention(work->survey->uses[index].node))
            return false;
    return model->is_scheduled && kv->batch > 1 && model->tokens && model->states.count == 0 &&
           model->embedding_bytes == 0 && model->rope.threshold == 0;
}

static bool packs(const gx_rewriter *work) {
    return work->paged->pack.tile > 0;
}

static void write_list_input(gx_writer *graph, const char *name, gx_dtype type) {
    gx_write_shaped_input(graph, name, type, 1, (int64_t[]){-1}, (const char *[]){"gx.packed"});
}

static void write_tile_input(gx_writer *graph, const char *name, int64_t columns) {
    gx_write_shaped_input(graph, name, GX_I32, 2, (int64_t[]){-1, columns},
                          (const char *[]){"gx.tiles", ""});
}

/* Nothing is packed into a run with several new tokens, so the list fits [packed, new]. */
static void write_as_rows(gx_writer *graph, const char *output, const char *list,
                          const char *shape) {
    gx_write_node(graph, output, "Reshape", gx_arena_printf(graph->arena, "%s %s", list, shape));
    gx_write_attribute(graph, "allowzero", 1);
}

static void join_rows(gx_writer *graph, const char *output, const char *live) {
    gx_write_node(graph, output, "Concat", gx_arena_printf(graph->arena, "%s packed", live));
    gx_write_attribute(graph, "axis", 0);
}

void gx_write_packed_rows(gx_rewriter *work) {
    enum {
        MOST_TILE = 128, /* the queries of a block of attention, where heads share no keys */
        FEWEST_TILES = 4 /* in a chunk */
    };
    gx_writer *graph = &work->graph;
    const gx_kv_cache *kv = &work->paged->base;
    gx_writer_alias(graph, "row_gaps", "gaps");
    gx_writer_alias(graph, "[rows]", "[batch]");
    if (!can_pack(work))
        return;
    size_t tile = gx_size_min((kv->chunk + FEWEST_TILES - 1) / FEWEST_TILES, MOST_TILE);
    work->paged->pack.tile = tile;
    write_list_input(graph, GX_PACKED_TOKENS, GX_I64);
    write_list_input(graph, GX_PACKED_GAPS, GX_I32);
    write_list_input(graph, GX_PACKED_PLACES, GX_I32);
    write_tile_input(graph, GX_TILE_ROWS, (int64_t)tile);
    write_tile_input(graph, GX_TILE_GAPS, 1);

    gx_write_node(graph, "[packed]", "Shape", GX_PACKED_TOKENS);
    gx_write_node(graph, "[rows]", "Add", "[batch] [packed]");
    gx_write_node(graph, "[new]", "Gather", "tokens_shape [1]");
    gx_write_node(graph, "packed_shape", "Concat", "[packed] [new]");
    gx_write_attribute(graph, "axis", 0);
    write_as_rows(graph, "packed_places", GX_PACKED_PLACES, "packed_shape");
    write_as_rows(graph, "packed", GX_PACKED_TOKENS, "packed_shape");
    join_rows(graph, "row_tokens", GX_DECODER_TOKENS);
    kv->model->tokens->producer->inputs[0] = gx_writer_value(graph, "row_tokens");
    gx_write_node(graph, "packed", "Unsqueeze", GX_PACKED_GAPS " [1]");
    join_rows(graph, "row_gaps", "gaps");

    gx_write_constant(graph, "tile", 0, 1, (int64_t[]){(int64_t)tile});
    gx_write_node(graph, "tile_past", "Sub", "total tile");
    gx_write_node(graph, "tile_past", "Max", "tile_past 0");
}

void gx_write_packed_slots(gx_rewriter *work, gx_tier *tier) {
    gx_writer *graph = &work->graph;
    if (!packs(work))
        return;
    tier->piece_slots_name = gx_arena_printf(graph->arena, "gx.packed_%s", tier->slots_name);
    tier->tile_tables_name = gx_arena_printf(graph->arena, "%s_of_tiles", tier->table_name);
    write_list_input(graph, tier->piece_slots_name, GX_I32);
    write_tile_input(graph, tier->tile_tables_name, -1);
    write_as_rows(graph, "packed", tier->piece_slots_name, "packed_shape");
    join_rows(graph, tier->slots_name, tier->slots_name);
}

void gx_write_tile_queries(gx_writer *graph) {
    gx_write_node(graph, "tile_queries", "Gather", "queries 0");
    gx_write_attribute(graph, "axis", 2);
    gx_write_node(graph, "tile_queries", "Gather", "tile_queries " GX_TILE_ROWS);
    gx_write_permutation(graph, "tile_queries", "tile_queries", (int64_t[]){0, 2, 1, 3});
    gx_write_node(graph, "queries", "Slice", "queries [0] [batch] [0]");
}

void gx_write_joined_results(gx_writer *graph) {
    gx_write_node(graph, "packed", "Flatten", "tile_mixed");
    gx_write_attribute(graph, "axis", 2);
    gx_write_node(graph, "packed", "Gather", "packed packed_places");
    join_rows(graph, "mixed", "mixed");
}
