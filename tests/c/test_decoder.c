/* A decoder's state over many calls. tests/python/test_generate.py checks its numbers. */
#include "tests/c/support/ahead.h"

#include <math.h>
#include <string.h>

static const char folder[] = GX_SOURCE_DIR "/tests/decoders/qwen3-int4-cpu";
static const int64_t prompt[] = {1, 5, 77, 300, 9};

/* What ONNX Runtime continues it with. */
static const int64_t answer[] = {114, 74, 32, 341, 59, 324, 205, 485, 65, 185, 389, 642};

enum {
    PROMPT = GX_COUNT(prompt),
    ANSWER = GX_COUNT(answer),
    VOCABULARY = 700
};

typedef struct listener {
    gx_test *test;
    gx_decoder *decoder;
    size_t heard;
    size_t stop_at; /* these count tokens from 1; 0 for never */
    size_t cancel_at;
    size_t mark_at;
    size_t lose_at;
    gx_statistics mark;
    size_t allocations_at_mark;
} listener;

/* A backend's functions have no context of the caller's. */
static gx_device *latest_device;

static gx_status open_and_note(const gx_device_options *options, gx_device **out, gx_error *error) {
    GX_TRY(gx_webgpu_backend.open(options, out, error));
    latest_device = *out;
    return GX_OK;
}

static void watch_webgpu(void **state) {
    static gx_backend watched;
    watched = gx_webgpu_backend;
    watched.open = open_and_note;
    ((gx_test *)*state)->tools.backend = &watched;
}

static gx_statistics statistics_of(const listener *ear) {
    return gx_executor_statistics(gx_decoder_executor(ear->decoder));
}

static bool hear(void *context, const gx_token *token) {
    listener *ear = context;
    assert_null(token->logits);
    if (++ear->heard == ear->cancel_at)
        gx_decoder_cancel(ear->decoder);
    if (ear->heard == ear->lose_at)
        gx_webgpu_backend.lose(latest_device);
    if (ear->heard == ear->mark_at) {
        ear->mark = statistics_of(ear);
        ear->allocations_at_mark = ear->test->allocations;
    }
    return ear->heard != ear->stop_at;
}

static bool uses_pages;
static const char *other_folder;

static gx_status try_open(listener *ear, gx_decoder_options options) {
    gx_load_options load = {.size = sizeof load, .allocator = &ear->test->allocator};
    options.size = sizeof options;
    options.load = &load;
    options.kv_cache = uses_pages ? "paged" : NULL;
    options.kv_page = uses_pages ? 7 : 0;
    options.run = &ear->test->options;
    return gx_decoder_open_for_tools(other_folder ? other_folder : folder, &options,
                                     &ear->test->tools, &ear->decoder, &ear->test->error);
}

static void append(const listener *ear, size_t sequence, const int64_t *tokens, size_t count) {
    assert_ok(ear->test,
              gx_decoder_append(ear->decoder, sequence, tokens, count, &ear->test->error));
}

static listener open_decoder(void **state, gx_decoder_options options) {
    listener ear = {*state};
    gx_status status = try_open(&ear, options);
    if (status == GX_UNAVAILABLE)
        gx_test_lacks(ear.test->options.backends, ear.test->error.message);
    assert_ok(ear.test, status);
    append(&ear, 0, prompt, PROMPT);
    return ear;
}

static gx_status generate(listener *ear, size_t count) {
    gx_generation generation = {sizeof generation, count, .on_token = hear, .context = ear};
    ear->heard = 0;
    return gx_decoder_generate(ear->decoder, &generation, &ear->test->error);
}

static void expect_answer(const listener *ear, size_t sequence, size_t count) {
    size_t length = 0;
    const int64_t *tokens = gx_decoder_tokens(ear->decoder, sequence, &length);
    assert_int_equal(length, PROMPT + count);
    assert_memory_equal(tokens + PROMPT, answer, count * sizeof *answer);
}

static void a_bad_token_gives_an_error_and_no_token_and_can_be_rewound(void **state) {
    listener ear = open_decoder(state, (gx_decoder_options){0});
    assert_ok(ear.test, generate(&ear, 8));
    assert_true(statistics_of(&ear).replays > 0 || gx_test_is_on(ear.test, "cpu_ref"));
    assert_ok(ear.test, gx_decoder_rewind(ear.decoder, 0, PROMPT + 7, NULL));
    append(&ear, 0, &(int64_t){VOCABULARY}, 1);
    assert_fails(ear.test, generate(&ear, 4), GX_FAULT, "700");
    assert_int_equal(ear.heard, 0);
    assert_ok(ear.test, gx_decoder_rewind(ear.decoder, 0, PROMPT + 7, NULL));
    assert_ok(ear.test, generate(&ear, 5));
    expect_answer(&ear, 0, ANSWER);
    gx_decoder_close(ear.decoder);
}

