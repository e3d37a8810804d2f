// A workgroup computes a tile of TILE_ROWS by TILE_COLUMNS sums, a chunk of the depth at a time. It
// keeps the chunk of both operands in `tiles`, and reads the next while it multiplies. Its threads
// form SLICES slices, which share the chunk's depth. A slice has DOWN by ACROSS threads, each with a
// block of sums in registers: PARTS quads of neighbouring columns.

const SEATS = DOWN * ACROSS;
const SLICES = THREADS / SEATS;
const STEPS = CHUNK / (4 * SLICES);

// Lines are the tile's rows, then its columns. The odd pitch spreads stores over the banks.
const PITCH = (TILE_ROWS + TILE_COLUMNS) / 4 + 1;
const WIDTH = SLICES * PITCH;

// wgpu clamps every index that is not constant, so the inner loop varies only the second of these.
var<workgroup> tiles: array<array<vec4<Sum>, WIDTH>, 4 * STEPS>;

fn put_quad(line: i32, quad: i32, values: vec4<Sum>) {
    let step = modulo(line, 4) * STEPS + quotient(quad, SLICES);
    tiles[step][modulo(quad, SLICES) * PITCH + quotient(line, 4)] = values;
}

fn put_left_quad(row: i32, quad: i32, values: vec4<Sum>) {
    put_quad(row, quad, values);
}

fn put_right_quad(column: i32, quad: i32, values: vec4<Sum>) {
    put_quad(TILE_ROWS + column, quad, values);
}

fn multiply_tile(batch: i32, first_row: i32, first_column: i32, thread: i32, down: i32, across: i32) -> Sums {
    let slice = quotient(thread, SEATS);
    var sums = Sums();
    if (turn_count() > 0) {
        var left = fetch_left(batch, first_row, 0, thread);
        var right = fetch_right(batch, first_column, 0, thread);
        for (var turn = 1; turn <= turn_count(); turn++) {
            put_left(thread, left);
            put_right(thread, right);
            workgroupBarrier();
            if (turn < turn_count()) {
                left = fetch_left(batch, first_row, turn, thread);
                right = fetch_right(batch, first_column, turn, thread);
            }
            sums = add_products(sums, slice * PITCH + down, slice * PITCH + TILE_ROWS / 4 + across);
            workgroupBarrier();
        }
    }
    return sums;
}
