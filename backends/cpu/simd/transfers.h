/* The loops between lanes and memory. Only loops.c includes this. */
#ifndef GX_BACKENDS_CPU_SIMD_TRANSFERS_H
#define GX_BACKENDS_CPU_SIMD_TRANSFERS_H

#include "backends/cpu/simd/maths.h"

/* Defines a loop that moves elements of type `from_type` to `to_type`. `formula` turns a vector of
 * the first, `value`, into one of the second. What is strided or left over goes through a copy. */
#define DEFINE_TRANSFER(name, to_type, from_type, formula)                                         \
    static void name(const gx_cpu_work *work) {                                                    \
        typedef to_type to_element;                                                                \
        typedef from_type from_element;                                                            \
        typedef VECTOR_OF(to_element) to_vector;                                                   \
        typedef VECTOR_OF(from_element) from_vector;                                               \
        const gx_cpu_work own = *work;                                                             \
        for (int64_t row = 0; row < own.height; row++) {                                           \
            to_element *to = (to_element *)own.out.data + row * own.out.pitch;                     \
            const from_element *from = (from_element *)own.in[0].data + row * own.in[0].pitch;     \
            for (int64_t lane = 0; lane < own.length; lane += WIDTH) {                             \
                int64_t count = own.length - lane < WIDTH ? own.length - lane : WIDTH;             \
                from_element gathered[WIDTH] = {0};                                                \
                for (int64_t i = 0; own.in[0].step != 1 && i < count; i++)                         \
                    gathered[i] = from[(lane + i) * own.in[0].step];                               \
                from_vector value =                                                                \
                    *(from_vector *)(own.in[0].step == 1 ? from + lane : gathered);                \
                to_vector result = formula;                                                        \
                if (own.out.step == 1 && count == WIDTH)                                           \
                    *(to_vector *)(to + lane) = result;                                            \
                else                                                                               \
                    for (int64_t i = 0; i < count; i++)                                            \
                        to[(lane + i) * own.out.step] = result[i];                                 \
            }                                                                                      \
        }                                                                                          \
    }

DEFINE_TRANSFER(load_f16, float, uint16_t, from_halves(value))
DEFINE_TRANSFER(store_f16, uint16_t, float, to_halves(value))
DEFINE_TRANSFER(load_bf16, uint32_t, uint16_t, __builtin_convertvector(value, words) << 16)
DEFINE_TRANSFER(store_bf16, uint16_t, float,
                __builtin_convertvector(nearest_bf16(value) >> 16, halves))

/* Plain casts, which compilers vectorise well by themselves. */
#define DEFINE_CAST(name, to_type, from_type, formula)                                             \
    static void name(const gx_cpu_work *work) {                                                    \
        typedef to_type to_element;                                                                \
        typedef from_type from_element;                                                            \
        const gx_cpu_work own = *work;                                                             \
        for (int64_t row = 0; row < own.height; row++) {                                           \
            to_element *restrict to = (to_element *)own.out.data + row * own.out.pitch;            \
            const from_element *from = (from_element *)own.in[0].data + row * own.in[0].pitch;     \
            for (int64_t lane = 0; lane < own.length; lane++) {                                    \
                from_element value = from[lane * own.in[0].step];                                  \
                to[lane * own.out.step] = (to_element)(formula);                                   \
            }                                                                                      \
        }                                                                                          \
    }

DEFINE_CAST(load_bool, int32_t, uint8_t, value != 0)
DEFINE_CAST(load_u8, int32_t, uint8_t, value)
DEFINE_CAST(load_i8, int32_t, int8_t, value)
DEFINE_CAST(load_u16, int32_t, uint16_t, value)
DEFINE_CAST(load_i16, int32_t, int16_t, value)
DEFINE_CAST(store_8, uint8_t, uint32_t, value)
DEFINE_CAST(store_16, uint16_t, uint32_t, value)
DEFINE_CAST(copy_spaced, uint32_t, uint32_t, value)

