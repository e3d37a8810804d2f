#include "core/run/background.h"

#include "base/os/background.h"
#include "core/run/executor.h"

enum {
    MOST_JOBS = 256,
    MOST_COPIED_BYTES = 4096 /* of an input, whose contents may give sizes */
};

/* A segment to build, or else all that planning the main graph reads of a run. */
typedef struct job {
    struct job *next;
    gx_segment *segment;
    bool is_general;
    gx_hash key;
    gx_arena arena;
    gx_wiring wiring;
    gx_tensor_storage **inputs;
} job;

struct gx_background {
    gx_executor *executor;
    uint32_t fork_depth;

    gx_mutex lock;
    gx_condvar job_ended;
    job *jobs; /* the oldest first, which is under way; only the thread removes that */
    gx_plan_tree *_Atomic finished;
    gx_thread thread;
    bool has_thread; /* that has yet to be joined */
    atomic_bool cannot_plan;

    /* The thread's own. Its plans use the constants that are folded here. */
    gx_watch watch;
    gx_plan_context planning;
    gx_frame frame;
};

static const gx_allocator *allocator_of(const gx_background *background) {
    return background->executor->devices.allocator;
}

static void free_job(const gx_background *background, job *work) {
    gx_arena_free(&work->arena);
    gx_release(allocator_of(background), work);
}

/* ---- On its thread ---- */

/* One core is left to the runs. */
static size_t count_threads(const gx_background *background) {
    size_t threads = background->executor->options.threads;
    return threads > 1 ? threads - 1 : 1;
}

static gx_status lend(gx_background *background, job *work) {
    gx_frame *frame = &background->frame;
    GX_TRY(gx_frame_reserve(frame, frame->input_count, NULL));
    for (size_t input = 0; input < frame->input_count; input++)
        frame->storages[input] = work->inputs[input];
    background->planning.wiring = &work->wiring;
    return GX_OK;
}

static bool serves(gx_background *background, const gx_plan_tree *tree, job *work) {
    bool fits = false;
    return !work->segment && work->is_general == tree->segment->is_general &&
           gx_hash_equal(tree->wiring, work->wiring.hash) && lend(background, work) == GX_OK &&
           gx_segment_fits(&background->planning, tree->segment, &background->frame, &fits, NULL) ==
               GX_OK &&
           fits;
}

/* The lock is held for one job at a time, so that a run never waits for long. */
static void drop_served_jobs(gx_background *background, const gx_plan_tree *tree) {
    for (size_t kept = 1;;) {
        gx_mutex_lock(&background->lock);
        job **link = &background->jobs;
        for (size_t place = 0; *link && place < kept; place++)
            link = &(*link)->next;
        job *work = *link;
        bool is_served = work && serves(background, tree, work);
        if (is_served)
            *link = work->next;
        gx_mutex_unlock(&background->lock);
        if (!work)
            return;
        if (is_served)
            free_job(background, work);
        kept += !is_served;
    }
}

static gx_status plan_and_build(gx_background *background, job *work, gx_plan_tree *tree) {
    gx_plan_request request = {background->executor->model->graph, &background->frame,
                               .is_general = work->is_general};
    gx_segment *segment = NULL;
    GX_TRY(lend(background, work));
    GX_TRY(gx_segment_plan(&background->planning, &request, tree, NULL, &segment, NULL));
    GX_TRY(gx_segment_build(segment, count_threads(background), &background->watch, NULL));
    tree->segment = segment;
    return GX_OK;
}

/* After a failure the runs do their own planning, and so report it if it comes again. */
static void make_plan(gx_background *background, job *work) {
    gx_plan_tree *tree = gx_plan_tree_new(allocator_of(background), work->wiring.hash);
    gx_status status = tree ? plan_and_build(background, work, tree) : GX_NO_MEMORY;
    if (status == GX_OK)
        drop_served_jobs(background, tree);
    else if (status != GX_CANCELLED)
        background->cannot_plan = true;
    if (!tree)
        return;
    gx_mutex_lock(&background->lock);
    tree->next = background->finished;
    background->finished = tree;
    gx_mutex_unlock(&background->lock);
}

