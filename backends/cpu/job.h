/* One launch, divided into tasks for the threads. */
#ifndef GX_BACKENDS_CPU_JOB_H
#define GX_BACKENDS_CPU_JOB_H

#include "backends/cpu/worker.h"

/* A task's share of the rows and columns of one batch, which the worker has been set to. */
typedef struct gx_cpu_part {
    gx_cpu_range rows;
    gx_cpu_range columns;
} gx_cpu_part;

typedef struct gx_cpu_job {
    int64_t batches;
    int64_t rows;
    int64_t columns;
    int64_t threads; /* lowered to 1 where waking the others is not worth it */
    int64_t rows_per_task;
    int64_t columns_per_task;
    size_t scratch_bytes; /* for each thread */
    void (*run)(gx_cpu_worker *worker, const gx_cpu_part *part);
} gx_cpu_job;

/* Each fills in the rest of a job that has its threads and its three sizes, none of them 0. */
void gx_cpu_divide_loops(gx_cpu_worker *worker, gx_cpu_job *job);
void gx_cpu_divide_matmul(gx_cpu_worker *worker, gx_cpu_job *job);
bool gx_cpu_divide_winograd(gx_cpu_worker *worker, gx_cpu_job *job); /* false declines */
void gx_cpu_divide_attention(gx_cpu_worker *worker, gx_cpu_job *job);
void gx_cpu_divide_windows(gx_cpu_worker *worker, gx_cpu_job *job);
void gx_cpu_divide_bytes(gx_cpu_worker *worker, gx_cpu_job *job);

/* Sets the size of the tasks: whole panels of `width`, and as large as suits the threads. */
void gx_cpu_share_panels(gx_cpu_job *job, int64_t width, int64_t most_columns, int64_t most_rows,
                         int64_t depth);

static inline int64_t gx_cpu_round_up(int64_t value, int64_t multiple) {
    return gx_ceil_div(value, multiple) * multiple;
}

/* The size of the even pieces of `count`, none of which is more than `most`. */
static inline int64_t gx_cpu_even_share(int64_t count, int64_t most) {
    return gx_ceil_div(count, gx_ceil_div(count, most));
}

/* How much of the threads' time so many equal tasks use, from 0 to 1. */
static inline double gx_cpu_balance(int64_t tasks, int64_t threads) {
    return (double)tasks / (double)(gx_ceil_div(tasks, threads) * threads);
}

#endif
