/* Runs that the host does not wait for, so that the device goes straight from one to the next. */
#include "core/executor/executor.h"

bool gx_executor_can_run_ahead(const gx_executor *executor, size_t output) {
    const gx_output *own = &executor->outputs[output];
    return executor->lanes.count > 0 && executor->lanes.items[0].backend->mark && own->state &&
           own->result && own->result->residences[0].span.block;
}

gx_status gx_executor_run_ahead(gx_executor *executor, size_t output, gx_error *error) {
    gx_lane *lane = &executor->lanes.items[0];
    gx_ahead *ahead = &executor->ahead;
    if (ahead->started == ahead->collected)
        lane->has_faulted = false;
    lane->runs_ahead = true;
    gx_status status = gx_executor_run(executor, error);
    lane->runs_ahead = false;
    if (status != GX_OK)
        return lane->has_faulted ? GX_FAULT : status;

    gx_holder *result = executor->outputs[output].result;
    size_t mark = ahead->started++ % GX_MARKS;
    GX_TRY(gx_holder_to_lane(result, lane, 0, error));
    ahead->results[mark] = result->residences[0].span;
    ahead->results[mark].size = result->bytes;
    return lane->backend->mark(lane->device, mark, ahead->results[mark], error);
}

gx_status gx_executor_collect(gx_executor *executor, void *bytes, gx_error *error) {
    gx_lane *lane = &executor->lanes.items[0];
    size_t mark = executor->ahead.collected++ % GX_MARKS;
    gx_span from = executor->ahead.results[mark];
    bool has_fault = false;
    GX_TRY(lane->backend->read_at_mark(lane->device, mark, from, bytes, &has_fault, error));
    executor->statistics.bytes_downloaded += from.size;
    if (has_fault || lane->has_faulted)
        return gx_fail(error, GX_FAULT, "a run that was not waited for met a bad value");
    return GX_OK;
}

gx_status gx_executor_catch_up(gx_executor *executor, gx_error *error) {
    executor->ahead.collected = executor->ahead.started;
    return gx_lanes_settle(&executor->lanes, error);
}
