/* Generates row kernels. A *resident* row is read once and stays in registers for all its passes:
 * each member of the team holds a few groups of lanes. Any other row is read anew by each pass. */
#include "backends/cuda/codegen/generators.h"

#include <inttypes.h>

extern const char gx_source_row_cu[];
extern const char gx_source_team_cuh[];

typedef struct row_shape {
    gx_cuda_source *source;
    size_t most_lanes;
    int64_t team;
    int64_t steps; /* the groups that each member holds; 0 where the row is not resident */

    /* Of a resident row: for each step, its group and whether that is within the row. */
    gx_vector_axis lanes[GX_CUDA_MOST_ROW_STEPS];
    const char *exists[GX_CUDA_MOST_ROW_STEPS]; /* NULL for always */
} row_shape;

/* ---- What both forms print ---- */

static const char *print_tree(gx_printer *printer, const gx_expr *fold, const char **values,
                              size_t count) {
    if (count == 1)
        return values[0];
    const char *left = print_tree(printer, fold, values, count / 2);
    const char *right = print_tree(printer, fold, values + count / 2, count - count / 2);
    return gx_print_constant(printer, fold->type,
                             gx_spell_fold(printer, fold->fold, fold->type, left, right));
}

const char *gx_cuda_print_group_fold(gx_printer *printer, const gx_expr *fold,
                                     const gx_vector_axis *lanes) {
    const char *values[GX_MAX_LANES];
    gx_print_lanes(printer, lanes, fold->operands[0], values);
    return print_tree(printer, fold, values, lanes->count);
}

static const char *spell_identity(gx_printer *printer, const gx_expr *fold) {
    return gx_print_expr(printer, gx_expr_identity(printer->algebra, fold->fold, fold->type));
}

static void print_team_fold(gx_printer *printer, size_t number, const char *share) {
    const gx_expr *fold = printer->kernel->folds[number];
    const char *call =
        gx_arena_printf(printer->arena, "fold_team<%s, %zu, %s>(%s)", gx_cuda_fold_name(fold->fold),
                        number, gx_cuda_value_type(fold->type), share);
    gx_printer_bind(printer, fold, gx_print_constant(printer, fold->type, call));
}

static void print_row_stores(gx_printer *printer) {
    if (printer->kernel->rowwise.stores.count == 0)
        return;
    gx_vector_axis one_lane = gx_vector_axis_split(printer->algebra, printer->kernel->row, 1);
    gx_print_open(printer, "if (is_live && member == 0)");
    gx_print_stores(printer, &one_lane, printer->kernel->rowwise.stores);
    gx_print_close(printer);
}

/* ---- Resident rows ---- */

static gx_vector_axis lanes_at(const row_shape *shape, int64_t step, gx_axis axis) {
    gx_vector_axis lanes = shape->lanes[step];
    lanes.axis = axis;
    return lanes;
}

/* A member past the end repeats the last group, so that the code needs no branch. */
static void place_steps(row_shape *shape, const gx_vector_axis *lanes) {
    gx_printer *printer = shape->source->printer;
    const char *groups = gx_print_dim(printer, lanes->group.extent);
    int64_t sure_groups = 0;
    if (!gx_dim_is_constant(lanes->group.extent, &sure_groups))
        sure_groups = 0;
    for (int64_t step = 0; step < shape->steps; step++) {
        const char *group =
            gx_arena_printf(printer->arena, "member + %" PRId64, step * shape->team);
        if ((step + 1) * shape->team > sure_groups) {
            shape->exists[step] = gx_print_constant(
                printer, GX_BOOL, gx_arena_printf(printer->arena, "%s < %s", group, groups));
            group = gx_arena_printf(printer->arena, "min(%s, %s - 1)", group, groups);
        }
        shape->lanes[step] = *lanes;
        shape->lanes[step].group = gx_axis_new(printer->algebra, lanes->group.extent);
        gx_printer_bind_index(printer, shape->lanes[step].group.index,
                              gx_print_constant(printer, GX_NONE, group));
    }
}

typedef GX_ARRAY(const gx_expr *) expr_list;

static void list_at_every_lane(const row_shape *shape, gx_axis axis, const gx_expr *expr,
                               expr_list *list) {
    gx_printer *printer = shape->source->printer;
    for (int64_t step = 0; step < shape->steps; step++) {
        gx_vector_axis lanes = lanes_at(shape, step, axis);
        for (size_t lane = 0; lane < lanes.count; lane++)
            GX_PUSH(printer->arena, *list,
                    gx_vector_axis_expr(printer->algebra, &lanes, expr, lane));
    }
}

static bool is_direct_read(void *context, const gx_expr *read) {
    return !gx_printer_takes_data(context, read->dim);
}

static bool is_weight_read(void *context, const gx_expr *read) {
    const gx_printer *printer = context;
    return gx_slot_is_constant(printer->kernel, read->slot) && is_direct_read(context, read);
}

