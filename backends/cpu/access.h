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

/* A short fold of the stores over pixels along `row` with channels along `column`, which they
 * always compute: a sum, a maximum, or a sum of products whose second factor is the same in every
 * row. NULL if there is none. */
const gx_expr *gx_cpu_find_window(gx_algebra *algebra, gx_stores stores, gx_axis row,
                                  gx_axis column);

#endif
