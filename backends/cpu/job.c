#include "backends/cpu/job.h"

/* So few rows would wait for their weights. */
enum {
    FEW_ROWS = 4 * GX_CPU_TILE_ROWS
};

/* Rows that another thread wrote come slowly, while weights are fetched ahead. So each thread takes
 * its own rows, unless the weights are much the larger. */
static bool prefers_rows(const gx_cpu_job *job, int64_t depth) {
    double weights = (double)depth * (double)job->columns;
    return job->batches == 1 && job->rows >= FEW_ROWS * job->threads &&
           weights <= 4 * (double)job->rows * (double)(depth + job->columns);
}

/* Cuts the longer side further until the threads can share the tasks evenly. */
void gx_cpu_share_panels(gx_cpu_job *job, int64_t width, int64_t most_columns, int64_t most_rows,
                         int64_t depth) {
    const double even_enough = 0.9;
    int64_t panels = gx_ceil_div(job->columns, width);
    int64_t share = gx_cpu_even_share(panels, most_columns / width);
    int64_t rows = gx_cpu_even_share(job->rows, most_rows);
    bool takes_rows = job->threads > 1 && prefers_rows(job, depth);
    if (takes_rows)
        rows = gx_ceil_div(job->rows,
                           gx_cpu_round_up(gx_ceil_div(job->rows, most_rows), job->threads));
    while (job->threads > 1 && !takes_rows) {
        int64_t down = gx_ceil_div(job->rows, rows);
        int64_t tasks = job->batches * down * gx_ceil_div(panels, share);
        double fullness = (double)panels / (double)gx_cpu_round_up(panels, share);
        bool can_cut_rows = rows > (share == 1 ? 2 : 8) * GX_CPU_TILE_ROWS;
        if (gx_cpu_balance(tasks, job->threads) * fullness >= even_enough)
            break;
        if (share > 1 && (!can_cut_rows || 2 * share * width >= rows))
            share = gx_cpu_even_share(panels, share - 1);
        else if (can_cut_rows)
            rows = gx_min(rows - 1, gx_ceil_div(job->rows, down + 1));
        else
            break;
    }
    job->rows_per_task = rows;
    job->columns_per_task = share * width;
}
