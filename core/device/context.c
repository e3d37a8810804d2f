#include "core/device/context.h"

#include "base/os/threads.h"

#include <inttypes.h>
#include <string.h>

enum {
    LARGEST_EXACT_BUCKET = 8,
    FEWEST_PARAMETERS = 256,
    MOST_ZEROS = 1 << 20
};

/* For a value above the exact buckets. */
static int64_t bucket_width(int64_t value) {
    int top_bit = 63 - __builtin_clzll((unsigned long long)value - 1);
    return INT64_C(1) << (top_bit - 2);
}

int64_t gx_bucket_low(int64_t value) {
    if (value <= LARGEST_EXACT_BUCKET)
        return value;
    return value - (value - 1) % bucket_width(value);
}

int64_t gx_bucket_high(int64_t value) {
    if (value <= LARGEST_EXACT_BUCKET || value > INT64_MAX / 2)
        return value;
    return gx_bucket_low(value) - 1 + bucket_width(value);
}

/* These three are called under the lock of the model's weight caches, which keeps a donor open. */
static void init_device(gx_device_context *device, gx_opened_device opened, size_t index,
                        const gx_device_set *devices, gx_statistics *statistics) {
    *device =
        (gx_device_context){opened.backend, opened.device, opened.backend->info(opened.device),
                            index,          statistics,    .devices = devices};
    if (device->backend == &gx_webgpu_backend) {
        device->next_donor = devices->weight_caches->donors;
        devices->weight_caches->donors = device;
    }
}

static void offer_donor(const gx_weight_caches *weight_caches, gx_device_options *options) {
    if (!options->webgpu_donor && weight_caches->donors)
        options->webgpu_donor = weight_caches->donors->handle;
}

static void withdraw_donor(const gx_device_context *device) {
    gx_device_context **link = &device->devices->weight_caches->donors;
    while (*link && *link != device)
        link = &(*link)->next_donor;
    if (*link)
        *link = device->next_donor;
}

gx_status gx_device_set_open(gx_device_set *devices, const char *names,
                             const gx_backend *substitute, gx_device_options options,
                             gx_statistics *statistics, gx_error *error) {
    gx_device_list opened;
    gx_mutex_lock(&devices->weight_caches->lock);
    offer_donor(devices->weight_caches, &options);
    gx_status status = gx_registry_open(names, substitute, &options, &opened, error);
    devices->count = opened.count;
    for (size_t index = 0; index < opened.count; index++)
        init_device(&devices->items[index], opened.items[index], index, devices, statistics);
    gx_mutex_unlock(&devices->weight_caches->lock);
    return status;
}

gx_status gx_device_open_again(const gx_device_context *device, gx_device_options options,
                               gx_device **out, gx_error *error) {
    gx_weight_caches *weight_caches = device->devices->weight_caches;
    gx_mutex_lock(&weight_caches->lock);
    offer_donor(weight_caches, &options);
    gx_status status = device->backend->open(&options, out, error);
    gx_mutex_unlock(&weight_caches->lock);
    return status;
}

void gx_device_trim(gx_device_context *device) {
    gx_device_discard_all(device);
    for (size_t index = 0; index < GX_MAX_WORKING_BLOCKS; index++)
        gx_device_free(device, &device->working[index]);
    gx_device_free(device, &device->zeros);
}

static void close_device(gx_device_context *device) {
    gx_mutex_lock(&device->devices->weight_caches->lock);
    withdraw_donor(device);
    gx_mutex_unlock(&device->devices->weight_caches->lock);
    gx_device_trim(device);
    gx_device_free(device, &device->parameters);
    gx_weight_cache_leave(device->devices->weight_caches, device->weight_cache, device->handle);
    gx_release(device->devices->allocator, device->parameter_values);
    device->backend->close(device->handle);
}

void gx_device_replace(gx_device_context *device, gx_device *handle) {
    device->statistics->kernels_compiled += device->info->kernels_compiled;
    device->statistics->kernels_loaded += device->info->kernels_loaded;
    close_device(device);
    const gx_device_set *devices = device->devices;
    gx_mutex_lock(&devices->weight_caches->lock);
    init_device(device, (gx_opened_device){device->backend, handle}, device->index, devices,
                device->statistics);
    gx_mutex_unlock(&devices->weight_caches->lock);
}

void gx_device_set_close(gx_device_set *devices) {
    while (devices->count > 0)
        close_device(&devices->items[--devices->count]);
}

gx_status gx_device_wait(gx_device_context *device, gx_fault *fault, gx_error *error) {
    *fault = (gx_fault){0};
    GX_TRY(device->backend->wait(device->handle, fault, error));
    device->is_busy = false;
    device->has_faulted |= fault->site != 0;
    return GX_OK;
}

