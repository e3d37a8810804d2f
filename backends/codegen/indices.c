/* Prints index arithmetic. */
#include "backends/codegen/state.h"

static const char *print_symbol(gx_printer *printer, size_t symbol) {
    struct gx_printer_state *state = printer->state;
    size_t position = 0;
    while (position < state->symbols.count && state->symbols.items[position] != symbol)
        position++;
    if (position == state->symbols.count)
        GX_PUSH(printer->arena, state->symbols, symbol);
    return printer->dialect->symbol(printer, position);
}

static const char *spell_compound_atom(gx_printer *printer, const gx_atom *atom) {
    if (atom->kind == GX_ATOM_DATA) {
        const char *value = gx_print_expr(printer, atom->data);
        return printer->dialect->index_from_data(printer, atom->data->type, value);
    }
    const char *left = gx_print_dim(printer, atom->left);
    const char *right = gx_print_dim(printer, atom->right);
    if (atom->kind == GX_ATOM_MIN || atom->kind == GX_ATOM_MAX) {
        const char *function = atom->kind == GX_ATOM_MIN ? "min" : "max";
        return gx_arena_printf(printer->arena, "%s(%s, %s)", function, left, right);
    }
    bool may_be_negative = !gx_dim_never_negative(printer->algebra, atom->left);
    return printer->dialect->divide(printer, atom->kind, left, right, may_be_negative);
}

static const char *print_atom(gx_printer *printer, const gx_atom *atom) {
    const char *name = gx_printer_find(printer, atom);
    if (name)
        return name;
    if (atom->kind == GX_ATOM_SYMBOL)
        return print_symbol(printer, atom->symbol);
    if (atom->kind == GX_ATOM_AXIS)
        return "unbound_loop_variable"; /* a generator's bug, which the compiler then reports */
    name = gx_print_constant(printer, GX_NONE, spell_compound_atom(printer, atom));
    gx_printer_remember(printer, GX_NAMED_ATOM, atom, name);
    return name;
}

/* The least integer has no positive counterpart, so it is added as it is. */
static bool is_subtracted(int64_t coefficient) {
    return coefficient < 0 && coefficient != INT64_MIN;
}

static void append_term(gx_printer *printer, gx_text *sum, const gx_term *term) {
    int64_t coefficient = term->coefficient;
    if (is_subtracted(coefficient) && !printer->prints_all_literals) {
        gx_text_append(sum, sum->size ? " - " : "-");
        coefficient = -coefficient;
    } else if (sum->size) {
        gx_text_append(sum, " + ");
    }
    for (size_t i = 0; i < term->factor_count; i++)
        gx_text_printf(sum, "%s%s", i ? " * " : "", print_atom(printer, term->factors[i]));
    if (coefficient != 1 || term->factor_count == 0 || printer->prints_all_literals)
        gx_text_printf(sum, "%s%s", term->factor_count ? " * " : "",
                       printer->dialect->index_literal(printer, coefficient));
}

static bool is_lone_atom(const gx_dim *dim) {
    return dim->constant == 0 && dim->term_count == 1 && dim->terms[0].coefficient == 1 &&
           dim->terms[0].factor_count == 1;
}

const char *gx_print_dim(gx_printer *printer, const gx_dim *dim) {
    if (dim->term_count == 0)
        return printer->dialect->index_literal(printer, dim->constant);
    if (is_lone_atom(dim))
        return print_atom(printer, dim->terms[0].factors[0]);
    const char *name = gx_printer_find(printer, dim);
    if (name)
        return name;

    gx_text sum = {.arena = printer->arena};
    for (size_t i = 0; i < dim->term_count; i++)
        append_term(printer, &sum, &dim->terms[i]);
    if (dim->constant != 0 || printer->prints_all_literals)
        append_term(printer, &sum, &(gx_term){.coefficient = dim->constant});
    name = gx_print_constant(printer, GX_NONE, sum.bytes);
    gx_printer_remember(printer, GX_NAMED_DIM, dim, name);
    return name;
}

const char *gx_print_not_negative(gx_printer *printer, const gx_dim *dim) {
    const char *value = gx_print_dim(printer, dim);
    const char *zero = printer->dialect->index_literal(printer, 0);
    return gx_print_constant(printer, GX_BOOL,
                             gx_arena_printf(printer->arena, "%s >= %s", value, zero));
}

void gx_list_data(gx_printer *printer, const gx_dim *dim, gx_expr_list *list) {
    if (dim->is_size)
        return;
    for (size_t i = 0; i < dim->term_count; i++) {
        for (size_t j = 0; j < dim->terms[i].factor_count; j++) {
            const gx_atom *atom = dim->terms[i].factors[j];
            if (atom->kind == GX_ATOM_DATA) {
                GX_PUSH(printer->arena, *list, atom->data);
            } else if (atom->kind != GX_ATOM_SYMBOL && atom->kind != GX_ATOM_AXIS) {
                gx_list_data(printer, atom->left, list);
                gx_list_data(printer, atom->right, list);
            }
        }
    }
}

bool gx_printer_takes_data(gx_printer *printer, const gx_dim *dim) {
    gx_expr_list data = {0};
    gx_list_data(printer, dim, &data);
    return data.count > 0;
}
