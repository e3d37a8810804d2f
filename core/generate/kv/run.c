/* Prefill and steps with a pool. Each sequence is prefilled alone, so one that joins costs the
 * others nothing. Steps take the whole batch. */
#include "core/generate/kv/kv_cache.h"

#include "base/checked.h"

/* Room is made for so many tokens to come, since growing records the steps again. */
enum {
    TOKENS_AHEAD = 256
};

static void make_idle(gx_decoder *decoder, size_t row) {
    gx_kv_cache *kv = decoder->kv;
    gx_sequence *sequence = &decoder->sequences[row];
    kv->members[row] = (gx_member){true, sequence->cached};
    sequence->goal = sequence->count;
    for (size_t index = 0; index < kv->tiers.count; index++)
        kv->tiers.items[index]->is_changed = true;
}

static void stop_for_shortage(gx_decoder *decoder, size_t row) {
    gx_error *shortage = &decoder->kv->shortage;
    if (shortage->status == GX_OK)
        gx_fail(shortage, GX_POOL_EMPTY,
                "the cache's pool has no page left for sequence %zu, which stops at %zu tokens",
                row, decoder->sequences[row].count);
    gx_kv_cache_settle(decoder, row);
    make_idle(decoder, row);
}

static void make_room(gx_decoder *decoder, size_t first, size_t end) {
    const gx_kv_cache *kv = decoder->kv;
    for (size_t index = 0; index < kv->tiers.count; index++) {
        gx_tier *tier = kv->tiers.items[index];
        size_t pages = 0;
        for (size_t row = first; row < end; row++) {
            const gx_sequence *sequence = &decoder->sequences[row];
            if (kv->members[row].is_idle)
                continue;
            size_t tokens = gx_size_min(gx_size_min(sequence->goal, sequence->count + TOKENS_AHEAD),
                                        decoder->context) -
                            1;
            size_t missing = gx_tier_missing(tier, row, sequence->cached / kv->page,
                                             gx_kv_cache_pages_for(kv, tokens));
            size_t ring = gx_kv_cache_pages_for(kv, tier->window) + 2;
            size_t held = tier->width - gx_tier_missing(tier, row, 0, tier->width);
            pages +=
                tier->window > 0 ? gx_size_min(missing, ring - gx_size_min(held, ring)) : missing;
        }
        gx_tier_make_room(tier, pages);
    }
}

static size_t next_chunk(const gx_decoder *decoder, size_t row) {
    const gx_sequence *sequence = &decoder->sequences[row];
    return gx_size_min(decoder->wrapping.continues_by_one ? 1 : decoder->chunk,
                       sequence->count - 1 - sequence->cached);
}

static gx_status bind_chunk(gx_decoder *decoder, size_t row, size_t count, gx_error *error) {
    const gx_kv_cache *kv = decoder->kv;
    gx_sequence *sequence = &decoder->sequences[row];
    size_t past = sequence->cached;
    decoder->gaps[row] = 0;
    for (size_t index = 0; index < kv->tiers.count; index++)
        GX_TRY(gx_tier_bind(decoder, kv->tiers.items[index], row, row + 1, past + count, error));
    GX_TRY(gx_kv_cache_bind_past(decoder, past, error));
    GX_TRY(gx_kv_cache_bind(decoder, GX_DECODER_GAPS, GX_I32, 1, 1, &decoder->gaps[row], error));
    GX_TRY(gx_kv_cache_bind(decoder, GX_DECODER_TOKENS, GX_I64, 1, count, sequence->tokens + past,
                            error));
    return gx_basis_bind(decoder, row, row + 1, count, error);
}

static gx_status prefill_sequence(gx_decoder *decoder, size_t row, gx_error *error) {
    gx_kv_cache_adopt(decoder, row);
    make_room(decoder, row, row + 1);
    bool has_pages = gx_kv_cache_claim_prompt(decoder, row);
    while (has_pages && gx_kv_cache_extend(decoder, row, next_chunk(decoder, row))) {
        size_t count = next_chunk(decoder, row);
        if (count == 0)
            return GX_OK;
        if (decoder->is_cancelled)
            return gx_fail(error, GX_CANCELLED, "generating was cancelled");
        GX_TRY(bind_chunk(decoder, row, count, error));
        GX_TRY(gx_executor_run(decoder->executor, error));
        decoder->sequences[row].cached += count;
    }
    stop_for_shortage(decoder, row);
    return GX_OK;
}

/* With nothing cached the stores start afresh, as they must after their device was lost. */
static gx_status settle_sequences(gx_decoder *decoder, gx_error *error) {
    gx_kv_cache *kv = decoder->kv;
    bool is_empty = true;
    kv->shortage.status = GX_OK;
    for (size_t row = 0; row < decoder->batch; row++) {
        gx_kv_cache_settle(decoder, row);
        kv->members[row].is_idle = false;
        if (decoder->sequences[row].count == 0)
            make_idle(decoder, row);
        is_empty &= decoder->sequences[row].cached == 0;
    }
    if (!is_empty)
        return GX_OK;
    for (size_t index = 0; index < kv->tiers.count; index++)
        GX_TRY(gx_stores_empty(decoder, kv->tiers.items[index]->stores, error));
    gx_basis_clear(&kv->basis);
    return gx_stores_empty(decoder, kv->basis.stores, error);
}

