/* Conv, FusedConv and ConvTranspose. */
#include "ir/ops/conv.h"

#include "ir/ops/families.h"
#include "ir/ops/named_activation.h"

#include <inttypes.h>

/* Groups with fewer output channels would leave most of a matmul's tile empty. */
enum {
    LEAST_TILED_CHANNELS = 16
};

/* Checks the ranks, and splits the first axis of the weights into the groups. */
static gx_status read_groups(const gx_inference *inference, size_t weights, gx_conv *conv,
                             const gx_dim **per_group) {
    gx_algebra *algebra = inference->algebra;
    size_t rank = inference->inputs[0]->rank;
    GX_TRY(gx_rule_rank(inference, 0, 3, GX_MAX_RANK));
    GX_TRY(gx_rule_rank(inference, weights, rank, rank));
    const gx_dim *channels = inference->inputs[weights]->shape[0];
    int64_t groups = gx_node_int(inference->node, "group", 1);
    if (groups < 1 || groups > INT32_MAX || !gx_dim_multiple_of(algebra, channels, groups))
        return gx_rule_refuse(inference,
                              "group is %" PRId64 ", which does not divide %" PRId64 " channels",
                              groups, gx_dim_value(algebra, channels));
    conv->groups = gx_dim_constant(algebra, groups);
    *per_group = gx_dim_div(algebra, channels, conv->groups);
    return GX_OK;
}

static gx_status check_channels(const gx_inference *inference, const gx_conv *conv) {
    return gx_rule_size_is(inference, "the number of input channels",
                           inference->inputs[0]->shape[1],
                           gx_dim_mul(inference->algebra, conv->groups, conv->inputs));
}

gx_status gx_rule_conv(const gx_inference *inference, size_t weights, gx_conv *out) {
    const gx_fact *image = inference->inputs[0];
    const gx_fact *kernel = inference->inputs[weights];
    GX_TRY(read_groups(inference, weights, out, &out->outputs));
    out->inputs = kernel->shape[1];
    GX_TRY(check_channels(inference, out));
    return gx_rule_window(inference, image->rank - 2, image->shape + 2, kernel->shape + 2,
                          &out->window);
}

static gx_status set_output(const gx_inference *inference, const gx_conv *conv, gx_dtype type,
                            size_t bias, const gx_dim *const *spatial) {
    const gx_dim *channels = gx_dim_mul(inference->algebra, conv->groups, conv->outputs);
    GX_TRY(gx_rule_shape_is(inference, bias, 1, &channels));
    return gx_rule_image_output(inference, 0, type, channels, conv->window.rank, spatial);
}

gx_status gx_rule_conv_output(const gx_inference *inference, const gx_conv *conv, gx_dtype type,
                              size_t bias) {
    return set_output(inference, conv, type, bias, conv->window.places);
}

gx_prim *gx_conv_begin(gx_lowering *lowering, const gx_conv *conv, gx_dtype type,
                       const gx_dim **depth) {
    const gx_window *window = &conv->window;
    const gx_dim *shape[GX_MAX_PRIM_RANK] = {lowering->inputs[0]->shape[0], conv->groups,
                                             conv->outputs};
    for (size_t axis = 0; axis < window->rank; axis++)
        shape[3 + axis] = window->places[axis];
    gx_prim *product = gx_product_begin(lowering, gx_computing_type(type), 3 + window->rank, shape);
    for (size_t axis = 0; axis < window->rank; axis++)
        depth[axis] = gx_product_depth(lowering, product, window->kernel[axis]);
    depth[window->rank] = gx_product_depth(lowering, product, conv->inputs);
    return product;
}

static const gx_dim *channel_of(gx_algebra *algebra, const gx_dim *group, const gx_dim *per_group,
                                const gx_dim *within) {
    return gx_dim_add(algebra, gx_dim_mul(algebra, group, per_group), within);
}

static void end_grouped(gx_lowering *lowering, const gx_conv *conv, gx_prim *product,
                        const gx_expr *left, const gx_expr *right, gx_dtype operand_type) {
    product->matmul->is_grouped = !gx_dim_is(conv->groups, 1);
    bool has_narrow_groups =
        product->matmul->is_grouped &&
        gx_dim_at_most(lowering->algebra, conv->outputs, LEAST_TILED_CHANNELS - 1);
    if (has_narrow_groups)
        gx_product_end_as_map(lowering, product, left, right, operand_type);
    else
        gx_product_end(lowering, product, left, right, operand_type);
}