typedef uint32_t quad __attribute__((vector_size(16), aligned(1), may_alias));

GX_INLINE void transpose_four(uint32_t *to, int64_t to_pitch, const uint32_t *from,
                              int64_t from_pitch) {
    quad lines[4];
    UNROLLED
    for (int64_t i = 0; i < 4; i++)
        lines[i] = *(const quad *)(from + i * from_pitch);
    UNROLLED
    for (int64_t half = 0; half < 4; half += 2) {
        quad upper = {lines[0][half], lines[1][half], lines[0][half + 1], lines[1][half + 1]};
        quad lower = {lines[2][half], lines[3][half], lines[2][half + 1], lines[3][half + 1]};
        *(quad *)(to + half * to_pitch) = (quad){upper[0], upper[1], lower[0], lower[1]};
        *(quad *)(to + (half + 1) * to_pitch) = (quad){upper[2], upper[3], lower[2], lower[3]};
    }
}

static gx_cpu_work part_of(gx_cpu_work work, int64_t lane, int64_t row) {
    work.out.data = (uint32_t *)work.out.data + lane * work.out.step + row * work.out.pitch;
    work.in[0].data = (uint32_t *)work.in[0].data + lane * work.in[0].step + row * work.in[0].pitch;
    work.length -= lane;
    work.height -= row;
    return work;
}

/* The output's lanes are neighbours, and so are the input's rows. Squares of a cache line each way
 * keep both sides in the cache whatever their strides. */
static void transpose(gx_cpu_work work) {
    enum {
        SQUARE = 16
    };
    int64_t length = work.length / 4 * 4;
    int64_t height = work.height / 4 * 4;
    for (int64_t top = 0; top < height; top += SQUARE)
        for (int64_t lane = 0; lane < length; lane += 4)
            for (int64_t row = top; row < top + SQUARE && row < height; row += 4)
                transpose_four(
                    (uint32_t *)work.out.data + row * work.out.pitch + lane, work.out.pitch,
                    (uint32_t *)work.in[0].data + lane * work.in[0].step + row, work.in[0].step);
    if (height < work.height) {
        gx_cpu_work below = part_of(work, 0, height);
        copy_spaced(&below);
    }
    work.height = height;
    if (length < work.length) {
        gx_cpu_work beside = part_of(work, length, 0);
        copy_spaced(&beside);
    }
}

static gx_cpu_work with_sides_swapped(const gx_cpu_work *work) {
    return (gx_cpu_work){work->height,
                         work->length,
                         {work->out.data, work->out.pitch, work->out.step},
                         {{work->in[0].data, work->in[0].pitch, work->in[0].step}}};
}

/* The last vector of a row overlaps the one before it. */
static void copy_rows(gx_cpu_work work) {
    for (int64_t row = 0; row < work.height; row++) {
        uint32_t *to = (uint32_t *)work.out.data + row * work.out.pitch;
        const uint32_t *from = (uint32_t *)work.in[0].data + row * work.in[0].pitch;
        words first = splat_word(from);
        int64_t last = work.length - WIDTH;
        for (int64_t lane = 0; lane < last; lane += WIDTH)
            *(words *)(to + lane) = work.in[0].step ? *(const words *)(from + lane) : first;
        *(words *)(to + last) = work.in[0].step ? *(const words *)(from + last) : first;
    }
}

static void copy_words(const gx_cpu_work *work) {
    gx_cpu_work own = *work;
    if (own.height > 1 && own.out.step != 1 && own.out.pitch == 1)
        own = with_sides_swapped(work);
    bool is_plain = own.out.step == 1 && (own.in[0].step == 0 || own.in[0].step == 1);
    if (is_plain && own.length >= WIDTH)
        copy_rows(own);
    else if (own.out.step == 1 && own.in[0].pitch == 1 && own.height >= 4)
        transpose(own);
    else if (own.length < own.height && own.length < WIDTH)
        copy_spaced((gx_cpu_work[]){with_sides_swapped(&own)});
    else
        copy_spaced(&own);
}

#endif
