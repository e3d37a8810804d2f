#include "ir/composites/spelling.h"

#include "base/text.h"

#include <string.h>

void gx_spell_refusal(gx_spelling *spelling, gx_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *reason = gx_arena_vprintf(spelling->scratch, format, arguments);
    va_end(arguments);
    if (spelling->status == GX_OK)
        spelling->status = gx_fail(spelling->error, status, "%s", reason);
}

bool gx_spelling_has(const gx_spelling *spelling, const char *name) {
    return gx_writer_value(&spelling->writer, name) != NULL;
}

char *gx_spelling_next_name(const gx_spelling *spelling, const char **names) {
    *names += strspn(*names, " ");
    int length = (int)strcspn(*names, " ");
    *names += length;
    return length > 0 ? gx_arena_printf(spelling->scratch, "%.*s", length, *names - length) : NULL;
}

void gx_spell_real(gx_spelling *spelling, const char *name, float value) {
    gx_write_scalar(&spelling->writer, name, GX_F32, &value);
}

void gx_spell_real_attribute(gx_spelling *spelling, const char *name, float otherwise) {
    gx_spell_real(spelling, name, gx_node_float(spelling->node, name, otherwise));
}

void gx_spell_int_attribute(gx_spelling *spelling, const char *name, int64_t otherwise) {
    int64_t value = gx_node_int(spelling->node, name, otherwise);
    gx_write_scalar(&spelling->writer, name, GX_I64, &value);
}

void gx_spell_requirement(gx_spelling *spelling, const char *name, const char *condition,
                          const char *complaint) {
    gx_spell(spelling, "%s = gx.Require<complaint = \"%s\">(%s, %s);", name, complaint, name,
             condition);
}

void gx_spell_into(gx_spelling *spelling, const gx_value *value, const char *name) {
    gx_spell(spelling, "#copy = Identity(%s);", name);
    gx_writer_take_over(&spelling->writer, value);
}

void gx_spell_loop_begin(gx_spelling *spelling, gx_spelt_loop *loop) {
    gx_writer *writer = &spelling->writer;
    GX_ARRAY(const gx_value *) arguments = {0};
    const char *names = gx_arena_printf(spelling->scratch, "%s %s %s", loop->turns,
                                        loop->goes_on ? loop->goes_on : "_", loop->state);
    loop->outer = *writer;
    *writer = (gx_writer){writer->model, writer->arena, writer->scope, writer->values};
    for (const char *name; (name = gx_spelling_next_name(spelling, &names));) {
        GX_PUSH(writer->arena, arguments, gx_writer_value(writer, name));
        if (arguments.count <= 2)
            name = arguments.count == 1 ? "turn" : "#goes_on";
        gx_write_input(writer, gx_arena_printf(writer->arena, "%s", name), GX_NONE);
    }
    loop->arguments = arguments.items;
}

void gx_spell_loop_end(gx_spelling *spelling, gx_spelt_loop *loop) {
    gx_writer *writer = &spelling->writer;
    const char *names =
        gx_arena_printf(spelling->scratch, "%s %s", loop->state, loop->pile ? loop->pile : "");
    gx_text results = {.arena = spelling->scratch};
    gx_write_output(writer, loop->goes_on ? loop->goes_on : "#goes_on", GX_NONE);
    for (const char *name; (name = gx_spelling_next_name(spelling, &names));) {
        gx_write_output(writer, name, GX_NONE);
        gx_text_printf(&results, "%s%s", results.size > 0 ? ", " : "", name);
    }
    const gx_graph *body = gx_writer_graph(writer);
    loop->outer.values = writer->values;
    *writer = loop->outer;
    gx_spell(spelling, "%s = Loop(_, _);", results.bytes);
    writer->last->input_count = body->input_count;
    writer->last->inputs = loop->arguments;
    gx_writer_attach(writer, (gx_attribute){"body", GX_ATTRIBUTE_GRAPH, 1, .graph = body});
}
