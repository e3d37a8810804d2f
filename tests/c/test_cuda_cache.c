/* The disk cache of compiled kernels. It needs neither a GPU nor a compiler. */
#include "backends/cuda/runtime/kernel_cache.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    CODE_BYTES = 1000,
    PATH_BYTES = PATH_MAX + 64
};

static int open_cache(void **state) {
    char folder[] = GX_BINARY_DIR "/cache-XXXXXX";
    gx_cuda_cache *cache = test_calloc(1, sizeof *cache);
    *state = cache;
    if (!mkdtemp(folder))
        return -1;
    gx_cuda_cache_open(cache, folder);
    return 0;
}

static int remove_cache(void **state) {
    gx_cuda_cache *cache = *state;
    gx_cuda_cache_trim(cache, gx_allocator_default(), 0);
    int result = rmdir(cache->folder);
    test_free(cache);
    return result;
}

static void path_of(const gx_cuda_cache *cache, uint64_t number, char path[PATH_BYTES]) {
    (void)snprintf(path, PATH_BYTES, "%s/%032" PRIx64 ".kernel", cache->folder, number);
}

static void put(const gx_cuda_cache *cache, uint64_t number) {
    char code[CODE_BYTES];
    memset(code, (int)number, sizeof code);
    gx_cuda_cache_write(cache, (gx_hash){.low = number}, &(gx_cubin){code, sizeof code});
}

static bool holds(const gx_cuda_cache *cache, uint64_t number) {
    gx_cubin cubin = {0};
    if (!gx_cuda_cache_read(cache, gx_allocator_default(), (gx_hash){.low = number}, &cubin))
        return false;
    assert_int_equal(cubin.size, CODE_BYTES);
    assert_int_equal(cubin.bytes[CODE_BYTES - 1], number);
    gx_release(gx_allocator_default(), cubin.bytes);
    return true;
}

static void an_entry_under_another_key_is_refused(void **state) {
    char written[PATH_BYTES];
    char moved[PATH_BYTES];
    put(*state, 1);
    assert_true(holds(*state, 1));
    path_of(*state, 1, written);
    path_of(*state, 2, moved);
    assert_int_equal(rename(written, moved), 0);
    assert_false(holds(*state, 2));
}

static void trimming_keeps_what_was_used_last(void **state) {
    char path[PATH_BYTES];
    for (uint64_t number = 1; number <= 8; number++) {
        const struct timespec long_ago[] = {{(time_t)number}, {(time_t)number}};
        put(*state, number);
        path_of(*state, number, path);
        assert_int_equal(utimensat(AT_FDCWD, path, long_ago, 0), 0);
    }
    assert_true(holds(*state, 1));
    gx_cuda_cache_trim(*state, gx_allocator_default(), 3L * CODE_BYTES);
    for (uint64_t number = 1; number <= 8; number++)
        assert_int_equal(holds(*state, number), number == 1 || number == 8);
}

static void trimming_leaves_other_files_alone(void **state) {
    const gx_cuda_cache *cache = *state;
    char path[PATH_BYTES];
    (void)snprintf(path, sizeof path, "%s/notes.kernel", cache->folder);
    assert_int_equal(close(creat(path, 0600)), 0);
    put(cache, 1);
    gx_cuda_cache_trim(cache, gx_allocator_default(), 0);
    assert_false(holds(cache, 1));
    assert_int_equal(unlink(path), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(an_entry_under_another_key_is_refused, open_cache,
                                        remove_cache),
        cmocka_unit_test_setup_teardown(trimming_keeps_what_was_used_last, open_cache,
                                        remove_cache),
        cmocka_unit_test_setup_teardown(trimming_leaves_other_files_alone, open_cache,
                                        remove_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
