#include "core/check/walk.h"

#include "backends/cpu_ref/cpu_ref.h"
#include "ir/op.h"

#include <math.h>
#include <string.h>

/* How much worse than the oracle's own noise a kernel may be, in size and in extent. */
enum {
    NOISE_MARGIN = 4
};

/* A value has few errors if it has at most one in so many elements, and a handful more. */
enum {
    ELEMENTS_PER_STRAY = 100,
    HANDFUL = 4
};

/* Tensor cores sum floats of 8 bits to about this share of the sums' typical size. */
#define NARROW_SPACING 0x1p-12

typedef struct pass {
    gx_check_walk *walk;
    gx_jiggling jiggling; /* its sign is 0 in the pass that compares */
    size_t suspects_left;
    const gx_ref_call *call;
} pass;

static bool draws_random_numbers(const gx_node *node) {
    for (size_t index = 0; index < node->attribute_count; index++) {
        const gx_attribute *body = &node->attributes[index];
        for (size_t at = 0; body->kind == GX_ATTRIBUTE_GRAPH && at < body->graph->node_count; at++)
            if (draws_random_numbers(body->graph->nodes[at]))
                return true;
    }
    if (gx_node_is(node, "Dropout"))
        return gx_node_has_input(node, 2); /* training_mode */
    return node->op->traits & GX_OP_RANDOM;
}

static double spacing_of(const gx_check_walk *walk, gx_dtype type) {
    if (walk->has_narrow_sums && (type == GX_F8E4M3FN || type == GX_F8E5M2))
        return NARROW_SPACING;
    double spacing = gx_spacing_of_type(type);
    return type == GX_F32 ? fmax(spacing, gx_spacing_of_precision(walk->options.precision))
                          : spacing;
}

/* What a node's outputs take over from all that it reads. */
static gx_trace inherit(const gx_check_walk *walk, const gx_node *node) {
    gx_trace sum = {.is_size = true, .is_random = draws_random_numbers(node)};
    if (node->op->traits & GX_OP_SHAPE_ONLY)
        return sum;
    for (size_t index = 0; index < gx_node_read_count(node); index++) {
        const gx_value *value = gx_node_read(node, index);
        if (!value || (value->constant && !value->is_input))
            continue;
        const gx_trace *trace = &walk->traces[value->id];
        sum.is_size &= trace->is_size;
        sum.is_random |= trace->is_random;
        sum.spacing = fmax(sum.spacing, trace->spacing);
        sum.overflow = sum.overflow ? sum.overflow : trace->overflow;
    }
    sum.is_size &= !sum.is_random;
    return sum;
}

static gx_witness *new_witness(gx_check_walk *walk, const gx_value *value,
                               const gx_tensor *expected) {
    gx_witness *witness = GX_NEW(walk->arena, gx_witness);
    witness->value = value;
    witness->expected = gx_tensor_clone(walk->arena, expected);
    witness->finiteness = gx_finiteness_of(expected);
    return witness;
}

static void weigh_source(const gx_check_walk *walk, const gx_value *value, gx_trace *worst) {
    if (!value)
        return;
    gx_trace trace = walk->traces[value->id];
    if (value->constant && !value->is_input)
        trace.finiteness = gx_finiteness_of(value->constant);
    if (trace.finiteness > worst->finiteness ||
        (trace.finiteness == worst->finiteness && trace.origin))
        *worst = trace;
}

/* The least finite of what a node reads, and of what its branches give. */
static gx_trace worst_source(const gx_check_walk *walk, const gx_node *node) {
    gx_trace worst = {0};
    for (size_t index = gx_node_read_count(node); index-- > 0;)
        weigh_source(walk, gx_node_read(node, index), &worst);
    for (size_t index = 0; index < node->attribute_count; index++) {
        const gx_attribute *attribute = &node->attributes[index];
        if (attribute->kind == GX_ATTRIBUTE_TENSOR && gx_finiteness_of(attribute->tensor))
            worst = (gx_trace){.finiteness = GX_NAN};
        for (size_t at = 0;
             attribute->kind == GX_ATTRIBUTE_GRAPH && at < attribute->graph->output_count; at++)
            weigh_source(walk, attribute->graph->outputs[at], &worst);
    }
    return worst;
}

