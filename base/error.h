/* Reporting failures. The place that fails says what; each caller adds where. */
#ifndef GX_BASE_ERROR_H
#define GX_BASE_ERROR_H

#include <graphexec.h>

#define GX_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define GX_PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

#define GX_TRY(call)                                                                               \
    do {                                                                                           \
        gx_status gx_tried = (call);                                                               \
        if (gx_tried != GX_OK)                                                                     \
            return gx_tried;                                                                       \
    } while (0)

/* Both return `status`, accept a NULL `error`, and never allocate. */
gx_status gx_fail(gx_error *error, gx_status status, const char *format, ...) GX_PRINTF(3, 4);

/* Puts the text and ": " before the message. */
gx_status gx_error_prefix(gx_error *error, gx_status status, const char *format, ...)
    GX_PRINTF(3, 4);

/* The analyser sees one file at a time, and would take a failure for a possible success. */
#ifdef __clang_analyzer__
static inline gx_status gx_known_status(gx_status returned, gx_status status) {
    (void)returned;
    return status;
}
#define gx_fail(error, status, ...) gx_known_status((gx_fail)(error, status, __VA_ARGS__), status)
#define gx_error_prefix(error, status, ...)                                                        \
    gx_known_status((gx_error_prefix)(error, status, __VA_ARGS__), status)
#endif

#endif
