/* MatMul and Gemm, their fused forms in com.microsoft, and GroupedMatMul. */
#include "backends/cpu_ref/matmul.h"

#include "backends/cpu_ref/named_activation.h"
#include "base/os/threads.h"

#include <math.h>

gx_tensor gx_ref_doubles(const gx_ref_call *call, const gx_tensor *like) {
    gx_tensor doubles = *like;
    doubles.type = GX_F64;
    doubles.data = GX_NEW_ARRAY(call->arena, double, (size_t)gx_tensor_count(like));
    return doubles;
}

void gx_ref_store(const gx_tensor *output, const double *values) {
    int64_t count = output ? gx_tensor_count(output) : 0;
    for (int64_t position = 0; position < count; position++)
        gx_ref_set_real(output, position, values[position]);
}

const int64_t *gx_ref_steps(const gx_ref_call *call, int64_t count, int64_t stride) {
    int64_t *steps = GX_NEW_ARRAY(call->arena, int64_t, (size_t)count);
    for (int64_t step = 0; step < count; step = gx_ref_next(call, step))
        steps[step] = step * stride;
    return steps;
}

/* The right matrix is read in panels small enough to stay in the first cache. */
enum {
    PANEL_COLUMNS = 8,
    PANEL_DEPTH = 256,
    LEAST_THREADED_PRODUCTS = 1 << 21
};

typedef struct panel {
    int64_t first_depth;
    int64_t depth;
    int64_t first_column;
    int64_t columns;
    double values[PANEL_DEPTH][PANEL_COLUMNS];
} panel;

static void fill_panel(const gx_ref_product *product, panel *part) {
    for (int64_t step = 0; step < part->depth; step++) {
        int64_t start = product->origin + product->depth_offsets[part->first_depth + step];
        for (int64_t column = 0; column < PANEL_COLUMNS; column++) {
            int64_t own = part->first_column + gx_min(column, part->columns - 1);
            part->values[step][column] =
                gx_ref_real(product->right, start + product->column_offsets[own]);
        }
    }
}

static void multiply_row(const gx_ref_product *product, const panel *part, int64_t row) {
    const double *left = product->left + row * product->depth + part->first_depth;
    double sums[PANEL_COLUMNS] = {0};
    for (int64_t step = 0; step < part->depth; step++) {
#pragma GCC unroll 8
        for (int column = 0; column < PANEL_COLUMNS; column++)
            sums[column] += left[step] * part->values[step][column];
    }
    for (int64_t column = 0; column < part->columns; column++)
        product->sums[row * product->columns + part->first_column + column] += sums[column];
}

static void multiply_columns(void *context, size_t index) {
    const gx_ref_product *product = context;
    panel part;
    part.first_column = (int64_t)index * PANEL_COLUMNS;
    part.columns = gx_min(PANEL_COLUMNS, product->columns - part.first_column);
    for (part.first_depth = 0; part.first_depth < product->depth; part.first_depth += PANEL_DEPTH) {
        part.depth = gx_min(PANEL_DEPTH, product->depth - part.first_depth);
        if (gx_watch_check(product->watch, NULL) != GX_OK)
            return;
        fill_panel(product, &part);
        for (int64_t row = 0; row < product->rows; row++)
            multiply_row(product, &part, row);
    }
}

void gx_ref_multiply(const gx_ref_call *call, gx_ref_product *product) {
    double work = (double)product->rows * (double)product->depth * (double)product->columns;
    product->watch = work < LEAST_THREADED_PRODUCTS ? NULL : call->watch;
    gx_parallel_for((size_t)gx_ceil_div(product->columns, PANEL_COLUMNS),
                    work < LEAST_THREADED_PRODUCTS ? 1 : call->threads, multiply_columns, product);
    gx_ref_spend(call, (int64_t)fmin(work, INT32_MAX) + product->columns);
}

/* A stack of matrices, whose last two axes are rows and columns. */
typedef struct stack {
    const gx_tensor *tensor;
    size_t batch_rank;
    int64_t shape[GX_MAX_RANK];
    int64_t strides[GX_MAX_RANK];
} stack;

