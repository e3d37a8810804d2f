/* NF4 and FP4 through the public API: refusals, and each backend against the oracle. The host is
 * compared with bitsandbytes in tests/python/test_blockwise.py. */
#include "backends/cuda/runtime/device.h"
#include "base/checked.h"
#include "base/dtype.h"
#include "tests/c/support/budget.h"
#include "tests/c/support/test.h"

#ifdef GX_HAS_WEBGPU
#include "backends/webgpu/runtime/device.h"
#endif

#include <float.h>
#include <math.h>
#include <string.h>

enum {
    DECODED = GX_BLOCKWISE_ARRAYS,
    ARRAY_COUNT,
    SPARE_BYTES = 32, /* after each array, to show stray writes */
    UNTOUCHED = 0x5a
};

typedef struct rig {
    const gx_backend *backend; /* NULL for the host */
    gx_device *device;
    void *stream;
    gx_quantizer *oracle;
    gx_quantizer *tested;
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
    gx_options options = {.size = sizeof options, .backends = "cpu_ref"};
    return gx_quantizer_open(GX_MEMORY_HOST, &options, NULL, &bench->oracle, NULL) != GX_OK;
}

static int close_rig(void **state) {
    rig *bench = *state;
    gx_quantizer_close(bench->oracle);
    gx_quantizer_close(bench->tested);
    if (bench->device)
        bench->backend->close(bench->device);
    test_free(bench);
    return 0;
}

static void check(const rig *bench, gx_status status) {
    if (status != GX_OK)
        fail_msg("%s", bench->error.message);
}

static void open_device(rig *bench, const gx_backend *backend, const char *target) {
    gx_device_options options = {
        .allocator = gx_allocator_default(), .threads = 1, .target = target};
    bench->backend = backend;
    gx_status status = backend->open(&options, &bench->device, &bench->error);
    if (status == GX_UNAVAILABLE)
        gx_test_lacks(target ? "nvrtc" : backend->name, bench->error.message);
    check(bench, status);
}

static const double scales[] = {1, 0, 1e-39, 6e4, 1e-6};

static size_t turn_of(const trial *form, int64_t index) {
    return (size_t)(index / form->block_size) % (GX_COUNT(scales) + 2);
}

/* Blocks take turns to be ordinary, zero, tiny, huge, on the limits, and with NaN. */
static double sample(const trial *form, int64_t index) {
    static const double strange[] = {1, NAN, -0.0};
    const gx_codebook *book = gx_codebook_of(form->book);
    size_t turn = turn_of(form, index);
    if (scales[turn % GX_COUNT(scales)] > 1 && form->type != GX_F16 && !form->is_nested)
        return 3e38 * sin((double)index * 1.7);
    if (turn < GX_COUNT(scales))
        return scales[turn] * sin((double)index * 1.7);
    if (turn == GX_COUNT(scales) || form->is_nested) {
        float limit = book->limits[(size_t)index / 2 % book->limit_count];
        return index % form->block_size == 0 ? 1 : index % 2 ? limit : nextafterf(limit, 1);
    }
    return strange[index % 3];
}

/* A trial's arrays on the host, with their copies on a device. */
typedef struct arrays {
    uint8_t *bytes[ARRAY_COUNT];
    gx_span spans[ARRAY_COUNT];
    size_t start; /* of the elements in each */
} arrays;

static arrays make_arrays(const trial *form) {
    gx_blockwise_job job = {.type = form->type, .packed.block_size = form->block_size};
    arrays made = {.start = form->is_misaligned ? 4 : 0};
    for (size_t i = 0; i < ARRAY_COUNT; i++) {
        made.spans[i].size = gx_blockwise_bytes(&job, i % DECODED, form->count) + SPARE_BYTES;
        made.bytes[i] = memset(test_malloc(made.spans[i].size), UNTOUCHED, made.spans[i].size);
    }
    for (int64_t index = 0; index < form->count; index++)
        gx_element_set_real(form->type, made.bytes[0] + made.start, index, sample(form, index));
    return made;
}

static void free_arrays(const arrays *made) {
    for (size_t i = 0; i < ARRAY_COUNT; i++)
        test_free(made->bytes[i]);
}

static gx_blockwise packed_at(const trial *form, void *const *at) {
    return (gx_blockwise){sizeof(gx_blockwise),
                          form->book,
                          form->count,
                          form->block_size,
                          at[1],
                          at[2],
                          form->is_nested,
                          at[3],
                          at[4],
                          at[5]};
}

