#include "backends/cpu_ref/control.h"

#include "backends/cpu_ref/support.h"
#include "ir/graph_shapes.h"

#include <inttypes.h>
#include <string.h>

typedef GX_ARRAY(gx_tensor) tensor_list;

/* A graph that runs again and again. Its first `state_count` inputs after `first_state` come from
 * its outputs; they live in two arenas by turns. Its later outputs pile up, one for each turn. */
typedef struct repeater {
    const gx_ref_call *call;
    const gx_ref_body *body;
    const gx_graph *graph;
    gx_tensor *inputs;
    gx_tensor *outputs;
    size_t first_state;
    size_t state_count;
    tensor_list *piles;
    size_t pile_count;
    gx_arena *arenas;
    size_t turn;
} repeater;

static gx_tensor clone_value(gx_arena *arena, const gx_tensor *tensor) {
    return tensor->type == GX_NONE ? (gx_tensor){0} : gx_tensor_clone(arena, tensor);
}

static bool is_plain_tensor(const gx_tensor *tensor) {
    return tensor->type != GX_NONE && !gx_dtype_is_container(tensor->type);
}

static gx_status read_scalar(const gx_tensor *tensor, gx_dtype type, const char *what, int64_t *out,
                             gx_error *error) {
    if (tensor->type != type || gx_tensor_count(tensor) != 1)
        return gx_fail(error, GX_INVALID_MODEL, "%s must be one element of type %s", what,
                       gx_dtype_name(type));
    *out = gx_ref_integer(tensor, 0);
    return GX_OK;
}

static gx_status require_inputs(const gx_ref_call *call, size_t first) {
    for (size_t input = first; input < call->node->input_count; input++)
        if (!call->inputs[input])
            return gx_fail(call->error, GX_INVALID_MODEL, "input %zu cannot be left out", input);
    return GX_OK;
}

/* The graph has `extra_outputs` more outputs than the node can have. */
static gx_status open_graph(repeater *loop, const char *name, size_t input_count,
                            size_t extra_outputs) {
    const gx_ref_call *call = loop->call;
    const gx_graph *graph = gx_node_graph(call->node, name);
    if (!graph)
        return gx_fail(call->error, GX_INVALID_MODEL, "the attribute '%s' is missing", name);
    if (graph->input_count != input_count)
        return gx_fail(call->error, GX_INVALID_MODEL, "'%s' has %zu inputs, but must have %zu",
                       name, graph->input_count, input_count);
    size_t least = call->node->output_count + extra_outputs;
    if (least < loop->state_count)
        least = loop->state_count;
    if (graph->output_count < least)
        return gx_fail(call->error, GX_INVALID_MODEL, "'%s' has %zu outputs, but must have %zu",
                       name, graph->output_count, least);
    loop->graph = graph;
    loop->inputs = GX_NEW_ARRAY(call->arena, gx_tensor, input_count + 1);
    loop->outputs = GX_NEW_ARRAY(call->arena, gx_tensor, graph->output_count + 1);
    loop->pile_count = graph->output_count - loop->state_count;
    loop->piles = GX_NEW_ARRAY(call->arena, tensor_list, loop->pile_count + 1);
    return GX_OK;
}

static gx_status carry_state(void *context, gx_error *error) {
    (void)error;
    repeater *loop = context;
    for (size_t state = 0; state < loop->state_count; state++)
        loop->inputs[loop->first_state + state] =
            clone_value(&loop->arenas[loop->turn], &loop->outputs[state]);
    return GX_OK;
}

static gx_status run_once(repeater *loop) {
    const gx_ref_call *call = loop->call;
    GX_TRY(loop->body->run(loop->body->context, loop->graph, loop->inputs, loop->outputs,
                           call->error));
    for (size_t pile = 0; pile < loop->pile_count; pile++) {
        gx_tensor item = clone_value(call->arena, &loop->outputs[loop->state_count + pile]);
        GX_PUSH(call->arena, loop->piles[pile], item);
    }
    loop->turn = 1 - loop->turn;
    gx_arena_reset(&loop->arenas[loop->turn]);
    return gx_arena_guard(&loop->arenas[loop->turn], carry_state, loop, call->error);
}

