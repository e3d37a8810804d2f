/* Softmax, LogSoftmax and Hardmax, and the losses on class scores. */
#include "ir/ops/families.h"
#include "ir/ops/statistics.h"

/* Before this opset, a row is every axis from `axis` on. */
enum {
    SINGLE_AXIS_OPSET = 13
};

static gx_status read_axis(const gx_inference *inference, size_t *out) {
    const gx_node *node = inference->node;
    size_t rank = inference->inputs[0]->rank;
    int64_t otherwise = node->opset < SINGLE_AXIS_OPSET ? 1 : -1;
    return gx_rule_axis(inference, gx_node_int(node, "axis", otherwise), rank, out);
}

static gx_status infer_rowwise(const gx_inference *inference) {
    size_t axis = 0;
    GX_TRY(read_axis(inference, &axis));
    return gx_infer_same_float(inference);
}

/* Brings the rows to the last axis, applies `along_last`, and puts them back. */
static gx_status lower_rowwise(gx_lowering *lowering,
                               gx_prim *(*along_last)(gx_lowering *, gx_prim *)) {
    gx_inference inference = gx_lower_inference(lowering);
    size_t axis = 0;
    GX_TRY(read_axis(&inference, &axis));
    bool is_flattened = lowering->node->opset < SINGLE_AXIS_OPSET;
    gx_prim *rows = along_last(
        lowering, gx_lower_rows_last(lowering, lowering->sources[0], axis, is_flattened));
    return gx_lower_finish(lowering, 0, gx_lower_move_axis(lowering, rows, rows->rank - 1, axis));
}

static gx_prim *softmax(gx_lowering *lowering, gx_prim *source) {
    return gx_lower_softmax(lowering, source->type, source, false);
}

static gx_prim *log_softmax(gx_lowering *lowering, gx_prim *source) {
    return gx_lower_log_softmax(lowering, source->type, source);
}

static gx_prim *hardmax(gx_lowering *lowering, gx_prim *source) {
    gx_algebra *algebra = lowering->algebra;
    size_t last = source->rank - 1;
    gx_statistic peak = gx_statistic_begin(lowering, source->type, source, GX_AXIS(last));
    peak.map->body =
        gx_expr_reduce(algebra, GX_EXPR_MAX, peak.axis, gx_expr_load(algebra, source, peak.at));

    gx_statistic first = gx_statistic_begin(lowering, GX_I64, source, GX_AXIS(last));
    const gx_expr *element = gx_expr_load(algebra, source, first.at);
    const gx_expr *is_peak = gx_or(
        algebra, gx_equal(algebra, element, gx_expr_load(algebra, peak.map, first.map->index)),
        gx_expr_unary(algebra, GX_EXPR_IS_NAN, element));
    const gx_expr *candidate =
        gx_expr_select(algebra, is_peak, gx_expr_index(algebra, GX_I64, first.axis.index),
                       gx_expr_index(algebra, GX_I64, first.axis.extent));
    first.map->body = gx_expr_reduce(algebra, GX_EXPR_MIN, first.axis, candidate);

    gx_prim *map = gx_lower_map(lowering, source->type, source->rank, source->shape);
    const gx_expr *chosen = gx_lower_load_broadcast(lowering, first.map, map->rank, map->index);
    const gx_expr *own = gx_expr_index(algebra, GX_I64, map->index[last]);
    map->body = gx_expr_cast(algebra, map->type, gx_equal(algebra, own, chosen));
    return map;
}

static gx_status lower_softmax(gx_lowering *lowering) {
    return lower_rowwise(lowering, softmax);
}

static gx_status lower_log_softmax(gx_lowering *lowering) {
    return lower_rowwise(lowering, log_softmax);
}

static gx_status lower_hardmax(gx_lowering *lowering) {
    return lower_rowwise(lowering, hardmax);
}

/* ---- Losses ---- */

enum {
    LOSS_MEAN,
    LOSS_SUM,
    LOSS_NONE
};

static gx_status read_reduction(const gx_inference *inference, size_t *out) {
    static const char *const reductions[] = {"mean", "sum", "none", NULL};
    return gx_rule_choice(inference, "reduction", reductions, out);
}

static gx_status infer_likelihood_loss(const gx_inference *inference) {
    const gx_fact *scores = inference->inputs[0];
    size_t reduction = 0;
    GX_TRY(read_reduction(inference, &reduction));
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, 2, GX_MAX_RANK));
    gx_shape samples = {1, {scores->shape[0]}};
    GX_TRY(gx_rule_append(inference, &samples, scores->rank - 2, scores->shape + 2));
    GX_TRY(gx_rule_type(inference, 1, GX_TYPES_SIGNED));
    GX_TRY(gx_rule_shape_is(inference, 1, samples.rank, samples.dims));
    GX_TRY(gx_rule_type_is(inference, 2, scores->type));
    GX_TRY(gx_rule_shape_is(inference, 2, 1, &scores->shape[1]));
    return gx_rule_output(inference, 0, scores->type, reduction == LOSS_NONE ? samples.rank : 0,
                          samples.dims);
}

