#include "ir/ops/expert_weights.h"

#include "ir/ops/codes.h"
#include "ir/ops/product.h"

#include <inttypes.h>

enum {
    BYTE_BITS = 8,
    MXFP4_BLOCK = 32,
    NVFP4_BLOCK = 16,
    CUTLASS_TILE = 64, /* steps of the depth */
    FIRST_WEIGHTS = 2,
    FIRST_ZERO_POINTS = 11,
    FIRST_GLOBAL_SCALE = 15
};

static bool is_fp4(const gx_projection *projection) {
    return projection->format == GX_EXPERTS_MXFP4 || projection->format == GX_EXPERTS_NVFP4;
}

/* ---- Rules ---- */

gx_status gx_rule_find_projection(const gx_inference *inference, gx_projection_number number,
                                  gx_projection *out) {
    static const char *const formats[] = {"int", "fp4", "nvfp4", "fp8", NULL};
    static const char *const widths[] = {"fc1_expert_weight_bits", "fc2_expert_weight_bits",
                                         "fc3_expert_weight_bits"};
    const gx_node *node = inference->node;
    size_t first = FIRST_WEIGHTS + 2 * (size_t)number;
    *out = (gx_projection){GX_EXPERTS_FLOAT, BYTE_BITS,   first,      first + 1,
                           GX_NO_INPUT,      GX_NO_INPUT, GX_NO_INPUT};
    if (gx_node_is(node, "MoE"))
        return GX_OK;
    if (gx_node_string_is(node, "quant_type", "int", "wfp4afp8"))
        return gx_fail(inference->error, GX_UNSUPPORTED,
                       "quant_type 'wfp4afp8', which rounds activations too, is not supported");
    size_t format = 0;
    GX_TRY(gx_rule_choice(inference, "quant_type", formats, &format));
    first = FIRST_WEIGHTS + 3 * (size_t)number;
    *out = (gx_projection){
        .format = (gx_expert_format)format,
        .bits = gx_node_int(node, widths[number], gx_node_int(node, "expert_weight_bits", 4)),
        .weights = first,
        .scales = first + 1,
        .bias = first + 2,
        .zero_points = FIRST_ZERO_POINTS + (size_t)number,
        .global_scale = FIRST_GLOBAL_SCALE + (number == GX_FC2)};
    if (out->format != GX_EXPERTS_INTEGER)
        out->bits = is_fp4(out) ? 4 : BYTE_BITS;
    if (out->bits != BYTE_BITS && (out->bits < 2 || out->bits > 4))
        return gx_rule_refuse(
            inference, "weights have %" PRId64 " bits, but must have 2, 3, 4 or 8", out->bits);
    return GX_OK;
}

static gx_shape shape_of_sizes(gx_algebra *algebra, size_t rank, const int64_t *sizes) {
    gx_shape shape = {.rank = rank};
    for (size_t axis = 0; axis < rank; axis++)
        shape.dims[axis] = gx_dim_constant(algebra, sizes[axis]);
    return shape;
}

static gx_status check_shape(const gx_inference *inference, size_t input, size_t rank,
                             const int64_t *sizes) {
    gx_shape shape = shape_of_sizes(inference->algebra, rank, sizes);
    return gx_rule_shape_is(inference, input, rank, shape.dims);
}

static int64_t bytes_of(const gx_projection *projection, int64_t codes) {
    return gx_ceil_div(codes * projection->bits, BYTE_BITS);
}

/* Whether the shape names the depth first. That alone says nothing of the order in memory. */
static bool is_turned(const gx_inference *inference, const gx_projection *projection) {
    const gx_dim *lines = inference->inputs[projection->weights]->shape[1];
    return projection->columns != projection->depth &&
           gx_dim_equal_to(inference->algebra, lines, projection->depth);
}

