/* The loops that a map needs, and the merging of independent maps that follow one producer: a
 * minimum and a maximum, or the rotation of queries and keys and the copying of values. */
#include "ir/fusion/passes.h"

#include <math.h>

/* One thread computes a fold of up to this many elements, where no other needs its result. */
#define SHORT_FOLD 64
#define FEW_PARTIALS 8

#define LONG_FOLD 512
#define CACHED_ELEMENTS (1 << 19)

#define MAX_SIBLINGS 4
#define MAX_FOLDS 4
#define MAX_CANDIDATES 16

/* Neighbouring elements that one thread stores must belong to one sibling. */
#define ELEMENT_ALIGNMENT 8

static bool is_short(const gx_unit *unit, const gx_expr *fold) {
    return gx_dim_is_constant(fold->axis.extent, NULL) &&
           fold->axis.extent->constant <=
               (unit->reduction.has_partials || unit->reduction.reads_runs ? FEW_PARTIALS
                                                                           : SHORT_FOLD);
}

/* Looks at the innermost axis of the largest unit that a fold runs through. */
static bool rows_are_adjacent(gx_fusion *fusion, const gx_unit *unit, const gx_map_form *form) {
    gx_survey folded = {0};
    for (size_t i = 0; i < form->survey.uses.count; i++)
        if (form->survey.uses.items[i].along)
            GX_PUSH(fusion->arena, folded.uses, form->survey.uses.items[i]);
    const gx_use *use = gx_main_use(fusion, &folded);
    const gx_unit *source = use ? gx_loaded_unit(use->load) : NULL;
    for (size_t i = source ? source->prim.rank : 0; i-- > 0;) {
        const gx_dim *coordinate = use->load->coordinates[source->layout.order[i]];
        if (gx_dim_uses(fusion->algebra, coordinate, use->along))
            return false;
        if (gx_unit_axes_of_dim(fusion, unit, coordinate) & form->rows)
            return true;
    }
    return false;
}

/* Threads that take neighbouring rows would then be too few, and the cache absorbs the strides. */
static bool has_few_long_rows(gx_fusion *fusion, const gx_unit *unit, const gx_map_form *form) {
    const gx_dim *rows = gx_unit_extent(fusion, unit, form->rows);
    const gx_dim *length = form->survey.folds.items[0]->axis.extent;
    return gx_dim_is_constant(length, NULL) && length->constant >= LONG_FOLD &&
           gx_dim_divisor(rows) <= CACHED_ELEMENTS / length->constant &&
           gx_dim_is_small(fusion->algebra, rows, CACHED_ELEMENTS / length->constant);
}

gx_map_form gx_map_form_of(gx_fusion *fusion, const gx_unit *unit) {
    gx_map_form form = {.survey = gx_survey_unit(fusion, unit)};
    gx_axis_set stored = gx_unit_all_axes(unit) & ~unit->layout.dropped;
    for (size_t i = 0; i < form.survey.folds.count; i++) {
        gx_axis_set used = gx_unit_axes_of_expr(fusion, unit, form.survey.folds.items[i]);
        form.rows |= used;
        form.has_folds |= used != stored || !is_short(unit, form.survey.folds.items[i]);
    }
    if (!form.has_folds)
        form.rows = stored;
    form.columns = stored & ~form.rows;
    form.rows_are_adjacent =
        form.has_folds && (unit->reduction.is_partial || (rows_are_adjacent(fusion, unit, &form) &&
                                                          !has_few_long_rows(fusion, unit, &form)));
    return form;
}

/* ---- Merging ---- */

typedef struct family {
    gx_fusion *fusion;
    size_t count;
    gx_unit *members[MAX_SIBLINGS];
    gx_map_form forms[MAX_SIBLINGS];
    double *turns; /* when each unit runs, by position; merging moves one between two others */
} family;

/* The kernel that makes most of what the map reads, or NULL if it has no siblings to look for. */
static gx_unit *producer_of(gx_fusion *fusion, const gx_unit *unit) {
    if (unit->prim.kind != GX_PRIM_MAP || unit->is_constant || unit->siblings.leader ||
        unit->siblings.next || unit->sharing.is_assembled || unit->tile.count > 0 ||
        unit->sources.count >= fusion->policy->max_slots)
        return NULL;
    gx_survey survey = gx_survey_unit(fusion, unit);
    const gx_use *use = gx_main_use(fusion, &survey);
    gx_unit *source = use ? gx_loaded_unit(use->load) : NULL;
    if (!source || source->is_constant || survey.size > GX_KERNEL_SIZE_LIMIT / 2)
        return NULL;
    return source->siblings.leader ? source->siblings.leader : source;
}

