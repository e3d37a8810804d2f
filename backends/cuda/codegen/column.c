/* Generates column reductions: row kernels whose rows are neighbours in memory. A thread's lanes
 * are rows, and each member of a team takes every TEAM-th place along them. As in row.c, *resident*
 * rows are read once, and any others by each pass. */
#include "backends/cuda/codegen/generators.h"

#include <inttypes.h>

extern const char gx_source_column_cuh[];
extern const char gx_source_row_cu[];
extern const char gx_source_team_cuh[];

typedef struct column_shape {
    gx_printer *printer;
    gx_vector_axis rows;
    int64_t steps; /* 0 where rows are not resident */

    /* Of resident rows: each step's place, and whether that is within the row (NULL for always). */
    const gx_dim *places[GX_CUDA_MOST_ROW_STEPS];
    const char *exists[GX_CUDA_MOST_ROW_STEPS];
} column_shape;

static const char *spell_identities(gx_printer *printer, const gx_expr *fold) {
    const gx_expr *identity = gx_expr_identity(printer->algebra, fold->fold, fold->type);
    return gx_arena_printf(printer->arena, "for_all_rows<%s>(%s)", gx_cuda_value_type(fold->type),
                           gx_print_expr(printer, identity));
}

static const char *spell_at_rows(const column_shape *shape, const gx_expr *expr) {
    const char *values[GX_MAX_LANES];
    gx_print_lanes(shape->printer, &shape->rows, expr, values);
    gx_text text = {.arena = shape->printer->arena};
    gx_text_printf(&text, "RowValues<%s>{{", gx_cuda_value_type(expr->type));
    for (size_t lane = 0; lane < shape->rows.count; lane++)
        gx_text_printf(&text, "%s%s", lane ? ", " : "", values[lane]);
    gx_text_append(&text, "}}");
    return text.bytes;
}

static void print_team_fold(const column_shape *shape, const gx_expr *fold, const char *share) {
    gx_printer *printer = shape->printer;
    const char *totals = gx_printer_name(printer);
    gx_print_line(printer, "const auto %s = fold_columns<%s>(%s);", totals,
                  gx_cuda_fold_name(fold->fold), share);
    for (size_t lane = 0; lane < shape->rows.count; lane++)
        gx_printer_bind(printer, gx_vector_axis_expr(printer->algebra, &shape->rows, fold, lane),
                        gx_arena_printf(printer->arena, "%s.at[%zu]", totals, lane));
}

static void print_row_stores(const column_shape *shape) {
    gx_printer *printer = shape->printer;
    if (printer->kernel->rowwise.stores.count == 0)
        return;
    gx_print_open(printer, "if (is_live && member == 0)");
    gx_print_stores(printer, &shape->rows, printer->kernel->rowwise.stores);
    gx_print_close(printer);
}

/* ---- Resident rows ---- */

/* A member past the end repeats the last place, so that the code needs no branch. */
static void place_steps(column_shape *shape, const gx_dim *length, int64_t team) {
    gx_printer *printer = shape->printer;
    for (int64_t step = 0; step < shape->steps; step++) {
        const char *place = gx_arena_printf(printer->arena, "member + %" PRId64, step * team);
        if ((step + 1) * team > length->constant) {
            const char *end = gx_print_dim(printer, length);
            shape->exists[step] = gx_print_constant(
                printer, GX_BOOL, gx_arena_printf(printer->arena, "%s < %s", place, end));
            place = gx_arena_printf(printer->arena, "min(%s, %s - 1)", place, end);
        }
        shape->places[step] = gx_axis_new(printer->algebra, length).index;
        gx_printer_bind_index(printer, shape->places[step],
                              gx_print_constant(printer, GX_NONE, place));
    }
}

static const gx_expr *term_at(const column_shape *shape, const gx_expr *fold, int64_t step) {
    return gx_expr_at(shape->printer->algebra, fold->operands[0], fold->axis.index,
                      shape->places[step]);
}

/* The fold of `count` steps from `first` on, as a tree. */
static const char *spell_resident_share(const column_shape *shape, const gx_expr *fold,
                                        int64_t first, int64_t count) {
    gx_printer *printer = shape->printer;
    if (count > 1) {
        const char *left = spell_resident_share(shape, fold, first, count / 2);
        const char *right = spell_resident_share(shape, fold, first + count / 2, count - count / 2);
        return gx_arena_printf(printer->arena, "combine<%s>(%s, %s)", gx_cuda_fold_name(fold->fold),
                               left, right);
    }
    const char *terms = spell_at_rows(shape, term_at(shape, fold, first));
    if (!shape->exists[first])
        return terms;
    return gx_arena_printf(printer->arena, "%s ? %s : %s", shape->exists[first], terms,
                           spell_identities(printer, fold));
}

