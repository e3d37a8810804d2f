#include "core/generate/kv/paged.h"

#include "base/checked.h"

#include <string.h>

/* Sizes of 1 would take plans of their own, and each count of tiles a recording. */
static size_t bound_tile_count(size_t tiles) {
    size_t count = tiles > 0 ? 2 : 0;
    while (count < tiles)
        count *= 2;
    return count;
}

void gx_pack_open(gx_paged_cache *paged) {
    gx_pack *pack = &paged->pack;
    gx_arena *arena = paged->base.arena;
    if (pack->tile == 0)
        return;
    size_t tokens = paged->base.chunk + 1;
    size_t tiles = bound_tile_count(tokens / pack->tile + GX_MOST_PIECES);
    pack->tokens = GX_NEW_ARRAY(arena, int64_t, tokens);
    pack->gaps = GX_NEW_ARRAY(arena, int32_t, tokens);
    pack->places = GX_NEW_ARRAY(arena, int32_t, tokens);
    pack->tile_rows = GX_NEW_ARRAY(arena, int32_t, tiles * pack->tile);
    pack->tile_gaps = GX_NEW_ARRAY(arena, int32_t, tiles);
    for (size_t index = 0; index < paged->tiers.count; index++) {
        gx_tier *tier = paged->tiers.items[index];
        tier->piece_slots = GX_NEW_ARRAY(arena, int32_t, tokens);
        tier->tile_tables = GX_NEW_ARRAY(arena, int32_t, tiles * tier->width);
    }
}

void gx_pack_add(gx_pack *pack, size_t row, size_t count) {
    pack->pieces[pack->piece_count++] = (gx_chunk){row, row + 1, count};
    pack->token_count += count;
}

static size_t end_of(const gx_paged_cache *paged, gx_chunk piece) {
    return paged->base.sequences[piece.first].cached + piece.count;
}

size_t gx_pack_least_length(const gx_paged_cache *paged) {
    const gx_pack *pack = &paged->pack;
    size_t total = pack->piece_count > 0 ? pack->tile : 1;
    for (size_t index = 0; index < pack->piece_count; index++)
        if (end_of(paged, pack->pieces[index]) > total)
            total = end_of(paged, pack->pieces[index]);
    return total - 1;
}

void gx_pack_finish(gx_paged_cache *paged, bool were_read) {
    gx_pack *pack = &paged->pack;
    for (size_t index = 0; were_read && index < pack->piece_count; index++)
        paged->base.sequences[pack->pieces[index].first].cached += pack->pieces[index].count;
    pack->piece_count = pack->token_count = 0;
}

/* ---- Binding ---- */

typedef struct filling {
    gx_paged_cache *paged;
    size_t tokens; /* so far, as are the tiles */
    size_t tiles;
} filling;

static void add_token(filling *work, size_t row, size_t position, size_t place) {
    const gx_paged_cache *paged = work->paged;
    const gx_pack *pack = &paged->pack;
    pack->tokens[work->tokens] = paged->base.sequences[row].tokens[position];
    pack->gaps[work->tokens] = (int32_t)(paged->base.length - position);
    pack->places[work->tokens] = (int32_t)place;
    pack->tile_rows[place] = (int32_t)(paged->base.rows + work->tokens);
    for (size_t index = 0; index < paged->tiers.count; index++) {
        const gx_tier *tier = paged->tiers.items[index];
        size_t page = (size_t)gx_tier_table(tier, row)[position / paged->page];
        tier->piece_slots[work->tokens] = (int32_t)(page * paged->page + position % paged->page);
    }
    work->tokens++;
}

/* Of the tokens from `first` to `end` - 1. They end in the last column, as a step's do, so a short
 * tile starts with spare queries, whose results nothing reads. */
static void add_tile(filling *work, size_t row, size_t first, size_t end) {
    const gx_paged_cache *paged = work->paged;
    const gx_pack *pack = &paged->pack;
    memset(pack->tile_rows + work->tiles * pack->tile, 0, pack->tile * sizeof *pack->tile_rows);
    pack->tile_gaps[work->tiles] = (int32_t)(paged->base.length + 1 - end);
    for (size_t index = 0; index < paged->tiers.count; index++) {
        const gx_tier *tier = paged->tiers.items[index];
        memcpy(tier->tile_tables + work->tiles * tier->packed_width, gx_tier_table(tier, row),
               tier->packed_width * sizeof *tier->tile_tables);
    }
    work->tiles++;
    for (size_t position = first; position < end; position++)
        add_token(work, row, position, work->tiles * pack->tile - (end - position));
}

/* The last tiles of a piece take longest, so they come first. */
static void fill(filling *work) {
    const gx_paged_cache *paged = work->paged;
    const gx_pack *pack = &paged->pack;
    for (size_t index = 0; index < pack->piece_count; index++) {
        gx_chunk piece = pack->pieces[index];
        size_t start = paged->base.sequences[piece.first].cached;
        for (size_t end = start + piece.count, first; end > start; end = first) {
            first = end - gx_size_min(end - start, pack->tile);
            add_tile(work, piece.first, first, end);
        }
    }
    size_t row = pack->pieces[0].first;
    if (work->tokens == 1) /* twice does no harm, and needs no plan of its own */
        add_token(work, row, paged->base.sequences[row].cached, pack->tile - 1);
    for (size_t count = bound_tile_count(work->tiles); work->tiles < count;)
        add_tile(work, row, 1, 1);
}

static gx_status bind_list(gx_executor *executor, const char *name, gx_dtype type, size_t count,
                           void *data, gx_error *error) {
    int64_t length = (int64_t)count;
    gx_tensor tensor = {.type = type, .rank = 1, .shape = &length, .data = data};
    return gx_executor_set_input(executor, name, &tensor, error);
}

gx_status gx_pack_bind(gx_paged_cache *paged, gx_error *error) {
    const gx_pack *pack = &paged->pack;
    gx_executor *executor = paged->base.executor;
    filling work = {paged};
    if (pack->tile == 0)
        return GX_OK;
    fill(&work);
    for (size_t index = 0; index < paged->tiers.count; index++) {
        const gx_tier *tier = paged->tiers.items[index];
        GX_TRY(bind_list(executor, tier->piece_slots_name, GX_I32, work.tokens, tier->piece_slots,
                         error));
        GX_TRY(gx_bind_matrix(executor, tier->tile_tables_name, GX_I32, work.tiles,
                              work.tiles > 0 ? tier->packed_width : 1, tier->tile_tables, error));
    }
    GX_TRY(bind_list(executor, GX_PACKED_TOKENS, GX_I64, work.tokens, pack->tokens, error));
    GX_TRY(bind_list(executor, GX_PACKED_GAPS, GX_I32, work.tokens, pack->gaps, error));
    GX_TRY(bind_list(executor, GX_PACKED_PLACES, GX_I32, work.tokens, pack->places, error));
    GX_TRY(gx_bind_matrix(executor, GX_TILE_ROWS, GX_I32, work.tiles, pack->tile, pack->tile_rows,
                          error));
    return gx_bind_matrix(executor, GX_TILE_GAPS, GX_I32, work.tiles, 1, pack->tile_gaps, error);
}
