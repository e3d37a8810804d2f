/* Turning what a run holds into symbols, and into the conditions under which a segment fits. */
#include "core/plan/planner.h"

#include <string.h>

/* How far back a size is traced in search of a way to compute it ahead of the stages. */
enum {
    DEEPEST_EARLY_TASK = 64
};

void gx_planner_take_guards(gx_planner *planner) {
    gx_condition condition = {.kind = GX_CONDITION_GUARDS};
    const gx_guard *guards = gx_algebra_take_guards(planner->algebra, &condition.count);
    if (condition.count == 0)
        return;
    condition.guards = gx_arena_copy(planner->arena, guards, condition.count, sizeof *guards);
    GX_PUSH(planner->arena, planner->segment->conditions, condition);
}

/* A condition may rely on every guard that was recorded before it. */
static void add_condition(gx_planner *planner, gx_condition condition) {
    gx_planner_take_guards(planner);
    GX_PUSH(planner->arena, planner->segment->conditions, condition);
}

static const gx_dim *match_constant(gx_planner *planner, int64_t value, gx_match *match) {
    *match = (gx_match){.kind = GX_MATCH_CONSTANT, .constant = value};
    return gx_dim_constant(planner->algebra, value);
}

/* `among` is NULL unless the number is a count. */
static const gx_dim *match_from(gx_planner *planner, int64_t least, const gx_dim *among,
                                int64_t value, gx_match *match) {
    if (value < least)
        return match_constant(planner, value, match);
    *match = (gx_match){.kind = GX_MATCH_NEW_SYMBOL, .constant = least};
    gx_algebra_symbols(planner->algebra, &match->symbol);
    GX_PUSH(planner->arena, planner->segment->symbols, match->symbol);
    return among ? gx_dim_count(planner->algebra, value, least, among)
                 : gx_dim_symbol(planner->algebra, value, least);
}

static const gx_dim *match_freely(gx_planner *planner, int64_t value, gx_match *match) {
    return match_from(planner, GX_LEAST_SYMBOL, NULL, value, match);
}

/* A size that an input declares to be open. */
static const gx_dim *match_open(gx_planner *planner, int64_t value, gx_match *match) {
    bool may_be_one = planner->request->is_general && !planner->context->keeps_ones;
    return match_from(planner, may_be_one ? 1 : GX_LEAST_SYMBOL, NULL, value, match);
}

/* ---- Shapes ---- */

typedef struct named_size {
    const char *name;
    int64_t value;
    size_t symbol;
    const gx_dim *dim;
} named_size;

typedef GX_ARRAY(named_size) named_sizes;

/* What is expected of a shape. Any part may be NULL. */
typedef struct expectation {
    const gx_port *port;
    const gx_fact *outer; /* of the same value, in the plan that runs this body */
    named_sizes *named;
} expectation;

static const gx_dim *match_named(gx_planner *planner, named_sizes *named, const char *name,
                                 int64_t value, gx_match *match) {
    for (size_t index = 0; index < named->count; index++) {
        const named_size *earlier = &named->items[index];
        if (earlier->value == value && strcmp(earlier->name, name) == 0) {
            *match = (gx_match){.kind = GX_MATCH_SAME_SYMBOL, .symbol = earlier->symbol};
            return earlier->dim;
        }
    }
    const gx_dim *dim = match_open(planner, value, match);
    for (size_t index = 0; index < named->count; index++)
        if (strcmp(named->items[index].name, name) == 0)
            gx_dim_note_hunch(planner->algebra, GX_HUNCH_UNEQUAL, named->items[index].dim, dim);
    if (match->kind == GX_MATCH_NEW_SYMBOL)
        GX_PUSH(&planner->scratch, *named, ((named_size){name, value, match->symbol, dim}));
    return dim;
}

static const gx_dim *match_axis(gx_planner *planner, const expectation *expected,
                                const gx_tensor *tensor, size_t axis, gx_match *match) {
    int64_t value = tensor->shape[axis];
    const gx_fact *outer = expected->outer;
    if (outer && !outer->is_open && outer->rank == tensor->rank &&
        gx_dim_is(outer->shape[axis], value))
        return match_constant(planner, value, match);
    const gx_port *port = expected->port;
    if (!port || !port->has_shape || port->rank != tensor->rank)
        return match_freely(planner, value, match);
    if (port->shape[axis] == value)
        return match_constant(planner, value, match);
    if (port->dim_names && port->dim_names[axis][0] != '\0')
        return match_named(planner, expected->named, port->dim_names[axis], value, match);
    return match_open(planner, value, match);
}

static gx_value_info *read_shape(gx_planner *planner, const gx_value *value,
                                 gx_runtime_value *runtime, const expectation *expected) {
    const gx_tensor *tensor = &planner->request->frame->storages[runtime->slot]->tensor;
    gx_value_info *info = GX_NEW(planner->arena, gx_value_info);
    *info = (gx_value_info){{.type = tensor->type, .rank = tensor->rank}, value, runtime};
    gx_match *matches = GX_NEW_ARRAY(planner->arena, gx_match, tensor->rank);
    for (size_t axis = 0; axis < tensor->rank; axis++)
        info->fact.shape[axis] = match_axis(planner, expected, tensor, axis, &matches[axis]);
    add_condition(planner, (gx_condition){GX_CONDITION_SHAPE, runtime->slot, tensor->type,
                                          tensor->rank, .matches = matches});
    return info;
}

