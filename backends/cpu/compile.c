/* Chooses which way each part of a kernel runs, and makes its nodes. */
#include "backends/cpu/access.h"
#include "backends/cpu/arrangement.h"
#include "backends/cpu/bytes.h"
#include "backends/cpu/chains.h"
#include "backends/cpu/encoding.h"
#include "backends/cpu/geometry.h"
#include "backends/cpu/operands.h"
#include "base/dtype.h"

/* Lanes in a row where the tile has to be tall too. */
enum {
    TRANSPOSED_LANES = 64,
    TURNED_LANES = 512,
    BRANCHING_LANES = 128
};

enum {
    MOST_STATES = 3 /* of a recurrent layer's unit */
};

/* ---- Stores ---- */

/* A kernel's argument lies in a buffer of the thread's, which gets the slot after the last. */
typedef struct argument {
    const gx_cpu_builder *build;
    gx_dtype stored; /* GX_NONE for the argument's own type */
    const gx_dim *offset;
    const gx_expr *stands_for; /* may be NULL */
} argument;

static const gx_expr *read_argument(void *context, const gx_expr *expr) {
    const argument *held = context;
    gx_algebra *algebra = held->build->algebra;
    if (expr->op != GX_EXPR_ARGUMENT && expr != held->stands_for)
        return expr;
    const gx_expr *read = gx_expr_read(algebra, held->stored != GX_NONE ? held->stored : expr->type,
                                       held->build->program->kernel->slot_count, held->offset);
    return gx_expr_cast(algebra, expr->type, read);
}

static argument sums_of(const gx_cpu_builder *build, gx_dtype stored, gx_axis row, gx_axis column) {
    gx_algebra *algebra = build->algebra;
    const gx_dim *start = gx_dim_affine(algebra, row.index, GX_CPU_SUMS_PITCH, 0);
    return (argument){build, stored, gx_dim_add(algebra, start, column.index)};
}

static gx_stores with_argument(gx_cpu_builder *build, argument held) {
    const gx_rewrite rewrite = {.replace = read_argument, .context = &held};
    return gx_cpu_rewrite_stores(build->algebra, build->program->kernel->stores, &rewrite);
}

/* Whether its rows are made of parts, as those of a Concat are. */
static bool has_parts(const gx_cpu_builder *build, gx_stores stores, gx_axis lanes) {
    return build->program->kernel->kind == GX_KERNEL_MAP &&
           gx_cpu_branches_along(build->algebra, stores, lanes);
}

static bool may_only_move(const gx_expr *value, gx_dtype stored) {
    if (value->op == GX_EXPR_BRANCH) /* an arm that computes cuts its own tiles */
        return may_only_move(value->operands[1], stored) ||
               may_only_move(value->operands[2], stored);
    return value->op == GX_EXPR_READ && value->stored == stored;
}

static void compile_stores(gx_cpu_builder *build, gx_stores stores, gx_axis row, gx_axis column,
                           bool is_turned) {
    gx_cpu_program *program = build->program;
    gx_cpu_scope scope = {{is_turned ? row : column, is_turned ? column : row}};
    gx_cpu_store *items = GX_NEW_ARRAY(build->arena, gx_cpu_store, stores.count + 1);
    program->row = gx_cpu_axis_of(build, row);
    program->column = gx_cpu_axis_of(build, column);
    program->stores =
        (gx_cpu_stores){items, stores.count, is_turned, is_turned ? TURNED_LANES : GX_CPU_TILE};
    bool transposes = gx_cpu_transposes(build->algebra, stores, scope.sides[0], scope.sides[1]);
    program->stores.only_move = program->fills_tiles && !transposes;
    if (transposes && !(is_turned && gx_cpu_is_short(column.extent)))
        program->stores.widest = TRANSPOSED_LANES;
    else if (program->fills_tiles && has_parts(build, stores, scope.sides[GX_CPU_LANES]))
        program->stores.widest = BRANCHING_LANES;
    for (size_t i = 0; i < stores.count; i++) {
        const gx_store *store = &stores.items[i];
        gx_dtype stored = program->kernel->slots[store->slot].buffer->type;
        items[i] = (gx_cpu_store){store->slot, stored};
        if (store->condition)
            items[i].condition = gx_cpu_value_node(build, store->condition, scope);
        items[i].offset = gx_cpu_offset_node(build, store->offset, scope);
        gx_cpu_compile_stored_value(build, store->value, scope, &items[i]);
        program->stores.only_move &= may_only_move(store->value, stored);
        if (gx_dtype_bits(stored) < 8)
            program->is_serial = true; /* neighbours share a byte */
    }
    if (build->has_products)
        program->stores.widest = GX_CPU_WIDEST_PANEL;
}

