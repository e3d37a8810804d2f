/* Running a whole model, node by node. */
#include "backends/cpu_ref/control.h"
#include "base/limits/meter.h"
#include "ir/op.h"

/* A value. Each has its own arena, so that it can be freed after its last reader. */
typedef struct slot {
    gx_tensor tensor;
    gx_arena arena;
    const gx_graph *owner;      /* the graph whose node makes it */
    const gx_node *last_reader; /* NULL for an output of that graph */
} slot;

typedef struct walker {
    const gx_ref_run *run;
    gx_meter meter;
    gx_watch watch;
    slot *slots;
    gx_draws draws;
    size_t loop_depth;
} walker;

typedef struct step {
    walker *walker;
    const gx_node *node;
    gx_arena *scratch;
} step;

static gx_status run_graph(void *context, const gx_graph *graph, const gx_tensor *inputs,
                           gx_tensor *outputs, gx_error *error);

static const gx_tensor *tensor_of(const walker *walk, const gx_value *value) {
    if (value->constant && !value->is_input)
        return value->constant;
    return &walk->slots[value->id].tensor;
}

static void empty_slot(const walker *walk, slot *place) {
    gx_arena_free(&place->arena);
    gx_arena_init(&place->arena, &walk->meter.allocator);
}

/* Gives the slot's tensor, which has a type and a shape, data of its own. */
static gx_status allocate_slot(void *context, gx_error *error) {
    slot *place = context;
    gx_tensor like = place->tensor;
    return gx_tensor_make(&place->arena, like.type, like.rank, like.shape, &place->tensor, error);
}

static gx_status copy_into_slot(void *context, gx_error *error) {
    (void)error;
    slot *place = context;
    if (place->tensor.type != GX_NONE)
        place->tensor = gx_tensor_clone(&place->arena, &place->tensor);
    return GX_OK;
}

static gx_status infer_outputs(const gx_ref_call *call, gx_algebra *algebra, gx_fact *outputs) {
    const gx_node *node = call->node;
    const gx_fact **inputs = GX_NEW_ARRAY(call->arena, const gx_fact *, node->input_count + 1);
    for (size_t input = 0; input < node->input_count; input++) {
        if (!call->inputs[input])
            continue;
        gx_fact *fact = GX_NEW(call->arena, gx_fact);
        *fact = gx_fact_of_tensor(algebra, call->inputs[input]);
        inputs[input] = fact;
    }
    gx_inference inference = {algebra, node, inputs, outputs, call->error};
    return gx_op_infer(&inference);
}

/* Numbers are made where they stay. Anything else may point into other values, so it is made in
 * scratch and copied later. */
static gx_status prepare_output(const walker *walk, const gx_ref_call *call, gx_algebra *algebra,
                                const gx_fact *fact, size_t output) {
    int64_t shape[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < fact->rank; axis++)
        shape[axis] = gx_dim_value(algebra, fact->shape[axis]);
    if (!gx_dtype_is_numeric(fact->type))
        return gx_tensor_make(call->arena, fact->type, fact->rank, shape, &call->outputs[output],
                              call->error);
    slot *place = &walk->slots[call->node->outputs[output]->id];
    place->tensor = (gx_tensor){.type = fact->type, .rank = fact->rank, .shape = shape};
    gx_status status = gx_arena_guard(&place->arena, allocate_slot, place, call->error);
    if (status != GX_OK) {
        place->tensor = (gx_tensor){0};
        return gx_node_blame(call->node, status, call->error);
    }
    call->outputs[output] = place->tensor;
    return GX_OK;
}

static gx_status run_operator(const walker *walk, const gx_ref_call *call) {
    const gx_node *node = call->node;
    const gx_ref_op *op = gx_ref_find(node);
    if (!op)
        return gx_node_blame(node, gx_fail(call->error, GX_UNSUPPORTED, "it has no reference loop"),
                             call->error);
    gx_algebra *algebra = gx_algebra_new(call->arena);
    gx_fact *facts = GX_NEW_ARRAY(call->arena, gx_fact, node->output_count + GX_MIN_OUTPUT_ROOM);
    GX_TRY(infer_outputs(call, algebra, facts));
    for (size_t output = 0; output < node->output_count; output++)
        if (node->outputs[output] && !facts[output].is_open)
            GX_TRY(prepare_output(walk, call, algebra, &facts[output], output));
    return gx_ref_run_node(op, call);
}

