// A GEMV's left operand, and its products with the weights that a lane holds: see gemv.cu.

constexpr int WARPS = THREADS / 32 - SLOTS; // that multiply
constexpr int STEP_CHUNKS = 4 * RUN_CHUNKS;
constexpr int STEPS = (DEPTH + STEP_CHUNKS * CHUNK - 1) / (STEP_CHUNKS * CHUNK);
constexpr int ROUNDS = (STEPS + WARPS_DEEP * ROUND_STEPS - 1) / (WARPS_DEEP * ROUND_STEPS);
constexpr int BLOCK_COLUMNS = 16 * TILES * WARPS / WARPS_DEEP;
constexpr int ROW_THREADS = WARPS / MOST_ROWS * 32;

// Four spare chunks put two rows in different banks.
constexpr int LEFT_PITCH = (STEPS * STEP_CHUNKS + 7) / 8 * 8 + 4;

struct alignas(16) Shared {
    uint4 left[MOST_ROWS][LEFT_PITCH];
    uint4 zeros[SCALES_SUMS ? STEP_CHUNKS : 1];
    float sums[2][WARPS_DEEP][MOST_ROWS][BLOCK_COLUMNS + 4];
    float folds[FOLDS > 0 ? FOLDS : 1][WARPS];
};

INLINE Shared &shared() {
    return *(Shared *)tile_memory;
}

INLINE void meet_multipliers() {
    asm volatile("bar.sync %0, %1;" ::"n"(SLOTS > 0), "n"(WARPS * WARP) : "memory");
}

INLINE int warp_depth() {
    return WARPS_DEEP == WARPS ? threadIdx.x / 32 : threadIdx.x / 32 % WARPS_DEEP;
}

// The lane's column among the block's, in a half of one of the warp's tiles.
INLINE int lane_column(int half) {
    const int first = WARPS_DEEP == WARPS ? 0 : threadIdx.x / 32 / WARPS_DEEP * 16 * TILES;
    return first + 8 * half + threadIdx.x % 32 / 4;
}

INLINE int step_in_depth(int round, int step) {
    return (round * WARPS_DEEP + warp_depth()) * ROUND_STEPS + step;
}

struct DecodedRun {
    uint4 chunks[RUN_CHUNKS];
};

INLINE uint4 decode_chunk(const DecodedRun &run, int chunk) {
    return run.chunks[chunk];
}

#if HAS_CODES
constexpr bool LEFT_IS_INTERLEAVED = GROUPS_ARE_INTERLEAVED;
constexpr bool LEFT_IS_SHUFFLED = GROUPS_ARE_INTERLEAVED && CODES_ARE_SHUFFLED;
typedef Choose<(SLOTS > 0), PackedRun, DecodedRun>::Type Run;
#else
constexpr bool LEFT_IS_INTERLEAVED = false;
constexpr bool LEFT_IS_SHUFFLED = false;
typedef DecodedRun Run;
#endif

// What a lane holds of a step: for each tile, of its columns lane / 4 and lane / 4 + 8.
typedef Run Step[2 * TILES];

// ---- The left operand ----

// For a short row, each of its warps computes the folds, which costs less than a barrier would.
template <Fold FOLD> INLINE float fold_row(float share, int number) {
    share = fold_warp<FOLD>(share);
    if constexpr (FOLD_THREADS > WARP) {
        const int row = threadIdx.x / ROW_THREADS;
        const float *shares = shared().folds[number] + row * (ROW_THREADS / WARP);
        shared().folds[number][threadIdx.x / WARP] = share;
        asm volatile("bar.sync %0, %1;" ::"r"(MOST_ROWS == 1 ? 2 : 2 + row), "n"(ROW_THREADS)
                     : "memory");
        share = shares[0];
#pragma unroll
        for (int warp = 1; warp < ROW_THREADS / WARP; warp++)
            share = combine<FOLD>(share, shares[warp]);
    }
    return share;
}

