/* Finding a node's routine. */
#include "backends/cpu/routines/routines.h"

#include <string.h>

static const gx_cpu_routine_family *const families[] = {
    &gx_cpu_linear_attention,
    &gx_cpu_microsoft_linear_attention,
    &gx_cpu_selections,
    &gx_cpu_suppressions,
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
