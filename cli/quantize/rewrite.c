/* Turns the nodes that read quantised weights into the operators of their format. */
#include "cli/quantize/quantize.h"

#include <string.h>

enum {
    /* Before this version of the format, every initializer had to be listed as an input. */
    IR_WITH_FREE_INITIALIZERS = 4
};

typedef GX_ARRAY(GxOnnx__Node *) node_list;
typedef GX_ARRAY(GxOnnx__Tensor *) tensor_list;

typedef struct rewriting {
    cli_quantizing *work;
    gx_arena *arena;
    gx_table uses;   /* by node */
    gx_table added;  /* the tensor_list of each scope */
    node_list nodes; /* of the graph in hand */
} rewriting;

static char *new_name(rewriting *edit, const char *stem, const char *ending) {
    char *name = gx_arena_printf(edit->arena, "%s_%s", stem, ending);
    for (size_t number = 2; gx_table_get(&edit->work->names, name, strlen(name)); number++)
        name = gx_arena_printf(edit->arena, "%s_%s%zu", stem, ending, number);
    gx_table_put(&edit->work->names, edit->arena, name, strlen(name), name);
    return name;
}

static tensor_list *added_to(rewriting *edit, const cli_scope *scope) {
    tensor_list *list = gx_table_get_by_address(&edit->added, scope);
    if (!list) {
        list = GX_NEW(edit->arena, tensor_list);
        gx_table_put_by_address(&edit->added, edit->arena, scope, list);
    }
    return list;
}

/* It goes in the graph that has the weight, where all that read the one see the other. */
static char *add_constant(rewriting *edit, const cli_weight *weight, const char *ending,
                          const gx_tensor *tensor) {
    char *name = new_name(edit, weight->matrix.name, ending);
    tensor_list *list = added_to(edit, weight->constant->scope);
    GX_PUSH(edit->arena, *list, gx_tensor_encode(edit->arena, name, tensor));
    return name;
}

/* A look-up takes the codes without the padding of each row's last block. */
static gx_tensor as_rows(const rewriting *edit, const cli_matrix *matrix) {
    int64_t shape[] = {matrix->rows, matrix->depth * edit->work->format.bits / 8};
    gx_tensor rows = {GX_U8, GX_MEMORY_HOST, 2, gx_arena_copy(edit->arena, shape, 2, sizeof *shape),
                      matrix->codes.data};
    int64_t pitch = gx_tensor_count(&matrix->codes) / matrix->rows;
    if (pitch == shape[1])
        return rows;
    rows.data = gx_arena_alloc(edit->arena, (size_t)shape[0], (size_t)shape[1]);
    for (int64_t row = 0; row < shape[0]; row++)
        memcpy((char *)rows.data + row * shape[1], (const char *)matrix->codes.data + row * pitch,
               (size_t)shape[1]);
    return rows;
}

static void add_tables(rewriting *edit, cli_weight *weight, bool is_lookup) {
    const cli_matrix *matrix = &weight->matrix;
    const cli_format *format = &edit->work->format;
    bool shares_codes = weight->is_multiplied && matrix->depth % format->block_size == 0;
    if (is_lookup && !shares_codes && !weight->rows_name) {
        gx_tensor rows = as_rows(edit, matrix);
        weight->rows_name = add_constant(edit, weight, format->name, &rows);
    }
    if (weight->is_multiplied && !weight->codes_name)
        weight->codes_name =
            add_constant(edit, weight, matrix->is_filter ? "int8" : format->name, &matrix->codes);
    if (matrix->scales.type != GX_NONE && !weight->scales_name)
        weight->scales_name = add_constant(edit, weight, "scales", &matrix->scales);
}

/* ---- Nodes ---- */

/* `names` ends at its first NULL, or after three. */
static void set_inputs(gx_arena *arena, GxOnnx__Node *node, const char *const names[3]) {
    node->inputs = gx_arena_copy(arena, (const void *)names, 3, sizeof *names);
    node->n_inputs = names[2] ? 3 : names[1] ? 2 : 1;
}

