/* Finds each sequence's needed length on the device, and rewrites the units round packed ones. */
#include "ir/fusion/padding.h"

#include <string.h>

/* The most different masks that the lengths are found from. */
#define MAX_MASKS 6

typedef struct packer {
    const gx_padding *padding;
    gx_fusion *fusion;
    gx_algebra *algebra;
    const gx_dim *tokens;
    gx_unit *starts; /* of each sequence among the packed tokens, and then their count */
    gx_unit *order;  /* for each packed token, its number among all */
    gx_unit *unit;   /* the one being rewritten */
} packer;

/* NULL for a table that packing has made. */
static const gx_packing_verdict *verdict_of(const packer *pack, const gx_unit *unit) {
    const gx_padding *padding = pack->padding;
    bool is_judged =
        unit->position < padding->count && pack->fusion->units.items[unit->position] == unit;
    return is_judged ? &padding->verdicts[unit->position] : NULL;
}

static bool loads_packed(const packer *pack, const gx_expr *expr) {
    const gx_packing_verdict *verdict =
        expr->op == GX_EXPR_LOAD ? verdict_of(pack, gx_loaded_unit(expr)) : NULL;
    return verdict && verdict->is_packed;
}

static const gx_expr *index_of(const packer *pack, const gx_dim *dim) {
    return gx_expr_index(pack->algebra, GX_I32, dim);
}

/* ---- The tables ---- */

/* Different int32s of a sequence and a position, and the greatest of them. */
typedef struct maximum {
    size_t count;
    const gx_expr *terms[MAX_MASKS];
    const gx_expr *value;
} maximum;

static bool add_term(const packer *pack, maximum *most, const gx_expr *term, gx_batch_token from,
                     gx_batch_token to) {
    const gx_dim *variables[] = {from.sequence, from.position};
    const gx_dim *values[] = {to.sequence, to.position};
    term = gx_expr_rewrite(pack->algebra, gx_expr_cast(pack->algebra, GX_I32, term),
                           &(gx_rewrite){GX_COUNT(variables), variables, values});
    for (size_t i = 0; i < most->count; i++)
        if (most->terms[i] == term)
            return true;
    if (most->count == MAX_MASKS)
        return false;
    most->terms[most->count++] = term;
    most->value = gx_expr_binary(pack->algebra, GX_EXPR_MAX, most->value, term);
    return true;
}

static const gx_expr *over_heads(const packer *pack, gx_axis head, const gx_expr *end) {
    if (!gx_expr_uses(pack->algebra, end, head.index))
        return end;
    gx_axis own = gx_axis_new(pack->algebra, head.extent);
    return gx_expr_reduce(pack->algebra, GX_EXPR_MAX, own,
                          gx_expr_at(pack->algebra, end, head.index, own.index));
}

