// A matmul in which each workgroup has one tile of tiles.wgsl. The generator puts in the function
// that multiplies it.

// Workgroups that run together should share both operands, so BAND tiles above one another come first.
fn run(group: i32, thread: i32) {
    let batch = quotient(group, tiles_down() * tiles_across());
    let tile = group - batch * tiles_down() * tiles_across();
    let top = quotient(tile, BAND * tiles_across()) * BAND;
    let height = min(BAND, tiles_down() - top);
    let place = tile - top * tiles_across();
    let first_row = (top + modulo(place, height)) * TILE_ROWS;
    let first_column = quotient(place, height) * TILE_COLUMNS;
    store_tile(batch, first_row, first_column, thread, $0(batch, first_row, first_column, thread));
}
