/* Which segment serves a run: the specialised one for its sizes, or a general one until the
 * background has that ready. */
#include "core/run/background.h"
#include "core/run/executor.h"

#include "base/os/background.h"
#include "base/os/clock.h"
#include "base/os/environment.h"

#include <string.h>

/* A call that has to wait for the compiler anyway waits for its specialised kernels too, if all
 * that should take no more than so many seconds. */
#define PATIENCE 1.0

static bool builds_in_background(const gx_device_set *devices) {
    bool builds = false;
    for (size_t index = 0; index < devices->count; index++) {
        const gx_device_context *device = &devices->items[index];
        if (device->backend->build && !device->info->builds_in_background)
            return false;
        builds |= device->backend->build != NULL;
    }
    return builds && GX_HAS_THREADS;
}

gx_status gx_choice_init(gx_executor *executor, const gx_tool_options *tools, gx_error *error) {
    const char *asked = gx_env("GX_PLANS");
    bool is_inspected = tools->keep_values || tools->poison || tools->trial || tools->backend;
    bool waits = executor->options.waits_for_kernels || is_inspected ||
                 gx_env("GX_CUDA_CONFIG") != NULL || !builds_in_background(&executor->devices);
    if (asked && strcmp(asked, "general") == 0)
        executor->choice.kinds = GX_PLANS_GENERAL;
    else if (asked && strcmp(asked, "specialised") != 0)
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "GX_PLANS is '%.40s'; set it to 'general' or 'specialised', or leave it out",
                       asked);
    else
        executor->choice.kinds = asked || waits ? GX_PLANS_SPECIALISED : GX_PLANS_BOTH;
    return GX_OK;
}

void gx_choice_end_call(gx_executor *executor) {
    if (executor->choice.is_in_call)
        return;
    executor->choice.has_answered = true;
    executor->choice.seconds_waited = 0;
}

void gx_executor_begin_call(gx_executor *executor) {
    executor->choice.is_in_call = true;
}

void gx_executor_end_call(gx_executor *executor, gx_status status) {
    gx_choice *choice = &executor->choice;
    if (choice->is_preparing && status == GX_OK) {
        gx_background_finish(executor);
        choice->is_preparing = false;
    }
    choice->is_in_call = false;
    gx_choice_end_call(executor);
}

void gx_executor_await_kernels(gx_executor *executor) {
    gx_background_finish(executor);
}

static double estimate(const gx_invocation *call, const gx_segment *segment) {
    return gx_segment_estimate_build(segment, call->executor->options.threads);
}

static gx_status build(const gx_invocation *call, gx_segment *segment, gx_error *error) {
    if (segment->readiness == GX_BUILT)
        return GX_OK;
    return gx_segment_build(segment, call->executor->options.threads, NULL, error);
}

static gx_status find_or_add(const gx_invocation *call, gx_segment *parent, bool is_general,
                             gx_segment **out, gx_error *error) {
    GX_TRY(gx_plan_cache_search(call, parent, is_general, out, error));
    return *out ? GX_OK : gx_plan_cache_add(call, parent, is_general, out, error);
}

static bool may_meet_other_sizes(const gx_invocation *call, const gx_segment *segment) {
    const gx_graph *graph = call->plans->graph;
    for (size_t input = 0; graph->input_ports && input < graph->input_count; input++) {
        const gx_port *port = &graph->input_ports[input];
        for (size_t axis = 0; port->has_shape && axis < port->rank; axis++)
            if (port->shape[axis] < 0)
                return true;
    }
    return segment->symbols.count > 0;
}

/* Sets `*general` to a segment that is built, or leaves it NULL where none would help. A model
 * that only makes sense for a size of 1 may have no general plan. */
