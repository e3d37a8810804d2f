/* Measures parts of attention's scores, and gives them tables of their own. */
#include "ir/fusion/scores.h"

/* A decode step's rows are at most the heads that share their keys. */
#define FEW_QUERIES 32

static bool is_zero(const gx_expr *expr) {
    return expr->op == GX_EXPR_CONSTANT && expr->real == 0;
}

const gx_expr *gx_score_sum(gx_algebra *algebra, const gx_expr *left, const gx_expr *right) {
    if (is_zero(left) || is_zero(right))
        return is_zero(left) ? right : left;
    return gx_expr_binary(algebra, GX_EXPR_ADD, left, right);
}

/* ---- The axes that a part depends on ---- */

typedef struct footprint {
    const gx_expr *expr; /* in terms of `axes` */
    size_t count;
    gx_axis axes[GX_MAX_PRIM_RANK];
    const gx_dim *at[GX_MAX_PRIM_RANK]; /* each in terms of the attention's loops */
} footprint;

typedef struct seam_finder {
    gx_algebra *algebra;
    gx_axis loop;
    const gx_dim *seam;
} seam_finder;

static void note_seam(void *context, const gx_expr *expr) {
    seam_finder *finder = context;
    for (size_t i = 0; expr->op == GX_EXPR_LOAD && i < expr->rank; i++) {
        for (size_t j = 0; j < expr->coordinates[i]->term_count; j++) {
            const gx_atom *atom = expr->coordinates[i]->terms[j].factors[0];
            if ((atom->kind == GX_ATOM_DIV || atom->kind == GX_ATOM_MOD) &&
                atom->left == finder->loop.index && atom->right->is_size &&
                gx_dim_is(gx_dim_mod(finder->algebra, finder->loop.extent, atom->right), 0))
                finder->seam = atom->right;
        }
    }
}

/* Where one loop runs through sequences and heads together, a part may depend on only one. */
static void add_loop(gx_algebra *algebra, footprint *found, gx_axis loop) {
    seam_finder finder = {algebra, loop};
    gx_expr_visit(algebra, found->expr, note_seam, &finder);
    found->axes[found->count] = loop;
    found->at[found->count++] = loop.index;
    if (!finder.seam)
        return;
    gx_axis outer = gx_axis_new(algebra, gx_dim_div(algebra, loop.extent, finder.seam));
    gx_axis inner = gx_axis_new(algebra, finder.seam);
    const gx_expr *split =
        gx_expr_at(algebra, found->expr, loop.index,
                   gx_dim_add(algebra, gx_dim_mul(algebra, outer.index, finder.seam), inner.index));
    bool uses_inner = gx_expr_uses(algebra, split, inner.index);
    if (uses_inner && gx_expr_uses(algebra, split, outer.index))
        return;
    found->expr = split;
    found->axes[found->count - 1] = uses_inner ? inner : outer;
    found->at[found->count - 1] =
        (uses_inner ? gx_dim_mod : gx_dim_div)(algebra, loop.index, finder.seam);
}

static footprint footprint_of(const gx_scores *scores, const gx_expr *expr) {
    const gx_product *product = scores->attention->product;
    footprint found = {expr};
    for (size_t i = 0; i < product->axis_count; i++)
        if (gx_expr_uses(scores->fusion->algebra, expr, product->axes[i].index))
            add_loop(scores->fusion->algebra, &found, product->axes[i]);
    return found;
}

/* ---- Sizes ---- */

static double typical_extent(const gx_scores *scores, gx_role role) {
    const gx_product *product = scores->attention->product;
    double extent = 1;
    for (size_t i = 0; i < product->axis_count; i++)
        if (product->roles[i] == role)
            extent *= gx_typical_size(scores->fusion, product->axes[i].extent);
    return extent;
}

bool gx_scores_have_many_queries(const gx_scores *scores) {
    gx_axis key = gx_scores_key(scores);
    return key.extent == scores->summarised_keys ||
           (typical_extent(scores, GX_ROLE_ROW) > FEW_QUERIES &&
            !gx_dim_is_constant(key.index, NULL));
}

bool gx_scores_are_many(const gx_scores *scores) {
    gx_algebra *algebra = scores->fusion->algebra;
    const gx_product *product = scores->attention->product;
    const gx_dim *count = gx_scores_key(scores).extent;
    for (size_t i = 0; i < product->axis_count; i++)
        if (product->roles[i] != GX_ROLE_COLUMN)
            count = gx_dim_mul(algebra, count, product->axes[i].extent);
    int64_t few = scores->fusion->policy->few_scores;
    return few == 0 || gx_scores_key(scores).extent == scores->summarised_keys ||
           !gx_dim_is_small(algebra, count, few);
}

