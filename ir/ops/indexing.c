/* Gathers and scatters: operators whose indices come from data. */
#include "ir/ops/families.h"
#include "ir/ops/known_indices.h"
#include "ir/ops/lower.h"

#include <inttypes.h>

/* Coordinates in the data, some of which have to be checked. */
typedef struct address {
    const gx_dim *at[GX_MAX_RANK];
    size_t check_count;
    gx_data_index checks[GX_MAX_RANK];
} address;

static void set_from_data(gx_lowering *lowering, address *place, size_t axis,
                          const gx_dim *const *index_at) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *extent = lowering->inputs[0]->shape[axis];
    const gx_expr *value = gx_expr_load(algebra, lowering->sources[1], index_at);
    place->at[axis] = gx_index_needing_no_check(algebra, value, extent);
    if (place->at[axis])
        return;
    gx_data_index index = gx_lower_data_index(lowering, value, extent, true);
    place->at[axis] = index.index;
    place->checks[place->check_count++] = index;
}

static const gx_expr *if_valid(gx_lowering *lowering, const address *place, const gx_expr *use) {
    for (size_t check = place->check_count; check-- > 0;)
        use = gx_lower_checked(lowering, &place->checks[check], use);
    return use;
}

static const gx_expr *load_checked(gx_lowering *lowering, const address *place) {
    return if_valid(lowering, place,
                    gx_expr_load(lowering->algebra, lowering->sources[0], place->at));
}

static gx_status check_types(const gx_inference *inference) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_TENSOR));
    GX_TRY(gx_rule_type(inference, 1, GX_TYPES_SIGNED));
    return gx_rule_type_is(inference, 2, inference->inputs[0]->type);
}

static gx_status read_axis(const gx_inference *inference, size_t *out) {
    return gx_rule_axis(inference, gx_node_int(inference->node, "axis", 0),
                        inference->inputs[0]->rank, out);
}

static size_t checked_axis(const gx_lowering *lowering, int64_t otherwise) {
    int64_t axis = gx_node_int(lowering->node, "axis", otherwise);
    return (size_t)(axis < 0 ? axis + (int64_t)lowering->inputs[0]->rank : axis);
}

/* ---- Gather ---- */

static gx_status infer_gather(const gx_inference *inference) {
    const gx_fact *data = inference->inputs[0];
    const gx_fact *indices = inference->inputs[1];
    size_t axis = 0;
    gx_shape shape = {0};
    GX_TRY(check_types(inference));
    GX_TRY(read_axis(inference, &axis));
    GX_TRY(gx_rule_append(inference, &shape, axis, data->shape));
    GX_TRY(gx_rule_append(inference, &shape, indices->rank, indices->shape));
    GX_TRY(gx_rule_append(inference, &shape, data->rank - axis - 1, data->shape + axis + 1));
    return gx_rule_output(inference, 0, data->type, shape.rank, shape.dims);
}

/* A lone index that is a size and in range makes the gather a plain view. Otherwise NULL. */
static const gx_dim *known_index(gx_algebra *algebra, const gx_fact *indices, const gx_dim *size) {
    if (!indices->elements || !gx_dim_is(gx_fact_count(algebra, indices), 1))
        return NULL;
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    const gx_dim *index = indices->elements[0];
    if (gx_dim_less(algebra, index, zero))
        index = gx_dim_add(algebra, index, size);
    return !gx_dim_less(algebra, index, zero) && gx_dim_less(algebra, index, size) ? index : NULL;
}

static gx_status lower_gather(gx_lowering *lowering) {
    const gx_fact *data = lowering->inputs[0];
    const gx_fact *indices = lowering->inputs[1];
    size_t axis = checked_axis(lowering, 0);
    gx_prim *result = gx_lower_result(lowering, 0);
    address place = {0};
    for (size_t k = 0; k < data->rank; k++)
        if (k != axis)
            place.at[k] = result->index[k < axis ? k : k + indices->rank - 1];
    place.at[axis] = known_index(lowering->algebra, indices, data->shape[axis]);
    if (!place.at[axis])
        set_from_data(lowering, &place, axis, result->index + axis);
    result->body = load_checked(lowering, &place);
    return GX_OK;
}

/* ---- One index for each element ---- */

static gx_status check_element_indices(const gx_inference *inference) {
    const gx_fact *data = inference->inputs[0];
    const gx_fact *indices = inference->inputs[1];
    size_t axis = 0;
    GX_TRY(check_types(inference));
    GX_TRY(read_axis(inference, &axis));
    GX_TRY(gx_rule_rank(inference, 1, data->rank, data->rank));
    for (size_t k = 0; k < data->rank; k++)
        if (k != axis && gx_dim_less(inference->algebra, data->shape[k], indices->shape[k]))
            return gx_rule_refuse(inference, "the indices are longer than the data along axis %zu",
                                  k);
    return GX_OK;
}

