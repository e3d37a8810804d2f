/* Outputs that are fed back as inputs. */
#include "tests/c/support/test.h"

static void feed_back(gx_test *test, const char *output, const char *input) {
    assert_ok(test, gx_executor_feed_back(test->executor, output, input, &test->error));
}

/* next = total + table[index] */
static void open_counter(gx_test *test) {
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "total", GX_F32, "2");
    gx_sketch_input(sketch, "index", GX_I64, "2");
    gx_test_constant(test, "table", GX_F32, "3", "1,2,10");
    gx_sketch_node(sketch, "Gather", "table,index", "step");
    gx_sketch_node(sketch, "Add", "total,step", "next");
    gx_sketch_output(sketch, "next", GX_F32);
    gx_test_open(test);
    feed_back(test, "next", "total");
    gx_test_set(test, "total", GX_F32, "2", "0,5");
    gx_test_set(test, "index", GX_I64, "2", "0,1");
}

static void state_stays_on_the_device_for_100_captured_runs(void **state) {
    gx_test *test = *state;
    test->options.mode = GX_MODE_CAPTURE;
    open_counter(test);
    assert_ok(test, gx_executor_keep_inputs_on_device(test->executor, &test->error));
    for (int run = 0; run < 3; run++)
        assert_ok(test, gx_test_run(test));
    gx_statistics before = gx_test_statistics(test);
    size_t allocations = test->allocations;
    for (int run = 0; run < 100; run++)
        assert_ok(test, gx_test_run(test));

    gx_statistics after = gx_test_statistics(test);
    assert_int_equal(after.replays - before.replays, 100);
    assert_int_equal(after.eager_launches, 0);
    assert_int_equal(after.recordings_made, before.recordings_made);
    assert_int_equal(after.bytes_uploaded, before.bytes_uploaded);
    assert_int_equal(after.bytes_downloaded, 0);
    assert_int_equal(after.device_allocations, before.device_allocations);
    assert_int_equal(test->allocations, allocations);
    gx_test_expect(test, 0, "2", "103,211");
}

static void state_advances_once_a_run(void **state) {
    gx_test *test = *state;
    open_counter(test);
    for (int run = 1; run <= 10; run++) {
        gx_test_plan(test);
        assert_ok(test, gx_test_run(test));
        gx_test_expect(test, 0, "2", gx_arena_printf(&test->arena, "%d,%d", run, 5 + 2 * run));
    }
}

static void a_failed_run_advances_no_state(void **state) {
    gx_test *test = *state;
    open_counter(test);
    for (int run = 0; run < 6; run++)
        assert_ok(test, gx_test_run(test));
    gx_test_set(test, "index", GX_I64, "2", "0,3");
    assert_fails(test, gx_test_run(test), GX_FAULT, "'step'");
    gx_test_set(test, "index", GX_I64, "2", "2,2");
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "2", "16,27");
}

static void setting_the_input_resets_the_state(void **state) {
    gx_test *test = *state;
    open_counter(test);
    assert_ok(test, gx_test_run(test));
    gx_test_set(test, "total", GX_F32, "2", "100,200");
    assert_ok(test, gx_test_run(test));
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "2", "102,204");
}

static void state_may_grow(void **state) {
    gx_test *test = *state;
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "past", GX_F32, "n");
    gx_sketch_input(sketch, "token", GX_F32, "1");
    gx_sketch_node(sketch, "Concat", "past,token", "present");
    gx_sketch_int(sketch, "axis", 0);
    gx_sketch_output(sketch, "present", GX_F32);
    gx_test_open(test);
    feed_back(test, "present", "past");
    gx_test_set(test, "past", GX_F32, "0", "");
    gx_tensor token = gx_test_tensor(test, GX_F32, "1", "0");
    gx_test_bind(test, "token", token);
    const int64_t length = 70;
    gx_tensor expected = gx_test_zeros(test, GX_F32, 1, &length);
    for (int64_t step = 0; step < length; step++) {
        *(float *)token.data = ((float *)expected.data)[step] = (float)(step * step);
        assert_ok(test, gx_test_run(test));
    }
    assert_int_equal(gx_test_statistics(test).bytes_downloaded, 0);
    assert_in_range(gx_test_statistics(test).plans_made, 1, 3);
    gx_tensor actual = gx_test_output(test, 0);
    gx_test_assert_near(&actual, &expected, 0);
}

