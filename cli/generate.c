/* gx generate */
#include "base/os/clock.h"
#include "cli/commands.h"
#include "cli/npy.h"
#include "cli/progress.h"
#include "cli/prompts.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

typedef struct sequence {
    cli_tokens chosen;
    GX_ARRAY(gx_token) ranked; /* the same with their log-probabilities, if those are wanted */
} sequence;

/* A step is warm if nothing was planned, compiled or recorded in it. */
typedef struct stopwatch {
    double started_ms;
    double last_ms;
    gx_statistics last;
    bool is_warm;
    double prefill_ms;
    size_t steps;
    size_t warm_tokens;
    size_t warm_steps;
    double warm_ms;
    gx_statistics warm; /* only its launches and allocations are counted */
} stopwatch;

typedef struct decoding {
    cli_context *context;
    gx_decoder *decoder;
    gx_generation generation; /* with what the folder says */
    cli_prompts prompts;
    sequence *sequences;
    gx_tensor logits; /* [tokens, batch, vocabulary], made at the first token */
    gx_token token;   /* the one being delivered */
    gx_error failure; /* in delivering it */
    bool is_streaming;
    stopwatch watch;
    cli_samples prefill_times; /* of each run */
    cli_samples rates;
} decoding;

static void note_step(stopwatch *watch, gx_statistics now) {
    double now_ms = gx_now_ms();
    watch->is_warm = watch->steps > 0 && now.plans_made == watch->last.plans_made &&
                     now.kernels_loaded == watch->last.kernels_loaded &&
                     now.recordings_made == watch->last.recordings_made;
    if (watch->steps++ == 0)
        watch->prefill_ms = now_ms - watch->started_ms;
    if (watch->is_warm) {
        watch->warm_steps++;
        watch->warm_ms += now_ms - watch->last_ms;
        watch->warm.replays += now.replays - watch->last.replays;
        watch->warm.eager_launches += now.eager_launches - watch->last.eager_launches;
        watch->warm.device_allocations += now.device_allocations - watch->last.device_allocations;
    }
    watch->last = now;
    watch->last_ms = now_ms;
}

/* A step's tokens arrive in the order of their sequences. */
static void note_time(decoding *work, bool starts_step) {
    stopwatch *watch = &work->watch;
    if (starts_step)
        note_step(watch, gx_executor_statistics(gx_decoder_executor(work->decoder)));
    watch->warm_tokens += watch->is_warm;
}

static gx_status keep_token(void *argument, gx_error *error) {
    decoding *work = argument;
    gx_arena *arena = work->context->arena;
    const gx_token *token = &work->token;
    cli_tokens *chosen = &work->sequences[token->sequence].chosen;
    int64_t shape[] = {(int64_t)work->generation.max_tokens, (int64_t)work->prompts.batch,
                       (int64_t)token->logit_count};
    if (token->logits && !work->logits.data)
        GX_TRY(gx_tensor_make(arena, GX_F32, 3, shape, &work->logits, error));
    if (token->logits)
        memcpy((float *)work->logits.data +
                   (chosen->count * work->prompts.batch + token->sequence) * token->logit_count,
               token->logits, token->logit_count * sizeof(float));
    if (work->is_streaming) {
        printf("%s%" PRId64, chosen->count > 0 ? "," : "", token->id);
        (void)fflush(stdout);
    }
    GX_PUSH(arena, *chosen, token->id);
    if (token->top_count > 0) {
        gx_token kept = *token;
        kept.top_ids = gx_arena_copy(arena, kept.top_ids, kept.top_count, sizeof(int64_t));
        kept.top_logprobs = gx_arena_copy(arena, kept.top_logprobs, kept.top_count, sizeof(float));
        GX_PUSH(arena, work->sequences[token->sequence].ranked, kept);
    }
    return GX_OK;
}

