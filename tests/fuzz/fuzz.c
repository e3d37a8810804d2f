#include "tests/fuzz/fuzz.h"

#include "base/table.h"
#include "base/tensor.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void fuzz_expect(bool holds, const char *promise) {
    if (holds)
        return;
    (void)fprintf(stderr, "broken promise: %s\n", promise);
    abort();
}

bool fuzz_succeeded(gx_status status, const gx_error *error) {
    if (status == GX_OK)
        return true;
    fuzz_expect(error->message[0] != '\0', "a failure has a message");
    fuzz_expect(status != GX_INTERNAL, error->message);
    return false;
}

void fuzz_read_tensor(const gx_tensor *tensor) {
    size_t bytes = 0;
    gx_status status = gx_tensor_measure(tensor->type, tensor->rank, tensor->shape, &bytes, NULL);
    fuzz_expect(status == GX_OK, "a tensor has a sound type and shape");
    (void)gx_hash_bytes((gx_hash){0}, tensor->data, bytes);
    if (tensor->type == GX_STRING) {
        const gx_string *strings = tensor->data;
        for (int64_t index = 0; index < gx_tensor_count(tensor); index++)
            (void)gx_hash_bytes((gx_hash){0}, strings[index].bytes, strings[index].size);
    } else if (tensor->type == GX_SEQUENCE || tensor->type == GX_MAP) {
        const gx_tensor *members = tensor->data;
        for (int64_t index = 0; index < gx_tensor_count(tensor); index++)
            fuzz_read_tensor(&members[index]);
    }
}

static void remove_folder(void) {
    DIR *folder = opendir(fuzz_folder());
    if (!folder)
        return;
    for (const struct dirent *file = readdir(folder); file; file = readdir(folder))
        (void)unlinkat(dirfd(folder), file->d_name, 0);
    closedir(folder);
    (void)rmdir(fuzz_folder());
}

const char *fuzz_folder(void) {
    static char folder[PATH_MAX / 2];
    if (!folder[0]) {
        const char *parent = getenv("TMPDIR");
        (void)snprintf(folder, sizeof folder, "%s/gx-fuzz-XXXXXX", parent ? parent : "/tmp");
        fuzz_expect(mkdtemp(folder) && atexit(remove_folder) == 0, "a scratch folder can be made");
    }
    return folder;
}

fuzz_path fuzz_path_of(const char *name) {
    fuzz_path path;
    (void)snprintf(path.text, sizeof path.text, "%s/%s", fuzz_folder(), name);
    return path;
}

void fuzz_write_file(const char *name, const void *bytes, size_t size) {
    (void)unlink(fuzz_path_of(name).text); /* some file systems flush a file that is cut short */
    FILE *file = fopen(fuzz_path_of(name).text, "wb");
    bool is_written = file && (size == 0 || fwrite(bytes, size, 1, file) == 1);
    fuzz_expect(file && fclose(file) == 0 && is_written, "a scratch file can be written");
}
