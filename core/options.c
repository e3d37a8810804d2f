#include "core/options.h"

#include <string.h>

enum {
    LARGEST_STRUCT = 4096
};

gx_status gx_options_copy(void *out, size_t size, const void *given, gx_error *error) {
    size_t given_size = given ? *(const size_t *)given : 0;
    memset(out, 0, size);
    if (given && (given_size < sizeof given_size || given_size > LARGEST_STRUCT))
        return gx_fail(error, GX_INVALID_ARGUMENT, "the struct's `size` is not set to its sizeof");
    for (size_t offset = size; offset < given_size; offset++)
        if (((const char *)given)[offset] != 0)
            return gx_fail(error, GX_UNSUPPORTED,
                           "the struct sets a member that is newer than graphexec %s",
                           gx_version());
    if (given)
        memcpy(out, given, given_size < size ? given_size : size);
    *(size_t *)out = size;
    return GX_OK;
}

void gx_options_keep_texts(gx_options *options, gx_arena *arena) {
    const char **texts[] = {&options->backends, &options->cache_folder, &options->kernel_file};
    for (size_t index = 0; index < GX_COUNT(texts); index++)
        if (*texts[index])
            *texts[index] = gx_arena_printf(arena, "%s", *texts[index]);
}

gx_status gx_load_options_read(const gx_load_options *given, gx_load_options *out,
                               gx_error *error) {
    GX_TRY(gx_options_copy(out, sizeof *out, given, error));
    if (!out->allocator)
        out->allocator = gx_allocator_default();
    if (!out->allocator->allocate || !out->allocator->release)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the allocator lacks a function");
    if (out->initializer_count > 0 && !out->initializers)
        return gx_fail(error, GX_INVALID_ARGUMENT, "`initializers` is NULL");
    return GX_OK;
}
