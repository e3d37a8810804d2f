/* The loops of gx_cpu_products that have files of their own. */
#ifndef GX_BACKENDS_CPU_SIMD_ENTRIES_H
#define GX_BACKENDS_CPU_SIMD_ENTRIES_H

#include "backends/cpu/simd/maths.h"

void OF_THIS_PATH(gx_cpu_finish_block)(const gx_cpu_finish *finish, gx_cpu_sums sums);
void OF_THIS_PATH(gx_cpu_fold_windows)(const gx_cpu_window *window);
void OF_THIS_PATH(gx_cpu_evolve_head)(const gx_cpu_delta *head);
extern const gx_cpu_transforms OF_THIS_PATH(gx_cpu_transforms);

GX_INLINE vector *row_of(gx_cpu_grid grid, int64_t row) {
    return (vector *)((float *)grid.data + row * grid.pitch);
}

#endif
