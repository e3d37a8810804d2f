/* Long RoPE, as in Phi-3 and Phi-4-mini: a model that picks its tables of angles by the length of
 * its mask. That would let chunks and neighbours in a batch decide. So the two tables become one,
 * and each sequence's positions get an offset into it. */
#ifndef GX_CORE_GENERATE_LONG_ROPE_H
#define GX_CORE_GENERATE_LONG_ROPE_H

#include "core/generate/kv/model.h"
#include "ir/rewrite/writer.h"

typedef struct gx_rope_rewriter {
    gx_writer *graph; /* in which "positions" is int64 [batch, new] */
    gx_kv_model *model;
    const gx_node *chooser; /* the If, which the new graph does without; or NULL */
} gx_rope_rewriter;

/* Sets the model's `rope` if a sequence of `context` tokens can cross a switch. `joined_at` is
 * where the long rows start in tables that the file has already joined, or 0. */
gx_status gx_long_rope_begin(gx_rope_rewriter *work, int64_t joined_at, size_t context,
                             gx_error *error);

/* Offsets the positions of a node of the model, if it rotates. Call it before adding the node. */
gx_status gx_long_rope_offset(gx_rope_rewriter *work, const gx_node *node, gx_error *error);

#endif
