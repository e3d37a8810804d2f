#include "core/generate/sampler.h"

#include "base/checked.h"
#include "base/os/entropy.h"
#include "base/table.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

gx_status gx_sampler_open(gx_sampler *sampler, const gx_kv_cache *kv, gx_error *error) {
    sampler->kv = kv;
    gx_arena_init(&sampler->arena, kv->arena->allocator);
    size_t draws = kv->batch * GX_DRAW_ROWS * GX_DRAWS_A_TOKEN;
    sampler->draws = GX_NEW_ARRAY(kv->arena, uint32_t, draws);
    sampler->settings = GX_NEW_ARRAY(kv->arena, float, kv->batch *GX_ROW_SETTINGS);
    const char *next = gx_model_output(kv->model->model, GX_OUTPUT_HISTORY)->name;
    return gx_executor_feed_back(kv->executor, next, GX_SAMPLING_HISTORY, error);
}

void gx_sampler_close(gx_sampler *sampler) {
    gx_arena_free(&sampler->arena);
}

static bool is_penalized(const gx_sampler *sampler) {
    return sampler->output >= GX_OUTPUT_PENALIZED;
}

static gx_status check_tokens(gx_token_ids list, gx_error *error) {
    if (list.count > 0 && !list.ids)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the suppressed tokens cannot be NULL");
    for (size_t index = 0; index < list.count; index++)
        if (list.ids[index] < 0)
            return gx_fail(error, GX_INVALID_ARGUMENT, "%" PRId64 " is no token id to suppress",
                           list.ids[index]);
    return GX_OK;
}

gx_status gx_sampler_check(const gx_generation *asked, gx_error *error) {
    if (!(asked->temperature >= 0 && asked->temperature <= FLT_MAX) ||
        !(asked->repetition_penalty >= 0 && asked->repetition_penalty <= FLT_MAX))
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "the temperature and the repetition penalty must be at least 0");
    if (!(asked->top_p >= 0 && asked->top_p <= 1) || !(asked->min_p >= 0 && asked->min_p <= 1))
        return gx_fail(error, GX_INVALID_ARGUMENT, "top-p and min-p must be from 0 to 1");
    GX_TRY(check_tokens(asked->suppressed, error));
    return check_tokens(asked->suppressed_first, error);
}

uint64_t gx_sampler_seed(const gx_generation *asked) {
    bool is_seeded = asked->seed != 0 || (asked->given & GX_SETTING_SEED);
    return is_seeded ? asked->seed : gx_system_entropy();
}

gx_hash gx_sampler_stream(uint64_t seed, size_t index) {
    return gx_hash_integer(gx_hash_integer((gx_hash){0}, seed), index);
}

/* ---- Settings ---- */

static bool has_top_p(const gx_generation *asked) {
    return asked->top_p > 0 && asked->top_p < 1;
}

static gx_choice choice_for(const gx_generation *asked) {
    if (asked->temperature < GX_COLDEST || asked->top_k == 1)
        return GX_CHOICE_GREEDY;
    if (asked->top_k > 0)
        return GX_CHOICE_TOP_K;
    if (!has_top_p(asked))
        return GX_CHOICE_ANY;
    return (float)asked->top_p >= GX_WIDE_TOP_P ? GX_CHOICE_WIDE_TOP_P : GX_CHOICE_NARROW_TOP_P;
}

/* The cheapest that serves each choice that has a bit in `asked`. */
static gx_choice join_choices(unsigned asked) {
    enum {
        ANY = 1 << GX_CHOICE_ANY,
        WIDE = 1 << GX_CHOICE_WIDE_TOP_P,
        NARROW = 1 << GX_CHOICE_NARROW_TOP_P,
        TOP_K = 1 << GX_CHOICE_TOP_K
    };
    const unsigned served[GX_CHOICES] = {
        0, ANY, ANY | WIDE, ANY | NARROW, TOP_K, ANY | WIDE | TOP_K, ANY | WIDE | NARROW | TOP_K};
    gx_choice choice = GX_CHOICE_GREEDY;
    while (asked & ~(served[choice] | 1U << GX_CHOICE_GREEDY))
        choice++;
    return choice;
}

