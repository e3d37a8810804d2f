/* The filters that read an image between its pixels. */
#ifndef GX_BACKENDS_CPU_REF_INTERPOLATION_H
#define GX_BACKENDS_CPU_REF_INTERPOLATION_H

#include <math.h>

/* The weight of a pixel `distance` away. Radius 1 is linear, and 2 is cubic with `slope` at 1. */
static inline double gx_ref_filter_weight(int radius, double distance, double slope) {
    double away = fabs(distance);
    if (away >= radius)
        return 0;
    if (radius == 1)
        return 1 - away;
    if (away <= 1)
        return ((slope + 2) * away - (slope + 3)) * away * away + 1;
    return slope * (((away - 5) * away + 8) * away - 4);
}

#endif
