/* Linear models and support vector machines. */
#include "backends/cpu_ref/scores.h"

#include <math.h>
#include <string.h>

static const float *floats_of(const gx_ref_call *call, const char *name) {
    return gx_ref_attribute(call, name, GX_F32).data;
}

/* Never NULL, since a model with no features has empty rows. */
static const float *rows_of(const gx_ref_call *call, const char *name) {
    static const float none[1];
    const float *rows = floats_of(call, name);
    return rows ? rows : none;
}

static double dot(const double *sample, const float *vector, int64_t width) {
    double sum = 0;
    for (int64_t i = 0; i < width; i++)
        sum += sample[i] * vector[i];
    return sum;
}

/* Each of `count` lines at each sample, with room for one more score at the end. */
static double *score_lines(const gx_ref_call *call, const gx_ref_samples *samples, int64_t count) {
    const float *slopes = rows_of(call, "coefficients");
    const float *intercepts = floats_of(call, "intercepts");
    const float *shared = floats_of(call, "rho");
    double *scores =
        gx_arena_alloc(call->arena, (size_t)samples->count + 1, (size_t)count * sizeof(double));
    bool is_machine = strncmp(call->node->op_type, "SVM", 3) == 0;
    for (int64_t i = 0; i < samples->count * count; i++) {
        gx_ref_spend(call, samples->width);
        scores[i] = dot(samples->features + i / count * samples->width,
                        slopes + i % count * samples->width, samples->width);
        if (is_machine)
            scores[i] += shared[0];
        else if (intercepts)
            scores[i] += intercepts[i % count];
    }
    return scores;
}

static gx_status run_linear_regressor(const gx_ref_call *call) {
    gx_ref_samples samples = gx_ref_samples_of(call);
    int64_t targets = call->outputs->shape[1];
    double *scores = score_lines(call, &samples, targets);
    for (int64_t row = 0; row < samples.count; row = gx_ref_next(call, row)) {
        gx_ref_transform_scores(call->node, scores + row * targets, targets);
        gx_ref_put_scores(call, 0, row, scores + row * targets);
    }
    return GX_OK;
}

static int64_t class_count(const gx_ref_call *call) {
    return gx_ref_attribute(call, "classlabels", GX_NONE).shape[0];
}

static gx_status classify_by_lines(const gx_ref_call *call) {
    gx_ref_samples samples = gx_ref_samples_of(call);
    int64_t classes = class_count(call);
    double *scores = score_lines(call, &samples, classes);
    for (int64_t row = 0; row < samples.count; row = gx_ref_next(call, row)) {
        gx_ref_put_label(call, row, gx_ref_best_score(scores + row * classes, classes));
        gx_ref_transform_scores(call->node, scores + row * classes, classes);
        gx_ref_put_scores(call, 1, row, scores + row * classes);
    }
    return GX_OK;
}

static gx_status run_linear_classifier(const gx_ref_call *call) {
    if (class_count(call) != 2 || gx_ref_attribute(call, "intercepts", GX_F32).shape[0] != 1)
        return classify_by_lines(call);
    gx_ref_samples samples = gx_ref_samples_of(call);
    const double *margins = score_lines(call, &samples, 1);
    bool is_plain = gx_node_string_is(call->node, "post_transform", "NONE", "NONE");
    for (int64_t row = 0; row < samples.count; row = gx_ref_next(call, row)) {
        double scores[] = {is_plain - margins[row], margins[row]};
        gx_ref_transform_scores(call->node, scores, 2);
        gx_ref_put_label(call, row, margins[row] > 0);
        gx_ref_put_scores(call, 1, row, scores);
    }
    return GX_OK;
}

/* ---- Support vectors ---- */

typedef struct machine {
    gx_ref_samples samples;
    const char *kernel;
    float gamma;
    float offset;
    float degree;
    int64_t vector_count;
    const float *vectors;
    const float *coefficients;
    const float *rho;
    double *likeness; /* of the current sample to each vector */
} machine;

