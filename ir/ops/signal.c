/* DFT and STFT, their windows, and MelWeightMatrix. A short transform is one matmul by a matrix of
 * cosines, which are read from a table of one period. A longer one is an FFT. */
#include "ir/ops/families.h"
#include "ir/ops/fourier.h"
#include "ir/ops/product.h"

#include <inttypes.h>
#include <math.h>

enum {
    LONGEST_DIRECT = 64,

    /* Vocoders divide one part of a short frame's bins by the other, and float32 sums round a faint
     * bin to 0 / 0. At this length, double costs little. */
    LONGEST_DOUBLE_FRAME = 32
};

typedef struct transform {
    size_t axis;
    const gx_dim *length;
    bool is_inverse;
    bool is_one_sided;
} transform;

static gx_status check_positive(const gx_inference *inference, const char *name,
                                const gx_dim *size) {
    if (gx_dim_at_most(inference->algebra, size, 0))
        return gx_rule_refuse(inference, "%s is %" PRId64 ", but must be positive", name,
                              gx_dim_value(inference->algebra, size));
    return GX_OK;
}

static gx_status check_parts(const gx_inference *inference) {
    const gx_fact *signal = inference->inputs[0];
    int64_t parts = gx_dim_pin(inference->algebra, signal->shape[signal->rank - 1]);
    if (parts != 1 && parts != 2)
        return gx_rule_refuse(
            inference, "the last axis has size %" PRId64 ", but must be 1 (real) or 2 (complex)",
            parts);
    return GX_OK;
}

static const gx_dim *half_spectrum(gx_algebra *algebra, const gx_dim *length) {
    return gx_dim_affine(algebra, gx_dim_div(algebra, length, gx_dim_constant(algebra, 2)), 1, 1);
}

static gx_status set_spectrum(const gx_inference *inference, const transform *form,
                              gx_shape shape) {
    gx_algebra *algebra = inference->algebra;
    bool is_halved = form->is_one_sided && !form->is_inverse;
    bool is_real = form->is_one_sided && form->is_inverse;
    GX_TRY(check_positive(inference, "the length of the transform", form->length));
    shape.dims[form->axis] = is_halved ? half_spectrum(algebra, form->length) : form->length;
    shape.dims[shape.rank - 1] = gx_dim_constant(algebra, is_real ? 1 : 2);
    return gx_rule_output(inference, 0, inference->inputs[0]->type, shape.rank, shape.dims);
}

static gx_prim *cosine_table(gx_lowering *lowering, gx_dtype type, const gx_dim *length) {
    const gx_dim *period = gx_dim_affine(lowering->algebra, length, 4, 0);
    gx_prim *table = gx_lower_map(lowering, type, 1, &period);
    table->body = gx_cosine_of_steps(lowering->algebra, type, table->index[0], length);
    return table;
}

/* In half a spectrum, each frequency but the first and the middle one stands for two. */
static const gx_expr *count_mirrored(gx_algebra *algebra, const gx_expr *value,
                                     const gx_dim *frequency, const gx_dim *length) {
    const gx_expr *is_mirrored = gx_expr_index_within(
        algebra, gx_dim_affine(algebra, frequency, 2, -1), gx_dim_affine(algebra, length, 1, -1));
    return gx_expr_select(algebra, is_mirrored, gx_affine(algebra, value, 2, 0), value);
}

static gx_prim *transform_directly(gx_lowering *lowering, const transform *form, gx_prim *signal) {
    gx_algebra *algebra = lowering->algebra;
    const gx_fact *output = &lowering->outputs[0];
    gx_dtype type = gx_computing_type(signal->type);
    size_t last = output->rank - 1;
    bool reads_half = form->is_one_sided && form->is_inverse;
    gx_prim *table = cosine_table(lowering, type, form->length);
    gx_prim *product = gx_product_begin(lowering, type, output->rank, output->shape);
    const gx_dim *at[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < last; axis++)
        at[axis] = product->index[axis];
    const gx_dim *used = reads_half ? half_spectrum(algebra, form->length) : form->length;
    at[form->axis] =
        gx_product_depth(lowering, product, gx_dim_min(algebra, used, signal->shape[form->axis]));
    at[last] = gx_product_depth(lowering, product, signal->shape[last]);

    const gx_dim *turn = gx_dim_mul(algebra, at[form->axis], product->index[form->axis]);
    const gx_dim *angle = gx_angle_between_parts(algebra, turn, form->length, form->is_inverse,
                                                 at[last], product->index[last]);
    const gx_expr *cosine = gx_expr_load(algebra, table, &angle);
    gx_product_end(
        lowering, product, gx_expr_load(algebra, signal, at),
        reads_half ? count_mirrored(algebra, cosine, at[form->axis], form->length) : cosine, type);
    return product;
}

