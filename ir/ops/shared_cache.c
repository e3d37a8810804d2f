#include "ir/ops/shared_cache.h"

#include <inttypes.h>

gx_status gx_rule_shared_cache(const gx_inference *inference, size_t cache, size_t beams,
                               const gx_dim *used, gx_shape *heads) {
    gx_algebra *algebra = inference->algebra;
    const gx_fact *past = gx_rule_input(inference, cache);
    if (!past)
        return gx_rule_refuse(inference, "past_key and past_value must be given together");
    gx_shape whole = *heads;
    GX_TRY(gx_rule_append_cache(inference, cache, &whole));
    const gx_dim *capacity = past->shape[GX_TOKEN];
    const gx_dim *added = heads->dims[GX_TOKEN];
    if (gx_dim_at_most(algebra, used, -1) ||
        gx_dim_less(algebra, gx_dim_sub(algebra, capacity, added), used))
        return gx_rule_refuse(inference,
                              "past_sequence_length is %" PRId64 ", but %" PRId64
                              " more must fit a cache of length %" PRId64,
                              gx_dim_value(algebra, used), gx_dim_value(algebra, added),
                              gx_dim_value(algebra, capacity));
    *heads = whole;
    heads->dims[GX_TOKEN] = gx_dim_add(algebra, used, added);

    const gx_fact *table = gx_rule_input(inference, beams);
    if (!table)
        return GX_OK;
    GX_TRY(gx_rule_type_is(inference, beams, GX_I32));
    GX_TRY(gx_rule_rank(inference, beams, 3, 3));
    GX_TRY(
        gx_rule_size_is(inference, "the length of cache_indirection", table->shape[2], capacity));
    return gx_rule_size_is(inference, "the number of beams in cache_indirection",
                           gx_dim_product(algebra, table->shape, 2), heads->dims[GX_BATCH]);
}

gx_prim *gx_lower_write_cache(gx_lowering *lowering, gx_prim *cache, const gx_dim *used,
                              gx_prim *heads) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *map = gx_lower_rescore(lowering, cache);
    const gx_dim *token = gx_dim_sub(algebra, map->index[GX_TOKEN], used);
    map->body = gx_expr_branch(
        algebra, gx_expr_index_within(algebra, token, heads->shape[GX_TOKEN]),
        gx_lower_load_along(lowering, heads, map->index, GX_TOKEN, token), map->body);
    gx_lower_mark_append(
        lowering, map,
        (gx_prim_append){cache, heads, GX_TOKEN, gx_expr_index(algebra, GX_I32, used)});
    return map;
}

gx_prim *gx_lower_read_cache(gx_lowering *lowering, gx_prim *cache, gx_prim *beams,
                             const gx_dim *used, const gx_dim *added) {
    gx_algebra *algebra = lowering->algebra;
    gx_prim *own = gx_lower_slice(lowering, cache, GX_TOKEN, gx_dim_constant(algebra, 0),
                                  gx_dim_add(algebra, used, added));
    if (!beams || gx_dim_equal_to(algebra, beams->shape[1], 1))
        return own;
    gx_prim *map = gx_lower_rescore(lowering, own);
    const gx_dim *at[] = {NULL, NULL, map->index[GX_TOKEN]};
    gx_dim_unflatten(algebra, map->index[GX_BATCH], beams->shape, 2, at);
    gx_data_index beam =
        gx_lower_data_index(lowering, gx_expr_load(algebra, beams, at), beams->shape[1], false);
    at[1] = beam.index;
    const gx_expr *inherited = gx_lower_load_along(lowering, own, map->index, GX_BATCH,
                                                   gx_dim_flatten(algebra, at, beams->shape, 2));
    map->body = gx_expr_branch(algebra, gx_expr_index_less(algebra, at[2], used),
                               gx_lower_checked(lowering, &beam, inherited), map->body);
    return map;
}
