/* A hash table from strings or numbers to positions. Its size is fixed when it is made. */
#ifndef GX_BACKENDS_CPU_ROUTINES_DICTIONARY_H
#define GX_BACKENDS_CPU_ROUTINES_DICTIONARY_H

#include "ir/list.h"

typedef struct gx_cpu_dictionary {
    gx_dtype type; /* of its keys */
    struct gx_cpu_entry *entries;
    uint64_t mask;

    /* Integer keys that lie close together also have their positions listed, from the least on. */
    const int64_t *listed; /* and then -1; or NULL */
    uint64_t least;
    uint64_t span;
} gx_cpu_dictionary;

/* A string, which is borrowed, or else a number. */
typedef struct gx_cpu_key {
    const gx_string *text;
    uint64_t number;
} gx_cpu_key;

gx_cpu_dictionary gx_cpu_dictionary_new(gx_arena *arena, gx_dtype type, int64_t most_keys);

/* Finds each key's position in the list; the last, if it is repeated. No more can be put. */
gx_cpu_dictionary gx_cpu_dictionary_of(gx_arena *arena, gx_list keys);

/* An element, as a key of the dictionary's type. For integer keys, a float is cut toward zero. */
gx_cpu_key gx_cpu_key_at(const gx_cpu_dictionary *dictionary, gx_dtype type, const void *data,
                         int64_t index);

void gx_cpu_dictionary_put(const gx_cpu_dictionary *dictionary, gx_cpu_key key, int64_t position);

/* -1 if it is absent. */
int64_t gx_cpu_dictionary_find(const gx_cpu_dictionary *dictionary, gx_cpu_key key);

/* The same for `count` elements of a tensor, from `first` on. */
void gx_cpu_dictionary_find_all(const gx_cpu_dictionary *dictionary, const gx_tensor *tensor,
                                int64_t first, int64_t count, int64_t *positions);

#endif
