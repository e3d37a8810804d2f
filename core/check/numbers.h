/* How far apart two numeric tensors of one shape are. Their types may differ. */
#ifndef GX_CORE_CHECK_NUMBERS_H
#define GX_CORE_CHECK_NUMBERS_H

#include "base/tensor.h"

/* The relative distance between neighbouring values; 0 for types that are not floats. */
double gx_spacing_of_type(gx_dtype type);
double gx_spacing_of_precision(gx_precision precision);

/* The error to expect of a kernel whose coarsest numbers have this spacing. */
double gx_tolerance_for(double spacing);

/* An element's error is its difference over the sum of its own size and the tensor's typical size,
 * so that values near zero are not held to digits that a sum cannot give them. */
typedef struct gx_distance {
    double worst;
    int64_t worst_at;
    int64_t count_above; /* elements whose error exceeds the tolerance */
} gx_distance;

gx_distance gx_distance_between(const gx_tensor *actual, const gx_tensor *expected,
                                double tolerance);

/* Infinite where they differ in NaN or infinity. */
double gx_relative_l2(const gx_tensor *actual, const gx_tensor *expected);

/* In rising order of harm: masks are made of -infinity. */
typedef enum gx_finiteness {
    GX_FINITE,
    GX_MINUS_INFINITY,
    GX_INFINITY,
    GX_NAN
} gx_finiteness;

/* The worst in a tensor of any type. */
gx_finiteness gx_finiteness_of(const gx_tensor *tensor);

typedef struct gx_jiggling {
    int sign; /* 1 or -1, which reverses every move */

    /* All moves go one way, and as far as the rounding errors that a long sum gathers. */
    bool is_worst_case;
} gx_jiggling;

/* The relative move of a float32 that no tensor holds. */
double gx_jiggle_of_float(gx_jiggling how);

/* Moves each inexact float by rounding errors of `spacing`, in a direction that `seed` and its
 * position fix. */
void gx_jiggle(gx_tensor *tensor, double spacing, uint64_t seed, gx_jiggling how);

#endif
