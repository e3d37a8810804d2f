/* Prints how a tensor-core kernel fetches its operands. */
#include "backends/cuda/codegen/products.h"

#include "base/dtype.h"
#include "ir/analysis/operand.h"
#include "ir/analysis/reads.h"

typedef struct mask_survey {
    gx_algebra *algebra;
    const gx_cuda_operand *operand;
    bool is_safe;
} mask_survey;

static void note_mask_part(void *context, const gx_expr *expr) {
    mask_survey *seen = context;
    seen->is_safe &= expr->op != GX_EXPR_BRANCH && expr->op != GX_EXPR_FAULT &&
                     (expr->op != GX_EXPR_READ ||
                      (!gx_expr_uses(seen->algebra, expr, seen->operand->line.index) &&
                       !gx_expr_uses(seen->algebra, expr, seen->operand->source->along.index)));
}

/* An address is found even for a line that does not exist. So all the data that it may need is what
 * is read once for each batch: an expert's number, or by the mask, where a packed sequence starts.
 */
static bool has_safe_address(const gx_cuda_source *source, const gx_cuda_operand *operand) {
    gx_algebra *algebra = source->algebra;
    const gx_operand *from = operand->source;
    if (from->reads.count == 1)
        return true;
    if (operand->convolution && !from->mask)
        return false;
    mask_survey seen = {algebra, operand, true};
    if (!from->mask) {
        gx_dim_visit(algebra, from->read->dim, note_mask_part, &seen);
        return seen.is_safe && source->kernel->kind == GX_KERNEL_MATMUL;
    }
    gx_expr_visit(algebra, from->mask, note_mask_part, &seen);
    size_t padding = from->padding ? gx_reads_of(algebra, from->padding).count : 0;
    return seen.is_safe &&
           from->reads.count == 1 + padding + gx_reads_of(algebra, from->mask).count;
}

/* Whether the lanes are one aligned chunk of memory. */
static bool lies_in_chunks(const gx_cuda_source *source, const gx_cuda_operand *operand,
                           const gx_vector_axis *lanes) {
    gx_algebra *algebra = source->algebra;
    const gx_operand *from = operand->source;
    return gx_operand_is_stored_as(from, operand->type) && has_safe_address(source, operand) &&
           gx_operand_lies_in_runs(algebra, from, lanes->group.index, (int64_t)lanes->count);
}

/* Whether neighbouring lines are neighbours in memory, so that threads should spread over them. */
static bool lines_are_adjacent(const gx_cuda_source *source, const gx_cuda_operand *operand) {
    gx_algebra *algebra = source->algebra;
    const gx_operand *from = operand->source;
    if (from->reads.count != 1)
        return false;
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    const gx_dim *offset = gx_dim_at(algebra, from->reads.last->dim, from->along.index, zero);
    offset = gx_dim_at(algebra, offset, source->kernel->batch.index, zero);
    const gx_dim *first = gx_dim_at(algebra, offset, operand->line.index, zero);
    const gx_dim *second =
        gx_dim_at(algebra, offset, operand->line.index, gx_dim_constant(algebra, 1));
    const gx_dim *step = gx_dim_sub(algebra, second, first);
    if (!step->is_size)
        return false;
    int64_t distance = gx_dim_value(algebra, step);
    return distance == 1 || distance == 2;
}

static void bind_position(gx_cuda_source *source, const gx_cuda_operand *operand) {
    gx_printer_bind_index(source->printer, source->kernel->batch.index, "batch");
    const gx_convolution *conv = operand->convolution;
    if (!conv) {
        gx_printer_bind_index(source->printer, operand->line.index, "line");
        return;
    }
    gx_printer_bind_index(source->printer, conv->image.index, "line.image");
    gx_printer_bind_index(source->printer, conv->down.pixel.index, "line.y");
    gx_printer_bind_index(source->printer, conv->across.pixel.index, "line.x");
    gx_printer_bind_index(source->printer, conv->plane.index, "line.plane");
}

static const char *line_type(const gx_cuda_operand *operand) {
    return operand->convolution ? "Pixel" : "index_t";
}

