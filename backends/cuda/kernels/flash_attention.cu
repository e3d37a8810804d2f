// Attention of many queries on Hopper. Each block stays on its SM and takes one tile of queries
// after another. One warp group fetches; each of the others has 64 of the queries, and where
// OVERLAPS, computes a tile's softmax while the tensor cores still add the tile before it.

typedef float Sums[PADDED_WIDTH / 8][4];

// Two fragments of scores are laid out just as a left operand in registers.
struct Weights {
    unsigned steps[TILE_KEYS / 16][4];

    INLINE void pack(const Scores &scores) {
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 4; i++) {
            const float *pair = &scores[i / 2][i % 2 * 2];
            steps[i / 4][i % 4] = pack_operands(pair[0], pair[1]);
            asm volatile("" : "+r"(steps[i / 4][i % 4])::"memory");
        }
    }
};

INLINE void start_scores(unsigned own_queries, Cursor<STAGES> at, Scores &scores) {
    const KeyTile keys = {shared().keys[at.slot]};
#pragma unroll
    for (int step = 0; step < PADDED_DEPTH / 16; step++) {
        const unsigned offset = step / 4 * (QueryTile::PANEL_BYTES / CHUNK_BYTES) + step % 4 * 2;
        wgmma_scores(scores, describe_tile(own_queries + offset),
                     describe_tile(keys.step_start(step)), step > 0);
    }
    commit_products();
}

INLINE void start_values(const Weights &weights, Cursor<STAGES> at, Sums &sums) {
    const unsigned values = chunk_number(shared().values[at.slot]);
#pragma unroll
    for (int step = 0; step < TILE_KEYS / 16; step++)
        wgmma_values(sums, weights.steps[step],
                     describe_tile<1024, ValueTile::PANEL_BYTES>(values + step * 16 * 8), true);
    commit_products();
}

INLINE void rescale(const Softmax &softmax, Sums &sums) {
    if (!softmax.has_moved ||
        !__any_sync(WHOLE_WARP, softmax.rescales[0] != 1.0f || softmax.rescales[1] != 1.0f))
        return;
#pragma unroll
    for (int i = 0; i < PADDED_WIDTH / 2; i++)
        sums[i / 4][i % 4] *= softmax.rescales[i % 4 / 2];
}

// The four lanes of a query swap pairs of channels, until each has RUN neighbours.
template <int RUN> INLINE void gather_run(float (&run)[RUN]) {
#pragma unroll
    for (int bit = 1; bit < RUN / 2; bit *= 2) {
        const bool is_upper = threadIdx.x & bit;
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            if (i & 2 * bit)
                continue;
            const float got =
                __shfl_xor_sync(WHOLE_WARP, is_upper ? run[i] : run[i + 2 * bit], bit);
            run[i] = is_upper ? got : run[i];
            run[i + 2 * bit] = is_upper ? run[i + 2 * bit] : got;
        }
    }
}

INLINE void store_sums(const Kernel &kernel, index_t batch, index_t first_query, index_t end_query,
                       const Softmax &softmax, const Sums &sums) {
    constexpr int RUN = RESULT_LANES < 2 ? 2 : RESULT_LANES;
    const int member = threadIdx.x % 4;
    const int own_column = member % (RUN / 2) * 8 + member / (RUN / 2) * RUN;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const index_t query = first_query + (int)(threadIdx.x % WARP / 4) + 8 * half;
        const float inverse = softmax.inverse_total(half);
#pragma unroll
        for (int first = 0; first < WIDTH; first += 4 * RUN) {
            float run[RUN];
#pragma unroll
            for (int i = 0; i < RUN; i++)
                run[i] = sums[first / 8 + i / 2][2 * half + i % 2] * inverse;
            gather_run(run);
#pragma unroll
            for (int i = 0; i < RUN; i += RESULT_LANES) {
                const unsigned column = first + own_column + i;
                if (query >= end_query || (first + 4 * RUN > WIDTH && column >= WIDTH))
                    continue;
                float sides[SIDE_INPUTS > 0 ? SIDE_INPUTS : 1];
                kernel.fetch_side_inputs(batch, query, column / RESULT_LANES, sides);
                kernel.store_results(batch, query, column / RESULT_LANES, run + i, sides);
            }
        }
    }
}

// Three groups start their products in turn, or they would all want the same units at once.
constexpr bool TAKES_TURNS = GROUPS > 2;

