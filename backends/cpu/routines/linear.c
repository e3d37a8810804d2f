/* Linear classifiers and regressors. Sums are doubles, but for batches with many scores. */
#include "backends/cpu/routines/scores.h"

#include <math.h>
#include <string.h>

enum {
    ROWS_AT_ONCE = 24, /* a multiple of what the loops are quickest with */
    WIDENED_ROWS = 8,
    WIDENED_AT_ONCE = 2048, /* so that they stay in the cache */
    LEAST_SPARSE_WIDTH = 256,
    SPARSITY = 8, /* a sample is sparse if at most one feature in so many is not zero */

    /* From so many on, the matmul's tiles of floats are used, for a stretch of features at a time.
     */
    TILED_ROWS = 4,
    TILED_LINES = 5,
    TILED_FEATURES = 512
};

typedef struct linear_model {
    gx_scoring scoring;
    gx_lines lines;
    const float *weights; /* [feature, line] */
    const double *intercepts;
    bool skips_zeros; /* which an infinite weight forbids */
    bool gives_signs; /* a machine that tells novelties from one class */
} linear_model;

gx_status gx_cpu_prepare_lines(const gx_routine_setup *setup, const void **tables) {
    linear_model *model = GX_NEW(setup->arena, linear_model);
    gx_lines lines = gx_lines_of(setup->node);
    double *intercepts = GX_NEW_ARRAY(setup->arena, double, (size_t)lines.count);
    for (int64_t i = 0; i < lines.count && lines.intercepts.count > 0; i++)
        intercepts[i] = ((const float *)lines.intercepts.data)[i % lines.intercepts.count];
    *model = (linear_model){gx_scoring_of(setup->node),
                            lines,
                            gx_cpu_transposed(setup->arena, lines.slopes, lines.count, lines.width),
                            intercepts,
                            setup->inputs[0]->type == GX_F32 && lines.width >= LEAST_SPARSE_WIDTH,
                            gx_node_int(setup->node, "one_class", 0) != 0};
    for (int64_t i = 0; i < lines.count * lines.width; i++)
        model->skips_zeros &= isfinite(lines.slopes[i]) != 0;
    if (gx_node_is(setup->node, "SVMRegressor"))
        model->scoring.transform = GX_TRANSFORM_NONE;
    *tables = model;
    return GX_OK;
}

typedef struct linear_run {
    gx_cpu_estimate estimate;
    const linear_model *model;
    int64_t group; /* of rows that are widened at once */
    size_t score_count;
} linear_run;

static void multiply_in_tiles(const linear_run *run, gx_cpu_range rows, double *scores) {
    const gx_cpu_products *products = gx_cpu_path_of(run->estimate.call)->products;
    int64_t width = run->estimate.width;
    int64_t lines = run->model->lines.count;
    const void *starts[ROWS_AT_ONCE];
    float sums[ROWS_AT_ONCE][GX_CPU_WIDEST_PANEL];
    gx_cpu_panel panel = {.rows = rows.end - rows.first,
                          .segments = 1,
                          .left = starts,
                          .right_pitch = lines,
                          .sums = sums,
                          .sums_pitch = GX_CPU_WIDEST_PANEL,
                          .is_start = true};
    memset(scores, 0, (size_t)(panel.rows * lines) * sizeof *scores);
    for (int64_t feature = 0; feature < width; feature += TILED_FEATURES) {
        panel.depth = gx_min(TILED_FEATURES, width - feature);
        for (int64_t row = 0; row < panel.rows; row++)
            starts[row] =
                (const float *)run->estimate.samples->data + (rows.first + row) * width + feature;
        for (int64_t line = 0; line < lines; line += products->panel_columns) {
            panel.columns = gx_min(products->panel_columns, lines - line);
            panel.right = run->model->weights + feature * lines + line;
            products->floats(&panel);
            for (int64_t row = 0; row < panel.rows; row++)
                for (int64_t i = 0; i < panel.columns; i++)
                    scores[row * lines + line + i] += sums[row][i];
        }
    }
}

