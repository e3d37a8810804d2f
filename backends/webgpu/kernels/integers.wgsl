// Integer arithmetic. Signed quotients and remainders are built from unsigned ones, because NVIDIA's
// driver gives a wrong `%` of negative numbers.

fn negate_if(value: i32, is_negative: bool) -> i32 {
    return select(value, -value, is_negative);
}

fn magnitude_i32(value: i32) -> u32 {
    return u32(negate_if(value, value < 0));
}

fn div_u32(left: u32, right: u32) -> u32 {
    return select(left / right, 0u, right == 0u);
}

fn rem_u32(left: u32, right: u32) -> u32 {
    return select(left % right, 0u, right == 0u);
}

fn div_i32(left: i32, right: i32) -> i32 {
    return negate_if(i32(div_u32(magnitude_i32(left), magnitude_i32(right))), (left ^ right) < 0);
}

fn rem_i32(left: i32, right: i32) -> i32 {
    return negate_if(i32(rem_u32(magnitude_i32(left), magnitude_i32(right))), left < 0);
}

// For indices that are not negative.
fn quotient(left: i32, right: i32) -> i32 {
    return i32(u32(left) / u32(right));
}

fn modulo(left: i32, right: i32) -> i32 {
    return i32(u32(left) % u32(right));
}

fn floor_quotient(left: i32, right: i32) -> i32 {
    let sign_mask = left >> 31u;
    return quotient(left ^ sign_mask, right) ^ sign_mask;
}

fn floor_modulo(left: i32, right: i32) -> i32 {
    return left - floor_quotient(left, right) * right;
}

fn shift_left_u32(value: u32, count: u32) -> u32 {
    return select(0u, value << (count & 31u), count < 32u);
}

fn shift_right_u32(value: u32, count: u32) -> u32 {
    return select(0u, value >> (count & 31u), count < 32u);
}

fn shift_right_i32(value: i32, count: i32) -> i32 {
    return value >> min(u32(count), 31u);
}

fn pow_u32(base: u32, exponent: u32) -> u32 {
    var result = 1u;
    var square = base;
    for (var rest = exponent; rest != 0u; rest >>= 1u) {
        result *= select(1u, square, (rest & 1u) != 0u);
        square *= square;
    }
    return result;
}

fn pow_i32(base: i32, exponent: i32) -> i32 {
    let vanishes = (exponent < 0) & (magnitude_i32(base) != 1u);
    return select(i32(pow_u32(u32(base), u32(exponent))), 0, vanishes);
}

// A 64-bit integer of either sign: the low word, then the high one.
alias wide = vec2<u32>;

fn wide_from_i32(value: i32) -> wide {
    return wide(u32(value), u32(value >> 31u));
}

fn is_zero_wide(value: wide) -> bool {
    return (value.x | value.y) == 0u;
}

fn is_negative_wide(value: wide) -> bool {
    return value.y >= 0x80000000u;
}

fn add_wide(left: wide, right: wide) -> wide {
    let low = left.x + right.x;
    return wide(low, left.y + right.y + u32(low < left.x));
}

fn sub_wide(left: wide, right: wide) -> wide {
    return wide(left.x - right.x, left.y - right.y - u32(left.x < right.x));
}

fn negate_wide_if(value: wide, is_negative: bool) -> wide {
    return select(value, sub_wide(wide(), value), is_negative);
}

fn abs_i64(value: wide) -> wide {
    return negate_wide_if(value, is_negative_wide(value));
}

fn full_product(left: u32, right: u32) -> wide {
    let low = (left & 0xffffu) * (right & 0xffffu);
    let first = (left >> 16u) * (right & 0xffffu) + (low >> 16u);
    let second = (left & 0xffffu) * (right >> 16u) + (first & 0xffffu);
    return wide(left * right, (left >> 16u) * (right >> 16u) + (first >> 16u) + (second >> 16u));
}

fn mul_wide(left: wide, right: wide) -> wide {
    return full_product(left.x, right.x) + wide(0u, left.x * right.y + left.y * right.x);
}

fn less_u64(left: wide, right: wide) -> bool {
    return select(left.y < right.y, left.x < right.x, left.y == right.y);
}

// Makes the signed order the unsigned one.
fn flip_sign(value: wide) -> wide {
    return wide(value.x, value.y ^ 0x80000000u);
}

fn less_i64(left: wide, right: wide) -> bool {
    return less_u64(flip_sign(left), flip_sign(right));
}

fn shift_count(count: wide) -> u32 {
    return select(min(count.x, 64u), 64u, count.y != 0u);
}

// A count that wraps below zero is huge, and so shifts every bit out.
fn shift_left_wide(value: wide, count: u32) -> wide {
    let carried = shift_right_u32(value.x, 32u - count) | shift_left_u32(value.x, count - 32u);
    return wide(shift_left_u32(value.x, count), shift_left_u32(value.y, count) | carried);
}

fn shift_right_u64(value: wide, count: u32) -> wide {
    let carried = shift_left_u32(value.y, 32u - count) | shift_right_u32(value.y, count - 32u);
    return wide(shift_right_u32(value.x, count) | carried, shift_right_u32(value.y, count));
}

fn shift_right_i64(value: wide, count: u32) -> wide {
    let sign_mask = wide(u32(i32(value.y) >> 31u));
    return shift_right_u64(value ^ sign_mask, count) ^ sign_mask;
}

fn leading_zeros_wide(value: wide) -> u32 {
    return select(countLeadingZeros(value.y), 32u + countLeadingZeros(value.x), value.y == 0u);
}

// The quotient in xy and the remainder in zw.
fn divide_u64(left: wide, right: wide) -> vec4<u32> {
    if (is_zero_wide(right) | ((left.y | right.y) == 0u)) {
        return vec4<u32>(div_u32(left.x, right.x), 0u, rem_u32(left.x, right.x), 0u);
    }
    var whole = wide();
    var rest = left;
    for (var bit = i32(leading_zeros_wide(right)) - i32(leading_zeros_wide(left)); bit >= 0; bit--) {
        let part = shift_left_wide(right, u32(bit));
        let fits = !less_u64(rest, part);
        rest = select(rest, sub_wide(rest, part), fits);
        whole = shift_left_wide(whole, 1u) | wide(u32(fits), 0u);
    }
    return vec4<u32>(whole, rest);
}

fn div_i64(left: wide, right: wide) -> wide {
    let whole = divide_u64(abs_i64(left), abs_i64(right)).xy;
    return negate_wide_if(whole, is_negative_wide(left ^ right));
}

fn rem_i64(left: wide, right: wide) -> wide {
    return negate_wide_if(divide_u64(abs_i64(left), abs_i64(right)).zw, is_negative_wide(left));
}

fn pow_u64(base: wide, exponent: wide) -> wide {
    var result = wide(1u, 0u);
    var square = base;
    for (var rest = exponent; !is_zero_wide(rest); rest = shift_right_u64(rest, 1u)) {
        result = select(result, mul_wide(result, square), (rest.x & 1u) != 0u);
        square = mul_wide(square, square);
    }
    return result;
}

fn pow_i64(base: wide, exponent: wide) -> wide {
    let vanishes = is_negative_wide(exponent) & any(abs_i64(base) != wide(1u, 0u));
    return select(pow_u64(base, exponent), wide(), vanishes);
}
