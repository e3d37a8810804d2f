/* A fixture that runs one model on one backend, with an allocator that counts and can fail. */
#ifndef GX_TESTS_SUPPORT_TEST_H
#define GX_TESTS_SUPPORT_TEST_H

#include "core/tools.h"
#include "tests/c/support/sketch.h"

#include <setjmp.h>
#include <stdatomic.h>

#include <cmocka.h>

/* It owns all that it hands out, and its teardown checks for leaks. */
typedef struct gx_test {
    gx_options options; /* `backends` is set; change the rest before opening */
    gx_tool_options tools;
    gx_sketch *sketch;
    gx_model *model;
    gx_executor *executor;
    gx_error error;
    gx_arena arena; /* the test's own, which is not counted */

    gx_allocator allocator;
    atomic_size_t allocations;
    atomic_size_t live_allocations;
    atomic_size_t live_bytes;
    size_t failing_allocation; /* counted from 1; 0 for none */
    bool keeps_failing;        /* all after that one fail too */
} gx_test;

/* Run the tests once for each backend, each device, or the one named. They return the number that
 * failed. $GX_TESTS, if set, is a pattern for the names of those to run. */
int gx_test_each_backend(const struct CMUnitTest *tests, size_t count);
int gx_test_each_device(const struct CMUnitTest *tests, size_t count);
int gx_test_on(const char *backend, const struct CMUnitTest *tests, size_t count);

bool gx_test_is_on(const gx_test *test, const char *backend);

/* Whether $GX_LONG asks tests for their full length, as `scripts/test --long` does. */
bool gx_test_is_long(void);

/* Skips the test, or fails it if $GX_REQUIRE has `name`. */
void gx_test_lacks(const char *name, const char *why);

/* Fails with the test's error unless the status is GX_OK. */
#define assert_ok(test, status) gx_test_check_status(test, status, GX_OK, "", __FILE__, __LINE__)

/* Fails unless the status is `expected` and the test's error has `text` in it. */
#define assert_fails(test, status, expected, text)                                                 \
    gx_test_check_status(test, status, expected, text, __FILE__, __LINE__)

void gx_test_check_status(gx_test *test, gx_status status, gx_status expected, const char *text,
                          const char *file, int line);

/* ---- Tensors, with shapes as a sketch spells them ---- */

gx_tensor gx_test_zeros(gx_test *test, gx_dtype type, size_t rank, const int64_t *shape);
gx_tensor gx_test_tensor(gx_test *test, gx_dtype type, const char *shape, const char *values);

/* Floats from -0.5 to 0.5, the same in every run of the program. */
gx_tensor gx_test_noise(gx_test *test, const char *shape);

void gx_test_constant(gx_test *test, const char *name, gx_dtype type, const char *shape,
                      const char *values);

/* ---- Running ---- */

gx_status gx_test_load(gx_test *test);

/* Loads the sketch unless there is a model, and opens an executor in the place of any earlier one.
 * An absent backend skips the test. */
gx_status gx_test_try_open(gx_test *test);
void gx_test_open(gx_test *test);
void gx_test_close(gx_test *test);

void gx_test_bind(gx_test *test, const char *name, gx_tensor tensor);
void gx_test_set(gx_test *test, const char *name, gx_dtype type, const char *shape,
                 const char *values);
gx_status gx_test_run(gx_test *test);
gx_tensor gx_test_output(gx_test *test, size_t index);
gx_statistics gx_test_statistics(const gx_test *test);

const gx_plan *gx_test_plan(gx_test *test);
const gx_placement *gx_test_placement(const gx_plan *plan, const char *node);

/* Shapes and types must be equal, and each element within `tolerance`. */
void gx_test_assert_near(const gx_tensor *actual, const gx_tensor *expected, double tolerance);

/* Checks an output of the last run against exact values. */
void gx_test_expect(gx_test *test, size_t output, const char *shape, const char *values);

#endif
