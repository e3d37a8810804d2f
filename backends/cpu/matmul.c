/* Matmuls and convolutions. A task copies a block of the left operand, which for a convolution
 * gathers its windows, and multiplies it by one panel of the right operand after another. */
#include "backends/cpu/job.h"
#include "base/checked.h"
#include "base/dtype.h"

#include <string.h>

/* A block of each operand and the sums fit in a level 2 cache together. */
enum {
    BLOCK_ROWS = 24 * GX_CPU_TILE_ROWS,
    BLOCK_COLUMNS = 512,
    BLOCK_DEPTH = 384
};

/* Rows lie a cache line further apart than they need to, so as not to share sets of the cache. */
enum {
    LINE_ELEMENTS = 16,
    WIDEST_PANEL = 64
};

enum {
    LEFT_STRIDE = BLOCK_DEPTH + LINE_ELEMENTS,
    SUMS_STRIDE = BLOCK_COLUMNS + LINE_ELEMENTS,
    SMALL_PRODUCTS = 1 << 19
};

/* Elements are floats or int32. */
typedef struct scratch {
    float left[BLOCK_ROWS * LEFT_STRIDE];
    float panel[BLOCK_DEPTH * WIDEST_PANEL];
    float sums[BLOCK_ROWS * SUMS_STRIDE];
} scratch;

/* Some values of an axis, and how far apart a copy puts them. */
typedef struct range {
    const gx_cpu_axis *axis;
    int64_t first;
    int64_t count;
    int64_t stride;
} range;

static void copy_block(gx_cpu_worker *worker, const gx_cpu_operand *operand, range lines,
                       range steps, float *to) {
    range outer = operand->runs_along_depth ? lines : steps;
    range inner = operand->runs_along_depth ? steps : lines;
    for (int64_t i = 0; i < outer.count; i++) {
        gx_cpu_set(worker, outer.axis->scalar, outer.first + i);
        gx_cpu_run run = gx_cpu_runs(inner.axis->lanes, inner.first, inner.first + inner.count);
        while (gx_cpu_next_run(worker, &run)) {
            const void *lanes = gx_cpu_lanes(worker, operand->value);
            int64_t position = i * outer.stride + (run.start - inner.first) * inner.stride;
            gx_cpu_put(worker->simd,
                       (gx_cpu_place){to, operand->value->expr->type, position, inner.stride},
                       lanes, worker->length);
        }
    }
}

/* The panel where it lies, or NULL if it has to be copied. */
static const float *panel_in_place(gx_cpu_worker *worker, int64_t column, int64_t step) {
    const gx_cpu_program *program = worker->program;
    if (!program->right.start)
        return NULL;
    gx_cpu_set(worker, program->column.scalar, column);
    gx_cpu_set(worker, program->depth.scalar, step);
    const float *elements = gx_cpu_span_bytes(worker->launch->spans[program->right.slot]);
    return elements + gx_cpu_index(worker, program->right.start);
}

static void aim_at_panel(gx_cpu_worker *worker, int64_t column, range steps, gx_cpu_tile *tile) {
    const gx_cpu_program *program = worker->program;
    tile->right = panel_in_place(worker, column, steps.first);
    if (tile->right) {
        tile->right_stride = gx_cpu_index(worker, program->right.stride);
        return;
    }
    float *panel = ((scratch *)worker->scratch)->panel;
    steps.stride = worker->simd->panel_columns;
    if (tile->columns < steps.stride)
        memset(panel, 0, (size_t)(steps.count * steps.stride) * sizeof(float));
    copy_block(worker, &program->right, (range){&program->column, column, tile->columns, 1}, steps,
               panel);
    tile->right = panel;
    tile->right_stride = steps.stride;
}

/* Goes down the rows, while the tiles fetch the packed panel `next`, if any, from memory. */
static void multiply_panel(const gx_cpu_worker *worker, gx_cpu_tile tile, int64_t rows,
                           const float *next) {
    const float *left = tile.left;
    float *sums = tile.sums;
    int64_t pieces = next && tile.right_stride == worker->simd->panel_columns
                         ? tile.right_stride / LINE_ELEMENTS
                         : 0;
    int64_t tile_count = gx_ceil_div(rows, GX_CPU_TILE_ROWS);
    for (int64_t done = 0, row = 0; done < tile_count; done++, row += tile.rows) {
        tile.rows = gx_ceil_div(rows - row, tile_count - done);
        tile.left = left + row * tile.left_row_stride;
        tile.sums = sums + row * SUMS_STRIDE;
        tile.ahead =
            done < pieces ? (const char *)(next + done * tile.depth * LINE_ELEMENTS) : tile.right;
        if (worker->program->left.value->expr->type == GX_F32)
            worker->simd->multiply_floats(&tile);
        else
            worker->simd->multiply_integers(&tile);
    }
}

