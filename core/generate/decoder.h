/* A decoder's state. A sequence's last token is never in the caches before generating starts: it
 * is the last input of the first step. */
#ifndef GX_CORE_GENERATE_DECODER_H
#define GX_CORE_GENERATE_DECODER_H

#include "core/generate/kv/hooks.h"
#include "core/generate/wrapper.h"
#include "core/options.h"
#include "core/tools.h"

#include <stdatomic.h>

typedef struct gx_sequence {
    int64_t *tokens; /* with room for the context */
    size_t count;
    size_t cached; /* the first tokens, whose keys and values the caches hold */
    size_t goal;   /* the count at which it stops generating */
} gx_sequence;

struct gx_decoder {
    gx_allocator allocator;
    gx_arena arena;
    gx_decoder_config config;
    gx_model *model;
    gx_wrapping wrapping;
    gx_kv_cache *kv; /* NULL while the caches are contiguous */
    gx_executor *executor;
    size_t batch;
    size_t context;
    size_t chunk;
    gx_sequence *sequences;
    size_t length; /* of the caches */
    atomic_bool is_cancelled;

    /* What the wrapper's inputs are bound to. */
    int64_t *fed; /* with room for a chunk of each sequence */
    int32_t *gaps;
    float *draws;
    float inverse_temperature;
    float top_p;
    int64_t top_k;
};

#endif
