/* The transforms of Winograd's F(4 x 4, 3 x 3), at the points 0, +-NEAR, +-FAR and infinity. These
 * round several times less than the usual 1 and 2, and their powers are exact. */
#include "backends/cpu/simd/entries.h"

#define NEAR 0.625F
#define FAR 1.5F
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)

/* What a weights' polynomial is divided by at each finite point. */
#define AT_ZERO ((float)(1.0 / (NEAR2 * FAR2)))
#define AT_NEAR ((float)(0.5 / (NEAR2 * (NEAR2 - FAR2))))
#define AT_FAR ((float)(0.5 / (FAR2 * (FAR2 - NEAR2))))

enum {
    SIDE = GX_CPU_WINOGRAD_SIDE,
    PLACES = GX_CPU_WINOGRAD_PLACES,
    TAPS = SIDE - PLACES + 1
};

GX_INLINE void transform_pixels(const vector *in, vector *out, int64_t stride) {
    vector near_even = in[4] - FAR2 * in[2];
    vector near_odd = in[3] - FAR2 * in[1];
    vector far_even = in[4] - NEAR2 * in[2];
    vector far_odd = in[3] - NEAR2 * in[1];
    out[0] = near_even - NEAR2 * (in[2] - FAR2 * in[0]);
    out[stride] = near_even + NEAR * near_odd;
    out[2 * stride] = near_even - NEAR * near_odd;
    out[3 * stride] = far_even + FAR * far_odd;
    out[4 * stride] = far_even - FAR * far_odd;
    out[5 * stride] = in[5] - FAR2 * in[3] - NEAR2 * near_odd;
}

static void pixels(const void *const *starts, int64_t channels, gx_cpu_grid out) {
    int64_t stride = out.pitch / WIDTH;
    for (int64_t part = 0; part * WIDTH < channels; part++) {
        vector halfway[SIDE * SIDE];
        UNROLLED
        for (int64_t x = 0; x < SIDE; x++) {
            vector column[SIDE];
            UNROLLED
            for (int64_t y = 0; y < SIDE; y++)
                column[y] = ((const vector *)starts[y * GX_CPU_WINOGRAD_SPAN + x])[part];
            transform_pixels(column, halfway + x, SIDE);
        }
        UNROLLED
        for (int64_t y = 0; y < SIDE; y++)
            transform_pixels(halfway + y * SIDE, row_of(out, y * SIDE) + part, stride);
    }
}

static void weights(gx_cpu_grid taps, int64_t count, int64_t row, gx_cpu_grid out) {
    static const float factors[SIDE][TAPS] = {{AT_ZERO, 0, 0},
                                              {AT_NEAR, AT_NEAR * NEAR, AT_NEAR * NEAR2},
                                              {AT_NEAR, -AT_NEAR * NEAR, AT_NEAR * NEAR2},
                                              {AT_FAR, AT_FAR * FAR, AT_FAR * FAR2},
                                              {AT_FAR, -AT_FAR * FAR, AT_FAR * FAR2},
                                              {0, 0, 1}};
    const vector down[TAPS] = {splat(factors[row][0]), splat(factors[row][1]),
                               splat(factors[row][2])};
    for (int64_t part = 0; part < count / WIDTH; part++) {
        vector across[TAPS];
        UNROLLED
        for (int64_t x = 0; x < TAPS; x++)
            across[x] = down[0] * row_of(taps, x)[part] + down[1] * row_of(taps, TAPS + x)[part] +
                        down[2] * row_of(taps, TAPS + TAPS + x)[part];
        vector near = AT_NEAR * across[0] + AT_NEAR * NEAR2 * across[2];
        vector far = AT_FAR * across[0] + AT_FAR * FAR2 * across[2];
        row_of(out, 0)[part] = AT_ZERO * across[0];
        row_of(out, 1)[part] = near + AT_NEAR * NEAR * across[1];
        row_of(out, 2)[part] = near - AT_NEAR * NEAR * across[1];
        row_of(out, 3)[part] = far + AT_FAR * FAR * across[1];
        row_of(out, 4)[part] = far - AT_FAR * FAR * across[1];
        row_of(out, 5)[part] = across[2];
    }
}

GX_INLINE void transform_sums(const vector *in, int64_t stride, vector *out) {
    vector near_even = in[stride] + in[2 * stride];
    vector near_odd = NEAR * (in[stride] - in[2 * stride]);
    vector far_even = in[3 * stride] + in[4 * stride];
    vector far_odd = in[3 * stride] - in[4 * stride];
    out[0] = in[0] + near_even + far_even;
    out[1] = near_odd + FAR * far_odd;
    out[2] = NEAR2 * near_even + FAR2 * far_even;
    out[3] = in[5 * stride] + NEAR2 * near_odd + FAR * FAR2 * far_odd;
}

static bool sums(gx_cpu_grid in, int64_t columns, gx_cpu_grid out, int64_t line_rows) {
    vector total = {0};
    for (int64_t part = 0; part * WIDTH < columns; part++) {
        vector halfway[SIDE * PLACES];
        UNROLLED
        for (int64_t x = 0; x < SIDE; x++)
            transform_sums(row_of(in, x) + part, SIDE * in.pitch / WIDTH, halfway + x * PLACES);
        UNROLLED
        for (int64_t y = 0; y < PLACES; y++) {
            vector line[PLACES];
            transform_sums(halfway + y, PLACES, line);
            total += (line[0] + line[1]) + (line[2] + line[3]);
            UNROLLED
            for (int64_t x = 0; x < PLACES; x++)
                row_of(out, y * line_rows + x)[part] = line[x];
        }
    }
    return !any(is_nan(total * 0));
}

const gx_cpu_transforms OF_THIS_PATH(gx_cpu_transforms) = {pixels, weights, sums};
