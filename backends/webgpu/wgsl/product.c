#include "backends/webgpu/wgsl/product.h"

#include "base/checked.h"

#include <inttypes.h>

enum {
    LEAST_CLASS = 128,
    GREATEST_CLASS = 8192
};

int64_t gx_wgsl_at_most_extent(const gx_dim *extent, int64_t wanted) {
    int64_t value = 0;
    return gx_dim_is_constant(extent, &value) ? gx_max(gx_min(value, wanted), 1) : wanted;
}

int64_t gx_wgsl_size_class(gx_wgsl_writer *writer, const gx_dim *size) {
    int64_t most = LEAST_CLASS;
    if (gx_dim_is_constant(size, &most))
        return most;
    while (most < GREATEST_CLASS && !gx_dim_is_small(writer->algebra, size, most))
        most *= 4;
    return most;
}

int64_t gx_wgsl_power_of_two(int64_t value) {
    int64_t power = 1;
    while (power < value)
        power *= 2;
    return power;
}

void gx_wgsl_product_bind(gx_wgsl_product *product, const gx_dim *index, const char *name) {
    gx_printer_bind_index(product->writer->printer, index, name);
    gx_table_put_by_address(&product->bound_indices, product->writer->arena, index, product);
}

/* Each run of lanes gets a variable of its own, so the printer can merge reads along it. */
gx_wgsl_lines gx_wgsl_product_lines(gx_wgsl_product *product, gx_axis axis, const char *first,
                                    int64_t wanted) {
    gx_printer *printer = product->writer->printer;
    gx_wgsl_lines lines = {0};
    while (lines.count < (size_t)gx_wgsl_at_most_extent(axis.extent, wanted)) {
        gx_vector_axis lanes =
            gx_vector_axis_split(printer->algebra, axis, gx_min(wanted, GX_WGSL_QUAD));
        if (lanes.count == 1)
            lanes.group = gx_axis_new(printer->algebra, axis.extent);
        const char *group =
            gx_arena_printf(printer->arena, "min(quotient(%s + %zu, %zu), %s - 1)", first,
                            lines.count, lanes.count, gx_print_dim(printer, lanes.group.extent));
        gx_wgsl_product_bind(product, lanes.group.index,
                             gx_print_constant(printer, GX_NONE, group));
        for (size_t lane = 0; lane < lanes.count; lane++)
            lines.indices[lines.count++] =
                gx_vector_axis_dim(printer->algebra, &lanes, axis.index, lane);
    }
    return lines;
}

void gx_wgsl_product_add(gx_wgsl_product *product, const gx_expr *operand, gx_axis axis,
                         const gx_wgsl_lines *lines) {
    gx_algebra *algebra = product->writer->algebra;
    operand = gx_expr_cast(algebra, product->type, operand);
    for (size_t i = 0; i < lines->count; i++) {
        const gx_expr *line = gx_expr_at(algebra, operand, axis.index, lines->indices[i]);
        for (size_t lane = 0; lane < product->depth.count; lane++)
            GX_PUSH(product->writer->arena, product->elements,
                    gx_vector_axis_expr(algebra, &product->depth, line, lane));
    }
}

/* Prints the quotients and remainders in `dim` whose variables are bound, as not every driver would
 * move them out of the loop or share them among branches. Returns whether all of `dim` is so. */
static bool hoist_atoms(gx_wgsl_product *product, const gx_dim *dim) {
    bool is_all_ready = true;
    for (const gx_term *term = dim->terms; term < dim->terms + dim->term_count; term++) {
        for (size_t i = 0; i < term->factor_count; i++) {
            const gx_atom *atom = term->factors[i];
            const gx_dim *whole = gx_atom_dim(atom);
            bool is_ready =
                whole->is_size || gx_table_get_by_address(&product->bound_indices, whole);
            if (!is_ready && atom->kind != GX_ATOM_AXIS && atom->kind != GX_ATOM_DATA)
                is_ready = hoist_atoms(product, atom->left) && hoist_atoms(product, atom->right);
            if (is_ready)
                gx_print_dim(product->writer->printer, whole);
            is_all_ready &= is_ready;
        }
    }
    return is_all_ready;
}

