#include "backends/cpu/epilogue.h"

/* Floats that can be read for all of a block, where they lie; else a grid with no data. */
static gx_cpu_grid locate(gx_cpu_worker *worker, const gx_cpu_node *node) {
    node = gx_cpu_take_branches(worker, node);
    /* What is computed for each column stays in its room, if nothing else has a use for it. */
    bool is_kept = !node->moves[GX_CPU_ROWS] && node->users == 1 && node->kind != GX_CPU_CHOICE;
    if (node->kind == GX_CPU_CONSTANT || is_kept)
        return gx_cpu_evaluate(worker, node)->grid;
    if (node->kind != GX_CPU_READ || node->expr->stored != GX_F32)
        return (gx_cpu_grid){0};
    gx_cpu_grid offsets = gx_cpu_evaluate(worker, node->operands[0])->grid;
    bool is_plain = !offsets.data && (offsets.step == 0 || offsets.step == 1);
    return is_plain ? gx_cpu_evaluate(worker, node)->grid : (gx_cpu_grid){0};
}

static bool needs_sums(const gx_cpu_node *node) {
    return (node->variables >> GX_CPU_MEMORY & 1) != 0;
}

static bool aim_store(gx_cpu_worker *worker, const gx_cpu_store *store, gx_cpu_finish *out) {
    if (!store->finish || needs_sums(store->offset))
        return false;
    gx_cpu_place place;
    gx_cpu_find_place(worker, store->slot, store->stored, store->offset, &place);
    if (!gx_cpu_is_strided(&place) || place.offsets.step != 1)
        return false;
    out->out = (gx_cpu_grid){(float *)place.data + place.first, 1, place.offsets.pitch};
    for (size_t i = 0; i < store->finish->chain.input_count; i++) {
        const gx_cpu_node *input = store->finish->inputs[i];
        out->inputs[i] = needs_sums(input) ? (gx_cpu_grid){0} : locate(worker, input);
        if (!out->inputs[i].data && !gx_cpu_reads_sums(worker->program, input))
            return false;
    }
    out->is_simple = store->is_simple;
    out->least = store->least;
    out->most = store->most;
    for (size_t i = 0; i < GX_CPU_ADDENDS; i++) {
        bool has_addend = store->is_simple && store->addends[i];
        out->addends[i] = has_addend ? locate(worker, store->addends[i]) : (gx_cpu_grid){0};
        out->is_simple &= !has_addend || out->addends[i].step == 1;
    }
    return true;
}

bool gx_cpu_find_epilogue(gx_cpu_worker *worker, gx_cpu_part block, gx_cpu_epilogue *out) {
    const gx_cpu_program *program = worker->program;
    gx_cpu_run down =
        gx_cpu_runs(GX_CPU_ROWS, &program->row, block.rows, gx_cpu_count_of(block.rows));
    gx_cpu_run across =
        gx_cpu_runs(GX_CPU_LANES, &program->column, block.columns, gx_cpu_count_of(block.columns));
    const gx_cpu_store *only = NULL;
    out->block = block;
    out->finish.chain = NULL;
    if (program->stores.is_turned)
        return false;
    gx_cpu_next_run(worker, &down);
    gx_cpu_next_run(worker, &across);
    for (size_t i = 0; i < program->stores.count; i++) {
        const gx_cpu_store *store = &program->stores.items[i];
        if (store->condition && needs_sums(store->condition))
            return false;
        if (store->condition && !gx_cpu_settle(worker, store->condition))
            continue;
        if (only || !aim_store(worker, store, &out->finish))
            return false;
        only = store;
    }
    gx_cpu_shape shape = gx_cpu_tile_shape(worker);
    if (only && shape.length == across.limit && shape.height == down.limit)
        out->finish.chain = &only->finish->chain;
    return out->finish.chain != NULL;
}

void gx_cpu_run_epilogue(gx_cpu_worker *worker, const gx_cpu_epilogue *epilogue, gx_cpu_range rows,
                         float *sums) {
    gx_cpu_range columns = epilogue->block.columns;
    gx_cpu_set_argument(worker, sums, rows.first * GX_CPU_SUMS_PITCH + columns.first);
    if (epilogue->finish.chain)
        worker->products->finish(&epilogue->finish,
                                 (gx_cpu_sums){{sums, 1, GX_CPU_SUMS_PITCH},
                                               gx_cpu_count_of(rows),
                                               gx_cpu_count_of(columns),
                                               rows.first - epilogue->block.rows.first});
    else
        gx_cpu_store_block(worker, rows, columns);
}
