/* Generates the fused attention kernel, from kernels/attention.cu or flash_decode.cu. */
#include "backends/cuda/codegen/tuned.h"

#include "base/checked.h"
#include "base/dtype.h"

extern const char gx_source_tile_cuh[];
extern const char gx_source_mma_cuh[];
extern const char gx_source_cluster_cuh[];
extern const char gx_source_wgmma_cuh[];
extern const char gx_source_attention_softmax_cuh[];
extern const char gx_source_attention_mma_cuh[];
extern const char gx_source_attention_wgmma_cuh[];
extern const char gx_source_attention_tiles_cuh[];
extern const char gx_source_fused_append_cuh[];
extern const char gx_source_paged_kv_cuh[];
extern const char gx_source_attention_partials_cuh[];
extern const char gx_source_attention_codes_cuh[];
extern const char gx_source_flash_decode_ring_cuh[];
extern const char gx_source_attention_cu[];
extern const char gx_source_flash_decode_cu[];

#define WARP_QUERIES 16
#define GROUP_SIDE 64 /* the queries, keys and channels of a warp group's product */

/* Up to this many keys, a cluster's quicker exchange gains more than the other SMs would.
 * Codes are always streamed, since that unpacks them more quickly. */
#define SHORT_CACHE 2048

/* These follow kernels/flash_decode_ring.cuh. */
#define STREAM_STAGES 2
#define SPAN_KEYS 32
#define SLOT_LABEL_BYTES 16
#define SLOT_SCALE_BYTES 288

/* The last block of a stream merges the others' results one by one. */
#define MOST_STREAM_BLOCKS 64

typedef struct attention_tiling {
    int64_t depth;
    int64_t width;
    int64_t query_warps;
    int64_t key_warps;
    int64_t warp_keys;
    int64_t split;
    bool reads_a_cache;
    bool uses_warp_groups;
    bool wants_own_sm; /* or its few blocks would crowd onto the first SMs to fall idle */
    int64_t stages;    /* of each warp's ring; 0 unless the keys are streamed */
    int64_t code_bits; /* of streamed keys and values */
} attention_tiling;

static int64_t padded(const attention_tiling *tiling, int64_t elements) {
    int64_t grain = tiling->uses_warp_groups ? GROUP_SIDE : 16;
    return gx_ceil_div(elements, grain) * grain;
}

static int64_t partial_bytes(const attention_tiling *tiling) {
    return (padded(tiling, tiling->width) + 8) * (int64_t)sizeof(float);
}

static int64_t line_bytes(const attention_tiling *tiling, int64_t elements, gx_dtype type) {
    int64_t spare = tiling->uses_warp_groups ? 0 : GX_CUDA_CHUNK_BYTES;
    return padded(tiling, elements) * (int64_t)gx_dtype_bits(type) / 8 + spare;
}

/* Of a key and its value. */
static int64_t pair_bytes(const attention_tiling *tiling, gx_dtype type) {
    return line_bytes(tiling, tiling->depth, type) + line_bytes(tiling, tiling->width, type);
}

static size_t counter_bytes(const gx_cuda_machine *machine) {
    return (size_t)machine->sm_count * GX_CUDA_CHUNK_BYTES;
}

size_t gx_cuda_scratch_bytes(const gx_cuda_machine *machine) {
    const attention_tiling widest = {.width = GX_CUDA_MAX_ATTENTION_WIDTH};
    return counter_bytes(machine) +
           (size_t)(partial_bytes(&widest) * WARP_QUERIES * machine->sm_count);
}

/* The tiles, in two stages, and later the partial results in their place. */
static int64_t tile_bytes(const attention_tiling *tiling, gx_dtype type) {
    int64_t key_pitch = line_bytes(tiling, tiling->depth, type);
    int64_t value_pitch = line_bytes(tiling, tiling->width, type);
    int64_t queries = tiling->query_warps * WARP_QUERIES;
    int64_t keys = tiling->key_warps * tiling->warp_keys;
    return gx_max(queries * key_pitch + 2 * keys * (key_pitch + value_pitch),
                  queries * tiling->key_warps * partial_bytes(tiling));
}

