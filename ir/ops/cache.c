/* Writing and reading the rows of a paged cache. */
#include "ir/ops/cache.h"

#include "ir/ops/heads.h"

enum {
    STORE_HEAD,
    STORE_SLOT,
    STORE_CHANNEL,
    STORE_RANK
};

/* ---- CacheSlots ---- */

static gx_status infer_slots(const gx_inference *inference) {
    const gx_dim *past = NULL;
    const gx_dim *total = NULL;
    GX_TRY(gx_rule_size(inference, GX_SLOTS_PAST, &past));
    GX_TRY(gx_rule_size(inference, GX_SLOTS_TOTAL, &total));
    const gx_dim *shape[] = {inference->inputs[GX_SLOTS_GAPS]->shape[0],
                             gx_dim_sub(inference->algebra, total, past)};
    GX_TRY(gx_rule_size_is(inference, "the batch size", inference->inputs[GX_SLOTS_TABLE]->shape[0],
                           shape[0]));
    return gx_rule_output(inference, 0, GX_I32, GX_COUNT(shape), shape);
}

/* It is cheap and has no fault of its own, so each write computes it and it needs no launch. */
static gx_status lower_slots(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    const gx_dim *total = NULL;
    GX_TRY(gx_rule_size(&inference, GX_SLOTS_TOTAL, &total));
    gx_prim *table = lowering->sources[GX_SLOTS_TABLE];
    gx_prim *slots = gx_lower_result(lowering, 0);
    int64_t page = gx_node_int(lowering->node, "page", 1);
    const gx_dim *position = gx_cache_position(lowering, GX_SLOTS_GAPS, slots,
                                               gx_cache_column(algebra, slots, 1, total), total);
    const gx_dim *at[] = {slots->index[GX_BATCH],
                          gx_dim_div(algebra, position, gx_dim_constant(algebra, page))};
    const gx_dim *offset = gx_dim_mod(algebra, position, gx_dim_constant(algebra, page));
    const gx_expr *entry = gx_expr_load(algebra, table, at);
    const gx_expr *first = gx_mul(algebra, entry, gx_expr_integer(algebra, GX_I32, page));
    slots->body = gx_expr_branch(algebra, gx_expr_index_within(algebra, at[1], table->shape[1]),
                                 gx_add(algebra, first, gx_expr_index(algebra, GX_I32, offset)),
                                 gx_expr_integer(algebra, GX_I32, -1));
    return GX_OK;
}

const gx_op gx_op_cache_slots = {"CacheSlots",
                                 1,
                                 {GX_SLOTS_INPUTS, GX_SLOTS_INPUTS},
                                 GX_INPUT(GX_SLOTS_PAST) | GX_INPUT(GX_SLOTS_TOTAL),
                                 infer_slots,
                                 lower_slots};

/* ---- CacheWrite ---- */

static gx_status infer_write(const gx_inference *inference) {
    const gx_fact *rows = inference->inputs[GX_WRITE_ROWS];
    const gx_fact *store = inference->inputs[GX_WRITE_STORE];
    const gx_dim *tokens[] = {rows->shape[GX_BATCH], rows->shape[GX_TOKEN]};
    const gx_dim *expected[] = {tokens[0], store->shape[STORE_HEAD], tokens[1],
                                store->shape[STORE_CHANNEL]};
    GX_TRY(gx_rule_type_is(inference, GX_WRITE_ROWS, store->type));
    GX_TRY(gx_rule_rank(inference, GX_WRITE_ROWS, GX_HEADS_RANK, GX_HEADS_RANK));
    GX_TRY(gx_rule_shape_is(inference, GX_WRITE_ROWS, GX_HEADS_RANK, expected));
    GX_TRY(gx_rule_shape_is(inference, GX_WRITE_SLOTS, GX_COUNT(tokens), tokens));
    gx_shape shape = gx_shape_of(store);
    GX_TRY(gx_rule_size(inference, GX_WRITE_SIZE, &shape.dims[STORE_SLOT]));
    return gx_rule_output(inference, 0, store->type, shape.rank, shape.dims);
}

