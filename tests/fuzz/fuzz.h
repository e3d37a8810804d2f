/* What the fuzz targets share. Each target is one function, which libFuzzer or replay.c calls. */
#ifndef GX_TESTS_FUZZ_H
#define GX_TESTS_FUZZ_H

#include "base/os/files.h"

#include <limits.h>

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

/* Aborts, which makes the input a finding, unless the promise holds. */
void fuzz_expect(bool holds, const char *promise);

/* Whether the call succeeded. A failure must have a message, and must not blame graphexec. */
bool fuzz_succeeded(gx_status status, const gx_error *error);

/* Reads every byte of a host tensor, and of what it points to. */
void fuzz_read_tensor(const gx_tensor *tensor);

/* A folder of this process's own, removed with its files at exit. */
const char *fuzz_folder(void);

typedef struct fuzz_path {
    char text[PATH_MAX];
} fuzz_path;

fuzz_path fuzz_path_of(const char *name);
void fuzz_write_file(const char *name, const void *bytes, size_t size);

#endif