/* The tables reach a token further than the step, for the plan of the next one. */
static size_t reach_of_step(const gx_decoder *decoder) {
    return decoder->length + 2;
}

static gx_status line_up(gx_decoder *decoder, gx_error *error) {
    const gx_kv_cache *kv = decoder->kv;
    decoder->length = 0;
    for (size_t row = 0; row < decoder->batch; row++)
        if (!kv->members[row].is_idle && decoder->sequences[row].cached > decoder->length)
            decoder->length = decoder->sequences[row].cached;
    for (size_t row = 0; row < decoder->batch; row++) {
        size_t position = kv->members[row].is_idle ? 0 : decoder->sequences[row].cached;
        decoder->gaps[row] = (int32_t)(decoder->length - position);
    }
    make_room(decoder, 0, decoder->batch);
    for (size_t index = 0; index < kv->tiers.count; index++)
        GX_TRY(gx_tier_bind(decoder, kv->tiers.items[index], 0, decoder->batch,
                            reach_of_step(decoder), error));
    return gx_kv_cache_bind_past(decoder, decoder->length, error);
}

gx_status gx_kv_cache_prefill(gx_decoder *decoder, gx_error *error) {
    GX_TRY(settle_sequences(decoder, error));
    for (size_t row = 0; row < decoder->batch; row++)
        if (!decoder->kv->members[row].is_idle)
            GX_TRY(prefill_sequence(decoder, row, error));
    return line_up(decoder, error);
}

static void retire_finished(gx_decoder *decoder) {
    for (size_t row = 0; row < decoder->batch; row++)
        if (!decoder->kv->members[row].is_idle &&
            decoder->sequences[row].count >= decoder->sequences[row].goal)
            make_idle(decoder, row);
}

bool gx_kv_cache_close_gaps(gx_decoder *decoder) {
    size_t length = decoder->length;
    retire_finished(decoder);
    return line_up(decoder, NULL) == GX_OK && decoder->length < length;
}

gx_status gx_kv_cache_prepare_step(gx_decoder *decoder, gx_error *error) {
    gx_kv_cache *kv = decoder->kv;
    retire_finished(decoder);
    for (size_t row = 0; row < decoder->batch; row++)
        if (!kv->members[row].is_idle && !gx_kv_cache_extend(decoder, row, 1))
            stop_for_shortage(decoder, row);
    size_t tokens = reach_of_step(decoder);
    bool has_bound = false;
    for (size_t index = 0; index < kv->tiers.count; index++) {
        gx_tier *tier = kv->tiers.items[index];
        if (!tier->is_changed && tokens <= tier->packed_width * kv->page)
            continue;
        GX_TRY(gx_tier_bind(decoder, tier, 0, decoder->batch, tokens, error));
        has_bound = true;
    }
    if (has_bound)
        GX_TRY(gx_executor_keep_inputs_on_device(decoder->executor, error));
    return gx_basis_bind(decoder, 0, decoder->batch, 1, error);
}

bool gx_kv_cache_is_ready(const gx_decoder *decoder) {
    const gx_kv_cache *kv = decoder->kv;
    for (size_t index = 0; index < kv->tiers.count; index++) {
        const gx_tier *tier = kv->tiers.items[index];
        if (reach_of_step(decoder) > tier->packed_width * kv->page)
            return false;
        for (size_t row = 0; row < decoder->batch; row++) {
            size_t position = decoder->length - (size_t)decoder->gaps[row];
            if (!kv->members[row].is_idle && gx_tier_table(tier, row)[position / kv->page] == 0)
                return false;
        }
    }
    return kv->basis.stores.count == 0;
}

/* A run that failed may have left basis rows unwritten, and a lost device leaves nothing. */
static bool keeps_stores(const gx_kv_cache *kv, gx_status status) {
    return status == GX_OK || status == GX_CONTEXT_FULL ||
           (kv->basis.stores.count == 0 && (status == GX_FAULT || status == GX_CANCELLED));
}

gx_status gx_kv_cache_finish(gx_decoder *decoder, gx_status status, gx_error *error) {
    const gx_kv_cache *kv = decoder->kv;
    for (size_t row = 0; row < decoder->batch; row++) {
        if (!keeps_stores(kv, status))
            decoder->sequences[row].cached = 0;
        else if (kv->members[row].is_idle)
            decoder->sequences[row].cached = kv->members[row].cached;
    }
    if (status != GX_OK || kv->shortage.status == GX_OK)
        return status;
    return gx_fail(error, GX_POOL_EMPTY, "%s", kv->shortage.message);
}

gx_status gx_kv_cache_bind_for_target(gx_decoder *decoder, bool is_prefill, gx_error *error) {
    GX_TRY(settle_sequences(decoder, error));
    for (size_t row = 0; row < decoder->batch; row++) {
        gx_sequence *sequence = &decoder->sequences[row];
        sequence->goal = sequence->count + 1;
        sequence->cached = is_prefill ? 0 : sequence->count - 1;
    }
    if (is_prefill) {
        make_room(decoder, 0, 1);
        return bind_chunk(decoder, 0, gx_size_min(decoder->chunk, decoder->sequences[0].count),
                          error);
    }
    GX_TRY(line_up(decoder, error));
    return gx_kv_cache_prepare_step(decoder, error);
}
