/* gx check */
#include "cli/commands.h"
#include "cli/progress.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

typedef struct verdict {
    cli_context *context;
    gx_check *check;
} verdict;

/* JSON has no infinity, and scripts compare this number. */
static void add_error(gx_text *json, const char *key, double error) {
    cli_json_real(json, key, fmin(error, DBL_MAX));
}

static void add_finding(gx_text *json, const char *key, const gx_finding *finding) {
    if (!finding) {
        cli_json_text(json, key, NULL);
        return;
    }
    cli_json_open(json, key, '{');
    cli_json_text(json, "name", finding->name);
    cli_json_text(json, "op", finding->op);
    add_error(json, "error", finding->error);
    cli_json_text(json, "backend", finding->backend);
    cli_json_text(json, "reason", finding->reason);
    cli_json_open(json, "fused_with", '[');
    for (size_t index = 0; index < finding->fused_count; index++)
        cli_json_text(json, NULL, finding->fused[index]);
    cli_json_close(json, ']');
    cli_json_close(json, '}');
}

static void add_check(cli_context *context, const gx_check *check) {
    gx_text *json = &context->json;
    cli_json_bool(json, "ok", !check->first_divergence);
    add_finding(json, "first_divergence", check->first_divergence);
    add_finding(json, "first_non_finite", check->first_non_finite);
    cli_json_count(json, "values_compared", check->values_compared);
    cli_json_count(json, "values_random", check->values_random);
    add_error(json, "worst_error", check->worst_error);
    add_error(json, "output_error", check->output_error);
    cli_json_text(json, "test_folder", check->wrote_test ? context->options.output_folder : NULL);
}

static void print_finding(gx_arena *arena, const char *title, const gx_finding *finding) {
    printf("%s: node '%s' (%s) on %s\n  %s\n", title, cli_plain(arena, finding->name),
           cli_plain(arena, finding->op), finding->backend, cli_plain(arena, finding->reason));
    for (size_t index = 0; index < finding->fused_count; index++)
        printf("%s'%s'", index == 0 ? "  computed together with " : ", ",
               cli_plain(arena, finding->fused[index]));
    if (finding->fused_count > 0)
        putchar('\n');
}

static void print_check(const cli_context *context, const gx_check *check) {
    const gx_finding *wrong = check->first_divergence;
    const gx_finding *non_finite = check->first_non_finite;
    printf("kernels: %s compared with the oracle; the worst error that rounding explains is %.2g\n",
           cli_counted(context->arena, check->values_compared, "value", "values"),
           check->worst_error);
    if (check->values_random > 0)
        printf("random: %s could not be compared, and the outputs may differ\n",
               cli_counted(context->arena, check->values_random, "value", "values"));
    printf("outputs: relative L2 error %.2g against the oracle alone\n", check->output_error);
    if (non_finite && (!wrong || strcmp(wrong->reason, non_finite->reason) != 0))
        print_finding(context->arena,
                      wrong ? "first NaN or infinity" : "note, as it reaches no output",
                      non_finite);
    if (wrong)
        print_finding(context->arena, "FAILED", wrong);
    else
        puts("ok");
    if (check->wrote_test)
        printf("the reproducer is now a test in %s, which gx test runs\n",
               context->options.output_folder);
}

static gx_status report(void *argument, gx_error *error) {
    (void)error;
    const verdict *result = argument;
    cli_report_generated(result->context);
    if (result->context->options.is_json)
        add_check(result->context, result->check);
    else
        print_check(result->context, result->check);
    return GX_OK;
}

gx_status cli_check(cli_context *context, gx_error *error) {
    const cli_options *options = &context->options;
    cli_session *session = &context->session;
    verdict result = {context, NULL};
    GX_TRY(cli_session_prepare(session, error));
    GX_TRY(cli_session_bind(session, error));
    cli_progress_begin("checking");
    GX_TRY(gx_model_check_for_tools(session->model, &options->run, &options->tools, session->inputs,
                                    options->output_folder, &result.check, error));
    cli_progress_end();
    context->has_failed = result.check->first_divergence != NULL;
    gx_status status = gx_arena_guard(context->arena, report, &result, error);
    gx_check_free(result.check);
    return status;
}
