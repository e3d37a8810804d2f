/* WGSL leaves open which threads form a subgroup. Every driver at hand groups them in order, so
 * these tests renumber the threads in each shader's source. */
#include "tests/c/support/test.h"

#ifdef GX_HAS_WEBGPU
#include "backends/webgpu/runtime/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BY_COLUMNS "(index % 4u) * (u32(THREADS) / 4u) + index / 4u"

/* The arguments of number_thread(), of which the first are the shader's own. */
static const char *const renumberings[] = {
    "index, lane, subgroup, size, count", BY_COLUMNS ", lane, count - 1u - subgroup, size, count",
    BY_COLUMNS ", lane, subgroup, size, count + 1u", /* as if some were not full */
    "index, lane % 2u, subgroup * size / 2u + lane / 2u, 2u, count * size / 2u", /* narrow ones */
};

static const char *renumbering;
static atomic_size_t shuffling_shaders;
static WGPUShaderModule (*create_module)(WGPUDevice, const WGPUShaderModuleDescriptor *);

static WGPUShaderModule create_renumbered(WGPUDevice device,
                                          const WGPUShaderModuleDescriptor *descriptor) {
    WGPUShaderSourceWGSL source = *(const WGPUShaderSourceWGSL *)descriptor->nextInChain;
    const char *text = source.code.data;
    const char *arguments = strstr(text, renumberings[0]);
    if (!arguments)
        return create_module(device, descriptor);
    shuffling_shaders++;
    char *changed = NULL;
    if (asprintf(&changed, "%.*s%s%s", (int)(arguments - text), text, renumbering,
                 arguments + strlen(renumberings[0])) < 0)
        return NULL;
    source.code = gx_wgpu_text(changed);
    WGPUShaderModule module =
        create_module(device, &(WGPUShaderModuleDescriptor){&source.chain, descriptor->label});
    free(changed);
    return module;
}

static gx_status open_renumbering(const gx_device_options *options, gx_device **out,
                                  gx_error *error) {
    GX_TRY(gx_webgpu_backend.open(options, out, error));
    gx_wgpu *wgpu = &gx_webgpu_device_of(*out)->wgpu;
    create_module = wgpu->DeviceCreateShaderModule;
    wgpu->DeviceCreateShaderModule = create_renumbered;
    return GX_OK;
}

static gx_tensor run_on(gx_test *test, const char *backend, gx_tensor x) {
    test->options.backends = backend;
    gx_test_open(test);
    gx_test_bind(test, "x", x);
    assert_ok(test, gx_test_run(test));
    gx_tensor output = gx_test_output(test, 0);
    gx_tensor copy = gx_test_zeros(test, output.type, output.rank, output.shape);
    assert_ok(test, gx_tensor_copy(&copy, &output, 0, &test->error));
    return copy;
}

static void expect_any_numbering_to_agree(gx_test *test, const char *shape) {
    static gx_backend renumbered;
    renumbered = gx_webgpu_backend;
    renumbered.open = open_renumbering;
    gx_sketch_input(test->sketch, "x", GX_F32, shape);
    gx_sketch_output(test->sketch, "y", GX_F32);
    gx_tensor x = gx_test_noise(test, shape);
    gx_tensor expected = run_on(test, "cpu_ref", x);
    test->tools.backend = &renumbered;
    for (size_t index = 0; index < GX_COUNT(renumberings); index++) {
        renumbering = renumberings[index];
        shuffling_shaders = 0;
        gx_tensor actual = run_on(test, "webgpu", x);
        if (shuffling_shaders == 0)
            gx_test_lacks("subgroups", "no shader shuffles on this device");
        gx_test_assert_near(&actual, &expected, 1e-4);
    }
}

static void rows_fold_under_any_numbering(void **state) {
    gx_test *test = *state;
    gx_sketch_node(test->sketch, "LogSoftmax", "x", "y");
    expect_any_numbering_to_agree(test, "12,700");
}

static void a_gemv_sums_under_any_numbering(void **state) {
    gx_test *test = *state;
    gx_sketch_constant(test->sketch, "w", gx_test_noise(test, "256,48"));
    gx_sketch_node(test->sketch, "MatMul", "x,w", "y");
    expect_any_numbering_to_agree(test, "1,256");
}

int main(void) {
    setenv("GX_WEBGPU_LIMITS", "adapter", 1); /* a software adapter then gets a GPU's shaders */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_fold_under_any_numbering),
        cmocka_unit_test(a_gemv_sums_under_any_numbering),
    };
    return gx_test_on("webgpu", tests, GX_COUNT(tests));
}
#else
static void shaders_take_any_numbering(void **state) {
    (void)state;
    gx_test_lacks("webgpu", "the build found no wgpu-native");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(shaders_take_any_numbering)};
    return gx_test_on("webgpu", tests, GX_COUNT(tests));
}
#endif
