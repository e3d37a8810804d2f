/* What the files beside a language model say about it. */
#ifndef GX_CORE_GENERATE_CONFIG_H
#define GX_CORE_GENERATE_CONFIG_H

#include "core/generate/settings.h"
#include "ir/graph.h"

/* Names with %d for the layer. */
typedef struct gx_cache_names {
    const char *past;
    const char *present;
} gx_cache_names;

/* The first that fits a name counts. */
typedef GX_ARRAY(gx_cache_names) gx_name_pairs;

/* A number that no file gives is 0. */
typedef struct gx_decoder_config {
    const char *model_path;
    const char *encoder_path; /* these two are NULL where the folder has no such model */
    const char *embedder_path;
    int64_t context;
    int64_t vocabulary;
    int64_t source_positions; /* of the encoder's result */
    int64_t start_token;      /* of an encoder-decoder model's sequences, or -1 */
    int64_t head_size;
    int64_t cache_heads;
    int64_t long_rope_row; /* where Long RoPE's long table starts, in a file that joins the two */
    gx_token_list end_tokens;
    gx_settings settings;
    const char *tokens_name;
    const char *embeddings_name;
    const char *mask_name;
    const char *positions_name;
    const char *logits_name;
    const char *encoded_name; /* the encoder's output of hidden states */
    gx_name_pairs cache_names;
    gx_name_pairs state_names; /* of those that have a fixed size */
    gx_name_pairs cross_names; /* whose `present` is an output of the encoder */
} gx_decoder_config;

/* `path` is the model's file or folder. */
gx_status gx_decoder_config_read(gx_arena *arena, const char *path, gx_decoder_config *out,
                                 gx_error *error);

/* The position of the port with this name, or `count`. */
size_t gx_find_port(const gx_port *ports, size_t count, const char *name);

/* The output of `graph` that `pairs` give the input `past`, or the count of its outputs. `arena` is
 * guarded. */
size_t gx_find_present(gx_arena *arena, const gx_name_pairs *pairs, const char *past,
                       const gx_graph *graph);

#endif
