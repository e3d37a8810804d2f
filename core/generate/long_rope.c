#include "core/generate/long_rope.h"

#include "ir/external_weights.h"

#include <string.h>

/* Among a node's inputs. The sines follow the cosines. */
typedef struct rotary_inputs {
    size_t cosines; /* 0: it does not rotate */
    size_t positions;
} rotary_inputs;

static rotary_inputs rotary_inputs_of(const gx_node *node) {
    rotary_inputs inputs = {0};
    if (gx_is_grouped_attention(node) && gx_node_int(node, "do_rotary", 0))
        inputs = (rotary_inputs){GX_GROUPED_COSINES, GX_GROUPED_POSITIONS};
    else if (gx_node_is(node, "RotaryEmbedding"))
        inputs = node->domain[0] == '\0' ? (rotary_inputs){1, 3} : (rotary_inputs){2, 1};
    return gx_node_has_input(node, inputs.cosines) ? inputs : (rotary_inputs){0};
}

static const gx_node *find_chooser(const gx_graph *own) {
    for (size_t index = 0; index < own->node_count; index++) {
        const gx_node *node = own->nodes[index];
        size_t cosines = rotary_inputs_of(node).cosines;
        const gx_node *producer = cosines > 0 ? node->inputs[cosines]->producer : NULL;
        if (producer && gx_node_is(producer, "If"))
            return producer;
    }
    return NULL;
}

/* The constant in `length > constant`, or 0. */
static int64_t threshold_of(const gx_node *chooser) {
    const gx_node *test = gx_node_has_input(chooser, 0) ? chooser->inputs[0]->producer : NULL;
    if (!test || !gx_node_is(test, "Greater") || !gx_node_has_input(test, 1))
        return 0;
    const gx_tensor *limit = test->inputs[1]->constant;
    if (!limit || (limit->type != GX_I64 && limit->type != GX_I32) || gx_tensor_count(limit) != 1)
        return 0;
    return gx_element_integer(limit->type, limit->data, 0);
}

/* NULL unless that output of the branch is a constant matrix of floats. */
static const gx_tensor *table_of(const gx_node *chooser, const char *name, size_t output) {
    const gx_graph *branch = gx_node_graph(chooser, name);
    const gx_tensor *table =
        branch && output < branch->output_count ? branch->outputs[output]->constant : NULL;
    bool fits = table && table->rank == 2 && gx_dtype_is_float(table->type) &&
                gx_dtype_bits(table->type) >= 16 && gx_tensor_count(table) > 0;
    return fits ? table : NULL;
}

static gx_status refuse(const gx_node *node, const char *reason, gx_error *error) {
    return gx_node_blame(
        node, gx_fail(error, GX_UNSUPPORTED, "a decoder cannot follow its Long RoPE: %s", reason),
        error);
}

/* Makes an output of the If a constant: the short table's first rows, and then the long one. */
static gx_status join_tables(gx_rope_rewriter *work, size_t output, int64_t rows, gx_error *error) {
    const gx_tensor *near = table_of(work->chooser, "else_branch", output);
    const gx_tensor *far = table_of(work->chooser, "then_branch", output);
    if (!near || !far || near->type != far->type || near->shape[1] != far->shape[1] ||
        near->shape[0] < rows)
        return refuse(work->chooser, "its branches are not two constant tables", error);
    gx_tensor *joined = GX_NEW(work->graph->arena, gx_tensor);
    const int64_t shape[] = {rows + far->shape[0], far->shape[1]};
    GX_TRY(gx_tensor_make(work->graph->arena, far->type, GX_COUNT(shape), shape, joined, error));
    size_t near_bytes = gx_tensor_bytes(joined) - gx_tensor_bytes(far);
    memcpy(joined->data, gx_weight_contents(work->graph->arena, near), near_bytes);
    memcpy((char *)joined->data + near_bytes, gx_weight_contents(work->graph->arena, far),
           gx_tensor_bytes(far));
    gx_value *value = (gx_value *)work->chooser->outputs[output];
    value->constant = joined;
    value->producer = NULL;
    return GX_OK;
}