static address element_address(gx_lowering *lowering, const gx_dim *const *at) {
    address place = {0};
    for (size_t axis = 0; axis < lowering->inputs[0]->rank; axis++)
        place.at[axis] = at[axis];
    set_from_data(lowering, &place, checked_axis(lowering, 0), at);
    return place;
}

static gx_status infer_gather_elements(const gx_inference *inference) {
    const gx_fact *indices = inference->inputs[1];
    GX_TRY(check_element_indices(inference));
    return gx_rule_output(inference, 0, inference->inputs[0]->type, indices->rank, indices->shape);
}

static gx_status lower_gather_elements(gx_lowering *lowering) {
    gx_prim *result = gx_lower_result(lowering, 0);
    address place = element_address(lowering, result->index);
    result->body = load_checked(lowering, &place);
    return GX_OK;
}

/* ---- A tuple of indices for each slice ---- */

/* The shape of all the slices that the tuples pick. */
static gx_status shape_of_slices(const gx_inference *inference, gx_shape *shape) {
    const gx_fact *data = inference->inputs[0];
    const gx_fact *indices = inference->inputs[1];
    int64_t batch = gx_node_int(inference->node, "batch_dims", 0);
    GX_TRY(check_types(inference));
    if (batch < 0 || batch >= (int64_t)indices->rank || batch >= (int64_t)data->rank)
        return gx_rule_refuse(inference, "both inputs need more than %" PRId64 " axes", batch);
    for (int64_t axis = 0; axis < batch; axis++)
        GX_TRY(gx_rule_size_is(inference, "a batch size of the indices", indices->shape[axis],
                               data->shape[axis]));
    int64_t tuple = gx_dim_pin(inference->algebra, indices->shape[indices->rank - 1]);
    if (tuple > (int64_t)data->rank - batch)
        return gx_rule_refuse(inference,
                              "index tuples of length %" PRId64 " are too long for rank %zu", tuple,
                              data->rank);
    size_t used = (size_t)(batch + tuple);
    GX_TRY(gx_rule_append(inference, shape, indices->rank - 1, indices->shape));
    return gx_rule_append(inference, shape, data->rank - used, data->shape + used);
}

static address tuple_address(gx_lowering *lowering, const gx_dim *const *at) {
    size_t last = lowering->inputs[1]->rank - 1;
    size_t batch = (size_t)gx_node_int(lowering->node, "batch_dims", 0);
    size_t used = batch + (size_t)gx_dim_pin(lowering->algebra, lowering->inputs[1]->shape[last]);
    const gx_dim *index_at[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < last; axis++)
        index_at[axis] = at[axis];
    address place = {0};
    for (size_t axis = 0; axis < lowering->inputs[0]->rank; axis++) {
        if (axis < batch || axis >= used) {
            place.at[axis] = at[axis < batch ? axis : last + axis - used];
            continue;
        }
        index_at[last] = gx_dim_constant(lowering->algebra, (int64_t)(axis - batch));
        set_from_data(lowering, &place, axis, index_at);
    }
    return place;
}

static gx_status infer_gather_nd(const gx_inference *inference) {
    gx_shape shape = {0};
    GX_TRY(shape_of_slices(inference, &shape));
    return gx_rule_output(inference, 0, inference->inputs[0]->type, shape.rank, shape.dims);
}

static gx_status lower_gather_nd(gx_lowering *lowering) {
    gx_prim *result = gx_lower_result(lowering, 0);
    address place = tuple_address(lowering, result->index);
    result->body = load_checked(lowering, &place);
    return GX_OK;
}

/* ---- Scatters ---- */

enum {
    REDUCTION_ADD = 1,
    REDUCTION_MEAN = 5
};

static const char *const reductions[] = {"none", "add", "mul", "max", "min", "mean", NULL};
static const gx_expr_op number_folds[] = {GX_EXPR_ADD, GX_EXPR_ADD, GX_EXPR_MUL, GX_EXPR_MAX,
                                          GX_EXPR_MIN};
static const gx_expr_op bool_folds[] = {GX_EXPR_OR, GX_EXPR_OR, GX_EXPR_AND, GX_EXPR_OR,
                                        GX_EXPR_AND};

static gx_status infer_scatter(const gx_inference *inference, const gx_shape *updates) {
    size_t reduction = 0;
    GX_TRY(gx_rule_shape_is(inference, 2, updates->rank, updates->dims));
    GX_TRY(gx_rule_choice(inference, "reduction", reductions, &reduction));
    if (reduction != 0)
        GX_TRY(gx_rule_type(inference, 0,
                            reduction == REDUCTION_MEAN ? GX_TYPES_NUMBER : GX_TYPES_NUMERIC));
    return gx_infer_same(inference);
}

