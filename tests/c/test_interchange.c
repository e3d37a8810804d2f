/* Tensors and streams that are the application's: DLPack, device pointers, and CUDA streams. */
#include "backends/cuda/runtime/driver.h"
#include "base/dlpack.h"
#include "tests/c/support/test.h"

static void open_negation(gx_test *test) {
    gx_sketch_input(test->sketch, "x", GX_F32, "n");
    gx_sketch_node(test->sketch, "Neg", "x", "y");
    gx_sketch_output(test->sketch, "y", GX_F32);
    gx_test_open(test);
}

static gx_memory memory_of(const gx_test *test) {
    return gx_test_is_on(test, "cuda") ? GX_MEMORY_CUDA : GX_MEMORY_HOST;
}

static struct DLManagedTensor *new_like(gx_test *test, gx_tensor like, gx_tensor *view) {
    struct DLManagedTensor *made = NULL;
    like.memory = memory_of(test);
    assert_ok(test, gx_dlpack_new(&like, 0, &made, &test->error));
    assert_ok(test, gx_dlpack_view(made, view, &test->error));
    assert_int_equal(view->memory, like.memory);
    return made;
}

static struct DLManagedTensor *new_with(gx_test *test, const char *values, gx_tensor *view) {
    gx_tensor host = gx_test_tensor(test, GX_F32, "3", values);
    struct DLManagedTensor *made = new_like(test, host, view);
    assert_ok(test, gx_tensor_copy(view, &host, 0, &test->error));
    return made;
}

static void tensors_go_in_and_out_by_dlpack_and_outlive_the_model(void **state) {
    gx_test *test = *state;
    open_negation(test);
    gx_tensor input;
    gx_tensor output;
    struct DLManagedTensor *given = new_with(test, "1,-2,3", &input);
    gx_test_bind(test, "x", input);
    assert_ok(test, gx_test_run(test));
    assert_ok(test, gx_executor_output_shape(test->executor, 0, &output, &test->error));
    struct DLManagedTensor *taken = new_like(test, output, &output);
    assert_ok(test, gx_executor_copy_output(test->executor, 0, &output, &test->error));
    gx_statistics statistics = gx_test_statistics(test);
    assert_int_equal(statistics.bytes_uploaded + statistics.bytes_downloaded, 0);
    gx_test_close(test);

    assert_ok(test, gx_tensor_copy(&input, &output, 0, &test->error));
    gx_tensor actual = gx_test_tensor(test, GX_F32, "3", "0,0,0");
    gx_tensor expected = gx_test_tensor(test, GX_F32, "3", "-1,2,-3");
    assert_ok(test, gx_tensor_copy(&actual, &input, 0, &test->error));
    gx_test_assert_near(&actual, &expected, 0);
    gx_dlpack_free(given);
    ((gx_dl_managed *)taken)->deleter((gx_dl_managed *)taken);
}

static void count_release(void *count) {
    ++*(int *)count;
}

static void a_read_only_loan_is_never_viewed_for_writing(void **state) {
    gx_test *test = *state;
    gx_tensor given = gx_test_tensor(test, GX_F32, "2,2", "1,2,3,4");
    gx_tensor view;
    int releases = 0;
    for (int is_read_only = 0; is_read_only < 2; is_read_only++) {
        struct DLManagedTensorVersioned *lent = NULL;
        bool says_read_only = !is_read_only;
        assert_ok(test, gx_dlpack_lend(&given, 0, is_read_only, count_release, &releases, &lent,
                                       &test->error));
        assert_ok(test, gx_dlpack_view_versioned(lent, &view, &says_read_only, &test->error));
        assert_int_equal(says_read_only, is_read_only);
        assert_ptr_equal(view.data, given.data);
        gx_test_assert_near(&view, &given, 0);
        assert_int_equal(gx_dlpack_view_versioned(lent, &view, NULL, NULL),
                         is_read_only ? GX_INVALID_INPUT : GX_OK);
        ((gx_dl_versioned *)lent)->major = 2;
        assert_fails(test, gx_dlpack_view_versioned(lent, &view, &says_read_only, &test->error),
                     GX_INVALID_INPUT, "DLPack 2");
        gx_dlpack_free_versioned(lent);
        assert_int_equal(releases, is_read_only + 1);
    }
}