gx_prim *gx_conv_end(gx_lowering *lowering, const gx_conv *conv, gx_prim *product,
                     const gx_expr *left, gx_prim *weights) {
    gx_algebra *algebra = lowering->algebra;
    const gx_axis *depth = product->matmul->depth;
    const gx_dim *at[GX_MAX_RANK] = {
        channel_of(algebra, product->index[1], conv->outputs, product->index[2]),
        depth[conv->window.rank].index};
    for (size_t axis = 0; axis < conv->window.rank; axis++)
        at[2 + axis] = depth[axis].index;
    end_grouped(lowering, conv, product, left, gx_expr_load(algebra, weights, at), weights->type);
    return gx_lower_reshape(lowering, product, lowering->outputs[0].rank,
                            lowering->outputs[0].shape);
}

static const gx_expr *load_or_zero(gx_algebra *algebra, const gx_expr *condition, gx_prim *source,
                                   const gx_dim *const *at) {
    const gx_expr *element = gx_expr_load(algebra, source, at);
    return gx_expr_branch(algebra, condition, element, gx_like(algebra, element, 0));
}

gx_prim *gx_lower_conv(gx_lowering *lowering, const gx_conv *conv, gx_prim *image,
                       gx_prim *weights) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *depth[GX_MAX_RANK];
    gx_prim *product = gx_conv_begin(lowering, conv, image->type, depth);
    const gx_dim *at[GX_MAX_RANK] = {
        product->index[0],
        channel_of(algebra, product->index[1], conv->inputs, depth[conv->window.rank])};
    const gx_expr *inside =
        gx_window_locate(algebra, &conv->window, product->index + 3, depth, at + 2);
    return gx_conv_end(lowering, conv, product, load_or_zero(algebra, inside, image, at), weights);
}

const gx_expr *gx_conv_add_bias(gx_lowering *lowering, const gx_expr *sum, size_t bias,
                                const gx_prim *result) {
    gx_prim *source = gx_lower_source(lowering, bias);
    if (!source)
        return sum;
    return gx_add(lowering->algebra, sum,
                  gx_expr_load(lowering->algebra, source, &result->index[1]));
}

static gx_status read_activation(const gx_inference *inference, gx_named_activation *out) {
    const gx_node *node = inference->node;
    GX_TRY(gx_rule_activation(inference, gx_node_string(node, "activation", ""), out));
    const gx_attribute *given = gx_node_attribute(node, "activation_params", GX_ATTRIBUTE_FLOATS);
    if (given && out->parameter_count > 0)
        out->alpha = given->floats[0];
    if (given && given->count > 1 && out->parameter_count > 1)
        out->beta = given->floats[1];
    return GX_OK;
}

static gx_status infer_conv(const gx_inference *inference) {
    gx_conv conv;
    gx_named_activation activation;
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, GX_TYPES_FLOAT));
    GX_TRY(read_activation(inference, &activation));
    GX_TRY(gx_rule_conv(inference, 1, &conv));
    GX_TRY(gx_rule_conv_output(inference, &conv, inference->inputs[0]->type, 2));
    return gx_rule_shape_is(inference, 3, inference->outputs[0].rank, inference->outputs[0].shape);
}

static gx_status lower_conv(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    gx_conv conv;
    gx_named_activation activation;
    GX_TRY(read_activation(&inference, &activation));
    GX_TRY(gx_rule_conv(&inference, 1, &conv));

    gx_prim *sums = gx_lower_conv(lowering, &conv, lowering->sources[0], lowering->sources[1]);
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *sum =
        gx_conv_add_bias(lowering, gx_expr_load(algebra, sums, result->index), 2, result);
    if (gx_lower_source(lowering, 3))
        sum = gx_add(algebra, sum, gx_lower_operand(lowering, 3, result));
    result->body = gx_activate(algebra, &activation, sum);
    return GX_OK;
}