gx_status gx_device_set_settle(gx_device_set *devices, gx_error *error) {
    for (size_t index = 0; index < devices->count; index++) {
        gx_fault fault; /* a stage that can fault has read its own */
        if (devices->items[index].is_busy)
            GX_TRY(gx_device_wait(&devices->items[index], &fault, error));
    }
    return GX_OK;
}

uint64_t gx_device_span_limit(const gx_device_context *device) {
    /* Far above any real memory, and low enough that sums of a few cannot overflow. */
    const uint64_t ceiling = UINT64_C(1) << 48;
    uint64_t limit = device->info->block_limit < ceiling ? device->info->block_limit : ceiling;
    return limit - limit % device->info->alignment;
}

uint64_t gx_device_room(const gx_device_context *device, uint64_t bytes) {
    uint64_t room = gx_round_up(bytes + GX_WIDEST_ACCESS, device->info->alignment);
    uint64_t limit = gx_device_span_limit(device);
    return room < limit ? room : limit;
}

void gx_device_free_import(gx_device_context *device, gx_span *whole) {
    if (!whole->block)
        return;
    gx_device_discard_using(device, whole->block);
    device->backend->free(device->handle, whole->block);
    *whole = (gx_span){0};
}

void gx_device_free(gx_device_context *device, gx_span *whole) {
    if (whole->block)
        device->held_bytes -= gx_device_room(device, whole->size);
    gx_device_free_import(device, whole);
}

uint64_t gx_device_held_bytes(const gx_device_context *device) {
    return device->held_bytes + (device->weight_cache ? device->weight_cache->bytes : 0);
}

gx_status gx_device_alloc(gx_device_context *device, uint64_t bytes, gx_block **out,
                          gx_error *error) {
    uint64_t limit = device->devices->memory_limit;
    uint64_t held = gx_device_held_bytes(device);
    if (limit && held + bytes > limit)
        return gx_fail(error, GX_NO_MEMORY,
                       "the memory limit of %" PRIu64 " bytes is too low: %s holds %" PRIu64
                       " and needs %" PRIu64 " more",
                       limit, device->backend->name, held, bytes);
    GX_TRY(device->backend->alloc(device->handle, bytes, out, error));
    device->statistics->device_allocations++;
    if (device->statistics->most_device_bytes < held + bytes)
        device->statistics->most_device_bytes = held + bytes;
    return GX_OK;
}

gx_status gx_device_reserve(gx_device_context *device, gx_span *whole, uint64_t bytes,
                            gx_error *error) {
    if (whole->block && whole->size >= bytes)
        return GX_OK;
    if (bytes > gx_device_span_limit(device))
        return gx_fail(error, GX_NO_MEMORY,
                       "a tensor of %" PRIu64 " bytes is above the limit of %" PRIu64 " on %s",
                       bytes, gx_device_span_limit(device), device->backend->name);
    gx_device_free(device, whole);
    gx_block *block = NULL;
    /* The padding is left out, so that it stays beyond whatever the span is later asked to hold. */
    uint64_t size = gx_round_up(bytes ? bytes : 1, GX_WIDEST_ACCESS);
    GX_TRY(gx_device_alloc(device, gx_device_room(device, size), &block, error));
    device->held_bytes += gx_device_room(device, size);
    *whole = (gx_span){block, 0, size};
    return GX_OK;
}

void gx_device_free_pinned(gx_device_context *device, gx_span *whole) {
    if (whole->block)
        device->pinned_bytes -= gx_device_room(device, whole->size);
    gx_device_free_import(device, whole);
}

gx_status gx_device_reserve_pinned(gx_device_context *device, gx_span *whole, uint64_t bytes,
                                   gx_error *error) {
    if (whole->block && whole->size >= bytes)
        return GX_OK;
    gx_device_free_pinned(device, whole);
    uint64_t limit = device->devices->memory_limit;
    if (limit == 0 || limit > gx_device_span_limit(device))
        limit = gx_device_span_limit(device);
    uint64_t size = gx_round_up(bytes ? bytes : 1, GX_WIDEST_ACCESS);
    if (bytes > limit || device->pinned_bytes + gx_device_room(device, size) > limit)
        return gx_fail(error, GX_NO_MEMORY,
                       "the memory limit of %" PRIu64 " bytes is too low: %s holds %" PRIu64
                       " in pinned host memory and needs %" PRIu64 " more",
                       limit, device->backend->name, device->pinned_bytes, bytes);
    gx_block *block = NULL;
    GX_TRY(
        device->backend->alloc_pinned(device->handle, gx_device_room(device, size), &block, error));
    device->statistics->device_allocations++;
    device->pinned_bytes += gx_device_room(device, size);
    *whole = (gx_span){block, 0, size};
    return GX_OK;
}

