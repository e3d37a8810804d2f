/* GroupQueryAttention of com.microsoft. How much of the cache is in use is data, not a shape. */
#include "ir/ops/families.h"
#include "ir/ops/grouped_cache.h"
#include "ir/ops/statistics.h"

#include <inttypes.h>

enum {
    QUERIES,
    KEYS,
    VALUES,
    PAST_KEYS,
    PAST_VALUES,
    LAST_POSITIONS, /* seqlens_k: of each sample's last valid token */
    TOTAL_LENGTH,
    COSINES,
    SINES,
    POSITIONS,
    BIAS,
    SINKS,
    KEY_SCALE,
    VALUE_SCALE,
    QUERY_NORM,
    KEY_NORM,
    QUERY_COUNTS,
    INPUT_COUNT
};

typedef struct grouped_form {
    gx_shape heads[VALUES + 1]; /* of the new tokens */
    const gx_dim *total;        /* the most valid tokens that any sample has */
    const gx_dim *past_capacity;
    bool is_first_prompt; /* no sample has a past, and short ones are padded at the end */
    bool is_borrowed;     /* there are no new keys or values: another layer has put them in */
    int64_t window;       /* under `sliding_window_cache`; else 0 */
} grouped_form;

static gx_status read_heads(const gx_inference *inference, gx_shape *heads) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *queries = inference->inputs[QUERIES];
    const gx_dim *counts[VALUES + 1] = {0};
    GX_TRY(gx_rule_head_count(inference, "num_heads", &counts[QUERIES]));
    GX_TRY(gx_rule_head_count(inference, "kv_num_heads", &counts[KEYS]));
    counts[VALUES] = counts[KEYS];
    bool is_packed = !inference->inputs[KEYS];
    if (is_packed != !inference->inputs[VALUES])
        return gx_rule_refuse(inference, "keys and values must both be given, or both be packed");
    const gx_dim *all =
        gx_dim_add(algebra, counts[QUERIES], gx_dim_affine(algebra, counts[KEYS], 2, 0));
    for (size_t part = QUERIES; part <= VALUES; part++) {
        const gx_fact *source = is_packed ? queries : inference->inputs[part];
        GX_TRY(gx_rule_rank(inference, part, 3, 3));
        GX_TRY(gx_rule_split_heads(inference, source, source->shape[2],
                                   is_packed ? all : counts[part], &heads[part]));
        heads[part].dims[GX_HEAD] = counts[part];
    }
    if (!gx_dim_is(heads[KEYS].dims[GX_TOKEN], 0))
        GX_TRY(gx_rule_size_is(inference, "the number of keys", heads[KEYS].dims[GX_TOKEN],
                               queries->shape[1]));
    return gx_rule_attention(inference, &heads[QUERIES], &heads[KEYS], &heads[VALUES]);
}

static gx_status read_cache_kind(const gx_inference *inference, grouped_form *form) {
    gx_algebra *algebra = inference->algebra;
    form->is_borrowed = gx_dim_is(form->heads[KEYS].dims[GX_TOKEN], 0) &&
                        !gx_dim_equal_to(algebra, form->heads[QUERIES].dims[GX_TOKEN], 0);
    if (form->is_borrowed && gx_dim_less(algebra, form->past_capacity, form->total))
        return gx_rule_refuse(inference, "with no new keys, past_key must hold all the tokens");
    if (gx_node_int(inference->node, "sliding_window_cache", 0) == 0)
        return GX_OK;
    form->window = gx_node_int(inference->node, "local_window_size", -1);
    if (form->window < 1 || form->window > INT32_MAX ||
        gx_dim_at_most(algebra, form->past_capacity, form->window - 1))
        return gx_rule_refuse(inference,
                              "sliding_window_cache needs a positive local_window_size and a cache "
                              "that long, but they are %" PRId64 " and %" PRId64,
                              form->window, gx_dim_value(algebra, form->past_capacity));
    if (form->is_borrowed || gx_rule_input(inference, BIAS))
        return gx_fail(inference->error, GX_UNSUPPORTED,
                       "sliding_window_cache with %s is not supported",
                       form->is_borrowed ? "a borrowed cache" : "attention_bias");
    return GX_OK;
}

