#include "core/storage/lane.h"

#include <inttypes.h>
#include <string.h>

enum {
    LARGEST_EXACT_BUCKET = 8,
    FEWEST_PARAMETERS = 256,
    MOST_ZEROS = 1 << 20
};

/* For a value above the exact buckets. */
static int64_t bucket_width(int64_t value) {
    int top_bit = 63 - __builtin_clzll((unsigned long long)value - 1);
    return INT64_C(1) << (top_bit - 2);
}

int64_t gx_bucket_low(int64_t value) {
    if (value <= LARGEST_EXACT_BUCKET)
        return value;
    return value - (value - 1) % bucket_width(value);
}

int64_t gx_bucket_high(int64_t value) {
    if (value <= LARGEST_EXACT_BUCKET || value > INT64_MAX / 2)
        return value;
    return gx_bucket_low(value) - 1 + bucket_width(value);
}

/* These three are called under the lock of the model's pools, which keeps a donor open. */
static void init_lane(gx_lane *lane, gx_opened_device opened, size_t index, const gx_lanes *lanes,
                      gx_statistics *statistics) {
    *lane = (gx_lane){opened.backend, opened.device, opened.backend->info(opened.device),
                      index,          statistics,    .lanes = lanes};
    if (lane->backend == &gx_webgpu_backend) {
        lane->next_donor = lanes->pools->donors;
        lanes->pools->donors = lane;
    }
}

static void offer_donor(const gx_weight_pools *pools, gx_device_options *options) {
    if (!options->webgpu_donor && pools->donors)
        options->webgpu_donor = pools->donors->device;
}

static void withdraw_donor(const gx_lane *lane) {
    gx_lane **link = &lane->lanes->pools->donors;
    while (*link && *link != lane)
        link = &(*link)->next_donor;
    if (*link)
        *link = lane->next_donor;
}

gx_status gx_lanes_open(gx_lanes *lanes, const char *names, const gx_backend *substitute,
                        gx_device_options options, gx_statistics *statistics, gx_error *error) {
    gx_device_list devices;
    pthread_mutex_lock(&lanes->pools->lock);
    offer_donor(lanes->pools, &options);
    gx_status status = gx_registry_open(names, substitute, &options, &devices, error);
    lanes->count = devices.count;
    for (size_t index = 0; index < devices.count; index++)
        init_lane(&lanes->items[index], devices.items[index], index, lanes, statistics);
    pthread_mutex_unlock(&lanes->pools->lock);
    return status;
}

gx_status gx_lane_open_device(const gx_lane *lane, gx_device_options options, gx_device **out,
                              gx_error *error) {
    gx_weight_pools *pools = lane->lanes->pools;
    pthread_mutex_lock(&pools->lock);
    offer_donor(pools, &options);
    gx_status status = lane->backend->open(&options, out, error);
    pthread_mutex_unlock(&pools->lock);
    return status;
}

void gx_lane_trim(gx_lane *lane) {
    gx_lane_discard_all(lane);
    for (size_t index = 0; index < GX_MAX_WORKING_BLOCKS; index++)
        gx_lane_free(lane, &lane->working[index]);
    gx_lane_free(lane, &lane->zeros);
}

static void close_lane(gx_lane *lane) {
    pthread_mutex_lock(&lane->lanes->pools->lock);
    withdraw_donor(lane);
    pthread_mutex_unlock(&lane->lanes->pools->lock);
    gx_lane_trim(lane);
    gx_lane_free(lane, &lane->parameters);
    gx_weight_pool_leave(lane->lanes->pools, lane->pool, lane->device);
    gx_release(lane->lanes->allocator, lane->parameter_values);
    lane->backend->close(lane->device);
}

void gx_lane_replace_device(gx_lane *lane, gx_device *device) {
    lane->statistics->kernels_compiled += lane->info->kernels_compiled;
    lane->statistics->kernels_loaded += lane->info->kernels_loaded;
    close_lane(lane);
    const gx_lanes *lanes = lane->lanes;
    pthread_mutex_lock(&lanes->pools->lock);
    init_lane(lane, (gx_opened_device){lane->backend, device}, lane->index, lanes,
              lane->statistics);
    pthread_mutex_unlock(&lanes->pools->lock);
}

void gx_lanes_close(gx_lanes *lanes) {
    while (lanes->count > 0)
        close_lane(&lanes->items[--lanes->count]);
}

gx_status gx_lane_wait(gx_lane *lane, gx_fault *fault, gx_error *error) {
    *fault = (gx_fault){0};
    GX_TRY(lane->backend->wait(lane->device, fault, error));
    lane->is_busy = false;
    lane->has_faulted |= fault->site != 0;
    return GX_OK;
}

