#include "ir/ops/named_activation.h"

#include "base/os/locale.h"

#include <math.h>

static const gx_expr *leaky_relu(gx_algebra *algebra, const gx_expr *operand, double alpha,
                                 double beta) {
    return gx_expr_select(algebra, gx_less(algebra, operand, gx_like(algebra, operand, 0)),
                          gx_affine(algebra, operand, alpha, beta), operand);
}

static const gx_expr *thresholded_relu(gx_algebra *algebra, const gx_expr *operand, double alpha,
                                       double beta) {
    return gx_expr_select(algebra, gx_less(algebra, gx_like(algebra, operand, alpha), operand),
                          operand, gx_like(algebra, operand, beta));
}

static const gx_expr *scaled_tanh(gx_algebra *algebra, const gx_expr *operand, double alpha,
                                  double beta) {
    return gx_affine(algebra, gx_tanh(algebra, gx_affine(algebra, operand, beta, 0)), alpha, 0);
}

static const gx_expr *scaled_sigmoid(gx_algebra *algebra, const gx_expr *operand, double alpha,
                                     double beta) {
    return gx_affine(algebra, gx_sigmoid(algebra, gx_affine(algebra, operand, beta, 0)), alpha, 0);
}

static const gx_expr *scaled_softplus(gx_algebra *algebra, const gx_expr *operand, double alpha,
                                      double beta) {
    return gx_affine(algebra, gx_softplus(algebra, gx_affine(algebra, operand, beta, 0)), alpha, 0);
}

static const gx_expr *hard_sigmoid(gx_algebra *algebra, const gx_expr *operand, double alpha,
                                   double beta) {
    return gx_clamp(algebra, gx_affine(algebra, operand, alpha, beta), 0, 1);
}

static const gx_expr *hard_swish(gx_algebra *algebra, const gx_expr *operand, double alpha,
                                 double beta) {
    return gx_mul(algebra, operand, hard_sigmoid(algebra, operand, alpha, beta));
}

static const gx_expr *scaled_elu(gx_algebra *algebra, const gx_expr *operand, double alpha,
                                 double beta) {
    const gx_expr *below = gx_expr_unary(algebra, GX_EXPR_EXPM1, operand);
    const gx_expr *elu =
        gx_expr_select(algebra, gx_less(algebra, operand, gx_like(algebra, operand, 0)),
                       gx_affine(algebra, below, alpha, 0), operand);
    return gx_affine(algebra, elu, beta, 0);
}

static const gx_expr *softsign(gx_algebra *algebra, const gx_expr *operand, double alpha,
                               double beta) {
    return gx_div(algebra, operand, gx_affine(algebra, gx_abs(algebra, operand), alpha, beta));
}

static const gx_expr *floored(gx_algebra *algebra, const gx_expr *operand, double alpha,
                              double beta) {
    if (isinf(beta))
        return gx_maximum(algebra, operand, gx_like(algebra, operand, alpha));
    return gx_clamp(algebra, operand, alpha, beta);
}

/* Parameters past `parameter_count` keep these values. */
static const gx_named_activation activations[] = {
    {"", gx_affine, 0, 1, 0},
    {"Affine", gx_affine, 2, 1, 0},
    {"Relu", floored, 0, 0, INFINITY},
    {"Clip", floored, 2, -INFINITY, INFINITY},
    {"LeakyRelu", leaky_relu, 1, 0.01F, 0},
    {"ThresholdedRelu", thresholded_relu, 1, 1, 0},
    {"Tanh", scaled_tanh, 0, 1, 1},
    {"ScaledTanh", scaled_tanh, 2, 1, 1},
    {"Sigmoid", scaled_sigmoid, 0, 1, 1},
    {"HardSigmoid", hard_sigmoid, 2, 0.2F, 0.5F},
    {"HardSwish", hard_swish, 0, 1.0F / 6, 0.5F},
    {"Elu", scaled_elu, 1, 1, 1},
    {"Selu", scaled_elu, 2, 1.67326319F, 1.05070102F},
    {"Softsign", softsign, 0, 1, 1},
    {"Softplus", scaled_softplus, 0, 1, 1},
    {"ParametricSoftplus", scaled_softplus, 2, 1, 1},
};

gx_status gx_rule_activation(const gx_inference *inference, const char *name,
                             gx_named_activation *out) {
    for (size_t row = 0; row < GX_COUNT(activations); row++) {
        *out = activations[row];
        if (gx_equal_but_for_case(out->name, name))
            return GX_OK;
    }
    return gx_rule_refuse(inference, "the activation '%s' is not known", name);
}

const gx_expr *gx_activate(gx_algebra *algebra, const gx_named_activation *activation,
                           const gx_expr *operand) {
    return activation->apply(algebra, operand, activation->alpha, activation->beta);
}
