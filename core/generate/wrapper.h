/* Puts nodes round a language model's graph that make its mask and positions and choose the next
 * token. An ordinary executor then decodes on any backend, with everything on the device. */
#ifndef GX_CORE_GENERATE_WRAPPER_H
#define GX_CORE_GENERATE_WRAPPER_H

#include "core/generate/config.h"
#include "ir/graph.h"

/* The wrapped model's inputs, beside the caches. */
#define GX_DECODER_TOKENS "gx.tokens" /* int64 [batch, new] */
#define GX_DECODER_GAPS "gx.gaps"     /* int32 [batch, 1]: the cache's length less a sequence's */
#define GX_DECODER_DRAWS "gx.draws"   /* float32 [GX_DECODER_DRAW_ROWS, batch, 1], in [0, 1) */
#define GX_DECODER_INVERSE_TEMPERATURE "gx.inverse_temperature" /* float32 */
#define GX_DECODER_TOP_P "gx.top_p"                             /* float32 */
#define GX_DECODER_TOP_K "gx.top_k"                             /* int64 [1] */

/* A step reads the row of its last token's place in the cache, modulo this. */
enum {
    GX_DECODER_DRAW_ROWS = 256
};

/* Its first outputs, which follow the last new token. The caches come after them. */
typedef enum gx_decoder_output {
    GX_DECODER_LIKELIEST, /* these three are int64 [batch, 1] */
    GX_DECODER_DRAWN,
    GX_DECODER_DRAWN_FROM_TOP,
    GX_DECODER_LOGITS, /* float32 [batch, vocabulary] */
    GX_DECODER_OWN_OUTPUTS
} gx_decoder_output;

typedef struct gx_cache {
    const char *past;
    const char *present;
    size_t axis; /* of its tokens */
    gx_tensor empty;
    bool is_pinned; /* it belongs in host memory, where the device can read that */
} gx_cache;

typedef struct gx_wrapping {
    GX_ARRAY(gx_cache) caches;
    bool allows_gaps;        /* each sequence may have a length of its own in the caches */
    bool starts_with_one;    /* it takes one new token a run on an empty cache */
    bool continues_by_one;   /* and on one that is not */
    bool chooses_after_many; /* its own outputs allow more than one new token */
} gx_wrapping;

/* Changes a model that nobody else has seen. Its arena is guarded. */
gx_status gx_decoder_wrap(gx_model *model, const gx_decoder_config *config, size_t batch,
                          gx_wrapping *out, gx_error *error);

#endif
