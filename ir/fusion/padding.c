/* Finds the units that can be packed: those whose every load is of a token that is needed. It
 * works backward, from pools and from loads of a sequence's first token. */
#include "ir/fusion/padding.h"

#include "base/dtype.h"
#include "ir/analysis/reads.h"

/* The tables that packing adds to a kernel, and its result. */
#define ADDED_SLOTS 3

static gx_packing_verdict *verdict_of(const gx_padding *padding, const gx_unit *unit) {
    return &padding->verdicts[unit->position];
}

gx_batch_token gx_token_at(const gx_padding *padding, const gx_unit *unit,
                           const gx_dim *const *coordinates) {
    gx_algebra *algebra = padding->fusion->algebra;
    gx_token_axes axes = verdict_of(padding, unit)->axes;
    if (axes.sequence != axes.position)
        return (gx_batch_token){coordinates[axes.sequence], coordinates[axes.position]};
    return (gx_batch_token){gx_dim_div(algebra, coordinates[axes.position], padding->length),
                            gx_dim_mod(algebra, coordinates[axes.position], padding->length)};
}

static const gx_dim *number_of(const gx_padding *padding, gx_batch_token token) {
    gx_algebra *algebra = padding->fusion->algebra;
    return gx_dim_add(algebra, gx_dim_mul(algebra, token.sequence, padding->length),
                      token.position);
}

/* Whether `expr` can be computed before any token is, and so help to say which are needed. */
static bool is_early(const gx_padding *padding, const gx_expr *expr) {
    gx_survey survey = gx_survey_expr(padding->fusion, expr);
    for (size_t i = 0; i < survey.uses.count; i++)
        if (verdict_of(padding, gx_loaded_unit(survey.uses.items[i].load))->follows_attention)
            return false;
    return !survey.has_faults && !survey.has_loops &&
           !gx_reads_of(padding->fusion->algebra, expr).has_argument;
}

/* ---- Attention and pools ---- */

/* Notes the loops that the end of the keys depends on, if those are a sequence, perhaps a head, and
 * perhaps a query's place. */
static void note_attention(gx_padding *padding, const gx_unit *attention) {
    gx_fusion *fusion = padding->fusion;
    const gx_product *product = attention->product;
    const gx_expr *end = attention->parts[GX_PART_KEY_END];
    gx_axis batches[GX_MAX_PRIM_RANK] = {{0}};
    size_t count = 0;
    for (size_t i = 0; i < product->axis_count; i++)
        if (product->roles[i] == GX_ROLE_BATCH &&
            gx_expr_uses(fusion->algebra, end, product->axes[i].index))
            batches[count++] = product->axes[i];
    if (count == 0 || count > 2 || !is_early(padding, end))
        return;
    if (!padding->sequences) {
        padding->sequences = batches[0].extent;
        padding->length = product->attention.key.extent;
    }
    if (!padding->heads)
        padding->heads = batches[1].extent;
    if ((count == 2 && batches[1].extent != padding->heads) ||
        !gx_sizes_match(fusion, batches[0].extent, padding->sequences) ||
        !gx_sizes_match(fusion, product->attention.key.extent, padding->length))
        return;
    verdict_of(padding, attention)->sequence = batches[0].index;
    verdict_of(padding, attention)->head = batches[1].index;
}

/* The body of the map or the epilogue that `term` loads, where that is plain to see. */
static const gx_expr *as_computed(gx_fusion *fusion, const gx_expr *term) {
    if (term->op != GX_EXPR_LOAD)
        return term;
    const gx_unit *unit = gx_loaded_unit(term);
    const gx_product *product = unit->product;
    if (!product)
        return unit->prim.kind == GX_PRIM_MAP ? gx_load_expand(fusion, term) : term;
    bool is_in_order = product->axis_count == term->rank;
    for (size_t i = 0; i < term->rank && is_in_order; i++)
        is_in_order = product->place[i] == product->axes[i].index;
    const gx_rewrite rewrite = {term->rank, product->place, term->coordinates};
    return is_in_order ? gx_expr_rewrite(fusion->algebra, unit->parts[GX_PART_BODY], &rewrite)
                       : term;
}

