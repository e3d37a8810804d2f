/* Prints what a tensor-core kernel does with its sums, in two halves: the fetching of side inputs,
 * and the rest. */
#include "backends/cuda/codegen/products.h"

#include "base/dtype.h"
#include "ir/analysis/reads.h"

/* Each takes a register for as long as the product runs. */
#define MAX_SIDE_INPUTS 48
#define MAX_SCORE_INPUTS 2

typedef GX_ARRAY(const gx_expr *) expr_list;

typedef struct side_search {
    gx_algebra *algebra;
    size_t room;
    gx_table seen;
    expr_list found;
} side_search;

/* The stores that have one condition. */
typedef struct store_part {
    const gx_expr *condition;
    GX_ARRAY(gx_store) stores;
    size_t first_side;
    expr_list sides;
} store_part;

typedef GX_ARRAY(store_part) part_list;

/* Looks only among the parts that are surely computed. A float holds every side input exactly. */
static void find_sides(side_search *search, const gx_expr *expr) {
    gx_arena *arena = gx_algebra_arena(search->algebra);
    if (search->found.count == search->room || gx_table_get_by_address(&search->seen, expr))
        return;
    gx_table_put_by_address(&search->seen, arena, expr, search);
    gx_reads reads = gx_reads_of(search->algebra, expr);
    if (reads.count == 0)
        return;
    if (!reads.has_argument && (expr->type == GX_F32 || expr->type == GX_BOOL)) {
        GX_PUSH(arena, search->found, expr);
    } else if (expr->op != GX_EXPR_REDUCE) {
        size_t count = expr->op == GX_EXPR_BRANCH ? 1 : expr->operand_count;
        for (size_t i = 0; i < count; i++)
            find_sides(search, expr->operands[i]);
    }
}

static void print_fetches(gx_printer *printer, expr_list sides, size_t first) {
    const char **values = GX_NEW_ARRAY(printer->arena, const char *, sides.count);
    gx_print_exprs(printer, sides.items, sides.count, values);
    for (size_t i = 0; i < sides.count; i++)
        gx_print_line(printer, "sides[%zu] = %s;", first + i, values[i]);
}

static void bind_sides(gx_printer *printer, expr_list sides, size_t first) {
    for (size_t i = 0; i < sides.count; i++) {
        const char *test = sides.items[i]->type == GX_BOOL ? " != 0" : "";
        gx_printer_bind(printer, sides.items[i],
                        gx_arena_printf(printer->arena, "(sides[%zu]%s)", first + i, test));
    }
}

static part_list split_stores(gx_arena *arena, gx_stores stores) {
    part_list parts = {0};
    for (size_t i = 0; i < stores.count; i++) {
        size_t part = 0;
        while (part < parts.count && parts.items[part].condition != stores.items[i].condition)
            part++;
        if (part == parts.count)
            GX_PUSH(arena, parts, (store_part){stores.items[i].condition});
        GX_PUSH(arena, parts.items[part].stores, stores.items[i]);
    }
    return parts;
}

/* Whether a condition is known ahead of the sums, and is the same for all lanes. */
static bool is_known_early(gx_algebra *algebra, const gx_vector_axis *lanes,
                           const gx_expr *condition) {
    gx_reads reads = gx_reads_of(algebra, condition);
    const gx_expr *first = gx_vector_axis_expr(algebra, lanes, condition, 0);
    for (size_t lane = 1; lane < lanes->count; lane++) {
        if (gx_vector_axis_expr(algebra, lanes, condition, lane) != first)
            return false;
    }
    return !reads.has_argument && reads.count == 0;
}

