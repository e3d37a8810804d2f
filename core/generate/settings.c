/* The names and their meanings are those of transformers and onnxruntime-genai. */
#include "core/generate/settings.h"

#include <float.h>
#include <math.h>

enum {
    USUAL_TOP_K = 50 /* in both, where a folder samples and names none */
};

typedef struct reader {
    gx_arena *arena;
    const gx_settings_source *sources;
    size_t count;
    gx_settings *out;
    const char *file; /* of the setting last found */
} reader;

static json_object *find(reader *work, const char *name) {
    for (size_t index = 0; index < work->count; index++) {
        json_object *value = gx_json_find(work->sources[index].object, name);
        work->file = work->sources[index].file;
        if (value)
            return value;
    }
    return NULL;
}

static void refuse(reader *work, gx_status status, const char *name, const char *reason) {
    if (work->out->refusal.status == GX_OK)
        gx_fail(&work->out->refusal, status,
                "%s sets '%s', which %s; change it, or ignore the folder's settings", work->file,
                name, reason);
}

static double read_real(reader *work, const char *name, gx_setting setting, double most) {
    json_object *value = find(work, name);
    double number = value ? gx_json_number(value) : 0;
    if (!(number >= 0 && number <= most))
        refuse(work, GX_INVALID_MODEL, name,
               most == 1 ? "must be a number from 0 to 1" : "must be a number of at least 0");
    work->out->generation.given |= value ? setting : 0;
    return number;
}

static size_t read_count(reader *work, const char *name, gx_setting setting) {
    json_object *value = find(work, name);
    int64_t count = value ? gx_json_count(value) : 0;
    if (count < 0)
        refuse(work, GX_INVALID_MODEL, name, "must be a whole number of at least 0");
    work->out->generation.given |= value ? setting : 0;
    return (size_t)count;
}

static gx_token_ids read_tokens(reader *work, const char *name) {
    gx_token_list ids = {0};
    if (!gx_json_tokens(work->arena, find(work, name), &ids))
        refuse(work, GX_INVALID_MODEL, name, "must be a list of token ids");
    return (gx_token_ids){ids.items, ids.count};
}

/* False for a position or a token that is not valid. No token leaves the choice to the model. */
static bool force(gx_arena *arena, gx_token_list *forced, int64_t position, json_object *token) {
    enum {
        FURTHEST = 4096
    };
    int64_t id = gx_json_count(token);
    if (position < 0 || position > FURTHEST || id < 0 || id > INT32_MAX)
        return position >= 0 && !token;
    while (forced->count <= (size_t)position)
        GX_PUSH(arena, *forced, -1);
    forced->items[position] = id;
    return true;
}

static gx_token_ids read_forced(reader *work) {
    gx_token_list forced = {0};
    if (!force(work->arena, &forced, 1, find(work, "forced_bos_token_id")))
        refuse(work, GX_INVALID_MODEL, "forced_bos_token_id", "must be a token id");
    json_object *pairs = find(work, "forced_decoder_ids");
    for (size_t index = 0; index < gx_json_length(pairs); index++) {
        json_object *pair = gx_json_item(pairs, index);
        if (gx_json_length(pair) != 2 ||
            !force(work->arena, &forced, gx_json_count(gx_json_item(pair, 0)),
                   gx_json_item(pair, 1)))
            refuse(work, GX_INVALID_MODEL, "forced_decoder_ids",
                   "must be pairs of a position and a token id");
    }
    return (gx_token_ids){forced.items, forced.count};
}

static bool read_sampling(reader *work) {
    json_object *value = find(work, "do_sample");
    if (value && isnan(gx_json_number(value)))
        refuse(work, GX_INVALID_MODEL, "do_sample", "must be true or false");
    return value && gx_json_number(value) != 0;
}

/* Those that change the tokens, each with the number under which it does not. */
static void refuse_unsupported(reader *work) {
    static const struct {
        const char *name;
        double neutral;
    } unsupported[] = {{"num_beams", 1},
                       {"num_beam_groups", 1},
                       {"num_return_sequences", 1},
                       {"typical_p", 1},
                       {"epsilon_cutoff", 0},
                       {"eta_cutoff", 0},
                       {"top_h", NAN},
                       {"penalty_alpha", 0},
                       {"guidance_scale", 1},
                       {"encoder_repetition_penalty", 1},
                       {"encoder_no_repeat_ngram_size", 0},
                       {"exponential_decay_length_penalty", NAN},
                       {"bad_words_ids", NAN},
                       {"sequence_bias", NAN},
                       {"force_words_ids", NAN},
                       {"constraints", NAN},
                       {"forced_eos_token_id", NAN},
                       {"stop_strings", NAN},
                       {"max_time", NAN},
                       {"token_healing", 0},
                       {"remove_invalid_values", 0},
                       {"dola_layers", NAN},
                       {"watermarking_config", NAN}};
    for (size_t index = 0; index < GX_COUNT(unsupported); index++) {
        json_object *value = find(work, unsupported[index].name);
        if (gx_json_length(value) > 0 && gx_json_number(value) != unsupported[index].neutral)
            refuse(work, GX_UNSUPPORTED, unsupported[index].name, "is not supported");
    }
}

