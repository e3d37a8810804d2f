/* Operators on boxes in an image: RoiAlign, MaxRoiPool and NonMaxSuppression. */
#include "backends/cpu_ref/support.h"

#include <math.h>

/* The samples of one bin along one axis. Those outside `first` to `end` - 1 are off the image. */
typedef struct bin_axis {
    bool is_double;
    double start;
    double width;
    double count;
    int64_t first;
    int64_t end;
    int64_t size; /* of the image */
} bin_axis;

/* Coordinates take ONNX Runtime's steps in float32 unless the data is wider, since their last bit
 * can decide how many samples there are, and whether one is on the image. */
static double rounded(const bin_axis *bin, double value) {
    return bin->is_double ? value : (float)value;
}

static bin_axis find_bin(const gx_ref_call *call, const int64_t *at, size_t axis) {
    const gx_node *node = call->node;
    double scale = gx_node_float(node, "spatial_scale", 1);
    bool is_centered = gx_node_string_is(node, "coordinate_transformation_mode",
                                         node->opset < 16 ? "" : "half_pixel", "half_pixel");
    int64_t stated = gx_node_int(node, "sampling_ratio", 0);
    bin_axis bin = {.is_double = call->inputs[0]->type == GX_F64,
                    .end = gx_max(stated, 0),
                    .size = call->inputs[0]->shape[axis]};
    double edges[2];
    for (int64_t side = 0; side < 2; side++) {
        double given = gx_ref_real(call->inputs[1], at[0] * 4 + side * 2 + (axis == 2 ? 1 : 0));
        edges[side] = rounded(&bin, rounded(&bin, given * scale) - (is_centered ? 0.5 : 0));
    }
    double length = rounded(&bin, edges[1] - edges[0]);
    bin.width = rounded(&bin, (is_centered ? length : fmax(length, 1)) /
                                  (double)call->outputs[0].shape[axis]);
    bin.count = stated > 0 ? (double)stated : ceil(bin.width);
    bin.start = rounded(&bin, edges[0] + rounded(&bin, (double)at[axis] * bin.width));
    if (stated <= 0 && bin.count >= 1 && bin.count < 0x1p53) {
        double spacing = bin.width / bin.count;
        bin.first = (int64_t)fmin(fmax((-3 - bin.start) / spacing, 0), bin.count);
        bin.end = (int64_t)fmin(fmax(((double)bin.size - bin.start) / spacing + 2, 0), bin.count);
    }
    return bin;
}

/* The two pixels round a sample and their weights, which are 0 off the image. */
typedef struct straddle {
    int64_t pixels[2];
    double weights[2];
} straddle;

static straddle straddle_of(const bin_axis *bin, int64_t sample) {
    double offset = rounded(bin, rounded(bin, ((double)sample + 0.5) * bin->width) / bin->count);
    double place = rounded(bin, bin->start + offset);
    if (!(place >= -1 && place <= (double)bin->size))
        return (straddle){0};
    place = fmin(fmax(place, 0), (double)(bin->size - 1));
    int64_t low = (int64_t)place;
    return (straddle){{low, gx_min(low + 1, bin->size - 1)},
                      {1 - (place - (double)low), place - (double)low}};
}

static double pool_samples(const gx_ref_call *call, int64_t plane, const bin_axis *rows,
                           const bin_axis *columns, bool averages) {
    const gx_tensor *image = call->inputs[0];
    double count = rows->count * columns->count;
    bool skips =
        (double)(rows->end - rows->first) * (double)(columns->end - columns->first) < count;
    double pooled = averages || skips || !(rows->count >= 1 && columns->count >= 1) ? 0 : -INFINITY;
    for (int64_t row = rows->first; row < rows->end; row++) {
        gx_ref_spend(call, 1);
        straddle down = straddle_of(rows, row);
        for (int64_t column = columns->first; column < columns->end; column++) {
            gx_ref_spend(call, 1);
            straddle across = straddle_of(columns, column);
            bool is_off = down.weights[0] == 0 || across.weights[0] == 0;
            for (size_t corner = 0; corner < 4; corner++) {
                int64_t pixel = (plane * rows->size + down.pixels[corner / 2]) * columns->size +
                                across.pixels[corner % 2];
                double term = down.weights[corner / 2] * across.weights[corner % 2] *
                              (is_off ? 0 : gx_ref_real(image, pixel));
                pooled = averages ? pooled + term / count : fmax(pooled, term);
            }
        }
    }
    return pooled;
}

