/* Moving from tile to tile, and storing each. */
#include "backends/cpu/encoding.h"
#include "base/dtype.h"
#include "base/os/machine.h"

#include <string.h>

enum {
    TICKS_BETWEEN_CHECKS = 1024,
    MOVED_TILES = 8,
    LONGEST_MOVE = 1 << 17
};

void gx_cpu_worker_reset(gx_cpu_worker *worker) {
    memset(worker->results, 0, worker->program->node_count * sizeof(gx_cpu_result));
    worker->clock = 1;
    worker->target = NULL;
    worker->strays = 0;
    worker->sides[GX_CPU_LANES] = worker->sides[GX_CPU_ROWS] = (gx_cpu_side){1};
    for (size_t group = 0; group < worker->program->groups.count; group++)
        worker->versions[group] = worker->clock;
}

/* Every loop of a kernel comes by here. */
void gx_cpu_set(gx_cpu_worker *worker, size_t variable, int64_t value) {
    const gx_cpu_program *program = worker->program;
    const uint32_t *group = program->dependents + program->dependents_start[variable];
    const uint32_t *end = program->dependents + program->dependents_start[variable + 1];
    uint64_t *versions = worker->versions;
    uint64_t clock = ++worker->clock;
    if (clock % TICKS_BETWEEN_CHECKS == 0 && gx_watch_check(worker->watch, NULL) != GX_OK)
        longjmp(*worker->escape, 1);
    worker->variables[variable] = value;
    for (; group < end; group++)
        versions[*group] = clock;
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

/* As where a loop's new state has taken over the memory of the old. */
static bool is_same_place(const gx_cpu_place *to, const gx_cpu_place *from) {
    return to->data == from->data && to->first == from->first && gx_cpu_is_strided(to) &&
           gx_cpu_is_strided(from) && to->offsets.step == from->offsets.step &&
           to->offsets.pitch == from->offsets.pitch;
}

/* A plain read goes from buffer to buffer, unless it is a gather that all rows share. */
static bool try_moving(gx_cpu_worker *worker, const gx_cpu_node *read, const gx_cpu_place *to) {
    if (read->kind != GX_CPU_READ || read->expr->stored != to->stored || read->users > 1 ||
        (read->variables >> GX_CPU_MEMORY & 1) != 0)
        return false;
    size_t bits = gx_dtype_bits(to->stored);
    gx_cpu_place from;
    gx_cpu_find_place(worker, read->expr->slot, to->stored, read->operands[0], &from);
    if (bits % 8 != 0 ||
        (from.offsets.data && !read->moves[GX_CPU_ROWS] && worker->sides[GX_CPU_ROWS].size > 1))
        return false;
    if (!is_same_place(to, &from))
        worker->loops->moves->copy[bits / 8](to, &from, gx_cpu_tile_shape(worker));
    worker->work++;
    return true;
}

/* Computes a value for the tile, and writes it. */
static void put_value(gx_cpu_worker *worker, const gx_cpu_node *value, const gx_cpu_place *place) {
    gx_cpu_grid *destination = &worker->destination;
    value = gx_cpu_follow(worker, value);
    if (try_moving(worker, value, place))
        return;
    *destination = (gx_cpu_grid){0};
    if (gx_cpu_holds_lanes(place->stored) && gx_cpu_is_strided(place) && place->offsets.step == 1 &&
        (place->offsets.pitch != 0 || !value->moves[GX_CPU_ROWS])) {
        worker->target = value;
        gx_cpu_copy_grid(destination, &place->offsets);
        destination->data =
            (char *)place->data + (size_t)place->first * gx_cpu_lane_bytes(place->stored);
    }
    gx_cpu_grid lanes;
    gx_cpu_copy_grid(&lanes, &gx_cpu_evaluate(worker, value)->grid);
    gx_cpu_shape shape = gx_cpu_tile_shape(worker);
    worker->target = NULL;
    worker->work++;
    if (lanes.data != destination->data || lanes.step != 1 ||
        (lanes.pitch != destination->pitch && shape.height > 1))
        gx_cpu_put(worker->loops, place, lanes, shape);
}

/* Rows of even length, so that the last is not a stub. A few may be wider than `widest`. */
static void fit_tiles(gx_cpu_run *lanes, gx_cpu_run *rows, int64_t widest) {
    int64_t length = gx_max(gx_cpu_count_of(lanes->rest), 1);
    int64_t filling = GX_CPU_TILE / gx_max(gx_cpu_count_of(rows->rest), 1);
    widest = gx_max(widest, filling - filling % GX_CPU_WIDEST_PANEL);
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

/* A later store may cut the tile. The next tile then repeats part of an earlier one, harmlessly. */
static void store_tile(gx_cpu_worker *worker, const gx_cpu_stores *stores) {
    for (size_t i = 0; i < stores->count; i++) {
        const gx_cpu_store *store = &stores->items[i];
        if (store->condition && !gx_cpu_settle(worker, store->condition))
            continue;
        gx_cpu_place place;
        gx_cpu_find_place(worker, store->slot, store->stored, store->offset, &place);
        if (store->scale)
            gx_cpu_put_codes(worker, store, &place);
        else
            put_value(worker, store->value, &place);
    }
}

/* A scatter may repeat nothing. So where a tile falls short of the inner loop's end, it keeps one
 * turn of the outer, which no later tile can cut. */
static void scatter_tile(gx_cpu_worker *worker, const gx_cpu_store *store,
                         const gx_cpu_run *inner) {
    bool is_stored = !store->condition || gx_cpu_settle(worker, store->condition);
    gx_cpu_place place = {0};
    gx_cpu_grid updates = {0};
    if (is_stored) {
        gx_cpu_find_place(worker, store->slot, store->stored, store->offset, &place);
        updates = gx_cpu_evaluate(worker, store->value)->grid;
    }
    if (worker->sides[inner->way].size < gx_cpu_count_of(inner->rest))
        gx_cpu_cut(worker, inner->way == GX_CPU_LANES ? GX_CPU_ROWS : GX_CPU_LANES, 1);
    const gx_scatter *scatter = &worker->program->kernel->scatter;
    if (is_stored && scatter->folds)
        gx_cpu_fold_into(worker->loops, scatter->fold, &place, updates, gx_cpu_tile_shape(worker));
    else if (is_stored)
        gx_cpu_put(worker->loops, &place, updates, gx_cpu_tile_shape(worker));
}

/* A tile that only moves elements needs no room. It stays within a cache unless its rows are whole,
 * since those of several parts are passed over once for each. */
static void enlarge_tiles(gx_cpu_run *lanes, gx_cpu_run *rows, bool has_whole_rows) {
    if (has_whole_rows && gx_cpu_count_of(rows->rest) == 1)
        lanes->limit = LONGEST_MOVE;
    else if (has_whole_rows && lanes->limit >= gx_cpu_count_of(lanes->rest))
        rows->limit = LONGEST_MOVE / lanes->limit;
    else
        rows->limit = gx_min(rows->limit * MOVED_TILES, GX_CPU_TILE / GX_CPU_VECTOR);
}

/* An inner loop that one tile covers is not set again, so what depends on it alone is kept. */
void gx_cpu_store_block(gx_cpu_worker *worker, gx_cpu_range rows, gx_cpu_range columns) {
    const gx_cpu_program *program = worker->program;
    const gx_cpu_stores *stores = &program->stores;
    bool is_turned = stores->is_turned;
    gx_cpu_run outer = gx_cpu_runs(is_turned ? GX_CPU_LANES : GX_CPU_ROWS, &program->row, rows, 0);
    gx_cpu_run inner =
        gx_cpu_runs(is_turned ? GX_CPU_ROWS : GX_CPU_LANES, &program->column, columns, 0);
    fit_tiles(is_turned ? &outer : &inner, is_turned ? &inner : &outer, stores->widest);
    if (stores->only_move && !is_turned)
        enlarge_tiles(&inner, &outer, stores->widest == GX_CPU_TILE);
    bool is_kept = false;
    while (gx_cpu_next_run(worker, &outer)) {
        gx_cpu_run run = inner;
        run.tried = is_kept ? run.limit : 0;
        for (bool has_tile = is_kept || gx_cpu_next_run(worker, &run); has_tile;
             has_tile = gx_cpu_next_run(worker, &run)) {
            if (program->kernel->kind == GX_KERNEL_SCATTER)
                scatter_tile(worker, stores->items, &run);
            else
                store_tile(worker, stores);
            is_kept = worker->sides[inner.way].size == gx_cpu_count_of(columns);
        }
    }
}
