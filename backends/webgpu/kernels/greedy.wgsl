// A greedy choice, as in non-maximum suppression. A workgroup takes a row's candidates 32 at a time.
// Several threads share each one's comparisons, and then the first thread chooses.

const PARTS = THREADS / 32;

// For each of the 32, a bit for each earlier one that it has a conflict with. Its own bit says that
// it has one with a choice made before these.
var<workgroup> foes: array<atomic<u32>, 32>;
var<workgroup> candidates: atomic<u32>;
var<workgroup> chosen_count: i32;
var<workgroup> has_ended: i32;

fn find_foes(row: i32, start: i32, lane: i32, part: i32, count: i32) {
    let own = start + lane;
    var found = 0u;
    for (var place = part; (place < count) & (found == 0u); place += PARTS) {
        found = u32(conflicts(row, own, stored_column(row, place))) << u32(lane);
    }
    for (var other = part; other < lane; other += PARTS) {
        found |= u32(conflicts(row, own, start + other)) << u32(other);
    }
    atomicOr(&foes[lane], found);
    atomicOr(&candidates, 1u << u32(lane));
}

fn choose(row: i32, start: i32) {
    let present = atomicExchange(&candidates, 0u);
    let limit = limit_of(row);
    var chosen = 0u;
    for (var lane = 0; lane < 32; lane++) {
        let own = 1u << u32(lane);
        let is_free = (atomicExchange(&foes[lane], 0u) & (chosen | own)) == 0u;
        if (is_free & ((present & own) != 0u) & (chosen_count < limit)) {
            store_at(row, chosen_count, start + lane);
            chosen |= own;
            chosen_count++;
        }
    }
    has_ended = i32((present == 0u) | (chosen_count == limit));
}

fn run(row: i32, thread: i32) {
    let lane = modulo(thread, 32);
    if (thread < 32) {
        atomicStore(&foes[thread], 0u);
    }
    if (thread == 0) {
        atomicStore(&candidates, 0u);
        chosen_count = 0;
    }
    workgroupBarrier();
    for (var start = 0; start < column_count(); start += 32) {
        if (start + lane < column_count() && is_candidate(row, start + lane)) {
            find_foes(row, start, lane, quotient(thread, 32), chosen_count);
        }
        workgroupBarrier();
        if (thread == 0) {
            choose(row, start);
        }
        storageBarrier();
        if (workgroupUniformLoad(&has_ended) != 0) {
            break;
        }
    }
    for (var place = chosen_count + thread; place < column_count(); place += THREADS) {
        store_at(row, place, -1);
    }
}
