/* What the oracle's attention operators share. */
#ifndef GX_BACKENDS_CPU_REF_HEADS_H
#define GX_BACKENDS_CPU_REF_HEADS_H

#include "backends/cpu_ref/statistics.h"

/* A view of doubles as [batch, count, tokens, width], whose last axis is dense. */
typedef struct gx_ref_heads {
    double *data;
    int64_t batch;
    int64_t count;
    int64_t tokens;
    int64_t width;
    int64_t batch_stride;
    int64_t head_stride;
    int64_t token_stride;
} gx_ref_heads;

static inline double *gx_ref_head(const gx_ref_heads *heads, int64_t sample, int64_t head,
                                  int64_t token) {
    return heads->data + sample * heads->batch_stride + head * heads->head_stride +
           token * heads->token_stride;
}

/* Views `data` in the shape of `like`: by heads already, or [batch, tokens, `count` * width]. */
gx_ref_heads gx_ref_heads_view(double *data, const gx_tensor *like, int64_t count);

/* The same for a widened copy of a tensor. */
gx_ref_heads gx_ref_heads_of(const gx_ref_call *call, const gx_tensor *tensor, int64_t count);

/* Dense zeros like `heads`, but with another number of tokens. */
gx_ref_heads gx_ref_heads_like(const gx_ref_call *call, const gx_ref_heads *heads, int64_t tokens);

/* Copies a sample's first `tokens` tokens into `to`, from its token `start` on. */
void gx_ref_copy_tokens(const gx_ref_heads *to, int64_t start, const gx_ref_heads *from,
                        int64_t sample, int64_t tokens);

/* A dense copy of the cache, which may be NULL, and then `heads`. */
gx_ref_heads gx_ref_append_cache(const gx_ref_call *call, const gx_ref_heads *cache,
                                 const gx_ref_heads *heads);

/* The node's `scale`, or 1 / sqrt(`width`) if that is absent or 0. */
double gx_ref_attention_scale(const gx_node *node, int64_t width);

/* The sinks in an input, else zeros under `smooth_softmax`, else NULL. */
const double *gx_ref_sinks(const gx_ref_call *call, size_t input, int64_t heads);

typedef enum gx_ref_score_stage {
    GX_REF_SCALED,
    GX_REF_CAPPED,
    GX_REF_MASKED,
    GX_REF_NORMALIZED
} gx_ref_score_stage;

typedef struct gx_ref_attention {
    const gx_ref_call *call;
    gx_ref_heads queries;
    gx_ref_heads keys;
    gx_ref_heads values;
    double softcap;

    /* Returns a score after masking. `at` is its sample, head, query and key. */
    double (*mask)(const struct gx_ref_attention *attention, const int64_t *at, double score);
    const void *context;
    const double *sinks; /* optional: for each head, a score that joins only the denominator */
    bool empty_rows_are_zero;

    const gx_tensor *trace; /* optional: gets the scores at `traced_stage` */
    gx_ref_score_stage traced_stage;
} gx_ref_attention;

/* Writes output 0. */
void gx_ref_attend(const gx_ref_attention *attention);

/* The scaled scores of the query at `at`, and the sum of values that its weights give. */
void gx_ref_score_keys(const gx_ref_attention *attention, const int64_t *at, double *scores);
void gx_ref_mix_values(const gx_ref_attention *attention, const int64_t *at, const double *weights,
                       double *out);

typedef struct gx_ref_rotation {
    const gx_tensor *cosines;
    const gx_tensor *sines;
    int64_t pairs;
    bool is_interleaved;
} gx_ref_rotation;

/* Turns every head of a token by the angles in one row of the tables; a bad `row` is a fault. */
gx_status gx_ref_rotate(const gx_ref_call *call, const gx_ref_rotation *rotation,
                        const gx_ref_heads *heads, const int64_t *sample_and_token, int64_t row);

#endif