static gx_status read_grouped(const gx_inference *inference, grouped_form *out) {
    gx_algebra *algebra = inference->algebra;
    *out = (grouped_form){.past_capacity = gx_dim_constant(algebra, 0)};
    if (!gx_rule_input(inference, LAST_POSITIONS) || !gx_rule_input(inference, TOTAL_LENGTH))
        return gx_rule_refuse(inference, "seqlens_k and total_sequence_length must be given");
    GX_TRY(read_heads(inference, out->heads));
    GX_TRY(gx_rule_size(inference, TOTAL_LENGTH, &out->total));
    const gx_dim *tokens = out->heads[QUERIES].dims[GX_TOKEN];
    if (gx_dim_less(algebra, out->total, tokens))
        return gx_rule_refuse(
            inference, "total_sequence_length is %" PRId64 ", but %" PRId64 " tokens are new",
            gx_dim_value(algebra, out->total), gx_dim_value(algebra, tokens));
    out->is_first_prompt = gx_dim_equal(algebra, out->total, tokens);
    GX_TRY(gx_rule_rank(inference, PAST_KEYS, GX_HEADS_RANK, GX_HEADS_RANK));
    if (inference->inputs[PAST_KEYS])
        out->past_capacity = inference->inputs[PAST_KEYS]->shape[GX_TOKEN];
    return read_cache_kind(inference, out);
}

static gx_status check_supported(const gx_inference *inference) {
    const gx_node *node = inference->node;
    const char *feature = NULL;
    if (gx_rule_input(inference, QUERY_COUNTS))
        feature = "query_seqlens";
    if (gx_node_has_output(node, 3))
        feature = "the output of scores";
    return feature ? gx_fail(inference->error, GX_UNSUPPORTED, "%s is not supported", feature)
                   : GX_OK;
}

static gx_status check_rotary(const gx_inference *inference, const gx_shape *queries) {
    const gx_fact *cosines = gx_rule_input(inference, COSINES);
    const gx_dim *tokens[] = {queries->dims[GX_BATCH], queries->dims[GX_TOKEN]};
    if (!gx_node_int(inference->node, "do_rotary", 0))
        return GX_OK;
    if (!cosines || !gx_rule_input(inference, SINES))
        return gx_rule_refuse(inference, "do_rotary needs cos_cache and sin_cache");
    GX_TRY(gx_rule_rank(inference, COSINES, 2, 2));
    GX_TRY(gx_rule_shape_is(inference, SINES, 2, cosines->shape));
    if (gx_dim_less(inference->algebra, queries->dims[GX_CHANNEL],
                    gx_dim_affine(inference->algebra, cosines->shape[1], 2, 0)))
        return gx_rule_refuse(inference, "cos_cache is wider than half a head");
    GX_TRY(gx_rule_type_is(inference, POSITIONS, GX_I64));
    return gx_rule_broadcasts_to(inference, POSITIONS, 2, tokens);
}

static gx_status check_extras(const gx_inference *inference, const grouped_form *form) {
    gx_shape scores = form->heads[QUERIES];
    static const size_t floats[] = {KEYS, VALUES, COSINES,    SINES,
                                    BIAS, SINKS,  QUERY_NORM, KEY_NORM};
    for (size_t i = 0; i < GX_COUNT(floats); i++)
        GX_TRY(gx_rule_type_is(inference, floats[i], inference->inputs[QUERIES]->type));
    GX_TRY(gx_rule_type_is(inference, LAST_POSITIONS, GX_I32));
    GX_TRY(gx_rule_size_is(inference, "the size of seqlens_k",
                           gx_fact_count(inference->algebra, inference->inputs[LAST_POSITIONS]),
                           scores.dims[GX_BATCH]));
    GX_TRY(check_rotary(inference, &scores));
    GX_TRY(gx_rule_shape_is(inference, SINKS, 1, &scores.dims[GX_HEAD]));
    GX_TRY(gx_rule_shape_is(inference, QUERY_NORM, 1, &scores.dims[GX_CHANNEL]));
    GX_TRY(gx_rule_shape_is(inference, KEY_NORM, 1, &scores.dims[GX_CHANNEL]));
    scores.dims[GX_KEY] = form->total;
    return gx_rule_broadcasts_to(inference, BIAS, scores.rank, scores.dims);
}

