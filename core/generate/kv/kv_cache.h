/* A decoder's sequences, and the keys and values that are kept of them. The cache decides what each
 * run reads and binds its own inputs; the decoder binds the tokens, and runs the model. */
#ifndef GX_CORE_GENERATE_KV_KV_CACHE_H
#define GX_CORE_GENERATE_KV_KV_CACHE_H

#include "base/table.h"
#include "core/generate/kv/pieces.h"
#include "core/tools.h"

enum {
    GX_USUAL_PAGE = 64
};

/* The tokens that each copy of a sequence's fixed-size states has read; 0: there is no such copy.
 */
typedef struct gx_state_lengths {
    size_t live;       /* on the device */
    size_t parked;     /* on the host, while other sequences run */
    size_t checkpoint; /* on the host, from near the end of a prompt */
} gx_state_lengths;

/* What a sequence is asked to generate. */
typedef struct gx_task {
    const gx_generation *asked;
    size_t number; /* by which callbacks and messages know the sequence */
    size_t prompt_length;
    gx_hash stream;    /* from which its draws come */
    gx_error *failure; /* if set, takes an error that is its alone, and the others go on */
} gx_task;

/* Its last token is never cached before generating starts: that is the first step's input. */
typedef struct gx_sequence {
    int64_t *tokens; /* with room for the context */
    size_t count;
    size_t cached;       /* the first tokens, whose keys and values the cache holds */
    size_t goal;         /* the count at which it stops generating */
    int32_t rope_offset; /* with which those keys were rotated */
    bool is_idle;        /* it sits out the remaining steps */
    gx_state_lengths states;
    gx_piece *pieces;
    gx_task task;
} gx_sequence;

/* What one run reads: `count` tokens of each of the sequences `first` to `end` - 1. */
typedef struct gx_chunk {
    size_t first;
    size_t end;
    size_t count;
    bool is_step; /* it has all the `rows`, and chooses their next tokens */
    bool ends_at_checkpoint;
} gx_chunk;

/* The host's copies of one fixed-size state, each with a row for every sequence. */
typedef struct gx_state_copies {
    char *parked;
    char *checkpoints;
} gx_state_copies;

typedef struct gx_kv_cache gx_kv_cache;

/* What differs between contiguous and paged caches. */
typedef struct gx_kv_operations {
    bool is_paged; /* sequences are independent: an empty or finished one sits out */

    /* Feeds its states back, once there is an executor. */
    gx_status (*connect)(gx_kv_cache *kv, gx_error *error);

    /* Drops what lies beyond each sequence's `cached`. A call may prefill more than once. */
    gx_status (*begin_prefill)(gx_kv_cache *kv, gx_error *error);

    /* Sets the length and the gaps for the next chunk of the prompts, or for the first step. */
    gx_status (*prepare_chunk)(gx_kv_cache *kv, gx_chunk *out, gx_error *error);

    /* Before a step. A sequence for which there is no room has reached its goal. */
    gx_status (*prepare_step)(gx_kv_cache *kv, gx_error *error);

    /* Whether the next step needs no preparing, so that it can be started early. */
    bool (*is_ready)(const gx_kv_cache *kv);

    /* Takes back the steps beyond this length. */
    gx_status (*truncate)(gx_kv_cache *kv, size_t length, gx_error *error);

    /* Ends a call that has prefilled, and gives its status. */
    gx_status (*finish)(gx_kv_cache *kv, gx_status status, gx_error *error);

    /* After a sequence has been cut short, and after it has become a copy of another. */
    void (*rewind)(gx_kv_cache *kv, size_t row);
    void (*fork)(gx_kv_cache *kv, size_t row);

    /* Prepares the first chunk, or the step after the prompts, with nothing really cached. */
    gx_status (*prepare_plan)(gx_kv_cache *kv, bool is_prefill, gx_chunk *out, gx_error *error);

    void (*close)(gx_kv_cache *kv);
} gx_kv_operations;

struct gx_kv_cache {
    const gx_kv_operations *operations;
    const gx_kv_model *model;
    gx_arena *arena;
    gx_executor *executor;
    size_t first_store; /* the outputs from here on hold keys and values */
    size_t batch;
    size_t rows; /* the first sequences, which a step has; only a scheduler leaves any out */
    size_t context;
    size_t chunk; /* the most prompt tokens of a sequence in one run */
    gx_sequence *sequences;

    /* The next run writes from column `length` on. Position = column - gaps[sequence]. */
    size_t length;
    int32_t *gaps;
    int32_t *rope_offsets;
    size_t room; /* the length that this call is expected to reach */

    gx_state_copies *state_copies;
    gx_chunk live_rows;         /* the sequences whose states the executor has */
    size_t checkpoint_interval; /* in tokens */
};

/* Makes the cache that the options or the model call for, in the guarded `arena`, and rewrites the
 * model if it is paged. The options' batch, context and chunk are not 0. */
gx_status gx_kv_cache_open(gx_arena *arena, const gx_kv_model *model,
                           const gx_decoder_options *options, bool shuffles, gx_kv_cache **out,
                           gx_error *error);

gx_status gx_kv_cache_connect(gx_kv_cache *kv, gx_executor *executor, gx_error *error);
void gx_kv_cache_close(gx_kv_cache *kv);

/* Settles what a sequence keeps. */
void gx_kv_cache_review_sequence(gx_kv_cache *kv, size_t row);

/* Does that for all the `rows`, and sets `room` for `max_tokens` more; 0: an unknown number. */
void gx_kv_cache_review(gx_kv_cache *kv, size_t max_tokens);

/* Binds the gaps of a chunk's sequences, their RoPE offsets and their fixed-size states. */
gx_status gx_kv_cache_bind_rows(gx_kv_cache *kv, gx_chunk chunk, gx_error *error);

/* Notes that a chunk's sequences are cached up to column `length`. */
void gx_kv_cache_commit(gx_kv_cache *kv, gx_chunk chunk, size_t length);

/* Whether a sequence, with `more` tokens, is past the switch of Long RoPE, and its keys are not. */
bool gx_kv_cache_is_stale(const gx_kv_cache *kv, size_t row, size_t more);

/* Notes that nothing is cached from column `length` on. */
void gx_kv_cache_forget(gx_kv_cache *kv, size_t length);

/* Makes a sequence a copy of another. */
gx_status gx_kv_cache_fork(gx_kv_cache *kv, size_t from, size_t to, gx_error *error);
void gx_kv_cache_rewind(gx_kv_cache *kv, size_t row, size_t count);

gx_status gx_bind_matrix(gx_executor *executor, const char *name, gx_dtype type, size_t rows,
                         size_t columns, void *data, gx_error *error);

extern const gx_kv_operations gx_contiguous_operations;

#endif