void gx_planner_read_inputs(gx_planner *planner) {
    const gx_plan_request *request = planner->request;
    const gx_graph *graph = request->graph;
    named_sizes named = {0};
    for (size_t slot = 0; slot < request->frame->input_count; slot++) {
        if (!request->frame->storages[slot]) {
            add_condition(planner, (gx_condition){GX_CONDITION_DEFAULT, slot});
            continue;
        }
        expectation expected = {.named = &named};
        const gx_value *value = NULL;
        if (slot < graph->input_count) {
            value = graph->inputs[slot];
            expected.port = graph->input_ports ? &graph->input_ports[slot] : NULL;
            if (gx_is_carried(request->carried, slot))
                expected.outer = &request->caller->inputs[slot]->fact;
        } else {
            const gx_node *owner = request->caller->node;
            size_t capture = slot - graph->input_count;
            value = owner->captures[capture];
            expected.outer = &request->caller->inputs[owner->input_count + capture]->fact;
        }
        gx_runtime_value *runtime = GX_NEW(planner->arena, gx_runtime_value);
        *runtime = (gx_runtime_value){.has_slot = true, .slot = slot};
        gx_planner_define(planner, value, read_shape(planner, value, runtime, &expected));
    }
}

/* Whether the frame holds the value when the segment begins. */
static bool is_at_hand(const gx_planner *planner, const gx_runtime_value *runtime) {
    return !runtime->producer || runtime->producer->segment != planner->segment;
}

static void block_on(gx_planner *planner, gx_runtime_value *runtime) {
    runtime->is_needed = true;
    planner->is_blocked = true;
}

void gx_planner_need_shape(gx_planner *planner, const gx_value *value) {
    gx_value_info *info = gx_planner_find(planner, value);
    if (!info->fact.is_open)
        return;
    if (is_at_hand(planner, info->runtime))
        gx_planner_define(planner, value,
                          read_shape(planner, info->value, info->runtime, &(expectation){0}));
    else
        block_on(planner, info->runtime);
}

/* ---- Arithmetic on sizes that the algebra cannot follow, such as a detour through floats ---- */

static bool has_short_outputs(gx_planner *planner, const gx_task *task) {
    for (size_t output = 0; output < task->node->output_count; output++) {
        const gx_fact *fact = &task->facts[output];
        int64_t count = 0;
        if (task->outputs[output] &&
            (fact->is_open || !gx_dim_is_constant(gx_fact_count(planner->algebra, fact), &count) ||
             count > GX_MAX_SIZE_ELEMENTS))
            return false;
    }
    return true;
}

static gx_task *early_copy(gx_planner *planner, gx_task *task, size_t depth);

/* The same value as conditions can read it, or NULL if a stage has to compute it. */
static gx_value_info *early_value(gx_planner *planner, gx_value_info *info, size_t depth) {
    if (!gx_value_is_computed(info))
        return info;
    if (is_at_hand(planner, info->runtime))
        return info->fact.rank <= 1 && gx_fact_can_have_elements(&info->fact) ? info : NULL;
    gx_task *producer = info->runtime->producer;
    const gx_task *copy = early_copy(planner, producer, depth);
    for (size_t output = 0; copy && output < producer->node->output_count; output++)
        if (producer->outputs[output] == info)
            return copy->outputs[output];
    return NULL;
}

static gx_task *early_copy(gx_planner *planner, gx_task *task, size_t depth) {
    if (task->early || task->is_never_early)
        return task->early;
    task->is_never_early = true;
    if (depth > DEEPEST_EARLY_TASK || (task->node->op->traits & (GX_OP_RANDOM | GX_OP_CONTROL)) ||
        !has_short_outputs(planner, task))
        return NULL;
    gx_task *copy = gx_arena_copy(planner->arena, task, 1, sizeof *task);
    copy->inputs = GX_NEW_ARRAY(planner->arena, gx_value_info *, task->input_count);
    for (size_t input = 0; input < task->input_count; input++) {
        gx_value_info *info = task->inputs[input];
        copy->inputs[input] =
            gx_task_runtime_input(task, input) ? early_value(planner, info, depth + 1) : info;
        if (info && !copy->inputs[input])
            return NULL;
    }
    copy->outputs = GX_NEW_ARRAY(planner->arena, gx_value_info *, task->node->output_count);
    for (size_t output = 0; output < task->node->output_count; output++) {
        if (!task->outputs[output])
            continue;
        gx_value_info *info = gx_arena_copy(planner->arena, task->outputs[output], 1, sizeof *info);
        info->runtime = GX_NEW(planner->arena, gx_runtime_value);
        info->runtime->producer = copy;
        copy->outputs[output] = info;
    }
    task->early = copy;
    return copy;
}

