/* Compiling a decoder ahead of time: every chunk and step that its context allows. */
#include "core/compile.h"

#include "base/checked.h"
#include "core/generate/compile.h"
#include "core/generate/kv/sizes.h"

#include <stdio.h>
#include <string.h>

/* The places of the sizes. Those of the cache follow the source's. */
enum {
    NEW_TOKENS,
    CACHED_TOKENS,
    SPARE_ROOM,       /* of the states that grow in place */
    GIVES_EMBEDDINGS, /* 0 or 1, like the next */
    HAS_LATE_RESULTS, /* on an empty cache, as after a rewind */
    SOURCE_SIZES
};

typedef enum run_kind {
    ENCODING,
    PREFILL,
    STEP
} run_kind;

typedef struct compiling {
    gx_compile_job job;
    const char *model_path;
    gx_decoder_options options;
    gx_generation asked;
    gx_decoder *decoder;
    gx_size_range ranges[GX_MAX_RANGES];
    size_t range_count;
    size_t first_of_cache;
    run_kind kind;
} compiling;

/* ---- The ranges ---- */

/* The range of an open axis of the source is "source:AXIS", or just "source". */
static gx_status list_source_ranges(compiling *work, gx_error *error) {
    const gx_compile_options *asked = &work->job.asked;
    const gx_port *source = gx_decoder_source(work->decoder);
    bool is_used[GX_MAX_RANGES] = {0};
    for (size_t axis = 0; source && axis < source->rank; axis++) {
        gx_size_range *range = &work->ranges[work->range_count++];
        *range = (gx_size_range){NULL, source->shape[axis], source->shape[axis], 1};
        char name[32];
        (void)snprintf(name, sizeof name, "source:%zu", axis);
        for (size_t index = 0; range->low < 0 && index < asked->range_count; index++) {
            const gx_size_range *given = &asked->ranges[index];
            if (is_used[index] ||
                (strcmp(given->name, name) != 0 && strcmp(given->name, "source") != 0))
                continue;
            *range = (gx_size_range){given->name, given->low, given->high, gx_max(given->step, 1)};
            is_used[index] = true;
        }
        if (range->low < 1)
            return gx_fail(error, GX_INVALID_ARGUMENT,
                           "the encoder's source has the open size '%s': give it a range from 1 on",
                           name);
    }
    for (size_t index = 0; index < asked->range_count; index++)
        if (!is_used[index])
            return gx_fail(error, GX_INVALID_ARGUMENT,
                           "a decoder has no open size '%.300s': its batch, context and chunk "
                           "bound all but an encoder's source",
                           asked->ranges[index].name);
    return GX_OK;
}

static gx_status list_ranges(compiling *work, gx_error *error) {
    const gx_kv_cache *kv = work->decoder->kv;
    const gx_embeddings *embeddings = &work->decoder->companions.embeddings;
    gx_size_range *ranges = work->ranges;
    ranges[SPARE_ROOM] = (gx_size_range){NULL, 0, (int64_t)kv->context, 1};
    ranges[GIVES_EMBEDDINGS] = (gx_size_range){NULL, embeddings->width > 0 && !embeddings->embedder,
                                               embeddings->width > 0, 1};
    ranges[HAS_LATE_RESULTS] = (gx_size_range){NULL, 0, kv->model->has_encoder, 1};
    work->range_count = SOURCE_SIZES;
    GX_TRY(list_source_ranges(work, error));
    work->first_of_cache = work->range_count;
    work->range_count +=
        gx_kv_list_ranges(kv, ranges + work->range_count, GX_MAX_RANGES - work->range_count);
    if (work->range_count > GX_MAX_RANGES)
        return gx_fail(error, GX_UNSUPPORTED, "its cache has too many kinds of pages");
    return GX_OK;
}

static bool is_possible(void *context, const int64_t *sizes) {
    const compiling *work = context;
    const gx_kv_cache *kv = work->decoder->kv;
    return sizes[CACHED_TOKENS] + sizes[NEW_TOKENS] <= (int64_t)kv->context &&
           gx_kv_sizes_are_possible(kv, sizes + work->first_of_cache);
}

/* ---- Binding inputs of these sizes ---- */

