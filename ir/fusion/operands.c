/* Makes the operands of matmuls plain to read: 16 aligned bytes of the operand type at a time,
 * along the depth. Weights are packed once, and other operands are copied where that pays. */
#include "base/checked.h"
#include "base/dtype.h"
#include "ir/fusion/passes.h"

#include <string.h>

#define VECTOR_BITS 128
#define PACKED_DEPTH_ALIGNMENT 8

/* A copy pays for an operand of this many elements that is multiplied this many times. */
#define STAGED_ELEMENTS 16384
#define STAGED_REUSE 128

/* Packing may repeat weights, as for a broadcast, but not without bound. */
#define PACKED_GROWTH 16
#define PACKED_SLACK 65536

static int64_t lanes_of(gx_dtype type) {
    return VECTOR_BITS / (int64_t)gx_dtype_bits(type);
}

static double typical_depth(const gx_fusion *fusion, const gx_product *product) {
    double depth = 1;
    for (size_t i = 0; i < product->depth_count; i++)
        depth *= gx_typical_size(fusion, product->depth[i].extent);
    return depth;
}

/* ---- Weights ---- */

bool gx_product_packs_weights(gx_fusion *fusion, const gx_unit *unit) {
    const gx_product *product = unit->product;
    const gx_expr *right = unit->parts[GX_PART_RIGHT];
    if (!right || gx_unit_is_attention(unit) || !gx_dtype_is_float(product->operand_type))
        return false;
    gx_axis batch = product->axes[GX_ROLE_BATCH];
    gx_axis column = product->axes[GX_ROLE_COLUMN];
    bool has_batches = gx_expr_uses(fusion->algebra, right, batch.index);
    bool is_static = gx_dim_is_constant(column.extent, NULL) &&
                     (!has_batches || gx_dim_is_constant(batch.extent, NULL));
    for (size_t i = 0; i < product->depth_count; i++)
        is_static &= gx_dim_is_constant(product->depth[i].extent, NULL);
    gx_survey survey = gx_survey_expr(fusion, right);
    if (!is_static || !gx_survey_is_constant(&survey))
        return false;
    const gx_unit *largest = NULL;
    double total = 0;
    for (size_t i = 0; i < survey.uses.count; i++) {
        const gx_unit *source = gx_loaded_unit(survey.uses.items[i].load);
        total += gx_typical_elements(fusion, source);
        if (!largest || gx_typical_elements(fusion, source) > gx_typical_elements(fusion, largest))
            largest = source;
    }
    double packed = typical_depth(fusion, product) * gx_typical_size(fusion, column.extent) *
                    (has_batches ? gx_typical_size(fusion, batch.extent) : 1);
    bool is_quantised = largest && gx_dtype_bits(largest->prim.type) <= 8;
    return !is_quantised && packed <= total * PACKED_GROWTH + PACKED_SLACK;
}

static gx_axis padded_axis(gx_algebra *algebra, gx_axis axis, int64_t multiple) {
    int64_t extent = gx_ceil_div(axis.extent->constant, multiple) * multiple;
    return gx_axis_new(algebra, gx_dim_constant(algebra, extent));
}

/* `expr` along a longer axis, with zeros past the end of its own. */
static const gx_expr *zero_extended(gx_algebra *algebra, const gx_expr *expr, gx_axis own,
                                    gx_axis longer) {
    return gx_expr_branch(algebra, gx_expr_index_less(algebra, longer.index, own.extent),
                          gx_expr_at(algebra, expr, own.index, longer.index),
                          gx_expr_integer(algebra, expr->type, 0));
}

static void pack_weights(gx_fusion *fusion, gx_unit *unit) {
    gx_algebra *algebra = fusion->algebra;
    const gx_product *product = unit->product;
    const gx_expr *right = unit->parts[GX_PART_RIGHT];
    gx_axis depth = product->depth[0];
    gx_axis axes[] = {product->axes[GX_ROLE_BATCH], product->axes[GX_ROLE_COLUMN],
                      padded_axis(algebra, depth, PACKED_DEPTH_ALIGNMENT)};
    size_t first = !gx_expr_uses(algebra, right, axes[0].index);
    const gx_expr *load;
    gx_unit *packed = gx_unit_outline(fusion, zero_extended(algebra, right, depth, axes[2]),
                                      axes + first, GX_COUNT(axes) - first, &load);
    packed->stored = gx_product_operand_type(fusion, product);
    unit->parts[GX_PART_RIGHT] = gx_expr_at(algebra, load, axes[2].index, depth.index);
}

