/* Values over a tile. */
#include "backends/cpu/worker.h"

gx_cpu_shape gx_cpu_take_room(gx_cpu_worker *worker, const gx_cpu_node *node, bool along_lanes,
                              bool along_rows, gx_cpu_grid *out) {
    gx_cpu_shape shape = {1, 1};
    *out = (gx_cpu_grid){worker->rooms + node->room, along_lanes, 0};
    if (along_lanes) {
        gx_cpu_cut(worker, GX_CPU_LANES, GX_CPU_TILE);
        shape.length = worker->sides[GX_CPU_LANES].size;
    }
    if (along_rows) {
        out->pitch = gx_cpu_whole_vectors(shape.length);
        gx_cpu_cut(worker, GX_CPU_ROWS, GX_CPU_TILE);
        if (worker->sides[GX_CPU_ROWS].size * out->pitch > GX_CPU_TILE)
            gx_cpu_cut(worker, GX_CPU_ROWS, GX_CPU_TILE / out->pitch);
        shape.height = worker->sides[GX_CPU_ROWS].size;
    }
    worker->work += along_lanes;
    return shape;
}

static void settle_lanes(gx_cpu_worker *worker, gx_cpu_grid truths) {
    const int32_t *lanes = truths.data;
    gx_cpu_shape tile = gx_cpu_tile_shape(worker);
    for (int64_t row = 0; row < (truths.pitch ? tile.height : 1); row++) {
        int64_t length = truths.step ? worker->sides[GX_CPU_LANES].size : 1;
        int64_t lane = 0;
        while (lane < length && lanes[row * truths.pitch + lane] == lanes[0])
            lane++;
        if (lane < length && row > 0) {
            gx_cpu_cut(worker, GX_CPU_ROWS, row);
            return;
        }
        if (lane < length)
            gx_cpu_cut(worker, GX_CPU_LANES, lane);
    }
}

bool gx_cpu_settle(gx_cpu_worker *worker, const gx_cpu_node *condition) {
    if (condition->expr->op == GX_EXPR_AND)
        return gx_cpu_settle(worker, condition->operands[0]) &&
               gx_cpu_settle(worker, condition->operands[1]);
    gx_cpu_grid truths = gx_cpu_evaluate(worker, condition)->grid;
    if (truths.step != 0 || truths.pitch != 0)
        settle_lanes(worker, truths);
    return *(const int32_t *)truths.data != 0;
}

gx_cpu_place gx_cpu_place_of(gx_cpu_worker *worker, size_t slot, gx_dtype stored,
                             const gx_cpu_node *offset) {
    const gx_cpu_result *index = gx_cpu_evaluate(worker, offset);
    if (slot == worker->program->kernel->slot_count)
        return (gx_cpu_place){worker->argument, stored, index->base - worker->argument_origin,
                              index->grid};
    return (gx_cpu_place){gx_cpu_span_bytes(worker->launch->spans[slot]), stored, index->base,
                          index->grid};
}

static void give_constant(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    (void)worker;
    out->grid = (gx_cpu_grid){(void *)&node->constant};
}

/* Moves a result's grid to where it is going, if it covers the tile. */
static bool aim_at_target(const gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_shape shape,
                          gx_cpu_grid *out) {
    if (node != worker->target || out->step == 0 || shape.height != worker->sides[GX_CPU_ROWS].size)
        return false;
    *out = (gx_cpu_grid){worker->destination.data, 1, out->pitch ? worker->destination.pitch : 0};
    return true;
}

static void read_elements(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    gx_dtype stored = node->expr->stored;
    gx_cpu_place place = gx_cpu_place_of(worker, node->expr->slot, stored, node->operands[0]);
    gx_cpu_grid offsets = place.offsets;
    if (gx_cpu_holds_lanes(stored) && !offsets.data && (offsets.step == 0 || offsets.step == 1)) {
        offsets.data = (char *)place.data + (size_t)place.first * gx_cpu_lane_bytes(stored);
        out->grid = offsets;
        out->is_spare = false;
        return;
    }
    gx_cpu_shape shape = gx_cpu_take_room(worker, node, offsets.step, offsets.pitch, &out->grid);
    out->is_spare = !aim_at_target(worker, node, shape, &out->grid) && node->users == 1;
    gx_cpu_load(worker->loops, &place, out->grid, shape);
}

static void latch_fault(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_kernel *kernel = worker->program->kernel;
    int64_t value = *(const int64_t *)gx_cpu_evaluate(worker, node->operands[0])->grid.data;
    for (size_t site = 0; site < kernel->site_count && worker->fault.site == 0; site++)
        if (kernel->sites[site] == node->expr->site)
            worker->fault = (gx_fault){worker->launch->first_site + (uint32_t)site, value};
    give_constant(worker, node, out);
}

