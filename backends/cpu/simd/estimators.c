#include "backends/cpu/simd/estimators.h"

#include "backends/cpu/simd/wide_maths.h"

/* ---- Trees ---- */

/* The samples that are followed at once, in registers. */
#define HELD (WIDTH == 4 ? 8 : GX_CPU_TILE_SAMPLES / WIDTH)

GX_INLINE integers after_test(const gx_cpu_test *test, integers at, integers keys) {
#ifdef GX_CPU_AVX512
    __mmask16 is_here = _mm512_cmpeq_epi32_mask((__m512i)at, _mm512_set1_epi32(test->from));
    __mmask16 moves =
        _mm512_mask_cmplt_epi32_mask(is_here, _mm512_set1_epi32(test->threshold), (__m512i)keys);
    return (integers)_mm512_mask_mov_epi32((__m512i)at, moves, _mm512_set1_epi32(test->to));
#else
    return at + ((at == test->from) & (keys > test->threshold) & (test->to - test->from));
#endif
}

static void find_leaves(const gx_cpu_test *tests, int64_t count, const int32_t *tile,
                        int32_t *leaves) {
    for (int64_t first = 0; first < GX_CPU_TILE_SAMPLES; first += HELD * WIDTH) {
        integers at[HELD] = {0};
        for (const gx_cpu_test *test = tests; test < tests + count; test++) {
            const integers *keys = (const integers *)(tile + test->offset + first);
            UNROLLED
            for (int64_t i = 0; i < HELD; i++)
                at[i] = after_test(test, at[i], keys[i]);
        }
        UNROLLED
        for (int64_t i = 0; i < HELD; i++)
            ((integers *)(leaves + first))[i] = at[i];
    }
}

static void make_keys(int32_t *column, int32_t nan_key) {
    for (int64_t i = 0; i < GX_CPU_TILE_SAMPLES; i += WIDTH) {
        integers *keys = (integers *)(column + i);
        integers size = *keys & INT32_MAX;
        integers sign = *keys < 0;
        *keys = (integers)choose(size > 0x7f800000, (vector)(nan_key + (integers){0}),
                                 (vector)((size ^ sign) - sign));
    }
}

/* ---- Sums of products ---- */

static int64_t list_non_zero(const float *from, int64_t count, int64_t most, double *values,
                             int64_t *positions) {
    const int64_t stride = 4 * WIDTH;
    int64_t found = 0;
    for (int64_t first = 0; first < count; first += stride) {
        const words *next = (const words *)(from + first);
        int64_t end = count - first < stride ? count : first + stride;
        if (end - first == stride && !any((next[0] | next[1] | next[2] | next[3]) << 1 != 0))
            continue;
        for (int64_t i = first; i < end; i++) {
            positions[found] = i;
            found += from[i] != 0;
        }
        if (found > most)
            return -1;
    }
    for (int64_t i = 0; i < found; i++)
        values[i] = from[positions[i]];
    return found;
}

static void widen(const float *from, int64_t count, double *to) {
    for (int64_t i = 0; i < count; i++)
        to[i] = from[i];
}

GX_INLINE doubles load_floats(const float *from) {
#if defined(GX_CPU_AVX512)
    return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif defined(GX_CPU_AVX2)
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
    return (doubles){from[0], from[1]};
#endif
}

GX_INLINE double add_doubles(doubles value) {
#if defined(GX_CPU_AVX512)
    return _mm512_reduce_add_pd(value);
#elif defined(GX_CPU_AVX2)
    return (value[0] + value[2]) + (value[1] + value[3]);
#else
    return value[0] + value[1];
#endif
}

GX_INLINE doubles term(bool is_distance, double sample, doubles weights) {
    return is_distance ? (sample - weights) * (sample - weights) : sample * weights;
}

