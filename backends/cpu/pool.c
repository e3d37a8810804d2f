#include "backends/cpu/pool.h"

#include "base/system.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

/* Kernels follow one another closely, and waking a thread takes longer than many of them. */
#define PATIENCE_MS 0.2

typedef struct member {
    gx_cpu_pool *pool;
    size_t number;
    pthread_t thread;
} member;

struct gx_cpu_pool {
    size_t size;
    size_t started; /* with the caller's thread */
    member members[GX_CPU_MOST_THREADS];
    pthread_mutex_t lock;
    pthread_cond_t has_news;
    pthread_cond_t is_done;

    /* These change only under the lock. */
    atomic_uint_fast64_t round;
    atomic_uint_fast64_t busy;
    bool is_open; /* a thread that wakes late must not join a round that is over */
    bool is_closing;
    gx_cpu_task work;
    void *context;
    int64_t count;

    atomic_int_fast64_t next;
};

static void drain(gx_cpu_pool *pool, size_t thread) {
    for (int64_t task = pool->next++; task < pool->count; task = pool->next++)
        pool->work(pool->context, thread, task);
}

/* Waits a little for `word` to become `value`, or to stop being that. */
static void linger(atomic_uint_fast64_t *word, uint64_t value, bool until_equal) {
    double end = gx_now_ms() + PATIENCE_MS;
    while ((*word == value) != until_equal && gx_now_ms() < end)
        sched_yield();
}

static void *serve(void *argument) {
    const member *self = argument;
    gx_cpu_pool *pool = self->pool;
    uint64_t seen = 0;
    for (bool goes_on = true; goes_on;) {
        linger(&pool->round, seen, false);
        pthread_mutex_lock(&pool->lock);
        while (pool->round == seen)
            pthread_cond_wait(&pool->has_news, &pool->lock);
        seen = pool->round;
        goes_on = !pool->is_closing;
        if (pool->is_open) {
            pool->busy++;
            pthread_mutex_unlock(&pool->lock);
            drain(pool, self->number);
            pthread_mutex_lock(&pool->lock);
            if (--pool->busy == 0)
                pthread_cond_signal(&pool->is_done);
        }
        pthread_mutex_unlock(&pool->lock);
    }
    return NULL;
}

gx_cpu_pool *gx_cpu_pool_new(const gx_allocator *allocator, size_t size) {
    gx_cpu_pool *pool = gx_allocate(allocator, 1, sizeof(*pool));
    if (!pool)
        return NULL;
    pool->size = size;
    pool->started = 1;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->has_news, NULL);
    pthread_cond_init(&pool->is_done, NULL);
    return pool;
}

static void announce(gx_cpu_pool *pool, bool *flag) {
    pthread_mutex_lock(&pool->lock);
    *flag = true;
    pool->round++;
    pthread_cond_broadcast(&pool->has_news);
    pthread_mutex_unlock(&pool->lock);
}

void gx_cpu_pool_free(const gx_allocator *allocator, gx_cpu_pool *pool) {
    if (!pool)
        return;
    announce(pool, &pool->is_closing);
    for (size_t number = 1; number < pool->started; number++)
        pthread_join(pool->members[number].thread, NULL);
    pthread_cond_destroy(&pool->is_done);
    pthread_cond_destroy(&pool->has_news);
    pthread_mutex_destroy(&pool->lock);
    gx_release(allocator, pool);
}

static void start_threads(gx_cpu_pool *pool, int64_t wanted) {
    while (pool->started < pool->size && (int64_t)pool->started < wanted) {
        member *fresh = &pool->members[pool->started];
        *fresh = (member){pool, pool->started};
        if (pthread_create(&fresh->thread, NULL, serve, fresh) == 0)
            pool->started++;
        else
            pool->size = pool->started;
    }
}

void gx_cpu_pool_run(gx_cpu_pool *pool, int64_t count, gx_cpu_task work, void *context) {
    if (count < 2 || pool->size < 2) {
        for (int64_t task = 0; task < count; task++)
            work(context, 0, task);
        return;
    }
    start_threads(pool, count);
    pool->work = work;
    pool->context = context;
    pool->count = count;
    pool->next = 0;
    announce(pool, &pool->is_open);
    drain(pool, 0);

    linger(&pool->busy, 0, true);
    pthread_mutex_lock(&pool->lock);
    pool->is_open = false;
    while (pool->busy > 0)
        pthread_cond_wait(&pool->is_done, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}
