#include "core/check/tuning.h"

#include "core/check/numbers.h"

#include <math.h>
#include <string.h>

/* A smaller gain may be the clock's noise. */
#define LEAST_GAIN 0.03
#define LEAST_MICROSECONDS_A_LAUNCH 0.1

/* How far the worst of many rounding errors may lie above their mean. */
#define WORST_OVER_MEAN 8

/* Adds up the launches of each kernel, as identical layers share one. Lists new ones in `list`. */
static gx_table sum_launches(gx_tuning *list, const gx_step *steps, size_t count) {
    gx_table sums = {0};
    for (size_t index = 0; index < count; index++) {
        const gx_step *step = &steps[index];
        if (step->choice.count < 2 || !step->microseconds)
            continue;
        const gx_hash *key = &step->choice.kernel;
        gx_tuned_kernel *sum = gx_table_get(&sums, key, sizeof *key);
        if (!sum) {
            sum = GX_NEW(list->arena, gx_tuned_kernel);
            *sum = (gx_tuned_kernel){step->choice, .first_step = index,
                                     .config = gx_arena_printf(list->arena, "%s", step->config)};
            gx_table_put(&sums, list->arena, key, sizeof *key, sum);
            GX_PUSH(list->arena, list->kernels, sum);
        }
        sum->launches++;
        sum->microseconds += *step->microseconds;
    }
    return sums;
}

void gx_tuning_begin(gx_tuning *tuning, gx_precision precision, const gx_step *steps,
                     size_t count) {
    tuning->spacing = gx_spacing_of_precision(precision);
    for (size_t index = 0; index < count; index++)
        tuning->spacing = fmax(tuning->spacing, gx_spacing_of_type(steps[index].work.operand_type));
    sum_launches(tuning, steps, count);
    for (size_t index = 0; index < tuning->kernels.count; index++) {
        gx_tuned_kernel *kernel = tuning->kernels.items[index];
        kernel->default_config = kernel->config;
        kernel->default_microseconds = kernel->microseconds;
        if (kernel->choice.count > tuning->most_candidates)
            tuning->most_candidates = kernel->choice.count;
    }
}

static bool wins(const gx_tuned_kernel *candidate, const gx_tuned_kernel *kernel) {
    double margin = fmax(LEAST_GAIN * kernel->default_microseconds,
                         LEAST_MICROSECONDS_A_LAUNCH * (double)kernel->launches);
    return candidate->choice.rank > 0 && candidate->launches == kernel->launches &&
           candidate->microseconds < kernel->microseconds &&
           candidate->microseconds <= kernel->default_microseconds - margin;
}

void gx_tuning_add_round(gx_tuning *tuning, const gx_step *steps, size_t count) {
    gx_table sums = sum_launches(&(gx_tuning){tuning->arena}, steps, count);
    for (size_t index = 0; index < tuning->kernels.count; index++) {
        gx_tuned_kernel *kernel = tuning->kernels.items[index];
        const gx_tuned_kernel *candidate =
            gx_table_get(&sums, &kernel->choice.kernel, sizeof(gx_hash));
        if (!candidate || !wins(candidate, kernel))
            continue;
        kernel->choice = candidate->choice;
        kernel->config = candidate->config;
        kernel->microseconds = candidate->microseconds;
    }
}

/* Each kernel at `rank`, or at its own if that is NULL. */
static const gx_table *make_trial(const gx_tuning *tuning, const size_t *rank) {
    gx_table *trial = GX_NEW(tuning->arena, gx_table);
    for (size_t index = 0; index < tuning->kernels.count; index++) {
        gx_config_choice *choice = GX_NEW(tuning->arena, gx_config_choice);
        *choice = tuning->kernels.items[index]->choice;
        if (rank)
            choice->rank = *rank < choice->count ? *rank : 0;
        gx_table_put(trial, tuning->arena, &choice->kernel, sizeof choice->kernel, choice);
    }
    return trial;
}

const gx_table *gx_tuning_round(const gx_tuning *tuning, size_t rank) {
    return make_trial(tuning, &rank);
}

const gx_table *gx_tuning_winners(const gx_tuning *tuning) {
    return make_trial(tuning, NULL);
}

/* ---- Outputs ---- */

static bool are_equal(const gx_tensor *actual, const gx_tensor *expected) {
    if (expected->type != GX_STRING)
        return memcmp(actual->data, expected->data, gx_tensor_bytes(expected)) == 0;
    const gx_string *got = actual->data;
    const gx_string *wanted = expected->data;
    for (int64_t index = 0, count = gx_tensor_count(expected); index < count; index++)
        if (got[index].size != wanted[index].size ||
            (got[index].size > 0 &&
             memcmp(got[index].bytes, wanted[index].bytes, got[index].size) != 0))
            return false;
    return true;
}

gx_status gx_tuning_compare(const gx_tuning *tuning, const gx_tensor *actual,
                            const gx_tensor *expected, gx_error *error) {
    if (!gx_tensor_is_like(actual, expected))
        return gx_fail(error, GX_FAULT, "its type or shape is not the default's");
    int64_t count = expected->type == GX_NONE ? 0 : gx_tensor_count(expected);
    if (gx_dtype_is_container(expected->type)) {
        for (int64_t index = 0; index < count; index++)
            GX_TRY(gx_tuning_compare(tuning, (const gx_tensor *)actual->data + index,
                                     (const gx_tensor *)expected->data + index, error));
        return GX_OK;
    }
    if (count == 0 || are_equal(actual, expected))
        return GX_OK;
    if (!gx_dtype_is_float(expected->type))
        return gx_fail(error, GX_FAULT, "it is not equal to the default's");
    double tolerance = gx_tolerance_for(fmax(tuning->spacing, gx_spacing_of_type(expected->type)));
    double mean = gx_relative_l2(actual, expected);
    double worst = gx_distance_between(actual, expected, tolerance).worst;
    if (mean <= tolerance && worst <= WORST_OVER_MEAN * tolerance)
        return GX_OK;
    return gx_fail(error, GX_FAULT,
                   "it differs from the default's by %.2g, and %.2g at worst; rounding explains "
                   "%.2g and %.2g",
                   mean, worst, tolerance, WORST_OVER_MEAN * tolerance);
}
