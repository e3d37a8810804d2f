/* What several commands say. */
#include "cli/commands.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_LISTED = 8
};

gx_status cli_write_text(const char *path, const gx_text *text, gx_error *error) {
    FILE *file = fopen(path, "we");
    bool is_written = file && fwrite(text->bytes, 1, text->size, file) == text->size;
    if (file && fclose(file) == 0 && is_written)
        return GX_OK;
    return gx_fail(error, GX_IO_ERROR, "cannot write '%.800s': %s", path, strerror(errno));
}

static int compare_times(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

double cli_quantile(const cli_samples *samples, double fraction) {
    qsort(samples->items, samples->count, sizeof *samples->items, compare_times);
    double position = fraction * (double)(samples->count - 1);
    size_t below = (size_t)position;
    size_t above = below + (below + 1 < samples->count);
    return samples->items[below] +
           (position - (double)below) * (samples->items[above] - samples->items[below]);
}

const char *cli_plain(gx_arena *arena, const char *text) {
    char *copy = gx_arena_copy(arena, text, strlen(text) + 1, 1);
    for (unsigned char *next = (unsigned char *)copy; *next; next++) {
        bool is_wide_control = next[0] == 0xc2 && next[1] >= 0x80 && next[1] < 0xa0; /* UTF-8 */
        if (is_wide_control)
            next[1] = ' ';
        if (is_wide_control || *next < ' ' || *next == 0x7f)
            *next = ' ';
    }
    return copy;
}

const char *cli_counted(gx_arena *arena, size_t count, const char *one, const char *many) {
    return gx_arena_printf(arena, "%zu %s", count, count == 1 ? one : many);
}

void cli_report_generated(cli_context *context) {
    const cli_session *session = &context->session;
    gx_text line = {.arena = context->arena};
    cli_json_open(&context->json, "generated_inputs", '[');
    for (size_t position = 0; position < session->generated.count; position++) {
        size_t index = session->generated.items[position];
        const char *name = gx_model_input(session->model, index)->name;
        const gx_tensor *input = session->inputs[index];
        cli_json_text(&context->json, NULL, name);
        if (position < MOST_LISTED)
            gx_text_printf(&line, "%s%s %s %s", position > 0 ? ", " : "", name,
                           gx_dtype_name(input->type),
                           gx_shape_format(input->rank, input->shape).text);
    }
    cli_json_close(&context->json, ']');
    if (session->generated.count > MOST_LISTED)
        gx_text_printf(&line, " and %zu more", session->generated.count - MOST_LISTED);
    if (line.size > 0)
        (void)fprintf(context->options.is_json ? stderr : stdout,
                      "inputs generated from seed %zu: %s\n", context->options.seed,
                      cli_plain(context->arena, line.bytes));
}

static void add_placement(gx_text *json, const gx_placement *node) {
    cli_json_open(json, NULL, '{');
    cli_json_text(json, "name", node->name);
    cli_json_text(json, "op", node->op);
    cli_json_text(json, "backend", node->backend);
    cli_json_open(json, "declined", '[');
    for (size_t index = 0; index < node->decline_count; index++) {
        cli_json_open(json, NULL, '{');
        cli_json_text(json, "backend", node->declines[index].backend);
        cli_json_text(json, "reason", node->declines[index].reason);
        cli_json_close(json, '}');
    }
    cli_json_close(json, ']');
    cli_json_close(json, '}');
}

void cli_json_nodes(gx_text *json, const gx_plan *plan) {
    cli_json_open(json, "nodes", '[');
    for (size_t index = 0; index < plan->node_count; index++)
        add_placement(json, plan->nodes[index]);
    cli_json_close(json, ']');
}

static bool is_folded(const gx_placement *node) {
    return strcmp(node->backend, "folded") == 0;
}

static size_t count_on(const gx_plan *plan, const char *backend) {
    size_t count = 0;
    for (size_t index = 0; index < plan->node_count; index++)
        count += strcmp(plan->nodes[index]->backend, backend) == 0;
    return count;
}

static void report_backend(cli_context *context, const gx_plan *plan, const char *backend) {
    const char *device = gx_executor_device_name(context->session.executor, backend);
    size_t count = count_on(plan, backend);
    cli_json_open(&context->json, NULL, '{');
    cli_json_text(&context->json, "name", backend);
    cli_json_text(&context->json, "device", device);
    cli_json_count(&context->json, "nodes", count);
    cli_json_close(&context->json, '}');
    if (!context->options.is_json)
        printf("backend: %s (%s), %s\n", backend, device ? device : "host",
               cli_counted(context->arena, count, "node", "nodes"));
}

static void report_backends(cli_context *context, const gx_plan *plan) {
    cli_words seen = {0};
    cli_json_open(&context->json, "backends", '[');
    for (size_t index = 0; index < plan->node_count; index++) {
        const gx_placement *node = plan->nodes[index];
        bool is_new = !is_folded(node);
        for (size_t earlier = 0; earlier < seen.count; earlier++)
            is_new = is_new && strcmp(seen.items[earlier], node->backend) != 0;
        if (is_new) {
            GX_PUSH(context->arena, seen, node->backend);
            report_backend(context, plan, node->backend);
        }
    }
    cli_json_close(&context->json, ']');
    if (seen.count == 0 && !context->options.is_json)
        puts("backend: none, as no node has anything left to compute");
}

static void print_fallback(gx_arena *arena, const gx_placement *node) {
    printf("fallback: %s (%s) runs on %s", cli_plain(arena, node->name), cli_plain(arena, node->op),
           node->backend);
    for (size_t index = 0; index < node->decline_count; index++)
        printf("; %s: %s", node->declines[index].backend,
               cli_plain(arena, node->declines[index].reason));
    putchar('\n');
}

void cli_report_placement(cli_context *context, const gx_plan *plan) {
    bool is_listing = !context->options.is_json && context->options.command != CLI_PLAN;
    size_t count = 0;
    report_backends(context, plan);
    cli_json_open(&context->json, "fallbacks", '[');
    for (size_t index = 0; index < plan->node_count; index++) {
        const gx_placement *node = plan->nodes[index];
        if (!node->is_fallback)
            continue;
        add_placement(&context->json, node);
        if (count++ < MOST_LISTED && is_listing)
            print_fallback(context->arena, node);
    }
    cli_json_close(&context->json, ']');
    cli_json_count(&context->json, "fallback_count", plan->fallback_count);
    if (count > MOST_LISTED && is_listing)
        printf("fallback: %zu more; gx plan lists them all\n", count - MOST_LISTED);
}
