/* Splits long folds that run across memory, as those of a group norm or a global pool do on a
 * channels-last image. A row's elements are then far apart, or in short *runs*, such as a group's
 * channels. One kernel folds each channel over a chunk of pixels, with coalesced loads, and the row
 * folds those *partials*.
 *
 * A variance needs no second pass over the image. With n, m and M2 as a chunk's count, mean and
 * sum of (x - m)^2, the sum of (x - mean)^2 is that of M2 + n * (m - mean)^2: nothing cancels. Nor
 * does a Softmax: with p as a chunk's peak, the sum of exp(x - c) is that of exp(p - c) * its own.
 */
#include "base/dtype.h"
#include "ir/fusion/passes.h"

#include <math.h>

/* Up to this many elements in all, the launches would cost more than they save. */
#define SMALL_IMAGE (1 << 18)

/* One kernel keeps rows of this length in registers: where neighbouring rows are adjacent, and
 * where they have runs that fill a sector of memory with vectors. */
#define RESIDENT_COLUMN 512
#define RESIDENT_RUNS 16384
#define SECTOR_BITS 256
#define LEAST_LANES 4

/* A long row in one piece is taken for runs of this length, unless its partials would be many. */
#define WHOLE_ROW_RUN 64
#define LONGEST_WHOLE_ROW (1 << 23)

/* So many partials of one column take long to fold, so chunks are then this much longer. */
#define MANY_CHUNKS 2048
#define LONGER_CHUNKS 4

#define FEWEST_PIXELS 32
#define ROWS_TO_FILL_DEVICE 32768
#define MOST_FOLDS 4
#define MOST_STATISTICS 4

/* A unit of partials. Folds of the same terms share it, and their loops. */
struct gx_partial {
    gx_unit *unit;
    gx_axis within;       /* a chunk */
    gx_axis across;       /* a row's partials */
    const gx_unit *total; /* the first unit to fold them */
};

typedef struct splitter {
    gx_fusion *fusion;
    gx_partials *made;
    gx_unit *unit;
    gx_survey survey;
    int64_t run;
} splitter;

/* The x - c of a sum of (x - c)^2 or of exp(x - c), in which c is the same throughout; else NULL.
 */
static const gx_expr *deviation_in(gx_algebra *algebra, const gx_expr *fold) {
    const gx_expr *term = fold->operands[0];
    bool is_square = term->op == GX_EXPR_MUL && term->operands[0] == term->operands[1];
    if (fold->fold != GX_EXPR_ADD || !gx_dtype_is_float(fold->type) ||
        (!is_square && term->op != GX_EXPR_EXP))
        return NULL;
    const gx_expr *deviation = term->operands[0];
    return deviation->op == GX_EXPR_SUB &&
                   !gx_expr_uses(algebra, deviation->operands[1], fold->axis.index)
               ? deviation
               : NULL;
}

/* What partials are folded from. */
static const gx_expr *term_of(gx_algebra *algebra, const gx_expr *fold) {
    const gx_expr *deviation = deviation_in(algebra, fold);
    return deviation ? deviation->operands[0] : fold->operands[0];
}

/* ---- Deciding ---- */

/* Of the loads that move with the fold. An embedding's token ids, for one, do not. */
static const gx_use *main_use_along(gx_fusion *fusion, const gx_survey *term, gx_axis axis) {
    gx_survey moving = {0};
    for (size_t i = 0; i < term->uses.count; i++)
        if (gx_expr_uses(fusion->algebra, term->uses.items[i].load, axis.index))
            GX_PUSH(fusion->arena, moving.uses, term->uses.items[i]);
    return gx_main_use(fusion, &moving);
}

