/* Gathers and scatters. */
#include "backends/cpu_ref/support.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static size_t axis_of(const gx_ref_call *call) {
    return gx_ref_axis(gx_node_int(call->node, "axis", 0), call->inputs[0]->rank);
}

static gx_status read_index(const gx_ref_call *call, int64_t position, size_t axis, int64_t *out) {
    return gx_ref_index(call, gx_ref_integer(call->inputs[1], position),
                        call->inputs[0]->shape[axis], true, out);
}

static gx_status run_gather(const gx_ref_call *call) {
    const gx_tensor *data = call->inputs[0];
    size_t axis = axis_of(call);
    int64_t blocks = gx_ref_span(data, 0, axis);
    int64_t inner = gx_ref_span(data, axis + 1, data->rank);
    int64_t count = gx_tensor_count(call->inputs[1]);
    for (int64_t block = 0; block < blocks; block++) {
        for (int64_t i = 0; i < count; i = gx_ref_next(call, i)) {
            int64_t index = 0;
            GX_TRY(read_index(call, i, axis, &index));
            gx_ref_copy(call->outputs, (block * count + i) * inner, data,
                        (block * data->shape[axis] + index) * inner, inner);
        }
    }
    return GX_OK;
}

/* The position in the data that the index under `walk` names. */
static gx_status locate_element(const gx_ref_call *call, gx_ref_walk walk, size_t axis,
                                int64_t *out) {
    GX_TRY(read_index(call, walk.position, axis, &walk.at[axis]));
    *out = gx_ref_position(call->inputs[0], walk.at);
    return GX_OK;
}

static gx_status run_gather_elements(const gx_ref_call *call) {
    size_t axis = axis_of(call);
    for (gx_ref_walk walk = gx_ref_walk_of(call->inputs[1]); !walk.done;
         gx_ref_walk_on(call, &walk)) {
        int64_t position = 0;
        GX_TRY(locate_element(call, walk, axis, &position));
        gx_ref_copy(call->outputs, walk.position, call->inputs[0], position, 1);
    }
    return GX_OK;
}

typedef struct tuples {
    size_t batch_axes;
    size_t length;
    int64_t count;
    int64_t per_batch;
    int64_t slice; /* the elements that each picks */
} tuples;

static tuples tuples_of(const gx_ref_call *call) {
    const gx_tensor *indices = call->inputs[1];
    tuples all = {(size_t)gx_node_int(call->node, "batch_dims", 0),
                  (size_t)indices->shape[indices->rank - 1]};
    all.count = gx_ref_span(indices, 0, indices->rank - 1);
    all.per_batch = gx_ref_span(indices, all.batch_axes, indices->rank - 1);
    all.slice = gx_ref_span(call->inputs[0], all.batch_axes + all.length, call->inputs[0]->rank);
    return all;
}

static gx_status locate_slice(const gx_ref_call *call, const tuples *all, int64_t tuple,
                              int64_t *out) {
    int64_t position = tuple / all->per_batch;
    for (size_t part = 0; part < all->length; part++) {
        size_t axis = all->batch_axes + part;
        int64_t index = 0;
        GX_TRY(read_index(call, tuple * (int64_t)all->length + (int64_t)part, axis, &index));
        position = position * call->inputs[0]->shape[axis] + index;
    }
    *out = position * all->slice;
    return GX_OK;
}

static gx_status run_gather_nd(const gx_ref_call *call) {
    tuples all = tuples_of(call);
    for (int64_t tuple = 0; tuple < all.count; tuple = gx_ref_next(call, tuple)) {
        int64_t position = 0;
        GX_TRY(locate_slice(call, &all, tuple, &position));
        gx_ref_copy(call->outputs, tuple * all.slice, call->inputs[0], position, all.slice);
    }
    return GX_OK;
}

/* Whether an update takes the place of what is there, under "none", "max" or "min". */
static bool replaces(const char *reduction, const gx_tensor *output, int64_t to,
                     const gx_tensor *updates, int64_t from) {
    if (strcmp(reduction, "none") == 0 || isnan(gx_ref_real(updates, from)))
        return true;
    if (isnan(gx_ref_real(output, to)))
        return false;
    return gx_ref_compare(updates, from, output, to) == (strcmp(reduction, "max") == 0 ? 1 : -1);
}

static void update(const gx_ref_call *call, const char *reduction, int64_t to, int64_t from) {
    const gx_tensor *output = call->outputs;
    const gx_tensor *updates = call->inputs[2];
    bool adds = strcmp(reduction, "add") == 0;
    if (!adds && strcmp(reduction, "mul") != 0) {
        if (replaces(reduction, output, to, updates, from))
            gx_ref_copy(output, to, updates, from, 1);
    } else if (gx_dtype_is_float(output->type)) {
        double old = gx_ref_real(output, to);
        double fresh = gx_ref_real(updates, from);
        gx_ref_set_real(output, to, adds ? old + fresh : old * fresh);
    } else {
        uint64_t old = (uint64_t)gx_ref_integer(output, to);
        uint64_t fresh = (uint64_t)gx_ref_integer(updates, from);
        gx_ref_set_integer(output, to, (int64_t)(adds ? old + fresh : old * fresh));
    }
}

