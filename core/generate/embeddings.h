/* A model that takes embeddings in the place of token ids. The folder's embedding model, whose
 * nodes join the graph, makes those of ordinary tokens on the device. The caller gives the others.
 */
#ifndef GX_CORE_GENERATE_EMBEDDINGS_H
#define GX_CORE_GENERATE_EMBEDDINGS_H

#include "core/generate/config.h"
#include "core/generate/kv/kv_cache.h"
#include "ir/rewrite/writer.h"

/* The inputs of a run. Where it has no token that is given, they are broadcast along `new`. */
#define GX_EMBEDDINGS_ROWS "gx.embeddings"        /* [batch, new, width] */
#define GX_EMBEDDINGS_ARE_GIVEN "gx.are_given"    /* int32 [batch, new] */
#define GX_EMBEDDINGS_SHIFTS "gx.position_shifts" /* int32 [axes, batch, new] */

/* Zeroed, the model takes no embeddings, and what this does for a call is nothing. */
typedef struct gx_embeddings {
    gx_model *embedder; /* NULL where the folder has none */
    gx_dtype type;
    int64_t width;
    gx_arena arena;   /* of the inputs that are bound */
    bool must_rebind; /* those do not serve the steps that follow */
} gx_embeddings;

/* Adds the embedder, which the model has absorbed, after the value GX_DECODER_TOKENS. Marks each
 * input of the model's own that it provides. The arena is guarded. */
gx_status gx_embeddings_write(gx_embeddings *embeddings, gx_writer *graph, gx_kv_model *model,
                              const gx_decoder_config *config, bool *is_provided, gx_error *error);

void gx_embeddings_close(gx_embeddings *embeddings);

/* Makes the piece that would follow a sequence. `positions` may be NULL. */
gx_status gx_embeddings_make_piece(const gx_embeddings *embeddings, const gx_kv_cache *kv,
                                   size_t row, const gx_tensor *rows, const gx_tensor *positions,
                                   gx_piece **out, gx_error *error);

/* Whether each token that the sequences' goals make the model read will have an embedding. */
gx_status gx_embeddings_check(const gx_embeddings *embeddings, const gx_kv_cache *kv,
                              gx_error *error);

gx_status gx_embeddings_bind(gx_embeddings *embeddings, const gx_kv_cache *kv, gx_chunk chunk,
                             gx_error *error);

#endif
