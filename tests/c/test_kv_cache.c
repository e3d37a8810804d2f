/* Sequences that join, leave, fork and rewind in a pool of pages. */
#include "core/generate/decoder.h"
#include "core/generate/kv/paged.h"
#include "tests/c/support/test.h"

#include <string.h>

static const char qwen[] = GX_SOURCE_DIR "/tests/decoders/qwen3-int4-cpu";
static const char windowed[] = GX_SOURCE_DIR "/tests/decoders/windowed";

enum {
    BATCH = 3,
    MOST_LOGITS = 700,
    TOKEN_IDS = 40
};

typedef struct rig {
    gx_test *test;
    gx_decoder *decoder;
    uint64_t draws;
    size_t logit_count;
    float logits[BATCH][MOST_LOGITS]; /* the latest of the first sequences */
} rig;

static const gx_paged_cache *pages_of(const rig *run) {
    assert_true(gx_decoder_is_paged(run->decoder));
    return (const gx_paged_cache *)run->decoder->kv;
}

static size_t draw(rig *run, size_t end) {
    return gx_hash_integer((gx_hash){0}, ++run->draws).low % end;
}

static void open_rig(rig *run, void **state, const char *folder, gx_decoder_options options) {
    gx_test *test = *state;
    *run = (rig){test};
    gx_load_options load = {.size = sizeof load, .allocator = &test->allocator};
    test->options.threads = 1;
    options.size = sizeof options;
    options.load = &load;
    options.run = options.run ? options.run : &test->options;
    gx_status status = gx_decoder_open(folder, &options, &run->decoder, &test->error);
    if (status == GX_UNAVAILABLE)
        gx_test_lacks(test->options.backends, test->error.message);
    assert_ok(test, status);
}

static size_t length_of(const rig *run, size_t sequence) {
    size_t count = 0;
    gx_decoder_tokens(run->decoder, sequence, &count);
    return count;
}

static void append_some(rig *run, size_t sequence, size_t count) {
    for (size_t index = 0; index < count; index++) {
        int64_t token = (int64_t)draw(run, TOKEN_IDS);
        assert_ok(run->test, gx_decoder_append(run->decoder, sequence, &token, 1, NULL));
    }
}

static bool keep_logits(void *context, const gx_token *token) {
    rig *run = context;
    run->logit_count = token->logit_count;
    if (token->sequence < BATCH)
        memcpy(run->logits[token->sequence], token->logits, token->logit_count * sizeof(float));
    return true;
}

static gx_status generate(rig *run, size_t count) {
    gx_generation generation = {sizeof generation,       count,
                                .ignores_end = true,     .wants_logits = true,
                                .on_token = keep_logits, .context = run};
    return gx_decoder_generate(run->decoder, &generation, &run->test->error);
}

/* The oracle reads the sequence afresh, in one chunk and, should it page, one page. */
static void expect_fresh_logits(rig *run, const char *folder, size_t sequence) {
    gx_options oracle = {.size = sizeof oracle, .backends = "cpu_ref", .threads = 1};
    rig fresh;
    open_rig(&fresh, (void **)&run->test, folder,
             (gx_decoder_options){.run = &oracle, .kv_page = SIZE_MAX});
    size_t count = 0;
    const int64_t *tokens = gx_decoder_tokens(run->decoder, sequence, &count);
    assert_ok(run->test, gx_decoder_append(fresh.decoder, 0, tokens, count - 1, NULL));
    assert_ok(run->test, generate(&fresh, 1));
    int64_t shape = (int64_t)run->logit_count;
    gx_tensor actual = {GX_F32, .rank = 1, .shape = &shape, .data = run->logits[sequence]};
    gx_tensor expected = {GX_F32, .rank = 1, .shape = &shape, .data = fresh.logits[0]};
    gx_test_assert_near(&actual, &expected, 1e-3);
    gx_decoder_close(fresh.decoder);
}

static size_t pages_in_use(const rig *run) {
    size_t count = 0;
    for (size_t index = 0; index < pages_of(run)->tiers.count; index++) {
        const gx_tier *tier = pages_of(run)->tiers.items[index];
        count += tier->capacity - 1 - tier->free_count;
    }
    return count;
}

static void change_a_sequence(rig *run) {
    size_t sequence = draw(run, BATCH);
    size_t choice = draw(run, 6);
    if (choice <= 1)
        assert_ok(run->test, gx_decoder_fork(run->decoder, draw(run, BATCH), sequence, NULL));
    size_t length = length_of(run, sequence);
    if (choice == 1 || choice == 2)
        length -= draw(run, length + 1);
    if (choice == 3 && length > 0)
        length--;
    if (choice == 4 || length > 60)
        length = 0;
    assert_ok(run->test, gx_decoder_rewind(run->decoder, sequence, length, NULL));
    append_some(run, sequence, draw(run, 2) * draw(run, 24));
}

