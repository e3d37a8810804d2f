/* Conditions over a tile, and the choices that they make. */
#include "backends/cpu/worker.h"

enum {
    /* Starting a tile costs about as much as blending this many lanes. */
    LEAST_PIECE = 256,
    MOST_BLENDED_READS = 6
};

static gx_cpu_shape overlap(gx_cpu_shape first, gx_cpu_shape second) {
    return (gx_cpu_shape){gx_min(first.length, second.length), gx_min(first.height, second.height)};
}

static bool find_same(const gx_cpu_worker *worker, gx_cpu_grid truths, gx_cpu_shape *piece) {
    const int32_t *lanes = truths.data;
    int64_t (*count_equal)(const int32_t *, int64_t, int32_t) = worker->loops->wide->count_equal;
    if (truths.step == 0 && truths.pitch == 1) {
        piece->height = count_equal(lanes, piece->height, lanes[0]);
        return lanes[0] != 0;
    }
    int64_t length = truths.step ? count_equal(lanes, piece->length, lanes[0]) : 1;
    piece->length = truths.step ? length : piece->length;
    for (int64_t row = 1; truths.pitch != 0 && row < piece->height; row++)
        if (count_equal(lanes + row * truths.pitch, length, lanes[0]) < length)
            piece->height = row;
    return lanes[0] != 0;
}

/* Whether a condition holds at the first lane. It shrinks `piece` to where that is so throughout,
 * and with `cuts`, the tile too. */
static bool find_piece(gx_cpu_worker *worker, const gx_cpu_node *condition, bool cuts,
                       gx_cpu_shape *piece) {
    if (condition->expr->op == GX_EXPR_AND)
        return find_piece(worker, condition->operands[0], cuts, piece) &&
               find_piece(worker, condition->operands[1], cuts, piece);
    const gx_cpu_result *index =
        condition->kind == GX_CPU_SIGN ? gx_cpu_evaluate(worker, condition->operands[0]) : NULL;
    bool is_regular = index && !index->grid.data;
    gx_cpu_grid grid = is_regular ? index->grid : gx_cpu_evaluate(worker, condition)->grid;
    *piece = overlap(*piece, gx_cpu_tile_shape(worker));
    if (grid.step == 0 && grid.pitch == 0)
        return is_regular ? index->base >= 0 : *(const int32_t *)grid.data != 0;
    bool holds =
        is_regular ? gx_cpu_find_sign(index->base, grid, piece) : find_same(worker, grid, piece);
    if (cuts)
        gx_cpu_cut_to(worker, *piece);
    return holds;
}

bool gx_cpu_settle(gx_cpu_worker *worker, const gx_cpu_node *condition) {
    gx_cpu_shape piece = gx_cpu_tile_shape(worker);
    return find_piece(worker, condition, true, &piece);
}

/* The arm that the whole tile takes, perhaps after a cut; or NULL if the two are to be blended. */
static const gx_cpu_node *find_arm(gx_cpu_worker *worker, const gx_cpu_node *node) {
    bool fills_tiles = worker->program->fills_tiles;
    bool can_blend = node->expr->op == GX_EXPR_SELECT || (fills_tiles && node->can_stray);
    if (!can_blend || (node->is_by_index && (!fills_tiles || node->reads > MOST_BLENDED_READS)))
        return node->operands[gx_cpu_settle(worker, node->operands[0]) ? 1 : 2];
    gx_cpu_shape piece = gx_cpu_tile_shape(worker);
    bool holds = find_piece(worker, node->operands[0], false, &piece);
    gx_cpu_shape tile = gx_cpu_tile_shape(worker);
    int64_t lanes = piece.length * piece.height;
    if (lanes < tile.length * tile.height && (!node->is_by_index || lanes < LEAST_PIECE))
        return NULL;
    gx_cpu_cut_to(worker, piece);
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
    out->grid = gx_cpu_evaluate(worker, arm)->grid;
    out->is_spare = false;
}
