// A mixed GEMM's main loop in which every warp both fetches and multiplies, with a barrier for each
// turn of the k-tiles. It takes any left operand, on any GPU.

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

// Calls `finish` with the sums.
template <class Finish>
INLINE void multiply(const Kernel &kernel, const Arguments &, const TensorMaps &,
                     const Place &place, Finish finish) {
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
