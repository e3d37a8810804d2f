/* What the lowerings of ai.onnx.ml share. */
#ifndef GX_IR_OPS_SCORES_H
#define GX_IR_OPS_SCORES_H

#include "ir/estimator.h"
#include "ir/ops/lower.h"

/* A constant of `rows` by `columns`. Its data must last as long as the algebra. */
gx_prim *gx_lower_table(gx_lowering *lowering, gx_dtype type, int64_t rows, int64_t columns,
                        const void *data);
const gx_expr *gx_load_at(gx_algebra *algebra, gx_prim *matrix, const gx_dim *row,
                          const gx_dim *column);

/* Entry `index` of a list, or its only one. The list's data must last as long as the algebra. */
gx_prim *gx_lower_list(gx_lowering *lowering, gx_list list);
const gx_expr *gx_load_entry(gx_algebra *algebra, gx_prim *list, const gx_dim *index);

/* The first input as a matrix of samples. Declines what the rest of this file cannot finish. */
gx_status gx_lower_samples(gx_lowering *lowering, const gx_scoring *scoring, gx_prim **out);

/* From one score for each sample to two: `total` less it, and itself. */
gx_prim *gx_lower_two_classes(gx_lowering *lowering, gx_prim *score, double total);

/* Makes the first result the label of the first of each sample's greatest scores. */
void gx_lower_labels(gx_lowering *lowering, const gx_scoring *scoring, gx_prim *scores);

/* Transforms the scores and makes them a result, if the node has that. */
void gx_lower_post_transform(gx_lowering *lowering, const gx_scoring *scoring, gx_prim *scores);

/* trees.c: the whole lowering of the three tree ensembles. */
gx_status gx_lower_trees(gx_lowering *lowering);

#endif
