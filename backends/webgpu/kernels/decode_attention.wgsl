// Attention for a few queries, four in a workgroup. A team of TEAM threads takes a key at a time, each
// member eight channels of it and of its value, and keeps a running softmax of its own. SPLITS
// workgroups share the keys. If that is more than one they leave their results in `scratch`, and a
// second dispatch joins those as if each came from a team.
//
// A vec4 of scores, peaks or weights has one lane for each query.

const MEMBER_STRIDE = 1;
const TEAMS = THREADS / TEAM;
const ROUND = 4 * TEAMS;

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

// A team reads four keys and their values at once. Those past `end` repeat the last, and are left out.
struct Lines {
    keys: array<key_share, 4>,
    values: array<value_share, 4>,
}

fn keys_of_round(first_key: i32, thread: i32) -> vec4<i32> {
    return first_key + quotient(thread, TEAM) + TEAMS * vec4(0, 1, 2, 3);
}

fn fetch_lines(batch: i32, first_key: i32, end: i32, thread: i32) -> Lines {
    let member = modulo(thread, TEAM);
    let keys = min(keys_of_round(first_key, thread), vec4(end - 1));
    return Lines(array(fetch_key(batch, keys.x, member), fetch_key(batch, keys.y, member),
                       fetch_key(batch, keys.z, member), fetch_key(batch, keys.w, member)),
                 array(fetch_value(batch, keys.x, member), fetch_value(batch, keys.y, member),
                       fetch_value(batch, keys.z, member), fetch_value(batch, keys.w, member)));
}

// Where there are at most two queries, two keys share a fold.
fn score_two_keys(batch: i32, first_row: i32, queries: array<Channels, 4>, keys: vec2<i32>,
                  first: key_share, second: key_share, thread: i32) -> mat2x4<f32> {
    let member = modulo(thread, TEAM);
    var sums = mat2x4(products_of(queries, key_channels(first)), products_of(queries, key_channels(second)));
    if (BLOCK_ROWS <= 2) {
        let both = team_sum(member, thread, vec4(sums[0].xy, sums[1].xy));
        sums = mat2x4(both.xyxx, both.zwzz);
    } else {
        sums = mat2x4(team_sum(member, thread, sums[0]), team_sum(member, thread, sums[1]));
    }
    return mat2x4(scores_of(batch, first_row, keys.x, sums[0]), scores_of(batch, first_row, keys.y, sums[1]));
}

fn add_keys(before: Running, batch: i32, first_row: i32, queries: array<Channels, 4>, lines: Lines,
            first_key: i32, end: i32, thread: i32) -> Running {
    let keys = min(keys_of_round(first_key, thread), vec4(end - 1));
    let are_there = keys_of_round(first_key, thread) < vec4(end);
    let low = score_two_keys(batch, first_row, queries, keys.xy, lines.keys[0], lines.keys[1], thread);
    let high = score_two_keys(batch, first_row, queries, keys.zw, lines.keys[2], lines.keys[3], thread);
    let peak = max(before.peak, max(max(low[0], low[1]), max(high[0], high[1])));
    let fade = exp(before.peak - peak);
    var running = Running(peak, before.weight * fade, times(before.sums, fade));
    running = add_key(running, low[0], value_channels(lines.values[0]), are_there.x);
    running = add_key(running, low[1], value_channels(lines.values[1]), are_there.y);
    running = add_key(running, high[0], value_channels(lines.values[2]), are_there.z);
    return add_key(running, high[1], value_channels(lines.values[3]), are_there.w);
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
    let share = TEAMS * quotient(max(seen.y - seen.x, 0) + TEAMS * SPLITS - 1, TEAMS * SPLITS);
    let start = seen.x + modulo(group, SPLITS) * share;
    let end = min(start + share, seen.y);

    // The first keys are under way during the appends, and are read again if those may change them.
    var lines: Lines;
    if (start < end) {
        lines = fetch_lines(batch, start, end, thread);
    }
    store_fused_appends(batch, quotient(thread, TEAM), modulo(thread, TEAM), thread);
    if (appends_among(batch, start, min(start + ROUND, end))) {
        lines = fetch_lines(batch, start, end, thread);
    }

    let queries = query_channels(batch, first_row, modulo(thread, TEAM));
    var running = Running(lowest_peak(), vec4<f32>(), array<Channels, 4>());
    for (var first_key = start; first_key < end; first_key += ROUND) {
        let fetched = lines;
        if (first_key + ROUND < end) {
            lines = fetch_lines(batch, first_key + ROUND, end, thread);
        }
        running = add_keys(running, batch, first_row, queries, fetched, first_key, end, thread);
    }
    join_teams(block, running, select(-1, group * RESULT_QUADS, SPLITS > 1), thread);
}
