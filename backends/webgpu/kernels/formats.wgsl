// Floats narrower than 32 bits. Rounding is done on integers, as the built-in packing may truncate.

struct Format {
    sign: u32, // the sign bit
    fraction_bits: u32,
    bias: i32,
    highest: u32, // the code of the greatest finite value
    overflow: u32, // equal to `sign` where NaN takes the place of -0
    nan: u32,
}

fn encode_as(value: f32, form: Format) -> u32 {
    let bits = magnitude_bits(value);
    let exponent = i32(bits >> 23u) - 127;
    let kept_exponent = max(exponent, 1 - form.bias);
    let dropped = min(23u - form.fraction_bits + u32(kept_exponent - exponent), 25u);
    let digits = round_off((bits & 0x7fffffu) | 0x800000u, dropped);
    let rounded = (u32(kept_exponent + form.bias - 1) << form.fraction_bits) + digits;
    let code = select(select(rounded, form.overflow, rounded > form.highest), form.nan, is_nan(value));
    let has_sign = (sign_bit(value) != 0u) & ((code != 0u) | (form.overflow != form.sign));
    return code | select(0u, form.sign, has_sign);
}

fn decode_as(bits: u32, form: Format) -> f32 {
    let code = bits & (form.sign - 1u);
    let exponent = max(code >> form.fraction_bits, 1u);
    let digits = code - ((exponent - 1u) << form.fraction_bits);
    let finite = f32(digits) * power_of_two(i32(exponent) - form.bias - i32(form.fraction_bits));
    let special = nan_if(infinity(), (code != form.overflow) | (code == form.nan));
    let magnitude = bitcast<u32>(select(finite, special, code > form.highest));
    let value = from_bits(magnitude | select(0u, SIGN_BIT, (bits & form.sign) != 0u));
    return nan_if(value, (bits == form.sign) & (form.overflow == form.sign));
}

const FLOAT8E4M3FN = Format(0x80u, 3u, 7, 0x7eu, 0x7fu, 0x7fu);

const FLOAT8E4M3FNUZ = Format(0x80u, 3u, 8, 0x7fu, 0x80u, 0x80u);

const FLOAT8E5M2 = Format(0x80u, 2u, 15, 0x7bu, 0x7cu, 0x7eu);

const FLOAT8E5M2FNUZ = Format(0x80u, 2u, 16, 0x7fu, 0x80u, 0x80u);

const FLOAT4E2M1 = Format(0x8u, 1u, 1, 0x7u, 0x7u, 0x8u);

const FLOAT6E2M3 = Format(0x20u, 3u, 1, 0x1fu, 0x1fu, 0x20u);

const FLOAT6E3M2 = Format(0x20u, 2u, 3, 0x1fu, 0x1fu, 0x20u);

// The last place of 0.5 is that of a subnormal float16, so adding it rounds to one.
fn encode_float16(value: f32) -> u32 {
    let bits = magnitude_bits(value);
    let normal = min(round_off(bits - (112u << 23u), 13u), 0x7c00u);
    let subnormal = bitcast<u32>(from_bits(bits) + 0.5) - 0x3f000000u;
    let code = select(select(normal, subnormal, bits < (113u << 23u)), 0x7e00u, is_nan(value));
    return code | (sign_bit(value) >> 16u);
}

fn encode_bfloat16(value: f32) -> u32 {
    let code = select(round_off(magnitude_bits(value), 16u), 0x7fc0u, is_nan(value));
    return code | (sign_bit(value) >> 16u);
}

// Only powers of two: no sign and no zero. Halfway rounds up.
fn encode_float8e8m0(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    let code = select((bits + 0x400000u) >> 23u, 0u, bits < 0x600000u);
    return select(code, 0xffu, (bits == 0u) | (bits >= INFINITY_BITS));
}

fn decode_float8e8m0(code: u32) -> f32 {
    return nan_if(from_bits(max(code << 23u, 0x400000u)), code == 0xffu);
}

fn unpack_quad(words: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

// For a device that is known to round to nearest even.
fn pack_quads(low: vec4<f32>, high: vec4<f32>) -> vec4<u32> {
    return vec4(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
}

// On such a device too. The code is hidden, or a driver might drop both conversions.
fn round_to_float16(value: f32) -> f32 {
    return unpack2x16float(pack2x16float(vec2(value, 0.0)) ^ launch.zeros.y).x;
}