static int64_t newest_offset(const attention_tiling *tiling, gx_dtype type) {
    return tile_bytes(tiling, type) +
           (tiling->split > 1 ? WARP_QUERIES * partial_bytes(tiling) : 0);
}

static int64_t shared_bytes(const attention_tiling *tiling, gx_dtype type) {
    return newest_offset(tiling, type) + (tiling->reads_a_cache ? pair_bytes(tiling, type) : 0);
}

/* A decoder's step: one tile of queries for each head, and only the keys to share out. */
static void spread_keys(const gx_cuda_source *source, attention_tiling *tiling, int64_t batches) {
    const gx_cuda_machine *machine = source->machine;
    *tiling = (attention_tiling){tiling->depth, tiling->width, 1, 8, 16, 1, true};
    while (machine->arch >= 90 && tiling->split < GX_CUDA_LARGEST_CLUSTER &&
           2 * tiling->split * batches <= machine->sm_count)
        tiling->split *= 2;
}

/* Warps share queries and split the keys for as long as that is what fills the GPU. */
static void spread_queries(const gx_cuda_source *source, attention_tiling *tiling, double warps) {
    const gx_kernel *kernel = source->kernel;
    double warps_per_sm = warps / source->machine->sm_count;
    tiling->query_warps = warps_per_sm <= 1.5 ? 1 : warps_per_sm <= 4 ? 2 : 4;
    tiling->key_warps = tiling->query_warps == 4 ? 1 : 4;
    bool is_float32 = kernel->attention.operand_type == GX_F32;
    bool has_few_keys =
        tiling->query_warps == 1 && kernel->attention.key.extent == kernel->row.extent;
    tiling->warp_keys = (is_float32 && tiling->key_warps > 1) || has_few_keys ? 16 : 32;
    tiling->wants_own_sm = warps_per_sm <= tiling->query_warps;
    tiling->split = 1;
}

/* Hopper's warp groups need 16-bit operands, heads that nearly fill their tiles, and work for a
 * good part of the SMs. While each SM has about one block, groups split its keys. */
static bool spread_over_groups(const gx_cuda_source *source, attention_tiling *tiling,
                               int64_t batches, int64_t queries) {
    const gx_cuda_machine *machine = source->machine;
    double blocks_per_sm =
        (double)batches * (double)gx_ceil_div(queries, GROUP_SIDE) / machine->sm_count;
    if (machine->arch != 90 || source->kernel->attention.operand_type == GX_F32 ||
        gx_min(gx_min(tiling->depth, tiling->width), queries) <= GROUP_SIDE / 2 ||
        blocks_per_sm < 0.25)
        return false;
    tiling->uses_warp_groups = true;
    tiling->query_warps = blocks_per_sm > 3 && queries > 2 * GROUP_SIDE ? 8 : 4;
    tiling->key_warps = blocks_per_sm <= (tiling->width > GROUP_SIDE ? 1 : 2) ? 2 : 1;
    if (blocks_per_sm <= 1 && tiling->width <= GROUP_SIDE)
        tiling->key_warps = 3;
    tiling->warp_keys = GROUP_SIDE;
    tiling->split = 1;
    return true;
}

