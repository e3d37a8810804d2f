// A matmul in which each workgroup has one tile of tiles.wgsl. In the end the memory of the tile
// passes on the slices' sums, ROUND_PARTS of each thread at a time.

fn put_partial(place: i32, sums: vec4<Sum>) {
    tiles[quotient(place, WIDTH)][modulo(place, WIDTH)] = sums;
}

fn partial_at(place: i32) -> vec4<Sum> {
    return tiles[quotient(place, WIDTH)][modulo(place, WIDTH)];
}

fn store_round(batch: i32, first_row: i32, first_column: i32, round: i32, thread: i32) {
    for (var item = thread; item < ROUND_PARTS * SEATS; item += THREADS) {
        let seat = modulo(item, SEATS);
        let part = round * ROUND_PARTS + quotient(item, SEATS);
        let line = quotient(part, BLOCK_QUADS);
        let row = first_row + 4 * (quotient(line, 4) * DOWN + quotient(seat, ACROSS)) + modulo(line, 4);
        let column = first_column + 4 * (modulo(part, BLOCK_QUADS) * ACROSS + modulo(seat, ACROSS));
        if (row < matrix_rows()) {
            store_sums(batch, row, column, sum_slices(quotient(item, SEATS) * THREADS + seat));
        }
    }
}

fn run(group: i32, thread: i32) {
    let stack = quotient(group, tiles_down());
    let batch = quotient(stack, tiles_across());
    let first_row = (group - stack * tiles_down()) * TILE_ROWS;
    let first_column = (stack - batch * tiles_across()) * TILE_COLUMNS;

    // Four neighbouring threads make a square, which halves the cost of their reads on NVIDIA's GPUs.
    let slice = quotient(thread, SEATS);
    let down = 2 * quotient(modulo(thread, SEATS), 2 * ACROSS) + modulo(thread, 2);
    let across = modulo(quotient(thread, 2), ACROSS);

    let sums = multiply_tile(batch, first_row, first_column, thread, down, across);
    for (var round = 0; round < PARTS / ROUND_PARTS; round++) {
        if (round > 0) {
            workgroupBarrier();
        }
        put_partials(sums, round, slice * SEATS + down * ACROSS + across);
        workgroupBarrier();
        store_round(batch, first_row, first_column, round, thread);
    }
}