static void round_trip(rig *bench, gx_quantizer *quantizer, const trial *form, void *const *at) {
    gx_blockwise packed = packed_at(form, at);
    gx_error *error = &bench->error;
    check(bench, gx_quantize(quantizer, form->type, at[0], &packed, bench->stream, error));
    check(bench, gx_dequantize(quantizer, &packed, form->type, at[DECODED], bench->stream, error));
}

/* The bits of a NaN are not promised. */
static void level_nans(gx_dtype type, uint8_t *elements, int64_t count) {
    for (int64_t index = 0; index < count; index++)
        if (isnan(gx_element_real(type, elements, index)))
            gx_element_set_real(type, elements, index, NAN);
}

static arrays run_trial(rig *bench, gx_quantizer *quantizer, const trial *form) {
    const gx_backend *backend = quantizer == bench->oracle ? NULL : bench->backend;
    arrays made = make_arrays(form);
    void *at[ARRAY_COUNT];
    for (size_t i = 0; i < ARRAY_COUNT; i++) {
        gx_span *span = &made.spans[i];
        if (backend) {
            check(bench, backend->alloc(bench->device, span->size, &span->block, &bench->error));
            check(bench, backend->write(bench->device, *span, made.bytes[i], &bench->error));
        }
        uint8_t *address = backend ? backend->address(bench->device, *span) : made.bytes[i];
        at[i] = address + made.start;
    }
    round_trip(bench, quantizer, form, at);
    for (size_t i = 0; i < ARRAY_COUNT && backend; i++) {
        check(bench, backend->read(bench->device, made.spans[i], made.bytes[i], &bench->error));
        backend->free(bench->device, made.spans[i].block);
    }
    int64_t blocks = (form->count + form->block_size - 1) / form->block_size;
    level_nans(GX_F32, made.bytes[GX_ARRAY_ABSMAX] + made.start, blocks);
    level_nans(form->type, made.bytes[DECODED] + made.start, form->count);
    return made;
}

static const trial trials[] = {
    {GX_F16, GX_BOOK_NF4, 64, 40001, true}, {GX_F16, GX_BOOK_NF4, 64, 3001, false, true},
    {GX_F16, GX_BOOK_NF4, 64, 1, true},     {GX_F32, GX_BOOK_FP4, 32, 9000},
    {GX_F32, GX_BOOK_NF4, 128, 5121},       {GX_BF16, GX_BOOK_FP4, 256, 70000, true},
    {GX_BF16, GX_BOOK_NF4, 512, 4096},      {GX_F32, GX_BOOK_NF4, 4096, 30001},
};

static void assert_gives_the_oracles_bytes(rig *bench) {
    for (const trial *form = trials; form < trials + GX_COUNT(trials); form++) {
        arrays expected = run_trial(bench, bench->oracle, form);
        arrays actual = run_trial(bench, bench->tested, form);
        for (size_t i = 0; i < ARRAY_COUNT; i++)
            assert_memory_equal(actual.bytes[i], expected.bytes[i], actual.spans[i].size);
        free_arrays(&expected);
        free_arrays(&actual);
    }
}

static void the_cpu_gives_the_bytes_of_the_oracle(void **state) {
    rig *bench = *state;
    check(bench, gx_quantizer_open(GX_MEMORY_HOST, NULL, NULL, &bench->tested, &bench->error));
    assert_gives_the_oracles_bytes(bench);
}

static void cuda_gives_the_bytes_of_the_oracle(void **state) {
    rig *bench = *state;
    open_device(bench, &gx_cuda_backend, NULL);
    bench->stream = gx_cuda_device_of(bench->device)->stream;
    check(bench, gx_quantizer_open(GX_MEMORY_CUDA, NULL, NULL, &bench->tested, &bench->error));
    assert_gives_the_oracles_bytes(bench);
}

#ifdef GX_HAS_WEBGPU

static void open_webgpu(rig *bench) {
    open_device(bench, &gx_webgpu_backend, NULL);
    gx_options options = {.size = sizeof options,
                          .webgpu_device = gx_webgpu_device_of(bench->device)->handle,
                          .webgpu_adapter = gx_webgpu_device_of(bench->device)->adapter};
    check(bench,
          gx_quantizer_open(GX_MEMORY_WEBGPU, &options, NULL, &bench->tested, &bench->error));
}

