/* A convolution of an image whose pixels are doubled multiplies each by several taps. Write a place
 * as 2 * cell + phase: each phase is then a convolution of the small image by sums of those taps,
 * and 3 x 3 taps become 2 x 2. The phases are the matmul's batch. */
#include "base/dtype.h"
#include "ir/external_weights.h"
#include "ir/fusion/passes.h"

#include <math.h>

/* With fewer, reading the larger weights costs more than the products that are saved. */
#define LEAST_CELLS 64

/* A coordinate that is (place + tap + offset) / 2. */
typedef struct doubled_side {
    size_t coordinate;
    size_t place; /* among the product's axes */
    size_t tap;   /* among its depth */
    int64_t offset;
} doubled_side;

typedef struct upsampling {
    size_t count;
    doubled_side sides[GX_MAX_PRIM_RANK];
} upsampling;

static size_t count_users(gx_algebra *algebra, const gx_expr *load, const gx_dim *index) {
    size_t users = 0;
    for (size_t i = 0; i < load->prim->rank; i++)
        users += gx_dim_uses(algebra, load->coordinates[i], index);
    return users;
}

/* The first of `axes` that `dim` uses, or `count`. */
static size_t first_used(gx_algebra *algebra, const gx_dim *dim, const gx_axis *axes,
                         size_t count) {
    size_t axis = 0;
    while (axis < count && !gx_dim_uses(algebra, dim, axes[axis].index))
        axis++;
    return axis;
}

/* Returns the coordinate in the doubled image, or NULL. Only with an odd number of taps have both
 * phases equally many. */
static const gx_dim *find_side(gx_algebra *algebra, const gx_product *product, const gx_expr *load,
                               doubled_side *side) {
    const gx_dim *dim = load->coordinates[side->coordinate];
    side->place = first_used(algebra, dim, product->axes, product->axis_count);
    side->tap = first_used(algebra, dim, product->depth, product->depth_count);
    if (dim->term_count != 1 || dim->terms[0].factors[0]->kind != GX_ATOM_DIV ||
        side->place == product->axis_count || side->tap == product->depth_count)
        return NULL;
    gx_axis place = product->axes[side->place];
    gx_axis tap = product->depth[side->tap];
    side->offset = 2 * dim->constant + dim->terms[0].factors[0]->left->constant;
    const gx_dim *large =
        gx_dim_affine(algebra, gx_dim_add(algebra, place.index, tap.index), 1, side->offset);
    bool fits = product->roles[side->place] == GX_ROLE_ROW &&
                gx_dim_divisor(place.extent) % 2 == 0 && tap.extent->constant % 2 == 1 &&
                count_users(algebra, load, place.index) == 1 &&
                count_users(algebra, load, tap.index) == 1 &&
                gx_dim_div(algebra, large, gx_dim_constant(algebra, 2)) == dim;
    return fits ? large : NULL;
}

static bool find_upsampling(gx_algebra *algebra, const gx_unit *unit, upsampling *out) {
    const gx_expr *load = gx_operand_load(unit->parts[GX_PART_LEFT]);
    if (!load)
        return false;
    gx_prim doubled = *load->prim;
    const gx_dim *at[GX_MAX_PRIM_RANK];
    for (size_t i = 0; i < doubled.rank; i++) {
        doubled_side side = {.coordinate = i};
        const gx_dim *large = find_side(algebra, unit->product, load, &side);
        at[i] = large ? large : load->coordinates[i];
        if (large) {
            doubled.shape[i] = gx_dim_affine(algebra, doubled.shape[i], 2, 0);
            out->sides[out->count++] = side;
        }
    }
    return out->count > 0 && gx_operand_is_loaded_where(unit->parts[GX_PART_LEFT],
                                                        gx_expr_is_inside(algebra, &doubled, at));
}

/* Whether the weights are the model's own, and no sum of `count` of them can overflow. */
static bool can_sum_weights(const gx_fusion *fusion, const gx_unit *unit, double count) {
    const gx_expr *right = unit->parts[GX_PART_RIGHT];
    if (right->op != GX_EXPR_LOAD || right->prim->kind != GX_PRIM_CONSTANT)
        return false;
    const gx_tensor *weights = right->prim->constant;
    const void *data = gx_weight_contents(fusion->arena, weights);
    double limit = gx_dtype_highest(gx_product_operand_type(fusion, unit->product)) / count;
    for (int64_t i = gx_tensor_count(weights); i-- > 0;)
        if (!(fabs(gx_element_real(weights->type, data, i)) <= limit))
            return false;
    return true;
}

