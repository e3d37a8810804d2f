/* Tensors on the host. */
#ifndef GX_BASE_TENSOR_H
#define GX_BASE_TENSOR_H

#include "base/dtype.h"
#include "base/memory.h"

#define GX_MAX_RANK 16

/* Far above any memory, and far enough below 2^63 that positions can be padded, rounded up or
 * counted in bits without overflowing. */
#define GX_MAX_ELEMENTS (INT64_C(1) << 48)

/* Checks a type, a rank and sizes, and gives the bytes that they fill. */
gx_status gx_tensor_measure(gx_dtype type, size_t rank, const int64_t *shape, size_t *bytes,
                            gx_error *error);

/* For tensors that have passed gx_tensor_measure(). */
int64_t gx_tensor_count(const gx_tensor *tensor);
size_t gx_tensor_bytes(const gx_tensor *tensor);
bool gx_tensor_same_shape(const gx_tensor *left, const gx_tensor *right);
bool gx_tensor_is_like(const gx_tensor *tensor, const gx_tensor *other); /* in type and shape */

/* Checks that the caller's `target` can take the data of a sound tensor, and gives its bytes. */
gx_status gx_tensor_check_target(const gx_tensor *target, const gx_tensor *source, size_t *bytes,
                                 gx_error *error);

/* A tensor of zeros in `arena`, with its own copy of `shape`. */
gx_status gx_tensor_make(gx_arena *arena, gx_dtype type, size_t rank, const int64_t *shape,
                         gx_tensor *out, gx_error *error);

/* A copy that shares nothing, strings and the members of containers included. */
gx_tensor gx_tensor_clone(gx_arena *arena, const gx_tensor *tensor);

/* A shape as messages show it, "[2, 3]", with "?" for a negative size. */
typedef struct gx_shape_text {
    char text[GX_MAX_RANK * 22 + 4];
} gx_shape_text;

gx_shape_text gx_shape_format(size_t rank, const int64_t *shape);

#endif
