/* Rearranging elements in registers. Only moves.c includes this. */
#ifndef GX_BACKENDS_CPU_SIMD_SHUFFLES_H
#define GX_BACKENDS_CPU_SIMD_SHUFFLES_H

#include "backends/cpu/simd/vector.h"
#include "base/checked.h"

/* Shuffles are cheapest within each *piece* of a vector. */
#define PIECE_BYTES INT64_C(16)
#define VECTOR_BYTES (4 * WIDTH)
typedef uint32_t quad __attribute__((vector_size(16), aligned(1), may_alias));

#ifdef GX_CPU_COMPACT
#define UNROLLED_A_LITTLE
#else
#define UNROLLED_A_LITTLE _Pragma("GCC unroll 4")
#endif

#ifdef __clang__
#define INDEPENDENT_TURNS
#else
#define INDEPENDENT_TURNS _Pragma("GCC ivdep")
#endif

GX_INLINE void move_piece(char *to, const char *from, int64_t bytes) {
    if (bytes == VECTOR_BYTES)
        *(words *)to = *(const words *)from;
    else
        memcpy(to, from, (size_t)bytes);
}

GX_INLINE words splat_element(int64_t size, const char *element) {
    typedef uint64_t pairs __attribute__((vector_size(VECTOR_BYTES)));
    uint64_t bits = 0;
    memcpy(&bits, element, (size_t)size);
    if (size < 8)
        bits *= UINT64_MAX / ((UINT64_C(1) << 8 * size) - 1);
    return (words)(bits + (pairs){0});
}

/* ---- Transposing ---- */

#ifdef NATIVE
GX_INLINE bool can_transpose(int64_t size) {
    return size > 0;
}

