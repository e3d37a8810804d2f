#include "cli/commands.h"
#include "cli/progress.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    EXIT_FAILED = 1,
    EXIT_REFUSED = 2
};

typedef struct invocation {
    int count;
    char **words;
    cli_context context;
} invocation;

static gx_status run_command(cli_context *context, gx_error *error) {
    switch (context->options.command) {
    case CLI_EXEC:
        return cli_exec(context, error);
    case CLI_PLAN:
        return cli_plan(context, error);
    case CLI_CHECK:
        return cli_check(context, error);
    case CLI_BENCH:
        return cli_bench(context, error);
    case CLI_TUNE:
        return cli_tune(context, error);
    case CLI_TEST:
        return cli_test(context, error);
    case CLI_GENERATE:
        return cli_generate(context, error);
    case CLI_QUANTIZE:
        return cli_quantize(context, error);
    case CLI_COMPILE:
        return cli_compile(context, error);
    case CLI_DEVICES:
        return cli_devices(context, error);
    case CLI_HELP:
        context->options.is_json = false;
        cli_print_help();
        break;
    case CLI_VERSION:
        cli_json_text(&context->json, "version", gx_version());
        if (!context->options.is_json)
            printf("gx %s\n", gx_version());
        break;
    }
    return GX_OK;
}

static void print_json(cli_context *context) {
    cli_json_close(&context->json, '}');
    if (context->options.is_json)
        puts(context->json.bytes);
}

static gx_status run(void *argument, gx_error *error) {
    invocation *call = argument;
    cli_context *context = &call->context;
    GX_TRY(cli_options_parse(context->arena, call->count, call->words, &context->options, error));
    cli_json_open(&context->json, NULL, '{');
    GX_TRY(run_command(context, error));
    print_json(context);
    if (fflush(stdout) != 0 || ferror(stdout))
        return gx_fail(error, GX_IO_ERROR, "cannot write to standard output");
    return GX_OK;
}

static gx_status report_failure(void *argument, gx_error *failure) {
    cli_context *context = argument;
    (void)fprintf(stderr, "gx: %s\n", cli_plain(context->arena, failure->message));
    context->json = (gx_text){.arena = context->arena};
    cli_json_open(&context->json, NULL, '{');
    cli_json_bool(&context->json, "ok", false);
    cli_json_text(&context->json, "error", failure->message);
    print_json(context);
    return GX_OK;
}

static bool is_refusal(gx_status status) {
    return status == GX_INVALID_ARGUMENT || status == GX_INVALID_MODEL ||
           status == GX_INVALID_INPUT || status == GX_UNSUPPORTED || status == GX_UNAVAILABLE;
}

/* With no desktop session, Mesa's Vulkan layer for choosing a GPU prints an error as it looks for
 * one. The library cannot turn it off: with threads, changing the environment is not safe. */
static void quieten_vulkan(void) {
    if (!getenv("XDG_RUNTIME_DIR") && !getenv("MESA_VK_DEVICE_SELECT") && !getenv("DRI_PRIME"))
        setenv("NODEVICE_SELECT", "1", 0);
}

int main(int count, char **words) {
    quieten_vulkan();
    gx_arena arena;
    gx_arena_init(&arena, cli_allocator());
    invocation call = {count, words, {.arena = &arena, .json.arena = &arena}};
    cli_context *context = &call.context;
    context->session = (cli_session){.options = &context->options, .arena = &arena};
    gx_error error = {0};
    gx_status status = gx_arena_guard(&arena, run, &call, &error);
    cli_progress_end();
    cli_session_close(&context->session);
    if (status != GX_OK) {
        gx_arena_free(&arena); /* the failure may be that memory ran out */
        gx_arena_guard(&arena, report_failure, context, &error);
    }
    gx_arena_free(&arena);
    if (is_refusal(status))
        return EXIT_REFUSED;
    return status != GX_OK || context->has_failed ? EXIT_FAILED : 0;
}