/* So many that all miss the nucleus with odds of at most 2^-24, which is below a draw's grain. */
static int64_t tries_for(const gx_generation *asked) {
    if (choice_for(asked) != GX_CHOICE_WIDE_TOP_P)
        return GX_FEWEST_TRIES;
    return gx_min(GX_FEWEST_TRIES * (int64_t)ceil(-24 / log2(1 - asked->top_p) / GX_FEWEST_TRIES),
                  GX_MOST_TRIES);
}

static gx_sampling_needs join_needs(gx_sampling_needs one, gx_sampling_needs other) {
    return (gx_sampling_needs){one.choices | other.choices, one.penalizes || other.penalizes,
                               gx_max(one.top_k, other.top_k), gx_max(one.tries, other.tries)};
}

/* As requests come and go, their needs would pass through more plans than an executor keeps. So a
 * scheduler goes on serving recent needs for a while, unless all are greedy. Narrow top-p costs too
 * much for that. */
static gx_sampling_needs hold_needs(gx_sampler *sampler, gx_sampling_needs needs) {
    enum {
        MOST_SPARE_ROUNDS = 64
    };
    gx_sampling_needs *held = &sampler->held;
    if (needs.choices <= 1U << GX_CHOICE_GREEDY && !needs.penalizes)
        return needs;
    bool is_less = (held->choices & ~needs.choices) || (held->penalizes && !needs.penalizes) ||
                   held->top_k > needs.top_k || held->tries > needs.tries;
    sampler->spare_rounds = is_less ? sampler->spare_rounds + 1 : 0;
    if (sampler->spare_rounds <= MOST_SPARE_ROUNDS)
        needs = join_needs(needs, *held);
    *held = needs;
    held->choices &= ~(1U << GX_CHOICE_GREEDY | 1U << GX_CHOICE_NARROW_TOP_P);
    return needs;
}

static gx_sampling_needs set_row(gx_sampler *sampler, size_t row) {
    const gx_kv_cache *kv = sampler->kv;
    const gx_generation *asked = kv->sequences[row].task.asked;
    bool is_greedy = choice_for(asked) == GX_CHOICE_GREEDY;
    size_t top_k = is_greedy ? 1 : gx_size_min(asked->top_k, INT32_MAX);
    size_t ngram = asked->no_repeat_ngram_size <= kv->context ? asked->no_repeat_ngram_size : 0;
    const float settings[GX_ROW_SETTINGS] = {
        [GX_ROW_INVERSE_TEMPERATURE] =
            fmaxf((float)(1 / (is_greedy ? GX_COLDEST : asked->temperature)), FLT_MIN),
        [GX_ROW_TOP_K] = (float)top_k,
        [GX_ROW_TOP_P] = has_top_p(asked) ? fmaxf((float)asked->top_p, FLT_MIN) : 2,
        [GX_ROW_MIN_P] = fmaxf((float)asked->min_p, FLT_MIN), /* so that a banned token is cut */
        [GX_ROW_PENALTY] = asked->repetition_penalty > 0 ? (float)asked->repetition_penalty : 1,
        [GX_ROW_NGRAM] = (float)ngram};
    for (size_t setting = 0; setting < GX_ROW_SETTINGS; setting++)
        sampler->settings[setting * kv->rows + row] = settings[setting];
    sampler->ngram_size = gx_max(sampler->ngram_size, (int64_t)ngram);
    sampler->top_count =
        gx_max(sampler->top_count, (int64_t)gx_size_min(asked->top_logprobs, INT32_MAX));
    sampler->wants_logits |= asked->wants_logits;
    return (gx_sampling_needs){1U << choice_for(asked), settings[GX_ROW_PENALTY] != 1 || ngram > 0,
                               (int64_t)top_k, tries_for(asked)};
}

