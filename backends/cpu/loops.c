/* Every kind of kernel but the matmul. */
#include "backends/cpu/job.h"
#include "base/checked.h"
#include "base/dtype.h"

#include <math.h>
#include <string.h>

/* The least elements in a task, and the tasks for each thread that even out their speeds. */
enum {
    TASK_ELEMENTS = 8192,
    TASKS_PER_THREAD = 4
};

/* Threads do not share a cache line. */
enum {
    TASK_ALIGNMENT = 16
};

static void run_map(gx_cpu_worker *worker, const gx_cpu_part *part) {
    gx_cpu_store_columns(worker, part->column, part->column_end);
}

static void run_rows(gx_cpu_worker *worker, const gx_cpu_part *part) {
    const gx_cpu_program *program = worker->program;
    for (int64_t row = part->row; row < part->row_end; row++) {
        gx_cpu_set(worker, program->row.scalar, row);
        worker->length = 1;
        gx_cpu_store_run(worker, program->row_stores);
        gx_cpu_store_columns(worker, 0, part->column_end);
    }
}

static void run_along_rows(gx_cpu_worker *worker, const gx_cpu_part *part) {
    const gx_cpu_program *program = worker->program;
    gx_cpu_run run = gx_cpu_runs(program->row.lanes, part->row, part->row_end);
    while (gx_cpu_next_run(worker, &run)) {
        gx_cpu_store_run(worker, program->row_stores);
        for (int64_t column = 0; program->stores.count > 0 && column < part->column_end; column++) {
            gx_cpu_set(worker, program->column.scalar, column);
            gx_cpu_store_run(worker, program->stores);
        }
    }
}

static void run_recurrence(gx_cpu_worker *worker, const gx_cpu_part *part) {
    const gx_cpu_program *program = worker->program;
    int64_t steps = gx_cpu_index(worker, program->step.extent);
    for (int64_t row = part->row; row < part->row_end; row++) {
        gx_cpu_set(worker, program->row.scalar, row);
        for (int64_t step = 0; step < steps; step++) {
            gx_cpu_set(worker, program->step.scalar, step);
            gx_cpu_set(worker, GX_CPU_MEMORY, 0);
            gx_cpu_store_columns(worker, 0, part->column_end);
        }
    }
}

static void scan_row(gx_cpu_worker *worker, int64_t columns) {
    const gx_cpu_program *program = worker->program;
    gx_dtype type = program->value->expr->type;
    gx_cpu_number so_far = gx_cpu_identity(program->kernel->fold, type);
    int64_t totals[GX_CPU_LANES];
    for (gx_cpu_run run = gx_cpu_runs(program->column.lanes, 0, columns);
         gx_cpu_next_run(worker, &run);) {
        const void *lanes = gx_cpu_lanes(worker, program->value);
        int64_t length = worker->length;
        for (int64_t i = 0; i < length; i++) {
            so_far =
                gx_cpu_combine(program->kernel->fold, type, so_far, gx_cpu_lane(type, lanes, i));
            gx_cpu_set_lane(type, totals, i, so_far);
        }
        gx_cpu_put(worker->simd, (gx_cpu_place){worker->scratch, type, 0, 1}, totals, length);
        gx_cpu_set_argument(worker, worker->scratch, run.start);
        gx_cpu_store_columns(worker, run.start, run.start + length);
        worker->length = length;
    }
}

/* ---- Sorting ---- */

/* A number that orders as the value does, with NaN as the greatest. */
static uint64_t sort_key(gx_dtype type, gx_cpu_number value) {
    const uint64_t top = UINT64_C(1) << 63;
    if (!gx_dtype_is_float(type))
        return type == GX_U64 ? (uint64_t)value.integer : (uint64_t)value.integer ^ top;
    if (isnan(value.real))
        return UINT64_MAX;
    return value.real < 0 ? ~(uint64_t)value.integer : (uint64_t)value.integer | top;
}

