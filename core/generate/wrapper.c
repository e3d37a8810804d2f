#include "core/generate/wrapper.h"

#include "base/checked.h"
#include "core/generate/long_rope.h"
#include "core/generate/sampling_graph.h"
#include "ir/rewrite/absorb.h"

#include <string.h>

typedef struct wrapper {
    gx_writer *graph;
    const gx_graph *own;
    const gx_decoder_config *config;
    int64_t batch;
    gx_companions *companions;
    bool *is_provided; /* for each input of `own` */
    gx_kv_model *out;
    gx_error *error;
} wrapper;

/* ---- The caches ---- */

/* The output that continues a cache, or the count of outputs. */
static size_t find_present(const wrapper *work, const char *past) {
    return gx_find_present(work->graph->arena, &work->config->cache_names, past, work->own);
}

/* A cache of 4 bits has two channels in a byte. */
static int64_t count_channels(const wrapper *work, const gx_value *present) {
    bool is_packed = gx_is_grouped_attention(present->producer) &&
                     gx_node_int(present->producer, "kv_cache_bit_width", 0) == 4;
    return is_packed ? gx_ceil_div(work->config->head_size, 2) : work->config->head_size;
}

/* A cache is [batch, heads, tokens, channels], or [batch, tokens, channels] with one head. */
static gx_status describe_cache(const wrapper *work, const gx_port *port, gx_cache *out) {
    if (port->rank < 3 || port->rank > 4 || port->shape[port->rank - 2] > 0)
        return gx_fail(work->error, GX_UNSUPPORTED,
                       "cache '%s' has shape %s, but must be [batch, heads, open length, channels]",
                       port->name, gx_shape_format(port->rank, port->shape).text);
    if (port->shape[0] >= 0 && port->shape[0] != work->batch)
        return gx_fail(work->error, GX_INVALID_INPUT, "cache '%s' has a fixed batch size",
                       port->name);
    int64_t shape[] = {work->batch, work->config->cache_heads, 0, 0};
    out->axis = port->rank - 2;
    shape[port->rank - 1] =
        count_channels(work, work->own->outputs[find_present(work, port->name)]);
    for (size_t axis = 1; axis < port->rank; axis++) {
        if (port->shape[axis] >= 0 || axis == out->axis)
            shape[axis] = axis == out->axis ? 0 : port->shape[axis];
        else if (shape[axis] == 0)
            return gx_fail(
                work->error, GX_INVALID_MODEL,
                "axis %zu of cache '%s' is open, and no genai_config.json or config.json "
                "beside the model gives its size",
                axis, port->name);
    }
    return gx_tensor_make(work->graph->arena, port->type, port->rank, shape, &out->empty,
                          work->error);
}

/* A file may leave a head's size open, or give the length that it was traced at. Kernels are better
 * for knowing the one, and all layers share a symbol for the other. */
static void declare_cache(gx_writer *graph, const gx_cache *cache, gx_port *port) {
    int64_t *shape = gx_arena_copy(graph->arena, cache->empty.shape, port->rank, sizeof *shape);
    const char **names = GX_NEW_ARRAY(graph->arena, const char *, port->rank);
    for (size_t axis = 0; axis < port->rank; axis++)
        names[axis] = axis == 0 ? "gx.batch" : axis == cache->axis ? "gx.past" : "";
    shape[0] = shape[cache->axis] = -1;
    port->shape = shape;
    port->dim_names = names;
}

static gx_status find_caches(const wrapper *work) {
    gx_writer *graph = work->graph;
    const gx_graph *own = work->own;
    for (size_t index = 0; index < own->input_count; index++) {
        gx_port port = own->input_ports[index];
        size_t present = find_present(work, port.name);
        if (present == own->output_count || work->is_provided[index])
            continue;
        if (work->out->caches.count == 0)
            gx_writer_name(graph, "cache", own->inputs[index]);
        work->is_provided[index] = true;
        gx_cache cache = {port.name, own->output_ports[present].name};
        GX_TRY(describe_cache(work, &port, &cache));
        declare_cache(graph, &cache, &port);
        GX_PUSH(graph->arena, work->out->caches, cache);
        GX_PUSH(graph->arena, graph->inputs, own->inputs[index]);
        GX_PUSH(graph->arena, graph->input_ports, port);
    }
    if (work->out->caches.count == 0)
        return gx_fail(
            work->error, GX_UNSUPPORTED,
            "it has no past_key_values inputs with present outputs; export it with them");
    return GX_OK;
}

