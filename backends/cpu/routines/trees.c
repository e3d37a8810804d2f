/* Tree ensembles. A task turns its samples into keys, and then meets one tree after another. */
#include "backends/cpu/routines/trees.h"

#include <math.h>

enum {
    TILE = GX_CPU_TILE_SAMPLES,
    TILE_SHIFT = 6,
    FEWEST_TILED_ROWS = 16,
    FEWEST_PATHS = 256, /* that are walked together; a few samples take several trees for it */
    STEPS_BETWEEN_LOOKS = 3,

    /* A task's samples share the cache misses of a large tree, as far as their keys and scores
     * leave room for it. */
    MOST_TASK_ROWS = 2048,
    MOST_TASK_BYTES = 256 << 10,
    MOST_TASK_STEPS = 1 << 23
};

_Static_assert(TILE == 1 << TILE_SHIFT, "columns are found by a shift");

typedef struct forest_run {
    gx_cpu_estimate estimate;
    const gx_cpu_forest *tables;
    const gx_forest *forest;
    const float *floats; /* the samples, unless keys are ranks */
    bool is_tiled;       /* otherwise each sample's keys lie together */
    int64_t task_rows;
} forest_run;

/* A thread's room. A path is one sample's way down one tree. */
typedef struct workspace {
    double *scores;
    int32_t *keys;
    uint32_t *at;      /* for each path that goes on: its node, */
    uint32_t *origins; /* where its sample's keys begin, */
    uint32_t *numbers; /* and its number */
    int32_t *votes;    /* by number: the first of the leaf where it ended */
} workspace;

static uint32_t origin_of(const forest_run *run, int64_t row) {
    int64_t columns = (int64_t)run->forest->columns.count;
    return (uint32_t)(run->is_tiled ? row / TILE * TILE * columns + row % TILE : row * columns);
}

/* ---- Keys ---- */

/* Replaces the values by how many bounds are below each. The searches take their steps in turn. */
static void rank_values(const gx_forest_column *column, const double *values, int64_t count,
                        int32_t *keys) {
    for (int64_t i = 0; i < count; i++)
        keys[i] = 0;
    for (int32_t left = column->bound_count; left > 0; left /= 2) {
        int32_t stride = (left + 1) / 2;
        for (int64_t i = 0; i < count; i++)
            keys[i] += stride & -(int32_t)(column->bounds[keys[i] + stride - 1] < values[i]);
    }
    for (int64_t i = 0; i < count; i++)
        if (isnan(values[i]))
            keys[i] = column->nan_key;
}

/* The keys of one column, for at most a tile of samples. */
static void make_column(const forest_run *run, const gx_forest_column *column, int64_t row,
                        int64_t count, int32_t *keys) {
    int64_t width = run->estimate.width;
    int64_t first = row * width + column->feature;
    if (run->floats) {
        for (int64_t i = 0; i < count; i++)
            memcpy(&keys[i], &run->floats[first + i * width], sizeof *keys);
        run->estimate.loops->make_keys(keys, column->nan_key);
        return;
    }
    const gx_tensor *samples = run->estimate.samples;
    double values[TILE];
    for (int64_t i = 0; i < count; i++)
        values[i] = samples->type == GX_F64
                        ? ((const double *)samples->data)[first + i * width]
                        : gx_element_real(samples->type, samples->data, first + i * width);
    rank_values(column, values, count, keys);
}

static void make_tiles(const forest_run *run, gx_cpu_range rows, int32_t *keys) {
    const gx_forest *forest = run->forest;
    for (int64_t row = rows.first; row < rows.end; row += TILE) {
        int64_t count = gx_min(TILE, rows.end - row);
        if (count < TILE)
            memset(keys, 0, forest->columns.count * TILE * sizeof *keys);
        for (int64_t i = 0; i < TILE; i++)
            *keys++ = INT32_MIN;
        for (size_t column = 1; column < forest->columns.count; column++, keys += TILE)
            make_column(run, &forest->columns.items[column], row, count, keys);
    }
}

static void make_rows(const forest_run *run, gx_cpu_range rows, int32_t *keys) {
    const gx_forest_column *columns = run->forest->columns.items;
    size_t count = run->forest->columns.count;
    for (int64_t row = rows.first; row < rows.end; row++, keys += count) {
        keys[GX_LEAF_COLUMN] = INT32_MIN;
        for (size_t i = 1; i < count && run->floats; i++)
            keys[i] = gx_forest_key(run->floats[row * run->estimate.width + columns[i].feature],
                                    columns[i].nan_key);
        for (size_t i = 1; i < count && !run->floats; i++)
            make_column(run, &columns[i], row, 1, &keys[i]);
    }
}

/* ---- Walking ---- */

static inline void step_all(const gx_forest_node *nodes, const workspace *room, int64_t count,
                            int shift) {
    const int32_t *keys = room->keys;
    const uint32_t *origins = room->origins;
    uint32_t *at = room->at;
    for (int64_t i = 0; i < count; i++) {
        const gx_forest_node *node = &nodes[at[i]];
        at[i] = node->child + (keys[origins[i] + (node->column << shift)] > node->threshold);
    }
}