gx_status gx_lanes_settle(gx_lanes *lanes, gx_error *error) {
    for (size_t index = 0; index < lanes->count; index++) {
        gx_fault fault; /* a stage that can fault has read its own */
        if (lanes->items[index].is_busy)
            GX_TRY(gx_lane_wait(&lanes->items[index], &fault, error));
    }
    return GX_OK;
}

uint64_t gx_lane_span_limit(const gx_lane *lane) {
    /* Far above any real memory, and low enough that sums of a few cannot overflow. */
    const uint64_t ceiling = UINT64_C(1) << 48;
    uint64_t limit = lane->info->block_limit < ceiling ? lane->info->block_limit : ceiling;
    return limit - limit % lane->info->alignment;
}

uint64_t gx_lane_room(const gx_lane *lane, uint64_t bytes) {
    uint64_t room = gx_round_up(bytes + GX_WIDEST_ACCESS, lane->info->alignment);
    uint64_t limit = gx_lane_span_limit(lane);
    return room < limit ? room : limit;
}

void gx_lane_let_go(gx_lane *lane, gx_span *whole) {
    if (!whole->block)
        return;
    gx_lane_discard_using(lane, whole->block);
    lane->backend->free(lane->device, whole->block);
    *whole = (gx_span){0};
}

void gx_lane_free(gx_lane *lane, gx_span *whole) {
    if (whole->block)
        lane->held_bytes -= gx_lane_room(lane, whole->size);
    gx_lane_let_go(lane, whole);
}

uint64_t gx_lane_held_bytes(const gx_lane *lane) {
    return lane->held_bytes + (lane->pool ? lane->pool->bytes : 0);
}

gx_status gx_lane_alloc(gx_lane *lane, uint64_t bytes, gx_block **out, gx_error *error) {
    uint64_t limit = lane->lanes->memory_limit;
    uint64_t held = gx_lane_held_bytes(lane);
    if (limit && held + bytes > limit)
        return gx_fail(error, GX_NO_MEMORY,
                       "the memory limit of %" PRIu64 " bytes is too low: %s holds %" PRIu64
                       " and needs %" PRIu64 " more",
                       limit, lane->backend->name, held, bytes);
    GX_TRY(lane->backend->alloc(lane->device, bytes, out, error));
    lane->statistics->device_allocations++;
    if (lane->statistics->most_device_bytes < held + bytes)
        lane->statistics->most_device_bytes = held + bytes;
    return GX_OK;
}

gx_status gx_lane_reserve(gx_lane *lane, gx_span *whole, uint64_t bytes, gx_error *error) {
    if (whole->block && whole->size >= bytes)
        return GX_OK;
    if (bytes > gx_lane_span_limit(lane))
        return gx_fail(error, GX_NO_MEMORY,
                       "a tensor of %" PRIu64 " bytes is above the limit of %" PRIu64 " on %s",
                       bytes, gx_lane_span_limit(lane), lane->backend->name);
    gx_lane_free(lane, whole);
    gx_block *block = NULL;
    /* The padding is left out, so that it stays beyond whatever the span is later asked to hold. */
    uint64_t size = gx_round_up(bytes ? bytes : 1, GX_WIDEST_ACCESS);
    GX_TRY(gx_lane_alloc(lane, gx_lane_room(lane, size), &block, error));
    lane->held_bytes += gx_lane_room(lane, size);
    *whole = (gx_span){block, 0, size};
    return GX_OK;
}

void gx_lane_free_pinned(gx_lane *lane, gx_span *whole) {
    if (whole->block)
        lane->pinned_bytes -= gx_lane_room(lane, whole->size);
    gx_lane_let_go(lane, whole);
}

gx_status gx_lane_reserve_pinned(gx_lane *lane, gx_span *whole, uint64_t bytes, gx_error *error) {
    if (whole->block && whole->size >= bytes)
        return GX_OK;
    gx_lane_free_pinned(lane, whole);
    uint64_t limit = lane->lanes->memory_limit;
    if (limit == 0 || limit > gx_lane_span_limit(lane))
        limit = gx_lane_span_limit(lane);
    uint64_t size = gx_round_up(bytes ? bytes : 1, GX_WIDEST_ACCESS);
    if (bytes > limit || lane->pinned_bytes + gx_lane_room(lane, size) > limit)
        return gx_fail(error, GX_NO_MEMORY,
                       "the memory limit of %" PRIu64 " bytes is too low: %s holds %" PRIu64
                       " in pinned host memory and needs %" PRIu64 " more",
                       limit, lane->backend->name, lane->pinned_bytes, bytes);
    gx_block *block = NULL;
    GX_TRY(lane->backend->alloc_pinned(lane->device, gx_lane_room(lane, size), &block, error));
    lane->statistics->device_allocations++;
    lane->pinned_bytes += gx_lane_room(lane, size);
    *whole = (gx_span){block, 0, size};
    return GX_OK;
}

