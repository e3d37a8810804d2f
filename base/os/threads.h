/* Threads and locks, and what a fork does to them. */
#ifndef GX_BASE_OS_THREADS_H
#define GX_BASE_OS_THREADS_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Differs between a process and its forked child. It makes no system call. */
uint32_t gx_fork_depth(void);

/* Counts the users of something that a fork would catch half done. Zeroed, it has none. */
typedef struct gx_use_count {
    _Atomic uint64_t state; /* the fork depth of the users, and below it their number */
} gx_use_count;

/* False, and nothing is counted, if it had users when this process was forked. */
bool gx_use_begin(gx_use_count *uses);
void gx_use_end(gx_use_count *uses);

/* Whether gx_use_begin() would be false. */
bool gx_use_is_inherited(const gx_use_count *uses);

/* A recursive lock. A forked child can take it even if a thread of the parent held it. */
typedef struct gx_mutex {
    pthread_mutex_t native;
    gx_use_count uses;
    atomic_uint renewed_at; /* the fork depth at which it was last taken from a vanished thread */
} gx_mutex;

/* For a static one, in the place of gx_mutex_init(). */
#ifdef __EMSCRIPTEN__ /* which has one thread, and locks that do nothing */
#define GX_MUTEX_INITIALIZER                                                                       \
    { PTHREAD_MUTEX_INITIALIZER }
#else
#define GX_MUTEX_INITIALIZER                                                                       \
    { PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP }
#endif

void gx_mutex_init(gx_mutex *mutex);
void gx_mutex_destroy(gx_mutex *mutex);
void gx_mutex_lock(gx_mutex *mutex);
void gx_mutex_unlock(gx_mutex *mutex);

/* Whether a fork found it in use, so that what it guards may be half changed. */
bool gx_mutex_was_abandoned(const gx_mutex *mutex);

/* A forked child must not use a condition variable or a thread of its parent. */
typedef pthread_cond_t gx_condvar;
typedef pthread_t gx_thread;

void gx_condvar_init(gx_condvar *condvar);
void gx_condvar_destroy(gx_condvar *condvar);
void gx_condvar_wait(gx_condvar *condvar, gx_mutex *mutex);
void gx_condvar_broadcast(gx_condvar *condvar);

bool gx_thread_start(gx_thread *out, void *(*work)(void *context), void *context);
void gx_thread_join(gx_thread thread);
void gx_thread_yield(void);

/* Calls `work` for each index below `count`, on up to `threads` threads, the caller's among them.
 * It cannot fail: without more threads the caller does it all. */
void gx_parallel_for(size_t count, size_t threads, void (*work)(void *context, size_t index),
                     void *context);

/* memcpy, which those threads share in pieces of `piece` bytes. */
void gx_parallel_copy(void *to, const void *from, size_t size, size_t piece, size_t threads);

#endif
