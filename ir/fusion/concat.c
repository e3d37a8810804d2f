/* Lets the parts of a concatenation that would be stored be written straight into its buffer, and
 * read from there. One that repeats neighbouring parts of a later one, as in a dense block, is a
 * region of that one's buffer. Every element is written once, so the order of kernels stays free.
 */
#include "base/dtype.h"
#include "ir/fusion/passes.h"

/* The least share of the elements that must need no copy. */
#define LEAST_SAVING 0.25

/* What saving must pay for each launch more. */
#define ELEMENTS_PER_LAUNCH (1 << 20)

/* Bounds on the search for a buffer that has all the pieces. */
#define MAX_NESTING 2
#define MAX_ANCHORS 4

/* A stretch of the concatenation's axis. */
typedef struct piece {
    const gx_dim *start;
    const gx_dim *end;
    const gx_expr *value; /* in the concatenation's variables */
    gx_unit *unit;        /* that will hold it in place, once chosen */
} piece;

typedef struct concat {
    gx_fusion *fusion;
    gx_unit *unit;
    size_t axis;
    GX_ARRAY(piece) pieces;
} concat;

/* ---- Finding the pieces ---- */

/* The size below which `value`, a branch, chooses its first arm along `axis`; or NULL. */
static const gx_dim *seam_of(const concat *joined, const gx_expr *value, size_t axis) {
    if (value->op != GX_EXPR_BRANCH || value->operands[0]->op != GX_EXPR_NOT_NEGATIVE)
        return NULL;
    gx_algebra *algebra = joined->fusion->algebra;
    const gx_dim *index = joined->unit->prim.index[axis];
    const gx_dim *last = gx_dim_add(algebra, value->operands[0]->dim, index);
    return last->is_size && !index->is_size ? gx_dim_affine(algebra, last, 1, 1) : NULL;
}

static bool is_ordered(gx_algebra *algebra, const gx_dim *low, const gx_dim *high) {
    return gx_dim_never_negative(algebra, gx_dim_sub(algebra, high, low));
}

/* Neighbours with one value, such as the halves of a Split, are one piece. */
static void find_pieces(concat *joined, piece next) {
    gx_algebra *algebra = joined->fusion->algebra;
    const gx_dim *seam = seam_of(joined, next.value, joined->axis);
    size_t count = joined->pieces.count;
    if (seam && is_ordered(algebra, next.start, seam) && is_ordered(algebra, seam, next.end)) {
        find_pieces(joined, (piece){next.start, seam, next.value->operands[1]});
        find_pieces(joined, (piece){seam, next.end, next.value->operands[2]});
    } else if (count > 0 && joined->pieces.items[count - 1].value == next.value) {
        joined->pieces.items[count - 1].end = next.end;
    } else if (next.start != next.end) {
        GX_PUSH(joined->fusion->arena, joined->pieces, next);
    }
}

/* Kernels that write neighbouring pieces must not share a vector. */
static bool is_aligned(const concat *joined) {
    const gx_unit *unit = joined->unit;
    const gx_dim *strides[GX_MAX_PRIM_RANK];
    gx_unit_strides(joined->fusion, unit, strides);
    for (size_t i = 0; i < joined->pieces.count; i++) {
        const gx_dim *end =
            gx_dim_mul(joined->fusion->algebra, joined->pieces.items[i].end, strides[joined->axis]);
        if (gx_dim_divisor(end) % gx_vector_lanes(unit->layout.stored) != 0)
            return false;
    }
    return true;
}

static bool find_concat(concat *joined) {
    const gx_unit *unit = joined->unit;
    const gx_expr *body = unit->parts[GX_PART_BODY];
    if (unit->prim.kind != GX_PRIM_MAP || unit->is_constant || unit->in_place.state ||
        unit->siblings.leader || unit->layout.dropped != 0)
        return false;
    while (joined->axis < unit->prim.rank && !seam_of(joined, body, joined->axis))
        joined->axis++;
    if (joined->axis == unit->prim.rank || gx_survey_unit(joined->fusion, unit).folds.count > 0)
        return false;
    const gx_dim *zero = gx_dim_constant(joined->fusion->algebra, 0);
    find_pieces(joined, (piece){zero, unit->prim.shape[joined->axis], body});
    return joined->pieces.count > 1;
}

