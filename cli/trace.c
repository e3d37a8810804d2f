/* gx bench --trace: the JSON trace event format, which Perfetto and Chromium open. */
#include "cli/profile.h"

#include <math.h>

enum {
    COMMAND_TRACK = 1,
    LAUNCH_TRACK = 2
};

static void open_event(gx_text *json, const char *phase, const char *name, size_t track) {
    cli_json_open(json, NULL, '{');
    cli_json_text(json, "ph", phase);
    cli_json_text(json, "name", name);
    cli_json_count(json, "pid", 1);
    cli_json_count(json, "tid", track);
}

static void add_name(gx_text *json, const char *of, size_t track, const char *name) {
    open_event(json, "M", of, track);
    cli_json_open(json, "args", '{');
    cli_json_text(json, "name", name);
    cli_json_close(json, '}');
    cli_json_close(json, '}');
}

/* Viewers count in nanoseconds, and drop a slice that overlaps the one before by even one. Eighths
 * of a microsecond are exact both there and in binary. */
static void open_slice(gx_text *json, const char *name, size_t track, double start, double end) {
    open_event(json, "X", name, track);
    cli_json_real(json, "ts", floor(start * 8) / 8);
    cli_json_real(json, "dur", (floor(end * 8) - floor(start * 8)) / 8);
}

static void add_steps(const cli_context *context, gx_text *json, const gx_plan *plan,
                      double start) {
    size_t count = 0;
    const gx_step *steps = gx_executor_steps(context->session.executor, &count);
    for (size_t index = 0; index < count; index++) {
        const gx_step *step = &steps[index];
        if (!step->microseconds)
            continue;
        double end = start + fmax(*step->microseconds, 0);
        open_slice(json, cli_step_title(context->arena, plan, step), LAUNCH_TRACK, start, end);
        cli_json_text(json, "cat", step->backend);
        cli_json_open(json, "args", '{');
        cli_json_step_members(context, json, plan, step);
        cli_json_close(json, '}');
        cli_json_close(json, '}');
        start = end;
    }
}

gx_status cli_write_trace(const cli_context *context, const gx_plan *plan, const cli_spans *spans,
                          gx_error *error) {
    gx_text json = {context->arena};
    cli_json_open(&json, NULL, '{');
    cli_json_open(&json, "traceEvents", '[');
    add_name(&json, "process_name", COMMAND_TRACK, context->options.paths.items[0]);
    add_name(&json, "thread_name", COMMAND_TRACK, "gx bench");
    add_name(&json, "thread_name", LAUNCH_TRACK, "one run's launches, timed apart");
    double end = 0;
    for (const cli_span *span = spans->items; span < spans->items + spans->count; span++) {
        double start = fmax((span->start_ms - spans->items[0].start_ms) * 1e3, end);
        end = start + span->duration_ms * 1e3;
        open_slice(&json, span->name, COMMAND_TRACK, start, end);
        cli_json_close(&json, '}');
    }
    add_steps(context, &json, plan, end);
    cli_json_close(&json, ']');
    cli_json_close(&json, '}');
    return cli_write_text(context->options.trace_file, &json, error);
}
