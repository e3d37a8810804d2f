/* The memory planner: the size of each buffer of a stage over a bucket of the symbols, and offsets
 * at which temporaries that never live together overlap. */
#ifndef GX_CORE_PLAN_LAYOUT_H
#define GX_CORE_PLAN_LAYOUT_H

#include "core/plan/context.h"

/* With `poisons`, what follows each buffer that kernels write, and what fills both beforehand. */
#define GX_GUARD_BAND 256
#define GX_POISON_BYTE 0xff

typedef struct gx_extent {
    uint64_t offset; /* of a temporary, in working memory */
    uint64_t size;
} gx_extent;

/* A stage's memory while each symbol stays between its `low` and its `high`. */
typedef struct gx_layout {
    bool is_valid;
    int64_t *low;
    int64_t *high;
    gx_extent *extents; /* for each buffer */
    uint64_t working_bytes;
} gx_layout;

/* A layout with room for the stage, which is not valid yet. `arena` is guarded. */
gx_layout gx_layout_new(const gx_stage *stage, gx_arena *arena);

/* Lays the stage out for the buckets of the symbols' current values. */
gx_status gx_layout_make(gx_plan_context *context, const gx_stage *stage, gx_layout *layout,
                         gx_error *error);

static inline bool gx_layout_serves(const gx_layout *layout, const gx_segment *segment,
                                    const int64_t *symbols) {
    for (size_t index = 0; index < segment->symbols.count; index++) {
        size_t symbol = segment->symbols.items[index];
        if (symbols[symbol] < layout->low[symbol] || symbols[symbol] > layout->high[symbol])
            return false;
    }
    return layout->is_valid;
}

/* Puts the node that makes the buffer, or else the value that it holds, before the message. */
gx_status gx_buffer_blame(const gx_buffer *buffer, gx_status status, gx_error *error);

/* The bytes that a buffer's contents fill now; 0 if they are too many. */
size_t gx_buffer_bytes(gx_algebra *algebra, const gx_buffer *buffer);

#endif
