/* Prefill and steps with pages. Each sequence is prefilled alone, so one that joins costs the
 * others nothing. Steps take all the `rows`. */
#include "core/generate/kv/paged.h"

#include "base/checked.h"
#include "core/generate/kv/states.h"

enum {
    USUAL_HOT = 256,
    TOKENS_AHEAD = 256 /* that room is made for, since growing records the steps again */
};

static gx_paged_cache *paged_of(gx_kv_cache *kv) {
    return (gx_paged_cache *)kv;
}

static void make_idle(gx_paged_cache *paged, size_t row) {
    gx_sequence *sequence = &paged->base.sequences[row];
    sequence->is_idle = true;
    sequence->goal = sequence->count;
    for (size_t index = 0; index < paged->tiers.count; index++)
        paged->tiers.items[index]->is_changed = true;
}

static void retire_finished(gx_paged_cache *paged) {
    for (size_t row = 0; row < paged->base.rows; row++) {
        const gx_sequence *sequence = &paged->base.sequences[row];
        if (!sequence->is_idle && sequence->count >= sequence->goal)
            make_idle(paged, row);
    }
}

static void stop_for_shortage(gx_paged_cache *paged, size_t row) {
    if (paged->shortage.status == GX_OK)
        gx_fail(&paged->shortage, GX_POOL_EMPTY,
                "the cache's pool has no page left for sequence %zu, which stops at %zu tokens",
                row, paged->base.sequences[row].count);
    gx_paged_settle(paged, row);
    make_idle(paged, row);
}

static size_t pages_to_come(const gx_paged_cache *paged, const gx_tier *tier, size_t row) {
    const gx_sequence *sequence = &paged->base.sequences[row];
    if (sequence->is_idle)
        return 0;
    size_t goal = gx_size_min(sequence->goal, sequence->count + TOKENS_AHEAD);
    size_t end = gx_paged_pages_for(paged, gx_size_min(goal, paged->base.context) - 1);
    size_t missing = gx_tier_missing(tier, row, sequence->cached / paged->page, end);
    size_t ring = gx_paged_pages_for(paged, tier->window) + 2;
    size_t held = tier->width - gx_tier_missing(tier, row, 0, tier->width);
    return tier->window > 0 ? gx_size_min(missing, ring - gx_size_min(held, ring)) : missing;
}

static void make_room(gx_paged_cache *paged, size_t first, size_t end) {
    for (size_t index = 0; index < paged->tiers.count; index++) {
        gx_tier *tier = paged->tiers.items[index];
        size_t pages = 0;
        for (size_t row = first; row < end; row++)
            pages += pages_to_come(paged, tier, row);
        gx_tier_make_room(tier, pages);
    }
}

/* Binds what a chunk needs at the cache's length, with tables for positions below `reach`. */
static gx_status bind_chunk(gx_paged_cache *paged, gx_chunk chunk, size_t reach, gx_error *error) {
    for (size_t index = 0; index < paged->tiers.count; index++)
        GX_TRY(gx_tier_bind(paged, paged->tiers.items[index], chunk, reach, error));
    return gx_paged_bind_length(paged, error);
}

/* ---- Prefill ---- */

static gx_status empty_stores(gx_paged_cache *paged, gx_error *error) {
    gx_executor *executor = paged->base.executor;
    for (size_t index = 0; index < paged->tiers.count; index++)
        GX_TRY(gx_stores_empty(executor, paged->tiers.items[index]->stores, error));
    gx_basis_clear(&paged->basis);
    return gx_stores_empty(executor, paged->basis.stores, error);
}

gx_status gx_paged_clear(gx_paged_cache *paged, gx_error *error) {
    for (size_t row = 0; row < paged->base.batch; row++)
        gx_kv_cache_rewind(&paged->base, row, 0);
    for (size_t index = 0; index < paged->tiers.count; index++) {
        paged->tiers.items[index]->capacity = 1;
        paged->tiers.items[index]->free_count = 0;
    }
    return empty_stores(paged, error);
}

/* With nothing cached the stores start afresh, as they must after their device was lost. */
static gx_status begin_prefill(gx_kv_cache *kv, gx_error *error) {
    gx_paged_cache *paged = paged_of(kv);
    bool is_empty = true;
    paged->prefilled = paged->admitted = 0;
    for (size_t row = 0; row < kv->batch; row++) {
        gx_paged_settle(paged, row);
        kv->sequences[row].is_idle = false;
        is_empty &= kv->sequences[row].cached == 0;
    }
    retire_finished(paged);
    return is_empty ? empty_stores(paged, error) : GX_OK;
}

bool gx_paged_admit(gx_paged_cache *paged, size_t row) {
    gx_paged_adopt(paged, row);
    make_room(paged, row, row + 1);
    return gx_paged_claim_prompt(paged, row);
}

