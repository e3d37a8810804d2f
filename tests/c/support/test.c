#include "tests/c/support/test.h"

#include "backends/backend.h"

#include <malloc.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static void *count_allocation(void *context, size_t size) {
    gx_test *test = context;
    size_t number = ++test->allocations;
    if (number == test->failing_allocation ||
        (test->keeps_failing && number > test->failing_allocation))
        return NULL;
    void *memory = malloc(size);
    test->live_allocations += memory != NULL;
    test->live_bytes += malloc_usable_size(memory);
    return memory;
}

static void count_release(void *context, void *memory) {
    gx_test *test = context;
    test->live_allocations--;
    test->live_bytes -= malloc_usable_size(memory);
    free(memory);
}

static int set_up(void **state) {
    gx_test *test = calloc(1, sizeof *test);
    if (!test)
        return -1;
    test->options = (gx_options){.size = sizeof test->options, .backends = *state};
    test->allocator = (gx_allocator){test, count_allocation, count_release};
    gx_arena_init(&test->arena, gx_allocator_default());
    test->sketch = gx_sketch_new(&test->arena);
    *state = test;
    return 0;
}

void gx_test_close(gx_test *test) {
    gx_executor_close(test->executor);
    gx_model_free(test->model);
    test->executor = NULL;
    test->model = NULL;
}

static int tear_down(void **state) {
    gx_test *test = *state;
    gx_test_close(test);
    gx_arena_free(&test->arena);
    size_t leaked = test->live_allocations;
    free(test);
    if (leaked > 0)
        print_error("%zu allocations were not released\n", leaked);
    return leaked > 0 ? -1 : 0;
}

/* Making a CUDA context is slow, so one stays open while the tests come and go. */
static gx_device *hold_context(const char *backend) {
    gx_device_options options = {.allocator = gx_allocator_default(), .threads = 1};
    gx_device *device = NULL;
    gx_error error;
    if (strcmp(backend, "cuda") != 0 || gx_cuda_backend.open(&options, &device, &error) != GX_OK)
        return NULL;
    return device;
}

int gx_test_on(const char *backend, const struct CMUnitTest *tests, size_t count) {
    struct CMUnitTest *bound = calloc(count, sizeof *bound);
    if (!bound)
        return 1;
    for (size_t index = 0; index < count; index++)
        bound[index] = (struct CMUnitTest){tests[index].name, tests[index].test_func, set_up,
                                           tear_down, (void *)backend};
    setenv("GX_PLANS", "specialised", 0); /* so that none depends on a compiler's pace */
    cmocka_set_test_filter(getenv("GX_TESTS"));
    print_message("On %s:\n", backend);
    gx_device *held = hold_context(backend);
    int failed = _cmocka_run_group_tests(backend, bound, count, NULL, NULL);
    if (held)
        gx_cuda_backend.close(held);
    free(bound);
    return failed;
}

int gx_test_each_device(const struct CMUnitTest *tests, size_t count) {
    int failed = gx_test_on("webgpu", tests, count);
    return failed + gx_test_on("cuda", tests, count);
}

int gx_test_each_backend(const struct CMUnitTest *tests, size_t count) {
    int failed = gx_test_on("cpu_ref", tests, count);
    failed += gx_test_on("cpu", tests, count);
    return failed + gx_test_each_device(tests, count);
}

bool gx_test_is_on(const gx_test *test, const char *backend) {
    return strcmp(test->options.backends, backend) == 0;
}

bool gx_test_is_long(void) {
    const char *value = getenv("GX_LONG");
    return value && *value;
}

void gx_test_lacks(const char *name, const char *why) {
    const char *required = getenv("GX_REQUIRE");
    if (required && strstr(required, name))
        fail_msg("GX_REQUIRE names %s: %s", name, why);
    skip();
}

void gx_test_check_status(gx_test *test, gx_status status, gx_status expected, const char *text,
                          const char *file, int line) {
    const char *message = status == GX_OK ? "" : test->error.message;
    if (status == expected && strstr(message, text))
        return;
    print_error("expected status %d \"%s\", got %d \"%s\"\n", expected, text, status, message);
    _fail(file, line);
}

gx_tensor gx_test_zeros(gx_test *test, gx_dtype type, size_t rank, const int64_t *shape) {
    gx_tensor tensor;
    assert_ok(test, gx_tensor_make(&test->arena, type, rank, shape, &tensor, &test->error));
    return tensor;
}

static gx_tensor zeros_of_shape(gx_test *test, gx_dtype type, const char *sizes) {
    int64_t shape[GX_MAX_RANK];
    size_t rank = 0;
    for (char *end = NULL; *sizes; sizes = end + (*end == ','))
        shape[rank++] = strtoll(sizes, &end, 10);
    return gx_test_zeros(test, type, rank, shape);
}