typedef struct banning {
    gx_sampler *sampler;
    gx_token_ids end_tokens;
    size_t filled;
} banning;

static void ban(banning *work, gx_token_ids list, size_t below) {
    for (size_t index = 0; index < list.count; index++) {
        work->sampler->banned[work->filled] = (int32_t)gx_min(list.ids[index], INT32_MAX);
        work->sampler->banned_below[work->filled++] = (int32_t)gx_size_min(below, INT32_MAX);
    }
}

static gx_token_ids early_ends(const banning *work, const gx_generation *asked) {
    return asked->min_length > 0 || asked->min_tokens > 0 ? work->end_tokens : (gx_token_ids){0};
}

/* A shorter list ends with bans that hold below a length of 0. */
static gx_status list_bans(void *context, gx_error *error) {
    (void)error;
    banning *work = context;
    gx_sampler *sampler = work->sampler;
    const gx_kv_cache *kv = sampler->kv;
    size_t count = 0;
    for (size_t row = 0; row < kv->rows; row++) {
        const gx_generation *asked = kv->sequences[row].task.asked;
        size_t own =
            early_ends(work, asked).count + asked->suppressed.count + asked->suppressed_first.count;
        count = own > count ? own : count;
    }
    sampler->ban_count = count;
    sampler->banned = gx_arena_alloc(&sampler->arena, count, kv->rows * sizeof(int32_t));
    sampler->banned_below = gx_arena_alloc(&sampler->arena, count, kv->rows * sizeof(int32_t));
    for (size_t row = 0; row < kv->rows; row++) {
        const gx_task *task = &kv->sequences[row].task;
        const gx_generation *asked = task->asked;
        size_t least = task->prompt_length + gx_size_min(asked->min_tokens, INT32_MAX);
        work->filled = row * count;
        ban(work, early_ends(work, asked), least > asked->min_length ? least : asked->min_length);
        ban(work, asked->suppressed, SIZE_MAX);
        ban(work, asked->suppressed_first, task->prompt_length + 1);
    }
    return GX_OK;
}

static gx_status bind_draws(gx_sampler *sampler, gx_error *error) {
    const int64_t shape[] = {GX_DRAW_ROWS, GX_DRAWS_A_TOKEN, (int64_t)sampler->kv->rows, 1};
    gx_tensor draws = {GX_U32, GX_MEMORY_HOST, GX_COUNT(shape), shape, sampler->draws};
    return gx_executor_set_input(sampler->kv->executor, GX_SAMPLING_DRAWS, &draws, error);
}

static gx_status bind_settings(gx_sampler *sampler, gx_error *error) {
    const gx_kv_cache *kv = sampler->kv;
    const int64_t one = 1;
    const int64_t settings[] = {GX_ROW_SETTINGS, (int64_t)kv->rows, 1};
    const int64_t bans[] = {(int64_t)kv->rows, (int64_t)sampler->ban_count};
    const int64_t empty[] = {(int64_t)kv->rows, 0};
    const struct {
        const char *name;
        gx_tensor tensor;
    } inputs[] = {{GX_SAMPLING_SETTINGS, {GX_F32, .rank = 3, settings, sampler->settings}},
                  {GX_SAMPLING_TOP_K, {GX_I64, .rank = 1, &one, &sampler->needs.top_k}},
                  {GX_SAMPLING_NGRAM, {GX_I64, .data = &sampler->ngram_size}},
                  {GX_SAMPLING_TRIES, {GX_I64, .data = &sampler->needs.tries}},
                  {GX_SAMPLING_BANNED, {GX_I32, .rank = 2, bans, sampler->banned}},
                  {GX_SAMPLING_BANNED_BELOW, {GX_I32, .rank = 2, bans, sampler->banned_below}},
                  {GX_SAMPLING_HISTORY, {GX_I32, .rank = 2, empty}},
                  {GX_SAMPLING_BIAS, {GX_F32, .data = &sampler->no_bias}},
                  {GX_SAMPLING_TOP_COUNT, {GX_I64, .rank = 1, &one, &sampler->top_count}}};
    for (size_t index = 0; index < GX_COUNT(inputs); index++)
        GX_TRY(
            gx_executor_set_input(kv->executor, inputs[index].name, &inputs[index].tensor, error));
    return bind_draws(sampler, error);
}

