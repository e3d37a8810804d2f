#include "core/plan/wiring.h"

#include <string.h>

void gx_wiring_init(gx_wiring *wiring, const gx_model *model, gx_arena *arena) {
    const gx_graph *graph = model->graph;
    wiring->model = model;
    wiring->is_left_out = GX_NEW_ARRAY(arena, bool, graph->output_count);
    wiring->states = GX_NEW_ARRAY(arena, gx_state, graph->output_count);
    wiring->sources = GX_NEW_ARRAY(arena, gx_state *, graph->input_count);
    wiring->is_node_needed = GX_NEW_ARRAY(arena, bool, model->node_count);
}

void gx_wiring_copy(gx_wiring *copy, const gx_wiring *wiring, gx_arena *arena) {
    const gx_graph *graph = wiring->model->graph;
    gx_wiring_init(copy, wiring->model, arena);
    copy->hash = wiring->hash;
    for (size_t output = 0; output < graph->output_count; output++) {
        const gx_tensor_storage *storage = wiring->states[output].storage;
        copy->is_left_out[output] = wiring->is_left_out[output];
        copy->states[output] = wiring->states[output];
        if (!storage)
            continue;
        copy->states[output].storage = GX_NEW(arena, gx_tensor_storage);
        copy->states[output].storage->growable = (gx_growable_buffer){
            .axis = storage->growable.axis, .capacity = storage->growable.capacity};
    }
    for (size_t input = 0; input < graph->input_count; input++)
        if (wiring->sources[input])
            copy->sources[input] = copy->states + (wiring->sources[input] - wiring->states);
}

/* The hash is the XOR of its parts, so that a second call takes a part out again. */
static void toggle(gx_wiring *wiring, size_t port, const gx_state *source) {
    gx_hash part = gx_hash_integer(gx_hash_integer((gx_hash){0}, port), (uintptr_t)source);
    wiring->hash = (gx_hash){wiring->hash.low ^ part.low, wiring->hash.high ^ part.high};
}

void gx_wiring_want(gx_wiring *wiring, size_t output, bool is_wanted) {
    if (wiring->is_left_out[output] != is_wanted)
        return;
    wiring->is_left_out[output] = !is_wanted;
    wiring->is_surveyed = false;
    toggle(wiring, output, NULL);
}

void gx_wiring_feed_back(gx_wiring *wiring, size_t output, size_t input) {
    if (wiring->sources[input])
        toggle(wiring, input, wiring->sources[input]);
    wiring->sources[input] = &wiring->states[output];
    toggle(wiring, input, wiring->sources[input]);
}

static void need_value(gx_wiring *wiring, const gx_value *value) {
    if (value && value->producer)
        wiring->is_node_needed[value->producer->id] = true;
}

static void survey(gx_wiring *wiring, const gx_graph *graph) {
    for (size_t output = 0; output < graph->output_count; output++)
        if (gx_wiring_wants(wiring, graph, output))
            need_value(wiring, graph->outputs[output]);
    for (size_t index = graph->node_count; index-- > 0;) {
        const gx_node *node = graph->nodes[index];
        if (!wiring->is_node_needed[node->id])
            continue;
        for (size_t read = 0; read < node->input_count + node->capture_count; read++)
            need_value(wiring, gx_node_read(node, read));
        for (size_t attribute = 0; attribute < node->attribute_count; attribute++)
            if (node->attributes[attribute].kind == GX_ATTRIBUTE_GRAPH)
                survey(wiring, node->attributes[attribute].graph);
    }
}

void gx_wiring_survey(gx_wiring *wiring) {
    if (wiring->is_surveyed)
        return;
    memset(wiring->is_node_needed, 0, wiring->model->node_count * sizeof(bool));
    survey(wiring, wiring->model->graph);
    wiring->is_surveyed = true;
}
