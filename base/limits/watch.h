/* What ends a run early: a call from another thread, the application's function, or a time limit.
 */
#ifndef GX_BASE_LIMITS_WATCH_H
#define GX_BASE_LIMITS_WATCH_H

#include "base/error.h"

#include <stdatomic.h>

typedef struct gx_watch {
    atomic_bool is_cancelled;
    uint64_t limit_ms; /* 0 for none */
    double deadline_ms;
    bool (*should_stop)(void *context); /* or NULL */
    void *stop_context;
} gx_watch;

void gx_watch_start(gx_watch *watch, const gx_options *options);

/* GX_CANCELLED from the moment that the run should end until the next start. `watch` may be NULL.
 */
gx_status gx_watch_check(const gx_watch *watch, gx_error *error);

#endif
