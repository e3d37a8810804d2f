/* Operators whose output's size depends on the data: NonZero, Compress and Unique. */
#include "backends/cpu/routines/routines.h"
#include "backends/cpu/sort.h"

#include <string.h>

/* A byte for each element, which is 0 where that is zero or empty. */
static const uint8_t *flags_of(const gx_routine_call *call, const gx_tensor *tensor) {
    gx_dtype type = tensor->type;
    if (type == GX_BOOL || type == GX_U8 || type == GX_I8)
        return tensor->data;
    int64_t count = gx_tensor_count(tensor);
    uint8_t *flags = gx_cpu_scratch(call, count, 1);
    if (type == GX_STRING)
        for (int64_t i = 0; i < count; i++)
            flags[i] = ((const gx_string *)tensor->data)[i].size > 0;
    else if (type == GX_F32)
        for (int64_t i = 0; i < count; i++)
            flags[i] = ((const uint32_t *)tensor->data)[i] << 1 != 0;
    else if (type == GX_I32)
        for (int64_t i = 0; i < count; i++)
            flags[i] = ((const int32_t *)tensor->data)[i] != 0;
    else if (type == GX_I64)
        for (int64_t i = 0; i < count; i++)
            flags[i] = ((const int64_t *)tensor->data)[i] != 0;
    else
        for (int64_t i = 0; i < count; i++)
            flags[i] = gx_element_real(type, tensor->data, i) != 0;
    return flags;
}

static uint64_t eight_flags(const uint8_t *flags) {
    uint64_t word = 0;
    memcpy(&word, flags, sizeof word);
    return word;
}

static int64_t count_set(const uint8_t *flags, int64_t count) {
    const uint64_t ones = UINT64_MAX / 255;
    int64_t found = 0;
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
        uint64_t word = eight_flags(flags + i);
        uint64_t is_set = ((((word & ones * 127) + ones * 127) | word) >> 7) & ones;
        found += (int64_t)(is_set * ones >> 56);
    }
    for (; i < count; i++)
        found += flags[i] != 0;
    return found;
}

/* Returns how many there are. It may write one more, which means nothing. */
static int64_t list_set(const uint8_t *flags, int64_t count, int64_t *positions) {
    int64_t found = 0;
    for (int64_t first = 0; first < count; first += 8) {
        int64_t end = gx_min(first + 8, count);
        if (end - first == 8 && eight_flags(flags + first) == 0)
            continue;
        for (int64_t i = first; i < end; i++) {
            positions[found] = i;
            found += flags[i] != 0;
        }
    }
    return found;
}

/* A scalar counts as a vector of one. */
static gx_status run_non_zero(const gx_routine_call *call) {
    const gx_tensor *data = call->inputs[0];
    const uint8_t *flags = flags_of(call, data);
    size_t last = data->rank > 0 ? data->rank - 1 : 0;
    int64_t width = data->rank > 0 ? data->shape[last] : 1;
    int64_t total = count_set(flags, gx_tensor_count(data));
    GX_TRY(gx_cpu_make_output(call, 0, GX_I64, 2, (int64_t[]){(int64_t)last + 1, total}));
    int64_t *out = call->outputs->data; /* its slack takes what list_set() writes past the end */
    int64_t at[GX_MAX_RANK] = {0};
    for (int64_t done = 0; done < total; flags += width) {
        int64_t found = list_set(flags, width, out + (int64_t)last * total + done);
        for (size_t axis = 0; axis < last; axis++)
            for (int64_t i = 0; i < found; i++)
                out[(int64_t)axis * total + done + i] = at[axis];
        done += found;
        for (size_t axis = last; axis-- > 0 && ++at[axis] == data->shape[axis];)
            at[axis] = 0;
    }
    return GX_OK;
}

/* ---- Slices ---- */

/* The first input as slices across the node's axis; without one, as single elements. */
typedef struct slices {
    const gx_tensor *data;
    size_t rank;
    size_t axis;
    int64_t outer;
    int64_t count;
    int64_t inner;
} slices;

