// A matmul of at most ROWS rows. The workgroup computes a chunk of the left operand once, with a team
// of ROW_TEAM threads for each row. Then it regroups in teams of TEAM, each with a few columns. Every
// member reads one run of the chunk from each of them, straight from memory.

var<workgroup> left_quads: array<array<vec4<f32>, TEAM + 1>, ROWS * RUN_QUADS>;

fn put_left_quad(row: i32, quad: i32, values: vec4<f32>) {
    left_quads[row * RUN_QUADS + modulo(quad, RUN_QUADS)][quotient(quad, RUN_QUADS)] = values;
}

fn run_row(block: i32, member: i32, thread: i32, is_stored: bool) {
    let first_column = 4 * BLOCK_QUADS * block;
    let own_row = quotient(thread, ROW_TEAM);
    let weights = fetch_weights(first_column, 0, member);
    stage_first(own_row, modulo(thread, ROW_TEAM), 0, thread);
    workgroupBarrier();
    var sums = add_products(Sums(), weights, first_column, 0, member);
    if (turn_count() > 1) {
        for (var turn = 1; turn < turn_count(); turn++) {
            let next = fetch_weights(first_column, turn, member);
            workgroupBarrier();
            stage_next(own_row, modulo(thread, ROW_TEAM), turn, thread);
            workgroupBarrier();
            sums = add_products(sums, next, first_column, turn, member);
        }
    }

    var totals = sum_over_team(sums, member, thread);
    for (var part = member; is_stored & (part < matrix_rows() * BLOCK_QUADS); part += TEAM) {
        let column = first_column + 4 * modulo(part, BLOCK_QUADS);
        store_sums(0, quotient(part, BLOCK_QUADS), column, totals[part]);
    }
}