/* The signal as [signals, length, parts], cut or padded to the length. */
static gx_prim *line_up(gx_lowering *lowering, const transform *form, gx_prim *signal) {
    gx_algebra *algebra = lowering->algebra;
    size_t time = signal->rank - 2;
    bool reads_half = form->is_one_sided && form->is_inverse;
    signal = gx_lower_move_axis(lowering, signal, form->axis, time);
    const gx_dim *shape[] = {
        gx_dim_product(algebra, signal->shape, time), signal->shape[time],
        gx_dim_constant(algebra, gx_dim_pin(algebra, signal->shape[time + 1]))};
    signal = gx_lower_reshape(lowering, signal, GX_COUNT(shape), shape);
    const gx_dim *used = gx_dim_min(
        algebra, shape[1], reads_half ? half_spectrum(algebra, form->length) : form->length);
    shape[1] = gx_dim_constant(algebra, gx_dim_pin(algebra, form->length));
    gx_prim *map = gx_lower_map(lowering, signal->type, GX_COUNT(shape), shape);
    map->body = gx_expr_load(algebra, signal, map->index);
    if (reads_half)
        map->body = count_mirrored(algebra, map->body, map->index[1], form->length);
    if (gx_dim_less(algebra, used, shape[1]))
        map->body = gx_expr_branch(algebra, gx_expr_index_less(algebra, map->index[1], used),
                                   map->body, gx_like(algebra, map->body, 0));
    return map;
}

static gx_prim *transform_fast(gx_lowering *lowering, const transform *form, gx_prim *signal) {
    gx_algebra *algebra = lowering->algebra;
    const gx_fact *output = &lowering->outputs[0];
    size_t time = output->rank - 2;
    gx_fourier wanted = {gx_dim_pin(algebra, form->length),
                         gx_dim_pin(algebra, output->shape[form->axis]),
                         gx_dim_pin(algebra, output->shape[time + 1]), form->is_inverse};
    gx_prim *spectra = gx_lower_fourier(lowering, line_up(lowering, form, signal), wanted);
    const gx_dim *shape[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < output->rank; axis++)
        shape[axis] = axis < time ? output->shape[axis + (axis >= form->axis)]
                                  : spectra->shape[1 + axis - time];
    return gx_lower_move_axis(lowering, gx_lower_reshape(lowering, spectra, output->rank, shape),
                              time, form->axis);
}

static gx_status lower_transform(gx_lowering *lowering, const transform *form, gx_prim *signal) {
    gx_algebra *algebra = lowering->algebra;
    const gx_fact *output = &lowering->outputs[0];
    gx_dtype type = gx_computing_type(signal->type);
    bool is_direct = gx_dim_at_most(algebra, form->length, LONGEST_DIRECT);
    if (!is_direct && !gx_dim_at_most(algebra, form->length, GX_LONGEST_TRANSFORM))
        return gx_lower_decline(lowering, "a transform of over 2^30 points runs on the host");
    gx_prim *sums = (is_direct ? transform_directly : transform_fast)(lowering, form, signal);
    gx_prim *result = gx_lower_result(lowering, 0);
    result->body = gx_expr_load(algebra, sums, result->index);
    if (form->is_inverse)
        result->body = gx_div(algebra, result->body, gx_expr_index(algebra, type, form->length));
    result->body = gx_expr_cast(algebra, gx_computing_type(output->type), result->body);
    return GX_OK;
}

/* ---- DFT ---- */

