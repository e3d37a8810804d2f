/* Sizes and branches that depend on data, and loops. */
#include "tests/c/support/test.h"

static void run(gx_test *test) {
    assert_ok(test, gx_test_run(test));
}

static void sizes_may_come_from_the_data(void **state) {
    gx_test *test = *state;
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "x", GX_F32, "n");
    gx_sketch_node(sketch, "Relu", "x", "positive");
    gx_sketch_node(sketch, "NonZero", "positive", "places");
    gx_sketch_node(sketch, "Gather", "positive,places", "picked");
    gx_sketch_node(sketch, "Neg", "picked", "y");
    gx_sketch_output(sketch, "y", GX_F32);
    gx_test_open(test);
    for (int round = 0; round < 3; round++) {
        gx_test_set(test, "x", GX_F32, "4", "1,-2,3,0");
        run(test);
        gx_test_expect(test, 0, "1,2", "-1,-3");
        gx_test_set(test, "x", GX_F32, "4", "-1,-2,-3,0");
        run(test);
        gx_test_expect(test, 0, "1,0", "");
        gx_test_set(test, "x", GX_F32, "5", "5,6,0,7,8");
        run(test);
        gx_test_expect(test, 0, "1,4", "-5,-6,-7,-8");
    }
    /* One segment up to NonZero; after it, one for nothing found and one for two or more. */
    assert_int_equal(gx_test_statistics(test).plans_made, 3);
}

/* The sum of the first 100 distinct numbers below `end`. */
static void a_device_sends_back_only_counts_and_plans_once_for_all(void **state) {
    static const char *const cases[][2] = {
        {"50", "1225"}, {"3", "3"}, {"100", "4950"}, {"500", "4950"}, {"99", "4851"}};
    gx_test *test = *state;
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "end", GX_I64, "");
    gx_sketch_constant(sketch, "zero", gx_test_tensor(test, GX_I64, "1", "0"));
    gx_sketch_constant(sketch, "one", gx_test_tensor(test, GX_I64, "", "1"));
    gx_sketch_constant(sketch, "all", gx_test_tensor(test, GX_I64, "", "3000"));
    gx_sketch_constant(sketch, "most", gx_test_tensor(test, GX_I64, "1", "100"));
    gx_sketch_node(sketch, "Squeeze", "zero", "start");
    gx_sketch_node(sketch, "Range", "start,all,one", "numbers");
    gx_sketch_node(sketch, "Less", "numbers,end", "flags");
    gx_sketch_node(sketch, "NonZero", "flags", "places");
    gx_sketch_node(sketch, "Unique", "places", "distinct");
    gx_sketch_node(sketch, "Slice", "distinct,zero,most", "first");
    gx_sketch_node(sketch, "ReduceSum", "first", "y");
    gx_sketch_output(sketch, "y", GX_I64);
    test->options.waits_for_kernels = true;
    gx_test_open(test);
    for (size_t i = 0; i < GX_COUNT(cases); i++) {
        gx_test_set(test, "end", GX_I64, "", cases[i][0]);
        run(test);
        gx_test_expect(test, 0, "1", cases[i][1]);
    }
    assert_int_equal(gx_test_statistics(test).bytes_downloaded,
                     GX_COUNT(cases) * 3 * sizeof(int64_t));
    assert_int_equal(gx_test_statistics(test).plans_made, 3);
}

