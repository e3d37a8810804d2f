#include "backends/webgpu/wgsl/folds.h"

#include "base/checked.h"
#include "base/dtype.h"

#include <inttypes.h>

enum {
    SMALLEST_SUBGROUP = 4,
    SUM_BLOCK = 128 /* terms that a thread adds up before it starts afresh */
};

const gx_dim *gx_wgsl_shared_trips(gx_wgsl_writer *writer, const gx_dim *length, int64_t team) {
    const gx_dim *share = gx_wgsl_divide_up(writer, gx_wgsl_bound(writer, length), team);
    return gx_dim_affine(writer->algebra, share, 1, 1);
}

/* Returns the name of the loop's variable. */
static const char *open_shared_loop(gx_wgsl_writer *writer, const gx_vector_axis *lanes,
                                    int64_t team) {
    gx_printer *printer = writer->printer;
    const char *name = gx_printer_name(printer);
    gx_print_open(printer, "for (var %s = member; %s < %s; %s += %" PRId64 ")", name, name,
                  gx_print_dim(printer, lanes->group.extent), name, team);
    gx_printer_bind_index(printer, lanes->group.index, name);
    gx_wgsl_note_loop(writer, lanes->axis.index,
                      gx_wgsl_shared_trips(writer, lanes->group.extent, team));
    return name;
}

/* The rounding error of a running sum grows with its length. */
static bool sums_in_blocks(const gx_expr *fold, const gx_vector_axis *lanes, int64_t team) {
    int64_t terms = INT64_MAX;
    gx_dim_is_constant(lanes->group.extent, &terms);
    return fold->fold == GX_EXPR_ADD && gx_dtype_is_float(fold->type) && terms / team > SUM_BLOCK;
}

/* A fold's function, and how often a thread calls it. */
typedef struct team_fold {
    const char *name;
    const char *type;
    const char *step;
    bool can_shuffle;
    const gx_dim *calls;
} team_fold;

static void write_team_fold(gx_wgsl_writer *writer, const team_fold *fold, int64_t team) {
    const char *arguments[] = {fold->name, fold->type, fold->step,
                               gx_arena_printf(writer->arena, "%" PRId64 "i", team)};
    bool shuffles =
        writer->target->has_subgroups && fold->can_shuffle && !gx_wgsl_works_across_rows(writer);
    writer->shuffles |= shuffles;
    const char *source = shuffles ? gx_source_team_shuffle_wgsl : gx_source_team_fold_wgsl;
    gx_text_append(&writer->text, gx_wgsl_fill(writer->arena, source, arguments));
    int64_t trips = __builtin_ctzll(team) + 1 + (shuffles ? team / SMALLEST_SUBGROUP : 0);
    gx_wgsl_note_loop(writer, NULL, gx_dim_affine(writer->algebra, fold->calls, trips, 0));
}

void gx_wgsl_write_team_folds(gx_wgsl_writer *writer, const gx_wgsl_folds *folds) {
    for (size_t i = 0; i < folds->count && folds->team > 1; i++) {
        const gx_expr *fold = folds->items[i];
        team_fold function = {
            gx_arena_printf(writer->arena, "team_fold%zu", i), gx_wgsl_type(fold->type),
            gx_spell_fold(writer->printer, fold->fold, fold->type, "total", "other"),
            fold->type != GX_BOOL && gx_dtype_bits(fold->type) <= 32,
            gx_dim_constant(writer->algebra, 1)};
        write_team_fold(writer, &function, folds->team);
    }
}

void gx_wgsl_write_quad_fold(gx_wgsl_writer *writer, const char *name, const char *step,
                             int64_t team, const gx_dim *calls) {
    write_team_fold(writer, &(team_fold){name, "quad_f32", step, true, calls}, team);
}

static const char *print_lanes_folded(gx_printer *printer, const gx_vector_axis *lanes,
                                      const gx_expr *fold) {
    const char *values[GX_MAX_LANES];
    gx_print_lanes(printer, lanes, fold->operands[0], values);
    for (size_t count = lanes->count / 2; count > 0; count /= 2)
        for (size_t i = 0; i < count; i++)
            values[i] = gx_print_constant(
                printer, fold->type,
                gx_spell_fold(printer, fold->fold, fold->type, values[2 * i], values[2 * i + 1]));
    return values[0];
}

static void print_fold_loop(gx_wgsl_writer *writer, const gx_expr *fold,
                            const gx_vector_axis *lanes, int64_t team, const char *total) {
    gx_printer *printer = writer->printer;
    const char *blocks =
        sums_in_blocks(fold, lanes, team) ? gx_print_variable(printer, fold->type, total) : NULL;
    const char *turn = open_shared_loop(writer, lanes, team);
    if (blocks)
        gx_print_line(printer, "if (u32(%s) / %" PRId64 "u %% %du == 0u) { %s += %s; %s = 0; }",
                      turn, team, SUM_BLOCK, blocks, total, total);
    const char *part = print_lanes_folded(printer, lanes, fold);
    gx_print_line(printer, "%s = %s;", total,
                  gx_spell_fold(printer, fold->fold, fold->type, total, part));
    gx_print_close(printer);
    if (blocks)
        gx_print_line(printer, "%s += %s;", total, blocks);
}

