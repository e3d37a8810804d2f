#include "cli/profile.h"

#include "cli/progress.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_SLOWEST = 10,
    MOST_TITLED_OPS = 6
};

gx_status cli_profile(cli_context *context, gx_error *error) {
    cli_progress_begin("timing each launch");
    gx_status status = gx_executor_profile(context->session.executor, error);
    cli_progress_end();
    return status;
}

void cli_find_peaks(cli_context *context) {
    gx_executor *executor = context->session.executor;
    for (size_t index = 0; gx_executor_backend(executor, index + 1); index++) {
        cli_peaks found = {gx_executor_backend(executor, index),
                           gx_executor_peaks(executor, index)};
        GX_PUSH(context->arena, context->peaks, found);
    }
}

const char *cli_step_title(gx_arena *arena, const gx_plan *plan, const gx_step *step) {
    if (step->node_count == 0)
        return step->kind;
    gx_text title = {arena};
    for (size_t member = 0; member < step->node_count && member < MOST_TITLED_OPS; member++)
        gx_text_printf(&title, "%s%s", member > 0 ? " + " : "",
                       plan->nodes[step->nodes[member]]->op);
    if (step->node_count > MOST_TITLED_OPS)
        gx_text_printf(&title, " + %zu more", step->node_count - MOST_TITLED_OPS);
    gx_text_printf(&title, " -> %s", plan->nodes[step->nodes[step->node_count - 1]]->name);
    return title.bytes;
}

/* So much in a second, and its share of the peak. Either is NaN where it is not known. */
typedef struct rate {
    double per_second;
    double share;
} rate;

static rate rate_of(const gx_step *step, double amount, double peak) {
    if (!step->microseconds || *step->microseconds <= 0 || amount <= 0)
        return (rate){NAN, NAN};
    double per_second = amount / *step->microseconds * 1e6;
    return (rate){per_second, peak > 0 ? per_second / peak : NAN};
}

static gx_peaks peaks_of(const cli_context *context, const gx_step *step) {
    for (size_t index = 0; index < context->peaks.count; index++)
        if (strcmp(context->peaks.items[index].backend, step->backend) == 0)
            return context->peaks.items[index].peaks;
    return (gx_peaks){0};
}

static uint64_t bytes_of(const gx_step *step) {
    return step->work.read_bytes + step->work.weight_bytes + step->work.written_bytes;
}

static rate memory_rate(const cli_context *context, const gx_step *step) {
    return rate_of(step, (double)bytes_of(step), peaks_of(context, step).bytes);
}

static rate arithmetic_rate(const cli_context *context, const gx_step *step) {
    gx_peaks peaks = peaks_of(context, step);
    gx_dtype type = step->work.operand_type;
    double peak = type == GX_F16 || type == GX_BF16 ? peaks.half_operations : 0;
    return rate_of(step, step->work.operations, type == GX_F32 ? peaks.single_operations : peak);
}

void cli_json_work(const cli_context *context, gx_text *json, const gx_step *step) {
    if (!step->microseconds)
        return;
    cli_json_real(json, "microseconds", *step->microseconds);
    cli_json_count(json, "bytes", bytes_of(step));
    cli_json_real(json, "operations", step->work.operations);
    if (context->peaks.count == 0)
        return;
    cli_json_real(json, "memory_share", memory_rate(context, step).share);
    cli_json_real(json, "arithmetic_share", arithmetic_rate(context, step).share);
}

static double known(double peak) {
    return peak > 0 ? peak : NAN;
}

void cli_json_peaks(const cli_context *context, gx_text *json) {
    cli_json_open(json, "peaks", '[');
    for (size_t index = 0; index < context->peaks.count; index++) {
        const cli_peaks *entry = &context->peaks.items[index];
        cli_json_open(json, NULL, '{');
        cli_json_text(json, "backend", entry->backend);
        cli_json_real(json, "bytes_per_s", known(entry->peaks.bytes));
        cli_json_real(json, "float32_per_s", known(entry->peaks.single_operations));
        cli_json_real(json, "float16_per_s", known(entry->peaks.half_operations));
        cli_json_bool(json, "measured", entry->peaks.is_measured);
        cli_json_close(json, '}');
    }
    cli_json_close(json, ']');
}

static int slowest_first(const void *left, const void *right) {
    double difference =
        *((const gx_step *)right)->microseconds - *((const gx_step *)left)->microseconds;
    return (difference > 0) - (difference < 0);
}

static void print_rate(rate measured) {
    if (isnan(measured.per_second))
        printf(" %9s", "");
    else
        printf(" %9.1f", measured.per_second / 1e9);
    if (isnan(measured.share))
        printf(" %7s", "");
    else
        printf(" %6.0f%%", measured.share * 100);
}

static void print_peaks(const cli_peaks *entry) {
    const gx_peaks *peaks = &entry->peaks;
    if (peaks->bytes <= 0)
        return;
    printf("peak of %s, %s: %.0f GB/s", entry->backend,
           peaks->is_measured ? "as measured now" : "from its clocks", peaks->bytes / 1e9);
    if (peaks->single_operations > 0)
        printf(", %.0f GFLOP/s in float32, %.0f in 16 bits", peaks->single_operations / 1e9,
               peaks->half_operations / 1e9);
    putchar('\n');
}

void cli_print_slowest(const cli_context *context, const gx_plan *plan) {
    size_t count = 0;
    const gx_step *steps = gx_executor_steps(context->session.executor, &count);
    GX_ARRAY(gx_step) timed = {0};
    double total = 0;
    for (size_t index = 0; index < count; index++) {
        if (!steps[index].microseconds)
            continue;
        GX_PUSH(context->arena, timed, steps[index]);
        total += *steps[index].microseconds;
    }
    if (timed.count == 0)
        return;
    qsort(timed.items, timed.count, sizeof *timed.items, slowest_first);
    printf("slowest launches:\n%12s %7s %9s %7s %9s %7s\n", "us", "of all", "GB/s", "of peak",
           "GFLOP/s", "of peak");
    for (size_t index = 0; index < timed.count && index < MOST_SLOWEST; index++) {
        const gx_step *step = &timed.items[index];
        printf("%12.2f %6.1f%%", *step->microseconds, 100 * *step->microseconds / total);
        print_rate(memory_rate(context, step));
        print_rate(arithmetic_rate(context, step));
        printf("  %s\n", cli_plain(context->arena, cli_step_title(context->arena, plan, step)));
    }
    for (size_t index = 0; index < context->peaks.count; index++)
        print_peaks(&context->peaks.items[index]);
}
