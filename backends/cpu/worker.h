/* One thread's evaluation of a program. */
#ifndef GX_BACKENDS_CPU_WORKER_H
#define GX_BACKENDS_CPU_WORKER_H

#include "backends/backend.h"
#include "backends/cpu/lanes.h"
#include "backends/cpu/program.h"

/* A node's result in the current run. */
typedef struct gx_cpu_result {
    uint64_t version; /* of its group, when it was computed */
    int64_t base;     /* of an index */
    int64_t stride;
    const void *lanes;              /* of a value */
    void *room;                     /* the node's own */
    int64_t copies;                 /* if all lanes are equal, how many `room` holds; else 0 */
    struct gx_cpu_result *standing; /* the result itself, or that of the branch taken */
} gx_cpu_result;

typedef struct gx_cpu_worker {
    const gx_cpu_simd *simd;
    const gx_cpu_program *program;
    const gx_launch *launch;
    gx_fault fault;

    /* All in one block of memory, which only grows. */
    gx_cpu_result *results;
    uint64_t *versions;
    char *lanes;
    char *scratch;

    uint64_t clock;
    int64_t variables[GX_CPU_MOST_VARIABLES];
    int64_t length;      /* of the current run; evaluating may shorten it */
    bool is_cut_by_data; /* so the next run is likely to be short too */
    void *argument;
    int64_t argument_column; /* of its first element */
} gx_cpu_worker;

/* A block's address is that of its bytes. */
static inline void *gx_cpu_span_bytes(gx_span span) {
    return span.block ? (char *)span.block + span.offset : NULL;
}

/* Forgets all results. */
void gx_cpu_worker_reset(gx_cpu_worker *worker);

void gx_cpu_set(gx_cpu_worker *worker, size_t variable, int64_t value);
void gx_cpu_set_argument(gx_cpu_worker *worker, void *elements, int64_t first_column);

/* The runs of a lane variable:
 *     for (gx_cpu_run run = gx_cpu_runs(variable, first, end); gx_cpu_next_run(worker, &run);) */
typedef struct gx_cpu_run {
    size_t variable;
    int64_t start;
    int64_t end;
    int64_t most; /* 0 before the first */
} gx_cpu_run;

static inline gx_cpu_run gx_cpu_runs(size_t variable, int64_t first, int64_t end) {
    return (gx_cpu_run){variable, first, end, 0};
}

bool gx_cpu_next_run(gx_cpu_worker *worker, gx_cpu_run *run);

/* An index at the run's first lane. */
int64_t gx_cpu_index(gx_cpu_worker *worker, const gx_cpu_node *node);

/* A value at each lane. The run's length is final only afterwards. */
const void *gx_cpu_lanes(gx_cpu_worker *worker, const gx_cpu_node *node);

void gx_cpu_store_run(gx_cpu_worker *worker, gx_cpu_stores stores);

/* The program's stores at each of these columns. */
void gx_cpu_store_columns(gx_cpu_worker *worker, int64_t first, int64_t end);

#endif