static void copy_data(const gx_ref_call *call) {
    gx_ref_copy(call->outputs, 0, call->inputs[0], 0, gx_tensor_count(call->outputs));
}

__extension__ typedef __int128 wide_integer;

typedef struct tally {
    double real;
    wide_integer integer;
    int64_t count;
} tally;

static void add_to(tally *sum, const gx_tensor *tensor, int64_t position) {
    int64_t integer = gx_ref_integer(tensor, position);
    sum->real += gx_ref_real(tensor, position);
    sum->integer += tensor->type == GX_U64 ? (wide_integer)(uint64_t)integer : integer;
    sum->count++;
}

/* The mean of integers rounds down. */
static void average(const gx_ref_call *call, const int64_t *targets) {
    const gx_tensor *output = call->outputs;
    int64_t count = gx_tensor_count(output);
    tally *sums = GX_NEW_ARRAY(call->arena, tally, (size_t)count);
    for (int64_t from = 0; from < gx_tensor_count(call->inputs[2]); from = gx_ref_next(call, from))
        add_to(&sums[targets[from]], call->inputs[2], from);
    for (int64_t position = 0; position < count; position = gx_ref_next(call, position)) {
        tally *sum = &sums[position];
        if (sum->count == 0)
            continue;
        add_to(sum, output, position);
        wide_integer mean = sum->integer / sum->count - (sum->integer % sum->count < 0);
        if (gx_dtype_is_float(output->type))
            gx_ref_set_real(output, position, sum->real / (double)sum->count);
        else
            gx_ref_set_integer(output, position, (int64_t)(uint64_t)mean);
    }
}

/* `targets` has the position in the data of each update. */
static gx_status scatter(const gx_ref_call *call, const int64_t *targets) {
    const char *reduction = gx_node_string(call->node, "reduction", "none");
    int64_t count = gx_tensor_count(call->inputs[2]);
    copy_data(call);
    if (strcmp(reduction, "mean") == 0)
        average(call, targets);
    else
        for (int64_t from = 0; from < count; from = gx_ref_next(call, from))
            update(call, reduction, targets[from], from);
    return GX_OK;
}

static int64_t *new_targets(const gx_ref_call *call) {
    return GX_NEW_ARRAY(call->arena, int64_t, (size_t)gx_tensor_count(call->inputs[2]));
}

static gx_status run_scatter_elements(const gx_ref_call *call) {
    int64_t *targets = new_targets(call);
    size_t axis = axis_of(call);
    for (gx_ref_walk walk = gx_ref_walk_of(call->inputs[1]); !walk.done;
         gx_ref_walk_on(call, &walk))
        GX_TRY(locate_element(call, walk, axis, &targets[walk.position]));
    return scatter(call, targets);
}

static gx_status run_scatter_nd(const gx_ref_call *call) {
    int64_t *targets = new_targets(call);
    tuples all = tuples_of(call);
    for (int64_t tuple = 0; tuple < all.count; tuple++) {
        int64_t position = 0;
        GX_TRY(locate_slice(call, &all, tuple, &position));
        for (int64_t i = 0; i < all.slice; i = gx_ref_next(call, i))
            targets[tuple * all.slice + i] = position + i;
    }
    return scatter(call, targets);
}

static gx_status run_tensor_scatter(const gx_ref_call *call) {
    const gx_tensor *steps = call->inputs[1];
    const gx_tensor *starts = gx_ref_input(call, 2);
    size_t axis = gx_ref_axis(gx_node_int(call->node, "axis", -2), steps->rank);
    int64_t capacity = call->outputs->shape[axis];
    bool is_circular = gx_node_string_is(call->node, "mode", "linear", "circular");
    for (int64_t row = 0; starts && !is_circular && row < starts->shape[0];
         row = gx_ref_next(call, row)) {
        int64_t start = gx_ref_integer(starts, row);
        if (start < 0 || start > capacity - steps->shape[axis])
            return gx_fail(call->error, GX_FAULT,
                           "write index %" PRId64
                           " puts the update outside a cache of size %" PRId64,
                           start, capacity);
    }
    copy_data(call);
    for (gx_ref_walk walk = gx_ref_walk_of(steps); !walk.done; gx_ref_walk_on(call, &walk)) {
        int64_t start = starts ? gx_ref_integer(starts, walk.at[0]) % capacity : 0;
        gx_ref_walk to = walk;
        to.at[axis] = (start + capacity + walk.at[axis]) % capacity;
        gx_ref_copy(call->outputs, gx_ref_position(call->outputs, to.at), steps, walk.position, 1);
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"Gather", run_gather},
    {"GatherElements", run_gather_elements},
    {"GatherND", run_gather_nd},
    {"Scatter", run_scatter_elements},
    {"ScatterElements", run_scatter_elements},
    {"ScatterND", run_scatter_nd},
    {"TensorScatter", run_tensor_scatter},
};

const gx_ref_family gx_ref_indexing = {"", ops, GX_COUNT(ops)};
