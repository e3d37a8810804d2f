/* Hashing, and a hash table in an arena. */
#ifndef GX_BASE_TABLE_H
#define GX_BASE_TABLE_H

#include "base/memory.h"

/* Wide enough to stand for its content. Start from zero, then add to it. */
typedef struct gx_hash {
    uint64_t low;
    uint64_t high;
} gx_hash;

gx_hash gx_hash_bytes(gx_hash hash, const void *bytes, size_t size);

/* Seeded random numbers come from this, so its results never change. */
gx_hash gx_hash_integer(gx_hash hash, uint64_t value);

bool gx_hash_equal(gx_hash left, gx_hash right);

/* Maps byte strings, which it copies, to pointers. Zeroed, it is empty. */
typedef struct gx_table {
    struct gx_table_entry *entries;
    size_t count;
    size_t capacity;
} gx_table;

/* NULL where the key is absent. */
void *gx_table_get(const gx_table *table, const void *key, size_t size);
void gx_table_put(gx_table *table, gx_arena *arena, const void *key, size_t size, void *value);

/* The same, keyed by an address itself. */
void *gx_table_get_by_address(const gx_table *table, const void *key);
void gx_table_put_by_address(gx_table *table, gx_arena *arena, const void *key, void *value);

#endif
