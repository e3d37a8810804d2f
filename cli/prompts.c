#include "cli/prompts.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    USUAL_COUNT = 32
};

static gx_status parse_tokens(gx_arena *arena, const char *text, cli_tokens *out, gx_error *error) {
    for (const char *next = text;; next++) {
        next += strspn(next, " ");
        size_t length = strcspn(next, ",");
        size_t id = 0;
        if (!cli_read_count(gx_arena_printf(arena, "%.*s", (int)length, next), &id))
            return gx_fail(error, GX_INVALID_ARGUMENT,
                           "'%.*s' is no token id; give whole numbers such as 1,2,3", (int)length,
                           next);
        GX_PUSH(arena, *out, (int64_t)id);
        next += length;
        if (!*next)
            return GX_OK;
    }
}

static gx_status read_source(cli_context *context, const char *text, gx_tensor *out,
                             gx_error *error) {
    gx_arena *arena = context->arena;
    if (text[strspn(text, "0123456789, ")] == '\0') {
        cli_tokens ids = {0};
        GX_TRY(parse_tokens(arena, text, &ids, error));
        const int64_t *count =
            gx_arena_copy(arena, &(int64_t){(int64_t)ids.count}, 1, sizeof *count);
        *out = (gx_tensor){GX_I64, GX_MEMORY_HOST, 1, count, ids.items};
        return GX_OK;
    }
    const char *name = NULL;
    return cli_session_read(&context->session, text, GX_MESSAGE_TENSOR, out, &name, error);
}

gx_status cli_prompts_read(cli_context *context, cli_prompts *out, gx_error *error) {
    const cli_decoding *asked = &context->options.decoding;
    const cli_words *prompts = &asked->prompts;
    const cli_words *sources = &asked->sources;
    size_t most = prompts->count > sources->count ? prompts->count : sources->count;
    if (most == 0)
        return gx_fail(error, GX_INVALID_ARGUMENT, "gx generate needs a prompt: --tokens 1,2,3");
    out->batch = asked->batch > 0 ? asked->batch : most;
    if (out->batch < most)
        return gx_fail(error, GX_INVALID_ARGUMENT, "there are more prompts than --batch");
    out->items = GX_NEW_ARRAY(context->arena, cli_prompt, out->batch);
    for (size_t row = 0; row < out->batch; row++) {
        cli_prompt *prompt = &out->items[row];
        if (prompts->count > 0)
            GX_TRY(parse_tokens(context->arena, prompts->items[row % prompts->count],
                                &prompt->tokens, error));
        if (row < sources->count)
            GX_TRY(read_source(context, sources->items[row], &prompt->source, error));
        else if (sources->count > 0)
            prompt->source = out->items[row % sources->count].source;
    }
    return asked->forced ? parse_tokens(context->arena, asked->forced, &out->forced, error) : GX_OK;
}

gx_status cli_prompts_set(const cli_prompts *prompts, gx_decoder *decoder, gx_error *error) {
    for (size_t row = 0; row < prompts->batch; row++) {
        const cli_prompt *prompt = &prompts->items[row];
        GX_TRY(prompt->source.type == GX_NONE
                   ? gx_decoder_rewind(decoder, row, 0, error)
                   : gx_decoder_set_source(decoder, row, &prompt->source, error));
        if (gx_decoder_append(decoder, row, prompt->tokens.items, prompt->tokens.count, error))
            return GX_INVALID_INPUT;
    }
    return GX_OK;
}

static gx_status read_stops(gx_arena *arena, const cli_words *texts, gx_generation *out,
                            gx_error *error) {
    gx_token_ids *stops = GX_NEW_ARRAY(arena, gx_token_ids, texts->count);
    for (size_t index = 0; index < texts->count; index++) {
        cli_tokens ids = {0};
        GX_TRY(parse_tokens(arena, texts->items[index], &ids, error));
        stops[index] = (gx_token_ids){ids.items, ids.count};
    }
    out->stops = stops;
    out->stop_count = texts->count;
    return GX_OK;
}

static gx_status read_biases(gx_arena *arena, const cli_words *texts, gx_generation *out,
                             gx_error *error) {
    gx_token_bias *biases = GX_NEW_ARRAY(arena, gx_token_bias, texts->count);
    for (size_t index = 0; index < texts->count; index++) {
        const char *text = texts->items[index];
        const char *number = strchr(text, '=') + 1;
        char *end = NULL;
        float bias = strtof(number, &end);
        size_t id = 0;
        if (!cli_read_count(gx_arena_printf(arena, "%.*s", (int)(number - 1 - text), text), &id) ||
            end == number || *end != '\0')
            return gx_fail(error, GX_INVALID_ARGUMENT,
                           "--bias takes a token id and a number, such as 7=-2.5, not '%s'", text);
        biases[index] = (gx_token_bias){(int64_t)id, bias};
    }
    out->biases = biases;
    out->bias_count = texts->count;
    return GX_OK;
}

gx_status cli_generation_read(cli_context *context, gx_generation *out, gx_error *error) {
    const cli_options *options = &context->options;
    const char *listed = options->decoding.suppressed;
    cli_tokens suppressed = {0};
    if (listed && *listed)
        GX_TRY(parse_tokens(context->arena, listed, &suppressed, error));
    *out = options->decoding.generation;
    out->size = sizeof *out;
    out->seed = options->seed;
    out->suppressed = (gx_token_ids){suppressed.items, suppressed.count};
    out->wants_logits |= options->command == CLI_GENERATE && options->output_folder;
    GX_TRY(read_stops(context->arena, &options->decoding.stops, out, error));
    return read_biases(context->arena, &options->decoding.biases, out, error);
}

gx_status cli_generation_fill(const gx_decoder *decoder, gx_generation *out, gx_error *error) {
    GX_TRY(gx_decoder_fill_generation(decoder, out, error));
    if (out->max_tokens == 0)
        out->max_tokens = USUAL_COUNT;
    return GX_OK;
}