/* The length that the outputs need. If a query within that sees a key beyond it, all are needed. */
static gx_unit *make_lengths(const packer *pack) {
    const gx_padding *padding = pack->padding;
    gx_algebra *algebra = pack->algebra;
    gx_axis sequence = gx_axis_new(algebra, padding->sequences);
    gx_axis token = gx_axis_new(algebra, padding->length);
    gx_axis query = gx_axis_new(algebra, padding->length);
    gx_axis head =
        gx_axis_new(algebra, padding->heads ? padding->heads : gx_dim_constant(algebra, 1));
    const gx_expr *one = gx_expr_integer(algebra, GX_I32, 1);
    maximum wanted = {.value = one};
    maximum seen = {.value = one};
    bool fits = true;
    for (size_t i = 0; i < padding->count; i++) {
        const gx_unit *unit = pack->fusion->units.items[i];
        const gx_packing_verdict *verdict = &padding->verdicts[i];
        for (size_t j = 0; j < verdict->pools.count; j++) {
            const gx_pool *pool = &verdict->pools.items[j];
            const gx_expr *end = gx_expr_select(
                algebra, gx_expr_cast(algebra, GX_BOOL, pool->weight),
                index_of(pack, gx_dim_affine(algebra, pool->token.position, 1, 1)), one);
            fits &= add_term(pack, &wanted, end, pool->token,
                             (gx_batch_token){sequence.index, token.index});
        }
        const gx_expr *end = unit->parts[GX_PART_KEY_END];
        if (verdict->head)
            end = gx_expr_at(algebra, end, verdict->head, head.index);
        if (verdict->sequence && verdict->is_packed)
            fits &= add_term(pack, &seen, end, gx_token_at(padding, unit, unit->product->place),
                             (gx_batch_token){sequence.index, query.index});
        else if (verdict->sequence && gx_attention_has_one_query(unit))
            fits &= add_term(pack, &wanted, end, (gx_batch_token){verdict->sequence, token.index},
                             (gx_batch_token){sequence.index, token.index});
    }
    const gx_expr *length =
        gx_expr_reduce(algebra, GX_EXPR_MAX, token, over_heads(pack, head, wanted.value));
    const gx_expr *is_wanted =
        gx_expr_binary(algebra, GX_EXPR_LESS, index_of(pack, query.index), length);
    const gx_expr *reach =
        gx_expr_reduce(algebra, GX_EXPR_MAX, query,
                       gx_expr_select(algebra, is_wanted, over_heads(pack, head, seen.value), one));
    const gx_expr *body =
        gx_expr_select(algebra, gx_expr_binary(algebra, GX_EXPR_LESS_EQUAL, reach, length), length,
                       index_of(pack, padding->length));
    gx_survey survey = gx_survey_expr(pack->fusion, body);
    if (!fits || gx_survey_source_count(pack->fusion, &survey) >= pack->fusion->policy->max_slots)
        return NULL;
    const gx_expr *load;
    gx_unit *lengths = gx_unit_outline(pack->fusion, body, &sequence, 1, &load);
    gx_unit_find_rows(pack->fusion, lengths);
    return lengths;
}

static gx_unit *make_starts(const packer *pack, gx_unit *lengths) {
    gx_algebra *algebra = pack->algebra;
    const gx_dim *count = gx_dim_affine(algebra, pack->padding->sequences, 1, 1);
    gx_unit *starts = gx_unit_new(pack->fusion, GX_I32, 1, &count);
    const gx_dim *before = gx_dim_affine(algebra, starts->prim.index[0], 1, -1);
    starts->prim.kind = GX_PRIM_SCAN;
    starts->prim.fold = GX_EXPR_ADD;
    starts->parts[GX_PART_BODY] = gx_expr_branch(
        algebra, gx_expr_index_less(algebra, gx_dim_constant(algebra, -1), before),
        gx_unit_load(pack->fusion, lengths, &before), gx_expr_integer(algebra, GX_I32, 0));
    return starts;
}

static const gx_expr *start_of(const packer *pack, const gx_dim *sequence) {
    return gx_unit_load(pack->fusion, pack->starts, &sequence);
}

static const gx_expr *is_needed(const packer *pack, gx_batch_token token) {
    gx_algebra *algebra = pack->algebra;
    const gx_expr *length = gx_expr_binary(
        algebra, GX_EXPR_SUB, start_of(pack, gx_dim_affine(algebra, token.sequence, 1, 1)),
        start_of(pack, token.sequence));
    return gx_expr_index_less(
        algebra, token.position,
        gx_dim_from_data(algebra, length, gx_dim_affine(algebra, pack->padding->length, 1, 1)));
}

/* The place of a needed token among the packed ones. */
static const gx_dim *packed_number(const packer *pack, gx_batch_token token) {
    const gx_dim *start =
        gx_dim_from_data(pack->algebra, start_of(pack, token.sequence), pack->tokens);
    return gx_dim_add(pack->algebra, start, token.position);
}

