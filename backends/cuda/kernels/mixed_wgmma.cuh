// A mixed GEMM's main loop on Hopper. Of the last warps, one has TMA fetch the left
// operand, one the codes, and two refill the scalings, if need be. The others decode a run while
// the tensor cores multiply the one before it.
//
// A load takes microseconds while DRAM is busy, so the multipliers fill the whole ring of scalings
// at once to begin with. Its barriers are thus a lap ahead.

constexpr int SCALING_WARPS = TILE_COLUMNS > 128 ? 2 : 1; // that share a stage
constexpr int SCALING_TEAMS = 2 / SCALING_WARPS;
constexpr int EARLY_LINES = 384; // of codes

struct Barriers {
    Ring<STAGES> weights;
    Ring<LEFT_STAGES> left;
    Ring<TERM_STAGES> terms;
    unsigned long long first_terms;
};

INLINE Barriers &barriers() {
    return *(Barriers *)(tile_memory + BARRIER_OFFSET);
}

INLINE void produce_left(const TensorMap &map, const Place &place) {
    Cursor<LEFT_STAGES> cursor;
    prefetch_map(map);
    wait_for_inputs();
#pragma unroll 1
    for (int k_tile = 0; k_tile < place.k_tile_count; k_tile++) {
        unsigned long long &full = barriers().left.full[cursor.slot];
        barriers().left.wait_until_free(cursor);
        arrive_expecting(full, LEFT_BYTES);
        copy_rows(left_k_tile(cursor.slot), map, (place.first_k_tile + k_tile) * LINE_ELEMENTS,
                  place.row, LEFT_HAS_BATCHES ? place.batch : 0, full);
        cursor.advance();
    }
}

// Only a few codes go ahead of the first scalings, which would queue behind a whole ring of them.
// Codes that only one tile reads are the first to leave the L2 cache.
INLINE void produce_codes(const Kernel &kernel, const TensorMap &map, const Place &place) {
    const int line = kernel.code_line(place.batch, place.column);
    Cursor<STAGES> cursor;
#pragma unroll 1
    for (int stage = 0; stage < count_stages(place); stage++) {
        unsigned long long &full = barriers().weights.full[cursor.slot];
        const int word = (first_stage(place) + stage) * (LINE_BYTES / 4);
        if (stage == EARLY_LINES / TILE_COLUMNS)
            wait_for_phase(barriers().first_terms, 0);
        barriers().weights.wait_until_free(cursor);
        arrive_expecting(full, CODE_BYTES);
        if (kernel.rows() <= TILE_ROWS)
            copy_rows_once(stage_codes(cursor.slot), map, word, line, full);
        else
            copy_rows(stage_codes(cursor.slot), map, word, line, 0, full);
        cursor.advance();
    }
}

INLINE void produce_scalings(const Kernel &kernel, const Place &place, int warp) {
    const int team = warp % SCALING_TEAMS;
    Cursor<TERM_STAGES> cursor = {team, 1};
#pragma unroll 1
    for (int stage = TERM_STAGES + team; stage < count_stages(place); stage += SCALING_TEAMS) {
        barriers().terms.wait_until_free(cursor);
        fetch_scalings<SCALING_WARPS * WARP, 1>(kernel, place, stage, cursor.slot,
                                                threadIdx.x % (SCALING_WARPS * WARP));
        __syncwarp();
        if (threadIdx.x % WARP == 0)
            arrive(barriers().terms.full[cursor.slot]);
        cursor.skip(SCALING_TEAMS);
    }
}

// Constant weights do not depend on the kernel before this one, and fill their ring while it runs.
INLINE void produce(const Kernel &kernel, const TensorMaps &maps, const Place &place) {
    const int warp = warp_number() - MULTIPLIERS / WARP;
    if constexpr (!RIGHT_IS_CONSTANT)
        wait_for_inputs();
    if (REFILLS_TERMS && warp >= 2)
        produce_scalings(kernel, place, warp - 2);
    else if (threadIdx.x % WARP == 0 && warp == 1)
        produce_codes(kernel, maps.right, place);
    else if (threadIdx.x % WARP == 0 && warp == 0)
        produce_left(maps.left, place);
}

INLINE void pin_fragments(Fragments &sums) {
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++)
        pin_sums(sums[strip]);
}

