/* The commands, and what they share in reporting. */
#ifndef GX_CLI_COMMANDS_H
#define GX_CLI_COMMANDS_H

#include "cli/json.h"
#include "cli/session.h"

typedef struct cli_peaks {
    const char *backend;
    gx_peaks peaks;
} cli_peaks;

/* A command prints its text, or under --json adds members to `json`. */
typedef struct cli_context {
    cli_options options;
    cli_session session;
    gx_arena *arena;
    gx_text json;
    GX_ARRAY(cli_peaks) peaks;
    bool has_failed; /* the command did its job, and found a fault */
} cli_context;

gx_status cli_exec(cli_context *context, gx_error *error);
gx_status cli_plan(cli_context *context, gx_error *error);
gx_status cli_check(cli_context *context, gx_error *error);
gx_status cli_bench(cli_context *context, gx_error *error);
gx_status cli_tune(cli_context *context, gx_error *error);
gx_status cli_test(cli_context *context, gx_error *error);
gx_status cli_generate(cli_context *context, gx_error *error);
gx_status cli_quantize(cli_context *context, gx_error *error);
gx_status cli_compile(cli_context *context, gx_error *error);
gx_status cli_devices(cli_context *context, gx_error *error);

/* Writes through `path` and never replaces it, as it may be a pipe or /dev/stdout. */
gx_status cli_write_text(const char *path, const gx_text *text, gx_error *error);

typedef GX_ARRAY(double) cli_samples;

/* Sorts the samples, of which there is at least one. */
double cli_quantile(const cli_samples *samples, double fraction);

/* The median of warm runs, as `gx bench` times them. */
gx_status cli_time_warm_runs(cli_session *session, double *median_ms, gx_error *error);

/* Text from a file, made safe for one line of a terminal. */
const char *cli_plain(gx_arena *arena, const char *text);

/* Such as "1 node" or "3 nodes". */
const char *cli_counted(gx_arena *arena, size_t count, const char *one, const char *many);

/* Says which inputs were generated, if any. */
void cli_report_generated(cli_context *context);

/* Lists the plan's launches, with their times if it has them. */
void cli_report_steps(cli_context *context, const gx_plan *plan);

/* Says on which backends the nodes run, and which fell back and why. */
void cli_report_placement(cli_context *context, const gx_plan *plan);

void cli_json_nodes(gx_text *json, const gx_plan *plan);
void cli_json_step_members(const cli_context *context, gx_text *json, const gx_plan *plan,
                           const gx_step *step);

#endif
