/* A scheduler gives a decoder's sequences to requests. scheduler.c has the queue, which all threads
 * share, and rounds.c what the one thread that runs it does. */
#ifndef GX_CORE_GENERATE_SCHEDULER_H
#define GX_CORE_GENERATE_SCHEDULER_H

#include "base/os/threads.h"
#include "core/generate/job.h"
#include "core/generate/kv/paged.h"

/* One of the decoder's sequences. Without a job it keeps its pages, for prompts that begin alike.
 */
typedef struct gx_seat {
    gx_job *job;
    uint64_t left_at; /* the count of departures when it was last left */
} gx_seat;

struct gx_scheduler {
    gx_decoder *decoder;
    gx_paged_cache *paged;

    gx_mutex lock; /* guards this group */
    gx_condvar wakes;
    gx_job *oldest; /* of all, with a seat or without */
    gx_job *youngest;
    size_t last_id;
    bool is_running;
    bool is_stopping;
    bool has_cancelled;
    gx_scheduler_counts counts;

    atomic_bool has_news; /* the steps are to pause, so that the batch can change */

    /* Only the thread that runs it uses the rest. */
    gx_serving serving;
    gx_seat *seats;
    size_t seat_count; /* that may be used: fewer than the batch after memory has run out */
    size_t taken;
    uint64_t departures;
    bool is_short; /* of pages, so nobody is admitted until a job ends */
};

/* ---- scheduler.c ---- */

gx_status gx_scheduler_open_for_tools(const char *path, const gx_decoder_options *options,
                                      const gx_tool_options *tools, gx_scheduler **out,
                                      gx_error *error);

/* ---- rounds.c ---- */

/* Reads a budget of prompt tokens, and then steps until the batch has to change. */
void gx_scheduler_run_round(gx_scheduler *scheduler);

/* Takes a job out of the queue and its seat, and ends it. The lock is not held. */
void gx_scheduler_end_job(gx_scheduler *scheduler, gx_job *job);

#endif
