/* What a forked child can do with its parent's executor. */
#include "base/os/threads.h"
#include "core/device/weight_cache.h"
#include "tests/c/support/test.h"

#include <sys/wait.h>
#include <unistd.h>

static void open_product(gx_test *test) {
    gx_sketch_input(test->sketch, "x", GX_F32, "n,2");
    gx_test_constant(test, "w", GX_F32, "2,2", "1,2,3,4");
    gx_sketch_node(test->sketch, "MatMul", "x,w", "y");
    gx_sketch_output(test->sketch, "y", GX_F32);
    gx_test_open(test);
    gx_test_set(test, "x", GX_F32, "1,2", "1,1");
    assert_ok(test, gx_test_run(test));
}

/* The status of a run in a child, which then closes the executor. `last` ends the right output. */
static int run_in_child(gx_test *test, float last) {
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        gx_tensor output;
        gx_status status = gx_executor_run(test->executor, NULL);
        if (status == GX_OK)
            status = gx_executor_output(test->executor, 0, GX_MEMORY_HOST, &output, NULL);
        if (status == GX_OK && ((const float *)output.data)[output.shape[0] * 2 - 1] != last)
            status = GX_INTERNAL;
        gx_executor_trim(test->executor);
        gx_executor_close(test->executor);
        _exit((int)status);
    }
    int outcome = 0;
    assert_int_equal(waitpid(child, &outcome, 0), child);
    assert_true(WIFEXITED(outcome));
    return WEXITSTATUS(outcome);
}

static void a_child_runs_on_the_cpu_and_is_refused_a_gpu(void **state) {
    gx_test *test = *state;
    open_product(test);
    bool is_gpu = gx_test_is_on(test, "cuda") || gx_test_is_on(test, "webgpu");
    assert_int_equal(run_in_child(test, 6), is_gpu ? GX_UNAVAILABLE : GX_OK);
    assert_ok(test, gx_test_run(test));
    gx_test_expect(test, 0, "1,2", "4,6");
}

typedef struct holder {
    gx_weight_caches *caches;
    atomic_bool is_holding;
} holder;

/* As a thread does that is opening an executor, or packing weights. */
static void *hold_locks(void *context) {
    holder *own = context;
    gx_mutex_lock(&own->caches->lock);
    gx_mutex_lock(&own->caches->first->lock);
    own->is_holding = true;
    while (own->is_holding)
        usleep(1000);
    gx_mutex_unlock(&own->caches->first->lock);
    gx_mutex_unlock(&own->caches->lock);
    return NULL;
}

static void a_child_plans_though_another_thread_held_the_weights(void **state) {
    gx_test *test = *state;
    open_product(test);
    gx_test_set(test, "x", GX_F32, "2,2", "1,1,1,2");
    holder other = {test->model->weight_caches};
    gx_thread thread;
    assert_true(gx_thread_start(&thread, hold_locks, &other));
    while (!other.is_holding)
        gx_thread_yield();
    int status = run_in_child(test, 10);
    other.is_holding = false;
    gx_thread_join(thread);
    assert_int_equal(status, GX_OK);
}

int main(void) {
    const struct CMUnitTest everywhere[] = {
        cmocka_unit_test(a_child_runs_on_the_cpu_and_is_refused_a_gpu)};
    const struct CMUnitTest on_cpu[] = {
        cmocka_unit_test(a_child_plans_though_another_thread_held_the_weights)};
    return gx_test_each_backend(everywhere, GX_COUNT(everywhere)) +
           gx_test_on("cpu", on_cpu, GX_COUNT(on_cpu));
}
