/* Makes one step of those runs of a chain's steps that activations are spelled in. */
#ifndef GX_BACKENDS_CPU_STEPS_H
#define GX_BACKENDS_CPU_STEPS_H

#include "backends/cpu/simd/chain.h"

/* Returns how many are left. */
size_t gx_cpu_join_steps(gx_cpu_step *steps, size_t count);

#endif
