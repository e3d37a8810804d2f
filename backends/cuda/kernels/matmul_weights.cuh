// Fetches a tile's right operand into the ring. Its slabs must be asked for in order.

#if WEIGHTS_ARE_NIBBLES

// Each thread decodes whole runs, and holds those of the next slab while it does.
class RightFetcher {
    static constexpr int SLAB_RUNS = 2 * TILE_COLUMNS;
    static constexpr int OWN_RUNS = (SLAB_RUNS + FETCHERS - 1) / FETCHERS;
    const Kernel &kernel;
    const Place &place;
    PackedRun ahead[OWN_RUNS];

    // A surplus column or run repeats the last. The left operand has zeros for such a run.
    INLINE index_t column_at(int line) const {
        return min(place.column + line, kernel.columns() - 1);
    }

    INLINE index_t run_at(int run) const {
        return min(2 * place.first_slab + run, kernel.depth() / 32 - 1);
    }

    INLINE void load_ahead(int slab) {
#pragma unroll
        for (int i = 0; i < OWN_RUNS; i++) {
            const unsigned item = i * FETCHERS + fetcher();
            ahead[i] = load_packed_run(kernel, column_at(item / 2), run_at(2 * slab + item % 2));
        }
    }

  public:
    INLINE RightFetcher(const Kernel &kernel, const Place &place) : kernel(kernel), place(place) {
        load_ahead(0);
        if constexpr (!PREFETCHES_ALL_WEIGHTS)
            prefetch_from(2);
    }

    INLINE void fetch(int slab, int stage) {
        const SwizzledTile tile = {right_slab(stage)};
        PackedRun held[OWN_RUNS];
#pragma unroll
        for (int i = 0; i < OWN_RUNS; i++)
            held[i] = ahead[i];
        load_ahead(slab + 1);
#pragma unroll
        for (int i = 0; i < OWN_RUNS; i++) {
            const unsigned item = i * FETCHERS + fetcher();
            if (SLAB_RUNS % FETCHERS != 0 && item >= SLAB_RUNS)
                break;
            uint4 chunks[4];
            expand_run(held[i], chunks);
#pragma unroll
            for (int chunk = 0; chunk < 4; chunk++)
                *(uint4 *)tile.at(item / 2, item % 2 * 4 + chunk) = chunks[chunk];
        }
    }

    // A request brings the codes of two slabs into the L2 cache.
    INLINE void prefetch_from(int first) const {
        const int requests = (place.slab_count - first + 1) / 2 * TILE_COLUMNS;
#pragma unroll 1
        for (int item = fetcher(); item < requests; item += FETCHERS) {
            const int slab = first + (unsigned)item / TILE_COLUMNS * 2;
            float unused;
            prefetch(kernel.nibbles(column_at((unsigned)item % TILE_COLUMNS), run_at(2 * slab),
                                    unused, unused, unused));
        }
    }
};

#else

class RightFetcher {
    const Kernel &kernel;
    const Place &place;

  public:
    INLINE RightFetcher(const Kernel &kernel, const Place &place) : kernel(kernel), place(place) {
    }

    INLINE void fetch(int slab, int stage) const {
        fetch_slab<&Kernel::right, RIGHT_LANES, TILE_COLUMNS, RIGHT_LINES_ARE_ADJACENT>(
            kernel, right_slab(stage), place.batch, place.column, kernel.columns(),
            place.first_slab + slab);
    }
};

#endif

// The first row of tiles asks the L2 cache for the weights from slab `first` on.
template <auto METHOD = &Kernel::right>
INLINE void prefetch_weights(const Kernel &kernel, const Place &place, int first) {
    if constexpr (RIGHT_IS_CONSTANT && RIGHT_LANES == DIRECT) {
        const int lines = place.row == 0 ? (place.slab_count - first) * TILE_COLUMNS : 0;
#pragma unroll 1
        for (int item = fetcher(); item < lines; item += FETCHERS) {
            const index_t column = place.column + (unsigned)item % TILE_COLUMNS;
            const index_t slab = place.first_slab + first + (unsigned)item / TILE_COLUMNS;
            bool is_present;
            const void *from =
                (kernel.*METHOD)(place.batch, column, slab * LINE_CHUNKS, is_present);
            if (is_present && column < kernel.columns())
                prefetch(from);
        }
    }
}

// Weights do not depend on the kernel before this one, so up to `most` slabs of them load while it
// still runs. Returns how many did.
template <class Test>
INLINE int fetch_weights_early(const Place &place, RightFetcher &right, int most, Test has_inputs) {
    int slab = 0;
    if constexpr (RIGHT_IS_CONSTANT) {
#pragma unroll 1
        for (; slab < min(most, place.slab_count) && !has_inputs(); slab++)
            right.fetch(slab, slab);
    }
    return slab;
}

// Fetches into the empty ring whatever of a slab did not load early.
INLINE void complete_slab(const Kernel &kernel, const Place &place, RightFetcher &right, int slab,
                          bool has_weights) {
    fetch_left(kernel, place, slab, slab);
    if (!RIGHT_IS_CONSTANT || !has_weights)
        right.fetch(slab, slab);
}
