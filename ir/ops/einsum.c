/* Einsum and Det. */
#include "ir/ops/families.h"
#include "ir/ops/product.h"

#include <string.h>

/* A label is a letter, in ASCII's order, or one of the axes of an ellipsis, aligned at the end. */
static const char letters[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

enum {
    LETTER_COUNT = sizeof(letters) - 1,
    LABEL_COUNT = LETTER_COUNT + GX_MAX_RANK
};

typedef struct term {
    size_t rank;
    size_t labels[LABEL_COUNT];
} term;

typedef struct equation {
    term *operands;
    term result;
    const gx_dim *sizes[LABEL_COUNT]; /* NULL for a label that no operand has */
    size_t uses[LABEL_COUNT];
    size_t last_operand[LABEL_COUNT];
} equation;

static bool has_label(const term *axes, size_t label) {
    for (size_t axis = 0; axis < axes->rank; axis++)
        if (axes->labels[axis] == label)
            return true;
    return false;
}

/* Reads the letters up to the next mark. `ellipsis` gets their number before "...", if any. */
static gx_status read_letters(const gx_inference *inference, const char **text, term *out,
                              size_t *ellipsis) {
    out->rank = 0;
    *ellipsis = SIZE_MAX;
    for (; **text != '\0' && **text != ',' && **text != '-'; ++*text) {
        const char *letter = strchr(letters, **text);
        if (letter && out->rank < GX_MAX_RANK) {
            out->labels[out->rank++] = (size_t)(letter - letters);
        } else if (strncmp(*text, "...", 3) == 0 && *ellipsis == SIZE_MAX) {
            *ellipsis = out->rank;
            *text += 2;
        } else if (**text != ' ') {
            return gx_rule_refuse(inference, "the equation is malformed at '%.20s'", *text);
        }
    }
    return GX_OK;
}

static void expand_ellipsis(term *axes, size_t position, size_t count) {
    memmove(axes->labels + position + count, axes->labels + position,
            (axes->rank - position) * sizeof(*axes->labels));
    for (size_t axis = 0; axis < count; axis++)
        axes->labels[position + axis] = LABEL_COUNT - count + axis;
    axes->rank += count;
}

static gx_status read_operand(const gx_inference *inference, const char **text, size_t input,
                              equation *out) {
    const gx_fact *operand = inference->inputs[input];
    term *axes = &out->operands[input];
    size_t ellipsis = 0;
    GX_TRY(read_letters(inference, text, axes, &ellipsis));
    GX_TRY(gx_rule_rank(inference, input, axes->rank,
                        ellipsis == SIZE_MAX ? axes->rank : GX_MAX_RANK));
    if (ellipsis != SIZE_MAX)
        expand_ellipsis(axes, ellipsis, operand->rank - axes->rank);
    for (size_t axis = 0; axis < axes->rank; axis++) {
        size_t label = axes->labels[axis];
        gx_shape size = {out->sizes[label] ? 1 : 0, {out->sizes[label]}};
        GX_TRY(gx_rule_broadcast(inference, &size, 1, &operand->shape[axis]));
        out->sizes[label] = size.dims[0];
        out->uses[label]++;
        out->last_operand[label] = input;
    }
    return GX_OK;
}

static gx_status read_result(const gx_inference *inference, const char *text, equation *out) {
    size_t ellipsis = 0;
    if (*text == '\0') {
        for (size_t label = 0; label < LETTER_COUNT; label++)
            if (out->uses[label] == 1)
                out->result.labels[out->result.rank++] = label;
    } else {
        bool has_arrow = strncmp(text, "->", 2) == 0;
        text += has_arrow ? 2 : 0;
        GX_TRY(read_letters(inference, &text, &out->result, &ellipsis));
        if (*text != '\0')
            return gx_rule_refuse(inference,
                                  "the equation has more terms than the node has inputs, "
                                  "or a malformed '->'");
    }
    size_t unnamed = 0;
    for (size_t label = LETTER_COUNT; label < LABEL_COUNT; label++)
        unnamed += out->sizes[label] != NULL;
    if (ellipsis != SIZE_MAX)
        expand_ellipsis(&out->result, ellipsis, unnamed);

    term seen = {0};
    for (; seen.rank < out->result.rank; seen.rank++) {
        size_t label = out->result.labels[seen.rank];
        if (!out->sizes[label] || has_label(&seen, label))
            return gx_rule_refuse(inference,
                                  "the result repeats a label, or has one that no input has");
        seen.labels[seen.rank] = label;
    }
    return GX_OK;
}

static gx_status read_equation(const gx_inference *inference, equation *out) {
    size_t count = inference->node->input_count;
    const char *text = gx_node_string(inference->node, "equation", "");
    *out = (equation){GX_NEW_ARRAY(gx_algebra_arena(inference->algebra), term, count)};
    for (size_t input = 0; input < count; input++) {
        if (input > 0 && *text++ != ',')
            return gx_rule_refuse(inference,
                                  "the equation has fewer terms than the node has inputs");
        GX_TRY(read_operand(inference, &text, input, out));
    }
    return read_result(inference, text, out);
}

static gx_status infer_einsum(const gx_inference *inference) {
    equation sum;
    gx_shape shape = {0};
    GX_TRY(gx_rule_all_given(inference));
    GX_TRY(gx_rule_one_type(inference, 0, SIZE_MAX, GX_TYPES_NUMBER));
    GX_TRY(read_equation(inference, &sum));
    for (size_t axis = 0; axis < sum.result.rank; axis++)
        GX_TRY(gx_rule_append(inference, &shape, 1, &sum.sizes[sum.result.labels[axis]]));
    return gx_rule_output(inference, 0, inference->inputs[0]->type, shape.rank, shape.dims);
}

typedef struct factor {
    gx_prim *prim; /* NULL stands for 1 */
    term axes;
} factor;

static const gx_expr *load_factor(gx_lowering *lowering, const factor *own,
                                  const gx_dim *const *variables) {
    const gx_dim *at[GX_MAX_PRIM_RANK] = {0};
    for (size_t axis = 0; axis < own->axes.rank; axis++)
        at[axis] = variables[own->axes.labels[axis]];
    if (!own->prim)
        return gx_expr_real(lowering->algebra, lowering->outputs[0].type, 1);
    return gx_lower_load_broadcast(lowering, own->prim, own->axes.rank, at);
}

/* Sorts the labels of two factors into those still needed after operand `input`, and the rest. */
static void split_labels(const equation *sum, const factor *pair, size_t input, term *kept,
                         term *summed) {
    for (size_t side = 0; side < 2; side++) {
        for (size_t axis = 0; axis < pair[side].axes.rank; axis++) {
            size_t label = pair[side].axes.labels[axis];
            bool is_needed = sum->last_operand[label] > input || has_label(&sum->result, label);
            term *into = is_needed ? kept : summed;
            if (!has_label(into, label))
                into->labels[into->rank++] = label;
        }
    }
}

/* Replaces the first of `pair` by its product with the second, which is operand `input`. */
static gx_status multiply(gx_lowering *lowering, const equation *sum, factor *pair, size_t input) {
    bool is_last = input + 1 == lowering->node->input_count;
    gx_dtype type = lowering->outputs[0].type;
    term kept = is_last ? sum->result : (term){0};
    term summed = {0};
    split_labels(sum, pair, input, &kept, &summed);
    if (kept.rank > GX_MAX_PRIM_RANK || summed.rank > GX_MAX_PRIM_RANK)
        return gx_lower_decline(lowering, "a partial product has more than %d axes",
                                GX_MAX_PRIM_RANK);

    const gx_dim *shape[GX_MAX_PRIM_RANK] = {0};
    const gx_dim *variables[LABEL_COUNT] = {0};
    for (size_t axis = 0; axis < kept.rank; axis++)
        shape[axis] = sum->sizes[kept.labels[axis]];
    gx_prim *product =
        gx_product_begin(lowering, is_last ? type : gx_computing_type(type), kept.rank, shape);
    for (size_t axis = 0; axis < kept.rank; axis++)
        variables[kept.labels[axis]] = product->index[axis];
    for (size_t axis = 0; axis < summed.rank; axis++)
        variables[summed.labels[axis]] =
            gx_product_depth(lowering, product, sum->sizes[summed.labels[axis]]);

    const gx_expr *left = load_factor(lowering, &pair[0], variables);
    const gx_expr *right = load_factor(lowering, &pair[1], variables);
    if (summed.rank > 0 && pair[1].prim)
        gx_product_end(lowering, product, left, right, pair[0].prim->type);
    else
        gx_product_end_as_map(lowering, product, left, right, lowering->outputs[0].type);
    pair[0] = (factor){product, kept};
    return GX_OK;
}

static gx_status lower_einsum(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    equation sum;
    GX_TRY(read_equation(&inference, &sum));
    factor pair[2] = {{lowering->sources[0], sum.operands[0]}};
    if (lowering->node->input_count == 1)
        GX_TRY(multiply(lowering, &sum, pair, 0));
    for (size_t input = 1; input < lowering->node->input_count; input++) {
        pair[1] = (factor){lowering->sources[input], sum.operands[input]};
        GX_TRY(multiply(lowering, &sum, pair, input));
    }
    return gx_lower_finish(lowering, 0, pair[0].prim);
}

/* ---- Det ---- */

static gx_status infer_determinant(const gx_inference *inference) {
    const gx_fact *matrices = inference->inputs[0];
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, 2, GX_MAX_RANK));
    size_t rank = matrices->rank - 2;
    GX_TRY(gx_rule_size_is(inference, "the number of columns", matrices->shape[rank + 1],
                           matrices->shape[rank]));
    return gx_rule_output(inference, 0, matrices->type, rank, matrices->shape);
}