static gx_status run_control(walker *walk, const gx_ref_call *call) {
    size_t repeats = !gx_node_is(call->node, "If");
    gx_tensor *reads = GX_NEW_ARRAY(call->arena, gx_tensor, gx_node_read_count(call->node));
    for (size_t index = 0; index < gx_node_read_count(call->node); index++)
        if (gx_node_read(call->node, index))
            reads[index] = *tensor_of(walk, gx_node_read(call->node, index));
    gx_ref_body body = {run_graph, walk, reads};
    walk->loop_depth += repeats;
    gx_status status = gx_ref_run_control(call, &body);
    walk->loop_depth -= repeats;
    return status;
}

static gx_status keep_outputs(const walker *walk, const gx_ref_call *call) {
    for (size_t output = 0; output < call->node->output_count; output++) {
        if (!call->node->outputs[output])
            continue;
        slot *place = &walk->slots[call->node->outputs[output]->id];
        if (place->tensor.type != GX_NONE)
            continue;
        place->tensor = call->outputs[output];
        gx_status status = gx_arena_guard(&place->arena, copy_into_slot, place, call->error);
        if (status != GX_OK)
            return gx_node_blame(call->node, status, call->error);
        call->outputs[output] = place->tensor;
    }
    return GX_OK;
}

static gx_status run_step(void *context, gx_error *error) {
    const step *work = context;
    walker *walk = work->walker;
    const gx_node *node = work->node;
    const gx_tensor **inputs =
        GX_NEW_ARRAY(work->scratch, const gx_tensor *, node->input_count + 1);
    for (size_t input = 0; input < node->input_count; input++)
        inputs[input] = node->inputs[input] ? tensor_of(walk, node->inputs[input]) : NULL;
    for (size_t output = 0; output < node->output_count; output++) {
        if (!node->outputs[output])
            continue;
        slot *place = &walk->slots[node->outputs[output]->id];
        empty_slot(walk, place);
        place->tensor = (gx_tensor){0};
    }

    gx_tensor *outputs = GX_NEW_ARRAY(work->scratch, gx_tensor, node->output_count + 1);
    gx_ref_call call = {.node = node,
                        .inputs = inputs,
                        .outputs = outputs,
                        .arena = work->scratch,
                        .threads = walk->run->threads,
                        .draws = walk->draws,
                        .error = error,
                        .watch = &walk->watch,
                        .level_error = walk->run->level_error};
    GX_TRY(node->op->traits & GX_OP_CONTROL ? run_control(walk, &call) : run_operator(walk, &call));
    GX_TRY(keep_outputs(walk, &call));
    if (walk->run->observe && walk->loop_depth == 0)
        return walk->run->observe(walk->run->context, &call);
    return GX_OK;
}

static void note_reader(const walker *walk, const gx_graph *graph, const gx_value *const *values,
                        size_t count, const gx_node *reader) {
    for (size_t i = 0; i < count; i++)
        if (values[i] && walk->slots[values[i]->id].owner == graph)
            walk->slots[values[i]->id].last_reader = reader;
}

static void find_last_readers(const walker *walk, const gx_graph *graph) {
    for (size_t position = 0; position < graph->node_count; position++) {
        const gx_node *node = graph->nodes[position];
        for (size_t output = 0; output < node->output_count; output++)
            if (node->outputs[output])
                walk->slots[node->outputs[output]->id].owner = graph;
        note_reader(walk, graph, node->outputs, node->output_count, node);
        note_reader(walk, graph, node->inputs, node->input_count, node);
        note_reader(walk, graph, node->captures, node->capture_count, node);
    }
    note_reader(walk, graph, graph->outputs, graph->output_count, NULL);
}

static void release_values(const walker *walk, const gx_value *const *values, size_t count,
                           const gx_node *reader) {
    for (size_t i = 0; i < count; i++)
        if (values[i] && walk->slots[values[i]->id].last_reader == reader)
            empty_slot(walk, &walk->slots[values[i]->id]);
}

