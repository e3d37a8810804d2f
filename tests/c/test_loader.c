/* The model API. tests/python/test_loader.py covers what the format can say. */
#include "ir/graph.h"
#include "tests/c/support/budget.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static const char digits[] = GX_SOURCE_DIR "/models/digits/digits.onnx";

static int map_digits(void **state) {
    static gx_mapping file;
    *state = &file;
    return (int)gx_file_map(digits, &file, NULL);
}

static int unmap_digits(void **state) {
    gx_file_unmap(*state);
    return 0;
}

static uint8_t *copy_of(const gx_mapping *file, size_t size) {
    return memcpy(test_malloc(size + 1), file->bytes, size);
}

static void ports_outlive_the_bytes_that_they_came_from(void **state) {
    const gx_mapping *file = *state;
    uint8_t *bytes = copy_of(file, file->size);
    gx_model *model = NULL;
    assert_int_equal(gx_model_load_memory(bytes, file->size, NULL, &model, NULL), GX_OK);
    test_free(bytes);
    const gx_port *image = gx_model_input(model, 0);
    assert_string_equal(image->name, "image");
    assert_int_equal(image->type, GX_F32);
    assert_true(image->has_shape && image->is_required);
    assert_int_equal(image->rank, 3);
    assert_memory_equal(image->shape, ((int64_t[]){-1, 8, 8}), 3 * sizeof(int64_t));
    assert_string_equal(image->dim_names[0], "batch");
    assert_string_equal(image->dim_names[1], "");
    assert_null(gx_model_input(model, 1));
    assert_int_equal(gx_model_output_count(model), 2);
    assert_string_equal(gx_model_output(model, 1)->name, "probabilities");
    gx_model_free(model);
}

static void every_truncation_is_refused(void **state) {
    const gx_mapping *file = *state;
    for (size_t size = 0; size < file->size; size++) {
        gx_model *model = NULL;
        gx_error error;
        assert_int_equal(gx_model_load_memory(file->bytes, size, NULL, &model, &error),
                         GX_INVALID_MODEL);
        assert_null(model);
        assert_non_null(strstr(error.message, size == 0 ? "empty" : "truncated"));
    }
}

/* The structure is at the file's two ends, with weights between. */
static void damage_gives_a_model_or_a_message(void **state) {
    const gx_mapping *file = *state;
    enum {
        EDGE = 500
    };
    uint8_t *bytes = copy_of(file, file->size);
    gx_budget budget = {.limit = SIZE_MAX};
    gx_allocator allocator = gx_budget_allocator(&budget);
    gx_load_options options = {.size = sizeof options, .allocator = &allocator};
    for (size_t trial = 0; trial < 2 * EDGE * 8; trial++) {
        size_t at = (file->size - EDGE + trial / 8) % file->size;
        gx_model *model = NULL;
        gx_error error = {0};
        bytes[at] ^= 1 << trial % 8;
        gx_status status = gx_model_load_memory(bytes, file->size, &options, &model, &error);
        bytes[at] = file->bytes[at];
        assert_true(status == GX_OK ? model != NULL : error.message[0] != '\0');
        gx_model_free(model);
        assert_int_equal(budget.live, 0);
    }
    test_free(bytes);
}

static void each_allocation_may_fail(void **state) {
    (void)state;
    gx_status status = GX_NO_MEMORY;
    size_t limit = 0;
    for (; status == GX_NO_MEMORY; limit++) {
        gx_budget budget = {.limit = limit};
        gx_allocator allocator = gx_budget_allocator(&budget);
        gx_load_options options = {.size = sizeof options, .allocator = &allocator};
        gx_model *model = NULL;
        status = gx_model_load(digits, &options, &model, NULL);
        gx_model_free(model);
        assert_int_equal(budget.live, 0);
    }
    assert_int_equal(status, GX_OK);
    assert_true(limit > 3);
}

