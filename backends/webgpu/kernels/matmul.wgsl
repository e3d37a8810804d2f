// A team computes a block of BLOCK_ROWS by 4 * BLOCK_QUADS sums in registers. Its members take turns
// along the depth, so their reads are adjacent, and multiply leaves their sums in `partials`.

const BLOCK_COLUMNS = 4 * BLOCK_QUADS;

// BAND blocks above one another come first, so that a workgroup's teams share both operands.
fn run_row(block: i32, member: i32, thread: i32, is_stored: bool) {
    let stack = quotient(block, BAND);
    let band = quotient(stack, blocks_across());
    let batch = quotient(band, bands_down());
    let first_row = ((band - batch * bands_down()) * BAND + modulo(block, BAND)) * BLOCK_ROWS;
    let first_column = (stack - band * blocks_across()) * BLOCK_COLUMNS;
    let seat = modulo(thread, SEATS);
    let is_needed = is_stored & (first_row < matrix_rows());
    if (is_needed) {
        multiply(batch, first_row, first_column, member, seat);
    }
    if (TEAM > 1) {
        workgroupBarrier();
    }

    for (var part = member; part < BLOCK_ROWS * BLOCK_QUADS; part += TEAM) {
        let row = first_row + quotient(part, BLOCK_QUADS);
        if (is_needed & (row < matrix_rows())) {
            var sums = partials[part * SEATS + seat];
            for (var other = 1; other < TEAM; other++) {
                sums += partials[part * SEATS + (seat ^ other)];
            }
            store_sums(batch, row, first_column + 4 * modulo(part, BLOCK_QUADS), sums);
        }
    }
}
