#include "core/generate/wrapper.h"

#include "core/generate/writer.h"

#include <string.h>

static void add_on_rows(gx_writer *graph, const char *outputs, const char *op, const char *inputs) {
    gx_write_node(graph, outputs, op, inputs);
    gx_write_attribute(graph, "axis", 1);
}

/* ---- The caches ---- */

/* The count of `ports` where none has the name. */
static size_t find_port(const gx_port *ports, size_t count, const char *name) {
    size_t index = 0;
    while (index < count && strcmp(ports[index].name, name) != 0)
        index++;
    return index;
}

/* NULL unless `past` fits the pattern. */
static const char *present_name(gx_arena *arena, gx_cache_names names, const char *past) {
    size_t before = (size_t)(strstr(names.past, "%d") - names.past);
    size_t after = strlen(names.past) - before - 2;
    size_t length = strlen(past);
    if (length < before + after || strncmp(past, names.past, before) != 0 ||
        strcmp(past + length - after, names.past + before + 2) != 0)
        return NULL;
    const char *layer = strstr(names.present, "%d");
    return gx_arena_printf(arena, "%.*s%.*s%s", (int)(layer - names.present), names.present,
                           (int)(length - before - after), past + before, layer + 2);
}

/* The output that continues an input, or the count of outputs. */
static size_t find_present(const gx_writer *graph, const char *past) {
    const gx_graph *own = graph->own;
    size_t found = own->output_count;
    const gx_decoder_config *config = graph->config;
    for (size_t index = 0; found == own->output_count && index < config->cache_names.count;
         index++) {
        const char *name = present_name(graph->arena, config->cache_names.items[index], past);
        if (name)
            found = find_port(own->output_ports, own->output_count, name);
    }
    return found;
}