/* `rows` by `across` vectors of sums; at most 8 in all. */
GX_INLINE void compare_tile(const gx_cpu_likeness *work, bool is_distance, int64_t row,
                            int64_t first, int64_t rows, int64_t across) {
    doubles sums[8] = {0};
    const double *samples = work->samples + row * work->pitch;
    const float *weights = work->weights + first;
    for (int64_t feature = 0; feature < work->width; feature++, weights += work->vectors) {
        UNROLLED
        for (int64_t i = 0; i < rows * across; i++)
            sums[i] += term(is_distance, samples[i / across * work->pitch + feature],
                            load_floats(weights + i % across * WIDE_LANES));
    }
    double *out = work->out + row * work->vectors + first;
    UNROLLED
    for (int64_t i = 0; i < rows * across; i++)
        *(doubles *)(out + i / across * work->vectors + i % across * WIDE_LANES) = sums[i];
}

/* Four sums take turns, so that none waits for the one before. */
GX_INLINE void compare_row(const gx_cpu_likeness *work, bool is_distance, int64_t row) {
    const double *sample = work->samples + row * work->pitch;
    const int64_t *features = work->features;
    for (int64_t first = 0; first < work->vectors; first += WIDE_LANES) {
        doubles sums[4] = {0};
        for (int64_t done = 0; done < work->width; done += 4) {
            UNROLLED
            for (int64_t i = 0; i < 4; i++) {
                if (done + i >= work->width)
                    break;
                int64_t feature = features ? features[done + i] : done + i;
                sums[i] += term(is_distance, sample[done + i],
                                load_floats(work->weights + feature * work->vectors + first));
            }
        }
        *(doubles *)(work->out + row * work->vectors + first) =
            (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
}

/* With one vector its weights lie together, so the lanes can be features. */
GX_INLINE void multiply_by_one(const gx_cpu_likeness *work, int64_t row, int64_t rows) {
    static const double lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
    const double *samples = work->samples + row * work->pitch;
    int64_t whole = work->width / WIDE_LANES * WIDE_LANES;
    doubles sums[4] = {0};
    for (int64_t feature = 0; feature < whole; feature += WIDE_LANES) {
        UNROLLED
        for (int64_t i = 0; i < rows; i++)
            sums[i] += *(const doubles *)(samples + i * work->pitch + feature) *
                       load_floats(work->weights + feature);
    }
    /* The last vector overlaps the one before, and has the lanes that it repeats cleared. */
    int64_t last = work->width - WIDE_LANES;
    longs is_new = (longs)(*(const doubles *)lane_numbers >= (double)(whole - last));
    UNROLLED
    for (int64_t i = 0; i < rows; i++) {
        doubles rest = *(const doubles *)(samples + i * work->pitch + last) *
                       load_floats(work->weights + last);
        work->out[row + i] = add_doubles(sums[i] + (doubles)((longs)rest & is_new));
    }
}

/* A row's last sums spill into the rows after it, so they are stored before those rows' first. */
GX_INLINE void compare_all(const gx_cpu_likeness *work, bool is_distance) {
    int64_t row = 0;
    if (!is_distance && work->vectors == 1 && !work->features && work->width >= WIDE_LANES) {
        for (; row + 4 <= work->rows; row += 4)
            multiply_by_one(work, row, 4);
        for (; row < work->rows; row++)
            multiply_by_one(work, row, 1);
    }
    for (; work->vectors <= WIDE_LANES && row + 8 <= work->rows; row += 8)
        compare_tile(work, is_distance, row, 0, 8, 1);
    for (; row + 4 <= work->rows; row += 4)
        for (int64_t tile = (work->vectors - 1) / (2 * WIDE_LANES); tile >= 0; tile--)
            compare_tile(work, is_distance, row, tile * 2 * WIDE_LANES, 4, 2);
    for (; row < work->rows; row++)
        compare_row(work, is_distance, row);
}

static void compare(const gx_cpu_likeness *work) {
    gx_cpu_likeness own = *work; /* which no store can then alias */
    if (own.is_distance)
        compare_all(&own, true);
    else
        compare_all(&own, false);
}

/* What would be near a subnormal is 0, since those are slow to compute with. */
GX_INLINE doubles flushed_exp(doubles value) {
    longs is_tiny = (longs)(value < -700);
    return (doubles)(~is_tiny & (longs)wide_exp((doubles)(~is_tiny & (longs)value)));
}

static void exponentiate(double *values, int64_t count, double scale) {
    for (int64_t i = 0; i < count; i += WIDE_LANES)
        *(doubles *)(values + i) = flushed_exp(*(doubles *)(values + i) * scale);
}

/* ---- Scores ---- */

/* Lanes past the last row repeat it. */
GX_INLINE doubles load_column(const double *first, int64_t width, int64_t rows) {
    doubles column = {0};
    UNROLLED
    for (int64_t lane = 0; lane < WIDE_LANES; lane++)
        column[lane] = first[(lane < rows ? lane : rows - 1) * width];
    return column;
}

/* Returns the factor that the columns still need. */
GX_INLINE doubles transform_columns(gx_transform transform, doubles *columns, int64_t width,
                                    doubles peak) {
    for (int64_t i = 0; i < width && transform == GX_TRANSFORM_LOGISTIC; i++)
        columns[i] = 1 / (1 + flushed_exp(-columns[i]));
    if (transform != GX_TRANSFORM_SOFTMAX && transform != GX_TRANSFORM_SOFTMAX_ZERO)
        return wide_splat(1);
    doubles sum = {0};
    for (int64_t i = 0; i < width; i++) {
        longs is_zero = (longs)((columns[i] <= GX_ZERO_SCORE) & (columns[i] >= -GX_ZERO_SCORE));
        columns[i] = flushed_exp(columns[i] - peak);
        if (transform == GX_TRANSFORM_SOFTMAX_ZERO)
            columns[i] = (doubles)(~is_zero & (longs)columns[i]);
        sum += columns[i];
    }
    return 1 / sum;
}

GX_INLINE void judge_rows(const gx_cpu_verdict *work, int64_t row, int64_t rows) {
    int64_t width = work->width;
    double *scores = work->scores + row * width;
    doubles *columns = (doubles *)work->room;
    doubles peak = {0};
    longs best = {0};
    for (int64_t i = 0; i < width; i++) {
        doubles column = load_column(scores + i, width, rows);
        if (work->addends)
            column += work->addends[i];
        longs wins = (longs)(column > peak) | -(int64_t)(i == 0);
        best = PICKED(longs, wins, i + (longs){0}, best);
        peak = PICKED(doubles, wins, column, peak);
        columns[i] = column;
    }
    memcpy(work->best + row, &best, sizeof best);
    doubles factor = transform_columns(work->transform, columns, width, peak);
    for (int64_t i = 0; i < width; i++) {
        doubles column = columns[i] * factor;
        for (int64_t lane = 0; lane < rows && !work->out; lane++)
            scores[lane * width + i] = column[lane];
        for (int64_t lane = 0; lane < rows && work->out; lane++)
            work->out[(row + lane) * width + i] = (float)column[lane];
    }
}

static void judge(const gx_cpu_verdict *work) {
    const gx_cpu_verdict own = *work;
    int64_t row = 0;
    for (; row + WIDE_LANES <= own.rows; row += WIDE_LANES)
        judge_rows(&own, row, WIDE_LANES);
    if (row < own.rows)
        judge_rows(&own, row, own.rows - row);
}

/* ---- Normal draws ---- */

/* sin(2 * pi * turns), as that of what is left after the nearest whole number of half turns. */
GX_INLINE doubles sine_of_turns(doubles turns) {
    const double rounder = 0x1.8p52;
    doubles shifted = 2 * turns + rounder;
    doubles angle = (2 * turns - (shifted - rounder)) * M_PI;
    doubles series = wide_splat(1);
    UNROLLED
    for (int odd = 21; odd > 1; odd -= 2)
        series = 1 - series * (angle * angle * (1.0 / (odd * (odd - 1))));
    return (doubles)((long_words)(angle * series) ^ (long_words)shifted << 63);
}

static void make_normal(double *draws, int64_t count) {
    for (double *pairs = draws; pairs < draws + count; pairs += 2 * WIDE_LANES) {
        doubles radius = {0};
        doubles turns = {0};
        for (int64_t lane = 0; lane < WIDE_LANES; lane++) {
            radius[lane] = pairs[2 * lane];
            turns[lane] = pairs[2 * lane + 1];
        }
        radius = wide_root(-2 * normal_log(1 - radius));
        doubles first = radius * sine_of_turns(0.25 - turns);
        doubles second = radius * sine_of_turns(turns);
        for (int64_t lane = 0; lane < WIDE_LANES; lane++) {
            pairs[2 * lane] = first[lane];
            pairs[2 * lane + 1] = second[lane];
        }
    }
}

/* ---- Features ---- */

static void scale(const float *from, const float *offsets, const float *factors, int64_t count,
                  float *restrict to) {
    for (int64_t i = 0; i < count; i++)
        to[i] = (from[i] - offsets[i]) * factors[i];
}

static void impute(const float *from, const float *gaps, const float *fillers, int64_t count,
                   float *restrict to) {
    float gap = gaps[0];
    bool gap_is_nan = isnan(gap);
    for (int64_t i = 0; i < count; i++) {
        float value = from[i];
        float filler = fillers[i];
        to[i] = (gap_is_nan ? isnan(value) : value == gap) ? filler : value;
    }
}

/* Sums are doubles, which no squares of floats can overflow. */
GX_INLINE double norm_of(gx_cpu_norm norm, const float *row, int64_t width) {
    doubles sums[2] = {0};
    int64_t i = 0;
    for (; norm != GX_CPU_NORM_MAX && i + 2 * WIDE_LANES <= width; i += 2 * WIDE_LANES) {
        for (int64_t half = 0; half < 2; half++) {
            doubles values = load_floats(row + i + half * WIDE_LANES);
            if (norm == GX_CPU_NORM_L2)
                sums[half] += values * values;
            else
                sums[half] += wide_magnitude(values);
        }
    }
    double total = norm == GX_CPU_NORM_MAX ? -INFINITY : i > 0 ? add_doubles(sums[0] + sums[1]) : 0;
    for (; i < width; i++) {
        double value = row[i];
        if (norm == GX_CPU_NORM_MAX)
            total = value > total ? value : total;
        else
            total += norm == GX_CPU_NORM_L2 ? value * value : fabs(value);
    }
    return norm == GX_CPU_NORM_L2 ? sqrt(total) : total;
}

GX_INLINE void normalize_by(gx_cpu_norm norm, const float *from, int64_t rows, int64_t width,
                            float *restrict to) {
    for (int64_t row = 0; row < rows; row++, from += width, to += width) {
        double size = norm_of(norm, from, width);
        double factor = size == 0 ? 1 : 1 / size;
        for (int64_t i = 0; i < width; i++)
            to[i] = (float)(from[i] * factor);
    }
}

static void normalize(gx_cpu_norm norm, const float *from, int64_t rows, int64_t width, float *to) {
    if (norm == GX_CPU_NORM_MAX)
        normalize_by(GX_CPU_NORM_MAX, from, rows, width, to);
    else if (norm == GX_CPU_NORM_L1)
        normalize_by(GX_CPU_NORM_L1, from, rows, width, to);
    else
        normalize_by(GX_CPU_NORM_L2, from, rows, width, to);
}

const gx_cpu_estimators OF_THIS_PATH(gx_cpu_estimators) = {
    .tests_per_step = WIDTH,
    .find_leaves = find_leaves,
    .make_keys = make_keys,
    .list_non_zero = list_non_zero,
    .widen = widen,
    .compare = compare,
    .exponentiate = exponentiate,
    .judge = judge,
    .make_normal = make_normal,
    .scale = scale,
    .impute = impute,
    .normalize = normalize,
};