static gx_status read_dft(const gx_inference *inference, transform *out) {
    const gx_node *node = inference->node;
    const gx_fact *signal = inference->inputs[0];
    *out = (transform){.is_inverse = gx_node_int(node, "inverse", 0) != 0,
                       .is_one_sided = gx_node_int(node, "onesided", 0) != 0};
    const gx_dim *axis =
        gx_dim_constant(inference->algebra, node->opset < 20 ? gx_node_int(node, "axis", 1) : -2);
    if (gx_rule_input(inference, 2))
        GX_TRY(gx_rule_size(inference, 2, &axis));
    GX_TRY(gx_rule_axis(inference, gx_dim_pin(inference->algebra, axis), signal->rank, &out->axis));
    if (out->axis == signal->rank - 1)
        return gx_rule_refuse(inference,
                              "the last axis holds real and imaginary parts, not a signal");
    out->length = signal->shape[out->axis];
    if (out->is_inverse && out->is_one_sided)
        out->length = gx_dim_affine(inference->algebra, out->length, 2, -2);
    return gx_rule_input(inference, 1) ? gx_rule_size(inference, 1, &out->length) : GX_OK;
}

static gx_status infer_dft(const gx_inference *inference) {
    transform form;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    GX_TRY(read_dft(inference, &form));
    GX_TRY(check_parts(inference));
    return set_spectrum(inference, &form, gx_shape_of(inference->inputs[0]));
}

static gx_status lower_dft(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    transform form;
    GX_TRY(read_dft(&inference, &form));
    return lower_transform(lowering, &form, lowering->sources[0]);
}

/* ---- STFT ---- */

enum {
    FRAME_STEP = 1,
    WINDOW,
    FRAME_LENGTH
};

/* `frames` is [batch, frames, length, parts]. */
static gx_status read_stft(const gx_inference *inference, transform *form, const gx_dim **step,
                           gx_shape *frames) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *signal = inference->inputs[0];
    const gx_fact *window = gx_rule_input(inference, WINDOW);
    GX_TRY(gx_rule_rank(inference, 0, 2, 3));
    GX_TRY(gx_rule_rank(inference, WINDOW, 1, 1));
    *form = (transform){2, window ? window->shape[0] : signal->shape[1], false,
                        gx_node_int(inference->node, "onesided", 1) != 0};
    if (gx_rule_input(inference, FRAME_LENGTH))
        GX_TRY(gx_rule_size(inference, FRAME_LENGTH, &form->length));
    GX_TRY(gx_rule_shape_is(inference, WINDOW, 1, &form->length));
    GX_TRY(gx_rule_size(inference, FRAME_STEP, step));
    GX_TRY(check_positive(inference, "frame_step", *step));
    if (gx_dim_less(algebra, signal->shape[1], form->length))
        return gx_rule_refuse(inference, "the signal is shorter than a frame");
    const gx_dim *later =
        gx_dim_div(algebra, gx_dim_sub(algebra, signal->shape[1], form->length), *step);
    *frames = (gx_shape){4,
                         {signal->shape[0], gx_dim_affine(algebra, later, 1, 1), form->length,
                          signal->rank == 3 ? signal->shape[2] : gx_dim_constant(algebra, 1)}};
    return GX_OK;
}

static gx_status infer_stft(const gx_inference *inference) {
    transform form = {0};
    const gx_dim *step = NULL;
    gx_shape frames = {0};
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_type_is(inference, WINDOW, inference->inputs[0]->type));
    GX_TRY(read_stft(inference, &form, &step, &frames));
    if (inference->inputs[0]->rank == 3)
        GX_TRY(check_parts(inference));
    return set_spectrum(inference, &form, frames);
}

static gx_status lower_stft(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    gx_prim *signal = lowering->sources[0];
    gx_prim *window = gx_lower_source(lowering, WINDOW);
    transform form = {0};
    const gx_dim *step = NULL;
    gx_shape shape = {0};
    GX_TRY(read_stft(&inference, &form, &step, &shape));
    gx_dtype type = gx_dim_at_most(algebra, form.length, LONGEST_DOUBLE_FRAME)
                        ? GX_F64
                        : gx_computing_type(signal->type);
    gx_prim *frames = gx_lower_map(lowering, type, shape.rank, shape.dims);
    const gx_dim *time =
        gx_dim_add(algebra, gx_dim_mul(algebra, frames->index[1], step), frames->index[2]);
    const gx_dim *at[] = {frames->index[0], time, frames->index[3]};
    frames->body = gx_expr_cast(algebra, type, gx_expr_load(algebra, signal, at));
    if (window)
        frames->body =
            gx_mul(algebra, frames->body,
                   gx_expr_cast(algebra, type, gx_expr_load(algebra, window, &frames->index[2])));
    return lower_transform(lowering, &form, frames);
}

