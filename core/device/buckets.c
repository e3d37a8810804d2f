#include "core/device/buckets.h"

enum {
    LARGEST_EXACT_BUCKET = 8
};

/* For a value above the exact buckets. */
static int64_t bucket_width(int64_t value) {
    int top_bit = 63 - __builtin_clzll((unsigned long long)value - 1);
    return INT64_C(1) << (top_bit - 2);
}

int64_t gx_bucket_low(int64_t value) {
    if (value <= LARGEST_EXACT_BUCKET)
        return value;
    return value - (value - 1) % bucket_width(value);
}

int64_t gx_bucket_high(int64_t value) {
    if (value <= LARGEST_EXACT_BUCKET || value > INT64_MAX / 2)
        return value;
    return gx_bucket_low(value) - 1 + bucket_width(value);
}