static bool is_worth_phases(gx_fusion *fusion, const gx_unit *unit, size_t side_count) {
    const gx_product *product = unit->product;
    double phases = ldexp(1, (int)side_count);
    double rows = 1;
    for (size_t i = 0; i < product->axis_count; i++)
        if (product->roles[i] == GX_ROLE_ROW)
            rows *= gx_typical_size(fusion, product->axes[i].extent);
    return rows >= LEAST_CELLS * phases && product->axis_count + side_count < GX_MAX_PRIM_RANK &&
           gx_product_weights(fusion, unit) == GX_WEIGHTS_PLAIN &&
           can_sum_weights(fusion, unit, phases);
}

/* Returns the side's coordinate in the small image. */
static const gx_dim *split_into_phases(gx_fusion *fusion, gx_unit *unit, doubled_side side) {
    gx_algebra *algebra = fusion->algebra;
    gx_product *product = unit->product;
    gx_axis place = product->axes[side.place];
    gx_axis tap = product->depth[side.tap];
    gx_axis phase = gx_axis_new(algebra, gx_dim_constant(algebra, 2));
    gx_axis cell = gx_axis_new(algebra, gx_dim_div(algebra, place.extent, phase.extent));
    gx_axis merged = gx_axis_new(algebra, gx_dim_ceil_div(algebra, tap.extent, phase.extent));

    /* The first tap reads the pixel (phase + offset) / 2 after the cell. */
    int64_t odd = side.offset % 2 != 0;
    const gx_dim *reach = gx_dim_add(
        algebra, merged.index, gx_dim_affine(algebra, phase.index, odd, (side.offset - odd) / 2));
    const gx_expr *weights[2];
    for (int64_t copy = 0; copy < 2; copy++) {
        const gx_dim *own =
            gx_dim_sub(algebra, gx_dim_affine(algebra, reach, 2, copy - side.offset), phase.index);
        weights[copy] =
            gx_expr_branch(algebra, gx_expr_index_within(algebra, own, tap.extent),
                           gx_expr_at(algebra, unit->parts[GX_PART_RIGHT], tap.index, own),
                           gx_expr_real(algebra, GX_F32, 0));
    }
    unit->parts[GX_PART_RIGHT] = gx_expr_binary(algebra, GX_EXPR_ADD, weights[0], weights[1]);

    const gx_dim *large =
        gx_dim_add(algebra, gx_dim_affine(algebra, cell.index, 2, 0), phase.index);
    gx_unit_rewrite(fusion, unit, &(gx_rewrite){1, &place.index, &large});
    product->axes[side.place] = cell;
    product->depth[side.tap] = merged;
    product->axes[product->axis_count] = phase;
    product->roles[product->axis_count++] = GX_ROLE_BATCH;
    return gx_dim_add(algebra, cell.index, reach);
}

static void try_phases(gx_fusion *fusion, gx_unit *unit) {
    upsampling found = {0};
    if (!find_upsampling(fusion->algebra, unit, &found) ||
        !is_worth_phases(fusion, unit, found.count))
        return;
    const gx_expr *load = gx_operand_load(unit->parts[GX_PART_LEFT]);
    const gx_dim *at[GX_MAX_PRIM_RANK];
    for (size_t i = 0; i < load->prim->rank; i++)
        at[i] = load->coordinates[i];
    for (size_t i = 0; i < found.count; i++)
        at[found.sides[i].coordinate] = split_into_phases(fusion, unit, found.sides[i]);
    unit->parts[GX_PART_LEFT] = gx_expr_load_padded(fusion->algebra, load->prim, at);
}

void gx_fusion_phase_upsamplings(gx_fusion *fusion) {
    for (size_t i = 0; i < fusion->units.count; i++) {
        gx_unit *unit = fusion->units.items[i];
        if (unit->product && unit->product->matmul.is_convolution &&
            !unit->product->matmul.has_codes)
            try_phases(fusion, unit);
    }
}