static bool take_token(void *argument, const gx_token *token) {
    decoding *work = argument;
    note_time(work, work->watch.steps == 0 || token->sequence <= work->token.sequence);
    cli_progress_end();
    work->token = *token;
    return gx_arena_guard(work->context->arena, keep_token, work, &work->failure) == GX_OK;
}

static gx_status generate(decoding *work, size_t count, gx_error *error) {
    gx_generation generation = work->generation;
    generation.max_tokens = count;
    generation.on_token = take_token;
    generation.context = work;
    GX_TRY(gx_decoder_generate(work->decoder, &generation, error));
    if (work->failure.status != GX_OK)
        *error = work->failure;
    return work->failure.status;
}

static gx_status replace_last_tokens(decoding *work, int64_t id, gx_error *error) {
    for (size_t row = 0; row < work->prompts.batch; row++) {
        size_t count = 0;
        gx_decoder_tokens(work->decoder, row, &count);
        GX_TRY(gx_decoder_rewind(work->decoder, row, count - 1, error));
        GX_TRY(gx_decoder_append(work->decoder, row, &id, 1, error));
    }
    return GX_OK;
}

static gx_status set_prompts(decoding *work, gx_error *error) {
    for (size_t row = 0; row < work->prompts.batch; row++)
        work->sequences[row].chosen.count = work->sequences[row].ranked.count = 0;
    return cli_prompts_set(&work->prompts, work->decoder, error);
}

static gx_status run_once(decoding *work, gx_error *error) {
    GX_TRY(set_prompts(work, error));
    work->watch = (stopwatch){.started_ms = gx_now_ms()};
    size_t left = work->generation.max_tokens;
    for (size_t index = 0; index < work->prompts.forced.count && left > 1; index++, left--) {
        GX_TRY(generate(work, 1, error));
        GX_TRY(replace_last_tokens(work, work->prompts.forced.items[index], error));
    }
    return generate(work, left, error);
}

static void add_tokens(gx_text *json, const char *key, const cli_tokens *tokens) {
    cli_json_open(json, key, '[');
    for (size_t index = 0; index < tokens->count; index++)
        cli_json_count(json, NULL, (uint64_t)tokens->items[index]);
    cli_json_close(json, ']');
}

static void report_tokens(const decoding *work) {
    cli_context *context = work->context;
    add_tokens(&context->json, "tokens", &work->sequences[0].chosen);
    cli_json_open(&context->json, "sequences", '[');
    for (size_t row = 0; row < work->prompts.batch; row++) {
        const cli_tokens *chosen = &work->sequences[row].chosen;
        add_tokens(&context->json, NULL, chosen);
        if (context->options.is_json || work->is_streaming)
            continue;
        for (size_t index = 0; index < chosen->count; index++)
            printf("%s%" PRId64, index > 0 ? "," : "", chosen->items[index]);
        putchar('\n');
    }
    cli_json_close(&context->json, ']');
}

static void report_ranked(cli_context *context, const gx_token *token) {
    gx_text *json = &context->json;
    cli_json_open(json, NULL, '{');
    cli_json_count(json, "id", (uint64_t)token->id);
    cli_json_real(json, "logprob", token->logprob);
    cli_json_open(json, "top", '[');
    for (size_t rank = 0; rank < token->top_count; rank++) {
        cli_json_open(json, NULL, '{');
        cli_json_count(json, "id", (uint64_t)token->top_ids[rank]);
        cli_json_real(json, "logprob", token->top_logprobs[rank]);
        cli_json_close(json, '}');
    }
    cli_json_close(json, ']');
    cli_json_close(json, '}');
    if (context->options.is_json)
        return;
    printf("sequence %zu chose %" PRId64 " (%.3f) of", token->sequence, token->id,
           (double)token->logprob);
    for (size_t rank = 0; rank < token->top_count; rank++)
        printf(" %" PRId64 " (%.3f)", token->top_ids[rank], (double)token->top_logprobs[rank]);
    putchar('\n');
}