/* Limits on new tokens go before those on the whole length. A `max_length` of 20 is only the
 * default that older releases of transformers wrote out. */
static void read_lengths(reader *work, gx_generation *own) {
    enum {
        WRITTEN_OUT = 20
    };
    own->max_tokens = read_count(work, "max_new_tokens", GX_SETTING_MAX_TOKENS);
    own->min_tokens = read_count(work, "min_new_tokens", GX_SETTING_MIN_LENGTH);
    size_t most = read_count(work, "max_length", GX_SETTING_MAX_TOKENS);
    size_t least = read_count(work, "min_length", GX_SETTING_MIN_LENGTH);
    own->max_length = own->max_tokens > 0 || most == WRITTEN_OUT ? 0 : most;
    own->min_length = own->min_tokens > 0 ? 0 : least;
}

void gx_settings_read(gx_arena *arena, const gx_settings_source *sources, size_t count,
                      gx_settings *out) {
    reader work = {arena, sources, count, out};
    gx_generation *own = &out->generation;
    refuse_unsupported(&work);
    out->samples = read_sampling(&work);
    own->temperature = read_real(&work, "temperature", GX_SETTING_TEMPERATURE, FLT_MAX);
    own->top_k = read_count(&work, "top_k", GX_SETTING_TOP_K);
    own->top_p = read_real(&work, "top_p", GX_SETTING_TOP_P, 1);
    own->min_p = read_real(&work, "min_p", GX_SETTING_MIN_P, 1);
    own->repetition_penalty =
        read_real(&work, "repetition_penalty", GX_SETTING_REPETITION_PENALTY, FLT_MAX);
    own->no_repeat_ngram_size =
        read_count(&work, "no_repeat_ngram_size", GX_SETTING_NO_REPEAT_NGRAM_SIZE);
    own->suppressed = read_tokens(&work, "suppress_tokens");
    own->suppressed_first = read_tokens(&work, "begin_suppress_tokens");
    own->forced = read_forced(&work);
    read_lengths(&work, own);
    if (gx_json_number(find(&work, "random_seed")) != -1)
        own->seed = read_count(&work, "random_seed", GX_SETTING_SEED);
    if (out->samples && !(own->given & GX_SETTING_TOP_K))
        own->top_k = USUAL_TOP_K;
}

static bool is_open(const gx_generation *asked, gx_setting setting, bool has_value) {
    return !has_value && !(asked->given & setting);
}

/* A caller who gives a cut asks for sampling. */
static void fill_sampling(const gx_settings *settings, gx_generation *asked) {
    const gx_generation *own = &settings->generation;
    bool samples = settings->samples || asked->top_k > 0 || asked->top_p > 0 || asked->min_p > 0;
    if (is_open(asked, GX_SETTING_TEMPERATURE, asked->temperature != 0) && samples)
        asked->temperature = own->given & GX_SETTING_TEMPERATURE ? own->temperature : 1;
    if (asked->temperature == 0)
        return;
    if (is_open(asked, GX_SETTING_TOP_K, asked->top_k != 0))
        asked->top_k = own->top_k;
    if (is_open(asked, GX_SETTING_TOP_P, asked->top_p != 0))
        asked->top_p = own->top_p;
    if (is_open(asked, GX_SETTING_MIN_P, asked->min_p != 0))
        asked->min_p = own->min_p;
}

gx_status gx_settings_fill(const gx_settings *settings, gx_generation *asked, gx_error *error) {
    const gx_generation *own = &settings->generation;
    if (settings->refusal.status != GX_OK)
        return gx_fail(error, settings->refusal.status, "%s", settings->refusal.message);
    fill_sampling(settings, asked);
    if (is_open(asked, GX_SETTING_SEED, asked->seed != 0)) {
        asked->seed = own->seed;
        asked->given |= own->given & GX_SETTING_SEED;
    }
    if (is_open(asked, GX_SETTING_REPETITION_PENALTY, asked->repetition_penalty != 0))
        asked->repetition_penalty = own->repetition_penalty;
    if (is_open(asked, GX_SETTING_NO_REPEAT_NGRAM_SIZE, asked->no_repeat_ngram_size != 0))
        asked->no_repeat_ngram_size = own->no_repeat_ngram_size;
    if (is_open(asked, GX_SETTING_MAX_TOKENS, asked->max_tokens != 0 || asked->max_length != 0)) {
        asked->max_tokens = own->max_tokens;
        asked->max_length = own->max_length;
    }
    if (is_open(asked, GX_SETTING_MIN_LENGTH, asked->min_tokens != 0 || asked->min_length != 0)) {
        asked->min_tokens = own->min_tokens;
        asked->min_length = own->min_length;
    }
    if (is_open(asked, GX_SETTING_SUPPRESSED,
                asked->suppressed.count != 0 || asked->suppressed_first.count != 0)) {
        asked->suppressed = own->suppressed;
        asked->suppressed_first = own->suppressed_first;
    }
    if (asked->forced.count == 0)
        asked->forced = own->forced;
    return GX_OK;
}
