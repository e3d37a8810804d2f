/* An output that is only another unit under a new shape needs no kernel: that unit is stored in the
 * output's buffer. */
#include "ir/fusion/passes.h"

static bool has_buffer_to_spare(const gx_unit *unit) {
    return unit->prim.kind != GX_PRIM_INPUT && !unit->is_constant && gx_unit_is_optional(unit) &&
           !unit->sharing.whole && !unit->sharing.output && unit->sharing.parts.count == 0 &&
           !unit->layout.is_rounded && unit->layout.dropped == 0 && !unit->parts[GX_PART_IS_NEEDED];
}

static void alias_output(gx_fusion *fusion, gx_unit *output) {
    const gx_expr *load = output->parts[GX_PART_BODY];
    if (output->prim.kind != GX_PRIM_MAP || output->in_place.state || output->siblings.leader ||
        output->sharing.is_assembled || output->sharing.whole || load->op != GX_EXPR_LOAD)
        return;
    gx_unit *source = gx_loaded_unit(load);
    if (!has_buffer_to_spare(source) || source->layout.stored != output->layout.stored ||
        gx_unit_extent(fusion, source, gx_unit_all_axes(source)) !=
            gx_unit_extent(fusion, output, gx_unit_all_axes(output)) ||
        gx_unit_offset(fusion, source, load->coordinates) !=
            gx_unit_offset(fusion, output, output->prim.index))
        return;
    source->sharing.output = output;
    output->sharing.is_assembled = true;
    gx_unit_absorb(fusion, source->siblings.leader ? source->siblings.leader : source, output);
}

void gx_fusion_alias_outputs(gx_fusion *fusion) {
    for (size_t i = 0; i < fusion->outputs.count; i++)
        alias_output(fusion, fusion->outputs.items[i]);
}
