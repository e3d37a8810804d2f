/* What the host does to a sequence's tokens: biases, forced tokens and stop sequences. An error
 * goes to the task's `failure`, if it has one, and then only that sequence ends. */
#ifndef GX_CORE_GENERATE_STEERING_H
#define GX_CORE_GENERATE_STEERING_H

#include "core/generate/kv/kv_cache.h"

typedef struct gx_steering {
    const gx_kv_cache *kv;
    size_t vocabulary;
    float *bias;        /* [rows, vocabulary], or NULL */
    bool has_callbacks; /* some sequence has an `on_bias` */
} gx_steering;

gx_status gx_steering_check(const gx_kv_model *model, const gx_generation *asked, gx_error *error);

/* Binds the biases of the sequences that the next steps have. `arena` lasts as long as those. */
gx_status gx_steering_begin(gx_steering *steering, gx_arena *arena, const gx_kv_cache *kv,
                            gx_error *error);

/* Has `on_bias`, if there is one, set the bias of each sequence for which a step that ends at
 * column `length` chooses. Sets `*stops` if it says to. */
gx_status gx_steering_ask(const gx_steering *steering, size_t length, bool *stops, gx_error *error);

/* Whether the host has a say in a sequence's next token, so that no step can be started early. */
bool gx_steering_is_pending(const gx_steering *steering);

/* Makes a token the forced one, if its place has one, and says whether it completes a stop
 * sequence. It is an error if the choice had no token left. */
gx_status gx_steering_settle(const gx_steering *steering, size_t row, gx_token *token,
                             gx_error *error);

#endif
