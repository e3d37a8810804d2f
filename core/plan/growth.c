/* State that grows in place. Where a fed-back output is its own input with rows appended, the
 * stage gets one buffer with room to spare along that axis, stores only the new rows, and reads
 * the whole through a view. The room is a symbol, so growing it compiles nothing. */
#include "core/plan/planner.h"

#include "base/checked.h"

/* The first room is for this many rows more, if they take no more than so many bytes. */
enum {
    SPARE_ROWS = 256,
    SPARE_BYTES = 256 << 10
};

static size_t row_bytes(gx_algebra *algebra, const gx_growth *growth) {
    return (size_t)gx_dim_value(algebra, growth->row_size) * (gx_dtype_bits(growth->type) / 8);
}

int64_t gx_growth_capacity(const gx_wiring *wiring, gx_algebra *algebra, const gx_growth *growth) {
    const gx_state *state = &wiring->states[growth->output];
    const gx_growable_buffer *growable = &state->storage->growable;
    size_t bytes = row_bytes(algebra, growth);
    int64_t length = gx_dim_value(algebra, growth->length);
    int64_t wanted = length;
    if (growable->axis == growth->axis && growable->capacity >= length)
        wanted = growable->capacity;
    else if (state->reserved_length >= length)
        wanted = state->reserved_length;
    else if (length > gx_dim_value(algebra, growth->old_length))
        wanted += gx_max(length, gx_min(SPARE_ROWS, SPARE_BYTES / (int64_t)(bytes + 1)));
    return gx_growable_capacity(growth->device, bytes, wanted);
}

/* ---- Whether it is safe ---- */

static bool is_result(const gx_planner *planner, size_t output, const gx_runtime_value *runtime) {
    const gx_value_info *info = planner->segment->results[output].info;
    return info && info->runtime == runtime;
}

/* The number of the graph's outputs that are this runtime value, and the last of them. */
static size_t count_results(const gx_planner *planner, const gx_runtime_value *runtime,
                            size_t *last) {
    size_t count = 0;
    for (size_t output = 0; output < planner->request->graph->output_count; output++) {
        if (is_result(planner, output, runtime)) {
            *last = output;
            count++;
        }
    }
    return count;
}

/* NULL unless the runtime value is read exactly once. */
static const gx_task *only_reader(const gx_planner *planner, const gx_runtime_value *runtime) {
    const gx_task *reader = NULL;
    size_t output = 0;
    size_t count = count_results(planner, runtime, &output);
    for (size_t index = 0; index < planner->tasks.count; index++) {
        const gx_task *task = planner->tasks.items[index];
        for (size_t input = 0; input < task->input_count; input++) {
            if (gx_task_runtime_input(task, input) == runtime) {
                reader = task;
                count++;
            }
        }
    }
    return count == 1 ? reader : NULL;
}

/* Planning runs the stages that come before a loop, and must leave the state alone. */
static bool stays_in_stage(const gx_planner *planner, const gx_runtime_value *runtime) {
    for (size_t index = 0; index < planner->tasks.count; index++) {
        const gx_task *task = planner->tasks.items[index];
        if (gx_task_is_control(task))
            return false;
        for (size_t input = 0; input < task->input_count; input++)
            if (gx_task_runtime_input(task, input) == runtime &&
                task->phase != runtime->producer->phase)
                return false;
    }
    return true;
}

static bool feeds_only(const gx_wiring *wiring, size_t output, size_t input) {
    for (size_t other = 0; other < wiring->model->graph->input_count; other++)
        if ((wiring->sources[other] == &wiring->states[output]) != (other == input))
            return false;
    return true;
}

static bool can_grow(const gx_planner *planner, const gx_value_info *old,
                     const gx_value_info *grown, size_t *output) {
    bool ends_main_graph = !planner->request->caller && planner->segment->results;
    bool is_input = gx_value_is_computed(old) && !old->runtime->producer;
    if (!ends_main_graph || !is_input || !grown->runtime || gx_dtype_bits(old->fact.type) < 8)
        return false;
    bool is_fed_back = count_results(planner, grown->runtime, output) == 1 &&
                       feeds_only(planner->context->wiring, *output, old->runtime->slot);
    return is_fed_back && only_reader(planner, old->runtime) == grown->runtime->producer &&
           stays_in_stage(planner, grown->runtime);
}

/* ---- Rewriting ---- */

/* Like states share a symbol, so that the layers of a model share their kernels. */
static void find_capacity(gx_planner *planner, gx_growth *growth) {
    for (size_t index = 0; index < planner->growths.count; index++) {
        const gx_growth *other = planner->growths.items[index];
        if (other->length == growth->length && other->row_size == growth->row_size &&
            other->type == growth->type && other->device == growth->device) {
            growth->capacity = other->capacity;
            return;
        }
    }
    gx_planner_take_guards(planner);
    gx_algebra_symbols(planner->algebra, &growth->symbol);
    int64_t value = gx_growth_capacity(planner->context->wiring, planner->algebra, growth);
    growth->capacity = gx_dim_symbol(planner->algebra, value, GX_LEAST_SYMBOL);
    GX_PUSH(planner->arena, planner->segment->symbols, growth->symbol);
    GX_PUSH(planner->arena, planner->segment->conditions,
            ((gx_condition){GX_CONDITION_CAPACITY, .growth = growth}));
    GX_PUSH(&planner->scratch, planner->growths, growth);
}

/* Makes `grown` a view of the first rows of an append to a state of the full capacity. */
static void rewrite(gx_planner *planner, gx_prim *grown, gx_growth *growth) {
    gx_algebra *algebra = planner->algebra;
    gx_prim_append *append = gx_arena_copy(planner->arena, grown->append, 1, sizeof *append);
    const gx_dim *shape[GX_MAX_PRIM_RANK];
    for (size_t axis = 0; axis < grown->rank; axis++)
        shape[axis] = axis == append->axis ? growth->capacity : append->patch->shape[axis];
    append->base = gx_prim_new(algebra, GX_PRIM_INPUT, grown->type, grown->rank, shape);
    append->base->is_state = true;
    gx_prim *whole = gx_prim_new(algebra, GX_PRIM_MAP, grown->type, grown->rank, shape);
    whole->node = grown->node;
    whole->append = append;
    grown->kind = GX_PRIM_MAP;
    grown->scatter = NULL;
    grown->append = NULL;
    grown->body = gx_expr_load(algebra, whole, grown->index);
    growth->whole = whole;
}

gx_growth *gx_planner_grow_in_place(gx_planner *planner, gx_device_context *device, gx_prim *grown,
                                    const gx_value_info *old, const gx_value_info *info) {
    gx_algebra *algebra = planner->algebra;
    const gx_prim_append *append = grown->append;
    size_t output = 0;
    if (!can_grow(planner, old, info, &output) ||
        gx_dim_equal_to(algebra, gx_dim_product(algebra, append->patch->shape, grown->rank), 0))
        return NULL;
    size_t inner = append->axis + 1;
    gx_growth *growth = GX_NEW(planner->arena, gx_growth);
    *growth = (gx_growth){
        .device = device,
        .old = old,
        .output = output,
        .type = grown->type,
        .axis = append->axis,
        .old_length = old->fact.shape[append->axis],
        .length = grown->shape[append->axis],
        .row_size = gx_dim_product(algebra, append->patch->shape + inner, grown->rank - inner)};
    find_capacity(planner, growth);
    rewrite(planner, grown, growth);
    info->runtime->has_slot = false;
    planner->segment->results[output].growth = growth;
    return growth;
}