/* Runs the early copies behind a value that have not run yet, and makes each a condition. Their
 * slots lie above all that are in use, and are free again when the stages begin. */
static gx_status compute_early(gx_planner *planner, gx_value_info *info) {
    GX_TRY(gx_planner_force(planner, info));
    if (!gx_value_is_computed(info) || info->runtime->has_slot)
        return GX_OK;
    gx_task *task = info->runtime->producer;
    for (size_t input = 0; gx_task_reads_contents(task) && input < task->input_count; input++)
        GX_TRY(compute_early(planner, task->inputs[input]));
    for (size_t output = 0; output < task->node->output_count; output++) {
        if (task->outputs[output]) {
            task->outputs[output]->runtime->has_slot = true;
            task->outputs[output]->runtime->slot = planner->segment->frame_size++;
        }
    }
    add_condition(planner, (gx_condition){GX_CONDITION_COMPUTE, .task = task});
    GX_TRY(gx_frame_reserve(planner->request->frame, planner->segment->frame_size, planner->error));
    return gx_task_evaluate_in_frame(planner->context, planner->algebra, task,
                                     planner->request->frame, planner->error);
}

/* ---- Contents ---- */

static const gx_dim *counted_among(gx_planner *planner, const gx_runtime_value *runtime) {
    const gx_task *task = runtime->producer;
    bool counts = task && (task->node->op->traits & GX_OP_COUNTS);
    return counts ? gx_fact_count(planner->algebra, &task->inputs[0]->fact) : NULL;
}

static void read_elements(gx_planner *planner, const gx_runtime_value *runtime,
                          const gx_tensor *tensor, gx_fact *fact) {
    const gx_dim *among = counted_among(planner, runtime);
    size_t count = (size_t)gx_tensor_count(tensor);
    gx_match *matches = GX_NEW_ARRAY(planner->arena, gx_match, count);
    const gx_dim **elements = GX_NEW_ARRAY(planner->arena, const gx_dim *, count);
    for (size_t index = 0; index < count; index++) {
        int64_t value = gx_element_integer(tensor->type, tensor->data, (int64_t)index);
        elements[index] = value > GX_GREATEST_ELEMENT_SYMBOL
                              ? match_constant(planner, value, &matches[index])
                              : match_from(planner, GX_LEAST_SYMBOL, among, value, &matches[index]);
    }
    fact->elements = elements;
    add_condition(planner, (gx_condition){GX_CONDITION_ELEMENTS, runtime->slot, .count = count,
                                          .matches = matches});
}

static void read_bytes(gx_planner *planner, size_t slot, const gx_tensor *tensor,
                       gx_value_info *info) {
    gx_tensor *data = GX_NEW(planner->arena, gx_tensor);
    *data = gx_tensor_clone(planner->arena, tensor);
    info->fact.data = data;
    gx_hash identity = gx_hash_integer(gx_hash_integer((gx_hash){0}, data->type), data->rank);
    identity = gx_hash_bytes(identity, data->shape, data->rank * sizeof *data->shape);
    info->identity = gx_hash_bytes(identity, data->data, gx_tensor_bytes(data));
    add_condition(planner, (gx_condition){GX_CONDITION_BYTES, slot, .data = data});
}

static gx_status read_contents(gx_planner *planner, const gx_value *value,
                               const gx_value_info *source) {
    if (source->fact.type != GX_NONE && !gx_dtype_is_flat(source->fact.type))
        return gx_fail(planner->error, GX_INVALID_MODEL,
                       "value '%.300s' gives sizes, so it cannot be of type %s", value->name,
                       gx_dtype_name(source->fact.type));
    size_t slot = source->runtime->slot;
    gx_tensor_storage *storage = planner->request->frame->storages[slot];
    GX_TRY(gx_storage_to_host(storage, planner->error));
    gx_value_info *info = GX_NEW(planner->arena, gx_value_info);
    *info = (gx_value_info){source->fact, source->value};
    for (size_t axis = 0; axis < info->fact.rank; axis++)
        info->fact.shape[axis] =
            gx_dim_constant(planner->algebra, gx_dim_pin(planner->algebra, info->fact.shape[axis]));
    if (gx_fact_can_have_elements(&info->fact))
        read_elements(planner, source->runtime, &storage->tensor, &info->fact);
    else
        read_bytes(planner, slot, &storage->tensor, info);
    gx_planner_define(planner, value, info);
    return GX_OK;
}

gx_status gx_planner_need_contents(gx_planner *planner, const gx_value *value) {
    gx_planner_need_shape(planner, value);
    gx_value_info *info = gx_planner_find(planner, value);
    GX_TRY(gx_planner_force(planner, info));
    if (info->fact.is_open || !gx_value_is_computed(info))
        return GX_OK;
    gx_value_info *source =
        is_at_hand(planner, info->runtime) ? info : early_value(planner, info, 0);
    if (!source) {
        block_on(planner, info->runtime);
        return GX_OK;
    }
    GX_TRY(compute_early(planner, source));
    return read_contents(planner, value, source);
}
