/* FlexAttention is a function with two graphs in its middle, so it is inlined like one: scores,
 * `score_mod`, Softmax, `prob_mod`, and the product with the values. */
#include "ir/onnx/loader.h"
#include "ir/op.h"
#include "ir/schemas/schema.h"

#include <string.h>

enum {
    SCORE_MODIFIER,
    WEIGHT_MODIFIER,
    MODIFIER_COUNT
};

enum {
    SOFTMAX_OPSET = 13
};

/* Gives `node` its plain attributes, and finds those that hold the graphs. */
static gx_status split_attributes(gx_loader *loader, const gx_scope *scope,
                                  const GxOnnx__Node *message, gx_node *node,
                                  const GxOnnx__Attribute **modifiers) {
    GxOnnx__Node plain = *message;
    plain.attributes = GX_NEW_ARRAY(loader->scratch, GxOnnx__Attribute *, message->n_attributes);
    plain.n_attributes = 0;
    for (size_t index = 0; index < message->n_attributes; index++) {
        GxOnnx__Attribute *attribute = message->attributes[index];
        const char *name = gx_wire_text(attribute->name);
        if (strcmp(name, "score_mod") == 0)
            modifiers[SCORE_MODIFIER] = attribute;
        else if (strcmp(name, "prob_mod") == 0)
            modifiers[WEIGHT_MODIFIER] = attribute;
        else
            plain.attributes[plain.n_attributes++] = attribute;
    }
    GX_TRY(gx_load_attributes(loader, scope, &plain, node));
    return gx_schema_check(node, loader->error);
}

/* Adds a copy of `step` that reads `value` and then `other`. Its output becomes `value`; it is a
 * new one unless the step has outputs already. */
static gx_status add_step(gx_loader *loader, gx_draft *draft, const gx_node *step,
                          const gx_value *other, const gx_value **value) {
    gx_node *node = gx_arena_copy(loader->arena, step, 1, sizeof(*step));
    const gx_value *inputs[] = {*value, other};
    node->input_count = other ? 2 : 1;
    node->inputs = gx_arena_copy(loader->arena, (const void *)inputs, 2, sizeof(const gx_value *));
    if (!node->outputs) {
        gx_scope unnamed = {0};
        const char *name = gx_arena_printf(loader->scratch, "%s/%s", node->name, node->op_type);
        node->outputs = GX_NEW(loader->arena, const gx_value *);
        node->outputs[0] = gx_scope_declare(loader, &unnamed, name);
    }
    *value = node->outputs[0];
    gx_draft_add(loader, draft, node);
    return gx_op_find(node, &node->op, loader->error);
}

static gx_status modify(gx_loader *loader, gx_draft *draft, const gx_scope *scope,
                        const GxOnnx__Attribute *modifier, const gx_value **value) {
    gx_status status =
        modifier ? gx_inline_graph(loader, draft, scope, modifier->graph, value) : GX_OK;
    if (status != GX_OK)
        return gx_error_prefix(loader->error, status, "attribute '%s'", modifier->name);
    return GX_OK;
}

gx_status gx_load_flex_attention(gx_loader *loader, gx_draft *draft, const gx_scope *scope,
                                 const GxOnnx__Node *message, gx_node *node) {
    if (node->input_count != 3 || !node->inputs[0] || !node->inputs[1] || !node->inputs[2] ||
        node->output_count != 1 || !node->outputs[0])
        return gx_fail(loader->error, GX_INVALID_MODEL, "it must have 3 inputs and 1 output");
    const GxOnnx__Attribute *modifiers[MODIFIER_COUNT] = {0};
    GX_TRY(split_attributes(loader, scope, message, node, modifiers));
    const gx_value *value = node->inputs[0];

    gx_node scores = *node;
    scores.op_type = "FlexAttention.Scores";
    scores.outputs = NULL;
    GX_TRY(add_step(loader, draft, &scores, node->inputs[1], &value));
    GX_TRY(modify(loader, draft, scope, modifiers[SCORE_MODIFIER], &value));

    gx_node softmax = {
        node->name,       "Softmax", "", SOFTMAX_OPSET, .file_index = node->file_index,
        .output_count = 1};
    GX_TRY(add_step(loader, draft, &softmax, NULL, &value));
    GX_TRY(modify(loader, draft, scope, modifiers[WEIGHT_MODIFIER], &value));

    node->op_type = "FlexAttention.Mix";
    return add_step(loader, draft, node, node->inputs[2], &value);
}
