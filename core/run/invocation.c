/* One run of a graph: the way down a plan's tree of segments, and through their stages. */
#include "core/run/host.h"
#include "core/run/report.h"
#include "core/run/stage.h"

static gx_status run_stage(const gx_invocation *call, gx_stage *stage, gx_error *error) {
    GX_TRY(gx_watch_check(&call->executor->watch, error));
    if (stage->device && stage->device->info->is_absent)
        return gx_stage_emulate(call, stage, error);
    if (stage->device)
        return gx_stage_launch(call, stage, error);
    for (size_t index = 0; index < stage->tasks.count; index++) {
        const gx_task *task = stage->tasks.items[index];
        if (index > 0)
            GX_TRY(gx_watch_check(&call->executor->watch, error));
        gx_algebra *algebra = stage->segment->tree->algebra;
        GX_TRY(call->executor->is_profiling ? gx_task_profile(call, algebra, task, error)
                                            : gx_task_run(call, algebra, task, error));
        GX_TRY(gx_task_keep_values(call, task, error));
    }
    return GX_OK;
}

/* The stages up to the last that has a body, whose plans exist only once it has run. */
static size_t count_dry_run_stages(const gx_segment *segment) {
    for (size_t count = segment->stages.count; count > 0; count--) {
        const gx_stage *stage = segment->stages.items[count - 1];
        for (size_t index = 0; index < stage->tasks.count; index++)
            if (gx_task_is_control(stage->tasks.items[index]))
                return count;
    }
    return 0;
}

static gx_status run_segment(const gx_invocation *call, const gx_segment *segment,
                             gx_error *error) {
    bool is_dry_run = call->executor->is_dry_run;
    if (is_dry_run)
        GX_TRY(gx_report_segment(call, segment, error));
    bool ends_dry_run =
        is_dry_run && segment->results && !call->caller && !call->executor->is_profiling;
    size_t count = ends_dry_run ? count_dry_run_stages(segment) : segment->stages.count;
    for (size_t index = 0; index < count; index++)
        GX_TRY(run_stage(call, segment->stages.items[index], error));
    if (!segment->results || ends_dry_run)
        return GX_OK;
    for (size_t output = 0; output < call->plans->graph->output_count; output++) {
        const gx_result *result = &segment->results[output];
        bool is_in_place = !result->is_copy;
        if (!is_in_place)
            GX_TRY(gx_copy_into_offer(call, result, output, &is_in_place, error));
        if (!is_in_place)
            GX_TRY(gx_result_copy(call, segment->tree->algebra, result, error));
    }
    return GX_OK;
}

gx_status gx_invocation_run(const gx_invocation *call, const gx_result **results, gx_error *error) {
    gx_segment *segment = NULL;
    GX_TRY(gx_watch_check(&call->executor->watch, error)); /* a loop's body may have no stage */
    GX_TRY(gx_plan_cache_find(call, NULL, &segment, error));
    GX_TRY(run_segment(call, segment, error));
    while (!segment->results) {
        GX_TRY(gx_plan_cache_find(call, segment, &segment, error));
        GX_TRY(run_segment(call, segment, error));
    }
    *results = segment->results;
    return GX_OK;
}