/* ---- ConvTranspose ----
 *
 * Write a position in the padded output as cell * stride + phase. The taps that reach it depend
 * only on the phase, and the inputs only on the cell. So it is a convolution without a stride,
 * with a set of output channels for each phase, and no work is spent on inserted zeros.
 *
 * Where some phases have fewer taps, a weight of 0 in their place would turn an infinity that is
 * out of reach into NaN. The input is then masked too, which makes each phase a matmul of its own.
 * With few output channels those would be too narrow, so it is one GEMM and col2im instead. */

enum {
    LEAST_PHASED_CHANNELS = 32
};

typedef struct phased_conv {
    gx_conv conv;
    const gx_dim *strides[GX_MAX_RANK];
    const gx_dim *first_cell[GX_MAX_RANK];
    const gx_dim *lags[GX_MAX_RANK];       /* how many inputs may reach a cell */
    const gx_dim *shape[GX_MAX_PRIM_RANK]; /* of the sums */
} phased_conv;

enum {
    PHASED_BATCH,
    PHASED_GROUP,
    PHASED_PHASE,
    PHASED_CHANNEL,
    PHASED_CELLS
};

static gx_status read_transposed(const gx_inference *inference, gx_conv *out) {
    const gx_fact *image = inference->inputs[0];
    const gx_fact *kernel = inference->inputs[1];
    GX_TRY(read_groups(inference, 1, out, &out->inputs));
    out->outputs = kernel->shape[1];
    GX_TRY(check_channels(inference, out));
    return gx_rule_window_transposed(inference, image->rank - 2, image->shape + 2,
                                     kernel->shape + 2, &out->window);
}

static gx_status infer_conv_transpose(const gx_inference *inference) {
    gx_conv conv;
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, GX_TYPES_FLOAT));
    GX_TRY(read_transposed(inference, &conv));
    return set_output(inference, &conv, inference->inputs[0]->type, 2, conv.window.image);
}

static void lay_out_phases(gx_lowering *lowering, phased_conv *phased) {
    gx_algebra *algebra = lowering->algebra;
    const gx_window *window = &phased->conv.window;
    for (size_t axis = 0; axis < window->rank; axis++) {
        const gx_dim *stride = gx_dim_constant(algebra, window->stride[axis]);
        const gx_dim *end = gx_dim_add(algebra, window->before[axis], window->image[axis]);
        const gx_dim *span = gx_window_span(algebra, window, axis);
        phased->strides[axis] = stride;
        phased->first_cell[axis] = gx_dim_div(algebra, window->before[axis], stride);
        phased->lags[axis] = window->stride[axis] == 1 ? window->kernel[axis]
                                                       : gx_dim_ceil_div(algebra, span, stride);
        phased->shape[PHASED_CELLS + axis] =
            gx_dim_sub(algebra, gx_dim_ceil_div(algebra, end, stride), phased->first_cell[axis]);
    }
    phased->shape[PHASED_BATCH] = lowering->inputs[0]->shape[0];
    phased->shape[PHASED_GROUP] = phased->conv.groups;
    phased->shape[PHASED_PHASE] = gx_dim_product(algebra, phased->strides, window->rank);
    phased->shape[PHASED_CHANNEL] = phased->conv.outputs;
}

static bool phases_have_all_taps(const gx_window *window) {
    for (size_t axis = 0; axis < window->rank; axis++) {
        int64_t stride = window->stride[axis];
        if (stride > 1 &&
            (window->dilation[axis] > 1 || window->kernel[axis]->constant % stride != 0))
            return false;
    }
    return true;
}

/* One of the inputs that may reach an output, and the tap by which it would. */
typedef struct sender {
    const gx_dim *pixel[GX_MAX_RANK];
    const gx_dim *tap[GX_MAX_RANK];
    const gx_expr *has_tap;
    const gx_expr *reaches;
} sender;

