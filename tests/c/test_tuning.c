/* Choosing winners among made-up times, and recording them for a GPU that is not there. */
#include "core/check/tuning.h"
#include "tests/c/support/test.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    CANDIDATES = 3,
    LAUNCHES = 5
};

/* The first two launches share a kernel. */
static const gx_step *round_of(gx_test *test, size_t rank, const double times[LAUNCHES]) {
    gx_step *steps = GX_NEW_ARRAY(&test->arena, gx_step, LAUNCHES);
    for (size_t index = 0; index < LAUNCHES; index++)
        steps[index] = (gx_step){.config = "",
                                 .microseconds = &times[index],
                                 .choice = {{.low = index > 0 ? index : 1}, CANDIDATES, rank}};
    return steps;
}

static size_t rank_in(const gx_table *trial, uint64_t kernel) {
    const gx_config_choice *choice =
        gx_table_get(trial, &(gx_hash){.low = kernel}, sizeof(gx_hash));
    return choice->rank;
}

static void the_best_candidate_wins_if_its_margin_is_clear(void **state) {
    static const double times[CANDIDATES][LAUNCHES] = {
        {50, 50, 100, 100, 1}, {30, 69, 98, 80, 0.95}, {55, 40, 120, 90, 2}};
    gx_test *test = *state;
    gx_tuning tuning = {&test->arena};
    gx_tuning_begin(&tuning, GX_PRECISION_MODEL, round_of(test, 0, times[0]), LAUNCHES);
    for (size_t rank = 1; rank < CANDIDATES; rank++)
        gx_tuning_add_round(&tuning, round_of(test, rank, times[rank]), LAUNCHES);
    const gx_table *winners = gx_tuning_winners(&tuning);
    assert_int_equal(rank_in(winners, 1), 2); /* by the sum of its launches */
    assert_int_equal(rank_in(winners, 2), 0);
    assert_int_equal(rank_in(winners, 3), 1);
    assert_int_equal(rank_in(winners, 4), 0);
    assert_int_equal(rank_in(gx_tuning_round(&tuning, 2), 3), 2);
    assert_int_equal(rank_in(gx_tuning_round(&tuning, CANDIDATES), 3), 0);
}

static void outputs_may_differ_only_by_rounding(void **state) {
    gx_test *test = *state;
    gx_tuning tuning = {&test->arena};
    gx_tensor expected = gx_test_noise(test, "1000,1000");
    gx_tensor actual = gx_tensor_clone(&test->arena, &expected);
    float *element = actual.data;
    *element += 1e-6F;
    assert_ok(test, gx_tuning_compare(&tuning, &actual, &expected, &test->error));
    *element += 0.01F;
    assert_fails(test, gx_tuning_compare(&tuning, &actual, &expected, &test->error), GX_FAULT,
                 "differs");
    *element = NAN;
    assert_fails(test, gx_tuning_compare(&tuning, &actual, &expected, &test->error), GX_FAULT,
                 "differs");
    actual = gx_test_tensor(test, GX_I64, "2", "1,1000001");
    expected = gx_test_tensor(test, GX_I64, "2", "1,1000000");
    assert_fails(test, gx_tuning_compare(&tuning, &actual, &expected, &test->error), GX_FAULT,
                 "not equal");
}

/* The one launch of a new executor. */
static const gx_step *plan_afresh(gx_test *test) {
    gx_test_open(test);
    gx_test_bind(test, "x", gx_test_noise(test, "1024"));
    gx_test_plan(test);
    size_t count = 0;
    const gx_step *step = gx_executor_steps(test->executor, &count);
    assert_int_equal(count, 1);
    return step;
}

static bool damage(void *context, const char *path) {
    (void)context;
    return truncate(path, sizeof(gx_hash) + 1) != 0;
}

static bool remove_entry(void *context, const char *path) {
    (void)context;
    return unlink(path) != 0;
}

static void a_record_serves_later_executors_of_that_kernel_and_gpu(void **state) {
    gx_test *test = *state;
    gx_sketch_input(test->sketch, "x", GX_F32, "1024");
    gx_sketch_node(test->sketch, "Relu", "x", "y");
    gx_sketch_output(test->sketch, "y", GX_F32);
    test->tools.target = "sm_90";
    gx_test_open(test); /* which may skip the test */
    char folder[] = GX_BINARY_DIR "/tuning-XXXXXX";
    test->options.cache_folder = mkdtemp(folder);
    gx_config_choice choice = plan_afresh(test)->choice;
    assert_int_equal(choice.rank, 0);
    choice.rank = 1;

    gx_table trial = {0};
    gx_table_put(&trial, &test->arena, &choice.kernel, sizeof choice.kernel, &choice);
    test->tools.trial = &trial;
    const char *tried = gx_arena_printf(&test->arena, "%s", plan_afresh(test)->config);
    assert_ok(test, gx_executor_record_choice(test->executor, choice, &test->error));
    test->tools.trial = &(gx_table){0};
    assert_string_not_equal(plan_afresh(test)->config, tried);
    test->tools.trial = NULL;
    assert_string_equal(plan_afresh(test)->config, tried);
    assert_int_equal(gx_test_statistics(test).kernels_compiled, 0);

    setenv("GX_CUDA_CONFIG", "#0", 1);
    const gx_step *overridden = plan_afresh(test);
    unsetenv("GX_CUDA_CONFIG");
    assert_string_not_equal(overridden->config, tried);
    test->tools.target = "sm_80";
    assert_int_equal(plan_afresh(test)->choice.rank, 0);
    test->tools.target = "sm_90";
    assert_false(gx_find_files(folder, "*", damage, NULL));
    assert_int_equal(plan_afresh(test)->choice.rank, 0);
    choice.rank = choice.count;
    assert_ok(test, gx_executor_record_choice(test->executor, choice, &test->error));
    assert_int_equal(plan_afresh(test)->choice.rank, 0);

    assert_false(gx_find_files(folder, "*", remove_entry, NULL));
    assert_int_equal(rmdir(folder), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_best_candidate_wins_if_its_margin_is_clear),
        cmocka_unit_test(outputs_may_differ_only_by_rounding),
        cmocka_unit_test(a_record_serves_later_executors_of_that_kernel_and_gpu),
    };
    return gx_test_on("cuda", tests, GX_COUNT(tests));
}
