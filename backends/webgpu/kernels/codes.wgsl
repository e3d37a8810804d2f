// Integer codes as floats, with no conversion. Half of a word goes under the exponent of 2^23, where its
// lowest bit is worth 1. Masking the other codes then leaves 2^23 + code * 2^place, and all steps from
// there are exact. The generator supplies CODE_BITS and SIGN_BITS.

const CODE_PLACES = (vec4(0u, 1u, 2u, 3u) * CODE_BITS) % 16u;
const CODE_MASKS = (vec4((1u << CODE_BITS) - 1u) << CODE_PLACES) | vec4(0xff800000u);
const CODE_UNITS = 1.0 / vec4<f32>(vec4(1u) << CODE_PLACES);

// A member's run of one column: weight = (code - zero) * scale + offset.
struct Run {
    words: vec4<u32>,
    zero: f32,
    scale: f32,
    offset: f32,
}

// Quad number `quad` of the run, less the zero. Flipping the sign bits makes signed codes unsigned.
fn centred_codes(run: Run, quad: u32) -> vec4<f32> {
    let word = run.words[quad * CODE_BITS / 8u] ^ SIGN_BITS;
    let exponent = 0x4b000000u + launch.zeros.x; // or a driver would put it in for each code
    let low = (word & 0xffffu) | exponent;
    let high = (word >> 16u) | exponent;
    let halves = select(vec4(low, low, high, high), vec4(select(low, high, quad % 2u == 1u)), CODE_BITS == 4u);
    let zero = run.zero + f32(SIGN_BITS % (1u << CODE_BITS));
    return bitcast<vec4<f32>>(halves & CODE_MASKS) * CODE_UNITS - (0x1p23 * CODE_UNITS + zero);
}