/* The fold becomes the argument of the stores that it returns. */
static gx_stores compile_window(gx_cpu_builder *build, gx_stores stores, const gx_expr *fold,
                                gx_axis row, gx_axis column) {
    gx_cpu_program *program = build->program;
    const gx_expr *pixel = fold->operands[0];
    program->window_fold = fold->fold;
    program->depth = gx_cpu_axis_of(build, fold->axis);
    if (pixel->op == GX_EXPR_MUL) {
        gx_cpu_scope taps = {{column, fold->axis}};
        program->right = (gx_cpu_operand){gx_cpu_value_node(build, pixel->operands[1], taps),
                                          &program->depth, &program->column, true};
        pixel = pixel->operands[0];
    }
    gx_cpu_operand *left = &program->left;
    *left = (gx_cpu_operand){gx_cpu_value_node(build, pixel, (gx_cpu_scope){{column, row}}),
                             &program->row, &program->column, true};
    if (pixel->op == GX_EXPR_BRANCH) {
        left->padding = left->value->operands[2];
        left->filler = GX_NEW_ARRAY(build->arena, float, GX_CPU_SUMS_COLUMNS);
        for (size_t i = 0; i < GX_CPU_SUMS_COLUMNS; i++)
            left->filler[i] = (float)left->padding->expr->real;
    }
    if ((left->padding ? pixel->operands[1] : pixel)->stored == GX_F32)
        program->image = gx_cpu_compile_image(build, pixel, row, fold->axis, column);
    argument held = sums_of(build, GX_F32, row, column);
    held.stands_for = fold;
    return gx_cpu_rewrite_stores(build->algebra, stores,
                                 &(gx_rewrite){.replace = read_argument, .context = &held});
}

/* What the loops of bytes leave to do. */
static void compile_after_bytes(gx_cpu_builder *build, gx_stores stores, gx_axis row,
                                gx_axis column) {
    argument held = sums_of(build, GX_NONE, row, column);
    const gx_rewrite rewrite = {.replace = read_argument, .context = &held};
    compile_stores(build, gx_cpu_rewrite_stores(build->algebra, stores, &rewrite), row, column,
                   false);
}

static void compile_map(gx_cpu_builder *build, gx_stores stores, gx_axis flat) {
    gx_algebra *algebra = build->algebra;
    bool is_scatter = build->program->kernel->kind == GX_KERNEL_SCATTER;
    const gx_dim *period = gx_cpu_period_of_stores(algebra, stores, flat);
    gx_cpu_arrangement tiles = gx_cpu_split(algebra, stores, flat, period);
    bool may_have_window = period && !is_scatter;
    build->program->fills_tiles = false;
    if (may_have_window)
        tiles.stores = gx_cpu_compile_byte_windows(build, tiles.stores, tiles.row, tiles.column);
    if (build->program->bytes) {
        compile_after_bytes(build, tiles.stores, tiles.row, tiles.column);
        return;
    }
    const gx_expr *window =
        may_have_window ? gx_cpu_find_window(algebra, tiles.stores, tiles.row, tiles.column) : NULL;
    build->program->fills_tiles = !window;
    if (window)
        tiles.stores = compile_window(build, tiles.stores, window, tiles.row, tiles.column);
    else
        tiles = gx_cpu_arrange(algebra, stores, flat, tiles, is_scatter);
    compile_stores(build, tiles.stores, tiles.row, tiles.column, tiles.is_turned);
}

