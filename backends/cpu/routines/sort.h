/* Sorting by integer keys. */
#ifndef GX_BACKENDS_CPU_ROUTINES_SORT_H
#define GX_BACKENDS_CPU_ROUTINES_SORT_H

#include <stdint.h>

typedef struct gx_cpu_keyed {
    uint64_t key;
    int64_t position;
} gx_cpu_keyed;

/* A key that rises with the number. Both zeros have the same, and every NaN has the greatest. */
uint64_t gx_cpu_key_of_real(double number);

/* Stable. `spare` is as long as `items`, and the result is in whichever is returned. */
gx_cpu_keyed *gx_cpu_sort(gx_cpu_keyed *items, gx_cpu_keyed *spare, int64_t count);

#endif
