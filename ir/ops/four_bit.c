/* Matmuls on the 4-bit weights of other libraries: bitsandbytes' NF4 and FP4, and ggml's Q4_K. */
#include "base/codebooks.h"
#include "base/q4_k.h"
#include "ir/ops/families.h"
#include "ir/ops/product.h"

#include <inttypes.h>
#include <math.h>

static gx_status output_with_columns(const gx_inference *inference, const gx_dim *columns) {
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    shape.dims[shape.rank - 1] = columns;
    return gx_rule_output(inference, 0, inference->inputs[0]->type, shape.rank, shape.dims);
}

static gx_status check_operands(const gx_inference *inference) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, 1, GX_MAX_RANK));
    return gx_rule_type_is(inference, 1, GX_U8);
}

/* A product of input 0 and weights that the caller defines at `column` and `step`. */
typedef struct weighted_sum {
    gx_prim *product;
    const gx_dim *column;
    const gx_dim *step;
} weighted_sum;

static weighted_sum begin_sum(gx_lowering *lowering, int64_t depth) {
    const gx_fact *output = &lowering->outputs[0];
    gx_prim *product =
        gx_product_begin(lowering, gx_computing_type(output->type), output->rank, output->shape);
    const gx_dim *extent = gx_dim_constant(lowering->algebra, depth);
    return (weighted_sum){product, product->index[output->rank - 1],
                          gx_product_depth(lowering, product, extent)};
}

static gx_status end_sum(gx_lowering *lowering, const weighted_sum *sum, const gx_expr *weight) {
    gx_prim *product = sum->product;
    const gx_expr *left = gx_lower_load_along(lowering, lowering->sources[0], product->index,
                                              product->rank - 1, sum->step);
    gx_product_end(lowering, product, left, weight, lowering->outputs[0].type);
    gx_prim *result = gx_lower_result(lowering, 0);
    result->body = gx_expr_load(lowering->algebra, product, result->index);
    return GX_OK;
}

/* ---- Bits, in int32 ---- */

static const gx_dim *over(gx_algebra *algebra, const gx_dim *index, int64_t divisor) {
    return gx_dim_div(algebra, index, gx_dim_constant(algebra, divisor));
}

static const gx_dim *within(gx_algebra *algebra, const gx_dim *index, int64_t period) {
    return gx_dim_mod(algebra, index, gx_dim_constant(algebra, period));
}

static const gx_expr *with_number(gx_algebra *algebra, gx_expr_op op, const gx_expr *bits,
                                  int64_t number) {
    return gx_expr_binary(algebra, op, bits, gx_expr_integer(algebra, GX_I32, number));
}

static const gx_expr *bits_at(gx_algebra *algebra, const gx_expr *bits, int first, int count) {
    if (first > 0)
        bits = with_number(algebra, GX_EXPR_SHIFT_RIGHT, bits, first);
    return with_number(algebra, GX_EXPR_AND, bits, (1 << count) - 1);
}

static const gx_expr *joined(gx_algebra *algebra, const gx_expr *low, int low_count,
                             const gx_expr *high) {
    return gx_or(algebra, low, with_number(algebra, GX_EXPR_SHIFT_LEFT, high, low_count));
}

/* The low nibble where `half` is even, else the high one. */
static const gx_expr *nibble_of(gx_algebra *algebra, const gx_expr *byte, const gx_dim *half) {
    const gx_dim *shift = gx_dim_affine(algebra, within(algebra, half, 2), 4, 0);
    const gx_expr *shifted =
        gx_expr_binary(algebra, GX_EXPR_SHIFT_RIGHT, gx_expr_cast(algebra, GX_I32, byte),
                       gx_expr_index(algebra, GX_I32, shift));
    return bits_at(algebra, shifted, 0, 4);
}

/* ---- MatMulBnb4 ---- */

enum {
    ABSMAX = 2,
    SMALLEST_BLOCK = 16
};