/* Puts a field's key and its length, in four bytes, before the `*size` bytes that end at `end`. */
static void wrap(uint8_t *end, size_t *size, uint8_t field) {
    uint8_t *start = end - *size - 5;
    start[0] = (uint8_t)(field << 3 | 2);
    for (int index = 0; index < 4; index++)
        start[1 + index] = (uint8_t)((*size >> 7 * index & 0x7f) | (index < 3 ? 0x80 : 0));
    *size += 5;
}

enum {
    GRAPH = 7,
    INITIALIZER = 5,
    RAW_DATA = 9,
    NODE = 1,
    ATTRIBUTE = 5,
    SUBGRAPH = 6
};
enum {
    ROOM = 2 << 20
};

static void deep_nesting_is_refused_before_it_can_fill_the_stack(void **state) {
    (void)state;
    uint8_t *room = test_calloc(ROOM, 1);
    size_t size = 0;
    for (int level = 0; level < 100000; level++) {
        wrap(room + ROOM, &size, SUBGRAPH);
        wrap(room + ROOM, &size, ATTRIBUTE);
        wrap(room + ROOM, &size, NODE);
    }
    wrap(room + ROOM, &size, GRAPH);
    gx_model *model = NULL;
    gx_error error;
    assert_int_equal(gx_model_load_memory(room + ROOM - size, size, NULL, &model, &error),
                     GX_UNSUPPORTED);
    assert_non_null(strstr(error.message, "nest too deeply"));
    test_free(room);
}

static void weights_are_copied_once(void **state) {
    (void)state;
    enum {
        WEIGHT_BYTES = 1 << 20
    };
    static const uint8_t shape_and_type[] = {0x08, 0x80, 0x80, 0x40, 0x10, GX_U8};
    uint8_t *room = test_calloc(ROOM, 1);
    size_t size = WEIGHT_BYTES;
    wrap(room + ROOM, &size, RAW_DATA);
    size += sizeof shape_and_type;
    memcpy(room + ROOM - size, shape_and_type, sizeof shape_and_type);
    wrap(room + ROOM, &size, INITIALIZER);
    wrap(room + ROOM, &size, GRAPH);
    gx_budget budget = {.limit = SIZE_MAX};
    gx_allocator allocator = gx_budget_allocator(&budget);
    gx_load_options options = {.size = sizeof options, .allocator = &allocator};
    gx_model *model = NULL;
    assert_int_equal(gx_model_load_memory(room + ROOM - size, size, &options, &model, NULL), GX_OK);
    assert_in_range(budget.bytes, WEIGHT_BYTES, WEIGHT_BYTES + WEIGHT_BYTES / 2);
    gx_model_free(model);
    test_free(room);
}

static void wrong_calls_are_refused(void **state) {
    (void)state;
    gx_model *model = NULL;
    assert_int_equal(gx_model_load(NULL, NULL, &model, NULL), GX_INVALID_ARGUMENT);
    assert_int_equal(gx_model_load(digits, NULL, NULL, NULL), GX_INVALID_ARGUMENT);
    assert_int_equal(gx_model_load(digits, &(gx_load_options){0}, &model, NULL),
                     GX_INVALID_ARGUMENT);
    assert_int_equal(gx_model_load_memory(NULL, 1, NULL, &model, NULL), GX_INVALID_ARGUMENT);
    assert_int_equal(gx_model_load(GX_SOURCE_DIR, NULL, &model, NULL), GX_IO_ERROR);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ports_outlive_the_bytes_that_they_came_from),
        cmocka_unit_test(every_truncation_is_refused),
        cmocka_unit_test(damage_gives_a_model_or_a_message),
        cmocka_unit_test(each_allocation_may_fail),
        cmocka_unit_test(deep_nesting_is_refused_before_it_can_fill_the_stack),
        cmocka_unit_test(weights_are_copied_once),
        cmocka_unit_test(wrong_calls_are_refused),
    };
    return cmocka_run_group_tests(tests, map_digits, unmap_digits);
}