/* A NaN made from an infinity that the model was given, such as a mask, counts as new. */
static void trace_finiteness(gx_check_walk *walk, const gx_value *value, const gx_tensor *output) {
    gx_trace *trace = &walk->traces[value->id];
    trace->finiteness = gx_finiteness_of(output);
    if (trace->finiteness == GX_FINITE)
        return;
    gx_trace source = worst_source(walk, value->producer);
    trace->origin = source.origin;
    if (source.finiteness != GX_FINITE &&
        (source.origin || source.finiteness == GX_NAN || trace->finiteness != GX_NAN))
        return;
    trace->origin = new_witness(walk, value, output);
    if (!walk->first_non_finite)
        walk->first_non_finite = trace->origin;
    if (!trace->overflow && trace->finiteness != GX_MINUS_INFINITY)
        trace->overflow = trace->origin;
}

static bool is_comparable(const gx_tensor *actual, const gx_tensor *expected) {
    return gx_dtype_is_numeric(actual->type) && gx_tensor_same_shape(actual, expected);
}

static void compare(gx_check_walk *walk, const gx_value *value, const gx_tensor *output) {
    gx_trace *trace = &walk->traces[value->id];
    double spacing = fmax(trace->spacing, gx_spacing_of_type(trace->stored->type));
    double tolerance = gx_spacing_of_type(output->type) > 0 ? gx_tolerance_for(spacing) : 0;
    gx_distance distance = {INFINITY, 0, INT64_MAX};
    if (is_comparable(trace->stored, output))
        distance = gx_distance_between(trace->stored, output, tolerance);
    walk->values_compared++;
    if (distance.count_above == 0) {
        walk->worst_error = fmax(walk->worst_error, distance.worst);
        return;
    }
    trace->suspicion = new_witness(walk, value, output);
    trace->suspicion->tolerance = tolerance;
    trace->suspicion->distance = distance;
    trace->cause = trace->overflow;
    GX_PUSH(walk->arena, walk->suspects, trace->suspicion);
}

static void overwrite(gx_tensor *output, const gx_tensor *stored) {
    int64_t count = gx_tensor_count(output);
    if (stored->type == output->type && count > 0)
        memcpy(output->data, stored->data, gx_tensor_bytes(output));
    for (int64_t index = 0; stored->type != output->type && index < count; index++)
        gx_element_set_real(output->type, output->data, index,
                            gx_element_real(stored->type, stored->data, index));
}

static void remember(gx_check_walk *walk, gx_trace *trace, const gx_tensor *output) {
    gx_tensor *copy = GX_NEW(walk->arena, gx_tensor);
    *copy = gx_tensor_clone(walk->arena, output);
    trace->known = copy;
}

/* From here on the oracle continues with the run's value. */
static void adopt(gx_check_walk *walk, gx_trace *trace, gx_tensor *output) {
    overwrite(output, trace->stored);
    trace->known = trace->stored;
    if (trace->stored->type != output->type)
        remember(walk, trace, output);
    trace->is_random = false;
    trace->spacing = spacing_of(walk, output->type);
    trace->overflow = NULL;
    trace->finiteness = gx_finiteness_of(output);
    if (trace->finiteness == GX_FINITE)
        trace->origin = NULL;
}

static void judge_output(gx_check_walk *walk, const gx_value *value, gx_tensor *output,
                         gx_trace inherited) {
    gx_trace *trace = &walk->traces[value->id];
    inherited.stored = trace->stored;
    inherited.spacing = fmax(inherited.spacing, spacing_of(walk, output->type));
    *trace = inherited;
    trace_finiteness(walk, value, output);
    if (!gx_dtype_is_numeric(output->type))
        return;
    if (trace->stored && trace->is_random)
        walk->values_random++;
    else if (trace->stored)
        compare(walk, value, output);
    if (trace->stored && is_comparable(trace->stored, output))
        adopt(walk, trace, output);
    else if (trace->is_size && !gx_dtype_is_float(output->type) &&
             gx_tensor_count(output) <= GX_MAX_SIZE_ELEMENTS)
        remember(walk, trace, output);
}

static void jiggle_output(pass *current, const gx_value *value, gx_tensor *output) {
    const gx_trace *trace = &current->walk->traces[value->id];
    gx_witness *suspect = trace->suspicion;
    current->suspects_left -= suspect != NULL;
    if (suspect && is_comparable(output, &suspect->expected)) {
        gx_distance noise =
            gx_distance_between(output, &suspect->expected, suspect->tolerance / NOISE_MARGIN);
        suspect->noise.worst = fmax(suspect->noise.worst, noise.worst);
        suspect->noise.count_above += noise.count_above;
    }
    if (trace->known && is_comparable(output, trace->known))
        overwrite(output, trace->known);
    gx_jiggling how = current->jiggling;
    how.is_worst_case &= !trace->known; /* the kernel and the oracle read the same value */
    double spacing = spacing_of(current->walk, output->type);
    gx_jiggle(output, trace->spacing == NARROW_SPACING ? NARROW_SPACING : spacing, value->id, how);
}

