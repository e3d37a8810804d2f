// A team takes its row through the steps in order, and each step sees what earlier ones stored.

fn run_row(row: i32, member: i32, thread: i32, is_stored: bool) {
    let end = select(0, column_count(), is_stored);
    for (var time = 0; time < step_count(); time++) {
        for (var column = member; column < end; column += TEAM) {
            store_at(row, time, column);
        }
        storageBarrier();
    }
}