static gx_status bind_source(const compiling *work, const int64_t *sizes, gx_error *error) {
    const gx_decoder *decoder = work->decoder;
    const gx_encoder *encoder = &decoder->companions.encoder;
    gx_executor *executor = decoder->executor;
    int64_t shape[GX_MAX_RANK + 1] = {(int64_t)decoder->kv->batch};
    memcpy(shape + 1, sizes + SOURCE_SIZES, encoder->source.rank * sizeof *shape);
    GX_TRY(gx_executor_set_zeros(executor, encoder->source.name, encoder->source.type,
                                 encoder->source.rank + 1, shape, error));
    GX_TRY(gx_executor_set_zeros(executor, GX_ENCODER_MASK, GX_I32, 2, shape, error));
    int64_t positions = decoder->config.source_positions;
    int64_t length = positions > 0 ? positions : shape[1];
    for (size_t index = 0; index < encoder->results.count; index++) {
        const gx_encoded *result = &encoder->results.items[index];
        const gx_port *port = &result->port;
        bool is_made = work->kind != ENCODING &&
                       (!result->is_late || sizes[CACHED_TOKENS] > 0 || sizes[HAS_LATE_RESULTS]);
        for (size_t axis = 1; axis < port->rank; axis++)
            shape[axis] = port->shape[axis] >= 0 ? port->shape[axis] : length * is_made;
        GX_TRY(gx_executor_set_zeros(executor, port->name, port->type, port->rank, shape, error));
    }
    return gx_encoder_want_results(encoder, decoder->kv, work->kind == ENCODING, error);
}

static gx_status bind_embeddings(const gx_decoder *decoder, int64_t rows, int64_t columns,
                                 gx_error *error) {
    const gx_embeddings *embeddings = &decoder->companions.embeddings;
    gx_executor *executor = decoder->executor;
    const int64_t shape[] = {(int64_t)decoder->wrapped.position_axes, rows, columns,
                             embeddings->width};
    GX_TRY(
        gx_executor_set_zeros(executor, GX_EMBEDDINGS_ROWS, embeddings->type, 3, shape + 1, error));
    GX_TRY(gx_executor_set_zeros(executor, GX_EMBEDDINGS_ARE_GIVEN, GX_I32, 2, shape + 1, error));
    return gx_executor_set_zeros(executor, GX_EMBEDDINGS_SHIFTS, GX_I32, 3, shape, error);
}

static gx_status bind_history(const compiling *work, gx_error *error) {
    const gx_kv_cache *kv = work->decoder->kv;
    bool is_read = work->kind == STEP && work->decoder->sampler.output >= GX_OUTPUT_PENALIZED;
    const int64_t shape[] = {(int64_t)kv->batch, is_read ? (int64_t)kv->length : 0};
    GX_TRY(gx_executor_reserve_state(kv->executor, GX_SAMPLING_HISTORY, (int64_t)kv->room, error));
    return gx_executor_set_zeros(kv->executor, GX_SAMPLING_HISTORY, GX_I32, 2, shape, error);
}

static gx_status bind_sizes(void *context, const int64_t *sizes, gx_error *error) {
    const compiling *work = context;
    gx_decoder *decoder = work->decoder;
    gx_kv_cache *kv = decoder->kv;
    size_t rows = kv->operations->is_paged && work->kind != STEP ? 1 : kv->batch;
    gx_chunk chunk = {0, rows, (size_t)sizes[NEW_TOKENS], work->kind == STEP};
    const int64_t shape[] = {(int64_t)rows, sizes[NEW_TOKENS]};
    kv->length = (size_t)sizes[CACHED_TOKENS];
    kv->room = kv->length + chunk.count + (size_t)sizes[SPARE_ROOM];
    GX_TRY(gx_executor_set_zeros(kv->executor, GX_DECODER_TOKENS, GX_I64, 2, shape, error));
    GX_TRY(gx_kv_bind_sizes(kv, chunk, sizes + work->first_of_cache, error));
    if (decoder->companions.embeddings.width > 0)
        GX_TRY(bind_embeddings(decoder, shape[0], sizes[GIVES_EMBEDDINGS] ? shape[1] : 1, error));
    if (kv->model->has_encoder)
        GX_TRY(bind_source(work, sizes, error));
    return bind_history(work, error);
}

/* ---- Sweeping ---- */

static gx_status sweep_runs(compiling *work, run_kind kind, bool is_empty, gx_coverage *coverage,
                            gx_error *error) {
    gx_decoder *decoder = work->decoder;
    size_t most = kind == ENCODING ? 1 : gx_kv_most_tokens(decoder->kv, kind == STEP, is_empty);
    work->kind = kind;
    work->ranges[NEW_TOKENS] = (gx_size_range){"new tokens", 1, (int64_t)most, 1};
    work->ranges[CACHED_TOKENS] = (gx_size_range){
        "cached tokens", !is_empty, is_empty ? 0 : (int64_t)decoder->kv->context - 1, 1};
    GX_TRY(gx_sampler_want(&decoder->sampler, kind == STEP, error));
    gx_sweep sweep = {work->ranges, work->range_count, work, bind_sizes, is_possible};
    return gx_executor_sweep(decoder->executor, &sweep, coverage, error);
}

