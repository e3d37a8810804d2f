/* Conditions over a tile, and the choices that they make. */
#include "backends/cpu/worker.h"

enum {
    /* Starting a tile costs about as much as blending this many lanes. */
    LEAST_PIECE = 256,
    FEW_PIECES = 4,
    MOST_BLENDED_READS = 6
};

/* The corner of a tile in which a condition is as it is at the first lane. */
typedef struct piece {
    gx_cpu_shape shape;
    bool cuts;      /* the tile is cut to it on the way */
    bool is_ragged; /* the rest of the tile may fall into many more */
} piece;

static void keep_same(const gx_cpu_worker *worker, const gx_cpu_grid *truths, gx_cpu_shape *shape) {
    const int32_t *lanes = truths->data;
    int64_t (*count_equal)(const int32_t *, int64_t, int32_t) = worker->loops->wide->count_equal;
    if (truths->step == 0 && truths->pitch == 1) {
        shape->height = count_equal(lanes, shape->height, lanes[0]);
        return;
    }
    int64_t length = truths->step ? count_equal(lanes, shape->length, lanes[0]) : 1;
    shape->length = truths->step ? length : shape->length;
    for (int64_t row = 1; truths->pitch != 0 && row < shape->height; row++)
        if (count_equal(lanes + row * truths->pitch, length, lanes[0]) < length)
            shape->height = row;
}

/* Whether a condition holds at the first lane. One on the rows goes first, since a later cut of
 * those would waste work. */
static bool find_piece(gx_cpu_worker *worker, const gx_cpu_node *condition, piece *found) {
    const gx_cpu_node *const *parts = condition->operands;
    if (condition->expr->op == GX_EXPR_AND) {
        bool first = parts[1]->is_by_index && !parts[1]->moves[GX_CPU_LANES];
        return find_piece(worker, parts[first], found) && find_piece(worker, parts[!first], found);
    }
    const gx_cpu_result *index =
        condition->kind == GX_CPU_SIGN ? gx_cpu_evaluate(worker, parts[0]) : NULL;
    bool is_regular = index && !index->grid.data;
    const gx_cpu_grid *grid = is_regular ? &index->grid : &gx_cpu_evaluate(worker, condition)->grid;
    bool holds = is_regular ? index->base >= 0 : *(const int32_t *)grid->data != 0;
    if (grid->step == 0 && grid->pitch == 0)
        return holds;
    gx_cpu_shape *shape = &found->shape;
    shape->length = gx_min(shape->length, worker->sides[GX_CPU_LANES].size);
    shape->height = gx_min(shape->height, worker->sides[GX_CPU_ROWS].size);
    if (is_regular)
        gx_cpu_find_sign(index->base, grid->step, grid->pitch, shape);
    else
        keep_same(worker, grid, shape);
    found->is_ragged |= !is_regular || (grid->step != 0 && grid->pitch != 0);
    if (found->cuts)
        gx_cpu_cut_to(worker, *shape);
    return holds;
}

bool gx_cpu_settle(gx_cpu_worker *worker, const gx_cpu_node *condition) {
    return find_piece(worker, condition, &(piece){gx_cpu_tile_shape(worker), true});
}

const gx_cpu_node *gx_cpu_take_branches(gx_cpu_worker *worker, const gx_cpu_node *node) {
    while (node->expr->op == GX_EXPR_BRANCH)
        node = node->operands[gx_cpu_settle(worker, node->operands[0]) ? 1 : 2];
    return node;
}

/* The arm that the whole tile takes, perhaps after a cut; or NULL if the two are to be blended. In
 * a fold, each step would cut the tile somewhere else. */
static const gx_cpu_node *find_arm(gx_cpu_worker *worker, const gx_cpu_node *node) {
    const gx_cpu_node *condition = node->operands[0];
    bool fills_tiles = worker->program->fills_tiles;
    bool can_blend = node->expr->op == GX_EXPR_SELECT || (fills_tiles && node->can_stray);
    if (!can_blend ||
        (condition->is_by_index && (!fills_tiles || node->reads > MOST_BLENDED_READS)))
        return node->operands[gx_cpu_settle(worker, condition) ? 1 : 2];
    piece found = {gx_cpu_tile_shape(worker)};
    bool holds = find_piece(worker, condition, &found);
    gx_cpu_shape tile = gx_cpu_tile_shape(worker);
    int64_t whole = tile.length * tile.height;
    int64_t lanes =
        gx_min(found.shape.length, tile.length) * gx_min(found.shape.height, tile.height);

    /* The pieces of a padded copy are plain moves, so smaller ones pay. */
    int64_t pieces = node->expr->op == GX_EXPR_BRANCH && node->reads == 1 ? 2 : FEW_PIECES;
    bool is_worth_cutting =
        condition->is_by_index && !node->is_in_fold &&
        (found.is_ragged ? lanes : gx_max(lanes, whole / pieces)) >= LEAST_PIECE;
    if (lanes < whole && !is_worth_cutting)
        return NULL;
    gx_cpu_cut_to(worker, found.shape);
    return node->operands[holds ? 1 : 2];
}

const gx_cpu_node *gx_cpu_follow(gx_cpu_worker *worker, const gx_cpu_node *node) {
    for (const gx_cpu_node *arm = node; arm && arm->kind == GX_CPU_CHOICE;) {
        arm = find_arm(worker, arm);
        node = arm ? arm : node;
    }
    return node;
}

void gx_cpu_choose(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    const gx_cpu_node *arm = find_arm(worker, node);
    if (!arm) {
        int strays = node->expr->op == GX_EXPR_BRANCH;
        worker->strays += strays;
        gx_cpu_compute_operation(worker, node, out);
        worker->strays -= strays;
        return;
    }
    if (node == worker->target)
        worker->target = arm;
    gx_cpu_copy_grid(&out->grid, &gx_cpu_evaluate(worker, arm)->grid);
    out->is_spare = false;
}