static gx_status infer_scatter_elements(const gx_inference *inference) {
    gx_shape updates = gx_shape_of(inference->inputs[1]);
    GX_TRY(check_element_indices(inference));
    return infer_scatter(inference, &updates);
}

static gx_status infer_scatter_nd(const gx_inference *inference) {
    gx_shape updates = {0};
    GX_TRY(shape_of_slices(inference, &updates));
    return infer_scatter(inference, &updates);
}

typedef address (*locator)(gx_lowering *, const gx_dim *const *);

/* The data with the updates put in, as `type`. With `counts`, each of both is taken as 1. */
static gx_prim *scatter_as(gx_lowering *lowering, locator locate, size_t reduction, gx_dtype type,
                           bool counts) {
    gx_algebra *algebra = lowering->algebra;
    const gx_fact *data = lowering->inputs[0];
    gx_prim *updates = lowering->sources[2];
    gx_prim_scatter *scatter = GX_NEW(gx_algebra_arena(algebra), gx_prim_scatter);
    const gx_dim *at[GX_MAX_RANK] = {0};
    scatter->update_axis = gx_axis_new(algebra, gx_fact_count(algebra, lowering->inputs[2]));
    if (updates->rank > 0)
        gx_dim_unflatten(algebra, scatter->update_axis.index, updates->shape, updates->rank, at);
    address place = locate(lowering, at);
    scatter->condition = if_valid(lowering, &place, gx_expr_integer(algebra, GX_BOOL, 1));
    scatter->update = counts ? gx_expr_integer(algebra, type, 1)
                             : gx_expr_cast(algebra, type, gx_expr_load(algebra, updates, at));
    scatter->folds = reduction != 0;
    for (size_t axis = 0; axis < data->rank; axis++)
        scatter->target[axis] = place.at[axis];

    gx_prim *result = gx_lower_prim(lowering, GX_PRIM_SCATTER, type, data->rank, data->shape);
    result->body = counts ? scatter->update
                          : gx_expr_cast(algebra, type, gx_lower_operand(lowering, 0, result));
    result->scatter = scatter;
    result->fold = type == GX_BOOL ? bool_folds[reduction] : number_folds[reduction];
    return result;
}

static gx_status lower_scatter_mean(gx_lowering *lowering, locator locate) {
    gx_algebra *algebra = lowering->algebra;
    gx_dtype type = lowering->outputs[0].type;
    if (gx_dtype_is_integer(type) && gx_dtype_bits(type) == 64)
        return gx_lower_decline(lowering, "the sums of a mean would overflow 64 bits");
    type = gx_dtype_is_float(type) ? gx_computing_type(type) : GX_I64;
    gx_prim *sums = scatter_as(lowering, locate, REDUCTION_ADD, type, false);
    gx_prim *counts = scatter_as(lowering, locate, REDUCTION_ADD, GX_I32, true);
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *sum = gx_expr_load(algebra, sums, result->index);
    const gx_expr *count =
        gx_expr_cast(algebra, type, gx_expr_load(algebra, counts, result->index));
    if (type == GX_I64) /* the mean rounds down, but a division toward zero */
        sum = gx_expr_select(algebra, gx_less(algebra, sum, gx_like(algebra, sum, 0)),
                             gx_sub(algebra, sum, gx_affine(algebra, count, 1, -1)), sum);
    result->body = gx_expr_cast(algebra, result->type, gx_div(algebra, sum, count));
    return GX_OK;
}

static gx_status lower_scatter(gx_lowering *lowering, locator locate) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    size_t reduction = 0;
    GX_TRY(gx_rule_choice(&inference, "reduction", reductions, &reduction));
    if (gx_dim_equal_to(algebra, gx_fact_count(algebra, lowering->inputs[2]), 0))
        return gx_lower_alias(lowering);
    if (reduction == REDUCTION_MEAN)
        return lower_scatter_mean(lowering, locate);
    return gx_lower_finish(
        lowering, 0, scatter_as(lowering, locate, reduction, lowering->outputs[0].type, false));
}

static gx_status lower_scatter_elements(gx_lowering *lowering) {
    return lower_scatter(lowering, element_address);
}

static gx_status lower_scatter_nd(gx_lowering *lowering) {
    return lower_scatter(lowering, tuple_address);
}

/* ---- TensorScatter: writing a run of steps into a cache ---- */

