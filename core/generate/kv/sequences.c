/* The pages that a sequence needs. Sequences share a page only while they have the same tokens up
 * to its end. So whichever writes there writes the same, and no page is ever copied. */
#include "core/generate/kv/paged.h"

#include "base/checked.h"
#include "core/generate/kv/states.h"

#include <string.h>

size_t gx_paged_pages_for(const gx_paged_cache *paged, size_t tokens) {
    return (tokens + paged->page - 1) / paged->page;
}

/* The first page that the token at `position` looks at. */
static size_t first_page_seen(const gx_paged_cache *paged, const gx_tier *tier, size_t position) {
    return tier->window == 0 || position < tier->window
               ? 0
               : (position + 1 - tier->window) / paged->page;
}

/* The most tokens, up to `length`, after which a sequence's pages let it go on. */
static size_t usable_length(const gx_paged_cache *paged, size_t row, size_t length) {
    for (size_t index = 0; index < paged->tiers.count && length % paged->page != 0; index++)
        if (gx_tier_table(paged->tiers.items[index], row)[length / paged->page] == 0)
            length -= length % paged->page;
    for (size_t index = 0; index < paged->tiers.count; index++) {
        const gx_tier *tier = paged->tiers.items[index];
        if (!tier->is_hot && gx_tier_missing(tier, row, first_page_seen(paged, tier, length),
                                             gx_paged_pages_for(paged, length)) > 0)
            return 0;
    }
    return length;
}

void gx_paged_settle(gx_paged_cache *paged, size_t row) {
    gx_sequence *sequence = &paged->base.sequences[row];
    for (size_t with_pages = SIZE_MAX; sequence->cached != with_pages;) {
        with_pages = usable_length(paged, row, sequence->cached);
        sequence->cached = gx_states_usable(&paged->base, row, with_pages);
    }
    for (size_t index = 0; index < paged->tiers.count; index++) {
        gx_tier *tier = paged->tiers.items[index];
        gx_tier_release(tier, row, gx_paged_pages_for(paged, sequence->cached), tier->width);
    }
}

void gx_paged_rewind(gx_paged_cache *paged, size_t row) {
    size_t open_page = paged->base.sequences[row].count / paged->page;
    for (size_t index = 0; index < paged->tiers.count; index++) {
        gx_tier *tier = paged->tiers.items[index];
        if (tier->holders[gx_tier_table(tier, row)[open_page]] > 1)
            gx_tier_release(tier, row, open_page, open_page + 1);
    }
    gx_paged_settle(paged, row);
}

/* In whole pages, of which the donor has cached at least a part. */
static size_t common_tokens(const gx_paged_cache *paged, const gx_sequence *own,
                            const gx_sequence *donor) {
    size_t end = gx_size_min(own->count, donor->count);
    end = gx_size_min(end, gx_pieces_common(paged->base.model, own->pieces, donor->pieces));
    size_t common = 0;
    while (common + paged->page <= end && common < donor->cached &&
           memcmp(own->tokens + common, donor->tokens + common, paged->page * sizeof(int64_t)) == 0)
        common += paged->page;
    return common;
}

void gx_paged_adopt(gx_paged_cache *paged, size_t row) {
    gx_sequence *own = &paged->base.sequences[row];
    if (own->count == 0)
        return;
    size_t most = gx_size_min(own->count - 1, own->count - own->count % paged->page);
    for (size_t other = 0; other < paged->base.batch && own->cached < most; other++) {
        const gx_sequence *donor = &paged->base.sequences[other];
        if (donor->cached <= own->cached || donor->rope_offset != own->rope_offset)
            continue;
        size_t length =
            gx_size_min(gx_size_min(common_tokens(paged, own, donor), donor->cached), most);
        length = usable_length(paged, other, gx_states_shareable(&paged->base, other, length));
        if (length <= own->cached)
            continue;
        for (size_t index = 0; index < paged->tiers.count; index++)
            gx_tier_share(paged->tiers.items[index], row, other, gx_paged_pages_for(paged, length));
        gx_states_adopt(&paged->base, row, other);
        own->cached = length;
    }
}

/* One page more than is seen stays, so that a short rewind costs nothing. */
static void leave_behind(const gx_paged_cache *paged, gx_tier *tier, size_t row, size_t position) {
    size_t end = first_page_seen(paged, tier, position);
    end -= end > 0;
    size_t first = end;
    while (first > 0 && gx_tier_table(tier, row)[first - 1] != 0)
        first--;
    gx_tier_release(tier, row, first, end);
}

size_t gx_paged_longest_prompt(const gx_paged_cache *paged) {
    size_t longest = SIZE_MAX;
    for (size_t index = 0; index < paged->tiers.count; index++) {
        const gx_tier *tier = paged->tiers.items[index];
        if (tier->window == 0)
            longest = gx_size_min(longest, (tier->limit - 1) * paged->page);
    }
    return longest;
}

bool gx_paged_claim_prompt(gx_paged_cache *paged, size_t row) {
    const gx_sequence *sequence = &paged->base.sequences[row];
    for (size_t index = 0; index < paged->tiers.count; index++) {
        gx_tier *tier = paged->tiers.items[index];
        if (tier->window == 0 && !gx_tier_claim(tier, row, sequence->cached / paged->page,
                                                gx_paged_pages_for(paged, sequence->count)))
            return false;
    }
    return true;
}

bool gx_paged_extend(gx_paged_cache *paged, size_t row, size_t count) {
    size_t position = paged->base.sequences[row].cached;
    for (size_t index = 0; index < paged->tiers.count; index++) {
        gx_tier *tier = paged->tiers.items[index];
        leave_behind(paged, tier, row, position);
        if (count > 0 && !gx_tier_claim(tier, row, position / paged->page,
                                        gx_paged_pages_for(paged, position + count)))
            return false;
    }
    return true;
}

void gx_paged_claim_ahead(gx_paged_cache *paged) {
    enum {
        SPARE_PAGES = 8 /* for each sequence */
    };
    const gx_kv_cache *kv = &paged->base;
    for (size_t index = 0; index < paged->tiers.count; index++) {
        gx_tier *tier = paged->tiers.items[index];
        if (!tier->is_changed ||
            tier->free_count + tier->limit - tier->capacity < SPARE_PAGES * kv->rows)
            continue;
        for (size_t row = 0; row < kv->rows && tier->free_count > 0; row++) {
            const gx_sequence *sequence = &kv->sequences[row];
            size_t next = sequence->cached / paged->page + 1;
            if (!sequence->is_idle &&
                next * paged->page + 1 < gx_size_min(sequence->goal, kv->context))
                gx_tier_claim(tier, row, next, next + 1);
        }
    }
}

void gx_paged_swap(gx_paged_cache *paged, size_t row, size_t other) {
    gx_sequence *sequences = paged->base.sequences;
    gx_sequence sequence = sequences[row];
    sequences[row] = sequences[other];
    sequences[other] = sequence;
    for (size_t index = 0; index < paged->tiers.count; index++) {
        gx_tier *tier = paged->tiers.items[index];
        int32_t *first = gx_tier_table(tier, row);
        int32_t *second = gx_tier_table(tier, other);
        for (size_t page = 0; page < tier->width; page++) {
            int32_t entry = first[page];
            first[page] = second[page];
            second[page] = entry;
        }
    }
}
