/* Finds the matmuls of a few rows by constant weights. Each block of such a kernel computes the
 * left operand once for itself, so a norm or an activation before it needs no launch of its own. */
#include "base/checked.h"
#include "ir/fusion/passes.h"

/* The most elements of a left operand that is worth recomputing when it is not a norm. */
#define RECOMPUTED_ELEMENTS 8192
#define CHEAP_COST 4
#define MOST_BATCHES 1024

bool gx_product_can_be_gemv(gx_fusion *fusion, const gx_unit *unit) {
    const gx_product *product = unit->product;
    if (!product || fusion->policy->gemv_rows == 0 || product->depth_count != 1 ||
        unit->is_constant || product->matmul.real_terms)
        return false;
    for (size_t i = 0; i < product->axis_count; i++)
        if (product->roles[i] == GX_ROLE_BATCH && !gx_dim_is(product->axes[i].extent, 1))
            return false;
    gx_dtype type = gx_product_operand_type(fusion, product);
    return (type == GX_F16 || type == GX_BF16 ||
            (type == GX_F32 && fusion->policy->has_float32_gemv)) &&
           gx_product_weights(fusion, unit) != GX_WEIGHTS_NONE;
}

/* Each token's choice of an expert is a batch of one row. */
static bool is_gemv_of_experts(gx_fusion *fusion, const gx_unit *unit) {
    const gx_product *product = unit->product;
    gx_dtype type = gx_product_operand_type(fusion, product);
    return (type == GX_F16 || type == GX_BF16) && gx_dim_is(product->axes[GX_ROLE_ROW].extent, 1) &&
           gx_product_chooses_weights(fusion, unit) &&
           gx_dim_is_small(fusion->algebra, product->axes[GX_ROLE_BATCH].extent, MOST_BATCHES);
}

/* An open number of rows gets as many as fit beside the depth, so deep weights stay in a GEMV for
 * small batches. */
static int64_t gemv_rows(gx_fusion *fusion, const gx_unit *unit) {
    const gx_fusion_policy *policy = fusion->policy;
    if (!gx_product_can_be_gemv(fusion, unit) && !is_gemv_of_experts(fusion, unit))
        return 0;
    const gx_dim *rows = unit->product->axes[GX_ROLE_ROW].extent;
    int64_t depth = gx_max(unit->product->depth[0].extent->constant, 1);
    int64_t width = gx_product_operand_type(fusion, unit->product) == GX_F32 ? 2 : 1;
    int64_t most = gx_min(policy->gemv_rows, policy->gemv_elements / width / depth);
    if (most == 0 || !gx_dim_is_small(fusion->algebra, rows, most))
        return 0;
    return gx_dim_is_constant(rows, NULL) ? rows->constant : most;
}

size_t gx_count_loads(gx_fusion *fusion, const gx_unit *host, const gx_unit *unit) {
    size_t count = 0;
    for (; host; host = host->siblings.next) {
        gx_survey survey = gx_survey_unit(fusion, host);
        for (size_t i = 0; i < survey.uses.count; i++)
            count += gx_loaded_unit(survey.uses.items[i].load) == unit;
    }
    return count;
}

static bool has_slots_for(const gx_fusion *fusion, const gx_unit *host, const gx_unit *unit) {
    size_t slots = host->sources.count - 1 + unit->sources.count;
    for (; host; host = host->siblings.next)
        slots++;
    return slots <= fusion->policy->max_slots;
}

static bool can_host(gx_fusion *fusion, const gx_unit *host, const gx_unit *unit,
                     const gx_survey *survey) {
    const gx_expr *left = host->parts[GX_PART_LEFT];
    if (!host->product || host->product->matmul.gemv_rows == 0 || left->op != GX_EXPR_LOAD ||
        gx_loaded_unit(left) != unit || gx_count_loads(fusion, host, unit) != 1 ||
        !has_slots_for(fusion, host, unit))
        return false;
    for (size_t i = 0; i < survey->folds.count; i++) {
        const gx_expr *fold = gx_expr_at_load(fusion, survey->folds.items[i], left);
        if (fold->type != GX_F32 ||
            gx_expr_uses(fusion->algebra, fold, host->product->depth[0].index))
            return false;
    }
    size_t varying = 0;
    for (size_t i = 0; i < unit->sources.count; i++)
        varying += !unit->sources.items[i]->is_constant;
    return (varying <= 1 && (survey->folds.count > 0 || survey->cost <= CHEAP_COST)) ||
           host->product->matmul.gemv_rows * host->product->depth[0].extent->constant <=
               RECOMPUTED_ELEMENTS;
}

static void move_into(gx_fusion *fusion, gx_unit *host, gx_unit *unit, const gx_survey *survey) {
    gx_product *product = host->product;
    const gx_expr *load = host->parts[GX_PART_LEFT];
    product->matmul.fold_count = survey->folds.count;
    product->matmul.folds =
        GX_NEW_ARRAY(fusion->arena, const gx_expr *, product->matmul.fold_count);
    for (size_t i = 0; i < product->matmul.fold_count; i++)
        product->matmul.folds[i] = gx_expr_at_load(fusion, survey->folds.items[i], load);
    host->parts[GX_PART_LEFT] = gx_load_expand(fusion, load);
    gx_unit_absorb(fusion, host, unit);
}

/* A fold longer than the map itself, such as a mean over tokens, is too much to repeat. */
static bool is_light(gx_fusion *fusion, const gx_unit *unit, const gx_survey *survey) {
    for (size_t i = 0; i < survey->uses.count; i++)
        if (survey->uses.items[i].repeats > gx_typical_elements(fusion, unit))
            return false;
    return !survey->has_loops && !survey->has_faults && !survey->has_data;
}

static void try_moving(gx_fusion *fusion, gx_unit *unit) {
    gx_survey survey = gx_survey_unit(fusion, unit);
    if (!is_light(fusion, unit, &survey) || gx_norm_before(fusion, unit))
        return;
    for (size_t i = 0; i < unit->consumers.count; i++)
        if (!can_host(fusion, unit->consumers.items[i], unit, &survey))
            return;
    for (size_t i = 0; i < unit->consumers.count; i++)
        move_into(fusion, unit->consumers.items[i], unit, &survey);
}

void gx_fusion_find_gemvs(gx_fusion *fusion) {
    for (size_t i = fusion->units.count; i-- > 0 && fusion->policy->gemv_rows > 0;) {
        gx_unit *unit = fusion->units.items[i];
        if (unit->product)
            unit->product->matmul.gemv_rows = gemv_rows(fusion, unit);
        else if (unit->prim.kind == GX_PRIM_MAP && gx_unit_is_optional(unit) && !unit->is_constant)
            try_moving(fusion, unit);
    }
}
