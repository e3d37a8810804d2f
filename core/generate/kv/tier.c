/* Which sequences hold each page of a tier. */
#include "core/generate/kv/paged.h"

#include "base/checked.h"

void gx_tier_init(gx_tier *tier, gx_arena *arena, size_t batch, size_t width, size_t most_pages) {
    tier->width = width;
    tier->limit = 1 + (most_pages < batch * width ? most_pages : batch * width);
    tier->capacity = 1;
    tier->tables = GX_NEW_ARRAY(arena, int32_t, batch * width);
    tier->packed = GX_NEW_ARRAY(arena, int32_t, batch * width);
    tier->holders = GX_NEW_ARRAY(arena, int32_t, tier->limit);
    tier->free_pages = GX_NEW_ARRAY(arena, int32_t, tier->limit);
}

size_t gx_tier_missing(const gx_tier *tier, size_t row, size_t first, size_t end) {
    size_t count = 0;
    for (size_t index = first; index < end; index++)
        count += gx_tier_table(tier, row)[index] == 0;
    return count;
}

/* Growing copies the stores, so it is by a quarter at least. */
void gx_tier_make_room(gx_tier *tier, size_t pages) {
    if (tier->free_count >= pages || tier->capacity == tier->limit)
        return;
    size_t more = (size_t)gx_max((int64_t)(pages - tier->free_count), (int64_t)tier->capacity / 4);
    size_t capacity = more < tier->limit - tier->capacity ? tier->capacity + more : tier->limit;
    for (size_t page = capacity; page-- > tier->capacity;)
        tier->free_pages[tier->free_count++] = (int32_t)page;
    tier->capacity = capacity;
    tier->is_changed = true;
}

static int32_t take_page(gx_tier *tier) {
    size_t last = --tier->free_count;
    size_t chosen = tier->shuffles ? gx_hash_integer((gx_hash){0}, last).low % (last + 1) : last;
    int32_t page = tier->free_pages[chosen];
    tier->free_pages[chosen] = tier->free_pages[last];
    tier->holders[page] = 1;
    tier->is_changed = true;
    return page;
}

bool gx_tier_claim(gx_tier *tier, size_t row, size_t first, size_t end) {
    size_t missing = gx_tier_missing(tier, row, first, end);
    gx_tier_make_room(tier, missing);
    if (tier->free_count < missing)
        return false;
    int32_t *table = gx_tier_table(tier, row);
    for (size_t index = first; index < end; index++)
        if (table[index] == 0)
            table[index] = take_page(tier);
    return true;
}

void gx_tier_release(gx_tier *tier, size_t row, size_t first, size_t end) {
    int32_t *table = gx_tier_table(tier, row);
    for (size_t index = first; index < end; index++) {
        int32_t page = table[index];
        table[index] = 0;
        if (page != 0 && --tier->holders[page] == 0)
            tier->free_pages[tier->free_count++] = page;
        tier->is_changed |= page != 0;
    }
}

void gx_tier_share(gx_tier *tier, size_t row, size_t donor, size_t end) {
    gx_tier_release(tier, row, 0, tier->width);
    for (size_t index = 0; index < end; index++) {
        int32_t page = gx_tier_table(tier, donor)[index];
        gx_tier_table(tier, row)[index] = page;
        tier->holders[page] += page != 0;
    }
    tier->is_changed = true;
}
