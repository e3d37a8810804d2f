// Matmul, and so convolution: a block computes one tile of the result. The sums go through shared
// memory, so that each thread finishes neighbouring columns.
//
// With SPLIT above 1 the blocks of a cluster share a tile and each takes a part of the depth. Each
// then sends its sums to the block that owns their rows, which adds them in a fixed order.

constexpr int OWNED_ROWS = (TILE_ROWS + SPLIT - 1) / SPLIT;
constexpr int SUM_PITCH = TILE_COLUMNS + 8;
constexpr int ROW_GROUPS = TILE_COLUMNS / RESULT_LANES;
constexpr int THREAD_GROUPS = (OWNED_ROWS * ROW_GROUPS + THREADS - 1) / THREADS;

// The epilogue's own inputs are fetched ahead of the product where the registers can be spared.
constexpr bool FETCHES_EARLY = THREAD_GROUPS * SIDE_INPUTS <= SPARE_REGISTERS;

// Where a block gathers the sums of its rows, as [SPLIT][OWNED_ROWS][SUM_PITCH]. Alone, it reuses
// the ring; in a cluster, sums may arrive while the ring is still in use.
INLINE sum_t *gathered_sums() {
    return (sum_t *)(tile_memory + (SPLIT == 1 ? 0 : STAGES * SLAB_BYTES));
}

INLINE void send_sums(const Kernel &kernel, const Place &place, const Fragments &sums) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned first_row = warp_row() + lane / 4;
    const unsigned first_column = warp_column() + 2 * (lane % 4);
    if constexpr (SPLIT == 1)
        asm volatile("bar.sync 1, %0;" ::"n"(MULTIPLIERS) : "memory"); // all are done with the ring
#pragma unroll
    for (int i = 0; i < WARP_ROWS / 8; i++) {
        const unsigned row = first_row + 8 * i;
        if (place.row + (int)row >= kernel.rows())
            continue;
        sum_t *to = gathered_sums() + (place.part * OWNED_ROWS + row % OWNED_ROWS) * SUM_PITCH +
                    first_column;
#pragma unroll
        for (int j = 0; j < WARP_COLUMNS / 8; j++)
            send_pair(to + 8 * j, row / OWNED_ROWS, sums[i / 2][j][2 * (i % 2)],
                      sums[i / 2][j][2 * (i % 2) + 1]);
    }
}

// One of the runs of RESULT_LANES neighbouring columns that a thread finishes.
struct Group {
    bool exists;
    index_t row;
    index_t index;
    int offset; // in each part of the gathered sums

    INLINE Group(const Kernel &kernel, const Place &place, int turn) {
        const unsigned item = turn * THREADS + threadIdx.x;
        const int owned_row = item / ROW_GROUPS;
        const int in_row = item % ROW_GROUPS;
        const int tile_row = place.part * OWNED_ROWS + owned_row;
        row = place.row + tile_row;
        index = place.column / RESULT_LANES + in_row;
        offset = owned_row * SUM_PITCH + in_row * RESULT_LANES;
        exists = owned_row < OWNED_ROWS && tile_row < TILE_ROWS && row < kernel.rows() &&
                 index * RESULT_LANES < kernel.columns();
    }
};

struct SideInputs {
    float at[SIDE_INPUTS > 0 ? SIDE_INPUTS : 1];
};

// Groups are finished a few at a time, so that their side inputs are fetched together.
constexpr int ROUND_GROUPS = FETCHES_EARLY       ? THREAD_GROUPS
                             : SIDE_INPUTS <= 8  ? 4
                             : SIDE_INPUTS <= 24 ? 2
                                                 : 1;

INLINE void fetch_sides(const Kernel &kernel, const Place &place, int first_turn,
                        SideInputs (&sides)[ROUND_GROUPS]) {
#pragma unroll
    for (int i = 0; i < ROUND_GROUPS; i++) {
        const Group group(kernel, place, first_turn + i);
        if (group.exists)
            kernel.fetch_side_inputs(place.batch, group.row, group.index, sides[i].at);
    }
}

INLINE void finish_groups(const Kernel &kernel, const Place &place, int first_turn,
                          const SideInputs (&sides)[ROUND_GROUPS]) {
#pragma unroll
    for (int i = 0; i < ROUND_GROUPS; i++) {
        const Group group(kernel, place, first_turn + i);
        if (!group.exists)
            continue;
        sum_t totals[RESULT_LANES];
        load_sums<RESULT_LANES>(gathered_sums() + group.offset, totals);
#pragma unroll
        for (int part = 1; part < SPLIT; part++) {
            sum_t more[RESULT_LANES];
            load_sums<RESULT_LANES>(gathered_sums() + part * OWNED_ROWS * SUM_PITCH + group.offset,
                                    more);
#pragma unroll
            for (int lane = 0; lane < RESULT_LANES; lane++)
                totals[lane] += more[lane];
        }
        kernel.store_results(place.batch, group.row, group.index, totals, sides[i].at);
    }
}

// Returns false for a block beyond the work that the current sizes leave.
INLINE bool find_place(const Kernel &kernel, Place &place) {
    const index_t tiles_down = ceil_div(kernel.rows(), TILE_ROWS);
    const index_t tiles_across = ceil_div(kernel.columns(), TILE_COLUMNS);
    const index_t tile = blockIdx.x;
    if (tile >= kernel.batches() * tiles_down * tiles_across)
        return false;
    const index_t band = tile / tiles_across;
    place.batch = HAS_BATCHES ? band / tiles_down : 0;
    place.row = (band - place.batch * tiles_down) * TILE_ROWS;
    place.column = (tile - band * tiles_across) * TILE_COLUMNS;

    const index_t slabs = ceil_div(kernel.depth(), LINE_CHUNKS * CHUNK);
    place.part = SPLIT > 1 ? blockIdx.z : 0;
    place.first_slab = slabs * place.part / SPLIT;
    place.slab_count = slabs * (place.part + 1) / SPLIT - place.first_slab;

    // A part with no depth takes a slab of zeros: a loop that might not run would make the
    // compiler wait for each asynchronous product.
    if (place.slab_count == 0) {
        place.first_slab = slabs;
        place.slab_count = 1;
    }
    return true;
}

KERNEL_ENTRY(BLOCKS_PER_SM)(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    Place place;
    if (!find_place(kernel, place)) {
        wait_for_inputs();
        return;
    }
    wait_for_cluster();

    SideInputs sides[ROUND_GROUPS];
    const auto fetch_early = [&] {
        if constexpr (FETCHES_EARLY)
            fetch_sides(kernel, place, 0, sides);
    };
    multiply(kernel, place, fetch_early,
             [&](const Fragments &sums) { send_sums(kernel, place, sums); });
    wait_for_sums();

#pragma unroll 1
    for (int turn = 0; turn < THREAD_GROUPS; turn += ROUND_GROUPS) {
        if constexpr (!FETCHES_EARLY)
            fetch_sides(kernel, place, turn, sides);
        finish_groups(kernel, place, turn, sides);
    }
}
