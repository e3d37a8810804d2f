#include "backends/cuda/runtime/later_weights.h"

#include "base/checked.h"

enum {
    GRAIN = 256,
    LEAST_BYTES = 32 << 10, /* a kernel asks for smaller constants itself */

    /* A kernel with more weights keeps the memory busy by itself, and asking ahead slows it. */
    MOST_BYTES = 4 << 20,
    BYTES_AHEAD = 8 << 20
};

static bool has_weights(const gx_launch *launch, size_t slot) {
    const gx_cuda_code *code = &((const gx_cuda_program *)launch->program)->code;
    return (code->weight_slots >> slot & 1) && launch->spans[slot].size > LEAST_BYTES;
}

typedef struct weights {
    uint64_t bytes;
    size_t slots;
} weights;

static weights weights_of(const gx_launch *launch) {
    weights found = {0};
    for (size_t slot = 0; slot < GX_CUDA_MAX_SLOTS; slot++) {
        found.slots += has_weights(launch, slot);
        found.bytes += has_weights(launch, slot) ? launch->spans[slot].size : 0;
    }
    return found;
}

static gx_cuda_stretch stretch_of(gx_span span, uint32_t blocks) {
    int64_t grains = (int64_t)span.size / GRAIN;
    return (gx_cuda_stretch){gx_cuda_span_address(span), (uint32_t)grains * GRAIN,
                             (uint32_t)gx_ceil_div(grains, blocks) * GRAIN};
}

void gx_cuda_name_later_weights(gx_cuda_lookahead *lookahead, const gx_launch *launch,
                                uint32_t blocks, gx_cuda_stretch *out) {
    if (weights_of(launch).bytes > MOST_BYTES)
        return;
    if (lookahead->next <= launch)
        lookahead->next = launch + 1;
    uint64_t ahead = 0;
    for (const gx_launch *asked = launch + 1; asked < lookahead->next; asked++)
        ahead += weights_of(asked).bytes;
    for (size_t used = 0; lookahead->next < lookahead->end; lookahead->next++) {
        weights next = weights_of(lookahead->next);
        ahead += next.bytes;
        if (next.bytes > MOST_BYTES || ahead > BYTES_AHEAD || used + next.slots > GX_CUDA_STRETCHES)
            return;
        for (size_t slot = 0; slot < GX_CUDA_MAX_SLOTS; slot++)
            if (has_weights(lookahead->next, slot))
                out[used++] = stretch_of(lookahead->next->spans[slot], blocks);
    }
}
