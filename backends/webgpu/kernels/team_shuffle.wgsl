// team_fold.wgsl for a device with subgroups: each subgroup folds its values in registers, and only
// a team that spans more than shuffle_width threads meets in shared memory.

fn $0_step(total: $1, distance: i32, span: i32) -> $1 {
    if ((distance < MEMBER_STRIDE) | (distance >= min(span, $3 * MEMBER_STRIDE))) {
        return total;
    }
    let other = subgroupShuffleXor(total, u32(distance));
    return $2;
}

// Within each aligned run of `span` threads. A subgroup has at most 128.
fn $0_within(partial: $1, span: i32) -> $1 {
    let total = $0_step($0_step($0_step(partial, 64, span), 32, span), 16, span);
    return $0_step($0_step($0_step($0_step(total, 8, span), 4, span), 2, span), 1, span);
}

fn $0(member: i32, thread: i32, partial: $1) -> $1 {
    var total = $0_within(partial, shuffle_width);
    let width = max(shuffle_width, MEMBER_STRIDE);
    let runs = quotient($3 * MEMBER_STRIDE, width);
    if (runs > 1) {
        shared_$1[thread] = total;
        workgroupBarrier();
        let leader = thread - member * MEMBER_STRIDE;
        if (runs * MEMBER_STRIDE <= shuffle_width) {
            total = $0_within(shared_$1[leader + modulo(member, runs) * width], runs * MEMBER_STRIDE);
        } else {
            total = shared_$1[leader];
            for (var run = 1; run < runs; run++) {
                let other = shared_$1[leader + run * width];
                total = $2;
            }
        }
        workgroupBarrier();
    }
    return total;
}
