/* Indices over a tile. */
#include "backends/cpu/worker.h"

/* Rather than be cut into smaller pieces than these, a tile has its indices written out: all of
 * them, those of its lanes, or those of its rows, which costs least. */
enum {
    LEAST_PIECE = 32,
    LEAST_RUN = 12,
    LEAST_PIECE_OF_ROWS = 512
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

/* An index as int64 lanes. One that is regular and moves is written to a spare room. */
static gx_cpu_grid lanes_of(gx_cpu_worker *worker, const gx_cpu_node *node,
                            const gx_cpu_result *index, size_t spare) {
    gx_cpu_grid strides = index->grid;
    if (strides.data || !moves(index))
        return strides.data ? strides : (gx_cpu_grid){(void *)&index->base};
    gx_cpu_grid lanes;
    gx_cpu_shape shape = gx_cpu_take_room(worker, node, strides.step, strides.pitch, &lanes);
    lanes.data = gx_cpu_spare_room(worker, spare);
    if (strides.step == 0) {
        shape = (gx_cpu_shape){shape.height, 1};
        strides = (gx_cpu_grid){NULL, strides.pitch};
        lanes.pitch = 1;
    }
    worker->loops->wide->count(&(gx_cpu_work){shape.length, shape.height, lanes}, index->base,
                               strides);
    return lanes;
}

static void apply(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_loop loop,
                  gx_cpu_work *work) {
    gx_cpu_prepare_work(worker, node, work);
    gx_cpu_operate(&(gx_cpu_operation){.loop = loop}, work);
}

static void give_table(gx_cpu_grid table, gx_cpu_result *out) {
    out->base = *(const int64_t *)table.data;
    out->grid = table.step != 0 || table.pitch != 0 ? table : (gx_cpu_grid){0};
}

static void combine_each(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_loop loop,
                         const gx_cpu_result *left, const gx_cpu_result *right,
                         gx_cpu_result *out) {
    gx_cpu_work work = {0};
    work.in[0] = lanes_of(worker, node, left, 0);
    work.in[1] = lanes_of(worker, node, right, 1);
    apply(worker, node, loop, &work);
    give_table(work.out, out);
}

/* `out` has the sum of the regular terms. The sums so far take turns between the spare rooms, since
 * each may have more lanes than the last. */
static void add_irregular_terms(gx_cpu_worker *worker, const gx_cpu_node *node, size_t count,
                                gx_cpu_result *out) {
    const gx_cpu_wide_loops *wide = worker->loops->wide;
    gx_cpu_grid so_far = lanes_of(worker, node, out, count % 2);
    for (const gx_cpu_term *term = node->terms.items; count > 0; term++) {
        gx_cpu_grid table = worker->results[term->node->id].grid;
        if (!table.data)
            continue;
        gx_cpu_work work = {.in = {table, so_far}};
        if (term->coefficient != 1)
            work = (gx_cpu_work){.in = {table, {(void *)&term->coefficient}, so_far}};
        gx_cpu_prepare_work(worker, node, &work);
        if (--count > 0)
            work.out.data = gx_cpu_spare_room(worker, count % 2);
        gx_cpu_loop loop = term->coefficient == 1 ? wide->longs[GX_EXPR_ADD] : wide->multiply_add;
        gx_cpu_operate(&(gx_cpu_operation){.loop = loop}, &work);
        so_far = work.out;
    }
    give_table(so_far, out);
}

/* ---- Regular ones ---- */

/* Shortens a side before something that moves by `stride` has gone beyond `room`. Returns the room
 * that is left at the side's end. */
static uint64_t keep_within(int64_t *side, uint64_t room, uint64_t stride) {
    uint64_t last = stride == 1 ? room : room / stride;
    if (last < (uint64_t)*side)
        *side = (int64_t)last + 1;
    return room - stride * (uint64_t)(*side - 1);
}

bool gx_cpu_find_sign(int64_t base, int64_t step, int64_t pitch, gx_cpu_shape *piece) {
    uint64_t room = base >= 0 ? (uint64_t)base : ~(uint64_t)base;
    if (base >= 0 ? step < 0 : step > 0)
        room = keep_within(&piece->length, room, size_of(step));
    if (base >= 0 ? pitch < 0 : pitch > 0)
        keep_within(&piece->height, room, size_of(pitch));
    return base >= 0;
}

/* Whether a regular index is at least 0, which then holds or fails for the whole tile. */
static inline bool settle_sign(gx_cpu_worker *worker, int64_t base, gx_cpu_grid strides) {
    if (strides.step == 0 && strides.pitch == 0)
        return base >= 0;
    gx_cpu_shape piece = gx_cpu_tile_shape(worker);
    bool holds = gx_cpu_find_sign(base, strides.step, strides.pitch, &piece);
    gx_cpu_cut_to(worker, piece);
    return holds;
}

void gx_cpu_compute_sum(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    int64_t base = node->constant;
    gx_cpu_grid strides = {0};
    size_t irregular = 0;
    for (size_t i = 0; i < node->terms.count; i++) {
        const gx_cpu_result *term = gx_cpu_evaluate(worker, node->terms.items[i].node);
        int64_t coefficient = term->grid.data ? 0 : node->terms.items[i].coefficient;
        irregular += term->grid.data != NULL;
        base = times_plus(coefficient, term->base, base);
        strides.step = times_plus(coefficient, term->grid.step, strides.step);
        strides.pitch = times_plus(coefficient, term->grid.pitch, strides.pitch);
    }
    out->base = base;
    out->grid = strides;
    if (irregular > 0)
        add_irregular_terms(worker, node, irregular, out);
}

void gx_cpu_compute_offset(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_cpu_result *across = gx_cpu_evaluate(worker, node->operands[0]);
    const gx_cpu_result *down = gx_cpu_evaluate(worker, node->operands[1]);
    out->base = times_plus(across->base, 1, down->base);
    out->grid =
        (gx_cpu_grid){across->grid.data ? across->grid.data : down->grid.data, across->grid.step,
                      times_plus(across->grid.pitch, 1, down->grid.pitch)};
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
        combine_each(worker, node, worker->loops->wide->longs[GX_EXPR_MUL], left, right, out);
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

static bool would_crumble(const gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_grid strides,
                          int64_t divisor) {
    gx_cpu_shape tile = gx_cpu_tile_shape(worker);
    int64_t length = reach(tile.length, strides.step, divisor);
    int64_t height = reach(tile.height, strides.pitch, divisor);
    if (tile.length <= length && tile.height <= height)
        return false;
    if (worker->program->fills_tiles && !node->moves[GX_CPU_LANES])
        return length * height < LEAST_PIECE_OF_ROWS;
    if (worker->program->fills_tiles && !node->moves[GX_CPU_ROWS] &&
        (length < LEAST_RUN || (tile.height == 1 && length < 2 * LEAST_PIECE)))
        return true;
    if (!node->moves[GX_CPU_ROWS] && length < GX_CPU_LEAST_SEGMENT)
        return true;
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
    if (left->grid.data || moves(right) || would_crumble(worker, node, rests, divisor)) {
        const gx_cpu_wide_loops *wide = worker->loops->wide;
        combine_each(worker, node,
                     node->kind == GX_CPU_REMAINDER ? wide->floor_remainder : wide->floor_quotient,
                     left, right, out);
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
        gx_expr_op op = node->kind == GX_CPU_LEAST ? GX_EXPR_MIN : GX_EXPR_MAX;
        combine_each(worker, node, worker->loops->wide->longs[op], left, right, out);
        return;
    }
    gx_cpu_grid gaps = {NULL, times_plus(right->grid.step, -1, left->grid.step),
                        times_plus(right->grid.pitch, -1, left->grid.pitch)};
    bool left_leads = settle_sign(worker, times_plus(right->base, -1, left->base), gaps);
    const gx_cpu_result *chosen = left_leads == (node->kind == GX_CPU_GREATEST) ? left : right;
    out->base = chosen->base;
    gx_cpu_copy_grid(&out->grid, &chosen->grid);
}

/* ---- Between indices and values ---- */

/* A product takes long rows that each have one index, as in an embedding, one at a time. */
void gx_cpu_compute_from_data(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    gx_cpu_grid data;
    gx_cpu_copy_grid(&data, &gx_cpu_evaluate(worker, node->operands[0])->grid);
    gx_dtype type = node->operands[0]->expr->type;
    if (data.step == 0 && data.pitch != 0 && !worker->program->fills_tiles &&
        gx_cpu_tile_shape(worker).length >= LEAST_PIECE) {
        gx_cpu_cut(worker, GX_CPU_ROWS, 1);
        data.pitch = 0;
    }
    if (data.step == 0 && data.pitch == 0) {
        out->base = gx_cpu_lane(type, data.data, 0).integer;
        out->grid = (gx_cpu_grid){0};
    } else if (gx_cpu_is_wide(type)) {
        give_table(data, out);
    } else {
        gx_cpu_work work = {.in = {data}};
        apply(worker, node, worker->loops->wide->casts[GX_I64][GX_I32], &work);
        give_table(work.out, out);
    }
}

void gx_cpu_compute_index(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_cpu_result *index = gx_cpu_evaluate(worker, node->operands[0]);
    gx_cpu_work work = {.in = {lanes_of(worker, node, index, 0)}};
    work.in[1] = work.in[0];
    gx_cpu_prepare_work(worker, node, &work);
    gx_cpu_operate(&node->operation, &work);
    out->grid = work.out;
}

void gx_cpu_compute_sign(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    static const int64_t zero = 0;
    const gx_cpu_result *index = gx_cpu_evaluate(worker, node->operands[0]);
    if (!index->grid.data) {
        gx_cpu_shape tile = gx_cpu_tile_shape(worker);
        gx_cpu_shape piece = tile;
        out->grid = (gx_cpu_grid){worker->rooms + node->room};
        *(int32_t *)out->grid.data =
            gx_cpu_find_sign(index->base, index->grid.step, index->grid.pitch, &piece);
        if (!worker->program->fills_tiles)
            gx_cpu_cut_to(worker, piece);
        if (!worker->program->fills_tiles ||
            (piece.length == tile.length && piece.height == tile.height))
            return;
    }
    gx_cpu_work work = {.in = {{(void *)&zero}, lanes_of(worker, node, index, 0)}};
    apply(worker, node, worker->loops->wide->longs[GX_EXPR_LESS_EQUAL], &work);
    out->grid = work.out;
}
