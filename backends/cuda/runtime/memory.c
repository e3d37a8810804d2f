/* Device memory, copies, and the fault word. */
#include "backends/cuda/runtime/device.h"

#include "base/checked.h"

#include <inttypes.h>
#include <string.h>

enum {
    /* The driver carves small pinned buffers from what it has, but large ones take milliseconds. */
    FIRST_STAGING_BYTES = 64 << 10,
    LARGEST_STAGED_COPY = 1 << 20,
    USUAL_STAGED_PART = 8 << 20,
    LARGEST_STAGED_PART = 32 << 20, /* of a run that is not waited for */
    PIECES_FOR_A_THREAD = 2,
    MOST_COPYING_THREADS = 4,
    STAGING_ALIGNMENT = 256,
    LEAST_HALVED_COPY = 192 << 10,

    /* Stores of packed elements update the whole word round them. */
    BLOCK_GRAIN = 16
};

typedef struct cuda_block {
    cu_address address;
    bool is_imported;
    void *pinned; /* its address on the host, if it is there */
} cuda_block;

static uint64_t round_up(uint64_t size, uint64_t grain) {
    return (size + grain - 1) / grain * grain;
}

/* It waits, since the next run may be on either stream. */
static cu_result clear_fault(gx_cuda_device *device) {
    device->fault_report->site = 0;
    cu_result result =
        device->driver.fill(device->fault_claim, 0, sizeof(uint32_t), device->own_stream);
    return result == CU_SUCCESS ? device->driver.stream_wait(device->own_stream) : result;
}

cu_result gx_cuda_memory_open(gx_cuda_device *device) {
    const gx_cuda_driver *driver = &device->driver;
    void *report = NULL;
    cu_result result = driver->host_alloc(&report, sizeof(gx_cuda_fault_report), CU_HOST_MAPPED);
    if (result != CU_SUCCESS)
        return result;
    device->fault_report = report;
    result = driver->host_address(&device->fault_report_address, report, 0);
    if (result == CU_SUCCESS)
        result = driver->alloc(&device->fault_claim, sizeof(uint32_t));
    return result == CU_SUCCESS ? clear_fault(device) : result;
}

void gx_cuda_memory_close(gx_cuda_device *device) {
    if (device->scratch)
        device->driver.free(device->scratch);
    if (device->fault_claim)
        device->driver.free(device->fault_claim);
    if (device->fault_report)
        device->driver.host_free((void *)device->fault_report);
    if (device->staging)
        device->driver.host_free(device->staging);
    if (device->halfway)
        device->driver.event_destroy(device->halfway);
}

static cu_result drain(gx_cuda_device *device) {
    device->staging_used = 0;
    return device->driver.stream_wait(device->stream);
}

gx_status gx_cuda_ensure_scratch(gx_cuda_device *device, gx_error *error) {
    if (device->scratch || device->info.is_absent)
        return GX_OK;
    GX_TRY(gx_cuda_enter(device, error));
    size_t size =
        (size_t)(gx_cuda_scratch_bytes(&device->gpu) + gx_cuda_stream_k_bytes(&device->gpu));
    cu_address scratch = 0;
    cu_result result = device->driver.alloc(&scratch, size);
    if (result == CU_SUCCESS)
        result = device->driver.fill(scratch, 0, size, device->stream);
    if (result == CU_SUCCESS)
        device->scratch = scratch;
    else if (scratch)
        device->driver.free(scratch);
    return gx_cuda_leave(device, result, "allocate scratch memory", error);
}

/* ---- Blocks ---- */

cu_address gx_cuda_span_address(gx_span span) {
    return span.block ? ((const cuda_block *)span.block)->address + span.offset : 0;
}

void *gx_cuda_address(gx_device *handle, gx_span span) {
    (void)handle;
    cu_address address = gx_cuda_span_address(span);
    void *pointer = NULL;
    memcpy((void *)&pointer, &address, sizeof pointer);
    return pointer;
}

static cu_result pin(const gx_cuda_driver *driver, size_t size, cuda_block *block) {
    cu_result result = driver->host_alloc(&block->pinned, size, CU_HOST_MAPPED);
    if (result != CU_SUCCESS)
        return result;
    result = driver->host_address(&block->address, block->pinned, 0);
    if (result != CU_SUCCESS)
        driver->host_free(block->pinned);
    return result;
}

static gx_status reserve(gx_cuda_device *device, uint64_t size, bool is_pinned, cuda_block *block,
                         gx_error *error) {
    if (size > device->info.block_limit)
        return gx_fail(error, GX_NO_MEMORY, "no GPU has that much");
    GX_TRY(gx_cuda_enter(device, error));
    size_t rounded = round_up(size ? size : 1, BLOCK_GRAIN);
    cu_result result = is_pinned ? pin(&device->driver, rounded, block)
                                 : device->driver.alloc(&block->address, rounded);
    return gx_cuda_leave(device, result, "allocate them", error);
}

