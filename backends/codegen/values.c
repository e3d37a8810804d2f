/* Prints values. A *region* is all that some expressions surely compute. Its members are printed
 * in one scope, so its reads can merge, and its branches and folds can share an `if` or a loop. */
#include "backends/codegen/state.h"

#include "base/dtype.h"

/* A long float sum is taken in runs of this length, so that its rounding errors stay small. */
#define SUM_RUN 128
#define MOST_UNROLLED 9

/* A loop with more folds than this has enough under way in one turn. */
#define MOST_FOLDS_TO_UNROLL 8

typedef struct value_region {
    gx_printer *printer;
    gx_table members;
    gx_expr_list reads;
    gx_expr_list blocks; /* branches and folds */
} value_region;

/* The loops round a part of a fold, innermost first. */
typedef struct loop_chain {
    const gx_dim *index;
    const struct loop_chain *outer;
} loop_chain;

static const char *print_member(value_region *region, const gx_expr *expr);

static bool is_block(const gx_expr *expr) {
    return expr->op == GX_EXPR_BRANCH || expr->op == GX_EXPR_REDUCE;
}

/* The direct parts: all of them, or those that are surely computed where `expr` is. */
static gx_expr_list list_parts(gx_printer *printer, const gx_expr *expr, bool only_sure) {
    gx_expr_list parts = {0};
    size_t count = expr->operand_count;
    if (only_sure && is_block(expr))
        count = expr->op == GX_EXPR_BRANCH ? 1 : 0;
    for (size_t i = 0; i < count; i++)
        GX_PUSH(printer->arena, parts, expr->operands[i]);
    if (expr->op == GX_EXPR_REDUCE)
        gx_list_data(printer, expr->axis.extent, &parts);
    else if (expr->dim)
        gx_list_data(printer, expr->dim, &parts);
    return parts;
}

/* How deeply blocks nest in `expr`. Of two blocks on one level, neither needs the other. */
static size_t level_of(gx_printer *printer, const gx_expr *expr) {
    size_t *level = gx_table_get_by_address(&printer->state->levels, expr);
    if (level)
        return *level;
    level = GX_NEW(printer->arena, size_t);
    gx_expr_list parts = list_parts(printer, expr, false);
    for (size_t i = 0; i < parts.count; i++) {
        size_t inner = level_of(printer, parts.items[i]);
        *level = inner > *level ? inner : *level;
    }
    *level += is_block(expr);
    gx_table_put_by_address(&printer->state->levels, printer->arena, expr, level);
    return *level;
}

/* Adds `expr` to the set, and says whether it was new there. */
static bool mark(gx_printer *printer, gx_table *set, const gx_expr *expr) {
    if (gx_table_get_by_address(set, expr))
        return false;
    gx_table_put_by_address(set, printer->arena, expr, (void *)expr);
    return true;
}

/* ---- Finding a region ---- */

static void collect(value_region *region, const gx_expr *expr);
static void collect_from_fold(value_region *region, const gx_expr *fold, const loop_chain *outer);

static bool varies(gx_algebra *algebra, const gx_expr *expr, const loop_chain *loops) {
    for (; loops; loops = loops->outer) {
        if (gx_expr_uses(algebra, expr, loops->index))
            return true;
    }
    return false;
}

static void collect_invariants(value_region *region, const gx_expr *expr, const loop_chain *loops,
                               gx_table *seen) {
    if (!mark(region->printer, seen, expr))
        return;
    if (!varies(region->printer->algebra, expr, loops)) {
        collect(region, expr);
        return;
    }
    gx_expr_list parts = list_parts(region->printer, expr, true);
    for (size_t i = 0; i < parts.count; i++)
        collect_invariants(region, parts.items[i], loops, seen);
    if (expr->op == GX_EXPR_REDUCE)
        collect_from_fold(region, expr, loops);
}

static void collect_from_fold(value_region *region, const gx_expr *fold, const loop_chain *outer) {
    loop_chain loops = {fold->axis.index, outer};
    gx_table seen = {0};
    collect_invariants(region, fold->operands[0], &loops, &seen);
}

static void collect(value_region *region, const gx_expr *expr) {
    gx_printer *printer = region->printer;
    if (gx_printer_find(printer, expr) || !mark(printer, &region->members, expr))
        return;
    gx_expr_list parts = list_parts(printer, expr, true);
    for (size_t i = 0; i < parts.count; i++)
        collect(region, parts.items[i]);
    if (expr->op == GX_EXPR_REDUCE)
        collect_from_fold(region, expr, NULL);
    if (expr->op == GX_EXPR_READ)
        GX_PUSH(printer->arena, region->reads, expr);
    if (is_block(expr))
        GX_PUSH(printer->arena, region->blocks, expr);
}