static void choose_warps(const gx_cuda_source *source, attention_tiling *tiling) {
    const gx_kernel *kernel = source->kernel;
    int64_t batches = gx_cuda_size_class(source->algebra, kernel->batch.extent, 32, 256);
    int64_t queries = gx_cuda_size_class(source->algebra, kernel->row.extent, 128, 2048);
    int64_t keys = INT64_MAX;
    bool has_few_keys = gx_dim_is_constant(kernel->attention.key.extent, &keys) && keys <= 128;
    if (kernel->attention.is_decode || (queries <= WARP_QUERIES && !has_few_keys))
        spread_keys(source, tiling, gx_max(batches, 1));
    else if (spread_over_groups(source, tiling, batches, queries))
        return;
    else
        spread_queries(source, tiling,
                       (double)batches * (double)gx_ceil_div(queries, WARP_QUERIES));

    /* Half of the shared memory leaves room for a second block. */
    int64_t budget = (int64_t)source->machine->shared_bytes;
    if (!tiling->reads_a_cache || batches > source->machine->sm_count)
        budget = gx_min(budget, (int64_t)112 * 1024);
    while (shared_bytes(tiling, kernel->attention.operand_type) > budget) {
        if (tiling->warp_keys > 16)
            tiling->warp_keys /= 2;
        else if (tiling->key_warps > 1)
            tiling->key_warps /= 2;
        else
            break;
    }
}

/* ---- Streaming a long cache ---- */

static int64_t slot_bytes(const attention_tiling *tiling, gx_dtype type) {
    int64_t exact = tiling->warp_keys * pair_bytes(tiling, type);
    int64_t codes = (tiling->depth + tiling->width) * tiling->code_bits / 8;
    int64_t coded = SPAN_KEYS * (codes + (int64_t)2 * GX_CUDA_CHUNK_BYTES) + SLOT_SCALE_BYTES;
    return SLOT_LABEL_BYTES + gx_max(exact, codes > 0 ? coded : 0);
}

/* Codes need a second, shuffled tile of queries. */
static int64_t stream_query_bytes(const attention_tiling *tiling, gx_dtype type) {
    return (tiling->code_bits > 0 ? 2 : 1) * line_bytes(tiling, tiling->depth, type) * WARP_QUERIES;
}

static int64_t ring_offset(const attention_tiling *tiling, gx_dtype type) {
    return stream_query_bytes(tiling, type) + pair_bytes(tiling, type);
}

static int64_t stream_bytes(const attention_tiling *tiling, gx_dtype type) {
    return gx_max(ring_offset(tiling, type) +
                      tiling->key_warps * tiling->stages * slot_bytes(tiling, type),
                  tiling->key_warps * WARP_QUERIES * partial_bytes(tiling));
}

/* Codes are read two chunks at a time. */
static bool can_stream(const gx_cuda_source *source, const attention_tiling *tiling,
                       const gx_cuda_lines *lines) {
    const int64_t grain = (int64_t)2 * GX_CUDA_CHUNK_BYTES * 8;
    if (lines->key_bits == 0 && lines->value_bits == 0)
        return lines->are_whole;
    return lines->has_twin_codes && source->kernel->attention.operand_type == GX_F16 &&
           tiling->depth * lines->key_bits % grain == 0 &&
           tiling->width * lines->value_bits % grain == 0;
}

static bool choose_stream(const gx_cuda_source *source, const gx_cuda_lines *lines,
                          attention_tiling *tiling) {
    const gx_kernel *kernel = source->kernel;
    const gx_cuda_machine *machine = source->machine;
    gx_dtype type = kernel->attention.operand_type;
    int64_t queries = 0;
    if (!gx_dim_is_constant(kernel->row.extent, &queries) || queries > WARP_QUERIES ||
        !can_stream(source, tiling, lines) ||
        (lines->key_bits == 0 &&
         gx_dim_at_most(source->algebra, kernel->attention.key.extent, SHORT_CACHE)))
        return false;
    int64_t batches = gx_max(gx_cuda_size_class(source->algebra, kernel->batch.extent, 8, 256), 1);
    *tiling = (attention_tiling){.depth = tiling->depth,
                                 .width = tiling->width,
                                 .query_warps = 1,
                                 .key_warps = batches > machine->sm_count ? 4 : 8,
                                 .warp_keys = SPAN_KEYS / 2,
                                 .reads_a_cache = true,
                                 .stages = STREAM_STAGES,
                                 .code_bits = lines->key_bits};
    while (stream_bytes(tiling, type) > (int64_t)machine->shared_bytes && tiling->key_warps > 1)
        tiling->key_warps /= 2;
    int64_t most = stream_bytes(tiling, type) / (gx_max(queries, 1) * partial_bytes(tiling));
    most = gx_min(most, MOST_STREAM_BLOCKS);
    tiling->split = gx_max(gx_min(machine->sm_count / batches, most), 1);
    return true;
}

