/* Chooses attention's template, and how its warps and blocks share the queries and the keys. */
#include "backends/cuda/tuning/choices.h"

#include "base/dtype.h"

#include <math.h>

#define WARP_QUERIES 16
#define MOST_RESULT_LANES 16
#define GROUP_SIDE 64 /* the queries, keys and channels of a warp group's product */

/* Up to this many keys, a cluster's quicker exchange gains more than the other SMs would.
 * Codes are always streamed, since that unpacks them more quickly. */
#define SHORT_CACHE 2048

/* ../kernels/flash_decode_ring.cuh asserts that its slots fit in what these give. */
#define STREAM_STAGES 2
#define SPAN_KEYS 32
#define SLOT_LABEL_BYTES 16
#define SLOT_SCALE_BYTES 288

/* The last block of a stream merges the others' results one by one. */
#define MOST_STREAM_BLOCKS 64

static int64_t padded(const gx_cuda_attention_config *tiling, int64_t elements) {
    int64_t grain = tiling->wgmma ? GROUP_SIDE : 16;
    return gx_ceil_div(elements, grain) * grain;
}

static int64_t partial_bytes(const gx_cuda_attention_config *tiling) {
    return (padded(tiling, tiling->width) + 8) * (int64_t)sizeof(float);
}

static int64_t line_bytes(const gx_cuda_attention_config *tiling, int64_t elements, gx_dtype type) {
    int64_t spare = tiling->wgmma ? 0 : GX_CUDA_CHUNK_BYTES;
    return padded(tiling, elements) * (int64_t)gx_dtype_bits(type) / 8 + spare;
}

/* Of a key and its value. */
static int64_t pair_bytes(const gx_cuda_attention_config *tiling, gx_dtype type) {
    return line_bytes(tiling, tiling->depth, type) + line_bytes(tiling, tiling->width, type);
}

int64_t gx_cuda_counter_bytes(const gx_cuda_gpu *gpu) {
    return (int64_t)gpu->sm_count * GX_CUDA_CHUNK_BYTES;
}

int64_t gx_cuda_scratch_bytes(const gx_cuda_gpu *gpu) {
    const gx_cuda_attention_config widest = {.width = GX_CUDA_MAX_ATTENTION_WIDTH};
    return gx_cuda_counter_bytes(gpu) + partial_bytes(&widest) * WARP_QUERIES * gpu->sm_count;
}

/* The tiles, in two stages, and later the partial results in their place. */
static int64_t tile_bytes(const gx_cuda_attention_config *tiling, gx_dtype type) {
    int64_t key_pitch = line_bytes(tiling, tiling->depth, type);
    int64_t value_pitch = line_bytes(tiling, tiling->width, type);
    int64_t queries = tiling->query_warps * WARP_QUERIES;
    int64_t keys = tiling->key_warps * tiling->warp_keys;
    return gx_max(queries * key_pitch +
                      (tiling->has_one_tile ? 1 : 2) * keys * (key_pitch + value_pitch),
                  queries * tiling->key_warps * partial_bytes(tiling));
}

/* At least the struct Exchange of ../kernels/attention_exchange.cuh, whatever the groups are. */
static int64_t exchange_bytes(const gx_cuda_attention_config *tiling) {
    int64_t floats = tiling->width + tiling->split_k * (MOST_RESULT_LANES + 2);
    return WARP_QUERIES * floats * (int64_t)sizeof(float) + GX_CUDA_CHUNK_BYTES;
}

static int64_t newest_offset(const gx_cuda_attention_config *tiling, gx_dtype type) {
    return tile_bytes(tiling, type) + (tiling->split_k > 1 ? exchange_bytes(tiling) : 0);
}

static int64_t shared_bytes(const gx_cuda_attention_config *tiling, gx_dtype type) {
    return newest_offset(tiling, type) + (tiling->reads_a_cache ? pair_bytes(tiling, type) : 0);
}

