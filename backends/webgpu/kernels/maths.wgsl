// Functions with a small relative error everywhere. Of the built-in ones only exp and sqrt have it:
// Vulkan bounds the others by an absolute error, or on a short range alone.

const HALF_PI = 1.57079632679f;

const LN_2 = 0.69314718056f;

// log((1 + ratio) / (1 - ratio)), for a ratio within 0.2 of zero.
fn log_of_ratio(ratio: f32) -> f32 {
    let square = ratio * ratio;
    let tail = 2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0 + square * (2.0 / 9.0)));
    return 2.0 * ratio + ratio * square * tail;
}

fn log_f32(value: f32) -> f32 {
    let parts = split_f32(value);
    let is_above_root = parts.digits > 0xb504f3u;
    let fraction = from_bits((parts.digits & 0x7fffffu) | select(0x3f800000u, 0x3f000000u, is_above_root));
    let exponent = f32(parts.exponent + i32(is_above_root));
    let finite = exponent * LN_2 + log_of_ratio((fraction - 1.0) / (fraction + 1.0));
    let is_zero = magnitude_bits(value) == 0u;
    let result = select(select(value, finite, is_finite(value)), -infinity(), is_zero);
    return nan_if(result, (sign_bit(value) != 0u) & !is_zero);
}

fn log1p_f32(value: f32) -> f32 {
    let is_small = magnitude_bits(value) < 0x3e99999au; // 0.3
    return select(log_f32(1.0 + value), log_of_ratio(value / (2.0 + value)), is_small);
}

// SwiftShader's exp gives infinity for NaN.
fn exp_f32(value: f32) -> f32 {
    return nan_if(exp(value), is_nan(value));
}

fn expm1_f32(value: f32) -> f32 {
    let high = 1.0 / 120.0 + value * (1.0 / 720.0 + value * (1.0 / 5040.0 + value * (1.0 / 40320.0)));
    let tail = 0.5 + value * (1.0 / 6.0 + value * (1.0 / 24.0 + value * high));
    let is_small = magnitude_bits(value) < 0x3f000000u; // 0.5
    return select(exp_f32(value) - 1.0, value + value * value * tail, is_small);
}

// The far branch is a fit of erfc(x) * exp(x^2) / t in t = 2 / (2 + x), from 0.5 to 4.2.
fn erf_f32(value: f32) -> f32 {
    let size = min(abs(value), 4.2);
    let square = size * size;
    let high = -1.0 / 42.0 + square * (1.0 / 216.0 + square * (-1.0 / 1320.0 + square * (1.0 / 9360.0)));
    let near = 1.1283791671 * size * (1.0 + square * (-1.0 / 3.0 + square * (0.1 + square * high)));
    let t = 2.0 / (2.0 + size);
    let u = t - 0.5;
    let upper = 0.14572247436 + u * (-0.17244085388 + u * (-0.10086003735 + u * 0.10317451452));
    let fit = 0.51079134448 + u * (0.68716091736 + u * (0.55894898037 + u * upper));
    let far = 1.0 - exp_f32(-square) * t * fit;
    return nan_if(times_sign(select(far, near, size < 0.5), value), is_nan(value));
}

fn tanh_f32(value: f32) -> f32 {
    let size = min(abs(value), 10.0);
    let grown = expm1_f32(2.0 * size);
    let result = select(1.0 - 2.0 / (grown + 2.0), grown / (grown + 2.0), size < 0.55);
    return nan_if(times_sign(result, value), is_nan(value));
}

// exp(size) / 2, which is finite a little further than exp(size).
fn half_exp(size: f32) -> f32 {
    return exp_f32(size - LN_2);
}

fn sinh_f32(value: f32) -> f32 {
    let size = abs(value);
    let grown = expm1_f32(size);
    return times_sign(select(half_exp(size), 0.5 * (grown + grown / (grown + 1.0)), size < 10.0), value);
}

fn cosh_f32(value: f32) -> f32 {
    let size = abs(value);
    return select(half_exp(size), 0.5 * (exp_f32(size) + exp_f32(-size)), size < 10.0);
}

fn asinh_f32(value: f32) -> f32 {
    let size = abs(value);
    let near = log1p_f32(size + size * size / (1.0 + sqrt(1.0 + size * size)));
    return times_sign(select(log_f32(size) + LN_2, near, size < 4096.0), value);
}

fn acosh_f32(value: f32) -> f32 {
    let excess = value - 1.0;
    let near = log1p_f32(excess + sqrt(excess * (value + 1.0)));
    return nan_if(select(log_f32(value) + LN_2, near, value < 4096.0), value < 1.0);
}

fn atanh_f32(value: f32) -> f32 {
    let size = abs(value);
    return nan_if(times_sign(0.5 * log1p_f32(2.0 * size / (1.0 - size)), value), size > 1.0);
}

// The angle of a point whose coordinates are not negative.
fn first_quadrant_angle(rise: f32, span: f32) -> f32 {
    let slope = min(rise, span) / max(rise, span);
    let is_far = slope > 0.41421356;
    let near = select(slope, (slope - 1.0) / (slope + 1.0), is_far);
    let square = near * near;
    let high = 1.0 / 9.0 + square * (-1.0 / 11.0 + square * (1.0 / 13.0 + square * (-1.0 / 15.0)));
    let tail = -1.0 / 3.0 + square * (0.2 + square * (-1.0 / 7.0 + square * high));
    let angle = near + near * square * tail + select(0.0, 0.5 * HALF_PI, is_far);
    return select(angle, HALF_PI - angle, rise > span);
}

