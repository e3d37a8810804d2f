/* What becomes of a product's sums. Where the stores come to one chain over plain reads, that is
 * found once for a block, and then run on each piece of it as the piece is summed. */
#ifndef GX_BACKENDS_CPU_EPILOGUE_H
#define GX_BACKENDS_CPU_EPILOGUE_H

#include "backends/cpu/job.h"

typedef struct gx_cpu_epilogue {
    gx_cpu_part block;
    gx_cpu_finish finish; /* with no chain, the stores are evaluated as any others */
} gx_cpu_epilogue;

/* Returns whether it has a chain. */
bool gx_cpu_find_epilogue(gx_cpu_worker *worker, gx_cpu_part block, gx_cpu_epilogue *out);

/* Stores some of the block's rows, whose sums lie GX_CPU_SUMS_PITCH apart. */
void gx_cpu_run_epilogue(gx_cpu_worker *worker, const gx_cpu_epilogue *epilogue, gx_cpu_range rows,
                         float *sums);

#endif
