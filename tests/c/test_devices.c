/* What only a device has: fallback, declines, weights, its own memory, and the aids for checking.
 */
#include "backends/backend.h"
#include "tests/c/support/encoder.h"

#include <string.h>

/* The backend under test, with some of its functions replaced. */
static struct {
    const gx_backend *real;
    gx_backend backend;
    gx_device *device;
    gx_device_info info;
    gx_block *application_blocks[2];
    int recordings_refused;
    gx_executor *executor_to_cancel;
} spy;

static gx_status open_and_note(const gx_device_options *options, gx_device **out, gx_error *error) {
    GX_TRY(spy.real->open(options, out, error));
    spy.device = *out;
    return GX_OK;
}

static gx_backend *install_spy(gx_test *test) {
    memset(&spy, 0, sizeof spy);
    spy.real = gx_test_is_on(test, "cuda") ? &gx_cuda_backend : &gx_webgpu_backend;
    spy.backend = *spy.real;
    spy.backend.open = open_and_note;
    test->tools.backend = &spy.backend;
    return &spy.backend;
}

/* ---- Fallback ---- */

static const char *decline_abs(gx_device *device, const gx_offer *offer) {
    return strcmp(offer->node->op_type, "Abs") == 0 ? "no Abs today"
                                                    : spy.real->claim(device, offer);
}

/* y = -|-x - x| + |x| */
static void sketch_sandwich(gx_test *test) {
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "x", GX_F32, "n");
    gx_sketch_node(sketch, "Neg", "x", "negated");
    gx_sketch_node(sketch, "Abs", "x", "aside");
    gx_sketch_node(sketch, "Sub", "negated,x", "doubled");
    gx_sketch_node(sketch, "Abs", "doubled", "between");
    gx_sketch_node(sketch, "Sub", "aside,between", "y");
    gx_sketch_output(sketch, "y", GX_F32);
}

static void a_fallback_splits_the_recording_and_the_rest_is_captured(void **state) {
    gx_test *test = *state;
    install_spy(test)->claim = decline_abs;
    sketch_sandwich(test);
    test->options.mode = GX_MODE_CAPTURE;
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "3", "1,-2,3");
    const gx_plan *plan = gx_test_plan(test);
    assert_int_equal(plan->stages, 4); /* the Abs of the input goes first, and splits nothing */
    assert_int_equal(plan->captured_stages, 2);
    assert_int_equal(plan->fallback_count, 2);
    const gx_placement *between = gx_test_placement(plan, "between");
    assert_string_equal(between->backend, "cpu_ref");
    assert_int_equal(between->decline_count, 1);
    assert_string_equal(between->declines[0].backend, test->options.backends);
    assert_string_equal(between->declines[0].reason, "no Abs today");
    for (int run = 0; run < 3; run++) {
        assert_ok(test, gx_test_run(test));
        gx_test_expect(test, 0, "3", "-1,-2,-3");
    }
    assert_int_equal(gx_test_statistics(test).replays, 6);
    assert_int_equal(gx_test_statistics(test).eager_launches, 0);
}

static void fallback_can_be_refused(void **state) {
    gx_test *test = *state;
    install_spy(test)->claim = decline_abs;
    sketch_sandwich(test);
    test->options.no_fallback = true;
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "3", "1,-2,3");
    assert_fails(test, gx_test_run(test), GX_UNSUPPORTED, "node 'aside' (Abs)");
    assert_fails(test, gx_test_run(test), GX_UNSUPPORTED, "no Abs today");
}

static void capture_fails_where_every_node_falls_back(void **state) {
    gx_test *test = *state;
    install_spy(test)->claim = decline_abs;
    gx_sketch_input(test->sketch, "x", GX_F32, "1");
    gx_sketch_node(test->sketch, "Abs", "x", "y");
    gx_sketch_output(test->sketch, "y", GX_F32);
    test->options.mode = GX_MODE_CAPTURE;
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "1", "1");
    assert_fails(test, gx_test_run(test), GX_UNSUPPORTED, "nothing can be captured: node 'y'");
}

