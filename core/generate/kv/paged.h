/* A KV cache as pages from a pool. The device holds stores of rows and reads them through tables;
 * the host decides which sequence holds which page. A ring is a tier whose old pages go back to the
 * pool, and a fork is two tables that name the same pages. */
#ifndef GX_CORE_GENERATE_KV_PAGED_H
#define GX_CORE_GENERATE_KV_PAGED_H

#include "base/table.h"
#include "core/generate/kv/packing.h"

/* The cache's length is the size of a float32 state whose contents nothing reads. As a state it
 * advances with no word from the host, and shares the wide buckets of those that grow in place. */
#define GX_PAGED_PAST_LENGTH "gx.past_length"
#define GX_PAGED_TOTAL_LENGTH "gx.total_length"

#define GX_PAGED_BASIS_ROWS "gx.basis_rows"     /* int32 [batch, new] */
#define GX_PAGED_BASIS_WRITES "gx.basis_writes" /* the same for a row's first token, else 0 */
#define GX_PAGED_BASIS_SIZE "gx.basis_size"

typedef struct gx_cache_layout {
    const char *name;
    int64_t bits; /* of a code; 0 for exact rows */
    bool has_hot_tier;
    bool has_basis;
} gx_cache_layout;

typedef GX_ARRAY(gx_cache) gx_stores_of_rows;

/* Pages that several stores use alike. Page 0 stands for none. */
typedef struct gx_tier {
    size_t window; /* the latest tokens of a sequence, which are all that it needs; 0: all */
    bool is_hot;   /* what it lacks is read from another tier */
    const char *table_name;
    const char *size_name;
    const char *slots_name;
    gx_stores_of_rows stores;

    size_t width;    /* of a table */
    int32_t *tables; /* of each sequence */
    int32_t *packed; /* their starts, as they are bound */
    size_t packed_width;
    int32_t *holders; /* how many sequences hold each page */
    int32_t *free_pages;
    size_t free_count;
    size_t capacity; /* in pages, page 0 included; so is the limit */
    size_t limit;
    int64_t size; /* in slots, as it is bound */
    bool is_changed;
    bool shuffles;

    /* For a pack: the slot of each of its tokens, and the table of each tile. */
    const char *piece_slots_name;
    const char *tile_tables_name;
    int32_t *piece_slots;
    int32_t *tile_tables;
} gx_tier;

#define GX_BASIS_GROWTH 64 /* its stores have a multiple of so many rows */

/* The first row that a token id gets stays its basis. */
typedef struct gx_basis {
    gx_stores_of_rows stores;
    gx_arena arena;
    gx_table rows; /* by token id */
    int64_t size;
    int32_t *fed_rows;
    int32_t *fed_writes;
} gx_basis;

typedef struct gx_paged_cache {
    gx_kv_cache base;
    const gx_cache_layout *layout;
    size_t page; /* in tokens; so is `hot` */
    size_t hot;
    GX_ARRAY(gx_tier *) tiers;
    gx_basis basis;
    gx_pack pack;
    float *past_length;
    size_t admitted;   /* the sequences before this one have the pages for their prompts */
    size_t prefilled;  /* and those before this one have read them */
    gx_error shortage; /* the first in this call */
} gx_paged_cache;

/* ---- paged.c ---- */

/* These two allocate in the base's arena. */
gx_paged_cache *gx_paged_new(const gx_kv_cache *base, const gx_cache_layout *layout,
                             const gx_decoder_options *options);

/* For the tiers that rewriting has found. `most_tokens` limits the pool, unless it is 0. */
void gx_paged_make_tables(gx_paged_cache *paged, size_t most_tokens, bool shuffles);

/* Empties every sequence, and shrinks the pool to nothing. */
gx_status gx_paged_clear(gx_paged_cache *paged, gx_error *error);

/* Shares what it can of a prompt with other sequences, and gets the pages for the rest. */
bool gx_paged_admit(gx_paged_cache *paged, size_t row);

/* For a chunk of one sequence, which has its pages. */
gx_status gx_paged_bind_prompt(gx_paged_cache *paged, gx_chunk chunk, gx_error *error);

/* Makes the sequences of a step, and its pack, end in the same column. */
gx_status gx_paged_line_up(gx_paged_cache *paged, gx_error *error);