static gx_status run_align(const gx_ref_call *call) {
    const gx_tensor *image = call->inputs[0];
    bool averages = gx_node_string_is(call->node, "mode", "avg", "avg");
    const int64_t *shape = call->outputs[0].shape;
    const int64_t bins[] = {shape[0], 1, shape[2], shape[3]};
    for (gx_ref_walk bin = gx_ref_walk_shape(4, bins); !bin.done; gx_ref_walk_on(call, &bin)) {
        int64_t sample = gx_ref_integer(call->inputs[2], bin.at[0]);
        GX_TRY(gx_ref_index(call, sample, image->shape[0], false, &sample));
        bin_axis rows = find_bin(call, bin.at, 2);
        bin_axis columns = find_bin(call, bin.at, 3);
        for (int64_t channel = 0; channel < shape[1]; channel = gx_ref_next(call, channel)) {
            const int64_t at[] = {bin.at[0], channel, bin.at[2], bin.at[3]};
            gx_ref_set_real(
                &call->outputs[0], gx_ref_position(&call->outputs[0], at),
                pool_samples(call, sample * shape[1] + channel, &rows, &columns, averages));
        }
    }
    return GX_OK;
}

/* The first pixel of a bin, and the one after its last; in float32, as in ONNX Runtime. */
static void find_pixels(const gx_ref_call *call, const int64_t *at, size_t axis, int64_t *range) {
    float scale = gx_node_float(call->node, "spatial_scale", 1);
    int64_t edge = at[0] * 5 + (axis == 2 ? 2 : 1);
    float low = roundf((float)gx_ref_real(call->inputs[1], edge) * scale);
    float high = roundf((float)gx_ref_real(call->inputs[1], edge + 2) * scale);
    float width = fmaxf(high - low + 1, 1) / (float)call->outputs[0].shape[axis];
    double size = (double)call->inputs[0]->shape[axis];
    range[0] = (int64_t)fmin(fmax(low + floorf((float)at[axis] * width), 0), size);
    range[1] = (int64_t)fmin(fmax(low + ceilf((float)(at[axis] + 1) * width), 0), size);
}

static gx_status run_max_pool(const gx_ref_call *call) {
    const gx_tensor *image = call->inputs[0];
    for (gx_ref_walk bin = gx_ref_walk_of(&call->outputs[0]); !bin.done; gx_ref_walk_next(&bin)) {
        int64_t at[] = {gx_ref_integer(call->inputs[1], bin.at[0] * 5), bin.at[1], 0, 0};
        GX_TRY(gx_ref_index(call, at[0], image->shape[0], false, &at[0]));
        int64_t rows[2];
        int64_t columns[2];
        find_pixels(call, bin.at, 2, rows);
        find_pixels(call, bin.at, 3, columns);
        gx_ref_spend(call, image->shape[2] * image->shape[3]);
        double peak = rows[0] < rows[1] && columns[0] < columns[1] ? -INFINITY : 0;
        for (at[2] = rows[0]; at[2] < rows[1]; at[2]++)
            for (at[3] = columns[0]; at[3] < columns[1]; at[3]++)
                peak = fmax(peak, gx_ref_real(image, gx_ref_position(image, at)));
        gx_ref_set_real(&call->outputs[0], bin.position, peak);
    }
    return GX_OK;
}

/* ---- NonMaxSuppression; overlaps are float32, since one may equal the threshold ---- */

typedef struct box {
    float low[2];
    float high[2];
} box;

static box read_box(const gx_ref_call *call, int64_t index, bool has_centers) {
    box read;
    for (int64_t axis = 0; axis < 2; axis++) {
        float first = (float)gx_ref_real(call->inputs[0], index * 4 + axis);
        float second = (float)gx_ref_real(call->inputs[0], index * 4 + 2 + axis);
        read.low[axis] = has_centers ? first - second / 2 : fminf(first, second);
        read.high[axis] = has_centers ? first + second / 2 : fmaxf(first, second);
    }
    return read;
}

static float area_of(const box *own) {
    return fmaxf(own->high[0] - own->low[0], 0) * fmaxf(own->high[1] - own->low[1], 0);
}

