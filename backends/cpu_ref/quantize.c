/* QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear. */
#include "backends/cpu_ref/quantize.h"

#include <math.h>

void gx_ref_set_code(const gx_tensor *codes, int64_t position, double level, double zero_point,
                     bool saturates) {
    bool is_integer = gx_dtype_is_integer(codes->type);
    double code = is_integer ? nearbyint(level) : level;
    if (zero_point != 0)
        code += zero_point;
    if ((is_integer || saturates) && !isnan(code))
        code = fmin(fmax(code, gx_dtype_lowest(codes->type)), gx_dtype_highest(codes->type));
    gx_ref_set_real(codes, position, code);
}

/* Which scale and zero point an element of input 0 has. */
typedef struct parameter_layout {
    const gx_tensor *scales;
    const gx_tensor *zero_points;
    bool is_whole;
    size_t axis;
    int64_t block_size;
} parameter_layout;

static parameter_layout layout_of(const gx_ref_call *call) {
    parameter_layout layout = {call->inputs[1], gx_ref_input(call, 2),
                               gx_tensor_count(call->inputs[1]) == 1};
    if (!layout.is_whole)
        layout.axis = gx_ref_axis(gx_node_int(call->node, "axis", 1), call->inputs[0]->rank);
    layout.block_size = gx_node_int(call->node, "block_size", 0);
    return layout;
}

static gx_ref_range range_at(const parameter_layout *layout, const gx_ref_walk *walk) {
    int64_t entry = layout->is_whole ? 0 : walk->at[layout->axis];
    if (!layout->is_whole && layout->block_size > 0) {
        gx_ref_walk block = *walk;
        block.at[layout->axis] /= layout->block_size;
        entry = gx_ref_position(layout->scales, block.at);
    }
    return (gx_ref_range){gx_ref_real(layout->scales, entry),
                          layout->zero_points ? gx_ref_real(layout->zero_points, entry) : 0};
}

static double round_to(gx_dtype type, double value) {
    double stored = 0;
    gx_element_set_real(type, &stored, 0, value);
    return gx_element_real(type, &stored, 0);
}

static gx_status run_quantize(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    parameter_layout layout = layout_of(call);
    int64_t stated = gx_node_int(call->node, "precision", 0);
    gx_dtype precision = stated == 0 ? GX_F32 : (gx_dtype)stated;
    bool saturates = gx_node_int(call->node, "saturate", 1) != 0;
    for (gx_ref_walk walk = gx_ref_walk_of(input); !walk.done; gx_ref_walk_on(call, &walk)) {
        gx_ref_range range = range_at(&layout, &walk);
        double value = round_to(precision, gx_ref_real(input, walk.position));
        double level = round_to(precision, value / round_to(precision, range.scale));
        gx_ref_set_code(&call->outputs[0], walk.position, level, range.zero_point, saturates);
    }
    return GX_OK;
}

static gx_status run_dequantize(const gx_ref_call *call) {
    const gx_tensor *codes = call->inputs[0];
    parameter_layout layout = layout_of(call);
    for (gx_ref_walk walk = gx_ref_walk_of(codes); !walk.done; gx_ref_walk_on(call, &walk)) {
        gx_ref_range range = range_at(&layout, &walk);
        gx_ref_set_real(&call->outputs[0], walk.position,
                        (gx_ref_real(codes, walk.position) - range.zero_point) * range.scale);
    }
    return GX_OK;
}

gx_ref_range gx_ref_quantize_dynamically(const gx_ref_call *call, const gx_tensor *values,
                                         const gx_tensor *codes) {
    const float *floats = values->data;
    int64_t count = gx_tensor_count(values);
    float least = 0;
    float most = 0;
    for (int64_t position = 0; position < count; position = gx_ref_next(call, position)) {
        least = fminf(least, floats[position]);
        most = fmaxf(most, floats[position]);
    }
    float scale = most == least ? 1 : (most - least) / UINT8_MAX;
    float zero_point = fminf(nearbyintf(-least / scale), UINT8_MAX);
    for (int64_t position = 0; position < count; position = gx_ref_next(call, position))
        gx_ref_set_code(codes, position, floats[position] / scale, zero_point, true);
    return (gx_ref_range){scale, zero_point};
}

static gx_status run_dynamic(const gx_ref_call *call) {
    gx_ref_range range = gx_ref_quantize_dynamically(call, call->inputs[0], &call->outputs[0]);
    gx_ref_store(gx_ref_output(call, 1), &range.scale);
    gx_ref_store(gx_ref_output(call, 2), &range.zero_point);
    return GX_OK;
}

static const gx_ref_op standard_ops[] = {
    {"QuantizeLinear", run_quantize},
    {"DequantizeLinear", run_dequantize},
    {"DynamicQuantizeLinear", run_dynamic},
};

static const gx_ref_op microsoft_ops[] = {
    {"QuantizeLinear", run_quantize},
    {"DequantizeLinear", run_dequantize},
};

const gx_ref_family gx_ref_quantizers = {"", standard_ops, GX_COUNT(standard_ops)};
const gx_ref_family gx_ref_microsoft_quantizers = {"com.microsoft", microsoft_ops,
                                                   GX_COUNT(microsoft_ops)};
