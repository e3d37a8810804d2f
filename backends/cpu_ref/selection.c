/* Operators whose output's size depends on the data: NonZero, Compress and Unique, and the parts of
 * their device forms, which ir/ops/selection.h defines. */
#include "backends/cpu_ref/support.h"

static bool is_set(const gx_tensor *tensor, int64_t position) {
    if (tensor->type == GX_STRING)
        return ((const gx_string *)tensor->data)[position].size > 0;
    return gx_ref_real(tensor, position) != 0;
}

/* A scalar counts as a vector of one. */
static gx_status run_non_zero(const gx_ref_call *call) {
    const gx_tensor *data = call->inputs[0];
    int64_t shape[] = {gx_max((int64_t)data->rank, 1), 0};
    int64_t count = gx_tensor_count(data);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i))
        shape[1] += is_set(data, i);
    GX_TRY(gx_ref_make(call, 0, GX_I64, 2, shape));
    int64_t found = 0;
    for (gx_ref_walk walk = gx_ref_walk_of(data); !walk.done; gx_ref_walk_on(call, &walk)) {
        if (!is_set(data, walk.position))
            continue;
        for (int64_t axis = 0; axis < shape[0]; axis = gx_ref_next(call, axis))
            gx_ref_set_integer(call->outputs, axis * shape[1] + found, walk.at[axis]);
        found++;
    }
    return GX_OK;
}

/* The first input as slices across the node's axis; without one, as single elements. */
typedef struct slices {
    const gx_ref_call *call;
    gx_tensor data;
    size_t axis;
    int64_t outer;
    int64_t count;
    int64_t inner;
} slices;

static slices slices_of(const gx_ref_call *call) {
    slices all = {call, *call->inputs[0]};
    if (gx_node_attribute(call->node, "axis", GX_ATTRIBUTE_INTS)) {
        all.axis = gx_ref_axis(gx_node_int(call->node, "axis", 0), all.data.rank);
    } else {
        int64_t count = gx_tensor_count(&all.data);
        all.data.rank = 1;
        all.data.shape = gx_arena_copy(call->arena, &count, 1, sizeof(count));
    }
    all.outer = gx_ref_span(&all.data, 0, all.axis);
    all.count = all.data.shape[all.axis];
    all.inner = gx_ref_span(&all.data, all.axis + 1, all.data.rank);
    return all;
}

static gx_status give_slices(const gx_ref_call *call, const slices *all, const int64_t *chosen,
                             int64_t count) {
    int64_t shape[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < all->data.rank; axis++)
        shape[axis] = axis == all->axis ? count : all->data.shape[axis];
    GX_TRY(gx_ref_make(call, 0, all->data.type, all->data.rank, shape));
    for (int64_t block = 0; count * all->inner > 0 && block < all->outer; block++)
        for (int64_t i = 0; i < count; i = gx_ref_next(call, i))
            gx_ref_copy(call->outputs, (block * count + i) * all->inner, &all->data,
                        (block * all->count + chosen[i]) * all->inner, all->inner);
    return GX_OK;
}

static gx_status run_compress(const gx_ref_call *call) {
    slices all = slices_of(call);
    const gx_tensor *condition = call->inputs[1];
    int64_t *chosen = GX_NEW_ARRAY(call->arena, int64_t, (size_t)condition->shape[0] + 1);
    int64_t count = 0;
    for (int64_t i = 0; i < condition->shape[0]; i = gx_ref_next(call, i))
        if (gx_ref_integer(condition, i))
            GX_TRY(gx_ref_index(call, i, all.count, false, &chosen[count++]));
    return give_slices(call, &all, chosen, count);
}

static int compare_slices(const void *context, int64_t left, int64_t right) {
    const slices *all = context;
    for (int64_t block = 0; all->inner > 0 && block < all->outer; block++) {
        for (int64_t i = 0; i < all->inner; i = gx_ref_next(all->call, i)) {
            int order = gx_ref_compare(&all->data, (block * all->count + left) * all->inner + i,
                                       &all->data, (block * all->count + right) * all->inner + i);
            if (order != 0)
                return order;
        }
    }
    return 0;
}

static gx_status give_list(const gx_ref_call *call, size_t output, const int64_t *items,
                           int64_t count) {
    if (!gx_ref_output(call, output))
        return GX_OK;
    GX_TRY(gx_ref_make(call, output, GX_I64, 1, &count));
    for (int64_t i = 0; i < count; i++)
        gx_ref_set_integer(&call->outputs[output], i, items[i]);
    return GX_OK;
}

