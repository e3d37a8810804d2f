/* gx tune. Candidates are timed within the whole model: alone, a kernel would find its weights in
 * the cache, and would overlap with nothing. */
#include "cli/profile.h"
#include "cli/progress.h"
#include "core/check/tuning.h"

#include <math.h>
#include <stdio.h>

enum {
    MOST_ROUNDS = 8
};

typedef struct dropped_round {
    const char *name;
    const char *reason;
} dropped_round;

typedef struct search {
    cli_context *context;
    gx_tuning tuning;
    gx_tensor *expected; /* the default's outputs */
    const char **titles; /* of the kernels */
    GX_ARRAY(dropped_round) dropped;
    double before_ms;
    double after_ms; /* with the winners, recorded or not */
    size_t recorded;
} search;

/* Runs once, in a new executor. Random nodes draw the same in each. */
static gx_status run_trial(cli_context *context, const gx_table *trial, gx_error *error) {
    cli_session *session = &context->session;
    gx_tool_options *tools = &context->options.tools;
    tools->trial = trial;
    tools->draw_counts = GX_NEW_ARRAY(context->arena, _Atomic uint64_t, session->model->node_count);
    GX_TRY(cli_session_open(session, error));
    GX_TRY(cli_session_bind(session, error));
    return cli_session_run(session, error);
}

static gx_status check_trial(const search *work, const gx_table *trial, gx_error *error) {
    const cli_session *session = &work->context->session;
    GX_TRY(run_trial(work->context, trial, error));
    for (size_t index = 0; index < gx_model_output_count(session->model); index++)
        if (gx_tuning_compare(&work->tuning, &session->outputs[index], &work->expected[index],
                              error) != GX_OK)
            return gx_error_prefix(error, GX_FAULT, "output '%s'",
                                   gx_model_output(session->model, index)->name);
    return GX_OK;
}

/* The warm runs raise the GPU's clocks, which fell while it compiled. */
static gx_status time_steps(cli_session *session, const gx_plan **plan, gx_error *error) {
    double median_ms = 0;
    GX_TRY(cli_time_warm_runs(session, &median_ms, error));
    GX_TRY(gx_executor_profile(session->executor, error));
    return gx_executor_plan(session->executor, plan, error);
}

static bool has_choices(const gx_executor *executor) {
    size_t count = 0;
    const gx_step *steps = gx_executor_steps(executor, &count);
    for (size_t index = 0; index < count; index++)
        if (steps[index].choice.count > 1)
            return true;
    return false;
}

static gx_status run_defaults(search *work, gx_error *error) {
    cli_context *context = work->context;
    cli_session *session = &context->session;
    cli_progress_begin("timing the defaults");
    GX_TRY(run_trial(context, gx_tuning_round(&work->tuning, 0), error));
    size_t count = gx_model_output_count(session->model);
    work->expected = GX_NEW_ARRAY(context->arena, gx_tensor, count);
    for (size_t index = 0; index < count; index++)
        work->expected[index] = gx_tensor_clone(context->arena, &session->outputs[index]);
    const gx_plan *plan = NULL;
    GX_TRY(gx_executor_plan(session->executor, &plan, error));
    if (!has_choices(session->executor))
        return GX_OK;
    GX_TRY(time_steps(session, &plan, error));
    const gx_step *steps = gx_executor_steps(session->executor, &count);
    gx_tuning_begin(&work->tuning, context->options.run.precision, steps, count);
    work->titles = GX_NEW_ARRAY(context->arena, const char *, work->tuning.kernels.count);
    for (size_t index = 0; index < work->tuning.kernels.count; index++)
        work->titles[index] = cli_step_title(context->arena, plan,
                                             &steps[work->tuning.kernels.items[index]->first_step]);
    return GX_OK;
}

static gx_status run_round(search *work, size_t rank, gx_error *error) {
    cli_session *session = &work->context->session;
    const gx_plan *plan = NULL;
    GX_TRY(check_trial(work, gx_tuning_round(&work->tuning, rank), error));
    GX_TRY(time_steps(session, &plan, error));
    size_t count = 0;
    const gx_step *steps = gx_executor_steps(session->executor, &count);
    gx_tuning_add_round(&work->tuning, steps, count);
    return GX_OK;
}

static void drop(search *work, const char *name, const gx_error *failure) {
    gx_arena *arena = work->context->arena;
    dropped_round round = {name, gx_arena_printf(arena, "%s", failure->message)};
    GX_PUSH(arena, work->dropped, round);
}

static size_t count_winners(const gx_tuning *tuning) {
    size_t count = 0;
    for (size_t index = 0; index < tuning->kernels.count; index++)
        count += tuning->kernels.items[index]->choice.rank > 0;
    return count;
}

