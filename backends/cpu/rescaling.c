#include "backends/cpu/rescaling.h"

#include "backends/cpu/epilogue.h"
#include "base/dtype.h"
#include "ir/analysis/levels.h"

#include <math.h>

/* Whole numbers up to this size, and sums of a few, are exact as floats. */
#define SMALL_INTEGER 65536

/* ---- Following the sum through its epilogue ---- */

typedef struct stage {
    const gx_expr *factor;
    const gx_expr *addend; /* NULL for none */
    float low;
    float high;
} stage;

/* The expression `at`, in terms of the sum. */
typedef struct formula {
    const gx_expr *at;
    const gx_expr *offset;
    size_t stage_count;
    stage stages[GX_CPU_STAGES];
    bool is_rounded; /* the last stage, and then `shift` is added to it */
    double shift;
    size_t residual_stage;
    gx_levels residual; /* its code may also be a float32; NULL for none */
} formula;

typedef struct follower {
    gx_algebra *algebra;
    gx_axis row;
    const gx_expr *wanted;
    const gx_expr *user;
    size_t uses;
} follower;

static void note_use_in_index(void *context, const gx_expr *expr) {
    follower *follow = context;
    follow->uses += expr == follow->wanted;
}

static void note_use(void *context, const gx_expr *expr) {
    follower *follow = context;
    for (size_t i = 0; i < expr->operand_count; i++) {
        if (expr->operands[i] == follow->wanted) {
            follow->user = expr;
            follow->uses++;
        }
    }
    if (expr->dim)
        gx_dim_visit(follow->algebra, expr->dim, note_use_in_index, context);
}

/* The one operation in `value` that has `part` as an operand; or NULL. */
static const gx_expr *only_user(follower *follow, const gx_expr *value, const gx_expr *part) {
    follow->wanted = part;
    follow->user = NULL;
    follow->uses = 0;
    gx_expr_visit(follow->algebra, value, note_use, follow);
    return follow->uses == 1 ? follow->user : NULL;
}

static bool is_of_column(const follower *follow, const gx_expr *term) {
    return !gx_expr_uses(follow->algebra, term, follow->row.index);
}

static double number_of(const gx_expr *constant) {
    return gx_dtype_is_float(constant->type) ? constant->real : (double)constant->integer;
}

static bool is_small_integer(const gx_expr *term) {
    return term->op == GX_EXPR_CONSTANT && fabs(number_of(term)) <= SMALL_INTEGER &&
           number_of(term) == floor(number_of(term));
}

static bool is_clamped(const stage *own) {
    return own->low > -INFINITY || own->high < INFINITY;
}

static bool lies_within(const formula *form, double low, double high) {
    const stage *last = &form->stages[form->stage_count - 1];
    return form->is_rounded && last->low + form->shift >= low && last->high + form->shift <= high;
}

static void clamp(stage *own, gx_expr_op op, float bound) {
    own->low = op == GX_EXPR_MAX ? fmaxf(own->low, bound) : fminf(own->low, bound);
    own->high = op == GX_EXPR_MAX ? fmaxf(own->high, bound) : fminf(own->high, bound);
}

static bool open_stage(const follower *follow, formula *form) {
    if (form->stage_count == GX_CPU_STAGES)
        return false;
    const gx_expr *shift =
        form->shift != 0 ? gx_expr_real(follow->algebra, GX_F32, form->shift) : NULL;
    form->stages[form->stage_count++] =
        (stage){gx_expr_real(follow->algebra, GX_F32, 1), shift, -INFINITY, INFINITY};
    form->is_rounded = false;
    form->shift = 0;
    return true;
}

/* A factor that could be infinite would make NaN of terms that have different signs. */
static bool take_factor(const follower *follow, formula *form, gx_expr_op op, const gx_expr *term) {
    const double least = 0x1p-60;
    stage *last = &form->stages[form->stage_count - 1];
    bool has_residual = form->residual.code && form->residual_stage == form->stage_count - 1;
    bool is_positive = term->op == GX_EXPR_CONSTANT && term->real > least && term->real < 1 / least;
    if (!is_positive &&
        (is_clamped(last) || has_residual || last->addend || !is_of_column(follow, term)))
        return false;
    last->factor = gx_expr_binary(follow->algebra, op, last->factor, term);
    if (last->addend)
        last->addend = gx_expr_binary(follow->algebra, op, last->addend, term);
    if (has_residual)
        form->residual.scale = gx_expr_binary(follow->algebra, op, form->residual.scale, term);
    if (is_clamped(last)) {
        float factor = (float)term->real;
        last->low = op == GX_EXPR_MUL ? last->low * factor : last->low / factor;
        last->high = op == GX_EXPR_MUL ? last->high * factor : last->high / factor;
    }
    return true;
}

