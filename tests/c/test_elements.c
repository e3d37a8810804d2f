#include "base/tensor.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

static uint16_t encode(gx_dtype type, double value) {
    uint16_t code = 0;
    gx_element_set_real(type, &code, 0, value);
    return code;
}

static double decode(gx_dtype type, uint16_t code) {
    return gx_element_real(type, &code, 0);
}

/* The codes are those of NumPy and ml_dtypes. */
static void small_floats_have_their_published_codes(void **state) {
    (void)state;
    static const struct {
        gx_dtype type;
        double value;
        uint16_t code;
    } cases[] = {
        {GX_F16, 1, 0x3c00},          {GX_F16, 65519, 0x7bff},
        {GX_F16, 65520, 0x7c00},      {GX_F16, 0x1p-24, 1},
        {GX_F16, 0x1p-25, 0},         {GX_F16, -0.0, 0x8000},
        {GX_BF16, 3.140625, 0x4049},  {GX_BF16, -1e39, 0xff80},
        {GX_F8E4M3FN, 464, 126},      {GX_F8E4M3FN, 465, 127},
        {GX_F8E4M3FN, INFINITY, 127}, {GX_F8E4M3FN, -1, 184},
        {GX_F8E5M2, 465, 95},         {GX_F8E5M2, INFINITY, 124},
        {GX_F8E5M2, NAN, 126},        {GX_F8E4M3FNUZ, 3, 76},
        {GX_F8E4M3FNUZ, 464, 128},    {GX_F8E4M3FNUZ, -0.0, 0},
        {GX_F8E5M2FNUZ, 57344, 127},  {GX_F8E5M2FNUZ, INFINITY, 128},
        {GX_F4E2M1, 1.5, 3},          {GX_F4E2M1, INFINITY, 7},
        {GX_F4E2M1, -1, 10},          {GX_F8E8M0, 3, 129},
        {GX_F8E8M0, 464, 136},        {GX_F8E8M0, 0, 255},
        {GX_F8E8M0, 1e-45, 0},
    };
    for (size_t index = 0; index < GX_COUNT(cases); index++)
        assert_int_equal(encode(cases[index].type, cases[index].value), cases[index].code);
}

static void every_halfway_point_rounds_to_even(void **state) {
    (void)state;
    static const gx_dtype types[] = {GX_F16,    GX_BF16,       GX_F8E4M3FN, GX_F8E4M3FNUZ,
                                     GX_F8E5M2, GX_F8E5M2FNUZ, GX_F4E2M1};
    for (size_t index = 0; index < GX_COUNT(types); index++) {
        gx_dtype type = types[index];
        for (uint16_t code = 0; decode(type, code) < gx_dtype_highest(type); code++) {
            double halfway = (decode(type, code) + decode(type, code + 1)) / 2;
            assert_int_equal(encode(type, decode(type, code)), code);
            assert_int_equal(encode(type, nextafter(halfway, 0)), code);
            assert_int_equal(encode(type, halfway), code + code % 2);
            assert_int_equal(encode(type, nextafter(halfway, INFINITY)), code + 1);
        }
    }
}

static void special_codes_decode(void **state) {
    (void)state;
    assert_true(decode(GX_F16, 0xfc00) == -INFINITY);
    assert_true(isnan(decode(GX_F16, 0x7c01)));
    assert_true(isnan(decode(GX_F8E4M3FN, 0xff)));
    assert_true(isnan(decode(GX_F8E5M2FNUZ, 0x80)));
    assert_true(isnan(decode(GX_F8E8M0, 0xff)));
    assert_true(gx_dtype_highest(GX_F8E4M3FN) == 448);
    assert_true(gx_dtype_highest(GX_F8E4M3FNUZ) == 240);
    assert_true(gx_dtype_lowest(GX_I4) == -8);
}

static void a_wide_integer_rounds_once(void **state) {
    (void)state;
    float result = 0;
    gx_element_set_integer(GX_F32, &result, 0, (INT64_C(1) << 60) + (INT64_C(1) << 36) + 1);
    assert_true(result == 0x1p60F + 0x1p37F);
}

static void packed_integers_keep_their_neighbours(void **state) {
    (void)state;
    uint8_t nibbles[2] = {0xff, 0xff};
    gx_element_set_integer(GX_I4, nibbles, 1, -6);
    gx_element_set_real(GX_U4, nibbles, 2, 19.9);
    assert_memory_equal(nibbles, ((uint8_t[]){0xaf, 0xf3}), 2);
    assert_int_equal(gx_element_integer(GX_I4, nibbles, 1), -6);
    assert_int_equal(gx_element_integer(GX_U2, nibbles, 2), 2);
    assert_int_equal(gx_element_integer(GX_I2, nibbles, 2), -2);
}

static void floats_become_integers_without_undefined_behaviour(void **state) {
    (void)state;
    const double values[] = {NAN, INFINITY, -1e30, -2.9};
    const int64_t expected[] = {0, INT64_MAX, INT64_MIN, -2};
    for (int64_t index = 0; index < 4; index++)
        assert_int_equal(gx_element_integer(GX_F64, values, index), expected[index]);
    uint64_t large = 0;
    gx_element_set_real(GX_U64, &large, 0, 0x1.8p63);
    assert_int_equal(large, UINT64_C(3) << 62);
}

static void sizes_that_overflow_are_refused(void **state) {
    (void)state;
    size_t bytes = 0;
    const int64_t huge = INT64_C(1) << 31;
    assert_int_equal(gx_tensor_measure(GX_U4, 1, (int64_t[]){5}, &bytes, NULL), GX_OK);
    assert_int_equal(bytes, 3);
    assert_int_not_equal(gx_tensor_measure(GX_F32, 2, (int64_t[]){huge, huge}, &bytes, NULL),
                         GX_OK);
    assert_int_not_equal(gx_tensor_measure(GX_F32, 1, (int64_t[]){-1}, &bytes, NULL), GX_OK);
    assert_int_not_equal(gx_tensor_measure((gx_dtype)99, 0, NULL, &bytes, NULL), GX_OK);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(small_floats_have_their_published_codes),
        cmocka_unit_test(every_halfway_point_rounds_to_even),
        cmocka_unit_test(special_codes_decode),
        cmocka_unit_test(a_wide_integer_rounds_once),
        cmocka_unit_test(packed_integers_keep_their_neighbours),
        cmocka_unit_test(floats_become_integers_without_undefined_behaviour),
        cmocka_unit_test(sizes_that_overflow_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
