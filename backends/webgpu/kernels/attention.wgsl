// Attention for four queries in a workgroup, a chunk of THREADS keys at a time. Each thread scores one
// key of the chunk. Then threads regroup: each takes four channels and a slice of the chunk's keys,
// and keeps a running softmax of its own. The slices are joined at the end.
//
// A vec4 of scores, peaks or weights has one lane for each query, and a matrix one column.

const SLICES = THREADS / CHANNEL_QUADS;

struct Running {
    peak: vec4<f32>, // the greatest score so far; finite, so that a score of -inf weighs 0
    weight: vec4<f32>, // the sum of exp(score - peak)
    sums: mat4x4<f32>, // the values, summed with those weights
}

var<workgroup> chunk_scores: array<vec4<f32>, THREADS>;

var<workgroup> slice_results: array<Running, THREADS>;

fn raise_peak(running: Running, peak: vec4<f32>) -> Running {
    let fade = exp(running.peak - peak);
    let sums = running.sums;
    return Running(peak, running.weight * fade,
                   mat4x4(sums[0] * fade.x, sums[1] * fade.y, sums[2] * fade.z, sums[3] * fade.w));
}

fn add_chunk(before: Running, batch: i32, first_key: i32, slice: i32, column: i32) -> Running {
    let count = min(THREADS, key_count() - first_key);
    var peak = before.peak;
    for (var key = slice; key < count; key += SLICES) {
        peak = max(peak, chunk_scores[key]);
    }
    var running = raise_peak(before, peak);
    for (var key = slice; key < count; key += SLICES) {
        let weight = exp(chunk_scores[key] - peak);
        let values = values_at(batch, first_key + key, column);
        running.weight += weight;
        running.sums += mat4x4(values * weight.x, values * weight.y, values * weight.z, values * weight.w);
    }
    return running;
}

// One query's result in the four channels of `quad`.
fn join_slices(query: i32, quad: i32) -> vec4<f32> {
    var peak = slice_results[quad].peak[query];
    for (var other = quad + CHANNEL_QUADS; other < THREADS; other += CHANNEL_QUADS) {
        peak = max(peak, slice_results[other].peak[query]);
    }
    var weight = 0.0;
    var sums = vec4<f32>();
    for (var other = quad; other < THREADS; other += CHANNEL_QUADS) {
        let fade = exp(slice_results[other].peak[query] - peak);
        weight += slice_results[other].weight[query] * fade;
        sums += slice_results[other].sums[query] * fade;
    }
    let is_empty = magnitude_bits(weight) == 0u;
    let empty_scale = nan_if(0.0, !EMPTY_ROWS_ARE_ZERO & (key_count() > 0));
    return sums * select(1.0 / weight, empty_scale, is_empty);
}

fn run(group: i32, thread: i32) {
    let batch = quotient(group, blocks_down());
    let first_row = 4 * (group - batch * blocks_down());
    let quad = modulo(thread, CHANNEL_QUADS);
    let slice = quotient(thread, CHANNEL_QUADS);
    store_fresh_lines(batch, thread);

    var running = Running(vec4(from_bits(0xff7fffffu)), vec4<f32>(), mat4x4<f32>());
    for (var first_key = 0; first_key < key_count(); first_key += THREADS) {
        if (first_key + thread < key_count()) {
            chunk_scores[thread] = scores_at(batch, first_row, first_key + thread);
        }
        workgroupBarrier();
        running = add_chunk(running, batch, first_key, slice, 4 * quad);
        workgroupBarrier();
    }
    slice_results[thread] = running;
    workgroupBarrier();
    for (var query = slice; query < min(4, query_count() - first_row); query += SLICES) {
        store_sums(batch, first_row + query, 4 * quad, join_slices(query, quad));
    }
}
