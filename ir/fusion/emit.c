/* Turns each unit that is left into a kernel: flat loops, and reads where there were loads. */
#include "ir/fusion/passes.h"

/* One thread computes a fold of up to this many elements, where no other needs its result. */
#define SHORT_FOLD 64

typedef struct emitter {
    gx_fusion *fusion;
    GX_ARRAY(const gx_buffer *) buffers;
    GX_ARRAY(gx_kernel) kernels;
} emitter;

/* One kernel in the making. */
typedef struct builder {
    emitter *schedule;
    gx_fusion *fusion;
    gx_unit *unit;
    gx_kernel kernel;
    GX_ARRAY(gx_slot) slots;
    GX_ARRAY(const gx_fault_site *) sites;
    const gx_dim *place[GX_MAX_PRIM_RANK]; /* the unit's variables in terms of the kernel's */
} builder;

static gx_buffer *buffer_of(emitter *schedule, gx_unit *unit) {
    if (!unit->buffer) {
        unit->buffer = gx_unit_make_buffer(schedule->fusion, unit);
        unit->buffer->id = schedule->buffers.count;
        GX_PUSH(schedule->fusion->arena, schedule->buffers, unit->buffer);
    }
    return unit->buffer;
}

static size_t slot_of(builder *build, gx_unit *unit) {
    const gx_buffer *buffer = buffer_of(build->schedule, unit);
    for (size_t i = 0; i < build->slots.count; i++)
        if (build->slots.items[i].buffer == buffer)
            return i;
    GX_PUSH(build->fusion->arena, build->slots, ((gx_slot){buffer, false}));
    return build->slots.count - 1;
}

static const gx_expr *load_to_read(void *context, const gx_expr *expr) {
    builder *build = context;
    if (expr->op != GX_EXPR_LOAD)
        return expr;
    gx_unit *source = gx_loaded_unit(expr);
    return gx_expr_read(build->fusion->algebra, source->stored, slot_of(build, source),
                        gx_unit_offset(build->fusion, source, expr->coordinates));
}

/* An expression of the unit as the kernel computes it. */
static const gx_expr *lower(builder *build, const gx_expr *expr) {
    const gx_rewrite rewrite = {.count = build->unit->prim.rank,
                                .from = build->unit->prim.index,
                                .to = build->place,
                                .replace = load_to_read,
                                .context = build};
    return expr ? gx_expr_rewrite(build->fusion->algebra, expr, &rewrite) : NULL;
}

static gx_store store_into(builder *build, gx_unit *unit, const gx_dim *offset,
                           const gx_expr *value) {
    size_t slot = slot_of(build, unit);
    build->slots.items[slot].is_written = true;
    return (gx_store){slot, offset, value, NULL};
}

static gx_stores only_store(const builder *build, gx_store store) {
    return (gx_stores){gx_arena_copy(build->fusion->arena, &store, 1, sizeof(store)), 1};
}

static gx_stores store_element(builder *build, const gx_expr *value) {
    const gx_dim *offset = gx_unit_offset(build->fusion, build->unit, build->place);
    return only_store(build, store_into(build, build->unit, offset, value));
}

/* One loop over some of the unit's axes, in the order in which they lie in memory. */
static gx_axis loop_over(builder *build, gx_axis_set set) {
    const gx_unit *unit = build->unit;
    gx_axis axes[GX_MAX_PRIM_RANK] = {{0}};
    size_t chosen[GX_MAX_PRIM_RANK];
    const gx_dim *coordinates[GX_MAX_PRIM_RANK];
    size_t count = 0;
    for (size_t i = 0; i < unit->prim.rank; i++) {
        size_t axis = unit->order[i];
        if (gx_axis_set_has(set & ~unit->dropped, axis)) {
            chosen[count] = axis;
            axes[count++] = (gx_axis){unit->prim.index[axis], unit->prim.shape[axis]};
        }
    }
    gx_axis loop = gx_axes_flatten(build->fusion, axes, count, coordinates);
    for (size_t i = 0; i < count; i++)
        build->place[chosen[i]] = coordinates[i];
    return loop;
}

static builder begin(emitter *schedule, gx_unit *unit, gx_kernel_kind kind) {
    gx_algebra *algebra = schedule->fusion->algebra;
    gx_axis none = gx_axis_new(algebra, gx_dim_constant(algebra, 1));
    builder build = {.schedule = schedule, .fusion = schedule->fusion, .unit = unit};
    build.kernel =
        (gx_kernel){.kind = kind, .batch = none, .row = none, .step = none, .column = none};
    for (size_t i = 0; i < unit->prim.rank; i++)
        build.place[i] = unit->prim.index[i];
    return build;
}

static void note_site(void *context, const gx_expr *expr) {
    builder *build = context;
    if (expr->op != GX_EXPR_FAULT)
        return;
    for (size_t i = 0; i < build->sites.count; i++)
        if (build->sites.items[i] == expr->site)
            return;
    GX_PUSH(build->fusion->arena, build->sites, expr->site);
}

