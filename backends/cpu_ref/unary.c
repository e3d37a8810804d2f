/* Functions of one element: maths and activations. */
#include "backends/cpu_ref/support.h"

#include <math.h>

static double negative(double value) {
    return -value;
}

static double reciprocal(double value) {
    return 1 / value;
}

static double sign(double value) {
    return value == 0 || isnan(value) ? value : copysign(1, value);
}

static double relu(double value) {
    return value < 0 ? 0 : value;
}

static double sigmoid(double value) {
    return 1 / (1 + exp(-value));
}

static double softplus(double value) {
    return value > 40 ? value : log1p(exp(value));
}

static double softsign(double value) {
    return value / (1 + fabs(value));
}

static double mish(double value) {
    return value * tanh(softplus(value));
}

static double hard_swish(double value) {
    return value * fmax(0, fmin(1, value / 6 + 0.5));
}

static double is_nan(double value) {
    return isnan(value) != 0;
}

static double gelu(double value) {
    return value * erfc(-value / sqrt(2)) / 2;
}

static double gelu_tanh(double value) {
    return value * (1 + tanh(sqrt(2 / M_PI) * (value + 0.044715 * pow(value, 3)))) / 2;
}

static int64_t integer_negative(int64_t value) {
    return (int64_t)(0 - (uint64_t)value);
}

static int64_t integer_abs(int64_t value) {
    return value < 0 ? integer_negative(value) : value;
}

static int64_t integer_sign(int64_t value) {
    return (value > 0) - (value < 0);
}

static int64_t integer_relu(int64_t value) {
    return gx_max(value, 0);
}

typedef struct function {
    const char *name;
    double (*real)(double value);
    int64_t (*integer)(int64_t value); /* for signed types, where a double would not be exact */
} function;

static const function functions[] = {
    {"Abs", fabs, integer_abs},
    {"Neg", negative, integer_negative},
    {"Floor", floor},
    {"Ceil", ceil},
    {"Round", nearbyint},
    {"Sqrt", sqrt},
    {"Exp", exp},
    {"Expm1", expm1},
    {"Log", log},
    {"Log1p", log1p},
    {"Erf", erf},
    {"Sin", sin},
    {"Cos", cos},
    {"Tan", tan},
    {"Asin", asin},
    {"Acos", acos},
    {"Atan", atan},
    {"Sinh", sinh},
    {"Cosh", cosh},
    {"Tanh", tanh},
    {"Asinh", asinh},
    {"Acosh", acosh},
    {"Atanh", atanh},
    {"Reciprocal", reciprocal},
    {"Sign", sign, integer_sign},
    {"Relu", relu, integer_relu},
    {"Sigmoid", sigmoid},
    {"Softplus", softplus},
    {"Softsign", softsign},
    {"Mish", mish},
    {"HardSwish", hard_swish},
    {"IsNaN", is_nan},
};

static gx_status apply(const gx_ref_call *call, double (*real)(double value)) {
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i))
        gx_ref_set_real(call->outputs, i, real(gx_ref_real(call->inputs[0], i)));
    return GX_OK;
}

static gx_status run_function(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    const function *found = functions;
    while (found + 1 < functions + GX_COUNT(functions) && !gx_node_is(call->node, found->name))
        found++;
    if (gx_dtype_is_float(input->type))
        return apply(call, found->real);
    int64_t count = gx_tensor_count(input);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
        int64_t value = gx_ref_integer(input, i);
        if (value >= 0 || input->type != GX_U64 || found->integer == integer_negative)
            value = found->integer(value);
        else if (found->integer == integer_sign)
            value = 1; /* a uint64 with its top bit set is positive */
        gx_ref_set_integer(call->outputs, i, value);
    }
    return GX_OK;
}

static gx_status run_gelu(const gx_ref_call *call) {
    return apply(call,
                 gx_node_string_is(call->node, "approximate", "none", "tanh") ? gelu_tanh : gelu);
}

static gx_status run_not(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    int64_t count = gx_tensor_count(input);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
        int64_t value = gx_ref_integer(input, i);
        gx_ref_set_integer(call->outputs, i, input->type == GX_BOOL ? !value : ~value);
    }
    return GX_OK;
}

/* ---- Functions with attributes ---- */

typedef struct settings {
    double first;
    double second;
} settings;

static gx_status apply_with(const gx_ref_call *call, double (*real)(double value, settings with),
                            settings with) {
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i))
        gx_ref_set_real(call->outputs, i, real(gx_ref_real(call->inputs[0], i), with));
    return GX_OK;
}

static double leaky_relu(double value, settings with) {
    return value >= 0 ? value : with.first * value;
}

static gx_status run_leaky_relu(const gx_ref_call *call) {
    settings with = {gx_node_float(call->node, "alpha", 0.01F)};
    return apply_with(call, leaky_relu, with);
}

static double thresholded_relu(double value, settings with) {
    return value > with.first ? value : 0;
}

static gx_status run_thresholded_relu(const gx_ref_call *call) {
    settings with = {gx_node_float(call->node, "alpha", 1)};
    return apply_with(call, thresholded_relu, with);
}

static double elu(double value, settings with) {
    return value >= 0 ? value : with.first * expm1(value);
}

static gx_status run_elu(const gx_ref_call *call) {
    settings with = {gx_node_float(call->node, "alpha", 1)};
    return apply_with(call, elu, with);
}

