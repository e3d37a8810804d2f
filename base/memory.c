#include "base/memory.h"

#include "base/checked.h"

#include <setjmp.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define GX_ASAN 1
#endif
#endif

#if defined(GX_ASAN) || defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#define IS_POISONED(start, size) (__asan_region_is_poisoned((void *)(start), size) != NULL)
enum {
    GAP = 16 /* poisoned bytes after each allocation */
};
#else
#define IS_POISONED(start, size) false
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)(start), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)(start), (void)(size))
enum {
    GAP = 0
};
#endif

enum {
    ALIGNMENT = 16,
    SMALLEST_BLOCK = 4 << 10,
    LARGEST_SHARED_BLOCK = 256 << 10
};

/* Blocks form a ring in the order of their use, and the arena points at the latest. Those
 * between it and the first are spare. */
struct gx_arena_block {
    struct gx_arena_block *next;
    struct gx_arena_block *first;
    size_t capacity;
    size_t used;
    alignas(ALIGNMENT) unsigned char bytes[];
};

struct gx_arena_escape {
    jmp_buf jump;
};

typedef struct gx_arena_block arena_block;

static void *default_allocate(void *context, size_t size) {
    (void)context;
    return malloc(size);
}

static void default_release(void *context, void *memory) {
    (void)context;
    free(memory);
}

const gx_allocator *gx_allocator_default(void) {
    static const gx_allocator allocator = {NULL, default_allocate, default_release};
    return &allocator;
}

void *gx_allocate(const gx_allocator *allocator, size_t count, size_t size) {
    size_t bytes = 0;
    if (!gx_checked_size_mul(count, size, &bytes) || bytes > PTRDIFF_MAX)
        return NULL;
    void *memory = allocator->allocate(allocator->context, bytes ? bytes : 1);
    if (memory)
        memset(memory, 0, bytes);
    return memory;
}

void gx_release(const gx_allocator *allocator, void *memory) {
    if (memory)
        allocator->release(allocator->context, memory);
}

void gx_arena_init(gx_arena *arena, const gx_allocator *allocator) {
    *arena = (gx_arena){.allocator = allocator ? allocator : gx_allocator_default()};
}

static void release_block(gx_arena *arena, arena_block *block) {
    arena->bytes -= sizeof *block + block->capacity;
    ASAN_UNPOISON_MEMORY_REGION(block->bytes, block->capacity);
    gx_release(arena->allocator, block);
}

void gx_arena_free(gx_arena *arena) {
    arena_block *last = arena->blocks;
    if (!last)
        return;
    arena_block *block = last->next;
    last->next = NULL;
    arena->blocks = arena->roomiest = NULL;
    while (block) {
        arena_block *next = block->next;
        release_block(arena, block);
        block = next;
    }
}

void gx_arena_reset(gx_arena *arena) {
    if (!arena->blocks)
        return;
    arena_block *first = arena->blocks->first;
    arena_block *block = first;
    do {
        block->used = 0;
        ASAN_POISON_MEMORY_REGION(block->bytes, block->capacity);
        block = block->next;
    } while (block != first);
    arena->blocks = arena->roomiest = first;
}

static gx_status run_until_escape(struct gx_arena_escape *escape, gx_guarded work, void *context,
                                  gx_error *error) {
    if (setjmp(escape->jump))
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    return work(context, error);
}

gx_status gx_arena_guard_both(gx_arena *first, gx_arena *second, gx_guarded work, void *context,
                              gx_error *error) {
    struct gx_arena_escape escape;
    struct gx_arena_escape *first_outer = first->escape;
    struct gx_arena_escape *second_outer = second->escape;
    first->escape = &escape;
    second->escape = &escape;
    gx_status status = run_until_escape(&escape, work, context, error);
    first->escape = first_outer;
    second->escape = second_outer;
    return status;
}

gx_status gx_arena_guard(gx_arena *arena, gx_guarded work, void *context, gx_error *error) {
    return gx_arena_guard_both(arena, arena, work, context, error);
}

_Noreturn void gx_arena_give_up(gx_arena *arena) {
    longjmp(arena->escape->jump, 1);
}

