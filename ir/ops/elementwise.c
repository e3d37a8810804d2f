/* Arithmetic, comparisons and logic, element by element. */
#include "ir/ops/families.h"
#include "ir/ops/lower.h"

#include <math.h>

/* The most operands that one map of a variadic reads, so that fusion can keep to a limit. */
enum {
    CHAIN_LINK = 4
};

/* An operator that is one operation on expressions. */
typedef struct operation {
    const char *name;
    gx_expr_op op;
    bool swaps;
} operation;

static const operation operations[] = {
    {"Abs", GX_EXPR_ABS},
    {"Neg", GX_EXPR_NEG},
    {"Not", GX_EXPR_NOT},
    {"BitwiseNot", GX_EXPR_NOT},
    {"IsNaN", GX_EXPR_IS_NAN},
    {"Floor", GX_EXPR_FLOOR},
    {"Ceil", GX_EXPR_CEIL},
    {"Round", GX_EXPR_ROUND},
    {"Sqrt", GX_EXPR_SQRT},
    {"Exp", GX_EXPR_EXP},
    {"Expm1", GX_EXPR_EXPM1},
    {"Log", GX_EXPR_LOG},
    {"Log1p", GX_EXPR_LOG1P},
    {"Erf", GX_EXPR_ERF},
    {"Sin", GX_EXPR_SIN},
    {"Cos", GX_EXPR_COS},
    {"Tan", GX_EXPR_TAN},
    {"Asin", GX_EXPR_ASIN},
    {"Acos", GX_EXPR_ACOS},
    {"Atan", GX_EXPR_ATAN},
    {"Sinh", GX_EXPR_SINH},
    {"Cosh", GX_EXPR_COSH},
    {"Tanh", GX_EXPR_TANH},
    {"Asinh", GX_EXPR_ASINH},
    {"Acosh", GX_EXPR_ACOSH},
    {"Atanh", GX_EXPR_ATANH},
    {"Add", GX_EXPR_ADD},
    {"Sub", GX_EXPR_SUB},
    {"Mul", GX_EXPR_MUL},
    {"And", GX_EXPR_AND},
    {"Or", GX_EXPR_OR},
    {"Xor", GX_EXPR_XOR},
    {"BitwiseAnd", GX_EXPR_AND},
    {"BitwiseOr", GX_EXPR_OR},
    {"BitwiseXor", GX_EXPR_XOR},
    {"Equal", GX_EXPR_EQUAL},
    {"Less", GX_EXPR_LESS},
    {"LessOrEqual", GX_EXPR_LESS_EQUAL},
    {"Greater", GX_EXPR_LESS, true},
    {"GreaterOrEqual", GX_EXPR_LESS_EQUAL, true},
    {"Sum", GX_EXPR_ADD},
    {"Mean", GX_EXPR_ADD},
    {"Min", GX_EXPR_MIN},
    {"Max", GX_EXPR_MAX},
};

static const operation *operation_of(const gx_node *node) {
    size_t row = 0;
    while (row + 1 < GX_COUNT(operations) && !gx_node_is(node, operations[row].name))
        row++;
    return &operations[row];
}

/* Before opset 7 the second operand may line up with any axis of the first. This gives the number
 * of axes that then follow it, which is negative where it does not fit. */
static int64_t axes_after(const gx_node *node, const gx_fact *const *inputs) {
    if (node->opset >= 7 || !gx_node_has_input(node, 1) || inputs[1]->rank == 0)
        return 0;
    int64_t rank = (int64_t)inputs[0]->rank;
    int64_t spare = rank - (int64_t)inputs[1]->rank;
    if (gx_node_is(node, "PRelu"))
        return inputs[1]->rank == 1 && rank > 1 ? rank - 2 : 0;
    if (!gx_node_int(node, "broadcast", 0))
        return 0;
    int64_t axis = gx_node_int(node, "axis", spare);
    if (axis < -rank || axis > rank)
        return -1;
    return spare - (axis < 0 ? axis + rank : axis);
}

