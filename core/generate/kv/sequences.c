/* The pages that a sequence needs. Sequences share a page only while they have the same tokens up
 * to its end. So whichever writes there writes the same, and no page is ever copied. */
#include "core/generate/kv/kv_cache.h"

#include "base/checked.h"

#include <string.h>

size_t gx_kv_cache_pages_for(const gx_kv_cache *kv, size_t tokens) {
    return (tokens + kv->page - 1) / kv->page;
}

/* The first page that the token at `position` looks at. */
static size_t first_page_seen(const gx_kv_cache *kv, const gx_tier *tier, size_t position) {
    return tier->window == 0 || position < tier->window ? 0
                                                        : (position + 1 - tier->window) / kv->page;
}

/* The most tokens, up to `length`, after which a sequence's pages let it go on. */
static size_t usable_length(const gx_kv_cache *kv, size_t row, size_t length) {
    for (size_t index = 0; index < kv->tiers.count && length % kv->page != 0; index++)
        if (gx_tier_table(kv->tiers.items[index], row)[length / kv->page] == 0)
            length -= length % kv->page;
    for (size_t index = 0; index < kv->tiers.count; index++) {
        const gx_tier *tier = kv->tiers.items[index];
        if (!tier->is_hot && gx_tier_missing(tier, row, first_page_seen(kv, tier, length),
                                             gx_kv_cache_pages_for(kv, length)) > 0)
            return 0;
    }
    return length;
}

void gx_kv_cache_settle(gx_decoder *decoder, size_t row) {
    const gx_kv_cache *kv = decoder->kv;
    gx_sequence *sequence = &decoder->sequences[row];
    sequence->cached = usable_length(kv, row, sequence->cached);
    for (size_t index = 0; index < kv->tiers.count; index++) {
        gx_tier *tier = kv->tiers.items[index];
        gx_tier_release(tier, row, gx_kv_cache_pages_for(kv, sequence->cached), tier->width);
    }
}

void gx_kv_cache_rewind(gx_decoder *decoder, size_t row) {
    const gx_kv_cache *kv = decoder->kv;
    size_t open_page = decoder->sequences[row].count / kv->page;
    for (size_t index = 0; index < kv->tiers.count; index++) {
        gx_tier *tier = kv->tiers.items[index];
        if (tier->holders[gx_tier_table(tier, row)[open_page]] > 1)
            gx_tier_release(tier, row, open_page, open_page + 1);
    }
    gx_kv_cache_settle(decoder, row);
}

/* In whole pages, of which the donor has cached at least a part. */
static size_t common_tokens(const gx_kv_cache *kv, const gx_sequence *own,
                            const gx_sequence *donor) {
    size_t end = gx_size_min(own->count, donor->count);
    size_t common = 0;
    while (common + kv->page <= end && common < donor->cached &&
           memcmp(own->tokens + common, donor->tokens + common, kv->page * sizeof(int64_t)) == 0)
        common += kv->page;
    return common;
}

void gx_kv_cache_adopt(gx_decoder *decoder, size_t row) {
    const gx_kv_cache *kv = decoder->kv;
    gx_sequence *own = &decoder->sequences[row];
    if (own->count == 0)
        return;
    size_t most = gx_size_min(own->count - 1, own->count - own->count % kv->page);
    for (size_t other = 0; other < decoder->batch && own->cached < most; other++) {
        const gx_sequence *donor = &decoder->sequences[other];
        if (donor->cached <= own->cached)
            continue;
        size_t length =
            gx_size_min(gx_size_min(common_tokens(kv, own, donor), donor->cached), most);
        length = usable_length(kv, other, length);
        if (length <= own->cached)
            continue;
        for (size_t index = 0; index < kv->tiers.count; index++)
            gx_tier_share(kv->tiers.items[index], row, other, gx_kv_cache_pages_for(kv, length));
        own->cached = length;
    }
}

/* One page more than is seen stays, so that a short rewind costs nothing. */
static void leave_behind(const gx_kv_cache *kv, gx_tier *tier, size_t row, size_t position) {
    size_t end = first_page_seen(kv, tier, position);
    end -= end > 0;
    size_t first = end;
    while (first > 0 && gx_tier_table(tier, row)[first - 1] != 0)
        first--;
    gx_tier_release(tier, row, first, end);
}

bool gx_kv_cache_claim_prompt(gx_decoder *decoder, size_t row) {
    const gx_kv_cache *kv = decoder->kv;
    const gx_sequence *sequence = &decoder->sequences[row];
    for (size_t index = 0; index < kv->tiers.count; index++) {
        gx_tier *tier = kv->tiers.items[index];
        if (tier->window == 0 && !gx_tier_claim(tier, row, sequence->cached / kv->page,
                                                gx_kv_cache_pages_for(kv, sequence->count)))
            return false;
    }
    return true;
}

bool gx_kv_cache_extend(gx_decoder *decoder, size_t row, size_t count) {
    const gx_kv_cache *kv = decoder->kv;
    size_t position = decoder->sequences[row].cached;
    for (size_t index = 0; index < kv->tiers.count; index++) {
        gx_tier *tier = kv->tiers.items[index];
        leave_behind(kv, tier, row, position);
        if (count > 0 && !gx_tier_claim(tier, row, position / kv->page,
                                        gx_kv_cache_pages_for(kv, position + count)))
            return false;
    }
    return true;
}
