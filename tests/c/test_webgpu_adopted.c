/* An application that brings its own WGPUDevice and buffers. */
#include "tests/c/support/test.h"

#ifdef GX_HAS_WEBGPU
#include "backends/webgpu/runtime/device.h"

/* A device of the backend's stands in for the application's. */
static gx_webgpu_device *open_application(gx_test *test) {
    gx_device_options options = {.allocator = gx_allocator_default(), .threads = 1};
    gx_device *device = NULL;
    if (gx_webgpu_backend.open(&options, &device, &test->error) != GX_OK)
        gx_test_lacks("webgpu", test->error.message);
    gx_webgpu_device *application = gx_webgpu_device_of(device);
    test->options.webgpu_device = application->handle;
    test->options.webgpu_adapter = application->adapter;

    gx_sketch_input(test->sketch, "x", GX_I32, "3");
    gx_sketch_node(test->sketch, "Neg", "x", "y");
    gx_sketch_output(test->sketch, "y", GX_I32);
    return application;
}

static void close_application(gx_test *test, gx_webgpu_device *application) {
    gx_test_close(test);
    gx_webgpu_backend.close((gx_device *)application);
}

static WGPUBuffer make_buffer(gx_webgpu_device *application, uint64_t size, WGPUBufferUsage usage) {
    WGPUBuffer buffer = NULL;
    assert_int_equal(gx_webgpu_buffer_new(application, size, usage, &buffer, NULL), GX_OK);
    return buffer;
}

static WGPUBuffer filled_buffer(gx_webgpu_device *application, int32_t value) {
    const int32_t data[] = {value, 2 * value, 3 * value};
    WGPUBuffer buffer =
        make_buffer(application, sizeof(data),
                    WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst);
    application->wgpu.QueueWriteBuffer(application->queue, buffer, 0, data, sizeof(data));
    return buffer;
}

static gx_status run_on(gx_test *test, WGPUBuffer buffer) {
    gx_test_bind(test, "x", (gx_tensor){GX_I32, GX_MEMORY_WEBGPU, 1, (const int64_t[]){3}, buffer});
    return gx_test_run(test);
}

static void assert_holds(gx_webgpu_device *application, WGPUBuffer buffer, int32_t value) {
    int32_t data[3];
    gx_webgpu_block block = {application->shared, buffer, sizeof(data)};
    gx_span span = {(gx_block *)&block, 0, sizeof(data)};
    assert_int_equal(gx_webgpu_read((gx_device *)application, span, data, NULL), GX_OK);
    assert_memory_equal(data, ((const int32_t[]){value, 2 * value, 3 * value}), sizeof(data));
}

/* Each buffer is released after its run, so a later one may get the same handle. */
static void buffers_go_in_and_out_without_leaving_the_device(void **state) {
    gx_test *test = *state;
    gx_webgpu_device *application = open_application(test);
    test->options.mode = GX_MODE_CAPTURE;
    gx_test_open(test);
    for (int32_t run = 1; run <= 12; run++) {
        WGPUBuffer input = filled_buffer(application, run);
        gx_tensor output;
        assert_ok(test, run_on(test, input));
        assert_ok(test,
                  gx_executor_output(test->executor, 0, GX_MEMORY_WEBGPU, &output, &test->error));
        assert_holds(application, output.data, -run);
        gx_webgpu_buffer_drop(application, &input);
    }
    gx_statistics statistics = gx_test_statistics(test);
    assert_int_equal(statistics.bytes_uploaded + statistics.bytes_downloaded, 0);
    close_application(test, application);
}

static void the_device_and_its_buffers_outlive_the_executor(void **state) {
    gx_test *test = *state;
    gx_webgpu_device *application = open_application(test);
    WGPUBuffer input = filled_buffer(application, 7);
    gx_test_open(test);
    assert_ok(test, run_on(test, input));
    gx_test_expect(test, 0, "3", "-7,-14,-21");
    gx_test_close(test);
    assert_holds(application, input, 7);
    gx_webgpu_buffer_drop(application, &input);
    close_application(test, application);
}