static void wander(void **state, const char *folder, const char *layout, size_t rounds) {
    rig run;
    bool is_tiered = strcmp(layout, "tiered") == 0;
    open_rig(&run, state, folder,
             (gx_decoder_options){.batch = BATCH,
                                  .chunk = 6,
                                  .kv_cache = layout,
                                  .kv_page = 4,
                                  .kv_hot = is_tiered ? 5 : 0});
    append_some(&run, 0, 28);
    for (size_t round = 0; round < rounds; round++) {
        assert_ok(run.test, generate(&run, 1 + draw(&run, 3)));
        for (size_t sequence = 0; sequence < BATCH; sequence++)
            if (length_of(&run, sequence) > 0)
                expect_fresh_logits(&run, folder, sequence);
        change_a_sequence(&run);
        change_a_sequence(&run);
    }
    for (size_t sequence = 0; sequence < BATCH; sequence++)
        assert_ok(run.test, gx_decoder_rewind(run.decoder, sequence, 0, NULL));
    assert_int_equal(pages_in_use(&run), 0);
    gx_decoder_close(run.decoder);
}

static void pages_give_the_contiguous_logits_after_forks_and_rewinds(void **state) {
    wander(state, qwen, "paged", 8);
}

static void rings_and_tiers_survive_forks_and_rewinds(void **state) {
    wander(state, windowed, "tiered", gx_test_is_on(*state, "cpu_ref") ? 150 : 16);
}

static void forks_hold_their_prompt_once(void **state) {
    enum {
        FORKS = 32,
        PROMPT = 2048,
        PAGE = 64,
        TOKEN_BYTES = 2 * 2 * 2 * 16 * sizeof(float) /* layers, keys and values, heads, channels */
    };
    rig run;
    open_rig(&run, state, windowed, (gx_decoder_options){.batch = FORKS, .kv_cache = "paged"});
    append_some(&run, 0, PROMPT);
    for (size_t sequence = 1; sequence < FORKS; sequence++)
        assert_ok(run.test, gx_decoder_fork(run.decoder, 0, sequence, NULL));
    assert_ok(run.test, generate(&run, 1));
    assert_in_range(gx_decoder_cache_bytes(run.decoder), PROMPT * TOKEN_BYTES / 2,
                    PROMPT * TOKEN_BYTES);
    size_t shared = pages_in_use(&run);
    assert_ok(run.test, generate(&run, 2));
    assert_in_range(pages_in_use(&run), PROMPT / PAGE + FORKS, shared + (size_t)2 * FORKS);
    assert_memory_equal(run.logits[0], run.logits[2], sizeof run.logits[0]);
    gx_decoder_close(run.decoder);
}

static void an_empty_pool_stops_one_sequence_and_the_others_go_on(void **state) {
    rig run;
    open_rig(
        &run, state, qwen,
        (gx_decoder_options){.batch = BATCH, .kv_cache = "paged", .kv_page = 4, .kv_pool = 16});
    append_some(&run, 0, 17);
    append_some(&run, 1, 1);
    append_some(&run, 2, 11);
    assert_fails(run.test, generate(&run, 4), GX_POOL_EMPTY, "sequence 0");
    assert_int_equal(length_of(&run, 0), 17);
    assert_int_equal(length_of(&run, 1), 5);
    assert_int_equal(length_of(&run, 2), 13);
    expect_fresh_logits(&run, qwen, 1);
    assert_ok(run.test, gx_decoder_rewind(run.decoder, 0, 0, NULL));
    assert_ok(run.test, gx_decoder_rewind(run.decoder, 1, 0, NULL));
    assert_ok(run.test, generate(&run, 3));
    expect_fresh_logits(&run, qwen, 2);
    gx_decoder_close(run.decoder);
}

static void a_long_sequence_that_has_stopped_leaves_the_others_their_context(void **state) {
    rig run;
    open_rig(&run, state, qwen,
             (gx_decoder_options){
                 .batch = 2, .context = 18, .kv_cache = "paged", .kv_page = 4, .kv_pool = 20});
    append_some(&run, 0, 16);
    append_some(&run, 1, 1);
    assert_fails(run.test, generate(&run, 4), GX_POOL_EMPTY, "sequence 0");
    assert_int_equal(length_of(&run, 1), 5);
    expect_fresh_logits(&run, qwen, 1);
    gx_decoder_close(run.decoder);
}

