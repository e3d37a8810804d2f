/* General plans, which serve while kernels compile, and runs that do not wait. `scripts/test
 * --long` runs this under TSan. */
#include "tests/c/support/test.h"

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    SHORT = 3,
    LONG = 40000 /* for which every GPU has another kernel */
};

static void open_sums(gx_test *test) {
    unsetenv("GX_PLANS");
    test->options.cache_folder = "";
    gx_sketch_input(test->sketch, "x", GX_F32, "rows,length");
    gx_test_constant(test, "axes", GX_I64, "1", "1");
    gx_sketch_node(test->sketch, "ReduceSum", "x,axes", "y");
    gx_sketch_output(test->sketch, "y", GX_F32);
    gx_test_open(test);
}

/* Row r is all r + 1, so its sum is exact in any order. */
static void check_sums(gx_test *test, int64_t rows, int64_t length) {
    gx_tensor x = gx_test_zeros(test, GX_F32, 2, (int64_t[]){rows, length});
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < length; column++)
            ((float *)x.data)[row * length + column] = (float)(row + 1);
    gx_test_bind(test, "x", x);
    assert_ok(test, gx_test_run(test));
    const float *sums = gx_test_output(test, 0).data;
    for (int64_t row = 0; row < rows; row++)
        assert_true(sums[row] == (float)((row + 1) * length));
}

static void a_new_size_runs_at_once_and_later_gets_its_own_plan(void **state) {
    gx_test *test = *state;
    open_sums(test);
    check_sums(test, 1, SHORT);
    gx_executor_await_kernels(test->executor);
    uint64_t before = gx_test_statistics(test).general_runs;
    const int64_t sizes[][2] = {{2, LONG}, {1, 1}, {5, 1}};
    for (size_t index = 0; index < GX_COUNT(sizes); index++)
        check_sums(test, sizes[index][0], sizes[index][1]);
    assert_int_equal(gx_test_statistics(test).general_runs, before + GX_COUNT(sizes));
    gx_executor_await_kernels(test->executor);
    for (size_t index = 0; index < GX_COUNT(sizes); index++)
        check_sums(test, sizes[index][0], sizes[index][1]);
    assert_int_equal(gx_test_statistics(test).general_runs, before + GX_COUNT(sizes));
    assert_int_equal(gx_test_statistics(test).plans_made, 2 + GX_COUNT(sizes));
}

static void an_executor_that_waits_has_no_general_plan(void **state) {
    gx_test *test = *state;
    test->options.waits_for_kernels = true;
    open_sums(test);
    check_sums(test, 1, SHORT);
    check_sums(test, 2, LONG);
    assert_int_equal(gx_test_statistics(test).general_runs, 0);
    assert_int_equal(gx_test_statistics(test).plans_made, 2);
}