static gx_status check_weights(const gx_inference *inference, gx_projection *projection,
                               bool is_prepacked) {
    gx_dtype type = projection->format == GX_EXPERTS_FLOAT ? inference->inputs[0]->type
                    : projection->format == GX_EXPERTS_FP8 ? GX_F8E4M3FN
                                                           : GX_U8;
    GX_TRY(gx_rule_type_is(inference, projection->weights, type));
    bool turned = is_turned(inference, projection);
    int64_t lines = turned ? projection->depth : projection->columns;
    int64_t length = turned ? projection->columns : projection->depth;
    GX_TRY(check_shape(inference, projection->weights, 3,
                       (int64_t[]){projection->experts, lines, bytes_of(projection, length)}));
    if (is_fp4(projection) && !(projection->format == GX_EXPERTS_NVFP4 &&
                                gx_node_int(inference->node, "weights_prepacked", -1) == 1))
        projection->order = GX_ORDER_ALONG_COLUMNS;
    if (projection->format == GX_EXPERTS_INTEGER && is_prepacked)
        projection->order = GX_ORDER_CUTLASS;

    bool fills_bytes =
        length * projection->bits % BYTE_BITS == 0 &&
        projection->depth * projection->bits % BYTE_BITS == 0 &&
        (projection->order != GX_ORDER_ALONG_COLUMNS || projection->columns % 2 == 0);
    bool fills_tiles = projection->order != GX_ORDER_CUTLASS ||
                       (projection->bits != 3 && projection->depth % CUTLASS_TILE == 0 &&
                        projection->columns % (16 / projection->bits) == 0);
    if (!fills_bytes || !fills_tiles)
        return gx_rule_refuse(inference,
                              "%" PRId64 " by %" PRId64 " weights of %" PRId64
                              " bits do not fill whole %s",
                              projection->columns, projection->depth, projection->bits,
                              fills_bytes ? "tiles, as prepacked ones must" : "bytes");
    return GX_OK;
}

static gx_status check_integer_tables(const gx_inference *inference, gx_projection *projection) {
    int64_t shape[] = {projection->experts, projection->columns, 1};
    size_t rank = inference->inputs[projection->scales]->rank == 2 ? 2 : 3;
    if (rank == 2 || projection->block == 0)
        projection->block = projection->depth;
    shape[2] = gx_ceil_div(projection->depth, projection->block);
    GX_TRY(check_shape(inference, projection->scales, rank, shape));
    shape[rank - 1] = bytes_of(projection, shape[rank - 1]);
    GX_TRY(gx_rule_type_is(inference, projection->zero_points, GX_U8));
    return check_shape(inference, projection->zero_points, rank, shape);
}

static gx_status check_tables(const gx_inference *inference, gx_projection *projection) {
    projection->block = gx_node_int(inference->node, "block_size", 0);
    if (is_fp4(projection))
        projection->block = projection->format == GX_EXPERTS_MXFP4 ? MXFP4_BLOCK : NVFP4_BLOCK;
    projection->block = gx_max(projection->block, 0);
    if (projection->block > INT32_MAX)
        return gx_rule_refuse(inference, "block_size must be at most %d", INT32_MAX);
    bool is_fp8 = projection->format == GX_EXPERTS_FP8;
    if (is_fp8 && projection->block == 0)
        projection->scales = GX_NO_INPUT;
    else if (!is_fp4(projection))
        projection->global_scale = GX_NO_INPUT;
    const size_t needed[] = {projection->scales, projection->global_scale};
    for (size_t i = 0; i < GX_COUNT(needed); i++) {
        if (needed[i] != GX_NO_INPUT && !gx_rule_input(inference, needed[i]))
            return gx_rule_refuse(inference, "input %zu, the scales of input %zu, must be given",
                                  needed[i], projection->weights);
        GX_TRY(gx_rule_type(inference, needed[i], GX_TYPES_FLOAT));
    }
    GX_TRY(check_shape(inference, projection->global_scale, 1, &projection->experts));
    if (projection->format == GX_EXPERTS_INTEGER)
        return check_integer_tables(inference, projection);
    if (gx_rule_input(inference, projection->zero_points))
        return gx_rule_refuse(inference, "only integer weights have zero points");
    if (projection->block == 0)
        return GX_OK;
    return check_shape(inference, projection->scales, 3,
                       (int64_t[]){projection->experts,
                                   gx_ceil_div(projection->columns, is_fp8 ? projection->block : 1),
                                   gx_ceil_div(projection->depth, projection->block)});
}

/* ONNX Runtime reads the same bytes in another order on each provider. Files for CUDA tell
 * themselves apart by 16-bit activations and the shape [experts, depth, columns]. */
static bool are_prepacked(const gx_inference *inference, const gx_projection *projections,
                          size_t count) {
    int64_t prepacked = gx_node_int(inference->node, "weights_prepacked", -1);
    if (prepacked == 0 || inference->inputs[0]->type == GX_F32)
        return false;
    for (size_t i = 0; i < count; i++)
        if (is_turned(inference, &projections[i]))
            return true;
    return prepacked == 1;
}

