/* What the classifiers and regressors of ai.onnx.ml share. */
#ifndef GX_BACKENDS_CPU_REF_SCORES_H
#define GX_BACKENDS_CPU_REF_SCORES_H

#include "backends/cpu_ref/support.h"

typedef struct gx_ref_samples {
    int64_t count;
    int64_t width;
    const double *features;
} gx_ref_samples;

gx_ref_samples gx_ref_samples_of(const gx_ref_call *call);

/* The first of the greatest. */
int64_t gx_ref_best_score(const double *scores, int64_t count);

/* Applies the node's `post_transform`, in place. */
void gx_ref_transform_scores(const gx_node *node, double *scores, int64_t count);

/* Writes a row of an output, if the node has that. */
void gx_ref_put_scores(const gx_ref_call *call, size_t output, int64_t row, const double *scores);

/* Writes the label of a class to the first output. */
void gx_ref_put_label(const gx_ref_call *call, int64_t row, int64_t chosen);

#endif
