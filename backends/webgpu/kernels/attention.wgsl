// Attention on a software adapter: four queries in a workgroup, THREADS keys at a time. Each thread
// scores one key. Then threads regroup: each takes four channels and a slice of the chunk's keys,
// and keeps a running softmax of its own. The slices are joined at the end.
//
// A vec4 of scores, peaks or weights has one lane for each query, and a matrix one column.

const SLICES = THREADS / CHANNEL_QUADS;

struct Running {
    peak: vec4<f32>, // the greatest score so far
    weight: vec4<f32>, // the sum of exp(score - peak)
    sums: mat4x4<f32>, // the values, summed with those weights
}

// The scores of a chunk, and in the end each thread's sums for one query.
var<workgroup> shared_quads: array<vec4<f32>, THREADS>;

var<workgroup> peaks_and_weights: array<vec2<f32>, THREADS>;

fn raise_peak(running: Running, peak: vec4<f32>) -> Running {
    let fade = exp(running.peak - peak);
    let sums = running.sums;
    return Running(peak, running.weight * fade,
                   mat4x4(sums[0] * fade.x, sums[1] * fade.y, sums[2] * fade.z, sums[3] * fade.w));
}

fn add_key(before: Running, weight: vec4<f32>, values: vec4<f32>) -> Running {
    let terms = mat4x4(values * weight.x, values * weight.y, values * weight.z, values * weight.w);
    return Running(before.peak, before.weight + weight, before.sums + terms);
}

fn add_chunk(before: Running, batch: i32, first_key: i32, slice: i32, column: i32) -> Running {
    let count = min(THREADS, key_count() - first_key);
    var peak = before.peak;
    for (var key = slice; key < count; key += SLICES) {
        peak = max(peak, shared_quads[key]);
    }
    var running = raise_peak(before, peak);
    for (var key = slice; key < count; key += SLICES) {
        running = add_key(running, exp(shared_quads[key] - peak), values_at(batch, first_key + key, column));
    }
    return running;
}

// One query's result in a thread's four channels. All threads call it, and the first slice gets it.
fn join_slices(thread: i32, own_peak: f32, own_weight: f32, own_sums: vec4<f32>) -> vec4<f32> {
    var peak = own_peak;
    var weight = own_weight;
    var sums = own_sums;
    for (var half = THREADS / 2; half >= CHANNEL_QUADS; half >>= 1u) {
        if ((thread >= half) & (thread < 2 * half)) {
            peaks_and_weights[thread] = vec2(peak, weight);
            shared_quads[thread] = sums;
        }
        workgroupBarrier();
        if (thread < half) {
            let other = peaks_and_weights[thread + half];
            let higher = max(peak, other.x);
            let fades = exp(vec2(peak, other.x) - higher);
            peak = higher;
            weight = weight * fades.x + other.y * fades.y;
            sums = sums * fades.x + shared_quads[thread + half] * fades.y;
        }
    }
    workgroupBarrier();
    return sums * scale_of(vec4(weight)).x;
}

fn run(group: i32, thread: i32) {
    let batch = quotient(group, blocks_down());
    let first_row = 4 * (group - batch * blocks_down());
    let quad = modulo(thread, CHANNEL_QUADS);
    let slice = quotient(thread, CHANNEL_QUADS);
    store_fused_appends(batch, thread);

    var running = Running(lowest_peak(), vec4<f32>(), mat4x4<f32>());
    let seen = uniform_range(keys_of_rows(batch, first_row, first_row + 3), thread);
    for (var first_key = seen.x; first_key < seen.y; first_key += THREADS) {
        if (first_key + thread < key_count()) {
            shared_quads[thread] = scores_at(batch, first_row, first_key + thread);
        }
        workgroupBarrier();
        running = add_chunk(running, batch, first_key, slice, 4 * quad);
        workgroupBarrier();
    }
    for (var query = 0; query < min(4, query_count() - first_row); query++) {
        let result = join_slices(thread, running.peak.x, running.weight.x, running.sums[0]);
        if (slice == 0) {
            store_sums(batch, first_row + query, 4 * quad, result);
        }

        // The next query moves to the first lane: indexing by `query` would take it out of registers.
        let sums = running.sums;
        running = Running(running.peak.yzwx, running.weight.yzwx, mat4x4(sums[1], sums[2], sums[3], sums[0]));
    }
}
