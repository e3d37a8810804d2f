/* The operators of ai.onnx.ml on categories and maps. */
#include "backends/cpu/routines/dictionary.h"
#include "backends/cpu/routines/routines.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum {
    LOOKUP_COST = 16,
    FOUND_AT_ONCE = 256
};

/* ---- LabelEncoder and CategoryMapper ---- */

typedef struct translation {
    gx_cpu_dictionary keys;
    size_t size;        /* of a value */
    const char *values; /* the default, and then one for each key */
} translation;

static void put_default(const gx_node *node, gx_dtype type, void *to) {
    gx_list given = gx_node_list_of(node, "default", type);
    if (given.count > 0)
        gx_element_copy(type, to, 0, given.data, 0);
    else if (type == GX_STRING)
        *(gx_string *)to = (gx_string){"_Unused", strlen("_Unused")};
    else
        gx_element_set_real(type, to, 0, gx_dtype_is_float(type) ? -0.0 : -1);
}

static const translation *translation_of(const gx_routine_setup *setup, gx_list keys,
                                         gx_list values) {
    size_t size = gx_dtype_bits(values.type) / 8;
    char *table = gx_arena_alloc(setup->arena, (size_t)values.count + 1, size);
    put_default(setup->node, values.type, table);
    if (values.count > 0)
        memcpy(table + size, values.data, (size_t)values.count * size);
    translation made = {gx_cpu_dictionary_of(setup->arena, keys), size, table};
    return gx_arena_copy(setup->arena, &made, 1, sizeof made);
}

/* From strings to integers or back, as the input's type says. */
static const translation *either_way(const gx_routine_setup *setup, gx_list strings,
                                     gx_list integers) {
    strings.type = GX_STRING;
    integers.type = GX_I64;
    return setup->inputs[0]->type == GX_STRING ? translation_of(setup, strings, integers)
                                               : translation_of(setup, integers, strings);
}

static gx_status prepare_label_encoder(const gx_routine_setup *setup, const void **tables) {
    const gx_node *node = setup->node;
    if (node->opset >= 2) {
        *tables = translation_of(setup, gx_node_list(node, "keys"), gx_node_list(node, "values"));
        return GX_OK;
    }
    gx_list classes = gx_node_list_of(node, "classes", GX_STRING);
    int64_t *numbers = GX_NEW_ARRAY(setup->scratch, int64_t, (size_t)classes.count);
    for (int64_t i = 0; i < classes.count; i++)
        numbers[i] = i;
    *tables = either_way(setup, classes, (gx_list){GX_I64, classes.count, numbers});
    return GX_OK;
}

static gx_status prepare_category_mapper(const gx_routine_setup *setup, const void **tables) {
    *tables = either_way(setup, gx_node_list_of(setup->node, "cats", GX_STRING),
                         gx_node_list_of(setup->node, "cats", GX_I64));
    return GX_OK;
}

static void translate(void *context, gx_cpu_range items, void *room) {
    const gx_routine_call *call = context;
    const translation *table = call->tables;
    int64_t *found = room;
    for (int64_t first = items.first; first < items.end; first += FOUND_AT_ONCE) {
        int64_t count = gx_min(FOUND_AT_ONCE, items.end - first);
        gx_cpu_dictionary_find_all(&table->keys, call->inputs[0], first, count, found);
        for (int64_t i = 0; i < count; i++)
            found[i]++;
        char *to = (char *)call->outputs->data + (size_t)first * table->size;
        gx_cpu_pick(&(gx_cpu_picking){to, table->values, table->size, 0, found, count},
                    (gx_cpu_range){0, 1});
    }
}

static gx_status run_translation(const gx_routine_call *call) {
    return gx_cpu_share(
        call, (gx_cpu_items){gx_tensor_count(call->outputs), gx_cpu_items_per_task(LOOKUP_COST),
                             FOUND_AT_ONCE * sizeof(int64_t), translate, (void *)call});
}

static bool gives_whole_bytes(const gx_inference *node, uint64_t *variant) {
    *variant = 0;
    return gx_dtype_bits(node->outputs[0].type) >= 8;
}

/* ---- OneHotEncoder ---- */

static gx_status prepare_one_hot(const gx_routine_setup *setup, const void **tables) {
    gx_dtype type = setup->inputs[0]->type == GX_STRING ? GX_STRING : GX_I64;
    gx_cpu_dictionary made =
        gx_cpu_dictionary_of(setup->arena, gx_node_list_of(setup->node, "cats", type));
    *tables = gx_arena_copy(setup->arena, &made, 1, sizeof made);
    return GX_OK;
}

typedef struct encoding {
    const gx_routine_call *call;
    int64_t width;
    _Atomic int64_t first_unknown;
} encoding;

static void note_unknown(encoding *work, int64_t index) {
    int64_t first = work->first_unknown;
    while (index < first && !atomic_compare_exchange_weak(&work->first_unknown, &first, index))
        continue;
}

static void encode(void *context, gx_cpu_range items, void *room) {
    encoding *work = context;
    const gx_tensor *data = work->call->inputs[0];
    bool is_float = gx_dtype_is_float(data->type);
    int64_t count = items.end - items.first;
    int64_t width = work->width;
    int64_t *found = room;
    float *out = (float *)work->call->outputs->data + items.first * width;
    gx_cpu_dictionary_find_all(work->call->tables, data, items.first, count, found);
    memset(out, 0, (size_t)(count * width) * sizeof *out);
    for (int64_t i = 0; i < count; i++) {
        if (found[i] < 0 ||
            (is_float && isnan(gx_element_real(data->type, data->data, items.first + i))))
            note_unknown(work, items.first + i);
        else
            out[i * width + found[i]] = 1;
    }
}

