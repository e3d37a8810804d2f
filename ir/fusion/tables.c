/* Merges quantised weights without decoding them: codes, scales and zero points are each joined
 * along their columns, and one formula reads the joined tables. */
#include "base/dtype.h"
#include "ir/fusion/passes.h"

#include <string.h>

#define MAX_TABLES 4

/* A load whose coordinate along `axis` is `step` times the column, plus something else. */
typedef struct table {
    const gx_expr *load;
    size_t axis;
    int64_t step;
} table;

typedef struct formula {
    gx_fusion *fusion;
    gx_axis column;
    bool is_irregular;
    size_t count;
    table tables[MAX_TABLES];
    const gx_expr *skeleton; /* with an argument for each table */
} formula;

static bool find_column_axis(const formula *weights, table *found) {
    gx_algebra *algebra = weights->fusion->algebra;
    const gx_prim *prim = found->load->prim;
    size_t axes_with_column = 0;
    for (size_t i = 0; i < prim->rank; i++) {
        if (gx_dim_uses(algebra, found->load->coordinates[i], weights->column.index)) {
            found->axis = i;
            axes_with_column++;
        }
    }
    int64_t extent = prim->shape[found->axis]->constant;
    if (axes_with_column != 1 || extent % weights->column.extent->constant != 0)
        return false;
    found->step = extent / weights->column.extent->constant;
    const gx_dim *rest = gx_dim_sub(algebra, found->load->coordinates[found->axis],
                                    gx_dim_affine(algebra, weights->column.index, found->step, 0));
    return !gx_dim_uses(algebra, rest, weights->column.index);
}

static const gx_expr *note_table(void *context, const gx_expr *expr) {
    formula *weights = context;
    gx_algebra *algebra = weights->fusion->algebra;
    if (expr->op != GX_EXPR_LOAD || !gx_expr_uses(algebra, expr, weights->column.index))
        return expr;
    table found = {.load = expr};
    if (weights->count == MAX_TABLES || gx_dtype_bits(expr->prim->type) < 8 ||
        gx_survey_expr(weights->fusion, expr).has_data || !find_column_axis(weights, &found)) {
        weights->is_irregular = true;
        return expr;
    }
    weights->tables[weights->count] = found;
    return gx_expr_argument(algebra, expr->type, weights->count++);
}

/* The right operand of `unit`, along the depth of `model`. */
static formula formula_of(gx_fusion *fusion, const gx_unit *unit, const gx_unit *model) {
    const gx_dim *from[GX_MAX_PRIM_RANK];
    const gx_dim *to[GX_MAX_PRIM_RANK];
    for (size_t i = 0; i < unit->product->depth_count; i++) {
        from[i] = unit->product->depth[i].index;
        to[i] = model->product->depth[i].index;
    }
    formula weights = {.fusion = fusion, .column = unit->product->axes[GX_ROLE_COLUMN]};
    const gx_rewrite rewrite = {unit->product->depth_count, from, to, note_table, &weights};
    const gx_expr *right = unit->parts[GX_PART_RIGHT];
    weights.skeleton = gx_expr_rewrite(fusion->algebra, right, &rewrite);
    weights.is_irregular |= gx_expr_uses(fusion->algebra, weights.skeleton, weights.column.index);
    return weights;
}

static bool are_alike(const formula *first, const formula *second, size_t number) {
    const table *left = &first->tables[number];
    const table *right = &second->tables[number];
    const gx_prim *prim = left->load->prim;
    bool alike = left->axis == right->axis && left->step == right->step &&
                 prim->type == right->load->prim->type && prim->rank == right->load->prim->rank;
    for (size_t i = 0; alike && i < prim->rank; i++)
        alike = (i == left->axis || prim->shape[i] == right->load->prim->shape[i]) &&
                left->load->coordinates[i] == gx_dim_at(first->fusion->algebra,
                                                        right->load->coordinates[i],
                                                        second->column.index, first->column.index);
    return alike;
}

bool gx_tables_match(gx_fusion *fusion, const gx_unit *first, const gx_unit *second) {
    formula left = formula_of(fusion, first, first);
    formula right = formula_of(fusion, second, first);
    bool match = !left.is_irregular && !right.is_irregular && left.skeleton == right.skeleton &&
                 left.count == right.count;
    for (size_t i = 0; match && i < left.count; i++)
        match = are_alike(&left, &right, i);
    return match;
}

/* The load of table `number` for all the members' columns. */
static const gx_expr *join_table(gx_fusion *fusion, gx_unit *const *members, size_t count,
                                 size_t number, gx_axis column, bool takes_turns) {
    gx_algebra *algebra = fusion->algebra;
    formula first = formula_of(fusion, members[0], members[0]);
    const table *model = &first.tables[number];
    const gx_prim *prim = model->load->prim;
    const gx_dim *at[GX_MAX_PRIM_RANK];
    memcpy(at, prim->shape, sizeof(at));
    const gx_dim *end = at[model->axis] = gx_dim_affine(algebra, column.extent, model->step, 0);
    gx_unit *joined = gx_unit_new(fusion, prim->type, prim->rank, at);
    const gx_dim *index = joined->prim.index[model->axis];
    const gx_dim *step = gx_dim_constant(algebra, model->step);
    const gx_dim *turns = gx_dim_constant(algebra, (int64_t)count);
    const gx_dim *whole = gx_dim_div(algebra, index, step);
    const gx_dim *turn = gx_dim_mod(algebra, whole, turns);
    const gx_dim *place_in_turn =
        gx_dim_add(algebra, gx_dim_mul(algebra, gx_dim_div(algebra, whole, turns), step),
                   gx_dim_mod(algebra, index, step));
    const gx_expr **body = &joined->parts[GX_PART_BODY];
    memcpy(at, joined->prim.index, sizeof(at));
    for (size_t i = count; i-- > 0;) {
        gx_prim *part = formula_of(fusion, members[i], members[0]).tables[number].load->prim;
        const gx_dim *start = gx_dim_sub(algebra, end, part->shape[model->axis]);
        at[model->axis] = takes_turns ? place_in_turn : gx_dim_sub(algebra, index, start);
        const gx_expr *is_own =
            takes_turns
                ? gx_expr_index_less(algebra, turn, gx_dim_constant(algebra, (int64_t)i + 1))
                : gx_expr_index_less(algebra, index, end);
        const gx_expr *own = gx_expr_load(algebra, part, at);
        if (part->is_repacked)
            own = gx_load_expand(fusion, own); /* so that the part is not kept as well */
        *body = *body ? gx_expr_branch(algebra, is_own, own, *body) : own;
        end = start;
    }
    joined->is_constant = true;
    gx_unit_credit(joined, members[0]->product->origin);
    for (size_t i = 0; i < prim->rank; i++)
        at[i] = gx_dim_at(algebra, model->load->coordinates[i], first.column.index, column.index);
    return gx_unit_load(fusion, joined, at);
}

const gx_expr *gx_tables_join(gx_fusion *fusion, gx_unit *const *members, size_t count,
                              gx_axis column, bool takes_turns) {
    formula first = formula_of(fusion, members[0], members[0]);
    const gx_expr *right = first.skeleton;
    for (size_t i = 0; i < first.count; i++) {
        const gx_expr *argument = gx_expr_argument(fusion->algebra, first.tables[i].load->type, i);
        right = gx_expr_replace(fusion, right, argument,
                                join_table(fusion, members, count, i, column, takes_turns));
    }
    return right;
}