/* ---- Reads ---- */

static void print_read(value_region *region, const gx_expr *read) {
    gx_printer *printer = region->printer;
    const gx_dim **offsets = GX_NEW_ARRAY(printer->arena, const gx_dim *, region->reads.count);
    size_t wanted = 0;
    for (size_t i = 0; i < region->reads.count; i++) {
        const gx_expr *other = region->reads.items[i];
        if (other->slot == read->slot && !gx_printer_find(printer, other))
            offsets[i] = other->dim;
        if (other == read)
            wanted = i;
    }
    gx_access access =
        gx_access_find(printer, read->slot, offsets, region->reads.count, wanted, true);
    const char *values[GX_MAX_LANES];
    const char *offset = gx_print_dim(printer, access.offset);
    printer->dialect->read(printer, read->slot, offset, access.width, values);
    for (size_t i = 0; i < access.width; i++) {
        if (access.members[i] != SIZE_MAX)
            gx_printer_bind(printer, region->reads.items[access.members[i]],
                            gx_print_constant(printer, read->type, values[i]));
    }
}

/* ---- Branches and folds ---- */

/* Prints what the region needs anyway, so that a block does not compute it a second time. */
static void print_members_inside(value_region *region, const gx_expr *expr, gx_table *seen) {
    gx_printer *printer = region->printer;
    gx_expr_list parts = list_parts(printer, expr, false);
    for (size_t i = 0; i < parts.count; i++) {
        const gx_expr *part = parts.items[i];
        if (gx_printer_find(printer, part) || !mark(printer, seen, part))
            continue;
        if (gx_table_get_by_address(&region->members, part))
            print_member(region, part);
        else
            print_members_inside(region, part, seen);
    }
}

static bool can_share(gx_printer *printer, const gx_expr *block, const gx_expr *other) {
    if (other->op != block->op || gx_printer_find(printer, other) ||
        level_of(printer, other) != level_of(printer, block))
        return false;
    if (block->op == GX_EXPR_BRANCH)
        return other->operands[0] == block->operands[0];
    return other->axis.index == block->axis.index && other->axis.extent == block->axis.extent;
}

/* The blocks that are printed with `block`, itself included, ready to be printed. */
static gx_expr_list prepare_blocks(value_region *region, const gx_expr *block) {
    gx_expr_list blocks = {0};
    for (size_t i = 0; i < region->blocks.count; i++) {
        if (can_share(region->printer, block, region->blocks.items[i]))
            GX_PUSH(region->printer->arena, blocks, region->blocks.items[i]);
    }
    gx_table seen = {0};
    for (size_t i = 0; i < blocks.count; i++)
        print_members_inside(region, blocks.items[i], &seen);
    return blocks;
}

static const char **new_names(gx_printer *printer, size_t count) {
    return GX_NEW_ARRAY(printer->arena, const char *, count);
}

static const char **print_operand_of_each(gx_printer *printer, gx_expr_list blocks,
                                          size_t operand) {
    const gx_expr **parts = GX_NEW_ARRAY(printer->arena, const gx_expr *, blocks.count);
    for (size_t i = 0; i < blocks.count; i++)
        parts[i] = blocks.items[i]->operands[operand];
    const char **values = new_names(printer, blocks.count);
    gx_print_exprs(printer, parts, blocks.count, values);
    return values;
}

static void print_arm(gx_printer *printer, gx_expr_list branches, size_t operand,
                      const char **results) {
    const char **values = print_operand_of_each(printer, branches, operand);
    for (size_t i = 0; i < branches.count; i++)
        gx_print_line(printer, "%s = %s;", results[i], values[i]);
}

static const char *spell_zero(gx_printer *printer, gx_dtype type) {
    gx_algebra *algebra = printer->algebra;
    return gx_print_expr(printer, gx_dtype_is_float(type) ? gx_expr_real(algebra, type, 0)
                                                          : gx_expr_integer(algebra, type, 0));
}

static bool are_masked_reads(gx_printer *printer, gx_expr_list branches) {
    for (size_t i = 0; i < branches.count; i++) {
        const gx_expr *read = branches.items[i]->operands[1];
        if (read->op != GX_EXPR_READ || list_parts(printer, read, false).count > 0 ||
            branches.items[i]->operands[2]->op != GX_EXPR_CONSTANT)
            return false;
    }
    return true;
}

/* Whether the branch's constant is what zero bits mean in the memory that it reads. */
static bool masks_with_zero_bits(const gx_expr *branch) {
    const gx_expr *constant = branch->operands[2];
    return constant->integer == 0 && branch->operands[1]->stored != GX_F8E8M0;
}

