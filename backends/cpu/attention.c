/* Attention. A block of queries meets one block of keys after another, and its sums shrink whenever
 * a greater score turns up, so the scores never leave the cache. */
#include "backends/cpu/job.h"
#include "backends/cpu/operands.h"
#include "base/os/machine.h"

#include <math.h>

enum {
    BLOCK_ROWS = 8 * GX_CPU_TILE_ROWS,
    BLOCK_KEYS = GX_CPU_SUMS_COLUMNS,
    SHARED_PRODUCTS = 1 << 16
};

/* The task's keys and then its values follow this, in panels. */
typedef struct scratch {
    float products[BLOCK_ROWS * GX_CPU_SUMS_PITCH]; /* and then the weights */
    float scores[GX_CPU_TILE];
    float sums[BLOCK_ROWS * GX_CPU_SUMS_PITCH];
    float queries[BLOCK_ROWS * GX_CPU_WIDEST_HEAD];
    const void *query_starts[BLOCK_ROWS];
    const void *weight_starts[BLOCK_ROWS];
    const void *key_starts[BLOCK_KEYS];
    gx_cpu_softmax softmaxes[BLOCK_ROWS];
    gx_cpu_range ranges[BLOCK_ROWS]; /* of each query's keys */
    float panels[];
} scratch;

typedef struct head {
    gx_cpu_worker *worker;
    const gx_cpu_program *program;
    scratch *room;
    int64_t width; /* of a panel */
    int64_t depth;
    int64_t keys;
    int64_t columns;
    bool is_gemv; /* too few queries to pay for packing the keys and values */
    float *values;
    gx_cpu_range rows;
    gx_cpu_range seen; /* the keys that those rows may see */
    bool is_dense;     /* all of them see just the keys in their ranges, with the mask left out */
} head;

static head head_of(gx_cpu_worker *worker, int64_t rows) {
    const gx_cpu_program *program = worker->program;
    return (head){worker,
                  program,
                  (scratch *)worker->scratch,
                  worker->products->panel_columns,
                  gx_cpu_index(worker, program->depth.extent),
                  gx_cpu_index(worker, program->key.extent),
                  gx_cpu_index(worker, program->column.extent),
                  rows <= GX_CPU_GEMV_ROWS && program->right.lanes_go_deep};
}

static int64_t key_elements(const head *task) {
    return gx_cpu_round_up(task->keys, task->width) * gx_cpu_whole_vectors(task->depth);
}

static gx_cpu_range panel_from(const head *task, int64_t first, int64_t end) {
    return (gx_cpu_range){first, gx_min(end, first + task->width)};
}

/* Narrow heads get narrow panels. */
static int64_t value_pitch(const head *task) {
    return gx_min(task->width, gx_cpu_whole_vectors(task->columns));
}

static float *values_at(const head *task, int64_t column, int64_t key) {
    return task->values + column * task->keys + key * value_pitch(task);
}

static int64_t bound_of(gx_cpu_worker *worker, const gx_cpu_node *bound) {
    return *(const int64_t *)gx_cpu_evaluate(worker, bound)->grid.data;
}

/* As with a mask of padding. */
static bool are_ranges_alike(const gx_cpu_program *program) {
    uint64_t used =
        program->key_start->variables | program->key_end->variables | program->is_dense->variables;
    return (used >> program->row.variables[GX_CPU_SINGLY] & 1) == 0;
}

/* It starts at a panel. It has a key even if all are masked, so that the sums get set. */
static gx_cpu_range keys_seen(const head *task, gx_cpu_range rows) {
    const gx_cpu_program *program = task->program;
    const gx_key_range *range = &program->kernel->attention.key_range;
    if ((!range->has_start && !range->has_end) || task->keys == 0)
        return (gx_cpu_range){0, task->keys};
    gx_cpu_range seen = {task->keys - 1, 0};
    rows.end = are_ranges_alike(program) ? rows.first + 1 : rows.end;
    for (int64_t row = rows.first; row < rows.end; row++) {
        gx_cpu_fix(task->worker, &program->row, row);
        seen.first = gx_min(seen.first, bound_of(task->worker, program->key_start));
        seen.end = gx_max(seen.end, bound_of(task->worker, program->key_end));
    }
    return (gx_cpu_range){seen.first - seen.first % task->width, gx_max(seen.end, seen.first + 1)};
}

/* Whether the task's rows can do without the mask, in which case their ranges are noted. */
static bool note_dense_ranges(const head *task) {
    const gx_cpu_program *program = task->program;
    const gx_attention *attention = &program->kernel->attention;
    if (attention->key_range.dense_score == attention->score || task->keys == 0)
        return false;
    bool are_alike = are_ranges_alike(program);
    for (int64_t row = task->rows.first; row < task->rows.end; row++) {
        if (!are_alike)
            gx_cpu_fix(task->worker, &program->row, row);
        if (!*(const int32_t *)gx_cpu_evaluate(task->worker, program->is_dense)->grid.data)
            return false;
        gx_cpu_range *range = &task->room->ranges[row - task->rows.first];
        range->first = bound_of(task->worker, program->key_start);
        range->end = bound_of(task->worker, program->key_end);
    }
    return true;
}

