// Floats by their bits: WGSL has no literal for infinity or NaN, and drivers may assume neither occurs.

const SIGN_BIT = 0x80000000u;

const INFINITY_BITS = 0x7f800000u;

fn from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}

fn magnitude_bits(value: f32) -> u32 {
    return bitcast<u32>(value) & ~SIGN_BIT;
}

fn sign_bit(value: f32) -> u32 {
    return bitcast<u32>(value) & SIGN_BIT;
}

fn infinity() -> f32 {
    return from_bits(INFINITY_BITS);
}

fn is_nan(value: f32) -> bool {
    return magnitude_bits(value) > INFINITY_BITS;
}

fn is_finite(value: f32) -> bool {
    return magnitude_bits(value) < INFINITY_BITS;
}

// `value`, negated where `other` has its sign bit.
fn times_sign(value: f32, other: f32) -> f32 {
    return from_bits(bitcast<u32>(value) ^ sign_bit(other));
}

fn nan_if(value: f32, condition: bool) -> f32 {
    return from_bits(select(bitcast<u32>(value), 0x7fc00000u, condition));
}

fn power_of_two(exponent: i32) -> f32 {
    return from_bits(u32(exponent + 127) << 23u);
}

fn reciprocal_of_power(power: f32) -> f32 {
    return from_bits(0x7f000000u - bitcast<u32>(power));
}

fn min_f32(left: f32, right: f32) -> f32 {
    return nan_if(min(left, right), is_nan(left) | is_nan(right));
}

fn max_f32(left: f32, right: f32) -> f32 {
    return nan_if(max(left, right), is_nan(left) | is_nan(right));
}

// The nearest integer to `dividend` * 2^23 / `divisor`, which is from 2^23 to 2^24 and never a tie.
// The estimate is off by a few units, so the low word of the remainder is all of it.
fn divide_digits(dividend: u32, divisor: u32) -> u32 {
    let reciprocal = 1.0 / f32(divisor);
    let estimate = u32(f32(dividend) * reciprocal * 8388608.0);
    let close = estimate + u32(i32(round(f32(i32((dividend << 23u) - estimate * divisor)) * reciprocal)));
    let rest = 2 * i32((dividend << 23u) - close * divisor);
    return close + u32(rest > i32(divisor)) - u32(rest < -i32(divisor));
}

// GPUs multiply by a reciprocal, which misses exact quotients and vanishes for huge divisors. Normal
// numbers are divided as integers, since drivers simplify away a correction made in floats.
fn rounded_quotient(left: f32, right: f32) -> f32 {
    let exponents = vec2(magnitude_bits(left), magnitude_bits(right)) >> vec2(23u);
    let digits = (bitcast<vec2<u32>>(vec2(left, right)) & vec2(0x7fffffu)) | vec2(0x800000u);
    let is_smaller = u32(digits.x < digits.y);
    let exponent = exponents.x - exponents.y + 126u - is_smaller;
    let bits = (exponent << 23u) + divide_digits(digits.x << is_smaller, digits.y);
    if (max(max(exponents.x - 1u, exponents.y - 1u), exponent) < 254u) {
        return from_bits(bits | (sign_bit(left) ^ sign_bit(right)));
    }
    return left / select(right, hidden(right * 0.25), (exponents.y > 252u) & !is_finite(left));
}

// A finite magnitude that is not zero is `digits` * 2^(`exponent` - 23), with bit 23 of `digits` set.
struct Parts {
    digits: u32,
    exponent: i32,
}

fn split_f32(value: f32) -> Parts {
    let bits = magnitude_bits(value);
    let digits = select((bits & 0x7fffffu) | 0x800000u, bits, bits < 0x800000u);
    let shift = countLeadingZeros(digits) - 8u;
    return Parts(digits << shift, max(i32(bits >> 23u), 1) - 127 - i32(shift));
}

// Long division of the digits, eight bits at a time, which is exact.
fn rem_f32(left: f32, right: f32) -> f32 {
    let is_undefined = !is_finite(left) | is_nan(right) | (magnitude_bits(right) == 0u);
    if (is_undefined | (magnitude_bits(left) < magnitude_bits(right))) {
        return nan_if(left, is_undefined);
    }
    let dividend = split_f32(left);
    let divisor = split_f32(right);
    var rest = dividend.digits % divisor.digits;
    for (var gap = dividend.exponent - divisor.exponent; gap > 0; gap -= 8) {
        rest = (rest << u32(min(gap, 8))) % divisor.digits;
    }
    let rest_parts = split_f32(f32(rest));
    let exponent = rest_parts.exponent + divisor.exponent - 23;
    let normal = (u32(exponent + 126) << 23u) + rest_parts.digits;
    let bits = select(normal, shift_right_u32(rest_parts.digits, u32(-126 - exponent)), exponent < -126);
    return from_bits(select(bits, 0u, rest == 0u) | sign_bit(left));
}

// Toward zero, saturating, and 0 for NaN.
fn i64_from_f32(value: f32) -> wide {
    let bits = magnitude_bits(value);
    let exponent = bits >> 23u;
    let digits = (bits & 0x7fffffu) | 0x800000u;
    let magnitude = select(shift_left_wide(wide(digits, 0u), exponent - 150u),
                           wide(shift_right_u32(digits, 150u - exponent), 0u), exponent < 150u);
    let is_negative = sign_bit(value) != 0u;
    let limit = select(wide(0xffffffffu, 0x7fffffffu), wide(0u, SIGN_BIT), is_negative);
    let result = select(negate_wide_if(magnitude, is_negative), limit, exponent >= 190u);
    return select(result, wide(), is_nan(value));
}

// Drops the `count` lowest bits, rounding to nearest even. `value` is below 2^31.
fn round_off(value: u32, count: u32) -> u32 {
    return (value + (1u << (count - 1u)) - 1u + ((value >> count) & 1u)) >> count;
}

fn f32_from_u64(value: wide) -> f32 {
    let shift = leading_zeros_wide(value);
    let top = shift_left_wide(value, shift);
    let is_inexact = (top.x | (top.y & 1u)) != 0u;
    let digits = round_off((top.y >> 1u) | u32(is_inexact), 7u);
    return from_bits(select(((189u - shift) << 23u) + digits, 0u, is_zero_wide(value)));
}

fn f32_from_i64(value: wide) -> f32 {
    return from_bits(bitcast<u32>(f32_from_u64(abs_i64(value))) | (value.y & SIGN_BIT));
}

// Rises with the value; both zeros are equal, and NaN is the greatest.
fn order_f32(value: f32) -> u32 {
    let bits = magnitude_bits(value);
    return select(select(SIGN_BIT + bits, SIGN_BIT - bits, sign_bit(value) != 0u), 0xffffffffu,
                  is_nan(value));
}
