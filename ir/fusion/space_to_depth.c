/* Copies the image of a strided convolution with few channels so that each block of pixels, a
 * stride wide, is one *cell* with all their channels. The convolution then has a stride of 1:
 * 7 x 7 taps of 3 channels at a stride of 2 become 4 x 4 of 12, and a patch embedding a matrix. */
#include "base/checked.h"
#include "ir/fusion/passes.h"

#define LEAST_ELEMENTS 16384
#define MAX_GROWTH 4

/* How much deeper than by widen.c's copy the product may be. */
#define MAX_DEEPENING 1.6
#define CODES_DEEPENING 1.5 /* more, as their products are cheap beside their fetches */

/* An axis of the depth is stride * tap + phase - shift. One that no row slides is all phase. */
typedef struct depth_digits {
    gx_axis *place; /* the row axis that slides it, or NULL */
    int64_t stride;
    int64_t shift;
    gx_axis tap;
    gx_axis phase;
} depth_digits;

typedef struct blocking {
    gx_fusion *fusion;
    gx_product *product;
    const gx_expr *load;
    depth_digits digits[GX_MAX_PRIM_RANK];
    gx_axis run;                            /* all phases, as the channels of a cell */
    gx_axis padded;                         /* the same in whole vectors or steps */
    const gx_dim *phases[GX_MAX_PRIM_RANK]; /* in terms of `run` */
    double taps;
} blocking;

/* The one coordinate that uses `index`; NULL if there are more, or none. */
static const gx_dim *sole_user(const blocking *plan, const gx_dim *index) {
    const gx_dim *user = NULL;
    for (size_t i = 0; i < plan->load->prim->rank; i++) {
        if (!gx_dim_uses(plan->fusion->algebra, plan->load->coordinates[i], index))
            continue;
        if (user)
            return NULL;
        user = plan->load->coordinates[i];
    }
    return user;
}

/* Looks for a coordinate that is stride * place + `index` + a size. */
static depth_digits find_slide(const blocking *plan, const gx_dim *index) {
    gx_algebra *algebra = plan->fusion->algebra;
    const gx_dim *coordinate = sole_user(plan, index);
    for (size_t i = 0; coordinate && i < plan->product->axis_count; i++) {
        gx_axis *place = &plan->product->axes[i];
        if (plan->product->roles[i] != GX_ROLE_ROW || sole_user(plan, place->index) != coordinate)
            continue;
        const gx_dim *start = gx_dim_sub(algebra, coordinate, index);
        const gx_dim *first = gx_dim_at(algebra, start, place->index, gx_dim_constant(algebra, 0));
        const gx_dim *step = gx_dim_sub(algebra, start, first);
        int64_t stride = gx_dim_divisor(step);
        if (first->is_size && step == gx_dim_affine(algebra, place->index, stride, 0))
            return (depth_digits){place, stride, (first->constant % stride + stride) % stride};
    }
    return (depth_digits){0};
}

/* The shift aligns cells with the image, so that the copy reads whole vectors, where it is free. */
static depth_digits split_depth(const blocking *plan, gx_axis depth) {
    gx_algebra *algebra = plan->fusion->algebra;
    int64_t extent = depth.extent->constant;
    depth_digits digits = find_slide(plan, depth.index);
    digits.stride = digits.place ? digits.stride : extent;
    int64_t taps = gx_ceil_div(extent, digits.stride);
    if (taps == 1 || gx_ceil_div(extent + digits.shift, digits.stride) > taps)
        digits.shift = 0;
    digits.tap = gx_axis_new(algebra, gx_dim_constant(algebra, taps));
    digits.phase = gx_axis_new(algebra, gx_dim_constant(algebra, gx_min(extent, digits.stride)));
    return digits;
}

