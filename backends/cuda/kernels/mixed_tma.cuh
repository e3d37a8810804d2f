// A mixed GEMM's main loop on Hopper. Of the last warps, one has TMA fetch the left operand, one
// the codes, and two refill the scalings, if need be. The others decode and multiply.
//
// A load takes microseconds while DRAM is busy, so the multipliers fill the whole ring of scalings
// at once to begin with. Its barriers are thus a lap ahead.

constexpr int SCALING_WARPS = TILE_COLUMNS > 128 ? 2 : 1; // that share a stage
constexpr int SCALING_TEAMS = 2 / SCALING_WARPS;
constexpr int EARLY_LINES = 384; // of codes

// Each barrier of the left operand's ring is for SLOT_K_TILES of its k-tiles.
constexpr int LEFT_SLOTS = LEFT_STAGES / SLOT_K_TILES;
constexpr int SLOT_TURNS = SLOT_K_TILES / WARPS_DEEP;

struct Barriers {
    Ring<STAGES> weights;
    Ring<LEFT_SLOTS> left;
    Ring<TERM_STAGES> terms;
    unsigned long long first_terms;
};

INLINE Barriers &barriers() {
    return *(Barriers *)(tile_memory + BARRIER_OFFSET);
}

INLINE void produce_left(const TensorMap &map, const Place &place) {
    Cursor<LEFT_SLOTS> cursor;
    prefetch_map(map);
    wait_for_inputs();
#pragma unroll 1
    for (int first = 0; first < place.k_tile_count; first += SLOT_K_TILES) {
        unsigned long long &full = barriers().left.full[cursor.slot];
        barriers().left.wait_until_free(cursor);
        arrive_expecting(full, SLOT_K_TILES * LEFT_BYTES);
#pragma unroll
        for (int i = 0; i < SLOT_K_TILES; i++)
            copy_rows(left_k_tile(cursor.slot * SLOT_K_TILES + i), map,
                      (place.first_k_tile + first + i) * LINE_ELEMENTS, place.row,
                      LEFT_HAS_BATCHES ? place.batch : 0, full);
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

#if USES_WGMMA

INLINE void pin_fragments(Fragments &sums) {
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++)
        pin_sums(sums[strip]);
}

// Decodes some runs while the tensor cores multiply the ones before. It calls `await_left` before
// it needs the k-tile, and `when_started` once all earlier products have ended.
template <class Await, class Started>
INLINE void multiply_turn(const StageReader &reader, int k_tile, Fragments &sums, Await await_left,
                          Started when_started) {
    const unsigned left = chunk_number(left_k_tile(0)) + k_tile * (LEFT_BYTES / CHUNK_BYTES);
#pragma unroll
    for (int run = 0; run < K_TILE_RUNS; run += RUNS_TOGETHER) {
        unsigned weights[STRIPS][2 * RUNS_TOGETHER][4];
#pragma unroll
        for (int i = 0; i < RUNS_TOGETHER * STRIPS; i++)
            reader.decode(i % STRIPS, (run + i / STRIPS) * RUN_CODES,
                          weights[i % STRIPS] + i / STRIPS * 2);
        if (run == 0)
            await_left();
        begin_products();
#pragma unroll
        for (int i = 0; i < 2 * RUNS_TOGETHER * STRIPS; i++)
            wgmma_weights(sums[i % STRIPS], weights[i % STRIPS][i / STRIPS],
                          describe_tile(left + 4 * run + i / STRIPS * 2), true);
        commit_products();
        wait_for_products<1>();
        if (run == 0)
            when_started();
    }
}

INLINE void finish_products(Fragments &sums) {
    wait_for_products<0>();
    pin_fragments(sums);
}

#else

INLINE void pin_fragments(Fragments &) {
}

template <class Await, class Started>
INLINE void multiply_turn(const StageReader &reader, int k_tile, Fragments &sums, Await await_left,
                          Started when_started) {
    when_started();
    await_left();
    multiply_k_tile(reader, {left_k_tile(k_tile)}, sums);
}

INLINE void finish_products(Fragments &) {
}

#endif

INLINE void consume(const Place &place, Fragments &sums) {
    const int depth = warp_depth();
    Cursor<STAGES> stage;
    Cursor<LEFT_SLOTS> left;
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
            const bool starts_slot = turn % SLOT_TURNS == 0;
            const auto await_left = [&] {
                if (starts_slot)
                    barriers().left.wait_until_full(left);
            };
            const auto release_earlier = [&] {
                if (starts_slot && (turn > 0 || earlier >= 0))
                    barriers().left.release(earlier);
            };
            multiply_turn(reader.further(turn * WARPS_DEEP * LINE_ELEMENTS),
                          left.slot * SLOT_K_TILES + turn % SLOT_TURNS * WARPS_DEEP + depth, sums,
                          await_left, release_earlier);
            if ((turn + 1) % SLOT_TURNS == 0) {
                earlier = left.slot;
                left.advance();
            }
        }
        barriers().weights.release(stage.slot);
        if constexpr (REFILLS_TERMS)
            barriers().terms.release(terms.slot);
        stage.advance();
        terms.advance();
        turns -= STAGE_TURNS;
    } while (turns > 0);
    finish_products(sums);
}

// The threads that have multiplied call `finish` with their sums.
template <class Finish>
INLINE void multiply(const Kernel &kernel, const Arguments &arguments, const TensorMaps &maps,
                     const Place &place, Finish finish) {
    if (threadIdx.x == MULTIPLIERS + WARP) {
        prefetch_map(maps.right);
        barriers().weights.make(1, MULTIPLIERS / WARP);
        if constexpr (REFILLS_TERMS)
            barriers().terms.make(SCALING_WARPS, MULTIPLIERS / WARP);
        barriers().left.make(1, MULTIPLIERS / WARP);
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
        prefetch_shares(arguments.later_cache,
                        MULTIPLIERS); // behind its copies of the left operand

        // DRAM would idle from the last codes until the next kernel has started.
        if (PREFETCHES_AT_END && threadIdx.x == MULTIPLIERS + WARP) {
            Cursor<STAGES> last;
            last.skip(count_stages(place) - 1);
            barriers().weights.wait_until_full(last);
            wait_for_inputs();
            prefetch_shares(arguments.later_weights, threadIdx.x);
        }
    }
}
