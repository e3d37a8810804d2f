/* gx exec */
#include "base/os/clock.h"
#include "cli/commands.h"
#include "cli/progress.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

enum {
    MOST_SHOWN = 10,
    LONGEST_STRING = 60
};

typedef struct summary {
    double least; /* these three are of the finite values, and NaN if there are none */
    double greatest;
    double mean;
    int64_t non_finite;
    int64_t largest_at; /* -1 unless the tensor is one row of scores */
} summary;

static summary summarise(const gx_tensor *tensor) {
    summary result = {NAN, NAN, 0, 0, -1};
    int64_t count = gx_tensor_count(tensor);
    int64_t longest_axis = 0;
    for (int64_t index = 0; index < count; index++) {
        double value = gx_element_real(tensor->type, tensor->data, index);
        if (!isfinite(value)) {
            result.non_finite++;
            continue;
        }
        if (!(value <= result.greatest))
            result.largest_at = index;
        result.least = fmin(result.least, value);
        result.greatest = fmax(result.greatest, value);
        result.mean += value;
    }
    result.mean =
        count > result.non_finite ? result.mean / (double)(count - result.non_finite) : NAN;
    for (size_t axis = 0; axis < tensor->rank; axis++)
        longest_axis = tensor->shape[axis] > longest_axis ? tensor->shape[axis] : longest_axis;
    if (!gx_dtype_is_float(tensor->type) || count < 2 || longest_axis != count ||
        result.non_finite > 0)
        result.largest_at = -1;
    return result;
}

static void describe_value(gx_text *text, const gx_tensor *tensor);

static void describe_element(gx_text *text, const gx_tensor *tensor, int64_t index) {
    gx_dtype type = tensor->type;
    if (type == GX_STRING) {
        gx_string string = ((const gx_string *)tensor->data)[index];
        int length = string.size < LONGEST_STRING ? (int)string.size : LONGEST_STRING;
        gx_text_printf(text, "\"%.*s\"", length, length > 0 ? string.bytes : "");
    } else if (gx_dtype_is_container(type)) {
        describe_value(text, (const gx_tensor *)tensor->data + index);
    } else if (type == GX_COMPLEX64 || type == GX_COMPLEX128) {
        gx_dtype part = type == GX_COMPLEX64 ? GX_F32 : GX_F64;
        gx_text_printf(text, "%.6g%+.6gi", gx_element_real(part, tensor->data, 2 * index),
                       gx_element_real(part, tensor->data, 2 * index + 1));
    } else if (gx_dtype_is_float(type)) {
        gx_text_printf(text, "%.6g", gx_element_real(type, tensor->data, index));
    } else if (type == GX_U64) {
        gx_text_printf(text, "%" PRIu64, ((const uint64_t *)tensor->data)[index]);
    } else {
        gx_text_printf(text, "%" PRId64, gx_element_integer(type, tensor->data, index));
    }
}

static void describe_value(gx_text *text, const gx_tensor *tensor) {
    int64_t count = tensor->type == GX_NONE ? 0 : gx_tensor_count(tensor);
    int64_t most = tensor->type == GX_SEQUENCE ? 2 : MOST_SHOWN;
    gx_text_append(text, "[");
    for (int64_t index = 0; index < count && index < most; index++) {
        gx_text_append(text, index > 0 ? ", " : "");
        describe_element(text, tensor, index);
    }
    gx_text_append(text, count > most ? ", ...]" : "]");
}

static void print_output(gx_arena *arena, const char *name, const gx_tensor *tensor) {
    if (tensor->type == GX_NONE) {
        printf("%s: an empty optional\n", cli_plain(arena, name));
        return;
    }
    gx_text values = {.arena = arena};
    describe_value(&values, tensor);
    printf("%s: %s %s\n  %s\n", cli_plain(arena, name), gx_dtype_name(tensor->type),
           gx_shape_format(tensor->rank, tensor->shape).text, cli_plain(arena, values.bytes));
    if (!gx_dtype_is_numeric(tensor->type) || gx_tensor_count(tensor) < 2)
        return;
    summary about = summarise(tensor);
    printf("  min %.6g, max %.6g, mean %.6g", about.least, about.greatest, about.mean);
    if (about.non_finite > 0)
        printf(", %" PRId64 " NaN or infinite", about.non_finite);
    if (about.largest_at >= 0)
        printf(", largest at index %" PRId64, about.largest_at);
    putchar('\n');
}

static void add_output(gx_text *json, const char *name, const gx_tensor *tensor) {
    cli_json_open(json, NULL, '{');
    cli_json_text(json, "name", name);
    cli_json_text(json, "type", gx_dtype_name(tensor->type));
    cli_json_open(json, "shape", '[');
    for (size_t axis = 0; axis < tensor->rank; axis++)
        cli_json_count(json, NULL, (uint64_t)tensor->shape[axis]);
    cli_json_close(json, ']');
    if (gx_dtype_is_numeric(tensor->type)) {
        summary about = summarise(tensor);
        cli_json_real(json, "min", about.least);
        cli_json_real(json, "max", about.greatest);
        cli_json_real(json, "mean", about.mean);
        cli_json_count(json, "non_finite", (uint64_t)about.non_finite);
        if (about.largest_at >= 0)
            cli_json_count(json, "argmax", (uint64_t)about.largest_at);
    }
    cli_json_close(json, '}');
}

static void report_outputs(cli_context *context) {
    const cli_session *session = &context->session;
    cli_json_open(&context->json, "outputs", '[');
    for (size_t index = 0; index < gx_model_output_count(session->model); index++) {
        const char *name = gx_model_output(session->model, index)->name;
        if (context->options.is_json)
            add_output(&context->json, name, &session->outputs[index]);
        else
            print_output(context->arena, name, &session->outputs[index]);
    }
    cli_json_close(&context->json, ']');
}

gx_status cli_exec(cli_context *context, gx_error *error) {
    cli_session *session = &context->session;
    double started = gx_now_ms();
    context->options.run.waits_for_kernels = false; /* as an application's first run */
    GX_TRY(cli_session_prepare(session, error));
    GX_TRY(cli_session_open(session, error));
    GX_TRY(cli_session_bind(session, error));
    double loaded = gx_now_ms();
    cli_progress_begin("compiling and running");
    GX_TRY(cli_session_run(session, error));
    double finished = gx_now_ms();
    cli_progress_end();
    if (context->options.output_folder)
        GX_TRY(cli_session_write_outputs(session, context->options.output_folder, error));
    cli_report_generated(context);
    report_outputs(context);
    if (session->executor) {
        const gx_plan *plan = NULL;
        GX_TRY(gx_executor_plan(session->executor, &plan, error));
        cli_report_placement(context, plan);
    } else if (!context->options.is_json) {
        puts("backend: the oracle alone");
    }
    cli_json_real(&context->json, "load_ms", loaded - started);
    cli_json_real(&context->json, "first_ms", finished - loaded);
    if (!context->options.is_json)
        printf("time: %.2f ms to load, %.2f ms for this first run (gx bench times warm runs)\n",
               loaded - started, finished - loaded);
    return GX_OK;
}