static gx_status refuse_to_record(gx_device *device, const gx_launch *launches, size_t count,
                                  gx_recording **out, gx_error *error) {
    (void)device;
    (void)launches;
    (void)count;
    (void)out;
    spy.recordings_refused++;
    return gx_fail(error, GX_INTERNAL, "no recording today");
}

static void a_stage_that_cannot_be_recorded_runs_eagerly(void **state) {
    gx_test *test = *state;
    install_spy(test)->capture = refuse_to_record;
    sketch_sandwich(test);
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "3", "1,-2,3");
    for (int run = 0; run < 4; run++) {
        assert_ok(test, gx_test_run(test));
        gx_test_expect(test, 0, "3", "-1,-2,-3");
    }
    assert_int_equal(spy.recordings_refused, 1);
    assert_int_equal(gx_test_statistics(test).replays, 0);
    assert_int_equal(gx_test_plan(test)->captured_stages, 0);

    test->options.mode = GX_MODE_CAPTURE;
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "3", "1,-2,3");
    assert_fails(test, gx_test_run(test), GX_INTERNAL, "no recording today");
}

static gx_status cancel_and_wait(gx_device *device, gx_fault *fault, gx_error *error) {
    gx_executor_cancel(spy.executor_to_cancel);
    return spy.real->wait(device, fault, error);
}

static void a_run_that_is_cancelled_in_its_last_step_does_not_succeed(void **state) {
    gx_test *test = *state;
    install_spy(test)->wait = cancel_and_wait;
    sketch_sandwich(test);
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "3", "1,-2,3");
    assert_ok(test, gx_test_run(test));
    spy.executor_to_cancel = test->executor;
    assert_fails(test, gx_test_run(test), GX_CANCELLED, "cancelled");
    spy.executor_to_cancel = NULL;
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "3", "-1,-2,-3");
}

static const gx_device_info *as_hardware(const gx_device *device) {
    spy.info = *spy.real->info(device);
    spy.info.is_software = false;
    return &spy.info;
}

static void a_tiny_island_goes_to_the_host_unless_backends_are_named(void **state) {
    gx_test *test = *state;
    install_spy(test)->claim = decline_abs;
    spy.backend.info = as_hardware;
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "x", GX_F32, "n");
    gx_sketch_node(sketch, "Abs", "x", "before");
    gx_sketch_node(sketch, "Neg", "before", "island");
    gx_sketch_node(sketch, "Abs", "island", "y");
    gx_sketch_output(sketch, "y", GX_F32);
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "2", "-1,2");
    assert_int_equal(gx_test_plan(test)->stages, 3);

    test->options.backends = NULL;
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "2", "-1,2");
    const gx_plan *plan = gx_test_plan(test);
    if (strcmp(gx_test_placement(plan, "before")->backend, "cpu") != 0)
        skip(); /* another device has taken the nodes that this one declines */
    assert_int_equal(plan->stages, 1);
    assert_non_null(strstr(gx_test_placement(plan, "island")->declines[0].reason, "tiny"));
    gx_test_bind(test, "x", gx_test_noise(test, "5000"));
    assert_int_equal(gx_test_plan(test)->stages, 3);
}

static void few_samples_stay_on_the_cpu_unless_backends_are_named(void **state) {
    gx_test *test = *state;
    const char *device = test->options.backends;
    install_spy(test)->info = as_hardware;
    gx_sketch_input(test->sketch, "x", GX_F32, "n,2");
    gx_sketch_node(test->sketch, "ai.onnx.ml:LinearRegressor", "x", "y");
    gx_sketch_floats(test->sketch, "coefficients", "3,5");
    gx_sketch_output(test->sketch, "y", GX_F32);
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "2,2", "1,2,3,4");
    assert_string_equal(gx_test_placement(gx_test_plan(test), "y")->backend, device);

    test->options.backends = NULL;
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "2,2", "1,2,3,4");
    assert_string_equal(gx_test_placement(gx_test_plan(test), "y")->backend, "cpu");
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "2,1", "13,29");
    gx_test_bind(test, "x", gx_test_noise(test, "20000,2"));
    assert_string_not_equal(gx_test_placement(gx_test_plan(test), "y")->backend, "cpu");
}