/* Nodes are computed when first needed, so the list of folds is of no use here. */
static void compile_rows(gx_cpu_builder *build) {
    const gx_kernel *kernel = build->program->kernel;
    if (kernel->stores.count == 0) {
        compile_map(build, kernel->rowwise.stores, kernel->row);
        return;
    }
    GX_ARRAY(gx_store) stores = {0};
    for (size_t i = 0; i < kernel->rowwise.stores.count; i++)
        GX_PUSH(build->arena, stores, kernel->rowwise.stores.items[i]);
    for (size_t i = 0; i < kernel->stores.count; i++)
        GX_PUSH(build->arena, stores, kernel->stores.items[i]);
    bool is_turned = !gx_cpu_is_short(kernel->row.extent) &&
                     (kernel->rowwise.are_adjacent || gx_cpu_is_short(kernel->column.extent));
    gx_stores all = {stores.items, stores.count};
    if (!is_turned && gx_cpu_keeps_rows_whole(build->algebra, kernel, all))
        build->whole_row = kernel->column;
    compile_stores(build, all, kernel->row, kernel->column, is_turned);
    if (build->whole_row.index)
        build->program->stores.widest = GX_CPU_TILE;
}

/* ---- Products ---- */

typedef struct operand_axis {
    gx_axis axis;
    const gx_cpu_axis *compiled;
} operand_axis;

/* Its lanes go the way that is `preferred` unless only the other runs through memory. */
static gx_cpu_operand compile_operand(gx_cpu_builder *build, const gx_expr *operand,
                                      operand_axis lines, operand_axis depth, bool prefers_depth) {
    gx_algebra *algebra = build->algebra;
    bool runs_deep = gx_cpu_runs_well(algebra, operand, depth.axis, NULL);
    bool runs_across = gx_cpu_runs_well(algebra, operand, lines.axis, NULL);
    bool goes_deep = runs_deep == runs_across ? prefers_depth : runs_deep;
    gx_cpu_scope scope = {
        {goes_deep ? depth.axis : lines.axis, goes_deep ? lines.axis : depth.axis}};
    return (gx_cpu_operand){gx_cpu_value_node(build, operand, scope), lines.compiled,
                            depth.compiled, goes_deep};
}

static const gx_cpu_node *first_of(gx_cpu_builder *build, const gx_expr *read) {
    const gx_kernel *kernel = build->program->kernel;
    const gx_dim *zero = gx_dim_constant(build->algebra, 0);
    const gx_dim *from[] = {kernel->column.index, kernel->matmul.depth.index};
    const gx_rewrite start = {GX_COUNT(from), from, (const gx_dim *[]){zero, zero}};
    return gx_cpu_value_node(build, gx_expr_rewrite(build->algebra, read, &start),
                             (gx_cpu_scope){0});
}

static void compile_tables(gx_cpu_builder *build) {
    const gx_matmul *matmul = &build->program->kernel->matmul;
    const gx_quantisation *form = &matmul->right.quantisation;
    gx_cpu_tables *tables = &build->program->tables;
    if (matmul->panels.block == 0) {
        tables->elements = first_of(build, matmul->right.reads.last);
        return;
    }
    *tables = (gx_cpu_tables){first_of(build, matmul->right.read), first_of(build, form->scale),
                              form->offset ? first_of(build, form->offset) : NULL, form->codebook,
                              form->zero ? (float)form->zero->real : 0};
}

