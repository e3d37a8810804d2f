/* The operators of a decoder's paged caches; see ir/ops/cache.h. */
#include "ir/ops/cache.h"
#include "backends/cpu_ref/heads.h"

#include <inttypes.h>
#include <math.h>

static gx_status run_slots(const gx_ref_call *call) {
    const gx_tensor *table = call->inputs[GX_SLOTS_TABLE];
    const gx_tensor *slots = &call->outputs[0];
    int64_t page = gx_node_int(call->node, "page", 1);
    int64_t past = gx_ref_integer(call->inputs[GX_SLOTS_PAST], 0);
    for (gx_ref_walk token = gx_ref_walk_shape(2, slots->shape); !token.done;
         gx_ref_walk_on(call, &token)) {
        int64_t position =
            past + token.at[1] - gx_ref_integer(call->inputs[GX_SLOTS_GAPS], token.at[0]);
        int64_t slot = -1;
        if (position >= 0 && position / page < table->shape[1])
            slot = gx_ref_integer(table, token.at[0] * table->shape[1] + position / page) * page +
                   position % page;
        gx_ref_set_integer(slots, token.position, slot);
    }
    return GX_OK;
}

static gx_status run_write(const gx_ref_call *call) {
    const gx_tensor *old = call->inputs[GX_WRITE_STORE];
    const gx_tensor *rows = call->inputs[GX_WRITE_ROWS];
    const gx_tensor *store = &call->outputs[0];
    int64_t size = store->shape[1];
    int64_t width = store->shape[2];
    gx_ref_clear(store);
    for (int64_t head = 0; head < store->shape[0] && old->shape[1] > 0;
         head = gx_ref_next(call, head))
        gx_ref_copy(store, head * size * width, old, head * old->shape[1] * width,
                    gx_min(size, old->shape[1]) * width);
    for (gx_ref_walk row = gx_ref_walk_shape(3, rows->shape); !row.done;
         gx_ref_walk_on(call, &row)) {
        int64_t slot =
            gx_ref_integer(call->inputs[GX_WRITE_SLOTS], row.at[0] * rows->shape[2] + row.at[2]);
        if (slot < 0 || slot >= size)
            return gx_fail(call->error, GX_FAULT, "slot %" PRId64 " is outside a pool of %" PRId64,
                           slot, size);
        gx_ref_copy(store, (row.at[1] * size + slot) * width, rows, row.position * width, width);
    }
    return GX_OK;
}

/* -1 where the sequence has no such token in the store. */
static int64_t find_slot(const gx_ref_call *call, const gx_tensor *table, const gx_tensor *store,
                         int64_t sequence, int64_t position) {
    int64_t page = gx_node_int(call->node, "page", 1);
    if (!store || position < 0 || position / page >= table->shape[1])
        return -1;
    int64_t entry = gx_ref_integer(table, sequence * table->shape[1] + position / page);
    return entry > 0 && (entry + 1) * page <= store->shape[1] ? entry * page + position % page : -1;
}

static double stored(const gx_tensor *store, int64_t head, int64_t slot, int64_t channel) {
    return gx_ref_real(store, (head * store->shape[1] + slot) * store->shape[2] + channel);
}

static double read_cold(const gx_ref_call *call, int64_t head, int64_t slot, int64_t channel) {
    const gx_tensor *store = call->inputs[GX_READ_STORE];
    const gx_tensor *scales = gx_ref_input(call, GX_READ_SCALES);
    const gx_tensor *basis = gx_ref_input(call, GX_READ_BASIS);
    if (!scales)
        return stored(store, head, slot, channel);
    bool is_gated = store->type == GX_U8;
    int code = (int)stored(store, head, slot, is_gated ? channel / 2 : channel);
    if (is_gated) {
        code = channel % 2 == 0 ? code % 16 : code / 16;
        code = code < 8 ? code : code - 16;
    }
    double value = code * stored(scales, head, slot, 0);
    if (basis)
        value +=
            stored(basis, head, gx_ref_integer(call->inputs[GX_READ_BASIS_ROWS], slot), channel);
    return value;
}

static gx_status run_read(const gx_ref_call *call) {
    const gx_tensor *rows = &call->outputs[0];
    const gx_tensor *hot_store = gx_ref_input(call, GX_READ_HOT_STORE);
    int64_t first_column = gx_ref_integer(call->inputs[GX_READ_TOTAL], 0) - rows->shape[2];
    int64_t past = gx_ref_integer(call->inputs[GX_READ_PAST], 0);
    int64_t hot_tokens = gx_node_int(call->node, "hot", 1);
    for (gx_ref_walk row = gx_ref_walk_shape(3, rows->shape); !row.done;
         gx_ref_walk_on(call, &row)) {
        int64_t column = first_column + row.at[2];
        int64_t position = column - gx_ref_integer(call->inputs[GX_READ_GAPS], row.at[0]);
        int64_t hot =
            find_slot(call, gx_ref_input(call, GX_READ_HOT_TABLE), hot_store, row.at[0], position);
        int64_t cold = find_slot(call, call->inputs[GX_READ_TABLE], call->inputs[GX_READ_STORE],
                                 row.at[0], position);
        for (int64_t channel = 0; channel < rows->shape[3]; channel = gx_ref_next(call, channel)) {
            double value = 0;
            if (hot >= 0 && past - column < hot_tokens)
                value = stored(hot_store, row.at[1], hot, channel);
            else if (cold >= 0)
                value = read_cold(call, row.at[1], cold, channel);
            gx_ref_set_real(rows, row.position * rows->shape[3] + channel, value);
        }
    }
    return GX_OK;
}

