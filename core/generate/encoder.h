/* The encoder of an encoder-decoder model. Its nodes join the decoder's graph, and its results are
 * states that only a run of its own advances, so they never leave the device. */
#ifndef GX_CORE_GENERATE_ENCODER_H
#define GX_CORE_GENERATE_ENCODER_H

#include "core/generate/config.h"
#include "core/generate/kv/kv_cache.h"
#include "ir/rewrite/writer.h"

#define GX_ENCODER_MASK "gx.source_mask" /* int32 [batch, length]: 0 for padding */

/* An input of the decoder that depends only on the sources. */
typedef struct gx_encoded {
    gx_port port;
    const gx_value *value;
    size_t output; /* of the wrapped model, which gives that value */
    bool is_late;  /* the decoder's first run makes it, as in a merged export */
} gx_encoded;

/* Zeroed, there is none, and what it does for a call is nothing. */
typedef struct gx_encoder {
    gx_model *model;
    gx_port source; /* of one sequence */
    GX_ARRAY(gx_encoded) results;
    bool takes_padding;

    gx_tensor *sources; /* of each sequence; `type` is GX_NONE until it has one */
    gx_arena arena;     /* of the inputs that are bound */
    bool is_current;    /* the results are those of `sources` */
} gx_encoder;

/* ---- encoder_graph.c. The arenas are guarded. ---- */

/* Whether a decoder's own graph reads what an encoder gives. */
bool gx_encoder_is_read(const gx_graph *own, const gx_decoder_config *config);

/* Adds the encoder, which the model has absorbed. Marks each input of `own` that it provides. */
gx_status gx_encoder_write(gx_encoder *encoder, gx_writer *graph, const gx_graph *own,
                           const gx_decoder_config *config, bool *is_provided, gx_error *error);
void gx_encoder_write_outputs(gx_encoder *encoder, gx_writer *graph);

/* ---- encoder.c ---- */

/* The cache has its executor, and a guarded arena. */
gx_status gx_encoder_connect(gx_encoder *encoder, const gx_kv_cache *kv, gx_error *error);
void gx_encoder_close(gx_encoder *encoder, const gx_kv_cache *kv);

gx_status gx_encoder_set_source(gx_encoder *encoder, gx_kv_cache *kv, size_t row,
                                const gx_tensor *source, gx_error *error);

/* Before a call. If the sources have changed, this binds them and empties the cache. The results
 * are then zeros, whose open length is 0, unless they are for a plan. */
gx_status gx_encoder_begin(gx_encoder *encoder, gx_kv_cache *kv, const gx_decoder_config *config,
                           bool is_for_plan, gx_error *error);

/* Runs the encoder unless it is current. All inputs are bound, and no sampling output is wanted. */
gx_status gx_encoder_run(gx_encoder *encoder, const gx_kv_cache *kv, gx_error *error);

/* Leaves those of its outputs that a run of the decoder gives at the cache's length. */
gx_status gx_encoder_want(const gx_encoder *encoder, const gx_kv_cache *kv, gx_error *error);

/* The same, or else those of the encoder's own run. */
gx_status gx_encoder_want_results(const gx_encoder *encoder, const gx_kv_cache *kv,
                                  bool is_encoding, gx_error *error);

#endif
