#include "ir/ops/grouped_cache.h"

#include "ir/ops/codes.h"

/* Codes of 4 bits are stored plus this, two in a uint8. */
#define INT4_OFFSET 8
#define FP8_GREATEST 448

gx_status gx_rule_cache_format(const gx_inference *inference, size_t past, size_t scale,
                               const char *attribute, gx_shape *heads, gx_dtype *type) {
    static const char *const kinds[] = {"NONE", "PER_TENSOR", "PER_CHANNEL", NULL};
    gx_algebra *algebra = inference->algebra;
    size_t kind = 0;
    GX_TRY(gx_rule_choice(inference, attribute, kinds, &kind));
    *type = inference->inputs[0]->type;
    if ((kind != 0) != (gx_rule_input(inference, scale) != NULL))
        return gx_rule_refuse(inference, "%s and the cache's scale must be given together",
                              attribute);
    if (kind == 0)
        return gx_rule_type_is(inference, past, *type);

    const gx_fact *cache = gx_rule_input(inference, past);
    *type = cache ? cache->type : GX_NONE;
    int64_t bits = *type == GX_U8 ? 4 : 8;
    if ((*type != GX_I8 && *type != GX_U8 && *type != GX_F8E4M3FN) ||
        gx_node_int(inference->node, "kv_cache_bit_width", bits) != bits)
        return gx_rule_refuse(inference, "a quantised cache needs a past of int8 or float8e4m3fn "
                                         "with a kv_cache_bit_width of 8, or of uint8 with 4");
    const gx_dim **channels = &heads->dims[GX_CHANNEL];
    GX_TRY(gx_rule_type_is(inference, scale, GX_F32));
    GX_TRY(gx_rule_size_is(inference, "the number of the cache's scales",
                           gx_fact_count(algebra, inference->inputs[scale]),
                           kind == 1 ? gx_dim_constant(algebra, 1)
                                     : gx_dim_mul(algebra, heads->dims[GX_HEAD], *channels)));
    if (bits == 4 && !gx_dim_multiple_of(algebra, *channels, 2))
        return gx_rule_refuse(inference, "a cache of 4 bits needs heads of an even size");
    *channels = gx_dim_div(algebra, *channels, gx_dim_constant(algebra, 8 / bits));
    return GX_OK;
}

/* ---- Codes ---- */

/* `at` is in heads of `channels`. */
static const gx_expr *load_scale(gx_lowering *lowering, gx_prim *scale, const gx_dim *const *at,
                                 const gx_dim *channels) {
    gx_algebra *algebra = lowering->algebra;
    if (gx_dim_equal_to(algebra, gx_dim_product(algebra, scale->shape, scale->rank), 1))
        return gx_lower_scalar(lowering, scale);
    return gx_lower_load_flat(
        lowering, scale,
        gx_dim_add(algebra, gx_dim_mul(algebra, at[GX_HEAD], channels), at[GX_CHANNEL]));
}

static gx_prim *quantize(gx_lowering *lowering, const gx_grouped_cache *cache, gx_prim *heads) {
    gx_algebra *algebra = lowering->algebra;
    const gx_fact *output = &lowering->outputs[cache->output];
    const gx_dim *shape[] = {heads->shape[GX_BATCH], heads->shape[GX_HEAD], heads->shape[GX_TOKEN],
                             output->shape[GX_CHANNEL]};
    gx_prim *codes = gx_lower_map(lowering, output->type, GX_HEADS_RANK, shape);
    gx_axis channel = gx_axis_new(algebra, heads->shape[GX_CHANNEL]);
    const gx_dim *at[] = {codes->index[GX_BATCH], codes->index[GX_HEAD], codes->index[GX_TOKEN],
                          codes->type == GX_U8 ? channel.index : codes->index[GX_CHANNEL]};
    const gx_expr *level =
        gx_div(algebra, gx_expr_cast(algebra, GX_F32, gx_expr_load(algebra, heads, at)),
               load_scale(lowering, cache->scale, at, channel.extent));
    if (codes->type == GX_F8E4M3FN) {
        codes->body = gx_expr_narrow(algebra, GX_F8E4M3FN,
                                     gx_clamp(algebra, level, -FP8_GREATEST, FP8_GREATEST));
        return codes;
    }
    double lowest = codes->type == GX_I8 ? INT8_MIN : -INT4_OFFSET;
    level = gx_expr_cast(
        algebra, GX_I32,
        gx_clamp(algebra, gx_expr_unary(algebra, GX_EXPR_ROUND, level), lowest, -lowest - 1));
    codes->body = codes->type == GX_I8
                      ? gx_expr_cast(algebra, GX_I8, level)
                      : gx_pack_codes(algebra, gx_affine(algebra, level, 1, INT4_OFFSET),
                                      channel.index, codes->index[GX_CHANNEL], 4);
    return codes;
}

