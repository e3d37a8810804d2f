// A tile's sums go through shared memory, so that each of EPILOGUE_THREADS threads can finish and
// store a *group* of neighbouring columns in several rows.
//
// With SPLIT_K above 1 the blocks of a cluster share a tile and each takes a part of the depth.
// Each then sends its sums to the block that owns their rows, which adds them in a fixed order.
// WARPS_DEEP warps of a block may share its part likewise.

constexpr int PARTS = SPLIT_K * WARPS_DEEP;
constexpr int OWNED_ROWS = (TILE_ROWS + SPLIT_K - 1) / SPLIT_K; // the last block may own fewer
constexpr int ROW_GROUPS = TILE_COLUMNS / RESULT_LANES;
constexpr int TURN_ROWS = EPILOGUE_THREADS / ROW_GROUPS;
constexpr int TURNS = (OWNED_ROWS + TURN_ROWS - 1) / TURN_ROWS;

// The side inputs of a round of turns are fetched together. Those that are the same in every row,
// such as a bias, then take their registers only once.
constexpr int FITTING_TURNS = ROW_SIDE_INPUTS <= 8 ? 4 : ROW_SIDE_INPUTS <= 16 ? 2 : 1;
constexpr int ROUND_TURNS = TURNS < FITTING_TURNS ? TURNS : FITTING_TURNS;
constexpr int FETCHED_TURNS = ROW_SIDE_INPUTS > 0 ? ROUND_TURNS : 1;

// The sums are [PARTS][OWNED_ROWS][TILE_COLUMNS], with runs of four columns swapped about so that
// neither the rows of a fragment nor the groups of a row meet in a bank.
INLINE sum_t *gathered_sum(int part, unsigned row, unsigned column) {
    const unsigned place = column ^ (row % 4 * 8) ^ (column / 32 % 2 * 4);
    return (sum_t *)(tile_memory + SUMS_OFFSET) + (part * OWNED_ROWS + row) * TILE_COLUMNS + place;
}

INLINE index_t first_owned_row(const Place &place) {
    return place.row + place.part * OWNED_ROWS;
}

INLINE int count_owned_rows(const Kernel &kernel, const Place &place) {
    const index_t end = min(kernel.rows(), place.row + TILE_ROWS);
    return max(min(end - first_owned_row(place), (index_t)OWNED_ROWS), (index_t)0);
}

// Counts the sums that other blocks send, which is much quicker than a barrier of the cluster.
INLINE unsigned long long &sums_received() {
    return *(unsigned long long *)(tile_memory + EXCHANGE_BARRIER_OFFSET);
}

INLINE void expect_sums(const Kernel &kernel, const Place &place) {
#if SPLIT_K > 1
    if (threadIdx.x == 0) {
        constexpr int ROW_BYTES = (PARTS - WARPS_DEEP) * TILE_COLUMNS * sizeof(sum_t);
        make_barrier(sums_received(), 1);
        arrive_expecting(sums_received(), count_owned_rows(kernel, place) * ROW_BYTES);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
#endif
}

// `for_each_pair` calls its argument with the column and the sums of each pair that the thread has
// in that row of the tile.
template <class Pairs>
INLINE void send_row(const Kernel &kernel, const Place &place, int part, unsigned row,
                     Pairs for_each_pair) {
    const int owner = row / OWNED_ROWS;
    const auto at = [&](unsigned column) { return gathered_sum(part, row % OWNED_ROWS, column); };
    if (place.row + (int)row >= kernel.rows())
        return;
    if (SPLIT_K == 1 || owner == place.part) {
        for_each_pair([&](unsigned column, Sums2 pair) { *(Sums2 *)at(column) = pair; });
    } else {
        const OtherBlock block(owner);
        for_each_pair(
            [&](unsigned column, Sums2 pair) { block.send(at(column), pair, sums_received()); });
    }
}

INLINE void wait_for_sums() {
    __syncthreads();
    if constexpr (SPLIT_K > 1)
        wait_for_phase(sums_received(), 0);
}

class Epilogue {
    const Kernel &kernel;
    index_t batch;
    index_t first_row; // of those that the block owns
    index_t group;
    int own_row;
    int own_column;
    int row_count; // 0 for a thread with nothing to do
    float sides[FETCHED_TURNS][SIDE_INPUTS > 0 ? SIDE_INPUTS : 1];

    INLINE void add_parts(int row, sum_t (&totals)[RESULT_LANES]) const {
        constexpr int RUN = RESULT_LANES < 4 ? RESULT_LANES : 4;
#pragma unroll
        for (int first = 0; first < RESULT_LANES; first += RUN) {
            load_sums<RUN>(gathered_sum(0, row, own_column + first), totals + first);
#pragma unroll
            for (int part = 1; part < PARTS; part++) {
                sum_t more[RUN];
                load_sums<RUN>(gathered_sum(part, row, own_column + first), more);
#pragma unroll
                for (int i = 0; i < RUN; i++)
                    totals[first + i] = add(totals[first + i], more[i]);
            }
        }
    }

  public:
    INLINE Epilogue(const Kernel &kernel, const Place &place, unsigned number) : kernel(kernel) {
        batch = place.batch;
        first_row = first_owned_row(place);
        group = place.column / RESULT_LANES + number % ROW_GROUPS;
        own_row = number / ROW_GROUPS;
        own_column = number % ROW_GROUPS * RESULT_LANES;
        const bool has_group = own_row < TURN_ROWS && group * RESULT_LANES < kernel.columns();
        row_count = has_group ? count_owned_rows(kernel, place) : 0;
    }

    // A surplus turn repeats the last row, so that the fetches need no branch between them.
    INLINE void fetch_round(int first_turn) {
        if (own_row >= row_count)
            return;
#pragma unroll
        for (int i = 0; i < FETCHED_TURNS; i++) {
            const int row = min(own_row + (first_turn + i) * TURN_ROWS, row_count - 1);
            kernel.fetch_side_inputs(batch, first_row + row, group, sides[i]);
        }
    }

    // Expects the first round to have been fetched.
    INLINE void finish() {
#pragma unroll 1
        for (int first_turn = 0; first_turn < TURNS; first_turn += ROUND_TURNS) {
            if (ROW_SIDE_INPUTS > 0 && first_turn > 0)
                fetch_round(first_turn);
#pragma unroll
            for (int i = 0; i < ROUND_TURNS; i++) {
                const int row = own_row + (first_turn + i) * TURN_ROWS;
                if (row >= row_count)
                    return;
                sum_t totals[RESULT_LANES];
                add_parts(row, totals);
                kernel.store_results(batch, first_row + row, group, totals,
                                     sides[i % FETCHED_TURNS]);
            }
        }
    }
};