static double celu(double value, settings with) {
    return value >= 0 ? value : with.first * expm1(value / with.first);
}

static gx_status run_celu(const gx_ref_call *call) {
    settings with = {gx_node_float(call->node, "alpha", 1)};
    return apply_with(call, celu, with);
}

static double selu(double value, settings with) {
    return with.second * elu(value, with);
}

static gx_status run_selu(const gx_ref_call *call) {
    settings with = {
        gx_node_float(call->node, "alpha", call->node->opset < 6 ? 1.6732F : 1.67326319F),
        gx_node_float(call->node, "gamma", call->node->opset < 6 ? 1.0507F : 1.05070102F)};
    return apply_with(call, selu, with);
}

static double swish(double value, settings with) {
    return value * sigmoid(with.first * value);
}

static gx_status run_swish(const gx_ref_call *call) {
    settings with = {gx_node_float(call->node, "alpha", 1)};
    return apply_with(call, swish, with);
}

static gx_status run_gated(const gx_ref_call *call) {
    settings with = {gx_node_float(call->node, "alpha", 1)};
    bool is_swish = gx_node_is(call->node, "SwiGLU");
    double (*gelu_form)(double) =
        gx_node_string_is(call->node, "approximate", "none", "tanh") ? gelu_tanh : gelu;
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
        double gate = gx_ref_real(call->inputs[0], i);
        gate = is_swish ? swish(gate, with) : gelu_form(gate);
        gx_ref_set_real(call->outputs, i, gate * gx_ref_real(call->inputs[1], i));
    }
    return GX_OK;
}

static double hard_sigmoid(double value, settings with) {
    double line = with.first * value + with.second;
    return line > 1 ? 1 : relu(line);
}

static gx_status run_hard_sigmoid(const gx_ref_call *call) {
    settings with = {gx_node_float(call->node, "alpha", 0.2F),
                     gx_node_float(call->node, "beta", 0.5F)};
    return apply_with(call, hard_sigmoid, with);
}

static double shrink(double value, settings with) {
    if (value < -with.first)
        return value + with.second;
    return value > with.first ? value - with.second : 0;
}

static gx_status run_shrink(const gx_ref_call *call) {
    settings with = {gx_node_float(call->node, "lambd", 0.5F),
                     gx_node_float(call->node, "bias", 0)};
    return apply_with(call, shrink, with);
}

static double is_inf(double value, settings with) {
    return isinf(value) && (value > 0 ? with.first : with.second) != 0;
}

static gx_status run_is_inf(const gx_ref_call *call) {
    settings with = {gx_node_int(call->node, "detect_positive", 1) != 0,
                     gx_node_int(call->node, "detect_negative", 1) != 0};
    return apply_with(call, is_inf, with);
}

static double clip(double value, settings with) {
    double raised = value < with.first || isnan(with.first) ? with.first : value;
    return raised > with.second || isnan(with.second) ? with.second : raised;
}

static gx_status run_clip(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    if (gx_dtype_is_float(input->type)) {
        settings with = {gx_ref_real_or(call, 1, gx_node_float(call->node, "min", -INFINITY)),
                         gx_ref_real_or(call, 2, gx_node_float(call->node, "max", INFINITY))};
        return apply_with(call, clip, with);
    }
    const gx_tensor *low = gx_ref_input(call, 1);
    const gx_tensor *high = gx_ref_input(call, 2);
    const gx_tensor *output = call->outputs;
    int64_t count = gx_tensor_count(input);
    gx_ref_copy(output, 0, input, 0, count);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
        if (low && gx_ref_compare(output, i, low, 0) < 0)
            gx_ref_copy(output, i, low, 0, 1);
        if (high && gx_ref_compare(output, i, high, 0) > 0)
            gx_ref_copy(output, i, high, 0, 1);
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"Abs", run_function},
    {"Neg", run_function},
    {"Floor", run_function},
    {"Ceil", run_function},
    {"Round", run_function},
    {"Sqrt", run_function},
    {"Exp", run_function},
    {"Expm1", run_function},
    {"Log", run_function},
    {"Log1p", run_function},
    {"Erf", run_function},
    {"Sin", run_function},
    {"Cos", run_function},
    {"Tan", run_function},
    {"Asin", run_function},
    {"Acos", run_function},
    {"Atan", run_function},
    {"Sinh", run_function},
    {"Cosh", run_function},
    {"Tanh", run_function},
    {"Asinh", run_function},
    {"Acosh", run_function},
    {"Atanh", run_function},
    {"Reciprocal", run_function},
    {"Sign", run_function},
    {"Relu", run_function},
    {"Sigmoid", run_function},
    {"Softplus", run_function},
    {"Softsign", run_function},
    {"Mish", run_function},
    {"HardSwish", run_function},
    {"IsNaN", run_function},
    {"Gelu", run_gelu},
    {"Not", run_not},
    {"BitwiseNot", run_not},
    {"LeakyRelu", run_leaky_relu},
    {"ThresholdedRelu", run_thresholded_relu},
    {"Elu", run_elu},
    {"Celu", run_celu},
    {"Selu", run_selu},
    {"Swish", run_swish},
    {"SwiGLU", run_gated},
    {"GeGLU", run_gated},
    {"HardSigmoid", run_hard_sigmoid},
    {"Shrink", run_shrink},
    {"IsInf", run_is_inf},
    {"Clip", run_clip},
};

const gx_ref_family gx_ref_unary = {"", ops, GX_COUNT(ops)};