static gx_status decline_scans(gx_device *device, gx_algebra *algebra, const gx_kernel *kernels,
                               size_t count, gx_program **programs, size_t *declined,
                               gx_error *error) {
    for (*declined = 0; *declined < count; (*declined)++)
        if (kernels[*declined].kind == GX_KERNEL_SCAN)
            return gx_fail(error, GX_UNSUPPORTED, "no scans today");
    return spy.real->compile(device, algebra, kernels, count, programs, declined, error);
}

static void a_kernel_declined_when_compiling_is_placed_again(void **state) {
    gx_test *test = *state;
    install_spy(test)->compile = decline_scans;
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "x", GX_F32, "n");
    gx_test_constant(test, "axis", GX_I64, "", "0");
    gx_sketch_node(sketch, "CumSum", "x,axis", "sums");
    gx_sketch_node(sketch, "ReduceSum", "sums", "y");
    gx_sketch_output(sketch, "y", GX_F32);
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "3", "1,2,3");
    const gx_plan *plan = gx_test_plan(test);
    assert_string_equal(gx_test_placement(plan, "sums")->declines[0].reason, "no scans today");
    assert_string_equal(gx_test_placement(plan, "y")->backend, test->options.backends);
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "1", "10");
}

/* ---- Memory ---- */

/* The transposed weight is too large to fold, and both the device and the host read it. */
/* The table is turned for its lookup and packed for its product, and both give the same bytes. */
static void a_tied_table_passes_through_the_device_once_and_before_the_other_weights(void **state) {
    gx_test *test = *state;
    gx_sketch *sketch = test->sketch;
    gx_tensor table = gx_test_noise(test, "64,1024");
    gx_sketch_input(sketch, "id", GX_I64, "1");
    gx_sketch_constant(sketch, "table", table);
    gx_sketch_constant(sketch, "shifts", gx_test_noise(test, "2048,64"));
    gx_sketch_node(sketch, "Transpose", "table", "words");
    gx_sketch_node(sketch, "Gather", "words,id", "word");
    gx_sketch_node(sketch, "Gather", "shifts,id", "shift");
    gx_sketch_node(sketch, "Add", "word,shift", "hidden");
    gx_sketch_node(sketch, "MatMul", "hidden,table", "y");
    gx_sketch_output(sketch, "y", GX_F32);
    gx_test_open(test);
    gx_test_set(test, "id", GX_I64, "1", "7");
    assert_ok(test, gx_test_run(test));
    gx_statistics statistics = gx_test_statistics(test);
    size_t weights = 3 * gx_tensor_bytes(&table);
    assert_in_range(statistics.bytes_uploaded, weights, weights + 100);
    assert_in_range(statistics.most_device_bytes, weights, weights + weights / 20);
}

static void plans_share_their_weights(void **state) {
    gx_test *test = *state;
    install_spy(test)->claim = decline_abs;
    gx_sketch *sketch = test->sketch;
    gx_tensor weight = gx_test_noise(test, "128,64");
    gx_sketch_input(sketch, "x", GX_F32, "n,64");
    gx_sketch_constant(sketch, "weight", weight);
    gx_sketch_node(sketch, "Transpose", "weight", "transposed");
    gx_sketch_node(sketch, "MatMul", "x,transposed", "y");
    gx_sketch_node(sketch, "Abs", "transposed", "magnitudes");
    gx_sketch_output(sketch, "y", GX_F32);
    gx_sketch_output(sketch, "magnitudes", GX_F32);
    gx_test_open(test);
    for (int64_t rows = 1; rows <= 3; rows++) {
        gx_tensor input = gx_test_zeros(test, GX_F32, 2, (int64_t[]){rows, 64});
        ((float *)input.data)[(rows - 1) * 64 + 5] = 1;
        gx_test_bind(test, "x", input);
        assert_ok(test, gx_test_run(test));
        float expected = ((float *)weight.data)[7 * 64 + 5];
        assert_float_equal(((float *)gx_test_output(test, 0).data)[(rows - 1) * 128 + 7], expected,
                           1e-6);
        assert_true(((float *)gx_test_output(test, 1).data)[5 * 128 + 7] ==
                    (expected < 0 ? -expected : expected));
    }
    assert_in_range(gx_test_statistics(test).plans_made, 2, 3);
    assert_true(gx_test_statistics(test).bytes_uploaded < 2 * gx_tensor_bytes(&weight));
    assert_int_equal(gx_test_plan(test)->weight_bytes, gx_tensor_bytes(&weight));
}

