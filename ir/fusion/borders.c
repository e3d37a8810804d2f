/* For the CPU: copies the picture of a convolution with few channels, with its padding written out.
 * A row of the window then lies in one piece, and needs no mask. */
#include "ir/analysis/levels.h"
#include "ir/fusion/passes.h"

#define FEW_CHANNELS 16
#define MAX_GROWTH 4

/* Whether `condition` is `whole`, or one of the conditions that this joins. */
static bool is_among(const gx_expr *condition, const gx_expr *whole) {
    return condition == whole ||
           (whole->op == GX_EXPR_AND &&
            (is_among(condition, whole->operands[0]) || is_among(condition, whole->operands[1])));
}

static bool follows_from(const gx_expr *condition, const gx_expr *whole) {
    if (condition->op != GX_EXPR_AND)
        return is_among(condition, whole);
    return follows_from(condition->operands[0], whole) &&
           follows_from(condition->operands[1], whole);
}

bool gx_operand_is_loaded_where(const gx_expr *operand, const gx_expr *condition) {
    return operand->op == GX_EXPR_LOAD || follows_from(operand->operands[0], condition);
}

const gx_expr *gx_expr_is_inside(gx_algebra *algebra, const gx_prim *prim,
                                 const gx_dim *const *at) {
    const gx_expr *inside = gx_expr_integer(algebra, GX_BOOL, true);
    for (size_t i = 0; i < prim->rank; i++)
        inside = gx_expr_binary(algebra, GX_EXPR_AND, inside,
                                gx_expr_index_within(algebra, at[i], prim->shape[i]));
    return inside;
}

const gx_expr *gx_expr_load_padded(gx_algebra *algebra, gx_prim *prim, const gx_dim *const *at) {
    return gx_expr_branch(algebra, gx_expr_is_inside(algebra, prim, at),
                          gx_expr_load(algebra, prim, at), gx_expr_integer(algebra, prim->type, 0));
}

/* A coordinate with all of the product's loops at their start, or at their end. */
static const gx_dim *at_corner(gx_algebra *algebra, const gx_product *product, const gx_dim *dim,
                               bool is_end) {
    for (size_t i = 0; i < product->axis_count + product->depth_count; i++) {
        gx_axis axis =
            i < product->axis_count ? product->axes[i] : product->depth[i - product->axis_count];
        dim = gx_dim_at(algebra, dim, axis.index,
                        is_end ? gx_dim_affine(algebra, axis.extent, 1, -1)
                               : gx_dim_constant(algebra, 0));
    }
    return dim;
}

/* Codes that cannot be laid out channels last, as a model's input, are transposed by the copy. */
static bool is_worth_copying(const gx_product *product, const gx_expr *load) {
    return product->depth[product->depth_count - 1].extent->constant < FEW_CHANNELS ||
           (product->operand_type == GX_I32 && product->matmul.is_convolution &&
            load->prim->kind != GX_PRIM_MAP && load->prim->kind != GX_PRIM_MATMUL);
}

/* The load of a copy that has `filler` for its padding; or NULL. */
static const gx_expr *load_with_borders(gx_fusion *fusion, const gx_product *product,
                                        const gx_expr *left, const gx_expr *filler) {
    gx_algebra *algebra = fusion->algebra;
    const gx_expr *load = gx_operand_load(left);
    if (!load || product->depth_count < 2 || !is_worth_copying(product, load) ||
        !gx_operand_is_loaded_where(left,
                                    gx_expr_is_inside(algebra, load->prim, load->coordinates)))
        return NULL;
    const gx_dim *lows[GX_MAX_PRIM_RANK];
    const gx_dim *shape[GX_MAX_PRIM_RANK];
    const gx_dim *at[GX_MAX_PRIM_RANK];
    for (size_t i = 0; i < load->prim->rank; i++) {
        lows[i] = at_corner(algebra, product, load->coordinates[i], false);
        at[i] = gx_dim_sub(algebra, load->coordinates[i], lows[i]);
        shape[i] = gx_dim_affine(algebra, at_corner(algebra, product, at[i], true), 1, 1);
        if (!lows[i]->is_size || !shape[i]->is_size ||
            gx_expr_index_within(algebra, at[i], shape[i]) !=
                gx_expr_integer(algebra, GX_BOOL, true))
            return NULL;
    }
    if (gx_typical_size(fusion, gx_dim_product(algebra, shape, load->prim->rank)) >
        MAX_GROWTH * gx_typical_elements(fusion, gx_loaded_unit(load)))
        return NULL;
    gx_unit *copy = gx_unit_new(fusion, load->type, load->prim->rank, shape);
    const gx_expr *copied = gx_unit_load(fusion, copy, at);
    for (size_t i = 0; i < load->prim->rank; i++)
        at[i] = gx_dim_add(algebra, copy->prim.index[i], lows[i]);
    copy->parts[GX_PART_BODY] = gx_expr_branch(algebra, gx_expr_is_inside(algebra, load->prim, at),
                                               gx_expr_load(algebra, load->prim, at), filler);
    gx_unit_credit(copy, product->origin);
    return copied;
}

void gx_write_out_borders(gx_fusion *fusion, gx_unit *unit) {
    gx_algebra *algebra = fusion->algebra;
    const gx_expr **left = &unit->parts[GX_PART_LEFT];
    gx_levels levels;
    if (unit->product->operand_type != GX_I32) {
        const gx_expr *copied = load_with_borders(fusion, unit->product, *left,
                                                  gx_expr_integer(algebra, (*left)->type, 0));
        *left = copied ? copied : *left;
    } else if (gx_levels_find(algebra, *left, &levels) && gx_expr_is_single(fusion, levels.zero)) {
        gx_dtype type = levels.code->type;
        const gx_expr *masked =
            gx_expr_branch(algebra, levels.mask, levels.code, gx_expr_integer(algebra, type, 0));
        levels.code = load_with_borders(fusion, unit->product, masked,
                                        gx_expr_cast(algebra, type, levels.zero));
        levels.mask = gx_expr_integer(algebra, GX_BOOL, true);
        *left = levels.code ? gx_levels_unscaled(algebra, &levels) : *left;
    }
}
