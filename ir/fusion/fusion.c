#include "ir/fusion/passes.h"

#define TYPICAL_SYMBOL 128

static const int64_t *typical_symbols(gx_algebra *algebra) {
    size_t count;
    gx_algebra_symbols(algebra, &count);
    int64_t *values = GX_NEW_ARRAY(gx_algebra_arena(algebra), int64_t, count);
    for (size_t i = 0; i < count; i++)
        values[i] = TYPICAL_SYMBOL;
    return values;
}

gx_status gx_fuse(gx_algebra *algebra, const gx_fusion_policy *policy, gx_prim *const *outputs,
                  size_t output_count, gx_schedule *out, gx_error *error) {
    static void (*const passes[])(gx_fusion *) = {
        gx_fusion_dissolve_views,   gx_fusion_find_attention,    gx_fusion_keep_bytes,
        gx_fusion_multiply_codes,   gx_fusion_cut_to_demand,     gx_fusion_phase_upsamplings,
        gx_fusion_bundle_groups,    gx_fusion_turn_in_epilogues, gx_fusion_split_depths,
        gx_fusion_separate_folds,   gx_fusion_grow_epilogues,    gx_fusion_split_axes,
        gx_fusion_expect_concats,   gx_fusion_inline_maps,       gx_fusion_prepare_scores,
        gx_fusion_skip_padding,     gx_fusion_requantise,        gx_fusion_widen_depths,
        gx_fusion_merge_siblings,   gx_fusion_find_gemvs,        gx_fusion_turn_scans,
        gx_fusion_choose_layouts,   gx_fusion_prepare_windows,   gx_fusion_share_work,
        gx_fusion_arrange_folds,    gx_fusion_split_scans,       gx_fusion_prepare_operands,
        gx_fusion_pack_recurrences, gx_fusion_fuse_appends,      gx_fusion_assemble_concats,
        gx_fusion_join_delta_rules, gx_fusion_split_sorts,       gx_fusion_alias_outputs,
        gx_fusion_chain_norms,      gx_fusion_merge_maps};
    gx_fusion fusion = {.algebra = algebra,
                        .arena = gx_algebra_arena(algebra),
                        .policy = policy,
                        .typical_symbols = typical_symbols(algebra)};
    gx_fusion_import(&fusion, outputs, output_count);
    gx_fusion_sort(&fusion);
    for (size_t i = 0; i < GX_COUNT(passes); i++) {
        passes[i](&fusion);
        gx_fusion_sort(&fusion);
    }
    gx_fusion_emit(&fusion, out);
    if (gx_algebra_take_overflow(algebra))
        return gx_fail(error, GX_UNSUPPORTED, "an index does not fit in 64 bits");
    return GX_OK;
}
