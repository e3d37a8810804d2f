/* Prints expressions as statements of a C-like language. The GPU backends share the order of
 * evaluation, the scoping and the merging of neighbouring accesses; a dialect spells the rest.
 *
 * Each part is computed once, into a named value, in the innermost open scope. Names depend only
 * on the order of printing, so kernels of the same structure have the same source. */
#ifndef GX_BACKENDS_CODEGEN_PRINTER_H
#define GX_BACKENDS_CODEGEN_PRINTER_H

#include "base/text.h"
#include "ir/kernel.h"

#define GX_MAX_LANES 16

typedef struct gx_printer gx_printer;

/* Functions that give text return an expression, in the algebra's arena; they may first print
 * statements of their own. Operands arrive as names or literals. */
typedef struct gx_dialect {
    /* The name of a computing type; of the kernel's index type for GX_NONE. */
    const char *(*type)(gx_printer *printer, gx_dtype type);

    /* A declaration with its initial value, without the semicolon. */
    const char *(*declare)(gx_printer *printer, gx_dtype type, const char *name, const char *value,
                           bool is_mutable);

    /* Indices. `divide` gets a DIV or MOD atom's kind, and whether `left` may be negative. */
    const char *(*index_literal)(gx_printer *printer, int64_t value);
    const char *(*symbol)(gx_printer *printer, size_t position); /* see gx_printer_symbols() */
    const char *(*divide)(gx_printer *printer, gx_atom_kind kind, const char *left,
                          const char *right, bool may_be_negative);
    const char *(*index_from_data)(gx_printer *printer, gx_dtype type, const char *value);

    /* CONSTANT, INDEX (whose operand is its index), SELECT, and CAST and all operators after it. */
    const char *(*operation)(gx_printer *printer, const gx_expr *expr, const char *const *operands);

    /* A statement that latches the kernel's site number `site` with an int64 value. */
    void (*fault)(gx_printer *printer, size_t site, const char *value);

    /* The most neighbouring elements of a slot that one access may move: a power of two. */
    size_t (*widest_access)(gx_printer *printer, size_t slot);

    /* Move `count` neighbouring elements, of the buffer's computing type. `count` is a power of
     * two, no more than the widest access, and divides `offset`. */
    void (*read)(gx_printer *printer, size_t slot, const char *offset, size_t count,
                 const char **values);
    void (*write)(gx_printer *printer, size_t slot, const char *offset, size_t count,
                  const char *const *values);
} gx_dialect;

struct gx_printer {
    gx_algebra *algebra;
    gx_arena *arena;
    const gx_kernel *kernel;
    const gx_dialect *dialect;
    void *context; /* the dialect's */
    gx_text *text; /* where statements go; may be changed between top-level scopes */
    struct gx_printer_state *state;

    /* For a dialect that knows `#pragma unroll`: short folds are unrolled, and a masked read needs
     * no branch, so that a window's reads are all under way at once. */
    bool overlaps_reads;
    const char *read_condition; /* while set, `read` finds zero bits wherever this fails */

    /* Coefficients of 1 and constants of 0 are printed too, and none is subtracted, so that sums of
     * one form differ only in their literals. */
    bool prints_all_literals;

    const gx_expr *const *written; /* during `write`: the expression of each value, or NULL */
};

gx_printer *gx_printer_new(gx_algebra *algebra, const gx_kernel *kernel, const gx_dialect *dialect,
                           void *context, gx_text *text);

/* The numbers of the symbols printed so far, in order of first use. Symbols are numbered anew in
 * each plan, so a kernel gets these numbers at launch and keeps them out of its source. */
const size_t *gx_printer_symbols(const gx_printer *printer, size_t *count);

/* ---- Statements and scopes ---- */

void gx_print_line(gx_printer *printer, const char *format, ...) GX_PRINTF(2, 3);

/* Prints the text and "{". What is computed or bound inside is forgotten at the closing brace. */
void gx_print_open(gx_printer *printer, const char *format, ...) GX_PRINTF(2, 3);
void gx_print_close(gx_printer *printer);
void gx_print_close_with(gx_printer *printer, const char *ending); /* after the brace */

/* A name that is not in use, and a new constant of that name. GX_NONE declares an index. */
const char *gx_printer_name(gx_printer *printer);
const char *gx_print_constant(gx_printer *printer, gx_dtype type, const char *value);
const char *gx_print_variable(gx_printer *printer, gx_dtype type, const char *value);

/* Says what holds a loop variable (a constant one is passed over), or any expression's value:
 * an argument, or a fold that the template has computed. */
void gx_printer_bind_index(gx_printer *printer, const gx_dim *index, const char *name);
void gx_printer_bind(gx_printer *printer, const gx_expr *expr, const char *name);

/* ---- Values: each prints what it needs and returns a name or a literal ---- */

const char *gx_print_dim(gx_printer *printer, const gx_dim *dim);
const char *gx_print_expr(gx_printer *printer, const gx_expr *expr);

/* Several at once, which share branches, loops and accesses where they can. */
void gx_print_exprs(gx_printer *printer, const gx_expr *const *exprs, size_t count,
                    const char **values);

/* Prints only the reads that the expressions surely make and that `accepts` takes, so that they
 * are under way before their values are needed. */
void gx_print_reads(gx_printer *printer, const gx_expr *const *exprs, size_t count,
                    bool (*accepts)(void *context, const gx_expr *read), void *context);

/* Whether an index depends on the value of an expression. */
bool gx_printer_takes_data(gx_printer *printer, const gx_dim *dim);

/* The text of one step of a fold, such as "left + right". */
const char *gx_spell_fold(gx_printer *printer, gx_expr_op fold, gx_dtype type, const char *left,
                          const char *right);

/* ---- Lanes: neighbouring points of one axis, computed by one thread ---- */

/* `count` points that start at `group.index` * `count`. Bind `group.index` before printing. */
typedef struct gx_vector_axis {
    gx_axis axis;
    gx_axis group;
    size_t count;
} gx_vector_axis;

/* `count` must divide the axis. */
gx_vector_axis gx_vector_axis_of(gx_algebra *algebra, gx_axis axis, size_t count);

/* The most lanes, a power of two up to `most`, that surely divide the axis. It records no guard. */
gx_vector_axis gx_vector_axis_split(gx_algebra *algebra, gx_axis axis, size_t most);

/* `expr` at one lane. Arguments' numbers rise by that of the lane. */
const gx_expr *gx_vector_axis_expr(gx_algebra *algebra, const gx_vector_axis *lanes,
                                   const gx_expr *expr, size_t lane);
const gx_dim *gx_vector_axis_dim(gx_algebra *algebra, const gx_vector_axis *lanes,
                                 const gx_dim *dim, size_t lane);

/* `expr` at every lane. Lanes share loops and branches where they can, and reads of neighbouring
 * elements become one. */
void gx_print_lanes(gx_printer *printer, const gx_vector_axis *lanes, const gx_expr *expr,
                    const char **values);

/* The stores at every lane. The values of those with one condition, or with none, are all computed
 * before the first of them is written. */
void gx_print_stores(gx_printer *printer, const gx_vector_axis *lanes, gx_stores stores);

#endif