/* The results hold their constants already. */
static void print_masked_reads(gx_printer *printer, gx_expr_list branches, const char *condition,
                               const char **results) {
    bool were_read = false; /* already, whatever the condition */
    for (size_t i = 0; i < branches.count; i++)
        were_read |= gx_printer_find(printer, branches.items[i]->operands[1]) != NULL;
    gx_print_open(printer, "%s", "");
    printer->read_condition = condition;
    const char **values = print_operand_of_each(printer, branches, 1);
    printer->read_condition = NULL;
    for (size_t i = 0; i < branches.count; i++) {
        if (masks_with_zero_bits(branches.items[i]) && !were_read)
            gx_print_line(printer, "%s = %s;", results[i], values[i]);
        else
            gx_print_line(printer, "%s = %s ? %s : %s;", results[i], condition, values[i],
                          results[i]);
    }
    gx_print_close(printer);
}

static void print_branches(gx_printer *printer, gx_expr_list branches, const char **results) {
    bool needs_else = false;
    for (size_t i = 0; i < branches.count; i++) {
        const gx_expr *otherwise = branches.items[i]->operands[2];
        bool is_constant = otherwise->op == GX_EXPR_CONSTANT;
        const char *initial =
            is_constant ? gx_print_expr(printer, otherwise) : spell_zero(printer, otherwise->type);
        results[i] = gx_print_variable(printer, otherwise->type, initial);
        needs_else = needs_else || !is_constant;
    }
    const char *condition = gx_print_expr(printer, branches.items[0]->operands[0]);
    if (printer->overlaps_reads && are_masked_reads(printer, branches)) {
        print_masked_reads(printer, branches, condition, results);
        return;
    }
    gx_print_open(printer, "if (%s)", condition);
    print_arm(printer, branches, 1, results);
    if (needs_else) {
        gx_print_else(printer);
        print_arm(printer, branches, 2, results);
    }
    gx_print_close(printer);
}

const char *gx_spell_fold(gx_printer *printer, gx_expr_op fold, gx_dtype type, const char *left,
                          const char *right) {
    const gx_expr *operand = gx_expr_argument(printer->algebra, type, 0);
    gx_expr *step = GX_NEW(printer->arena, gx_expr);
    *step = (gx_expr){.op = fold, .type = type, .operand_count = 2, .operands = {operand, operand}};
    const char *operands[] = {left, right};
    return printer->dialect->operation(printer, step, operands);
}

static void declare_totals(gx_printer *printer, gx_expr_list folds, const char **totals) {
    for (size_t i = 0; i < folds.count; i++) {
        const gx_expr *fold = folds.items[i];
        const gx_expr *identity = gx_expr_identity(printer->algebra, fold->fold, fold->type);
        totals[i] = gx_print_variable(printer, fold->type, gx_print_expr(printer, identity));
    }
}

static void accumulate(gx_printer *printer, gx_expr_list folds, const char **totals,
                       const char **values) {
    for (size_t i = 0; i < folds.count; i++) {
        const gx_expr *fold = folds.items[i];
        gx_print_line(printer, "%s = %s;", totals[i],
                      gx_spell_fold(printer, fold->fold, fold->type, totals[i], values[i]));
    }
}

static const char *open_loop(gx_printer *printer, const char *start, const char *end,
                             int64_t step) {
    const char *name = gx_printer_name(printer);
    const char *declaration = printer->dialect->declare(printer, GX_NONE, name, start, true);
    gx_print_open(printer, "for (%s; %s < %s; %s += %s)", declaration, name, end, name,
                  printer->dialect->index_literal(printer, step));
    return name;
}

/* Only an innermost loop, by a factor that divides it: a row of a window, as a rule. */
static void print_unrolling(gx_printer *printer, gx_expr_list folds) {
    const gx_expr *fold = folds.items[0];
    int64_t length = 0;
    if (!gx_dim_is_constant(fold->axis.extent, &length) || length > SUM_RUN ||
        level_of(printer, fold) > 2)
        return;
    int64_t factor = folds.count > MOST_FOLDS_TO_UNROLL ? 1 : MOST_UNROLLED;
    if (fold->operands[0]->op == GX_EXPR_READ && length * (int64_t)folds.count <= SUM_RUN)
        factor = length; /* a few sums, as of a small global pool, wait for memory only once */
    while (length % factor != 0)
        factor--;
    gx_print_line(printer, "#pragma unroll %d", (int)factor);
}

static void print_fold_loop(gx_printer *printer, gx_expr_list folds, const char *start,
                            const char *end, const char **totals) {
    declare_totals(printer, folds, totals);
    if (printer->overlaps_reads)
        print_unrolling(printer, folds);
    gx_printer_bind_index(printer, folds.items[0]->axis.index, open_loop(printer, start, end, 1));
    accumulate(printer, folds, totals, print_operand_of_each(printer, folds, 0));
    gx_print_close(printer);
}