static void print_direct(gx_cuda_source *source, const gx_cuda_operand *operand,
                         const gx_vector_axis *lanes) {
    const gx_operand *from = operand->source;
    const gx_expr *is_present = from->mask
                                    ? gx_vector_axis_expr(source->algebra, lanes, from->mask, 0)
                                    : gx_expr_integer(source->algebra, GX_BOOL, true);
    const gx_dim *start = gx_vector_axis_dim(source->algebra, lanes, from->read->dim, 0);
    gx_printer *printer = source->printer;
    gx_cuda_open_method(source,
                        "const void *%s(index_t batch, %s line, index_t group, bool &is_present)",
                        operand->method, line_type(operand));
    bind_position(source, operand);
    gx_printer_bind_index(printer, lanes->group.index, "group");
    gx_print_line(printer, "is_present = %s;", gx_print_expr(printer, is_present));
    gx_print_line(printer, "return b%zu + %s;", from->read->slot, gx_print_dim(printer, start));
    gx_cuda_close_method(source);
}

void gx_cuda_print_values(gx_cuda_source *source, const gx_vector_axis *lanes,
                          const gx_expr *value) {
    const char *values[GX_MAX_LANES];
    gx_printer_bind_index(source->printer, lanes->group.index, "group");
    gx_print_lanes(source->printer, lanes, value, values);
    for (size_t lane = 0; lane < lanes->count; lane++)
        gx_print_line(source->printer, "to[%zu] = %s;", lane, values[lane]);
}

static void print_computed(gx_cuda_source *source, const gx_cuda_operand *operand,
                           const gx_vector_axis *lanes) {
    gx_dtype type = gx_sum_type(operand->type);
    gx_cuda_open_method(source, "void %s(index_t batch, %s line, index_t group, %s *to)",
                        operand->method, line_type(operand), gx_cuda_value_type(type));
    bind_position(source, operand);
    gx_cuda_print_values(source, lanes,
                         gx_expr_cast(source->algebra, type, operand->source->value));
    gx_cuda_close_method(source);
}

static void define_for(gx_cuda_source *source, const gx_cuda_operand *operand, const char *name,
                       int64_t value) {
    gx_arena *arena = gx_algebra_arena(source->algebra);
    gx_cuda_define(source, gx_arena_printf(arena, "%s_%s", operand->prefix, name), value);
}

void gx_cuda_print_operand(gx_cuda_source *source, const gx_cuda_operand *operand) {
    size_t chunk_elements = (size_t)GX_CUDA_CHUNK_BYTES * 8 / gx_dtype_bits(operand->type);
    gx_vector_axis lanes =
        gx_vector_axis_split(source->algebra, operand->source->along, chunk_elements);
    bool is_direct = lanes.count == chunk_elements && lies_in_chunks(source, operand, &lanes);
    if (is_direct)
        print_direct(source, operand, &lanes);
    else
        print_computed(source, operand, &lanes);
    define_for(source, operand, "LANES", is_direct ? 0 : (int64_t)lanes.count);
    define_for(source, operand, "IS_CONSTANT", operand->source->is_constant);
    define_for(source, operand, "LINES_ARE_ADJACENT",
               !is_direct && !operand->convolution && lines_are_adjacent(source, operand));
}

void gx_cuda_print_attention_operands(gx_cuda_source *source) {
    const gx_kernel *kernel = source->kernel;
    const gx_attention *attention = &kernel->attention;
    gx_dtype type = attention->operand_type;
    const gx_cuda_operand operands[] = {
        {"queries", "QUERIES", &attention->queries, type, kernel->row},
        {"keys", "KEYS", &attention->keys, type, attention->key},
        {"values", "VALUES", &attention->values, type, attention->key}};
    gx_cuda_size_method(source, "batches", kernel->batch.extent);
    gx_cuda_size_method(source, "rows", kernel->row.extent);
    gx_cuda_size_method(source, "key_count", attention->key.extent);
    gx_cuda_define_macro(source, "OPERAND", source->config->arithmetic);
    for (size_t i = 0; i < GX_COUNT(operands); i++)
        gx_cuda_print_operand(source, &operands[i]);
}