static gx_status check_projection(const gx_inference *inference, gx_projection *projection,
                                  bool is_prepacked) {
    GX_TRY(check_weights(inference, projection, is_prepacked));
    GX_TRY(gx_rule_type_is(inference, projection->bias, inference->inputs[0]->type));
    GX_TRY(check_shape(inference, projection->bias, 2,
                       (int64_t[]){projection->experts, projection->columns}));
    return projection->format == GX_EXPERTS_FLOAT ? GX_OK : check_tables(inference, projection);
}

gx_status gx_rule_projections(const gx_inference *inference, gx_projection *projections,
                              size_t count) {
    for (size_t i = 0; i < count; i++)
        GX_TRY(gx_rule_rank(inference, projections[i].weights, 3, 3));
    bool is_prepacked = are_prepacked(inference, projections, count);
    for (size_t i = 0; i < count; i++)
        GX_TRY(check_projection(inference, &projections[i], is_prepacked));
    return GX_OK;
}

/* ---- Lowering ---- */

/* The digit of `number` that counts in `weight`s up to `base`, times `scale`. */
static const gx_dim *digit(gx_algebra *algebra, const gx_dim *number, int64_t weight, int64_t base,
                           int64_t scale) {
    const gx_dim *quotient = gx_dim_div(algebra, number, gx_dim_constant(algebra, weight));
    return gx_dim_affine(algebra, gx_dim_mod(algebra, quotient, gx_dim_constant(algebra, base)),
                         scale, 0);
}

/* Tiles of 64 steps from 16 / bits neighbouring columns follow each other. In a tile, each run of
 * 128 bits is four words: word w has the steps 2 w and 2 w + 1 of every eight, the even ones first.
 */
static const gx_dim *cutlass_position(gx_algebra *algebra, const gx_projection *projection,
                                      const gx_dim *column, const gx_dim *step) {
    int64_t together = 16 / projection->bits;
    int64_t per_word = 32 / projection->bits;
    int64_t run = 4 * per_word;
    const gx_dim *digits[] = {digit(algebra, column, together, projection->columns / together,
                                    together * projection->depth),
                              digit(algebra, step, CUTLASS_TILE, projection->depth / CUTLASS_TILE,
                                    together * CUTLASS_TILE),
                              digit(algebra, column, 1, together, CUTLASS_TILE),
                              digit(algebra, step, run, CUTLASS_TILE / run, run),
                              digit(algebra, step, 2, 4, per_word),
                              digit(algebra, step, 1, 2, per_word / 2),
                              digit(algebra, step, 8, per_word / 2, 1)};
    const gx_dim *position = digits[0];
    for (size_t i = 1; i < GX_COUNT(digits); i++)
        position = gx_dim_add(algebra, position, digits[i]);
    return position;
}

/* A projection's weights as kernels read them. */
typedef struct weight_table {
    const gx_projection *projection;
    gx_prim *codes; /* [experts, columns, elements along the depth] */
    int64_t bits;
    gx_prim *fp4_values;
} weight_table;

/* Codes that lie in another order, or across bytes, are put along the depth once. */
static weight_table arrange_weights(gx_lowering *lowering, const gx_projection *projection) {
    gx_algebra *algebra = lowering->algebra;
    weight_table table = {projection, lowering->sources[projection->weights],
                          projection->bits == 3 ? 4 : projection->bits,
                          is_fp4(projection) ? gx_lower_minifloat_table(lowering, GX_F4E2M1)
                                             : NULL};
    gx_shape shape = shape_of_sizes(algebra, 3,
                                    (int64_t[]){projection->experts, projection->columns,
                                                projection->depth * table.bits / BYTE_BITS});
    if (projection->order == GX_ORDER_ALONG_DEPTH && table.bits == projection->bits) {
        table.codes = gx_lower_reshape(lowering, table.codes, shape.rank, shape.dims);
        return table;
    }
    const gx_dim *flat[] = {shape.dims[0],
                            gx_dim_mul(algebra, table.codes->shape[1], table.codes->shape[2])};
    gx_prim *given = gx_lower_reshape(lowering, table.codes, GX_COUNT(flat), flat);
    table.codes = gx_lower_map(lowering, GX_U8, shape.rank, shape.dims);
    table.codes->is_repacked = true;
    const gx_dim *column = table.codes->index[1];
    const gx_dim *step = gx_axis_new(algebra, gx_dim_constant(algebra, projection->depth)).index;
    const gx_dim *at[] = {table.codes->index[0], NULL};
    if (projection->order == GX_ORDER_CUTLASS)
        at[1] = cutlass_position(algebra, projection, column, step);
    else if (projection->order == GX_ORDER_ALONG_COLUMNS)
        at[1] = gx_dim_add(algebra, gx_dim_affine(algebra, step, projection->columns, 0), column);
    else
        at[1] = gx_dim_add(algebra, gx_dim_affine(algebra, column, projection->depth, 0), step);
    table.codes->body = gx_pack_codes(algebra, gx_load_code(lowering, given, at, projection->bits),
                                      step, table.codes->index[2], table.bits);
    return table;
}

