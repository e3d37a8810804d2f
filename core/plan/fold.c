/* Constant folding with the oracle. A large result is deferred: a device inlines or packs it, and
 * the oracle computes it only if the host turns out to need it. Devices take no notice of that, so
 * that every plan asks them for the same weights. */
#include "core/plan/planner.h"

enum {
    MOST_FOLDED_ELEMENTS = 4096,
    DEEPEST_DEFERRAL = 32
};

static size_t element_count(const gx_fact *fact) {
    int64_t count = 1;
    for (size_t axis = 0; axis < fact->rank; axis++)
        count *= fact->shape[axis]->constant;
    return (size_t)count;
}

static bool are_constant(const gx_dim *const *dims, size_t count) {
    for (size_t index = 0; index < count; index++)
        if (!gx_dim_is_constant(dims[index], NULL))
            return false;
    return true;
}

static bool is_constant_input(const gx_task *task, const gx_value_info *info) {
    const gx_fact *fact = &info->fact;
    if (!are_constant(fact->shape, fact->rank))
        return false;
    if (!gx_task_reads_contents(task) || fact->data || info->deferred)
        return true;
    return fact->elements && are_constant(fact->elements, element_count(fact));
}

bool gx_task_is_constant(const gx_task *task) {
    if (task->node->op->traits & (GX_OP_RANDOM | GX_OP_CONTROL))
        return false;
    for (size_t input = 0; input < task->input_count; input++)
        if (task->inputs[input] && !is_constant_input(task, task->inputs[input]))
            return false;
    return true;
}

static gx_hash hash_constants(gx_hash hash, const gx_dim *const *dims, size_t count) {
    hash = gx_hash_integer(hash, count);
    for (size_t index = 0; index < count; index++)
        hash = gx_hash_integer(hash, (uint64_t)dims[index]->constant);
    return hash;
}

static gx_hash hash_input(gx_hash hash, const gx_task *task, const gx_value_info *info) {
    const gx_fact *fact = &info->fact;
    hash = hash_constants(gx_hash_integer(hash, fact->type), fact->shape, fact->rank);
    if (!gx_task_reads_contents(task))
        return hash;
    if (fact->elements && !fact->data)
        return hash_constants(hash, fact->elements, element_count(fact));
    return gx_hash_bytes(hash, &info->identity, sizeof info->identity);
}

static void identify(gx_task *task) {
    gx_hash hash = gx_hash_bytes((gx_hash){0}, "node", 4);
    hash = gx_hash_integer(hash, task->node->id);
    for (size_t input = 0; input < task->input_count; input++)
        if (task->inputs[input])
            hash = hash_input(hash, task, task->inputs[input]);
    task->identity = hash;
    for (size_t output = 0; output < task->node->output_count; output++)
        if (task->outputs[output])
            task->outputs[output]->identity = gx_hash_integer(hash, output);
}

typedef struct folding {
    gx_planner *planner;
    const gx_task *task;
    gx_arena scratch;
    gx_arena *home; /* of the results: the context's arena if every plan can use them */
    gx_tensor *results;
} folding;

static gx_status evaluate(void *context, gx_error *error) {
    folding *fold = context;
    const gx_task *task = fold->task;
    size_t count = task->node->output_count;
    const gx_tensor **inputs = GX_NEW_ARRAY(&fold->scratch, const gx_tensor *, task->input_count);
    gx_tensor *outputs = GX_NEW_ARRAY(&fold->scratch, gx_tensor, count);
    GX_TRY(gx_task_evaluate(fold->planner->context, fold->planner->algebra, task, inputs, outputs,
                            &fold->scratch, error));
    fold->results = GX_NEW_ARRAY(fold->home, gx_tensor, count);
    for (size_t output = 0; output < count; output++)
        if (task->outputs[output])
            fold->results[output] = gx_tensor_clone(fold->home, &outputs[output]);
    if (fold->home == &fold->planner->context->constants)
        gx_table_put(&fold->planner->context->folded, fold->home, &task->identity,
                     sizeof task->identity, fold->results);
    return GX_OK;
}

static bool has_stable_outputs(const gx_task *task) {
    for (size_t output = 0; output < task->node->output_count; output++)
        if (task->outputs[output])
            return task->outputs[output]->is_stable;
    return false;
}

static gx_status compute(folding *fold, gx_error *error) {
    const gx_task *task = fold->task;
    GX_TRY(gx_watch_check(fold->planner->context->watch, error));
    for (size_t input = 0; gx_task_reads_contents(task) && input < task->input_count; input++)
        GX_TRY(gx_planner_force(fold->planner, task->inputs[input]));
    fold->home =
        has_stable_outputs(task) ? &fold->planner->context->constants : fold->planner->arena;
    gx_arena_init(&fold->scratch, fold->home->allocator);
    gx_status status = gx_arena_guard_both(&fold->scratch, fold->home, evaluate, fold, error);
    gx_arena_free(&fold->scratch);
    return status;
}

static gx_status fold_task(gx_planner *planner, gx_task *task) {
    folding fold = {.planner = planner, .task = task};
    fold.results = gx_table_get(&planner->context->folded, &task->identity, sizeof task->identity);
    if (!fold.results)
        GX_TRY(compute(&fold, planner->error));
    for (size_t output = 0; output < task->node->output_count; output++) {
        if (task->outputs[output])
            task->outputs[output]->fact =
                gx_fact_of_tensor(planner->algebra, &fold.results[output]);
    }
    return GX_OK;
}

gx_status gx_planner_force(gx_planner *planner, gx_value_info *info) {
    const gx_tensor *data = info ? info->fact.data : NULL;
    if (data && gx_dtype_is_flat(data->type))
        return gx_external_fetch(&planner->context->model->external, data->data,
                                 gx_tensor_bytes(data), planner->error);
    return info && info->deferred && !data ? fold_task(planner, info->deferred) : GX_OK;
}

/* Weights that are multiplied as 8-bit codes have to reach the device as those, however few. */
static bool decodes_weights(const gx_planner *planner, const gx_task *task) {
    const gx_device_set *devices = planner->context->devices;
    return devices->count > 0 && devices->items[0].info->fusion.has_byte_products &&
           gx_node_is(task->node, "DequantizeLinear") && task->inputs[0]->fact.rank > 1 &&
           gx_dtype_bits(task->inputs[0]->fact.type) == 8;
}

/* Also sets the task's depth. */
static bool is_worth_deferring(const gx_planner *planner, gx_task *task) {
    task->depth = 1;
    for (size_t input = 0; gx_task_reads_contents(task) && input < task->input_count; input++) {
        const gx_value_info *info = task->inputs[input];
        if (info && info->deferred && info->deferred->depth >= task->depth)
            task->depth = info->deferred->depth + 1;
    }
    bool is_large = decodes_weights(planner, task);
    for (size_t output = 0; output < task->node->output_count; output++) {
        const gx_fact *fact = &task->facts[output];
        if (!task->outputs[output])
            continue;
        if (fact->is_open || !are_constant(fact->shape, fact->rank))
            return false;
        is_large = is_large || element_count(fact) > MOST_FOLDED_ELEMENTS;
    }
    return is_large && task->depth <= DEEPEST_DEFERRAL;
}

gx_status gx_planner_add_constant(gx_planner *planner, gx_task *task) {
    identify(task);
    if (!is_worth_deferring(planner, task))
        return fold_task(planner, task);
    for (size_t output = 0; output < task->node->output_count; output++)
        if (task->outputs[output])
            task->outputs[output]->deferred = task;
    return GX_OK;
}
