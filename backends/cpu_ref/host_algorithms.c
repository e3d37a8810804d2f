/* MurmurHash3 and DynamicTimeWarping. */
#include "backends/cpu_ref/support.h"

#include <math.h>

static uint32_t rotate(uint32_t word, int count) {
    return word << count | word >> (32 - count);
}

/* The variant x86_32, which scikit-learn's FeatureHasher uses. */
static uint32_t murmur_hash(const uint8_t *bytes, size_t size, uint32_t hash) {
    for (size_t start = 0; start < size; start += 4) {
        uint32_t word = 0;
        for (size_t k = 0; k < 4 && start + k < size; k++)
            word |= (uint32_t)bytes[start + k] << 8 * k;
        hash ^= rotate(word * 0xcc9e2d51U, 15) * 0x1b873593U;
        if (start + 4 <= size)
            hash = rotate(hash, 13) * 5 + 0xe6546b64U;
    }
    hash ^= (uint32_t)size;
    hash = (hash ^ hash >> 16) * 0x85ebca6bU;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35U;
    return hash ^ hash >> 16;
}

static gx_status run_hash(const gx_ref_call *call) {
    const gx_tensor *keys = call->inputs[0];
    uint32_t seed = (uint32_t)gx_node_int(call->node, "seed", 0);
    size_t width = (size_t)gx_dtype_bits(keys->type) / 8;
    int64_t count = gx_tensor_count(keys);
    for (int64_t i = 0; i < count; i++) {
        gx_string key = keys->type == GX_STRING
                            ? ((const gx_string *)keys->data)[i]
                            : (gx_string){(const char *)keys->data + (size_t)i * width, width};
        gx_ref_spend(call, (int64_t)key.size);
        ((uint32_t *)call->outputs->data)[i] =
            murmur_hash((const uint8_t *)key.bytes, key.size, seed);
    }
    return GX_OK;
}

/* How the cheapest path reaches a cell, as bits. */
enum {
    FROM_ABOVE = 1,
    FROM_LEFT = 2
};

/* Sums are float32, and any tie goes to the left, as in Whisper's own alignment. */
static uint8_t *trace_paths(const gx_ref_call *call, int64_t rows, int64_t columns) {
    const float *costs = call->inputs[0]->data;
    uint8_t *moves = GX_NEW_ARRAY(call->arena, uint8_t, (size_t)(rows * columns));
    float *sums = GX_NEW_ARRAY(call->arena, float, (size_t)columns);
    for (int64_t row = 0; row < rows; row++) {
        gx_ref_spend(call, columns);
        float diagonal = row == 0 ? 0 : INFINITY;
        float left = INFINITY;
        for (int64_t column = 0; column < columns; column++) {
            float above = row == 0 ? INFINITY : sums[column];
            uint8_t move = FROM_LEFT;
            if (diagonal < above && diagonal < left)
                move = FROM_ABOVE | FROM_LEFT;
            else if (above < diagonal && above < left)
                move = FROM_ABOVE;
            float best = move == FROM_LEFT ? left : move == FROM_ABOVE ? above : diagonal;
            moves[row * columns + column] = move;
            left = sums[column] = best + costs[row * columns + column];
            diagonal = above;
        }
    }
    return moves;
}

static gx_status run_warping(const gx_ref_call *call) {
    const gx_tensor *costs = call->inputs[0];
    int64_t shape[] = {2, 0};
    if (gx_tensor_count(costs) == 0)
        return gx_ref_make(call, 0, GX_I32, 2, shape);
    int64_t rows = costs->shape[costs->rank - 2];
    int64_t columns = costs->shape[costs->rank - 1];
    const uint8_t *moves = trace_paths(call, rows, columns);
    int64_t *cells = GX_NEW_ARRAY(call->arena, int64_t, (size_t)(rows + columns));
    for (int64_t row = rows - 1, column = columns - 1; row >= 0 && column >= 0;) {
        int64_t cell = cells[shape[1]++] = row * columns + column;
        row -= (moves[cell] & FROM_ABOVE) != 0;
        column -= (moves[cell] & FROM_LEFT) != 0;
    }
    GX_TRY(gx_ref_make(call, 0, GX_I32, 2, shape));
    for (int64_t step = 0; step < shape[1]; step++) {
        int64_t cell = cells[shape[1] - 1 - step];
        gx_ref_set_integer(call->outputs, step, cell / columns);
        gx_ref_set_integer(call->outputs, shape[1] + step, cell % columns);
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {{"MurmurHash3", run_hash}, {"DynamicTimeWarping", run_warping}};

const gx_ref_family gx_ref_host_algorithms = {"com.microsoft", ops, GX_COUNT(ops)};
