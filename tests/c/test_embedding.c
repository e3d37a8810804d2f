/* Living inside an application: its threads, its limits, and its memory. */
#include "core/run/executor.h"
#include "tests/c/support/test.h"

#include <pthread.h>
#include <string.h>
#include <unistd.h>

enum {
    THREADS = 8,
    WIDTH = 256
};

/* y = relu(x w) w, where w is packed by a set-up kernel on a device. */
static gx_tensor sketch_layers(gx_test *test) {
    gx_tensor weight = gx_test_noise(test, "256,256");
    gx_sketch_input(test->sketch, "x", GX_F32, "n,256");
    gx_sketch_constant(test->sketch, "w", weight);
    gx_sketch_node(test->sketch, "MatMul", "x,w", "hidden");
    gx_sketch_node(test->sketch, "Relu", "hidden", "active");
    gx_sketch_node(test->sketch, "MatMul", "active,w", "y");
    gx_sketch_output(test->sketch, "y", GX_F32);
    return weight;
}

static gx_tensor run_and_keep(gx_test *test, gx_tensor input) {
    gx_test_bind(test, "x", input);
    assert_ok(test, gx_test_run(test));
    gx_tensor output = gx_test_output(test, 0);
    return gx_tensor_clone(&test->arena, &output);
}

static gx_tensor many_rows(gx_test *test, int64_t rows) {
    return gx_test_zeros(test, GX_F32, 2, (int64_t[]){rows, WIDTH});
}

/* ---- Threads ---- */

typedef struct worker {
    const gx_test *test;
    pthread_t thread;
    gx_tensor input;
    gx_tensor output;
    gx_executor *executor;
    gx_status status;
    gx_error error;
} worker;

static gx_status serve(worker *self) {
    GX_TRY(
        gx_executor_open(self->test->model, &self->test->options, &self->executor, &self->error));
    GX_TRY(gx_executor_set_input(self->executor, "x", &self->input, &self->error));
    for (int run = 0; run < 10; run++) {
        GX_TRY(gx_executor_run(self->executor, &self->error));
        GX_TRY(gx_executor_copy_output(self->executor, 0, &self->output, &self->error));
    }
    return GX_OK;
}

static void *work(void *context) {
    worker *self = context;
    self->status = serve(self);
    return NULL;
}

static void eight_threads_get_the_same_results_from_one_copy_of_the_weights(void **state) {
    gx_test *test = *state;
    gx_tensor weight = sketch_layers(test);
    test->options.threads = 1;
    gx_test_open(test);
    worker workers[THREADS];
    for (size_t index = 0; index < THREADS; index++)
        workers[index] =
            (worker){test, .input = gx_test_noise(test, "3,256"), .output = many_rows(test, 3)};
    for (worker *one = workers; one < workers + THREADS; one++)
        assert_int_equal(pthread_create(&one->thread, NULL, work, one), 0);
    for (worker *one = workers; one < workers + THREADS; one++)
        pthread_join(one->thread, NULL);

    uint64_t uploaded = 0;
    for (worker *one = workers; one < workers + THREADS; one++) {
        test->error = one->error;
        assert_ok(test, one->status);
        gx_tensor alone = run_and_keep(test, one->input);
        gx_test_assert_near(&one->output, &alone, 0);
        uploaded += gx_executor_statistics(one->executor).bytes_uploaded;
        gx_executor_close(one->executor);
    }
    assert_true(uploaded < 3 * gx_tensor_bytes(&weight));

    /* Whoever uploaded the weights has gone by now. */
    gx_tensor last = run_and_keep(test, workers[0].input);
    gx_test_assert_near(&workers[0].output, &last, 0);
}