/* ---- Copies ---- */

/* Whether `unit`, read at `coordinates`, gives aligned vectors along `axis`. */
static bool reads_vectors(gx_fusion *fusion, const gx_unit *unit, const gx_dim *const *coordinates,
                          gx_axis axis) {
    gx_algebra *algebra = fusion->algebra;
    int64_t lanes = lanes_of(unit->stored);
    if (gx_dim_divisor(axis.extent) % lanes != 0)
        return false;
    const gx_dim *width = gx_dim_constant(algebra, lanes);
    gx_axis group = gx_axis_new(algebra, gx_dim_div(algebra, axis.extent, width));
    gx_axis lane = gx_axis_new(algebra, width);
    const gx_dim *offset =
        gx_dim_at(algebra, gx_unit_offset(fusion, unit, coordinates), axis.index,
                  gx_dim_add(algebra, gx_dim_mul(algebra, group.index, width), lane.index));
    const gx_dim *start = gx_dim_sub(algebra, offset, lane.index);
    return !gx_dim_uses(algebra, start, lane.index) && gx_dim_divisor(start) % lanes == 0;
}

static bool is_laid_out_alike(const gx_unit *left, const gx_unit *right) {
    size_t rank = left->prim.rank;
    return left->stored == right->stored &&
           memcmp(left->order, right->order, rank * sizeof(*left->order)) == 0 &&
           memcmp(left->prim.shape, right->prim.shape, rank * sizeof(*left->prim.shape)) == 0;
}

/* A copy of what `load` reads, as the product wants it. Where `shape` is larger it has zeros. */
static gx_unit *staged_copy(gx_fusion *fusion, const gx_unit *unit, gx_part part,
                            const gx_expr *load, const gx_dim *const *shape) {
    gx_algebra *algebra = fusion->algebra;
    gx_unit *source = gx_loaded_unit(load);
    gx_unit *copy = gx_unit_new(fusion, load->type, source->prim.rank, shape);
    copy->stored = gx_product_operand_type(fusion, unit->product);
    gx_order_for_operand(fusion, unit, part, load, copy->order);
    if (source->staged && is_laid_out_alike(source->staged, copy))
        return source->staged;
    const gx_expr *body = gx_unit_load(fusion, source, copy->prim.index);
    for (size_t i = 0; i < source->prim.rank; i++)
        body = gx_expr_branch(
            algebra, gx_expr_index_less(algebra, copy->prim.index[i], source->prim.shape[i]), body,
            gx_expr_integer(algebra, body->type, 0));
    copy->parts[GX_PART_BODY] = body;
    copy->prim.node = unit->prim.node;
    copy->prim.id = unit->prim.id;
    return source->staged = copy;
}

static bool is_worth_staging(gx_fusion *fusion, const gx_unit *unit, gx_part part,
                             const gx_expr *load) {
    const gx_product *product = unit->product;
    double extents[3];
    for (size_t i = 0; i < GX_COUNT(extents); i++)
        extents[i] = gx_typical_size(fusion, product->axes[i].extent);
    double products = extents[0] * extents[1] * extents[2] * typical_depth(fusion, product);
    double elements = gx_typical_elements(fusion, gx_loaded_unit(load));
    double reads = products / extents[part == GX_PART_LEFT ? GX_ROLE_COLUMN : GX_ROLE_ROW];
    return reads >= STAGED_ELEMENTS && products >= elements * STAGED_REUSE;
}

