/* Numbers the token ids that have a basis row. Row 0 takes the writes that are not wanted. */
#include "core/generate/kv/kv_cache.h"

enum {
    FEWEST_ROWS = 64
};

typedef struct numbering {
    gx_decoder *decoder;
    size_t first;
    size_t end;
    size_t count;
} numbering;

static void number_token(gx_basis *basis, int64_t id, size_t fed) {
    int32_t *row = gx_table_get(&basis->rows, &id, sizeof id);
    if (!row) {
        row = GX_NEW(&basis->arena, int32_t);
        *row = (int32_t)basis->rows.count + 1;
        gx_table_put(&basis->rows, &basis->arena, &id, sizeof id, row);
        basis->fed_writes[fed] = *row;
    }
    basis->fed_rows[fed] = *row;
}

static gx_status number_tokens(void *context, gx_error *error) {
    (void)error;
    const numbering *work = context;
    gx_kv_cache *kv = work->decoder->kv;
    for (size_t fed = 0; fed < (work->end - work->first) * work->count; fed++) {
        size_t row = work->first + fed / work->count;
        const gx_sequence *sequence = &work->decoder->sequences[row];
        kv->basis.fed_rows[fed] = 0;
        kv->basis.fed_writes[fed] = 0;
        if (!kv->members[row].is_idle)
            number_token(&kv->basis, sequence->tokens[sequence->cached + fed % work->count], fed);
    }
    return GX_OK;
}

gx_status gx_basis_bind(gx_decoder *decoder, size_t first, size_t end, size_t count,
                        gx_error *error) {
    gx_basis *basis = &decoder->kv->basis;
    if (basis->stores.count == 0)
        return GX_OK;
    numbering work = {decoder, first, end, count};
    GX_TRY(gx_arena_guard(&basis->arena, number_tokens, &work, error));
    int64_t rows = (int64_t)basis->rows.count;
    if (basis->size <= rows) {
        basis->size = (rows + rows / 4) / FEWEST_ROWS * FEWEST_ROWS + FEWEST_ROWS;
        GX_TRY(gx_stores_resize(decoder, basis->stores, GX_POOL_BASIS_SIZE, &basis->size, error));
    }
    GX_TRY(gx_kv_cache_bind(decoder, GX_POOL_BASIS_ROWS, GX_I32, end - first, count,
                            basis->fed_rows, error));
    return gx_kv_cache_bind(decoder, GX_POOL_BASIS_WRITES, GX_I32, end - first, count,
                            basis->fed_writes, error);
}

void gx_basis_clear(gx_basis *basis) {
    basis->rows = (gx_table){0};
    gx_arena_reset(&basis->arena);
}
