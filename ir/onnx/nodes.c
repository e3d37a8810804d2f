/* Nodes, the names that they read and write, and calls of the model's own functions. */
#include "ir/composites/composite.h"
#include "ir/composites/device_forms.h"
#include "ir/onnx/loader.h"
#include "ir/plugins.h"
#include "ir/schemas/schema.h"

#include <string.h>

/* Functions that call each other twice over would otherwise fill all memory from a tiny file. */
enum {
    DEEPEST_NESTING = 64,
    MOST_INLINED_NODES = 1 << 18
};

/* What the name of an argument stands for when the call leaves it out. */
static const gx_value left_out;

static const char *plain_domain(const char *domain) {
    return !domain || strcmp(domain, "ai.onnx") == 0 ? "" : domain;
}

static const char *qualify(gx_loader *loader, const gx_scope *scope, const char *name) {
    if (scope->call)
        return gx_arena_printf(loader->arena, "%.200s/%s", scope->call->name, name);
    return gx_arena_copy(loader->arena, name, strlen(name) + 1, 1);
}

gx_value *gx_scope_declare(gx_loader *loader, gx_scope *scope, const char *name) {
    gx_value *value = GX_NEW(loader->arena, gx_value);
    value->name = qualify(loader, scope, name);
    value->id = loader->model->value_count++;
    gx_table_put(&scope->names, loader->scratch, name, strlen(name), value);
    return value;
}

gx_status gx_scope_find(gx_loader *loader, const gx_scope *scope, const char *name,
                        gx_value **out) {
    *out = NULL;
    if (!*name)
        return GX_OK;
    for (; scope; scope = scope->outer) {
        gx_value *value = gx_table_get(&scope->names, name, strlen(name));
        if (value) {
            *out = value == &left_out ? NULL : value;
            return GX_OK;
        }
    }
    return gx_fail(loader->error, GX_INVALID_MODEL, "it reads '%.300s', which nothing defines",
                   name);
}

static gx_status find_all(gx_loader *loader, const gx_scope *scope, char *const *names,
                          size_t count, const gx_value ***out) {
    *out = GX_NEW_ARRAY(loader->arena, const gx_value *, count);
    for (size_t index = 0; index < count; index++) {
        gx_value *value = NULL;
        GX_TRY(gx_scope_find(loader, scope, names[index], &value));
        (*out)[index] = value;
    }
    return GX_OK;
}

static int64_t imported_version(GxOnnx__Opset *const *opsets, size_t count, const char *domain) {
    int64_t version = 0;
    for (size_t index = 0; index < count; index++)
        if (strcmp(plain_domain(opsets[index]->domain), domain) == 0 &&
            opsets[index]->version > version)
            version = opsets[index]->version;
    return version;
}

/* 0 where the domain is not imported. The oldest files import nothing and mean version 1. */
static int64_t find_opset(const gx_loader *loader, const gx_scope *scope, const char *domain) {
    const GxOnnx__Model *model = loader->message;
    const GxOnnx__Function *function = scope->call ? scope->call->function : NULL;
    int64_t version = function ? imported_version(function->opsets, function->n_opsets, domain) : 0;
    if (version == 0)
        version = imported_version(model->opsets, model->n_opsets, domain);
    return version == 0 && (*domain || model->n_opsets == 0) ? 1 : version;
}

static const char *function_key(gx_loader *loader, const char *domain, const char *name,
                                const char *overload) {
    return gx_arena_printf(loader->scratch, "%s\n%s\n%s", plain_domain(domain), gx_wire_text(name),
                           gx_wire_text(overload));
}

void gx_functions_index(gx_loader *loader) {
    for (size_t index = 0; index < loader->message->n_functions; index++) {
        GxOnnx__Function *function = loader->message->functions[index];
        const char *key =
            function_key(loader, function->domain, function->name, function->overload);
        gx_table_put(&loader->functions, loader->scratch, key, strlen(key), function);
    }
}

static const GxOnnx__Function *find_function(gx_loader *loader, const GxOnnx__Node *message) {
    if (loader->functions.count == 0)
        return NULL;
    const char *key = function_key(loader, message->domain, message->op_type, message->overload);
    return gx_table_get(&loader->functions, key, strlen(key));
}

/* The loader made the values, so it may still write to them. */
void gx_draft_add(gx_loader *loader, gx_draft *draft, gx_node *node) {
    node->id = loader->model->node_count++;
    for (size_t index = 0; index < node->output_count; index++)
        if (node->outputs[index])
            ((gx_value *)node->outputs[index])->producer = node;
    GX_PUSH(loader->scratch, draft->nodes, node);
}

