/* Shares a deep product that has only a few tiles among all the blocks of a device. Slices of the
 * depth become a batch, and a fold adds their float32 sums in a fixed order:
 *
 *   y[m, n] = sum over s of (sum over k of a[m, s * slice + k] * b[s * slice + k, n]) */
#include "base/checked.h"
#include "ir/fusion/passes.h"

#define TILE_SIDE 64
#define SLICE_ALIGNMENT INT64_C(64)
#define LEAST_SLICE 256

/* Within these, the blocks of clusters do as well, with one launch. */
#define MOST_TILES 8
#define SHALLOW 8192

/* The tiles of the result, or more than MOST_TILES. An open size counts as one tile. */
static int64_t count_tiles(gx_fusion *fusion, const gx_product *product, const gx_dim **open) {
    gx_algebra *algebra = fusion->algebra;
    int64_t tiles = 1;
    *open = gx_dim_constant(algebra, 1);
    for (gx_role role = GX_ROLE_BATCH; role <= GX_ROLE_COLUMN; role++) {
        const gx_dim *extent = gx_dim_constant(algebra, 1);
        for (size_t i = 0; i < product->axis_count; i++)
            if (product->roles[i] == role)
                extent = gx_dim_mul(algebra, extent, product->axes[i].extent);
        if (role != GX_ROLE_BATCH)
            extent = gx_dim_ceil_div(algebra, extent, gx_dim_constant(algebra, TILE_SIDE));
        if (gx_dim_is_constant(extent, NULL))
            tiles *= gx_min(extent->constant, MOST_TILES + 1);
        else
            *open = gx_dim_mul(algebra, *open, extent);
    }
    return tiles;
}

/* Weights that are decoded as they are read have quick paths only without a batch. */
static bool is_stored_plainly(const gx_expr *operand) {
    const gx_unit *source = operand->op == GX_EXPR_LOAD ? gx_loaded_unit(operand) : NULL;
    return source && (!source->is_constant || source->prim.kind == GX_PRIM_CONSTANT);
}

/* 0 to leave it whole. A count that divides the depth spares the operands a mask. */
static int64_t count_slices(gx_fusion *fusion, const gx_unit *unit) {
    const gx_product *product = unit->product;
    if (!product || gx_unit_is_attention(unit) || unit->is_constant || product->depth_count != 1 ||
        unit->prim.rank >= GX_MAX_PRIM_RANK || gx_computing_type(unit->prim.type) != GX_F32 ||
        unit->parts[GX_PART_BODY]->op != GX_EXPR_ARGUMENT || product->matmul.real_terms ||
        unit->parts[GX_PART_NEEDED_BATCHES] || product->origin != unit ||
        !is_stored_plainly(unit->parts[GX_PART_LEFT]) ||
        !is_stored_plainly(unit->parts[GX_PART_RIGHT]))
        return 0;
    const gx_dim *depth = product->depth[0].extent;
    const gx_dim *open = NULL;
    int64_t tiles = count_tiles(fusion, product, &open);
    if (tiles > MOST_TILES || !gx_dim_is_large(fusion->algebra, depth, SHALLOW) ||
        !gx_dim_is_small(fusion->algebra, open, MOST_TILES / tiles))
        return 0;
    int64_t most = fusion->policy->depth_blocks / tiles;
    if (gx_dim_is_constant(depth, NULL))
        most = gx_min(most, depth->constant / LEAST_SLICE);
    for (int64_t count = most; 2 * count > most; count--)
        if (gx_dim_divisor(depth) % (count * SLICE_ALIGNMENT) == 0)
            return count;
    return most;
}

static void split_depth(gx_fusion *fusion, gx_unit *unit, int64_t count) {
    gx_algebra *algebra = fusion->algebra;
    const gx_product *whole = unit->product;
    gx_axis depth = whole->depth[0];
    size_t rank = unit->prim.rank + 1;
    gx_axis slice = gx_axis_new(algebra, gx_dim_constant(algebra, count));
    const gx_dim *shape[GX_MAX_PRIM_RANK] = {slice.extent};
    const gx_dim *at[GX_MAX_PRIM_RANK] = {slice.index};
    for (size_t i = 1; i < rank; i++) {
        shape[i] = unit->prim.shape[i - 1];
        at[i] = unit->prim.index[i - 1];
    }
    gx_unit *sums = gx_unit_new(fusion, GX_F32, rank, shape);
    gx_product *product = GX_NEW(fusion->arena, gx_product);
    const gx_dim *runs =
        gx_dim_ceil_div(algebra, depth.extent, gx_dim_constant(algebra, count * SLICE_ALIGNMENT));
    gx_axis within = gx_axis_new(algebra, gx_dim_affine(algebra, runs, SLICE_ALIGNMENT, 0));
    *product = (gx_product){.axis_count = rank,
                            .depth_count = 1,
                            .depth = {within},
                            .origin = sums,
                            .operand_type = whole->operand_type};
    for (size_t i = 0; i < rank; i++) {
        product->axes[i] = (gx_axis){sums->prim.index[i], shape[i]};
        product->roles[i] = i == 0 ? GX_ROLE_BATCH : whole->roles[i - 1];
        product->place[i] = sums->prim.index[i];
    }
    const gx_dim *step =
        gx_dim_add(algebra, gx_dim_mul(algebra, slice.index, within.extent), within.index);
    const gx_rewrite renaming = {rank, at, sums->prim.index};
    for (gx_part part = GX_PART_LEFT; part <= GX_PART_RIGHT; part++) {
        const gx_expr *operand =
            gx_expr_branch(algebra, gx_expr_index_less(algebra, step, depth.extent),
                           gx_expr_at(algebra, unit->parts[part], depth.index, step),
                           gx_expr_real(algebra, GX_F32, 0));
        sums->parts[part] = gx_expr_rewrite(algebra, operand, &renaming);
        unit->parts[part] = NULL;
    }
    sums->prim.kind = GX_PRIM_MATMUL;
    sums->product = product;
    sums->parts[GX_PART_BODY] = unit->parts[GX_PART_BODY];
    gx_unit_credit(sums, unit);
    gx_unit_absorb(fusion, sums, unit);
    unit->prim.kind = GX_PRIM_MAP;
    unit->product = NULL;
    unit->parts[GX_PART_BODY] =
        gx_expr_reduce(algebra, GX_EXPR_ADD, slice, gx_unit_load(fusion, sums, at));
}

void gx_fusion_split_depths(gx_fusion *fusion) {
    size_t count = fusion->policy->depth_blocks > 0 ? fusion->units.count : 0;
    for (size_t i = 0; i < count; i++) {
        int64_t slices = count_slices(fusion, fusion->units.items[i]);
        if (slices > 1)
            split_depth(fusion, fusion->units.items[i], slices);
    }
}
