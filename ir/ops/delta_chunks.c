/* The chunked form of the delta rule. Only the states between chunks are stored, and nearly all the
 * work is matmuls. In a chunk that starts from the state S, with tokens i and j:
 *
 *     D[i, j] = exp(the sum of the decays after j, up to i),   g[i] = exp(that of all up to i)
 *     R = (1 + strictly_lower(rate[i] D[i, j] K K'))^-1 rate[j]
 *     U = R V - (R g[j] K) S                      what each token writes
 *     O = g[i] Q S + lower(D Q K') U
 *     next S = g[last] S + (D[last, j] K)' U
 *
 * With no rate, U is V. Tensors here are [batch, heads, chunks, rows, columns]. */
#include "ir/ops/delta_rule.h"
#include "ir/ops/product.h"

enum {
    CHUNK = 2,
    ROW,
    COLUMN,
    RANK,
    CHUNK_TOKENS = 64
};

typedef struct chunking {
    gx_lowering *lowering;
    gx_algebra *algebra;
    const gx_delta_layer *layer;
    gx_dtype type;
    const gx_dim *chunks;
    const gx_dim *size;
    const gx_dim *zero;
    const gx_dim *last;
    gx_prim *decays; /* this and `spans` may be NULL */
    gx_prim *spans;  /* [j, i]: the sum of the decays after j, up to i */
} chunking;

static gx_prim *begin_map(const chunking *work, const gx_dim *heads, const gx_dim *rows,
                          const gx_dim *columns) {
    const gx_dim *shape[] = {work->layer->values->shape[GX_BATCH], heads, work->chunks, rows,
                             columns};
    return gx_lower_map(work->lowering, work->type, RANK, shape);
}

static gx_prim *begin_like(const chunking *work, const gx_dim *heads, const gx_prim *matrices) {
    return begin_map(work, heads, matrices->shape[ROW], matrices->shape[COLUMN]);
}

/* An element of the matrix that `source` has for the chunk and the head of `map`. */
static const gx_expr *load(const chunking *work, gx_prim *source, const gx_prim *map,
                           const gx_dim *row, const gx_dim *column) {
    const gx_dim *at[] = {
        map->index[GX_BATCH],
        gx_shared_head(work->algebra, source, map->index[GX_HEAD], map->shape[GX_HEAD]),
        map->index[CHUNK], row, column};
    return gx_expr_load(work->algebra, source, at);
}

static const gx_expr *load_own(const chunking *work, gx_prim *source, const gx_prim *map) {
    return load(work, source, map, map->index[ROW], map->index[COLUMN]);
}

static const gx_expr *where_less(const chunking *work, const gx_dim *left, const gx_dim *right,
                                 const gx_expr *value) {
    return gx_expr_select(work->algebra, gx_expr_index_less(work->algebra, left, right), value,
                          gx_like(work->algebra, value, 0));
}

/* The last chunk is filled with tokens of zeros, which leave the state as it is. */
static gx_prim *cut_into_chunks(const chunking *work, gx_prim *heads) {
    if (!heads)
        return NULL;
    gx_algebra *algebra = work->algebra;
    gx_prim *map = begin_map(work, heads->shape[GX_HEAD], work->size, heads->shape[GX_CHANNEL]);
    const gx_dim *token = gx_dim_flatten(algebra, map->index + CHUNK, map->shape + CHUNK, 2);
    const gx_dim *at[] = {map->index[GX_BATCH], map->index[GX_HEAD], token, map->index[COLUMN]};
    map->body = gx_expr_branch(algebra, gx_expr_index_less(algebra, token, heads->shape[GX_TOKEN]),
                               gx_expr_cast(algebra, work->type, gx_expr_load(algebra, heads, at)),
                               gx_expr_real(algebra, work->type, 0));
    return map;
}

static gx_prim *transposed(const chunking *work, gx_prim *matrices) {
    return gx_lower_move_axis(work->lowering, matrices, COLUMN, ROW);
}

static gx_prim *multiply(const chunking *work, gx_prim *left, gx_prim *right) {
    const gx_dim *shape[] = {left->shape[GX_BATCH],
                             gx_dim_max(work->algebra, left->shape[GX_HEAD], right->shape[GX_HEAD]),
                             work->chunks, left->shape[ROW], right->shape[COLUMN]};
    gx_prim *product = gx_product_begin(work->lowering, work->type, RANK, shape);
    const gx_dim *step = gx_product_depth(work->lowering, product, left->shape[COLUMN]);
    gx_product_end(work->lowering, product, load(work, left, product, product->index[ROW], step),
                   load(work, right, product, step, product->index[COLUMN]), work->type);
    return product;
}

/* Each span is summed on its own. A difference of two long sums would lose its digits. */
static gx_prim *sum_spans(const chunking *work) {
    const gx_dim *shape[] = {work->decays->shape[GX_BATCH], work->decays->shape[GX_HEAD],
                             work->chunks, work->size, work->size};
    gx_prim *spans = gx_lower_prim(work->lowering, GX_PRIM_SCAN, work->type, RANK, shape);
    spans->fold = GX_EXPR_ADD;
    spans->body = where_less(work, spans->index[ROW], spans->index[COLUMN],
                             load(work, work->decays, spans, spans->index[COLUMN], work->zero));
    return spans;
}