/* An output of a graph that never ran, as its first turn would have made it. */
static gx_tensor unmade_output(const repeater *loop, size_t output) {
    const gx_node *node = loop->call->node;
    gx_tensor *inputs = GX_NEW_ARRAY(loop->call->arena, gx_tensor, loop->graph->input_count);
    for (size_t input = 0; input < loop->graph->input_count; input++)
        inputs[input] = loop->inputs[input].type != GX_NONE || input >= node->input_count
                            ? loop->inputs[input]
                            : loop->body->reads[input];
    return gx_graph_output_like(loop->call->arena, node, loop->graph, inputs,
                                loop->body->reads + node->input_count, output);
}

typedef struct stacking {
    int64_t axis;
    int64_t length; /* at least the number of items; zeros fill the rest */
    bool is_reversed;
} stacking;

static gx_status stack(const gx_ref_call *call, const tensor_list *items, const gx_tensor *like,
                       stacking how, gx_tensor *out) {
    int64_t rank = (int64_t)like->rank + 1;
    if (!is_plain_tensor(like) || rank > GX_MAX_RANK || how.axis < -rank || how.axis >= rank)
        return gx_fail(call->error, GX_INVALID_MODEL,
                       "values of type %s and rank %zu cannot be stacked along axis %" PRId64,
                       gx_dtype_name(like->type), like->rank, how.axis);
    size_t axis = gx_ref_axis(how.axis, (size_t)rank);
    int64_t shape[GX_MAX_RANK] = {0};
    for (size_t k = 0; k < like->rank; k++)
        shape[k < axis ? k : k + 1] = like->shape[k];
    shape[axis] = how.length;
    GX_TRY(gx_tensor_make(call->arena, like->type, (size_t)rank, shape, out, call->error));

    int64_t outer = gx_ref_span(like, 0, axis);
    int64_t inner = gx_ref_span(like, axis, like->rank);
    for (size_t i = 0; i < items->count; i++) {
        if (!gx_tensor_is_like(&items->items[i], like))
            return gx_fail(call->error, GX_FAULT,
                           "a scan output changes its type or shape at iteration %zu", i);
        int64_t place = (int64_t)(how.is_reversed ? items->count - 1 - i : i);
        for (int64_t block = 0; inner > 0 && block < outer; block++)
            gx_ref_copy(out, (block * how.length + place) * inner, &items->items[i], block * inner,
                        inner);
    }
    return GX_OK;
}

static gx_status stack_pile(const repeater *loop, size_t pile, stacking how, gx_tensor *out) {
    const tensor_list *items = &loop->piles[pile];
    gx_tensor like = items->count ? items->items[0] : unmade_output(loop, loop->state_count + pile);
    return stack(loop->call, items, &like, how, out);
}

static gx_status run_if(repeater *branch) {
    const gx_ref_call *call = branch->call;
    int64_t condition = 0;
    GX_TRY(read_scalar(call->inputs[0], GX_BOOL, "the condition", &condition, call->error));
    GX_TRY(open_graph(branch, condition ? "then_branch" : "else_branch", 0, 0));
    GX_TRY(run_once(branch));
    for (size_t output = 0; output < call->node->output_count; output++)
        call->outputs[output] = branch->piles[output].items[0];
    return GX_OK;
}

/* A scalar, of rank 1 if the graph declares its input so. */
static gx_status make_scalar(repeater *loop, size_t input, gx_dtype type, int64_t value) {
    const gx_port *port = &loop->graph->input_ports[input];
    const int64_t one = 1;
    GX_TRY(gx_tensor_make(loop->call->arena, type, port->has_shape && port->rank == 1, &one,
                          &loop->inputs[input], loop->call->error));
    gx_ref_set_integer(&loop->inputs[input], 0, value);
    return GX_OK;
}