static gx_status infer_broadcast(const gx_inference *inference, gx_dtype type) {
    const gx_dim *one = gx_dim_constant(inference->algebra, 1);
    int64_t padding = axes_after(inference->node, inference->inputs);
    if (padding < 0)
        return gx_rule_refuse(inference, "input 1 does not fit into input 0 at 'axis'");
    gx_shape shape = {0};
    for (size_t input = 0; gx_rule_input(inference, input); input++) {
        gx_shape own = gx_shape_of(inference->inputs[input]);
        for (int64_t i = 0; input == 1 && i < padding; i++)
            GX_TRY(gx_rule_append(inference, &own, 1, &one));
        GX_TRY(gx_rule_broadcast(inference, &shape, own.rank, own.dims));
    }
    return gx_rule_output(inference, 0, type, shape.rank, shape.dims);
}

static gx_status infer_among(const gx_inference *inference, unsigned classes) {
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, classes));
    return infer_broadcast(inference, inference->inputs[0]->type);
}

static gx_status infer_test(const gx_inference *inference, unsigned classes) {
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, classes));
    return infer_broadcast(inference, GX_BOOL);
}

static gx_status infer_arithmetic(const gx_inference *inference) {
    return infer_among(inference, GX_TYPES_NUMBER);
}

static gx_status infer_logic(const gx_inference *inference) {
    return infer_among(inference, GX_TYPES_BOOL);
}

static gx_status infer_bitwise(const gx_inference *inference) {
    return infer_among(inference, GX_TYPES_INTEGER);
}

static gx_status infer_equal(const gx_inference *inference) {
    return infer_test(inference, GX_TYPES_NUMERIC | GX_TYPES_STRING);
}

static gx_status infer_order(const gx_inference *inference) {
    return infer_test(inference, GX_TYPES_NUMBER);
}

static gx_status infer_float_test(const gx_inference *inference) {
    return infer_test(inference, GX_TYPES_FLOAT);
}

static gx_status infer_variadic(const gx_inference *inference) {
    GX_TRY(gx_rule_all_given(inference));
    if (gx_node_is(inference->node, "Mean"))
        return infer_among(inference, GX_TYPES_FLOAT);
    return infer_arithmetic(inference);
}

static gx_status infer_shift(const gx_inference *inference) {
    if (!gx_node_string_is(inference->node, "direction", "", "LEFT") &&
        !gx_node_string_is(inference->node, "direction", "", "RIGHT"))
        return gx_rule_refuse(inference, "the attribute 'direction' must be LEFT or RIGHT");
    return infer_among(inference,
                       inference->node->opset < 28 ? GX_TYPES_UNSIGNED : GX_TYPES_INTEGER);
}

static gx_status infer_mod(const gx_inference *inference) {
    if (inference->node->opset < 28 && gx_dtype_is_float(inference->inputs[0]->type) &&
        !gx_node_int(inference->node, "fmod", 0))
        return gx_rule_refuse(inference,
                              "the attribute 'fmod' must be 1 for floats before opset 28");
    return infer_arithmetic(inference);
}

static gx_status infer_pow(const gx_inference *inference) {
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_NUMBER));
    GX_TRY(gx_rule_type(inference, 1, GX_TYPES_NUMBER));
    return infer_broadcast(inference, inference->inputs[0]->type);
}

static gx_status infer_where(const gx_inference *inference) {
    GX_TRY(gx_rule_type_is(inference, 0, GX_BOOL));
    GX_TRY(gx_rule_one_type(inference, 1, 2, GX_TYPES_TENSOR));
    return infer_broadcast(inference, inference->inputs[1]->type);
}

static gx_status lower_unary(gx_lowering *lowering) {
    gx_prim *result = gx_lower_result(lowering, 0);
    result->body = gx_expr_unary(lowering->algebra, operation_of(lowering->node)->op,
                                 gx_lower_operand(lowering, 0, result));
    return GX_OK;
}

typedef struct pair {
    gx_prim *result;
    const gx_expr *left;
    const gx_expr *right;
} pair;

static pair load_pair(gx_lowering *lowering) {
    gx_prim *result = gx_lower_result(lowering, 0);
    size_t rank = result->rank - (size_t)axes_after(lowering->node, lowering->inputs);
    return (pair){result, gx_lower_operand(lowering, 0, result),
                  gx_lower_load_broadcast(lowering, lowering->sources[1], rank, result->index)};
}

static gx_status lower_binary(gx_lowering *lowering) {
    const operation *how = operation_of(lowering->node);
    pair both = load_pair(lowering);
    both.result->body =
        gx_expr_binary(lowering->algebra, how->op, how->swaps ? both.right : both.left,
                       how->swaps ? both.left : both.right);
    return GX_OK;
}

