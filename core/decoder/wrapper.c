#include "core/decoder/wrapper.h"

#include "base/table.h"
#include "ir/op.h"

#include <string.h>

enum {
    OPSET = 21,
    MOST_OPERANDS = 3
};

typedef struct builder {
    gx_model *model;
    const gx_graph *own; /* the model's graph */
    const gx_decoder_config *config;
    int64_t batch;
    gx_arena *arena;
    gx_wrapping *out;
    gx_error *error;
    gx_table values; /* by the short names that this file uses */
    GX_ARRAY(const gx_node *) nodes;
    GX_ARRAY(gx_file_node) file_nodes;
    GX_ARRAY(const gx_value *) inputs;
    GX_ARRAY(gx_port) input_ports;
    GX_ARRAY(const gx_value *) outputs;
    GX_ARRAY(gx_port) output_ports;
    gx_node *last;
} builder;

/* ---- Writing nodes. Names are separated by spaces, and naming a value again replaces it. ---- */

static void name_value(builder *graph, const char *name, const gx_value *value) {
    gx_table_put(&graph->values, graph->arena, name, strlen(name), (void *)value);
}

static gx_value *value_named(const builder *graph, const char *name) {
    return gx_table_get(&graph->values, name, strlen(name));
}

static gx_value *new_value(builder *graph, const char *name) {
    gx_value *value = GX_NEW(graph->arena, gx_value);
    value->name = name;
    value->id = graph->model->value_count++;
    name_value(graph, name, value);
    return value;
}

static void add_constant(builder *graph, const char *name, size_t rank, int64_t count,
                         const int64_t *numbers) {
    gx_tensor tensor = {.type = GX_I64, .rank = rank, .shape = &count, .data = (void *)numbers};
    tensor = gx_tensor_clone(graph->arena, &tensor);
    new_value(graph, name)->constant = gx_arena_copy(graph->arena, &tensor, 1, sizeof tensor);
}

static void add_input(builder *graph, const char *name, gx_dtype type) {
    gx_value *value = new_value(graph, name);
    value->is_input = true;
    GX_PUSH(graph->arena, graph->inputs, value);
    GX_PUSH(graph->arena, graph->input_ports, ((gx_port){name, type, .is_required = true}));
}

static void add_output(builder *graph, const char *name, gx_dtype type) {
    const char *full = gx_arena_printf(graph->arena, "gx.%s", name);
    GX_PUSH(graph->arena, graph->outputs, value_named(graph, name));
    GX_PUSH(graph->arena, graph->output_ports, ((gx_port){full, type, .is_required = true}));
}

static size_t list_values(builder *graph, const char *names, bool are_new, const gx_value ***out) {
    *out = GX_NEW_ARRAY(graph->arena, const gx_value *, MOST_OPERANDS);
    size_t count = 0;
    for (; *names; names += strspn(names, " ")) {
        size_t length = strcspn(names, " ");
        const char *name = gx_arena_printf(graph->arena, "%.*s", (int)length, names);
        (*out)[count++] = are_new ? new_value(graph, name) : value_named(graph, name);
        names += length;
    }
    return count;
}

static void add_node(builder *graph, const char *outputs, const char *op, const char *inputs) {
    gx_node *node = GX_NEW(graph->arena, gx_node);
    *node = (gx_node){.name = gx_arena_printf(graph->arena, "decoder/%s", outputs),
                      .op_type = op,
                      .domain = "",
                      .opset = OPSET,
                      .id = graph->model->node_count++,
                      .file_index = graph->file_nodes.count};
    node->input_count = list_values(graph, inputs, false, &node->inputs);
    node->output_count = list_values(graph, outputs, true, &node->outputs);
    for (size_t index = 0; index < node->output_count; index++)
        ((gx_value *)node->outputs[index])->producer = node;
    GX_PUSH(graph->arena, graph->nodes, node);
    GX_PUSH(graph->arena, graph->file_nodes, ((gx_file_node){node->name, op}));
    graph->last = node;
}