/* The body takes the iteration, the condition and the state, and gives the latter two back. */
static gx_status run_loop(repeater *loop) {
    const gx_ref_call *call = loop->call;
    size_t carried = call->node->input_count > 2 ? call->node->input_count - 2 : 0;
    loop->first_state = 1;
    loop->state_count = 1 + carried;
    GX_TRY(require_inputs(call, 2));
    GX_TRY(open_graph(loop, "body", 2 + carried, 1));

    int64_t limit = INT64_MAX;
    int64_t goes_on = 1;
    if (gx_ref_input(call, 0))
        GX_TRY(read_scalar(call->inputs[0], GX_I64, "the trip count", &limit, call->error));
    if (gx_ref_input(call, 1))
        GX_TRY(read_scalar(call->inputs[1], GX_BOOL, "the condition", &goes_on, call->error));
    GX_TRY(make_scalar(loop, 0, GX_I64, 0));
    GX_TRY(make_scalar(loop, 1, GX_BOOL, goes_on));
    for (size_t state = 0; state < carried; state++)
        loop->inputs[2 + state] = *call->inputs[2 + state];

    int64_t iteration = 0;
    for (; goes_on && iteration < limit; iteration++) {
        gx_ref_set_integer(&loop->inputs[0], 0, iteration);
        GX_TRY(run_once(loop));
        GX_TRY(
            read_scalar(&loop->inputs[1], GX_BOOL, "the body's condition", &goes_on, call->error));
    }
    for (size_t output = 0; output < call->node->output_count; output++) {
        if (output < carried)
            call->outputs[output] = clone_value(call->arena, &loop->inputs[2 + output]);
        else
            GX_TRY(stack_pile(loop, output - carried, (stacking){0, iteration},
                              &call->outputs[output]));
    }
    return GX_OK;
}

/* Makes room for one slice of `tensor` across `axis`. */
static gx_status make_slice(const gx_ref_call *call, const gx_tensor *tensor, int64_t axis,
                            gx_tensor *out) {
    if (!is_plain_tensor(tensor) || axis < -(int64_t)tensor->rank || axis >= (int64_t)tensor->rank)
        return gx_fail(call->error, GX_INVALID_MODEL,
                       "a value of type %s and rank %zu cannot be scanned along axis %" PRId64,
                       gx_dtype_name(tensor->type), tensor->rank, axis);
    size_t skipped = gx_ref_axis(axis, tensor->rank);
    int64_t shape[GX_MAX_RANK] = {0};
    for (size_t k = 0; k + 1 < tensor->rank; k++)
        shape[k] = tensor->shape[k < skipped ? k : k + 1];
    return gx_tensor_make(call->arena, tensor->type, tensor->rank - 1, shape, out, call->error);
}

static void fill_slice(const gx_tensor *slice, const gx_tensor *tensor, size_t axis,
                       int64_t index) {
    int64_t outer = gx_ref_span(tensor, 0, axis);
    int64_t inner = gx_ref_span(tensor, axis + 1, tensor->rank);
    for (int64_t block = 0; inner > 0 && block < outer; block++)
        gx_ref_copy(slice, block * inner, tensor, (block * tensor->shape[axis] + index) * inner,
                    inner);
}

static size_t scan_axis(const gx_node *node, const gx_tensor *scanned, size_t scan) {
    return gx_ref_axis(gx_node_int_at(node, "scan_input_axes", scan, 0), scanned[scan].rank);
}

/* Gives the body its first state and room for its slices, and finds how long the scan is. */
static gx_status begin_scan(repeater *loop, const gx_tensor *inputs, int64_t *length) {
    const gx_ref_call *call = loop->call;
    const gx_tensor *scanned = inputs + loop->state_count;
    for (size_t state = 0; state < loop->state_count; state++)
        loop->inputs[state] = inputs[state];
    for (size_t scan = 0; loop->state_count + scan < loop->graph->input_count; scan++) {
        GX_TRY(make_slice(call, &scanned[scan],
                          gx_node_int_at(call->node, "scan_input_axes", scan, 0),
                          &loop->inputs[loop->state_count + scan]));
        int64_t own = scanned[scan].shape[scan_axis(call->node, scanned, scan)];
        if (scan > 0 && own != *length)
            return gx_fail(call->error, GX_INVALID_MODEL,
                           "the scan inputs have the lengths %" PRId64 " and %" PRId64, *length,
                           own);
        *length = own;
    }
    return GX_OK;
}

