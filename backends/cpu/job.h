/* One launch, divided into tasks for the threads. */
#ifndef GX_BACKENDS_CPU_JOB_H
#define GX_BACKENDS_CPU_JOB_H

#include "backends/cpu/worker.h"

/* A task's share of the batches, rows and columns; each range ends before its `end`. */
typedef struct gx_cpu_part {
    int64_t batch;
    int64_t row;
    int64_t row_end;
    int64_t column;
    int64_t column_end;
} gx_cpu_part;

typedef struct gx_cpu_job gx_cpu_job;

struct gx_cpu_job {
    int64_t batches;
    int64_t rows;
    int64_t columns;
    int64_t rows_per_task;
    int64_t columns_per_task;
    size_t scratch_bytes; /* for each thread */
    bool is_small;        /* not worth waking threads for */
    void (*run)(gx_cpu_worker *worker, const gx_cpu_part *part);
};

/* Both fill in a job that has its three sizes, none of them 0. */
void gx_cpu_divide_loops(gx_cpu_worker *worker, int64_t threads, gx_cpu_job *job);
void gx_cpu_divide_matmul(gx_cpu_worker *worker, int64_t threads, gx_cpu_job *job);

#endif
