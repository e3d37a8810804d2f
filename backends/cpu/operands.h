/* Blocks of a product's operands: where they lie if loops can read them there, and else a copy. */
#ifndef GX_BACKENDS_CPU_OPERANDS_H
#define GX_BACKENDS_CPU_OPERANDS_H

#include "backends/cpu/worker.h"

/* The longest piece of a line that can be asked for at once. */
#define GX_CPU_LONGEST_SEGMENT 4096

/* What every line in a convolution's padding points to. Nothing writes it. */
extern float gx_cpu_zeros[GX_CPU_LONGEST_SEGMENT + GX_CPU_VECTOR];

typedef struct gx_cpu_block {
    const gx_cpu_operand *operand;
    gx_cpu_range lines;
    gx_cpu_range steps; /* of the depth */
} gx_cpu_block;

/* Copies a block to a place whose step goes along the depth and whose pitch goes across lines. */
void gx_cpu_copy_operand(gx_cpu_worker *worker, gx_cpu_block block, gx_cpu_place to);

/* Sets `starts` to where each line of the block has its steps side by side. Those that have to be
 * copied go to `room`, `pitch` apart. */
void gx_cpu_find_lines(gx_cpu_worker *worker, gx_cpu_block block, const void **starts, float *room,
                       int64_t pitch);

/* Copies a block of at most a panel's lines, with these side by side at each step. */
void gx_cpu_pack_panel(gx_cpu_worker *worker, gx_cpu_block block, float *panel, int64_t pitch);

/* Such a block where it lies. The grid's data is NULL if it has to be packed. */
gx_cpu_grid gx_cpu_find_panel(gx_cpu_worker *worker, gx_cpu_block block);

#endif
