/* The device's rules: what would make wgpu abort, or a driver go wrong, is an error or a decline.
 */
#include "tests/c/support/webgpu_rig.h"

#include <pthread.h>
#include <string.h>

static const gx_backend *const backend = &gx_webgpu_backend;

static void assert_says(const gx_rig *rig, const char *text) {
    if (!strstr(rig->error.message, text))
        fail_msg("'%s' does not say '%s'", rig->error.message, text);
}

static gx_status launch_and_wait(gx_rig *rig, gx_launch launch, gx_fault *fault) {
    GX_TRY(backend->launch(rig->device, &launch, 1, &rig->error));
    return backend->wait(rig->device, fault, &rig->error);
}

static size_t build_negation(gx_rig *rig, int64_t count, const int32_t *data) {
    gx_rig_start(rig, GX_KERNEL_MAP, 1, count);
    const gx_expr *input = gx_rig_input(rig, GX_I32, data);
    return gx_rig_output(rig, GX_I32, gx_expr_unary(rig->algebra, GX_EXPR_NEG, input));
}

static void a_bad_binding_is_named_in_full(void **state) {
    static const gx_node node = {.name = "flip", .op_type = "Neg", .domain = ""};
    static const gx_node *const nodes[] = {&node};
    static const gx_value value = {.name = "flipped"};
    static const gx_prim prim = {.value = &value};
    gx_rig *rig = *state;
    size_t output = build_negation(rig, 3, (const int32_t[]){1, 2, 3});
    ((gx_buffer *)rig->slots[output].buffer)->prim = &prim;
    rig->kernel.nodes = nodes;
    rig->kernel.node_count = 1;
    assert_int_equal(gx_rig_compile(rig), GX_OK);

    gx_block *block = rig->spans[output].block;
    const struct {
        gx_span span;
        const char *complaint;
    } cases[] = {{{NULL, 0, 12}, "it has no buffer"},
                 {{block, 4, 8}, "its offset 4 is not a multiple of"},
                 {{block, 0, 64}, "its 64 bytes at offset 0 overrun a buffer of 12"},
                 {{block, 0, 0}, "it has 0 bytes and needs 12"}};
    for (size_t i = 0; i < GX_COUNT(cases); i++) {
        gx_launch launch = gx_rig_launch(rig);
        launch.spans = (const gx_span[]){rig->spans[0], cases[i].span};
        assert_int_equal(backend->launch(rig->device, &launch, 1, &rig->error),
                         GX_INVALID_ARGUMENT);
        assert_says(rig, "node 'flip' (Neg): map kernel (1-wide): "
                         "binding 3, the written output 'flipped' (int32): ");
        assert_says(rig, cases[i].complaint);
    }
    gx_fault fault = {0};
    assert_int_equal(launch_and_wait(rig, gx_rig_launch(rig), &fault), GX_OK);
    assert_memory_equal(gx_rig_read(rig, output), ((const int32_t[]){-1, -2, -3}), 12);
}

static void a_block_of_another_device_is_refused(void **state) {
    gx_rig *rig = *state;
    gx_device_options options = {.allocator = gx_allocator_default(), .threads = 1};
    gx_device *other = NULL;
    gx_span span = {.size = 4};
    assert_int_equal(backend->open(&options, &other, &rig->error), GX_OK);
    assert_int_equal(backend->alloc(other, span.size, &span.block, &rig->error), GX_OK);
    assert_int_equal(backend->write(rig->device, span, "abc", &rig->error), GX_INVALID_ARGUMENT);
    assert_says(rig, "belongs to another device");
    backend->free(other, span.block);
    backend->close(other);
}

static void transfers_take_any_size_and_keep_their_order(void **state) {
    gx_rig *rig = *state;
    uint64_t step = backend->info(rig->device)->alignment;
    gx_block *block = NULL;
    char text[8] = {0};
    assert_int_equal(backend->alloc(rig->device, UINT64_MAX, &block, &rig->error), GX_NO_MEMORY);
    assert_int_equal(backend->alloc(rig->device, step + 7, &block, &rig->error), GX_OK);
    gx_span first = {block, 0, 7};
    gx_span second = {block, step, 7};
    assert_int_equal(backend->write(rig->device, first, "earlier", &rig->error), GX_OK);
    assert_int_equal(backend->copy(rig->device, second, first, &rig->error), GX_OK);
    assert_int_equal(backend->write(rig->device, first, "changed", &rig->error), GX_OK);
    assert_int_equal(backend->write(rig->device, (gx_span){0}, NULL, &rig->error), GX_OK);
    assert_int_equal(backend->read(rig->device, second, text, &rig->error), GX_OK);
    assert_string_equal(text, "earlier");
    assert_int_equal(backend->read(rig->device, first, text, &rig->error), GX_OK);
    assert_string_equal(text, "changed");
    backend->free(rig->device, block);
}

