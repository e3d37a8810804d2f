/* Compiling ahead of time: for each target, and into one file. */
#include "core/compile.h"

#include "backends/kernel_file.h"
#include "core/options.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static gx_status check_range(const gx_compile_options *options, size_t index, gx_error *error) {
    const gx_size_range *range = &options->ranges[index];
    if (!range->name)
        return gx_fail(error, GX_INVALID_ARGUMENT, "range %zu has no name", index);
    if (range->low < 0 || range->high < range->low || range->high > INT32_MAX || range->step < 0)
        return gx_fail(error, GX_INVALID_ARGUMENT,
                       "'%.300s' cannot go from %" PRId64 " to %" PRId64 " in steps of %" PRId64,
                       range->name, range->low, range->high, range->step ? range->step : 1);
    for (size_t earlier = 0; earlier < index; earlier++)
        if (strcmp(options->ranges[earlier].name, range->name) == 0)
            return gx_fail(error, GX_INVALID_ARGUMENT, "'%.300s' has two ranges", range->name);
    return GX_OK;
}

gx_status gx_compile_options_read(const gx_compile_options *given, gx_compile_options *out,
                                  gx_error *error) {
    GX_TRY(gx_options_copy(out, sizeof *out, given, error));
    if (!out->targets || !out->targets[0])
        return gx_fail(error, GX_INVALID_ARGUMENT, "name the targets, such as sm_80,sm_90");
    if (out->range_count > GX_MAX_RANGES || (out->range_count > 0 && !out->ranges))
        return gx_fail(error, GX_INVALID_ARGUMENT, "give a list of at most %d ranges",
                       GX_MAX_RANGES);
    for (size_t index = 0; index < out->range_count; index++)
        GX_TRY(check_range(out, index, error));
    return GX_OK;
}

/* The planner may move a small stage to the host only if the backends are not named, so a model
 * with nodes there is planned both ways. */
static gx_status compile_for(const gx_compile_job *job, gx_options options, const char *target,
                             gx_kernel_file *file, gx_coverage *coverage, gx_error *error) {
    gx_tool_options tools = {.target = target, .collected = file};
    options.mode = GX_MODE_AUTO;
    options.backends = NULL;
    GX_TRY(job->work(job->context, &options, &tools, coverage, error));
    options.backends = "cuda";
    if (coverage->has_host_stages)
        GX_TRY(job->work(job->context, &options, &tools, coverage, error));
    return gx_kernel_file_add_target(file, target, error);
}

static gx_status fill_file(const gx_compile_job *job, gx_kernel_file *file, gx_compilation *out,
                           gx_error *error) {
    gx_options options;
    GX_TRY(gx_options_copy(&options, sizeof options, job->options, error));
    GX_TRY(gx_kernel_file_check_place(job->path, error));
    if (options.kernel_file)
        GX_TRY(gx_kernel_file_read(file, options.kernel_file, error));
    gx_coverage coverage = {0};
    for (const char *rest = job->asked.targets;; rest++) {
        char target[32];
        size_t length = strcspn(rest, ",");
        (void)snprintf(target, sizeof target, "%.*s", (int)length, rest);
        GX_TRY(compile_for(job, options, target, file, &coverage, error));
        rest += length;
        if (*rest == '\0')
            break;
    }
    *out = (gx_compilation){coverage.plans, file->codes.count,
                            .depends_on_data = coverage.depends_on_data};
    return gx_kernel_file_write(file, job->path, &out->bytes, error);
}

gx_status gx_compile_for_targets(const gx_compile_job *job, gx_compilation *out, gx_error *error) {
    gx_kernel_file file;
    gx_kernel_file_init(&file, job->allocator);
    gx_status status = fill_file(job, &file, out ? out : &(gx_compilation){0}, error);
    gx_kernel_file_free(&file);
    return status;
}