static gx_status check_book_attributes(const gx_inference *inference) {
    const gx_node *node = inference->node;
    int64_t block = gx_node_int(node, "block_size", 0);
    int64_t book = gx_node_int(node, "quant_type", -1);
    int64_t depth = gx_node_int(node, "K", -1);
    int64_t columns = gx_node_int(node, "N", -1);
    if (depth < 0 || columns < 0 || depth > INT32_MAX || columns > INT32_MAX)
        return gx_rule_refuse(inference, "K and N must be given, and from 0 to %d", INT32_MAX);
    if (block < SMALLEST_BLOCK || block > INT32_MAX || (block & (block - 1)) != 0)
        return gx_rule_refuse(inference,
                              "block_size is %" PRId64 ", but must be a power of two from %d",
                              block, SMALLEST_BLOCK);
    if (book != GX_BOOK_FP4 && book != GX_BOOK_NF4)
        return gx_rule_refuse(inference, "quant_type must be 0 for FP4 or 1 for NF4");
    if (gx_node_int(node, "transB", 1) == 0)
        return gx_fail(inference->error, GX_UNSUPPORTED,
                       "transB is 0, which only the gradients of training use");
    return GX_OK;
}

static gx_status check_count(const gx_inference *inference, size_t input, const char *what,
                             int64_t count) {
    gx_algebra *algebra = inference->algebra;
    return gx_rule_size_is(inference, what, gx_fact_count(algebra, inference->inputs[input]),
                           gx_dim_constant(algebra, count));
}

static gx_status infer_book_matmul(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *left = inference->inputs[0];
    GX_TRY(check_operands(inference));
    GX_TRY(check_book_attributes(inference));
    int64_t depth = gx_node_int(inference->node, "K", 0);
    int64_t columns = gx_node_int(inference->node, "N", 0);
    int64_t block = gx_node_int(inference->node, "block_size", 0);
    if (inference->inputs[ABSMAX]->type != GX_F32)
        GX_TRY(gx_rule_type_is(inference, ABSMAX, left->type));
    GX_TRY(check_count(inference, 1, "the number of bytes of weights",
                       gx_ceil_div(depth * columns, 2)));
    GX_TRY(
        check_count(inference, ABSMAX, "the size of absmax", gx_ceil_div(depth * columns, block)));
    GX_TRY(gx_rule_size_is(inference, "the last axis of A", left->shape[left->rank - 1],
                           gx_dim_constant(algebra, depth)));
    return output_with_columns(inference, gx_dim_constant(algebra, columns));
}

static gx_prim *codebook_table(gx_lowering *lowering, const gx_codebook *book) {
    static const int64_t sizes[] = {GX_CODEBOOK_SIZE};
    const gx_dim *size = gx_dim_constant(lowering->algebra, GX_CODEBOOK_SIZE);
    gx_tensor *values = GX_NEW(gx_algebra_arena(lowering->algebra), gx_tensor);
    *values = (gx_tensor){.type = GX_F32, .rank = 1, .shape = sizes, .data = (void *)book->values};
    gx_prim *table = gx_lower_prim(lowering, GX_PRIM_CONSTANT, GX_F32, 1, &size);
    table->constant = values;
    table->identity = gx_hash_bytes((gx_hash){0}, book->values, sizeof book->values);
    return table;
}

/* Blocks run across the ends of columns, and an even weight is in the high nibble. */
static gx_status lower_book_matmul(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    const gx_node *node = lowering->node;
    int64_t depth = gx_node_int(node, "K", 0);
    gx_prim *book =
        codebook_table(lowering, gx_codebook_of((gx_book)gx_node_int(node, "quant_type", 0)));
    weighted_sum sum = begin_sum(lowering, depth);
    const gx_dim *position =
        gx_dim_add(algebra, gx_dim_affine(algebra, sum.column, depth, 0), sum.step);
    const gx_expr *byte =
        gx_lower_load_flat(lowering, lowering->sources[1], over(algebra, position, 2));
    const gx_dim *code = gx_dim_from_data(
        algebra, nibble_of(algebra, byte, gx_dim_affine(algebra, position, 1, 1)), book->shape[0]);
    const gx_expr *absmax =
        gx_lower_load_flat(lowering, lowering->sources[ABSMAX],
                           over(algebra, position, gx_node_int(node, "block_size", 0)));
    const gx_expr *entry = gx_expr_cast(algebra, absmax->type, gx_expr_load(algebra, book, &code));
    return end_sum(lowering, &sum, gx_mul(algebra, entry, absmax));
}

