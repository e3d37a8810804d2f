// What the kinds of attention share. A vec4 has one lane for each of four queries.

// Where a running softmax starts. It is finite, so that a score of -inf weighs 0.
fn lowest_peak() -> vec4<f32> {
    return vec4(from_bits(0xff7fffffu));
}

// What turns sums with these total weights into results.
fn scale_of(weight: vec4<f32>) -> vec4<f32> {
    let is_empty = (bitcast<vec4<u32>>(weight) & vec4(~SIGN_BIT)) == vec4<u32>();
    let empty_scale = nan_if(0.0, !EMPTY_ROWS_ARE_ZERO & (key_count() > 0));
    return select(1.0 / weight, vec4(empty_scale), is_empty);
}

fn hull(first: vec2<i32>, second: vec2<i32>) -> vec2<i32> {
    return vec2(min(first.x, second.x), max(first.y, second.y));
}

// The start and the end of the keys that any of up to four queries sees.
fn keys_of_rows(batch: i32, first_row: i32, last_row: i32) -> vec2<i32> {
    if (!LIMITS_KEYS) {
        return vec2(0, key_count());
    }
    return hull(hull(key_range(batch, first_row), key_range(batch, min(first_row + 1, last_row))),
                hull(key_range(batch, min(first_row + 2, last_row)), key_range(batch, last_row)));
}