/* A turn after all that the members load and before all that loads them; NaN if there is none. */
static double common_turn(const family *group) {
    double after = -1;
    double before = (double)group->fusion->units.count;
    for (size_t i = 0; i < group->count; i++) {
        const gx_unit *unit = group->members[i];
        for (size_t j = 0; j < unit->sources.count; j++)
            if (unit->sources.items[j]->sources.count > 0 && !unit->sources.items[j]->is_constant)
                after = fmax(after, group->turns[unit->sources.items[j]->position]);
        for (size_t j = 0; j < unit->consumers.count; j++)
            before = fmin(before, group->turns[unit->consumers.items[j]->position]);
    }
    double turn = (after + before) / 2;
    return after < turn && turn < before ? turn : NAN;
}

static bool has_room(const family *group) {
    size_t seen = ++group->fusion->mark;
    size_t slots = group->count;
    size_t folds = 0;
    for (size_t i = 0; i < group->count; i++) {
        const gx_units *sources = &group->members[i]->sources;
        folds += group->forms[i].survey.folds.count;
        for (size_t j = 0; j < sources->count; j++) {
            slots += sources->items[j]->mark != seen;
            sources->items[j]->mark = seen;
        }
    }
    return slots <= group->fusion->policy->max_slots && folds <= MAX_FOLDS;
}

/* Whether a member can run in rows like those of `model`. One with folds must have rows to clamp
 * to. */
static bool fits_rows(const family *group, size_t member, size_t model) {
    gx_fusion *fusion = group->fusion;
    const gx_unit *unit = group->members[member];
    const gx_map_form *form = &group->forms[member];
    const gx_dim *width =
        gx_unit_extent(fusion, group->members[model], group->forms[model].columns);
    const gx_dim *rows = gx_unit_extent(fusion, unit, form->rows);
    if (form->has_folds)
        return gx_unit_extent(fusion, unit, form->columns) == width &&
               form->rows_are_adjacent == group->forms[model].rows_are_adjacent &&
               gx_dim_never_negative(fusion->algebra, gx_dim_affine(fusion->algebra, rows, 1, -1));
    /* On the CPU a launch costs nothing, and one loop over unlike maps has no regular indices. */
    if (fusion->policy->evaluates_tiles && !group->forms[model].has_folds &&
        rows != gx_unit_extent(fusion, group->members[model], group->forms[model].rows))
        return false;
    int64_t elements = ELEMENT_ALIGNMENT;
    if (group->forms[model].has_folds &&
        (group->forms[model].rows_are_adjacent || !gx_dim_is_constant(width, &elements) ||
         elements % ELEMENT_ALIGNMENT != 0))
        return false;
    return gx_dim_divisor(rows) % elements == 0;
}

static bool is_workable(const family *group) {
    size_t model = 0;
    for (size_t i = 0; i < group->count; i++)
        model = group->forms[i].has_folds ? i : model;
    for (size_t i = 0; i < group->count; i++)
        if (!fits_rows(group, i, model))
            return false;
    return has_room(group) && !isnan(common_turn(group));
}

static bool loads(const gx_unit *unit, const gx_unit *source) {
    for (size_t i = 0; i < unit->sources.count; i++)
        if (unit->sources.items[i] == source)
            return true;
    return false;
}

static void try_adopt(family *group, gx_unit *unit) {
    for (size_t i = 0; i < group->count; i++)
        if (group->members[i] == unit || loads(unit, group->members[i]) ||
            loads(group->members[i], unit))
            return;
    group->members[group->count] = unit;
    group->forms[group->count++] = gx_map_form_of(group->fusion, unit);
    if (group->count > 1 && !is_workable(group))
        group->count--;
}

static void gather_siblings(gx_fusion *fusion, double *turns, gx_unit *leader,
                            const gx_unit *producer) {
    family group = {.fusion = fusion};
    group.turns = turns;
    try_adopt(&group, leader);
    for (const gx_unit *result = producer; result; result = result->siblings.next) {
        for (size_t i = 0; i < result->consumers.count && i < MAX_CANDIDATES; i++) {
            gx_unit *other = result->consumers.items[i];
            if (group.count < MAX_SIBLINGS && producer_of(fusion, other) == producer)
                try_adopt(&group, other);
        }
    }
    if (group.count == 1)
        return;
    turns[leader->position] = common_turn(&group);
    for (size_t i = 1; i < group.count; i++) {
        group.members[i - 1]->siblings.next = group.members[i];
        group.members[i]->siblings.leader = leader;
        turns[group.members[i]->position] = turns[leader->position];
        gx_unit_absorb(fusion, leader, group.members[i]);
    }
}

void gx_fusion_merge_maps(gx_fusion *fusion) {
    double *turns = GX_NEW_ARRAY(fusion->arena, double, fusion->units.count);
    for (size_t i = 0; i < fusion->units.count; i++) {
        const gx_unit *leader = fusion->units.items[i]->siblings.leader;
        turns[i] = leader ? turns[leader->position] : (double)i;
    }
    for (size_t i = 0; i < fusion->units.count; i++) {
        const gx_unit *producer = producer_of(fusion, fusion->units.items[i]);
        if (producer)
            gather_siblings(fusion, turns, fusion->units.items[i], producer);
    }
}
