/* The transforms of Winograd's F(4 x 4, 3 x 3), at the points 0, infinity, +-NEAR and +-FAR. These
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
    TAPS = SIDE - PLACES + 1,
    PAIRS = SIDE / 2
};

GX_INLINE void transform_pixels(const vector *in, vector *out, int64_t stride) {
    vector near_even = in[4] - FAR2 * in[2];
    vector near_odd = in[3] - FAR2 * in[1];
    vector far_even = in[4] - NEAR2 * in[2];
    vector far_odd = in[3] - NEAR2 * in[1];
    out[0] = near_even - NEAR2 * (in[2] - FAR2 * in[0]);
    out[stride] = in[5] - FAR2 * in[3] - NEAR2 * near_odd;
    out[2 * stride] = near_even + NEAR * near_odd;
    out[3 * stride] = near_even - NEAR * near_odd;
    out[4 * stride] = far_even + FAR * far_odd;
    out[5 * stride] = far_even - FAR * far_odd;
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

/* The values of in[0] + in[1] x + in[2] x^2 at one pair of the points. */
GX_INLINE void transform_taps(int64_t pair, const vector *in, int64_t stride, vector *out,
                              int64_t out_stride) {
    float point = pair == 1 ? NEAR : FAR;
    float scale = pair == 1 ? AT_NEAR : AT_FAR;
    if (pair == 0) {
        out[0] = AT_ZERO * in[0];
        out[out_stride] = in[2 * stride];
        return;
    }
    vector even = scale * in[0] + scale * point * point * in[2 * stride];
    vector odd = in[stride];
    out[0] = even + scale * point * odd;
    out[out_stride] = even - scale * point * odd;
}

GX_INLINE void transform_rows(int64_t pair, gx_cpu_grid taps, int64_t count, gx_cpu_grid out) {
    for (int64_t part = 0; part < count / WIDTH; part++) {
        vector halfway[2 * TAPS];
        UNROLLED
        for (int64_t x = 0; x < TAPS; x++)
            transform_taps(pair, row_of(taps, x) + part, TAPS * (taps.pitch / WIDTH), halfway + x,
                           TAPS);
        UNROLLED
        for (int64_t i = 0; i < SIDE; i++)
            transform_taps(i % PAIRS, halfway + i / PAIRS * TAPS, 1, row_of(out, 2 * i) + part,
                           out.pitch / WIDTH);
    }
}

static void weights(gx_cpu_grid taps, int64_t count, int64_t pair, gx_cpu_grid out) {
    if (pair == 0)
        transform_rows(0, taps, count, out);
    else if (pair == 1)
        transform_rows(1, taps, count, out);
    else
        transform_rows(2, taps, count, out);
}

GX_INLINE void transform_sums(const vector *in, int64_t stride, vector *out) {
    vector near_even = in[2 * stride] + in[3 * stride];
    vector near_odd = NEAR * (in[2 * stride] - in[3 * stride]);
    vector far_even = in[4 * stride] + in[5 * stride];
    vector far_odd = in[4 * stride] - in[5 * stride];
    out[0] = in[0] + near_even + far_even;
    out[1] = near_odd + FAR * far_odd;
    out[2] = NEAR2 * near_even + FAR2 * far_even;
    out[3] = in[stride] + NEAR2 * near_odd + FAR * FAR2 * far_odd;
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
