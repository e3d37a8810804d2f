/* DFT and STFT, their windows, and MelWeightMatrix. */
#include "backends/cpu_ref/support.h"

#include <complex.h>
#include <inttypes.h>
#include <math.h>

typedef struct transform {
    const gx_ref_call *call;
    int64_t length;
    double complex *roots; /* of unity, in the direction of the transform */
    double complex *input;
    double complex *output;
    double complex *scratch;
} transform;

static transform make_transform(const gx_ref_call *call, int64_t length, bool is_inverse) {
    double complex *memory = gx_arena_alloc(call->arena, (size_t)length, 4 * sizeof(*memory));
    transform plan = {
        call, length, memory, memory + length, memory + 2 * length, memory + 3 * length};
    for (int64_t step = 0; step < length; step = gx_ref_next(call, step))
        plan.roots[step] = cexp((is_inverse ? 2 : -2) * M_PI * (double)step / (double)length * I);
    return plan;
}

static int64_t least_factor(int64_t number) {
    for (int64_t factor = 2; factor <= number / factor; factor++)
        if (number % factor == 0)
            return factor;
    return number;
}

/* Cooley and Tukey's recursion, on every `stride`th element from `input`. */
static void transform_part(const transform *plan, const double complex *input, int64_t stride,
                           double complex *out) {
    int64_t length = plan->length / stride;
    if (length == 1) {
        *out = *input;
        return;
    }
    int64_t parts = least_factor(length);
    int64_t each = length / parts;
    for (int64_t part = 0; part < parts; part++)
        transform_part(plan, input + part * stride, stride * parts, out + part * each);
    for (int64_t frequency = 0; frequency < length; frequency++) {
        gx_ref_spend(plan->call, parts);
        plan->scratch[frequency] = 0;
        for (int64_t part = 0, turn = 0; part < parts; part++, turn = (turn + frequency) % length)
            plan->scratch[frequency] +=
                plan->roots[turn * stride] * out[part * each + frequency % each];
    }
    for (int64_t frequency = 0; frequency < length; frequency++)
        out[frequency] = plan->scratch[frequency];
}

/* Element `position` of a signal whose elements have one part or two. */
static double complex read_element(const gx_tensor *signal, int64_t parts, int64_t position) {
    double real = gx_ref_real(signal, position * parts);
    double imaginary = parts == 2 ? gx_ref_real(signal, position * 2 + 1) : 0;
    return __builtin_complex(real, imaginary); /* glibc gives clang no CMPLX */
}

static void write_element(const gx_tensor *output, int64_t position, double complex value) {
    int64_t parts = output->shape[output->rank - 1];
    gx_ref_set_real(output, position * parts, creal(value));
    if (parts == 2)
        gx_ref_set_real(output, position * 2 + 1, cimag(value));
}

static gx_status run_dft(const gx_ref_call *call) {
    const gx_tensor *signal = call->inputs[0];
    const gx_tensor *output = &call->outputs[0];
    int64_t otherwise = call->node->opset < 20 ? gx_node_int(call->node, "axis", 1) : -2;
    size_t axis = gx_ref_axis(gx_ref_integer_or(call, 2, otherwise), signal->rank);
    bool is_inverse = gx_node_int(call->node, "inverse", 0) != 0;
    bool mirrors = is_inverse && gx_node_int(call->node, "onesided", 0) != 0;
    int64_t given = signal->shape[axis];
    transform plan = make_transform(
        call, gx_ref_integer_or(call, 1, is_inverse ? output->shape[axis] : given), is_inverse);
    int64_t inner = gx_ref_span(signal, axis + 1, signal->rank - 1);
    int64_t parts = signal->shape[signal->rank - 1];
    for (int64_t line = gx_ref_span(signal, 0, axis) * inner; line-- > 0; gx_ref_spend(call, 0)) {
        for (int64_t step = 0; step < plan.length; step = gx_ref_next(call, step)) {
            if (mirrors && step > plan.length / 2)
                plan.input[step] = conj(plan.input[plan.length - step]);
            else if (step < given)
                plan.input[step] = read_element(
                    signal, parts, (line / inner * given + step) * inner + line % inner);
        }
        transform_part(&plan, plan.input, 1, plan.output);
        for (int64_t step = 0; step < output->shape[axis]; step = gx_ref_next(call, step))
            write_element(output,
                          (line / inner * output->shape[axis] + step) * inner + line % inner,
                          plan.output[step] / (is_inverse ? (double)plan.length : 1));
    }
    return GX_OK;
}

