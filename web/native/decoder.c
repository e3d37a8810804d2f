/* The calls of a decoder that take or give structs. */
#include "core/tools.h"
#include "web/native/exchange.h"

/* Waits until the page wants another token, and gives 0 if it wants none. */
GX_FROM_PAGE(calls, deliver)
int32_t page_deliver(void *lane, size_t sequence, double id, bool is_end, const float *logits,
                     size_t count);

GX_FOR_PAGE(openDecoder)
gx_status web_open_decoder(const char *path, gx_decoder **out, gx_error *error) {
    gx_options run = web_run_options();
    gx_decoder_options options = {.size = sizeof options,
                                  .run = &run,
                                  .batch = (size_t)web_integer("batch"),
                                  .context = (size_t)web_integer("context"),
                                  .chunk = (size_t)web_integer("chunk"),
                                  .kv_cache = web_address("kvCache"),
                                  .ignores_settings = web_integer("ignoreSettings")};
    return gx_decoder_open(path, &options, out, error);
}

GX_FOR_PAGE(describeDecoder) void web_describe_decoder(const gx_decoder *decoder) {
    web_describe_backends(gx_decoder_executor(decoder));
}

static bool deliver(void *lane, const gx_token *token) {
    return gx_page_await(page_deliver(lane, token->sequence, (double)token->id, token->is_end,
                                      token->logits, token->logit_count));
}

/* A zero that the page gave is meant, and the model's folder does not replace it. */
static unsigned given_settings(void) {
    static const struct {
        const char *name;
        gx_setting bit;
    } settings[] = {{"maxTokens", GX_SETTING_MAX_TOKENS},
                    {"temperature", GX_SETTING_TEMPERATURE},
                    {"topK", GX_SETTING_TOP_K},
                    {"topP", GX_SETTING_TOP_P},
                    {"minP", GX_SETTING_MIN_P},
                    {"seed", GX_SETTING_SEED},
                    {"repetitionPenalty", GX_SETTING_REPETITION_PENALTY},
                    {"noRepeatNgramSize", GX_SETTING_NO_REPEAT_NGRAM_SIZE},
                    {"minLength", GX_SETTING_MIN_LENGTH},
                    {"suppressTokens", GX_SETTING_SUPPRESSED}};
    unsigned given = 0;
    for (size_t index = 0; index < GX_COUNT(settings); index++)
        if (web_has(settings[index].name))
            given |= settings[index].bit;
    return given;
}

GX_FOR_PAGE(generate) gx_status web_generate(gx_decoder *decoder, gx_error *error) {
    gx_generation generation = {
        .size = sizeof generation,
        .max_tokens = (size_t)web_integer("maxTokens"),
        .temperature = web_real("temperature"),
        .top_k = (size_t)web_integer("topK"),
        .top_p = web_real("topP"),
        .min_p = web_real("minP"),
        .seed = web_integer("seed"),
        .repetition_penalty = web_real("repetitionPenalty"),
        .no_repeat_ngram_size = (size_t)web_integer("noRepeatNgramSize"),
        .min_length = (size_t)web_integer("minLength"),
        .suppressed = {web_address("suppressTokens"), (size_t)web_integer("suppressedCount")},
        .ignores_end = web_integer("ignoreEnd"),
        .wants_logits = web_integer("logits"),
        .on_token = deliver,
        .context = web_address("lane"),
        .given = given_settings()};
    GX_TRY(gx_decoder_fill_generation(decoder, &generation, error));
    return gx_decoder_generate(decoder, &generation, error);
}