/* The determinant of the rows from `row` on and of the columns whose bits are set. */
static const gx_expr *expand_minor(gx_lowering *lowering, const gx_prim *result, int64_t row,
                                   unsigned columns) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *at[GX_MAX_RANK] = {0};
    for (size_t axis = 0; axis < result->rank; axis++)
        at[axis] = result->index[axis];
    at[result->rank] = gx_dim_constant(algebra, row);
    const gx_expr *sum = gx_expr_real(algebra, result->type, columns == 0 ? 1 : 0);
    bool adds = true;
    for (unsigned column = 0; columns >> column != 0; column++) {
        if (!(columns >> column & 1))
            continue;
        at[result->rank + 1] = gx_dim_constant(algebra, column);
        const gx_expr *part =
            gx_mul(algebra, gx_expr_load(algebra, lowering->sources[0], at),
                   expand_minor(lowering, result, row + 1, columns ^ 1U << column));
        sum = adds ? gx_add(algebra, sum, part) : gx_sub(algebra, sum, part);
        adds = !adds;
    }
    return sum;
}

static const gx_expr *load_entry(gx_algebra *algebra, gx_prim *matrices, const gx_prim *map,
                                 const gx_dim *row, const gx_dim *column) {
    const gx_dim *at[GX_MAX_PRIM_RANK];
    size_t rank = matrices->rank - 2;
    for (size_t axis = 0; axis < rank; axis++)
        at[axis] = map->index[axis];
    at[rank] = row;
    at[rank + 1] = column;
    return gx_expr_load(algebra, matrices, at);
}

