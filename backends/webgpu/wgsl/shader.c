/* Puts a shader together: its kind's code, its bindings, the entry point and the library. */
#include "backends/webgpu/wgsl/writer.h"

#include "base/dtype.h"

#include <inttypes.h>
#include <string.h>

const char *gx_wgsl_refuse_type(gx_dtype type) {
    if (type == GX_F64)
        return "WGSL has no 64-bit floats";
    return gx_dtype_is_numeric(type) ? NULL : "WGSL holds only numbers";
}

gx_fusion_policy gx_wgsl_fusion_policy(const gx_wgsl_target *target) {
    return (gx_fusion_policy){.has_matmul = true,
                              .max_attention_width = GX_WGSL_MAX_ATTENTION_WIDTH,
                              .max_slots = target->storage_bindings - 1,
                              .f32_operand_type = GX_F32,
                              .gemv_rows = target->favours_cpu ? 0 : GX_WGSL_GEMV_ROWS,
                              .gemv_elements = INT32_MAX,
                              .few_scores = 1 << 16,
                              .has_gated_matmul = !target->favours_cpu,
                              .decode_queries = GX_WGSL_STEP_QUERIES};
}

void gx_wgsl_refuse(gx_wgsl_writer *writer, const char *format, ...) {
    if (writer->refusal)
        return;
    va_list arguments;
    va_start(arguments, format);
    writer->refusal = gx_arena_vprintf(writer->arena, format, arguments);
    va_end(arguments);
}

const char *gx_wgsl_fill(gx_arena *arena, const char *pattern, const char *const *arguments) {
    size_t size = 1;
    for (const char *at = pattern; *at; at++)
        size += *at == '$' ? strlen(arguments[*++at - '0']) : 1;
    char *filled = GX_NEW_ARRAY(arena, char, size);
    char *end = filled;
    for (const char *at = pattern; *at; at++) {
        if (*at != '$') {
            *end++ = *at;
            continue;
        }
        for (const char *argument = arguments[*++at - '0']; *argument; argument++)
            *end++ = *argument;
    }
    return filled;
}

void gx_wgsl_define(gx_wgsl_writer *writer, const char *name, int64_t value) {
    gx_print_line(writer->printer, "const %s = %" PRId64 "i;", name, value);
}

void gx_wgsl_define_size(gx_wgsl_writer *writer, const char *name, const gx_dim *size) {
    gx_wgsl_check_index(writer, size);
    gx_print_open(writer->printer, "fn %s() -> i32", name);
    gx_print_line(writer->printer, "return %s;", gx_print_dim(writer->printer, size));
    gx_print_close(writer->printer);
}

const gx_dim *gx_wgsl_divide_up(gx_wgsl_writer *writer, const gx_dim *size, int64_t divisor) {
    return gx_dim_ceil_div(writer->algebra, size, gx_dim_constant(writer->algebra, divisor));
}

void gx_wgsl_set_grid(gx_wgsl_writer *writer, int64_t threads, const gx_dim *items, int64_t share) {
    writer->shader->groups = gx_wgsl_divide_up(writer, items, share);
    gx_wgsl_define(writer, "THREADS", threads);
    gx_wgsl_define_size(writer, "group_count", writer->shader->groups);
}

static void write_kind(gx_wgsl_writer *writer) {
    static void (*const writers[])(gx_wgsl_writer *) = {
        [GX_KERNEL_MAP] = gx_wgsl_write_map,
        [GX_KERNEL_ROW] = gx_wgsl_write_row,
        [GX_KERNEL_SCAN] = gx_wgsl_write_scan,
        [GX_KERNEL_SORT] = gx_wgsl_write_sort,
        [GX_KERNEL_SCATTER] = gx_wgsl_write_scatter,
        [GX_KERNEL_RECURRENCE] = gx_wgsl_write_recurrence,
        [GX_KERNEL_GREEDY] = gx_wgsl_write_greedy,
        [GX_KERNEL_MATMUL] = gx_wgsl_write_matmul,
        [GX_KERNEL_ATTENTION] = gx_wgsl_write_attention,
    };
    writers[writer->kernel->kind](writer);
}

