/* The pages that a sequence needs. Sequences share a page only while they have the same tokens up
 * to its end. So whichever writes there writes the same, and no page is ever copied. */
#include "core/pool/pool.h"

#include "base/checked.h"

#include <string.h>

size_t gx_pool_pages_for(const gx_pool *pool, size_t tokens) {
    return (tokens + pool->page - 1) / pool->page;
}

/* The first page that the token at `position` looks at. */
static size_t first_page_seen(const gx_pool *pool, const gx_tier *tier, size_t position) {
    return tier->window == 0 || position < tier->window
               ? 0
               : (position + 1 - tier->window) / pool->page;
}

/* The most tokens, up to `length`, after which a sequence's pages let it go on. */
static size_t usable_length(const gx_pool *pool, size_t row, size_t length) {
    for (size_t index = 0; index < pool->tiers.count && length % pool->page != 0; index++)
        if (gx_tier_table(pool->tiers.items[index], row)[length / pool->page] == 0)
            length -= length % pool->page;
    for (size_t index = 0; index < pool->tiers.count; index++) {
        const gx_tier *tier = pool->tiers.items[index];
        if (!tier->is_hot && gx_tier_missing(tier, row, first_page_seen(pool, tier, length),
                                             gx_pool_pages_for(pool, length)) > 0)
            return 0;
    }
    return length;
}

void gx_pool_settle(gx_decoder *decoder, size_t row) {
    const gx_pool *pool = decoder->pool;
    gx_sequence *sequence = &decoder->sequences[row];
    sequence->cached = usable_length(pool, row, sequence->cached);
    for (size_t index = 0; index < pool->tiers.count; index++) {
        gx_tier *tier = pool->tiers.items[index];
        gx_tier_release(tier, row, gx_pool_pages_for(pool, sequence->cached), tier->width);
    }
}

void gx_pool_rewind(gx_decoder *decoder, size_t row) {
    const gx_pool *pool = decoder->pool;
    size_t open_page = decoder->sequences[row].count / pool->page;
    for (size_t index = 0; index < pool->tiers.count; index++) {
        gx_tier *tier = pool->tiers.items[index];
        if (tier->holders[gx_tier_table(tier, row)[open_page]] > 1)
            gx_tier_release(tier, row, open_page, open_page + 1);
    }
    gx_pool_settle(decoder, row);
}

/* In whole pages, of which the donor has cached at least a part. */
static size_t common_tokens(const gx_pool *pool, const gx_sequence *own, const gx_sequence *donor) {
    size_t end = gx_size_min(own->count, donor->count);
    size_t common = 0;
    while (common + pool->page <= end && common < donor->cached &&
           memcmp(own->tokens + common, donor->tokens + common, pool->page * sizeof(int64_t)) == 0)
        common += pool->page;
    return common;
}

void gx_pool_adopt(gx_decoder *decoder, size_t row) {
    const gx_pool *pool = decoder->pool;
    gx_sequence *own = &decoder->sequences[row];
    if (own->count == 0)
        return;
    size_t most = gx_size_min(own->count - 1, own->count - own->count % pool->page);
    for (size_t other = 0; other < decoder->batch && own->cached < most; other++) {
        const gx_sequence *donor = &decoder->sequences[other];
        if (donor->cached <= own->cached)
            continue;
        size_t length =
            gx_size_min(gx_size_min(common_tokens(pool, own, donor), donor->cached), most);
        length = usable_length(pool, other, length);
        if (length <= own->cached)
            continue;
        for (size_t index = 0; index < pool->tiers.count; index++)
            gx_tier_share(pool->tiers.items[index], row, other, gx_pool_pages_for(pool, length));
        own->cached = length;
    }
}

/* One page more than is seen stays, so that a short rewind costs nothing. */
static void leave_behind(const gx_pool *pool, gx_tier *tier, size_t row, size_t position) {
    size_t end = first_page_seen(pool, tier, position);
    end -= end > 0;
    size_t first = end;
    while (first > 0 && gx_tier_table(tier, row)[first - 1] != 0)
        first--;
    gx_tier_release(tier, row, first, end);
}

bool gx_pool_claim_prompt(gx_decoder *decoder, size_t row) {
    const gx_pool *pool = decoder->pool;
    const gx_sequence *sequence = &decoder->sequences[row];
    for (size_t index = 0; index < pool->tiers.count; index++) {
        gx_tier *tier = pool->tiers.items[index];
        if (tier->window == 0 && !gx_tier_claim(tier, row, sequence->cached / pool->page,
                                                gx_pool_pages_for(pool, sequence->count)))
            return false;
    }
    return true;
}

bool gx_pool_extend(gx_decoder *decoder, size_t row, size_t count) {
    const gx_pool *pool = decoder->pool;
    size_t position = decoder->sequences[row].cached;
    for (size_t index = 0; index < pool->tiers.count; index++) {
        gx_tier *tier = pool->tiers.items[index];
        leave_behind(pool, tier, row, position);
        if (count > 0 && !gx_tier_claim(tier, row, position / pool->page,
                                        gx_pool_pages_for(pool, position + count)))
            return false;
    }
    return true;
}
