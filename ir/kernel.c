#include "ir/kernel.h"

typedef struct kernel_visitor {
    gx_algebra *algebra;
    void (*visit)(void *context, const gx_expr *expr);
    void *context;
} kernel_visitor;

static void visit_if_any(const kernel_visitor *walk, const gx_expr *expr) {
    if (expr)
        gx_expr_visit(walk->algebra, expr, walk->visit, walk->context);
}

static void visit_stores(const kernel_visitor *walk, gx_stores stores) {
    for (size_t i = 0; i < stores.count; i++) {
        visit_if_any(walk, stores.items[i].condition);
        visit_if_any(walk, stores.items[i].value);
        gx_dim_visit(walk->algebra, stores.items[i].offset, walk->visit, walk->context);
    }
}

void gx_kernel_visit(gx_algebra *algebra, const gx_kernel *kernel,
                     void (*visit)(void *context, const gx_expr *expr), void *context) {
    const kernel_visitor walk = {algebra, visit, context};
    const gx_expr *const parts[] = {
        kernel->matmul.left,    kernel->matmul.right,     kernel->attention.queries,
        kernel->attention.keys, kernel->attention.values, kernel->attention.score,
        kernel->value};
    for (size_t i = 0; i < GX_COUNT(parts); i++)
        visit_if_any(&walk, parts[i]);
    for (size_t i = 0; i < kernel->fold_count; i++)
        visit_if_any(&walk, kernel->folds[i]);
    for (size_t i = 0; i < GX_APPEND_COUNT; i++)
        if (kernel->attention.appends[i].store.value)
            visit_stores(&walk, (gx_stores){&kernel->attention.appends[i].store, 1});
    for (size_t i = 0; i < kernel->attention.side_count; i++)
        visit_stores(&walk, (gx_stores){&kernel->attention.cold_appends[i].store, 1});
    visit_stores(&walk, kernel->row_stores);
    visit_stores(&walk, kernel->stores);
}

const char *gx_kernel_kind_name(gx_kernel_kind kind) {
    static const char *const names[] = {"map",     "row",        "scan",   "sort",
                                        "scatter", "recurrence", "matmul", "attention"};
    return names[kind];
}
