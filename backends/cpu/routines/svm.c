/* Support vector machines, in doubles. A few samples at a time meet all of the vectors. */
#include "backends/cpu/routines/scores.h"

#include <math.h>
#include <string.h>

enum {
    GROUP = 8, /* of samples */
    MOST_COUPLING_ROUNDS = 100,
    GREATEST_WHOLE_DEGREE = 16
};

#define LEAST_CHANCE 1e-7

typedef enum kernel {
    LINEAR,
    POLYNOMIAL,
    RADIAL,
    SIGMOID
} kernel;

/* A regressor has one class, and one rival for it. */
typedef struct machine {
    gx_scoring scoring;
    kernel kernel;
    double gamma;
    double offset;
    double degree;
    int64_t classes;
    int64_t rivals;            /* of each class */
    const int64_t *starts;     /* of each class's vectors, and their end */
    const float *vectors;      /* [feature, vector] */
    const float *coefficients; /* [vector, rival] */
    const float *rho;          /* for each pair of classes; so are the next two */
    const float *slopes;       /* of Platt's scaling; NULL for none */
    const float *offsets;
    bool gives_signs;
} machine;

static const float *floats_of(const gx_node *node, const char *name) {
    return gx_node_list_of(node, name, GX_F32).data;
}

static int64_t count_vectors(const gx_node *node) {
    gx_list sizes = gx_node_list_of(node, "vectors_per_class", GX_I64);
    int64_t count = gx_max(gx_node_int(node, "n_supports", 0), 0);
    for (int64_t i = 0; i < sizes.count; i++)
        count += ((const int64_t *)sizes.data)[i];
    return count;
}

static void read_kernel(const gx_node *node, machine *model) {
    static const char *const names[] = {"LINEAR", "POLY", "RBF", "SIGMOID"};
    for (size_t i = 0; i < GX_COUNT(names); i++)
        if (gx_node_string_is(node, "kernel_type", "LINEAR", names[i]))
            model->kernel = (kernel)i;
    const float *parameters = floats_of(node, "kernel_params");
    if (parameters) {
        model->gamma = parameters[0];
        model->offset = parameters[1];
        model->degree = parameters[2];
    }
}

static gx_status prepare_machine(const gx_routine_setup *setup, const void **tables) {
    const gx_node *node = setup->node;
    int64_t count = count_vectors(node);
    if (count == 0)
        return gx_cpu_prepare_lines(setup, tables);
    machine *model = GX_NEW(setup->arena, machine);
    *model = (machine){gx_scoring_of(node), .rho = floats_of(node, "rho"),
                       .slopes = floats_of(node, "prob_a"), .offsets = floats_of(node, "prob_b"),
                       .gives_signs = gx_node_int(node, "one_class", 0) != 0};
    read_kernel(node, model);
    model->classes = gx_max(model->scoring.labels.count, 1);
    model->rivals = gx_max(model->classes - 1, 1);
    if (model->classes == 1)
        model->scoring.transform = GX_TRANSFORM_NONE;
    int64_t *starts = GX_NEW_ARRAY(setup->arena, int64_t, (size_t)model->classes + 1);
    for (int64_t own = 0; own < model->classes; own++)
        starts[own + 1] =
            starts[own] + gx_node_int_at(node, "vectors_per_class", (size_t)own, count);
    model->starts = starts;
    gx_list vectors = gx_node_list_of(node, "support_vectors", GX_F32);
    model->vectors = gx_cpu_transposed(setup->arena, vectors.data, count, vectors.count / count);
    model->coefficients =
        gx_cpu_transposed(setup->arena, floats_of(node, "coefficients"), model->rivals, count);
    *tables = model;
    return GX_OK;
}

/* ---- Kernels ---- */

static void raise_to_degree(const machine *model, double *values, int64_t count) {
    bool is_whole = model->degree >= 0 && model->degree <= GREATEST_WHOLE_DEGREE &&
                    model->degree == floor(model->degree);
    int degree = is_whole ? (int)model->degree : 0;
    for (int64_t i = 0; i < count; i++) {
        double base = model->gamma * values[i] + model->offset;
        double power = is_whole ? 1 : pow(base, model->degree);
        for (int done = 0; done < degree; done++)
            power *= base;
        values[i] = power;
    }
}

