/* Choosing a layout, and making its pool. */
#include "core/generate/kv/kv_cache.h"

#include <string.h>

enum {
    USUAL_PAGE = 64,
    USUAL_HOT = 256
};

static const gx_cache_layout layouts[] = {
    {"contiguous"},           {"paged"},
    {"tiered", 0, true},      {"tiered-int8", 8, true},
    {"tiered-int4", 4, true}, {"basis", 8, false, true},
};

typedef struct opening {
    gx_decoder *decoder;
    const gx_graph *own;
    gx_kv_cache *kv;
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

/* The default leaves a model alone unless it has windows, and can take a ring for them. */
static gx_status rewrite(void *context, gx_error *error) {
    const opening *work = context;
    gx_cache_survey survey = {0};
    gx_status status = gx_caches_survey(work->decoder, work->kv, work->own, &survey, error);
    if (work->kv->layout == layouts && (status != GX_OK || !survey.has_windows))
        return GX_OK;
    if (status != GX_OK)
        return gx_error_prefix(error, status, "this model cannot take the %s cache",
                               work->kv->layout->name);
    work->decoder->kv = work->kv;
    return gx_kv_cache_rewrite(work->decoder, work->kv, &survey, error);
}

static size_t tokens_or(const gx_decoder *decoder, size_t asked, size_t usual) {
    size_t tokens = asked > 0 ? asked : usual;
    return tokens < decoder->context ? tokens : decoder->context;
}

static void make_room(gx_decoder *decoder, size_t most_tokens, bool shuffles) {
    gx_kv_cache *kv = decoder->kv;
    gx_arena *arena = &decoder->arena;
    size_t most_pages = INT32_MAX / kv->page - 1;
    if (most_tokens > 0 && most_tokens / kv->page < most_pages)
        most_pages = gx_kv_cache_pages_for(kv, most_tokens);
    for (size_t index = 0; index < kv->tiers.count; index++) {
        gx_tier *tier = kv->tiers.items[index];
        gx_tier_init(tier, arena, decoder->batch, decoder->context / kv->page + 1, most_pages);
        tier->shuffles = shuffles;
    }
    kv->ruler = GX_NEW_ARRAY(arena, float, decoder->context);
    kv->members = GX_NEW_ARRAY(arena, gx_member, decoder->batch);
    kv->basis.fed_rows = GX_NEW_ARRAY(arena, int32_t, decoder->batch + decoder->chunk);
    kv->basis.fed_writes = GX_NEW_ARRAY(arena, int32_t, decoder->batch + decoder->chunk);
}

gx_status gx_kv_cache_open(gx_decoder *decoder, const gx_graph *own,
                           const gx_decoder_options *options, bool shuffles, gx_error *error) {
    gx_kv_cache *kv = GX_NEW(&decoder->arena, gx_kv_cache);
    GX_TRY(find_layout(options, &kv->layout, error));
    if (options->kv_hot > 0 && !kv->layout->has_hot_tier)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the %s cache has no hot tier",
                       kv->layout->name);
    if (options->kv_pool > 0 && kv->layout == layouts)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the contiguous cache has no pool to limit");
    kv->page = tokens_or(decoder, options->kv_page, USUAL_PAGE);
    kv->hot = tokens_or(decoder, options->kv_hot, USUAL_HOT);
    gx_arena_init(&kv->basis.arena, &decoder->allocator);
    opening work = {decoder, own, kv};
    GX_TRY(gx_arena_guard(&decoder->model->arena, rewrite, &work, error));
    if (decoder->kv)
        make_room(decoder, options->kv_pool, shuffles);
    return GX_OK;
}

void gx_kv_cache_close(gx_kv_cache *kv) {
    if (kv)
        gx_arena_free(&kv->basis.arena);
}

static gx_status feed_back(gx_executor *executor, gx_stores_of_rows stores, gx_error *error) {
    for (size_t index = 0; index < stores.count; index++) {
        const gx_cache *store = &stores.items[index];
        GX_TRY(gx_executor_feed_back(executor, store->present, store->past, error));
        if (store->is_pinned)
            GX_TRY(gx_executor_pin_state(executor, store->past, error));
    }
    return GX_OK;
}

gx_status gx_kv_cache_connect(gx_decoder *decoder, gx_error *error) {
    const gx_kv_cache *kv = decoder->kv;
    gx_executor *executor = decoder->executor;
    for (size_t index = 0; index < kv->tiers.count; index++)
        GX_TRY(feed_back(executor, kv->tiers.items[index]->stores, error));
    GX_TRY(feed_back(executor, kv->basis.stores, error));
    GX_TRY(gx_executor_feed_back(executor, GX_POOL_LONGER_RULER, GX_POOL_RULER, error));
    return gx_executor_reserve_state(executor, GX_POOL_RULER, (int64_t)decoder->context, error);
}
