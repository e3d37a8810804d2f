/* TopK. Most of a line is only compared with the worst of the best so far. */
#include "backends/cpu/routines/routines.h"
#include "backends/cpu/sort.h"

#include <string.h>

enum {
    /* A smaller input is sorted by a kernel, which does not end its stage. */
    FEWEST_ELEMENTS = 2048,
    MOST_KEPT_IN_ORDER = 24
};

/* The input is [outer, length, inner], and a *line* runs along its middle axis. */
typedef struct ranking {
    const gx_cpu_loops *loops;
    const gx_tensor *input;
    const gx_tensor *values;
    const gx_tensor *places;
    gx_dtype type; /* of a line's lanes */
    int64_t length;
    int64_t inner;
    int64_t kept;
    int64_t most_held;
    bool is_descending;
} ranking;

/* The first place from `first` on whose element may beat the one at `worst`. NaN always may. */
#define DEFINE_SEARCH(name, type)                                                                  \
    static int64_t name(const ranking *task, gx_cpu_grid line, int64_t first, int64_t worst) {     \
        const type *next = (const type *)line.data + first * line.step;                            \
        const type bound = ((const type *)line.data)[worst * line.step];                           \
        int64_t rest = task->length - first;                                                       \
        int64_t passed = 0;                                                                        \
        if (task->is_descending)                                                                   \
            for (; rest > 0 && next[passed] <= bound; rest--)                                      \
                passed += line.step;                                                               \
        else                                                                                       \
            for (; rest > 0 && next[passed] >= bound; rest--)                                      \
                passed += line.step;                                                               \
        return task->length - rest;                                                                \
    }

DEFINE_SEARCH(search_floats, float)
DEFINE_SEARCH(search_doubles, double)
DEFINE_SEARCH(search_integers, int32_t)
DEFINE_SEARCH(search_longs, int64_t)

static int64_t search(const ranking *task, gx_cpu_grid line, int64_t first, int64_t worst) {
    if (first == task->length)
        return first;
    if (gx_cpu_is_real(task->type))
        return (task->type == GX_F32 ? search_floats : search_doubles)(task, line, first, worst);
    return (gx_cpu_is_wide(task->type) ? search_longs : search_integers)(task, line, first, worst);
}

static gx_cpu_keyed item_at(const ranking *task, gx_cpu_grid line, int64_t place) {
    uint64_t key = gx_cpu_key_of(task->type, gx_cpu_lane(task->type, line.data, place * line.step));
    return (gx_cpu_keyed){task->is_descending ? ~key : key, place};
}

/* `best` has room for one more. */
static void keep_in_order(const ranking *task, gx_cpu_grid line, gx_cpu_keyed *best) {
    int64_t count = 0;
    for (int64_t place = 0; place < task->length;) {
        gx_cpu_keyed item = item_at(task, line, place++);
        int64_t rank = count;
        for (; rank > 0 && best[rank - 1].key > item.key; rank--)
            best[rank] = best[rank - 1];
        best[rank] = item;
        count = gx_min(count + 1, task->kept);
        if (count == task->kept)
            place = search(task, line, place, best[count - 1].position);
    }
}

/* Sorts its candidates whenever they fill their room, and keeps the best. */
static void keep_by_sorting(const ranking *task, gx_cpu_grid line, gx_cpu_keyed *held) {
    int64_t count = 0;
    int64_t worst = -1;
    for (int64_t place = 0; place < task->length;) {
        held[count++] = item_at(task, line, place++);
        if (worst >= 0)
            place = search(task, line, place, worst);
        if (count == task->most_held || place == task->length) {
            const gx_cpu_keyed *sorted = gx_cpu_sort(held, held + task->most_held, count);
            count = task->kept;
            memmove(held, sorted, (size_t)count * sizeof *held);
            worst = held[count - 1].position;
        }
    }
}

static void rank_lines(void *context, gx_cpu_range lines, void *room) {
    const ranking *task = context;
    const gx_tensor *input = task->input;
    size_t size = gx_dtype_bits(input->type) / 8;
    gx_cpu_keyed *best = room;
    for (int64_t number = lines.first; number < lines.end; number++) {
        int64_t outer = task->inner == 1 ? number : number / task->inner;
        int64_t within = number - outer * task->inner;
        int64_t first = outer * task->length * task->inner + within;
        gx_cpu_grid own = {(char *)input->data + (size_t)first * size, task->inner};
        gx_cpu_grid line = own;
        if (!gx_cpu_holds_lanes(input->type)) {
            line = (gx_cpu_grid){best + 2 * task->most_held, 1};
            gx_cpu_load(task->loops, &(gx_cpu_place){own.data, input->type, 0, {NULL, own.step}},
                        line, (gx_cpu_shape){task->length, 1});
        }
        (task->kept <= MOST_KEPT_IN_ORDER ? keep_in_order : keep_by_sorting)(task, line, best);
        for (int64_t rank = 0; rank < task->kept; rank++) {
            int64_t to = (outer * task->kept + rank) * task->inner + within;
            const char *value = (char *)own.data + (size_t)(best[rank].position * own.step) * size;
            if (task->places)
                ((int64_t *)task->places->data)[to] = best[rank].position;
            if (task->values && size == sizeof(float))
                memcpy((float *)task->values->data + to, value, sizeof(float));
            else if (task->values)
                memcpy((char *)task->values->data + (size_t)to * size, value, size);
        }
    }
}

static gx_status run_top_k(const gx_routine_call *call) {
    const gx_tensor *input = call->inputs[0];
    int64_t axis = gx_node_int(call->node, "axis", -1);
    axis += axis < 0 ? (int64_t)input->rank : 0;
    ranking task = {gx_cpu_path_of(call)->loops,
                    input,
                    gx_cpu_output(call, 0),
                    gx_cpu_output(call, 1),
                    gx_computing_type(input->type),
                    input->shape[axis],
                    .inner = 1,
                    .is_descending = gx_node_int(call->node, "largest", 1) != 0};
    task.values = task.values && task.values->data ? task.values : NULL;
    task.places = task.places && task.places->data ? task.places : NULL;
    for (size_t later = (size_t)axis + 1; later < input->rank; later++)
        task.inner *= input->shape[later];
    const gx_tensor *wanted = task.values ? task.values : task.places;
    if (!wanted)
        return GX_OK;
    task.kept = wanted->shape[axis];
    task.most_held = gx_min(task.length, 2 * task.kept);
    size_t loaded = gx_cpu_holds_lanes(input->type) ? 0 : (size_t)task.length * sizeof(int64_t);
    return gx_cpu_share(
        call, (gx_cpu_items){
                  gx_tensor_count(input) / task.length, gx_cpu_items_per_task(task.length),
                  2 * (size_t)task.most_held * sizeof(gx_cpu_keyed) + loaded, rank_lines, &task});
}

static bool is_large(const gx_inference *node, uint64_t *variant) {
    const gx_fact *input = node->inputs[0];
    *variant = 0;
    return input->type != GX_U64 && gx_dtype_bits(input->type) >= 8 &&
           !gx_dim_at_most(node->algebra, gx_fact_count(node->algebra, input), FEWEST_ELEMENTS - 1);
}

static const gx_cpu_routine routines[] = {
    {"TopK", {NULL, run_top_k}, is_large},
};

const gx_cpu_routine_family gx_cpu_rankings = {"", routines, GX_COUNT(routines)};
