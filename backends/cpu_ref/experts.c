/* MoE and QMoE of com.microsoft, and the matmuls by FP4 and FP8 weights that go with them. */
#include "backends/cpu_ref/matmul.h"

#include <math.h>
#include <string.h>

enum {
    ROUTER_WEIGHTS = 14
};

/* Code number `place` of the stream of bits that starts at byte `start`. */
static int64_t code_at(const gx_tensor *bytes, int64_t start, int64_t place, int64_t bits) {
    const uint8_t *data = (const uint8_t *)bytes->data + start;
    int64_t first = place * bits;
    int64_t word = data[first / 8];
    if (first % 8 + bits > 8)
        word |= data[first / 8 + 1] << 8;
    return word >> (first % 8) & ((1 << bits) - 1);
}

/* ---- Weights ---- */

typedef struct projection {
    const gx_tensor *weights;
    const gx_tensor *bias; /* this and the other tensors may be NULL */
    const gx_tensor *scales;
    const gx_tensor *zero_points;
    const gx_tensor *global_scale;
    int64_t bits; /* 8 where each weight is an element */
    int64_t block;
    int64_t columns;
    int64_t depth;
    bool is_fp4;
    bool is_transposed;
    bool is_prepacked;
    double *matrix; /* one expert's weights, [columns, depth] */
} projection;

static projection find_projection(const gx_ref_call *call, size_t number) {
    static const char *const widths[] = {"fc1_expert_weight_bits", "fc2_expert_weight_bits",
                                         "fc3_expert_weight_bits"};
    const gx_node *node = call->node;
    if (gx_node_is(node, "MoE"))
        return (projection){gx_ref_input(call, 2 + 2 * number), gx_ref_input(call, 3 + 2 * number),
                            .bits = 8};
    const char *format = gx_node_string(node, "quant_type", "int");
    projection out = {
        gx_ref_input(call, 2 + 3 * number),
        gx_ref_input(call, 4 + 3 * number),
        gx_ref_input(call, 3 + 3 * number),
        gx_ref_input(call, 11 + number),
        .bits = gx_node_int(node, widths[number], gx_node_int(node, "expert_weight_bits", 4)),
        .block = gx_node_int(node, "block_size", 0),
        .is_fp4 = strstr(format, "fp4") != NULL};
    bool is_fp8 = strcmp(format, "fp8") == 0;
    if (out.is_fp4 || (is_fp8 && out.block <= 0))
        out.global_scale = gx_ref_input(call, number == 1 ? 16 : 15);
    if (is_fp8) {
        out.bits = 8;
        out.scales = out.block > 0 ? out.scales : NULL;
    }
    if (out.is_fp4) {
        bool is_nvfp4 = strcmp(format, "nvfp4") == 0;
        out.bits = 4;
        out.block = is_nvfp4 ? 16 : 32;
        out.is_transposed = !is_nvfp4 || gx_node_int(node, "weights_prepacked", -1) != 1;
    }
    return out;
}

/* Undoes CUTLASS's packing, last step first: gives the row-major place of the code at `place`. */
static int64_t unpacked_place(const projection *layer, int64_t place) {
    int64_t per_word = 32 / layer->bits;
    int64_t in_word = place % per_word;
    place += (in_word < per_word / 2 ? 2 * in_word : 2 * in_word - per_word + 1) - in_word;

    int64_t together = 16 / layer->bits;
    int64_t tile = place / 64;
    int64_t tiles = layer->depth / 64;
    int64_t column = tile / together / tiles * together + tile % together;
    int64_t step = tile / together % tiles * 64 + place % 64;

    int64_t in_run = step % (4 * per_word);
    step += in_run % per_word / 2 * 8 + in_run / per_word * 2 + in_run % 2 - in_run;
    return column * layer->depth + step;
}

