/* Encodes a matrix, a band of rows on each thread, and measures what that loses. */
#include "base/checked.h"
#include "base/os/threads.h"
#include "base/q4_k.h"
#include "cli/quantize/quantize.h"

#include <graphexec_blockwise.h>
#include <math.h>
#include <string.h>

enum {
    BAND_ROWS = 32,
    SMALLEST_BLOCK = 32,
    LARGEST_BLOCK = 256,        /* that ONNX Runtime takes */
    FEWEST_FILTER_VALUES = 256, /* with fewer, the nodes that decode them take what is saved */
    HALF_PATTERNS = 1 << 16
};

static const cli_format formats[] = {
    {"int4", CLI_FORMAT_INTEGER, 32, 4},          {"int8", CLI_FORMAT_INTEGER, 32, 8},
    {"nf4", CLI_FORMAT_BOOK, 64, 4, GX_BOOK_NF4}, {"fp4", CLI_FORMAT_BOOK, 64, 4, GX_BOOK_FP4},
    {"q4_k", CLI_FORMAT_Q4_K, GX_Q4_K_VALUES, 4},
};

gx_status cli_format_find(const char *name, size_t block_size, cli_format *out, gx_error *error) {
    size_t index = 0;
    while (index < GX_COUNT(formats) && (!name || strcmp(formats[index].name, name) != 0))
        index++;
    if (index == GX_COUNT(formats))
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "gx quantize needs --format int4, int8, nf4, fp4 or q4_k");
    *out = formats[index];
    if (block_size == 0 || (int64_t)block_size == out->block_size)
        return GX_OK;
    if (out->kind == CLI_FORMAT_Q4_K)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the blocks of q4_k hold %d values",
                       GX_Q4_K_VALUES);
    if (block_size < SMALLEST_BLOCK || block_size > LARGEST_BLOCK ||
        (block_size & (block_size - 1)) != 0)
        return gx_fail(error, GX_INVALID_ARGUMENT, "--block-size takes 32, 64, 128 or 256");
    out->block_size = (int64_t)block_size;
    return GX_OK;
}

size_t cli_matrix_packed_bytes(const cli_matrix *matrix) {
    return gx_tensor_bytes(&matrix->codes) +
           (matrix->scales.type == GX_NONE ? 0 : gx_tensor_bytes(&matrix->scales));
}

typedef struct band_result {
    gx_status status;
    double squares;
    double squared_errors;
    double largest_error;
} band_result;

typedef struct encoding {
    const cli_format *format;
    const cli_matrix *matrix;
    const float *halves; /* the value of each 16-bit pattern; NULL for float32 */
    int64_t band_rows;
    int64_t pitch; /* of a row as it is encoded, padding included */
    band_result *results;
} encoding;

/* `count` values that start a block, at `first` in the padded matrix. */
typedef struct band {
    int64_t first;
    int64_t count;
    const float *values;
    float *decoded;
} band;

/* ---- Formats ---- */

/* The value of the greatest magnitude gets code 0, which lies furthest from the zero point. */
static void encode_integer_block(const encoding *job, const band *part, int64_t start) {
    const cli_matrix *matrix = job->matrix;
    int64_t bits = job->format->bits;
    int64_t end = start + job->format->block_size;
    float zero = (float)(1 << (bits - 1));
    float extreme = 0;
    for (int64_t i = start; i < end; i++)
        extreme = fabsf(part->values[i]) > fabsf(extreme) ? part->values[i] : extreme;
    int64_t block = (part->first + start) / job->format->block_size;
    gx_element_set_real(matrix->scales.type, matrix->scales.data, block, extreme / -zero);
    float scale = (float)gx_element_real(matrix->scales.type, matrix->scales.data, block);
    uint8_t *codes = matrix->codes.data;
    for (int64_t i = start; i < end; i++) {
        int code =
            gx_nearest_code(scale != 0 ? part->values[i] / scale + zero : zero, (1 << bits) - 1);
        int64_t bit = (part->first + i) * bits;
        codes[bit / 8] |= (uint8_t)(code << bit % 8);
        part->decoded[i] = ((float)code - zero) * scale;
    }
}

static void encode_q4_k_block(const encoding *job, const band *part, int64_t start) {
    uint8_t *block = job->matrix->codes.data;
    block += (part->first + start) / GX_Q4_K_VALUES * GX_Q4_K_BYTES;
    gx_q4_k_encode(part->values + start, block);
    gx_q4_k_decode(block, part->decoded + start);
}

