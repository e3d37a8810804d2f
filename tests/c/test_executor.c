/* The executor's contract: inputs, options, faults, and running out of memory. */
#include "tests/c/support/test.h"

/* y = -table[index] + bias, where `bias` has a default. */
static void sketch_lookup(gx_test *test) {
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "table", GX_F32, "rows");
    gx_sketch_input(sketch, "index", GX_I64, "2");
    gx_sketch_input(sketch, "bias", GX_F32, "1");
    gx_test_constant(test, "bias", GX_F32, "1", "100");
    gx_sketch_node(sketch, "Gather", "table,index", "picked");
    gx_sketch_node(sketch, "Sub", "bias,picked", "y");
    gx_sketch_node(sketch, "Exp", "table", "unused");
    gx_sketch_output(sketch, "y", GX_F32);
}

static void bind_lookup(gx_test *test) {
    gx_test_set(test, "table", GX_F32, "3", "1,2,3");
    gx_test_set(test, "index", GX_I64, "2", "0,-1");
}

static gx_status try_set(gx_test *test, const char *name, gx_tensor tensor) {
    return gx_executor_set_input(test->executor, name, &tensor, &test->error);
}

static void wrong_inputs_are_named(void **state) {
    gx_test *test = *state;
    sketch_lookup(test);
    gx_test_open(test);
    gx_tensor floats = gx_test_tensor(test, GX_F32, "2", "0,1");
    assert_fails(test, try_set(test, "tabel", floats), GX_INVALID_INPUT,
                 "no input 'tabel'; it has 'table', 'index', 'bias'");
    assert_fails(test, try_set(test, "index", floats), GX_INVALID_INPUT, "'index' has type float");
    assert_fails(test, try_set(test, "bias", floats), GX_INVALID_INPUT, "'bias' has shape [2]");
    gx_test_bind(test, "table", floats);
    assert_fails(test, gx_test_run(test), GX_INVALID_INPUT, "input 'index' is not set");
    floats.data = NULL;
    assert_fails(test, try_set(test, "table", floats), GX_INVALID_INPUT, "'table'");
    if (!gx_test_is_on(test, "cuda")) {
        floats.memory = GX_MEMORY_CUDA;
        assert_fails(test, try_set(test, "table", floats), GX_INVALID_INPUT, "no such device");
    }
    bind_lookup(test);
    assert_ok(test, gx_test_run(test));
    gx_tensor output;
    assert_fails(test, gx_executor_output(test->executor, 1, GX_MEMORY_HOST, &output, &test->error),
                 GX_INVALID_ARGUMENT, "no output 1");
}

static void a_default_serves_until_the_input_is_set(void **state) {
    gx_test *test = *state;
    sketch_lookup(test);
    gx_test_open(test);
    bind_lookup(test);
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "2", "99,97");
    gx_test_set(test, "bias", GX_F32, "1", "10");
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "2", "9,7");
    assert_string_equal(gx_test_placement(gx_test_plan(test), "unused")->backend, "folded");
}

static void each_run_reads_the_bound_data_again(void **state) {
    gx_test *test = *state;
    sketch_lookup(test);
    gx_test_open(test);
    bind_lookup(test);
    gx_tensor table = gx_test_tensor(test, GX_F32, "3", "1,2,3");
    gx_test_bind(test, "table", table);
    for (int run = 0; run < 4; run++) {
        *(float *)table.data = (float)run;
        assert_ok(test, gx_test_run(test));
        gx_test_expect(test, 0, "2", gx_arena_printf(&test->arena, "%d,97", 100 - run));
    }
}

static void sizes_with_one_name_may_differ(void **state) {
    gx_test *test = *state;
    gx_sketch_input(test->sketch, "left", GX_F32, "n");
    gx_sketch_input(test->sketch, "right", GX_F32, "n");
    gx_sketch_node(test->sketch, "Concat", "left,right", "y");
    gx_sketch_int(test->sketch, "axis", 0);
    gx_sketch_output(test->sketch, "y", GX_F32);
    gx_test_open(test);
    gx_test_set(test, "left", GX_F32, "2", "1,2");
    gx_test_set(test, "right", GX_F32, "2", "3,4");
    assert_ok(test, gx_test_run(test));
    gx_test_set(test, "right", GX_F32, "3", "3,4,5");
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "5", "1,2,3,4,5");
}

