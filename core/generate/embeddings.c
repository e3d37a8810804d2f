#include "core/generate/embeddings.h"

#include "base/checked.h"
#include "core/generate/given.h"

#include <inttypes.h>
#include <string.h>

/* ---- The graph ---- */

/* An embedding model also takes the features of images or sounds, of which it is given none. */
static gx_status supply_nothing(gx_writer *graph, gx_value *value, const gx_port *port,
                                gx_error *error) {
    int64_t shape[GX_MAX_RANK];
    for (size_t axis = 0; axis < port->rank; axis++)
        shape[axis] = gx_max(port->shape[axis], 0);
    gx_tensor *nothing = GX_NEW(graph->arena, gx_tensor);
    if (gx_tensor_make(graph->arena, port->type, port->rank, shape, nothing, NULL) != GX_OK ||
        gx_tensor_count(nothing) > 0)
        return gx_fail(error, GX_UNSUPPORTED,
                       "a decoder cannot supply its embedding model's input '%s'", port->name);
    value->constant = nothing;
    return GX_OK;
}

/* The id that stands for a given row may be one that the embedder cannot look up. */
static gx_status add_embedder(const gx_graph *own, gx_writer *graph, const char *tokens_name,
                              gx_error *error) {
    gx_write_constant(graph, "no_token", 0, 1, (int64_t[]){0});
    gx_write_cast(graph, "is_given", GX_EMBEDDINGS_ARE_GIVEN, GX_BOOL);
    gx_write_node(graph, "own_tokens", "Where", "is_given no_token " GX_DECODER_TOKENS);
    for (size_t index = 0; index < own->input_count; index++) {
        const gx_port *port = &own->input_ports[index];
        gx_value *value = (gx_value *)own->inputs[index];
        value->is_input = false;
        if (strcmp(port->name, tokens_name) == 0) {
            gx_write_cast(graph, "supplied", "own_tokens", port->type);
            gx_writer_take_over(graph, value);
        } else if (!value->constant) {
            GX_TRY(supply_nothing(graph, value, port, error));
        }
    }
    for (size_t index = 0; index < own->node_count; index++)
        GX_PUSH(graph->arena, graph->nodes, own->nodes[index]);
    return GX_OK;
}

/* Provides each input that the embedder has an output for, as Gemma 3n's `per_layer_inputs`. */
static gx_status connect_embedder(const gx_graph *embedder, gx_writer *graph, const gx_graph *own,
                                  size_t rows, bool *is_provided, gx_error *error) {
    for (size_t index = 0; index < own->input_count; index++) {
        const gx_port *port = &own->input_ports[index];
        size_t output = gx_find_port(embedder->output_ports, embedder->output_count, port->name);
        if (index == rows && embedder->output_count == 1)
            output = 0;
        if (output == embedder->output_count)
            continue;
        gx_writer_name(graph, "embedded", embedder->outputs[output]);
        gx_write_cast(graph, "embedded", "embedded", port->type);
        if (index == rows) {
            gx_write_constant(graph, "[2]", 1, 1, (int64_t[]){2});
            gx_write_node(graph, "is_given", "Unsqueeze", "is_given [2]");
            gx_write_node(graph, "embedded", "Where", "is_given " GX_EMBEDDINGS_ROWS " embedded");
        }
        gx_writer_take_over(graph, own->inputs[index]);
        is_provided[index] = true;
    }
    if (is_provided[rows])
        return GX_OK;
    return gx_fail(error, GX_UNSUPPORTED, "its embedding model has no output '%s'",
                   own->input_ports[rows].name);
}