/* Takes turns between the elements of the lower or the upper halves of each piece. */
GX_INLINE words zipped(int64_t size, bool is_upper, words first, words second) {
    native_integers left = (native_integers)first;
    native_integers right = (native_integers)second;
#define ZIPPED(bits)                                                                               \
    (words)(is_upper ? NATIVE(unpackhi_epi##bits)(left, right)                                     \
                     : NATIVE(unpacklo_epi##bits)(left, right))
    return size == 1 ? ZIPPED(8) : size == 2 ? ZIPPED(16) : size == 4 ? ZIPPED(32) : ZIPPED(64);
#undef ZIPPED
}

/* The first `count` pieces lie `gap` bytes apart. */
GX_INLINE words load_pieces(const char *from, int64_t gap, int64_t count) {
#define PIECE(number) _mm_loadu_si128((const void *)(from + (number)*gap))
#ifdef GX_CPU_AVX512
    __m512i whole = _mm512_zextsi128_si512(PIECE(0));
    if (count > 1) {
        whole = _mm512_inserti32x4(whole, PIECE(1), 1);
        whole = _mm512_inserti32x4(whole, PIECE(2), 2);
        whole = _mm512_inserti32x4(whole, PIECE(3), 3);
    }
    return (words)whole;
#else
    __m256i whole = _mm256_zextsi128_si256(PIECE(0));
    return (words)(count > 1 ? _mm256_inserti128_si256(whole, PIECE(1), 1) : whole);
#endif
#undef PIECE
}
#else
GX_INLINE bool can_transpose(int64_t size) {
    return size == 4;
}

GX_INLINE words zipped(int64_t size, bool is_upper, words first, words second) {
    (void)size;
    return is_upper ? (words){first[2], second[2], first[3], second[3]}
                    : (words){first[0], second[0], first[1], second[1]};
}

GX_INLINE words load_pieces(const char *from, int64_t gap, int64_t count) {
    (void)gap, (void)count;
    return *(const words *)from;
}
#endif

/* Transposes `pieces` squares of a piece each way, which end up side by side. Pitches are bytes. */
GX_INLINE void transpose_block(int64_t size, int64_t pieces, char *to, int64_t to_pitch,
                               const char *from, int64_t from_pitch) {
    const int64_t side = PIECE_BYTES / size;
    words lines[2][PIECE_BYTES];
    UNROLLED
    for (int64_t i = 0; i < side; i++)
        lines[0][i] = load_pieces(from + i * from_pitch, side * from_pitch, pieces);
    const int64_t rounds = __builtin_ctzll((uint64_t)side);
    UNROLLED
    for (int64_t round = 0; round < rounds; round++) {
        const words *old = lines[round % 2];
        UNROLLED
        for (int64_t i = 0; i < side; i++)
            lines[1 - round % 2][i] = zipped(size, i % 2, old[i / 2], old[i / 2 + side / 2]);
    }
    UNROLLED
    for (int64_t i = 0; i < side; i++) {
        words line = lines[rounds % 2][i];
        if (pieces > 1)
            *(words *)(to + i * to_pitch) = line;
        else
            *(quad *)(to + i * to_pitch) = (quad){line[0], line[1], line[2], line[3]};
    }
}

/* ---- Picking a vector's lanes out of a few *windows* of neighbouring elements ---- */

#ifdef NATIVE
enum {
    MOST_WINDOWS = 4
};

#ifdef GX_CPU_AVX512
typedef __mmask16 lane_set;

GX_INLINE lane_set set_of(integers mask) {
    return _mm512_movepi32_mask((native_integers)mask);
}

GX_INLINE words take_from(words so_far, lane_set takers, integers places, const uint32_t *window,
                          lane_set readable) {
    return (words)_mm512_mask_permutexvar_epi32((native_integers)so_far, takers,
                                                (native_integers)places,
                                                _mm512_maskz_loadu_epi32(readable, window));
}

GX_INLINE void store_some(uint32_t *to, lane_set lanes, words value) {
    _mm512_mask_storeu_epi32(to, lanes, (native_integers)value);
}
#else
typedef integers lane_set;

GX_INLINE lane_set set_of(integers mask) {
    return mask;
}

GX_INLINE words take_from(words so_far, lane_set takers, integers places, const uint32_t *window,
                          lane_set readable) {
    __m256i held = _mm256_maskload_epi32((const int *)window, (native_integers)readable);
    return (words)choose(takers, (vector)_mm256_permutevar8x32_epi32(held, (native_integers)places),
                         (vector)so_far);
}

GX_INLINE void store_some(uint32_t *to, lane_set lanes, words value) {
    _mm256_maskstore_epi32((int *)to, (native_integers)lanes, (native_integers)value);
}
#endif

typedef struct picking {
    int64_t windows; /* more than MOST_WINDOWS where the elements lie too far apart */
    bool is_whole;
    lane_set lanes;
    int64_t starts[MOST_WINDOWS]; /* from the first lane's element */
    lane_set takers[MOST_WINDOWS];
    lane_set readable[MOST_WINDOWS]; /* nothing past the last element that is picked */
    integers places;                 /* of each lane in its window */
} picking;

/* For `count` lanes at the offsets in `table`, or without one, `step` apart. */
static inline void plan_picking(picking *plan, const int64_t *table, int64_t step, int64_t count) {
    float gaps[WIDTH] = {0};
    for (int64_t lane = 0; lane < count; lane++)
        gaps[lane] = (float)(table ? table[lane] - table[0] : lane * step);
    vector offsets = *(const vector *)gaps;
    integers waiting = first_lanes(count);
    float last = greatest_lane(offsets);
    plan->is_whole = count == WIDTH;
    plan->lanes = set_of(waiting);
    plan->windows = any(magnitude(offsets) >= 0x1p23F) ? MOST_WINDOWS + 1 : 0;
    while (any(waiting) && plan->windows++ < MOST_WINDOWS) {
        float start = -greatest_lane(choose(waiting, -offsets, splat(-INFINITY)));
        integers takers = waiting & (offsets < start + WIDTH);
        plan->starts[plan->windows - 1] = (int64_t)start;
        plan->takers[plan->windows - 1] = set_of(takers);
        plan->readable[plan->windows - 1] = set_of(first_lanes((int64_t)(last - start) + 1));
        plan->places =
            (integers)choose(takers, (vector)to_integers(offsets - start), (vector)plan->places);
        waiting &= ~takers;
    }
}

GX_INLINE void pick(const picking *plan, int64_t windows, uint32_t *to, const uint32_t *first) {
    words picked = {0};
    UNROLLED
    for (int64_t i = 0; i < windows; i++)
        picked = take_from(picked, plan->takers[i], plan->places, first + plan->starts[i],
                           plan->readable[i]);
    if (plan->is_whole)
        *(words *)to = picked;
    else
        store_some(to, plan->lanes, picked);
}
#endif

#endif
