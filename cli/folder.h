/* Folders in ONNX's test layout. */
#ifndef GX_CLI_FOLDER_H
#define GX_CLI_FOLDER_H

#include "cli/session.h"

/* The names in any folder, in order. */
gx_status cli_folder_list(gx_arena *arena, const char *folder, cli_words *names, gx_error *error);

/* Adds the test folders at and below each of `roots`, in the order of their names. */
gx_status cli_folders_find(gx_arena *arena, const cli_words *roots, cli_words *out,
                           gx_error *error);

/* Succeeds if every data set gives its expected outputs. Under -o, they go in a folder named
 * `number`. */
gx_status cli_folder_run(const cli_options *options, const char *folder, size_t number,
                         bool *has_fallback, gx_error *error);

/* Fails, saying where, unless the values agree to the tolerances of `options`. */
gx_status cli_compare(const cli_options *options, const gx_tensor *actual,
                      const gx_tensor *expected, gx_error *error);

/* Adds the files that a test folder may be run from. */
void cli_folder_note_files(gx_arena *arena, const char *folder, cli_sources *sources);

#endif
