/* Backends that are loaded by path. */
#include "tests/c/support/test.h"

#define EXAMPLE GX_BINARY_DIR "/moving_average.so"
#define QUIRKS GX_BINARY_DIR "/plugin_quirks.so"

static gx_status load_with(gx_test *test, const char *first, const char *second) {
    gx_test_close(test);
    gx_mapping file = gx_sketch_model(test->sketch);
    gx_load_options options = {sizeof options, &test->allocator,
                               .plugins = (const char *[]){first, second, NULL}};
    return gx_model_load_memory(file.bytes, file.size, &options, &test->model, &test->error);
}

static void sketch_average(gx_test *test, gx_dtype type) {
    gx_sketch_input(test->sketch, "x", type, "n");
    gx_sketch_node(test->sketch, "Add", "x,x", "doubled");
    gx_sketch_node(test->sketch, "com.example:MovingAverage", "doubled", "means");
    gx_sketch_int(test->sketch, "window", 2);
    gx_sketch_node(test->sketch, "Neg", "means", "y");
    gx_sketch_output(test->sketch, "y", type);
}

static void a_custom_operator_runs_between_stages_at_any_size(void **state) {
    gx_test *test = *state;
    sketch_average(test, GX_F32);
    assert_fails(test, gx_test_load(test), GX_UNSUPPORTED, "MovingAverage");
    assert_ok(test, load_with(test, QUIRKS, EXAMPLE));
    test->options.no_fallback = true;
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "3", "1,2,4");
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "2", "-3,-6");
    uint64_t plans = gx_test_statistics(test).plans_made;
    gx_test_set(test, "x", GX_F32, "5", "1,2,4,0,1");
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "4", "-3,-6,-4,-1");
    assert_int_equal(gx_test_statistics(test).plans_made, plans);

    const gx_plan *plan = gx_test_plan(test);
    assert_int_equal(plan->fallback_count, 0);
    const gx_placement *means = gx_test_placement(plan, "means");
    assert_string_equal(means->backend, "example");
    assert_int_equal(means->decline_count, 1);
    const gx_placement *last = gx_test_placement(plan, "y");
    assert_string_equal(last->backend, test->options.backends);
    assert_int_equal(last->decline_count, 2);
    assert_string_equal(last->declines[0].backend, "quirks");
    assert_string_equal(last->declines[0].reason, "only int32");
}

static void a_plugin_comes_before_the_built_in_backends(void **state) {
    gx_test *test = *state;
    gx_sketch_input(test->sketch, "x", GX_I32, "n");
    gx_sketch_node(test->sketch, "Neg", "x", "y");
    gx_sketch_output(test->sketch, "y", GX_I32);
    assert_ok(test, load_with(test, QUIRKS, NULL));
    gx_test_open(test);
    gx_test_set(test, "x", GX_I32, "2", "1,2");
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "2", "999,998");
    assert_string_equal(gx_test_placement(gx_test_plan(test), "y")->backend, "quirks");
}

static void a_custom_operator_on_constants_is_folded(void **state) {
    gx_test *test = *state;
    gx_test_constant(test, "values", GX_F32, "3", "1,3,7");
    gx_sketch_node(test->sketch, "com.example:MovingAverage", "values", "y");
    gx_sketch_int(test->sketch, "window", 2);
    gx_sketch_output(test->sketch, "y", GX_F32);
    assert_ok(test, load_with(test, EXAMPLE, NULL));
    gx_test_open(test);
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "2", "2,5");
    assert_int_equal(gx_test_plan(test)->launches, 0);
}

static void a_node_that_nobody_takes_is_refused_with_each_reason(void **state) {
    gx_test *test = *state;
    sketch_average(test, GX_I32);
    assert_ok(test, load_with(test, EXAMPLE, NULL));
    gx_test_open(test);
    gx_test_set(test, "x", GX_I32, "3", "1,2,4");
    assert_fails(test, gx_test_run(test), GX_UNSUPPORTED, "node 'means'");
    assert_fails(test, gx_test_run(test), GX_UNSUPPORTED,
                 "example declines it: the input must be float32");
}

static void a_plugin_that_misbehaves_is_named(void **state) {
    gx_test *test = *state;
    static const char *const cases[][2] = {
        {"quirks:Complain", "node 'y' (Complain): plug-in quirks: not today"},
        {"quirks:Lazy", "it did not make output 0"},
        {"quirks:Extra", "output 1: the node has no such output"},
        {"quirks:Negative", "negative size"},
        {"Abs", "it must have type float32 and shape [1]"},
    };
    for (size_t index = 0; index < GX_COUNT(cases); index++) {
        test->sketch = gx_sketch_new(&test->arena);
        gx_sketch_input(test->sketch, "x", GX_F32, "1");
        gx_sketch_node(test->sketch, cases[index][0], "x", "y");
        gx_sketch_output(test->sketch, "y", GX_F32);
        assert_ok(test, load_with(test, QUIRKS, NULL));
        gx_test_open(test);
        gx_test_set(test, "x", GX_F32, "1", "1");
        assert_fails(test, gx_test_run(test), GX_FAULT, cases[index][1]);
    }
}

static void what_is_no_plugin_is_refused(void **state) {
    gx_test *test = *state;
    sketch_average(test, GX_F32);
    assert_fails(test, load_with(test, EXAMPLE, "libm.so.6"), GX_IO_ERROR, "plug-in 'libm.so.6'");
    assert_fails(test, load_with(test, GX_BINARY_DIR "/libgraphexec.so", NULL), GX_INVALID_ARGUMENT,
                 "does not export gx_plugin_entry");
    assert_fails(test, load_with(test, GX_BINARY_DIR "/plugin_from_the_future.so", NULL),
                 GX_UNSUPPORTED, "interface version 2, not 1");
}

static gx_status load_and_run(gx_test *test) {
    GX_TRY(load_with(test, EXAMPLE, NULL));
    GX_TRY(gx_test_try_open(test));
    gx_test_set(test, "x", GX_F32, "3", "1,2,4");
    return gx_test_run(test);
}

static void any_allocation_may_fail(void **state) {
    gx_test *test = *state;
    sketch_average(test, GX_F32);
    gx_status status = GX_NO_MEMORY;
    while (status == GX_NO_MEMORY) {
        test->allocations = 0;
        test->failing_allocation++;
        status = load_and_run(test);
    }
    assert_ok(test, status);
    assert_true(test->allocations < test->failing_allocation);
    gx_test_expect(test, 0, "2", "-3,-6");
}

int main(void) {
    const struct CMUnitTest planning[] = {
        cmocka_unit_test(a_custom_operator_runs_between_stages_at_any_size),
        cmocka_unit_test(a_plugin_comes_before_the_built_in_backends),
    };
    const struct CMUnitTest calling[] = {
        cmocka_unit_test(a_custom_operator_on_constants_is_folded),
        cmocka_unit_test(a_node_that_nobody_takes_is_refused_with_each_reason),
        cmocka_unit_test(a_plugin_that_misbehaves_is_named),
        cmocka_unit_test(what_is_no_plugin_is_refused),
        cmocka_unit_test(any_allocation_may_fail),
    };
    int failed = gx_test_each_backend(planning, GX_COUNT(planning));
    return failed + gx_test_on("cpu_ref", calling, GX_COUNT(calling));
}
