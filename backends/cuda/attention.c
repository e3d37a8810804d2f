/* Generates the fused attention kernel, from kernels/attention.cu. */
#include "backends/cuda/tuned.h"

#include "base/checked.h"
#include "base/dtype.h"

extern const char gx_source_tile_cuh[];
extern const char gx_source_warp_product_cuh[];
extern const char gx_source_cluster_cuh[];
extern const char gx_source_attention_step_cuh[];
extern const char gx_source_attention_fresh_cuh[];
extern const char gx_source_attention_pages_cuh[];
extern const char gx_source_attention_cu[];

#define WARP_QUERIES 16

typedef struct attention_tiling {
    int64_t depth;
    int64_t width;
    int64_t query_warps;
    int64_t key_warps;
    int64_t warp_keys;
    int64_t split;
    bool reads_a_cache;
} attention_tiling;

static int64_t padded(int64_t elements) {
    return gx_ceil_div(elements, 16) * 16;
}

static int64_t partial_bytes(const attention_tiling *tiling) {
    return (padded(tiling->width) + 8) * (int64_t)sizeof(float);
}

static int64_t line_bytes(int64_t elements, gx_dtype type) {
    return padded(elements) * (int64_t)gx_dtype_bits(type) / 8 + GX_CUDA_CHUNK_BYTES;
}

/* The tiles, in two stages, and later the partial results in their place. */
static int64_t tile_bytes(const attention_tiling *tiling, gx_dtype type) {
    int64_t key_pitch = line_bytes(tiling->depth, type);
    int64_t value_pitch = line_bytes(tiling->width, type);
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
    int64_t newest = line_bytes(tiling->depth, type) + line_bytes(tiling->width, type);
    return newest_offset(tiling, type) + (tiling->reads_a_cache ? newest : 0);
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
    double warps_per_sm = warps / source->machine->sm_count;
    tiling->query_warps = warps_per_sm <= 1.5 ? 1 : warps_per_sm <= 4 ? 2 : 4;
    tiling->key_warps = tiling->query_warps == 4 ? 1 : 4;
    bool is_float32 = source->kernel->attention.operand_type == GX_F32;
    tiling->warp_keys = is_float32 && tiling->key_warps > 1 ? 16 : 32;
    tiling->split = 1;
}

static void choose_warps(const gx_cuda_source *source, attention_tiling *tiling) {
    const gx_kernel *kernel = source->kernel;
    int64_t batches = gx_cuda_size_class(source->algebra, kernel->batch.extent, 32, 256);
    int64_t queries = gx_cuda_size_class(source->algebra, kernel->row.extent, 128, 2048);
    int64_t keys = INT64_MAX;
    bool has_few_keys = gx_dim_is_constant(kernel->attention.key.extent, &keys) && keys <= 128;
    if (kernel->attention.is_step || (queries <= WARP_QUERIES && !has_few_keys))
        spread_keys(source, tiling, gx_max(batches, 1));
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

static void print_operands(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    const gx_attention *attention = &kernel->attention;
    gx_dtype type = attention->operand_type;
    const gx_cuda_operand operands[] = {
        {"queries", "QUERIES", attention->queries, type, kernel->row, attention->depth},
        {"keys", "KEYS", attention->keys, type, attention->key, attention->depth},
        {"values", "VALUES", attention->values, type, attention->key, kernel->column}};
    gx_cuda_define_macro(source, "OPERAND", gx_cuda_arithmetic_for(source->machine, type));
    for (size_t i = 0; i < GX_COUNT(operands); i++)
        gx_cuda_print_operand(source, &operands[i]);
}

gx_status gx_cuda_generate_attention(gx_cuda_source *source, gx_error *error) {
    const gx_kernel *kernel = source->kernel;
    const gx_attention *attention = &kernel->attention;
    attention_tiling tiling = {gx_dim_pin(source->algebra, attention->depth.extent),
                               gx_dim_pin(source->algebra, kernel->column.extent)};
    choose_warps(source, &tiling);
    source->shared_bytes = (size_t)shared_bytes(&tiling, attention->operand_type);
    if (source->shared_bytes > source->machine->shared_bytes)
        return gx_fail(error, GX_UNSUPPORTED,
                       "this GPU has too little shared memory for the heads");

    const gx_dim *tiles_down =
        gx_cuda_ceil_div(source, kernel->row.extent, tiling.query_warps * WARP_QUERIES);
    source->grid[0] = gx_dim_mul(source->algebra, kernel->batch.extent, tiles_down);
    source->grid[2] = gx_dim_constant(source->algebra, tiling.split);
    source->cluster_depth = (unsigned)tiling.split;
    source->threads = 32 * (unsigned)(tiling.query_warps * tiling.key_warps);
    source->templates[0] = gx_source_tile_cuh;
    source->templates[1] = gx_source_warp_product_cuh;
    source->templates[2] = gx_source_cluster_cuh;
    source->templates[3] = gx_source_attention_step_cuh;
    source->templates[4] = attention->is_step ? gx_source_attention_fresh_cuh : "";
    source->templates[5] = gx_source_attention_cu;

    gx_cuda_define(source, "DEPTH", tiling.depth);
    gx_cuda_define(source, "WIDTH", tiling.width);
    gx_cuda_define(source, "QUERY_WARPS", tiling.query_warps);
    gx_cuda_define(source, "KEY_WARPS", tiling.key_warps);
    gx_cuda_define(source, "WARP_KEYS", tiling.warp_keys);
    gx_cuda_define_macro(source, "SPLIT", tiling.split);
    gx_cuda_define(source, "READS_A_CACHE", tiling.reads_a_cache);
    gx_cuda_define(source, "EXCHANGE_OFFSET", tile_bytes(&tiling, attention->operand_type));
    gx_cuda_define_macro(source, "IS_STEP", attention->is_step);
    gx_cuda_define(source, "NEWEST_OFFSET", newest_offset(&tiling, attention->operand_type));
    gx_cuda_define(source, "EMPTY_ROWS_ARE_ZERO", attention->empty_rows_are_zero);
    gx_cuda_size_method(source, "batches", kernel->batch.extent);
    gx_cuda_size_method(source, "rows", kernel->row.extent);
    gx_cuda_size_method(source, "key_count", attention->key.extent);
    print_operands(source);
    if (attention->is_step)
        gx_cuda_print_fresh_lines(source);
    bool has_pages = gx_cuda_print_paged_lines(source);
    gx_cuda_define_macro(source, "HAS_PAGES", has_pages);
    if (has_pages)
        source->templates[4] = gx_source_attention_pages_cuh;
    gx_cuda_print_score(source);
    gx_cuda_print_epilogue(source, GX_F32, GX_MAX_LANES);
    return GX_OK;
}