/* For a function that returns an argument, or one value twice. */
static gx_status add_copy(gx_loader *loader, gx_draft *draft, const gx_node *call,
                          const gx_value *from, const gx_value *to) {
    enum {
        IDENTITY_OF_ANY_VALUE = 16
    };
    gx_node *node = GX_NEW(loader->arena, gx_node);
    *node = (gx_node){.name = call->name,
                      .op_type = "Identity",
                      .domain = "",
                      .opset = IDENTITY_OF_ANY_VALUE,
                      .file_index = call->file_index,
                      .input_count = 1,
                      .output_count = 1};
    node->inputs = gx_arena_copy(loader->arena, (const void *)&from, 1, sizeof(const gx_value *));
    node->outputs = gx_arena_copy(loader->arena, (const void *)&to, 1, sizeof(const gx_value *));
    gx_draft_add(loader, draft, node);
    return gx_op_find(node, &node->op, loader->error);
}

static gx_status check_call(gx_loader *loader, const gx_call *call, const gx_node *node) {
    const GxOnnx__Function *function = call->function;
    for (const gx_call *outer = call->caller->call; outer; outer = outer->caller->call)
        if (outer->function == function)
            return gx_fail(loader->error, GX_INVALID_MODEL, "the function is recursive");
    if (node->input_count > function->n_inputs || node->output_count > function->n_outputs)
        return gx_fail(loader->error, GX_INVALID_MODEL,
                       "the function has only %zu inputs and %zu outputs", function->n_inputs,
                       function->n_outputs);
    return GX_OK;
}

static gx_status inline_call(gx_loader *loader, gx_draft *draft, const gx_call *call,
                             const gx_node *node) {
    GX_TRY(check_call(loader, call, node));
    const GxOnnx__Function *function = call->function;
    gx_scope scope = {.call = call};
    gx_table results = {0};
    for (size_t index = 0; index < function->n_inputs; index++) {
        const char *name = function->inputs[index];
        const gx_value *value = gx_node_has_input(node, index) ? node->inputs[index] : &left_out;
        gx_table_put(&scope.names, loader->scratch, name, strlen(name), (void *)value);
    }
    for (size_t index = 0; index < node->output_count; index++)
        if (node->outputs[index])
            gx_table_put(&results, loader->scratch, function->outputs[index],
                         strlen(function->outputs[index]), (void *)node->outputs[index]);
    GX_TRY(gx_load_nodes(loader, draft, &scope, function->nodes, function->n_nodes, &results));
    for (size_t index = 0; index < node->output_count; index++) {
        gx_value *result = NULL;
        if (!node->outputs[index])
            continue;
        if (gx_scope_find(loader, &scope, function->outputs[index], &result) != GX_OK || !result)
            return gx_fail(loader->error, GX_INVALID_MODEL,
                           "the function does not define its output '%.300s'",
                           function->outputs[index]);
        if (result != node->outputs[index])
            GX_TRY(add_copy(loader, draft, node, result, node->outputs[index]));
    }
    return GX_OK;
}

static gx_status find_built_in(gx_node *node, gx_error *error) {
    GX_TRY(gx_op_find(node, &node->op, error));
    return gx_schema_check(node, error);
}

/* Plug-ins are asked when the node is planned, and the types of its inputs are known. */
static gx_status find_op(gx_loader *loader, gx_node *node) {
    if (!loader->model->plugins || find_built_in(node, NULL) != GX_UNSUPPORTED)
        return find_built_in(node, loader->error);
    node->op = &loader->model->plugins->custom_op;
    return GX_OK;
}

static gx_status count_inlined(gx_loader *loader, size_t count) {
    loader->inlined_nodes += count;
    if (loader->inlined_nodes > MOST_INLINED_NODES)
        return gx_fail(loader->error, GX_UNSUPPORTED, "functions expand to more than %d nodes",
                       MOST_INLINED_NODES);
    return GX_OK;
}

static gx_status inline_composite(gx_loader *loader, gx_draft *draft, const gx_composite *composite,
                                  const gx_node *node) {
    size_t before = loader->model->node_count;
    gx_writer parts;
    GX_TRY(gx_composite_expand(composite, node, loader->model, loader->scratch, &parts,
                               loader->error));
    for (size_t index = 0; index < parts.nodes.count; index++) {
        GX_PUSH(loader->scratch, draft->nodes, parts.nodes.items[index]);
        GX_TRY(gx_device_form_attach((gx_node *)parts.nodes.items[index], loader->model,
                                     loader->scratch, loader->error));
    }
    return count_inlined(loader, loader->model->node_count - before);
}

/* PyTorch exports a NonZero for each tensor that a mask picks from. One serves them all, and so
 * their sizes are known to be equal. */
static const gx_value *earlier_result(gx_loader *loader, gx_draft *draft, const gx_node *node) {
    if (*node->domain || !gx_node_is(node, "NonZero") || node->output_count != 1 ||
        !node->outputs[0] || loader->model->plugins)
        return NULL;
    const gx_value *result = gx_table_get_by_address(&draft->non_zeros, node->inputs[0]);
    if (!result)
        gx_table_put_by_address(&draft->non_zeros, loader->scratch, node->inputs[0],
                                (void *)node->outputs[0]);
    return result;
}

