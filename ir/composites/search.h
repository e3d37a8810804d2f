/* GreedySearch, Sampling and BeamSearch, as a Loop round the node's own decoder. The parts share
 * these named values. A *row* is one beam of one sample, and sizes are int64 [1].
 *
 *     batch, beams, max_length, prompt_length
 *     owners     [rows]           the sample of each row
 *     sequences  [rows, length]   int64, from the prompt on
 *     fresh      [rows, new]      their last tokens, which the decoder has not seen
 *     parents    [rows]           with beams, the row of the caches that each row goes on from
 *     cache_N                     the keys and values of the tokens that it has seen
 *     logits     [rows, any, vocabulary], and float32 scores [rows, vocabulary] of the last */
#ifndef GX_IR_COMPOSITES_SEARCH_H
#define GX_IR_COMPOSITES_SEARCH_H

#include "ir/composites/spelling.h"

/* The attribute `model_type`. */
typedef enum gx_search_model {
    GX_SEARCH_GPT,
    GX_SEARCH_T5,
    GX_SEARCH_WHISPER
} gx_search_model;

typedef struct gx_search {
    gx_spelling *spelling;
    gx_search_model model;
    bool has_beams;
    size_t cache_count;
} gx_search;

/* Names `sequences`, `fresh` and the caches, and runs the encoder or the decoder of prompts.
 * Returns whether that also gave the first `logits`. */
bool gx_search_start(gx_search *search);

/* Runs the decoder, for new `logits` and caches. */
void gx_search_decode(const gx_search *search);

/* From `logits` to `scores`, with the penalties and bans. Also names `length`. */
void gx_search_score(const gx_search *search);

/* Lowers to the value `banned` the `scores` of tokens that would repeat an n-gram. */
void gx_spell_ngram_ban(gx_spelling *spelling, int64_t size);

#endif