/* Requests ask for all sorts of counts, and each count of the likeliest tokens takes a plan. */
static int64_t shared_count(const gx_kv_cache *kv, int64_t count, int64_t least) {
    while (least < count)
        least *= 2;
    return kv->model->is_scheduled ? least : count;
}

gx_status gx_sampler_begin(gx_sampler *sampler, gx_token_ids end_tokens, gx_error *error) {
    enum {
        USUAL_TOP_K = 64,
        USUAL_TOP_COUNT = 8
    };
    const gx_kv_cache *kv = sampler->kv;
    gx_arena_reset(&sampler->arena);
    GX_TRY(gx_arena_guard(&sampler->arena, list_bans, &(banning){sampler, end_tokens}, error));
    sampler->ngram_size = 1;
    sampler->top_count = 0;
    sampler->wants_logits = false;
    gx_sampling_needs needs = {.penalizes = sampler->ban_count > 0, .top_k = 1, .tries = 1};
    bool is_biased = false;
    for (size_t row = 0; row < kv->rows; row++) {
        const gx_generation *asked = kv->sequences[row].task.asked;
        needs = join_needs(needs, set_row(sampler, row));
        is_biased |= asked->bias_count > 0 || asked->on_bias;
    }
    needs.top_k = shared_count(kv, needs.top_k, USUAL_TOP_K);
    sampler->needs = kv->model->is_scheduled ? hold_needs(sampler, needs) : needs;
    size_t unbiased = sampler->needs.penalizes ? GX_OUTPUT_PENALIZED : GX_OUTPUT_PLAIN;
    sampler->output =
        (is_biased ? GX_OUTPUT_BIASED : unbiased) + join_choices(sampler->needs.choices);
    sampler->wants_logprobs = sampler->top_count > 0;
    sampler->top_count = shared_count(kv, sampler->top_count, USUAL_TOP_COUNT);
    return bind_settings(sampler, error);
}

/* ---- Steps ---- */

gx_status gx_sampler_want(const gx_sampler *sampler, bool is_step, gx_error *error) {
    for (size_t output = 0; output < GX_SAMPLING_OUTPUTS; output++) {
        bool is_logprob = output == GX_OUTPUT_TOP_IDS || output == GX_OUTPUT_TOP_LOGPROBS ||
                          output == GX_OUTPUT_LOGPROB + sampler->output;
        bool is_wanted = output == sampler->output ||
                         (output == GX_OUTPUT_LOGITS && sampler->wants_logits) ||
                         (is_logprob && sampler->wants_logprobs) ||
                         (output == GX_OUTPUT_HISTORY && is_penalized(sampler));
        GX_TRY(gx_executor_want_output(sampler->kv->executor, output, is_step && is_wanted, error));
    }
    return GX_OK;
}

/* The sequences end in the same column, so the gaps come first. */
static gx_status bind_history(void *context, gx_error *error) {
    gx_sampler *sampler = context;
    const gx_kv_cache *kv = sampler->kv;
    int32_t *history = gx_arena_alloc(&sampler->arena, kv->length, kv->rows * sizeof(int32_t));
    for (size_t row = 0; row < kv->rows; row++) {
        const gx_sequence *sequence = &kv->sequences[row];
        size_t gap = (size_t)kv->gaps[row];
        for (size_t column = 0; column < kv->length; column++) {
            bool is_token = column >= gap && column - gap < sequence->count;
            history[row * kv->length + column] =
                is_token ? (int32_t)sequence->tokens[column - gap] : -1;
        }
    }
    GX_TRY(gx_executor_reserve_state(kv->executor, GX_SAMPLING_HISTORY, (int64_t)kv->room, error));
    return gx_bind_matrix(kv->executor, GX_SAMPLING_HISTORY, GX_I32, kv->rows, kv->length, history,
                          error);
}

