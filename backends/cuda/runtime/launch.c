/* Launches kernels, at once or into a graph. */
#include "backends/cuda/runtime/device.h"
#include "backends/cuda/runtime/later_weights.h"

#include "base/checked.h"

#include <string.h>

enum {
    MOST_BLOCKS_IN_X = INT32_MAX,
    MOST_BLOCKS_IN_Y_OR_Z = 65535,

    /* An SM takes about a microsecond for this much. */
    CROWDED_BYTES = 64 * 1024,
    LIGHT_BLOCK_BYTES = 8 * 1024,
    MOST_SPREAD_BLOCKS = 8
};

/* The generated struct Arguments. Its arrays are as long as the kernel needs. */
typedef struct launch_arguments {
    cu_address parameters;
    cu_address fault_claim;
    cu_address fault_report;
    uint64_t first_site;
    uint64_t goes_backward;
    gx_cuda_stretch later_weights[GX_CUDA_STRETCHES];
    gx_cuda_stretch later_cache[2]; /* keys and values */
    cu_address
        buffers_then_symbols[GX_CUDA_MAX_SLOTS + 1 +
                             (GX_CUDA_MAX_SYMBOLS + GX_CUDA_MAX_LITERALS + GX_CUDA_MAX_UNIFORMS) /
                                 2];
} launch_arguments;

static void fill_arguments(const gx_cuda_device *device, const gx_launch *launch,
                           launch_arguments *arguments) {
    const gx_cuda_code *code = &((const gx_cuda_program *)launch->program)->code;
    size_t slot_count = code->slot_count;
    *arguments = (launch_arguments){gx_cuda_span_address(launch->parameters), device->fault_claim,
                                    device->fault_report_address, launch->first_site};
    for (size_t i = 0; i < slot_count; i++)
        arguments->buffers_then_symbols[i] = gx_cuda_span_address(launch->spans[i]);
    if (code->uses_scratch)
        arguments->buffers_then_symbols[slot_count++] = device->scratch;
    char *symbols = (char *)&arguments->buffers_then_symbols[slot_count ? slot_count : 1];
    for (size_t i = 0; i < code->symbol_count; i++) {
        uint32_t number = (uint32_t)code->symbols[i];
        memcpy(symbols + i * sizeof number, &number, sizeof number);
    }
    if (code->literal_count > 0)
        memcpy(symbols + code->symbol_count * sizeof(uint32_t), code->literals,
               code->literal_count * sizeof *code->literals);
    size_t count = code->symbol_count + code->literal_count;
    memcpy(symbols + (count ? count : 1) * sizeof(uint32_t), code->uniforms,
           code->uniform_count * sizeof(uint32_t));
}

/* An open extent covers the whole span, so that a recording serves every size in its bucket. Lines
 * past the current size then hold stale numbers, whose sums are never stored. */
static cu_result encode_map(const gx_cuda_driver *driver, const gx_cuda_tensor_map *map,
                            gx_span span, cu_tensor_map *out) {
    static const unsigned every_element[GX_CUDA_MAP_RANK] = {1, 1, 1, 1, 1};
    static const int types[] = {[1] = CU_MAP_UINT8, [2] = CU_MAP_UINT16, [4] = CU_MAP_UINT32};
    uint64_t extents[GX_CUDA_MAP_RANK];
    uint64_t strides[GX_CUDA_MAP_RANK];
    unsigned box[GX_CUDA_MAP_RANK];
    int64_t element_bytes = map->dimensions[0].stride;
    int64_t room = (int64_t)span.size - map->offset - element_bytes;
    for (size_t i = 0; i < map->rank; i++) {
        const gx_cuda_map_dimension *dimension = &map->dimensions[i];
        int64_t extent = dimension->extent;
        if (extent == GX_CUDA_OPEN_EXTENT)
            extent = gx_min(gx_max(room, 0) / dimension->stride + 1, INT32_MAX);
        room -= (extent - 1) * dimension->stride;
        extents[i] = (uint64_t)extent;
        strides[i] = (uint64_t)dimension->stride;
        box[i] = (unsigned)dimension->box;
    }
    return driver->encode_tensor_map(out, types[element_bytes], (unsigned)map->rank,
                                     gx_cuda_span_address(span) + (cu_address)map->offset, extents,
                                     strides + 1, box, every_element, 0, CU_MAP_SWIZZLE_128_BYTES,
                                     CU_MAP_PROMOTE_256_BYTES, 0);
}