static void a_lost_device_fails_each_of_its_executors_once_and_they_share_again(void **state) {
    gx_test *test = *state;
    gx_tensor weight = sketch_layers(test);
    gx_tensor input = gx_test_noise(test, "3,256");
    gx_test_open(test);
    gx_tensor expected = run_and_keep(test, input);
    worker other = {test, .input = input, .output = many_rows(test, 3)};
    assert_int_equal(serve(&other), GX_OK);
    gx_webgpu_backend.lose(test->executor->devices.items[0].handle);
    assert_fails(test, gx_test_run(test), GX_DEVICE_LOST, "lost");
    assert_fails(test, gx_executor_run(other.executor, &test->error), GX_DEVICE_LOST, "lost");

    assert_ok(test, gx_test_run(test));
    assert_ok(test, gx_executor_run(other.executor, &test->error));
    assert_ok(test, gx_executor_copy_output(other.executor, 0, &other.output, &test->error));
    gx_test_assert_near(&other.output, &expected, 0);
    assert_true(gx_executor_statistics(other.executor).bytes_uploaded < gx_tensor_bytes(&weight));
    gx_executor_close(other.executor);
}

/* ---- Stopping ---- */

static void sketch_counting_loop(gx_test *test) {
    gx_sketch *body = gx_sketch_new(&test->arena);
    gx_sketch_input(body, "turn", GX_I64, "");
    gx_sketch_input(body, "go", GX_BOOL, "");
    gx_sketch_input(body, "sum", GX_F32, "1");
    gx_sketch_node(body, "Add", "sum,x", "more");
    gx_sketch_output(body, "go", GX_BOOL);
    gx_sketch_output(body, "more", GX_F32);
    gx_sketch_input(test->sketch, "turns", GX_I64, "");
    gx_sketch_input(test->sketch, "x", GX_F32, "1");
    gx_sketch_node(test->sketch, "Loop", "turns,,x", "y");
    gx_sketch_graph(test->sketch, "body", body);
    gx_sketch_output(test->sketch, "y", GX_F32);
}

static gx_status count_to(gx_test *test, const char *turns) {
    gx_test_set(test, "x", GX_F32, "1", "1");
    gx_test_set(test, "turns", GX_I64, "", turns);
    return gx_test_run(test);
}

typedef struct canceller {
    gx_executor *executor;
    atomic_bool is_done;
} canceller;

static void *keep_cancelling(void *context) {
    canceller *self = context;
    for (; !self->is_done; usleep(2000))
        gx_executor_cancel(self->executor);
    return NULL;
}

static void another_thread_can_cancel_an_endless_loop(void **state) {
    gx_test *test = *state;
    sketch_counting_loop(test);
    gx_test_open(test);
    canceller other = {test->executor};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, keep_cancelling, &other), 0);
    gx_status status = count_to(test, "1e18");
    other.is_done = true;
    pthread_join(thread, NULL);
    assert_fails(test, status, GX_CANCELLED, "cancelled");

    gx_executor_cancel(test->executor); /* with no run in progress */
    assert_ok(test, count_to(test, "3"));
    gx_test_expect(test, 0, "1", "4");
}

static void the_time_limit_stops_an_endless_loop_and_its_plan(void **state) {
    gx_test *test = *state;
    sketch_counting_loop(test);
    test->options.time_limit_ms = 50;
    gx_test_open(test);
    assert_fails(test, count_to(test, "1e18"), GX_CANCELLED, "time limit of 50 ms");
    const gx_plan *plan = NULL;
    assert_fails(test, gx_executor_plan(test->executor, &plan, &test->error), GX_CANCELLED,
                 "time limit");
    gx_status status = GX_CANCELLED;
    for (int attempt = 0; attempt < 100 && status == GX_CANCELLED;
         attempt++) /* on a busy machine */
        status = count_to(test, "3");
    assert_ok(test, status);
    gx_test_expect(test, 0, "1", "4");
}

static gx_status sum_copies(gx_test *test, const char *count) {
    gx_test_set(test, "x", GX_F32, "1", "2");
    gx_test_set(test, "count", GX_I64, "1", count);
    return gx_test_run(test);
}