static void finish(builder *build) {
    gx_fusion *fusion = build->fusion;
    gx_kernel *kernel = &build->kernel;
    gx_kernel_visit(fusion->algebra, kernel, note_site, build);
    kernel->slots = build->slots.items;
    kernel->slot_count = build->slots.count;
    kernel->sites = build->sites.items;
    kernel->site_count = build->sites.count;
    gx_kernel_list_nodes(fusion, build->unit, kernel);
    if (build->unit->is_constant)
        build->unit->buffer->identity = gx_kernel_identity(fusion->algebra, kernel);
    GX_PUSH(fusion->arena, build->schedule->kernels, *kernel);
}

/* ---- Maps and rows ---- */

static void emit_plain_map(emitter *schedule, gx_unit *unit) {
    builder build = begin(schedule, unit, GX_KERNEL_MAP);
    build.kernel.column = loop_over(&build, gx_unit_all_axes(unit));
    build.kernel.stores = store_element(&build, lower(&build, unit->parts[GX_PART_BODY]));
    finish(&build);
}

static bool is_short(const gx_expr *fold) {
    return gx_dim_is_constant(fold->axis.extent, NULL) && fold->axis.extent->constant <= SHORT_FOLD;
}

/* Looks at the innermost axis of the largest unit that a fold runs through. */
static bool rows_are_adjacent(gx_fusion *fusion, const gx_unit *unit, gx_survey survey,
                              gx_axis_set rows) {
    size_t kept = 0;
    for (size_t i = 0; i < survey.uses.count; i++)
        if (survey.uses.items[i].along)
            survey.uses.items[kept++] = survey.uses.items[i];
    survey.uses.count = kept;
    const gx_use *use = gx_main_use(fusion, &survey);
    const gx_unit *source = use ? gx_loaded_unit(use->load) : NULL;
    for (size_t i = source ? source->prim.rank : 0; i-- > 0;) {
        const gx_dim *coordinate = use->load->coordinates[source->order[i]];
        if (gx_dim_uses(fusion->algebra, coordinate, use->along))
            return false;
        if (gx_unit_axes_of_dim(fusion, unit, coordinate) & rows)
            return true;
    }
    return false;
}

static void emit_rows(emitter *schedule, gx_unit *unit, const gx_survey *survey, gx_axis_set rows) {
    builder build = begin(schedule, unit, GX_KERNEL_ROW);
    gx_kernel *kernel = &build.kernel;
    kernel->row = loop_over(&build, rows);
    kernel->column = loop_over(&build, gx_unit_all_axes(unit) & ~rows);
    const gx_expr **folds = GX_NEW_ARRAY(build.fusion->arena, const gx_expr *, survey->folds.count);
    for (size_t i = 0; i < survey->folds.count; i++)
        folds[i] = lower(&build, survey->folds.items[i]);
    kernel->folds = folds;
    kernel->fold_count = survey->folds.count;
    kernel->rows_are_adjacent = rows_are_adjacent(build.fusion, unit, *survey, rows);
    gx_stores stores = store_element(&build, lower(&build, unit->parts[GX_PART_BODY]));
    if (gx_dim_is(kernel->column.extent, 1))
        kernel->row_stores = stores;
    else
        kernel->stores = stores;
    finish(&build);
}

static void emit_map(emitter *schedule, gx_unit *unit) {
    gx_survey survey = gx_survey_unit(schedule->fusion, unit);
    gx_axis_set stored = gx_unit_all_axes(unit) & ~unit->dropped;
    gx_axis_set rows = 0;
    bool shares_folds = false;
    for (size_t i = 0; i < survey.folds.count; i++) {
        gx_axis_set used = gx_unit_axes_of_expr(schedule->fusion, unit, survey.folds.items[i]);
        rows |= used;
        shares_folds |= used != stored || !is_short(survey.folds.items[i]);
    }
    if (shares_folds)
        emit_rows(schedule, unit, &survey, rows);
    else
        emit_plain_map(schedule, unit);
}

/* ---- The other kinds ---- */

static void emit_along_last_axis(emitter *schedule, gx_unit *unit, gx_kernel_kind kind) {
    builder build = begin(schedule, unit, kind);
    gx_axis_set last = unit->prim.rank > 0 ? 1U << (unit->prim.rank - 1) : 0;
    build.kernel.row = loop_over(&build, ~last);
    build.kernel.column = loop_over(&build, last);
    build.kernel.value = lower(&build, unit->parts[GX_PART_BODY]);
    build.kernel.fold = unit->prim.fold;
    build.kernel.descending = unit->prim.descending;
    build.kernel.stores =
        store_element(&build, gx_expr_argument(build.fusion->algebra, unit->prim.type, 0));
    finish(&build);
}

static void emit_recurrence(emitter *schedule, gx_unit *unit) {
    builder build = begin(schedule, unit, GX_KERNEL_RECURRENCE);
    build.kernel.row = loop_over(&build, 1U << 0);
    build.kernel.step = loop_over(&build, 1U << 1);
    build.kernel.column = loop_over(&build, 1U << 2);
    build.kernel.stores = store_element(&build, lower(&build, unit->parts[GX_PART_BODY]));
    finish(&build);
}

