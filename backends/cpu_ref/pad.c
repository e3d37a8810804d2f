/* Operators that add to or cut from the ends of axes. */
#include "backends/cpu_ref/support.h"

#include <string.h>

/* For each place along each axis of the output, the input's place, or -1 for none. */
typedef struct sources {
    size_t rank;
    int64_t *along[GX_MAX_RANK];
} sources;

static sources shifted_sources(const gx_ref_call *call, const int64_t *before) {
    sources from = {call->outputs->rank};
    for (size_t axis = 0; axis < from.rank; axis++) {
        int64_t length = call->outputs->shape[axis];
        from.along[axis] = GX_NEW_ARRAY(call->arena, int64_t, (size_t)length);
        for (int64_t place = 0; place < length; place = gx_ref_next(call, place)) {
            bool is_inside =
                place >= before[axis] && place - call->inputs[0]->shape[axis] < before[axis];
            from.along[axis][place] = is_inside ? place - before[axis] : -1;
        }
    }
    return from;
}

/* Walks outward from the run of `kept` elements at `start`, in the direction `step`. */
static void extend(const char *mode, int64_t *start, int64_t step, int64_t kept, int64_t count) {
    bool wraps = strcmp(mode, "wrap") == 0;
    int64_t heading = strcmp(mode, "reflect") == 0 && kept > 1 ? -1 : 0;
    int64_t copied = kept - 1;
    for (int64_t i = kept; i < kept + count; i++) {
        if (copied + heading < 0 || copied + heading >= kept)
            heading = -heading;
        copied = wraps ? i - kept : copied + heading;
        start[i * step] = start[copied * step];
    }
}

static void extend_ends(const char *mode, int64_t *places, int64_t length) {
    int64_t first = 0;
    int64_t last = length - 1;
    while (first < last && places[first] < 0)
        first++;
    while (last > first && places[last] < 0)
        last--;
    extend(mode, places + first, 1, last - first + 1, length - 1 - last);
    extend(mode, places + last, -1, last - first + 1, first);
}

static void assemble(const gx_ref_call *call, const sources *from) {
    const gx_tensor *filler = gx_ref_input(call, 2);
    double value = gx_node_float(call->node, "value", 0);
    gx_ref_clear(call->outputs);
    int64_t at[GX_MAX_RANK] = {0};
    for (gx_ref_walk walk = gx_ref_walk_of(call->outputs); !walk.done;
         gx_ref_walk_on(call, &walk)) {
        bool is_inside = true;
        for (size_t axis = 0; axis < from->rank; axis++) {
            at[axis] = from->along[axis][walk.at[axis]];
            is_inside = is_inside && at[axis] >= 0;
        }
        if (is_inside)
            gx_ref_copy(call->outputs, walk.position, call->inputs[0],
                        gx_ref_position(call->inputs[0], at), 1);
        else if (filler)
            gx_ref_copy(call->outputs, walk.position, filler, 0, 1);
        else if (value != 0)
            gx_ref_set_real(call->outputs, walk.position, value);
    }
}

static gx_status run_pad(const gx_ref_call *call) {
    size_t rank = call->outputs->rank;
    gx_ref_list pads = gx_ref_ints(call, 1, "pads");
    gx_ref_list axes = gx_ref_ints(call, 3, "axes");
    const char *mode = gx_node_string(call->node, "mode", "constant");
    int64_t before[GX_MAX_RANK] = {0};
    for (size_t i = 0; i < pads.count / 2; i++)
        before[axes.count ? gx_ref_axis(axes.items[i], rank) : i] = pads.items[i];
    sources from = shifted_sources(call, before);
    for (size_t axis = 0; axis < from.rank && strcmp(mode, "constant") != 0; axis++)
        extend_ends(mode, from.along[axis], call->outputs->shape[axis]);
    assemble(call, &from);
    return GX_OK;
}

static gx_status run_center_crop_pad(const gx_ref_call *call) {
    int64_t before[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < call->outputs->rank; axis++)
        before[axis] = (call->outputs->shape[axis] - call->inputs[0]->shape[axis]) / 2;
    sources from = shifted_sources(call, before);
    assemble(call, &from);
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"Pad", run_pad},
    {"CenterCropPad", run_center_crop_pad},
};

const gx_ref_family gx_ref_pad = {"", ops, GX_COUNT(ops)};