static gx_status make_block(gx_device *handle, uint64_t size, bool is_pinned, gx_block **out,
                            gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    *out = NULL;
    cuda_block *block = gx_allocate(device->allocator, 1, sizeof *block);
    if (!block)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for a CUDA block");
    gx_status status = reserve(device, size, is_pinned, block, error);
    if (status != GX_OK) {
        gx_release(device->allocator, block);
        return gx_error_prefix(error, status, "%" PRIu64 " bytes of %s memory", size,
                               is_pinned ? "pinned host" : "device");
    }
    *out = (gx_block *)block;
    return GX_OK;
}

gx_status gx_cuda_alloc(gx_device *handle, uint64_t size, gx_block **out, gx_error *error) {
    return make_block(handle, size, false, out, error);
}

gx_status gx_cuda_alloc_pinned(gx_device *handle, uint64_t size, gx_block **out, gx_error *error) {
    return make_block(handle, size, true, out, error);
}

void gx_cuda_free(gx_device *handle, gx_block *block) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    const cuda_block *own = (const cuda_block *)block;
    if (own && !own->is_imported && gx_cuda_enter(device, NULL) == GX_OK) {
        drain(device);
        cu_result result =
            own->pinned ? device->driver.host_free(own->pinned) : device->driver.free(own->address);
        gx_cuda_leave(device, result, "free memory", NULL);
    }
    gx_release(device->allocator, block);
}

/* A kernel that touched a wrong pointer would break the context for the whole process. */
gx_status gx_cuda_find_on_device(gx_cuda_device *device, void *address, cu_address *out,
                                 gx_error *error) {
    GX_TRY(gx_cuda_enter(device, error));
    cu_result result =
        device->driver.pointer_attribute(out, CU_POINTER_DEVICE_ADDRESS, (uintptr_t)address);
    if (gx_cuda_leave(device, result, "find the memory", NULL) != GX_OK)
        return gx_fail(error, GX_INVALID_INPUT, "%p is not memory that the GPU can use", address);
    return GX_OK;
}

gx_status gx_cuda_import_block(gx_device *handle, void *address, uint64_t size, gx_block **block,
                               gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    cu_address found = 0;
    if (size > 0)
        GX_TRY(gx_cuda_find_on_device(device, address, &found, error));
    if (!*block)
        *block = gx_allocate(device->allocator, 1, sizeof(cuda_block));
    if (!*block)
        return gx_fail(error, GX_NO_MEMORY, "out of memory for a CUDA block");
    *(cuda_block *)*block = (cuda_block){found, true};
    return GX_OK;
}

/* ---- Copies ---- */

/* Nothing may be queued that uses the old buffer. */
static cu_result grow_staging(gx_cuda_device *device, size_t size) {
    void *larger = NULL;
    cu_result result = device->driver.host_alloc(&larger, size, 0);
    if (result != CU_SUCCESS)
        return result;
    if (device->staging)
        device->driver.host_free(device->staging);
    device->staging = larger;
    device->staging_size = size;
    return CU_SUCCESS;
}

/* The buffer is kept at twice the largest copy, so that a run's copies seldom wait for room. */
static cu_result take_staging(gx_cuda_device *device, size_t size, char **out) {
    size_t wanted = FIRST_STAGING_BYTES;
    while (wanted < 2 * size)
        wanted *= 2;
    cu_result result = CU_SUCCESS;
    if (wanted > device->staging_size || device->staging_used + size > device->staging_size)
        result = drain(device);
    if (result == CU_SUCCESS && wanted > device->staging_size)
        result = grow_staging(device, wanted);
    if (result != CU_SUCCESS)
        return result;
    *out = device->staging + device->staging_used;
    device->staging_used += round_up(size, STAGING_ALIGNMENT);
    return CU_SUCCESS;
}

static cu_result upload_staged(gx_cuda_device *device, cu_address to, const void *bytes,
                               size_t size) {
    char *staged = NULL;
    cu_result result = take_staging(device, size, &staged);
    if (result != CU_SUCCESS)
        return result;
    memcpy(staged, bytes, size);
    return device->driver.upload(to, staged, size, device->stream);
}

/* The host waits for the device only if there is no room. One core copies at a fifth of the bus's
 * speed, so several share the work. */
static cu_result upload_in_parts(gx_cuda_device *device, cu_address to, const char *bytes,
                                 size_t size, size_t part) {
    for (size_t done = 0; done < size; done += part) {
        size_t length = gx_size_min(size - done, part);
        char *staged = NULL;
        cu_result result = take_staging(device, length, &staged);
        if (result != CU_SUCCESS)
            return result;
        size_t pieces = (length - 1) / LARGEST_STAGED_COPY + 1;
        size_t threads = gx_size_min(pieces / PIECES_FOR_A_THREAD, MOST_COPYING_THREADS);
        gx_parallel_copy(staged, bytes + done, length, LARGEST_STAGED_COPY,
                         gx_size_min(threads, device->threads));
        result = device->driver.upload(to + done, staged, length, device->stream);
        if (result != CU_SUCCESS)
            return result;
    }
    return CU_SUCCESS;
}

