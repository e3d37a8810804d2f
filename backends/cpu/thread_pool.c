#include "backends/cpu/thread_pool.h"

#include "base/os/clock.h"
#include "base/os/threads.h"

#include <stdatomic.h>

/* Kernels follow one another closely, and waking a thread takes longer than many of them. */
#define PATIENCE_MS 0.5

enum {
    SPINS_BETWEEN_YIELDS = 128,
    CACHE_LINE = 64
};

typedef struct member {
    gx_cpu_pool *pool;
    size_t number;
    gx_thread thread;
} member;

/* What threads wait for: first by spinning, then asleep. */
typedef struct event {
    atomic_int_fast64_t level; /* it has come while this is above 0 */
    atomic_int sleepers;
    gx_condvar has_come;
    char apart[CACHE_LINE];
} event;

struct gx_cpu_pool {
    size_t size;
    size_t started;      /* with the caller's thread */
    uint32_t fork_depth; /* of the process that has the threads; a forked copy of it has none */
    member members[GX_CPU_MOST_THREADS];
    gx_mutex lock;

    /* Whoever has taken a task may read these, since the round cannot end without it. */
    gx_cpu_task work; /* NULL tells a thread to end */
    void *context;
    int64_t count;

    event tasks; /* counts those not yet taken */
    event end;   /* counts up to 1 as they are done */
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void wait_for(gx_cpu_pool *pool, event *awaited) {
    double deadline = 0;
    for (unsigned spins = 1; awaited->level <= 0; spins++) {
        relax();
        if (spins % SPINS_BETWEEN_YIELDS != 0)
            continue;
        gx_thread_yield();
        if (deadline == 0)
            deadline = gx_now_ms() + PATIENCE_MS;
        if (gx_now_ms() < deadline)
            continue;
        gx_mutex_lock(&pool->lock);
        awaited->sleepers++;
        while (awaited->level <= 0)
            gx_condvar_wait(&awaited->has_come, &pool->lock);
        awaited->sleepers--;
        gx_mutex_unlock(&pool->lock);
        return;
    }
}

static void wake(gx_cpu_pool *pool, event *awaited) {
    if (awaited->sleepers == 0 || pool->fork_depth != gx_fork_depth())
        return;
    gx_mutex_lock(&pool->lock);
    gx_condvar_broadcast(&awaited->has_come);
    gx_mutex_unlock(&pool->lock);
}

/* Returns false if the thread is to end. */
static bool take_tasks(gx_cpu_pool *pool, size_t thread) {
    for (int64_t left = 0; pool->tasks.level > 0 && (left = pool->tasks.level--) > 0;) {
        if (!pool->work)
            return false;
        pool->work(pool->context, thread, pool->count - left);
        if (++pool->end.level > 0)
            wake(pool, &pool->end);
    }
    return true;
}

static void *serve(void *argument) {
    const member *self = argument;
    do
        wait_for(self->pool, &self->pool->tasks);
    while (take_tasks(self->pool, self->number));
    return NULL;
}

gx_cpu_pool *gx_cpu_pool_new(const gx_allocator *allocator, size_t size) {
    gx_cpu_pool *pool = gx_allocate(allocator, 1, sizeof(*pool));
    if (!pool)
        return NULL;
    pool->size = size;
    pool->started = 1;
    pool->fork_depth = gx_fork_depth();
    gx_mutex_init(&pool->lock);
    gx_condvar_init(&pool->tasks.has_come);
    gx_condvar_init(&pool->end.has_come);
    return pool;
}

static void announce(gx_cpu_pool *pool, int64_t count, gx_cpu_task work, void *context) {
    pool->work = work;
    pool->context = context;
    pool->count = count;
    pool->end.level = 1 - count;
    pool->tasks.level = count;
    wake(pool, &pool->tasks);
}

void gx_cpu_pool_free(const gx_allocator *allocator, gx_cpu_pool *pool) {
    if (pool && pool->fork_depth == gx_fork_depth()) {
        announce(pool, GX_CPU_MOST_THREADS, NULL, NULL);
        for (size_t number = 1; number < pool->started; number++)
            gx_thread_join(pool->members[number].thread);
        gx_condvar_destroy(&pool->tasks.has_come);
        gx_condvar_destroy(&pool->end.has_come);
        gx_mutex_destroy(&pool->lock);
    }
    gx_release(allocator, pool);
}

static void start_threads(gx_cpu_pool *pool, int64_t wanted) {
    while (pool->started < pool->size && (int64_t)pool->started < wanted) {
        member *fresh = &pool->members[pool->started];
        *fresh = (member){pool, pool->started};
        if (pool->fork_depth == gx_fork_depth() && gx_thread_start(&fresh->thread, serve, fresh))
            pool->started++;
        else
            pool->size = pool->started;
    }
}

void gx_cpu_pool_run(gx_cpu_pool *pool, int64_t count, gx_cpu_task work, void *context) {
    start_threads(pool, count);
    announce(pool, count, work, context);
    take_tasks(pool, 0);
    wait_for(pool, &pool->end);
}