static gx_status run_quantize(const gx_ref_call *call) {
    const gx_tensor *rows = call->inputs[0];
    const gx_tensor *codes = &call->outputs[0];
    bool is_gated = codes->type == GX_U8;
    float greatest = is_gated ? 7 : 127;
    int64_t width = rows->shape[3];
    for (int64_t row = 0; row < gx_ref_span(rows, 0, 3); row++) {
        float peak = 0;
        for (int64_t channel = 0; channel < width; channel = gx_ref_next(call, channel)) {
            float size = fabsf((float)gx_ref_real(rows, row * width + channel));
            peak = size > peak || isnan(size) ? size : peak;
        }
        float scale = peak == 0 ? 1 : peak / greatest;
        gx_ref_set_real(&call->outputs[1], row, scale);
        for (int64_t channel = 0; channel < width; channel = gx_ref_next(call, channel)) {
            float steps = nearbyintf((float)gx_ref_real(rows, row * width + channel) / scale);
            int64_t code = (int64_t)fminf(fmaxf(steps, -greatest), greatest);
            int64_t at = row * codes->shape[3] + (is_gated ? channel / 2 : channel);
            if (is_gated)
                code = (code + 16) % 16;
            if (is_gated && channel % 2 == 1)
                code = code * 16 + gx_ref_integer(codes, at);
            gx_ref_set_integer(codes, at, code);
        }
    }
    return GX_OK;
}

static gx_status run_rotate(const gx_ref_call *call) {
    const gx_tensor *cosines = call->inputs[GX_ROTATE_COSINES];
    gx_ref_heads heads = gx_ref_heads_of(call, call->inputs[GX_ROTATE_HEADS], 1);
    gx_ref_rotation rotation = {cosines, call->inputs[GX_ROTATE_SINES], cosines->shape[1],
                                gx_node_int(call->node, "interleaved", 0) != 0};
    int64_t first_column = gx_ref_integer(call->inputs[GX_ROTATE_TOTAL], 0) - heads.tokens;
    const int64_t shape[] = {heads.batch, heads.tokens};
    for (gx_ref_walk token = gx_ref_walk_shape(2, shape); !token.done;
         gx_ref_walk_on(call, &token)) {
        int64_t position =
            first_column + token.at[1] - gx_ref_integer(call->inputs[GX_ROTATE_GAPS], token.at[0]);
        GX_TRY(gx_ref_rotate(call, &rotation, &heads, token.at, gx_max(position, 0)));
    }
    gx_ref_store(&call->outputs[0], heads.data);
    return GX_OK;
}

static double mask_score(const gx_ref_attention *attention, const int64_t *at, double score) {
    const gx_ref_call *call = attention->call;
    int64_t window = *(const int64_t *)attention->context;
    int64_t total = gx_ref_integer(call->inputs[GX_ATTEND_TOTAL], 0);
    int64_t query = total - attention->queries.tokens + at[2];
    int64_t key = total - attention->keys.tokens + at[3];
    bool is_hidden = key < gx_ref_integer(call->inputs[GX_ATTEND_GAPS], at[0]) || key > query ||
                     (window >= 0 && query - key >= window);
    return is_hidden ? -INFINITY : score;
}

static gx_status run_attention(const gx_ref_call *call) {
    int64_t window = gx_node_int(call->node, "local_window_size", -1);
    gx_ref_attention attention = {
        .call = call,
        .queries = gx_ref_heads_of(call, call->inputs[GX_ATTEND_QUERIES], 1),
        .keys = gx_ref_heads_of(call, call->inputs[GX_ATTEND_KEYS], 1),
        .values = gx_ref_heads_of(call, call->inputs[GX_ATTEND_VALUES], 1),
        .softcap = gx_node_float(call->node, "softcap", 0),
        .mask = mask_score,
        .context = &window,
        .empty_rows_are_zero = true};
    attention.sinks = gx_ref_sinks(call, GX_ATTEND_SINKS, attention.queries.count);
    gx_ref_attend(&attention);
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"CacheSlots", run_slots},       {"CacheWrite", run_write},   {"CacheRead", run_read},
    {"CacheQuantize", run_quantize}, {"CacheRotate", run_rotate}, {"CacheAttention", run_attention},
};

const gx_ref_family gx_ref_cache = {GX_CACHE_DOMAIN, ops, GX_COUNT(ops)};