static void print_stores_at(const column_shape *shape, const gx_dim *place) {
    gx_printer *printer = shape->printer;
    const gx_kernel *kernel = printer->kernel;
    const gx_dim *column = kernel->column.index;
    gx_store *stores = GX_NEW_ARRAY(printer->arena, gx_store, kernel->stores.count);
    for (size_t i = 0; i < kernel->stores.count; i++) {
        gx_store store = kernel->stores.items[i];
        stores[i] = (gx_store){
            store.slot, gx_dim_at(printer->algebra, store.offset, column, place),
            gx_expr_at(printer->algebra, store.value, column, place),
            store.condition ? gx_expr_at(printer->algebra, store.condition, column, place) : NULL};
    }
    gx_print_stores(printer, &shape->rows, (gx_stores){stores, kernel->stores.count});
}

static void print_resident_rows(column_shape *shape, int64_t team) {
    gx_printer *printer = shape->printer;
    const gx_kernel *kernel = printer->kernel;
    place_steps(shape, gx_cuda_common_axis(kernel)->extent, team);
    for (size_t i = 0; i < kernel->fold_count; i++)
        print_team_fold(shape, kernel->folds[i],
                        spell_resident_share(shape, kernel->folds[i], 0, shape->steps));
    print_row_stores(shape);
    for (int64_t step = 0; step < shape->steps && kernel->stores.count > 0; step++) {
        const char *exists = shape->exists[step];
        gx_print_open(printer, "if (is_live%s%s)", exists ? " && " : "", exists ? exists : "");
        print_stores_at(shape, shape->places[step]);
        gx_print_close(printer);
    }
}

/* ---- Rows that are read by each pass ---- */

static const char *print_streaming_share(const column_shape *shape, const gx_expr *fold) {
    gx_printer *printer = shape->printer;
    const char *part = gx_printer_name(printer);
    gx_print_open(printer, "const auto %s = [&](index_t place)", part);
    gx_printer_bind_index(printer, fold->axis.index, "place");
    gx_print_line(printer, "return %s;", spell_at_rows(shape, fold->operands[0]));
    gx_print_close_with(printer, ";");
    const char *length = gx_print_dim(printer, fold->axis.extent);
    return gx_arena_printf(printer->arena, "fold_share<%s>(member, %s, %s, %s)",
                           gx_cuda_fold_name(fold->fold), length, spell_identities(printer, fold),
                           part);
}

static void print_streaming_rows(const column_shape *shape) {
    gx_printer *printer = shape->printer;
    const gx_kernel *kernel = printer->kernel;
    for (size_t i = 0; i < kernel->fold_count; i++)
        print_team_fold(shape, kernel->folds[i], print_streaming_share(shape, kernel->folds[i]));
    print_row_stores(shape);
    if (kernel->stores.count == 0)
        return;
    gx_print_open(printer, "for (index_t place = member; is_live && place < %s; place += TEAM)",
                  gx_print_dim(printer, kernel->column.extent));
    gx_printer_bind_index(printer, kernel->column.index, "place");
    gx_print_stores(printer, &shape->rows, kernel->stores);
    gx_print_close(printer);
}

void gx_cuda_generate_column(gx_cuda_source *source) {
    const gx_cuda_row_config *config = &source->config->row;
    column_shape shape = {
        source->printer,
        gx_vector_axis_of(source->algebra, source->kernel->row, (size_t)config->lanes),
        config->steps};
    gx_cuda_define(source, "TEAM", config->team);
    gx_cuda_define(source, "LANES", config->lanes);
    gx_cuda_define(source, "ROWS_ARE_ADJACENT", true);
    gx_text_printf(&source->constants, "\n%s\n%s", gx_source_team_cuh, gx_source_column_cuh);
    source->printer->overlaps_reads = true;
    gx_cuda_size_method(source, "rows", shape.rows.group.extent);
    gx_cuda_open_method(source, "void run_row(index_t group, index_t member, bool is_live)");
    gx_printer_bind_index(source->printer, shape.rows.group.index, "group");
    gx_print_line(source->printer, "wait_for_inputs();");
    if (shape.steps > 0)
        print_resident_rows(&shape, config->team);
    else
        print_streaming_rows(&shape);
    gx_cuda_close_method(source);

    gx_cuda_add_template(source, gx_source_row_cu);
    source->wants_cache = true;
    gx_cuda_cover(source, shape.rows.group.extent, source->config->threads / config->team);
}