/* A decoder's step: one tile of queries for each head, and only the keys to share out. */
static void spread_keys(const gx_cuda_problem *problem, gx_cuda_attention_config *tiling,
                        int64_t batches) {
    const gx_cuda_gpu *gpu = problem->gpu;
    *tiling = (gx_cuda_attention_config){tiling->depth,        tiling->width, 1, 8, 16, 1,
                                         .reads_a_cache = true};
    while (gpu->has_clusters && tiling->split_k < GX_CUDA_LARGEST_CLUSTER &&
           2 * tiling->split_k * batches <= gpu->sm_count)
        tiling->split_k *= 2;
}

/* Warps share queries and split the keys for as long as that is what fills the GPU. Says whether
 * there is at most a block for each SM. */
static bool spread_queries(const gx_cuda_problem *problem, gx_cuda_attention_config *tiling,
                           double warps) {
    const gx_kernel *kernel = problem->kernel;
    double warps_per_sm = warps / problem->gpu->sm_count;
    tiling->query_warps = warps_per_sm <= 1.5 ? 1 : warps_per_sm <= 4 ? 2 : 4;
    tiling->key_warps = tiling->query_warps == 4 ? 1 : 4;
    bool is_float32 = kernel->attention.operand_type == GX_F32;
    bool has_few_keys =
        tiling->query_warps == 1 && kernel->attention.key.extent == kernel->row.extent;
    tiling->warp_keys = (is_float32 && tiling->key_warps > 1) || has_few_keys ? 16 : 32;
    tiling->split_k = 1;
    return warps_per_sm <= (double)tiling->query_warps;
}

/* Hopper's warp groups need 16-bit operands, heads that nearly fill their tiles, and work for a
 * good part of the SMs. While each SM has about one block, groups split its keys. */
static bool spread_over_groups(const gx_cuda_problem *problem, gx_cuda_attention_config *tiling,
                               int64_t batches, int64_t queries) {
    const gx_cuda_gpu *gpu = problem->gpu;
    double blocks_per_sm =
        (double)batches * (double)gx_ceil_div(queries, GROUP_SIDE) / gpu->sm_count;
    if (!gpu->has_wgmma || problem->kernel->attention.operand_type == GX_F32 ||
        gx_min(gx_min(tiling->depth, tiling->width), queries) <= GROUP_SIDE / 2 ||
        blocks_per_sm < 0.25)
        return false;
    tiling->wgmma = true;
    tiling->query_warps = blocks_per_sm > 3 && queries > 2 * GROUP_SIDE ? 8 : 4;
    tiling->key_warps = blocks_per_sm <= (tiling->width > GROUP_SIDE ? 1 : 2) ? 2 : 1;
    if (gx_max(tiling->depth, tiling->width) > 2L * GROUP_SIDE) {
        tiling->query_warps = 4;
        tiling->key_warps = 1;
    } else if (blocks_per_sm <= 1 && tiling->width <= GROUP_SIDE)
        tiling->key_warps = 3;
    tiling->warp_keys = GROUP_SIDE;
    tiling->split_k = 1;
    return true;
}

/* Says whether a block should keep an SM to itself: so few would otherwise crowd onto the first SMs
 * to fall idle. */
