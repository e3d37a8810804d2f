#include "core/options.h"

#include "base/memory.h"

#include <string.h>

gx_status gx_options_copy(void *out, size_t size, const void *given, gx_error *error) {
    size_t known = given ? *(const size_t *)given : 0;
    memset(out, 0, size);
    if (given && known < sizeof known)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the options' `size` is not set");
    if (given)
        memcpy(out, given, known < size ? known : size);
    *(size_t *)out = size;
    return GX_OK;
}

gx_status gx_load_options_read(const gx_load_options *given, gx_load_options *out,
                               gx_error *error) {
    GX_TRY(gx_options_copy(out, sizeof *out, given, error));
    if (!out->allocator)
        out->allocator = gx_allocator_default();
    if (!out->allocator->allocate || !out->allocator->release)
        return gx_fail(error, GX_INVALID_ARGUMENT, "the allocator lacks a function");
    return GX_OK;
}
