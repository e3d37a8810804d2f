/* Element types, and single elements of host data. */
#ifndef GX_BASE_DTYPE_H
#define GX_BASE_DTYPE_H

#include <graphexec.h>

/* Bits in an element (of a gx_string or gx_tensor too); 0 for GX_NONE and unknown numbers. */
size_t gx_dtype_bits(gx_dtype type);

bool gx_dtype_is_float(gx_dtype type);     /* of any width; complex is not */
bool gx_dtype_is_integer(gx_dtype type);   /* of any width; bool is not */
bool gx_dtype_is_signed(gx_dtype type);    /* a signed integer */
bool gx_dtype_is_numeric(gx_dtype type);   /* a float, an integer or bool */
bool gx_dtype_is_container(gx_dtype type); /* a sequence or a map */

/* Whether a tensor of this type is all in its `data`, with no pointers to more. */
bool gx_dtype_is_flat(gx_dtype type);

/* The least and the greatest finite value of a numeric type. */
double gx_dtype_lowest(gx_dtype type);
double gx_dtype_highest(gx_dtype type);

/* The bytes that `count` elements fill; false on overflow or a negative count. */
bool gx_dtype_bytes(gx_dtype type, int64_t count, size_t *out);

/* Element `index` of numeric data. As an integer, a uint64 keeps its bits and a float is cut
 * toward zero, saturating, with NaN as 0. */
double gx_element_real(gx_dtype type, const void *data, int64_t index);
int64_t gx_element_integer(gx_dtype type, const void *data, int64_t index);

/* Floats round once, to nearest even, and overflow as a Cast without `saturate` does. An integer
 * type takes the low bits of the value cut toward zero; bool takes whether it is not zero. */
void gx_element_set_real(gx_dtype type, void *data, int64_t index, double value);
void gx_element_set_integer(gx_dtype type, void *data, int64_t index, int64_t value);

/* Copies one element of any type, bit for bit; a string or a container shares its contents. */
void gx_element_copy(gx_dtype type, void *to, int64_t to_index, const void *from,
                     int64_t from_index);

#endif
