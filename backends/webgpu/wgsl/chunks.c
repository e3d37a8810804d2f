#include "backends/webgpu/wgsl/chunks.h"

#include "base/checked.h"

enum {
    QUAD = GX_WGSL_QUAD
};

/* Codes of 4 bits are mostly read as bytes, two in each. */
int64_t gx_wgsl_widest_run(const gx_operand *operand) {
    int64_t bits = (int64_t)operand->reads.narrowest_bits;
    return gx_max(QUAD, GX_WGSL_WIDEST_ACCESS * 8 / (bits <= 8 ? 4 : bits));
}

/* The turn and the run get variables of their own, so that a convolution's place in its window
 * follows from the turn alone. */
void gx_wgsl_runs_add(gx_wgsl_runs *runs, const gx_expr *const *operands, size_t count,
                      const char *turn, const char *run) {
    gx_wgsl_writer *writer = runs->writer;
    gx_algebra *algebra = writer->algebra;
    int64_t per_chunk = runs->chunk / runs->length;
    gx_axis turns =
        gx_axis_new(algebra, gx_wgsl_divide_up(writer, runs->depth.extent, runs->chunk));
    gx_axis within = gx_axis_new(algebra, gx_dim_constant(algebra, per_chunk));
    gx_printer_bind_index(writer->printer, turns.index, turn);
    gx_printer_bind_index(writer->printer, within.index, run);
    const gx_dim *position =
        gx_dim_add(algebra, gx_dim_affine(algebra, turns.index, per_chunk, 0), within.index);

    gx_vector_axis lanes = {
        gx_axis_new(algebra, gx_dim_affine(algebra, turns.extent, runs->chunk, 0)),
        gx_axis_new(algebra, gx_dim_affine(algebra, turns.extent, per_chunk, 0)),
        (size_t)runs->length};
    const gx_expr *is_inside = gx_expr_index_less(algebra, lanes.axis.index, runs->depth.extent);
    for (size_t i = 0; i < count; i++) {
        const gx_expr *padded =
            gx_expr_branch(algebra, is_inside,
                           gx_expr_at(algebra, operands[i], runs->depth.index, lanes.axis.index),
                           gx_expr_integer(algebra, operands[i]->type, 0));
        for (size_t lane = 0; lane < lanes.count; lane++) {
            const gx_expr *element = gx_vector_axis_expr(algebra, &lanes, padded, lane);
            GX_PUSH(writer->arena, runs->elements,
                    gx_expr_at(algebra, element, lanes.group.index, position));
        }
    }
}

const char **gx_wgsl_runs_print(const gx_wgsl_runs *runs) {
    const char **values = GX_NEW_ARRAY(runs->writer->arena, const char *, runs->elements.count);
    gx_print_exprs(runs->writer->printer, runs->elements.items, runs->elements.count, values);
    return values;
}

const char *gx_wgsl_quad_of(gx_arena *arena, const char *const *values) {
    return gx_arena_printf(arena, "vec4(%s, %s, %s, %s)", values[0], values[1], values[2],
                           values[3]);
}
