/* One model with its inputs, run by an executor or by the oracle alone. */
#ifndef GX_CLI_SESSION_H
#define GX_CLI_SESSION_H

#include "cli/options.h"
#include "ir/onnx/onnx.h"

/* Set `options` and a guarded `arena`, and zero the rest. */
typedef struct cli_session {
    const cli_options *options;
    gx_arena *arena;
    gx_model *model;
    gx_executor *executor;    /* NULL under --oracle */
    const gx_tensor **inputs; /* for each of the model's; NULL for one that is not given */
    gx_tensor *outputs;
    gx_mapping file; /* the one being read */
    cli_sources sources;
    GX_ARRAY(size_t) generated; /* the positions of the inputs that were */
} cli_session;

/* jemalloc, where gx is built with it. */
const gx_allocator *cli_allocator(void);

gx_load_options cli_load_options(const cli_options *options);

/* Counts a model, its data and its plug-ins among the session's sources. */
void cli_session_note_model(cli_session *session, const char *path, const gx_model *model);

gx_status cli_session_load(cli_session *session, const char *path, gx_error *error);

/* Opens an executor in place of any earlier one. */
gx_status cli_session_open(cli_session *session, gx_error *error);
gx_status cli_session_bind(cli_session *session, gx_error *error);

/* Runs on the bound inputs and brings all outputs to the host. */
gx_status cli_session_run(cli_session *session, gx_error *error);

/* Also removes the outputs that an earlier run left there. */
gx_status cli_session_write_outputs(const cli_session *session, const char *folder,
                                    gx_error *error);

void cli_session_close(cli_session *session);

/* Reads a .npy or .pb file. `name` is as for gx_onnx_read_value(). Errors name the file. */
gx_status cli_session_read(cli_session *session, const char *path, gx_message_kind kind,
                           gx_tensor *out, const char **name, gx_error *error);

/* Whether an input is an ONNX optional, as opposed to one with a default. */
bool cli_input_is_optional(const gx_model *model, size_t index);

/* Loads the model of the command line, and reads the inputs that are given. */
gx_status cli_session_read_inputs(cli_session *session, gx_error *error);

/* The same, and generates those that are missing. It refuses a page or a trace that would replace
 * any of these. */
gx_status cli_session_prepare(cli_session *session, gx_error *error);

/* Makes the required inputs that are not given. */
gx_status cli_generate_inputs(cli_session *session, gx_error *error);

#endif
