/* Numbers the token ids that have a basis row. Row 0 takes the writes that are not wanted. */
#include "core/generate/kv/paged.h"

typedef struct numbering {
    gx_paged_cache *paged;
    gx_chunk chunk;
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
    gx_basis *basis = &work->paged->basis;
    gx_chunk chunk = work->chunk;
    for (size_t fed = 0; fed < (chunk.end - chunk.first) * chunk.count; fed++) {
        const gx_sequence *sequence = &work->paged->base.sequences[chunk.first + fed / chunk.count];
        basis->fed_rows[fed] = 0;
        basis->fed_writes[fed] = 0;
        if (!sequence->is_idle)
            number_token(basis, sequence->tokens[sequence->cached + fed % chunk.count], fed);
    }
    return GX_OK;
}

gx_status gx_basis_bind(gx_paged_cache *paged, gx_chunk chunk, gx_error *error) {
    gx_basis *basis = &paged->basis;
    gx_executor *executor = paged->base.executor;
    if (basis->stores.count == 0)
        return GX_OK;
    numbering work = {paged, chunk};
    GX_TRY(gx_arena_guard(&basis->arena, number_tokens, &work, error));
    int64_t rows = (int64_t)basis->rows.count;
    if (basis->size <= rows) {
        basis->size = (rows + rows / 4) / GX_BASIS_GROWTH * GX_BASIS_GROWTH + GX_BASIS_GROWTH;
        GX_TRY(gx_stores_resize(executor, basis->stores, GX_PAGED_BASIS_SIZE, &basis->size, error));
    }
    size_t sequences = chunk.end - chunk.first;
    GX_TRY(gx_bind_matrix(executor, GX_PAGED_BASIS_ROWS, GX_I32, sequences, chunk.count,
                          basis->fed_rows, error));
    return gx_bind_matrix(executor, GX_PAGED_BASIS_WRITES, GX_I32, sequences, chunk.count,
                          basis->fed_writes, error);
}

void gx_basis_clear(gx_basis *basis) {
    basis->rows = (gx_table){0};
    gx_arena_reset(&basis->arena);
}
