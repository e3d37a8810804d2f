/* Text that grows in an arena. */
#ifndef GX_BASE_TEXT_H
#define GX_BASE_TEXT_H

#include "base/memory.h"

/* Set `arena` and zero the rest. Once anything is added, `bytes` ends in a zero byte. */
typedef struct gx_text {
    gx_arena *arena;
    char *bytes;
    size_t size;
    size_t capacity;
} gx_text;

void gx_text_append(gx_text *text, const char *piece);
void gx_text_printf(gx_text *text, const char *format, ...) GX_PRINTF(2, 3);

#endif
