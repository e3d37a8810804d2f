/* Operators that keep, reorder, join, repeat or cut out elements. */
#include "backends/cpu_ref/support.h"

#include <inttypes.h>

static gx_status run_copy(const gx_ref_call *call) {
    if (call->outputs->type == GX_NONE)
        call->outputs[0] = *call->inputs[0]; /* a container, or an empty optional */
    else
        gx_ref_copy(call->outputs, 0, call->inputs[0], 0, gx_tensor_count(call->outputs));
    return GX_OK;
}

static gx_status run_shape(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    int64_t start = gx_node_int(call->node, "start", 0);
    size_t first = start < -(int64_t)input->rank ? 0 : gx_ref_axis(start, input->rank);
    for (int64_t i = 0; i < call->outputs->shape[0]; i++)
        gx_ref_set_integer(call->outputs, i, input->shape[first + (size_t)i]);
    return GX_OK;
}

static gx_status run_size(const gx_ref_call *call) {
    gx_ref_set_integer(call->outputs, 0, gx_tensor_count(call->inputs[0]));
    return GX_OK;
}

static void take(const gx_ref_call *call, const gx_ref_walk *walk, const int64_t *from) {
    gx_ref_copy(call->outputs, walk->position, call->inputs[0],
                gx_ref_position(call->inputs[0], from), 1);
}

static gx_status run_transpose(const gx_ref_call *call) {
    gx_ref_list order = gx_ref_ints(call, SIZE_MAX, "perm");
    int64_t from[GX_MAX_RANK] = {0};
    for (gx_ref_walk walk = gx_ref_walk_of(call->outputs); !walk.done;
         gx_ref_walk_on(call, &walk)) {
        for (size_t axis = 0; axis < walk.rank; axis++)
            from[order.count ? gx_ref_axis(order.items[axis], walk.rank) : walk.rank - 1 - axis] =
                walk.at[axis];
        take(call, &walk, from);
    }
    return GX_OK;
}

static gx_status run_concat(const gx_ref_call *call) {
    const gx_tensor *output = call->outputs;
    size_t axis = gx_ref_axis(gx_node_int(call->node, "axis", 1), output->rank);
    int64_t blocks = gx_ref_span(output, 0, axis);
    int64_t written = 0;
    for (int64_t block = 0; block < blocks; block = gx_ref_next(call, block)) {
        for (size_t input = 0; input < call->node->input_count; input++) {
            int64_t length = gx_ref_span(call->inputs[input], axis, output->rank);
            gx_ref_copy(output, written, call->inputs[input], block * length, length);
            written += length;
        }
    }
    return GX_OK;
}

static gx_status run_split(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    size_t axis = gx_ref_axis(gx_node_int(call->node, "axis", 0), input->rank);
    gx_ref_list sizes = gx_ref_ints(call, 1, "split");
    int64_t equal_size = gx_ceil_div(input->shape[axis], (int64_t)call->node->output_count);
    int64_t blocks = gx_ref_span(input, 0, axis);
    int64_t inner = gx_ref_span(input, axis + 1, input->rank);
    int64_t start = 0;
    for (size_t part = 0; part < call->node->output_count; part++) {
        const gx_tensor *output = gx_ref_output(call, part);
        for (int64_t block = 0; output && block < blocks; block = gx_ref_next(call, block)) {
            int64_t length = output->shape[axis] * inner;
            gx_ref_copy(output, block * length, input, (block * input->shape[axis] + start) * inner,
                        length);
        }
        start += sizes.count ? sizes.items[part] : equal_size;
    }
    return GX_OK;
}

static gx_status run_slice(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    gx_ref_list starts = gx_ref_ints(call, 1, "starts");
    gx_ref_list axes = gx_ref_ints(call, 3, "axes");
    gx_ref_list steps = gx_ref_ints(call, 4, NULL);
    int64_t from[GX_MAX_RANK] = {0};
    for (gx_ref_walk walk = gx_ref_walk_of(call->outputs); !walk.done;
         gx_ref_walk_on(call, &walk)) {
        for (size_t axis = 0; axis < walk.rank; axis++)
            from[axis] = walk.at[axis];
        for (size_t i = 0; i < starts.count; i++) {
            size_t axis = axes.count ? gx_ref_axis(axes.items[i], walk.rank) : i;
            int64_t size = input->shape[axis];
            int64_t first = starts.items[i] < 0 ? gx_max(starts.items[i] + size, 0)
                                                : gx_min(starts.items[i], size - 1);
            from[axis] = first + walk.at[axis] * (steps.count ? steps.items[i] : 1);
        }
        take(call, &walk, from);
    }
    return GX_OK;
}

