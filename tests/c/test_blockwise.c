/* NF4 and FP4 through the public API: refusals, and CUDA against the host. The host is compared
 * with bitsandbytes in tests/python/test_blockwise.py. */
#include "backends/cuda/device.h"
#include "base/checked.h"
#include "base/dtype.h"
#include "tests/c/support/test.h"

#include <math.h>
#include <string.h>

enum {
    ARRAY_COUNT = 7,
    SPARE_BYTES = 32
};

typedef struct rig {
    gx_device *device;
    gx_quantizer *on_host;
    gx_quantizer *on_device;
    gx_error error;
} rig;

typedef struct trial {
    gx_dtype type;
    gx_book book;
    int64_t block_size;
    int64_t count;
    bool is_nested;
    bool is_misaligned;
} trial;

static int open_rig(void **state) {
    rig *bench = test_calloc(1, sizeof *bench);
    *state = bench;
    return gx_quantizer_open(GX_MEMORY_HOST, NULL, NULL, &bench->on_host, NULL) != GX_OK;
}

static int close_rig(void **state) {
    rig *bench = *state;
    gx_quantizer_close(bench->on_host);
    gx_quantizer_close(bench->on_device);
    gx_cuda_backend.close(bench->device);
    test_free(bench);
    return 0;
}

static void check(const rig *bench, gx_status status) {
    if (status != GX_OK)
        fail_msg("%s", bench->error.message);
}

static void open_device(rig *bench, const char *target) {
    gx_device_options options = {
        .allocator = gx_allocator_default(), .threads = 1, .target = target};
    gx_status status = gx_cuda_backend.open(&options, &bench->device, &bench->error);
    if (status == GX_UNAVAILABLE)
        gx_test_lacks(target ? "nvrtc" : "cuda", bench->error.message);
    check(bench, status);
}

/* Blocks take turns to be ordinary, zero, tiny, huge, on the limits, and with NaN. */
static double sample(const trial *form, int64_t index) {
    static const double scales[] = {1, 0, 1e-39, 6e4, 1e-6};
    static const double strange[] = {1, NAN, -0.0};
    const gx_code_book *book = gx_code_book_of(form->book);
    size_t turn = (size_t)(index / form->block_size) % (GX_COUNT(scales) + 2);
    if (turn < GX_COUNT(scales))
        return scales[turn] * sin((double)index * 1.7);
    if (turn == GX_COUNT(scales) || form->is_nested) {
        float limit = book->limits[(size_t)index / 2 % book->limit_count];
        return index % form->block_size == 0 ? 1 : index % 2 ? limit : nextafterf(limit, 1);
    }
    return strange[index % 3];
}

/* Lays all arrays out in one stretch of memory, with room between them to show stray writes. */
static size_t lay_out(const trial *form, size_t offsets[ARRAY_COUNT]) {
    size_t element = gx_dtype_bits(form->type) / 8;
    size_t count = (size_t)form->count;
    size_t blocks = (size_t)gx_ceil_div(form->count, form->block_size);
    const size_t sizes[ARRAY_COUNT] = {
        count * element, count * element, count / 2 + 1, 4 * blocks, blocks, blocks / 64 + 4, 4};
    size_t end = 0;
    for (size_t i = 0; i < ARRAY_COUNT; i++) {
        offsets[i] = end + (form->is_misaligned ? 4 : 0);
        end += (sizes[i] / SPARE_BYTES + 2) * SPARE_BYTES;
    }
    return end;
}

static void round_trip(rig *bench, gx_quantizer *quantizer, const trial *form, char *memory) {
    size_t at[ARRAY_COUNT];
    lay_out(form, at);
    gx_blockwise packed = {sizeof packed,
                           form->book,
                           form->count,
                           form->block_size,
                           memory + at[2],
                           (float *)(memory + at[3]),
                           form->is_nested,
                           (uint8_t *)(memory + at[4]),
                           (float *)(memory + at[5]),
                           (float *)(memory + at[6])};
    void *stream = gx_cuda_device_of(bench->device)->stream;
    check(bench,
          gx_quantize(quantizer, form->type, memory + at[0], &packed, stream, &bench->error));
    check(bench,
          gx_dequantize(quantizer, &packed, form->type, memory + at[1], stream, &bench->error));
}