/* Gets the pages for a sequence's next chunk, which has no tokens when there is none. */
static gx_chunk claim_chunk(gx_paged_cache *paged, size_t row) {
    const gx_kv_cache *kv = &paged->base;
    const gx_sequence *sequence = &kv->sequences[row];
    if (sequence->is_idle)
        return (gx_chunk){0};
    bool is_admitted = row < paged->admitted || gx_paged_admit(paged, row);
    paged->admitted = row + 1;
    size_t count = gx_size_min(kv->model->continues_by_one ? 1 : kv->chunk,
                               sequence->count - 1 - sequence->cached);
    gx_chunk chunk = gx_states_cut_chunk(kv, (gx_chunk){row, row + 1, count}, sequence->cached,
                                         sequence->count - 1);
    if (is_admitted && gx_paged_extend(paged, row, chunk.count))
        return chunk;
    stop_for_shortage(paged, row);
    return (gx_chunk){0};
}

gx_status gx_paged_bind_prompt(gx_paged_cache *paged, gx_chunk chunk, gx_error *error) {
    gx_kv_cache *kv = &paged->base;
    kv->length = kv->sequences[chunk.first].cached;
    kv->gaps[chunk.first] = 0;
    GX_TRY(bind_chunk(paged, chunk, kv->length + chunk.count, error));
    GX_TRY(gx_pack_bind(paged, error));
    return gx_basis_bind(paged, chunk, error);
}

/* The tables reach a token further than the step, for the plan of the next one. */
static size_t reach_of_step(const gx_kv_cache *kv) {
    return kv->length + 2;
}

static gx_chunk whole_step(const gx_kv_cache *kv) {
    return (gx_chunk){0, kv->rows, 1, true};
}

gx_status gx_paged_line_up(gx_paged_cache *paged, gx_error *error) {
    gx_kv_cache *kv = &paged->base;
    kv->length = gx_pack_least_length(paged);
    for (size_t row = 0; row < kv->rows; row++)
        if (!kv->sequences[row].is_idle && kv->sequences[row].cached > kv->length)
            kv->length = kv->sequences[row].cached;
    for (size_t row = 0; row < kv->rows; row++) {
        size_t position = kv->sequences[row].is_idle ? 0 : kv->sequences[row].cached;
        kv->gaps[row] = (int32_t)(kv->length - position);
    }
    make_room(paged, 0, kv->rows);
    gx_paged_claim_ahead(paged);
    GX_TRY(bind_chunk(paged, whole_step(kv), reach_of_step(kv), error));
    return gx_pack_bind(paged, error);
}

static gx_status prepare_chunk(gx_kv_cache *kv, gx_chunk *out, gx_error *error) {
    gx_paged_cache *paged = paged_of(kv);
    for (; paged->prefilled < kv->batch; paged->prefilled++) {
        *out = claim_chunk(paged, paged->prefilled);
        if (out->count > 0)
            return gx_paged_bind_prompt(paged, *out, error);
    }
    *out = whole_step(kv);
    return gx_paged_line_up(paged, error);
}

/* ---- Steps ---- */

static gx_status prepare_step(gx_kv_cache *kv, gx_error *error) {
    gx_paged_cache *paged = paged_of(kv);
    retire_finished(paged);
    for (size_t row = 0; row < kv->rows; row++)
        if (!kv->sequences[row].is_idle && !gx_paged_extend(paged, row, 1))
            stop_for_shortage(paged, row);
    gx_paged_claim_ahead(paged);
    bool has_bound = false;
    for (size_t index = 0; index < paged->tiers.count; index++) {
        gx_tier *tier = paged->tiers.items[index];
        if (!tier->is_changed && reach_of_step(kv) <= tier->packed_width * paged->page)
            continue;
        GX_TRY(gx_tier_bind(paged, tier, whole_step(kv), reach_of_step(kv), error));
        has_bound = true;
    }
    if (has_bound)
        GX_TRY(gx_executor_keep_inputs_on_device(kv->executor, error));
    return gx_basis_bind(paged, whole_step(kv), error);
}

static bool is_ready(const gx_kv_cache *kv) {
    const gx_paged_cache *paged = (const gx_paged_cache *)kv;
    for (size_t index = 0; index < paged->tiers.count; index++) {
        const gx_tier *tier = paged->tiers.items[index];
        if (reach_of_step(kv) > tier->packed_width * paged->page)
            return false;
        for (size_t row = 0; row < kv->rows; row++) {
            size_t page = (kv->length - (size_t)kv->gaps[row]) / paged->page;
            if (!kv->sequences[row].is_idle && gx_tier_table(tier, row)[page] == 0)
                return false;
        }
    }
    return paged->basis.stores.count == 0;
}

static gx_status truncate_steps(gx_kv_cache *kv, size_t length, gx_error *error) {
    kv->length = length;
    return gx_paged_bind_length(paged_of(kv), error);
}

