/* The least work that a step has to do, to set beside its time. */
#include "core/run/report.h"

#include <math.h>

typedef struct tally {
    gx_algebra *algebra;
    const gx_kernel *kernel;
    double *accesses;   /* for each slot: the places in the kernel that read or write it */
    double inner_turns; /* of the loops inside its expressions, were they all nested */
} tally;

static double extent(const tally *count, gx_axis axis) {
    return axis.extent ? (double)gx_dim_value(count->algebra, axis.extent) : 1;
}

static bool is_row_fold(const gx_kernel *kernel, const gx_expr *expr) {
    for (size_t index = 0; index < kernel->fold_count; index++)
        if (kernel->folds[index] == expr)
            return true;
    return false;
}

static void count_expr(void *context, const gx_expr *expr) {
    tally *count = context;
    if (expr->op == GX_EXPR_READ)
        count->accesses[expr->slot]++;
    else if (expr->op == GX_EXPR_REDUCE && !is_row_fold(count->kernel, expr))
        count->inner_turns *= fmax(extent(count, expr->axis), 1);
}

static void count_stores(tally *count, gx_stores stores) {
    for (size_t index = 0; index < stores.count; index++)
        count->accesses[stores.items[index].slot]++;
}

/* The most elements that one access can touch: the largest face of the kernel's loops. */
static double reach(const tally *count) {
    const gx_kernel *kernel = count->kernel;
    double rows = extent(count, kernel->row);
    double columns = extent(count, kernel->column);
    for (size_t index = 0; index < kernel->fold_count; index++)
        columns = fmax(columns, extent(count, kernel->folds[index]->axis));
    double face = rows * columns;
    if (kernel->kind == GX_KERNEL_MATMUL)
        face = fmax(face, extent(count, kernel->matmul.depth) * fmax(rows, columns));
    if (kernel->kind == GX_KERNEL_ATTENTION) {
        double keys = extent(count, kernel->attention.key);
        double width = fmax(columns, extent(count, kernel->attention.depth));
        face = fmax(rows * keys, width * fmax(rows, keys));
    }
    if (kernel->kind == GX_KERNEL_RECURRENCE)
        face *= extent(count, kernel->recurrence.step);
    return face * extent(count, kernel->batch) * count->inner_turns;
}

static void count_products(const tally *count, gx_work *work) {
    const gx_kernel *kernel = count->kernel;
    double rows = extent(count, kernel->batch) * extent(count, kernel->row);
    double columns = extent(count, kernel->column);
    if (kernel->kind == GX_KERNEL_MATMUL) {
        work->operations = 2 * rows * columns * extent(count, kernel->matmul.depth);
        work->operand_type = kernel->matmul.operand_type;
    } else if (kernel->kind == GX_KERNEL_ATTENTION) {
        work->operations = 2 * rows * extent(count, kernel->attention.key) *
                           (extent(count, kernel->attention.depth) + columns);
        work->operand_type = kernel->attention.operand_type;
    }
}

gx_work gx_kernel_work(gx_algebra *algebra, const gx_kernel *kernel, gx_arena *arena) {
    tally count = {algebra, kernel, GX_NEW_ARRAY(arena, double, kernel->slot_count), 1};
    gx_kernel_visit(algebra, kernel, count_expr, &count);
    count_stores(&count, kernel->stores);
    if (kernel->kind == GX_KERNEL_ROW)
        count_stores(&count, kernel->rowwise.stores);
    gx_work work = {0};
    count_products(&count, &work);
    for (size_t slot = 0; slot < kernel->slot_count; slot++) {
        const gx_buffer *buffer = kernel->slots[slot].buffer;
        /* A table that is looked up in, or a cache with room to spare, is not touched whole. */
        double most =
            count.accesses[slot] * reach(&count) * (double)gx_dtype_bits(buffer->type) / 8;
        uint64_t bytes = (uint64_t)fmin(most, (double)gx_buffer_bytes(algebra, buffer));
        if (kernel->slots[slot].is_written)
            work.written_bytes += bytes;
        else if (buffer->role == GX_BUFFER_CONSTANT || buffer->role == GX_BUFFER_PREPARED)
            work.weight_bytes += bytes;
        else
            work.read_bytes += bytes;
    }
    return work;
}

gx_work gx_task_work(gx_algebra *algebra, const gx_task *task) {
    gx_work work = {0};
    for (size_t input = 0; input < task->input_count; input++) {
        const gx_value_info *info = task->inputs[input];
        if (gx_value_is_computed(info))
            work.read_bytes += gx_fact_bytes(algebra, &info->fact);
        else if (info)
            work.weight_bytes += gx_fact_bytes(algebra, &info->fact);
    }
    for (size_t output = 0; output < task->node->output_count; output++)
        if (task->outputs[output])
            work.written_bytes += gx_fact_bytes(algebra, &task->facts[output]);
    return work;
}
