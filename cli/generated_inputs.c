/* Inputs that the user did not give. Their values follow from how the graph uses them. */
#include "base/checked.h"
#include "base/table.h"
#include "base/text.h"
#include "cli/session.h"

#include <string.h>

typedef struct generator {
    cli_session *session;
    gx_table sizes; /* a size's name, or INPUT:AXIS -> int64_t */
    int64_t *rows;  /* by value id: the shortest table that it indexes; 0 for none */
    gx_error *error;
} generator;

static void set_size(generator *maker, const char *name, size_t length, int64_t size) {
    gx_arena *arena = maker->session->arena;
    gx_table_put(&maker->sizes, arena, name, length, gx_arena_copy(arena, &size, 1, sizeof size));
}

static const char *axis_name(const generator *maker, const gx_port *port, size_t axis) {
    return gx_arena_printf(maker->session->arena, "%s:%zu", port->name, axis);
}

/* Collects the names that --dim may use, and the sizes that given inputs have for them. */
static void collect_names(generator *maker, gx_table *known, gx_text *listed) {
    const cli_session *session = maker->session;
    for (size_t index = 0; index < gx_model_input_count(session->model); index++) {
        const gx_port *port = gx_model_input(session->model, index);
        const gx_tensor *given = session->inputs[index];
        for (size_t axis = 0; axis < port->rank; axis++) {
            if (port->shape[axis] >= 0)
                continue;
            const char *position = axis_name(maker, port, axis);
            const char *name = *port->dim_names[axis] ? port->dim_names[axis] : position;
            if (!gx_table_get(known, name, strlen(name)))
                gx_text_printf(listed, "%s'%s'", listed->size > 0 ? ", " : "", name);
            gx_table_put(known, session->arena, name, strlen(name), known);
            gx_table_put(known, session->arena, position, strlen(position), known);
            if (given && axis < given->rank)
                set_size(maker, name, strlen(name), given->shape[axis]);
        }
    }
}

static gx_status collect_sizes(generator *maker) {
    gx_table known = {0};
    gx_text listed = {.arena = maker->session->arena};
    collect_names(maker, &known, &listed);
    const cli_words *dims = &maker->session->options->dims;
    for (size_t index = 0; index < dims->count; index++) {
        const char *pair = dims->items[index];
        size_t length = (size_t)(strrchr(pair, '=') - pair);
        size_t size = 0;
        if (!cli_read_count(pair + length + 1, &size))
            return gx_fail(maker->error, GX_INVALID_ARGUMENT, "--dim takes NAME=N, not '%s'", pair);
        if (!gx_table_get(&known, pair, length))
            return gx_fail(maker->error, GX_INVALID_ARGUMENT,
                           "no input has an open size '%.*s'; the model has %s", (int)length, pair,
                           listed.size > 0 ? listed.bytes : "none");
        set_size(maker, pair, length, (int64_t)size);
    }
    return GX_OK;
}

/* A name that is not set is 1, unless it is a sum such as "past + 1", as exporters write. */
static int64_t named_size(const generator *maker, const char *name) {
    const int64_t *known = gx_table_get(&maker->sizes, name, strlen(name));
    if (known || !strchr(name, '+'))
        return known ? *known : 1;
    int64_t sum = 0;
    for (const char *next = name + strspn(name, " +"); *next; next += strspn(next, " +")) {
        size_t length = strcspn(next, " +");
        const char *term = gx_arena_printf(maker->session->arena, "%.*s", (int)length, next);
        size_t number = 0;
        int64_t size = cli_read_count(term, &number) ? (int64_t)number : named_size(maker, term);
        if (!gx_checked_add(sum, size, &sum))
            return INT64_MAX;
        next += length;
    }
    return sum;
}

static int64_t choose_size(const generator *maker, const gx_port *port, size_t axis) {
    if (port->shape[axis] >= 0)
        return port->shape[axis];
    const char *position = axis_name(maker, port, axis);
    const int64_t *size = gx_table_get(&maker->sizes, position, strlen(position));
    return size ? *size : named_size(maker, port->dim_names[axis]);
}

/* Whether the output holds the values of the first input, or near enough. */
static bool passes_values(const gx_node *node) {
    static const char *const names[] = {"Cast",    "DequantizeLinear", "Expand",
                                        "Flatten", "Identity",         "Reshape",
                                        "Slice",   "Squeeze",          "Unsqueeze"};
    for (size_t index = 0; index < GX_COUNT(names); index++)
        if (gx_node_is(node, names[index]))
            return gx_node_has_input(node, 0) && gx_node_has_output(node, 0);
    return false;
}

static void limit_rows(generator *maker, const gx_value *indices, int64_t rows) {
    int64_t *limit = &maker->rows[indices->id];
    if (rows > 0 && (*limit == 0 || rows < *limit))
        *limit = rows;
}

static void note_lookup(generator *maker, const gx_node *node, size_t indices_at, size_t table_at,
                        int64_t axis) {
    if (!gx_node_has_input(node, indices_at) || !gx_node_has_input(node, table_at))
        return;
    const gx_value *table = node->inputs[table_at];
    while (table->producer &&
           (gx_node_is(table->producer, "Cast") || gx_node_is(table->producer, "Identity") ||
            gx_node_is(table->producer, "DequantizeLinear")))
        table = table->producer->inputs[0];
    int64_t rank = table->constant ? (int64_t)table->constant->rank : 0;
    /* In a table of unknown size, only the first row is sure to exist. */
    limit_rows(maker, node->inputs[indices_at],
               axis >= -rank && axis < rank ? table->constant->shape[(axis + rank) % rank] : 1);
}

