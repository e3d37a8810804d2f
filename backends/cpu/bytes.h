/* Matmuls, convolutions and pools of 8-bit codes, which are read where they lie. */
#ifndef GX_BACKENDS_CPU_BYTES_H
#define GX_BACKENDS_CPU_BYTES_H

#include "backends/cpu/nodes.h"

/* Both set the program's `bytes`, and give the stores that are left to do with argument 0. */

/* For a matmul whose panels have a `run`. */
gx_stores gx_cpu_compile_byte_matmul(gx_cpu_builder *build);

/* For a map. It changes nothing unless that folds windows of codes, with channels as columns. */
gx_stores gx_cpu_compile_byte_windows(gx_cpu_builder *build, gx_stores stores, gx_axis row,
                                      gx_axis column);

#endif