static void apply_kernel(const machine *model, const gx_cpu_estimators *loops, double *values,
                         int64_t count) {
    memset(values + count, 0, GX_CPU_DOUBLE_SLACK * sizeof *values);
    if (model->kernel == RADIAL) {
        loops->exponentiate(values, count, -model->gamma);
    } else if (model->kernel == POLYNOMIAL) {
        raise_to_degree(model, values, count);
    } else if (model->kernel == SIGMOID) {
        for (int64_t i = 0; i < count; i++)
            values[i] = model->gamma * values[i] + model->offset;
        loops->exponentiate(values, count, 2);
        for (int64_t i = 0; i < count; i++)
            values[i] = 1 - 2 / (values[i] + 1);
    }
}

/* ---- Pairs of classes ---- */

/* The parts of a thread's room. */
typedef struct workspace {
    double *samples;
    double *likeness; /* [sample, vector] */
    double *shares; /* [class, sample, rival]: what a class's vectors add to each of its margins */
    double *scores;
    double *votes;
    double *margins;
    double *matrix; /* [class, class] */
    double *pulls;
} workspace;

/* The quadratic form whose least value, among chances that sum to 1, best fits the pairs' odds. */
static void fill_matrix(const machine *model, const workspace *room) {
    int64_t classes = model->classes;
    memset(room->matrix, 0, (size_t)(classes * classes) * sizeof(double));
    for (int64_t first = 0, pair = 0; first < classes; first++) {
        for (int64_t second = first + 1; second < classes; second++, pair++) {
            double logit = room->margins[pair] * model->slopes[pair] + model->offsets[pair];
            double wins = fmin(fmax(1 / (1 + exp(logit)), LEAST_CHANCE), 1 - LEAST_CHANCE);
            room->matrix[first * classes + first] += (1 - wins) * (1 - wins);
            room->matrix[second * classes + second] += wins * wins;
            room->matrix[first * classes + second] = -wins * (1 - wins);
            room->matrix[second * classes + first] = -wins * (1 - wins);
        }
    }
}

/* Sets `pulls` to matrix * chances, and `form` to chances * pulls. */
static bool has_converged(const workspace *room, int64_t classes, const double *chances,
                          double *form) {
    *form = 0;
    for (int64_t own = 0; own < classes; own++) {
        room->pulls[own] = 0;
        for (int64_t other = 0; other < classes; other++)
            room->pulls[own] += room->matrix[own * classes + other] * chances[other];
        *form += chances[own] * room->pulls[own];
    }
    for (int64_t own = 0; own < classes; own++)
        if (fabs(room->pulls[own] - *form) >= 0.005 / (double)classes)
            return false;
    return true;
}

/* The second method of Wu, Lin and Weng (2004), stopped as early as LIBSVM stops it. */
static void couple_pairs(const machine *model, const workspace *room, double *chances) {
    int64_t classes = model->classes;
    fill_matrix(model, room);
    for (int64_t own = 0; own < classes; own++)
        chances[own] = 1 / (double)classes;
    double form = 0;
    for (int round = 0;
         round < MOST_COUPLING_ROUNDS && !has_converged(room, classes, chances, &form); round++) {
        for (int64_t own = 0; own < classes; own++) {
            const double *row = room->matrix + own * classes;
            double change = (form - room->pulls[own]) / row[own];
            double shrink = 1 / (1 + change);
            form = (form + change * (change * row[own] + 2 * room->pulls[own])) * shrink * shrink;
            chances[own] += change;
            for (int64_t other = 0; other < classes; other++) {
                room->pulls[other] = (room->pulls[other] + change * row[other]) * shrink;
                chances[other] *= shrink;
            }
        }
    }
}

/* Every class meets every later one, and the first with the most wins is returned. `shares` are one
 * sample's, and a class's are `pitch` apart. */
static int64_t play(const machine *model, const workspace *room, const double *shares,
                    int64_t pitch) {
    memset(room->votes, 0, (size_t)model->classes * sizeof(double));
    for (int64_t first = 0, pair = 0; first < model->classes; first++) {
        for (int64_t second = first + 1; second < model->classes; second++, pair++) {
            double margin = model->rho[pair] + shares[first * pitch + second - 1] +
                            shares[second * pitch + first];
            room->margins[pair] = margin;
            room->votes[margin > 0 ? first : second]++;
        }
    }
    int64_t best = 0;
    for (int64_t own = 1; own < model->classes; own++)
        best = room->votes[own] > room->votes[best] ? own : best;
    return best;
}

/* ---- Running ---- */

typedef struct machine_run {
    gx_cpu_estimate estimate;
    const machine *model;
    int64_t group;
    int64_t score_width;
} machine_run;