/* Scans the first `steps` elements, or all if that is negative, into the node's kind of outputs. */
static gx_status scan_once(repeater *loop, const gx_tensor *inputs, int64_t steps,
                           gx_tensor *outputs) {
    const gx_node *node = loop->call->node;
    const gx_tensor *scanned = inputs + loop->state_count;
    const char *directions = node->opset < 9 ? "directions" : "scan_input_directions";
    int64_t length = 0;
    GX_TRY(begin_scan(loop, inputs, &length));
    if (steps > length)
        return gx_fail(loop->call->error, GX_FAULT,
                       "sequence length %" PRId64 " is more than %" PRId64, steps, length);
    steps = steps < 0 ? length : steps;
    for (int64_t step = 0; step < steps; step++) {
        for (size_t scan = 0; loop->state_count + scan < loop->graph->input_count; scan++)
            fill_slice(&loop->inputs[loop->state_count + scan], &scanned[scan],
                       scan_axis(node, scanned, scan),
                       gx_node_int_at(node, directions, scan, 0) ? steps - 1 - step : step);
        GX_TRY(run_once(loop));
    }
    for (size_t output = 0; output < node->output_count; output++) {
        if (output < loop->state_count) {
            outputs[output] = clone_value(loop->call->arena, &loop->inputs[output]);
            continue;
        }
        size_t pile = output - loop->state_count;
        stacking how = {gx_node_int_at(node, "scan_output_axes", pile, 0), length,
                        gx_node_int_at(node, "scan_output_directions", pile, 0) != 0};
        GX_TRY(stack_pile(loop, pile, how, &outputs[output]));
        loop->piles[pile].count = 0;
    }
    return GX_OK;
}

/* Makes room for one row of each input of a Scan of opset 8, and checks that they agree. */
static gx_status make_rows(const gx_ref_call *call, gx_tensor *rows, int64_t *batch) {
    for (size_t input = 1; input < call->node->input_count; input++) {
        GX_TRY(make_slice(call, call->inputs[input], 0, &rows[input - 1]));
        if (input > 1 && call->inputs[input]->shape[0] != *batch)
            return gx_fail(call->error, GX_INVALID_MODEL, "input %zu has another batch size",
                           input);
        *batch = call->inputs[input]->shape[0];
    }
    const gx_tensor *lengths = call->inputs[0];
    if (lengths && (lengths->type != GX_I64 || gx_tensor_count(lengths) != *batch))
        return gx_fail(call->error, GX_INVALID_MODEL, "input 0 must hold an int64 for each row");
    return GX_OK;
}

/* In opset 8 everything has a batch axis, and input 0 may give each row's length. */
static gx_status scan_batch(repeater *loop) {
    const gx_ref_call *call = loop->call;
    size_t output_count = call->node->output_count;
    gx_tensor *rows = GX_NEW_ARRAY(call->arena, gx_tensor, call->node->input_count);
    gx_tensor *results = GX_NEW_ARRAY(call->arena, gx_tensor, output_count + 1);
    tensor_list *piles = GX_NEW_ARRAY(call->arena, tensor_list, output_count + 1);
    int64_t batch = 0;
    GX_TRY(make_rows(call, rows, &batch));
    for (int64_t row = 0; row < batch; row++) {
        for (size_t input = 1; input < call->node->input_count; input++)
            fill_slice(&rows[input - 1], call->inputs[input], 0, row);
        int64_t steps = call->inputs[0] ? gx_max(gx_ref_integer(call->inputs[0], row), 0) : -1;
        GX_TRY(scan_once(loop, rows, steps, results));
        for (size_t output = 0; output < output_count; output++)
            GX_PUSH(call->arena, piles[output], results[output]);
    }
    if (batch == 0)
        GX_TRY(scan_once(loop, rows, 0, results));
    for (size_t output = 0; output < output_count; output++)
        GX_TRY(stack(call, &piles[output], &results[output], (stacking){0, batch},
                     &call->outputs[output]));
    return GX_OK;
}

