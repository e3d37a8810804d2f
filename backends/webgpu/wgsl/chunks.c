#include "backends/webgpu/wgsl/chunks.h"

#include "base/checked.h"
#include "base/dtype.h"

#include <inttypes.h>

enum {
    QUAD = GX_WGSL_QUAD
};

/* Codes of 4 bits are mostly read as bytes, two in each. */
static void note_run(void *context, const gx_expr *expr) {
    int64_t *run = context;
    if (expr->op != GX_EXPR_READ)
        return;
    int64_t bits = (int64_t)gx_dtype_bits(expr->stored);
    *run = gx_max(*run, GX_WGSL_WIDEST_ACCESS * 8 / (bits <= 8 ? 4 : bits));
}

int64_t gx_wgsl_widest_run(gx_wgsl_writer *writer, const gx_expr *operand) {
    int64_t run = QUAD;
    gx_expr_visit(writer->algebra, operand, note_run, &run);
    return run;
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

    gx_lanes lanes = {gx_axis_new(algebra, gx_dim_affine(algebra, turns.extent, runs->chunk, 0)),
                      gx_axis_new(algebra, gx_dim_affine(algebra, turns.extent, per_chunk, 0)),
                      (size_t)runs->length};
    const gx_expr *is_inside = gx_expr_index_less(algebra, lanes.axis.index, runs->depth.extent);
    for (size_t i = 0; i < count; i++) {
        const gx_expr *padded =
            gx_expr_branch(algebra, is_inside,
                           gx_expr_at(algebra, operands[i], runs->depth.index, lanes.axis.index),
                           gx_expr_integer(algebra, operands[i]->type, 0));
        for (size_t lane = 0; lane < lanes.count; lane++) {
            const gx_expr *element = gx_lanes_expr(algebra, &lanes, padded, lane);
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

const char *gx_wgsl_quad_of(gx_arena *arena, const char *const *values, size_t stride) {
    return gx_arena_printf(arena, "vec4(%s, %s, %s, %s)", values[0], values[stride],
                           values[2 * stride], values[3 * stride]);
}

/* How the threads share a tile: each takes the same run of `count` lines, `step` apart. */
typedef struct sharing {
    int64_t length;
    int64_t per_line;
    int64_t step;
    int64_t count;
} sharing;

static sharing share_tile(gx_wgsl_writer *writer, const gx_wgsl_tile *tile, int64_t threads) {
    int64_t length = gx_min(gx_wgsl_widest_run(writer, tile->operand), tile->chunk);
    length = gx_max(gx_min(length, tile->lines * tile->chunk / threads), QUAD);
    int64_t per_line = tile->chunk / length;
    int64_t step = threads / per_line;
    return (sharing){length, per_line, step, gx_ceil_div(tile->lines, step)};
}

static void print_place(gx_printer *printer, const sharing *shares) {
    gx_print_line(printer, "let line = quotient(thread, %" PRId64 ");", shares->per_line);
    gx_print_line(printer, "let run = modulo(thread, %" PRId64 ");", shares->per_line);
}

static void write_fetch(gx_wgsl_writer *writer, const gx_wgsl_tile *tile, const sharing *shares) {
    gx_printer *printer = writer->printer;
    gx_print_open(printer,
                  "fn fetch_%s(batch: i32, first_line: i32, turn: i32, thread: i32) -> %s_share",
                  tile->name, tile->name);
    print_place(printer, shares);
    gx_printer_bind_index(printer, writer->kernel->batch.index, "batch");
    const gx_expr **lines = GX_NEW_ARRAY(writer->arena, const gx_expr *, (size_t)shares->count);
    for (int64_t i = 0; i < shares->count; i++) {
        gx_axis own = gx_axis_new(writer->algebra, tile->line.extent);
        const char *line =
            gx_arena_printf(writer->arena, "min(first_line + line + %" PRId64 ", %s - 1)",
                            i * shares->step, gx_print_dim(printer, own.extent));
        gx_printer_bind_index(printer, own.index, gx_print_constant(printer, GX_NONE, line));
        lines[i] = gx_expr_at(writer->algebra, tile->operand, tile->line.index, own.index);
    }
    gx_wgsl_runs runs = {writer, tile->depth, tile->chunk, shares->length};
    gx_wgsl_runs_add(&runs, lines, (size_t)shares->count, "turn", "run");
    const char **values = gx_wgsl_runs_print(&runs);
    gx_print_line(printer, "return %s_share(", tile->name);
    for (size_t i = 0; i < runs.elements.count; i += QUAD)
        gx_print_line(printer, "    %s,", gx_wgsl_quad_of(writer->arena, values + i, 1));
    gx_print_line(printer, ");");
    gx_print_close(printer);
}

static void write_put(gx_printer *printer, const gx_wgsl_tile *tile, const sharing *shares) {
    int64_t quads = shares->length / QUAD;
    gx_print_open(printer, "fn put_%s(thread: i32, share: %s_share)", tile->name, tile->name);
    print_place(printer, shares);
    if (shares->step > tile->lines)
        gx_print_line(printer, "if (line >= %" PRId64 ") { return; }", tile->lines);
    for (int64_t i = 0; i < shares->count * quads; i++)
        gx_print_line(printer,
                      "put_%s_quad(line + %" PRId64 ", run * %" PRId64 " + %" PRId64
                      ", share[%" PRId64 "]);",
                      tile->name, i / quads * shares->step, quads, i % quads, i);
    gx_print_close(printer);
}

void gx_wgsl_write_tile(gx_wgsl_writer *writer, const gx_wgsl_tile *tile, int64_t threads) {
    sharing shares = share_tile(writer, tile, threads);
    int64_t elements = shares.count * shares.length;
    gx_print_line(writer->printer, "alias %s_share = array<vec4<%s>, %" PRId64 ">;", tile->name,
                  gx_wgsl_type(tile->operand->type), elements / QUAD);
    write_fetch(writer, tile, &shares);
    write_put(writer->printer, tile, &shares);
}