static void report_logprobs(const decoding *work) {
    gx_text *json = &work->context->json;
    if (work->generation.top_logprobs == 0)
        return;
    cli_json_open(json, "logprobs", '[');
    for (size_t row = 0; row < work->prompts.batch; row++) {
        cli_json_open(json, NULL, '[');
        for (size_t index = 0; index < work->sequences[row].ranked.count; index++)
            report_ranked(work->context, &work->sequences[row].ranked.items[index]);
        cli_json_close(json, ']');
    }
    cli_json_close(json, ']');
}

static void report_speed(const decoding *work, const gx_plan *plan, double load_ms) {
    const stopwatch *watch = &work->watch;
    gx_text *json = &work->context->json;
    double rate = cli_quantile(&work->rates, 0.5);
    double prefill_ms = cli_quantile(&work->prefill_times, 0.5);
    cli_json_real(json, "load_ms", load_ms);
    cli_json_real(json, "prefill_ms", prefill_ms);
    cli_json_real(json, "tokens_per_s", rate);
    cli_json_open(json, "warm", '{');
    cli_json_count(json, "tokens", watch->warm_tokens);
    cli_json_count(json, "steps", watch->warm_steps);
    cli_json_count(json, "replays", watch->warm.replays);
    cli_json_count(json, "eager_launches", watch->warm.eager_launches);
    cli_json_count(json, "device_allocations", watch->warm.device_allocations);
    cli_json_close(json, '}');
    cli_json_count(json, "launches", plan->launches);
    cli_json_count(json, "stages", plan->stages);
    cli_json_count(json, "weight_bytes", plan->weight_bytes);
    cli_json_count(json, "working_bytes", plan->working_bytes);
    cli_json_count(json, "most_device_bytes", watch->last.most_device_bytes);
    cli_json_count(json, "kernels_compiled", watch->last.kernels_compiled);
    if (!work->context->options.is_json)
        printf("time: %.2f ms to load, %.2f ms to the first token, %.1f tokens/s over %s\n",
               load_ms, prefill_ms, rate,
               cli_counted(work->context->arena, watch->warm_tokens, "warm token", "warm tokens"));
}

/* Rows of a sequence that ended early stay zero. */
static gx_status write_logits(const decoding *work, gx_error *error) {
    cli_context *context = work->context;
    const char *folder = context->options.output_folder;
    if (!folder || !work->logits.data)
        return GX_OK;
    const char *path = gx_arena_printf(context->arena, "%s/logits.npy", folder);
    cli_session_note_model(&context->session, context->options.paths.items[0],
                           gx_executor_model(gx_decoder_executor(work->decoder)));
    GX_TRY(cli_sources_protect(&context->session.sources, path, error));
    GX_TRY(gx_folder_make(folder, error));
    return cli_npy_write(context->arena, path, &work->logits, error);
}

static gx_status plan_phase(decoding *work, bool is_prefill, gx_error *error) {
    cli_context *context = work->context;
    const char *name = is_prefill ? "prefill" : "step";
    const gx_plan *plan = NULL;
    GX_TRY(gx_decoder_plan_afresh(work->decoder, &work->generation, is_prefill,
                                  context->options.has_profile && !context->options.tools.target,
                                  &plan, error));
    if (!context->options.is_json)
        printf("%s: %s\n", name, cli_counted(context->arena, plan->launches, "launch", "launches"));
    cli_json_open(&context->json, name, '{');
    cli_json_count(&context->json, "launches", plan->launches);
    cli_json_count(&context->json, "weight_bytes", plan->weight_bytes);
    cli_json_count(&context->json, "working_bytes", plan->working_bytes);
    cli_report_steps(context, plan);
    cli_report_placement(context, plan);
    cli_json_close(&context->json, '}');
    return GX_OK;
}

