#include "core/generate/kv/states.h"

#include <string.h>

static bool has_states(const gx_kv_cache *kv) {
    return kv->model->states.count > 0;
}

void gx_states_open(gx_kv_cache *kv, size_t interval) {
    kv->checkpoint_interval = interval;
    kv->state_copies = GX_NEW_ARRAY(kv->arena, gx_state_copies, kv->model->states.count);
    for (size_t index = 0; index < kv->model->states.count; index++) {
        size_t bytes = kv->batch * kv->model->states.items[index].row_bytes;
        kv->state_copies[index].parked = gx_arena_alloc_bulk(kv->arena, bytes);
        kv->state_copies[index].checkpoints = gx_arena_alloc_bulk(kv->arena, bytes);
    }
}

gx_status gx_states_connect(const gx_kv_cache *kv, gx_error *error) {
    for (size_t index = 0; index < kv->model->states.count; index++) {
        const gx_fixed_state *state = &kv->model->states.items[index];
        const char *present = gx_model_output(kv->model->model, state->output)->name;
        GX_TRY(gx_executor_feed_back(kv->executor, present, state->past.name, error));
    }
    return GX_OK;
}

/* Live states are read back as outputs, of which a failed run leaves none. */
static bool can_read_back(const gx_kv_cache *kv) {
    gx_tensor unused;
    return gx_executor_output_shape(kv->executor, kv->model->states.items[0].output, &unused,
                                    NULL) == GX_OK;
}

static size_t if_within(size_t length, size_t limit) {
    return length <= limit ? length : 0;
}

void gx_states_settle(gx_kv_cache *kv, size_t row) {
    if (!has_states(kv))
        return;
    size_t cached = kv->sequences[row].cached;
    gx_state_lengths *own = &kv->sequences[row].states;
    own->live = can_read_back(kv) ? if_within(own->live, cached) : 0;
    own->parked = if_within(own->parked, cached);
    own->checkpoint = if_within(own->checkpoint, cached);
}

size_t gx_states_usable(const gx_kv_cache *kv, size_t row, size_t length) {
    const gx_state_lengths *own = &kv->sequences[row].states;
    const size_t lengths[] = {own->live, own->parked, own->checkpoint};
    size_t best = has_states(kv) ? 0 : length;
    for (size_t index = 0; index < GX_COUNT(lengths); index++)
        if (if_within(lengths[index], length) > best)
            best = lengths[index];
    return best;
}

size_t gx_states_shareable(const gx_kv_cache *kv, size_t donor, size_t length) {
    return has_states(kv) ? if_within(kv->sequences[donor].states.checkpoint, length) : length;
}

void gx_states_adopt(gx_kv_cache *kv, size_t row, size_t donor) {
    for (size_t index = 0; index < kv->model->states.count; index++) {
        size_t bytes = kv->model->states.items[index].row_bytes;
        char *checkpoints = kv->state_copies[index].checkpoints;
        memcpy(checkpoints + row * bytes, checkpoints + donor * bytes, bytes);
    }
    kv->sequences[row].states.checkpoint = kv->sequences[donor].states.checkpoint;
}

gx_chunk gx_states_cut_chunk(const gx_kv_cache *kv, gx_chunk chunk, size_t position, size_t end) {
    size_t checkpoint = end - end % kv->checkpoint_interval;
    if (!has_states(kv) || checkpoint <= position || position + chunk.count < checkpoint)
        return chunk;
    return (gx_chunk){chunk.first, chunk.end, checkpoint - position, .ends_at_checkpoint = true};
}

/* A state's parked rows of the live sequences. `shape` has room for its rank. */
static gx_tensor parked_rows(const gx_kv_cache *kv, size_t index, int64_t *shape) {
    const gx_fixed_state *state = &kv->model->states.items[index];
    memcpy(shape, state->past.shape, state->past.rank * sizeof *shape);
    shape[0] = (int64_t)(kv->live_rows.end - kv->live_rows.first);
    return (gx_tensor){state->past.type, GX_MEMORY_HOST, state->past.rank, shape,
                       kv->state_copies[index].parked + kv->live_rows.first * state->row_bytes};
}