static void assert_near(gx_dtype type, const arrays *actual, const arrays *expected, size_t array,
                        double relative, double absolute) {
    size_t size = actual->spans[array].size - SPARE_BYTES;
    for (int64_t i = 0; i < (int64_t)(size * 8 / gx_dtype_bits(type)); i++) {
        double wanted = gx_element_real(type, expected->bytes[array], i);
        double got = gx_element_real(type, actual->bytes[array], i);
        assert_true(isnan(wanted) ? isnan(got)
                                  : fabs(got - wanted) <= relative * fabs(wanted) + absolute);
    }
    assert_memory_equal(actual->bytes[array] + size, expected->bytes[array] + size, SPARE_BYTES);
}

/* Codes may differ on thresholds, and nested statistics by the rounding of their offset. What it
 * wrote then decodes as on the host, but for subnormal results. */
static void assert_webgpu_agrees(rig *bench, const trial *form) {
    arrays expected = run_trial(bench, bench->oracle, form);
    arrays actual = run_trial(bench, bench->tested, form);
    for (int64_t byte = 0; byte < (int64_t)actual.spans[GX_ARRAY_CODES].size; byte++)
        if (turn_of(form, 2 * byte) < GX_COUNT(scales) || 2 * byte >= form->count)
            assert_int_equal(actual.bytes[GX_ARRAY_CODES][byte],
                             expected.bytes[GX_ARRAY_CODES][byte]);
    assert_near(GX_F32, &actual, &expected, GX_ARRAY_ABSMAX, 0, 0);
    assert_near(GX_F32, &actual, &expected, GX_ARRAY_NESTED_OFFSET, 1e-6, 0);
    assert_near(GX_F32, &actual, &expected, GX_ARRAY_NESTED_ABSMAX, 1e-6, 0);
    assert_near(GX_U8, &actual, &expected, GX_ARRAY_ABSMAX_CODES, 0, 1);

    gx_blockwise written = packed_at(form, (void *const *)actual.bytes);
    check(bench, gx_dequantize(bench->oracle, &written, form->type, expected.bytes[DECODED], NULL,
                               &bench->error));
    assert_near(form->type, &actual, &expected, DECODED, 0, FLT_MIN);
    free_arrays(&expected);
    free_arrays(&actual);
}

static void webgpu_agrees_with_the_oracle(void **state) {
    rig *bench = *state;
    open_webgpu(bench);
    for (const trial *form = trials; form < trials + GX_COUNT(trials); form++)
        if (!form->is_misaligned)
            assert_webgpu_agrees(bench, form);
}

/* A job that goes straight to the device can be given a smaller limit than any adapter has. */
static void webgpu_splits_what_a_binding_cannot_hold(void **state) {
    static const trial form = {GX_F16, GX_BOOK_FP4, 32, 3 * 8192 + 35, true};
    rig *bench = *state;
    open_webgpu(bench);
    arrays whole = run_trial(bench, bench->tested, &form);
    arrays split = make_arrays(&form);
    void *at[ARRAY_COUNT];
    for (size_t i = 0; i < ARRAY_COUNT; i++) {
        gx_span *span = &split.spans[i];
        check(bench, gx_webgpu_alloc(bench->device, span->size, &span->block, &bench->error));
        check(bench, gx_webgpu_write(bench->device, *span, split.bytes[i], &bench->error));
        at[i] = gx_webgpu_address(bench->device, *span);
    }
    float book[GX_NESTED_CODES];
    gx_nested_codebook(book);
    gx_webgpu_device_of(bench->device)->target.binding_limit = 8192 * sizeof(float);
    gx_blockwise_job job = {true, form.type, at[0], packed_at(&form, at), 770, 4, book};
    check(bench, gx_webgpu_convert_blocks(bench->device, &job, &bench->error));
    job.quantizes = false;
    job.values = at[DECODED];
    check(bench, gx_webgpu_convert_blocks(bench->device, &job, &bench->error));

    job.packed.count += 1000;
    assert_int_equal(gx_webgpu_convert_blocks(bench->device, &job, &bench->error),
                     GX_INVALID_INPUT);
    assert_non_null(strstr(bench->error.message, "`values`: a WGPUBuffer of"));
    for (size_t i = 0; i < ARRAY_COUNT; i++) {
        check(bench, gx_webgpu_read(bench->device, split.spans[i], split.bytes[i], &bench->error));
        gx_webgpu_free(bench->device, split.spans[i].block);
        assert_memory_equal(split.bytes[i], whole.bytes[i], split.spans[i].size);
    }
    free_arrays(&whole);
    free_arrays(&split);
}

