/* What the attributes of ai.onnx.ml's classifiers and regressors mean, for lowerings and routines.
 */
#ifndef GX_IR_ESTIMATOR_H
#define GX_IR_ESTIMATOR_H

#include "ir/list.h"

/* In ONNX's own order. */
typedef enum gx_transform {
    GX_TRANSFORM_NONE,
    GX_TRANSFORM_SOFTMAX,
    GX_TRANSFORM_LOGISTIC,
    GX_TRANSFORM_SOFTMAX_ZERO, /* scores no further than GX_ZERO_SCORE from 0 are left out */
    GX_TRANSFORM_PROBIT
} gx_transform;

#define GX_ZERO_SCORE 1e-7

/* What becomes of a sample's scores. */
typedef struct gx_scoring {
    gx_transform transform;
    gx_list labels; /* empty for a regressor */
    size_t output;  /* that has the scores */
} gx_scoring;

gx_scoring gx_scoring_of(const gx_node *node);

/* score[line] = intercepts[line] + sum(slopes[line, feature] * sample[feature]) */
typedef struct gx_lines {
    int64_t count;
    int64_t width;
    const float *slopes;
    gx_list intercepts; /* none, one for all, or one for each */

    /* Two classes share one line, which speaks for the second. The first has `total` less that. */
    bool is_shared;
    double total;
} gx_lines;

/* Of a linear model, or of a support vector machine that has no vectors. */
gx_lines gx_lines_of(const gx_node *node);

#endif
