#include "ir/ops/product.h"

gx_prim *gx_product_begin(gx_lowering *lowering, gx_dtype type, size_t rank,
                          const gx_dim *const *shape) {
    gx_prim *product = gx_lower_prim(lowering, GX_PRIM_MATMUL, type, rank, shape);
    product->matmul = GX_NEW(gx_algebra_arena(lowering->algebra), gx_prim_matmul);
    return product;
}

const gx_dim *gx_product_depth(gx_lowering *lowering, gx_prim *product, const gx_dim *extent) {
    gx_axis axis = gx_axis_new(lowering->algebra, extent);
    product->matmul->depth[product->matmul->depth_count++] = axis;
    return axis.index;
}

static gx_role role_of(gx_algebra *algebra, const gx_prim_matmul *matmul, const gx_dim *index) {
    if (!gx_expr_uses(algebra, matmul->right, index))
        return GX_ROLE_ROW;
    return gx_expr_uses(algebra, matmul->left, index) ? GX_ROLE_BATCH : GX_ROLE_COLUMN;
}

void gx_product_end(gx_lowering *lowering, gx_prim *product, const gx_expr *left,
                    const gx_expr *right, gx_dtype operand_type) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim_matmul *matmul = product->matmul;
    matmul->left = gx_expr_cast(algebra, product->type, left);
    matmul->right = gx_expr_cast(algebra, product->type, right);
    matmul->operand_type = operand_type;
    for (size_t axis = 0; axis < product->rank; axis++)
        matmul->roles[axis] = role_of(algebra, matmul, product->index[axis]);

    product->body = gx_mul(algebra, matmul->left, matmul->right);
    for (size_t axis = matmul->depth_count; axis-- > 0;)
        product->body = gx_expr_reduce(algebra, GX_EXPR_ADD, matmul->depth[axis], product->body);
}

void gx_product_end_as_map(gx_lowering *lowering, gx_prim *product, const gx_expr *left,
                           const gx_expr *right, gx_dtype operand_type) {
    gx_algebra *algebra = lowering->algebra;
    gx_product_end(lowering, product, left, right, operand_type);
    size_t count = product->matmul->depth_count;
    const gx_dim *indices[GX_MAX_PRIM_RANK] = {0};
    const gx_dim *extents[GX_MAX_PRIM_RANK] = {0};
    const gx_dim *coordinates[GX_MAX_PRIM_RANK] = {0};
    for (size_t axis = 0; axis < count; axis++) {
        indices[axis] = product->matmul->depth[axis].index;
        extents[axis] = product->matmul->depth[axis].extent;
    }
    gx_axis flat = gx_axis_new(algebra, gx_dim_product(algebra, extents, count));
    gx_dim_unflatten(algebra, flat.index, extents, count, coordinates);

    const gx_expr *term = gx_mul(algebra, product->matmul->left, product->matmul->right);
    gx_rewrite flatten = {.count = count, .from = indices, .to = coordinates};
    product->kind = GX_PRIM_MAP;
    product->body =
        gx_expr_reduce(algebra, GX_EXPR_ADD, flat, gx_expr_rewrite(algebra, term, &flatten));
}

static size_t batch_rank(size_t rank) {
    return rank > 2 ? rank - 2 : 0;
}

/* The order in which an operand's axes are multiplied. */
static void operand_order(const gx_node *node, bool is_left, size_t rank, size_t *order) {
    bool moves_batch = rank > 2 && gx_node_int(node, is_left ? "transBatchA" : "transBatchB", 0);
    for (size_t axis = 0; axis < rank; axis++)
        order[axis] = moves_batch && axis < rank - 1 ? (axis + 1) % (rank - 1) : axis;
    if (rank > 1 && gx_node_int(node, is_left ? "transA" : "transB", 0)) {
        order[rank - 1] = order[rank - 2];
        order[rank - 2] = rank - 1;
    }
}