static slices slices_of(const gx_routine_call *call) {
    const gx_tensor *data = call->inputs[0];
    if (!gx_node_attribute(call->node, "axis", GX_ATTRIBUTE_INTS))
        return (slices){data, 1, 0, 1, gx_tensor_count(data), 1};
    int64_t named = gx_node_int(call->node, "axis", 0);
    size_t axis = (size_t)(named < 0 ? named + (int64_t)data->rank : named);
    slices all = {data, data->rank, axis, 1, data->shape[axis], 1};
    for (size_t other = 0; other < data->rank; other++)
        if (other != axis)
            *(other < axis ? &all.outer : &all.inner) *= data->shape[other];
    return all;
}

static gx_status give_slices(const gx_routine_call *call, const slices *all, const int64_t *chosen,
                             int64_t count) {
    int64_t shape[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < all->rank; axis++)
        shape[axis] = axis == all->axis ? count : all->data->shape[axis];
    GX_TRY(gx_cpu_make_output(call, 0, all->data->type, all->rank, shape));
    size_t size = (size_t)all->inner * gx_dtype_bits(all->data->type) / 8;
    if (count > 0 && size > 0)
        gx_cpu_pick(&(gx_cpu_picking){call->outputs->data, all->data->data, size, all->count,
                                      chosen, count},
                    (gx_cpu_range){0, all->outer});
    gx_cpu_own_strings(call);
    return GX_OK;
}

static gx_status run_compress(const gx_routine_call *call) {
    slices all = slices_of(call);
    const uint8_t *flags = call->inputs[1]->data;
    int64_t length = call->inputs[1]->shape[0];
    int64_t *chosen = gx_cpu_scratch(call, count_set(flags, length) + 1, sizeof *chosen);
    int64_t count = list_set(flags, length, chosen);
    if (count > 0 && chosen[count - 1] >= all.count) {
        while (*chosen < all.count)
            chosen++;
        return gx_cpu_refuse_index(call, *chosen, all.count);
    }
    return give_slices(call, &all, chosen, count);
}

/* ---- Unique ---- */

enum {
    KEY_BYTES = 7 /* of a string, so that the key's last byte can tell how many it has */
};

/* The slices from `first` to `end` in the order, which agree up to `byte` of element `element`. */
typedef struct tie {
    int64_t first;
    int64_t end;
    int64_t element;
    size_t byte;
} tie;

static uint64_t key_of_text(gx_string text, size_t byte) {
    size_t left = text.size - byte;
    uint64_t key = 0;
    for (size_t i = 0; i < KEY_BYTES; i++)
        key = key << 8 | (i < left ? (uint8_t)text.bytes[byte + i] : 0);
    return key << 8 | gx_size_min(left, KEY_BYTES + 1);
}

static uint64_t key_at(const gx_tensor *data, int64_t position, size_t byte) {
    if (data->type == GX_F32)
        return gx_cpu_key_of_real(((const float *)data->data)[position]);
    if (data->type == GX_STRING)
        return key_of_text(((const gx_string *)data->data)[position], byte);
    if (gx_dtype_is_float(data->type))
        return gx_cpu_key_of_real(gx_element_real(data->type, data->data, position));
    int64_t number = data->type == GX_I64 ? ((const int64_t *)data->data)[position]
                                          : gx_element_integer(data->type, data->data, position);
    return (uint64_t)number ^ (data->type == GX_U64 ? 0 : UINT64_C(1) << 63);
}

static void sort_tie(const slices *all, tie tied, gx_cpu_keyed *order, gx_cpu_keyed *spare) {
    int64_t start = tied.element / all->inner * all->count * all->inner + tied.element % all->inner;
    int64_t count = tied.end - tied.first;
    order += tied.first;
    for (int64_t i = 0; i < count; i++)
        order[i].key = key_at(all->data, start + order[i].position * all->inner, tied.byte);
    if (gx_cpu_sort(order, spare, count) == spare)
        memcpy(order, spare, (size_t)count * sizeof *order);
}

