/* Indices over a tile. */
#include "backends/cpu/worker.h"

/* Rather than be cut into pieces smaller than this, a tile has its indices written out. */
enum {
    LEAST_PIECE = 32
};

/* Indices in a branch that is taken are in range; elsewhere they only must not trap. */
static int64_t times_plus(int64_t left, int64_t right, int64_t addend) {
    return (int64_t)((uint64_t)left * (uint64_t)right + (uint64_t)addend);
}

static uint64_t size_of(int64_t stride) {
    return stride < 0 ? 0 - (uint64_t)stride : (uint64_t)stride;
}

static int64_t floor_quotient(int64_t value, int64_t divisor) {
    return value / divisor - (value % divisor < 0);
}

static bool moves(const gx_cpu_result *index) {
    return index->grid.step != 0 || index->grid.pitch != 0;
}

/* ---- Irregular indices ---- */

static inline int64_t index_at(const gx_cpu_result *index, int64_t row, int64_t lane) {
    if (index->grid.data)
        return ((const int64_t *)index->grid.data)[gx_cpu_position(index->grid, row, lane)];
    return times_plus(row, index->grid.pitch, times_plus(lane, index->grid.step, index->base));
}

static int64_t combine(gx_cpu_node_kind kind, int64_t left, int64_t right) {
    if (kind == GX_CPU_PRODUCT)
        return times_plus(left, right, 0);
    if (kind == GX_CPU_LEAST || kind == GX_CPU_GREATEST)
        return kind == GX_CPU_LEAST ? gx_min(left, right) : gx_max(left, right);
    int64_t divisor = gx_max(right, 1);
    int64_t whole = (divisor & (divisor - 1)) == 0 ? left >> __builtin_ctzll((uint64_t)divisor)
                                                   : floor_quotient(left, divisor);
    return kind == GX_CPU_QUOTIENT ? whole : times_plus(whole, -divisor, left);
}

static void combine_each(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result left,
                         gx_cpu_result right, gx_cpu_result *out) {
    gx_cpu_shape shape = gx_cpu_take_room(worker, node, left.grid.step || right.grid.step,
                                          left.grid.pitch || right.grid.pitch, &out->grid);
    int64_t *lanes = out->grid.data;
    for (int64_t row = 0; row < shape.height; row++)
        for (int64_t lane = 0; lane < shape.length; lane++)
            lanes[row * out->grid.pitch + lane] =
                combine(node->kind, index_at(&left, row, lane), index_at(&right, row, lane));
    out->base = lanes[0];
}

/* `out` has the sum of the regular terms. */
static void add_irregular_terms(gx_cpu_worker *worker, const gx_cpu_node *node,
                                gx_cpu_result *out) {
    gx_cpu_result so_far = *out;
    gx_cpu_shape shape = gx_cpu_take_room(worker, node, node->moves[GX_CPU_LANES],
                                          node->moves[GX_CPU_ROWS], &out->grid);
    const gx_cpu_grid sums = out->grid;
    for (size_t i = 0; i < node->terms.count; i++) {
        const gx_cpu_result term = worker->results[node->terms.items[i].node->id];
        int64_t coefficient = node->terms.items[i].coefficient;
        if (!term.grid.data)
            continue;
        for (int64_t row = 0; row < shape.height; row++)
            for (int64_t lane = 0; lane < shape.length; lane++)
                ((int64_t *)sums.data)[row * sums.pitch + lane] = times_plus(
                    coefficient, index_at(&term, row, lane), index_at(&so_far, row, lane));
        so_far.grid = sums;
    }
    out->base = *(int64_t *)sums.data;
}

/* ---- Regular ones ---- */

/* Cuts a side before something that moves by `stride` has gone beyond `room`. Returns the room that
 * is left at the side's end. */
static uint64_t keep_within(gx_cpu_worker *worker, gx_cpu_way way, uint64_t room, uint64_t stride) {
    uint64_t last = stride == 1 ? room : room / stride;
    if (last < (uint64_t)worker->sides[way].size)
        gx_cpu_cut(worker, way, (int64_t)last + 1);
    return room - stride * (uint64_t)(worker->sides[way].size - 1);
}