/* A cache is [batch, heads, tokens, channels], or [batch, tokens, channels] with one head. */
static gx_status describe_cache(gx_writer *graph, const gx_port *port, gx_cache *out) {
    if (port->rank < 3 || port->rank > 4 || port->shape[port->rank - 2] > 0)
        return gx_fail(graph->error, GX_UNSUPPORTED,
                       "cache '%s' has shape %s, but must be [batch, heads, open length, channels]",
                       port->name, gx_shape_format(port->rank, port->shape).text);
    if (port->shape[0] >= 0 && port->shape[0] != graph->batch)
        return gx_fail(graph->error, GX_INVALID_INPUT, "cache '%s' has a fixed batch size",
                       port->name);
    int64_t shape[] = {graph->batch, graph->config->cache_heads, 0, 0};
    out->axis = port->rank - 2;
    shape[port->rank - 1] = graph->config->head_size;
    for (size_t axis = 1; axis < port->rank; axis++) {
        if (port->shape[axis] >= 0 || axis == out->axis)
            shape[axis] = axis == out->axis ? 0 : port->shape[axis];
        else if (shape[axis] == 0)
            return gx_fail(
                graph->error, GX_INVALID_MODEL,
                "axis %zu of cache '%s' is open, and no genai_config.json or config.json "
                "beside the model gives its size",
                axis, port->name);
    }
    return gx_tensor_make(graph->arena, port->type, port->rank, shape, &out->empty, graph->error);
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

static void declare_tokens(gx_port *port) {
    static const int64_t shape[] = {-1, -1};
    static const char *const names[] = {"gx.batch", ""};
    port->has_shape = true;
    port->rank = GX_COUNT(shape);
    port->shape = shape;
    port->dim_names = names;
}

static gx_status find_caches(gx_writer *graph) {
    const gx_graph *own = graph->own;
    for (size_t index = 0; index < own->input_count; index++) {
        gx_port port = own->input_ports[index];
        size_t present = find_present(graph, port.name);
        if (present == own->output_count)
            continue;
        gx_cache cache = {port.name, own->output_ports[present].name};
        GX_TRY(describe_cache(graph, &port, &cache));
        declare_cache(graph, &cache, &port);
        GX_PUSH(graph->arena, graph->out->caches, cache);
        GX_PUSH(graph->arena, graph->inputs, own->inputs[index]);
        GX_PUSH(graph->arena, graph->input_ports, port);
    }
    if (graph->inputs.count == 0)
        return gx_fail(
            graph->error, GX_UNSUPPORTED,
            "it has no past_key_values inputs with present outputs; export it with them");
    gx_writer_name(graph, "cache", graph->inputs.items[0]);
    return GX_OK;
}

static bool is_grouped_attention(const gx_node *node) {
    return strcmp(node->op_type, "GroupQueryAttention") == 0;
}

/* GroupQueryAttention puts each sequence's new token right after its own past. */
static bool allows_gaps(const gx_writer *graph) {
    for (size_t index = 0; index < graph->out->caches.count; index++) {
        const gx_value *present =
            graph->own->outputs[find_present(graph, graph->out->caches.items[index].past)];
        if (!present->producer || !is_grouped_attention(present->producer))
            return false;
    }
    return graph->batch > 1;
}

/* ---- Before the model. All that comes from shapes alone launches nothing. ---- */

static void add_lengths(gx_writer *graph) {
    gx_write_constant(graph, "0", 0, 1, (int64_t[]){0});
    gx_write_constant(graph, "1", 0, 1, (int64_t[]){1});
    gx_write_constant(graph, "[1]", 1, 1, (int64_t[]){1});
    gx_write_constant(graph, "[batch]", 1, 1, &graph->batch);
    gx_write_constant(graph, "[batch,1]", 1, 2, (int64_t[]){graph->batch, 1});
    gx_write_constant(graph, "axis", 0, 1, (int64_t[]){(int64_t)graph->out->caches.items[0].axis});
    gx_write_node(graph, "cache_shape", "Shape", "cache");
    gx_write_node(graph, "tokens_shape", "Shape", GX_DECODER_TOKENS);
    gx_write_node(graph, "past", "Gather", "cache_shape axis");
    gx_write_node(graph, "new", "Gather", "tokens_shape 1");
    gx_write_node(graph, "total", "Add", "past new");
    gx_write_node(graph, "has_past", "Greater", "past 0");
    gx_write_node(graph, "places", "Range", "past total 1");
    gx_write_cast(graph, "total32", "total", GX_I32);
    gx_write_node(graph, "last", "Sub", "total 1");
    gx_write_cast(graph, "last", "last", GX_I32);
    if (graph->out->allows_gaps)
        gx_write_node(graph, "last", "Sub", "last " GX_DECODER_GAPS);
    else
        gx_write_node(graph, "last", "Expand", "last [batch,1]");
}

static void add_mask_and_positions(gx_writer *graph) {
    if (graph->out->allows_gaps) {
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

/* The name of what stands for one of the model's inputs, or NULL. */
static const char *source_for(gx_writer *graph, const gx_port *port) {
    const gx_decoder_config *config = graph->config;
    if (strcmp(port->name, config->tokens_name) == 0) {
        graph->out->starts_with_one = port->rank == 2 && port->shape[1] == 1;
        graph->out->continues_by_one |= graph->out->starts_with_one;
        return GX_DECODER_TOKENS;
    }
    if (strcmp(port->name, "use_cache_branch") == 0) {
        graph->out->continues_by_one = true; /* that branch was traced with one token */
        gx_write_node(graph, "[has_past]", "Reshape", "has_past [1]");
        return "[has_past]";
    }
    if (strcmp(port->name, config->mask_name) == 0)
        return port->rank == 2 || !port->has_shape ? "mask" : NULL;
    if (strcmp(port->name, config->positions_name) == 0)
        return port->rank == 2 || !port->has_shape ? "positions" : NULL;
    if (strcmp(port->name, "cache_position") == 0)
        return "places";
    return strcmp(port->name, "num_logits_to_keep") == 0 ? "1" : NULL;
}

/* Each input of the model that is no cache becomes the output of a node, or its own default. */
static gx_status supply_inputs(gx_writer *graph) {
    bool has_tokens = false;
    for (size_t index = 0; index < graph->own->input_count; index++) {
        const gx_port *port = &graph->own->input_ports[index];
        gx_value *value = (gx_value *)graph->own->inputs[index];
        if (find_present(graph, port->name) < graph->own->output_count)
            continue;
        const char *source = source_for(graph, port);
        has_tokens |= strcmp(port->name, graph->config->tokens_name) == 0;
        if (!source && !value->constant)
            return gx_fail(graph->error, GX_UNSUPPORTED, "a decoder cannot supply its input '%s'",
                           port->name);
        value->is_input = false;
        if (!source)
            continue;
        gx_write_cast(graph, "supplied", source, port->type == GX_NONE ? GX_I64 : port->type);
        graph->last->outputs[0] = value;
        value->producer = graph->last;
        value->constant = NULL;
    }
    if (!has_tokens)
        return gx_fail(graph->error, GX_UNSUPPORTED, "it has no input '%s'",
                       graph->config->tokens_name);
    return GX_OK;
}

/* The model would count the lengths back out of the mask, which takes a launch. */
static void add_own_nodes(gx_writer *graph) {
    enum {
        LAST_POSITIONS = 5,
        TOTAL_LENGTH = 6
    };
    for (size_t index = 0; index < graph->own->node_count; index++) {
        const gx_node *node = graph->own->nodes[index];
        if (is_grouped_attention(node) && gx_node_has_input(node, TOTAL_LENGTH) &&
            gx_node_has_input(node, 3) && node->inputs[3]->is_input) {
            node->inputs[LAST_POSITIONS] = gx_writer_value(graph, "last");
            node->inputs[TOTAL_LENGTH] = gx_writer_value(graph, "total32");
        }
        GX_PUSH(graph->arena, graph->nodes, node);
    }
}

/* ---- After the model ---- */

static void add_running_odds(gx_writer *graph, const char *scores) {
    gx_write_node(graph, "odds", "Softmax", scores);
    gx_write_node(graph, "sums", "CumSum", "odds 1");
}

/* The first place where `sums` passes a random share of `whole`. */
static void add_draw(gx_writer *graph, const char *output) {
    gx_write_node(graph, "goal", "Mul", "whole draw");
    gx_write_node(graph, "passed", "Greater", "sums goal");
    gx_write_cast(graph, "passed", "passed", GX_I32);
    add_on_rows(graph, output, "ArgMax", "passed");
}

static void add_sampling(gx_writer *graph) {
    gx_write_constant(graph, "draw_rows", 0, 1, (int64_t[]){GX_DECODER_DRAW_ROWS});
    gx_write_node(graph, "last_place", "Sub", "total 1");
    gx_write_node(graph, "draw_row", "Mod", "last_place draw_rows");
    gx_write_node(graph, "draw", "Gather", GX_DECODER_DRAWS " draw_row");
    gx_write_node(graph, "scores", "Mul", "logits " GX_DECODER_INVERSE_TEMPERATURE);
    add_running_odds(graph, "scores");
    gx_write_node(graph, "whole", "ReduceMax", "sums [1]");
    add_draw(graph, "drawn");

    gx_write_node(graph, "logits_shape", "Shape", "logits");
    gx_write_node(graph, "vocabulary", "Gather", "logits_shape [1]");
    gx_write_node(graph, "k", "Min", "vocabulary " GX_DECODER_TOP_K);
    gx_write_node(graph, "top_scores top_tokens", "TopK", "scores k");
    add_running_odds(graph, "top_scores");
    gx_write_node(graph, "before", "Sub", "sums odds");
    gx_write_node(graph, "is_kept", "Less", "before " GX_DECODER_TOP_P);
    gx_write_cast(graph, "is_kept", "is_kept", GX_F32);
    gx_write_node(graph, "kept_sums", "Mul", "sums is_kept");
    gx_write_node(graph, "whole", "ReduceMax", "kept_sums [1]");
    add_draw(graph, "rank");
    add_on_rows(graph, "drawn_from_top", "GatherElements", "top_tokens rank");
}

/* A device gives a row one group of threads, so a long row is searched as many short ones. */
static void add_likeliest(gx_writer *graph, const gx_port *logits) {
    enum {
        MOST_PARTS = 256,
        LEAST_PART = 256
    };
    int64_t vocabulary = logits->rank > 0 ? logits->shape[logits->rank - 1] : 0;
    int64_t parts = vocabulary / LEAST_PART < MOST_PARTS ? vocabulary / LEAST_PART : MOST_PARTS;
    while (parts > 1 && vocabulary % parts != 0)
        parts--;
    if (parts <= 1) {
        add_on_rows(graph, "likeliest", "ArgMax", "rows");
        return;
    }
    gx_write_constant(graph, "parts_shape", 1, 2, (int64_t[]){graph->batch * parts, -1});
    gx_write_constant(graph, "part_size", 0, 1, (int64_t[]){vocabulary / parts});
    gx_write_constant(graph, "checked_shape", 1, 2, (int64_t[]){graph->batch, vocabulary});
    gx_write_node(graph, "parts", "Reshape", "rows checked_shape");
    gx_write_node(graph, "parts", "Reshape", "parts parts_shape");
    gx_write_node(graph, "bests", "ReduceMax", "parts [1]");
    add_on_rows(graph, "offsets", "ArgMax", "parts");
    gx_write_node(graph, "bests", "Reshape", "bests rows_shape");
    gx_write_node(graph, "offsets", "Reshape", "offsets rows_shape");
    add_on_rows(graph, "part", "ArgMax", "bests");
    add_on_rows(graph, "offset", "GatherElements", "offsets part");
    gx_write_node(graph, "start", "Mul", "part part_size");
    gx_write_node(graph, "likeliest", "Add", "start offset");
}

static gx_status add_outputs(gx_writer *graph) {
    const gx_graph *own = graph->own;
    size_t logits = find_port(own->output_ports, own->output_count, graph->config->logits_name);
    if (logits == own->output_count)
        return gx_fail(graph->error, GX_UNSUPPORTED, "it has no output '%s'",
                       graph->config->logits_name);
    gx_writer_name(graph, "own_logits", own->outputs[logits]);
    graph->out->chooses_after_many = own->output_ports[logits].rank == 3;
    if (graph->out->chooses_after_many) {
        gx_write_constant(graph, "-1", 0, 1, (int64_t[]){-1});
        add_on_rows(graph, "own_logits", "Gather", "own_logits -1");
    }
    gx_write_constant(graph, "rows_shape", 1, 2, (int64_t[]){graph->batch, -1});
    gx_write_node(graph, "rows", "Reshape", "own_logits rows_shape");
    gx_write_cast(graph, "logits", "rows", GX_F32);
    add_likeliest(graph, &own->output_ports[logits]);
    add_sampling(graph);
    gx_write_output(graph, "likeliest", GX_I64);
    gx_write_output(graph, "drawn", GX_I64);
    gx_write_output(graph, "drawn_from_top", GX_I64);
    gx_write_output(graph, "logits", GX_F32);
    for (size_t index = 0; index < graph->out->caches.count; index++) {
        size_t present = find_present(graph, graph->out->caches.items[index].past);
        GX_PUSH(graph->arena, graph->outputs, own->outputs[present]);
        GX_PUSH(graph->arena, graph->output_ports, own->output_ports[present]);
    }
    return GX_OK;
}

gx_status gx_decoder_wrap(gx_model *model, const gx_decoder_config *config, size_t batch,
                          gx_wrapping *out, gx_error *error) {
    gx_writer graph = {model, model->graph, config, (int64_t)batch, &model->arena, out, error};
    gx_writer_begin(&graph);
    GX_TRY(find_caches(&graph));
    out->allows_gaps = allows_gaps(&graph);
    gx_write_input(&graph, GX_DECODER_TOKENS, GX_I64);
    declare_tokens(&graph.input_ports.items[graph.input_ports.count - 1]);
    gx_write_input(&graph, GX_DECODER_GAPS, GX_I32);
    gx_write_input(&graph, GX_DECODER_DRAWS, GX_F32);
    gx_write_input(&graph, GX_DECODER_INVERSE_TEMPERATURE, GX_F32);
    gx_write_input(&graph, GX_DECODER_TOP_P, GX_F32);
    gx_write_input(&graph, GX_DECODER_TOP_K, GX_I64);
    add_lengths(&graph);
    add_mask_and_positions(&graph);
    GX_TRY(supply_inputs(&graph));
    add_own_nodes(&graph);
    GX_TRY(add_outputs(&graph));
    return gx_writer_install(&graph);
}