static GxOnnx__Node *add_standard_node(rewriting *edit, const char *op_type, const char *first,
                                       const char *second, char *output) {
    GxOnnx__Node *node = GX_NEW(edit->arena, GxOnnx__Node);
    gx_onnx__node__init(node);
    node->op_type = (char *)op_type;
    node->name = new_name(edit, output, op_type);
    set_inputs(edit->arena, node, (const char *[]){first, second, NULL});
    node->outputs = gx_arena_copy(edit->arena, (const void *)&output, 1, sizeof output);
    node->n_outputs = 1;
    GX_PUSH(edit->arena, edit->nodes, node);
    return node;
}

static void import_domain(rewriting *edit, const char *domain) {
    GxOnnx__Model *model = edit->work->model;
    GX_ARRAY(GxOnnx__Opset *) opsets = {0};
    for (size_t i = 0; i < model->n_opsets; i++) {
        if (strcmp(gx_wire_text(model->opsets[i]->domain), domain) == 0)
            return;
        GX_PUSH(edit->arena, opsets, model->opsets[i]);
    }
    GxOnnx__Opset *opset = GX_NEW(edit->arena, GxOnnx__Opset);
    gx_onnx__opset__init(opset);
    opset->domain = (char *)domain;
    opset->has_version = true;
    opset->version = 1;
    GX_PUSH(edit->arena, opsets, opset);
    model->opsets = opsets.items;
    model->n_opsets = opsets.count;
}

typedef struct setting {
    const char *name;
    int64_t value;
} setting;

static void set_attributes(rewriting *edit, GxOnnx__Node *node, const setting *settings,
                           size_t count) {
    node->attributes = GX_NEW_ARRAY(edit->arena, GxOnnx__Attribute *, count);
    node->n_attributes = count;
    for (size_t i = 0; i < count; i++) {
        GxOnnx__Attribute *attribute = node->attributes[i] = GX_NEW(edit->arena, GxOnnx__Attribute);
        gx_onnx__attribute__init(attribute);
        attribute->name = (char *)settings[i].name;
        attribute->has_kind = attribute->has_integer = true;
        attribute->kind = GX_ONNX_INTEGER;
        attribute->integer = settings[i].value;
    }
}

static void become(rewriting *edit, GxOnnx__Node *node, const char *domain, const char *op_type,
                   const setting *settings, size_t count) {
    import_domain(edit, domain);
    node->domain = (char *)domain;
    node->op_type = (char *)op_type;
    set_attributes(edit, node, settings, count);
    GX_PUSH(edit->arena, edit->nodes, node);
}

/* A table that is also multiplied by is stored once, in the shape that the matmul needs. */
static void rewrite_lookup(rewriting *edit, GxOnnx__Node *node, const cli_weight *weight) {
    static const int64_t rank[] = {2};
    const cli_format *format = &edit->work->format;
    const char *codes = weight->rows_name;
    if (!codes) {
        void *sizes = (void *)as_rows(edit, &weight->matrix).shape;
        gx_tensor shape = {.type = GX_I64, .rank = 1, .shape = rank, .data = sizes};
        char *rows = new_name(edit, weight->codes_name, "rows");
        add_standard_node(edit, "Reshape", weight->codes_name,
                          add_constant(edit, weight, "shape", &shape), rows);
        codes = rows;
    }
    const setting settings[] = {{"bits", format->bits},
                                {"block_size", format->block_size},
                                {"gather_axis", 0},
                                {"quantize_axis", 1}};
    set_inputs(edit->arena, node, (const char *[]){codes, node->inputs[1], weight->scales_name});
    become(edit, node, "com.microsoft", "GatherBlockQuantized", settings, GX_COUNT(settings));
}

static void rewrite_product(rewriting *edit, GxOnnx__Node *node, const cli_weight *weight) {
    const cli_format *format = &edit->work->format;
    const char *bias = node->n_inputs > 2 ? node->inputs[2] : "";
    bool has_codebook = format->kind == CLI_FORMAT_BOOK;
    const setting settings[] = {
        {"K", weight->matrix.depth},
        {"N", weight->matrix.rows},
        {"block_size", format->block_size},
        {has_codebook ? "quant_type" : "bits", has_codebook ? format->book : format->bits}};
    set_inputs(edit->arena, node,
               (const char *[]){node->inputs[0], weight->codes_name, weight->scales_name});
    if (format->kind == CLI_FORMAT_Q4_K)
        become(edit, node, "graphexec", "MatMulQ4K", NULL, 0);
    else
        become(edit, node, "com.microsoft", has_codebook ? "MatMulBnb4" : "MatMulNBits", settings,
               GX_COUNT(settings));
    if (*bias) {
        char *result = node->outputs[0];
        node->outputs[0] = new_name(edit, result, "product");
        add_standard_node(edit, "Add", node->outputs[0], bias, result);
    }
}

