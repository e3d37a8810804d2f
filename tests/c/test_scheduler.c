/* Requests that share a scheduler. Each must get the tokens that a decoder gives it alone. */
#include "core/generate/scheduler.h"
#include "tests/c/support/ahead.h"

#include <math.h>
#include <string.h>

static const char qwen[] = GX_SOURCE_DIR "/tests/decoders/qwen3-int4-cpu";
static const char qwen_half[] = GX_SOURCE_DIR "/tests/decoders/qwen3-int4-cuda";
static const char windowed[] = GX_SOURCE_DIR "/tests/decoders/windowed";
static const char long_rope[] = GX_SOURCE_DIR "/tests/decoders/long-rope";

enum {
    CLIENTS = 12,
    MOST_TOKENS = 64,
    TOKEN_IDS = 30,
    BAD_ID = 1 << 20,
    THREADS = 3
};

typedef struct client {
    struct rig *run;
    size_t id;
    int64_t prompt[MOST_TOKENS];
    size_t prompt_length;
    gx_generation generation;
    size_t cancels_at; /* itself, once it has so many tokens */
    size_t stops_at;
    struct client *follower; /* which it submits at its second token */

    int64_t tokens[MOST_TOKENS];
    size_t count;
    atomic_size_t ends;
    atomic_size_t strays; /* callbacks that came late, or with another's id */
    gx_error outcome;
} client;

typedef struct rig {
    gx_test *test;
    const char *folder;
    gx_decoder_options options;
    gx_load_options load;
    gx_scheduler *scheduler;
    gx_decoder *alone;
    uint64_t draws;
    client clients[CLIENTS];
    atomic_size_t next; /* client, for threads */
    atomic_size_t ended;
} rig;

static gx_status submit(client *own);

static bool keep_token(void *context, const gx_token *token) {
    client *own = context;
    own->strays += own->ends > 0 || token->sequence != own->id;
    own->tokens[own->count++] = token->id;
    if (own->count == 2 && own->follower)
        own->strays += submit(own->follower) != GX_OK;
    if (own->count == own->cancels_at)
        gx_scheduler_cancel(own->run->scheduler, own->id);
    return own->count != own->stops_at;
}

static void note_end(void *context, size_t id, const gx_error *outcome) {
    client *own = context;
    own->strays += id != own->id;
    own->outcome = *outcome;
    own->ends++;
    if (++own->run->ended == CLIENTS && own->run->next > 0)
        gx_scheduler_stop(own->run->scheduler);
}

static gx_status submit(client *own) {
    gx_request request = {
        sizeof request, {own->prompt, own->prompt_length}, &own->generation, note_end};
    return gx_scheduler_submit(own->run->scheduler, &request, &own->id, &own->outcome);
}

static size_t draw(rig *run, size_t end) {
    return gx_hash_integer((gx_hash){0}, ++run->draws).low % end;
}

/* The clients are greedy, and have prompts of up to `longest` tokens. */
static rig *open_rig(void **state, const char *folder, gx_decoder_options options, size_t longest) {
    gx_test *test = *state;
    static rig only;
    rig *run = &only;
    *run = (rig){test, folder, options, {.size = sizeof run->load, .allocator = &test->allocator}};
    test->options.threads = 1;
    run->options.size = sizeof options;
    run->options.load = &run->load;
    run->options.run = &test->options;
    gx_status status = gx_scheduler_open_for_tools(folder, &run->options, &test->tools,
                                                   &run->scheduler, &test->error);
    if (status == GX_UNAVAILABLE)
        gx_test_lacks(test->tools.target ? "nvrtc" : test->options.backends, test->error.message);
    assert_ok(test, status);
    for (client *own = run->clients; own < run->clients + CLIENTS; own++) {
        own->run = run;
        own->prompt_length = 1 + draw(run, longest);
        for (size_t index = 0; index < MOST_TOKENS; index++)
            own->prompt[index] = (int64_t)draw(run, TOKEN_IDS);
        own->generation =
            (gx_generation){sizeof own->generation, 4 + draw(run, 12), .ignores_end = true,
                            .on_token = keep_token, .context = own};
    }
    return run;
}

static void close_rig(rig *run) {
    if (run->test->tools.backend)
        assert_true(gx_test_ahead.events > 0);
    gx_test_ahead.events = 0;
    gx_scheduler_close(run->scheduler);
    gx_decoder_close(run->alone);
}

