/* Finds the constants that nodes multiply by, convolve with or look rows up in, in all graphs. */
#include "cli/quantize/quantize.h"

#include <string.h>

enum {
    FEWEST_TABLE_ROWS = 8,
    FIRST_OPSET_TO_BROADCAST = 7
};

cli_value *cli_scope_find(const cli_scope *scope, const char *name) {
    for (name = gx_wire_text(name); scope; scope = scope->outer) {
        cli_value *value = gx_table_get(&scope->values, name, strlen(name));
        if (value)
            return value;
    }
    return NULL;
}

static cli_value *declare(cli_quantizing *work, cli_scope *scope, const char *name) {
    cli_value *value = GX_NEW(work->arena, cli_value);
    *value = (cli_value){gx_wire_text(name), scope};
    gx_table_put(&scope->values, work->arena, value->name, strlen(value->name), value);
    gx_table_put(&work->names, work->arena, value->name, strlen(value->name), value);
    return value;
}

static bool is_standard(const char *domain) {
    return !domain || !*domain || strcmp(domain, "ai.onnx") == 0;
}

static bool is_op(const GxOnnx__Node *node, const char *op_type) {
    return is_standard(node->domain) && strcmp(gx_wire_text(node->op_type), op_type) == 0;
}

static const GxOnnx__Attribute *attribute_of(const GxOnnx__Node *node, const char *name) {
    for (size_t i = 0; i < node->n_attributes; i++)
        if (strcmp(gx_wire_text(node->attributes[i]->name), name) == 0)
            return node->attributes[i];
    return NULL;
}

static int64_t integer_of(const GxOnnx__Node *node, const char *name) {
    const GxOnnx__Attribute *attribute = attribute_of(node, name);
    return attribute ? attribute->integer : 0;
}

static bool is_one(const GxOnnx__Node *node, const char *name) {
    const GxOnnx__Attribute *attribute = attribute_of(node, name);
    return !attribute || attribute->real == 1;
}

static cli_value *input_of(const cli_scope *scope, const GxOnnx__Node *node, size_t input) {
    return input < node->n_inputs ? cli_scope_find(scope, node->inputs[input]) : NULL;
}

/* ---- Values ---- */

/* Rows that are looked up by position hold such things as rotary angles, which must stay exact. */
static bool passes_ids_on(const cli_scope *scope, const GxOnnx__Node *node) {
    static const char *const counters[] = {"Shape", "Size", "Range", "CumSum", "ReduceSum"};
    for (size_t i = 0; i < GX_COUNT(counters); i++)
        if (is_op(node, counters[i]))
            return false;
    for (size_t input = 0; input < node->n_inputs; input++) {
        const cli_value *value = input_of(scope, node, input);
        if (value && value->holds_ids)
            return true;
    }
    return false;
}

static void declare_outputs(cli_quantizing *work, cli_scope *scope, const GxOnnx__Node *node) {
    bool holds_ids = passes_ids_on(scope, node);
    cli_value *source = input_of(scope, node, 0);
    const GxOnnx__Attribute *contents = attribute_of(node, "value");
    const GxOnnx__Attribute *order = attribute_of(node, "perm");
    for (size_t output = 0; output < node->n_outputs; output++) {
        if (!*node->outputs[output])
            continue;
        cli_value *value = declare(work, scope, node->outputs[output]);
        value->holds_ids = holds_ids;
        if (is_op(node, "Constant") && contents)
            value->constant = contents->tensor;
        if (is_op(node, "Identity") || is_op(node, "Transpose"))
            value->viewed = source;
        value->is_copy = is_op(node, "Identity");
        value->transposes = is_op(node, "Transpose") &&
                            !(order && order->n_integers > 0 && order->integers[0] == 0);
    }
}

