/* What the files that prepare attention's scores share. A *table* holds a part of a score over just
 * the axes that it depends on, and serves every layer that has the same part. */
#ifndef GX_IR_FUSION_SCORES_H
#define GX_IR_FUSION_SCORES_H

#include "ir/fusion/passes.h"

/* A table's lines along a constant number of keys start at multiples of this many elements. */
#define GX_SCORE_LINE_ALIGNMENT 8

typedef struct gx_scores {
    gx_fusion *fusion;
    gx_unit *attention; /* the one at hand, whose loops are not flattened yet */
    bool may_add_tables;

    /* The keys of the latest summary. A later layer on as many shares it, however few its queries.
     */
    const gx_dim *summarised_keys;
    gx_table variables; /* by place and extent, so that equal tables have the same body */
    gx_table tables;    /* by body */
    gx_table masks;     /* the constants that have been searched for a hiding value */
} gx_scores;

static inline gx_axis gx_scores_key(const gx_scores *scores) {
    return scores->attention->product->attention.key;
}

/* Whether `expr` is a positive constant that float32 holds with all its precision. */
bool gx_score_is_factor(const gx_expr *expr);

/* A sum that leaves out a constant zero, since a score's sign of zero does not matter. */
const gx_expr *gx_score_sum(gx_algebra *algebra, const gx_expr *left, const gx_expr *right);

/* ---- score_tables.c ---- */

/* False for a decode step, even where its heads share their keys. */
bool gx_scores_have_many_queries(const gx_scores *scores);

/* Whether the attention is large enough to pay for a launch. It may record a guard. */
bool gx_scores_are_many(const gx_scores *scores);

/* Typically: how many scores there are, and for how many queries `expr` is the same. */
double gx_scores_count(const gx_scores *scores);
double gx_scores_repeat(const gx_scores *scores, const gx_expr *expr);

bool gx_scores_use_rows(const gx_scores *scores, const gx_expr *expr);

/* Whether a table of `expr` would be made once, at set-up. */
bool gx_scores_have_constant_table(const gx_scores *scores, const gx_expr *expr);

/* The same axis for the same `place` and `extent`. Tables use the places from 0 upward. */
gx_axis gx_scores_axis(gx_scores *scores, int64_t place, const gx_dim *extent);

/* The load that equals `expr`, from a table whose innermost axis is `last`. */
const gx_expr *gx_scores_table(gx_scores *scores, const gx_expr *expr, gx_axis last, gx_dtype type);

/* The same for one whose lines run along the keys. */
const gx_expr *gx_scores_line(gx_scores *scores, const gx_expr *expr, gx_dtype type);

/* ---- masks.c ---- */

/* Sets the parts that make the key range, from the score. */
void gx_scores_take_out_mask(gx_scores *scores);

#endif