static gx_status observe_guarded(void *context, gx_error *error) {
    pass *current = context;
    gx_check_walk *walk = current->walk;
    const gx_node *node = current->call->node;
    gx_trace inherited = inherit(walk, node);
    bool is_comparing = current->jiggling.sign == 0;
    if (is_comparing)
        walk->positions[node->id] = ++walk->nodes_run;
    for (size_t index = 0; index < node->output_count; index++) {
        gx_tensor *output = &current->call->outputs[index];
        if (node->outputs[index] && is_comparing)
            judge_output(walk, node->outputs[index], output, inherited);
        else if (node->outputs[index])
            jiggle_output(current, node->outputs[index], output);
    }
    if (!is_comparing && current->suspects_left == 0)
        return gx_fail(error, GX_FAULT, "the pass has seen all that it needs");
    return GX_OK;
}

static gx_status observe(void *context, const gx_ref_call *call) {
    pass *current = context;
    current->call = call;
    return gx_arena_guard(current->walk->arena, observe_guarded, current, call->error);
}

gx_ref_run gx_check_oracle_run(const gx_check_walk *walk, const gx_tensor *const *inputs) {
    size_t output_count = walk->model->graph->output_count;
    return (gx_ref_run){.model = walk->model,
                        .inputs = inputs,
                        .outputs = GX_NEW_ARRAY(walk->arena, gx_tensor, output_count),
                        .arena = walk->arena,
                        .threads = walk->options.threads,
                        .seeds_every_node = true,
                        .memory_limit = walk->options.memory_limit,
                        .time_limit_ms = walk->options.time_limit_ms,
                        .should_stop = walk->options.should_stop,
                        .stop_context = walk->options.stop_context};
}

static gx_status run_pass(gx_check_walk *walk, const gx_tensor *const *inputs, gx_jiggling how,
                          gx_error *error) {
    pass current = {walk, how, walk->suspects.count, NULL};
    gx_ref_run run = gx_check_oracle_run(walk, inputs);
    run.observe = observe;
    run.context = &current;
    run.level_error = gx_jiggle_of_float(how);
    return gx_ref_run_model(&run, error);
}

/* Cancellation, a sine of a large angle or a value on the edge of a Floor turn rounding into large
 * errors. The oracle shows where: it runs again with every value moved by a rounding error. That
 * run may itself go astray and fail, which only leaves the later suspects without an excuse. */
static gx_status measure_noise(gx_check_walk *walk, gx_jiggling how, gx_error *error) {
    size_t count = walk->model->graph->input_count;
    const gx_tensor **inputs = GX_NEW_ARRAY(walk->arena, const gx_tensor *, count);
    for (size_t index = 0; index < count; index++) {
        if (!walk->inputs[index])
            continue;
        gx_tensor *moved = GX_NEW(walk->arena, gx_tensor);
        *moved = gx_tensor_clone(walk->arena, walk->inputs[index]);
        gx_jiggle(moved, spacing_of(walk, moved->type), walk->model->graph->inputs[index]->id,
                  (gx_jiggling){.sign = how.sign});
        inputs[index] = moved;
    }
    gx_error cause = {0};
    gx_status status = run_pass(walk, inputs, how, &cause);
    if (status == GX_NO_MEMORY || status == GX_CANCELLED)
        return gx_fail(error, status, "%s", cause.message);
    return GX_OK;
}

static bool is_explained(const gx_witness *suspect) {
    return suspect->distance.worst <= suspect->tolerance + NOISE_MARGIN * suspect->noise.worst &&
           suspect->distance.count_above <= NOISE_MARGIN * suspect->noise.count_above;
}

static bool has_few_errors(const gx_witness *suspect) {
    return suspect->distance.count_above <=
           HANDFUL + gx_tensor_count(&suspect->expected) / ELEMENTS_PER_STRAY;
}

static const gx_witness *first_unexplained(const gx_check_walk *walk) {
    for (size_t index = 0; index < walk->suspects.count; index++)
        if (!walk->suspects.items[index]->is_excused)
            return walk->suspects.items[index];
    return NULL;
}

/* Random moves may miss a stray element that the kernel's own rounding took over an edge. So a
 * value with few errors has a second hearing, in the worst case. */
