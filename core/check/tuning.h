/* Compares the rounds of a search over configurations. Round 0 runs a model with the defaults, and
 * round k with each kernel's candidate of rank k. */
#ifndef GX_CORE_CHECK_TUNING_H
#define GX_CORE_CHECK_TUNING_H

#include "core/tools.h"

/* A kernel that has candidates. Times are sums over its launches. */
typedef struct gx_tuned_kernel {
    gx_config_choice choice; /* its rank is that of the winner so far, or 0 */
    size_t launches;
    size_t first_step;
    const char *default_config;
    const char *config;
    double default_microseconds;
    double microseconds;
} gx_tuned_kernel;

/* Set a guarded `arena`, and zero the rest. */
typedef struct gx_tuning {
    gx_arena *arena;
    GX_ARRAY(gx_tuned_kernel *) kernels;
    size_t most_candidates;
    double spacing; /* of the coarsest numbers that the model multiplies */
} gx_tuning;

/* Each takes the steps of a profile: the first those of round 0, with their `work`. */
void gx_tuning_begin(gx_tuning *tuning, gx_precision precision, const gx_step *steps, size_t count);
void gx_tuning_add_round(gx_tuning *tuning, const gx_step *steps, size_t count);

/* Trials, for gx_tool_options. */
const gx_table *gx_tuning_round(const gx_tuning *tuning, size_t rank);
const gx_table *gx_tuning_winners(const gx_tuning *tuning);

/* GX_FAULT unless an output is round 0's but for rounding. What is no float must be equal. */
gx_status gx_tuning_compare(const gx_tuning *tuning, const gx_tensor *actual,
                            const gx_tensor *expected, gx_error *error);

#endif
