#include "core/device/context.h"

/* These three are called under the lock of the model's weight caches, which keeps a donor open. */
static void init_context(gx_device_context *device, gx_opened_device opened, size_t index,
                         const gx_device_set *devices) {
    *device = (gx_device_context){opened.backend, opened.device,
                                  opened.backend->info(opened.device), devices, index};
    if (device->backend->shares_by_donor) {
        device->next_donor = devices->weight_caches->donors;
        devices->weight_caches->donors = device;
    }
}

static void offer_donor(const gx_weight_caches *weight_caches, gx_device_options *options) {
    if (!options->donor && weight_caches->donors)
        options->donor = weight_caches->donors->handle;
}

static void withdraw_donor(const gx_device_context *device) {
    gx_device_context **link = &device->set->weight_caches->donors;
    while (*link && *link != device)
        link = &(*link)->next_donor;
    if (*link)
        *link = device->next_donor;
}

gx_status gx_device_set_open(gx_device_set *devices, const char *names,
                             const gx_backend *substitute, gx_device_options options,
                             gx_error *error) {
    gx_device_list opened;
    gx_mutex_lock(&devices->weight_caches->lock);
    offer_donor(devices->weight_caches, &options);
    gx_status status = gx_registry_open(names, substitute, &options, &opened, error);
    devices->count = opened.count;
    for (size_t index = 0; index < opened.count; index++)
        init_context(&devices->items[index], opened.items[index], index, devices);
    gx_mutex_unlock(&devices->weight_caches->lock);
    return status;
}

/* A cache that a fork caught half filled is never freed, so the weights in it stay good. */
gx_status gx_device_join_weight_cache(gx_device_context *device, gx_error *error) {
    if (!device->weight_cache || gx_mutex_was_abandoned(&device->weight_cache->lock))
        device->weight_cache = gx_weight_cache_join(device->set->weight_caches, device->backend,
                                                    device->info, device->set->precision);
    return device->weight_cache ? GX_OK : gx_fail(error, GX_NO_MEMORY, "out of host memory");
}

gx_status gx_device_open_again(const gx_device_context *device, gx_device_options options,
                               gx_device **out, gx_error *error) {
    gx_weight_caches *weight_caches = device->set->weight_caches;
    gx_mutex_lock(&weight_caches->lock);
    offer_donor(weight_caches, &options);
    gx_status status = device->backend->open(&options, out, error);
    gx_mutex_unlock(&weight_caches->lock);
    return status;
}

static void close_context(gx_device_context *device) {
    gx_mutex_lock(&device->set->weight_caches->lock);
    withdraw_donor(device);
    gx_mutex_unlock(&device->set->weight_caches->lock);
    gx_device_trim(device);
    gx_device_free(device, &device->parameters.span);
    gx_weight_cache_leave(device->set->weight_caches, device->weight_cache, device->handle);
    gx_release(device->set->allocator, device->parameters.values);
    device->backend->close(device->handle);
}

void gx_device_replace(gx_device_context *device, gx_device *handle) {
    device->set->statistics->kernels_compiled += device->info->kernels_compiled;
    device->set->statistics->kernels_loaded += device->info->kernels_loaded;
    close_context(device);
    const gx_device_set *devices = device->set;
    gx_mutex_lock(&devices->weight_caches->lock);
    init_context(device, (gx_opened_device){device->backend, handle}, device->index, devices);
    gx_mutex_unlock(&devices->weight_caches->lock);
}

void gx_device_set_close(gx_device_set *devices) {
    while (devices->count > 0)
        close_context(&devices->items[--devices->count]);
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
