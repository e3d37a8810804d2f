/* Finding a node's routine. */
#include "backends/cpu/routines/routines.h"

#include <string.h>

static const gx_cpu_routine_family *const families[] = {
    /* Tensors in general. */
    &gx_cpu_linear_attention,
    &gx_cpu_microsoft_linear_attention,
    &gx_cpu_random,
    &gx_cpu_rankings,
    &gx_cpu_regions,
    &gx_cpu_running_folds,
    &gx_cpu_selections,
    &gx_cpu_suppressions,

    /* Classical machine learning, and text. */
    &gx_cpu_trees,
    &gx_cpu_linear_models,
    &gx_cpu_machines,
    &gx_cpu_features,
    &gx_cpu_extractor,
    &gx_cpu_encoders,
    &gx_cpu_tf_idf,
    &gx_cpu_tokens,
    &gx_cpu_tokenizer,
    &gx_cpu_strings,
    &gx_cpu_string_movement,
};

const gx_cpu_routine *gx_cpu_routine_named(const char *domain, const char *name) {
    for (size_t index = 0; index < GX_COUNT(families); index++) {
        const gx_cpu_routine_family *family = families[index];
        for (size_t row = 0; strcmp(family->domain, domain) == 0 && row < family->count; row++)
            if (strcmp(family->routines[row].name, name) == 0)
                return &family->routines[row];
    }
    return NULL;
}

gx_routine_choice gx_cpu_find_routine(gx_device *opened, const gx_inference *node) {
    (void)opened;
    const gx_cpu_routine *found = gx_cpu_routine_named(node->node->domain, node->node->op_type);
    gx_routine_choice choice = {0};
    if (found && (!found->takes || found->takes(node, &choice.variant)))
        choice.routine = &found->routine;
    return choice;
}