static gx_status infer_grouped(const gx_inference *inference) {
    gx_dtype type = inference->inputs[QUERIES]->type;
    grouped_form form;
    GX_TRY(check_supported(inference));
    GX_TRY(gx_rule_type(inference, QUERIES, GX_TYPES_FLOAT));
    GX_TRY(read_grouped(inference, &form));
    GX_TRY(check_extras(inference, &form));
    if (!inference->inputs[PAST_KEYS] != !inference->inputs[PAST_VALUES])
        return gx_rule_refuse(inference, "past_key and past_value must be given together");
    bool grows =
        form.window == 0 && gx_dim_less(inference->algebra, form.past_capacity, form.total);
    for (size_t part = KEYS; part <= VALUES; part++) {
        gx_shape cache = form.heads[part];
        gx_dtype stored = type;
        GX_TRY(gx_rule_cache_format(inference, PAST_KEYS + part - KEYS, KEY_SCALE + part - KEYS,
                                    part == KEYS ? "k_quant_type" : "v_quant_type", &cache,
                                    &stored));
        cache.dims[GX_TOKEN] = form.past_capacity;
        GX_TRY(gx_rule_shape_is(inference, PAST_KEYS + part - KEYS, cache.rank, cache.dims));
        cache.dims[GX_TOKEN] = grows ? form.total : form.past_capacity;
        gx_rule_output(inference, part, stored, cache.rank, cache.dims);
    }
    return gx_rule_heads_output(inference, type, &form.heads[QUERIES],
                                form.heads[VALUES].dims[GX_CHANNEL]);
}

/* Each layer has a symbol of its own for its cache, so this avoids it where it can. */
static const gx_dim *most_tokens(gx_algebra *algebra, const grouped_form *form) {
    const gx_dim *tokens = form->heads[QUERIES].dims[GX_TOKEN];
    const gx_dim *room = gx_dim_add(algebra, form->past_capacity, tokens);
    return form->window == 0 && gx_dim_less(algebra, room, form->total) ? room : form->total;
}

/* Whether a sample's last position leaves room for the new tokens, and is inside the cache. */
static const gx_expr *position_fits(gx_algebra *algebra, const grouped_form *form,
                                    const gx_expr *last) {
    const gx_dim *least =
        form->is_first_prompt ? gx_dim_constant(algebra, 1) : form->heads[QUERIES].dims[GX_TOKEN];
    const gx_expr *lowest = gx_expr_index(algebra, GX_I32, gx_dim_affine(algebra, least, 1, -1));
    return gx_and(
        algebra, gx_less_equal(algebra, lowest, last),
        gx_less(algebra, last, gx_expr_index(algebra, GX_I32, most_tokens(algebra, form))));
}

/* The count of valid tokens where sizes alone give it, all samples share it, and it fits. */
static const gx_dim *known_count(const gx_lowering *lowering, const grouped_form *form) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *const *lasts = lowering->inputs[LAST_POSITIONS]->elements;
    int64_t batch = 0;
    if (!lasts || !gx_dim_is_constant(form->heads[QUERIES].dims[GX_BATCH], &batch) || batch == 0)
        return NULL;
    for (int64_t sample = 1; sample < batch; sample++)
        if (lasts[sample] != lasts[0])
            return NULL;
    const gx_dim *count = gx_dim_affine(algebra, lasts[0], 1, 1);
    return count == form->total && count == most_tokens(algebra, form) ? count : NULL;
}

/* The new values, or with none the queries, carry the check of the positions. That leaves the
 * counts free of this node's fault, so that all the layers of a model share them. */
static gx_prim *check_positions(gx_lowering *lowering, const grouped_form *form, gx_prim *values) {
    gx_algebra *algebra = lowering->algebra;
    if (known_count(lowering, form))
        return values;
    gx_prim *checked = gx_lower_map(lowering, values->type, values->rank, values->shape);
    const gx_expr *last =
        gx_lower_load_flat(lowering, lowering->sources[LAST_POSITIONS], checked->index[GX_BATCH]);
    const gx_fault_site *site =
        gx_lower_site(lowering, "seqlens_k", "does not fit the new tokens and a cache of length",
                      most_tokens(algebra, form));
    checked->body = gx_expr_branch(
        algebra, position_fits(algebra, form, last), gx_expr_load(algebra, values, checked->index),
        gx_expr_fault(algebra, values->type, site, gx_expr_cast(algebra, GX_I64, last)));
    return checked;
}

