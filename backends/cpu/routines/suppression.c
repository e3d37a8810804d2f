/* NonMaxSuppression. Only the boxes above the score's threshold are sorted, and each is compared
 * with four that were kept at a time. Overlaps are float32, since one may equal its threshold. */
#include "backends/cpu/routines/routines.h"
#include "backends/cpu/sort.h"

#include <math.h>
#include <string.h>

enum {
    LANES = 4,
    SCANNED_AT_ONCE = 16,
    COMPARISONS_BETWEEN_CHECKS = 1 << 22
};

typedef float floats __attribute__((vector_size(LANES * sizeof(float)), aligned(1), may_alias));
typedef int32_t mask __attribute__((vector_size(LANES * sizeof(int32_t))));

typedef struct boxes {
    floats low[2];
    floats high[2];
    floats area;
} boxes;

typedef struct suppression {
    const gx_watch *watch;
    const float *boxes;
    const gx_tensor *scores;
    int64_t classes;
    int64_t count; /* of boxes */
    int64_t most;  /* to keep in a class */
    float most_overlap;
    bool has_least_score;
    double least_score; /* which itself is too low */
    bool has_centers;
    int64_t *kept_counts; /* for each sample and class */
    int64_t *kept;        /* `most` for each */
} suppression;

static bool any(mask lanes) {
    uint64_t halves[2];
    memcpy(halves, &lanes, sizeof halves);
    return (halves[0] | halves[1]) != 0;
}

static floats choose(mask is_first, floats first, floats second) {
    return (floats)((is_first & (mask)first) | (~is_first & (mask)second));
}

/* The same box in every lane. */
static boxes read_box(const float *numbers, bool has_centers) {
    boxes box = {.area = 1 - (floats){0}};
    for (int axis = 0; axis < 2; axis++) {
        float first = numbers[axis];
        float second = numbers[2 + axis];
        float low = has_centers                       ? first - second / 2
                    : first < second || isnan(second) ? first
                                                      : second;
        float high = has_centers                       ? first + second / 2
                     : first > second || isnan(second) ? first
                                                       : second;
        box.low[axis] = low - (floats){0};
        box.high[axis] = high - (floats){0};
        box.area *= high - low > 0 ? high - low : 0;
    }
    return box;
}

static mask overlap(const boxes *own, const boxes *others, float most) {
    floats shared = 1 - (floats){0};
    for (int axis = 0; axis < 2; axis++) {
        floats low = choose(own->low[axis] > others->low[axis], own->low[axis], others->low[axis]);
        floats high =
            choose(own->high[axis] < others->high[axis], own->high[axis], others->high[axis]);
        shared *= choose(high - low > 0, high - low, (floats){0});
    }
    return (shared > 0) & (shared / (own->area + others->area - shared) > most);
}

/* Lanes that are not used yet repeat the first. */
static void keep_box(boxes *kept, int64_t place, const boxes *box) {
    boxes *group = &kept[place / LANES];
    int64_t lane = place % LANES;
    if (lane == 0)
        *group = *box;
    for (int axis = 0; axis < 2; axis++) {
        group->low[axis][lane] = box->low[axis][0];
        group->high[axis][lane] = box->high[axis][0];
    }
    group->area[lane] = box->area[0];
}

/* Most scores are far too low, and are passed over together. */
static bool may_have_candidate(const float *scores, float least) {
    mask passes = {0};
    for (int i = 0; i < SCANNED_AT_ONCE; i += LANES)
        passes |= *(const floats *)(scores + i) >= least;
    return any(passes);
}

static int64_t list_candidates(const suppression *work, int64_t start, gx_cpu_keyed *out) {
    const gx_tensor *scores = work->scores;
    bool can_skip = work->has_least_score && scores->type == GX_F32;
    int64_t found = 0;
    for (int64_t first = 0; first < work->count; first += SCANNED_AT_ONCE) {
        int64_t count = gx_min(SCANNED_AT_ONCE, work->count - first);
        if (can_skip && count == SCANNED_AT_ONCE &&
            !may_have_candidate((const float *)scores->data + start + first,
                                (float)work->least_score))
            continue;
        double read[SCANNED_AT_ONCE];
        gx_cpu_widen(scores, start + first, count, read);
        for (int64_t i = 0; i < count; i++)
            if (!work->has_least_score || read[i] > work->least_score)
                out[found++] = (gx_cpu_keyed){gx_cpu_key_of_real(-read[i]), first + i};
    }
    return found;
}

