/* How expressions move through memory, which decides the way that each loop runs. */
#ifndef GX_BACKENDS_CPU_ACCESS_H
#define GX_BACKENDS_CPU_ACCESS_H

#include "backends/cpu/program.h"

/* Whether a loop is too short to fill a vector's lanes. */
bool gx_cpu_is_short(const gx_dim *extent);

/* Whether some read in `expr` goes through memory in long runs along `axis`. With `other`, only
 * reads that use that variable too count. */
bool gx_cpu_runs_well(gx_algebra *algebra, const gx_expr *expr, gx_axis axis, const gx_dim *other);

/* Whether tiles with these sides would read or write something transposed. */
bool gx_cpu_transposes(gx_algebra *algebra, gx_stores stores, gx_axis lanes, gx_axis rows);

/* The least size by which the variable of `axis` is divided, and which divides its extent; or NULL.
 */
const gx_dim *gx_cpu_period(gx_algebra *algebra, const gx_expr *expr, gx_axis axis);

/* The same for all that some stores compute. Where a few such periods make up another, as the
 * halves of a rotated head do, it gives that one: cutting a tile's lanes is cheaper than cutting
 * its rows. */
const gx_dim *gx_cpu_period_of_stores(gx_algebra *algebra, gx_stores stores, gx_axis axis);

/* The way that a fold runs in a tile with these sides, either of which may be zeroed. */
gx_cpu_node_kind gx_cpu_fold_kind(gx_algebra *algebra, const gx_expr *fold, gx_axis lanes,
                                  gx_axis rows);

/* The most lanes along `axis` that are worth trying for at once. */
int64_t gx_cpu_longest_run(gx_algebra *algebra, const gx_expr *expr, gx_axis axis);

/* Whether a tile of a row kernel can hold whole rows, and nothing would cut them. It may record a
 * guard. */
bool gx_cpu_keeps_rows_whole(gx_algebra *algebra, const gx_kernel *kernel, gx_stores stores);

/* Whether some choice in the stores changes along `axis`, by its index alone. */
bool gx_cpu_branches_along(gx_algebra *algebra, gx_stores stores, gx_axis axis);

/* Calls `visit` on every part of the stores, and on each offset as if it were a read. */
void gx_cpu_visit_stores(gx_algebra *algebra, gx_stores stores,
                         void (*visit)(void *context, const gx_expr *expr), void *context);

/* Whether `dim` goes up by one with the variable `index`, for long at a time. */
bool gx_cpu_counts_with(const gx_dim *dim, const gx_dim *index);

#define GX_CPU_MOST_PERIODS 8

/* Writes sizes like gx_cpu_period()'s to `out`, from the least up, each dividing the next. Returns
 * their number. */
size_t gx_cpu_periods(gx_algebra *algebra, gx_stores stores, gx_axis axis,
                      const gx_dim *out[GX_CPU_MOST_PERIODS]);

/* A short fold of the stores over pixels along `row` with channels along `column`, which they
 * always compute: a sum, a maximum, or a sum of products whose second factor is the same in every
 * row. NULL if there is none. */
const gx_expr *gx_cpu_find_window(gx_algebra *algebra, gx_stores stores, gx_axis row,
                                  gx_axis column);

#endif
