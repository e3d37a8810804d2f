#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#undef gx_fail
#undef gx_error_prefix

/* A long name must not push the cause out of the message. */
enum {
    LONGEST_PREFIX = 400
};

gx_status gx_fail(gx_error *error, gx_status status, const char *format, ...) {
    if (!error)
        return status;
    char message[sizeof error->message]; /* an argument may be the old message */
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(error->message, message, strlen(message) + 1);
    error->status = status;
    return status;
}

gx_status gx_error_prefix(gx_error *error, gx_status status, const char *format, ...) {
    if (!error)
        return status;
    char prefix[LONGEST_PREFIX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(prefix, sizeof prefix, format, arguments);
    va_end(arguments);
    if (strlen(prefix) + 2 + strlen(error->message) >= sizeof error->message) {
        error->status = status;
        return status;
    }
    return gx_fail(error, status, "%s: %s", prefix, error->message);
}