static bool overlaps_any(const box *own, const box *others, int64_t count, float threshold) {
    for (const box *other = others; other < others + count; other++) {
        box both = {{fmaxf(own->low[0], other->low[0]), fmaxf(own->low[1], other->low[1])},
                    {fminf(own->high[0], other->high[0]), fminf(own->high[1], other->high[1])}};
        float shared = area_of(&both);
        if (shared > 0 && shared / (area_of(own) + area_of(other) - shared) > threshold)
            return true;
    }
    return false;
}

static int compare_descending(const void *context, int64_t left, int64_t right) {
    const double *scores = context;
    return (scores[left] < scores[right]) - (scores[left] > scores[right]);
}

typedef struct suppression {
    const double *scores;
    int64_t *order;
    box *kept;
    GX_ARRAY(int64_t) chosen; /* triples of sample, class and box */
} suppression;

static void suppress_class(const gx_ref_call *call, suppression *work,
                           const gx_ref_walk *class_at) {
    int64_t count = call->inputs[1]->shape[2];
    const double *scores = work->scores + class_at->position * count;
    int64_t most = gx_ref_integer_or(call, 2, 0);
    float threshold = (float)gx_ref_real_or(call, 3, 0);
    bool has_centers = gx_node_int(call->node, "center_point_box", 0) != 0;
    gx_ref_sort(call, work->order, count, compare_descending, scores);
    int64_t kept = 0;
    for (int64_t place = 0; place < count && kept < most; place++) {
        int64_t index = work->order[place];
        if (gx_ref_input(call, 4) && !(scores[index] > gx_ref_real_or(call, 4, 0)))
            continue;
        box own = read_box(call, class_at->at[0] * count + index, has_centers);
        gx_ref_spend(call, kept);
        if (overlaps_any(&own, work->kept, kept, threshold))
            continue;
        work->kept[kept++] = own;
        const int64_t triple[] = {class_at->at[0], class_at->at[1], index};
        for (size_t entry = 0; entry < GX_COUNT(triple); entry++)
            GX_PUSH(call->arena, work->chosen, triple[entry]);
    }
}

static suppression suppress_all(const gx_ref_call *call) {
    const gx_tensor *scores = call->inputs[1];
    size_t count = gx_tensor_count(scores) > 0 ? (size_t)scores->shape[2] : 0;
    suppression work = {gx_ref_widen(call, scores), GX_NEW_ARRAY(call->arena, int64_t, 2 * count),
                        GX_NEW_ARRAY(call->arena, box, count)};
    for (gx_ref_walk walk = gx_ref_walk_shape(2, scores->shape); count > 0 && !walk.done;
         gx_ref_walk_on(call, &walk))
        suppress_class(call, &work, &walk);
    return work;
}

static gx_status run_suppression(const gx_ref_call *call) {
    suppression work = suppress_all(call);
    GX_TRY(gx_ref_make(call, 0, GX_I64, 2, (int64_t[]){(int64_t)work.chosen.count / 3, 3}));
    for (size_t entry = 0; entry < work.chosen.count; entry++)
        gx_ref_set_integer(&call->outputs[0], (int64_t)entry, work.chosen.items[entry]);
    return GX_OK;
}

/* Suppress, of ir/ops/selection.h. */
static gx_status run_suppress(const gx_ref_call *call) {
    suppression work = suppress_all(call);
    const int64_t *triple = work.chosen.items;
    size_t left = work.chosen.count / 3;
    for (gx_ref_walk walk = gx_ref_walk_of(call->outputs); !walk.done;
         gx_ref_walk_on(call, &walk)) {
        bool is_kept = left > 0 && triple[0] == walk.at[0] && triple[1] == walk.at[1];
        gx_ref_set_integer(call->outputs, walk.position, is_kept ? triple[2] : -1);
        if (is_kept) {
            triple += 3;
            left--;
        }
    }
    return GX_OK;
}

static const gx_ref_op parts[] = {{"Suppress", run_suppress}};

const gx_ref_family gx_ref_suppression_parts = {"graphexec.auxiliary", parts, GX_COUNT(parts)};

static const gx_ref_op ops[] = {
    {"RoiAlign", run_align},
    {"MaxRoiPool", run_max_pool},
    {"NonMaxSuppression", run_suppression},
};

const gx_ref_family gx_ref_region = {"", ops, GX_COUNT(ops)};
