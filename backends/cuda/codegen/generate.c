/* Chooses a kernel's configuration, has the generator of that form print it, and assembles the
 * source. */
#include "backends/cuda/codegen/generate.h"

#include "backends/cuda/codegen/generators.h"

#include "base/dtype.h"

#include <limits.h>
#include <math.h>
#include <string.h>

static void (*const generators[])(gx_cuda_source *) = {
    [GX_CUDA_MAP] = gx_cuda_generate_map,
    [GX_CUDA_ROW] = gx_cuda_generate_row,
    [GX_CUDA_COLUMN] = gx_cuda_generate_column,
    [GX_CUDA_SCAN] = gx_cuda_generate_scan,
    [GX_CUDA_SELECT] = gx_cuda_generate_sort,
    [GX_CUDA_SORT] = gx_cuda_generate_sort,
    [GX_CUDA_MERGE] = gx_cuda_generate_sort,
    [GX_CUDA_RECURRENCE] = gx_cuda_generate_recurrence,
    [GX_CUDA_DELTA_RULE] = gx_cuda_generate_delta_rule,
    [GX_CUDA_PERSISTENT_RNN] = gx_cuda_generate_persistent_rnn,
    [GX_CUDA_GREEDY] = gx_cuda_generate_greedy,
    [GX_CUDA_GEMV] = gx_cuda_generate_gemv,
    [GX_CUDA_GEMM] = gx_cuda_generate_gemm,
    [GX_CUDA_PERSISTENT_GEMM] = gx_cuda_generate_persistent_gemm,
    [GX_CUDA_MIXED_GEMM] = gx_cuda_generate_mixed_gemm,
    [GX_CUDA_ATTENTION] = gx_cuda_generate_attention,
    [GX_CUDA_FLASH_ATTENTION] = gx_cuda_generate_flash_attention,
    [GX_CUDA_FLASH_DECODE] = gx_cuda_generate_attention};

/* ../runtime/launch.c fills this in. */
static void append_arguments(gx_text *text, size_t slot_count, const gx_cuda_code *code) {
    size_t count = code->symbol_count + code->literal_count;
    gx_text_printf(text,
                   "\nstruct Arguments {\n"
                   "    const i64 *parameters;\n"
                   "    FaultWord fault_word;\n"
                   "    u64 first_site;\n"
                   "    u64 goes_backward;\n"
                   "    Stretch later_weights[%d];\n"
                   "    Stretch later_cache[2];\n"
                   "    void *buffers[%zu];\n"
                   "    u32 symbols[%zu];\n",
                   GX_CUDA_STRETCHES, slot_count ? slot_count : 1, count ? count : 1);
    if (code->uniform_count > 0)
        gx_text_printf(text, "    u32 uniforms[%zu];\n", code->uniform_count);
    gx_text_append(text, "};\n");
}

static const char *pointer_type(gx_arena *arena, const gx_slot *slot) {
    return gx_arena_printf(arena, "%s%s *", slot->is_written ? "" : "const ",
                           gx_cuda_element_type(slot->buffer->type));
}

static void append_members(gx_text *text, const gx_kernel *kernel, size_t symbol_count) {
    gx_text_append(text,
                   "    FaultWord fault_word;\n    u32 first_site;\n    bool goes_backward;\n");
    for (size_t i = 0; i < kernel->slot_count; i++)
        gx_text_printf(text, "    %sb%zu;\n", pointer_type(text->arena, &kernel->slots[i]), i);
    for (size_t i = 0; i < symbol_count; i++)
        gx_text_printf(text, "    index_t s%zu;\n", i);
}

