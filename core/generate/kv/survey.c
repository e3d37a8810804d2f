/* Finds the node that appends to each cache, and whether pages can stand in for it. */
#include "core/generate/kv/rewriter.h"

#include <string.h>

typedef struct surveyor {
    const gx_kv_cache *kv;
    const gx_kv_model *model;
    const gx_cache_layout *layout;
    gx_cache_survey *out;
    const gx_value **origins; /* by value: what it passes on unchanged, if anything */
    size_t *read_counts;      /* by value: of its contents, through whatever passes it on */
    gx_error *error;
} surveyor;

static bool is_op(const gx_node *node, const char *op) {
    return node && strcmp(node->op_type, op) == 0;
}

static const gx_value *origin_of(const surveyor *work, const gx_value *value) {
    return value && work->origins[value->id] ? work->origins[value->id] : value;
}

static void count_reads(surveyor *work) {
    const gx_graph *own = work->model->own;
    for (size_t index = 0; index < own->node_count; index++) {
        const gx_node *node = own->nodes[index];
        if ((is_op(node, "Identity") || is_op(node, "Concat")) && node->input_count == 1 &&
            gx_node_has_output(node, 0)) {
            work->origins[node->outputs[0]->id] = origin_of(work, node->inputs[0]);
            continue;
        }
        for (size_t read = 0; read < gx_node_read_count(node); read++) {
            bool is_borrowed = (read == GX_GROUPED_PAST_KEYS || read == GX_GROUPED_PAST_VALUES) &&
                               gx_lender_of(node);
            if (gx_node_read(node, read) && !(node->op->traits & GX_OP_SHAPE_ONLY) && !is_borrowed)
                work->read_counts[origin_of(work, gx_node_read(node, read))->id]++;
        }
    }
}

static const gx_value *find_value(const gx_port *ports, const gx_value **values, size_t count,
                                  const char *name) {
    for (size_t index = 0; index < count; index++)
        if (strcmp(ports[index].name, name) == 0)
            return values[index];
    return NULL;
}

static gx_value *find_input(const gx_graph *graph, const char *name) {
    return (gx_value *)find_value(graph->input_ports, graph->inputs, graph->input_count, name);
}

static bool is_appended_by_concat(const surveyor *work, const gx_cache_use *use) {
    int64_t axis = gx_node_int(use->node, "axis", 0);
    return use->node->input_count == 2 && origin_of(work, use->node->inputs[0]) == use->past &&
           (axis == -2 || axis == (int64_t)use->cache->axis);
}

static bool is_appended_by_attention(const surveyor *work, const gx_cache_use *use,
                                     const gx_value *present) {
    const gx_node *node = use->node;
    size_t is_values = gx_node_has_output(node, 2) && node->outputs[2] == present;
    return gx_node_has_input(node, GX_GROUPED_PAST_VALUES) && use->cache->empty.rank == 4 &&
           node->inputs[GX_GROUPED_PAST_KEYS + is_values] == use->past &&
           work->read_counts[present->id] == 0;
}

static size_t count_uses(const gx_cache_survey *survey, const gx_node *node) {
    size_t count = 0;
    for (size_t index = 0; index < survey->count; index++)
        count += survey->uses[index].node == node;
    return count;
}

/* NULL where pages can do all that the node does. */
static const char *attention_obstacle(const surveyor *work, const gx_node *node) {
    const gx_node *lender = gx_lender_of(node);
    if (count_uses(work->out, lender ? lender : node) != 2 || !gx_node_has_output(node, 0) ||
        gx_node_has_output(node, 3))
        return "has other outputs than its result and two caches";
    if (gx_node_has_input(node, GX_GROUPED_BIAS))
        return "has an attention bias";
    if (gx_node_has_input(node, GX_GROUPED_KEY_SCALE) ||
        gx_node_has_input(node, GX_GROUPED_VALUE_SCALE))
        return "quantises its own cache";
    if (gx_node_has_input(node, GX_GROUPED_POSITIONS) &&
        node->inputs[GX_GROUPED_POSITIONS] != work->model->positions &&
        node->inputs[GX_GROUPED_POSITIONS] != work->model->rope.grouped_positions)
        return "computes its own positions";
    if (!gx_node_int(node, "causal", 1))
        return "is not causal";
    bool lacks_angles =
        !gx_node_has_input(node, GX_GROUPED_COSINES) || !gx_node_has_input(node, GX_GROUPED_SINES);
    int64_t heads = gx_node_int(node, "num_heads", 0);
    int64_t shared = gx_node_int(node, "kv_num_heads", 0);
    if ((gx_node_int(node, "do_rotary", 0) && lacks_angles) || heads < 1 || heads > INT32_MAX ||
        shared < 1 || shared > heads ||
        gx_node_has_input(node, GX_GROUPED_KEYS) != gx_node_has_input(node, GX_GROUPED_VALUES))
        return "lacks an input or a count of heads";
    return NULL;
}

