// Fetches a tile's right operand into the ring. Its k-tiles must be asked for in order.

#if WEIGHTS_ARE_INT4

// Each thread decodes whole runs, and holds those of the next k-tile while it does.
class RightProducer {
    static constexpr int K_TILE_RUNS = 2 * TILE_COLUMNS;
    static constexpr int OWN_RUNS = (K_TILE_RUNS + PRODUCERS - 1) / PRODUCERS;
    const Kernel &kernel;
    const Place &place;
    PackedRun ahead[OWN_RUNS];

    // A surplus column or run repeats the last. The left operand has zeros for such a run.
    INLINE index_t column_at(int line) const {
        return min(place.column + line_for_runs<COLUMN_RUN>(line), kernel.columns() - 1);
    }

    INLINE index_t run_at(int run) const {
        return min(2 * place.first_k_tile + run, kernel.depth() / 32 - 1);
    }

    INLINE void load_ahead(int k_tile) {
#pragma unroll
        for (int i = 0; i < OWN_RUNS; i++) {
            const unsigned item = i * PRODUCERS + producer();
            ahead[i] = load_packed_run(kernel, place.batch, column_at(item / 2),
                                       run_at(2 * k_tile + item % 2));
        }
    }

  public:
    INLINE RightProducer(const Kernel &kernel, const Place &place) : kernel(kernel), place(place) {
        load_ahead(0);
        if constexpr (!PREFETCHES_ALL_WEIGHTS)
            prefetch_from(2);
    }

    INLINE void fetch(int k_tile, int stage) {
        const SwizzledTile tile = {right_k_tile(stage)};
        PackedRun held[OWN_RUNS];
#pragma unroll
        for (int i = 0; i < OWN_RUNS; i++)
            held[i] = ahead[i];
        load_ahead(k_tile + 1);
#pragma unroll
        for (int i = 0; i < OWN_RUNS; i++) {
            const unsigned item = i * PRODUCERS + producer();
            if (K_TILE_RUNS % PRODUCERS != 0 && item >= K_TILE_RUNS)
                break;
            uint4 chunks[4];
            expand_run(held[i], chunks);
#pragma unroll
            for (int chunk = 0; chunk < 4; chunk++)
                *(uint4 *)tile.at(item / 2, item % 2 * 4 + chunk) = chunks[chunk];
        }
    }

    // A request brings the codes of two k-tiles into the L2 cache.
    INLINE void prefetch_from(int first) const {
        const int requests = (place.k_tile_count - first + 1) / 2 * TILE_COLUMNS;
#pragma unroll 1
        for (int item = producer(); item < requests; item += PRODUCERS) {
            const int k_tile = first + (unsigned)item / TILE_COLUMNS * 2;
            float unused;
            prefetch(kernel.nibbles(place.batch, column_at((unsigned)item % TILE_COLUMNS),
                                    run_at(2 * k_tile), unused, unused, unused));
        }
    }
};

#else

class RightProducer {
    const Kernel &kernel;
    const Place &place;

  public:
    INLINE RightProducer(const Kernel &kernel, const Place &place) : kernel(kernel), place(place) {
    }

    INLINE void fetch(int k_tile, int stage) const {
        fetch_k_tile<&Kernel::right, RIGHT_LANES, TILE_COLUMNS, RIGHT_LINES_ARE_ADJACENT,
                     COLUMN_RUN>(kernel, right_k_tile(stage), place.batch, place.column,
                                 kernel.columns(), first_chunk_of(place.first_k_tile + k_tile));
    }
};

#endif

// The first row of tiles asks the L2 cache for the weights from k-tile `first` on.
template <auto METHOD = &Kernel::right>
INLINE void prefetch_weights(const Kernel &kernel, const Place &place, int first) {
    if constexpr (RIGHT_IS_CONSTANT && RIGHT_LANES == DIRECT) {
        const int lines = place.row == 0 ? (place.k_tile_count - first) * TILE_COLUMNS : 0;
#pragma unroll 1
        for (int item = producer(); item < lines; item += PRODUCERS) {
            const index_t column = place.column + (unsigned)item % TILE_COLUMNS;
            const index_t k_tile = place.first_k_tile + first + (unsigned)item / TILE_COLUMNS;
            bool is_present;
            const void *from =
                (kernel.*METHOD)(place.batch, column, first_chunk_of(k_tile), is_present);
            if (is_present && column < kernel.columns())
                prefetch(from);
        }
    }
}

// Weights do not depend on the kernel before this one, so up to `most` k-tiles of them load while
// it still runs. Returns how many did.
template <class Test>
INLINE int fetch_weights_early(const Place &place, RightProducer &right, int most,
                               Test has_inputs) {
    int k_tile = 0;
    if constexpr (RIGHT_IS_CONSTANT) {
#pragma unroll 1
        for (; k_tile < min(most, place.k_tile_count) && !has_inputs(); k_tile++)
            right.fetch(k_tile, k_tile);
    }
    return k_tile;
}

// Fetches into the empty ring whatever of a k-tile did not load early.
INLINE void complete_k_tile(const Kernel &kernel, const Place &place, RightProducer &right,
                            int k_tile, bool has_weights) {
    fetch_left(kernel, place, k_tile, k_tile);
    if (!RIGHT_IS_CONSTANT || !has_weights)
        right.fetch(k_tile, k_tile);
}
