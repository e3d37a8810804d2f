#include "ir/ops/size_arithmetic.h"

#include "ir/ops/slice.h"

/* One element of one output. Every size of a fact with `elements` is a constant. */
typedef struct element {
    const gx_inference *inference;
    gx_algebra *algebra;
    size_t output;
    int64_t position;
    size_t rank;
    int64_t at[GX_MAX_RANK];
} element;

/* Both kinds of rule give NULL for an element that is better computed by running the node. */
typedef const gx_dim *(*element_rule)(const element *where);
typedef const gx_dim *(*pair_rule)(gx_algebra *algebra, const gx_dim *left, const gx_dim *right);

static const gx_dim *truth(gx_algebra *algebra, bool holds) {
    return gx_dim_constant(algebra, holds);
}

static bool is_negative(gx_algebra *algebra, const gx_dim *dim) {
    return gx_dim_less(algebra, dim, gx_dim_constant(algebra, 0));
}

static const gx_dim *element_at(const gx_fact *fact, const int64_t *at) {
    int64_t position = 0;
    for (size_t axis = 0; axis < fact->rank; axis++) {
        int64_t size = fact->shape[axis]->constant;
        position = position * size + (size == 1 ? 0 : at[axis]);
    }
    return fact->elements[position];
}

static const gx_dim *operand(const element *where, size_t input) {
    const gx_fact *fact = where->inference->inputs[input];
    return element_at(fact, where->at + where->rank - fact->rank);
}

static size_t axis_of(const element *where) {
    int64_t axis = gx_node_int(where->inference->node, "axis", 0);
    return (size_t)(axis < 0 ? axis + (int64_t)where->inference->inputs[0]->rank : axis);
}

/* ---- Shapes and movement ---- */

static const gx_dim *fold_shape(const element *where) {
    const gx_fact *data = where->inference->inputs[0];
    int64_t start = gx_node_int(where->inference->node, "start", 0);
    if (start < 0)
        start = gx_max(start + (int64_t)data->rank, 0);
    return data->shape[start + where->position];
}

static const gx_dim *fold_size(const element *where) {
    return gx_fact_count(where->algebra, where->inference->inputs[0]);
}

static const gx_dim *fold_has_element(const element *where) {
    const gx_fact *optional = gx_rule_input(where->inference, 0);
    return truth(where->algebra, optional && optional->type != GX_NONE);
}

static const gx_dim *fold_same(const element *where) {
    return where->inference->inputs[0]->elements[where->position];
}

static const gx_dim *fold_cast(const element *where) {
    const gx_dim *value = fold_same(where);
    if (where->inference->outputs[0].type == GX_BOOL)
        return truth(where->algebra, !gx_dim_equal_to(where->algebra, value, 0));
    return value;
}

static const gx_dim *fold_expand(const element *where) {
    return operand(where, 0);
}

static const gx_dim *fold_fill(const element *where) {
    const gx_tensor *value =
        gx_node_attribute(where->inference->node, "value", GX_ATTRIBUTE_TENSOR)->tensor;
    return gx_dim_constant(where->algebra, gx_element_integer(value->type, value->data, 0));
}

static const gx_dim *fold_range(const element *where) {
    const gx_fact *const *inputs = where->inference->inputs;
    return gx_dim_add(where->algebra, inputs[0]->elements[0],
                      gx_dim_affine(where->algebra, inputs[2]->elements[0], where->position, 0));
}

static const gx_dim *fold_gather(const element *where) {
    const gx_fact *data = where->inference->inputs[0];
    const gx_fact *indices = where->inference->inputs[1];
    size_t axis = axis_of(where);
    int64_t size = data->shape[axis]->constant;
    int64_t index = 0;
    if (!gx_dim_is_constant(element_at(indices, where->at + axis), &index) || index < -size ||
        index >= size)
        return NULL;
    int64_t at[GX_MAX_RANK] = {0};
    for (size_t k = 0; k < data->rank; k++)
        if (k != axis)
            at[k] = where->at[k < axis ? k : k + indices->rank - 1];
    at[axis] = index < 0 ? index + size : index;
    return element_at(data, at);
}

