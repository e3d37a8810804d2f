/* What is known about a value before it is computed. */
#include "ir/op.h"

bool gx_fact_can_have_elements(const gx_fact *fact) {
    if (fact->is_open || (!gx_dtype_is_integer(fact->type) && fact->type != GX_BOOL))
        return false;
    int64_t count = 1;
    for (size_t axis = 0; axis < fact->rank; axis++) {
        int64_t size = 0;
        if (!gx_dim_is_constant(fact->shape[axis], &size) || size < 0 ||
            size > GX_MAX_SIZE_ELEMENTS)
            return false;
        count *= size;
        if (count > GX_MAX_SIZE_ELEMENTS)
            return false;
    }
    return true;
}

gx_fact gx_fact_of_tensor(gx_algebra *algebra, const gx_tensor *tensor) {
    gx_fact fact = {.type = tensor->type, .rank = tensor->rank, .data = tensor};
    for (size_t axis = 0; axis < tensor->rank; axis++)
        fact.shape[axis] = gx_dim_constant(algebra, tensor->shape[axis]);
    if (!gx_fact_can_have_elements(&fact))
        return fact;

    int64_t count = gx_tensor_count(tensor);
    const gx_dim **elements =
        GX_NEW_ARRAY(gx_algebra_arena(algebra), const gx_dim *, (size_t)count + 1);
    for (int64_t i = 0; i < count; i++)
        elements[i] = gx_dim_constant(algebra, gx_element_integer(tensor->type, tensor->data, i));
    fact.elements = elements;
    return fact;
}

const gx_dim *gx_fact_count(gx_algebra *algebra, const gx_fact *fact) {
    return gx_dim_product(algebra, fact->shape, fact->rank);
}