static void suppress_class(const suppression *work, int64_t item, gx_cpu_keyed *room) {
    int64_t count = list_candidates(work, item * work->count, room);
    const gx_cpu_keyed *order = gx_cpu_sort(room, room + work->count, count);
    boxes *kept = (boxes *)(room + 2 * work->count);
    const float *numbers = work->boxes + item / work->classes * work->count * 4;
    int64_t kept_count = 0;
    int64_t comparisons = 0;
    for (int64_t place = 0; place < count && kept_count < work->most; place++) {
        if ((comparisons += kept_count) > COMPARISONS_BETWEEN_CHECKS) {
            if (gx_watch_check(work->watch, NULL) != GX_OK)
                break;
            comparisons = 0;
        }
        boxes own = read_box(numbers + order[place].position * 4, work->has_centers);
        int64_t groups = gx_ceil_div(kept_count, LANES);
        int64_t group = 0;
        while (group < groups && !any(overlap(&own, &kept[group], work->most_overlap)))
            group++;
        if (group < groups)
            continue;
        keep_box(kept, kept_count, &own);
        work->kept[item * work->most + kept_count++] = order[place].position;
    }
    work->kept_counts[item] = kept_count;
}

static void suppress_classes(void *context, gx_cpu_range items, void *room) {
    for (int64_t item = items.first; item < items.end; item++)
        suppress_class(context, item, room);
}

static double real_input(const gx_routine_call *call, size_t input) {
    const gx_tensor *given = gx_cpu_input(call, input);
    return given ? gx_element_real(given->type, given->data, 0) : 0;
}

static gx_status list_triples(const gx_routine_call *call, const suppression *work, int64_t items) {
    int64_t shape[] = {0, 3};
    for (int64_t item = 0; item < items; item++)
        shape[0] += work->kept_counts[item];
    GX_TRY(gx_cpu_make_output(call, 0, GX_I64, 2, shape));
    int64_t *next = call->outputs->data;
    for (int64_t item = 0; item < items; item++) {
        for (int64_t place = 0; place < work->kept_counts[item]; place++) {
            *next++ = item / work->classes;
            *next++ = item % work->classes;
            *next++ = work->kept[item * work->most + place];
        }
    }
    return GX_OK;
}

static gx_status run_suppression(const gx_routine_call *call) {
    const gx_tensor *scores = call->inputs[1];
    const gx_tensor *most = gx_cpu_input(call, 2);
    suppression work = {
        .watch = gx_cpu_watch_of(call),
        .scores = scores,
        .classes = scores->shape[1],
        .count = scores->shape[2],
        .most = most ? gx_min(gx_element_integer(most->type, most->data, 0), scores->shape[2]) : 0,
        .most_overlap = (float)real_input(call, 3),
        .has_least_score = gx_cpu_input(call, 4) != NULL,
        .least_score = real_input(call, 4),
        .has_centers = gx_node_int(call->node, "center_point_box", 0) != 0};
    int64_t items = scores->shape[0] * work.classes;
    if (items == 0 || work.most <= 0)
        return list_triples(call, &work, 0);
    work.boxes = gx_cpu_floats(call, call->inputs[0]);
    work.kept_counts = gx_cpu_scratch(call, items, sizeof(int64_t));
    work.kept = gx_cpu_scratch(call, items * work.most, sizeof(int64_t));
    size_t room = 2 * (size_t)work.count * sizeof(gx_cpu_keyed) +
                  (size_t)gx_ceil_div(work.most, LANES) * sizeof(boxes);
    GX_TRY(gx_cpu_share(call, (gx_cpu_items){items, gx_cpu_items_per_task(4 * work.count), room,
                                             suppress_classes, &work}));
    return list_triples(call, &work, items);
}

static const gx_cpu_routine routines[] = {{"NonMaxSuppression", {NULL, run_suppression}}};

const gx_cpu_routine_family gx_cpu_suppressions = {"", routines, GX_COUNT(routines)};
