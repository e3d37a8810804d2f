/* What a scheduler does between steps: it seats jobs in the order that they came, reads their
 * prompts, and finds them pages. The oldest job can take any other's, so it always gets on. */
#include "core/generate/scheduler.h"

#include "base/checked.h"

#include <string.h>

static gx_kv_cache *cache_of(const gx_scheduler *scheduler) {
    return &scheduler->paged->base;
}

static size_t row_of(const gx_scheduler *scheduler, const gx_job *job) {
    return (size_t)(job->sequence - cache_of(scheduler)->sequences);
}

/* The tokens that must be read before the job can join a step. */
static size_t unread_tokens(const gx_job *job) {
    const gx_sequence *sequence = job->sequence;
    return sequence->count - gx_size_min(sequence->cached + 1, sequence->count);
}

static bool can_step(const gx_job *job) {
    return job && unread_tokens(job) == 0;
}

static void add_count(gx_scheduler *scheduler, uint64_t *count, size_t more) {
    gx_mutex_lock(&scheduler->lock);
    *count += more;
    gx_mutex_unlock(&scheduler->lock);
}

static void flush(const gx_scheduler *scheduler) {
    if (scheduler->serving.on_flush)
        scheduler->serving.on_flush(scheduler->serving.context);
}

/* ---- Leaving ---- */

static void leave_seat(gx_scheduler *scheduler, gx_job *job) {
    size_t row = row_of(scheduler, job);
    gx_paged_settle(scheduler->paged, row);
    scheduler->seats[row] = (gx_seat){NULL, ++scheduler->departures};
    scheduler->taken--;
    job->sequence = NULL;
}

void gx_scheduler_end_job(gx_scheduler *scheduler, gx_job *job) {
    if (job->sequence)
        leave_seat(scheduler, job);
    scheduler->is_short = false;
    gx_mutex_lock(&scheduler->lock);
    *(job->older ? &job->older->younger : &scheduler->oldest) = job->younger;
    *(job->younger ? &job->younger->older : &scheduler->youngest) = job->older;
    gx_mutex_unlock(&scheduler->lock);
    gx_job_end(job);
    flush(scheduler);
}

/* The job waits again, and later goes on from whatever is still cached of it. */
static void suspend(gx_scheduler *scheduler, gx_job *job) {
    if (gx_job_save(job, &job->outcome) == GX_OK)
        leave_seat(scheduler, job);
    else
        gx_scheduler_end_job(scheduler, job);
}

static void end_for_shortage(gx_scheduler *scheduler, gx_job *job) {
    gx_fail(&job->outcome, GX_POOL_EMPTY,
            "the cache's pool is too small for this request alone, which stops at %zu tokens",
            job->sequence->count);
    gx_scheduler_end_job(scheduler, job);
}

/* Only this thread takes jobs out of the queue, so they outlive the lock. */
static void end_cancelled(gx_scheduler *scheduler) {
    gx_mutex_lock(&scheduler->lock);
    gx_job *job = scheduler->has_cancelled ? scheduler->oldest : NULL;
    scheduler->has_cancelled = false;
    while (job) {
        gx_job *younger = job->younger;
        if (job->is_cancelled) {
            gx_mutex_unlock(&scheduler->lock);
            gx_scheduler_end_job(scheduler, job);
            gx_mutex_lock(&scheduler->lock);
        }
        job = younger;
    }
    gx_mutex_unlock(&scheduler->lock);
}

/* ---- Pages ---- */

/* The free seat that was left longest ago, or `seat_count`. */
static size_t find_stalest(const gx_scheduler *scheduler, bool needs_pages) {
    size_t best = scheduler->seat_count;
    for (size_t row = 0; row < scheduler->seat_count; row++) {
        const gx_seat *seat = &scheduler->seats[row];
        if (seat->job || (needs_pages && cache_of(scheduler)->sequences[row].cached == 0))
            continue;
        if (best == scheduler->seat_count || seat->left_at < scheduler->seats[best].left_at)
            best = row;
    }
    return best;
}

/* Lets go of the last page of a sequence that no job has, if there is any. */
static bool evict_page(gx_scheduler *scheduler) {
    gx_kv_cache *kv = cache_of(scheduler);
    size_t row = find_stalest(scheduler, true);
    if (row == scheduler->seat_count)
        return false;
    size_t last = kv->sequences[row].cached - 1;
    gx_kv_cache_rewind(kv, row, last - last % scheduler->paged->page);
    return true;
}

static gx_job *youngest_seated(const gx_scheduler *scheduler, gx_job *youngest) {
    for (size_t row = 0; row < scheduler->seat_count; row++) {
        gx_job *job = scheduler->seats[row].job;
        if (job && job->task.number > youngest->task.number)
            youngest = job;
    }
    return youngest;
}