/* A cell is [channel, phases...], as most images come with their channels first. */
static void lay_out_cell(blocking *plan, int64_t multiple) {
    size_t count = plan->product->depth_count;
    size_t turn = plan->digits[count - 1].place ? 0 : 1;
    gx_axis phases[GX_MAX_PRIM_RANK] = {{0}};
    const gx_dim *coordinates[GX_MAX_PRIM_RANK];
    for (size_t i = 0; i < count; i++)
        phases[(i + turn) % count] = plan->digits[i].phase;
    plan->run = gx_axes_flatten(plan->fusion, phases, count, coordinates);
    plan->padded = gx_axis_padded(plan->fusion->algebra, plan->run, multiple);
    for (size_t i = 0; i < count; i++)
        plan->phases[i] = coordinates[(i + turn) % count];
}

static bool pays(const blocking *plan, int64_t lanes) {
    const gx_product *product = plan->product;
    bool has_stride = false;
    double widened = 1;
    int64_t run = 1;
    for (size_t i = product->depth_count; i-- > 0;) {
        has_stride |= plan->digits[i].place && plan->digits[i].stride > 1;
        if (run <= lanes && i + 2 >= product->depth_count)
            run *= product->depth[i].extent->constant;
        else
            widened *= (double)product->depth[i].extent->constant;
    }
    widened *= (double)(gx_ceil_div(run, lanes) * lanes);
    double copied = (double)plan->padded.extent->constant;
    for (size_t i = 0; i < product->axis_count; i++)
        if (product->roles[i] != GX_ROLE_COLUMN)
            copied *= gx_typical_size(plan->fusion, product->axes[i].extent);
    double deepening = MAX_DEEPENING * (product->matmul.has_codes ? CODES_DEEPENING : 1);
    return has_stride && copied >= LEAST_ELEMENTS &&
           copied <= MAX_GROWTH * gx_typical_elements(plan->fusion, gx_loaded_unit(plan->load)) &&
           plan->taps * (double)plan->padded.extent->constant <= deepening * widened;
}

/* A picture that is quantised only for this copy is quantised by it. */
static const gx_expr *through_quantiser(const blocking *plan, const gx_expr *load,
                                        gx_units *taken) {
    gx_unit *source = gx_loaded_unit(load);
    if (!plan->product->matmul.has_codes || source->prim.kind != GX_PRIM_MAP ||
        !gx_unit_is_optional(source) || source->consumers.count != 1 || source->sources.count != 1)
        return load;
    gx_survey survey = gx_survey_unit(plan->fusion, source);
    if (survey.uses.count != 1 || survey.folds.count > 0 || survey.has_loops || survey.has_data)
        return load;
    GX_PUSH(plan->fusion->arena, *taken, source);
    return gx_load_expand(plan->fusion, load);
}

/* The copy has the padding written out, and the load of it that is returned needs no mask. */
static const gx_expr *copy_cells(const blocking *plan, const gx_expr *padding) {
    gx_algebra *algebra = plan->fusion->algebra;
    const gx_product *product = plan->product;
    gx_axis axes[GX_MAX_PRIM_RANK];
    const gx_dim *read_at[GX_MAX_PRIM_RANK];
    const gx_dim *from[2 * GX_MAX_PRIM_RANK];
    const gx_dim *to[2 * GX_MAX_PRIM_RANK];
    gx_rewrite rewrite = {.from = from, .to = to};
    size_t rank = 0;
    for (size_t i = 0; i < product->axis_count; i++) {
        if (!gx_expr_uses(algebra, plan->load, product->axes[i].index))
            continue;
        const gx_dim *extent = product->axes[i].extent;
        read_at[rank] = from[rewrite.count] = product->axes[i].index;
        for (size_t j = 0; j < product->depth_count; j++) {
            if (plan->digits[j].place == &product->axes[i]) {
                extent =
                    gx_dim_affine(algebra, extent, 1, plan->digits[j].tap.extent->constant - 1);
                read_at[rank] = gx_dim_add(algebra, read_at[rank], plan->digits[j].tap.index);
            }
        }
        axes[rank] = gx_axis_new(algebra, extent);
        to[rewrite.count++] = axes[rank++].index;
    }
    for (size_t i = 0; i < product->depth_count; i++) {
        from[rewrite.count] = product->depth[i].index;
        to[rewrite.count++] = gx_dim_affine(algebra, plan->phases[i], 1, -plan->digits[i].shift);
    }
    axes[rank] = plan->padded;
    read_at[rank++] = plan->padded.index;

    gx_units taken = {0};
    const gx_expr *moved = gx_expr_rewrite(algebra, plan->load, &rewrite);
    const gx_expr *element =
        gx_expr_branch(algebra, gx_expr_is_inside(algebra, moved->prim, moved->coordinates),
                       through_quantiser(plan, moved, &taken), padding);
    const gx_expr *unused;
    gx_unit *copy = gx_unit_outline(
        plan->fusion, gx_expr_zero_extended(algebra, element, plan->run, plan->padded), axes, rank,
        &unused);
    gx_unit_store_as_operand(plan->fusion, copy, product);
    gx_unit_credit(copy, product->origin);
    copy->provenance.absorbed = taken;
    return gx_unit_load(plan->fusion, copy, read_at);
}