/* ---- survey.c ---- */

/* One cache of the model, and the node that appends to it. */
typedef struct gx_cache_use {
    const gx_cache *cache;
    gx_value *past;
    const gx_node *node; /* a Concat or a GroupQueryAttention */
    size_t window;       /* the tokens that the node can see; 0: all */
} gx_cache_use;

typedef struct gx_cache_survey {
    size_t count;
    gx_cache_use *uses;
    bool has_windows;
} gx_cache_survey;

/* GX_UNSUPPORTED says why the model cannot take the layout. The model's arena is guarded. */
gx_status gx_caches_survey(const gx_kv_cache *kv, const gx_cache_layout *layout,
                           gx_cache_survey *out, gx_error *error);

/* ---- graph.c ---- */

/* Gives the model stores in the place of its caches, and finds the tiers. Its arena is guarded. */
gx_status gx_paged_rewrite(gx_paged_cache *paged, const gx_cache_survey *survey, gx_error *error);

/* ---- tier.c. Pages of a sequence are named by a range of their numbers. ---- */

void gx_tier_init(gx_tier *tier, gx_arena *arena, size_t batch, size_t width, size_t most_pages);

static inline int32_t *gx_tier_table(const gx_tier *tier, size_t row) {
    return tier->tables + row * tier->width;
}

size_t gx_tier_missing(const gx_tier *tier, size_t row, size_t first, size_t end);

/* Grows, as far as the limit allows, until so many pages are free. */
void gx_tier_make_room(gx_tier *tier, size_t pages);

/* Takes all the missing pages, or none. */
bool gx_tier_claim(gx_tier *tier, size_t row, size_t first, size_t end);
void gx_tier_release(gx_tier *tier, size_t row, size_t first, size_t end);

/* Gives a sequence the donor's first pages in the place of all its own. */
void gx_tier_share(gx_tier *tier, size_t row, size_t donor, size_t end);

/* ---- sequences.c ---- */

size_t gx_paged_pages_for(const gx_paged_cache *paged, size_t tokens);

/* Cuts a sequence's `cached` to what its pages can continue from, and gives the others back. */
void gx_paged_settle(gx_paged_cache *paged, size_t row);

/* Settles a sequence that was cut short, which leaves a page that it shares only in part. */
void gx_paged_rewind(gx_paged_cache *paged, size_t row);

/* Shares the pages of the sequence that has the longest start in common with this one. */
void gx_paged_adopt(gx_paged_cache *paged, size_t row);

/* The most tokens for which one sequence alone could do the following. */
size_t gx_paged_longest_prompt(const gx_paged_cache *paged);

/* Gets the pages that a whole prompt keeps, so that one which is too long takes none. */
bool gx_paged_claim_prompt(gx_paged_cache *paged, size_t row);

/* Gets the pages for a sequence's next `count` tokens, and returns those behind its windows. */
bool gx_paged_extend(gx_paged_cache *paged, size_t row, size_t count);

/* Gets a step's sequences the pages for a page of tokens more, where the pool can well spare them.
 * Otherwise nearly each step of a large batch would wait for a new table. */
void gx_paged_claim_ahead(gx_paged_cache *paged);

/* Makes two sequences change places. Nothing moves on the device. */
void gx_paged_swap(gx_paged_cache *paged, size_t row, size_t other);

/* ---- basis.c ---- */

gx_status gx_basis_bind(gx_paged_cache *paged, gx_chunk chunk, gx_error *error);
void gx_basis_clear(gx_basis *basis);

/* ---- bind.c ---- */

gx_status gx_stores_feed_back(gx_executor *executor, gx_stores_of_rows stores, gx_error *error);
gx_status gx_stores_empty(gx_executor *executor, gx_stores_of_rows stores, gx_error *error);

/* Binds the number of slots that these stores are to have. */
gx_status gx_stores_resize(gx_executor *executor, gx_stores_of_rows stores, const char *name,
                           int64_t *size, gx_error *error);

/* Binds the tables of a chunk's sequences, for positions below `reach`. */
gx_status gx_tier_bind(gx_paged_cache *paged, gx_tier *tier, gx_chunk chunk, size_t reach,
                       gx_error *error);

gx_status gx_paged_bind_length(gx_paged_cache *paged, gx_error *error);

#endif
