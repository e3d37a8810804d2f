/* The codebooks of bitsandbytes' formats. */
#ifndef GX_BASE_CODEBOOKS_H
#define GX_BASE_CODEBOOKS_H

#include <graphexec_blockwise.h>

#define GX_CODEBOOK_SIZE 16
#define GX_NESTED_CODES 256

/* A number gets `codes[k]`, where k is how many of the rising `limits` it exceeds. */
typedef struct gx_codebook {
    float values[GX_CODEBOOK_SIZE];
    bool has_sign_bit; /* the limits are on the magnitude, and a negative number adds 8 */
    size_t limit_count;
    float limits[GX_CODEBOOK_SIZE - 1];
    uint8_t codes[GX_CODEBOOK_SIZE];
} gx_codebook;

const gx_codebook *gx_codebook_of(gx_book book);

/* The rising values of the 8-bit codes of nested statistics. */
void gx_nested_codebook(float values[GX_NESTED_CODES]);

#endif