// Within a step, the left operand is kept in the order in which the lanes get their weights.
INLINE void store_left(int row, unsigned chunk, const float (&values)[CHUNK]) {
    uint4 *run =
        shared().left[row] + chunk / STEP_CHUNKS * STEP_CHUNKS + chunk % STEP_CHUNKS / RUN_CHUNKS;
    if constexpr (LEFT_IS_SHUFFLED) {
#pragma unroll
        for (int i = 0; i < CHUNK; i += 2)
            ((unsigned *)&run[2 * i])[chunk % RUN_CHUNKS] = pack_operands(values[i], values[i + 1]);
    } else {
        float ordered[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            ordered[i] = values[LEFT_IS_INTERLEAVED ? i / 2 + i % 2 * 4 : i];
        store_chunk((char *)&run[chunk % RUN_CHUNKS * 4], ordered);
    }
}

INLINE void compute_left(const Kernel &kernel) {
    constexpr int CHUNKS = STEPS * STEP_CHUNKS;
    constexpr int GROUPS = CHUNK / LEFT_LANES;
    const int row = threadIdx.x / ROW_THREADS;
    if (SCALES_SUMS && threadIdx.x < STEP_CHUNKS)
        shared().zeros[threadIdx.x] = {};
    if (row >= kernel.rows())
        return;
    float folds[FOLDS > 0 ? FOLDS : 1];
    kernel.compute_folds(row, threadIdx.x % FOLD_THREADS, folds);
#pragma unroll 4
    for (int chunk = threadIdx.x % ROW_THREADS; chunk < CHUNKS; chunk += ROW_THREADS) {
        float values[CHUNK] = {};
#pragma unroll
        for (int i = 0; i < GROUPS; i++) {
            const int group = chunk * GROUPS + i;
            if (CHUNKS * CHUNK == DEPTH || group * LEFT_LANES < DEPTH)
                kernel.left(row, group, folds, values + i * LEFT_LANES);
        }
        store_left(row, chunk, values);
    }
}

// ---- Products ----

#if OPERAND == OPERAND_F32 || SCALES_SUMS

// Each lane has the sums of its own runs.
typedef float Sums[2 * TILES][MOST_ROWS];

#if SCALES_SUMS

// Two rows leave room in a product to keep apart the four runs of a step: places 2 t and 2 t + 1
// have the rows along lane t's run, and zeros elsewhere. So the lane gets the sums of its own run,
// and scales those rather than each weight.
INLINE void multiply_runs(const Kernel &kernel, const Step &runs, int step, Sums &sums) {
    const int lane = threadIdx.x % 32;
    const int row = lane / 4 % 2;
    const uint4 *left = lane / 8 == lane % 4 && row < kernel.rows()
                            ? shared().left[row] + step * STEP_CHUNKS + lane % 4
                            : shared().zeros;
    float parts[TILES][4] = {};
#pragma unroll
    for (int i = 0; i < RUN_CHUNKS; i++) {
        const uint4 inputs = left[4 * i];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            unsigned upper[4], lower[4];
            find_levels_of_group(runs[2 * tile], i, upper);
            find_levels_of_group(runs[2 * tile + 1], i, lower);
            multiply_fragment(parts[tile], {upper[0], lower[0], upper[1], lower[1]}, inputs.x,
                              inputs.y);
            multiply_fragment(parts[tile], {upper[2], lower[2], upper[3], lower[3]}, inputs.z,
                              inputs.w);
        }
    }
#pragma unroll
    for (int i = 0; i < 2 * TILES * MOST_ROWS; i++) {
        const int half = i / MOST_ROWS;
        float &sum = sums[half][i % MOST_ROWS];
        sum = __fmaf_rn(parts[half / 2][half % 2 * 2 + i % MOST_ROWS],
                        factor_of(runs[half].scalings[0]), sum);
    }
}

#else

// So few rows of float32 are quicker without the tensor cores, which would need them split.
INLINE void multiply_runs(const Kernel &kernel, const Step &runs, int step, Sums &sums) {
#pragma unroll
    for (int i = 0; i < RUN_CHUNKS; i++) {
        Sums4 weights[2 * TILES];
#pragma unroll
        for (int half = 0; half < 2 * TILES; half++)
            weights[half] = bit_cast<Sums4>(decode_chunk(runs[half], i));
#pragma unroll
        for (int row = 0; row < MOST_ROWS && row < kernel.rows(); row++) {
            const Sums4 inputs =
                bit_cast<Sums4>(shared().left[row][step * STEP_CHUNKS + 4 * i + threadIdx.x % 4]);
#pragma unroll
            for (int j = 0; j < 8 * TILES; j++)
                sums[j / 4][row] =
                    multiply_add(weights[j / 4].at[j % 4], inputs.at[j % 4], sums[j / 4][row]);
        }
    }
}

#endif

INLINE void share_sums(const Sums &sums, int turn) {
#pragma unroll
    for (int i = 0; i < 2 * TILES * MOST_ROWS; i++) {
        float sum = sums[i / MOST_ROWS][i % MOST_ROWS];
        sum += __shfl_xor_sync(WHOLE_WARP, sum, 1);
        sum += __shfl_xor_sync(WHOLE_WARP, sum, 2);
        shared().sums[turn][warp_depth()][i % MOST_ROWS][lane_column(i / MOST_ROWS)] = sum;
    }
}

#else

// Two sets of sums halve the chain of dependent products.
typedef float Sums[TILES][2][4];

INLINE void multiply_runs(const Kernel &kernel, const Step &runs, int step, Sums &sums) {
    const int lane = threadIdx.x % 32;
    const uint4 *left = shared().left[min((index_t)(lane / 4), kernel.rows() - 1)] + lane % 4;
#pragma unroll
    for (int i = 0; i < RUN_CHUNKS; i++) {
        const uint4 inputs = left[step * STEP_CHUNKS + 4 * i];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            const uint4 upper = decode_chunk(runs[2 * tile], i);
            const uint4 lower = decode_chunk(runs[2 * tile + 1], i);
            multiply_fragment(sums[tile][0], {upper.x, lower.x, upper.y, lower.y}, inputs.x,
                              inputs.y);
            multiply_fragment(sums[tile][1], {upper.z, lower.z, upper.w, lower.w}, inputs.z,
                              inputs.w);
        }
    }
}

INLINE void share_sums(const Sums &sums, int turn) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++) {
        const int row = 2 * (lane % 4) + i % 2;
        if (row < MOST_ROWS)
            shared().sums[turn][warp_depth()][row][lane_column(i / 2)] =
                sums[i / 4][0][i % 4] + sums[i / 4][1][i % 4];
    }
}

#endif

// A warp has no step beyond the depth.
INLINE bool has_step(int round, int step) {
    return STEPS == ROUNDS * WARPS_DEEP * ROUND_STEPS || step_in_depth(round, step) < STEPS;
}

// A surplus column repeats the last.
INLINE index_t column_at(const Kernel &kernel, index_t first_column, int line) {
    return min(first_column + line, kernel.columns() - 1);
}
