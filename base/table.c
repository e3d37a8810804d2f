#include "base/table.h"

#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

typedef struct record {
    void *value;
    size_t size;
    unsigned char key[];
} record;

/* Small, since most entries are free, or in an outgrown array that stays in the arena. */
struct gx_table_entry {
    uint64_t hash;
    record *record; /* NULL in a free entry */
};

typedef struct gx_table_entry table_entry;

/* A bijection in which each bit of `word` reaches each bit of the result. */
static uint64_t scramble(uint64_t word) {
    word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9U;
    word = (word ^ (word >> 27)) * 0x94d049bb133111ebU;
    return word ^ (word >> 31);
}

gx_hash gx_hash_integer(gx_hash hash, uint64_t value) {
    uint64_t low = scramble((hash.low ^ value) + 0x9e3779b97f4a7c15U);
    uint64_t high = scramble(hash.high + (value << 32 | value >> 32) + 0xd1b54a32d192ed03U);
    return (gx_hash){.low = low + high, .high = low + 2 * high};
}

gx_hash gx_hash_bytes(gx_hash hash, const void *bytes, size_t size) {
    /* XXH3's own seed has only 64 bits, so the two digests are chained instead. */
    XXH128_hash_t own = XXH3_128bits(bytes, size);
    const uint64_t both[] = {hash.low, hash.high, own.low64, own.high64};
    XXH128_hash_t chained = XXH3_128bits(both, sizeof both);
    return (gx_hash){chained.low64, chained.high64};
}

bool gx_hash_equal(gx_hash left, gx_hash right) {
    return left.low == right.low && left.high == right.high;
}

/* The entry that holds the key, or the free one where it belongs. */
static table_entry *find(const gx_table *table, const void *key, size_t size, uint64_t hash) {
    size_t mask = table->capacity - 1;
    for (size_t index = hash & mask;; index = (index + 1) & mask) {
        table_entry *entry = &table->entries[index];
        if (!entry->record)
            return entry;
        if (entry->hash == hash && entry->record->size == size &&
            (size == 0 || memcmp(entry->record->key, key, size) == 0))
            return entry;
    }
}

static void enlarge(gx_table *table, gx_arena *arena) {
    size_t capacity = table->capacity ? table->capacity * 2 : 16;
    table_entry *entries = GX_NEW_ARRAY(arena, table_entry, capacity);
    for (size_t index = 0; index < table->capacity; index++) {
        if (!table->entries[index].record)
            continue;
        size_t place = table->entries[index].hash & (capacity - 1);
        while (entries[place].record)
            place = (place + 1) & (capacity - 1);
        entries[place] = table->entries[index];
    }
    table->entries = entries;
    table->capacity = capacity;
}

void *gx_table_get(const gx_table *table, const void *key, size_t size) {
    if (table->count == 0)
        return NULL;
    const table_entry *entry = find(table, key, size, XXH3_64bits(key, size));
    return entry->record ? entry->record->value : NULL;
}

void gx_table_put(gx_table *table, gx_arena *arena, const void *key, size_t size, void *value) {
    if (table->count >= table->capacity / 4 * 3)
        enlarge(table, arena);
    uint64_t hash = XXH3_64bits(key, size);
    table_entry *entry = find(table, key, size, hash);
    if (!entry->record) {
        record *made = gx_arena_alloc(arena, 1, sizeof *made + size);
        made->size = size;
        if (size > 0)
            memcpy(made->key, key, size);
        *entry = (table_entry){hash, made};
        table->count++;
    }
    entry->record->value = value;
}

void *gx_table_get_by_address(const gx_table *table, const void *key) {
    return gx_table_get(table, (const void *)&key, sizeof key);
}

void gx_table_put_by_address(gx_table *table, gx_arena *arena, const void *key, void *value) {
    gx_table_put(table, arena, (const void *)&key, sizeof key, value);
}