/* Shared blocks grow with the arena. What does not fit one gets a block of its own size. */
static size_t next_capacity(const gx_arena *arena, size_t needed) {
    size_t shared = arena->bytes < SMALLEST_BLOCK ? SMALLEST_BLOCK : arena->bytes;
    if (shared > LARGEST_SHARED_BLOCK)
        shared = LARGEST_SHARED_BLOCK;
    /* A large block has some to spare, for when its arena is reset and asked for a little more. */
    return needed > shared / 8 ? needed + SMALLEST_BLOCK : shared;
}

static arena_block *add_block(gx_arena *arena, size_t needed) {
    size_t capacity = next_capacity(arena, needed);
    const gx_allocator *allocator = arena->allocator;
    arena_block *block = allocator->allocate(allocator->context, sizeof *block + capacity);
    if (!block)
        gx_arena_give_up(arena);
    arena_block *current = arena->blocks;
    block->next = current ? current->next : block;
    block->first = current ? current->first : block;
    block->capacity = capacity;
    block->used = 0;
    if (current)
        current->next = block;
    ASAN_POISON_MEMORY_REGION(block->bytes, capacity);
    arena->bytes += sizeof *block + capacity;
    return block;
}

static size_t room_in(const arena_block *block) {
    return block ? block->capacity - block->used : 0;
}

/* Spare blocks that are too small are released, so that growing demands do not pile them up. */
static arena_block *next_block(gx_arena *arena, size_t needed) {
    arena_block *current = arena->blocks;
    if (current && current->next != current->first) {
        arena_block *spare = current->next;
        if (spare->capacity >= needed)
            return spare;
        current->next = spare->next;
        release_block(arena, spare);
    }
    return add_block(arena, needed);
}

static void *take(gx_arena *arena, size_t count, size_t size) {
    size_t bytes = 0;
    if (!gx_checked_size_mul(count, size, &bytes) || bytes > PTRDIFF_MAX / 2)
        gx_arena_give_up(arena);
    size_t needed = ((bytes ? bytes : 1) + GAP + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    arena_block *block = arena->roomiest;
    if (room_in(block) < needed)
        block = arena->blocks = next_block(arena, needed);
    void *memory = block->bytes + block->used;
    block->used += needed;
    if (!arena->roomiest || room_in(block) > room_in(arena->roomiest))
        arena->roomiest = block;
    ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
    return memory;
}

void *gx_arena_alloc(gx_arena *arena, size_t count, size_t size) {
    void *memory = take(arena, count, size);
    return memset(memory, 0, count * size);
}

void *gx_arena_alloc_bulk(gx_arena *arena, size_t size) {
    if (size > PTRDIFF_MAX)
        gx_arena_give_up(arena);
    char *memory = take(arena, size + GX_READ_SLACK, 1);
    memset(memory + size, 0, GX_READ_SLACK);
    return memory;
}

bool gx_arena_holds(const gx_arena *arena, const void *start, size_t size) {
    for (const arena_block *block = arena->blocks; block;) {
        uintptr_t offset = (uintptr_t)start - (uintptr_t)block->bytes;
        if (offset <= block->used && size <= block->used - offset)
            return !IS_POISONED(start, size);
        block = block->next == arena->blocks ? NULL : block->next;
    }
    return false;
}

void *gx_arena_copy(gx_arena *arena, const void *items, size_t count, size_t size) {
    void *memory = take(arena, count, size);
    if (count > 0 && size > 0)
        memcpy(memory, items, count * size);
    return memory;
}

char *gx_arena_vprintf(gx_arena *arena, const char *format, va_list arguments) {
    char piece[GX_SHORT_TEXT];
    va_list measured;
    va_copy(measured, arguments);
    int length = vsnprintf(piece, sizeof piece, format, measured);
    va_end(measured);
    if (length < 0)
        gx_arena_give_up(arena);
    if (length < GX_SHORT_TEXT)
        return gx_arena_copy(arena, piece, (size_t)length + 1, 1);
    char *text = take(arena, (size_t)length + 1, 1);
    (void)vsnprintf(text, (size_t)length + 1, format, arguments);
    return text;
}

char *gx_arena_printf(gx_arena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = gx_arena_vprintf(arena, format, arguments);
    va_end(arguments);
    return text;
}

void *gx_arena_grow(gx_arena *arena, void *items, size_t count, size_t *capacity, size_t size) {
    if (count < *capacity)
        return items;
    size_t larger = count < 2 ? 4 : count * 2;
    void *moved = gx_arena_alloc(arena, larger, size);
    if (count > 0)
        memcpy(moved, items, count * size);
    *capacity = larger;
    return moved;
}