static gx_status run_unique(const gx_ref_call *call) {
    slices all = slices_of(call);
    size_t room = (size_t)all.count + 1;
    int64_t *order = GX_NEW_ARRAY(call->arena, int64_t, 2 * room);
    int64_t *first_equal = GX_NEW_ARRAY(call->arena, int64_t, room);
    gx_ref_sort(call, order, all.count, compare_slices, &all);
    for (int64_t i = 0; i < all.count; i = gx_ref_next(call, i)) {
        bool repeats = i > 0 && compare_slices(&all, order[i - 1], order[i]) == 0;
        first_equal[order[i]] = repeats ? first_equal[order[i - 1]] : order[i];
    }

    int64_t *firsts = GX_NEW_ARRAY(call->arena, int64_t, room);
    int64_t *inverse = GX_NEW_ARRAY(call->arena, int64_t, room);
    int64_t *counts = GX_NEW_ARRAY(call->arena, int64_t, room);
    bool is_sorted = gx_node_int(call->node, "sorted", 1) != 0;
    int64_t distinct = 0;
    for (int64_t i = 0; i < all.count; i = gx_ref_next(call, i)) {
        int64_t slice = is_sorted ? order[i] : i;
        if (first_equal[slice] == slice) {
            firsts[distinct] = slice;
            inverse[slice] = distinct++;
        }
        inverse[slice] = inverse[first_equal[slice]];
        counts[inverse[slice]]++;
    }
    GX_TRY(give_list(call, 1, firsts, distinct));
    GX_TRY(give_list(call, 2, inverse, all.count));
    GX_TRY(give_list(call, 3, counts, distinct));
    return give_slices(call, &all, firsts, distinct);
}

/* ---- The parts ---- */

enum {
    WORD_BITS = 32
};

static gx_status run_tally(const gx_ref_call *call) {
    uint32_t *words = call->outputs[0].data;
    int64_t count = gx_tensor_count(call->inputs[0]);
    int64_t total = 0;
    gx_ref_clear(&call->outputs[0]);
    for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
        bool is_found = is_set(call->inputs[0], i);
        words[i / WORD_BITS] |= (uint32_t)is_found << i % WORD_BITS;
        total += is_found;
        gx_ref_set_integer(&call->outputs[1], i / WORD_BITS, total);
    }
    gx_ref_set_integer(&call->outputs[2], 0, total);
    return GX_OK;
}

static gx_status run_places(const gx_ref_call *call) {
    const uint32_t *words = call->inputs[0]->data;
    gx_ref_list shape = gx_ref_ints(call, 3, NULL);
    int64_t found = 0;
    for (gx_ref_walk walk = gx_ref_walk_shape(shape.count, shape.items); !walk.done;
         gx_ref_walk_on(call, &walk)) {
        if (!(words[walk.position / WORD_BITS] >> walk.position % WORD_BITS & 1))
            continue;
        for (int64_t axis = 0; axis < call->outputs->shape[0]; axis++)
            gx_ref_set_integer(call->outputs, axis * call->outputs->shape[1] + found,
                               walk.at[axis]);
        found++;
    }
    return GX_OK;
}

static gx_status run_group(const gx_ref_call *call) {
    slices all = slices_of(call);
    int64_t *order = GX_NEW_ARRAY(call->arena, int64_t, 2 * (size_t)all.count);
    gx_ref_sort(call, order, all.count, compare_slices, &all);
    for (int64_t i = 0; i < all.count; i = gx_ref_next(call, i)) {
        gx_ref_set_integer(&call->outputs[0], i, order[i]);
        gx_ref_set_integer(&call->outputs[1], i,
                           i == 0 || compare_slices(&all, order[i - 1], order[i]) != 0);
    }
    return GX_OK;
}

static const gx_ref_op parts[] = {
    {"Tally", run_tally}, {"Places", run_places}, {"Group", run_group}};

const gx_ref_family gx_ref_selection_parts = {"graphexec.auxiliary", parts, GX_COUNT(parts)};

static const gx_ref_op ops[] = {
    {"NonZero", run_non_zero},
    {"Compress", run_compress},
    {"Unique", run_unique},
};

const gx_ref_family gx_ref_selection = {"", ops, GX_COUNT(ops)};