static bool choose_warps(const gx_cuda_problem *problem, gx_cuda_attention_config *tiling) {
    const gx_kernel *kernel = problem->kernel;
    int64_t batches = gx_cuda_size_class(problem->algebra, kernel->batch.extent, 32, 256);
    int64_t queries = gx_cuda_size_class(problem->algebra, kernel->row.extent, 128, 2048);
    int64_t keys = INT64_MAX;
    bool has_few_keys = gx_dim_is_constant(kernel->attention.key.extent, &keys) && keys <= 128;
    bool wants_own_sm = false;
    if (kernel->attention.is_decode || (queries <= WARP_QUERIES && !has_few_keys))
        spread_keys(problem, tiling, gx_max(batches, 1));
    else if (spread_over_groups(problem, tiling, batches, queries))
        return false;
    else
        wants_own_sm = spread_queries(problem, tiling,
                                      (double)batches * (double)gx_ceil_div(queries, WARP_QUERIES));

    /* Half of the shared memory leaves room for a second block. */
    int64_t budget = problem->gpu->shared_bytes;
    if (!tiling->reads_a_cache || batches > problem->gpu->sm_count)
        budget = gx_min(budget, (int64_t)112 * 1024);
    while (shared_bytes(tiling, kernel->attention.operand_type) > budget) {
        if (tiling->warp_keys > 16)
            tiling->warp_keys /= 2;
        else if (tiling->key_warps > 1)
            tiling->key_warps /= 2;
        else if (tiling->query_warps > 1 &&
                 shared_bytes(tiling, kernel->attention.operand_type) > problem->gpu->shared_bytes)
            tiling->query_warps /= 2;
        else
            break;
    }
    return wants_own_sm;
}

/* ---- Flash decoding: streaming a long cache ---- */

static int64_t slot_bytes(const gx_cuda_attention_config *tiling, gx_dtype type) {
    int64_t exact = tiling->warp_keys * pair_bytes(tiling, type);
    int64_t codes = (tiling->depth + tiling->width) * tiling->code_bits / 8;
    int64_t coded = SPAN_KEYS * (codes + (int64_t)2 * GX_CUDA_CHUNK_BYTES) + SLOT_SCALE_BYTES;
    return SLOT_LABEL_BYTES + gx_max(exact, codes > 0 ? coded : 0);
}

/* Codes need a second, shuffled tile of queries. */
static int64_t stream_query_bytes(const gx_cuda_attention_config *tiling, gx_dtype type) {
    return (tiling->code_bits > 0 ? 2 : 1) * line_bytes(tiling, tiling->depth, type) * WARP_QUERIES;
}

static int64_t ring_offset(const gx_cuda_attention_config *tiling, gx_dtype type) {
    return stream_query_bytes(tiling, type) + pair_bytes(tiling, type);
}

static int64_t stream_bytes(const gx_cuda_attention_config *tiling, gx_dtype type) {
    return gx_max(ring_offset(tiling, type) +
                      tiling->key_warps * tiling->stages * slot_bytes(tiling, type),
                  tiling->key_warps * WARP_QUERIES * partial_bytes(tiling));
}

/* Codes are read two chunks at a time. */
static bool can_stream(const gx_cuda_problem *problem, const gx_cuda_attention_config *tiling,
                       const gx_cuda_lines *lines) {
    const int64_t grain = (int64_t)2 * GX_CUDA_CHUNK_BYTES * 8;
    if (lines->key_bits == 0 && lines->value_bits == 0)
        return lines->are_whole;
    return lines->has_twin_codes && problem->kernel->attention.operand_type == GX_F16 &&
           tiling->depth * lines->key_bits % grain == 0 &&
           tiling->width * lines->value_bits % grain == 0;
}

/* Says whether it is the better kernel, as it is once most SMs have a warp group's work. */
static bool offer_flash(const gx_cuda_problem *problem, const gx_cuda_attention_config *tiling,
                        gx_cuda_configs *list) {
    gx_algebra *algebra = problem->algebra;
    const gx_kernel *kernel = problem->kernel;
    const gx_cuda_lines *lines = &problem->lines;
    bool has_paged_codes = lines->are_paged && (lines->key_bits > 0 || lines->value_bits > 0);
    if (!problem->gpu->has_wgmma || kernel->attention.operand_type == GX_F32 ||
        kernel->attention.is_decode || has_paged_codes || problem->is_wide)
        return false;
    gx_cuda_attention_size size = {gx_cuda_size_class(algebra, kernel->batch.extent, 32, 256),
                                   gx_cuda_size_class(algebra, kernel->row.extent, 128, 2048), 0,
                                   tiling->depth, tiling->width};
    if (!gx_dim_is_constant(kernel->attention.key.extent, &size.keys))
        size.keys = size.queries;
    gx_cuda_offer_flash_attention(problem, size, list);
    double groups = (double)size.batches * (double)gx_ceil_div(size.queries, GROUP_SIDE);

    /* A packed batch's sequences are mostly short, and narrow heads fill only half of a panel. */
    bool is_packed = kernel->stores.items[0].condition != NULL;
    if (is_packed && gx_max(tiling->depth, tiling->width) <= GROUP_SIDE / 2)
        return false;
    return size.queries > GROUP_SIDE / 2 && groups >= 0.9 * problem->gpu->sm_count;
}