static machine machine_of(const gx_ref_call *call, int64_t vector_count) {
    static const float zeros[3] = {0};
    const float *given = floats_of(call, "kernel_params");
    const float *parameters = given ? given : zeros;
    return (machine){gx_ref_samples_of(call),
                     gx_node_string(call->node, "kernel_type", "LINEAR"),
                     parameters[0],
                     parameters[1],
                     parameters[2],
                     vector_count,
                     rows_of(call, "support_vectors"),
                     rows_of(call, "coefficients"),
                     floats_of(call, "rho"),
                     GX_NEW_ARRAY(call->arena, double, (size_t)vector_count)};
}

static double kernel_value(const machine *model, const double *sample, const float *vector) {
    if (strcmp(model->kernel, "RBF") == 0) {
        double distance = 0;
        for (int64_t i = 0; i < model->samples.width; i++)
            distance += (sample[i] - vector[i]) * (sample[i] - vector[i]);
        return exp(-model->gamma * distance);
    }
    double product = dot(sample, vector, model->samples.width);
    if (strcmp(model->kernel, "LINEAR") == 0)
        return product;
    double scaled = model->gamma * product + model->offset;
    return strcmp(model->kernel, "POLY") == 0 ? pow(scaled, model->degree) : tanh(scaled);
}

static void compare_with_vectors(const gx_ref_call *call, const machine *model, int64_t row) {
    int64_t width = model->samples.width;
    gx_ref_spend(call, model->vector_count * (width + 1));
    for (int64_t vector = 0; vector < model->vector_count; vector++)
        model->likeness[vector] = kernel_value(model, model->samples.features + row * width,
                                               model->vectors + vector * width);
}

static gx_status run_svm_regressor(const gx_ref_call *call) {
    machine model = machine_of(call, gx_max(gx_node_int(call->node, "n_supports", 0), 0));
    const double *lines = model.vector_count == 0 ? score_lines(call, &model.samples, 1) : NULL;
    for (int64_t row = 0; row < model.samples.count; row = gx_ref_next(call, row)) {
        compare_with_vectors(call, &model, row);
        double score =
            lines ? lines[row]
                  : model.rho[0] + dot(model.likeness, model.coefficients, model.vector_count);
        if (gx_node_int(call->node, "one_class", 0))
            score = score > 0 ? 1 : -1;
        gx_ref_put_scores(call, 0, row, &score);
    }
    return GX_OK;
}

/* Every class meets every later one. */
typedef struct tournament {
    int64_t classes;
    const int64_t *starts; /* of each class's vectors, and their end */
    double *margins;       /* for each pair */
    double *votes;
    double *odds; /* for each row's class, the chance that it beats each column's */
    double *chances;
    double *pulls;
} tournament;

static double class_share(const machine *model, const tournament *games, int64_t own, int64_t row) {
    int64_t start = games->starts[own];
    return dot(model->likeness + start, model->coefficients + row * model->vector_count + start,
               games->starts[own + 1] - start);
}

static void play(const machine *model, const tournament *games) {
    int64_t pair = 0;
    memset(games->votes, 0, (size_t)games->classes * sizeof(double));
    for (int64_t first = 0; first < games->classes; first++) {
        for (int64_t second = first + 1; second < games->classes; second++, pair++) {
            games->margins[pair] = model->rho[pair] + class_share(model, games, first, second - 1) +
                                   class_share(model, games, second, first);
            games->votes[games->margins[pair] > 0 ? first : second]++;
        }
    }
}

/* Platt's scaling of each margin. */
static void find_odds(const tournament *games, const float *slopes, const float *offsets) {
    int64_t pair = 0;
    for (int64_t first = 0; first < games->classes; first++) {
        for (int64_t second = first + 1; second < games->classes; second++, pair++) {
            double chance = 1 / (1 + exp(games->margins[pair] * slopes[pair] + offsets[pair]));
            chance = fmin(fmax(chance, 1e-7), 1 - 1e-7);
            games->odds[first * games->classes + second] = chance;
            games->odds[second * games->classes + first] = 1 - chance;
        }
    }
}

