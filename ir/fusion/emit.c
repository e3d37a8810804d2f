/* Turns each unit that is left into a kernel: flat loops, and reads where there were loads. */
#include "ir/analysis/key_range.h"
#include "ir/fusion/builder.h"

static gx_stores store_element(gx_builder *build, const gx_expr *value) {
    const gx_dim *offset = gx_unit_offset(build->fusion, build->unit, build->place);
    return gx_build_one_store(build, gx_build_store(build, build->unit, offset, value));
}

static void emit_recurrence(gx_emitter *schedule, gx_unit *unit) {
    gx_builder build = gx_build_begin(schedule, unit, GX_KERNEL_RECURRENCE);
    build.kernel.row = gx_build_loop(&build, 1U << 0);
    build.kernel.recurrence.step = gx_build_loop(&build, 1U << 1);
    build.kernel.column = gx_build_loop(&build, 1U << 2);
    build.kernel.stores = store_element(&build, gx_build_expr(&build, unit->parts[GX_PART_BODY]));
    if (unit->prim.layer)
        build.kernel.recurrence.cell = gx_build_cell(&build);
    gx_build_finish(&build);
}

static void emit_greedy(gx_emitter *schedule, gx_unit *unit) {
    gx_builder build = gx_build_begin(schedule, unit, GX_KERNEL_GREEDY);
    gx_axis_set last = 1U << (unit->prim.rank - 1);
    build.kernel.row = gx_build_loop(&build, ~last);
    build.kernel.column = gx_build_loop(&build, last);
    gx_greedy *greedy = &build.kernel.greedy;
    greedy->is_candidate = gx_build_expr(&build, unit->parts[GX_PART_BODY]);
    greedy->earlier = unit->prim.greedy->earlier;
    greedy->conflict = gx_build_expr(&build, unit->parts[GX_PART_CONDITION]);
    greedy->limit = gx_build_expr(&build, unit->parts[GX_PART_TARGET]);
    build.kernel.stores = store_element(&build, gx_expr_argument(build.fusion->algebra, GX_I32, 0));
    gx_build_finish(&build);
}

static void emit_scatter(gx_emitter *schedule, gx_unit *unit) {
    gx_emit_fill(schedule, unit);
    gx_builder build = gx_build_begin(schedule, unit, GX_KERNEL_SCATTER);
    const gx_expr *condition = gx_build_expr(&build, unit->parts[GX_PART_CONDITION]);
    const gx_expr *target = gx_build_expr(&build, unit->parts[GX_PART_TARGET]);
    const gx_dim *offset =
        gx_dim_from_data(build.fusion->algebra, target, gx_emitter_buffer(schedule, unit)->count);
    gx_store store =
        gx_build_store(&build, unit, offset, gx_build_expr(&build, unit->parts[GX_PART_UPDATE]));
    store.condition = condition;
    build.kernel.column = unit->prim.scatter->update_axis;
    build.kernel.stores = gx_build_one_store(&build, store);
    build.kernel.scatter = (gx_scatter){unit->prim.scatter->folds, unit->prim.fold};
    gx_build_finish(&build);
}

static gx_stores store_epilogues(gx_builder *build) {
    GX_ARRAY(gx_store) stores = {0};
    for (gx_unit *unit = build->unit; unit && unit->product; unit = unit->siblings.next) {
        const gx_dim *offset = gx_unit_offset(build->fusion, unit, unit->product->place);
        gx_store store =
            gx_build_store(build, unit, offset, gx_build_expr(build, unit->parts[GX_PART_BODY]));
        store.condition = unit->product->matmul.columns_owned;
        if (gx_unit_is_attention(unit) && unit->parts[GX_PART_IS_NEEDED]) {
            store.condition = gx_build_expr(build, unit->parts[GX_PART_IS_NEEDED]);
            store.offset =
                gx_build_expr(build, gx_expr_index(build->fusion->algebra, GX_I64, offset))->dim;
        }
        GX_PUSH(build->fusion->arena, stores, store);
    }
    return (gx_stores){stores.items, stores.count};
}

/* A patch of a paged cache is [heads, sequences, channels]. */
static gx_store store_paged_line(gx_builder *build, gx_unit *patch, gx_axis channel) {
    gx_algebra *algebra = build->fusion->algebra;
    build->unit = patch;
    build->place[0] = gx_dim_mod(algebra, build->kernel.batch.index, patch->prim.shape[0]);
    build->place[1] = gx_dim_div(algebra, build->kernel.batch.index, patch->prim.shape[0]);
    build->place[2] = channel.index;
    return gx_build_map_store(build);
}