/* ---- What can hold a piece ---- */

static const gx_dim *length_of(const concat *joined, const piece *part) {
    return gx_dim_sub(joined->fusion->algebra, part->end, part->start);
}

/* The load of `holder` that would give the piece; NULL if it has another shape. */
static const gx_expr *load_as_piece(const concat *joined, const piece *part, gx_unit *holder) {
    const gx_prim *prim = &joined->unit->prim;
    const gx_dim *at[GX_MAX_PRIM_RANK];
    if (holder->prim.rank != prim->rank)
        return NULL;
    for (size_t i = 0; i < prim->rank; i++) {
        bool is_cut = i == joined->axis;
        if (holder->prim.shape[i] != (is_cut ? length_of(joined, part) : prim->shape[i]))
            return NULL;
        at[i] = is_cut ? gx_dim_sub(joined->fusion->algebra, prim->index[i], part->start)
                       : prim->index[i];
    }
    return gx_unit_load(joined->fusion, holder, at);
}

/* Axes of one element may be anywhere in the order. */
static bool is_stored_alike(const gx_unit *unit, const gx_unit *whole) {
    gx_axis_set axes = gx_unit_all_axes(unit);
    size_t next = 0;
    for (size_t i = 0; i < unit->prim.rank; i++) {
        if (!gx_axis_set_has(axes, unit->layout.order[i]))
            continue;
        while (!gx_axis_set_has(axes, whole->layout.order[next]))
            next++;
        if (whole->layout.order[next++] != unit->layout.order[i])
            return false;
    }
    return unit->layout.stored == whole->layout.stored && unit->layout.dropped == 0 &&
           unit->layout.is_rounded == whole->layout.is_rounded;
}

/* The unit of which the piece is all, or NULL. */
static gx_unit *whole_source(const concat *joined, const piece *part) {
    gx_unit *source = part->value->op == GX_EXPR_LOAD ? gx_loaded_unit(part->value) : NULL;
    return source && load_as_piece(joined, part, source) == part->value ? source : NULL;
}

/* The same, if it lies as the concatenation does. */
static gx_unit *source_of(const concat *joined, const piece *part) {
    gx_unit *source = whole_source(joined, part);
    return source && is_stored_alike(source, joined->unit) ? source : NULL;
}

static bool can_move(const gx_unit *unit) {
    return gx_unit_is_optional(unit) && !unit->is_constant && !unit->sharing.whole &&
           (unit->prim.kind == GX_PRIM_MAP || unit->product);
}

/* ---- Before inlining ---- */

/* Whether most pieces are results of convolutions, which all lie alike, and the others are maps. */
static bool joins_convolutions(const concat *joined) {
    size_t convolutions = 0;
    for (size_t i = 0; i < joined->pieces.count; i++) {
        const piece *part = &joined->pieces.items[i];
        const gx_unit *source = whole_source(joined, part);
        if (!source || !can_move(source) || source->prim.type != joined->unit->prim.type ||
            gx_dim_divisor(part->end) % gx_vector_lanes(source->prim.type) != 0)
            return false;
        convolutions +=
            source->product ? source->product->matmul.is_convolution : source->sharing.is_expected;
    }
    return 2 * convolutions >= joined->pieces.count;
}

/* A concatenation that costs nothing is quicker to read than a choice among its parts. */
void gx_fusion_expect_concats(gx_fusion *fusion) {
    for (size_t i = 0; i < fusion->units.count; i++) {
        concat joined = {.fusion = fusion, .unit = fusion->units.items[i]};
        if (!gx_unit_is_optional(joined.unit) || !find_concat(&joined) ||
            !joins_convolutions(&joined))
            continue;
        joined.unit->sharing.is_expected = true;
        for (size_t j = 0; j < joined.pieces.count; j++)
            whole_source(&joined, &joined.pieces.items[j])->sharing.is_expected = true;
    }
}

