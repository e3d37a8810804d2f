#include "backends/cpu_ref/named_activation.h"

#include "base/error.h"
#include "base/os/locale.h"

#include <math.h>

enum {
    IDENTITY,
    AFFINE,
    CLIP,
    LEAKY_RELU,
    THRESHOLDED_RELU,
    SCALED_TANH,
    SIGMOID,
    HARD_SIGMOID,
    HARD_SWISH,
    SELU,
    SOFTSIGN,
    SOFTPLUS
};

static const struct {
    const char *name;
    gx_ref_activation defaults;
} known[] = {
    {"Affine", {AFFINE, 2, 1, 0}},
    {"Relu", {CLIP, 0, 0, INFINITY}},
    {"Clip", {CLIP, 2, -INFINITY, INFINITY}},
    {"LeakyRelu", {LEAKY_RELU, 1, 0.01F}},
    {"ThresholdedRelu", {THRESHOLDED_RELU, 1, 1}},
    {"Tanh", {SCALED_TANH, 0, 1, 1}},
    {"ScaledTanh", {SCALED_TANH, 2, 1, 1}},
    {"Sigmoid", {SIGMOID}},
    {"HardSigmoid", {HARD_SIGMOID, 2, 0.2F, 0.5}},
    {"HardSwish", {HARD_SWISH}},
    {"Elu", {SELU, 1, 1, 1}},
    {"Selu", {SELU, 2, 1.6732632423543772, 1.0507009873554805}},
    {"Softsign", {SOFTSIGN}},
    {"Softplus", {SOFTPLUS, 0, 1, 1}},
    {"ParametricSoftplus", {SOFTPLUS, 2, 1, 1}},
};

gx_ref_activation gx_ref_activation_named(const char *name, double alpha, double beta) {
    gx_ref_activation activation = {IDENTITY};
    for (size_t row = 0; row < GX_COUNT(known); row++)
        if (gx_equal_but_for_case(known[row].name, name))
            activation = known[row].defaults;
    if (activation.parameter_count > 0 && !isnan(alpha))
        activation.alpha = alpha;
    if (activation.parameter_count > 1 && !isnan(beta))
        activation.beta = beta;
    return activation;
}

/* Unlike fmin() and fmax(), this keeps NaN. */
static double clip(double value, double low, double high) {
    value = value < low ? low : value;
    return value > high ? high : value;
}

double gx_ref_activate(const gx_ref_activation *activation, double value) {
    double alpha = activation->alpha;
    double beta = activation->beta;
    switch (activation->kind) {
    case AFFINE:
        return alpha * value + beta;
    case CLIP:
        return clip(value, alpha, beta);
    case LEAKY_RELU:
        return value < 0 ? alpha * value : value;
    case THRESHOLDED_RELU:
        return value > alpha ? value : 0;
    case SCALED_TANH:
        return alpha * tanh(beta * value);
    case SIGMOID:
        return 1 / (1 + exp(-value));
    case HARD_SIGMOID:
        return clip(alpha * value + beta, 0, 1);
    case HARD_SWISH:
        return value * clip(value + 3, 0, 6) / 6;
    case SELU:
        return beta * (value < 0 ? alpha * expm1(value) : value);
    case SOFTSIGN:
        return value / (1 + fabs(value));
    case SOFTPLUS:
        return alpha * (fmax(beta * value, 0) + log1p(exp(-fabs(beta * value))));
    default:
        return value;
    }
}