static void stopping_cancelling_and_a_full_context_lose_nothing(void **state) {
    listener ear = open_decoder(state, (gx_decoder_options){.context = PROMPT + ANSWER});
    ear.stop_at = 2;
    assert_ok(ear.test, generate(&ear, 0));
    expect_answer(&ear, 0, 2);
    ear = (listener){ear.test, ear.decoder, .cancel_at = 3};
    assert_fails(ear.test, generate(&ear, 0), GX_CANCELLED, "cancelled");
    expect_answer(&ear, 0, 5);
    ear.cancel_at = 0;
    for (int round = 0; round < 2; round++) {
        assert_fails(ear.test, generate(&ear, 0), GX_CONTEXT_FULL, "17 tokens");
        expect_answer(&ear, 0, ANSWER);
        assert_int_equal(gx_decoder_append(ear.decoder, 0, prompt, 1, NULL), GX_CONTEXT_FULL);
        assert_ok(ear.test, gx_decoder_rewind(ear.decoder, 0, PROMPT + 1, NULL));
    }
    gx_decoder_close(ear.decoder);
}

static void sequences_are_rewound_and_extended_apart(void **state) {
    listener ear = open_decoder(state, (gx_decoder_options){.batch = 2, .chunk = 3});
    append(&ear, 1, prompt, 2);
    assert_ok(ear.test, generate(&ear, 4));
    expect_answer(&ear, 0, 4);
    assert_ok(ear.test, gx_decoder_rewind(ear.decoder, 1, 2, NULL));
    append(&ear, 1, prompt + 2, PROMPT - 2);
    append(&ear, 1, answer, 7);
    assert_ok(ear.test, generate(&ear, 3));
    expect_answer(&ear, 0, 7);
    expect_answer(&ear, 1, 10);
    assert_ok(ear.test, gx_decoder_rewind(ear.decoder, 1, PROMPT, NULL));
    assert_ok(ear.test, generate(&ear, 5));
    expect_answer(&ear, 0, ANSWER);
    expect_answer(&ear, 1, 5);
    gx_decoder_close(ear.decoder);
}

static void a_warm_step_is_one_replay_and_one_token_read(void **state) {
    enum {
        WARM = 7,
        STEPS = 4
    };
    listener ear = open_decoder(state, (gx_decoder_options){0});
    append(&ear, 0, answer, ANSWER);
    ear.mark_at = WARM;
    ear.stop_at = WARM + STEPS;
    assert_ok(ear.test, generate(&ear, 2 * ear.stop_at));
    gx_statistics end = statistics_of(&ear);
    assert_int_equal(end.replays - ear.mark.replays, STEPS);
    assert_int_equal(end.eager_launches, ear.mark.eager_launches);
    assert_int_equal(end.bytes_uploaded, ear.mark.bytes_uploaded);
    assert_int_equal(end.bytes_downloaded - ear.mark.bytes_downloaded, STEPS * sizeof(int64_t));
    assert_int_equal(end.device_allocations, ear.mark.device_allocations);
    assert_int_equal(ear.test->allocations, ear.allocations_at_mark);
    gx_decoder_close(ear.decoder);
}

static void a_device_lost_while_decoding_is_reported_and_replaced(void **state) {
    watch_webgpu(state);
    listener ear = open_decoder(state, (gx_decoder_options){0});
    ear.lose_at = 5;
    assert_fails(ear.test, generate(&ear, ANSWER), GX_DEVICE_LOST, "lost");
    size_t delivered = ear.heard;
    assert_in_range(delivered, ear.lose_at, ANSWER - 1);
    expect_answer(&ear, 0, delivered);
    ear.lose_at = 0;
    assert_ok(ear.test, generate(&ear, ANSWER - delivered));
    expect_answer(&ear, 0, ANSWER);
    gx_decoder_close(ear.decoder);
}

static void running_ahead_changes_no_token(void **state) {
    const CMUnitTestFunction tests[] = {a_bad_token_gives_an_error_and_no_token_and_can_be_rewound,
                                        stopping_cancelling_and_a_full_context_lose_nothing,
                                        sequences_are_rewound_and_extended_apart,
                                        a_warm_step_is_one_replay_and_one_token_read};
    for (size_t index = 0; index < GX_COUNT(tests); index++) {
        gx_test_let_run_ahead(state, 0, 0);
        tests[index](state);
        assert_true(gx_test_ahead.events > 0);
    }
}