static void compile_image(gx_cpu_builder *build) {
    gx_algebra *algebra = build->algebra;
    gx_cpu_program *program = build->program;
    const gx_matmul *matmul = &program->kernel->matmul;
    if (matmul->left.kind != GX_OPERAND_PLAIN || !gx_operand_is_stored_as(&matmul->left, GX_F32) ||
        program->segment > GX_CPU_LONGEST_SEGMENT)
        return;
    /* With no padding a line of taps lies in one piece, but Winograd's tiles need them apart. */
    gx_digits digits = matmul->depth_digits;
    if (digits.count == 3 && gx_dim_is(digits.extents[0], 3) && gx_dim_is(digits.extents[1], 3) &&
        digits.extents[2]->constant >= GX_CPU_VECTOR &&
        program->segment == 3 * digits.extents[2]->constant)
        program->segment /= 3;
    gx_axis channel = gx_axis_new(algebra, gx_dim_constant(algebra, program->segment));
    gx_axis tap = gx_axis_new(algebra, gx_dim_div(algebra, matmul->depth.extent, channel.extent));
    const gx_dim *step =
        gx_dim_add(algebra, gx_dim_mul(algebra, tap.index, channel.extent), channel.index);
    program->image = gx_cpu_compile_image(
        build, gx_expr_at(algebra, matmul->left.value, matmul->depth.index, step),
        program->kernel->row, tap, channel);
}

/* A mask of `row < count`, with a count from data, as a group of tokens for one expert has. */
static const gx_cpu_node *find_live_rows(gx_cpu_builder *build) {
    gx_algebra *algebra = build->algebra;
    const gx_kernel *kernel = build->program->kernel;
    const gx_expr *mask = kernel->matmul.left.mask;
    if (!mask || mask->op != GX_EXPR_NOT_NEGATIVE || gx_expr_is_index_condition(mask))
        return NULL;
    const gx_dim *count =
        gx_dim_add(algebra, mask->dim, gx_dim_affine(algebra, kernel->row.index, 1, 1));
    if (gx_dim_uses(algebra, count, kernel->row.index) ||
        gx_dim_uses(algebra, count, kernel->matmul.depth.index))
        return NULL;
    return gx_cpu_index_node(build, count, (gx_cpu_scope){0});
}

static void compile_matmul(gx_cpu_builder *build) {
    gx_algebra *algebra = build->algebra;
    gx_cpu_program *program = build->program;
    const gx_kernel *kernel = program->kernel;
    const gx_matmul *matmul = &kernel->matmul;
    gx_dtype type = gx_dtype_is_float(matmul->operand_type) ? GX_F32 : GX_I32;
    operand_axis depth = {matmul->depth, &program->depth};
    compile_stores(build, with_argument(build, sums_of(build, type, kernel->row, kernel->column)),
                   kernel->row, kernel->column, false);
    program->depth = gx_cpu_axis_of(build, matmul->depth);
    program->live_rows = find_live_rows(build);
    program->left = compile_operand(build, gx_expr_cast(algebra, type, matmul->left.value),
                                    (operand_axis){kernel->row, &program->row}, depth, true);
    if (matmul->panels.bits > 0)
        compile_tables(build);
    else
        program->right =
            compile_operand(build, gx_expr_cast(algebra, type, matmul->right.value),
                            (operand_axis){kernel->column, &program->column}, depth, false);
    const gx_dim *period = gx_cpu_period(algebra, matmul->left.value, matmul->depth);
    if (period && gx_dim_is_constant(period, NULL) && period->constant >= GX_CPU_LEAST_SEGMENT &&
        program->left.lanes_go_deep && matmul->panels.bits % 32 == 0)
        program->segment = period->constant;
    if (program->segment > 0)
        compile_image(build);
}

