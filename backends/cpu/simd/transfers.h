/* The loops between lanes and memory. Only loops.c includes this. */
#ifndef GX_BACKENDS_CPU_SIMD_TRANSFERS_H
#define GX_BACKENDS_CPU_SIMD_TRANSFERS_H

#include "backends/cpu/simd/maths.h"
#include "backends/cpu/simd/moves.h"

extern const gx_cpu_moves OF_THIS_PATH(gx_cpu_moves);

/* Defines a loop that moves elements of type `from_type` to `to_type`. `formula` turns a vector of
 * the first, `value`, into one of the second. A row's last vector overlaps the one before it. What
 * is strided or shorter than a vector goes through a copy. */
#define DEFINE_TRANSFER(name, to_type, from_type, formula)                                         \
    typedef to_type name##_to;                                                                     \
    typedef from_type name##_from;                                                                 \
    GX_INLINE void name##_vector(name##_to *to, const name##_from *from) {                         \
        typedef VECTOR_OF(name##_to) to_vector;                                                    \
        typedef VECTOR_OF(name##_from) from_vector;                                                \
        from_vector value = *(const from_vector *)from;                                            \
        *(to_vector *)to = (to_vector)(formula);                                                   \
    }                                                                                              \
    static void name(const gx_cpu_work *work) {                                                    \
        const gx_cpu_work own = *work;                                                             \
        bool is_dense = own.in[0].step == 1 && own.out.step == 1 && own.length >= WIDTH;           \
        for (int64_t row = 0; row < own.height; row++) {                                           \
            name##_to *to = (name##_to *)own.out.data + row * own.out.pitch;                       \
            const name##_from *from = (name##_from *)own.in[0].data + row * own.in[0].pitch;       \
            for (int64_t lane = 0; is_dense && lane < own.length - WIDTH; lane += WIDTH)           \
                name##_vector(to + lane, from + lane);                                             \
            if (is_dense)                                                                          \
                name##_vector(to + own.length - WIDTH, from + own.length - WIDTH);                 \
            for (int64_t lane = 0; !is_dense && lane < own.length; lane += WIDTH) {                \
                int64_t count = own.length - lane < WIDTH ? own.length - lane : WIDTH;             \
                name##_from gathered[WIDTH] = {0};                                                 \
                name##_to results[WIDTH];                                                          \
                for (int64_t i = 0; i < count; i++)                                                \
                    gathered[i] = from[(lane + i) * own.in[0].step];                               \
                name##_vector(results, gathered);                                                  \
                for (int64_t i = 0; i < count; i++)                                                \
                    to[(lane + i) * own.out.step] = results[i];                                    \
            }                                                                                      \
        }                                                                                          \
    }

typedef VECTOR_OF(uint8_t) octets;

/* Compilers would take bytes to words one at a time, and back. */
#ifdef NATIVE
GX_INLINE integers from_octets(octets value, bool is_signed) {
    __m128i bytes = _mm_setzero_si128();
    memcpy(&bytes, &value, sizeof value);
    return (integers)(is_signed ? NATIVE(cvtepi8_epi32)(bytes) : NATIVE(cvtepu8_epi32)(bytes));
}
#else
GX_INLINE integers from_octets(octets value, bool is_signed) {
    integers wide = __builtin_convertvector(__builtin_convertvector(value, halves), integers);
    int32_t sign = is_signed ? 128 : 0;
    return (wide ^ sign) - sign;
}
#endif

GX_INLINE octets to_octets(words value) {
#ifdef GX_CPU_AVX512
    return (octets)_mm512_cvtepi32_epi8((native_integers)value);
#else
    return __builtin_convertvector(__builtin_convertvector(value, halves), octets);
#endif
}

DEFINE_TRANSFER(load_f16, float, uint16_t, from_halves(value))
DEFINE_TRANSFER(store_f16, uint16_t, float, to_halves(value))
DEFINE_TRANSFER(load_bf16, uint32_t, uint16_t, __builtin_convertvector(value, words) << 16)
DEFINE_TRANSFER(store_bf16, uint16_t, float,
                __builtin_convertvector(nearest_bf16(value) >> 16, halves))

/* Both 8-bit floats fit a half, E4M3 with a smaller bias. */
GX_INLINE vector from_e4m3(integers bits) {
    integers size = bits & 0x7f;
    vector value = from_halves(__builtin_convertvector(size << 7 | (bits & 0x80) << 8, halves));
    return choose(size == 0x7f, splat(NAN), value * 256);
}

DEFINE_TRANSFER(load_e4m3, float, uint8_t, from_e4m3(from_octets(value, false)))
DEFINE_TRANSFER(load_e5m2, float, uint8_t,
                from_halves(__builtin_convertvector(from_octets(value, false) << 8, halves)))
DEFINE_TRANSFER(load_bool, int32_t, uint8_t, (from_octets(value, false) != 0) & 1)
DEFINE_TRANSFER(load_u8, int32_t, uint8_t, from_octets(value, false))
DEFINE_TRANSFER(load_i8, int32_t, uint8_t, from_octets(value, true))
DEFINE_TRANSFER(load_u16, int32_t, uint16_t, __builtin_convertvector(value, integers))
DEFINE_TRANSFER(load_i16, int32_t, int16_t, __builtin_convertvector(value, integers))
DEFINE_TRANSFER(store_8, uint8_t, uint32_t, to_octets(value))
DEFINE_TRANSFER(store_16, uint16_t, uint32_t, __builtin_convertvector(value, halves))

static gx_cpu_place place_of_grid(gx_cpu_grid grid) {
    return (gx_cpu_place){grid.data, GX_I32, 0, {NULL, grid.step, grid.pitch}};
}

static void copy_words(const gx_cpu_work *work) {
    gx_cpu_place to = place_of_grid(work->out);
    gx_cpu_place from = place_of_grid(work->in[0]);
    OF_THIS_PATH(gx_cpu_moves).copy[4](&to, &from, (gx_cpu_shape){work->length, work->height});
}

#endif
