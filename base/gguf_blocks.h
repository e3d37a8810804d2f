/* The block formats of GGUF, as DequantizePacked names them. */
#ifndef GX_BASE_GGUF_BLOCKS_H
#define GX_BASE_GGUF_BLOCKS_H

#include <stdint.h>

typedef struct gx_gguf_format {
    const char *name;
    int values; /* in a block */
    int bytes;  /* likewise */
    float (*value_at)(const uint8_t *block, int index);
} gx_gguf_format;

/* NULL for an unknown name, and for the IQ1, IQ2 and IQ3 formats, which need lattice tables. */
const gx_gguf_format *gx_gguf_format_named(const char *name);

#endif