static void compare_with_host(rig *bench, const trial *form) {
    size_t at[ARRAY_COUNT];
    size_t size = lay_out(form, at);
    char *expected = test_calloc(size, 1);
    char *actual = test_calloc(size, 1);
    for (int64_t index = 0; index < form->count; index++)
        gx_element_set_real(form->type, expected + at[0], index, sample(form, index));

    gx_span span = {.size = size};
    check(bench, gx_cuda_backend.alloc(bench->device, size, &span.block, &bench->error));
    check(bench, gx_cuda_backend.write(bench->device, span, expected, &bench->error));
    round_trip(bench, bench->on_device, form, gx_cuda_backend.address(bench->device, span));
    check(bench, gx_cuda_backend.read(bench->device, span, actual, &bench->error));
    gx_cuda_backend.free(bench->device, span.block);

    round_trip(bench, bench->on_host, form, expected);
    assert_memory_equal(actual, expected, size);
    test_free(expected);
    test_free(actual);
}

static const trial trials[] = {
    {GX_F16, GX_BOOK_NF4, 64, 40001, true}, {GX_F16, GX_BOOK_NF4, 64, 3001, false, true},
    {GX_F16, GX_BOOK_NF4, 64, 1, true},     {GX_F32, GX_BOOK_FP4, 32, 9000},
    {GX_F32, GX_BOOK_NF4, 128, 5121},       {GX_BF16, GX_BOOK_FP4, 256, 70000, true},
    {GX_BF16, GX_BOOK_NF4, 512, 4096},      {GX_F32, GX_BOOK_NF4, 4096, 30001},
};

static void cuda_gives_the_bytes_of_the_host(void **state) {
    rig *bench = *state;
    open_device(bench, NULL);
    check(bench, gx_quantizer_open(GX_MEMORY_CUDA, NULL, NULL, &bench->on_device, &bench->error));
    for (size_t i = 0; i < GX_COUNT(trials); i++)
        compare_with_host(bench, &trials[i]);
}

/* A target compiles all that the job needs, and only then finds that it cannot run. */
static void the_kernels_compile_without_a_gpu(void **state) {
    rig *bench = *state;
    float nested_book[GX_NESTED_CODES] = {0};
    open_device(bench, "sm_80");
    gx_blockwise_job job = {.type = GX_F16, .values = nested_book, .nested_book = nested_book};
    job.packed = (gx_blockwise){.count = 1, .block_size = 64, .is_nested = true};
    assert_int_equal(gx_cuda_backend.convert_blocks(bench->device, &job, NULL), GX_UNAVAILABLE);
    job.quantizes = true;
    assert_int_equal(gx_cuda_backend.convert_blocks(bench->device, &job, NULL), GX_UNAVAILABLE);
    job.packed.count = (int64_t)1 << 32; /* only the first step has a form for each width */
    assert_int_equal(gx_cuda_backend.convert_blocks(bench->device, &job, NULL), GX_UNAVAILABLE);
    assert_int_equal(gx_cuda_backend.info(bench->device)->kernels_loaded, 6);
}

static void assert_refused(rig *bench, gx_dtype type, gx_blockwise packed, const char *cause) {
    const float values[2] = {0};
    packed.size = sizeof packed;
    assert_int_equal(gx_quantize(bench->on_host, type, values, &packed, NULL, &bench->error),
                     GX_INVALID_ARGUMENT);
    assert_non_null(strstr(bench->error.message, cause));
}

static void a_bad_call_names_its_cause(void **state) {
    uint8_t code = 0;
    float absmax = 0;
    assert_refused(*state, GX_I8, (gx_blockwise){.block_size = 64}, "int8");
    assert_refused(*state, GX_F32, (gx_blockwise){.book = 2, .block_size = 64}, "book 2");
    assert_refused(*state, GX_F32, (gx_blockwise){.block_size = 96}, "96");
    assert_refused(*state, GX_F32, (gx_blockwise){.count = -1, .block_size = 64}, "-1");
    gx_blockwise packed = {.count = 2, .block_size = 64, .codes = &code};
    assert_refused(*state, GX_F32, packed, "`absmax` is NULL");
    packed.absmax = &absmax;
    packed.is_nested = true;
    assert_refused(*state, GX_F32, packed, "`absmax_codes` is NULL");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_bad_call_names_its_cause, open_rig, close_rig),
        cmocka_unit_test_setup_teardown(the_kernels_compile_without_a_gpu, open_rig, close_rig),
        cmocka_unit_test_setup_teardown(cuda_gives_the_bytes_of_the_host, open_rig, close_rig),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
