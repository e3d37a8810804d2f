/* Weights stored as small codes with a scale for each block: GatherBlockQuantized, MatMulNBits. */
#include "ir/ops/families.h"
#include "ir/ops/product.h"

#include <inttypes.h>

enum {
    SCALES = 2,
    ZERO_POINTS,
    GROUP_INDICES,
    BIAS
};

typedef struct block_format {
    int64_t bits;
    int64_t per_element; /* codes in an element of the stored tensor */
    const gx_dim *block_size;
} block_format;

static gx_status read_format(const gx_inference *inference, gx_dtype stored, int64_t default_block,
                             block_format *out) {
    int64_t bits = gx_node_int(inference->node, "bits", 4);
    int64_t block = gx_node_int(inference->node, "block_size", default_block);
    *out = (block_format){4, 1};
    if (stored == GX_U8 ? bits != 2 && bits != 4 && bits != 8 : bits != 4)
        return gx_rule_refuse(inference, "bits is %" PRId64 ", but must be %s for %s data", bits,
                              stored == GX_U8 ? "2, 4 or 8" : "4", gx_dtype_name(stored));
    if (block < 16 || block > INT32_MAX || (block & (block - 1)) != 0)
        return gx_rule_refuse(
            inference, "block_size is %" PRId64 ", but must be a power of two from 16", block);
    *out = (block_format){bits, stored == GX_U8 ? 8 / bits : 1,
                          gx_dim_constant(inference->algebra, block)};
    return GX_OK;
}

/* How many stored elements hold a row of `count` codes. */
static const gx_dim *packed_length(gx_algebra *algebra, const block_format *format,
                                   const gx_dim *count) {
    return gx_dim_ceil_div(algebra, count, gx_dim_constant(algebra, format->per_element));
}

/* A code as an int32. The last coordinate counts codes, the first in a byte's lowest bits. */
static const gx_expr *load_code(gx_lowering *lowering, const block_format *format, gx_prim *codes,
                                const gx_dim *const *at) {
    gx_algebra *algebra = lowering->algebra;
    size_t last = codes->rank - 1;
    const gx_dim *per_element = gx_dim_constant(algebra, format->per_element);
    const gx_expr *element = gx_expr_cast(
        algebra, GX_I32,
        gx_lower_load_along(lowering, codes, at, last, gx_dim_div(algebra, at[last], per_element)));
    if (format->per_element == 1)
        return element;
    const gx_dim *shift =
        gx_dim_affine(algebra, gx_dim_mod(algebra, at[last], per_element), format->bits, 0);
    const gx_expr *shifted = gx_expr_binary(algebra, GX_EXPR_SHIFT_RIGHT, element,
                                            gx_expr_index(algebra, GX_I32, shift));
    return gx_and(algebra, shifted, gx_expr_integer(algebra, GX_I32, (1 << format->bits) - 1));
}

typedef struct block_table {
    block_format format;
    gx_prim *codes;
    gx_prim *scales;
    gx_prim *zero_points; /* may be NULL; packed like the codes, or floats */
} block_table;

static const gx_expr *dequantize(gx_lowering *lowering, const block_table *table,
                                 const gx_dim *const *code_at, const gx_dim *const *block_at) {
    gx_algebra *algebra = lowering->algebra;
    const block_format *format = &table->format;
    const gx_expr *code = load_code(lowering, format, table->codes, code_at);
    const gx_expr *scale = gx_expr_load(algebra, table->scales, block_at);
    const gx_expr *zero =
        gx_expr_integer(algebra, GX_I32, table->codes->type == GX_U8 ? 1 << (format->bits - 1) : 0);
    if (table->zero_points)
        zero = gx_dtype_is_float(table->zero_points->type)
                   ? gx_expr_load(algebra, table->zero_points, block_at)
                   : load_code(lowering, format, table->zero_points, block_at);
    const gx_expr *level = gx_sub(algebra, gx_expr_cast(algebra, zero->type, code), zero);
    return gx_mul(algebra, gx_expr_cast(algebra, scale->type, level), scale);
}

/* ---- GatherBlockQuantized ---- */

typedef struct gather_form {
    block_format format;
    gx_shape table; /* counted in codes */
    size_t gather_axis;
    size_t quantize_axis;
} gather_form;

static gx_status read_gather(const gx_inference *inference, gather_form *out) {
    const gx_node *node = inference->node;
    const gx_fact *data = inference->inputs[0];
    *out = (gather_form){.table = gx_shape_of(data)};
    if (data->type != GX_U8 && data->type != GX_U4 && data->type != GX_I4)
        return gx_rule_refuse(inference, "the data is %s, but must be uint8, uint4 or int4",
                              gx_dtype_name(data->type));
    GX_TRY(read_format(inference, data->type, 128, &out->format));
    GX_TRY(gx_rule_axis(inference, gx_node_int(node, "gather_axis", 0), data->rank,
                        &out->gather_axis));
    GX_TRY(gx_rule_axis(inference, gx_node_int(node, "quantize_axis", 1), data->rank,
                        &out->quantize_axis));
    const gx_dim **last = &out->table.dims[data->rank - 1];
    *last = gx_dim_affine(inference->algebra, *last, out->format.per_element, 0);
    return GX_OK;
}