/* An operand that is computed whenever its one user is, and has its shape, lends it its room. That
 * keeps a chain of operations in the first level of the cache. */
static bool can_write_over(const gx_cpu_node *node, const gx_cpu_node *operand,
                           const gx_cpu_result *value, gx_cpu_grid own) {
    return value->is_spare && operand->group == node->group && value->grid.step == own.step &&
           (value->grid.pitch != 0) == (own.pitch != 0) &&
           gx_cpu_is_wide(operand->expr->type) == gx_cpu_is_wide(node->expr->type);
}

static void operate(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    gx_cpu_work work;
    const gx_cpu_result *values[3];
    size_t count = node->expr->operand_count;
    bool along_lanes = false;
    bool along_rows = false;
    for (size_t i = 0; i < GX_COUNT(work.in); i++) {
        values[i] = gx_cpu_evaluate(worker, node->operands[i < count ? i : 0]);
        work.in[i] = values[i]->grid;
        along_lanes |= work.in[i].step != 0;
        along_rows |= work.in[i].pitch != 0;
    }
    gx_cpu_shape shape = gx_cpu_take_room(worker, node, along_lanes, along_rows, &work.out);
    work.length = shape.length;
    work.height = shape.height;
    bool is_aimed =
        shape.length % GX_CPU_VECTOR == 0 && aim_at_target(worker, node, shape, &work.out);
    out->is_spare = !is_aimed && node->users == 1;
    for (size_t i = 0; i < count && !is_aimed; i++)
        if (can_write_over(node, node->operands[i], values[i], work.out))
            work.out = work.in[i];
    gx_cpu_operate(&node->operation, &work);
    out->grid = work.out;
}

static void run_chain(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    gx_cpu_finish finish;
    bool along_lanes = false;
    bool along_rows = false;
    finish.chain = &node->chained->chain;
    for (size_t i = 0; i < finish.chain->input_count; i++) {
        finish.inputs[i] = gx_cpu_evaluate(worker, node->chained->inputs[i])->grid;
        along_lanes |= finish.inputs[i].step != 0;
        along_rows |= finish.inputs[i].pitch != 0;
    }
    gx_cpu_shape shape = gx_cpu_take_room(worker, node, along_lanes, along_rows, &out->grid);
    out->is_spare = !aim_at_target(worker, node, shape, &out->grid) && node->users == 1;
    finish.out = out->grid;
    worker->products->finish(&finish, (gx_cpu_sums){.rows = shape.height, .columns = shape.length});
}

static void choose(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    if (node->expr->op == GX_EXPR_SELECT) {
        gx_cpu_grid condition = gx_cpu_evaluate(worker, node->operands[0])->grid;
        if (condition.step != 0 || condition.pitch != 0) {
            operate(worker, node, out);
            return;
        }
    }
    const gx_cpu_node *chosen = node->operands[gx_cpu_settle(worker, node->operands[0]) ? 1 : 2];
    if (node == worker->target)
        worker->target = chosen;
    out->grid = gx_cpu_evaluate(worker, chosen)->grid;
    out->is_spare = false;
}

gx_cpu_computation *const gx_cpu_computations[GX_CPU_KIND_COUNT] = {
    [GX_CPU_SUM] = gx_cpu_compute_sum,
    [GX_CPU_SYMBOL] = gx_cpu_compute_symbol,
    [GX_CPU_VARIABLE] = gx_cpu_compute_variable,
    [GX_CPU_PRODUCT] = gx_cpu_compute_product,
    [GX_CPU_QUOTIENT] = gx_cpu_compute_division,
    [GX_CPU_REMAINDER] = gx_cpu_compute_division,
    [GX_CPU_LEAST] = gx_cpu_compute_extreme,
    [GX_CPU_GREATEST] = gx_cpu_compute_extreme,
    [GX_CPU_FROM_DATA] = gx_cpu_compute_from_data,
    [GX_CPU_CONSTANT] = give_constant,
    [GX_CPU_INDEX] = gx_cpu_compute_index,
    [GX_CPU_SIGN] = gx_cpu_compute_sign,
    [GX_CPU_READ] = read_elements,
    [GX_CPU_FAULT] = latch_fault,
    [GX_CPU_CHOICE] = choose,
    [GX_CPU_OPERATION] = operate,
    [GX_CPU_CHAIN] = run_chain,
    [GX_CPU_FOLD_ALONE] = gx_cpu_fold_alone,
    [GX_CPU_FOLD_ACROSS] = gx_cpu_fold_across,
    [GX_CPU_FOLD_EACH] = gx_cpu_fold_each,
};
