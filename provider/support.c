/* Statuses and scratch memory. */
#include "provider/provider.h"

#include <stdarg.h>
#include <stdio.h>

OrtStatus *ep_fail(const OrtApi *ort, OrtErrorCode code, const char *format, ...) {
    char message[2 * sizeof(gx_error)];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return ort->CreateStatus(code, message);
}

OrtStatus *ep_no_memory(const OrtApi *ort) {
    return ort->CreateStatus(ORT_FAIL, "graphexec: out of host memory");
}

static OrtErrorCode code_of(gx_status status) {
    switch (status) {
    case GX_INVALID_ARGUMENT:
    case GX_INVALID_INPUT:
    case GX_FAULT:
        return ORT_INVALID_ARGUMENT;
    case GX_INVALID_MODEL:
        return ORT_INVALID_GRAPH;
    case GX_UNSUPPORTED:
        return ORT_NOT_IMPLEMENTED;
    case GX_UNAVAILABLE:
    case GX_DEVICE_ERROR:
    case GX_DEVICE_LOST:
        return ORT_EP_FAIL;
    default:
        return ORT_FAIL;
    }
}

OrtStatus *ep_status(const OrtApi *ort, gx_status status, const gx_error *error) {
    return status == GX_OK ? NULL : ep_fail(ort, code_of(status), "graphexec: %s", error->message);
}

union ep_allocation {
    union ep_allocation *older;
    max_align_t alignment;
};

void *ep_allocate(ep_scratch *scratch, size_t count, size_t size) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > PTRDIFF_MAX)
        return NULL;
    union ep_allocation *made = calloc(1, sizeof *made + bytes);
    if (!made)
        return NULL;
    made->older = scratch->newest;
    scratch->newest = made;
    return made + 1;
}

void ep_scratch_free(ep_scratch *scratch) {
    while (scratch->newest) {
        union ep_allocation *older = scratch->newest->older;
        free(scratch->newest);
        scratch->newest = older;
    }
}
