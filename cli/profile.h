/* The times of a plan's steps: beside the hardware's peaks, as a trace, and on a page. */
#ifndef GX_CLI_PROFILE_H
#define GX_CLI_PROFILE_H

#include "base/os/clock.h"
#include "cli/commands.h"

/* Runs the model and times its steps, for later plans to show. */
gx_status cli_profile(cli_context *context, gx_error *error);

/* Finds the peaks of the executor's backends, after which steps are shown with their shares. */
void cli_find_peaks(cli_context *context);

/* The step's operators, and the name of its last node. */
const char *cli_step_title(gx_arena *arena, const gx_plan *plan, const gx_step *step);

/* Adds a step's time, work and shares of the peaks, as far as they are known. */
void cli_json_work(const cli_context *context, gx_text *json, const gx_step *step);

void cli_json_peaks(const cli_context *context, gx_text *json);
void cli_print_slowest(const cli_context *context, const gx_plan *plan);

/* ---- trace.c ---- */

/* Something that the command did, on the clock of gx_now_ms(). */
typedef struct cli_span {
    const char *name;
    double start_ms;
    double duration_ms;
} cli_span;

typedef GX_ARRAY(cli_span) cli_spans;

/* The plan's steps come after the last of the spans, of which there is at least one. */
gx_status cli_write_trace(const cli_context *context, const gx_plan *plan, const cli_spans *spans,
                          gx_error *error);

/* ---- page.c ---- */

/* `untimed` says why the steps have no times, or is NULL. */
gx_status cli_write_page(const cli_context *context, const gx_plan *plan, const char *untimed,
                         gx_error *error);

#endif