/* For a job's next `count` tokens. False if that has cost the job its own seat. */
static bool find_pages(gx_scheduler *scheduler, gx_job *job, size_t count) {
    while (!gx_paged_extend(scheduler->paged, row_of(scheduler, job), count)) {
        if (evict_page(scheduler))
            continue;
        if (scheduler->taken == 1) {
            end_for_shortage(scheduler, job);
            return false;
        }
        gx_job *victim = youngest_seated(scheduler, job);
        bool is_own = victim == job;
        add_count(scheduler, &scheduler->counts.preemptions, 1);
        suspend(scheduler, victim);
        scheduler->is_short = true;
        if (is_own)
            return false;
    }
    return true;
}

/* ---- Joining ---- */

static size_t common_start(const gx_sequence *sequence, const gx_job *job) {
    size_t end = gx_size_min(sequence->cached, job->count);
    size_t common = 0;
    while (common < end && sequence->tokens[common] == job->tokens[common])
        common++;
    return common;
}

/* A free seat whose sequence the job continues, as a chat's next turn does, or else the stalest. */
static size_t choose_seat(const gx_scheduler *scheduler, const gx_job *job) {
    size_t best = find_stalest(scheduler, false);
    size_t longest = 0;
    for (size_t row = 0; row < scheduler->seat_count; row++) {
        const gx_sequence *sequence = &cache_of(scheduler)->sequences[row];
        size_t common = scheduler->seats[row].job ? 0 : common_start(sequence, job);
        if (common > longest && sequence->cached - common < scheduler->paged->page) {
            best = row;
            longest = common;
        }
    }
    return best;
}

static void take_seat(gx_scheduler *scheduler, gx_job *job, size_t row) {
    gx_kv_cache *kv = cache_of(scheduler);
    gx_sequence *sequence = &kv->sequences[row];
    gx_kv_cache_rewind(kv, row, common_start(sequence, job));
    memcpy(sequence->tokens, job->tokens, job->count * sizeof *job->tokens);
    sequence->count = job->count;
    sequence->goal = job->goal;
    sequence->is_idle = false;
    sequence->task = job->task;
    gx_kv_cache_review_sequence(kv, row);
    gx_paged_settle(scheduler->paged, row);
    scheduler->seats[row].job = job;
    scheduler->taken++;
    job->sequence = sequence;
}

static gx_job *oldest_waiting(gx_scheduler *scheduler) {
    gx_mutex_lock(&scheduler->lock);
    gx_job *job = scheduler->oldest;
    while (job && job->sequence)
        job = job->younger;
    gx_mutex_unlock(&scheduler->lock);
    return job;
}

/* Whether the job could share a page that the pack has yet to fill. */
static bool shares_with_pack(const gx_scheduler *scheduler, const gx_job *job) {
    const gx_pack *pack = &scheduler->paged->pack;
    size_t page = scheduler->paged->page;
    for (size_t index = 0; index < pack->piece_count; index++) {
        const gx_sequence *reader = &cache_of(scheduler)->sequences[pack->pieces[index].first];
        size_t end = reader->cached - reader->cached % page + page;
        if (end <= gx_size_min(reader->count, job->count) &&
            memcmp(reader->tokens, job->tokens, end * sizeof *job->tokens) == 0)
            return true;
    }
    return false;
}

/* Seats the job that has waited longest, if there are pages for all its prompt. */
static gx_job *admit(gx_scheduler *scheduler) {
    if (scheduler->taken == scheduler->seat_count || (scheduler->is_short && scheduler->taken > 0))
        return NULL;
    gx_job *job = oldest_waiting(scheduler);
    if (!job || shares_with_pack(scheduler, job))
        return NULL;
    size_t row = choose_seat(scheduler, job);
    take_seat(scheduler, job, row);
    bool has_pages = gx_paged_admit(scheduler->paged, row);
    while (!has_pages && evict_page(scheduler))
        has_pages = gx_paged_claim_prompt(scheduler->paged, row);
    scheduler->is_short = !has_pages;
    if (has_pages)
        return job;
    if (scheduler->taken == 1)
        end_for_shortage(scheduler, job);
    else
        leave_seat(scheduler, job);
    return NULL;
}

/* ---- Prompts ---- */

static gx_job *find_reader(const gx_scheduler *scheduler) {
    for (size_t row = 0; row < scheduler->seat_count; row++)
        if (scheduler->seats[row].job && unread_tokens(scheduler->seats[row].job) > 0)
            return scheduler->seats[row].job;
    return NULL;
}

/* A fault ends only this job. The settings are those of no sequence, so that the plans of prompts
 * do not depend on how the last step chose. */