static gx_fused_append fused_append(gx_builder *build, gx_unit *attention, gx_part part) {
    gx_unit *maker = attention->product->attention.makers[part];
    gx_axis channel = part == GX_PART_VALUES ? build->kernel.column : build->kernel.attention.depth;
    if (!maker)
        return (gx_fused_append){.channel = channel};
    if (maker->in_place.state && maker->prim.append->is_scattered)
        return (gx_fused_append){store_paged_line(build, maker, channel), channel,
                                 attention->product->attention.last_column};
    build->unit = maker;
    for (size_t i = 0; i < maker->prim.rank; i++)
        build->place[i] = attention->parts[part]->coordinates[i];
    const gx_dim **key = maker->in_place.state ? &build->place[maker->prim.append->axis] : NULL;
    if (key)
        *key = gx_dim_constant(build->fusion->algebra, 0);
    gx_store store = gx_build_map_store(build);
    return (gx_fused_append){store, channel, key ? *key : NULL};
}

static void add_cold_appends(gx_builder *build, gx_units patches) {
    gx_fused_append *lines = GX_NEW_ARRAY(build->fusion->arena, gx_fused_append, patches.count);
    for (size_t i = 0; i < patches.count; i++) {
        lines[i].channel = gx_axis_new(build->fusion->algebra, patches.items[i]->prim.shape[2]);
        lines[i].store = store_paged_line(build, patches.items[i], lines[i].channel);
    }
    build->kernel.attention.cold_appends = lines;
    build->kernel.attention.cold_count = patches.count;
}

static gx_builder begin_product(gx_emitter *schedule, gx_unit *unit, gx_kernel_kind kind) {
    gx_builder build = gx_build_begin(schedule, unit, kind);
    build.kernel.batch = unit->product->axes[GX_ROLE_BATCH];
    build.kernel.row = unit->product->axes[GX_ROLE_ROW];
    build.kernel.column = unit->product->axes[GX_ROLE_COLUMN];
    return build;
}

/* Zero times an infinity is NaN, so only a sum that is NaN can have been spoilt by padding. */
static const gx_expr *repair_sum(gx_fusion *fusion, gx_unit *unit) {
    gx_algebra *algebra = fusion->algebra;
    gx_axis depth = unit->product->depth[0];
    gx_axis again = gx_axis_new(algebra, depth.extent);
    const gx_expr *term = gx_expr_branch(
        algebra, unit->product->matmul.real_terms,
        gx_expr_binary(algebra, GX_EXPR_MUL, unit->parts[GX_PART_LEFT], unit->parts[GX_PART_RIGHT]),
        gx_expr_real(algebra, GX_F32, 0));
    const gx_expr *exact = gx_expr_reduce(algebra, GX_EXPR_ADD, again,
                                          gx_expr_at(algebra, term, depth.index, again.index));
    const gx_expr *sum = gx_expr_argument(algebra, GX_F32, 0);
    const gx_expr *repaired =
        gx_expr_branch(algebra, gx_expr_unary(algebra, GX_EXPR_IS_NAN, sum), exact, sum);
    unit->parts[GX_PART_BODY] = gx_expr_replace(fusion, unit->parts[GX_PART_BODY], sum, repaired);
    return repaired;
}

static void emit_matmul(gx_emitter *schedule, gx_unit *unit) {
    const gx_product *product = unit->product;
    gx_builder build = begin_product(schedule, unit, GX_KERNEL_MATMUL);
    gx_matmul *matmul = &build.kernel.matmul;
    *matmul = (gx_matmul){.depth = product->depth[0],
                          .operand_type = gx_product_operand_type(build.fusion, product),
                          .is_gemv = product->matmul.gemv_rows > 0,
                          .most_rows = product->matmul.gemv_rows,
                          .may_round_left = product->matmul.may_round_left,
                          .panels = product->matmul.panels,
                          .row_digits = product->row_digits,
                          .depth_digits = product->depth_digits,
                          .is_gated = product->matmul.is_gated};
    for (const gx_unit *member = unit; member && member->product; member = member->siblings.next)
        matmul->has_pairs |= member->product->matmul.has_pairs || matmul->is_gated;
    matmul->left.value = gx_build_expr(&build, unit->parts[GX_PART_LEFT]);
    matmul->right.value = gx_build_expr(&build, unit->parts[GX_PART_RIGHT]);
    matmul->corrections = gx_build_expr(&build, unit->parts[GX_PART_CORRECTIONS]);
    matmul->totals = gx_build_expr(&build, unit->parts[GX_PART_TOTALS]);
    for (size_t i = 0; i < product->matmul.fold_count; i++)
        gx_build_fold(&build, product->matmul.folds[i]);
    if (product->matmul.real_terms)
        matmul->repaired_sum = gx_build_expr(&build, repair_sum(build.fusion, unit));
    build.kernel.stores = store_epilogues(&build);
    build.kernel.needed_batches = gx_build_expr(&build, unit->parts[GX_PART_NEEDED_BATCHES]);
    gx_build_needed_rows(&build);
    gx_build_finish(&build);
}

