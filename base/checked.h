/* Arithmetic on sizes. Each function returns false on overflow. */
#ifndef GX_BASE_CHECKED_H
#define GX_BASE_CHECKED_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static inline bool gx_checked_add(int64_t left, int64_t right, int64_t *out) {
    return !__builtin_add_overflow(left, right, out);
}

static inline bool gx_checked_mul(int64_t left, int64_t right, int64_t *out) {
    return !__builtin_mul_overflow(left, right, out);
}

static inline bool gx_checked_size_add(size_t left, size_t right, size_t *out) {
    return !__builtin_add_overflow(left, right, out);
}

static inline bool gx_checked_size_mul(size_t left, size_t right, size_t *out) {
    return !__builtin_mul_overflow(left, right, out);
}

/* For a `value` of at least 0 and a `divisor` of at least 1; it cannot overflow. */
static inline int64_t gx_ceil_div(int64_t value, int64_t divisor) {
    return value / divisor + (value % divisor != 0);
}

/* For sizes that are far enough below 2^64 that it cannot overflow. */
static inline uint64_t gx_round_up(uint64_t value, uint64_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

static inline int64_t gx_min(int64_t left, int64_t right) {
    return left < right ? left : right;
}

static inline size_t gx_size_min(size_t left, size_t right) {
    return left < right ? left : right;
}

static inline int64_t gx_max(int64_t left, int64_t right) {
    return left > right ? left : right;
}

#endif
