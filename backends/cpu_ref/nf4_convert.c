/* NF4 and FP4 as plain loops. */
#include "backends/nf4_convert.h"

#include "base/checked.h"
#include "base/dtype.h"
#include "base/os/threads.h"

#include <float.h>
#include <math.h>

enum {
    GROUP_SUMS = 32
};

/* What brings a block's values into -1 to 1; 0 where they are too small to have a reciprocal. */
static float normalizer(float absmax) {
    return absmax >= FLT_MIN ? 1.0F / absmax : 0.0F;
}

static float normalized(float value, float scale) {
    float product = value * scale;
    return isnan(product) ? 0.0F : product;
}

static unsigned code_of(const gx_codebook *book, float number) {
    float key = book->has_sign_bit ? fabsf(number) : number;
    size_t rank = 0;
    while (rank < book->limit_count && key > book->limits[rank])
        rank++;
    return book->codes[rank] + (book->has_sign_bit && number < 0 ? 8U : 0U);
}

static float value_at(const gx_blockwise_job *job, int64_t index) {
    return index < job->packed.count ? (float)gx_element_real(job->type, job->values, index) : 0.0F;
}

static void quantize_block(const gx_blockwise_job *job, int64_t block) {
    const gx_codebook *book = gx_codebook_of(job->packed.book);
    int64_t start = block * job->packed.block_size;
    int64_t end = gx_min(start + job->packed.block_size, job->packed.count);
    float absmax = 0;
    for (int64_t index = start; index < end && !isnan(absmax); index++) {
        float size = fabsf(value_at(job, index));
        absmax = size <= absmax ? absmax : size;
    }
    job->packed.absmax[block] = absmax;
    float scale = normalizer(absmax);
    uint8_t *codes = job->packed.codes;
    for (int64_t index = start; index < end; index += 2)
        codes[index / 2] = (uint8_t)(code_of(book, normalized(value_at(job, index), scale)) << 4 |
                                     code_of(book, normalized(value_at(job, index + 1), scale)));
}

static void dequantize_block(const gx_blockwise_job *job, int64_t block) {
    const gx_codebook *book = gx_codebook_of(job->packed.book);
    const uint8_t *codes = job->packed.codes;
    int64_t start = block * job->packed.block_size;
    int64_t end = gx_min(start + job->packed.block_size, job->packed.count);
    float absmax = gx_blockwise_absmax(job, block);
    for (int64_t index = start; index < end; index++) {
        unsigned code = index % 2 ? codes[index / 2] & 15U : codes[index / 2] >> 4;
        gx_element_set_real(job->type, job->values, index, book->values[code] * absmax);
    }
}

static int64_t group_end(const gx_blockwise_job *job, int64_t group) {
    return gx_min((group + 1) * GX_NESTED_BLOCKS, job->block_count);
}

static void convert_group(void *context, size_t group) {
    const gx_blockwise_job *job = context;
    int64_t end = group_end(job, (int64_t)group);
    for (int64_t block = (int64_t)group * GX_NESTED_BLOCKS; block < end; block++)
        (job->quantizes ? quantize_block : dequantize_block)(job, block);
}

/* ---- Nested statistics ---- */

static float group_share(const gx_blockwise_job *job, int64_t group) {
    double sums[GROUP_SUMS] = {0};
    for (int64_t block = group * GX_NESTED_BLOCKS; block < group_end(job, group); block++)
        sums[block % GROUP_SUMS] += job->packed.absmax[block];
    for (int half = GROUP_SUMS / 2; half > 0; half /= 2) {
        for (int i = 0; i < half; i++)
            sums[i] += sums[i + half];
    }
    return (float)(sums[0] / GX_NESTED_BLOCKS);
}

static float mean_absmax(const gx_blockwise_job *job) {
    double sums[GX_OFFSET_SUMS] = {0};
    for (int64_t group = 0; group < job->group_count; group++)
        sums[group % GX_OFFSET_SUMS] += group_share(job, group);
    double total = 0;
    for (int i = 0; i < GX_OFFSET_SUMS; i++)
        total += sums[i];
    return (float)(total * GX_NESTED_BLOCKS / (double)job->block_count);
}

static uint8_t nested_code_of(const float *book, float number) {
    int code = 0;
    for (int step = GX_NESTED_CODES / 2; step > 0; step /= 2)
        code += number > (book[code + step - 1] + book[code + step]) / 2 ? step : 0;
    return (uint8_t)code;
}

static void nest_group(void *context, size_t group) {
    const gx_blockwise_job *job = context;
    const gx_blockwise *packed = &job->packed;
    int64_t start = (int64_t)group * GX_NESTED_BLOCKS;
    int64_t end = group_end(job, (int64_t)group);
    float widest = 0;
    for (int64_t block = start; block < end; block++)
        widest = fmaxf(widest, fabsf(packed->absmax[block] - *packed->nested_offset));
    packed->nested_absmax[group] = widest;
    for (int64_t block = start; block < end; block++) {
        float centred = packed->absmax[block] - *packed->nested_offset;
        packed->absmax_codes[block] =
            nested_code_of(job->nested_book, normalized(centred, normalizer(widest)));
    }
}

void gx_ref_convert_blocks(const gx_blockwise_job *job, size_t threads) {
    gx_parallel_for((size_t)job->group_count, threads, convert_group, (void *)job);
}

void gx_ref_nest_statistics(const gx_blockwise_job *job, size_t threads) {
    *job->packed.nested_offset = mean_absmax(job);
    gx_parallel_for((size_t)job->group_count, threads, nest_group, (void *)job);
}