gx_tensor gx_test_tensor(gx_test *test, gx_dtype type, const char *shape, const char *values) {
    gx_tensor tensor = zeros_of_shape(test, type, shape);
    int64_t count = 0;
    for (char *end = NULL; *values; values = end + (*end == ',')) {
        assert_true(count < gx_tensor_count(&tensor));
        gx_element_set_real(type, tensor.data, count++, strtod(values, &end));
    }
    assert_int_equal(count, gx_tensor_count(&tensor));
    return tensor;
}

gx_tensor gx_test_noise(gx_test *test, const char *shape) {
    static uint32_t state = 1;
    gx_tensor tensor = zeros_of_shape(test, GX_F32, shape);
    for (int64_t index = 0; index < gx_tensor_count(&tensor); index++) {
        state = state * 1664525U + 1013904223U;
        ((float *)tensor.data)[index] = (float)(state >> 8) / (float)(1 << 24) - 0.5F;
    }
    return tensor;
}

void gx_test_constant(gx_test *test, const char *name, gx_dtype type, const char *shape,
                      const char *values) {
    gx_sketch_constant(test->sketch, name, gx_test_tensor(test, type, shape, values));
}

gx_status gx_test_load(gx_test *test) {
    gx_mapping file = gx_sketch_model(test->sketch);
    gx_load_options options = {sizeof options, &test->allocator};
    return gx_model_load_memory(file.bytes, file.size, &options, &test->model, &test->error);
}

gx_status gx_test_try_open(gx_test *test) {
    gx_executor_close(test->executor);
    test->executor = NULL;
    if (!test->model)
        GX_TRY(gx_test_load(test));
    gx_status status = gx_executor_open_for_tools(test->model, &test->options, &test->tools,
                                                  &test->executor, &test->error);
    if (status == GX_UNAVAILABLE)
        gx_test_lacks(test->tools.target ? "nvrtc" : test->options.backends, test->error.message);
    return status;
}

void gx_test_open(gx_test *test) {
    assert_ok(test, gx_test_try_open(test));
}

void gx_test_bind(gx_test *test, const char *name, gx_tensor tensor) {
    assert_ok(test, gx_executor_set_input(test->executor, name, &tensor, &test->error));
}

void gx_test_set(gx_test *test, const char *name, gx_dtype type, const char *shape,
                 const char *values) {
    gx_test_bind(test, name, gx_test_tensor(test, type, shape, values));
}

gx_status gx_test_run(gx_test *test) {
    return gx_executor_run(test->executor, &test->error);
}

gx_tensor gx_test_output(gx_test *test, size_t index) {
    gx_tensor output;
    assert_ok(test,
              gx_executor_output(test->executor, index, GX_MEMORY_HOST, &output, &test->error));
    return output;
}

gx_statistics gx_test_statistics(const gx_test *test) {
    return gx_executor_statistics(test->executor);
}

const gx_plan *gx_test_plan(gx_test *test) {
    const gx_plan *plan = NULL;
    assert_ok(test, gx_executor_plan(test->executor, &plan, &test->error));
    return plan;
}

const gx_placement *gx_test_placement(const gx_plan *plan, const char *node) {
    for (size_t index = 0; index < plan->node_count; index++)
        if (strcmp(plan->nodes[index]->name, node) == 0)
            return plan->nodes[index];
    fail_msg("the plan has no node '%s'", node);
    return NULL;
}

void gx_test_assert_near(const gx_tensor *actual, const gx_tensor *expected, double tolerance) {
    assert_int_equal(actual->type, expected->type);
    gx_shape_text actual_shape = gx_shape_format(actual->rank, actual->shape);
    gx_shape_text expected_shape = gx_shape_format(expected->rank, expected->shape);
    assert_string_equal(actual_shape.text, expected_shape.text);
    for (int64_t index = 0; index < gx_tensor_count(expected); index++) {
        double got = gx_element_real(actual->type, actual->data, index);
        double wanted = gx_element_real(expected->type, expected->data, index);
        if (!(fabs(got - wanted) <= tolerance))
            fail_msg("element %lld is %g, not %g", (long long)index, got, wanted);
    }
}

void gx_test_expect(gx_test *test, size_t output, const char *shape, const char *values) {
    gx_tensor actual = gx_test_output(test, output);
    gx_tensor expected =
        gx_test_tensor(test, gx_model_output(test->model, output)->type, shape, values);
    gx_test_assert_near(&actual, &expected, 0);
}
