/* The classifiers and regressors of ai.onnx.ml. */
#include "ir/ops/families.h"
#include "ir/ops/product.h"
#include "ir/ops/scores.h"

#include <inttypes.h>

/* Samples are the rows of a matrix; a vector is one sample. */
static gx_status check_samples(const gx_inference *inference) {
    static const char *const transforms[] = {"NONE",         "SOFTMAX", "LOGISTIC",
                                             "SOFTMAX_ZERO", "PROBIT",  NULL};
    size_t transform = 0;
    GX_TRY(gx_rule_choice(inference, "post_transform", transforms, &transform));
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMBER));
    return gx_rule_rank(inference, 0, 1, 2);
}

static gx_status give_scores(const gx_inference *inference, size_t output, gx_dtype type,
                             int64_t width) {
    const gx_fact *samples = inference->inputs[0];
    const gx_dim *shape[] = {samples->rank == 2 ? samples->shape[0]
                                                : gx_dim_constant(inference->algebra, 1),
                             gx_dim_constant(inference->algebra, width)};
    if (width < 1)
        return gx_rule_refuse(inference, "it has no classes or targets");
    return gx_rule_output(inference, output, type, 2, shape);
}

static gx_status give_classes(const gx_inference *inference, int64_t width) {
    gx_list labels = gx_node_list(inference->node, "classlabels");
    if (labels.count == 0)
        return gx_rule_refuse(inference, "it has no labels");
    GX_TRY(give_scores(inference, 1, GX_F32, width));
    return gx_rule_output(inference, 0, labels.type, 1, inference->outputs[1].shape);
}

static int64_t float_count(const gx_inference *inference, const char *name) {
    return gx_node_list_of(inference->node, name, GX_F32).count;
}

static gx_status check_floats(const gx_inference *inference, const char *name, int64_t rows,
                              int64_t columns) {
    int64_t expected = 0;
    if (gx_checked_mul(rows, columns, &expected) && float_count(inference, name) == expected)
        return GX_OK;
    return gx_rule_refuse(inference,
                          "'%s' has %" PRId64 " values, but needs %" PRId64 " times %" PRId64, name,
                          float_count(inference, name), rows, columns);
}

/* The list holds `rows` vectors, each as long as a sample. */
static gx_status check_vectors(const gx_inference *inference, const char *name, int64_t rows) {
    const gx_fact *samples = inference->inputs[0];
    GX_TRY(check_samples(inference));
    return check_floats(inference, name, rows,
                        gx_dim_pin(inference->algebra, samples->shape[samples->rank - 1]));
}

static gx_status infer_linear_regressor(const gx_inference *inference) {
    int64_t targets = gx_node_int(inference->node, "targets", 1);
    GX_TRY(check_vectors(inference, "coefficients", targets));
    if (float_count(inference, "intercepts") > 0)
        GX_TRY(check_floats(inference, "intercepts", targets, 1));
    return give_scores(inference, 0, GX_F32, targets);
}

/* Two classes may share one line. */
static gx_status infer_linear_classifier(const gx_inference *inference) {
    int64_t classes = gx_node_list(inference->node, "classlabels").count;
    int64_t intercepts = float_count(inference, "intercepts");
    int64_t lines = classes == 2 && intercepts == 1 ? 1 : classes;
    GX_TRY(check_vectors(inference, "coefficients", lines));
    if (intercepts > 0)
        GX_TRY(check_floats(inference, "intercepts", lines, 1));
    return give_classes(inference, classes);
}

static gx_status lower_linear(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_scoring scoring = gx_scoring_of(lowering->node);
    gx_lines lines = gx_lines_of(lowering->node);
    gx_prim *samples = NULL;
    GX_TRY(gx_lower_samples(lowering, &scoring, &samples));
    if (lines.width == 0)
        return gx_lower_decline(lowering, "its samples have no features");
    gx_prim *slopes = gx_lower_table(lowering, GX_F32, lines.count, lines.width, lines.slopes);
    gx_prim *intercepts = lines.intercepts.count ? gx_lower_list(lowering, lines.intercepts) : NULL;
    const gx_dim *shape[] = {samples->shape[0], slopes->shape[0]};
    gx_prim *sums = gx_product_begin(lowering, GX_F32, 2, shape);
    const gx_dim *feature = gx_product_depth(lowering, sums, slopes->shape[1]);
    gx_product_end(
        lowering, sums,
        gx_expr_cast(algebra, GX_F32, gx_load_at(algebra, samples, sums->index[0], feature)),
        gx_load_at(algebra, slopes, sums->index[1], feature), GX_F32);
    gx_prim *scores = sums;
    if (intercepts) {
        scores = gx_lower_map(lowering, GX_F32, 2, shape);
        scores->body = gx_add(algebra, gx_expr_load(algebra, sums, scores->index),
                              gx_load_entry(algebra, intercepts, scores->index[1]));
    }
    if (scoring.labels.count > 0)
        gx_lower_labels(lowering, &scoring,
                        lines.is_shared ? gx_lower_two_classes(lowering, scores, 0) : scores);
    gx_lower_post_transform(lowering, &scoring,
                            lines.is_shared ? gx_lower_two_classes(lowering, scores, lines.total)
                                            : scores);
    return GX_OK;
}

