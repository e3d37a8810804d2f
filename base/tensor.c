#include "base/tensor.h"

#include "base/checked.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

gx_status gx_tensor_measure(gx_dtype type, size_t rank, const int64_t *shape, size_t *bytes,
                            gx_error *error) {
    if (type != GX_NONE && gx_dtype_bits(type) == 0)
        return gx_fail(error, GX_UNSUPPORTED, "element type %d is unknown", (int)type);
    if (rank > GX_MAX_RANK)
        return gx_fail(error, GX_UNSUPPORTED, "rank %zu is above the limit of %d", rank,
                       GX_MAX_RANK);
    /* Zeros are left out of the product, so that the strides of an empty tensor fit too. */
    int64_t product = 1;
    bool is_empty = false;
    bool fits = true;
    for (size_t axis = 0; axis < rank; axis++) {
        if (shape[axis] < 0)
            return gx_fail(error, GX_FAULT, "axis %zu has the negative size %" PRId64, axis,
                           shape[axis]);
        is_empty = is_empty || shape[axis] == 0;
        fits = fits && gx_checked_mul(product, gx_max(shape[axis], 1), &product);
    }
    if (!fits || product > GX_MAX_ELEMENTS || !gx_dtype_bytes(type, is_empty ? 0 : product, bytes))
        return gx_fail(error, GX_NO_MEMORY, "a %s tensor of shape %s is too large",
                       gx_dtype_name(type), gx_shape_format(rank, shape).text);
    return GX_OK;
}

int64_t gx_tensor_count(const gx_tensor *tensor) {
    int64_t count = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    return count;
}

size_t gx_tensor_bytes(const gx_tensor *tensor) {
    size_t bytes = 0;
    return gx_dtype_bytes(tensor->type, gx_tensor_count(tensor), &bytes) ? bytes : 0;
}

bool gx_tensor_same_shape(const gx_tensor *left, const gx_tensor *right) {
    if (left->rank != right->rank)
        return false;
    return left->rank == 0 || memcmp(left->shape, right->shape, left->rank * sizeof(int64_t)) == 0;
}

bool gx_tensor_is_like(const gx_tensor *tensor, const gx_tensor *other) {
    return tensor->type == other->type && gx_tensor_same_shape(tensor, other);
}

gx_status gx_tensor_check_target(const gx_tensor *target, const gx_tensor *source, size_t *bytes,
                                 gx_error *error) {
    gx_dtype type = source->type;
    if (!gx_dtype_is_flat(type))
        return gx_fail(error, GX_INVALID_INPUT, "a value of type %s cannot be copied",
                       gx_dtype_name(type));
    bool has_shape = target->shape || target->rank == 0;
    if (target->type != type || !has_shape || !gx_tensor_same_shape(target, source))
        return gx_fail(error, GX_INVALID_INPUT, "the target must have type %s and shape %s",
                       gx_dtype_name(type), gx_shape_format(source->rank, source->shape).text);
    *bytes = gx_tensor_bytes(source);
    if (*bytes > 0 && !target->data)
        return gx_fail(error, GX_INVALID_INPUT, "the target has no data");
    return GX_OK;
}

gx_status gx_tensor_make(gx_arena *arena, gx_dtype type, size_t rank, const int64_t *shape,
                         gx_tensor *out, gx_error *error) {
    size_t bytes = 0;
    GX_TRY(gx_tensor_measure(type, rank, shape, &bytes, error));
    const int64_t *sizes = gx_arena_copy(arena, shape, rank, sizeof *shape);
    void *data = gx_arena_alloc(arena, bytes, 1);
    *out = (gx_tensor){.type = type, .rank = rank, .shape = sizes, .data = data};
    return GX_OK;
}

static gx_string clone_string(gx_arena *arena, gx_string string) {
    char *bytes = gx_arena_alloc(arena, string.size + 1, 1);
    if (string.size > 0)
        memcpy(bytes, string.bytes, string.size);
    return (gx_string){bytes, string.size};
}

gx_tensor gx_tensor_clone(gx_arena *arena, const gx_tensor *tensor) {
    gx_tensor copy = *tensor;
    copy.shape = gx_arena_copy(arena, tensor->shape, tensor->rank, sizeof *tensor->shape);
    copy.data = gx_arena_copy(arena, tensor->data, gx_tensor_bytes(tensor), 1);
    int64_t count = gx_tensor_count(tensor);
    if (copy.type == GX_STRING) {
        gx_string *strings = copy.data;
        for (int64_t index = 0; index < count; index++)
            strings[index] = clone_string(arena, strings[index]);
    } else if (gx_dtype_is_container(copy.type)) {
        gx_tensor *members = copy.data;
        for (int64_t index = 0; index < count; index++)
            members[index] = gx_tensor_clone(arena, &members[index]);
    }
    return copy;
}

gx_shape_text gx_shape_format(size_t rank, const int64_t *shape) {
    gx_shape_text out = {"["};
    size_t length = 1;
    for (size_t axis = 0; axis < rank && axis < GX_MAX_RANK; axis++) {
        char size[24] = "?";
        if (shape[axis] >= 0)
            (void)snprintf(size, sizeof size, "%" PRId64, shape[axis]);
        length += (size_t)snprintf(out.text + length, sizeof out.text - length, "%s%s",
                                   axis > 0 ? ", " : "", size);
    }
    out.text[length] = ']';
    return out;
}