static gx_status read_piece(gx_scheduler *scheduler, gx_loop *loop, gx_job *job, size_t count,
                            gx_error *error) {
    size_t row = row_of(scheduler, job);
    gx_chunk chunk = {row, row + 1, count};
    loop->kv->rows = 0;
    GX_TRY(gx_loop_begin(loop, error));
    GX_TRY(gx_loop_feed_back(loop, error));
    GX_TRY(gx_paged_bind_prompt(scheduler->paged, chunk, error));
    add_count(scheduler, &scheduler->counts.prompt_tokens, count);
    job->is_suspect = false;
    gx_status status = gx_loop_take(loop, chunk, error);
    if (status != GX_FAULT)
        return status;
    job->outcome = *error;
    gx_scheduler_end_job(scheduler, job);
    return GX_OK;
}

/* Whether the next step is to take the prompts along. The suspects of a fault run alone. */
static bool will_pack(const gx_scheduler *scheduler) {
    bool has_step = false;
    for (size_t row = 0; row < scheduler->seat_count; row++) {
        const gx_job *job = scheduler->seats[row].job;
        if (job && job->is_suspect)
            return false;
        has_step |= can_step(job);
    }
    return has_step && scheduler->paged->pack.tile > 0;
}

/* No job loses its seat for a piece. False if the pack is full, or the pool. */
static bool pack_piece(gx_scheduler *scheduler, const gx_job *job) {
    gx_pack *pack = &scheduler->paged->pack;
    size_t row = row_of(scheduler, job);
    size_t count = gx_size_min(unread_tokens(job), cache_of(scheduler)->chunk - pack->token_count);
    scheduler->has_news = true;
    if (count == 0)
        return true;
    while (!gx_paged_extend(scheduler->paged, row, count))
        if (!evict_page(scheduler))
            return false;
    gx_pack_add(pack, row, count);
    return pack->token_count < cache_of(scheduler)->chunk && pack->piece_count < GX_MOST_PIECES;
}

/* Once the step has its rows. */
static void pack_prompts(gx_scheduler *scheduler) {
    for (size_t row = cache_of(scheduler)->rows; row < scheduler->seat_count; row++)
        if (scheduler->seats[row].job && !pack_piece(scheduler, scheduler->seats[row].job))
            return;
    const gx_job *job = admit(scheduler);
    while (job && pack_piece(scheduler, job))
        job = admit(scheduler);
}

/* Reads each piece in a run of its own. One prompt is finished before the next is admitted, so that
 * the next can share its pages. */
static gx_status read_prompts(gx_scheduler *scheduler, gx_loop *loop, gx_error *error) {
    const gx_kv_cache *kv = loop->kv;
    for (size_t budget = kv->chunk; budget > 0 && !will_pack(scheduler);) {
        gx_job *job = find_reader(scheduler);
        job = job ? job : admit(scheduler);
        if (!job)
            return GX_OK;
        size_t count = gx_size_min(unread_tokens(job), kv->model->continues_by_one ? 1 : budget);
        if (count > 0 && find_pages(scheduler, job, count))
            GX_TRY(read_piece(scheduler, loop, job, count, error));
        budget -= count;
        if (budget == 0)
            scheduler->has_news = true;
    }
    return GX_OK;
}

/* ---- Steps ---- */

/* A job that has crossed the switch of Long RoPE is read again, as one that comes back is. */
static void prepare_for_step(gx_scheduler *scheduler, gx_job *job) {
    gx_kv_cache *kv = cache_of(scheduler);
    size_t row = row_of(scheduler, job);
    if (gx_kv_cache_is_stale(kv, row, 0)) {
        suspend(scheduler, job);
        scheduler->is_short = false;
        scheduler->has_news = true;
        return;
    }
    gx_kv_cache_review_sequence(kv, row);
    job->sequence->goal = job->goal;
    job->sequence->is_idle = false;
    find_pages(scheduler, job, 1);
}

static void swap_seats(gx_scheduler *scheduler, size_t row, size_t other) {
    gx_sequence *sequences = cache_of(scheduler)->sequences;
    gx_seat *seats = scheduler->seats;
    gx_seat seat = seats[row];
    seats[row] = seats[other];
    seats[other] = seat;
    gx_paged_swap(scheduler->paged, row, other);
    seat.job->sequence = &sequences[other];
    if (seats[row].job)
        seats[row].job->sequence = &sequences[row];
}

/* Adds a sequence to the `rows` of the next steps. The longest come first, so that a GPU's
 * attention does not end on them. */
static void bring_forward(gx_scheduler *scheduler, size_t row) {
    gx_kv_cache *kv = cache_of(scheduler);
    size_t place = kv->rows++;
    if (row != place)
        swap_seats(scheduler, row, place);
    for (; place > 0 && kv->sequences[place - 1].cached < kv->sequences[place].cached; place--)
        swap_seats(scheduler, place, place - 1);
}