static void do_job(gx_background *background, job *work) {
    if (!work->segment)
        make_plan(background, work);
    else if (gx_segment_build(work->segment, count_threads(background), &background->watch, NULL))
        atomic_compare_exchange_strong(&work->segment->readiness, &(gx_readiness){GX_BUILDING},
                                       GX_FAILED);
}

static void *work_off(void *context) {
    gx_background *background = context;
    gx_background_enter();
    gx_mutex_lock(&background->lock);
    while (background->jobs) {
        job *work = background->jobs;
        gx_mutex_unlock(&background->lock);
        if (!gx_is_exiting())
            do_job(background, work);
        gx_mutex_lock(&background->lock);
        background->jobs = work->next;
        free_job(background, work);
        background->watch.is_cancelled = false;
        gx_condvar_broadcast(&background->job_ended);
    }
    gx_mutex_unlock(&background->lock);
    gx_background_leave();
    return NULL;
}

static bool is_exiting(void *context) {
    (void)context;
    return gx_is_exiting();
}

/* ---- On the executor's ---- */

/* NULL also in a forked child, which has neither the thread nor a GPU. */
static gx_background *existing(const gx_executor *executor) {
    gx_background *background = executor->background;
    return background && background->fork_depth == gx_fork_depth() ? background : NULL;
}

static gx_background *ensure(gx_executor *executor) {
    if (executor->background)
        return existing(executor);
    const gx_allocator *allocator = executor->devices.allocator;
    gx_background *made = gx_allocate(allocator, 1, sizeof *made);
    if (!made)
        return NULL;
    made->executor = executor;
    made->fork_depth = gx_fork_depth();
    gx_mutex_init(&made->lock);
    gx_condvar_init(&made->job_ended);
    made->watch.should_stop = is_exiting;
    made->planning = executor->planning;
    made->planning.watch = &made->watch;
    made->planning.folded = (gx_table){0};
    gx_arena_init(&made->planning.scratch, allocator);
    gx_arena_init(&made->planning.constants, allocator);
    made->frame = (gx_frame){&executor->devices, executor->main.frame.input_count};
    executor->background = made;
    return made;
}

static void join_thread(gx_background *background) {
    if (background->has_thread)
        gx_thread_join(background->thread);
    background->has_thread = false;
}

/* Takes the job, whatever it returns. The thread lasts for as long as there are jobs. */
static bool submit(gx_background *background, job *work) {
    gx_mutex_lock(&background->lock);
    bool has_ended = !background->jobs;
    job **last = &background->jobs;
    while (*last)
        last = &(*last)->next;
    *last = work;
    gx_mutex_unlock(&background->lock);
    if (!has_ended)
        return true;
    join_thread(background);
    background->has_thread = gx_thread_start(&background->thread, work_off, background);
    if (!background->has_thread) {
        background->jobs = NULL;
        free_job(background, work);
    }
    return background->has_thread;
}

static job *new_job(const gx_background *background) {
    job *work = background ? gx_allocate(allocator_of(background), 1, sizeof *work) : NULL;
    if (work)
        gx_arena_init(&work->arena, allocator_of(background));
    return work;
}

bool gx_background_build(gx_executor *executor, gx_segment *segment) {
    gx_background *background = ensure(executor);
    job *work = new_job(background);
    if (!work)
        return false;
    work->segment = segment;
    segment->readiness = GX_BUILDING;
    return submit(background, work);
}

static bool has_short_contents(const gx_tensor_storage *storage) {
    return storage->is_on_host && gx_dtype_is_flat(storage->tensor.type) &&
           storage->bytes <= MOST_COPIED_BYTES;
}

/* Runs that differ only in their contents count as one, since few plans depend on those. */
static gx_hash key_of(const gx_invocation *call) {
    gx_hash key = call->executor->wiring.hash;
    for (size_t input = 0; input < call->frame->input_count; input++) {
        const gx_tensor_storage *storage = call->frame->storages[input];
        key = gx_hash_integer(key, storage ? storage->tensor.rank : SIZE_MAX);
        if (storage)
            key = gx_hash_bytes(key, storage->shape, storage->tensor.rank * sizeof *storage->shape);
    }
    return key;
}

static bool wants(gx_background *background, gx_hash key) {
    gx_mutex_lock(&background->lock);
    const job *other = background->jobs;
    size_t count = 0;
    for (; other && !gx_hash_equal(other->key, key); other = other->next)
        count++;
    gx_mutex_unlock(&background->lock);
    return !other && count < MOST_JOBS;
}

