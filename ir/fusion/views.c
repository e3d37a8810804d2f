/* Dissolves the maps that only move or mask elements, so that later passes see who really uses
 * what. A map that repeats an earlier one is a view of it. */
#include "base/dtype.h"
#include "ir/fusion/passes.h"

/* Indices that refuse to simplify must not grow without end. */
#define VIEW_SIZE_LIMIT 64

static bool only_moves(const gx_expr *body) {
    if (body->op == GX_EXPR_BRANCH)
        return gx_expr_is_index_condition(body->operands[0]) && only_moves(body->operands[1]) &&
               body->operands[2]->op == GX_EXPR_CONSTANT;
    return body->operand_count == 0;
}

/* A sum that is kept in fewer bits than it was computed in should reach memory only in those. */
static bool narrows_product(const gx_unit *unit) {
    const gx_expr *body = unit->parts[GX_PART_BODY];
    if (body->op != GX_EXPR_LOAD ||
        gx_dtype_bits(unit->prim.type) >= gx_dtype_bits(body->prim->type))
        return false;
    return body->prim->kind == GX_PRIM_MATMUL ||
           (body->prim->kind == GX_PRIM_MAP &&
            gx_loaded_unit(body)->parts[GX_PART_BODY]->op == GX_EXPR_REDUCE);
}

/* One integer that needs no memory, such as a position, is not worth a launch. */
static bool follows_from_sizes(gx_fusion *fusion, const gx_unit *unit) {
    if (gx_unit_all_axes(unit) != 0 || gx_dtype_is_float(unit->prim.type))
        return false;
    gx_survey survey = gx_survey_unit(fusion, unit);
    return survey.uses.count == 0 && survey.folds.count == 0 && !survey.has_loops &&
           !survey.has_faults && survey.size <= VIEW_SIZE_LIMIT / 2;
}

/* A table that is transposed and then looked up in is worth preparing: its rows are then whole, and
 * a matmul that is tied to it packs the same bytes and shares them. */
static bool turns_a_table(gx_fusion *fusion, const gx_unit *unit) {
    const gx_expr *body = unit->parts[GX_PART_BODY];
    if (body->op != GX_EXPR_LOAD || body->prim->kind != GX_PRIM_CONSTANT || body->prim->rank != 2 ||
        unit->prim.rank != 2 || body->coordinates[0] != unit->prim.index[1] ||
        body->coordinates[1] != unit->prim.index[0] || unit->consumers.count != 1)
        return false;
    gx_survey survey = gx_survey_unit(fusion, unit->consumers.items[0]);
    for (size_t i = 0; i < survey.uses.count; i++) {
        const gx_expr *load = survey.uses.items[i].load;
        if (gx_loaded_unit(load) == unit &&
            gx_survey_expr(fusion, gx_expr_index(fusion->algebra, GX_I64, load->coordinates[0]))
                .has_data)
            return true;
    }
    return false;
}

static bool is_linear(const gx_dim *dim) {
    for (size_t i = 0; i < dim->term_count; i++)
        for (size_t j = 0; j < dim->terms[i].factor_count; j++) {
            const gx_atom *atom = dim->terms[i].factors[j];
            if (atom->kind != GX_ATOM_AXIS && !gx_atom_dim(atom)->is_size)
                return false;
        }
    return true;
}

/* The CPU finds a window's taps by strides. A picture that has none, being mirrored at its borders,
 * upsampled or shuffled, is written out once rather than looked up for each tap. */
static bool tangles_windows(gx_fusion *fusion, const gx_unit *unit) {
    const gx_expr *load = gx_operand_load(unit->parts[GX_PART_BODY]);
    bool has_windows = false;
    bool has_strides = true;
    if (!fusion->policy->evaluates_tiles || !load || unit->is_constant)
        return false;
    for (size_t i = 0; i < unit->consumers.count; i++) {
        const gx_unit *reader = unit->consumers.items[i];
        const gx_product *product = reader->product;
        if (product)
            has_windows |= product->matmul.is_convolution && product->depth_count > 1;
        else if (reader->original && reader->original->matmul)
            has_windows |= reader->original->matmul->is_grouped;
    }
    for (size_t i = 0; i < load->prim->rank; i++)
        has_strides &= is_linear(load->coordinates[i]);
    return has_windows && !has_strides;
}

