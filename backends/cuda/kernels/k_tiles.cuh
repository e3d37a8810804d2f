// A matmul's operands come in *k-tiles*, which are 128 bytes of each line. PRODUCERS threads, the
// block's last, fetch them.

constexpr int LINE_CHUNKS = 8;
constexpr int LINE_BYTES = LINE_CHUNKS * CHUNK_BYTES;
constexpr int LINE_ELEMENTS = LINE_CHUNKS * CHUNK;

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

// Gives the block its part of a depth that has `count` pieces of `length` k-tiles each.
INLINE void share_depth(Place &place, index_t count, int length = 1) {
    place.part = SPLIT_K > 1 ? blockIdx.z : 0;
    const index_t first = count * place.part / SPLIT_K;
    place.first_k_tile = first * length;
    place.k_tile_count = (count * (place.part + 1) / SPLIT_K - first) * length;

    // A part with no depth takes a k-tile of zeros: a loop that might not run would make the
    // compiler wait for each asynchronous product.
    if (place.k_tile_count == 0) {
        place.first_k_tile = count * length;
        place.k_tile_count = 1;
    }
}

INLINE unsigned producer() {
    return threadIdx.x - (THREADS - PRODUCERS);
}

template <auto METHOD, int LANES, int LINES, bool LINES_ARE_ADJACENT, int RUN = 2>
INLINE void fetch_k_tile(const Kernel &kernel, char *k_tile_start, index_t batch,
                         index_t first_line, index_t line_count, index_t first_chunk) {
    constexpr int CHUNKS = LINES * LINE_CHUNKS;
    const SwizzledTile tile = {k_tile_start};
#pragma unroll
    for (int first = 0; first < CHUNKS; first += PRODUCERS) {
        int line = producer() / LINE_CHUNKS;
        int chunk = producer() % LINE_CHUNKS;
        char *to = tile.at(line, chunk) + first * CHUNK_BYTES;
        line = line_for_runs<RUN>(line) + line_for_runs<RUN>(first / LINE_CHUNKS);
        if constexpr (LINES_ARE_ADJACENT) {
            line = (first + producer()) % LINES;
            chunk = (first + producer()) / LINES;
            to = tile.at(line, chunk);
            line = line_for_runs<RUN>(line);
        }
        if (CHUNKS % PRODUCERS == 0 || first + producer() < CHUNKS)
            fetch_chunk<METHOD, LANES>(kernel, to, batch, first_line + line, first_chunk + chunk,
                                       kernel.depth(), first_line + line < line_count);
    }
}
