/* Square depthwise windows of bytes, along one line of places. A lane holds a channel's codes from
 * several lines of the picture, which serve each place whose window has that column. */
#include "backends/cpu/simd/rescale.h"
#include "base/checked.h"

#define SLIDE_VECTORS (PANEL_VECTORS / 2)

static bool fit_bytes(const gx_cpu_byte_product *product) {
    integers beyond = {0};
    for (int64_t tap = 0; tap < product->taps; tap++)
        for (int64_t column = 0; column < product->columns; column += WIDTH)
            beyond |= first_lanes(gx_min(WIDTH, product->columns - column)) &
                      (*(const words *)(product->weights + tap * product->weight_pitch + column) -
                           INT8_MIN >
                       UINT8_MAX);
    return !any(beyond);
}

/* The room gets each column's first sum, and then the weights as the lanes will hold the lines. */
void OF_THIS_PATH(gx_cpu_begin_slides)(const gx_cpu_byte_product *product, gx_cpu_slide *slide) {
    const int64_t pitch = product->weight_pitch / WIDTH;
    const int64_t side = slide->side;
    slide->lines_in_lane = HAS_QUADS && fit_bytes(product) ? 4 : 2;
    gx_dtype type = slide->lines_in_lane == 4 ? QUAD_TYPE : GX_U8;
    uint32_t bits = 32 / (uint32_t)slide->lines_in_lane;
    int32_t shift = type == product->type ? 0 : type == GX_U8 ? -INT8_MIN : INT8_MIN;
    slide->flip = shift == 0 ? 0 : bits == 8 ? SIGN_BITS : SIGN_BITS & EVEN_BYTES;
    words *room = (words *)product->room;
    for (int64_t part = 0; part < pitch; part++) {
        words total = {0};
        words *packed = room + pitch + part;
        for (int64_t line = 0; line < side; line += slide->lines_in_lane) {
            for (int64_t tap = 0; tap < side; tap++, packed += pitch) {
                words lane = {0};
                for (int64_t i = gx_min(slide->lines_in_lane, side - line); i-- > 0;) {
                    words weight =
                        ((const words *)product->weights)[((line + i) * side + tap) * pitch + part];
                    total += weight;
                    lane = lane << bits | (weight & ((1U << bits) - 1));
                }
                *packed = lane;
            }
        }
        room[part] = ((const words *)product->rescaling->offsets)[part] -
                     total * (uint32_t)(product->zero + shift);
    }
}

/* Puts byte i of `from` at `place` in lane i, which is 0 there. */
GX_INLINE words insert_bytes(words lanes, const void *from, int64_t place) {
#if defined(GX_CPU_AVX512)
    const words numbers =
        (words){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x01010101;
    return (words)_mm512_mask_shuffle_epi8(
        (native_integers)lanes, UINT64_C(0x1111111111111111) << place,
        _mm512_broadcast_i32x4(_mm_loadu_si128(from)), (native_integers)numbers);
#elif defined(GX_CPU_AVX2)
    const words numbers = (words){0, 1, 2, 3, 4, 5, 6, 7} << 8 * place | ~(255U << 8 * place);
    return lanes | (words)_mm256_shuffle_epi8(_mm256_broadcastq_epi64(_mm_loadl_epi64(from)),
                                              (native_integers)numbers);
#else
    return lanes | load_bytes(from, false) << 8 * place;
#endif
}

/* All of it is constant at each call. */
typedef struct form {
    int64_t side;
    int64_t step;
    int64_t lines_in_lane;
} form;

GX_INLINE words gather_lines(form own, int64_t first_line, const void *const *starts,
                             const gx_cpu_slide *slide, int64_t column) {
    words lanes = {0};
    UNROLLED
    for (int64_t i = 0; i < gx_min(own.lines_in_lane, own.side - first_line); i++)
        lanes =
            insert_bytes(lanes, (const uint8_t *)starts[(first_line + i) * slide->span] + column,
                         i * 4 / own.lines_in_lane);
    return lanes ^ slide->flip;
}

/* The compiler sees that neighbouring places gather the same pixels. */
GX_INLINE void add_taps(form own, tile at, tile_words sums, const gx_cpu_byte_product *product,
                        const gx_cpu_slide *slide) {
    const void *const *starts = product->starts + (at.row - product->first_row) * own.step;
    const int32_t *weights = (const int32_t *)product->room + product->weight_pitch;
    UNROLLED
    for (int64_t line = 0; line < own.side; line += own.lines_in_lane) {
        FOR_TILE (at) {
            UNROLLED
            for (int64_t tap = 0; tap < own.side; tap++)
                sums[row][part] = (own.lines_in_lane == 4 ? add_quads : add_pairs)(
                    sums[row][part],
                    gather_lines(own, line, starts + row * own.step + tap, slide,
                                 at.column + part * WIDTH),
                    of_columns(weights + tap * product->weight_pitch, at, part));
        }
        weights += own.side * product->weight_pitch;
    }
}

GX_INLINE void add_taps_by(int64_t lines_in_lane, tile at, tile_words sums,
                           const gx_cpu_byte_product *product, const gx_cpu_slide *slide) {
    if (slide->side == 3 && slide->step == 1)
        add_taps((form){3, 1, lines_in_lane}, at, sums, product, slide);
    else if (slide->side == 3)
        add_taps((form){3, 2, lines_in_lane}, at, sums, product, slide);
    else if (slide->step == 1)
        add_taps((form){5, 1, lines_in_lane}, at, sums, product, slide);
    else
        add_taps((form){5, 2, lines_in_lane}, at, sums, product, slide);
}

/* The last tile goes back over the one before it. */
GX_INLINE void slide_along(int64_t vectors, const gx_cpu_byte_product *product,
                           const gx_cpu_slide *slide, int64_t column) {
    for (int64_t place = 0; place < product->rows; place += GX_CPU_WINDOW_TILE) {
        int64_t first = product->first_row + gx_min(place, product->rows - GX_CPU_WINDOW_TILE);
        const tile at = {GX_CPU_WINDOW_TILE, vectors, first, column, product->columns - column};
        tile_words sums;
        FOR_TILE (at)
            sums[row][part] = of_columns(product->room, at, part);
        if (HAS_QUADS && slide->lines_in_lane == 4)
            add_taps_by(4, at, sums, product, slide);
        else
            add_taps_by(2, at, sums, product, slide);
        rescale(at, sums, product->rescaling);
    }
}

void OF_THIS_PATH(gx_cpu_slide_windows)(const gx_cpu_byte_product *product,
                                        const gx_cpu_slide *slide) {
    for (int64_t column = 0; column < product->columns; column += SLIDE_VECTORS * WIDTH) {
        if (SLIDE_VECTORS > 1 && product->columns - column <= WIDTH)
            slide_along(1, product, slide, column);
        else
            slide_along(SLIDE_VECTORS, product, slide, column);
    }
}
