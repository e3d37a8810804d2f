/* One encoder at every sequence length.
 *
 * usage: test_lengths [FOLDER]   with FOLDER/model.onnx, such as MiniLM, in the place of a tiny
 * BERT. A real model runs only on CUDA; without a GPU it is planned and compiled for one. */
#include "backends/cpu_ref/cpu_ref.h"
#include "base/os/machine.h"
#include "tests/c/support/encoder.h"

enum {
    MOST_PLANS = 9, /* length 1, GEMVs, six classes of GEMM, and many scores */
    MOST_KERNELS = 48,
    MOST_LAUNCHES = 60
};

static const char *real_folder;

static gx_sentence *open_encoder(gx_test *test) {
    if (real_folder) {
        const char *path = gx_arena_printf(&test->arena, "%s/model.onnx", real_folder);
        gx_load_options options = {sizeof options, &test->allocator};
        assert_ok(test, gx_model_load(path, &options, &test->model, &test->error));
    } else {
        gx_test_sketch_encoder(test, 2);
    }
    test->options.no_fallback = true;
    gx_test_open(test);
    return gx_test_sentence(test);
}

static void run_at(gx_test *test, gx_sentence *sentence, int64_t length) {
    assert_ok(test, gx_test_bind_sentence(test, sentence, length));
    assert_ok(test, gx_test_run(test));
    assert_int_equal(gx_test_output(test, 0).shape[1], length);
}

static void assert_matches_the_oracle(gx_test *test, const gx_sentence *sentence) {
    const gx_tensor *inputs[] = {&sentence->tensors[0], &sentence->tensors[1],
                                 &sentence->tensors[2]};
    gx_tensor *expected = GX_NEW_ARRAY(&test->arena, gx_tensor, gx_model_output_count(test->model));
    gx_ref_run run = {test->model, inputs, expected, &test->arena, gx_cpu_count()};
    assert_ok(test, gx_ref_run_model(&run, &test->error));
    gx_tensor actual = gx_test_output(test, 0);
    gx_test_assert_near(&actual, &expected[0], 1e-4);
}

static void assert_few_variants(const gx_test *test) {
    gx_statistics statistics = gx_test_statistics(test);
    print_message("%llu plans, %llu kernels\n", (unsigned long long)statistics.plans_made,
                  (unsigned long long)statistics.kernels_loaded);
    assert_in_range(statistics.plans_made, 1, MOST_PLANS);
    assert_in_range(statistics.kernels_loaded, 0, MOST_KERNELS);
}

/* The CPU, which also emulates WebGPU in CI, leaves out most of the long sequences. */
static int64_t next_length(const gx_test *test, int64_t length) {
    return gx_test_is_on(test, "cuda") || length < 32 ? length + 1 : length + 96;
}

static void every_length_runs_on_a_few_plans_and_kernels(void **state) {
    gx_test *test = *state;
    gx_sentence *sentence = open_encoder(test);
    for (int64_t length = 1; length <= GX_LONGEST_SEQUENCE; length = next_length(test, length)) {
        run_at(test, sentence, length);
        /* 17 to 20 share a bucket, so its recording serves more than one length. */
        if (length <= 2 || (length >= 17 && length <= 21) || length == 128)
            assert_matches_the_oracle(test, sentence);
    }
    assert_few_variants(test);
}

static void a_warm_run_allocates_nothing(void **state) {
    gx_test *test = *state;
    gx_sentence *sentence = open_encoder(test);
    const int64_t lengths[] = {1, 7, 19, 64, 18, 2};
    size_t host_allocations = 0;
    gx_statistics warm = {0};
    /* The first round finds how much memory is needed, and the next two record. */
    for (int round = 0; round < 4; round++) {
        host_allocations = test->allocations;
        warm = gx_test_statistics(test);
        for (size_t index = 0; index < GX_COUNT(lengths); index++)
            run_at(test, sentence, lengths[index]);
    }
    gx_statistics after = gx_test_statistics(test);
    assert_int_equal(test->allocations, host_allocations);
    assert_int_equal(after.device_allocations, warm.device_allocations);
    assert_int_equal(after.plans_made, warm.plans_made);
    assert_int_equal(after.recordings_made, warm.recordings_made);
    if (!gx_test_is_on(test, "cpu_ref"))
        assert_int_equal(after.replays - warm.replays, GX_COUNT(lengths));
    assert_matches_the_oracle(test, sentence);
}

static void the_cuda_plan_is_short_at_every_length(void **state) {
    gx_test *test = *state;
    test->tools.target = "sm_90";
    gx_sentence *sentence = open_encoder(test);
    for (int64_t length = 1; length <= GX_LONGEST_SEQUENCE; length++) {
        assert_ok(test, gx_test_bind_sentence(test, sentence, length));
        const gx_plan *plan = gx_test_plan(test);
        assert_in_range(plan->launches, 1, MOST_LAUNCHES);
        assert_int_equal(plan->stages, 1);
        assert_int_equal(plan->captured_stages, 1);
    }
    assert_few_variants(test);
    assert_int_equal(gx_test_statistics(test).device_allocations, 0);
}

int main(int argument_count, char **arguments) {
    const struct CMUnitTest runs[] = {
        cmocka_unit_test(every_length_runs_on_a_few_plans_and_kernels),
        cmocka_unit_test(a_warm_run_allocates_nothing),
    };
    const struct CMUnitTest plans[] = {cmocka_unit_test(the_cuda_plan_is_short_at_every_length)};
    real_folder = argument_count > 1 ? arguments[1] : NULL;
    int failed = real_folder ? gx_test_on("cuda", runs, GX_COUNT(runs))
                             : gx_test_each_backend(runs, GX_COUNT(runs));
    return failed + gx_test_on("cuda", plans, GX_COUNT(plans)) != 0;
}
