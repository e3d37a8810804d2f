/* Packs the weights of a recurrence in panels, for backends that ask for those: see gx_panels. Each
 * step's sums then run as a matmul's do. */
#include "base/checked.h"
#include "ir/fusion/passes.h"

typedef struct packer {
    gx_fusion *fusion;
    gx_unit *unit;
    const gx_dim *column;
} packer;

/* The one axis of a load that moves with `index`; else its rank. */
static size_t axis_along(gx_algebra *algebra, const gx_expr *load, const gx_dim *index) {
    size_t found = load->rank;
    for (size_t axis = 0; axis < load->rank; axis++) {
        if (!gx_dim_uses(algebra, load->coordinates[axis], index))
            continue;
        if (found < load->rank)
            return load->rank;
        found = axis;
    }
    return found;
}

/* Gives a load of [other axes..., panel, depth, column of the panel], or NULL. */
static const gx_expr *pack(const packer *pass, const gx_expr *load, const gx_dim *step) {
    gx_algebra *algebra = pass->fusion->algebra;
    size_t column = axis_along(algebra, load, pass->column);
    size_t depth = axis_along(algebra, load, step);
    if (column == load->rank || depth == load->rank || column == depth ||
        load->rank == GX_MAX_PRIM_RANK)
        return NULL;
    gx_axis axes[GX_MAX_PRIM_RANK];
    const gx_dim *from[GX_MAX_PRIM_RANK];
    const gx_dim *to[GX_MAX_PRIM_RANK];
    size_t count = 0;
    for (size_t axis = 0; axis < load->rank; axis++) {
        gx_axis own = gx_axis_new(algebra, load->prim->shape[axis]);
        from[axis] = own.index;
        if (axis != column && axis != depth) {
            to[count] = load->coordinates[axis];
            axes[count++] = own;
        }
    }
    gx_axis columns = {from[column], load->prim->shape[column]};
    const gx_dim *width = gx_dim_constant(algebra, pass->fusion->policy->panel_columns);
    to[count] = gx_dim_div(algebra, load->coordinates[column], width);
    axes[count++] = gx_axis_new(algebra, gx_dim_ceil_div(algebra, columns.extent, width));
    to[count] = load->coordinates[depth];
    axes[count++] = (gx_axis){from[depth], load->prim->shape[depth]};
    to[count] = gx_dim_mod(algebra, load->coordinates[column], width);
    axes[count++] = gx_axis_new(algebra, width);
    gx_axis padded = {gx_dim_add(algebra, gx_dim_mul(algebra, axes[count - 3].index, width),
                                 axes[count - 1].index)};
    const gx_expr *entry = gx_expr_zero_extended(
        algebra, gx_unit_load(pass->fusion, gx_loaded_unit(load), from), columns, padded);
    gx_unit *table = gx_unit_outline(pass->fusion, entry, axes, count, &entry);
    gx_unit_credit(table, pass->unit);
    return gx_unit_load(pass->fusion, table, to);
}

static const gx_expr *pack_in_fold(void *context, const gx_expr *fold) {
    const packer *pass = context;
    gx_algebra *algebra = pass->fusion->algebra;
    if (fold->op != GX_EXPR_REDUCE || fold->fold != GX_EXPR_ADD ||
        fold->operands[0]->op != GX_EXPR_MUL)
        return fold;
    const gx_expr *const *factors = fold->operands[0]->operands;
    size_t side = gx_expr_uses(algebra, factors[1], pass->column);
    if (factors[side]->op != GX_EXPR_LOAD || !gx_loaded_unit(factors[side])->is_constant ||
        gx_expr_uses(algebra, factors[1 - side], pass->column))
        return fold;
    const gx_expr *weight = pack(pass, factors[side], fold->axis.index);
    if (!weight)
        return fold;
    return gx_expr_reduce(algebra, GX_EXPR_ADD, fold->axis,
                          gx_expr_binary(algebra, GX_EXPR_MUL, factors[1 - side], weight));
}

void gx_fusion_pack_recurrences(gx_fusion *fusion) {
    size_t count = fusion->units.count;
    for (size_t i = 0; i < count && fusion->policy->panel_columns > 0; i++) {
        gx_unit *unit = fusion->units.items[i];
        if (unit->prim.kind != GX_PRIM_RECURRENCE)
            continue;
        packer pass = {fusion, unit, unit->prim.index[unit->prim.rank - 1]};
        gx_unit_rewrite(fusion, unit, &(gx_rewrite){.replace = pack_in_fold, .context = &pass});
    }
}
