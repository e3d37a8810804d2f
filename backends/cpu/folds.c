/* Folds over a tile. Long sums of floats are kept in doubles. */
#include "backends/cpu/worker.h"

/* A sum of this many floats loses too little to need doubles. */
enum {
    SHORT_SUM = 64,
    MOST_ROWS = GX_CPU_TILE / GX_CPU_VECTOR
};

static void *spare_room(const gx_cpu_worker *worker, const gx_cpu_node *node) {
    return worker->rooms + node->room + GX_CPU_TILE * gx_cpu_lane_bytes(node->expr->type);
}

/* ---- Along the lanes ---- */

/* The fold's terms in the tile as a loop can take them, with no factors or none that repeat. */
static gx_cpu_work terms_of(gx_cpu_worker *worker, const gx_cpu_node *node, bool has_rows) {
    gx_cpu_work work = {0};
    work.in[0] = gx_cpu_evaluate(worker, node->operands[0])->grid;
    if (node->operands[2])
        work.in[1] = gx_cpu_evaluate(worker, node->operands[2])->grid;
    work.length = worker->sides[GX_CPU_LANES].size;
    work.height = has_rows ? worker->sides[GX_CPU_ROWS].size : 1;
    if (work.in[0].step && (!node->operands[2] || work.in[1].step))
        return work;
    if (node->expr->fold != GX_EXPR_ADD && node->expr->fold != GX_EXPR_MUL) {
        work.length = 1; /* repeating a term changes nothing */
        return work;
    }
    work.out = (gx_cpu_grid){spare_room(worker, node), 1, gx_cpu_whole_vectors(work.length)};
    if (node->operands[2])
        worker->loops->floats[GX_EXPR_MUL](&work);
    else
        worker->loops->moves->copy[gx_cpu_lane_bytes(node->expr->type)](
            &(gx_cpu_place){work.out.data, .offsets = {NULL, 1, work.out.pitch}},
            &(gx_cpu_place){work.in[0].data, .offsets = {NULL, 0, work.in[0].pitch}},
            (gx_cpu_shape){work.length, work.height});
    work.in[0] = work.out;
    work.in[1] = (gx_cpu_grid){0};
    return work;
}

static void fold_lane(const gx_expr *fold, gx_cpu_work work, int64_t lane, gx_cpu_number *so_far) {
    for (int64_t row = 0; row < work.height; row++)
        so_far[row] = gx_cpu_combine(
            fold->fold, fold->type, so_far[row],
            gx_cpu_lane(fold->type, work.in[0].data, gx_cpu_position(work.in[0], row, lane)));
}

/* Folds the upper half of each row into the lower by the fold's own loop, for as long as that pays.
 * The loop may write a whole vector past the half, over lanes that it has read by then. */
static void halve_rows(const gx_cpu_node *node, gx_cpu_work *work, void *room,
                       gx_cpu_number *so_far) {
    size_t lane_bytes = gx_cpu_lane_bytes(node->expr->type);
    work->out = (gx_cpu_grid){room, 1, gx_cpu_whole_vectors(work->length)};
    while (work->in[0].step == 1 && work->length > 1) {
        if (work->length % 2 != 0)
            fold_lane(node->expr, *work, work->length - 1, so_far);
        work->length /= 2;
        work->in[1] = work->in[0];
        work->in[1].data = (char *)work->in[0].data + (size_t)work->length * lane_bytes;
        work->in[2] = work->in[0];
        gx_cpu_operate(&node->operation, work);
        work->in[0] = work->out;
    }
}

static gx_cpu_loop folding_loop(const gx_cpu_loops *loops, const gx_expr *fold) {
    if (fold->type == GX_F32 || fold->type == GX_F64)
        return (fold->type == GX_F32 ? loops->folds : loops->wide->fold_doubles)[fold->fold];
    if (fold->type == GX_I64)
        return loops->wide->fold_longs[fold->fold];
    bool fits = fold->type == GX_I32 || (fold->fold != GX_EXPR_ADD && !gx_cpu_is_wide(fold->type));
    return fits ? loops->wide->fold_integers[fold->fold] : NULL;
}

static void fold_terms(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_work work,
                       gx_cpu_number *so_far) {
    const gx_expr *fold = node->expr;
    gx_cpu_loop loop =
        work.in[1].step != 0 ? worker->loops->fold_products : folding_loop(worker->loops, fold);
    worker->work++;
    if (loop && work.in[0].step == 1) {
        work.out.data = so_far;
        loop(&work);
        return;
    }
    if (node->operation.loop)
        halve_rows(node, &work, spare_room(worker, node), so_far);
    for (int64_t lane = 0; lane < work.length; lane++)
        fold_lane(fold, work, lane, so_far);
}

