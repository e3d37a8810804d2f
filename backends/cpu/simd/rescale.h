/* What the files of gx_cpu_byte_loops share: tiles of integer sums, and their gx_cpu_rescaling. */
#ifndef GX_BACKENDS_CPU_SIMD_RESCALE_H
#define GX_BACKENDS_CPU_SIMD_RESCALE_H

#include "backends/cpu/simd/dots.h"
#include "backends/cpu/simd/quantized.h"

#if HAS_QUADS
#define ROUNDED_BITS 8
#elif defined(NATIVE)
#define ROUNDED_BITS 4
#else
#define ROUNDED_BITS 0
#endif

void OF_THIS_PATH(gx_cpu_begin_slides)(const gx_cpu_byte_product *product, gx_cpu_slide *slide);
void OF_THIS_PATH(gx_cpu_slide_windows)(const gx_cpu_byte_product *product,
                                        const gx_cpu_slide *slide);
void OF_THIS_PATH(gx_cpu_encode)(const gx_cpu_work *work, gx_cpu_code_range range);
void OF_THIS_PATH(gx_cpu_round_rows)(const gx_cpu_panel *panel, const gx_cpu_codes *codes);
void OF_THIS_PATH(gx_cpu_multiply_rounded)(const gx_cpu_panel *panel, const gx_cpu_codes *codes);

/* Adding this rounds a small float to a whole number, which the low bits of the sum then hold. */
#define ROUNDER 0x1.8p23F

/* Its first two members are constants at each call, so that the sums stay in registers. */
typedef struct tile {
    int64_t rows;
    int64_t vectors;
    int64_t row;
    int64_t column;
    int64_t columns; /* from there to the block's end */
} tile;

typedef words tile_words[GX_CPU_WINDOW_TILE][PANEL_VECTORS];

#define FOR_PARTS(at)                                                                              \
    UNROLLED                                                                                       \
    for (int64_t part = 0; part < (at).vectors; part++)
#define FOR_ROWS(at)                                                                               \
    UNROLLED                                                                                       \
    for (int64_t row = 0; row < (at).rows; row++)
#define FOR_TILE(at)                                                                               \
    FOR_ROWS (at)                                                                                  \
        FOR_PARTS (at)

GX_INLINE words of_columns(const void *values, tile at, int64_t part) {
    return ((const words *)((const uint32_t *)values + at.column))[part];
}

GX_INLINE void add_residuals(tile at, tile_words values, const gx_cpu_rescaling *how) {
    const gx_cpu_grid grid = how->residuals;
    int64_t corner = at.row * grid.pitch + at.column;
    if (how->residual_type == GX_F32) {
        FOR_TILE (at) {
            vector residual =
                ((const vector *)((const float *)grid.data + corner + row * grid.pitch))[part];
            values[row][part] =
                (words)((vector)values[row][part] +
                        residual * (vector)of_columns(how->residual_factors, at, part));
        }
        return;
    }

    /* A byte in the low bits of ROUNDER is a float already. */
    uint32_t flip = how->residual_type == GX_I8 ? 128 : 0;
    words bits = (words)splat(ROUNDER) | flip;
    vector zero = splat(ROUNDER + (float)(how->residual_zero + (int32_t)flip));
    FOR_TILE (at) {
        words code = load_bytes(
            (const uint8_t *)grid.data + corner + row * grid.pitch + part * WIDTH, false);
        values[row][part] = (words)((vector)values[row][part] +
                                    ((vector)(code ^ bits) - zero) *
                                        (vector)of_columns(how->residual_factors, at, part));
    }
}

GX_INLINE void run_stage(tile at, tile_words values, const gx_cpu_rescaling *how, size_t number) {
    const gx_cpu_stage *stage = &how->stages[number];
    FOR_PARTS (at) {
        vector factor = (vector)of_columns(stage->factors, at, part);
        vector addend = (vector)of_columns(stage->addends, at, part);
        FOR_ROWS (at)
            values[row][part] = (words)((vector)values[row][part] * factor + addend);
    }
    if (number == how->residual_stage)
        add_residuals(at, values, how);
    vector low = splat(stage->low);
    vector high = splat(stage->high);
    FOR_TILE (at)
        values[row][part] = (words)lesser(high, greater(low, (vector)values[row][part]));
}

GX_INLINE void store_words(tile at, tile_words values, gx_cpu_grid out) {
    float *corner = (float *)out.data + at.row * out.pitch + at.column;
    FOR_TILE (at) {
        float *to = corner + row * out.pitch + part * WIDTH;
        if (part + 1 < at.vectors || at.columns >= at.vectors * WIDTH)
            *(words *)to = values[row][part];
        else
            store_first(to, (vector)values[row][part], at.columns - part * WIDTH);
    }
}

/* An even shift moves no tie, so it can be added as part of ROUNDER. */
GX_INLINE void store_codes(tile at, tile_words values, gx_cpu_grid out, int32_t shift) {
    uint8_t *corner = (uint8_t *)out.data + at.row * out.pitch + at.column;
    vector rounder = splat(ROUNDER + (float)(shift & -2));
    FOR_TILE (at)
        values[row][part] = (words)((vector)values[row][part] + rounder);
    if (shift & 1) {
        FOR_TILE (at)
            values[row][part] += 1;
    }
    FOR_TILE (at)
        store_bytes(corner + row * out.pitch + part * WIDTH, low_bytes(values[row][part]),
                    part + 1 < at.vectors ? WIDTH : at.columns - part * WIDTH);
}

/* The sums have had their offsets. */
GX_INLINE void rescale(tile at, tile_words values, const gx_cpu_rescaling *how) {
    if (how->stage_count > 0) {
        FOR_TILE (at)
            values[row][part] = (words)to_floats((integers)values[row][part]);
#pragma GCC unroll 1
        for (size_t number = 0; number < GX_CPU_STAGES; number++) {
            run_stage(at, values, how, number);
            if (number + 1 == how->stage_count)
                break;
            FOR_TILE (at)
                values[row][part] = (words)round_to_even((vector)values[row][part]);
        }
    }
    if (how->type == GX_F32 || how->type == GX_I32)
        store_words(at, values, how->out);
    else
        store_codes(at, values, how->out, how->shift);
}

#endif