static void outputs_may_be_inputs_constants_sizes_or_repeated(void **state) {
    gx_test *test = *state;
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "x", GX_F32, "n");
    gx_test_constant(test, "fixed", GX_F32, "2", "8,9");
    gx_sketch_node(sketch, "Neg", "x", "y");
    gx_sketch_node(sketch, "Shape", "y", "size");
    const char *const floats[] = {"x", "fixed", "y", "y"};
    for (size_t output = 0; output < GX_COUNT(floats); output++)
        gx_sketch_output(sketch, floats[output], GX_F32);
    gx_sketch_output(sketch, "size", GX_I64);
    gx_test_open(test);
    gx_tensor input = gx_test_tensor(test, GX_F32, "3", "1,2,3");
    gx_test_bind(test, "x", input);
    assert_ok(test, gx_test_run(test));
    *(float *)input.data = 0;
    gx_test_expect(test, 0, "3", "1,2,3");
    gx_test_expect(test, 1, "2", "8,9");
    gx_test_expect(test, 2, "3", "-1,-2,-3");
    gx_test_expect(test, 3, "3", "-1,-2,-3");
    gx_test_expect(test, 4, "1", "3");
}

static void check_fault_and_recovery(gx_test *test, gx_mode mode) {
    test->options.mode = mode;
    gx_test_open(test);
    bind_lookup(test);
    for (int round = 0; round < 3; round++) {
        gx_test_set(test, "index", GX_I64, "2", "1,12");
        assert_int_equal(gx_test_run(test), GX_FAULT);
        assert_string_equal(
            test->error.message,
            "node 'picked' (Gather): index 12 is out of range for an axis of size 3");
        gx_tensor output;
        assert_int_equal(gx_executor_output(test->executor, 0, GX_MEMORY_HOST, &output, NULL),
                         GX_INVALID_ARGUMENT);
        gx_test_set(test, "index", GX_I64, "2", "1,2");
        assert_ok(test, gx_test_run(test));
        gx_test_expect(test, 0, "2", "98,97");
    }
}

static void a_bad_index_fails_alike_in_every_mode_and_the_next_run_works(void **state) {
    gx_test *test = *state;
    sketch_lookup(test);
    check_fault_and_recovery(test, GX_MODE_AUTO);
    check_fault_and_recovery(test, GX_MODE_EAGER);
    assert_int_equal(gx_test_statistics(test).replays, 0);
    if (gx_test_is_on(test, "cpu_ref"))
        return;
    check_fault_and_recovery(test, GX_MODE_CAPTURE);
    assert_int_equal(gx_test_statistics(test).replays, 6);
}

static gx_status try_backends(gx_test *test, const char *backends) {
    test->options.backends = backends;
    return gx_executor_open(test->model, &test->options, &test->executor, &test->error);
}

static void wrong_options_are_refused(void **state) {
    gx_test *test = *state;
    sketch_lookup(test);
    assert_ok(test, gx_test_load(test));
    assert_fails(test, try_backends(test, "metal"), GX_INVALID_ARGUMENT, "'metal' is unknown");
    assert_fails(test, try_backends(test, "cpu_ref,"), GX_INVALID_ARGUMENT, "'' is unknown");
    test->options.mode = GX_MODE_CAPTURE;
    assert_fails(test, try_backends(test, "cpu_ref"), GX_UNSUPPORTED, "nothing can be captured");
    test->options.size = 0;
    assert_fails(test, try_backends(test, "cpu_ref"), GX_INVALID_ARGUMENT, "`size`");
    assert_null(test->executor);
}

static void an_option_from_a_newer_header_is_refused_only_if_it_is_set(void **state) {
    gx_test *test = *state;
    struct {
        gx_options known;
        uint64_t newer;
    } options = {{.size = sizeof options, .backends = "cpu_ref"}, 1};
    sketch_lookup(test);
    assert_ok(test, gx_test_load(test));
    assert_fails(test, gx_executor_open(test->model, &options.known, &test->executor, &test->error),
                 GX_UNSUPPORTED, "newer");
    options.newer = 0;
    assert_ok(test, gx_executor_open(test->model, &options.known, &test->executor, &test->error));
}

int main(void) {
    const struct CMUnitTest anywhere[] = {
        cmocka_unit_test(wrong_inputs_are_named),
        cmocka_unit_test(a_default_serves_until_the_input_is_set),
        cmocka_unit_test(each_run_reads_the_bound_data_again),
        cmocka_unit_test(sizes_with_one_name_may_differ),
        cmocka_unit_test(outputs_may_be_inputs_constants_sizes_or_repeated),
        cmocka_unit_test(a_bad_index_fails_alike_in_every_mode_and_the_next_run_works),
    };
    const struct CMUnitTest once[] = {
        cmocka_unit_test(wrong_options_are_refused),
        cmocka_unit_test(an_option_from_a_newer_header_is_refused_only_if_it_is_set)};
    int failed = gx_test_each_backend(anywhere, GX_COUNT(anywhere));
    return failed + gx_test_on("cpu_ref", once, GX_COUNT(once)) != 0;
}
