/* Pack and Unpack, which move small codes into and out of a stream of bits, and DequantizePacked.
 */
#include "base/gguf_blocks.h"
#include "ir/ops/families.h"
#include "ir/ops/lower.h"

/* Each `group_size` codes are the digits of one number, which takes `group_bits` of the stream. */
typedef struct packing {
    size_t axis;
    int64_t radix;
    int64_t group_size;
    int64_t group_bits;
} packing;

static gx_status read_packing(const gx_inference *inference, packing *out) {
    const gx_node *node = inference->node;
    *out = (packing){0, gx_node_int(node, "radix", 0), gx_node_int(node, "group_size", 0)};
    if (gx_node_has_attribute(node, "bits")) {
        int64_t bits = gx_node_int(node, "bits", 0);
        if (bits < 1 || bits > 8 || out->radix != 0 || out->group_size != 0)
            return gx_rule_refuse(inference,
                                  "bits must be from 1 to 8, and excludes radix and group_size");
        *out = (packing){0, INT64_C(1) << bits, 1};
    }
    if (out->radix < 2 || out->radix > 256 || out->group_size < 1)
        return gx_rule_refuse(inference,
                              "it needs bits, or a radix from 2 to 256 and a positive group_size");
    int64_t numbers = 1;
    for (int64_t digit = 0; digit < out->group_size; digit++)
        if (!gx_checked_mul(numbers, out->radix, &numbers))
            return gx_rule_refuse(inference, "radix to the power of group_size overflows 64 bits");
    while ((numbers - 1) >> out->group_bits)
        out->group_bits++;
    return gx_rule_axis(inference, gx_node_int(node, "axis", -1), inference->inputs[0]->rank,
                        &out->axis);
}

static const gx_dim *group_count(gx_algebra *algebra, const packing *form, const gx_dim *codes) {
    return gx_dim_ceil_div(algebra, codes, gx_dim_constant(algebra, form->group_size));
}

static gx_status count_words(const gx_inference *inference, const packing *form, gx_dtype type,
                             const gx_dim *codes, const gx_dim **out) {
    gx_algebra *algebra = inference->algebra;
    if (type != GX_U8 && type != GX_U32)
        return gx_rule_refuse(inference, "its words are %s, but must be uint8 or uint32",
                              gx_dtype_name(type));
    *out = gx_dim_ceil_div(
        algebra, gx_dim_affine(algebra, group_count(algebra, form, codes), form->group_bits, 0),
        gx_dim_constant(algebra, (int64_t)gx_dtype_bits(type)));
    return GX_OK;
}

static gx_status infer_pack(const gx_inference *inference) {
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    gx_dtype type = GX_NONE;
    packing form;
    GX_TRY(read_packing(inference, &form));
    GX_TRY(gx_rule_type_is(inference, 0, GX_U8));
    GX_TRY(gx_rule_type_attribute(inference, "output_type", GX_U8, &type));
    GX_TRY(count_words(inference, &form, type, shape.dims[form.axis], &shape.dims[form.axis]));
    return gx_rule_output(inference, 0, type, shape.rank, shape.dims);
}

static gx_status infer_unpack(const gx_inference *inference) {
    const gx_fact *input = inference->inputs[0];
    gx_shape shape = gx_shape_of(input);
    const gx_dim *words = NULL;
    packing form;
    GX_TRY(read_packing(inference, &form));
    GX_TRY(gx_rule_size(inference, 1, &shape.dims[form.axis]));
    GX_TRY(count_words(inference, &form, input->type, shape.dims[form.axis], &words));
    GX_TRY(gx_rule_size_is(inference, "the number of words", input->shape[form.axis], words));
    return gx_rule_output(inference, 0, GX_U8, shape.rank, shape.dims);
}

static gx_dtype group_type(const packing *form) {
    return form->group_bits > 32 ? GX_U64 : GX_U32;
}

/* A map with an element for each group of `codes`. */
static gx_prim *begin_groups(gx_lowering *lowering, const packing *form, const gx_fact *codes) {
    gx_shape shape = gx_shape_of(codes);
    shape.dims[form->axis] = group_count(lowering->algebra, form, shape.dims[form->axis]);
    return gx_lower_map(lowering, group_type(form), shape.rank, shape.dims);
}

/* `source` at `index` along the packed axis, in the type of a group; 0 past its end. */
static const gx_expr *load_padded(gx_lowering *lowering, const packing *form, gx_prim *source,
                                  const gx_prim *map, const gx_dim *index) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *value =
        gx_expr_cast(algebra, group_type(form),
                     gx_lower_load_along(lowering, source, map->index, form->axis, index));
    return gx_expr_branch(algebra, gx_expr_index_less(algebra, index, source->shape[form->axis]),
                          value, gx_like(algebra, value, 0));
}

static const gx_expr *shifted(gx_algebra *algebra, gx_expr_op op, const gx_expr *value,
                              const gx_dim *count) {
    count = gx_dim_max(algebra, count, gx_dim_constant(algebra, 0));
    return gx_expr_binary(algebra, op, value, gx_expr_index(algebra, value->type, count));
}

