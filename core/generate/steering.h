/* What the host does to a call's tokens: biases, forced tokens and stop sequences. */
#ifndef GX_CORE_GENERATE_STEERING_H
#define GX_CORE_GENERATE_STEERING_H

#include "core/generate/kv/kv_cache.h"

typedef struct gx_steering {
    const gx_kv_cache *kv;
    const gx_generation *asked;
    size_t *prompt_lengths; /* of each sequence, when the call began */
    size_t vocabulary;
    float *bias; /* [batch, vocabulary], or NULL */
} gx_steering;

/* Checks what is asked, and binds its biases. `arena` lasts until the next call begins. */
gx_status gx_steering_begin(gx_steering *steering, gx_arena *arena, const gx_kv_cache *kv,
                            const gx_generation *asked, gx_error *error);

/* Has `on_bias`, if there is one, set the bias of each sequence for which a step that ends at
 * column `length` chooses. Sets `*stops` if it says to. */
gx_status gx_steering_ask(const gx_steering *steering, size_t length, bool *stops, gx_error *error);

/* Whether the host has a say in a sequence's next token, so that no step can be started early. */
bool gx_steering_is_pending(const gx_steering *steering);

/* Makes a token the forced one, if its place has one, and says whether it completes a stop
 * sequence. Fails if the choice had no token left. */
gx_status gx_steering_settle(const gx_steering *steering, gx_token *token, gx_error *error);

#endif