/* A run that failed may have left basis rows unwritten, and a lost device leaves nothing. */
static bool keeps_stores(const gx_paged_cache *paged, gx_status status) {
    return status == GX_OK || status == GX_CONTEXT_FULL ||
           (paged->basis.stores.count == 0 && (status == GX_FAULT || status == GX_CANCELLED));
}

static gx_status finish(gx_kv_cache *kv, gx_status status, gx_error *error) {
    gx_paged_cache *paged = paged_of(kv);
    if (!keeps_stores(paged, status))
        gx_kv_cache_forget(kv, 0);
    if (status == GX_OK && paged->shortage.status != GX_OK)
        status = gx_fail(error, GX_POOL_EMPTY, "%s", paged->shortage.message);
    paged->shortage.status = GX_OK;
    return status;
}

static gx_status prepare_plan(gx_kv_cache *kv, bool is_prefill, gx_chunk *out, gx_error *error) {
    gx_paged_cache *paged = paged_of(kv);
    size_t prompt = kv->sequences[0].count;
    GX_TRY(begin_prefill(kv, error));
    if (is_prefill && prompt > 1 && !kv->model->starts_with_one) {
        *out = (gx_chunk){0, 1, gx_size_min(kv->chunk, prompt)};
        make_room(paged, 0, 1);
        return gx_paged_bind_prompt(paged, *out, error);
    }
    for (size_t row = 0; row < kv->batch; row++)
        kv->sequences[row].cached = kv->sequences[row].count - 1;
    *out = whole_step(kv);
    GX_TRY(gx_paged_line_up(paged, error));
    return prepare_step(kv, error);
}

/* ---- Opening and closing ---- */

static gx_status connect_stores(gx_kv_cache *kv, gx_error *error) {
    const gx_paged_cache *paged = paged_of(kv);
    gx_executor *executor = kv->executor;
    for (size_t index = 0; index < paged->tiers.count; index++)
        GX_TRY(gx_stores_feed_back(executor, paged->tiers.items[index]->stores, error));
    GX_TRY(gx_stores_feed_back(executor, paged->basis.stores, error));
    GX_TRY(gx_executor_feed_back(executor, GX_PAGED_TOTAL_LENGTH, GX_PAGED_PAST_LENGTH, error));
    return gx_executor_reserve_state(executor, GX_PAGED_PAST_LENGTH, (int64_t)kv->context, error);
}

static void rewind_pages(gx_kv_cache *kv, size_t row) {
    gx_paged_rewind(paged_of(kv), row);
}

static void fork_pages(gx_kv_cache *kv, size_t row) {
    gx_paged_adopt(paged_of(kv), row);
}

static void close_pages(gx_kv_cache *kv) {
    gx_arena_free(&paged_of(kv)->basis.arena);
}

static const gx_kv_operations operations = {.is_paged = true,
                                            .connect = connect_stores,
                                            .begin_prefill = begin_prefill,
                                            .prepare_chunk = prepare_chunk,
                                            .prepare_step = prepare_step,
                                            .is_ready = is_ready,
                                            .truncate = truncate_steps,
                                            .finish = finish,
                                            .rewind = rewind_pages,
                                            .fork = fork_pages,
                                            .prepare_plan = prepare_plan,
                                            .close = close_pages};

gx_paged_cache *gx_paged_new(const gx_kv_cache *base, const gx_cache_layout *layout,
                             const gx_decoder_options *options) {
    gx_paged_cache *paged = GX_NEW(base->arena, gx_paged_cache);
    *paged = (gx_paged_cache){*base, layout};
    paged->base.operations = &operations;
    paged->base.first_store++; /* the length comes first */
    paged->page =
        gx_size_min(options->kv_page > 0 ? options->kv_page : GX_USUAL_PAGE, base->context);
    paged->hot = gx_size_min(options->kv_hot > 0 ? options->kv_hot : USUAL_HOT, base->context);
    gx_arena_init(&paged->basis.arena, base->arena->allocator);
    return paged;
}

void gx_paged_make_tables(gx_paged_cache *paged, size_t most_tokens, bool shuffles) {
    const gx_kv_cache *kv = &paged->base;
    size_t most_pages = INT32_MAX / paged->page - 1;
    if (most_tokens > 0 && most_tokens / paged->page < most_pages)
        most_pages = gx_paged_pages_for(paged, most_tokens);
    for (size_t index = 0; index < paged->tiers.count; index++) {
        gx_tier *tier = paged->tiers.items[index];
        gx_tier_init(tier, kv->arena, kv->batch, kv->context / paged->page + 1, most_pages);
        tier->shuffles = shuffles;
    }
    gx_pack_open(paged);
    paged->past_length = GX_NEW_ARRAY(kv->arena, float, kv->context);
    paged->basis.fed_rows = GX_NEW_ARRAY(kv->arena, int32_t, kv->batch + kv->chunk);
    paged->basis.fed_writes = GX_NEW_ARRAY(kv->arena, int32_t, kv->batch + kv->chunk);
}