static gx_status lower_variadic(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    const gx_fact *output = &lowering->outputs[0];
    size_t count = lowering->node->input_count;
    gx_prim *so_far = lowering->sources[0];
    for (size_t next = 1; next < count;) {
        size_t end = next + CHAIN_LINK - 1 < count ? next + CHAIN_LINK - 1 : count;
        gx_dtype type = end == count ? output->type : gx_computing_type(output->type);
        gx_prim *link = gx_lower_map(lowering, type, output->rank, output->shape);
        link->body = gx_lower_load_broadcast(lowering, so_far, link->rank, link->index);
        for (; next < end; next++)
            link->body = gx_expr_binary(algebra, operation_of(lowering->node)->op, link->body,
                                        gx_lower_operand(lowering, next, link));
        so_far = link;
    }
    if (count > 1 && gx_node_is(lowering->node, "Mean"))
        so_far->body = gx_div(algebra, so_far->body, gx_like(algebra, so_far->body, (double)count));
    return gx_lower_finish(lowering, 0, so_far);
}

static gx_dtype unsigned_twin(gx_dtype type) {
    size_t bits = gx_dtype_bits(type);
    if (bits <= 16)
        return bits == 8 ? GX_U8 : GX_U16;
    return bits == 32 ? GX_U32 : GX_U64;
}

/* Shifts work on unsigned bits, where a negative count is too large. Inverting a negative number
 * before and after a right shift fills it with ones. */
static gx_status lower_shift(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    bool is_left = gx_node_string_is(lowering->node, "direction", "", "LEFT");
    pair both = load_pair(lowering);
    gx_dtype type = unsigned_twin(both.left->type);
    const gx_expr *bits = gx_expr_cast(algebra, type, both.left);
    const gx_expr *count = gx_expr_cast(algebra, type, both.right);
    gx_expr_op op = is_left ? GX_EXPR_SHIFT_LEFT : GX_EXPR_SHIFT_RIGHT;
    const gx_expr *shifted = gx_expr_binary(algebra, op, bits, count);
    if (!is_left && gx_dtype_is_signed(both.left->type))
        shifted = gx_expr_select(
            algebra, gx_less(algebra, both.left, gx_like(algebra, both.left, 0)),
            gx_not(algebra, gx_expr_binary(algebra, op, gx_not(algebra, bits), count)), shifted);
    both.result->body = gx_expr_cast(algebra, both.left->type, shifted);
    return GX_OK;
}

static bool may_hold_zero(gx_algebra *algebra, const gx_fact *fact) {
    if (!fact->data && !fact->elements)
        return true;
    for (int64_t left = gx_dim_value(algebra, gx_fact_count(algebra, fact)); left-- > 0;)
        if (fact->elements ? gx_dim_equal_to(algebra, fact->elements[left], 0)
                           : gx_fact_real(algebra, fact, left) == 0)
            return true;
    return false;
}

/* `result`, or a fault where an integer divisor is 0. */
static const gx_expr *check_divisor(gx_lowering *lowering, pair both, const gx_expr *result) {
    gx_algebra *algebra = lowering->algebra;
    if (gx_dtype_is_float(result->type) || !may_hold_zero(algebra, lowering->inputs[1]))
        return result;
    const gx_fault_site *site =
        gx_lower_site(lowering, "the divisor is", "in an integer division", NULL);
    const gx_expr *fault =
        gx_expr_fault(algebra, result->type, site, gx_expr_integer(algebra, GX_I64, 0));
    return gx_expr_branch(algebra, gx_equal(algebra, both.right, gx_like(algebra, both.right, 0)),
                          fault, result);
}

static gx_status lower_div(gx_lowering *lowering) {
    pair both = load_pair(lowering);
    both.result->body =
        check_divisor(lowering, both, gx_div(lowering->algebra, both.left, both.right));
    return GX_OK;
}