static void merge(const uint64_t *keys, const int64_t *from, int64_t *to, int64_t middle,
                  int64_t end) {
    int64_t left = 0;
    int64_t right = middle;
    while (left < middle && right < end)
        *to++ = keys[from[right]] < keys[from[left]] ? from[right++] : from[left++];
    memcpy(to, from + (left < middle ? left : right),
           (size_t)(middle - left + end - right) * sizeof(*to));
}

static void sort_row(gx_cpu_worker *worker, int64_t columns) {
    const gx_cpu_program *program = worker->program;
    gx_dtype type = program->value->expr->type;
    uint64_t flip = program->kernel->descending ? UINT64_MAX : 0;
    uint64_t *keys = (uint64_t *)worker->scratch;
    int64_t *orders[] = {(int64_t *)keys + columns, (int64_t *)keys + 2 * columns};
    for (gx_cpu_run run = gx_cpu_runs(program->column.lanes, 0, columns);
         gx_cpu_next_run(worker, &run);) {
        const void *lanes = gx_cpu_lanes(worker, program->value);
        for (int64_t i = 0; i < worker->length; i++) {
            keys[run.start + i] = sort_key(type, gx_cpu_lane(type, lanes, i)) ^ flip;
            orders[0][run.start + i] = run.start + i;
        }
    }
    size_t current = 0;
    for (int64_t width = 1; width < columns; width *= 2, current = 1 - current)
        for (int64_t first = 0; first < columns; first += 2 * width)
            merge(keys, orders[current] + first, orders[1 - current] + first,
                  gx_min(width, columns - first), gx_min(2 * width, columns - first));
    gx_cpu_set_argument(worker, orders[current], 0);
    gx_cpu_store_columns(worker, 0, columns);
}

static void run_in_order(gx_cpu_worker *worker, const gx_cpu_part *part) {
    for (int64_t row = part->row; row < part->row_end; row++) {
        gx_cpu_set(worker, worker->program->row.scalar, row);
        if (worker->program->kernel->kind == GX_KERNEL_SCAN)
            scan_row(worker, part->column_end);
        else
            sort_row(worker, part->column_end);
    }
}

/* ---- Dividing ---- */

/* How many of `count` items go to a task, when each takes `work` elements. */
static int64_t share_of(int64_t count, double work, int64_t threads, int64_t multiple) {
    int64_t share = gx_max(gx_ceil_div(count, threads * TASKS_PER_THREAD),
                           (int64_t)(TASK_ELEMENTS / fmax(work, 1)));
    return threads == 1 ? count : gx_ceil_div(gx_max(share, 1), multiple) * multiple;
}

void gx_cpu_divide_loops(gx_cpu_worker *worker, int64_t threads, gx_cpu_job *job) {
    const gx_cpu_program *program = worker->program;
    gx_kernel_kind kind = program->kernel->kind;
    double folded = 1;
    for (size_t i = 0; i < program->fold_extents.count; i++)
        folded += (double)gx_cpu_index(worker, program->fold_extents.items[i]);
    if (kind == GX_KERNEL_MAP || kind == GX_KERNEL_SCATTER) {
        job->run = run_map;
        job->rows_per_task = job->rows;
        job->columns_per_task = share_of(job->columns, folded, threads, TASK_ALIGNMENT);
        return;
    }
    double work = (double)job->columns + folded;
    if (kind == GX_KERNEL_ROW) {
        job->run = program->runs_along_rows ? run_along_rows : run_rows;
    } else if (kind == GX_KERNEL_RECURRENCE) {
        job->run = run_recurrence;
        work = (double)job->columns * folded * (double)gx_cpu_index(worker, program->step.extent);
    } else {
        job->run = run_in_order;
        job->scratch_bytes =
            sizeof(int64_t) * (size_t)(kind == GX_KERNEL_SORT ? 3 * job->columns : GX_CPU_LANES);
    }
    int64_t multiple = program->kernel->rows_are_adjacent ? 4 * TASK_ALIGNMENT : 1;
    job->rows_per_task = share_of(job->rows, work, threads, multiple);
    job->columns_per_task = job->columns;
}