static void a_page_outside_the_pool_is_a_fault(void **state) {
    rig run;
    open_rig(&run, state, qwen,
             (gx_decoder_options){.batch = BATCH, .kv_cache = "paged", .kv_page = 4});
    append_some(&run, 0, 6);
    assert_ok(run.test, generate(&run, 1));
    gx_tier *tier = pages_of(&run)->tiers.items[0];
    int32_t *entry = &gx_tier_table(tier, 0)[1];
    int32_t page = *entry;
    *entry = (int32_t)tier->capacity;
    assert_fails(run.test, generate(&run, 1), GX_FAULT, "outside a pool");
    *entry = page;
    assert_ok(run.test, generate(&run, 2));
    expect_fresh_logits(&run, qwen, 0);
    gx_decoder_close(run.decoder);
}

static void a_failure_to_allocate_loses_no_token(void **state) {
    rig run;
    open_rig(&run, state, windowed, (gx_decoder_options){.kv_cache = "paged", .kv_page = 4});
    append_some(&run, 0, 9);
    assert_ok(run.test, generate(&run, 2));
    gx_status status = GX_NO_MEMORY;
    for (size_t failing = 1; status == GX_NO_MEMORY; failing += 1 + failing / 4) {
        append_some(&run, 0, 3);
        run.test->failing_allocation = run.test->allocations + failing;
        status = generate(&run, 2);
    }
    run.test->failing_allocation = 0;
    assert_ok(run.test, status);
    expect_fresh_logits(&run, windowed, 0);
    gx_decoder_close(run.decoder);
}

/* Without logits to read, a device starts each step before the tokens of the last are back. */
static void steps_that_run_ahead_cross_pages_and_rings(void **state) {
    rig runs[2];
    for (size_t index = 0; index < GX_COUNT(runs); index++) {
        open_rig(&runs[index], state, windowed,
                 (gx_decoder_options){
                     .batch = BATCH, .chunk = 6, .kv_cache = "tiered", .kv_page = 8, .kv_hot = 5});
        append_some(&runs[index], 0, 16);
        append_some(&runs[index], 2, 5);
    }
    gx_generation unread = {sizeof unread, 40};
    assert_ok(runs[0].test, gx_decoder_generate(runs[0].decoder, &unread, &runs[0].test->error));
    assert_ok(runs[0].test, generate(&runs[0], 1));
    assert_ok(runs[1].test, generate(&runs[1], 41));
    for (size_t sequence = 0; sequence < BATCH; sequence += 2) {
        assert_memory_equal(gx_decoder_tokens(runs[0].decoder, sequence, NULL),
                            gx_decoder_tokens(runs[1].decoder, sequence, NULL),
                            length_of(&runs[1], sequence) * sizeof(int64_t));
        expect_fresh_logits(&runs[0], windowed, sequence);
    }
    gx_decoder_close(runs[0].decoder);
    gx_decoder_close(runs[1].decoder);
}

static void steps_stay_recorded_from_page_to_page(void **state) {
    enum {
        STEPS = 24
    };
    rig run;
    open_rig(&run, state, qwen,
             (gx_decoder_options){.batch = BATCH, .kv_cache = "paged", .kv_page = 4});
    append_some(&run, 0, 9);
    assert_ok(run.test, generate(&run, STEPS));
    gx_statistics statistics = gx_executor_statistics(gx_decoder_executor(run.decoder));
    assert_in_range(statistics.recordings_made, 1, 2);
    assert_in_range(statistics.replays, STEPS - 3, STEPS);
    gx_decoder_close(run.decoder);
}

int main(void) {
    const struct CMUnitTest everywhere[] = {
        cmocka_unit_test(pages_give_the_contiguous_logits_after_forks_and_rewinds),
        cmocka_unit_test(rings_and_tiers_survive_forks_and_rewinds),
        cmocka_unit_test(a_page_outside_the_pool_is_a_fault),
    };
    const struct CMUnitTest on_devices[] = {
        cmocka_unit_test(steps_that_run_ahead_cross_pages_and_rings),
        cmocka_unit_test(steps_stay_recorded_from_page_to_page),
    };
    const struct CMUnitTest on_the_host[] = {
        cmocka_unit_test(a_long_sequence_that_has_stopped_leaves_the_others_their_context),
        cmocka_unit_test(a_failure_to_allocate_loses_no_token),
        cmocka_unit_test(forks_hold_their_prompt_once),
        cmocka_unit_test(an_empty_pool_stops_one_sequence_and_the_others_go_on),
    };
    return gx_test_each_backend(everywhere, GX_COUNT(everywhere)) +
           gx_test_each_device(on_devices, GX_COUNT(on_devices)) +
           gx_test_on("cpu", on_the_host, GX_COUNT(on_the_host));
}
