/* Moving from tile to tile, and storing each. */
#include "backends/cpu/worker.h"
#include "base/os/machine.h"

#include <string.h>

enum {
    TICKS_BETWEEN_CHECKS = 1024
};

void gx_cpu_worker_reset(gx_cpu_worker *worker) {
    memset(worker->results, 0, worker->program->node_count * sizeof(gx_cpu_result));
    worker->clock = 1;
    worker->target = NULL;
    worker->sides[GX_CPU_LANES] = worker->sides[GX_CPU_ROWS] = (gx_cpu_side){1};
    for (size_t group = 0; group < worker->program->groups.count; group++)
        worker->versions[group] = worker->clock;
}

/* Every loop of a kernel comes by here. */
void gx_cpu_set(gx_cpu_worker *worker, size_t variable, int64_t value) {
    const uint64_t *groups = worker->program->groups.items;
    size_t count = worker->program->groups.count;
    uint64_t *versions = worker->versions;
    uint64_t clock = ++worker->clock;
    if (clock % TICKS_BETWEEN_CHECKS == 0 && gx_watch_check(worker->watch, NULL) != GX_OK)
        longjmp(*worker->escape, 1);
    worker->variables[variable] = value;
    for (size_t group = 0; group < count; group++)
        versions[group] = groups[group] >> variable & 1 ? clock : versions[group];
}

void gx_cpu_set_argument(gx_cpu_worker *worker, void *elements, int64_t origin) {
    worker->argument = elements;
    worker->argument_origin = origin;
    gx_cpu_set(worker, GX_CPU_MEMORY, 0);
}

/* After a cut that wasted work, the next tile tries only a little more than this one got. */
bool gx_cpu_next_run(gx_cpu_worker *worker, gx_cpu_run *run) {
    gx_cpu_side *side = &worker->sides[run->way];
    if (run->tried == 0) {
        run->tried = run->limit;
    } else {
        run->rest.first += side->size;
        run->tried = gx_min(run->limit, side->is_cut_late ? 2 * side->size : 8 * run->tried);
    }
    if (run->rest.first >= run->rest.end)
        return false;
    *side = (gx_cpu_side){gx_min(run->tried, gx_cpu_count_of(run->rest)), worker->work};
    gx_cpu_set(worker, run->variable, run->rest.first);
    return true;
}

/* Computes a value for the tile, and writes it. */
static void put_value(gx_cpu_worker *worker, const gx_cpu_node *value, const gx_cpu_place *place) {
    gx_cpu_grid *destination = &worker->destination;
    *destination = (gx_cpu_grid){0};
    if (gx_cpu_holds_lanes(place->stored) && !place->offsets.data && place->offsets.step == 1 &&
        (place->offsets.pitch != 0 || !value->moves[GX_CPU_ROWS])) {
        worker->target = value;
        *destination = place->offsets;
        destination->data =
            (char *)place->data + (size_t)place->first * gx_cpu_lane_bytes(place->stored);
    }
    gx_cpu_grid lanes = gx_cpu_evaluate(worker, value)->grid;
    gx_cpu_shape shape = gx_cpu_tile_shape(worker);
    worker->target = NULL;
    worker->work++;
    if (lanes.data != destination->data || lanes.step != 1 ||
        (lanes.pitch != destination->pitch && shape.height > 1))
        gx_cpu_put(worker->loops, place, lanes, shape);
}

/* Rows of even length, so that the last is not a stub. */
static void fit_tiles(gx_cpu_run *lanes, gx_cpu_run *rows, int64_t widest) {
    int64_t length = gx_max(gx_cpu_count_of(lanes->rest), 1);
    if (length > widest)
        length = gx_ceil_div(length, gx_ceil_div(length, widest));
    lanes->limit = gx_cpu_whole_vectors(length);
    rows->limit = GX_CPU_TILE / lanes->limit;
}

void gx_cpu_copy_block(gx_cpu_worker *worker, const gx_cpu_node *value, gx_cpu_run lanes,
                       gx_cpu_run rows, gx_cpu_place to) {
    enum {
        WIDEST_TRANSPOSED = 128
    };
    int64_t first_row = rows.rest.first;
    int64_t corner = to.first;
    fit_tiles(&lanes, &rows, to.offsets.step == 1 ? GX_CPU_TILE : WIDEST_TRANSPOSED);
    while (gx_cpu_next_run(worker, &rows)) {
        for (gx_cpu_run run = lanes; gx_cpu_next_run(worker, &run);) {
            to.first = corner + gx_cpu_position(to.offsets, rows.rest.first - first_row,
                                                run.rest.first - lanes.rest.first);
            put_value(worker, value, &to);
        }
    }
}

/* A scatter's tiles have one row. */
static void fold_into(gx_cpu_worker *worker, const gx_cpu_node *value, const gx_cpu_place *place) {
    gx_dtype type = value->expr->type;
    gx_cpu_grid updates = gx_cpu_evaluate(worker, value)->grid;
    for (int64_t lane = 0; lane < worker->sides[GX_CPU_LANES].size; lane++) {
        gx_cpu_place one = {place->data, place->stored, gx_cpu_offset_at(place, 0, lane)};
        gx_cpu_number room = {0};
        gx_cpu_load(worker->loops, &one, (gx_cpu_grid){&room}, (gx_cpu_shape){1, 1});
        gx_cpu_number folded =
            gx_cpu_combine(worker->program->kernel->scatter.fold, type, gx_cpu_lane(type, &room, 0),
                           gx_cpu_lane(type, updates.data, lane * updates.step));
        gx_cpu_set_lane(type, &room, 0, folded);
        gx_cpu_put(worker->loops, &one, (gx_cpu_grid){&room}, (gx_cpu_shape){1, 1});
    }
}

/* A later store may cut the tile. The next tile then repeats part of an earlier one, harmlessly. */
static void store_tile(gx_cpu_worker *worker, const gx_cpu_stores *stores) {
    for (size_t i = 0; i < stores->count; i++) {
        const gx_cpu_store *store = &stores->items[i];
        if (store->condition && !gx_cpu_settle(worker, store->condition))
            continue;
        gx_cpu_place place = gx_cpu_place_of(worker, store->slot, store->stored, store->offset);
        if (gx_kernel_folds_stores(worker->program->kernel))
            fold_into(worker, store->value, &place);
        else
            put_value(worker, store->value, &place);
    }
}

void gx_cpu_store_block(gx_cpu_worker *worker, gx_cpu_range rows, gx_cpu_range columns) {
    const gx_cpu_program *program = worker->program;
    const gx_cpu_stores *stores = &program->stores;
    bool is_turned = stores->is_turned;
    gx_cpu_run outer = gx_cpu_runs(is_turned ? GX_CPU_LANES : GX_CPU_ROWS, &program->row, rows, 0);
    gx_cpu_run inner =
        gx_cpu_runs(is_turned ? GX_CPU_ROWS : GX_CPU_LANES, &program->column, columns, 0);
    fit_tiles(is_turned ? &outer : &inner, is_turned ? &inner : &outer, stores->widest);
    while (gx_cpu_next_run(worker, &outer))
        for (gx_cpu_run run = inner; gx_cpu_next_run(worker, &run);)
            store_tile(worker, stores);
}
