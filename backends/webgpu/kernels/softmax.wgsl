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