static gx_status run_scan(repeater *loop) {
    const gx_ref_call *call = loop->call;
    size_t first = call->node->opset < 9 ? 1 : 0;
    int64_t count = (int64_t)call->node->input_count - (int64_t)first;
    int64_t scan_count = gx_node_int(call->node, "num_scan_inputs", 0);
    if (scan_count < 1 || scan_count > count)
        return gx_fail(call->error, GX_INVALID_MODEL,
                       "'num_scan_inputs' must be from 1 to the number of inputs");
    loop->state_count = (size_t)(count - scan_count);
    GX_TRY(require_inputs(call, first));
    GX_TRY(open_graph(loop, "body", (size_t)count, 0));
    if (first == 1)
        return scan_batch(loop);
    gx_tensor *inputs = GX_NEW_ARRAY(call->arena, gx_tensor, (size_t)count);
    for (int64_t input = 0; input < count; input++)
        inputs[input] = *call->inputs[input];
    return scan_once(loop, inputs, -1, call->outputs);
}

static gx_status run_sequence_map(repeater *loop) {
    const gx_ref_call *call = loop->call;
    size_t input_count = call->node->input_count;
    GX_TRY(require_inputs(call, 0));
    GX_TRY(open_graph(loop, "body", input_count, 0));
    if (call->inputs[0]->type != GX_SEQUENCE)
        return gx_fail(call->error, GX_INVALID_MODEL, "input 0 must be a sequence");
    int64_t length = call->inputs[0]->shape[0];
    for (size_t input = 1; input < input_count; input++)
        if (call->inputs[input]->type == GX_SEQUENCE && call->inputs[input]->shape[0] != length)
            return gx_fail(call->error, GX_FAULT, "inputs 0 and %zu differ in length", input);

    for (int64_t item = 0; item < length; item++) {
        for (size_t input = 0; input < input_count; input++) {
            const gx_tensor *given = call->inputs[input];
            loop->inputs[input] =
                given->type == GX_SEQUENCE ? ((const gx_tensor *)given->data)[item] : *given;
        }
        GX_TRY(run_once(loop));
    }
    for (size_t output = 0; output < call->node->output_count; output++) {
        GX_TRY(gx_ref_make(call, output, GX_SEQUENCE, 1, &length));
        for (int64_t item = 0; item < length; item++)
            ((gx_tensor *)call->outputs[output].data)[item] = loop->piles[output].items[item];
    }
    return GX_OK;
}

static gx_status run_guarded(void *context, gx_error *error) {
    (void)error;
    repeater *loop = context;
    const char *name = loop->call->node->op_type;
    if (strcmp(name, "If") == 0)
        return run_if(loop);
    if (strcmp(name, "Loop") == 0)
        return run_loop(loop);
    return strcmp(name, "Scan") == 0 ? run_scan(loop) : run_sequence_map(loop);
}

gx_status gx_ref_run_control(const gx_ref_call *call, const gx_ref_body *body) {
    gx_arena own[2];
    repeater loop = {.call = call, .body = body, .arenas = body->arenas ? body->arenas : own};
    for (size_t turn = 0; turn < GX_COUNT(own); turn++)
        gx_arena_init(&own[turn], call->arena->allocator);
    gx_status status = gx_arena_guard(call->arena, run_guarded, &loop, call->error);
    for (size_t turn = 0; turn < GX_COUNT(own); turn++)
        gx_arena_free(&own[turn]);
    return status == GX_OK ? GX_OK : gx_node_blame(call->node, status, call->error);
}