/* The factor of a term that is known early, or NULL. */
static const gx_expr *weight_of(const gx_padding *padding, const gx_expr *term) {
    term = as_computed(padding->fusion, term);
    while (term->op == GX_EXPR_NARROW || (term->op == GX_EXPR_CAST && term->type == GX_F32))
        term = term->operands[0];
    for (size_t i = 0; i < 2 && term->op == GX_EXPR_MUL; i++)
        if (is_early(padding, term->operands[i]))
            return term->operands[i];
    const gx_expr *otherwise = term->op == GX_EXPR_SELECT ? term->operands[2] : NULL;
    bool is_masked = otherwise && otherwise->op == GX_EXPR_CONSTANT && otherwise->integer == 0;
    return is_masked && is_early(padding, term->operands[0]) ? term->operands[0] : NULL;
}

static void note_pool(const gx_padding *padding, const gx_unit *unit, const gx_expr *fold) {
    gx_fusion *fusion = padding->fusion;
    const gx_expr *weight = weight_of(padding, fold->operands[0]);
    gx_axis axes[GX_MAX_PRIM_RANK];
    if (fold->fold != GX_EXPR_ADD || !weight || is_early(padding, fold->operands[0]) ||
        gx_unit_axes_in(fusion, unit, weight, axes) != 1 ||
        !gx_sizes_match(fusion, axes[0].extent, padding->sequences) ||
        !gx_sizes_match(fusion, fold->axis.extent, padding->length))
        return;
    GX_PUSH(fusion->arena, verdict_of(padding, unit)->pools,
            ((gx_pool){{axes[0].index, fold->axis.index}, weight}));
    gx_survey survey = gx_survey_expr(fusion, weight);
    for (size_t i = 0; i < survey.uses.count; i++)
        verdict_of(padding, gx_loaded_unit(survey.uses.items[i].load))->is_weight = true;
}

/* A fold that has been inlined twice has one variable for both, which then cannot be told apart. */
static void find_pools(const gx_padding *padding, const gx_unit *unit) {
    if (unit->prim.kind != GX_PRIM_MAP || unit->in_place.state)
        return;
    gx_survey survey = gx_survey_unit(padding->fusion, unit);
    for (size_t i = 0; i < survey.folds.count && !survey.has_loops; i++) {
        size_t twins = 0;
        for (size_t j = 0; j < survey.folds.count; j++)
            twins += survey.folds.items[j]->axis.index == survey.folds.items[i]->axis.index;
        if (twins == 1)
            note_pool(padding, unit, survey.folds.items[i]);
    }
}

/* ---- Loads ---- */

static gx_batch_token own_token(const gx_padding *padding, const gx_unit *unit) {
    return gx_token_at(padding, unit, unit->product ? unit->product->place : unit->prim.index);
}

bool gx_attention_has_one_query(const gx_unit *attention) {
    const gx_product *product = attention->product;
    for (size_t i = 0; i < product->axis_count; i++)
        if (product->roles[i] == GX_ROLE_ROW && !gx_dim_is(product->axes[i].extent, 1))
            return false;
    return true;
}

/* The needed token that a use would have to load; its `sequence` is NULL if there is none. */
static gx_batch_token token_of_use(const gx_padding *padding, const gx_unit *host,
                                   const gx_use *use) {
    const gx_packing_verdict *verdict = verdict_of(padding, host);
    if (gx_unit_is_attention(host) && (use->part == GX_PART_RIGHT || use->part == GX_PART_VALUES)) {
        bool has_needs = verdict->is_packed || gx_attention_has_one_query(host);
        return (gx_batch_token){has_needs ? verdict->sequence : NULL,
                                host->product->attention.key.index};
    }
    if (verdict->is_packed && (use->part == GX_PART_LEFT || use->part == GX_PART_BODY))
        return own_token(padding, host);
    for (size_t i = 0; i < verdict->pools.count; i++)
        if (verdict->pools.items[i].token.position == use->along)
            return verdict->pools.items[i].token;
    return (gx_batch_token){0};
}

static void note_variables(gx_algebra *algebra, const gx_unit *host, const gx_dim *token,
                           const gx_dim *coordinate, bool *shares) {
    size_t count = host->product ? host->product->axis_count : host->prim.rank;
    for (size_t i = 0; i < count; i++) {
        const gx_dim *index = host->product ? host->product->axes[i].index : host->prim.index[i];
        *shares |= gx_dim_uses(algebra, token, index) && gx_dim_uses(algebra, coordinate, index);
    }
}

