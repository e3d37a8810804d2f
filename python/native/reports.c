/* Plans and checks as tuples, in the order of the fields in graphexec._reports. */
#include "python/native/native.h"

static PyObject *decline_at(const void *declines, size_t index) {
    const gx_decline *decline = (const gx_decline *)declines + index;
    return Py_BuildValue("NN", native_text(decline->backend), native_text(decline->reason));
}

static PyObject *placement_at(const void *plan, size_t index) {
    const gx_placement *node = ((const gx_plan *)plan)->nodes[index];
    return Py_BuildValue("NNNNN", native_text(node->name), native_text(node->op),
                         native_text(node->backend),
                         native_list(node->decline_count, decline_at, node->declines),
                         PyBool_FromLong(node->is_fallback));
}

PyObject *native_plan(const gx_plan *plan) {
    return Py_BuildValue("NnnnnKK", native_list(plan->node_count, placement_at, plan),
                         (Py_ssize_t)plan->launches, (Py_ssize_t)plan->stages,
                         (Py_ssize_t)plan->captured_stages, (Py_ssize_t)plan->fallback_count,
                         (unsigned long long)plan->weight_bytes,
                         (unsigned long long)plan->working_bytes);
}

typedef struct timed_nodes {
    const gx_plan *plan;
    const size_t *positions;
} timed_nodes;

static PyObject *timed_node_at(const void *nodes, size_t index) {
    const timed_nodes *timed = nodes;
    size_t position = timed->positions[index];
    const gx_placement *node = timed->plan->nodes[position];
    return Py_BuildValue("nNN", (Py_ssize_t)position, native_text(node->name),
                         native_text(node->op));
}

static PyObject *timing_at(const void *plan, size_t index) {
    const gx_timing *timing = ((const gx_plan *)plan)->timings[index];
    timed_nodes nodes = {plan, timing->nodes};
    return Py_BuildValue("NNd", native_text(timing->backend),
                         native_list(timing->node_count, timed_node_at, &nodes),
                         timing->microseconds);
}

PyObject *native_timings(const gx_plan *plan) {
    return native_list(plan->timing_count, timing_at, plan);
}

static PyObject *fused_at(const void *finding, size_t index) {
    return native_text(((const gx_finding *)finding)->fused[index]);
}

static PyObject *describe_finding(const gx_finding *finding) {
    if (!finding)
        return Py_NewRef(Py_None);
    return Py_BuildValue("NNNNdN", native_text(finding->name), native_text(finding->op),
                         native_text(finding->backend), native_text(finding->reason),
                         finding->error, native_list(finding->fused_count, fused_at, finding));
}

PyObject *native_check(const gx_check *check) {
    return Py_BuildValue("NNnnddN", describe_finding(check->first_divergence),
                         describe_finding(check->first_non_finite),
                         (Py_ssize_t)check->values_compared, (Py_ssize_t)check->values_random,
                         check->worst_error, check->output_error,
                         PyBool_FromLong(check->wrote_test));
}