/* The row whose first entry is the largest, or NaN. */
static gx_prim *find_pivots(gx_lowering *lowering, gx_prim *matrices) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *pivots = gx_lower_map(lowering, GX_I32, matrices->rank - 2, matrices->shape);
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    const gx_expr *largest = gx_abs(algebra, load_entry(algebra, matrices, pivots, zero, zero));
    pivots->body = gx_expr_integer(algebra, GX_I32, 0);
    for (int64_t row = 1; row < matrices->shape[pivots->rank]->constant; row++) {
        const gx_expr *size = gx_abs(
            algebra, load_entry(algebra, matrices, pivots, gx_dim_constant(algebra, row), zero));
        const gx_expr *wins = gx_or(algebra, gx_less(algebra, largest, size),
                                    gx_expr_unary(algebra, GX_EXPR_IS_NAN, size));
        largest = gx_expr_select(algebra, wins, size, largest);
        pivots->body =
            gx_expr_select(algebra, wins, gx_expr_integer(algebra, GX_I32, row), pivots->body);
    }
    return pivots;
}

/* What is left without the pivot's row and the first column, once that column is cleared. */
static gx_prim *eliminate(gx_lowering *lowering, gx_prim *matrices, gx_prim *pivots) {
    gx_algebra *algebra = lowering->algebra;
    size_t rank = pivots->rank;
    const gx_dim *size = matrices->shape[rank];
    const gx_dim *shape[GX_MAX_PRIM_RANK];
    for (size_t axis = 0; axis < matrices->rank; axis++)
        shape[axis] = axis < rank ? matrices->shape[axis] : gx_dim_affine(algebra, size, 1, -1);
    gx_prim *rest = gx_lower_map(lowering, gx_computing_type(matrices->type), rank + 2, shape);
    const gx_expr *chosen = gx_expr_load(algebra, pivots, rest->index);
    const gx_expr *own = gx_expr_index(algebra, GX_I32, rest->index[rank]);
    own = gx_add(algebra, own, gx_expr_cast(algebra, GX_I32, gx_less_equal(algebra, chosen, own)));
    const gx_dim *row = gx_dim_from_data(algebra, own, size);
    const gx_dim *top = gx_dim_from_data(algebra, chosen, size);
    const gx_dim *zero = gx_dim_constant(algebra, 0);
    const gx_dim *column = gx_dim_affine(algebra, rest->index[rank + 1], 1, 1);
    const gx_expr *pivot = load_entry(algebra, matrices, rest, top, zero);
    const gx_expr *nothing = gx_like(algebra, pivot, 0);
    const gx_expr *multiple =
        gx_expr_select(algebra, gx_equal(algebra, pivot, nothing), nothing,
                       gx_div(algebra, load_entry(algebra, matrices, rest, row, zero), pivot));
    rest->body =
        gx_sub(algebra, load_entry(algebra, matrices, rest, row, column),
               gx_mul(algebra, multiple, load_entry(algebra, matrices, rest, top, column)));
    return rest;
}