static bool reads_tables_otherwise(const gx_node *node, const gx_node *chooser) {
    size_t cosines = rotary_inputs_of(node).cosines;
    for (size_t read = 0; read < gx_node_read_count(node); read++) {
        const gx_value *value = gx_node_read(node, read);
        bool is_table = cosines > 0 && (read == cosines || read == cosines + 1);
        if (value && (value->producer == chooser) != is_table)
            return true;
    }
    return false;
}

static gx_status replace_chooser(gx_rope_rewriter *work, int64_t threshold, gx_error *error) {
    const gx_graph *own = work->model->own;
    for (size_t index = 0; index < own->node_count; index++)
        if (reads_tables_otherwise(own->nodes[index], work->chooser))
            return refuse(own->nodes[index],
                          "one If must give all rotations, and only those, their tables", error);
    for (size_t output = 0; output < work->chooser->output_count; output++)
        if (gx_node_has_output(work->chooser, output))
            GX_TRY(join_tables(work, output, threshold, error));
    return GX_OK;
}

gx_status gx_long_rope_begin(gx_rope_rewriter *work, int64_t joined_at, size_t context,
                             gx_error *error) {
    const gx_node *chooser = find_chooser(work->model->own);
    int64_t threshold = chooser ? threshold_of(chooser) : joined_at;
    if (chooser && threshold <= 0)
        return refuse(chooser, "its condition is not a length that is Greater than a constant",
                      error);
    if (threshold <= 0 || (uint64_t)threshold >= context)
        return GX_OK;
    work->chooser = chooser;
    if (chooser)
        GX_TRY(replace_chooser(work, threshold, error));
    work->model->rope = (gx_long_rope){(size_t)threshold};
    gx_write_shaped_input(work->graph, GX_DECODER_ROPE_OFFSETS, GX_I32, 2, (int64_t[]){-1, 1},
                          (const char *[]){"gx.batch", ""});
    gx_write_cast(work->graph, "rope_offsets", GX_DECODER_ROPE_OFFSETS, GX_I64);
    gx_write_node(work->graph, "grouped_positions", "Add", "positions rope_offsets");
    return GX_OK;
}

static void set_input(gx_arena *arena, gx_node *node, size_t input, const gx_value *value) {
    if (node->input_count <= input) {
        const gx_value **inputs = GX_NEW_ARRAY(arena, const gx_value *, input + 1);
        for (size_t index = 0; index < node->input_count; index++)
            inputs[index] = node->inputs[index];
        node->inputs = inputs;
        node->input_count = input + 1;
    }
    node->inputs[input] = value;
}

gx_status gx_long_rope_offset(gx_rope_rewriter *work, const gx_node *node, gx_error *error) {
    gx_writer *graph = work->graph;
    rotary_inputs inputs = rotary_inputs_of(node);
    if (work->model->rope.threshold == 0 || inputs.cosines == 0)
        return GX_OK;
    const gx_value *own =
        gx_node_has_input(node, inputs.positions) ? node->inputs[inputs.positions] : NULL;
    const gx_value *offset = NULL;
    if (gx_is_grouped_attention(node) && (!own || own == work->model->positions)) {
        offset = gx_writer_value(graph, "grouped_positions");
        work->model->rope.grouped_positions = offset;
    } else if (!gx_is_grouped_attention(node) && own) {
        gx_writer_name(graph, "own_positions", own);
        gx_write_node(graph, "rope_positions", "Add", "own_positions rope_offsets");
        offset = gx_writer_value(graph, "rope_positions");
    } else {
        return refuse(node, "it does not take the decoder's positions", error);
    }
    set_input(graph->arena, (gx_node *)node, inputs.positions, offset);
    return GX_OK;
}
