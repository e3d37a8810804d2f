/* Turning expressions and indices into a program's nodes. */
#ifndef GX_BACKENDS_CPU_NODES_H
#define GX_BACKENDS_CPU_NODES_H

#include "backends/cpu/program.h"

typedef struct gx_cpu_builder {
    gx_algebra *algebra;
    gx_arena *arena;
    const gx_cpu_path *path;
    gx_cpu_program *program;
    gx_table known;
    GX_ARRAY(gx_cpu_node *) values; /* each after its operands */
    gx_axis whole_row;     /* the lanes of all folds, if each tile has all of them; else zeroed */
    size_t open_folds;     /* that take their steps one at a time, round the node being made */
    bool has_products;     /* among its folds */
    size_t variable_count; /* more than GX_CPU_MOST_VARIABLES means that the program is useless */
} gx_cpu_builder;

/* The axes along a tile's lanes and rows. One that is zeroed stands for none. */
typedef struct gx_cpu_scope {
    gx_axis sides[2];
} gx_cpu_scope;

/* Each call counts as one more user of the node. */
const gx_cpu_node *gx_cpu_index_node(gx_cpu_builder *build, const gx_dim *dim, gx_cpu_scope scope);
const gx_cpu_node *gx_cpu_value_node(gx_cpu_builder *build, const gx_expr *expr,
                                     gx_cpu_scope scope);

/* An index for gx_cpu_find_place(). If it is irregular, only that can tell its lanes. */
const gx_cpu_node *gx_cpu_offset_node(gx_cpu_builder *build, const gx_dim *dim, gx_cpu_scope scope);

gx_cpu_axis gx_cpu_axis_of(gx_cpu_builder *build, gx_axis axis);

#endif
