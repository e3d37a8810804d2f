// Matmul, and so convolution: a block computes one tile of the result, streaming both operands
// through a ring of STAGES slabs in shared memory. A slab is 128 bytes of each line.
//
// With SPLIT above 1 the blocks of a cluster share a tile and each takes a part of the depth. Each
// then sends its sums to the block that owns their rows, which adds them in a fixed order.

constexpr int LINE_CHUNKS = 8;
constexpr int LINE_BYTES = LINE_CHUNKS * CHUNK_BYTES;
constexpr int SLAB_BYTES = (TILE_ROWS + TILE_COLUMNS) * LINE_BYTES;
constexpr int WARP_ROWS = TILE_ROWS / WARPS_DOWN;
constexpr int WARP_COLUMNS = TILE_COLUMNS / WARPS_ACROSS;

// A product that is still running keeps its slab from being refilled.
constexpr int PRODUCTS_RUNNING = USES_WARP_GROUPS && STAGES >= 4;
constexpr int SLABS_AHEAD = STAGES - 1 - PRODUCTS_RUNNING;

constexpr int OWNED_ROWS = (TILE_ROWS + SPLIT - 1) / SPLIT;
constexpr int SUM_PITCH = TILE_COLUMNS + 8;
constexpr int ROW_GROUPS = TILE_COLUMNS / RESULT_LANES;
constexpr int THREAD_GROUPS = (OWNED_ROWS * ROW_GROUPS + THREADS - 1) / THREADS;

// The epilogue's own inputs are fetched ahead of the product where the registers can be spared.
constexpr bool FETCHES_EARLY = THREAD_GROUPS * SIDE_INPUTS <= 64;

typedef sum_t Fragments[WARP_ROWS / 16][WARP_COLUMNS / 8][4];

struct SwizzledTile {
    char *start;

    INLINE char *at(int line, int chunk) const {
        return start + line * LINE_BYTES + (chunk ^ (line & 7)) * CHUNK_BYTES;
    }
};

struct Place {
    index_t batch;
    index_t row;
    index_t column;
    index_t first_slab;
    int slab_count;
    int part;
};

template <auto METHOD, int LANES, int LINES, bool LINES_ARE_ADJACENT>
INLINE void fetch_slab(const Kernel &kernel, char *to, index_t batch, index_t first_line,
                       index_t line_count, index_t slab) {
    constexpr int CHUNKS = LINES * LINE_CHUNKS;
#pragma unroll
    for (int first = 0; first < CHUNKS; first += THREADS) {
        const unsigned item = first + threadIdx.x;
        const int line = LINES_ARE_ADJACENT ? item % LINES : item / LINE_CHUNKS;
        const int chunk = LINES_ARE_ADJACENT ? item / LINES : threadIdx.x % LINE_CHUNKS;
        if (CHUNKS % THREADS == 0 || item < CHUNKS)
            fetch_chunk<METHOD, LANES>(kernel, SwizzledTile{to}.at(line, chunk), batch,
                                       first_line + line, slab * LINE_CHUNKS + chunk,
                                       kernel.depth(), first_line + line < line_count);
    }
}

INLINE char *left_slab(int stage) {
    return tile_memory + stage * SLAB_BYTES;
}

INLINE char *right_slab(int stage) {
    return left_slab(stage) + TILE_ROWS * LINE_BYTES;
}

INLINE void fetch_left(const Kernel &kernel, const Place &place, int slab, int stage) {
    if (slab < place.slab_count)
        fetch_slab<&Kernel::left, LEFT_LANES, TILE_ROWS, LEFT_LINES_ARE_ADJACENT>(
            kernel, left_slab(stage), place.batch, place.row, kernel.rows(),
            place.first_slab + slab);
}

INLINE void fetch_right(const Kernel &kernel, const Place &place, int slab, int stage) {
    if (slab < place.slab_count)
        fetch_slab<&Kernel::right, RIGHT_LANES, TILE_COLUMNS, RIGHT_LINES_ARE_ADJACENT>(
            kernel, right_slab(stage), place.batch, place.column, kernel.columns(),
            place.first_slab + slab);
}

// Asks the L2 cache for the weights that the ring has no room for yet.
template <auto METHOD> INLINE void prefetch_weights(const Kernel &kernel, const Place &place) {
    const int lines = (place.slab_count - SLABS_AHEAD) * TILE_COLUMNS;
#pragma unroll 1
    for (int item = threadIdx.x; item < lines; item += THREADS) {
        const index_t column = place.column + (unsigned)item % TILE_COLUMNS;
        const index_t slab = place.first_slab + SLABS_AHEAD + (unsigned)item / TILE_COLUMNS;
        bool is_present;
        const void *from = (kernel.*METHOD)(place.batch, column, slab * LINE_CHUNKS, is_present);
        if (is_present && column < kernel.columns())
            asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
    }
}