static gx_status find_use(const surveyor *work, const gx_cache *cache, gx_cache_use *use) {
    const gx_graph *own = work->model->own;
    const gx_value *present = origin_of(
        work, find_value(own->output_ports, own->outputs, own->output_count, cache->present));
    *use = (gx_cache_use){cache, find_input(own, cache->past), present->producer};
    bool is_appended =
        is_op(use->node, "Concat")
            ? is_appended_by_concat(work, use)
            : gx_is_grouped_attention(use->node) && is_appended_by_attention(work, use, present);
    if (!is_appended || work->read_counts[use->past->id] != 1)
        return gx_fail(work->error, GX_UNSUPPORTED,
                       "'%.300s' is not just appended to, by one Concat or GroupQueryAttention "
                       "outside any If",
                       cache->past);
    if (work->layout->bits > 0 && !gx_dtype_is_float(cache->empty.type))
        return gx_fail(work->error, GX_UNSUPPORTED, "'%.300s' holds no floats", cache->past);
    /* A ring also holds a chunk and some spare pages. */
    int64_t window = gx_node_int(use->node, "local_window_size", 0);
    if (window > 0 && (uint64_t)window < work->kv->context / 2)
        use->window = (size_t)window;
    work->out->has_windows |= use->window > 0;
    return GX_OK;
}

static gx_status check_use(const surveyor *work, const gx_cache_use *use) {
    bool is_attention = gx_is_grouped_attention(use->node);
    const char *obstacle = is_attention ? attention_obstacle(work, use->node) : NULL;
    if (!obstacle && work->layout->has_basis && !gx_node_int(use->node, "do_rotary", 0))
        obstacle = "does not rotate its own keys, so there are no un-rotated ones to store";
    if (!obstacle && !is_attention && work->kv->batch > 1 &&
        !(work->model->mask && work->model->positions))
        obstacle = "needs the model to take an attention mask and positions, for a batch";
    if (!obstacle)
        return GX_OK;
    return gx_fail(work->error, GX_UNSUPPORTED, "node '%.300s' %s", use->node->name, obstacle);
}

static const char *borrower_obstacle(const surveyor *work, const gx_node *node) {
    for (size_t output = 1; output < node->output_count; output++)
        if (node->outputs[output] && work->read_counts[node->outputs[output]->id] > 0)
            return "passes on a cache that it borrows";
    if (!gx_node_has_input(node, GX_GROUPED_KEYS) ||
        gx_node_int(node, "local_window_size", -1) !=
            gx_node_int(gx_lender_of(node), "local_window_size", -1))
        return "has packed keys or another window than the cache that it borrows";
    return attention_obstacle(work, node);
}

static gx_status check_borrowers(const surveyor *work) {
    const gx_graph *own = work->model->own;
    for (size_t index = 0; index < own->node_count; index++) {
        const gx_node *node = own->nodes[index];
        const char *obstacle = gx_lender_of(node) ? borrower_obstacle(work, node) : NULL;
        if (obstacle)
            return gx_fail(work->error, GX_UNSUPPORTED, "node '%.300s' %s", node->name, obstacle);
    }
    return GX_OK;
}

static gx_status check_open_batch(const gx_kv_model *model, gx_error *error) {
    const gx_graph *own = model->own;
    for (size_t index = 0; index < own->input_count; index++) {
        const gx_port *port = &own->input_ports[index];
        size_t axis = own->inputs[index] == model->axis_positions;
        if (port->rank >= 2 && port->shape[axis] > 1 && !own->inputs[index]->constant)
            return gx_fail(error, GX_UNSUPPORTED, "input '%.300s' has a fixed batch size",
                           port->name);
    }
    return GX_OK;
}

gx_status gx_caches_survey(const gx_kv_cache *kv, const gx_cache_layout *layout,
                           gx_cache_survey *out, gx_error *error) {
    const gx_kv_model *model = kv->model;
    gx_arena *arena = &model->model->arena;
    size_t count = model->caches.count;
    *out = (gx_cache_survey){count, GX_NEW_ARRAY(arena, gx_cache_use, count)};
    surveyor work = {kv,
                     model,
                     layout,
                     out,
                     GX_NEW_ARRAY(arena, const gx_value *, model->model->value_count),
                     GX_NEW_ARRAY(arena, size_t, model->model->value_count),
                     error};
    if (model->has_encoder)
        return gx_fail(error, GX_UNSUPPORTED, "it has an encoder");
    count_reads(&work);
    for (size_t index = 0; index < count; index++)
        GX_TRY(find_use(&work, &model->caches.items[index], &out->uses[index]));
    for (size_t index = 0; index < count; index++)
        GX_TRY(check_use(&work, &out->uses[index]));
    GX_TRY(check_borrowers(&work));
    return check_open_batch(model, error);
}
