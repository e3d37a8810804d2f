/* Choosing a layout, and the bookkeeping that all layouts share. */
#include "core/generate/kv/paged.h"

#include "base/checked.h"
#include "core/generate/kv/states.h"

#include <string.h>

static const gx_cache_layout layouts[] = {
    {"contiguous"},           {"paged"},
    {"tiered", 0, true},      {"tiered-int8", 8, true},
    {"tiered-int4", 4, true}, {"basis", 8, false, true},
};

typedef struct opening {
    gx_kv_cache *kv;
    const gx_decoder_options *options;
    const gx_cache_layout *layout;
    bool shuffles;
    gx_kv_cache **out;
} opening;

static gx_status find_layout(const gx_decoder_options *options, const gx_cache_layout **out,
                             gx_error *error) {
    const char *name = options->kv_cache ? options->kv_cache : layouts[0].name;
    for (size_t index = 0; index < GX_COUNT(layouts); index++) {
        *out = &layouts[index];
        if (strcmp(name, layouts[index].name) == 0)
            return GX_OK;
    }
    return gx_fail(error, GX_INVALID_ARGUMENT,
                   "there is no cache '%.100s'; choose contiguous, paged, tiered, tiered-int8, "
                   "tiered-int4 or basis",
                   name);
}

/* The default layout is paged too where a model gains by it: windows get rings, and a sequence that
 * crosses the switch of Long RoPE is read again alone. GroupQueryAttention leaves no choice there,
 * since it gives all of a first prompt's sequences the same positions. Fixed-size states cannot
 * skip padding, so their prompts are read alone too. */
static gx_status choose_paging(void *context, gx_error *error) {
    const opening *work = context;
    const gx_long_rope *rope = &work->kv->model->rope;
    bool mixes_ropes = rope->threshold > 0 && work->kv->batch > 1;
    bool mixes_states = work->kv->model->states.count > 0 && work->kv->batch > 1;
    gx_cache_survey survey = {0};
    gx_status status = gx_caches_survey(work->kv, work->layout, &survey, error);
    if (status != GX_OK && work->layout != layouts)
        return gx_error_prefix(error, status, "this model cannot take the %s cache",
                               work->layout->name);
    if (status != GX_OK && mixes_ropes && rope->grouped_positions)
        return gx_error_prefix(error, status,
                               "a batch under Long RoPE needs pages, or a context of at most %zu",
                               rope->threshold);
    bool gains = survey.has_windows || mixes_ropes || mixes_states;
    if (status != GX_OK || (work->layout == layouts && !gains))
        return GX_OK;
    gx_paged_cache *paged = gx_paged_new(work->kv, work->layout, work->options);
    *work->out = &paged->base;
    GX_TRY(gx_paged_rewrite(paged, &survey, error));
    gx_paged_make_tables(paged, work->options->kv_pool, work->shuffles);
    return GX_OK;
}

gx_status gx_kv_cache_open(gx_arena *arena, const gx_kv_model *model,
                           const gx_decoder_options *options, bool shuffles, gx_kv_cache **out,
                           gx_error *error) {
    const gx_cache_layout *layout = NULL;
    GX_TRY(find_layout(options, &layout, error));
    if (options->kv_hot > 0 && !layout->has_hot_tier)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the %s cache has no hot tier", layout->name);
    if (options->kv_pool > 0 && layout == layouts)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the contiguous cache has no pool to limit");
    gx_kv_cache *kv = GX_NEW(arena, gx_kv_cache);
    *kv = (gx_kv_cache){.operations = &gx_contiguous_operations,
                        .model = model,
                        .arena = arena,
                        .first_store = model->first_cache,
                        .batch = options->batch,
                        .rows = options->batch,
                        .context = options->context,
                        .chunk = options->chunk};
    kv->sequences = GX_NEW_ARRAY(arena, gx_sequence, kv->batch);
    for (size_t row = 0; row < kv->batch; row++)
        kv->sequences[row].tokens = GX_NEW_ARRAY(arena, int64_t, kv->context);
    kv->gaps = GX_NEW_ARRAY(arena, int32_t, kv->batch);
    kv->rope_offsets = GX_NEW_ARRAY(arena, int32_t, kv->batch);
    gx_states_open(kv, options->kv_page > 0 ? options->kv_page : GX_USUAL_PAGE);
    *out = kv;
    opening work = {kv, options, layout, shuffles, out};
    return gx_arena_guard_both(arena, &model->model->arena, choose_paging, &work, error);
}

gx_status gx_kv_cache_connect(gx_kv_cache *kv, gx_executor *executor, gx_error *error) {
    kv->executor = executor;
    GX_TRY(gx_states_connect(kv, error));
    return kv->operations->connect(kv, error);
}

