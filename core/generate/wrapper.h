/* Puts nodes round a language model's graph that make its mask and positions and choose the next
 * token. An ordinary executor then decodes on any backend, with everything on the device. */
#ifndef GX_CORE_GENERATE_WRAPPER_H
#define GX_CORE_GENERATE_WRAPPER_H

#include "core/generate/embeddings.h"
#include "core/generate/encoder.h"

/* What joins the model's graph. Their models, if any, are loaded. */
typedef struct gx_companions {
    gx_encoder encoder;
    gx_embeddings embeddings;
} gx_companions;

/* Changes a model that nobody else has seen. Its arena is guarded. Its outputs become those of
 * sampling_graph.h, then the fixed-size states and the encoder's results, and then the caches.
 * With `is_scheduled`, a step may have any number of sequences up to `batch`. */
gx_status gx_decoder_wrap(gx_model *model, gx_companions *companions,
                          const gx_decoder_config *config, size_t batch, size_t context,
                          bool is_scheduled, gx_kv_model *out, gx_error *error);

#endif
