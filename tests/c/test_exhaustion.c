/* Each allocation of a session fails in turn, on the host and on the device. */
#include "tests/c/support/blocks.h"
#include "tests/c/support/classifier.h"
#include "tests/c/support/encoder.h"

#include <string.h>

static const char qwen[] = GX_SOURCE_DIR "/tests/decoders/qwen3-int4-cpu";
static const char windowed[] = GX_SOURCE_DIR "/tests/decoders/windowed";

enum {
    MOST_RESULTS = 4096,
    PROMPT = 6
};

typedef enum trial {
    ONE_FAILS, /* and its call is made again */
    ALL_FAIL,  /* from one on, and the session is given up */
    EACH_FAILS /* the n-th allocation in the n-th attempt at each call */
} trial;

typedef struct session {
    gx_test *test;
    gx_block_count *blocks;
    const char *folder; /* of a decoder */
    const char *cache;
    gx_decoder *decoder;
    trial kind;
    bool is_on_device; /* what fails */
    size_t failures;
    size_t result_count;
    float results[MOST_RESULTS];
} session;

typedef gx_status (*script)(session *run);

/* Counts from 1, and from now; 0 lets all succeed. */
static void fail_allocation(const session *run, size_t number) {
    gx_test *test = run->test;
    bool keeps_failing = number > 0 && run->kind == ALL_FAIL;
    if (run->is_on_device) {
        run->blocks->failing = number ? run->blocks->asked + number : 0;
        run->blocks->keeps_failing = keeps_failing;
    } else {
        test->failing_allocation = number ? test->allocations + number : 0;
        test->keeps_failing = keeps_failing;
    }
}

static void note_failure(session *run, gx_status status) {
    assert_fails(run->test, status, GX_NO_MEMORY, "memory");
    assert_true(run->failures++ == 0 || run->kind == EACH_FAILS);
}

/* A call that runs out must say so, and must work when it is made again. */
#define CALL(run, call)                                                                            \
    for (size_t attempt = 1;; attempt++) {                                                         \
        if ((run)->kind == EACH_FAILS)                                                             \
            fail_allocation(run, attempt);                                                         \
        gx_status outcome = (call);                                                                \
        if (outcome == GX_OK)                                                                      \
            break;                                                                                 \
        note_failure(run, outcome);                                                                \
        if ((run)->kind == ALL_FAIL)                                                               \
            return outcome;                                                                        \
    }

static void keep(session *run, const gx_tensor *tensor) {
    assert_true(run->result_count + (size_t)gx_tensor_count(tensor) <= MOST_RESULTS);
    for (int64_t index = 0; index < gx_tensor_count(tensor); index++)
        run->results[run->result_count++] =
            (float)gx_element_real(tensor->type, tensor->data, index);
}

/* ---- Failing ---- */

static gx_status play(session *run, script steps) {
    gx_test *test = run->test;
    gx_status status = steps(run);
    gx_decoder_close(run->decoder);
    run->decoder = NULL;
    gx_test_close(test);
    fail_allocation(run, 0);
    assert_int_equal(test->live_allocations, 0);
    assert_int_equal(run->blocks->live, 0);
    return status;
}

/* Returns how many calls failed. */
static size_t try_like(const session *sound, script steps, trial kind, size_t failing) {
    session run = *sound;
    run.kind = kind;
    run.result_count = 0;
    fail_allocation(&run, failing);
    if (play(&run, steps) != GX_OK)
        return run.failures;
    int64_t counts[] = {(int64_t)run.result_count, (int64_t)sound->result_count};
    gx_tensor actual = {GX_F32, .rank = 1, .shape = &counts[0], .data = run.results};
    gx_tensor expected = {GX_F32, .rank = 1, .shape = &counts[1], .data = (void *)sound->results};
    gx_test_assert_near(&actual, &expected, 1e-3); /* a decoder may read its tokens again */
    return run.failures;
}

