/* Chooses how each temporary lies in memory: the order of its axes, and its element type. */
#include "base/dtype.h"
#include "ir/analysis/levels.h"
#include "ir/analysis/operand.h"
#include "ir/fusion/passes.h"

#include <math.h>

/* Axes go outermost first by `loop`, then by falling `period`, then as they were. */
typedef struct rank_key {
    size_t loop;
    double period;
} rank_key;

static void sort_axes(const rank_key *keys, size_t rank, size_t *order) {
    for (size_t axis = 0; axis < rank; axis++) {
        size_t at = axis;
        for (; at > 0; at--) {
            rank_key before = keys[order[at - 1]];
            if (before.loop < keys[axis].loop ||
                (before.loop == keys[axis].loop && before.period >= keys[axis].period))
                break;
            order[at] = order[at - 1];
        }
        order[at] = axis;
    }
}

/* About how many steps of `index` it takes for `dim`, which uses it, to change. */
static double period_of(gx_fusion *fusion, const gx_dim *dim, const gx_dim *index, int levels) {
    double shortest = INFINITY;
    for (size_t i = 0; i < dim->term_count && levels > 0; i++) {
        const gx_atom *atom = dim->terms[i].factors[dim->terms[i].factor_count - 1];
        if (!atom->right || !gx_dim_uses(fusion->algebra, atom->left, index))
            continue;
        double divisor = atom->kind == GX_ATOM_DIV ? gx_typical_size(fusion, atom->right) : 1;
        shortest = fmin(shortest, divisor * period_of(fusion, atom->left, index, levels - 1));
    }
    return isinf(shortest) ? 1 : shortest;
}

void gx_order_for_loops(gx_fusion *fusion, const gx_dim *const *coordinates, size_t rank,
                        const gx_dim *const *loops, size_t loop_count, size_t *order) {
    rank_key keys[GX_MAX_PRIM_RANK] = {{0}};
    for (size_t axis = 0; axis < rank; axis++)
        for (size_t loop = 0; loop < loop_count; loop++)
            if (gx_dim_uses(fusion->algebra, coordinates[axis], loops[loop]))
                keys[axis] =
                    (rank_key){loop + 1, period_of(fusion, coordinates[axis], loops[loop], 4)};
    sort_axes(keys, rank, order);
}

void gx_order_for_operand(gx_fusion *fusion, const gx_unit *unit, gx_part part, const gx_expr *load,
                          size_t *order) {
    const gx_product *product = unit->product;
    const gx_dim *loops[] = {
        product->axes[GX_ROLE_BATCH].index, product->axes[GX_ROLE_ROW].index,
        gx_unit_is_attention(unit) ? product->attention.key.index : NULL,
        product->axes[GX_ROLE_COLUMN].index,
        part == GX_PART_VALUES ? NULL : product->depth[product->depth_count - 1].index};
    gx_order_for_loops(fusion, load->coordinates, load->prim->rank, loops, GX_COUNT(loops), order);
}

const gx_expr *gx_operand_load(const gx_expr *operand) {
    if (operand->op == GX_EXPR_BRANCH && (gx_expr_is_masked(operand) || gx_expr_is_padded(operand)))
        operand = operand->operands[1];
    return operand->op == GX_EXPR_LOAD ? operand : NULL;
}

const gx_expr *gx_operand_padding(gx_algebra *algebra, const gx_expr *operand) {
    return gx_expr_is_padded(operand) ? operand->operands[2]
                                      : gx_expr_integer(algebra, operand->type, 0);
}

int64_t gx_product_depth_step(const gx_fusion *fusion, const gx_product *product) {
    return fusion->policy->depth_step * (gx_dtype_bits(product->operand_type) == 8 ? 2 : 1);
}

gx_dtype gx_product_operand_type(const gx_fusion *fusion, const gx_product *product) {
    gx_dtype lowered = fusion->policy->f32_operand_type;
    return product->operand_type == GX_F32 && lowered != GX_NONE ? lowered : product->operand_type;
}

void gx_unit_store_as_operand(const gx_fusion *fusion, gx_unit *unit, const gx_product *product) {
    if (!gx_is_byte(unit->prim.type))
        unit->layout.stored = gx_product_operand_type(fusion, product);
    unit->layout.is_rounded = unit->layout.stored == GX_F32 && fusion->policy->rounds_to_tf32;
}

