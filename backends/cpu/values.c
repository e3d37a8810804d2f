/* Values over a tile. */
#include "backends/cpu/worker.h"
#include "base/dtype.h"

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

void gx_cpu_prepare_work(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_work *work) {
    bool along_lanes = false;
    uint64_t pitches = 0;
    for (size_t i = 0; i < GX_COUNT(work->in); i++) {
        along_lanes |= work->in[i].step != 0;
        pitches |= (uint64_t)work->in[i].pitch;
    }
    gx_cpu_shape shape = gx_cpu_take_room(worker, node, along_lanes, pitches != 0, &work->out);
    work->length = shape.length;
    work->height = shape.height;
    if (!along_lanes && pitches == 1)
        work->out.pitch = 1;
}

/* Where both parts of an offset are regular, they become one. */
void gx_cpu_find_place(gx_cpu_worker *worker, size_t slot, gx_dtype stored,
                       const gx_cpu_node *offset, gx_cpu_place *out) {
    static const gx_cpu_result nothing = {0};
    bool is_in_parts = offset->kind == GX_CPU_OFFSET;
    bool is_argument = slot == worker->program->kernel->slot_count;
    const gx_cpu_result *across =
        gx_cpu_evaluate(worker, is_in_parts ? offset->operands[0] : offset);
    const gx_cpu_result *down =
        is_in_parts ? gx_cpu_evaluate(worker, offset->operands[1]) : &nothing;
    bool is_regular = !across->grid.data && !down->grid.data;
    out->data = is_argument ? worker->argument : gx_cpu_span_bytes(worker->launch->spans[slot]);
    out->stored = stored;
    out->first = (across->grid.data ? 0 : across->base) + (down->grid.data ? 0 : down->base) -
                 (is_argument ? worker->argument_origin : 0);
    gx_cpu_copy_grid(&out->offsets, &across->grid);
    gx_cpu_copy_grid(&out->down, is_regular ? &nothing.grid : &down->grid);
    out->offsets.pitch += is_regular ? down->grid.pitch : 0;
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

static int64_t elements_in(const gx_cpu_worker *worker, const gx_cpu_node *read) {
    uint64_t bytes = worker->launch->spans[read->expr->slot].size;
    gx_dtype stored = read->expr->stored;
    if (gx_cpu_holds_lanes(stored))
        return (int64_t)(gx_cpu_is_wide(stored) ? bytes / 8 : bytes / 4);
    return (int64_t)(bytes * 8 / gx_dtype_bits(stored));
}

/* Whether all that loops would read of a strided place, in whole vectors, is inside its buffer. */
static bool has_margin(const gx_cpu_worker *worker, const gx_cpu_node *read,
                       const gx_cpu_place *place) {
    gx_cpu_shape tile = gx_cpu_tile_shape(worker);
    gx_cpu_grid strides = place->offsets;
    int64_t down = (tile.height - 1) * strides.pitch;
    int64_t last = place->first + gx_max(down, 0) + (tile.length - 1) * strides.step;
    int64_t beyond = read->is_exposed && (strides.step || strides.pitch) ? GX_CPU_VECTOR - 1 : 0;
    return place->first + gx_min(down, 0) >= 0 && last + beyond < elements_in(worker, read);
}

static bool can_point_at(const gx_cpu_worker *worker, const gx_cpu_node *read,
                         const gx_cpu_place *place) {
    gx_cpu_grid strides = place->offsets;
    if (!gx_cpu_holds_lanes(place->stored) || !gx_cpu_is_strided(place) ||
        (strides.step != 0 && strides.step != 1))
        return false;
    if (!worker->program->fills_tiles)
        return true;
    bool is_spread_column = strides.step == 0 && strides.pitch != 0 && strides.pitch != 1;
    bool is_safe = !read->is_exposed && !(worker->strays > 0 && read->can_stray);
    return !is_spread_column && (is_safe || has_margin(worker, read, place));
}

static void read_elements(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    gx_dtype stored = node->expr->stored;
    gx_cpu_place place;
    gx_cpu_find_place(worker, node->expr->slot, stored, node->operands[0], &place);
    if (can_point_at(worker, node, &place)) {
        gx_cpu_copy_grid(&out->grid, &place.offsets);
        out->grid.data = (char *)place.data + (size_t)place.first * gx_cpu_lane_bytes(stored);
        out->is_spare = false;
        return;
    }
    bool along_rows = place.offsets.pitch != 0 || place.down.pitch != 0;
    gx_cpu_shape shape =
        gx_cpu_take_room(worker, node, place.offsets.step != 0, along_rows, &out->grid);
    out->is_spare = !aim_at_target(worker, node, shape, &out->grid) && node->users == 1;
    if (out->grid.step == 0 && along_rows)
        out->grid.pitch = 1;
    if (worker->strays > 0 && node->can_stray)
        gx_cpu_load_within(worker->loops, &place, elements_in(worker, node), out->grid, shape);
    else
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
                           const gx_cpu_result *value, const gx_cpu_grid *own) {
    return value->is_spare && operand->group == node->group && value->grid.step == own->step &&
           (value->grid.pitch != 0) == (own->pitch != 0) &&
           (value->grid.pitch == 1) == (own->pitch == 1) &&
           gx_cpu_is_wide(operand->expr->type) == gx_cpu_is_wide(node->expr->type);
}

void gx_cpu_compute_operation(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    gx_cpu_work work;
    const gx_cpu_result *values[3];
    size_t count = node->expr->operand_count;
    for (size_t i = 0; i < GX_COUNT(values); i++) {
        values[i] = i == 0 || i < count ? gx_cpu_evaluate(worker, node->operands[i]) : values[0];
        gx_cpu_copy_grid(&work.in[i], &values[i]->grid);
    }
    if (node->operation.keeps_lanes) {
        gx_cpu_copy_grid(&out->grid, &work.in[0]);
        out->is_spare = values[0]->is_spare && node->users == 1;
        return;
    }
    gx_cpu_prepare_work(worker, node, &work);
    gx_cpu_shape shape = {work.length, work.height};
    bool is_aimed =
        shape.length % GX_CPU_VECTOR == 0 && aim_at_target(worker, node, shape, &work.out);
    out->is_spare = !is_aimed && node->users == 1;
    for (size_t i = 0; i < GX_COUNT(values) && !is_aimed; i++)
        if (i < count && can_write_over(node, node->operands[i], values[i], &work.out))
            gx_cpu_copy_grid(&work.out, &work.in[i]);
    gx_cpu_operate(&node->operation, &work);
    gx_cpu_copy_grid(&out->grid, &work.out);
}

static void run_chain(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    gx_cpu_finish finish;
    bool along_lanes = false;
    uint64_t pitches = 0;
    finish.chain = &node->chained->chain;
    for (size_t i = 0; i < finish.chain->input_count; i++) {
        gx_cpu_copy_grid(&finish.inputs[i],
                         &gx_cpu_evaluate(worker, node->chained->inputs[i])->grid);
        along_lanes |= finish.inputs[i].step != 0;
        pitches |= (uint64_t)finish.inputs[i].pitch;
    }
    gx_cpu_shape shape = gx_cpu_take_room(worker, node, along_lanes, pitches != 0, &out->grid);
    out->is_spare = !aim_at_target(worker, node, shape, &out->grid) && node->users == 1;
    gx_cpu_copy_grid(&finish.out, &out->grid);
    if (!along_lanes && pitches == 1) { /* a column of neighbours runs as a row */
        for (size_t i = 0; i < finish.chain->input_count; i++)
            finish.inputs[i] = (gx_cpu_grid){finish.inputs[i].data, finish.inputs[i].pitch};
        finish.out = (gx_cpu_grid){out->grid.data, 1};
        out->grid.pitch = 1;
        shape = (gx_cpu_shape){shape.height, 1};
    }
    worker->products->finish(&finish, (gx_cpu_sums){.rows = shape.height, .columns = shape.length});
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
    [GX_CPU_OFFSET] = gx_cpu_compute_offset,
    [GX_CPU_CONSTANT] = give_constant,
    [GX_CPU_INDEX] = gx_cpu_compute_index,
    [GX_CPU_SIGN] = gx_cpu_compute_sign,
    [GX_CPU_READ] = read_elements,
    [GX_CPU_FAULT] = latch_fault,
    [GX_CPU_CHOICE] = gx_cpu_choose,
    [GX_CPU_OPERATION] = gx_cpu_compute_operation,
    [GX_CPU_CHAIN] = run_chain,
    [GX_CPU_FOLD_ALONE] = gx_cpu_fold_alone,
    [GX_CPU_FOLD_SHARED] = gx_cpu_fold_alone,
    [GX_CPU_FOLD_ACROSS] = gx_cpu_fold_across,
    [GX_CPU_FOLD_EACH] = gx_cpu_fold_each,
    [GX_CPU_FOLD_DOWN] = gx_cpu_fold_down,
    [GX_CPU_FOLD_PRODUCT] = gx_cpu_fold_product,
};
