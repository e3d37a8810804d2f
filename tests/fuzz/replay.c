/* Gives a target the files that are named, in place of libFuzzer. It needs no clang. */
#include "tests/fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int count, char **paths) {
    fuzz_expect(count > 1, "usage: replay_TARGET FILE...");
    for (int index = 1; index < count; index++) {
        (void)fprintf(stderr, "%s\n", paths[index]);
        gx_mapping file;
        gx_error error = {0};
        fuzz_expect(gx_file_map(paths[index], &file, &error) == GX_OK, error.message);

        /* ASan sees a read past the end of a copy, but not past that of a mapping. */
        uint8_t *bytes = gx_allocate(gx_allocator_default(), file.size, 1);
        fuzz_expect(bytes != NULL, "the input fits in memory");
        if (bytes && file.size > 0)
            memcpy(bytes, file.bytes, file.size);
        LLVMFuzzerTestOneInput(bytes, file.size);
        gx_release(gx_allocator_default(), bytes);
        gx_file_unmap(&file);
    }
    return EXIT_SUCCESS;
}
