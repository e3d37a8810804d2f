/* The inner loops of matmuls of floats by weights of 4 or 8 bits. */
#include "backends/cpu/simd/quantized.h"
#include "backends/cpu/simd/vector.h"
#include "base/checked.h"

typedef enum coding {
    BYTES,
    NIBBLES,
    CODEBOOK /* nibbles that are looked up */
} coding;

/* AVX-512 looks a nibble up in one instruction, so it has a codebook for every kind of them. */
typedef struct decoder {
    coding kind;
    float codebook[16];
    float zero; /* still to be taken from a level */
} decoder;

GX_INLINE decoder decoder_of(const gx_cpu_codes *codes) {
    decoder made = {codes->bits == 8 ? BYTES : NIBBLES, .zero = codes->zero};
    if (codes->bits == 4 && (codes->codebook || WIDTH == 16)) {
        for (size_t code = 0; code < GX_COUNT(made.codebook); code++)
            made.codebook[code] =
                (codes->codebook ? codes->codebook[code] : (float)code) - codes->zero;
        made.kind = CODEBOOK;
        made.zero = 0;
    }
    return made;
}

/* The level of code number `place` in each word. */
GX_INLINE vector level_of(coding kind, const float *codebook, words packed, int64_t place) {
    if (kind == BYTES)
        return to_floats((integers)(packed >> (uint32_t)(8 * place) & 255));
    words codes = packed >> (uint32_t)(4 * place);
    if (kind == NIBBLES)
        return to_floats((integers)(codes & 15));
#if defined(GX_CPU_AVX512)
    return _mm512_permutexvar_ps((native_integers)codes, *(const vector *)codebook);
#elif defined(GX_CPU_AVX2)
    vector low = _mm256_permutevar8x32_ps(*(const vector *)codebook, (native_integers)codes);
    vector high =
        _mm256_permutevar8x32_ps(*(const vector *)(codebook + WIDTH), (native_integers)codes);
    return _mm256_blendv_ps(low, high, (vector)(codes << 28));
#else
    codes &= 15;
    return (vector){codebook[codes[0]], codebook[codes[1]], codebook[codes[2]], codebook[codes[3]]};
#endif
}

/* One block. A single row has two chains of sums, or each would wait for the one before. */
GX_INLINE void multiply_block(coding kind, int64_t rows, const gx_cpu_panel *panel,
                              const gx_cpu_codes *codes, const decoder *levels, int64_t block) {
    enum {
        WORDS_AHEAD = 1024
    };
    const int64_t per_word = kind == BYTES ? 4 : 8;
    const int64_t chains = rows == 1 ? 2 : 1;
    const int64_t pitch = PANEL_VECTORS * WIDTH;
    int64_t step = block * codes->block;
    int64_t end = gx_min(panel->depth, step + codes->block);
    const uint32_t *right = (const uint32_t *)panel->right + step / per_word * pitch;
    vector sums[GX_CPU_GEMV_ROWS][PANEL_VECTORS] = {0};
    for (; step < end; step += per_word, right += pitch) {
        UNROLLED
        for (int64_t part = 0; part < PANEL_VECTORS; part++)
            __builtin_prefetch(right + WORDS_AHEAD + part * WIDTH);
        UNROLLED
        for (int64_t place = 0; place < per_word; place++) {
            UNROLLED
            for (int64_t part = 0; part < PANEL_VECTORS; part++) {
                vector level =
                    level_of(kind, levels->codebook, ((const words *)right)[part], place);
                UNROLLED
                for (int64_t row = 0; row < rows; row++)
                    sums[row + place % chains][part] +=
                        ((const float *)panel->left[row])[step + place] * level;
            }
        }
    }
    const vector *scales = (const vector *)(codes->scales + block * pitch);
    bool is_start = panel->is_start && block == 0;
    UNROLLED
    for (int64_t row = 0; row < rows; row++) {
        float total = codes->totals[block * GX_CPU_GEMV_ROWS + row];
        vector *out = (vector *)((float *)panel->sums + row * panel->sums_pitch);
        UNROLLED
        for (int64_t part = 0; part < PANEL_VECTORS; part++) {
            vector sum = sums[row][part];
            if (chains == 2)
                sum += sums[1][part];
            vector before = is_start ? splat(0) : out[part];
            if (kind != CODEBOOK)
                sum -= levels->zero * total;
            if (codes->offsets)
                before += ((const vector *)(codes->offsets + block * pitch))[part] * total;
            out[part] = before + sum * scales[part];
        }
    }
}