/* The places after the needed tokens repeat the very first. */
static gx_unit *make_order(const packer *pack) {
    gx_algebra *algebra = pack->algebra;
    gx_unit *order = gx_unit_new(pack->fusion, GX_I32, 1, &pack->tokens);
    gx_axis all = gx_axis_new(algebra, pack->tokens);
    gx_batch_token token = {gx_dim_div(algebra, all.index, pack->padding->length),
                            gx_dim_mod(algebra, all.index, pack->padding->length)};
    order->prim.kind = GX_PRIM_SCATTER;
    order->prim.scatter = GX_NEW(pack->fusion->arena, gx_prim_scatter);
    order->prim.scatter->update_axis = all;
    order->parts[GX_PART_BODY] = gx_expr_integer(algebra, GX_I32, 0);
    order->parts[GX_PART_CONDITION] = is_needed(pack, token);
    order->parts[GX_PART_TARGET] = gx_expr_index(algebra, GX_I64, packed_number(pack, token));
    order->parts[GX_PART_UPDATE] = index_of(pack, all.index);
    return order;
}

/* ---- Rewriting ---- */

/* Moves `coordinates` in a packed unit to its token `number`. */
static void move_to(const packer *pack, const gx_unit *unit, const gx_dim *number,
                    const gx_dim **coordinates) {
    gx_token_axes axes = verdict_of(pack, unit)->axes;
    const gx_dim *length = unit->prim.shape[axes.position];
    coordinates[axes.position] = number;
    if (axes.sequence != axes.position) {
        coordinates[axes.sequence] = gx_dim_div(pack->algebra, number, length);
        coordinates[axes.position] = gx_dim_mod(pack->algebra, number, length);
    }
}

static const gx_expr *load_at(const packer *pack, const gx_expr *load, const gx_dim *number) {
    const gx_dim *at[GX_MAX_PRIM_RANK];
    memcpy((void *)at, (const void *)load->coordinates, load->rank * sizeof(*at));
    move_to(pack, gx_loaded_unit(load), number, at);
    return gx_unit_load(pack->fusion, gx_loaded_unit(load), at);
}

static const gx_dim *own_number(const packer *pack) {
    const gx_unit *unit = pack->unit;
    gx_batch_token token =
        gx_token_at(pack->padding, unit, unit->product ? unit->product->place : unit->prim.index);
    return gx_dim_add(pack->algebra,
                      gx_dim_mul(pack->algebra, token.sequence, pack->padding->length),
                      token.position);
}

static const gx_expr *load_own_token(void *context, const gx_expr *expr) {
    const packer *pack = context;
    return loads_packed(pack, expr) ? load_at(pack, expr, own_number(pack)) : expr;
}

/* All but its loads of packed units now goes by the token that has come to each place. */
static void pack_alike(packer *pack) {
    gx_algebra *algebra = pack->algebra;
    gx_unit *unit = pack->unit;
    gx_token_axes axes = verdict_of(pack, unit)->axes;
    const gx_dim *from[GX_MAX_PRIM_RANK];
    const gx_dim *extents[GX_MAX_PRIM_RANK];
    const gx_dim *to[GX_MAX_PRIM_RANK];
    size_t count = 0;
    for (size_t i = 0; i < (unit->product ? unit->product->axis_count : unit->prim.rank); i++) {
        if (unit->product ? unit->product->roles[i] == GX_ROLE_ROW
                          : i == axes.sequence || i == axes.position) {
            from[count] = unit->product ? unit->product->axes[i].index : unit->prim.index[i];
            extents[count++] = unit->product ? unit->product->axes[i].extent : unit->prim.shape[i];
        }
    }
    const gx_dim *number = own_number(pack);
    gx_dim_unflatten(
        algebra,
        gx_dim_from_data(algebra, gx_unit_load(pack->fusion, pack->order, &number), pack->tokens),
        extents, count, to);
    const gx_rewrite rewrite = {count, from, to, load_own_token, pack};
    for (gx_part part = 0; part < GX_PART_COUNT; part++)
        if (unit->parts[part])
            unit->parts[part] = gx_expr_rewrite(algebra, unit->parts[part], &rewrite);
    unit->parts[GX_PART_IS_NEEDED] = gx_expr_binary(algebra, GX_EXPR_LESS, index_of(pack, number),
                                                    start_of(pack, pack->padding->sequences));
}

