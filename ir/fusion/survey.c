/* Measures expressions: what they load, how often and under what conditions, and their cost. */
#include "ir/algebra/memo.h"
#include "ir/fusion/units.h"

#include <math.h>

typedef struct surveyor {
    gx_fusion *fusion;
    const gx_unit *map; /* whose folds may be computed first, if any */
    gx_part part;
    gx_survey *survey;
} surveyor;

/* Where in the kernel an expression is computed. */
typedef struct scope {
    const struct scope *outer; /* outside the innermost fold */
    const gx_dim *along;       /* that fold's variable */
    gx_memo *seen;
    double repeats;
    bool is_guarded;
    bool is_free; /* within an index or its check */
} scope;

static void survey_expr(const surveyor *walk, scope here, const gx_expr *expr);

/* A part is met once outside branches and once inside. */
static bool is_first_sight(const surveyor *walk, scope here, const void *part) {
    gx_algebra *algebra = walk->fusion->algebra;
    return !gx_memo_get(here.seen, part) &&
           gx_memo_add(algebra, here.seen, (const char *)part + here.is_guarded);
}

static void survey_dim(const surveyor *walk, scope here, const gx_dim *dim) {
    if (!dim || dim->term_count == 0)
        return;
    if (dim->is_size)
        walk->survey->has_symbols = true;
    if (dim->is_size || !is_first_sight(walk, here, dim))
        return;
    here.is_free = true;
    walk->survey->size += dim->term_count - 1;
    for (size_t i = 0; i < dim->term_count; i++) {
        for (size_t j = 0; j < dim->terms[i].factor_count; j++) {
            const gx_atom *atom = dim->terms[i].factors[j];
            walk->survey->has_symbols |= atom->kind == GX_ATOM_SYMBOL;
            if (atom->kind == GX_ATOM_AXIS || !is_first_sight(walk, here, atom))
                continue;
            walk->survey->size++;
            if (walk->survey->depth < atom->depth)
                walk->survey->depth = atom->depth;
            walk->survey->has_data |= atom->data != NULL;
            survey_dim(walk, here, atom->left);
            survey_dim(walk, here, atom->right);
            if (atom->data)
                survey_expr(walk, here, atom->data);
        }
    }
}

static const gx_dim *innermost_fold_in(const surveyor *walk, const scope *here,
                                       const gx_expr *expr) {
    for (; here->along; here = here->outer)
        if (gx_expr_uses(walk->fusion->algebra, expr, here->along))
            return here->along;
    return NULL;
}

static void survey_load(const surveyor *walk, scope here, const gx_expr *load) {
    gx_survey *survey = walk->survey;
    for (size_t i = 0; i < load->prim->rank; i++)
        survey_dim(walk, here, load->coordinates[i]);
    for (size_t i = 0; i < survey->uses.count; i++) {
        gx_use *known = &survey->uses.items[i];
        if (known->load == load && known->part == walk->part) {
            known->repeats = fmax(known->repeats, here.repeats);
            known->is_guarded &= here.is_guarded;
            return;
        }
    }
    gx_use use = {load, walk->part, here.repeats, here.is_guarded,
                  innermost_fold_in(walk, &here, load)};
    GX_PUSH(walk->fusion->arena, survey->uses, use);
}

static void survey_fold(const surveyor *walk, scope here, const gx_expr *fold) {
    gx_fusion *fusion = walk->fusion;
    gx_survey *survey = walk->survey;
    for (size_t i = 0; i < survey->folds.count; i++)
        if (survey->folds.items[i] == fold)
            return;
    bool is_safe =
        !here.is_guarded || gx_table_get_by_address(&fusion->safe_folds, fold->axis.index);
    bool comes_first =
        walk->map && is_safe && fold->axis.extent->is_size && !innermost_fold_in(walk, &here, fold);
    scope inside = here;
    inside.is_guarded &= !comes_first;
    inside.outer = &here;
    inside.along = fold->axis.index;
    inside.seen = gx_memo_open(fusion->algebra);
    if (comes_first)
        inside.repeats =
            gx_typical_count(fusion, walk->map, gx_unit_axes_of_expr(fusion, walk->map, fold));
    inside.repeats *= gx_typical_size(fusion, fold->axis.extent);
    survey_dim(walk, here, fold->axis.extent);
    survey_expr(walk, inside, fold->operands[0]);
    gx_memo_close(fusion->algebra, inside.seen);
    if (comes_first)
        GX_PUSH(fusion->arena, survey->folds, fold);
    else
        survey->has_loops = true;
}

