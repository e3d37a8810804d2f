#include "backends/cuda/runtime/later_weights.h"

#include "base/checked.h"

#include <math.h>

enum {
    GRAIN = 256,
    LEAST_BYTES = 32 << 10, /* a kernel asks for smaller constants itself */

    /* A kernel with more weights keeps the memory busy by itself, and asking ahead slows it. */
    MOST_BYTES = 4 << 20,
    BYTES_AHEAD = 8 << 20,

    /* What DRAM could give between a large kernel's last weights and the next one's first. */
    GAP_BYTES = 4608 << 10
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
    uint32_t share = (uint32_t)gx_ceil_div(grains, blocks) * GRAIN;
    return (gx_cuda_stretch){gx_cuda_span_address(span), (uint32_t)grains * GRAIN, share, share};
}

/* Codes and scales are read side by side, so each span gives the same part of itself. */
static void name_first_weights(const gx_launch *next, uint32_t blocks, gx_cuda_stretch *out) {
    weights all = weights_of(next);
    for (size_t slot = 0; slot < GX_CUDA_MAX_SLOTS && all.slots <= GX_CUDA_STRETCHES; slot++) {
        if (!has_weights(next, slot))
            continue;
        gx_span span = next->spans[slot];
        span.size = (size_t)((double)span.size * fmin((double)GAP_BYTES / (double)all.bytes, 1));
        *out++ = stretch_of(span, blocks);
    }
}

void gx_cuda_name_later_weights(gx_cuda_lookahead *lookahead, const gx_launch *launch,
                                uint32_t blocks, gx_cuda_stretch *out) {
    if (((const gx_cuda_program *)launch->program)->code.prefetches_at_end) {
        if (launch + 1 < lookahead->end)
            name_first_weights(launch + 1, blocks, out);
        return;
    }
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

/* ---- Caches ---- */

enum {
    CACHE_BYTES = 6 << 20, /* that a launch asks for, of keys and values together */
    CACHE_ASKERS = 4       /* the launches before an attention that do */
};

static const gx_cuda_code *code_of(const gx_launch *launch) {
    return &((const gx_cuda_program *)launch->program)->code;
}

/* Attention fills its shared memory with the start of each head before its inputs are there. The
 * launches that ask take the parts after that, in their order. */
static gx_cuda_stretch part_of_heads(const gx_launch *attention, size_t slot, uint64_t part) {
    const gx_cuda_code *code = code_of(attention);
    gx_span span = attention->spans[slot];
    int64_t heads = gx_dim_capacity(code->grid[0], attention->low, attention->high);
    if (heads < 1 || span.size > UINT32_MAX)
        return (gx_cuda_stretch){0};
    uint64_t pitch = span.size / (uint64_t)heads;
    uint64_t share = CACHE_BYTES / 2 / (uint64_t)heads / GRAIN * GRAIN;
    uint64_t skipped = (uint64_t)code->shared_bytes / 2 / GRAIN * GRAIN + part * share;
    if (pitch % GRAIN != 0 || share == 0 || skipped + share > pitch)
        return (gx_cuda_stretch){0};
    return (gx_cuda_stretch){gx_cuda_span_address(span) + skipped,
                             (uint32_t)((uint64_t)heads * pitch - skipped), (uint32_t)share,
                             (uint32_t)pitch};
}

void gx_cuda_name_later_cache(const gx_cuda_lookahead *lookahead, const gx_launch *launch,
                              gx_cuda_stretch *out) {
    if (weights_of(launch).bytes > MOST_BYTES)
        return;
    uint64_t askers = 1;
    const gx_launch *next = launch + 1;
    for (; next < lookahead->end && askers <= CACHE_ASKERS && !code_of(next)->cache_slots; next++)
        askers += code_of(next)->prefetches_cache;
    if (next == lookahead->end || askers > CACHE_ASKERS)
        return;
    for (size_t slot = 0; slot < GX_CUDA_MAX_SLOTS; slot++)
        if (code_of(next)->cache_slots >> slot & 1)
            *out++ = part_of_heads(next, slot, CACHE_ASKERS - askers);
}
