// Folds one value from each member of a team, and gives all of them the result. The generator puts
// in, in the order of their numbers: a name, the type, one step of the fold, and the team's size.

fn $0(member: i32, thread: i32, partial: $1) -> $1 {
    var total = partial;
    shared_$1[thread] = total;
    for (var half = $3 / 2; half > 0; half >>= 1u) {
        workgroupBarrier();
        if (member < half) {
            let other = shared_$1[thread + half * MEMBER_STRIDE];
            total = $2;
            shared_$1[thread] = total;
        }
    }
    workgroupBarrier();
    total = shared_$1[thread - member * MEMBER_STRIDE];
    workgroupBarrier();
    return total;
}
