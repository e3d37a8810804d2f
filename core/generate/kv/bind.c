/* Binding the inputs that a paged cache adds to a model. */
#include "core/generate/kv/paged.h"

#include <string.h>

enum {
    NARROWEST_TABLE = 64
};

gx_status gx_stores_feed_back(gx_executor *executor, gx_stores_of_rows stores, gx_error *error) {
    for (size_t index = 0; index < stores.count; index++) {
        const gx_cache *store = &stores.items[index];
        GX_TRY(gx_executor_feed_back(executor, store->present, store->past, error));
        if (store->is_pinned)
            GX_TRY(gx_executor_pin_state(executor, store->past, error));
    }
    return GX_OK;
}

gx_status gx_stores_resize(gx_executor *executor, gx_stores_of_rows stores, const char *name,
                           int64_t *size, gx_error *error) {
    for (size_t index = 0; index < stores.count; index++)
        GX_TRY(gx_executor_reserve_state(executor, stores.items[index].past, *size, error));
    gx_tensor tensor = {.type = GX_I64, .data = size};
    return gx_executor_set_input(executor, name, &tensor, error);
}

gx_status gx_stores_empty(gx_executor *executor, gx_stores_of_rows stores, gx_error *error) {
    for (size_t index = 0; index < stores.count; index++)
        GX_TRY(gx_executor_set_input(executor, stores.items[index].past, &stores.items[index].empty,
                                     error));
    return GX_OK;
}

gx_status gx_tier_bind(gx_paged_cache *paged, gx_tier *tier, gx_chunk chunk, size_t reach,
                       gx_error *error) {
    gx_executor *executor = paged->base.executor;
    size_t rows = chunk.end - chunk.first;
    size_t width = NARROWEST_TABLE;
    while (width < gx_paged_pages_for(paged, reach))
        width *= 2;
    width = width < tier->width ? width : tier->width;
    memset(tier->packed, 0, rows * width * sizeof *tier->packed);
    for (size_t row = chunk.first; row < chunk.end; row++)
        if (!paged->base.sequences[row].is_idle)
            memcpy(tier->packed + (row - chunk.first) * width, gx_tier_table(tier, row),
                   width * sizeof *tier->packed);
    int64_t size = (int64_t)(tier->capacity * paged->page);
    if (size != tier->size) {
        tier->size = size;
        GX_TRY(gx_stores_resize(executor, tier->stores, tier->size_name, &tier->size, error));
    }
    tier->packed_width = width;
    tier->is_changed = false;
    return gx_bind_matrix(executor, tier->table_name, GX_I32, rows, width, tier->packed, error);
}

gx_status gx_paged_bind_length(gx_paged_cache *paged, gx_error *error) {
    int64_t length = (int64_t)paged->base.length;
    gx_tensor past = {.type = GX_F32, .rank = 1, .shape = &length, .data = paged->past_length};
    return gx_executor_set_input(paged->base.executor, GX_PAGED_PAST_LENGTH, &past, error);
}
