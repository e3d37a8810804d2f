#include "backends/cpu/operands.h"

#include "base/os/machine.h"

#include <string.h>

float gx_cpu_zeros[GX_CPU_LONGEST_SEGMENT + GX_CPU_VECTOR];

static gx_cpu_run runs_of(gx_cpu_block block, gx_cpu_way way) {
    bool is_depth = block.operand->lanes_go_deep == (way == GX_CPU_LANES);
    gx_cpu_range range = is_depth ? block.steps : block.lines;
    return gx_cpu_runs(way, is_depth ? block.operand->depth : block.operand->lines, range,
                       gx_cpu_count_of(range));
}

void gx_cpu_copy_operand(gx_cpu_worker *worker, gx_cpu_block block, gx_cpu_place to) {
    if (!block.operand->lanes_go_deep)
        to.offsets = (gx_cpu_grid){NULL, to.offsets.pitch, to.offsets.step};
    gx_cpu_copy_block(worker, block.operand->value, runs_of(block, GX_CPU_LANES),
                      runs_of(block, GX_CPU_ROWS), to);
}

/* Follows branches to what the tile is made of. If that is a buffer's own lanes, or padding, it
 * gives them, having cut the tile to where that is so; else a grid with no data. */
static gx_cpu_grid locate(gx_cpu_worker *worker, const gx_cpu_operand *operand) {
    const gx_cpu_node *node = gx_cpu_take_branches(worker, operand->value);
    if (node->kind == GX_CPU_CONSTANT && node->constant == 0)
        return (gx_cpu_grid){gx_cpu_zeros, 1, 0};
    if (node == operand->padding)
        return (gx_cpu_grid){operand->filler, 1, 0};
    if (node->kind != GX_CPU_READ || !gx_cpu_holds_lanes(node->expr->stored))
        return (gx_cpu_grid){0};
    gx_cpu_grid offsets = gx_cpu_evaluate(worker, node->operands[0])->grid;
    return !offsets.data && offsets.step == 1 ? gx_cpu_evaluate(worker, node)->grid
                                              : (gx_cpu_grid){0};
}

void gx_cpu_find_lines(gx_cpu_worker *worker, gx_cpu_block block, const void **starts, float *room,
                       int64_t pitch) {
    int64_t done = 0;
    if (block.operand->lanes_go_deep) {
        gx_cpu_run steps = runs_of(block, GX_CPU_LANES);
        gx_cpu_run lines = runs_of(block, GX_CPU_ROWS);
        gx_cpu_next_run(worker, &steps);
        while (gx_cpu_next_run(worker, &lines)) {
            gx_cpu_grid found = locate(worker, block.operand);
            gx_cpu_shape shape = gx_cpu_tile_shape(worker);
            if (!found.data || shape.length < gx_cpu_count_of(block.steps))
                break;
            for (int64_t line = 0; line < shape.height; line++)
                starts[done++] = (const float *)found.data + line * found.pitch;
        }
    }
    block.lines.first += done;
    if (block.lines.first < block.lines.end)
        gx_cpu_copy_operand(
            worker, block,
            (gx_cpu_place){room, block.operand->value->expr->type, done * pitch, {NULL, 1, pitch}});
    for (int64_t line = 0; line < gx_cpu_count_of(block.lines); line++)
        starts[done + line] = room + (done + line) * pitch;
}

/* Lanes past the last line are cleared, since a subnormal there would be slow. */
void gx_cpu_pack_panel(gx_cpu_worker *worker, gx_cpu_block block, float *panel, int64_t pitch) {
    if (gx_cpu_count_of(block.lines) % GX_CPU_VECTOR != 0)
        memset(panel, 0, (size_t)(gx_cpu_count_of(block.steps) * pitch) * sizeof(float));
    gx_cpu_copy_operand(
        worker, block,
        (gx_cpu_place){panel, block.operand->value->expr->type, 0, {NULL, pitch, 1}});
}

gx_cpu_grid gx_cpu_find_panel(gx_cpu_worker *worker, gx_cpu_block block) {
    gx_cpu_run lanes = runs_of(block, GX_CPU_LANES);
    gx_cpu_run rows = runs_of(block, GX_CPU_ROWS);
    if (block.operand->lanes_go_deep || !gx_cpu_next_run(worker, &rows) ||
        !gx_cpu_next_run(worker, &lanes))
        return (gx_cpu_grid){0};
    gx_cpu_grid found = locate(worker, block.operand);
    gx_cpu_shape shape = gx_cpu_tile_shape(worker);
    return shape.length == lanes.limit && shape.height == rows.limit ? found : (gx_cpu_grid){0};
}
