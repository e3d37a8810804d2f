/* Assembles a kernel's source from what its generator has printed. */
#include "backends/cuda/codegen/generators.h"
#include "backends/cuda/codegen/tuned.h"

#include <inttypes.h>

void gx_cuda_define(gx_cuda_source *source, const char *name, int64_t value) {
    gx_text_printf(&source->constants, "constexpr int %s = %" PRId64 ";\n", name, value);
}

void gx_cuda_define_type(gx_cuda_source *source, const char *name, const char *type) {
    gx_text_printf(&source->constants, "using %s = %s;\n", name, type);
}

void gx_cuda_add_template(gx_cuda_source *source, const char *text) {
    GX_PUSH(source->printer->arena, source->templates, text);
}

void gx_cuda_open_method(gx_cuda_source *source, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *signature = gx_arena_vprintf(source->printer->arena, format, arguments);
    va_end(arguments);
    gx_text_append(&source->methods, "\n");
    gx_print_open(source->printer, "INLINE %s const", signature);
}

void gx_cuda_close_method(gx_cuda_source *source) {
    gx_print_close(source->printer);
}

void gx_cuda_size_method(gx_cuda_source *source, const char *name, const gx_dim *size) {
    gx_cuda_open_method(source, "index_t %s()", name);
    gx_print_line(source->printer, "return %s;", gx_print_dim(source->printer, size));
    gx_cuda_close_method(source);
}

const gx_dim *gx_cuda_ceil_div(gx_cuda_source *source, const gx_dim *size, int64_t divisor) {
    return gx_dim_ceil_div(source->algebra, size, gx_dim_constant(source->algebra, divisor));
}

void gx_cuda_cover(gx_cuda_source *source, const gx_dim *count, int64_t per_block) {
    source->grid[0] = gx_cuda_ceil_div(source, count, per_block);
    source->strides_over_grid = true;
}

static gx_status run_generator(gx_cuda_source *source, gx_error *error) {
    switch (source->kernel->kind) {
    case GX_KERNEL_MAP:
    case GX_KERNEL_SCATTER:
        gx_cuda_generate_map(source);
        break;
    case GX_KERNEL_ROW:
        gx_cuda_generate_row(source);
        break;
    case GX_KERNEL_SCAN:
        gx_cuda_generate_scan(source);
        break;
    case GX_KERNEL_SORT:
        gx_cuda_generate_sort(source);
        break;
    case GX_KERNEL_RECURRENCE:
        gx_cuda_generate_recurrence(source);
        break;
    case GX_KERNEL_MATMUL:
        if (!source->kernel->matmul.is_gemv)
            return gx_cuda_generate_matmul(source, error);
        gx_cuda_generate_gemv(source);
        break;
    case GX_KERNEL_ATTENTION:
        return gx_cuda_generate_attention(source, error);
    }
    return GX_OK;
}

/* launch.c fills this in. */
static void append_arguments(gx_text *text, size_t slot_count, size_t symbol_count) {
    gx_text_printf(text,
                   "\nstruct Arguments {\n"
                   "    const i64 *parameters;\n"
                   "    FaultWord fault_word;\n"
                   "    u64 first_site;\n"
                   "    void *buffers[%zu];\n"
                   "    u32 symbols[%zu];\n"
                   "};\n",
                   slot_count ? slot_count : 1, symbol_count ? symbol_count : 1);
}

static const char *pointer_type(gx_arena *arena, const gx_slot *slot) {
    return gx_arena_printf(arena, "%s%s *", slot->is_written ? "" : "const ",
                           gx_cuda_element_type(slot->buffer->type));
}

static void append_members(gx_text *text, const gx_kernel *kernel, size_t symbol_count) {
    gx_text_append(text, "    FaultWord fault_word;\n    u32 first_site;\n");
    for (size_t i = 0; i < kernel->slot_count; i++)
        gx_text_printf(text, "    %sb%zu;\n", pointer_type(text->arena, &kernel->slots[i]), i);
    for (size_t i = 0; i < symbol_count; i++)
        gx_text_printf(text, "    index_t s%zu;\n", i);
}

static void append_constructor(gx_text *text, const gx_kernel *kernel, size_t symbol_count) {
    gx_text_append(text, "\n    INLINE Kernel(const Arguments &arguments) {\n"
                         "        fault_word = arguments.fault_word;\n"
                         "        first_site = (u32)arguments.first_site;\n");
    for (size_t i = 0; i < kernel->slot_count; i++)
        gx_text_printf(text, "        b%zu = (%s)arguments.buffers[%zu];\n", i,
                       pointer_type(text->arena, &kernel->slots[i]), i);
    for (size_t i = 0; i < symbol_count; i++)
        gx_text_printf(
            text,
            "        s%zu = (index_t)read_symbol(arguments.parameters, arguments.symbols[%zu]);\n",
            i, i);
    gx_text_append(text, "    }\n");
}

void gx_cuda_assemble(const gx_cuda_code *code, gx_text *text) {
    const gx_cuda_source *source = code->source;
    gx_text_printf(text, "\n#define ENTRY_NAME %s\nusing index_t = %s;\n", code->entry,
                   source->is_wide ? "i64" : "i32");
    gx_text_printf(text, "constexpr int THREADS = %u;\n", source->threads);
    gx_text_append(text, source->constants.size ? source->constants.bytes : "");
    append_arguments(text, source->kernel->slot_count + source->uses_scratch, code->symbol_count);
    gx_text_append(text, "\nstruct Kernel {\n");
    append_members(text, source->kernel, code->symbol_count);
    append_constructor(text, source->kernel, code->symbol_count);
    gx_text_append(text, source->methods.size ? source->methods.bytes : "");
    gx_text_append(text, "};\n");
    for (size_t i = 0; i < source->templates.count; i++) {
        gx_text_append(text, "\n");
        gx_text_append(text, source->templates.items[i]);
    }
}

gx_status gx_cuda_generate(gx_algebra *algebra, const gx_kernel *kernel,
                           const gx_cuda_machine *machine, gx_cuda_code *out, gx_error *error) {
    if (kernel->slot_count > GX_CUDA_MAX_SLOTS)
        return gx_fail(error, GX_UNSUPPORTED, "a kernel would use more than %d buffers",
                       GX_CUDA_MAX_SLOTS);
    gx_arena *arena = gx_algebra_arena(algebra);
    gx_cuda_source *source = GX_NEW(arena, gx_cuda_source);
    *source = (gx_cuda_source){.algebra = algebra,
                               .kernel = kernel,
                               .machine = machine,
                               .is_wide = !gx_cuda_indices_are_narrow(algebra, kernel),
                               .constants = {.arena = arena},
                               .methods = {.arena = arena}};
    source->printer = gx_printer_new(algebra, kernel, &gx_cuda_dialect, source, &source->methods);
    GX_TRY(run_generator(source, error));

    *out = (gx_cuda_code){.source = source};
    out->entry = gx_arena_printf(arena, "gx_%s", gx_kernel_kind_name(kernel->kind));
    out->symbols = gx_printer_symbols(source->printer, &out->symbol_count);
    if (out->symbol_count > GX_CUDA_MAX_SYMBOLS)
        return gx_fail(error, GX_UNSUPPORTED, "a kernel would depend on more than %d open sizes",
                       GX_CUDA_MAX_SYMBOLS);
    return GX_OK;
}
