/* LinearAttention of a prompt. A head's state fits a core's cache, so here the plain recurrence is
 * several times as fast as the chunked form that the node is lowered to. */
#include "backends/cpu/routines/routines.h"

#include <math.h>

enum {
    QUERIES,
    KEYS,
    VALUES,
    PAST,
    DECAY,
    RATE
};

static int64_t state_count(const gx_node *node) {
    return gx_max(gx_node_int(node, "v_num_heads", 0), gx_node_int(node, "kv_num_heads", 1));
}

/* A decoding step stays among the kernels around it. */
static bool takes_prompt(const gx_inference *node, uint64_t *variant) {
    (void)variant;
    return node->outputs[0].type == GX_F32 && node->outputs[1].type == GX_F32 &&
           !gx_node_has_output(node->node, 2) &&
           gx_node_int(node->node, "q_num_heads", 1) <= state_count(node->node) &&
           !gx_dim_at_most(node->algebra, node->inputs[KEYS]->shape[2], 0) &&
           !gx_dim_at_most(node->algebra, node->inputs[QUERIES]->shape[1], 1);
}

typedef struct layer {
    const gx_routine_call *call;
    int64_t heads;
    gx_cpu_delta sizes;
} layer;

/* The tokens of one head in [batch, tokens, heads * `width`]. It may share that with others. */
static gx_cpu_grid head_in(const layer *work, const gx_tensor *tensor, int64_t item,
                           int64_t width) {
    if (!tensor)
        return (gx_cpu_grid){0};
    int64_t pitch = tensor->shape[2];
    int64_t head = item % work->heads * (pitch / width) / work->heads;
    float *sample = (float *)tensor->data + item / work->heads * work->sizes.tokens * pitch;
    return (gx_cpu_grid){sample + head * width, 1, pitch};
}

static int64_t decay_width(const layer *work) {
    const gx_tensor *decay = gx_cpu_input(work->call, DECAY);
    return decay ? decay->shape[2] / work->heads : 1;
}

static gx_cpu_grid find_kept(const layer *work, int64_t item, float *room) {
    int64_t width = decay_width(work);
    gx_cpu_grid decay = head_in(work, gx_cpu_input(work->call, DECAY), item, width);
    for (int64_t token = 0; token < work->sizes.tokens; token++)
        for (int64_t row = 0; row < width; row++)
            room[token * width + row] =
                decay.data ? expf(((const float *)decay.data)[token * decay.pitch + row]) : 1;
    return (gx_cpu_grid){room, width > 1, width};
}

static void evolve_heads(void *context, gx_cpu_range items, void *room) {
    const layer *work = context;
    const gx_routine_call *call = work->call;
    const gx_tensor *past = gx_cpu_input(call, PAST);
    const gx_tensor *present = gx_cpu_output(call, 1);
    gx_cpu_delta head = work->sizes;
    head.room = room;
    for (int64_t item = items.first; item < items.end; item++) {
        int64_t start = item * head.rows * head.columns;
        head.past = past ? (const float *)past->data + start : NULL;
        head.present = present ? (float *)present->data + start : NULL;
        head.queries = head_in(work, call->inputs[QUERIES], item, head.rows);
        head.keys = head_in(work, call->inputs[KEYS], item, head.rows);
        head.values = head_in(work, call->inputs[VALUES], item, head.columns);
        head.rates = head_in(work, gx_cpu_input(call, RATE), item, 1);
        head.kept = find_kept(work, item, (float *)room + head.rows * GX_CPU_DELTA_ROOM);
        head.outputs = head_in(work, &call->outputs[0], item, head.columns);
        gx_cpu_path_of(call)->products->evolve_head(&head);
    }
}

static gx_status run_linear(const gx_routine_call *call) {
    const int64_t *shape = call->inputs[QUERIES]->shape;
    layer work = {call, state_count(call->node)};
    gx_cpu_delta *sizes = &work.sizes;
    *sizes = (gx_cpu_delta){shape[1], shape[2] / gx_node_int(call->node, "q_num_heads", 1),
                            call->inputs[VALUES]->shape[2] / work.heads,
                            gx_node_float(call->node, "scale", 0)};
    if (sizes->scale == 0)
        sizes->scale = 1 / sqrtf((float)sizes->rows);
    int64_t floats = sizes->rows * GX_CPU_DELTA_ROOM + sizes->tokens * decay_width(&work);
    int64_t per_task = gx_cpu_items_per_task(sizes->tokens * sizes->rows * sizes->columns);
    return gx_cpu_share(call, (gx_cpu_items){shape[0] * work.heads, per_task,
                                             (size_t)floats * sizeof(float), evolve_heads, &work});
}

static const gx_cpu_routine routines[] = {{"LinearAttention", {NULL, run_linear}, takes_prompt}};

const gx_cpu_routine_family gx_cpu_linear_attention = {"", routines, GX_COUNT(routines)};
const gx_cpu_routine_family gx_cpu_microsoft_linear_attention = {"com.microsoft", routines,
                                                                 GX_COUNT(routines)};