static gx_status check_blocks(const gx_inference *inference, const gather_form *form) {
    gx_algebra *algebra = inference->algebra;
    gx_shape blocks = form->table;
    blocks.dims[form->quantize_axis] =
        gx_dim_ceil_div(algebra, blocks.dims[form->quantize_axis], form->format.block_size);
    GX_TRY(gx_rule_type(inference, SCALES, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_shape_is(inference, SCALES, blocks.rank, blocks.dims));
    blocks.dims[blocks.rank - 1] =
        packed_length(algebra, &form->format, blocks.dims[blocks.rank - 1]);
    GX_TRY(gx_rule_type_is(inference, ZERO_POINTS, inference->inputs[0]->type));
    return gx_rule_shape_is(inference, ZERO_POINTS, blocks.rank, blocks.dims);
}

static gx_status infer_gather(const gx_inference *inference) {
    const gx_fact *indices = inference->inputs[1];
    gather_form form;
    GX_TRY(read_gather(inference, &form));
    GX_TRY(check_blocks(inference, &form));
    GX_TRY(gx_rule_type(inference, 1, GX_TYPES_SIGNED));
    size_t after = form.gather_axis + 1;
    gx_shape shape = form.table;
    shape.rank = form.gather_axis;
    GX_TRY(gx_rule_append(inference, &shape, indices->rank, indices->shape));
    GX_TRY(gx_rule_append(inference, &shape, form.table.rank - after, form.table.dims + after));
    return gx_rule_output(inference, 0, inference->inputs[SCALES]->type, shape.rank, shape.dims);
}

/* Neighbouring outputs have one index, and so one check; those in a block also have one scale
 * and one zero point. Their codes lie side by side. */
static gx_status lower_gather(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    gather_form form;
    GX_TRY(read_gather(&inference, &form));
    if (form.gather_axis != 0)
        return gx_lower_decline(lowering,
                                "gather_axis is %zu, and the kernel gathers only rows, "
                                "along axis 0",
                                form.gather_axis);

    gx_prim *indices = lowering->sources[1];
    gx_prim *result = gx_lower_result(lowering, 0);
    gx_data_index row = gx_lower_data_index(lowering, gx_expr_load(algebra, indices, result->index),
                                            form.table.dims[0], true);
    const gx_dim *code_at[GX_MAX_RANK] = {0};
    const gx_dim *block_at[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < form.table.rank; axis++) {
        code_at[axis] = axis == 0 ? row.index : result->index[indices->rank + axis - 1];
        block_at[axis] = axis == form.quantize_axis
                             ? gx_dim_div(algebra, code_at[axis], form.format.block_size)
                             : code_at[axis];
    }
    block_table table = {form.format, lowering->sources[0], lowering->sources[SCALES],
                         gx_lower_source(lowering, ZERO_POINTS)};
    result->body =
        gx_lower_checked(lowering, &row, dequantize(lowering, &table, code_at, block_at));
    return GX_OK;
}

/* ---- MatMulNBits ---- */

enum {
    INT8_ACCURACY = 4
};

typedef struct matmul_form {
    block_format format;
    const gx_dim *depth;
    const gx_dim *columns;
    const gx_dim *blocks;                     /* in each column */
    const gx_dim *row_lengths[GROUP_INDICES]; /* of each table, as [columns, length] */
} matmul_form;

static gx_status read_matmul(const gx_inference *inference, matmul_form *out) {
    gx_algebra *algebra = inference->algebra;
    int64_t depth = gx_node_int(inference->node, "K", -1);
    int64_t columns = gx_node_int(inference->node, "N", -1);
    *out = (matmul_form){.depth = gx_dim_constant(algebra, depth),
                         .columns = gx_dim_constant(algebra, columns)};
    if (depth < 0 || columns < 0 || depth > INT32_MAX || columns > INT32_MAX)
        return gx_rule_refuse(inference, "K and N must be given, and from 0 to %d", INT32_MAX);
    if (gx_node_int(inference->node, "weight_prepacked", 0) != 0)
        return gx_fail(inference->error, GX_UNSUPPORTED,
                       "weight_prepacked is set: the weights are in another runtime's own layout");
    GX_TRY(read_format(inference, GX_U8, 0, &out->format));
    const gx_fact *zero_points = gx_rule_input(inference, ZERO_POINTS);
    out->blocks = gx_dim_ceil_div(algebra, out->depth, out->format.block_size);
    out->row_lengths[1] = packed_length(algebra, &out->format,
                                        gx_dim_mul(algebra, out->blocks, out->format.block_size));
    out->row_lengths[SCALES] = out->blocks;
    out->row_lengths[ZERO_POINTS] = zero_points && zero_points->type == GX_U8
                                        ? packed_length(algebra, &out->format, out->blocks)
                                        : out->blocks;
    return GX_OK;
}

static gx_status check_tables(const gx_inference *inference, const matmul_form *form) {
    static const char *const names[] = {NULL, "the number of bytes of weights",
                                        "the number of scales", "the size of the zero points"};
    gx_algebra *algebra = inference->algebra;
    gx_dtype type = inference->inputs[0]->type;
    const gx_fact *zero_points = gx_rule_input(inference, ZERO_POINTS);
    GX_TRY(gx_rule_type_is(inference, 1, GX_U8));
    GX_TRY(gx_rule_type_is(inference, SCALES, type));
    if (zero_points && zero_points->type != GX_U8)
        GX_TRY(gx_rule_type_is(inference, ZERO_POINTS, type));
    for (size_t input = 1; input <= ZERO_POINTS && gx_rule_input(inference, input); input++)
        GX_TRY(gx_rule_size_is(inference, names[input],
                               gx_fact_count(algebra, inference->inputs[input]),
                               gx_dim_mul(algebra, form->columns, form->row_lengths[input])));
    GX_TRY(gx_rule_type(inference, GROUP_INDICES, GX_TYPES_SIGNED));
    GX_TRY(gx_rule_shape_is(inference, GROUP_INDICES, 1, &form->depth));
    GX_TRY(gx_rule_type_is(inference, BIAS, type));
    return gx_rule_shape_is(inference, BIAS, 1, &form->columns);
}

static gx_status infer_matmul(const gx_inference *inference) {
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    matmul_form form;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, 1, GX_MAX_RANK));
    GX_TRY(read_matmul(inference, &form));
    GX_TRY(check_tables(inference, &form));
    GX_TRY(
        gx_rule_size_is(inference, "the last axis of A", shape.dims[shape.rank - 1], form.depth));
    shape.dims[shape.rank - 1] = form.columns;
    return gx_rule_output(inference, 0, inference->inputs[0]->type, shape.rank, shape.dims);
}