/* `value` times D[to, from], or if `from` is NULL, times g[to]. */
static const gx_expr *fade(const chunking *work, const gx_expr *value, const gx_prim *map,
                           const gx_dim *from, const gx_dim *to) {
    if (!work->spans)
        return value;
    const gx_expr *span = load(work, work->spans, map, from ? from : work->zero, to);
    if (!from)
        span = gx_add(work->algebra, span, load(work, work->decays, map, work->zero, work->zero));
    return gx_mul(work->algebra, value, gx_exp(work->algebra, span));
}

/* (1 + L)^-1 by forward substitution, from L transposed. Only the part of L below its diagonal is
 * read. */
static gx_prim *invert(const chunking *work, gx_prim *turned) {
    gx_algebra *algebra = work->algebra;
    const gx_dim *shape[] = {gx_dim_product(algebra, turned->shape, ROW), work->size, work->size};
    gx_prim *lower = gx_lower_reshape(work->lowering, turned, GX_COUNT(shape), shape);
    gx_prim *inverse = gx_lower_prim(work->lowering, GX_PRIM_RECURRENCE, work->type, 3, shape);
    const gx_dim *const *own = inverse->index;
    gx_axis earlier = gx_axis_new(algebra, work->size);
    const gx_expr *term = gx_mul(
        algebra, gx_expr_load(algebra, lower, (const gx_dim *[]){own[0], earlier.index, own[1]}),
        gx_lower_load_along(work->lowering, inverse, own, 1, earlier.index));
    term = gx_expr_branch(algebra, gx_expr_index_less(algebra, earlier.index, own[1]), term,
                          gx_like(algebra, term, 0));
    const gx_expr *is_diagonal = gx_expr_index_within(algebra, gx_dim_sub(algebra, own[1], own[2]),
                                                      gx_dim_constant(algebra, 1));
    inverse->body = gx_sub(algebra, gx_expr_cast(algebra, work->type, is_diagonal),
                           gx_expr_reduce(algebra, GX_EXPR_ADD, earlier, term));
    return gx_lower_reshape(work->lowering, inverse, RANK, turned->shape);
}

/* U = `fresh` - `recall` S. */
typedef struct writes {
    gx_prim *fresh;
    gx_prim *recall; /* NULL for 0 */
} writes;

static writes solve_writes(const chunking *work, gx_prim *keys, gx_prim *values) {
    gx_algebra *algebra = work->algebra;
    gx_prim *rates = cut_into_chunks(work, work->layer->rate);
    if (!rates)
        return (writes){values};
    const gx_dim *heads = values->shape[GX_HEAD];
    gx_prim *overlaps = multiply(work, keys, transposed(work, keys));
    gx_prim *turned = begin_like(work, heads, overlaps);
    const gx_dim *const *at = turned->index;
    turned->body =
        gx_mul(algebra, load(work, rates, turned, at[COLUMN], work->zero),
               fade(work, load_own(work, overlaps, turned), turned, at[ROW], at[COLUMN]));
    gx_prim *inverse = invert(work, turned);

    gx_prim *solver = begin_like(work, heads, inverse);
    solver->body = gx_mul(algebra, load_own(work, inverse, solver),
                          load(work, rates, solver, solver->index[COLUMN], work->zero));
    gx_prim *faded = begin_like(work, heads, inverse);
    faded->body = fade(work, load_own(work, solver, faded), faded, NULL, faded->index[COLUMN]);
    gx_prim *fresh = multiply(work, solver, values);
    return (writes){fresh, multiply(work, faded, keys)};
}

/* The state before each chunk and after the last, as [batch, heads, chunks + 1, key, value
 * channels]. Each of its columns evolves alone, and is a row of the recurrence. */