static const gx_device_info *with_small_blocks(const gx_device *device) {
    spy.info = *spy.real->info(device);
    spy.info.block_limit = 80 << 10;
    return &spy.info;
}

static gx_status alloc_within_limit(gx_device *device, uint64_t size, gx_block **out,
                                    gx_error *error) {
    assert_true(size <= spy.info.block_limit);
    return spy.real->alloc(device, size, out, error);
}

static gx_tensor run_encoder(gx_test *test, int64_t length) {
    gx_test_open(test);
    assert_ok(test, gx_test_bind_sentence(test, gx_test_sentence(test), length));
    for (int run = 0; run < 2; run++)
        assert_ok(test, gx_test_run(test));
    gx_tensor output = gx_test_output(test, 0);
    return gx_tensor_clone(&test->arena, &output);
}

static void small_blocks_and_poison_change_no_result(void **state) {
    gx_test *test = *state;
    gx_test_sketch_encoder(test, 2);
    gx_tensor expected = run_encoder(test, 90);
    install_spy(test)->info = with_small_blocks;
    spy.backend.alloc = alloc_within_limit;
    gx_tensor actual = run_encoder(test, 90);
    gx_test_assert_near(&actual, &expected, 0);
    test->tools.poison = true;
    actual = run_encoder(test, 90);
    gx_test_assert_near(&actual, &expected, 0);
}

static void a_tensor_too_large_for_the_device_stays_on_the_host(void **state) {
    gx_test *test = *state;
    install_spy(test)->info = with_small_blocks;
    gx_sketch_input(test->sketch, "x", GX_F32, "n");
    gx_sketch_node(test->sketch, "Neg", "x", "y");
    gx_sketch_output(test->sketch, "y", GX_F32);
    gx_test_open(test);
    gx_test_bind(test, "x", gx_test_noise(test, "20480"));
    assert_ok(test, gx_test_run(test));
    assert_int_equal(gx_test_plan(test)->fallback_count, 0);
    gx_tensor input = gx_test_noise(test, "20481");
    gx_test_bind(test, "x", input);
    assert_non_null(strstr(gx_test_plan(test)->nodes[0]->declines[0].reason, "limit of 81920"));
    assert_ok(test, gx_test_run(test));
    assert_true(((float *)gx_test_output(test, 0).data)[20480] == -((float *)input.data)[20480]);
}

static void a_lost_device_is_replaced_but_its_state_is_gone(void **state) {
    gx_test *test = *state;
    if (!install_spy(test)->lose)
        skip();
    gx_sketch_input(test->sketch, "total", GX_F32, "2");
    gx_test_constant(test, "step", GX_F32, "2", "1,2");
    gx_sketch_node(test->sketch, "Add", "total,step", "next");
    gx_sketch_output(test->sketch, "next", GX_F32);
    gx_test_open(test);
    assert_ok(test, gx_executor_feed_back(test->executor, "next", "total", &test->error));
    gx_test_set(test, "total", GX_F32, "2", "0,0");
    for (int run = 0; run < 5; run++)
        assert_ok(test, gx_test_run(test));
    spy.real->lose(spy.device);
    assert_fails(test, gx_test_run(test), GX_DEVICE_LOST, "lost");
    assert_fails(test, gx_test_run(test), GX_DEVICE_LOST, "the state in input 'total'");
    gx_test_set(test, "total", GX_F32, "2", "10,20");
    for (int run = 0; run < 5; run++)
        assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "2", "15,30");
}

