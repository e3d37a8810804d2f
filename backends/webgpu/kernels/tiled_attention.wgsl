// Attention for TILE_ROWS queries in a workgroup, TILE_COLUMNS keys at a time, with a running softmax.
// Both of its products are tiles of tiles.wgsl: queries by keys, and then weights by values, whose
// channels are the columns. The ACROSS threads that have the same queries are a team.
//
// A vec4 of scores, peaks or weights has one lane for each of four queries.

const MEMBER_STRIDE = 2;

// The thread's last blocks of its first queries, and its first of its last queries. In a thread with
// fewer than four blocks, some of them are the same.
const RIGHT = BLOCKS_ACROSS - 1;
const BELOW = BLOCKS - BLOCKS_ACROSS;

var<workgroup> least_start: atomic<i32>;

var<workgroup> greatest_end: atomic<i32>;

// Of four queries. `weight` is that of the thread's own keys so far.
struct Softmax {
    peak: vec4<f32>,
    weight: vec4<f32>,
    fade: vec4<f32>,
    weights: array<Block, 2>,
}

fn transposed(block: Block) -> Block {
    let columns = transpose(mat4x4(block[0], block[1], block[2], block[3]));
    return Block(columns[0], columns[1], columns[2], columns[3]);
}

fn times(block: Block, factors: vec4<f32>) -> Block {
    return Block(block[0] * factors.x, block[1] * factors.y, block[2] * factors.z, block[3] * factors.w);
}

fn scale_rows(sums: Sums, upper: vec4<f32>, lower: vec4<f32>) -> Sums {
    var scaled: Sums;
    scaled[BLOCKS - 1] = times(sums[BLOCKS - 1], lower);
    scaled[BELOW] = times(sums[BELOW], lower);
    scaled[RIGHT] = times(sums[RIGHT], upper);
    scaled[0] = times(sums[0], upper);
    return scaled;
}

// ---- From products to weights ----

// The result has a vec4 for each key.
fn score_block(batch: i32, row: i32, key: i32, block: Block) -> Block {
    let products = transposed(block);
    let last = key_count() - 1;
    return Block(scores_of(batch, row, min(key, last), products[0]),
                 scores_of(batch, row, min(key + 1, last), products[1]),
                 scores_of(batch, row, min(key + 2, last), products[2]),
                 scores_of(batch, row, min(key + 3, last), products[3]));
}

fn peak_of(scores: Block) -> vec4<f32> {
    return max(max(scores[0], scores[1]), max(scores[2], scores[3]));
}

fn weight_of(score: vec4<f32>, peak: vec4<f32>, key: i32) -> vec4<f32> {
    return select(vec4<f32>(), exp(score - peak), key < key_count());
}

fn weigh_block(scores: Block, peak: vec4<f32>, key: i32) -> Block {
    return Block(weight_of(scores[0], peak, key), weight_of(scores[1], peak, key + 1),
                 weight_of(scores[2], peak, key + 2), weight_of(scores[3], peak, key + 3));
}

fn sum_of(weights: Block) -> vec4<f32> {
    return (weights[0] + weights[1]) + (weights[2] + weights[3]);
}

fn add_keys(before: Softmax, batch: i32, row: i32, first_key: i32, left: Block, right: Block,
            thread: i32) -> Softmax {
    let member = seat_of(thread).across;
    let keys = first_key + vec2(column_of_block(member, 0), column_of_block(member, RIGHT));
    let scores = array(score_block(batch, row, keys.x, left), score_block(batch, row, keys.y, right));
    let peak = max(before.peak, team_peak(member, thread, max(peak_of(scores[0]), peak_of(scores[RIGHT]))));
    let fade = exp(before.peak - peak);
    let weights = array(weigh_block(scores[0], peak, keys.x), weigh_block(scores[1], peak, keys.y));
    var weight = before.weight * fade + sum_of(weights[0]);
    if (RIGHT > 0) {
        weight += sum_of(weights[1]);
    }
    return Softmax(peak, weight, fade, array(transposed(weights[0]), transposed(weights[RIGHT])));
}

