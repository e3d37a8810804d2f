/* The built-in backends, and the choice among them. */
#ifndef GX_BACKENDS_REGISTRY_H
#define GX_BACKENDS_REGISTRY_H

#include "backends/backend.h"

#define GX_MAX_DEVICES 3
#define GX_ORACLE_NAME "cpu_ref"

typedef struct gx_opened_device {
    const gx_backend *backend;
    gx_device *device;
} gx_opened_device;

/* In order of preference. The oracle follows the last. */
typedef struct gx_device_list {
    size_t count;
    gx_opened_device items[GX_MAX_DEVICES];
} gx_device_list;

/* Opens the devices that `names` lists, or if it is NULL those that are there and are not
 * emulated. `substitute`, if not NULL, takes the place of the backend that has its name. On
 * failure nothing is left open. */
gx_status gx_registry_open(const char *names, const gx_backend *substitute,
                           const gx_device_options *options, gx_device_list *out, gx_error *error);

/* The backend that would be opened first, or NULL if `names` is wrong or starts with the oracle. */
const gx_backend *gx_registry_first(const char *names);

/* The backend whose devices deal in this memory; NULL for the host's, or an unknown one. */
const gx_backend *gx_registry_for_memory(gx_memory memory);

#endif
