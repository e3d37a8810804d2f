#include "backends/cpu/steps.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

/* GELU adds 1 to erf, or 1/2 to half of it, which rounds away the last bits of a small one. */
static void coarsen_erf(gx_cpu_step *steps, size_t count) {
    for (size_t i = 0; i + 1 < count; i++) {
        bool is_scaled = steps[i + 1].kind == GX_CPU_STEP_TIMES && i + 2 < count;
        gx_cpu_step sum = steps[i + 1 + is_scaled];
        if (steps[i].kind == GX_CPU_STEP_ERF && sum.kind == GX_CPU_STEP_PLUS &&
            fabsf(sum.number) >= (is_scaled ? fabsf(steps[i + 1].number) : 1))
            steps[i].kind = GX_CPU_STEP_COARSE_ERF;
    }
}

typedef struct reader {
    const gx_cpu_step *next;
    const gx_cpu_step *end;
} reader;

static const gx_cpu_step *take(reader *from, gx_cpu_step_kind kind) {
    return from->next < from->end && from->next->kind == kind ? from->next++ : NULL;
}

/* The next step's factor, or 1 if it is no scaling. Those far from 1 stay steps of their own, since
 * their products and reciprocals might leave the range of floats. */
static float take_factor(reader *from) {
    reader after = *from;
    const gx_cpu_step *times = take(&after, GX_CPU_STEP_TIMES);
    const gx_cpu_step *step = times ? times : take(&after, GX_CPU_STEP_OVER);
    if (!step || fabsf(step->number) < 0x1p-8F || fabsf(step->number) > 0x1p8F)
        return 1;
    *from = after;
    return times ? step->number : 1 / step->number;
}

static bool take_function(reader *from, gx_cpu_step *out) {
    float slope = take_factor(from);
    bool is_erf = take(from, GX_CPU_STEP_COARSE_ERF);
    float scale = is_erf ? take_factor(from) : 1;
    const gx_cpu_step *sum = take(from, GX_CPU_STEP_PLUS);
    const gx_cpu_step *least = is_erf ? NULL : take(from, GX_CPU_STEP_AT_LEAST);
    const gx_cpu_step *most = least && least->number == 0 ? take(from, GX_CPU_STEP_AT_MOST) : NULL;
    if (!sum || !(is_erf || most))
        return false;
    *out = (gx_cpu_step){is_erf ? GX_CPU_STEP_ERF_GATE : GX_CPU_STEP_HARD_GATE,
                         .gate = {slope, sum->number / scale, most ? most->number : 0, scale}};
    return true;
}

static bool uses_term(reader rest, uint8_t term) {
    for (; rest.next < rest.end; rest.next++)
        if (memchr(rest.next->terms, term, sizeof rest.next->terms))
            return true;
    return false;
}

/* Multiplies the running value, which is also this term, by a function of itself. */
static bool take_gate(reader *from, uint8_t term, gx_cpu_step *out) {
    if (!take_function(from, out))
        return false;
    out->gate.scale *= take_factor(from);
    const gx_cpu_step *product = take(from, GX_CPU_STEP_MULTIPLY);
    out->gate.scale *= take_factor(from);
    return product && product->terms[0] == term;
}

size_t gx_cpu_join_steps(gx_cpu_step *steps, size_t count) {
    size_t kept = 0;
    coarsen_erf(steps, count);
    for (reader from = {steps, steps + count}; from.next < from.end;) {
        const gx_cpu_step step = *from.next++;
        bool is_saved = step.kind == GX_CPU_STEP_SAVE;
        reader after = from;
        gx_cpu_step gate;
        bool has_gate =
            (is_saved || step.kind == GX_CPU_STEP_LOAD) && take_gate(&after, step.terms[0], &gate);
        if (!has_gate || !is_saved || uses_term(after, step.terms[0]))
            steps[kept++] = step;
        if (has_gate) {
            steps[kept++] = gate;
            from = after;
        }
    }
    return kept;
}
