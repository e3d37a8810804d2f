// The tiles of flash_attention.cu in shared memory, and the warp group that finds work and fetches
// it.

constexpr int GROUP_THREADS = 128;
constexpr int CONSUMERS = THREADS - GROUP_THREADS;
constexpr int GROUPS = CONSUMERS / GROUP_THREADS;
constexpr int TILE_QUERIES = 64 * GROUPS;

// Numbered barriers.
constexpr int PRODUCERS_MEET = 1;
constexpr int FIRST_TURN = 2;

// Panels of 64 channels, each of LINES swizzled lines.
template <int ELEMENTS, int LINES> struct Panels {
    static constexpr int COUNT = (ELEMENTS + 63) / 64;
    static constexpr int PANEL_BYTES = LINES * 128;
    static constexpr int BYTES = COUNT * PANEL_BYTES;
    char *start;

    // Where a step of 16 channels starts.
    INLINE unsigned step_start(int step) const {
        return chunk_number(start) + step / 4 * (PANEL_BYTES / CHUNK_BYTES) + step % 4 * 2;
    }

    // Lines from `line_count` on are zeros, and so are channels from `length` to ELEMENTS.
    template <auto METHOD, int LANES, int RUN>
    INLINE void fetch(const Kernel &kernel, index_t batch, index_t first_line, index_t line_count,
                      int length) const {
        constexpr int UNROLLED = LANES == DIRECT ? LINES / 16 : 2;
        const unsigned line = threadIdx.x % GROUP_THREADS / 8;
        const unsigned chunk = threadIdx.x % 8;
        char *own = start + (line * 8 + (chunk ^ line % 8)) * CHUNK_BYTES;
        first_line += line_for_runs<RUN>(line);
#pragma unroll UNROLLED
        for (int first = 0; first < LINES; first += 16) {
            const index_t wanted = first_line + line_for_runs<RUN>(first);
#pragma unroll
            for (int panel = 0; panel < COUNT; panel++) {
                if ((panel + 1) * 64 <= ELEMENTS || (panel * 8 + chunk) * CHUNK < ELEMENTS)
                    fetch_chunk<METHOD, LANES>(kernel, own + panel * PANEL_BYTES + first * 128,
                                               batch, wanted, panel * 8 + chunk, length,
                                               wanted < line_count);
            }
        }
    }

    // The same from pages. A warp copies four lines in each round, and each of its lanes looks up
    // one of them all by the generated FINDER.
    template <auto FINDER, int RUN>
    INLINE void fetch_paged(const Kernel &kernel, index_t batch, index_t first_line,
                            index_t line_count, int length) const {
        static_assert(LINES / 4 <= WARP);
        const unsigned lane = threadIdx.x % WARP;
        const unsigned line = threadIdx.x % GROUP_THREADS / 8;
        const unsigned chunk = threadIdx.x % 8;
        const index_t sought =
            first_line + line_for_runs<RUN>(lane / 4 * 16 + line / 4 * 4 + lane % 4);
        const F16 *no_scale;
        const void *found = lane < LINES / 4 && sought < line_count
                                ? (kernel.*FINDER)(batch, sought, no_scale)
                                : nullptr;
        char *own = start + (line * 8 + (chunk ^ line % 8)) * CHUNK_BYTES;
#pragma unroll
        for (int round = 0; round < LINES / 16; round++) {
            const char *from =
                (const char *)__shfl_sync(WHOLE_WARP, (u64)found, 4 * round + line % 4);
#pragma unroll
            for (int panel = 0; panel < COUNT; panel++) {
                const int place = panel * 8 + chunk;
                if ((panel + 1) * 64 <= ELEMENTS || place * CHUNK < ELEMENTS)
                    copy_chunk(own + panel * PANEL_BYTES + round * 16 * 128,
                               from + place * CHUNK_BYTES, from && place * CHUNK < length);
            }
        }
    }
};

typedef Panels<PADDED_DEPTH, TILE_QUERIES> QueryTile;
typedef Panels<PADDED_DEPTH, TILE_KEYS> KeyTile;
typedef Panels<WIDTH, TILE_KEYS> ValueTile;

