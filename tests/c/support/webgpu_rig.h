/* Runs hand-built kernels on the WebGPU backend, with no model and no planner. */
#ifndef GX_TESTS_SUPPORT_WEBGPU_RIG_H
#define GX_TESTS_SUPPORT_WEBGPU_RIG_H

#include "backends/backend.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define GX_RIG_SLOTS 8

typedef struct gx_rig {
    gx_device *device;
    gx_arena arena;
    gx_algebra *algebra;
    gx_error error;

    gx_kernel kernel;
    gx_slot slots[GX_RIG_SLOTS];
    gx_span spans[GX_RIG_SLOTS];
    gx_store stores[GX_RIG_SLOTS];
    gx_program *program;
} gx_rig;

/* Runs each test with a rig as its state. Returns the program's exit status, which says "skipped"
 * where there is no device, unless GX_REQUIRE names the backend. */
int gx_rig_main(const struct CMUnitTest *tests, size_t count);

/* Frees the last kernel, and starts one with these extents. */
void gx_rig_start(gx_rig *rig, gx_kernel_kind kind, int64_t rows, int64_t columns);

/* A new slot. `data` is NULL for one that the kernel only writes. */
size_t gx_rig_slot(gx_rig *rig, gx_dtype type, int64_t count, const void *data);

/* A new slot's element at the kernel's row and column. */
const gx_expr *gx_rig_input(gx_rig *rig, gx_dtype type, const void *data);

/* Stores `value` at the kernel's row and column of a new slot, and returns that slot. */
size_t gx_rig_output(gx_rig *rig, gx_dtype type, const gx_expr *value);

gx_status gx_rig_compile(gx_rig *rig);
gx_launch gx_rig_launch(const gx_rig *rig);

/* Compiles, launches and waits, and asserts that all went well. */
void gx_rig_run(gx_rig *rig);

/* A slot's contents, in the rig's arena. */
void *gx_rig_read(gx_rig *rig, size_t slot);

#endif