static const gx_expr *is_within(gx_algebra *algebra, const gx_expr *number, int64_t least,
                                const gx_dim *end) {
    return gx_and(algebra, gx_less_equal(algebra, gx_expr_integer(algebra, GX_I32, least), number),
                  gx_less(algebra, number, gx_expr_index(algebra, GX_I32, end)));
}

/* The rows of all sequences as [heads, rows, channels]. They carry the check of their slots. */
static gx_prim *list_rows(gx_lowering *lowering, const gx_dim *size) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *rows = lowering->sources[GX_WRITE_ROWS];
    const gx_dim *tokens = rows->shape[GX_TOKEN];
    const gx_dim *shape[] = {lowering->outputs[0].shape[STORE_HEAD],
                             gx_dim_mul(algebra, rows->shape[GX_BATCH], tokens),
                             lowering->outputs[0].shape[STORE_CHANNEL]};
    gx_prim *list = gx_lower_map(lowering, rows->type, STORE_RANK, shape);
    const gx_dim *row = list->index[STORE_SLOT];
    const gx_dim *at[] = {gx_dim_div(algebra, row, tokens), list->index[STORE_HEAD],
                          gx_dim_mod(algebra, row, tokens), list->index[STORE_CHANNEL]};
    const gx_expr *slot = gx_lower_load_flat(lowering, lowering->sources[GX_WRITE_SLOTS], row);
    const gx_fault_site *site = gx_lower_site(lowering, "slot", "is outside a pool of", size);
    list->body = gx_expr_branch(
        algebra, is_within(algebra, slot, 0, size), gx_expr_load(algebra, rows, at),
        gx_expr_fault(algebra, rows->type, site, gx_expr_cast(algebra, GX_I64, slot)));
    return list;
}

/* After a fault the row goes to page 0, which nobody reads. */
static const gx_expr *slot_of_row(gx_lowering *lowering, const gx_dim *row, const gx_dim *size) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *slot = gx_lower_load_flat(lowering, lowering->sources[GX_WRITE_SLOTS], row);
    return gx_expr_select(algebra, is_within(algebra, slot, 0, size), slot,
                          gx_like(algebra, slot, 0));
}

static gx_status lower_write(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *old = lowering->sources[GX_WRITE_STORE];
    const gx_dim *const *shape = lowering->outputs[0].shape;
    const gx_dim *size = shape[STORE_SLOT];
    gx_prim *rows = list_rows(lowering, size);

    gx_prim_scatter *scatter = GX_NEW(gx_algebra_arena(algebra), gx_prim_scatter);
    scatter->update_axis = gx_axis_new(algebra, gx_dim_product(algebra, rows->shape, STORE_RANK));
    gx_dim_unflatten(algebra, scatter->update_axis.index, rows->shape, STORE_RANK, scatter->target);
    scatter->update = gx_expr_load(algebra, rows, scatter->target);
    scatter->target[STORE_SLOT] =
        gx_dim_from_data(algebra, slot_of_row(lowering, scatter->target[STORE_SLOT], size), size);

    gx_prim *store = gx_lower_prim(lowering, GX_PRIM_SCATTER, old->type, STORE_RANK, shape);
    store->scatter = scatter;
    store->body = gx_expr_integer(algebra, old->type, 0);
    if (!gx_dim_equal_to(algebra, old->shape[STORE_SLOT], 0))
        store->body = gx_expr_branch(
            algebra, gx_expr_index_less(algebra, store->index[STORE_SLOT], old->shape[STORE_SLOT]),
            gx_expr_load(algebra, old, store->index), store->body);
    const gx_expr *slot = slot_of_row(lowering, rows->index[STORE_SLOT], size);
    gx_lower_mark_append(lowering, store,
                         (gx_prim_append){old, rows, STORE_SLOT, slot, .is_scattered = true});
    lowering->results[0] = store;
    return GX_OK;
}

const gx_op gx_op_cache_write = {
    "CacheWrite", 1,          {GX_WRITE_INPUTS, GX_WRITE_INPUTS}, GX_INPUT(GX_WRITE_SIZE),
    infer_write,  lower_write};