static bool take_addend(const follower *follow, formula *form, const gx_expr *term) {
    gx_algebra *algebra = follow->algebra;
    stage *last = &form->stages[form->stage_count - 1];
    if (is_clamped(last))
        return false;
    if (is_of_column(follow, term)) {
        last->addend =
            last->addend ? gx_expr_binary(algebra, GX_EXPR_ADD, last->addend, term) : term;
        return true;
    }
    if (form->residual.code)
        return false;
    gx_levels *residual = &form->residual;
    if (!gx_levels_find(algebra, term, residual) || residual->mask->op != GX_EXPR_CONSTANT ||
        residual->zero->op != GX_EXPR_CONSTANT || !is_of_column(follow, residual->scale))
        *residual = (gx_levels){.code = term, .scale = gx_expr_real(algebra, GX_F32, 1)};
    form->residual_stage = form->stage_count - 1;
    return true;
}

/* What keeps a whole number whole. */
static bool take_integer_step(formula *form, const gx_expr *user, const gx_expr *term) {
    if (user->op == GX_EXPR_CAST)
        return gx_is_byte(user->type)
                   ? lies_within(form, gx_dtype_lowest(user->type), gx_dtype_highest(user->type))
                   : (user->type == GX_I32 || user->type == GX_F32) &&
                         lies_within(form, -SMALL_INTEGER, SMALL_INTEGER);
    if (!term || !is_small_integer(term) || gx_is_byte(user->type))
        return false;
    if (user->op == GX_EXPR_MIN || user->op == GX_EXPR_MAX)
        clamp(&form->stages[form->stage_count - 1], user->op,
              (float)(number_of(term) - form->shift));
    else if (user->op == GX_EXPR_ADD || user->op == GX_EXPR_SUB)
        form->shift += user->op == GX_EXPR_ADD ? number_of(term) : -number_of(term);
    else
        return false;
    return true;
}

static bool take_float_step(const follower *follow, formula *form, gx_expr_op op,
                            const gx_expr *term) {
    if (op == GX_EXPR_MUL || op == GX_EXPR_DIV)
        return take_factor(follow, form, op, term);
    if (op == GX_EXPR_ADD || op == GX_EXPR_SUB)
        return take_addend(follow, form,
                           op == GX_EXPR_ADD ? term
                                             : gx_expr_unary(follow->algebra, GX_EXPR_NEG, term));
    if ((op == GX_EXPR_MIN || op == GX_EXPR_MAX) && term->op == GX_EXPR_CONSTANT &&
        !isnan(term->real)) {
        clamp(&form->stages[form->stage_count - 1], op, (float)term->real);
        return true;
    }
    form->is_rounded = op == GX_EXPR_ROUND;
    return form->is_rounded;
}

/* A formula that fails to take a step is of no further use. */
static bool take_step(const follower *follow, formula *form, const gx_expr *user) {
    bool is_second = user->operands[0] != form->at;
    const gx_expr *term = user->operand_count == 2 ? user->operands[!is_second] : NULL;
    if (is_second && (user->op == GX_EXPR_SUB || user->op == GX_EXPR_DIV || !term))
        return false;
    form->at = user;
    if (form->stage_count == 0 && user->op == GX_EXPR_ADD && is_of_column(follow, term)) {
        form->offset = gx_expr_binary(follow->algebra, GX_EXPR_ADD, form->offset, term);
        return true;
    }
    if (form->stage_count == 0)
        return user->op == GX_EXPR_CAST && user->type == GX_F32 && open_stage(follow, form);
    if (form->is_rounded && take_integer_step(form, user, term))
        return true;
    return user->type == GX_F32 && user->op != GX_EXPR_CAST &&
           (!form->is_rounded || open_stage(follow, form)) &&
           take_float_step(follow, form, user->op, term);
}

