/* Preparing samples of float32, which are read where the application has them. Other types are
 * lowered. */
#include "backends/cpu/routines/routines.h"
#include "backends/cpu/simd/estimators.h"
#include "ir/list.h"

#include <string.h>

enum {
    SHORTEST_PERIOD = 256
};

/* ---- Scaler and Imputer ---- */

/* Lists of a value for each feature, repeated over whole samples so that loops on them are long. */
typedef struct per_feature {
    int64_t period;
    const float *lists[2];
} per_feature;

static const per_feature *repeat_lists(const gx_routine_setup *setup, const char *first,
                                       const char *second) {
    const gx_list given[] = {gx_node_list_of(setup->node, first, GX_F32),
                             gx_node_list_of(setup->node, second, GX_F32)};
    int64_t width = gx_max(gx_max(given[0].count, given[1].count), 1);
    per_feature *made = GX_NEW(setup->arena, per_feature);
    made->period = gx_cpu_round_up(SHORTEST_PERIOD, width);
    for (size_t list = 0; list < 2; list++) {
        float *values = GX_NEW_ARRAY(setup->arena, float, (size_t)made->period);
        for (int64_t i = 0; i < made->period && given[list].count > 0; i++)
            values[i] = ((const float *)given[list].data)[i % given[list].count];
        made->lists[list] = values;
    }
    return made;
}

static gx_status prepare_scaler(const gx_routine_setup *setup, const void **tables) {
    *tables = repeat_lists(setup, "offset", "scale");
    return GX_OK;
}

/* The gap is a list of one, and 0 if it is left out. */
static gx_status prepare_imputer(const gx_routine_setup *setup, const void **tables) {
    *tables = repeat_lists(setup, "replaced_value", "imputed_value");
    return GX_OK;
}

typedef struct mapping {
    const gx_routine_call *call;
    gx_cpu_feature_loop loop;
} mapping;

static void map_periods(void *context, gx_cpu_range items, void *room) {
    (void)room;
    const mapping *work = context;
    const per_feature *table = work->call->tables;
    for (int64_t first = items.first; first < items.end; first += table->period)
        work->loop((const float *)work->call->inputs[0]->data + first, table->lists[0],
                   table->lists[1], gx_min(table->period, items.end - first),
                   (float *)work->call->outputs->data + first);
}

static gx_status map_features(const gx_routine_call *call, gx_cpu_feature_loop loop) {
    const per_feature *table = call->tables;
    return gx_cpu_share(call, (gx_cpu_items){gx_tensor_count(call->outputs),
                                             gx_cpu_round_up(GX_CPU_TASK_COST, table->period), 0,
                                             map_periods, &(mapping){call, loop}});
}

static gx_status run_scaler(const gx_routine_call *call) {
    return map_features(call, gx_cpu_path_of(call)->estimators->scale);
}

static gx_status run_imputer(const gx_routine_call *call) {
    return map_features(call, gx_cpu_path_of(call)->estimators->impute);
}

/* ---- Normalizer ---- */

typedef struct normalizing {
    const gx_routine_call *call;
    gx_cpu_norm norm;
    int64_t width;
} normalizing;

static void normalize_rows(void *context, gx_cpu_range rows, void *room) {
    (void)room;
    const normalizing *work = context;
    const gx_routine_call *call = work->call;
    int64_t first = rows.first * work->width;
    gx_cpu_path_of(call)->estimators->normalize(
        work->norm, (const float *)call->inputs[0]->data + first, rows.end - rows.first,
        work->width, (float *)call->outputs->data + first);
}

static gx_status run_normalizer(const gx_routine_call *call) {
    const char *name = gx_node_string(call->node, "norm", "MAX");
    normalizing work = {call, GX_CPU_NORM_MAX, call->outputs->shape[call->outputs->rank - 1]};
    if (strcmp(name, "MAX") != 0)
        work.norm = strcmp(name, "L1") == 0 ? GX_CPU_NORM_L1 : GX_CPU_NORM_L2;
    return gx_cpu_share(call, (gx_cpu_items){gx_tensor_count(call->outputs) / work.width,
                                             gx_cpu_items_per_task(work.width), 0, normalize_rows,
                                             &work});
}

/* ---- FeatureVectorizer ---- */

/* An input with more features than its stated width is cut, and one with fewer is padded. */
static void join_rows(void *context, gx_cpu_range rows, void *room) {
    (void)room;
    const gx_routine_call *call = context;
    const int64_t *shape = call->outputs->shape;
    float *start = call->outputs->data;
    for (size_t input = 0; input < call->node->input_count; input++) {
        int64_t width = gx_node_int_at(call->node, "inputdimensions", input, 0);
        int64_t given = gx_tensor_count(call->inputs[input]) / shape[0];
        int64_t copied = gx_min(width, given);
        for (int64_t row = rows.first; row < rows.end; row++) {
            float *out = start + row * shape[1];
            if (copied > 0)
                memcpy(out, (const float *)call->inputs[input]->data + row * given,
                       (size_t)copied * sizeof *out);
            if (copied < width)
                memset(out + copied, 0, (size_t)(width - copied) * sizeof *out);
        }
        start += width;
    }
}

static gx_status run_vectorizer(const gx_routine_call *call) {
    const int64_t *shape = call->outputs->shape;
    return gx_cpu_share(call, (gx_cpu_items){shape[0], gx_cpu_items_per_task(shape[1]), 0,
                                             join_rows, (void *)call});
}

static bool has_only_floats(const gx_inference *node, uint64_t *variant) {
    *variant = 0;
    for (size_t input = 0; input < node->node->input_count; input++)
        if (node->inputs[input]->type != GX_F32)
            return false;
    return true;
}

static const gx_cpu_routine routines[] = {
    {"Scaler", {prepare_scaler, run_scaler}, has_only_floats},
    {"Imputer", {prepare_imputer, run_imputer}, has_only_floats},
    {"Normalizer", {NULL, run_normalizer}, has_only_floats},
    {"FeatureVectorizer", {NULL, run_vectorizer}, has_only_floats},
};

const gx_cpu_routine_family gx_cpu_features = {"ai.onnx.ml", routines, GX_COUNT(routines)};