static const gx_dim *fold_slice(const element *where) {
    gx_slice slice;
    if (gx_slice_read(where->inference, &slice) != GX_OK)
        return NULL;
    int64_t at[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < where->rank; axis++)
        at[axis] =
            gx_dim_pin(where->algebra, slice.start[axis]) + where->at[axis] * slice.step[axis];
    return element_at(where->inference->inputs[0], at);
}

static const gx_dim *fold_split(const element *where) {
    element moved = *where;
    size_t axis = axis_of(where);
    for (size_t part = 0; part < where->output; part++)
        moved.at[axis] += gx_dim_pin(where->algebra, where->inference->outputs[part].shape[axis]);
    return operand(&moved, 0);
}

static const gx_dim *fold_concat(const element *where) {
    const gx_fact *const *parts = where->inference->inputs;
    element moved = *where;
    size_t axis = axis_of(where);
    size_t part = 0;
    while (moved.at[axis] >= parts[part]->shape[axis]->constant)
        moved.at[axis] -= parts[part++]->shape[axis]->constant;
    return operand(&moved, part);
}

static const gx_dim *fold_transpose(const element *where) {
    int64_t at[GX_MAX_RANK] = {0};
    int64_t rank = (int64_t)where->rank;
    for (int64_t axis = 0; axis < rank; axis++) {
        int64_t from =
            gx_node_int_at(where->inference->node, "perm", (size_t)axis, rank - 1 - axis);
        at[from < 0 ? from + rank : from] = where->at[axis];
    }
    return element_at(where->inference->inputs[0], at);
}

static const gx_dim *fold_tile(const element *where) {
    element moved = *where;
    for (size_t axis = 0; axis < where->rank; axis++)
        moved.at[axis] %= where->inference->inputs[0]->shape[axis]->constant;
    return operand(&moved, 0);
}

/* ---- Arithmetic ---- */

static const gx_dim *negate(gx_algebra *algebra, const gx_dim *dim) {
    return gx_dim_affine(algebra, dim, -1, 0);
}

static const gx_dim *magnitude(gx_algebra *algebra, const gx_dim *dim) {
    return is_negative(algebra, dim) ? negate(algebra, dim) : dim;
}

static const gx_dim *fold_neg(const element *where) {
    return negate(where->algebra, fold_same(where));
}

static const gx_dim *fold_abs(const element *where) {
    return magnitude(where->algebra, fold_same(where));
}

static const gx_dim *fold_not(const element *where) {
    return gx_dim_affine(where->algebra, fold_same(where), -1, 1);
}

static const gx_dim *fold_where(const element *where) {
    return operand(where, gx_dim_equal_to(where->algebra, operand(where, 0), 0) ? 2 : 1);
}

/* Toward zero. */
static const gx_dim *divide(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    if (gx_dim_equal_to(algebra, right, 0))
        return NULL;
    const gx_dim *quotient =
        gx_dim_div(algebra, magnitude(algebra, left), magnitude(algebra, right));
    return is_negative(algebra, left) == is_negative(algebra, right) ? quotient
                                                                     : negate(algebra, quotient);
}

static const gx_dim *fold_mod(const element *where) {
    gx_algebra *algebra = where->algebra;
    const gx_dim *left = operand(where, 0);
    const gx_dim *right = operand(where, 1);
    if (gx_dim_equal_to(algebra, right, 0))
        return NULL;
    bool follows_left = gx_node_int(where->inference->node, "fmod", 0) != 0;
    bool flips = is_negative(algebra, follows_left ? left : right);
    const gx_dim *rest =
        gx_dim_mod(algebra, flips ? negate(algebra, left) : left, magnitude(algebra, right));
    return flips ? negate(algebra, rest) : rest;
}

/* A guard keeps the result a plain size, which later sizes can then be seen to equal. */
static const gx_dim *lesser(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    return gx_dim_less(algebra, right, left) ? right : left;
}