/* A cache [2, length, 3] whose rows are `token`'s numbers, and the sum of it all. */
static void open_cache(gx_test *test) {
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "past", GX_F32, "2,n,3");
    gx_sketch_input(sketch, "token", GX_F32, "2,m,3");
    gx_sketch_node(sketch, "Concat", "past", "same");
    gx_sketch_int(sketch, "axis", 1);
    gx_sketch_node(sketch, "Neg", "token", "rows");
    gx_sketch_node(sketch, "Concat", "same,rows", "present");
    gx_sketch_int(sketch, "axis", 1);
    gx_sketch_node(sketch, "ReduceSum", "present", "sum");
    gx_sketch_output(sketch, "present", GX_F32);
    gx_sketch_output(sketch, "sum", GX_F32);
    gx_test_open(test);
    feed_back(test, "present", "past");
    gx_test_set(test, "past", GX_F32, "2,0,3", "");
    gx_test_set(test, "token", GX_F32, "2,1,3", "1,2,3,4,5,6");
}

static gx_status cut_cache(gx_test *test, size_t axis, int64_t length) {
    return gx_executor_truncate_state(test->executor, "past", axis, length, &test->error);
}

static void a_cache_can_be_cut_and_reset(void **state) {
    gx_test *test = *state;
    open_cache(test);
    for (int run = 0; run < 3; run++)
        assert_ok(test, gx_test_run(test));
    assert_fails(test, cut_cache(test, 1, 4), GX_INVALID_ARGUMENT, "[2, 3, 3]");
    assert_ok(test, cut_cache(test, 1, 1));
    gx_test_set(test, "token", GX_F32, "2,2,3", "0,0,7,0,0,8,0,0,9,0,0,10");
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "2,3,3", "-1,-2,-3,0,0,-7,0,0,-8,-4,-5,-6,0,0,-9,0,0,-10");
    gx_test_expect(test, 1, "1,1,1", "-55");

    gx_test_set(test, "past", GX_F32, "2,1,3", "9,8,7,6,5,4");
    gx_test_set(test, "token", GX_F32, "2,1,3", "1,1,1,2,2,2");
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "2,2,3", "9,8,7,-1,-1,-1,6,5,4,-2,-2,-2");
}

static void a_run_may_leave_outputs_out(void **state) {
    gx_test *test = *state;
    open_cache(test);
    size_t all_launches = gx_test_plan(test)->launches;
    gx_tensor output;
    for (int round = 1; round <= 3; round++) {
        assert_ok(test, gx_executor_want_output(test->executor, 1, false, &test->error));
        assert_ok(test, gx_test_run(test));
        assert_fails(test,
                     gx_executor_output(test->executor, 1, GX_MEMORY_HOST, &output, &test->error),
                     GX_INVALID_ARGUMENT, "no output 'sum'");
        assert_string_equal(gx_test_placement(gx_test_plan(test), "sum")->backend, "folded");
        assert_true(gx_test_plan(test)->launches < all_launches);

        assert_ok(test, gx_executor_want_output(test->executor, 1, true, &test->error));
        assert_ok(test, gx_executor_want_output(test->executor, 0, false, &test->error));
        assert_ok(test, gx_test_run(test));
        gx_test_expect(test, 1, "1,1,1", gx_arena_printf(&test->arena, "%d", -21 * (round + 1)));
        assert_ok(test, gx_executor_want_output(test->executor, 0, true, &test->error));
    }
}

