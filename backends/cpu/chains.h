/* Joins a program's operations on floats into chains: see simd/chain.h. */
#ifndef GX_BACKENDS_CPU_CHAINS_H
#define GX_BACKENDS_CPU_CHAINS_H

#include "backends/cpu/nodes.h"

/* Call it once all nodes are made. It also gives each store of floats its `finish`. */
void gx_cpu_join_chains(gx_cpu_builder *build);

#endif