/* ---- CacheRead ---- */

static gx_status infer_read(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *store = inference->inputs[GX_READ_STORE];
    const gx_fact *exact = gx_rule_input(inference, GX_READ_HOT_STORE);
    if (!exact)
        exact = gx_rule_input(inference, GX_READ_BASIS);
    if (!exact)
        exact = store;
    const gx_dim *past = NULL;
    const gx_dim *columns = NULL;
    GX_TRY(gx_rule_size(inference, GX_READ_PAST, &past));
    GX_TRY(gx_rule_size(inference, GX_READ_TOTAL, &columns));
    int64_t window = gx_node_int(inference->node, "window", 0);
    if (window > 0)
        columns =
            gx_dim_min(algebra, columns,
                       gx_dim_affine(algebra, gx_dim_sub(algebra, columns, past), 1, window - 1));
    const gx_dim *shape[] = {inference->inputs[GX_READ_GAPS]->shape[0], store->shape[STORE_HEAD],
                             columns, exact->shape[STORE_CHANNEL]};
    return gx_rule_output(inference, 0, exact->type, GX_HEADS_RANK, shape);
}

typedef struct reading {
    gx_lowering *lowering;
    const gx_dim *const *at; /* in the result */
    const gx_expr *has_token;
    const gx_dim *position; /* 0 where there is no token */
} reading;

typedef struct place {
    const gx_expr *exists;
    const gx_dim *slot; /* only where it exists */
} place;

/* The table is read inside its bounds whatever the column, so a kernel may do that early. */
static place look_up(const reading *read, size_t table_input, size_t store_input) {
    gx_algebra *algebra = read->lowering->algebra;
    gx_prim *table = read->lowering->sources[table_input];
    const gx_dim *page = gx_dim_constant(algebra, gx_node_int(read->lowering->node, "page", 1));
    const gx_dim *pages =
        gx_dim_div(algebra, read->lowering->sources[store_input]->shape[STORE_SLOT], page);
    const gx_dim *at[] = {read->at[GX_BATCH],
                          gx_dim_min(algebra, gx_dim_div(algebra, read->position, page),
                                     gx_dim_affine(algebra, table->shape[1], 1, -1))};
    const gx_expr *entry = gx_expr_load(algebra, table, at);
    const gx_dim *first = gx_dim_mul(algebra, gx_dim_from_data(algebra, entry, pages), page);
    return (place){gx_and(algebra, read->has_token, is_within(algebra, entry, 1, pages)),
                   gx_dim_add(algebra, first, gx_dim_mod(algebra, read->position, page))};
}

static const gx_expr *load_row(const reading *read, size_t input, const gx_dim *slot,
                               const gx_dim *channel) {
    const gx_dim *at[] = {read->at[GX_HEAD], slot, channel};
    return gx_lower_load_broadcast(read->lowering, read->lowering->sources[input], STORE_RANK, at);
}

/* A channel's int32 code of 4 bits, out of the byte that holds it. */
static const gx_expr *nibble_of(gx_algebra *algebra, const gx_expr *pair, const gx_dim *channel) {
    const gx_dim *half = gx_dim_mod(algebra, channel, gx_dim_constant(algebra, 2));
    const gx_expr *top =
        gx_expr_binary(algebra, GX_EXPR_SHIFT_LEFT, gx_expr_cast(algebra, GX_I32, pair),
                       gx_expr_index(algebra, GX_I32, gx_dim_affine(algebra, half, -4, 28)));
    return gx_expr_binary(algebra, GX_EXPR_SHIFT_RIGHT, top, gx_like(algebra, top, 28));
}

static const gx_expr *load_code(const reading *read, const gx_dim *slot) {
    gx_algebra *algebra = read->lowering->algebra;
    const gx_dim *channel = read->at[GX_CHANNEL];
    if (gx_node_int(read->lowering->node, "bits", 8) == 8)
        return load_row(read, GX_READ_STORE, slot, channel);
    const gx_dim *pair = gx_dim_div(algebra, channel, gx_dim_constant(algebra, 2));
    return nibble_of(algebra, load_row(read, GX_READ_STORE, slot, pair), channel);
}

