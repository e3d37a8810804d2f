/* What the oracle's loops share: elements, coordinates, and reading a node's arguments. */
#ifndef GX_BACKENDS_CPU_REF_SUPPORT_H
#define GX_BACKENDS_CPU_REF_SUPPORT_H

#include "backends/cpu_ref/families.h"
#include "base/checked.h"

/* ---- Ending early. Every loop over a tensor reports its steps. Not for other threads. ---- */

/* If the run is to end, jumps out of the loop, as running out of memory does. Else gives credit. */
void gx_ref_check_watch(const gx_ref_call *call);

/* Reports about how many steps have been taken, or are about to be. */
static inline void gx_ref_spend(const gx_ref_call *call, int64_t steps) {
    if (call->credit && (*call->credit -= steps + 1) < 0)
        gx_ref_check_watch(call);
}

/* Reports one, as the last clause of a loop: for (i = 0; i < count; i = gx_ref_next(call, i)) */
static inline int64_t gx_ref_next(const gx_ref_call *call, int64_t index) {
    gx_ref_spend(call, 0);
    return index + 1;
}

/* ---- Elements, by row-major position ---- */

static inline double gx_ref_real(const gx_tensor *tensor, int64_t position) {
    if (tensor->type == GX_F32)
        return ((const float *)tensor->data)[position];
    return gx_element_real(tensor->type, tensor->data, position);
}

static inline void gx_ref_set_real(const gx_tensor *tensor, int64_t position, double value) {
    if (tensor->type == GX_F32)
        ((float *)tensor->data)[position] = (float)value;
    else
        gx_element_set_real(tensor->type, tensor->data, position, value);
}

static inline int64_t gx_ref_integer(const gx_tensor *tensor, int64_t position) {
    return gx_element_integer(tensor->type, tensor->data, position);
}

static inline void gx_ref_set_integer(const gx_tensor *tensor, int64_t position, int64_t value) {
    gx_element_set_integer(tensor->type, tensor->data, position, value);
}

/* Copies `count` neighbouring elements between tensors of one type, whatever it is. */
void gx_ref_copy(const gx_tensor *to, int64_t to_position, const gx_tensor *from,
                 int64_t from_position, int64_t count);

/* Sets every element to zero bits, or to the empty string. */
void gx_ref_clear(const gx_tensor *tensor);

/* Orders two elements of one type: -1, 0 or 1. NaN is the greatest, and equal to itself. */
int gx_ref_compare(const gx_tensor *left, int64_t left_position, const gx_tensor *right,
                   int64_t right_position);

/* Fills `order` with the numbers below `count`, sorted by `compare`; equals keep their order.
 * `order` needs room for twice as many. */
void gx_ref_sort(const gx_ref_call *call, int64_t *order, int64_t count,
                 int (*compare)(const void *context, int64_t left, int64_t right),
                 const void *context);

/* All elements as doubles, in the call's arena, with room for one more. */
double *gx_ref_widen(const gx_ref_call *call, const gx_tensor *tensor);

/* ---- Coordinates ---- */

/* Visits a shape in row-major order:
 *     for (gx_ref_walk walk = gx_ref_walk_of(tensor); !walk.done; gx_ref_walk_on(call, &walk)) */
typedef struct gx_ref_walk {
    size_t rank;
    const int64_t *shape;
    int64_t at[GX_MAX_RANK];
    int64_t position;
    bool done;
} gx_ref_walk;

gx_ref_walk gx_ref_walk_shape(size_t rank, const int64_t *shape);
gx_ref_walk gx_ref_walk_of(const gx_tensor *tensor);

static inline void gx_ref_walk_next(gx_ref_walk *walk) {
    walk->position++;
    for (size_t axis = walk->rank; axis-- > 0;) {
        if (++walk->at[axis] < walk->shape[axis])
            return;
        walk->at[axis] = 0;
    }
    walk->done = true;
}

/* The same, and reports the step. */
static inline void gx_ref_walk_on(const gx_ref_call *call, gx_ref_walk *walk) {
    gx_ref_spend(call, 0);
    gx_ref_walk_next(walk);
}

static inline int64_t gx_ref_position(const gx_tensor *tensor, const int64_t *at) {
    int64_t position = 0;
    for (size_t axis = 0; axis < tensor->rank; axis++)
        position = position * tensor->shape[axis] + at[axis];
    return position;
}

/* The position in `tensor` when it is broadcast to a shape of `rank` axes. */
static inline int64_t gx_ref_broadcast(const gx_tensor *tensor, size_t rank, const int64_t *at) {
    const int64_t *own = at + (rank - tensor->rank);
    int64_t position = 0;
    for (size_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] != 1)
            position = position * tensor->shape[axis] + own[axis];
    return position;
}

/* The product of the sizes of axes `first` to `end` - 1. */
int64_t gx_ref_span(const gx_tensor *tensor, size_t first, size_t end);

/* ---- The node's arguments ---- */

/* NULL for one that is left out, or past the node's last. */
const gx_tensor *gx_ref_input(const gx_ref_call *call, size_t input);
gx_tensor *gx_ref_output(const gx_ref_call *call, size_t output);

/* The first element of an input, or `otherwise` if it is left out. */
double gx_ref_real_or(const gx_ref_call *call, size_t input, double otherwise);
int64_t gx_ref_integer_or(const gx_ref_call *call, size_t input, int64_t otherwise);

/* An axis that the shape rule has checked, counted from the front. */
size_t gx_ref_axis(int64_t axis, size_t rank);

typedef struct gx_ref_list {
    size_t count;
    const int64_t *items;
} gx_ref_list;

/* The integers in `input` if the node has that, else in `attribute`, which may be NULL. */
gx_ref_list gx_ref_ints(const gx_ref_call *call, size_t input, const char *attribute);

/* The list that gx_node_list_of() finds, as a vector. */
gx_tensor gx_ref_attribute(const gx_ref_call *call, const char *stem, gx_dtype type);

/* Keys, and the order that sorts them. */
typedef struct gx_ref_lookup {
    gx_tensor keys;
    int64_t count;
    const int64_t *order;
} gx_ref_lookup;

gx_ref_lookup gx_ref_lookup_of(const gx_ref_call *call, const gx_tensor *keys);

/* The position of the last key that equals an element, or -1. Integer keys suit any number. */
int64_t gx_ref_lookup_find(const gx_ref_lookup *lookup, const gx_tensor *tensor, int64_t position);

/* Checks an index that comes from data. With `wraps`, a negative one counts from the end. */
gx_status gx_ref_index(const gx_ref_call *call, int64_t index, int64_t size, bool wraps,
                       int64_t *out);

/* Makes an output that the shape rule left open, full of zeros. */
gx_status gx_ref_make(const gx_ref_call *call, size_t output, gx_dtype type, size_t rank,
                      const int64_t *shape);

#endif
