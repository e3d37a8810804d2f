/* Joins an encoder's graph to its decoder's. */
#include "core/generate/encoder.h"

#include <string.h>

#define HIDDEN_STATES "encoder_hidden_states"
#define DECODERS_MASK "encoder_attention_mask"

bool gx_encoder_is_read(const gx_graph *own, const gx_decoder_config *config) {
    return config->cross_names.count > 0 ||
           gx_find_port(own->input_ports, own->input_count, HIDDEN_STATES) < own->input_count;
}

/* Names the open sizes, so that all inputs share a symbol for the batch and one for the length. */
static gx_port add_input(gx_writer *graph, const gx_value *value, gx_port port) {
    const char **names = GX_NEW_ARRAY(graph->arena, const char *, port.rank);
    for (size_t axis = 0; axis < port.rank; axis++)
        names[axis] = axis == 0 ? "gx.batch" : "gx.source";
    port.dim_names = names;
    GX_PUSH(graph->arena, graph->inputs, value);
    GX_PUSH(graph->arena, graph->input_ports, port);
    return port;
}

static void supply_mask(gx_writer *graph, const gx_value *value, const gx_port *port) {
    gx_write_cast(graph, "source_mask", GX_ENCODER_MASK, port->type);
    gx_writer_take_over(graph, value);
}

static gx_status add_source(gx_encoder *encoder, gx_writer *graph, size_t input, gx_error *error) {
    const gx_graph *own = encoder->model->graph;
    gx_port port = own->input_ports[input];
    if (encoder->source.name || port.rank < 2 || !gx_dtype_is_numeric(port.type) ||
        gx_dtype_bits(port.type) < 8)
        return gx_fail(error, GX_UNSUPPORTED, "a decoder cannot supply its encoder's input '%s'",
                       port.name);
    add_input(graph, own->inputs[input], port);
    port.rank--;
    port.shape++;
    port.dim_names++;
    encoder->source = port;
    return GX_OK;
}

static gx_status add_encoder(gx_encoder *encoder, gx_writer *graph, gx_error *error) {
    const gx_graph *own = encoder->model->graph;
    gx_write_shaped_input(graph, GX_ENCODER_MASK, GX_I32, 2, (int64_t[]){-1, -1},
                          (const char *[]){"gx.batch", "gx.source"});
    for (size_t index = 0; index < own->input_count; index++) {
        const gx_port *port = &own->input_ports[index];
        if (strstr(port->name, "attention_mask") && port->rank == 2) {
            supply_mask(graph, own->inputs[index], port);
            encoder->takes_padding = true;
        } else if (own->inputs[index]->constant) {
            ((gx_value *)own->inputs[index])->is_input = false;
        } else {
            GX_TRY(add_source(encoder, graph, index, error));
        }
    }
    if (!encoder->source.name)
        return gx_fail(error, GX_UNSUPPORTED, "its encoder has no input");
    for (size_t index = 0; index < own->node_count; index++)
        GX_PUSH(graph->arena, graph->nodes, own->nodes[index]);
    return GX_OK;
}

/* What gives an input of the decoder; its `value` is NULL if nothing here does. */
static gx_encoded find_result(const gx_encoder *encoder, gx_arena *arena, const gx_graph *own,
                              const gx_decoder_config *config, const char *name) {
    const gx_graph *other = encoder->model->graph;
    size_t early =
        strcmp(name, HIDDEN_STATES) == 0
            ? gx_find_port(other->output_ports, other->output_count, config->encoded_name)
            : gx_find_present(arena, &config->cross_names, name, other);
    if (early < other->output_count)
        return (gx_encoded){.value = other->outputs[early]};
    size_t late = gx_find_present(arena, &config->cache_names, name, own);
    if (strstr(name, ".encoder.") && late < own->output_count)
        return (gx_encoded){.value = own->outputs[late], .is_late = true};
    return (gx_encoded){0};
}

gx_status gx_encoder_write(gx_encoder *encoder, gx_writer *graph, const gx_graph *own,
                           const gx_decoder_config *config, bool *is_provided, gx_error *error) {
    if (!encoder->model)
        return GX_OK;
    GX_TRY(add_encoder(encoder, graph, error));
    bool masks_sources = false;
    for (size_t index = 0; index < own->input_count; index++) {
        const gx_port *port = &own->input_ports[index];
        gx_encoded result = find_result(encoder, graph->arena, own, config, port->name);
        if (strcmp(port->name, DECODERS_MASK) == 0) {
            supply_mask(graph, own->inputs[index], port);
            is_provided[index] = masks_sources = true;
        } else if (result.value && port->rank > 1) {
            result.port = add_input(graph, own->inputs[index], *port);
            GX_PUSH(graph->arena, encoder->results, result);
            is_provided[index] = true;
        }
    }
    encoder->takes_padding &= masks_sources && encoder->source.shape[0] < 0;
    return GX_OK;
}

/* The two files may differ in their precision. */
void gx_encoder_write_outputs(gx_encoder *encoder, gx_writer *graph) {
    for (size_t index = 0; index < encoder->results.count; index++) {
        gx_encoded *result = &encoder->results.items[index];
        const char *name = gx_arena_printf(graph->arena, "encoded%zu", index);
        gx_writer_name(graph, name, result->value);
        if (!result->is_late)
            gx_write_cast(graph, name, name, result->port.type);
        result->output = graph->outputs.count;
        gx_write_output(graph, name, result->port.type);
    }
}