// Weights do not depend on the kernel before this one, so they load while it still runs.
INLINE void fill_ring(const Kernel &kernel, const Place &place) {
    if constexpr (RIGHT_IS_CONSTANT) {
#pragma unroll 1
        for (int slab = 0; slab < SLABS_AHEAD; slab++)
            fetch_right(kernel, place, slab, slab);
        if constexpr (RIGHT_LANES == DIRECT) {
            if (place.row == 0)
                prefetch_weights<&Kernel::right>(kernel, place);
        }
    }
    wait_for_inputs();
#pragma unroll 1
    for (int slab = 0; slab < SLABS_AHEAD; slab++) {
        fetch_left(kernel, place, slab, slab);
        if constexpr (!RIGHT_IS_CONSTANT)
            fetch_right(kernel, place, slab, slab);
        commit_copies();
    }
}

INLINE int warp_row() {
    return threadIdx.x / 32 % WARPS_DOWN * WARP_ROWS;
}

INLINE int warp_column() {
    return threadIdx.x / 32 / WARPS_DOWN * WARP_COLUMNS;
}

INLINE void multiply(const Kernel &kernel, const Place &place, Fragments &sums) {
    int stage = 0;
    int free_stage = SLABS_AHEAD;
    int slab = 0;
#if USES_WARP_GROUPS
    pin_sums(sums[0]);
#endif
#pragma unroll 1
    do {
        char *right = right_slab(stage) + warp_column() * LINE_BYTES;
        wait_for_copies<SLABS_AHEAD - 1>();
#if USES_WARP_GROUPS
        publish_tiles();
        __syncthreads();
        start_group_product(left_slab(stage) + warp_row() / 64 * 64 * LINE_BYTES, right, sums[0]);
#else
        __syncthreads();
#endif
        fetch_left(kernel, place, slab + SLABS_AHEAD, free_stage);
        fetch_right(kernel, place, slab + SLABS_AHEAD, free_stage);
        commit_copies();
#if USES_WARP_GROUPS
        wait_for_products<PRODUCTS_RUNNING>();
#else
        char *left = left_slab(stage) + warp_row() * LINE_BYTES;
        warp_product<LINE_CHUNKS>(SwizzledTile{left}, SwizzledTile{right}, sums);
#endif
        stage = stage + 1 == STAGES ? 0 : stage + 1;
        free_stage = free_stage + 1 == STAGES ? 0 : free_stage + 1;
    } while (++slab < place.slab_count);
#if USES_WARP_GROUPS
    wait_for_products<0>();
    pin_sums(sums[0]);
#endif
}

// Where a block gathers the sums of its rows, as [SPLIT][OWNED_ROWS][SUM_PITCH]. Alone, it reuses
// the ring; in a cluster, sums may arrive while the ring is still in use.
INLINE sum_t *gathered_sums() {
    return (sum_t *)(tile_memory + (SPLIT == 1 ? 0 : STAGES * SLAB_BYTES));
}

INLINE void cluster_arrive() {
#if SPLIT > 1
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
}

// Waits until every block that shares the tile can take sums.
INLINE void open_exchange() {
#if SPLIT > 1
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#else
    __syncthreads();
#endif
}

INLINE void close_exchange() {
#if SPLIT > 1
    asm volatile("barrier.cluster.arrive.aligned;\n"
                 "barrier.cluster.wait.aligned;" ::
                     : "memory");
#else
    __syncthreads();
#endif
}

INLINE void send_pair(sum_t *to, int owner, sum_t low, sum_t high) {
#if SPLIT > 1
    unsigned remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(remote)
        : "r"(shared_address(to)), "r"(owner));
    asm volatile("st.shared::cluster.v2.b32 [%0], {%1, %2};" ::"r"(remote),
                 "r"(*(const unsigned *)&low), "r"(*(const unsigned *)&high)
                 : "memory");
#else
    *(Sums2 *)to = Sums2{{low, high}};
#endif
}

INLINE void exchange_sums(const Kernel &kernel, const Place &place, const Fragments &sums) {
    const unsigned lane = threadIdx.x % 32;
    open_exchange();
#pragma unroll
    for (int i = 0; i < WARP_ROWS / 8; i++) {
        const unsigned row = warp_row() + 8 * i + lane / 4;
        if (place.row + (int)row >= kernel.rows())
            continue;
        sum_t *to = gathered_sums() + (place.part * OWNED_ROWS + row % OWNED_ROWS) * SUM_PITCH +
                    warp_column() + 2 * (lane % 4);
#pragma unroll
        for (int j = 0; j < WARP_COLUMNS / 8; j++)
            send_pair(to + 8 * j, row / OWNED_ROWS, sums[i / 2][j][2 * (i % 2)],
                      sums[i / 2][j][2 * (i % 2) + 1]);
    }
    close_exchange();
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
constexpr int ROUND_GROUPS = FETCHES_EARLY ? THREAD_GROUPS : SIDE_INPUTS <= 16 ? 4 : 2;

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
    cluster_arrive();
    fill_ring(kernel, place);

    SideInputs sides[ROUND_GROUPS];
    if constexpr (FETCHES_EARLY)
        fetch_sides(kernel, place, 0, sides);

    Fragments sums = {};
    multiply(kernel, place, sums);
    exchange_sums(kernel, place, sums);

#pragma unroll 1
    for (int turn = 0; turn < THREAD_GROUPS; turn += ROUND_GROUPS) {
        if constexpr (!FETCHES_EARLY)
            fetch_sides(kernel, place, turn, sides);
        finish_groups(kernel, place, turn, sides);
    }
}