static gx_status encode_maps(const gx_cuda_driver *driver, const gx_cuda_code *code,
                             const gx_launch *launch, cu_tensor_map *out, gx_error *error) {
    for (size_t i = 0; code->tensor_maps && i < GX_CUDA_TENSOR_MAPS; i++) {
        const gx_cuda_tensor_map *map = &code->tensor_maps[i];
        if (map->rank > 0)
            GX_TRY(gx_cuda_check(driver, encode_map(driver, map, launch->spans[map->slot], &out[i]),
                                 "describe a tensor to TMA", error));
    }
    return GX_OK;
}

static gx_status size_grid(const gx_cuda_code *code, const gx_launch *launch, unsigned grid[3],
                           gx_error *error) {
    for (size_t axis = 0; axis < 3; axis++) {
        const gx_dim *size = code->grid[axis];
        int64_t blocks = size ? gx_dim_capacity(size, launch->low, launch->high) : 1;
        int64_t limit = axis == 0 ? MOST_BLOCKS_IN_X : MOST_BLOCKS_IN_Y_OR_Z;
        if (blocks > limit && !(axis == 0 && code->strides_over_grid))
            return gx_fail(error, GX_UNSUPPORTED, "%s needs more blocks than CUDA allows",
                           code->entry);
        grid[axis] = blocks < 0 ? 0 : (unsigned)(blocks < limit ? blocks : limit);
    }
    return GX_OK;
}

/* Blocks that start early go to the first SMs that the kernel before leaves, as many as fit, so a
 * small grid would crowd a few SMs and leave the rest idle. Shared memory that the blocks do not
 * use keeps each SM to its share: the driver adds 1 KiB to each block's, so one more does not fit.
 */
static void spread_blocks(const gx_cuda_device *device, const gx_cuda_program *program,
                          cu_launch_config *config) {
    int64_t blocks = config->grid[0];
    int64_t share = gx_ceil_div(blocks, device->real_sm_count);
    int64_t surplus = gx_min(program->module->blocks_per_sm, blocks) - share;
    if (share <= MOST_SPREAD_BLOCKS && program->code.block_bytes > LIGHT_BLOCK_BYTES &&
        surplus * program->code.block_bytes >= CROWDED_BYTES)
        config->shared_bytes =
            (unsigned)gx_max(config->shared_bytes, device->gpu.shared_bytes / (share + 1));
}

/* A kernel file may have been made for a card with more SMs. */
static gx_status fit_teams(const gx_cuda_device *device, const gx_cuda_code *code,
                           cu_launch_config *config, gx_error *error) {
    int64_t teams = gx_min(config->grid[0], device->real_sm_count) / code->team_blocks;
    if (teams == 0)
        return gx_fail(error, GX_UNSUPPORTED,
                       "%s was compiled for a GPU with more than this one's %d SMs", code->entry,
                       device->real_sm_count);
    config->grid[0] = (unsigned)(teams * code->team_blocks);
    return GX_OK;
}

/* What a launch needs to know of the one before it. */
typedef struct predecessor {
    bool may_be_overlapped; /* not a copy or a set-up kernel, whose results are read early */
    bool went_forward;
    gx_cuda_lookahead lookahead;
} predecessor;

static gx_status launch_one(gx_cuda_device *device, const gx_launch *launch, predecessor *last,
                            gx_error *error) {
    const gx_cuda_program *program = (const gx_cuda_program *)launch->program;
    const gx_cuda_code *code = &program->code;
    cu_launch_attribute attributes[2];
    cu_launch_config config = {.block = {code->threads, 1, 1},
                               .shared_bytes = code->shared_bytes,
                               .stream = device->stream,
                               .attributes = attributes};
    GX_TRY(size_grid(code, launch, config.grid, error));
    if (config.grid[0] == 0 || config.grid[1] == 0 || config.grid[2] == 0)
        return GX_OK;
    if (code->team_blocks > 0) {
        GX_TRY(fit_teams(device, code, &config, error));
        attributes[config.attribute_count++] = (cu_launch_attribute){CU_LAUNCH_COOPERATIVE, {1}};
    } else if (last->may_be_overlapped) {
        attributes[config.attribute_count++] = (cu_launch_attribute){CU_LAUNCH_PROGRAMMATIC, {1}};
        spread_blocks(device, program, &config);
    }
    if (code->cluster[0] * code->cluster[1] * code->cluster[2] > 1)
        attributes[config.attribute_count++] = (cu_launch_attribute){
            CU_LAUNCH_CLUSTER, {code->cluster[0], code->cluster[1], code->cluster[2]}};

    launch_arguments arguments;
    fill_arguments(device, launch, &arguments);

    /* The L2 cache still holds what was written last, so a kernel best starts at that end. */
    arguments.goes_backward = code->can_go_backward && last->went_forward;
    last->may_be_overlapped = !program->is_setup && !code->is_read_early && code->team_blocks == 0;
    last->went_forward = !arguments.goes_backward;
    if (code->prefetches_weights && device->gpu.has_dependent_launch)
        gx_cuda_name_later_weights(&last->lookahead, launch, config.grid[0] * config.grid[2],
                                   arguments.later_weights);
    if (code->prefetches_cache && device->gpu.has_dependent_launch)
        gx_cuda_name_later_cache(&last->lookahead, launch, arguments.later_cache);
    cu_tensor_map maps[GX_CUDA_TENSOR_MAPS] = {0};
    GX_TRY(encode_maps(&device->driver, code, launch, maps, error));
    void *pointers[] = {&arguments, maps};
    cu_result result = device->driver.launch(&config, program->module->function, pointers, NULL);
    return gx_cuda_check(&device->driver, result, "launch a kernel", error);
}

