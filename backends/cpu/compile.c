/* Chooses which way each part of a kernel runs, and makes its nodes. */
#include "backends/cpu/nodes.h"
#include "base/dtype.h"

/* A kernel's argument lies in a buffer of the thread's, which gets the slot after the last. */
static const gx_expr *argument_to_read(void *context, const gx_expr *expr) {
    const gx_cpu_builder *build = context;
    const gx_kernel *kernel = build->program->kernel;
    if (expr->op != GX_EXPR_ARGUMENT)
        return expr;
    gx_dtype stored = expr->type;
    if (kernel->kind == GX_KERNEL_MATMUL)
        stored = gx_dtype_is_float(kernel->matmul.operand_type) ? GX_F32 : GX_I32;
    const gx_expr *read =
        gx_expr_read(build->algebra, stored, kernel->slot_count, kernel->column.index);
    return gx_expr_cast(build->algebra, expr->type, read);
}

static gx_cpu_stores compile_stores(gx_cpu_builder *build, gx_stores stores, gx_axis lanes) {
    const gx_rewrite rewrite = {.replace = argument_to_read, .context = build};
    gx_cpu_store *items = GX_NEW_ARRAY(build->arena, gx_cpu_store, stores.count + 1);
    for (size_t i = 0; i < stores.count; i++) {
        const gx_store *store = &stores.items[i];
        gx_dtype stored = build->program->kernel->slots[store->slot].buffer->type;
        const gx_expr *value = gx_expr_rewrite(build->algebra, store->value, &rewrite);
        items[i] = (gx_cpu_store){store->slot, stored};
        if (store->condition)
            items[i].condition = gx_cpu_value_node(
                build, gx_expr_rewrite(build->algebra, store->condition, &rewrite), lanes);
        items[i].offset = gx_cpu_index_node(
            build, gx_dim_rewrite(build->algebra, store->offset, &rewrite), lanes);
        items[i].value =
            gx_cpu_value_node(build, gx_expr_cast(build->algebra, stored, value), lanes);
        if (gx_dtype_bits(stored) < 8)
            build->program->is_serial = true; /* neighbours share a byte */
    }
    return (gx_cpu_stores){items, stores.count};
}

static void compile_rows(gx_cpu_builder *build) {
    gx_cpu_program *program = build->program;
    const gx_kernel *kernel = program->kernel;
    bool columns_are_few = kernel->stores.count == 0 || gx_cpu_is_short(kernel->column.extent);
    program->runs_along_rows =
        columns_are_few || (kernel->rows_are_adjacent && !gx_cpu_is_short(kernel->row.extent));
    program->row_stores = compile_stores(build, kernel->row_stores,
                                         program->runs_along_rows ? kernel->row : (gx_axis){0});
    program->stores = compile_stores(build, kernel->stores,
                                     program->runs_along_rows ? kernel->row : kernel->column);
}

/* Tiles read floats in place if each panel's columns are neighbours and its steps evenly spaced. */
static void try_in_place(gx_cpu_builder *build, int64_t panel_columns) {
    gx_algebra *algebra = build->algebra;
    const gx_kernel *kernel = build->program->kernel;
    const gx_expr *right = kernel->matmul.right;
    if (right->op != GX_EXPR_READ || right->stored != GX_F32)
        return;
    const gx_dim *width = gx_dim_constant(algebra, panel_columns);
    const gx_dim *step = kernel->matmul.depth.index;
    gx_axis panel = gx_axis_new(algebra, gx_dim_ceil_div(algebra, kernel->column.extent, width));
    gx_axis within = gx_axis_new(algebra, width);
    const gx_dim *column =
        gx_dim_add(algebra, gx_dim_mul(algebra, panel.index, width), within.index);
    const gx_dim *start = gx_dim_sub(
        algebra, gx_dim_at(algebra, right->dim, kernel->column.index, column), within.index);
    const gx_dim *first = gx_dim_at(algebra, start, step, gx_dim_constant(algebra, 0));
    const gx_dim *stride =
        gx_dim_sub(algebra, gx_dim_at(algebra, start, step, gx_dim_constant(algebra, 1)), first);
    if (gx_dim_uses(algebra, start, within.index) || !stride->is_size ||
        start != gx_dim_add(algebra, first, gx_dim_mul(algebra, stride, step)))
        return;
    build->program->right.slot = right->slot;
    build->program->right.start = gx_cpu_index_node(build, right->dim, (gx_axis){0});
    build->program->right.stride = gx_cpu_index_node(build, stride, (gx_axis){0});
}

static gx_cpu_operand compile_operand(gx_cpu_builder *build, const gx_expr *operand, gx_axis lines,
                                      bool along_depth) {
    const gx_matmul *matmul = &build->program->kernel->matmul;
    operand = gx_expr_cast(build->algebra,
                           gx_dtype_is_float(matmul->operand_type) ? GX_F32 : GX_I32, operand);
    return (gx_cpu_operand){gx_cpu_value_node(build, operand, along_depth ? matmul->depth : lines),
                            along_depth};
}

static void compile_matmul(gx_cpu_builder *build, const gx_cpu_simd *simd) {
    gx_cpu_program *program = build->program;
    const gx_kernel *kernel = program->kernel;
    const gx_matmul *matmul = &kernel->matmul;
    bool left_along_depth = gx_cpu_is_short(kernel->row.extent) ||
                            gx_cpu_runs_well(build->algebra, matmul->left, matmul->depth, NULL);
    bool right_along_depth = !gx_cpu_is_short(matmul->depth.extent) &&
                             !gx_cpu_runs_well(build->algebra, matmul->right, kernel->column, NULL);
    program->depth = gx_cpu_axis_of(build, matmul->depth);
    program->left = compile_operand(build, matmul->left, kernel->row, left_along_depth);
    program->right = compile_operand(build, matmul->right, kernel->column, right_along_depth);
    try_in_place(build, simd->panel_columns);
}

gx_status gx_cpu_compile(gx_algebra *algebra, const gx_cpu_simd *simd, const gx_kernel *kernel,
                         gx_cpu_program **out, gx_error *error) {
    gx_cpu_builder build = {algebra, gx_algebra_arena(algebra)};
    gx_cpu_program *program = GX_NEW(build.arena, gx_cpu_program);
    build.program = program;
    program->kernel = kernel;
    program->is_serial = kernel->kind == GX_KERNEL_SCATTER;
    program->batch = gx_cpu_axis_of(&build, kernel->batch);
    program->row = gx_cpu_axis_of(&build, kernel->row);
    program->step = gx_cpu_axis_of(&build, kernel->step);
    program->column = gx_cpu_axis_of(&build, kernel->column);
    if (kernel->kind == GX_KERNEL_ROW)
        compile_rows(&build);
    else
        program->stores = compile_stores(&build, kernel->stores, kernel->column);
    if (kernel->value)
        program->value = gx_cpu_value_node(&build, kernel->value, kernel->column);
    if (kernel->kind == GX_KERNEL_MATMUL)
        compile_matmul(&build, simd);
    if (build.variable_count >= GX_CPU_MOST_VARIABLES)
        return gx_fail(error, GX_UNSUPPORTED, "it has too many loops");
    *out = program;
    return GX_OK;
}