/* Sets `pulls` to the gradient of the pairs' disagreement, and returns its mean under `chances`. */
static double find_pulls(const tournament *games) {
    double mean = 0;
    for (int64_t own = 0; own < games->classes; own++) {
        games->pulls[own] = 0;
        for (int64_t other = 0; other < games->classes; other++) {
            double loses = games->odds[other * games->classes + own];
            double wins = games->odds[own * games->classes + other];
            games->pulls[own] +=
                loses * (loses * games->chances[own] - wins * games->chances[other]);
        }
        mean += games->chances[own] * games->pulls[own];
    }
    return mean;
}

static void adjust_chance(const tournament *games, int64_t own) {
    double stiffness = 0;
    for (int64_t other = 0; other < games->classes; other++)
        stiffness += pow(games->odds[other * games->classes + own], 2);
    double mean = find_pulls(games);
    double change = (mean - games->pulls[own]) / stiffness;
    games->chances[own] += change;
    for (int64_t other = 0; other < games->classes; other++)
        games->chances[other] /= 1 + change;
}

/* The second method of Wu, Lin and Weng (2004), stopped as early as LIBSVM stops it. */
static void couple_pairs(const gx_ref_call *call, const tournament *games) {
    for (int64_t own = 0; own < games->classes; own++)
        games->chances[own] = 1 / (double)games->classes;
    for (int round = 0; round < 100; round++) {
        double mean = find_pulls(games);
        double worst = 0;
        for (int64_t own = 0; own < games->classes; own++)
            worst = fmax(worst, fabs(games->pulls[own] - mean));
        if (worst < 0.005 / (double)games->classes)
            return;
        for (int64_t own = 0; own < games->classes; own++) {
            gx_ref_spend(call, games->classes * games->classes);
            adjust_chance(games, own);
        }
    }
}

static tournament tournament_of(const gx_ref_call *call) {
    size_t classes = (size_t)class_count(call);
    int64_t *starts = GX_NEW_ARRAY(call->arena, int64_t, classes + 1);
    for (size_t own = 0; own < classes; own++)
        starts[own + 1] = starts[own] + gx_node_int_at(call->node, "vectors_per_class", own, 0);
    tournament games = {(int64_t)classes, starts};
    if (starts[classes] == 0)
        return games;
    games.margins = GX_NEW_ARRAY(call->arena, double, classes *classes);
    games.odds = GX_NEW_ARRAY(call->arena, double, classes *classes);
    games.votes = GX_NEW_ARRAY(call->arena, double, classes);
    games.chances = GX_NEW_ARRAY(call->arena, double, classes);
    games.pulls = GX_NEW_ARRAY(call->arena, double, classes);
    return games;
}

static gx_status run_svm_classifier(const gx_ref_call *call) {
    tournament games = tournament_of(call);
    if (!games.margins)
        return classify_by_lines(call);
    machine model = machine_of(call, games.starts[games.classes]);
    const float *slopes = floats_of(call, "prob_a");
    const float *offsets = floats_of(call, "prob_b");
    double *scores = slopes ? games.chances : games.margins;
    int64_t width = slopes ? games.classes : gx_max(games.classes * (games.classes - 1) / 2, 2);
    for (int64_t row = 0; row < model.samples.count; row++) {
        compare_with_vectors(call, &model, row);
        gx_ref_spend(call, games.classes * (games.classes + model.vector_count));
        play(&model, &games);
        gx_ref_put_label(call, row, gx_ref_best_score(games.votes, games.classes));
        if (slopes) {
            find_odds(&games, slopes, offsets);
            couple_pairs(call, &games);
        } else if (games.classes == 2) {
            scores[1] = scores[0];
            scores[0] = -scores[0];
        }
        gx_ref_transform_scores(call->node, scores, width);
        gx_ref_put_scores(call, 1, row, scores);
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"LinearRegressor", run_linear_regressor},
    {"LinearClassifier", run_linear_classifier},
    {"SVMRegressor", run_svm_regressor},
    {"SVMClassifier", run_svm_classifier},
};

const gx_ref_family gx_ref_machines = {"ai.onnx.ml", ops, GX_COUNT(ops)};
