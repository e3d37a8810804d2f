/* A decoder: a wrapped model, its executor, a KV cache with the sequences, and a sampler. */
#ifndef GX_CORE_GENERATE_DECODER_H
#define GX_CORE_GENERATE_DECODER_H

#include "core/generate/sampler.h"
#include "core/generate/wrapper.h"
#include "core/options.h"

#include <stdatomic.h>

struct gx_decoder {
    gx_allocator allocator;
    gx_arena arena;
    gx_decoder_config config;
    gx_model *model;
    gx_companions companions;
    gx_kv_model wrapped;
    gx_executor *executor;
    gx_kv_cache *kv;
    gx_sampler sampler;
    int64_t *fed; /* the tokens of a run, with room for a chunk of each sequence */
    atomic_bool is_cancelled;
    bool is_prepared; /* its first call has asked for the general plans */
};

/* The same as gx_decoder_open_for_tools(), but a step may have any number of the sequences. */
gx_status gx_decoder_open_for_scheduler(const char *path, const gx_decoder_options *options,
                                        const gx_tool_options *tools, gx_decoder **out,
                                        gx_error *error);

gx_status gx_tokens_check(const int64_t *tokens, size_t count, gx_error *error);

#endif
