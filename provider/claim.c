/* Whether we can run a node. The provider has no list of operators: it loads and plans the node as
 * a model of its own, and declines what the library refuses. */
#include "provider/provider.h"

enum {
    WIDEST_ELEMENT = 16
};

static OrtStatus *list_ports(ep_scratch *scratch, const OrtNode *node, ep_side side,
                             ep_values *out) {
    EP_TRY(ep_list_values(scratch, node, side, out));
    ep_keep_distinct(out);
    for (size_t index = 0; index < out->count; index++)
        if (out->items[index].type == GX_NONE)
            return ep_fail(scratch->ort, ORT_NOT_IMPLEMENTED,
                           "'%s' is not a tensor of numbers that the host can hand over",
                           out->items[index].name);
    return NULL;
}

static OrtStatus *load_alone(ep_scratch *scratch, const OrtGraph *graph, const OrtNode *node,
                             gx_model **out) {
    const OrtApi *ort = scratch->ort;
    const char *owner = NULL;
    size_t subgraph_count = 0;
    EP_TRY(ort->Node_GetEpName(node, &owner));
    EP_TRY(ort->Node_GetNumSubgraphs(node, &subgraph_count));
    if (owner && *owner)
        return ep_fail(ort, ORT_NOT_IMPLEMENTED, "%s has taken it", owner);
    if (subgraph_count > 0) /* the host has already offered us the nodes inside */
        return ep_fail(ort, ORT_NOT_IMPLEMENTED, "control flow stays with ONNX Runtime");
    ep_piece piece = {graph, {&node, 1}};
    EP_TRY(list_ports(scratch, node, EP_INPUTS, &piece.inputs));
    EP_TRY(list_ports(scratch, node, EP_OUTPUTS, &piece.outputs));
    return ep_load(scratch, &piece, out);
}

/* Open sizes are 1. Planning reads only short inputs, so the pages of others are never touched. */
static void bind_zeros(ep_scratch *scratch, gx_executor *executor, const gx_port *port) {
    int64_t shape[EP_MAX_RANK];
    size_t count = 1;
    for (size_t axis = 0; axis < port->rank; axis++) {
        shape[axis] = port->shape[axis] < 0 ? 1 : port->shape[axis];
        if (__builtin_mul_overflow(count, (size_t)shape[axis], &count))
            return;
    }
    gx_tensor zeros = {port->type, GX_MEMORY_HOST, port->rank, shape,
                       ep_allocate(scratch, count, WIDEST_ELEMENT)};
    (void)gx_executor_set_input(executor, port->name, &zeros, NULL);
}

/* Some forms of an operator are refused only by its shape rule. Any other failure may be the doing
 * of the made-up inputs, and so says nothing of the node. */
static OrtStatus *plan_alone(ep_scratch *scratch, const gx_model *model) {
    gx_options options = {.size = sizeof options, .backends = "cpu_ref", .threads = 1};
    gx_executor *executor = NULL;
    gx_error error;
    EP_TRY(ep_status(scratch->ort, gx_executor_open(model, &options, &executor, &error), &error));
    for (size_t index = 0; index < gx_model_input_count(model); index++)
        bind_zeros(scratch, executor, gx_model_input(model, index));
    const gx_plan *plan = NULL;
    gx_status status = gx_executor_plan(executor, &plan, &error);
    gx_executor_close(executor);
    return status == GX_UNSUPPORTED ? ep_status(scratch->ort, status, &error) : NULL;
}

OrtStatus *ep_try_node(const OrtApi *ort, const OrtGraph *graph, const OrtNode *node) {
    ep_scratch scratch = {ort};
    gx_model *model = NULL;
    OrtStatus *status = load_alone(&scratch, graph, node, &model);
    if (!status)
        status = plan_alone(&scratch, model);
    gx_model_free(model);
    ep_scratch_free(&scratch);
    return status;
}