/* Takes off the zero point, and applies the scales. */
static double scaled(const projection *layer, int64_t expert, int64_t place, double value) {
    const gx_tensor *scales = layer->scales;
    const gx_tensor *zeros = layer->zero_points;
    bool is_fp8 = layer->weights->type == GX_F8E4M3FN;
    if (layer->global_scale)
        value *= gx_ref_real(layer->global_scale, expert);
    if (!scales)
        return value;
    int64_t column = place / layer->depth;
    int64_t block = scales->rank == 3 && layer->block > 0 ? place % layer->depth / layer->block : 0;
    if (zeros && zeros->rank == 2)
        value -= (double)code_at(zeros, expert * zeros->shape[1], column, layer->bits);
    else if (zeros)
        value -= (double)code_at(zeros, (expert * layer->columns + column) * zeros->shape[2], block,
                                 layer->bits);
    else if (!is_fp8 && !layer->is_fp4)
        value -= 1 << (layer->bits - 1);
    const int64_t at[] = {expert, is_fp8 ? column / layer->block : column, block};
    return value * gx_ref_real(scales, gx_ref_position(scales, at));
}

static void decode_expert(const gx_ref_call *call, const projection *layer, int64_t expert) {
    const gx_tensor *weights = layer->weights;
    int64_t count = layer->columns * layer->depth;
    int64_t first = expert * count;
    for (int64_t stored = 0; stored < count; stored = gx_ref_next(call, stored)) {
        int64_t place = layer->is_prepacked ? unpacked_place(layer, stored) : stored;
        if (layer->is_transposed)
            place = stored % layer->columns * layer->depth + stored / layer->columns;
        double value = layer->is_fp4 ? gx_element_real(GX_F4E2M1, weights->data, first + stored)
                       : weights->type == GX_U8
                           ? (double)code_at(weights, 0, first + stored, layer->bits)
                           : gx_ref_real(weights, first + stored);
        layer->matrix[place] = scaled(layer, expert, place, value);
    }
}

/* Returns how many there are. */
static size_t read_projections(const gx_ref_call *call, projection *layers) {
    const gx_tensor *input = call->inputs[0];
    for (size_t number = 0; number < 3; number++)
        layers[number] = find_projection(call, number);
    size_t count = layers[2].weights ? 3 : 2;
    int64_t hidden = input->shape[input->rank - 1];
    int64_t prepacked = gx_node_int(call->node, "weights_prepacked", -1);
    bool is_for_cuda = prepacked == 1;
    for (size_t number = 0; number < count; number++) {
        projection *layer = &layers[number];
        int64_t other = gx_ref_span(layer->weights, 1, 3) * 8 / layer->bits / hidden;
        layer->columns = number == 1 ? hidden : other;
        layer->depth = number == 1 ? other : hidden;
        layer->matrix = GX_NEW_ARRAY(call->arena, double, (size_t)(hidden * other));
        is_for_cuda |= layer->weights->shape[1] != layer->columns;
    }
    for (size_t number = 0; number < count; number++)
        layers[number].is_prepacked = is_for_cuda && prepacked != 0 && input->type != GX_F32 &&
                                      layers[number].weights->type == GX_U8 &&
                                      !layers[number].is_fp4;
    return count;
}

static void project(const gx_ref_call *call, const projection *layer, int64_t expert,
                    const double *row, double *out) {
    for (int64_t column = 0; column < layer->columns; column++) {
        gx_ref_spend(call, layer->depth);
        double sum = layer->bias ? gx_ref_real(layer->bias, expert * layer->columns + column) : 0;
        for (int64_t step = 0; step < layer->depth; step++)
            sum += row[step] * layer->matrix[column * layer->depth + step];
        out[column] = sum;
    }
}

/* ---- Routing ---- */

typedef struct logit_row {
    const gx_tensor *logits;
    int64_t start;
} logit_row;

static int compare_falling(const void *context, int64_t left, int64_t right) {
    const logit_row *row = context;
    return gx_ref_compare(row->logits, row->start + right, row->logits, row->start + left);
}

static double logit_of(const logit_row *row, int64_t expert) {
    return gx_ref_real(row->logits, row->start + expert);
}