static void a_fault_while_running_ahead_delivers_no_token_after_it(void **state) {
    enum {
        FAULTY = 4
    };
    gx_test_let_run_ahead(state, FAULTY, SIZE_MAX);
    listener ear = open_decoder(state, (gx_decoder_options){0});
    assert_fails(ear.test, generate(&ear, ANSWER), GX_FAULT, "777");
    size_t delivered = ear.heard;
    assert_in_range(delivered, FAULTY, ANSWER - 2);
    expect_answer(&ear, 0, delivered);

    /* A step that was only taken for faulty is taken again. */
    gx_test_let_run_ahead(state, 2, 2);
    assert_ok(ear.test, generate(&ear, ANSWER - delivered));
    assert_true(gx_test_ahead.events > 0 && gx_test_ahead.replays > ANSWER - delivered);
    expect_answer(&ear, 0, ANSWER);
    gx_decoder_close(ear.decoder);
}

static void pages_run_ahead_too(void **state) {
    uses_pages = true;
    gx_test_let_run_ahead(state, 0, 0);
    stopping_cancelling_and_a_full_context_lose_nothing(state);
    gx_test_let_run_ahead(state, 0, 0);
    sequences_are_rewound_and_extended_apart(state);
    assert_true(gx_test_ahead.events > 0);
    a_fault_while_running_ahead_delivers_no_token_after_it(state);
    uses_pages = false;
}

static void penalties_survive_running_ahead_and_its_faults(void **state) {
    enum {
        COUNT = 60
    };
    gx_generation penalized = {sizeof penalized, COUNT, .ignores_end = true};
    penalized.repetition_penalty = 0.2; /* so that each token of the history counts */
    penalized.no_repeat_ngram_size = 2;
    listener waiting = open_decoder(state, (gx_decoder_options){0});
    assert_ok(waiting.test, gx_decoder_generate(waiting.decoder, &penalized, NULL));
    const int64_t *expected = gx_decoder_tokens(waiting.decoder, 0, NULL);
    assert_memory_not_equal(expected + PROMPT, answer, sizeof answer);
    for (size_t faulty = 0; faulty <= 6; faulty += 6) {
        gx_test_let_run_ahead(state, faulty, faulty);
        listener ear = open_decoder(state, (gx_decoder_options){0});
        assert_ok(ear.test, gx_decoder_generate(ear.decoder, &penalized, &ear.test->error));
        assert_true(gx_test_ahead.events > (faulty > 0 ? 0 : COUNT / 2));
        assert_memory_equal(gx_decoder_tokens(ear.decoder, 0, NULL), expected,
                            (PROMPT + COUNT) * sizeof *expected);
        gx_decoder_close(ear.decoder);
    }
    gx_decoder_close(waiting.decoder);
}

/* Its switch is at 12 tokens. Each token is checked against reading all before it afresh. */
static void running_ahead_stops_at_the_switch_of_long_rope(void **state) {
    enum {
        START = 2,
        END = 20
    };
    gx_test_let_run_ahead(state, 0, 0);
    gx_test *test = *state;
    const gx_decoder_options options = {.size = sizeof options, .run = &test->options};
    listener ear = {test};
    assert_ok(test, gx_decoder_open_for_tools(GX_SOURCE_DIR "/tests/decoders/long-rope", &options,
                                              &test->tools, &ear.decoder, &test->error));
    append(&ear, 0, (int64_t[]){0, 1}, START); /* one step too many changes its 14th token */
    assert_ok(test, generate(&ear, END - START));
    assert_true(gx_test_ahead.events > END / 2);
    int64_t made[END];
    memcpy(made, gx_decoder_tokens(ear.decoder, 0, NULL), sizeof made);
    for (size_t length = START; length < END; length++) {
        assert_ok(test, gx_decoder_rewind(ear.decoder, 0, 0, NULL));
        append(&ear, 0, made, length);
        assert_ok(test, generate(&ear, 1));
        assert_int_equal(gx_decoder_tokens(ear.decoder, 0, NULL)[length], made[length]);
    }
    gx_decoder_close(ear.decoder);
}

