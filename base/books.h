/* The code books of bitsandbytes' formats. */
#ifndef GX_BASE_BOOKS_H
#define GX_BASE_BOOKS_H

#include <graphexec_blockwise.h>

#define GX_BOOK_CODES 16
#define GX_NESTED_CODES 256

/* A number gets `codes[k]`, where k is how many of the rising `limits` it exceeds. */
typedef struct gx_code_book {
    float values[GX_BOOK_CODES];
    bool has_sign_bit; /* the limits are on the magnitude, and a negative number adds 8 */
    size_t limit_count;
    float limits[GX_BOOK_CODES - 1];
    uint8_t codes[GX_BOOK_CODES];
} gx_code_book;

const gx_code_book *gx_code_book_of(gx_book book);

/* The rising values of the 8-bit codes of nested statistics. */
void gx_nested_book(float values[GX_NESTED_CODES]);

#endif