/* Defaults are recorded too, in the place of what an earlier search chose. */
static gx_status confirm_and_record(search *work, gx_error *error) {
    cli_session *session = &work->context->session;
    const gx_tuning *tuning = &work->tuning;
    size_t winners = count_winners(tuning);
    gx_error failure = {0};
    cli_progress_begin("timing the winners");
    if (winners > 0 && (check_trial(work, gx_tuning_winners(tuning), &failure) != GX_OK ||
                        cli_time_warm_runs(session, &work->after_ms, &failure) != GX_OK))
        drop(work, "winners", &failure);
    GX_TRY(check_trial(work, gx_tuning_round(tuning, 0), error));
    GX_TRY(cli_time_warm_runs(session, &work->before_ms, error));
    work->recorded = work->after_ms <= work->before_ms ? winners : 0;
    for (size_t index = 0; index < tuning->kernels.count; index++) {
        gx_config_choice choice = tuning->kernels.items[index]->choice;
        choice.rank = work->recorded > 0 ? choice.rank : 0;
        GX_TRY(gx_executor_record_choice(session->executor, choice, error));
    }
    return GX_OK;
}

static void report_winner(const search *work, const gx_tuned_kernel *kernel, const char *title) {
    cli_context *context = work->context;
    gx_text *json = &context->json;
    cli_json_open(json, NULL, '{');
    cli_json_text(json, "name", title);
    cli_json_count(json, "launches", kernel->launches);
    cli_json_text(json, "before", kernel->default_config);
    cli_json_text(json, "after", kernel->config);
    cli_json_real(json, "before_us", kernel->default_microseconds);
    cli_json_real(json, "after_us", kernel->microseconds);
    cli_json_close(json, '}');
    if (!context->options.is_json)
        printf("%s, %s\n  from %10.2f us  [%s]\n  to   %10.2f us  [%s]\n",
               cli_plain(context->arena, title),
               cli_counted(context->arena, kernel->launches, "launch", "launches"),
               kernel->default_microseconds, kernel->default_config, kernel->microseconds,
               kernel->config);
}

static void report_dropped(cli_context *context, const dropped_round *round) {
    cli_json_open(&context->json, NULL, '{');
    cli_json_text(&context->json, "round", round->name);
    cli_json_text(&context->json, "reason", round->reason);
    cli_json_close(&context->json, '}');
    if (!context->options.is_json)
        printf("dropped %s: %s\n", round->name, cli_plain(context->arena, round->reason));
}

static void print_outcome(const search *work) {
    const cli_context *context = work->context;
    size_t count = work->tuning.kernels.count;
    if (count == 0) {
        printf("nothing to tune: no kernel of this model has a choice of configurations on %s\n",
               gx_executor_backend(context->session.executor, 0));
        return;
    }
    printf("before: %.4f ms\n", work->before_ms);
    if (!isnan(work->after_ms))
        printf("after:  %.4f ms (%+.1f%%)\n", work->after_ms,
               100 * (work->after_ms / work->before_ms - 1));
    if (work->recorded > 0)
        printf("recorded a new configuration for %zu of %s\n", work->recorded,
               cli_counted(context->arena, count, "kernel", "kernels"));
    else
        puts("the defaults stay: nothing made the whole model faster");
}

static void report(const search *work) {
    cli_context *context = work->context;
    const gx_tuning *tuning = &work->tuning;
    gx_text *json = &context->json;
    cli_report_generated(context);
    cli_json_open(json, "winners", '[');
    for (size_t index = 0; index < tuning->kernels.count; index++)
        if (tuning->kernels.items[index]->choice.rank > 0)
            report_winner(work, tuning->kernels.items[index], work->titles[index]);
    cli_json_close(json, ']');
    cli_json_open(json, "dropped", '[');
    for (size_t index = 0; index < work->dropped.count; index++)
        report_dropped(context, &work->dropped.items[index]);
    cli_json_close(json, ']');
    cli_json_count(json, "tunable", tuning->kernels.count);
    cli_json_count(json, "recorded", work->recorded);
    cli_json_real(json, "before_ms", work->before_ms);
    cli_json_real(json, "after_ms", work->after_ms);
    if (!context->options.is_json)
        print_outcome(work);
}

gx_status cli_tune(cli_context *context, gx_error *error) {
    search work = {context, {context->arena}, .before_ms = NAN, .after_ms = NAN};
    context->options.tools.counts_work = true; /* for the types of operands */
    GX_TRY(cli_session_prepare(&context->session, error));
    GX_TRY(run_defaults(&work, error));
    for (size_t rank = 1; rank < MOST_ROUNDS && rank < work.tuning.most_candidates; rank++) {
        const char *name = gx_arena_printf(context->arena, "#%zu", rank);
        gx_error failure = {0};
        cli_progress_begin(gx_arena_printf(context->arena, "timing candidates %s", name));
        if (run_round(&work, rank, &failure) != GX_OK)
            drop(&work, name, &failure);
    }
    if (work.tuning.kernels.count > 0)
        GX_TRY(confirm_and_record(&work, error));
    cli_progress_end();
    report(&work);
    return GX_OK;
}