static gx_scheduler_counts serve(rig *run) {
    gx_serving serving = {sizeof serving, .returns_when_idle = true};
    assert_ok(run->test, gx_scheduler_run(run->scheduler, &serving, &run->test->error));
    return gx_scheduler_count(run->scheduler);
}

static gx_scheduler_counts serve_first(rig *run, size_t count) {
    for (size_t index = 0; index < count; index++)
        assert_int_equal(submit(&run->clients[index]), GX_OK);
    return serve(run);
}

/* It has ended so, with the first `count` tokens that it would get alone. */
static void assert_got(const client *own, gx_status status, size_t count) {
    rig *run = own->run;
    gx_error *error = &run->test->error;
    assert_int_equal(own->ends, 1);
    assert_int_equal(own->strays, 0);
    *error = own->outcome;
    assert_fails(run->test, own->outcome.status, status, "");
    assert_int_equal(own->count, count);
    if (count == 0)
        return;
    gx_decoder_options options = {sizeof options, &run->load, &run->test->options,
                                  .context = run->options.context};
    if (!run->alone)
        assert_ok(run->test, gx_decoder_open(run->folder, &options, &run->alone, error));
    gx_generation generation = own->generation;
    generation.on_token = NULL;
    generation.max_tokens = count;
    assert_ok(run->test, gx_decoder_rewind(run->alone, 0, 0, error));
    assert_ok(run->test, gx_decoder_append(run->alone, 0, own->prompt, own->prompt_length, error));
    assert_ok(run->test, gx_decoder_generate(run->alone, &generation, error));
    assert_memory_equal(own->tokens, gx_decoder_tokens(run->alone, 0, NULL) + own->prompt_length,
                        count * sizeof *own->tokens);
}

static void assert_served(const rig *run, size_t first, size_t end) {
    for (const client *own = run->clients + first; own < run->clients + end; own++)
        assert_got(own, GX_OK, own->generation.max_tokens);
}

static bool ban_odd_tokens(void *context, size_t id, float *bias, size_t count) {
    (void)context;
    (void)id;
    for (size_t token = 1; token < count; token += 2)
        bias[token] = -INFINITY;
    return true;
}

