/* Ctrl-C in a long call. Python runs signal handlers only on its main thread, with the GIL. So that
 * thread now and then takes the GIL for them, and its call stops if one raises. */
#include "python/native/native.h"

#include <pthread.h>
#include <time.h>

/* Taking the GIL from a busy thread costs 5 ms. */
#define SECONDS_BETWEEN_POLLS 0.1

static unsigned long main_thread;
static double next_poll; /* only the main thread uses it */

static void take_main_thread(void) {
    main_thread = PyThread_get_thread_ident();
}

void native_watch_signals(unsigned long thread) {
    main_thread = thread;
    (void)pthread_atfork(NULL, NULL, take_main_thread);
}

bool native_is_interrupted(void *unused) {
    (void)unused;
    if (PyThread_get_thread_ident() != main_thread)
        return false;
    struct timespec clock = {0};
    clock_gettime(CLOCK_MONOTONIC_COARSE, &clock);
    double now = (double)clock.tv_sec + (double)clock.tv_nsec * 1e-9;
    if (now < next_poll)
        return false;
    PyGILState_STATE state = PyGILState_Ensure();
    bool has_raised = PyErr_Occurred() || PyErr_CheckSignals() != 0;
    PyGILState_Release(state);
    if (!has_raised)
        next_poll = now + SECONDS_BETWEEN_POLLS;
    return has_raised;
}
