#include "tests/c/support/webgpu_rig.h"

#include "ir/analysis/operand.h"

#include "base/dtype.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    SKIPPED = 77
};

static const gx_backend *const backend = &gx_webgpu_backend;

typedef struct session {
    gx_rig rig;
    const struct CMUnitTest *tests;
    size_t count;
    int failures;
} session;

static void free_kernel(gx_rig *rig) {
    backend->release(rig->device, rig->program);
    rig->program = NULL;
    for (size_t i = 0; i < rig->kernel.slot_count; i++)
        backend->free(rig->device, rig->spans[i].block);
    rig->kernel = (gx_kernel){.slots = rig->slots, .stores.items = rig->stores};
}

static gx_status run_guarded(void *context, gx_error *error) {
    (void)error;
    session *run = context;
    struct CMUnitTest *tests =
        gx_arena_copy(&run->rig.arena, run->tests, run->count, sizeof(*tests));
    for (size_t i = 0; i < run->count; i++)
        tests[i].initial_state = &run->rig;
    run->rig.algebra = gx_algebra_new(&run->rig.arena);
    run->failures = _cmocka_run_group_tests("webgpu", tests, run->count, NULL, NULL);
    return GX_OK;
}

int gx_rig_main(const struct CMUnitTest *tests, size_t count) {
    session run = {.tests = tests, .count = count};
    gx_rig *rig = &run.rig;
    gx_device_options options = {.allocator = gx_allocator_default(), .threads = 2};
    if (backend->open(&options, &rig->device, &rig->error) != GX_OK) {
        const char *required = getenv("GX_REQUIRE");
        puts(rig->error.message);
        return required && strstr(required, backend->name) ? EXIT_FAILURE : SKIPPED;
    }
    gx_arena_init(&rig->arena, options.allocator);
    gx_status status = gx_arena_guard(&rig->arena, run_guarded, &run, NULL);
    free_kernel(rig);
    gx_arena_free(&rig->arena);
    backend->close(rig->device);
    return status == GX_OK && run.failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

static gx_axis axis_of(gx_rig *rig, int64_t extent) {
    return gx_axis_new(rig->algebra, gx_dim_constant(rig->algebra, extent));
}

void gx_rig_start(gx_rig *rig, gx_kernel_kind kind, int64_t rows, int64_t columns) {
    free_kernel(rig);
    rig->kernel.kind = kind;
    rig->kernel.batch = axis_of(rig, 1);
    rig->kernel.row = axis_of(rig, rows);
    rig->kernel.column = axis_of(rig, columns);
}

static void assert_ok(const gx_rig *rig, gx_status status) {
    if (status != GX_OK)
        fail_msg("%s", rig->error.message);
}

size_t gx_rig_slot(gx_rig *rig, gx_dtype type, int64_t count, const void *data) {
    size_t slot = rig->kernel.slot_count++;
    size_t bytes = 0;
    assert_true(gx_dtype_bytes(type, count, &bytes));
    gx_buffer *buffer = GX_NEW(&rig->arena, gx_buffer);
    *buffer = (gx_buffer){slot, data ? GX_BUFFER_INPUT : GX_BUFFER_OUTPUT, type,
                          gx_dim_constant(rig->algebra, count)};
    rig->slots[slot] = (gx_slot){buffer, data == NULL};
    rig->spans[slot] = (gx_span){.size = bytes};
    assert_ok(rig, backend->alloc(rig->device, bytes, &rig->spans[slot].block, &rig->error));
    if (data)
        assert_ok(rig, backend->write(rig->device, rig->spans[slot], data, &rig->error));
    return slot;
}

static const gx_dim *dense_offset(gx_rig *rig) {
    const gx_kernel *kernel = &rig->kernel;
    const gx_dim *start = gx_dim_mul(rig->algebra, kernel->row.index, kernel->column.extent);
    return gx_dim_add(rig->algebra, start, kernel->column.index);
}

static int64_t dense_count(const gx_rig *rig) {
    return rig->kernel.row.extent->constant * rig->kernel.column.extent->constant;
}

const gx_expr *gx_rig_input(gx_rig *rig, gx_dtype type, const void *data) {
    size_t slot = gx_rig_slot(rig, type, dense_count(rig), data);
    return gx_expr_read(rig->algebra, type, slot, dense_offset(rig));
}

size_t gx_rig_output(gx_rig *rig, gx_dtype type, const gx_expr *value) {
    size_t slot = gx_rig_slot(rig, type, dense_count(rig), NULL);
    rig->stores[rig->kernel.stores.count++] = (gx_store){slot, dense_offset(rig), value};
    return slot;
}

gx_status gx_rig_compile(gx_rig *rig) {
    size_t declined = 0;
    gx_kernel_describe(rig->algebra, &rig->kernel);
    GX_TRY(backend->compile(rig->device, rig->algebra, &rig->kernel, 1, &rig->program, &declined,
                            &rig->error));
    return backend->build(rig->device, &(gx_build){&rig->program, 1, 1}, &rig->error);
}

gx_launch gx_rig_launch(const gx_rig *rig) {
    return (gx_launch){.program = rig->program, .spans = rig->spans, .first_site = 1};
}

void gx_rig_run(gx_rig *rig) {
    assert_ok(rig, gx_rig_compile(rig));
    gx_launch launch = gx_rig_launch(rig);
    gx_fault fault;
    assert_ok(rig, backend->launch(rig->device, &launch, 1, &rig->error));
    assert_ok(rig, backend->wait(rig->device, &fault, &rig->error));
    assert_int_equal(fault.site, 0);
}

void *gx_rig_read(gx_rig *rig, size_t slot) {
    void *bytes = gx_arena_alloc(&rig->arena, rig->spans[slot].size, 1);
    assert_ok(rig, backend->read(rig->device, rig->spans[slot], bytes, &rig->error));
    return bytes;
}
