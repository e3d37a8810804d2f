/* The model's own caches, fed back as they are. Where they allow gaps, every prompt is prefilled
 * whole, the short ones with padding that their steps then overwrite. Elsewhere prefill stops with
 * the shortest prompt, and the longer ones go on a token a step while the others generate. */
#include "core/generate/kv/kv_cache.h"

#include "base/checked.h"
#include "core/generate/kv/states.h"

static gx_status connect_caches(gx_kv_cache *kv, gx_error *error) {
    for (size_t index = 0; index < kv->model->caches.count; index++) {
        const gx_cache *cache = &kv->model->caches.items[index];
        GX_TRY(gx_executor_feed_back(kv->executor, cache->present, cache->past, error));
    }
    return GX_OK;
}

/* Should this fail halfway, the caches count as empty. */
static gx_status truncate_caches(gx_kv_cache *kv, size_t length, gx_error *error) {
    if (length == kv->length && length > 0)
        return GX_OK;
    gx_status status = GX_OK;
    for (size_t index = 0; status == GX_OK && index < kv->model->caches.count; index++) {
        const gx_cache *cache = &kv->model->caches.items[index];
        status = kv->length == 0
                     ? gx_executor_set_input(kv->executor, cache->past, &cache->empty, error)
                     : gx_executor_truncate_state(kv->executor, cache->past, cache->axis,
                                                  (int64_t)length, error);
    }
    gx_kv_cache_forget(kv, status == GX_OK ? length : 0);
    return status;
}

static gx_status reserve_caches(gx_kv_cache *kv, gx_error *error) {
    for (size_t index = 0; index < kv->model->caches.count; index++)
        GX_TRY(gx_executor_reserve_state(kv->executor, kv->model->caches.items[index].past,
                                         (int64_t)kv->room, error));
    return GX_OK;
}

/* The column of the first step's last token. */
static size_t prefill_end(const gx_kv_cache *kv) {
    size_t longest = 0;
    size_t shortest = SIZE_MAX;
    for (size_t row = 0; row < kv->batch; row++) {
        const gx_sequence *sequence = &kv->sequences[row];
        if (sequence->count > longest)
            longest = sequence->count;
        if (sequence->count < sequence->goal)
            shortest = gx_size_min(shortest, sequence->count);
    }
    return (kv->model->allows_gaps ? longest : gx_size_min(shortest, longest)) - 1;
}

/* The most tokens that the next run can take. */
static size_t most_at_once(const gx_kv_cache *kv) {
    bool takes_one = kv->length > 0 ? kv->model->continues_by_one : kv->model->starts_with_one;
    return takes_one ? 1 : kv->chunk;
}

/* The first step takes the last chunk of the prompts along, unless they end in different places. */
static size_t most_in_first_step(const gx_kv_cache *kv) {
    for (size_t row = 1; row < kv->batch && kv->model->allows_gaps; row++)
        if (kv->sequences[row].count != kv->sequences[0].count)
            return 1;
    return kv->model->chooses_after_many ? most_at_once(kv) : 1;
}

/* The most tokens, up to `length`, after which the fixed-size states of all sequences can go on. */
static size_t common_start(const gx_kv_cache *kv, size_t length) {
    for (size_t before = SIZE_MAX; length != before;) {
        before = length;
        for (size_t row = 0; row < kv->batch; row++)
            length = gx_states_usable(kv, row, length);
    }
    return length;
}

static gx_status begin_prefill(gx_kv_cache *kv, gx_error *error) {
    size_t start = prefill_end(kv);
    for (size_t row = 0; row < kv->batch; row++) {
        const gx_sequence *sequence = &kv->sequences[row];
        kv->gaps[row] = 0;
        if (sequence->cached < sequence->count - 1)
            start = gx_size_min(start, sequence->cached);
    }
    GX_TRY(reserve_caches(kv, error));
    return truncate_caches(kv, common_start(kv, start), error);
}

static gx_chunk next_chunk(const gx_kv_cache *kv) {
    size_t left = prefill_end(kv) - kv->length;
    gx_chunk chunk = {0, kv->batch, gx_size_min(most_at_once(kv), left)};
    if (left < most_in_first_step(kv))
        chunk = (gx_chunk){0, kv->batch, left + 1, true};
    return gx_states_cut_chunk(kv, chunk, kv->length, prefill_end(kv));
}

static gx_status prepare_chunk(gx_kv_cache *kv, gx_chunk *out, gx_error *error) {
    (void)error;
    *out = next_chunk(kv);
    for (size_t row = 0; row < kv->batch && out->is_step && kv->model->allows_gaps; row++)
        kv->gaps[row] = (int32_t)(kv->length + out->count - kv->sequences[row].count);
    return GX_OK;
}

/* Sets each cache to as many zeros as the length says. */
static gx_status bind_zeros(void *context, gx_error *error) {
    gx_kv_cache *kv = context;
    for (size_t index = 0; index < kv->model->caches.count; index++) {
        const gx_cache *cache = &kv->model->caches.items[index];
        gx_tensor zeros = cache->empty;
        int64_t shape[GX_MAX_RANK];
        for (size_t axis = 0; axis < zeros.rank; axis++)
            shape[axis] = axis == cache->axis ? (int64_t)kv->length : zeros.shape[axis];
        GX_TRY(gx_tensor_make(kv->arena, zeros.type, zeros.rank, shape, &zeros, error));
        GX_TRY(gx_executor_set_input(kv->executor, cache->past, &zeros, error));
    }
    return GX_OK;
}

static gx_status prepare_plan(gx_kv_cache *kv, bool is_prefill, gx_chunk *out, gx_error *error) {
    kv->length = is_prefill && !kv->model->starts_with_one ? 0 : prefill_end(kv);
    for (size_t row = 0; row < kv->batch; row++)
        kv->gaps[row] = 0;
    *out = next_chunk(kv);
    GX_TRY(reserve_caches(kv, error));
    return gx_arena_guard(kv->arena, bind_zeros, kv, error);
}

/* ---- The executor grows these caches itself, and the next prefill cuts them ---- */

static gx_status prepare_step(gx_kv_cache *kv, gx_error *error) {
    (void)kv;
    (void)error;
    return GX_OK;
}

static bool is_ready(const gx_kv_cache *kv) {
    (void)kv;
    return true;
}

static gx_status finish(gx_kv_cache *kv, gx_status status, gx_error *error) {
    (void)kv;
    (void)error;
    return status;
}

static void leave_to_prefill(gx_kv_cache *kv, size_t row) {
    (void)kv;
    (void)row;
}

static void close_caches(gx_kv_cache *kv) {
    (void)kv;
}

const gx_kv_operations gx_contiguous_operations = {.connect = connect_caches,
                                                   .begin_prefill = begin_prefill,
                                                   .prepare_chunk = prepare_chunk,
                                                   .prepare_step = prepare_step,
                                                   .is_ready = is_ready,
                                                   .truncate = truncate_caches,
                                                   .finish = finish,
                                                   .rewind = leave_to_prefill,
                                                   .fork = leave_to_prefill,
                                                   .prepare_plan = prepare_plan,
                                                   .close = close_caches};
