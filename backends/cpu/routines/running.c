/* CumSum and CumProd along any axis, with no transpose. */
#include "backends/cpu/routines/routines.h"

enum {
    /* A smaller input is left to a kernel, which does not end its stage. */
    FEWEST_ELEMENTS = 1024
};

/* The input is [outer, length, inner]. An item is a strip of the inner axis, for one outer place.
 */
typedef struct running {
    gx_cpu_scan_loop loop;
    gx_cpu_scan whole; /* of the first item, if it were as wide as the inner axis */
    int64_t size;      /* of an element */
    int64_t strips;
} running;

static void run_strips(void *context, gx_cpu_range items, void *room) {
    const running *task = context;
    (void)room;
    for (int64_t item = items.first; item < items.end;) {
        gx_cpu_scan scan = task->whole;
        int64_t lane = item % task->strips * GX_CPU_WIDEST_SCAN;
        int64_t bytes = (item / task->strips * scan.gap + lane) * task->size;
        scan.from = (const char *)scan.from + bytes;
        scan.to = (char *)scan.to + bytes;
        scan.width = gx_min(GX_CPU_WIDEST_SCAN, scan.width - lane);
        scan.count = task->strips == 1 ? items.end - item : 1;
        task->loop(&scan);
        item += scan.count;
    }
}

static gx_status run_scan(const gx_routine_call *call) {
    const gx_tensor *input = call->inputs[0];
    int64_t axis = gx_element_integer(call->inputs[1]->type, call->inputs[1]->data, 0);
    axis += axis < 0 ? (int64_t)input->rank : 0;
    int64_t length = input->shape[axis];
    int64_t inner = 1;
    for (size_t later = (size_t)axis + 1; later < input->rank; later++)
        inner *= input->shape[later];
    int64_t size = (int64_t)gx_cpu_lane_bytes(input->type);
    bool reverses = gx_node_int(call->node, "reverse", 0) != 0;
    int64_t start = reverses ? (length - 1) * inner * size : 0;
    running task = {
        gx_cpu_path_of(call)->loops->moves->scans[input->type][gx_node_is(call->node, "CumProd")],
        {.to = (char *)call->outputs[0].data + start,
         .from = (const char *)input->data + start,
         .width = inner,
         .steps = length,
         .pitch = reverses ? -inner : inner,
         .gap = length * inner,
         .is_exclusive = gx_node_int(call->node, "exclusive", 0) != 0},
        size,
        gx_ceil_div(inner, GX_CPU_WIDEST_SCAN)};
    int64_t count = gx_tensor_count(input) / task.whole.gap * task.strips;
    int64_t cost = length * gx_min(inner, GX_CPU_WIDEST_SCAN);
    return gx_cpu_share(call,
                        (gx_cpu_items){count, gx_cpu_items_per_task(cost), 0, run_strips, &task});
}

static bool is_large(const gx_inference *node, uint64_t *variant) {
    const gx_fact *input = node->inputs[0];
    *variant = 0;
    return gx_cpu_holds_lanes(input->type) && input->type != GX_U64 &&
           !gx_dim_at_most(node->algebra, gx_fact_count(node->algebra, input), FEWEST_ELEMENTS - 1);
}

static const gx_cpu_routine routines[] = {
    {"CumSum", {NULL, run_scan}, is_large},
    {"CumProd", {NULL, run_scan}, is_large},
};

const gx_cpu_routine_family gx_cpu_running_folds = {"", routines, GX_COUNT(routines)};