static void stage_operand(gx_fusion *fusion, gx_unit *unit, gx_part part) {
    const gx_product *product = unit->product;
    const gx_expr *load = gx_operand_load(unit->parts[part]);
    if (!load || !is_worth_staging(fusion, unit, part, load))
        return;
    const gx_unit *source = gx_loaded_unit(load);
    gx_axis depth = product->depth[product->depth_count - 1];
    if (source->stored == gx_product_operand_type(fusion, product) &&
        reads_vectors(fusion, source, load->coordinates, depth))
        return;
    gx_unit *copy = staged_copy(fusion, unit, part, load, source->prim.shape);
    if (reads_vectors(fusion, copy, load->coordinates, depth))
        unit->parts[part] = gx_expr_replace(fusion, unit->parts[part], load,
                                            gx_unit_load(fusion, copy, load->coordinates));
}

/* The one axis of `load` that is exactly `axis`, while no other uses it; or the rank. */
static size_t axis_that_is(gx_fusion *fusion, const gx_expr *load, gx_axis axis) {
    size_t rank = load->prim->rank;
    size_t found = rank;
    for (size_t i = 0; i < rank; i++) {
        if (!gx_dim_uses(fusion->algebra, load->coordinates[i], axis.index))
            continue;
        if (found != rank || load->coordinates[i] != axis.index ||
            load->prim->shape[i] != axis.extent)
            return rank;
        found = i;
    }
    return found;
}

/* Rounds a last depth such as an image's three channels up to whole vectors of zeros. */
static void pad_last_depth(gx_fusion *fusion, gx_unit *unit) {
    gx_algebra *algebra = fusion->algebra;
    gx_product *product = unit->product;
    gx_axis *depth = &product->depth[product->depth_count - 1];
    int64_t lanes = lanes_of(gx_product_operand_type(fusion, product));
    const gx_expr *left = unit->parts[GX_PART_LEFT];
    const gx_expr *load = gx_operand_load(left);
    if (depth->extent->constant % lanes == 0 || !load ||
        !is_worth_staging(fusion, unit, GX_PART_LEFT, load) ||
        (load != left && gx_expr_uses(algebra, left->operands[0], depth->index)))
        return;
    size_t axis = axis_that_is(fusion, load, *depth);
    if (axis == load->prim->rank)
        return;
    gx_axis padded = padded_axis(algebra, *depth, lanes);
    const gx_dim *shape[GX_MAX_PRIM_RANK];
    memcpy(shape, load->prim->shape, sizeof(shape));
    shape[axis] = padded.extent;
    gx_unit *copy = staged_copy(fusion, unit, GX_PART_LEFT, load, shape);
    left = gx_expr_replace(fusion, left, load, gx_unit_load(fusion, copy, load->coordinates));
    unit->parts[GX_PART_LEFT] = gx_expr_at(algebra, left, depth->index, padded.index);
    unit->parts[GX_PART_RIGHT] = zero_extended(algebra, unit->parts[GX_PART_RIGHT], *depth, padded);
    *depth = padded;
}

static void flatten_depth(gx_fusion *fusion, gx_unit *unit) {
    gx_product *product = unit->product;
    const gx_dim *from[GX_MAX_PRIM_RANK];
    const gx_dim *to[GX_MAX_PRIM_RANK];
    for (size_t i = 0; i < product->depth_count; i++)
        from[i] = product->depth[i].index;
    gx_axis flat = gx_axes_flatten(fusion, product->depth, product->depth_count, to);
    const gx_rewrite rewrite = {.count = product->depth_count, .from = from, .to = to};
    gx_unit_rewrite(fusion, unit, &rewrite);
    product->depth[0] = flat;
    product->depth_count = 1;
}

static void prepare(gx_fusion *fusion, gx_unit *unit) {
    bool packs = gx_product_packs_weights(fusion, unit);
    if (packs)
        pad_last_depth(fusion, unit);
    if (!gx_unit_is_attention(unit) && gx_dtype_is_float(unit->product->operand_type)) {
        stage_operand(fusion, unit, GX_PART_LEFT);
        if (!packs)
            stage_operand(fusion, unit, GX_PART_RIGHT);
    }
    flatten_depth(fusion, unit);
    if (packs)
        pack_weights(fusion, unit);
}

void gx_fusion_prepare_operands(gx_fusion *fusion) {
    size_t count = fusion->units.count;
    for (size_t i = 0; i < count; i++)
        if (fusion->units.items[i]->parts[GX_PART_LEFT])
            prepare(fusion, fusion->units.items[i]);
}
