#include "backends/cpu/routines/dictionary.h"

#include "backends/cpu/sort.h"
#include "base/checked.h"
#include "base/table.h"

#include <string.h>

/* A string's key has its hash as the number. */
struct gx_cpu_entry {
    gx_cpu_key key;
    int64_t after; /* the position plus 1, so that a zeroed entry is free */
};

gx_cpu_dictionary gx_cpu_dictionary_new(gx_arena *arena, gx_dtype type, int64_t most_keys) {
    uint64_t size = 4;
    while (size < 2 * (uint64_t)most_keys)
        size *= 2;
    return (gx_cpu_dictionary){type, GX_NEW_ARRAY(arena, struct gx_cpu_entry, size), size - 1};
}

static void list_if_close(gx_arena *arena, gx_cpu_dictionary *dictionary, const int64_t *keys,
                          int64_t count) {
    int64_t least = INT64_MAX;
    int64_t greatest = INT64_MIN;
    for (int64_t i = 0; i < count; i++) {
        least = gx_min(least, keys[i]);
        greatest = gx_max(greatest, keys[i]);
    }
    uint64_t distance = (uint64_t)greatest - (uint64_t)least;
    if (count == 0 || distance > 4 * (uint64_t)count + 256)
        return;
    int64_t *listed = GX_NEW_ARRAY(arena, int64_t, distance + 2);
    memset(listed, -1, (distance + 2) * sizeof *listed);
    for (int64_t i = 0; i < count; i++)
        listed[keys[i] - least] = i;
    dictionary->listed = listed;
    dictionary->least = (uint64_t)least;
    dictionary->span = distance + 1;
}

gx_cpu_dictionary gx_cpu_dictionary_of(gx_arena *arena, gx_list keys) {
    gx_cpu_dictionary made = gx_cpu_dictionary_new(arena, keys.type, keys.count);
    for (int64_t i = 0; i < keys.count; i++)
        gx_cpu_dictionary_put(&made, gx_cpu_key_at(&made, keys.type, keys.data, i), i);
    if (keys.type == GX_I64)
        list_if_close(arena, &made, keys.data, keys.count);
    return made;
}

gx_cpu_key gx_cpu_key_at(const gx_cpu_dictionary *dictionary, gx_dtype type, const void *data,
                         int64_t index) {
    if (type == GX_STRING) {
        const gx_string *text = (const gx_string *)data + index;
        return (gx_cpu_key){
            text, text->size > 0 ? gx_hash_bytes((gx_hash){0}, text->bytes, text->size).low : 0};
    }
    if (type == GX_I64 && dictionary->type == GX_I64)
        return (gx_cpu_key){NULL, ((const uint64_t *)data)[index]};
    if (gx_dtype_is_float(dictionary->type))
        return (gx_cpu_key){NULL, gx_cpu_key_of_real(gx_element_real(type, data, index))};
    return (gx_cpu_key){NULL, (uint64_t)gx_element_integer(type, data, index)};
}

static bool are_same(const gx_string *left, const gx_string *right) {
    return left->size == right->size &&
           (left->size == 0 || memcmp(left->bytes, right->bytes, left->size) == 0);
}

/* The entry that has the key, or the free one where it belongs. */
static struct gx_cpu_entry *entry_for(const gx_cpu_dictionary *dictionary, gx_cpu_key key) {
    uint64_t mixed = (key.number ^ key.number >> 32) * UINT64_C(0x9e3779b97f4a7c15);
    for (uint64_t place = mixed >> 32 ^ mixed << 32;; place++) {
        struct gx_cpu_entry *entry = &dictionary->entries[place & dictionary->mask];
        if (entry->after == 0 ||
            (entry->key.number == key.number && (!key.text || are_same(entry->key.text, key.text))))
            return entry;
    }
}

void gx_cpu_dictionary_put(const gx_cpu_dictionary *dictionary, gx_cpu_key key, int64_t position) {
    *entry_for(dictionary, key) = (struct gx_cpu_entry){key, position + 1};
}

int64_t gx_cpu_dictionary_find(const gx_cpu_dictionary *dictionary, gx_cpu_key key) {
    return entry_for(dictionary, key)->after - 1;
}

void gx_cpu_dictionary_find_all(const gx_cpu_dictionary *dictionary, const gx_tensor *tensor,
                                int64_t first, int64_t count, int64_t *positions) {
    const gx_cpu_dictionary own = *dictionary;
    for (int64_t i = 0; i < count && !own.listed; i++)
        positions[i] = gx_cpu_dictionary_find(
            &own, gx_cpu_key_at(&own, tensor->type, tensor->data, first + i));
    for (int64_t i = 0; i < count && own.listed; i++) {
        int64_t key = tensor->type == GX_I64
                          ? ((const int64_t *)tensor->data)[first + i]
                          : gx_element_integer(tensor->type, tensor->data, first + i);
        uint64_t place = (uint64_t)key - own.least;
        positions[i] = own.listed[place < own.span ? place : own.span];
    }
}