/* The second NonZero comes after the first one's reader, and `late` before either. */
static void independent_sizes_share_a_segment(void **state) {
    gx_test *test = *state;
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "x", GX_F32, "n");
    gx_sketch_node(sketch, "Neg", "x", "late");
    gx_sketch_node(sketch, "Identity", "late", "same");
    gx_sketch_node(sketch, "NonZero", "x", "places");
    gx_sketch_node(sketch, "Gather", "same,places", "y");
    gx_sketch_node(sketch, "Relu", "x", "positive");
    gx_sketch_node(sketch, "NonZero", "positive", "others");
    gx_sketch_node(sketch, "Gather", "positive,others", "z");
    gx_sketch_output(sketch, "y", GX_F32);
    gx_sketch_output(sketch, "z", GX_F32);
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "4", "1,-2,0,3");
    run(test);
    gx_test_expect(test, 0, "1,3", "-1,2,-3");
    gx_test_expect(test, 1, "1,2", "1,3");
    assert_int_equal(gx_test_statistics(test).plans_made, 2);
    const gx_plan *plan = gx_test_plan(test);
    size_t count = 0;
    const gx_step *steps = gx_executor_steps(test->executor, &count);
    for (size_t step = 0; step < count; step++)
        if (steps[step].nodes[0] == 0)
            assert_int_equal(steps[step].stage, plan->stages - 1);
}

static void an_input_that_gives_sizes_becomes_a_symbol(void **state) {
    gx_test *test = *state;
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "x", GX_F32, "6");
    gx_sketch_input(sketch, "shape", GX_I64, "2");
    gx_sketch_node(sketch, "Reshape", "x,shape", "matrix");
    gx_sketch_node(sketch, "Transpose", "matrix", "y");
    gx_sketch_output(sketch, "y", GX_F32);
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "6", "1,2,3,4,5,6");
    gx_test_set(test, "shape", GX_I64, "2", "2,3");
    run(test);
    gx_test_expect(test, 0, "3,2", "1,4,2,5,3,6");
    gx_test_set(test, "shape", GX_I64, "2", "3,2");
    run(test);
    gx_test_expect(test, 0, "2,3", "1,3,5,2,4,6");
    assert_int_equal(gx_test_statistics(test).plans_made, 1);

    gx_test_set(test, "shape", GX_I64, "2", "4,2");
    assert_int_not_equal(gx_test_run(test), GX_OK);
    gx_test_set(test, "shape", GX_I64, "2", "-1,3");
    run(test);
    gx_test_expect(test, 0, "3,2", "1,4,2,5,3,6");
}

static void sizes_computed_in_floats_end_no_stage(void **state) {
    gx_test *test = *state;
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "x", GX_F32, "n");
    gx_test_constant(test, "share", GX_F32, "", "0.6");
    gx_test_constant(test, "start", GX_I64, "1", "0");
    gx_sketch_node(sketch, "Neg", "x", "negated");
    gx_sketch_node(sketch, "Shape", "negated", "size");
    gx_sketch_node(sketch, "Cast", "size", "real");
    gx_sketch_int(sketch, "to", GX_F32);
    gx_sketch_node(sketch, "Mul", "real,share", "part");
    gx_sketch_node(sketch, "Floor", "part", "whole");
    gx_sketch_node(sketch, "Cast", "whole", "end");
    gx_sketch_int(sketch, "to", GX_I64);
    gx_sketch_node(sketch, "Slice", "negated,start,end", "y");
    gx_sketch_output(sketch, "y", GX_F32);
    test->options.no_fallback = true;
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "4", "1,2,3,4");
    run(test);
    gx_test_expect(test, 0, "2", "-1,-2");
    gx_test_set(test, "x", GX_F32, "7", "1,2,3,4,5,6,7");
    run(test);
    gx_test_expect(test, 0, "4", "-1,-2,-3,-4");
    const gx_plan *plan = gx_test_plan(test);
    assert_int_equal(plan->stages, 1);
    assert_string_equal(gx_test_placement(plan, "whole")->backend, "folded");
    assert_int_equal(gx_test_statistics(test).plans_made, 1);
}

