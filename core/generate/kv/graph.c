/* Rewrites a wrapped model for a paged cache. The model sees its sequences as padded on the left.
 */
#include "core/generate/kv/rewriter.h"

#include "ir/ops/cache.h"

enum {
    QUERIES = GX_GROUPED_QUERIES,
    KEYS = GX_GROUPED_KEYS,
    VALUES = GX_GROUPED_VALUES
};

static const char *const part_names[] = {"queries", "keys", "values"};

static bool is_past(const gx_cache_survey *survey, const gx_value *value) {
    for (size_t index = 0; index < survey->count; index++)
        if (survey->uses[index].past == value)
            return true;
    return false;
}

static void keep_ports(gx_rewriter *work, const gx_graph *wrapped) {
    gx_writer *graph = &work->graph;
    for (size_t index = 0; index < wrapped->input_count; index++) {
        if (is_past(work->survey, wrapped->inputs[index]))
            continue;
        GX_PUSH(graph->arena, graph->inputs, wrapped->inputs[index]);
        GX_PUSH(graph->arena, graph->input_ports, wrapped->input_ports[index]);
        gx_writer_name(graph, wrapped->input_ports[index].name, wrapped->inputs[index]);
    }
    for (size_t index = 0; index < work->paged->base.model->first_cache; index++) {
        GX_PUSH(graph->arena, graph->outputs, wrapped->outputs[index]);
        GX_PUSH(graph->arena, graph->output_ports, wrapped->output_ports[index]);
    }
}

static void write_positions(gx_rewriter *work) {
    gx_writer *graph = &work->graph;
    gx_write_constant(graph, "0", 0, 1, (int64_t[]){0});
    gx_write_constant(graph, "1", 0, 1, (int64_t[]){1});
    gx_write_constant(graph, "[0]", 1, 1, (int64_t[]){0});
    gx_write_constant(graph, "[1]", 1, 1, (int64_t[]){1});
    gx_write_input(graph, GX_PAGED_PAST_LENGTH, GX_F32);
    gx_writer_name(graph, "gaps", gx_writer_value(graph, GX_DECODER_GAPS));
    gx_write_node(graph, "[past]", "Shape", GX_PAGED_PAST_LENGTH);
    gx_write_node(graph, "past", "Gather", "[past] 0");
    gx_write_node(graph, "tokens_shape", "Shape", GX_DECODER_TOKENS);
    gx_write_node(graph, "[batch]", "Gather", "tokens_shape [0]");
    gx_write_node(graph, "new", "Gather", "tokens_shape 1");
    gx_write_node(graph, "total", "Add", "past new");
    gx_write_node(graph, "places", "Range", "past total 1");
    gx_write_cast(graph, "marks", "places", GX_F32);
    gx_write_node(graph, "total_length", "Concat", GX_PAGED_PAST_LENGTH " marks");
    gx_write_attribute(graph, "axis", 0);
    gx_write_output(graph, "total_length", GX_F32);

    gx_write_packed_rows(work);
    gx_write_cast(graph, "places", "places", GX_I32);
    gx_write_node(graph, "positions", "Sub", "places row_gaps");
    gx_write_node(graph, "columns", "Range", "0 total 1");
    gx_write_cast(graph, "columns", "columns", GX_I32);
    gx_write_node(graph, "mask", "GreaterOrEqual", "columns row_gaps");
}

/* CacheRotate's position is column - gap. Under Long RoPE its columns lie the threshold further on,
 * and the gap of a short sequence takes that back. */
static void write_rope_columns(gx_writer *graph, const gx_long_rope *rope) {
    gx_writer_alias(graph, "rope_gaps", "row_gaps");
    gx_writer_alias(graph, "rope_total", "total");
    if (rope->threshold == 0)
        return;
    gx_write_constant(graph, "long_offset", 0, 1, (int64_t[]){(int64_t)rope->threshold});
    gx_write_node(graph, "rope_total", "Add", "total long_offset");
    gx_write_cast(graph, "long_offset", "long_offset", GX_I32);
    gx_write_node(graph, "taken_back", "Sub", "long_offset " GX_DECODER_ROPE_OFFSETS);
    gx_write_node(graph, "rope_gaps", "Add", "gaps taken_back");
}

/* Nothing reads more than the shape of a past cache now, so this launches nothing. */
static void write_past_shape(gx_writer *graph, const gx_cache_use *use) {
    const gx_tensor *empty = &use->cache->empty;
    gx_write_constant(graph, "[heads]", 1, (int64_t)empty->rank - 3, empty->shape + 1);
    gx_write_constant(graph, "[channels]", 1, 1, empty->shape + empty->rank - 1);
    gx_write_node(graph, "past_shape", "Concat", "[rows] [heads] [past] [channels]");
    gx_write_attribute(graph, "axis", 0);
    gx_write_node(graph, "past_cache", "Expand", "0 past_shape");
    gx_writer_take_over(graph, use->past);
}