static void a_cache_grows_in_place(void **state) {
    gx_test *test = *state;
    open_cache(test);
    gx_statistics early = {0};
    for (int run = 1; run <= 700; run++) {
        assert_ok(test, gx_test_run(test));
        gx_test_expect(test, 1, "1,1,1", gx_arena_printf(&test->arena, "%d", -21 * run));
        if (run == 10)
            early = gx_test_statistics(test);
        if (run == 250)
            assert_int_equal(gx_test_statistics(test).device_allocations, early.device_allocations);
    }
    assert_int_equal(gx_test_statistics(test).bytes_downloaded, 700 * sizeof(float));
    gx_tensor cache = gx_test_output(test, 0);
    for (int64_t index = 0; index < gx_tensor_count(&cache); index++)
        assert_int_equal(((float *)cache.data)[index], -(index / 2100 * 3 + index % 3 + 1));
}

static void sketch_grouped_attention(gx_test *test) {
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "packed", GX_F32, "2,tokens,128");
    gx_sketch_input(sketch, "past_keys", GX_F32, "2,2,past,16");
    gx_sketch_input(sketch, "past_values", GX_F32, "2,2,past,16");
    gx_sketch_input(sketch, "last", GX_I32, "2");
    gx_sketch_input(sketch, "total", GX_I32, "");
    gx_sketch_node(sketch, "com.microsoft:GroupQueryAttention",
                   "packed,,,past_keys,past_values,last,total", "y,keys,values");
    gx_sketch_int(sketch, "num_heads", 4);
    gx_sketch_int(sketch, "kv_num_heads", 2);
    gx_sketch_output(sketch, "y", GX_F32);
    gx_sketch_output(sketch, "keys", GX_F32);
    gx_sketch_output(sketch, "values", GX_F32);
}

/* Prompts of 5 and 3 tokens, then steps, of which one fails and is tried again. */
static void decode(gx_test *test, int64_t room, const gx_tensor *tokens, gx_tensor *results,
                   int steps) {
    gx_test_open(test);
    feed_back(test, "keys", "past_keys");
    feed_back(test, "values", "past_values");
    gx_tensor empty = gx_test_zeros(test, GX_F32, 4, (int64_t[]){2, 2, room, 16});
    gx_test_bind(test, "past_keys", empty);
    gx_test_bind(test, "past_values", empty);
    for (int step = 0; step < steps; step++) {
        gx_test_bind(test, "packed", tokens[step]);
        gx_test_set(test, "total", GX_I32, "", gx_arena_printf(&test->arena, "%d", 5 + step));
        gx_test_set(test, "last", GX_I32, "2", "-7,1000");
        if (step == 6)
            assert_fails(test, gx_test_run(test), GX_FAULT, "seqlens_k");
        gx_test_set(test, "last", GX_I32, "2",
                    gx_arena_printf(&test->arena, "%d,%d", 4 + step, 2 + step));
        assert_ok(test, gx_test_run(test));
        gx_tensor output = gx_test_output(test, 0);
        results[step] = gx_tensor_clone(&test->arena, &output);
    }
}

/* The cache starts empty and grows, or has all of its room from the start. */
static void grouped_attention_appends_to_its_cache_in_place(void **state) {
    gx_test *test = *state;
    enum {
        STEPS = 10
    };
    gx_tensor tokens[STEPS];
    gx_tensor expected[STEPS];
    gx_tensor actual[STEPS];
    sketch_grouped_attention(test);
    for (int step = 0; step < STEPS; step++)
        tokens[step] = gx_test_noise(test, step == 0 ? "2,5,128" : "2,1,128");
    const char *device = test->options.backends;
    test->options.backends = "cpu_ref";
    decode(test, 0, tokens, expected, STEPS);
    test->options.backends = device;
    test->options.no_fallback = true;
    for (int64_t room = 0; room <= 20; room += 20) {
        decode(test, room, tokens, actual, STEPS);
        for (int step = 1; step < STEPS; step++)
            gx_test_assert_near(&actual[step], &expected[step], 1e-5);
        gx_test_set(test, "total", GX_I32, "", "15");
        gx_tensor keys = gx_test_output(test, 1);
        assert_true(gx_test_plan(test)->working_bytes < 4 * gx_tensor_bytes(&keys));
    }
}