static gx_status sweep_open_decoder(compiling *work, gx_coverage *coverage, gx_error *error) {
    gx_decoder *decoder = work->decoder;
    gx_generation generation = work->asked;
    GX_TRY(list_ranges(work, error));
    GX_TRY(gx_decoder_fill_generation(decoder, &generation, error));
    GX_TRY(gx_generation_check(decoder, &generation, error));
    for (size_t row = 0; row < decoder->kv->batch; row++)
        decoder->kv->sequences[row].task = (gx_task){&generation, row};
    GX_TRY(gx_loop_begin(&(gx_loop){decoder, decoder->kv, &decoder->sampler}, error));
    if (decoder->wrapped.has_encoder)
        GX_TRY(sweep_runs(work, ENCODING, true, coverage, error));
    for (run_kind kind = PREFILL; kind <= STEP; kind++) {
        GX_TRY(sweep_runs(work, kind, true, coverage, error));
        GX_TRY(sweep_runs(work, kind, false, coverage, error));
    }
    return GX_OK;
}

static gx_status sweep_decoder(void *context, const gx_options *options,
                               const gx_tool_options *tools, gx_coverage *coverage,
                               gx_error *error) {
    compiling *work = context;
    work->options.run = options;
    GX_TRY(
        gx_decoder_open_for_tools(work->model_path, &work->options, tools, &work->decoder, error));
    gx_status status = sweep_open_decoder(work, coverage, error);
    gx_decoder_close(work->decoder);
    return status;
}

/* ---- General plans ---- */

/* Of several tokens, on an empty cache and on one that is not; and a step of one token. */
static gx_status prepare_runs(compiling *work, run_kind kind, gx_error *error) {
    static const int64_t forms[][2] = {{5, 0}, {5, 7}, {1, 7}}; /* new and cached tokens */
    gx_decoder *decoder = work->decoder;
    work->kind = kind;
    GX_TRY(gx_sampler_want(&decoder->sampler, kind == STEP, error));
    for (size_t form = 0; form < GX_COUNT(forms) - (kind == PREFILL); form++) {
        int64_t most = (int64_t)gx_kv_most_tokens(decoder->kv, kind == STEP, forms[form][1] == 0);
        int64_t sizes[GX_MAX_RANGES] = {[NEW_TOKENS] = gx_min(forms[form][0], most),
                                        [CACHED_TOKENS] = forms[form][1],
                                        [SPARE_ROOM] = 1};
        if (!is_possible(work, sizes))
            continue;
        GX_TRY(bind_sizes(work, sizes, error));
        GX_TRY(gx_executor_prepare(decoder->executor, error));
    }
    return GX_OK;
}

gx_status gx_loop_prepare(gx_loop *work, gx_error *error) {
    gx_decoder *decoder = work->decoder;
    gx_kv_cache *kv = work->kv;
    if (!gx_executor_uses_general_plans(decoder->executor) || kv->operations->is_paged ||
        kv->model->has_encoder || decoder->companions.embeddings.width > 0)
        return GX_OK;
    compiling runs = {.decoder = decoder, .first_of_cache = SOURCE_SIZES};
    GX_TRY(gx_loop_feed_back(work, error));
    gx_status status = prepare_runs(&runs, STEP, error);
    if (status == GX_OK)
        status = prepare_runs(&runs, PREFILL, error);
    kv->length = 0;
    return status;
}

gx_status gx_decoder_compile(const char *model_path, const gx_decoder_options *options,
                             const gx_generation *generation, const gx_compile_options *compile,
                             const char *path, gx_compilation *out, gx_error *error) {
    if (!model_path || !path)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the paths cannot be NULL");
    compiling work = {{.path = path, .work = sweep_decoder, .context = &work}, model_path};
    gx_load_options load;
    GX_TRY(gx_options_copy(&work.options, sizeof work.options, options, error));
    GX_TRY(gx_options_copy(&work.asked, sizeof work.asked, generation, error));
    GX_TRY(gx_load_options_read(work.options.load, &load, error));
    GX_TRY(gx_compile_options_read(compile, &work.job.asked, error));
    if (work.job.asked.inputs || work.job.asked.outputs)
        return gx_fail(error, GX_INVALID_ARGUMENT, "a decoder chooses its own inputs and outputs");
    work.job.allocator = load.allocator;
    work.job.options = work.options.run;
    return gx_compile_for_targets(&work.job, out, error);
}
