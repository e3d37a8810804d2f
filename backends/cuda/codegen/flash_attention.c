/* Generates attention of many queries on Hopper, from kernels/flash_attention.cu. */
#include "backends/cuda/codegen/generators.h"
#include "backends/cuda/codegen/products.h"

#include "base/checked.h"
#include "ir/analysis/reads.h"

extern const char gx_source_tile_cuh[];
extern const char gx_source_barriers_cuh[];
extern const char gx_source_tma_cuh[];
extern const char gx_source_wgmma_cuh[];
extern const char gx_source_flash_softmax_cuh[];
extern const char gx_source_flash_producer_cuh[];
extern const char gx_source_flash_attention_cu[];

/* Keys and values of this many bytes are left room for in the L2 cache. */
#define SECTION_BYTES (16 << 20)

/* The softmax takes a score's last factor into its own, if that is positive and of a usual size. */
static const gx_expr *take_factor(const gx_expr *score, const gx_expr **factor) {
    for (size_t i = 0; score->op == GX_EXPR_MUL && i < 2; i++) {
        const gx_expr *part = score->operands[i];
        if (part->op == GX_EXPR_CONSTANT && part->real > 0x1p-20 && part->real < 0x1p20) {
            *factor = part;
            return score->operands[1 - i];
        }
    }
    return score;
}

/* A method that turns a group of neighbouring keys' products into their scores, in place. */
static void print_scores(gx_cuda_source *source, const char *name, const gx_vector_axis *lanes,
                         const gx_expr *score) {
    gx_printer *printer = source->printer;
    gx_cuda_open_method(source, "void %s(index_t batch, index_t row, index_t group, float *to)",
                        name);
    gx_printer_bind_index(printer, source->kernel->batch.index, "batch");
    gx_printer_bind_index(printer, source->kernel->row.index, "row");
    for (size_t lane = 0; lane < lanes->count; lane++)
        gx_printer_bind(
            printer, gx_expr_argument(source->algebra, GX_F32, lane),
            gx_print_constant(printer, GX_F32, gx_arena_printf(printer->arena, "to[%zu]", lane)));
    gx_cuda_print_values(source, lanes, score);
    gx_cuda_close_method(source);
}

/* Where a tile starts in its slot, for TMA. */
static void print_tile_offset(gx_cuda_source *source, const char *name, const gx_operand *operand) {
    gx_printer *printer = source->printer;
    gx_cuda_open_method(source, "index_t %s(index_t batch, index_t line)", name);
    gx_printer_bind_index(printer, source->kernel->batch.index, "batch");
    gx_printer_bind_index(printer, source->kernel->attention.key.index, "line");
    gx_print_line(printer, "return %s;",
                  source->config->flash.tma ? gx_print_dim(printer, operand->line_start) : "0");
    gx_cuda_close_method(source);
}

/* Whether a query has a result to store, as a packed batch's padding has not. */
static void print_is_needed(gx_cuda_source *source) {
    gx_algebra *algebra = source->algebra;
    const gx_kernel *kernel = source->kernel;
    const gx_expr *always = gx_expr_integer(algebra, GX_BOOL, true);
    const gx_expr *needed = kernel->stores.count == 1 ? kernel->stores.items[0].condition : NULL;
    if (!needed || gx_expr_uses(algebra, needed, kernel->column.index) ||
        gx_reads_of(algebra, needed).has_argument)
        needed = always;
    gx_cuda_define(source, "SKIPS_QUERIES", needed != always);
    gx_cuda_print_for_query(source, "bool", "is_needed", needed);
}

