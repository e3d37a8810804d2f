/* Making and visiting primitives. */
#include "ir/prim.h"

gx_prim *gx_prim_new(gx_algebra *algebra, gx_prim_kind kind, gx_dtype type, size_t rank,
                     const gx_dim *const *shape) {
    gx_prim *prim = GX_NEW(gx_algebra_arena(algebra), gx_prim);
    prim->kind = kind;
    prim->id = gx_algebra_next_prim_id(algebra);
    prim->type = type;
    prim->rank = rank;
    for (size_t axis = 0; axis < rank; axis++) {
        prim->shape[axis] = shape[axis];
        prim->index[axis] = gx_axis_new(algebra, shape[axis]).index;
    }
    return prim;
}

const gx_expr *gx_expr_load(gx_algebra *algebra, gx_prim *prim, const gx_dim *const *coordinates) {
    return gx_expr_load_as(algebra, gx_computing_type(prim->type), prim, prim->rank, coordinates);
}

void gx_prim_visit(gx_algebra *algebra, const gx_prim *prim,
                   void (*visit)(void *context, const gx_expr *expr), void *context) {
    if (prim->body)
        gx_expr_visit(algebra, prim->body, visit, context);
    if (prim->matmul) {
        gx_expr_visit(algebra, prim->matmul->left, visit, context);
        gx_expr_visit(algebra, prim->matmul->right, visit, context);
    }
    if (prim->greedy) {
        gx_expr_visit(algebra, prim->greedy->conflict, visit, context);
        gx_expr_visit(algebra, prim->greedy->limit, visit, context);
    }
    const gx_prim_scatter *scatter = prim->scatter;
    if (!scatter)
        return;
    if (scatter->condition)
        gx_expr_visit(algebra, scatter->condition, visit, context);
    gx_expr_visit(algebra, scatter->update, visit, context);
    for (size_t axis = 0; axis < prim->rank; axis++)
        gx_expr_visit(algebra, gx_expr_index(algebra, GX_I64, scatter->target[axis]), visit,
                      context);
}