/* Fills in the spatial coordinates, which follow two others, for an element of the sums. */
static sender find_sender(gx_algebra *algebra, const phased_conv *phased, const gx_prim *sums,
                          const gx_dim *const *lags) {
    const gx_window *window = &phased->conv.window;
    const gx_dim *phase[GX_MAX_RANK];
    gx_dim_unflatten(algebra, sums->index[PHASED_PHASE], phased->strides, window->rank, phase);
    const gx_expr *has_pixel = gx_expr_integer(algebra, GX_BOOL, 1);
    sender from = {.has_tap = has_pixel};
    for (size_t axis = 0; axis < window->rank; axis++) {
        int64_t step = window->stride[axis] == 1 ? window->dilation[axis] : 1;
        const gx_dim *lag = gx_dim_affine(algebra, lags[axis], step, 0);
        const gx_dim *cell =
            gx_dim_add(algebra, sums->index[PHASED_CELLS + axis], phased->first_cell[axis]);
        from.pixel[2 + axis] = gx_dim_sub(algebra, cell, lag);
        has_pixel =
            gx_and(algebra, has_pixel,
                   gx_expr_index_within(algebra, from.pixel[2 + axis], window->places[axis]));
        const gx_dim *distance = channel_of(algebra, lag, phased->strides[axis], phase[axis]);
        from.has_tap = gx_and(algebra, from.has_tap,
                              gx_window_divide(algebra, distance, window->dilation[axis],
                                               window->kernel[axis], &from.tap[2 + axis]));
    }
    from.reaches = gx_and(algebra, has_pixel, from.has_tap);
    return from;
}

static gx_prim *sum_by_phases(gx_lowering *lowering, const phased_conv *phased, gx_dtype type) {
    gx_algebra *algebra = lowering->algebra;
    const gx_conv *conv = &phased->conv;
    gx_prim *sums =
        gx_product_begin(lowering, type, PHASED_CELLS + conv->window.rank, phased->shape);
    const gx_dim *lags[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < conv->window.rank; axis++)
        lags[axis] = gx_product_depth(lowering, sums, phased->lags[axis]);
    sender from = find_sender(algebra, phased, sums, lags);
    from.pixel[0] = sums->index[PHASED_BATCH];
    from.pixel[1] = channel_of(algebra, sums->index[PHASED_GROUP], conv->inputs,
                               gx_product_depth(lowering, sums, conv->inputs));
    from.tap[0] = from.pixel[1];
    from.tap[1] = sums->index[PHASED_CHANNEL];
    end_grouped(lowering, conv, sums,
                load_or_zero(algebra, from.reaches, lowering->sources[0], from.pixel),
                load_or_zero(algebra, from.has_tap, lowering->sources[1], from.tap),
                lowering->sources[1]->type);
    return sums;
}

/* The weights as [taps, output channels, input channels]. */
static gx_prim *weights_by_tap(gx_lowering *lowering, const gx_conv *conv) {
    gx_algebra *algebra = lowering->algebra;
    const gx_window *window = &conv->window;
    const gx_dim *shape[] = {gx_dim_product(algebra, window->kernel, window->rank), conv->outputs,
                             conv->inputs};
    gx_prim *turned = gx_lower_map(lowering, lowering->sources[1]->type, GX_COUNT(shape), shape);
    const gx_dim *at[GX_MAX_RANK] = {turned->index[2], turned->index[1]};
    gx_dim_unflatten(algebra, turned->index[0], window->kernel, window->rank, at + 2);
    turned->body = gx_expr_load(algebra, lowering->sources[1], at);
    return turned;
}

/* What each input sends by each tap, as [batch, taps, output channels, spatial...]. Col2im should
 * not run along a few channels, so unless there is just one, the pixels are the columns. */
static gx_prim *multiply_taps(gx_lowering *lowering, const gx_conv *conv, gx_dtype type) {
    gx_algebra *algebra = lowering->algebra;
    const gx_window *window = &conv->window;
    gx_prim *image = lowering->sources[0];
    gx_prim *weights = weights_by_tap(lowering, conv);
    bool is_turned = !gx_dim_equal_to(algebra, conv->outputs, 1);
    weights->is_repacked = is_turned; /* fusion packs only a right operand */
    const gx_dim *shape[GX_MAX_PRIM_RANK] = {image->shape[0], weights->shape[0], conv->outputs};
    for (size_t axis = 0; axis < window->rank; axis++)
        shape[3 + axis] = window->places[axis];
    gx_prim *product = gx_product_begin(lowering, type, 3 + window->rank, shape);
    const gx_dim *channel = gx_product_depth(lowering, product, conv->inputs);
    const gx_dim *pixel[GX_MAX_RANK] = {product->index[0], channel};
    for (size_t axis = 0; axis < window->rank; axis++)
        pixel[2 + axis] = product->index[3 + axis];
    const gx_dim *tap[] = {product->index[1], product->index[2], channel};
    const gx_expr *input = gx_expr_load(algebra, image, pixel);
    const gx_expr *weight = gx_expr_load(algebra, weights, tap);
    gx_product_end(lowering, product, is_turned ? weight : input, is_turned ? input : weight,
                   image->type);
    return product;
}

