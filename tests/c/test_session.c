/* A session that threads share. `scripts/test --long` runs this under TSan. */
#include "tests/c/support/test.h"

#include "base/os/threads.h"

#include <sys/wait.h>
#include <unistd.h>

enum {
    THREADS = 4,
    RUNS = 20
};

/* sum = x + x, and square = x * x. */
static gx_session *open_session(gx_test *test) {
    gx_sketch_input(test->sketch, "x", GX_F32, "n");
    gx_sketch_node(test->sketch, "Add", "x,x", "sum");
    gx_sketch_node(test->sketch, "Mul", "x,x", "square");
    gx_sketch_output(test->sketch, "sum", GX_F32);
    gx_sketch_output(test->sketch, "square", GX_F32);
    gx_test_open(test);
    gx_session *session = NULL;
    assert_ok(test, gx_session_open(test->model, &test->options, &session, &test->error));
    return session;
}

static gx_status square(gx_session *session, float number, gx_error *error) {
    const int64_t shape[] = {2};
    float squares[2] = {0};
    gx_tensor input = {GX_F32, GX_MEMORY_HOST, 1, shape, (float[]){number, 3}};
    gx_tensor output = {GX_F32, GX_MEMORY_HOST, 1, shape, squares};
    GX_TRY(gx_session_run(session, (const gx_tensor *[]){&input},
                          (const gx_tensor *[]){NULL, &output}, error));
    if (squares[0] != number * number || squares[1] != 9)
        return gx_fail(error, GX_INTERNAL, "%g is not the square of %g", squares[0], number);
    return GX_OK;
}

typedef struct crowd {
    gx_session *session;
    gx_error errors[THREADS];
} crowd;

static void square_many(void *context, size_t thread) {
    crowd *all = context;
    for (size_t run = 0; run < RUNS; run++) {
        if (square(all->session, (float)(thread * RUNS + run), &all->errors[thread]) != GX_OK)
            return;
        if (thread == 0 && run % 8 == 0)
            gx_session_trim(all->session);
    }
}

static void each_thread_gets_its_own_results(void **state) {
    gx_test *test = *state;
    crowd all = {open_session(test)};
    gx_parallel_for(THREADS, THREADS, square_many, &all);
    gx_session_close(all.session);
    for (size_t thread = 0; thread < THREADS; thread++) {
        test->error = all.errors[thread];
        assert_ok(test, test->error.status);
    }
}

static void executors_are_opened_only_when_all_are_lent(void **state) {
    gx_test *test = *state;
    gx_session *session = open_session(test);
    gx_executor *first = gx_session_try_acquire(session);
    gx_executor *second = NULL;
    assert_non_null(first);
    assert_null(gx_session_try_acquire(session));
    assert_ok(test, gx_session_acquire(session, &second, &test->error));
    gx_session_release(session, first);
    gx_session_release(session, second);
    gx_session_trim(session);
    assert_ptr_equal(gx_session_try_acquire(session), second);
    assert_null(gx_session_try_acquire(session));
    gx_session_release(session, second);
    gx_session_close(session);
}

static void a_borrower_finds_nothing_of_the_last(void **state) {
    gx_test *test = *state;
    gx_session *session = open_session(test);
    gx_tensor x = gx_test_tensor(test, GX_F32, "2", "1,2");
    gx_tensor output;
    assert_ok(test, square(session, 5, &test->error));
    gx_executor *lent = gx_session_try_acquire(session);
    assert_fails(test, gx_executor_output_shape(lent, 1, &output, &test->error),
                 GX_INVALID_ARGUMENT, "no output");
    assert_fails(test, gx_executor_run(lent, &test->error), GX_INVALID_INPUT, "not set");
    assert_ok(test, gx_executor_set_input(lent, "x", &x, &test->error));
    assert_ok(test, gx_executor_run(lent, &test->error));
    assert_ok(test, gx_executor_output_shape(lent, 0, &output, &test->error));
    assert_ok(test, gx_executor_feed_back(lent, "sum", "x", &test->error));
    gx_session_release(session, lent);
    assert_null(gx_session_try_acquire(session));
    assert_ok(test, square(session, 6, &test->error));
    gx_session_close(session);
}

static void a_tensor_of_another_shape_is_refused_and_left_alone(void **state) {
    gx_test *test = *state;
    gx_session *session = open_session(test);
    gx_tensor x = gx_test_tensor(test, GX_F32, "2", "1,2");
    gx_tensor small = gx_test_tensor(test, GX_F32, "1", "7");
    assert_int_not_equal(gx_session_run(session, (const gx_tensor *[]){&x},
                                        (const gx_tensor *[]){&small, NULL}, &test->error),
                         GX_OK);
    assert_true(*(float *)small.data == 7);
    assert_ok(test, square(session, 4, &test->error));
    gx_session_close(session);
}

static void a_forked_child_opens_its_own_executors(void **state) {
    gx_test *test = *state;
    gx_session *session = open_session(test);
    assert_ok(test, square(session, 4, &test->error));
    pid_t child = fork();
    if (child == 0)
        _exit(gx_session_try_acquire(session) || square(session, 5, NULL) != GX_OK);
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    gx_session_close(session);
}

int main(void) {
    const struct CMUnitTest everywhere[] = {
        cmocka_unit_test(each_thread_gets_its_own_results),
        cmocka_unit_test(a_borrower_finds_nothing_of_the_last),
        cmocka_unit_test(a_tensor_of_another_shape_is_refused_and_left_alone)};
    const struct CMUnitTest on_cpu[] = {
        cmocka_unit_test(executors_are_opened_only_when_all_are_lent),
        cmocka_unit_test(a_forked_child_opens_its_own_executors)};
    return gx_test_on("cpu", on_cpu, GX_COUNT(on_cpu)) +
           gx_test_each_backend(everywhere, GX_COUNT(everywhere));
}
