/* Host memory: the allocator, arenas, and arrays that grow in an arena. */
#ifndef GX_BASE_MEMORY_H
#define GX_BASE_MEMORY_H

#include "base/error.h"

#include <stdarg.h>

/* How far past the end of an array vector loops may read. */
#define GX_READ_SLACK 128

/* Text of fewer bytes is formatted once, on the stack; longer text is first measured. */
#define GX_SHORT_TEXT 256

/* malloc and free. */
const gx_allocator *gx_allocator_default(void);

/* Zeroed memory, or NULL when it runs out or the size overflows. No bytes is not a failure. */
void *gx_allocate(const gx_allocator *allocator, size_t count, size_t size);
void gx_release(const gx_allocator *allocator, void *memory);

/* What is built together lives in one arena and is freed together. An arena allocates only
 * inside gx_arena_guard(), and then never returns NULL: when memory runs out it jumps back to
 * the guard. So guarded code must hand any other resource to its owner before it next allocates. */
typedef struct gx_arena {
    const gx_allocator *allocator;
    struct gx_arena_block *blocks;
    struct gx_arena_block *roomiest; /* of those in use */
    struct gx_arena_escape *escape;  /* the innermost guard */
    size_t bytes;                    /* taken from the allocator */
} gx_arena;

typedef gx_status (*gx_guarded)(void *context, gx_error *error);

void gx_arena_init(gx_arena *arena, const gx_allocator *allocator);
void gx_arena_free(gx_arena *arena);

/* Forgets all allocations but keeps the space, so that repeating them allocates nothing. */
void gx_arena_reset(gx_arena *arena);

/* Returns what `work` returns, or GX_NO_MEMORY. Guards nest, on one arena or several: a jump to
 * the guard of an outer arena must not pass cleanup, so guard both with gx_arena_guard_both(). */
gx_status gx_arena_guard(gx_arena *arena, gx_guarded work, void *context, gx_error *error);
gx_status gx_arena_guard_both(gx_arena *first, gx_arena *second, gx_guarded work, void *context,
                              gx_error *error);

/* Jumps back to the guard, as when memory runs out. */
_Noreturn void gx_arena_give_up(gx_arena *arena);

/* Zeroed, and aligned to 16 bytes. */
void *gx_arena_alloc(gx_arena *arena, size_t count, size_t size);
void *gx_arena_copy(gx_arena *arena, const void *items, size_t count, size_t size);
char *gx_arena_printf(gx_arena *arena, const char *format, ...) GX_PRINTF(2, 3);
char *gx_arena_vprintf(gx_arena *arena, const char *format, va_list arguments) GX_PRINTF(2, 0);

/* For large data that is about to be written: not zeroed, and followed by GX_READ_SLACK bytes that
 * may be read. */
void *gx_arena_alloc_bulk(gx_arena *arena, size_t size);

/* Whether all of these bytes are the arena's, and may be read. */
bool gx_arena_holds(const gx_arena *arena, const void *start, size_t size);

#define GX_NEW(arena, type) ((type *)gx_arena_alloc(arena, 1, sizeof(type)))
#define GX_NEW_ARRAY(arena, type, count) ((type *)gx_arena_alloc(arena, count, sizeof(type)))

/* A growing array; zeroed, it is empty. Pushing may move the items. */
#define GX_ARRAY(type)                                                                             \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count;                                                                              \
        size_t capacity;                                                                           \
    }

#define GX_PUSH(arena, array, item)                                                                \
    do {                                                                                           \
        (array).items = gx_arena_grow(arena, (array).items, (array).count, &(array).capacity,      \
                                      sizeof(*(array).items));                                     \
        (array).items[(array).count] = (item);                                                     \
        (array).count++;                                                                           \
    } while (0)

/* Returns `items`, or a copy of them, with room for one more. */
void *gx_arena_grow(gx_arena *arena, void *items, size_t count, size_t *capacity, size_t size);

#endif
