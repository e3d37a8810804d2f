#include "core/planner/shelves.h"

/* The best fit is sought among so many of the shelves that were vacated last. */
enum {
    MOST_CANDIDATES = 128
};

gx_shelves gx_shelves_new(gx_arena *arena, size_t step_count) {
    return (gx_shelves){arena, .step_count = step_count,
                        .first_ending = GX_NEW_ARRAY(arena, size_t, step_count)};
}

static size_t occupy(gx_shelves *shelves, size_t number, uint64_t bytes, size_t last_step) {
    gx_shelf *shelf = &shelves->all.items[number];
    if (shelf->bytes < bytes)
        shelf->bytes = bytes;
    if (last_step < shelves->step_count) {
        shelf->next_ending = shelves->first_ending[last_step];
        shelves->first_ending[last_step] = number + 1;
    }
    return number;
}

size_t gx_shelves_add(gx_shelves *shelves, uint64_t bytes, size_t last_step) {
    GX_PUSH(shelves->arena, shelves->all, (gx_shelf){0});
    return occupy(shelves, shelves->all.count - 1, bytes, last_step);
}

static void vacate_before(gx_shelves *shelves, size_t step) {
    for (; shelves->step < step && shelves->step < shelves->step_count; shelves->step++)
        for (size_t link = shelves->first_ending[shelves->step]; link > 0;
             link = shelves->all.items[link - 1].next_ending)
            GX_PUSH(shelves->arena, shelves->vacant, link - 1);
}

/* The smallest shelf that is large enough is best, and failing that the largest. */
static bool is_better_fit(const gx_shelves *shelves, size_t number, size_t best_number,
                          uint64_t needed) {
    uint64_t bytes = shelves->all.items[number].bytes;
    uint64_t best = shelves->all.items[best_number].bytes;
    if (bytes == best)
        return number < best_number;
    return best >= needed ? bytes >= needed && bytes < best : bytes > best;
}

size_t gx_shelves_take(gx_shelves *shelves, uint64_t bytes, size_t first_step, size_t last_step) {
    vacate_before(shelves, first_step);
    size_t *vacant = shelves->vacant.items;
    size_t count = shelves->vacant.count;
    if (count == 0)
        return gx_shelves_add(shelves, bytes, last_step);
    size_t best = count - 1;
    for (size_t index = count > MOST_CANDIDATES ? count - MOST_CANDIDATES : 0; index < count;
         index++)
        if (is_better_fit(shelves, vacant[index], vacant[best], bytes))
            best = index;
    size_t number = vacant[best];
    vacant[best] = vacant[--shelves->vacant.count];
    return occupy(shelves, number, bytes, last_step);
}
