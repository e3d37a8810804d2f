/* Kernels that were compiled ahead of time, in one file. Each is found by a hash of its source, so
 * a file that is stale can lack a kernel, but cannot give a wrong one. */
#ifndef GX_BACKENDS_KERNEL_FILE_H
#define GX_BACKENDS_KERNEL_FILE_H

#include "base/os/files.h"
#include "base/table.h"

/* As the file has it, before its code. */
typedef struct gx_kernel_record {
    gx_hash key;
    uint64_t compiler; /* its major version */
    uint64_t size;
} gx_kernel_record;

typedef struct gx_kernel_code {
    gx_kernel_record record;
    const uint8_t *bytes;
} gx_kernel_code;

typedef struct gx_kernel_file {
    gx_arena arena;
    gx_mapping contents;
    GX_ARRAY(const char *) targets; /* such as "sm_90" */
    GX_ARRAY(const gx_kernel_code *) codes;
    gx_table by_key;
} gx_kernel_file;

/* It starts empty. Free it after any failure too. */
void gx_kernel_file_init(gx_kernel_file *file, const gx_allocator *allocator);
void gx_kernel_file_free(gx_kernel_file *file);

/* Into an empty one. Errors name the path. */
gx_status gx_kernel_file_read(gx_kernel_file *file, const char *path, gx_error *error);

/* NULL where it has no such kernel. */
const gx_kernel_code *gx_kernel_file_find(const gx_kernel_file *file, gx_hash key);

/* Both copy what they are given, unless the file has it already. */
gx_status gx_kernel_file_add(gx_kernel_file *file, gx_kernel_code code, gx_error *error);
gx_status gx_kernel_file_add_target(gx_kernel_file *file, const char *target, gx_error *error);

/* Refuses a path that holds anything but a kernel file, such as the model. */
gx_status gx_kernel_file_check_place(const char *path, gx_error *error);

gx_status gx_kernel_file_write(gx_kernel_file *file, const char *path, uint64_t *bytes,
                               gx_error *error);

#endif
