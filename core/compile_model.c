/* Compiling a model ahead of time: how the sizes of its inputs follow from the ranges. */
#include "core/compile.h"

#include "base/checked.h"

#include <stdlib.h>
#include <string.h>

/* A constant, plus some of the ranges' sizes. */
typedef struct size_rule {
    int64_t constant;
    int64_t times[GX_MAX_RANGES];
} size_rule;

typedef struct compiling {
    const gx_model *model;
    gx_compile_job job;
    gx_arena arena;
    gx_size_range ranges[GX_MAX_RANGES];
    bool is_used[GX_MAX_RANGES];
    size_rule **rules; /* for each axis of each input that gets zeros; NULL for the others */
    gx_executor *executor;
} compiling;

static const gx_tensor *given_input(const compiling *work, size_t index) {
    return work->job.asked.inputs ? work->job.asked.inputs[index] : NULL;
}

/* Adds the size of this name: that of a range, or else the one that a given input has. */
static bool add_named(compiling *work, const char *name, size_rule *rule) {
    for (size_t index = 0; index < work->job.asked.range_count; index++) {
        if (strcmp(work->ranges[index].name, name) == 0) {
            work->is_used[index] = true;
            rule->times[index]++;
            return true;
        }
    }
    for (size_t index = 0; *name && index < gx_model_input_count(work->model); index++) {
        const gx_port *port = gx_model_input(work->model, index);
        const gx_tensor *given = given_input(work, index);
        for (size_t axis = 0; given && axis < port->rank && axis < given->rank; axis++)
            if (port->shape[axis] < 0 && strcmp(port->dim_names[axis], name) == 0)
                return gx_checked_add(rule->constant, given->shape[axis], &rule->constant);
    }
    return false;
}

/* Exporters name some sizes by a sum, such as "past + 1". */
static bool add_sum(compiling *work, const char *name, size_rule *rule) {
    if (!strchr(name, '+'))
        return false;
    for (const char *next = name + strspn(name, " +"); *next; next += strspn(next, " +")) {
        size_t length = strcspn(next, " +");
        const char *term = gx_arena_printf(&work->arena, "%.*s", (int)length, next);
        if (length < 10 && strspn(term, "0123456789") == length)
            rule->constant += strtol(term, NULL, 10);
        else if (!add_named(work, term, rule))
            return false;
        next += length;
    }
    return true;
}

static gx_status make_rules(compiling *work, const gx_port *port, size_rule *rules,
                            gx_error *error) {
    if (!port->has_shape || port->type == GX_NONE || port->type >= GX_SEQUENCE ||
        port->rank > GX_MAX_RANK)
        return gx_fail(error, GX_INVALID_INPUT,
                       "input '%.300s' is not declared as a tensor of known rank, so give it",
                       port->name);
    for (size_t axis = 0; axis < port->rank; axis++) {
        size_rule *rule = &rules[axis];
        rule->constant = gx_max(port->shape[axis], 0);
        if (port->shape[axis] >= 0)
            continue;
        const char *name = port->dim_names[axis];
        const char *position = gx_arena_printf(&work->arena, "%s:%zu", port->name, axis);
        if (!add_named(work, position, rule) && !add_named(work, name, rule) &&
            !add_sum(work, name, rule))
            return gx_fail(error, GX_INVALID_ARGUMENT,
                           "input '%.300s' has the open size '%.300s': give it a range", port->name,
                           *name ? name : position);
    }
    return GX_OK;
}