/* The loops end in int32 sums, in floats or in codes, but not between rounding and a code. */
static formula follow_sum(gx_algebra *algebra, gx_cpu_integer_sums sums, const gx_expr *value) {
    follower follow = {algebra, sums.row};
    formula form = {sums.sum, sums.offset};
    if (gx_is_byte(sums.sum->type)) {
        open_stage(&follow, &form);
        form.stages[0].low = (float)gx_dtype_lowest(sums.sum->type);
        form.stages[0].high = (float)gx_dtype_highest(sums.sum->type);
        form.is_rounded = true;
    }
    formula best = form;
    for (;;) {
        const gx_expr *user = only_user(&follow, value, form.at);
        if (!user || !take_step(&follow, &form, user))
            return best;
        if (!form.is_rounded || gx_is_byte(user->type))
            best = form;
    }
}

/* ---- Compiling ---- */

struct gx_cpu_rescaler {
    gx_cpu_rescaling constants;
    const gx_cpu_node *offset;
    const gx_cpu_node *factors[GX_CPU_STAGES];
    const gx_cpu_node *addends[GX_CPU_STAGES];
    const gx_cpu_node *residual; /* may be NULL */
    const gx_cpu_node *residual_factor;
    bool is_whole; /* nothing follows it */
};

typedef struct swap {
    const gx_expr *from;
    const gx_expr *to;
} swap;

static const gx_expr *swap_in(void *context, const gx_expr *expr) {
    const swap *pair = context;
    return expr == pair->from ? pair->to : expr;
}

const gx_cpu_rescaler *gx_cpu_compile_rescaler(gx_cpu_builder *build, gx_cpu_integer_sums sums,
                                               gx_store *store) {
    gx_algebra *algebra = build->algebra;
    const gx_cpu_scope tile = {{sums.column, sums.row}};
    formula form = follow_sum(algebra, sums, store->value);
    gx_cpu_rescaler *made = GX_NEW(build->arena, gx_cpu_rescaler);
    gx_cpu_rescaling *constants = &made->constants;
    *constants = (gx_cpu_rescaling){.stage_count = form.stage_count,
                                    .residual_stage = GX_CPU_STAGES,
                                    .type = form.at->type,
                                    .shift = (int32_t)form.shift};
    made->offset = gx_cpu_value_node(build, form.offset, tile);
    for (size_t i = 0; i < form.stage_count; i++) {
        const stage *own = &form.stages[i];
        made->factors[i] = gx_cpu_value_node(build, own->factor, tile);
        made->addends[i] = gx_cpu_value_node(
            build, own->addend ? own->addend : gx_expr_real(algebra, GX_F32, i == 0 ? -0.0 : 0.0),
            tile);
        constants->stages[i] = (gx_cpu_stage){.low = own->low, .high = own->high};
    }
    if (form.residual.code) {
        made->residual = gx_cpu_value_node(build, form.residual.code, tile);
        made->residual_factor = gx_cpu_value_node(build, form.residual.scale, tile);
        constants->residual_stage = form.residual_stage;
        constants->residual_type = form.residual.code->type;
        constants->residual_zero = form.residual.zero ? (int32_t)form.residual.zero->integer : 0;
    }
    made->is_whole = form.at == store->value && !store->condition &&
                     build->program->kernel->slots[store->slot].buffer->type == form.at->type;
    swap pair = {form.at, gx_expr_argument(algebra, form.at->type, 0)};
    store->value =
        gx_expr_rewrite(algebra, store->value, &(gx_rewrite){.replace = swap_in, .context = &pair});
    return made;
}

/* ---- Running ---- */

static void copy_block(gx_cpu_worker *worker, const gx_cpu_node *value, gx_cpu_part block,
                       void *out) {
    gx_cpu_copy_block(worker, value,
                      gx_cpu_runs(GX_CPU_LANES, &worker->program->column, block.columns, 0),
                      gx_cpu_runs(GX_CPU_ROWS, &worker->program->row, block.rows, 0),
                      (gx_cpu_place){out, value->expr->type, 0, {NULL, 1, GX_CPU_SUMS_PITCH}});
}

