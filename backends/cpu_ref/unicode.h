/* UTF-8 text. */
#ifndef GX_BACKENDS_CPU_REF_UNICODE_H
#define GX_BACKENDS_CPU_REF_UNICODE_H

#include "base/memory.h"

/* A byte that starts no valid character stands for this plus its value. */
#define GX_STRAY_BYTE 0x110000

/* Takes the first character off a text that is not empty. */
int32_t gx_utf8_take(gx_string *text);

/* Copies of the strings with each letter in upper or in lower case. */
gx_status gx_utf8_change_case(gx_arena *arena, const gx_string *strings, int64_t count,
                              bool to_upper, const gx_string **out, gx_error *error);

#endif
