/* Binding the inputs that a pool adds to a model. */
#include "core/generate/kv/kv_cache.h"

#include <string.h>

enum {
    NARROWEST_TABLE = 64
};

gx_status gx_kv_cache_bind(gx_decoder *decoder, const char *name, gx_dtype type, size_t rows,
                           size_t columns, void *data, gx_error *error) {
    int64_t shape[] = {(int64_t)rows, (int64_t)columns};
    gx_tensor tensor = {.type = type, .rank = 2, .shape = shape, .data = data};
    return gx_executor_set_input(decoder->executor, name, &tensor, error);
}

gx_status gx_stores_resize(gx_decoder *decoder, gx_stores_of_rows stores, const char *name,
                           int64_t *size, gx_error *error) {
    for (size_t index = 0; index < stores.count; index++)
        GX_TRY(
            gx_executor_reserve_state(decoder->executor, stores.items[index].past, *size, error));
    gx_tensor tensor = {.type = GX_I64, .data = size};
    return gx_executor_set_input(decoder->executor, name, &tensor, error);
}

gx_status gx_stores_empty(gx_decoder *decoder, gx_stores_of_rows stores, gx_error *error) {
    for (size_t index = 0; index < stores.count; index++)
        GX_TRY(gx_executor_set_input(decoder->executor, stores.items[index].past,
                                     &stores.items[index].empty, error));
    return GX_OK;
}

gx_status gx_tier_bind(gx_decoder *decoder, gx_tier *tier, size_t first, size_t end, size_t tokens,
                       gx_error *error) {
    const gx_kv_cache *kv = decoder->kv;
    size_t width = NARROWEST_TABLE;
    while (width < gx_kv_cache_pages_for(kv, tokens))
        width *= 2;
    width = width < tier->width ? width : tier->width;
    memset(tier->packed, 0, (end - first) * width * sizeof *tier->packed);
    for (size_t row = first; row < end; row++)
        if (!kv->members[row].is_idle)
            memcpy(tier->packed + (row - first) * width, gx_tier_table(tier, row),
                   width * sizeof *tier->packed);
    int64_t size = (int64_t)(tier->capacity * kv->page);
    if (size != tier->size) {
        tier->size = size;
        GX_TRY(gx_stores_resize(decoder, tier->stores, tier->size_name, &tier->size, error));
    }
    tier->packed_width = width;
    tier->is_changed = false;
    return gx_kv_cache_bind(decoder, tier->table_name, GX_I32, end - first, width, tier->packed,
                            error);
}

gx_status gx_kv_cache_bind_past(gx_decoder *decoder, size_t past, gx_error *error) {
    int64_t length = (int64_t)past;
    gx_tensor ruler = {.type = GX_F32, .rank = 1, .shape = &length, .data = decoder->kv->ruler};
    return gx_executor_set_input(decoder->executor, GX_POOL_RULER, &ruler, error);
}