/* The element of `map` is a field of `width` bits in the stream of `source`'s `source_width`s. */
static const gx_expr *regroup(gx_lowering *lowering, const packing *form, gx_prim *source,
                              int64_t source_width, const gx_prim *map, int64_t width) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *start = gx_dim_affine(algebra, map->index[form->axis], width, 0);
    gx_axis part =
        gx_axis_new(algebra, gx_dim_constant(algebra, gx_ceil_div(width - 1, source_width) + 1));
    const gx_dim *index = gx_dim_add(
        algebra, gx_dim_div(algebra, start, gx_dim_constant(algebra, source_width)), part.index);
    const gx_dim *lead = gx_dim_sub(algebra, gx_dim_affine(algebra, index, source_width, 0), start);
    const gx_expr *bits = load_padded(lowering, form, source, map, index);
    bits = shifted(algebra, GX_EXPR_SHIFT_RIGHT, bits, gx_dim_affine(algebra, lead, -1, 0));
    bits = shifted(algebra, GX_EXPR_SHIFT_LEFT, bits, lead);
    const gx_expr *mask =
        gx_expr_integer(algebra, bits->type, (int64_t)((UINT64_C(1) << width) - 1));
    return gx_and(algebra, gx_expr_reduce(algebra, GX_EXPR_ADD, part, bits), mask);
}

static const gx_expr *place_value(gx_algebra *algebra, const packing *form, const gx_dim *digit) {
    return gx_expr_binary(algebra, GX_EXPR_POW,
                          gx_expr_integer(algebra, group_type(form), form->radix),
                          gx_expr_index(algebra, group_type(form), digit));
}

static gx_status lower_pack(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    packing form;
    GX_TRY(read_packing(&inference, &form));
    gx_prim *groups = begin_groups(lowering, &form, lowering->inputs[0]);
    gx_axis digit = gx_axis_new(algebra, gx_dim_constant(algebra, form.group_size));
    const gx_dim *first = gx_dim_affine(algebra, groups->index[form.axis], form.group_size, 0);
    const gx_expr *code = load_padded(lowering, &form, lowering->sources[0], groups,
                                      gx_dim_add(algebra, first, digit.index));
    groups->body = gx_expr_reduce(algebra, GX_EXPR_ADD, digit,
                                  gx_mul(algebra, code, place_value(algebra, &form, digit.index)));

    gx_prim *result = gx_lower_result(lowering, 0);
    result->body = gx_expr_cast(algebra, result->type,
                                regroup(lowering, &form, groups, form.group_bits, result,
                                        (int64_t)gx_dtype_bits(result->type)));
    return GX_OK;
}

static gx_status lower_unpack(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    packing form;
    GX_TRY(read_packing(&inference, &form));
    gx_prim *words = lowering->sources[0];
    gx_prim *groups = begin_groups(lowering, &form, &lowering->outputs[0]);
    groups->body = regroup(lowering, &form, words, (int64_t)gx_dtype_bits(words->type), groups,
                           form.group_bits);

    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_dim *size = gx_dim_constant(algebra, form.group_size);
    const gx_dim *own = result->index[form.axis];
    const gx_expr *group = gx_lower_load_along(lowering, groups, result->index, form.axis,
                                               gx_dim_div(algebra, own, size));
    const gx_expr *digits =
        gx_div(algebra, group, place_value(algebra, &form, gx_dim_mod(algebra, own, size)));
    result->body = gx_expr_cast(algebra, GX_U8,
                                gx_expr_binary(algebra, GX_EXPR_REM, digits,
                                               gx_expr_integer(algebra, group->type, form.radix)));
    return GX_OK;
}

static gx_status infer_dequantize_packed(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    const char *name = gx_node_string(inference->node, "format", "");
    const gx_gguf_format *format = gx_gguf_format_named(name);
    if (!format)
        return gx_fail(inference->error, GX_UNSUPPORTED, "the format '%.80s' is not supported",
                       name);
    gx_dtype type = GX_NONE;
    gx_sizes sizes;
    gx_shape shape = {0};
    GX_TRY(gx_rule_type_is(inference, 0, GX_U8));
    GX_TRY(gx_rule_rank(inference, 0, 1, 1));
    GX_TRY(gx_rule_type_attribute(inference, "output_dtype", GX_F32, &type));
    if (!gx_dtype_is_float(type) || gx_dtype_bits(type) < 16)
        return gx_rule_refuse(inference, "output_dtype cannot be %s", gx_dtype_name(type));
    GX_TRY(gx_rule_sizes(inference, GX_NO_INPUT, "shape", &sizes));
    GX_TRY(gx_rule_append(inference, &shape, sizes.count, sizes.items));
    if (shape.rank == 0 || !gx_dim_multiple_of(algebra, shape.dims[shape.rank - 1], format->values))
        return gx_rule_refuse(inference, "shape must end in a multiple of %d", format->values);
    const gx_dim *blocks = gx_dim_div(algebra, gx_dim_product(algebra, shape.dims, shape.rank),
                                      gx_dim_constant(algebra, format->values));
    GX_TRY(gx_rule_size_is(inference, "the number of bytes", inference->inputs[0]->shape[0],
                           gx_dim_affine(algebra, blocks, format->bytes, 0)));
    return gx_rule_output(inference, 0, type, shape.rank, shape.dims);
}

static const gx_op ops[] = {
    {"Pack", 29, {1, 1}, 0, infer_pack, lower_pack},
    {"Unpack", 29, {2, 2}, GX_INPUT(1), infer_unpack, lower_unpack},
    {"DequantizePacked", 29, {1, 1}, 0, infer_dequantize_packed, NULL},
};

const gx_op_family gx_ops_packing = {"", ops, GX_COUNT(ops)};
