/* A scheduler's own copy of a request, and how far that has come. */
#ifndef GX_CORE_GENERATE_JOB_H
#define GX_CORE_GENERATE_JOB_H

#include "core/generate/generate.h"

#include <graphexec_scheduler.h>

typedef struct gx_job {
    struct gx_job *older; /* the scheduler's lock guards these two */
    struct gx_job *younger;
    atomic_bool is_cancelled;

    gx_arena arena;
    gx_generation given; /* with the caller's callbacks, and copies of its lists */
    gx_generation asked; /* the same with the job's own, which the loop calls */
    void (*on_end)(void *context, size_t id, const gx_error *outcome);
    gx_task task;
    size_t goal;
    size_t context;

    int64_t *tokens; /* the prompt, and what it had generated when it last lost its sequence */
    size_t count;
    gx_sequence *sequence; /* NULL while it waits */
    bool is_suspect;       /* it was in a step that met a fault */
    bool is_finished;
    gx_error outcome;
} gx_job;

/* Checks and copies. It reads nothing that generating changes, so any thread may call it. */
gx_status gx_job_new(const gx_decoder *decoder, const gx_request *request, gx_job **out,
                     gx_error *error);

/* Copies the tokens of its sequence, which it is about to lose. */
gx_status gx_job_save(gx_job *job, gx_error *error);

bool gx_job_is_over(const gx_job *job);

/* Tells the caller of its outcome, and frees it. */
void gx_job_end(gx_job *job);

#endif