static gx_status run_and_report(decoding *work, double load_ms, gx_error *error) {
    cli_context *context = work->context;
    const cli_options *options = &context->options;
    gx_status status = GX_OK;
    work->is_streaming = !options->is_json && work->prompts.batch == 1 && options->runs <= 1;
    cli_progress_begin("compiling and reading the prompt");
    for (size_t run = 0; run == 0 || (run < options->runs && status == GX_OK); run++) {
        status = run_once(work, error);
        const stopwatch *watch = &work->watch;
        double rate = watch->warm_ms > 0 ? 1e3 * (double)watch->warm_tokens / watch->warm_ms : 0;
        GX_PUSH(context->arena, work->rates, rate);
        GX_PUSH(context->arena, work->prefill_times, watch->prefill_ms);
    }
    cli_progress_end();
    if (work->is_streaming && work->sequences[0].chosen.count > 0)
        putchar('\n');
    bool is_full = status == GX_CONTEXT_FULL || status == GX_POOL_EMPTY;
    if (status != GX_OK && (!is_full || work->watch.steps == 0))
        return status;
    if (is_full) {
        (void)fprintf(stderr, "gx: %s\n", error->message);
        context->has_failed = true;
    }
    cli_json_bool(&context->json, "context_full", status == GX_CONTEXT_FULL);
    cli_json_bool(&context->json, "pool_empty", status == GX_POOL_EMPTY);
    cli_json_count(&context->json, "cache_bytes", gx_decoder_cache_bytes(work->decoder));
    cli_json_count(&context->json, "pinned_cache_bytes",
                   gx_executor_pinned_bytes(gx_decoder_executor(work->decoder)));
    GX_TRY(write_logits(work, error));
    const gx_plan *plan = NULL;
    GX_TRY(gx_decoder_plan_step(work->decoder, options->has_profile, &plan, error));
    report_tokens(work);
    report_logprobs(work);
    cli_report_placement(context, plan);
    if (options->has_profile)
        cli_report_steps(context, plan);
    report_speed(work, plan, load_ms);
    if (!options->has_profile || gx_decoder_is_paged(work->decoder))
        return GX_OK;
    GX_TRY(set_prompts(work, error));
    return plan_phase(work, true, error);
}

static gx_status plan_for_target(decoding *work, gx_error *error) {
    GX_TRY(set_prompts(work, error));
    GX_TRY(plan_phase(work, true, error));
    return plan_phase(work, false, error);
}

static gx_status open_and_run(void *argument, gx_error *error) {
    decoding *work = argument;
    const cli_options *options = &work->context->options;
    GX_TRY(cli_prompts_read(work->context, &work->prompts, error));
    work->sequences = GX_NEW_ARRAY(work->context->arena, sequence, work->prompts.batch);
    gx_load_options load = cli_load_options(options);
    gx_decoder_options wanted = options->decoding.decoder;
    wanted.size = sizeof wanted;
    wanted.load = &load;
    wanted.run = &options->run;
    wanted.batch = work->prompts.batch;
    double started = gx_now_ms();
    cli_progress_begin("loading");
    gx_status status = gx_decoder_open_for_tools(options->paths.items[0], &wanted, &options->tools,
                                                 &work->decoder, error);
    cli_progress_end();
    if (status != GX_OK)
        return status == GX_IO_ERROR ? GX_INVALID_MODEL : status;
    work->context->session.executor = gx_decoder_executor(work->decoder);
    GX_TRY(cli_generation_read(work->context, &work->generation, error));
    GX_TRY(cli_generation_fill(work->decoder, &work->generation, error));
    if (options->tools.target)
        return plan_for_target(work, error);
    return run_and_report(work, gx_now_ms() - started, error);
}

gx_status cli_generate(cli_context *context, gx_error *error) {
    decoding work = {.context = context};
    gx_status status = gx_arena_guard(context->arena, open_and_run, &work, error);
    context->session.executor = NULL; /* it was the decoder's */
    gx_decoder_close(work.decoder);
    return status;
}