/* `order` has the token's experts, the best first. */
static double weight_of(const gx_ref_call *call, const logit_row *row, const int64_t *order,
                        int64_t choice) {
    const gx_tensor *given = gx_ref_input(call, ROUTER_WEIGHTS);
    bool is_normalized = gx_node_int(call->node, "normalize_routing_weights", 0) == 1;
    int64_t experts = row->logits->shape[1];
    int64_t rivals = is_normalized ? gx_node_int(call->node, "k", 1) : experts;
    double own = logit_of(row, order[choice]);
    double sum = 0;
    gx_ref_spend(call, experts);
    if (given) {
        own = gx_ref_real(given, row->start + order[choice]);
        for (int64_t rival = 0; rival < rivals; rival++)
            sum += gx_ref_real(given, row->start + order[rival]);
        return !is_normalized ? own : sum == 0 ? 0 : own / sum;
    }
    if (gx_node_int(call->node, "use_sparse_mixer", 0) == 1) {
        for (int64_t rival = choice; rival < experts; rival++) {
            double other = logit_of(row, order[rival]);
            sum += own - other > 0.02 * fmax(fabs(other), own) ? 0 : exp(other - own);
        }
        return 1 / sum;
    }
    for (int64_t rival = 0; rival < rivals; rival++)
        sum += exp(logit_of(row, order[rival]) - logit_of(row, order[0]));
    return exp(own - logit_of(row, order[0])) / sum;
}

typedef struct route {
    bool is_chosen;
    double weight;
} route;

/* One for each token and expert. */
static const route *find_routes(const gx_ref_call *call) {
    const gx_tensor *logits = call->inputs[1];
    int64_t experts = logits->shape[1];
    route *routes = GX_NEW_ARRAY(call->arena, route, (size_t)gx_tensor_count(logits));
    int64_t *order = GX_NEW_ARRAY(call->arena, int64_t, 2 * (size_t)experts);
    for (int64_t token = 0; token < logits->shape[0]; token++) {
        logit_row row = {logits, token * experts};
        gx_ref_sort(call, order, experts, compare_falling, &row);
        for (int64_t choice = 0; choice < gx_node_int(call->node, "k", 1); choice++)
            routes[row.start + order[choice]] = (route){true, weight_of(call, &row, order, choice)};
    }
    return routes;
}

/* ---- The layer ---- */

static double at_most(double value, double limit) {
    return value > limit ? limit : value;
}

static double activate(const gx_node *node, double gate, double linear) {
    const char *name = gx_node_string(node, "activation_type", "relu");
    if (strcmp(name, "swiglu") == 0) {
        double limit = gx_node_float(node, "swiglu_limit", INFINITY);
        bool limits_after = gx_node_int(node, "swiglu_limit_after_activation", 0) == 1;
        gate = limits_after ? gate : at_most(gate, limit);
        gate /= 1 + exp(-gx_node_float(node, "activation_alpha", 1) * gate);
        linear = at_most(-at_most(-linear, limit), limit);
        return (limits_after ? at_most(gate, limit) : gate) *
               (linear + gx_node_float(node, "activation_beta", 0));
    }
    if (name[0] == 'g')
        gate *= (1 + tanh(sqrt(2 / M_PI) * (gate + 0.044715 * gate * gate * gate))) / 2;
    if (strcmp(name, "silu") == 0)
        gate /= 1 + exp(-gate);
    if (name[0] == 'r' && gate < 0)
        gate = 0;
    return (strcmp(name, "relu2") == 0 ? gate * gate : gate) * linear;
}

/* `sums` has the columns of fc1, and then those of fc3 if there is one. */
static void activate_row(const gx_ref_call *call, const projection *layers, const double *sums,
                         double *out) {
    int64_t inner = layers[1].depth;
    bool is_fused = layers[0].columns != inner;
    bool is_interleaved = is_fused && gx_node_int(call->node, "swiglu_fusion", 0) != 2;
    for (int64_t i = 0; i < inner; i = gx_ref_next(call, i))
        out[i] = is_interleaved ? activate(call->node, sums[2 * i], sums[2 * i + 1])
                                : activate(call->node, sums[i],
                                           is_fused || layers[2].weights ? sums[inner + i] : 1);
}