/* Gives a float remainder, even a zero, the sign of the divisor. */
static const gx_expr *floored_remainder(gx_algebra *algebra, const gx_expr *rest,
                                        const gx_expr *divisor) {
    const gx_expr *zero = gx_like(algebra, rest, 0);
    const gx_expr *is_negative = gx_less(algebra, divisor, zero);
    const gx_expr *wraps =
        gx_expr_binary(algebra, GX_EXPR_XOR, gx_less(algebra, rest, zero), is_negative);
    return gx_expr_select(algebra, gx_equal(algebra, rest, zero),
                          gx_expr_select(algebra, is_negative, gx_like(algebra, rest, -0.0), zero),
                          gx_expr_select(algebra, wraps, gx_add(algebra, rest, divisor), rest));
}

static gx_status lower_mod(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    pair both = load_pair(lowering);
    const gx_expr *rest = gx_expr_binary(algebra, GX_EXPR_REM, both.left, both.right);
    if (gx_dtype_is_float(rest->type) && !gx_node_int(lowering->node, "fmod", 0))
        rest = floored_remainder(algebra, rest, both.right);
    if (gx_dtype_is_signed(rest->type) && !gx_node_int(lowering->node, "fmod", 0)) {
        const gx_expr *zero = gx_like(algebra, rest, 0);
        const gx_expr *signs_differ =
            gx_less(algebra, gx_expr_binary(algebra, GX_EXPR_XOR, rest, both.right), zero);
        const gx_expr *wraps =
            gx_and(algebra, signs_differ, gx_not(algebra, gx_equal(algebra, rest, zero)));
        rest = gx_expr_select(algebra, wraps, gx_add(algebra, rest, both.right), rest);
    }
    both.result->body = check_divisor(lowering, both, rest);
    return GX_OK;
}

/* As pow(x, 0.5), which is +0 for -0 and +inf for -inf. */
static const gx_expr *half_power(gx_algebra *algebra, const gx_expr *base) {
    const gx_expr *is_edge = gx_or(algebra, gx_equal(algebra, base, gx_like(algebra, base, 0)),
                                   gx_equal(algebra, base, gx_like(algebra, base, -INFINITY)));
    return gx_sqrt(algebra, gx_expr_select(algebra, is_edge, gx_abs(algebra, base), base));
}

/* NULL for an exponent that needs the general function. */
static const gx_expr *small_power(gx_algebra *algebra, const gx_expr *base, double exponent) {
    bool is_float = gx_dtype_is_float(base->type);
    if (is_float && (exponent == -1 || exponent == -0.5))
        return gx_div(algebra, gx_like(algebra, base, 1), small_power(algebra, base, -exponent));
    if (is_float && exponent == 0.5)
        return half_power(algebra, base);
    if (exponent == 1)
        return base;
    if (exponent != 2 && exponent != 3 && exponent != 4)
        return NULL;
    const gx_expr *square = gx_mul(algebra, base, base);
    return exponent == 2 ? square : gx_mul(algebra, square, exponent == 3 ? base : square);
}

/* An integer result is cut toward zero, so a float exponent needs all the digits there are. */
static gx_dtype power_type(gx_dtype base, gx_dtype exponent) {
    if (base == exponent)
        return base;
    if (gx_dtype_is_float(base))
        return exponent == GX_F64 ? GX_F64 : base;
    return gx_dtype_is_float(exponent) ? GX_F64 : GX_I64;
}

static gx_status lower_pow(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    const gx_tensor *exponent = lowering->inputs[1]->data;
    pair both = load_pair(lowering);
    bool wraps_alike = gx_dtype_is_float(both.left->type) || !gx_dtype_is_float(both.right->type);
    if (exponent && gx_tensor_count(exponent) == 1 && wraps_alike)
        both.result->body =
            small_power(algebra, both.left, gx_element_real(exponent->type, exponent->data, 0));
    if (both.result->body)
        return GX_OK;
    gx_dtype type = power_type(both.left->type, both.right->type);
    const gx_expr *power =
        gx_expr_binary(algebra, GX_EXPR_POW, gx_expr_cast(algebra, type, both.left),
                       gx_expr_cast(algebra, type, both.right));
    both.result->body = gx_expr_cast(algebra, both.result->type, power);
    return GX_OK;
}

static gx_status lower_prelu(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    pair both = load_pair(lowering);
    const gx_expr *is_negative = gx_less(algebra, both.left, gx_like(algebra, both.left, 0));
    both.result->body =
        gx_expr_select(algebra, is_negative, gx_mul(algebra, both.left, both.right), both.left);
    return GX_OK;
}