/* Scores the first of the rows, or several, and returns how many. `room` has a group of samples,
 * and then the positions of one's features. */
static int64_t multiply_next(const linear_run *run, gx_cpu_range rows, double *scores,
                             double *room) {
    const gx_cpu_estimate *estimate = &run->estimate;
    const linear_model *model = run->model;
    int64_t width = estimate->width;
    int64_t *positions = (int64_t *)(room + run->group * width);
    gx_cpu_likeness work = {room,  1,     width, -1, positions, model->weights, model->lines.count,
                            false, scores};
    if (model->skips_zeros)
        work.width = estimate->loops->list_non_zero((const float *)estimate->samples->data +
                                                        rows.first * width,
                                                    width, width / SPARSITY, room, positions);
    if (work.width < 0 && estimate->samples->type == GX_F32 && work.vectors >= TILED_LINES &&
        rows.end - rows.first >= TILED_ROWS) {
        rows.end = gx_min(rows.end, rows.first + ROWS_AT_ONCE);
        multiply_in_tiles(run, rows, scores);
        return rows.end - rows.first;
    }
    if (work.width < 0) {
        work.rows = gx_min(run->group, rows.end - rows.first);
        work.features = NULL;
        work.width = width;
        gx_cpu_read_samples(estimate, (gx_cpu_range){rows.first, rows.first + work.rows}, room);
    }
    estimate->loops->compare(&work);
    return work.rows;
}

static void score_rows(void *context, gx_cpu_range rows, void *room) {
    const linear_run *run = context;
    const linear_model *model = run->model;
    int64_t count = rows.end - rows.first;
    double *scores = room;
    for (int64_t done = 0; done < count;)
        done += multiply_next(run, (gx_cpu_range){rows.first + done, rows.end},
                              scores + done * model->lines.count, scores + run->score_count);
    if (model->lines.is_shared) {
        for (int64_t row = 0; row < count; row++) {
            scores[row] += model->intercepts[0];
            gx_cpu_put_label(&run->estimate, rows.first + row, scores[row] > 0);
        }
        gx_cpu_spread_scores(scores, count, model->lines.total);
        gx_cpu_put_scores(&run->estimate, rows, 2, scores, NULL, false);
        return;
    }
    for (int64_t row = 0; row < count && model->gives_signs; row++)
        scores[row] = scores[row] + model->intercepts[0] > 0 ? 1 : -1;
    gx_cpu_put_scores(&run->estimate, rows, model->lines.count, scores,
                      model->gives_signs ? NULL : model->intercepts, true);
}

gx_status gx_cpu_run_lines(const gx_routine_call *call) {
    const linear_model *model = call->tables;
    linear_run run = {gx_cpu_estimate_of(call, &model->scoring), model};
    int64_t width = run.estimate.width;
    int64_t lines = model->lines.count + model->lines.is_shared;
    int64_t per_task = gx_cpu_items_per_task(lines * (width / 4 + 16) + width);
    per_task = gx_min(gx_cpu_round_up(per_task, ROWS_AT_ONCE), run.estimate.rows);
    run.group = gx_min(gx_cpu_round_up(WIDENED_AT_ONCE / (width + 1) + 1, WIDENED_ROWS), per_task);
    run.score_count = gx_cpu_scores_for(per_task, lines);
    size_t room = (run.score_count + gx_cpu_doubles_for(run.group + 1, width)) * sizeof(double);
    return gx_cpu_share(call, (gx_cpu_items){run.estimate.rows, per_task, room, score_rows, &run});
}

static const gx_cpu_routine routines[] = {
    {"LinearClassifier", {gx_cpu_prepare_lines, gx_cpu_run_lines}},
    {"LinearRegressor", {gx_cpu_prepare_lines, gx_cpu_run_lines}},
};

const gx_cpu_routine_family gx_cpu_linear_models = {"ai.onnx.ml", routines, GX_COUNT(routines)};
