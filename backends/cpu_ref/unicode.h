/* The case of letters in UTF-8 text. */
#ifndef GX_BACKENDS_CPU_REF_UNICODE_H
#define GX_BACKENDS_CPU_REF_UNICODE_H

#include "base/memory.h"
#include "base/utf8.h"

/* Copies of the strings with each letter in upper or in lower case. `is_ascii` leaves all
 * letters outside ASCII as they are. */
gx_status gx_utf8_change_case(gx_arena *arena, const gx_string *strings, int64_t count,
                              bool to_upper, bool is_ascii, const gx_string **out, gx_error *error);

#endif