void gx_kv_cache_close(gx_kv_cache *kv) {
    if (!kv)
        return;
    for (size_t row = 0; row < kv->batch; row++)
        gx_pieces_cut(kv->model, &kv->sequences[row].pieces, 0);
    kv->operations->close(kv);
}

static int32_t rope_offset_for(const gx_kv_cache *kv, size_t count) {
    size_t threshold = kv->model->rope.threshold;
    return count > threshold ? (int32_t)threshold : 0;
}

bool gx_kv_cache_is_stale(const gx_kv_cache *kv, size_t row, size_t more) {
    const gx_sequence *sequence = &kv->sequences[row];
    return rope_offset_for(kv, sequence->count + more) != sequence->rope_offset;
}

void gx_kv_cache_review_sequence(gx_kv_cache *kv, size_t row) {
    gx_sequence *sequence = &kv->sequences[row];
    bool keeps = sequence->count > 0 && !gx_kv_cache_is_stale(kv, row, 0);
    sequence->cached = keeps ? gx_size_min(sequence->cached, sequence->count - 1) : 0;
    sequence->rope_offset = rope_offset_for(kv, sequence->count);
    gx_states_settle(kv, row);
}

/* A state that outgrows its room is copied, and its steps are recorded again. */
void gx_kv_cache_review(gx_kv_cache *kv, size_t max_tokens) {
    enum {
        ROUNDING = 256,
        FURTHEST_AHEAD = 4096
    };
    size_t longest = 0;
    for (size_t row = 0; row < kv->rows; row++) {
        gx_kv_cache_review_sequence(kv, row);
        if (kv->sequences[row].count > longest)
            longest = kv->sequences[row].count;
    }
    size_t ahead = max_tokens > 0 ? gx_size_min(max_tokens, FURTHEST_AHEAD) : ROUNDING;
    kv->room = gx_size_min((longest + ahead + ROUNDING - 1) / ROUNDING * ROUNDING, kv->context);
}

gx_status gx_bind_matrix(gx_executor *executor, const char *name, gx_dtype type, size_t rows,
                         size_t columns, void *data, gx_error *error) {
    int64_t shape[] = {(int64_t)rows, (int64_t)columns};
    gx_tensor tensor = {.type = type, .rank = 2, .shape = shape, .data = data};
    return gx_executor_set_input(executor, name, &tensor, error);
}

gx_status gx_kv_cache_bind_rows(gx_kv_cache *kv, gx_chunk chunk, gx_error *error) {
    size_t rows = chunk.end - chunk.first;
    GX_TRY(gx_bind_matrix(kv->executor, GX_DECODER_GAPS, GX_I32, rows, 1, kv->gaps + chunk.first,
                          error));
    GX_TRY(gx_states_bind(kv, chunk, error));
    if (kv->model->rope.threshold == 0)
        return GX_OK;
    for (size_t row = 0; row < rows; row++)
        kv->rope_offsets[row] = kv->sequences[chunk.first + row].rope_offset;
    return gx_bind_matrix(kv->executor, GX_DECODER_ROPE_OFFSETS, GX_I32, rows, 1, kv->rope_offsets,
                          error);
}

void gx_kv_cache_commit(gx_kv_cache *kv, gx_chunk chunk, size_t length) {
    for (size_t row = chunk.first; row < chunk.end; row++) {
        gx_sequence *sequence = &kv->sequences[row];
        if (!sequence->is_idle)
            sequence->cached = gx_size_min(length - (size_t)kv->gaps[row], sequence->count);
    }
}

void gx_kv_cache_forget(gx_kv_cache *kv, size_t length) {
    kv->length = length;
    for (size_t row = 0; row < kv->batch; row++)
        kv->sequences[row].cached = gx_size_min(kv->sequences[row].cached, length);
}

void gx_kv_cache_rewind(gx_kv_cache *kv, size_t row, size_t count) {
    gx_sequence *sequence = &kv->sequences[row];
    sequence->count = count;
    sequence->cached = gx_size_min(sequence->cached, count);
    gx_pieces_cut(kv->model, &sequence->pieces, count);
    gx_states_settle(kv, row);
    kv->operations->rewind(kv, row);
}

gx_status gx_kv_cache_fork(gx_kv_cache *kv, size_t from, size_t to, gx_error *error) {
    const gx_sequence *source = &kv->sequences[from];
    gx_sequence *copy = &kv->sequences[to];
    gx_piece *pieces = NULL;
    GX_TRY(gx_pieces_copy(kv->model, source->pieces, &pieces, error));
    gx_kv_cache_rewind(kv, to, 0);
    copy->pieces = pieces;
    memcpy(copy->tokens, source->tokens, source->count * sizeof *copy->tokens);
    copy->count = source->count;
    gx_kv_cache_review_sequence(kv, to);
    kv->operations->fork(kv, to);
    return GX_OK;
}