/* Gaussian elimination with partial pivoting. Bringing row p to the top takes p swaps. */
static gx_prim *multiply_pivots(gx_lowering *lowering, int64_t size) {
    const gx_fact *result = &lowering->outputs[0];
    gx_algebra *algebra = lowering->algebra;
    gx_shape shape = gx_shape_of(lowering->inputs[0]);
    shape.dims[result->rank] = shape.dims[result->rank + 1] = gx_dim_constant(algebra, size);
    gx_prim *matrices = gx_lower_reshape(lowering, lowering->sources[0], shape.rank, shape.dims);
    gx_prim *product = NULL;
    for (; size > 0; size--) {
        gx_prim *pivots = find_pivots(lowering, matrices);
        gx_prim *next =
            gx_lower_map(lowering, gx_computing_type(result->type), result->rank, result->shape);
        const gx_expr *chosen = gx_expr_load(algebra, pivots, next->index);
        const gx_expr *one = gx_expr_integer(algebra, GX_I32, 1);
        const gx_dim *top = gx_dim_from_data(algebra, chosen, matrices->shape[result->rank]);
        const gx_expr *pivot =
            load_entry(algebra, matrices, next, top, gx_dim_constant(algebra, 0));
        next->body = gx_expr_select(algebra, gx_equal(algebra, gx_and(algebra, chosen, one), one),
                                    gx_neg(algebra, pivot), pivot);
        if (product)
            next->body = gx_mul(algebra, gx_expr_load(algebra, product, next->index), next->body);
        product = next;
        matrices = size > 1 ? eliminate(lowering, matrices, pivots) : NULL;
    }
    return product;
}

static gx_status lower_determinant(gx_lowering *lowering) {
    enum {
        LARGEST_EXPANDED = 4,
        LARGEST_ELIMINATED = 24 /* each row takes two launches */
    };
    const gx_dim *size = lowering->inputs[0]->shape[lowering->outputs[0].rank];
    if (!gx_dim_at_most(lowering->algebra, size, LARGEST_ELIMINATED))
        return gx_lower_decline(lowering, "a matrix of more than %d rows is left to the host",
                                LARGEST_ELIMINATED);
    if (gx_dim_pin(lowering->algebra, size) > LARGEST_EXPANDED) {
        gx_prim *product = multiply_pivots(lowering, gx_dim_pin(lowering->algebra, size));
        gx_prim *result = gx_lower_result(lowering, 0);
        result->body = gx_expr_load(lowering->algebra, product, result->index);
        return GX_OK;
    }
    gx_prim *result = gx_lower_result(lowering, 0);
    result->body =
        expand_minor(lowering, result, 0, (1U << gx_dim_pin(lowering->algebra, size)) - 1);
    return GX_OK;
}

static const gx_op ops[] = {
    {"Einsum", 12, {1, GX_VARIADIC}, 0, infer_einsum, lower_einsum},
    {"Det", 11, {1, 1}, 0, infer_determinant, lower_determinant},
};

const gx_op_family gx_ops_einsum = {"", ops, GX_COUNT(ops)};