// A tile of queries, and the tiles of keys that any of them sees; none once all work is done.
struct Work {
    index_t batch;
    index_t first_query;
    index_t end_query;
    index_t first_key;
    int key_tiles;
};

struct Shared {
    char queries[QUERY_STAGES][QueryTile::BYTES];
    char keys[STAGES][KeyTile::BYTES];
    char values[STAGES][ValueTile::BYTES];
    Ring<QUERY_STAGES> query_ring;
    Ring<STAGES> key_ring;
    Ring<STAGES> value_ring;
    Work work[QUERY_STAGES];
    index_t tickets[2];
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE Shared &shared() {
    return *(Shared *)tile_memory;
}

// ---- The producers ----

constexpr bool IS_UNEVEN = LIMITS_KEYS || HAS_KEY_START;

INLINE index_t count_items(const Kernel &kernel) {
    return kernel.batches() * ceil_div(kernel.rows(), TILE_QUERIES);
}

// Under a causal mask the last queries take longest, so in each section of the batches they start
// first. A section's keys and values fit in the L2 cache, unless it takes more to even out the
// blocks' work. The first section is the one that is short.
INLINE Work find_work(const Kernel &kernel, index_t item, index_t &end_key) {
    const index_t down = ceil_div(kernel.rows(), TILE_QUERIES);
    const index_t section = IS_UNEVEN
                                ? max(plain_div<index_t>(SECTION_KEYS, kernel.key_count() + 1),
                                      ceil_div<index_t>(3 * gridDim.x, down))
                                : 1;
    const index_t missing = ceil_div(kernel.batches(), section) * section - kernel.batches();
    const index_t end_batch =
        (plain_div(plain_div(item, down) + missing, section) + 1) * section - missing;
    const index_t batches = min(section, end_batch);
    const index_t within = item - (end_batch - batches) * down;

    // Under such a mask the tile that is not full is the first, which has the least to do.
    const index_t end_query =
        (LIMITS_KEYS ? ceil_div(kernel.rows(), 64) * 64 : down * TILE_QUERIES) -
        plain_div(within, batches) * TILE_QUERIES;
    Work work = {end_batch - batches + plain_mod(within, batches),
                 max(end_query - TILE_QUERIES, (index_t)0), min(end_query, kernel.rows())};
    index_t start = kernel.key_count();
    bool is_needed = false;
    end_key = 0;
#pragma unroll
    for (int first = 0; first < TILE_QUERIES; first += WARP) {
        const index_t query =
            min(work.first_query + first + (int)(threadIdx.x % WARP), work.end_query - 1);
        is_needed |= kernel.is_needed(work.batch, query);
        start = min(start, kernel.key_start(work.batch, query));
        end_key = max(end_key, kernel.key_limit(work.batch, query));
    }
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        if constexpr (HAS_KEY_START)
            start = min(start, __shfl_xor_sync(WHOLE_WARP, start, distance));
        if constexpr (LIMITS_KEYS)
            end_key = max(end_key, __shfl_xor_sync(WHOLE_WARP, end_key, distance));
    }
    work.first_key = HAS_KEY_START ? start & -(4 * KEY_RUN) : 0;
    work.key_tiles = ceil_div(max(end_key - work.first_key, (index_t)1), TILE_KEYS);
    if (SKIPS_QUERIES && !__any_sync(WHOLE_WARP, is_needed))
        work.key_tiles = 0;
    return work;
}

INLINE constexpr bool stores_keys(int lanes) {
    return !HAS_PAGES && lanes != DIRECT;
}

