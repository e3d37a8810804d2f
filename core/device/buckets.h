/* Sizes fall into buckets: exact up to 8, then four for each doubling. */
#ifndef GX_CORE_DEVICE_BUCKETS_H
#define GX_CORE_DEVICE_BUCKETS_H

#include <stdint.h>

/* The least and the greatest size in the bucket of `value`. */
int64_t gx_bucket_low(int64_t value);
int64_t gx_bucket_high(int64_t value);

#endif
