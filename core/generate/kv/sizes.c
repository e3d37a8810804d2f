#include "core/generate/kv/sizes.h"

#include "base/checked.h"
#include "core/generate/kv/paged.h"

#include <string.h>

/* Each pool has two sizes: what its stores hold, and what the run adds to that. */
enum {
    HELD,
    ADDED,
    SIZES_OF_A_POOL
};

size_t gx_kv_most_tokens(const gx_kv_cache *kv, bool is_step, bool is_empty) {
    const gx_kv_model *model = kv->model;
    if (kv->operations->is_paged)
        return is_step || model->continues_by_one ? 1 : kv->chunk;
    bool takes_one = is_empty ? model->starts_with_one : model->continues_by_one;
    return takes_one || (is_step && !model->chooses_after_many) ? 1 : kv->chunk;
}

/* The tiers, and then the basis if there is one. */
static size_t count_pools(const gx_kv_cache *kv) {
    const gx_paged_cache *paged = (const gx_paged_cache *)kv;
    return kv->operations->is_paged ? paged->tiers.count + (paged->basis.stores.count > 0) : 0;
}

/* In pages for a tier, and in GX_BASIS_GROWTH rows for the basis. */
static int64_t limit_of(const gx_kv_cache *kv, size_t pool) {
    const gx_paged_cache *paged = (const gx_paged_cache *)kv;
    if (pool < paged->tiers.count)
        return (int64_t)paged->tiers.items[pool]->limit;
    size_t ids = kv->model->vocabulary > 0 ? kv->model->vocabulary : kv->batch * kv->context;
    return (int64_t)(ids + ids / 4) / GX_BASIS_GROWTH + 2;
}

size_t gx_kv_list_ranges(const gx_kv_cache *kv, gx_size_range *out, size_t room) {
    size_t count = count_pools(kv) * SIZES_OF_A_POOL;
    for (size_t index = 0; index < count && index < room; index++)
        out[index] = (gx_size_range){NULL, 0, limit_of(kv, index / SIZES_OF_A_POOL), 1};
    return count;
}

static int64_t total_of(const int64_t *own, size_t pool) {
    return gx_max(own[pool * SIZES_OF_A_POOL + HELD] + own[pool * SIZES_OF_A_POOL + ADDED], 1);
}

bool gx_kv_sizes_are_possible(const gx_kv_cache *kv, const int64_t *own) {
    for (size_t pool = 0; pool < count_pools(kv); pool++)
        if (total_of(own, pool) > limit_of(kv, pool))
            return false;
    return true;
}

static gx_status bind_caches(gx_executor *executor, const gx_cache *caches, size_t count,
                             int64_t length, gx_error *error) {
    for (size_t index = 0; index < count; index++) {
        const gx_tensor *empty = &caches[index].empty;
        int64_t shape[GX_MAX_RANK];
        memcpy(shape, empty->shape, empty->rank * sizeof *shape);
        shape[caches[index].axis] = length;
        GX_TRY(gx_executor_set_zeros(executor, caches[index].past, empty->type, empty->rank, shape,
                                     error));
    }
    return GX_OK;
}

static gx_status bind_contiguous(const gx_kv_cache *kv, gx_error *error) {
    const gx_kv_model *model = kv->model;
    for (size_t index = 0; index < model->caches.count; index++)
        GX_TRY(gx_executor_reserve_state(kv->executor, model->caches.items[index].past,
                                         (int64_t)kv->room, error));
    return bind_caches(kv->executor, model->caches.items, model->caches.count, (int64_t)kv->length,
                       error);
}

static gx_status bind_basis(gx_paged_cache *paged, gx_chunk chunk, const int64_t *own,
                            gx_error *error) {
    gx_executor *executor = paged->base.executor;
    gx_basis *basis = &paged->basis;
    const int64_t shape[] = {(int64_t)(chunk.end - chunk.first), (int64_t)chunk.count};
    basis->size = total_of(own, 0) * GX_BASIS_GROWTH;
    GX_TRY(gx_stores_resize(executor, basis->stores, GX_PAGED_BASIS_SIZE, &basis->size, error));
    GX_TRY(gx_executor_set_zeros(executor, GX_PAGED_BASIS_ROWS, GX_I32, 2, shape, error));
    GX_TRY(gx_executor_set_zeros(executor, GX_PAGED_BASIS_WRITES, GX_I32, 2, shape, error));
    return bind_caches(executor, basis->stores.items, basis->stores.count,
                       own[HELD] * GX_BASIS_GROWTH, error);
}

static gx_status bind_paged(gx_paged_cache *paged, gx_chunk chunk, const int64_t *own,
                            gx_error *error) {
    const gx_kv_cache *kv = &paged->base;
    size_t reach = kv->length + chunk.count + chunk.is_step;
    for (size_t index = 0; index < paged->tiers.count; index++, own += SIZES_OF_A_POOL) {
        gx_tier *tier = paged->tiers.items[index];
        tier->capacity = (size_t)total_of(own, 0);
        GX_TRY(gx_tier_bind(paged, tier, chunk, reach, error));
        GX_TRY(bind_caches(kv->executor, tier->stores.items, tier->stores.count,
                           own[HELD] * (int64_t)paged->page, error));
    }
    if (paged->basis.stores.count > 0)
        GX_TRY(bind_basis(paged, chunk, own, error));
    return gx_paged_bind_length(paged, error);
}

gx_status gx_kv_bind_sizes(gx_kv_cache *kv, gx_chunk chunk, const int64_t *own, gx_error *error) {
    const gx_kv_model *model = kv->model;
    int64_t shape[GX_MAX_RANK] = {(int64_t)(chunk.end - chunk.first), 1};
    GX_TRY(gx_executor_set_zeros(kv->executor, GX_DECODER_GAPS, GX_I32, 2, shape, error));
    if (model->rope.threshold > 0)
        GX_TRY(
            gx_executor_set_zeros(kv->executor, GX_DECODER_ROPE_OFFSETS, GX_I32, 2, shape, error));
    for (size_t index = 0; index < model->states.count; index++) {
        const gx_port *port = &model->states.items[index].past;
        memcpy(shape + 1, port->shape + 1, (port->rank - 1) * sizeof *shape);
        GX_TRY(
            gx_executor_set_zeros(kv->executor, port->name, port->type, port->rank, shape, error));
    }
    return kv->operations->is_paged ? bind_paged((gx_paged_cache *)kv, chunk, own, error)
                                    : bind_contiguous(kv, error);
}
