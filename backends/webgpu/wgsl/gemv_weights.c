/* The weights of a GEMV. Codes and float16 are read as whole vectors before the left operand is
 * computed, and decoded as they are multiplied. Any others are computed where they are needed. */
#include "backends/webgpu/wgsl/chunks.h"
#include "backends/webgpu/wgsl/gemv.h"

#include "ir/analysis/operand.h"

#include <inttypes.h>

extern const char gx_source_codes_wgsl[];

enum {
    QUAD = GX_WGSL_QUAD,
    HALVES = GX_WGSL_HALVES,
    VECTOR_BITS = 8 * GX_WGSL_WIDEST_ACCESS
};

typedef enum weights_form {
    COMPUTED,
    STORED,
    CODED
} weights_form;

int64_t gx_wgsl_gemv_coded_run(const gx_matmul *matmul) {
    const gx_operand *right = &matmul->right;
    const gx_quantisation *form = &right->quantisation;
    if (right->kind != GX_OPERAND_QUANTISED || !right->line_start || right->mask ||
        right->page_table || right->rounding != GX_NONE || right->reads.has_faults ||
        form->codebook || !form->has_code_zero)
        return 0;
    int64_t run = VECTOR_BITS / form->bits;
    int64_t per_read = gx_operand_per_read(right);
    bool is_whole = gx_dim_divisor(matmul->depth.extent) % run == 0 && form->block >= run &&
                    gx_dim_divisor(right->line_start) % (run / per_read) == 0;
    return is_whole && form->packing == GX_PACKING_LOW_FIRST ? run : 0;
}

/* A team's columns; those that the matrix lacks repeat the first. */
static gx_wgsl_lines print_columns(gx_wgsl_writer *writer, const gx_wgsl_gemv *shape) {
    gx_wgsl_product product = {writer, GX_F32};
    gx_wgsl_lines lines =
        gx_wgsl_product_lines(&product, writer->kernel->column, "first_column", shape->columns);
    while (lines.count < (size_t)shape->columns)
        lines.indices[lines.count++] = lines.indices[0];
    return lines;
}

static gx_wgsl_runs runs_of(gx_wgsl_writer *writer, const gx_wgsl_gemv *shape, int64_t length) {
    return (gx_wgsl_runs){writer, writer->kernel->matmul.depth, shape->team * shape->run, length};
}

/* ---- Fetching ---- */

static void define_codes(gx_wgsl_writer *writer) {
    const gx_quantisation *form = &writer->kernel->matmul.right.quantisation;
    const char *signs = form->bits == 4 ? "0x88888888" : "0x80808080";
    gx_print_line(writer->printer, "const CODE_BITS = %" PRId64 "u;", form->bits);
    gx_print_line(writer->printer, "const SIGN_BITS = %su;", form->bounds.low < 0 ? signs : "0");
    gx_text_append(&writer->text, gx_source_codes_wgsl);
}

/* A member past the end of the depth repeats the last run, which it multiplies by zeros. */
static void print_coded_runs(gx_wgsl_writer *writer, const gx_wgsl_gemv *shape,
                             const gx_wgsl_lines *columns) {
    gx_algebra *algebra = writer->algebra;
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    const gx_operand *right = &kernel->matmul.right;
    const gx_quantisation *form = &right->quantisation;
    gx_axis run = gx_axis_new(algebra, gx_wgsl_divide_up(writer, right->along.extent, shape->run));
    gx_print_line(printer, "let run = min(turn * TEAM + member, %s - 1);",
                  gx_print_dim(printer, run.extent));
    gx_printer_bind_index(printer, run.index, "run");
    const gx_expr *parts[] = {right->read, form->zero, form->scale, form->offset};
    const gx_dim *from[] = {kernel->column.index, right->along.index};
    for (size_t column = 0; column < columns->count; column++) {
        const gx_dim *to[] = {columns->indices[column],
                              gx_dim_affine(algebra, run.index, shape->run, 0)};
        const char *values[GX_COUNT(parts)];
        for (size_t i = 0; i < GX_COUNT(parts); i++) {
            const gx_expr *part =
                parts[i] ? gx_expr_rewrite(algebra, parts[i], &(gx_rewrite){2, from, to})
                         : gx_expr_real(algebra, GX_F32, 0);
            values[i] =
                i == 0 ? gx_wgsl_read_vector(printer, part->slot, gx_print_dim(printer, part->dim))
                       : gx_print_expr(printer, part);
        }
        gx_print_line(printer, "weights[%zu] = %s;", column,
                      gx_wgsl_fill(writer->arena, "Run($0, $1, $2, $3)", values));
    }
}

static bool print_stored_runs(gx_wgsl_writer *writer, const gx_wgsl_gemv *shape,
                              const gx_wgsl_lines *columns) {
    const gx_kernel *kernel = writer->kernel;
    gx_wgsl_runs runs = runs_of(writer, shape, HALVES);
    gx_wgsl_lines_of lines = {&kernel->matmul.right, kernel->column.index, columns->indices,
                              columns->count, GX_F16};
    int64_t count = shape->run / HALVES;
    for (int64_t i = 0; i < count; i++) {
        gx_wgsl_vector vectors[GX_MAX_LANES];
        const char *run =
            gx_arena_printf(writer->arena, "(member * %" PRId64 " + %" PRId64 ")", count, i);
        if (!gx_wgsl_runs_print_stored(&runs, &lines, "turn", run, vectors))
            return false;
        for (size_t column = 0; column < columns->count; column++)
            gx_print_line(writer->printer, "weights[%zu][%" PRId64 "] = %s;", column, i,
                          gx_wgsl_vector_masked(writer->arena, vectors[column]));
    }
    return count > 0;
}