static gx_token_counts count_tokens(gx_lowering *lowering, const grouped_form *form) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *tokens = form->heads[QUERIES].dims[GX_TOKEN];
    const gx_dim *shape[] = {form->heads[QUERIES].dims[GX_BATCH], gx_dim_constant(algebra, 1)};
    gx_token_counts counts = {gx_lower_map(lowering, GX_I32, 2, shape)};
    const gx_expr *last =
        gx_lower_load_flat(lowering, lowering->sources[LAST_POSITIONS], counts.valid->index[0]);
    const gx_dim *known = known_count(lowering, form);
    /* After a fault the new tokens go last, where they overwrite no past ones. */
    counts.valid->body =
        known ? gx_expr_index(algebra, GX_I32, known)
              : gx_expr_select(algebra, position_fits(algebra, form, last),
                               gx_affine(algebra, last, 1, 1),
                               gx_expr_index(algebra, GX_I32, most_tokens(algebra, form)));

    counts.past = gx_lower_map(lowering, GX_I32, 2, shape);
    counts.past->body =
        form->is_first_prompt
            ? gx_expr_integer(algebra, GX_I32, 0)
            : gx_sub(algebra, gx_expr_load(algebra, counts.valid, counts.past->index),
                     gx_expr_index(algebra, GX_I32, tokens));
    return counts;
}

static gx_prim *new_heads(gx_lowering *lowering, const grouped_form *form, size_t part) {
    gx_algebra *algebra = lowering->algebra;
    const gx_shape *shape = &form->heads[part];
    if (lowering->sources[KEYS])
        return gx_lower_split_heads(lowering, lowering->sources[part], shape);
    const gx_dim *first = gx_dim_constant(algebra, 0);
    for (size_t earlier = QUERIES; earlier < part; earlier++)
        first = gx_dim_add(algebra, first, form->heads[earlier].dims[GX_HEAD]);
    gx_prim *own =
        gx_lower_slice(lowering, lowering->sources[QUERIES], 2,
                       gx_dim_mul(algebra, first, shape->dims[GX_CHANNEL]),
                       gx_dim_mul(algebra, shape->dims[GX_HEAD], shape->dims[GX_CHANNEL]));
    return gx_lower_split_heads(lowering, own, shape);
}

static gx_prim *normalize_heads(gx_lowering *lowering, gx_prim *heads, size_t part) {
    gx_prim *scale = gx_lower_source(lowering, QUERY_NORM + part);
    if (!scale)
        return heads;
    float epsilon =
        gx_node_float(lowering->node, part == QUERIES ? "q_norm_epsilon" : "k_norm_epsilon",
                      gx_node_float(lowering->node, "qk_norm_epsilon", 1e-6F));
    gx_moments moments = gx_lower_moments(lowering, heads, GX_AXIS(GX_CHANNEL), false, epsilon);
    gx_prim *map = gx_lower_map(lowering, heads->type, heads->rank, heads->shape);
    map->body = gx_scale_and_shift(lowering, gx_standardized(lowering, heads, &moments, map->index),
                                   scale, NULL, map);
    return map;
}

/* In a first prompt, only the first of the given positions counts. */
static gx_prim *token_positions(gx_lowering *lowering, const grouped_form *form, gx_prim *start) {
    gx_prim *given = gx_lower_source(lowering, POSITIONS);
    if (given && !form->is_first_prompt)
        return given;
    if (given) {
        start = gx_lower_map(lowering, given->type, 0, given->shape);
        start->body = gx_lower_scalar(lowering, given);
    }
    return gx_lower_count_from(lowering, start, &form->heads[QUERIES]);
}

static const gx_expr *load_count(gx_lowering *lowering, gx_prim *counts, const gx_prim *map) {
    return gx_lower_load_flat(lowering, counts, map->index[GX_BATCH]);
}

static bool has_sink(const gx_lowering *lowering) {
    return gx_lower_source(lowering, SINKS) ||
           gx_node_int(lowering->node, "smooth_softmax", 0) == 1;
}

static const gx_expr *is_visible(gx_lowering *lowering, const gx_token_counts *counts,
                                 const gx_prim *scores) {
    gx_algebra *algebra = lowering->algebra;
    int64_t window = gx_node_int(lowering->node, "local_window_size", -1);
    const gx_expr *key = gx_expr_index(algebra, GX_I32, scores->index[GX_KEY]);
    const gx_expr *position = gx_add(algebra, load_count(lowering, counts->past, scores),
                                     gx_expr_index(algebra, GX_I32, scores->index[GX_TOKEN]));
    const gx_expr *visible = gx_less(algebra, key, load_count(lowering, counts->valid, scores));
    if (gx_node_int(lowering->node, "causal", 1))
        visible = gx_and(algebra, visible, gx_less_equal(algebra, key, position));
    if (window >= 0 && window <= INT32_MAX)
        visible = gx_and(algebra, visible,
                         gx_less(algebra, gx_sub(algebra, position, key),
                                 gx_expr_integer(algebra, GX_I32, window)));
    return visible;
}