/* Gives the last node its one attribute. */
static void set_attribute(builder *graph, const char *name, int64_t number) {
    gx_attribute *attribute = GX_NEW(graph->arena, gx_attribute);
    *attribute = (gx_attribute){.name = name, .kind = GX_ATTRIBUTE_INTS, .count = 1};
    attribute->ints = gx_arena_copy(graph->arena, &number, 1, sizeof number);
    graph->last->attributes = attribute;
    graph->last->attribute_count = 1;
}

static void add_cast(builder *graph, const char *output, const char *input, gx_dtype type) {
    add_node(graph, output, "Cast", input);
    set_attribute(graph, "to", type);
}

static void add_on_rows(builder *graph, const char *outputs, const char *op, const char *inputs) {
    add_node(graph, outputs, op, inputs);
    set_attribute(graph, "axis", 1);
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
static size_t find_present(const builder *graph, const char *past) {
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
static gx_status describe_cache(builder *graph, const gx_port *port, gx_cache *out) {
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

static gx_status find_caches(builder *graph) {
    const gx_graph *own = graph->own;
    for (size_t index = 0; index < own->input_count; index++) {
        gx_port port = own->input_ports[index];
        size_t present = find_present(graph, port.name);
        if (present == own->output_count)
            continue;
        gx_cache cache = {port.name, own->output_ports[present].name};
        GX_TRY(describe_cache(graph, &port, &cache));
        port.has_shape = false; /* the length that it declares may be the 0 that it was traced at */
        GX_PUSH(graph->arena, graph->out->caches, cache);
        GX_PUSH(graph->arena, graph->inputs, own->inputs[index]);
        GX_PUSH(graph->arena, graph->input_ports, port);
    }
    if (graph->inputs.count == 0)
        return gx_fail(
            graph->error, GX_UNSUPPORTED,
            "it has no past_key_values inputs with present outputs; export it with them");
    name_value(graph, "cache", graph->inputs.items[0]);
    return GX_OK;
}

static bool is_grouped_attention(const gx_node *node) {
    return strcmp(node->op_type, "GroupQueryAttention") == 0;
}

/* GroupQueryAttention puts each sequence's new token right after its own past. */
static bool allows_gaps(const builder *graph) {
    for (size_t index = 0; index < graph->out->caches.count; index++) {
        const gx_value *present =
            graph->own->outputs[find_present(graph, graph->out->caches.items[index].past)];
        if (!present->producer || !is_grouped_attention(present->producer))
            return false;
    }
    return graph->batch > 1;
}

/* ---- Before the model. All that comes from shapes alone launches nothing. ---- */

static void add_lengths(builder *graph) {
    add_constant(graph, "0", 0, 1, (int64_t[]){0});
    add_constant(graph, "1", 0, 1, (int64_t[]){1});
    add_constant(graph, "[1]", 1, 1, (int64_t[]){1});
    add_constant(graph, "[batch]", 1, 1, &graph->batch);
    add_constant(graph, "[batch,1]", 1, 2, (int64_t[]){graph->batch, 1});
    add_constant(graph, "axis", 0, 1, (int64_t[]){(int64_t)graph->out->caches.items[0].axis});
    add_node(graph, "cache_shape", "Shape", "cache");
    add_node(graph, "tokens_shape", "Shape", GX_DECODER_TOKENS);
    add_node(graph, "past", "Gather", "cache_shape axis");
    add_node(graph, "new", "Gather", "tokens_shape 1");
    add_node(graph, "total", "Add", "past new");
    add_node(graph, "has_past", "Greater", "past 0");
    add_node(graph, "places", "Range", "past total 1");
    add_cast(graph, "total32", "total", GX_I32);
    add_node(graph, "last", "Sub", "total 1");
    add_cast(graph, "last", "last", GX_I32);
    if (graph->out->allows_gaps)
        add_node(graph, "last", "Sub", "last " GX_DECODER_GAPS);
    else
        add_node(graph, "last", "Expand", "last [batch,1]");
}

static void add_mask_and_positions(builder *graph) {
    if (graph->out->allows_gaps) {
        add_node(graph, "columns", "Range", "0 total 1");
        add_cast(graph, "columns", "columns", GX_I32);
        add_node(graph, "mask", "LessOrEqual", "columns last");
        add_cast(graph, "gaps", GX_DECODER_GAPS, GX_I64);
        add_node(graph, "positions", "Sub", "places gaps");
        return;
    }
    add_node(graph, "[total]", "Reshape", "total [1]");
    add_node(graph, "mask_shape", "Concat", "[batch] [total]");
    set_attribute(graph, "axis", 0);
    add_node(graph, "mask", "Expand", "1 mask_shape");
    add_node(graph, "positions", "Expand", "places tokens_shape");
}

/* The name of what stands for one of the model's inputs, or NULL. */
static const char *source_for(builder *graph, const gx_port *port) {
    const gx_decoder_config *config = graph->config;
    if (strcmp(port->name, config->tokens_name) == 0) {
        graph->out->starts_with_one = port->rank == 2 && port->shape[1] == 1;
        graph->out->continues_by_one |= graph->out->starts_with_one;
        return GX_DECODER_TOKENS;
    }
    if (strcmp(port->name, "use_cache_branch") == 0) {
        graph->out->continues_by_one = true; /* that branch was traced with one token */
        add_node(graph, "[has_past]", "Reshape", "has_past [1]");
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
static gx_status supply_inputs(builder *graph) {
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
        add_cast(graph, "supplied", source, port->type == GX_NONE ? GX_I64 : port->type);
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
static void add_own_nodes(builder *graph) {
    enum {
        LAST_POSITIONS = 5,
        TOTAL_LENGTH = 6
    };
    for (size_t index = 0; index < graph->own->node_count; index++) {
        const gx_node *node = graph->own->nodes[index];
        if (is_grouped_attention(node) && gx_node_has_input(node, TOTAL_LENGTH) &&
            gx_node_has_input(node, 3) && node->inputs[3]->is_input) {
            node->inputs[LAST_POSITIONS] = value_named(graph, "last");
            node->inputs[TOTAL_LENGTH] = value_named(graph, "total32");
        }
        GX_PUSH(graph->arena, graph->nodes, node);
    }
}

/* ---- After the model ---- */

static void add_running_odds(builder *graph, const char *scores) {
    add_node(graph, "odds", "Softmax", scores);
    add_node(graph, "sums", "CumSum", "odds 1");
}

/* The first place where `sums` passes a random share of `whole`. */
static void add_draw(builder *graph, const char *output) {
    add_node(graph, "goal", "Mul", "whole draw");
    add_node(graph, "passed", "Greater", "sums goal");
    add_cast(graph, "passed", "passed", GX_I32);
    add_on_rows(graph, output, "ArgMax", "passed");
}

static void add_sampling(builder *graph) {
    add_constant(graph, "draw_rows", 0, 1, (int64_t[]){GX_DECODER_DRAW_ROWS});
    add_node(graph, "draw_row", "Mod", "past draw_rows");
    add_node(graph, "draw", "Gather", GX_DECODER_DRAWS " draw_row");
    add_node(graph, "scores", "Mul", "logits " GX_DECODER_INVERSE_TEMPERATURE);
    add_running_odds(graph, "scores");
    add_node(graph, "whole", "ReduceMax", "sums [1]");
    add_draw(graph, "drawn");

    add_node(graph, "logits_shape", "Shape", "logits");
    add_node(graph, "vocabulary", "Gather", "logits_shape [1]");
    add_node(graph, "k", "Min", "vocabulary " GX_DECODER_TOP_K);
    add_node(graph, "top_scores top_tokens", "TopK", "scores k");
    add_running_odds(graph, "top_scores");
    add_node(graph, "before", "Sub", "sums odds");
    add_node(graph, "is_kept", "Less", "before " GX_DECODER_TOP_P);
    add_cast(graph, "is_kept", "is_kept", GX_F32);
    add_node(graph, "kept_sums", "Mul", "sums is_kept");
    add_node(graph, "whole", "ReduceMax", "kept_sums [1]");
    add_draw(graph, "rank");
    add_on_rows(graph, "drawn_from_top", "GatherElements", "top_tokens rank");
}

/* A device gives a row one group of threads, so a long row is searched as many short ones. */
static void add_likeliest(builder *graph, const gx_port *logits) {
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
    add_constant(graph, "parts_shape", 1, 2, (int64_t[]){graph->batch * parts, -1});
    add_constant(graph, "part_size", 0, 1, (int64_t[]){vocabulary / parts});
    add_constant(graph, "checked_shape", 1, 2, (int64_t[]){graph->batch, vocabulary});
    add_node(graph, "parts", "Reshape", "rows checked_shape");
    add_node(graph, "parts", "Reshape", "parts parts_shape");
    add_node(graph, "bests", "ReduceMax", "parts [1]");
    add_on_rows(graph, "offsets", "ArgMax", "parts");
    add_node(graph, "bests", "Reshape", "bests rows_shape");
    add_node(graph, "offsets", "Reshape", "offsets rows_shape");
    add_on_rows(graph, "part", "ArgMax", "bests");
    add_on_rows(graph, "offset", "GatherElements", "offsets part");
    add_node(graph, "start", "Mul", "part part_size");
    add_node(graph, "likeliest", "Add", "start offset");
}

static gx_status add_outputs(builder *graph) {
    const gx_graph *own = graph->own;
    size_t logits = find_port(own->output_ports, own->output_count, graph->config->logits_name);
    if (logits == own->output_count)
        return gx_fail(graph->error, GX_UNSUPPORTED, "it has no output '%s'",
                       graph->config->logits_name);
    name_value(graph, "own_logits", own->outputs[logits]);
    add_constant(graph, "rows_shape", 1, 2, (int64_t[]){graph->batch, -1});
    add_node(graph, "rows", "Reshape", "own_logits rows_shape");
    add_cast(graph, "logits", "rows", GX_F32);
    add_likeliest(graph, &own->output_ports[logits]);
    add_sampling(graph);
    add_output(graph, "likeliest", GX_I64);
    add_output(graph, "drawn", GX_I64);
    add_output(graph, "drawn_from_top", GX_I64);
    add_output(graph, "logits", GX_F32);
    for (size_t index = 0; index < graph->out->caches.count; index++) {
        size_t present = find_present(graph, graph->out->caches.items[index].past);
        GX_PUSH(graph->arena, graph->outputs, own->outputs[present]);
        GX_PUSH(graph->arena, graph->output_ports, own->output_ports[present]);
    }
    return GX_OK;
}

static gx_status install(builder *graph) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        gx_node *node = (gx_node *)graph->nodes.items[index];
        if (!node->op)
            GX_TRY(gx_op_find(node, &node->op, graph->error));
    }
    gx_graph *whole = GX_NEW(graph->arena, gx_graph);
    *whole = (gx_graph){graph->nodes.count,   graph->nodes.items,       graph->inputs.count,
                        graph->inputs.items,  graph->input_ports.items, graph->outputs.count,
                        graph->outputs.items, graph->output_ports.items};
    graph->model->graph = whole;
    graph->model->file_nodes = graph->file_nodes.items;
    graph->model->file_node_count = graph->file_nodes.count;
    return GX_OK;
}

gx_status gx_decoder_wrap(gx_model *model, const gx_decoder_config *config, size_t batch,
                          gx_wrapping *out, gx_error *error) {
    builder graph = {model, model->graph, config, (int64_t)batch, &model->arena, out, error};
    for (size_t index = 0; index < model->file_node_count; index++)
        GX_PUSH(graph.arena, graph.file_nodes, model->file_nodes[index]);
    GX_TRY(find_caches(&graph));
    out->allows_gaps = allows_gaps(&graph);
    add_input(&graph, GX_DECODER_TOKENS, GX_I64);
    add_input(&graph, GX_DECODER_GAPS, GX_I32);
    add_input(&graph, GX_DECODER_DRAWS, GX_F32);
    add_input(&graph, GX_DECODER_INVERSE_TEMPERATURE, GX_F32);
    add_input(&graph, GX_DECODER_TOP_P, GX_F32);
    add_input(&graph, GX_DECODER_TOP_K, GX_I64);
    add_lengths(&graph);
    add_mask_and_positions(&graph);
    GX_TRY(supply_inputs(&graph));
    add_own_nodes(&graph);
    GX_TRY(add_outputs(&graph));
    return install(&graph);
}
