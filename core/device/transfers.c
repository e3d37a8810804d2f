#include "core/device/transfers.h"

#include "core/device/context.h"

#include <string.h>

enum {
    FEWEST_PARAMETERS = 256,
    MOST_ZEROS = 1 << 20
};

static gx_span start_of(gx_span span, size_t bytes) {
    return (gx_span){span.block, span.offset, bytes};
}

gx_status gx_device_upload(gx_device_context *device, gx_span to, const void *from, size_t bytes,
                           gx_error *error) {
    if (bytes == 0)
        return GX_OK;
    device->is_busy = true;
    device->set->statistics->bytes_uploaded += bytes;
    return device->backend->write(device->handle, start_of(to, bytes), from, error);
}

gx_status gx_device_download(gx_device_context *device, gx_span from, void *to, size_t bytes,
                             gx_error *error) {
    if (bytes == 0)
        return GX_OK;
    device->set->statistics->bytes_downloaded += bytes;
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
    void *zeros = gx_allocate(device->set->allocator, size, 1);
    if (!zeros)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_status status = gx_device_reserve(device, &device->blocks.zeros, size, error);
    if (status == GX_OK)
        status = device->backend->write(device->handle, device->blocks.zeros, zeros, error);
    if (status != GX_OK)
        gx_device_free(device, &device->blocks.zeros);
    gx_release(device->set->allocator, zeros);
    return status;
}

gx_status gx_device_clear(gx_device_context *device, gx_span span, gx_error *error) {
    if (!device->blocks.zeros.block)
        GX_TRY(make_zeros(device, error));
    for (uint64_t done = 0; done < span.size; done += device->blocks.zeros.size) {
        uint64_t rest = span.size - done;
        GX_TRY(gx_device_copy_span(
            device, (gx_span){span.block, span.offset + done}, device->blocks.zeros,
            rest < device->blocks.zeros.size ? rest : device->blocks.zeros.size, error));
    }
    return GX_OK;
}

static gx_status grow_parameters(gx_device_context *device, size_t count, gx_error *error) {
    size_t capacity = count * 2 > FEWEST_PARAMETERS ? count * 2 : FEWEST_PARAMETERS;
    int64_t *values = gx_allocate(device->set->allocator, capacity, sizeof *values);
    if (!values)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_release(device->set->allocator, device->parameters.values);
    device->parameters.values = values;
    device->parameters.count = 0;
    gx_device_discard_all(device);
    return gx_device_reserve(device, &device->parameters.span, capacity * sizeof *values, error);
}

gx_status gx_device_write_parameters(gx_device_context *device, const int64_t *values, size_t count,
                                     gx_error *error) {
    size_t bytes = count * sizeof *values;
    if (!device->parameters.span.block || device->parameters.span.size < bytes)
        GX_TRY(grow_parameters(device, count, error));
    if (count == 0 || (count <= device->parameters.count &&
                       memcmp(values, device->parameters.values, bytes) == 0))
        return GX_OK;
    size_t held = count > device->parameters.count ? count : device->parameters.count;
    device->parameters.count = 0;
    device->is_busy = true;
    GX_TRY(device->backend->write(device->handle, start_of(device->parameters.span, bytes), values,
                                  error));
    memcpy(device->parameters.values, values, bytes);
    device->parameters.count = held;
    return GX_OK;
}
