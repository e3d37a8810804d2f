/* DynamicQuantizeLSTM: an LSTM whose two weights are 8-bit codes, with their last axes swapped.
 * The activations stay floats. */
#include "ir/ops/families.h"
#include "ir/ops/quantize.h"
#include "ir/ops/recurrent.h"

enum {
    FIRST_WEIGHTS = 1,
    WEIGHT_COUNT = 2,
    FIRST_SCALE = 8, /* each is followed by its zero point */
    INPUT_COUNT = 12
};

/* The node as a plain LSTM. */
typedef struct plain_view {
    gx_fact weights[WEIGHT_COUNT];
    const gx_fact *inputs[INPUT_COUNT];
    gx_inference inference;
} plain_view;

/* There is a scale for each direction, or for each of its columns. */
static gx_status check_codes(const gx_inference *inference, size_t input, size_t scale) {
    const gx_fact *codes = inference->inputs[input];
    if (!gx_rule_input(inference, scale))
        return gx_rule_refuse(inference, "input %zu has no scale", input);
    GX_TRY(gx_rule_rank(inference, input, 3, 3));
    GX_TRY(gx_rule_type(inference, input, GX_TYPES_INTEGER));
    GX_TRY(gx_rule_codes(inference, input, scale + 1));
    GX_TRY(gx_rule_type_is(inference, scale, GX_F32));
    GX_TRY(gx_rule_rank(inference, scale, 1, 2));
    const gx_dim *shape[] = {codes->shape[0], codes->shape[2]};
    GX_TRY(gx_rule_shape_is(inference, scale, inference->inputs[scale]->rank, shape));
    return gx_rule_shape_is(inference, scale + 1, inference->inputs[scale]->rank, shape);
}

static gx_status view_as_plain(const gx_inference *inference, plain_view *out) {
    *out = (plain_view){.inference = *inference};
    out->inference.inputs = out->inputs;
    for (size_t input = 0; input < FIRST_SCALE; input++)
        out->inputs[input] = gx_rule_input(inference, input);
    for (size_t i = 0; i < WEIGHT_COUNT; i++) {
        GX_TRY(check_codes(inference, FIRST_WEIGHTS + i, FIRST_SCALE + 2 * i));
        const gx_dim *const *shape = inference->inputs[FIRST_WEIGHTS + i]->shape;
        out->weights[i] = (gx_fact){GX_F32, 3, {shape[0], shape[2], shape[1]}};
        out->inputs[FIRST_WEIGHTS + i] = &out->weights[i];
    }
    return GX_OK;
}

static gx_status infer_quantized(const gx_inference *inference) {
    plain_view view;
    GX_TRY(view_as_plain(inference, &view));
    return gx_infer_recurrent(&view.inference);
}

static gx_prim *dequantize(gx_lowering *lowering, const plain_view *view, size_t which) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *scales = lowering->sources[FIRST_SCALE + 2 * which];
    gx_prim *zero_points = gx_lower_source(lowering, FIRST_SCALE + 2 * which + 1);
    gx_prim *weights = gx_lower_map(lowering, GX_F32, 3, view->weights[which].shape);
    const gx_dim *at[] = {weights->index[0], weights->index[2], weights->index[1]};
    const gx_expr *level =
        gx_level_of(algebra, gx_expr_load(algebra, lowering->sources[FIRST_WEIGHTS + which], at),
                    zero_points ? gx_expr_load(algebra, zero_points, weights->index) : NULL);
    weights->body = gx_mul(algebra, gx_expr_cast(algebra, GX_F32, level),
                           gx_expr_load(algebra, scales, weights->index));
    return weights;
}

static gx_status lower_quantized(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    plain_view view;
    GX_TRY(view_as_plain(&inference, &view));
    gx_prim *input_weights = dequantize(lowering, &view, 0);
    gx_prim *state_weights = dequantize(lowering, &view, 1);
    return gx_lower_recurrent(lowering, &view.inference, input_weights, state_weights);
}

static const gx_op ops[] = {
    {"DynamicQuantizeLSTM",
     1,
     {3, INPUT_COUNT},
     0,
     infer_quantized,
     lower_quantized,
     GX_OP_ANY_OUTPUT},
};

const gx_op_family gx_ops_quantized_recurrent = {"com.microsoft", ops, GX_COUNT(ops)};