static gx_status run_graph(void *context, const gx_graph *graph, const gx_tensor *inputs,
                           gx_tensor *outputs, gx_error *error) {
    walker *walk = context;
    GX_TRY(gx_watch_check(&walk->watch, error)); /* a loop's body may have no node */
    for (size_t input = 0; input < graph->input_count; input++)
        walk->slots[graph->inputs[input]->id].tensor = inputs[input];
    find_last_readers(walk, graph);

    gx_arena scratch;
    gx_arena_init(&scratch, &walk->meter.allocator);
    gx_status status = GX_OK;
    for (size_t position = 0; status == GX_OK && position < graph->node_count; position++) {
        const gx_node *node = graph->nodes[position];
        step work = {walk, node, &scratch};
        gx_arena_reset(&scratch);
        status = gx_arena_guard(&scratch, run_step, &work, error);
        if (status == GX_OK)
            status = gx_watch_check(&walk->watch, error);
        release_values(walk, node->inputs, node->input_count, node);
        release_values(walk, node->captures, node->capture_count, node);
        release_values(walk, node->outputs, node->output_count, node);
    }
    gx_arena_free(&scratch);

    for (size_t output = 0; status == GX_OK && output < graph->output_count; output++)
        outputs[output] = *tensor_of(walk, graph->outputs[output]);
    return status;
}

static gx_status bind_input(const gx_ref_run *run, size_t input, gx_tensor *out, gx_error *error) {
    const gx_graph *graph = run->model->graph;
    const gx_port *port = &graph->input_ports[input];
    if (run->inputs[input]) {
        *out = *run->inputs[input];
        return gx_port_check(port, out, error);
    }
    if (graph->inputs[input]->constant)
        *out = *graph->inputs[input]->constant;
    else if (port->is_required)
        return gx_fail(error, GX_INVALID_INPUT, "input '%s' is missing", port->name);
    return GX_OK;
}

static gx_status run_main_graph(void *context, gx_error *error) {
    walker *walk = context;
    const gx_ref_run *run = walk->run;
    const gx_graph *graph = run->model->graph;
    walk->draws = (gx_draws){GX_NEW_ARRAY(run->arena, _Atomic uint64_t, run->model->node_count),
                             run->seeds_every_node};
    gx_tensor *inputs = GX_NEW_ARRAY(run->arena, gx_tensor, graph->input_count + 1);
    for (size_t input = 0; input < graph->input_count; input++)
        GX_TRY(bind_input(run, input, &inputs[input], error));
    GX_TRY(run_graph(walk, graph, inputs, run->outputs, error));
    for (size_t output = 0; output < graph->output_count; output++) {
        gx_tensor *tensor = &run->outputs[output];
        if (!gx_meter_allows(&walk->meter, gx_tensor_bytes(tensor)))
            return gx_fail(error, GX_NO_MEMORY, "out of host memory for output '%.300s'",
                           graph->output_ports[output].name);
        if (tensor->type != GX_NONE)
            *tensor = gx_tensor_clone(run->arena, tensor);
    }
    return GX_OK;
}

gx_status gx_ref_run_model(const gx_ref_run *run, gx_error *error) {
    const gx_allocator *allocator = run->arena->allocator;
    GX_TRY(gx_external_fetch_all(&run->model->external, error));
    size_t count = run->model->value_count;
    walker walk = {.run = run, .slots = gx_allocate(allocator, count + 1, sizeof(slot))};
    if (!walk.slots)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for the model's values");
    const gx_allocator *metered = gx_meter_init(&walk.meter, allocator, run->memory_limit);
    gx_watch_start(&walk.watch, &(gx_options){.time_limit_ms = run->time_limit_ms,
                                              .should_stop = run->should_stop,
                                              .stop_context = run->stop_context});
    for (size_t id = 0; id < count; id++)
        gx_arena_init(&walk.slots[id].arena, metered);
    gx_status status = gx_arena_guard(run->arena, run_main_graph, &walk, error);
    for (size_t id = 0; id < count; id++)
        gx_arena_free(&walk.slots[id].arena);
    gx_release(allocator, walk.slots);
    return gx_meter_explain(&walk.meter, status, error);
}