static bool is_long_float_sum(const gx_expr *fold) {
    int64_t length = 0;
    bool is_short = gx_dim_is_constant(fold->axis.extent, &length) && length <= SUM_RUN;
    return fold->fold == GX_EXPR_ADD && fold->type == GX_F32 && !is_short;
}

static void print_folds(gx_printer *printer, gx_expr_list folds, const char **totals) {
    const char *zero = printer->dialect->index_literal(printer, 0);
    const char *extent = gx_print_dim(printer, folds.items[0]->axis.extent);
    if (!is_long_float_sum(folds.items[0])) {
        print_fold_loop(printer, folds, zero, extent, totals);
        return;
    }
    declare_totals(printer, folds, totals);
    const char *start = open_loop(printer, zero, extent, SUM_RUN);
    const char *run = printer->dialect->index_literal(printer, SUM_RUN);
    const char *end = gx_print_constant(
        printer, GX_NONE, gx_arena_printf(printer->arena, "min(%s + %s, %s)", start, run, extent));
    const char **subtotals = new_names(printer, folds.count);
    print_fold_loop(printer, folds, start, end, subtotals);
    accumulate(printer, folds, totals, subtotals);
    gx_print_close(printer);
}

static void print_block(value_region *region, const gx_expr *block) {
    gx_printer *printer = region->printer;
    gx_expr_list blocks = prepare_blocks(region, block);
    const char **results = new_names(printer, blocks.count);
    if (block->op == GX_EXPR_BRANCH)
        print_branches(printer, blocks, results);
    else
        print_folds(printer, blocks, results);
    for (size_t i = 0; i < blocks.count; i++)
        gx_printer_bind(printer, blocks.items[i], results[i]);
}

/* ---- Everything else ---- */

static const char *print_fault(gx_printer *printer, const gx_expr *fault, const char *value) {
    const gx_kernel *kernel = printer->kernel;
    size_t site = 0;
    while (site < kernel->site_count && kernel->sites[site] != fault->site)
        site++;
    printer->dialect->fault(printer, site, value);
    return spell_zero(printer, fault->type);
}

static const char *print_plain(value_region *region, const gx_expr *expr) {
    gx_printer *printer = region->printer;
    const char *operands[GX_COUNT(expr->operands)] = {0};
    for (size_t i = 0; i < expr->operand_count; i++)
        operands[i] = print_member(region, expr->operands[i]);
    if (expr->op == GX_EXPR_ARGUMENT || expr->op == GX_EXPR_LOAD)
        return "unbound_value"; /* a generator's bug, which the compiler then reports */
    if (expr->op == GX_EXPR_FAULT)
        return print_fault(printer, expr, operands[0]);
    if (expr->op == GX_EXPR_NOT_NEGATIVE)
        return gx_print_not_negative(printer, expr->dim);
    if (expr->op == GX_EXPR_INDEX)
        operands[0] = gx_print_dim(printer, expr->dim);
    const char *value = printer->dialect->operation(printer, expr, operands);
    return expr->op == GX_EXPR_CONSTANT ? value : gx_print_constant(printer, expr->type, value);
}

static const char *print_member(value_region *region, const gx_expr *expr) {
    gx_printer *printer = region->printer;
    const char *name = gx_printer_find(printer, expr);
    if (name)
        return name;
    gx_expr_list parts = list_parts(printer, expr, true);
    for (size_t i = 0; i < parts.count; i++)
        print_member(region, parts.items[i]);
    if (expr->op == GX_EXPR_READ)
        print_read(region, expr);
    else if (is_block(expr))
        print_block(region, expr);
    else
        gx_printer_bind(printer, expr, print_plain(region, expr));
    return gx_printer_find(printer, expr);
}

void gx_print_exprs(gx_printer *printer, const gx_expr *const *exprs, size_t count,
                    const char **values) {
    value_region region = {.printer = printer};
    for (size_t i = 0; i < count; i++)
        collect(&region, exprs[i]);
    for (size_t i = 0; i < count; i++)
        values[i] = print_member(&region, exprs[i]);
}

void gx_print_reads(gx_printer *printer, const gx_expr *const *exprs, size_t count,
                    bool (*accepts)(void *context, const gx_expr *read), void *context) {
    value_region region = {.printer = printer};
    for (size_t i = 0; i < count; i++)
        collect(&region, exprs[i]);
    for (size_t i = 0; i < region.reads.count; i++) {
        if (accepts(context, region.reads.items[i]))
            print_member(&region, region.reads.items[i]);
    }
}

const char *gx_print_expr(gx_printer *printer, const gx_expr *expr) {
    const char *value = NULL;
    gx_print_exprs(printer, &expr, 1, &value);
    return value;
}