typedef unsigned Decoded[STRIPS][2 * RUNS_TOGETHER][4];

// Starts the products of some runs, and waits for those of the runs before.
INLINE void multiply_runs(const Decoded &weights, unsigned left, Fragments &sums) {
    begin_products();
#pragma unroll
    for (int i = 0; i < 2 * RUNS_TOGETHER * STRIPS; i++)
        wgmma_weights(sums[i % STRIPS], weights[i % STRIPS][i / STRIPS],
                      describe_tile(left + i / STRIPS * 2), true);
    commit_products();
    wait_for_products<1>();
}

// Each slot of the left operand's ring belongs to the warps of one depth.
INLINE void consume(const Place &place, Fragments &sums) {
    const int depth = warp_depth();
    const unsigned first_left = chunk_number(left_k_tile(depth));
    Cursor<STAGES> stage;
    Cursor<LEFT_STAGES / WARPS_DEEP> lap;
    Cursor<TERM_STAGES> terms = {0, 1};
    int earlier = -1;
    int turns = (unsigned)place.k_tile_count / WARPS_DEEP;
    pin_fragments(sums);
#pragma unroll 1
    do {
        barriers().weights.wait_until_full(stage);
        if constexpr (REFILLS_TERMS)
            barriers().terms.wait_until_full(terms);
        const StageReader reader(stage.slot, terms.slot, depth * LINE_ELEMENTS);
#pragma unroll
        for (int turn = 0; turn < STAGE_TURNS; turn++) {
            if (DEPTH % STAGE_DEPTH != 0 && turn > 0 && turn == turns)
                break;
            const int slot = lap.slot * WARPS_DEEP + depth;
            const unsigned left = first_left + lap.slot * (WARPS_DEEP * LEFT_BYTES / CHUNK_BYTES);
#pragma unroll
            for (int run = 0; run < K_TILE_RUNS; run += RUNS_TOGETHER) {
                const int first = turn * WARPS_DEEP * LINE_ELEMENTS + run * RUN_CODES;
                Decoded weights;
#pragma unroll
                for (int i = 0; i < RUNS_TOGETHER * STRIPS; i++)
                    reader.decode(i % STRIPS, first + i / STRIPS * RUN_CODES,
                                  weights[i % STRIPS] + i / STRIPS * 2);
                if (run == 0)
                    wait_for_phase(barriers().left.full[slot], lap.parity);
                multiply_runs(weights, left + 4 * run, sums);
                if (run == 0 && (turn > 0 || earlier >= 0))
                    barriers().left.release(earlier);
            }
            earlier = slot;
            lap.advance();
        }
        barriers().weights.release(stage.slot);
        if constexpr (REFILLS_TERMS)
            barriers().terms.release(terms.slot);
        stage.advance();
        terms.advance();
        turns -= STAGE_TURNS;
    } while (turns > 0);
    wait_for_products<0>();
    pin_fragments(sums);
}

// The threads that have multiplied call `finish` with their sums.
template <class Finish>
INLINE void multiply(const Kernel &kernel, const TensorMaps &maps, const Place &place,
                     Finish finish) {
    if (threadIdx.x == MULTIPLIERS + WARP) {
        prefetch_map(maps.right);
        barriers().weights.make(1, MULTIPLIERS / WARP);
        if constexpr (REFILLS_TERMS)
            barriers().terms.make(SCALING_WARPS, MULTIPLIERS / WARP);
        barriers().left.make(1, WARPS_ACROSS);
        make_barrier(barriers().first_terms, 1);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    if (warp_number() < MULTIPLIERS / WARP) {
        claim_registers<CONSUMER_REGISTERS>();
        if constexpr (!RIGHT_IS_CONSTANT)
            wait_for_inputs();
        fetch_scalings<MULTIPLIERS, TERM_STAGES>(kernel, place, 0, 0, threadIdx.x);
        meet<MULTIPLIERS>(MULTIPLIERS_BARRIER);
        if (threadIdx.x == 0)
            arrive(barriers().first_terms);
        wait_for_inputs();
        Fragments sums = {};
        consume(place, sums);
        finish(sums);
    } else {
        keep_registers<PRODUCER_REGISTERS>();
        produce(kernel, maps, place);
    }
}