/* ---- Windows and MelWeightMatrix ---- */

static gx_status set_table(const gx_inference *inference, size_t rank, const gx_dim *const *shape) {
    gx_dtype type = GX_F32;
    GX_TRY(gx_rule_type_attribute(inference, "output_datatype", GX_F32, &type));
    if (!gx_dtype_is_numeric(type))
        return gx_rule_refuse(inference, "output_datatype is %s, not a number",
                              gx_dtype_name(type));
    return gx_rule_output(inference, 0, type, rank, shape);
}

static gx_status infer_window(const gx_inference *inference) {
    const gx_dim *size = NULL;
    GX_TRY(gx_rule_size(inference, 0, &size));
    return set_table(inference, 1, &size);
}

/* Each window is a quadratic in Hann's; `terms` go from the constant up. */
static gx_status lower_window(gx_lowering *lowering, const double *terms) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *result = gx_lower_result(lowering, 0);
    gx_dtype type = result->type == GX_F64 ? GX_F64 : GX_F32;
    const gx_dim *period = gx_dim_affine(algebra, result->shape[0], 1,
                                         gx_node_int(lowering->node, "periodic", 1) ? 0 : -1);
    const gx_dim *from_end =
        gx_dim_min(algebra, result->index[0], gx_dim_sub(algebra, period, result->index[0]));
    const gx_expr *fraction = gx_div(algebra, gx_expr_index(algebra, type, from_end),
                                     gx_expr_index(algebra, type, period));
    const gx_expr *sine =
        gx_expr_unary(algebra, GX_EXPR_SIN, gx_affine(algebra, fraction, M_PI, 0));
    const gx_expr *hann = gx_mul(algebra, sine, sine);
    const gx_expr *value = gx_mul(algebra, gx_affine(algebra, hann, terms[2], terms[1]), hann);
    result->body = gx_expr_cast(algebra, result->type, gx_affine(algebra, value, 1, terms[0]));
    return GX_OK;
}

static gx_status lower_hann(gx_lowering *lowering) {
    return lower_window(lowering, (double[]){0, 1, 0});
}

static gx_status lower_hamming(gx_lowering *lowering) {
    const gx_node *node = lowering->node;
    double alpha = node->opset < 29 ? 25.0 / 46 : gx_node_float(node, "alpha", 0.54F);
    double beta = node->opset < 29 ? 21.0 / 46 : gx_node_float(node, "beta", 0.46F);
    return lower_window(lowering, (double[]){alpha - beta, 2 * beta, 0});
}

static gx_status lower_blackman(gx_lowering *lowering) {
    return lower_window(lowering, (double[]){0, 0.36, 0.64});
}

static gx_status infer_mel_matrix(const gx_inference *inference) {
    const gx_dim *bands = NULL;
    const gx_dim *length = NULL;
    GX_TRY(gx_rule_size(inference, 0, &bands));
    GX_TRY(gx_rule_size(inference, 1, &length));
    GX_TRY(check_positive(inference, "dft_length", length));
    for (size_t input = 2; input < 5; input++) {
        GX_TRY(gx_rule_type(inference, input, GX_TYPES_NUMBER));
        GX_TRY(gx_rule_single(inference, input));
    }
    const gx_dim *shape[] = {half_spectrum(inference->algebra, length), bands};
    return set_table(inference, 2, shape);
}

static const gx_op ops[] = {
    {"DFT", 17, {1, 2}, GX_INPUT(1), infer_dft, lower_dft},
    {"DFT", 20, {1, 3}, GX_INPUT(1) | GX_INPUT(2), infer_dft, lower_dft},
    {"STFT", 17, {2, 4}, GX_INPUT(FRAME_STEP) | GX_INPUT(FRAME_LENGTH), infer_stft, lower_stft},
    {"HannWindow", 17, {1, 1}, GX_INPUT(0), infer_window, lower_hann},
    {"HammingWindow", 17, {1, 1}, GX_INPUT(0), infer_window, lower_hamming},
    {"BlackmanWindow", 17, {1, 1}, GX_INPUT(0), infer_window, lower_blackman},
    {"MelWeightMatrix", 17, {5, 5}, GX_INPUT(0) | GX_INPUT(1), infer_mel_matrix, NULL},
};

const gx_op_family gx_ops_signal = {"", ops, GX_COUNT(ops)};
