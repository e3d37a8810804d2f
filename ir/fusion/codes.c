/* For tensor cores that multiply 8-bit codes as they lie. Both operands of such a matmul are codes,
 * and its epilogue takes the zero points off the sum:
 *
 *     sum (a - y)(b - z) = sum a b - y sum (b - z) - z sum a
 *
 * The last term vanishes for symmetric weights, and the one before it is then a table. */
#include "ir/fusion/codes.h"

#include "ir/analysis/operand.h"
#include "ir/external_weights.h"

#include <string.h>

/* Products of 8-bit floats have narrow sums, which only a large matmul gains by. */
#define LEAST_FLOAT8_TERMS (1 << 24)

/* Zero points come as a table for each channel, even where they are all the same. */
static const gx_expr *fold_even_table(void *context, const gx_expr *expr) {
    gx_fusion *fusion = context;
    if (expr->op != GX_EXPR_LOAD || expr->prim->kind != GX_PRIM_CONSTANT ||
        gx_dtype_bits(expr->prim->type) != 8)
        return expr;
    const uint8_t *bytes = gx_weight_contents(fusion->arena, expr->prim->constant);
    if (memcmp(bytes, bytes + 1, gx_tensor_bytes(expr->prim->constant) - 1) != 0)
        return expr;
    return gx_expr_real(fusion->algebra, expr->type, gx_element_real(expr->prim->type, bytes, 0));
}

static const gx_expr *without_even_tables(gx_fusion *fusion, const gx_expr *zero) {
    return gx_expr_rewrite(fusion->algebra, zero,
                           &(gx_rewrite){.replace = fold_even_table, .context = fusion});
}

/* mask ? code * scale : 0, where a zero point can only be 0. */
static bool find_float_levels(gx_fusion *fusion, const gx_expr *expr, gx_levels *out) {
    gx_algebra *algebra = fusion->algebra;
    *out = (gx_levels){.mask = gx_expr_integer(algebra, GX_BOOL, true),
                       .zero = gx_expr_real(algebra, GX_F32, 0),
                       .scale = gx_expr_real(algebra, GX_F32, 1)};
    if (expr->op == GX_EXPR_BRANCH && gx_expr_is_masked(expr)) {
        out->mask = expr->operands[0];
        expr = expr->operands[1];
    }
    if (expr->op == GX_EXPR_MUL) {
        out->scale = expr->operands[1];
        expr = expr->operands[0];
    }
    if (expr->op == GX_EXPR_SUB && without_even_tables(fusion, expr->operands[1]) == out->zero)
        expr = expr->operands[0];
    out->code = expr;
    return gx_is_float8(gx_code_type(expr));
}

bool gx_codes_find(gx_fusion *fusion, const gx_expr *expr, gx_levels *out) {
    if (!gx_levels_find(fusion->algebra, expr, out))
        return find_float_levels(fusion, expr, out);
    out->zero = without_even_tables(fusion, out->zero);
    return true;
}

bool gx_operand_codes(gx_fusion *fusion, const gx_expr *operand, gx_levels *out) {
    const gx_expr *load = gx_operand_load(operand);
    if (!load || gx_loaded_unit(load)->in_place.state || gx_survey_expr(fusion, operand).has_data)
        return false;
    if (load->prim->kind == GX_PRIM_MAP && !gx_is_float8(load->prim->type))
        operand = gx_expr_replace(fusion, operand, load, gx_load_expand(fusion, load));
    return gx_codes_find(fusion, operand, out) && out->code->op == GX_EXPR_LOAD &&
           !gx_survey_expr(fusion, out->code).has_data &&
           (out->mask->op == GX_EXPR_CONSTANT || gx_expr_is_index_condition(out->mask));
}

/* ---- Integers ---- */

static bool is_zero(const gx_expr *expr) {
    return expr->op == GX_EXPR_CONSTANT && expr->integer == 0;
}

static const gx_expr *widened(gx_algebra *algebra, const gx_expr *code) {
    return gx_expr_cast(algebra, GX_I32, code);
}

static const gx_expr *less_128(gx_algebra *algebra, const gx_expr *code) {
    return gx_expr_binary(algebra, GX_EXPR_ADD, widened(algebra, code),
                          gx_expr_integer(algebra, GX_I32, INT8_MIN));
}

/* The right operand is always signed, so that weights with a zero point of 128 are symmetric. */
static void make_signed(gx_fusion *fusion, const gx_unit *served, gx_levels *right) {
    gx_algebra *algebra = fusion->algebra;
    gx_unit *source = gx_loaded_unit(right->code);
    gx_unit *copy = gx_unit_new(fusion, GX_I8, source->prim.rank, source->prim.shape);
    copy->parts[GX_PART_BODY] = gx_expr_cast(
        algebra, GX_I8, less_128(algebra, gx_unit_load(fusion, source, copy->prim.index)));
    copy->is_constant = source->is_constant;
    gx_unit_credit(copy, served);
    right->code = gx_unit_load(fusion, copy, right->code->coordinates);
    right->zero = less_128(algebra, right->zero);
}

/* What is masked has the zero point for its code. */
static const gx_expr *padded_codes(gx_algebra *algebra, const gx_levels *levels) {
    const gx_expr *zero = gx_expr_cast(algebra, levels->code->type, levels->zero);
    return gx_expr_branch(algebra, levels->mask, levels->code,
                          is_zero(zero) ? zero : gx_expr_uniform(algebra, zero, 0));
}