/* Notes where paths have ended, and returns how many go on. */
static int64_t drop_ended(const gx_forest_node *nodes, workspace room, int64_t count) {
    int64_t kept = 0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t at = room.at[i];
        uint32_t number = room.numbers[i];
        uint32_t origin = room.origins[i];
        gx_forest_node node = nodes[at];
        room.votes[number] = node.threshold;
        room.at[kept] = at;
        room.origins[kept] = origin;
        room.numbers[kept] = number;
        kept += node.column != GX_LEAF_COLUMN;
    }
    return kept;
}

static void follow_paths(const forest_run *run, const workspace *room, int64_t count,
                         int32_t steps) {
    const gx_forest_node *nodes = run->forest->nodes.items;
    for (; count > 0; steps = STEPS_BETWEEN_LOOKS) {
        for (int32_t done = 0; done < steps; done++) {
            if (run->is_tiled)
                step_all(nodes, room, count, TILE_SHIFT);
            else
                step_all(nodes, room, count, 0);
        }
        count = drop_ended(nodes, *room, count);
    }
}

static inline void count_votes(const gx_forest *forest, gx_aggregate how, const int32_t *firsts,
                               int64_t trees, int64_t rows, double *scores) {
    const gx_forest_vote *votes = forest->votes.items;
    int64_t targets = forest->targets;
    for (int64_t row = 0; row < rows; row++, scores += targets) {
        for (int64_t tree = 0; tree < trees; tree++) {
            const gx_forest_vote *vote = &votes[*firsts++];
            do {
                double *score = &scores[vote->target];
                *score = how == GX_AGGREGATE_MIN   ? fmin(*score, vote->weight)
                         : how == GX_AGGREGATE_MAX ? fmax(*score, vote->weight)
                                                   : *score + vote->weight;
            } while (!vote++->is_last);
        }
    }
}

static void walk_together(const forest_run *run, const workspace *room,
                          const gx_cpu_walked_tree *trees, int64_t tree_count, int64_t rows) {
    int64_t steps = 0;
    for (int64_t tree = 0; tree < tree_count; tree++)
        steps += trees[tree].steps;
    uint32_t path = 0;
    for (uint32_t row = 0; row < rows; row++) {
        uint32_t origin = origin_of(run, row);
        for (int64_t tree = 0; tree < tree_count; tree++, path++) {
            room->at[path] = trees[tree].root;
            room->origins[path] = origin;
            room->numbers[path] = path;
        }
    }
    follow_paths(run, room, path, (int32_t)gx_ceil_div(steps, tree_count));
    const gx_forest *forest = run->forest;
    if (gx_forest_picks(forest))
        count_votes(forest, forest->aggregate, room->votes, tree_count, rows, room->scores);
    else
        count_votes(forest, GX_AGGREGATE_SUM, room->votes, tree_count, rows, room->scores);
}

static void walk_trees(const forest_run *run, const workspace *room,
                       const gx_cpu_walked_tree *trees, int64_t tree_count, int64_t rows) {
    int64_t together = gx_max(FEWEST_PATHS / rows, 1);
    const gx_watch *watch = gx_cpu_watch_of(run->estimate.call);
    for (int64_t first = 0; first < tree_count; first += together) {
        if (run->tables->cost > MOST_TASK_STEPS && gx_watch_check(watch, NULL) != GX_OK)
            return;
        walk_together(run, room, trees + first, gx_min(together, tree_count - first), rows);
    }
}

/* ---- Sweeping ---- */

static void sweep_tile(const forest_run *run, const int32_t *tile, int64_t rows, double *scores) {
    int64_t targets = run->forest->targets;
    int32_t leaves[TILE];
    for (size_t index = 0; index < run->tables->swept.count; index++) {
        const gx_cpu_swept_tree *tree = &run->tables->swept.items[index];
        run->estimate.loops->find_leaves(tree->tests, tree->leaves - 1, tile, leaves);
        for (int64_t target = 0; target < tree->targets; target++) {
            const double *weights = tree->weights + target * tree->leaves;
            double *own = scores + tree->first_target + target;
            for (int64_t row = 0; row < rows; row++)
                own[row * targets] += weights[leaves[row]];
        }
    }
}

/* ---- Running ---- */

/* Rounding lets classes tie whose weights differ only by having been stored as float32. */
static void finish_scores(const forest_run *run, gx_cpu_range rows, double *scores) {
    const gx_forest *forest = run->forest;
    int64_t count = rows.end - rows.first;
    for (int64_t row = 0; row < count; row++) {
        for (int64_t target = 0; target < forest->targets; target++) {
            double *score = &scores[row * forest->targets + target];
            if (gx_forest_picks(forest) && isnan(*score))
                *score = 0;
            if (forest->aggregate == GX_AGGREGATE_AVERAGE)
                *score /= (double)forest->trees.count;
            *score += forest->bases[target];
            if (forest->scoring.labels.count > 0)
                *score = (float)*score;
        }
    }
    if (forest->is_shared)
        gx_cpu_spread_scores(scores, count, forest->total);
    gx_cpu_put_scores(&run->estimate, rows, forest->targets + forest->is_shared, scores, NULL,
                      true);
}

