/* Every kind of kernel but the products. */
#include "backends/cpu/job.h"
#include "backends/cpu/sort.h"
#include "base/dtype.h"

#include <math.h>

/* The least elements in a task, and the tasks for each thread that even out their speeds. */
enum {
    TASK_ELEMENTS = 8192,
    TASKS_PER_THREAD = 2
};

static void run_stores(gx_cpu_worker *worker, const gx_cpu_part *part) {
    gx_cpu_store_block(worker, part->rows, part->columns);
}

static void run_recurrence(gx_cpu_worker *worker, const gx_cpu_part *part) {
    const gx_cpu_program *program = worker->program;
    int64_t steps = gx_cpu_index(worker, program->step.extent);
    for (int64_t step = 0; step < steps; step++) {
        gx_cpu_fix(worker, &program->step, step);
        gx_cpu_set(worker, GX_CPU_MEMORY, 0);
        run_stores(worker, part);
    }
}

static void scan_row(gx_cpu_worker *worker, int64_t row, int64_t columns) {
    const gx_cpu_program *program = worker->program;
    gx_dtype type = program->value->expr->type;
    gx_cpu_number so_far = gx_cpu_identity(program->kernel->scan.fold, type);
    void *totals = worker->scratch + GX_CPU_TILE * sizeof(int64_t);
    gx_cpu_run run =
        gx_cpu_runs(GX_CPU_LANES, &program->column, (gx_cpu_range){0, columns}, GX_CPU_TILE);
    while (gx_cpu_next_run(worker, &run)) {
        gx_cpu_grid lanes = gx_cpu_evaluate(worker, program->value)->grid;
        gx_cpu_side side = worker->sides[GX_CPU_LANES];
        for (int64_t i = 0; i < side.size; i++) {
            so_far = gx_cpu_combine(program->kernel->scan.fold, type, so_far,
                                    gx_cpu_lane(type, lanes.data, i * lanes.step));
            gx_cpu_set_lane(type, totals, i, so_far);
        }
        gx_cpu_put(worker->loops, &(gx_cpu_place){worker->scratch, type, 0, {NULL, 1}},
                   (gx_cpu_grid){totals, 1}, (gx_cpu_shape){side.size, 1});
        gx_cpu_set_argument(worker, worker->scratch, run.rest.first);
        gx_cpu_store_block(worker, (gx_cpu_range){row, row + 1},
                           (gx_cpu_range){run.rest.first, run.rest.first + side.size});
        worker->sides[GX_CPU_LANES] = side;
    }
}

static void sort_row(gx_cpu_worker *worker, int64_t row, int64_t columns) {
    const gx_cpu_program *program = worker->program;
    gx_dtype type = program->value->expr->type;
    uint64_t flip = program->kernel->sort.descending ? UINT64_MAX : 0;
    gx_cpu_keyed *items = (gx_cpu_keyed *)worker->scratch;
    gx_cpu_range all = {0, columns};
    for (gx_cpu_run run = gx_cpu_runs(GX_CPU_LANES, &program->column, all, GX_CPU_TILE);
         gx_cpu_next_run(worker, &run);) {
        gx_cpu_grid lanes = gx_cpu_evaluate(worker, program->value)->grid;
        for (int64_t i = 0; i < worker->sides[GX_CPU_LANES].size; i++) {
            uint64_t key = gx_cpu_key_of(type, gx_cpu_lane(type, lanes.data, i * lanes.step));
            items[run.rest.first + i] = (gx_cpu_keyed){key ^ flip, run.rest.first + i};
        }
    }
    const gx_cpu_keyed *sorted = gx_cpu_sort(items, items + columns, columns);
    int64_t *order = (int64_t *)(sorted == items ? items + columns : items);
    for (int64_t i = 0; i < columns; i++)
        order[i] = sorted[i].position;
    gx_cpu_set_argument(worker, order, 0);
    gx_cpu_store_block(worker, (gx_cpu_range){row, row + 1}, all);
}

static void run_in_order(gx_cpu_worker *worker, const gx_cpu_part *part) {
    for (int64_t row = part->rows.first; row < part->rows.end; row++) {
        gx_cpu_fix(worker, &worker->program->row, row);
        if (worker->program->kernel->kind == GX_KERNEL_SCAN)
            scan_row(worker, row, part->columns.end);
        else
            sort_row(worker, row, part->columns.end);
    }
}

/* ---- Dividing ---- */

static int64_t share_of(int64_t count, int64_t tasks, int64_t multiple) {
    return gx_ceil_div(gx_ceil_div(count, tasks), multiple) * multiple;
}

void gx_cpu_divide_loops(gx_cpu_worker *worker, gx_cpu_job *job) {
    const gx_cpu_program *program = worker->program;
    const gx_kernel *kernel = program->kernel;
    bool is_map = kernel->kind == GX_KERNEL_MAP || kernel->stores.count == 0;
    job->rows_per_task = job->rows;
    job->columns_per_task = job->columns;
    job->run = kernel->kind == GX_KERNEL_RECURRENCE ? run_recurrence : run_stores;
    if (kernel->kind == GX_KERNEL_SCAN || kernel->kind == GX_KERNEL_SORT) {
        job->run = run_in_order;
        int64_t lanes = kernel->kind == GX_KERNEL_SORT ? job->columns : GX_CPU_TILE;
        job->scratch_bytes = 2 * sizeof(gx_cpu_keyed) * (size_t)lanes;
    }
    if (job->threads == 1)
        return;

    double folded = 1;
    for (size_t i = 0; i < program->fold_extents.count; i++)
        folded += (double)gx_cpu_index(worker, program->fold_extents.items[i]);
    double each_row = kernel->kind == GX_KERNEL_ROW && !is_map ? (double)job->columns + folded
                                                               : (double)job->columns * folded;
    double work = each_row * (double)job->rows * (double)gx_cpu_index(worker, program->step.extent);
    int64_t tasks =
        (int64_t)fmax(1, fmin(work / TASK_ELEMENTS, (double)(job->threads * TASKS_PER_THREAD)));
    if (is_map && job->rows < 4 * tasks && job->columns >= tasks * GX_CPU_VECTOR)
        job->columns_per_task = share_of(job->columns, tasks, GX_CPU_VECTOR);
    else
        job->rows_per_task =
            share_of(job->rows, tasks, program->stores.is_turned ? GX_CPU_VECTOR : 1);
}
