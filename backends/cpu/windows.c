/* Depthwise convolutions and pools. As for a matmul, a task finds where each pixel's channels lie
 * for each tap, so that one loop can fold all the taps in registers. */
#include "backends/cpu/job.h"
#include "backends/cpu/operands.h"
#include "base/os/machine.h"

enum {
    BLOCK_ROWS = 128,

    /* Pixels that cannot be read in place are copied to this many floats. */
    COPIED_ELEMENTS = 1 << 19,
    SHARED_TERMS = 1 << 16,
    TASKS_PER_THREAD = 2
};

typedef struct scratch {
    float sums[BLOCK_ROWS * GX_CPU_SUMS_PITCH];
    const void *weight_starts[GX_CPU_MOST_TAPS];
    const void *starts[GX_CPU_MOST_TAPS * BLOCK_ROWS];
    float weights[GX_CPU_MOST_TAPS * GX_CPU_SUMS_COLUMNS];
    float pixels[COPIED_ELEMENTS];
} scratch;

static void run_windows(gx_cpu_worker *worker, const gx_cpu_part *part) {
    const gx_cpu_program *program = worker->program;
    scratch *room = (scratch *)worker->scratch;
    gx_cpu_window window = {program->window_fold,
                            gx_cpu_count_of(part->rows),
                            gx_cpu_count_of(part->columns),
                            gx_cpu_index(worker, program->depth.extent),
                            room->starts,
                            .out = {room->sums, 1, GX_CPU_SUMS_PITCH}};
    int64_t pitch = gx_cpu_whole_vectors(window.columns);
    if (program->right.value) {
        gx_cpu_find_lines(worker, (gx_cpu_block){&program->right, {0, window.taps}, part->columns},
                          room->weight_starts, room->weights, pitch);
        window.weights = room->weight_starts;
    }
    for (int64_t tap = 0; tap < window.taps; tap++) {
        gx_cpu_fix(worker, &program->depth, tap);
        gx_cpu_find_lines(worker, (gx_cpu_block){&program->left, part->rows, part->columns},
                          room->starts + tap * window.rows,
                          room->pixels + tap * window.rows * pitch, pitch);
    }
    worker->products->windows(&window);
    gx_cpu_set_argument(worker, room->sums,
                        part->rows.first * GX_CPU_SUMS_PITCH + part->columns.first);
    gx_cpu_store_block(worker, part->rows, part->columns);
}

void gx_cpu_divide_windows(gx_cpu_worker *worker, gx_cpu_job *job) {
    int64_t taps = gx_cpu_index(worker, worker->program->depth.extent);
    if ((double)job->rows * (double)job->columns * (double)taps < SHARED_TERMS)
        job->threads = 1;
    job->columns_per_task =
        gx_cpu_whole_vectors(gx_cpu_even_share(job->columns, GX_CPU_SUMS_COLUMNS));
    int64_t rows = gx_min(BLOCK_ROWS, COPIED_ELEMENTS / (taps * job->columns_per_task));
    if (job->threads > 1)
        rows = gx_min(rows, gx_ceil_div(job->rows, job->threads * TASKS_PER_THREAD));
    job->rows_per_task = gx_cpu_even_share(job->rows, rows);
    job->scratch_bytes = sizeof(scratch);
    job->run = run_windows;
}