static gx_status infer_cross_entropy_loss(const gx_inference *inference) {
    GX_TRY(infer_likelihood_loss(inference));
    return gx_rule_output_like(inference, 1, inference->inputs[0]);
}

/* Each sample's weight, times its negated log probability if `logs`, classes last, is given. */
static gx_prim *weigh_samples(gx_lowering *lowering, gx_prim *logs) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *labels = lowering->sources[1];
    gx_prim *weights = gx_lower_source(lowering, 2);
    gx_dtype type = gx_computing_type(lowering->outputs[0].type);
    gx_prim *map = gx_lower_map(lowering, type, labels->rank, labels->shape);
    gx_data_index label = gx_lower_data_index(lowering, gx_expr_load(algebra, labels, map->index),
                                              lowering->inputs[0]->shape[1], false);
    const gx_expr *term =
        weights ? gx_expr_load(algebra, weights, &label.index) : gx_expr_real(algebra, type, 1);
    if (logs) {
        const gx_expr *own =
            gx_lower_load_along(lowering, logs, map->index, map->rank, label.index);
        term = gx_mul(algebra, term, gx_neg(algebra, own));
    }
    map->body = gx_lower_checked(lowering, &label, term);

    const gx_attribute *ignored =
        gx_node_attribute(lowering->node, "ignore_index", GX_ATTRIBUTE_INTS);
    if (ignored) {
        const gx_expr *is_ignored =
            gx_equal(algebra, label.value, gx_expr_integer(algebra, GX_I64, ignored->ints[0]));
        map->body = gx_expr_branch(algebra, is_ignored, gx_like(algebra, term, 0), map->body);
    }
    return map;
}

static const gx_expr *sum_all(gx_lowering *lowering, gx_prim *source) {
    gx_algebra *algebra = lowering->algebra;
    gx_axis all = gx_axis_new(algebra, gx_dim_product(algebra, source->shape, source->rank));
    return gx_expr_reduce(algebra, GX_EXPR_ADD, all,
                          gx_lower_load_flat(lowering, source, all.index));
}

static gx_status lower_loss(gx_lowering *lowering, gx_prim *logs) {
    gx_inference inference = gx_lower_inference(lowering);
    size_t reduction = 0;
    GX_TRY(read_reduction(&inference, &reduction));
    gx_prim *losses = weigh_samples(lowering, logs);
    if (reduction == LOSS_NONE) {
        gx_lower_optional(lowering, 0, losses);
        return GX_OK;
    }
    const gx_expr *loss = sum_all(lowering, losses);
    if (reduction == LOSS_MEAN)
        loss = gx_div(lowering->algebra, loss, sum_all(lowering, weigh_samples(lowering, NULL)));
    gx_lower_result(lowering, 0)->body = loss;
    return GX_OK;
}

static gx_prim *classes_last(gx_lowering *lowering) {
    return gx_lower_move_axis(lowering, lowering->sources[0], 1, lowering->sources[0]->rank - 1);
}

static gx_status lower_likelihood_loss(gx_lowering *lowering) {
    return lower_loss(lowering, classes_last(lowering));
}

static gx_status lower_cross_entropy_loss(gx_lowering *lowering) {
    gx_prim *scores = classes_last(lowering);
    gx_prim *logs = gx_lower_log_softmax(lowering, gx_computing_type(scores->type), scores);
    gx_lower_optional(lowering, 1, gx_lower_move_axis(lowering, logs, logs->rank - 1, 1));
    return lower_loss(lowering, logs);
}

static const gx_op ops[] = {
    {"Softmax", 1, {1, 1}, 0, infer_rowwise, lower_softmax},
    {"LogSoftmax", 1, {1, 1}, 0, infer_rowwise, lower_log_softmax},
    {"Hardmax", 1, {1, 1}, 0, infer_rowwise, lower_hardmax},
    {"NegativeLogLikelihoodLoss", 12, {2, 3}, 0, infer_likelihood_loss, lower_likelihood_loss},
    {"SoftmaxCrossEntropyLoss", 12, {2, 3}, 0, infer_cross_entropy_loss, lower_cross_entropy_loss},
};

const gx_op_family gx_ops_softmax = {"", ops, GX_COUNT(ops)};
