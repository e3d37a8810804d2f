/* The operators of gx. that these use are in ir/ops/selection.h and ir/ops/random.h. */
#include "ir/composites/device_forms.h"

#include "ir/composites/spelling.h"
#include "ir/draws.h"
#include "ir/op.h"

#include <string.h>

typedef struct device_form {
    const char *name;
    const char *inputs;
    const char *outputs;
    void (*spell)(gx_spelling *spelling);
} device_form;

/* Only `count` is read back. It ends a segment, and is a symbol from there on. */
static void spell_places(gx_spelling *spelling, const char *flags) {
    gx_spell(spelling,
             "flags = %s; words, totals, count = gx.Tally(flags);"
             "places = gx.Places(words, totals, count, Shape(flags));",
             flags);
}

static void spell_non_zero(gx_spelling *spelling) {
    spell_places(spelling, "x");
}

static void flatten_without_axis(gx_spelling *spelling) {
    if (!gx_node_attribute(spelling->node, "axis", GX_ATTRIBUTE_INTS))
        gx_spell(spelling, "x = Reshape<allowzero = 1>(x, Unsqueeze(Size(x), [0]));");
}

static void spell_compress(gx_spelling *spelling) {
    flatten_without_axis(spelling);
    spell_places(spelling, "condition");
    gx_spell(spelling, "y = Gather<@axis>(x, Squeeze(places, [0]));");
}

static void spell_unique(gx_spelling *spelling) {
    flatten_without_axis(spelling);
    gx_spell(spelling, "order, is_new = gx.Group<@axis>(x);");
    spell_places(spelling, "is_new");
    gx_spell(spelling, "starts = Squeeze(places, [0]); firsts = Gather(order, starts);"
                       "ends = Concat<axis = 0>(starts, Shape(order));"
                       "counts = Sub(Slice(ends, [1], Add(count, [1])), starts);"
                       "groups = Sub(CumSum(CastLike(is_new, order), 0), 1);");
    if (gx_node_int(spelling->node, "sorted", 1) == 0)
        gx_spell(spelling, "turns, differs = gx.Group(firsts);"
                           "firsts = Gather(firsts, turns); counts = Gather(counts, turns);"
                           "numbers = ScatterElements(turns, turns, Range(0, Squeeze(count), 1));"
                           "groups = Gather(numbers, groups);");
    gx_spell(spelling,
             "inverse = ScatterElements(order, order, groups); y = Gather<@axis>(x, firsts);");
}

static void spell_suppression(gx_spelling *spelling) {
    gx_spell(spelling, "kept = gx.Suppress<*>(boxes, scores, most, overlap, least);");
    spell_places(spelling, "GreaterOrEqual(kept, 0)");
    gx_spell(spelling, "places = Transpose(places);"
                       "y = Concat<axis = 1>(Slice(places, [0], [2], [1]),"
                       "                     Unsqueeze(GatherND(kept, places), [1]));");
}

/* The key is drawn under the node's own number, as the host would draw it. */
static void spell_draws(gx_spelling *spelling) {
    const gx_node *node = spelling->node;
    gx_spell(spelling, "key = gx.Key<@seed>(_);");
    spelling->writer.last->id = node->id;
    if (gx_node_is(node, "Dropout"))
        gx_spell(spelling, "y, mask = gx.Dropout/12(x, ratio, training, key);");
    else
        gx_spell(spelling, "y = gx.%s<*>(%skey);", node->op->name,
                 gx_node_has_input(node, 0) ? "x, " : "");
}

static const device_form forms[] = {
    {"NonZero", "x", "places", spell_non_zero},
    {"Compress", "x condition", "y", spell_compress},
    {"Unique", "x", "y firsts inverse counts", spell_unique},
    {"NonMaxSuppression", "boxes scores most overlap least", "y", spell_suppression},
    {"RandomUniform", "", "y", spell_draws},
    {"RandomNormal", "", "y", spell_draws},
    {"RandomUniformLike", "x", "y", spell_draws},
    {"RandomNormalLike", "x", "y", spell_draws},
    {"Bernoulli", "x", "y", spell_draws},
    {"Multinomial", "x", "y", spell_draws},
    {"Dropout", "x ratio training", "y mask", spell_draws},
};

static const device_form *form_named(const char *op_type) {
    for (size_t row = 0; row < GX_COUNT(forms); row++)
        if (strcmp(op_type, forms[row].name) == 0)
            return &forms[row];
    return NULL;
}

bool gx_device_form_exists(const char *op_type) {
    return form_named(op_type) != NULL;
}

static const device_form *find_form(const gx_node *node) {
    if (node->domain[0] != '\0' || (node->op->traits & GX_OP_CUSTOM) || gx_draws_as_numpy(node) ||
        (gx_node_is(node, "Dropout") && !gx_node_has_input(node, 2)))
        return NULL;
    return form_named(node->op_type);
}

gx_status gx_device_form_attach(gx_node *node, gx_model *model, gx_arena *scratch,
                                gx_error *error) {
    const device_form *form = find_form(node);
    if (!form)
        return GX_OK;
    const char *scope = gx_arena_printf(&model->arena, "%.200s/%s", node->name, form->name);
    gx_spelling spelling = {{model, &model->arena, scope}, node, scratch, error};
    gx_writer *writer = &spelling.writer;
    const char *names = form->inputs;
    for (const char *name; (name = gx_spelling_next_name(&spelling, &names));) {
        if (gx_node_has_input(node, writer->inputs.count))
            gx_write_input(writer, gx_arena_printf(writer->arena, "%s", name), GX_NONE);
        else
            GX_PUSH(writer->arena, writer->inputs, NULL);
    }
    form->spell(&spelling);
    names = form->outputs;
    for (const char *name; (name = gx_spelling_next_name(&spelling, &names));)
        gx_write_output(writer, name, GX_NONE);
    if (node->output_count <= writer->outputs.count)
        node->device_form = gx_writer_graph(writer);
    return spelling.status;
}