/* Whether a regular index is at least 0, which then holds or fails for the whole tile. */
static bool settle_sign(gx_cpu_worker *worker, int64_t base, gx_cpu_grid strides) {
    uint64_t room = base >= 0 ? (uint64_t)base : ~(uint64_t)base;
    if (base >= 0 ? strides.step < 0 : strides.step > 0)
        room = keep_within(worker, GX_CPU_LANES, room, size_of(strides.step));
    if (base >= 0 ? strides.pitch < 0 : strides.pitch > 0)
        keep_within(worker, GX_CPU_ROWS, room, size_of(strides.pitch));
    return base >= 0;
}

void gx_cpu_compute_sum(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    int64_t base = node->constant;
    gx_cpu_grid strides = {0};
    bool is_regular = true;
    for (size_t i = 0; i < node->terms.count; i++) {
        const gx_cpu_result *term = gx_cpu_evaluate(worker, node->terms.items[i].node);
        int64_t coefficient = term->grid.data ? 0 : node->terms.items[i].coefficient;
        is_regular &= !term->grid.data;
        base = times_plus(coefficient, term->base, base);
        strides.step = times_plus(coefficient, term->grid.step, strides.step);
        strides.pitch = times_plus(coefficient, term->grid.pitch, strides.pitch);
    }
    out->base = base;
    out->grid = strides;
    if (!is_regular)
        add_irregular_terms(worker, node, out);
}

void gx_cpu_compute_symbol(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    out->base = ((const int64_t *)gx_cpu_span_bytes(worker->launch->parameters))[node->constant];
    out->grid = (gx_cpu_grid){0};
}

void gx_cpu_compute_variable(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    out->base = worker->variables[node->variable];
    out->grid = (gx_cpu_grid){NULL, node->moves[GX_CPU_LANES], node->moves[GX_CPU_ROWS]};
}

void gx_cpu_compute_product(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_cpu_result *left = gx_cpu_evaluate(worker, node->operands[0]);
    const gx_cpu_result *right = gx_cpu_evaluate(worker, node->operands[1]);
    if (left->grid.data || right->grid.data || (moves(left) && moves(right))) {
        combine_each(worker, node, *left, *right, out);
        return;
    }
    const gx_cpu_result *moving = moves(left) ? left : right;
    int64_t factor = moves(left) ? right->base : left->base;
    out->base = times_plus(moving->base, factor, 0);
    out->grid = (gx_cpu_grid){NULL, times_plus(moving->grid.step, factor, 0),
                              times_plus(moving->grid.pitch, factor, 0)};
}

static int64_t whole_stride(int64_t stride, int64_t divisor) {
    return stride >= 0 && stride < divisor ? 0 : stride / divisor;
}

/* How far a side typically gets before a remainder that moves by `stride` comes round. */
static int64_t reach(int64_t size, int64_t stride, int64_t divisor) {
    if (stride == 0 || stride == 1)
        return stride == 0 ? size : gx_min(size, divisor);
    return gx_min(size, divisor / (int64_t)size_of(stride));
}

static bool would_crumble(gx_cpu_shape tile, gx_cpu_grid strides, int64_t divisor) {
    int64_t length = reach(tile.length, strides.step, divisor);
    int64_t height = reach(tile.height, strides.pitch, divisor);
    return length < LEAST_PIECE && height < LEAST_PIECE && length * height < LEAST_PIECE &&
           (tile.length > 2 * length || tile.height > 2 * height);
}

void gx_cpu_compute_division(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_cpu_result *left = gx_cpu_evaluate(worker, node->operands[0]);
    const gx_cpu_result *right = gx_cpu_evaluate(worker, node->operands[1]);
    int64_t divisor = gx_max(right->base, 1);
    gx_cpu_grid wholes = {NULL, whole_stride(left->grid.step, divisor),
                          whole_stride(left->grid.pitch, divisor)};
    gx_cpu_grid rests = {NULL, left->grid.step - wholes.step * divisor,
                         left->grid.pitch - wholes.pitch * divisor};
    if (left->grid.data || moves(right) ||
        would_crumble(gx_cpu_tile_shape(worker), rests, divisor)) {
        combine_each(worker, node, *left, *right, out);
        return;
    }
    int64_t whole = floor_quotient(left->base, divisor);
    int64_t rest = times_plus(whole, -divisor, left->base);
    settle_sign(worker, rest, rests);
    settle_sign(worker, rest - divisor, rests);
    out->base = node->kind == GX_CPU_REMAINDER ? rest : whole;
    out->grid = node->kind == GX_CPU_REMAINDER ? rests : wholes;
}

