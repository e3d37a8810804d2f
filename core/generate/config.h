/* What the files beside a language model say about it. */
#ifndef GX_CORE_GENERATE_CONFIG_H
#define GX_CORE_GENERATE_CONFIG_H

#include "core/generate/settings.h"

/* Names with %d for the layer. */
typedef struct gx_cache_names {
    const char *past;
    const char *present;
} gx_cache_names;

/* A number that no file gives is 0. */
typedef struct gx_decoder_config {
    const char *model_path;
    int64_t context;
    int64_t head_size;
    int64_t cache_heads;
    int64_t long_rope_row; /* where Long RoPE's long table starts, in a file that joins the two */
    gx_token_list end_tokens;
    gx_settings settings;
    const char *tokens_name;
    const char *mask_name;
    const char *positions_name;
    const char *logits_name;
    GX_ARRAY(gx_cache_names) cache_names; /* the first that fits counts */
} gx_decoder_config;

/* `path` is the model's file or folder. */
gx_status gx_decoder_config_read(gx_arena *arena, const char *path, gx_decoder_config *out,
                                 gx_error *error);

#endif