/* An absmax is one of the values, so their type holds it exactly. */
static gx_status encode_by_book(const encoding *job, const band *part, float *absmax) {
    const cli_matrix *matrix = job->matrix;
    int64_t block_size = job->format->block_size;
    gx_blockwise packed = {sizeof packed,
                           (gx_book)job->format->book,
                           part->count,
                           block_size,
                           (uint8_t *)matrix->codes.data + part->first / 2,
                           absmax};
    gx_options options = {.size = sizeof options, .threads = 1};
    gx_quantizer *quantizer = NULL;
    GX_TRY(gx_quantizer_open(GX_MEMORY_HOST, &options, cli_allocator(), &quantizer, NULL));
    gx_status status = gx_quantize(quantizer, GX_F32, part->values, &packed, NULL, NULL);
    if (status == GX_OK)
        status = gx_dequantize(quantizer, &packed, GX_F32, part->decoded, NULL, NULL);
    gx_quantizer_close(quantizer);
    for (int64_t block = 0; block < gx_ceil_div(part->count, block_size); block++)
        gx_element_set_real(matrix->scales.type, matrix->scales.data,
                            part->first / block_size + block, absmax[block]);
    return status;
}

/* ---- Bands ---- */

static void read_band(const encoding *job, int64_t first_row, int64_t rows, float *out) {
    const cli_matrix *matrix = job->matrix;
    int64_t row_stride = matrix->is_transposed ? 1 : matrix->depth;
    int64_t step_stride = matrix->is_transposed ? matrix->rows : 1;
    for (int64_t start = 0; start < matrix->depth; start += BAND_ROWS) {
        int64_t end = gx_min(start + BAND_ROWS, matrix->depth);
        for (int64_t row = 0; row < rows; row++) {
            for (int64_t step = start; step < end; step++) {
                int64_t at = (first_row + row) * row_stride + step * step_stride;
                out[row * job->pitch + step] =
                    job->halves ? job->halves[((const uint16_t *)matrix->values.data)[at]]
                                : ((const float *)matrix->values.data)[at];
            }
        }
    }
}

static void measure_band(const encoding *job, const band *part, band_result *result) {
    for (int64_t start = 0; start < part->count; start += job->pitch) {
        for (int64_t i = start; i < start + job->matrix->depth; i++) {
            double error = fabs((double)part->decoded[i] - part->values[i]);
            result->squares += (double)part->values[i] * part->values[i];
            result->squared_errors += error * error;
            result->largest_error = error > result->largest_error ? error : result->largest_error;
        }
    }
}

static void encode_band(void *context, size_t number) {
    const encoding *job = context;
    const cli_format *format = job->format;
    int64_t first_row = (int64_t)number * job->band_rows;
    int64_t rows = gx_min(job->band_rows, job->matrix->rows - first_row);
    int64_t count = rows * job->pitch;
    size_t floats = (size_t)(2 * count + gx_ceil_div(count, format->block_size));
    float *memory = gx_allocate(cli_allocator(), floats, sizeof *memory);
    band_result result = {memory ? GX_OK : GX_NO_MEMORY};
    if (memory) {
        band part = {first_row * job->pitch, count, memory, memory + count};
        read_band(job, first_row, rows, memory);
        if (format->kind == CLI_FORMAT_BOOK)
            result.status = encode_by_book(job, &part, memory + 2 * count);
        for (int64_t at = 0; at < count && format->kind != CLI_FORMAT_BOOK;
             at += format->block_size)
            (format->kind == CLI_FORMAT_Q4_K ? encode_q4_k_block : encode_integer_block)(job, &part,
                                                                                         at);
        measure_band(job, &part, &result);
    }
    job->results[number] = result;
    gx_release(cli_allocator(), memory);
}

