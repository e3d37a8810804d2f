/* Opening a decoder, and its sequences. */
#include "core/generate/decoder.h"

#include <inttypes.h>
#include <string.h>

enum {
    USUAL_CHUNK = 512,
    CONTEXT_IF_UNKNOWN = 1 << 17,
    LONGEST_CONTEXT = 1 << 24
};
enum {
    LARGEST_BATCH = 1 << 16
};

typedef struct opening {
    gx_decoder *decoder;
    const char *path;
    gx_decoder_options options;
    gx_load_options load;
    const gx_tool_options *tools;
} opening;

static gx_status wrap(void *context, gx_error *error) {
    gx_decoder *decoder = context;
    return gx_decoder_wrap(decoder->model, &decoder->config, decoder->batch, &decoder->wrapping,
                           error);
}

static void make_room(gx_decoder *decoder, const gx_decoder_options *options) {
    gx_arena *arena = &decoder->arena;
    size_t own = (size_t)decoder->config.context;
    size_t context = own > 0 ? own : CONTEXT_IF_UNKNOWN;
    if (options->context > 0 && (options->context < own || own == 0))
        context = options->context;
    decoder->context = context < LONGEST_CONTEXT ? context : LONGEST_CONTEXT;
    decoder->chunk = options->chunk > 0 ? options->chunk : USUAL_CHUNK;
    if (decoder->chunk > decoder->context || decoder->wrapping.continues_by_one)
        decoder->chunk = decoder->context;
    decoder->sequences = GX_NEW_ARRAY(arena, gx_sequence, decoder->batch);
    for (size_t index = 0; index < decoder->batch; index++)
        decoder->sequences[index].tokens = GX_NEW_ARRAY(arena, int64_t, decoder->context);
    decoder->fed = GX_NEW_ARRAY(arena, int64_t, decoder->batch * decoder->chunk);
    decoder->gaps = GX_NEW_ARRAY(arena, int32_t, decoder->batch);
    decoder->draws = GX_NEW_ARRAY(arena, float, decoder->batch *GX_DECODER_DRAW_ROWS);
}

static gx_status open_parts(void *context, gx_error *error) {
    const opening *asked = context;
    gx_decoder *decoder = asked->decoder;
    GX_TRY(gx_decoder_config_read(&decoder->arena, asked->path, &decoder->config, error));
    const char *path = decoder->config.model_path;
    GX_TRY(gx_model_load(path, &asked->load, &decoder->model, error));
    const gx_graph *own = decoder->model->graph;
    gx_status status = gx_arena_guard(&decoder->model->arena, wrap, decoder, error);
    if (status != GX_OK)
        return gx_error_prefix(error, status, "%s", path);
    make_room(decoder, &asked->options);
    GX_TRY(gx_kv_cache_open(decoder, own, &asked->options, asked->tools->poison, error));
    GX_TRY(gx_executor_open_for_tools(decoder->model, asked->options.run, asked->tools,
                                      &decoder->executor, error));
    for (size_t index = 0; index < decoder->wrapping.caches.count; index++) {
        const gx_cache *cache = &decoder->wrapping.caches.items[index];
        GX_TRY(gx_executor_feed_back(decoder->executor, cache->present, cache->past, error));
    }
    return decoder->kv ? gx_kv_cache_connect(decoder, error) : GX_OK;
}

gx_status gx_decoder_open_for_tools(const char *path, const gx_decoder_options *options,
                                    const gx_tool_options *tools, gx_decoder **out,
                                    gx_error *error) {
    if (out)
        *out = NULL;
    if (!path || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "gx_decoder_open: `path` or `out` is NULL");
    opening asked = {.path = path, .tools = tools};
    GX_TRY(gx_options_copy(&asked.options, sizeof asked.options, options, error));
    GX_TRY(gx_load_options_read(asked.options.load, &asked.load, error));
    if (asked.options.batch > LARGEST_BATCH)
        return gx_fail(error, GX_INVALID_ARGUMENT, "a batch has at most %d sequences",
                       LARGEST_BATCH);
    gx_decoder *decoder = gx_allocate(asked.load.allocator, 1, sizeof *decoder);
    if (!decoder)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    decoder->allocator = *asked.load.allocator;
    decoder->batch = asked.options.batch > 0 ? asked.options.batch : 1;
    gx_arena_init(&decoder->arena, &decoder->allocator);
    asked.decoder = decoder;
    gx_status status = gx_arena_guard(&decoder->arena, open_parts, &asked, error);
    if (status == GX_OK)
        *out = decoder;
    else
        gx_decoder_close(decoder);
    return status;
}

