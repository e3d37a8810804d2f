/* NumPy's .npy files. */
#ifndef GX_CLI_NPY_H
#define GX_CLI_NPY_H

#include "base/os/files.h"
#include "base/tensor.h"

bool cli_npy_is_file(gx_mapping file);

/* Takes formats 1 to 3, either byte order, either axis order, and arrays of text. */
gx_status cli_npy_read(gx_arena *arena, gx_mapping file, gx_tensor *out, gx_error *error);

/* Whether NumPy has this numeric type. */
bool cli_npy_can_write(gx_dtype type);
gx_status cli_npy_write(gx_arena *arena, const char *path, const gx_tensor *tensor,
                        gx_error *error);

#endif