static void replace_concat(gx_rewriter *work, const gx_cache_use *use) {
    gx_writer *graph = &work->graph;
    bool has_heads = use->cache->empty.rank == 4;
    gx_writer_name(graph, "rows", use->node->inputs[1]);
    if (!has_heads)
        gx_write_node(graph, "rows", "Unsqueeze", "rows [1]");
    gx_write_cached_rows(work, use, "rows");
    if (!has_heads)
        gx_write_node(graph, "rows", "Squeeze", "rows [1]");
    gx_writer_take_over(graph, use->node->outputs[0]);
}

/* ---- GroupQueryAttention ---- */

static void name_input(gx_writer *graph, const char *name, const gx_node *node, size_t input) {
    gx_writer_name(graph, name, gx_node_has_input(node, input) ? node->inputs[input] : NULL);
}

static void split_input(gx_writer *graph, const gx_node *node, size_t part, int64_t heads) {
    name_input(graph, "merged", node, part);
    gx_write_constant(graph, "heads_shape", 1, 4, (int64_t[]){0, 0, heads, -1});
    gx_write_node(graph, "split", "Reshape", "merged heads_shape");
    gx_write_permutation(graph, part_names[part], "split", (int64_t[]){0, 2, 1, 3});
}

static void split_heads(gx_writer *graph, const gx_node *node) {
    int64_t shared = gx_node_int(node, "kv_num_heads", 0);
    const int64_t counts[] = {gx_node_int(node, "num_heads", 0), shared, shared};
    if (gx_node_has_input(node, KEYS)) {
        for (size_t part = QUERIES; part <= VALUES; part++)
            split_input(graph, node, part, counts[part]);
        return;
    }
    split_input(graph, node, QUERIES, counts[QUERIES] + 2 * shared);
    gx_write_constant(graph, "head_counts", 1, GX_COUNT(counts), counts);
    gx_write_node(graph, "queries keys values", "Split", "queries head_counts");
    gx_write_attribute(graph, "axis", 1);
}

static void normalize(gx_writer *graph, const gx_node *node, size_t part) {
    if (!gx_node_has_input(node, GX_GROUPED_NORMS + part))
        return;
    float epsilon = gx_node_float(node, "qk_norm_epsilon", 1e-6F);
    gx_attribute attribute = {"epsilon", GX_ATTRIBUTE_FLOATS, 1};
    attribute.floats = gx_arena_copy(graph->arena, &epsilon, 1, sizeof epsilon);
    name_input(graph, "weight", node, GX_GROUPED_NORMS + part);
    gx_write_node(graph, part_names[part], "SimplifiedLayerNormalization",
                  gx_arena_printf(graph->arena, "%s weight", part_names[part]));
    gx_writer_attach(graph, attribute);
}

static void rotate(gx_writer *graph, const gx_node *node, size_t part) {
    if (!gx_node_int(node, "do_rotary", 0))
        return;
    name_input(graph, "cosines", node, GX_GROUPED_COSINES);
    name_input(graph, "sines", node, GX_GROUPED_SINES);
    gx_write_cache_node(
        graph, part_names[part], &gx_op_cache_rotate,
        gx_arena_printf(graph->arena, "%s cosines sines rope_gaps rope_total", part_names[part]));
    gx_write_attribute(graph, "interleaved", gx_node_int(node, "rotary_interleaved", 0));
}

static void write_attention(gx_writer *graph, const gx_node *node, const char *output,
                            const char *inputs, const char *total) {
    gx_write_cache_node(graph, output, &gx_op_cache_attention,
                        gx_arena_printf(graph->arena, "%s %s sinks", inputs, total));
    graph->last->attributes = node->attributes;
    graph->last->attribute_count = node->attribute_count;
}

/* Of "queries", "keys" and "values", up to the column that `total` names. */
static void attend(gx_rewriter *work, const gx_node *node, const char *total) {
    gx_writer *graph = &work->graph;
    bool packs = work->paged->pack.tile > 0;
    name_input(graph, "sinks", node, GX_GROUPED_SINKS);
    if (packs)
        gx_write_tile_queries(graph);
    write_attention(graph, node, "mixed", "queries keys values gaps", total);
    if (packs) {
        write_attention(graph, node, "tile_mixed",
                        "tile_queries tile_keys tile_values " GX_TILE_GAPS, total);
        gx_write_joined_results(graph);
    }
    gx_writer_take_over(graph, node->outputs[0]);
}

