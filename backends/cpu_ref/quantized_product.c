/* Matmuls and convolutions of 8-bit codes. Doubles hold their sums exactly. */
#include "backends/cpu_ref/quantize.h"
#include "backends/cpu_ref/window.h"

/* A scale or zero point. If it is a vector, it runs along the axis `from_end` before the last. */
static double parameter_at(const gx_tensor *parameter, size_t from_end, const gx_ref_walk *walk) {
    if (!parameter)
        return 0;
    if (gx_tensor_count(parameter) == 1)
        return gx_ref_real(parameter, 0);
    if (parameter->rank == 1)
        return gx_ref_real(parameter, walk->at[walk->rank - 1 - from_end]);
    return gx_ref_real(parameter, gx_ref_broadcast(parameter, walk->rank, walk->at));
}

static gx_tensor levels_of(const gx_ref_call *call, const gx_tensor *codes,
                           const gx_tensor *zero_points, size_t from_end) {
    gx_tensor levels = gx_ref_doubles(call, codes);
    for (gx_ref_walk walk = gx_ref_walk_of(codes); !walk.done; gx_ref_walk_on(call, &walk))
        ((double *)levels.data)[walk.position] =
            gx_ref_real(codes, walk.position) - parameter_at(zero_points, from_end, &walk);
    return levels;
}

/* Codes, and a zero point that may be NULL. */
typedef struct operand {
    const gx_tensor *codes;
    const gx_tensor *zero_points;
} operand;

static operand operand_of(const gx_ref_call *call, size_t codes, size_t zero_points) {
    return (operand){call->inputs[codes], gx_ref_input(call, zero_points)};
}

static double *sum_matmul(const gx_ref_call *call, operand left, operand right) {
    gx_tensor rows =
        levels_of(call, left.codes, left.zero_points, gx_node_int(call->node, "transA", 0) ? 0 : 1);
    gx_tensor columns = levels_of(call, right.codes, right.zero_points,
                                  gx_node_int(call->node, "transB", 0) ? 1 : 0);
    return gx_ref_matmul(call, &rows, &columns, &call->outputs[0]).data;
}

static gx_status sum_conv(const gx_ref_call *call, operand image, operand weights, double **out) {
    gx_tensor pixels = levels_of(call, image.codes, image.zero_points, 0);
    gx_tensor filters =
        levels_of(call, weights.codes, weights.zero_points, weights.codes->rank - 1);
    return gx_ref_convolve(call, &pixels, &filters, gx_ref_input(call, 8), &call->outputs[0], out);
}

/* What turns sums into the output. Those after the two scales may be NULL. */
typedef struct scaling {
    const gx_tensor *left_scale;
    const gx_tensor *right_scale;
    size_t right_from_end;
    const gx_tensor *bias;
    const gx_tensor *output_scale;
    const gx_tensor *output_zero_point;
} scaling;

static gx_status store_scaled(const gx_ref_call *call, const double *sums, const scaling *scales) {
    const gx_tensor *output = &call->outputs[0];
    float alpha = gx_node_float(call->node, "alpha", 1);
    for (gx_ref_walk walk = gx_ref_walk_of(output); !walk.done; gx_ref_walk_on(call, &walk)) {
        float factor = alpha * (float)parameter_at(scales->left_scale, 1, &walk) *
                       (float)parameter_at(scales->right_scale, scales->right_from_end, &walk);
        if (scales->output_scale) {
            factor /= (float)gx_ref_real(scales->output_scale, 0);
            float level = (float)sums[walk.position] * factor;
            gx_ref_set_code(output, walk.position, level * (1 + call->level_error),
                            gx_ref_real(scales->output_zero_point, 0), true);
        } else {
            gx_ref_set_real(output, walk.position,
                            sums[walk.position] * factor + parameter_at(scales->bias, 0, &walk));
        }
    }
    return GX_OK;
}

static gx_status run_matmul_integer(const gx_ref_call *call) {
    gx_ref_store(&call->outputs[0],
                 sum_matmul(call, operand_of(call, 0, 2), operand_of(call, 1, 3)));
    return GX_OK;
}

static gx_status run_qlinear_matmul(const gx_ref_call *call) {
    scaling scales = {call->inputs[1], call->inputs[4], .output_scale = call->inputs[6],
                      .output_zero_point = call->inputs[7]};
    return store_scaled(call, sum_matmul(call, operand_of(call, 0, 2), operand_of(call, 3, 5)),
                        &scales);
}

static gx_status run_gemm(const gx_ref_call *call) {
    double *sums = sum_matmul(call, operand_of(call, 0, 2), operand_of(call, 3, 5));
    for (gx_ref_walk walk = gx_ref_walk_of(&call->outputs[0]); !walk.done;
         gx_ref_walk_on(call, &walk))
        sums[walk.position] += parameter_at(gx_ref_input(call, 6), 0, &walk);
    scaling scales = {call->inputs[1], call->inputs[4], .output_scale = gx_ref_input(call, 7),
                      .output_zero_point = gx_ref_input(call, 8)};
    return store_scaled(call, sums, &scales);
}

static gx_status run_matmul_to_float(const gx_ref_call *call) {
    scaling scales = {call->inputs[2], call->inputs[3], .bias = gx_ref_input(call, 6)};
    return store_scaled(call, sum_matmul(call, operand_of(call, 0, 4), operand_of(call, 1, 5)),
                        &scales);
}

static gx_status run_dynamic_matmul(const gx_ref_call *call) {
    const gx_tensor *values = call->inputs[0];
    gx_tensor codes;
    GX_TRY(gx_tensor_make(call->arena, GX_U8, values->rank, values->shape, &codes, call->error));
    gx_ref_range range = gx_ref_quantize_dynamically(call, values, &codes);
    gx_tensor scale = {.type = GX_F64, .data = &range.scale};
    gx_tensor zero_point = {.type = GX_F64, .data = &range.zero_point};
    scaling scales = {&scale, call->inputs[2], .bias = gx_ref_input(call, 4)};
    return store_scaled(
        call, sum_matmul(call, (operand){&codes, &zero_point}, operand_of(call, 1, 3)), &scales);
}

static gx_status run_conv_integer(const gx_ref_call *call) {
    double *sums = NULL;
    GX_TRY(sum_conv(call, operand_of(call, 0, 2), operand_of(call, 1, 3), &sums));
    gx_ref_store(&call->outputs[0], sums);
    return GX_OK;
}

static gx_status run_qlinear_conv(const gx_ref_call *call) {
    double *sums = NULL;
    GX_TRY(sum_conv(call, operand_of(call, 0, 2), operand_of(call, 3, 5), &sums));
    scaling scales = {call->inputs[1], call->inputs[4], call->outputs[0].rank - 2,
                      .output_scale = call->inputs[6], .output_zero_point = call->inputs[7]};
    return store_scaled(call, sums, &scales);
}

static const gx_ref_op standard_ops[] = {
    {"MatMulInteger", run_matmul_integer},
    {"QLinearMatMul", run_qlinear_matmul},
    {"ConvInteger", run_conv_integer},
    {"QLinearConv", run_qlinear_conv},
};

static const gx_ref_op microsoft_ops[] = {
    {"QGemm", run_gemm},
    {"MatMulIntegerToFloat", run_matmul_to_float},
    {"DynamicQuantizeMatMul", run_dynamic_matmul},
};

const gx_ref_family gx_ref_quantized_products = {"", standard_ops, GX_COUNT(standard_ops)};
const gx_ref_family gx_ref_microsoft_products = {"com.microsoft", microsoft_ops,
                                                 GX_COUNT(microsoft_ops)};
