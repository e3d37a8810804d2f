/* What the emitters of all kinds of kernel share: buffers, slots, loops and reads. */
#ifndef GX_IR_FUSION_BUILDER_H
#define GX_IR_FUSION_BUILDER_H

#include "ir/fusion/passes.h"

/* A schedule in the making. */
typedef struct gx_emitter {
    gx_fusion *fusion;
    GX_ARRAY(const gx_buffer *) buffers;
    gx_table buffers_by_unit;
    GX_ARRAY(gx_kernel) kernels;
} gx_emitter;

/* One kernel in the making. */
typedef struct gx_builder {
    gx_emitter *schedule;
    gx_fusion *fusion;
    gx_kernel kernel;
    GX_ARRAY(gx_slot) slots;
    GX_ARRAY(const gx_fault_site *) sites;
    GX_ARRAY(const gx_expr *) folds;
    gx_unit *unit;                         /* the one whose expressions are being translated */
    const gx_dim *place[GX_MAX_PRIM_RANK]; /* its variables in terms of the kernel's */
} gx_builder;

gx_buffer *gx_emitter_buffer(gx_emitter *schedule, gx_unit *unit);

gx_builder gx_build_begin(gx_emitter *schedule, gx_unit *unit, gx_kernel_kind kind);
void gx_build_finish(gx_builder *build);

/* Has `position` count through some of the unit's axes, in the order in which they lie in memory.
 */
void gx_build_place(gx_builder *build, gx_axis_set axes, const gx_dim *position);

/* A new loop that does so. */
gx_axis gx_build_loop(gx_builder *build, gx_axis_set axes);

/* An expression of the unit as the kernel computes it; NULL for NULL. */
const gx_expr *gx_build_expr(gx_builder *build, const gx_expr *expr);
void gx_build_fold(gx_builder *build, const gx_expr *fold);

/* Sets `needed_rows`, if the unit is packed and the kernel's rows are its tokens. */
void gx_build_needed_rows(gx_builder *build);

gx_store gx_build_store(gx_builder *build, gx_unit *unit, const gx_dim *offset,
                        const gx_expr *value);
gx_stores gx_build_one_store(const gx_builder *build, gx_store store);

/* The store of a map or a patch at `place`, which it moves to where a patch goes. */
gx_store gx_build_map_store(gx_builder *build);

/* Of a recurrence that is a `layer`; NULL if simplifying has left it no sums. */
const gx_cell *gx_build_cell(gx_builder *build);

/* The kernel of a map and its siblings, and the one that gives a scatter its first contents. */
void gx_emit_maps(gx_emitter *schedule, gx_unit *leader);
void gx_emit_tiles(gx_emitter *schedule, gx_unit *unit);
void gx_emit_fill(gx_emitter *schedule, gx_unit *unit);

void gx_emit_scan(gx_emitter *schedule, gx_unit *unit);
void gx_emit_sort(gx_emitter *schedule, gx_unit *unit);
void gx_emit_delta_rule(gx_emitter *schedule, gx_unit *leader);

#endif
