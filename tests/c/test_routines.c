/* The nodes that the CPU runs whole: what they allocate, share and plan. */
#include "tests/c/support/classifier.h"
#include "tests/c/support/test.h"

static void a_warm_run_of_routines_allocates_nothing(void **state) {
    gx_test *test = *state;
    gx_sketch_text_classifier(test->sketch);
    gx_sketch_node(test->sketch, "ai.onnx.ml:ZipMap", "scores", "maps");
    gx_sketch_strings(test->sketch, "classlabels_strings", "no,yes");
    gx_sketch_node(test->sketch, "SequenceLength", "maps", "count");
    gx_sketch_output(test->sketch, "count", GX_I64);
    gx_test_open(test);
    gx_test_bind(test, "texts", gx_test_texts(3));
    for (int round = 0; round < 2; round++)
        assert_ok(test, gx_test_run(test));
    size_t before = test->allocations;
    assert_ok(test, gx_test_run(test));
    assert_int_equal(test->allocations, before);
    gx_test_expect(test, 0, "3", "9,4,4");
    gx_test_expect(test, 1, "3,2", "0,1,1,0,1,0");
    gx_test_expect(test, 2, "", "3");
}

static void plans_and_executors_share_tables_which_outlive_their_maker(void **state) {
    gx_test *test = *state;
    gx_sketch_text_classifier(test->sketch);
    test->options.no_fallback = true;
    gx_test_open(test);
    gx_test_bind(test, "texts", gx_test_texts(3));
    assert_ok(test, gx_test_run(test));
    uint64_t held = gx_test_statistics(test).device_bytes;

    gx_executor *first = test->executor;
    test->executor = NULL;
    gx_test_open(test);
    gx_test_bind(test, "texts", gx_test_texts(3));
    assert_ok(test, gx_test_run(test));
    assert_int_equal(gx_test_statistics(test).device_bytes, held);
    gx_executor_close(first);
    gx_test_bind(test, "texts", gx_test_texts(1));
    assert_ok(test, gx_test_run(test));
    assert_int_equal(gx_test_statistics(test).device_bytes, held);
    gx_test_expect(test, 0, "1", "9");
}

enum {
    BOXES = 300
};

static void a_detector_plans_three_times_however_many_boxes_it_finds(void **state) {
    gx_test *test = *state;
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "boxes", GX_F32, "1,300,4");
    gx_sketch_input(sketch, "scores", GX_F32, "1,1,300");
    gx_test_constant(test, "most", GX_I64, "1", "300");
    gx_test_constant(test, "half", GX_F32, "1", "0.5");
    gx_test_constant(test, "last", GX_I64, "", "2");
    gx_sketch_node(sketch, "NonMaxSuppression", "boxes,scores,most,half,half", "kept");
    gx_sketch_node(sketch, "Gather", "kept,last", "places");
    gx_sketch_int(sketch, "axis", 1);
    gx_sketch_node(sketch, "Gather", "boxes,places", "y");
    gx_sketch_int(sketch, "axis", 1);
    gx_sketch_output(sketch, "y", GX_F32);
    test->options.no_fallback = true;
    gx_test_open(test);
    gx_tensor boxes = gx_test_zeros(test, GX_F32, 3, (int64_t[]){1, BOXES, 4});
    gx_tensor scores = gx_test_zeros(test, GX_F32, 3, (int64_t[]){1, 1, BOXES});
    for (int turn = 0; turn <= BOXES; turn++) {
        int count = turn * 11 % (BOXES + 1);
        for (int box = 0; box < BOXES; box++)
            ((float *)scores.data)[box] = box < count ? 1 : 0;
        gx_test_bind(test, "boxes", boxes);
        gx_test_bind(test, "scores", scores);
        assert_ok(test, gx_test_run(test));
        assert_int_equal(gx_test_output(test, 0).shape[1], count);
    }
    assert_int_equal(gx_test_statistics(test).plans_made, 1 + 3); /* before the count, and after */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_warm_run_of_routines_allocates_nothing),
        cmocka_unit_test(plans_and_executors_share_tables_which_outlive_their_maker),
        cmocka_unit_test(a_detector_plans_three_times_however_many_boxes_it_finds),
    };
    return gx_test_on("cpu", tests, GX_COUNT(tests)) != 0;
}
