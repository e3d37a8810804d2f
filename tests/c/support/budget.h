/* An allocator that counts its blocks and can be made to run out. */
#ifndef GX_TESTS_SUPPORT_BUDGET_H
#define GX_TESTS_SUPPORT_BUDGET_H

#include <graphexec.h>
#include <stdatomic.h>

typedef struct gx_budget {
    size_t limit; /* the allocations that succeed */
    atomic_size_t asked;
    atomic_size_t live;
    atomic_size_t bytes; /* of all allocations so far */
} gx_budget;

gx_allocator gx_budget_allocator(gx_budget *budget);

#endif
