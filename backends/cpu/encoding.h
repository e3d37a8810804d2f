/* QuantizeLinear in a kernel's stores, without the evaluator's passes over integers. */
#ifndef GX_BACKENDS_CPU_ENCODING_H
#define GX_BACKENDS_CPU_ENCODING_H

#include "backends/cpu/nodes.h"
#include "backends/cpu/worker.h"

/* Sets a store's `value`, and its `scale` and `zero` if it makes codes with one of each. */
void gx_cpu_compile_stored_value(gx_cpu_builder *build, const gx_expr *value, gx_cpu_scope scope,
                                 gx_cpu_store *store);

/* Computes the tile of such a store, and writes its codes. */
void gx_cpu_put_codes(gx_cpu_worker *worker, const gx_cpu_store *store, const gx_cpu_place *place);

#endif