/* Taps that the window lacks get weights of 0. */
static void move_weights(const blocking *plan, gx_unit *unit) {
    gx_algebra *algebra = plan->fusion->algebra;
    gx_product *product = plan->product;
    const gx_dim *from[GX_MAX_PRIM_RANK];
    const gx_dim *to[GX_MAX_PRIM_RANK];
    const gx_expr *is_real = gx_expr_integer(algebra, GX_BOOL, true);
    for (size_t i = 0; i < product->depth_count; i++) {
        const depth_digits *digits = &plan->digits[i];
        from[i] = product->depth[i].index;
        to[i] =
            gx_dim_add(algebra, plan->phases[i],
                       gx_dim_affine(algebra, digits->tap.index, digits->stride, -digits->shift));
        is_real = gx_expr_binary(algebra, GX_EXPR_AND, is_real,
                                 gx_expr_index_within(algebra, to[i], product->depth[i].extent));
    }
    const gx_rewrite rewrite = {product->depth_count, from, to};
    const gx_expr *weight = gx_expr_rewrite(algebra, unit->parts[GX_PART_RIGHT], &rewrite);
    weight = gx_expr_branch(algebra, is_real, weight, gx_expr_integer(algebra, weight->type, 0));
    unit->parts[GX_PART_RIGHT] = gx_expr_zero_extended(algebra, weight, plan->run, plan->padded);
    if (is_real->op != GX_EXPR_CONSTANT && weight->type == GX_F32)
        product->matmul.real_terms =
            gx_expr_at(algebra, is_real, plan->run.index, plan->padded.index);
}

bool gx_try_space_to_depth(gx_fusion *fusion, gx_unit *unit) {
    gx_product *product = unit->product;
    const gx_expr *load = gx_operand_load(unit->parts[GX_PART_LEFT]);
    if (!gx_operand_is_loaded_where(
            unit->parts[GX_PART_LEFT],
            gx_expr_is_inside(fusion->algebra, load->prim, load->coordinates)))
        return false;
    blocking plan = {.fusion = fusion, .product = product, .load = load, .taps = 1};
    for (size_t i = 0; i < product->depth_count; i++) {
        plan.digits[i] = split_depth(&plan, product->depth[i]);
        plan.taps *= gx_typical_size(fusion, plan.digits[i].tap.extent);
    }
    int64_t lanes = gx_vector_lanes(gx_product_operand_type(fusion, product));
    int64_t multiple = plan.taps > 1 ? gx_product_depth_step(fusion, product) : lanes;
    if (multiple == 0)
        return false;
    lay_out_cell(&plan, multiple);
    if (!pays(&plan, lanes))
        return false;

    unit->parts[GX_PART_LEFT] =
        copy_cells(&plan, gx_operand_padding(fusion->algebra, unit->parts[GX_PART_LEFT]));
    move_weights(&plan, unit);
    size_t count = 0;
    for (size_t i = 0; i < product->depth_count; i++)
        if (!gx_dim_is(plan.digits[i].tap.extent, 1))
            product->depth[count++] = plan.digits[i].tap;
    product->depth[count] = plan.padded;
    product->depth_count = count + 1;
    return true;
}