/* ---- Placing ---- */

/* The element `distance` along the axis from `origin`, which is NULL for the first. */
static const gx_dim **shifted(const concat *joined, const gx_dim *const *origin,
                              const gx_dim *distance) {
    gx_algebra *algebra = joined->fusion->algebra;
    size_t rank = joined->unit->prim.rank;
    const gx_dim **start = GX_NEW_ARRAY(joined->fusion->arena, const gx_dim *, rank);
    for (size_t i = 0; i < rank; i++)
        start[i] = origin ? origin[i] : gx_dim_constant(algebra, 0);
    start[joined->axis] = gx_dim_add(algebra, start[joined->axis], distance);
    return start;
}

static void place(gx_fusion *fusion, gx_unit *unit, gx_unit *whole, const gx_dim *const *start) {
    unit->sharing.whole = whole;
    unit->sharing.start = start;
    GX_PUSH(fusion->arena, whole->sharing.parts, unit);
}

/* The body stays, to say which kernels its readers wait for. */
static void assemble(const concat *joined) {
    gx_algebra *algebra = joined->fusion->algebra;
    gx_unit *unit = joined->unit;
    const gx_expr *body = NULL;
    for (size_t i = joined->pieces.count; i-- > 0;) {
        const piece *part = &joined->pieces.items[i];
        const gx_expr *is_own =
            gx_expr_index_less(algebra, unit->prim.index[joined->axis], part->end);
        const gx_expr *load = load_as_piece(joined, part, part->unit);
        body = body ? gx_expr_branch(algebra, is_own, load, body) : load;
    }
    unit->parts[GX_PART_BODY] = body;
    unit->sharing.is_assembled = true;
    gx_unit_absorb(joined->fusion, joined->pieces.items[joined->pieces.count - 1].unit, unit);
}

/* The unit that lies at `start` in `whole` and is the piece, or a map that computes the same. */
static gx_unit *find_placed(const concat *joined, const piece *part, const gx_unit *whole,
                            const gx_dim *const *start) {
    for (size_t i = 0; i < whole->sharing.parts.count; i++) {
        gx_unit *placed = whole->sharing.parts.items[i];
        bool is_there = placed != joined->unit;
        for (size_t axis = 0; axis < whole->prim.rank; axis++)
            is_there &= placed->sharing.start[axis] == start[axis];
        const gx_expr *load = is_there ? load_as_piece(joined, part, placed) : NULL;
        if (load && (load == part->value ||
                     (!placed->original && placed->prim.type == joined->unit->prim.type &&
                      !placed->product && gx_load_expand(joined->fusion, load) == part->value)))
            return placed;
    }
    return NULL;
}

/* Whether all pieces already lie side by side, round the one that `anchor` is. */
static bool try_as_region(concat *joined, const piece *anchor) {
    const gx_unit *source = source_of(joined, anchor);
    gx_unit *whole = source ? source->sharing.whole : NULL;
    if (!whole || !can_move(joined->unit) || !is_stored_alike(joined->unit, whole))
        return false;
    const gx_dim **origin = shifted(joined, source->sharing.start,
                                    gx_dim_affine(joined->fusion->algebra, anchor->start, -1, 0));
    for (size_t i = 0; i < joined->pieces.count; i++) {
        piece *part = &joined->pieces.items[i];
        part->unit = find_placed(joined, part, whole, shifted(joined, origin, part->start));
        if (!part->unit)
            return false;
    }
    place(joined->fusion, joined->unit, whole, origin);
    return true;
}

