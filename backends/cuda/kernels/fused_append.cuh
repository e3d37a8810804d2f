// A decoder's step makes its queries and the newest key and value itself, a line for each warp.
// No other kernel writes its caches, so they are fetched before the previous one has ended, and the
// newest lines are put into the tiles afterward. Every block of a batch makes all of these,
// and the first stores them. The last appends the cold appends.

INLINE KeyTile newest_key_line() {
    return KeyTile{tile_memory + NEWEST_OFFSET};
}

INLINE ValueTile newest_value_line() {
    return ValueTile{newest_key_line().at(1, 0)};
}

template <class Tile> INLINE void clear_lines(Tile tile, int lines) {
    for (int item = threadIdx.x; item < lines * Tile::CHUNKS; item += THREADS)
        *(uint4 *)tile.at(item / Tile::CHUNKS, item % Tile::CHUNKS) = make_uint4(0, 0, 0, 0);
}

// For the padding, which no warp writes.
INLINE void clear_fused_appends() {
    if constexpr (MAKES_QUERIES)
        clear_lines(query_tile(), TILE_QUERIES);
    clear_lines(newest_key_line(), 1);
    clear_lines(newest_value_line(), 1);
    __syncthreads();
}

template <auto METHOD, int LANES, int LENGTH>
INLINE void make_line(const Kernel &kernel, index_t batch, index_t row, char *line) {
    constexpr int GROUPS = LENGTH / LANES;
    static_assert(GROUPS <= WARP);
    const int lane = threadIdx.x % WARP;
    const bool exists = GROUPS == WARP || lane < GROUPS;
    float values[LANES] = {};
    (kernel.*METHOD)(batch, row, lane, blockIdx.z == 0, values);
#pragma unroll
    for (int i = 0; i < LANES; i++) {
        if (exists && OPERAND <= OPERAND_BF16)
            ((u16 *)line)[lane * LANES + i] = (u16)pack_operands(values[i], 0.0f);
        else if (exists)
            ((float *)line)[lane * LANES + i] = values[i];
    }
}

INLINE void make_fused_appends(const Kernel &kernel, index_t batch) {
    const int operands = 2 + (MAKES_QUERIES ? kernel.rows() : 0);
    const int count = operands + (blockIdx.z == SPLIT_K - 1 ? COLD_APPENDS : 0);
#pragma unroll 1
    for (int job = threadIdx.x / WARP; job < count; job += THREADS / WARP) {
        if (job == 0)
            make_line<&Kernel::make_key, KEY_LANES, DEPTH>(kernel, batch, 0,
                                                           newest_key_line().start);
        else if (job == 1)
            make_line<&Kernel::make_value, VALUE_LANES, WIDTH>(kernel, batch, 0,
                                                               newest_value_line().start);
        else if (COLD_APPENDS > 0 && job >= operands)
            kernel.run_cold_append(job - operands, batch, threadIdx.x % WARP);
        else
            make_line<&Kernel::make_query, QUERY_LANES, DEPTH>(kernel, batch, job - 2,
                                                               query_tile().at(job - 2, 0));
    }
}

// `tile` has the keys that this warp alone reads, and `line` counts from the first of them.
template <class Tile> INLINE void place_newest(Tile tile, index_t line, Tile newest) {
    static_assert(QUERY_WARPS == 1);
    if (line >= 0 && line < WARP_KEYS) {
        for (int chunk = threadIdx.x % WARP; chunk < Tile::CHUNKS; chunk += WARP)
            *(uint4 *)tile.at((int)line, chunk) = *(const uint4 *)newest.at(0, chunk);
    }
    __syncwarp();
}