static void write_symbols(gx_wgsl_writer *writer) {
    gx_printer *printer = writer->printer;
    gx_wgsl_shader *shader = writer->shader;
    shader->symbols = gx_printer_symbols(printer, &shader->symbol_count);
    if (shader->symbol_count > GX_WGSL_MAX_SHADER_SYMBOLS)
        gx_wgsl_refuse(writer, "its kernel has more than %d open sizes",
                       GX_WGSL_MAX_SHADER_SYMBOLS);
    gx_wgsl_define(writer, "SYMBOL_QUADS", (int64_t)(shader->symbol_count / 4 + 1));
    gx_wgsl_define(writer, "SYMBOL_PAIRS", GX_WGSL_SYMBOL_BYTES / 16);
    for (size_t i = 0; i < shader->symbol_count; i++)
        if (shader->symbols[i] >= GX_WGSL_MAX_SYMBOLS)
            gx_wgsl_refuse(writer, "the plan has more than %d open sizes", GX_WGSL_MAX_SYMBOLS);
    size_t private_count = writer->target->checks_uniformity ? 0 : shader->symbol_count;
    for (size_t i = 0; i < private_count; i++)
        gx_print_line(printer, "var<private> symbol%zu: i32;", i);
    gx_print_open(printer, "fn load_symbols()");
    for (size_t i = 0; i < private_count; i++)
        gx_print_line(printer, "symbol%zu = symbol_at(%zuu);", i, i);
    gx_print_close(printer);
}

/* The count of iterations leaves out those that depend on data, so the shader checks as well. */
static void write_finish(gx_wgsl_writer *writer) {
    bool checks_loops = writer->target->loop_limit > 0 && writer->loops.count > 0;
    writer->shader->has_fault_word = checks_loops || writer->kernel->site_count > 0;
    gx_print_open(writer->printer, "fn finish()");
    if (checks_loops)
        gx_print_line(writer->printer, "report_cut_loops();");
    gx_print_close(writer->printer);
}

static void write_main(gx_wgsl_writer *writer) {
    static const char *const plain[] = {"", "index"};
    static const char *const shuffling[] = {
        ", @builtin(subgroup_invocation_id) lane: u32,\n"
        "        @builtin(subgroup_id) subgroup: u32, @builtin(subgroup_size) size: u32,\n"
        "        @builtin(num_subgroups) count: u32",
        "number_thread(index, lane, subgroup, size, count)"};
    if (writer->shuffles)
        gx_text_append(&writer->text, gx_source_subgroups_wgsl);
    gx_text_append(&writer->text, gx_wgsl_fill(writer->arena, gx_source_main_wgsl,
                                               writer->shuffles ? shuffling : plain));
}

static void start_writer(gx_wgsl_writer *writer, bool spreads_widely) {
    *writer->shader = (gx_wgsl_shader){0};
    writer->text = (gx_text){.arena = writer->arena};
    writer->printer =
        gx_printer_new(writer->algebra, writer->kernel, &gx_wgsl_dialect, writer, &writer->text);
    writer->uses = GX_NEW_ARRAY(writer->arena, gx_wgsl_use, writer->kernel->slot_count);
    writer->loops.count = 0;
    writer->shuffles = writer->has_halves = false;
    writer->spreads_widely = spreads_widely;
}

static void write_within_loop_limit(gx_wgsl_writer *writer) {
    for (int attempt = 0; attempt < 2; attempt++) {
        start_writer(writer, attempt > 0);
        write_kind(writer);
        if (writer->refusal || gx_wgsl_loops_fit(writer))
            return;
    }
    gx_wgsl_refuse(writer,
                   "one thread would run more than %" PRId64
                   " loop iterations, after which the software WebGPU driver ends loops early",
                   writer->target->loop_limit);
}

const char *gx_wgsl_generate(gx_algebra *algebra, const gx_wgsl_target *target,
                             const gx_kernel *kernel, gx_wgsl_shader *out) {
    gx_wgsl_writer writer = {algebra, gx_algebra_arena(algebra), target, kernel, out};
    gx_wgsl_check_kernel(&writer);
    if (!writer.refusal)
        write_within_loop_limit(&writer);
    if (writer.refusal)
        return writer.refusal;
    gx_wgsl_estimate_work(&writer);
    write_symbols(&writer);
    write_finish(&writer);
    gx_wgsl_declare_slots(&writer);
    write_main(&writer);
    gx_wgsl_link(&writer.text);
    out->source = writer.has_halves
                      ? gx_arena_printf(writer.arena, "enable f16;\n%s", writer.text.bytes)
                      : writer.text.bytes;
    return writer.refusal;
}