void gx_cpu_fill_columns(gx_cpu_worker *worker, const gx_cpu_node *value, gx_cpu_range columns,
                         void *out) {
    copy_block(worker, value, (gx_cpu_part){{0, 1}, columns}, out);
}

void gx_cpu_begin_rescaling(gx_cpu_worker *worker, const gx_cpu_rescaler *rescaler,
                            gx_cpu_range columns, gx_cpu_rescaler_room *room) {
    gx_cpu_rescaling *rescaling = &room->rescaling;
    *rescaling = rescaler->constants;
    rescaling->offsets = room->offsets;
    rescaling->residual_factors = room->residual_factors;
    gx_cpu_fill_columns(worker, rescaler->offset, columns, room->offsets);
    for (size_t i = 0; i < rescaling->stage_count; i++) {
        rescaling->stages[i].factors = room->factors[i];
        rescaling->stages[i].addends = room->addends[i];
        gx_cpu_fill_columns(worker, rescaler->factors[i], columns, room->factors[i]);
        gx_cpu_fill_columns(worker, rescaler->addends[i], columns, room->addends[i]);
    }
    if (rescaler->residual)
        gx_cpu_fill_columns(worker, rescaler->residual_factor, columns, room->residual_factors);
}

/* Where a buffer has the block, if each row lies side by side; else a grid with no data. */
static gx_cpu_grid locate(gx_cpu_worker *worker, gx_cpu_part block, size_t slot, gx_dtype stored,
                          const gx_cpu_node *offset) {
    const gx_cpu_program *program = worker->program;
    gx_cpu_run down =
        gx_cpu_runs(GX_CPU_ROWS, &program->row, block.rows, gx_cpu_count_of(block.rows));
    gx_cpu_run across =
        gx_cpu_runs(GX_CPU_LANES, &program->column, block.columns, gx_cpu_count_of(block.columns));
    gx_cpu_next_run(worker, &down);
    gx_cpu_next_run(worker, &across);
    gx_cpu_place place;
    gx_cpu_find_place(worker, slot, stored, offset, &place);
    gx_cpu_shape shape = gx_cpu_tile_shape(worker);
    if (!gx_cpu_is_strided(&place) || place.offsets.step != 1 || shape.length != across.limit ||
        shape.height != down.limit)
        return (gx_cpu_grid){0};
    int64_t bytes = (int64_t)gx_dtype_bits(stored) / 8;
    return (gx_cpu_grid){(char *)place.data + place.first * bytes, 1, place.offsets.pitch};
}

void gx_cpu_aim_rescaling(gx_cpu_worker *worker, const gx_cpu_rescaler *rescaler, gx_cpu_part block,
                          gx_cpu_rescaler_room *room) {
    const gx_cpu_stores *stores = &worker->program->stores;
    const gx_cpu_node *residual = rescaler->residual;
    gx_cpu_rescaling *rescaling = &room->rescaling;
    rescaling->out = rescaling->residuals = (gx_cpu_grid){0};
    if (rescaler->is_whole && !stores->is_turned)
        rescaling->out =
            locate(worker, block, stores->items->slot, rescaling->type, stores->items->offset);
    if (!rescaling->out.data)
        rescaling->out = (gx_cpu_grid){room->results, 1, GX_CPU_SUMS_PITCH};
    if (residual && residual->kind == GX_CPU_READ &&
        residual->expr->stored == rescaling->residual_type)
        rescaling->residuals = locate(worker, block, residual->expr->slot, rescaling->residual_type,
                                      residual->operands[0]);
    if (residual && !rescaling->residuals.data) {
        copy_block(worker, residual, block, room->residuals);
        rescaling->residuals = (gx_cpu_grid){room->residuals, 1, GX_CPU_SUMS_PITCH};
    }
}

void gx_cpu_end_rescaling(gx_cpu_worker *worker, gx_cpu_part block, gx_cpu_rescaler_room *room) {
    if (room->rescaling.out.data != room->results)
        return;
    gx_cpu_epilogue rest;
    gx_cpu_find_epilogue(worker, block, &rest);
    gx_cpu_run_epilogue(worker, &rest, block.rows, room->results);
}
