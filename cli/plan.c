/* gx plan */
#include "cli/profile.h"
#include "cli/progress.h"

#include <stdio.h>
#include <string.h>

static void print_nodes(gx_arena *arena, const gx_plan *plan) {
    size_t folded = 0;
    puts("nodes:");
    for (size_t index = 0; index < plan->node_count; index++) {
        const gx_placement *node = plan->nodes[index];
        if (strcmp(node->backend, "folded") == 0) {
            folded++;
            continue;
        }
        printf("  %-8s %-20s %s\n", node->backend, cli_plain(arena, node->op),
               cli_plain(arena, node->name));
        for (size_t asked = 0; asked < node->decline_count; asked++)
            printf("           %s declined: %s\n", node->declines[asked].backend,
                   cli_plain(arena, node->declines[asked].reason));
    }
    if (folded > 0)
        printf("  %-8s %s: constants, arithmetic on sizes, and what is unused\n", "folded",
               cli_counted(arena, folded, "node", "nodes"));
}

static void print_steps(gx_arena *arena, const gx_plan *plan, const gx_step *steps, size_t count) {
    for (size_t index = 0; index < count; index++) {
        const gx_step *step = &steps[index];
        if (index == 0 || step->stage != steps[index - 1].stage ||
            strcmp(step->backend, steps[index - 1].backend) != 0)
            printf("stage %zu on %s, %s:\n", step->stage, step->backend,
                   step->is_captured ? "captured" : "not captured");
        if (step->microseconds)
            printf("%9.2f us", *step->microseconds);
        printf("  %-10s", step->kind);
        for (size_t member = 0; member < step->node_count; member++)
            printf("%s%s", member > 0 ? " + " : " ",
                   cli_plain(arena, plan->nodes[step->nodes[member]]->op));
        if (step->node_count > 0)
            printf(" -> %s",
                   cli_plain(arena, plan->nodes[step->nodes[step->node_count - 1]]->name));
        if (step->config)
            printf("  [%s]", step->config);
        putchar('\n');
    }
}

void cli_json_step_members(const cli_context *context, gx_text *json, const gx_plan *plan,
                           const gx_step *step) {
    cli_json_count(json, "stage", step->stage);
    cli_json_text(json, "backend", step->backend);
    cli_json_text(json, "kind", step->kind);
    if (step->config)
        cli_json_text(json, "config", step->config);
    cli_json_bool(json, "captured", step->is_captured);
    cli_json_work(context, json, step);
    cli_json_open(json, "nodes", '[');
    for (size_t member = 0; member < step->node_count; member++)
        cli_json_text(json, NULL, plan->nodes[step->nodes[member]]->name);
    cli_json_close(json, ']');
}

static void add_steps(cli_context *context, const gx_plan *plan, const gx_step *steps,
                      size_t count) {
    gx_text *json = &context->json;
    cli_json_open(json, "steps", '[');
    for (size_t index = 0; index < count; index++) {
        cli_json_open(json, NULL, '{');
        cli_json_step_members(context, json, plan, &steps[index]);
        cli_json_close(json, '}');
    }
    cli_json_close(json, ']');
}

void cli_report_steps(cli_context *context, const gx_plan *plan) {
    size_t count = 0;
    const gx_step *steps = gx_executor_steps(context->session.executor, &count);
    if (context->options.is_json)
        add_steps(context, plan, steps, count);
    else
        print_steps(context->arena, plan, steps, count);
}

static void add_plan(gx_text *json, const gx_plan *plan, gx_statistics statistics) {
    cli_json_nodes(json, plan);
    cli_json_count(json, "launches", plan->launches);
    cli_json_count(json, "stages", plan->stages);
    cli_json_count(json, "captured_stages", plan->captured_stages);
    cli_json_count(json, "weight_bytes", plan->weight_bytes);
    cli_json_count(json, "working_bytes", plan->working_bytes);
    cli_json_count(json, "kernels_compiled", statistics.kernels_compiled);
    cli_json_count(json, "kernels_loaded", statistics.kernels_loaded);
}

static const char *amount(gx_arena *arena, uint64_t bytes) {
    if (bytes < 1000000)
        return gx_arena_printf(arena, "%.1f kB", (double)bytes / 1e3);
    return gx_arena_printf(arena, "%.1f MB", (double)bytes / 1e6);
}

/* A model that can be planned but not run, as on generated inputs, still gets its page. */
static gx_status draw_plan(cli_context *context, const gx_plan **plan, gx_error *error) {
    gx_error failure = {0};
    bool is_timed = cli_profile(context, &failure) == GX_OK;
    if (is_timed) {
        cli_find_peaks(context);
        GX_TRY(gx_executor_plan(context->session.executor, plan, error));
    } else if (!context->options.tools.target) {
        (void)fprintf(stderr, "gx: the page has no times, as the run failed: %s\n",
                      cli_plain(context->arena, failure.message));
    }
    return cli_write_page(context, *plan, is_timed ? NULL : failure.message, error);
}

gx_status cli_plan(cli_context *context, gx_error *error) {
    cli_session *session = &context->session;
    gx_arena *arena = context->arena;
    const gx_plan *plan = NULL;
    GX_TRY(cli_session_prepare(session, error));
    GX_TRY(cli_session_open(session, error));
    GX_TRY(cli_session_bind(session, error));
    cli_progress_begin("planning and compiling");
    GX_TRY(gx_executor_plan(session->executor, &plan, error));
    cli_progress_end();
    if (context->options.page_file)
        GX_TRY(draw_plan(context, &plan, error));
    cli_report_generated(context);
    if (context->options.is_json) {
        add_plan(&context->json, plan, gx_executor_statistics(session->executor));
        cli_report_steps(context, plan);
        cli_report_placement(context, plan);
        return GX_OK;
    }
    print_nodes(arena, plan);
    cli_report_steps(context, plan);
    cli_report_placement(context, plan);
    printf("plan: %s in %s, %zu captured; %s\n",
           cli_counted(arena, plan->launches, "launch", "launches"),
           cli_counted(arena, plan->stages, "stage", "stages"), plan->captured_stages,
           cli_counted(arena, plan->fallback_count, "node falls back", "nodes fall back"));
    printf("memory: %s of weights on devices, %s to work in\n", amount(arena, plan->weight_bytes),
           amount(arena, plan->working_bytes));
    return GX_OK;
}