static gx_status load_node(gx_loader *loader, gx_draft *draft, const gx_scope *scope,
                           const GxOnnx__Node *message, gx_node *node) {
    GX_TRY(find_all(loader, scope, message->inputs, message->n_inputs, &node->inputs));
    GX_TRY(find_all(loader, scope, message->outputs, message->n_outputs, &node->outputs));
    const GxOnnx__Function *function = find_function(loader, message);
    if (function)
        return inline_call(loader, draft, &(gx_call){function, message, scope, node->name}, node);
    if (node->opset == 0)
        return gx_fail(loader->error, GX_INVALID_MODEL, "the model names no opset of ai.onnx");
    if (!*node->domain && gx_node_is(node, "Constant")) {
        if (node->output_count != 1 || !node->outputs[0])
            return gx_fail(loader->error, GX_INVALID_MODEL, "it must have one output");
        GX_TRY(gx_load_attributes(loader, scope, message, node));
        return gx_load_constant(loader, node, &((gx_value *)node->outputs[0])->constant);
    }
    if (strcmp(node->domain, "ai.onnx.preview") == 0 && gx_node_is(node, "FlexAttention"))
        return gx_load_flex_attention(loader, draft, scope, message, node);
    GX_TRY(gx_load_attributes(loader, scope, message, node));
    const gx_composite *composite = gx_composite_find(node);
    if (composite)
        return inline_composite(loader, draft, composite, node);
    GX_TRY(find_op(loader, node));
    const gx_value *same = earlier_result(loader, draft, node);
    if (same)
        return add_copy(loader, draft, node, same, node->outputs[0]);
    gx_draft_add(loader, draft, node);
    size_t before = loader->model->node_count;
    GX_TRY(gx_device_form_attach(node, loader->model, loader->scratch, loader->error));
    return count_inlined(loader, loader->model->node_count - before);
}

static gx_node *start_node(gx_loader *loader, const gx_scope *scope, const GxOnnx__Node *message,
                           size_t position) {
    gx_node *node = GX_NEW(loader->arena, gx_node);
    node->op_type = gx_arena_printf(loader->arena, "%s", gx_wire_text(message->op_type));
    const char *name = gx_wire_text(message->name);
    if (!*name)
        name = gx_arena_printf(loader->scratch, "%s_%zu", node->op_type, position);
    node->name = qualify(loader, scope, name);
    node->domain = gx_arena_printf(loader->arena, "%s", plain_domain(message->domain));
    node->opset = find_opset(loader, scope, node->domain);
    node->file_index = loader->file_index;
    node->input_count = message->n_inputs;
    node->output_count = message->n_outputs;
    return node;
}

static gx_status declare_outputs(gx_loader *loader, gx_scope *scope, const GxOnnx__Node *message,
                                 const gx_table *results) {
    for (size_t index = 0; index < message->n_outputs; index++) {
        const char *name = message->outputs[index];
        size_t length = strlen(name);
        if (length == 0)
            continue;
        if (gx_table_get(&scope->names, name, length))
            return gx_fail(loader->error, GX_INVALID_MODEL, "the value '%.300s' is defined twice",
                           name);
        void *result = results ? gx_table_get(results, name, length) : NULL;
        if (result)
            gx_table_put(&scope->names, loader->scratch, name, length, result);
        else
            gx_scope_declare(loader, scope, name);
    }
    return GX_OK;
}

static gx_status check_limits(gx_loader *loader, const gx_scope *scope, size_t count) {
    if (loader->nesting > DEEPEST_NESTING)
        return gx_fail(loader->error, GX_UNSUPPORTED,
                       "functions and subgraphs nest more than %d deep", DEEPEST_NESTING);
    return count_inlined(loader, scope->call ? count + 1 : 0);
}

gx_status gx_load_nodes(gx_loader *loader, gx_draft *draft, gx_scope *scope,
                        GxOnnx__Node *const *nodes, size_t count, const gx_table *results) {
    GX_TRY(check_limits(loader, scope, count));
    for (size_t index = 0; index < count; index++)
        GX_TRY(declare_outputs(loader, scope, nodes[index], results));
    gx_file_node *file_nodes = NULL;
    if (loader->nesting == 0) {
        file_nodes = GX_NEW_ARRAY(loader->arena, gx_file_node, count);
        loader->model->file_nodes = file_nodes;
        loader->model->file_node_count = count;
    }
    loader->nesting++;
    for (size_t index = 0; index < count; index++) {
        if (file_nodes)
            loader->file_index = index;
        gx_node *node = start_node(loader, scope, nodes[index], index);
        if (file_nodes)
            file_nodes[index] = (gx_file_node){node->name, node->op_type};
        gx_status status = load_node(loader, draft, scope, nodes[index], node);
        if (status != GX_OK) {
            /* The innermost node and the file's own say enough. */
            bool is_worth_naming = file_nodes || !loader->is_blamed;
            loader->is_blamed = true;
            return is_worth_naming ? gx_node_blame(node, status, loader->error) : status;
        }
    }
    loader->nesting--;
    return GX_OK;
}
