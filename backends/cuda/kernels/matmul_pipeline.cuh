// A matmul's block streams both operands through a ring of STAGES k-tiles in shared memory.

constexpr int RIGHT_BYTES = TILE_COLUMNS * LINE_BYTES;

// A convolution's patches have a ring of their own, and split float32 weights a second tile.
constexpr bool HAS_CORRECTIONS = CONVERTERS > 0 || IS_PRESPLIT;
constexpr int LEFT_BYTES = READS_PATCHES ? 0 : TILE_ROWS * LINE_BYTES;
constexpr int K_TILE_BYTES = LEFT_BYTES + (HAS_CORRECTIONS ? 2 : 1) * RIGHT_BYTES;
constexpr int WARP_ROWS = TILE_ROWS / WARPS_DOWN;
constexpr int WARP_COLUMNS = TILE_COLUMNS / WARPS_ACROSS;
constexpr int MULTIPLIERS = 32 * WARPS_DOWN * WARPS_ACROSS;

typedef sum_t Fragments[WARP_ROWS / 16][WARP_COLUMNS / 8][4];

// Returns false for a tile beyond the work that the current sizes leave.
INLINE bool find_place(const Kernel &kernel, index_t tile, Place &place) {
    const index_t tiles_down = ceil_div(kernel.rows(), TILE_ROWS);
    const index_t tiles_across = ceil_div(kernel.columns(), TILE_COLUMNS);
    if (tile >= kernel.batches() * tiles_down * tiles_across)
        return false;
    if (kernel.goes_backward)
        tile = kernel.batches() * tiles_down * tiles_across - 1 - tile;
    const index_t band = tile / tiles_across;
    place.batch = HAS_BATCHES ? band / tiles_down : 0;
    place.row = (band - place.batch * tiles_down) * TILE_ROWS;
    place.column = (tile - band * tiles_across) * TILE_COLUMNS;
    share_depth(place, ceil_div(kernel.depth(), LINE_ELEMENTS));
    return true;
}

// conv_patches.cuh has its own forms of these three.
#if !READS_PATCHES

// Where in the depth a k-tile starts.
INLINE index_t first_chunk_of(index_t k_tile) {
    return k_tile * LINE_CHUNKS;
}

INLINE index_t count_row_tiles(const Kernel &kernel) {
    return ceil_div(kernel.rows(), TILE_ROWS);
}

// Says whether row `row` of the tile's block `block` exists, and gives it or else one that does.
INLINE bool find_row(const Kernel &kernel, const Place &place, unsigned block, unsigned row,
                     index_t &found) {
    const index_t wanted = place.row + (int)(block * 64 + row);
    found = min(wanted, kernel.rows() - 1);
    return wanted < kernel.rows();
}

#endif

INLINE int warp_row() {
    return (unsigned)warp_number() % WARPS_DOWN * WARP_ROWS;
}

INLINE int warp_column() {
    return WARPS_ACROSS == 1 ? 0 : (unsigned)warp_number() / WARPS_DOWN * WARP_COLUMNS;
}

INLINE char *left_k_tile(int stage) {
    return tile_memory + stage * K_TILE_BYTES;
}

INLINE char *right_k_tile(int stage) {
    return left_k_tile(stage) + LEFT_BYTES;
}

INLINE void fetch_left(const Kernel &kernel, const Place &place, int k_tile, int stage) {
    fetch_k_tile<&Kernel::left, LEFT_LANES, TILE_ROWS, LEFT_LINES_ARE_ADJACENT>(
        kernel, left_k_tile(stage), place.batch, place.row, kernel.rows(),
        (place.first_k_tile + k_tile) * LINE_CHUNKS);
}

INLINE int next_stage(int stage) {
    return stage + 1 == STAGES ? 0 : stage + 1;
}