static gx_status run_experts(const gx_ref_call *call) {
    projection layers[3];
    size_t count = read_projections(call, layers);
    const route *routes = find_routes(call);
    int64_t experts = call->inputs[1]->shape[1];
    int64_t hidden = layers[1].columns;
    int64_t inner = layers[1].depth;
    const double *tokens = gx_ref_widen(call, call->inputs[0]);
    double *mixed = gx_ref_doubles(call, &call->outputs[0]).data;
    double *sums = GX_NEW_ARRAY(call->arena, double, (size_t)gx_max(2 * inner, hidden));
    double *active = GX_NEW_ARRAY(call->arena, double, (size_t)inner);
    for (int64_t expert = 0; expert < experts; expert++) {
        bool is_decoded = false;
        for (int64_t token = 0; token < call->inputs[1]->shape[0];
             token = gx_ref_next(call, token)) {
            route own = routes[token * experts + expert];
            if (!own.is_chosen)
                continue;
            for (size_t number = 0; number < count && !is_decoded; number++)
                decode_expert(call, &layers[number], expert);
            is_decoded = true;
            project(call, &layers[0], expert, tokens + token * hidden, sums);
            if (count == 3)
                project(call, &layers[2], expert, tokens + token * hidden, sums + inner);
            activate_row(call, layers, sums, active);
            project(call, &layers[1], expert, active, sums);
            for (int64_t channel = 0; channel < hidden; channel++)
                mixed[token * hidden + channel] += own.weight * sums[channel];
        }
    }
    gx_ref_store(&call->outputs[0], mixed);
    return GX_OK;
}

/* ---- MatMulBlockQuantizedFp4Weight and MatMulBlockQuantizedFp8Weight ---- */

/* Activations are rounded to FP8 in units of `scale`, and then again to their own type. */
static void round_to_fp8(const gx_ref_call *call, double *values, float scale) {
    gx_dtype type = call->inputs[0]->type;
    for (int64_t at = gx_tensor_count(call->inputs[0]); at-- > 0; gx_ref_spend(call, 0)) {
        double element = 0;
        double level = at_most(-at_most(-((float)values[at] / scale), 448), 448);
        gx_element_set_real(GX_F8E4M3FN, &element, 0, level);
        gx_element_set_real(type, &element, 0,
                            (float)gx_element_real(GX_F8E4M3FN, &element, 0) * scale);
        values[at] = gx_element_real(type, &element, 0);
    }
}

static gx_status run_float_blocks(const gx_ref_call *call) {
    const gx_tensor *weights = call->inputs[1];
    const gx_tensor *scales = call->inputs[2];
    const gx_tensor *output = &call->outputs[0];
    bool is_fp4 = weights->type == GX_U8;
    int64_t block = gx_node_int(call->node, "block_size", is_fp4 ? 16 : 128);
    projection layer = {.bias = gx_ref_input(call, is_fp4 ? 5 : 4),
                        .columns = weights->shape[0],
                        .depth = weights->shape[1] * (is_fp4 ? 2 : 1)};
    int64_t count = layer.columns * layer.depth;
    layer.matrix = GX_NEW_ARRAY(call->arena, double, (size_t)count);
    for (int64_t place = 0; place < count; place = gx_ref_next(call, place)) {
        int64_t entry = place / layer.depth * scales->shape[1] + place % layer.depth / block;
        layer.matrix[place] = is_fp4 ? gx_element_real(GX_F4E2M1, weights->data, place) *
                                           gx_element_real(GX_F8E4M3FN, scales->data, entry) *
                                           gx_ref_real(call->inputs[3], 0)
                                     : gx_ref_real(weights, place) * gx_ref_real(scales, entry);
    }
    double *rows = gx_ref_widen(call, call->inputs[0]);
    if (!is_fp4 && gx_ref_input(call, 3))
        round_to_fp8(call, rows, (float)gx_ref_real(call->inputs[3], 0));
    double *sums = gx_ref_doubles(call, output).data;
    for (int64_t row = 0; row < gx_ref_span(output, 0, output->rank - 1); row++)
        project(call, &layer, 0, rows + row * layer.depth, sums + row * layer.columns);
    gx_ref_store(output, sums);
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"MoE", run_experts},
    {"QMoE", run_experts},
    {"MatMulBlockQuantizedFp4Weight", run_float_blocks},
    {"MatMulBlockQuantizedFp8Weight", run_float_blocks},
};

const gx_ref_family gx_ref_experts = {"com.microsoft", ops, GX_COUNT(ops)};