static void compile_attention(gx_cpu_builder *build) {
    gx_cpu_program *program = build->program;
    const gx_kernel *kernel = program->kernel;
    const gx_attention *attention = &kernel->attention;
    operand_axis depth = {attention->depth, &program->depth};
    operand_axis key = {attention->key, &program->key};
    compile_stores(build, with_argument(build, sums_of(build, GX_F32, kernel->row, kernel->column)),
                   kernel->row, kernel->column, false);
    program->depth = gx_cpu_axis_of(build, attention->depth);
    program->key = gx_cpu_axis_of(build, attention->key);
    program->left = compile_operand(build, attention->queries.value,
                                    (operand_axis){kernel->row, &program->row}, depth, true);
    program->right = compile_operand(build, attention->keys.value, key, depth, true);
    program->values = compile_operand(build, attention->values.value,
                                      (operand_axis){kernel->column, &program->column}, key, false);
    program->key_start = gx_cpu_value_node(build, attention->key_range.start, (gx_cpu_scope){0});
    program->key_end = gx_cpu_value_node(build, attention->key_range.end, (gx_cpu_scope){0});
    program->is_dense = gx_cpu_value_node(build, attention->key_range.is_dense, (gx_cpu_scope){0});
    argument products = sums_of(build, GX_F32, kernel->row, attention->key);
    const gx_rewrite rewrite = {.replace = read_argument, .context = &products};
    const gx_cpu_scope tile = {{attention->key, kernel->row}};
    program->value =
        gx_cpu_value_node(build, gx_expr_rewrite(build->algebra, attention->score, &rewrite), tile);
    program->dense_score = gx_cpu_value_node(
        build, gx_expr_rewrite(build->algebra, attention->key_range.dense_score, &rewrite), tile);
}

/* Scans and sorts, whose tiles have one row. */
static void compile_ordered(gx_cpu_builder *build) {
    const gx_kernel *kernel = build->program->kernel;
    compile_stores(build, with_argument(build, (argument){build, GX_NONE, kernel->column.index}),
                   kernel->row, kernel->column, false);
    const gx_expr *value = kernel->kind == GX_KERNEL_SCAN ? kernel->scan.value : kernel->sort.value;
    build->program->value = gx_cpu_value_node(build, value, (gx_cpu_scope){{kernel->column}});
}

typedef struct weights_search {
    const gx_cpu_builder *build;
    bool differ_by_row;
} weights_search;

static void look_at_weights(void *context, const gx_expr *expr) {
    weights_search *look = context;
    const gx_kernel *kernel = look->build->program->kernel;
    look->differ_by_row |= expr->op == GX_EXPR_READ && gx_slot_is_constant(kernel, expr->slot) &&
                           gx_dim_uses(look->build->algebra, expr->dim, kernel->row.index);
}

/* A row holds several states side by side, as an LSTM's hidden values and cells. With a store for
 * each they share their gates. */
static gx_cpu_arrangement separate_states(gx_algebra *algebra, gx_stores stores, gx_axis column) {
    const gx_dim *periods[GX_CPU_MOST_PERIODS];
    size_t count = gx_cpu_periods(algebra, stores, column, periods);
    gx_cpu_arrangement states =
        gx_cpu_split(algebra, stores, column, count ? periods[count - 1] : NULL);
    int64_t parts = 0;
    if (!gx_dim_is_constant(states.row.extent, &parts) || parts < 2 || parts > MOST_STATES)
        return (gx_cpu_arrangement){stores, .column = column};
    states.stores = gx_cpu_unroll(algebra, states.stores, states.row.index, (size_t)parts);
    return states;
}

/* Rows that take turns between weights, as the directions of a layer do, go to separate batches, so
 * that all rows of a tile share theirs. */