/* ---- MatMulQ4K. Its blocks are repacked, losing nothing, into tables like MatMulNBits' ---- */

static gx_status infer_q4_k_matmul(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *left = inference->inputs[0];
    const gx_fact *blocks = inference->inputs[1];
    GX_TRY(check_operands(inference));
    GX_TRY(gx_rule_rank(inference, 1, 2, 2));
    int64_t count = gx_ceil_div(gx_dim_pin(algebra, left->shape[left->rank - 1]), GX_Q4_K_VALUES);
    GX_TRY(gx_rule_size_is(inference, "the number of bytes in a row of B", blocks->shape[1],
                           gx_dim_constant(algebra, count * GX_Q4_K_BYTES)));
    return output_with_columns(inference, blocks->shape[0]);
}

/* A table with `length` entries for each column. */
static gx_prim *begin_table(gx_lowering *lowering, gx_dtype type, int64_t length) {
    const gx_dim *shape[] = {lowering->sources[1]->shape[0],
                             gx_dim_constant(lowering->algebra, length)};
    gx_prim *table = gx_lower_map(lowering, type, 2, shape);
    table->is_repacked = true;
    return table;
}

/* The byte at `start` + `offset` in a block of the table's column. */
static const gx_expr *block_byte(gx_lowering *lowering, const gx_prim *table, const gx_dim *block,
                                 const gx_dim *start, int64_t offset) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *at[] = {
        table->index[0],
        gx_dim_add(algebra, gx_dim_affine(algebra, block, GX_Q4_K_BYTES, offset), start)};
    return gx_expr_cast(algebra, GX_I32, gx_expr_load(algebra, lowering->sources[1], at));
}

/* Two neighbouring codes in each byte. In a block, two sub-blocks share their bytes. */
static gx_prim *repack_codes(gx_lowering *lowering, int64_t parts) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *table = begin_table(lowering, GX_U8, parts * GX_Q4_K_PART / 2);
    const gx_dim *element = gx_dim_affine(algebra, table->index[1], 2, 0);
    const gx_dim *part = over(algebra, table->index[1], GX_Q4_K_PART / 2);
    const gx_dim *block = over(algebra, part, GX_Q4_K_PARTS);
    const gx_dim *pair = over(algebra, within(algebra, part, GX_Q4_K_PARTS), 2);
    const gx_dim *start = gx_dim_add(algebra, gx_dim_affine(algebra, pair, GX_Q4_K_PART, 0),
                                     within(algebra, element, GX_Q4_K_PART));
    const gx_expr *codes[2];
    for (int i = 0; i < 2; i++)
        codes[i] = nibble_of(algebra,
                             block_byte(lowering, table, block, start, GX_Q4_K_CODES_AT + i), part);
    table->body = gx_expr_cast(algebra, GX_U8, joined(algebra, codes[0], 4, codes[1]));
    return table;
}

/* A sub-block's 6-bit scale in the low byte, and its minimum in the high one. */
static gx_prim *repack_factors(gx_lowering *lowering, int64_t parts) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *table = begin_table(lowering, GX_U16, parts);
    const gx_dim *block = over(algebra, table->index[1], GX_Q4_K_PARTS);
    const gx_dim *start = within(algebra, table->index[1], 4);
    const gx_expr *is_early = gx_expr_index_less(
        algebra, within(algebra, table->index[1], GX_Q4_K_PARTS), gx_dim_constant(algebra, 4));
    const gx_expr *late_bits = block_byte(lowering, table, block, start, GX_Q4_K_FACTORS_AT + 8);
    const gx_expr *factors[2];
    for (int i = 0; i < 2; i++) {
        const gx_expr *byte = block_byte(lowering, table, block, start, GX_Q4_K_FACTORS_AT + 4 * i);
        const gx_expr *late =
            joined(algebra, bits_at(algebra, late_bits, 4 * i, 4), 4, bits_at(algebra, byte, 6, 2));
        factors[i] = gx_expr_select(algebra, is_early, bits_at(algebra, byte, 0, 6), late);
    }
    table->body = gx_expr_cast(algebra, GX_U16, joined(algebra, factors[0], 8, factors[1]));
    return table;
}

