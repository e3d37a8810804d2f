#include "backends/cpu_ref/support.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* The credit stays negative only if the run is to end. */
void gx_ref_check_watch(const gx_ref_call *call) {
    const int64_t steps_between_checks = 1 << 14;
    if (gx_watch_check(call->watch, NULL) != GX_OK)
        gx_arena_give_up(call->arena);
    *call->credit = steps_between_checks;
}

void gx_ref_copy(const gx_tensor *to, int64_t to_position, const gx_tensor *from,
                 int64_t from_position, int64_t count) {
    size_t width = gx_dtype_bits(to->type) / 8;
    if (width > 0 && count > 0) {
        memcpy((char *)to->data + (size_t)to_position * width,
               (const char *)from->data + (size_t)from_position * width, (size_t)count * width);
        return;
    }
    for (int64_t i = 0; i < count; i++)
        gx_element_copy(to->type, to->data, to_position + i, from->data, from_position + i);
}

void gx_ref_clear(const gx_tensor *tensor) {
    int64_t count = gx_tensor_count(tensor);
    if (tensor->type == GX_STRING) {
        for (int64_t i = 0; i < count; i++)
            ((gx_string *)tensor->data)[i] = (gx_string){"", 0};
    } else if (count > 0) {
        memset(tensor->data, 0, gx_tensor_bytes(tensor));
    }
}

static int compare_strings(gx_string left, gx_string right) {
    size_t shared = left.size < right.size ? left.size : right.size;
    int order = shared > 0 ? memcmp(left.bytes, right.bytes, shared) : 0;
    if (order != 0)
        return order < 0 ? -1 : 1;
    return (left.size > right.size) - (left.size < right.size);
}

static int compare_reals(double left, double right) {
    if (isnan(left) || isnan(right))
        return (isnan(left) != 0) - (isnan(right) != 0);
    return (left > right) - (left < right);
}

int gx_ref_compare(const gx_tensor *left, int64_t left_position, const gx_tensor *right,
                   int64_t right_position) {
    if (left->type == GX_STRING)
        return compare_strings(((const gx_string *)left->data)[left_position],
                               ((const gx_string *)right->data)[right_position]);
    if (gx_dtype_is_float(left->type))
        return compare_reals(gx_ref_real(left, left_position), gx_ref_real(right, right_position));
    int64_t first = gx_ref_integer(left, left_position);
    int64_t second = gx_ref_integer(right, right_position);
    if (left->type == GX_U64)
        return ((uint64_t)first > (uint64_t)second) - ((uint64_t)first < (uint64_t)second);
    return (first > second) - (first < second);
}

void gx_ref_sort(const gx_ref_call *call, int64_t *order, int64_t count,
                 int (*compare)(const void *context, int64_t left, int64_t right),
                 const void *context) {
    int64_t *runs = order + count;
    for (int64_t i = 0; i < count; i++)
        order[i] = i;
    for (int64_t width = 1; width < count; width *= 2) {
        memcpy(runs, order, (size_t)count * sizeof(*order));
        for (int64_t first = 0; first + width < count; first += 2 * width) {
            int64_t middle = first + width;
            int64_t end = gx_min(middle + width, count);
            int64_t left = first;
            int64_t right = middle;
            for (int64_t i = first; i < end; i = gx_ref_next(call, i)) {
                bool takes_left = right == end ||
                                  (left < middle && compare(context, runs[left], runs[right]) <= 0);
                order[i] = takes_left ? runs[left++] : runs[right++];
            }
        }
    }
}

double *gx_ref_widen(const gx_ref_call *call, const gx_tensor *tensor) {
    int64_t count = gx_tensor_count(tensor);
    double *wide = GX_NEW_ARRAY(call->arena, double, (size_t)count + 1);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i))
        wide[i] = gx_ref_real(tensor, i);
    return wide;
}

gx_ref_walk gx_ref_walk_shape(size_t rank, const int64_t *shape) {
    gx_ref_walk walk = {.rank = rank, .shape = shape};
    for (size_t axis = 0; axis < rank; axis++)
        walk.done = walk.done || shape[axis] == 0;
    return walk;
}

gx_ref_walk gx_ref_walk_of(const gx_tensor *tensor) {
    return gx_ref_walk_shape(tensor->rank, tensor->shape);
}

int64_t gx_ref_span(const gx_tensor *tensor, size_t first, size_t end) {
    int64_t span = 1;
    for (size_t axis = first; axis < end; axis++)
        if (!gx_checked_mul(span, tensor->shape[axis], &span))
            return 0; /* only an empty tensor can have such sizes */
    return span;
}

const gx_tensor *gx_ref_input(const gx_ref_call *call, size_t input) {
    return input < call->node->input_count ? call->inputs[input] : NULL;
}

gx_tensor *gx_ref_output(const gx_ref_call *call, size_t output) {
    return gx_node_has_output(call->node, output) ? &call->outputs[output] : NULL;
}

double gx_ref_real_or(const gx_ref_call *call, size_t input, double otherwise) {
    const gx_tensor *tensor = gx_ref_input(call, input);
    return tensor ? gx_ref_real(tensor, 0) : otherwise;
}

int64_t gx_ref_integer_or(const gx_ref_call *call, size_t input, int64_t otherwise) {
    const gx_tensor *tensor = gx_ref_input(call, input);
    return tensor ? gx_ref_integer(tensor, 0) : otherwise;
}

size_t gx_ref_axis(int64_t axis, size_t rank) {
    return axis >= 0 ? (size_t)axis : rank - (size_t)-axis;
}

gx_ref_list gx_ref_ints(const gx_ref_call *call, size_t input, const char *attribute) {
    const gx_tensor *tensor = gx_ref_input(call, input);
    if (!tensor) {
        const gx_attribute *list =
            attribute ? gx_node_attribute(call->node, attribute, GX_ATTRIBUTE_INTS) : NULL;
        return list ? (gx_ref_list){list->count, list->ints} : (gx_ref_list){0};
    }
    int64_t count = gx_tensor_count(tensor);
    int64_t *items = GX_NEW_ARRAY(call->arena, int64_t, (size_t)count + 1);
    for (int64_t i = 0; i < count; i++)
        items[i] = gx_ref_integer(tensor, i);
    return (gx_ref_list){(size_t)count, items};
}

gx_status gx_ref_index(const gx_ref_call *call, int64_t index, int64_t size, bool wraps,
                       int64_t *out) {
    *out = 0;
    if (index >= size || index < (wraps ? -size : 0))
        return gx_fail(call->error, GX_FAULT,
                       "index %" PRId64 " is out of range for an axis of size %" PRId64, index,
                       size);
    *out = index < 0 ? index + size : index;
    return GX_OK;
}

gx_status gx_ref_make(const gx_ref_call *call, size_t output, gx_dtype type, size_t rank,
                      const int64_t *shape) {
    return gx_tensor_make(call->arena, type, rank, shape, &call->outputs[output], call->error);
}