/* Returns the number of side inputs of all parts. */
static size_t assign_sides(gx_algebra *algebra, const gx_vector_axis *lanes, part_list parts) {
    size_t total = 0;
    for (size_t i = 0; i < parts.count; i++) {
        store_part *part = &parts.items[i];
        if (part->condition && !is_known_early(algebra, lanes, part->condition))
            continue;
        side_search search = {algebra, MAX_SIDE_INPUTS - total};
        for (size_t store = 0; store < part->stores.count; store++) {
            const gx_expr *value = part->stores.items[store].value;
            for (size_t lane = 0; lane < lanes->count; lane++)
                find_sides(&search, gx_vector_axis_expr(algebra, lanes, value, lane));
        }
        part->first_side = total;
        part->sides = search.found;
        total += search.found.count;
    }
    return total;
}

static size_t count_row_sides(const gx_cuda_source *source, part_list parts) {
    const gx_dim *row = source->kernel->row.index;
    size_t count = 0;
    size_t conditional = 0;
    for (size_t i = 0; i < parts.count; i++) {
        const store_part *part = &parts.items[i];
        bool is_for_some_rows =
            part->condition && gx_expr_uses(source->algebra, part->condition, row);
        for (size_t side = 0; side < part->sides.count; side++) {
            if (is_for_some_rows || gx_expr_uses(source->algebra, part->sides.items[side], row))
                count++;
            else if (part->condition)
                conditional++;
        }
    }
    /* The compiler does not share fetches that are behind a branch among a thread's rows. */
    return count > 0 ? count + conditional : 0;
}

static void bind_place(gx_cuda_source *source, const gx_dim *third, const char *name) {
    gx_printer_bind_index(source->printer, source->kernel->batch.index, "batch");
    gx_printer_bind_index(source->printer, source->kernel->row.index, "row");
    gx_printer_bind_index(source->printer, third, name);
}

static void print_fetch_method(gx_cuda_source *source, const gx_vector_axis *lanes,
                               part_list parts) {
    gx_printer *printer = source->printer;
    gx_cuda_open_method(
        source, "void fetch_side_inputs(index_t batch, index_t row, index_t group, float *sides)");
    bind_place(source, lanes->group.index, "group");
    for (size_t i = 0; i < parts.count; i++) {
        const store_part *part = &parts.items[i];
        if (part->sides.count == 0)
            continue;
        if (part->condition) {
            const gx_expr *condition =
                gx_vector_axis_expr(source->algebra, lanes, part->condition, 0);
            gx_print_open(printer, "if (%s)", gx_print_expr(printer, condition));
        }
        print_fetches(printer, part->sides, part->first_side);
        if (part->condition)
            gx_print_close(printer);
    }
    gx_cuda_close_method(source);
}

/* The lanes share one test for NaN and one rolled loop, which is seldom entered. */
static void print_repair(gx_cuda_source *source, const gx_vector_axis *lanes,
                         const gx_expr *repaired) {
    gx_printer *printer = source->printer;
    const gx_expr *fold = repaired->operands[1];
    gx_print_line(printer, "float repaired[RESULT_LANES], probe = sums[0];");
    for (size_t lane = 0; lane < lanes->count; lane++)
        gx_print_line(printer, "repaired[%zu] = sums[%zu];", lane, lane);
    for (size_t lane = 1; lane < lanes->count; lane++)
        gx_print_line(printer, "probe += sums[%zu];", lane);
    gx_print_open(printer, "if (__builtin_expect(probe != probe, 0))");
    gx_print_line(printer, "#pragma unroll 1");
    gx_print_open(printer, "for (int lane = 0; lane < RESULT_LANES; lane++)");
    gx_printer_bind_index(printer, lanes->axis.index,
                          gx_print_constant(printer, GX_NONE, "group * RESULT_LANES + lane"));
    gx_print_line(printer, "float exact = 0;");
    gx_print_line(printer, "#pragma unroll 1");
    gx_print_open(printer, "for (index_t term = 0; term < depth(); term++)");
    gx_printer_bind_index(printer, fold->axis.index, "term");
    gx_print_line(printer, "exact += %s;", gx_print_expr(printer, fold->operands[0]));
    gx_print_close(printer);
    for (size_t lane = 0; lane < lanes->count; lane++)
        gx_print_line(printer, "if (lane == %zu && sums[%zu] != sums[%zu]) repaired[%zu] = exact;",
                      lane, lane, lane, lane);
    gx_print_close(printer);
    gx_print_close(printer);
    for (size_t lane = 0; lane < lanes->count; lane++)
        gx_printer_bind(printer, gx_vector_axis_expr(source->algebra, lanes, repaired, lane),
                        gx_arena_printf(printer->arena, "repaired[%zu]", lane));
}