static void an_output_is_copied_into_a_buffer_or_bound_as_the_next_input(void **state) {
    gx_test *test = *state;
    gx_webgpu_device *application = open_application(test);
    WGPUBuffer input = filled_buffer(application, 5);
    WGPUBuffer target = filled_buffer(application, 0);
    gx_test_open(test);
    assert_ok(test, run_on(test, input));
    gx_tensor output;
    assert_ok(test, gx_executor_output(test->executor, 0, GX_MEMORY_WEBGPU, &output, &test->error));
    gx_tensor into = {GX_I32, GX_MEMORY_WEBGPU, 1, output.shape, target};
    assert_ok(test, gx_executor_copy_output(test->executor, 0, &into, &test->error));
    assert_holds(application, target, -5);

    gx_test_bind(test, "x", output);
    for (int run = 0; run < 3; run++) {
        assert_ok(test, gx_test_run(test));
        gx_test_expect(test, 0, "3", "5,10,15");
    }
    assert_ok(test, gx_executor_set_input(test->executor, "x", NULL, &test->error));
    assert_fails(test, gx_test_run(test), GX_INVALID_INPUT, "'x' is not set");
    gx_webgpu_buffer_drop(application, &input);
    gx_webgpu_buffer_drop(application, &target);
    close_application(test, application);
}

static void strangers_on_one_device_take_turns(void **state) {
    gx_test *test = *state;
    gx_webgpu_device *application = open_application(test);
    gx_device_options options = {.allocator = gx_allocator_default(),
                                 .threads = 1,
                                 .webgpu_device = application->handle,
                                 .webgpu_adapter = application->adapter};
    gx_device *first = NULL;
    gx_device *second = NULL;
    assert_ok(test, gx_webgpu_backend.open(&options, &first, &test->error));
    assert_ok(test, gx_webgpu_backend.open(&options, &second, &test->error));
    assert_ptr_equal(gx_webgpu_device_of(first)->shared->lock,
                     gx_webgpu_device_of(second)->shared->lock);
    gx_webgpu_backend.close(first);
    gx_webgpu_backend.close(second);
    close_application(test, application);
}

static void an_unfit_buffer_is_refused(void **state) {
    gx_test *test = *state;
    gx_webgpu_device *application = open_application(test);
    WGPUBuffer uniform = make_buffer(application, 12, WGPUBufferUsage_Uniform);
    WGPUBuffer small =
        make_buffer(application, 8, WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc);
    gx_test_open(test);
    assert_fails(test, run_on(test, uniform), GX_INVALID_INPUT, "Storage and CopySrc");
    assert_fails(test, run_on(test, small), GX_INVALID_INPUT, "8 bytes cannot hold 12");
    gx_webgpu_buffer_drop(application, &uniform);
    gx_webgpu_buffer_drop(application, &small);
    close_application(test, application);
}

static void a_destroyed_buffer_is_an_error(void **state) {
    gx_test *test = *state;
    gx_webgpu_device *application = open_application(test);
    WGPUBuffer input = filled_buffer(application, 1);
    test->options.mode = GX_MODE_CAPTURE;
    gx_test_open(test);
    assert_ok(test, run_on(test, input));
    application->wgpu.BufferDestroy(input);
    assert_fails(test, gx_test_run(test), GX_DEVICE_ERROR, "destroyed");
    gx_webgpu_buffer_drop(application, &input);
    close_application(test, application);
}

static void a_destroyed_device_is_reported_as_lost(void **state) {
    gx_test *test = *state;
    gx_webgpu_device *application = open_application(test);
    gx_test_open(test);
    gx_test_set(test, "x", GX_I32, "3", "1,2,3");
    assert_ok(test, gx_test_run(test));
    gx_webgpu_backend.lose((gx_device *)application);
    for (int run = 0; run < 2; run++)
        assert_fails(test, gx_test_run(test), GX_DEVICE_LOST, "lost");
    close_application(test, application);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(buffers_go_in_and_out_without_leaving_the_device),
        cmocka_unit_test(the_device_and_its_buffers_outlive_the_executor),
        cmocka_unit_test(an_output_is_copied_into_a_buffer_or_bound_as_the_next_input),
        cmocka_unit_test(strangers_on_one_device_take_turns),
        cmocka_unit_test(an_unfit_buffer_is_refused),
        cmocka_unit_test(a_destroyed_buffer_is_an_error),
        cmocka_unit_test(a_destroyed_device_is_reported_as_lost),
    };
    return gx_test_on("webgpu", tests, GX_COUNT(tests));
}
#else
static void an_application_brings_its_device(void **state) {
    (void)state;
    gx_test_lacks("webgpu", "the build found no wgpu-native");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(an_application_brings_its_device)};
    return gx_test_on("webgpu", tests, GX_COUNT(tests));
}
#endif