static void webgpu_allocates_results(void **state) {
    static const float values[] = {2, -2, 0};
    rig *bench = *state;
    open_webgpu(bench);
    gx_span span = {.size = sizeof values};
    check(bench, gx_webgpu_alloc(bench->device, span.size, &span.block, &bench->error));
    check(bench, gx_webgpu_write(bench->device, span, values, &bench->error));
    gx_blockwise packed = {sizeof packed, GX_BOOK_NF4, 3, 64, .is_nested = true};
    void *decoded = NULL;
    check(bench, gx_quantize_new(bench->tested, GX_F32, gx_webgpu_address(bench->device, span),
                                 &packed, NULL, &bench->error));
    check(bench, gx_dequantize_new(bench->tested, &packed, GX_F32, &decoded, NULL, &bench->error));
    gx_webgpu_free(bench->device, span.block);

    float actual[3];
    gx_webgpu_block block = {gx_webgpu_device_of(bench->device)->shared, decoded, sizeof actual};
    span.block = (gx_block *)&block;
    check(bench, gx_webgpu_read(bench->device, span, actual, &bench->error));
    assert_memory_equal(actual, values, sizeof values);
}

#endif

/* Each allocation is made to fail in turn. The caller gives `codes`, and leaves the rest. */
static void results_are_allocated_all_or_none(void **state) {
    (void)state;
    static const float values[] = {2, -2, 0};
    gx_status status = GX_NO_MEMORY;
    for (size_t limit = 1; status != GX_OK; limit++) {
        gx_budget budget = {.limit = limit};
        gx_allocator allocator = gx_budget_allocator(&budget);
        gx_quantizer *quantizer = NULL;
        assert_int_equal(gx_quantizer_open(GX_MEMORY_HOST, NULL, &allocator, &quantizer, NULL),
                         GX_OK);
        uint8_t codes[2] = {0};
        gx_blockwise packed = {sizeof packed, GX_BOOK_NF4, 3, 64, codes, .is_nested = true};
        void *decoded = NULL;
        status = gx_quantize_new(quantizer, GX_F32, values, &packed, NULL, NULL);
        assert_int_equal(packed.nested_offset != NULL, status == GX_OK);
        assert_int_equal(budget.live > 1, status == GX_OK);
        if (status == GX_OK)
            status = gx_dequantize_new(quantizer, &packed, GX_F32, &decoded, NULL, NULL);
        if (status == GX_OK) {
            assert_memory_equal(codes, "\xf0\x77", sizeof codes);
            assert_memory_equal(decoded, values, sizeof values);
            size_t live = budget.live;
            gx_quantizer_free(quantizer, codes);
            assert_int_equal(budget.live, live);
            gx_quantizer_free(quantizer, packed.absmax);
            assert_true(budget.live < live);
        } else {
            assert_int_equal(status, GX_NO_MEMORY);
        }
        gx_quantizer_close(quantizer);
        assert_int_equal(budget.live, 0);
    }
}

/* A target compiles all that the job needs, and only then finds that it cannot run. */
static void the_kernels_compile_without_a_gpu(void **state) {
    rig *bench = *state;
    float nested_book[GX_NESTED_CODES] = {0};
    open_device(bench, &gx_cuda_backend, "sm_80");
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
    assert_int_equal(gx_quantize(bench->oracle, type, values, &packed, NULL, &bench->error),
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
        cmocka_unit_test(results_are_allocated_all_or_none),
        cmocka_unit_test_setup_teardown(the_cpu_gives_the_bytes_of_the_oracle, open_rig, close_rig),
        cmocka_unit_test_setup_teardown(cuda_gives_the_bytes_of_the_oracle, open_rig, close_rig),
#ifdef GX_HAS_WEBGPU
        cmocka_unit_test_setup_teardown(webgpu_agrees_with_the_oracle, open_rig, close_rig),
        cmocka_unit_test_setup_teardown(webgpu_splits_what_a_binding_cannot_hold, open_rig,
                                        close_rig),
        cmocka_unit_test_setup_teardown(webgpu_allocates_results, open_rig, close_rig),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
