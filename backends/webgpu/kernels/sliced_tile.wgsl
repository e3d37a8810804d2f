// Stores a tile that has several slices. Its memory passes on their sums, ROUND_PARTS quads of each
// thread at a time.

fn put_partial(place: i32, sums: vec4<Sum>) {
    let line = quotient(place, WIDTH);
    tiles[quotient(line, 4)].lines[modulo(line, 4)][modulo(place, WIDTH)] = bitcast<vec4<Word>>(sums);
}

fn partial_at(place: i32) -> vec4<Sum> {
    let line = quotient(place, WIDTH);
    return bitcast<vec4<Sum>>(tiles[quotient(line, 4)].lines[modulo(line, 4)][modulo(place, WIDTH)]);
}

fn store_round(batch: i32, first_row: i32, first_column: i32, round: i32, thread: i32) {
    for (var item = thread; item < ROUND_PARTS * SEATS; item += THREADS) {
        let seat = modulo(item, SEATS);
        let part = round * ROUND_PARTS + quotient(item, SEATS);
        let row = first_row + row_of_block(quotient(seat, ACROSS), quotient(part, 4)) + modulo(part, 4);
        let column = first_column + column_of_block(modulo(seat, ACROSS), quotient(part, 4));
        if (row < matrix_rows()) {
            store_sums(batch, row, column, sum_slices(quotient(item, SEATS) * THREADS + seat));
        }
    }
}

fn store_tile(batch: i32, first_row: i32, first_column: i32, thread: i32, sums: Sums) {
    let seat = seat_of(thread);
    for (var round = 0; round < 4 * BLOCKS / ROUND_PARTS; round++) {
        if (round > 0) {
            workgroupBarrier();
        }
        put_partials(sums, round, seat.slice * SEATS + seat.down * ACROSS + seat.across);
        workgroupBarrier();
        store_round(batch, first_row, first_column, round, thread);
    }
}
