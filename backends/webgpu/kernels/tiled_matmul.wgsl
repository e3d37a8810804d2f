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

// In the end the same memory passes on the sums, ROUND_PARTS of each thread at a time.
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
    for (var round = 0; round < PARTS / ROUND_PARTS; round++) {
        if (round > 0) {
            workgroupBarrier();
        }
        put_partials(sums, round, slice * SEATS + down * ACROSS + across);
        workgroupBarrier();
        store_round(batch, first_row, first_column, round, thread);
    }
}