/* The length of the fold's runs in memory, if another row's run follows each; else 0. */
static int64_t find_run(gx_fusion *fusion, const gx_unit *unit, const gx_expr *fold,
                        const gx_expr *load) {
    gx_algebra *algebra = fusion->algebra;
    const gx_dim *offset = gx_unit_offset(fusion, gx_loaded_unit(load), load->coordinates);
    int64_t run = 1;
    for (size_t i = 0; i < offset->term_count; i++) {
        const gx_term *term = &offset->terms[i];
        const gx_atom *atom = term->factors[0];
        if (term->coefficient == 1 && term->factor_count == 1 && atom->kind == GX_ATOM_MOD &&
            atom->left == fold->axis.index && gx_dim_is_constant(atom->right, NULL))
            run = atom->right->constant;
    }
    if (gx_dim_divisor(fold->axis.extent) % run != 0)
        return 0;
    for (size_t axis = 0; axis < unit->prim.rank; axis++) {
        const gx_dim *index = unit->prim.index[axis];
        const gx_dim *first = gx_dim_at(algebra, offset, index, gx_dim_constant(algebra, 0));
        const gx_dim *second = gx_dim_at(algebra, offset, index, gx_dim_constant(algebra, 1));
        if (gx_dim_is(gx_dim_sub(algebra, second, first), run))
            return run;
    }
    return 0;
}

/* The mean and the variance of a few long rows share a pass this way too, as in a norm with one
 * group. It may record a guard. */
static bool is_whole_row_moment(gx_fusion *fusion, const gx_unit *unit, const gx_expr *fold) {
    gx_algebra *algebra = fusion->algebra;
    const gx_expr *load = term_of(algebra, fold);
    if (!unit->reduction.needs_partials || fold->fold != GX_EXPR_ADD || load->op != GX_EXPR_LOAD ||
        fold->operands[0]->op == GX_EXPR_EXP ||
        gx_dim_divisor(fold->axis.extent) % WHOLE_ROW_RUN != 0)
        return false;
    const gx_dim *offset = gx_unit_offset(fusion, gx_loaded_unit(load), load->coordinates);
    return !gx_dim_uses(algebra, gx_dim_sub(algebra, offset, fold->axis.index), fold->axis.index) &&
           gx_dim_is_small(algebra, fold->axis.extent, LONGEST_WHOLE_ROW);
}

/* Sets `run`, and says whether all folds can be split alike and that pays. It may record guards. */
static bool should_split(splitter *pass, const gx_map_form *form) {
    gx_fusion *fusion = pass->fusion;
    gx_algebra *algebra = fusion->algebra;
    const gx_dim *length = form->survey.folds.items[0]->axis.extent;
    size_t bits = 0;
    for (size_t i = 0; i < form->survey.folds.count; i++) {
        const gx_expr *fold = form->survey.folds.items[i];
        gx_survey term = gx_survey_expr(fusion, term_of(algebra, fold));
        const gx_use *use = main_use_along(fusion, &term, fold->axis);
        int64_t run = use && !term.has_loops ? find_run(fusion, pass->unit, fold, use->load) : 0;
        if (run == 0 && use && is_whole_row_moment(fusion, pass->unit, fold))
            run = WHOLE_ROW_RUN;
        if (run == 0 || fold->axis.extent != length || (i > 0 && run != pass->run))
            return false;
        pass->run = run;
        bits = gx_dtype_bits(gx_loaded_unit(use->load)->layout.stored);
    }
    int64_t run = pass->run;
    int64_t longest = run == 1 ? RESIDENT_COLUMN : run * FEWEST_PIXELS;
    if (run % LEAST_LANES == 0 && run * (int64_t)bits >= SECTOR_BITS && longest < RESIDENT_RUNS)
        longest = RESIDENT_RUNS;
    const gx_dim *rows = gx_unit_extent(fusion, pass->unit, form->rows);
    if (fusion->policy->evaluates_tiles && run == 1 && gx_dim_at_most(algebra, rows, LEAST_LANES))
        return false; /* the CPU's lanes then go along each row */
    if (!gx_dim_is_large(algebra, length, longest) ||
        !gx_dim_is_large(algebra, gx_dim_mul(algebra, rows, length), SMALL_IMAGE))
        return false;
    bool has_one_pass = form->survey.folds.count == 1 && form->columns == 0 &&
                        !deviation_in(algebra, form->survey.folds.items[0]);
    return run > 1 || !has_one_pass || gx_dim_is_small(algebra, rows, ROWS_TO_FILL_DEVICE - 1);
}