static void declare_inputs(cli_quantizing *work, cli_scope *scope) {
    const GxOnnx__Graph *graph = scope->graph;
    for (size_t i = 0; i < graph->n_inputs; i++) {
        cli_value *value = declare(work, scope, graph->inputs[i]->name);
        value->holds_ids = !strcasestr(value->name, "pos") && !strcasestr(value->name, "mask");
    }
    for (size_t i = 0; i < graph->n_initializers; i++)
        declare(work, scope, graph->initializers[i]->name)->constant = graph->initializers[i];
    for (size_t i = 0; i < graph->n_sparse_initializers; i++)
        if (graph->sparse_initializers[i]->values)
            declare(work, scope, graph->sparse_initializers[i]->values->name);
}

/* ---- Uses ---- */

static bool holds_floats(const GxOnnx__Tensor *tensor) {
    gx_dtype type = tensor ? (gx_dtype)tensor->element_type : GX_NONE;
    return type == GX_F32 || type == GX_F16 || type == GX_BF16;
}

static bool is_float_matrix(const GxOnnx__Tensor *tensor) {
    if (!holds_floats(tensor) || tensor->n_dims != 2)
        return false;
    return tensor->dims[0] > 0 && tensor->dims[0] <= INT32_MAX && tensor->dims[1] > 0 &&
           tensor->dims[1] <= INT32_MAX;
}

/* `is_transposed` says that `operand` is [depth, rows]. NULL if it is no constant matrix. */
static cli_weight *weight_behind(gx_arena *arena, cli_value *operand, bool is_transposed) {
    for (; operand && operand->viewed; operand = operand->viewed)
        is_transposed ^= operand->transposes;
    if (!operand || !is_float_matrix(operand->constant))
        return NULL;
    cli_weight **weight = &operand->weights[is_transposed];
    if (!*weight) {
        *weight = GX_NEW(arena, cli_weight);
        (*weight)->constant = operand;
        (*weight)->matrix = (cli_matrix){.name = operand->name,
                                         .is_transposed = is_transposed,
                                         .rows = operand->constant->dims[is_transposed],
                                         .depth = operand->constant->dims[!is_transposed]};
    }
    return *weight;
}

/* NULL if `operand` is no constant of a convolution's rank. */
static cli_weight *filter_behind(gx_arena *arena, cli_value *operand) {
    while (operand && operand->is_copy)
        operand = operand->viewed;
    const GxOnnx__Tensor *tensor = operand ? operand->constant : NULL;
    if (!holds_floats(tensor) || tensor->n_dims < 3)
        return NULL;
    int64_t count = 1;
    for (size_t axis = 0; axis < tensor->n_dims; axis++) {
        if (tensor->dims[axis] <= 0 || tensor->dims[axis] > INT32_MAX / count)
            return NULL;
        count *= tensor->dims[axis];
    }
    if (!operand->weights[0]) {
        operand->weights[0] = GX_NEW(arena, cli_weight);
        operand->weights[0]->constant = operand;
        operand->weights[0]->matrix = (cli_matrix){.name = operand->name,
                                                   .is_filter = true,
                                                   .rows = tensor->dims[0],
                                                   .depth = count / tensor->dims[0]};
    }
    return operand->weights[0];
}

static int64_t standard_opset(const GxOnnx__Model *model) {
    for (size_t i = 0; i < model->n_opsets; i++)
        if (is_standard(model->opsets[i]->domain))
            return model->opsets[i]->version;
    return 0;
}

static const char *reason_to_keep(const cli_quantizing *work, const cli_use *use) {
    const GxOnnx__Node *node = use->node;
    for (size_t i = 0; i < work->kept->count; i++)
        if (strstr(use->weight->matrix.name, work->kept->items[i]) ||
            strstr(gx_wire_text(node->name), work->kept->items[i]))
            return "--keep names it";
    if (use->weight->matrix.is_filter && standard_opset(work->model) < FIRST_OPSET_TO_BROADCAST)
        return "its convolution is older than opset 7";
    if (!is_op(node, "Gemm"))
        return NULL;
    if (integer_of(node, "transA") != 0 || !is_one(node, "alpha") || !is_one(node, "beta"))
        return "its Gemm sets transA, alpha or beta";
    return standard_opset(work->model) < FIRST_OPSET_TO_BROADCAST ? "its Gemm is older than opset 7"
                                                                  : NULL;
}

