/* How attention with few queries is spread, and what kernels/decode_attention.wgsl needs of it. */
#include "backends/webgpu/wgsl/attention.h"
#include "backends/webgpu/wgsl/chunks.h"
#include "backends/webgpu/wgsl/folds.h"

#include "base/checked.h"

#include <inttypes.h>

extern const char gx_source_decode_attention_wgsl[];
extern const char gx_source_join_attention_wgsl[];

enum {
    QUAD = GX_WGSL_QUAD,
    CHANNELS = 8, /* of a thread */
    LEAST_TEAM = 4,
    MOST_TEAMS = 16,
    MOST_THREADS = 256,
    OTHER_BYTES = 6 << 10, /* of workgroup memory, at most: for folds, peaks and weights */
    FEW_KEYS = 128         /* are done sooner than a second dispatch */
};

typedef struct spread {
    int64_t team;
    int64_t teams;
    int64_t block_rows;
    int64_t blocks_down;
    int64_t splits;
    const gx_dim *blocks;
} spread;

/* An open number of keys counts as many, since a guard on it would plan a decoder's step again. */
static int64_t count_splits(gx_wgsl_writer *writer, const spread *shape) {
    const gx_kernel *kernel = writer->kernel;
    if (gx_wgsl_at_most_extent(kernel->attention.key.extent, FEW_KEYS + 1) <= FEW_KEYS ||
        !gx_wgsl_has_spare_binding(writer))
        return 1;
    int64_t splits = shape->teams;
    while (splits > 1 &&
           !gx_dim_at_most(writer->algebra, shape->blocks, GX_WGSL_MAX_JOINED_GROUPS / splits))
        splits = gx_max(splits / 4, 1);
    return splits;
}

static spread choose_spread(gx_wgsl_writer *writer) {
    const gx_kernel *kernel = writer->kernel;
    int64_t rows = gx_wgsl_at_most_extent(kernel->row.extent, INT32_MAX);
    int64_t team = gx_max(gx_wgsl_runs_to_cover(writer, kernel->attention.depth.extent, CHANNELS),
                          gx_wgsl_runs_to_cover(writer, kernel->column.extent, CHANNELS));
    spread shape = {.team = gx_max(team, LEAST_TEAM),
                    .block_rows = gx_min(rows, QUAD),
                    .blocks_down = gx_ceil_div(rows, QUAD)};
    shape.teams = gx_min(MOST_TEAMS, MOST_THREADS / shape.team);
    shape.blocks = gx_dim_affine(writer->algebra, kernel->batch.extent, shape.blocks_down, 0);
    shape.splits = count_splits(writer, &shape);
    return shape;
}

/* ---- Fused appends: a team for each query, then one for the key and one for the value ---- */

typedef struct fold_list {
    gx_arena *arena;
    GX_ARRAY(const gx_expr *) folds; /* inner ones first */
} fold_list;

static void list_fold(void *context, const gx_expr *expr) {
    fold_list *list = context;
    if (expr->op == GX_EXPR_REDUCE)
        GX_PUSH(list->arena, list->folds, expr);
}

/* A line is stored whole or not at all. */
static const char *print_condition(gx_wgsl_writer *writer, const gx_store *store, gx_axis channel) {
    gx_algebra *algebra = writer->algebra;
    if (!store->condition)
        return "true";
    return gx_print_expr(writer->printer, gx_expr_at(algebra, store->condition, channel.index,
                                                     gx_dim_constant(algebra, 0)));
}

static const char *channels_of(gx_arena *arena, const char *const *values) {
    return gx_arena_printf(arena, "Channels(%s, %s)", gx_wgsl_quad_of(arena, values),
                           gx_wgsl_quad_of(arena, values + QUAD));
}

/* The workgroup gets the line through its own memory, rounded as it is stored: a barrier for
 * storage would wait for the whole device. */
static void print_fused_append(gx_wgsl_writer *writer, const gx_store *store, gx_axis channel,
                               const char *is_own) {
    gx_printer *printer = writer->printer;
    if (!store->value)
        return;
    gx_vector_axis lanes = gx_vector_axis_of(writer->algebra, channel, CHANNELS);
    gx_dtype stored = writer->kernel->slots[store->slot].buffer->type;
    gx_print_open(printer, "if (%s)", is_own);
    gx_print_line(printer, "var line = Channels();");
    gx_print_open(printer, "if (member < %s)", gx_print_dim(printer, lanes.group.extent));
    gx_printer_bind_index(printer, lanes.group.index, "member");
    gx_print_open(printer, "if (%s)", print_condition(writer, store, channel));
    const char *values[CHANNELS];
    gx_print_lanes(printer, &lanes, gx_expr_narrow(writer->algebra, stored, store->value), values);
    gx_print_line(printer, "line = %s;", channels_of(writer->arena, values));
    gx_print_stores(printer, &lanes,
                    (gx_stores){&(gx_store){store->slot, store->offset, store->value}, 1});
    gx_print_close(printer);
    gx_print_close(printer);
    gx_print_line(printer, "put_line(team, 0, member, line);");
    gx_print_close(printer);
}