/* ---- Splitting one fold ---- */

/* The axes of a fold's partials: its chunks, the axes of its rows, and the places in a run. */
typedef struct chunking {
    gx_axis axes[GX_MAX_PRIM_RANK];
    size_t count;
    const gx_dim *pixels;
    const gx_dim *length; /* of a chunk */
} chunking;

/* A length that divides the pixels spares the last chunk its mask. */
static int64_t chunk_length(const gx_dim *pixels, int64_t most) {
    if (gx_dim_is_constant(pixels, NULL) && pixels->constant < most)
        return pixels->constant;
    for (int64_t length = most; 2 * length >= most; length--)
        if (gx_dim_divisor(pixels) % length == 0)
            return length;
    return most;
}

static chunking chunk(const splitter *pass, const gx_expr *fold, const gx_expr *term) {
    gx_algebra *algebra = pass->fusion->algebra;
    const gx_dim *run = gx_dim_constant(algebra, pass->run);
    chunking cut = {.pixels = gx_dim_div(algebra, fold->axis.extent, run)};
    int64_t most = pass->fusion->policy->partial_length;
    if (pass->run == 1 && pass->fusion->policy->shares_work &&
        gx_dim_is_constant(cut.pixels, NULL) && cut.pixels->constant >= most * MANY_CHUNKS)
        most *= LONGER_CHUNKS;
    cut.length = gx_dim_constant(algebra, chunk_length(cut.pixels, most));
    cut.axes[0] = gx_axis_new(algebra, gx_dim_ceil_div(algebra, cut.pixels, cut.length));
    cut.count = 1 + gx_unit_axes_in(pass->fusion, pass->unit, term, cut.axes + 1);
    cut.axes[cut.count++] = gx_axis_new(algebra, run);
    return cut;
}

static bool has_whole_chunks(gx_algebra *algebra, const chunking *cut) {
    return gx_dim_is(gx_dim_mod(algebra, cut->pixels, cut->length), 0);
}

/* The number of pixels in a chunk. */
static const gx_expr *count_of(gx_algebra *algebra, const chunking *cut, gx_dtype type) {
    const gx_dim *rest =
        gx_dim_sub(algebra, cut->pixels, gx_dim_mul(algebra, cut->axes[0].index, cut->length));
    return gx_expr_index(algebra, type,
                         has_whole_chunks(algebra, cut) ? cut->length
                                                        : gx_dim_min(algebra, cut->length, rest));
}

/* `term`, which is in the variable of `fold`, folded over a chunk. Past the end it is computed at
 * the last pixel and then dropped, so that no load waits for a branch. */
static const gx_expr *fold_chunk(gx_algebra *algebra, const chunking *cut, const gx_expr *fold,
                                 const gx_expr *term, gx_axis within) {
    gx_axis run = cut->axes[cut->count - 1];
    const gx_dim *pixel =
        gx_dim_add(algebra, gx_dim_mul(algebra, cut->axes[0].index, cut->length), within.index);
    const gx_expr *exists = gx_expr_integer(algebra, GX_BOOL, true);
    if (!has_whole_chunks(algebra, cut)) {
        exists = gx_expr_index_less(algebra, pixel, cut->pixels);
        pixel = gx_dim_min(algebra, pixel, gx_dim_affine(algebra, cut->pixels, 1, -1));
    }
    term = gx_expr_at(algebra, term, fold->axis.index,
                      gx_dim_add(algebra, gx_dim_mul(algebra, pixel, run.extent), run.index));
    return gx_expr_reduce(
        algebra, fold->fold, within,
        gx_expr_select(algebra, exists, term, gx_expr_identity(algebra, fold->fold, fold->type)));
}