static void a_folder_fills_in_only_what_is_left_out(void **state) {
    listener ear = open_decoder(state, (gx_decoder_options){0});
    gx_generation cut = {.size = sizeof cut, .max_tokens = 3, .top_p = 0.5};
    gx_generation uncut = cut;
    uncut.given = GX_SETTING_TOP_K;
    assert_ok(ear.test, gx_decoder_fill_generation(ear.decoder, &cut, &ear.test->error));
    assert_ok(ear.test, gx_decoder_fill_generation(ear.decoder, &uncut, &ear.test->error));
    assert_true(cut.temperature == 1 && cut.top_p == 0.5 && cut.max_tokens == 3);
    assert_int_equal(cut.top_k, 50);
    assert_int_equal(uncut.top_k, 0);
    gx_decoder_close(ear.decoder);
}

static void members_beyond_a_structs_size_are_not_read(void **state) {
    listener ear = open_decoder(state, (gx_decoder_options){0});
    gx_generation shorter = {offsetof(gx_generation, given), ANSWER, .suppressed = {answer, 1}};
    assert_ok(ear.test, gx_decoder_generate(ear.decoder, &shorter, &ear.test->error));
    expect_answer(&ear, 0, ANSWER);
    assert_int_equal(gx_decoder_fill_generation(ear.decoder, &shorter, NULL), GX_INVALID_ARGUMENT);
    gx_decoder_close(ear.decoder);
}

static void wrong_calls_are_refused(void **state) {
    listener ear = open_decoder(state, (gx_decoder_options){.batch = 2});
    assert_fails(ear.test, generate(&ear, 1), GX_INVALID_INPUT, "sequence 1");
    assert_int_equal(gx_decoder_append(ear.decoder, 2, prompt, 1, NULL), GX_INVALID_ARGUMENT);
    assert_int_equal(gx_decoder_append(ear.decoder, 0, &(int64_t){-1}, 1, NULL), GX_INVALID_INPUT);
    assert_int_equal(gx_decoder_rewind(ear.decoder, 0, PROMPT + 1, NULL), GX_INVALID_ARGUMENT);
    assert_null(gx_decoder_tokens(ear.decoder, 2, NULL));
    gx_decoder_close(ear.decoder);
}

static bool allow_only_its_turn(void *context, size_t sequence, float *bias, size_t count) {
    listener *ear = context;
    assert_int_equal(sequence, 0);
    assert_int_equal(count, VOCABULARY);
    assert_true(bias[0] == 0 && bias[3] == -2);
    for (size_t id = 0; id < count; id++)
        bias[id] = id == 100 + ear->heard ? 0 : -INFINITY;
    return ear->heard < 3;
}

static void a_callback_sees_the_biases_and_may_stop(void **state) {
    listener ear = open_decoder(state, (gx_decoder_options){0});
    gx_generation generation = {sizeof generation, ANSWER, .on_token = hear, .context = &ear};
    generation.biases = &(gx_token_bias){3, -2};
    generation.bias_count = 1;
    generation.on_bias = allow_only_its_turn;
    assert_ok(ear.test, gx_decoder_generate(ear.decoder, &generation, &ear.test->error));
    size_t count = 0;
    const int64_t *tokens = gx_decoder_tokens(ear.decoder, 0, &count);
    assert_int_equal(count, PROMPT + 3);
    assert_memory_equal(tokens + PROMPT, ((int64_t[]){100, 101, 102}), 3 * sizeof *tokens);
    assert_ok(ear.test, gx_decoder_rewind(ear.decoder, 0, PROMPT, NULL));
    assert_ok(ear.test, generate(&ear, ANSWER));
    expect_answer(&ear, 0, ANSWER);
    gx_decoder_close(ear.decoder);
}

/* ---- Models that carry more than a cache ---- */

enum {
    CARRIED_PROMPT = 4,
    CARRIED_LENGTH = CARRIED_PROMPT + 14
};

static listener open_carrier(void **state, const char *path) {
    static const int64_t ids[CARRIED_PROMPT] = {0, 5, 77, 9};
    const gx_tensor source = {GX_I64, .rank = 1, &(int64_t){CARRIED_PROMPT}, (void *)ids};
    listener ear = {*state};
    other_folder = path;
    gx_status status = try_open(&ear, (gx_decoder_options){0});
    other_folder = NULL;
    if (status == GX_UNAVAILABLE)
        gx_test_lacks(ear.test->options.backends, ear.test->error.message);
    assert_ok(ear.test, status);
    if (gx_decoder_source(ear.decoder))
        assert_ok(ear.test, gx_decoder_set_source(ear.decoder, 0, &source, &ear.test->error));
    append(&ear, 0, ids, CARRIED_PROMPT);
    return ear;
}