static void swap_with_next(stack *matrices, size_t axis) {
    int64_t size = matrices->shape[axis];
    int64_t stride = matrices->strides[axis];
    matrices->shape[axis] = matrices->shape[axis + 1];
    matrices->strides[axis] = matrices->strides[axis + 1];
    matrices->shape[axis + 1] = size;
    matrices->strides[axis + 1] = stride;
}

static stack stack_of(const gx_node *node, const gx_tensor *tensor, bool is_left) {
    stack matrices = {.tensor = tensor, .shape = {1, 1}};
    if (tensor->rank == 1) {
        matrices.shape[is_left ? 1 : 0] = tensor->shape[0];
        matrices.strides[is_left ? 1 : 0] = 1;
        return matrices;
    }
    matrices.batch_rank = tensor->rank - 2;
    for (size_t axis = 0; axis < tensor->rank; axis++) {
        matrices.shape[axis] = tensor->shape[axis];
        matrices.strides[axis] = gx_ref_span(tensor, axis + 1, tensor->rank);
    }
    if (gx_node_int(node, is_left ? "transBatchA" : "transBatchB", 0))
        for (size_t axis = 0; axis < matrices.batch_rank; axis++)
            swap_with_next(&matrices, axis);
    if (gx_node_int(node, is_left ? "transA" : "transB", 0))
        swap_with_next(&matrices, matrices.batch_rank);
    return matrices;
}

static int64_t matrix_origin(const stack *matrices, const gx_ref_walk *batch) {
    const int64_t *at = batch->at + (batch->rank - matrices->batch_rank);
    int64_t origin = 0;
    for (size_t axis = 0; axis < matrices->batch_rank; axis++)
        if (matrices->shape[axis] != 1)
            origin += at[axis] * matrices->strides[axis];
    return origin;
}

static int64_t element_offset(const stack *matrices, int64_t row, int64_t column) {
    const int64_t *strides = matrices->strides + matrices->batch_rank;
    return row * strides[0] + column * strides[1];
}

static void multiply_integers(const gx_ref_call *call, const gx_ref_product *product,
                              const stack *left, int64_t origin, uint64_t *sums) {
    for (int64_t row = 0; row < product->rows; row++) {
        for (int64_t step = 0; step < product->depth; step++) {
            int64_t start = product->origin + product->depth_offsets[step];
            int64_t factor = gx_ref_integer(left->tensor, origin + element_offset(left, row, step));
            gx_ref_spend(call, product->columns);
            for (int64_t column = 0; column < product->columns; column++)
                sums[row * product->columns + column] +=
                    (uint64_t)factor * (uint64_t)gx_ref_integer(
                                           product->right, start + product->column_offsets[column]);
        }
    }
}

static void widen_matrix(const gx_ref_product *product, const stack *left, int64_t origin,
                         double *out) {
    for (int64_t row = 0; row < product->rows; row++)
        for (int64_t step = 0; step < product->depth; step++)
            *out++ = gx_ref_real(left->tensor, origin + element_offset(left, row, step));
}

gx_tensor gx_ref_matmul(const gx_ref_call *call, const gx_tensor *left, const gx_tensor *right,
                        const gx_tensor *like) {
    stack first = stack_of(call->node, left, true);
    stack second = stack_of(call->node, right, false);
    gx_ref_product product = {.rows = first.shape[first.batch_rank],
                              .depth = first.shape[first.batch_rank + 1],
                              .columns = second.shape[second.batch_rank + 1],
                              .right = right};
    product.depth_offsets = gx_ref_steps(call, product.depth, element_offset(&second, 1, 0));
    product.column_offsets = gx_ref_steps(call, product.columns, element_offset(&second, 0, 1));
    double *matrix = GX_NEW_ARRAY(call->arena, double, (size_t)(product.rows * product.depth));
    product.left = matrix;

    gx_tensor sums = gx_ref_doubles(call, like);
    sums.type = gx_dtype_is_integer(left->type) ? GX_I64 : GX_F64;
    size_t batch_rank = first.batch_rank > second.batch_rank ? first.batch_rank : second.batch_rank;
    for (gx_ref_walk batch = gx_ref_walk_shape(batch_rank, like->shape); !batch.done;
         gx_ref_walk_on(call, &batch)) {
        int64_t start = batch.position * product.rows * product.columns;
        product.origin = matrix_origin(&second, &batch);
        if (sums.type == GX_I64) {
            multiply_integers(call, &product, &first, matrix_origin(&first, &batch),
                              (uint64_t *)sums.data + start);
            continue;
        }
        widen_matrix(&product, &first, matrix_origin(&first, &batch), matrix);
        product.sums = (double *)sums.data + start;
        gx_ref_multiply(call, &product);
    }
    return sums;
}

