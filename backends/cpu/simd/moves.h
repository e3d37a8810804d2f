/* The loops that move elements as they are: copies, transposes, gathers and scatters. */
#ifndef GX_BACKENDS_CPU_SIMD_MOVES_H
#define GX_BACKENDS_CPU_SIMD_MOVES_H

#include "backends/cpu/simd/simd.h"

/* Elements of a buffer. Each offset is the sum of `first` and what both grids give: their strides'
 * multiples, or where a grid has data, the int64 there. `down` is the same all along a row. */
typedef struct gx_cpu_place {
    void *data;
    gx_dtype stored;
    int64_t first;
    gx_cpu_grid offsets;
    gx_cpu_grid down; /* has a pitch only if either grid has data */
} gx_cpu_place;

typedef struct gx_cpu_shape {
    int64_t length;
    int64_t height;
} gx_cpu_shape;

static inline int64_t gx_cpu_position(gx_cpu_grid grid, int64_t row, int64_t lane) {
    return row * grid.pitch + lane * grid.step;
}

static inline int64_t gx_cpu_share_of_offset(gx_cpu_grid grid, int64_t row, int64_t lane) {
    int64_t position = gx_cpu_position(grid, row, lane);
    return grid.data ? ((const int64_t *)grid.data)[position] : position;
}

static inline int64_t gx_cpu_offset_at(const gx_cpu_place *place, int64_t row, int64_t lane) {
    return place->first + gx_cpu_share_of_offset(place->offsets, row, lane) +
           gx_cpu_share_of_offset(place->down, row, 0);
}

static inline bool gx_cpu_is_strided(const gx_cpu_place *place) {
    return !place->offsets.data && !place->down.data;
}

/* They touch no element but those named. Where several go to one place, the last stays. */
typedef void (*gx_cpu_move)(const gx_cpu_place *to, const gx_cpu_place *from, gx_cpu_shape shape);

#define GX_CPU_WIDEST_SCAN 1024

/* Running folds down `count` blocks that lie `gap` apart. Each has `steps` rows of `width`. */
typedef struct gx_cpu_scan {
    void *to;
    const void *from;
    int64_t width;
    int64_t steps;
    int64_t pitch;
    int64_t count;
    int64_t gap;
    bool is_exclusive;
} gx_cpu_scan;

typedef void (*gx_cpu_scan_loop)(const gx_cpu_scan *scan);

typedef struct gx_cpu_moves {
    gx_cpu_move copy[sizeof(int64_t) + 1]; /* by the bytes of an element */

    /* By the type and the fold, or NULL. Each folds `from`, which is strided, into `to`. */
    gx_cpu_move fold_into[GX_F64 + 1][GX_EXPR_MAX + 1];

    /* Sums and products of floats, doubles, int32 and int64. Floats are folded in doubles. */
    gx_cpu_scan_loop scans[GX_F64 + 1][2];
} gx_cpu_moves;

#endif