static gx_status complete(listener *ear) {
    size_t count = 0;
    gx_decoder_tokens(ear->decoder, 0, &count);
    gx_generation generation = {sizeof generation, CARRIED_LENGTH - count, .ignores_end = true,
                                .on_token = hear, .context = ear};
    return gx_decoder_generate(ear->decoder, &generation, &ear->test->error);
}

/* `upset` runs on a second decoder, which must then complete the same tokens. */
static void upset_carriers(void **state, void (*prepare)(void **), void (*upset)(listener *)) {
    static const char *const paths[] = {GX_SOURCE_DIR "/tests/decoders/qwen35-int4-cuda",
                                        GX_SOURCE_DIR "/tests/decoders/t5-tiny-random"};
    for (size_t index = 0; index < GX_COUNT(paths); index++) {
        ((gx_test *)*state)->tools.backend = NULL;
        listener calm = open_carrier(state, paths[index]);
        assert_ok(calm.test, complete(&calm));
        prepare(state);
        listener ear = open_carrier(state, paths[index]);
        upset(&ear);
        assert_in_range(ear.heard, 1, CARRIED_LENGTH - CARRIED_PROMPT - 1);
        assert_ok(ear.test, complete(&ear));
        assert_memory_equal(gx_decoder_tokens(ear.decoder, 0, NULL),
                            gx_decoder_tokens(calm.decoder, 0, NULL),
                            CARRIED_LENGTH * sizeof(int64_t));
        gx_decoder_close(ear.decoder);
        gx_decoder_close(calm.decoder);
    }
}

static void fault_once(void **state) {
    gx_test_let_run_ahead(state, 3, 3);
}

static void stop_with_a_step_in_flight(listener *ear) {
    ear->stop_at = 11;
    assert_ok(ear->test, complete(ear));
    assert_true(gx_test_ahead.events > 0 && gx_test_ahead.replays >= gx_test_ahead.last_faulty);
}

static void states_and_encoders_survive_running_ahead_and_its_faults(void **state) {
    upset_carriers(state, fault_once, stop_with_a_step_in_flight);
}

static void lose_the_device(listener *ear) {
    ear->lose_at = 5;
    assert_fails(ear->test, complete(ear), GX_DEVICE_LOST, "lost");
}

static void states_and_encoders_survive_a_lost_device(void **state) {
    upset_carriers(state, watch_webgpu, lose_the_device);
}

int main(void) {
    const struct CMUnitTest everywhere[] = {
        cmocka_unit_test(a_bad_token_gives_an_error_and_no_token_and_can_be_rewound),
        cmocka_unit_test(stopping_cancelling_and_a_full_context_lose_nothing),
        cmocka_unit_test(sequences_are_rewound_and_extended_apart),
    };
    const struct CMUnitTest on_devices[] = {
        cmocka_unit_test(a_warm_step_is_one_replay_and_one_token_read),
    };
    const struct CMUnitTest on_webgpu[] = {
        cmocka_unit_test(a_device_lost_while_decoding_is_reported_and_replaced),
        cmocka_unit_test(states_and_encoders_survive_a_lost_device),
    };
    const struct CMUnitTest on_the_cpu[] = {
        cmocka_unit_test(running_ahead_changes_no_token),
        cmocka_unit_test(pages_run_ahead_too),
        cmocka_unit_test(states_and_encoders_survive_running_ahead_and_its_faults),
        cmocka_unit_test(a_callback_sees_the_biases_and_may_stop),
        cmocka_unit_test(running_ahead_stops_at_the_switch_of_long_rope),
        cmocka_unit_test(penalties_survive_running_ahead_and_its_faults),
        cmocka_unit_test(a_fault_while_running_ahead_delivers_no_token_after_it),
    };
    const struct CMUnitTest on_the_host[] = {
        cmocka_unit_test(wrong_calls_are_refused),
        cmocka_unit_test(a_folder_fills_in_only_what_is_left_out),
        cmocka_unit_test(members_beyond_a_structs_size_are_not_read),
    };
    return gx_test_each_backend(everywhere, GX_COUNT(everywhere)) +
           gx_test_each_device(on_devices, GX_COUNT(on_devices)) +
           gx_test_on("webgpu", on_webgpu, GX_COUNT(on_webgpu)) +
           gx_test_on("cpu", on_the_cpu, GX_COUNT(on_the_cpu)) +
           gx_test_on("cpu_ref", on_the_host, GX_COUNT(on_the_host));
}