static gx_status run_one_hot(const gx_routine_call *call) {
    int64_t count = gx_tensor_count(call->inputs[0]);
    encoding work = {call, call->outputs->shape[call->outputs->rank - 1], count};
    int64_t per_task = gx_min(gx_cpu_items_per_task(LOOKUP_COST + work.width / 4), count);
    GX_TRY(gx_cpu_share(
        call, (gx_cpu_items){count, per_task, (size_t)per_task * sizeof(int64_t), encode, &work}));
    if (work.first_unknown < count && gx_node_int(call->node, "zeros", 1) == 0)
        return gx_fail(call->error, GX_FAULT, "element %" PRId64 " is of no known category",
                       (int64_t)work.first_unknown);
    return GX_OK;
}

/* ---- DictVectorizer ---- */

static int64_t look_up(const gx_cpu_dictionary *keys, const gx_tensor *data, int64_t index) {
    return gx_cpu_dictionary_find(keys, gx_cpu_key_at(keys, data->type, data->data, index));
}

typedef struct vocabulary {
    gx_list words;
    gx_cpu_dictionary columns;
    bool has_repeats;
} vocabulary;

/* A map's type does not tell that of its keys, so there is one for integers and one for strings. */
static gx_status prepare_vocabularies(const gx_routine_setup *setup, const void **tables) {
    vocabulary *both = GX_NEW_ARRAY(setup->arena, vocabulary, 2);
    both[0].words = gx_node_list_of(setup->node, "int64_vocabulary", GX_I64);
    both[1].words = gx_node_list_of(setup->node, "string_vocabulary", GX_STRING);
    for (vocabulary *own = both; own < both + 2; own++) {
        own->columns = gx_cpu_dictionary_of(setup->arena, own->words);
        gx_tensor words = {.type = own->words.type, .data = (void *)own->words.data};
        for (int64_t i = 0; i < own->words.count; i++)
            own->has_repeats |= look_up(&own->columns, &words, i) != i;
    }
    *tables = both;
    return GX_OK;
}

static gx_status run_dict_vectorizer(const gx_routine_call *call) {
    const gx_tensor *keys = call->inputs[0]->data;
    const gx_tensor *values = keys + 1;
    int64_t count = gx_tensor_count(keys);
    if ((keys->type != GX_STRING && !gx_dtype_is_integer(keys->type)) ||
        (values->type != GX_STRING && !gx_dtype_is_numeric(values->type)) ||
        count != gx_tensor_count(values))
        return gx_fail(call->error, GX_INVALID_INPUT,
                       "the map needs one number or string for each key");
    const vocabulary *known = (const vocabulary *)call->tables + (keys->type == GX_STRING);
    if (known->words.count == 0)
        return gx_fail(call->error, GX_INVALID_MODEL, "it has no vocabulary of the keys' type");
    GX_TRY(gx_cpu_make_output(call, 0, values->type, 2, (int64_t[]){1, known->words.count}));
    void *out = call->outputs->data;
    memset(out, 0, gx_tensor_bytes(call->outputs));
    for (int64_t i = 0; i < count; i++) {
        int64_t column = look_up(&known->columns, keys, i);
        if (column >= 0)
            gx_element_copy(values->type, out, column, values->data, i);
    }
    gx_tensor words = {.type = known->words.type, .data = (void *)known->words.data};
    for (int64_t i = 0; i < known->words.count && known->has_repeats; i++)
        gx_element_copy(values->type, out, i, out, look_up(&known->columns, &words, i));
    gx_cpu_own_strings(call);
    return GX_OK;
}

/* ---- ZipMap ---- */

static gx_status prepare_labels(const gx_routine_setup *setup, const void **tables) {
    gx_list labels = gx_node_list(setup->node, "classlabels");
    gx_tensor keys = {.type = labels.type,
                      .rank = 1,
                      .shape = gx_arena_copy(setup->arena, &labels.count, 1, sizeof labels.count),
                      .data = (void *)labels.data};
    *tables = gx_arena_copy(setup->arena, &keys, 1, sizeof keys);
    return GX_OK;
}

/* All the maps share their keys. */
static gx_status run_zip_map(const gx_routine_call *call) {
    static const int64_t two = 2;
    const gx_tensor *scores = call->inputs[0];
    const gx_tensor *keys = call->tables;
    int64_t rows = scores->rank == 2 ? scores->shape[0] : 1;
    GX_TRY(gx_cpu_make_output(call, 0, GX_SEQUENCE, 1, &rows));
    gx_tensor *maps = call->outputs->data;
    gx_tensor *halves = gx_arena_alloc_bulk(call->home, 2 * (size_t)rows * sizeof *halves);
    float *values = gx_arena_copy(call->home, scores->data, gx_tensor_bytes(scores), 1);
    for (int64_t row = 0; row < rows; row++, halves += 2, values += keys->shape[0]) {
        maps[row] = (gx_tensor){.type = GX_MAP, .rank = 1, .shape = &two, .data = halves};
        halves[0] = *keys;
        halves[1] = (gx_tensor){.type = GX_F32, .rank = 1, .shape = keys->shape, .data = values};
    }
    return GX_OK;
}

static const gx_cpu_routine routines[] = {
    {"LabelEncoder", {prepare_label_encoder, run_translation}, gives_whole_bytes},
    {"CategoryMapper", {prepare_category_mapper, run_translation}},
    {"OneHotEncoder", {prepare_one_hot, run_one_hot}},
    {"DictVectorizer", {prepare_vocabularies, run_dict_vectorizer}},
    {"ZipMap", {prepare_labels, run_zip_map}},
};

const gx_cpu_routine_family gx_cpu_encoders = {"ai.onnx.ml", routines, GX_COUNT(routines)};
