/* A decode step on paged caches. Its keys and its values each come from one or more stores:
 * exact rows, and perhaps codes and scales. Each store's patch becomes a line of the attention
 * kernel. */
#include "base/dtype.h"
#include "ir/fusion/passes.h"

/* The axes of a map that `is_paged_view`, and those of a store. */
enum {
    CACHE_COLUMN = 2,
    CACHE_CHANNEL
};
enum {
    STORE_HEAD,
    STORE_ROW,
    STORE_CHANNEL,
    STORE_RANK
};

#define CHANNEL_ALIGNMENT 8

/* Of the cache that an operand reads in order, perhaps before a sink. */
static const gx_expr *load_of_cache(const gx_unit *attention, gx_part part) {
    const gx_expr *load = gx_operand_load(attention->parts[part]);
    if (!load || !load->prim->is_paged_view)
        return NULL;
    return load->coordinates[CACHE_COLUMN] == attention->product->attention.key.index ? load : NULL;
}

static const gx_dim *line_of(gx_algebra *algebra, const gx_expr *load) {
    return gx_dim_flatten(algebra, load->coordinates, load->prim->shape, CACHE_COLUMN);
}

void gx_attention_note_pages(gx_fusion *fusion, gx_unit *attention) {
    gx_algebra *algebra = fusion->algebra;
    const gx_expr *keys = load_of_cache(attention, GX_PART_RIGHT);
    const gx_expr *values = load_of_cache(attention, GX_PART_VALUES);
    if (!keys || !values || line_of(algebra, keys) != line_of(algebra, values) ||
        keys->prim->shape[CACHE_COLUMN] != values->prim->shape[CACHE_COLUMN])
        return;
    attention->product->attention.cache_line = line_of(algebra, keys);
    attention->product->attention.last_column =
        gx_dim_affine(algebra, keys->prim->shape[CACHE_COLUMN], 1, -1);
}

typedef struct paged_operand {
    gx_fusion *fusion;
    const gx_unit *attention;
    gx_axis channel;
    gx_units patches;
    gx_unit *exact;
} paged_operand;

static bool contains(gx_units units, const gx_unit *unit) {
    for (size_t i = 0; i < units.count; i++)
        if (units.items[i] == unit)
            return true;
    return false;
}

/* Whether the store gets one row for each of the attention's batches, and has no other reader. */
static bool is_own_store(const paged_operand *operand, const gx_unit *store) {
    const gx_unit *patch = store->in_place.patch;
    return patch->prim.append->is_scattered && patch->prim.rank == STORE_RANK &&
           !patch->siblings.leader && store->consumers.count == 1 &&
           gx_dim_product(operand->fusion->algebra, patch->prim.shape, STORE_CHANNEL) ==
               operand->attention->product->axes[GX_ROLE_BATCH].extent;
}

/* All else that the operand reads must be there before the stage begins, as tables are. */
static bool find_patches(paged_operand *operand, gx_part part) {
    gx_survey survey = gx_survey_expr(operand->fusion, operand->attention->parts[part]);
    for (size_t i = 0; i < survey.uses.count; i++) {
        const gx_expr *load = survey.uses.items[i].load;
        const gx_unit *source = gx_loaded_unit(load);
        if (source->prim.kind == GX_PRIM_INPUT && !source->in_place.state)
            continue;
        if (!source->in_place.patch || !is_own_store(operand, source))
            return false;
        if (!contains(operand->patches, source->in_place.patch))
            GX_PUSH(operand->fusion->arena, operand->patches, source->in_place.patch);
        if (!operand->exact && gx_computing_type(source->prim.type) == GX_F32 &&
            source->prim.shape[STORE_CHANNEL] == operand->channel.extent &&
            load->coordinates[STORE_CHANNEL] == operand->channel.index)
            operand->exact = source->in_place.patch;
    }
    return operand->exact && gx_dim_divisor(operand->channel.extent) % CHANNEL_ALIGNMENT == 0;
}

/* Rows that only the patches read are computed by each, and rounded as if they had been stored. */
static const gx_expr *expand_rows(void *context, const gx_expr *expr) {
    const paged_operand *operand = context;
    if (expr->op != GX_EXPR_LOAD)
        return expr;
    const gx_unit *rows = gx_loaded_unit(expr);
    if (rows->prim.kind != GX_PRIM_MAP || rows->is_constant || !gx_unit_is_optional(rows) ||
        expr->type != GX_F32)
        return expr;
    for (size_t i = 0; i < rows->consumers.count; i++)
        if (!contains(operand->patches, rows->consumers.items[i]))
            return expr;
    return gx_expr_narrow(operand->fusion->algebra, rows->layout.stored,
                          gx_load_expand(operand->fusion, expr));
}

/* The patch's body with those rows in it, if a group of threads can compute its lines; or NULL. */
static const gx_expr *body_in_lines(paged_operand *operand, const gx_unit *patch) {
    gx_fusion *fusion = operand->fusion;
    const gx_rewrite rewrite = {.replace = expand_rows, .context = operand};
    gx_unit trial = *patch;
    trial.parts[GX_PART_BODY] =
        gx_expr_rewrite(fusion->algebra, patch->parts[GX_PART_BODY], &rewrite);
    gx_survey survey = gx_survey_unit(fusion, &trial);
    for (size_t i = 0; i < survey.folds.count; i++) {
        const gx_expr *fold = survey.folds.items[i];
        if (fold->type != GX_F32 || fold->axis.extent != operand->channel.extent ||
            gx_axis_set_has(gx_unit_axes_of_expr(fusion, patch, fold), STORE_CHANNEL))
            return NULL;
    }
    return survey.has_loops ? NULL : trial.parts[GX_PART_BODY];
}

static void replace_body(gx_fusion *fusion, gx_unit *patch, const gx_expr *body) {
    patch->parts[GX_PART_BODY] = body;
    for (size_t i = 0; i < patch->sources.count; i++)
        if (gx_count_loads(fusion, patch, patch->sources.items[i]) == 0)
            gx_unit_absorb(fusion, patch, patch->sources.items[i]);
}

bool gx_attention_take_patches(gx_fusion *fusion, const gx_unit *attention, gx_unit **makers,
                               gx_units *cold) {
    const gx_product *product = attention->product;
    if (!fusion->policy->decodes_in_pages ||
        product->attention.cache_line != product->axes[GX_ROLE_BATCH].index)
        return false;
    gx_units patches = {0};
    GX_ARRAY(const gx_expr *) bodies = {0};
    for (gx_part part = GX_PART_RIGHT; part <= GX_PART_VALUES; part++) {
        paged_operand operand = {fusion, attention,
                                 part == GX_PART_RIGHT ? product->depth[0]
                                                       : product->axes[GX_ROLE_COLUMN]};
        if (!find_patches(&operand, part))
            return false;
        makers[part] = operand.exact;
        for (size_t i = 0; i < operand.patches.count; i++) {
            gx_unit *patch = operand.patches.items[i];
            const gx_expr *body = body_in_lines(&operand, patch);
            if (!body || contains(patches, patch))
                return false;
            GX_PUSH(fusion->arena, patches, patch);
            GX_PUSH(fusion->arena, bodies, body);
            if (patch != operand.exact)
                GX_PUSH(fusion->arena, *cold, patch);
        }
    }
    for (size_t i = 0; i < patches.count; i++)
        replace_body(fusion, patches.items[i], bodies.items[i]);
    return true;
}
