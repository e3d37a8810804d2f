#include "base/os/background.h"

#include "base/os/threads.h"

#include <stdlib.h>
#include <time.h>

enum {
    MOST_HANDLERS = 256
};

static gx_use_count workers;
static atomic_bool is_exiting;
static _Thread_local bool is_counted;

static void await_workers(void) {
    is_exiting = true;
    while (!gx_use_is_inherited(&workers) && (uint32_t)workers.state > 0)
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}

void gx_background_renew_handler(void) {
    static atomic_uint handlers;
    if (handlers < MOST_HANDLERS && !is_exiting && atexit(await_workers) == 0)
        handlers++;
}

void gx_background_enter(void) {
    gx_background_renew_handler();
    is_counted = gx_use_begin(&workers);
}

void gx_background_leave(void) {
    if (is_counted)
        gx_use_end(&workers);
}

bool gx_is_exiting(void) {
    return is_exiting;
}