static void fail_in_turn(const session *sound, script steps, size_t count, bool tries_all) {
    size_t failures = try_like(sound, steps, EACH_FAILS, 0);
    for (size_t failing = 1; tries_all && failing <= count; failing++) {
        failures += try_like(sound, steps, ONE_FAILS, failing);
        failures += try_like(sound, steps, ALL_FAIL, failing);
    }
    print_message("%zu allocations on the %s, %zu failed calls\n", count,
                  sound->is_on_device ? "device" : "host", failures);
    assert_true(failures > (tries_all ? count : 0));
}

/* A session for each allocation is slow on a device, and for a decoder. */
static void exhaust(gx_test *test, script steps, const char *folder, const char *cache) {
    session sound = {test, gx_test_watch_blocks(test), folder, cache};
    test->options.threads = gx_test_is_on(test, "cuda") ? 0 : 1; /* which compiles on them */
    assert_ok(test, play(&sound, steps));
    assert_true(sound.result_count > 0);
    size_t on_host = test->allocations;
    size_t on_device = sound.blocks->asked;
    bool is_quick = !folder && (gx_test_is_on(test, "cpu") || gx_test_is_on(test, "cpu_ref"));
    fail_in_turn(&sound, steps, on_host, is_quick || gx_test_is_long());
    sound.is_on_device = true;
    if (!gx_test_is_on(test, "cpu_ref"))
        fail_in_turn(&sound, steps, on_device, is_quick || gx_test_is_long());
}

/* ---- Executors ---- */

static gx_status run_and_keep(session *run) {
    gx_test *test = run->test;
    CALL(run, gx_test_run(test));
    for (size_t index = 0; index < gx_model_output_count(test->model); index++) {
        gx_tensor output;
        CALL(run, gx_executor_output(test->executor, index, GX_MEMORY_HOST, &output, &test->error));
        keep(run, &output);
    }
    return GX_OK;
}

static gx_status plan_and_run_twice(session *run) {
    const gx_plan *plan = NULL;
    CALL(run, gx_executor_plan(run->test->executor, &plan, &run->test->error));
    GX_TRY(run_and_keep(run));
    return run_and_keep(run);
}

static gx_status encode_two_lengths(session *run) {
    CALL(run, gx_test_try_open(run->test));
    gx_sentence *sentence = gx_test_sentence(run->test);
    CALL(run, gx_test_bind_sentence(run->test, sentence, 3));
    GX_TRY(plan_and_run_twice(run));
    CALL(run, gx_test_bind_sentence(run->test, sentence, 9));
    return run_and_keep(run);
}

static void an_encoder_may_run_out_anywhere(void **state) {
    gx_test_sketch_encoder(*state, 1);
    exhaust(*state, encode_two_lengths, NULL, NULL);
}

static gx_sketch *sketch_branch(gx_test *test, const char *op, const char *result) {
    gx_sketch *branch = gx_sketch_new(&test->arena);
    gx_sketch_node(branch, op, "before", result);
    gx_sketch_output(branch, result, GX_F32);
    return branch;
}

static gx_sketch *sketch_loop_body(gx_test *test) {
    gx_sketch *body = gx_sketch_new(&test->arena);
    gx_sketch_input(body, "turn", GX_I64, "");
    gx_sketch_input(body, "goes_on", GX_BOOL, "");
    gx_sketch_input(body, "before", GX_F32, NULL);
    gx_sketch_node(body, "ReduceSum", "before", "sum");
    gx_sketch_node(body, "Greater", "sum,step", "is_large");
    gx_sketch_node(body, "If", "is_large", "chosen");
    gx_sketch_graph(body, "then_branch", sketch_branch(test, "Neg", "negated"));
    gx_sketch_graph(body, "else_branch", sketch_branch(test, "Abs", "positive"));
    gx_sketch_node(body, "Add", "chosen,step", "after");
    gx_sketch_output(body, "goes_on", GX_BOOL);
    gx_sketch_output(body, "after", GX_F32);
    gx_sketch_output(body, "sum", GX_F32);
    return body;
}

