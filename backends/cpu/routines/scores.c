#include "backends/cpu/routines/scores.h"

#include <math.h>

enum {
    JUDGED_AT_ONCE = 256
};

gx_cpu_estimate gx_cpu_estimate_of(const gx_routine_call *call, const gx_scoring *scoring) {
    const gx_tensor *samples = call->inputs[0];
    return (gx_cpu_estimate){
        call,    gx_cpu_path_of(call)->estimators,           scoring,
        samples, samples->rank == 2 ? samples->shape[0] : 1, samples->shape[samples->rank - 1]};
}

void gx_cpu_read_samples(const gx_cpu_estimate *run, gx_cpu_range rows, double *out) {
    int64_t first = rows.first * run->width;
    int64_t count = (rows.end - rows.first) * run->width;
    if (run->samples->type == GX_F32 && count > 0)
        run->loops->widen((const float *)run->samples->data + first, count, out);
    else
        gx_cpu_widen(run->samples, first, count, out);
}

const float *gx_cpu_transposed(gx_arena *arena, const float *rows, int64_t count, int64_t width) {
    float *columns = gx_arena_alloc_bulk(arena, (size_t)(count * width) * sizeof *columns);
    for (int64_t column = 0; column < width; column++)
        for (int64_t row = 0; row < count; row++)
            columns[column * count + row] = rows[row * width + column];
    return columns;
}

void gx_cpu_spread_scores(double *scores, int64_t rows, double total) {
    for (int64_t row = rows; row-- > 0;) {
        double score = scores[row];
        scores[2 * row] = total - score;
        scores[2 * row + 1] = score;
    }
}

void gx_cpu_put_label(const gx_cpu_estimate *run, int64_t row, int64_t chosen) {
    const gx_list *labels = &run->scoring->labels;
    void *out = run->call->outputs[0].data;
    if (labels->type == GX_STRING)
        ((gx_string *)out)[row] = ((const gx_string *)labels->data)[chosen];
    else
        ((int64_t *)out)[row] = ((const int64_t *)labels->data)[chosen];
}

/* The inverse of the normal distribution: formula 26.2.23 of Abramowitz and Stegun, which is within
 * 4.5e-4, and two steps of Halley's method. */
static double probit(double probability) {
    if (!(probability > 0 && probability < 1))
        return probability == 0 ? -INFINITY : probability == 1 ? INFINITY : NAN;
    if (probability == 0.5)
        return 0;
    double tail = fmin(probability, 1 - probability);
    double root = sqrt(-2 * log(tail));
    double guess = root - (2.515517 + root * (0.802853 + root * 0.010328)) /
                              (1 + root * (1.432788 + root * (0.189269 + root * 0.001308)));
    for (int round = 0; round < 2; round++) {
        double density = exp(-guess * guess / 2) / sqrt(2 * M_PI);
        double step = (erfc(guess * M_SQRT1_2) / 2 - tail) / density;
        guess += step / (1 - guess * step / 2);
    }
    return copysign(guess, probability - 0.5);
}

void gx_cpu_put_scores(const gx_cpu_estimate *run, gx_cpu_range rows, int64_t width, double *scores,
                       const double *addends, bool chooses) {
    const gx_list *labels = &run->scoring->labels;
    const gx_tensor *out = gx_cpu_output(run->call, run->scoring->output);
    gx_transform transform = out ? run->scoring->transform : GX_TRANSFORM_NONE;
    bool is_direct = out && out->type == GX_F32 && transform != GX_TRANSFORM_PROBIT;
    int64_t count = (rows.end - rows.first) * width;
    int64_t best[JUDGED_AT_ONCE + GX_CPU_SCORED_ROWS];
    gx_cpu_verdict work = {scores, 0, width, addends, transform, scores + count, best};
    for (int64_t row = rows.first; row < rows.end; row += work.rows) {
        work.scores = scores + (row - rows.first) * width;
        work.rows = gx_min(JUDGED_AT_ONCE, rows.end - row);
        work.out = is_direct ? (float *)out->data + row * width : NULL;
        run->loops->judge(&work);
        for (int64_t i = 0; i < work.rows && chooses && labels->count > 0; i++)
            gx_cpu_put_label(run, row + i, best[i]);
    }
    for (int64_t i = 0; i < count && transform == GX_TRANSFORM_PROBIT; i++)
        scores[i] = probit(scores[i]);
    if (out && !is_direct)
        gx_cpu_narrow(scores, out, rows.first * width, count);
}