static gx_status launch_all(gx_cuda_device *device, const gx_launch *launches, size_t count,
                            bool is_recorded, gx_error *error) {
    bool overlaps =
        device->gpu.has_dependent_launch && (!is_recorded || device->records_dependent_launch);
    predecessor last = {.lookahead = {launches, launches + count}};
    for (size_t i = 0; i < count; i++) {
        last.may_be_overlapped &= overlaps;
        GX_TRY(launch_one(device, &launches[i], &last, error));
    }
    return GX_OK;
}

static gx_status provide_scratch(gx_cuda_device *device, const gx_launch *launches, size_t count,
                                 gx_error *error) {
    for (size_t i = 0; i < count && !device->scratch; i++)
        if (((const gx_cuda_program *)launches[i].program)->code.uses_scratch)
            GX_TRY(gx_cuda_ensure_scratch(device, error));
    return GX_OK;
}

gx_status gx_cuda_launch(gx_device *handle, const gx_launch *launches, size_t count,
                         gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    GX_TRY(provide_scratch(device, launches, count, error));
    GX_TRY(gx_cuda_enter(device, error));
    gx_status status = launch_all(device, launches, count, false, error);
    gx_cuda_leave(device, CU_SUCCESS, "", NULL);
    return status;
}

static gx_status record(gx_cuda_device *device, const gx_launch *launches, size_t count,
                        cu_executable *out, gx_error *error) {
    const gx_cuda_driver *driver = &device->driver;
    GX_TRY(gx_cuda_check(driver, driver->capture_begin(device->stream, CU_CAPTURE_THREAD_LOCAL),
                         "start a recording", error));
    gx_status status = launch_all(device, launches, count, true, error);
    cu_graph graph = NULL;
    cu_result result = driver->capture_end(device->stream, &graph);
    if (status == GX_OK && result == CU_SUCCESS)
        result = driver->instantiate(out, graph, 0);
    if (graph)
        driver->graph_destroy(graph);
    return status == GX_OK ? gx_cuda_check(driver, result, "finish a recording", error) : status;
}

gx_status gx_cuda_capture(gx_device *handle, const gx_launch *launches, size_t count,
                          gx_recording **out, gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    *out = NULL;
    GX_TRY(provide_scratch(device, launches, count, error));
    GX_TRY(gx_cuda_enter(device, error));
    cu_executable executable = NULL;
    cu_stream stream = device->stream; /* the application's may be in use, or not recordable */
    device->stream = device->own_stream;
    gx_status status = record(device, launches, count, &executable, error);
    device->stream = stream;
    gx_cuda_leave(device, CU_SUCCESS, "", NULL);
    if (status == GX_OK)
        *out = (gx_recording *)executable;
    return status;
}

gx_status gx_cuda_replay(gx_device *handle, gx_recording *recording, gx_error *error) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    GX_TRY(gx_cuda_enter(device, error));
    cu_result result = device->driver.executable_launch((cu_executable)recording, device->stream);
    return gx_cuda_leave(device, result, "replay a recording", error);
}

void gx_cuda_discard(gx_device *handle, gx_recording *recording) {
    gx_cuda_device *device = gx_cuda_device_of(handle);
    if (recording && gx_cuda_enter(device, NULL) == GX_OK)
        gx_cuda_leave(device, device->driver.executable_destroy((cu_executable)recording),
                      "discard a recording", NULL);
}