static gx_prim *dequantize(gx_lowering *lowering, const gx_grouped_cache *cache, gx_prim *codes) {
    gx_algebra *algebra = lowering->algebra;
    bool is_packed = codes->type == GX_U8;
    const gx_dim *shape[] = {
        codes->shape[GX_BATCH], codes->shape[GX_HEAD], codes->shape[GX_TOKEN],
        gx_dim_affine(algebra, codes->shape[GX_CHANNEL], is_packed ? 2 : 1, 0)};
    gx_prim *map = gx_lower_map(lowering, lowering->outputs[0].type, GX_HEADS_RANK, shape);
    const gx_expr *level =
        is_packed
            ? gx_affine(algebra, gx_load_code(lowering, codes, map->index, 4), 1, -INT4_OFFSET)
            : gx_expr_load(algebra, codes, map->index);
    map->body =
        gx_expr_cast(algebra, map->type,
                     gx_mul(algebra, gx_expr_cast(algebra, GX_F32, level),
                            load_scale(lowering, cache->scale, map->index, shape[GX_CHANNEL])));
    return map;
}

/* ---- Appending ---- */

static const gx_expr *load_count(gx_lowering *lowering, gx_prim *counts, const gx_prim *map) {
    return gx_lower_load_flat(lowering, counts, map->index[GX_BATCH]);
}

/* The past tokens, then the new ones, then zeros. */
static gx_prim *append(gx_lowering *lowering, const gx_grouped_cache *form, gx_prim *heads) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *past = form->past;
    gx_prim *cache = gx_lower_result(lowering, form->output);
    const gx_expr *slot = gx_expr_index(algebra, GX_I32, cache->index[GX_TOKEN]);
    const gx_expr *token = gx_sub(algebra, slot, load_count(lowering, form->counts.past, cache));
    const gx_dim *tokens = heads->shape[GX_TOKEN];
    const gx_expr *own = gx_lower_load_along(
        lowering, heads, cache->index, GX_TOKEN,
        form->is_first_prompt ? cache->index[GX_TOKEN] : gx_dim_from_data(algebra, token, tokens));
    const gx_expr *zero = gx_like(algebra, own, 0);
    cache->body = gx_expr_branch(
        algebra, gx_less(algebra, token, gx_expr_index(algebra, GX_I32, tokens)), own, zero);
    if (!form->is_first_prompt) {
        bool has_past = past && !gx_dim_equal_to(algebra, past->shape[GX_TOKEN], 0);
        cache->body = gx_expr_branch(algebra, gx_less(algebra, token, gx_like(algebra, token, 0)),
                                     has_past ? gx_expr_load(algebra, past, cache->index) : zero,
                                     cache->body);
    }
    if (past)
        gx_lower_mark_append(lowering, cache,
                             (gx_prim_append){past, heads, GX_TOKEN,
                                              load_count(lowering, form->counts.past, heads)});
    return cache;
}

/* ---- A cache of only the latest tokens ---- */

/* How many tokens are gone once there have been `count`. Those that are left start at row 0. When
 * the cache is full, all that the window does not need go at once. */
static const gx_expr *evicted(gx_lowering *lowering, const gx_grouped_cache *cache, gx_prim *counts,
                              const gx_prim *map) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *window = gx_expr_integer(algebra, GX_I32, cache->window);
    const gx_expr *stride =
        gx_expr_index(algebra, GX_I32,
                      gx_dim_affine(algebra, cache->past->shape[GX_TOKEN], 1, 1 - cache->window));
    const gx_expr *excess =
        gx_relu(algebra, gx_sub(algebra, load_count(lowering, counts, map), window));
    return gx_mul(algebra, gx_div(algebra, excess, stride), stride);
}

/* One token finds its whole window in the updated cache. More may need what they evict. */
static gx_prim *counts_at_first_row(const gx_grouped_cache *cache, const gx_dim *new_tokens) {
    return gx_dim_is(new_tokens, 1) ? cache->counts.valid : cache->counts.past;
}