static void print_store_method(gx_cuda_source *source, const gx_vector_axis *lanes, part_list parts,
                               gx_dtype sum_type) {
    gx_printer *printer = source->printer;
    gx_cuda_open_method(source,
                        "void store_results(index_t batch, index_t row, index_t group, "
                        "const %s *sums, const float *sides)",
                        gx_cuda_value_type(sum_type));
    bind_place(source, lanes->group.index, "group");
    for (size_t lane = 0; lane < lanes->count; lane++)
        gx_printer_bind(printer, gx_expr_argument(source->algebra, sum_type, lane),
                        gx_arena_printf(printer->arena, "sums[%zu]", lane));
    if (source->kernel->kind == GX_KERNEL_MATMUL && source->kernel->matmul.repaired_sum)
        print_repair(source, lanes, source->kernel->matmul.repaired_sum);
    for (size_t i = 0; i < parts.count; i++) {
        const store_part *part = &parts.items[i];
        gx_print_open(printer, "%s", "");
        bind_sides(printer, part->sides, part->first_side);
        gx_print_stores(printer, lanes, (gx_stores){part->stores.items, part->stores.count});
        gx_print_close(printer);
    }
    gx_cuda_close_method(source);
}

/* As many lanes as fill one chunk of the first store. */
static gx_vector_axis result_lanes(const gx_cuda_source *source, size_t most) {
    const gx_kernel *kernel = source->kernel;
    gx_dtype stored = kernel->slots[kernel->stores.items[0].slot].buffer->type;
    size_t filling = gx_dtype_bits(stored) >= 32 ? 4 : 8;
    return gx_vector_axis_split(source->algebra, kernel->column, filling < most ? filling : most);
}

void gx_cuda_print_epilogue(gx_cuda_source *source, gx_dtype sum_type, size_t most_lanes) {
    gx_vector_axis lanes = result_lanes(source, most_lanes);
    part_list parts = split_stores(gx_algebra_arena(source->algebra), source->kernel->stores);
    size_t side_count = assign_sides(source->algebra, &lanes, parts);
    gx_cuda_define(source, "RESULT_LANES", (int64_t)lanes.count);
    gx_cuda_define(source, "SIDE_INPUTS", (int64_t)side_count);
    gx_cuda_define(source, "ROW_SIDE_INPUTS", (int64_t)count_row_sides(source, parts));
    print_fetch_method(source, &lanes, parts);
    print_store_method(source, &lanes, parts, sum_type);
}

void gx_cuda_print_score(gx_cuda_source *source) {
    const gx_attention *attention = &source->kernel->attention;
    gx_printer *printer = source->printer;
    side_search search = {source->algebra, MAX_SCORE_INPUTS};
    find_sides(&search, attention->score);
    gx_cuda_define(source, "SCORE_INPUTS", (int64_t)search.found.count);

    gx_cuda_open_method(
        source, "void fetch_score_inputs(index_t batch, index_t row, index_t key, float *sides)");
    bind_place(source, attention->key.index, "key");
    print_fetches(printer, search.found, 0);
    gx_cuda_close_method(source);

    gx_cuda_open_method(
        source,
        "float score(index_t batch, index_t row, index_t key, float sum, const float *sides)");
    bind_place(source, attention->key.index, "key");
    gx_printer_bind(printer, gx_expr_argument(source->algebra, GX_F32, 0), "sum");
    bind_sides(printer, search.found, 0);
    gx_print_line(printer, "return %s;", gx_print_expr(printer, attention->score));
    gx_cuda_close_method(source);
}