static const gx_expr *load_partial(gx_fusion *fusion, gx_unit *partials, const chunking *cut) {
    const gx_dim *at[GX_MAX_PRIM_RANK] = {0};
    for (size_t i = 0; i < cut->count; i++)
        at[i] = cut->axes[i].index;
    return gx_unit_load(fusion, partials, at);
}

static gx_unit *outline(const splitter *pass, const gx_expr *expr, const gx_axis *axes,
                        size_t count, const gx_expr **load) {
    gx_unit *unit = gx_unit_outline(pass->fusion, expr, axes, count, load);
    gx_unit_credit(unit, pass->unit);
    gx_unit_absorb(pass->fusion, unit, pass->unit);
    unit->reduction.has_folds = true;
    return unit;
}

static gx_unit *store_partials(const splitter *pass, const chunking *cut, const gx_expr *partial) {
    const gx_expr *load;
    gx_unit *unit = outline(pass, partial, cut->axes, cut->count, &load);
    gx_unit_follow_main_input(pass->fusion, unit);
    unit->reduction.is_partial = true;
    return unit;
}

/* A loop over a row's partials. They exist for every row, so it needs no branch round it. */
static gx_axis loop_across(const splitter *pass, const chunking *cut) {
    gx_fusion *fusion = pass->fusion;
    gx_axis across = gx_axis_new(fusion->algebra,
                                 gx_dim_affine(fusion->algebra, cut->axes[0].extent, pass->run, 0));
    gx_table_put_by_address(&fusion->safe_folds, fusion->arena, across.index, pass->unit);
    return across;
}

static struct gx_partial find_partials(const splitter *pass, const chunking *cut,
                                       const gx_expr *fold, const gx_expr *term) {
    gx_fusion *fusion = pass->fusion;
    for (size_t i = pass->made->count, tried = 0; i-- > 0 && tried++ < MOST_FOLDS;) {
        struct gx_partial known = pass->made->items[i];
        bool fits = known.unit->prim.rank == cut->count && known.within.extent == cut->length;
        for (size_t axis = 0; fits && axis < cut->count; axis++)
            fits = known.unit->prim.shape[axis] == cut->axes[axis].extent;
        if (fits && gx_load_expand(fusion, load_partial(fusion, known.unit, cut)) ==
                        fold_chunk(fusion->algebra, cut, fold, term, known.within))
            return known;
    }
    struct gx_partial fresh = {.within = gx_axis_new(fusion->algebra, cut->length),
                               .across = loop_across(pass, cut),
                               .total = pass->unit};
    fresh.unit =
        store_partials(pass, cut, fold_chunk(fusion->algebra, cut, fold, term, fresh.within));
    GX_PUSH(fusion->arena, *pass->made, fresh);
    return fresh;
}

static const gx_expr *fold_across(gx_algebra *algebra, const chunking *cut, gx_expr_op fold,
                                  const gx_expr *partial, gx_axis across) {
    gx_axis run = cut->axes[cut->count - 1];
    const gx_dim *from[] = {cut->axes[0].index, run.index};
    const gx_dim *to[] = {gx_dim_div(algebra, across.index, run.extent),
                          gx_dim_mod(algebra, across.index, run.extent)};
    const gx_rewrite rewrite = {.count = GX_COUNT(from), .from = from, .to = to};
    return gx_expr_reduce(algebra, fold, across, gx_expr_rewrite(algebra, partial, &rewrite));
}

/* (value - sum / count)^2. */
static const gx_expr *squared_distance(gx_algebra *algebra, const gx_expr *value,
                                       const gx_expr *sum, const gx_expr *count) {
    const gx_expr *share =
        gx_expr_binary(algebra, GX_EXPR_DIV, gx_expr_real(algebra, sum->type, 1), count);
    const gx_expr *mean = gx_expr_binary(algebra, GX_EXPR_MUL, sum, share);
    const gx_expr *distance = gx_expr_binary(algebra, GX_EXPR_SUB, value, mean);
    return gx_expr_binary(algebra, GX_EXPR_MUL, distance, distance);
}

