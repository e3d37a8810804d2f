// A matmul of up to 8 rows with constant weights, as in decoding: its time is that of reading the
// weights once. Each block computes the whole left operand into shared memory, norms included.
// Its warps then share the depth of 16 * TILES columns at a time, with the weights going straight
// from memory to registers, where the tensor cores take them as their 16-row operand.
//
// A lane loads a *run* of neighbouring weights, and the four lanes of a column make a *step*. The
// order of a sum is free, so the left operand is simply read in the same order.

constexpr int WARPS = THREADS / 32;
constexpr int STEP_CHUNKS = 4 * RUN_CHUNKS;
constexpr int STEPS = (DEPTH + STEP_CHUNKS * CHUNK - 1) / (STEP_CHUNKS * CHUNK);
constexpr int ROUNDS = (STEPS + WARPS * ROUND_STEPS - 1) / (WARPS * ROUND_STEPS);
constexpr int BLOCK_COLUMNS = 16 * TILES;

// Four spare chunks put two rows in different banks.
constexpr int LEFT_PITCH = (STEPS * STEP_CHUNKS + 7) / 8 * 8 + 4;

struct Shared {
    uint4 left[MOST_ROWS][LEFT_PITCH];
    float sums[2][WARPS][MOST_ROWS][BLOCK_COLUMNS + 4];
};

INLINE Shared &shared() {
    return *(Shared *)tile_memory;
}

struct Run {
    uint4 chunks[RUN_CHUNKS];
};

// What a lane holds for one round: for each tile, of its columns lane / 4 and lane / 4 + 8.
struct Weights {
    Run runs[TILES][ROUND_STEPS][2];
};

#if WEIGHTS_ARE_INT4

constexpr bool DECODES_WEIGHTS = true;

INLINE Run load_run(const Kernel &kernel, index_t column, index_t run) {
    Run result;
    expand_run(load_packed_run(kernel, kernel.own_batch(), column, run), result.chunks);
    return result;
}

INLINE void store_left(uint4 &to, const float (&at)[CHUNK]) {
    if constexpr (LEVELS_ARE_IN_ORDER)
        store_chunk((char *)&to, at);
    else
        store_chunk((char *)&to, {at[0], at[4], at[1], at[5], at[2], at[6], at[3], at[7]});
}

#else

constexpr bool DECODES_WEIGHTS = RIGHT_LANES != DIRECT;

template <auto METHOD = &Kernel::right>
INLINE Run load_run(const Kernel &kernel, index_t column, index_t run) {
    Run result = {};
    if constexpr (RIGHT_LANES == DIRECT) {
        bool is_present;
        const void *from = (kernel.*METHOD)(kernel.own_batch(), column, run, is_present);
        if (is_present)
            result.chunks[0] = bit_cast<uint4>(load_words<Path::EARLY, CHUNK_BYTES>(from));
    } else {
        fetch_chunk<METHOD, RIGHT_LANES>(kernel, (char *)result.chunks, kernel.own_batch(), column,
                                         run, DEPTH, true);
    }
    return result;
}

INLINE void store_left(uint4 &to, const float (&at)[CHUNK]) {
    store_chunk((char *)&to, at);
}

#endif

INLINE int first_step(int round) {
    return (round * WARPS + threadIdx.x / 32) * ROUND_STEPS;
}

// A surplus column repeats the last.
INLINE void load_weights(const Kernel &kernel, index_t first_column, int round, Weights &weights) {
    constexpr bool FILLS_ROUNDS = ROUNDS * WARPS * ROUND_STEPS * STEP_CHUNKS * CHUNK == DEPTH;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2 * TILES; half++) {
        const index_t column = min(first_column + 8 * half + lane / 4, kernel.columns() - 1);
#pragma unroll
        for (int step = 0; step < ROUND_STEPS; step++) {
            const int run = 4 * (first_step(round) + step) + lane % 4;
            const bool exists = FILLS_ROUNDS || run * RUN_CHUNKS * CHUNK < DEPTH;
            weights.runs[half / 2][step][half % 2] = exists ? load_run(kernel, column, run) : Run{};
        }
    }
}

// The assembler moves the wait ahead of read-only loads and of arithmetic, unless it depends on
// them. Weights that need no decoding are loaded early, and may arrive along with the inputs.
INLINE void wait_after_decoding(const Weights &weights) {
#if GPU_ARCH >= 90
    if constexpr (DECODES_WEIGHTS) {
        const unsigned *words = (const unsigned *)&weights;
        unsigned digest = 0;
#pragma unroll
        for (int i = 0; i < sizeof(Weights) / sizeof(unsigned); i++)
            digest ^= words[i];
        asm volatile("{ .reg .pred odd; setp.eq.u32 odd, %0, 0x9e3779b9;\n"
                     "@!odd bra DECODED; nanosleep.u32 0; DECODED: }" ::"r"(digest)
                     : "memory");
    }
#endif
    wait_for_inputs();
}