static void emit_scatter(emitter *schedule, gx_unit *unit) {
    emit_plain_map(schedule, unit);
    builder build = begin(schedule, unit, GX_KERNEL_SCATTER);
    const gx_expr *condition = lower(&build, unit->parts[GX_PART_CONDITION]);
    const gx_expr *target = lower(&build, unit->parts[GX_PART_TARGET]);
    const gx_dim *offset =
        gx_dim_from_data(build.fusion->algebra, target, buffer_of(schedule, unit)->count);
    gx_store store = store_into(&build, unit, offset, lower(&build, unit->parts[GX_PART_UPDATE]));
    store.condition = condition;
    build.kernel.column = unit->prim.scatter->update_axis;
    build.kernel.stores = only_store(&build, store);
    build.kernel.folds_stores = unit->prim.scatter->folds;
    build.kernel.fold = unit->prim.fold;
    finish(&build);
}

static gx_stores store_epilogues(builder *build) {
    GX_ARRAY(gx_store) stores = {0};
    for (gx_unit *unit = build->unit; unit; unit = unit->product->next_sibling) {
        const gx_dim *offset = gx_unit_offset(build->fusion, unit, unit->product->place);
        gx_store store = store_into(build, unit, offset, lower(build, unit->parts[GX_PART_BODY]));
        store.condition = unit->product->columns_owned;
        GX_PUSH(build->fusion->arena, stores, store);
    }
    return (gx_stores){stores.items, stores.count};
}

static void emit_product(emitter *schedule, gx_unit *unit) {
    const gx_product *product = unit->product;
    bool attends = gx_unit_is_attention(unit);
    builder build = begin(schedule, unit, attends ? GX_KERNEL_ATTENTION : GX_KERNEL_MATMUL);
    gx_dtype type = gx_product_operand_type(build.fusion, product);
    const gx_expr *parts[GX_PART_BODY];
    for (size_t i = 0; i < GX_COUNT(parts); i++)
        parts[i] = lower(&build, unit->parts[i]);
    build.kernel.batch = product->axes[GX_ROLE_BATCH];
    build.kernel.row = product->axes[GX_ROLE_ROW];
    build.kernel.column = product->axes[GX_ROLE_COLUMN];
    if (attends)
        build.kernel.attention =
            (gx_attention){.depth = product->depth[0],
                           .key = product->key,
                           .queries = parts[GX_PART_LEFT],
                           .keys = parts[GX_PART_RIGHT],
                           .values = parts[GX_PART_VALUES],
                           .score = parts[GX_PART_SCORE],
                           .operand_type = type,
                           .empty_rows_are_zero = product->empty_rows_are_zero};
    else
        build.kernel.matmul =
            (gx_matmul){product->depth[0], parts[GX_PART_LEFT], parts[GX_PART_RIGHT], type};
    build.kernel.stores = store_epilogues(&build);
    finish(&build);
}

static void emit_unit(emitter *schedule, gx_unit *unit) {
    if (gx_unit_is_empty(unit))
        return;
    switch (unit->prim.kind) {
    case GX_PRIM_INPUT:
    case GX_PRIM_CONSTANT:
        break;
    case GX_PRIM_MAP:
        emit_map(schedule, unit);
        break;
    case GX_PRIM_MATMUL:
        if (!unit->product->leader)
            emit_product(schedule, unit);
        break;
    case GX_PRIM_SCAN:
        emit_along_last_axis(schedule, unit, GX_KERNEL_SCAN);
        break;
    case GX_PRIM_SORT:
        emit_along_last_axis(schedule, unit, GX_KERNEL_SORT);
        break;
    case GX_PRIM_SCATTER:
        emit_scatter(schedule, unit);
        break;
    case GX_PRIM_RECURRENCE:
        emit_recurrence(schedule, unit);
        break;
    }
}

static void emit_units(emitter *schedule, bool constant) {
    const gx_units *units = &schedule->fusion->units;
    for (size_t i = 0; i < units->count; i++)
        if (units->items[i]->is_constant == constant)
            emit_unit(schedule, units->items[i]);
}

void gx_fusion_emit(gx_fusion *fusion, gx_schedule *out) {
    emitter schedule = {.fusion = fusion};
    emit_units(&schedule, true);
    size_t setup_count = schedule.kernels.count;
    emit_units(&schedule, false);
    const gx_buffer **outputs =
        GX_NEW_ARRAY(fusion->arena, const gx_buffer *, fusion->outputs.count);
    for (size_t i = 0; i < fusion->outputs.count; i++)
        outputs[i] = buffer_of(&schedule, fusion->outputs.items[i]);
    *out = (gx_schedule){.buffer_count = schedule.buffers.count,
                         .buffers = schedule.buffers.items,
                         .kernel_count = schedule.kernels.count,
                         .setup_count = setup_count,
                         .kernels = schedule.kernels.items,
                         .outputs = outputs};
}
