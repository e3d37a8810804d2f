/* Decoding with a language model. graphexec.h includes this header. */
#include "graphexec.h"

#ifndef GRAPHEXEC_DECODER_H
#define GRAPHEXEC_DECODER_H

#ifdef __cplusplus
extern "C" {
#endif

/* Zero it, set `size` to its sizeof, then set what you need. */
typedef struct gx_decoder_options {
    size_t size;
    const gx_load_options *load;
    const gx_options *run;
    size_t batch;   /* sequences; 0: one */
    size_t context; /* the most tokens in a sequence; 0: what the model's configuration says */
    size_t chunk;   /* the most prompt tokens of a sequence in one run; 0: as suits the device */

    /* "contiguous" (NULL), "paged", "tiered", "tiered-int8", "tiered-int4" or "basis". */
    const char *kv_cache;
    size_t kv_page; /* tokens in a page; 0: 64 */
    size_t kv_hot;  /* the latest tokens, which a tiered cache keeps exact; 0: 256 */
    size_t kv_pool; /* the most tokens that the pages of all sequences hold; 0: no limit */

    bool ignores_settings; /* as if the folder said nothing about how to generate */
} gx_decoder_options;

/* A model, its cache, and sequences of token ids. It serves one thread at a time. */
typedef struct gx_decoder gx_decoder;

/* `path` is an ONNX file with past keys and values, or a folder as onnxruntime-genai or Hugging
 * Face lays it out. `options` may be NULL. */
GX_API gx_status gx_decoder_open(const char *path, const gx_decoder_options *options,
                                 gx_decoder **out, gx_error *error);
GX_API void gx_decoder_close(gx_decoder *decoder);

/* Adds to a sequence, or keeps only its start. The model sees neither until it next generates. */
GX_API gx_status gx_decoder_append(gx_decoder *decoder, size_t sequence, const int64_t *tokens,
                                   size_t count, gx_error *error);
GX_API gx_status gx_decoder_rewind(gx_decoder *decoder, size_t sequence, size_t length,
                                   gx_error *error);

/* Adds tokens that the model is to read as these rows, such as an image's features. It must take
 * `inputs_embeds`. `embeddings` is [count, width] of any float type. `tokens` are the ids that
 * stand for them in the sequence; NULL: zeros. Where positions have several axes, `positions` may
 * give them as integers [axes, count], from 0 for the first of these tokens; later ones go on from
 * the greatest. Tensors are on the host, and are copied. */
GX_API gx_status gx_decoder_append_embeddings(gx_decoder *decoder, size_t sequence,
                                              const int64_t *tokens, const gx_tensor *embeddings,
                                              const gx_tensor *positions, gx_error *error);

/* What an encoder-decoder model's encoder reads for one sequence; NULL for any other model. */
GX_API const gx_port *gx_decoder_source(const gx_decoder *decoder);

/* Empties a sequence, and gives it a copy of a host tensor for the encoder: token ids, or features
 * of any float type. A sequence that is still empty when it generates gets the folder's
 * `decoder_start_token_id`. */
GX_API gx_status gx_decoder_set_source(gx_decoder *decoder, size_t sequence,
                                       const gx_tensor *source, gx_error *error);

/* Makes sequence `to` a copy of `from`. Unless the cache is contiguous, the two share the pages of
 * their common start, and an empty sequence sits out until tokens are appended to it. */
GX_API gx_status gx_decoder_fork(gx_decoder *decoder, size_t from, size_t to, gx_error *error);

/* All of a sequence so far, in the decoder's memory; NULL if there is no such sequence. */
GX_API const int64_t *gx_decoder_tokens(const gx_decoder *decoder, size_t sequence, size_t *count);

typedef struct gx_token {
    size_t sequence;
    int64_t id;
    bool is_end;         /* an end-of-sequence token */
    const float *logits; /* the model's, if asked for; they last for the call */
    size_t logit_count;
    bool is_stop; /* it completes a stop sequence */

    /* If `top_logprobs` were asked for. They are the model's, before any bias or penalty. */
    float logprob; /* NaN for a token that was forced */
    size_t top_count;
    const int64_t *top_ids; /* the likeliest first; both lists last for the call */
    const float *top_logprobs;
} gx_token;

typedef struct gx_token_ids {
    const int64_t *ids;
    size_t count;
} gx_token_ids;

typedef struct gx_token_bias {
    int64_t id;
    float bias; /* is added to its logit; -INFINITY bans it */
} gx_token_bias;

/* Bits that stand for members of gx_generation. */
typedef enum gx_setting {
    GX_SETTING_MAX_TOKENS = 1 << 0, /* and `max_length` */
    GX_SETTING_TEMPERATURE = 1 << 1,
    GX_SETTING_TOP_K = 1 << 2,
    GX_SETTING_TOP_P = 1 << 3,
    GX_SETTING_MIN_P = 1 << 4,
    GX_SETTING_SEED = 1 << 5,
    GX_SETTING_REPETITION_PENALTY = 1 << 6,
    GX_SETTING_NO_REPEAT_NGRAM_SIZE = 1 << 7,
    GX_SETTING_MIN_LENGTH = 1 << 8, /* and `min_tokens` */
    GX_SETTING_SUPPRESSED = 1 << 9  /* and `suppressed_first` */
} gx_setting;

/* Zero it, set `size` to its sizeof, then set what you need. */
typedef struct gx_generation {
    size_t size;
    size_t max_tokens;  /* for each sequence; 0: no limit */
    double temperature; /* 0: always the likeliest token */
    size_t top_k;       /* 0: all tokens */
    double top_p;       /* 0 or 1: all tokens */
    uint64_t seed;      /* 0, unless it is `given`: a new one from the system for each call */
    bool ignores_end;
    bool wants_logits;
    bool (*on_token)(void *context, const gx_token *token); /* false stops; may be NULL */
    void *context;

    unsigned given; /* the gx_settings whose zero is meant, and not just left out */
    double min_p;   /* cuts the tokens that have less than this share of the best one's odds */
    double repetition_penalty;     /* on the tokens that a sequence has; 0 or 1: none */
    size_t no_repeat_ngram_size;   /* no run of so many tokens comes twice; 0: any may */
    size_t max_length;             /* of a sequence with its prompt; 0: no limit */
    size_t min_length;             /* no sequence ends before it has so many tokens, */
    size_t min_tokens;             /* or so many new ones */
    gx_token_ids suppressed;       /* are never chosen */
    gx_token_ids suppressed_first; /* are not the first that this call chooses */

    gx_token_ids forced; /* a sequence's token at each of its first positions; -1: it is chosen */
    size_t top_logprobs; /* how many of the likeliest tokens `on_token` is told of */

    /* A sequence stops once this call's tokens end with one of these, and keeps it. */
    const gx_token_ids *stops;
    size_t stop_count;

    const gx_token_bias *biases;
    size_t bias_count;

    /* Optional. Is called before each token is chosen, with `biases` spread over the `count` tokens
     * of the vocabulary, and may change them for that choice. False stops. */
    bool (*on_bias)(void *context, size_t sequence, float *bias, size_t count);
} gx_generation;

/* Gives each setting that is zero, and not `given`, the value that the model's folder has for it.
 * It samples if the folder does, or if you set a temperature, top-k, top-p or min-p. Lists that it
 * fills in are the decoder's. GX_UNSUPPORTED names a setting of the folder's that cannot be
 * honoured, and GX_INVALID_MODEL one that has a bad value. */
GX_API gx_status gx_decoder_fill_generation(const gx_decoder *decoder, gx_generation *generation,
                                            gx_error *error);

/* Continues every sequence until it ends or has `max_tokens` more. Callbacks must not change the
 * decoder. After any failure the sequences hold the tokens delivered so far, and the decoder can
 * be rewound and used again. */
GX_API gx_status gx_decoder_generate(gx_decoder *decoder, const gx_generation *generation,
                                     gx_error *error);

/* Makes a running gx_decoder_generate() return GX_CANCELLED. Any thread or signal may call it. */
GX_API void gx_decoder_cancel(gx_decoder *decoder);

#ifdef __cplusplus
}
#endif

#endif