gx_status gx_lane_reserve_working(gx_lane *lane, uint64_t bytes, gx_error *error) {
    uint64_t limit = gx_lane_span_limit(lane);
    if (bytes / limit >= GX_MAX_WORKING_BLOCKS)
        return gx_fail(error, GX_NO_MEMORY, "%" PRIu64 " bytes of temporaries do not fit on %s",
                       bytes, lane->backend->name);
    for (size_t index = 0; index * limit < bytes; index++) {
        uint64_t rest = bytes - index * limit;
        uint64_t needed = rest < limit ? rest : limit;
        if (lane->working[index].size >= needed)
            continue;
        gx_lane_discard_all(lane);
        GX_TRY(gx_lane_reserve(lane, &lane->working[index], needed, error));
    }
    return GX_OK;
}

gx_span gx_lane_working_span(const gx_lane *lane, uint64_t offset, uint64_t size) {
    uint64_t limit = gx_lane_span_limit(lane);
    return (gx_span){lane->working[offset / limit].block, offset % limit, size};
}

static gx_span start_of(gx_span span, size_t bytes) {
    return (gx_span){span.block, span.offset, bytes};
}

gx_status gx_lane_upload(gx_lane *lane, gx_span to, const void *from, size_t bytes,
                         gx_error *error) {
    if (bytes == 0)
        return GX_OK;
    lane->is_busy = true;
    lane->statistics->bytes_uploaded += bytes;
    return lane->backend->write(lane->device, start_of(to, bytes), from, error);
}

gx_status gx_lane_download(gx_lane *lane, gx_span from, void *to, size_t bytes, gx_error *error) {
    if (bytes == 0)
        return GX_OK;
    lane->statistics->bytes_downloaded += bytes;
    return lane->backend->read(lane->device, start_of(from, bytes), to, error);
}

gx_status gx_lane_copy(gx_lane *lane, gx_span to, gx_span from, size_t bytes, gx_error *error) {
    if (bytes == 0)
        return GX_OK;
    lane->is_busy = true;
    return lane->backend->copy(lane->device, start_of(to, bytes), start_of(from, bytes), error);
}

static gx_status make_zeros(gx_lane *lane, gx_error *error) {
    uint64_t limit = gx_lane_span_limit(lane);
    size_t size = limit < MOST_ZEROS ? (size_t)limit : MOST_ZEROS;
    void *zeros = gx_allocate(lane->lanes->allocator, size, 1);
    if (!zeros)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_status status = gx_lane_reserve(lane, &lane->zeros, size, error);
    if (status == GX_OK)
        status = lane->backend->write(lane->device, lane->zeros, zeros, error);
    if (status != GX_OK)
        gx_lane_free(lane, &lane->zeros);
    gx_release(lane->lanes->allocator, zeros);
    return status;
}

gx_status gx_lane_clear(gx_lane *lane, gx_span span, gx_error *error) {
    if (!lane->zeros.block)
        GX_TRY(make_zeros(lane, error));
    for (uint64_t done = 0; done < span.size; done += lane->zeros.size) {
        uint64_t rest = span.size - done;
        GX_TRY(gx_lane_copy(lane, (gx_span){span.block, span.offset + done}, lane->zeros,
                            rest < lane->zeros.size ? rest : lane->zeros.size, error));
    }
    return GX_OK;
}

static gx_status grow_parameters(gx_lane *lane, size_t count, gx_error *error) {
    size_t capacity = count * 2 > FEWEST_PARAMETERS ? count * 2 : FEWEST_PARAMETERS;
    int64_t *values = gx_allocate(lane->lanes->allocator, capacity, sizeof *values);
    if (!values)
        return gx_fail(error, GX_NO_MEMORY, "out of host memory");
    gx_release(lane->lanes->allocator, lane->parameter_values);
    lane->parameter_values = values;
    lane->parameter_count = 0;
    gx_lane_discard_all(lane);
    return gx_lane_reserve(lane, &lane->parameters, capacity * sizeof *values, error);
}

gx_status gx_lane_set_parameters(gx_lane *lane, const int64_t *values, size_t count,
                                 gx_error *error) {
    size_t bytes = count * sizeof *values;
    if (!lane->parameters.block || lane->parameters.size < bytes)
        GX_TRY(grow_parameters(lane, count, error));
    if (count == 0 ||
        (count <= lane->parameter_count && memcmp(values, lane->parameter_values, bytes) == 0))
        return GX_OK;
    size_t held = count > lane->parameter_count ? count : lane->parameter_count;
    lane->parameter_count = 0;
    lane->is_busy = true;
    GX_TRY(lane->backend->write(lane->device, start_of(lane->parameters, bytes), values, error));
    memcpy(lane->parameter_values, values, bytes);
    lane->parameter_count = held;
    return GX_OK;
}