/* A token that is not needed reads as zeros, since memory may hold NaN there. */
static const gx_expr *load_if_needed(void *context, const gx_expr *expr) {
    const packer *pack = context;
    if (!loads_packed(pack, expr))
        return expr;
    gx_batch_token token = gx_token_at(pack->padding, gx_loaded_unit(expr), expr->coordinates);
    const gx_expr *load = load_at(pack, expr, packed_number(pack, token));
    if (gx_dim_is(token.position, 0))
        return load;
    return gx_expr_branch(pack->algebra, is_needed(pack, token), load,
                          gx_expr_integer(pack->algebra, load->type, 0));
}

/* A pool adds nothing for such a token, whatever becomes of those zeros. */
static const gx_expr *pool_needed(void *context, const gx_expr *expr) {
    const packer *pack = context;
    const gx_packing_verdict *verdict = verdict_of(pack, pack->unit);
    if (loads_packed(pack, expr))
        return load_at(pack, expr,
                       packed_number(pack, gx_token_at(pack->padding, gx_loaded_unit(expr),
                                                       expr->coordinates)));
    for (size_t i = 0; expr->op == GX_EXPR_REDUCE && i < verdict->pools.count; i++) {
        gx_batch_token token = verdict->pools.items[i].token;
        if (token.position == expr->axis.index)
            return gx_expr_reduce(pack->algebra, expr->fold, expr->axis,
                                  gx_expr_branch(pack->algebra, is_needed(pack, token),
                                                 expr->operands[0],
                                                 gx_expr_integer(pack->algebra, expr->type, 0)));
    }
    return expr;
}

/* Attention keeps its loops. A query that is not needed gets no keys, and stores nothing. */
static void pack_queries(const packer *pack) {
    gx_algebra *algebra = pack->algebra;
    gx_unit *unit = pack->unit;
    const gx_expr **parts = unit->parts;
    gx_batch_token token = gx_token_at(pack->padding, unit, unit->product->place);
    const gx_expr *needed = parts[GX_PART_IS_NEEDED] = is_needed(pack, token);
    parts[GX_PART_KEY_END] = gx_expr_branch(algebra, needed, parts[GX_PART_KEY_END],
                                            gx_expr_integer(algebra, GX_I64, 0));
    parts[GX_PART_IS_DENSE] = gx_expr_branch(algebra, needed, parts[GX_PART_IS_DENSE],
                                             gx_expr_integer(algebra, GX_BOOL, true));
    move_to(pack, unit, packed_number(pack, token), unit->product->place);
}

static void rewrite_unit(packer *pack) {
    gx_unit *unit = pack->unit;
    const gx_packing_verdict *verdict = verdict_of(pack, unit);
    const gx_rewrite rewrite = {.replace = verdict->pools.count > 0 ? pool_needed : load_if_needed,
                                .context = pack};
    if (verdict->is_packed && !gx_unit_is_attention(unit))
        pack_alike(pack);
    else
        gx_unit_rewrite(pack->fusion, unit, &rewrite);
    if (verdict->is_packed && gx_unit_is_attention(unit))
        pack_queries(pack);
    if (verdict->is_packed) {
        unit->original = NULL;
        unit->provenance.valued_view = NULL;
    }
}

void gx_padding_pack(const gx_padding *padding) {
    gx_fusion *fusion = padding->fusion;
    packer pack = {padding, fusion, fusion->algebra,
                   gx_dim_mul(fusion->algebra, padding->sequences, padding->length)};
    gx_unit *lengths = make_lengths(&pack);
    if (!lengths)
        return;
    pack.starts = make_starts(&pack, lengths);
    pack.order = make_order(&pack);
    for (size_t i = padding->count; i-- > 0;) {
        pack.unit = fusion->units.items[i];
        rewrite_unit(&pack);
        if (padding->verdicts[i].is_packed) {
            gx_unit_credit(lengths, pack.unit);
            gx_unit_credit(pack.starts, pack.unit);
            gx_unit_credit(pack.order, pack.unit);
        }
    }
}