static gx_status launch_and_overrun(gx_device *device, const gx_launch *launches, size_t count,
                                    gx_error *error) {
    GX_TRY(spy.real->launch(device, launches, count, error));
    const uint8_t zeros[32] = {0};
    for (size_t slot = 0; slot < 2; slot++) {
        gx_span span = launches[0].spans[slot];
        if (span.size >= sizeof zeros)
            GX_TRY(spy.real->write(device, (gx_span){span.block, span.offset, sizeof zeros}, zeros,
                                   error));
    }
    return GX_OK;
}

static void poison_finds_a_write_past_the_end(void **state) {
    gx_test *test = *state;
    install_spy(test)->launch = launch_and_overrun;
    gx_sketch_input(test->sketch, "x", GX_F32, "4");
    gx_sketch_node(test->sketch, "Neg", "x", "y");
    gx_sketch_output(test->sketch, "y", GX_F32);
    test->tools.poison = true;
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "4", "1,2,3,4");
    assert_fails(test, gx_test_run(test), GX_INTERNAL, "past the end");
}

typedef struct visiting {
    gx_test *test;
    size_t seen;
} visiting;

static gx_status check_value(void *context, const gx_value *value, const gx_tensor *tensor,
                             gx_error *error) {
    (void)error;
    visiting *visit = context;
    const char *values = strcmp(value->name, "square") == 0 ? "7,10,15,22" : "199,290,435,634";
    gx_tensor expected = gx_test_tensor(visit->test, GX_F32, "2,2", values);
    gx_test_assert_near(tensor, &expected, 0);
    visit->seen++;
    return GX_OK;
}

static void kept_values_include_temporaries(void **state) {
    gx_test *test = *state;
    gx_sketch_input(test->sketch, "x", GX_F32, "2,2");
    gx_sketch_node(test->sketch, "MatMul", "x,x", "square");
    gx_sketch_node(test->sketch, "MatMul", "square,square", "y");
    gx_sketch_output(test->sketch, "y", GX_F32);
    test->tools.keep_values = true;
    test->options.mode = GX_MODE_CAPTURE;
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "2,2", "1,2,3,4");
    assert_ok(test, gx_test_run(test));
    visiting visit = {test};
    assert_ok(test, gx_executor_visit_values(test->executor, check_value, &visit, &test->error));
    assert_int_equal(visit.seen, 2);
}

/* ---- An application's device memory ---- */

/* WebGPU offers its buffers only on the application's own device; the test plays that part. */
static const gx_device_info *with_addresses(const gx_device *device) {
    spy.info = *spy.real->info(device);
    if (spy.real == &gx_webgpu_backend)
        spy.info.memory = GX_MEMORY_WEBGPU;
    return &spy.info;
}

static void open_with_addresses(gx_test *test) {
    install_spy(test)->info = with_addresses;
    gx_sketch_input(test->sketch, "x", GX_F32, "4");
    gx_sketch_node(test->sketch, "Neg", "x", "y");
    gx_sketch_output(test->sketch, "y", GX_F32);
    gx_test_open(test);
}

/* Eight floats, of which the tensor is the first four. */
static gx_tensor put_on_device(gx_test *test, size_t block, const char *values) {
    gx_tensor host = gx_test_tensor(test, GX_F32, "8", values);
    gx_block **own = &spy.application_blocks[block];
    if (!*own)
        assert_ok(test, spy.real->alloc(spy.device, 256, own, &test->error));
    gx_span span = {*own, 0, gx_tensor_bytes(&host)};
    gx_fault fault;
    assert_ok(test, spy.real->write(spy.device, span, host.data, &test->error));
    assert_ok(test, spy.real->wait(spy.device, &fault, &test->error));
    gx_tensor tensor = gx_test_tensor(test, GX_F32, "4", "0,0,0,0");
    tensor.memory = spy.info.memory;
    tensor.data = spy.real->address(spy.device, span);
    return tensor;
}

