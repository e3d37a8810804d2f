/* Weights stored as small codes with a scale for each block: GatherBlockQuantized, MatMulNBits. */
#include "backends/cpu_ref/support.h"

#include <math.h>

typedef struct quantized_table {
    int64_t bits;
    int64_t block_size;
    const gx_tensor *codes;
    const gx_tensor *scales;
    const gx_tensor *zero_points;
    int64_t codes_per_row;  /* padding included */
    int64_t blocks_per_row; /* entries in a row of the scales */
} quantized_table;

static quantized_table table_of(const gx_ref_call *call, size_t codes) {
    return (quantized_table){.bits = gx_node_int(call->node, "bits", 4),
                             .block_size = gx_node_int(call->node, "block_size", 128),
                             .codes = call->inputs[codes],
                             .scales = call->inputs[2],
                             .zero_points = gx_ref_input(call, 3)};
}

/* Entry `position` of a tensor whose rows hold `length`. Bytes are packed, a row at a time. */
static double read_entry(const gx_tensor *tensor, int64_t bits, int64_t length, int64_t position) {
    if (tensor->type != GX_U8)
        return gx_ref_real(tensor, position);
    int64_t row_bytes = gx_ceil_div(length * bits, 8);
    int64_t bit = position % length * bits;
    unsigned byte = ((const uint8_t *)tensor->data)[position / length * row_bytes + bit / 8];
    return (byte >> (bit % 8)) % (1U << bits);
}

static double read_value(const quantized_table *table, int64_t code, int64_t block) {
    double zero = table->codes->type == GX_U8 ? (double)(1U << table->bits) / 2 : 0;
    if (table->zero_points)
        zero = read_entry(table->zero_points, table->bits, table->blocks_per_row, block);
    return (read_entry(table->codes, table->bits, table->codes_per_row, code) - zero) *
           gx_ref_real(table->scales, block);
}

static gx_status run_gather(const gx_ref_call *call) {
    const gx_tensor *indices = call->inputs[1];
    const gx_tensor *output = &call->outputs[0];
    quantized_table table = table_of(call, 0);
    size_t rank = table.codes->rank;
    size_t gather_axis = gx_ref_axis(gx_node_int(call->node, "gather_axis", 0), rank);
    size_t quantize_axis = gx_ref_axis(gx_node_int(call->node, "quantize_axis", 1), rank);
    int64_t *shape = gx_arena_copy(call->arena, table.codes->shape, rank, sizeof(*shape));
    if (table.codes->type == GX_U8)
        shape[rank - 1] *= 8 / table.bits;
    gx_tensor unpacked = {.rank = rank, .shape = shape};
    table.codes_per_row = shape[rank - 1];
    table.blocks_per_row = table.scales->shape[rank - 1];

    for (gx_ref_walk walk = gx_ref_walk_of(output); !walk.done; gx_ref_walk_on(call, &walk)) {
        int64_t at[GX_MAX_RANK] = {0};
        for (size_t axis = 0; axis < rank; axis++)
            if (axis != gather_axis)
                at[axis] = walk.at[axis < gather_axis ? axis : axis + indices->rank - 1];
        int64_t index = gx_ref_integer(indices, gx_ref_position(indices, walk.at + gather_axis));
        GX_TRY(gx_ref_index(call, index, shape[gather_axis], true, &at[gather_axis]));
        int64_t code = gx_ref_position(&unpacked, at);
        at[quantize_axis] /= table.block_size;
        gx_ref_set_real(output, walk.position,
                        read_value(&table, code, gx_ref_position(table.scales, at)));
    }
    return GX_OK;
}

/* The block of each position along the depth. */
static gx_status read_blocks(const gx_ref_call *call, const quantized_table *table, int64_t depth,
                             int64_t *out) {
    const gx_tensor *groups = gx_ref_input(call, 4);
    for (int64_t step = 0; step < depth; step = gx_ref_next(call, step)) {
        int64_t block = groups ? gx_ref_integer(groups, step) : step / table->block_size;
        GX_TRY(gx_ref_index(call, block, table->blocks_per_row, false, &out[step]));
    }
    return GX_OK;
}

/* What accuracy_level 4 lets a backend do to its activations. Only a run that measures the effects
 * of rounding does so too. */
static const double *rounded_to_bytes(const gx_ref_call *call, const double *values, int64_t rows,
                                      int64_t depth) {
    const int64_t block = 32;
    double *rounded = GX_NEW_ARRAY(call->arena, double, (size_t)(rows * depth));
    for (int64_t first = 0, end = 0; first < rows * depth; first = end) {
        end = first + gx_min(block, depth - first % depth);
        double step = 0;
        for (int64_t i = first; i < end; i++)
            step = fmax(step, fabs(values[i]) / INT8_MAX);
        for (int64_t i = first; i < end; i++)
            rounded[i] = step > 0 ? nearbyint(values[i] / step) * step : values[i];
    }
    return rounded;
}

static gx_status run_matmul(const gx_ref_call *call) {
    const gx_tensor *bias = gx_ref_input(call, 5);
    int64_t depth = gx_node_int(call->node, "K", 0);
    int64_t columns = gx_node_int(call->node, "N", 0);
    int64_t rows = gx_tensor_count(&call->outputs[0]) / columns;
    quantized_table table = table_of(call, 1);
    table.blocks_per_row = gx_ceil_div(depth, table.block_size);
    table.codes_per_row = table.blocks_per_row * table.block_size;
    int64_t *blocks = GX_NEW_ARRAY(call->arena, int64_t, (size_t)depth);
    GX_TRY(read_blocks(call, &table, depth, blocks));

    const double *left = gx_ref_widen(call, call->inputs[0]);
    if (call->level_error != 0 && gx_node_int(call->node, "accuracy_level", 0) == 4)
        left = rounded_to_bytes(call, left, rows, depth);
    double *weights = GX_NEW_ARRAY(call->arena, double, (size_t)depth);
    for (int64_t column = 0; column < columns; column++) {
        for (int64_t step = 0; step < depth; step++)
            weights[step] = read_value(&table, column * table.codes_per_row + step,
                                       column * table.blocks_per_row + blocks[step]);
        for (int64_t row = 0; row < rows; row++) {
            double sum = bias ? gx_ref_real(bias, column) : 0;
            gx_ref_spend(call, depth);
            for (int64_t step = 0; step < depth; step++)
                sum += left[row * depth + step] * weights[step];
            gx_ref_set_real(&call->outputs[0], row * columns + column, sum);
        }
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"GatherBlockQuantized", run_gather},
    {"MatMulNBits", run_matmul},
};

const gx_ref_family gx_ref_block_quantized = {"com.microsoft", ops, GX_COUNT(ops)};