const gx_use *gx_main_use(gx_fusion *fusion, const gx_survey *survey) {
    const gx_use *main_use = NULL;
    double largest = -1;
    for (size_t i = 0; i < survey->uses.count; i++) {
        const gx_unit *source = gx_loaded_unit(survey->uses.items[i].load);
        double size = source->is_constant ? 0 : gx_typical_elements(fusion, source);
        if (size > largest) {
            largest = size;
            main_use = &survey->uses.items[i];
        }
    }
    return main_use;
}

/* ---- Choosing ---- */

static bool is_fusions_to_place(const gx_unit *unit) {
    return gx_unit_is_optional(unit) && (unit->prim.kind == GX_PRIM_MAP || unit->product);
}

/* Attention that is quantised for the next matmul lies as if that read it directly. */
static void wish_through_codes(gx_fusion *fusion, const gx_unit *codes) {
    gx_survey survey = gx_survey_expr(fusion, codes->parts[GX_PART_BODY]);
    const gx_use *use = gx_main_use(fusion, &survey);
    gx_unit *source = use ? gx_loaded_unit(use->load) : NULL;
    if (!source || !gx_unit_is_attention(source) || !is_fusions_to_place(source) ||
        source->layout.is_chosen)
        return;
    const gx_dim *loops[GX_MAX_PRIM_RANK];
    for (size_t i = 0; i < codes->prim.rank; i++)
        loops[i] = codes->prim.index[codes->layout.order[i]];
    gx_order_for_loops(fusion, use->load->coordinates, source->prim.rank, loops, codes->prim.rank,
                       source->layout.order);
    source->layout.is_chosen = true;
}

static void wish_for_operand(gx_fusion *fusion, const gx_unit *unit, gx_part part) {
    gx_survey survey = gx_survey_expr(fusion, unit->parts[part]);
    const gx_use *use = gx_main_use(fusion, &survey);
    gx_unit *source = use ? gx_loaded_unit(use->load) : NULL;
    if (!source || !is_fusions_to_place(source))
        return;
    if (!source->layout.is_chosen)
        gx_order_for_operand(fusion, unit, part, use->load, source->layout.order);
    source->layout.is_chosen = true;
    if (fusion->policy->has_byte_products && !source->product &&
        (unit->product->operand_type == GX_I32 || unit->product->matmul.has_codes))
        wish_through_codes(fusion, source);
    if (source->layout.stored == GX_F32 && unit->product->operand_type == GX_F32 &&
        use->load == gx_operand_load(unit->parts[part]))
        gx_unit_store_as_operand(fusion, source, unit->product);
}

/* A convolution's result that only goes into narrowed operands need not be wider than they are. */
static void narrow_like_consumers(const gx_fusion *fusion, gx_unit *unit) {
    gx_dtype narrow = gx_product_operand_type(fusion, unit->product);
    bool narrows = unit->product->matmul.is_convolution && unit->product->operand_type == GX_F32 &&
                   unit->layout.stored == GX_F32 && !unit->is_output;
    for (size_t i = 0; i < unit->consumers.count; i++)
        narrows &= unit->consumers.items[i]->layout.stored == narrow;
    if (narrows)
        unit->layout.stored = narrow;
}

static void follow_columns(gx_fusion *fusion, gx_unit *unit) {
    const gx_axis *axes = unit->product->axes;
    const gx_dim *loops[] = {axes[0].index, axes[1].index, axes[2].index};
    gx_order_for_loops(fusion, unit->product->place, unit->prim.rank, loops, GX_COUNT(loops),
                       unit->layout.order);
}

/* An axis that the main input does not have stays next to the one before it. */
void gx_unit_follow_main_input(gx_fusion *fusion, gx_unit *unit) {
    gx_survey survey = gx_survey_unit(fusion, unit);
    const gx_use *use = gx_main_use(fusion, &survey);
    if (!use)
        return;
    const gx_unit *source = gx_loaded_unit(use->load);
    rank_key keys[GX_MAX_PRIM_RANK] = {{0}};
    for (size_t axis = 0; axis < unit->prim.rank; axis++) {
        keys[axis] = keys[axis > 0 ? axis - 1 : 0];
        for (size_t i = 0; i < source->prim.rank; i++)
            if (gx_dim_uses(fusion->algebra, use->load->coordinates[source->layout.order[i]],
                            unit->prim.index[axis]))
                keys[axis].loop = i + 1;
    }
    sort_axes(keys, unit->prim.rank, unit->layout.order);
}