static gx_status make_tables(gx_arena *arena, const cli_format *format, cli_matrix *matrix,
                             gx_error *error) {
    int64_t blocks = gx_ceil_div(matrix->depth, format->block_size);
    int64_t shape[] = {matrix->rows, blocks, format->block_size * format->bits / 8};
    if (format->kind == CLI_FORMAT_Q4_K) {
        shape[1] *= GX_Q4_K_BYTES;
        return gx_tensor_make(arena, GX_U8, 2, shape, &matrix->codes, error);
    }
    if (format->kind == CLI_FORMAT_INTEGER) {
        GX_TRY(gx_tensor_make(arena, GX_U8, 3, shape, &matrix->codes, error));
        return gx_tensor_make(arena, matrix->values.type, 2, shape, &matrix->scales, error);
    }
    shape[0] = gx_ceil_div(matrix->rows * matrix->depth, 2);
    shape[1] = gx_ceil_div(matrix->rows * matrix->depth, format->block_size);
    GX_TRY(gx_tensor_make(arena, GX_U8, 1, &shape[0], &matrix->codes, error));
    return gx_tensor_make(arena, matrix->values.type, 1, &shape[1], &matrix->scales, error);
}

static const float *list_halves(gx_dtype type) {
    static float values[2][HALF_PATTERNS];
    if (type == GX_F32)
        return NULL;
    float *list = values[type == GX_BF16];
    for (int pattern = list[1] == 0 ? 0 : HALF_PATTERNS; pattern < HALF_PATTERNS; pattern++)
        list[pattern] = (float)gx_element_real(type, &(uint16_t){(uint16_t)pattern}, 0);
    return list;
}

static gx_status encode_rows(gx_arena *arena, const cli_format *format, size_t threads,
                             cli_matrix *matrix, gx_error *error) {
    GX_TRY(make_tables(arena, format, matrix, error));
    if (cli_matrix_packed_bytes(matrix) >= gx_tensor_bytes(&matrix->values)) {
        matrix->kept_because = "its rows are so short that whole blocks would be no smaller";
        return GX_OK;
    }
    encoding job = {format, matrix, list_halves(matrix->values.type), BAND_ROWS, matrix->depth};
    if (format->kind != CLI_FORMAT_BOOK)
        job.pitch = gx_ceil_div(matrix->depth, format->block_size) * format->block_size;
    while (job.band_rows * job.pitch % format->block_size != 0)
        job.band_rows *= 2;
    size_t bands = (size_t)gx_ceil_div(matrix->rows, job.band_rows);
    job.results = GX_NEW_ARRAY(arena, band_result, bands);
    gx_parallel_for(bands, threads, encode_band, &job);

    band_result total = {GX_OK};
    for (size_t i = 0; i < bands; i++) {
        if (job.results[i].status != GX_OK)
            return gx_fail(error, job.results[i].status, "out of host memory");
        total.squares += job.results[i].squares;
        total.squared_errors += job.results[i].squared_errors;
        matrix->largest_error = fmax(matrix->largest_error, job.results[i].largest_error);
    }
    if (!isfinite(total.squared_errors))
        matrix->kept_because = "it holds a NaN, an infinity or a number too large for the format";
    matrix->error = total.squares > 0 ? sqrt(total.squared_errors / total.squares) : 0;
    return GX_OK;
}

/* Blocks would run across taps and channels, and 4 bits cost a convolution too much. */
static gx_status encode_filter(gx_arena *arena, size_t threads, cli_matrix *matrix,
                               gx_error *error) {
    const gx_tensor *values = &matrix->values;
    if (gx_tensor_count(values) < FEWEST_FILTER_VALUES) {
        matrix->kept_because = "it is too small to gain";
        return GX_OK;
    }
    GX_TRY(encode_rows(arena, &(cli_format){"int8", CLI_FORMAT_INTEGER, matrix->depth, 8}, threads,
                       matrix, error));
    for (int64_t i = 0, count = gx_tensor_count(values); i < count; i++)
        ((uint8_t *)matrix->codes.data)[i] ^= 1U << 7;
    int64_t *column = GX_NEW_ARRAY(arena, int64_t, values->rank);
    for (size_t axis = 0; axis < values->rank; axis++)
        column[axis] = axis == 0 ? matrix->rows : 1;
    matrix->codes.type = GX_I8;
    matrix->codes.rank = matrix->scales.rank = values->rank;
    matrix->codes.shape = values->shape;
    matrix->scales.shape = column;
    return GX_OK;
}

gx_status cli_matrix_encode(gx_arena *arena, const cli_format *format, size_t threads,
                            cli_matrix *matrix, gx_error *error) {
    return matrix->is_filter ? encode_filter(arena, threads, matrix, error)
                             : encode_rows(arena, format, threads, matrix, error);
}
