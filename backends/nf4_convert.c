#include "backends/nf4_convert.h"

#include "base/checked.h"
#include "base/dtype.h"

const char *gx_blockwise_array_name(gx_blockwise_array array) {
    static const char *const names[] = {"values",       "codes",         "absmax",
                                        "absmax_codes", "nested_absmax", "nested_offset"};
    return names[array];
}

bool gx_blockwise_uses(const gx_blockwise_job *job, gx_blockwise_array array) {
    if (array == GX_ARRAY_ABSMAX)
        return job->quantizes || !job->packed.is_nested;
    return array < GX_ARRAY_ABSMAX || job->packed.is_nested;
}

void *gx_blockwise_address(const gx_blockwise_job *job, gx_blockwise_array array) {
    const gx_blockwise *packed = &job->packed;
    void *const addresses[] = {job->values,          packed->codes,         packed->absmax,
                               packed->absmax_codes, packed->nested_absmax, packed->nested_offset};
    return gx_blockwise_uses(job, array) ? addresses[array] : NULL;
}

uint64_t gx_blockwise_bytes(const gx_blockwise_job *job, gx_blockwise_array array, int64_t count) {
    int64_t blocks = gx_ceil_div(count, job->packed.block_size);
    const int64_t sizes[] = {count * (int64_t)(gx_dtype_bits(job->type) / 8),
                             gx_ceil_div(count, 2),
                             blocks * (int64_t)sizeof(float),
                             blocks,
                             gx_ceil_div(blocks, GX_NESTED_BLOCKS) * (int64_t)sizeof(float),
                             count > 0 ? (int64_t)sizeof(float) : 0};
    return (uint64_t)sizes[array];
}

float gx_blockwise_absmax(const gx_blockwise_job *job, int64_t block) {
    const gx_blockwise *packed = &job->packed;
    if (!packed->is_nested)
        return packed->absmax[block];
    float centred = job->nested_book[packed->absmax_codes[block]] *
                    packed->nested_absmax[block / GX_NESTED_BLOCKS];
    return centred + *packed->nested_offset;
}
