/* NF4 and FP4, a tile of floats at a time. Inner loops have a fixed length, for vector code. */
#include "backends/nf4_convert.h"

#include "backends/cpu/simd/simd.h"
#include "base/checked.h"
#include "base/dtype.h"
#include "base/os/threads.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum {
    RUN = 32,    /* the smallest block */
    TILE = 4096, /* the largest */
    TASK = 16 * TILE
};

typedef struct conversion {
    const gx_blockwise_job *job;
    const gx_codebook *codebook;
    gx_cpu_loop transfer; /* between the caller's values and floats */
} conversion;

/* Magnitudes are in the order of their bits, and NaN is the greatest. */
static float greatest_magnitude(const float *values, int64_t count) {
    int32_t greatest = 0;
    for (int64_t start = 0; start < count; start += RUN) {
        int32_t bits[RUN];
        memcpy(bits, values + start, sizeof bits);
        for (int i = 0; i < RUN; i++) {
            int32_t size = bits[i] & INT32_MAX;
            greatest = size > greatest ? size : greatest;
        }
    }
    float result = 0;
    memcpy(&result, &greatest, sizeof result);
    return result;
}

static void encode_run(const gx_codebook *codebook, const float *values, float scale,
                       uint8_t *out) {
    float numbers[RUN];
    float keys[RUN];
    int32_t ranks[RUN] = {0};
    for (int i = 0; i < RUN; i++) {
        float product = values[i] * scale;
        numbers[i] = isnan(product) ? 0 : product;
        keys[i] = fabsf(numbers[i]);
    }
    const float *compared = codebook->has_sign_bit ? keys : numbers;
    for (size_t rank = 0; rank < codebook->limit_count; rank++) {
        float limit = codebook->limits[rank];
        for (int i = 0; i < RUN; i++)
            ranks[i] += compared[i] > limit;
    }
    /* In NF4 a code is its rank. */
    for (int i = 0; i < RUN && codebook->has_sign_bit; i++)
        ranks[i] = codebook->codes[ranks[i]] + 8 * (numbers[i] < 0);
    for (int i = 0; i < RUN; i += 2)
        out[i / 2] = (uint8_t)(ranks[i] << 4 | ranks[i + 1]);
}

static void *value_address(const gx_blockwise_job *job, int64_t index) {
    return (char *)job->values + index * (int64_t)(gx_dtype_bits(job->type) / 8);
}

static void quantize_tile(const conversion *task, int64_t first, int64_t count) {
    const gx_blockwise *packed = &task->job->packed;
    _Alignas(64) float values[TILE];
    uint8_t codes[TILE / 2];
    if (count < TILE)
        memset(values, 0, sizeof values);
    task->transfer(&(gx_cpu_work){count, 1, {values, 1}, {{value_address(task->job, first), 1}}});
    for (int64_t start = 0; start < count; start += packed->block_size) {
        float absmax = greatest_magnitude(values + start, packed->block_size);
        packed->absmax[(first + start) / packed->block_size] = absmax;
        float scale = absmax >= FLT_MIN ? 1.0F / absmax : 0.0F;
        for (int64_t at = start; at < start + packed->block_size; at += RUN)
            encode_run(task->codebook, values + at, scale, codes + at / 2);
    }
    memcpy((uint8_t *)packed->codes + first / 2, codes, (size_t)gx_ceil_div(count, 2));
}

static void dequantize_tile(const conversion *task, int64_t first, int64_t count) {
    const gx_blockwise *packed = &task->job->packed;
    const uint8_t *codes = (const uint8_t *)packed->codes + first / 2;
    _Alignas(64) float values[TILE];
    for (int64_t start = 0; start < count; start += packed->block_size) {
        float absmax = gx_blockwise_absmax(task->job, (first + start) / packed->block_size);
        float entries[GX_CODEBOOK_SIZE];
        for (int code = 0; code < GX_CODEBOOK_SIZE; code++)
            entries[code] = task->codebook->values[code] * absmax;
        int64_t end = gx_min(start + packed->block_size, count);
        for (int64_t at = start; at < end; at += 2) {
            values[at] = entries[codes[at / 2] >> 4];
            values[at + 1] = entries[codes[at / 2] & 15];
        }
    }
    task->transfer(&(gx_cpu_work){count, 1, {value_address(task->job, first), 1}, {{values, 1}}});
}

static void run_task(void *context, size_t number) {
    const conversion *task = context;
    int64_t end = gx_min(((int64_t)number + 1) * TASK, task->job->packed.count);
    for (int64_t first = (int64_t)number * TASK; first < end; first += TILE)
        (task->job->quantizes ? quantize_tile : dequantize_tile)(task, first,
                                                                 gx_min(TILE, end - first));
}

gx_status gx_cpu_convert_blocks(const gx_blockwise_job *job, size_t threads, gx_error *error) {
    const gx_cpu_path *path = NULL;
    GX_TRY(gx_cpu_choose_path(&path, error));
    conversion task = {job, gx_codebook_of(job->packed.book),
                       (job->quantizes ? path->loops->load : path->loops->store)[job->type]};
    gx_parallel_for((size_t)gx_ceil_div(job->packed.count, TASK), threads, run_task, &task);
    return GX_OK;
}