static void append_constructor(gx_text *text, const gx_cuda_source *source, size_t symbol_count) {
    const gx_kernel *kernel = source->kernel;
    if (source->reads_needed_rows)
        gx_text_append(text, "    index_t needed_rows;\n");
    if (source->literals.count > 0)
        gx_text_printf(text, "    index_t literals[%zu];\n", source->literals.count);
    if (source->uniform_count > 0)
        gx_text_printf(text, "    u32 uniforms[%zu];\n", source->uniform_count);
    if (source->reads_needed_batches)
        gx_text_append(text, "    index_t needed_batches;\n");
    gx_text_append(text, "\n    INLINE Kernel(const Arguments &arguments) {\n"
                         "        fault_word = arguments.fault_word;\n"
                         "        first_site = (u32)arguments.first_site;\n"
                         "        goes_backward = arguments.goes_backward;\n");
    for (size_t i = 0; i < kernel->slot_count; i++)
        gx_text_printf(text, "        b%zu = (%s)arguments.buffers[%zu];\n", i,
                       pointer_type(text->arena, &kernel->slots[i]), i);
    for (size_t i = 0; i < symbol_count; i++)
        gx_text_printf(
            text,
            "        s%zu = (index_t)read_symbol(arguments.parameters, arguments.symbols[%zu]);\n",
            i, i);
    for (size_t i = 0; i < source->literals.count; i++)
        gx_text_printf(text, "        literals[%zu] = (index_t)arguments.symbols[%zu];\n", i,
                       symbol_count + i);
    for (size_t i = 0; i < source->uniform_count; i++)
        gx_text_printf(text, "        uniforms[%zu] = arguments.uniforms[%zu];\n", i, i);
    if (source->waits_first)
        gx_text_append(text, "        wait_for_inputs();\n");
    if (source->reads_needed_rows)
        gx_text_append(text, "        needed_rows = read_needed_rows();\n");
    if (source->reads_needed_batches)
        gx_text_append(text, "        needed_batches = read_needed_batches();\n");
    gx_text_append(text, "    }\n");
}

static void assemble(const gx_cuda_source *source, const gx_cuda_code *code, gx_text *text) {
    gx_text_printf(text, "\n#define ENTRY_NAME %s\nusing index_t = %s;\n", code->entry,
                   source->problem.is_wide ? "i64" : "i32");
    gx_text_printf(text, "constexpr int THREADS = %u;\n", code->threads);
    gx_text_append(text, source->constants.size ? source->constants.bytes : "");
    append_arguments(text, source->kernel->slot_count + source->uses_scratch, code);
    gx_text_append(text, "\nstruct Kernel {\n");
    append_members(text, source->kernel, code->symbol_count);
    append_constructor(text, source, code->symbol_count);
    gx_text_append(text, source->methods.size ? source->methods.bytes : "");
    gx_text_append(text, "};\n");
    for (size_t i = 0; i < source->templates.count; i++) {
        gx_text_append(text, "\n");
        gx_text_append(text, source->templates.items[i]);
    }
}

static const char *list_choices(gx_arena *arena, const char *chosen, gx_cuda_configs configs) {
    gx_text text = {.arena = arena};
    gx_text_append(&text, chosen);
    for (size_t i = 0; i < configs.count; i++)
        gx_text_printf(&text, "\n    #%zu %s (%.0f ns)", i,
                       gx_cuda_config_text(arena, &configs.items[i]),
                       1000 * configs.items[i].microseconds);
    return text.bytes;
}

typedef struct loop_tally {
    gx_algebra *algebra;
    double turns;
} loop_tally;

static void tally_loop(void *context, const gx_expr *expr) {
    loop_tally *tally = context;
    if (expr->op == GX_EXPR_REDUCE && expr->axis.extent->is_size)
        tally->turns = fmax(tally->turns, (double)gx_dim_value(tally->algebra, expr->axis.extent));
}

/* At the sizes of the moment, which is near enough for choosing where blocks run. */
static int64_t estimate_block_bytes(const gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    if (kernel->kind != GX_KERNEL_MAP && kernel->kind != GX_KERNEL_ROW)
        return 0;
    loop_tally tally = {source->algebra, 1};
    gx_kernel_visit(source->algebra, kernel, tally_loop, &tally);
    const gx_cuda_config *config = source->config;
    double stores = (double)kernel->stores.count;
    double elements = 0;
    if (kernel->kind == GX_KERNEL_MAP) {
        elements = (double)(config->threads * config->map.lanes) * stores * (1 + tally.turns);
    } else {
        int64_t rows = config->threads / config->row.team *
                       (config->form == GX_CUDA_COLUMN ? config->row.lanes : 1);
        elements = (double)rows * tally.turns * ((double)kernel->fold_count + stores);
    }
    return (int64_t)fmin(elements * (double)gx_dtype_bits(kernel->slots[0].buffer->type) / CHAR_BIT,
                         INT32_MAX);
}

static bool writes_needed_rows(const gx_kernel *kernel) {
    for (size_t i = 0; i < kernel->slot_count; i++) {
        if (kernel->slots[i].is_written && kernel->slots[i].buffer->has_needed_rows)
            return true;
    }
    return false;
}

/* A matmul with batches may choose among its weights, as an expert does. */
static uint64_t find_weight_slots(const gx_kernel *kernel) {
    bool reads_all = kernel->kind == GX_KERNEL_MATMUL && gx_dim_is(kernel->batch.extent, 1);
    uint64_t slots = 0;
    for (size_t i = 0; reads_all && i < kernel->slot_count; i++)
        slots |= (uint64_t)gx_slot_is_constant(kernel, i) << i;
    return slots;
}

