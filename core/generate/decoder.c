/* Opening a decoder, and its sequences. */
#include "core/generate/decoder.h"

#include "base/checked.h"

#include <inttypes.h>
#include <string.h>

enum {
    LEAST_CHUNK = 512, /* these three bound the default */
    MOST_CHUNK = 4096,
    MOST_SCHEDULED_CHUNK = 2048,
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
    bool is_scheduled;
} opening;

static gx_status wrap(void *context, gx_error *error) {
    const opening *asked = context;
    gx_decoder *decoder = asked->decoder;
    return gx_decoder_wrap(decoder->model, &decoder->companions, &decoder->config,
                           asked->options.batch, asked->options.context, asked->is_scheduled,
                           &decoder->wrapped, error);
}

static size_t choose_context(size_t own, size_t asked) {
    size_t context = own > 0 ? own : CONTEXT_IF_UNKNOWN;
    if (asked > 0 && (asked < own || own == 0))
        context = asked;
    return gx_size_min(context, LONGEST_CONTEXT);
}

/* A `max_length` that only repeats the context leaves it to that to say when it is full. */
static void choose_settings(gx_decoder_config *config, const gx_decoder_options *options) {
    if (options->ignores_settings)
        config->settings = (gx_settings){0};
    if (config->settings.generation.max_length >= options->context)
        config->settings.generation.max_length = 0;
}

static gx_status load_models(const opening *asked, gx_error *error) {
    gx_decoder *decoder = asked->decoder;
    const gx_decoder_config *config = &decoder->config;
    gx_companions *companions = &decoder->companions;
    GX_TRY(gx_model_load(config->model_path, &asked->load, &decoder->model, error));
    const gx_graph *own = decoder->model->graph;
    if (config->encoder_path && gx_encoder_is_read(own, config))
        GX_TRY(
            gx_model_load(config->encoder_path, &asked->load, &companions->encoder.model, error));
    if (!config->embedder_path || gx_find_port(own->input_ports, own->input_count,
                                               config->embeddings_name) == own->input_count)
        return GX_OK;
    return gx_model_load(config->embedder_path, &asked->load, &companions->embeddings.embedder,
                         error);
}

/* A run of the prompts should have the rows that the device's matmuls want. */
static size_t usual_chunk(const gx_decoder *decoder) {
    const gx_kv_cache *kv = decoder->kv;
    size_t rows = gx_executor_ample_rows(decoder->executor);
    rows /= kv->operations->is_paged ? 1 : kv->batch;
    rows = gx_size_min(rows, decoder->wrapped.is_scheduled ? MOST_SCHEDULED_CHUNK : MOST_CHUNK);
    return gx_size_min(rows > LEAST_CHUNK ? rows : LEAST_CHUNK, kv->context);
}

static gx_status open_parts(void *context, gx_error *error) {
    opening *asked = context;
    gx_decoder *decoder = asked->decoder;
    gx_decoder_options *options = &asked->options;
    GX_TRY(gx_decoder_config_read(&decoder->arena, asked->path, &decoder->config, error));
    options->batch = options->batch > 0 ? options->batch : 1;
    options->context = choose_context((size_t)decoder->config.context, options->context);
    choose_settings(&decoder->config, options);
    GX_TRY(load_models(asked, error));
    gx_status status = gx_arena_guard(&decoder->model->arena, wrap, asked, error);
    if (status != GX_OK)
        return gx_error_prefix(error, status, "%s", decoder->config.model_path);

    bool chooses_chunk = options->chunk == 0 && !decoder->wrapped.continues_by_one;
    options->chunk = options->chunk > 0 ? options->chunk : MOST_CHUNK;
    if (options->chunk > options->context || decoder->wrapped.continues_by_one)
        options->chunk = options->context;
    GX_TRY(gx_kv_cache_open(&decoder->arena, &decoder->wrapped, options, asked->tools->poison,
                            &decoder->kv, error));
    GX_TRY(gx_executor_open_for_tools(decoder->model, options->run, asked->tools,
                                      &decoder->executor, error));
    gx_executor_keep_ones(decoder->executor);
    if (chooses_chunk)
        decoder->kv->chunk = usual_chunk(decoder);
    size_t most_fed = decoder->kv->operations->is_paged ? options->batch + decoder->kv->chunk
                                                        : options->batch * decoder->kv->chunk;
    decoder->fed = GX_NEW_ARRAY(&decoder->arena, int64_t, most_fed);
    GX_TRY(gx_kv_cache_connect(decoder->kv, decoder->executor, error));
    GX_TRY(gx_encoder_connect(&decoder->companions.encoder, decoder->kv, error));
    return gx_sampler_open(&decoder->sampler, decoder->kv, error);
}