static void classify(const machine_run *run, const workspace *room, gx_cpu_range rows) {
    const machine *model = run->model;
    int64_t count = rows.end - rows.first;
    for (int64_t row = 0; row < count; row++) {
        double *scores = room->scores + row * run->score_width;
        gx_cpu_put_label(
            &run->estimate, rows.first + row,
            play(model, room, room->shares + row * model->rivals, count * model->rivals));
        if (model->slopes) {
            couple_pairs(model, room, scores);
        } else if (model->classes == 2) {
            scores[0] = -room->margins[0];
            scores[1] = room->margins[0];
        } else {
            memcpy(scores, room->margins, (size_t)run->score_width * sizeof *scores);
        }
    }
}

static void score_group(const machine_run *run, const workspace *room, gx_cpu_range rows) {
    const machine *model = run->model;
    const gx_cpu_estimators *loops = run->estimate.loops;
    int64_t count = rows.end - rows.first;
    int64_t width = run->estimate.width;
    int64_t vectors = model->starts[model->classes];
    gx_cpu_read_samples(&run->estimate, rows, room->samples);
    loops->compare(&(gx_cpu_likeness){room->samples, count, width, width, NULL, model->vectors,
                                      vectors, model->kernel == RADIAL, room->likeness});
    apply_kernel(model, loops, room->likeness, count * vectors);
    for (int64_t own = 0; own < model->classes; own++) {
        int64_t start = model->starts[own];
        loops->compare(&(gx_cpu_likeness){
            room->likeness + start, count, vectors, model->starts[own + 1] - start, NULL,
            model->coefficients + start * model->rivals, model->rivals, false,
            room->shares + own * count * model->rivals});
    }
    if (model->classes > 1)
        classify(run, room, rows);
    for (int64_t row = 0; row < count && model->classes == 1; row++) {
        double score = model->rho[0] + room->shares[row];
        room->scores[row] = !model->gives_signs ? score : score > 0 ? 1 : -1;
    }
    gx_cpu_put_scores(&run->estimate, rows, run->score_width, room->scores, NULL, false);
}

/* Returns the doubles that it takes. With no `start`, it only counts them. */
static size_t divide_room(const machine_run *run, double *start, workspace *out) {
    const machine *model = run->model;
    const struct {
        double **part;
        int64_t rows;
        int64_t width;
    } parts[] = {{&out->samples, run->group, run->estimate.width},
                 {&out->likeness, run->group, model->starts[model->classes]},
                 {&out->shares, run->group, model->classes * model->rivals},
                 {&out->scores, run->group + GX_CPU_SCORED_ROWS, run->score_width},
                 {&out->votes, 1, model->classes},
                 {&out->margins, model->classes, model->rivals},
                 {&out->matrix, model->classes, model->classes},
                 {&out->pulls, 1, model->classes}};
    size_t used = 0;
    for (size_t i = 0; i < GX_COUNT(parts); i++) {
        *parts[i].part = start ? start + used : NULL;
        used += gx_cpu_doubles_for(parts[i].rows, parts[i].width);
    }
    return used;
}

static void score_rows(void *context, gx_cpu_range rows, void *memory) {
    const machine_run *run = context;
    workspace room;
    divide_room(run, memory, &room);
    for (int64_t row = rows.first; row < rows.end; row += run->group)
        score_group(run, &room, (gx_cpu_range){row, gx_min(row + run->group, rows.end)});
}

static gx_status run_machine(const gx_routine_call *call) {
    if (count_vectors(call->node) == 0)
        return gx_cpu_run_lines(call);
    const machine *model = call->tables;
    machine_run run = {gx_cpu_estimate_of(call, &model->scoring), model};
    int64_t classes = model->classes;
    run.group = gx_min(GROUP, run.estimate.rows);
    run.score_width = model->slopes || classes <= 2 ? classes : classes * (classes - 1) / 2;
    int64_t cost = model->starts[classes] * ((run.estimate.width + classes) / 4 + 4);
    size_t room = divide_room(&run, NULL, &(workspace){0}) * sizeof(double);
    return gx_cpu_share(call, (gx_cpu_items){run.estimate.rows,
                                             gx_cpu_round_up(gx_cpu_items_per_task(cost), GROUP),
                                             room, score_rows, &run});
}

static const gx_cpu_routine routines[] = {
    {"SVMClassifier", {prepare_machine, run_machine}},
    {"SVMRegressor", {prepare_machine, run_machine}},
};

const gx_cpu_routine_family gx_cpu_machines = {"ai.onnx.ml", routines, GX_COUNT(routines)};