INLINE void wait_for_turn() {
    if constexpr (TAKES_TURNS)
        meet<2 * GROUP_THREADS>(FIRST_TURN + threadIdx.x / GROUP_THREADS);
}

INLINE void end_turn() {
    if constexpr (TAKES_TURNS)
        pass_by<2 * GROUP_THREADS>(FIRST_TURN + (threadIdx.x / GROUP_THREADS + 1) % GROUPS);
}

INLINE void consume(const Kernel &kernel) {
    if (warp_number() / 4 == GROUPS - 1)
        end_turn();
    Shared &memory = shared();
    const int group = warp_number() / 4;
    Cursor<QUERY_STAGES> queries;
    Cursor<STAGES> keys;
    Cursor<STAGES> values;
#pragma unroll 1
    for (;; queries.advance()) {
        memory.query_ring.wait_until_full(queries);
        const Work work = memory.work[queries.slot];
        const int key_tiles = __shfl_sync(WHOLE_WARP, work.key_tiles, 0);
        if (key_tiles == 0)
            return;
        const index_t first_query = work.first_query + 16 * warp_number();
        const unsigned own_queries = chunk_number(memory.queries[queries.slot]) + group * 64 * 8;
        Softmax softmax(kernel, work.batch, first_query);
        Sums sums = {};
        Weights weights;
        const auto finish_scores = [&](Scores &scores, int tile) {
            pin_sums(scores);
            memory.key_ring.release(keys.slot);
            keys.advance();
            if (tile == key_tiles - 1)
                memory.query_ring.release(queries.slot);
            softmax.weigh(scores, work.first_key + tile * TILE_KEYS);
        };
        const auto finish_values = [&] {
            wait_for_products<0>();
            pin_sums(sums);
            memory.value_ring.release(values.slot);
            values.advance();
        };
        const auto add_values = [&] {
            memory.value_ring.wait_until_full(values);
            pin_sums(sums);
            begin_products();
            start_values(weights, values, sums);
            finish_values();
        };
        const auto weigh_alone = [&](int tile) {
            Scores scores;
            memory.key_ring.wait_until_full(keys);
            wait_for_turn();
            begin_products();
            start_scores(own_queries, keys, scores);
            end_turn();
            wait_for_products<0>();
            finish_scores(scores, tile);
            weights.pack(scores);
        };
        if constexpr (OVERLAPS) {
            weigh_alone(0);
#pragma unroll 1
            for (int tile = 1; tile < key_tiles; tile++) {
                Scores scores;
                memory.key_ring.wait_until_full(keys);
                memory.value_ring.wait_until_full(values);
                pin_sums(sums);
                wait_for_turn();
                begin_products();
                start_scores(own_queries, keys, scores);
                start_values(weights, values, sums);
                end_turn();
                wait_for_products<1>();
                finish_scores(scores, tile);
                pin_sums(scores);
                finish_values();
                rescale(softmax, sums);
                weights.pack(scores);
            }
            add_values();
        } else {
            int tile = 0;
#pragma unroll 1
            do {
                weigh_alone(tile);
                rescale(softmax, sums);
                add_values();
            } while (++tile < key_tiles);
        }
        store_sums(kernel, work.batch, first_query, work.end_query, softmax, sums);
    }
}

KERNEL_ENTRY(BLOCKS_PER_SM)(const Arguments arguments, const __grid_constant__ TensorMaps maps) {
    launch_dependents();
    if (USES_TMA && threadIdx.x == CONSUMERS) {
        prefetch_map(maps.left);
        prefetch_map(maps.right);
    }
    const Kernel kernel(arguments);
    if (threadIdx.x == 0) {
        shared().query_ring.make(arrivals_of(GROUP_THREADS, QUERIES_LANES != DIRECT) + 1,
                                 CONSUMERS / WARP);
        shared().key_ring.make(arrivals_of(GROUP_THREADS, stores_keys(KEYS_LANES)),
                               CONSUMERS / WARP);
        shared().value_ring.make(arrivals_of(GROUP_THREADS, stores_keys(VALUES_LANES)),
                                 CONSUMERS / WARP);
        publish_tiles();
    }
    __syncthreads();
    wait_for_inputs();
    if (warp_number() < CONSUMERS / WARP) {
        claim_registers<CONSUMER_REGISTERS>();
        consume(kernel);
    } else {
        keep_registers<PRODUCER_REGISTERS>();
        produce(kernel, maps, (unsigned *)arguments.buffers[SCRATCH_SLOT]);
    }
}