/* y = 1 + (sum(x) > 0 ? -x : x), where the else branch returns the outer value itself. */
static void sketch_branches(gx_test *test) {
    gx_sketch *then = gx_sketch_new(&test->arena);
    gx_sketch_node(then, "Neg", "x", "negated");
    gx_sketch_output(then, "negated", GX_F32);
    gx_sketch *otherwise = gx_sketch_new(&test->arena);
    gx_sketch_output(otherwise, "x", GX_F32);

    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "x", GX_F32, "n");
    gx_test_constant(test, "zero", GX_F32, "", "0");
    gx_test_constant(test, "one", GX_F32, "", "1");
    gx_sketch_node(sketch, "ReduceSum", "x", "sum");
    gx_sketch_node(sketch, "Greater", "sum,zero", "is_positive");
    gx_sketch_node(sketch, "If", "is_positive", "chosen");
    gx_sketch_graph(sketch, "then_branch", then);
    gx_sketch_graph(sketch, "else_branch", otherwise);
    gx_sketch_node(sketch, "Add", "chosen,one", "y");
    gx_sketch_output(sketch, "y", GX_F32);
    test->options.no_fallback = true;
}

static void if_follows_the_data(void **state) {
    gx_test *test = *state;
    sketch_branches(test);
    gx_test_open(test);
    for (int round = 0; round < 3; round++) {
        gx_test_set(test, "x", GX_F32, "2", "3,-1");
        run(test);
        gx_test_expect(test, 0, "2", "-2,2");
        gx_test_set(test, "x", GX_F32, "2", "-3,1");
        run(test);
        gx_test_expect(test, 0, "2", "-2,2");
        gx_test_set(test, "x", GX_F32, "3", "-3,1,-5");
        run(test);
        gx_test_expect(test, 0, "3", "-2,2,-4");
    }
    assert_int_equal(gx_test_statistics(test).plans_made, 3);
}

static void planning_leaves_the_last_outputs_alone(void **state) {
    gx_test *test = *state;
    sketch_branches(test);
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "2", "3,-1");
    run(test);
    gx_test_set(test, "x", GX_F32, "3", "-7,-8,-9");
    assert_string_equal(gx_test_placement(gx_test_plan(test), "chosen")->backend, "folded");
    gx_test_expect(test, 0, "2", "-2,2");
}

static void a_target_is_planned_past_a_branch(void **state) {
    gx_test *test = *state;
    sketch_branches(test);
    test->tools.target = "sm_80";
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "2", "3,-1");
    const gx_plan *plan = gx_test_plan(test);
    assert_int_equal(plan->captured_stages, 2);
    assert_string_equal(gx_test_placement(plan, "chosen")->backend, "cuda");
    assert_fails(test, gx_test_run(test), GX_UNAVAILABLE, "target");
}

/* Each turn appends the captured `step` times the turn's number, and gives the sum so far. */
static void sketch_loop(gx_test *test) {
    gx_sketch *body = gx_sketch_new(&test->arena);
    gx_sketch_input(body, "turn", GX_I64, "");
    gx_sketch_input(body, "goes_on", GX_BOOL, "");
    gx_sketch_input(body, "list", GX_F32, "?");
    gx_sketch_node(body, "Cast", "turn", "factor");
    gx_sketch_int(body, "to", GX_F32);
    gx_sketch_node(body, "Mul", "step,factor", "item");
    gx_sketch_node(body, "Concat", "list,item", "longer");
    gx_sketch_int(body, "axis", 0);
    gx_sketch_node(body, "ReduceSum", "longer", "sum");
    gx_sketch_output(body, "goes_on", GX_BOOL);
    gx_sketch_output(body, "longer", GX_F32);
    gx_sketch_output(body, "sum", GX_F32);

    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "turns", GX_I64, "");
    gx_sketch_input(sketch, "x", GX_F32, "n");
    gx_sketch_node(sketch, "ReduceMax", "x", "step");
    gx_sketch_node(sketch, "Loop", "turns,,x", "all,sums");
    gx_sketch_graph(sketch, "body", body);
    gx_sketch_node(sketch, "Neg", "all", "y");
    gx_sketch_node(sketch, "Neg", "x", "z");
    gx_sketch_output(sketch, "y", GX_F32);
    gx_sketch_output(sketch, "sums", GX_F32);
    gx_sketch_output(sketch, "z", GX_F32);
    test->options.no_fallback = true;
}