static gx_status provide_general(const gx_invocation *call, const gx_segment *best,
                                 gx_segment **general, gx_error *error) {
    gx_choice *choice = &call->executor->choice;
    bool is_for_later = may_meet_other_sizes(call, best);
    double best_seconds = estimate(call, best);
    if (!is_for_later && choice->seconds_waited + best_seconds <= PATIENCE)
        return GX_OK;
    gx_segment *made = *general;
    *general = NULL;
    gx_status status = made ? GX_OK : gx_plan_cache_add(call, best->parent, true, &made, error);
    if (status != GX_OK)
        return best->parent || status == GX_CANCELLED ? status : GX_OK;
    double seconds = estimate(call, made);
    if (!is_for_later && 2 * seconds > best_seconds)
        return GX_OK;
    double started = gx_now_ms();
    GX_TRY(build(call, made, error));
    choice->seconds_waited += seconds > 0 ? (gx_now_ms() - started) / 1000 : 0;
    *general = made;
    return GX_OK;
}

static bool is_worth_waiting(const gx_invocation *call, const gx_segment *best) {
    gx_choice *choice = &call->executor->choice;
    double seconds = estimate(call, best);
    bool is_late_anyway = !choice->has_answered || choice->seconds_waited > 0;
    if (seconds > 0 && (!is_late_anyway || choice->seconds_waited + seconds > PATIENCE))
        return false;
    choice->seconds_waited += seconds;
    return true;
}

/* `*out` is the specialised segment, which is not built, or NULL. It becomes the one to run. Only
 * the main graph's first segment is planned in the background: the others rest on a run's values.
 */
static gx_status choose_meanwhile(const gx_invocation *call, gx_segment *parent, gx_segment **out,
                                  gx_error *error) {
    gx_segment *best = *out;
    gx_segment *general = NULL;
    if (best && best->readiness == GX_FAILED)
        return GX_OK;
    GX_TRY(gx_plan_cache_search(call, parent, true, &general, error));
    bool can_serve = general && general->readiness == GX_BUILT;
    bool can_ask = !parent && !call->caller && call->executor->choice.has_answered;
    if (can_serve &&
        (best ? best->readiness == GX_BUILDING : can_ask && gx_background_plan(call, false))) {
        *out = general;
        return GX_OK;
    }
    if (!best)
        GX_TRY(gx_plan_cache_add(call, parent, false, &best, error));
    if (!can_serve && !call->executor->choice.is_preparing)
        GX_TRY(provide_general(call, best, &general, error));
    bool waits = !general || general->readiness != GX_BUILT || is_worth_waiting(call, best) ||
                 (best->readiness == GX_UNBUILT && !gx_background_build(call->executor, best));
    *out = waits ? best : general;
    return GX_OK;
}

gx_status gx_plan_cache_find(const gx_invocation *call, gx_segment *parent, gx_segment **out,
                             gx_error *error) {
    gx_executor *executor = call->executor;
    gx_plan_kinds kinds = executor->choice.kinds;
    if (!parent)
        gx_plan_cache_update(call->plans);
    if (kinds != GX_PLANS_BOTH || executor->is_dry_run || executor->is_profiling) {
        GX_TRY(find_or_add(call, parent, kinds == GX_PLANS_GENERAL, out, error));
    } else {
        GX_TRY(gx_plan_cache_search(call, parent, false, out, error));
        if (!*out || (*out)->readiness != GX_BUILT)
            GX_TRY(choose_meanwhile(call, parent, out, error));
    }
    GX_TRY(build(call, *out, error));
    gx_plan_cache_choose(call->plans, *out);
    executor->statistics.general_runs += (*out)->is_general;
    return GX_OK;
}

bool gx_executor_uses_general_plans(const gx_executor *executor) {
    return executor->choice.kinds == GX_PLANS_BOTH;
}

gx_status gx_executor_prepare(gx_executor *executor, gx_error *error) {
    gx_invocation call = {executor, &executor->main, &executor->main.frame};
    GX_TRY(gx_inputs_lend(executor, call.frame, error));
    executor->choice.is_preparing |= gx_background_plan(&call, true);
    return GX_OK;
}

void gx_executor_keep_ones(gx_executor *executor) {
    executor->planning.keeps_ones = true;
}
