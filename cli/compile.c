/* gx compile */
#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/prompts.h"

#include <stdio.h>
#include <string.h>

/* NAME=N, NAME=LOW:HIGH or NAME=LOW:HIGH:STEP. */
static gx_status read_range(gx_arena *arena, const char *pair, gx_size_range *out,
                            gx_error *error) {
    const char *next = strrchr(pair, '=');
    *out = (gx_size_range){gx_arena_printf(arena, "%.*s", (int)(next - pair), pair)};
    size_t numbers[3] = {0, 0, 1};
    size_t count = 0;
    bool is_read = true;
    for (; is_read && *next && count < GX_COUNT(numbers); count++) {
        size_t length = strcspn(++next, ":");
        is_read =
            cli_read_count(gx_arena_printf(arena, "%.*s", (int)length, next), &numbers[count]);
        next += length;
    }
    if (!is_read || *next || numbers[2] == 0)
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "--dim takes NAME=N, NAME=LOW:HIGH or NAME=LOW:HIGH:STEP, not '%s'", pair);
    out->low = (int64_t)numbers[0];
    out->high = (int64_t)numbers[count > 1];
    out->step = (int64_t)numbers[2];
    return GX_OK;
}

static const char *choose_path(const cli_context *context) {
    const char *model = context->options.paths.items[0];
    size_t length = strlen(model);
    while (length > 1 && model[length - 1] == '/')
        length--;
    return context->options.output_folder
               ? context->options.output_folder
               : gx_arena_printf(context->arena, "%.*s.kernels", (int)length, model);
}

static gx_status compile_decoder(cli_context *context, const gx_compile_options *asked,
                                 const char *path, gx_compilation *out, gx_error *error) {
    const cli_options *options = &context->options;
    gx_load_options load = cli_load_options(options);
    gx_decoder_options wanted = options->decoding.decoder;
    wanted.size = sizeof wanted;
    wanted.load = &load;
    wanted.run = &options->run;
    wanted.batch = options->decoding.batch;
    gx_generation generation;
    GX_TRY(cli_generation_read(context, &generation, error));
    cli_progress_begin("compiling");
    return gx_decoder_compile(options->paths.items[0], &wanted, &generation, asked, path, out,
                              error);
}

static gx_status compile_model(cli_context *context, gx_compile_options *asked, const char *path,
                               gx_compilation *out, gx_error *error) {
    cli_words *wanted = &context->options.wanted;
    GX_TRY(cli_session_read_inputs(&context->session, error));
    asked->inputs = context->session.inputs;
    if (wanted->count > 0)
        GX_PUSH(context->arena, *wanted, NULL);
    asked->outputs = wanted->items;
    cli_progress_begin("compiling");
    return gx_model_compile(context->session.model, &context->options.run, asked, path, out, error);
}

static void report(cli_context *context, const char *path, const gx_compilation *made) {
    gx_arena *arena = context->arena;
    cli_json_text(&context->json, "file", path);
    cli_json_count(&context->json, "plans", made->plans);
    cli_json_count(&context->json, "kernels", made->kernels);
    cli_json_count(&context->json, "bytes", made->bytes);
    cli_json_bool(&context->json, "depends_on_data", made->depends_on_data);
    if (!context->options.is_json)
        printf("%s: %s for %s, %.1f MB\n", cli_plain(arena, path),
               cli_counted(arena, made->kernels, "kernel", "kernels"),
               cli_counted(arena, made->plans, "plan", "plans"), (double)made->bytes / 1e6);
    if (made->depends_on_data)
        (void)fprintf(stderr,
                      "gx: this model's sizes, loops or branches depend on data, so other data may "
                      "need more kernels; add those of real inputs with -i and --kernels\n");
}

gx_status cli_compile(cli_context *context, gx_error *error) {
    const cli_options *options = &context->options;
    gx_size_range *ranges = GX_NEW_ARRAY(context->arena, gx_size_range, options->dims.count);
    for (size_t index = 0; index < options->dims.count; index++)
        GX_TRY(read_range(context->arena, options->dims.items[index], &ranges[index], error));
    gx_compile_options asked = {sizeof asked, options->tools.target, ranges, options->dims.count};
    const char *path = choose_path(context);
    gx_compilation made;
    GX_TRY(options->is_decoder ? compile_decoder(context, &asked, path, &made, error)
                               : compile_model(context, &asked, path, &made, error));
    cli_progress_end();
    report(context, path, &made);
    return GX_OK;
}
