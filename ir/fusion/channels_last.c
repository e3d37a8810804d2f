/* For the CPU, whose pools and depthwise convolutions keep a channel in each lane. A picture that
 * has to lie otherwise, as the model's inputs and outputs do, is transposed by a copy. */
#include "ir/analysis/levels.h"
#include "ir/fusion/passes.h"

enum {
    CHANNEL_AXIS = 1,
    FEWEST_CHANNELS = 8
};

/* The axis of a window's result that is the channel of the picture that it slides over, or else
 * the rank. */
static size_t find_channel(gx_fusion *fusion, const gx_unit *unit, const gx_use *use) {
    const gx_prim *picture = use->load->prim;
    const gx_dim *const *at = use->load->coordinates;
    bool slides = false;
    for (size_t i = CHANNEL_AXIS + 1; use->along && i < picture->rank; i++)
        slides |= gx_dim_uses(fusion->algebra, at[i], use->along) &&
                  gx_unit_axes_of_dim(fusion, unit, at[i]) != 0;
    if (!slides || (use->load->type != GX_F32 && !gx_is_byte(use->load->type)) ||
        !gx_dim_is_constant(picture->shape[CHANNEL_AXIS], NULL) ||
        picture->shape[CHANNEL_AXIS]->constant < FEWEST_CHANNELS)
        return unit->prim.rank;
    size_t axis = 0;
    while (axis < unit->prim.rank && unit->prim.index[axis] != at[CHANNEL_AXIS])
        axis++;
    return axis;
}

/* A map with the shape of `like`, and `axis` innermost. */
static gx_unit *turned_unit(gx_fusion *fusion, const gx_unit *like, gx_dtype type, size_t axis) {
    gx_unit *made = gx_unit_new(fusion, type, like->prim.rank, like->prim.shape);
    for (size_t i = axis; i < like->prim.rank; i++)
        made->layout.order[i] = i + 1 < like->prim.rank ? i + 1 : axis;
    made->layout.is_chosen = true;
    return made;
}

void gx_keep_channels_last(gx_fusion *fusion, gx_unit *unit) {
    if (!fusion->policy->evaluates_tiles || unit->prim.kind != GX_PRIM_MAP || unit->is_constant ||
        unit->in_place.state || !unit->reduction.has_folds)
        return;
    gx_map_form form = gx_map_form_of(fusion, unit);
    const gx_use *use = NULL;
    size_t channel = unit->prim.rank;
    for (size_t i = 0; i < form.survey.uses.count && channel == unit->prim.rank; i++) {
        use = &form.survey.uses.items[i];
        if (!gx_loaded_unit(use->load)->is_constant)
            channel = find_channel(fusion, unit, use);
    }
    if (channel == unit->prim.rank || form.has_folds || form.survey.folds.count != 1)
        return;
    gx_unit *picture = gx_loaded_unit(use->load);
    if (gx_unit_innermost_axis(picture) != CHANNEL_AXIS) {
        gx_unit *copy = turned_unit(fusion, picture, use->load->type, CHANNEL_AXIS);
        copy->parts[GX_PART_BODY] = gx_unit_load(fusion, picture, copy->prim.index);
        gx_unit_credit(copy, unit);
        unit->parts[GX_PART_BODY] =
            gx_expr_replace(fusion, unit->parts[GX_PART_BODY], use->load,
                            gx_unit_load(fusion, copy, use->load->coordinates));
    }
    bool is_free = gx_unit_is_optional(unit) && !unit->layout.is_chosen;
    if (is_free || gx_unit_innermost_axis(unit) == channel)
        return;
    /* Codes are the least to transpose, so sums become those first. */
    bool is_coded = gx_is_byte(unit->prim.type);
    const gx_expr *fold =
        is_coded ? unit->parts[GX_PART_BODY] : gx_survey_unit(fusion, unit).folds.items[0];
    if (!is_coded && fold->type != GX_F32)
        return;
    gx_unit *folded = turned_unit(fusion, unit, is_coded ? unit->prim.type : GX_F32, channel);
    const gx_rewrite renaming = {unit->prim.rank, unit->prim.index, folded->prim.index};
    folded->parts[GX_PART_BODY] = gx_expr_rewrite(fusion->algebra, fold, &renaming);
    folded->reduction = unit->reduction;
    unit->reduction = (gx_reduction){0};
    gx_unit_credit(folded, unit);
    unit->parts[GX_PART_BODY] = gx_expr_replace(fusion, unit->parts[GX_PART_BODY], fold,
                                                gx_unit_load(fusion, folded, unit->prim.index));
}
