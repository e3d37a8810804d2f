/* Gives a matmul an innermost depth of whole vectors where it lacks one, by copying its left
 * operand with zeros after each run. Three colour channels would be mostly zeros, so a depth that
 * short takes the window's width into its run: 7 pixels of 3 channels become 24 elements. */
#include "ir/fusion/passes.h"

/* How much larger than its source the copy may be. */
#define MAX_GROWTH 16

/* The fewest channels for each that is added to fill a step. */
#define CHANNELS_PER_PADDING 3

typedef struct widening {
    gx_fusion *fusion;
    gx_product *product;
    size_t inner_count; /* the last depth axes, which form the run */
    const gx_expr *inner_mask;
    const gx_expr *outer_mask;
    const gx_expr *padding;

    /* The copy's axes, and where the operand reads along each. */
    size_t rank;
    gx_axis axes[GX_MAX_PRIM_RANK];
    const gx_dim *read_at[GX_MAX_PRIM_RANK];
} widening;

static const gx_axis *inner_axes(const widening *plan) {
    return plan->product->depth + plan->product->depth_count - plan->inner_count;
}

static bool uses_any(gx_algebra *algebra, const gx_expr *expr, const gx_axis *axes, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (gx_expr_uses(algebra, expr, axes[i].index))
            return true;
    return false;
}

static bool moves_along_run(const widening *plan, const gx_expr *expr) {
    return uses_any(plan->fusion->algebra, expr, inner_axes(plan), plan->inner_count);
}

static void sort_conditions(widening *plan, const gx_expr *condition) {
    if (condition->op == GX_EXPR_AND) {
        sort_conditions(plan, condition->operands[0]);
        sort_conditions(plan, condition->operands[1]);
        return;
    }
    const gx_expr **mask = moves_along_run(plan, condition) ? &plan->inner_mask : &plan->outer_mask;
    *mask = gx_expr_binary(plan->fusion->algebra, GX_EXPR_AND, *mask, condition);
}

static void add_axis(widening *plan, gx_axis axis, const gx_dim *read_at) {
    plan->axes[plan->rank] = axis;
    plan->read_at[plan->rank++] = read_at;
}

/* One element of the copy. Coordinates that the run leaves alone become axes of the copy, and so
 * do the product's axes that the others need. */
static const gx_expr *copied_element(widening *plan, const gx_expr *load) {
    gx_algebra *algebra = plan->fusion->algebra;
    const gx_dim *coordinates[GX_MAX_PRIM_RANK];
    for (size_t i = 0; i < load->prim->rank; i++) {
        coordinates[i] = load->coordinates[i];
        if (moves_along_run(plan, gx_expr_index(algebra, GX_I64, coordinates[i]))) {
            sort_conditions(plan,
                            gx_expr_index_within(algebra, coordinates[i], load->prim->shape[i]));
        } else {
            add_axis(plan, gx_axis_new(algebra, load->prim->shape[i]), coordinates[i]);
            coordinates[i] = plan->axes[plan->rank - 1].index;
        }
    }
    const gx_expr *element = gx_expr_branch(
        algebra, plan->inner_mask, gx_expr_load(algebra, load->prim, coordinates), plan->padding);
    for (size_t i = 0; i < plan->product->axis_count; i++)
        if (gx_expr_uses(algebra, element, plan->product->axes[i].index))
            add_axis(plan, plan->product->axes[i], plan->product->axes[i].index);
    return element;
}

/* `expr` along the padded run. */
static const gx_expr *along_run(const widening *plan, const gx_expr *expr, gx_axis padded) {
    const gx_dim *from[] = {inner_axes(plan)[0].index,
                            inner_axes(plan)[plan->inner_count - 1].index};
    const gx_dim *to[2];
    gx_axis run = gx_axes_flatten(plan->fusion, inner_axes(plan), plan->inner_count, to);
    const gx_rewrite rewrite = {.count = plan->inner_count, .from = from, .to = to};
    gx_algebra *algebra = plan->fusion->algebra;
    return gx_expr_zero_extended(algebra, gx_expr_rewrite(algebra, expr, &rewrite), run, padded);
}

static bool is_small_enough(const widening *plan, const gx_unit *source) {
    double elements = 1;
    for (size_t i = 0; i < plan->rank; i++)
        elements *= gx_typical_size(plan->fusion, plan->axes[i].extent);
    return elements <= MAX_GROWTH * gx_typical_elements(plan->fusion, source);
}