static void offer(const gx_cuda_problem *problem, gx_cuda_form form, int64_t shared,
                  gx_cuda_attention_config tiling, double time, gx_cuda_configs *list) {
    gx_dtype type = problem->kernel->attention.operand_type;
    tiling.padded_depth = padded(&tiling, tiling.depth);
    tiling.padded_width = padded(&tiling, tiling.width);
    gx_cuda_offer(problem, list,
                  (gx_cuda_config){form, GX_CUDA_WARP * tiling.query_warps * tiling.key_warps,
                                   shared, gx_cuda_arithmetic_for(problem, type), time,
                                   .attention = tiling});
}

/* Each warp sees all keys. If a tile holds them, the scores are computed once rather than twice. */
static void offer_rounded(const gx_cuda_problem *problem, gx_cuda_attention_config tiling,
                          gx_cuda_configs *list) {
    const gx_attention *attention = &problem->kernel->attention;
    int64_t keys = gx_cuda_size_class(problem->algebra, attention->key.extent, 64, 256);
    double warps =
        (double)gx_cuda_size_class(problem->algebra, problem->kernel->batch.extent, 32, 256) *
        (double)keys / WARP_QUERIES;
    bool is_many = keys > GROUP_SIDE && warps >= 8.0 * problem->gpu->sm_count;
    const int64_t query_warps[] = {is_many ? 8 : 4, is_many ? 4 : 8, 2, 1};
    int64_t most_keys = tiling.width > GROUP_SIDE ? GROUP_SIDE : 2L * GROUP_SIDE;
    tiling.key_warps = tiling.split_k = 1;
    for (int64_t tile = keys <= most_keys ? gx_ceil_div(gx_max(keys, 1), 16) * 16 : GROUP_SIDE;
         tile >= 16; tile = tile / 32 * 16) {
        tiling.warp_keys = tile;
        tiling.has_one_tile = keys <= tile;
        for (size_t i = 0; i < GX_COUNT(query_warps); i++) {
            tiling.query_warps = query_warps[i];
            offer(problem, GX_CUDA_ATTENTION, shared_bytes(&tiling, attention->operand_type),
                  tiling, (double)list->count, list);
        }
    }
}

/* With few batches, all SMs share the keys. */
static gx_cuda_attention_config stream_with(const gx_cuda_problem *problem,
                                            const gx_cuda_attention_config *heads, int64_t batches,
                                            int64_t warps) {
    const gx_cuda_gpu *gpu = problem->gpu;
    gx_dtype type = problem->kernel->attention.operand_type;
    gx_cuda_attention_config tiling = {.depth = heads->depth,
                                       .width = heads->width,
                                       .query_warps = 1,
                                       .key_warps = warps,
                                       .warp_keys = SPAN_KEYS / 2,
                                       .reads_a_cache = true,
                                       .stages = STREAM_STAGES,
                                       .code_bits = problem->lines.key_bits};
    while (stream_bytes(&tiling, type) > gpu->shared_bytes && tiling.key_warps > 1)
        tiling.key_warps /= 2;
    int64_t queries = gx_max(problem->kernel->row.extent->constant, 1);
    int64_t most = stream_bytes(&tiling, type) / (queries * partial_bytes(&tiling));
    tiling.split_k = gx_max(gx_min(gpu->sm_count / batches, gx_min(most, MOST_STREAM_BLOCKS)), 1);
    tiling.slot_bytes = slot_bytes(&tiling, type);
    tiling.newest_offset = stream_query_bytes(&tiling, type);
    tiling.ring_offset = ring_offset(&tiling, type);
    return tiling;
}

