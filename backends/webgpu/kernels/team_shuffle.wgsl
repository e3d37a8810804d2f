// team_fold.wgsl for a device with subgroups, and teams of neighbouring threads: each subgroup folds
// its values in registers, and only a team wider than shuffle_width meets in shared memory.

fn $0(member: i32, thread: i32, partial: $1) -> $1 {
    let width = min(shuffle_width, $3);
    var total = partial;
    for (var half = width >> 1u; half > 0; half >>= 1u) {
        let other = subgroupShuffleXor(total, u32(half));
        total = $2;
    }
    if (width < $3) {
        shared_$1[thread] = total;
        workgroupBarrier();
        total = shared_$1[thread - member];
        for (var first = width; first < $3; first += width) {
            let other = shared_$1[thread - member + first];
            total = $2;
        }
        workgroupBarrier();
    }
    return total;
}
