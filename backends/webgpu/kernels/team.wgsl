// Gives each row a team of TEAM threads, which run run_row together. Teams past the last row repeat
// it and store nothing, so that every thread reaches every barrier.

const TEAMS = THREADS / TEAM;

// Where rows are adjacent in memory, so are the threads that work on them.
const MEMBER_STRIDE = select(1, TEAMS, ROWS_ARE_ADJACENT);

fn run(group: i32, thread: i32) {
    let team = select(quotient(thread, TEAM), modulo(thread, TEAMS), ROWS_ARE_ADJACENT);
    let member = select(modulo(thread, TEAM), quotient(thread, TEAMS), ROWS_ARE_ADJACENT);
    let row = group * TEAMS + team;
    run_row(min(row, row_count() - 1), member, thread, row < row_count());
}
