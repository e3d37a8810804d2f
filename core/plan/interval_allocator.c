#include "core/plan/interval_allocator.h"

/* The best fit is sought among so many of the regions that were vacated last. */
enum {
    MOST_CANDIDATES = 128
};

gx_interval_allocator gx_interval_new(gx_arena *arena, size_t step_count) {
    return (gx_interval_allocator){arena, .step_count = step_count,
                                   .first_ending = GX_NEW_ARRAY(arena, size_t, step_count)};
}

static size_t occupy(gx_interval_allocator *allocator, size_t number, uint64_t bytes,
                     size_t last_step) {
    gx_region *region = &allocator->all.items[number];
    if (region->bytes < bytes)
        region->bytes = bytes;
    if (last_step < allocator->step_count) {
        region->next_ending = allocator->first_ending[last_step];
        allocator->first_ending[last_step] = number + 1;
    }
    return number;
}

size_t gx_interval_add(gx_interval_allocator *allocator, uint64_t bytes, size_t last_step) {
    GX_PUSH(allocator->arena, allocator->all, (gx_region){0});
    return occupy(allocator, allocator->all.count - 1, bytes, last_step);
}

static void vacate_before(gx_interval_allocator *allocator, size_t step) {
    for (; allocator->step < step && allocator->step < allocator->step_count; allocator->step++)
        for (size_t link = allocator->first_ending[allocator->step]; link > 0;
             link = allocator->all.items[link - 1].next_ending)
            GX_PUSH(allocator->arena, allocator->vacant, link - 1);
}

/* The smallest region that is large enough is best, and failing that the largest. */
static bool is_better_fit(const gx_interval_allocator *allocator, size_t number, size_t best_number,
                          uint64_t needed) {
    uint64_t bytes = allocator->all.items[number].bytes;
    uint64_t best = allocator->all.items[best_number].bytes;
    if (bytes == best)
        return number < best_number;
    return best >= needed ? bytes >= needed && bytes < best : bytes > best;
}

size_t gx_interval_take(gx_interval_allocator *allocator, uint64_t bytes, size_t first_step,
                        size_t last_step) {
    vacate_before(allocator, first_step);
    size_t *vacant = allocator->vacant.items;
    size_t count = allocator->vacant.count;
    if (count == 0)
        return gx_interval_add(allocator, bytes, last_step);
    size_t best = count - 1;
    for (size_t index = count > MOST_CANDIDATES ? count - MOST_CANDIDATES : 0; index < count;
         index++)
        if (is_better_fit(allocator, vacant[index], vacant[best], bytes))
            best = index;
    size_t number = vacant[best];
    vacant[best] = vacant[--allocator->vacant.count];
    return occupy(allocator, number, bytes, last_step);
}
