// A mixed GEMM's main loop in which every warp both fetches and multiplies, with a barrier for each
// turn of the k-tiles. It takes any left operand, and float32.

constexpr int TURN_SLOTS = LEFT_STAGES / WARPS_DEEP;
constexpr int TURNS_AHEAD = TURN_SLOTS - 1;

// Stages are fetched further ahead than k-tiles, so that they have come when those have.
static_assert((STAGES - 1) * STAGE_TURNS >= TURNS_AHEAD);

struct TensorMaps {};

INLINE void fetch_stage(const Kernel &kernel, const Place &place, int stage) {
    if (stage >= count_stages(place))
        return;
    const SwizzledTile tile = {stage_codes(stage % STAGES)};
    const int chunk = threadIdx.x % LINE_CHUNKS;
    const int byte = (first_stage(place) + stage) * LINE_BYTES + chunk * CHUNK_BYTES;
#pragma unroll
    for (int first = 0; first < TILE_COLUMNS; first += THREADS / LINE_CHUNKS) {
        const int line = first + threadIdx.x / LINE_CHUNKS;
        const char *codes = kernel.codes(place.batch, column_at(kernel, place, line));
        if (TILE_COLUMNS * LINE_CHUNKS % THREADS == 0 || line < TILE_COLUMNS)
            copy_chunk(tile.at(line, chunk), codes + byte, byte < DEPTH / 8 * CODE_BITS);
    }
}

INLINE void fetch_turn(const Kernel &kernel, const Place &place, int turn) {
#pragma unroll 1
    for (int i = 0; i < WARPS_DEEP && turn * WARPS_DEEP < place.k_tile_count; i++)
        fetch_k_tile<&Kernel::left, LEFT_LANES, TILE_ROWS, LEFT_LINES_ARE_ADJACENT>(
            kernel, left_k_tile(turn % TURN_SLOTS * WARPS_DEEP + i), place.batch, place.row,
            kernel.rows(), (place.first_k_tile + turn * WARPS_DEEP + i) * LINE_CHUNKS);
    commit_copies();
}

#if OPERAND <= OPERAND_BF16

INLINE void multiply_k_tile(const StageReader &reader, SwizzledTile left, Fragments &sums) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int run = 0; run < K_TILE_RUNS; run++) {
        unsigned weights[STRIPS][2][4];
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            reader.decode(strip, run * RUN_CODES, weights[strip]);
#pragma unroll
        for (int j = 0; j < TILE_ROWS / 8; j++) {
            unsigned rows[4];
            load_matrices(shared_address(left.at(8 * j + lane % 8, 4 * run + lane / 8)), rows);
#pragma unroll
            for (int i = 0; i < 2 * STRIPS; i++)
                multiply_fragment(sums[i % STRIPS][j], weights[i % STRIPS][i / STRIPS],
                                  rows[i / STRIPS * 2], rows[i / STRIPS * 2 + 1]);
        }
    }
}

#else

// Small whole numbers need not be split, and their scale can multiply the sum of a run.
constexpr bool SCALES_SUMS = LEVELS_ARE_WHOLE && !HAS_OFFSETS && RUN_BLOCKS == 1;

INLINE void multiply_group(float (&sums)[4], const Operands &weights, const Operands &rows,
                           int first) {
#if OPERAND == OPERAND_SPLIT_F32
    if constexpr (SCALES_SUMS) {
        multiply_fragment(sums, weights.whole, rows.low[first], rows.low[first + 1]);
        multiply_fragment(sums, weights.whole, rows.whole[first], rows.whole[first + 1]);
        return;
    }
#endif
    multiply_operands(sums, weights, rows, first);
}

// A lane has steps 2 t and 2 t + 1 of a group where the tensor cores expect t and t + 4, in both
// operands. They add with rounding toward zero, so they are given only short sums.
INLINE void multiply_k_tile(const StageReader &reader, SwizzledTile left, Fragments &sums) {
    const int lane = threadIdx.x % WARP;
    PackedRun runs[STRIPS][2];
    Operands weights[STRIPS][4];
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++) {
        reader.read(strip, 0, runs[strip]);
#pragma unroll
        for (int group = 0; group < 4; group++) {
            const auto decode = [&](const PackedRun &run) {
                return SCALES_SUMS ? levels_of_pair(run, group, reader.own_pair())
                                   : decode_pair(run, group, reader.own_pair());
            };
            const float2 first = decode(runs[strip][0]);
            const float2 second = decode(runs[strip][1]);
            weights[strip][group] = make_operands(first.x, second.x, first.y, second.y);
        }
    }
#pragma unroll
    for (int j = 0; j < TILE_ROWS / 8; j++) {
        const auto pair_of = [&](int group) {
            return ((const float2 *)left.at(8 * j + lane / 4, 2 * group + lane % 4 / 2))[lane % 2];
        };
        float parts[STRIPS][4] = {};
#pragma unroll
        for (int group = 0; group < 4; group += 2) {
            const float2 first = pair_of(group);
            const float2 second = pair_of(group + 1);
            const Operands rows = make_operands(first.x, first.y, second.x, second.y);
#pragma unroll
            for (int i = 0; i < 2 * STRIPS; i++)
                multiply_group(parts[i % STRIPS], weights[i % STRIPS][group + i / STRIPS], rows,
                               i / STRIPS * 2);
        }
#pragma unroll
        for (int i = 0; i < 4 * STRIPS; i++) {
            const float scale = SCALES_SUMS ? runs[i / 4][i % 4 / 2].scalings[0].terms[0] : 1.0f;
            sums[i / 4][j][i % 4] = __fmaf_rn(parts[i / 4][i % 4], scale, sums[i / 4][j][i % 4]);
        }
    }
}

#endif

// Calls `finish` with the sums.
template <class Finish>
INLINE void multiply(const Kernel &kernel, const TensorMaps &, const Place &place, Finish finish) {
    if constexpr (!RIGHT_IS_CONSTANT)
        wait_for_inputs();
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++)
        fetch_stage(kernel, place, stage);
    fetch_scalings<THREADS, TERM_STAGES>(kernel, place, 0, 0, threadIdx.x);
    wait_for_inputs();
#pragma unroll 1
    for (int turn = 0; turn < TURNS_AHEAD; turn++)
        fetch_turn(kernel, place, turn);

    Fragments sums = {};
#pragma unroll 1
    for (unsigned turn = 0; turn * WARPS_DEEP < place.k_tile_count; turn++) {
        wait_for_copies<TURNS_AHEAD - 1>();
        __syncthreads();
        const unsigned stage = turn / STAGE_TURNS;
        if (turn % STAGE_TURNS == 0)
            fetch_stage(kernel, place, stage + STAGES - 1);
        fetch_turn(kernel, place, turn + TURNS_AHEAD);
        if (REFILLS_TERMS && turn % (STAGE_TURNS * TERM_STAGES) == 0 && turn > 0) {
            fetch_scalings<THREADS, TERM_STAGES>(kernel, place, stage, 0, threadIdx.x);
            __syncthreads();
        }
        const int k_tile = turn % STAGE_TURNS * WARPS_DEEP + warp_depth();
        multiply_k_tile(StageReader(stage % STAGES, stage % TERM_STAGES, k_tile * LINE_ELEMENTS),
                        {left_k_tile(turn % TURN_SLOTS * WARPS_DEEP + warp_depth())}, sums);
    }
    finish(sums);
}
