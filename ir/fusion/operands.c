/* Makes the operands of matmuls plain to read: 16 aligned bytes of the operand type at a time,
 * along the depth. Weights are packed once, and other operands are copied where that pays. */
#include "base/checked.h"
#include "base/dtype.h"
#include "ir/analysis/levels.h"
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

/* Decoded weights take working memory, and a launch. */
#define MOST_DECODED_WEIGHTS (1 << 26)
#define FEW_WEIGHTS 65536

int64_t gx_vector_lanes(gx_dtype type) {
    return VECTOR_BITS / (int64_t)gx_dtype_bits(type);
}

static double typical_extent(const gx_fusion *fusion, const gx_product *product, gx_role role) {
    double extent = 1;
    for (size_t i = 0; i < product->axis_count; i++)
        if (product->roles[i] == role)
            extent *= gx_typical_size(fusion, product->axes[i].extent);
    return extent;
}

static double typical_depth(const gx_fusion *fusion, const gx_product *product) {
    double depth = 1;
    for (size_t i = 0; i < product->depth_count; i++)
        depth *= gx_typical_size(fusion, product->depth[i].extent);
    return depth;
}

/* ---- Weights ---- */

gx_weights gx_product_weights(gx_fusion *fusion, const gx_unit *unit) {
    const gx_product *product = unit->product;
    const gx_expr *right = unit->parts[GX_PART_RIGHT];
    if (!right || gx_unit_is_attention(unit))
        return GX_WEIGHTS_NONE;
    double packed = typical_depth(fusion, product);
    bool is_static = true;
    for (size_t i = 0; i < product->axis_count; i++) {
        gx_axis axis = product->axes[i];
        if (product->roles[i] == GX_ROLE_COLUMN ||
            gx_expr_uses(fusion->algebra, right, axis.index)) {
            is_static &= gx_dim_is_constant(axis.extent, NULL);
            packed *= gx_typical_size(fusion, axis.extent);
        }
    }
    for (size_t i = 0; i < product->depth_count; i++)
        is_static &= gx_dim_is_constant(product->depth[i].extent, NULL);
    gx_survey survey = gx_survey_expr(fusion, right);
    if (!is_static || !gx_survey_is_constant(&survey))
        return GX_WEIGHTS_NONE;
    const gx_unit *largest = NULL;
    double total = 0;
    for (size_t i = 0; i < survey.uses.count; i++) {
        const gx_unit *source = gx_loaded_unit(survey.uses.items[i].load);
        total += gx_typical_elements(fusion, source);
        if (!largest || gx_typical_elements(fusion, source) > gx_typical_elements(fusion, largest))
            largest = source;
    }

    /* A convolution uses each weight so often that a CPU is better off decoding them once. */
    bool stays_coded = !product->matmul.is_convolution || fusion->policy->panel_columns == 0;
    if (!product->matmul.has_codes &&
        (!gx_dtype_is_float(product->operand_type) ||
         (largest && gx_dtype_bits(largest->prim.type) <= 8 && stays_coded)))
        return GX_WEIGHTS_QUANTISED;
    return packed <= total * PACKED_GROWTH + PACKED_SLACK ? GX_WEIGHTS_PLAIN : GX_WEIGHTS_NONE;
}

gx_axis gx_axis_padded(gx_algebra *algebra, gx_axis axis, int64_t multiple) {
    int64_t extent = gx_ceil_div(axis.extent->constant, multiple) * multiple;
    return gx_axis_new(algebra, gx_dim_constant(algebra, extent));
}

const gx_expr *gx_expr_zero_extended(gx_algebra *algebra, const gx_expr *expr, gx_axis own,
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
    int64_t alignment = gx_max(PACKED_DEPTH_ALIGNMENT, gx_vector_lanes(product->operand_type));
    gx_axis axes[] = {product->axes[GX_ROLE_BATCH], product->axes[GX_ROLE_COLUMN],
                      gx_axis_padded(algebra, depth, alignment)};
    size_t first = !gx_expr_uses(algebra, right, axes[0].index);
    const gx_expr *load;
    gx_unit *packed = gx_unit_outline(fusion, gx_expr_zero_extended(algebra, right, depth, axes[2]),
                                      axes + first, GX_COUNT(axes) - first, &load);
    gx_unit_store_as_operand(fusion, packed, product);
    gx_unit_credit(packed, product->origin);
    unit->parts[GX_PART_RIGHT] = gx_expr_at(algebra, load, axes[2].index, depth.index);
}

static void decode_first(gx_fusion *fusion, gx_unit *unit) {
    const gx_product *product = unit->product;
    int64_t most_rows = fusion->policy->float32_coded_rows;
    double count = typical_extent(fusion, product, GX_ROLE_COLUMN) * typical_depth(fusion, product);
    if (most_rows == 0 || unit->is_constant || gx_product_operand_type(fusion, product) != GX_F32 ||
        product->matmul.is_convolution || count > MOST_DECODED_WEIGHTS || count < FEW_WEIGHTS ||
        !gx_dim_is(product->axes[GX_ROLE_BATCH].extent, 1) ||
        !gx_dim_is_large(fusion->algebra, product->axes[GX_ROLE_ROW].extent, most_rows))
        return;
    pack_weights(fusion, unit);
    gx_loaded_unit(unit->parts[GX_PART_RIGHT])->is_transient = true;
}

/* ---- Copies ---- */