static void expect_on_device(gx_test *test, const char *values) {
    gx_tensor output;
    assert_ok(test, gx_executor_output(test->executor, 0, spy.info.memory, &output, &test->error));
    assert_int_equal(output.memory, spy.info.memory);
    gx_tensor actual = gx_test_zeros(test, output.type, output.rank, output.shape);
    gx_span span = {NULL, 0, gx_tensor_bytes(&actual)};
    assert_ok(test,
              spy.real->import(spy.device, output.data, span.size, &span.block, &test->error));
    assert_ok(test, spy.real->read(spy.device, span, actual.data, &test->error));
    spy.real->free(spy.device, span.block);
    gx_tensor expected = gx_test_tensor(test, GX_F32, "4", values);
    gx_test_assert_near(&actual, &expected, 0);
}

static void free_application_blocks_and_close(gx_device *device) {
    for (size_t block = 0; block < GX_COUNT(spy.application_blocks); block++)
        if (spy.application_blocks[block])
            spy.real->free(device, spy.application_blocks[block]);
    spy.real->close(device);
}

static void device_tensors_go_in_and_out_with_no_copy_to_the_host(void **state) {
    gx_test *test = *state;
    open_with_addresses(test);
    spy.backend.close = free_application_blocks_and_close;
    gx_tensor second = put_on_device(test, 1, "5,6,7,8,9,10,11,12");
    for (int round = 0; round < 3; round++) {
        const char *values = gx_arena_printf(&test->arena, "%d,2,3,4,0,0,0,0", round);
        gx_test_bind(test, "x", put_on_device(test, 0, values));
        assert_ok(test, gx_test_run(test));
        expect_on_device(test, gx_arena_printf(&test->arena, "%d,-2,-3,-4", -round));
        gx_test_bind(test, "x", second);
        assert_ok(test, gx_test_run(test));
        expect_on_device(test, "-5,-6,-7,-8");
    }
    gx_statistics statistics = gx_test_statistics(test);
    assert_int_equal(statistics.bytes_uploaded + statistics.bytes_downloaded, 0);
    assert_int_equal(statistics.recordings_made, 2);
    if (spy.info.memory != GX_MEMORY_CUDA)
        return;
    second.data = (float *)second.data + 1; /* no longer aligned */
    gx_test_bind(test, "x", second);
    assert_ok(test, gx_test_run(test));
    expect_on_device(test, "-6,-7,-8,-9");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_fallback_splits_the_recording_and_the_rest_is_captured),
        cmocka_unit_test(fallback_can_be_refused),
        cmocka_unit_test(capture_fails_where_every_node_falls_back),
        cmocka_unit_test(a_stage_that_cannot_be_recorded_runs_eagerly),
        cmocka_unit_test(a_run_that_is_cancelled_in_its_last_step_does_not_succeed),
        cmocka_unit_test(a_tiny_island_goes_to_the_host_unless_backends_are_named),
        cmocka_unit_test(few_samples_stay_on_the_cpu_unless_backends_are_named),
        cmocka_unit_test(a_kernel_declined_when_compiling_is_placed_again),
        cmocka_unit_test(plans_share_their_weights),
        cmocka_unit_test(a_tied_table_passes_through_the_device_once_and_before_the_other_weights),
        cmocka_unit_test(small_blocks_and_poison_change_no_result),
        cmocka_unit_test(a_tensor_too_large_for_the_device_stays_on_the_host),
        cmocka_unit_test(a_lost_device_is_replaced_but_its_state_is_gone),
        cmocka_unit_test(poison_finds_a_write_past_the_end),
        cmocka_unit_test(kept_values_include_temporaries),
        cmocka_unit_test(device_tensors_go_in_and_out_with_no_copy_to_the_host),
    };
    return gx_test_each_device(tests, GX_COUNT(tests)) != 0;
}
