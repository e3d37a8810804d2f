/* Folds that a team of threads shares. */
#ifndef GX_BACKENDS_WEBGPU_WGSL_FOLDS_H
#define GX_BACKENDS_WEBGPU_WGSL_FOLDS_H

#include "backends/webgpu/wgsl/writer.h"

#define GX_WGSL_HELD_TURNS 4

/* Set the first three members and zero the rest. */
typedef struct gx_wgsl_folds {
    const gx_expr *const *items; /* inner ones first */
    size_t count;
    int64_t team;

    /* A member's turns at rows of one length, where they are so few that they need no loop. */
    int64_t held_turns;
    gx_vector_axis held[GX_WGSL_HELD_TURNS];
} gx_wgsl_folds;

/* First their functions, and later their values, in a scope that has `member` and `thread`. */
void gx_wgsl_write_team_folds(gx_wgsl_writer *writer, const gx_wgsl_folds *folds);
void gx_wgsl_print_team_folds(gx_wgsl_writer *writer, gx_wgsl_folds *folds, size_t most_lanes);

/* The kernel's `stores` at each column, after the folds and in their scope. */
void gx_wgsl_print_team_stores(gx_wgsl_writer *writer, const gx_wgsl_folds *folds,
                               size_t most_lanes);

/* Writes `name(member, thread, quad)`, which a thread calls so many times. `step` folds `total` and
 * `other`. */
void gx_wgsl_write_quad_fold(gx_wgsl_writer *writer, const char *name, const char *step,
                             int64_t team, const gx_dim *calls);

/* Trips of a loop that a team shares, with its last test. */
const gx_dim *gx_wgsl_shared_trips(gx_wgsl_writer *writer, const gx_dim *length, int64_t team);

/* Whether neighbouring threads belong to different teams. */
static inline bool gx_wgsl_works_across_rows(const gx_wgsl_writer *writer) {
    return writer->kernel->kind == GX_KERNEL_ROW && writer->kernel->rowwise.are_adjacent &&
           !writer->target->favours_cpu && !writer->spreads_widely;
}

#endif