/* `factor` times the sum of `term` over the depth, which a map of its own computes. */
static const gx_expr *total_of(gx_fusion *fusion, const gx_unit *sums, const gx_expr *term,
                               const gx_expr *factor) {
    gx_algebra *algebra = fusion->algebra;
    const gx_product *product = sums->product;
    const gx_dim *from[GX_MAX_PRIM_RANK];
    const gx_dim *to[GX_MAX_PRIM_RANK];
    for (size_t i = 0; i < product->depth_count; i++)
        from[i] = product->depth[i].index;
    gx_axis depth = gx_axes_flatten(fusion, product->depth, product->depth_count, to);
    const gx_expr *total = gx_expr_reduce(
        algebra, GX_EXPR_ADD, depth,
        gx_expr_rewrite(algebra, term, &(gx_rewrite){product->depth_count, from, to}));
    bool is_fixed = factor->op == GX_EXPR_CONSTANT;
    if (is_fixed)
        total = gx_expr_binary(algebra, GX_EXPR_MUL, total, gx_expr_uniform(algebra, factor, 0));
    gx_axis axes[GX_MAX_PRIM_RANK];
    size_t count = 0;
    for (size_t i = 0; i < product->axis_count; i++)
        if (gx_expr_uses(algebra, total, product->axes[i].index))
            axes[count++] = product->axes[i];
    const gx_expr *load;
    gx_unit_credit(gx_unit_outline(fusion, total, axes, count, &load), sums);
    return is_fixed ? load : gx_expr_binary(algebra, GX_EXPR_MUL, load, factor);
}

static void multiply_integers(gx_fusion *fusion, gx_unit *sums, gx_levels left, gx_levels right) {
    gx_algebra *algebra = fusion->algebra;
    const gx_expr *levels = gx_levels_unscaled(algebra, &right);
    if (right.code->type == GX_U8)
        make_signed(fusion, sums, &right);
    const gx_expr *codes = padded_codes(algebra, &left);
    const gx_expr *sum = gx_expr_argument(algebra, GX_I32, 0);
    if (!is_zero(left.zero))
        sum = gx_expr_binary(algebra, GX_EXPR_SUB, sum, total_of(fusion, sums, levels, left.zero));
    if (!is_zero(right.zero))
        sum = gx_expr_binary(algebra, GX_EXPR_SUB, sum,
                             total_of(fusion, sums, widened(algebra, codes), right.zero));
    sums->parts[GX_PART_LEFT] = codes;
    sums->parts[GX_PART_RIGHT] = gx_levels_padded(algebra, &right);
    sums->parts[GX_PART_BODY] = sum;
    sums->product->operand_type = left.code->type;
}

/* ---- Floats of 8 bits ---- */

static bool is_large(const gx_fusion *fusion, const gx_unit *unit) {
    double terms = gx_typical_elements(fusion, unit);
    for (size_t i = 0; i < unit->product->depth_count; i++)
        terms *= gx_typical_size(fusion, unit->product->depth[i].extent);
    return terms >= LEAST_FLOAT8_TERMS;
}

/* Float16 holds every one of them, and so takes the place of a type that the tensor cores lack. */
static void multiply_floats(gx_fusion *fusion, gx_unit *sums, gx_levels left, gx_levels right) {
    gx_algebra *algebra = fusion->algebra;
    gx_dtype type = gx_code_type(left.code);
    bool is_native = fusion->policy->has_float8_products && gx_code_type(right.code) == type &&
                     (type == GX_F8E4M3FN || type == GX_F8E5M2) && is_large(fusion, sums);
    sums->parts[GX_PART_LEFT] = gx_expr_branch(algebra, left.mask, left.code, left.zero);
    sums->parts[GX_PART_RIGHT] = gx_expr_branch(algebra, right.mask, right.code, right.zero);
    sums->product->operand_type = is_native ? type : GX_F16;
}

/* ---- The pass ---- */

static void multiply_codes(gx_fusion *fusion, gx_unit *unit) {
    gx_levels left;
    gx_levels right;
    if (!gx_operand_codes(fusion, unit->parts[GX_PART_LEFT], &left) ||
        !gx_operand_codes(fusion, unit->parts[GX_PART_RIGHT], &right) ||
        gx_is_byte(left.code->type) != gx_is_byte(right.code->type) ||
        (left.mask->op != GX_EXPR_CONSTANT && !gx_expr_is_single(fusion, left.zero)))
        return;
    gx_unit *sums = gx_product_take_scales(fusion, unit, &left, &right);
    if (!sums)
        return;
    (gx_is_byte(left.code->type) ? multiply_integers : multiply_floats)(fusion, sums, left, right);
    sums->product->matmul.has_codes = fusion->has_code_products = true;
}

void gx_fusion_multiply_codes(gx_fusion *fusion) {
    if (!fusion->policy->has_code_products || !gx_fusion_has_codes(fusion))
        return;
    for (size_t i = 0; i < fusion->units.count; i++)
        if (gx_unit_is_matmul(fusion->units.items[i]))
            gx_try_rounded_attention(fusion, fusion->units.items[i]);
    gx_fusion_sort(fusion);
    size_t count = fusion->units.count;
    for (size_t i = 0; i < count; i++)
        if (gx_unit_is_matmul(fusion->units.items[i]) && !fusion->units.items[i]->is_constant)
            multiply_codes(fusion, fusion->units.items[i]);
}