static weights_form write_fetch_weights(gx_wgsl_writer *writer, const gx_wgsl_gemv *shape) {
    gx_printer *printer = writer->printer;
    gx_print_open(printer,
                  "fn fetch_weights(first_column: i32, turn: i32, member: i32) -> Weights");
    gx_print_line(printer, "var weights: Weights;");
    gx_wgsl_lines columns = print_columns(writer, shape);
    weights_form form = COMPUTED;
    if (gx_wgsl_gemv_coded_run(&writer->kernel->matmul) == shape->run) {
        form = CODED;
        print_coded_runs(writer, shape, &columns);
    } else if (print_stored_runs(writer, shape, &columns)) {
        form = STORED;
    }
    gx_print_line(printer, "return weights;");
    gx_print_close(printer);

    gx_print_line(printer, "alias Weights = array<Run, %" PRId64 ">;", shape->columns);
    if (form == CODED)
        define_codes(writer);
    else if (form == STORED)
        gx_print_line(printer, "alias Run = array<vec4<u32>, RUN_QUADS / 2>;");
    else
        gx_print_line(printer, "alias Run = i32;");
    return form;
}

/* ---- Multiplying ---- */

static const char **print_computed_runs(gx_wgsl_writer *writer, const gx_wgsl_gemv *shape) {
    const gx_kernel *kernel = writer->kernel;
    gx_wgsl_lines lines = print_columns(writer, shape);
    const gx_expr *right = gx_expr_cast(writer->algebra, GX_F32, kernel->matmul.right.value);
    const gx_expr *columns[GX_MAX_LANES];
    for (size_t i = 0; i < lines.count; i++)
        columns[i] = gx_expr_at(writer->algebra, right, kernel->column.index, lines.indices[i]);
    gx_wgsl_runs runs = runs_of(writer, shape, shape->run);
    gx_wgsl_runs_add(&runs, columns, lines.count, "turn", "member");
    return gx_wgsl_runs_print(&runs);
}

static const char *fetched_quad(gx_arena *arena, weights_form form, int64_t column, int64_t quad) {
    if (form == CODED)
        return gx_arena_printf(arena, "centred_codes(weights[%" PRId64 "], %" PRId64 "u)", column,
                               quad);
    return gx_arena_printf(arena, "unpack_quad(weights[%" PRId64 "][%" PRId64 "].%s)", column,
                           quad / 2, quad % 2 ? "zw" : "xy");
}

/* A member of the runs of four columns from `first` on. */
static const char *terms_of(gx_arena *arena, int64_t first, const char *member) {
    const char *values[QUAD];
    for (int64_t i = 0; i < QUAD; i++)
        values[i] = gx_arena_printf(arena, "weights[%" PRId64 "].%s", first + i, member);
    return gx_wgsl_quad_of(arena, values);
}

static void print_scaling(gx_wgsl_writer *writer, const gx_wgsl_gemv *shape) {
    gx_printer *printer = writer->printer;
    int64_t quads = shape->columns / QUAD;
    for (int64_t part = 0; part < shape->rows * quads; part++) {
        gx_print_line(printer, "sums[%" PRId64 "] = before[%" PRId64 "] + sums[%" PRId64 "] * %s;",
                      part, part, part, terms_of(writer->arena, part % quads * QUAD, "scale"));
        if (writer->kernel->matmul.right.quantisation.offset)
            gx_print_line(printer, "sums[%" PRId64 "] += dot(totals[%" PRId64 "], vec4(1.0)) * %s;",
                          part, part / quads,
                          terms_of(writer->arena, part % quads * QUAD, "offset"));
    }
}

void gx_wgsl_write_gemv_products(gx_wgsl_writer *writer, const gx_wgsl_gemv *shape) {
    gx_printer *printer = writer->printer;
    weights_form form = write_fetch_weights(writer, shape);
    gx_print_open(printer, "fn add_products(before: Sums, weights: Weights, first_column: i32, "
                           "turn: i32, member: i32) -> Sums");
    const char **computed = form == COMPUTED ? print_computed_runs(writer, shape) : NULL;
    gx_print_line(printer, "var sums = %s;", form == CODED ? "Sums()" : "before");
    gx_print_line(printer, "var totals: array<vec4<f32>, ROWS>;");
    for (int64_t quad = 0; quad < shape->run / QUAD; quad++) {
        gx_print_open(printer, "%s", "");
        for (int64_t row = 0; row < shape->rows; row++) {
            gx_print_line(printer, "let left%" PRId64 " = left_quads[%" PRId64 "][member];", row,
                          row * shape->run / QUAD + quad);
            if (form == CODED && writer->kernel->matmul.right.quantisation.offset)
                gx_print_line(printer, "totals[%" PRId64 "] += left%" PRId64 ";", row, row);
        }
        for (int64_t column = 0; column < shape->columns; column++)
            gx_print_line(printer, "let right%" PRId64 " = %s;", column,
                          computed ? gx_wgsl_quad_of(writer->arena,
                                                     computed + column * shape->run + quad * QUAD)
                                   : fetched_quad(writer->arena, form, column, quad));
        gx_wgsl_print_block_products(printer, shape->rows, shape->columns / QUAD);
        gx_print_close(printer);
    }
    if (form == CODED)
        print_scaling(writer, shape);
    gx_print_line(printer, "return sums;");
    gx_print_close(printer);
}