static gx_status declare_state(const wrapper *work, gx_fixed_state *state) {
    gx_port *port = &state->past;
    bool fits = port->rank > 1 && (port->shape[0] < 0 || port->shape[0] == work->batch) &&
                gx_dtype_is_numeric(port->type) && gx_dtype_bits(port->type) >= 8 &&
                gx_tensor_measure(port->type, port->rank - 1, port->shape + 1, &state->row_bytes,
                                  NULL) == GX_OK &&
                state->row_bytes <= INT32_MAX;
    if (!fits)
        return gx_fail(work->error, GX_UNSUPPORTED,
                       "state '%s' has shape %s, but must have the batch and then fixed sizes",
                       port->name, gx_shape_format(port->rank, port->shape).text);
    const char **names = GX_NEW_ARRAY(work->graph->arena, const char *, port->rank);
    for (size_t axis = 0; axis < port->rank; axis++)
        names[axis] = axis == 0 ? "gx.batch" : "";
    port->dim_names = names;
    return GX_OK;
}

/* `output` is one of the model's own until add_outputs() has placed it. */
static gx_status find_states(const wrapper *work) {
    gx_writer *graph = work->graph;
    const gx_graph *own = work->own;
    for (size_t index = 0; index < own->input_count; index++) {
        gx_fixed_state state = {own->input_ports[index]};
        state.output =
            gx_find_present(graph->arena, &work->config->state_names, state.past.name, own);
        if (state.output == own->output_count)
            continue;
        GX_TRY(declare_state(work, &state));
        GX_PUSH(graph->arena, work->out->states, state);
        GX_PUSH(graph->arena, graph->inputs, own->inputs[index]);
        GX_PUSH(graph->arena, graph->input_ports, state.past);
        work->is_provided[index] = true;
    }
    return GX_OK;
}

/* GroupQueryAttention puts each sequence's new token right after its own past. A fixed-size state
 * would read the padding. */
static bool allows_gaps(const wrapper *work) {
    for (size_t index = 0; index < work->out->caches.count; index++) {
        const gx_value *present =
            work->own->outputs[find_present(work, work->out->caches.items[index].past)];
        if (!gx_is_grouped_attention(present->producer))
            return false;
    }
    return work->batch > 1 && work->out->states.count == 0;
}

/* ---- Before the model. All that comes from shapes alone launches nothing. ---- */

static void add_batch_shapes(const wrapper *work) {
    gx_writer *graph = work->graph;
    if (work->out->is_scheduled) {
        gx_write_constant(graph, "[0]", 1, 1, (int64_t[]){0});
        gx_write_node(graph, "[batch]", "Gather", "tokens_shape [0]");
    } else {
        gx_write_constant(graph, "[batch]", 1, 1, &work->batch);
    }
    gx_write_node(graph, "[batch,1]", "Concat", "[batch] [1]");
    gx_write_attribute(graph, "axis", 0);
    gx_write_node(graph, "rows_shape", "Concat", "[batch] [-1]");
    gx_write_attribute(graph, "axis", 0);
}

static void add_lengths(const wrapper *work) {
    gx_writer *graph = work->graph;
    gx_write_constant(graph, "0", 0, 1, (int64_t[]){0});
    gx_write_constant(graph, "1", 0, 1, (int64_t[]){1});
    gx_write_constant(graph, "[1]", 1, 1, (int64_t[]){1});
    gx_write_constant(graph, "[-1]", 1, 1, (int64_t[]){-1});
    gx_write_constant(graph, "axis", 0, 1, (int64_t[]){(int64_t)work->out->caches.items[0].axis});
    gx_write_node(graph, "cache_shape", "Shape", "cache");
    gx_write_node(graph, "tokens_shape", "Shape", GX_DECODER_TOKENS);
    add_batch_shapes(work);
    gx_write_node(graph, "past", "Gather", "cache_shape axis");
    gx_write_node(graph, "new", "Gather", "tokens_shape 1");
    gx_write_node(graph, "total", "Add", "past new");
    gx_write_node(graph, "has_past", "Greater", "past 0");
    gx_write_node(graph, "places", "Range", "past total 1");
    gx_write_cast(graph, "total32", "total", GX_I32);
    gx_write_node(graph, "last", "Sub", "total 1");
    gx_write_cast(graph, "last", "last", GX_I32);
    if (work->out->allows_gaps)
        gx_write_node(graph, "last", "Sub", "last " GX_DECODER_GAPS);
    else
        gx_write_node(graph, "last", "Expand", "last [batch,1]");
}