static gx_status lower_where(gx_lowering *lowering) {
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *condition = gx_lower_operand(lowering, 0, result);
    const gx_expr *then = gx_lower_operand(lowering, 1, result);
    const gx_expr *otherwise = gx_lower_operand(lowering, 2, result);
    result->body = gx_expr_select(lowering->algebra, condition, then, otherwise);
    return GX_OK;
}

static gx_status lower_is_inf(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *result = gx_lower_result(lowering, 0);
    const gx_expr *value = gx_lower_operand(lowering, 0, result);
    result->body = gx_expr_integer(algebra, GX_BOOL, 0);
    if (gx_node_int(lowering->node, "detect_positive", 1))
        result->body = gx_equal(algebra, value, gx_like(algebra, value, INFINITY));
    if (gx_node_int(lowering->node, "detect_negative", 1))
        result->body = gx_or(algebra, result->body,
                             gx_equal(algebra, value, gx_like(algebra, value, -INFINITY)));
    return GX_OK;
}

static const gx_op ops[] = {
    {"Abs", 1, {1, 1}, 0, gx_infer_same_number, lower_unary},
    {"Neg", 1, {1, 1}, 0, gx_infer_same_number, lower_unary},
    {"Not", 1, {1, 1}, 0, infer_logic, lower_unary},
    {"BitwiseNot", 18, {1, 1}, 0, infer_bitwise, lower_unary},
    {"IsNaN", 9, {1, 1}, 0, infer_float_test, lower_unary},
    {"Floor", 1, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Ceil", 1, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Round", 11, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Sqrt", 1, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Exp", 1, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Expm1", 29, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Log", 1, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Log1p", 29, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Erf", 9, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Sin", 7, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Cos", 7, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Tan", 7, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Asin", 7, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Acos", 7, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Atan", 7, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Sinh", 9, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Cosh", 9, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Tanh", 1, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Asinh", 9, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Acosh", 9, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Atanh", 9, {1, 1}, 0, gx_infer_same_float, lower_unary},
    {"Add", 1, {2, 2}, 0, infer_arithmetic, lower_binary},
    {"Sub", 1, {2, 2}, 0, infer_arithmetic, lower_binary},
    {"Mul", 1, {2, 2}, 0, infer_arithmetic, lower_binary},
    {"Div", 1, {2, 2}, 0, infer_arithmetic, lower_div},
    {"And", 1, {2, 2}, 0, infer_logic, lower_binary},
    {"Or", 1, {2, 2}, 0, infer_logic, lower_binary},
    {"Xor", 1, {2, 2}, 0, infer_logic, lower_binary},
    {"BitwiseAnd", 18, {2, 2}, 0, infer_bitwise, lower_binary},
    {"BitwiseOr", 18, {2, 2}, 0, infer_bitwise, lower_binary},
    {"BitwiseXor", 18, {2, 2}, 0, infer_bitwise, lower_binary},
    {"Equal", 1, {2, 2}, 0, infer_equal, lower_binary},
    {"Less", 1, {2, 2}, 0, infer_order, lower_binary},
    {"LessOrEqual", 12, {2, 2}, 0, infer_order, lower_binary},
    {"Greater", 1, {2, 2}, 0, infer_order, lower_binary},
    {"GreaterOrEqual", 12, {2, 2}, 0, infer_order, lower_binary},
    {"Sum", 1, {1, GX_VARIADIC}, 0, infer_variadic, lower_variadic},
    {"Mean", 1, {1, GX_VARIADIC}, 0, infer_variadic, lower_variadic},
    {"Min", 1, {1, GX_VARIADIC}, 0, infer_variadic, lower_variadic},
    {"Max", 1, {1, GX_VARIADIC}, 0, infer_variadic, lower_variadic},
    {"BitShift", 11, {2, 2}, 0, infer_shift, lower_shift},
    {"Mod", 10, {2, 2}, 0, infer_mod, lower_mod},
    {"Pow", 1, {2, 2}, 0, infer_pow, lower_pow},
    {"PRelu", 1, {2, 2}, 0, infer_arithmetic, lower_prelu},
    {"Where", 9, {3, 3}, 0, infer_where, lower_where},
    {"IsInf", 10, {1, 1}, 0, infer_float_test, lower_is_inf},
};

const gx_op_family gx_ops_elementwise = {"", ops, GX_COUNT(ops)};