/* The weight at an expert, a column and a step of the depth. */
static const gx_expr *load_weight(gx_lowering *lowering, const weight_table *table,
                                  const gx_dim *const *at) {
    gx_algebra *algebra = lowering->algebra;
    const gx_projection *projection = table->projection;
    const gx_dim *block = gx_dim_constant(algebra, gx_max(projection->block, 1));
    const gx_dim *block_at[] = {
        at[0], projection->format == GX_EXPERTS_FP8 ? gx_dim_div(algebra, at[1], block) : at[1],
        gx_dim_div(algebra, at[2], block)};
    const gx_expr *weight = table->codes->type == GX_U8
                                ? gx_load_code(lowering, table->codes, at, table->bits)
                                : gx_expr_load(algebra, table->codes, at);
    if (table->fp4_values)
        weight = gx_look_up_code(algebra, table->fp4_values, weight);
    if (projection->format == GX_EXPERTS_INTEGER) {
        gx_prim *zeros = gx_lower_source(lowering, projection->zero_points);
        weight = gx_sub(algebra, weight,
                        zeros ? gx_load_code(lowering, zeros, block_at, projection->bits)
                              : gx_expr_integer(algebra, GX_I32, 1 << (projection->bits - 1)));
    }
    const size_t factors[] = {projection->scales, projection->global_scale};
    for (size_t i = 0; i < GX_COUNT(factors); i++) {
        gx_prim *scales = gx_lower_source(lowering, factors[i]);
        if (scales)
            weight = gx_mul(algebra, gx_expr_cast(algebra, GX_F32, weight),
                            gx_expr_cast(algebra, GX_F32, gx_expr_load(algebra, scales, block_at)));
    }
    return weight;
}

static const gx_dim *expert_of(gx_algebra *algebra, const gx_projection *projection,
                               gx_prim *experts, const gx_prim *map) {
    return gx_dim_from_data(algebra, gx_expr_load(algebra, experts, map->index),
                            gx_dim_constant(algebra, projection->experts));
}

static void note_needed_rows(gx_algebra *algebra, gx_prim *product, const gx_groups *groups) {
    const gx_dim *count =
        gx_dim_from_data(algebra, gx_expr_load(algebra, groups->counts, product->index),
                         gx_dim_affine(algebra, product->shape[1], 1, 1));
    const gx_dim *last = gx_dim_affine(algebra, groups->ends->shape[0], 1, -1);
    product->matmul->is_row_needed = gx_expr_index_less(algebra, product->index[1], count);
    product->matmul->needed_batches = gx_expr_load(algebra, groups->ends, &last);
}

gx_prim *gx_lower_projection(gx_lowering *lowering, const gx_projection *projection, gx_prim *rows,
                             const gx_groups *groups) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *experts = groups->experts;
    weight_table table = arrange_weights(lowering, projection);
    const gx_dim *shape[] = {rows->shape[0], rows->shape[1], table.codes->shape[1]};
    gx_prim *product = gx_product_begin(lowering, gx_computing_type(rows->type), 3, shape);
    const gx_dim *step =
        gx_product_depth(lowering, product, gx_dim_constant(algebra, projection->depth));
    const gx_expr *left = gx_lower_load_along(lowering, rows, product->index, 2, step);
    const gx_dim *at[] = {expert_of(algebra, projection, experts, product), product->index[2],
                          step};
    gx_product_end(lowering, product, left, load_weight(lowering, &table, at), rows->type);
    if (groups->counts && product->kind == GX_PRIM_MATMUL)
        note_needed_rows(algebra, product, groups);

    gx_prim *bias = gx_lower_source(lowering, projection->bias);
    if (!bias)
        return product;
    gx_prim *biased = gx_lower_map(lowering, product->type, 3, shape);
    const gx_dim *bias_at[] = {expert_of(algebra, projection, experts, biased), biased->index[2]};
    biased->body = gx_add(algebra, gx_expr_load(algebra, product, biased->index),
                          gx_expr_load(algebra, bias, bias_at));
    return biased;
}
