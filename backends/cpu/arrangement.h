/* How the one loop of a map becomes the two sides of its tiles. */
#ifndef GX_BACKENDS_CPU_ARRANGEMENT_H
#define GX_BACKENDS_CPU_ARRANGEMENT_H

#include "backends/cpu/program.h"

/* `stores` are in terms of the two axes, of which `column` is the inner loop. */
typedef struct gx_cpu_arrangement {
    gx_stores stores;
    gx_axis row;
    gx_axis column;
    bool is_turned; /* as in gx_cpu_stores */
} gx_cpu_arrangement;

gx_stores gx_cpu_rewrite_stores(gx_algebra *algebra, gx_stores stores, const gx_rewrite *rewrite);

/* The stores for each of the first `count` values of a loop variable. */
gx_stores gx_cpu_unroll(gx_algebra *algebra, gx_stores stores, const gx_dim *index, size_t count);

/* Splits the loop at a period, or with NULL, not at all. */
gx_cpu_arrangement gx_cpu_split(gx_algebra *algebra, gx_stores stores, gx_axis flat,
                                const gx_dim *period);

/* Improves on the `usual` split where it can. With `keeps_order`, it only splits elsewhere. */
gx_cpu_arrangement gx_cpu_arrange(gx_algebra *algebra, gx_stores stores, gx_axis flat,
                                  gx_cpu_arrangement usual, bool keeps_order);

#endif
