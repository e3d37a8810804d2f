/* Each thread has the same part of every round's tasks, so that it mostly reads what it wrote in
 * the round before. When it has done those, it takes the others' from their ends. */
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

    /* Taking one from `left` gives the right to a task: the owner's `next`, or else the last. */
    atomic_int_fast64_t left;
    atomic_int_fast64_t end;
    int64_t next;
    char apart[CACHE_LINE];
} member;

/* What threads wait for: first by spinning, then asleep. */
typedef struct event {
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
    size_t owners;

    event tasks;
    event end;
    atomic_int_fast64_t done; /* counts up to 1 as the tasks end */
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Until the level is above 0. */
static void wait_for(gx_cpu_pool *pool, event *awaited, const atomic_int_fast64_t *level) {
    double deadline = 0;
    for (unsigned spins = 1; *level <= 0; spins++) {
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
        while (*level <= 0)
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

static bool claim(member *owner) {
    return owner->left > 0 && owner->left-- > 0;
}

static int64_t help_others(gx_cpu_pool *pool, size_t thread) {
    int64_t count = 0;
    for (size_t i = 1; i < pool->owners; i++)
        for (member *owner = &pool->members[(thread + i) % pool->owners]; claim(owner); count++)
            pool->work(pool->context, thread, --owner->end);
    return count;
}

/* Starts with a task that has been claimed. The round lasts until that one is counted. */
static void take_tasks(gx_cpu_pool *pool, member *self) {
    int64_t count = 0;
    do {
        pool->work(pool->context, self->number, self->next++);
        count++;
    } while (claim(self));
    count += help_others(pool, self->number);
    if (atomic_fetch_add(&pool->done, count) + count > 0)
        wake(pool, &pool->end);
}

static void *serve(void *argument) {
    member *self = argument;
    for (;;) {
        wait_for(self->pool, &self->pool->tasks, &self->left);
        if (!claim(self))
            continue;
        if (!self->pool->work)
            return NULL;
        take_tasks(self->pool, self);
    }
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
    pool->owners = count < (int64_t)pool->started ? (size_t)count : pool->started;
    pool->done = 1 - count;
    int64_t owners = (int64_t)pool->owners;
    for (int64_t number = 0; number < owners; number++) {
        member *own = &pool->members[number];
        int64_t end = count * (number + 1) / owners;
        own->next = count * number / owners;
        atomic_store_explicit(&own->end, end, memory_order_relaxed);
        /* The caller's first task is claimed already. */
        atomic_store_explicit(&own->left, end - own->next - (number == 0), memory_order_release);
    }
    atomic_fetch_add(&pool->done, 0); /* orders those stores before the look at who sleeps */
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
    if (count <= 0)
        return;
    start_threads(pool, count);
    announce(pool, count, work, context);
    take_tasks(pool, pool->members);
    wait_for(pool, &pool->end, &pool->done);
}