/* Whether `load` names `token` by one axis or by two, and by no others. */
static bool find_axes(const gx_padding *padding, const gx_unit *host, const gx_expr *load,
                      gx_batch_token token, gx_token_axes *out) {
    gx_fusion *fusion = padding->fusion;
    const gx_dim *number = number_of(padding, token);
    const gx_dim *all = gx_dim_mul(fusion->algebra, padding->sequences, padding->length);
    const gx_dim *const *shape = load->prim->shape;
    bool is_shared = false;
    *out = (gx_token_axes){load->rank, load->rank};
    for (size_t i = 0; i < load->rank; i++) {
        const gx_dim *at = load->coordinates[i];
        if (at == number && out->sequence == load->rank && gx_sizes_match(fusion, shape[i], all))
            *out = (gx_token_axes){i, i};
        else if (at == token.sequence && out->sequence == load->rank &&
                 gx_sizes_match(fusion, shape[i], padding->sequences))
            out->sequence = i;
        else if (at == token.position && out->position == load->rank &&
                 gx_sizes_match(fusion, shape[i], padding->length))
            out->position = i;
        else
            note_variables(fusion->algebra, host, number, at, &is_shared);
    }
    return out->sequence <= out->position && out->position < load->rank && !is_shared;
}

/* Counts the uses that load needed tokens; SIZE_MAX if they disagree on the axes. The first token
 * of a sequence is always needed, so `others` counts only the uses that load neither. */
static size_t count_uses(const gx_padding *padding, const gx_unit *unit, size_t *others) {
    gx_token_axes *axes = &verdict_of(padding, unit)->axes;
    size_t count = 0;
    for (size_t i = 0; i < unit->consumers.count; i++) {
        const gx_unit *host = unit->consumers.items[i];
        const gx_packing_verdict *verdict = verdict_of(padding, host);
        if (host->sources.count + ADDED_SLOTS > padding->fusion->policy->max_slots)
            return SIZE_MAX;
        gx_survey survey = gx_survey_unit(padding->fusion, host);
        for (size_t j = 0; j < survey.uses.count; j++) {
            const gx_use *use = &survey.uses.items[j];
            if (gx_loaded_unit(use->load) != unit)
                continue;
            gx_batch_token token = token_of_use(padding, host, use);
            gx_token_axes found;
            if (!token.sequence || !find_axes(padding, host, use->load, token, &found)) {
                *others +=
                    verdict->is_packed || !verdict->follows_attention ||
                    gx_unit_is_attention(host) || verdict->pools.count > 0 ||
                    !gx_dim_is(gx_token_at(padding, unit, use->load->coordinates).position, 0);
                continue;
            }
            if (count++ > 0 &&
                (found.sequence != axes->sequence || found.position != axes->position))
                return SIZE_MAX;
            *axes = found;
        }
    }
    return count;
}

/* ---- Units ---- */

static bool rows_are_tokens(const gx_padding *padding, const gx_unit *unit) {
    gx_algebra *algebra = padding->fusion->algebra;
    const gx_product *product = unit->product;
    const gx_dim *row = gx_dim_constant(algebra, 0);
    for (size_t i = 0; i < product->axis_count; i++)
        if (product->roles[i] == GX_ROLE_ROW)
            row = gx_dim_add(algebra, gx_dim_mul(algebra, row, product->axes[i].extent),
                             product->axes[i].index);
    return !product->matmul.is_convolution && row == number_of(padding, own_token(padding, unit));
}

static bool queries_are_tokens(const gx_padding *padding, const gx_unit *unit) {
    const gx_product *product = unit->product;
    gx_batch_token token = own_token(padding, unit);
    bool is_row = false;
    for (size_t i = 0; i < product->axis_count; i++) {
        const gx_dim *index = product->axes[i].index;
        if (product->roles[i] == GX_ROLE_ROW && index != token.position &&
            gx_expr_uses(padding->fusion->algebra, unit->parts[GX_PART_KEY_END], index))
            return false;
        is_row |= product->roles[i] == GX_ROLE_ROW && index == token.position;
    }
    return is_row && token.sequence == verdict_of(padding, unit)->sequence;
}

