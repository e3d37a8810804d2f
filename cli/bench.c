/* gx bench */
#include "base/os/clock.h"
#include "cli/profile.h"
#include "cli/progress.h"

#include <stdio.h>

/* The warm-up covers recording, and gives a GPU's clocks time to rise. */
enum {
    LEAST_WARM_UPS = 2,
    WARM_UP_MS = 300,
    LEAST_RUNS = 5,
    MOST_RUNS = 10000,
    TIMED_MS = 1000,
    MOST_SPANS = 1000
};

typedef struct bench {
    cli_session *session;
    cli_spans spans; /* the first ones */
    cli_samples times;
} bench;

/* Returns how long it took. */
static double end_span(bench *work, const char *name, double started) {
    cli_span span = {name, started, gx_now_ms() - started};
    if (work->spans.count < MOST_SPANS)
        GX_PUSH(work->session->arena, work->spans, span);
    return span.duration_ms;
}

static gx_status run_once(cli_session *session, gx_error *error) {
    return session->options->has_host_io ? cli_session_run(session, error)
                                         : gx_executor_run(session->executor, error);
}

static bool wants_another(const cli_options *options, size_t done, double elapsed_ms) {
    if (options->runs > 0)
        return done < options->runs;
    return done < LEAST_RUNS || (done < MOST_RUNS && elapsed_ms < TIMED_MS);
}

/* Gives at least one time. */
static gx_status time_warm_runs(bench *work, gx_error *error) {
    cli_session *session = work->session;
    if (!session->options->has_host_io)
        GX_TRY(gx_executor_keep_inputs_on_device(session->executor, error));
    double started = gx_now_ms();
    for (int run = 0; run < LEAST_WARM_UPS || gx_now_ms() - started < WARM_UP_MS; run++)
        GX_TRY(run_once(session, error));
    end_span(work, "warming up", started);
    started = gx_now_ms();
    do {
        double run_started = gx_now_ms();
        GX_TRY(run_once(session, error));
        double elapsed = end_span(work, "run", run_started);
        GX_PUSH(session->arena, work->times, elapsed);
    } while (wants_another(session->options, work->times.count, gx_now_ms() - started));
    return GX_OK;
}

gx_status cli_time_warm_runs(cli_session *session, double *median_ms, gx_error *error) {
    bench work = {session};
    GX_TRY(time_warm_runs(&work, error));
    *median_ms = cli_quantile(&work.times, 0.5);
    return GX_OK;
}

static void report_times(cli_context *context, double load_ms, double first_ms,
                         const cli_samples *times) {
    gx_statistics statistics = gx_executor_statistics(context->session.executor);
    gx_text *json = &context->json;
    cli_json_real(json, "load_ms", load_ms);
    cli_json_real(json, "first_ms", first_ms);
    cli_json_real(json, "median_ms", cli_quantile(times, 0.5));
    cli_json_real(json, "p10_ms", cli_quantile(times, 0.1));
    cli_json_real(json, "p90_ms", cli_quantile(times, 0.9));
    cli_json_count(json, "runs", times->count);
    cli_json_bool(json, "host_io", context->options.has_host_io);
    cli_json_count(json, "kernels_compiled", statistics.kernels_compiled);
    cli_json_count(json, "kernels_loaded", statistics.kernels_loaded);
    if (context->options.is_json)
        return;
    printf("load: %.2f ms\nfirst run: %.2f ms, %s compiled\n", load_ms, first_ms,
           cli_counted(context->arena, statistics.kernels_compiled, "kernel", "kernels"));
    printf("warm run: median %.4f ms, p10 %.4f ms, p90 %.4f ms (%s, %s)\n",
           cli_quantile(times, 0.5), cli_quantile(times, 0.1), cli_quantile(times, 0.9),
           cli_counted(context->arena, times->count, "run", "runs"),
           context->options.has_host_io ? "with copies from and to the host"
                                        : "inputs and outputs stay on the device");
}

static void report_profile(cli_context *context, const gx_plan *plan) {
    cli_report_steps(context, plan);
    if (context->options.is_json)
        cli_json_peaks(context, &context->json);
    else
        cli_print_slowest(context, plan);
}

gx_status cli_bench(cli_context *context, gx_error *error) {
    const cli_options *options = &context->options;
    cli_session *session = &context->session;
    bench work = {session};
    double started = gx_now_ms();
    GX_TRY(cli_session_load(session, options->paths.items[0], error));
    GX_TRY(cli_session_open(session, error));
    double load_ms = end_span(&work, "load", started);
    GX_TRY(cli_session_prepare(session, error));
    GX_TRY(cli_session_bind(session, error));
    cli_progress_begin("compiling and running");
    started = gx_now_ms();
    GX_TRY(run_once(session, error));
    double first_ms = end_span(&work, "first run", started);
    cli_progress_begin("timing");
    GX_TRY(time_warm_runs(&work, error));
    cli_progress_end();
    if (options->has_profile || options->trace_file) {
        GX_TRY(cli_profile(context, error));
        cli_find_peaks(context);
    }
    const gx_plan *plan = NULL;
    GX_TRY(gx_executor_plan(session->executor, &plan, error));
    if (options->trace_file)
        GX_TRY(cli_write_trace(context, plan, &work.spans, error));
    cli_report_generated(context);
    if (options->has_profile)
        report_profile(context, plan);
    cli_report_placement(context, plan);
    cli_json_count(&context->json, "launches", plan->launches);
    report_times(context, load_ms, first_ms, &work.times);
    return GX_OK;
}