gx_status gx_embeddings_write(gx_embeddings *embeddings, gx_writer *graph, gx_kv_model *model,
                              const gx_decoder_config *config, bool *is_provided, gx_error *error) {
    const gx_graph *own = model->own;
    size_t rows = gx_find_port(own->input_ports, own->input_count, config->embeddings_name);
    if (rows == own->input_count)
        return GX_OK;
    const gx_port *port = &own->input_ports[rows];
    if (port->rank != 3 || port->shape[2] <= 0 || port->shape[2] > INT32_MAX ||
        !gx_dtype_is_float(port->type) || gx_dtype_bits(port->type) < 8)
        return gx_fail(error, GX_UNSUPPORTED,
                       "input '%s' must be floats of shape [batch, tokens, a fixed width]",
                       port->name);
    embeddings->type = port->type;
    embeddings->width = port->shape[2];
    model->embedding_bytes = (size_t)embeddings->width * (gx_dtype_bits(port->type) / 8);
    const char *const names[] = {"", "gx.batch", "gx.new", ""};
    const int64_t shape[] = {(int64_t)model->position_axes, -1, -1, embeddings->width};
    gx_write_shaped_input(graph, GX_EMBEDDINGS_ROWS, port->type, 3, shape + 1, names + 1);
    gx_write_shaped_input(graph, GX_EMBEDDINGS_ARE_GIVEN, GX_I32, 2, shape + 1, names + 1);
    gx_write_shaped_input(graph, GX_EMBEDDINGS_SHIFTS, GX_I32, 3, shape, names);
    if (embeddings->embedder) {
        const gx_graph *embedder = embeddings->embedder->graph;
        GX_TRY(add_embedder(embedder, graph, config->tokens_name, error));
        return connect_embedder(embedder, graph, own, rows, is_provided, error);
    }
    gx_write_node(graph, "embedded", "Identity", GX_EMBEDDINGS_ROWS);
    gx_writer_take_over(graph, own->inputs[rows]);
    is_provided[rows] = true;
    return GX_OK;
}

void gx_embeddings_close(gx_embeddings *embeddings) {
    gx_arena_free(&embeddings->arena);
    gx_model_free(embeddings->embedder);
}

/* ---- What the caller gives ---- */

static gx_status check_positions(const gx_kv_cache *kv, const gx_tensor *positions, int64_t count,
                                 gx_error *error) {
    const int64_t shape[] = {(int64_t)kv->model->position_axes, count};
    const gx_port port = {"positions", GX_I64, true, true, GX_COUNT(shape), shape};
    gx_tensor view;
    if (shape[0] == 0)
        return gx_fail(error, GX_UNSUPPORTED, "the model's positions have only one axis");
    GX_TRY(gx_given_check(&port, positions, &view, error));
    for (int64_t index = 0; index < shape[0] * count; index++) {
        int64_t position = gx_element_integer(view.type, view.data, index);
        if (position < 0 || (uint64_t)position >= kv->context)
            return gx_fail(error, GX_INVALID_INPUT,
                           "the position %" PRId64 " is outside the context of %zu", position,
                           kv->context);
    }
    return GX_OK;
}

gx_status gx_embeddings_make_piece(const gx_embeddings *embeddings, const gx_kv_cache *kv,
                                   size_t row, const gx_tensor *rows, const gx_tensor *positions,
                                   gx_piece **out, gx_error *error) {
    const gx_sequence *sequence = &kv->sequences[row];
    const int64_t shape[] = {-1, embeddings->width};
    const gx_port port = {"embeddings", embeddings->type, true, true, GX_COUNT(shape), shape};
    gx_tensor view;
    if (embeddings->width == 0)
        return gx_fail(error, GX_UNSUPPORTED, "the model has no input for embeddings");
    GX_TRY(gx_given_check(&port, rows, &view, error));
    int64_t count = view.shape[0];
    if (count == 0)
        return gx_fail(error, GX_INVALID_INPUT, "there are no embeddings");
    if (positions)
        GX_TRY(check_positions(kv, positions, count, error));
    int64_t before = gx_piece_shift_after(kv->model, sequence->pieces);
    if (before > (int64_t)kv->context)
        return gx_fail(error, GX_CONTEXT_FULL, "sequence %zu has run out of positions", row);
    GX_TRY(gx_piece_new(kv->model, sequence->count, (size_t)count, out, error));
    gx_given_convert(&view, embeddings->type, (*out)->rows);
    int32_t *shift = (*out)->shifts;
    for (int64_t index = 0; index < count; index++) {
        for (int64_t axis = 0; axis < (int64_t)kv->model->position_axes; axis++) {
            int64_t position = positions ? gx_element_integer(positions->type, positions->data,
                                                              axis * count + index)
                                         : index;
            *shift++ = (int32_t)(before + position - index);
        }
    }
    return GX_OK;
}

gx_status gx_embeddings_check(const gx_embeddings *embeddings, const gx_kv_cache *kv,
                              gx_error *error) {
    for (size_t row = 0; row < kv->batch && embeddings->width > 0 && !embeddings->embedder; row++) {
        const gx_sequence *sequence = &kv->sequences[row];
        size_t given = 0;
        for (const gx_piece *piece = sequence->pieces; piece; piece = piece->earlier)
            given += piece->count;
        if (given + 1 < sequence->goal)
            return gx_fail(
                error, GX_INVALID_INPUT,
                "the model takes embeddings, and its folder has no embedding model; give "
                "those of all tokens of sequence %zu, and generate one at a time",
                row);
    }
    return GX_OK;
}