static const gx_dim *greater(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    return gx_dim_less(algebra, left, right) ? right : left;
}

static const gx_dim *is_equal(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    return truth(algebra, gx_dim_equal(algebra, left, right));
}

static const gx_dim *differs(gx_algebra *algebra, const gx_dim *left, const gx_dim *right) {
    return truth(algebra, !gx_dim_equal(algebra, left, right));
}

static const gx_dim *is_less(gx_algebra *algebra, const gx_dim *first, const gx_dim *second) {
    return truth(algebra, gx_dim_less(algebra, first, second));
}

static const gx_dim *is_greater(gx_algebra *algebra, const gx_dim *first, const gx_dim *second) {
    return truth(algebra, gx_dim_less(algebra, second, first));
}

static const gx_dim *is_at_most(gx_algebra *algebra, const gx_dim *first, const gx_dim *second) {
    return truth(algebra, !gx_dim_less(algebra, second, first));
}

static const gx_dim *is_at_least(gx_algebra *algebra, const gx_dim *first, const gx_dim *second) {
    return truth(algebra, !gx_dim_less(algebra, first, second));
}

static const gx_dim *fold_clip(const element *where) {
    const gx_fact *low = gx_rule_input(where->inference, 1);
    const gx_fact *high = gx_rule_input(where->inference, 2);
    if (where->inference->node->opset < 11)
        return NULL;
    const gx_dim *value = fold_same(where);
    if (low)
        value = greater(where->algebra, value, low->elements[0]);
    return high ? lesser(where->algebra, value, high->elements[0]) : value;
}

static const gx_dim *fold_inputs(const element *where, pair_rule combine) {
    const gx_dim *value = operand(where, 0);
    for (size_t input = 1; value && gx_rule_input(where->inference, input); input++)
        value = combine(where->algebra, value, operand(where, input));
    return value;
}

/* Only a reduction of all the elements to one. */
static const gx_dim *fold_elements(const element *where, pair_rule combine) {
    const gx_fact *data = where->inference->inputs[0];
    int64_t count = gx_fact_count(where->algebra, data)->constant;
    if (count == 0 || !gx_dim_is(gx_fact_count(where->algebra, where->inference->outputs), 1))
        return NULL;
    const gx_dim *value = data->elements[0];
    for (int64_t i = 1; i < count; i++)
        value = combine(where->algebra, value, data->elements[i]);
    return value;
}

typedef struct folding {
    const char *name;
    element_rule rule;
    pair_rule across_inputs;
    pair_rule across_elements;
} folding;

static const folding foldings[] = {
    {"Shape", fold_shape},
    {"Size", fold_size},
    {"OptionalHasElement", fold_has_element},
    {"Identity", fold_same},
    {"Reshape", fold_same},
    {"Flatten", fold_same},
    {"Squeeze", fold_same},
    {"Unsqueeze", fold_same},
    {"Cast", fold_cast},
    {"CastLike", fold_cast},
    {"Expand", fold_expand},
    {"ConstantOfShape", fold_fill},
    {"Range", fold_range},
    {"Gather", fold_gather},
    {"Slice", fold_slice},
    {"Split", fold_split},
    {"Concat", fold_concat},
    {"Transpose", fold_transpose},
    {"Tile", fold_tile},
    {"Neg", fold_neg},
    {"Abs", fold_abs},
    {"Not", fold_not},
    {"Where", fold_where},
    {"Mod", fold_mod},
    {"Clip", fold_clip},
    {"Add", .across_inputs = gx_dim_add},
    {"Sum", .across_inputs = gx_dim_add},
    {"Sub", .across_inputs = gx_dim_sub},
    {"Mul", .across_inputs = gx_dim_mul},
    {"Div", .across_inputs = divide},
    {"Min", .across_inputs = lesser},
    {"Max", .across_inputs = greater},
    {"And", .across_inputs = lesser},
    {"Or", .across_inputs = greater},
    {"Xor", .across_inputs = differs},
    {"Equal", .across_inputs = is_equal},
    {"Less", .across_inputs = is_less},
    {"Greater", .across_inputs = is_greater},
    {"LessOrEqual", .across_inputs = is_at_most},
    {"GreaterOrEqual", .across_inputs = is_at_least},
    {"ReduceSum", .across_elements = gx_dim_add},
    {"ReduceProd", .across_elements = gx_dim_mul},
    {"ReduceMin", .across_elements = lesser},
    {"ReduceMax", .across_elements = greater},
};

