#include "ir/fusion/builder.h"

#include "ir/analysis/operand.h"

/* The bits of a float32 that tf32 drops, and half of its last place. */
#define TF32_DROPPED 0x1fff
#define TF32_HALF_PLACE 0x1000

gx_buffer *gx_emitter_buffer(gx_emitter *schedule, gx_unit *unit) {
    unit = unit->in_place.state ? unit->in_place.state : unit;
    unit = unit->sharing.whole ? unit->sharing.whole : unit;
    unit = unit->sharing.output ? unit->sharing.output : unit;
    gx_arena *arena = schedule->fusion->arena;
    gx_buffer *buffer = gx_table_get_by_address(&schedule->buffers_by_unit, unit);
    if (!buffer) {
        buffer = gx_unit_make_buffer(schedule->fusion, unit);
        buffer->id = schedule->buffers.count;
        GX_PUSH(arena, schedule->buffers, buffer);
        gx_table_put_by_address(&schedule->buffers_by_unit, arena, unit, buffer);
    }
    return buffer;
}

gx_builder gx_build_begin(gx_emitter *schedule, gx_unit *unit, gx_kernel_kind kind) {
    gx_algebra *algebra = schedule->fusion->algebra;
    gx_axis none = gx_axis_new(algebra, gx_dim_constant(algebra, 1));
    gx_builder build = {.schedule = schedule, .fusion = schedule->fusion, .unit = unit};
    build.kernel = (gx_kernel){.kind = kind, .batch = none, .row = none, .column = none};
    for (size_t i = 0; i < unit->prim.rank; i++)
        build.place[i] = unit->prim.index[i];
    return build;
}

/* ---- Loops ---- */

void gx_build_place(gx_builder *build, gx_axis_set axes, const gx_dim *position) {
    const gx_unit *unit = build->unit;
    size_t chosen[GX_MAX_PRIM_RANK];
    const gx_dim *extents[GX_MAX_PRIM_RANK] = {0};
    const gx_dim *coordinates[GX_MAX_PRIM_RANK];
    size_t count = 0;
    for (size_t i = 0; i < unit->prim.rank; i++) {
        size_t axis = unit->layout.order[i];
        if (gx_axis_set_has(axes, axis)) {
            chosen[count] = axis;
            extents[count++] = unit->prim.shape[axis];
        }
    }
    gx_dim_unflatten(build->fusion->algebra, position, extents, count, coordinates);
    for (size_t i = 0; i < count; i++)
        build->place[chosen[i]] = coordinates[i];
}

gx_axis gx_build_loop(gx_builder *build, gx_axis_set axes) {
    gx_axis loop =
        gx_axis_new(build->fusion->algebra, gx_unit_extent(build->fusion, build->unit, axes));
    gx_build_place(build, axes, loop.index);
    return loop;
}

/* ---- Reads and stores ---- */

static size_t slot_of(gx_builder *build, gx_unit *unit) {
    const gx_buffer *buffer = gx_emitter_buffer(build->schedule, unit);
    for (size_t i = 0; i < build->slots.count; i++)
        if (build->slots.items[i].buffer == buffer)
            return i;
    GX_PUSH(build->fusion->arena, build->slots, ((gx_slot){buffer, false}));
    return build->slots.count - 1;
}

static const gx_expr *load_to_read(void *context, const gx_expr *expr) {
    gx_builder *build = context;
    if (expr->op != GX_EXPR_LOAD)
        return expr;
    gx_unit *source = gx_loaded_unit(expr);
    return gx_expr_read(build->fusion->algebra, source->layout.stored, slot_of(build, source),
                        gx_unit_offset(build->fusion, source, expr->coordinates));
}

const gx_expr *gx_build_expr(gx_builder *build, const gx_expr *expr) {
    const gx_rewrite rewrite = {.count = build->unit->prim.rank,
                                .from = build->unit->prim.index,
                                .to = build->place,
                                .replace = load_to_read,
                                .context = build};
    return expr ? gx_expr_rewrite(build->fusion->algebra, expr, &rewrite) : NULL;
}

void gx_build_needed_rows(gx_builder *build) {
    const gx_expr *is_needed = build->unit->parts[GX_PART_IS_NEEDED];
    if (!is_needed || gx_build_expr(build, is_needed->operands[0])->dim != build->kernel.row.index)
        return;
    build->kernel.needed_rows = gx_build_expr(build, is_needed->operands[1]);
    gx_emitter_buffer(build->schedule, gx_loaded_unit(is_needed->operands[1]))->has_needed_rows =
        true;
}

void gx_build_fold(gx_builder *build, const gx_expr *fold) {
    fold = gx_build_expr(build, fold);
    for (size_t i = 0; i < build->folds.count; i++)
        if (build->folds.items[i] == fold)
            return; /* siblings share it */
    GX_PUSH(build->fusion->arena, build->folds, fold);
}

/* Tensor cores may cut the low bits off, which biases every sum toward zero. */
static const gx_expr *rounded_to_tf32(gx_algebra *algebra, const gx_expr *value) {
    const gx_expr *bits = gx_expr_bitcast(algebra, GX_U32, value);
    bits = gx_expr_binary(algebra, GX_EXPR_ADD, bits,
                          gx_expr_integer(algebra, GX_U32, TF32_HALF_PLACE));
    bits =
        gx_expr_binary(algebra, GX_EXPR_AND, bits, gx_expr_integer(algebra, GX_U32, ~TF32_DROPPED));
    return gx_expr_select(algebra, gx_expr_unary(algebra, GX_EXPR_IS_NAN, value), value,
                          gx_expr_bitcast(algebra, GX_F32, bits));
}

gx_store gx_build_store(gx_builder *build, gx_unit *unit, const gx_dim *offset,
                        const gx_expr *value) {
    size_t slot = slot_of(build, unit);
    build->slots.items[slot].is_written = true;
    if (unit->layout.is_rounded)
        value = rounded_to_tf32(build->fusion->algebra, value);
    return (gx_store){slot, offset, value, NULL};
}

gx_stores gx_build_one_store(const gx_builder *build, gx_store store) {
    return (gx_stores){gx_arena_copy(build->fusion->arena, &store, 1, sizeof(store)), 1};
}

/* ---- Finishing ---- */

static void note_site(void *context, const gx_expr *expr) {
    gx_builder *build = context;
    if (expr->op != GX_EXPR_FAULT)
        return;
    for (size_t i = 0; i < build->sites.count; i++)
        if (build->sites.items[i] == expr->site)
            return;
    GX_PUSH(build->fusion->arena, build->sites, expr->site);
}

void gx_build_finish(gx_builder *build) {
    gx_fusion *fusion = build->fusion;
    gx_kernel *kernel = &build->kernel;
    gx_unit *unit = build->unit->siblings.leader ? build->unit->siblings.leader : build->unit;
    kernel->folds = build->folds.items;
    kernel->fold_count = build->folds.count;
    gx_kernel_visit(fusion->algebra, kernel, note_site, build);
    kernel->slots = build->slots.items;
    kernel->slot_count = build->slots.count;
    kernel->sites = build->sites.items;
    kernel->site_count = build->sites.count;
    gx_kernel_describe(fusion->algebra, kernel);
    gx_kernel_list_nodes(fusion, unit, kernel);
    if (unit->is_constant)
        gx_emitter_buffer(build->schedule, unit)->identity =
            gx_kernel_identity(fusion->algebra, kernel);
    GX_PUSH(fusion->arena, build->schedule->kernels, *kernel);
}