static gx_tensor_storage *copy_input(const gx_tensor_storage *storage, gx_arena *arena) {
    gx_tensor_storage *copy = GX_NEW(arena, gx_tensor_storage);
    const gx_tensor *tensor = &storage->tensor;
    copy->devices = storage->devices;
    copy->bytes = storage->bytes;
    copy->tensor = (gx_tensor){tensor->type, GX_MEMORY_HOST, tensor->rank, copy->shape};
    for (size_t axis = 0; axis < tensor->rank; axis++)
        copy->shape[axis] = tensor->shape[axis];
    copy->is_on_host = has_short_contents(storage);
    if (copy->is_on_host)
        copy->tensor.data = gx_tensor_clone(arena, tensor).data;
    return copy;
}

typedef struct snapshot {
    const gx_invocation *call;
    job *work;
} snapshot;

static gx_status take_snapshot(void *context, gx_error *error) {
    (void)error;
    const gx_invocation *call = ((snapshot *)context)->call;
    job *work = ((snapshot *)context)->work;
    gx_wiring_copy(&work->wiring, &call->executor->wiring, &work->arena);
    work->inputs = GX_NEW_ARRAY(&work->arena, gx_tensor_storage *, call->frame->input_count);
    for (size_t input = 0; input < call->frame->input_count; input++)
        if (call->frame->storages[input])
            work->inputs[input] = copy_input(call->frame->storages[input], &work->arena);
    return GX_OK;
}

/* Planning a routine would otherwise join its device's cache, on the wrong thread. */
static bool join_weight_caches(gx_device_set *devices) {
    for (size_t index = 0; index < devices->count; index++)
        if (!devices->items[index].weight_cache &&
            gx_device_join_weight_cache(&devices->items[index], NULL) != GX_OK)
            return false;
    return true;
}

bool gx_background_plan(const gx_invocation *call, bool is_general) {
    gx_background *background = ensure(call->executor);
    if (!background || background->cannot_plan || !join_weight_caches(&call->executor->devices))
        return false;
    gx_hash key = gx_hash_integer(key_of(call), is_general);
    if (!wants(background, key))
        return true;
    job *work = new_job(background);
    if (!work)
        return false;
    work->key = key;
    work->is_general = is_general;
    if (gx_arena_guard(&work->arena, take_snapshot, &(snapshot){call, work}, NULL) == GX_OK)
        return submit(background, work);
    free_job(background, work);
    return false;
}

gx_plan_tree *gx_background_take_plans(gx_executor *executor) {
    if (!executor->background || !executor->background->finished || !existing(executor))
        return NULL;
    gx_mutex_lock(&executor->background->lock);
    gx_plan_tree *plans = atomic_exchange(&executor->background->finished, NULL);
    gx_mutex_unlock(&executor->background->lock);
    return plans;
}

static bool is_for(const job *work, const gx_plan_tree *tree) {
    return !tree || (work->segment && work->segment->tree == tree);
}

void gx_background_abandon(gx_executor *executor, const gx_plan_tree *tree) {
    gx_background *background = existing(executor);
    if (!background)
        return;
    gx_mutex_lock(&background->lock);
    for (job *before = background->jobs; before && before->next;) {
        job *work = before->next;
        if (!is_for(work, tree)) {
            before = work;
            continue;
        }
        before->next = work->next;
        free_job(background, work);
    }
    while (background->jobs && is_for(background->jobs, tree)) {
        background->watch.is_cancelled = true;
        gx_condvar_wait(&background->job_ended, &background->lock);
    }
    gx_mutex_unlock(&background->lock);
}

void gx_background_finish(gx_executor *executor) {
    if (existing(executor))
        join_thread(executor->background);
}

void gx_background_free(gx_executor *executor) {
    gx_background *background = existing(executor);
    if (!background)
        return;
    join_thread(background);
    gx_frame_clear(&background->frame);
    gx_arena_free(&background->planning.scratch);
    gx_arena_free(&background->planning.constants);
    gx_condvar_destroy(&background->job_ended);
    gx_mutex_destroy(&background->lock);
    gx_release(executor->devices.allocator, background);
    executor->background = NULL;
}
