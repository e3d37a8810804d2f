// team_fold.wgsl for a device with subgroups: each subgroup folds its values in registers, and only
// a team that spans more than shuffle_width threads meets in shared memory.

fn $0_step(total: $1, distance: i32) -> $1 {
    if ((distance < MEMBER_STRIDE) | (distance >= min(shuffle_width, $3 * MEMBER_STRIDE))) {
        return total;
    }
    let other = subgroupShuffleXor(total, u32(distance));
    return $2;
}

// A subgroup has at most 128 threads.
fn $0(member: i32, thread: i32, partial: $1) -> $1 {
    var total = $0_step($0_step($0_step(partial, 64), 32), 16);
    total = $0_step($0_step($0_step($0_step(total, 8), 4), 2), 1);
    let width = max(shuffle_width, MEMBER_STRIDE);
    if (width < $3 * MEMBER_STRIDE) {
        shared_$1[thread] = total;
        workgroupBarrier();
        let leader = thread - member * MEMBER_STRIDE;
        total = shared_$1[leader];
        for (var first = width; first < $3 * MEMBER_STRIDE; first += width) {
            let other = shared_$1[leader + first];
            total = $2;
        }
        workgroupBarrier();
    }
    return total;
}
