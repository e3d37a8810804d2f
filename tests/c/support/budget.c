#include "tests/c/support/budget.h"

#include <stdlib.h>

static void *allocate(void *context, size_t size) {
    gx_budget *budget = context;
    void *memory = budget->asked++ < budget->limit ? malloc(size) : NULL;
    if (memory) {
        budget->live++;
        budget->bytes += size;
    }
    return memory;
}

static void release(void *context, void *memory) {
    gx_budget *budget = context;
    budget->live -= memory != NULL;
    free(memory);
}

gx_allocator gx_budget_allocator(gx_budget *budget) {
    return (gx_allocator){budget, allocate, release};
}
