/* Matmuls on the 4-bit weights of other libraries: MatMulBnb4 and MatMulQ4K. */
#include "backends/cpu_ref/support.h"
#include "base/codebooks.h"
#include "base/q4_k.h"

/* Fills `weights`, which has room for whole Q4_K blocks, with those of one column. */
typedef void (*column_decoder)(const gx_ref_call *call, int64_t column, int64_t depth,
                               float *weights);

static gx_status multiply(const gx_ref_call *call, column_decoder decode) {
    const gx_tensor *input = call->inputs[0];
    const gx_tensor *output = &call->outputs[0];
    int64_t depth = input->shape[input->rank - 1];
    int64_t columns = output->shape[output->rank - 1];
    int64_t rows = gx_ref_span(output, 0, output->rank - 1);
    const double *left = gx_ref_widen(call, input);
    float *weights = GX_NEW_ARRAY(call->arena, float, (size_t)depth + GX_Q4_K_VALUES);
    for (int64_t column = 0; column < columns; column++) {
        decode(call, column, depth, weights);
        for (int64_t row = 0; row < rows; row++) {
            double sum = 0;
            gx_ref_spend(call, depth);
            for (int64_t step = 0; step < depth; step++)
                sum += left[row * depth + step] * weights[step];
            gx_ref_set_real(output, row * columns + column, sum);
        }
    }
    return GX_OK;
}

static void decode_by_book(const gx_ref_call *call, int64_t column, int64_t depth, float *weights) {
    const gx_codebook *book = gx_codebook_of((gx_book)gx_node_int(call->node, "quant_type", 0));
    int64_t block_size = gx_node_int(call->node, "block_size", 0);
    const uint8_t *codes = call->inputs[1]->data;
    for (int64_t step = 0; step < depth; step = gx_ref_next(call, step)) {
        int64_t index = column * depth + step;
        unsigned code = index % 2 ? codes[index / 2] & 15U : codes[index / 2] >> 4;
        weights[step] =
            book->values[code] * (float)gx_ref_real(call->inputs[2], index / block_size);
    }
}

static void decode_q4_k(const gx_ref_call *call, int64_t column, int64_t depth, float *weights) {
    const uint8_t *bytes = call->inputs[1]->data;
    int64_t blocks = gx_ceil_div(depth, GX_Q4_K_VALUES);
    for (int64_t block = 0; block < blocks; block = gx_ref_next(call, block))
        gx_q4_k_decode(bytes + (column * blocks + block) * GX_Q4_K_BYTES,
                       weights + block * GX_Q4_K_VALUES);
}

static gx_status run_book_matmul(const gx_ref_call *call) {
    return multiply(call, decode_by_book);
}

static gx_status run_q4_k_matmul(const gx_ref_call *call) {
    return multiply(call, decode_q4_k);
}

static const gx_ref_op microsoft_ops[] = {{"MatMulBnb4", run_book_matmul}};
static const gx_ref_op own_ops[] = {{"MatMulQ4K", run_q4_k_matmul}};

const gx_ref_family gx_ref_bitsandbytes = {"com.microsoft", microsoft_ops, GX_COUNT(microsoft_ops)};
const gx_ref_family gx_ref_ggml = {"graphexec", own_ops, GX_COUNT(own_ops)};
