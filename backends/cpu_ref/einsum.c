/* Einsum, as one loop over every label at once, and Det. */
#include "backends/cpu_ref/matmul.h"

#include <math.h>
#include <string.h>

/* A letter is its own label. Label k, below any letter, is the kth axis from an ellipsis's end. */
enum {
    LABEL_COUNT = 128
};

typedef struct operand {
    const gx_tensor *tensor;
    int64_t strides[LABEL_COUNT];
    int64_t position;
} operand;

typedef struct contraction {
    size_t count; /* of inputs; the result follows them */
    operand *operands;
    int64_t sizes[LABEL_COUNT];
    int uses[LABEL_COUNT];
} contraction;

static void bind_term(contraction *sum, size_t which, const char *text, size_t length) {
    operand *own = &sum->operands[which];
    const gx_tensor *tensor = own->tensor;
    size_t unnamed = tensor->rank;
    for (size_t at = 0; at < length; at++)
        unnamed -= text[at] >= 'A';
    for (size_t axis = 0; axis < tensor->rank; axis++) {
        text += strspn(text, unnamed > 0 ? " " : " .");
        size_t label = *text == '.' ? --unnamed : (size_t)*text++;
        sum->uses[label]++;
        if (tensor->shape[axis] == 1)
            continue;
        sum->sizes[label] = tensor->shape[axis];
        own->strides[label] += gx_ref_span(tensor, axis + 1, tensor->rank);
    }
}

static void bind_equation(const gx_ref_call *call, contraction *sum) {
    const char *text = gx_node_string(call->node, "equation", "");
    const char *arrow = strstr(text, "->");
    for (size_t label = 0; label < LABEL_COUNT; label++)
        sum->sizes[label] = 1;
    for (size_t input = 0; input < sum->count; input++) {
        size_t length = strcspn(text, ",-");
        sum->operands[input].tensor = call->inputs[input];
        bind_term(sum, input, text, length);
        text += length + 1;
    }
    char implied[LABEL_COUNT] = "...";
    for (size_t label = 'A'; label < LABEL_COUNT; label++)
        if (sum->uses[label] == 1)
            implied[strlen(implied)] = (char)label;
    const char *result = arrow ? arrow + 2 : implied;
    sum->operands[sum->count].tensor = &call->outputs[0];
    bind_term(sum, sum->count, result, strlen(result));
}

/* Steps like an odometer over `labels`; false once it has come round. */
static bool advance(const contraction *sum, const size_t *labels, size_t count, int64_t *at) {
    for (size_t wheel = count; wheel-- > 0;) {
        size_t label = labels[wheel];
        bool wraps = ++at[wheel] == sum->sizes[label];
        for (size_t which = 0; which <= sum->count; which++)
            sum->operands[which].position +=
                sum->operands[which].strides[label] * (wraps ? 1 - at[wheel] : 1);
        if (!wraps)
            return true;
        at[wheel] = 0;
    }
    return false;
}

static void add_term(const contraction *sum, double *reals) {
    const operand *result = &sum->operands[sum->count];
    if (reals) {
        double term = 1;
        for (const operand *own = sum->operands; own < result; own++)
            term *= gx_ref_real(own->tensor, own->position);
        reals[result->position] += term;
        return;
    }
    uint64_t term = 1;
    for (const operand *own = sum->operands; own < result; own++)
        term *= (uint64_t)gx_ref_integer(own->tensor, own->position);
    term += (uint64_t)gx_ref_integer(result->tensor, result->position);
    gx_ref_set_integer(result->tensor, result->position, (int64_t)term);
}

static gx_status run_einsum(const gx_ref_call *call) {
    const gx_tensor *output = &call->outputs[0];
    contraction sum = {call->node->input_count,
                       GX_NEW_ARRAY(call->arena, operand, call->node->input_count + 1)};
    bind_equation(call, &sum);
    size_t labels[LABEL_COUNT];
    size_t count = 0;
    bool has_terms = true;
    for (size_t label = 0; label < LABEL_COUNT; label++) {
        has_terms = has_terms && sum.sizes[label] > 0;
        if (sum.sizes[label] > 1)
            labels[count++] = label;
    }
    gx_ref_clear(output);
    double *reals = gx_dtype_is_float(output->type) ? gx_ref_doubles(call, output).data : NULL;
    for (int64_t at[LABEL_COUNT] = {0}; has_terms; has_terms = advance(&sum, labels, count, at)) {
        gx_ref_spend(call, (int64_t)sum.count);
        add_term(&sum, reals);
    }
    gx_ref_store(reals ? output : NULL, reals);
    return GX_OK;
}

/* Gaussian elimination with partial pivoting, in place. */
static double determinant(const gx_ref_call *call, double *matrix, int64_t size) {
    double product = 1;
    for (int64_t step = 0; step < size && product != 0; step++) {
        gx_ref_spend(call, size * size);
        double *top = matrix + step * size;
        double *pivot = top;
        for (double *row = top + size; row < matrix + size * size; row += size)
            pivot = fabs(row[step]) > fabs(pivot[step]) ? row : pivot;
        for (int64_t column = step; column < size; column++) {
            double displaced = top[column];
            top[column] = pivot[column];
            pivot[column] = displaced;
        }
        product *= pivot == top ? top[step] : -top[step];
        for (double *row = top + size; row < matrix + size * size; row += size)
            for (int64_t column = step + 1; column < size; column++)
                row[column] -= row[step] / top[step] * top[column];
    }
    return product;
}

static gx_status run_determinant(const gx_ref_call *call) {
    int64_t size = call->inputs[0]->shape[call->inputs[0]->rank - 1];
    double *matrices = gx_ref_widen(call, call->inputs[0]);
    for (int64_t which = gx_tensor_count(&call->outputs[0]); which-- > 0; gx_ref_spend(call, 0))
        gx_ref_set_real(&call->outputs[0], which,
                        determinant(call, matrices + which * size * size, size));
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"Einsum", run_einsum},
    {"Det", run_determinant},
};

const gx_ref_family gx_ref_einsum = {"", ops, GX_COUNT(ops)};