gx_status gx_decoder_open(const char *path, const gx_decoder_options *options, gx_decoder **out,
                          gx_error *error) {
    return gx_decoder_open_for_tools(path, options, &(gx_tool_options){0}, out, error);
}

void gx_decoder_close(gx_decoder *decoder) {
    if (!decoder)
        return;
    gx_executor_close(decoder->executor);
    gx_kv_cache_close(decoder->kv);
    gx_model_free(decoder->model);
    gx_arena_free(&decoder->arena);
    gx_allocator allocator = decoder->allocator;
    gx_release(&allocator, decoder);
}

gx_status gx_decoder_find_model(gx_arena *arena, const char *folder, const char **out,
                                gx_error *error) {
    gx_decoder_config config;
    GX_TRY(gx_decoder_config_read(arena, folder, &config, error));
    *out = config.model_path;
    return GX_OK;
}

gx_executor *gx_decoder_executor(const gx_decoder *decoder) {
    return decoder->executor;
}

/* A pool's first state only measures the length. */
uint64_t gx_decoder_cache_bytes(const gx_decoder *decoder) {
    uint64_t bytes = 0;
    size_t first = GX_DECODER_OWN_OUTPUTS + (decoder->kv ? 1 : 0);
    for (size_t output = first; output < decoder->model->graph->output_count; output++)
        bytes += gx_executor_state_bytes(decoder->executor, output);
    return bytes;
}

bool gx_decoder_is_paged(const gx_decoder *decoder) {
    return decoder->kv != NULL;
}

static gx_status check_sequence(const gx_decoder *decoder, size_t sequence, gx_error *error) {
    if (!decoder)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the decoder cannot be NULL");
    if (sequence >= decoder->batch)
        return gx_fail(error, GX_INVALID_ARGUMENT, "there is no sequence %zu in a batch of %zu",
                       sequence, decoder->batch);
    return GX_OK;
}

/* The model finds an id beyond its table. It would take a negative one from the table's end. */
gx_status gx_decoder_append(gx_decoder *decoder, size_t sequence, const int64_t *tokens,
                            size_t count, gx_error *error) {
    GX_TRY(check_sequence(decoder, sequence, error));
    gx_sequence *own = &decoder->sequences[sequence];
    if (count > 0 && !tokens)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the tokens cannot be NULL");
    if (count > decoder->context - own->count)
        return gx_fail(error, GX_CONTEXT_FULL,
                       "%zu tokens do not fit: the context holds %zu, and sequence %zu has %zu",
                       count, decoder->context, sequence, own->count);
    for (size_t index = 0; index < count; index++)
        if (tokens[index] < 0 || tokens[index] > INT32_MAX)
            return gx_fail(error, GX_INVALID_INPUT, "%" PRId64 " is no token id", tokens[index]);
    if (count > 0)
        memmove(own->tokens + own->count, tokens, count * sizeof *tokens);
    own->count += count;
    return GX_OK;
}

gx_status gx_decoder_rewind(gx_decoder *decoder, size_t sequence, size_t length, gx_error *error) {
    GX_TRY(check_sequence(decoder, sequence, error));
    gx_sequence *own = &decoder->sequences[sequence];
    if (length > own->count)
        return gx_fail(error, GX_INVALID_ARGUMENT, "sequence %zu has only %zu tokens, not %zu",
                       sequence, own->count, length);
    own->count = length;
    own->cached = own->cached < length ? own->cached : length;
    if (decoder->kv)
        gx_kv_cache_rewind(decoder, sequence);
    return GX_OK;
}

gx_status gx_decoder_fork(gx_decoder *decoder, size_t from, size_t to, gx_error *error) {
    GX_TRY(check_sequence(decoder, from, error));
    GX_TRY(check_sequence(decoder, to, error));
    if (from == to)
        return GX_OK;
    const gx_sequence *source = &decoder->sequences[from];
    GX_TRY(gx_decoder_rewind(decoder, to, 0, error));
    GX_TRY(gx_decoder_append(decoder, to, source->tokens, source->count, error));
    if (decoder->kv)
        gx_kv_cache_adopt(decoder, to);
    return GX_OK;
}

const int64_t *gx_decoder_tokens(const gx_decoder *decoder, size_t sequence, size_t *count) {
    bool exists = check_sequence(decoder, sequence, NULL) == GX_OK;
    if (count)
        *count = exists ? decoder->sequences[sequence].count : 0;
    return exists ? decoder->sequences[sequence].tokens : NULL;
}

void gx_decoder_cancel(gx_decoder *decoder) {
    if (decoder)
        decoder->is_cancelled = true;
}