/* A fold, fallbacks, a size from data, a branch in a loop, a sequence, and two kinds of state. */
static void sketch_some_of_everything(gx_test *test) {
    gx_sketch *sketch = test->sketch;
    gx_sketch_input(sketch, "x", GX_F32, "n");
    gx_sketch_input(sketch, "past", GX_F32, "length");
    gx_test_constant(test, "turns", GX_I64, "", "3");
    gx_test_constant(test, "one", GX_F32, "", "1");
    gx_sketch_node(sketch, "Neg", "one", "step");
    gx_sketch_node(sketch, "NonZero", "x", "places");
    gx_sketch_node(sketch, "Gather", "x,places", "picked");
    gx_sketch_node(sketch, "Loop", "turns,,picked", "y,sums");
    gx_sketch_graph(sketch, "body", sketch_loop_body(test));
    gx_sketch_node(sketch, "SequenceConstruct", "y,picked", "both");
    gx_sketch_node(sketch, "ConcatFromSequence", "both", "joined");
    gx_sketch_int(sketch, "axis", 0);
    gx_sketch_node(sketch, "Add", "x,one", "next");
    gx_sketch_node(sketch, "Concat", "past,next", "all");
    gx_sketch_int(sketch, "axis", 0);
    const char *const outputs[] = {"joined", "sums", "next", "all"};
    for (size_t index = 0; index < GX_COUNT(outputs); index++)
        gx_sketch_output(sketch, outputs[index], GX_F32);
}

static gx_status follow_the_data(session *run) {
    gx_test *test = run->test;
    gx_tensor start = gx_test_tensor(test, GX_F32, "3", "10,0,20");
    CALL(run, gx_test_try_open(test));
    CALL(run, gx_executor_feed_back(test->executor, "next", "x", &test->error));
    CALL(run, gx_executor_feed_back(test->executor, "all", "past", &test->error));
    CALL(run, gx_executor_set_input(test->executor, "x", &start, &test->error));
    CALL(run, gx_executor_set_input(test->executor, "past", &start, &test->error));
    GX_TRY(plan_and_run_twice(run));
    GX_TRY(run_and_keep(run));
    gx_test_expect(test, 3, "12", "10,0,20,11,1,21,12,2,22,13,3,23");
    return GX_OK;
}

static void control_flow_and_state_may_run_out_anywhere(void **state) {
    sketch_some_of_everything(*state);
    exhaust(*state, follow_the_data, NULL, NULL);
}

static gx_status classify_texts(session *run) {
    gx_test *test = run->test;
    gx_tensor texts = gx_test_texts(3);
    CALL(run, gx_test_try_open(test));
    CALL(run, gx_executor_set_input(test->executor, "texts", &texts, &test->error));
    return plan_and_run_twice(run);
}

static void routines_and_their_tables_may_run_out_anywhere(void **state) {
    gx_test *test = *state;
    gx_sketch_text_classifier(test->sketch);
    exhaust(test, classify_texts, NULL, NULL);
}

/* ---- Decoders ---- */

static gx_status open_decoder(session *run) {
    gx_test *test = run->test;
    gx_load_options load = {.size = sizeof load, .allocator = &test->allocator};
    gx_decoder_options options = {sizeof options, &load, &test->options, .batch = 2};
    options.kv_cache = run->cache;
    options.kv_page = run->cache ? 4 : 0;
    options.kv_hot = run->cache && strcmp(run->cache, "tiered") == 0 ? 2 : 0;
    return gx_decoder_open_for_tools(run->folder, &options, &test->tools, &run->decoder,
                                     &test->error);
}

static bool keep_logits(void *context, const gx_token *token) {
    int64_t count = (int64_t)token->logit_count;
    if (token->logits)
        keep(context, &(gx_tensor){GX_F32, GX_MEMORY_HOST, 1, &count, (void *)token->logits});
    return true;
}