static gx_status run_stft(const gx_ref_call *call) {
    const gx_tensor *signal = call->inputs[0];
    const gx_tensor *window = gx_ref_input(call, 2);
    const gx_tensor *output = &call->outputs[0];
    int64_t hop = gx_ref_integer(call->inputs[1], 0);
    int64_t parts = gx_ref_span(signal, 2, signal->rank);
    transform plan = make_transform(
        call, gx_ref_integer_or(call, 3, window ? window->shape[0] : signal->shape[1]), false);
    for (gx_ref_walk frame = gx_ref_walk_shape(2, output->shape); !frame.done;
         gx_ref_walk_on(call, &frame)) {
        int64_t start = frame.at[0] * signal->shape[1] + frame.at[1] * hop;
        for (int64_t step = 0; step < plan.length; step = gx_ref_next(call, step))
            plan.input[step] = read_element(signal, parts, start + step) *
                               (window ? gx_ref_real(window, step) : 1);
        transform_part(&plan, plan.input, 1, plan.output);
        for (int64_t step = 0; step < output->shape[2]; step = gx_ref_next(call, step))
            write_element(output, frame.position * output->shape[2] + step, plan.output[step]);
    }
    return GX_OK;
}

static gx_status sum_cosines(const gx_ref_call *call, double level, double first, double second) {
    int64_t size = call->outputs[0].shape[0];
    double period = (double)(gx_node_int(call->node, "periodic", 1) ? size : size - 1);
    for (int64_t step = 0; step < size; step = gx_ref_next(call, step)) {
        double angle = 2 * M_PI * (double)step / period;
        gx_ref_set_real(&call->outputs[0], step,
                        level - first * cos(angle) + second * cos(2 * angle));
    }
    return GX_OK;
}

static gx_status run_hann(const gx_ref_call *call) {
    return sum_cosines(call, 0.5, 0.5, 0);
}

static gx_status run_hamming(const gx_ref_call *call) {
    if (call->node->opset < 29)
        return sum_cosines(call, 25.0 / 46, 21.0 / 46, 0);
    return sum_cosines(call, gx_node_float(call->node, "alpha", 0.54F),
                       gx_node_float(call->node, "beta", 0.46F), 0);
}

static gx_status run_blackman(const gx_ref_call *call) {
    return sum_cosines(call, 0.42, 0.5, 0.08);
}

/* The frequency bin of one of the corners that the triangles share, evenly spaced in mels. */
static double mel_corner(const gx_ref_call *call, int64_t corner) {
    double low = log1p(gx_ref_real(call->inputs[3], 0) / 700);
    double high = log1p(gx_ref_real(call->inputs[4], 0) / 700);
    double share = (double)corner / (double)(call->outputs[0].shape[1] + 2);
    double hertz =
        corner == 0 ? gx_ref_real(call->inputs[3], 0) : 700 * expm1(low + (high - low) * share);
    return floor((gx_ref_real(call->inputs[1], 0) + 1) * hertz / gx_ref_real(call->inputs[2], 0));
}

static gx_status run_mel_matrix(const gx_ref_call *call) {
    const gx_tensor *output = &call->outputs[0];
    for (int64_t band = 0; band < output->shape[1]; band++) {
        double left = mel_corner(call, band);
        double center = mel_corner(call, band + 1);
        double right = mel_corner(call, band + 2);
        if (!(0 <= left && left <= right && right <= (double)output->shape[0]))
            return gx_fail(call->error, GX_FAULT, "band %" PRId64 " lies outside the spectrum",
                           band);
        for (int64_t row = 0; row < output->shape[0]; row = gx_ref_next(call, row)) {
            double bin = (double)row;
            double weight =
                bin < center ? (bin - left) / (center - left) : (right - bin) / (right - center);
            gx_ref_set_real(output, row * output->shape[1] + band,
                            bin == center ? 1 : fmax(weight, 0));
        }
    }
    return GX_OK;
}

static const gx_ref_op ops[] = {
    {"DFT", run_dft},
    {"STFT", run_stft},
    {"HannWindow", run_hann},
    {"HammingWindow", run_hamming},
    {"BlackmanWindow", run_blackman},
    {"MelWeightMatrix", run_mel_matrix},
};

const gx_ref_family gx_ref_signal = {"", ops, GX_COUNT(ops)};