/* A layer's cached keys and values stay at hand for those that borrow them. */
static void lend(gx_writer *graph, const gx_node *lender, bool is_borrowed) {
    static const char *const names[] = {"keys", "values", "tile_keys", "tile_values"};
    for (size_t index = 0; index < GX_COUNT(names); index++) {
        const char *lent = gx_arena_printf(graph->arena, "%s_of_%zu", names[index], lender->id);
        gx_writer_alias(graph, is_borrowed ? names[index] : lent,
                        is_borrowed ? lent : names[index]);
    }
}

/* The Reshape launches nothing, but refuses a layer that has new keys after all. */
static void replace_borrower(gx_rewriter *work, const gx_node *node) {
    gx_writer *graph = &work->graph;
    split_input(graph, node, QUERIES, gx_node_int(node, "num_heads", 0));
    normalize(graph, node, QUERIES);
    rotate(graph, node, QUERIES);
    name_input(graph, "no_keys", node, KEYS);
    gx_write_node(graph, "no_keys", "Reshape", "no_keys [0]");
    gx_write_attribute(graph, "allowzero", 1);
    gx_write_node(graph, "no_keys", "Size", "no_keys");
    gx_write_node(graph, "checked_total", "Add", "total no_keys");
    lend(graph, gx_lender_of(node), true);
    attend(work, node, "checked_total");
}

static void replace_attention(gx_rewriter *work, const gx_node *node) {
    gx_writer *graph = &work->graph;
    bool rotates_when_read = work->paged->layout->has_basis;
    split_heads(graph, node);
    normalize(graph, node, QUERIES);
    normalize(graph, node, KEYS);
    rotate(graph, node, QUERIES);
    if (!rotates_when_read)
        rotate(graph, node, KEYS);
    for (size_t index = 0; index < work->survey->count; index++) {
        const gx_cache_use *use = &work->survey->uses[index];
        if (use->node == node)
            gx_write_cached_rows(
                work, use,
                part_names[use->past == node->inputs[GX_GROUPED_PAST_KEYS] ? KEYS : VALUES]);
    }
    if (rotates_when_read)
        rotate(graph, node, KEYS);
    lend(graph, node, false);
    attend(work, node, "total");
}

/* ---- The whole graph ---- */

static const gx_cache_use *find_use(const gx_cache_survey *survey, const gx_node *node) {
    for (size_t index = 0; index < survey->count; index++)
        if (survey->uses[index].node == node)
            return &survey->uses[index];
    return NULL;
}

/* `use` is NULL for a layer that borrows. Plans and errors go on naming the file's node. */
static void replace_node(gx_rewriter *work, const gx_node *own, const gx_cache_use *use) {
    gx_writer *graph = &work->graph;
    size_t first = graph->nodes.count;
    size_t file_node_count = graph->file_nodes.count;
    if (!use)
        replace_borrower(work, own);
    else if (gx_is_grouped_attention(own))
        replace_attention(work, own);
    else
        replace_concat(work, use);
    for (size_t index = first; index < graph->nodes.count; index++) {
        gx_node *node = (gx_node *)graph->nodes.items[index];
        node->name = own->name;
        node->file_index = own->file_index;
    }
    graph->file_nodes.count = file_node_count;
}

gx_status gx_paged_rewrite(gx_paged_cache *paged, const gx_cache_survey *survey, gx_error *error) {
    const gx_kv_model *model = paged->base.model;
    const gx_graph *wrapped = model->model->graph;
    gx_rewriter work = {gx_writer_begin(model->model, "decoder"), paged, survey};
    gx_writer *graph = &work.graph;
    keep_ports(&work, wrapped);
    write_positions(&work);
    write_rope_columns(graph, &model->rope);
    if (model->mask)
        model->mask->producer->inputs[0] = gx_writer_value(graph, "mask");
    if (model->positions)
        model->positions->producer->inputs[0] = gx_writer_value(graph, "positions");
    for (size_t index = 0; index < survey->count; index++)
        write_past_shape(graph, &survey->uses[index]);
    for (size_t index = 0; index < wrapped->node_count; index++) {
        const gx_node *node = wrapped->nodes[index];
        const gx_cache_use *use = find_use(survey, node);
        if (use || gx_lender_of(node))
            replace_node(&work, node, use);
        else
            GX_PUSH(graph->arena, graph->nodes, node);
    }
    return gx_writer_install(graph, error);
}
