/* Operators that combine broadcast operands, element by element. */
#include "backends/cpu_ref/support.h"

#include <math.h>
#include <string.h>

typedef enum action {
    ADD,
    SUBTRACT,
    MULTIPLY,
    DIVIDE,
    REMAINDER,
    MODULO,
    POWER,
    LEAK,
    LEAST,
    GREATEST,
    AND,
    OR,
    XOR,
    SHIFT_LEFT,
    SHIFT_RIGHT
} action;

static const struct {
    const char *name;
    action action;
} actions[] = {
    {"Add", ADD},      {"Sum", ADD},        {"Mean", ADD},     {"Sub", SUBTRACT},
    {"Mul", MULTIPLY}, {"Div", DIVIDE},     {"Pow", POWER},    {"PRelu", LEAK},
    {"Min", LEAST},    {"Max", GREATEST},   {"And", AND},      {"Or", OR},
    {"Xor", XOR},      {"BitwiseAnd", AND}, {"BitwiseOr", OR}, {"BitwiseXor", XOR},
};

static action action_of(const gx_node *node) {
    for (size_t row = 0; row < GX_COUNT(actions); row++)
        if (gx_node_is(node, actions[row].name))
            return actions[row].action;
    if (gx_node_is(node, "Mod"))
        return gx_node_int(node, "fmod", 0) ? REMAINDER : MODULO;
    return gx_node_string_is(node, "direction", "", "LEFT") ? SHIFT_LEFT : SHIFT_RIGHT;
}

static double modulo(double left, double right) {
    double rest = fmod(left, right);
    if (rest == 0)
        return copysign(0, right);
    return (rest < 0) != (right < 0) ? rest + right : rest;
}

static double combine_reals(action how, double left, double right) {
    switch (how) {
    case ADD:
        return left + right;
    case SUBTRACT:
        return left - right;
    case MULTIPLY:
        return left * right;
    case DIVIDE:
        return left / right;
    case POWER:
        return pow(left, right);
    case LEAK:
        return left < 0 ? left * right : left;
    case LEAST:
        return left < right || isnan(left) ? left : right;
    case GREATEST:
        return left > right || isnan(left) ? left : right;
    case MODULO:
        return modulo(left, right);
    default:
        return fmod(left, right);
    }
}

static bool is_below(uint64_t left, uint64_t right, bool is_signed) {
    return is_signed ? (int64_t)left < (int64_t)right : left < right;
}

/* The one quotient that overflows wraps. */
static uint64_t divide(action how, uint64_t left, uint64_t right, bool is_signed) {
    if (!is_signed)
        return how == DIVIDE ? left / right : left % right;
    if ((int64_t)right == -1)
        return how == DIVIDE ? 0 - left : 0;
    if (how == DIVIDE)
        return (uint64_t)((int64_t)left / (int64_t)right);
    int64_t rest = (int64_t)left % (int64_t)right;
    if (how == MODULO && rest != 0 && (rest < 0) != ((int64_t)right < 0))
        rest += (int64_t)right;
    return (uint64_t)rest;
}

static uint64_t power(uint64_t base, uint64_t exponent, bool is_signed) {
    if (is_below(exponent, 0, is_signed) && base != 1 && (int64_t)base != -1)
        return 0;
    uint64_t result = 1;
    for (; exponent != 0; exponent >>= 1, base *= base)
        if (exponent & 1)
            result *= base;
    return result;
}

static uint64_t combine_integers(action how, uint64_t left, uint64_t right, bool is_signed) {
    switch (how) {
    case ADD:
        return left + right;
    case SUBTRACT:
        return left - right;
    case MULTIPLY:
        return left * right;
    case POWER:
        return power(left, right, is_signed);
    case LEAK:
        return is_below(left, 0, is_signed) ? left * right : left;
    case LEAST:
        return is_below(left, right, is_signed) ? left : right;
    case GREATEST:
        return is_below(left, right, is_signed) ? right : left;
    case AND:
        return left & right;
    case OR:
        return left | right;
    case XOR:
        return left ^ right;
    case SHIFT_LEFT:
        return right < 64 ? left << right : 0;
    case SHIFT_RIGHT:
        if (is_below(left, 0, is_signed))
            return right < 64 ? ~(~left >> right) : UINT64_MAX;
        return right < 64 ? left >> right : 0;
    default:
        return divide(how, left, right, is_signed);
    }
}

/* The output's axis before which the second operand's axes end. Before opset 7, that may be any. */
static size_t second_operand_end(const gx_ref_call *call) {
    const gx_node *node = call->node;
    size_t rank = call->outputs->rank;
    const gx_tensor *second = gx_ref_input(call, 1);
    if (node->opset >= 7 || !second || second->rank == 0)
        return rank;
    if (gx_node_is(node, "PRelu"))
        return second->rank == 1 && rank >= 2 ? 2 : rank;
    if (!gx_node_int(node, "broadcast", 0) || !gx_node_attribute(node, "axis", GX_ATTRIBUTE_INTS))
        return rank;
    return gx_ref_axis(gx_node_int(node, "axis", 0), rank) + second->rank;
}