static gx_status excuse_suspects(gx_check_walk *walk, bool is_worst_case, gx_error *error) {
    for (size_t index = 0; index < walk->suspects.count; index++)
        walk->suspects.items[index]->noise = (gx_distance){0};
    GX_TRY(measure_noise(walk, (gx_jiggling){1, is_worst_case}, error));
    GX_TRY(measure_noise(walk, (gx_jiggling){-1, is_worst_case}, error));
    for (size_t index = 0; index < walk->suspects.count; index++) {
        gx_witness *suspect = walk->suspects.items[index];
        if (!is_worst_case || has_few_errors(suspect))
            suspect->is_excused |= is_explained(suspect);
    }
    return GX_OK;
}

static void trace_inputs(gx_check_walk *walk) {
    const gx_graph *graph = walk->model->graph;
    for (size_t index = 0; index < graph->input_count; index++) {
        static const gx_tensor nothing = {.type = GX_NONE};
        const gx_value *value = graph->inputs[index];
        const gx_tensor *given = walk->inputs[index] ? walk->inputs[index] : value->constant;
        given = given ? given : &nothing;
        walk->traces[value->id] = (gx_trace){.known = given,
                                             .is_size = !walk->inputs[index] && value->constant,
                                             .spacing = spacing_of(walk, given->type),
                                             .finiteness = gx_finiteness_of(given)};
    }
}

gx_status gx_check_walk_run(gx_check_walk *walk, const gx_witness **out, gx_error *error) {
    *out = NULL;
    walk->positions = GX_NEW_ARRAY(walk->arena, size_t, walk->model->node_count);
    trace_inputs(walk);
    gx_status status = run_pass(walk, walk->inputs, (gx_jiggling){0}, error);
    if (walk->suspects.count == 0 || status == GX_NO_MEMORY)
        return status;
    /* A wrong value that was adopted can make the oracle fail later. It is still the answer. */
    GX_TRY(excuse_suspects(walk, false, error));
    const gx_witness *first = first_unexplained(walk);
    if (first && has_few_errors(first))
        GX_TRY(excuse_suspects(walk, true, error));
    *out = first_unexplained(walk);
    for (size_t index = 0; index < walk->suspects.count && walk->suspects.items[index] != *out;
         index++)
        walk->worst_error = fmax(walk->worst_error, walk->suspects.items[index]->distance.worst);
    return *out ? GX_OK : status;
}

static void gather_reads(const gx_check_walk *walk, const gx_node *node, bool *is_seen,
                         const gx_node **by_position, gx_reproducer *reproducer) {
    for (size_t index = 0; index < gx_node_read_count(node); index++) {
        const gx_value *value = gx_node_read(node, index);
        if (!value || is_seen[value->id])
            continue;
        is_seen[value->id] = true;
        const gx_trace *trace = &walk->traces[value->id];
        if (trace->known && trace->is_size)
            GX_PUSH(walk->arena, reproducer->fixed, ((gx_reproducer_port){value, *trace->known}));
        else if (trace->known)
            GX_PUSH(walk->arena, reproducer->inputs, ((gx_reproducer_port){value, *trace->known}));
        else if (value->producer)
            by_position[walk->positions[value->producer->id]] = value->producer;
    }
}

/* A node in the reproducer makes all of its outputs, so none of them may also enter from outside.
 */
static size_t drop_made(const gx_check_walk *walk, const gx_node *const *by_position,
                        gx_reproducer_port *ports, size_t count) {
    size_t kept = 0;
    for (size_t index = 0; index < count; index++) {
        const gx_node *producer = ports[index].value->producer;
        if (!producer || !by_position[walk->positions[producer->id]])
            ports[kept++] = ports[index];
    }
    return kept;
}

gx_reproducer gx_check_walk_reproducer(const gx_check_walk *walk, const gx_witness *witness) {
    gx_reproducer reproducer = {.output = {witness->value, witness->expected}};
    const gx_node *last = witness->value->producer;
    size_t end = walk->positions[last->id];
    const gx_node **by_position = GX_NEW_ARRAY(walk->arena, const gx_node *, end + 1);
    bool *is_seen = GX_NEW_ARRAY(walk->arena, bool, walk->model->value_count);
    by_position[end] = last;
    for (size_t position = end; position > 0; position--)
        if (by_position[position])
            gather_reads(walk, by_position[position], is_seen, by_position, &reproducer);
    for (size_t position = 1; position <= end; position++)
        if (by_position[position])
            GX_PUSH(walk->arena, reproducer.nodes, by_position[position]);
    reproducer.inputs.count =
        drop_made(walk, by_position, reproducer.inputs.items, reproducer.inputs.count);
    reproducer.fixed.count =
        drop_made(walk, by_position, reproducer.fixed.items, reproducer.fixed.count);
    return reproducer;
}
