/* Shares memory among values with known lifetimes. They take regions, one value after another,
 * and each region is as large as the largest of its values. Taking one costs constant time. */
#ifndef GX_CORE_PLAN_INTERVAL_ALLOCATOR_H
#define GX_CORE_PLAN_INTERVAL_ALLOCATOR_H

#include "base/memory.h"

typedef struct gx_region {
    uint64_t bytes;
    size_t next_ending; /* one more than another region with the same last step, or 0 */
} gx_region;

typedef struct gx_interval_allocator {
    gx_arena *arena;
    GX_ARRAY(gx_region) all;
    GX_ARRAY(size_t) vacant;
    size_t step; /* values whose last step is before it have left */
    size_t step_count;
    size_t *first_ending; /* for each step, as `next_ending` */
} gx_interval_allocator;

/* A value whose last step is `step_count` or later stays for ever. */
gx_interval_allocator gx_interval_new(gx_arena *arena, size_t step_count);

/* These return the region's number. The first always makes a new one. Values must come in the order
 * of their first steps. */
size_t gx_interval_add(gx_interval_allocator *allocator, uint64_t bytes, size_t last_step);
size_t gx_interval_take(gx_interval_allocator *allocator, uint64_t bytes, size_t first_step,
                        size_t last_step);

#endif