static void set_up_stream(gx_cuda_source *source, const attention_tiling *tiling) {
    const gx_kernel *kernel = source->kernel;
    gx_dtype type = kernel->attention.operand_type;
    source->shared_bytes = (size_t)stream_bytes(tiling, type);
    source->uses_scratch = tiling->split > 1;
    gx_cuda_define_macro(source, "CODE_BITS", tiling->code_bits);
    gx_cuda_define(source, "QUERY_COUNT", gx_dim_pin(source->algebra, kernel->row.extent));
    gx_cuda_define(source, "STAGES", tiling->stages);
    gx_cuda_define(source, "SLOT_BYTES", slot_bytes(tiling, type));
    gx_cuda_define(source, "NEWEST_OFFSET", stream_query_bytes(tiling, type));
    gx_cuda_define(source, "RING_OFFSET", ring_offset(tiling, type));
    gx_cuda_define(source, "SCRATCH_SLOT", (int64_t)kernel->slot_count);
    gx_cuda_define(source, "COUNTER_BYTES", (int64_t)counter_bytes(source->machine));
}

/* ---- Both kernels ---- */

static void set_up_tiles(gx_cuda_source *source, const attention_tiling *tiling) {
    gx_dtype type = source->kernel->attention.operand_type;
    source->shared_bytes = (size_t)shared_bytes(tiling, type);
    size_t over_half = source->machine->shared_bytes / 2 + 1024;
    if (tiling->wants_own_sm && source->machine->arch >= 90 && source->shared_bytes < over_half)
        source->shared_bytes = over_half;
    source->cluster_depth = (unsigned)tiling->split;
    gx_cuda_define(source, "READS_A_CACHE", tiling->reads_a_cache);
    gx_cuda_define(source, "EXCHANGE_OFFSET", tile_bytes(tiling, type));
    gx_cuda_define(source, "NEWEST_OFFSET", newest_offset(tiling, type));
}

static void print_operands(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    const gx_attention *attention = &kernel->attention;
    gx_dtype type = attention->operand_type;
    const gx_cuda_operand operands[] = {
        {"queries", "QUERIES", attention->queries.value, type, kernel->row, attention->depth},
        {"keys", "KEYS", attention->keys.value, type, attention->key, attention->depth},
        {"values", "VALUES", attention->values.value, type, attention->key, kernel->column}};
    gx_cuda_define_macro(source, "OPERAND", gx_cuda_arithmetic_for(source->machine, type));
    for (size_t i = 0; i < GX_COUNT(operands); i++)
        gx_cuda_print_operand(source, &operands[i]);
}

static void set_templates(gx_cuda_source *source, const attention_tiling *tiling, bool has_pages) {
    bool uses_groups = tiling->uses_warp_groups;
    bool streams = tiling->stages > 0;
    const char *const templates[] = {
        gx_source_tile_cuh,
        uses_groups ? gx_source_wgmma_cuh : gx_source_mma_cuh,
        streams ? NULL : gx_source_cluster_cuh,
        gx_source_attention_softmax_cuh,
        uses_groups ? gx_source_attention_wgmma_cuh : gx_source_attention_mma_cuh,
        gx_source_attention_tiles_cuh,
        tiling->code_bits > 0 ? gx_source_attention_codes_cuh : NULL,
        gx_source_attention_partials_cuh,
        has_pages ? gx_source_paged_kv_cuh : NULL,
        source->kernel->attention.is_decode ? gx_source_fused_append_cuh : NULL,
        streams ? gx_source_flash_decode_ring_cuh : NULL,
        streams ? gx_source_flash_decode_cu : gx_source_attention_cu};
    source->wants_arch_features = uses_groups;
    for (size_t i = 0; i < GX_COUNT(templates); i++)
        if (templates[i])
            gx_cuda_add_template(source, templates[i]);
}