/* Walks backwards, so that a lookup's limit reaches the input that feeds it. */
static void find_lookups(generator *maker, const gx_graph *graph) {
    for (size_t position = graph->node_count; position-- > 0;) {
        const gx_node *node = graph->nodes[position];
        for (size_t index = 0; index < node->attribute_count; index++)
            if (node->attributes[index].kind == GX_ATTRIBUTE_GRAPH)
                find_lookups(maker, node->attributes[index].graph);
        if (gx_node_is(node, "Gather") || gx_node_is(node, "GatherElements")) {
            note_lookup(maker, node, 1, 0, gx_node_int(node, "axis", 0));
        } else if (gx_node_is(node, "GatherBlockQuantized")) {
            note_lookup(maker, node, 1, 0, gx_node_int(node, "gather_axis", 0));
        } else if (gx_node_is(node, "EmbedLayerNormalization")) {
            note_lookup(maker, node, 0, 2, 0);
            note_lookup(maker, node, 1, 4, 0);
        } else if (passes_values(node)) {
            limit_rows(maker, node->inputs[0], maker->rows[node->outputs[0]->id]);
        }
    }
}

/* Indices are rows of their table, floats lie in [0, 1), and bytes are pixels or quantised data.
 * Other integers and bools are masks, lengths or counts, for all of which 1 is valid. */
static void fill(gx_tensor *tensor, int64_t rows, gx_hash stream) {
    gx_dtype type = tensor->type;
    int64_t count = gx_tensor_count(tensor);
    if (type == GX_COMPLEX64 || type == GX_COMPLEX128) {
        type = type == GX_COMPLEX64 ? GX_F32 : GX_F64;
        count *= 2;
    }
    if (rows > 0 && gx_dtype_is_numeric(type) && (double)rows > gx_dtype_highest(type))
        rows = (int64_t)gx_dtype_highest(type);
    for (int64_t index = 0; index < count; index++) {
        uint64_t bits = gx_hash_integer(stream, (uint64_t)index).low;
        if (type == GX_STRING)
            ((gx_string *)tensor->data)[index] = (gx_string){&"abcdefgh"[bits % 8], 1};
        else if (rows > 0)
            gx_element_set_integer(type, tensor->data, index, (int64_t)(bits % (uint64_t)rows));
        else if (gx_dtype_is_float(type))
            gx_element_set_real(type, tensor->data, index, (double)(bits >> 40) * 0x1p-24);
        else if (gx_dtype_is_integer(type) && gx_dtype_bits(type) <= 8)
            gx_element_set_integer(type, tensor->data, index, (int64_t)(bits >> 1));
        else
            gx_element_set_integer(type, tensor->data, index, 1);
    }
}

/* Made by gx_hash_integer() alone, so that a seed gives the same inputs in every release. */
static gx_hash stream_of(uint64_t seed, const char *name) {
    gx_hash stream = gx_hash_integer((gx_hash){0}, seed);
    size_t length = strlen(name);
    for (size_t at = 0; at <= length; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, name + at, length - at < sizeof word ? length - at : sizeof word);
        stream = gx_hash_integer(stream, word);
    }
    return gx_hash_integer(stream, length);
}

static gx_status generate(generator *maker, size_t index) {
    cli_session *session = maker->session;
    const gx_port *port = gx_model_input(session->model, index);
    if (!port->has_shape || port->type == GX_NONE)
        return gx_fail(maker->error, GX_INVALID_INPUT,
                       "the model does not declare it as a tensor of known rank; give it with -i");
    int64_t *shape = GX_NEW_ARRAY(session->arena, int64_t, port->rank);
    for (size_t axis = 0; axis < port->rank; axis++)
        shape[axis] = choose_size(maker, port, axis);
    gx_tensor *tensor = GX_NEW(session->arena, gx_tensor);
    GX_TRY(gx_tensor_make(session->arena, port->type, port->rank, shape, tensor, maker->error));
    fill(tensor, maker->rows[session->model->graph->inputs[index]->id],
         stream_of(session->options->seed, port->name));
    session->inputs[index] = tensor;
    GX_PUSH(session->arena, session->generated, index);
    return GX_OK;
}

gx_status cli_generate_inputs(cli_session *session, gx_error *error) {
    const gx_model *model = session->model;
    generator maker = {.session = session, .error = error};
    maker.rows = GX_NEW_ARRAY(session->arena, int64_t, model->value_count);
    GX_TRY(collect_sizes(&maker));
    find_lookups(&maker, model->graph);
    for (size_t index = 0; index < gx_model_input_count(model); index++) {
        const gx_port *port = gx_model_input(model, index);
        if (!session->inputs[index] && port->is_required && generate(&maker, index) != GX_OK)
            return gx_error_prefix(error, GX_INVALID_INPUT, "cannot generate input '%s'",
                                   port->name);
    }
    return GX_OK;
}
