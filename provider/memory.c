/* The host's tensors on a GPU. Freed blocks are kept for reuse: the driver's allocations are slow,
 * and a run can replay its recording only at addresses that it has seen. */
#include "provider/provider.h"

#include <pthread.h>
#include <search.h>

enum {
    SMALLEST_STEP = 512,
    MOST_IDLE_BLOCKS = 256,
    MOST_IDLE_BYTES = 1 << 30
};

typedef struct block {
    void *address;
    size_t size;
    struct DLManagedTensor *owner;
} block;

typedef struct pool {
    OrtAllocator base;
    const OrtMemoryInfo *memory;
    int gpu;
    pthread_mutex_t lock;
    void *lent;                    /* a tsearch() tree of blocks, by address */
    block *idle[MOST_IDLE_BLOCKS]; /* the oldest first */
    size_t idle_count;
    size_t idle_bytes;
} pool;

static int by_address(const void *left, const void *right) {
    uintptr_t first = (uintptr_t)((const block *)left)->address;
    uintptr_t second = (uintptr_t)((const block *)right)->address;
    return (first > second) - (first < second);
}

/* Eight sizes for each doubling. */
static size_t round_size(size_t size) {
    size_t step = SMALLEST_STEP;
    while (size / step >= 16)
        step *= 2;
    return (size + step - 1) / step * step;
}

static void free_block(void *given) {
    gx_dlpack_free(((block *)given)->owner);
    free(given);
}

static block *new_block(int gpu, size_t size) {
    block *made = calloc(1, sizeof *made);
    gx_tensor bytes = {GX_U8, GX_MEMORY_CUDA, 1, &(int64_t){(int64_t)size}};
    if (!made)
        return NULL;
    if (gx_dlpack_new(&bytes, gpu, &made->owner, NULL) != GX_OK ||
        gx_dlpack_view(made->owner, &bytes, NULL) != GX_OK) {
        free_block(made);
        return NULL;
    }
    made->address = bytes.data;
    made->size = size;
    return made;
}

static block *take_idle(pool *own, size_t index) {
    block *taken = own->idle[index];
    own->idle_bytes -= taken->size;
    for (own->idle_count--; index < own->idle_count; index++)
        own->idle[index] = own->idle[index + 1];
    return taken;
}

static void free_idle(pool *own) {
    while (own->idle_count > 0)
        free_block(take_idle(own, own->idle_count - 1));
}

static block *find_block(pool *own, size_t size) {
    for (size_t index = own->idle_count; index-- > 0;)
        if (own->idle[index]->size == size)
            return take_idle(own, index);
    block *made = new_block(own->gpu, size);
    if (made)
        return made;
    free_idle(own);
    return new_block(own->gpu, size);
}

static void *allocate(OrtAllocator *allocator, size_t size) {
    pool *own = (pool *)allocator;
    if (size == 0 || size > PTRDIFF_MAX / 2)
        return NULL;
    pthread_mutex_lock(&own->lock);
    block *found = find_block(own, round_size(size));
    if (found && !tsearch(found, &own->lent, by_address)) {
        free_block(found);
        found = NULL;
    }
    pthread_mutex_unlock(&own->lock);
    return found ? found->address : NULL;
}

/* Every run and copy has finished when it returns, so a block can be lent again at once. */
static void keep_idle(pool *own, block *freed) {
    if (freed->size > MOST_IDLE_BYTES) {
        free_block(freed);
        return;
    }
    while (own->idle_count == MOST_IDLE_BLOCKS || own->idle_bytes + freed->size > MOST_IDLE_BYTES)
        free_block(take_idle(own, 0));
    own->idle[own->idle_count++] = freed;
    own->idle_bytes += freed->size;
}

static void release(OrtAllocator *allocator, void *address) {
    pool *own = (pool *)allocator;
    pthread_mutex_lock(&own->lock);
    block **entry = (block **)tfind(&(block){address}, &own->lent, by_address);
    if (entry) {
        block *freed = *entry;
        tdelete(freed, &own->lent, by_address);
        keep_idle(own, freed);
    }
    pthread_mutex_unlock(&own->lock);
}

static const OrtMemoryInfo *memory_of(const OrtAllocator *allocator) {
    return ((const pool *)allocator)->memory;
}

OrtStatus *ep_allocator_new(const OrtApi *ort, const OrtMemoryInfo *memory, OrtAllocator **out) {
    int gpu = 0;
    EP_TRY(ort->MemoryInfoGetId(memory, &gpu));
    pool *own = malloc(sizeof *own);
    if (!own)
        return ep_no_memory(ort);
    *own = (pool){{EP_API_VERSION, allocate, release, memory_of, .Reserve = allocate},
                  memory,
                  gpu,
                  PTHREAD_MUTEX_INITIALIZER};
    *out = &own->base;
    return NULL;
}

void ep_allocator_free(OrtAllocator *allocator) {
    pool *own = (pool *)allocator;
    if (!own)
        return;
    free_idle(own);
    tdestroy(own->lent, free_block);
    free(own);
}