/* The body and the graph around it have different symbols in the one parameter block. */
static void a_loop_carries_values_that_grow(void **state) {
    gx_test *test = *state;
    sketch_loop(test);
    gx_test_open(test);
    for (int round = 0; round < 3; round++) {
        gx_test_set(test, "turns", GX_I64, "", "3");
        gx_test_set(test, "x", GX_F32, "2", "1,2");
        run(test);
        gx_test_expect(test, 0, "5", "-1,-2,0,-2,-4");
        gx_test_expect(test, 1, "3,1", "3,5,9");
        gx_test_expect(test, 2, "2", "-1,-2");
        gx_test_set(test, "turns", GX_I64, "", "0");
        gx_test_set(test, "x", GX_F32, "3", "4,5,6");
        run(test);
        gx_test_expect(test, 0, "3", "-4,-5,-6");
    }
    gx_test_set(test, "turns", GX_I64, "", "2");
    const gx_plan *plan = gx_test_plan(test);
    assert_int_equal(plan->fallback_count, 0);
    assert_string_equal(gx_test_placement(plan, "all")->backend, test->options.backends);
}

static void a_warm_loop_allocates_nothing(void **state) {
    gx_test *test = *state;
    sketch_loop(test);
    gx_test_open(test);
    gx_test_set(test, "turns", GX_I64, "", "4");
    gx_test_set(test, "x", GX_F32, "2", "1,2");
    for (int round = 0; round < 4; round++)
        run(test);
    size_t allocations = test->allocations;
    run(test);
    assert_int_equal(test->allocations, allocations);
}

static void carried_values_stay_on_their_device(void **state) {
    gx_test *test = *state;
    sketch_loop(test);
    gx_test_open(test);
    gx_test_set(test, "turns", GX_I64, "", "5");
    gx_test_bind(test, "x", gx_test_noise(test, "1000"));
    run(test);
    assert_in_range(gx_test_statistics(test).bytes_downloaded, 0, 5 * sizeof(float));
    assert_int_equal(gx_test_output(test, 0).shape[0], 1005);
}

static void scan_sums_rows(void **state) {
    gx_test *test = *state;
    gx_sketch *body = gx_sketch_new(&test->arena);
    gx_sketch_input(body, "before", GX_F32, "2");
    gx_sketch_input(body, "row", GX_F32, "2");
    gx_sketch_node(body, "Add", "before,row", "after");
    gx_sketch_output(body, "after", GX_F32);
    gx_sketch_output(body, "after", GX_F32);

    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "rows", GX_F32, "n,2");
    gx_test_constant(test, "start", GX_F32, "2", "10,20");
    gx_sketch_node(sketch, "Scan", "start,rows", "total,sums");
    gx_sketch_graph(sketch, "body", body);
    gx_sketch_int(sketch, "num_scan_inputs", 1);
    gx_sketch_output(sketch, "total", GX_F32);
    gx_sketch_output(sketch, "sums", GX_F32);
    test->options.no_fallback = true;
    gx_test_open(test);
    gx_test_set(test, "rows", GX_F32, "3,2", "1,2,3,4,5,6");
    run(test);
    gx_test_expect(test, 0, "2", "19,32");
    gx_test_expect(test, 1, "3,2", "11,22,14,26,19,32");
}

