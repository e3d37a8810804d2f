/* Generates the fused attention kernel, from kernels/attention.cu or flash_decode.cu. */
#include "backends/cuda/codegen/generators.h"
#include "backends/cuda/codegen/products.h"

extern const char gx_source_tile_cuh[];
extern const char gx_source_mma_cuh[];
extern const char gx_source_barriers_cuh[];
extern const char gx_source_attention_exchange_cuh[];
extern const char gx_source_wgmma_cuh[];
extern const char gx_source_attention_softmax_cuh[];
extern const char gx_source_attention_mma_cuh[];
extern const char gx_source_attention_wgmma_cuh[];
extern const char gx_source_attention_tiles_cuh[];
extern const char gx_source_attention_rounded_cuh[];
extern const char gx_source_fused_append_cuh[];
extern const char gx_source_paged_kv_cuh[];
extern const char gx_source_attention_partials_cuh[];
extern const char gx_source_attention_codes_cuh[];
extern const char gx_source_flash_decode_ring_cuh[];
extern const char gx_source_attention_cu[];
extern const char gx_source_flash_decode_cu[];

#define WARP_QUERIES 16

static bool streams(const gx_cuda_source *source) {
    return source->config->form == GX_CUDA_FLASH_DECODE;
}

static bool is_in_cluster(const gx_cuda_source *source) {
    return !streams(source) && source->config->attention.split_k > 1;
}

typedef struct read_survey {
    const gx_kernel *kernel;
    bool reads_results;
} read_survey;

static void note_read(void *context, const gx_expr *expr) {
    read_survey *seen = context;
    seen->reads_results |= expr->op == GX_EXPR_READ &&
                           !gx_slot_is_constant(seen->kernel, expr->slot) &&
                           seen->kernel->slots[expr->slot].buffer->role != GX_BUFFER_INPUT;
}

/* A step starts on its keys before earlier kernels have ended, so it cannot use their results. */
static bool knows_range_early(const gx_cuda_source *source) {
    const gx_attention *attention = &source->kernel->attention;
    read_survey seen = {source->kernel};
    gx_expr_visit(source->algebra, attention->key_range.start, note_read, &seen);
    gx_expr_visit(source->algebra, attention->key_range.end, note_read, &seen);
    return !attention->is_decode || !seen.reads_results;
}

static void define_flash_decode(gx_cuda_source *source, const gx_cuda_attention_config *tiling) {
    const gx_kernel *kernel = source->kernel;
    source->uses_scratch = tiling->split_k > 1;
    gx_cuda_define_macro(source, "CODE_BITS", tiling->code_bits);
    gx_cuda_define(source, "QUERY_COUNT", gx_dim_pin(source->algebra, kernel->row.extent));
    gx_cuda_define(source, "STAGES", tiling->stages);
    gx_cuda_define(source, "SLOT_BYTES", tiling->slot_bytes);
    gx_cuda_define(source, "NEWEST_OFFSET", tiling->newest_offset);
    gx_cuda_define(source, "RING_OFFSET", tiling->ring_offset);
    gx_cuda_define(source, "SCRATCH_SLOT", (int64_t)kernel->slot_count);
    gx_cuda_define(source, "COUNTER_BYTES", gx_cuda_counter_bytes(source->gpu));
}

static void define_tiles(gx_cuda_source *source, const gx_cuda_attention_config *tiling) {
    source->cluster[2] = tiling->split_k;
    gx_cuda_define(source, "HAS_ONE_TILE", tiling->has_one_tile);
    gx_cuda_define(source, "READS_A_CACHE", tiling->reads_a_cache);
    gx_cuda_define(source, "EXCHANGE_OFFSET", tiling->exchange_offset);
    gx_cuda_define(source, "NEWEST_OFFSET", tiling->newest_offset);
}