/* Where a graph's output is spread from a smaller map, as by Resize, the CPU transposes the map. */
static bool is_spread_to_output(gx_fusion *fusion, const gx_unit *unit) {
    const gx_unit *reader = unit->consumers.count == 1 ? unit->consumers.items[0] : NULL;
    return fusion->policy->evaluates_tiles && reader && reader->is_output &&
           reader->prim.kind == GX_PRIM_MAP && reader->prim.rank == unit->prim.rank &&
           !unit->reduction.has_folds &&
           gx_typical_elements(fusion, reader) >= 2 * gx_typical_elements(fusion, unit);
}

static void settle(gx_fusion *fusion, gx_unit *unit) {
    if (!unit->product)
        unit->layout.dropped =
            gx_unit_all_axes(unit) & ~gx_unit_axes_of_expr(fusion, unit, unit->parts[GX_PART_BODY]);
    if (unit->layout.is_chosen)
        return;
    if (unit->product)
        follow_columns(fusion, unit);
    else if (!is_spread_to_output(fusion, unit))
        gx_unit_follow_main_input(fusion, unit);
}

void gx_fusion_choose_layouts(gx_fusion *fusion) {
    for (size_t i = 0; i < fusion->units.count; i++)
        for (gx_part part = GX_PART_LEFT; part <= GX_PART_VALUES; part++)
            if (fusion->units.items[i]->parts[part])
                wish_for_operand(fusion, fusion->units.items[i], part);
    for (size_t i = fusion->units.count; i-- > 0;)
        if (fusion->units.items[i]->product)
            narrow_like_consumers(fusion, fusion->units.items[i]);
    for (size_t i = 0; i < fusion->units.count; i++) {
        gx_keep_channels_last(fusion, fusion->units.items[i]);
        gx_choose_scan_layout(fusion, fusion->units.items[i]);
        if (is_fusions_to_place(fusion->units.items[i]))
            settle(fusion, fusion->units.items[i]);
    }
}

/* ---- Addressing ---- */

size_t gx_unit_innermost_axis(const gx_unit *unit) {
    gx_axis_set stored = gx_unit_all_axes(unit) & ~unit->layout.dropped;
    size_t place = unit->prim.rank - 1;
    while (place > 0 && !gx_axis_set_has(stored, unit->layout.order[place]))
        place--;
    return unit->layout.order[place];
}

void gx_unit_strides(gx_fusion *fusion, const gx_unit *unit, const gx_dim **strides) {
    const gx_dim *zero = gx_dim_constant(fusion->algebra, 0);
    const gx_dim *stride = gx_unit_is_empty(unit) ? zero : gx_dim_constant(fusion->algebra, 1);
    for (size_t i = unit->prim.rank; i-- > 0;) {
        size_t axis = unit->layout.order[i];
        bool is_dropped = gx_axis_set_has(unit->layout.dropped, axis);
        strides[axis] = is_dropped ? zero : stride;
        if (!is_dropped)
            stride = gx_dim_mul(fusion->algebra, stride, unit->prim.shape[axis]);
    }
}

const gx_dim *gx_unit_offset(gx_fusion *fusion, const gx_unit *unit,
                             const gx_dim *const *coordinates) {
    gx_algebra *algebra = fusion->algebra;
    if (unit->sharing.whole)
        return gx_dim_add(algebra, gx_unit_offset(fusion, unit->sharing.whole, unit->sharing.start),
                          gx_unit_offset(fusion, unit->sharing.whole, coordinates));
    const gx_dim *offset = gx_dim_constant(algebra, 0);
    for (size_t i = 0; i < unit->prim.rank; i++) {
        size_t axis = unit->layout.order[i];
        if (!gx_axis_set_has(unit->layout.dropped, axis) && !gx_dim_is(unit->prim.shape[axis], 1))
            offset = gx_dim_add(algebra, gx_dim_mul(algebra, offset, unit->prim.shape[axis]),
                                coordinates[axis]);
    }
    return offset;
}
