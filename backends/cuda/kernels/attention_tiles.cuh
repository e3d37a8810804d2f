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

template <auto METHOD, int LANES, int LINES, int PRODUCERS = THREADS, class Tile>
INLINE void fetch_tile(const Kernel &kernel, Tile tile, index_t batch, index_t first_line,
                       index_t line_count, int length) {
    constexpr int CHUNKS = LINES * Tile::CHUNKS;
    constexpr int UNROLLED = LANES == DIRECT ? 16 : 2;
#pragma unroll UNROLLED
    for (int first = 0; first < CHUNKS; first += PRODUCERS) {
        const unsigned item =
            first + (PRODUCERS == THREADS ? threadIdx.x : threadIdx.x % PRODUCERS);
        const int line = item / Tile::CHUNKS;
        const int chunk = item % Tile::CHUNKS;
        if (CHUNKS % PRODUCERS == 0 || item < CHUNKS)
            fetch_chunk<METHOD, LANES>(kernel, tile.at(line, chunk), batch, first_line + line,
                                       chunk, length, first_line + line < line_count);
    }
}

INLINE void fetch_queries(const Kernel &kernel, const Work &work) {
    fetch_tile<&Kernel::queries, QUERIES_LANES, TILE_QUERIES>(
        kernel, query_tile(), work.batch, work.first_query, kernel.rows(), DEPTH);
    commit_copies();
}

// A *crew* fetches keys and waits for them together. It is the whole block, except that warp groups
// with keys of their own go at their own pace: one's softmax then overlaps another's products.
constexpr int CREWS = USES_WARP_GROUPS && !HAS_PAGES ? KEY_WARPS : 1;
constexpr int CREW_THREADS = THREADS / CREWS;
constexpr int CREW_KEYS = TILE_KEYS / CREWS;

INLINE int crew_number() {
    return CREWS == 1 ? 0 : threadIdx.x / CREW_THREADS;
}

INLINE void wait_for_crew() {
    if constexpr (CREWS == 1)
        __syncthreads();
    else
        asm volatile("bar.sync %0, %1;" ::"r"(1 + crew_number()), "n"(CREW_THREADS) : "memory");
}

INLINE void fetch_keys(const Kernel &kernel, const Work &work, index_t first_key, int stage) {
    const int own = crew_number() * CREW_KEYS;
    if (first_key + own < work.end_key) {
        fetch_tile<&Kernel::keys, KEYS_LANES, CREW_KEYS, CREW_THREADS>(
            kernel, key_tile(stage).from(own), work.batch, first_key + own, work.end_key, DEPTH);
        fetch_tile<&Kernel::values, VALUES_LANES, CREW_KEYS, CREW_THREADS>(
            kernel, value_tile(stage).from(own), work.batch, first_key + own, work.end_key, WIDTH);
    }
    commit_copies();
}
