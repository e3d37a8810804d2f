// A workgroup computes a tile of TILE_ROWS by TILE_COLUMNS sums, a chunk of the depth at a time. It
// keeps the chunk of both operands in `tiles`, as vectors of 16 bytes, and reads the next while it
// multiplies. Its threads form SLICES slices, which share the chunk's depth, STEPS vectors each. A
// slice has DOWN by ACROSS threads, each with BLOCKS_DOWN by BLOCKS_ACROSS blocks of sums in registers.

const SEATS = DOWN * ACROSS;
const SLICES = THREADS / SEATS;
const BLOCKS = BLOCKS_DOWN * BLOCKS_ACROSS;

// Four neighbouring rows, of four neighbouring columns.
alias Block = array<vec4<Sum>, 4>;
alias Sums = array<Block, BLOCKS>;

// Lines are the tile's rows, then its columns. The odd pitch spreads stores over the banks.
const PITCH = (TILE_ROWS + TILE_COLUMNS) / 4 + 1;
const WIDTH = SLICES * PITCH;

// By step, by line among four, and by slice and the rest of the line. A step's padding does the same.
struct Step {
    lines: array<array<vec4<Word>, WIDTH>, 4>,
    padding: vec4<Word>,
}

var<workgroup> tiles: array<Step, STEPS>;

struct Seat {
    slice: i32,
    down: i32,
    across: i32,
}

// Four neighbouring threads make a square, which halves the cost of their reads on NVIDIA's GPUs.
fn seat_of(thread: i32) -> Seat {
    return Seat(modulo(quotient(thread, SEATS), SLICES),
                2 * quotient(modulo(thread, SEATS), 2 * ACROSS) + modulo(thread, 2),
                modulo(quotient(thread, 2), ACROSS));
}

// Where one of a thread's blocks starts in the tile.
fn row_of_block(down: i32, block: i32) -> i32 {
    return 4 * (quotient(block, BLOCKS_ACROSS) * DOWN + down);
}

fn column_of_block(across: i32, block: i32) -> i32 {
    return 4 * (modulo(block, BLOCKS_ACROSS) * ACROSS + across);
}

fn left_of(seat: Seat) -> i32 {
    return seat.slice * PITCH + seat.down;
}

fn right_of(seat: Seat) -> i32 {
    return seat.slice * PITCH + TILE_ROWS / 4 + seat.across;
}

// The line is `line` + `skipped`, of which the second is constant, and so adds only to the address.
fn put_left_vector(line: i32, skipped: i32, vector: i32, values: vec4<Word>) {
    let near = line + modulo(skipped, 4);
    let place = modulo(vector, SLICES) * PITCH + quotient(near, 4) + quotient(skipped, 4);
    tiles[quotient(vector, SLICES)].lines[modulo(near, 4)][place] = values;
}

// Neighbouring words change places. The two factors of a product then come to lie in registers of
// different banks, which NVIDIA's GPUs read at once.
fn put_right_vector(column: i32, skipped: i32, vector: i32, values: vec4<Word>) {
    put_left_vector(column, TILE_ROWS + skipped, vector, values.yxwz);
}

// The reads come before a barrier, or a driver would put them off. The last turn reads its chunk again,
// since after a branch a driver would wait for them at once.
fn multiply_tile(batch: i32, first_row: i32, first_column: i32, thread: i32) -> Sums {
    let seat = seat_of(thread);
    var sums = Sums();
    if (turn_count() > 0) {
        var left = fetch_left(batch, first_row, 0, thread);
        var right = fetch_right(batch, first_column, 0, thread);
        for (var turn = 1; turn <= turn_count(); turn++) {
            put_left(thread, left);
            put_right(thread, right, true);
            left = fetch_left(batch, first_row, min(turn, turn_count() - 1), thread);
            right = fetch_right(batch, first_column, min(turn, turn_count() - 1), thread);
            workgroupBarrier();
            sums = add_products(sums, left_of(seat), right_of(seat));
            workgroupBarrier();
        }
    }
    return sums;
}
