#include "backends/registry.h"

#include <stdio.h>
#include <string.h>

static const gx_backend *const built_in[GX_MAX_DEVICES] = {&gx_cuda_backend, &gx_webgpu_backend,
                                                           &gx_cpu_backend};

typedef struct choice {
    size_t count;
    const gx_backend *backends[GX_MAX_DEVICES];
    size_t usable_count; /* those named before the oracle, which takes every node */
} choice;

static bool is_named(gx_string name, const char *text) {
    return name.size == strlen(text) && memcmp(name.bytes, text, name.size) == 0;
}

static gx_status choose_one(choice *chosen, gx_string name, gx_error *error) {
    for (size_t index = 0; index < chosen->count; index++)
        if (is_named(name, chosen->backends[index]->name))
            return GX_OK;
    for (size_t index = 0; index < GX_COUNT(built_in); index++) {
        if (is_named(name, built_in[index]->name)) {
            chosen->backends[chosen->count++] = built_in[index];
            return GX_OK;
        }
    }
    return gx_fail(error, GX_INVALID_ARGUMENT,
                   "backend '%.*s' is unknown; choose from cuda, webgpu, cpu and cpu_ref",
                   (int)(name.size < 100 ? name.size : 100), name.bytes);
}

static gx_status choose_named(choice *chosen, const char *names, gx_error *error) {
    bool is_after_oracle = false;
    for (const char *rest = names;; rest++) {
        gx_string name = {rest, strcspn(rest, ",")};
        if (is_named(name, GX_ORACLE_NAME))
            is_after_oracle = true;
        else
            GX_TRY(choose_one(chosen, name, error));
        if (!is_after_oracle)
            chosen->usable_count = chosen->count;
        rest += name.size;
        if (*rest == '\0')
            return GX_OK;
    }
}

static gx_status choose(choice *chosen, const char *names, const char *target, gx_error *error) {
    if (names)
        GX_TRY(choose_named(chosen, names, error));
    if (target) {
        if (names && (chosen->usable_count == 0 || chosen->backends[0] != &gx_cuda_backend))
            return gx_fail(error, GX_INVALID_ARGUMENT, "a target needs cuda as the first backend");
        *chosen = (choice){1, {&gx_cuda_backend}, 1};
    } else if (!names) {
        memcpy((void *)chosen->backends, (const void *)built_in, sizeof built_in);
        chosen->count = chosen->usable_count = GX_COUNT(built_in);
    }
    return GX_OK;
}

static gx_status open_one(const gx_backend *backend, const gx_device_options *options,
                          bool is_required, bool is_usable, gx_device_list *list, gx_error *error) {
    gx_device *device = NULL;
    gx_error cause = {0}; /* a backend that is passed over leaves the caller's error alone */
    gx_status status = backend->open(options, &device, &cause);
    if (status == GX_UNAVAILABLE && !is_required)
        return GX_OK;
    if (status != GX_OK && error)
        *error = cause;
    if (status == GX_UNAVAILABLE)
        return gx_error_prefix(error, status, "backend %s is unavailable", backend->name);
    if (status != GX_OK)
        return gx_error_prefix(error, status, "backend %s", backend->name);
    if (is_usable && (is_required || !backend->info(device)->is_software))
        list->items[list->count++] = (gx_opened_device){backend, device};
    else
        backend->close(device);
    return GX_OK;
}

gx_status gx_registry_open(const char *names, const gx_backend *substitute,
                           const gx_device_options *options, gx_device_list *out, gx_error *error) {
    *out = (gx_device_list){0};
    choice chosen = {0};
    GX_TRY(choose(&chosen, names, options->target, error));
    gx_status status = GX_OK;
    for (size_t index = 0; index < chosen.count && status == GX_OK; index++) {
        const gx_backend *backend = chosen.backends[index];
        if (substitute && strcmp(substitute->name, backend->name) == 0)
            backend = substitute;
        bool is_implied = chosen.backends[index] == &gx_cuda_backend && options->cuda_device != 0;
        status = open_one(backend, options, names || options->target || is_implied,
                          index < chosen.usable_count, out, error);
    }
    while (status != GX_OK && out->count > 0) {
        const gx_opened_device *opened = &out->items[--out->count];
        opened->backend->close(opened->device);
    }
    return status;
}

const gx_backend *gx_registry_first(const char *names) {
    choice chosen = {0};
    bool is_chosen = choose(&chosen, names, NULL, NULL) == GX_OK && chosen.usable_count > 0;
    return is_chosen ? chosen.backends[0] : NULL;
}

const gx_backend *gx_registry_for_memory(gx_memory memory) {
    for (size_t index = 0; index < GX_COUNT(built_in) && memory != GX_MEMORY_HOST; index++)
        if (built_in[index]->memory == memory)
            return built_in[index];
    return NULL;
}

bool gx_backend_probe(size_t index, gx_backend_report *out) {
    if (!out)
        return false;
    if (index >= GX_COUNT(built_in)) {
        *out = (gx_backend_report){GX_ORACLE_NAME, true, true, "plain loops on the CPU"};
        return index == GX_COUNT(built_in);
    }
    const gx_backend *backend = built_in[index];
    *out = (gx_backend_report){backend->name};
    gx_device_options options = {.allocator = gx_allocator_default(), .threads = 1};
    gx_device *device = NULL;
    gx_error error = {0};
    if (backend->open(&options, &device, &error) != GX_OK) {
        (void)snprintf(out->detail, sizeof out->detail, "%s", error.message);
        return true;
    }
    const gx_device_info *info = backend->info(device);
    out->is_available = true;
    out->is_default = !info->is_software;
    (void)snprintf(out->detail, sizeof out->detail, "%s", info->description);
    backend->close(device);
    return true;
}
