#include "base/limits/watch.h"

#include "base/os/clock.h"

#include <inttypes.h>

void gx_watch_start(gx_watch *watch, const gx_options *options) {
    watch->is_cancelled = false;
    watch->limit_ms = options->time_limit_ms;
    watch->should_stop = options->should_stop;
    watch->stop_context = options->stop_context;
    if (watch->limit_ms)
        watch->deadline_ms = gx_now_ms() + (double)watch->limit_ms;
}

gx_status gx_watch_check(const gx_watch *watch, gx_error *error) {
    if (watch && !watch->is_cancelled && watch->should_stop &&
        watch->should_stop(watch->stop_context))
        ((gx_watch *)watch)->is_cancelled = true; /* for the other threads, and later checks */
    if (watch && watch->is_cancelled)
        return gx_fail(error, GX_CANCELLED, "the run was cancelled");
    if (watch && watch->limit_ms && gx_now_ms() > watch->deadline_ms)
        return gx_fail(error, GX_CANCELLED, "the run passed its time limit of %" PRIu64 " ms",
                       watch->limit_ms);
    return GX_OK;
}