static void add_mask_and_positions(const wrapper *work) {
    gx_writer *graph = work->graph;
    if (work->out->allows_gaps) {
        gx_write_node(graph, "columns", "Range", "0 total 1");
        gx_write_cast(graph, "columns", "columns", GX_I32);
        gx_write_node(graph, "mask", "LessOrEqual", "columns last");
        gx_write_cast(graph, "gaps", GX_DECODER_GAPS, GX_I64);
        gx_write_node(graph, "positions", "Sub", "places gaps");
        return;
    }
    gx_write_node(graph, "[total]", "Reshape", "total [1]");
    gx_write_node(graph, "mask_shape", "Concat", "[batch] [total]");
    gx_write_attribute(graph, "axis", 0);
    gx_write_node(graph, "mask", "Expand", "1 mask_shape");
    gx_write_node(graph, "positions", "Expand", "places tokens_shape");
}

/* Positions of several axes, as for M-RoPE, are [axes, batch, new]. */
static size_t count_position_axes(const gx_graph *own, const char *name) {
    enum {
        USUAL_AXES = 3,
        MOST_AXES = 16
    };
    size_t index = gx_find_port(own->input_ports, own->input_count, name);
    if (index == own->input_count || own->input_ports[index].rank != 3)
        return 0;
    int64_t axes = own->input_ports[index].shape[0];
    return axes < 0 ? USUAL_AXES : axes <= MOST_AXES ? (size_t)axes : 0;
}

/* Text has the same position on each axis. A cache may replace what "plain_positions" reads. */
static const char *add_position_axes(const wrapper *work) {
    gx_writer *graph = work->graph;
    gx_write_cast(graph, "plain_positions", "positions", GX_I64);
    work->out->positions = gx_writer_value(graph, "plain_positions");
    if (work->out->embedding_bytes > 0) {
        gx_write_cast(graph, "shifts", GX_EMBEDDINGS_SHIFTS, GX_I64);
        gx_write_node(graph, "axis_positions", "Add", "plain_positions shifts");
    } else {
        const int64_t shape[] = {(int64_t)work->out->position_axes, 1, 1};
        gx_write_constant(graph, "[axes,1,1]", 1, GX_COUNT(shape), shape);
        gx_write_node(graph, "axis_positions", "Expand", "plain_positions [axes,1,1]");
    }
    return "axis_positions";
}

/* The name of what stands for one of the model's inputs, or NULL. */
static const char *source_for(const wrapper *work, const gx_port *port) {
    const gx_decoder_config *config = work->config;
    if (strcmp(port->name, config->tokens_name) == 0) {
        work->out->starts_with_one = port->rank == 2 && port->shape[1] == 1;
        work->out->continues_by_one |= work->out->starts_with_one;
        return GX_DECODER_TOKENS;
    }
    if (strcmp(port->name, "use_cache_branch") == 0) {
        work->out->continues_by_one = true; /* that branch was traced with one token */
        gx_write_node(work->graph, "[has_past]", "Reshape", "has_past [1]");
        return "[has_past]";
    }
    if (strcmp(port->name, config->mask_name) == 0)
        return port->rank == 2 || !port->has_shape ? "mask" : NULL;
    if (strcmp(port->name, config->positions_name) == 0 && work->out->position_axes > 0)
        return add_position_axes(work);
    if (strcmp(port->name, config->positions_name) == 0)
        return port->rank == 2 || !port->has_shape ? "positions" : NULL;
    if (strcmp(port->name, "cache_position") == 0)
        return "places";
    if (strcmp(port->name, "logits_to_keep") != 0 && strcmp(port->name, "num_logits_to_keep") != 0)
        return NULL;
    if (port->rank == 0)
        return "1";
    gx_write_node(work->graph, "last_new", "Sub", "new 1"); /* a list holds indices */
    gx_write_node(work->graph, "[last_new]", "Reshape", "last_new [1]");
    return port->rank == 1 ? "[last_new]" : NULL;
}

