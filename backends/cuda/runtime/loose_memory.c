#include "backends/cuda/runtime/loose_memory.h"

#include "backends/cuda/runtime/driver.h"

#include <string.h>

/* Kernels may read whole vectors at the end of a tensor. */
enum {
    PADDING = 16
};

static gx_status enter(gx_cuda_driver *driver, int ordinal, gx_error *error) {
    GX_TRY(gx_cuda_driver_load(driver, error));
    int gpu = 0;
    if (driver->device_get(&gpu, ordinal) != CU_SUCCESS)
        return gx_fail(error, GX_UNAVAILABLE, "there is no GPU number %d", ordinal);
    cu_context context = NULL;
    GX_TRY(gx_cuda_check(driver, driver->context_retain(&context, gpu), "open the GPU", error));
    return gx_cuda_check(driver, driver->context_push(context), "make its context current", error);
}

static gx_status leave(const gx_cuda_driver *driver, cu_result result, const char *action,
                       gx_error *error) {
    cu_context popped = NULL;
    driver->context_pop(&popped);
    return gx_cuda_check(driver, result, action, error);
}

gx_status gx_cuda_loose_alloc(int ordinal, size_t size, void **out, gx_error *error) {
    gx_cuda_driver driver;
    GX_TRY(enter(&driver, ordinal, error));
    cu_address address = 0;
    GX_TRY(leave(&driver, driver.alloc(&address, size + PADDING), "allocate a tensor", error));
    memcpy((void *)out, &address, sizeof *out);
    return GX_OK;
}

void gx_cuda_loose_free(int ordinal, void *address) {
    gx_cuda_driver driver;
    if (enter(&driver, ordinal, NULL) == GX_OK)
        leave(&driver, driver.free((uintptr_t)address), "free a tensor", NULL);
}

static cu_result queue_copy(const gx_cuda_driver *driver, const gx_tensor *to,
                            const gx_tensor *from, size_t size) {
    if (from->memory == GX_MEMORY_HOST)
        return driver->upload((uintptr_t)to->data, from->data, size, NULL);
    if (to->memory == GX_MEMORY_HOST)
        return driver->download(to->data, (uintptr_t)from->data, size, NULL);
    return driver->copy((uintptr_t)to->data, (uintptr_t)from->data, size, NULL);
}

gx_status gx_cuda_loose_copy(int ordinal, const gx_tensor *to, const gx_tensor *from, size_t size,
                             gx_error *error) {
    gx_cuda_driver driver;
    GX_TRY(enter(&driver, ordinal, error));
    cu_result result = queue_copy(&driver, to, from, size);
    if (result == CU_SUCCESS)
        result = driver.stream_wait(NULL);
    return leave(&driver, result, "copy a tensor", error);
}