/* Writes the fold of each of the tile's rows to neighbouring lanes. */
static void fold_rows(gx_cpu_worker *worker, const gx_cpu_node *node, bool has_rows, void *lanes) {
    const gx_expr *fold = node->expr;
    const gx_cpu_result *extent = gx_cpu_evaluate(worker, node->operands[1]);
    int64_t length = gx_min(gx_max(extent->base, 1), node->constant);
    if (has_rows)
        gx_cpu_cut(worker, GX_CPU_ROWS,
                   extent->grid.pitch ? 1 : GX_CPU_TILE / gx_cpu_whole_vectors(length));
    gx_cpu_number so_far[MOST_ROWS];
    gx_cpu_number identity = gx_cpu_identity(fold->fold, fold->type);
    for (int64_t row = 0; row < (has_rows ? worker->sides[GX_CPU_ROWS].size : 1); row++)
        so_far[row] = identity;

    gx_cpu_side outer = worker->sides[GX_CPU_LANES];
    if (node->kind == GX_CPU_FOLD_SHARED)
        fold_terms(worker, node, terms_of(worker, node, has_rows), so_far);
    for (gx_cpu_run run = {GX_CPU_LANES, node->variable, {0, extent->base}, length};
         node->kind != GX_CPU_FOLD_SHARED && gx_cpu_next_run(worker, &run);)
        fold_terms(worker, node, terms_of(worker, node, has_rows), so_far);
    worker->sides[GX_CPU_LANES] = outer;
    for (int64_t row = 0; row < (has_rows ? worker->sides[GX_CPU_ROWS].size : 1); row++)
        gx_cpu_set_lane(fold->type, lanes, row, so_far[row]);
}

void gx_cpu_fold_alone(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    out->grid = (gx_cpu_grid){worker->rooms + node->room, 0, node->moves[GX_CPU_ROWS]};
    fold_rows(worker, node, node->moves[GX_CPU_ROWS], out->grid.data);
}

void gx_cpu_fold_each(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    gx_cpu_shape shape = gx_cpu_take_room(worker, node, true, node->moves[GX_CPU_ROWS], &out->grid);
    const gx_cpu_axis *lanes = &node->outer[GX_CPU_LANES];
    const gx_cpu_axis *rows = &node->outer[GX_CPU_ROWS];
    int64_t first_lane = worker->variables[lanes->variables[GX_CPU_LANES]];
    int64_t first_row = worker->variables[rows->variables[GX_CPU_ROWS]];
    int64_t lane_bytes = (int64_t)gx_cpu_lane_bytes(node->expr->type);
    gx_cpu_side outer = worker->sides[GX_CPU_ROWS];
    for (int64_t row = 0; row < shape.height; row++) {
        gx_cpu_fix(worker, rows, first_row + row);
        gx_cpu_range range = {first_lane, first_lane + shape.length};
        for (gx_cpu_run run = gx_cpu_runs(GX_CPU_ROWS, lanes, range, MOST_ROWS);
             gx_cpu_next_run(worker, &run);) {
            int64_t position = row * out->grid.pitch + run.rest.first - first_lane;
            fold_rows(worker, node, true, (char *)out->grid.data + position * lane_bytes);
        }
    }
    worker->sides[GX_CPU_ROWS] = outer;
}

/* ---- Step by step ---- */

/* Adds the floats to the doubles, and if that is the last time, turns those into floats. */
static void flush(gx_cpu_work work, double *totals, bool is_first, bool is_last) {
    for (int64_t row = 0; row < work.height; row++) {
        float *sums = (float *)work.out.data + row * work.out.pitch;
        double *own = totals + row * work.out.pitch;
        for (int64_t lane = 0; lane < work.length; lane++) {
            own[lane] = (is_first ? 0 : own[lane]) + sums[lane];
            sums[lane] = is_last ? (float)own[lane] : 0;
        }
    }
}

/* Folds the tile's terms into `so_far`, giving `work->out`. */
static void take_step(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_grid so_far,
                      gx_cpu_work *work) {
    gx_cpu_copy_grid(&work->in[0], &gx_cpu_evaluate(worker, node->operands[0])->grid);
    gx_cpu_copy_grid(&work->in[1], node->operands[2]
                                       ? &gx_cpu_evaluate(worker, node->operands[2])->grid
                                       : &so_far);
    gx_cpu_copy_grid(&work->in[2], &so_far);
    work->length = worker->sides[GX_CPU_LANES].size;
    work->height = work->out.pitch ? worker->sides[GX_CPU_ROWS].size : 1;
    const gx_cpu_operation multiply_add = {.loop = worker->loops->multiply_add};
    gx_cpu_operate(node->operands[2] ? &multiply_add : &node->operation, work);
    worker->work++;
}