// The warps that share a row each compute its folds, which costs less than a barrier would.
INLINE void compute_left(const Kernel &kernel) {
    constexpr int ROW_THREADS = WARPS / MOST_ROWS * 32;
    constexpr int CHUNKS = STEPS * STEP_CHUNKS;
    constexpr int GROUPS = CHUNK / LEFT_LANES;
    const int row = threadIdx.x / ROW_THREADS;
    if (row >= kernel.rows())
        return;
    float folds[FOLDS > 0 ? FOLDS : 1];
    kernel.compute_folds(row, threadIdx.x % 32, folds);
#pragma unroll 4
    for (int chunk = threadIdx.x % ROW_THREADS; chunk < CHUNKS; chunk += ROW_THREADS) {
        float values[CHUNK] = {};
#pragma unroll
        for (int i = 0; i < GROUPS; i++) {
            const int group = chunk * GROUPS + i;
            if (CHUNKS * CHUNK == DEPTH || group * LEFT_LANES < DEPTH)
                kernel.left(row, group, folds, values + i * LEFT_LANES);
        }
        // Within a step, chunks are kept in the order in which the lanes read them.
        const int place = chunk % RUN_CHUNKS * 4 + chunk % STEP_CHUNKS / RUN_CHUNKS;
        store_left(shared().left[row][chunk / STEP_CHUNKS * STEP_CHUNKS + place], values);
    }
}

// Two sets of sums halve the chain of dependent products.
typedef float Sums[TILES][2][4];

INLINE void multiply(const Kernel &kernel, const Weights &weights, int round, Sums &sums) {
    const int lane = threadIdx.x % 32;
    const uint4 *left = shared().left[min((index_t)(lane / 4), kernel.rows() - 1)] + lane % 4;
#pragma unroll
    for (int step = 0; step < ROUND_STEPS; step++) {
        if (STEPS != ROUNDS * WARPS * ROUND_STEPS && first_step(round) + step >= STEPS)
            break;
#pragma unroll
        for (int i = 0; i < RUN_CHUNKS; i++) {
            const uint4 inputs = left[(first_step(round) + step) * STEP_CHUNKS + 4 * i];
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                const uint4 &upper = weights.runs[tile][step][0].chunks[i];
                const uint4 &lower = weights.runs[tile][step][1].chunks[i];
                multiply_fragment(sums[tile][0], {upper.x, lower.x, upper.y, lower.y}, inputs.x,
                                  inputs.y);
                multiply_fragment(sums[tile][1], {upper.z, lower.z, upper.w, lower.w}, inputs.z,
                                  inputs.w);
            }
        }
    }
}

INLINE void share_sums(const Sums &sums, int turn) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++) {
        const int row = 2 * (lane % 4) + i % 2;
        const int column = 8 * (i / 2) + lane / 4;
        if (row < MOST_ROWS)
            shared().sums[turn][threadIdx.x / 32][row][column] =
                sums[i / 4][0][i % 4] + sums[i / 4][1][i % 4];
    }
}

KERNEL_ENTRY(BLOCKS_PER_SM)(const Arguments arguments) {
    launch_dependents();
    const Kernel kernel(arguments);
    if (kernel.own_batch() >= kernel.batches())
        return;
    const int row = threadIdx.x * RESULT_LANES / BLOCK_COLUMNS;
    const int own_column = threadIdx.x * RESULT_LANES % BLOCK_COLUMNS;
    index_t first_column = (index_t)blockIdx.x * BLOCK_COLUMNS;
    const auto group = [&] { return plain_div<index_t>(first_column + own_column, RESULT_LANES); };
    const auto finishes = [&] {
        return row < kernel.rows() && first_column + own_column < kernel.columns();
    };

    Weights weights;
    kernel.prefetch_constants();
    load_weights(kernel, first_column, 0, weights);
    prefetch_shares(arguments.later_weights);
    wait_after_decoding(weights);

    float sides[SIDE_INPUTS > 0 ? SIDE_INPUTS : 1];
    if (finishes())
        kernel.fetch_side_inputs(kernel.own_batch(), row, group(), sides);
    compute_left(kernel);
    __syncthreads();

#pragma unroll 1
    for (int turn = 0;; turn ^= 1) {
        Sums sums = {};
        multiply(kernel, weights, 0, sums);
#pragma unroll 1
        for (int round = 1; round < ROUNDS; round++) {
            load_weights(kernel, first_column, round, weights);
            multiply(kernel, weights, round, sums);
        }
        share_sums(sums, turn);
        __syncthreads();
        if (finishes()) {
            float totals[RESULT_LANES] = {};
#pragma unroll
            for (int warp = 0; warp < WARPS; warp++) {
#pragma unroll
                for (int lane = 0; lane < RESULT_LANES; lane++)
                    totals[lane] += shared().sums[turn][warp][row][own_column + lane];
            }
            kernel.store_results(kernel.own_batch(), row, group(), totals, sides);
        }

        first_column += (index_t)gridDim.x * BLOCK_COLUMNS;
        if (first_column >= kernel.columns())
            break;
        load_weights(kernel, first_column, 0, weights);
        if (finishes())
            kernel.fetch_side_inputs(kernel.own_batch(), row, group(), sides);
    }
}
