/* Generates the fused attention kernel, from kernels/attention.cu. */
#include "backends/cuda/tuned.h"

#include "base/checked.h"
#include "base/dtype.h"

extern const char gx_source_tile_cuh[];
extern const char gx_source_warp_product_cuh[];
extern const char gx_source_attention_cu[];

#define WARP_QUERIES 16

typedef struct attention_tiling {
    int64_t depth;
    int64_t width;
    int64_t query_warps;
    int64_t key_warps;
    int64_t warp_keys;
} attention_tiling;

static int64_t padded(int64_t elements) {
    return gx_ceil_div(elements, 16) * 16;
}

/* The tiles, in two stages, and later the partial results in their place. */
static int64_t shared_bytes(const attention_tiling *tiling, gx_dtype type) {
    int64_t element_bytes = (int64_t)gx_dtype_bits(type) / 8;
    int64_t key_pitch = padded(tiling->depth) * element_bytes + GX_CUDA_CHUNK_BYTES;
    int64_t value_pitch = padded(tiling->width) * element_bytes + GX_CUDA_CHUNK_BYTES;
    int64_t queries = tiling->query_warps * WARP_QUERIES;
    int64_t keys = tiling->key_warps * tiling->warp_keys;
    int64_t partial_bytes = (padded(tiling->width) + 8) * (int64_t)sizeof(float);
    return gx_max(queries * key_pitch + 2 * keys * (key_pitch + value_pitch),
                  queries * tiling->key_warps * partial_bytes);
}

/* Warps share queries and split the keys for as long as that is what fills the GPU. */
static void choose_warps(const gx_cuda_source *source, attention_tiling *tiling) {
    const gx_kernel *kernel = source->kernel;
    int64_t batches = gx_cuda_size_class(source->algebra, kernel->batch.extent, 32, 256);
    int64_t queries = gx_cuda_size_class(source->algebra, kernel->row.extent, 128, 2048);
    double warps_per_sm =
        (double)batches * (double)gx_ceil_div(queries, WARP_QUERIES) / source->machine->sm_count;
    bool has_few_queries = queries <= WARP_QUERIES;
    tiling->query_warps = has_few_queries || warps_per_sm <= 1.5 ? 1 : warps_per_sm <= 4 ? 2 : 4;
    tiling->key_warps = tiling->query_warps == 4 ? 1 : 4;
    tiling->warp_keys =
        gx_dtype_bits(kernel->attention.operand_type) == 32 && tiling->key_warps > 1 ? 16 : 32;

    int64_t budget = gx_min((int64_t)source->machine->shared_bytes, 112 * 1024);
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
    source->threads = 32 * (unsigned)(tiling.query_warps * tiling.key_warps);
    source->templates[0] = gx_source_tile_cuh;
    source->templates[1] = gx_source_warp_product_cuh;
    source->templates[2] = gx_source_attention_cu;

    gx_cuda_define(source, "DEPTH", tiling.depth);
    gx_cuda_define(source, "WIDTH", tiling.width);
    gx_cuda_define(source, "QUERY_WARPS", tiling.query_warps);
    gx_cuda_define(source, "KEY_WARPS", tiling.key_warps);
    gx_cuda_define(source, "WARP_KEYS", tiling.warp_keys);
    gx_cuda_define(source, "EMPTY_ROWS_ARE_ZERO", attention->empty_rows_are_zero);
    gx_cuda_size_method(source, "batches", kernel->batch.extent);
    gx_cuda_size_method(source, "rows", kernel->row.extent);
    gx_cuda_size_method(source, "key_count", attention->key.extent);
    print_operands(source);
    gx_cuda_print_score(source);
    gx_cuda_print_epilogue(source, GX_F32);
    return GX_OK;
}