/* Each input of the model that is left becomes the output of a node, or its own default. */
static gx_status supply_inputs(const wrapper *work) {
    gx_writer *graph = work->graph;
    bool has_tokens = work->out->embedding_bytes > 0;
    for (size_t index = 0; index < work->own->input_count; index++) {
        const gx_port *port = &work->own->input_ports[index];
        gx_value *value = (gx_value *)work->own->inputs[index];
        if (work->is_provided[index])
            continue;
        const char *source = source_for(work, port);
        has_tokens |= strcmp(port->name, work->config->tokens_name) == 0;
        bool lacks_encoder = strstr(port->name, "encoder") && !work->out->has_encoder;
        if (!source && !value->constant)
            return gx_fail(work->error, GX_UNSUPPORTED, "a decoder cannot supply its input '%s'%s",
                           port->name,
                           lacks_encoder ? "; that takes a merged decoder, with encoder_model.onnx "
                                           "beside it"
                                         : "");
        value->is_input = false;
        if (!source)
            continue;
        gx_write_cast(graph, "supplied", source, port->type == GX_NONE ? GX_I64 : port->type);
        gx_writer_take_over(graph, value);
        if (strcmp(port->name, work->config->tokens_name) == 0)
            work->out->tokens = value;
        if (strcmp(port->name, work->config->mask_name) == 0)
            work->out->mask = value;
        if (strcmp(port->name, work->config->positions_name) == 0)
            *(work->out->position_axes > 0 ? &work->out->axis_positions : &work->out->positions) =
                value;
    }
    if (!has_tokens)
        return gx_fail(work->error, GX_UNSUPPORTED, "it has no input '%s'",
                       work->config->tokens_name);
    return GX_OK;
}

/* The model would count the lengths back out of the mask, which takes a launch. */
static void give_lengths(const gx_writer *graph, const gx_node *node) {
    if (gx_is_grouped_attention(node) && gx_node_has_input(node, GX_GROUPED_TOTAL_LENGTH) &&
        gx_node_has_input(node, GX_GROUPED_PAST_KEYS) &&
        (node->inputs[GX_GROUPED_PAST_KEYS]->is_input || gx_lender_of(node))) {
        node->inputs[GX_GROUPED_LAST_POSITIONS] = gx_writer_value(graph, "last");
        node->inputs[GX_GROUPED_TOTAL_LENGTH] = gx_writer_value(graph, "total32");
    }
}

/* `sliding_window_cache` asks the runtime for a ring of some size, and changes no result. Paging
 * gives the layer one, by its window. */
static void drop_window_layout(const gx_writer *graph, gx_node *node) {
    if (!gx_is_grouped_attention(node) || !gx_node_int(node, "sliding_window_cache", 0))
        return;
    gx_attribute *kept = GX_NEW_ARRAY(graph->arena, gx_attribute, node->attribute_count);
    size_t count = 0;
    for (size_t index = 0; index < node->attribute_count; index++)
        if (strcmp(node->attributes[index].name, "sliding_window_cache") != 0)
            kept[count++] = node->attributes[index];
    node->attributes = kept;
    node->attribute_count = count;
}

static gx_status add_own_nodes(const wrapper *work, size_t context) {
    gx_writer *graph = work->graph;
    gx_rope_rewriter rope = {graph, work->out};
    GX_TRY(gx_long_rope_begin(&rope, work->config->long_rope_row, context, work->error));
    for (size_t index = 0; index < work->own->node_count; index++) {
        const gx_node *node = work->own->nodes[index];
        give_lengths(graph, node);
        drop_window_layout(graph, (gx_node *)node);
        GX_TRY(gx_long_rope_offset(&rope, node, work->error));
        if (node != rope.chooser)
            GX_PUSH(graph->arena, graph->nodes, node);
    }
    return GX_OK;
}