/* A long Concat is lowered as a tree, whose branches differ from those of a longer one. */
static void find_leaves(concat *leaves, const piece *part, int levels) {
    const gx_unit *source = whole_source(leaves, part);
    concat inner = {leaves->fusion, leaves->unit, leaves->axis};
    if (levels > 0 && source && source->prim.kind == GX_PRIM_MAP && can_move(source) &&
        source->prim.type == leaves->unit->prim.type)
        find_pieces(&inner,
                    (piece){part->start, part->end, gx_load_expand(leaves->fusion, part->value)});
    if (inner.pieces.count < 2)
        GX_PUSH(leaves->fusion->arena, leaves->pieces, *part);
    for (size_t i = 0; inner.pieces.count >= 2 && i < inner.pieces.count; i++)
        find_leaves(leaves, &inner.pieces.items[i], levels - 1);
}

static bool try_sharing(concat *joined) {
    concat leaves = {joined->fusion, joined->unit, joined->axis};
    for (size_t i = 0; i < joined->pieces.count; i++)
        find_leaves(&leaves, &joined->pieces.items[i], MAX_NESTING);
    for (size_t i = 0; i < leaves.pieces.count && i < MAX_ANCHORS; i++) {
        if (try_as_region(&leaves, &leaves.pieces.items[i])) {
            *joined = leaves;
            return true;
        }
    }
    return false;
}

/* A map that computes a piece which no unit can give in place. */
static gx_unit *copy_piece(const concat *joined, const piece *part) {
    gx_fusion *fusion = joined->fusion;
    const gx_prim *prim = &joined->unit->prim;
    const gx_dim *dims[GX_MAX_PRIM_RANK];
    for (size_t i = 0; i < prim->rank; i++)
        dims[i] = i == joined->axis ? length_of(joined, part) : prim->shape[i];
    gx_unit *copy = gx_unit_new(fusion, prim->type, prim->rank, dims);
    const gx_rewrite rewrite = {prim->rank, prim->index,
                                shifted(joined, copy->prim.index, part->start)};
    copy->parts[GX_PART_BODY] = gx_expr_rewrite(fusion->algebra, part->value, &rewrite);
    copy->layout = joined->unit->layout;
    gx_unit_absorb(fusion, copy, joined->unit);
    return copy;
}

/* Chooses the units that move into the buffer, and says whether that saves enough. */
static bool choose_movers(concat *joined) {
    gx_fusion *fusion = joined->fusion;
    size_t chosen = ++fusion->mark;
    double saved = 0;
    double launches = -1;
    for (size_t i = 0; i < joined->pieces.count; i++) {
        piece *part = &joined->pieces.items[i];
        gx_unit *source = source_of(joined, part);
        part->unit = source && can_move(source) && source->mark != chosen ? source : NULL;
        if (part->unit) {
            source->mark = chosen;
            saved += gx_typical_elements(fusion, source);
        } else {
            launches++;
        }
    }
    return saved >= launches * ELEMENTS_PER_LAUNCH &&
           saved >= LEAST_SAVING * gx_typical_elements(fusion, joined->unit);
}

static bool try_moving_parts(concat *joined) {
    if (!choose_movers(joined))
        return false;
    const gx_sharing *own = &joined->unit->sharing;
    for (size_t i = 0; i < joined->pieces.count; i++) {
        piece *part = &joined->pieces.items[i];
        part->unit = part->unit ? part->unit : copy_piece(joined, part);
        place(joined->fusion, part->unit, own->whole ? own->whole : joined->unit,
              shifted(joined, own->start, part->start));
    }
    return true;
}

/* It works backward, so that a concatenation has its own place before its parts get theirs. */
void gx_fusion_assemble_concats(gx_fusion *fusion) {
    for (size_t i = fusion->units.count; i-- > 0;) {
        concat joined = {.fusion = fusion, .unit = fusion->units.items[i]};
        if (find_concat(&joined) && is_aligned(&joined) &&
            (try_sharing(&joined) || try_moving_parts(&joined)))
            assemble(&joined);
    }
}