static gx_key_range key_range(gx_builder *build, const gx_unit *unit) {
    const gx_key_range all = gx_key_range_all(build->fusion->algebra, unit->product->attention.key);
    gx_key_range range;
    range.dense_score = gx_build_expr(build, unit->parts[GX_PART_DENSE_SCORE]);
    range.start = gx_build_expr(build, unit->parts[GX_PART_KEY_START]);
    range.end = gx_build_expr(build, unit->parts[GX_PART_KEY_END]);
    range.is_dense = gx_build_expr(build, unit->parts[GX_PART_IS_DENSE]);
    range.has_start = range.start != all.start;
    range.has_end = range.end != all.end;
    return range;
}

static void emit_attention(gx_emitter *schedule, gx_unit *unit) {
    const gx_product *product = unit->product;
    gx_builder build = begin_product(schedule, unit, GX_KERNEL_ATTENTION);
    gx_attention *attention = &build.kernel.attention;
    *attention = (gx_attention){.depth = product->depth[0],
                                .key = product->attention.key,
                                .operand_type = gx_product_operand_type(build.fusion, product),
                                .empty_rows_are_zero = product->attention.empty_rows_are_zero,
                                .is_decode = product->attention.makers[GX_PART_RIGHT] != NULL};
    attention->queries.value = gx_build_expr(&build, unit->parts[GX_PART_LEFT]);
    attention->keys.value = gx_build_expr(&build, unit->parts[GX_PART_RIGHT]);
    attention->values.value = gx_build_expr(&build, unit->parts[GX_PART_VALUES]);
    attention->score = gx_build_expr(&build, unit->parts[GX_PART_SCORE]);
    attention->weight = product->attention.weight;
    attention->key_range = key_range(&build, unit);
    build.kernel.stores = store_epilogues(&build);
    for (gx_part part = GX_PART_LEFT; part <= GX_PART_VALUES; part++)
        attention->appends[GX_APPEND_QUERIES + part] = fused_append(&build, unit, part);
    add_cold_appends(&build, product->attention.cold_patches);
    gx_build_finish(&build);
}

static void emit_unit(gx_emitter *schedule, gx_unit *unit) {
    if (gx_unit_is_empty(unit) || unit->siblings.leader || unit->sharing.is_assembled)
        return;
    switch (unit->prim.kind) {
    case GX_PRIM_INPUT:
    case GX_PRIM_CONSTANT:
        break;
    case GX_PRIM_MAP:
        gx_emit_maps(schedule, unit);
        break;
    case GX_PRIM_MATMUL:
        if (gx_unit_is_attention(unit))
            emit_attention(schedule, unit);
        else
            emit_matmul(schedule, unit);
        break;
    case GX_PRIM_SCAN:
        gx_emit_scan(schedule, unit);
        break;
    case GX_PRIM_SORT:
        gx_emit_sort(schedule, unit);
        break;
    case GX_PRIM_SCATTER:
        emit_scatter(schedule, unit);
        break;
    case GX_PRIM_RECURRENCE:
        (gx_unit_is_delta_rule(unit) ? gx_emit_delta_rule : emit_recurrence)(schedule, unit);
        break;
    case GX_PRIM_GREEDY:
        emit_greedy(schedule, unit);
        break;
    }
}

static void emit_units(gx_emitter *schedule, bool constant) {
    const gx_units *units = &schedule->fusion->units;
    for (size_t i = 0; i < units->count; i++)
        if (units->items[i]->is_constant == constant)
            emit_unit(schedule, units->items[i]);
}

void gx_fusion_emit(gx_fusion *fusion, gx_schedule *out) {
    gx_emitter schedule = {.fusion = fusion};
    emit_units(&schedule, true);
    size_t setup_count = schedule.kernels.count;
    emit_units(&schedule, false);
    const gx_buffer **outputs =
        GX_NEW_ARRAY(fusion->arena, const gx_buffer *, fusion->outputs.count);
    for (size_t i = 0; i < fusion->outputs.count; i++)
        outputs[i] = gx_emitter_buffer(&schedule, fusion->outputs.items[i]);
    *out = (gx_schedule){.buffer_count = schedule.buffers.count,
                         .buffers = schedule.buffers.items,
                         .kernel_count = schedule.kernels.count,
                         .setup_count = setup_count,
                         .kernels = schedule.kernels.items,
                         .outputs = outputs};
}