static gx_prim *mask_scores(gx_lowering *lowering, const gx_token_counts *counts,
                            gx_prim *products) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *scores = gx_lower_rescore(lowering, gx_lower_softcap(lowering, products));
    const gx_expr *zero = gx_like(algebra, scores->body, 0);
    const gx_expr *is_token =
        has_sink(lowering)
            ? gx_expr_index_less(algebra, scores->index[GX_KEY],
                                 gx_dim_affine(algebra, scores->shape[GX_KEY], 1, -1))
            : gx_expr_integer(algebra, GX_BOOL, 1);
    if (gx_lower_source(lowering, BIAS))
        scores->body = gx_add(
            algebra, scores->body,
            gx_expr_branch(algebra, is_token, gx_lower_operand(lowering, BIAS, scores), zero));
    gx_mask_scores(algebra, scores, is_visible(lowering, counts, scores));
    if (has_sink(lowering))
        gx_score_sink(algebra, scores, gx_lower_source(lowering, SINKS));
    return scores;
}

static gx_prim *prepare_heads(gx_lowering *lowering, const grouped_form *form, size_t part,
                              const gx_rotation *rotation) {
    gx_prim *heads = new_heads(lowering, form, part);
    if (part == VALUES)
        return heads;
    heads = normalize_heads(lowering, heads, part);
    return rotation->pairs ? gx_lower_rotate(lowering, heads, rotation) : heads;
}

static gx_status lower_grouped(gx_lowering *lowering) {
    gx_inference inference = gx_lower_inference(lowering);
    grouped_form form;
    GX_TRY(read_grouped(&inference, &form));
    gx_token_counts counts = count_tokens(lowering, &form);
    gx_rotation rotation = {0};
    if (gx_node_int(lowering->node, "do_rotary", 0))
        rotation = (gx_rotation){lowering->sources[COSINES]->shape[1],
                                 gx_node_int(lowering->node, "rotary_interleaved", 0) != 0,
                                 lowering->sources[COSINES], lowering->sources[SINES],
                                 token_positions(lowering, &form, counts.past)};
    gx_grouped_cache cache = {.counts = counts,
                              .total = form.total,
                              .is_first_prompt = form.is_first_prompt,
                              .window = form.window};
    size_t last_new = form.is_borrowed ? QUERIES : VALUES;
    gx_prim *heads[VALUES + 1] = {0};
    for (size_t part = QUERIES; part <= VALUES; part++) {
        if (part <= last_new)
            heads[part] = prepare_heads(lowering, &form, part, &rotation);
        if (part == last_new)
            heads[part] = check_positions(lowering, &form, heads[part]);
        if (part == QUERIES)
            continue;
        cache.output = part;
        cache.past = lowering->sources[PAST_KEYS + part - KEYS];
        cache.scale = gx_lower_source(lowering, KEY_SCALE + part - KEYS);
        heads[part] = gx_lower_grouped_cache(lowering, &cache, heads[part]);
        if (has_sink(lowering))
            heads[part] = gx_lower_append_sink(lowering, heads[part]);
    }
    counts = gx_lower_resident_counts(lowering, &cache, heads[QUERIES]->shape[GX_TOKEN]);
    gx_prim *scores =
        mask_scores(lowering, &counts, gx_lower_scores(lowering, heads[QUERIES], heads[KEYS]));
    gx_prim *weights = gx_lower_softmax(lowering, heads[VALUES]->type, scores, true);
    return gx_lower_finish_heads(lowering, gx_lower_mix(lowering, weights, heads[VALUES]));
}

static const gx_op ops[] = {
    {"GroupQueryAttention",
     1,
     {1, INPUT_COUNT},
     GX_INPUT(TOTAL_LENGTH),
     infer_grouped,
     lower_grouped},
};

const gx_op_family gx_ops_group_query_attention = {"com.microsoft", ops, GX_COUNT(ops)};
