/* Moving bytes to, from and within a device. */
#ifndef GX_CORE_DEVICE_TRANSFERS_H
#define GX_CORE_DEVICE_TRANSFERS_H

#include "backends/backend.h"

typedef struct gx_device_context gx_device_context;

/* The block from which kernels read the symbols. */
typedef struct gx_parameter_block {
    gx_span span;
    int64_t *values; /* the host's copy of its first `count` */
    size_t count;
} gx_parameter_block;

/* Each moves `bytes` bytes at the start of its spans. */
gx_status gx_device_upload(gx_device_context *device, gx_span to, const void *from, size_t bytes,
                           gx_error *error);
gx_status gx_device_download(gx_device_context *device, gx_span from, void *to, size_t bytes,
                             gx_error *error);
gx_status gx_device_copy_span(gx_device_context *device, gx_span to, gx_span from, size_t bytes,
                              gx_error *error);

gx_status gx_device_clear(gx_device_context *device, gx_span span, gx_error *error);

/* Makes the parameter block begin with these values; it is written only if it does not. */
gx_status gx_device_write_parameters(gx_device_context *device, const int64_t *values, size_t count,
                                     gx_error *error);

#endif