gx_token_counts gx_lower_resident_counts(gx_lowering *lowering, const gx_grouped_cache *cache,
                                         const gx_dim *new_tokens) {
    if (cache->window == 0)
        return cache->counts;
    gx_prim *counts[] = {cache->counts.valid, cache->counts.past};
    for (size_t i = 0; i < GX_COUNT(counts); i++) {
        gx_prim *map = gx_lower_rescore(lowering, counts[i]);
        map->body = gx_sub(lowering->algebra, map->body,
                           evicted(lowering, cache, counts_at_first_row(cache, new_tokens), map));
        counts[i] = map;
    }
    return (gx_token_counts){counts[0], counts[1]};
}

/* Fills `map` with the tokens that are left after `counts` of them, then all later ones, then 0. */
static void gather_window(gx_lowering *lowering, const gx_grouped_cache *cache, gx_prim *heads,
                          gx_prim *counts, gx_prim *map) {
    gx_algebra *algebra = lowering->algebra;
    const gx_expr *position = gx_add(algebra, gx_expr_index(algebra, GX_I32, map->index[GX_TOKEN]),
                                     evicted(lowering, cache, counts, map));
    const gx_expr *past = load_count(lowering, cache->counts.past, map);
    const gx_dim *token =
        gx_dim_from_data(algebra, gx_sub(algebra, position, past), heads->shape[GX_TOKEN]);
    const gx_dim *row = gx_dim_from_data(
        algebra, gx_sub(algebra, position, evicted(lowering, cache, cache->counts.past, map)),
        cache->past->shape[GX_TOKEN]);
    const gx_expr *own = gx_lower_load_along(lowering, heads, map->index, GX_TOKEN, token);
    map->body = gx_expr_branch(
        algebra, gx_less(algebra, position, past),
        gx_lower_load_along(lowering, cache->past, map->index, GX_TOKEN, row),
        gx_expr_branch(algebra,
                       gx_less(algebra, position, load_count(lowering, cache->counts.valid, map)),
                       own, gx_like(algebra, own, 0)));
}

static gx_prim *slide(gx_lowering *lowering, const gx_grouped_cache *cache, gx_prim *heads) {
    gx_prim *present = gx_lower_result(lowering, cache->output);
    const gx_dim *tokens = heads->shape[GX_TOKEN];
    gather_window(lowering, cache, heads, cache->counts.valid, present);
    if (counts_at_first_row(cache, tokens) == cache->counts.valid)
        return present;
    if (cache->is_first_prompt)
        return heads;
    const gx_dim *shape[] = {present->shape[GX_BATCH], present->shape[GX_HEAD],
                             gx_dim_add(lowering->algebra, present->shape[GX_TOKEN], tokens),
                             present->shape[GX_CHANNEL]};
    gx_prim *both = gx_lower_map(lowering, present->type, GX_HEADS_RANK, shape);
    gather_window(lowering, cache, heads, cache->counts.past, both);
    return both;
}

/* A borrowed cache comes out as it went in, with zeros after each sample's tokens. */
static gx_prim *borrow(gx_lowering *lowering, const gx_grouped_cache *cache) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *present = gx_lower_result(lowering, cache->output);
    const gx_expr *own = gx_expr_load(algebra, cache->past, present->index);
    const gx_expr *is_valid =
        gx_less(algebra, gx_expr_index(algebra, GX_I32, present->index[GX_TOKEN]),
                load_count(lowering, cache->counts.valid, present));
    present->body = gx_expr_branch(algebra, is_valid, own, gx_like(algebra, own, 0));
    return cache->past;
}

gx_prim *gx_lower_grouped_cache(gx_lowering *lowering, const gx_grouped_cache *cache,
                                gx_prim *heads) {
    if (heads && cache->scale)
        heads = quantize(lowering, cache, heads);
    gx_prim *rows = NULL;
    if (heads && cache->window > 0)
        rows = slide(lowering, cache, heads);
    else
        rows = gx_lower_slice(lowering,
                              heads ? append(lowering, cache, heads) : borrow(lowering, cache),
                              GX_TOKEN, gx_dim_constant(lowering->algebra, 0), cache->total);
    return cache->scale ? dequantize(lowering, cache, rows) : rows;
}
