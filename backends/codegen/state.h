/* What the files of the printer share. */
#ifndef GX_BACKENDS_CODEGEN_STATE_H
#define GX_BACKENDS_CODEGEN_STATE_H

#include "backends/codegen/printer.h"

typedef enum gx_named_kind {
    GX_NAMED_EXPR,
    GX_NAMED_DIM,
    GX_NAMED_ATOM
} gx_named_kind;

/* A change to the names, undone when its scope closes. */
typedef struct gx_naming {
    gx_named_kind kind;
    const void *key;
    const char *before;
} gx_naming;

typedef GX_ARRAY(const gx_expr *) gx_expr_list;

struct gx_printer_state {
    gx_table names; /* of expressions, dimensions and atoms, by address */
    GX_ARRAY(gx_naming) namings;
    GX_ARRAY(size_t) scopes; /* the count of namings when each opened */
    GX_ARRAY(size_t) symbols;
    gx_table levels;
    size_t name_count;
};

const char *gx_printer_find(const gx_printer *printer, const void *key);
void gx_printer_remember(gx_printer *printer, gx_named_kind kind, const void *key,
                         const char *name);

/* Ends the scope of an `if` and opens that of its `else`. */
void gx_print_else(gx_printer *printer);

/* Whether `dim` is at least 0. */
const char *gx_print_not_negative(gx_printer *printer, const gx_dim *dim);

/* Adds the expressions that `dim` takes indices from. */
void gx_list_data(gx_printer *printer, const gx_dim *dim, gx_expr_list *list);

/* Neighbouring elements of a slot that one access moves. */
typedef struct gx_access {
    const gx_dim *offset;
    size_t width;
    size_t members[GX_MAX_LANES]; /* for each element, a position in the offsets, or SIZE_MAX */
} gx_access;

/* The widest access that holds `offsets[wanted]` and others of the offsets, which may be NULL.
 * With `allows_gaps` it may move elements that nobody asked for. */
gx_access gx_access_find(gx_printer *printer, size_t slot, const gx_dim *const *offsets,
                         size_t count, size_t wanted, bool allows_gaps);

#endif