/* A chunk's share of the sum of exp(term - center). An infinite peak is not subtracted. */
static const gx_expr *share_of_exponentials(const splitter *pass, const chunking *cut,
                                            const gx_expr *fold, const gx_expr *peak,
                                            const gx_expr *center) {
    gx_algebra *algebra = pass->fusion->algebra;
    const gx_expr *own = gx_load_expand(pass->fusion, peak);
    const gx_expr *is_finite =
        gx_expr_binary(algebra, GX_EXPR_LESS, gx_expr_unary(algebra, GX_EXPR_ABS, own),
                       gx_expr_real(algebra, own->type, INFINITY));
    own = gx_expr_select(algebra, is_finite, own, gx_expr_real(algebra, own->type, 0));
    const gx_expr *term = gx_expr_unary(
        algebra, GX_EXPR_EXP, gx_expr_binary(algebra, GX_EXPR_SUB, term_of(algebra, fold), own));
    gx_unit *sums = store_partials(
        pass, cut, fold_chunk(algebra, cut, fold, term, gx_axis_new(algebra, cut->length)));
    return gx_expr_binary(
        algebra, GX_EXPR_MUL, load_partial(pass->fusion, sums, cut),
        gx_expr_unary(algebra, GX_EXPR_EXP, gx_expr_binary(algebra, GX_EXPR_SUB, peak, center)));
}

static const gx_expr *split_fold(void *context, const gx_expr *fold) {
    const splitter *pass = context;
    gx_fusion *fusion = pass->fusion;
    gx_algebra *algebra = fusion->algebra;
    bool is_shared = false;
    for (size_t i = 0; fold->op == GX_EXPR_REDUCE && i < pass->survey.folds.count; i++)
        is_shared |= pass->survey.folds.items[i]->axis.index == fold->axis.index;
    if (!is_shared)
        return fold;
    const gx_expr *term = term_of(algebra, fold);
    chunking cut = chunk(pass, fold, term);
    const gx_expr *deviation = deviation_in(algebra, fold);
    bool is_exponential = deviation && fold->operands[0]->op == GX_EXPR_EXP;
    struct gx_partial sums = find_partials(
        pass, &cut, is_exponential ? gx_expr_reduce(algebra, GX_EXPR_MAX, fold->axis, term) : fold,
        term);
    const gx_expr *sum = load_partial(fusion, sums.unit, &cut);
    if (!deviation)
        return fold_across(algebra, &cut, fold->fold, sum, sums.across);

    /* A mean that is a unit of its own is computed again, so that both can share a kernel. */
    const gx_expr *center = deviation->operands[1];
    gx_survey loads = gx_survey_expr(fusion, center);
    for (size_t i = 0; i < loads.uses.count; i++) {
        const gx_use *use = &loads.uses.items[i];
        if (gx_loaded_unit(use->load) == sums.total && !use->is_guarded)
            center = gx_expr_replace(fusion, center, use->load, gx_load_expand(fusion, use->load));
    }
    if (is_exponential)
        return fold_across(algebra, &cut, GX_EXPR_ADD,
                           share_of_exponentials(pass, &cut, fold, sum, center),
                           loop_across(pass, &cut));
    const gx_expr *count = count_of(algebra, &cut, fold->type);
    const gx_expr *square = squared_distance(algebra, term, gx_load_expand(fusion, sum), count);
    gx_unit *squares = store_partials(
        pass, &cut, fold_chunk(algebra, &cut, fold, square, gx_axis_new(algebra, cut.length)));
    const gx_expr *between =
        gx_expr_binary(algebra, GX_EXPR_MUL, count, squared_distance(algebra, center, sum, count));
    return fold_across(
        algebra, &cut, GX_EXPR_ADD,
        gx_expr_binary(algebra, GX_EXPR_ADD, load_partial(fusion, squares, &cut), between),
        loop_across(pass, &cut));
}

