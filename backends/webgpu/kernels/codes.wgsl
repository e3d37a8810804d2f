// Integer codes as floats, with no conversion. A code stays where it lies in its half of a word, under
// an exponent that makes its lowest bit worth 1, and that power of two is then taken off exactly.
// The generator supplies CODE_BITS, CODE_PLACES for four neighbouring codes, and SIGN_BITS.

const CODE_MASKS = vec4((1u << CODE_BITS) - 1u) << CODE_PLACES;
const CODE_EXPONENTS = (vec4(150u) - CODE_PLACES) << vec4(23u);
const CODE_BASES = vec4<f32>(vec4(1u << 23u) >> CODE_PLACES);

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
    let shifts = select(vec4(0u, 0u, 16u, 16u), vec4(quad % 2u * 16u), CODE_BITS == 4u);
    let exponents = CODE_EXPONENTS ^ vec4(launch.zeros.x); // in registers, so one instruction does both
    let raised = bitcast<vec4<f32>>(((vec4(word) >> shifts) & CODE_MASKS) | exponents);
    return raised - (CODE_BASES + (run.zero + f32(SIGN_BITS % (1u << CODE_BITS))));
}
