/* The nodes that choose the next token from a model's logits. Each way of choosing is an output of
 * its own, so a step runs only the nodes of the one that is wanted. */
#ifndef GX_CORE_GENERATE_SAMPLING_GRAPH_H
#define GX_CORE_GENERATE_SAMPLING_GRAPH_H

#include "ir/rewrite/writer.h"

/* Its inputs. They are float32, unless they say otherwise. */
#define GX_SAMPLING_DRAWS "gx.draws"       /* uint32 [GX_DRAW_ROWS, GX_DRAWS_A_TOKEN, batch, 1] */
#define GX_SAMPLING_SETTINGS "gx.settings" /* [GX_ROW_SETTINGS, batch, 1] */
#define GX_SAMPLING_TOP_K "gx.top_k"       /* int64 [1]: no less than any sequence's */
#define GX_SAMPLING_NGRAM "gx.ngram_size"  /* int64: the same, and at least 1 */
#define GX_SAMPLING_TRIES "gx.tries"       /* int64: the candidates that wide top-p draws */
#define GX_SAMPLING_BANNED "gx.banned"     /* int32 [batch, bans]: token ids */
#define GX_SAMPLING_BANNED_BELOW "gx.banned_below" /* the same: the length at which a ban ends */
#define GX_SAMPLING_HISTORY "gx.history"     /* int32 [batch, past]: a state; -1 in the gaps */
#define GX_SAMPLING_BIAS "gx.bias"           /* [batch * vocabulary], where it is read */
#define GX_SAMPLING_TOP_COUNT "gx.top_count" /* int64 [1]: of the log-probabilities */

enum {
    GX_DRAW_ROWS = 256, /* a step reads the row of its last token's column, modulo this */
    GX_DRAWS_A_TOKEN = 2,
    GX_FEWEST_TRIES = 8, /* and they come in multiples of this */
    GX_MOST_TRIES = 24   /* as GX_WIDE_TOP_P takes */
};

/* The settings that each sequence has of its own. */
enum {
    GX_ROW_INVERSE_TEMPERATURE,
    GX_ROW_TOP_K, /* 0: none */
    GX_ROW_TOP_P,
    GX_ROW_MIN_P,
    GX_ROW_PENALTY,
    GX_ROW_NGRAM, /* 0: none */
    GX_ROW_SETTINGS
};

/* What a sequence's history and bans say of a token. The greatest counts. */
typedef enum gx_mark {
    GX_MARK_NONE,
    GX_MARK_SEEN,
    GX_MARK_BANNED
} gx_mark;

/* Each also serves a greedy sequence, and those for top-p one that has no cut. */
typedef enum gx_choice {
    GX_CHOICE_GREEDY,
    GX_CHOICE_ANY,
    GX_CHOICE_WIDE_TOP_P,   /* from GX_WIDE_TOP_P on */
    GX_CHOICE_NARROW_TOP_P, /* below that */
    GX_CHOICE_TOP_K,        /* and then top-p among those */
    GX_CHOICE_MIXED,        /* each sequence by its own of the above, but for narrow top-p */
    GX_CHOICE_ALL,
    GX_CHOICES
} gx_choice;

#define GX_WIDE_TOP_P 0.5F

/* Below this temperature only the likeliest token has any chance. */
#define GX_COLDEST 1e-12

/* Its outputs, which follow the last new token. Those that choose are int64 [batch, 1]. */
enum {
    GX_OUTPUT_PLAIN = 0,               /* plus a gx_choice */
    GX_OUTPUT_PENALIZED = GX_CHOICES,  /* the same, after penalties and bans */
    GX_OUTPUT_BIASED = 2 * GX_CHOICES, /* and with a bias before those */
    GX_OUTPUT_LOGITS = 3 * GX_CHOICES, /* float32 [batch, vocabulary] */
    GX_OUTPUT_HISTORY,
    GX_OUTPUT_TOP_IDS,      /* int64 [batch, top count] */
    GX_OUTPUT_TOP_LOGPROBS, /* float32, of the same shape */
    GX_OUTPUT_LOGPROB,      /* plus the output that chooses: float32 [batch, 1] */
    GX_SAMPLING_OUTPUTS = GX_OUTPUT_LOGPROB + GX_OUTPUT_LOGITS
};

/* Reads the values "rows", the logits as [batch, vocabulary]; "[batch]", "[batch,1]" and
 * "rows_shape", which is [batch, -1]; "total" and "total32", the cache's new length; and the
 * constants "0", "1", "[1]" and "[-1]". `batch` is -1 where it differs from step to step, and
 * `vocabulary` at most 0 where it is not known. */
void gx_write_sampling(gx_writer *graph, int64_t batch, int64_t vocabulary);

#endif
