#include "ir/kernel.h"

typedef GX_ARRAY(gx_store) store_list;

size_t gx_kernel_axes(const gx_kernel *kernel, gx_axis out[GX_MAX_KERNEL_AXES]) {
    size_t count = 0;
    out[count++] = kernel->batch;
    out[count++] = kernel->row;
    out[count++] = kernel->column;
    if (kernel->kind == GX_KERNEL_RECURRENCE) {
        out[count++] = kernel->recurrence.step;
    } else if (kernel->kind == GX_KERNEL_SORT && kernel->sort.among.extent) {
        out[count++] = kernel->sort.among;
    } else if (kernel->kind == GX_KERNEL_MATMUL) {
        out[count++] = kernel->matmul.depth;
    } else if (kernel->kind == GX_KERNEL_ATTENTION) {
        out[count++] = kernel->attention.depth;
        out[count++] = kernel->attention.key;
    } else if (kernel->kind == GX_KERNEL_DELTA_RULE) {
        out[count++] = kernel->delta_rule.depth;
    }
    return count;
}

static void add_stores(gx_arena *arena, store_list *list, gx_stores stores) {
    for (size_t i = 0; i < stores.count; i++)
        GX_PUSH(arena, *list, stores.items[i]);
}

static void add_appends(gx_arena *arena, store_list *list, const gx_fused_append *appends,
                        size_t count) {
    for (size_t i = 0; i < count; i++)
        if (appends[i].store.value)
            GX_PUSH(arena, *list, appends[i].store);
}

gx_stores gx_kernel_all_stores(gx_arena *arena, const gx_kernel *kernel) {
    store_list list = {0};
    if (kernel->kind == GX_KERNEL_ROW) {
        add_stores(arena, &list, kernel->rowwise.stores);
    } else if (kernel->kind == GX_KERNEL_ATTENTION) {
        add_appends(arena, &list, kernel->attention.appends, GX_APPEND_COUNT);
        add_appends(arena, &list, kernel->attention.cold_appends, kernel->attention.cold_count);
    } else if (kernel->kind == GX_KERNEL_DELTA_RULE) {
        add_stores(arena, &list, kernel->delta_rule.state_stores);
    } else {
        return kernel->stores;
    }
    add_stores(arena, &list, kernel->stores);
    return (gx_stores){list.items, list.count};
}

bool gx_slot_is_constant(const gx_kernel *kernel, size_t slot) {
    gx_buffer_role role = kernel->slots[slot].buffer->role;
    return !kernel->slots[slot].is_written &&
           (role == GX_BUFFER_CONSTANT || role == GX_BUFFER_PREPARED);
}

/* What the kernel computes before its stores; those that it lacks are NULL. */
typedef struct kernel_inputs {
    const gx_expr *items[9];
} kernel_inputs;

static kernel_inputs inputs_of_attention(const gx_attention *attention) {
    const gx_key_range *range = &attention->key_range;
    return (kernel_inputs){{attention->queries.value, attention->keys.value,
                            attention->values.value, attention->score, range->dense_score,
                            range->start, range->end, range->is_dense, attention->weight}};
}

static kernel_inputs inputs_of_delta_rule(const gx_delta_rule *rule) {
    return (kernel_inputs){
        {rule->key, rule->query, rule->value, rule->decay, rule->rate, rule->past}};
}

static kernel_inputs inputs_of(const gx_kernel *kernel) {
    switch (kernel->kind) {
    case GX_KERNEL_SCAN:
        return (kernel_inputs){{kernel->scan.value, kernel->scan.start}};
    case GX_KERNEL_SORT:
        return (kernel_inputs){{kernel->sort.value}};
    case GX_KERNEL_GREEDY:
        return (kernel_inputs){
            {kernel->greedy.is_candidate, kernel->greedy.conflict, kernel->greedy.limit}};
    case GX_KERNEL_MATMUL:
        return (kernel_inputs){
            {kernel->matmul.left.value, kernel->matmul.right.value, kernel->matmul.totals}};
    case GX_KERNEL_ATTENTION:
        return inputs_of_attention(&kernel->attention);
    case GX_KERNEL_DELTA_RULE:
        return inputs_of_delta_rule(&kernel->delta_rule);
    default:
        return (kernel_inputs){0};
    }
}

void gx_kernel_visit(gx_algebra *algebra, const gx_kernel *kernel,
                     void (*visit)(void *context, const gx_expr *expr), void *context) {
    const kernel_inputs inputs = inputs_of(kernel);
    for (size_t i = 0; i < GX_COUNT(inputs.items); i++)
        if (inputs.items[i])
            gx_expr_visit(algebra, inputs.items[i], visit, context);
    if (kernel->needed_batches)
        gx_expr_visit(algebra, kernel->needed_batches, visit, context);
    if (kernel->needed_rows)
        gx_expr_visit(algebra, kernel->needed_rows, visit, context);
    for (size_t i = 0; i < kernel->fold_count; i++)
        gx_expr_visit(algebra, kernel->folds[i], visit, context);
    const gx_stores stores = gx_kernel_all_stores(gx_algebra_arena(algebra), kernel);
    for (size_t i = 0; i < stores.count; i++) {
        if (stores.items[i].condition)
            gx_expr_visit(algebra, stores.items[i].condition, visit, context);
        gx_expr_visit(algebra, stores.items[i].value, visit, context);
        gx_dim_visit(algebra, stores.items[i].offset, visit, context);
    }
}

const char *gx_kernel_kind_name(gx_kernel_kind kind) {
    static const char *const names[] = {"map",       "row",        "scan",   "sort",
                                        "scatter",   "recurrence", "greedy", "matmul",
                                        "attention", "delta_rule"};
    return names[kind];
}
