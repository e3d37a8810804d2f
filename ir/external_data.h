/* Large weights that stay in their files until they are needed. Each has an address from the start,
 * but its bytes must be fetched before they are used there, or else be read to another place. So a
 * file that changes under a live model fails a call, and never changes a result. */
#ifndef GX_IR_EXTERNAL_DATA_H
#define GX_IR_EXTERNAL_DATA_H

#include "base/os/reading.h"

#include <stdatomic.h>

/* Files are fetched in blocks of this size, and smaller tensors are read when the model loads. */
#define GX_EXTERNAL_BLOCK ((size_t)64 << 10)

typedef struct gx_data_file {
    gx_file file;
    gx_mapping view;
    atomic_bool *is_fetched; /* for each block */
} gx_data_file;

/* Zeroed, it has no files. Threads may fetch and read at once. */
typedef GX_ARRAY(gx_data_file *) gx_external_data;

/* `arena` is guarded, and lasts until gx_external_close(). */
gx_status gx_external_open(gx_external_data *data, gx_arena *arena, const char *path,
                           const gx_data_file **out, gx_error *error);
void gx_external_close(gx_external_data *data);

/* The file that has all of these addresses, or NULL. */
const gx_data_file *gx_external_find(const gx_external_data *data, const void *start, size_t size);

/* Brings bytes into memory for good. Those that are in no file are there already. */
gx_status gx_external_fetch(const gx_external_data *data, const void *start, size_t size,
                            gx_error *error);
gx_status gx_external_fetch_all(const gx_external_data *data, gx_error *error);

/* Copies the file's bytes that belong at `start`, and keeps none. */
gx_status gx_external_read(const gx_data_file *file, const void *start, size_t size, void *to,
                           gx_error *error);

#endif