static void vary_settings(rig *run) {
    static const int64_t suppressed[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
    static const gx_token_bias biases[] = {{3, 2}, {11, -INFINITY}};
    client *own = run->clients;
    for (size_t index = 2; index < CLIENTS - 2; index++) {
        own[index].generation.temperature = 0.5 + 0.1 * (double)index;
        own[index].generation.seed = index;
    }
    own[1].generation.repetition_penalty = 1.8;
    own[3].generation.top_k = 5;
    own[4].generation.top_p = 0.7;
    own[5].generation.top_k = 20;
    own[5].generation.top_p = 0.8;
    own[8].generation.top_p = 0.3;
    own[9].generation.top_p = 0.95;
    own[6].generation.min_p = 0.3;
    own[7].generation.no_repeat_ngram_size = 2;
    own[7].generation.suppressed = (gx_token_ids){suppressed, GX_COUNT(suppressed)};
    own[8].generation.biases = biases;
    own[8].generation.bias_count = GX_COUNT(biases);
    own[9].generation.on_bias = ban_odd_tokens;
    own[10].generation.no_repeat_ngram_size = 1;
}

static void a_request_gets_the_same_tokens_whatever_else_is_in_the_batch(void **state) {
    rig *run =
        open_rig(state, qwen, (gx_decoder_options){.batch = 5, .chunk = 16, .kv_page = 4}, 30);
    vary_settings(run);
    run->clients[1].follower = &run->clients[CLIENTS - 1];
    gx_scheduler_counts counts = serve_first(run, CLIENTS - 1);
    assert_served(run, 0, CLIENTS);
    size_t tokens = 0;
    for (size_t index = 0; index < CLIENTS; index++)
        tokens += run->clients[index].count;
    assert_in_range(counts.steps, 1, tokens / 2);
    assert_in_range(counts.packed_tokens, counts.prompt_tokens / 2, counts.prompt_tokens);
    if (gx_test_is_on(run->test, "cpu") &&
        !run->test->tools.backend) /* a device may have started a step ahead */
        assert_int_equal(counts.step_tokens, tokens);
    close_rig(run);
}

static void in_a_pool_too_small_for_all_requests_wait_or_are_recomputed(void **state) {
    const char *const folders[] = {qwen, windowed};
    for (size_t index = 0; index < GX_COUNT(folders); index++) {
        gx_decoder_options options = {.batch = 4, .chunk = 8, .kv_page = 4, .kv_pool = 32};
        rig *run = open_rig(state, folders[index], options, 16);
        run->clients[2].generation.temperature = 1;
        run->clients[2].generation.seed = 7;
        assert_true(serve_first(run, CLIENTS).preemptions > 0);
        assert_served(run, 0, CLIENTS);
        close_rig(run);
    }
}

static bool ban_all(void *context, size_t id, float *bias, size_t count) {
    (void)id;
    for (size_t token = 0; token < count && ((client *)context)->count == 3; token++)
        bias[token] = -INFINITY;
    return true;
}

static void a_fault_ends_only_its_own_request(void **state) {
    rig *run = open_rig(state, qwen, (gx_decoder_options){.batch = 6, .kv_page = 4}, 12);
    client *own = run->clients;
    own[1].prompt_length = own[2].prompt_length = 6;
    own[1].prompt[3] = BAD_ID; /* which a piece of the prompt reads */
    own[2].prompt[5] = BAD_ID; /* and which a step does */
    own[3].prompt_length = 1;
    own[3].generation.forced = (gx_token_ids){(int64_t[]){-1, -1, -1, BAD_ID}, 4};
    own[4].generation.on_bias = ban_all;
    serve_first(run, CLIENTS);
    assert_got(&own[1], GX_FAULT, 0);
    assert_got(&own[2], GX_FAULT, 0);
    assert_got(&own[3], GX_FAULT, 3);
    assert_non_null(strstr(own[3].outcome.message, "1048576"));
    own[4].generation.on_bias = NULL;
    assert_got(&own[4], GX_INVALID_ARGUMENT, 3);
    assert_served(run, 0, 1);
    assert_served(run, 5, CLIENTS);
    close_rig(run);
}

static void cancelling_or_stopping_a_request_leaves_the_others(void **state) {
    rig *run = open_rig(state, windowed, (gx_decoder_options){.batch = 3}, 12);
    client *own = run->clients;
    own[0].cancels_at = 2;
    own[1].stops_at = 3;
    for (size_t index = 0; index < CLIENTS; index++)
        assert_int_equal(submit(&own[index]), GX_OK);
    gx_scheduler_cancel(run->scheduler, own[2].id);
    serve(run);
    gx_scheduler_cancel(run->scheduler, own[3].id);
    assert_got(&own[0], GX_CANCELLED, 2);
    assert_got(&own[1], GX_OK, 3);
    assert_got(&own[2], GX_CANCELLED, 0);
    assert_served(run, 3, CLIENTS);

    own[2].ends = 0;
    assert_int_equal(submit(&own[2]), GX_OK);
    gx_scheduler_close(run->scheduler);
    run->scheduler = NULL;
    assert_got(&own[2], GX_CANCELLED, 0);
    close_rig(run);
}

static void a_shared_prefix_is_read_once(void **state) {
    enum {
        PAGE = 4,
        SHARED = 24,
        OWN = 3
    };
    rig *run = open_rig(state, qwen, (gx_decoder_options){.batch = 4, .kv_page = PAGE}, 1);
    for (client *own = run->clients; own < run->clients + CLIENTS; own++) {
        memmove(own->prompt, run->clients->prompt, SHARED * sizeof *own->prompt);
        own->prompt[SHARED] = own - run->clients;
        own->prompt_length = SHARED + OWN;
    }
    size_t read = serve_first(run, CLIENTS - 1).prompt_tokens;
    assert_int_equal(read, SHARED + (CLIENTS - 1) * (OWN - 1));

    /* A chat's next turn, after all have ended. */
    const client *earlier = &run->clients[CLIENTS - 2];
    client *next = &run->clients[CLIENTS - 1];
    memcpy(next->prompt, earlier->prompt, (SHARED + OWN) * sizeof *next->prompt);
    memcpy(next->prompt + SHARED + OWN, earlier->tokens, earlier->count * sizeof *next->prompt);
    next->prompt_length += earlier->count + 1;
    assert_int_equal(submit(next), GX_OK);
    assert_int_equal(serve(run).prompt_tokens, read + 1);
    assert_served(run, 0, CLIENTS);
    close_rig(run);
}

static void requests_cross_the_switch_of_long_rope_at_their_own_times(void **state) {
    rig *run = open_rig(state, long_rope, (gx_decoder_options){.batch = 4, .kv_page = 2}, 16);
    memcpy(run->clients[1].prompt, run->clients[0].prompt, sizeof run->clients->prompt);
    serve_first(run, CLIENTS);
    assert_served(run, 0, CLIENTS);
    close_rig(run);
}

static void a_request_that_outgrows_the_context_or_the_pool_keeps_its_tokens(void **state) {
    const gx_decoder_options limits[] = {{.context = 24}, {.kv_page = 4, .kv_pool = 24}};
    const gx_status outcomes[] = {GX_CONTEXT_FULL, GX_POOL_EMPTY};
    for (size_t index = 0; index < GX_COUNT(limits); index++) {
        rig *run = open_rig(state, qwen, limits[index], 8);
        client *own = run->clients;
        own[0].prompt_length = 10;
        own[0].generation.max_tokens = 0;
        own[4].prompt_length = 25;
        assert_int_equal(submit(&own[4]), outcomes[index]);
        serve_first(run, 4);
        assert_got(&own[0], outcomes[index], 14 + index); /* the last token needs no page */
        assert_served(run, 1, 4);
        assert_int_equal(own[4].ends, 0);
        close_rig(run);
    }
}

static size_t way_of(rig *run, double top_p, size_t top_k) {
    client *own = run->clients;
    own->generation =
        (gx_generation){sizeof own->generation, 1, top_p > 0 || top_k > 0, top_k, top_p};
    own->generation.context = own;
    serve_first(run, 1);
    return run->scheduler->decoder->sampler.output;
}

static void a_dearer_way_of_choosing_is_kept_only_for_a_while(void **state) {
    rig *run = open_rig(state, windowed, (gx_decoder_options){0}, 4);
    assert_int_equal(way_of(run, 0.1, 0), GX_CHOICE_NARROW_TOP_P);
    assert_int_equal(way_of(run, 0.9, 0), GX_CHOICE_WIDE_TOP_P);
    assert_int_equal(way_of(run, 0, 0), GX_CHOICE_GREEDY);
    for (size_t round = 0; round < 64; round++)
        assert_int_equal(way_of(run, 0, 5), GX_CHOICE_MIXED);
    assert_int_equal(way_of(run, 0, 5), GX_CHOICE_TOP_K);
    close_rig(run);
}

static void steps_run_ahead_while_the_batch_stays_the_same(void **state) {
    const CMUnitTestFunction tests[] = {
        a_request_gets_the_same_tokens_whatever_else_is_in_the_batch,
        in_a_pool_too_small_for_all_requests_wait_or_are_recomputed,
        a_fault_ends_only_its_own_request, cancelling_or_stopping_a_request_leaves_the_others,
        requests_cross_the_switch_of_long_rope_at_their_own_times};
    for (size_t index = 0; index < GX_COUNT(tests); index++) {
        gx_test_let_run_ahead(state, 0, 0);
        tests[index](state);
    }
}

static void a_step_of_any_requests_compiles_for_cuda_as_one_recording(void **state) {
    gx_test *test = *state;
    const char *const targets[] = {"sm_80", "sm_90"};
    test->options.backends = "cuda";
    for (size_t index = 0; index < GX_COUNT(targets); index++) {
        test->tools.target = targets[index];
        rig *run = open_rig(state, qwen_half, (gx_decoder_options){.batch = 4}, 8);
        gx_decoder *decoder = run->scheduler->decoder;
        gx_loop loop = {decoder, decoder->kv, &decoder->sampler};
        gx_generation *asked = &run->clients->generation;
        const gx_plan *plan = NULL;
        for (size_t row = 0; row < decoder->kv->batch; row++)
            assert_ok(test, gx_decoder_append(decoder, row, run->clients->prompt, 9, &test->error));
        assert_ok(test, gx_decoder_plan_afresh(decoder, asked, false, false, &plan, &test->error));
        assert_int_equal(plan->fallback_count, 0);

        vary_settings(run);
        for (size_t row = 0; row < decoder->kv->batch; row++)
            decoder->kv->sequences[row].task.asked = &run->clients[1 + row].generation;
        assert_ok(test, gx_loop_begin(&loop, &test->error));
        assert_int_equal(decoder->sampler.output, GX_OUTPUT_PENALIZED + GX_CHOICE_MIXED);
        assert_ok(test, gx_sampler_line_up(&decoder->sampler, &test->error));
        assert_ok(test, gx_sampler_want(&decoder->sampler, true, &test->error));
        assert_ok(test, gx_decoder_plan_step(decoder, false, &plan, &test->error));
        size_t count = 0;
        const gx_step *steps = gx_executor_steps(decoder->executor, &count);
        for (size_t step = 0; step < count; step++)
            assert_true(steps[step].is_captured && steps[step].stage == 0);
        close_rig(run);
    }
}

/* Nothing needs what the last layer's attention would make of a prompt, nor its logits. */
static void a_packed_prompt_goes_no_further_than_its_last_keys(void **state) {
    enum {
        LIVE = 3,
        LAYERS = 2
    };
    gx_test *test = *state;
    rig *run = open_rig(state, qwen, (gx_decoder_options){.batch = LIVE + 1}, 8);
    gx_decoder *decoder = run->scheduler->decoder;
    gx_paged_cache *paged = run->scheduler->paged;
    gx_loop loop = {decoder, decoder->kv, &decoder->sampler};
    gx_error *error = &test->error;
    const gx_plan *plan = NULL;
    for (size_t row = 0; row <= LIVE; row++) {
        size_t count = row < LIVE ? 1 : MOST_TOKENS;
        assert_ok(test, gx_decoder_append(decoder, row, run->clients->prompt, count, error));
        assert_true(gx_paged_extend(paged, row, count));
        decoder->kv->sequences[row].task.asked = &run->clients->generation;
    }
    decoder->kv->rows = LIVE;
    gx_pack_add(&paged->pack, LIVE, MOST_TOKENS - 1);
    assert_ok(test, gx_loop_begin(&loop, error));
    assert_ok(test, gx_paged_line_up(paged, error));
    assert_ok(test, gx_loop_take(&loop, (gx_chunk){0, LIVE, 1, true}, error));
    assert_ok(test, gx_bind_matrix(decoder->executor, GX_DECODER_TOKENS, GX_I64, LIVE, 1,
                                   run->clients->prompt, error));
    assert_ok(test, gx_sampler_want(&decoder->sampler, true, error));
    assert_ok(test, gx_decoder_plan_step(decoder, false, &plan, error));
    size_t count = 0;
    size_t attentions = 0;
    const gx_step *steps = gx_executor_steps(decoder->executor, &count);
    for (size_t step = 0; step < count; step++)
        attentions += strcmp(steps[step].kind, "attention") == 0;
    assert_int_equal(attentions, 2 * LAYERS - 1);
    close_rig(run);
}

static void *submit_some(void *context) {
    rig *run = context;
    for (size_t index = run->next++; index < CLIENTS; index = run->next++) {
        client *own = &run->clients[index];
        own->strays += submit(own) != GX_OK;
        for (size_t steps = gx_scheduler_count(run->scheduler).steps;
             own->ends == 0 && gx_scheduler_count(run->scheduler).steps < steps + 2;)
            gx_thread_yield();
        if (index % 3 == 0)
            gx_scheduler_cancel(run->scheduler, own->id);
    }
    return NULL;
}

static void threads_submit_and_cancel_while_it_runs(void **state) {
    gx_decoder_options options = {.batch = 4, .chunk = 8, .kv_page = 4, .kv_pool = 48};
    rig *run = open_rig(state, qwen, options, 16);
    gx_thread threads[THREADS];
    for (size_t index = 0; index < THREADS; index++)
        assert_true(gx_thread_start(&threads[index], submit_some, run));
    assert_ok(run->test, gx_scheduler_run(run->scheduler, NULL, &run->test->error));
    for (size_t index = 0; index < THREADS; index++)
        gx_thread_join(threads[index]);
    for (size_t index = 0; index < CLIENTS; index++) {
        const client *own = &run->clients[index];
        if (index % 3 == 0 && own->outcome.status == GX_CANCELLED)
            assert_got(own, GX_CANCELLED, own->count);
        else
            assert_served(run, index, index + 1);
    }
    close_rig(run);
}

static void when_memory_runs_out_a_request_is_served_or_told(void **state) {
    enum {
        TRIALS = 24,
        SOME = 4
    };
    gx_test *test = *state;
    size_t retried = 0;
    for (size_t trial = 0, span = 0; trial <= TRIALS; trial++) {
        rig *run = open_rig(state, windowed, (gx_decoder_options){.batch = 3, .kv_page = 4}, 8);
        for (size_t index = 0; index < SOME; index++)
            assert_int_equal(submit(&run->clients[index]), GX_OK);
        size_t before = test->allocations;
        test->failing_allocation = trial > 0 ? before + 1 + span * (trial - 1) / TRIALS : 0;
        retried += serve(run).preemptions > 0;
        span = trial > 0 ? span : test->allocations - before;
        test->failing_allocation = 0;
        size_t told = 0;
        for (const client *own = run->clients; own < run->clients + SOME; own++) {
            bool has_failed = own->outcome.status == GX_NO_MEMORY;
            assert_got(own, has_failed ? GX_NO_MEMORY : GX_OK,
                       has_failed ? own->count : own->generation.max_tokens);
            told += has_failed;
        }
        assert_in_range(told, 0, 1);
        close_rig(run);
    }
    assert_true(retried > 0);
}

static void what_cannot_be_scheduled_is_refused_by_name(void **state) {
    gx_test *test = *state;
    const char *const refusals[][3] = {
        {qwen, "tiered-int8", "'tiered-int8'"},
        {GX_SOURCE_DIR "/tests/decoders/t5-tiny-random", NULL, "encoder"},
        {GX_SOURCE_DIR "/tests/decoders/built/lfm2-int4-cpu", NULL, "fixed-size states"}};
    for (size_t index = 0; index < GX_COUNT(refusals); index++) {
        gx_decoder_options options = {sizeof options, .run = &test->options, .batch = 2,
                                      .context = 16, .kv_cache = refusals[index][1]};
        gx_scheduler *scheduler = NULL;
        assert_fails(test,
                     gx_scheduler_open(refusals[index][0], &options, &scheduler, &test->error),
                     GX_UNSUPPORTED, refusals[index][2]);
        assert_null(scheduler);
    }
    rig *run = open_rig(state, windowed, (gx_decoder_options){0}, 8);
    client *own = run->clients;
    own[0].prompt_length = 0;
    own[1].prompt[0] = -1;
    own[2].generation.top_p = 2;
    assert_int_equal(submit(&own[0]), GX_INVALID_INPUT);
    assert_int_equal(submit(&own[1]), GX_INVALID_INPUT);
    assert_int_equal(submit(&own[2]), GX_INVALID_ARGUMENT);
    serve(run);
    assert_int_equal(run->ended, 0);
    close_rig(run);
}

int main(void) {
    const struct CMUnitTest everywhere[] = {
        cmocka_unit_test(a_request_gets_the_same_tokens_whatever_else_is_in_the_batch),
        cmocka_unit_test(in_a_pool_too_small_for_all_requests_wait_or_are_recomputed),
        cmocka_unit_test(a_fault_ends_only_its_own_request),
        cmocka_unit_test(cancelling_or_stopping_a_request_leaves_the_others),
    };
    const struct CMUnitTest on_the_host[] = {
        cmocka_unit_test(a_shared_prefix_is_read_once),
        cmocka_unit_test(requests_cross_the_switch_of_long_rope_at_their_own_times),
        cmocka_unit_test(a_request_that_outgrows_the_context_or_the_pool_keeps_its_tokens),
        cmocka_unit_test(a_dearer_way_of_choosing_is_kept_only_for_a_while),
        cmocka_unit_test(steps_run_ahead_while_the_batch_stays_the_same),
        cmocka_unit_test(a_step_of_any_requests_compiles_for_cuda_as_one_recording),
        cmocka_unit_test(a_packed_prompt_goes_no_further_than_its_last_keys),
        cmocka_unit_test(threads_submit_and_cancel_while_it_runs),
        cmocka_unit_test(when_memory_runs_out_a_request_is_served_or_told),
        cmocka_unit_test(what_cannot_be_scheduled_is_refused_by_name),
    };
    return gx_test_each_backend(everywhere, GX_COUNT(everywhere)) +
           gx_test_on("cpu", on_the_host, GX_COUNT(on_the_host));
}
