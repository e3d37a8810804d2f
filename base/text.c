#include "base/text.h"

#include <stdio.h>
#include <string.h>

/* Lengthens the text and returns where the new bytes go. */
static char *extend(gx_text *text, size_t length) {
    if (text->size + length >= text->capacity) {
        size_t capacity = 2 * (text->size + length) + 64;
        char *bytes = gx_arena_alloc(text->arena, capacity, 1);
        if (text->size > 0)
            memcpy(bytes, text->bytes, text->size);
        text->bytes = bytes;
        text->capacity = capacity;
    }
    text->size += length;
    return text->bytes + text->size - length;
}

void gx_text_append(gx_text *text, const char *piece) {
    size_t length = strlen(piece);
    char *end = extend(text, length);
    memmove(end, piece, length + 1);
}

void gx_text_printf(gx_text *text, const char *format, ...) {
    char piece[GX_SHORT_TEXT];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(piece, sizeof piece, format, arguments);
    va_end(arguments);
    if (length < 0)
        return;
    char *end = extend(text, (size_t)length);
    if (length < GX_SHORT_TEXT) {
        memcpy(end, piece, (size_t)length + 1);
        return;
    }
    va_start(arguments, format);
    (void)vsnprintf(end, (size_t)length + 1, format, arguments);
    va_end(arguments);
}
