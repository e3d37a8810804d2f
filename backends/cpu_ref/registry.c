/* Finding and running an operator's loop. */
#include "backends/cpu_ref/families.h"

#include "ir/plugins.h"

#include <string.h>

static const gx_ref_family *const families[] = {
    /* Operators on tensors in general. */
    &gx_ref_optional,
    &gx_ref_unary,
    &gx_ref_binary,
    &gx_ref_cast,
    &gx_ref_movement,
    &gx_ref_generate,
    &gx_ref_indexing,
    &gx_ref_reduce,
    &gx_ref_packing,
    &gx_ref_pad,
    &gx_ref_random,
    &gx_ref_host_algorithms,
    &gx_ref_auxiliary,
    &gx_ref_keyed_draws,
    &gx_ref_selection,
    &gx_ref_selection_parts,
    &gx_ref_suppression_parts,
    &gx_ref_sequence,
    &gx_ref_text,
    &gx_ref_tokenizer,
    &gx_ref_features,
    &gx_ref_machines,
    &gx_ref_trees,

    /* Layers of neural networks. */
    &gx_ref_attentions,
    &gx_ref_flex_attention,
    &gx_ref_microsoft_rotary,
    &gx_ref_block_quantized,
    &gx_ref_bitsandbytes,
    &gx_ref_ggml,
    &gx_ref_cache,
    &gx_ref_convs,
    &gx_ref_fused_convs,
    &gx_ref_group_query_attention,
    &gx_ref_linear_attention,
    &gx_ref_microsoft_linear_attention,
    &gx_ref_experts,
    &gx_ref_matmuls,
    &gx_ref_fused_matmuls,
    &gx_ref_multi_head_attention,
    &gx_ref_norms,
    &gx_ref_pools,
    &gx_ref_qlinear,
    &gx_ref_quantizers,
    &gx_ref_microsoft_quantizers,
    &gx_ref_quantized_products,
    &gx_ref_microsoft_products,
    &gx_ref_recurrent,
    &gx_ref_quantized_recurrent,
    &gx_ref_softmaxes,
    &gx_ref_transformer,
    &gx_ref_einsum,
    &gx_ref_region,
    &gx_ref_resize,
    &gx_ref_sampling,
    &gx_ref_signal,
    &gx_ref_unpool,
};

/* A plug-in is the only definition of its own operators. */
static gx_status run_custom(const gx_ref_call *call) {
    const gx_node *node = call->node;
    gx_plugin_choice choice;
    GX_TRY(gx_plugins_offer(gx_plugins_of_custom_node(node), node,
                            gx_plugin_input_types(node, call->inputs, call->arena), call->arena,
                            &choice, call->error));
    return gx_plugin_run(choice.plugin, node, call->inputs, call->outputs, call->threads,
                         call->arena, call->error);
}

const gx_ref_op *gx_ref_find(const gx_node *node) {
    static const gx_ref_op custom = {"", run_custom};
    if (node->op && (node->op->traits & GX_OP_CUSTOM))
        return &custom;
    for (size_t family = 0; family < GX_COUNT(families); family++) {
        if (strcmp(families[family]->domain, node->domain) != 0)
            continue;
        for (size_t row = 0; row < families[family]->count; row++)
            if (gx_node_is(node, families[family]->ops[row].name))
                return &families[family]->ops[row];
    }
    return NULL;
}

/* Whether the shape rule gave every output, and each is empty. */
static bool has_nothing_to_write(const gx_ref_call *call) {
    for (size_t output = 0; output < call->node->output_count; output++) {
        const gx_tensor *tensor = &call->outputs[output];
        if (call->node->outputs[output] && (tensor->type == GX_NONE || gx_tensor_count(tensor) > 0))
            return false;
    }
    return true;
}

typedef struct watched_run {
    const gx_ref_op *op;
    gx_ref_call call;
    int64_t credit;
} watched_run;

static gx_status run_watched(void *context, gx_error *error) {
    (void)error;
    watched_run *run = context;
    run->call.credit = &run->credit;
    return run->op->run(&run->call);
}

gx_status gx_ref_run_node(const gx_ref_op *op, const gx_ref_call *call) {
    if (has_nothing_to_write(call))
        return GX_OK;
    watched_run run = {op, *call};
    gx_status status = gx_arena_guard(call->arena, run_watched, &run, call->error);
    if (run.credit < 0)
        status = gx_watch_check(call->watch, call->error);
    return status == GX_OK ? GX_OK : gx_node_blame(call->node, status, call->error);
}