static const gx_expr *load_basis(const reading *read, const gx_dim *slot) {
    gx_algebra *algebra = read->lowering->algebra;
    const gx_dim *channel = read->at[GX_CHANNEL];
    const gx_dim *rows = read->lowering->sources[GX_READ_BASIS]->shape[STORE_SLOT];
    const gx_expr *row = load_row(read, GX_READ_BASIS_ROWS, slot, channel);
    row = gx_expr_select(algebra, is_within(algebra, row, 0, rows), row, gx_like(algebra, row, 0));
    return load_row(read, GX_READ_BASIS, gx_dim_from_data(algebra, row, rows), channel);
}

static const gx_expr *load_cold(const reading *read) {
    gx_lowering *lowering = read->lowering;
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *channel = read->at[GX_CHANNEL];
    place cold = look_up(read, GX_READ_TABLE, GX_READ_STORE);
    const gx_expr *value = NULL;
    if (gx_lower_source(lowering, GX_READ_SCALES))
        value = gx_mul(algebra, gx_expr_cast(algebra, GX_F32, load_code(read, cold.slot)),
                       load_row(read, GX_READ_SCALES, cold.slot, channel));
    else
        value = load_row(read, GX_READ_STORE, cold.slot, channel);
    value = gx_expr_cast(algebra, lowering->outputs[0].type, value);
    if (gx_lower_source(lowering, GX_READ_BASIS))
        value = gx_add(algebra, value, load_basis(read, cold.slot));
    return gx_expr_branch(algebra, cold.exists, value, gx_like(algebra, value, 0));
}

static gx_status lower_read(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    gx_inference inference = gx_lower_inference(lowering);
    const gx_dim *past = NULL;
    const gx_dim *total = NULL;
    GX_TRY(gx_rule_size(&inference, GX_READ_PAST, &past));
    GX_TRY(gx_rule_size(&inference, GX_READ_TOTAL, &total));
    gx_prim *rows = gx_lower_result(lowering, 0);
    const gx_dim *column = gx_cache_column(algebra, rows, GX_TOKEN, total);
    const gx_dim *position = gx_cache_position(lowering, GX_READ_GAPS, rows, column, total);
    reading read = {lowering, rows->index,
                    gx_expr_index_less(algebra, gx_dim_constant(algebra, -1), position),
                    gx_dim_max(algebra, position, gx_dim_constant(algebra, 0))};
    rows->is_paged_view = true;
    rows->body = load_cold(&read);
    if (!gx_lower_source(lowering, GX_READ_HOT_STORE))
        return GX_OK;
    place hot = look_up(&read, GX_READ_HOT_TABLE, GX_READ_HOT_STORE);
    const gx_dim *last_cold =
        gx_dim_affine(algebra, past, 1, -gx_node_int(lowering->node, "hot", 1));
    const gx_expr *is_hot = gx_expr_branch(algebra, gx_expr_index_less(algebra, last_cold, column),
                                           hot.exists, gx_expr_integer(algebra, GX_BOOL, false));
    rows->body = gx_expr_branch(
        algebra, is_hot, load_row(&read, GX_READ_HOT_STORE, hot.slot, rows->index[GX_CHANNEL]),
        rows->body);
    return GX_OK;
}

const gx_op gx_op_cache_read = {"CacheRead",
                                1,
                                {GX_READ_SCALES, GX_READ_INPUTS},
                                GX_INPUT(GX_READ_PAST) | GX_INPUT(GX_READ_TOTAL),
                                infer_read,
                                lower_read};

/* ---- CacheQuantize ---- */

