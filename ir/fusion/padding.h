/* Leaves out the padding of a batch where no output depends on it, as when an embedding model pools
 * with its mask. Each sequence's needed length comes from data. *Packed* units keep their shapes,
 * but hold the needed tokens of all sequences one after another, and nothing that counts after
 * those. So a kernel that treats each token alike is unchanged, and may stop early. */
#ifndef GX_IR_FUSION_PADDING_H
#define GX_IR_FUSION_PADDING_H

#include "ir/fusion/passes.h"

typedef struct gx_batch_token {
    const gx_dim *sequence;
    const gx_dim *position;
} gx_batch_token;

/* The axes of a unit that choose a token; they are the same where one counts through both. */
typedef struct gx_token_axes {
    size_t sequence;
    size_t position;
} gx_token_axes;

/* A sum over positions of terms that are 0 wherever `weight` is. */
typedef struct gx_pool {
    gx_batch_token token;
    const gx_expr *weight;
} gx_pool;

typedef struct gx_packing_verdict {
    bool follows_attention;
    bool is_weight; /* a pool's weight loads it, for all tokens */
    bool is_packed;
    gx_token_axes axes;

    /* Of attention whose keys may be packed: its loop through sequences, and that through heads if
     * the end of the keys depends on one, as it can through a bias. */
    const gx_dim *sequence;
    const gx_dim *head;

    GX_ARRAY(gx_pool) pools;
} gx_packing_verdict;

typedef struct gx_padding {
    gx_fusion *fusion;
    const gx_dim *sequences;
    const gx_dim *length;
    const gx_dim *heads; /* NULL if no attention has a `head` */
    size_t count;
    gx_packing_verdict *verdicts; /* by position, for the first `count` units */
} gx_padding;

/* The token that a unit has at `coordinates`. */
gx_batch_token gx_token_at(const gx_padding *padding, const gx_unit *unit,
                           const gx_dim *const *coordinates);

bool gx_attention_has_one_query(const gx_unit *attention);

/* Rewrites the graph as the verdicts say, unless it has too many different masks. */
void gx_padding_pack(const gx_padding *padding);

#endif