static gx_prim *carry_states(const chunking *work, gx_prim *keys, const writes *written) {
    gx_lowering *lowering = work->lowering;
    gx_algebra *algebra = work->algebra;
    const gx_dim *heads = written->fresh->shape[GX_HEAD];
    gx_prim *kept = begin_like(work, heads, keys);
    kept->body = fade(work, load_own(work, keys, kept), kept, kept->index[ROW], work->last);
    gx_prim *added = multiply(work, transposed(work, written->fresh), kept);
    gx_prim *taken =
        written->recall ? multiply(work, transposed(work, written->recall), kept) : NULL;

    const gx_dim *split[] = {added->shape[GX_BATCH], heads, added->shape[ROW],
                             gx_dim_affine(algebra, work->chunks, 1, 1), added->shape[COLUMN]};
    const gx_dim *shape[] = {gx_dim_product(algebra, split, 3), split[3], split[4]};
    gx_prim *states = gx_lower_prim(lowering, GX_PRIM_RECURRENCE, work->type, 3, shape);
    const gx_dim *channel = states->index[2];
    const gx_dim *line[3];
    gx_dim_unflatten(algebra, states->index[0], split, 3, line);
    const gx_prim chunk = {
        .shape = {split[GX_BATCH], heads},
        .index = {line[0], line[1], gx_dim_affine(algebra, states->index[1], 1, -1)}};
    const gx_dim *before[] = {states->index[0], chunk.index[CHUNK], channel};
    const gx_expr *next =
        gx_add(algebra, fade(work, gx_expr_load(algebra, states, before), &chunk, NULL, work->last),
               load(work, added, &chunk, line[2], channel));
    if (taken) {
        gx_axis other = gx_axis_new(algebra, shape[2]);
        const gx_expr *term = gx_mul(algebra, load(work, taken, &chunk, other.index, channel),
                                     gx_lower_load_along(lowering, states, before, 2, other.index));
        next = gx_sub(algebra, next, gx_expr_reduce(algebra, GX_EXPR_ADD, other, term));
    }
    const gx_dim *past_at[] = {line[0], line[1], channel, line[2]};
    gx_prim *past = work->layer->past;
    states->body = gx_expr_branch(
        algebra, gx_expr_index_less(algebra, states->index[1], gx_dim_constant(algebra, 1)),
        past ? gx_expr_cast(algebra, work->type, gx_expr_load(algebra, past, past_at))
             : gx_expr_real(algebra, work->type, 0),
        next);
    return gx_lower_move_axis(lowering, gx_lower_reshape(lowering, states, RANK, split), 2, COLUMN);
}

static gx_prim *read_out(const chunking *work, gx_prim *keys, const writes *written,
                         gx_prim *states) {
    gx_algebra *algebra = work->algebra;
    const gx_dim *heads = gx_delta_output_heads(algebra, work->layer);
    gx_prim *all = written->fresh;
    if (written->recall) {
        gx_prim *recalled = multiply(work, written->recall, states);
        all = begin_like(work, recalled->shape[GX_HEAD], recalled);
        all->body =
            gx_sub(algebra, load_own(work, written->fresh, all), load_own(work, recalled, all));
    }
    gx_prim *queries = cut_into_chunks(work, work->layer->queries);
    gx_prim *products = multiply(work, queries, transposed(work, keys));
    gx_prim *scores = begin_like(work, heads, products);
    const gx_dim *const *at = scores->index;
    scores->body =
        where_less(work, at[COLUMN], gx_dim_affine(algebra, at[ROW], 1, 1),
                   fade(work, load_own(work, products, scores), scores, at[COLUMN], at[ROW]));
    gx_prim *old = multiply(work, queries, states);
    gx_prim *recent = multiply(work, scores, all);
    gx_prim *sum = begin_like(work, heads, recent);
    sum->body =
        gx_affine(algebra,
                  gx_add(algebra, fade(work, load_own(work, old, sum), sum, NULL, sum->index[ROW]),
                         load_own(work, recent, sum)),
                  gx_attention_scale(work->lowering, keys->shape[COLUMN]), 0);
    const gx_dim *padded[] = {sum->shape[GX_BATCH], heads,
                              gx_dim_mul(algebra, work->chunks, work->size), sum->shape[COLUMN]};
    return gx_lower_slice(work->lowering,
                          gx_lower_reshape(work->lowering, sum, GX_HEADS_RANK, padded), GX_TOKEN,
                          work->zero, work->layer->values->shape[GX_TOKEN]);
}

gx_delta_results gx_lower_delta_chunks(gx_lowering *lowering, const gx_delta_layer *layer) {
    gx_algebra *algebra = lowering->algebra;
    const gx_dim *size = gx_dim_constant(algebra, CHUNK_TOKENS);
    chunking work = {lowering,
                     algebra,
                     layer,
                     gx_computing_type(layer->queries->type),
                     gx_dim_ceil_div(algebra, layer->values->shape[GX_TOKEN], size),
                     size,
                     gx_dim_constant(algebra, 0),
                     gx_dim_constant(algebra, CHUNK_TOKENS - 1)};
    work.decays = cut_into_chunks(&work, layer->decay);
    work.spans = work.decays ? sum_spans(&work) : NULL;
    gx_prim *keys = cut_into_chunks(&work, layer->keys);
    writes written = solve_writes(&work, keys, cut_into_chunks(&work, layer->values));
    gx_prim *states = carry_states(&work, keys, &written);
    gx_prim *final =
        gx_lower_slice(lowering, states, CHUNK, work.chunks, gx_dim_constant(algebra, 1));
    const gx_dim *shape[] = {final->shape[GX_BATCH], final->shape[GX_HEAD], final->shape[ROW],
                             final->shape[COLUMN]};
    gx_prim *outputs = read_out(&work, keys, &written, states);
    return (gx_delta_results){outputs, gx_lower_reshape(lowering, final, GX_HEADS_RANK, shape)};
}