static void print_softmax(gx_cuda_source *source) {
    gx_algebra *algebra = source->algebra;
    const gx_attention *attention = &source->kernel->attention;
    const gx_key_range *range = &attention->key_range;
    const gx_expr *factor = gx_expr_real(algebra, GX_F32, 1);
    const gx_expr *dense = take_factor(range->dense_score, &factor);
    bool is_always_dense = range->is_dense == gx_expr_integer(algebra, GX_BOOL, true);
    bool uses_keys = gx_expr_uses(algebra, dense, attention->key.index);
    gx_vector_axis lanes = gx_vector_axis_split(algebra, attention->key, 8);
    gx_cuda_define(source, "KEY_LANES", (int64_t)lanes.count);
    gx_cuda_define(source, "IS_ALWAYS_DENSE", is_always_dense);
    gx_cuda_define(source, "DENSE_SCORES_USE_KEYS", uses_keys);
    gx_cuda_define(source, "EMPTY_ROWS_ARE_ZERO", attention->empty_rows_are_zero);
    gx_text_printf(&source->constants, "constexpr float DENSE_FACTOR = %s;\n",
                   gx_print_expr(source->printer, factor));
    print_scores(source, "dense_scores", &lanes, dense);
    print_scores(source, "scores", &lanes, is_always_dense ? dense : attention->score);
    gx_cuda_print_key_limit(source, true);
    source->wants_cache = uses_keys;
    if (source->config->flash.tma)
        gx_cuda_add_key_maps(source, source->config->flash.keys, gx_max((int64_t)lanes.count, 2));
}

void gx_cuda_generate_flash_attention(gx_cuda_source *source) {
    gx_algebra *algebra = source->algebra;
    const gx_kernel *kernel = source->kernel;
    const gx_cuda_flash_config *flash = &source->config->flash;
    gx_cuda_arithmetic arithmetic = source->config->arithmetic;
    gx_cuda_define(source, "DEPTH", flash->depth);
    gx_cuda_define(source, "WIDTH", flash->width);
    gx_cuda_define(source, "PADDED_DEPTH", flash->padded_depth);
    gx_cuda_define(source, "PADDED_WIDTH", flash->padded_width);
    gx_cuda_define(source, "TILE_KEYS", flash->keys);
    gx_cuda_define(source, "STAGES", flash->stages);
    gx_cuda_define(source, "QUERY_STAGES", flash->query_stages);
    gx_cuda_define(source, "USES_TMA", flash->tma);
    gx_cuda_define(source, "OVERLAPS", flash->overlaps);
    gx_cuda_define(source, "BLOCKS_PER_SM", flash->blocks_per_sm);
    gx_cuda_define(source, "CONSUMER_REGISTERS", flash->consumer_registers);
    gx_cuda_define(source, "PRODUCER_REGISTERS", flash->producer_registers);
    gx_cuda_define(source, "SHARED_BYTES", source->config->shared_bytes);
    gx_cuda_define(source, "SECTION_KEYS", SECTION_BYTES / (2 * (flash->depth + flash->width)));
    gx_cuda_define(source, "SCRATCH_SLOT", (int64_t)kernel->slot_count);
    source->uses_scratch = true;

    gx_cuda_print_attention_operands(source);
    print_tile_offset(source, "keys_start", &kernel->attention.keys);
    print_tile_offset(source, "values_start", &kernel->attention.values);
    print_is_needed(source);
    gx_cuda_define_macro(source, "HAS_PAGES", source->problem.lines.are_paged);
    if (source->problem.lines.are_paged)
        gx_cuda_print_lines(source, &source->problem.lines);
    print_softmax(source);
    gx_cuda_print_epilogue(source, GX_F32, GX_MAX_LANES);
    gx_cuda_print_wgmma(source, &(gx_cuda_wgmma){"wgmma_scores", arithmetic, flash->keys});
    gx_cuda_print_wgmma(
        source, &(gx_cuda_wgmma){"wgmma_values", arithmetic, flash->padded_width, true, true});
    const char *const templates[] = {gx_source_tile_cuh,          gx_source_barriers_cuh,
                                     gx_source_tma_cuh,           gx_source_wgmma_cuh,
                                     gx_source_flash_softmax_cuh, gx_source_flash_producer_cuh,
                                     gx_source_flash_attention_cu};
    gx_cuda_add_templates(source, templates, GX_COUNT(templates));

    const gx_dim *down = gx_cuda_ceil_div(source, kernel->row.extent, flash->queries);
    source->grid[0] =
        gx_dim_min(algebra, gx_dim_mul(algebra, kernel->batch.extent, down),
                   gx_dim_constant(algebra, flash->blocks_per_sm * source->gpu->sm_count));
}