static void multiply_block(gx_cpu_worker *worker, const gx_cpu_part *part, range steps,
                           int64_t depth) {
    const gx_cpu_program *program = worker->program;
    scratch *room = (scratch *)worker->scratch;
    int64_t width = worker->simd->panel_columns;
    range rows = {&program->row, part->row, part->row_end - part->row,
                  program->left.runs_along_depth ? LEFT_STRIDE : 1};
    steps.stride = program->left.runs_along_depth ? 1 : BLOCK_ROWS;
    copy_block(worker, &program->left, rows, steps, room->left);

    gx_cpu_tile tile = {.depth = steps.count,
                        .left = room->left,
                        .left_row_stride = rows.stride,
                        .left_depth_stride = steps.stride,
                        .sums_stride = SUMS_STRIDE,
                        .is_start = steps.first == 0};
    for (int64_t column = part->column; column < part->column_end; column += width) {
        const float *next = NULL;
        if (column + width < part->column_end)
            next = panel_in_place(worker, column + width, steps.first);
        else if (steps.first + steps.count < depth)
            next = panel_in_place(worker, part->column, steps.first + steps.count);
        tile.columns = gx_min(width, part->column_end - column);
        tile.sums = room->sums + (column - part->column);
        aim_at_panel(worker, column, steps, &tile);
        multiply_panel(worker, tile, rows.count, next);
    }
}

static void run_matmul(gx_cpu_worker *worker, const gx_cpu_part *part) {
    const gx_cpu_program *program = worker->program;
    float *sums = ((scratch *)worker->scratch)->sums;
    int64_t depth = gx_cpu_index(worker, program->depth.extent);
    int64_t block = depth > 0 ? gx_ceil_div(depth, gx_ceil_div(depth, BLOCK_DEPTH)) : 1;
    block = gx_ceil_div(block, LINE_ELEMENTS) * LINE_ELEMENTS;
    gx_cpu_set(worker, program->batch.scalar, part->batch);
    if (depth == 0)
        memset(sums, 0, (size_t)(part->row_end - part->row) * SUMS_STRIDE * sizeof(float));
    for (int64_t step = 0; step < depth; step += block)
        multiply_block(worker, part, (range){&program->depth, step, gx_min(block, depth - step)},
                       depth);
    for (int64_t row = part->row; row < part->row_end; row++) {
        gx_cpu_set(worker, program->row.scalar, row);
        gx_cpu_set_argument(worker, sums + (row - part->row) * SUMS_STRIDE, part->column);
        gx_cpu_store_columns(worker, part->column, part->column_end);
    }
}

void gx_cpu_divide_matmul(gx_cpu_worker *worker, int64_t threads, gx_cpu_job *job) {
    int64_t width = worker->simd->panel_columns;
    int64_t panels = gx_ceil_div(job->columns, width);
    int64_t down = gx_ceil_div(job->rows, BLOCK_ROWS);
    int64_t across = gx_ceil_div(job->columns, BLOCK_COLUMNS);
    double depth = (double)gx_cpu_index(worker, worker->program->depth.extent);
    job->is_small = (double)job->batches * (double)gx_max(job->rows, GX_CPU_TILE_ROWS) *
                        (double)job->columns * depth <
                    SMALL_PRODUCTS;

    /* Cuts the longer side further until the threads can share the tasks evenly. */
    for (int64_t tasks = job->batches * down * across;
         !job->is_small && tasks < 4 * threads && tasks % threads != 0;
         tasks = job->batches * down * across) {
        bool can_cut_rows = job->rows / down >= INT64_C(2) * GX_CPU_TILE_ROWS;
        if (across < panels && (!can_cut_rows || job->columns / across >= job->rows / down))
            across++;
        else if (can_cut_rows)
            down++;
        else
            break;
    }
    job->rows_per_task = gx_ceil_div(job->rows, down);
    job->columns_per_task = gx_ceil_div(panels, across) * width;
    job->scratch_bytes = sizeof(scratch);
    job->run = run_matmul;
}
