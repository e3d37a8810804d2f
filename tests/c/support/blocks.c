#include "tests/c/support/blocks.h"

/* A backend's functions have no context of the caller's. */
static const gx_backend *real;
static gx_backend watched;
static gx_block_count count;

typedef gx_status allocation(gx_device *device, uint64_t size, gx_block **out, gx_error *error);

static gx_status count_one(allocation *allocate, gx_device *device, uint64_t size, gx_block **out,
                           gx_error *error) {
    count.asked++;
    if (count.asked == count.failing || (count.keeps_failing && count.asked > count.failing))
        return gx_fail(error, GX_NO_MEMORY, "out of device memory");
    GX_TRY(allocate(device, size, out, error));
    count.live++;
    return GX_OK;
}

static gx_status count_alloc(gx_device *device, uint64_t size, gx_block **out, gx_error *error) {
    return count_one(real->alloc, device, size, out, error);
}

static gx_status count_pinned(gx_device *device, uint64_t size, gx_block **out, gx_error *error) {
    return count_one(real->alloc_pinned, device, size, out, error);
}

static void count_free(gx_device *device, gx_block *block) {
    count.live--;
    real->free(device, block);
}

gx_block_count *gx_test_watch_blocks(gx_test *test) {
    const gx_backend *const backends[] = {&gx_cuda_backend, &gx_webgpu_backend, &gx_cpu_backend};
    count = (gx_block_count){0};
    for (size_t index = 0; index < GX_COUNT(backends); index++) {
        if (!gx_test_is_on(test, backends[index]->name))
            continue;
        real = backends[index];
        watched = *real;
        watched.alloc = count_alloc;
        watched.alloc_pinned = real->alloc_pinned ? count_pinned : NULL;
        watched.free = count_free;
        test->tools.backend = &watched;
    }
    return &count;
}