/* Each scale is a plan of its own, first as the graph's input and then as a computed value. */
static void plans_beyond_the_bounds_of_the_caches_are_made_again(void **state) {
    gx_test *test = *state;
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "x", GX_F32, "1");
    gx_sketch_input(sketch, "first", GX_F32, "1");
    gx_sketch_input(sketch, "second", GX_F32, "1");
    gx_sketch_node(sketch, "Resize", "x,,first", "wide");
    gx_sketch_node(sketch, "Abs", "second", "scale");
    gx_sketch_node(sketch, "Resize", "wide,,scale", "y");
    gx_sketch_output(sketch, "y", GX_F32);
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "1", "7");
    gx_tensor scales[] = {gx_test_tensor(test, GX_F32, "1", "1"),
                          gx_test_tensor(test, GX_F32, "1", "1")};
    gx_test_bind(test, "first", scales[0]);
    gx_test_bind(test, "second", scales[1]);
    size_t most_live[2] = {0, 0};
    for (int turn = 0; turn < 2400; turn++) {
        int step = turn % 1200;
        *(float *)scales[0].data = step < 600 ? 2 + (float)step / 4096 : 2;
        *(float *)scales[1].data = step < 600 ? 1 : 1 + (float)step / 4096;
        run(test);
        gx_test_expect(test, 0, "2", "7,7");
        if (test->live_allocations > most_live[turn / 1200])
            most_live[turn / 1200] = test->live_allocations;
    }
    assert_true(gx_test_statistics(test).plans_made > 3000);
    assert_true(most_live[1] < most_live[0] * 3 / 2);
}

static void timing_reaches_every_segment_and_advances_no_state(void **state) {
    gx_test *test = *state;
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "past", GX_F32, "n");
    gx_sketch_input(sketch, "x", GX_F32, "2");
    gx_sketch_node(sketch, "NonZero", "x", "places");
    gx_sketch_node(sketch, "Gather", "x,places", "picked");
    gx_sketch_node(sketch, "Neg", "picked", "y");
    gx_sketch_node(sketch, "Concat", "past,x", "present");
    gx_sketch_int(sketch, "axis", 0);
    gx_sketch_output(sketch, "y", GX_F32);
    gx_sketch_output(sketch, "present", GX_F32);
    gx_test_open(test);
    assert_ok(test, gx_executor_feed_back(test->executor, "present", "past", &test->error));
    gx_test_set(test, "past", GX_F32, "2", "1,2");
    gx_test_set(test, "x", GX_F32, "2", "3,4");
    run(test);
    const gx_plan *plan = NULL;
    assert_ok(test, gx_executor_time(test->executor, &plan, &test->error));
    unsigned timed_nodes = 0;
    for (size_t index = 0; index < plan->timing_count; index++)
        for (size_t node = 0; node < plan->timings[index]->node_count; node++)
            timed_nodes |= 1U << plan->timings[index]->nodes[node];
    assert_int_equal(timed_nodes, 0xf);
    gx_test_expect(test, 1, "4", "1,2,3,4");
    run(test);
    gx_test_expect(test, 1, "6", "1,2,3,4,3,4");
    assert_int_equal(gx_test_plan(test)->timing_count, 0);
}

int main(void) {
    const struct CMUnitTest anywhere[] = {
        cmocka_unit_test(sizes_may_come_from_the_data),
        cmocka_unit_test(independent_sizes_share_a_segment),
        cmocka_unit_test(an_input_that_gives_sizes_becomes_a_symbol),
        cmocka_unit_test(sizes_computed_in_floats_end_no_stage),
        cmocka_unit_test(if_follows_the_data),
        cmocka_unit_test(planning_leaves_the_last_outputs_alone),
        cmocka_unit_test(a_loop_carries_values_that_grow),
        cmocka_unit_test(a_warm_loop_allocates_nothing),
        cmocka_unit_test(carried_values_stay_on_their_device),
        cmocka_unit_test(scan_sums_rows),
        cmocka_unit_test(timing_reaches_every_segment_and_advances_no_state),
    };
    const struct CMUnitTest devices[] = {
        cmocka_unit_test(a_device_sends_back_only_counts_and_plans_once_for_all)};
    const struct CMUnitTest caches[] = {
        cmocka_unit_test(plans_beyond_the_bounds_of_the_caches_are_made_again)};
    const struct CMUnitTest targets[] = {cmocka_unit_test(a_target_is_planned_past_a_branch)};
    int failed = gx_test_each_backend(anywhere, GX_COUNT(anywhere));
    failed += gx_test_each_device(devices, GX_COUNT(devices));
    failed += gx_test_on("cpu_ref", caches, GX_COUNT(caches));
    return failed + gx_test_on("cuda", targets, GX_COUNT(targets)) != 0;
}