static gx_status resolve_sizes(void *context, gx_error *error) {
    compiling *work = context;
    const gx_compile_options *asked = &work->job.asked;
    for (size_t index = 0; index < asked->range_count; index++) {
        work->ranges[index] = asked->ranges[index];
        work->ranges[index].step = gx_max(asked->ranges[index].step, 1);
    }
    work->rules = GX_NEW_ARRAY(&work->arena, size_rule *, gx_model_input_count(work->model));
    for (size_t index = 0; index < gx_model_input_count(work->model); index++) {
        const gx_port *port = gx_model_input(work->model, index);
        if (given_input(work, index) || !port->is_required)
            continue;
        work->rules[index] = GX_NEW_ARRAY(&work->arena, size_rule, port->rank + 1);
        GX_TRY(make_rules(work, port, work->rules[index], error));
    }
    for (size_t index = 0; index < asked->range_count; index++)
        if (!work->is_used[index])
            return gx_fail(error, GX_INVALID_ARGUMENT,
                           "no input that is left to the ranges has an open size '%.300s'",
                           work->ranges[index].name);
    return GX_OK;
}

static gx_status bind_sizes(void *context, const int64_t *sizes, gx_error *error) {
    const compiling *work = context;
    for (size_t index = 0; index < gx_model_input_count(work->model); index++) {
        const gx_port *port = gx_model_input(work->model, index);
        const size_rule *rules = work->rules[index];
        if (!rules)
            continue;
        int64_t shape[GX_MAX_RANK];
        for (size_t axis = 0; axis < port->rank; axis++) {
            shape[axis] = rules[axis].constant;
            for (size_t range = 0; range < work->job.asked.range_count; range++)
                shape[axis] += rules[axis].times[range] * sizes[range];
        }
        GX_TRY(gx_executor_set_zeros(work->executor, port->name, port->type, port->rank, shape,
                                     error));
    }
    return GX_OK;
}

static gx_status choose_outputs(const compiling *work, gx_error *error) {
    const char *const *names = work->job.asked.outputs;
    size_t count = gx_model_output_count(work->model);
    for (size_t index = 0; names && index < count; index++)
        GX_TRY(gx_executor_want_output(work->executor, index, false, error));
    for (; names && *names; names++) {
        size_t index = 0;
        while (index < count && strcmp(gx_model_output(work->model, index)->name, *names) != 0)
            index++;
        if (index == count)
            return gx_fail(error, GX_INVALID_ARGUMENT, "the model has no output '%.300s'", *names);
        GX_TRY(gx_executor_want_output(work->executor, index, true, error));
    }
    return GX_OK;
}

static gx_status sweep_executor(compiling *work, gx_coverage *coverage, gx_error *error) {
    GX_TRY(choose_outputs(work, error));
    for (size_t index = 0; index < gx_model_input_count(work->model); index++)
        GX_TRY(gx_executor_set_input(work->executor, gx_model_input(work->model, index)->name,
                                     given_input(work, index), error));
    gx_sweep sweep = {work->ranges, work->job.asked.range_count, work, bind_sizes};
    GX_TRY(gx_executor_sweep(work->executor, &sweep, coverage, error));
    coverage->depends_on_data |= coverage->reads_inputs;
    return GX_OK;
}

static gx_status sweep_model(void *context, const gx_options *options, const gx_tool_options *tools,
                             gx_coverage *coverage, gx_error *error) {
    compiling *work = context;
    GX_TRY(gx_executor_open_for_tools(work->model, options, tools, &work->executor, error));
    gx_status status = sweep_executor(work, coverage, error);
    gx_executor_close(work->executor);
    return status;
}

gx_status gx_model_compile(const gx_model *model, const gx_options *options,
                           const gx_compile_options *compile, const char *path, gx_compilation *out,
                           gx_error *error) {
    if (!model || !path)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the model and the path cannot be NULL");
    compiling work = {model, {&model->allocator, options, {0}, path, sweep_model, &work}};
    GX_TRY(gx_compile_options_read(compile, &work.job.asked, error));
    gx_arena_init(&work.arena, &model->allocator);
    gx_status status = gx_arena_guard(&work.arena, resolve_sizes, &work, error);
    if (status == GX_OK)
        status = gx_compile_for_targets(&work.job, out, error);
    gx_arena_free(&work.arena);
    return status;
}
