// Attention for a few queries, four in a workgroup. A team of TEAM threads takes a key at a time, each
// member eight channels of it and of its value, and keeps a running softmax of its own. SPLITS
// workgroups share the keys. If that is more than one they leave their results in `scratch`, and a
// second dispatch joins those as if each came from a team.
//
// A vec4 of scores, peaks or weights has one lane for each query.

const MEMBER_STRIDE = 1;
const TEAMS = THREADS / TEAM;

// In `scratch`, a workgroup has its peaks, its weights, and then the sums of each query.
const RESULT_QUADS = 2 + 4 * 2 * TEAM;

alias Channels = mat2x4<f32>;

struct Running {
    peak: vec4<f32>,
    weight: vec4<f32>,
    sums: array<Channels, 4>,
}

var<workgroup> team_peaks: array<vec4<f32>, TEAMS>;

var<workgroup> team_weights: array<vec4<f32>, TEAMS>;

var<workgroup> team_sums: array<array<vec4<f32>, 2 * TEAM>, TEAMS>;

fn times(sums: array<Channels, 4>, factors: vec4<f32>) -> array<Channels, 4> {
    return array(sums[0] * factors.x, sums[1] * factors.y, sums[2] * factors.z, sums[3] * factors.w);
}

fn add_key(before: Running, score: vec4<f32>, values: Channels, is_there: bool) -> Running {
    if (!is_there) {
        return before;
    }
    let weight = exp(score - before.peak);
    let sums = before.sums;
    return Running(before.peak, before.weight + weight,
                   array(sums[0] + values * weight.x, sums[1] + values * weight.y,
                         sums[2] + values * weight.z, sums[3] + values * weight.w));
}

// Two keys and their values are read at once. Those past `end` repeat the last, and are left out.
fn add_keys(before: Running, batch: i32, first_row: i32, queries: array<Channels, 4>, key: i32, end: i32,
            thread: i32) -> Running {
    let member = modulo(thread, TEAM);
    let keys = min(vec2(key, key + TEAMS), vec2(end - 1));
    let lines = array(key_channels(batch, keys.x, member), key_channels(batch, keys.y, member));
    let values = array(value_channels(batch, keys.x, member), value_channels(batch, keys.y, member));
    let first = scores_of(batch, first_row, keys.x, team_sum(member, thread, products_of(queries, lines[0])));
    let second = scores_of(batch, first_row, keys.y, team_sum(member, thread, products_of(queries, lines[1])));
    let peak = max(before.peak, max(first, second));
    let fade = exp(before.peak - peak);
    let faded = Running(peak, before.weight * fade, times(before.sums, fade));
    return add_key(add_key(faded, first, values[0], key < end), second, values[1], key + TEAMS < end);
}

// Hands on one query's sums. `result` is a place in `scratch`, or negative for the output.
fn join_query(block: i32, query: i32, sums: Channels, scale: f32, result: i32, thread: i32) {
    if (query >= BLOCK_ROWS) {
        return;
    }
    if (query > 0) {
        workgroupBarrier();
    }
    team_sums[quotient(thread, TEAM)][2 * modulo(thread, TEAM)] = sums[0];
    team_sums[quotient(thread, TEAM)][2 * modulo(thread, TEAM) + 1] = sums[1];
    workgroupBarrier();
    let row = 4 * modulo(block, BLOCKS_DOWN) + query;
    if ((thread < 2 * TEAM) & (row < query_count())) {
        if (result < 0) {
            store_sums(quotient(block, BLOCKS_DOWN), row, 4 * thread, sum_of_teams(thread) * scale);
        } else {
            put_result(result + 2 + query * 2 * TEAM + thread, sum_of_teams(thread));
        }
    }
}

fn join_teams(block: i32, running: Running, result: i32, thread: i32) {
    if (modulo(thread, TEAM) == 0) {
        team_peaks[quotient(thread, TEAM)] = running.peak;
    }
    workgroupBarrier();
    let peak = peak_of_teams();
    let fade = exp(running.peak - peak);
    if (modulo(thread, TEAM) == 0) {
        team_weights[quotient(thread, TEAM)] = running.weight * fade;
    }
    workgroupBarrier();
    let weight = weight_of_teams();
    if ((result >= 0) & (thread == 0)) {
        put_result(result, peak);
        put_result(result + 1, weight);
    }
    let sums = times(running.sums, fade);
    let scale = scale_of(weight);
    join_query(block, 0, sums[0], scale.x, result, thread);
    join_query(block, 1, sums[1], scale.y, result, thread);
    join_query(block, 2, sums[2], scale.z, result, thread);
    join_query(block, 3, sums[3], scale.w, result, thread);
}

// Each of a batch's workgroups stores the same fused appends, and reads them only after its own barrier.
fn run(group: i32, thread: i32) {
    let block = quotient(group, SPLITS);
    let batch = quotient(block, BLOCKS_DOWN);
    let first_row = 4 * modulo(block, BLOCKS_DOWN);
    let seen = uniform_range(keys_of_rows(batch, first_row, first_row + BLOCK_ROWS - 1), thread);
    store_fused_appends(batch, quotient(thread, TEAM), modulo(thread, TEAM), thread);

    let queries = query_channels(batch, first_row, modulo(thread, TEAM));
    let share = 2 * TEAMS * quotient(max(seen.y - seen.x, 0) + 2 * TEAMS * SPLITS - 1, 2 * TEAMS * SPLITS);
    let start = seen.x + modulo(group, SPLITS) * share;
    let end = min(start + share, seen.y);
    var running = Running(lowest_peak(), vec4<f32>(), array<Channels, 4>());
    for (var first_key = start; first_key < end; first_key += 2 * TEAMS) {
        running = add_keys(running, batch, first_row, queries, first_key + quotient(thread, TEAM), end, thread);
    }
    join_teams(block, running, select(-1, group * RESULT_QUADS, SPLITS > 1), thread);
}