static bool treats_tokens_alike(const gx_padding *padding, const gx_unit *unit) {
    if (unit->product)
        return (gx_unit_is_attention(unit) ? queries_are_tokens : rows_are_tokens)(padding, unit);
    gx_token_axes axes = verdict_of(padding, unit)->axes;
    gx_axis_set used = gx_unit_axes_of_expr(padding->fusion, unit, unit->parts[GX_PART_BODY]);
    return gx_axis_set_has(used, axes.sequence) && gx_axis_set_has(used, axes.position);
}

typedef struct index_finder {
    const gx_padding *padding;
    const gx_unit *unit;
    bool is_found;
} index_finder;

static void note_load(void *context, const gx_expr *expr) {
    index_finder *finder = context;
    finder->is_found |= expr->op == GX_EXPR_LOAD && gx_loaded_unit(expr) == finder->unit;
}

static void note_index(void *context, const gx_expr *expr) {
    const index_finder *finder = context;
    gx_algebra *algebra = finder->padding->fusion->algebra;
    if (expr->op == GX_EXPR_FAULT)
        gx_expr_visit(algebra, expr, note_load, context);
    for (size_t i = 0; expr->op == GX_EXPR_LOAD && i < expr->rank; i++)
        gx_dim_visit(algebra, expr->coordinates[i], note_load, context);
}

/* What lies after the needed tokens may be anything, so no index or fault may come of it. */
static bool gives_indices(const gx_padding *padding, const gx_unit *unit) {
    index_finder finder = {padding, unit};
    for (size_t i = 0; i < unit->consumers.count; i++)
        for (gx_part part = 0; part < GX_PART_COUNT; part++)
            if (unit->consumers.items[i]->parts[part])
                gx_expr_visit(padding->fusion->algebra, unit->consumers.items[i]->parts[part],
                              note_index, &finder);
    return finder.is_found;
}

static bool can_be_packed(const gx_padding *padding, const gx_unit *unit) {
    if ((unit->prim.kind != GX_PRIM_MAP && !unit->product) || !gx_unit_is_optional(unit) ||
        unit->prim.rank == 0 || unit->is_constant || verdict_of(padding, unit)->is_weight ||
        !gx_dtype_is_float(unit->prim.type) || unit->sharing.whole ||
        unit->sharing.parts.count > 0 ||
        unit->sources.count + ADDED_SLOTS > padding->fusion->policy->max_slots)
        return false;
    size_t others = 0;
    size_t count = count_uses(padding, unit, &others);
    if (count == 0 || count == SIZE_MAX)
        return false;
    others = 0; /* now that the axes are known */
    count_uses(padding, unit, &others);
    return others == 0 && treats_tokens_alike(padding, unit) && !gives_indices(padding, unit);
}

static bool has_many_tokens(const gx_padding *padding) {
    gx_algebra *algebra = padding->fusion->algebra;
    const gx_dim *tokens = gx_dim_mul(algebra, padding->sequences, padding->length);
    int64_t least = padding->fusion->policy->packed_tokens;
    return (least == 1 || gx_dim_is_large(algebra, tokens, least - 1)) &&
           gx_dim_at_most(algebra, tokens, INT32_MAX / 2);
}

void gx_fusion_skip_padding(gx_fusion *fusion) {
    size_t count = fusion->policy->packed_tokens > 0 ? fusion->units.count : 0;
    gx_padding padding = {fusion, .count = count,
                          .verdicts = GX_NEW_ARRAY(fusion->arena, gx_packing_verdict, count)};
    for (size_t i = 0; i < count; i++) {
        const gx_unit *unit = fusion->units.items[i];
        for (size_t j = 0; j < unit->sources.count; j++)
            padding.verdicts[i].follows_attention |=
                verdict_of(&padding, unit->sources.items[j])->follows_attention;
        if (gx_unit_is_attention(unit)) {
            padding.verdicts[i].follows_attention = true;
            note_attention(&padding, unit);
        }
    }
    bool packs_attention = false;
    for (size_t i = padding.sequences ? count : 0; i-- > 0;) {
        gx_unit *unit = fusion->units.items[i];
        gx_packing_verdict *verdict = &padding.verdicts[i];
        verdict->is_packed = can_be_packed(&padding, unit);
        if (!verdict->is_packed && verdict->follows_attention)
            find_pools(&padding, unit);
        packs_attention |= verdict->is_packed && gx_unit_is_attention(unit);
    }
    if (packs_attention && has_many_tokens(&padding))
        gx_padding_pack(&padding);
}