static bool is_view(gx_fusion *fusion, const gx_unit *unit) {
    if (unit->prim.kind != GX_PRIM_MAP || unit->in_place.state || unit->prim.is_repacked)
        return false;
    if (!only_moves(unit->parts[GX_PART_BODY]) || narrows_product(unit))
        return follows_from_sizes(fusion, unit);
    gx_survey survey = gx_survey_unit(fusion, unit);
    return !survey.has_data && survey.size <= VIEW_SIZE_LIMIT &&
           survey.depth < GX_INDEX_DEPTH_LIMIT;
}

typedef struct dissolver {
    gx_fusion *fusion;
    gx_unit *consumer;
    size_t view_mark;
    gx_table maps;
} dissolver;

static const gx_expr *look_through(void *context, const gx_expr *expr) {
    const dissolver *pass = context;
    if (expr->op != GX_EXPR_LOAD || gx_loaded_unit(expr)->mark != pass->view_mark)
        return expr;
    gx_unit_absorb(pass->fusion, pass->consumer, gx_loaded_unit(expr));
    return gx_load_expand(pass->fusion, expr);
}

static void note_valued_view(gx_fusion *fusion, gx_unit *view) {
    const gx_expr *body = view->parts[GX_PART_BODY];
    if (body->op != GX_EXPR_LOAD || !view->original || !view->original->value)
        return;
    gx_unit *source = gx_loaded_unit(body);
    if (!source->provenance.valued_view && source->prim.type == view->prim.type &&
        gx_unit_extent(fusion, source, gx_unit_all_axes(source)) ==
            gx_unit_extent(fusion, view, gx_unit_all_axes(view)))
        source->provenance.valued_view = view;
}

/* The first map of each type and shape lends its variables, so that equal bodies are the same. */
static void reuse_equal_map(dissolver *pass, gx_unit *unit) {
    gx_fusion *fusion = pass->fusion;
    uintptr_t key[2 + GX_MAX_PRIM_RANK] = {0, unit->prim.type};
    size_t size = (2 + unit->prim.rank) * sizeof(*key);
    for (size_t i = 0; i < unit->prim.rank; i++)
        key[2 + i] = (uintptr_t)unit->prim.shape[i];
    const gx_unit *lender = gx_table_get(&pass->maps, key, size);
    if (!lender) {
        lender = unit;
        gx_table_put(&pass->maps, fusion->arena, key, size, unit);
    }
    key[0] = (uintptr_t)gx_load_expand(fusion, gx_unit_load(fusion, unit, lender->prim.index));
    gx_unit *equal = gx_table_get(&pass->maps, key, size);
    if (equal)
        unit->parts[GX_PART_BODY] = gx_unit_load(fusion, equal, unit->prim.index);
    else
        gx_table_put(&pass->maps, fusion->arena, key, size, unit);
}

void gx_fusion_dissolve_views(gx_fusion *fusion) {
    dissolver pass = {.fusion = fusion, .view_mark = ++fusion->mark};
    const gx_rewrite rewrite = {.replace = look_through, .context = &pass};
    for (size_t i = 0; i < fusion->units.count; i++) {
        gx_unit *unit = pass.consumer = fusion->units.items[i];
        gx_unit_rewrite(fusion, unit, &rewrite);
        if (unit->softmax_input)
            unit->softmax_input = gx_expr_rewrite(fusion->algebra, unit->softmax_input, &rewrite);
        if (unit->prim.kind == GX_PRIM_MAP && !only_moves(unit->parts[GX_PART_BODY]) &&
            gx_unit_is_optional(unit) && !unit->softmax_input)
            reuse_equal_map(&pass, unit);
        if (unit->prim.kind == GX_PRIM_MAP && turns_a_table(fusion, unit)) {
            unit->layout.is_chosen = true;
        } else if (is_view(fusion, unit)) {
            unit->is_stored = tangles_windows(fusion, unit);
            if (unit->is_stored)
                continue;
            unit->mark = pass.view_mark;
            note_valued_view(fusion, unit);
        }
    }
}