void gx_cpu_compute_extreme(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_cpu_result *left = gx_cpu_evaluate(worker, node->operands[0]);
    const gx_cpu_result *right = gx_cpu_evaluate(worker, node->operands[1]);
    if (left->grid.data || right->grid.data) {
        combine_each(worker, node, *left, *right, out);
        return;
    }
    gx_cpu_grid gaps = {NULL, times_plus(right->grid.step, -1, left->grid.step),
                        times_plus(right->grid.pitch, -1, left->grid.pitch)};
    bool left_leads = settle_sign(worker, times_plus(right->base, -1, left->base), gaps);
    const gx_cpu_result *chosen = left_leads == (node->kind == GX_CPU_GREATEST) ? left : right;
    out->base = chosen->base;
    out->grid = chosen->grid;
}

/* ---- Between indices and values ---- */

/* Long rows that each have one index, as in an embedding, go one at a time. */
void gx_cpu_compute_from_data(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    gx_cpu_grid data = gx_cpu_evaluate(worker, node->operands[0])->grid;
    gx_dtype type = node->operands[0]->expr->type;
    out->base = gx_cpu_lane(type, data.data, 0).integer;
    out->grid = (gx_cpu_grid){0};
    if (data.step == 0 && (data.pitch == 0 || gx_cpu_tile_shape(worker).length >= LEAST_PIECE)) {
        if (data.pitch != 0)
            gx_cpu_cut(worker, GX_CPU_ROWS, 1);
        return;
    }
    gx_cpu_shape shape = gx_cpu_take_room(worker, node, data.step, data.pitch, &out->grid);
    for (int64_t row = 0; row < shape.height; row++)
        for (int64_t lane = 0; lane < shape.length; lane++)
            ((int64_t *)out->grid.data)[row * out->grid.pitch + lane] =
                gx_cpu_lane(type, data.data, gx_cpu_position(data, row, lane)).integer;
}

static void count_up(gx_dtype type, void *lanes, int64_t first, int64_t step, int64_t count) {
    if (type == GX_F32)
        for (int64_t lane = 0; lane < count; lane++)
            ((float *)lanes)[lane] = (float)times_plus(lane, step, first);
    else if (type == GX_I32)
        for (int64_t lane = 0; lane < count; lane++)
            ((uint32_t *)lanes)[lane] = (uint32_t)times_plus(lane, step, first);
    else
        for (int64_t lane = 0; lane < count; lane++)
            ((int64_t *)lanes)[lane] = times_plus(lane, step, first);
}

void gx_cpu_compute_index(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_cpu_result index = *gx_cpu_evaluate(worker, node->operands[0]);
    gx_dtype type = node->expr->type;
    gx_cpu_shape shape =
        gx_cpu_take_room(worker, node, index.grid.step, index.grid.pitch, &out->grid);
    const gx_cpu_grid to = out->grid;
    for (int64_t row = 0; row < shape.height; row++) {
        void *lanes = (char *)out->grid.data + (size_t)(row * to.pitch) * gx_cpu_lane_bytes(type);
        if (!index.grid.data && (type == GX_F32 || type == GX_I32 || type == GX_I64)) {
            count_up(type, lanes, index_at(&index, row, 0), index.grid.step, shape.length);
            continue;
        }
        for (int64_t lane = 0; lane < shape.length; lane++) {
            gx_cpu_number value = {.integer = index_at(&index, row, lane)};
            gx_cpu_set_lane(type, lanes, lane, gx_cpu_cast(type, GX_I64, value));
        }
    }
}

void gx_cpu_compute_sign(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_cpu_result *index = gx_cpu_evaluate(worker, node->operands[0]);
    if (!index->grid.data) {
        out->grid = (gx_cpu_grid){worker->rooms + node->room};
        *(int32_t *)out->grid.data = settle_sign(worker, index->base, index->grid);
        return;
    }
    gx_cpu_shape shape =
        gx_cpu_take_room(worker, node, index->grid.step, index->grid.pitch, &out->grid);
    for (int64_t row = 0; row < shape.height; row++)
        for (int64_t lane = 0; lane < shape.length; lane++)
            ((int32_t *)out->grid.data)[row * out->grid.pitch + lane] =
                index_at(index, row, lane) >= 0;
}
