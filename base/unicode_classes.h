/* Unicode's general categories and scripts, which cmake/unicode.cmake writes out. */
#ifndef GX_BASE_UNICODE_CLASSES_H
#define GX_BASE_UNICODE_CLASSES_H

#include <stdint.h>

typedef struct gx_unicode_class {
    const char *name;    /* such as "Lu" or "Greek" */
    const int32_t *ends; /* the first and last character of each range, and then -1 */
} gx_unicode_class;

/* Each ends with a NULL name. Both are empty in a build that lacked Unicode's data. */
extern const gx_unicode_class gx_unicode_categories[];
extern const gx_unicode_class gx_unicode_scripts[];

#endif