static void planning_forking_and_closing_are_safe_meanwhile(void **state) {
    gx_test *test = *state;
    open_sums(test);
    check_sums(test, 1, SHORT);
    check_sums(test, 2, LONG);
    assert_true(gx_test_plan(test)->launches > 0);
    check_sums(test, 3, 700);
    check_sums(test, 1, 1);
    pid_t child = fork();
    if (child == 0) {
        gx_executor_close(test->executor);
        _exit(0);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    gx_test_close(test);
}

/* ---- Runs that do not wait ---- */

static void open_lookup(gx_test *test) {
    gx_sketch_input(test->sketch, "at", GX_I64, "n");
    gx_test_constant(test, "table", GX_F32, "3", "10,20,30");
    gx_sketch_node(test->sketch, "Gather", "table,at", "y");
    gx_sketch_output(test->sketch, "y", GX_F32);
    gx_test_open(test);
}

static gx_status look_up(gx_test *test, const char *places, const gx_tensor *into) {
    gx_tensor at = gx_test_tensor(test, GX_I64, "4", places);
    gx_test_bind(test, "at", at);
    GX_TRY(gx_executor_start(test->executor, &test->error));
    *(int64_t *)at.data = 99; /* it has been read */
    GX_TRY(gx_executor_queue_output(test->executor, 0, into, &test->error));
    while (!gx_executor_is_done(test->executor))
        continue;
    return gx_executor_finish(test->executor, &test->error);
}

static void a_started_run_gives_its_outputs_or_its_fault(void **state) {
    gx_test *test = *state;
    open_lookup(test);
    gx_tensor expected = gx_test_tensor(test, GX_F32, "4", "30,10,10,20");
    for (int turn = 0; turn < 3; turn++) { /* eager, recorded, replayed */
        gx_tensor y = gx_test_tensor(test, GX_F32, "4", "0,0,0,0");
        assert_fails(test, look_up(test, "0,7,1,2", &y), GX_FAULT, "7");
        assert_fails(test,
                     gx_executor_output_shape(test->executor, 0, &(gx_tensor){0}, &test->error),
                     GX_INVALID_ARGUMENT, "no output");
        assert_ok(test, look_up(test, "2,0,0,1", &y));
        gx_test_assert_near(&y, &expected, 0);
    }
}

static void a_started_run_that_is_dropped_leaves_nothing_behind(void **state) {
    gx_test *test = *state;
    open_lookup(test);
    gx_test_set(test, "at", GX_I64, "2", "0,7");
    (void)gx_executor_start(test->executor, &test->error);
    gx_test_set(test, "at", GX_I64, "2", "1,2");
    assert_ok(test, gx_executor_start(test->executor, &test->error));
    gx_test_expect(test, 0, "2", "20,30");
    assert_ok(test, gx_executor_start(test->executor, &test->error));
}

static void an_output_on_the_gpu_is_filled_in_the_order_of_the_stream(void **state) {
    gx_test *test = *state;
    test->options.cuda_stream = (void *)1;
    open_lookup(test);
    gx_tensor y = gx_test_tensor(test, GX_F32, "4", "0,0,0,0");
    gx_tensor on_gpu = {GX_F32, GX_MEMORY_CUDA, 1, y.shape};
    struct DLManagedTensor *held = NULL;
    assert_ok(test, gx_dlpack_new(&on_gpu, 0, &held, &test->error));
    assert_ok(test, gx_dlpack_view(held, &on_gpu, &test->error));
    gx_test_set(test, "at", GX_I64, "4", "2,0,0,1");
    assert_ok(test, gx_executor_start(test->executor, &test->error));
    assert_ok(test, gx_executor_queue_output(test->executor, 0, &on_gpu, &test->error));
    assert_ok(test, gx_tensor_copy(&y, &on_gpu, 0, &test->error)); /* in the stream's order */
    gx_tensor expected = gx_test_tensor(test, GX_F32, "4", "30,10,10,20");
    gx_test_assert_near(&y, &expected, 0);
    gx_test_close(test);
    gx_dlpack_free(held);
}

int main(void) {
    const struct CMUnitTest on_gpus[] = {
        cmocka_unit_test(a_new_size_runs_at_once_and_later_gets_its_own_plan),
        cmocka_unit_test(an_executor_that_waits_has_no_general_plan),
        cmocka_unit_test(planning_forking_and_closing_are_safe_meanwhile)};
    const struct CMUnitTest everywhere[] = {
        cmocka_unit_test(a_started_run_gives_its_outputs_or_its_fault),
        cmocka_unit_test(a_started_run_that_is_dropped_leaves_nothing_behind)};
    const struct CMUnitTest on_cuda[] = {
        cmocka_unit_test(an_output_on_the_gpu_is_filled_in_the_order_of_the_stream)};
    return gx_test_on("webgpu", on_gpus, GX_COUNT(on_gpus)) +
           gx_test_on("cuda", on_gpus, GX_COUNT(on_gpus)) +
           gx_test_on("cuda", on_cuda, GX_COUNT(on_cuda)) +
           gx_test_each_backend(everywhere, GX_COUNT(everywhere));
}
