#include "backends/cuda/codegen/source.h"

#include <inttypes.h>

void gx_cuda_define(gx_cuda_source *source, const char *name, int64_t value) {
    gx_text_printf(&source->constants, "constexpr int %s = %" PRId64 ";\n", name, value);
}

void gx_cuda_define_macro(gx_cuda_source *source, const char *name, int64_t value) {
    gx_text_printf(&source->constants, "#define %s %lld\n", name, (long long)value);
}

void gx_cuda_define_type(gx_cuda_source *source, const char *name, const char *type) {
    gx_text_printf(&source->constants, "using %s = %s;\n", name, type);
}

void gx_cuda_add_template(gx_cuda_source *source, const char *text) {
    GX_PUSH(source->printer->arena, source->templates, text);
}

void gx_cuda_add_templates(gx_cuda_source *source, const char *const *texts_or_null, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (texts_or_null[i])
            gx_cuda_add_template(source, texts_or_null[i]);
    }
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

/* Returns whether the size comes from data. */
static bool add_needed_size(gx_cuda_source *source, const char *name, const gx_expr *needed,
                            gx_axis axis) {
    if (!needed) {
        gx_cuda_size_method(source, name, axis.extent);
        return false;
    }
    gx_cuda_open_method(source, "index_t read_needed_%s()", name);
    gx_print_line(source->printer, "return %s;", gx_print_expr(source->printer, needed));
    gx_cuda_close_method(source);
    gx_cuda_open_method(source, "index_t %s()", name);
    gx_print_line(source->printer, "return needed_%s;", name);
    gx_cuda_close_method(source);
    return true;
}

void gx_cuda_rows_method(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    source->reads_needed_rows = add_needed_size(source, "rows", kernel->needed_rows, kernel->row);
}

void gx_cuda_batches_method(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    source->reads_needed_batches =
        add_needed_size(source, "batches", kernel->needed_batches, kernel->batch);
    source->waits_first |= source->reads_needed_batches;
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
