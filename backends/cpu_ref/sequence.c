/* Operators on sequences of tensors. A new sequence shares its members with the old. */
#include "backends/cpu_ref/support.h"

#include <inttypes.h>

static gx_tensor *members_of(const gx_tensor *sequence) {
    return sequence->data;
}

static gx_status make_sequence(const gx_ref_call *call, int64_t length) {
    return gx_ref_make(call, 0, GX_SEQUENCE, 1, &length);
}

/* The position in `input`, which is `last` at most, and also in its absence. */
static gx_status read_position(const gx_ref_call *call, size_t input, int64_t last, int64_t *out) {
    int64_t length = call->inputs[0]->shape[0];
    int64_t given = gx_ref_integer_or(call, input, last);
    *out = given < 0 ? given + length : given;
    if (*out < 0 || *out > last)
        return gx_fail(call->error, GX_FAULT,
                       "position %" PRId64 " is out of range for a sequence of length %" PRId64,
                       given, length);
    return GX_OK;
}

static gx_status run_construct(const gx_ref_call *call) {
    size_t count = gx_ref_input(call, 0) ? call->node->input_count : 0;
    GX_TRY(make_sequence(call, (int64_t)count));
    for (size_t input = 0; input < count; input++)
        members_of(call->outputs)[input] = *call->inputs[input];
    return GX_OK;
}

static gx_status run_insert(const gx_ref_call *call) {
    const gx_tensor *old = call->inputs[0];
    int64_t length = old->shape[0];
    int64_t position = 0;
    GX_TRY(read_position(call, 2, length, &position));
    if (length > 0 && members_of(old)->type != call->inputs[1]->type)
        return gx_fail(call->error, GX_INVALID_MODEL, "a sequence of %s cannot take a tensor of %s",
                       gx_dtype_name(members_of(old)->type), gx_dtype_name(call->inputs[1]->type));
    GX_TRY(make_sequence(call, length + 1));
    gx_ref_copy(call->outputs, 0, old, 0, position);
    members_of(call->outputs)[position] = *call->inputs[1];
    gx_ref_copy(call->outputs, position + 1, old, position, length - position);
    return GX_OK;
}

static gx_status run_erase(const gx_ref_call *call) {
    const gx_tensor *old = call->inputs[0];
    int64_t last = old->shape[0] - 1;
    int64_t position = 0;
    GX_TRY(read_position(call, 1, last, &position));
    GX_TRY(make_sequence(call, last));
    gx_ref_copy(call->outputs, 0, old, 0, position);
    gx_ref_copy(call->outputs, position, old, position + 1, last - position);
    return GX_OK;
}

static gx_status run_at(const gx_ref_call *call) {
    int64_t position = 0;
    GX_TRY(read_position(call, 1, call->inputs[0]->shape[0] - 1, &position));
    call->outputs[0] = members_of(call->inputs[0])[position];
    return GX_OK;
}

static gx_status run_length(const gx_ref_call *call) {
    gx_ref_set_integer(call->outputs, 0, call->inputs[0]->shape[0]);
    return GX_OK;
}

static gx_status read_part_sizes(const gx_ref_call *call, int64_t size, gx_ref_list *out) {
    const gx_tensor *given = gx_ref_input(call, 1);
    if (given && given->rank == 1) {
        *out = gx_ref_ints(call, 1, NULL);
        int64_t left = size;
        for (size_t part = 0; part < out->count && left >= 0; part++)
            left = out->items[part] < 0 ? -1 : left - out->items[part];
        if (left == 0)
            return GX_OK;
        return gx_fail(call->error, GX_FAULT, "the sizes of the parts do not add up to %" PRId64,
                       size);
    }
    int64_t each = gx_ref_integer_or(call, 1, 1);
    if (each < 1)
        return gx_fail(call->error, GX_FAULT,
                       "the size of the parts is %" PRId64 ", but must be positive", each);
    int64_t count = gx_ceil_div(size, each);
    int64_t *sizes = GX_NEW_ARRAY(call->arena, int64_t, (size_t)count + 1);
    for (int64_t part = 0; part < count; part++)
        sizes[part] = gx_min(each, size - part * each);
    *out = (gx_ref_list){(size_t)count, sizes};
    return GX_OK;
}