/* Memory that the application has pinned needs no staging. */
static bool is_known_to_driver(const gx_cuda_device *device, const void *bytes) {
    cu_address found = 0;
    return device->driver.pointer_attribute(&found, CU_POINTER_DEVICE_ADDRESS, (uintptr_t)bytes) ==
           CU_SUCCESS;
}

static cu_result upload(gx_cuda_device *device, cu_address to, const void *bytes, size_t size) {
    if (size <= LARGEST_STAGED_COPY)
        return upload_staged(device, to, bytes, size);
    if (device->is_detached)
        return upload_in_parts(device, to, bytes, size, LARGEST_STAGED_PART);
    if (size >= USUAL_STAGED_PART && device->threads > 1 && !is_known_to_driver(device, bytes))
        return upload_in_parts(device, to, bytes, size, USUAL_STAGED_PART);
    cu_result result = device->driver.upload(to, bytes, size, device->stream);
    return result == CU_SUCCESS ? drain(device) : result;
}

/* The host copies the first half out of the staging buffer while the second is on its way. More
 * pieces cost more in calls than they save. */
static cu_result download_halves(gx_cuda_device *device, char *bytes, char *staged, cu_address from,
                                 size_t size) {
    const gx_cuda_driver *driver = &device->driver;
    size_t half = round_up(size / 2, STAGING_ALIGNMENT);
    cu_result result =
        device->halfway ? CU_SUCCESS : driver->event_create(&device->halfway, CU_EVENT_IS_UNTIMED);
    if (result == CU_SUCCESS)
        result = driver->download(staged, from, half, device->stream);
    if (result == CU_SUCCESS)
        result = driver->event_record(device->halfway, device->stream);
    if (result == CU_SUCCESS)
        result = driver->download(staged + half, from + half, size - half, device->stream);
    if (result == CU_SUCCESS)
        result = driver->event_wait(device->halfway);
    if (result != CU_SUCCESS)
        return result;
    memcpy(bytes, staged, half);
    result = drain(device);
    if (result == CU_SUCCESS)
        memcpy(bytes + half, staged + half, size - half);
    return result;
}

static cu_result download(gx_cuda_device *device, void *bytes, cu_address from, size_t size) {
    char *target = bytes;
    cu_result result =
        size > LARGEST_STAGED_COPY ? CU_SUCCESS : take_staging(device, size, &target);
    if (result == CU_SUCCESS && target != bytes && size >= LEAST_HALVED_COPY)
        return download_halves(device, bytes, target, from, size);
    if (result == CU_SUCCESS)
        result = device->driver.download(target, from, size, device->stream);
    if (result == CU_SUCCESS)
        result = drain(device);
    if (result == CU_SUCCESS && target != bytes)
        memcpy(bytes, target, size);
    return result;
}

gx_status gx_cuda_write(gx_device *handle, gx_span to, const void *bytes, gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    if (to.size == 0)
        return GX_OK;
    GX_TRY(gx_cuda_enter(device, error));
    cu_result result = upload(device, gx_cuda_span_address(to), bytes, to.size);
    return gx_cuda_leave(device, result, "copy to the device", error);
}

gx_status gx_cuda_read(gx_device *handle, gx_span from, void *bytes, gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    if (from.size == 0)
        return GX_OK;
    GX_TRY(gx_cuda_enter(device, error));
    cu_result result = download(device, bytes, gx_cuda_span_address(from), from.size);
    return gx_cuda_leave(device, result, "copy from the device", error);
}

gx_status gx_cuda_copy(gx_device *handle, gx_span to, gx_span from, gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    size_t size = to.size < from.size ? to.size : from.size;
    if (size == 0)
        return GX_OK;
    GX_TRY(gx_cuda_enter(device, error));
    cu_result result = device->driver.copy(gx_cuda_span_address(to), gx_cuda_span_address(from),
                                           size, device->stream);
    return gx_cuda_leave(device, result, "copy on the device", error);
}

gx_status gx_cuda_wait(gx_device *handle, gx_fault *fault, gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    *fault = (gx_fault){0};
    GX_TRY(gx_cuda_enter(device, error));
    cu_result result = drain(device);
    if (result == CU_SUCCESS && device->fault_report->site != 0) {
        *fault = (gx_fault){device->fault_report->site, device->fault_report->value};
        result = clear_fault(device);
    }
    return gx_cuda_leave(device, result, "finish its work", error);
}
