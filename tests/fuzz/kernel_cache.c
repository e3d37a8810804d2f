/* The disk cache of compiled kernels. The input is tried as an entry's file, as the code in an
 * entry that is then damaged, and as the name of a stranger's file in the folder. */
#include "backends/cuda/runtime/kernel_cache.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>
#include <unistd.h>

static const gx_hash key = {.low = 1};
static const char entry_name[] = "00000000000000000000000000000001.kernel";

/* Whether there is an entry. If so, it must hold this code. */
static bool holds(const gx_cuda_cache *cache, const uint8_t *code, size_t size) {
    gx_cubin cubin = {0};
    if (!gx_cuda_cache_read(cache, gx_allocator_default(), key, &cubin))
        return false;
    fuzz_expect(cubin.size == size && memcmp(cubin.bytes, code, size) == 0,
                "an entry gives the code that was stored");
    gx_release(gx_allocator_default(), cubin.bytes);
    return true;
}

static void try_as_entry(const gx_cuda_cache *cache, const uint8_t *bytes, size_t size) {
    size_t header = size < sizeof(gx_hash) ? size : sizeof(gx_hash);
    fuzz_write_file(entry_name, bytes, size);
    (void)holds(cache, bytes + header, size - header);
}

/* The code's first byte says which bit to flip, and where to cut. */
static void try_as_code(const gx_cuda_cache *cache, const uint8_t *code, size_t size) {
    (void)unlink(fuzz_path_of(entry_name).text);
    gx_cuda_cache_write(cache, key, &(gx_cubin){(char *)code, size});
    fuzz_expect(holds(cache, code, size), "what was stored is found");
    gx_mapping entry = {0};
    bool is_mapped = gx_file_map(fuzz_path_of(entry_name).text, &entry, NULL) == GX_OK;
    uint8_t *copy = gx_allocate(gx_allocator_default(), entry.size, 1);
    fuzz_expect(is_mapped && copy, "the entry can be copied");
    memcpy(copy, entry.bytes, entry.size);
    size_t place = entry.size * code[0] / (UINT8_MAX + 1);
    fuzz_write_file(entry_name, copy, place);
    fuzz_expect(!holds(cache, code, size), "a truncated entry is refused");
    copy[place] ^= 1U << (code[0] % CHAR_BIT);
    fuzz_write_file(entry_name, copy, entry.size);
    fuzz_expect(!holds(cache, code, size), "a damaged entry is refused");
    gx_release(gx_allocator_default(), copy);
    gx_file_unmap(&entry);
}

static void try_as_name(const gx_cuda_cache *cache, const uint8_t *bytes, size_t size) {
    char name[NAME_MAX] = "";
    memcpy(name, bytes, size < sizeof name ? size : sizeof name - 1);
    name[strcspn(name, "/")] = '\0';
    if (name[strspn(name, ".")] == '\0')
        return;
    fuzz_write_file(name, bytes, size);
    gx_cuda_cache_trim(cache, gx_allocator_default(), 0);
    bool was_kept = unlink(fuzz_path_of(name).text) == 0;
    fuzz_expect(was_kept || strlen(name) == strlen(entry_name), "trimming removes only entries");
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    gx_cuda_cache cache;
    gx_cuda_cache_open(&cache, fuzz_folder());
    try_as_entry(&cache, bytes, size);
    if (size > 0) {
        try_as_code(&cache, bytes, size);
        try_as_name(&cache, bytes, size);
    }
    return 0;
}