static void compile_recurrence(gx_cpu_builder *build) {
    gx_algebra *algebra = build->algebra;
    const gx_kernel *kernel = build->program->kernel;
    gx_cpu_arrangement rows = {kernel->stores, kernel->row};
    weights_search look = {build};
    gx_cpu_visit_stores(algebra, kernel->stores, look_at_weights, &look);
    if (look.differ_by_row) {
        const gx_dim *period = gx_cpu_period_of_stores(algebra, kernel->stores, kernel->row);
        if (period || gx_dim_is(kernel->row.extent, 2)) {
            rows = gx_cpu_split(algebra, kernel->stores, kernel->row, period);
            build->program->batch = gx_cpu_axis_of(build, rows.column);
        }
    }
    gx_cpu_arrangement states = separate_states(algebra, rows.stores, kernel->column);
    compile_stores(build, states.stores, rows.row, states.column, false);
}

static void note_read(void *context, const gx_expr *expr) {
    gx_cpu_program *program = context;
    if (expr->op == GX_EXPR_READ && expr->slot < GX_CPU_COUNTED_SLOTS)
        program->overrun_slots |= UINT64_C(1) << expr->slot;
}

static void list_dependents(gx_arena *arena, gx_cpu_program *program) {
    const uint64_t *groups = program->groups.items;
    size_t count = 0;
    for (size_t group = 0; group < program->groups.count; group++)
        count += (size_t)__builtin_popcountll(groups[group]);
    uint32_t *dependents = GX_NEW_ARRAY(arena, uint32_t, count);
    uint32_t listed = 0;
    for (size_t variable = 0; variable < GX_CPU_MOST_VARIABLES; variable++) {
        for (size_t group = 0; group < program->groups.count; group++)
            if (groups[group] >> variable & 1)
                dependents[listed++] = (uint32_t)group;
        program->dependents_start[variable + 1] = listed;
    }
    program->dependents = dependents;
}

gx_status gx_cpu_compile(gx_algebra *algebra, const gx_cpu_path *path, const gx_kernel *kernel,
                         gx_cpu_program **out, gx_error *error) {
    gx_cpu_builder build = {algebra, gx_algebra_arena(algebra), path};
    gx_cpu_program *program = GX_NEW(build.arena, gx_cpu_program);
    build.program = program;
    program->kernel = kernel;
    program->room_bytes = 2 * GX_CPU_SPARE_BYTES;
    program->fills_tiles = kernel->kind != GX_KERNEL_MATMUL && kernel->kind != GX_KERNEL_ATTENTION;
    program->is_serial = kernel->kind == GX_KERNEL_SCATTER;
    program->batch = gx_cpu_axis_of(&build, kernel->batch);
    program->step = gx_cpu_axis_of(&build, kernel->kind == GX_KERNEL_RECURRENCE
                                               ? kernel->recurrence.step
                                               : gx_axis_new(algebra, gx_dim_constant(algebra, 1)));
    if (kernel->kind == GX_KERNEL_MAP || kernel->kind == GX_KERNEL_SCATTER)
        compile_map(&build, kernel->stores, kernel->column);
    else if (kernel->kind == GX_KERNEL_ROW)
        compile_rows(&build);
    else if (kernel->kind == GX_KERNEL_MATMUL && kernel->matmul.panels.run > 0)
        compile_after_bytes(&build, gx_cpu_compile_byte_matmul(&build), kernel->row,
                            kernel->column);
    else if (kernel->kind == GX_KERNEL_MATMUL)
        compile_matmul(&build);
    else if (kernel->kind == GX_KERNEL_ATTENTION)
        compile_attention(&build);
    else if (kernel->kind == GX_KERNEL_RECURRENCE)
        compile_recurrence(&build);
    else
        compile_ordered(&build);
    if (!program->fills_tiles)
        gx_kernel_visit(algebra, kernel, note_read, program);
    if (kernel->needed_rows && kernel->stores.count > 0)
        program->needed_rows = gx_cpu_value_node(&build, kernel->needed_rows, (gx_cpu_scope){0});
    gx_cpu_join_chains(&build);
    list_dependents(build.arena, program);
    if (build.variable_count + 2 > GX_CPU_MOST_VARIABLES)
        return gx_fail(error, GX_UNSUPPORTED, "it has too many loops");
    *out = program;
    return GX_OK;
}