static void set_templates(gx_cuda_source *source, const gx_cuda_attention_config *tiling,
                          bool has_pages) {
    bool uses_groups = tiling->wgmma;
    bool is_stream = streams(source);
    const char *const templates[] = {
        gx_source_tile_cuh,
        uses_groups ? gx_source_wgmma_cuh : gx_source_mma_cuh,
        is_in_cluster(source) ? gx_source_barriers_cuh : NULL,
        gx_source_attention_softmax_cuh,
        uses_groups ? gx_source_attention_wgmma_cuh : gx_source_attention_mma_cuh,
        gx_source_attention_tiles_cuh,
        tiling->code_bits > 0 ? gx_source_attention_codes_cuh : NULL,
        source->kernel->attention.weight ? gx_source_attention_rounded_cuh : NULL,
        gx_source_attention_partials_cuh,
        is_in_cluster(source) ? gx_source_attention_exchange_cuh : NULL,
        has_pages ? gx_source_paged_kv_cuh : NULL,
        source->kernel->attention.is_decode ? gx_source_fused_append_cuh : NULL,
        is_stream ? gx_source_flash_decode_ring_cuh : NULL,
        is_stream ? gx_source_flash_decode_cu : gx_source_attention_cu};
    gx_cuda_add_templates(source, templates, GX_COUNT(templates));
    if (!uses_groups)
        return;
    gx_cuda_arithmetic arithmetic = source->config->arithmetic;
    gx_cuda_print_wgmma(source, &(gx_cuda_wgmma){"wgmma_scores", arithmetic, 64});
    gx_cuda_print_wgmma(source, &(gx_cuda_wgmma){"wgmma_values", arithmetic, 64, true, true});
}

static void define_tiling(gx_cuda_source *source, const gx_cuda_attention_config *tiling) {
    const gx_kernel *kernel = source->kernel;
    int64_t queries = INT64_MAX;
    bool has_few = gx_dim_is_constant(kernel->row.extent, &queries) && queries <= WARP_QUERIES / 2;
    const gx_dim *tiles_down =
        gx_cuda_ceil_div(source, kernel->row.extent, tiling->query_warps * WARP_QUERIES);
    source->grid[0] = gx_dim_mul(source->algebra, kernel->batch.extent, tiles_down);
    source->grid[2] = gx_dim_constant(source->algebra, tiling->split_k);

    gx_cuda_define(source, "DEPTH", tiling->depth);
    gx_cuda_define(source, "WIDTH", tiling->width);
    gx_cuda_define(source, "PADDED_DEPTH", tiling->padded_depth);
    gx_cuda_define(source, "PADDED_WIDTH", tiling->padded_width);
    gx_cuda_define_macro(source, "USES_WARP_GROUPS", tiling->wgmma);
    gx_cuda_define(source, "QUERY_WARPS", tiling->query_warps);
    gx_cuda_define(source, "QUERY_HALVES", has_few ? 1 : 2);
    gx_cuda_define(source, "KEY_WARPS", tiling->key_warps);
    gx_cuda_define(source, "WARP_KEYS", tiling->warp_keys);
    gx_cuda_define_macro(source, "SPLIT_K", tiling->split_k);
}

static void print_weight(gx_cuda_source *source, const gx_expr *weight) {
    gx_cuda_define_macro(source, "HAS_WEIGHT", 1);
    gx_cuda_open_method(source, "float weight(float softmax)");
    gx_printer_bind(source->printer, gx_expr_argument(source->algebra, GX_F32, 0), "softmax");
    gx_print_line(source->printer, "return %s;", gx_print_expr(source->printer, weight));
    gx_cuda_close_method(source);
}

void gx_cuda_generate_attention(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    const gx_attention *attention = &kernel->attention;
    const gx_cuda_attention_config *tiling = &source->config->attention;
    gx_cuda_lines lines = source->problem.lines;
    (streams(source) ? define_flash_decode : define_tiles)(source, tiling);
    define_tiling(source, tiling);
    source->prefetches_weights = attention->is_decode && !streams(source);
    gx_cuda_define_macro(source, "IS_IN_CLUSTER", is_in_cluster(source));
    gx_cuda_define(source, "STREAMS", streams(source));
    gx_cuda_define_macro(source, "IS_DECODE", attention->is_decode);
    gx_cuda_define_macro(source, "HAS_PAGES", lines.are_paged);
    gx_cuda_define(source, "EMPTY_ROWS_ARE_ZERO", attention->empty_rows_are_zero);
    gx_cuda_print_attention_operands(source);
    if (attention->is_decode)
        gx_cuda_print_fused_appends(source);
    if (streams(source) || lines.are_paged)
        gx_cuda_print_lines(source, &lines);
    set_templates(source, tiling, lines.are_paged && !streams(source));
    gx_cuda_print_key_limit(source,
                            streams(source) ? knows_range_early(source) : !tiling->reads_a_cache);
    gx_cuda_print_score(source);
    if (attention->weight)
        print_weight(source, attention->weight);
    gx_cuda_print_epilogue(source, GX_F32, GX_MAX_LANES);
}
