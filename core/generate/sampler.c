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
    sampler->draws = GX_NEW_ARRAY(kv->arena, float, draws);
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

static gx_status check_settings(const gx_generation *asked, gx_error *error) {
    if (!(asked->temperature >= 0 && asked->temperature <= FLT_MAX) ||
        !(asked->repetition_penalty >= 0 && asked->repetition_penalty <= FLT_MAX))
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "the temperature and the repetition penalty must be at least 0");
    if (!(asked->top_p >= 0 && asked->top_p <= 1) || !(asked->min_p >= 0 && asked->min_p <= 1))
        return gx_fail(error, GX_INVALID_ARGUMENT, "top-p and min-p must be from 0 to 1");
    GX_TRY(check_tokens(asked->suppressed, error));
    return check_tokens(asked->suppressed_first, error);
}

static gx_choice choose(gx_sampler *sampler, const gx_generation *asked) {
    /* Below this only the likeliest token has any chance. */
    const double coldest = 1e-12;
    bool has_top_p = asked->top_p > 0 && asked->top_p < 1;
    sampler->inverse_temperature = fmaxf((float)(1 / fmax(asked->temperature, coldest)), FLT_MIN);
    sampler->top_k = asked->top_k > 0 ? (int64_t)gx_size_min(asked->top_k, INT32_MAX) : INT32_MAX;
    sampler->top_p = has_top_p ? fmaxf((float)asked->top_p, FLT_MIN) : 2;
    sampler->min_p = fmaxf((float)asked->min_p, FLT_MIN); /* so that a banned token is cut */
    if (asked->temperature < coldest || asked->top_k == 1)
        return GX_CHOICE_GREEDY;
    if (asked->top_k > 0)
        return GX_CHOICE_TOP_K;
    return has_top_p ? GX_CHOICE_TOP_P : GX_CHOICE_ANY;
}

typedef struct banning {
    gx_sampler *sampler;
    const gx_generation *asked;
    gx_token_ids end_tokens;
    size_t filled;
} banning;

static void ban(banning *work, gx_token_ids list, size_t below) {
    for (size_t index = 0; index < list.count; index++) {
        work->sampler->banned[work->filled] = (int32_t)gx_min(list.ids[index], INT32_MAX);
        work->sampler->banned_below[work->filled++] = (int32_t)gx_size_min(below, INT32_MAX);
    }
}

static gx_status list_bans(void *context, gx_error *error) {
    (void)error;
    banning *work = context;
    gx_sampler *sampler = work->sampler;
    const gx_generation *asked = work->asked;
    const gx_kv_cache *kv = sampler->kv;
    if (asked->min_length == 0 && asked->min_tokens == 0)
        work->end_tokens.count = 0;
    size_t count = work->end_tokens.count + asked->suppressed.count + asked->suppressed_first.count;
    sampler->ban_count = count;
    sampler->banned = gx_arena_alloc(&sampler->arena, count, kv->batch * sizeof(int32_t));
    sampler->banned_below = gx_arena_alloc(&sampler->arena, count, kv->batch * sizeof(int32_t));
    for (size_t row = 0; row < kv->batch; row++) {
        size_t prompt = kv->sequences[row].count;
        size_t least = prompt + gx_size_min(asked->min_tokens, INT32_MAX);
        ban(work, work->end_tokens, least > asked->min_length ? least : asked->min_length);
        ban(work, asked->suppressed, SIZE_MAX);
        ban(work, asked->suppressed_first, prompt + 1);
    }
    return GX_OK;
}

static gx_status bind_draws(gx_sampler *sampler, gx_error *error) {
    const int64_t shape[] = {GX_DRAW_ROWS, GX_DRAWS_A_TOKEN, (int64_t)sampler->kv->batch, 1};
    gx_tensor draws = {GX_F32, GX_MEMORY_HOST, GX_COUNT(shape), shape, sampler->draws};
    return gx_executor_set_input(sampler->kv->executor, GX_SAMPLING_DRAWS, &draws, error);
}