static gx_status open_decoder(opening asked, const gx_decoder_options *options, gx_decoder **out,
                              gx_error *error) {
    static const gx_options usual = {sizeof usual};
    if (out)
        *out = NULL;
    if (!asked.path || !out)
        return gx_fail(error, GX_INVALID_ARGUMENT, "gx_decoder_open: `path` or `out` is NULL");
    GX_TRY(gx_options_copy(&asked.options, sizeof asked.options, options, error));
    GX_TRY(gx_load_options_read(asked.options.load, &asked.load, error));
    const gx_options *run = asked.options.run ? asked.options.run : &usual;
    asked.load.run = asked.tools->target ? NULL : run;
    if (asked.options.batch > LARGEST_BATCH)
        return gx_fail(error, GX_INVALID_ARGUMENT, "a batch has at most %d sequences",
                       LARGEST_BATCH);
    gx_decoder *decoder = gx_allocate(asked.load.allocator, 1, sizeof *decoder);
    if (!decoder)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    decoder->allocator = *asked.load.allocator;
    gx_arena_init(&decoder->arena, &decoder->allocator);
    gx_arena_init(&decoder->companions.encoder.arena, &decoder->allocator);
    gx_arena_init(&decoder->companions.embeddings.arena, &decoder->allocator);
    asked.decoder = decoder;
    gx_status status = gx_arena_guard(&decoder->arena, open_parts, &asked, error);
    if (status == GX_OK)
        *out = decoder;
    else
        gx_decoder_close(decoder);
    return status;
}

gx_status gx_decoder_open_for_tools(const char *path, const gx_decoder_options *options,
                                    const gx_tool_options *tools, gx_decoder **out,
                                    gx_error *error) {
    return open_decoder((opening){.path = path, .tools = tools}, options, out, error);
}

gx_status gx_decoder_open_for_scheduler(const char *path, const gx_decoder_options *options,
                                        const gx_tool_options *tools, gx_decoder **out,
                                        gx_error *error) {
    opening asked = {.path = path, .tools = tools, .is_scheduled = true};
    return open_decoder(asked, options, out, error);
}

gx_status gx_decoder_open(const char *path, const gx_decoder_options *options, gx_decoder **out,
                          gx_error *error) {
    return gx_decoder_open_for_tools(path, options, &(gx_tool_options){0}, out, error);
}