double gx_scores_count(const gx_scores *scores) {
    return typical_extent(scores, GX_ROLE_BATCH) * typical_extent(scores, GX_ROLE_ROW) *
           gx_typical_size(scores->fusion, gx_scores_key(scores).extent);
}

double gx_scores_repeat(const gx_scores *scores, const gx_expr *expr) {
    footprint found = footprint_of(scores, expr);
    double lines = 1;
    for (size_t i = 0; i < found.count; i++)
        lines *= gx_typical_size(scores->fusion, found.axes[i].extent);
    return typical_extent(scores, GX_ROLE_BATCH) * typical_extent(scores, GX_ROLE_ROW) / lines;
}

bool gx_scores_use_rows(const gx_scores *scores, const gx_expr *expr) {
    const gx_product *product = scores->attention->product;
    for (size_t i = 0; i < product->axis_count; i++)
        if (product->roles[i] == GX_ROLE_ROW &&
            gx_expr_uses(scores->fusion->algebra, expr, product->axes[i].index))
            return true;
    return false;
}

bool gx_scores_have_constant_table(const gx_scores *scores, const gx_expr *expr) {
    footprint found = footprint_of(scores, expr);
    gx_survey survey = gx_survey_expr(scores->fusion, found.expr);
    bool is_constant =
        gx_survey_is_constant(&survey) && gx_dim_is_constant(gx_scores_key(scores).extent, NULL);
    for (size_t i = 0; i < found.count; i++)
        is_constant &= gx_dim_is_constant(found.axes[i].extent, NULL);
    return is_constant;
}

/* ---- Tables ---- */

gx_axis gx_scores_axis(gx_scores *scores, int64_t place, const gx_dim *extent) {
    gx_arena *arena = scores->fusion->arena;
    const uintptr_t key[] = {(uintptr_t)place, (uintptr_t)extent};
    gx_axis *axis = gx_table_get(&scores->variables, key, sizeof(key));
    if (!axis) {
        axis = GX_NEW(arena, gx_axis);
        *axis = gx_axis_new(scores->fusion->algebra, extent);
        gx_table_put(&scores->variables, arena, key, sizeof(key), axis);
    }
    return *axis;
}

const gx_expr *gx_scores_table(gx_scores *scores, const gx_expr *expr, gx_axis last,
                               gx_dtype type) {
    gx_fusion *fusion = scores->fusion;
    footprint found = footprint_of(scores, expr);
    found.axes[found.count] = last;
    found.at[found.count++] = last.index;
    const gx_dim *from[GX_MAX_PRIM_RANK];
    const gx_dim *to[GX_MAX_PRIM_RANK];
    uintptr_t key[2 + GX_MAX_PRIM_RANK] = {0, type};
    for (size_t i = 0; i < found.count; i++) {
        from[i] = found.axes[i].index;
        to[i] = gx_scores_axis(scores, (int64_t)i, found.axes[i].extent).index;
        key[2 + i] = (uintptr_t)found.axes[i].extent;
    }
    key[0] = (uintptr_t)gx_expr_rewrite(fusion->algebra, found.expr,
                                        &(gx_rewrite){found.count, from, to});
    gx_unit *table = gx_table_get(&scores->tables, key, sizeof(key));
    if (!table) {
        const gx_expr *load;
        table = gx_unit_outline(fusion, found.expr, found.axes, found.count, &load);
        table->prim.type = table->layout.stored = type;
        table->layout.is_chosen = true;
        table->is_constant = gx_scores_have_constant_table(scores, expr);
        gx_unit_find_rows(fusion, table);
        gx_unit_credit(table, scores->attention->product->origin);
        gx_table_put(&scores->tables, fusion->arena, key, sizeof(key), table);
    }
    return gx_unit_load(fusion, table, found.at);
}

const gx_expr *gx_scores_line(gx_scores *scores, const gx_expr *expr, gx_dtype type) {
    gx_algebra *algebra = scores->fusion->algebra;
    gx_axis key = gx_scores_key(scores);
    if (!gx_dim_is_constant(key.extent, NULL))
        return gx_scores_table(scores, expr, key, type);
    gx_axis padded = gx_axis_padded(algebra, key, GX_SCORE_LINE_ALIGNMENT);
    const gx_expr *load =
        gx_scores_table(scores, gx_expr_zero_extended(algebra, expr, key, padded), padded, type);
    return gx_expr_at(algebra, load, padded.index, key.index);
}