/* Also a short cache, once there are too many sequences to give each head a cluster. */
static bool should_stream(const gx_cuda_problem *problem) {
    const gx_kernel *kernel = problem->kernel;
    if (problem->lines.key_bits > 0)
        return true;
    if ((kernel->attention.is_decode || problem->lines.are_paged) &&
        2 * gx_cuda_size_class(problem->algebra, kernel->batch.extent, 32, 256) >
            problem->gpu->sm_count)
        return true;
    return !gx_dim_is_small(problem->algebra, kernel->attention.key.extent, SHORT_CACHE);
}

static bool fits_blocks(const gx_cuda_problem *problem, gx_cuda_attention_config tiling,
                        int64_t blocks) {
    enum {
        RESERVED_BYTES = 1024 /* by the driver, for each block but the first */
    };
    return blocks * stream_bytes(&tiling, problem->kernel->attention.operand_type) +
               (blocks - 1) * RESERVED_BYTES <=
           problem->gpu->shared_bytes;
}

/* Many batches take smaller blocks. Where four do not fit an SM, two larger ones beat three: those
 * of short sequences make way for others, and those of long ones do not end on a few warps. */
static bool offer_stream(const gx_cuda_problem *problem, const gx_cuda_attention_config *heads,
                         gx_cuda_configs *list) {
    const gx_kernel *kernel = problem->kernel;
    int64_t sm_count = problem->gpu->sm_count;
    int64_t queries = 0;
    if (!gx_dim_is_constant(kernel->row.extent, &queries) || queries > WARP_QUERIES ||
        !can_stream(problem, heads, &problem->lines) || !should_stream(problem))
        return false;
    int64_t batches = gx_max(gx_cuda_size_class(problem->algebra, kernel->batch.extent, 8, 512), 1);
    gx_cuda_attention_config tiling =
        stream_with(problem, heads, batches, batches > sm_count ? 4 : 8);
    gx_cuda_attention_config larger = stream_with(problem, heads, batches, 6);
    if (batches > 2 * sm_count && !fits_blocks(problem, tiling, 4) &&
        fits_blocks(problem, larger, 2))
        tiling = larger;
    offer(problem, GX_CUDA_FLASH_DECODE, stream_bytes(&tiling, kernel->attention.operand_type),
          tiling, 0, list);
    return true;
}

void gx_cuda_offer_attention(const gx_cuda_problem *problem, gx_cuda_configs *list) {
    const gx_kernel *kernel = problem->kernel;
    gx_dtype type = kernel->attention.operand_type;
    gx_cuda_attention_config tiling = {gx_dim_pin(problem->algebra, kernel->attention.depth.extent),
                                       gx_dim_pin(problem->algebra, kernel->column.extent)};
    if (kernel->attention.weight) {
        offer_rounded(problem, tiling, list);
        return;
    }
    if (offer_stream(problem, &tiling, list))
        return;
    double time = offer_flash(problem, &tiling, list) ? INFINITY : 0;
    bool wants_own_sm = choose_warps(problem, &tiling) && problem->gpu->has_dependent_launch;
    int64_t over_half = wants_own_sm ? problem->gpu->shared_bytes / 2 + 1024 : 0;
    tiling.exchange_offset = tile_bytes(&tiling, type);
    tiling.newest_offset = newest_offset(&tiling, type);
    offer(problem, GX_CUDA_ATTENTION, gx_max(shared_bytes(&tiling, type), over_half), tiling, time,
          list);
}