/* ---- Short rows stay in registers ---- */

/* Gives each turn a variable, unless the row is too long. Turns past its end repeat the last. */
static void hold_row(gx_wgsl_writer *writer, gx_wgsl_folds *folds, const gx_vector_axis *lanes) {
    int64_t groups = 0;
    if (folds->held_turns > 0 || writer->target->favours_cpu || writer->spreads_widely ||
        !gx_dim_is_constant(lanes->group.extent, &groups) ||
        groups > folds->team * GX_WGSL_HELD_TURNS)
        return;
    folds->held_turns = gx_ceil_div(groups, folds->team);
    gx_wgsl_note_loop(writer, lanes->axis.index,
                      gx_dim_constant(writer->algebra, folds->held_turns));
    for (int64_t turn = 0; turn < folds->held_turns; turn++) {
        const char *group = gx_arena_printf(writer->arena, "min(member + %" PRId64 ", %" PRId64 ")",
                                            turn * folds->team, groups - 1);
        folds->held[turn] = (gx_vector_axis){
            lanes->axis, gx_axis_new(writer->algebra, lanes->group.extent), lanes->count};
        gx_printer_bind_index(writer->printer, folds->held[turn].group.index,
                              gx_print_constant(writer->printer, GX_NONE, group));
    }
}

static bool is_held(const gx_wgsl_folds *folds, gx_axis axis) {
    return folds->held_turns > 0 && folds->held[0].axis.extent == axis.extent;
}

/* Opens a scope for the members that have this turn. */
static void open_turn(gx_printer *printer, const gx_wgsl_folds *folds, int64_t turn) {
    int64_t members = folds->held[0].group.extent->constant - turn * folds->team;
    if (members < folds->team)
        gx_print_open(printer, "if (member < %" PRId64 ")", members);
    else
        gx_print_open(printer, "%s", "");
}

static gx_vector_axis held_lanes(const gx_wgsl_folds *folds, int64_t turn, gx_axis axis) {
    return (gx_vector_axis){axis, folds->held[turn].group, folds->held[turn].count};
}

/* What is printed here stays in scope, so later folds and the stores do not read it again. */
static void print_held_fold(gx_printer *printer, const gx_wgsl_folds *folds, const gx_expr *fold,
                            const char *total) {
    const char *parts[GX_WGSL_HELD_TURNS];
    for (int64_t turn = 0; turn < folds->held_turns; turn++) {
        gx_vector_axis lanes = held_lanes(folds, turn, fold->axis);
        parts[turn] = print_lanes_folded(printer, &lanes, fold);
    }
    for (int64_t turn = 0; turn < folds->held_turns; turn++) {
        open_turn(printer, folds, turn);
        gx_print_line(printer, "%s = %s;", total,
                      gx_spell_fold(printer, fold->fold, fold->type, total, parts[turn]));
        gx_print_close(printer);
    }
}

void gx_wgsl_print_team_folds(gx_wgsl_writer *writer, gx_wgsl_folds *folds, size_t most_lanes) {
    gx_printer *printer = writer->printer;
    for (size_t i = 0; i < folds->count; i++) {
        const gx_expr *fold = folds->items[i];
        const gx_expr *identity = gx_expr_identity(writer->algebra, fold->fold, fold->type);
        const char *total =
            gx_print_variable(printer, fold->type, gx_print_expr(printer, identity));
        gx_vector_axis lanes = gx_vector_axis_split(writer->algebra, fold->axis, most_lanes);
        hold_row(writer, folds, &lanes);
        if (is_held(folds, fold->axis))
            print_held_fold(printer, folds, fold, total);
        else
            print_fold_loop(writer, fold, &lanes, folds->team, total);
        if (folds->team > 1)
            gx_print_line(printer, "%s = team_fold%zu(member, thread, %s);", total, i, total);
        gx_printer_bind(printer, fold, total);
    }
}

void gx_wgsl_print_team_stores(gx_wgsl_writer *writer, const gx_wgsl_folds *folds,
                               size_t most_lanes) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    if (!is_held(folds, kernel->column)) {
        gx_vector_axis lanes = gx_vector_axis_split(writer->algebra, kernel->column, most_lanes);
        open_shared_loop(writer, &lanes, folds->team);
        gx_print_stores(printer, &lanes, kernel->stores);
        gx_print_close(printer);
        return;
    }
    for (int64_t turn = 0; turn < folds->held_turns; turn++) {
        gx_vector_axis lanes = held_lanes(folds, turn, kernel->column);
        open_turn(printer, folds, turn);
        gx_print_stores(printer, &lanes, kernel->stores);
        gx_print_close(printer);
    }
}