static const folding *find_folding(const gx_node *node) {
    /* Before opset 7, `broadcast` lines operands up in another way. */
    if (node->domain[0] || gx_node_int(node, "broadcast", 0))
        return NULL;
    for (size_t row = 0; row < GX_COUNT(foldings); row++)
        if (gx_node_is(node, foldings[row].name))
            return &foldings[row];
    return NULL;
}

/* Whether the type holds the value. A uint64 with its top bit set looks negative, and fails. */
static bool fits(gx_algebra *algebra, const gx_dim *value, gx_dtype type) {
    if (type == GX_I64)
        return true;
    if (type == GX_U64)
        return !is_negative(algebra, value);
    const gx_dim *lowest = gx_dim_constant(algebra, (int64_t)gx_dtype_lowest(type));
    return !gx_dim_less(algebra, value, lowest) &&
           gx_dim_at_most(algebra, value, (int64_t)gx_dtype_highest(type));
}

static bool is_made_of_sizes(gx_algebra *algebra, const gx_fact *fact) {
    if (!fact->elements)
        return false;
    int64_t count = fact->type == GX_U64 ? gx_fact_count(algebra, fact)->constant : 0;
    for (int64_t i = 0; i < count; i++)
        if (!fits(algebra, fact->elements[i], GX_U64))
            return false;
    return true;
}

static bool knows_inputs(const gx_inference *inference) {
    if (inference->node->op->traits & GX_OP_SHAPE_ONLY)
        return true;
    size_t count = gx_node_is(inference->node, "CastLike") ? 1 : inference->node->input_count;
    for (size_t input = 0; input < count; input++)
        if (inference->inputs[input] &&
            !is_made_of_sizes(inference->algebra, inference->inputs[input]))
            return false;
    return true;
}

static const gx_dim *fold_element(const folding *how, const element *where) {
    if (how->across_inputs)
        return fold_inputs(where, how->across_inputs);
    if (how->across_elements)
        return fold_elements(where, how->across_elements);
    return how->rule(where);
}

static const gx_dim *const *fold_output(const gx_inference *inference, const folding *how,
                                        size_t output) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *fact = &inference->outputs[output];
    int64_t count = gx_fact_count(algebra, fact)->constant;
    const gx_dim **elements =
        GX_NEW_ARRAY(gx_algebra_arena(algebra), const gx_dim *, (size_t)count + 1);
    element where = {inference, algebra, output, .rank = fact->rank};
    for (; where.position < count; where.position++) {
        int64_t rest = where.position;
        for (size_t axis = fact->rank; axis-- > 0; rest /= fact->shape[axis]->constant)
            where.at[axis] = rest % fact->shape[axis]->constant;
        const gx_dim *value = fold_element(how, &where);
        if (!value || !fits(algebra, value, fact->type))
            return NULL;
        (void)gx_dim_value(algebra, value); /* notes an overflow at the current sizes */
        elements[where.position] = value;
    }
    return elements;
}

void gx_fold_sizes(const gx_inference *inference) {
    if (!gx_fact_can_have_elements(&inference->outputs[0]))
        return;
    const folding *how = find_folding(inference->node);
    if (!how || !knows_inputs(inference))
        return;
    for (size_t output = 0; output < inference->node->output_count; output++) {
        if (!gx_fact_can_have_elements(&inference->outputs[output]))
            continue;
        const gx_dim *const *elements = fold_output(inference, how, output);
        if (!gx_algebra_take_overflow(inference->algebra))
            inference->outputs[output].elements = elements;
    }
}
