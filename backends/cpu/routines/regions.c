/* RoiAlign that averages, and MaxRoiPool, on float32. Coordinates take ONNX Runtime's steps, since
 * their last bit can decide which pixels count. */
#include "backends/cpu/routines/routines.h"

#include <math.h>

enum {
    MOST_BINS = 1024,
    MOST_STATED_SAMPLES = 64,
    CHANNELS_AT_ONCE = 4
};

typedef float channels __attribute__((vector_size(CHANNELS_AT_ONCE * sizeof(float))));

typedef struct tap {
    int64_t offset;
    float weight;
} tap;

/* Along one side, bin b of a box is the weighted sum of the taps from ends[b - 1] to ends[b]. */
typedef struct side {
    int64_t *ends;
    tap *taps;
} side;

typedef struct pooling {
    const gx_routine_call *call;
    const float *image;
    const float *boxes;
    float *out;
    int64_t channels;
    int64_t sizes[2]; /* down, and across */
    int64_t bins[2];
    float scale;
    int64_t stated; /* samples along a side of a bin; 0 for about one to a pixel */
    bool is_centered;
} pooling;

static pooling read_pooling(const gx_routine_call *call) {
    const int64_t *image = call->inputs[0]->shape;
    const int64_t *result = call->outputs[0].shape;
    return (pooling){call,
                     call->inputs[0]->data,
                     call->inputs[1]->data,
                     call->outputs[0].data,
                     image[1],
                     {image[2], image[3]},
                     {result[2], result[3]},
                     gx_node_float(call->node, "spatial_scale", 1)};
}

static int64_t sample_of(const gx_routine_call *call, int64_t box) {
    const gx_tensor *samples = gx_cpu_input(call, 2);
    return samples ? gx_element_integer(samples->type, samples->data, box)
                   : gx_element_integer(GX_F32, call->inputs[1]->data, box * 5);
}

static gx_status pool_boxes(pooling *task, size_t room_bytes,
                            void (*work)(void *context, gx_cpu_range boxes, void *room)) {
    const gx_routine_call *call = task->call;
    int64_t count = call->outputs[0].shape[0];
    for (int64_t box = 0; box < count; box++)
        if (sample_of(call, box) < 0 || sample_of(call, box) >= call->inputs[0]->shape[0])
            return gx_cpu_refuse_index(call, sample_of(call, box), call->inputs[0]->shape[0]);
    int64_t cost = 16 * task->channels * task->bins[0] * task->bins[1];
    return gx_cpu_share(call,
                        (gx_cpu_items){count, gx_cpu_items_per_task(cost), room_bytes, work, task});
}

/* ---- RoiAlign ---- */

/* A sample's taps join those of its neighbours, so a bin has at most one for each pixel. */
static int64_t most_taps(const pooling *task, size_t axis) {
    return task->bins[axis] * (task->stated > 0 ? 2 * task->stated : task->sizes[axis]);
}

static int64_t add_tap(tap *taps, int64_t first, int64_t end, tap next) {
    for (int64_t earlier = gx_max(first, end - 2); earlier < end; earlier++) {
        if (taps[earlier].offset == next.offset) {
            taps[earlier].weight += next.weight;
            return end;
        }
    }
    taps[end] = next;
    return end + 1;
}

/* Writes the taps of a bin after the `first`, and returns where they end. */
static int64_t find_taps(const pooling *task, size_t axis, float start, float width, tap *taps,
                         int64_t first) {
    int64_t size = task->sizes[axis];
    int64_t stride = axis == 0 ? task->sizes[1] : 1;
    float count = task->stated > 0 ? (float)task->stated : ceilf(width);
    gx_cpu_range samples = {0, task->stated};
    if (task->stated == 0 && count >= 1 && count < 0x1p53F) {
        double spacing = (double)width / count;
        samples.first = (int64_t)fmin(fmax((-3.0 - start) / spacing, 0), count);
        samples.end = (int64_t)fmin(fmax(((double)size - start) / spacing + 2, 0), count);
    }
    int64_t end = first;
    for (int64_t sample = samples.first; sample < samples.end; sample++) {
        float place = start + (float)(((double)sample + 0.5) * width) / count;
        if (!(place >= -1 && place <= (float)size))
            continue;
        double held = fmin(fmax(place, 0), (double)(size - 1));
        int64_t low = (int64_t)held;
        float past = (float)(held - (double)low);
        end = add_tap(taps, first, end, (tap){low * stride, (1 - past) / count});
        end = add_tap(taps, first, end, (tap){gx_min(low + 1, size - 1) * stride, past / count});
    }
    return end;
}

static void find_side(const pooling *task, const float *box, size_t axis, side out) {
    float shift = task->is_centered ? 0.5F : 0;
    float low = box[1 - axis] * task->scale - shift;
    float length = box[3 - axis] * task->scale - shift - low;
    float width = (task->is_centered ? length : fmaxf(length, 1)) / (float)task->bins[axis];
    for (int64_t bin = 0, end = 0; bin < task->bins[axis]; bin++)
        out.ends[bin] = end = find_taps(task, axis, low + (float)bin * width, width, out.taps, end);
}