/* ---- After the model ---- */

static gx_status add_outputs(const wrapper *work) {
    gx_writer *graph = work->graph;
    const gx_graph *own = work->own;
    size_t logits = gx_find_port(own->output_ports, own->output_count, work->config->logits_name);
    if (logits == own->output_count)
        return gx_fail(work->error, GX_UNSUPPORTED, "it has no output '%s'",
                       work->config->logits_name);
    gx_writer_name(graph, "own_logits", own->outputs[logits]);
    if (work->out->is_scheduled) /* the rows after these are tokens of prompts */
        gx_write_node(graph, "own_logits", "Slice", "own_logits [0] [batch] [0]");
    work->out->chooses_after_many = own->output_ports[logits].rank == 3;
    if (work->out->chooses_after_many) {
        gx_write_constant(graph, "-1", 0, 1, (int64_t[]){-1});
        gx_write_node(graph, "own_logits", "Gather", "own_logits -1");
        gx_write_attribute(graph, "axis", 1);
    }
    gx_write_node(graph, "rows", "Reshape", "own_logits rows_shape");
    const gx_port *port = &own->output_ports[logits];
    int64_t vocabulary = port->rank > 0 ? port->shape[port->rank - 1] : 0;
    gx_write_sampling(graph, work->out->is_scheduled ? -1 : work->batch, vocabulary);
    work->out->vocabulary = (size_t)(vocabulary > 0 ? vocabulary : work->config->vocabulary);
    for (size_t index = 0; index < work->out->states.count; index++) {
        size_t *present = &work->out->states.items[index].output;
        GX_PUSH(graph->arena, graph->outputs, own->outputs[*present]);
        GX_PUSH(graph->arena, graph->output_ports, own->output_ports[*present]);
        *present = graph->outputs.count - 1;
    }
    gx_encoder_write_outputs(&work->companions->encoder, graph);
    work->out->first_cache = graph->outputs.count;
    for (size_t index = 0; index < work->out->caches.count; index++) {
        size_t present = find_present(work, work->out->caches.items[index].past);
        GX_PUSH(graph->arena, graph->outputs, own->outputs[present]);
        GX_PUSH(graph->arena, graph->output_ports, own->output_ports[present]);
    }
    return GX_OK;
}

gx_status gx_decoder_wrap(gx_model *model, gx_companions *companions,
                          const gx_decoder_config *config, size_t batch, size_t context,
                          bool is_scheduled, gx_kv_model *out, gx_error *error) {
    const gx_graph *own = model->graph;
    if (companions->encoder.model)
        gx_model_absorb(model, companions->encoder.model);
    if (companions->embeddings.embedder)
        gx_model_absorb(model, companions->embeddings.embedder);
    gx_writer graph = gx_writer_begin(model, "decoder");
    bool *is_provided = GX_NEW_ARRAY(graph.arena, bool, own->input_count);
    const wrapper work = {&graph, own, config, (int64_t)batch, companions, is_provided, out, error};
    *out = (gx_kv_model){model, own, .has_encoder = companions->encoder.model != NULL,
                         .is_scheduled = is_scheduled,
                         .position_axes = count_position_axes(own, config->positions_name)};
    GX_TRY(gx_encoder_write(&companions->encoder, &graph, own, config, is_provided, error));
    GX_TRY(find_states(&work));
    GX_TRY(find_caches(&work));
    out->allows_gaps = allows_gaps(&work);
    gx_write_shaped_input(&graph, GX_DECODER_TOKENS, GX_I64, 2, (int64_t[]){-1, -1},
                          (const char *[]){"gx.batch", "gx.new"});
    gx_write_input(&graph, GX_DECODER_GAPS, GX_I32);
    add_lengths(&work);
    add_mask_and_positions(&work);
    GX_TRY(gx_embeddings_write(&companions->embeddings, &graph, out, config, is_provided, error));
    GX_TRY(supply_inputs(&work));
    GX_TRY(add_own_nodes(&work, context));
    GX_TRY(add_outputs(&work));
    return gx_writer_install(&graph, error);
}