/* One output is just the other input, and both states change in the same run. */
static void states_may_trade_places(void **state) {
    gx_test *test = *state;
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "older", GX_I32, "1");
    gx_sketch_input(sketch, "newer", GX_I32, "1");
    gx_sketch_node(sketch, "Add", "older,newer", "sum");
    gx_sketch_node(sketch, "Identity", "newer", "kept");
    gx_sketch_output(sketch, "sum", GX_I32);
    gx_sketch_output(sketch, "kept", GX_I32);
    gx_test_open(test);
    feed_back(test, "sum", "newer");
    feed_back(test, "kept", "older");
    gx_test_set(test, "older", GX_I32, "1", "0");
    gx_test_set(test, "newer", GX_I32, "1", "1");
    for (int run = 0; run < 10; run++)
        assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "1", "89");
    gx_test_expect(test, 1, "1", "55");
}

static void state_that_outgrows_its_input_is_refused(void **state) {
    gx_test *test = *state;
    gx_sketch_input(test->sketch, "x", GX_F32, "2");
    gx_sketch_node(test->sketch, "Concat", "x,x", "y");
    gx_sketch_int(test->sketch, "axis", 0);
    gx_sketch_output(test->sketch, "y", GX_F32);
    gx_test_open(test);
    assert_fails(test, gx_executor_feed_back(test->executor, "z", "x", &test->error),
                 GX_INVALID_INPUT, "no output 'z'");
    feed_back(test, "y", "x");
    gx_test_set(test, "x", GX_F32, "2", "1,2");
    assert_ok(test, gx_test_run(test));
    assert_fails(test, gx_test_run(test), GX_INVALID_INPUT, "input 'x' has shape [4]");
}

static void feed_back_by_hand(gx_test *test, gx_memory memory) {
    gx_test_set(test, "x", GX_F32, "1", "1");
    for (int run = 0; run < 3; run++) {
        assert_ok(test, gx_test_run(test));
        gx_tensor output;
        assert_ok(test, gx_executor_output(test->executor, 0, memory, &output, &test->error));
        gx_test_bind(test, "x", output);
    }
    gx_test_expect(test, 0, "8", "-1,1,1,-1,1,-1,-1,1");
}

static void an_output_may_be_set_as_the_next_input(void **state) {
    gx_test *test = *state;
    gx_sketch_input(test->sketch, "x", GX_F32, "n");
    gx_sketch_node(test->sketch, "Neg", "x", "negated");
    gx_sketch_node(test->sketch, "Concat", "negated,x", "y");
    gx_sketch_int(test->sketch, "axis", 0);
    gx_sketch_output(test->sketch, "y", GX_F32);
    gx_test_open(test);
    feed_back_by_hand(test, GX_MEMORY_HOST);
    if (gx_test_is_on(test, "cuda"))
        feed_back_by_hand(test, GX_MEMORY_CUDA);
}

int main(void) {
    const struct CMUnitTest anywhere[] = {
        cmocka_unit_test(state_advances_once_a_run),
        cmocka_unit_test(a_failed_run_advances_no_state),
        cmocka_unit_test(setting_the_input_resets_the_state),
        cmocka_unit_test(state_may_grow),
        cmocka_unit_test(a_cache_can_be_cut_and_reset),
        cmocka_unit_test(a_run_may_leave_outputs_out),
        cmocka_unit_test(states_may_trade_places),
        cmocka_unit_test(state_that_outgrows_its_input_is_refused),
        cmocka_unit_test(an_output_may_be_set_as_the_next_input),
    };
    const struct CMUnitTest on_devices[] = {
        cmocka_unit_test(state_stays_on_the_device_for_100_captured_runs),
        cmocka_unit_test(a_cache_grows_in_place),
        cmocka_unit_test(grouped_attention_appends_to_its_cache_in_place),
    };
    int failed = gx_test_each_backend(anywhere, GX_COUNT(anywhere));
    return failed + gx_test_each_device(on_devices, GX_COUNT(on_devices)) != 0;
}
