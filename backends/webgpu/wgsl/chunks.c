#include "backends/webgpu/wgsl/chunks.h"

#include "base/checked.h"
#include "base/dtype.h"
#include "ir/analysis/operand.h"

enum {
    QUAD = GX_WGSL_QUAD
};

/* Codes of 4 bits are mostly read as bytes, two in each. */
int64_t gx_wgsl_widest_run(const gx_operand *operand) {
    int64_t bits = (int64_t)operand->reads.narrowest_bits;
    return gx_max(QUAD, GX_WGSL_WIDEST_ACCESS * 8 / (bits <= 8 ? 4 : bits));
}

/* One run of the depth, which is padded to whole chunks. */
typedef struct placed_run {
    const gx_wgsl_runs *runs;
    gx_vector_axis lanes;
    const gx_dim *position; /* among all runs */
    const gx_expr *is_inside;
} placed_run;

/* The turn and the run get variables of their own, so that a convolution's place in its window
 * follows from the turn alone. */
static placed_run place_run(const gx_wgsl_runs *runs, const char *turn, const char *run) {
    gx_wgsl_writer *writer = runs->writer;
    gx_algebra *algebra = writer->algebra;
    int64_t per_chunk = runs->chunk / runs->length;
    gx_axis turns =
        gx_axis_new(algebra, gx_wgsl_divide_up(writer, runs->depth.extent, runs->chunk));
    gx_axis within = gx_axis_new(algebra, gx_dim_constant(algebra, per_chunk));
    gx_printer_bind_index(writer->printer, turns.index, turn);
    gx_printer_bind_index(writer->printer, within.index, run);
    gx_vector_axis lanes = {
        gx_axis_new(algebra, gx_dim_affine(algebra, turns.extent, runs->chunk, 0)),
        gx_axis_new(algebra, gx_dim_affine(algebra, turns.extent, per_chunk, 0)),
        (size_t)runs->length};
    return (placed_run){
        runs, lanes,
        gx_dim_add(algebra, gx_dim_affine(algebra, turns.index, per_chunk, 0), within.index),
        gx_expr_index_less(algebra, lanes.axis.index, runs->depth.extent)};
}

static const gx_expr *along_padded(const placed_run *place, const gx_expr *expr) {
    return gx_expr_at(place->runs->writer->algebra, expr, place->runs->depth.index,
                      place->lanes.axis.index);
}

static const gx_expr *zero_padded(const placed_run *place, const gx_expr *expr) {
    gx_algebra *algebra = place->runs->writer->algebra;
    return gx_expr_branch(algebra, place->is_inside, along_padded(place, expr),
                          gx_expr_integer(algebra, expr->type, 0));
}

static const gx_expr *at_lane(const placed_run *place, const gx_expr *padded, size_t lane) {
    gx_algebra *algebra = place->runs->writer->algebra;
    return gx_expr_at(algebra, gx_vector_axis_expr(algebra, &place->lanes, padded, lane),
                      place->lanes.group.index, place->position);
}

void gx_wgsl_runs_add(gx_wgsl_runs *runs, const gx_expr *const *operands, size_t count,
                      const char *turn, const char *run) {
    placed_run place = place_run(runs, turn, run);
    for (size_t i = 0; i < count; i++) {
        const gx_expr *padded = zero_padded(&place, operands[i]);
        for (size_t lane = 0; lane < place.lanes.count; lane++)
            GX_PUSH(runs->writer->arena, runs->elements, at_lane(&place, padded, lane));
    }
}

/* An offset that is looked up may be found only where the mask holds. */
static bool lies_in_vectors(const gx_wgsl_runs *runs, const gx_operand *operand, gx_dtype type) {
    gx_algebra *algebra = runs->writer->algebra;
    const gx_dim *length = operand->along.extent;
    if (runs->length * (int64_t)gx_dtype_bits(type) != (int64_t)8 * GX_WGSL_WIDEST_ACCESS ||
        !gx_operand_is_stored_as(operand, type) || (operand->mask && operand->page_table) ||
        gx_dim_divisor(length) % runs->length != 0)
        return false;
    gx_axis run = gx_axis_new(algebra, gx_wgsl_divide_up(runs->writer, length, runs->length));
    return gx_operand_lies_in_runs(algebra, operand, run.index, runs->length);
}

bool gx_wgsl_runs_print_stored(const gx_wgsl_runs *runs, const gx_wgsl_lines_of *lines,
                               const char *turn, const char *run, gx_wgsl_vector *vectors) {
    gx_algebra *algebra = runs->writer->algebra;
    gx_printer *printer = runs->writer->printer;
    const gx_operand *operand = lines->operand;
    if (!lies_in_vectors(runs, operand, lines->type))
        return false;
    placed_run place = place_run(runs, turn, run);
    const gx_expr *mask = zero_padded(
        &place, operand->mask ? operand->mask : gx_expr_integer(algebra, GX_BOOL, true));
    const gx_expr *read = along_padded(&place, operand->read);
    for (size_t i = 0; i < lines->count; i++) {
        const gx_dim *line = lines->indices[i];
        const gx_expr *is_read = gx_expr_at(algebra, at_lane(&place, mask, 0), lines->line, line);
        const gx_expr *first = gx_expr_at(algebra, at_lane(&place, read, 0), lines->line, line);
        const char *is_kept = gx_print_expr(printer, is_read);
        const char *offset = gx_arena_printf(printer->arena, "select(0, %s, %s)",
                                             gx_print_dim(printer, first->dim), is_kept);
        vectors[i] = (gx_wgsl_vector){gx_wgsl_read_vector(printer, first->slot, offset), is_kept};
    }
    return true;
}

const char *gx_wgsl_vector_masked(gx_arena *arena, gx_wgsl_vector vector) {
    return gx_arena_printf(arena, "select(vec4<u32>(), %s, %s)", vector.words, vector.is_kept);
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
