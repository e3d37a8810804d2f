/* Finding a node's composite, and naming its inputs and outputs. */
#include "ir/composites/composite.h"

#include "ir/schemas/schema.h"

#include <string.h>

static const gx_composite_family *const families[] = {
    &gx_composites_experimental,  &gx_composites_twins,     &gx_composites_channels_last,
    &gx_composites_fused,         &gx_composites_geometry,  &gx_composites_quantized,
    &gx_composites_packed_tokens, &gx_composites_positions, &gx_composites_shared_cache,
    &gx_composites_search,
};

const gx_composite_family *gx_composite_family_at(size_t index) {
    return index < GX_COUNT(families) ? families[index] : NULL;
}

const gx_composite *gx_composite_find(const gx_node *node) {
    for (size_t family = 0; family < GX_COUNT(families); family++) {
        if (strcmp(families[family]->domain, node->domain) != 0)
            continue;
        for (size_t row = 0; row < families[family]->count; row++) {
            const gx_composite *own = &families[family]->composites[row];
            if (gx_node_is(node, own->name))
                return !own->applies || own->applies(node) ? own : NULL;
        }
    }
    return NULL;
}

/* Takes its `?` or `!` off a name, and returns that or a zero. */
static char take_mark(char *name) {
    char *end = name + strcspn(name, "?!");
    char mark = *end;
    *end = '\0';
    return mark;
}

/* `what` is "input" or "output". */
static void check_ports(gx_spelling *spelling, const char *what, const char *names,
                        const gx_value *const *values, size_t count, bool are_optional) {
    size_t most = 0;
    for (const char *rest = names; gx_spelling_next_name(spelling, &rest);)
        most++;
    for (size_t extra = most; extra < count; extra++)
        if (values[extra])
            gx_spell_refusal(spelling, GX_INVALID_MODEL, "it has %zu %ss, but takes at most %zu",
                             count, what, most);
    size_t index = 0;
    for (char *name; (name = gx_spelling_next_name(spelling, &names)); index++) {
        char mark = take_mark(name);
        bool is_given = index < count && values[index];
        if (is_given && mark == '!')
            gx_spell_refusal(spelling, GX_UNSUPPORTED, "the %s '%s' is not supported", what, name);
        if (!is_given && !mark && !are_optional)
            gx_spell_refusal(spelling, GX_INVALID_MODEL, "%s %zu cannot be left out", what, index);
    }
}

gx_status gx_composite_expand(const gx_composite *composite, const gx_node *node, gx_model *model,
                              gx_arena *scratch, gx_writer *out, gx_error *error) {
    const char *scope = gx_arena_printf(&model->arena, "%.200s/%s", node->name, composite->name);
    gx_spelling spelling = {{model, &model->arena, scope}, node, scratch, error};
    check_ports(&spelling, "input", composite->inputs, node->inputs, node->input_count, false);
    check_ports(&spelling, "output", composite->outputs, node->outputs, node->output_count, true);
    GX_TRY(spelling.status);
    GX_TRY(gx_schema_check(node, error));

    const char *names = composite->inputs;
    char *name = NULL;
    for (size_t input = 0; (name = gx_spelling_next_name(&spelling, &names)); input++) {
        (void)take_mark(name);
        if (gx_node_has_input(node, input))
            gx_writer_name(&spelling.writer, name, node->inputs[input]);
    }
    if (composite->spell)
        composite->spell(&spelling);
    if (composite->text)
        gx_spell(&spelling, "%s", composite->text);
    names = composite->outputs;
    for (size_t output = 0; (name = gx_spelling_next_name(&spelling, &names)); output++)
        if (gx_node_has_output(node, output))
            gx_spell_into(&spelling, node->outputs[output], name);
    *out = spelling.writer;
    return spelling.status;
}