static void a_fault_is_latched_once_whether_launched_or_replayed(void **state) {
    static const gx_fault_site site = {0};
    static const gx_fault_site *const sites[] = {NULL, &site};
    const int64_t bad = -(1LL << 40);
    gx_rig *rig = *state;
    gx_algebra *algebra = rig->algebra;
    gx_rig_start(rig, GX_KERNEL_MAP, 1, 3);
    const gx_expr *index = gx_rig_input(rig, GX_I64, (const int64_t[]){5, bad, 6});
    const gx_expr *is_bad =
        gx_expr_binary(algebra, GX_EXPR_LESS, index, gx_expr_integer(algebra, GX_I64, 0));
    gx_rig_output(
        rig, GX_I64,
        gx_expr_branch(algebra, is_bad, gx_expr_fault(algebra, GX_I64, &site, index), index));
    rig->kernel.sites = sites;
    rig->kernel.site_count = GX_COUNT(sites);
    assert_int_equal(gx_rig_compile(rig), GX_OK);
    gx_launch launch = gx_rig_launch(rig);
    launch.first_site = 10;

    gx_fault fault = {0};
    assert_int_equal(launch_and_wait(rig, launch, &fault), GX_OK);
    assert_true(fault.site == 11 && fault.value == bad);
    gx_recording *recording = NULL;
    assert_int_equal(backend->capture(rig->device, &launch, 1, &recording, &rig->error), GX_OK);
    assert_int_equal(backend->wait(rig->device, &fault, &rig->error), GX_OK);
    assert_int_equal(fault.site, 0);
    assert_int_equal(backend->replay(rig->device, recording, &rig->error), GX_OK);
    assert_int_equal(backend->wait(rig->device, &fault, &rig->error), GX_OK);
    assert_true(fault.site == 11 && fault.value == bad);

    backend->write(rig->device, rig->spans[0], (const int64_t[]){1, 2, 3}, NULL);
    assert_int_equal(backend->replay(rig->device, recording, &rig->error), GX_OK);
    assert_int_equal(backend->wait(rig->device, &fault, &rig->error), GX_OK);
    assert_int_equal(fault.site, 0);
    backend->discard(rig->device, recording);
}

static void equal_sources_compile_once(void **state) {
    gx_rig *rig = *state;
    const gx_device_info *info = backend->info(rig->device);
    uint64_t before = info->kernels_compiled;
    for (int i = 0; i < 3; i++) {
        build_negation(rig, 5, (const int32_t[5]){i});
        gx_rig_run(rig);
    }
    assert_int_equal(info->kernels_compiled, before + 1);
}

/* One thread sums `count` copies of `term`. */
static size_t build_long_sum(gx_rig *rig, int64_t count, gx_expr_op term) {
    gx_algebra *algebra = rig->algebra;
    gx_rig_start(rig, GX_KERNEL_MAP, 1, 1);
    gx_axis axis = gx_axis_new(algebra, gx_dim_constant(algebra, count));
    const gx_expr *one = gx_rig_input(rig, GX_I32, &(int32_t){1});
    const gx_expr *large =
        gx_expr_index(algebra, GX_I32, gx_dim_affine(algebra, axis.index, 1, 1 << 30));
    const gx_expr *sum =
        gx_expr_reduce(algebra, GX_EXPR_ADD, axis, gx_expr_binary(algebra, term, one, large));
    return gx_rig_output(rig, GX_I32, sum);
}

static void long_loops_are_right_or_refused(void **state) {
    gx_rig *rig = *state;
    size_t output = build_long_sum(rig, 60000, GX_EXPR_MIN);
    gx_rig_run(rig);
    assert_int_equal(*(int32_t *)gx_rig_read(rig, output), 60000);

    output = build_long_sum(rig, 200000, GX_EXPR_MIN);
    if (backend->info(rig->device)->is_software) {
        assert_int_equal(gx_rig_compile(rig), GX_UNSUPPORTED);
        assert_says(rig, "more than 65535 loop iterations");
    } else {
        gx_rig_run(rig);
        assert_int_equal(*(int32_t *)gx_rig_read(rig, output), 200000);
    }

    /* Each power has a loop of its own, whose length only the data decides. */
    output = build_long_sum(rig, 10000, GX_EXPR_POW);
    assert_int_equal(gx_rig_compile(rig), GX_OK);
    gx_fault fault = {0};
    if (launch_and_wait(rig, gx_rig_launch(rig), &fault) == GX_OK)
        assert_int_equal(*(int32_t *)gx_rig_read(rig, output), 10000);
    else
        assert_says(rig, "ended a kernel's loop after 65535 iterations");
}