GX_INLINE void multiply_blocks(coding kind, int64_t rows, const gx_cpu_panel *panel,
                               const gx_cpu_codes *codes, const decoder *levels) {
    const gx_cpu_panel own_panel = *panel;
    const gx_cpu_codes own_codes = *codes;
    for (int64_t block = 0; block * own_codes.block < own_panel.depth; block++)
        multiply_block(kind, rows, &own_panel, &own_codes, levels, block);
}

GX_INLINE void multiply_coded(coding kind, const gx_cpu_panel *panel, const gx_cpu_codes *codes,
                              const decoder *levels) {
    if (panel->rows == 1)
        multiply_blocks(kind, 1, panel, codes, levels);
    else if (panel->rows == 2)
        multiply_blocks(kind, 2, panel, codes, levels);
    else if (panel->rows == 3)
        multiply_blocks(kind, 3, panel, codes, levels);
    else
        multiply_blocks(kind, GX_CPU_GEMV_ROWS, panel, codes, levels);
}

static void multiply_codes(const gx_cpu_panel *panel, const gx_cpu_codes *codes) {
    const decoder levels = decoder_of(codes);
    if (levels.kind == BYTES)
        multiply_coded(BYTES, panel, codes, &levels);
    else if (levels.kind == CODEBOOK || WIDTH == 16)
        multiply_coded(CODEBOOK, panel, codes, &levels);
    else
        multiply_coded(NIBBLES, panel, codes, &levels);
}

GX_INLINE void decode_as(coding kind, const gx_cpu_panel *panel, const gx_cpu_codes *codes,
                         const decoder *levels, vector *out) {
    const int64_t per_word = kind == BYTES ? 4 : 8;
    const words *right = panel->right;
    int64_t first = 0; /* of the block's scales */
    for (int64_t step = 0, end = codes->block; step < panel->depth; step += per_word) {
        if (step == end) {
            end += codes->block;
            first += PANEL_VECTORS;
        }
        for (int64_t part = 0; part < PANEL_VECTORS; part++) {
            words packed = *right++;
            vector scale = ((const vector *)codes->scales)[first + part];
            vector offset =
                codes->offsets ? ((const vector *)codes->offsets)[first + part] : splat(0);
            UNROLLED
            for (int64_t place = 0; place < per_word; place++) {
                vector level = level_of(kind, levels->codebook, packed, place);
                if (kind != CODEBOOK)
                    level -= levels->zero;
                out[(step + place) * PANEL_VECTORS + part] = level * scale + offset;
            }
        }
    }
}

static void decode(const gx_cpu_panel *panel, const gx_cpu_codes *codes, float *out) {
    const decoder levels = decoder_of(codes);
    if (levels.kind == BYTES)
        decode_as(BYTES, panel, codes, &levels, (vector *)out);
    else if (levels.kind == CODEBOOK)
        decode_as(CODEBOOK, panel, codes, &levels, (vector *)out);
    else
        decode_as(NIBBLES, panel, codes, &levels, (vector *)out);
}

extern const gx_cpu_code_loops OF_THIS_PATH(gx_cpu_code_loops);
const gx_cpu_code_loops OF_THIS_PATH(gx_cpu_code_loops) = {multiply_codes, decode};
