// A matmul's block streams both operands through a ring of STAGES k-tiles in shared memory. A
// k-tile is 128 bytes of each line. PRODUCERS threads, the block's last, fill it.

constexpr int LINE_CHUNKS = 8;
constexpr int LINE_BYTES = LINE_CHUNKS * CHUNK_BYTES;
constexpr int K_TILE_BYTES = (TILE_ROWS + TILE_COLUMNS) * LINE_BYTES;
constexpr int WARP_ROWS = TILE_ROWS / WARPS_DOWN;
constexpr int WARP_COLUMNS = TILE_COLUMNS / WARPS_ACROSS;
constexpr int MULTIPLIERS = 32 * WARPS_DOWN * WARPS_ACROSS;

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
    index_t first_k_tile;
    int k_tile_count;
    int part;
};

// Returns false for a tile beyond the work that the current sizes leave.
INLINE bool find_place(const Kernel &kernel, index_t tile, Place &place) {
    const index_t tiles_down = ceil_div(kernel.rows(), TILE_ROWS);
    const index_t tiles_across = ceil_div(kernel.columns(), TILE_COLUMNS);
    if (tile >= kernel.batches() * tiles_down * tiles_across)
        return false;
    const index_t band = tile / tiles_across;
    place.batch = HAS_BATCHES ? band / tiles_down : 0;
    place.row = (band - place.batch * tiles_down) * TILE_ROWS;
    place.column = (tile - band * tiles_across) * TILE_COLUMNS;

    const index_t k_tiles = ceil_div(kernel.depth(), LINE_CHUNKS * CHUNK);
    place.part = SPLIT_K > 1 ? blockIdx.z : 0;
    place.first_k_tile = k_tiles * place.part / SPLIT_K;
    place.k_tile_count = k_tiles * (place.part + 1) / SPLIT_K - place.first_k_tile;

    // A part with no depth takes a k-tile of zeros: a loop that might not run would make the
    // compiler wait for each asynchronous product.
    if (place.k_tile_count == 0) {
        place.first_k_tile = k_tiles;
        place.k_tile_count = 1;
    }
    return true;
}

INLINE int warp_row() {
    return (unsigned)warp_number() % WARPS_DOWN * WARP_ROWS;
}

INLINE int warp_column() {
    return WARPS_ACROSS == 1 ? 0 : (unsigned)warp_number() / WARPS_DOWN * WARP_COLUMNS;
}

INLINE unsigned producer() {
    return threadIdx.x - (THREADS - PRODUCERS);
}

template <auto METHOD, int LANES, int LINES, bool LINES_ARE_ADJACENT>
INLINE void fetch_k_tile(const Kernel &kernel, char *k_tile_start, index_t batch,
                         index_t first_line, index_t line_count, index_t k_tile) {
    constexpr int CHUNKS = LINES * LINE_CHUNKS;
    const SwizzledTile tile = {k_tile_start};
#pragma unroll
    for (int first = 0; first < CHUNKS; first += PRODUCERS) {
        int line = producer() / LINE_CHUNKS;
        int chunk = producer() % LINE_CHUNKS;
        char *to = tile.at(line, chunk) + first * CHUNK_BYTES;
        line += first / LINE_CHUNKS;
        if constexpr (LINES_ARE_ADJACENT) {
            line = (first + producer()) % LINES;
            chunk = (first + producer()) / LINES;
            to = tile.at(line, chunk);
        }
        if (CHUNKS % PRODUCERS == 0 || first + producer() < CHUNKS)
            fetch_chunk<METHOD, LANES>(kernel, to, batch, first_line + line,
                                       k_tile * LINE_CHUNKS + chunk, kernel.depth(),
                                       first_line + line < line_count);
    }
}

INLINE char *left_k_tile(int stage) {
    return tile_memory + stage * K_TILE_BYTES;
}

INLINE char *right_k_tile(int stage) {
    return left_k_tile(stage) + TILE_ROWS * LINE_BYTES;
}

INLINE void fetch_left(const Kernel &kernel, const Place &place, int k_tile, int stage) {
    fetch_k_tile<&Kernel::left, LEFT_LANES, TILE_ROWS, LEFT_LINES_ARE_ADJACENT>(
        kernel, left_k_tile(stage), place.batch, place.row, kernel.rows(),
        place.first_k_tile + k_tile);
}

INLINE int next_stage(int stage) {
    return stage + 1 == STAGES ? 0 : stage + 1;
}
