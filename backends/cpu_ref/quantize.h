/* Linear quantisation. The last bit of a quotient can decide a code, so here the oracle rounds to
 * float32 wherever the operators' definitions compute in it. */
#ifndef GX_BACKENDS_CPU_REF_QUANTIZE_H
#define GX_BACKENDS_CPU_REF_QUANTIZE_H

#include "backends/cpu_ref/matmul.h"

/* Stores the code for a value that has been divided by its scale. */
void gx_ref_set_code(const gx_tensor *codes, int64_t position, double level, double zero_point,
                     bool saturates);

typedef struct gx_ref_range {
    double scale;
    double zero_point;
} gx_ref_range;

/* Fits a scale and a zero point to `values`, and fills the uint8 `codes`. */
gx_ref_range gx_ref_quantize_dynamically(const gx_ref_call *call, const gx_tensor *values,
                                         const gx_tensor *codes);

#endif
