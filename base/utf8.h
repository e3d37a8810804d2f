/* Characters of UTF-8 text. */
#ifndef GX_BASE_UTF8_H
#define GX_BASE_UTF8_H

#include <graphexec.h>

/* A byte that starts no valid character stands for this plus its value. */
#define GX_STRAY_BYTE 0x110000

/* Takes the first character off a text that is not empty. */
int32_t gx_utf8_take(gx_string *text);

/* Writes a character or a stray byte, and returns its length, which is at most 4. */
size_t gx_utf8_put(char *to, uint32_t code);

#endif
