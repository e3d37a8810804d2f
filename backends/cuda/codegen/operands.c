/* Prints how a tensor-core kernel fetches its operands. */
#include "backends/cuda/codegen/products.h"

#include "base/dtype.h"

/* What an expression or an index reads. */
typedef struct read_survey {
    const gx_kernel *kernel;
    size_t count;
    bool has_variable_slot;
    const gx_expr *last;
} read_survey;

/* An element that is read as it lies in memory, or is zero where `condition` fails. */
typedef struct masked_read {
    const gx_expr *condition;
    const gx_expr *read;
} masked_read;

static void survey_read(void *context, const gx_expr *expr) {
    read_survey *survey = context;
    if (expr->op == GX_EXPR_FAULT)
        survey->has_variable_slot = true; /* the fault word is not to be touched early either */
    if (expr->op != GX_EXPR_READ)
        return;
    survey->count++;
    survey->last = expr;
    if (!gx_cuda_slot_is_constant(survey->kernel, expr->slot))
        survey->has_variable_slot = true;
}

static read_survey survey_reads(const gx_cuda_source *source, const gx_expr *expr) {
    read_survey survey = {source->kernel};
    gx_expr_visit(source->algebra, expr, survey_read, &survey);
    return survey;
}

bool gx_cuda_is_constant(const gx_cuda_source *source, const gx_expr *expr) {
    return !survey_reads(source, expr).has_variable_slot;
}

static bool is_zero(const gx_expr *expr) {
    if (expr->op != GX_EXPR_CONSTANT)
        return false;
    return gx_dtype_is_float(expr->type) ? expr->real == 0 : expr->integer == 0;
}

static masked_read peel_masks(gx_algebra *algebra, const gx_expr *expr, gx_dtype type) {
    const gx_expr *condition = gx_expr_integer(algebra, GX_BOOL, 1);
    for (;;) {
        bool chooses = expr->op == GX_EXPR_BRANCH || expr->op == GX_EXPR_SELECT;
        if (chooses && is_zero(expr->operands[2])) {
            condition = gx_expr_binary(algebra, GX_EXPR_AND, condition, expr->operands[0]);
            expr = expr->operands[1];
        } else if (expr->op == GX_EXPR_NARROW && expr->stored == type) {
            expr = expr->operands[0];
        } else {
            bool is_plain = expr->op == GX_EXPR_READ && expr->stored == type;
            return (masked_read){condition, is_plain ? expr : NULL};
        }
    }
}

/* Whether the lanes are one aligned chunk of memory, whose address needs no data. */
static bool find_chunk(const gx_cuda_source *source, const gx_cuda_operand *operand,
                       const gx_vector_axis *lanes, masked_read *first) {
    gx_algebra *algebra = source->algebra;
    *first =
        peel_masks(algebra, gx_vector_axis_expr(algebra, lanes, operand->value, 0), operand->type);
    if (!first->read || survey_reads(source, operand->value).count != 1)
        return false;
    for (size_t lane = 1; lane < lanes->count; lane++) {
        const gx_expr *value = gx_vector_axis_expr(algebra, lanes, operand->value, lane);
        masked_read element = peel_masks(algebra, value, operand->type);
        if (!element.read || element.condition != first->condition ||
            element.read->dim != gx_dim_affine(algebra, first->read->dim, 1, (int64_t)lane))
            return false;
    }
    return gx_dim_divisor(first->read->dim) % (int64_t)lanes->count == 0;
}

/* Whether neighbouring lines are neighbours in memory, so that threads should spread over them. */
static bool lines_are_adjacent(const gx_cuda_source *source, const gx_cuda_operand *operand) {
    gx_algebra *algebra = source->algebra;
    read_survey survey = survey_reads(source, operand->value);
    if (survey.count != 1)
        return false;
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    const gx_dim *offset = gx_dim_at(algebra, survey.last->dim, operand->along.index, zero);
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
    gx_printer_bind_index(source->printer, operand->line.index, "line");
}

static void print_direct(gx_cuda_source *source, const gx_cuda_operand *operand,
                         const gx_vector_axis *lanes, masked_read chunk) {
    gx_printer *printer = source->printer;
    gx_cuda_open_method(
        source, "const void *%s(index_t batch, index_t line, index_t group, bool &is_present)",
        operand->method);
    bind_position(source, operand);
    gx_printer_bind_index(printer, lanes->group.index, "group");
    gx_print_line(printer, "is_present = %s;", gx_print_expr(printer, chunk.condition));
    gx_print_line(printer, "return b%zu + %s;", chunk.read->slot,
                  gx_print_dim(printer, chunk.read->dim));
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
    gx_dtype type = gx_computing_type(operand->type);
    gx_cuda_open_method(source, "void %s(index_t batch, index_t line, index_t group, %s *to)",
                        operand->method, gx_cuda_value_type(type));
    bind_position(source, operand);
    gx_cuda_print_values(source, lanes, gx_expr_cast(source->algebra, type, operand->value));
    gx_cuda_close_method(source);
}

static void define_for(gx_cuda_source *source, const gx_cuda_operand *operand, const char *name,
                       int64_t value) {
    gx_arena *arena = gx_algebra_arena(source->algebra);
    gx_cuda_define(source, gx_arena_printf(arena, "%s_%s", operand->prefix, name), value);
}

void gx_cuda_print_operand(gx_cuda_source *source, const gx_cuda_operand *operand) {
    size_t chunk_elements = (size_t)GX_CUDA_CHUNK_BYTES * 8 / gx_dtype_bits(operand->type);
    gx_vector_axis lanes = gx_vector_axis_split(source->algebra, operand->along, chunk_elements);
    masked_read chunk = {0};
    bool is_direct = lanes.count == chunk_elements && find_chunk(source, operand, &lanes, &chunk);
    if (is_direct)
        print_direct(source, operand, &lanes, chunk);
    else
        print_computed(source, operand, &lanes);
    define_for(source, operand, "LANES", is_direct ? 0 : (int64_t)lanes.count);
    define_for(source, operand, "IS_CONSTANT", gx_cuda_is_constant(source, operand->value));
    define_for(source, operand, "LINES_ARE_ADJACENT",
               !is_direct && lines_are_adjacent(source, operand));
}
