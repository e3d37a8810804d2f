// Attention's two products on Hopper, by groups of four warps that share their keys.

// Panels of 64 channels, each of LINES swizzled lines. A tile starts at a multiple of 8 lines.
template <int ELEMENTS, int LINES> struct PanelTile {
    static constexpr int CHUNKS = ELEMENTS / CHUNK;
    static constexpr int PITCH = CHUNKS * CHUNK_BYTES;
    static constexpr int PANELS = CHUNKS / 8;
    char *start;

    INLINE char *at(int line, int chunk) const {
        return start + ((chunk / 8 * LINES + line) * 8 + (chunk % 8 ^ line % 8)) * CHUNK_BYTES;
    }

    INLINE PanelTile from(int line) const {
        return PanelTile{start + line * 8 * CHUNK_BYTES};
    }

    INLINE unsigned panel(int number) const {
        return chunk_number(start) + number * LINES * 8;
    }
};

typedef PanelTile<PADDED_DEPTH, TILE_QUERIES> QueryTile;
typedef PanelTile<PADDED_DEPTH, TILE_KEYS> KeyTile;
typedef PanelTile<PADDED_WIDTH, TILE_KEYS> ValueTile;

static_assert(WARP_KEYS == 64 && QUERY_WARPS % 4 == 0);

INLINE void compute_scores(QueryTile queries, int warp_query, KeyTile keys, Scores &scores) {
    const QueryTile own = queries.from(warp_query / 64 * 64);
    pin_sums(scores[0]);
    begin_products();
#pragma unroll
    for (int chunk = 0; chunk * CHUNK < DEPTH; chunk += 2)
        wgmma_scores(scores[0], describe_tile(own.panel(chunk / 8) + chunk % 8),
                     describe_tile(keys.panel(chunk / 8) + chunk % 8), true);
    commit_products();
    wait_for_products<0>();
    pin_sums(scores[0]);
}

// Two fragments of sums are laid out just as a left operand in registers.
INLINE void add_values(const Scores &weights, ValueTile values, Running &running) {
    unsigned left[WARP_KEYS / 16][4];
#pragma unroll
    for (int i = 0; i < WARP_KEYS / 4; i++) {
        const float *pair = &weights[0][i / 2][i % 2 * 2];
        left[i / 4][i % 4] = pack_operands(pair[0], pair[1]);
        asm volatile("" : "+r"(left[i / 4][i % 4])::"memory");
    }
    pin_sums(running.weighted);
    begin_products();
#pragma unroll
    for (int step = 0; step < WARP_KEYS / 16; step++) {
#pragma unroll
        for (int panel = 0; panel < ValueTile::PANELS; panel++)
            wgmma_values(running.weighted + 8 * panel, left[step],
                         describe_tile(values.panel(panel) + step * 16 * 8), true);
    }
    commit_products();
    wait_for_products<0>();
    pin_sums(running.weighted);
}
