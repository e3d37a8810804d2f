/* Recognises keys and values that can be fetched by whole lines, perhaps through a table: each line
 * is zeros, lies in memory just as it is needed, or is codes with one scale. */
#include "backends/cuda/codegen/products.h"

#include "base/dtype.h"
#include "ir/ops/cache.h"

typedef struct line_form {
    const gx_expr *read; /* NULL for zeros */
    const gx_dim *start;
    const gx_expr *scale; /* a read; NULL unless it is codes */
    int64_t bits;
} line_form;

typedef struct matcher {
    gx_algebra *algebra;
    gx_dtype type;
    gx_axis channel;
    int64_t code_bits;    /* 0 while no line has codes */
    bool has_loose_codes; /* that do not start at a chunk */
    bool looks_up;
} matcher;

static int64_t chunk_elements(gx_dtype type) {
    return (int64_t)((size_t)GX_CUDA_CHUNK_BYTES * 8 / gx_dtype_bits(type));
}

static const gx_expr *skip_casts(const gx_expr *expr) {
    while (expr->op == GX_EXPR_CAST && (expr->type == GX_F32 || expr->type == GX_I32))
        expr = expr->operands[0];
    return expr;
}

static bool match_code(const matcher *work, const gx_expr *level, line_form *out) {
    const gx_expr *code = skip_casts(level);
    bool is_gated = code->op == GX_EXPR_SHIFT_RIGHT && code->operands[0]->op == GX_EXPR_SHIFT_LEFT;
    out->read = is_gated ? skip_casts(code->operands[0]->operands[0]) : code;
    out->bits = is_gated ? 4 : 8;
    if (out->read->op != GX_EXPR_READ || out->read->stored != (is_gated ? GX_U8 : GX_I8))
        return false;
    return !is_gated || code == gx_cache_nibble(work->algebra, out->read, work->channel.index);
}

static bool match_line(const matcher *work, const gx_expr *expr, line_form *out) {
    gx_algebra *algebra = work->algebra;
    *out = (line_form){0};
    if (expr->op == GX_EXPR_CONSTANT)
        return expr->real == 0;
    if (expr->op == GX_EXPR_READ && expr->stored == work->type) {
        out->read = expr;
    } else if (expr->op == GX_EXPR_MUL && match_code(work, expr->operands[0], out)) {
        out->scale = expr->operands[1];
        if (out->scale->op != GX_EXPR_READ || out->scale->stored != GX_F16 ||
            gx_expr_uses(algebra, out->scale, work->channel.index))
            return false;
    } else {
        return false;
    }
    int64_t per_element = out->bits == 4 ? 2 : 1;
    const gx_dim *along =
        gx_dim_div(algebra, work->channel.index, gx_dim_constant(algebra, per_element));
    out->start = gx_dim_sub(algebra, out->read->dim, along);
    return !gx_dim_uses(algebra, out->start, work->channel.index) &&
           gx_dim_divisor(out->start) % (chunk_elements(work->type) / per_element) == 0;
}

static void note_read(void *context, const gx_expr *expr) {
    *(bool *)context |= expr->op == GX_EXPR_READ;
}

static bool match_choices(matcher *work, const gx_expr *expr) {
    if (expr->op == GX_EXPR_BRANCH)
        return !gx_expr_uses(work->algebra, expr->operands[0], work->channel.index) &&
               match_choices(work, expr->operands[1]) && match_choices(work, expr->operands[2]);
    line_form line;
    if (!match_line(work, expr, &line) ||
        (line.scale && work->code_bits && work->code_bits != line.bits))
        return false;
    if (line.scale) {
        work->code_bits = line.bits;
        work->has_loose_codes |= gx_dim_divisor(line.start) % GX_CUDA_CHUNK_BYTES != 0;
    }
    if (line.read)
        gx_dim_visit(work->algebra, line.start, note_read, &work->looks_up);
    return true;
}

/* Whether a key has codes just where its value does. */
static bool are_coded_alike(const gx_expr *keys, const gx_expr *values) {
    if (keys->op != GX_EXPR_BRANCH || values->op != GX_EXPR_BRANCH)
        return keys->op == values->op;
    return keys->operands[0] == values->operands[0] &&
           are_coded_alike(keys->operands[1], values->operands[1]) &&
           are_coded_alike(keys->operands[2], values->operands[2]);
}

static matcher matcher_for(const gx_cuda_source *source, gx_axis channel) {
    return (matcher){source->algebra, source->kernel->attention.operand_type, channel};
}

static bool match_operand(matcher *work, const gx_expr *operand) {
    return gx_dim_divisor(work->channel.extent) % chunk_elements(work->type) == 0 &&
           match_choices(work, operand);
}

gx_cuda_lines gx_cuda_match_lines(const gx_cuda_source *source) {
    const gx_attention *attention = &source->kernel->attention;
    matcher keys = matcher_for(source, attention->depth);
    matcher values = matcher_for(source, source->kernel->column);
    if (!match_operand(&keys, attention->keys.value) ||
        !match_operand(&values, attention->values.value))
        return (gx_cuda_lines){0};
    return (gx_cuda_lines){.are_whole = true,
                           .are_paged = keys.looks_up && values.looks_up,
                           .key_bits = keys.code_bits,
                           .value_bits = values.code_bits,
                           .has_twin_codes =
                               keys.code_bits == values.code_bits && !keys.has_loose_codes &&
                               !values.has_loose_codes &&
                               are_coded_alike(attention->keys.value, attention->values.value)};
}

static void print_choices(const matcher *work, gx_printer *printer, const gx_expr *expr) {
    for (; expr->op == GX_EXPR_BRANCH; expr = expr->operands[2]) {
        gx_print_open(printer, "if (%s)", gx_print_expr(printer, expr->operands[0]));
        print_choices(work, printer, expr->operands[1]);
        gx_print_close(printer);
    }
    line_form line;
    match_line(work, expr, &line);
    if (line.scale)
        gx_print_line(printer, "scale = b%zu + %s;", line.scale->slot,
                      gx_print_dim(printer, line.scale->dim));
    if (line.read)
        gx_print_line(printer, "return b%zu + %s;", line.read->slot,
                      gx_print_dim(printer, line.start));
    else
        gx_print_line(printer, "return nullptr;");
}

static void print_finder(gx_cuda_source *source, const char *method, const gx_expr *operand,
                         gx_axis channel) {
    const gx_kernel *kernel = source->kernel;
    const matcher work = matcher_for(source, channel);
    gx_cuda_open_method(source, "const void *%s(index_t batch, index_t key, const F16 *&scale)",
                        method);
    gx_printer_bind_index(source->printer, kernel->batch.index, "batch");
    gx_printer_bind_index(source->printer, kernel->attention.key.index, "key");
    print_choices(&work, source->printer, operand);
    gx_cuda_close_method(source);
}

void gx_cuda_print_lines(gx_cuda_source *source, const gx_cuda_lines *lines) {
    const gx_attention *attention = &source->kernel->attention;
    gx_cuda_define(source, "KEY_CODE_BITS", lines->key_bits);
    gx_cuda_define(source, "VALUE_CODE_BITS", lines->value_bits);
    print_finder(source, "key_line", attention->keys.value, attention->depth);
    print_finder(source, "value_line", attention->values.value, source->kernel->column);
}