static gx_prim *table_rows(gx_lowering *lowering, const matmul_form *form, size_t input) {
    const gx_dim *shape[] = {form->columns, form->row_lengths[input]};
    return gx_lower_reshape(lowering, gx_lower_source(lowering, input), 2, shape);
}

static const gx_expr *load_weight(gx_lowering *lowering, const matmul_form *form,
                                  const block_table *table, const gx_dim *const *at) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *groups = gx_lower_source(lowering, GROUP_INDICES);
    const gx_dim *block_at[] = {at[0], gx_dim_div(algebra, at[1], form->format.block_size)};
    if (!groups)
        return dequantize(lowering, table, at, block_at);
    gx_data_index group =
        gx_lower_data_index(lowering, gx_expr_load(algebra, groups, &at[1]), form->blocks, false);
    block_at[1] = group.index;
    return gx_lower_checked(lowering, &group, dequantize(lowering, table, at, block_at));
}

static gx_status lower_matmul(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    matmul_form form;
    GX_TRY(read_matmul(&inference, &form));
    block_table table = {form.format, table_rows(lowering, &form, 1)};
    table.scales = table_rows(lowering, &form, SCALES);
    if (gx_lower_source(lowering, ZERO_POINTS))
        table.zero_points = table_rows(lowering, &form, ZERO_POINTS);

    const gx_fact *output = &lowering->outputs[0];
    size_t last = output->rank - 1;
    gx_prim *product =
        gx_product_begin(lowering, gx_computing_type(output->type), output->rank, output->shape);
    const gx_dim *at[] = {product->index[last], gx_product_depth(lowering, product, form.depth)};
    gx_product_end(lowering, product,
                   gx_lower_load_along(lowering, lowering->sources[0], product->index, last, at[1]),
                   load_weight(lowering, &form, &table, at), output->type);
    product->matmul->may_round_left =
        gx_node_int(lowering->node, "accuracy_level", 0) == INT8_ACCURACY;

    gx_prim *result = gx_lower_result(lowering, 0);
    result->body = gx_expr_load(algebra, product, result->index);
    if (gx_lower_source(lowering, BIAS))
        result->body = gx_add(algebra, result->body, gx_lower_operand(lowering, BIAS, result));
    return GX_OK;
}

static const gx_op ops[] = {
    {"GatherBlockQuantized", 1, {3, 4}, 0, infer_gather, lower_gather},
    {"MatMulNBits", 1, {3, 6}, 0, infer_matmul, lower_matmul},
};

const gx_op_family gx_ops_block_quantized = {"com.microsoft", ops, GX_COUNT(ops)};