static void a_kernel_that_was_cut_short_is_right_the_next_time(void **state) {
    gx_test *test = *state;
    gx_sketch_input(test->sketch, "x", GX_F32, "1");
    gx_sketch_input(test->sketch, "count", GX_I64, "1");
    gx_sketch_node(test->sketch, "Expand", "x,count", "copies");
    gx_sketch_node(test->sketch, "ReduceSum", "copies", "y");
    gx_sketch_output(test->sketch, "y", GX_F32);
    test->options.time_limit_ms = 50;
    gx_test_open(test);
    assert_fails(test, sum_copies(test, "1e13"), GX_CANCELLED, "time limit of 50 ms");
    gx_status status = GX_CANCELLED;
    for (int attempt = 0; attempt < 100 && status == GX_CANCELLED; attempt++)
        status = sum_copies(test, "5000");
    assert_ok(test, status);
    gx_test_expect(test, 0, "1", "10000");
}

/* ---- Memory ---- */

static void the_memory_limit_refuses_a_large_run_and_the_next_is_right(void **state) {
    gx_test *test = *state;
    sketch_layers(test);
    gx_tensor input = gx_test_noise(test, "3,256");
    gx_test_open(test);
    gx_tensor expected = run_and_keep(test, input);
    test->options.memory_limit = 8 << 20;
    gx_test_open(test);
    for (int round = 0; round < 2; round++) {
        gx_test_bind(test, "x", many_rows(test, 6000));
        assert_fails(test, gx_test_run(test), GX_NO_MEMORY, "memory limit of 8388608 bytes");
        gx_tensor output = run_and_keep(test, input);
        gx_test_assert_near(&output, &expected, 0);
    }
    assert_true(gx_test_statistics(test).most_device_bytes <= test->options.memory_limit);
    test->options.memory_limit = 100;
    assert_fails(test, gx_test_try_open(test), GX_NO_MEMORY, "memory limit of 100 bytes");
}

static void a_negative_size_in_an_input_is_not_the_fault_of_the_model(void **state) {
    gx_test *test = *state;
    gx_sketch_input(test->sketch, "x", GX_F32, "1");
    gx_sketch_input(test->sketch, "count", GX_I64, "1");
    gx_sketch_node(test->sketch, "Expand", "x,count", "copies");
    gx_sketch_node(test->sketch, "ReduceSum", "copies", "y");
    gx_sketch_output(test->sketch, "y", GX_F32);
    gx_test_open(test);
    assert_fails(test, sum_copies(test, "-3"), GX_INVALID_INPUT, "input 'count'");
    assert_ok(test, sum_copies(test, "3"));
    gx_test_expect(test, 0, "1", "6");
}

static void trimming_frees_the_scratch_and_keeps_plans_and_weights(void **state) {
    gx_test *test = *state;
    gx_tensor weight = sketch_layers(test);
    gx_tensor input = gx_test_noise(test, "64,256");
    test->options.mode = gx_test_is_on(test, "cpu_ref") ? GX_MODE_AUTO : GX_MODE_CAPTURE;
    gx_test_open(test);
    gx_tensor expected = run_and_keep(test, input);
    gx_statistics before = gx_test_statistics(test);
    size_t allocations = test->live_allocations;
    gx_executor_trim(test->executor);
    assert_true(test->live_allocations < allocations);
    assert_true(gx_test_statistics(test).device_bytes < 2 * gx_tensor_bytes(&weight) + 8192);
    if (!gx_test_is_on(test, "cpu_ref"))
        assert_true(before.device_bytes - gx_test_statistics(test).device_bytes >=
                    3 * gx_tensor_bytes(&input));
    gx_tensor gone;
    assert_fails(test, gx_executor_output(test->executor, 0, GX_MEMORY_HOST, &gone, &test->error),
                 GX_INVALID_ARGUMENT, "no output 'y'");

    assert_ok(test, gx_test_run(test));
    gx_tensor output = gx_test_output(test, 0);
    gx_test_assert_near(&output, &expected, 0);
    assert_int_equal(gx_test_statistics(test).plans_made, before.plans_made);
    assert_true(gx_test_statistics(test).bytes_uploaded - before.bytes_uploaded <=
                gx_tensor_bytes(&input));
}