/* It makes no float32 subnormal on the way, which a device might take as zero. */
static const gx_expr *half_from_bits(gx_algebra *algebra, const gx_expr *bits) {
    const gx_expr *exponent = bits_at(algebra, bits, 10, 5);
    const gx_expr *fraction = bits_at(algebra, bits, 0, 10);
    const gx_expr *rebiased = gx_expr_select(
        algebra, with_number(algebra, GX_EXPR_EQUAL, exponent, 31),
        gx_expr_integer(algebra, GX_I32, 255), with_number(algebra, GX_EXPR_ADD, exponent, 112));
    const gx_expr *normal = gx_expr_bitcast(
        algebra, GX_F32,
        with_number(algebra, GX_EXPR_SHIFT_LEFT, joined(algebra, fraction, 10, rebiased), 13));
    const gx_expr *subnormal =
        gx_affine(algebra, gx_expr_cast(algebra, GX_F32, fraction), ldexp(1, -24), 0);
    const gx_expr *size = gx_expr_select(algebra, with_number(algebra, GX_EXPR_EQUAL, exponent, 0),
                                         subnormal, normal);
    return gx_expr_select(algebra, with_number(algebra, GX_EXPR_LESS, bits, 1 << 15), size,
                          gx_neg(algebra, size));
}

/* The float16 at `offset` in each block. */
static gx_prim *repack_units(gx_lowering *lowering, int64_t parts, int64_t offset) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *table = begin_table(lowering, GX_F16, gx_ceil_div(parts, GX_Q4_K_PARTS));
    const gx_dim *start = gx_dim_constant(algebra, offset);
    table->body = half_from_bits(
        algebra, joined(algebra, block_byte(lowering, table, table->index[1], start, 0), 8,
                        block_byte(lowering, table, table->index[1], start, 1)));
    return table;
}

static const gx_expr *load_entry(gx_algebra *algebra, gx_prim *table, const weighted_sum *sum,
                                 int64_t weights_each) {
    const gx_dim *at[] = {sum->column, over(algebra, sum->step, weights_each)};
    return gx_expr_load(algebra, table, at);
}

static gx_status lower_q4_k_matmul(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    const gx_fact *left = lowering->inputs[0];
    int64_t depth = gx_dim_pin(algebra, left->shape[left->rank - 1]);
    int64_t parts = gx_ceil_div(depth, GX_Q4_K_PART);
    gx_prim *codes = repack_codes(lowering, parts);
    gx_prim *factors = repack_factors(lowering, parts);
    gx_prim *units[2];
    for (int64_t i = 0; i < 2; i++)
        units[i] = repack_units(lowering, parts, 2 * i);

    weighted_sum sum = begin_sum(lowering, depth);
    const gx_expr *both =
        gx_expr_cast(algebra, GX_I32, load_entry(algebra, factors, &sum, GX_Q4_K_PART));
    const gx_expr *terms[2]; /* the step between codes, and what code 0 lies below zero */
    for (int i = 0; i < 2; i++) {
        const gx_expr *factor = gx_expr_cast(algebra, GX_F32, bits_at(algebra, both, 8 * i, 8));
        terms[i] = gx_mul(algebra, load_entry(algebra, units[i], &sum, GX_Q4_K_VALUES), factor);
    }
    const gx_expr *code = nibble_of(algebra, load_entry(algebra, codes, &sum, 2), sum.step);
    const gx_expr *rise = gx_mul(algebra, gx_expr_cast(algebra, GX_F32, code), terms[0]);
    return end_sum(lowering, &sum, gx_sub(algebra, rise, terms[1]));
}

static const gx_op microsoft_ops[] = {
    {"MatMulBnb4", 1, {3, 3}, 0, infer_book_matmul, lower_book_matmul},
};

static const gx_op own_ops[] = {
    {"MatMulQ4K", 1, {2, 2}, 0, infer_q4_k_matmul, lower_q4_k_matmul},
};

const gx_op_family gx_ops_bitsandbytes = {"com.microsoft", microsoft_ops, GX_COUNT(microsoft_ops)};
const gx_op_family gx_ops_ggml = {"graphexec", own_ops, GX_COUNT(own_ops)};