static gx_cpu_range hull_of(gx_cpu_range first, gx_cpu_range second) {
    return (gx_cpu_range){gx_min(first.first, second.first), gx_max(first.end, second.end)};
}

static void pack_keys_and_values(const head *task, gx_cpu_range keys) {
    for (int64_t key = keys.first; key < keys.end; key += task->width) {
        gx_cpu_block block = {
            &task->program->right, panel_from(task, key, keys.end), {0, task->depth}};
        gx_cpu_pack_panel(task->worker, block, task->room->panels + key * task->depth, task->width);
    }
    for (int64_t column = 0; column < task->columns; column += task->width) {
        gx_cpu_block block = {&task->program->values, panel_from(task, column, task->columns),
                              keys};
        gx_cpu_pack_panel(task->worker, block, values_at(task, column, keys.first),
                          value_pitch(task));
    }
}

static void multiply_keys(const head *task, gx_cpu_range keys) {
    scratch *room = task->room;
    gx_cpu_panel panel = {gx_cpu_count_of(task->rows),
                          gx_cpu_count_of(keys),
                          1,
                          task->depth,
                          room->query_starts,
                          .right_pitch = task->width,
                          .sums = room->products,
                          .sums_pitch = GX_CPU_SUMS_PITCH,
                          .is_start = true};
    if (task->is_gemv) {
        gx_cpu_block block = {&task->program->right, keys, {0, task->depth}};
        gx_cpu_find_lines(task->worker, block, room->key_starts, room->panels,
                          gx_cpu_whole_vectors(task->depth));
        panel.right = (const void *)room->key_starts;
        task->worker->products->lines(&panel);
        return;
    }
    for (int64_t key = keys.first; key < keys.end; key += task->width) {
        panel.columns = gx_cpu_count_of(panel_from(task, key, keys.end));
        panel.right = room->panels + key * task->depth;
        panel.sums = room->products + (key - keys.first);
        task->worker->products->floats(&panel);
    }
}

static void scale_row(const head *task, int64_t row, gx_expr_op op, float factor) {
    gx_cpu_grid sums = {task->room->sums + row * GX_CPU_SUMS_PITCH, 1};
    task->worker->loops->floats[op](&(gx_cpu_work){task->columns, 1, sums, {sums, {&factor}}});
}

static void hide_outside(float *scores, gx_cpu_range keys, gx_cpu_range range) {
    for (int64_t key = keys.first; key < gx_min(range.first, keys.end); key++)
        scores[key - keys.first] = -INFINITY;
    for (int64_t key = gx_max(range.end, keys.first); key < keys.end; key++)
        scores[key - keys.first] = -INFINITY;
}

/* A few rows at a time, while their scores are in the first level of the cache. */
static void weigh(const head *task, gx_cpu_range keys) {
    gx_cpu_worker *worker = task->worker;
    const gx_cpu_program *program = task->program;
    scratch *room = task->room;
    int64_t count = gx_cpu_count_of(keys);
    int64_t height = GX_CPU_TILE / gx_cpu_whole_vectors(count);
    const gx_cpu_node *score = task->is_dense ? program->dense_score : program->value;
    bool is_product = gx_cpu_reads_sums(program, score);
    gx_cpu_set_argument(worker, room->products, task->rows.first * GX_CPU_SUMS_PITCH + keys.first);
    for (int64_t first = task->rows.first; first < task->rows.end; first += height) {
        gx_cpu_range rows = {first, gx_min(task->rows.end, first + height)};
        gx_cpu_place scores = {room->scores, GX_F32, 0, {NULL, 1, gx_cpu_whole_vectors(count)}};
        if (!is_product)
            gx_cpu_copy_block(worker, score, gx_cpu_runs(GX_CPU_LANES, &program->key, keys, 0),
                              gx_cpu_runs(GX_CPU_ROWS, &program->row, rows, 0), scores);
        for (int64_t i = 0; i < gx_cpu_count_of(rows); i++) {
            int64_t row = first + i - task->rows.first;
            float *weights = room->products + row * GX_CPU_SUMS_PITCH;
            float *own = is_product ? weights : room->scores + i * scores.offsets.pitch;
            if (task->is_dense)
                hide_outside(own, keys, room->ranges[row]);
            float shrink = worker->loops->soften(&room->softmaxes[row], weights, own, count);
            if (keys.first > task->seen.first && shrink != 1)
                scale_row(task, row, GX_EXPR_MUL, shrink);
        }
    }
}