/* Whether `unit`, read at `coordinates`, gives aligned vectors along `axis`. */
static bool reads_vectors(gx_fusion *fusion, const gx_unit *unit, const gx_dim *const *coordinates,
                          gx_axis axis) {
    gx_algebra *algebra = fusion->algebra;
    int64_t lanes = gx_vector_lanes(unit->layout.stored);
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

static bool is_ready_as_it_lies(gx_fusion *fusion, const gx_product *product, const gx_expr *load) {
    const gx_unit *source = gx_loaded_unit(load);
    gx_dtype type = gx_product_operand_type(fusion, product);
    return (source->layout.stored == type || gx_is_byte(load->type)) &&
           (source->layout.is_rounded || type != GX_F32 || !fusion->policy->rounds_to_tf32) &&
           reads_vectors(fusion, source, load->coordinates,
                         product->depth[product->depth_count - 1]);
}

/* A copy of what `load` reads, as the product wants it. `copies` has the latest of each unit. */
static gx_unit *staged_copy(gx_fusion *fusion, gx_table *copies, const gx_unit *unit, gx_part part,
                            const gx_expr *load) {
    gx_unit *source = gx_loaded_unit(load);
    gx_unit *copy = gx_unit_new(fusion, load->type, source->prim.rank, source->prim.shape);
    gx_unit_store_as_operand(fusion, copy, unit->product);
    gx_order_for_operand(fusion, unit, part, load, copy->layout.order);
    gx_unit *latest = gx_table_get_by_address(copies, source);
    if (latest && latest->layout.stored == copy->layout.stored &&
        memcmp(latest->layout.order, copy->layout.order, sizeof(copy->layout.order)) == 0)
        return latest;
    copy->parts[GX_PART_BODY] = gx_unit_load(fusion, source, copy->prim.index);
    gx_unit_credit(copy, unit->product->origin);
    gx_table_put_by_address(copies, fusion->arena, source, copy);
    return copy;
}

bool gx_operand_is_worth_copying(gx_fusion *fusion, const gx_unit *unit, gx_part part,
                                 const gx_expr *load) {
    const gx_product *product = unit->product;
    double rows = typical_extent(fusion, product, GX_ROLE_ROW);
    double columns = typical_extent(fusion, product, GX_ROLE_COLUMN);
    double each = typical_extent(fusion, product, GX_ROLE_BATCH) * typical_depth(fusion, product);
    return each * (part == GX_PART_LEFT ? rows : columns) >= STAGED_ELEMENTS &&
           each * rows * columns >=
               gx_typical_elements(fusion, gx_loaded_unit(load)) * STAGED_REUSE;
}

static void stage_operand(gx_fusion *fusion, gx_table *copies, gx_unit *unit, gx_part part) {
    const gx_product *product = unit->product;
    const gx_expr *load = gx_operand_load(unit->parts[part]);
    if (!load || !gx_operand_is_worth_copying(fusion, unit, part, load))
        return;
    gx_axis depth = product->depth[product->depth_count - 1];
    if (is_ready_as_it_lies(fusion, product, load))
        return;
    gx_unit *copy = staged_copy(fusion, copies, unit, part, load);
    if (reads_vectors(fusion, copy, load->coordinates, depth))
        unit->parts[part] = gx_expr_replace(fusion, unit->parts[part], load,
                                            gx_unit_load(fusion, copy, load->coordinates));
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
    product->depth_digits = gx_axes_digits(fusion, product->depth, product->depth_count);
    product->depth[0] = flat;
    product->depth_count = 1;
}

/* Weights that already lie well, such as an embedding table that is used again at the end, are not
 * kept a second time. */
static void prepare(gx_fusion *fusion, gx_table *copies, gx_unit *unit) {
    const gx_product *product = unit->product;
    gx_weights weights = gx_product_weights(fusion, unit);
    if (!gx_unit_is_attention(unit) && product->matmul.gemv_rows == 0 &&
        product->operand_type != GX_I32) {
        stage_operand(fusion, copies, unit, GX_PART_LEFT);
        if (weights == GX_WEIGHTS_NONE && !gx_pack_chosen_weights(fusion, unit))
            stage_operand(fusion, copies, unit, GX_PART_RIGHT);
    } else if (weights == GX_WEIGHTS_NONE && product->matmul.gemv_rows > 0) {
        gx_pack_chosen_weights(fusion, unit);
    }
    flatten_depth(fusion, unit);
    const gx_expr *right = unit->parts[GX_PART_RIGHT];
    if (weights != GX_WEIGHTS_NONE && fusion->policy->panel_columns > 0)
        gx_pack_in_panels(fusion, unit, weights);
    else if (weights == GX_WEIGHTS_PLAIN &&
             (right->op != GX_EXPR_LOAD || !is_ready_as_it_lies(fusion, product, right)))
        pack_weights(fusion, unit);
    else if (weights == GX_WEIGHTS_QUANTISED && fusion->policy->wants_code_lines)
        gx_pack_code_lines(fusion, unit);
    if (weights == GX_WEIGHTS_QUANTISED)
        decode_first(fusion, unit);
    else if (weights == GX_WEIGHTS_PLAIN)
        gx_prepare_corrections(fusion, unit);
}

void gx_fusion_prepare_operands(gx_fusion *fusion) {
    gx_table copies = {0};
    size_t count = fusion->units.count;
    for (size_t i = 0; i < count; i++) {
        gx_unit *unit = fusion->units.items[i];
        if (unit->parts[GX_PART_LEFT])
            prepare(fusion, &copies, unit);
    }
}
