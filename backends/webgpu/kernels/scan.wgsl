// A running fold. Each member folds its own stretch of the row, learns the total of the stretches
// before it, and goes through its stretch again to store.

var<workgroup> stretch_totals: array<Value, THREADS>;

fn run_row(row: i32, member: i32, thread: i32, is_stored: bool) {
    let stretch = quotient(column_count() + TEAM - 1, TEAM);
    let start = member * stretch;
    let end = select(start, min(start + stretch, column_count()), is_stored);

    var total = identity();
    if (TEAM > 1) {
        var own = identity();
        for (var column = start; column < end; column++) {
            own = fold(own, value_at(row, column));
        }
        stretch_totals[thread] = own;
        workgroupBarrier();
        for (var before = member; before > 0; before--) {
            total = fold(total, stretch_totals[thread - before * MEMBER_STRIDE]);
        }
    }
    for (var column = start; column < end; column++) {
        total = fold(total, value_at(row, column));
        store_at(row, column, total);
    }
}