/* A last, short group of channels repeats its last. */
static void align_channels(const pooling *task, const side *sides, const float *plane, float *out,
                           int64_t count) {
    const float *planes[CHANNELS_AT_ONCE];
    for (int64_t i = 0; i < CHANNELS_AT_ONCE; i++)
        planes[i] = plane + gx_min(i, count - 1) * task->sizes[0] * task->sizes[1];
    for (int64_t y = 0, top = 0; y < task->bins[0]; top = sides[0].ends[y++]) {
        for (int64_t x = 0, left = 0; x < task->bins[1]; left = sides[1].ends[x++], out++) {
            channels sum = {0};
            for (const tap *down = sides[0].taps + top; down < sides[0].taps + sides[0].ends[y];
                 down++) {
                channels line = {0};
                for (int64_t i = left; i < sides[1].ends[x]; i++) {
                    int64_t at = down->offset + sides[1].taps[i].offset;
                    line += sides[1].taps[i].weight *
                            (channels){planes[0][at], planes[1][at], planes[2][at], planes[3][at]};
                }
                sum += down->weight * line;
            }
            for (int64_t i = 0; i < count; i++)
                out[i * task->bins[0] * task->bins[1]] = sum[i];
        }
    }
}

static void align_boxes(void *context, gx_cpu_range boxes, void *room) {
    const pooling *task = context;
    tap *taps = room;
    int64_t *ends = (int64_t *)(taps + most_taps(task, 0) + most_taps(task, 1));
    const side sides[] = {{ends, taps}, {ends + task->bins[0], taps + most_taps(task, 0)}};
    for (int64_t box = boxes.first; box < boxes.end; box++) {
        int64_t first = sample_of(task->call, box) * task->channels;
        for (size_t axis = 0; axis < 2; axis++)
            find_side(task, task->boxes + 4 * box, axis, sides[axis]);
        for (int64_t channel = 0; channel < task->channels; channel += CHANNELS_AT_ONCE)
            align_channels(
                task, sides, task->image + (first + channel) * task->sizes[0] * task->sizes[1],
                task->out + (box * task->channels + channel) * task->bins[0] * task->bins[1],
                gx_min(CHANNELS_AT_ONCE, task->channels - channel));
    }
}

static gx_status run_align(const gx_routine_call *call) {
    const gx_node *node = call->node;
    pooling task = read_pooling(call);
    task.stated = gx_max(gx_node_int(node, "sampling_ratio", 0), 0);
    task.is_centered = gx_node_string_is(node, "coordinate_transformation_mode",
                                         node->opset < 16 ? "" : "half_pixel", "half_pixel");
    size_t taps = (size_t)(most_taps(&task, 0) + most_taps(&task, 1));
    size_t bins = (size_t)(task.bins[0] + task.bins[1]);
    return pool_boxes(&task, taps * sizeof(tap) + bins * sizeof(int64_t), align_boxes);
}

/* ---- MaxRoiPool ---- */

static void find_ranges(const pooling *task, const float *box, size_t axis, gx_cpu_range *out) {
    float low = roundf(box[1 - axis] * task->scale);
    float high = roundf(box[3 - axis] * task->scale);
    float width = fmaxf(high - low + 1, 1) / (float)task->bins[axis];
    double size = (double)task->sizes[axis];
    for (int64_t bin = 0; bin < task->bins[axis]; bin++)
        out[bin] =
            (gx_cpu_range){(int64_t)fmin(fmax(low + floorf((float)bin * width), 0), size),
                           (int64_t)fmin(fmax(low + ceilf((float)(bin + 1) * width), 0), size)};
}

static float peak_of(const float *plane, int64_t pitch, gx_cpu_range down, gx_cpu_range across) {
    float peak = down.first < down.end && across.first < across.end ? -INFINITY : 0;
    for (int64_t y = down.first; y < down.end; y++)
        for (int64_t x = across.first; x < across.end; x++)
            peak = plane[y * pitch + x] > peak ? plane[y * pitch + x] : peak;
    return peak;
}

static void find_peaks(void *context, gx_cpu_range boxes, void *room) {
    const pooling *task = context;
    gx_cpu_range *down = room;
    gx_cpu_range *across = down + task->bins[0];
    int64_t area = task->sizes[0] * task->sizes[1];
    for (int64_t box = boxes.first; box < boxes.end; box++) {
        const float *plane = task->image + sample_of(task->call, box) * task->channels * area;
        float *out = task->out + box * task->channels * task->bins[0] * task->bins[1];
        find_ranges(task, task->boxes + 5 * box + 1, 0, down);
        find_ranges(task, task->boxes + 5 * box + 1, 1, across);
        for (int64_t channel = 0; channel < task->channels; channel++)
            for (int64_t y = 0; y < task->bins[0]; y++)
                for (int64_t x = 0; x < task->bins[1]; x++)
                    *out++ = peak_of(plane + channel * area, task->sizes[1], down[y], across[x]);
    }
}

static gx_status run_max_pool(const gx_routine_call *call) {
    pooling task = read_pooling(call);
    return pool_boxes(&task, (size_t)(task.bins[0] + task.bins[1]) * sizeof(gx_cpu_range),
                      find_peaks);
}

static bool is_usual(const gx_inference *node, uint64_t *variant) {
    const gx_dim *const *shape = node->outputs[0].shape;
    *variant = 0;
    return node->inputs[0]->type == GX_F32 && gx_node_string_is(node->node, "mode", "avg", "avg") &&
           gx_node_int(node->node, "sampling_ratio", 0) <= MOST_STATED_SAMPLES &&
           gx_dim_at_most(node->algebra, shape[2], MOST_BINS) &&
           gx_dim_at_most(node->algebra, shape[3], MOST_BINS);
}

static const gx_cpu_routine routines[] = {
    {"RoiAlign", {NULL, run_align}, is_usual},
    {"MaxRoiPool", {NULL, run_max_pool}, is_usual},
};

const gx_cpu_routine_family gx_cpu_regions = {"", routines, GX_COUNT(routines)};