// ---- Weights by values, a chunk of the keys at a time ----

fn put_weights(weights: Block, seat: Seat, block: i32, turn: i32) {
    let row = row_of_block(seat.down, block);
    let key = column_of_block(seat.across, block);
    if (quotient(key, CHUNK) == turn) {
        let vector = quotient(modulo(key, CHUNK), 4);
        put_left_vector(row, 0, vector, weights[0]);
        put_left_vector(row, 1, vector, weights[1]);
        put_left_vector(row, 2, vector, weights[2]);
        put_left_vector(row, 3, vector, weights[3]);
    }
}

// A thread reads four channels of four keys.
fn fetch_values(batch: i32, first_key: i32, thread: i32) -> Block {
    let keys = min(first_key + 4 * quotient(thread, TILE_COLUMNS / 4) + vec4(0, 1, 2, 3), vec4(key_count() - 1));
    let column = 4 * modulo(thread, TILE_COLUMNS / 4);
    return Block(values_at(batch, keys.x, column), values_at(batch, keys.y, column),
                 values_at(batch, keys.z, column), values_at(batch, keys.w, column));
}

// Keys past the first `count` weigh nothing, and must not bring a NaN.
fn put_values(values: Block, count: i32, thread: i32) {
    let vector = quotient(thread, TILE_COLUMNS / 4);
    let column = 4 * modulo(thread, TILE_COLUMNS / 4);
    let are_seen = 4 * vector + vec4(0, 1, 2, 3) < vec4(count);
    let channels = transposed(values);
    if (vector < STEPS) {
        put_right_vector(column, 0, vector, select(vec4<f32>(), channels[0], are_seen));
        put_right_vector(column, 1, vector, select(vec4<f32>(), channels[1], are_seen));
        put_right_vector(column, 2, vector, select(vec4<f32>(), channels[2], are_seen));
        put_right_vector(column, 3, vector, select(vec4<f32>(), channels[3], are_seen));
    }
}

fn put_all_weights(upper: Softmax, lower: Softmax, seat: Seat, turn: i32) {
    put_weights(upper.weights[0], seat, 0, turn);
    if (RIGHT > 0) {
        put_weights(upper.weights[1], seat, RIGHT, turn);
    }
    if (BELOW > 0) {
        put_weights(lower.weights[0], seat, BELOW, turn);
    }
    if (BLOCKS == 4) {
        put_weights(lower.weights[1], seat, 3, turn);
    }
}

// ---- The whole ----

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
    let seat = seat_of(thread);
    let rows = first_row + vec2(row_of_block(seat.down, 0), row_of_block(seat.down, BELOW));

    var upper = Softmax(lowest_peak(), vec4<f32>(), vec4<f32>(), array<Block, 2>());
    var lower = upper;
    var sums = Sums();
    for (var first_key = seen.x; first_key < seen.y; first_key += TILE_COLUMNS) {
        let products = multiply_tile(batch, first_row, first_key, thread);
        var values = fetch_values(batch, first_key, thread);
        upper = add_keys(upper, batch, rows.x, first_key, products[0], products[RIGHT], thread);
        if (BELOW > 0) {
            lower = add_keys(lower, batch, rows.y, first_key, products[BELOW], products[BLOCKS - 1], thread);
        }
        sums = scale_rows(sums, upper.fade, lower.fade);

        let keys = min(TILE_COLUMNS, seen.y - first_key);
        for (var done = 0; done < keys; done += CHUNK) {
            put_all_weights(upper, lower, seat, quotient(done, CHUNK));
            put_values(values, keys - done, thread);
            values = fetch_values(batch, first_key + done + CHUNK, thread);
            workgroupBarrier();
            sums = add_products(sums, left_of(seat), right_of(seat));
            workgroupBarrier();
        }
    }

    sums = scale_rows(sums, scale_of(team_sum(seat.across, thread, upper.weight)),
                      scale_of(team_sum(seat.across, thread, lower.weight)));
    store_tile(batch, first_row, 0, thread, sums);
}
