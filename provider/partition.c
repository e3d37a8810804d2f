/* Grouping the nodes that we claim into as few parts as can be.
 *
 * A node's wave is the most times that a path to it passes from a claimed node to a declined one.
 * The claimed nodes of a wave make one part: a path that leaves it never comes back. */
#include "provider/provider.h"

#include <stdio.h>

typedef struct placed_node {
    const OrtNode *node; /* NULL for an id that no node has */
    bool is_claimed;
    size_t wave;
} placed_node;

typedef struct partition {
    const ep_session *session;
    const OrtGraph *graph;
    ep_scratch scratch;
    placed_node *by_id;
    size_t id_count;
    bool reads_outer_values;
} partition;

/* Takes the reason over. */
static OrtStatus *log_decline(const ep_session *session, const OrtNode *node, OrtStatus *reason) {
    const OrtApi *ort = session->ort;
    const char *name = "";
    const char *op = "";
    char message[2 * sizeof(gx_error)];
    ort->ReleaseStatus(ort->Node_GetName(node, &name));
    ort->ReleaseStatus(ort->Node_GetOperatorType(node, &op));
    (void)snprintf(message, sizeof message, "%s declines %s '%s': %s", session->name, op, name,
                   ort->GetErrorMessage(reason));
    ort->ReleaseStatus(reason);
    return ort->Logger_LogMessage(session->logger, ORT_LOGGING_LEVEL_INFO, message, "graphexec",
                                  __LINE__, __func__);
}

static OrtStatus *follow_producers(partition *work, placed_node *placed, ep_side side) {
    const OrtApi *ort = work->session->ort;
    ep_values values;
    EP_TRY(ep_list_values(&work->scratch, placed->node, side, &values));
    for (size_t index = 0; index < values.count; index++) {
        const OrtNode *producer = NULL;
        size_t id = 0;
        bool is_outer = false;
        if (!values.items[index].info)
            continue;
        EP_TRY(ort->ValueInfo_IsFromOuterScope(values.items[index].info, &is_outer));
        work->reads_outer_values |= is_outer;
        if (!is_outer)
            EP_TRY(ort->ValueInfo_GetValueProducer(values.items[index].info, &producer, NULL));
        if (!producer)
            continue;
        EP_TRY(ort->Node_GetId(producer, &id));
        if (id >= work->id_count)
            continue;
        size_t wave = work->by_id[id].wave + (work->by_id[id].is_claimed && !placed->is_claimed);
        placed->wave = wave > placed->wave ? wave : placed->wave;
    }
    return NULL;
}

/* The host lists a node after those that it reads. */
static OrtStatus *place(partition *work, const OrtNode *node) {
    const OrtApi *ort = work->session->ort;
    size_t id = 0;
    EP_TRY(ort->Node_GetId(node, &id));
    OrtStatus *reason = ep_try_node(ort, work->graph, node);
    placed_node *placed = &work->by_id[id];
    *placed = (placed_node){node, .is_claimed = !reason};
    if (reason)
        EP_TRY(log_decline(work->session, node, reason));
    EP_TRY(follow_producers(work, placed, EP_INPUTS));
    return follow_producers(work, placed, EP_CAPTURES);
}

static int claimed_by_wave(const void *left, const void *right) {
    const placed_node *first = left;
    const placed_node *second = right;
    if (first->is_claimed != second->is_claimed)
        return first->is_claimed ? -1 : 1;
    return (first->wave > second->wave) - (first->wave < second->wave);
}

/* Each part keeps its own copy of its constants, so the host may free them. */
static OrtStatus *offer_parts(partition *work, const OrtNode **part,
                              OrtEpGraphSupportInfo *support) {
    const OrtEpApi *api = work->session->ort->GetEpApi();
    const OrtNodeFusionOptions options = {EP_API_VERSION, .drop_constant_initializers = true};
    placed_node *next = work->by_id;
    const placed_node *end = next + work->id_count;
    qsort(next, work->id_count, sizeof *next, claimed_by_wave);
    while (next < end && next->is_claimed) {
        size_t count = 0;
        for (const placed_node *first = next; next < end && !claimed_by_wave(first, next); next++)
            part[count++] = next->node;
        EP_TRY(api->EpGraphSupportInfo_AddNodesToFuse(support, part, count, &options));
    }
    return NULL;
}

static OrtStatus *divide(partition *work, OrtEpGraphSupportInfo *support) {
    const OrtApi *ort = work->session->ort;
    ep_nodes nodes;
    EP_TRY(ep_list_nodes(&work->scratch, work->graph, &nodes));
    for (size_t index = 0; index < nodes.count; index++) {
        size_t id = 0;
        EP_TRY(ort->Node_GetId(nodes.items[index], &id));
        work->id_count = id < work->id_count ? work->id_count : id + 1;
    }
    work->by_id = ep_allocate(&work->scratch, work->id_count, sizeof *work->by_id);
    if (!work->by_id)
        return ep_no_memory(ort);
    for (size_t index = 0; index < nodes.count; index++)
        EP_TRY(place(work, nodes.items[index]));
    /* 1.23 names no subgraph's owner, so this is what keeps its one offer for the main graph. */
    if (work->session->repeats_names && work->reads_outer_values)
        return NULL;
    return offer_parts(work, nodes.items, support);
}

/* The host may later inline another owner of a subgraph, and cannot carry our parts along. */
static OrtStatus *may_take_from(const ep_session *session, const OrtGraph *graph, bool *out) {
    const OrtApi *ort = session->ort;
    *out = !(session->repeats_names && session->has_compiled);
    while (*out) {
        const OrtNode *owner = NULL;
        const char *op = NULL;
        EP_TRY(ort->Graph_GetParentNode(graph, &owner));
        if (!owner)
            break;
        EP_TRY(ort->Node_GetOperatorType(owner, &op));
        *out = !session->repeats_names &&
               (!strcmp(op, "If") || !strcmp(op, "Loop") || !strcmp(op, "Scan"));
        EP_TRY(ort->Node_GetGraph(owner, &graph));
        if (!graph)
            break;
    }
    return NULL;
}

OrtStatus *ep_get_capability(OrtEp *ep, const OrtGraph *graph, OrtEpGraphSupportInfo *support) {
    const ep_session *session = (const ep_session *)ep;
    bool may_take = false;
    EP_TRY(may_take_from(session, graph, &may_take));
    if (!may_take)
        return NULL;
    partition work = {session, graph, {session->ort}};
    OrtStatus *status = divide(&work, support);
    ep_scratch_free(&work.scratch);
    return status;
}
