/* The files that `gx -i` reads: .npy, or else each kind of ONNX value. */
#include "cli/npy.h"

#include "base/limits/meter.h"
#include "ir/onnx/onnx.h"
#include "tests/fuzz/fuzz.h"

enum {
    MEMORY_LIMIT = 16 << 20
};

typedef struct reading {
    gx_arena arena;
    gx_mapping file;
    gx_message_kind kind;
} reading;

static gx_status read_value(void *context, gx_error *error) {
    reading *work = context;
    gx_tensor value;
    const char *name = NULL;
    GX_TRY(cli_npy_is_file(work->file)
               ? cli_npy_read(&work->arena, work->file, &value, error)
               : gx_onnx_read_value(&work->arena, work->file, work->kind, &value, &name, error));
    fuzz_read_tensor(&value);
    return GX_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    reading work = {.file = {bytes, size}};
    gx_meter meter = {0};
    gx_arena_init(&work.arena, gx_meter_init(&meter, gx_allocator_default(), MEMORY_LIMIT));
    gx_message_kind last = cli_npy_is_file(work.file) ? GX_MESSAGE_TENSOR : GX_MESSAGE_MAP;
    for (work.kind = GX_MESSAGE_TENSOR; work.kind <= last; work.kind++) {
        gx_error error = {0};
        (void)fuzz_succeeded(gx_arena_guard(&work.arena, read_value, &work, &error), &error);
    }
    gx_arena_free(&work.arena);
    return 0;
}