static double cost_of(const gx_expr *expr) {
    if (expr->op == GX_EXPR_POW || (expr->op >= GX_EXPR_EXP && expr->op <= GX_EXPR_ATANH))
        return 8;
    if (expr->op == GX_EXPR_DIV || expr->op == GX_EXPR_REM || expr->op == GX_EXPR_SQRT)
        return 4;
    return expr->operand_count > 0 && expr->op != GX_EXPR_BRANCH && expr->op != GX_EXPR_FAULT;
}

static void survey_expr(const surveyor *walk, scope here, const gx_expr *expr) {
    if (!is_first_sight(walk, here, expr))
        return;
    walk->survey->size++;
    walk->survey->cost += here.is_free ? 0 : cost_of(expr);
    walk->survey->has_faults |= expr->op == GX_EXPR_FAULT;
    survey_dim(walk, here, expr->dim);
    if (expr->op == GX_EXPR_LOAD) {
        survey_load(walk, here, expr);
    } else if (expr->op == GX_EXPR_REDUCE) {
        survey_fold(walk, here, expr);
    } else {
        for (size_t i = 0; i < expr->operand_count; i++) {
            scope inside = here;
            inside.is_guarded |= expr->op == GX_EXPR_BRANCH && i > 0;
            inside.is_free |= (expr->op == GX_EXPR_BRANCH && i == 0) || expr->op == GX_EXPR_FAULT;
            survey_expr(walk, inside, expr->operands[i]);
        }
    }
}

static void survey_part(const surveyor *walk, const gx_expr *expr, double repeats) {
    scope top = {.seen = gx_memo_open(walk->fusion->algebra), .repeats = repeats};
    survey_expr(walk, top, expr);
    gx_memo_close(walk->fusion->algebra, top.seen);
}

static double repeats_of_part(const gx_fusion *fusion, const gx_unit *unit, gx_part part) {
    if (part > GX_PART_BODY && unit->prim.scatter)
        return gx_typical_size(fusion, unit->prim.scatter->update_axis.extent);
    if (part >= GX_PART_IS_NEEDED)
        return gx_typical_elements(fusion, unit);
    const gx_product *product = unit->product;
    double repeats =
        gx_unit_is_attention(unit) ? gx_typical_size(fusion, product->attention.key.extent) : 1;
    for (size_t i = 0; i < product->axis_count; i++)
        if (part != GX_PART_SCORE || product->roles[i] != GX_ROLE_COLUMN)
            repeats *= gx_typical_size(fusion, product->axes[i].extent);
    return repeats;
}

gx_survey gx_survey_unit(gx_fusion *fusion, const gx_unit *unit) {
    gx_survey survey = {0};
    for (gx_part part = 0; part < GX_PART_COUNT; part++) {
        bool is_map = unit->prim.kind == GX_PRIM_MAP && part == GX_PART_BODY;
        const surveyor walk = {fusion, is_map ? unit : NULL, part, &survey};
        if (unit->parts[part])
            survey_part(&walk, unit->parts[part], repeats_of_part(fusion, unit, part));
    }
    return survey;
}

gx_survey gx_survey_expr(gx_fusion *fusion, const gx_expr *expr) {
    gx_survey survey = {0};
    const surveyor walk = {fusion, NULL, GX_PART_BODY, &survey};
    survey_part(&walk, expr, 1);
    return survey;
}

size_t gx_survey_source_count(gx_fusion *fusion, const gx_survey *survey) {
    gx_memo *seen = gx_memo_open(fusion->algebra);
    size_t count = 0;
    for (size_t i = 0; i < survey->uses.count; i++)
        count += gx_memo_add(fusion->algebra, seen, survey->uses.items[i].load->prim);
    gx_memo_close(fusion->algebra, seen);
    return count;
}

bool gx_survey_is_constant(const gx_survey *survey) {
    for (size_t i = 0; i < survey->uses.count; i++)
        if (!gx_loaded_unit(survey->uses.items[i].load)->is_constant)
            return false;
    return !survey->has_symbols && !survey->has_faults;
}

bool gx_expr_is_single(gx_fusion *fusion, const gx_expr *expr) {
    gx_survey survey = gx_survey_expr(fusion, expr);
    for (size_t i = 0; i < survey.uses.count; i++)
        if (gx_unit_all_axes(gx_loaded_unit(survey.uses.items[i].load)) != 0)
            return false;
    return !survey.has_faults;
}
