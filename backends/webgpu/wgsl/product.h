/* Sums of products in registers, which matmul and attention share. The inner loop's body is printed
 * unrolled, because wgpu adds a counter to every loop, and that keeps drivers from unrolling it. */
#ifndef GX_BACKENDS_WEBGPU_WGSL_PRODUCT_H
#define GX_BACKENDS_WEBGPU_WGSL_PRODUCT_H

#include "backends/webgpu/wgsl/writer.h"

#define GX_WGSL_QUAD 4
#define GX_WGSL_HALVES 8 /* float16 elements in the widest access */

/* Set the first three members and zero the rest. */
typedef struct gx_wgsl_product {
    gx_wgsl_writer *writer;
    gx_dtype type; /* of the sums */
    gx_vector_axis depth;
    GX_ARRAY(const gx_expr *)
    elements;               /* of one turn: each lane of each row, then of each column */
    gx_table bound_indices; /* the loop variables that have a value so far */
} gx_wgsl_product;

/* Neighbouring points of an axis. Those past its end repeat the last ones, so no read needs a test.
 */
typedef struct gx_wgsl_lines {
    size_t count;
    const gx_dim *indices[GX_MAX_LANES];
} gx_wgsl_lines;

/* `wanted`, or the extent where that is a smaller constant, but at least 1. */
int64_t gx_wgsl_at_most_extent(const gx_dim *extent, int64_t wanted);

/* A constant size itself, or the upper end of one of a few classes, for which it records guards. */
int64_t gx_wgsl_size_class(gx_wgsl_writer *writer, const gx_dim *size);

/* The least that is at least `value`. */
int64_t gx_wgsl_power_of_two(int64_t value);

void gx_wgsl_product_bind(gx_wgsl_product *product, const gx_dim *index, const char *name);

/* Up to `wanted` lines from `first`, which is a multiple of `wanted`. */
gx_wgsl_lines gx_wgsl_product_lines(gx_wgsl_product *product, gx_axis axis, const char *first,
                                    int64_t wanted);

/* Adds `operand` at each of the lines of `axis`: first the rows, then the columns. */
void gx_wgsl_product_add(gx_wgsl_product *product, const gx_expr *operand, gx_axis axis,
                         const gx_wgsl_lines *lines);

/* Declares `sum<row>_<column>`, and prints the loop that adds to them. */
void gx_wgsl_product_print(gx_wgsl_product *product, size_t rows, size_t columns,
                           const char *first_turn, const char *step);

/* Adds to the array `sums`, in which each row has `quads` quads of columns, the products of the
 * quads of depth `left<row>` and `right<column>`. */
void gx_wgsl_print_block_products(gx_printer *printer, int64_t rows, int64_t quads);

/* Starts the reads that the expressions surely make, but for those that wait for data. */
void gx_wgsl_print_early_reads(gx_printer *printer, const gx_expr *const *exprs, size_t count);

/* ---- epilogue.c ---- */

/* Notes a thread's loops for so many calls of `store_sums`. */
void gx_wgsl_note_stores(gx_wgsl_writer *writer, int64_t calls);

/* Writes `store_sums`, which runs the kernel's stores on those of four columns that exist. */
void gx_wgsl_write_store_sums(gx_wgsl_writer *writer, gx_dtype type);

/* Writes `store_block`, which does that for four rows, and has all their reads under way at once.
 */
void gx_wgsl_write_store_block(gx_wgsl_writer *writer, gx_dtype type);

#endif
