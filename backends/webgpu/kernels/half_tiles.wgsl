// tiles.wgsl in float16, which multiplies two terms at once. A thread adds up its even and its odd
// terms of one chunk in float16, and adds those short sums to its float32 ones.
//
// The right operand is taken SCALE times, so that underflow costs about as much as rounding the
// result does. An overflow leaves some sum infinite or NaN, and then the tile is done again in float32.

var<workgroup> has_overflowed: atomic<i32>;

fn pair_of(word: u32) -> vec2<f16> {
    return vec2<f16>(unpack2x16float(word));
}

fn pairs_of(words: vec4<u32>) -> array<vec2<f16>, 4> {
    return array(pair_of(words.x), pair_of(words.y), pair_of(words.z), pair_of(words.w));
}

fn scale_word(word: u32) -> u32 {
    return pack2x16float(vec2<f32>(pair_of(word) * SCALE));
}

fn scale_vector(words: vec4<u32>, is_scaled: bool) -> vec4<u32> {
    let scaled = vec4(scale_word(words.x), scale_word(words.y), scale_word(words.z), scale_word(words.w));
    return select(words, scaled, is_scaled);
}

fn join_pairs(x: vec2<f16>, y: vec2<f16>, z: vec2<f16>, w: vec2<f16>) -> vec4<f32> {
    return vec4(f32(x.x + x.y), f32(y.x + y.y), f32(z.x + z.y), f32(w.x + w.y));
}

fn multiply_in_float32(batch: i32, first_row: i32, first_column: i32, thread: i32) -> Sums {
    let seat = seat_of(thread);
    var sums = Sums();
    for (var turn = 0; turn < turn_count(); turn++) {
        put_left(thread, fetch_left(batch, first_row, turn, thread));
        put_right(thread, fetch_right(batch, first_column, turn, thread), false);
        workgroupBarrier();
        for (var word = 0; word < 4 * STEPS; word++) {
            sums = add_word(sums, left_of(seat), right_of(seat), quotient(word, 4), modulo(word, 4));
        }
        workgroupBarrier();
    }
    return sums;
}

fn multiply_in_float16(batch: i32, first_row: i32, first_column: i32, thread: i32) -> Sums {
    if (thread == 0) {
        atomicStore(&has_overflowed, 0);
    }
    let sums = multiply_tile(batch, first_row, first_column, thread);
    if (!is_finite(dot(total_of(sums), vec4(1.0)))) {
        atomicStore(&has_overflowed, 1);
    }
    workgroupBarrier();
    if (uniform_flag(atomicLoad(&has_overflowed), thread) != 0) {
        return multiply_in_float32(batch, first_row, first_column, thread);
    }
    return unscale(sums);
}
