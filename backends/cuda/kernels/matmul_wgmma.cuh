// A matmul's main loop on Hopper. Some warps only fetch, and the others only start asynchronous
// products; for each stage, one barrier says that it is full and another that it is free again.

// A product that is still running keeps its stage, which only a long ring can afford.
constexpr int PRODUCTS_RUNNING = STAGES >= 4;
constexpr bool STORES_OPERANDS = LEFT_LANES != DIRECT || RIGHT_LANES != DIRECT;

struct Barriers {
    unsigned long long full[STAGES];
    unsigned long long free[STAGES];
    unsigned long long inputs_ready;
    unsigned long long sums_full; // these two serve a block that has several tiles
    unsigned long long sums_free;
};

INLINE Barriers &barriers() {
    return *(Barriers *)(tile_memory + BARRIER_OFFSET);
}

// Arrives once all that this thread has fetched so far is in shared memory.
INLINE void arrive_when_fetched(unsigned long long &barrier) {
    if constexpr (STORES_OPERANDS) {
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&barrier))
                     : "memory");
        arrive(barrier);
    } else {
        asm volatile(
            "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier))
            : "memory");
    }
}

// One thread makes them all. The instruction takes registers that a warp shares, and where two
// branches of a warp each made some, the assembler let them overwrite each other's.
INLINE void make_barriers() {
    if (threadIdx.x == 0) {
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++) {
            make_barrier(barriers().full[stage], PRODUCERS);
            make_barrier(barriers().free[stage], MULTIPLIERS / 32);
        }
        make_barrier(barriers().inputs_ready, 1);
        make_barrier(barriers().sums_full, MULTIPLIERS);
        make_barrier(barriers().sums_free, EPILOGUE_THREADS);
    }
    __syncthreads();
}

struct RingCursor {
    int stage;
    int parity; // of the laps so far

    INLINE void advance() {
        stage = next_stage(stage);
        parity ^= stage == 0;
    }
};

// Waits for the inputs, and fetches into the empty ring. Returns the number of k-tiles.
INLINE int fill_ring(const Kernel &kernel, const Place &place, RightProducer &right,
                     RingCursor &cursor) {
    const int count = min(STAGES, place.k_tile_count);

    // A block that starts late must not put all its weights ahead of its first k-tile.
    const int early = fetch_weights_early(place, right, STAGES,
                                          [] { return has_ended(barriers().inputs_ready, 0); });
    if (early == count)
        prefetch_weights(kernel, place, STAGES);
    wait_for_inputs();
#pragma unroll 1
    for (int k_tile = 0; k_tile < count; k_tile++) {
        complete_k_tile(kernel, place, right, k_tile, k_tile < early);
        arrive_when_fetched(barriers().full[k_tile]);
        cursor.advance();
    }
    if (early < count)
        prefetch_weights(kernel, place, STAGES);
    return count;
}

// A new barrier counts as having ended the phase before its first, so the first lap never waits.
INLINE void fetch_k_tiles(const Kernel &kernel, const Place &place, bool is_first_tile,
                          RingCursor &cursor) {
    RightProducer right(kernel, place);
    const int first = is_first_tile ? fill_ring(kernel, place, right, cursor) : 0;
#pragma unroll 1
    for (int k_tile = first; k_tile < place.k_tile_count; k_tile++) {
        wait_for_phase(barriers().free[cursor.stage], cursor.parity ^ 1);
        fetch_left(kernel, place, k_tile, cursor.stage);
        right.fetch(k_tile, cursor.stage);
        arrive_when_fetched(barriers().full[cursor.stage]);
        cursor.advance();
    }
}

INLINE void free_stage(int stage) {
    if (threadIdx.x % 32 == 0)
        arrive(barriers().free[stage]);
}

INLINE void multiply_k_tiles(const Place &place, RingCursor &cursor, Fragments &sums) {
    const int left_offset = warp_row() / 64 * 64 * LINE_BYTES;
    const int right_offset = warp_column() * LINE_BYTES;
    int k_tile = 0;
    int earlier_stage = 0;
    pin_sums(sums[0]);
#pragma unroll 1
    do {
        wait_for_phase(barriers().full[cursor.stage], cursor.parity);
        publish_tiles();
        start_group_product(left_k_tile(cursor.stage) + left_offset,
                            right_k_tile(cursor.stage) + right_offset, sums[0]);
        wait_for_products<PRODUCTS_RUNNING>();
        if (k_tile >= PRODUCTS_RUNNING)
            free_stage(PRODUCTS_RUNNING ? earlier_stage : cursor.stage);
        earlier_stage = cursor.stage;
        cursor.advance();
    } while (++k_tile < place.k_tile_count);
    wait_for_products<0>();
    pin_sums(sums[0]);
    if constexpr (PRODUCTS_RUNNING)
        free_stage(earlier_stage);
}

// For a block with one tile. Calls `meanwhile` where a thread has time to spare.
template <class Meanwhile>
INLINE void multiply(const Kernel &kernel, const Place &place, Meanwhile meanwhile,
                     Fragments &sums) {
    RingCursor cursor = {};
    make_barriers();
    if (warp_number() >= MULTIPLIERS / 32) {
        fetch_k_tiles(kernel, place, true, cursor);
        meanwhile();
    } else {
        wait_for_inputs();
        if (threadIdx.x == 0)
            arrive(barriers().inputs_ready);
        meanwhile();
        multiply_k_tiles(place, cursor, sums);
    }
}
