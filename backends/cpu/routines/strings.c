/* Operators that make new strings: StringNormalizer and StringConcat. */
#include "backends/cpu/routines/dictionary.h"
#include "backends/cpu/routines/routines.h"
#include "base/utf8.h"

#include <string.h>

/* ---- StringNormalizer ---- */

typedef struct recasing {
    gx_cpu_device *device; /* which keeps Unicode's mappings, once a letter has needed them */
    bool is_ascii;         /* letters outside ASCII stay as they are */
    gx_error *error;
} recasing;

static recasing recasing_for(gx_device *device, const gx_node *node, gx_error *error) {
    return (recasing){(gx_cpu_device *)device,
                      gx_node_string_is(node, "locale", "", "C") ||
                          gx_node_string_is(node, "locale", "", "POSIX"),
                      error};
}

/* Returns whether the text is all ASCII. Other bytes are copied. */
static bool recase_ascii(gx_string text, bool to_upper, char *to) {
    uint8_t first = to_upper ? 'a' : 'A';
    uint8_t all = 0;
    for (size_t i = 0; i < text.size; i++) {
        uint8_t byte = (uint8_t)text.bytes[i];
        to[i] = (char)(byte ^ ((uint8_t)(byte - first) < 26) << 5);
        all |= byte;
    }
    return all < 0x80;
}

static gx_status recase(const recasing *how, gx_string text, bool to_upper, gx_arena *arena,
                        gx_string *out) {
    char *bytes = gx_arena_alloc(arena, text.size, 1);
    *out = (gx_string){bytes, text.size};
    if (recase_ascii(text, to_upper, bytes) || how->is_ascii)
        return GX_OK;
    if (!how->device->cases && !(how->device->cases = gx_case_map_open()))
        return gx_fail(how->error, GX_UNAVAILABLE, "changing case needs the locale C.UTF-8");
    bytes = gx_arena_alloc(arena, text.size, 2); /* no character grows by more */
    *out = (gx_string){bytes, 0};
    while (text.size > 0) {
        uint32_t code = (uint32_t)gx_utf8_take(&text);
        if (code < GX_STRAY_BYTE)
            code = gx_case_map_apply(how->device->cases, code, to_upper);
        out->size += gx_utf8_put(bytes + out->size, code);
    }
    return GX_OK;
}

typedef struct normalizer {
    gx_cpu_dictionary stop_words; /* in lower case if `folds` */
    bool has_stop_words;
    bool folds;
    bool changes_case;
    bool to_upper;
} normalizer;

static gx_status prepare_normalizer(const gx_routine_setup *setup, const void **tables) {
    const gx_node *node = setup->node;
    gx_list stops = gx_node_list_of(node, "stopwords", GX_STRING);
    bool folds = stops.count > 0 && !gx_node_int(node, "is_case_sensitive", 0);
    gx_string *words = gx_arena_copy(setup->arena, stops.data, (size_t)stops.count, sizeof *words);
    recasing how = recasing_for(setup->device, node, setup->error);
    for (int64_t i = 0; i < stops.count && folds; i++)
        GX_TRY(recase(&how, words[i], false, setup->arena, &words[i]));
    normalizer made = {gx_cpu_dictionary_of(setup->arena, (gx_list){GX_STRING, stops.count, words}),
                       stops.count > 0, folds,
                       !gx_node_string_is(node, "case_change_action", "NONE", "NONE"),
                       gx_node_string_is(node, "case_change_action", "NONE", "UPPER")};
    *tables = gx_arena_copy(setup->arena, &made, 1, sizeof made);
    return GX_OK;
}

static gx_status run_normalizer(const gx_routine_call *call) {
    const normalizer *rules = call->tables;
    const gx_tensor *text = call->inputs[0];
    recasing how = recasing_for(call->device, call->node, call->error);
    int64_t count = text->shape[text->rank - 1];
    gx_string *kept = gx_cpu_scratch(call, count + 1, sizeof *kept);
    int64_t kept_count = 0;
    kept[0] = (gx_string){"", 0}; /* stays if all are dropped */
    for (int64_t i = 0; i < count; i++) {
        gx_string word = ((const gx_string *)text->data)[i];
        gx_string key = word;
        if (rules->folds)
            GX_TRY(recase(&how, word, false, call->scratch, &key));
        if (rules->has_stop_words &&
            gx_cpu_dictionary_find(&rules->stop_words,
                                   gx_cpu_key_at(&rules->stop_words, GX_STRING, &key, 0)) >= 0)
            continue;
        if (rules->changes_case)
            GX_TRY(recase(&how, word, rules->to_upper, call->home, &word));
        kept[kept_count++] = word;
    }
    const int64_t shape[] = {1, gx_max(kept_count, 1)};
    GX_TRY(gx_cpu_make_output(call, 0, GX_STRING, text->rank, shape + 2 - text->rank));
    memcpy(call->outputs->data, kept, (size_t)shape[1] * sizeof *kept);
    if (!rules->changes_case)
        gx_cpu_own_strings(call);
    return GX_OK;
}

/* ---- StringConcat ---- */

/* The string of an input that is broadcast to a position in the output. */
static gx_string broadcast_string(const gx_tensor *input, const gx_tensor *output,
                                  int64_t position) {
    int64_t own = 0;
    int64_t stride = 1;
    for (size_t back = 1; back <= input->rank; back++) {
        int64_t size = output->shape[output->rank - back];
        if (input->shape[input->rank - back] > 1) {
            own += position % size * stride;
            stride *= size;
        }
        position /= size;
    }
    return ((const gx_string *)input->data)[own];
}

static gx_status run_joining(const gx_routine_call *call) {
    int64_t count = gx_tensor_count(call->outputs);
    for (int64_t i = 0; i < count; i++) {
        gx_string left = broadcast_string(call->inputs[0], call->outputs, i);
        gx_string right = broadcast_string(call->inputs[1], call->outputs, i);
        char *bytes = gx_arena_alloc(call->home, left.size + right.size, 1);
        if (left.size > 0)
            memcpy(bytes, left.bytes, left.size);
        if (right.size > 0)
            memcpy(bytes + left.size, right.bytes, right.size);
        ((gx_string *)call->outputs->data)[i] = (gx_string){bytes, left.size + right.size};
        if (i % GX_CPU_TASK_COST == GX_CPU_TASK_COST - 1)
            GX_TRY(gx_cpu_check_watch(call));
    }
    return GX_OK;
}

static const gx_cpu_routine routines[] = {
    {"StringNormalizer", {prepare_normalizer, run_normalizer}},
    {"StringConcat", {NULL, run_joining}},
};

const gx_cpu_routine_family gx_cpu_strings = {"", routines, GX_COUNT(routines)};