/* Sorts by the first element, and then each tie by the next. `is_new` marks the places in the
 * order whose slice differs from the one before. */
static gx_status sort_slices(const gx_routine_call *call, const slices *all, gx_cpu_keyed *order,
                             bool *is_new) {
    gx_cpu_keyed *spare = gx_cpu_scratch(call, all->count, sizeof *spare);
    int64_t elements = all->outer * all->inner;
    GX_ARRAY(tie) ties = {0};
    if (elements > 0)
        GX_PUSH(call->scratch, ties, ((tie){0, all->count}));
    is_new[0] = true;
    for (int64_t cost = 0; ties.count > 0;) {
        tie tied = ties.items[--ties.count];
        if ((cost += tied.end - tied.first) > GX_CPU_TASK_COST) {
            GX_TRY(gx_cpu_check_watch(call));
            cost = 0;
        }
        sort_tie(all, tied, order, spare);
        for (int64_t first = tied.first, end = first; first < tied.end; first = end) {
            while (end < tied.end && order[end].key == order[first].key)
                end++;
            is_new[first] = true;
            bool goes_on = all->data->type == GX_STRING && (uint8_t)order[first].key > KEY_BYTES;
            tie finer = {first, end, tied.element + !goes_on, goes_on ? tied.byte + KEY_BYTES : 0};
            if (end - first > 1 && finer.element < elements)
                GX_PUSH(call->scratch, ties, finer);
        }
    }
    return GX_OK;
}

/* Returns the list to fill, whether or not the node has this output. */
static int64_t *give_list(const gx_routine_call *call, size_t output, const int64_t *count) {
    int64_t *items = gx_cpu_scratch(call, *count, sizeof *items);
    if (gx_cpu_output(call, output))
        call->outputs[output] =
            (gx_tensor){.type = GX_I64,
                        .rank = 1,
                        .shape = gx_arena_copy(call->scratch, count, 1, sizeof *count),
                        .data = items};
    return items;
}

static gx_status run_unique(const gx_routine_call *call) {
    slices all = slices_of(call);
    gx_cpu_keyed *order = gx_cpu_scratch(call, all.count, sizeof *order);
    bool *is_new = GX_NEW_ARRAY(call->scratch, bool, (size_t)all.count + 1);
    for (int64_t i = 0; i < all.count; i++)
        order[i].position = i;
    GX_TRY(sort_slices(call, &all, order, is_new));
    int64_t distinct = count_set((const uint8_t *)is_new, all.count);
    int64_t *firsts = give_list(call, 1, &distinct);
    int64_t *inverse = give_list(call, 2, &all.count);
    int64_t *counts = give_list(call, 3, &distinct);
    for (int64_t i = 0, group = -1; i < all.count; i++)
        inverse[order[i].position] = group += is_new[i];

    /* Each group's number in the outputs, plus one; 0 until its first slice is met. */
    int64_t *numbers = GX_NEW_ARRAY(call->scratch, int64_t, (size_t)distinct);
    bool is_sorted = gx_node_int(call->node, "sorted", 1) != 0;
    for (int64_t i = 0, met = 0; i < all.count; i++) {
        int64_t *number = &numbers[inverse[i]];
        if (*number == 0) {
            *number = is_sorted ? inverse[i] + 1 : ++met;
            firsts[*number - 1] = i;
            counts[*number - 1] = 0;
        }
        inverse[i] = *number - 1;
        counts[inverse[i]]++;
    }
    return give_slices(call, &all, firsts, distinct);
}

static const gx_cpu_routine routines[] = {
    {"NonZero", {NULL, run_non_zero}},
    {"Compress", {NULL, run_compress}, gx_cpu_has_whole_bytes},
    {"Unique", {NULL, run_unique}, gx_cpu_has_whole_bytes},
};

const gx_cpu_routine_family gx_cpu_selections = {"", routines, GX_COUNT(routines)};
