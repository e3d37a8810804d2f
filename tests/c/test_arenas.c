#include "base/os/threads.h"
#include "base/table.h"
#include "base/text.h"
#include "tests/c/support/budget.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

typedef struct fixture {
    gx_budget budget;
    gx_allocator allocator;
    gx_arena arena;
    gx_arena other;
} fixture;

static int set_up(void **state) {
    fixture *test = test_calloc(1, sizeof *test);
    test->budget.limit = SIZE_MAX;
    test->allocator = gx_budget_allocator(&test->budget);
    gx_arena_init(&test->arena, &test->allocator);
    gx_arena_init(&test->other, &test->allocator);
    *state = test;
    return 0;
}

static int tear_down(void **state) {
    fixture *test = *state;
    gx_arena_free(&test->arena);
    gx_arena_free(&test->other);
    int leaked = test->budget.live != 0;
    test_free(test);
    return leaked;
}

static gx_status allocate_many_sizes(void *context, gx_error *error) {
    (void)error;
    for (size_t step = 0; step < 300; step++) {
        size_t size = step % 50 == 0 ? 300000 + step : step * 7;
        uint8_t *bytes = gx_arena_alloc(context, size, 1);
        assert_int_equal((uintptr_t)bytes % 16, 0);
        assert_null(memchr(bytes, 0xff, size));
        memset(bytes, 0xff, size);
#ifdef __SANITIZE_ADDRESS__
        assert_true(__asan_address_is_poisoned(bytes + size));
#endif
    }
    return GX_OK;
}

static void a_reset_arena_repeats_its_work_without_allocating(void **state) {
    fixture *test = *state;
    assert_int_equal(gx_arena_guard(&test->arena, allocate_many_sizes, &test->arena, NULL), GX_OK);
    test->budget.limit = 0;
    gx_arena_reset(&test->arena);
    assert_int_equal(gx_arena_guard(&test->arena, allocate_many_sizes, &test->arena, NULL), GX_OK);
}

static gx_status overflow_a_size(void *context, gx_error *error) {
    gx_arena_alloc(context, SIZE_MAX / 2, 4);
    return gx_fail(error, GX_INTERNAL, "the allocation returned");
}

static gx_status fail_inside_then_outside(void *context, gx_error *error) {
    fixture *test = context;
    assert_int_equal(gx_arena_guard(&test->other, overflow_a_size, &test->other, NULL),
                     GX_NO_MEMORY);
    test->budget.limit = 0;
    return allocate_many_sizes(&test->other, error);
}

static void running_out_returns_from_the_innermost_guard(void **state) {
    fixture *test = *state;
    gx_error error;
    assert_int_equal(
        gx_arena_guard_both(&test->arena, &test->other, fail_inside_then_outside, test, &error),
        GX_NO_MEMORY);
    assert_string_equal(error.message, "out of host memory");
    assert_null(test->other.escape);
}

static gx_status fill_containers(void *context, gx_error *error) {
    (void)error;
    static char values[1000];
    gx_table table = {0};
    gx_text text = {.arena = context};
    GX_ARRAY(size_t) numbers = {0};
    for (size_t key = 0; key < sizeof values; key++) {
        gx_table_put(&table, context, &key, sizeof key, &values[key]);
        gx_text_printf(&text, "%03zu", key);
        GX_PUSH(context, numbers, key);
    }
    for (size_t key = 0; key < sizeof values; key++) {
        assert_ptr_equal(gx_table_get(&table, &key, sizeof key), &values[key]);
        assert_null(gx_table_get(&table, &key, sizeof key - 1));
        assert_int_equal(numbers.items[key], key);
    }
    gx_text_append(&text, ".");
    assert_string_equal(text.bytes + 3 * 998, "998999.");
    return GX_OK;
}

static void containers_keep_their_contents_as_they_grow(void **state) {
    fixture *test = *state;
    assert_int_equal(gx_arena_guard(&test->arena, fill_containers, &test->arena, NULL), GX_OK);
}

static void hashes_tell_where_one_piece_ends(void **state) {
    (void)state;
    gx_hash zero = {0};
    assert_false(gx_hash_equal(gx_hash_bytes(gx_hash_bytes(zero, "ab", 2), "c", 1),
                               gx_hash_bytes(gx_hash_bytes(zero, "a", 1), "bc", 2)));
    assert_false(gx_hash_equal(gx_hash_bytes(zero, "\0\0", 1), gx_hash_bytes(zero, "\0\0", 2)));
}

static void long_prefixes_never_push_out_the_cause(void **state) {
    (void)state;
    gx_error error;
    gx_fail(&error, GX_FAULT, "the cause");
    for (int level = 0; level < 10; level++)
        gx_error_prefix(&error, GX_FAULT, "%2000s", "where");
    assert_non_null(strstr(error.message, ": the cause"));
}

static void count_visit(void *context, size_t index) {
    ((atomic_int *)context)[index]++;
}

static void a_parallel_loop_visits_each_index_once(void **state) {
    (void)state;
    atomic_int visits[500] = {0};
    gx_parallel_for(GX_COUNT(visits), 4, count_visit, visits);
    for (size_t index = 0; index < GX_COUNT(visits); index++)
        assert_int_equal(visits[index], 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_reset_arena_repeats_its_work_without_allocating, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(running_out_returns_from_the_innermost_guard, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(containers_keep_their_contents_as_they_grow, set_up,
                                        tear_down),
        cmocka_unit_test(hashes_tell_where_one_piece_ends),
        cmocka_unit_test(long_prefixes_never_push_out_the_cause),
        cmocka_unit_test(a_parallel_loop_visits_each_index_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