static bool try_widen(gx_fusion *fusion, gx_unit *unit, size_t inner_count, int64_t lanes) {
    gx_algebra *algebra = fusion->algebra;
    gx_product *product = unit->product;
    const gx_expr *left = unit->parts[GX_PART_LEFT];
    const gx_expr *load = gx_operand_load(left);
    const gx_expr *always = gx_expr_integer(algebra, GX_BOOL, true);
    widening plan = {fusion, product, inner_count,
                     always, always,  gx_operand_padding(algebra, left)};
    if (load != left)
        sort_conditions(&plan, left->operands[0]);
    const gx_expr *element = copied_element(&plan, load);
    size_t outer_count = product->depth_count - inner_count;
    const gx_dim *unused[2];
    gx_axis padded = gx_axis_padded(
        algebra, gx_axes_flatten(fusion, inner_axes(&plan), inner_count, unused), lanes);
    add_axis(&plan, padded, padded.index);
    if (uses_any(algebra, element, product->depth, outer_count) ||
        !is_small_enough(&plan, gx_loaded_unit(load)))
        return false;

    const gx_expr *unused_load;
    gx_unit *copy = gx_unit_outline(fusion, along_run(&plan, element, padded), plan.axes, plan.rank,
                                    &unused_load);
    gx_unit_store_as_operand(fusion, copy, product);
    gx_unit_credit(copy, product->origin);
    unit->parts[GX_PART_LEFT] = gx_expr_branch(
        algebra, plan.outer_mask, gx_unit_load(fusion, copy, plan.read_at), plan.padding);
    unit->parts[GX_PART_RIGHT] = along_run(&plan, unit->parts[GX_PART_RIGHT], padded);
    product->depth[outer_count] = padded;
    product->depth_count = outer_count + 1;
    return true;
}

/* Whether a product is a window that moves by one pixel from row to row. */
static bool slides_densely(gx_algebra *algebra, const gx_product *product, const gx_expr *load) {
    for (size_t i = 0; i < product->axis_count; i++) {
        for (size_t j = 0; product->roles[i] == GX_ROLE_ROW && j < load->prim->rank; j++) {
            const gx_dim *index = product->axes[i].index;
            if (gx_dim_uses(algebra, load->coordinates[j], index) &&
                gx_dim_uses(algebra, gx_dim_sub(algebra, load->coordinates[j], index), index))
                return false;
        }
    }
    return product->depth_count > 1;
}

/* Tensor cores can take such a window's taps from one copy of its pixels, if each tap is whole
 * steps. The channels that are missing are masked, and need no copy. */
static void pad_to_steps(gx_fusion *fusion, gx_unit *unit) {
    gx_algebra *algebra = fusion->algebra;
    gx_product *product = unit->product;
    const gx_expr *left = unit->parts[GX_PART_LEFT];
    const gx_expr *load = gx_operand_load(left);
    gx_axis own = product->depth[product->depth_count - 1];
    int64_t step = gx_product_depth_step(fusion, product);
    int64_t channels = own.extent->constant;
    if (step == 0 || channels % step == 0 || !load ||
        channels % gx_vector_lanes(gx_product_operand_type(fusion, product)) != 0 ||
        (step - channels % step) * CHANNELS_PER_PADDING > channels ||
        !slides_densely(algebra, product, load))
        return;
    gx_axis padded = gx_axis_padded(algebra, own, step);
    gx_unit_rewrite(fusion, unit, &(gx_rewrite){1, &own.index, &padded.index});
    const gx_expr *mask = gx_expr_index_less(algebra, padded.index, own.extent);
    const gx_expr *right = unit->parts[GX_PART_RIGHT];
    unit->parts[GX_PART_RIGHT] =
        gx_expr_branch(algebra, mask, right, gx_expr_integer(algebra, right->type, 0));
    if (load != left)
        mask = gx_expr_binary(algebra, GX_EXPR_AND, mask,
                              gx_expr_at(algebra, left->operands[0], own.index, padded.index));
    unit->parts[GX_PART_LEFT] =
        gx_expr_branch(algebra, mask, gx_expr_at(algebra, load, own.index, padded.index),
                       gx_operand_padding(algebra, left));
    product->depth[product->depth_count - 1] = padded;
}

static void widen(gx_fusion *fusion, gx_unit *unit) {
    const gx_product *product = unit->product;
    const gx_expr *left = unit->parts[GX_PART_LEFT];
    const gx_expr *load = gx_operand_load(left);
    int64_t lanes = gx_vector_lanes(gx_product_operand_type(fusion, product));
    int64_t last = product->depth[product->depth_count - 1].extent->constant;
    if (last % lanes == 0 || !load || gx_survey_expr(fusion, left).has_data ||
        (load != left && !gx_expr_is_index_condition(left->operands[0])) ||
        load->prim->rank + product->axis_count >= GX_MAX_PRIM_RANK ||
        gx_try_space_to_depth(fusion, unit) ||
        !gx_operand_is_worth_copying(fusion, unit, GX_PART_LEFT, load))
        return;
    if (last > lanes || product->depth_count < 2 || !try_widen(fusion, unit, 2, lanes))
        try_widen(fusion, unit, 1, lanes);
}

void gx_fusion_widen_depths(gx_fusion *fusion) {
    size_t count = fusion->units.count;
    for (size_t i = 0; i < count; i++) {
        gx_unit *unit = fusion->units.items[i];
        gx_weights weights = gx_product_weights(fusion, unit);
        if (weights == GX_WEIGHTS_QUANTISED && fusion->policy->byte_panel_columns > 0)
            gx_write_out_borders(fusion, unit);
        if (weights != GX_WEIGHTS_PLAIN)
            continue;
        (fusion->policy->panel_columns > 0 ? gx_write_out_borders : widen)(fusion, unit);
        pad_to_steps(fusion, unit);
    }
}
