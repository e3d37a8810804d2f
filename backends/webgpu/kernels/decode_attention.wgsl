// Attention for a few queries, four in a workgroup. A team of TEAM threads takes a key at a time, each
// member eight channels of it and of its value, and keeps a running softmax of its own. SPLITS
// workgroups share the keys. If that is more than one they leave their results in `scratch`, and a
// second dispatch joins those as if each came from a team.
//
// A vec4 of scores, peaks or weights has one lane for each query.

const MEMBER_STRIDE = 1;
const TEAMS = THREADS / TEAM;
const ROUND = 4 * TEAMS;

// In `scratch`, a workgroup has for each query its peak and weight, and then its sums.
const QUERY_QUADS = 1 + 2 * TEAM;

alias Channels = mat2x4<f32>;

struct Running {
    peak: vec4<f32>,
    weight: vec4<f32>,
    sums: array<Channels, 4>,
}

// What a team leaves for JOINED_ROWS of its queries: the peak and the weight, and the sums.
struct Part {
    scales: array<vec2<f32>, JOINED_ROWS>,
    sums: array<array<vec4<f32>, 2 * TEAM>, JOINED_ROWS>,
}

// Four channels of one query.
struct Joined {
    peak: f32,
    weight: f32,
    sums: vec4<f32>,
}

var<workgroup> team_parts: array<Part, TEAMS>;

// Until the teams join, their parts hold the lines of the fused appends: the first teams' are queries.
const KEY_TEAM = 4;
const VALUE_TEAM = 6;

fn put_line(team: i32, row: i32, member: i32, line: Channels) {
    team_parts[team].sums[row][2 * member] = line[0];
    team_parts[team].sums[row][2 * member + 1] = line[1];
}

fn appended_line(team: i32, member: i32) -> Channels {
    return Channels(team_parts[team].sums[0][2 * member], team_parts[team].sums[0][2 * member + 1]);
}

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

// Memory may not have the appended key and value yet.
fn key_line(share: key_share, batch: i32, key: i32, member: i32) -> Channels {
    if (key == appended_key(batch)) {
        return appended_line(KEY_TEAM, member);
    }
    return key_channels(share);
}

fn value_line(share: value_share, batch: i32, key: i32, member: i32) -> Channels {
    if (key == appended_value(batch)) {
        return appended_line(VALUE_TEAM, member);
    }
    return value_channels(share);
}

// Where there are at most two queries, two keys share a fold.
fn score_two_keys(batch: i32, first_row: i32, queries: array<Channels, 4>, keys: vec2<i32>,
                  first: key_share, second: key_share, thread: i32) -> mat2x4<f32> {
    let member = modulo(thread, TEAM);
    var sums = mat2x4(products_of(queries, key_line(first, batch, keys.x, member)),
                      products_of(queries, key_line(second, batch, keys.y, member)));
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
    let member = modulo(thread, TEAM);
    let are_there = keys_of_round(first_key, thread) < vec4(end);
    let low = score_two_keys(batch, first_row, queries, keys.xy, lines.keys[0], lines.keys[1], thread);
    let high = score_two_keys(batch, first_row, queries, keys.zw, lines.keys[2], lines.keys[3], thread);
    let peak = max(before.peak, max(max(low[0], low[1]), max(high[0], high[1])));
    let fade = exp(before.peak - peak);
    var running = Running(peak, before.weight * fade, times(before.sums, fade));
    running = add_key(running, low[0], value_line(lines.values[0], batch, keys.x, member), are_there.x);
    running = add_key(running, low[1], value_line(lines.values[1], batch, keys.y, member), are_there.y);
    running = add_key(running, high[0], value_line(lines.values[2], batch, keys.z, member), are_there.z);
    return add_key(running, high[1], value_line(lines.values[3], batch, keys.w, member), are_there.w);
}

fn add_part(total: Joined, scales: vec2<f32>, sums: vec4<f32>) -> Joined {
    let fade = exp(scales.x - total.peak);
    return Joined(total.peak, total.weight + scales.y * fade, total.sums + sums * fade);
}

fn put_part(first: i32, query: i32, peak: f32, weight: f32, sums: Channels, thread: i32) {
    if ((query >= first) & (query < min(first + JOINED_ROWS, BLOCK_ROWS))) {
        let team = quotient(thread, TEAM);
        let member = modulo(thread, TEAM);
        put_line(team, query - first, member, sums);
        if (member == 0) {
            team_parts[team].scales[query - first] = vec2(peak, weight);
        }
    }
}

// Hands on the sums of the queries from `first` on. `result` is a workgroup's place in `scratch`, or
// negative for the output.
fn join_rows(block: i32, first: i32, running: Running, result: i32, thread: i32) {
    put_part(first, 0, running.peak.x, running.weight.x, running.sums[0], thread);
    put_part(first, 1, running.peak.y, running.weight.y, running.sums[1], thread);
    put_part(first, 2, running.peak.z, running.weight.z, running.sums[2], thread);
    put_part(first, 3, running.peak.w, running.weight.w, running.sums[3], thread);
    workgroupBarrier();
    let quad = modulo(thread, 2 * TEAM);
    let query = first + quotient(thread, 2 * TEAM);
    let row = 4 * modulo(block, BLOCKS_DOWN) + query;
    if ((query < min(first + JOINED_ROWS, BLOCK_ROWS)) & (row < query_count())) {
        let total = fold_teams(query - first, quad);
        let place = (4 * result + query) * QUERY_QUADS;
        if (result < 0) {
            store_sums(quotient(block, BLOCKS_DOWN), row, 4 * quad, total.sums * scale_of(vec4(total.weight)).x);
        } else {
            put_result(place + 1 + quad, total.sums);
            if (quad == 0) {
                put_result(place, vec4(total.peak, total.weight, 0.0, 0.0));
            }
        }
    }
}

fn join_teams(block: i32, running: Running, result: i32, thread: i32) {
    if (JOINED_ROWS >= BLOCK_ROWS) {
        join_rows(block, 0, running, result, thread);
        return;
    }
    for (var first = 0; first < BLOCK_ROWS; first += JOINED_ROWS) {
        join_rows(block, first, running, result, thread);
        workgroupBarrier();
    }
}

// Each of a batch's workgroups makes and stores the same fused appends.
fn run(group: i32, thread: i32) {
    let block = quotient(group, SPLITS);
    let batch = quotient(block, BLOCKS_DOWN);
    let first_row = 4 * modulo(block, BLOCKS_DOWN);
    let seen = uniform_range(keys_of_rows(batch, first_row, first_row + BLOCK_ROWS - 1), thread);
    let share = TEAMS * quotient(max(seen.y - seen.x, 0) + TEAMS * SPLITS - 1, TEAMS * SPLITS);
    let start = seen.x + modulo(group, SPLITS) * share;
    let end = min(start + share, seen.y);

    // The first keys are under way during the appends.
    var lines: Lines;
    if (start < end) {
        lines = fetch_lines(batch, start, end, thread);
    }
    store_fused_appends(batch, quotient(thread, TEAM), modulo(thread, TEAM), thread);

    let queries = query_channels(batch, first_row, modulo(thread, TEAM));
    var running = Running(lowest_peak(), vec4<f32>(), array<Channels, 4>());
    for (var first_key = start; first_key < end; first_key += ROUND) {
        let fetched = lines;
        if (first_key + ROUND < end) {
            lines = fetch_lines(batch, first_key + ROUND, end, thread);
        }
        running = add_keys(running, batch, first_row, queries, fetched, first_key, end, thread);
    }
    workgroupBarrier();
    join_teams(block, running, select(-1, group, SPLITS > 1), thread);
}