static gx_status generate_up_to(session *run, size_t length, bool wants_logits) {
    size_t count = 0;
    gx_decoder_tokens(run->decoder, 0, &count);
    gx_generation generation = {sizeof generation,       length - count,
                                .ignores_end = true,     .wants_logits = wants_logits,
                                .on_token = keep_logits, .context = run};
    return count < length ? gx_decoder_generate(run->decoder, &generation, &run->test->error)
                          : GX_OK;
}

/* The last logits depend on every token before them. */
static gx_status decode(session *run) {
    static const int64_t prompt[PROMPT] = {1, 5, 17, 30, 9, 2};
    gx_error *error = &run->test->error;
    CALL(run, open_decoder(run));
    const gx_tensor source = {GX_I64, .rank = 1, &(int64_t){PROMPT}, (void *)prompt};
    if (gx_decoder_source(run->decoder))
        CALL(run, gx_decoder_set_source(run->decoder, 0, &source, error));
    CALL(run, gx_decoder_append(run->decoder, 0, prompt, PROMPT, error));
    CALL(run, gx_decoder_fork(run->decoder, 0, 1, error));
    CALL(run, generate_up_to(run, PROMPT + 4, false));
    CALL(run, gx_decoder_rewind(run->decoder, 1, PROMPT + 3, error));
    CALL(run, gx_decoder_append(run->decoder, 1, prompt, 1, error));
    CALL(run, generate_up_to(run, PROMPT + 5, true));
    return GX_OK;
}

/* Some drivers take long to make a WebGPU device, so the decoders borrow one. */
static void exhaust_decoder(gx_test *test, const char *folder, const char *cache) {
    gx_model *model = NULL;
    gx_executor *donor = NULL;
    assert_ok(test, gx_model_load(GX_SOURCE_DIR "/models/digits/digits.onnx", NULL, &model,
                                  &test->error));
    gx_status status = gx_executor_open(model, &test->options, &donor, &test->error);
    if (status == GX_UNAVAILABLE) {
        gx_model_free(model);
        gx_test_lacks(test->options.backends, test->error.message);
        return;
    }
    test->tools.donor = donor;
    exhaust(test, decode, folder, cache);
    gx_executor_close(donor);
    gx_model_free(model);
}

static void a_contiguous_cache_may_run_out_anywhere(void **state) {
    exhaust_decoder(*state, qwen, NULL);
}

static void a_paged_cache_may_run_out_anywhere(void **state) {
    exhaust_decoder(*state, windowed, "paged");
}

static void a_tiered_cache_may_run_out_anywhere(void **state) {
    exhaust_decoder(*state, windowed, "tiered");
}

static void an_encoder_decoder_may_run_out_anywhere(void **state) {
    exhaust_decoder(*state, GX_SOURCE_DIR "/tests/decoders/t5-tiny-random", NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_encoder_may_run_out_anywhere),
        cmocka_unit_test(control_flow_and_state_may_run_out_anywhere),
        cmocka_unit_test(a_contiguous_cache_may_run_out_anywhere),
        cmocka_unit_test(a_tiered_cache_may_run_out_anywhere),
    };
    const struct CMUnitTest pages[] = {cmocka_unit_test(a_paged_cache_may_run_out_anywhere)};
    const struct CMUnitTest on_cpu[] = {
        cmocka_unit_test(an_encoder_decoder_may_run_out_anywhere),
        cmocka_unit_test(routines_and_their_tables_may_run_out_anywhere)};
    int failed =
        gx_test_each_backend(tests, GX_COUNT(tests)) + gx_test_on("cpu", on_cpu, GX_COUNT(on_cpu));
    if (gx_test_is_long()) /* tiers have pages too */
        return failed + gx_test_each_backend(pages, GX_COUNT(pages));
    return failed + gx_test_on("cpu", pages, GX_COUNT(pages));
}
