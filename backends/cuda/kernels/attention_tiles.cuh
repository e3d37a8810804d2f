// Where attention's tiles lie in shared memory, and how they are fetched.

constexpr int QUERY_BYTES = TILE_QUERIES * QueryTile::PITCH;
constexpr int KEY_BYTES = TILE_KEYS * KeyTile::PITCH;
constexpr int STAGE_BYTES = KEY_BYTES + TILE_KEYS * ValueTile::PITCH;

INLINE QueryTile query_tile() {
    return QueryTile{tile_memory};
}

INLINE KeyTile key_tile(int stage) {
    return KeyTile{tile_memory + QUERY_BYTES + stage * STAGE_BYTES};
}

INLINE ValueTile value_tile(int stage) {
    return ValueTile{key_tile(stage).start + KEY_BYTES};
}

// A block's queries, and its share of the keys.
struct Work {
    index_t batch;
    index_t first_query;
    index_t first_key;
    index_t end_key;
};

template <auto METHOD, int LANES, int LINES, class Tile>
INLINE void fetch_tile(const Kernel &kernel, Tile tile, index_t batch, index_t first_line,
                       index_t line_count, int length) {
    constexpr int CHUNKS = LINES * Tile::CHUNKS;
    constexpr int UNROLLED = LANES == DIRECT ? 16 : 2;
#pragma unroll UNROLLED
    for (int first = 0; first < CHUNKS; first += THREADS) {
        const unsigned item = first + threadIdx.x;
        const int line = item / Tile::CHUNKS;
        const int chunk = item % Tile::CHUNKS;
        if (CHUNKS % THREADS == 0 || item < CHUNKS)
            fetch_chunk<METHOD, LANES>(kernel, tile.at(line, chunk), batch, first_line + line,
                                       chunk, length, first_line + line < line_count);
    }
}

INLINE void fetch_queries(const Kernel &kernel, const Work &work) {
    fetch_tile<&Kernel::queries, QUERIES_LANES, TILE_QUERIES>(
        kernel, query_tile(), work.batch, work.first_query, kernel.rows(), DEPTH);
    commit_copies();
}

INLINE void fetch_keys(const Kernel &kernel, const Work &work, index_t first_key, int stage) {
    if (first_key < work.end_key) {
        fetch_tile<&Kernel::keys, KEYS_LANES, TILE_KEYS>(kernel, key_tile(stage), work.batch,
                                                         first_key, work.end_key, DEPTH);
        fetch_tile<&Kernel::values, VALUES_LANES, TILE_KEYS>(kernel, value_tile(stage), work.batch,
                                                             first_key, work.end_key, WIDTH);
    }
    commit_copies();
}