static gx_status run_expand(const gx_ref_call *call) {
    const gx_tensor *input = call->inputs[0];
    for (gx_ref_walk walk = gx_ref_walk_of(call->outputs); !walk.done; gx_ref_walk_on(call, &walk))
        gx_ref_copy(call->outputs, walk.position, input,
                    gx_ref_broadcast(input, walk.rank, walk.at), 1);
    return GX_OK;
}

static gx_status run_tile(const gx_ref_call *call) {
    int64_t from[GX_MAX_RANK] = {0};
    for (gx_ref_walk walk = gx_ref_walk_of(call->outputs); !walk.done;
         gx_ref_walk_on(call, &walk)) {
        for (size_t axis = 0; axis < walk.rank; axis++)
            from[axis] = walk.at[axis] % call->inputs[0]->shape[axis];
        take(call, &walk, from);
    }
    return GX_OK;
}

/* Where the element of an image at `at` lies in the tensor that has its blocks as channels. */
static int64_t position_in_depth(const gx_node *node, const gx_tensor *deep, const int64_t *at) {
    int64_t block = gx_node_int(node, "blocksize", 1);
    int64_t within = at[2] % block * block + at[3] % block;
    int64_t channels = deep->shape[1] / (block * block);
    bool channel_first = gx_node_string_is(node, "mode", "DCR", "CRD");
    int64_t channel = channel_first ? at[1] * block * block + within : within * channels + at[1];
    return gx_ref_position(
        deep, (const int64_t[GX_MAX_RANK]){at[0], channel, at[2] / block, at[3] / block});
}

static gx_status run_depth_to_space(const gx_ref_call *call) {
    const gx_tensor *deep = call->inputs[0];
    for (gx_ref_walk walk = gx_ref_walk_of(call->outputs); !walk.done; gx_ref_walk_on(call, &walk))
        gx_ref_copy(call->outputs, walk.position, deep,
                    position_in_depth(call->node, deep, walk.at), 1);
    return GX_OK;
}

static gx_status run_space_to_depth(const gx_ref_call *call) {
    const gx_tensor *deep = call->outputs;
    for (gx_ref_walk walk = gx_ref_walk_of(call->inputs[0]); !walk.done;
         gx_ref_walk_on(call, &walk))
        gx_ref_copy(deep, position_in_depth(call->node, deep, walk.at), call->inputs[0],
                    walk.position, 1);
    return GX_OK;
}

static gx_status run_reverse_sequence(const gx_ref_call *call) {
    int64_t batch_axis = gx_node_int(call->node, "batch_axis", 1);
    int64_t time_axis = gx_node_int(call->node, "time_axis", 0);
    int64_t steps = call->outputs->shape[time_axis];
    for (gx_ref_walk walk = gx_ref_walk_of(call->outputs); !walk.done;
         gx_ref_walk_on(call, &walk)) {
        int64_t length = gx_ref_integer(call->inputs[1], walk.at[batch_axis]);
        if (length < 0 || length > steps)
            return gx_fail(call->error, GX_FAULT,
                           "sequence length %" PRId64
                           " is out of range for an axis of size %" PRId64,
                           length, steps);
        gx_ref_walk from = walk;
        if (walk.at[time_axis] < length)
            from.at[time_axis] = length - 1 - walk.at[time_axis];
        take(call, &walk, from.at);
    }
    return GX_OK;
}

static gx_status run_trilu(const gx_ref_call *call) {
    int64_t diagonal = gx_ref_integer_or(call, 1, 0);
    bool is_upper = gx_node_int(call->node, "upper", 1) != 0;
    gx_ref_clear(call->outputs);
    for (gx_ref_walk walk = gx_ref_walk_of(call->outputs); !walk.done;
         gx_ref_walk_on(call, &walk)) {
        int64_t own = walk.at[walk.rank - 1] - walk.at[walk.rank - 2];
        if (is_upper ? own >= diagonal : own <= diagonal)
            take(call, &walk, walk.at);
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"Identity", run_copy},
    {"Reshape", run_copy},
    {"Flatten", run_copy},
    {"Squeeze", run_copy},
    {"Unsqueeze", run_copy},
    {"Shape", run_shape},
    {"Size", run_size},
    {"Transpose", run_transpose},
    {"Concat", run_concat},
    {"Split", run_split},
    {"Slice", run_slice},
    {"Expand", run_expand},
    {"Tile", run_tile},
    {"DepthToSpace", run_depth_to_space},
    {"SpaceToDepth", run_space_to_depth},
    {"ReverseSequence", run_reverse_sequence},
    {"Trilu", run_trilu},
};

const gx_ref_family gx_ref_movement = {"", ops, GX_COUNT(ops)};