fn atan_f32(value: f32) -> f32 {
    return nan_if(times_sign(first_quadrant_angle(abs(value), 1.0), value), is_nan(value));
}

fn is_outside_unit(value: f32) -> bool {
    return magnitude_bits(value) > 0x3f800000u;
}

fn asin_f32(value: f32) -> f32 {
    let angle = first_quadrant_angle(abs(value), sqrt((1.0 - value) * (1.0 + value)));
    return nan_if(times_sign(angle, value), is_outside_unit(value));
}

fn acos_f32(value: f32) -> f32 {
    let angle = 2.0 * first_quadrant_angle(sqrt(1.0 - value), sqrt(1.0 + value));
    return nan_if(angle, is_outside_unit(value));
}

// Word `number` of the binary digits of 2 / pi, after one word of zeros.
fn two_over_pi_word(number: u32) -> u32 {
    let four = select(vec4<u32>(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u),
                      vec4<u32>(0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu), number >= 4u);
    let two = select(four.xy, four.zw, (number & 2u) != 0u);
    return select(two.x, two.y, (number & 1u) != 0u);
}

fn two_over_pi_bits(first: u32) -> u32 {
    let high = two_over_pi_word(first / 32u) << (first % 32u);
    return high | shift_right_u32(two_over_pi_word(first / 32u + 1u), 32u - first % 32u);
}

struct Angle {
    quarters: u32,
    rest: f32, // within pi / 4 of zero
}

// Multiplies by 2 / pi on integers, keeping two bits before the point and 62 after it. Unlike a
// reduction in floats, this holds for any size and no compiler can reorder it.
fn reduce_angle(size: f32) -> Angle {
    let bits = bitcast<u32>(size);
    let digits = (bits & 0x7fffffu) | 0x800000u;
    let first = max(bits >> 23u, 120u) - 120u;
    let window = wide(two_over_pi_bits(first + 32u), two_over_pi_bits(first));
    let carry = full_product(digits, two_over_pi_bits(first + 64u)).y;
    let turns = add_wide(mul_wide(wide(digits, 0u), window), wide(carry, 0u));
    let rest = f32_from_i64(shift_left_wide(turns, 2u)) * (HALF_PI * 0x1p-64f);
    let is_small = bits < 0x3f490fdbu; // pi / 4
    return Angle(select((turns.y + 0x20000000u) >> 30u, 0u, is_small), select(rest, size, is_small));
}

// The sine after `more` further quarter turns.
fn sine_of(angle: Angle, more: u32) -> f32 {
    let quarters = angle.quarters + more;
    let square = angle.rest * angle.rest;
    let odd = -1.0 / 6.0 + square * (1.0 / 120.0 + square * (-1.0 / 5040.0 + square * (1.0 / 362880.0)));
    let even = -0.5 + square * (1.0 / 24.0 + square * (-1.0 / 720.0 + square * (1.0 / 40320.0)));
    let sine = angle.rest + angle.rest * square * odd;
    let result = select(sine, 1.0 + square * even, (quarters & 1u) != 0u);
    return select(result, -result, (quarters & 2u) != 0u);
}

fn sin_f32(value: f32) -> f32 {
    return nan_if(times_sign(sine_of(reduce_angle(abs(value)), 0u), value), !is_finite(value));
}

fn cos_f32(value: f32) -> f32 {
    return nan_if(sine_of(reduce_angle(abs(value)), 1u), !is_finite(value));
}

fn tan_f32(value: f32) -> f32 {
    let angle = reduce_angle(abs(value));
    return nan_if(times_sign(sine_of(angle, 0u) / sine_of(angle, 1u), value), !is_finite(value));
}

// For an exponent below 64. Multiplying keeps exact results exact.
fn small_power(base: f32, exponent: u32) -> f32 {
    let second = base * base;
    let fourth = second * second;
    let eighth = fourth * fourth;
    let sixteenth = eighth * eighth;
    let low = select(vec3<f32>(1.0), vec3<f32>(base, second, fourth),
                     (vec3<u32>(exponent) & vec3<u32>(1u, 2u, 4u)) != vec3<u32>());
    let high = select(vec3<f32>(1.0), vec3<f32>(eighth, sixteenth, sixteenth * sixteenth),
                      (vec3<u32>(exponent) & vec3<u32>(8u, 16u, 32u)) != vec3<u32>());
    return low.x * low.y * low.z * high.x * high.y * high.z;
}

fn pow_f32(base: f32, exponent: f32) -> f32 {
    let size = abs(base);
    let count = abs(exponent);
    let is_whole = floor(count) == count;
    let is_odd = is_whole & (floor(0.5 * count) != 0.5 * count);
    let repeated = small_power(select(size, 1.0 / size, exponent < 0.0), u32(min(count, 63.0)));
    let general = select(exp_f32(exponent * log_f32(size)), 1.0, size == 1.0);
    let magnitude = select(general, repeated, is_whole & (count < 64.0));
    let is_complex = (base < 0.0) & is_finite(base) & !is_whole;
    return nan_if(select(magnitude, times_sign(magnitude, base), is_odd), is_complex);
}