// TMA takes the whole tiles, so that the other warps rest. The last needs zeros beyond its end.
template <auto METHOD, int LANES, class Tile>
INLINE void fetch_keys(const Kernel &kernel, const TensorMap &map, index_t offset, Tile tile,
                       int length, Ring<STAGES> &ring, Cursor<STAGES> at, index_t batch,
                       index_t first_key, index_t end_key) {
    if (!USES_TMA || warp_number() == CONSUMERS / WARP)
        ring.wait_until_free(at);
    if (USES_TMA && first_key + TILE_KEYS <= end_key) {
        if (threadIdx.x == CONSUMERS) {
            arrive_expecting(ring.full[at.slot], Tile::BYTES);
            arrive_for(arrivals_of(GROUP_THREADS, stores_keys(LANES)) - 1, ring.full[at.slot]);
#pragma unroll
            for (int panel = 0; panel < Tile::COUNT; panel++)
                copy_spans<1>(tile.start + panel * Tile::PANEL_BYTES, map, offset + 64 * panel, 0,
                              ring.full[at.slot]);
        }
        return;
    }
    if constexpr (USES_TMA)
        meet<GROUP_THREADS>(PRODUCERS_MEET);
    if constexpr (HAS_PAGES)
        tile.template fetch_paged<METHOD, KEY_RUN>(kernel, batch, first_key, end_key, length);
    else
        tile.template fetch<METHOD, LANES, KEY_RUN>(kernel, batch, first_key, end_key, length);
    arrive_when_fetched<stores_keys(LANES)>(ring.full[at.slot]);
}

#if HAS_PAGES
constexpr auto KEYS_METHOD = &Kernel::key_line;
constexpr auto VALUES_METHOD = &Kernel::value_line;
#else
constexpr auto KEYS_METHOD = &Kernel::keys;
constexpr auto VALUES_METHOD = &Kernel::values;
#endif

INLINE void produce(const Kernel &kernel, const TensorMaps &maps, unsigned *tickets_taken) {
    Shared &memory = shared();
    Cursor<QUERY_STAGES> queries;
    Cursor<STAGES> keys;
    Cursor<STAGES> values;
    const auto announce = [&](const Work &work) {
        if (threadIdx.x == CONSUMERS) {
            memory.work[queries.slot] = work;
            arrive(memory.query_ring.full[queries.slot]);
        }
        arrive_when_fetched<QUERIES_LANES != DIRECT>(memory.query_ring.full[queries.slot]);
        queries.advance();
    };
    const index_t items = count_items(kernel);

    // Uneven work goes by tickets. Each item takes one, so the count ends at 0 again.
    const auto take_ticket = [&] {
        return gridDim.x + (index_t)atomicInc(tickets_taken, (unsigned)items - 1);
    };
    int turn = 0;
#pragma unroll 1
    for (index_t item = blockIdx.x; item < items; turn ^= 1) {
        index_t next = item + gridDim.x;
        index_t end_key;
        const Work work = find_work(kernel, item, end_key);
        const bool is_skipped = SKIPS_QUERIES && work.key_tiles == 0;
        if (IS_UNEVEN && is_skipped && threadIdx.x == CONSUMERS)
            next = take_ticket();
#pragma unroll 1
        for (int tile = 0; tile <= work.key_tiles && !is_skipped; tile++) {
            const index_t first_key = work.first_key + tile * TILE_KEYS;
            if (IS_UNEVEN && tile == work.key_tiles - 1 && threadIdx.x == CONSUMERS)
                next = take_ticket();
            if (tile < work.key_tiles) {
                fetch_keys<KEYS_METHOD, KEYS_LANES>(
                    kernel, maps.left, kernel.keys_start(work.batch, first_key),
                    KeyTile{memory.keys[keys.slot]}, DEPTH, memory.key_ring, keys, work.batch,
                    first_key, end_key);
                keys.advance();
            }
            if (tile == 0) {
                memory.query_ring.wait_until_free(queries);
                QueryTile{memory.queries[queries.slot]}.fetch<&Kernel::queries, QUERIES_LANES, 2>(
                    kernel, work.batch, work.first_query, work.end_query, DEPTH);
                announce(work);
            } else {
                const index_t first_value = first_key - TILE_KEYS;
                fetch_keys<VALUES_METHOD, VALUES_LANES>(
                    kernel, maps.right, kernel.values_start(work.batch, first_value),
                    ValueTile{memory.values[values.slot]}, WIDTH, memory.value_ring, values,
                    work.batch, first_value, end_key);
                values.advance();
            }
        }
        if constexpr (IS_UNEVEN) {
            if (threadIdx.x == CONSUMERS)
                memory.tickets[turn] = next;
            meet<GROUP_THREADS>(PRODUCERS_MEET);
            next = memory.tickets[turn];
        }
        item = next;
    }
    memory.query_ring.wait_until_free(queries);
    announce(Work{});
    commit_copies();
    wait_for_copies<0>();
}