static void split_folds(splitter pass, gx_unit *unit) {
    pass.unit = unit;
    pass.survey = gx_survey_unit(pass.fusion, unit);
    const gx_rewrite rewrite = {.replace = split_fold, .context = &pass};
    gx_unit_rewrite(pass.fusion, unit, &rewrite);
    unit->reduction.has_folds = unit->reduction.has_partials = pass.survey.folds.count > 0;
    unit->reduction.needs_partials = false;
}

/* ---- Taking a norm's statistics out of the map that applies them ---- */

/* An expression of nothing but folds and constants. */
typedef struct statistic {
    const gx_expr *expr;
    bool has_fold;
    bool is_applied; /* to something that is no statistic */
} statistic;

typedef struct statistic_finder {
    const splitter *pass;
    GX_ARRAY(statistic) found; /* each after its parts */
} statistic_finder;

static statistic *statistic_of(const statistic_finder *finder, const gx_expr *expr) {
    for (size_t i = 0; i < finder->found.count; i++)
        if (finder->found.items[i].expr == expr)
            return &finder->found.items[i];
    return NULL;
}

static void note_statistic(void *context, const gx_expr *expr) {
    statistic_finder *finder = context;
    statistic own = {expr};
    bool is_statistic = expr->op != GX_EXPR_LOAD && expr->op != GX_EXPR_FAULT &&
                        expr->op != GX_EXPR_REDUCE && (!expr->dim || expr->dim->is_size);
    for (size_t i = 0; i < expr->operand_count; i++) {
        const statistic *part = statistic_of(finder, expr->operands[i]);
        is_statistic &= part != NULL;
        own.has_fold |= part && part->has_fold;
    }
    for (size_t i = 0; i < finder->pass->survey.folds.count; i++)
        if (finder->pass->survey.folds.items[i] == expr)
            is_statistic = own.has_fold = true;
    if (is_statistic)
        GX_PUSH(finder->pass->fusion->arena, finder->found, own);
    for (size_t i = 0; i < expr->operand_count && !is_statistic; i++) {
        statistic *part = statistic_of(finder, expr->operands[i]);
        if (part)
            part->is_applied = true;
    }
}

static void store_statistics(const splitter *pass) {
    gx_fusion *fusion = pass->fusion;
    const gx_expr **body = &pass->unit->parts[GX_PART_BODY];
    statistic_finder finder = {pass};
    gx_expr_visit(fusion->algebra, *body, note_statistic, &finder);
    for (size_t i = finder.found.count, stored = 0; i-- > 0 && stored < MOST_STATISTICS;) {
        statistic each = finder.found.items[i];
        if (!each.has_fold || !each.is_applied)
            continue;
        gx_axis axes[GX_MAX_PRIM_RANK] = {{0}};
        const gx_expr *load;
        size_t count = gx_unit_axes_in(fusion, pass->unit, each.expr, axes);
        split_folds(*pass, outline(pass, each.expr, axes, count, &load));
        *body = gx_expr_replace(fusion, *body, each.expr, load);
        stored++;
    }
}

bool gx_split_folds_across(gx_fusion *fusion, gx_partials *made, gx_unit *unit) {
    if (fusion->policy->partial_length == 0 || unit->is_constant ||
        unit->prim.kind != GX_PRIM_MAP || unit->prim.rank + 2 > GX_MAX_PRIM_RANK ||
        unit->sources.count + 2 * MOST_FOLDS + MOST_STATISTICS >= fusion->policy->max_slots)
        return false;
    gx_map_form form = gx_map_form_of(fusion, unit);
    splitter pass = {fusion, made, unit, form.survey};
    if (!form.has_folds || form.survey.folds.count > MOST_FOLDS || !should_split(&pass, &form))
        return false;
    if (form.columns != 0)
        store_statistics(&pass);
    split_folds(pass, unit);
    return true;
}