static void multiply_values(const head *task, gx_cpu_range keys) {
    for (int64_t column = 0; column < task->columns; column += task->width) {
        gx_cpu_block block = {&task->program->values, panel_from(task, column, task->columns),
                              keys};
        gx_cpu_grid found = {values_at(task, column, keys.first), 1, value_pitch(task)};
        if (task->is_gemv)
            found = gx_cpu_find_panel(task->worker, block);
        if (!found.data) {
            found = (gx_cpu_grid){task->values, 1, value_pitch(task)};
            gx_cpu_pack_panel(task->worker, block, found.data, found.pitch);
        }
        task->worker->products->floats(&(gx_cpu_panel){
            gx_cpu_count_of(task->rows), gx_cpu_count_of(block.lines), 1, gx_cpu_count_of(keys),
            task->room->weight_starts, found.data, found.pitch, task->room->sums + column,
            GX_CPU_SUMS_PITCH, keys.first == task->seen.first});
    }
}

static void attend(const head *task) {
    gx_cpu_worker *worker = task->worker;
    scratch *room = task->room;
    int64_t rows = gx_cpu_count_of(task->rows);
    gx_cpu_block queries = {&task->program->left, task->rows, {0, task->depth}};
    gx_cpu_find_lines(worker, queries, room->query_starts, room->queries,
                      gx_cpu_whole_vectors(task->depth));
    for (int64_t row = 0; row < rows; row++) {
        room->softmaxes[row] = (gx_cpu_softmax){-INFINITY, 0};
        room->weight_starts[row] = room->products + row * GX_CPU_SUMS_PITCH;
    }
    for (int64_t key = task->seen.first; key < task->seen.end; key += BLOCK_KEYS) {
        gx_cpu_range keys = {key, gx_min(task->seen.end, key + BLOCK_KEYS)};
        multiply_keys(task, keys);
        weigh(task, keys);
        multiply_values(task, keys);
    }
    bool zeroes_empty = task->program->kernel->attention.empty_rows_are_zero || task->keys == 0;
    for (int64_t row = 0; row < rows; row++) {
        float total = room->softmaxes[row].total;
        if (total != 0 || !zeroes_empty)
            scale_row(task, row, GX_EXPR_MUL, 1 / total);
        for (int64_t column = 0; total == 0 && zeroes_empty && column < task->columns; column++)
            room->sums[row * GX_CPU_SUMS_PITCH + column] = 0;
    }
    gx_cpu_set_argument(worker, room->sums, task->rows.first * GX_CPU_SUMS_PITCH);
    gx_cpu_store_block(worker, task->rows, (gx_cpu_range){0, task->columns});
}

static gx_cpu_range block_from(const gx_cpu_part *part, int64_t row) {
    return (gx_cpu_range){row, gx_min(part->rows.end, row + BLOCK_ROWS)};
}

static void run_attention(gx_cpu_worker *worker, const gx_cpu_part *part) {
    head task = head_of(worker, gx_cpu_count_of(part->rows));
    task.values = task.room->panels + key_elements(&task);
    if (!task.is_gemv) {
        gx_cpu_range needed = {task.keys, 0};
        for (int64_t row = part->rows.first; row < part->rows.end; row += BLOCK_ROWS)
            needed = hull_of(needed, keys_seen(&task, block_from(part, row)));
        pack_keys_and_values(&task, needed);
    }
    for (int64_t row = part->rows.first; row < part->rows.end; row += BLOCK_ROWS) {
        task.rows = block_from(part, row);
        task.seen = keys_seen(&task, task.rows);
        task.is_dense = note_dense_ranges(&task);
        attend(&task);
    }
}

/* Each task packs its keys and values, so the rows are cut only as far as the threads need. */
void gx_cpu_divide_attention(gx_cpu_worker *worker, gx_cpu_job *job) {
    const double even_enough = 0.85;
    head sizes = head_of(worker, job->rows);
    double work = (double)job->batches * (double)job->rows * (double)sizes.keys *
                  (double)(sizes.depth + sizes.columns);
    if (work < SHARED_PRODUCTS)
        job->threads = 1;
    int64_t shares = 1;
    while (gx_cpu_balance(job->batches * shares, job->threads) < even_enough &&
           job->rows / shares >= BLOCK_ROWS)
        shares++;
    job->rows_per_task = gx_ceil_div(job->rows, shares);
    job->columns_per_task = job->columns;
    int64_t values = sizes.keys * gx_cpu_round_up(sizes.columns, GX_CPU_WIDEST_PANEL);
    job->scratch_bytes = sizeof(scratch) + (size_t)(key_elements(&sizes) + values) * sizeof(float);
    job->run = run_attention;
}
