// Attention for TILE_ROWS queries in a workgroup, TILE_COLUMNS keys at a time, with a running softmax.
// A team of ACROSS threads has four queries. Each member scores four keys, as a block of tiles.wgsl.
// Then it takes four channels of the values, and a slice of the keys.
//
// A vec4 of scores, peaks or weights has one lane for each query, and a matrix one column.

const MEMBER_STRIDE = 1;
const KEY_SLICES = ACROSS / CHANNEL_QUADS;

// The weights of each thread's four keys, and in the end its sums for each query.
var<workgroup> weights: array<array<vec4<f32>, THREADS>, 4>;

var<workgroup> least_start: atomic<i32>;

var<workgroup> greatest_end: atomic<i32>;

// Keys past the end weigh nothing, and must not bring a NaN.
fn add_key(sums: mat4x4<f32>, weight: vec4<f32>, batch: i32, key: i32, column: i32) -> mat4x4<f32> {
    let values = select(vec4<f32>(), values_at(batch, min(key, key_count() - 1), column), key < key_count());
    return sums + mat4x4(values * weight.x, values * weight.y, values * weight.z, values * weight.w);
}

fn add_four_keys(before: mat4x4<f32>, place: i32, batch: i32, key: i32, column: i32) -> mat4x4<f32> {
    var sums = add_key(before, weights[0][place], batch, key, column);
    sums = add_key(sums, weights[1][place], batch, key + 1, column);
    sums = add_key(sums, weights[2][place], batch, key + 2, column);
    return add_key(sums, weights[3][place], batch, key + 3, column);
}

fn score_four_keys(batch: i32, first_row: i32, key: i32, sums: Sums) -> mat4x4<f32> {
    let products = transpose(mat4x4(sums[0], sums[1], sums[2], sums[3]));
    let last = key_count() - 1;
    return mat4x4(scores_of(batch, first_row, min(key, last), products[0]),
                  scores_of(batch, first_row, min(key + 1, last), products[1]),
                  scores_of(batch, first_row, min(key + 2, last), products[2]),
                  scores_of(batch, first_row, min(key + 3, last), products[3]));
}

// Returns the weight.
fn put_weight(lane: i32, thread: i32, key: i32, exponent: vec4<f32>) -> vec4<f32> {
    let weight = select(vec4<f32>(), exp(exponent), key + lane < key_count());
    weights[lane][thread] = weight;
    return weight;
}

// The start, in whole tiles, and the end of the keys that any of the tile's queries sees.
fn keys_of_tile(batch: i32, first_row: i32, thread: i32) -> vec2<i32> {
    if (!LIMITS_KEYS) {
        return vec2(0, key_count());
    }
    // wgpu-native does not zero a workgroup's memory.
    if (thread == 0) {
        atomicStore(&least_start, key_count());
        atomicStore(&greatest_end, 0);
    }
    workgroupBarrier();
    if (thread < TILE_ROWS) {
        let own = key_range(batch, first_row + thread);
        atomicMin(&least_start, own.x);
        atomicMax(&greatest_end, own.y);
    }
    workgroupBarrier();
    return vec2(quotient(atomicLoad(&least_start), TILE_COLUMNS) * TILE_COLUMNS, atomicLoad(&greatest_end));
}

// The last queries come first, since under a causal mask they take longest.
fn run(group: i32, thread: i32) {
    let batches = quotient(group_count(), tiles_down());
    let batch = modulo(group, batches);
    let first_row = (tiles_down() - 1 - quotient(group, batches)) * TILE_ROWS;
    let seen = uniform_range(keys_of_tile(batch, first_row, thread), thread);
    let team = quotient(thread, ACROSS);
    let member = modulo(thread, ACROSS);
    let own_row = first_row + 4 * team;
    let column = 4 * modulo(member, CHANNEL_QUADS);

    var peak = lowest_peak();
    var weight = vec4<f32>();
    var sums = mat4x4<f32>();
    for (var first_key = seen.x; first_key < seen.y; first_key += TILE_COLUMNS) {
        let key = first_key + 4 * member;
        let products = multiply_tile(batch, first_row, first_key, thread, team, member);
        let scores = score_four_keys(batch, own_row, key, products);
        let own_peak = max(max(scores[0], scores[1]), max(scores[2], scores[3]));
        let higher = max(peak, team_peak(member, thread, own_peak));
        let fade = exp(peak - higher);
        peak = higher;
        weight = weight * fade + put_weight(0, thread, key, scores[0] - peak) +
                 put_weight(1, thread, key, scores[1] - peak) + put_weight(2, thread, key, scores[2] - peak) +
                 put_weight(3, thread, key, scores[3] - peak);
        sums = mat4x4(sums[0] * fade.x, sums[1] * fade.y, sums[2] * fade.z, sums[3] * fade.w);
        workgroupBarrier();

        // Eight reads are under way at once; drivers do not unroll this loop.
        let keys = min(TILE_COLUMNS, seen.y - first_key);
        for (var quad = 2 * quotient(member, CHANNEL_QUADS); 4 * quad < keys; quad += 2 * KEY_SLICES) {
            sums = add_four_keys(sums, team * ACROSS + quad, batch, first_key + 4 * quad, column);
            sums = add_four_keys(sums, team * ACROSS + quad + 1, batch, first_key + 4 * quad + 4, column);
        }
        workgroupBarrier();
    }

    let scale = scale_of(team_sum(member, thread, weight));
    weights[0][thread] = sums[0] * scale.x;
    weights[1][thread] = sums[1] * scale.y;
    weights[2][thread] = sums[2] * scale.z;
    weights[3][thread] = sums[3] * scale.w;
    workgroupBarrier();
    for (var query = quotient(member, CHANNEL_QUADS); query < min(4, query_count() - own_row); query += KEY_SLICES) {
        var total = vec4<f32>();
        for (var other = modulo(member, CHANNEL_QUADS); other < ACROSS; other += CHANNEL_QUADS) {
            total += weights[query][team * ACROSS + other];
        }
        store_sums(batch, own_row + query, column, total);
    }
}