static gx_ref_activation activation_of(const gx_node *node) {
    float gamma = gx_node_float(node, "activation_gamma", NAN);
    return gx_ref_activation_named(gx_node_string(node, "activation", ""),
                                   gx_node_float(node, "activation_alpha", NAN),
                                   gx_node_float(node, "activation_beta", gamma));
}

static gx_status run_matmul(const gx_ref_call *call) {
    const gx_tensor *output = &call->outputs[0];
    double alpha = gx_node_float(call->node, "alpha", 1);
    double beta = gx_node_float(call->node, "beta", 1);
    const gx_tensor *addend = beta == 0 ? NULL : gx_ref_input(call, 2);
    gx_ref_activation activation = activation_of(call->node);
    gx_tensor sums = gx_ref_matmul(call, call->inputs[0], call->inputs[1], output);

    for (gx_ref_walk walk = gx_ref_walk_of(output); !walk.done; gx_ref_walk_on(call, &walk)) {
        int64_t own = addend ? gx_ref_broadcast(addend, walk.rank, walk.at) : 0;
        if (sums.type == GX_I64) {
            uint64_t sum = (uint64_t)(int64_t)alpha * ((uint64_t *)sums.data)[walk.position];
            sum += addend ? (uint64_t)(int64_t)beta * (uint64_t)gx_ref_integer(addend, own) : 0;
            gx_ref_set_integer(output, walk.position, (int64_t)sum);
        } else {
            double sum = alpha * ((double *)sums.data)[walk.position];
            sum += addend ? beta * gx_ref_real(addend, own) : 0;
            gx_ref_set_real(output, walk.position, gx_ref_activate(&activation, sum));
        }
    }
    return GX_OK;
}

static gx_status run_grouped(const gx_ref_call *call) {
    const gx_tensor *output = &call->outputs[0];
    const gx_tensor *bias = gx_ref_input(call, 3);
    stack weights = stack_of(call->node, call->inputs[1], false);
    const double *rows = gx_ref_widen(call, call->inputs[0]);
    double *sums = gx_ref_doubles(call, output).data;
    gx_ref_product product = {
        .rows = 1, .depth = weights.shape[1], .columns = weights.shape[2], .right = weights.tensor};
    product.depth_offsets = gx_ref_steps(call, product.depth, element_offset(&weights, 1, 0));
    product.column_offsets = gx_ref_steps(call, product.columns, element_offset(&weights, 0, 1));
    for (int64_t choice = 0; choice < output->shape[0] * output->shape[1]; choice++) {
        int64_t group = gx_ref_integer(call->inputs[2], choice);
        GX_TRY(gx_ref_index(call, group, weights.shape[0], false, &group));
        product.left = rows + choice / output->shape[1] * product.depth;
        product.origin = group * weights.strides[0];
        product.sums = sums + choice * product.columns;
        for (int64_t column = 0; bias && column < product.columns;
             column = gx_ref_next(call, column))
            product.sums[column] = gx_ref_real(bias, group * product.columns + column);
        gx_ref_multiply(call, &product);
    }
    gx_ref_store(output, sums);
    return GX_OK;
}

static const gx_ref_op standard_ops[] = {
    {"MatMul", run_matmul},
    {"Gemm", run_matmul},
    {"GroupedMatMul", run_grouped},
};

static const gx_ref_op microsoft_ops[] = {
    {"FusedMatMul", run_matmul},
    {"TransposeMatMul", run_matmul},
    {"FusedGemm", run_matmul},
};

const gx_ref_family gx_ref_matmuls = {"", standard_ops, GX_COUNT(standard_ops)};
const gx_ref_family gx_ref_fused_matmuls = {"com.microsoft", microsoft_ops,
                                            GX_COUNT(microsoft_ops)};