static void what_wgsl_cannot_hold_is_declined(void **state) {
    gx_rig *rig = *state;
    gx_rig_start(rig, GX_KERNEL_MAP, 1, 1);
    gx_rig_output(rig, GX_F64, gx_rig_input(rig, GX_F64, &(double){1}));
    assert_int_equal(gx_rig_compile(rig), GX_UNSUPPORTED);
    assert_says(rig, "no 64-bit floats");

    gx_rig_start(rig, GX_KERNEL_MAP, 1, 5);
    const gx_dim *far = gx_dim_affine(rig->algebra, rig->kernel.column.index, 1 << 30, 0);
    gx_rig_output(rig, GX_I64, gx_expr_index(rig->algebra, GX_I64, far));
    assert_int_equal(gx_rig_compile(rig), GX_UNSUPPORTED);
    assert_says(rig, "32 bits");

    build_negation(rig, 1, &(int32_t){1});
    ((gx_buffer *)rig->slots[0].buffer)->count = gx_dim_constant(rig->algebra, 2000000000);
    if (backend->info(rig->device)->block_limit < 8000000000) {
        assert_int_equal(gx_rig_compile(rig), GX_UNSUPPORTED);
        assert_says(rig, "of 2000000000 int32 elements, is too large for the WebGPU device");
    }
}

static gx_status try_call(gx_rig *rig, int call, gx_recording *recording) {
    gx_launch launch = gx_rig_launch(rig);
    int32_t data[3] = {0};
    gx_block *block = NULL;
    gx_fault fault = {0};
    switch (call) {
    case 0:
        return backend->alloc(rig->device, 4, &block, &rig->error);
    case 1:
        return backend->write(rig->device, rig->spans[0], data, &rig->error);
    case 2:
        return backend->read(rig->device, rig->spans[0], data, &rig->error);
    case 3:
        return backend->copy(rig->device, rig->spans[1], rig->spans[0], &rig->error);
    case 4:
        return backend->launch(rig->device, &launch, 1, &rig->error);
    case 5:
        return backend->replay(rig->device, recording, &rig->error);
    default:
        return backend->wait(rig->device, &fault, &rig->error);
    }
}

static void loss_is_a_status_whichever_call_meets_it(void **state) {
    gx_rig *rig = *state;
    gx_device *kept = rig->device;
    gx_device_options options = {.allocator = gx_allocator_default(), .threads = 1};
    gx_rig_start(rig, GX_KERNEL_MAP, 1, 1);
    for (int call = 0; call <= 6; call++) {
        assert_int_equal(backend->open(&options, &rig->device, &rig->error), GX_OK);
        build_negation(rig, 3, (const int32_t[]){1, 2, 3});
        assert_int_equal(gx_rig_compile(rig), GX_OK);
        gx_launch launch = gx_rig_launch(rig);
        gx_recording *recording = NULL;
        assert_int_equal(backend->capture(rig->device, &launch, 1, &recording, NULL), GX_OK);
        assert_int_equal(backend->replay(rig->device, recording, NULL), GX_OK);

        backend->lose(rig->device);
        assert_int_equal(try_call(rig, call, recording), GX_DEVICE_LOST);
        assert_true(backend->info(rig->device)->is_lost);
        assert_int_equal(try_call(rig, 5, recording), GX_DEVICE_LOST);
        backend->discard(rig->device, recording);
        gx_rig_start(rig, GX_KERNEL_MAP, 1, 1);
        backend->close(rig->device);
    }
    rig->device = kept;
}

static void *use_a_device(void *succeeded) {
    gx_device_options options = {.allocator = gx_allocator_default(), .threads = 1};
    gx_device *device = NULL;
    gx_span span = {.size = 5};
    char text[5] = {0};
    if (backend->open(&options, &device, NULL) != GX_OK)
        return NULL;
    *(bool *)succeeded = backend->alloc(device, span.size, &span.block, NULL) == GX_OK &&
                         backend->write(device, span, "mine", NULL) == GX_OK &&
                         backend->read(device, span, text, NULL) == GX_OK &&
                         strcmp(text, "mine") == 0;
    backend->free(device, span.block);
    backend->close(device);
    return NULL;
}

static void threads_may_each_have_a_device(void **state) {
    (void)state;
    pthread_t threads[4];
    bool succeeded[GX_COUNT(threads)] = {false};
    for (size_t i = 0; i < GX_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, use_a_device, &succeeded[i]), 0);
    for (size_t i = 0; i < GX_COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    for (size_t i = 0; i < GX_COUNT(threads); i++)
        assert_true(succeeded[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_binding_is_named_in_full),
        cmocka_unit_test(a_block_of_another_device_is_refused),
        cmocka_unit_test(transfers_take_any_size_and_keep_their_order),
        cmocka_unit_test(a_fault_is_latched_once_whether_launched_or_replayed),
        cmocka_unit_test(equal_sources_compile_once),
        cmocka_unit_test(long_loops_are_right_or_refused),
        cmocka_unit_test(what_wgsl_cannot_hold_is_declined),
        cmocka_unit_test(loss_is_a_status_whichever_call_meets_it),
        cmocka_unit_test(threads_may_each_have_a_device),
    };
    return gx_rig_main(tests, GX_COUNT(tests));
}