static bool is_float_sum(const gx_expr *fold) {
    return fold->type == GX_F32 && fold->fold == GX_EXPR_ADD;
}

void gx_cpu_fold_across(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_expr *fold = node->expr;
    int64_t extent = gx_cpu_index(worker, node->operands[1]);
    bool is_long = is_float_sum(fold) && extent > SHORT_SUM;
    gx_cpu_work work;
    gx_cpu_take_room(worker, node, true, node->moves[GX_CPU_ROWS], &work.out);
    gx_cpu_grid so_far = {spare_room(worker, node)};
    gx_cpu_set_lane(fold->type, so_far.data, 0, gx_cpu_identity(fold->fold, fold->type));
    for (int64_t step = 0; step < extent; step++) {
        gx_cpu_set(worker, node->variable, step);
        take_step(worker, node, so_far, &work);
        so_far = work.out;
        if (is_long && (step % SHORT_SUM == SHORT_SUM - 1 || step == extent - 1))
            flush(work, spare_room(worker, node), step < SHORT_SUM, step == extent - 1);
    }
    out->grid = so_far;
}

/* ---- Down the rows ---- */

/* Leaves the fold of all rows in the first. */
static void fold_partials(const gx_cpu_node *node, gx_cpu_work partials) {
    size_t row_bytes = (size_t)partials.out.pitch * gx_cpu_lane_bytes(node->expr->type);
    for (int64_t left = partials.height; left > 1; left -= partials.height) {
        partials.height = left / 2;
        partials.in[0] = partials.in[1] = partials.in[2] = partials.out;
        partials.in[1].data = (char *)partials.out.data + (size_t)(left - left / 2) * row_bytes;
        gx_cpu_operate(&node->operation, &partials);
    }
}

static void clear_partials(const gx_cpu_worker *worker, const gx_expr *fold, gx_cpu_work partials) {
    gx_cpu_number identity = {0};
    gx_cpu_set_lane(fold->type, &identity, 0, gx_cpu_identity(fold->fold, fold->type));
    worker->loops->moves->copy[gx_cpu_lane_bytes(fold->type)](
        &(gx_cpu_place){partials.out.data, .offsets = {NULL, 1}}, &(gx_cpu_place){&identity},
        (gx_cpu_shape){partials.out.pitch * partials.height, 1});
}

/* Each row of the tile keeps a partial fold, of every so many steps. They lie after the totals. */
static void fold_one_row(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_place to) {
    enum {
        LEAST_TURNS = 4
    };
    int64_t extent = gx_cpu_index(worker, node->operands[1]);
    double *totals = spare_room(worker, node);
    gx_cpu_work partials = {worker->sides[GX_CPU_LANES].size};
    partials.out = (gx_cpu_grid){totals + GX_CPU_TILE, 1, gx_cpu_whole_vectors(partials.length)};
    partials.height = gx_max(1, gx_min(GX_CPU_TILE / partials.out.pitch, extent / LEAST_TURNS));
    gx_cpu_work first_row = {partials.length, 1, partials.out};
    clear_partials(worker, node->expr, partials);
    int64_t turns = 0;
    for (gx_cpu_run run = {GX_CPU_ROWS, node->variable, {0, extent}, partials.height};
         gx_cpu_next_run(worker, &run);) {
        take_step(worker, node, partials.out, &(gx_cpu_work){.out = partials.out});
        if (is_float_sum(node->expr) && ++turns % SHORT_SUM == 0) {
            fold_partials(node, partials);
            flush(first_row, totals, turns == SHORT_SUM, false);
            clear_partials(worker, node->expr, partials);
        }
    }
    fold_partials(node, partials);
    if (turns >= SHORT_SUM)
        flush(first_row, totals, false, true);
    worker->loops->moves->copy[gx_cpu_lane_bytes(node->expr->type)](
        &to, &(gx_cpu_place){partials.out.data, .offsets = {NULL, 1}},
        (gx_cpu_shape){partials.length, 1});
}

void gx_cpu_fold_down(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    gx_cpu_shape shape = gx_cpu_take_room(worker, node, true, node->moves[GX_CPU_ROWS], &out->grid);
    const gx_cpu_axis *rows = &node->outer[GX_CPU_ROWS];
    int64_t first_row = worker->variables[rows->variables[GX_CPU_ROWS]];
    gx_cpu_side outer = worker->sides[GX_CPU_ROWS];
    for (int64_t row = 0; row < shape.height; row++) {
        gx_cpu_fix(worker, rows, first_row + row);
        fold_one_row(worker, node,
                     (gx_cpu_place){out->grid.data, GX_NONE, row * out->grid.pitch, {NULL, 1}});
    }
    worker->sides[GX_CPU_ROWS] = outer;
}