gx_status gx_device_reserve_working(gx_device_context *device, uint64_t bytes, gx_error *error) {
    uint64_t limit = gx_device_span_limit(device);
    if (bytes / limit >= GX_MAX_WORKING_BLOCKS)
        return gx_fail(error, GX_NO_MEMORY, "%" PRIu64 " bytes of temporaries do not fit on %s",
                       bytes, device->backend->name);
    for (size_t index = 0; index * limit < bytes; index++) {
        uint64_t rest = bytes - index * limit;
        uint64_t needed = rest < limit ? rest : limit;
        if (device->working[index].size >= needed)
            continue;
        gx_device_discard_all(device);
        GX_TRY(gx_device_reserve(device, &device->working[index], needed, error));
    }
    return GX_OK;
}

gx_span gx_device_working_span(const gx_device_context *device, uint64_t offset, uint64_t size) {
    uint64_t limit = gx_device_span_limit(device);
    return (gx_span){device->working[offset / limit].block, offset % limit, size};
}

static gx_span start_of(gx_span span, size_t bytes) {
    return (gx_span){span.block, span.offset, bytes};
}

gx_status gx_device_upload(gx_device_context *device, gx_span to, const void *from, size_t bytes,
                           gx_error *error) {
    if (bytes == 0)
        return GX_OK;
    device->is_busy = true;
    device->statistics->bytes_uploaded += bytes;
    return device->backend->write(device->handle, start_of(to, bytes), from, error);
}

gx_status gx_device_download(gx_device_context *device, gx_span from, void *to, size_t bytes,
                             gx_error *error) {
    if (bytes == 0)
        return GX_OK;
    device->statistics->bytes_downloaded += bytes;
    return device->backend->read(device->handle, start_of(from, bytes), to, error);
}

gx_status gx_device_copy_span(gx_device_context *device, gx_span to, gx_span from, size_t bytes,
                              gx_error *error) {
    if (bytes == 0)
        return GX_OK;
    device->is_busy = true;
    return device->backend->copy(device->handle, start_of(to, bytes), start_of(from, bytes), error);
}

static gx_status make_zeros(gx_device_context *device, gx_error *error) {
    uint64_t limit = gx_device_span_limit(device);
    size_t size = limit < MOST_ZEROS ? (size_t)limit : MOST_ZEROS;
    void *zeros = gx_allocate(device->devices->allocator, size, 1);
    if (!zeros)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_status status = gx_device_reserve(device, &device->zeros, size, error);
    if (status == GX_OK)
        status = device->backend->write(device->handle, device->zeros, zeros, error);
    if (status != GX_OK)
        gx_device_free(device, &device->zeros);
    gx_release(device->devices->allocator, zeros);
    return status;
}

gx_status gx_device_clear(gx_device_context *device, gx_span span, gx_error *error) {
    if (!device->zeros.block)
        GX_TRY(make_zeros(device, error));
    for (uint64_t done = 0; done < span.size; done += device->zeros.size) {
        uint64_t rest = span.size - done;
        GX_TRY(gx_device_copy_span(device, (gx_span){span.block, span.offset + done}, device->zeros,
                                   rest < device->zeros.size ? rest : device->zeros.size, error));
    }
    return GX_OK;
}

static gx_status grow_parameters(gx_device_context *device, size_t count, gx_error *error) {
    size_t capacity = count * 2 > FEWEST_PARAMETERS ? count * 2 : FEWEST_PARAMETERS;
    int64_t *values = gx_allocate(device->devices->allocator, capacity, sizeof *values);
    if (!values)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_release(device->devices->allocator, device->parameter_values);
    device->parameter_values = values;
    device->parameter_count = 0;
    gx_device_discard_all(device);
    return gx_device_reserve(device, &device->parameters, capacity * sizeof *values, error);
}

gx_status gx_device_write_parameters(gx_device_context *device, const int64_t *values, size_t count,
                                     gx_error *error) {
    size_t bytes = count * sizeof *values;
    if (!device->parameters.block || device->parameters.size < bytes)
        GX_TRY(grow_parameters(device, count, error));
    if (count == 0 ||
        (count <= device->parameter_count && memcmp(values, device->parameter_values, bytes) == 0))
        return GX_OK;
    size_t held = count > device->parameter_count ? count : device->parameter_count;
    device->parameter_count = 0;
    device->is_busy = true;
    GX_TRY(
        device->backend->write(device->handle, start_of(device->parameters, bytes), values, error));
    memcpy(device->parameter_values, values, bytes);
    device->parameter_count = held;
    return GX_OK;
}
