/* A fold that is a small matmul, as in a recurrent layer or a product of doubles. Its factors are
 * evaluated in tiles of their own, and multiplied by the loops for panels. */
#include "backends/cpu/worker.h"

#include <string.h>

typedef struct product {
    gx_cpu_worker *worker;
    const gx_cpu_node *node;
    int64_t lane_bytes;
    gx_cpu_grid sums;
    gx_cpu_range lanes; /* of the sums */
    int64_t rows;
    gx_cpu_grid left;
    int64_t first_step; /* of `left` */
} product;

/* A factor in the current tile, with a step of 1. One that repeats is written out in `room`. */
static gx_cpu_grid evaluate_factor(const product *task, const gx_cpu_node *factor, void *room) {
    gx_cpu_worker *worker = task->worker;
    gx_cpu_grid found = gx_cpu_evaluate(worker, factor)->grid;
    if (found.step != 0)
        return found;
    gx_cpu_grid copy;
    gx_cpu_shape shape = gx_cpu_take_room(worker, task->node, true, found.pitch, &copy);
    copy.data = room;
    gx_cpu_put(worker->loops, &(gx_cpu_place){room, factor->expr->type, 0, {NULL, 1, copy.pitch}},
               found, shape);
    return copy;
}

static void start_tile(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_range steps,
                       gx_cpu_range lanes) {
    gx_cpu_shape tile = {gx_min(gx_cpu_count_of(lanes), worker->products->panel_columns),
                         gx_cpu_count_of(steps)};
    worker->sides[GX_CPU_LANES] = (gx_cpu_side){tile.length};
    worker->sides[GX_CPU_ROWS] = (gx_cpu_side){tile.height};
    gx_cpu_set(worker, node->outer[0].variables[GX_CPU_LANES], lanes.first);
    gx_cpu_set(worker, node->outer[1].variables[GX_CPU_ROWS], steps.first);
}

/* Multiplies by one tile of the right factor, from this corner on, and gives its shape. The loops
 * write whole vectors, so sums that would spill on their neighbours go by way of a spare room. */
static gx_cpu_shape multiply_tile(const product *task, gx_cpu_range steps, gx_cpu_range lanes) {
    gx_cpu_worker *worker = task->worker;
    const gx_cpu_node *node = task->node;
    start_tile(worker, node, steps, lanes);
    gx_cpu_grid right = evaluate_factor(task, node->operands[2], gx_cpu_spare_room(worker, 0));
    gx_cpu_shape tile = gx_cpu_tile_shape(worker);
    const void *starts[GX_CPU_TILE / GX_CPU_VECTOR];
    for (int64_t row = 0; row < task->rows; row++)
        starts[row] = (char *)task->left.data +
                      (row * task->left.pitch + steps.first - task->first_step) * task->lane_bytes;
    int64_t lane = lanes.first - task->lanes.first;
    bool spills = lane % GX_CPU_VECTOR != 0 ||
                  (tile.length % GX_CPU_VECTOR != 0 && lanes.first + tile.length < task->lanes.end);
    gx_cpu_place own = {task->sums.data, node->expr->type, lane, {NULL, 1, task->sums.pitch}};
    gx_cpu_grid sums = {(char *)own.data + lane * task->lane_bytes, 1, task->sums.pitch};
    gx_cpu_shape written = {tile.length, task->rows};
    if (spills) {
        sums.data = gx_cpu_spare_room(worker, 1);
        gx_cpu_load(worker->loops, &own, sums, written);
    }
    gx_cpu_panel panel = {.rows = task->rows,
                          .columns = tile.length,
                          .segments = 1,
                          .depth = tile.height,
                          .left = starts,
                          .right = right.data,
                          .right_pitch = right.pitch,
                          .sums = sums.data,
                          .sums_pitch = sums.pitch,
                          .is_start = steps.first == 0};
    (node->expr->type == GX_F32 ? worker->products->floats : worker->loops->wide->multiply)(&panel);
    if (spills)
        gx_cpu_put(worker->loops, &own, sums, written);
    return tile;
}

/* The first tile across sets the depth for the others, and one that falls short is made up. */
static void multiply_block(const product *task, gx_cpu_range steps, gx_cpu_range lanes) {
    while (steps.first < steps.end) {
        gx_cpu_range band = steps;
        for (gx_cpu_range rest = lanes; rest.first < rest.end;) {
            gx_cpu_shape tile = multiply_tile(task, band, rest);
            if (rest.first == lanes.first)
                band.end = band.first + tile.height;
            multiply_block(task, (gx_cpu_range){band.first + tile.height, band.end},
                           (gx_cpu_range){rest.first, rest.first + tile.length});
            rest.first += tile.length;
        }
        steps.first = band.end;
    }
}

void gx_cpu_fold_product(gx_cpu_worker *worker, const gx_cpu_node *node, gx_cpu_result *out) {
    enum {
        DEEPEST = 512
    };
    gx_cpu_shape shape = gx_cpu_take_room(worker, node, true, node->moves[GX_CPU_ROWS], &out->grid);
    int64_t first_lane = worker->variables[node->constant];
    int64_t extent = gx_cpu_index(worker, node->operands[1]);
    product task = {worker, node, (int64_t)gx_cpu_lane_bytes(node->expr->type), out->grid,
                    .lanes = {first_lane, first_lane + shape.length}};
    char *spare = worker->rooms + node->room + GX_CPU_TILE * task.lane_bytes;
    gx_cpu_side outer = worker->sides[GX_CPU_LANES];
    if (extent <= 0)
        memset(out->grid.data, 0, GX_CPU_TILE * (size_t)task.lane_bytes);

    /* A factor that has to be computed must fit a room with all of the rows. */
    int64_t fitting = GX_CPU_TILE / shape.height / GX_CPU_VECTOR * GX_CPU_VECTOR;
    bool is_read = node->operands[0]->kind == GX_CPU_READ && !node->operands[0]->is_exposed;
    for (gx_cpu_run run = {GX_CPU_LANES, node->variable, {0, extent}, is_read ? DEEPEST : fitting};
         gx_cpu_next_run(worker, &run);) {
        task.left = evaluate_factor(&task, node->operands[0], spare);
        task.first_step = run.rest.first;
        gx_cpu_side sides[] = {worker->sides[GX_CPU_LANES], worker->sides[GX_CPU_ROWS]};
        task.rows = node->moves[GX_CPU_ROWS] ? sides[GX_CPU_ROWS].size : 1;
        multiply_block(&task, (gx_cpu_range){run.rest.first, run.rest.first + sides[0].size},
                       task.lanes);
        memcpy(worker->sides, sides, sizeof sides);
    }
    worker->sides[GX_CPU_LANES] = outer;
    worker->work++;
}