/* All passes' reads go first, and those of weights before the previous kernel has ended. */
static void print_reads(const row_shape *shape) {
    gx_printer *printer = shape->source->printer;
    const gx_kernel *kernel = printer->kernel;
    expr_list list = {0};
    for (size_t i = 0; i < kernel->fold_count; i++)
        list_at_every_lane(shape, kernel->folds[i]->axis, kernel->folds[i]->operands[0], &list);
    for (size_t i = 0; i < kernel->stores.count; i++) {
        if (!kernel->stores.items[i].condition)
            list_at_every_lane(shape, kernel->column, kernel->stores.items[i].value, &list);
    }
    shape->source->reads_early = true;
    gx_print_reads(printer, list.items, list.count, is_weight_read, printer);
    shape->source->reads_early = false;
    gx_print_line(printer, "wait_for_inputs();");
    gx_print_reads(printer, list.items, list.count, is_direct_read, printer);
}

static const char *print_resident_share(const row_shape *shape, const gx_expr *fold) {
    gx_printer *printer = shape->source->printer;
    const char *parts[GX_CUDA_MOST_ROW_STEPS] = {0};
    for (int64_t step = 0; step < shape->steps; step++) {
        gx_vector_axis lanes = lanes_at(shape, step, fold->axis);
        parts[step] = gx_cuda_print_group_fold(printer, fold, &lanes);
        if (!shape->exists[step])
            continue;
        const char *choice = gx_arena_printf(printer->arena, "%s ? %s : %s", shape->exists[step],
                                             parts[step], spell_identity(printer, fold));
        parts[step] = gx_print_constant(printer, fold->type, choice);
    }
    return print_tree(printer, fold, parts, (size_t)shape->steps);
}

static void print_resident_row(row_shape *shape) {
    gx_printer *printer = shape->source->printer;
    const gx_kernel *kernel = printer->kernel;
    gx_vector_axis lanes =
        gx_vector_axis_split(printer->algebra, *gx_cuda_common_axis(kernel), shape->most_lanes);
    place_steps(shape, &lanes);
    print_reads(shape);
    for (size_t i = 0; i < kernel->fold_count; i++)
        print_team_fold(printer, i, print_resident_share(shape, kernel->folds[i]));
    print_row_stores(printer);
    for (int64_t step = 0; step < shape->steps && kernel->stores.count > 0; step++) {
        gx_vector_axis columns = lanes_at(shape, step, kernel->column);
        const char *exists = shape->exists[step];
        gx_print_open(printer, "if (is_live%s%s)", exists ? " && " : "", exists ? exists : "");
        gx_print_stores(printer, &columns, kernel->stores);
        gx_print_close(printer);
    }
}

/* ---- Rows that are read by each pass ---- */

static const char *print_streaming_share(const row_shape *shape, const gx_expr *fold) {
    gx_printer *printer = shape->source->printer;
    gx_vector_axis lanes = gx_vector_axis_split(printer->algebra, fold->axis, shape->most_lanes);
    const char *part = gx_printer_name(printer);
    gx_print_open(printer, "const auto %s = [&](index_t group)", part);
    gx_printer_bind_index(printer, lanes.group.index, "group");
    gx_print_line(printer, "return %s;", gx_cuda_print_group_fold(printer, fold, &lanes));
    gx_print_close_with(printer, ";");
    const char *groups = gx_print_dim(printer, lanes.group.extent);
    return gx_arena_printf(printer->arena, "fold_share<%s>(member, %s, %s, %s)",
                           gx_cuda_fold_name(fold->fold), groups, spell_identity(printer, fold),
                           part);
}

static void print_streaming_row(const row_shape *shape) {
    gx_printer *printer = shape->source->printer;
    const gx_kernel *kernel = printer->kernel;
    gx_print_line(printer, "wait_for_inputs();");
    for (size_t i = 0; i < kernel->fold_count; i++)
        print_team_fold(printer, i, print_streaming_share(shape, kernel->folds[i]));
    print_row_stores(printer);
    if (kernel->stores.count == 0)
        return;
    gx_vector_axis lanes =
        gx_vector_axis_split(printer->algebra, kernel->column, shape->most_lanes);
    const char *groups = gx_print_dim(printer, lanes.group.extent);
    gx_print_open(printer, "for (index_t group = member; is_live && group < %s; group += TEAM)",
                  groups);
    gx_printer_bind_index(printer, lanes.group.index, "group");
    gx_print_stores(printer, &lanes, kernel->stores);
    gx_print_close(printer);
}

void gx_cuda_generate_row(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    const gx_cuda_row_config *config = &source->config->row;
    row_shape shape = {source, (size_t)config->lanes, config->team, config->steps};
    gx_cuda_define(source, "TEAM", shape.team);
    gx_cuda_define(source, "ROWS_ARE_ADJACENT", false);
    gx_text_printf(&source->constants, "\n%s", gx_source_team_cuh);
    gx_cuda_rows_method(source);
    gx_cuda_open_method(source, "void run_row(index_t row, index_t member, bool is_live)");
    gx_printer_bind_index(source->printer, kernel->row.index, "row");
    if (shape.steps > 0)
        print_resident_row(&shape);
    else
        print_streaming_row(&shape);
    gx_cuda_close_method(source);

    gx_cuda_add_template(source, gx_source_row_cu);
    source->wants_cache = shape.steps == 0;
    gx_cuda_cover(source, kernel->row.extent, source->config->threads / shape.team);
}