void gx_decoder_close(gx_decoder *decoder) {
    if (!decoder)
        return;
    gx_executor_close(decoder->executor);
    gx_sampler_close(&decoder->sampler);
    gx_kv_cache_close(decoder->kv);
    gx_model_free(decoder->model);
    gx_encoder_close(&decoder->companions.encoder, decoder->kv);
    gx_embeddings_close(&decoder->companions.embeddings);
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

uint64_t gx_decoder_cache_bytes(const gx_decoder *decoder) {
    uint64_t bytes = 0;
    for (size_t output = GX_SAMPLING_OUTPUTS; output < decoder->model->graph->output_count;
         output++)
        if (output < decoder->wrapped.first_cache || output >= decoder->kv->first_store)
            bytes += gx_executor_state_bytes(decoder->executor, output);
    return bytes;
}

bool gx_decoder_is_paged(const gx_decoder *decoder) {
    return decoder->kv->operations->is_paged;
}

static gx_status check_sequence(const gx_decoder *decoder, size_t sequence, gx_error *error) {
    if (!decoder)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the decoder cannot be NULL");
    if (sequence >= decoder->kv->batch)
        return gx_fail(error, GX_INVALID_ARGUMENT, "there is no sequence %zu in a batch of %zu",
                       sequence, decoder->kv->batch);
    return GX_OK;
}

/* The model finds an id beyond its table. It would take a negative one from the table's end. */
gx_status gx_tokens_check(const int64_t *tokens, size_t count, gx_error *error) {
    for (size_t index = 0; index < count; index++)
        if (tokens[index] < 0 || tokens[index] > INT32_MAX)
            return gx_fail(error, GX_INVALID_INPUT, "%" PRId64 " is no token id", tokens[index]);
    return GX_OK;
}

/* NULL `tokens` are zeros. */
static gx_status append(gx_decoder *decoder, size_t sequence, const int64_t *tokens, size_t count,
                        gx_error *error) {
    gx_sequence *own = &decoder->kv->sequences[sequence];
    if (count > decoder->kv->context - own->count)
        return gx_fail(error, GX_CONTEXT_FULL,
                       "%zu tokens do not fit: the context holds %zu, and sequence %zu has %zu",
                       count, decoder->kv->context, sequence, own->count);
    GX_TRY(gx_tokens_check(tokens, tokens ? count : 0, error));
    if (tokens)
        memmove(own->tokens + own->count, tokens, count * sizeof *tokens);
    else
        memset(own->tokens + own->count, 0, count * sizeof *tokens);
    own->count += count;
    return GX_OK;
}

gx_status gx_decoder_append(gx_decoder *decoder, size_t sequence, const int64_t *tokens,
                            size_t count, gx_error *error) {
    GX_TRY(check_sequence(decoder, sequence, error));
    if (count > 0 && !tokens)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the tokens cannot be NULL");
    return append(decoder, sequence, tokens, count, error);
}

gx_status gx_decoder_append_embeddings(gx_decoder *decoder, size_t sequence, const int64_t *tokens,
                                       const gx_tensor *embeddings, const gx_tensor *positions,
                                       gx_error *error) {
    GX_TRY(check_sequence(decoder, sequence, error));
    gx_sequence *own = &decoder->kv->sequences[sequence];
    gx_piece *piece = NULL;
    GX_TRY(gx_embeddings_make_piece(&decoder->companions.embeddings, decoder->kv, sequence,
                                    embeddings, positions, &piece, error));
    piece->earlier = own->pieces;
    own->pieces = piece;
    gx_status status = append(decoder, sequence, tokens, piece->count, error);
    gx_pieces_cut(&decoder->wrapped, &own->pieces, own->count); /* unless they were appended */
    return status;
}

const gx_port *gx_decoder_source(const gx_decoder *decoder) {
    return decoder && decoder->wrapped.has_encoder ? &decoder->companions.encoder.source : NULL;
}

gx_status gx_decoder_set_source(gx_decoder *decoder, size_t sequence, const gx_tensor *source,
                                gx_error *error) {
    GX_TRY(check_sequence(decoder, sequence, error));
    if (!decoder->wrapped.has_encoder)
        return gx_fail(error, GX_UNSUPPORTED, "the model has no encoder to read a source");
    GX_TRY(
        gx_encoder_set_source(&decoder->companions.encoder, decoder->kv, sequence, source, error));
    gx_kv_cache_rewind(decoder->kv, sequence, 0);
    return GX_OK;
}

gx_status gx_decoder_rewind(gx_decoder *decoder, size_t sequence, size_t length, gx_error *error) {
    GX_TRY(check_sequence(decoder, sequence, error));
    const gx_sequence *own = &decoder->kv->sequences[sequence];
    if (length > own->count)
        return gx_fail(error, GX_INVALID_ARGUMENT, "sequence %zu has only %zu tokens, not %zu",
                       sequence, own->count, length);
    gx_kv_cache_rewind(decoder->kv, sequence, length);
    return GX_OK;
}

gx_status gx_decoder_fork(gx_decoder *decoder, size_t from, size_t to, gx_error *error) {
    GX_TRY(check_sequence(decoder, from, error));
    GX_TRY(check_sequence(decoder, to, error));
    if (from == to)
        return GX_OK;
    if (decoder->wrapped.has_encoder) {
        const gx_tensor *source = &decoder->companions.encoder.sources[from];
        if (source->type == GX_NONE)
            return gx_fail(error, GX_INVALID_INPUT, "sequence %zu has no source to copy", from);
        GX_TRY(gx_decoder_set_source(decoder, to, source, error));
    }
    return gx_kv_cache_fork(decoder->kv, from, to, error);
}

const int64_t *gx_decoder_tokens(const gx_decoder *decoder, size_t sequence, size_t *count) {
    bool exists = check_sequence(decoder, sequence, NULL) == GX_OK;
    if (count)
        *count = exists ? decoder->kv->sequences[sequence].count : 0;
    return exists ? decoder->kv->sequences[sequence].tokens : NULL;
}

gx_status gx_decoder_fill_generation(const gx_decoder *decoder, gx_generation *generation,
                                     gx_error *error) {
    if (!decoder || !generation)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the decoder and the generation cannot be NULL");
    if (generation->size < sizeof *generation)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the struct's `size` is not set to its sizeof");
    return gx_settings_fill(&decoder->config.settings, generation, error);
}

void gx_decoder_cancel(gx_decoder *decoder) {
    if (decoder)
        decoder->is_cancelled = true;
}
