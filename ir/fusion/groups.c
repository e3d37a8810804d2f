/* Makes matmuls of convolutions with narrow groups. Neighbouring groups are multiplied as one
 * *bundle*, whose weights are block-diagonal. */
#include "ir/fusion/passes.h"

enum {
    GROUP_AXIS = 1,
    TILE_CHANNELS = 32, /* the narrowest tile of tensor cores, and panel of a CPU */
    PANEL_CHANNELS = 16,
    MOST_BUNDLE_CHANNELS = 128,
    CHANNEL_ALIGNMENT = 8
};

/* The columns of one group; 0 if that is not a constant. */
static int64_t count_outputs(const gx_prim *prim) {
    int64_t outputs = 1;
    for (size_t i = 0; i < prim->rank; i++) {
        int64_t extent = 1;
        if (prim->matmul->roles[i] == GX_ROLE_COLUMN &&
            (!gx_dim_is_constant(prim->shape[i], &extent) || extent > INT32_MAX / outputs ||
             extent == 0))
            return 0;
        outputs *= extent;
    }
    return outputs;
}

int64_t gx_bundle_size(const gx_fusion *fusion, const gx_prim *prim) {
    const gx_prim_matmul *matmul = prim->matmul;
    int64_t inputs = 0;
    int64_t narrowest = fusion->policy->depth_step > 0      ? TILE_CHANNELS
                        : fusion->policy->panel_columns > 0 ? PANEL_CHANNELS
                                                            : 0;
    if (narrowest == 0 || !matmul || !matmul->is_grouped || prim->type != GX_F32 ||
        !gx_operand_load(matmul->left) ||
        !gx_dim_is_constant(matmul->depth[matmul->depth_count - 1].extent, &inputs) || inputs < 2)
        return 0;
    int64_t outputs = count_outputs(prim);
    int64_t widest = inputs > outputs ? inputs : outputs;
    int64_t best = 0;
    for (int64_t size = 1; outputs > 1 && (size == 1 || size * widest <= MOST_BUNDLE_CHANNELS);
         size++)
        if (prim->shape[GROUP_AXIS]->constant % size == 0 &&
            size * inputs % CHANNEL_ALIGNMENT == 0 && (best == 0 || size * widest <= narrowest))
            best = size;
    return best;
}

/* The group becomes the bundle, and its member a column axis ahead of the others. */
static void split_group_axis(gx_product *product, gx_axis bundle, gx_axis member) {
    for (size_t i = product->axis_count++; i > GROUP_AXIS; i--) {
        product->axes[i] = product->axes[i - 1];
        product->roles[i] = product->roles[i - 1];
    }
    product->axes[GROUP_AXIS] = bundle;
    product->axes[GROUP_AXIS + 1] = member;
    product->roles[GROUP_AXIS + 1] = GX_ROLE_COLUMN;
}

/* sum[bundle, member, o] = image[bundle, j, c] * (j == member ? weights[bundle, member, o, c] : 0)
 */
static void bundle_groups(gx_fusion *fusion, gx_unit *unit, int64_t size) {
    gx_algebra *algebra = fusion->algebra;
    gx_product *product = unit->product;
    gx_axis group = product->axes[GROUP_AXIS];
    gx_axis *inputs = &product->depth[product->depth_count - 1];
    gx_axis member = gx_axis_new(algebra, gx_dim_constant(algebra, size));
    gx_axis bundle = gx_axis_new(algebra, gx_dim_div(algebra, group.extent, member.extent));
    gx_axis channel = gx_axis_new(algebra, gx_dim_affine(algebra, inputs->extent, size, 0));
    const gx_dim *first = gx_dim_affine(algebra, bundle.index, size, 0);
    const gx_dim *sender = gx_dim_div(algebra, channel.index, inputs->extent);

    const gx_dim *from[] = {group.index, inputs->index};
    const gx_dim *to[] = {gx_dim_add(algebra, first, sender),
                          gx_dim_mod(algebra, channel.index, inputs->extent)};
    const gx_rewrite rewrite = {GX_COUNT(from), from, to};
    const gx_expr *left = gx_expr_rewrite(algebra, unit->parts[GX_PART_LEFT], &rewrite);
    to[0] = gx_dim_add(algebra, first, member.index);
    gx_unit_rewrite(fusion, unit, &rewrite);

    const gx_expr *is_own = gx_expr_index_within(
        algebra,
        gx_dim_sub(algebra, channel.index, gx_dim_mul(algebra, member.index, inputs->extent)),
        inputs->extent);
    unit->parts[GX_PART_LEFT] = left;
    const gx_expr *right = unit->parts[GX_PART_RIGHT];
    unit->parts[GX_PART_RIGHT] =
        gx_expr_branch(algebra, is_own, right, gx_expr_integer(algebra, right->type, 0));
    product->matmul.real_terms = right->type == GX_F32 ? is_own : NULL;
    *inputs = channel;
    split_group_axis(product, bundle, member);
}

void gx_fusion_bundle_groups(gx_fusion *fusion) {
    for (size_t i = 0; i < fusion->units.count; i++) {
        gx_unit *unit = fusion->units.items[i];
        const gx_product *product = unit->product;
        if (product && (unit->original || product->matmul.has_codes) &&
            product->matmul.bundle_size > 1 && product->axis_count < GX_MAX_PRIM_RANK)
            bundle_groups(fusion, unit, product->matmul.bundle_size);
    }
}