typedef struct operands {
    const gx_tensor *const *tensors;
    size_t count;
    size_t second_end;
    gx_ref_walk walk;
} operands;

static operands operands_of(const gx_ref_call *call) {
    operands all = {call->inputs, 0, second_operand_end(call), gx_ref_walk_of(call->outputs)};
    while (gx_ref_input(call, all.count))
        all.count++;
    return all;
}

static int64_t place_in(const operands *all, size_t input) {
    return gx_ref_broadcast(all->tensors[input], input == 1 ? all->second_end : all->walk.rank,
                            all->walk.at);
}

static double real_result(const operands *all, action how) {
    double result = gx_ref_real(all->tensors[0], place_in(all, 0));
    for (size_t input = 1; input < all->count; input++)
        result = combine_reals(how, result, gx_ref_real(all->tensors[input], place_in(all, input)));
    return result;
}

static int64_t integer_result(const operands *all, action how, bool is_signed) {
    uint64_t result = (uint64_t)gx_ref_integer(all->tensors[0], place_in(all, 0));
    for (size_t input = 1; input < all->count; input++) {
        int64_t next = gx_ref_integer(all->tensors[input], place_in(all, input));
        result = combine_integers(how, result, (uint64_t)next, is_signed);
    }
    return (int64_t)result;
}

static gx_status run_combine(const gx_ref_call *call) {
    const gx_tensor *output = call->outputs;
    action how = action_of(call->node);
    operands all = operands_of(call);
    gx_dtype last_type = all.tensors[all.count - 1]->type;
    bool gives_float = gx_dtype_is_float(output->type);
    bool takes_float = gx_dtype_is_float(last_type);
    bool is_signed = gx_dtype_is_signed(last_type);
    double divisor = gx_node_is(call->node, "Mean") ? (double)all.count : 1;
    for (; !all.walk.done; gx_ref_walk_next(&all.walk)) {
        gx_ref_spend(call, (int64_t)all.count);
        if (gives_float) {
            gx_ref_set_real(output, all.walk.position, real_result(&all, how) / divisor);
        } else if (takes_float) {
            double result = real_result(&all, how);
            gx_ref_set_integer(output, all.walk.position, gx_element_integer(GX_F64, &result, 0));
        } else {
            gx_ref_set_integer(output, all.walk.position, integer_result(&all, how, is_signed));
        }
    }
    return GX_OK;
}

static gx_status run_divide(const gx_ref_call *call) {
    const gx_tensor *divisor = call->inputs[1];
    bool divides_integers =
        gx_dtype_is_integer(divisor->type) && gx_tensor_count(call->outputs) > 0;
    for (int64_t left = divides_integers ? gx_tensor_count(divisor) : 0; left-- > 0;
         gx_ref_spend(call, 0))
        if (gx_ref_integer(divisor, left) == 0)
            return gx_fail(call->error, GX_FAULT, "the divisor is 0 in an integer division");
    return run_combine(call);
}

static gx_status run_compare(const gx_ref_call *call) {
    const char *name = call->node->op_type;
    const bool answers[] = {strstr(name, "Less") != NULL, strstr(name, "Equal") != NULL,
                            strstr(name, "Greater") != NULL};
    const gx_tensor *left = call->inputs[0];
    const gx_tensor *right = call->inputs[1];
    bool is_float = gx_dtype_is_float(left->type);
    for (operands all = operands_of(call); !all.walk.done; gx_ref_walk_on(call, &all.walk)) {
        int64_t left_place = place_in(&all, 0);
        int64_t right_place = place_in(&all, 1);
        bool has_nan =
            is_float && isunordered(gx_ref_real(left, left_place), gx_ref_real(right, right_place));
        bool holds = !has_nan && answers[1 + gx_ref_compare(left, left_place, right, right_place)];
        gx_ref_set_integer(call->outputs, all.walk.position, holds);
    }
    return GX_OK;
}

static gx_status run_where(const gx_ref_call *call) {
    for (operands all = operands_of(call); !all.walk.done; gx_ref_walk_on(call, &all.walk)) {
        size_t chosen = gx_ref_integer(call->inputs[0], place_in(&all, 0)) ? 1 : 2;
        gx_ref_copy(call->outputs, all.walk.position, call->inputs[chosen], place_in(&all, chosen),
                    1);
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"Add", run_combine},
    {"Sub", run_combine},
    {"Mul", run_combine},
    {"Div", run_divide},
    {"Mod", run_divide},
    {"Pow", run_combine},
    {"PRelu", run_combine},
    {"Sum", run_combine},
    {"Mean", run_combine},
    {"Min", run_combine},
    {"Max", run_combine},
    {"And", run_combine},
    {"Or", run_combine},
    {"Xor", run_combine},
    {"BitwiseAnd", run_combine},
    {"BitwiseOr", run_combine},
    {"BitwiseXor", run_combine},
    {"BitShift", run_combine},
    {"Equal", run_compare},
    {"Less", run_compare},
    {"LessOrEqual", run_compare},
    {"Greater", run_compare},
    {"GreaterOrEqual", run_compare},
    {"Where", run_where},
};

const gx_ref_family gx_ref_binary = {"", ops, GX_COUNT(ops)};