/* With no support vectors, the machine is linear and has `lines` vectors of coefficients. */
static gx_status check_machine(const gx_inference *inference, int64_t vectors, int64_t lines) {
    static const char *const kernels[] = {"LINEAR", "POLY", "RBF", "SIGMOID", NULL};
    size_t kernel = 0;
    GX_TRY(gx_rule_choice(inference, "kernel_type", kernels, &kernel));
    if (float_count(inference, "kernel_params") > 0)
        GX_TRY(check_floats(inference, "kernel_params", 3, 1));
    if (float_count(inference, "rho") == 0)
        return gx_rule_refuse(inference, "the attribute 'rho' is missing");
    if (vectors == 0)
        return check_vectors(inference, "coefficients", lines);
    GX_TRY(check_vectors(inference, "support_vectors", vectors));
    return check_floats(inference, "coefficients", lines, vectors);
}

static gx_status infer_svm_regressor(const gx_inference *inference) {
    GX_TRY(check_machine(inference, gx_max(gx_node_int(inference->node, "n_supports", 0), 0), 1));
    return give_scores(inference, 0, GX_F32, 1);
}

static gx_status infer_svm_classifier(const gx_inference *inference) {
    int64_t classes = gx_node_list(inference->node, "classlabels").count;
    gx_ints sizes;
    GX_TRY(gx_rule_ints(inference, GX_NO_INPUT, "vectors_per_class", &sizes));
    int64_t vectors = 0;
    for (size_t i = 0; i < sizes.count; i++)
        if (sizes.items[i] < 0 || !gx_checked_add(vectors, sizes.items[i], &vectors))
            return gx_rule_refuse(inference, "'vectors_per_class' has a size out of range");
    GX_TRY(check_machine(inference, vectors, vectors > 0 ? classes - 1 : classes));
    if (vectors == 0)
        return give_classes(inference, classes);
    if (classes < 2 || (int64_t)sizes.count != classes)
        return gx_rule_refuse(inference,
                              "'vectors_per_class' needs a size for each of 2 or more classes");
    int64_t pairs = classes * (classes - 1) / 2;
    GX_TRY(check_floats(inference, "rho", pairs, 1));
    if (float_count(inference, "prob_a") == 0)
        return give_classes(inference, gx_max(pairs, 2));
    GX_TRY(check_floats(inference, "prob_a", pairs, 1));
    GX_TRY(check_floats(inference, "prob_b", pairs, 1));
    return give_classes(inference, classes);
}

/* The trees themselves are checked as they are linked. */
static gx_status infer_tree_regressor(const gx_inference *inference) {
    static const char *const aggregates[] = {"SUM", "AVERAGE", "MIN", "MAX", NULL};
    size_t aggregate = 0;
    GX_TRY(gx_rule_choice(inference, "aggregate_function", aggregates, &aggregate));
    GX_TRY(check_samples(inference));
    return give_scores(inference, 0, GX_F32, gx_node_int(inference->node, "n_targets", 1));
}

static gx_status infer_tree_classifier(const gx_inference *inference) {
    GX_TRY(check_samples(inference));
    return give_classes(inference, gx_node_list(inference->node, "classlabels").count);
}

static gx_status infer_tree_ensemble(const gx_inference *inference) {
    int64_t aggregate = gx_node_int(inference->node, "aggregate_function", 1);
    int64_t transform = gx_node_int(inference->node, "post_transform", 0);
    if (aggregate < 0 || aggregate > 3 || transform < 0 || transform > 4)
        return gx_rule_refuse(inference,
                              "'aggregate_function' or 'post_transform' is out of range");
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, 2, 2));
    return give_scores(inference, 0, inference->inputs[0]->type,
                       gx_node_int(inference->node, "n_targets", 1));
}

static const gx_op ops[] = {
    {"LinearRegressor", 1, {1, 1}, 0, infer_linear_regressor, lower_linear, GX_OP_TABULAR},
    {"LinearClassifier", 1, {1, 1}, 0, infer_linear_classifier, lower_linear, GX_OP_TABULAR},
    {"SVMRegressor", 1, {1, 1}, 0, infer_svm_regressor, NULL},
    {"SVMClassifier", 1, {1, 1}, 0, infer_svm_classifier, NULL},
    {"TreeEnsembleRegressor", 1, {1, 1}, 0, infer_tree_regressor, gx_lower_trees, GX_OP_TABULAR},
    {"TreeEnsembleClassifier", 1, {1, 1}, 0, infer_tree_classifier, gx_lower_trees, GX_OP_TABULAR},
    {"TreeEnsemble", 5, {1, 1}, 0, infer_tree_ensemble, gx_lower_trees, GX_OP_TABULAR},
};

const gx_op_family gx_ops_estimators = {"ai.onnx.ml", ops, GX_COUNT(ops)};
