/* Configurations that were chosen by measuring. A record is an entry of the kernel cache that holds
 * the rank of one of a kernel's candidates. */
#include "backends/cuda/runtime/device.h"

#include "base/os/environment.h"

#include <string.h>

/* The default's source stands for the kernel, so a new template outdates the records too. */
static gx_hash key_of(const gx_cuda_device *device, const gx_cuda_code *code, const gx_text *text) {
    const char *gpu = device->info.description;
    gx_hash key = gx_hash_bytes(device->compiler.identity, gpu, strlen(gpu));
    key = gx_hash_bytes(key, &code->candidates, sizeof code->candidates);
    return gx_hash_bytes(key, text->bytes, text->size);
}

static size_t recorded_rank(const gx_cuda_device *device, gx_hash key) {
    size_t rank = 0;
    gx_cubin entry;
    if (!gx_cuda_cache_read(&device->cache, device->allocator, key, &entry))
        return 0;
    if (entry.size == sizeof rank)
        memcpy(&rank, entry.bytes, sizeof rank);
    gx_release(device->allocator, entry.bytes);
    return rank;
}

static size_t chosen_rank(const gx_cuda_device *device, gx_hash key) {
    if (!device->trial)
        return recorded_rank(device, key);
    const gx_config_choice *choice = gx_table_get(device->trial, &key, sizeof key);
    return choice ? choice->rank : 0;
}

gx_status gx_cuda_generate_tuned(const gx_cuda_device *device, const gx_cuda_problem *problem,
                                 gx_cuda_program *program, gx_text *text, gx_error *error) {
    const char *wish = gx_env("GX_CUDA_CONFIG");
    wish = wish ? wish : "";
    bool is_overridden = wish[strspn(wish, "? ")] != '\0';
    if (device->trial && is_overridden)
        return gx_fail(error, GX_INVALID_ARGUMENT, "unset GX_CUDA_CONFIG, which overrides tuning");
    if (device->trial && !device->cache.folder[0])
        return gx_fail(error, GX_INVALID_ARGUMENT, "tuning needs a kernel cache for its records");
    GX_TRY(gx_cuda_generate(problem, wish, &program->code, text, error));
    if (is_overridden || device->file || program->is_setup ||
        gx_algebra_is_general(problem->algebra) || program->code.candidate_count < 2)
        return GX_OK;

    program->choice =
        (gx_config_choice){key_of(device, &program->code, text), program->code.candidate_count};
    size_t rank = chosen_rank(device, program->choice.kernel);
    if (rank == 0 || rank >= program->choice.count)
        return GX_OK;
    program->choice.rank = rank;
    text->size = 0;
    return gx_cuda_generate(problem, gx_arena_printf(text->arena, "#%zu %s", rank, wish),
                            &program->code, text, error);
}

gx_config_choice gx_cuda_choice(const gx_program *program) {
    return ((const gx_cuda_program *)program)->choice;
}

gx_status gx_cuda_record_choice(gx_device *handle, gx_config_choice choice, gx_error *error) {
    const gx_cuda_device *device = gx_cuda_device_of(handle);
    if (recorded_rank(device, choice.kernel) == choice.rank)
        return GX_OK;
    gx_cuda_cache_write(&device->cache, choice.kernel,
                        &(gx_cubin){(char *)&choice.rank, sizeof choice.rank});
    if (recorded_rank(device, choice.kernel) != choice.rank)
        return gx_fail(error, GX_IO_ERROR, "cannot write to the kernel cache in '%.300s'",
                       device->cache.folder);
    return GX_OK;
}
