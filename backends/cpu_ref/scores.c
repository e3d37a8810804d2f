#include "backends/cpu_ref/scores.h"

#include "ir/list.h"

#include <math.h>
#include <string.h>

typedef enum transform {
    NONE,
    SOFTMAX,
    LOGISTIC,
    SOFTMAX_ZERO,
    PROBIT
} transform;

gx_ref_samples gx_ref_samples_of(const gx_ref_call *call) {
    const gx_tensor *data = call->inputs[0];
    return (gx_ref_samples){data->rank == 2 ? data->shape[0] : 1, data->shape[data->rank - 1],
                            gx_ref_widen(call, data)};
}

int64_t gx_ref_best_score(const double *scores, int64_t count) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++)
        if (scores[i] > scores[best])
            best = i;
    return best;
}

static transform transform_of(const gx_node *node) {
    static const char *const names[] = {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"};
    const char *name = gx_node_string(node, "post_transform", "");
    for (size_t i = 0; i < GX_COUNT(names); i++)
        if (strcmp(names[i], name) == 0)
            return (transform)i;
    return (transform)gx_node_int(node, "post_transform", NONE);
}

/* The inverse of the normal distribution, by bisection. */
static double probit(double probability) {
    if (!(probability > 0 && probability < 1))
        return probability == 0 || probability == 1 ? copysign(INFINITY, probability - 0.5) : NAN;
    double guess = 0;
    for (int halving = 0; halving < 60; halving++) {
        double reached = erfc(-guess * M_SQRT1_2) / 2;
        if (reached != probability)
            guess += copysign(ldexp(20, -halving), probability - reached);
    }
    return guess;
}

static void softmax(double *scores, int64_t count, bool keeps_zeros) {
    double peak = scores[gx_ref_best_score(scores, count)];
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        scores[i] = keeps_zeros && fabs(scores[i]) <= 1e-7 ? 0 : exp(scores[i] - peak);
        sum += scores[i];
    }
    for (int64_t i = 0; i < count; i++)
        scores[i] /= sum;
}

void gx_ref_transform_scores(const gx_node *node, double *scores, int64_t count) {
    transform how = transform_of(node);
    if (how == SOFTMAX || how == SOFTMAX_ZERO)
        softmax(scores, count, how == SOFTMAX_ZERO);
    for (int64_t i = 0; i < count && (how == LOGISTIC || how == PROBIT); i++)
        scores[i] = how == LOGISTIC ? 1 / (1 + exp(-scores[i])) : probit(scores[i]);
}

void gx_ref_put_scores(const gx_ref_call *call, size_t output, int64_t row, const double *scores) {
    const gx_tensor *tensor = gx_ref_output(call, output);
    for (int64_t i = 0; tensor && i < tensor->shape[1]; i++)
        gx_ref_set_real(tensor, row * tensor->shape[1] + i, scores[i]);
}

void gx_ref_put_label(const gx_ref_call *call, int64_t row, int64_t chosen) {
    gx_list labels = gx_node_list(call->node, "classlabels");
    gx_element_copy(labels.type, call->outputs->data, row, labels.data, chosen);
}