static void note_use(cli_quantizing *work, const cli_scope *scope, GxOnnx__Node *node) {
    bool is_lookup = is_op(node, "Gather") && integer_of(node, "axis") == 0;
    bool convolves = is_op(node, "Conv") || is_op(node, "ConvTranspose");
    if ((!is_lookup && !convolves && !is_op(node, "MatMul") && !is_op(node, "Gemm")) ||
        node->n_inputs < 2 || node->n_outputs != 1)
        return;
    cli_use use = {node, input_of(scope, node, !is_lookup), .is_lookup = is_lookup};
    use.weight = convolves ? filter_behind(work->arena, use.operand)
                           : weight_behind(work->arena, use.operand,
                                           !is_lookup && integer_of(node, "transB") == 0);
    if (!use.weight)
        return;
    const cli_value *indices = input_of(scope, node, 1);
    use.is_by_ids = indices && indices->holds_ids;
    use.kept_because = reason_to_keep(work, &use);
    use.weight->is_multiplied |= !is_lookup && !use.kept_because;
    GX_PUSH(work->arena, work->uses, gx_arena_copy(work->arena, &use, 1, sizeof use));
}

static void count_use(const cli_scope *scope, const char *name) {
    cli_value *value = cli_scope_find(scope, name);
    if (value)
        value->uses++;
}

/* A file's nodes may be out of order, so uses are counted only once all names are known. */
static void search_graph(cli_quantizing *work, const cli_scope *outer, GxOnnx__Graph *graph) {
    cli_scope *scope = GX_NEW(work->arena, cli_scope);
    *scope = (cli_scope){outer, graph};
    GX_PUSH(work->arena, work->scopes, scope);
    declare_inputs(work, scope);
    for (size_t i = 0; i < graph->n_nodes; i++)
        declare_outputs(work, scope, graph->nodes[i]);
    for (size_t i = 0; i < graph->n_nodes; i++) {
        GxOnnx__Node *node = graph->nodes[i];
        note_use(work, scope, node);
        for (size_t input = 0; input < node->n_inputs; input++)
            count_use(scope, node->inputs[input]);
        for (size_t attribute = 0; attribute < node->n_attributes; attribute++)
            if (node->attributes[attribute]->graph)
                search_graph(work, scope, node->attributes[attribute]->graph);
    }
    for (size_t i = 0; i < graph->n_outputs; i++)
        count_use(scope, graph->outputs[i]->name);
}

static const char *reason_to_keep_table(const cli_format *format, const cli_use *use) {
    const cli_matrix *matrix = &use->weight->matrix;
    if (format->kind != CLI_FORMAT_INTEGER)
        return "only int4 and int8 can be looked up in";
    if (matrix->depth * format->bits % 8 != 0)
        return "its rows are not whole bytes";
    if (use->weight->is_multiplied)
        return NULL;
    if (matrix->rows < FEWEST_TABLE_ROWS)
        return "it has only a few rows";
    return use->is_by_ids ? NULL : "it is looked up by position";
}

gx_status cli_find_weights(cli_quantizing *work, gx_error *error) {
    search_graph(work, NULL, work->model->graph);
    for (size_t i = 0; i < work->uses.count; i++) {
        cli_use *use = work->uses.items[i];
        cli_weight *weight = use->weight;
        if (use->is_lookup && !use->kept_because)
            use->kept_because = reason_to_keep_table(&work->format, use);
        if (use->kept_because || weight->matrix.values.data)
            continue;
        gx_status status =
            gx_tensor_decode(&work->reader, weight->constant->constant, &weight->matrix.values);
        if (status != GX_OK)
            return gx_error_prefix(error, status, "weight '%.300s'", weight->matrix.name);
        GX_PUSH(work->arena, work->weights, weight);
    }
    return GX_OK;
}