static gx_prim *sum_by_col2im(gx_lowering *lowering, const phased_conv *phased, gx_dtype type) {
    gx_algebra *algebra = lowering->algebra;
    const gx_window *window = &phased->conv.window;
    gx_prim *sent = multiply_taps(lowering, &phased->conv, type);
    gx_prim *sums = gx_lower_map(lowering, type, PHASED_CELLS + window->rank, phased->shape);
    const gx_dim *lags[GX_MAX_RANK];
    gx_axis senders = gx_axis_new(algebra, gx_dim_product(algebra, phased->lags, window->rank));
    gx_dim_unflatten(algebra, senders.index, phased->lags, window->rank, lags);
    sender from = find_sender(algebra, phased, sums, lags);
    const gx_dim *at[GX_MAX_PRIM_RANK] = {
        sums->index[PHASED_BATCH],
        gx_dim_flatten(algebra, from.tap + 2, window->kernel, window->rank),
        sums->index[PHASED_CHANNEL]};
    for (size_t axis = 0; axis < window->rank; axis++)
        at[3 + axis] = from.pixel[2 + axis];
    sums->body = gx_expr_reduce(algebra, GX_EXPR_ADD, senders,
                                load_or_zero(algebra, from.reaches, sent, at));
    return sums;
}

static gx_status lower_conv_transpose(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    phased_conv phased;
    GX_TRY(read_transposed(&inference, &phased.conv));
    const gx_window *window = &phased.conv.window;
    lay_out_phases(lowering, &phased);
    bool is_narrow = !phases_have_all_taps(window) && gx_dim_is(phased.conv.groups, 1) &&
                     gx_dim_at_most(algebra, phased.conv.outputs, LEAST_PHASED_CHANNELS - 1);
    gx_dtype type = gx_computing_type(lowering->outputs[0].type);
    gx_prim *sums = (is_narrow ? sum_by_col2im : sum_by_phases)(lowering, &phased, type);
    sums->is_interleaved = !gx_dim_is(phased.shape[PHASED_PHASE], 1);

    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_dim *at[GX_MAX_PRIM_RANK] = {result->index[0]};
    const gx_dim *phase[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < window->rank; axis++) {
        const gx_dim *padded = gx_dim_add(algebra, result->index[2 + axis], window->before[axis]);
        const gx_dim *cell = gx_dim_div(algebra, padded, phased.strides[axis]);
        at[PHASED_CELLS + axis] = gx_dim_sub(algebra, cell, phased.first_cell[axis]);
        phase[axis] = gx_dim_mod(algebra, padded, phased.strides[axis]);
    }
    at[PHASED_GROUP] = gx_dim_div(algebra, result->index[1], phased.conv.outputs);
    at[PHASED_PHASE] = gx_dim_flatten(algebra, phase, phased.strides, window->rank);
    at[PHASED_CHANNEL] = gx_dim_mod(algebra, result->index[1], phased.conv.outputs);
    result->body = gx_conv_add_bias(lowering, gx_expr_load(algebra, sums, at), 2, result);
    return GX_OK;
}

static const gx_op standard_ops[] = {
    {"Conv", 1, {2, 3}, 0, infer_conv, lower_conv},
    {"ConvTranspose", 1, {2, 3}, 0, infer_conv_transpose, lower_conv_transpose},
};

static const gx_op microsoft_ops[] = {
    {"FusedConv", 1, {2, 4}, 0, infer_conv, lower_conv},
};

const gx_op_family gx_ops_conv = {"", standard_ops, GX_COUNT(standard_ops)};
const gx_op_family gx_ops_fused_conv = {"com.microsoft", microsoft_ops, GX_COUNT(microsoft_ops)};