static uint64_t find_cache_slots(const gx_cuda_source *source) {
    const gx_attention *attention = &source->kernel->attention;
    if (source->config->form != GX_CUDA_FLASH_DECODE || !attention->is_decode ||
        source->problem.lines.are_paged)
        return 0;
    uint64_t slots = 0;
    for (int i = GX_APPEND_KEY; i <= GX_APPEND_VALUE; i++)
        if (attention->appends[i].store.value)
            slots |= (uint64_t)1 << attention->appends[i].store.slot;
    return slots;
}

static gx_cuda_code describe_launch(const gx_cuda_source *source) {
    gx_arena *arena = gx_algebra_arena(source->algebra);
    gx_cuda_code code = {
        .entry = gx_arena_printf(arena, "gx_%s", gx_kernel_kind_name(source->kernel->kind)),
        .config = gx_cuda_config_text(arena, source->config),
        .threads = (unsigned)source->config->threads,
        .shared_bytes = (unsigned)source->config->shared_bytes,
        .block_bytes = estimate_block_bytes(source),
        .weight_slots = find_weight_slots(source->kernel),
        .prefetches_weights = source->prefetches_weights,
        .cache_slots = find_cache_slots(source),
        .prefetches_cache = source->prefetches_cache,
        .slot_count = source->kernel->slot_count,
        .literal_count = source->literals.count,
        .literals = source->literals.items,
        .strides_over_grid = source->strides_over_grid,
        .tensor_maps = source->tensor_maps,
        .can_go_backward =
            source->config->form == GX_CUDA_GEMM || source->config->form == GX_CUDA_PERSISTENT_GEMM,
        .is_read_early = writes_needed_rows(source->kernel),
        .team_blocks = source->team_blocks,
        .prefetches_at_end = source->prefetches_at_end,
        .uses_scratch = source->uses_scratch,
        .wants_cache = source->wants_cache,
        .wants_arch_features = source->wants_arch_features};
    for (size_t axis = 0; axis < 3; axis++) {
        code.grid[axis] = source->grid[axis];
        code.cluster[axis] = source->cluster[axis] > 1 ? (unsigned)source->cluster[axis] : 1;
    }
    for (; code.uniform_count < source->uniform_count; code.uniform_count++)
        code.uniforms[code.uniform_count] =
            gx_cuda_uniform_bits(source->uniforms[code.uniform_count]);
    code.symbols = gx_printer_symbols(source->printer, &code.symbol_count);
    return code;
}

gx_status gx_cuda_generate(const gx_cuda_problem *problem, const char *wish, gx_cuda_code *out,
                           gx_text *text, gx_error *error) {
    gx_algebra *algebra = problem->algebra;
    const gx_kernel *kernel = problem->kernel;
    if (kernel->slot_count > GX_CUDA_MAX_SLOTS)
        return gx_fail(error, GX_UNSUPPORTED, "a kernel would use more than %d buffers",
                       GX_CUDA_MAX_SLOTS);
    gx_arena *arena = gx_algebra_arena(algebra);
    gx_cuda_source source = {.problem = *problem,
                             .algebra = algebra,
                             .kernel = kernel,
                             .gpu = problem->gpu,
                             .constants = {.arena = arena},
                             .methods = {.arena = arena}};
    source.printer = gx_printer_new(algebra, kernel, &gx_cuda_dialect, &source, &source.methods);
    source.printer->prints_all_literals = problem->takes_literals && kernel->kind != GX_KERNEL_MAP;
    gx_cuda_configs configs = gx_cuda_list_configs(problem);
    if (configs.count == 0)
        return gx_fail(error, GX_UNSUPPORTED, "this GPU has too little shared memory for the %s",
                       gx_kernel_kind_name(kernel->kind));
    source.config = gx_cuda_pick_config(arena, configs, wish);
    generators[source.config->form](&source);

    *out = describe_launch(&source);
    out->candidate_count = configs.count;
    out->candidates = gx_cuda_hash_configs(configs);
    if (strchr(wish, '?'))
        out->config = list_choices(arena, out->config, configs);
    if (out->symbol_count > GX_CUDA_MAX_SYMBOLS)
        return gx_fail(error, GX_UNSUPPORTED, "a kernel would depend on more than %d open sizes",
                       GX_CUDA_MAX_SYMBOLS);
    assemble(&source, out, text);
    return GX_OK;
}
