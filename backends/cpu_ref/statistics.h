/* Statistics of rows, for norms and softmaxes. */
#ifndef GX_BACKENDS_CPU_REF_STATISTICS_H
#define GX_BACKENDS_CPU_REF_STATISTICS_H

#include "backends/cpu_ref/matmul.h"

typedef struct gx_ref_moments {
    double mean;
    double inverse_deviation;
} gx_ref_moments;

/* Brings a row to a mean square of 1, after bringing it to a mean of 0 if `is_centered`. */
gx_ref_moments gx_ref_standardize(double *row, int64_t count, bool is_centered, double epsilon);

/* Turns each row into the logarithms of its softmax. A row is the axes from `first` to `end` - 1
 * of `like`. */
void gx_ref_log_softmax(const gx_ref_call *call, double *values, const gx_tensor *like,
                        size_t first, size_t end);

#endif
