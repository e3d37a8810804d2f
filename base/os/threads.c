#include "base/os/threads.h"

#include <sched.h>
#include <string.h>

enum {
    MOST_THREADS = 256
};

/* ---- Forks ---- */

static atomic_uint fork_depth;

static void count_fork(void) {
    fork_depth++;
}

__attribute__((constructor)) static void watch_forks(void) {
    (void)pthread_atfork(NULL, NULL, count_fork);
}

uint32_t gx_fork_depth(void) {
    return fork_depth;
}

static bool is_inherited_in_use(uint64_t state) {
    return state >> 32 != fork_depth && (uint32_t)state > 0;
}

bool gx_use_begin(gx_use_count *uses) {
    uint64_t state = uses->state;
    do {
        if (is_inherited_in_use(state))
            return false;
    } while (!atomic_compare_exchange_weak(&uses->state, &state,
                                           (uint64_t)fork_depth << 32 | ((uint32_t)state + 1)));
    return true;
}

void gx_use_end(gx_use_count *uses) {
    uses->state--;
}

bool gx_use_is_inherited(const gx_use_count *uses) {
    return is_inherited_in_use(uses->state);
}

/* ---- Locks ---- */

static void init_native(pthread_mutex_t *native) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_settype(&kind, PTHREAD_MUTEX_RECURSIVE);
    pthread_mutex_init(native, &kind);
    pthread_mutexattr_destroy(&kind);
}

void gx_mutex_init(gx_mutex *mutex) {
    atomic_init(&mutex->uses.state, 0);
    atomic_init(&mutex->renewed_at, 0);
    init_native(&mutex->native);
}

void gx_mutex_destroy(gx_mutex *mutex) {
    pthread_mutex_destroy(&mutex->native);
}

/* The first thread of a child to find the lock abandoned makes it anew, while the others spin. */
static void renew(gx_mutex *mutex) {
    if (atomic_exchange(&mutex->renewed_at, fork_depth) == fork_depth)
        return;
    init_native(&mutex->native);
    mutex->uses.state = 0;
}

void gx_mutex_lock(gx_mutex *mutex) {
    while (!gx_use_begin(&mutex->uses))
        renew(mutex);
    pthread_mutex_lock(&mutex->native);
}

void gx_mutex_unlock(gx_mutex *mutex) {
    pthread_mutex_unlock(&mutex->native);
    gx_use_end(&mutex->uses);
}

bool gx_mutex_was_abandoned(const gx_mutex *mutex) {
    return gx_use_is_inherited(&mutex->uses) || mutex->renewed_at != 0;
}

void gx_condvar_init(gx_condvar *condvar) {
    pthread_cond_init(condvar, NULL);
}

void gx_condvar_destroy(gx_condvar *condvar) {
    pthread_cond_destroy(condvar);
}

void gx_condvar_wait(gx_condvar *condvar, gx_mutex *mutex) {
    pthread_cond_wait(condvar, &mutex->native);
}

void gx_condvar_broadcast(gx_condvar *condvar) {
    pthread_cond_broadcast(condvar);
}

/* ---- Threads ---- */

bool gx_thread_start(gx_thread *out, void *(*work)(void *context), void *context) {
    return pthread_create(out, NULL, work, context) == 0;
}

void gx_thread_join(gx_thread thread) {
    pthread_join(thread, NULL);
}

void gx_thread_yield(void) {
    sched_yield();
}

typedef struct shared_loop {
    atomic_size_t next;
    size_t count;
    void (*work)(void *context, size_t index);
    void *context;
} shared_loop;

static void *drain(void *argument) {
    shared_loop *loop = argument;
    for (size_t index = loop->next++; index < loop->count; index = loop->next++)
        loop->work(loop->context, index);
    return NULL;
}

void gx_parallel_for(size_t count, size_t threads, void (*work)(void *context, size_t index),
                     void *context) {
    shared_loop loop = {.count = count, .work = work, .context = context};
    gx_thread others[MOST_THREADS];
    size_t started = 0;
    while (started + 1 < threads && started + 1 < count && started < MOST_THREADS &&
           gx_thread_start(&others[started], drain, &loop))
        started++;
    drain(&loop);
    for (size_t index = 0; index < started; index++)
        gx_thread_join(others[index]);
}

typedef struct shared_copy {
    char *to;
    const char *from;
    size_t size;
    size_t piece;
} shared_copy;

static void copy_piece(void *context, size_t index) {
    const shared_copy *copy = context;
    size_t start = index * copy->piece;
    size_t rest = copy->size - start;
    memcpy(copy->to + start, copy->from + start, rest < copy->piece ? rest : copy->piece);
}

void gx_parallel_copy(void *to, const void *from, size_t size, size_t piece, size_t threads) {
    gx_parallel_for(size / piece + (size % piece != 0), threads, copy_piece,
                    &(shared_copy){to, from, size, piece});
}
