/* Comparing an output with its expected value. */
#include "cli/folder.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* The distance between neighbouring values of a 16-bit type near `value`. */
static double last_place(gx_dtype type, double value) {
    int fraction_bits = type == GX_F16 ? 10 : 7;
    int least_exponent = type == GX_F16 ? -14 : -126;
    int exponent = value == 0 ? least_exponent : ilogb(value);
    return ldexp(1, (exponent < least_exponent ? least_exponent : exponent) - fraction_bits);
}

static bool reals_agree(const cli_options *options, gx_dtype type, double actual, double expected) {
    if (!isfinite(actual) || !isfinite(expected))
        return actual == expected || (isnan(actual) && isnan(expected));
    double allowed = options->atol + options->rtol * fabs(expected);
    if (gx_dtype_bits(type) == 16)
        allowed = fmax(allowed, 2 * last_place(type, expected));
    return fabs(actual - expected) <= allowed;
}

static bool numbers_agree(const cli_options *options, gx_dtype type, const void *actual,
                          const void *expected, int64_t index) {
    if (!gx_dtype_is_float(type))
        return gx_element_integer(type, actual, index) == gx_element_integer(type, expected, index);
    return reals_agree(options, type, gx_element_real(type, actual, index),
                       gx_element_real(type, expected, index));
}

static gx_status compare_numbers(const cli_options *options, gx_dtype type, int64_t count,
                                 const void *actual, const void *expected, gx_error *error) {
    int64_t first = 0;
    int64_t wrong = 0;
    for (int64_t index = 0; index < count; index++)
        if (!numbers_agree(options, type, actual, expected, index) && wrong++ == 0)
            first = index;
    if (wrong == 0)
        return GX_OK;
    if (gx_dtype_is_float(type))
        gx_fail(error, GX_FAULT, "element %" PRId64 " is %.9g, expected %.9g", first,
                gx_element_real(type, actual, first), gx_element_real(type, expected, first));
    else
        gx_fail(error, GX_FAULT, "element %" PRId64 " is %" PRId64 ", expected %" PRId64, first,
                gx_element_integer(type, actual, first), gx_element_integer(type, expected, first));
    return gx_error_prefix(error, GX_FAULT, "%" PRId64 " of %" PRId64 " elements differ", wrong,
                           count);
}

static gx_status compare_strings(int64_t count, const gx_string *actual, const gx_string *expected,
                                 gx_error *error) {
    for (int64_t index = 0; index < count; index++) {
        gx_string got = actual[index];
        gx_string wanted = expected[index];
        if (got.size != wanted.size ||
            (got.size > 0 && memcmp(got.bytes, wanted.bytes, got.size) != 0))
            return gx_fail(error, GX_FAULT, "element %" PRId64 " is \"%.*s\", expected \"%.200s\"",
                           index, got.size < 200 ? (int)got.size : 200,
                           got.size > 0 ? got.bytes : "", wanted.bytes);
    }
    return GX_OK;
}

static gx_status compare_members(const cli_options *options, int64_t count, const gx_tensor *actual,
                                 const gx_tensor *expected, gx_error *error) {
    for (int64_t index = 0; index < count; index++)
        if (cli_compare(options, &actual[index], &expected[index], error) != GX_OK)
            return gx_error_prefix(error, GX_FAULT, "member %" PRId64, index);
    return GX_OK;
}

gx_status cli_compare(const cli_options *options, const gx_tensor *actual,
                      const gx_tensor *expected, gx_error *error) {
    gx_dtype type = expected->type;
    if (actual->type != type)
        return gx_fail(error, GX_FAULT, "the type is %s, expected %s", gx_dtype_name(actual->type),
                       gx_dtype_name(type));
    if (type == GX_NONE)
        return GX_OK;
    if (!gx_tensor_same_shape(actual, expected))
        return gx_fail(error, GX_FAULT, "the shape is %s, expected %s",
                       gx_shape_format(actual->rank, actual->shape).text,
                       gx_shape_format(expected->rank, expected->shape).text);
    int64_t count = gx_tensor_count(expected);
    if (type == GX_STRING)
        return compare_strings(count, actual->data, expected->data, error);
    if (gx_dtype_is_container(type))
        return compare_members(options, count, actual->data, expected->data, error);
    if (type == GX_COMPLEX64 || type == GX_COMPLEX128)
        return compare_numbers(options, type == GX_COMPLEX64 ? GX_F32 : GX_F64, 2 * count,
                               actual->data, expected->data, error);
    return compare_numbers(options, type, count, actual->data, expected->data, error);
}
