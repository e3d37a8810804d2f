/* The files of this folder that define operators. Each is also listed in registry.c. */
#ifndef GX_BACKENDS_CPU_REF_FAMILIES_H
#define GX_BACKENDS_CPU_REF_FAMILIES_H

#include "backends/cpu_ref/cpu_ref.h"

/* Operators on tensors in general. */
extern const gx_ref_family gx_ref_optional;

/* Layers of neural networks. */

#endif
