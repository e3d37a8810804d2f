#include "cli/progress.h"

#include "base/os/clock.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum {
    QUIET_MS = 500,
    TICK_NS = 100000000,
    SECOND_NS = 1000000000
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t has_ended;
    const char *task; /* NULL for none */
    pthread_t thread;
} ticker = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static void wait_a_tick(void) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec + TICK_NS) / SECOND_NS;
    until.tv_nsec = (until.tv_nsec + TICK_NS) % SECOND_NS;
    pthread_cond_timedwait(&ticker.has_ended, &ticker.lock, &until);
}

static void *tick(void *unused) {
    double started = gx_now_ms();
    bool has_shown = false;
    pthread_mutex_lock(&ticker.lock);
    for (; ticker.task; wait_a_tick()) {
        double elapsed_ms = gx_now_ms() - started;
        has_shown = elapsed_ms >= QUIET_MS;
        if (has_shown)
            (void)fprintf(stderr, "\r%s: %.1f s", ticker.task, elapsed_ms / 1e3);
    }
    pthread_mutex_unlock(&ticker.lock);
    if (has_shown)
        (void)fputs("\r\033[K", stderr);
    return unused;
}

void cli_progress_begin(const char *task) {
    cli_progress_end();
    if (!isatty(STDERR_FILENO))
        return;
    ticker.task = task;
    if (pthread_create(&ticker.thread, NULL, tick, NULL) != 0)
        ticker.task = NULL;
}

void cli_progress_end(void) {
    if (!ticker.task)
        return;
    pthread_mutex_lock(&ticker.lock);
    ticker.task = NULL;
    pthread_cond_signal(&ticker.has_ended);
    pthread_mutex_unlock(&ticker.lock);
    pthread_join(ticker.thread, NULL);
}