static size_t key_count(const forest_run *run) {
    int64_t rows = run->is_tiled ? gx_cpu_round_up(run->task_rows, TILE) : run->task_rows;
    return gx_round_up((size_t)rows * run->forest->columns.count, TILE);
}

/* A little more than are needed, so that the lists do not contend for the same sets of the cache.
 */
static size_t path_count(const forest_run *run) {
    return gx_round_up((size_t)gx_max(run->task_rows, FEWEST_PATHS), TILE) + GX_CPU_VECTOR;
}

static size_t room_bytes(const forest_run *run) {
    size_t scores =
        gx_cpu_scores_for(run->task_rows, run->forest->targets + run->forest->is_shared);
    return (key_count(run) + 4 * path_count(run)) * sizeof(int32_t) + scores * sizeof(double);
}

static workspace divide_room(const forest_run *run, int32_t *keys) {
    uint32_t *lists = (uint32_t *)keys + key_count(run);
    size_t paths = path_count(run);
    return (workspace){(double *)(lists + 4 * paths), keys, lists, lists + paths, lists + 2 * paths,
                       (int32_t *)lists + 3 * paths};
}

static void score_rows(void *context, gx_cpu_range rows, void *memory) {
    const forest_run *run = context;
    const gx_cpu_forest *tables = run->tables;
    int64_t count = rows.end - rows.first;
    int64_t targets = run->forest->targets;
    workspace room = divide_room(run, memory);
    double start = gx_forest_picks(run->forest) ? NAN : 0;
    for (int64_t i = 0; i < count * targets; i++)
        room.scores[i] = start;
    if (run->is_tiled) {
        for (int64_t row = 0; row < count; row += TILE) {
            int64_t in_tile = gx_min(TILE, count - row);
            int32_t *tile = room.keys + origin_of(run, row);
            make_tiles(run, (gx_cpu_range){rows.first + row, rows.first + row + in_tile}, tile);
            sweep_tile(run, tile, in_tile, room.scores + row * targets);
        }
        walk_trees(run, &room, tables->unswept.items, (int64_t)tables->unswept.count, count);
    } else {
        make_rows(run, rows, room.keys);
        walk_trees(run, &room, tables->all.items, (int64_t)tables->all.count, count);
    }
    finish_scores(run, rows, room.scores);
}

static int64_t rows_per_task(const forest_run *run, int64_t threads) {
    const gx_forest *forest = run->forest;
    int64_t columns = (int64_t)forest->columns.count;
    int64_t cost = run->tables->cost + columns + forest->targets;
    int64_t worthwhile = gx_cpu_items_per_task(cost);
    int64_t most = gx_min(MOST_TASK_BYTES / (4 * columns + 8 * forest->targets),
                          gx_min(MOST_TASK_STEPS / cost, MOST_TASK_ROWS));
    bool is_all_swept = run->is_tiled && run->tables->unswept.count == 0;
    int64_t wanted = is_all_swept ? 4 * worthwhile
                                  : gx_max(worthwhile, gx_ceil_div(run->estimate.rows, threads));
    int64_t rows = gx_max(gx_min(wanted, most), 1);
    return gx_min(run->is_tiled ? gx_cpu_round_up(rows, TILE) : rows, run->estimate.rows);
}

static gx_status run_forest(const gx_routine_call *call) {
    const gx_cpu_forest *tables = call->tables;
    const gx_forest *forest = &tables->forest;
    forest_run run = {gx_cpu_estimate_of(call, &forest->scoring), tables, forest};
    GX_TRY(gx_forest_check_width(forest, run.estimate.width, call->error));
    run.floats = forest->is_ranked ? NULL : gx_cpu_floats(call, run.estimate.samples);
    run.is_tiled = run.estimate.rows >= FEWEST_TILED_ROWS &&
                   forest->columns.count <= GX_CPU_MOST_TILED_COLUMNS;
    run.task_rows = rows_per_task(&run, (int64_t)((const gx_cpu_device *)call->device)->threads);
    return gx_cpu_share(
        call, (gx_cpu_items){run.estimate.rows, run.task_rows, room_bytes(&run), score_rows, &run});
}

static const gx_cpu_routine routines[] = {
    {"TreeEnsemble", {gx_cpu_prepare_forest, run_forest}},
    {"TreeEnsembleClassifier", {gx_cpu_prepare_forest, run_forest}},
    {"TreeEnsembleRegressor", {gx_cpu_prepare_forest, run_forest}},
};

const gx_cpu_routine_family gx_cpu_trees = {"ai.onnx.ml", routines, GX_COUNT(routines)};
