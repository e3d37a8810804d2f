/* Finds a decode step: attention of a few queries on caches that grow by one token. Its kernel
 * makes the newest key and value and the queries itself, so norms, rotations and appends need no
 * launch. Their units become its siblings. */
#include "ir/fusion/passes.h"

#include <string.h>

/* Neighbouring channels that one thread stores must fill whole words. */
#define CHANNEL_ALIGNMENT 8

/* What an operand plainly loads, if nothing else does. */
static gx_unit *own_source(gx_fusion *fusion, const gx_unit *attention, gx_part part) {
    const gx_expr *load = attention->parts[part];
    if (load->op != GX_EXPR_LOAD || gx_survey_expr(fusion, load).has_data)
        return NULL;
    gx_unit *source = gx_loaded_unit(load);
    bool is_own = source->consumers.count == 1 && gx_count_loads(fusion, attention, source) == 1;
    return is_own ? source : NULL;
}

/* Whether a group of threads can compute the line of the map that `load` reads. */
static bool is_made_in_lines(gx_fusion *fusion, const gx_unit *map, const gx_expr *load,
                             gx_axis channel) {
    gx_algebra *algebra = fusion->algebra;
    const gx_dim *offset = gx_unit_offset(fusion, gx_loaded_unit(load), load->coordinates);
    const gx_dim *start = gx_dim_sub(algebra, offset, channel.index);
    if (gx_dim_uses(algebra, start, channel.index) ||
        gx_dim_divisor(start) % CHANNEL_ALIGNMENT != 0 ||
        gx_dim_divisor(channel.extent) % CHANNEL_ALIGNMENT != 0)
        return false;
    const gx_rewrite at_load = {map->prim.rank, map->prim.index, load->coordinates};
    gx_survey survey = gx_survey_unit(fusion, map);
    for (size_t i = 0; i < survey.folds.count; i++) {
        const gx_expr *fold = gx_expr_rewrite(algebra, survey.folds.items[i], &at_load);
        if (fold->type != GX_F32 || fold->axis.extent != channel.extent ||
            gx_expr_uses(algebra, fold, channel.index))
            return false;
    }
    return !survey.has_loops && gx_computing_type(map->prim.type) == GX_F32;
}

/* Whether each batch of the attention has one line of the patch, and each line a batch. */
static bool has_line_for_each_batch(gx_fusion *fusion, const gx_unit *attention,
                                    const gx_unit *patch, const gx_expr *load) {
    gx_algebra *algebra = fusion->algebra;
    gx_axis batch = attention->product->axes[GX_ROLE_BATCH];
    size_t tokens = patch->prim.append->axis;
    if (tokens + 2 != patch->prim.rank || !gx_dim_is(patch->prim.shape[tokens], 1) ||
        load->coordinates[tokens] != attention->product->attention.key.index)
        return false;
    return gx_dim_product(algebra, patch->prim.shape, tokens) == batch.extent &&
           gx_dim_flatten(algebra, load->coordinates, patch->prim.shape, tokens) == batch.index;
}

static gx_unit *find_patch(gx_fusion *fusion, const gx_unit *attention, gx_part part) {
    const gx_unit *cache = own_source(fusion, attention, part);
    gx_unit *patch = cache ? cache->in_place.patch : NULL;
    const gx_expr *load = attention->parts[part];
    const gx_product *product = attention->product;
    gx_axis channel = part == GX_PART_VALUES ? product->axes[GX_ROLE_COLUMN] : product->depth[0];
    if (!patch || !has_line_for_each_batch(fusion, attention, patch, load) ||
        !is_made_in_lines(fusion, patch, load, channel))
        return NULL;
    size_t last = patch->prim.rank - 1;
    bool is_whole =
        patch->prim.shape[last] == channel.extent && load->coordinates[last] == channel.index &&
        !gx_expr_uses(fusion->algebra, patch->parts[GX_PART_TARGET], patch->prim.index[last]);
    return is_whole ? patch : NULL;
}

static gx_unit *find_queries(gx_fusion *fusion, const gx_unit *attention) {
    const gx_product *product = attention->product;
    gx_unit *queries = own_source(fusion, attention, GX_PART_LEFT);
    if (!queries || queries->prim.kind != GX_PRIM_MAP || queries->is_constant ||
        !gx_unit_is_optional(queries) ||
        !is_made_in_lines(fusion, queries, attention->parts[GX_PART_LEFT], product->depth[0]))
        return NULL;
    const gx_dim *read[] = {product->axes[GX_ROLE_BATCH].extent, product->axes[GX_ROLE_ROW].extent,
                            product->depth[0].extent};
    const gx_dim *count = gx_unit_extent(fusion, queries, gx_unit_all_axes(queries));
    return gx_dim_product(fusion->algebra, read, GX_COUNT(read)) == count ? queries : NULL;
}

static bool has_slots_for(gx_fusion *fusion, const gx_unit *attention, gx_units members) {
    size_t seen = ++fusion->mark;
    size_t slots = 1;
    for (size_t i = 0; i <= members.count; i++) {
        gx_survey survey = gx_survey_unit(fusion, i < members.count ? members.items[i] : attention);
        for (size_t j = 0; j < survey.uses.count; j++) {
            gx_unit *source = gx_loaded_unit(survey.uses.items[j].load);
            slots += source->mark != seen;
            source->mark = seen;
        }
    }
    return slots <= fusion->policy->max_slots;
}

static void try_decode(gx_fusion *fusion, gx_unit *attention) {
    gx_product *product = attention->product;
    int64_t rows = 0;
    if (!gx_dim_is_constant(product->axes[GX_ROLE_ROW].extent, &rows) ||
        rows > fusion->policy->decode_queries || attention->siblings.next)
        return;
    gx_unit *makers[] = {find_queries(fusion, attention),
                         find_patch(fusion, attention, GX_PART_RIGHT),
                         find_patch(fusion, attention, GX_PART_VALUES)};
    gx_units cold = {0};
    if ((!makers[GX_PART_RIGHT] || !makers[GX_PART_VALUES]) &&
        !gx_attention_take_patches(fusion, attention, makers, &cold))
        return;
    gx_units members = {0};
    for (gx_part part = GX_PART_LEFT; part <= GX_PART_VALUES; part++)
        if (makers[part])
            GX_PUSH(fusion->arena, members, makers[part]);
    for (size_t i = 0; i < cold.count; i++)
        GX_PUSH(fusion->arena, members, cold.items[i]);
    if (!has_slots_for(fusion, attention, members))
        return;
    memcpy((void *)product->attention.makers, (const void *)makers, sizeof makers);
    product->attention.cold_patches = cold;
    gx_unit *last = attention;
    for (size_t i = 0; i < members.count; i++) {
        members.items[i]->siblings.leader = attention;
        last = last->siblings.next = members.items[i];
        gx_unit_absorb(fusion, attention, members.items[i]);
    }
}

void gx_fusion_fuse_appends(gx_fusion *fusion) {
    for (size_t i = 0; i < fusion->units.count; i++)
        if (gx_unit_is_attention(fusion->units.items[i]))
            try_decode(fusion, fusion->units.items[i]);
}