/* Every team computes every fold, since a fold may have barriers. */
static void write_fused_appends(gx_wgsl_writer *writer, int64_t team) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    const gx_attention *attention = &kernel->attention;
    const gx_fused_append *appends = attention->appends;
    fold_list list = {writer->arena};
    for (size_t i = 0; i < GX_APPEND_COUNT; i++)
        if (appends[i].store.value)
            gx_expr_visit(writer->algebra, appends[i].store.value, list_fold, &list);
    gx_wgsl_folds folds = {list.folds.items, list.folds.count, team};
    gx_wgsl_write_team_folds(writer, &folds);

    gx_print_open(printer,
                  "fn store_fused_appends(batch: i32, team: i32, member: i32, thread: i32)");
    gx_printer_bind_index(printer, kernel->batch.index, "batch");
    gx_printer_bind_index(printer, kernel->row.index, "min(team, BLOCK_ROWS - 1)");
    gx_wgsl_print_team_folds(writer, &folds, CHANNELS);
    print_fused_append(writer, &appends[GX_APPEND_QUERIES].store, attention->depth,
                       "team < BLOCK_ROWS");
    print_fused_append(writer, &appends[GX_APPEND_KEY].store, attention->depth, "team == KEY_TEAM");
    print_fused_append(writer, &appends[GX_APPEND_VALUE].store, kernel->column,
                       "team == VALUE_TEAM");
    if (attention->is_decode)
        gx_print_line(printer, "workgroupBarrier();");
    gx_print_close(printer);
}

/* ---- A member's channels ---- */

static const char *print_channels(gx_wgsl_writer *writer, const gx_expr *line, gx_axis channel,
                                  int64_t team) {
    gx_wgsl_runs runs = {writer, channel, team * CHANNELS, CHANNELS};
    line = gx_expr_cast(writer->algebra, GX_F32, line);
    gx_wgsl_runs_add(&runs, &line, 1, "0", "member");
    return channels_of(writer->arena, gx_wgsl_runs_print(&runs));
}

/* Writes `fetch_NAME`, and `NAME_channels` for what that gives. Float16 stays packed in between. */
static void write_line_reader(gx_wgsl_writer *writer, const char *name, const gx_operand *operand,
                              int64_t team) {
    gx_printer *printer = writer->printer;
    const gx_dim *key = writer->kernel->attention.key.index;
    gx_print_open(printer, "fn fetch_%s(batch: i32, key: i32, member: i32) -> %s_share", name,
                  name);
    gx_printer_bind_index(printer, writer->kernel->batch.index, "batch");
    gx_printer_bind_index(printer, key, "key");
    gx_wgsl_runs runs = {writer, operand->along, team * CHANNELS, CHANNELS};
    gx_wgsl_vector share = {0};
    bool is_packed = gx_wgsl_runs_print_stored(
        &runs, &(gx_wgsl_lines_of){operand, key, &key, 1, GX_F16}, "0", "member", &share);
    gx_print_line(printer, "return %s;",
                  is_packed ? gx_wgsl_vector_masked(writer->arena, share)
                            : print_channels(writer, operand->value, operand->along, team));
    gx_print_close(printer);
    gx_print_line(printer, "alias %s_share = %s;", name, is_packed ? "vec4<u32>" : "Channels");
    gx_print_line(printer, "fn %s_channels(share: %s_share) -> Channels { return %s; }", name, name,
                  is_packed ? "Channels(unpack_quad(share.xy), unpack_quad(share.zw))" : "share");
}

/* Writes `appended_NAME`, which gives the key that the line is stored at, or -1. */
static void write_appended_key(gx_wgsl_writer *writer, const char *name,
                               const gx_fused_append *append) {
    gx_printer *printer = writer->printer;
    gx_print_open(printer, "fn appended_%s(batch: i32) -> i32", name);
    gx_printer_bind_index(printer, writer->kernel->batch.index, "batch");
    if (append->store.value) {
        gx_print_open(printer, "if (%s)", print_condition(writer, &append->store, append->channel));
        gx_print_line(printer, "return %s;", gx_print_dim(printer, append->key));
        gx_print_close(printer);
    }
    gx_print_line(printer, "return -1;");
    gx_print_close(printer);
}