/* ---- Binding ---- */

typedef struct binding {
    gx_embeddings *embeddings;
    const gx_kv_cache *kv;
    gx_chunk chunk;
    size_t columns; /* of the tensors */
    gx_tensor rows;
    gx_tensor are_given;
    gx_tensor shifts;
} binding;

static size_t start_of(const gx_kv_cache *kv, size_t row) {
    return kv->length - (size_t)kv->gaps[row];
}

/* The latest piece that starts before `end`. */
static const gx_piece *piece_before(const gx_piece *piece, size_t end) {
    while (piece && piece->start >= end)
        piece = piece->earlier;
    return piece;
}

static bool reads_pieces(const gx_kv_cache *kv, gx_chunk chunk) {
    for (size_t row = chunk.first; row < chunk.end; row++) {
        size_t start = start_of(kv, row);
        const gx_piece *piece = piece_before(kv->sequences[row].pieces, start + chunk.count);
        if (piece && piece->start + piece->count > start)
            return true;
    }
    return false;
}

static void fill_sequence(const binding *work, size_t row) {
    const gx_kv_model *model = work->kv->model;
    size_t axes = model->position_axes;
    size_t places = (work->chunk.end - work->chunk.first) * work->columns;
    size_t start = start_of(work->kv, row);
    const gx_piece *piece = piece_before(work->kv->sequences[row].pieces, start + work->columns);
    int32_t after = gx_piece_shift_after(model, piece);
    for (size_t column = work->columns; column-- > 0;) {
        if (piece && piece->start > start + column) {
            piece = piece->earlier;
            after = gx_piece_shift_after(model, piece);
        }
        size_t place = (row - work->chunk.first) * work->columns + column;
        size_t offset = piece ? start + column - piece->start : 0;
        bool is_given = piece && offset < piece->count;
        ((int32_t *)work->are_given.data)[place] = is_given;
        if (is_given)
            memcpy((char *)work->rows.data + place * model->embedding_bytes,
                   piece->rows + offset * model->embedding_bytes, model->embedding_bytes);
        for (size_t axis = 0; axis < axes; axis++)
            ((int32_t *)work->shifts.data)[axis * places + place] =
                is_given ? piece->shifts[offset * axes + axis] : after;
    }
}

static gx_status bind_inputs(void *context, gx_error *error) {
    binding *work = context;
    gx_embeddings *embeddings = work->embeddings;
    gx_executor *executor = work->kv->executor;
    const int64_t shape[] = {(int64_t)work->kv->model->position_axes,
                             (int64_t)(work->chunk.end - work->chunk.first), (int64_t)work->columns,
                             embeddings->width};
    GX_TRY(gx_tensor_make(&embeddings->arena, embeddings->type, 3, shape + 1, &work->rows, error));
    GX_TRY(gx_tensor_make(&embeddings->arena, GX_I32, 2, shape + 1, &work->are_given, error));
    GX_TRY(gx_tensor_make(&embeddings->arena, GX_I32, 3, shape, &work->shifts, error));
    for (size_t row = work->chunk.first; row < work->chunk.end; row++)
        fill_sequence(work, row);
    GX_TRY(gx_executor_set_input(executor, GX_EMBEDDINGS_ROWS, &work->rows, error));
    GX_TRY(gx_executor_set_input(executor, GX_EMBEDDINGS_ARE_GIVEN, &work->are_given, error));
    return gx_executor_set_input(executor, GX_EMBEDDINGS_SHIFTS, &work->shifts, error);
}

gx_status gx_embeddings_bind(gx_embeddings *embeddings, const gx_kv_cache *kv, gx_chunk chunk,
                             gx_error *error) {
    if (embeddings->width == 0)
        return GX_OK;
    embeddings->must_rebind = !embeddings->embedder || reads_pieces(kv, chunk);
    binding work = {embeddings, kv, chunk, embeddings->must_rebind ? chunk.count : 1};
    gx_arena_reset(&embeddings->arena);
    GX_TRY(gx_arena_guard(&embeddings->arena, bind_inputs, &work, error));
    bool lasts = chunk.is_step && !embeddings->must_rebind;
    return lasts ? gx_executor_keep_inputs_on_device(kv->executor, error) : GX_OK;
}
