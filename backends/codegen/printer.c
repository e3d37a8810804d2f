/* Statements, scopes and the names of what has been computed. */
#include "backends/codegen/state.h"

gx_printer *gx_printer_new(gx_algebra *algebra, const gx_kernel *kernel, const gx_dialect *dialect,
                           void *context, gx_text *text) {
    gx_arena *arena = gx_algebra_arena(algebra);
    gx_printer *printer = GX_NEW(arena, gx_printer);
    *printer = (gx_printer){
        algebra, arena, kernel, dialect, context, text, GX_NEW(arena, struct gx_printer_state)};
    return printer;
}

const size_t *gx_printer_symbols(const gx_printer *printer, size_t *count) {
    *count = printer->state->symbols.count;
    return printer->state->symbols.items;
}

const char *gx_printer_find(const gx_printer *printer, const void *key) {
    return gx_table_get_by_address(&printer->state->names, key);
}

void gx_printer_remember(gx_printer *printer, gx_named_kind kind, const void *key,
                         const char *name) {
    gx_naming naming = {kind, key, gx_printer_find(printer, key)};
    GX_PUSH(printer->arena, printer->state->namings, naming);
    gx_table_put_by_address(&printer->state->names, printer->arena, key, (void *)name);
}

static void print_text(gx_printer *printer, const char *text, const char *ending) {
    int indent = (int)printer->state->scopes.count * 4;
    gx_text_printf(printer->text, "%*s%s%s\n", indent, "", text, ending);
}

void gx_print_line(gx_printer *printer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *text = gx_arena_vprintf(printer->arena, format, arguments);
    va_end(arguments);
    print_text(printer, text, "");
}

static void enter_scope(gx_printer *printer) {
    GX_PUSH(printer->arena, printer->state->scopes, printer->state->namings.count);
}

static void leave_scope(gx_printer *printer) {
    struct gx_printer_state *state = printer->state;
    size_t kept = state->scopes.items[--state->scopes.count];
    while (state->namings.count > kept) {
        gx_naming naming = state->namings.items[--state->namings.count];
        gx_table_put_by_address(&state->names, printer->arena, naming.key, (void *)naming.before);
    }
}

void gx_print_open(gx_printer *printer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *text = gx_arena_vprintf(printer->arena, format, arguments);
    va_end(arguments);
    print_text(printer, text, text[0] ? " {" : "{");
    enter_scope(printer);
}

void gx_print_close_with(gx_printer *printer, const char *ending) {
    leave_scope(printer);
    print_text(printer, "}", ending);
}

void gx_print_close(gx_printer *printer) {
    gx_print_close_with(printer, "");
}

void gx_print_else(gx_printer *printer) {
    leave_scope(printer);
    print_text(printer, "} else {", "");
    enter_scope(printer);
}

const char *gx_printer_name(gx_printer *printer) {
    return gx_arena_printf(printer->arena, "v%zu", printer->state->name_count++);
}

static const char *print_declaration(gx_printer *printer, gx_dtype type, const char *value,
                                     bool is_mutable) {
    const char *name = gx_printer_name(printer);
    print_text(printer, printer->dialect->declare(printer, type, name, value, is_mutable), ";");
    return name;
}

const char *gx_print_constant(gx_printer *printer, gx_dtype type, const char *value) {
    return print_declaration(printer, type, value, false);
}

const char *gx_print_variable(gx_printer *printer, gx_dtype type, const char *value) {
    return print_declaration(printer, type, value, true);
}

static bool naming_uses(gx_algebra *algebra, gx_naming naming, const gx_dim *index) {
    if (naming.kind == GX_NAMED_EXPR)
        return gx_expr_uses(algebra, naming.key, index);
    if (naming.kind == GX_NAMED_DIM)
        return gx_dim_uses(algebra, naming.key, index);
    const gx_atom *atom = naming.key;
    if (atom->kind == GX_ATOM_SYMBOL || atom->kind == GX_ATOM_AXIS)
        return false;
    if (atom->kind == GX_ATOM_DATA)
        return gx_expr_uses(algebra, atom->data, index);
    return gx_dim_uses(algebra, atom->left, index) || gx_dim_uses(algebra, atom->right, index);
}

static void forget_users(gx_printer *printer, const gx_dim *index) {
    size_t count = printer->state->namings.count;
    for (size_t i = 0; i < count; i++) {
        gx_naming naming = printer->state->namings.items[i];
        if (gx_printer_find(printer, naming.key) && naming_uses(printer->algebra, naming, index))
            gx_printer_remember(printer, naming.kind, naming.key, NULL);
    }
}

void gx_printer_bind_index(gx_printer *printer, const gx_dim *index, const char *name) {
    if (index->term_count == 0)
        return;
    const gx_atom *atom = index->terms[0].factors[0];
    if (gx_printer_find(printer, atom))
        forget_users(printer, index);
    gx_printer_remember(printer, GX_NAMED_ATOM, atom, name);
}

void gx_printer_bind(gx_printer *printer, const gx_expr *expr, const char *name) {
    gx_printer_remember(printer, GX_NAMED_EXPR, expr, name);
}