/* Queries that the block lacks are zero, and cost nothing. */
static void write_queries(gx_wgsl_writer *writer, const spread *shape) {
    gx_printer *printer = writer->printer;
    const gx_kernel *kernel = writer->kernel;
    const char *queries[QUAD] = {"Channels()", "Channels()", "Channels()", "Channels()"};
    const char *products[QUAD] = {"0.0", "0.0", "0.0", "0.0"};
    gx_print_open(
        printer,
        "fn query_channels(batch: i32, first_row: i32, member: i32) -> array<Channels, 4>");
    gx_wgsl_product product = {writer, GX_F32};
    gx_printer_bind_index(printer, kernel->batch.index, "batch");
    gx_wgsl_lines rows = gx_wgsl_product_lines(&product, kernel->row, "first_row", QUAD);
    for (size_t i = 0; i < (size_t)shape->block_rows; i++) {
        const gx_expr *line = gx_expr_at(writer->algebra, kernel->attention.queries.value,
                                         kernel->row.index, rows.indices[i]);
        queries[i] = kernel->attention.appends[GX_APPEND_QUERIES].store.value
                         ? gx_arena_printf(writer->arena, "appended_line(%zu, member)", i)
                         : print_channels(writer, line, kernel->attention.depth, shape->team);
        products[i] = gx_arena_printf(
            writer->arena, "dot(queries[%zu][0], key[0]) + dot(queries[%zu][1], key[1])", i, i);
    }
    gx_print_line(printer, "return %s;",
                  gx_wgsl_fill(writer->arena, "array($0, $1, $2, $3)", queries));
    gx_print_close(printer);
    gx_print_open(printer,
                  "fn products_of(queries: array<Channels, 4>, key: Channels) -> vec4<f32>");
    gx_print_line(printer, "return %s;", gx_wgsl_quad_of(writer->arena, products));
    gx_print_close(printer);
}

/* The steps of a fold over what each team has left in workgroup memory, with no loop. */
static void print_over_teams(gx_printer *printer, const char *step, int64_t teams) {
    for (int64_t team = 0; team < teams; team++) {
        const char *number = gx_arena_printf(printer->arena, "%" PRId64, team);
        gx_print_line(printer, "%s", gx_wgsl_fill(printer->arena, step, &number));
    }
}

static void write_joining(gx_wgsl_writer *writer, const spread *shape) {
    gx_printer *printer = writer->printer;
    int64_t threads = shape->team * shape->teams;
    int64_t at_once = gx_wgsl_power_of_two(shape->block_rows);
    while (at_once > 1 && at_once * threads * (int64_t)sizeof(float) * CHANNELS + OTHER_BYTES >
                              writer->target->shared_bytes)
        at_once /= 2;
    gx_wgsl_define(writer, "JOINED_ROWS", at_once);
    gx_print_open(printer, "fn fold_teams(row: i32, quad: i32) -> Joined");
    gx_print_line(printer, "var total = Joined(lowest_peak().x, 0.0, vec4<f32>());");
    print_over_teams(printer, "total.peak = max(total.peak, team_parts[$0].scales[row].x);",
                     shape->teams);
    print_over_teams(printer,
                     "total = add_part(total, team_parts[$0].scales[row], "
                     "team_parts[$0].sums[row][quad]);",
                     shape->teams);
    gx_print_line(printer, "return total;");
    gx_print_close(printer);
    if (shape->splits == 1) {
        gx_print_line(printer, "fn put_result(place: i32, values: vec4<f32>) {}");
        return;
    }
    writer->shader->joining_groups = shape->blocks;
    gx_text_append(&writer->text, gx_source_join_attention_wgsl);
}

void gx_wgsl_write_decode_attention(gx_wgsl_writer *writer) {
    gx_algebra *algebra = writer->algebra;
    const gx_kernel *kernel = writer->kernel;
    const gx_attention *attention = &kernel->attention;
    spread shape = choose_spread(writer);
    writer->shader->variant =
        gx_arena_printf(writer->arena, "step, keys in %" PRId64, shape.splits);
    gx_wgsl_set_grid(writer, shape.team * shape.teams,
                     gx_dim_affine(algebra, shape.blocks, shape.splits, 0), 1);
    gx_wgsl_define(writer, "TEAM", shape.team);
    gx_wgsl_define(writer, "SPLITS", shape.splits);
    gx_wgsl_define(writer, "BLOCK_ROWS", shape.block_rows);
    gx_wgsl_define(writer, "BLOCKS_DOWN", shape.blocks_down);

    const gx_dim *rounds =
        gx_wgsl_divide_up(writer, attention->key.extent, QUAD * shape.teams * shape.splits);
    const gx_dim *keys = gx_dim_affine(algebra, rounds, QUAD, 1);
    gx_wgsl_note_loop(writer, attention->key.index, keys);
    gx_wgsl_note_stores(writer, QUAD);
    write_fused_appends(writer, shape.team);
    write_queries(writer, &shape);
    write_appended_key(writer, "key", &attention->appends[GX_APPEND_KEY]);
    write_appended_key(writer, "value", &attention->appends[GX_APPEND_VALUE]);
    write_line_reader(writer, "key", &attention->keys, shape.team);
    write_line_reader(writer, "value", &attention->values, shape.team);
    gx_wgsl_write_quad_fold(writer, "team_sum", "total + other", shape.team, keys);
    write_joining(writer, &shape);
    gx_wgsl_write_store_sums(writer, GX_F32);
    gx_text_append(&writer->text, gx_source_decode_attention_wgsl);
}