static void hoist_from(void *context, const gx_expr *expr) {
    if (expr->op == GX_EXPR_READ || expr->op == GX_EXPR_NOT_NEGATIVE)
        hoist_atoms(context, expr->dim);
}

static void hoist(gx_wgsl_product *product) {
    for (size_t i = 0; i < product->elements.count; i++)
        gx_expr_visit(product->writer->algebra, product->elements.items[i], hoist_from, product);
}

static void print_turn(gx_wgsl_product *product, size_t rows, size_t columns) {
    gx_printer *printer = product->writer->printer;
    size_t lanes = product->depth.count;
    const char **values = GX_NEW_ARRAY(printer->arena, const char *, product->elements.count);
    gx_print_exprs(printer, product->elements.items, product->elements.count, values);
    for (size_t row = 0; row < rows; row++) {
        for (size_t column = 0; column < columns; column++) {
            gx_text terms = {.arena = printer->arena};
            for (size_t lane = 0; lane < lanes; lane++)
                gx_text_printf(&terms, " + %s * %s", values[row * lanes + lane],
                               values[(rows + column) * lanes + lane]);
            gx_print_line(printer, "sum%zu_%zu = sum%zu_%zu%s;", row, column, row, column,
                          terms.bytes);
        }
    }
}

void gx_wgsl_product_print(gx_wgsl_product *product, size_t rows, size_t columns,
                           const char *first_turn, const char *step) {
    gx_printer *printer = product->writer->printer;
    hoist(product);
    for (size_t i = 0; i < rows * columns; i++)
        gx_print_line(printer, "var sum%zu_%zu = %s();", i / columns, i % columns,
                      gx_wgsl_type(product->type));
    gx_print_open(printer, "for (var turn = %s; turn < %s; turn += %s)", first_turn,
                  gx_print_dim(printer, product->depth.group.extent), step);
    gx_wgsl_product_bind(product, product->depth.group.index, "turn");
    hoist(product);
    print_turn(product, rows, columns);
    gx_print_close(printer);
}

void gx_wgsl_print_block_products(gx_printer *printer, int64_t rows, int64_t quads) {
    for (int64_t quad = 0; quad < quads; quad++) {
        for (const char *lane = "xyzw"; *lane; lane++) {
            const char *columns[GX_WGSL_QUAD];
            for (int64_t i = 0; i < GX_WGSL_QUAD; i++)
                columns[i] = gx_arena_printf(printer->arena, "right%" PRId64 ".%c",
                                             quad * GX_WGSL_QUAD + i, *lane);
            gx_print_line(printer, "let %c%" PRId64 " = %s;", *lane, quad,
                          gx_wgsl_fill(printer->arena, "vec4($0, $1, $2, $3)", columns));
        }
    }
    for (int64_t part = 0; part < rows * quads; part++) {
        const char *numbers[] = {gx_arena_printf(printer->arena, "%" PRId64, part),
                                 gx_arena_printf(printer->arena, "%" PRId64, part / quads),
                                 gx_arena_printf(printer->arena, "%" PRId64, part % quads)};
        gx_print_line(printer, "%s",
                      gx_wgsl_fill(printer->arena,
                                   "sums[$0] = sums[$0] + left$1.x * x$2 + left$1.y * y$2 + "
                                   "left$1.z * z$2 + left$1.w * w$2;",
                                   numbers));
    }
}

static bool is_plain_read(void *context, const gx_expr *read) {
    return !gx_printer_takes_data(context, read->dim);
}

void gx_wgsl_print_early_reads(gx_printer *printer, const gx_expr *const *exprs, size_t count) {
    gx_print_reads(printer, exprs, count, is_plain_read, printer);
}
