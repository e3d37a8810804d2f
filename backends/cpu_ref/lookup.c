/* Lists in attributes, and finding elements in them. */
#include "backends/cpu_ref/support.h"
#include "ir/list.h"

gx_tensor gx_ref_attribute(const gx_ref_call *call, const char *stem, gx_dtype type) {
    gx_list list = gx_node_list_of(call->node, stem, type);
    return (gx_tensor){.type = list.count > 0 ? list.type : type,
                       .rank = 1,
                       .shape = gx_arena_copy(call->arena, &list.count, 1, sizeof(list.count)),
                       .data = (void *)list.data};
}

static int compare_keys(const void *context, int64_t left, int64_t right) {
    return gx_ref_compare(context, left, context, right);
}

gx_ref_lookup gx_ref_lookup_of(const gx_ref_call *call, const gx_tensor *keys) {
    int64_t count = gx_tensor_count(keys);
    int64_t *order = GX_NEW_ARRAY(call->arena, int64_t, 2 * (size_t)count + 1);
    gx_ref_sort(call, order, count, compare_keys, keys);
    return (gx_ref_lookup){*keys, count, order};
}

int64_t gx_ref_lookup_find(const gx_ref_lookup *lookup, const gx_tensor *tensor, int64_t position) {
    int64_t low = 0;
    int64_t high = lookup->count;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (gx_ref_compare(&lookup->keys, lookup->order[middle], tensor, position) <= 0)
            low = middle + 1;
        else
            high = middle;
    }
    bool is_found =
        low > 0 && gx_ref_compare(&lookup->keys, lookup->order[low - 1], tensor, position) == 0;
    return is_found ? lookup->order[low - 1] : -1;
}