static gx_status infer_tensor_scatter(const gx_inference *inference) {
    static const char *const modes[] = {"linear", "circular", NULL};
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    size_t axis = 0;
    size_t mode = 0;
    GX_TRY(gx_rule_choice(inference, "mode", modes, &mode));
    GX_TRY(gx_rule_one_type(inference, 0, 1, GX_TYPES_TENSOR));
    GX_TRY(gx_rule_axis(inference, gx_node_int(inference->node, "axis", -2), shape.rank, &axis));
    if (axis == 0)
        return gx_rule_refuse(inference, "'axis' cannot be the batch axis");
    GX_TRY(gx_rule_rank(inference, 1, shape.rank, shape.rank));
    if (gx_dim_less(inference->algebra, shape.dims[axis], inference->inputs[1]->shape[axis]))
        return gx_rule_refuse(inference, "the update is longer than the cache");
    shape.dims[axis] = inference->inputs[1]->shape[axis];
    GX_TRY(gx_rule_shape_is(inference, 1, shape.rank, shape.dims));
    GX_TRY(gx_rule_type(inference, 2, GX_TYPES_SIGNED));
    GX_TRY(gx_rule_shape_is(inference, 2, 1, shape.dims));
    return gx_infer_same(inference);
}

/* The update where the cache's element is `step` steps into it, and else the cache. */
static const gx_expr *overwrite(gx_lowering *lowering, const gx_prim *result, size_t axis,
                                const gx_dim *step) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *update = lowering->sources[1];
    const gx_expr *fresh = gx_lower_load_along(lowering, update, result->index, axis, step);
    return gx_expr_branch(algebra, gx_expr_index_within(algebra, step, update->shape[axis]), fresh,
                          gx_lower_operand(lowering, 0, result));
}

static gx_status lower_tensor_scatter(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    size_t axis = checked_axis(lowering, -2);
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_dim *capacity = result->shape[axis];
    if (!gx_lower_source(lowering, 2)) {
        result->body = overwrite(lowering, result, axis, result->index[axis]);
        return GX_OK;
    }
    const gx_expr *given =
        gx_expr_cast(algebra, GX_I64, gx_expr_load(algebra, lowering->sources[2], result->index));
    if (gx_node_string_is(lowering->node, "mode", "linear", "circular")) {
        const gx_expr *rest =
            gx_expr_binary(algebra, GX_EXPR_REM, given, gx_expr_index(algebra, GX_I64, capacity));
        const gx_dim *start = gx_lower_data_index(lowering, rest, capacity, true).index;
        const gx_dim *step =
            gx_dim_sub(algebra, gx_dim_add(algebra, result->index[axis], capacity), start);
        result->body = overwrite(lowering, result, axis, gx_dim_mod(algebra, step, capacity));
        return GX_OK;
    }
    const gx_dim *room = gx_dim_sub(algebra, capacity, lowering->inputs[1]->shape[axis]);
    gx_data_index start =
        gx_lower_data_index(lowering, given, gx_dim_affine(algebra, room, 1, 1), false);
    start.site =
        gx_lower_site(lowering, "write index", "puts the update outside a cache of size", capacity);
    const gx_dim *step = gx_dim_sub(algebra, result->index[axis], start.index);
    result->body = gx_lower_checked(lowering, &start, overwrite(lowering, result, axis, step));
    return GX_OK;
}

/* ---- Selections, whose size depends on the data ---- */

static gx_status infer_selection(const gx_inference *inference) {
    size_t axis = 0;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMERIC | GX_TYPES_STRING));
    GX_TRY(gx_rule_type_is(inference, 1, GX_BOOL));
    GX_TRY(gx_rule_rank(inference, 1, 1, 1));
    if (gx_node_attribute(inference->node, "axis", GX_ATTRIBUTE_INTS))
        GX_TRY(read_axis(inference, &axis));
    inference->outputs[0].is_open = true;
    return GX_OK;
}

static gx_status infer_unique(const gx_inference *inference) {
    for (size_t output = 1; output < 4; output++)
        inference->outputs[output].is_open = true;
    return infer_selection(inference);
}

static const gx_op ops[] = {
    {"Gather", 1, {2, 2}, 0, infer_gather, lower_gather},
    {"GatherElements", 11, {2, 2}, 0, infer_gather_elements, lower_gather_elements},
    {"GatherND", 11, {2, 2}, 0, infer_gather_nd, lower_gather_nd},
    {"Scatter", 9, {3, 3}, 0, infer_scatter_elements, lower_scatter_elements},
    {"ScatterElements", 11, {3, 3}, 0, infer_scatter_elements, lower_scatter_elements},
    {"ScatterND", 11, {3, 3}, 0, infer_scatter_nd, lower_scatter_nd},
    {"TensorScatter", 24, {2, 3}, 0, infer_tensor_scatter, lower_tensor_scatter},
    {"Compress", 9, {2, 2}, 0, infer_selection, NULL},
    {"NonZero", 9, {1, 1}, 0, infer_selection, NULL},
    {"Unique", 11, {1, 1}, 0, infer_unique, NULL},
};

const gx_op_family gx_ops_indexing = {"", ops, GX_COUNT(ops)};