gx_status gx_sampler_line_up(gx_sampler *sampler, gx_error *error) {
    sampler->draws_end = 0;
    return is_penalized(sampler) ? gx_arena_guard(&sampler->arena, bind_history, sampler, error)
                                 : GX_OK;
}

/* A draw depends on the stream and the place in the sequence, so neither the backend, the batch nor
 * rewinding changes it. With a draw of 0 a greedy sequence takes the first of equals. */
static void make_draws(gx_sampler *sampler, size_t column) {
    const gx_kv_cache *kv = sampler->kv;
    uint32_t *draws = sampler->draws + column % GX_DRAW_ROWS * GX_DRAWS_A_TOKEN * kv->rows;
    for (size_t row = 0; row < kv->rows; row++) {
        const gx_task *task = &kv->sequences[row].task;
        uint64_t bits = gx_hash_integer(task->stream, column - (size_t)kv->gaps[row]).low;
        bits = choice_for(task->asked) == GX_CHOICE_GREEDY ? 0 : bits;
        draws[row] = (uint32_t)(bits >> 32);
        draws[kv->rows + row] = (uint32_t)bits;
    }
}

gx_status gx_sampler_read(const gx_sampler *sampler, gx_sampled *out, gx_error *error) {
    const struct {
        bool is_wanted;
        size_t output;
        gx_tensor *tensor;
    } results[] = {{true, sampler->output, &out->chosen},
                   {sampler->wants_logits, GX_OUTPUT_LOGITS, &out->logits},
                   {sampler->wants_logprobs, GX_OUTPUT_LOGPROB + sampler->output, &out->logprobs},
                   {sampler->wants_logprobs, GX_OUTPUT_TOP_IDS, &out->top_ids},
                   {sampler->wants_logprobs, GX_OUTPUT_TOP_LOGPROBS, &out->top_logprobs}};
    *out = (gx_sampled){0};
    for (size_t index = 0; index < GX_COUNT(results); index++)
        if (results[index].is_wanted)
            GX_TRY(gx_executor_output(sampler->kv->executor, results[index].output, GX_MEMORY_HOST,
                                      results[index].tensor, error));
    return GX_OK;
}

gx_token gx_sampled_token(const gx_sampled *sampled, size_t row, const gx_task *task) {
    gx_token token = {task->number, ((const int64_t *)sampled->chosen.data)[row]};
    if (sampled->logits.data && task->asked->wants_logits) {
        token.logit_count = (size_t)sampled->logits.shape[1];
        token.logits = (const float *)sampled->logits.data + row * token.logit_count;
    }
    if (sampled->logprobs.data && task->asked->top_logprobs > 0) {
        size_t width = (size_t)sampled->top_ids.shape[1];
        token.logprob = ((const float *)sampled->logprobs.data)[row];
        token.top_count = gx_size_min(task->asked->top_logprobs, width);
        token.top_ids = (const int64_t *)sampled->top_ids.data + row * width;
        token.top_logprobs = (const float *)sampled->top_logprobs.data + row * width;
    }
    return token;
}

gx_status gx_sampler_prepare_step(gx_sampler *sampler, size_t column, gx_error *error) {
    enum {
        SCHEDULED_DRAWS = 32 /* since the batch soon changes */
    };
    if (column < sampler->draws_end)
        return GX_OK;
    bool draws = sampler->output % GX_CHOICES != GX_CHOICE_GREEDY;
    size_t ahead = sampler->kv->model->is_scheduled ? SCHEDULED_DRAWS : GX_DRAW_ROWS;
    sampler->draws_end = draws ? column + ahead : SIZE_MAX;
    for (size_t next = column; draws && next < sampler->draws_end; next++)
        make_draws(sampler, next);
    GX_TRY(bind_draws(sampler, error));
    return gx_executor_keep_inputs_on_device(sampler->kv->executor, error);
}
