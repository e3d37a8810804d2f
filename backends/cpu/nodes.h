/* Turning expressions and indices into a program's nodes. */
#ifndef GX_BACKENDS_CPU_NODES_H
#define GX_BACKENDS_CPU_NODES_H

#include "backends/cpu/program.h"

typedef struct gx_cpu_builder {
    gx_algebra *algebra;
    gx_arena *arena;
    gx_cpu_program *program;
    gx_table known;
    size_t variable_count; /* more than GX_CPU_MOST_VARIABLES means that the program is useless */
} gx_cpu_builder;

/* `lanes` is the axis that runs go along; zeroed, there is none. */
const gx_cpu_node *gx_cpu_index_node(gx_cpu_builder *build, const gx_dim *dim, gx_axis lanes);
const gx_cpu_node *gx_cpu_value_node(gx_cpu_builder *build, const gx_expr *expr, gx_axis lanes);

gx_cpu_axis gx_cpu_axis_of(gx_cpu_builder *build, gx_axis axis);

/* Whether some read in `expr` goes through memory in long runs along `axis`. With `other`, only
 * reads that use that variable too count. */
bool gx_cpu_runs_well(gx_algebra *algebra, const gx_expr *expr, gx_axis axis, const gx_dim *other);

bool gx_cpu_is_short(const gx_dim *extent);

#endif