static gx_status run_split(const gx_ref_call *call) {
    const gx_tensor *whole = call->inputs[0];
    size_t axis = gx_ref_axis(gx_node_int(call->node, "axis", 0), whole->rank);
    bool keeps_axis = gx_ref_input(call, 1) || gx_node_int(call->node, "keepdims", 1);
    int64_t outer = gx_ref_span(whole, 0, axis);
    int64_t inner = gx_ref_span(whole, axis + 1, whole->rank);
    gx_ref_list sizes = {0};
    GX_TRY(read_part_sizes(call, whole->shape[axis], &sizes));
    GX_TRY(make_sequence(call, (int64_t)sizes.count));
    int64_t start = 0;
    for (size_t part = 0; part < sizes.count; start += sizes.items[part++]) {
        int64_t shape[GX_MAX_RANK] = {0};
        size_t rank = 0;
        for (size_t k = 0; k < whole->rank; k++)
            if (k != axis || keeps_axis)
                shape[rank++] = k == axis ? sizes.items[part] : whole->shape[k];
        gx_tensor *member = &members_of(call->outputs)[part];
        GX_TRY(gx_tensor_make(call->arena, whole->type, rank, shape, member, call->error));
        int64_t length = sizes.items[part] * inner;
        for (int64_t block = 0; length > 0 && block < outer; block = gx_ref_next(call, block))
            gx_ref_copy(member, block * length, whole, (block * whole->shape[axis] + start) * inner,
                        length);
    }
    return GX_OK;
}

/* Whether a member is like the first, but perhaps along `free_axis`. */
static bool fits_first(const gx_tensor *member, const gx_tensor *first, size_t free_axis) {
    bool fits = member->type == first->type && member->rank == first->rank;
    for (size_t axis = 0; fits && axis < first->rank; axis++)
        fits = axis == free_axis || member->shape[axis] == first->shape[axis];
    return fits;
}

static gx_status make_joined(const gx_ref_call *call, size_t axis, bool stacks) {
    const gx_tensor *members = members_of(call->inputs[0]);
    int64_t shape[GX_MAX_RANK] = {0};
    for (size_t k = 0; k < members->rank; k++)
        shape[stacks && k >= axis ? k + 1 : k] = members->shape[k];
    shape[axis] = 0;
    for (int64_t i = 0; i < call->inputs[0]->shape[0]; i = gx_ref_next(call, i))
        if (!fits_first(&members[i], members, stacks ? SIZE_MAX : axis) ||
            !gx_checked_add(shape[axis], stacks ? 1 : members[i].shape[axis], &shape[axis]))
            return gx_fail(call->error, GX_FAULT,
                           "member %" PRId64 " does not fit the first in type or shape", i);
    return gx_ref_make(call, 0, members->type, members->rank + stacks, shape);
}

static gx_status run_concat(const gx_ref_call *call) {
    const gx_tensor *members = members_of(call->inputs[0]);
    int64_t count = call->inputs[0]->shape[0];
    if (count == 0 || gx_dtype_bits(members->type) == 0 || members->type >= GX_SEQUENCE)
        return gx_fail(call->error, GX_FAULT, "the sequence holds no tensors");
    bool stacks = gx_node_int(call->node, "new_axis", 0) != 0;
    int64_t rank = (int64_t)members->rank + stacks;
    int64_t given = gx_node_int(call->node, "axis", 0);
    if (rank > GX_MAX_RANK || given < -rank || given >= rank)
        return gx_fail(call->error, GX_INVALID_MODEL,
                       "axis %" PRId64 " is out of range for rank %" PRId64, given, rank);
    size_t axis = gx_ref_axis(given, (size_t)rank);
    GX_TRY(make_joined(call, axis, stacks));
    int64_t total = gx_tensor_count(call->outputs);
    for (int64_t block = 0, written = 0; written < total; block++) {
        for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
            int64_t length = gx_ref_span(&members[i], axis, members->rank);
            gx_ref_copy(call->outputs, written, &members[i], block * length, length);
            written += length;
        }
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"SequenceEmpty", run_construct}, {"SequenceConstruct", run_construct},
    {"SequenceInsert", run_insert},   {"SequenceErase", run_erase},
    {"SequenceAt", run_at},           {"SequenceLength", run_length},
    {"SplitToSequence", run_split},   {"ConcatFromSequence", run_concat},
};

const gx_ref_family gx_ref_sequence = {"", ops, GX_COUNT(ops)};
