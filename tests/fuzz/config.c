/* A decoder's configuration. The input is its three files, with form feeds between them. */
#include "core/generate/config.h"

#include "tests/fuzz/fuzz.h"

#include <string.h>
#include <unistd.h>

#define MODEL_FOLDER GX_SOURCE_DIR "/tests/decoders/qwen3-int4-cpu/"

enum {
    MEMORY_LIMIT = 32 << 20,
    MODEL_HEAD_SIZE = 64
};

static void write_files(const uint8_t *bytes, size_t size) {
    static const char *const names[] = {"genai_config.json", "config.json",
                                        "generation_config.json"};
    for (size_t index = 0, start = 0; index < GX_COUNT(names); index++) {
        size_t end = start;
        while (end < size && bytes[end] != '\f')
            end++;
        if (end > start)
            fuzz_write_file(names[index], bytes + start, end - start);
        else
            (void)unlink(fuzz_path_of(names[index]).text);
        start = end + 1;
    }
    if (symlink(MODEL_FOLDER "model.onnx", fuzz_path_of("model.onnx").text) == 0)
        fuzz_expect(symlink(MODEL_FOLDER "model.onnx.data", fuzz_path_of("model.onnx.data").text) ==
                        0,
                    "the model can be linked");
}

static void decode(const gx_decoder_config *config) {
    const gx_load_options load = {.size = sizeof load, .memory_limit = MEMORY_LIMIT};
    const gx_options run = {
        .size = sizeof run, .backends = "cpu_ref", .threads = 1, .memory_limit = MEMORY_LIMIT};
    const gx_decoder_options options = {
        .size = sizeof options, .load = &load, .run = &run, .context = 8};
    gx_decoder *decoder = NULL;
    gx_error error = {0};
    if (!fuzz_succeeded(gx_decoder_open(fuzz_folder(), &options, &decoder, &error), &error))
        return;

    /* With the right size, a step is slow, and always the same. */
    const gx_generation generation = {.size = sizeof generation, .max_tokens = 1};
    if (config->head_size != MODEL_HEAD_SIZE &&
        fuzz_succeeded(gx_decoder_append(decoder, 0, &(int64_t){1}, 1, &error), &error))
        (void)fuzz_succeeded(gx_decoder_generate(decoder, &generation, &error), &error);
    gx_decoder_close(decoder);
}

static gx_status read_and_decode(void *arena, gx_error *error) {
    gx_decoder_config config;
    GX_TRY(gx_decoder_config_read(arena, fuzz_folder(), &config, error));
    const char *path = config.model_path;
    const char *slash_after = gx_arena_printf(arena, "%s/", path + strlen(fuzz_folder()));
    fuzz_expect(!strstr(slash_after, "/../"), "the model lies in its folder");
    decode(&config);
    return GX_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    write_files(bytes, size);
    gx_arena arena;
    gx_arena_init(&arena, NULL);
    gx_error error = {0};
    (void)fuzz_succeeded(gx_arena_guard(&arena, read_and_decode, &arena, &error), &error);
    gx_arena_free(&arena);
    return 0;
}