/* Copies the live states to the host, if any is of use there. */
static gx_status park(gx_kv_cache *kv, gx_error *error) {
    bool is_needed = false;
    for (size_t row = kv->live_rows.first; row < kv->live_rows.end; row++) {
        const gx_state_lengths *own = &kv->sequences[row].states;
        is_needed |= own->live > own->parked;
    }
    for (size_t index = 0; is_needed && index < kv->model->states.count; index++) {
        int64_t shape[GX_MAX_RANK];
        gx_tensor rows = parked_rows(kv, index, shape);
        gx_status status = gx_executor_copy_output(
            kv->executor, kv->model->states.items[index].output, &rows, error);
        if (status != GX_OK) {
            gx_kv_cache_forget(kv, 0);
            return status;
        }
    }
    for (size_t row = kv->live_rows.first; is_needed && row < kv->live_rows.end; row++)
        kv->sequences[row].states.parked = kv->sequences[row].states.live;
    return GX_OK;
}

/* `position` is 0, or a length that gx_states_usable() gave. */
static void restore(gx_kv_cache *kv, size_t row, size_t position) {
    gx_state_lengths *own = &kv->sequences[row].states;
    for (size_t index = 0; index < kv->model->states.count; index++) {
        size_t bytes = kv->model->states.items[index].row_bytes;
        const gx_state_copies *copies = &kv->state_copies[index];
        if (position == 0)
            memset(copies->parked + row * bytes, 0, bytes);
        else if (position != own->parked)
            memcpy(copies->parked + row * bytes, copies->checkpoints + row * bytes, bytes);
    }
    own->parked = position;
}

static size_t position_of(const gx_kv_cache *kv, size_t row) {
    return kv->sequences[row].is_idle ? 0 : kv->length - (size_t)kv->gaps[row];
}

static bool is_live(const gx_kv_cache *kv, gx_chunk chunk) {
    for (size_t row = chunk.first; row < chunk.end; row++) {
        const gx_sequence *sequence = &kv->sequences[row];
        if (!sequence->is_idle &&
            (sequence->states.live == 0 || sequence->states.live != position_of(kv, row)))
            return false;
    }
    return chunk.first == kv->live_rows.first && chunk.end == kv->live_rows.end;
}

gx_status gx_states_bind(gx_kv_cache *kv, gx_chunk chunk, gx_error *error) {
    if (!has_states(kv) || is_live(kv, chunk))
        return GX_OK;
    GX_TRY(park(kv, error));
    for (size_t row = kv->live_rows.first; row < kv->live_rows.end; row++)
        kv->sequences[row].states.live = 0;
    kv->live_rows = chunk;
    for (size_t row = chunk.first; row < chunk.end; row++) {
        size_t position = position_of(kv, row); /* a plan asks for one that was never reached */
        restore(kv, row, gx_states_usable(kv, row, position));
    }
    for (size_t index = 0; index < kv->model->states.count; index++) {
        int64_t shape[GX_MAX_RANK];
        gx_tensor rows = parked_rows(kv, index, shape);
        GX_TRY(gx_executor_set_input(kv->executor, kv->model->states.items[index].past.name, &rows,
                                     error));
    }
    return GX_OK;
}

gx_status gx_states_note_run(gx_kv_cache *kv, gx_chunk chunk, gx_error *error) {
    for (size_t row = chunk.first; row < chunk.end && has_states(kv); row++) {
        kv->sequences[row].states.live = position_of(kv, row);
        kv->sequences[row].states.parked = 0;
    }
    if (!chunk.ends_at_checkpoint)
        return GX_OK;
    GX_TRY(park(kv, error));
    for (size_t index = 0; index < kv->model->states.count; index++) {
        size_t bytes = kv->model->states.items[index].row_bytes;
        const gx_state_copies *copies = &kv->state_copies[index];
        memcpy(copies->checkpoints + chunk.first * bytes, copies->parked + chunk.first * bytes,
               (chunk.end - chunk.first) * bytes);
    }
    for (size_t row = chunk.first; row < chunk.end; row++)
        kv->sequences[row].states.checkpoint = kv->sequences[row].states.live;
    return GX_OK;
}
