/* Sorting by integer keys. */
#ifndef GX_BACKENDS_CPU_ROUTINES_SORT_H
#define GX_BACKENDS_CPU_ROUTINES_SORT_H

#include "backends/cpu/numbers.h"

typedef struct gx_cpu_keyed {
    uint64_t key;
    int64_t position;
} gx_cpu_keyed;

/* A key that rises with the number. Both zeros have the same, and every NaN has the greatest. */
uint64_t gx_cpu_key_of_real(double number);

/* The same for a number of any computing type. */
static inline uint64_t gx_cpu_key_of(gx_dtype type, gx_cpu_number number) {
    if (gx_cpu_is_real(type))
        return gx_cpu_key_of_real(number.real);
    return (uint64_t)number.integer ^ (type == GX_U64 ? 0 : UINT64_C(1) << 63);
}

/* Stable. `spare` is as long as `items`, and the result is in whichever is returned. */
gx_cpu_keyed *gx_cpu_sort(gx_cpu_keyed *items, gx_cpu_keyed *spare, int64_t count);

#endif