static void a_view_takes_only_dense_tensors_of_known_types(void **state) {
    gx_test *test = *state;
    int16_t data[8];
    gx_tensor view;
    const gx_dl_tensor sound = {
        data, GX_DL_CPU, 0, 3, 4, 16, 1, (int64_t[]){2, 1, 3}, (int64_t[]){3, 99, 1}, 4};
    assert_ok(test, gx_dlpack_view(&sound, &view, &test->error));
    assert_int_equal(view.type, GX_BF16);
    assert_ptr_equal(view.data, data + 2);

    gx_dl_tensor given = sound;
    given.strides = (int64_t[]){1, 1, 2};
    assert_fails(test, gx_dlpack_view(&given, &view, &test->error), GX_INVALID_INPUT, "contiguous");
    given = sound;
    given.lanes = 4;
    assert_fails(test, gx_dlpack_view(&given, &view, &test->error), GX_INVALID_INPUT, "4 lanes");
    given = sound;
    given.device_type = 8;
    assert_fails(test, gx_dlpack_view(&given, &view, &test->error), GX_INVALID_INPUT, "type 8");
    given = sound;
    given.rank = -1;
    assert_fails(test, gx_dlpack_view(&given, &view, &test->error), GX_INVALID_INPUT, "rank");

    struct DLManagedTensor *made = NULL;
    assert_fails(test, gx_dlpack_new(&(gx_tensor){GX_STRING}, 0, &made, &test->error),
                 GX_UNSUPPORTED, "DLPack has no type string");
}

/* The input is written at the end of some milliseconds of work, which nobody waits for. */
static void run_behind_slow_work(gx_test *test, const gx_cuda_driver *driver, cu_stream stream) {
    enum {
        BALLAST_BYTES = 256 << 20
    };
    cu_address ballast = 0;
    assert_int_equal(driver->alloc(&ballast, BALLAST_BYTES), CU_SUCCESS);
    gx_tensor input;
    gx_tensor source;
    struct DLManagedTensor *first = new_with(test, "0,0,0", &input);
    struct DLManagedTensor *second = new_with(test, "1,2,3", &source);
    gx_test_bind(test, "x", input);
    for (int run = 0; run < 4; run++) {
        assert_int_equal(driver->fill((uintptr_t)input.data, 0, 12, stream), CU_SUCCESS);
        for (int fill = 0; fill < 50; fill++)
            assert_int_equal(driver->fill(ballast, 1, BALLAST_BYTES, stream), CU_SUCCESS);
        assert_int_equal(driver->copy((uintptr_t)input.data, (uintptr_t)source.data, 12, stream),
                         CU_SUCCESS);
        assert_ok(test, gx_test_run(test));
        gx_test_expect(test, 0, "3", "-1,-2,-3");
    }
    assert_true(gx_test_statistics(test).replays > 0);
    gx_dlpack_free(first);
    gx_dlpack_free(second);
    driver->free(ballast);
}

static void work_is_ordered_on_the_applications_stream(void **state) {
    gx_test *test = *state;
    open_negation(test);
    gx_cuda_driver driver;
    cu_context context = NULL;
    cu_stream streams[] = {NULL, (cu_stream)1};
    assert_ok(test, gx_cuda_driver_load(&driver, &test->error));
    assert_int_equal(driver.context_retain(&context, 0), CU_SUCCESS);
    assert_int_equal(driver.context_push(context), CU_SUCCESS);
    assert_int_equal(driver.stream_create(&streams[0], CU_STREAM_IS_NON_BLOCKING), CU_SUCCESS);
    for (size_t index = 0; index < GX_COUNT(streams); index++) {
        test->options.cuda_stream = streams[index];
        gx_test_open(test);
        run_behind_slow_work(test, &driver, streams[index]);
    }
    assert_int_equal(driver.stream_destroy(streams[0]), CU_SUCCESS);
    driver.context_pop(&context);
}

static void a_gpu_that_is_not_there_is_never_passed_over(void **state) {
    gx_test *test = *state;
    open_negation(test);
    gx_options options = {.size = sizeof options, .cuda_device = 99};
    gx_executor *executor = NULL;
    assert_fails(test, gx_executor_open(test->model, &options, &executor, &test->error),
                 GX_UNAVAILABLE, "backend cuda");
    struct DLManagedTensor *made = NULL;
    assert_int_equal(gx_dlpack_new(&(gx_tensor){GX_F32, GX_MEMORY_CUDA}, 99, &made, &test->error),
                     GX_UNAVAILABLE);
}

int main(void) {
    const struct CMUnitTest host[] = {
        cmocka_unit_test(tensors_go_in_and_out_by_dlpack_and_outlive_the_model),
        cmocka_unit_test(a_read_only_loan_is_never_viewed_for_writing),
        cmocka_unit_test(a_view_takes_only_dense_tensors_of_known_types),
        cmocka_unit_test(a_gpu_that_is_not_there_is_never_passed_over),
    };
    const struct CMUnitTest cuda[] = {
        cmocka_unit_test(tensors_go_in_and_out_by_dlpack_and_outlive_the_model),
        cmocka_unit_test(work_is_ordered_on_the_applications_stream),
    };
    int failed = gx_test_on("cpu_ref", host, GX_COUNT(host));
    return failed + gx_test_on("cuda", cuda, GX_COUNT(cuda));
}
