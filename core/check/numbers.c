#include "core/check/numbers.h"

#include "base/table.h"

#include <float.h>
#include <math.h>

double gx_spacing_of_type(gx_dtype type) {
    switch (type) {
    case GX_F64:
        return DBL_EPSILON;
    case GX_F32:
        return FLT_EPSILON;
    case GX_F16:
        return 0x1p-10;
    case GX_BF16:
        return 0x1p-7;
    default:
        return 0; /* 8 bits and fewer are not computed in: they are rounded to, like integers */
    }
}

double gx_spacing_of_precision(gx_precision precision) {
    if (precision == GX_PRECISION_MODEL)
        return 0;
    return gx_spacing_of_type(precision == GX_PRECISION_BF16 ? GX_BF16 : GX_F16);
}

/* 16-bit kernels sum in float32 and round a few times. Wider ones sum in their own type, over
 * thousands of terms. */
double gx_tolerance_for(double spacing) {
    return spacing * (spacing > FLT_EPSILON ? 8 : 2048);
}

/* Masks hold the most negative value of their type, which says nothing of the rest. */
static double typical_size(const gx_tensor *tensor) {
    double mask = fmin(gx_dtype_highest(tensor->type), FLT_MAX) / 2;
    double squares = 0;
    int64_t used = 0;
    for (int64_t index = 0, count = gx_tensor_count(tensor); index < count; index++) {
        double value = gx_element_real(tensor->type, tensor->data, index);
        if (fabs(value) < mask) {
            squares += value * value;
            used++;
        }
    }
    return used > 0 ? sqrt(squares / (double)used) : 0;
}

/* Below this a float loses digits, or a device flushes it to zero. */
static double least_size(gx_dtype type) {
    return type == GX_F16 ? 0x1p-14 : FLT_MIN / FLT_EPSILON;
}

static bool is_same(double actual, double expected) {
    return actual == expected || (isnan(actual) && isnan(expected));
}

static double element_error(const gx_tensor *actual, const gx_tensor *expected, int64_t index,
                            double size) {
    double got = gx_element_real(actual->type, actual->data, index);
    double wanted = gx_element_real(expected->type, expected->data, index);
    if (!isfinite(got) || !isfinite(wanted))
        return is_same(got, wanted) ? 0 : INFINITY;
    double error = fabs(got - wanted) / (fabs(wanted) + size);
    if (error == 0 && !gx_dtype_is_float(expected->type) &&
        gx_element_integer(actual->type, actual->data, index) !=
            gx_element_integer(expected->type, expected->data, index))
        return DBL_EPSILON; /* integers too large for a double to tell apart */
    return error;
}

gx_distance gx_distance_between(const gx_tensor *actual, const gx_tensor *expected,
                                double tolerance) {
    double size =
        gx_dtype_is_float(expected->type)
            ? typical_size(expected) + fmax(least_size(actual->type), least_size(expected->type))
            : 1;
    gx_distance distance = {0};
    for (int64_t index = 0, count = gx_tensor_count(expected); index < count; index++) {
        double error = element_error(actual, expected, index, size);
        distance.count_above += error > tolerance;
        if (error > distance.worst) {
            distance.worst = error;
            distance.worst_at = index;
        }
    }
    return distance;
}

double gx_relative_l2(const gx_tensor *actual, const gx_tensor *expected) {
    double differences = 0;
    double squares = 0;
    for (int64_t index = 0, count = gx_tensor_count(expected); index < count; index++) {
        double got = gx_element_real(actual->type, actual->data, index);
        double wanted = gx_element_real(expected->type, expected->data, index);
        if (isfinite(got) && isfinite(wanted)) {
            differences += (got - wanted) * (got - wanted);
            squares += wanted * wanted;
        } else if (!is_same(got, wanted)) {
            return INFINITY;
        }
    }
    return differences == 0 ? 0 : sqrt(differences / squares);
}

gx_finiteness gx_finiteness_of(const gx_tensor *tensor) {
    gx_finiteness worst = GX_FINITE;
    bool has_members = gx_dtype_is_container(tensor->type);
    int64_t count = has_members || gx_dtype_is_float(tensor->type) ? gx_tensor_count(tensor) : 0;
    for (int64_t index = 0; index < count && worst != GX_NAN; index++) {
        double value = gx_element_real(tensor->type, tensor->data, index);
        gx_finiteness found = GX_FINITE;
        if (has_members)
            found = gx_finiteness_of((const gx_tensor *)tensor->data + index);
        else if (isnan(value))
            found = GX_NAN;
        else if (isinf(value))
            found = value < 0 ? GX_MINUS_INFINITY : GX_INFINITY;
        worst = found > worst ? found : worst;
    }
    return worst;
}

/* Masks, counts and halves need so few digits that no rounding made them. */
static bool looks_exact(double value, gx_dtype type) {
    double halves = 2 * value;
    return halves == floor(halves) && fabs(halves) * gx_spacing_of_type(type) <= 0.125;
}

/* Sums of 16-bit floats are made in float32, so they round only once. */
static double relative_move(double spacing, gx_jiggling how) {
    double spacings = how.is_worst_case ? 32 : 4;
    return how.sign * spacing * (spacing > FLT_EPSILON ? 1 : spacings);
}

double gx_jiggle_of_float(gx_jiggling how) {
    return relative_move(FLT_EPSILON, how);
}

void gx_jiggle(gx_tensor *tensor, double spacing, uint64_t seed, gx_jiggling how) {
    if (gx_spacing_of_type(tensor->type) == 0)
        return;
    double step = relative_move(spacing, how);
    gx_hash stream = gx_hash_integer((gx_hash){0}, seed);
    double highest = gx_dtype_highest(tensor->type);
    for (int64_t index = 0, count = gx_tensor_count(tensor); index < count; index++) {
        double value = gx_element_real(tensor->type, tensor->data, index);
        bool goes_up = how.is_worst_case || (gx_hash_integer(stream, (uint64_t)index).low & 1);
        double moved = value * (goes_up ? 1 + step : 1 - step);
        if (fabs(moved) <= highest && !looks_exact(value, tensor->type))
            gx_element_set_real(tensor->type, tensor->data, index, moved);
    }
}
