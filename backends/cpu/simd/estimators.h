/* The vector loops of classical models, and of random numbers. */
#ifndef GX_BACKENDS_CPU_SIMD_ESTIMATORS_H
#define GX_BACKENDS_CPU_SIMD_ESTIMATORS_H

#include "ir/estimator.h"

/* A tile has the keys of so many samples for one column, and then for the next. */
#define GX_CPU_TILE_SAMPLES 64

/* Loops on doubles may read and write so many past an end. */
#define GX_CPU_DOUBLE_SLACK 16

/* The doubles of the widest vector. */
#define GX_CPU_SCORED_ROWS 8

/* A test of a small tree whose leaves are numbered from left to right. A sample is known by the
 * first leaf that it can still reach. If that is `from` and its key is above the threshold, it
 * moves on to `to`. With the tests in preorder, it ends at its own leaf. */
typedef struct gx_cpu_test {
    int32_t threshold;
    int32_t offset; /* of its column in a tile */
    int32_t from;
    int32_t to;
} gx_cpu_test;

/* out[row, vector] = the sum over features of sample * weight, or of (sample - weight)^2 */
typedef struct gx_cpu_likeness {
    const double *samples;
    int64_t rows;
    int64_t pitch;           /* of the samples */
    int64_t width;           /* how many features each has */
    const int64_t *features; /* which they are, if there is one row; NULL for all in order */
    const float *weights;    /* [feature, vector], followed by slack */
    int64_t vectors;
    bool is_distance;
    double *out;
} gx_cpu_likeness;

/* The end of a classifier or a regressor. The lanes are rows, since classes are often few. */
typedef struct gx_cpu_verdict {
    double *scores; /* [row, class] */
    int64_t rows;
    int64_t width;
    const double *addends;  /* for each class; may be NULL */
    gx_transform transform; /* PROBIT is left to the caller */
    double *room;           /* for GX_CPU_SCORED_ROWS rows */
    int64_t *best;          /* each row's first greatest before the transform; it has slack */
    float *out;             /* NULL to overwrite the scores */
} gx_cpu_verdict;

/* Computes each element from its own in two lists. */
typedef void (*gx_cpu_feature_loop)(const float *from, const float *first, const float *second,
                                    int64_t count, float *to);

typedef enum gx_cpu_norm {
    GX_CPU_NORM_MAX, /* the greatest number, whatever its sign */
    GX_CPU_NORM_L1,
    GX_CPU_NORM_L2
} gx_cpu_norm;

typedef struct gx_cpu_estimators {
    int64_t tests_per_step; /* that `find_leaves` does in the time of one step down a tree */

    void (*find_leaves)(const gx_cpu_test *tests, int64_t count, const int32_t *tile,
                        int32_t *leaves);

    /* Turns one column of a tile from floats into keys, as gx_forest_key() does. */
    void (*make_keys)(int32_t *column, int32_t nan_key);

    /* Lists the values that are not zero and their positions, and returns how many there are. It
     * gives up with -1 once they are more than `most`. */
    int64_t (*list_non_zero)(const float *from, int64_t count, int64_t most, double *values,
                             int64_t *positions);

    void (*widen)(const float *from, int64_t count, double *to);
    void (*compare)(const gx_cpu_likeness *work);

    /* values = exp(values * scale), to about 1e-15 */
    void (*exponentiate)(double *values, int64_t count, double scale);

    void (*judge)(const gx_cpu_verdict *work);

    /* Box and Muller's transform: turns pairs of uniform draws into pairs of standard normal ones.
     */
    void (*make_normal)(double *draws, int64_t count);

    gx_cpu_feature_loop scale;  /* by offsets and factors */
    gx_cpu_feature_loop impute; /* by gaps and fillers */

    /* A row whose norm is 0 stays as it is. */
    void (*normalize)(gx_cpu_norm norm, const float *from, int64_t rows, int64_t width, float *to);
} gx_cpu_estimators;

#endif