static gx_shape operand_shape(const gx_node *node, bool is_left, const gx_fact *operand) {
    size_t order[GX_MAX_RANK];
    operand_order(node, is_left, operand->rank, order);
    gx_shape shape = {.rank = operand->rank};
    for (size_t axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = operand->shape[order[axis]];
    return shape;
}

static gx_prim *operand_view(gx_lowering *lowering, bool is_left, gx_prim *operand) {
    size_t order[GX_MAX_RANK];
    operand_order(lowering->node, is_left, operand->rank, order);
    return gx_lower_transpose(lowering, operand, order);
}

static gx_status multiply_shapes(const gx_inference *inference, const gx_shape *left,
                                 const gx_shape *right, gx_shape *out) {
    if (left->rank == 0 || right->rank == 0)
        return gx_rule_refuse(inference, "a scalar cannot be multiplied as a matrix");
    const gx_dim *depth = right->dims[batch_rank(right->rank)];
    if (!gx_dim_equal(inference->algebra, left->dims[left->rank - 1], depth))
        return gx_rule_refuse(inference, "matrices of shapes %s and %s cannot be multiplied",
                              gx_rule_shape_text(inference, left->rank, left->dims).text,
                              gx_rule_shape_text(inference, right->rank, right->dims).text);
    *out = (gx_shape){0};
    GX_TRY(gx_rule_broadcast(inference, out, batch_rank(left->rank), left->dims));
    GX_TRY(gx_rule_broadcast(inference, out, batch_rank(right->rank), right->dims));
    if (left->rank > 1)
        out->dims[out->rank++] = left->dims[left->rank - 2];
    if (right->rank > 1)
        out->dims[out->rank++] = right->dims[right->rank - 1];
    return GX_OK;
}

gx_status gx_rule_matmul(const gx_inference *inference, size_t left, size_t right, gx_shape *out) {
    gx_shape first = operand_shape(inference->node, true, inference->inputs[left]);
    gx_shape second = operand_shape(inference->node, false, inference->inputs[right]);
    return multiply_shapes(inference, &first, &second, out);
}

/* One matrix of a stack, chosen by the product's first `batches` axes. */
static const gx_expr *load_matrix(gx_lowering *lowering, gx_prim *stack, const gx_prim *product,
                                  size_t batches, const gx_dim *row, const gx_dim *column) {
    const gx_dim *at[GX_MAX_PRIM_RANK] = {0};
    for (size_t axis = 0; axis < batches; axis++)
        at[axis] = product->index[axis];
    at[batches] = row;
    at[batches + 1] = column;
    return gx_lower_load_broadcast(lowering, stack, batches + 2, at);
}

gx_prim *gx_lower_matmul(gx_lowering *lowering, gx_dtype type, gx_prim *left, gx_prim *right) {
    const gx_fact *result = &lowering->outputs[0];
    bool weights_are_first = left->kind == GX_PRIM_CONSTANT && right->kind != GX_PRIM_CONSTANT;
    left = operand_view(lowering, true, left);
    right = operand_view(lowering, false, right);
    gx_prim *product = gx_product_begin(lowering, type, result->rank, result->shape);
    const gx_dim *depth = gx_product_depth(lowering, product, left->shape[left->rank - 1]);
    size_t batches = result->rank - (left->rank > 1) - (right->rank > 1);

    const gx_expr *first = left->rank == 1 ? gx_expr_load(lowering->algebra, left, &depth)
                                           : load_matrix(lowering, left, product, batches,
                                                         product->index[batches], depth);
    const gx_expr *second = right->rank == 1 ? gx_expr_load(lowering->algebra, right, &depth)
                                             : load_matrix(lowering, right, product, batches, depth,
                                                           product->index[result->rank - 1]);
    gx_product_end(lowering, product, weights_are_first ? second : first,
                   weights_are_first ? first : second, left->type);
    return product;
}