/* Unlike DequantizeLinear, Cast and Mul suit every opset and type, and runtimes fold them. */
static void rewrite_convolution(rewriting *edit, GxOnnx__Node *node, const cli_weight *weight) {
    char *levels = new_name(edit, weight->matrix.name, "levels");
    GxOnnx__Node *cast = add_standard_node(edit, "Cast", weight->codes_name, NULL, levels);
    set_attributes(edit, cast, &(setting){"to", weight->matrix.values.type}, 1);
    node->inputs[1] = new_name(edit, weight->matrix.name, "decoded");
    add_standard_node(edit, "Mul", levels, weight->scales_name, node->inputs[1]);
    GX_PUSH(edit->arena, edit->nodes, node);
}

/* ---- Graphs ---- */

static void release(cli_value *value) {
    for (; value && --value->uses == 0; value = value->viewed)
        value->is_dropped = true;
}

static bool is_dropped(const cli_scope *scope, const char *name) {
    const cli_value *value = cli_scope_find(scope, name);
    return value && value->is_dropped;
}

static void rewrite_nodes(rewriting *edit, const cli_scope *scope) {
    GxOnnx__Graph *graph = scope->graph;
    edit->nodes = (node_list){0};
    for (size_t i = 0; i < graph->n_nodes; i++) {
        GxOnnx__Node *node = graph->nodes[i];
        const cli_use *use = gx_table_get_by_address(&edit->uses, node);
        if (use && use->weight->matrix.is_filter)
            rewrite_convolution(edit, node, use->weight);
        else if (use)
            (use->is_lookup ? rewrite_lookup : rewrite_product)(edit, node, use->weight);
        else if (node->n_outputs != 1 || !is_dropped(scope, node->outputs[0]))
            GX_PUSH(edit->arena, edit->nodes, node);
    }
    graph->nodes = edit->nodes.items;
    graph->n_nodes = edit->nodes.count;
}

static void rewrite_constants(rewriting *edit, const cli_scope *scope, bool lists_constants) {
    GxOnnx__Graph *graph = scope->graph;
    tensor_list *constants = added_to(edit, scope);
    for (size_t i = 0; i < graph->n_initializers; i++)
        if (!is_dropped(scope, graph->initializers[i]->name))
            GX_PUSH(edit->arena, *constants, graph->initializers[i]);
    graph->initializers = constants->items;
    graph->n_initializers = constants->count;

    size_t kept = 0;
    for (size_t i = 0; i < graph->n_inputs; i++) {
        const cli_value *value = cli_scope_find(scope, graph->inputs[i]->name);
        if (!value->is_dropped && !(lists_constants && value->constant))
            graph->inputs[kept++] = graph->inputs[i];
    }
    graph->n_inputs = kept;
}

void cli_rewrite_graphs(cli_quantizing *work) {
    rewriting edit = {work, work->arena};
    for (size_t i = 0; i < work->uses.count; i++) {
        cli_use *use = work->uses.items[i];
        if (use->kept_because || use->weight->matrix.kept_because)
            continue;
        add_tables(&edit, use->weight, use->is_lookup);
        release(use->operand);
        gx_table_put_by_address(&edit.uses, work->arena, use->node, use);
    }
    for (size_t i = 0; i < work->scopes.count; i++)
        rewrite_nodes(&edit, work->scopes.items[i]);
    bool lists_constants = work->model->ir_version < IR_WITH_FREE_INITIALIZERS;
    for (size_t i = 0; i < work->scopes.count; i++)
        rewrite_constants(&edit, work->scopes.items[i], lists_constants);
    if (lists_constants) {
        work->model->has_ir_version = true;
        work->model->ir_version = IR_WITH_FREE_INITIALIZERS;
    }
}
