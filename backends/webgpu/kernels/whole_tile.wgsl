// Stores a tile that has one slice, straight from the registers.

fn store_tile(batch: i32, first_row: i32, first_column: i32, thread: i32, sums: Sums) {
    let seat = seat_of(thread);
    for (var block = 0; block < BLOCKS; block++) {
        store_block(batch, first_row + row_of_block(seat.down, block),
                    first_column + column_of_block(seat.across, block), block_at(sums, block));
    }
}