static void define_tiling(gx_cuda_source *source, const attention_tiling *tiling) {
    const gx_kernel *kernel = source->kernel;
    int64_t queries = INT64_MAX;
    bool has_few = gx_dim_is_constant(kernel->row.extent, &queries) && queries <= WARP_QUERIES / 2;
    const gx_dim *tiles_down =
        gx_cuda_ceil_div(source, kernel->row.extent, tiling->query_warps * WARP_QUERIES);
    source->grid[0] = gx_dim_mul(source->algebra, kernel->batch.extent, tiles_down);
    source->grid[2] = gx_dim_constant(source->algebra, tiling->split);
    source->threads = 32 * (unsigned)(tiling->query_warps * tiling->key_warps);

    gx_cuda_define(source, "DEPTH", tiling->depth);
    gx_cuda_define(source, "WIDTH", tiling->width);
    gx_cuda_define(source, "PADDED_DEPTH", padded(tiling, tiling->depth));
    gx_cuda_define(source, "PADDED_WIDTH", padded(tiling, tiling->width));
    gx_cuda_define_macro(source, "USES_WARP_GROUPS", tiling->uses_warp_groups);
    gx_cuda_define(source, "QUERY_WARPS", tiling->query_warps);
    gx_cuda_define(source, "QUERY_HALVES", has_few ? 1 : 2);
    gx_cuda_define(source, "KEY_WARPS", tiling->key_warps);
    gx_cuda_define(source, "WARP_KEYS", tiling->warp_keys);
    gx_cuda_define_macro(source, "SPLIT_K", tiling->split);
}

gx_status gx_cuda_generate_attention(gx_cuda_source *source, gx_error *error) {
    const gx_kernel *kernel = source->kernel;
    const gx_attention *attention = &kernel->attention;
    attention_tiling tiling = {gx_dim_pin(source->algebra, attention->depth.extent),
                               gx_dim_pin(source->algebra, kernel->column.extent)};
    gx_cuda_lines lines = gx_cuda_match_lines(source);
    bool streams = choose_stream(source, &lines, &tiling);
    if (streams) {
        set_up_stream(source, &tiling);
    } else {
        choose_warps(source, &tiling);
        set_up_tiles(source, &tiling);
    }
    if (source->shared_bytes > source->machine->shared_bytes)
        return gx_fail(error, GX_UNSUPPORTED,
                       "this GPU has too little shared memory for the heads");

    define_tiling(source, &tiling);
    gx_cuda_define(source, "STREAMS", streams);
    gx_cuda_define_macro(source, "IS_DECODE", attention->is_decode);
    gx_cuda_define_macro(source, "HAS_PAGES", lines.are_paged);
    gx_cuda_define(source, "EMPTY_ROWS_ARE_ZERO", attention->empty_rows_are_zero);
    gx_cuda_size_method(source, "batches", kernel->batch.extent);
    gx_cuda_size_method(source, "rows", kernel->row.extent);
    gx_cuda_size_method(source, "key_count", attention->key.extent);
    print_operands(source);
    if (attention->is_decode)
        gx_cuda_print_fused_appends(source);
    if (streams || lines.are_paged)
        gx_cuda_print_lines(source, &lines);
    set_templates(source, &tiling, lines.are_paged && !streams);
    gx_cuda_print_key_limit(source, !tiling.reads_a_cache);
    gx_cuda_print_score(source);
    gx_cuda_print_epilogue(source, GX_F32, GX_MAX_LANES);
    return GX_OK;
}