static void trimming_keeps_states_and_inputs_that_were_outputs(void **state) {
    gx_test *test = *state;
    gx_sketch_input(test->sketch, "past", GX_F32, "n");
    gx_sketch_input(test->sketch, "x", GX_F32, "1");
    gx_sketch_node(test->sketch, "Concat", "past,x", "all");
    gx_sketch_int(test->sketch, "axis", 0);
    gx_sketch_node(test->sketch, "Add", "x,x", "y");
    gx_sketch_output(test->sketch, "all", GX_F32);
    gx_sketch_output(test->sketch, "y", GX_F32);
    gx_test_open(test);
    assert_ok(test, gx_executor_feed_back(test->executor, "all", "past", &test->error));
    gx_test_set(test, "past", GX_F32, "2", "7,8");
    gx_test_set(test, "x", GX_F32, "1", "1");
    for (int run = 0; run < 3; run++) {
        assert_ok(test, gx_test_run(test));
        gx_test_bind(test, "x", gx_test_output(test, 1));
        gx_executor_trim(test->executor);
    }
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "6", "7,8,1,2,4,8");
}

static void an_output_is_copied_only_into_a_tensor_that_fits(void **state) {
    gx_test *test = *state;
    sketch_layers(test);
    gx_test_open(test);
    gx_tensor expected = run_and_keep(test, gx_test_noise(test, "3,256"));
    assert_ok(test, gx_test_run(test));
    gx_tensor into;
    assert_ok(test, gx_executor_output_shape(test->executor, 0, &into, &test->error));
    assert_fails(test, gx_executor_copy_output(test->executor, 0, &into, &test->error),
                 GX_INVALID_INPUT, "output 'y': the target has no data");
    into.data = many_rows(test, 3).data;
    assert_ok(test, gx_executor_copy_output(test->executor, 0, &into, &test->error));
    gx_test_assert_near(&into, &expected, 0);
    into = many_rows(test, 2);
    assert_fails(test, gx_executor_copy_output(test->executor, 0, &into, &test->error),
                 GX_INVALID_INPUT, "must have type float32 and shape [3, 256]");
}

static void an_offered_output_is_used_for_one_run_and_only_if_it_fits(void **state) {
    gx_test *test = *state;
    sketch_layers(test);
    gx_test_open(test);
    gx_tensor expected = run_and_keep(test, gx_test_noise(test, "3,256"));
    gx_tensor fitting = many_rows(test, 3), small = many_rows(test, 2), found;
    const gx_tensor *offers[] = {&fitting, NULL, &small};
    for (size_t i = 0; i < GX_COUNT(offers); i++) {
        if (offers[i])
            assert_ok(test, gx_executor_offer_output(test->executor, 0, offers[i], &test->error));
        assert_ok(test, gx_test_run(test));
        assert_ok(test,
                  gx_executor_output(test->executor, 0, GX_MEMORY_HOST, &found, &test->error));
        gx_test_assert_near(&found, &expected, 0);
        assert_int_equal(found.data == fitting.data, offers[i] == &fitting);
        assert_ptr_not_equal(found.data, small.data);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(eight_threads_get_the_same_results_from_one_copy_of_the_weights),
        cmocka_unit_test(another_thread_can_cancel_an_endless_loop),
        cmocka_unit_test(the_time_limit_stops_an_endless_loop_and_its_plan),
        cmocka_unit_test(the_memory_limit_refuses_a_large_run_and_the_next_is_right),
        cmocka_unit_test(a_negative_size_in_an_input_is_not_the_fault_of_the_model),
        cmocka_unit_test(trimming_frees_the_scratch_and_keeps_plans_and_weights),
        cmocka_unit_test(trimming_keeps_states_and_inputs_that_were_outputs),
        cmocka_unit_test(an_output_is_copied_only_into_a_tensor_that_fits),
    };
    const struct CMUnitTest losses[] = {
        cmocka_unit_test(a_lost_device_fails_each_of_its_executors_once_and_they_share_again),
    };
    const struct CMUnitTest on_cpu[] = {
        cmocka_unit_test(a_kernel_that_was_cut_short_is_right_the_next_time),
        cmocka_unit_test(an_offered_output_is_used_for_one_run_and_only_if_it_fits),
    };
    int failed = gx_test_each_backend(tests, GX_COUNT(tests));
    failed += gx_test_on("cpu", on_cpu, GX_COUNT(on_cpu));
    return failed + gx_test_on("webgpu", losses, GX_COUNT(losses));
}