static gx_status infer_quantize(const gx_inference *inference) {
    gx_algebra *algebra = inference->algebra;
    bool is_int4 = gx_node_int(inference->node, "bits", 8) == 4;
    GX_TRY(gx_rule_type(inference, 0, GX_TYPES_FLOAT));
    GX_TRY(gx_rule_rank(inference, 0, GX_HEADS_RANK, GX_HEADS_RANK));
    gx_shape shape = gx_shape_of(inference->inputs[0]);
    int64_t channels = gx_dim_pin(algebra, shape.dims[GX_CHANNEL]);
    shape.dims[GX_CHANNEL] = gx_dim_constant(algebra, gx_ceil_div(channels, is_int4 ? 2 : 1));
    gx_rule_output(inference, 0, is_int4 ? GX_U8 : GX_I8, shape.rank, shape.dims);
    shape.dims[GX_CHANNEL] = gx_dim_constant(algebra, 1);
    return gx_rule_output(inference, 1, GX_F16, shape.rank, shape.dims);
}

static const gx_expr *load_channel(gx_lowering *lowering, const gx_prim *map,
                                   const gx_dim *channel) {
    return gx_expr_cast(
        lowering->algebra, GX_F32,
        gx_lower_load_along(lowering, lowering->sources[0], map->index, GX_CHANNEL, channel));
}

static gx_prim *find_scales(gx_lowering *lowering, double greatest_code) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *scales = gx_lower_map(lowering, GX_F32, GX_HEADS_RANK, lowering->outputs[1].shape);
    gx_axis channel = gx_axis_new(algebra, lowering->sources[0]->shape[GX_CHANNEL]);
    const gx_expr *peak =
        gx_expr_reduce(algebra, GX_EXPR_MAX, channel,
                       gx_abs(algebra, load_channel(lowering, scales, channel.index)));
    scales->body = gx_expr_select(algebra, gx_equal(algebra, peak, gx_like(algebra, peak, 0)),
                                  gx_like(algebra, peak, 1),
                                  gx_div(algebra, peak, gx_like(algebra, peak, greatest_code)));
    return scales;
}

/* As int32, and 0 past the last channel. */
static const gx_expr *code_of(gx_lowering *lowering, const gx_prim *codes, gx_prim *scales,
                              const gx_dim *channel, double greatest_code) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *steps =
        gx_div(algebra, load_channel(lowering, codes, channel),
               gx_lower_load_broadcast(lowering, scales, GX_HEADS_RANK, codes->index));
    steps = gx_clamp(algebra, gx_expr_unary(algebra, GX_EXPR_ROUND, steps), -greatest_code,
                     greatest_code);
    return gx_expr_branch(
        algebra, gx_expr_index_less(algebra, channel, lowering->sources[0]->shape[GX_CHANNEL]),
        gx_expr_cast(algebra, GX_I32, steps), gx_expr_integer(algebra, GX_I32, 0));
}

static gx_status lower_quantize(gx_lowering *lowering) {
    gx_algebra *algebra = lowering->algebra;
    bool is_int4 = gx_node_int(lowering->node, "bits", 8) == 4;
    double greatest_code = is_int4 ? 7 : 127;
    gx_prim *scales = find_scales(lowering, greatest_code);
    gx_prim *codes = gx_lower_result(lowering, 0);
    const gx_dim *first = gx_dim_affine(algebra, codes->index[GX_CHANNEL], is_int4 ? 2 : 1, 0);
    const gx_expr *code = code_of(lowering, codes, scales, first, greatest_code);
    if (is_int4) {
        const gx_expr *high =
            code_of(lowering, codes, scales, gx_dim_affine(algebra, first, 1, 1), greatest_code);
        code = gx_add(algebra, gx_and(algebra, code, gx_like(algebra, code, 15)),
                      gx_affine(algebra, high, 16, 0));
    }
    codes->body = gx_expr_cast(algebra, codes->type, code);
    scales = find_scales(lowering, greatest_code); /* again, so that neither has to be stored */
    gx_prim *stored = gx_lower_result(lowering, 1);
    stored->body = gx_expr_load(algebra, scales, stored->index);
    return GX_OK;
}

const gx_op gx_op_cache_quantize = {"CacheQuantize", 1, {1, 1}, 0, infer_quantize, lower_quantize};