/* The suspects of a fault take a step each alone, which tells whose it was. */
static void gather_rows(gx_scheduler *scheduler) {
    const gx_seat *seats = scheduler->seats;
    cache_of(scheduler)->rows = 0;
    for (size_t row = 0; row < scheduler->seat_count; row++) {
        if (!can_step(seats[row].job) || !seats[row].job->is_suspect)
            continue;
        seats[row].job->is_suspect = false;
        scheduler->has_news = true;
        bring_forward(scheduler, row);
        return;
    }
    for (size_t row = 0; row < scheduler->seat_count; row++)
        if (can_step(seats[row].job))
            bring_forward(scheduler, row);
}

static void blame(gx_scheduler *scheduler, const gx_error *fault) {
    const gx_pack *pack = &scheduler->paged->pack;
    size_t rows = cache_of(scheduler)->rows;
    for (size_t row = 0; row < rows; row++)
        scheduler->seats[row].job->is_suspect = true;
    for (size_t index = 0; index < pack->piece_count; index++)
        scheduler->seats[pack->pieces[index].first].job->is_suspect = true;
    if (rows + pack->piece_count == 1)
        scheduler->seats[0].job->outcome = *fault;
}

static gx_status run_steps(gx_scheduler *scheduler, gx_loop *loop, gx_error *error) {
    gx_kv_cache *kv = loop->kv;
    for (size_t row = 0; row < scheduler->seat_count; row++)
        if (can_step(scheduler->seats[row].job))
            prepare_for_step(scheduler, scheduler->seats[row].job);
    bool packs = will_pack(scheduler);
    gather_rows(scheduler);
    if (kv->rows == 0)
        return GX_OK;
    if (packs)
        pack_prompts(scheduler);
    gx_kv_cache_review(kv, 0);
    GX_TRY(gx_loop_begin(loop, error));
    GX_TRY(gx_paged_line_up(scheduler->paged, error));
    GX_TRY(gx_loop_take(loop, (gx_chunk){0, kv->rows, 1, true}, error));
    gx_status status = gx_loop_run_steps(loop, error);
    if (status != GX_FAULT)
        return status;
    blame(scheduler, error);
    return GX_OK;
}

static void note_step(void *context) {
    gx_scheduler *scheduler = context;
    add_count(scheduler, &scheduler->counts.steps, 1);
    size_t packed = scheduler->paged->pack.token_count;
    add_count(scheduler, &scheduler->counts.prompt_tokens, packed);
    add_count(scheduler, &scheduler->counts.packed_tokens, packed);
    gx_pack_finish(scheduler->paged, true);
    add_count(scheduler, &scheduler->counts.step_tokens, cache_of(scheduler)->rows);
    flush(scheduler);
}

/* ---- A round ---- */

/* A run has failed, and the cache may be lost. Where memory ran out the jobs try again, with half
 * as many sequences, until one has failed alone. */
static void start_afresh(gx_scheduler *scheduler, const gx_error *failure) {
    size_t held = 0;
    for (size_t row = 0; row < scheduler->seat_count; row++)
        held += cache_of(scheduler)->sequences[row].count > 0;
    bool retries = failure->status == GX_NO_MEMORY && held > 1;
    for (size_t row = 0; row < scheduler->seat_count; row++) {
        gx_job *job = scheduler->seats[row].job;
        if (job && retries) {
            add_count(scheduler, &scheduler->counts.preemptions, 1);
            suspend(scheduler, job);
        } else if (job) {
            job->outcome = *failure;
            gx_scheduler_end_job(scheduler, job);
        }
    }
    if (retries)
        scheduler->seat_count = held / 2;
    (void)gx_paged_clear(scheduler->paged, NULL); /* the next run would fail as this does */
}

void gx_scheduler_run_round(gx_scheduler *scheduler) {
    gx_decoder *decoder = scheduler->decoder;
    gx_loop loop = {decoder,   decoder->kv, &decoder->sampler, &scheduler->has_news,
                    note_step, scheduler};
    gx_error error;
    end_cancelled(scheduler);
    gx_status status = read_prompts(scheduler, &loop, &error);
    if (status == GX_OK)
        status = run_steps(scheduler, &loop, &error);
    gx_pack_finish(scheduler->paged, false);
    for (size_t row = 0; row < scheduler->seat_count; row++)
        if (scheduler->seats[row].job && gx_job_is_over(scheduler->seats[row].job))
            gx_scheduler_end_job(scheduler, scheduler->seats[row].job);
    if (status != GX_OK)
        start_afresh(scheduler, &error);
}