static gx_status bind_settings(gx_sampler *sampler, gx_error *error) {
    const gx_kv_cache *kv = sampler->kv;
    const int64_t one = 1;
    const int64_t bans[] = {(int64_t)kv->batch, (int64_t)sampler->ban_count};
    const int64_t empty[] = {(int64_t)kv->batch, 0};
    const struct {
        const char *name;
        gx_tensor tensor;
    } inputs[] = {
        {GX_SAMPLING_INVERSE_TEMPERATURE, {GX_F32, .data = &sampler->inverse_temperature}},
        {GX_SAMPLING_TOP_K, {GX_I64, .rank = 1, &one, &sampler->top_k}},
        {GX_SAMPLING_TOP_P, {GX_F32, .data = &sampler->top_p}},
        {GX_SAMPLING_MIN_P, {GX_F32, .data = &sampler->min_p}},
        {GX_SAMPLING_PENALTY, {GX_F32, .data = &sampler->penalty}},
        {GX_SAMPLING_NGRAM, {GX_I64, .data = &sampler->ngram_size}},
        {GX_SAMPLING_NGRAM_MARK, {GX_I32, .data = &sampler->ngram_mark}},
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

gx_status gx_sampler_begin(gx_sampler *sampler, const gx_generation *asked, gx_token_ids end_tokens,
                           gx_error *error) {
    GX_TRY(check_settings(asked, error));
    gx_arena_reset(&sampler->arena);
    banning work = {sampler, asked, end_tokens};
    GX_TRY(gx_arena_guard(&sampler->arena, list_bans, &work, error));
    size_t ngram = asked->no_repeat_ngram_size;
    bool bans_ngrams = ngram > 0 && ngram <= sampler->kv->context;
    sampler->ngram_size = bans_ngrams ? (int64_t)ngram : 1;
    sampler->ngram_mark = bans_ngrams ? GX_MARK_BANNED : GX_MARK_SEEN;
    sampler->penalty = asked->repetition_penalty > 0 ? (float)asked->repetition_penalty : 1;
    bool penalizes = sampler->penalty != 1 || bans_ngrams || sampler->ban_count > 0;
    size_t unbiased = penalizes ? GX_OUTPUT_PENALIZED : GX_OUTPUT_PLAIN;
    bool is_biased = asked->bias_count > 0 || asked->on_bias;
    sampler->output = (is_biased ? GX_OUTPUT_BIASED : unbiased) + choose(sampler, asked);
    sampler->wants_logits = asked->wants_logits;
    sampler->wants_logprobs = asked->top_logprobs > 0;
    sampler->top_count = (int64_t)gx_size_min(asked->top_logprobs, INT32_MAX);
    bool is_seeded = asked->seed != 0 || (asked->given & GX_SETTING_SEED);
    sampler->seed = is_seeded ? asked->seed : gx_system_entropy();
    return bind_settings(sampler, error);
}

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
    int32_t *history = gx_arena_alloc(&sampler->arena, kv->length, kv->batch * sizeof(int32_t));
    for (size_t row = 0; row < kv->batch; row++) {
        const gx_sequence *sequence = &kv->sequences[row];
        size_t gap = (size_t)kv->gaps[row];
        for (size_t column = 0; column < kv->length; column++) {
            bool is_token = column >= gap && column - gap < sequence->count;
            history[row * kv->length + column] =
                is_token ? (int32_t)sequence->tokens[column - gap] : -1;
        }
    }
    GX_TRY(gx_executor_reserve_state(kv->executor, GX_SAMPLING_HISTORY, (int64_t)kv->room, error));
    return gx_bind_matrix(kv->executor, GX_SAMPLING_HISTORY, GX_I32, kv->batch, kv->length, history,
                          error);
}

gx_status gx_sampler_line_up(gx_sampler *sampler, gx_error *error) {
    sampler->draws_end = 0;
    return is_penalized(sampler) ? gx_arena_guard(&sampler->arena, bind_history, sampler, error)
                                 : GX_OK;
}

/* A draw depends on the seed, the sequence and the place in it, so neither the backend nor
 * rewinding changes it. */
static void make_draws(gx_sampler *sampler, size_t column) {
    const gx_kv_cache *kv = sampler->kv;
    gx_hash seed = gx_hash_integer((gx_hash){0}, sampler->seed);
    float *draws = sampler->draws + column % GX_DRAW_ROWS * GX_DRAWS_A_TOKEN * kv->batch;
    for (size_t row = 0; row < kv->batch; row++) {
        size_t place = column - (size_t)kv->gaps[row];
        gx_hash bits = gx_hash_integer(gx_hash_integer(seed, row), place);
        draws[row] = (float)(bits.low >> 41) * 0x1p-23F;
        draws[kv->batch + row] = (float)(bits.low & 0x7fffff) * 0x1p-23F;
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

gx_token gx_sampled_token(const gx_sampled *sampled, size_t row) {
    gx_token token = {row, ((const int64_t *)sampled->chosen.data)[row]};
    if (sampled->logits.data) {
        token.logit_count = (size_t)sampled->logits.shape[1];
        token.logits = (const float *)sampled->logits.data + row * token.logit_count;
    }
    if (sampled->logprobs.data) {
        token.logprob = ((const float *)sampled->logprobs.data)[row];
        token.top_count = (size_t)sampled->top_ids.shape[1];
        token.top_ids = (const int64_t *)sampled->top_ids.data + row * token.top_count;
        token.top_logprobs = (const float *)sampled->top_logprobs.data + row * token.top_count;
    }
    return token;
}

gx_status gx_sampler_prepare_step(gx_sampler *sampler, size_t column, gx_error *error) {
    if (column < sampler->draws_end)
        return GX_OK;
    bool draws = sampler->output % GX_CHOICES != GX_CHOICE_GREEDY;
    sampler->draws_end = draws ? column + GX_DRAW_ROWS : SIZE_MAX;
    for (size_t next = column; draws && next < sampler->draws_end; next++)
        make_draws(sampler, next);
    GX_TRY(bind_draws(sampler, error));
    return gx_executor_keep_inputs_on_device(sampler->kv->executor, error);
}
